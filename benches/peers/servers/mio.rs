//! Servers on mio: as its documentation teaches, and tuned as an expert would.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::mpsc;

use mio::event::Event;
use mio::net::{TcpListener, TcpStream, UdpSocket};
use mio::{Events, Interest, Poll, Registry, Token, Waker};
use slab::Slab;

use super::{BUFFER_BYTES, FILE_BYTES, LOOPBACK, bursts, cached_file, listen};
use crate::Result;

/// The listener, or the waker that stands for a boss.
const ARRIVALS: Token = Token(usize::MAX);

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// Reads until it would block, and writes each reply as it is made.
    Plain,
    /// Stops at a short read, and writes a read's replies together.
    Tuned,
}

pub(super) fn ready<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

struct Connection {
    stream: TcpStream,
    partial_frame: Vec<u8>,
    unsent: Vec<u8>,
}

impl Connection {
    fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        if self.unsent.is_empty() && !bytes.is_empty() {
            bytes = &bytes[ready(self.stream.write(bytes))?.unwrap_or(0)..];
        }
        self.unsent.extend_from_slice(bytes);
        Ok(())
    }
}

struct Echo {
    style: Style,
    is_framed: bool,
    buffer: Vec<u8>,
    replies: Vec<u8>,
}

impl Echo {
    /// Returns whether the connection is still open. It is not read while it has unsent output.
    fn serve(
        &mut self,
        c: &mut Connection,
        event: &Event,
        registry: &Registry,
    ) -> io::Result<bool> {
        if !c.unsent.is_empty() {
            let count = ready(c.stream.write(&c.unsent))?.unwrap_or(0);
            c.unsent.drain(..count);
            if !c.unsent.is_empty() {
                return Ok(true);
            }
            registry.reregister(&mut c.stream, event.token(), Interest::READABLE)?;
        }
        while let Some(count) = ready(c.stream.read(&mut self.buffer))? {
            match count {
                0 => return Ok(false),
                _ if self.is_framed => self.answer_frames(c, count)?,
                _ => c.send(&self.buffer[..count])?,
            }
            if !c.unsent.is_empty() {
                registry.reregister(&mut c.stream, event.token(), Interest::WRITABLE)?;
                break;
            }
            if self.style == Style::Tuned && count < BUFFER_BYTES && !event.is_read_closed() {
                break;
            }
        }
        Ok(true)
    }

    fn answer_frames(&mut self, c: &mut Connection, count: usize) -> io::Result<()> {
        let (mut input, mut joined) = (&self.buffer[..count], std::mem::take(&mut c.partial_frame));
        if !joined.is_empty() {
            joined.extend_from_slice(input);
            input = &joined;
        }
        self.replies.clear();
        while let Some(&header) = input.first_chunk()
            && let Some(frame) = input.split_off(..4 + u32::from_be_bytes(header) as usize)
        {
            match self.style {
                Style::Plain => c.send(frame)?,
                Style::Tuned => self.replies.extend_from_slice(frame),
            }
        }
        c.partial_frame.extend_from_slice(input);
        c.send(&self.replies)
    }

    fn run(
        style: Style,
        is_framed: bool,
        mut poll: Poll,
        arrival: impl Fn() -> io::Result<Option<TcpStream>>,
    ) -> Result {
        let mut echo = Echo { style, is_framed, buffer: vec![0; BUFFER_BYTES], replies: vec![] };
        let (mut events, mut connections) = (Events::with_capacity(1024), Slab::new());
        loop {
            poll.poll(&mut events, None)?;
            for event in &events {
                if event.token() == ARRIVALS {
                    while let Some(mut stream) = arrival()? {
                        let token = Token(connections.vacant_key());
                        poll.registry().register(&mut stream, token, Interest::READABLE)?;
                        connections.insert(Connection {
                            stream,
                            partial_frame: vec![],
                            unsent: vec![],
                        });
                    }
                } else if let Some(connection) = connections.get_mut(event.token().0)
                    && !echo.serve(connection, event, poll.registry()).unwrap_or(false)
                {
                    let mut stream = connections.remove(event.token().0).stream;
                    // Closing a socket that was never duplicated deregisters it.
                    if style == Style::Plain {
                        poll.registry().deregister(&mut stream)?;
                    }
                }
            }
        }
    }
}

/// Returns a poll that has a listener, and what accepts from that.
fn listening() -> Result<(Poll, impl Fn() -> io::Result<Option<TcpStream>>)> {
    let (poll, mut listener) = (Poll::new()?, TcpListener::from_std(listen()?));
    poll.registry().register(&mut listener, ARRIVALS, Interest::READABLE)?;
    Ok((poll, move || ready(listener.accept().map(|(stream, _)| stream))))
}

/// Echoes bytes, or frames that start with their length.
pub fn echo(style: Style, is_framed: bool) -> Result {
    let (poll, accept) = listening()?;
    Echo::run(style, is_framed, poll, accept)
}

/// Accepts on one thread and echoes on another.
pub fn boss(style: Style) -> Result {
    let (worker, (sender, streams)) = (Poll::new()?, mpsc::channel());
    let waker = Waker::new(worker.registry(), ARRIVALS)?;
    std::thread::spawn(move || Echo::run(style, false, worker, || Ok(streams.try_recv().ok())));
    let ((mut poll, accept), mut events) = (listening()?, Events::with_capacity(1));
    loop {
        poll.poll(&mut events, None)?;
        while let Some(stream) = accept()? {
            sender.send(stream)?;
            if style == Style::Plain {
                waker.wake()?;
            }
        }
        if style == Style::Tuned {
            waker.wake()?;
        }
    }
}

/// Calls `attempt` until it does not block, waiting between tries.
pub(super) fn retry<T>(
    poll: &mut Poll,
    events: &mut Events,
    mut attempt: impl FnMut() -> io::Result<Option<T>>,
) -> io::Result<T> {
    loop {
        match attempt()? {
            Some(done) => return Ok(done),
            None => poll.poll(events, None)?,
        }
    }
}

/// Sends the file to one connection, for each byte that comes.
pub fn file() -> Result {
    let (file, mut buffer) = (cached_file()?, vec![0; BUFFER_BYTES]);
    let ((mut poll, accept), events) = (listening()?, &mut Events::with_capacity(8));
    let mut stream = retry(&mut poll, events, &accept)?;
    poll.registry().register(&mut stream, Token(0), Interest::READABLE | Interest::WRITABLE)?;
    loop {
        if retry(&mut poll, events, || ready(stream.read(&mut [0])))? == 0 {
            return Ok(retry(&mut poll, events, accept).map(drop)?);
        }
        for offset in (0..FILE_BYTES).step_by(BUFFER_BYTES) {
            file.read_exact_at(&mut buffer, offset as u64)?;
            let mut left = &buffer[..];
            while !left.is_empty() {
                left = &left[retry(&mut poll, events, || ready(stream.write(left)))?..];
            }
        }
    }
}

pub fn udp() -> Result {
    let (mut poll, events) = (Poll::new()?, &mut Events::with_capacity(8));
    let (mut socket, burst, mut request) = (UdpSocket::bind(LOOPBACK)?, bursts(), [0; 2048]);
    poll.registry().register(&mut socket, Token(0), Interest::READABLE)?;
    println!("{}", socket.local_addr()?);
    loop {
        let (count, peer) = retry(&mut poll, events, || ready(socket.recv_from(&mut request)))?;
        // A send on loopback never blocks.
        burst(&request[..count]).try_for_each(|data| socket.send_to(data, peer).map(drop))?;
    }
}
