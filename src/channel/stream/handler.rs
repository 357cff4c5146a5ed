//! The user's end of a channel, and how the loop holds it without knowing its type.

use std::any::{Any, TypeId};
use std::io;

use super::calls::Channel;
use super::holds::Forwarded;
use super::state::{Activity, Hold};
use crate::error::{Error, invalid};
use crate::event_loop::{Context, Slice};
use crate::pipeline::{CloseReason, Event, HangUp, Input, Pipeline, ScratchBuffers, Timeout};
use crate::sys::AnyBox;
use crate::table::Key;
use crate::wire::Output;

/// The type of message that the handler `H` writes.
pub type OutMessage<H, S = ()> = <<H as Handler<S>>::Codec as Pipeline>::Out;

/// What a stream channel does, on a loop whose state is `S`.
///
/// No callback runs inside another: what one does to any channel is noticed later. An error from a
/// callback goes to [`on_error`](Self::on_error) and fails the channel; a panic just fails it. After
/// [`Channel::close`], only `on_sent` and `on_close` are still called.
///
/// ```
/// use std::io;
/// use netloop::codec::Lines;
/// use netloop::{Channel, Handler, TestLoop};
///
/// struct Shout;
///
/// impl Handler for Shout {
///     type Codec = Lines;
///
///     fn on_read(&mut self, ch: &mut Channel, _: &mut (), line: &[u8]) -> io::Result<()> {
///         ch.write(&line.to_ascii_uppercase())
///     }
/// }
///
/// let mut test = TestLoop::new(());
/// let id = test.open(Lines::default(), Shout);
/// test.feed(id, b"hello\r\n");
/// assert_eq!(test.output(id), b"HELLO\n");
/// ```
#[allow(unused_variables, reason = "the names are documentation")]
pub trait Handler<S: 'static = ()>: 'static {
    /// The codec, with any stages after it.
    type Codec: Pipeline;

    /// Whether the channel's owner pulls messages from it. `on_read` is then never called, and `on_read_complete`
    /// says that there may be some.
    #[doc(hidden)]
    #[inline(always)]
    fn is_pulled(&self) -> bool {
        false
    }

