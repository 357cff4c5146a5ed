//! A stream that has spent its slice of reading or sending waits in the loop's backlog, as does a handshake.

use super::Entry;
use super::io::ReadCause;
use super::notices::MOST_WAITING_NOTICES;
use super::state::Hold;
use crate::channel::phase::Awaits;
use crate::event_loop::{Context, Line};
use crate::table::Key;

/// The replies of a long batch are sent after this many slices. A send after each would slow it.
const SLICES_PER_SEND: u8 = 16;

/// More than any socket's buffer holds.
const WHOLE_FLUSH_BYTES: usize = 16 << 20;

impl<S> Context<S> {
    #[inline]
    pub(super) fn queue_unfinished_sends(&mut self) {
        while let Some(key) = self.streams().common.unfinished_sends.pop_front() {
            self.wait_in(Line::Sockets, move |cx, _| {
                if let Some(mut entry) = cx.entry(key)
                    && entry.change().outflow.stop_waiting_for(Awaits::Turn)
                {
                    _ = entry.transmit();
                }
            });
        }
    }

    /// For a loop that is ending, and has no later turn to put anything off to.
    pub(in crate::channel) fn take_last_turns(&mut self, state: &mut S) {
        let common = &mut self.streams().common;
        common.bytes_per_flush = common.bytes_per_flush.max(WHOLE_FLUSH_BYTES);
        self.queue_unfinished_sends();
        self.serve_all_waiting(state);
        for key in self.streams().table.keys() {
            let in_batch =
                self.entry(key).filter(|it| it.state().inflow.is_held_by(Hold::PullInBatch));
            in_batch.into_iter().for_each(|mut entry| entry.set_hold(Hold::PullInBatch, false));
        }
    }

    /// A batch that waits keeps its read buffer and its notices, and there must be room for both.
    #[cold]
    pub(super) fn may_interrupt_batch(&mut self, key: Key) -> bool {
        !self.is_ending()
            && self.entry(key).is_some_and(|entry| {
                entry.state().may_decode()
                    && entry.conn.notices.len() < MOST_WAITING_NOTICES
                    && entry.account.has_ample_room()
            })
    }

    /// `hold` is one of the two for which [`awaits_turn`](super::state::Inflow::awaits_turn) holds.
    pub(super) fn wait_for_turn(&mut self, key: Key, hold: Hold) {
        let is_ending = self.is_ending();
        let Some(mut entry) = self.entry(key).filter(|_| !is_ending) else { return };
        entry.set_hold(hold, true);
        if hold == Hold::TurnInBatch {
            entry.count_slice_of_batch();
        }
        let line = if entry.is_handshaking() { Line::Newcomers } else { Line::Sockets };
        self.wait_in(line, move |cx, state| cx.take_turn(state, key));
    }

    /// Ends a channel's wait, if it has one, and reads it for a slice.
    pub(super) fn take_turn(&mut self, state: &mut S, key: Key) {
        let Some(mut entry) = self.entry(key).filter(|it| it.state().inflow.awaits_turn()) else {
            return;
        };
        entry.set_hold(Hold::Turn, false);
        if entry.change().inflow.release(Hold::TurnInBatch) {
            self.read_channel(state, key, ReadCause::UnfinishedBatch);
            self.entry(key).iter_mut().for_each(|entry| entry.release_parked_notices());
        } else if entry.conn.notices.any() {
            entry.notify_readable();
        } else {
            self.read_channel(state, key, ReadCause::Readable);
        }
    }
}

impl<S> Entry<'_, S> {
    pub(super) fn count_slice_of_batch(&mut self) {
        self.conn.slices_waited = self.conn.slices_waited.wrapping_add(1);
        if self.conn.slices_waited.is_multiple_of(SLICES_PER_SEND) {
            _ = self.transmit();
        }
    }

    /// Gives the kernel all that it will take, however long that is.
    pub(super) fn send_out_of_turn(&mut self) -> std::io::Result<()> {
        self.change().outflow.stop_waiting_for(Awaits::Turn);
        let share = self.common.bytes_per_flush;
        self.common.bytes_per_flush = share.max(WHOLE_FLUSH_BYTES);
        let sent = self.transmit();
        self.common.bytes_per_flush = share;
        sent
    }

    /// For a channel whose output awaits its turn. Sends now if it is near a limit, so that a write
    /// is refused only for output that the kernel would not take.
    #[cold]
    pub(super) fn send_if_near_a_limit(mut self) {
        let limit = self.conn.stream.options.0.output_limit();
        if self.conn.output_memory() > limit / 4 || self.account.output().is_set() {
            _ = self.send_out_of_turn();
        }
    }
}
