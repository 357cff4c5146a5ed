//! Frames that end at a marker.

use std::io;

use memchr::memmem::Finder;

use super::too_long::TooLong;
use crate::error::invalid;
use crate::pipeline::{Codec, Input};
use crate::wire::Output;

const DEFAULT_MAX: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Position {
    InFrame,
    InSkippedFrame,
}

/// What the two codecs share: all but finding the delimiter.
#[derive(Clone, Debug)]
struct Framing {
    max: usize,
    /// How many positions of the input are known not to begin a delimiter.
    searched: usize,
    position: Position,
    too_long: TooLong,
    keeps_delimiter: bool,
    allows_unterminated: bool,
}

/// What a search has found.
struct Search {
    /// The frame's length; without an `end`, the least that it can be.
    len: usize,
    /// Where the frame's delimiter ends, if it has come.
    end: Option<usize>,
}

impl Framing {
    fn new(max: usize) -> Framing {
        let (position, too_long) = (Position::InFrame, TooLong::Fails);
        Framing {
            max,
            searched: 0,
            position,
            too_long,
            keeps_delimiter: false,
            allows_unterminated: false,
        }
    }

    /// Where to go on searching.
    #[inline]
    fn unsearched_from(&self, input: &Input<'_>) -> usize {
        if input.is_replaced() { 0 } else { self.searched.min(input.bytes().len()) }
    }

    #[inline(always)]
    fn take<'a>(&mut self, input: &mut Input<'a>, found: Search) -> io::Result<Option<&'a [u8]>> {
        let (len, end) = match found.end {
            Some(end) if found.len <= self.max && self.position == Position::InFrame => {
                self.searched = 0;
                (if self.keeps_delimiter { end } else { found.len }, end)
            }
            _ if self.has_last_frame(input, found)? => {
                (input.bytes().len(), input.bytes().len().max(1))
            }
            _ => return Ok(None),
        };
        Ok(input.take(end).map(|frame| &frame[..len]))
    }

    /// Deals with all but a whole frame of a proper length. Returns whether the input is a last frame with no
    /// delimiter. If it returned the frame itself, the usual one would pass through memory too.
    fn has_last_frame(&mut self, input: &mut Input<'_>, found: Search) -> io::Result<bool> {
        let all = input.bytes().len();
        let is_whole = found.end.is_none() && input.is_last() && self.allows_unterminated;
        let len = if is_whole { all } else { found.len };
        self.searched = 0;
        if self.position == Position::InFrame {
            if len <= self.max && is_whole {
                return Ok(true);
            } else if len <= self.max {
                self.searched = len;
                return Ok(false);
            }
            self.too_long.meet(self.max, input)?;
        }
        self.position =
            if found.end.is_some() { Position::InFrame } else { Position::InSkippedFrame };
        input.take(found.end.unwrap_or(if input.is_last() { all } else { len }));
        Ok(false)
    }
}

/// Lines that end in LF or CRLF. A message is a line without its ending.
///
/// Writing a line adds LF. A line that holds an LF is refused, so that one user's text cannot pass
/// for two messages; a CR at its end becomes part of the ending.
#[derive(Clone, Debug)]
pub struct Lines {
    framing: Framing,
    writes_crlf: bool,
}

impl Lines {
    /// Reads lines of up to `bytes`, not counting the ending. The default is 64 KiB.
    pub fn max(bytes: usize) -> Lines {
        Lines { framing: Framing::new(bytes), writes_crlf: false }
    }

    /// Ends written lines with CRLF.
    #[must_use]
    pub fn crlf(mut self) -> Lines {
        self.writes_crlf = true;
        self
    }

    /// Leaves the ending in each message. A written line gets an ending only if it has none.
    #[must_use]
    pub fn keep_delimiter(mut self) -> Lines {
        self.framing.keeps_delimiter = true;
        self
    }

    /// Takes what a clean end of the input leaves as a last message, though it has no ending. By default
    /// that is an [`Error::PartialFrame`](crate::Error::PartialFrame).
    #[must_use]
    pub fn allow_unterminated(mut self) -> Lines {
        self.framing.allows_unterminated = true;
        self
    }

    /// Throws a frame that is too long away, and tells the handler's
    /// [`on_frame_skipped`](crate::Handler::on_frame_skipped). By default it fails the channel.
    #[must_use]
    pub fn skip_too_long(mut self) -> Lines {
        self.framing.too_long = TooLong::IsSkipped;
        self
    }
}

