//! The way out: encoding into the queue, the limits on it, and sending.

use std::io;

use super::notices::Notice;
use super::state::{Flags, Link, Writing};
use super::{Channels, Entry};
use crate::error::{Error, describe, duplicate};
use crate::event_loop::Context;
use crate::pipeline::{CloseReason, Event, Pipeline};
use crate::sys::AnyBox;
use crate::table::Key;
use crate::unwind;
use crate::wire::{Checkpoint, Outbound, Output, Progress};

/// The output queue as it was before a write.
#[derive(Clone, Copy, Default)]
struct Before {
    end: Checkpoint,
    memory: usize,
}

/// What a write's large part did if it went straight to the socket.
type SentDirectly = Option<io::Result<(usize, bool)>>;

impl<S> Context<S> {
    /// One write by `put`, whole or not at all. A panic in it fails this channel, and not the one
    /// whose callback is running.
    #[inline]
    pub(super) fn write_to(
        &mut self,
        key: Key,
        put: impl FnOnce(&mut AnyBox, &mut Output<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let channels = self.channels();
        if !channels.streams.get(key).is_some_and(|conn| conn.stream.takes_writes()) {
            return Err(Error::Closed.into());
        }
        unwind::catch(|| channels.run_stages(key, put)).unwrap_or_else(|panic| {
            let error = self.report_panic(&"a codec", panic);
            self.fail_channel(key, duplicate(&error));
            Err(error)
        })
    }
}

impl<S> Channels<S> {
    /// Lends `run` the pipeline and the output. If it fails, or puts too much, what it put is taken
    /// back.
    #[inline]
    pub(super) fn run_stages<R>(
        &mut self,
        key: Key,
        run: impl FnOnce(&mut AnyBox, &mut Output<'_>) -> io::Result<R>,
    ) -> io::Result<R> {
        let mut entry = self.entry(key).ok_or(Error::Closed)?;
        let result = entry.run_with_output(run);
        if entry.conn.extras.is_some() {
            self.update_feeders(key);
        }
        result
    }

    /// Like `run_stages` for one step of decoding; or returns `None` if the channel may not decode.
    #[inline]
    pub(super) fn run_decoder<P: Pipeline, R>(
        &mut self,
        key: Key,
        run: impl FnOnce(&mut AnyBox, &mut Output<'_>) -> io::Result<R>,
    ) -> Option<io::Result<R>> {
        let conn = self.streams.get_mut(key).filter(|conn| conn.stream.may_decode())?;
        if P::HAS_STAGES {
            return Some(self.run_stages(key, run));
        }
        // A bare codec cannot answer, so there is nothing to account for.
        let mut output = Output::new(&mut conn.stream.output, &mut self.common.outbound, None);
        Some(run(&mut conn.pipeline.value, &mut output))
    }
}

impl<S> Entry<'_, S> {
    /// Whether bytes could go to the socket now, if none were queued.
    #[inline]
    pub(super) fn is_unobstructed(&self) -> bool {
        let stream = &self.conn.stream;
        stream.link == Link::Up
            && stream.writing == Writing::Open
            && !self.has(Flags::BLOCKED)
            && self.conn.layers().is_none()
    }

    #[inline]
    fn run_with_output<R>(
        &mut self,
        run: impl FnOnce(&mut AnyBox, &mut Output<'_>) -> io::Result<R>,
    ) -> io::Result<R> {
        let is_unobstructed = self.is_unobstructed();
        let stream = &mut self.conn.stream;
        let measure = |queue: &Outbound| Before { end: queue.checkpoint(), memory: queue.memory() };
        let before = stream.output.as_deref().map(measure).unwrap_or_default();
        let direct = is_unobstructed.then_some(&stream.transport);
        let mut output = Output::new(&mut stream.output, &mut self.common.outbound, direct);
        output.expects_more =
            self.common.has_more_input || self.conn.sent_directly_in == self.common.turn;
        let result = run(&mut self.conn.pipeline.value, &mut output);
        let sent_directly = output.finish();

        let is_ordinary = result.is_ok() && sent_directly.is_none() && is_unobstructed;
        match stream.output.as_deref() {
            None if is_ordinary => result,
            Some(queue) if is_ordinary && queue.backlog() <= stream.options.0.high_mark => {
                self.mark_dirty();
                result
            }
            _ => self.account_for_write(before, sent_directly, result.as_ref().err()).and(result),
        }
    }

    fn account_for_write(
        &mut self,
        before: Before,
        sent_directly: SentDirectly,
        failure: Option<&io::Error>,
    ) -> io::Result<()> {
        let is_begun = match sent_directly {
            None => false,
            Some(Ok((sent, is_full))) => {
                self.conn.sent_directly_in = self.common.turn;
                self.record_send(sent, if is_full { Progress::Blocked } else { Progress::Done });
                sent > 0
            }
            Some(Err(error)) => return Err(self.fail_send(error)),
        };
        if let (true, Some(error)) = (is_begun, failure) {
            // Part of a message has left, so the stream is broken.
            self.fail(duplicate(error));
            return Ok(());
        }
        if self.conn.stream.output.as_ref().is_none_or(|queue| queue.checkpoint() == before.end) {
            return Ok(());
        }
        self.mark_dirty();
        // A stage's answer after the output has ended has nowhere to go.
        let is_wanted = failure.is_none() && self.conn.stream.takes_writes();
        let admitted = if is_wanted && !is_begun { self.admit(before.memory) } else { Ok(()) };
        if let Some(queue) = &mut self.conn.stream.output {
            if !is_wanted || admitted.is_err() {
                queue.roll_back(before.end);
                return admitted;
            }
            queue.longest_write = queue.longest_write.max(queue.memory() - before.memory);
        }
        if self.conn.backlog() > self.conn.stream.options.0.high_mark {
            // The marks count only what the kernel has refused.
            self.transmit()?;
            if self.common.replying == Some(self.key) {
                self.pause_if_replies_are_full();
            }
        }
        Ok(())
    }

    pub(super) fn pause_if_replies_are_full(&mut self) {
        if self.has(Flags::UNWRITABLE) && self.conn.stream.pauses_on_full_replies() {
            self.set(Flags::REPLIES_FULL, true);
        }
    }

    /// Applies the hard limits to the write that has just grown the queue from `memory_before`.
    fn admit(&self, memory_before: usize) -> io::Result<()> {
        let (settings, memory) = (&self.conn.stream.options.0, self.conn.output_memory());
        let Some(queue) = &self.conn.stream.output else { return Ok(()) };
        let written = queue.memory() - memory_before;
        let limit = settings.output_limit();
        if memory.saturating_sub(queue.longest_write.max(written)) > limit {
            return Err(Error::OutputFull { limit }.into());
        }
        let is_behind = self.has(Flags::BLOCKED | Flags::UNWRITABLE) && memory > written;
        if is_behind && self.common.queued - self.conn.counted + memory > self.common.budget {
            let error = Error::OutputFull { limit: self.common.budget };
            return Err(describe("the loop's output budget is spent", error.into()));
        }
        Ok(())
    }

    /// Sends what the socket will take. On failure the channel has failed, and the error says why.
    #[inline(always)]
    pub(super) fn transmit(&mut self) -> io::Result<()> {
        if self.conn.stream.link == Link::Up && !self.has(Flags::BLOCKED) {
            let mut sent = 0;
            // Layers, and the owners of shared buffers, are user code.
            let flushed = unwind::catch(
                #[inline(always)]
                || self.flush_queues(&mut sent),
            );
            if !self.common.marks.is_empty() {
                self.announce_marks();
            }
            match flushed {
                Ok(Ok(progress)) => self.record_send(sent, progress),
                Ok(Err(error)) => return Err(self.fail_send(error)),
                Err(panic) => {
                    let error = self.panicked("a layer, or a buffer's destructor,", panic);
                    return Err(self.fail_send(error));
                }
            }
        }
        self.update_pressure();
        Ok(())
    }

    #[inline(always)]
    fn flush_queues(&mut self, sent: &mut usize) -> io::Result<Progress> {
        let (stream, common) = (&mut self.conn.stream, &mut *self.common);
        let (transport, marks) = (&stream.transport, &mut common.marks);
        match self.conn.extras.as_mut().and_then(|extras| extras.luggage.layers.as_mut()) {
            Some(layers) => {
                let finishing = stream.writing == Writing::Finishing
                    && !stream.flags.contains(Flags::CUT_SHORT);
                let send = |queue: &mut Outbound| queue.flush(transport, sent, marks);
                layers.flush(&mut stream.output, finishing, &mut common.outbound, send)
            }
            None => match &mut stream.output {
                Some(queue) => queue.flush(transport, sent, marks),
                None => Ok(Progress::Done),
            },
        }
    }

    #[cold]
    fn announce_marks(&mut self) {
        let mut marks = std::mem::take(&mut self.common.marks);
        marks.drain(..).for_each(|tag| self.notify(Event::Sent(tag)));
        self.common.marks = marks;
    }

    #[cold]
    pub(super) fn fail_send(&mut self, error: io::Error) -> io::Error {
        let error = describe(format_args!("send to {}", self.conn.stream.peer), error);
        let for_writer = duplicate(&error);
        let is_open = self.takes_events() && self.conn.stream.link == Link::Up;
        if means_peer_is_gone(&error) && is_open && !self.has(Flags::PEER_GONE) {
            // It may have said why before it left, as a server does that refuses an upload.
            self.conn.extras().reason.get_or_insert(CloseReason::Failed(error));
            self.set(Flags::PEER_GONE | Flags::BLOCKED | Flags::STARVED, true);
            self.stop_writes();
            self.notify(Notice::LastInput);
        } else {
            self.fail(error);
        }
        for_writer
    }

    #[inline]
    pub(super) fn record_send(&mut self, sent: usize, progress: Progress) {
        if sent > 0 && self.conn.extras.is_some() {
            self.note_sent();
        }
        if progress != Progress::Done {
            self.set(Flags::BLOCKED, true);
        }
        if progress == Progress::Starved {
            self.starve();
        }
    }

    /// Brings the loop's total, and the channel's writability, into line with its queues.
    #[inline]
    pub(super) fn update_pressure(&mut self) {
        self.common.outbound.recycle_if_empty(&mut self.conn.stream.output);
        let memory = self.conn.output_memory();
        self.common.queued = self.common.queued - self.conn.counted + memory;
        self.conn.counted = memory;

        let was_writable = !self.has(Flags::UNWRITABLE);
        if was_writable && memory == 0 {
            return;
        }
        let settings = &self.conn.stream.options.0;
        let mark = if was_writable { settings.high_mark } else { settings.low_mark };
        let is_writable = self.conn.backlog() <= mark;
        if is_writable != was_writable {
            self.set(Flags::UNWRITABLE, !is_writable);
            self.conn.stream.flags.remove(Flags::REPLIES_FULL);
            self.notify(Event::Writability(is_writable));
        }
    }
}

pub(super) fn means_peer_is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe)
}
