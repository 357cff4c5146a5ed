//! The channel layer's part in a turn, and in its loop's end.

use std::io;
use std::time::Duration;

use super::state::{Flags, Writing};
use super::{Channels, STREAM_TAG};
use crate::event_loop::{Context, Hooks};
use crate::pipeline::{CloseReason, Event};
use crate::sys::{Ready, Selector};
use crate::table::Key;

/// How long spare memory is kept after a burst.
const TRIM_DELAY: Duration = Duration::from_secs(1);

/// Slots that an idle loop keeps in its lists.
const KEPT_SLOTS: usize = 1024;

pub(super) struct ChannelHooks;

impl<S> Hooks<S> for ChannelHooks {
    fn ready(&self, cx: &mut Context<S>, state: &mut S, tag: u32, key: Key, ready: Ready) {
        match tag {
            STREAM_TAG => cx.stream_ready(state, key, ready),
            _ => cx.datagram_ready(state, key, ready),
        }
    }

    fn refused(&self, cx: &mut Context<S>, tag: u32, key: Key, error: io::Error) {
        match tag {
            STREAM_TAG => cx.fail_channel(key, error),
            _ => cx.channels().datagrams.end(key, CloseReason::Failed(error)),
        }
    }

    fn end_turn(&self, cx: &mut Context<S>, state: &mut S) {
        cx.settle_all(state);
        if !cx.channels().common.notices.is_empty() {
            cx.deliver_notices(state);
            cx.settle_all(state);
        }
        while let Some((culprit, panic)) = cx.channels().common.panics.pop() {
            cx.report_panic(&culprit, panic);
        }
        let channels = cx.channels();
        channels.common.turn = channels.common.turn.wrapping_add(1);
        let (count, queued) = (channels.count(), channels.common.queued);
        if !channels.is_trim_due && channels.wants_trim() {
            channels.is_trim_due = true;
            cx.schedule(TRIM_DELAY, |cx, _| cx.channels().trim());
        }
        cx.loop_handle().metrics().channels.set(count as u64);
        cx.loop_handle().metrics().queued_output.set(queued as u64);
    }

    fn has_work(&self, cx: &Context<S>) -> bool {
        cx.upper().get().is_some_and(|channels: &Channels<S>| {
            let common = &channels.common;
            !common.dirty.is_empty() || !common.notices.is_empty() || channels.datagrams.has_work()
        })
    }

    fn register_all(&self, cx: &Context<S>, selector: &mut dyn Selector) -> io::Result<()> {
        let Some(channels) = cx.upper().get::<Channels<S>>() else { return Ok(()) };
        for (key, conn) in channels.streams.iter() {
            if let Some(interest) = conn.registered {
                conn.stream.transport.watch(selector, key.token(STREAM_TAG), interest, false)?;
            }
        }
        channels.datagrams.register_all(selector)
    }

    fn drain(&self, cx: &mut Context<S>) {
        let channels = cx.channels();
        channels.common.closed = 0;
        for key in channels.streams.keys() {
            if let Some(mut entry) = channels.entry(key) {
                entry.notify(Event::Drain);
            }
        }
        channels.datagrams.drain();
    }

    fn open_count(&self, cx: &Context<S>) -> usize {
        cx.upper().get().map_or(0, Channels::<S>::count)
    }

    fn close_all(&self, cx: &mut Context<S>, state: &mut S) -> (usize, usize) {
        // What the last tasks wrote still gets its chance.
        self.end_turn(cx, state);
        let mut cut = 0;
        // A move that is refused brings its channel back under a new key.
        while self.open_count(cx) > 0 {
            cut += cx.channels().cut_all();
            self.end_turn(cx, state);
        }
        (cx.channels().common.closed.saturating_sub(cut), cut)
    }
}

impl<S> Context<S> {
    #[inline]
    fn settle_all(&mut self, state: &mut S) {
        self.settle_streams();
        if self.channels().datagrams.has_work() {
            self.settle_datagrams(state);
        }
    }
}

impl<S> Channels<S> {
    fn count(&self) -> usize {
        self.streams.len() + self.datagrams.len()
    }

    /// Ends everything, and returns how many things were not done yet.
    fn cut_all(&mut self) -> usize {
        let mut cut = self.datagrams.cut_all();
        for key in self.streams.keys() {
            let Some(mut entry) = self.entry(key).filter(|e| e.conn.stream.is_live()) else {
                continue;
            };
            if !entry.has(Flags::CLOSING) || entry.conn.stream.writing != Writing::Ended {
                entry.cut(CloseReason::ShutDown);
                cut += 1;
            } else if entry.conn.stream.transport.has_bytes_in_flight() {
                // With no reset the kernel goes on sending, but only until the peer says a word.
                entry.end(Some(CloseReason::ShutDown));
                cut += 1;
            } else {
                // It was only waiting for the peer's FIN.
                entry.end(None);
            }
        }
        cut
    }

    #[inline]
    fn wants_trim(&self) -> bool {
        let common = &self.common;
        common.outbound.wants_trim()
            || common.inbound.wants_trim()
            || common.dirty.capacity().max(common.notices.capacity()) > 2 * KEPT_SLOTS
            || common.scratch.as_ref().is_some_and(|scratch| scratch.wants_trim())
            || common.splice_pipe.is_some()
            || self.streams.wants_shrink()
            || self.datagrams.wants_trim()
    }

    fn trim(&mut self) {
        let common = &mut self.common;
        common.outbound.trim();
        common.inbound.trim();
        common.dirty.shrink_to(KEPT_SLOTS);
        common.notices.shrink_to(KEPT_SLOTS);
        (common.scratch, common.splice_pipe) = (None, None);
        self.streams.shrink_if_empty();
        self.datagrams.trim();
        self.is_trim_due = false;
    }
}