impl Default for Lines {
    fn default() -> Lines {
        Lines::max(DEFAULT_MAX)
    }
}

impl Codec for Lines {
    type In<'a> = &'a [u8];
    type Out = [u8];
    const FAILS_ONLY_BEFORE_PUT: bool = true;

    #[inline]
    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        let bytes = input.bytes();
        let from = self.framing.unsearched_from(input);
        let end = memchr::memchr(b'\n', &bytes[from..]).map(|found| from + found);
        let line = &bytes[..end.unwrap_or(bytes.len())];
        let len = line.strip_suffix(b"\r").unwrap_or(line).len();
        self.framing.take(input, Search { len, end: end.map(|end| end + 1) })
    }

    #[inline]
    fn encode(&mut self, line: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        match memchr::memchr(b'\n', line) {
            Some(at) if self.framing.keeps_delimiter && at + 1 == line.len() => output.put(line),
            Some(_) => return Err(invalid("a line to be written holds a line feed")),
            None if self.writes_crlf => output.put_all([line, b"\r\n"]),
            None => output.put_all([line, b"\n"]),
        }
        Ok(())
    }
}

/// Frames that end in a sequence of bytes. A message is a frame without it.
///
/// Writing a message adds the delimiter. A message that the reader would split elsewhere is refused.
#[derive(Clone, Debug)]
pub struct Delimited {
    /// Shared between clones: it is larger than a whole channel.
    delimiter: std::sync::Arc<Finder<'static>>,
    framing: Framing,
}

impl Delimited {
    /// Reads frames of up to `max` bytes, not counting the delimiter.
    ///
    /// # Panics
    ///
    /// `delimiter` is empty.
    pub fn new(delimiter: &[u8], max: usize) -> Delimited {
        assert!(!delimiter.is_empty(), "a delimiter cannot be empty");
        Delimited {
            delimiter: Finder::new(delimiter).into_owned().into(),
            framing: Framing::new(max),
        }
    }

    /// Leaves the delimiter in each message. A written message gets one only if it has none.
    #[must_use]
    pub fn keep_delimiter(mut self) -> Delimited {
        self.framing.keeps_delimiter = true;
        self
    }

    /// Takes what a clean end of the input leaves as a last message, though it has no delimiter. By default
    /// that is an [`Error::PartialFrame`](crate::Error::PartialFrame).
    #[must_use]
    pub fn allow_unterminated(mut self) -> Delimited {
        self.framing.allows_unterminated = true;
        self
    }

    /// Throws a frame that is too long away, and tells the handler's
    /// [`on_frame_skipped`](crate::Handler::on_frame_skipped). By default it fails the channel.
    #[must_use]
    pub fn skip_too_long(mut self) -> Delimited {
        self.framing.too_long = TooLong::IsSkipped;
        self
    }

    #[inline]
    fn find(&self, bytes: &[u8]) -> Option<usize> {
        match self.delimiter.needle() {
            // The finder would get there too, through two more calls for each frame.
            &[byte] => memchr::memchr(byte, bytes),
            _ => self.delimiter.find(bytes),
        }
    }

    /// Whether a delimiter would begin inside `frame` and end inside the delimiter after it.
    #[inline]
    fn overlaps_end(&self, frame: &[u8]) -> bool {
        let delimiter = self.delimiter.needle();
        (1..delimiter.len()).any(|split| {
            frame.ends_with(&delimiter[..split]) && delimiter.starts_with(&delimiter[split..])
        })
    }
}

impl Codec for Delimited {
    type In<'a> = &'a [u8];
    type Out = [u8];
    const FAILS_ONLY_BEFORE_PUT: bool = true;

    #[inline]
    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        let (bytes, width) = (input.bytes(), self.delimiter.needle().len());
        let from = self.framing.unsearched_from(input);
        let end = self.find(&bytes[from..]).map(|found| from + found);
        let len = end.unwrap_or(bytes.len().saturating_sub(width - 1));
        self.framing.take(input, Search { len, end: end.map(|end| end + width) })
    }

    #[inline]
    fn encode(&mut self, frame: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        let frame = match self.framing.keeps_delimiter {
            true => frame.strip_suffix(self.delimiter.needle()).unwrap_or(frame),
            false => frame,
        };
        if self.find(frame).is_some() || self.overlaps_end(frame) {
            return Err(invalid("a frame to be written holds the delimiter"));
        }
        output.put_all([frame, self.delimiter.needle()]);
        Ok(())
    }
}