    /// The channel is connected. This comes before any message.
    fn on_open(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// A message has arrived.
    fn on_read(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
        message: <Self::Codec as Pipeline>::In<'_>,
    ) -> io::Result<()>;

    /// The codec is throwing a frame away, as [`skip_too_long`](crate::codec::Lines::skip_too_long) has it
    /// do. This comes in that frame's place, so a reply to it keeps its order.
    fn on_frame_skipped(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The last message of a batch has been delivered. This also comes before an error that ends the
    /// batch. It does not come after [`Channel::close`], so act on what you have gathered before you close.
    fn on_read_complete(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The layers have finished their handshakes. This comes before any message that they carry.
    fn on_handshake(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The output has passed the high water mark (`false`), or fallen to the low one (`true`). Each
    /// crossing is told, so [`Channel::is_writable`] may have changed again since. A producer that has
    /// spent its time slice is told both.
    fn on_writability(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
        is_writable: bool,
    ) -> io::Result<()> {
        Ok(())
    }

    /// All that was written before [`Channel::mark`] was called with `tag` has reached the kernel.
    fn on_sent(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
        tag: u64,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The peer has left, or at least sends no more. This comes as soon as the loop can tell, even
    /// while the channel is paused, so a handler can cancel work that nobody waits for, or
    /// [`abort`](Channel::abort). Otherwise, what the peer sent before is still delivered.
    ///
    /// It comes at most once for each kind, and before [`on_end_of_input`](Self::on_end_of_input).
    fn on_hang_up(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
        how: HangUp,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The peer has ended its output, and every message has been delivered. By default this closes
    /// the channel; a handler that still owes replies closes it when they are written.
    fn on_end_of_input(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        ch.close();
        Ok(())
    }

    /// The time given to [`Channel::set_timer`] has passed.
    fn on_timer(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// A timeout has passed. By default that fails the channel; otherwise it starts over.
    fn on_timeout(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
        timeout: Timeout,
    ) -> io::Result<()> {
        if timeout == Timeout::Write {
            ch.abort();
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("{timeout:?} timeout")))
    }

    /// Somebody has called [`Channel::notify`] or [`ChannelHandle::notify`](crate::ChannelHandle::notify).
    fn on_user_event(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
        event: Box<dyn Any>,
    ) -> io::Result<()> {
        Ok(())
    }

    /// [Rebalancing](crate::Server::rebalance) is about to move the channel, and its id will go stale:
    /// take it out of this loop's state. [`on_moved`](Self::on_moved) follows, unless it closes.
    fn on_moving(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// [`Channel::move_to`] or a rebalancing is done, and the channel has a new id, as have those that
    /// came with it: see [`Channel::moved_id`]. It is on its old loop again if the other had shut down,
    /// or if [`on_moving`](Self::on_moving) began something that cannot move, such as a job.
    fn on_moved(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The loop is shutting down. By default this closes the channel, unless it is relayed; a handler
    /// in mid-request may finish first, until the shutdown's timeout.
    ///
    /// Input that had arrived is delivered before this, even if it waits behind full replies, a link, a
    /// job or [`Channel::pause_for_reply`]. Input behind a plain pause is not. A close that drops any
    /// has the reason [`CloseReason::ShutDown`].
    fn on_drain(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        if !ch.conn().stream.state.life.is(Activity::Relaying) {
            ch.close();
        }
        Ok(())
    }

    /// The pipeline or a callback has failed. The channel sends what is queued and is then reset, so
    /// that the peer cannot take a part for the whole. To end it cleanly instead, write a last word
    /// here, such as the protocol's error reply, or call [`Channel::close`].
    ///
    /// A failure of the socket or of a connect comes only to [`on_close`](Self::on_close).
    fn on_error(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
        error: &io::Error,
    ) {
    }

    /// The channel has closed. This comes exactly once and last, also after a failed connect. By
    /// default it logs the reason at the debug level.
    ///
    /// Other channels and loops can be used from here, except for a channel that a shutdown has cut: by then
    /// the loops admit no more tasks.
    fn on_close(
        &mut self,
        ch: &mut Channel<'_, OutMessage<Self, S>, S>,
        state: &mut S,
        reason: CloseReason,
    ) {
        log::debug!("channel with {} closed: {reason}", ch.peer_address());
    }
}

/// Encodes an `M` with the pipeline that it was made for.
pub(super) type Encode<M> = fn(&mut AnyBox, &M, &mut Output<'_>) -> io::Result<()>;

/// What is done to a pipeline where its type is not known.
pub(super) struct PipelineCalls {
    name: fn() -> &'static str,
    /// An `Encode` of its outbound message.
    encode: &'static dyn Any,
    /// There is none if it has no stages.
    event: Option<PassEvent>,
    closed: fn(&mut AnyBox, &CloseReason),
}

type PassEvent = fn(&mut AnyBox, Event, &mut Output<'_>) -> io::Result<Option<Event>>;

pub(crate) struct AnyPipeline {
    pub(super) value: AnyBox,
    calls: &'static PipelineCalls,
}

pub(super) type Parts<S> = (AnyPipeline, Box<dyn AnyHandler<S>>);

impl AnyPipeline {
    pub(crate) fn new<P: Pipeline>(pipeline: P) -> AnyPipeline {
        let calls = const {
            &PipelineCalls {
                name: std::any::type_name::<P>,
                encode: &(encode::<P> as Encode<P::Out>),
                event: match P::HAS_STAGES {
                    true => {
                        Some(|pipeline, event, output| typed::<P>(pipeline).event(event, output))
                    }
                    false => None,
                },
                closed: |pipeline, reason| typed::<P>(pipeline).closed(reason),
            }
        };
        AnyPipeline { value: AnyBox::new(pipeline), calls }
    }

    #[inline]
    pub(super) fn has_stages(&self) -> bool {
        self.calls.event.is_some()
    }

    #[inline]
    pub(super) fn encode<M: ?Sized + 'static>(&self) -> io::Result<Encode<M>> {
        let upgraded = || invalid("the channel has been upgraded to another message type");
        self.calls.encode.downcast_ref().copied().ok_or_else(upgraded)
    }

    /// Equal to [`message_type`] of its outbound message.
    pub(super) fn message_type(&self) -> TypeId {
        (*self.calls.encode).type_id()
    }
}

pub(super) fn message_type<M: ?Sized + 'static>() -> TypeId {
    TypeId::of::<Encode<M>>()
}

#[inline]
pub(crate) fn encode<P: Pipeline>(
    pipeline: &mut AnyBox,
    message: &P::Out,
    output: &mut Output<'_>,
) -> io::Result<()> {
    if P::MAY_SEND_DIRECTLY {
        output.allow_direct_send();
    }
    typed::<P>(pipeline).outbound(message, output)
}

#[inline]
pub(crate) fn typed<P: Pipeline>(pipeline: &mut AnyBox) -> &mut P {
    pipeline.get_mut().expect("a pipeline and its handler are only ever replaced together")
}

pub(super) fn own_channel<H: Handler<S> + ?Sized, S>(
    cx: &mut Context<S>,
    key: Key,
) -> Channel<'_, OutMessage<H, S>, S> {
    Channel::new(cx, key, encode::<H::Codec>)
}

pub(super) fn wrong_handler<H>() -> io::Error {
    invalid(format!("the channel's handler is not a {}", std::any::type_name::<H>()))
}

/// Bytes on their way through the codec to the handler.
pub(super) struct Batch<'a> {
    /// What has not been taken yet.
    pub(super) bytes: &'a [u8],
    pub(super) is_last: bool,
    pub(super) is_replaced: bool,
    pub(super) max_frame: usize,
    pub(super) had_message: bool,
}

impl<'a> Batch<'a> {
    /// The codec is never shown more than would fail the channel, so that a frame is accepted or refused
    /// whatever the reads that it came in.
    #[inline(always)]
    pub(super) fn show<'b>(&self, scratch: &'b mut ScratchBuffers) -> Input<'b>
    where
        'a: 'b,
    {
        let most_shown = self.max_frame.saturating_add(1);
        let (shown, is_last) = match self.bytes.len() > most_shown {
            true => (&self.bytes[..most_shown], false),
            false => (self.bytes, self.is_last),
        };
        Input::new(shown, is_last, self.is_replaced, scratch)
    }

    /// Drops what the codec has taken of `input`. Returns whether it has got anywhere.
    #[inline(always)]
    pub(super) fn advance(&mut self, input: &Input<'_>) -> bool {
        let taken = self.bytes.len().min(self.max_frame.saturating_add(1)) - input.bytes().len();
        (self.bytes, self.is_replaced) = (&self.bytes[taken..], false);
        taken > 0 || input.made_message()
    }

    /// For a codec that has got nowhere.
    #[inline(always)]
    pub(super) fn needs_more(&self) -> io::Result<Stopped> {
        match self.bytes.len() <= self.max_frame {
            true => Ok(Stopped::NeedsMore),
            false => Err(Error::FrameTooLong { limit: self.max_frame }.into()),
        }
    }
}

impl<S> Context<S> {
    /// Holds the channel until its owner has pulled what has come.
    #[inline]
    fn offer_input(&mut self, key: Key, batch: &Batch<'_>) -> Stopped {
        let Some(mut entry) = self.entry(key) else { return Stopped::Held };
        if batch.is_replaced {
            entry.change().inflow.replace_leftover();
        }
        // The owner waits at the water mark by itself, and may have to go on reading meanwhile.
        entry.common.replying = None;
        entry.set_hold(Hold::Pull, true);
        Stopped::Offered
    }

    /// Passes an event through the channel's stages, if it has any.
    pub(super) fn pass_event(&mut self, key: Key, event: Event) -> io::Result<Option<Event>> {
        match self.entry(key).and_then(|entry| entry.conn.pipeline.calls.event) {
            Some(pass) => self.run_stages(key, |pipeline, output| pass(pipeline, event, output)),
            None => Ok(Some(event)),
        }
    }
}

/// Why decoding has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stopped {
    NeedsMore,
    Held,
    OutOfTime,
    /// The bytes wait for the channel's owner to pull them.
    Offered,
}

pub(super) trait AnyHandler<S>: Any {
    fn name(&self) -> &'static str;

    fn serves_futures(&self) -> bool;

    /// Decodes and delivers the batch, until its bytes run out or the channel may not go on.
    fn deliver(
        &mut self,
        cx: &mut Context<S>,
        state: &mut S,
        key: Key,
        batch: &mut Batch<'_>,
        scratch: &mut ScratchBuffers,
        slice: &mut Slice,
    ) -> io::Result<Stopped>;

    fn event(
        &mut self,
        cx: &mut Context<S>,
        state: &mut S,
        key: Key,
        event: Event,
    ) -> io::Result<()>;

    fn error(&mut self, cx: &mut Context<S>, state: &mut S, key: Key, error: &io::Error);

    fn close(&mut self, cx: &mut Context<S>, state: &mut S, key: Key, reason: CloseReason);
}

impl<S: 'static, H: Handler<S>> AnyHandler<S> for H {
    fn name(&self) -> &'static str {
        std::any::type_name::<H>()
    }

    fn serves_futures(&self) -> bool {
        self.is_pulled()
    }

    fn deliver(
        &mut self,
        cx: &mut Context<S>,
        state: &mut S,
        key: Key,
        batch: &mut Batch<'_>,
        scratch: &mut ScratchBuffers,
        slice: &mut Slice,
    ) -> io::Result<Stopped> {
        if self.is_pulled() {
            return Ok(cx.offer_input(key, batch));
        }
        let common = &mut cx.streams().common;
        (common.undelivered, common.forwarded) =
            (batch.bytes.len(), Forwarded::before(batch.bytes.len()));
        loop {
            if !cx.entry(key).is_some_and(|entry| entry.state().may_decode()) {
                return Ok(Stopped::Held);
            }
            let mut input = batch.show(scratch);
            // As the result it would be copied through memory at each return, which stalls the core.
            let mut message = None;
            cx.run_decoder(
                key,
                H::Codec::HAS_STAGES,
                #[inline(always)]
                |pipeline, output| {
                    message = typed::<H::Codec>(pipeline).inbound(&mut input, output)?;
                    Ok(())
                },
            )?;
            let has_advanced = batch.advance(&input);
            match message {
                Some(message) => {
                    batch.had_message = true;
                    cx.streams().common.undelivered = batch.bytes.len();
                    self.on_read(&mut own_channel::<H, S>(cx, key), state, message)
                        .or_else(|error| cx.excuse(key, error))?;
                }
                None if input.has_skipped() => {
                    batch.had_message = true;
                    self.event(cx, state, key, Event::FrameSkipped)?;
                }
                None if has_advanced => {}
                None => return batch.needs_more(),
            }
            if !batch.bytes.is_empty()
                && cx.must_yield(slice)
                && !batch.is_last
                && cx.may_interrupt_batch(key)
            {
                return Ok(Stopped::OutOfTime);
            }
        }
    }

    fn event(
        &mut self,
        cx: &mut Context<S>,
        state: &mut S,
        key: Key,
        event: Event,
    ) -> io::Result<()> {
        let has_stages = match self.is_pulled() {
            // The stages hear of a batch's end when it has been pulled.
            true => !matches!(event, Event::ReadComplete),
            false => H::Codec::HAS_STAGES,
        };
        let passed = if has_stages { cx.pass_event(key, event)? } else { Some(event) };
        let ch = &mut own_channel::<H, S>(cx, key);
        match passed {
            None => Ok(()),
            Some(Event::Open) => self.on_open(ch, state),
            Some(Event::Handshake) => self.on_handshake(ch, state),
            Some(Event::FrameSkipped) => self.on_frame_skipped(ch, state),
            Some(Event::ReadComplete) => self.on_read_complete(ch, state),
            Some(Event::Writability(is_writable)) => self.on_writability(ch, state, is_writable),
            Some(Event::Sent(tag)) => self.on_sent(ch, state, tag),
            Some(Event::HangUp(how)) => self.on_hang_up(ch, state, how),
            Some(Event::EndOfInput) => self.on_end_of_input(ch, state),
            Some(Event::Timer) => self.on_timer(ch, state),
            Some(Event::Timeout(timeout)) => self.on_timeout(ch, state, timeout),
            Some(Event::User(event)) => self.on_user_event(ch, state, event),
            Some(Event::Moving) => self.on_moving(ch, state),
            Some(Event::Moved) => self.on_moved(ch, state),
            Some(Event::Drain) => self.on_drain(ch, state),
        }
        .or_else(|error| cx.excuse(key, error))
    }

    fn error(&mut self, cx: &mut Context<S>, state: &mut S, key: Key, error: &io::Error) {
        self.on_error(&mut own_channel::<H, S>(cx, key), state, error);
    }

    fn close(&mut self, cx: &mut Context<S>, state: &mut S, key: Key, reason: CloseReason) {
        // Apart, so that a stage's panic cannot cost the handler its `on_close`.
        let staged = cx.entry(key).map(|entry| &entry.conn.pipeline).filter(|it| it.has_stages());
        if let Some(calls) = staged.map(|pipeline| pipeline.calls) {
            _ = cx.guard((calls.name)(), |cx| {
                cx.entry(key)
                    .into_iter()
                    .for_each(|it| (calls.closed)(&mut it.conn.pipeline.value, &reason));
            });
        }
        self.on_close(&mut own_channel::<H, S>(cx, key), state, reason);
    }
}
