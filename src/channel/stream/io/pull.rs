//! Channels whose owner takes each message when it wants one, and is not called with it.
//!
//! Until then the bytes stay undecoded in the channel, under [`Hold::Pull`]. So they count against the budget, a
//! new layer gets them, and an owner that stops waiting has lost nothing.

use std::io;

use super::write::Writer;
use crate::channel::stream::calls::Channel;
pub(crate) use crate::channel::stream::handler::{AnyPipeline, encode, typed};
use crate::channel::stream::handler::{Batch, Stopped};
use crate::channel::stream::state::{
    Activity, Call, Hold, Holds, InputEnd, InputStage, Leftover, Origin, OutputStage, Setup,
};
use crate::error::{Error, duplicate};
use crate::event_loop::Context;
use crate::pipeline::{CloseReason, Event, HangUp, Input, Layer};
use crate::sys::AnyBox;
use crate::table::Key;
use crate::unwind;
use crate::wire::{Address, Output};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pulled {
    Message,
    /// The handler is told when there may be more.
    Nothing,
    /// The input has ended, and was whole.
    End,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unit {
    Message,
    /// The same, after bytes have been taken past the codec.
    MessageAfterBytes,
    Bytes,
}

/// Takes one message with the pipeline. Returns whether there was one.
pub(crate) type Decode<'a> =
    dyn FnMut(&mut AnyBox, &mut Input<'_>, &mut Output<'_>) -> io::Result<bool> + 'a;
pub(crate) type Put<'a> = dyn FnMut(&mut AnyBox, &mut Output<'_>) -> io::Result<()> + 'a;

