//! The way out: encoding into the queue, the limits on it, and sending.

use std::io::{self, ErrorKind};

use crate::channel::memory::Load;
use crate::channel::phase::{Awaits, RETRY_DELAY};
use crate::channel::stream::Entry;
use crate::channel::stream::state::{Call, Deadline, Hold, Origin, OutputStage};
use crate::channel::stream::window::Window;
use crate::error::{Error, describe, duplicate};
use crate::event_loop::Context;
use crate::pipeline::{CloseReason, Event, Layers};
use crate::sys::AnyBox;
use crate::table::Key;
use crate::unwind;
use crate::wire::{Checkpoint, Outbound, Output, Progress, Quota};

/// About how much longer a byte takes to send through layers, such as TLS.
const LAYERS_SLOWDOWN: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writer {
    /// Code on the loop, whose write is admitted once it is encoded.
    Handler,
    /// A handle, whose write was admitted when it was accepted.
    Handle,
}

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
    pub(crate) fn write_to(
        &mut self,
        key: Key,
        writer: Writer,
        put: impl FnOnce(&mut AnyBox, &mut Output<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut entry = self.entry(key).ok_or(Error::Closed)?;
        if entry.state().outflow.awaits() == Awaits::Turn {
            entry.reborrow().send_if_near_a_limit();
        }
        if !entry.state().takes_writes() {
            return entry.refuse_write();
        }
        match unwind::catch(|| entry.run_with_output(writer, put)) {
            Ok(result) => {
                if result.is_ok() {
                    entry.conn.stream.state.outflow.count_write();
                }
                if entry.conn.extras.is_some() || entry.account.is_pressed() {
                    self.update_sources(key);
                    self.shed_if_pressed();
                }
                result
            }
            Err(panic) => Err(self.cut_for_codec_panic(key, panic)),
        }
    }

    /// Cuts the channel, because after the panic its queue may end in half a message.
    #[cold]
    fn cut_for_codec_panic(&mut self, key: Key, panic: Error) -> io::Error {
        let error = self.report_panic(&"a codec", panic);
        self.cut_channel(key, CloseReason::Failed(duplicate(&error)));
        error
    }

    /// Lends `run` the pipeline and the output, for stages that may answer. If it fails, or puts too
    /// much, what it put is taken back.
    #[inline]
    pub(crate) fn run_stages<R>(
        &mut self,
        key: Key,
        run: impl FnOnce(&mut AnyBox, &mut Output<'_>) -> io::Result<R>,
    ) -> io::Result<R> {
        let mut entry = self.entry(key).ok_or(Error::Closed)?;
        let result = entry.run_with_output(Writer::Handler, run);
        if entry.conn.extras.is_some() {
            self.update_sources(key);
        }
        result
    }

    /// Like `run_stages`, for one step of decoding.
    #[inline(always)]
    pub(crate) fn run_decoder<R>(
        &mut self,
        key: Key,
        has_stages: bool,
        run: impl FnOnce(&mut AnyBox, &mut Output<'_>) -> io::Result<R>,
    ) -> io::Result<R> {
        if has_stages {
            return self.run_stages(key, run);
        }
        let entry = self.entry(key).ok_or(Error::Closed)?;
        // A bare codec cannot answer, so there is nothing to account for.
        let mut output =
            Output::new(&mut entry.conn.stream.output, &mut entry.common.outbound, None);
        run(&mut entry.conn.pipeline.value, &mut output)
    }
}

impl<S> Entry<'_, S> {
    #[cold]
    fn refuse_write(mut self) -> io::Result<()> {
        self.change().outflow.refuse_write();
        self.state().permits(Call::Write)
    }

    /// Whether bytes could go to the socket now, if none were queued.
    #[inline]
    pub(super) fn is_unobstructed(&self) -> bool {
        let state = self.state();
        state.life.is_connected()
            && state.outflow.is_open()
            && !state.outflow.is_waiting()
            && self.conn.extras.as_ref().is_none_or(|_| {
                self.conn.layers().is_none()
                    && !self.conn.has_write_rate()
                    && !state.outflow.owes_replies()
            })
    }

    #[inline(always)]
    fn run_with_output<R>(
        &mut self,
        writer: Writer,
        run: impl FnOnce(&mut AnyBox, &mut Output<'_>) -> io::Result<R>,
    ) -> io::Result<R> {
        let is_unobstructed = self.is_unobstructed();
        if !is_unobstructed && self.state().outflow.owes_replies() {
            return self.reborrow().run_behind_places(writer, run);
        }
        let stream = &mut self.conn.stream;
        let (before, direct) = match stream.output.as_deref() {
            Some(queue) => (Before { end: queue.checkpoint(), memory: queue.memory() }, None),
            None => (Before::default(), is_unobstructed.then_some(&stream.transport)),
        };
        let mut output = Output::new(&mut stream.output, &mut self.common.outbound, direct);
        output.expects_more = direct.is_some()
            && (self.common.undelivered > 0 || self.conn.sent_directly_in == self.common.turn);
        let result = run(&mut self.conn.pipeline.value, &mut output);
        let sent_directly = output.finish();

        let is_ordinary = result.is_ok() && sent_directly.is_none() && is_unobstructed;
        match stream.output.as_deref() {
            None if is_ordinary => result,
            Some(queue) if is_ordinary && queue.backlog() <= stream.options.0.high_mark => {
                self.mark_dirty();
                result
            }
            _ => {
                let failure = result.as_ref().err();
                self.reborrow()
                    .account_for_write(writer, before, sent_directly, failure)
                    .and(result)
            }
        }
    }

    #[inline(never)]
    fn account_for_write(
        mut self,
        writer: Writer,
        before: Before,
        sent_directly: SentDirectly,
        failure: Option<&io::Error>,
    ) -> io::Result<()> {
        let is_begun = match sent_directly {
            None => false,
            Some(Ok((sent, is_full))) => {
                self.conn.sent_directly_in = self.common.turn;
                self.conn.burst.count(self.step, sent, sent);
                self.record_send(sent, if is_full { Progress::Blocked } else { Progress::Done });
                sent > 0
            }
            Some(Err(error)) => return Err(self.lose_write(error)),
        };
        if let (true, Some(error)) = (is_begun, failure) {
            // A codec has broken its promise to fail only before it puts anything.
            self.cut(CloseReason::Failed(duplicate(error)));
            return Ok(());
        }
        let queue = self.conn.stream.output.as_deref();
        let Some(queue) = queue.filter(|queue| queue.checkpoint() != before.end) else {
            return Ok(());
        };
        let len = queue.memory() - before.memory;
        // Only this slow path notes activity. Other writes are sent in this turn, and the send notes it.
        self.note_activity();
        // A stage's answer after the output has ended has nowhere to go.
        let is_wanted = failure.is_none() && self.state().takes_writes();
        let admitted = match writer {
            Writer::Handler if is_wanted && !is_begun => self.admit(len),
            _ => Ok(()),
        };
        self.mark_dirty();
        if failure.is_none() && !is_wanted {
            self.change().outflow.refuse_write();
        }
        if let Some(queue) = &mut self.conn.stream.output {
            if !is_wanted || admitted.is_err() {
                queue.roll_back(before.end);
                return admitted;
            }
            queue.note_write(len);
        }
        let backlog = self.conn.backlog();
        if backlog > self.conn.stream.options.0.high_mark {
            self.conn.burst.count(self.step, len, backlog);
            // The marks count only what the kernel has refused. A failure here is the channel's and
            // not the write's, of which a part may have gone.
            _ = self.transmit();
            if self.common.replying == Some(self.key) {
                self.hold_if_replies_are_full();
            }
        }
        Ok(())
    }

    pub(crate) fn load(&self) -> Load {
        let (stream, outflow) = (&self.conn.stream, self.state().outflow);
        let queued = stream.output.as_ref().map_or(0, |queue| queue.longest_write);
        Load {
            memory: self.conn.output_memory(),
            longest_write: queued.max(self.conn.window().map_or(0, Window::longest_write)),
            is_behind: outflow.is_waiting() || !outflow.is_writable(),
        }
    }

    /// Applies the hard limits to the write of `len` bytes that has just joined the queue.
    fn admit(&self, len: usize) -> io::Result<()> {
        let load = self.load();
        self.admit_to(Load { memory: load.memory - len, ..load }, len)
    }

    /// Like `admit`, for a write that has not joined the queue yet.
    pub(super) fn admit_more(&self, len: usize) -> io::Result<()> {
        self.admit_to(self.load(), len)
    }

    fn admit_to(&self, load: Load, len: usize) -> io::Result<()> {
        let budget = self.account.output_with(&self.conn.charge, load.memory);
        load.admit(len, self.conn.stream.options.0.output_limit(), budget)
    }

    pub(crate) fn pauses_on_full_replies(&self) -> bool {
        let by_default = self.state().life.origin() == Origin::Accepted;
        self.conn.stream.options.0.pause_on_full_replies.unwrap_or(by_default)
    }

    pub(crate) fn hold_if_replies_are_full(&mut self) {
        let outflow = self.state().outflow;
        if !outflow.is_writable() && !outflow.is_broken() && self.pauses_on_full_replies() {
            self.set_hold(Hold::OwnOutput, true);
        }
    }

    /// Sends what the socket will take. On failure the output has ended, and the error says why.
    #[inline(always)]
    pub(crate) fn transmit(&mut self) -> io::Result<()> {
        let state = self.state();
        if state.outflow.is_broken() {
            return Ok(());
        }
        let mut sent = 0;
        if state.life.is_connected() && !state.outflow.is_waiting() {
            let flushed = self.guard(
                "a layer, or a buffer's destructor,",
                #[inline(always)]
                |entry| match entry.conn.has_write_rate() {
                    false => entry.flush_up_to(usize::MAX, &mut sent),
                    true => entry.flush_paced(&mut sent),
                },
            );
            if !self.common.marks.is_empty() {
                self.announce_marks();
            }
            match flushed {
                Ok(progress) => self.record_send(sent, progress),
                Err(error) => {
                    self.count_sent(sent);
                    return Err(self.fail_send(error));
                }
            }
        }
        self.update_pressure(sent);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn flush_up_to(
        &mut self,
        most_bytes: usize,
        sent: &mut usize,
    ) -> io::Result<Progress> {
        let (stream, common) = (&mut self.conn.stream, &mut *self.common);
        let (transport, marks, share) =
            (&stream.transport, &mut common.marks, common.bytes_per_flush);
        match self.conn.extras.as_mut().and_then(|extras| extras.portable.layers.as_mut()) {
            Some(layers) => {
                let finishing = stream.state.outflow.stage() == OutputStage::SayingGoodbye;
                let send = |queue: &mut Outbound| {
                    queue.flush(
                        transport,
                        sent,
                        Quota { share: share / LAYERS_SLOWDOWN, most_bytes },
                        marks,
                    )
                };
                layers.flush(&mut stream.output, finishing, &mut common.outbound, send)
            }
            None => match &mut stream.output {
                Some(queue) => queue.flush(transport, sent, Quota { share, most_bytes }, marks),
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

    /// Like [`fail_send`](Self::fail_send), for bytes that were never in the queue.
    #[cold]
    pub(super) fn lose_write(&mut self, error: io::Error) -> io::Error {
        let error = self.fail_send(error);
        self.change().outflow.refuse_write();
        error
    }

    /// Returns the error for whoever was writing.
    #[cold]
    pub(crate) fn fail_send(&mut self, error: io::Error) -> io::Error {
        if means_connection_is_lost(&error) {
            return self.break_output("send to", error);
        }
        // The fault is on this side, as in a file or a layer. What has been encoded can still go.
        let error = describe(format_args!("send to {}", self.conn.stream.peer), error);
        if self.state().outflow.stage() == OutputStage::Resetting {
            self.cut(CloseReason::Failed(duplicate(&error)));
        } else {
            self.drop_output(Layers::stop);
            self.change().outflow.cut_short();
            self.fail(duplicate(&error));
        }
        error
    }

    /// Nothing more can be sent. The input goes on, for as long as the kernel has any. Returns the
    /// error with its context.
    #[cold]
    pub(crate) fn break_output(&mut self, operation: &str, error: io::Error) -> io::Error {
        // Linux says "broken pipe" for a reset that came after the peer's FIN, and the BSDs leave the
        // reset for a read to find. Any other error has consumed the socket's pending error, so
        // record the reset: a read would now see a clean end.
        if error.kind() != ErrorKind::BrokenPipe {
            self.change().inflow.note_reset();
        }
        let error = describe(format_args!("{operation} {}", self.conn.stream.peer), error);
        if self.state().outflow.is_broken() {
            return error;
        }
        let (for_caller, goodbye) =
            (duplicate(&error), self.conn.layers().map(Layers::goodbye_len));
        let has_queued =
            self.state().outflow.stage() != OutputStage::SayingGoodbye && self.conn.backlog() > 0;
        let has_lost = has_queued || self.conn.stream.transport.has_lost_output(&error, goodbye);
        self.change().break_output(has_lost);
        self.conn.extras().portable.output_error = Some(error);
        self.drop_output(Layers::drop_queues);
        for_caller
    }

    /// Drops what has been written and not sent, and then has `trim` go over the layers.
    pub(crate) fn drop_output(&mut self, trim: fn(&mut Layers)) {
        self.drop_window();
        _ = self.guard("a destructor", |entry| {
            entry.conn.stream.output = None;
            Ok(())
        });
        _ = self.guard("a destructor", |entry| {
            entry.conn.extras().portable.layers.iter_mut().for_each(trim);
            Ok(())
        });
        self.charge_output(0);
    }

    #[inline(always)]
    pub(super) fn record_send(&mut self, sent: usize, progress: Progress) {
        if sent > 0 {
            self.count_sent(sent);
            self.note_activity();
            if self.conn.extras.is_some() {
                self.note_sent();
            }
        }
        if progress != Progress::Done {
            self.reborrow().wait_to_send(progress);
        }
    }

    fn wait_to_send(mut self, progress: Progress) {
        match progress {
            Progress::Done => {}
            Progress::Blocked => self.change().outflow.wait_for(Awaits::Writable),
            Progress::Unfinished => {
                self.change().outflow.wait_for(Awaits::Turn);
                self.common.unfinished_sends.push_back(self.key);
            }
            Progress::Starved => {
                self.change().outflow.wait_for(Awaits::Timer);
                self.set_deadline_in(Deadline::Retry, RETRY_DELAY);
            }
        }
    }

    /// Brings the loop's total, and the channel's writability, into line with its queues.
    #[inline(always)]
    fn update_pressure(&mut self, sent: usize) {
        self.common.outbound.recycle_if_empty(&mut self.conn.stream.output);
        let conn = &self.conn;
        if self.state().outflow.is_writable()
            && conn.stream.output.is_none()
            && conn.extras.is_none()
            && !conn.charge.is_some()
        {
            return;
        }
        self.reborrow().cross_marks(sent);
    }

    /// For output that is not sent yet.
    #[cold]
    pub(crate) fn count_unsent(mut self) {
        self.update_pressure(0);
    }

    fn cross_marks(mut self, sent: usize) {
        self.charge_output(sent);
        let was_writable = self.state().outflow.is_writable();
        let settings = &self.conn.stream.options.0;
        let mark = if was_writable { settings.high_mark } else { settings.low_mark };
        let is_writable = self.conn.backlog() <= mark;
        if is_writable != was_writable {
            self.change().outflow.cross_mark();
            self.set_hold(Hold::OwnOutput, false);
            self.notify(Event::Writability(is_writable));
        }
    }
}

pub(crate) fn means_connection_is_lost(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), ConnectionReset | BrokenPipe | ConnectionAborted | ConnectionRefused)
        || matches!(error.kind(), NotConnected | TimedOut)
        || matches!(error.kind(), HostUnreachable | NetworkUnreachable | NetworkDown)
}
