//! memcached's text protocol. Each key of a `get` is a request of its own, so back-pressure applies between them.

use std::io::{self, Write};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use netloop::{Bytes, Codec, Error, Input, Output};

pub const LONGEST_VALUE: usize = 1 << 20;
const LONGEST_KEY: usize = 250;
/// Of any command but `get`, whose keys may go on for ever.
const LONGEST_LINE: usize = 2048;
/// An expiry up to this many seconds counts from now, and a larger one from 1970.
const THIRTY_DAYS: i64 = 30 * 86_400;

pub const TOO_LARGE: Response = Response::Line("SERVER_ERROR object too large for cache");
const BAD_FORMAT: Response = Response::Line("CLIENT_ERROR bad command line format");
const UNKNOWN: Response = Response::Line("ERROR");

pub enum Request {
    Keyed {
        key: Vec<u8>,
        operation: Operation,
        is_quiet: bool,
    },
    FlushAll {
        at: Option<SystemTime>,
        is_quiet: bool,
    },
    /// It needs no shard.
    Answered(Response),
    Quit,
}

pub enum Operation {
    Get { with_cas: bool },
    Store { how: Store, value: Bytes, flags: u32, expires: Option<SystemTime> },
    Delete,
    Touch(Option<SystemTime>),
    Count { step: fn(u64, u64) -> u64, by: u64 },
}

pub enum Store {
    Set,
    Add,
    Replace,
    Append,
    Prepend,
    Cas(u64),
}

pub enum Response {
    Nothing,
    Line(&'static str),
    Number(u64),
    Value { key: Vec<u8>, flags: u32, value: Bytes, cas: Option<u64> },
    Stats,
}

impl Response {
    pub fn unless(self, is_quiet: bool) -> Response {
        if is_quiet { Response::Nothing } else { self }
    }
}

#[derive(Clone, Copy, Default)]
pub enum Text {
    #[default]
    AtCommand,
    AmongKeys {
        with_cas: bool,
    },
    /// In this many bytes of a value that was too large.
    Skipping(usize),
    SkippingLine,
}

pub fn number<T: FromStr>(word: &[u8]) -> Option<T> {
    str::from_utf8(word).ok()?.parse().ok()
}

fn expiry(word: &[u8]) -> Option<Option<SystemTime>> {
    let seconds = i64::from(number::<i32>(word)?);
    let base = if (1..=THIRTY_DAYS).contains(&seconds) {
        SystemTime::now()
    } else {
        SystemTime::UNIX_EPOCH
    };
    Some((seconds != 0).then(|| base + Duration::from_secs(seconds.max(0) as u64)))
}

/// `None` if a word is not what it should be.
fn parse_plain(name: &[u8], args: &[&[u8]], is_quiet: bool) -> Option<Request> {
    let keyed = |key: &[u8], operation| {
        (key.len() <= LONGEST_KEY).then(|| Request::Keyed {
            key: key.to_vec(),
            operation,
            is_quiet,
        })
    };
    let answer = |response: Response| Some(Request::Answered(response.unless(is_quiet)));
    match (name, args) {
        (b"delete", [key] | [key, b"0"]) => keyed(key, Operation::Delete),
        (b"touch", [key, time]) => keyed(key, Operation::Touch(expiry(time)?)),
        (b"incr" | b"decr", [key, by]) => {
            let step = if name == b"incr" { u64::wrapping_add } else { u64::saturating_sub };
            let Some(by) = number(by) else {
                return answer(Response::Line("CLIENT_ERROR invalid numeric delta argument"));
            };
            keyed(key, Operation::Count { step, by })
        }
        (b"flush_all", []) => Some(Request::FlushAll { at: None, is_quiet }),
        (b"flush_all", [time]) => Some(Request::FlushAll { at: expiry(time)?, is_quiet }),
        (b"verbosity", [level]) => number::<u32>(level).and(answer(Response::Line("OK"))),
        (b"verbosity", []) if is_quiet => answer(Response::Nothing),
        (b"version", []) if !is_quiet => answer(Response::Line("VERSION 1.4.0")),
        (b"stats", []) if !is_quiet => answer(Response::Stats),
        (b"quit", []) if !is_quiet => Some(Request::Quit),
        _ => Some(Request::Answered(UNKNOWN)),
    }
}

impl Text {
    fn next_key(&mut self, input: &mut Input<'_>, with_cas: bool) -> Option<Request> {
        input.take(input.bytes().iter().take_while(|byte| b" \r".contains(byte)).count());
        let bytes = input.bytes();
        match bytes.iter().take(LONGEST_KEY + 1).position(|byte| b" \r\n".contains(byte)) {
            None if bytes.len() <= LONGEST_KEY => None,
            None => {
                *self = Text::SkippingLine;
                input.take(LONGEST_KEY).and(Some(Request::Answered(BAD_FORMAT)))
            }
            Some(0) => {
                *self = Text::AtCommand;
                input.take(1).and(Some(Request::Answered(Response::Line("END"))))
            }
            Some(len) => {
                let (key, operation) = (input.take(len)?.to_vec(), Operation::Get { with_cas });
                Some(Request::Keyed { key, operation, is_quiet: false })
            }
        }
    }

