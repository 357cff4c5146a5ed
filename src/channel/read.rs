//! The way in: a bounded number of reads, each through the layers and the codec to the handler.

use std::io;

use super::Entry;
use super::handler::AnyHandler;
use super::state::{Flags, Reading};
use crate::error::{Error, describe};
use crate::event_loop::Context;
use crate::pipeline::Event;
use crate::table::Key;
use crate::wire::{Inbound, READ_BYTES};

/// One channel's share of a turn. What is left is reported again.
const READS_PER_TURN: usize = 4;

/// Enough for any socket buffer, once the peer is gone and no later turn will read.
const LAST_READS: usize = 1024;

/// What came of decoding a buffer.
pub(super) struct Decoded {
    pub(super) left: usize,
    pub(super) had_message: bool,
    /// It stopped for want of bytes, and not because the channel may not go on.
    pub(super) needs_more: bool,
}

/// One channel's reading in one turn, with its handler lifted out.
struct Pass<'a, S: 'static> {
    cx: &'a mut Context<S>,
    state: &'a mut S,
    handler: &'a mut dyn AnyHandler<S>,
    key: Key,
    had_message: bool,
    /// Set once a read has come up short.
    is_drained: &'a mut bool,
}

impl<S> Context<S> {
    /// Delivers what was left undecoded, then what can be read, then the end of the input.
    #[inline(always)]
    pub(super) fn read_channel(&mut self, state: &mut S, key: Key, is_readable: bool) {
        let is_drained = &mut !is_readable;
        self.call_for_replies(
            state,
            key,
            #[inline(always)]
            |handler, cx, state| {
                Pass { cx, state, handler, key, had_message: false, is_drained }.run(is_readable)
            },
        );
        if !*is_drained && let Some(mut entry) = self.entry(key) {
            entry.set(Flags::UNREAD, true);
        }
    }
}

impl<S> Pass<'_, S> {
    #[inline]
    fn entry(&mut self) -> Entry<'_, S> {
        self.cx.entry(self.key).expect("a channel is not removed while its handler is lifted")
    }

    #[inline(always)]
    fn run(&mut self, is_readable: bool) -> io::Result<()> {
        if self.entry().has(Flags::UNDECODED) {
            self.decode_kept(false)?;
        }
        let reads = if self.entry().has(Flags::PEER_GONE) { LAST_READS } else { READS_PER_TURN };
        for _ in 0..if is_readable { reads } else { 0 } {
            if !self.read_once()? {
                break;
            }
        }
        let stream = &self.entry().conn.stream;
        if stream.reading == Reading::EndSeen && stream.may_decode() {
            return self.end_input();
        }
        // The next part of an unfinished frame is in no hurry.
        let skips = stream.input.is_some() && !self.had_message;
        self.cx.skip_next_spin(skips);
        self.complete_batch()
    }

    /// Returns whether there may be more to read.
    #[inline(always)]
    fn read_once(&mut self) -> io::Result<bool> {
        let entry = self.entry();
        if !entry.conn.stream.wants_bytes(Flags::empty()) {
            return Ok(false);
        }
        if entry.has(Flags::BULK) && self.cx.channels().splice(self.key) {
            return Ok(true);
        }
        let mut entry = self.entry();
        let mut buffer = entry.common.inbound.for_reading(entry.conn.stream.input.take());
        let (is_last_turn, count) = (entry.has(Flags::PEER_GONE), entry.receive(&mut buffer));
        *self.is_drained = count < READ_BYTES;
        self.decode(buffer, false)?;
        Ok(count == READ_BYTES || count > 0 && is_last_turn)
    }

    fn decode_kept(&mut self, is_last: bool) -> io::Result<()> {
        let entry = self.entry();
        entry.conn.stream.flags.remove(Flags::UNDECODED);
        let kept = entry.conn.stream.input.take();
        let buffer = kept.unwrap_or_else(|| entry.common.inbound.for_reading(None));
        self.decode(buffer, is_last)
    }

    /// Delivers what it can of `buffer`, and keeps the rest.
    #[inline]
    fn decode(&mut self, mut buffer: Box<Inbound>, is_last: bool) -> io::Result<()> {
        let (key, entry) = (self.key, self.entry());
        let pending = buffer.pending();
        let decoded = match entry.conn.relays_to() {
            Some(sink) => Ok(self.cx.forward(key, sink, pending)),
            None => {
                let mut scratch = entry.common.scratch.take().unwrap_or_default();
                let Pass { cx, state, handler, .. } = self;
                let decoded = handler.deliver(cx, state, key, pending, is_last, &mut scratch);
                cx.channels().common.scratch = Some(scratch);
                decoded
            }
        };
        self.had_message |= decoded.as_ref().is_ok_and(|decoded| decoded.had_message);
        let mut entry = self.entry();
        let Decoded { left, needs_more, .. } = match decoded {
            Ok(decoded) if !entry.has(Flags::CLOSING) => decoded,
            outcome => {
                entry.common.inbound.recycle(buffer);
                return outcome.map(drop);
            }
        };
        buffer.consume(buffer.pending().len() - left);
        entry.keep(buffer, needs_more)
    }

    #[inline]
    fn complete_batch(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.had_message) && self.entry().takes_events() {
            self.handler.event(self.cx, self.state, self.key, Event::ReadComplete)?;
        }
        Ok(())
    }

    fn end_input(&mut self) -> io::Result<()> {
        let input_error =
            |entry: Entry<'_, S>| entry.conn.extras.as_mut()?.luggage.input_error.take();
        // After a failure the codec must not take what it has for a whole last message.
        let error = input_error(self.entry());
        if error.is_none() {
            self.decode_kept(true)?;
        }
        self.complete_batch()?;
        error.map_or(Ok(()), Err)?;

        let mut entry = self.entry();
        if !entry.conn.stream.may_decode() || entry.has(Flags::UNDECODED) {
            return Ok(());
        }
        entry.conn.stream.reading = Reading::Ended;
        entry.mark_dirty();
        if let Some(rest) = &entry.conn.stream.input {
            return Err(Error::PartialFrame { len: rest.pending().len() }.into());
        }
        match entry.conn.relays_to() {
            Some(sink) => self.cx.end_output(sink),
            None => self.handler.event(self.cx, self.state, self.key, Event::EndOfInput)?,
        }
        Ok(())
    }
}

