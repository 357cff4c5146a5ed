//! The way in: reads for one slice of time, each through the layers and the codec to the handler.
//!
//! The messages of one read are a batch, however many slices they take.

use std::io;

use crate::channel::phase::Drain;
use crate::channel::stream::Entry;
use crate::channel::stream::handler::{AnyHandler, Batch, Stopped};
use crate::channel::stream::state::{Hold, InputEnd, InputStage, Leftover};
use crate::error::Error;
use crate::event_loop::{Context, Slice, Worker};
use crate::pipeline::{Event, HangUp};
use crate::table::Key;
use crate::wire::{Inbound, READ_BYTES};

const STILL_THERE: &str = "a channel is not removed while its handler is lifted";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadCause {
    Readable,
    /// There is something to deliver that no readiness will announce.
    Resumed,
    UnfinishedBatch,
}

/// One channel's reading in one turn, with its handler lifted out.
struct Reader<'a, S: 'static> {
    cx: &'a mut Context<S>,
    state: &'a mut S,
    handler: &'a mut dyn AnyHandler<S>,
    key: Key,
    slice: Slice,
    had_message: bool,
    /// Set once a read has come up short.
    is_drained: &'a mut bool,
}

impl<S> Context<S> {
    /// Delivers what was left undecoded, then what can be read, then the end of the input.
    #[inline(always)]
    pub(crate) fn read_channel(&mut self, state: &mut S, key: Key, cause: ReadCause) {
        let is_drained = &mut (cause == ReadCause::Resumed);
        let slice = self.begin_slice(Worker::Socket);
        self.call_for_replies(
            state,
            key,
            #[inline(always)]
            |handler, cx, state| {
                Reader { cx, state, handler, key, slice, had_message: false, is_drained }.run(cause)
            },
        );
        if !*is_drained
            && let Some(mut entry) = self.entry(key)
            && !entry.state().inflow.awaits_turn()
        {
            if entry.state().inflow.is_held_by(Hold::Pull) {
                // Input is waiting now, so the channel must stop asking to read.
                entry.change().inflow.put_off_decoding();
            }
            entry.renew_registration_later();
        }
    }
}

