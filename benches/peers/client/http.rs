//! Requests for `/`, over HTTP/1.1 and over HTTP/2. The cost is of a request.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;

use super::{Run, costs, cpu_nanos, load, unless_blocked};
use crate::Result;
use crate::measure::repeat;
use crate::process::Server;

pub const BODY: &str = "Hello, world!\n";

#[derive(Clone, Copy)]
pub enum Version {
    One,
    Two,
}

pub fn http1(server: &Server, connections: usize) -> Result {
    let request =
        &b"GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: peers\r\nAccept: */*\r\n\r\n"[..];
    let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{BODY}", BODY.len());
    let exchanges = vec![(request, reply.leak().as_bytes())].into_iter().cycle();
    let mut run = Run { exchanges, ..Run::new(load(connections, 1), server) };
    let mut links = run.open(connections)?;
    costs(server, cpu_nanos, |span| {
        let sweeps = repeat(span, || run.sweep(&mut links))?;
        run.finish(&mut links).map(|()| sweeps * connections as f64)
    })
}

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload]
        .concat()
}

/// Reads without sleeping.
struct Spinning(TcpStream);

impl Read for Spinning {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        loop {
            if let count @ 1.. =
                unless_blocked(self.0.read(buffer)).map_err(std::io::Error::other)?
            {
                return Ok(count);
            }
        }
    }
}

struct Connection {
    socket: BufReader<Spinning>,
    next_stream: u32,
    awaited: u32,
}

impl Connection {
    fn open(server: &Server) -> Result<Connection> {
        let mut socket = TcpStream::connect(&server.address)?;
        let window = frame(WINDOW_UPDATE, 0, 0, &(1_u32 << 30).to_be_bytes());
        socket.write_all(
            &[&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(SETTINGS, 0, 0, &[]), &window]
                .concat(),
        )?;
        socket.set_nodelay(true).and(socket.set_nonblocking(true))?;
        Ok(Connection { socket: BufReader::new(Spinning(socket)), next_stream: 1, awaited: 0 })
    }

    fn ask(&mut self, streams: u32) -> Result {
        // `GET`, `http` and `/` from HPACK's static table, and the authority. The flags end the head and the stream.
        let request = |index| {
            frame(HEADERS, 5, self.next_stream + 2 * index, b"\x82\x86\x84\x01\x09localhost")
        };
        self.socket.get_mut().0.write_all(&(0..streams).flat_map(request).collect::<Vec<u8>>())?;
        (self.next_stream, self.awaited) = (self.next_stream + 2 * streams, streams);
        Ok(())
    }

    fn finish(&mut self) -> Result {
        let (mut head, mut payload) = ([0; 9], [0; 256]);
        while self.awaited > 0 {
            self.socket.read_exact(&mut head)?;
            let payload = &mut payload[..usize::from(u16::from_be_bytes([head[1], head[2]]))];
            self.socket.read_exact(payload)?;
            match (head[3], head[4]) {
                (DATA, 1) if payload == BODY.as_bytes() => self.awaited -= 1,
                // The static table's `200`.
                (HEADERS, _) if payload[0] == 0x88 => {}
                (SETTINGS, 0) => self.socket.get_mut().0.write_all(&frame(SETTINGS, 1, 0, &[]))?,
                (SETTINGS | WINDOW_UPDATE, _) => {}
                _ => return Err("a wrong frame".into()),
            }
        }
        Ok(())
    }
}

pub fn http2(server: &Server, connections: u32, streams: u32) -> Result {
    let mut all = (0..connections).map(|_| Connection::open(server)).collect::<Result<Vec<_>>>()?;
    costs(server, cpu_nanos, |span| {
        let sweeps = repeat(span, || {
            all.iter_mut().try_for_each(|each| each.finish().and_then(|()| each.ask(streams)))
        })?;
        all.iter_mut()
            .try_for_each(Connection::finish)
            .map(|()| sweeps * f64::from(connections * streams))
    })
}
