//! The order in which dirty channels are settled, so that a reply never waits for a broadcast.
//!
//! What ready channels have written is sent in the same turn. All else gets a slice, and what is left
//! stays on the list.

use std::ops::Range;

use super::Entry;
use super::io::ReadCause;
use crate::event_loop::{Context, Slice, Worker};
use crate::table::Key;

/// A read whose handler writes to more channels than this is a broadcast. Its sends are put off, so
/// that each receiver gets many messages in one send.
const MOST_REPLIES: usize = 8;

#[derive(Default)]
pub(super) struct Replies {
    /// Where on the dirty list the replies are that have not been sent.
    unsent: Range<usize>,
    /// Whether the last turn left channels on the list.
    has_overdue: bool,
}

/// The dirty list as a ready channel finds it.
pub(super) struct BeforeRead {
    listed: usize,
    /// Whether the channel may be far down the list already.
    is_overdue: bool,
}

impl<S> Entry<'_, S> {
    #[inline]
    pub(super) fn before_read(&self) -> BeforeRead {
        let is_overdue = self.common.replies.has_overdue && self.conn.dirty.is_set();
        BeforeRead { listed: self.common.dirty.len(), is_overdue }
    }
}

impl<S> Context<S> {
    /// Reads a channel that has just become ready.
    #[inline(always)]
    pub(super) fn read_for_replies(&mut self, state: &mut S, key: Key, before: BeforeRead) {
        self.read_channel(state, key, ReadCause::Readable);
        let common = &mut self.streams().common;
        let after = common.dirty.len();
        if after > before.listed + MOST_REPLIES {
            self.send_stream_replies();
            self.streams().common.replies.unsent = after..after;
        } else {
            common.replies.unsent.end = after;
        }
        if before.is_overdue {
            self.send_early(key);
        }
    }

    pub(in crate::channel) fn send_stream_replies(&mut self) {
        let unsent = &mut self.streams().common.replies.unsent;
        for index in std::mem::replace(unsent, unsent.end..unsent.end) {
            let key = self.streams().common.dirty.get(index);
            key.into_iter().for_each(|key| self.send_early(key));
        }
    }

    /// Only sends. All else waits for the turn's end, so that load changes no channel's behaviour.
    #[inline]
    fn send_early(&mut self, key: Key) {
        self.entry(key).iter_mut().for_each(|entry| entry.send_unless_in_batch());
    }

    #[inline]
    pub(in crate::channel) fn settle_streams(&mut self) {
        let common = &mut self.streams().common;
        // Settling one channel can dirty a linked one, or itself. That waits for the next call.
        let (count, unsent) = (common.dirty.len(), common.replies.unsent.clone());
        let leading = if unsent.start == 0 { unsent.end } else { 0 };
        if unsent.start > 0 {
            self.send_stream_replies();
        }
        let unmetered = if self.is_ending() { count } else { count.min(leading + 1) };
        (0..unmetered).for_each(|_| self.settle_next());
        let has_overdue = count > unmetered && !self.settle_for_a_slice(count - unmetered);
        let common = &mut self.streams().common;
        let left = if has_overdue { common.dirty.len() } else { 0 };
        common.replies = Replies { unsent: left..left, has_overdue };
    }

    /// Returns whether it got through `count` channels.
    fn settle_for_a_slice(&mut self, count: usize) -> bool {
        // At least as long as the turn has taken so far, or a long turn would add to the list faster
        // than it is settled.
        let length = self.slice_length().max(self.read_clock().since(self.turn_began()));
        let mut slice = self.begin_own_slice(Slice::new(Worker::Flush, length));
        for left in (0..count).rev() {
            self.settle_next();
            if left > 0 && self.must_yield(&mut slice) {
                return false;
            }
        }
        true
    }
}
