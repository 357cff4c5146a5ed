//! What a shutdown does to a datagram socket.
//!
//! What had arrived is delivered first. As for a stream, `on_drain` waits until all others in the group have
//! delivered theirs too, since they may be passing it on to this socket.

use super::endpoint::{Endpoint, Pauses};
use crate::event_loop::Context;
use crate::sys::datagram::most_waiting;
use crate::table::Key;

/// The most datagrams that are delivered ahead of `on_drain` or a detach: more than a default socket buffer holds.
pub(super) const LAST_PACKETS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Drain {
    NotBegun,
    /// It is receiving what had arrived, up to this many more.
    Reading(usize),
    /// It receives nothing meanwhile, or a flood would keep the others waiting.
    AwaitingOthers,
    Told,
}

impl<S> Endpoint<S> {
    pub(super) fn begin_drain(&mut self) {
        self.drain = Drain::Reading(most_waiting(self.port.socket()).min(LAST_PACKETS));
    }
}

impl<S> Context<S> {
    pub(in crate::channel) fn let_datagrams_be_told(&mut self) {
        let datagrams = &mut self.channels().datagrams;
        datagrams.endpoints.keys().into_iter().for_each(|key| _ = datagrams.change(key, |_| ()));
    }

    #[inline]
    pub(super) fn advance_datagram_drain(&mut self, state: &mut S, key: Key) {
        while let Some(endpoint) = self.endpoint(key) {
            let (before, awaits_owner) = (endpoint.drain, endpoint.pauses.contains(Pauses::OWNER));
            let after = match before {
                Drain::Reading(left) if !awaits_owner => {
                    match self.receive_packets(state, key, Endpoint::wants_packets) {
                        Some(count) if count < left => Drain::Reading(left - count),
                        _ => Drain::AwaitingOthers,
                    }
                }
                Drain::AwaitingOthers if self.may_tell_of_drain() => Drain::Told,
                _ => return,
            };
            self.channels().datagrams.change(key, |endpoint| endpoint.drain = after);
            if after == Drain::Told {
                self.tell_datagram(state, key, |handler, socket, state| {
                    handler.on_drain(socket, state)
                });
            }
        }
    }
}
