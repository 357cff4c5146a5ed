//! The channel layer's part in a turn, and in its loop's end.

use std::io;
use std::time::Duration;

use super::{Channels, STREAM_TAG};
use crate::event_loop::{Context, Hooks};
use crate::pipeline::CloseReason;
use crate::sys::{Ready, Selector};
use crate::table::Key;

/// How long spare memory is kept after a burst.
const TRIM_DELAY: Duration = Duration::from_secs(1);

/// How many turn ends a drain needs to read a channel's input and then call `on_drain`.
const TURNS_TO_DRAIN: usize = 2;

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
            STREAM_TAG => cx.cut_channel(key, CloseReason::Failed(error)),
            _ => cx.channels().datagrams.end(key, CloseReason::Failed(error)),
        }
    }

    fn end_turn(&self, cx: &mut Context<S>, state: &mut S) {
        cx.settle_all(state);
        if cx.channels().streams.has_notices() {
            cx.deliver_notices(state);
            cx.settle_all(state);
        }
        cx.shed_if_pressed();
        cx.end_streams_turn();
        let channels = cx.channels();
        let (count, queued, held) =
            (channels.count(), channels.account.output().used, channels.account.held());
        let (streams, datagrams) = (channels.streams.traffic(), channels.datagrams.traffic());
        if !channels.is_trim_scheduled && channels.wants_trim() {
            channels.is_trim_scheduled = true;
            cx.schedule(TRIM_DELAY, |cx, _| cx.trim_channels());
        }
        let metrics = cx.loop_handle().metrics();
        metrics.channels.set(count as u64);
        metrics.queued_output.set(queued as u64);
        metrics.held_memory.set(held as u64);
        metrics.bytes_received.set(streams.received + datagrams.received);
        metrics.bytes_sent.set(streams.sent + datagrams.sent);
    }

    fn send_replies(&self, cx: &mut Context<S>) {
        cx.send_stream_replies();
        cx.send_datagram_replies();
    }

    fn work_count(&self, cx: &Context<S>) -> usize {
        cx.existing_channels().map_or(0, |it| it.streams.work_count() + it.datagrams.work_count())
    }

    fn register_all(&self, cx: &Context<S>, selector: &mut dyn Selector) -> io::Result<()> {
        let Some(channels) = cx.existing_channels() else { return Ok(()) };
        channels.streams.register_all(selector)?;
        channels.datagrams.register_all(selector)
    }

    fn drain(&self, cx: &mut Context<S>) {
        cx.drain_streams();
        cx.channels().datagrams.drain();
    }

    fn is_delivering(&self, cx: &mut Context<S>) -> bool {
        cx.is_delivering_for_drain()
    }

    fn tell_of_drain(&self, cx: &mut Context<S>) {
        cx.let_streams_be_told();
        cx.let_datagrams_be_told();
    }

    fn open_count(&self, cx: &Context<S>) -> usize {
        cx.existing_channels().map_or(0, Channels::count)
    }

    fn close_all(&self, cx: &mut Context<S>, state: &mut S) -> (usize, usize) {
        cx.take_last_turns(state);
        // Try to send what the last tasks wrote.
        (0..TURNS_TO_DRAIN).for_each(|_| self.end_turn(cx, state));
        // A move that is refused brings its channel back under a new key.
        while self.open_count(cx) > 0 {
            cx.cut_streams();
            cx.channels().datagrams.cut_all();
            self.end_turn(cx, state);
        }
        let tally = cx.channels().tally;
        (tally.drained, tally.cut)
    }
}

impl<S> Context<S> {
    #[inline]
    fn settle_all(&mut self, state: &mut S) {
        self.settle_streams();
        if self.channels().datagrams.work_count() > 0 {
            self.settle_datagrams(state);
        }
    }
}

impl<S> Channels<S> {
    fn count(&self) -> usize {
        self.streams.len() + self.datagrams.len()
    }

    #[inline]
    fn wants_trim(&self) -> bool {
        self.streams.wants_trim() || self.datagrams.wants_trim() || self.account.wants_trim()
    }
}
