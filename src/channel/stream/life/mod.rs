//! A stream's life: opening, connecting, timeouts, upgrades, moves, the drain and the end.
//!
//! Whatever ends a channel, the first cause is its reason. It ends cleanly only if its output is
//! whole, and otherwise with a reset.

mod close;
mod connect;
mod drain;
mod look_up;
mod migrate;
mod open;
mod rebalance;
mod shed;
mod timeouts;
mod upgrade;

pub(super) use self::connect::Dial;
pub(super) use self::look_up::LookUps;
pub(crate) use self::migrate::Movable;
pub(super) use self::migrate::{Departure, MovedIds};
pub(crate) use self::open::{Permit, Permits, StandIn};
pub(super) use self::rebalance::Balancer;
pub(crate) use self::rebalance::Movables;
pub(super) use self::shed::SilentChannels;

/// For tests that only need a channel to exist.
#[cfg(test)]
struct Deaf;

#[cfg(test)]
impl super::Handler for Deaf {
    type Codec = crate::codec::Raw;

    fn on_read(&mut self, _: &mut super::Channel, _: &mut (), _: &[u8]) -> std::io::Result<()> {
        Ok(())
    }
}
