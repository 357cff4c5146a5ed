//! What stands between a socket and its handler:
//!
//! ```text
//! socket <-> byte layers <-> codec <-> stages <-> handler
//! ```
//!
//! Layers are added at run time. The codec and its stages are composed at compile time, so a
//! mismatch is a type error and a hop costs nothing.

mod event;
mod input;
mod layer;
mod stage;
#[cfg(feature = "rustls")]
mod tls;

use std::io;

pub use self::event::{CloseReason, Event, HangUp, Timeout};
pub(crate) use self::input::ScratchBuffers;
pub use self::input::{Input, Scratch};
pub use self::layer::Layer;
pub(crate) use self::layer::Layers;
pub use self::stage::{Sink, Stage, Staged};
#[cfg(feature = "rustls")]
pub use self::tls::Tls;
use crate::wire::Output;

/// Turns bytes into messages, and messages into bytes.
///
/// ```
/// use std::io;
/// use netloop::{Codec, Input, Output};
///
/// /// Big-endian 32-bit numbers.
/// struct Numbers;
///
/// impl Codec for Numbers {
///     type In<'a> = u32;
///     type Out = u32;
///
///     fn decode(&mut self, input: &mut Input<'_>) -> io::Result<Option<u32>> {
///         Ok(input.take(4).map(|b| u32::from_be_bytes([b[0], b[1], b[2], b[3]])))
///     }
///
///     fn encode(&mut self, number: &u32, output: &mut Output<'_>) -> io::Result<()> {
///         output.put(&number.to_be_bytes());
///         Ok(())
///     }
/// }
/// ```
pub trait Codec: 'static {
    /// An inbound message. It may borrow the input, but never the codec.
    type In<'a>;
    /// An outbound message.
    type Out: ?Sized + 'static;

    /// A promise that [`encode`](Self::encode) never fails once it has put anything. A large message
    /// can then go to the socket without being copied first, which saves about 5% at 16 KiB. If the
    /// promise is broken after bytes have left, the channel fails.
    const FAILS_ONLY_BEFORE_PUT: bool = false;

    /// Takes one message from the front of `input`, or returns `None` if more bytes are needed.
    ///
    /// Bytes that are not taken come again, with more after them; remember how far you have looked,
    /// so that a slow sender does not cost quadratic time, and forget it when they
    /// [are replaced](Input::is_replaced). After taking bytes and returning `None`,
    /// it is called again at once. Bytes left over at the end of the input are an
    /// [`Error::PartialFrame`](crate::Error::PartialFrame).
    ///
    /// # Errors
    ///
    /// An error goes to [`Handler::on_error`](crate::Handler::on_error), and closes the channel.
    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<Self::In<'a>>>;

    /// Puts the bytes of one message.
    ///
    /// # Errors
    ///
    /// An error goes to the writer, and what was put is taken back.
    fn encode(&mut self, message: &Self::Out, output: &mut Output<'_>) -> io::Result<()>;
}

mod sealed {
    pub trait Sealed {}
}

/// A [`Codec`] with any number of [`Stage`]s after it.
///
/// A stage only fits where the types agree:
///
/// ```compile_fail,E0271
/// use netloop::codec::{Lines, Utf8};
/// use netloop::Pipeline;
///
/// Lines::default().then(Utf8).then(Utf8);
/// ```
pub trait Pipeline: sealed::Sealed + Sized + 'static {
    /// What comes out of its end, for the handler.
    type In<'a>;
    /// What the handler writes.
    type Out: ?Sized + 'static;

    /// Adds a stage at the handler's end.
    fn then<T: Stage<Self>>(self, stage: T) -> Staged<Self, T> {
        Staged { before: self, stage }
    }

    #[doc(hidden)]
    const HAS_STAGES: bool = false;

    #[doc(hidden)]
    const MAY_SEND_DIRECTLY: bool;

    #[doc(hidden)]
    fn inbound<'a>(
        &mut self,
        input: &mut Input<'a>,
        output: &mut Output<'_>,
    ) -> io::Result<Option<Self::In<'a>>>;

    #[doc(hidden)]
    fn outbound(&mut self, message: &Self::Out, output: &mut Output<'_>) -> io::Result<()>;

    #[doc(hidden)]
    #[inline]
    fn event(&mut self, event: Event, _: &mut Output<'_>) -> io::Result<Option<Event>> {
        Ok(Some(event))
    }

    #[doc(hidden)]
    fn closed(&mut self, _: &CloseReason) {}
}

impl<C: Codec> sealed::Sealed for C {}

impl<C: Codec> Pipeline for C {
    type In<'a> = C::In<'a>;
    type Out = C::Out;
    const MAY_SEND_DIRECTLY: bool = C::FAILS_ONLY_BEFORE_PUT;

    #[inline(always)]
    fn inbound<'a>(
        &mut self,
        input: &mut Input<'a>,
        _: &mut Output<'_>,
    ) -> io::Result<Option<C::In<'a>>> {
        self.decode(input)
    }

    #[inline(always)]
    fn outbound(&mut self, message: &C::Out, output: &mut Output<'_>) -> io::Result<()> {
        self.encode(message, output)
    }
}