impl<S> Reader<'_, S> {
    #[inline(always)]
    fn entry(&mut self) -> Entry<'_, S> {
        self.cx.entry(self.key).expect(STILL_THERE)
    }

    #[inline(always)]
    fn run(&mut self, cause: ReadCause) -> io::Result<()> {
        let delivered = self.deliver(cause);
        let (had_message, entry) = (self.had_message, self.entry());
        let inflow = entry.state().inflow;
        // Spinning for the next part of an unfinished frame would gain nothing.
        let is_mid_frame = entry.has_input() && !had_message;
        if entry.account.is_pressed() {
            self.cx.shed();
        }
        self.cx.skip_next_spin(is_mid_frame);
        if inflow.is_held_by(Hold::TurnInBatch) {
            return delivered;
        }
        delivered.and(self.complete_batch())?;
        if inflow.stage() != InputStage::Open { self.end_input() } else { Ok(()) }
    }

    #[inline(always)]
    fn deliver(&mut self, cause: ReadCause) -> io::Result<()> {
        if cause == ReadCause::UnfinishedBatch && !self.resume_batch()? {
            return Ok(());
        }
        let (is_readable, mut entry) = (cause != ReadCause::Resumed, self.entry());
        let inflow = entry.state().inflow;
        if !is_readable || inflow.has_undecoded() || inflow.has_untold_hang_up() {
            entry.mark_dirty();
            if !self.catch_up()? && !is_readable {
                return Ok(());
            }
        }
        while self.read_once()? && self.end_batch()? {}
        Ok(())
    }

    /// Goes on with a batch that ran out of time. Returns whether to read on.
    #[cold]
    fn resume_batch(&mut self) -> io::Result<bool> {
        self.had_message = true;
        self.decode_kept(false)?;
        self.end_batch()
    }

    /// For a batch that more input may follow. Returns whether to read that now.
    fn end_batch(&mut self) -> io::Result<bool> {
        if self.entry().state().inflow.awaits_turn() {
            return Ok(false);
        }
        self.complete_batch()?;
        self.cx.shed_if_pressed();
        let entry = self.entry();
        // New input must not overtake the handler's queued notices.
        if entry.conn.notices.any() || !entry.state().wants_bytes(entry.has_input()) {
            return Ok(false);
        }
        // A loop that is ending has no later turn, and this input is bounded.
        if entry.state().life.drain() == Drain::Reading && self.cx.is_ending() {
            return Ok(true);
        }
        // No time passes in a test loop, and its channels must still take turns.
        let is_test = self.cx.streams().stand_in.is_some();
        let must_yield = is_test || self.cx.must_yield(&mut self.slice);
        if must_yield {
            self.cx.wait_for_turn(self.key, Hold::Turn);
        }
        Ok(!must_yield)
    }

    /// Delivers a pending hang-up and buffered input. Returns whether to read even without a readiness event.
    fn catch_up(&mut self) -> io::Result<bool> {
        self.tell_hang_up()?;
        if self.entry().state().inflow.has_undecoded() {
            self.decode_kept(false)?;
        }
        let entry = self.entry();
        Ok(entry.state().must_read_unasked(entry.has_input()))
    }

    fn tell_hang_up(&mut self) -> io::Result<()> {
        let mut entry = self.entry();
        if !entry.state().life.is_open() || entry.state().inflow.is_held_by(Hold::Open) {
            return Ok(());
        }
        let Some(how) = entry.change().inflow.take_hang_up() else { return Ok(()) };
        self.handler.event(self.cx, self.state, self.key, Event::HangUp(how))?;
        let mut entry = self.entry();
        // If the handler closed in response to a reset, the reset is the close reason.
        if how == HangUp::Reset && !entry.state().life.is_open() {
            entry.record_output_error();
        }
        Ok(())
    }

    /// Returns whether there may be more to read.
    #[inline(always)]
    fn read_once(&mut self) -> io::Result<bool> {
        let entry = self.entry();
        if !entry.state().wants_bytes(entry.has_input()) {
            return Ok(false);
        }
        if entry.conn.expects_bulk() && self.cx.splice(self.key) {
            return Ok(true);
        }
        let mut entry = self.entry();
        let allowed =
            if entry.conn.has_read_rate() { entry.allowed_to_read() } else { Some(READ_BYTES) };
        let Some(most) = allowed else {
            *self.is_drained = false;
            return Ok(false);
        };
        let mut buffer = entry.common.inbound.for_reading(entry.conn.stream.input.take());
        let count = entry.receive(&mut buffer, most);
        *self.is_drained = count < most;
        self.decode(buffer, count, false)?;
        Ok(count == most)
    }

    fn decode_kept(&mut self, is_last: bool) -> io::Result<()> {
        let entry = self.entry();
        if !entry.state().may_decode() {
            return Ok(());
        }
        let kept = entry.conn.stream.input.take();
        let buffer = kept.unwrap_or_else(|| entry.common.inbound.for_reading(None));
        self.decode(buffer, 0, is_last)
    }

    /// Delivers what it can of `buffer`, to which `received` bytes have just come, and keeps the rest.
    #[inline]
    fn decode(
        &mut self,
        mut buffer: Box<Inbound>,
        received: usize,
        is_last: bool,
    ) -> io::Result<()> {
        let key = self.key;
        let mut entry = self.cx.entry(key).expect(STILL_THERE);
        if !entry.state().may_decode() {
            return entry.keep(buffer, Stopped::Held, received);
        }

        let mut batch = Batch {
            bytes: buffer.pending(),
            is_last,
            is_replaced: entry.conn.stream.state.inflow.take_leftover() == Leftover::Replaced,
            max_frame: entry.conn.stream.options.0.max_frame,
            had_message: false,
        };
        let stopped = match entry.conn.relays_to() {
            Some(sink) => Ok(self.cx.forward(key, sink, &mut batch)),
            None => {
                let mut scratch = entry.common.scratch.take().unwrap_or_default();
                let stopped = self.handler.deliver(
                    self.cx,
                    self.state,
                    key,
                    &mut batch,
                    &mut scratch,
                    &mut self.slice,
                );
                self.cx.streams().common.scratch = Some(scratch);
                stopped
            }
        };
        if let Ok(Stopped::Offered) = stopped {
            return self.offer(buffer, received);
        }
        let had_message = batch.had_message;
        self.had_message |= had_message;
        let taken = buffer.pending().len() - batch.bytes.len();
        buffer.consume(taken);
        let mut entry = self.cx.entry(key).expect(STILL_THERE);

        if had_message || taken > 0 && entry.conn.relays_to().is_some() {
            entry.note_activity();
        }
        if entry.state().outflow.is_broken() && taken > 0 {
            entry.note_delivered();
        }
        match stopped {
            Ok(stopped) => {
                entry.keep(buffer, stopped, received + taken)?;

                if stopped == Stopped::OutOfTime {
                    // For its handler, a batch begins with the first message.
                    let hold = if self.had_message { Hold::TurnInBatch } else { Hold::Turn };
                    self.cx.wait_for_turn(key, hold);
                }
                Ok(())
            }
            Err(error) => {
                entry.common.inbound.recycle(buffer);
                entry.charge_input(0);
                Err(error)
            }
        }
    }

    /// Notifies a handler that pulls its input. It usually takes all at once, so nothing is copied or
    /// charged.
    #[inline(never)]
    fn offer(&mut self, buffer: Box<Inbound>, received: usize) -> io::Result<()> {
        let (key, offered, mut entry) = (self.key, buffer.pending().len(), self.entry());
        entry.put_back(buffer);
        entry.conn.stream.state.inflow.put_off_decoding();
        entry.common.offering = Some(key);
        let told = self.handler.event(self.cx, self.state, key, Event::ReadComplete);
        let mut entry = self.entry();
        entry.common.offering = None;
        let left = entry.conn.stream.input.take();
        let taken = offered.saturating_sub(left.as_ref().map_or(0, |it| it.pending().len()));
        entry.conn.stream.input = left.and_then(|left| entry.common.inbound.keep_remainder(left));
        let stopped =
            if entry.state().inflow.has_undecoded() { Stopped::Held } else { Stopped::NeedsMore };
        told.and(entry.account_for_input(stopped, received + taken))
    }

    #[inline]
    fn complete_batch(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.had_message) && self.entry().state().life.is_open() {
            self.handler.event(self.cx, self.state, self.key, Event::ReadComplete)?;
        }
        Ok(())
    }

    fn end_input(&mut self) -> io::Result<()> {
        self.tell_hang_up()?;
        let InputStage::EndSeen(end) = self.entry().state().inflow.stage() else { return Ok(()) };
        // After an unclean end the codec must not take what it has for a whole last message.
        let decoded = self.decode_kept(end == InputEnd::Clean);
        decoded.and(self.complete_batch())?;

        let mut entry = self.entry();
        if !entry.state().may_decode() || entry.state().inflow.has_undecoded() {
            return Ok(());
        }
        if !entry.deliver_end(end)? {
            return Ok(());
        }
        match entry.conn.relays_to() {
            Some(sink) => self.cx.end_output(sink),
            None => self.handler.event(self.cx, self.state, self.key, Event::EndOfInput)?,
        }
        Ok(())
    }
}

