//! Typed steps between the codec and the handler.

use std::{fmt, io};

use super::{CloseReason, Event, Input, Pipeline, Scratch, sealed};
use crate::wire::Output;

/// A step after the pipeline `P`, which may pass, change, drop or answer what goes by.
///
/// ```
/// use std::io;
/// use netloop::codec::Lines;
/// use netloop::{Pipeline, Scratch, Sink, Stage};
///
/// /// Answers pings, so that the handler never sees them.
/// struct Pong;
///
/// impl Stage<Lines> for Pong {
///     type In<'a> = &'a [u8];
///     type Out = [u8];
///
///     fn inbound<'a>(
///         &mut self,
///         line: &'a [u8],
///         _: &mut Scratch<'a>,
///         sink: &mut Sink<Lines>,
///     ) -> io::Result<Option<&'a [u8]>> {
///         if line == b"PING" { sink.write(b"PONG").map(|()| None) } else { Ok(Some(line)) }
///     }
///
///     fn outbound(&mut self, line: &[u8], sink: &mut Sink<Lines>) -> io::Result<()> {
///         sink.write(line)
///     }
/// }
///
/// let pipeline = Lines::default().then(Pong);
/// ```
pub trait Stage<P: Pipeline>: 'static {
    /// What it passes towards the handler.
    type In<'a>;
    /// What it takes from the handler's side.
    type Out: ?Sized + 'static;

    /// A promise that [`outbound`](Self::outbound) writes at most once, and never fails after that.
    /// See [`Codec::FAILS_ONLY_BEFORE_PUT`](crate::Codec::FAILS_ONLY_BEFORE_PUT).
    const FAILS_ONLY_BEFORE_PUT: bool = false;

    /// Returns what goes on towards the handler, if anything. An error closes the channel.
    fn inbound<'a>(
        &mut self,
        message: P::In<'a>,
        scratch: &mut Scratch<'a>,
        sink: &mut Sink<'_, '_, P>,
    ) -> io::Result<Option<Self::In<'a>>>;

    /// Converts `message`, and writes the result towards the socket. An error goes to the writer.
    fn outbound(&mut self, message: &Self::Out, sink: &mut Sink<'_, '_, P>) -> io::Result<()>;

    /// Returns the event that goes on towards the handler, if any. By default it passes.
    fn on_event(&mut self, event: Event, _sink: &mut Sink<'_, '_, P>) -> io::Result<Option<Event>> {
        Ok(Some(event))
    }

    /// Learns that the channel has closed, just before the handler does.
    fn on_close(&mut self, _reason: &CloseReason) {}
}

/// A stage's way towards the socket, through the part of the pipeline before it.
pub struct Sink<'a, 'o, P> {
    pipeline: &'a mut P,
    output: &'a mut Output<'o>,
}

impl<P: Pipeline> Sink<'_, '_, P> {
    /// Writes a message.
    #[inline]
    pub fn write(&mut self, message: &P::Out) -> io::Result<()> {
        self.pipeline.outbound(message, self.output)
    }
}

impl<P> fmt::Debug for Sink<'_, '_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sink").finish_non_exhaustive()
    }
}

/// The pipeline `P` with the stage `T` after it, as [`Pipeline::then`] makes it.
#[derive(Clone, Debug, Default)]
pub struct Staged<P, T> {
    /// The part nearer the socket.
    pub before: P,
    /// The stage.
    pub stage: T,
}

impl<P: Pipeline, T: Stage<P>> sealed::Sealed for Staged<P, T> {}

impl<P: Pipeline, T: Stage<P>> Pipeline for Staged<P, T> {
    type In<'a> = T::In<'a>;
    type Out = T::Out;
    const HAS_STAGES: bool = true;
    const MAY_SEND_DIRECTLY: bool = P::MAY_SEND_DIRECTLY && T::FAILS_ONLY_BEFORE_PUT;

    #[inline]
    fn inbound<'a>(
        &mut self,
        input: &mut Input<'a>,
        output: &mut Output<'_>,
    ) -> io::Result<Option<T::In<'a>>> {
        let Some(message) = self.before.inbound(input, output)? else { return Ok(None) };
        let mut sink = Sink { pipeline: &mut self.before, output };
        let passed = self.stage.inbound(message, input.scratch(), &mut sink)?;
        input.note_message();
        Ok(passed)
    }

    #[inline]
    fn outbound(&mut self, message: &T::Out, output: &mut Output<'_>) -> io::Result<()> {
        self.stage.outbound(message, &mut Sink { pipeline: &mut self.before, output })
    }

    #[inline]
    fn event(&mut self, event: Event, output: &mut Output<'_>) -> io::Result<Option<Event>> {
        let Some(event) = self.before.event(event, output)? else { return Ok(None) };
        self.stage.on_event(event, &mut Sink { pipeline: &mut self.before, output })
    }

    fn closed(&mut self, reason: &CloseReason) {
        self.before.closed(reason);
        self.stage.on_close(reason);
    }
}