impl<S> Entry<'_, S> {
    /// Reads once, and appends what that stands for to `buffer`. Returns the number of bytes read.
    #[inline(always)]
    fn receive(&mut self, buffer: &mut Inbound) -> usize {
        let has_layers = self.conn.layers().is_some();
        let common = &mut *self.common;
        let target = if has_layers { &mut common.encoded_input } else { &mut *buffer };
        let fds = self.conn.stream.options.0.receives_fds.then_some(&mut common.fds);
        let result = self.conn.stream.transport.receive(target.appendable(), READ_BYTES, fds);
        let result = if common.fds.is_empty() { result } else { self.keep_fds().and(result) };
        match result {
            // The failed send has used the error up, so this is no sign that the input is whole.
            Ok(0) if self.has(Flags::PEER_GONE) => {}
            Ok(0) => self.see_fin(),
            Ok(count) => {
                if self.conn.extras.is_some() {
                    self.note_received();
                }
                if has_layers {
                    self.pass_through_layers(buffer);
                }
                return count;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => {
                self.common.encoded_input.clear();
                self.fail_receive(error);
            }
        }
        0
    }

    #[cold]
    pub(super) fn fail_receive(&mut self, error: io::Error) {
        self.fail(describe(format_args!("receive from {}", self.conn.stream.peer), error));
    }

    #[inline]
    fn keep(&mut self, buffer: Box<Inbound>, needs_more: bool) -> io::Result<()> {
        let left = buffer.pending().len();
        self.conn.stream.input = self.common.inbound.keep_remainder(buffer);
        if !needs_more {
            self.set(Flags::UNDECODED, true);
            return Ok(());
        }
        if let (0, Some(extras)) = (left, &mut self.conn.extras) {
            // Every message that could have claimed one has been delivered.
            extras.luggage.fds.clear();
        }
        match self.conn.stream.options.0.max_frame {
            limit if left > limit => Err(Error::FrameTooLong { limit }.into()),
            _ => Ok(()),
        }
    }
}