impl<S> Entry<'_, S> {
    /// For a channel whose messages have all been delivered. Returns whether its input was whole.
    pub(super) fn deliver_end(&mut self, end: InputEnd) -> io::Result<bool> {
        self.change().inflow.deliver_end();
        match (end, &self.conn.stream.input) {
            // With no layer error it was a reset, which is reported as the broken output's error.
            (InputEnd::Unclean, _) => {
                self.conn.extras().portable.input_error.take().map_or(Ok(false), Err)
            }
            (_, Some(rest)) => Err(Error::PartialFrame { len: rest.pending().len() }.into()),
            (_, None) => Ok(true),
        }
    }

    /// Reads once, and appends the bytes, decoded by any layers, to `buffer`. Returns the number of
    /// bytes read.
    #[inline(always)]
    fn receive(&mut self, buffer: &mut Inbound, most: usize) -> usize {
        let has_layers = self.conn.layers().is_some();
        let common = &mut *self.common;
        let target = if has_layers { &mut common.encoded_input } else { &mut *buffer };
        let fds = self.conn.stream.options.0.receives_fds.then_some(&mut common.fds);
        let result = self.conn.stream.transport.receive(target.appendable(), most, fds);
        if !common.fds.is_empty() {
            self.keep_fds();
        }
        match result {
            Ok(0) => self.see_end_of_transport(),
            Ok(count) => {
                self.count_received(count);
                if self.conn.extras.is_some() {
                    self.pay_for_read(count);
                    self.note_received(count);
                }
                if has_layers {
                    self.pass_through_layers(buffer);
                }
                return count;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.note_nothing_to_read(),
            Err(error) => self.fail_receive(error),
        }
        0
    }

    fn note_nothing_to_read(&mut self) {
        // A signal can cause `WouldBlock` with input left, so it does not prove that all has been read.
        if !self.state().must_read_unasked(false) || self.conn.stream.transport.unread_bytes() > 0 {
            return;
        }
        self.note_all_read();
        if self.state().outflow.is_broken() {
            self.change().inflow.note_reset();
            self.see_end_of_transport();
        }
    }

    #[cold]
    pub(super) fn fail_receive(&mut self, error: io::Error) {
        self.common.encoded_input.clear();
        self.break_output("receive from", error);
        self.change().inflow.note_reset();
        self.see_end_of_transport();
    }

    #[inline(always)]
    pub(super) fn keep(
        &mut self,
        buffer: Box<Inbound>,
        stopped: Stopped,
        moved: usize,
    ) -> io::Result<()> {
        self.conn.stream.input = self.common.inbound.keep_remainder(buffer);
        self.account_for_input(stopped, moved)
    }

    /// Makes `buffer` the channel's input as it is, unless it is empty.
    #[inline]
    pub(super) fn put_back(&mut self, buffer: Box<Inbound>) {
        match buffer.pending() {
            [] => self.common.inbound.recycle(buffer),
            _ => self.conn.stream.input = Some(buffer),
        }
    }

    #[inline(always)]
    fn account_for_input(&mut self, stopped: Stopped, moved: usize) -> io::Result<()> {
        if self.has_input() || self.conn.extras.is_some() || self.conn.charge.is_some() {
            self.charge_input(moved);
        }
        if stopped != Stopped::NeedsMore {
            return self.keep_undecoded();
        }
        if let (None, Some(extras)) = (&self.conn.stream.input, &mut self.conn.extras) {
            // Every message that could have claimed a received descriptor has been delivered.
            extras.portable.fds.clear();
        }
        Ok(())
    }

    fn keep_undecoded(&mut self) -> io::Result<()> {
        self.change().inflow.put_off_decoding();
        if !self.state().life.is_open() {
            self.drop_input();
        }
        // Only a handshake goes on reading under a hold, and a layer may pass early data on.
        let (stream, limit) = (&self.conn.stream, self.conn.stream.options.0.max_frame);
        let kept = stream.input.as_ref().map_or(0, |input| input.pending().len());
        if self.is_handshaking() && kept > limit.max(READ_BYTES) {
            return Err(Error::FrameTooLong { limit }.into());
        }
        Ok(())
    }
}
