//! Cutting a channel so that others can go on: for its memory, or for its descriptor.

use std::time::Duration;

use crate::channel::dirty::KEPT_SLOTS;
use crate::channel::phase::Awaits;
use crate::channel::stream::state::{Hold, Holds};
use crate::channel::stream::{Conn, Entry};
use crate::error::Error;
use crate::event_loop::{Context, Shedding, Throttle, Time};
use crate::pipeline::{CloseReason, Layers};
use crate::sys::Interest;
use crate::table::Key;
use crate::wire::Outbound;

/// How long an accepted channel must have been silent before a newcomer may take its descriptor.
const SILENCE: Duration = Duration::from_secs(10);

/// The least time between two searches, each of which goes through every channel.
const SEARCH_INTERVAL: Duration = Duration::from_millis(100);

/// What the last search found and is yet to be taken, with the longest silent last.
#[derive(Default)]
pub(crate) struct SilentChannels {
    found: Vec<Key>,
    searches: Throttle,
}

impl<S> Conn<S> {
    /// A channel that awaits a job, a reply or a future of ours is not silent: the delay is not the peer's.
    fn is_silent(&self, now: Time) -> bool {
        let state = &self.stream.state;
        let awaits_us = state.inflow.is_held_by_any(const { Holds::of([Hold::Job, Hold::Reply]) })
            || state.inflow.is_held_by(Hold::Pull) && !state.outflow.is_waiting()
            || state.outflow.owes_replies();
        self.stream.permit.is_some()
            && self.handler.is_some()
            // Output that is not blocked was written in this turn, and so is activity.
            && (self.stream.output.is_none() || state.outflow.is_waiting())
            && state.life.is_live()
            && !awaits_us
            && now.since(self.active_at.into()) >= SILENCE
    }
}

impl<S> Context<S> {
    /// Closes the socket of the accepted channel that has been silent for longest, if there is one.
    pub(crate) fn displace_silent_channel(&mut self) -> bool {
        let Some(key) = self.next_silent_channel() else { return false };
        self.count_shedding(Shedding::Descriptor, Error::Displaced);
        self.cut_channel(key, CloseReason::Failed(Error::Displaced.into()));
        self.tear_down(key);
        true
    }

    fn next_silent_channel(&mut self) -> Option<Key> {
        // Not the clock: input that has come during a long turn has not been seen yet.
        let now = self.turn_began();
        loop {
            let streams = self.streams();
            let (table, silent) = (&streams.table, &mut streams.silent);
            match silent.found.pop() {
                Some(key) if table.get(key).is_some_and(|it| it.is_silent(now)) => {
                    if !self.entry(key)?.is_kept_waiting_by_loop() {
                        return Some(key);
                    }
                }
                Some(_) => {}
                None if silent.searches.allows(now, SEARCH_INTERVAL) => {
                    let found = table.iter().filter(|(_, conn)| conn.is_silent(now));
                    let mut found: Vec<_> =
                        found.map(|(key, conn)| (conn.active_at, key)).collect();
                    found.sort_unstable();
                    silent.found =
                        found.into_iter().take(KEPT_SLOTS).rev().map(|it| it.1).collect();
                }
                None => return None,
            }
        }
    }

    /// Frees the channel's buffers now, even inside its own callback. Returns whether it was cut.
    pub(crate) fn shed_channel(&mut self, key: Key, cause: &Error) -> bool {
        let Some(mut entry) = self.entry(key).filter(|it| it.state().life.is_live()) else {
            return false;
        };
        entry.cut(CloseReason::Failed(cause.clone().into()));
        entry.drop_output(Layers::drop_queues);
        entry.conn.stream.input = None;
        entry.account.release(&mut entry.conn.charge);
        true
    }

    /// Before a condemned channel is shed, discounts what the loop caused and not the peer: spare
    /// buffer capacity, and time for which its socket has been ready but not served.
    pub(crate) fn hear_channel(&mut self, key: Key) {
        let Some(mut entry) = self.entry(key).filter(|it| it.state().life.is_live()) else {
            return;
        };
        entry.compact();
        // While it is being read, its input is lifted out.
        let state = *entry.state();
        if entry.has_input() && state.inflow.awaits_turn() {
            // Its peer has kept up for a whole slice, however little of its frame is still to come.
            entry.charge_input(usize::MAX);
        } else if entry.has_input() && state.wants_bytes(true) {
            let undecoded =
                entry.conn.stream.input.as_ref().filter(|_| state.inflow.has_undecoded());
            let waiting = undecoded.map_or(0, |input| input.pending().len());
            entry.charge_input(waiting + entry.conn.stream.transport.unread_bytes());
        }
        let could_send = matches!(state.outflow.awaits(), Awaits::Writable | Awaits::Turn);
        if could_send && entry.is_ready(Interest::WRITE) {
            entry.charge_output(usize::MAX);
        }
    }

