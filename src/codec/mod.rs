//! Ready-made codecs and stages.
//!
//! Each codec that frames has a maximum frame, and refuses a longer one with
//! [`Error::FrameTooLong`](crate::Error::FrameTooLong) as soon as it can tell. With `skip_too_long` it
//! throws that frame away instead, holding none of it, and the channel goes on.

mod delimited;
mod length;
mod stages;
mod too_long;

use std::io;

pub use self::delimited::{Delimited, Lines};
pub use self::length::{FixedLength, LengthField, VarintLength};
pub use self::stages::{Logged, Utf8};
use crate::pipeline::{Codec, Input};
use crate::wire::Output;

/// No framing: each message is whatever bytes have arrived.
#[derive(Clone, Copy, Debug, Default)]
pub struct Raw;

impl Codec for Raw {
    type In<'a> = &'a [u8];
    type Out = [u8];
    const FAILS_ONLY_BEFORE_PUT: bool = true;

    #[inline]
    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        Ok(input.take(input.bytes().len().max(1)))
    }

    #[inline]
    fn encode(&mut self, bytes: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        output.put(bytes);
        Ok(())
    }
}
