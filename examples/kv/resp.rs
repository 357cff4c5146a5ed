//! RESP, the Redis protocol: requests as arrays of bulk strings, or typed inline.

use std::io::{self, Write};
use std::ops::Range;

use netloop::{Bytes, Codec, Input, Output};

const LONGEST_LINE: usize = 64 * 1024;
const LONGEST_REQUEST: usize = 15 << 20;
const MOST_ARGUMENTS: usize = 64 * 1024;

/// A command's name and its arguments.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    bytes: &'a [u8],
    /// The start and end of each word, as 32-bit numbers.
    bounds: std::slice::ChunksExact<'a, u8>,
}

impl<'a> Iterator for Request<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let bounds = u64::from_ne_bytes(self.bounds.next()?.try_into().ok()?);
        Some(&self.bytes[(bounds >> 32) as usize..bounds as u32 as usize])
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.bounds.size_hint()
    }
}

impl ExactSizeIterator for Request<'_> {}

pub enum Reply {
    Status(&'static str),
    Error(String),
    Integer(i64),
    Bulk(Option<Bytes>),
}

/// Keeps its place in a request that has not all arrived, so that each byte is parsed once.
#[derive(Default)]
pub struct Resp {
    words: Vec<Range<usize>>,
    /// How many words the array has, once its header is read.
    expected: Option<usize>,
    parsed: usize,
    searched: usize,
}

fn protocol_error(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("Protocol error: {cause}"))
}

impl Resp {
    /// Returns the line at `self.parsed` without its ending, and where the next begins.
    fn line<'a>(&mut self, bytes: &'a [u8]) -> io::Result<Option<(&'a [u8], usize)>> {
        let from = self.searched.max(self.parsed);
        let end = bytes[from..].iter().position(|&byte| byte == b'\n').map(|found| from + found);
        self.searched = end.unwrap_or(bytes.len());
        if self.searched - self.parsed > LONGEST_LINE {
            return Err(protocol_error("too big inline request"));
        }
        Ok(end.map(|end| (bytes[self.parsed..end].trim_ascii_end(), end + 1)))
    }

    /// Returns whether the request is whole.
    fn parse(&mut self, bytes: &[u8]) -> io::Result<bool> {
        while self.expected.is_none_or(|expected| self.words.len() < expected) {
            let Some((line, next)) = self.line(bytes)? else { return Ok(false) };
            self.parsed = match (self.expected, line) {
                (None, [b'*', digits @ ..]) => {
                    // A negative count is no request, like an empty line.
                    let count = integer(digits).and_then(|count| count.max(0).try_into().ok());
                    let count = count.filter(|&count| count <= MOST_ARGUMENTS);
                    self.expected =
                        Some(count.ok_or_else(|| protocol_error("invalid multibulk length"))?);
                    next
                }
                (None, line) => {
                    self.split_inline(line)?;
                    self.expected = Some(self.words.len());
                    next
                }
                (Some(_), [b'$', digits @ ..]) => {
                    let len =
                        number(digits).filter(|&len| len <= LONGEST_REQUEST.saturating_sub(next));
                    let end = next + len.ok_or_else(|| protocol_error("invalid bulk length"))?;
                    match bytes.get(end..end + 2) {
                        None => return Ok(false),
                        Some(b"\r\n") => self.words.push(next..end),
                        Some(_) => return Err(protocol_error("expected CRLF after a bulk string")),
                    }
                    end + 2
                }
                (Some(_), _) => return Err(protocol_error("expected '$'")),
            };
        }
        Ok(true)
    }

    /// Words are separated by spaces. Quotes keep spaces in a word; there are no escapes.
    fn split_inline(&mut self, line: &[u8]) -> io::Result<()> {
        let mut at = 0;
        while let Some(skipped) = line[at..].iter().position(|byte| !byte.is_ascii_whitespace()) {
            let (start, first) = (at + skipped, line[at + skipped]);
            let is_quoted = first == b'"' || first == b'\'';
            let start = start + usize::from(is_quoted);
            let is_end =
                |byte: &u8| if is_quoted { *byte == first } else { byte.is_ascii_whitespace() };
            let end = match line[start..].iter().position(is_end) {
                None if is_quoted => return Err(protocol_error("unbalanced quotes in request")),
                found => found.map_or(line.len(), |len| start + len),
            };
            if is_quoted && line[start..end].contains(&b'\\') {
                return Err(protocol_error("escapes are not supported in an inline request"));
            }
            self.words.push(start..end);
            at = end + usize::from(is_quoted);
        }
        Ok(())
    }
}

/// Redis takes a number only as it would print it: no plus sign, leading zero or space.
pub fn integer(text: &[u8]) -> Option<i64> {
    let is_canonical = matches!(text, b"0" | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]);
    str::from_utf8(text).ok()?.parse().ok().filter(|_| is_canonical)
}

fn number(digits: &[u8]) -> Option<usize> {
    integer(digits)?.try_into().ok()
}

impl Codec for Resp {
    type In<'a> = Request<'a>;
    type Out = Reply;

    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<Request<'a>>> {
        if !self.parse(input.bytes())? {
            return Ok(None);
        }
        let bounds = input.scratch().buffer();
        for word in self.words.drain(..) {
            bounds.extend(((word.start as u64) << 32 | word.end as u64).to_ne_bytes());
        }
        self.words.shrink_to(16);
        (self.expected, self.searched) = (None, 0);
        let bytes = input.take(std::mem::take(&mut self.parsed));
        // An empty line is no request.
        Ok(bytes
            .map(|bytes| Request { bytes, bounds: bounds.chunks_exact(8) })
            .filter(|r| r.len() > 0))
    }

    fn encode(&mut self, reply: &Reply, output: &mut Output<'_>) -> io::Result<()> {
        match reply {
            Reply::Status(status) => output.put_all([b"+", status.as_bytes(), b"\r\n"]),
            Reply::Error(cause) => write!(output, "-ERR {}\r\n", cause.replace(['\r', '\n'], " "))?,
            Reply::Integer(number) => write!(output, ":{number}\r\n")?,
            Reply::Bulk(None) => output.put(b"$-1\r\n"),
            Reply::Bulk(Some(value)) => {
                write!(output, "${}\r\n", value.len())?;
                output.put_shared(value.clone());
                output.put(b"\r\n");
            }
        }
        Ok(())
    }
}