    /// Gives back what the channel's buffers have beyond its need.
    pub(crate) fn compact_channel(&mut self, key: Key) {
        self.entry(key).iter_mut().for_each(Entry::compact);
    }
}

impl<S> Entry<'_, S> {
    /// Whether its peer has sent or taken bytes that a busy loop has not got to. If they are many, its silence
    /// begins afresh; a few are no excuse once they have been read.
    fn is_kept_waiting_by_loop(&mut self) -> bool {
        let state = *self.state();
        let is_in_backlog = state.inflow.awaits_turn() && !self.is_handshaking()
            || state.outflow.awaits() == Awaits::Turn;
        if is_in_backlog {
            self.note_activity();
        }
        let would_deliver = state.life.is_open() && state.wants_bytes(self.has_input());
        is_in_backlog
            || would_deliver && self.conn.stream.transport.unread_bytes() > 0
            || state.outflow.awaits() == Awaits::Writable && self.is_ready(Interest::WRITE)
    }

    fn compact(&mut self) {
        if let Some(input) = &mut self.conn.stream.input {
            input.compact();
            self.charge_input(0);
        }
        let layers = self.conn.extras.iter_mut().filter_map(|it| it.portable.layers.as_mut());
        let queues =
            layers.flat_map(Layers::queues_mut).chain(self.conn.stream.output.as_deref_mut());
        queues.for_each(Outbound::compact);
        self.charge_output(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::channel::stream::life::Deaf;
    use crate::channel::stream::life::Permits;
    use crate::codec::Raw;
    use crate::testing::TestLoop;
    use crate::wire::Transport;

    #[test]
    fn the_longest_silent_goes_first_and_one_that_is_written_to_in_that_turn_stays() {
        let mut test = TestLoop::new(());
        let [written, older, newer] = [(); 3].map(|()| {
            let (id, permit) = (test.open(Raw, Deaf), Permits::new(|| ()).issue());
            test.with(|cx, _| cx.entry(id.key).unwrap().conn.stream.permit = Some(permit));
            test.advance(Duration::from_secs(1));
            id
        });
        assert!(!test.with(|cx, _| cx.displace_silent_channel()));
        test.advance(SILENCE);
        test.with(|cx, _| {
            cx.channel(written).unwrap().write(b"news").unwrap();
            assert!(cx.displace_silent_channel());
        });
        assert_eq!([written, older, newer].map(|id| test.was_reset(id)), [false, true, false]);
    }

    #[test]
    fn one_that_waits_for_a_busy_loop_or_for_its_owner_stays() {
        let mut test = TestLoop::new(());
        let [reading, sending, pulled, silent] = [(); 4].map(|()| {
            let (id, permit) = (test.open(Raw, Deaf), Permits::new(|| ()).issue());
            test.with(|cx, _| cx.entry(id.key).unwrap().conn.stream.permit = Some(permit));
            id
        });
        test.advance(2 * SILENCE);
        test.with(|cx, _| {
            cx.wait_for_turn(reading.key, Hold::Turn);
            cx.entry(sending.key).unwrap().change().outflow.wait_for(Awaits::Turn);
            cx.entry(pulled.key).unwrap().set_hold(Hold::Pull, true);
            assert!(cx.displace_silent_channel() && !cx.displace_silent_channel());
        });
        assert_eq!(
            [reading, sending, pulled, silent].map(|id| test.was_reset(id)),
            [false, false, false, true]
        );
    }

    #[test]
    fn input_that_is_still_in_the_kernel_spares_a_channel() {
        let mut test = TestLoop::new(());
        let (id, permit) = (test.open(Raw, Deaf), Permits::new(|| ()).issue());
        test.advance(2 * SILENCE);
        test.with(|cx, _| {
            let stream = &mut cx.entry(id.key).unwrap().conn.stream;
            stream.permit = Some(permit);
            let Transport::Memory(pipe) = &stream.transport else { unreachable!() };
            crate::sync::lock(pipe).input.extend(b"late");
            assert!(!cx.displace_silent_channel());
        });
    }
}
