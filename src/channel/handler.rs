//! The user's end of a channel, and how the loop holds it without knowing its type.

use std::any::Any;
use std::io;

use super::Channel;
use super::read::Decoded;
use crate::event_loop::Context;
use crate::pipeline::{CloseReason, Event, Input, Pipeline, ScratchBuffers, Timeout};
use crate::sys::AnyBox;
use crate::table::Key;
use crate::wire::Output;

/// The outbound message of the handler `H`.
pub(crate) type Out<H, S> = <<H as Handler<S>>::Codec as Pipeline>::Out;

/// What a stream channel does, on a loop whose state is `S`.
///
/// No callback runs inside another: what one does to any channel is noticed later. An error from a
/// callback goes to [`on_error`](Self::on_error) and closes the channel; a panic aborts it. After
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

    /// The last message of a batch has been delivered.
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
    /// crossing is told, so [`Channel::is_writable`] may have changed again since.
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

    /// Somebody has called [`Channel::notify`] or [`ChannelHandle::notify`](super::ChannelHandle::notify).
    fn on_user_event(
        &mut self,
        ch: &mut Channel<'_, Out<Self, S>, S>,
        state: &mut S,
        event: Box<dyn Any>,
    ) -> io::Result<()> {
        Ok(())
    }

    /// [`Channel::move_to`] is done, and the channel has a new id. It is on its old loop again if
    /// the other had shut down.
    fn on_moved(&mut self, ch: &mut Channel<'_, Out<Self, S>, S>, state: &mut S) -> io::Result<()> {
        Ok(())
    }

    /// The loop is shutting down. By default this closes the channel; a handler in mid-request may
    /// finish first, until the shutdown's timeout. Requests that have been read, and are waiting
    /// behind full replies, an offloaded job or [`Channel::pause_for_reply`], are delivered before
    /// this. Those behind a plain pause are not.
    fn on_drain(&mut self, ch: &mut Channel<'_, Out<Self, S>, S>, state: &mut S) -> io::Result<()> {
        ch.close();
        Ok(())
    }

    /// The pipeline or a callback has failed, and the channel is about to close. What is written
    /// here, such as the protocol's error reply, still goes out. A failure of the socket or of a connect
    /// comes only to [`on_close`](Self::on_close).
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

impl AnyPipeline {
    pub(super) fn new<P: Pipeline>(pipeline: P) -> AnyPipeline {
        let encoder = || const { &(encode::<P> as Encode<P::Out>) } as &dyn Any;
        AnyPipeline { value: AnyBox::new(pipeline), encoder }
    }
}

#[inline]
fn encode<P: Pipeline>(
    pipeline: &mut AnyBox,
    message: &P::Out,
    output: &mut Output<'_>,
) -> io::Result<()> {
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

pub(super) trait AnyHandler<S>: Any {
    fn name(&self) -> &'static str;

    /// Decodes and delivers `bytes`, until they run out or the channel may not go on.
    fn deliver(
        &mut self,
        cx: &mut Context<S>,
        state: &mut S,
        key: Key,
        bytes: &[u8],
        is_last: bool,
        scratch: &mut ScratchBuffers,
    ) -> io::Result<Decoded>;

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
        mut bytes: &[u8],
        is_last: bool,
        scratch: &mut ScratchBuffers,
    ) -> io::Result<Decoded> {
        let mut had_message = false;
        loop {
            let mut input = Input::new(bytes, is_last, scratch);
            let Some(message) =
                cx.channels().run_decoder::<H::Codec, _>(key, |pipeline, output| {
                    typed::<H::Codec>(pipeline).inbound(&mut input, output)
                })
            else {
                return Ok(Decoded { left: bytes.len(), had_message, needs_more: false });
            };
            let left = input.bytes().len();
            match message? {
                Some(message) => {
                    had_message = true;
                    cx.channels().common.has_more_input = left > 0;
                    self.on_read(&mut own_channel::<H, S>(cx, key), state, message)
                        .or_else(|error| cx.excuse(key, error))?;
                }
                None if left < bytes.len() || input.made_message() => {}
                None => return Ok(Decoded { left, had_message, needs_more: true }),
            }
            bytes = &bytes[bytes.len() - left..];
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
            true => cx.channels().run_stages(key, |pipeline, output| {
                typed::<H::Codec>(pipeline).event(event, output)
            })?,
        };
        let ch = &mut own_channel::<H, S>(cx, key);
        match passed {
            None => Ok(()),
            Some(Event::Open) => self.on_open(ch, state),
            Some(Event::Handshake) => self.on_handshake(ch, state),
            Some(Event::ReadComplete) => self.on_read_complete(ch, state),
            Some(Event::Writability(is_writable)) => self.on_writability(ch, state, is_writable),
            Some(Event::Sent(tag)) => self.on_sent(ch, state, tag),
            Some(Event::EndOfInput) => self.on_end_of_input(ch, state),
            Some(Event::Timer) => self.on_timer(ch, state),
            Some(Event::Timeout(timeout)) => self.on_timeout(ch, state, timeout),
            Some(Event::User(event)) => self.on_user_event(ch, state, event),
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
