//! Frames whose length is known before their end.

use std::io;

use arrayvec::ArrayVec;

use super::too_long::TooLong;
use crate::error::{Error, invalid};
use crate::pipeline::{Codec, Input};
use crate::wire::Output;

const DEFAULT_MAX: usize = 8 << 20;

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

/// What follows a length, however that is written.
#[derive(Clone, Copy, Debug)]
struct Body {
    max: usize,
    too_long: TooLong,
    /// What is still to come of a frame that is being skipped.
    to_skip: u64,
}

impl Body {
    fn new(max: usize) -> Body {
        Body { max, too_long: TooLong::Fails, to_skip: 0 }
    }

    /// Takes `len` bytes, and the `width` of their length before them.
    #[inline]
    fn take<'a>(
        &mut self,
        input: &mut Input<'a>,
        width: usize,
        len: u64,
    ) -> io::Result<Option<&'a [u8]>> {
        match usize::try_from(len) {
            Ok(len) if len <= self.max => {
                Ok(input.take(len.saturating_add(width)).map(|frame| &frame[width..]))
            }
            _ => {
                self.too_long.meet(self.max, input)?;
                input.take(width);
                self.to_skip = len;
                Ok(None)
            }
        }
    }

    #[cold]
    fn skip<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        let count = self.to_skip.min(input.bytes().len() as u64);
        input.take(count as usize);
        self.to_skip -= count;
        Ok(None)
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
    body: Body,
    width: u8,
    is_little_endian: bool,
    counts_itself: bool,
}

impl LengthField {
    /// Reads and writes messages of up to `bytes`.
    pub fn max(bytes: usize) -> LengthField {
        LengthField {
            body: Body::new(bytes),
            width: 4,
            is_little_endian: false,
            counts_itself: false,
        }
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

    /// Throws a frame that is too long away, and tells the handler's
    /// [`on_frame_skipped`](crate::Handler::on_frame_skipped). By default it fails the channel.
    pub fn skip_too_long(mut self) -> LengthField {
        self.body.too_long = TooLong::IsSkipped;
        self
    }

    fn overhead(&self) -> u64 {
        if self.counts_itself { self.width.into() } else { 0 }
    }
}

impl Default for LengthField {
    fn default() -> LengthField {
        LengthField::max(DEFAULT_MAX)
    }
}

impl Codec for LengthField {
    type In<'a> = &'a [u8];
    type Out = [u8];
    const FAILS_ONLY_BEFORE_PUT: bool = true;

    #[inline]
    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        if self.body.to_skip > 0 {
            return self.body.skip(input);
        }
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
        self.body.take(input, width, len)
    }

    #[inline]
    fn encode(&mut self, message: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        let width = usize::from(self.width);
        let (value, largest) =
            (message.len() as u64 + self.overhead(), u64::MAX >> (64 - 8 * width));
        if message.len() > self.body.max || value > largest {
            let longest = (largest - self.overhead()).try_into().unwrap_or(usize::MAX);
            return Err(Error::FrameTooLong { limit: self.body.max.min(longest) }.into());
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

/// The most bytes that a 64-bit varint takes.
const LONGEST_VARINT: usize = 10;

/// Frames that begin with their length as a varint, as delimited Protocol Buffers do: seven bits in each
/// byte from the lowest up, with the top bit set in all but the last. A message is a frame without it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct VarintLength {
    body: Body,
}

impl VarintLength {
    /// Reads and writes messages of up to `bytes`. The default is 8 MiB.
    pub fn max(bytes: usize) -> VarintLength {
        VarintLength { body: Body::new(bytes) }
    }

    /// Throws a frame that is too long away, and tells the handler's
    /// [`on_frame_skipped`](crate::Handler::on_frame_skipped). By default it fails the channel.
    pub fn skip_too_long(mut self) -> VarintLength {
        self.body.too_long = TooLong::IsSkipped;
        self
    }
}

impl Default for VarintLength {
    fn default() -> VarintLength {
        VarintLength::max(DEFAULT_MAX)
    }
}

impl Codec for VarintLength {
    type In<'a> = &'a [u8];
    type Out = [u8];

    const FAILS_ONLY_BEFORE_PUT: bool = true;

    #[inline]
    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        if self.body.to_skip > 0 {
            return self.body.skip(input);
        }
        let mut len = 0;
        for (index, &byte) in input.bytes().iter().enumerate() {
            if index == LONGEST_VARINT - 1 && byte > 1 {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    "a varint length is over 64 bits",
                ));
            }
            len |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                return self.body.take(input, index + 1, len);
            }
        }
        Ok(None)
    }

    #[inline]
    fn encode(&mut self, message: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        if message.len() > self.body.max {
            return Err(Error::FrameTooLong { limit: self.body.max }.into());
        }
        let (mut field, mut len) = (ArrayVec::<u8, LONGEST_VARINT>::new(), message.len());
        while len >= 0x80 {
            field.push(len as u8 | 0x80);
            len >>= 7;
        }
        field.push(len as u8);
        output.put_all([&field, message]);
        Ok(())
    }
}