    fn next_command(&mut self, input: &mut Input<'_>) -> io::Result<Option<Request>> {
        let bytes = &input.bytes()[..input.bytes().len().min(LONGEST_LINE)];
        let end = memchr::memchr(b'\n', bytes);
        let line = bytes[..end.unwrap_or(bytes.len())].trim_ascii_end();
        let mut words = line.split(|&byte| byte == b' ').filter(|word| !word.is_empty());
        let name = words.next().unwrap_or_default();
        if matches!(name, b"get" | b"gets") && words.clone().next().is_some() {
            input.take(line.len() - line.trim_ascii_start().len() + name.len());
            *self = Text::AmongKeys { with_cas: name == b"gets" };
            return Ok(None);
        }
        let Some(end) = end else {
            let is_too_long = bytes.len() == LONGEST_LINE;
            return if is_too_long {
                Err(Error::FrameTooLong { limit: LONGEST_LINE }.into())
            } else {
                Ok(None)
            };
        };
        let mut args: Vec<_> = words.collect();
        let is_quiet = args.pop_if(|last| *last == b"noreply").is_some();
        let how = match (name, &args[..]) {
            (b"set", [_, _, _, _]) => Some(Store::Set),
            (b"add", [_, _, _, _]) => Some(Store::Add),
            (b"replace", [_, _, _, _]) => Some(Store::Replace),
            (b"append", [_, _, _, _]) => Some(Store::Append),
            (b"prepend", [_, _, _, _]) => Some(Store::Prepend),
            (b"cas", [_, _, _, _, cas]) => number(cas).map(Store::Cas),
            _ => {
                input.take(end + 1);
                return Ok(
                    parse_plain(name, &args, is_quiet).or(Some(Request::Answered(BAD_FORMAT)))
                );
            }
        };
        Ok(self.next_value(input, end + 1, how, &args, is_quiet))
    }

    /// For a command whose value begins at `start`.
    fn next_value(
        &mut self,
        input: &mut Input<'_>,
        start: usize,
        how: Option<Store>,
        args: &[&[u8]],
        is_quiet: bool,
    ) -> Option<Request> {
        let refuse = |response: Response| Some(Request::Answered(response.unless(is_quiet)));
        let (key, len) = (args[0], number::<u32>(args[3]).filter(|&len| len < 1 << 31));
        let (Some(how), Some(flags), Some(expires), Some(len), ..=LONGEST_KEY) =
            (how, number(args[1]), expiry(args[2]), len.map(|len| len as usize), key.len())
        else {
            return input.take(start).and(refuse(BAD_FORMAT));
        };
        if len > LONGEST_VALUE {
            *self = Text::Skipping(len + 2);
            return input.take(start).and(refuse(TOO_LARGE));
        }
        let Some(value) = input.take(start + len + 2)?[start..].strip_suffix(b"\r\n") else {
            return refuse(Response::Line("CLIENT_ERROR bad data chunk"));
        };
        let operation =
            Operation::Store { how, value: Bytes::copy_from_slice(value), flags, expires };
        Some(Request::Keyed { key: key.to_vec(), operation, is_quiet })
    }
}

impl Codec for Text {
    type In<'a> = Request;
    type Out = Response;

    fn decode(&mut self, input: &mut Input<'_>) -> io::Result<Option<Request>> {
        let all = input.bytes().len();
        let (skipped, next) = match *self {
            Text::AtCommand => return self.next_command(input),
            Text::AmongKeys { with_cas } => return Ok(self.next_key(input, with_cas)),
            Text::Skipping(left) if left > all => (all, Text::Skipping(left - all)),
            Text::Skipping(left) => (left, Text::AtCommand),
            Text::SkippingLine => memchr::memchr(b'\n', input.bytes())
                .map_or((all, *self), |end| (end + 1, Text::AtCommand)),
        };
        input.take(skipped);
        *self = next;
        Ok(None)
    }

    fn encode(&mut self, response: &Response, output: &mut Output<'_>) -> io::Result<()> {
        match response {
            Response::Nothing => {}
            Response::Line(line) => output.put_all([line.as_bytes(), b"\r\n"]),
            Response::Number(number) => write!(output, "{number}\r\n")?,
            Response::Stats => write!(output, "STAT pid {}\r\nEND\r\n", std::process::id())?,
            Response::Value { key, flags, value, cas } => {
                output.put_all([b"VALUE ", key]);
                write!(output, " {flags} {}", value.len())?;
                cas.iter().try_for_each(|cas| write!(output, " {cas}"))?;
                output.put(b"\r\n");
                output.put_shared(value.clone());
                output.put(b"\r\n");
            }
        }
        Ok(())
    }
}
