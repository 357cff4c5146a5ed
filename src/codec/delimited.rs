//! Frames that end at a marker.

use std::io;

use memchr::memmem::Finder;

use crate::error::{Error, invalid};
use crate::pipeline::{Codec, Input};
use crate::wire::Output;

const DEFAULT_MAX: usize = 64 * 1024;

/// Where to go on searching, given how far the last call came.
#[inline]
fn unsearched_from(input: &Input<'_>, searched: usize) -> usize {
    if input.is_replaced() { 0 } else { searched.min(input.bytes().len()) }
}

/// Lines that end in LF or CRLF. A message is a line without its ending.
///
/// Writing a line adds LF. A line that holds an LF is refused, so that one user's text cannot pass
/// for two messages; a CR at its end becomes part of the ending. Input that ends inside a line is
/// an [`Error::PartialFrame`].
#[derive(Clone, Debug)]
pub struct Lines {
    max: usize,
    /// How much of the input is known to hold no LF.
    searched: usize,
    writes_crlf: bool,
}

impl Lines {
    /// Reads lines of up to `bytes`, not counting the ending. The default is 64 KiB.
    pub fn max(bytes: usize) -> Lines {
        Lines { max: bytes, searched: 0, writes_crlf: false }
    }

    /// Ends written lines with CRLF.
    #[must_use]
    pub fn crlf(mut self) -> Lines {
        self.writes_crlf = true;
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
        let from = unsearched_from(input, self.searched);
        let end = memchr::memchr(b'\n', &bytes[from..]).map(|found| from + found);
        let line = &bytes[..end.unwrap_or(bytes.len())];
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        if line.len() > self.max {
            return Err(Error::FrameTooLong { limit: self.max }.into());
        }
        self.searched = if end.is_some() { 0 } else { bytes.len() };
        Ok(end.and_then(|end| input.take(end + 1)).map(|_| line))
    }

    #[inline]
    fn encode(&mut self, line: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        if memchr::memchr(b'\n', line).is_some() {
            return Err(invalid("a line to be written holds a line feed"));
        }
        match self.writes_crlf {
            true => output.put_all([line, b"\r\n"]),
            false => output.put_all([line, b"\n"]),
        }
        Ok(())
    }
}

/// Frames that end in a sequence of bytes. A message is a frame without it.
///
/// Writing a message adds the delimiter. One that the reader would split elsewhere is refused.
#[derive(Clone, Debug)]
pub struct Delimited {
    /// Shared between clones: it is larger than a whole channel.
    delimiter: std::sync::Arc<Finder<'static>>,
    max: usize,
    /// How many positions of the input are known not to begin a delimiter.
    searched: usize,
}

impl Delimited {
    /// Reads frames of up to `max` bytes, not counting the delimiter.
    ///
    /// # Panics
    ///
    /// `delimiter` is empty.
    pub fn new(delimiter: &[u8], max: usize) -> Delimited {
        assert!(!delimiter.is_empty(), "a delimiter cannot be empty");
        Delimited { delimiter: Finder::new(delimiter).into_owned().into(), max, searched: 0 }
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
        let from = unsearched_from(input, self.searched);
        let end = self.find(&bytes[from..]).map(|found| from + found);
        let shortest_frame = end.unwrap_or(bytes.len().saturating_sub(width - 1));
        if shortest_frame > self.max {
            return Err(Error::FrameTooLong { limit: self.max }.into());
        }
        self.searched = if end.is_some() { 0 } else { shortest_frame };
        Ok(end.and_then(|end| Some(&input.take(end + width)?[..end])))
    }

    #[inline]
    fn encode(&mut self, frame: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        if self.find(frame).is_some() || self.overlaps_end(frame) {
            return Err(invalid("a frame to be written holds the delimiter"));
        }
        output.put_all([frame, self.delimiter.needle()]);
        Ok(())
    }
}
