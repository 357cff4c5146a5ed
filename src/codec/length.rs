//! Frames whose length is known before their end.

use std::io;

use crate::error::{Error, invalid};
use crate::pipeline::{Codec, Input};
use crate::wire::Output;

/// Frames of one length. Writing a message of another is refused.
#[derive(Clone, Copy, Debug)]
pub struct FixedLength(usize);

impl FixedLength {
    /// Reads and writes frames of `bytes`.
    ///
    /// # Panics
    ///
    /// `bytes` is zero.
    pub fn new(bytes: usize) -> FixedLength {
        assert!(bytes > 0, "a fixed-length frame cannot be empty");
        FixedLength(bytes)
    }
}

impl Codec for FixedLength {
    type In<'a> = &'a [u8];
    type Out = [u8];
    const FAILS_ONLY_BEFORE_PUT: bool = true;

    #[inline]
    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        Ok(input.take(self.0))
    }

    #[inline]
    fn encode(&mut self, frame: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        if frame.len() != self.0 {
            return Err(invalid(format!("a frame must be {} bytes, not {}", self.0, frame.len())));
        }
        output.put(frame);
        Ok(())
    }
}

/// Frames that carry their own length. A message is a frame without the length field.
///
/// By default the field comes first, is four bytes wide and big-endian, and counts the bytes after
/// it, up to 8 MiB.
///
/// ```
/// use netloop::codec::LengthField;
///
/// // PostgreSQL's start-up message: the length counts its own four bytes too.
/// let codec = LengthField::max(10_000).counts_itself();
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LengthField {
    max: usize,
    width: u8,
    is_little_endian: bool,
    counts_itself: bool,
}

impl LengthField {
    /// Reads and writes messages of up to `bytes`.
    pub fn max(bytes: usize) -> LengthField {
        LengthField { max: bytes, width: 4, is_little_endian: false, counts_itself: false }
    }

    /// Sets the field's width.
    ///
    /// # Panics
    ///
    /// `bytes` is not from 1 to 8.
    pub fn width(mut self, bytes: u8) -> LengthField {
        assert!((1..=8).contains(&bytes), "a length field is from 1 to 8 bytes wide, not {bytes}");
        self.width = bytes;
        self
    }

    /// Makes the field little-endian.
    pub fn little_endian(mut self) -> LengthField {
        self.is_little_endian = true;
        self
    }

    /// Makes the length include the field's own width.
    pub fn counts_itself(mut self) -> LengthField {
        self.counts_itself = true;
        self
    }

    fn overhead(&self) -> u64 {
        if self.counts_itself { self.width.into() } else { 0 }
    }
}

impl Default for LengthField {
    fn default() -> LengthField {
        LengthField::max(8 << 20)
    }
}

impl Codec for LengthField {
    type In<'a> = &'a [u8];
    type Out = [u8];
    const FAILS_ONLY_BEFORE_PUT: bool = true;

    #[inline]
    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        let width = usize::from(self.width);
        let Some(field) = input.bytes().get(..width) else { return Ok(None) };
        let shift_in = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
        let value = match (input.bytes().first_chunk(), self.is_little_endian) {
            // One load is quicker than a loop.
            (Some(&word), true) => u64::from_le_bytes(word) & (u64::MAX >> (64 - 8 * width)),
            (Some(&word), false) => u64::from_be_bytes(word) >> (64 - 8 * width),
            (None, true) => field.iter().rfold(0, shift_in),
            (None, false) => field.iter().fold(0, shift_in),
        };
        let Some(len) = value.checked_sub(self.overhead()) else {
            let cause = format!("a length of {value} is shorter than its own field");
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        };
        match usize::try_from(len) {
            Ok(len) if len <= self.max => {
                Ok(input.take(len.saturating_add(width)).map(|frame| &frame[width..]))
            }
            _ => Err(Error::FrameTooLong { limit: self.max }.into()),
        }
    }

    #[inline]
    fn encode(&mut self, message: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        let width = usize::from(self.width);
        let (value, largest) =
            (message.len() as u64 + self.overhead(), u64::MAX >> (64 - 8 * width));
        if message.len() > self.max || value > largest {
            let longest = (largest - self.overhead()).try_into().unwrap_or(usize::MAX);
            return Err(Error::FrameTooLong { limit: self.max.min(longest) }.into());
        }
        let field = match self.is_little_endian {
            true => value.to_le_bytes(),
            false => (value << (64 - 8 * width)).to_be_bytes(),
        };
        match width {
            // A copy of a known length needs no call.
            4 => output.put_all([&field[..4], message]),
            _ => output.put_all([&field[..width], message]),
        }
        Ok(())
    }
}
