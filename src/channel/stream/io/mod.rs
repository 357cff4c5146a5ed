//! Bytes on their way in and out of a stream: reads, writes, layers, relays and Unix descriptors.
//!
//! A write is queued whole or not at all. A failure of the socket breaks only the output: what the
//! kernel had received is still read.

mod in_order;
mod layers;
mod pace;
#[cfg(feature = "async")]
pub(crate) mod pull;
mod read;
mod relay;
mod unix;
mod write;

pub(super) use self::pace::Pacers;
pub(super) use self::read::ReadCause;
pub(super) use self::relay::Relay;
pub(super) use self::write::{Writer, means_connection_is_lost};