/// What an owner does to such a channel, without knowing its loop's state type. A stale key is harmless.
pub(crate) trait PulledChannels {
    /// After an error nothing more is read, and the owner must [`fail`](Self::fail) the channel.
    fn pull(&mut self, key: Key, unit: Unit, decode: &mut Decode<'_>) -> io::Result<Pulled>;

    /// For an owner whose slice has ended. If it has input left to answer, its replies wait until
    /// [`resume_batch`](Self::resume_batch), and this returns `true`.
    fn interrupt_batch(&mut self, key: Key) -> bool;

    fn resume_batch(&mut self, key: Key);

    /// Writes, if the channel is writable. Returns whether it was.
    fn put_if_writable(&mut self, key: Key, put: &mut Put<'_>) -> io::Result<bool>;

    /// Returns `false` if there is no need, as the output has ended and all of it has reached the kernel.
    fn mark(&mut self, key: Key, tag: u64) -> io::Result<bool>;

    fn add_layer(&mut self, key: Key, layer: Box<dyn Layer>) -> io::Result<()>;

    /// Whether it is connected and through its handshakes, and its handler has been told.
    fn is_established(&mut self, key: Key) -> bool;

    fn is_accepted(&mut self, key: Key) -> bool;

    /// Whether a relay or another handler has taken it over.
    fn is_handed_over(&mut self, key: Key) -> bool;

    fn hang_up(&mut self, key: Key) -> Option<HangUp>;

    fn local_address(&mut self, key: Key) -> io::Result<Address>;

    fn shutdown_output(&mut self, key: Key);

    fn close(&mut self, key: Key);

    /// Sends what is queued and then resets, unless that ends in a last word.
    fn fail(&mut self, key: Key, error: io::Error, has_last_word: bool);

    fn abort(&mut self, key: Key);
}

impl<S> Context<S> {
    /// Lends the channel as one of plain bytes, whatever its codec.
    pub(crate) fn plain_channel(&mut self, key: Key) -> io::Result<Channel<'_, [u8], S>> {
        self.entry(key).ok_or(Error::Closed)?;
        Ok(Channel::new(self, key, |_, bytes, output| {
            output.put(bytes);
            Ok(())
        }))
    }

    /// For a channel that has just been made. A handler that is pulled from never uses its own codec's type.
    pub(crate) fn set_pulled_pipeline(&mut self, key: Key, pipeline: AnyPipeline) {
        if let Some(entry) = self.entry(key) {
            entry.conn.pipeline = pipeline;
        }
    }

    /// Fails, with the cause, if the channel takes no writes.
    fn check_output(&mut self, key: Key) -> io::Result<()> {
        let mut entry = self.entry(key).ok_or(Error::Closed)?;
        entry.state().permits(Call::Write).map_err(|closed| {
            entry.change().outflow.refuse_write();
            entry.conn.extras().portable.output_error.as_ref().map_or(closed, duplicate)
        })
    }

    #[inline(always)]
    fn decode_one(
        &mut self,
        key: Key,
        has_stages: bool,
        batch: &mut Batch<'_>,
        decode: &mut Decode<'_>,
    ) -> io::Result<()> {
        let mut scratch = self.streams().common.scratch.take().unwrap_or_default();
        loop {
            let mut input = batch.show(&mut scratch);
            batch.had_message = self.run_decoder(key, has_stages, |pipeline, output| {
                decode(pipeline, &mut input, output)
            })?;
            let goes_on = batch.advance(&input) || input.has_skipped();
            if batch.had_message || !goes_on {
                break;
            }
        }
        self.streams().common.scratch = Some(scratch);
        if batch.had_message { Ok(()) } else { batch.needs_more().map(drop) }
    }

    fn pull_decodable(
        &mut self,
        key: Key,
        was_offered: bool,
        unit: Unit,
        decode: &mut Decode<'_>,
    ) -> io::Result<Pulled> {
        let conn = self.entry(key).ok_or(Error::Closed)?.conn;
        let (stream, has_stages) = (&mut conn.stream, conn.pipeline.has_stages());
        let (buffer, stage) = (stream.input.take(), stream.state.inflow.stage());
        let leftover = stream.state.inflow.take_leftover();
        let bytes = buffer.as_ref().map_or(&[][..], |it| it.pending());
        let mut batch = Batch {
            bytes,
            is_last: stage == InputStage::EndSeen(InputEnd::Clean),
            is_replaced: unit == Unit::MessageAfterBytes || leftover == Leftover::Replaced,
            max_frame: stream.options.0.max_frame,
            had_message: false,
        };
        unwind::catch(
            #[inline(always)]
            || self.decode_one(key, has_stages, &mut batch, decode),
        )
        .unwrap_or_else(|panic| Err(self.report_panic(&"a codec", panic)))?;

        let (had_message, taken, has_rest) =
            (batch.had_message, bytes.len() - batch.bytes.len(), !batch.bytes.is_empty());
        let mut entry = self.entry(key).ok_or(Error::Closed)?;
        // Descriptors that came with the last message are closed when the batch ends.
        let has_fds = entry.conn.extras.as_ref().is_some_and(|it| !it.portable.fds.is_empty());
        let goes_on = had_message && (has_rest || has_fds || stage != InputStage::Open);
        if let Some(mut buffer) = buffer {
            buffer.consume(taken);
            match entry.common.offering == Some(key) {
                true => entry.put_back(buffer),
                false => entry.keep(
                    buffer,
                    if goes_on { Stopped::Held } else { Stopped::NeedsMore },
                    taken,
                )?,
            }
        }
        if had_message {
            entry.note_activity();
        }
        if entry.state().outflow.is_broken() && taken > 0 {
            entry.note_delivered();
        }
        if goes_on {
            entry.conn.stream.state.inflow.put_off_decoding();
        }
        // A codec may have more messages that need no more bytes.
        if goes_on || had_message && unit != Unit::Bytes {
            entry.set_hold(Hold::Pull, true);
        } else if has_stages && was_offered {
            self.pass_event(key, Event::ReadComplete)?;
        }
        match (stage, self.entry(key)) {
            _ if had_message => Ok(Pulled::Message),
            (InputStage::EndSeen(end), Some(mut entry)) => {
                if !entry.deliver_end(end)? {
                    return Ok(Pulled::Nothing);
                }
                entry.notify(Event::EndOfInput);
                Ok(Pulled::End)
            }
            _ => Ok(Pulled::Nothing),
        }
    }
}

impl<S> PulledChannels for Context<S> {
    fn pull(&mut self, key: Key, unit: Unit, decode: &mut Decode<'_>) -> io::Result<Pulled> {
        let Some(mut entry) = self.entry(key) else { return Ok(Pulled::Nothing) };
        let was_offered = entry.state().inflow.is_held_by(Hold::Pull);
        if was_offered {
            entry.set_hold(Hold::Pull, false);
            entry.set_hold(Hold::PullInBatch, false);
        }
        if entry.state().inflow.stage() == InputStage::EndDelivered(InputEnd::Clean) {
            return Ok(Pulled::End);
        }
        if !entry.state().may_decode() || entry.state().life.is(Activity::Relaying) {
            // So that it is offered again, even if the codec's next message needs no more bytes.
            let inflow = &mut entry.conn.stream.state.inflow;
            if unit == Unit::MessageAfterBytes {
                inflow.replace_leftover()
            } else {
                inflow.put_off_decoding()
            }
            return Ok(Pulled::Nothing);
        }
        let pulled = self.pull_decodable(key, was_offered, unit, decode).inspect_err(|_| {
            if let Some(mut entry) = self.entry(key) {
                entry.set_hold(Hold::Pull, true);
                entry.charge_input(0);
            }
        })?;
        if !was_offered
            && let Some(mut entry) =
                self.entry(key).filter(|it| it.state().inflow.is_held_by(Hold::Pull))
        {
            // The hold keeps back the offer that other futures may be waiting for.
            entry.notify(Event::ReadComplete);
        }
        Ok(pulled)
    }

