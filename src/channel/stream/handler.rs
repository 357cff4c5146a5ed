//! The user's end of a channel, and how the loop holds it without knowing its type.

use std::any::{Any, TypeId};
use std::io;

use super::calls::Channel;
use super::state::Activity;
use crate::error::{Error, invalid};
use crate::event_loop::{Context, Slice};
use crate::pipeline::{CloseReason, Event, HangUp, Input, Pipeline, ScratchBuffers, Timeout};
use crate::sys::AnyBox;
use crate::table::Key;
use crate::wire::Output;

/// The outbound message of the handler `H`.
pub(crate) type Out<H, S> = <<H as Handler<S>>::Codec as Pipeline>::Out;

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

    /// The channel is connected. This comes before any message.
    fn on_open(&mut self, ch: &mut Channel<'_, Out<Self, S>, S>, state: &mut S) -> io::Result<()> {
        Ok(())
    }

    /// A message has arrived.
    fn on_read(
        &mut self,
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
        message: <Self::Codec as Pipeline>::In<'_>,
    ) -> io::Result<()>;

    /// The codec is throwing a frame away, as [`skip_too_long`](crate::codec::Lines::skip_too_long) has it
    /// do. This comes in that frame's place, so a reply to it keeps its order.
    fn on_frame_skipped(
        &mut self,
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The last message of a batch has been delivered. This also comes before an error that ends the
    /// batch.
    fn on_read_complete(
        &mut self,
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The layers have finished their handshakes. This comes before any message that they carry.
    fn on_handshake(
        &mut self,
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The output has passed the high water mark (`false`), or fallen to the low one (`true`). Each
    /// crossing is told, so [`Channel::is_writable`] may have changed again since. A producer that has
    /// spent its time slice is told both.
    fn on_writability(
        &mut self,
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
        is_writable: bool,
    ) -> io::Result<()> {
        Ok(())
    }

    /// All that was written before [`Channel::mark`] was called with `tag` has reached the kernel.
    fn on_sent(
        &mut self,
        ch: &mut Channel<'_, Out<Self, S>, S>,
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
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
        how: HangUp,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The peer has ended its output, and every message has been delivered. By default this closes
    /// the channel; a handler that still owes replies closes it when they are written.
    fn on_end_of_input(
        &mut self,
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        ch.close();
        Ok(())
    }

    /// The time given to [`Channel::set_timer`] has passed.
    fn on_timer(&mut self, ch: &mut Channel<'_, Out<Self, S>, S>, state: &mut S) -> io::Result<()> {
        Ok(())
    }

    /// A timeout has passed. By default that fails the channel; otherwise it starts over.
    fn on_timeout(
        &mut self,
        ch: &mut Channel<'_, Out<Self, S>, S>,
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
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
        event: Box<dyn Any>,
    ) -> io::Result<()> {
        Ok(())
    }

    /// [Rebalancing](crate::Server::rebalance) is about to move the channel, and its id will go stale:
    /// take it out of this loop's state. [`on_moved`](Self::on_moved) follows, unless it closes.
    fn on_moving(
        &mut self,
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// [`Channel::move_to`] or a rebalancing is done, and the channel has a new id, as have those that
    /// came with it: see [`Channel::moved_id`]. It is on its old loop again if the other had shut down,
    /// or if [`on_moving`](Self::on_moving) began something that cannot move, such as a job.
    fn on_moved(&mut self, ch: &mut Channel<'_, Out<Self, S>, S>, state: &mut S) -> io::Result<()> {
        Ok(())
    }

    /// The loop is shutting down. By default this closes the channel, unless it is relayed; a handler
    /// in mid-request may finish first, until the shutdown's timeout.
    ///
    /// Input that had arrived is delivered before this, even if it waits behind full replies, a link, a
    /// job or [`Channel::pause_for_reply`]. Input behind a plain pause is not. A close that drops any
    /// has the reason [`CloseReason::ShutDown`].
    fn on_drain(&mut self, ch: &mut Channel<'_, Out<Self, S>, S>, state: &mut S) -> io::Result<()> {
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
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
        error: &io::Error,
    ) {
    }

    /// The channel has closed. This comes exactly once and last, also after a failed connect. By
    /// default it logs the reason at the debug level.
    fn on_close(
        &mut self,
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
        reason: CloseReason,
    ) {
        log::debug!("channel with {} closed: {reason}", ch.peer_address());
    }
}

/// Encodes an `M` with the pipeline that it was made for.
pub(super) type Encode<M> = fn(&mut AnyBox, &M, &mut Output<'_>) -> io::Result<()>;

pub(super) struct AnyPipeline {
    pub(super) value: AnyBox,
    /// Returns an `Encode` of the pipeline's outbound message.
    pub(super) encoder: fn() -> &'static dyn Any,
}

pub(super) type Parts<S> = (AnyPipeline, Box<dyn AnyHandler<S>>);

impl AnyPipeline {
    pub(super) fn new<P: Pipeline>(pipeline: P) -> AnyPipeline {
        let encoder = || const { &(encode::<P> as Encode<P::Out>) } as &dyn Any;
        AnyPipeline { value: AnyBox::new(pipeline), encoder }
    }

    #[inline]
    pub(super) fn encode<M: ?Sized + 'static>(&self) -> io::Result<Encode<M>> {
        let upgraded = || invalid("the channel has been upgraded to another message type");
        (self.encoder)().downcast_ref().copied().ok_or_else(upgraded)
    }

    /// Equal to [`message_type`] of its outbound message.
    pub(super) fn message_type(&self) -> TypeId {
        (self.encoder)().type_id()
    }
}

pub(super) fn message_type<M: ?Sized + 'static>() -> TypeId {
    TypeId::of::<Encode<M>>()
}

#[inline]
fn encode<P: Pipeline>(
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
fn typed<P: Pipeline>(pipeline: &mut AnyBox) -> &mut P {
    pipeline.get_mut().expect("a pipeline and its handler are only ever replaced together")
}

pub(super) fn own_channel<H: Handler<S> + ?Sized, S>(
    cx: &mut Context<S>,
    key: Key,
) -> Channel<'_, Out<H, S>, S> {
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
    pub(super) slice: &'a mut Slice,
}

/// Why decoding has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stopped {
    NeedsMore,
    Held,
    OutOfTime,
}

pub(super) trait AnyHandler<S>: Any {
    fn name(&self) -> &'static str;

    /// Decodes and delivers the batch, until its bytes run out or the channel may not go on.
    fn deliver(
        &mut self,
        cx: &mut Context<S>,
        state: &mut S,
        key: Key,
        batch: &mut Batch<'_>,
        scratch: &mut ScratchBuffers,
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

    fn deliver(
        &mut self,
        cx: &mut Context<S>,
        state: &mut S,
        key: Key,
        batch: &mut Batch<'_>,
        scratch: &mut ScratchBuffers,
    ) -> io::Result<Stopped> {
        // The codec is never shown more than would fail the channel, so that a frame is accepted or
        // refused whatever the reads that it came in.
        let most_shown = batch.max_frame.saturating_add(1);
        cx.streams().common.has_more_input = true;
        loop {
            let (shown, is_last) = match batch.bytes.len() > most_shown {
                true => (&batch.bytes[..most_shown], false),
                false => (batch.bytes, batch.is_last),
            };
            let mut input = Input::new(shown, is_last, batch.is_replaced, scratch);
            let Some(message) = cx.run_decoder::<H::Codec, _>(key, |pipeline, output| {
                typed::<H::Codec>(pipeline).inbound(&mut input, output)
            }) else {
                return Ok(Stopped::Held);
            };
            let taken = shown.len() - input.bytes().len();
            (batch.bytes, batch.is_replaced) = (&batch.bytes[taken..], false);
            match message? {
                Some(message) => {
                    batch.had_message = true;
                    if batch.bytes.is_empty() {
                        cx.streams().common.has_more_input = false;
                    }
                    self.on_read(&mut own_channel::<H, S>(cx, key), state, message)
                        .or_else(|error| cx.excuse(key, error))?;
                }
                None if input.has_skipped() => {
                    batch.had_message = true;
                    self.event(cx, state, key, Event::FrameSkipped)?;
                }
                None if taken > 0 || input.made_message() => {}
                None if shown.len() < most_shown => return Ok(Stopped::NeedsMore),
                None => return Err(Error::FrameTooLong { limit: batch.max_frame }.into()),
            }
            if !batch.bytes.is_empty()
                && cx.must_yield(batch.slice)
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
        let passed = match H::Codec::HAS_STAGES {
            false => Some(event),
            true => cx.run_stages(key, |pipeline, output| {
                typed::<H::Codec>(pipeline).event(event, output)
            })?,
        };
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
        _ = cx.guard(std::any::type_name::<H::Codec>(), |cx| {
            if let Some(entry) = cx.entry(key) {
                typed::<H::Codec>(&mut entry.conn.pipeline.value).closed(&reason);
            }
        });
        self.on_close(&mut own_channel::<H, S>(cx, key), state, reason);
    }
}
