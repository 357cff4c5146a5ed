//! Just enough HTTP/1.1: request heads by `httparse`, with bodies skipped, and whole responses.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::SystemTime;
use std::{error, fmt, mem};

use netloop::{Codec, Input, Output};

const LONGEST_HEAD: usize = 16 * 1024;
const MOST_HEADERS: usize = 100;
const LONGEST_BODY: usize = 1 << 20;

#[derive(Debug)]
pub struct Request<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub keep_alive: bool,
}

/// A status line's code and reason. As an error, it is the answer to a request that cannot be read.
#[derive(Clone, Copy, Debug)]
pub struct Status(pub &'static str);

pub const BAD_REQUEST: Status = Status("400 Bad Request");
const HEAD_TOO_LARGE: Status = Status("431 Request Header Fields Too Large");

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl error::Error for Status {}

pub enum Body {
    Text(&'static str),
    File(Arc<File>, u64),
}

pub struct Response {
    pub status: Status,
    pub body: Body,
    pub is_head_only: bool,
    pub keep_alive: bool,
}

#[derive(Default)]
pub struct Http {
    /// How much of an unfinished head has been looked at.
    searched: usize,
    body_left: usize,
    /// Whether the request that was begun last is a `HEAD`, whose answer has no body even if it is an error.
    pub is_head: bool,
}

impl Http {
    fn parse<'a>(&mut self, input: &mut Input<'a>) -> Result<Option<Request<'a>>, Status> {
        if self.body_left > 0 {
            self.body_left -=
                input.take(self.body_left.min(input.bytes().len())).map_or(0, <[u8]>::len);
            return Ok(None);
        }
        // Empty lines between requests are not the start of one.
        input.take(input.bytes().iter().take_while(|byte| b"\r\n".contains(byte)).count());
        let bytes = &input.bytes()[..input.bytes().len().min(LONGEST_HEAD)];
        self.is_head = bytes.starts_with(b"HEAD ");
        // A head can only end at a line feed, so a dripping client is not parsed again for each byte.
        let is_worth_parsing = self.searched == 0 || bytes[self.searched..].contains(&b'\n');
        let mut headers = [const { mem::MaybeUninit::uninit() }; MOST_HEADERS];
        let mut head = httparse::Request::new(&mut []);
        let parsed = is_worth_parsing.then(|| head.parse_with_uninit_headers(bytes, &mut headers));
        let len = match parsed.unwrap_or(Ok(httparse::Status::Partial)) {
            Ok(httparse::Status::Complete(len)) => len,
            Ok(httparse::Status::Partial) if bytes.len() == LONGEST_HEAD => {
                return Err(if bytes.contains(&b'\n') {
                    HEAD_TOO_LARGE
                } else {
                    Status("414 URI Too Long")
                });
            }
            Ok(httparse::Status::Partial) => {
                self.searched = bytes.len();
                return Ok(None);
            }
            Err(httparse::Error::TooManyHeaders) => return Err(HEAD_TOO_LARGE),
            Err(_) => return Err(BAD_REQUEST),
        };
        let named = |name: &'static str| {
            head.headers.iter().filter(move |h| h.name.eq_ignore_ascii_case(name)).map(|h| h.value)
        };
        let list = |name| {
            named(name).flat_map(|value| value.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
        };
        if let Some(last) = list("transfer-encoding").next_back() {
            // Unless `chunked` comes last, nobody can tell where the body ends.
            let is_chunked = last.eq_ignore_ascii_case(b"chunked");
            return Err(if is_chunked { Status("411 Length Required") } else { BAD_REQUEST });
        }
        let hosts = named("host").count();
        if hosts > 1 || hosts == 0 && head.version == Some(1) || !named("host").all(is_authority) {
            return Err(BAD_REQUEST);
        }
        let mut lengths = named("content-length");
        self.body_left = lengths.next().map_or(Ok(0), body_length)?;
        if lengths.next().is_some() {
            return Err(BAD_REQUEST);
        }
        let asks = |option: &[u8]| list("connection").any(|each| each.eq_ignore_ascii_case(option));
        let keep_alive = !asks(b"close") && (head.version == Some(1) || asks(b"keep-alive"));
        let (method, target) = head.method.zip(head.path).ok_or(BAD_REQUEST)?;
        self.searched = 0;
        input.take(len);
        Ok(Some(Request { method, path: path_of(target), keep_alive }))
    }
}

fn is_authority(host: &[u8]) -> bool {
    host.trim_ascii()
        .iter()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-._~!$&'()*+,;=%:[]".contains(byte))
}

/// A target may be a whole URL, as one sent to a proxy is.
fn path_of(target: &str) -> &str {
    let target = target.split('?').next().unwrap_or(target);
    let is_http = |scheme: &str| ["http", "https"].iter().any(|it| scheme.eq_ignore_ascii_case(it));
    match target.split_once("://") {
        Some((scheme, rest)) if is_http(scheme) => rest.find('/').map_or("/", |at| &rest[at..]),
        _ => target,
    }
}

fn body_length(value: &[u8]) -> Result<usize, Status> {
    let digits = str::from_utf8(value.trim_ascii()).map_err(|_| BAD_REQUEST)?;
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(BAD_REQUEST);
    }
    digits.parse().ok().filter(|&len| len <= LONGEST_BODY).ok_or(Status("413 Content Too Large"))
}

impl Codec for Http {
    type In<'a> = Request<'a>;
    type Out = Response;

    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<Request<'a>>> {
        if input.bytes().is_empty() {
            return Ok(None);
        }
        self.parse(input).map_err(|status| io::Error::new(io::ErrorKind::InvalidData, status))
    }

    fn encode(&mut self, response: &Response, output: &mut Output<'_>) -> io::Result<()> {
        let (kind, len) = match &response.body {
            Body::Text(text) => ("text/plain", text.len() as u64),
            Body::File(_, len) => ("application/octet-stream", *len),
        };
        let (status, connection) =
            (response.status, if response.keep_alive { "keep-alive" } else { "close" });
        write!(output, "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len}\r\n")?;
        write!(output, "Date: {}\r\n", httpdate::HttpDate::from(SystemTime::now()))?;
        output.put_all([b"Allow: GET, HEAD\r\nConnection: ", connection.as_bytes(), b"\r\n\r\n"]);
        match &response.body {
            _ if response.is_head_only => {}
            Body::Text(text) => output.put(text.as_bytes()),
            Body::File(file, len) => output.put_file(Arc::clone(file), 0..*len),
        }
        Ok(())
    }
}