    fn interrupt_batch(&mut self, key: Key) -> bool {
        let Some(mut entry) = self.entry(key) else { return false };
        let inflow = entry.state().inflow;
        let has_more = inflow.is_held_by(Hold::Pull) && inflow.has_undecoded() && entry.has_input();
        if has_more {
            entry.set_hold(Hold::PullInBatch, true);
            entry.count_slice_of_batch();
        }
        has_more
    }

    fn resume_batch(&mut self, key: Key) {
        self.entry(key).iter_mut().for_each(|entry| entry.set_hold(Hold::PullInBatch, false));
    }

    fn put_if_writable(&mut self, key: Key, put: &mut Put<'_>) -> io::Result<bool> {
        if self.plain_channel(key)?.is_writable() {
            return self.write_to(key, Writer::Handler, put).map(|()| true);
        }
        self.check_output(key).map(|()| false)
    }

    fn mark(&mut self, key: Key, tag: u64) -> io::Result<bool> {
        let entry = self.entry(key).ok_or(Error::Closed)?;
        let has_ended = matches!(
            entry.state().outflow.stage(),
            OutputStage::Finishing | OutputStage::SayingGoodbye | OutputStage::Finished
        );
        if has_ended && entry.conn.backlog() == 0 && !entry.state().outflow.owes_replies() {
            return Ok(false);
        }
        self.check_output(key)?;
        self.plain_channel(key)?.mark(tag).map(|()| true)
    }

    fn add_layer(&mut self, key: Key, layer: Box<dyn Layer>) -> io::Result<()> {
        self.plain_channel(key)?.add_boxed_layer(layer)
    }

    fn is_established(&mut self, key: Key) -> bool {
        self.entry(key).is_some_and(|entry| {
            let state = entry.state();
            state.life.is_open()
                && state.life.setup() == Setup::Established
                && !state.inflow.is_held_by_any(const { Holds::of([Hold::Open, Hold::Handshake]) })
        })
    }

    fn is_accepted(&mut self, key: Key) -> bool {
        self.entry(key).is_some_and(|entry| entry.state().life.origin() == Origin::Accepted)
    }

    fn is_handed_over(&mut self, key: Key) -> bool {
        let state = self.entry(key).map(|entry| *entry.state());
        state
            .is_some_and(|it| it.life.is(Activity::Relaying) || it.inflow.is_held_by(Hold::Upgrade))
    }

    fn hang_up(&mut self, key: Key) -> Option<HangUp> {
        self.entry(key)?.state().inflow.hang_up()
    }

    fn local_address(&mut self, key: Key) -> io::Result<Address> {
        self.plain_channel(key)?.local_address()
    }

    fn shutdown_output(&mut self, key: Key) {
        self.end_output(key);
    }

    fn close(&mut self, key: Key) {
        self.close_channel(key);
    }

    fn fail(&mut self, key: Key, error: io::Error, has_last_word: bool) {
        if !self.entry(key).is_some_and(|entry| entry.state().life.is_open()) {
            return;
        }
        if has_last_word {
            self.end_output(key);
        }
        self.fail_channel(key, error);
    }

    fn abort(&mut self, key: Key) {
        self.cut_channel(key, CloseReason::Aborted);
    }
}
