//! The client, on plain sockets. It compares every byte that comes back with what should.

pub mod beside;
#[cfg(feature = "hyper")]
pub mod http;
mod paced;

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use socket2::{SockAddr, Socket, Type};

use crate::Result;
use crate::measure::{in_slices, is_quick, micros, repeat, report, slice};
use crate::process::{Server, Side};

pub const DATAGRAM_BYTES: usize = 1200;

/// How many different messages a load goes through, so that a reply that strays is noticed.
const VARIANTS: usize = 7;

/// Returns the same bytes in every process. They are ASCII, with no line ending.
pub fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte = *byte & 0x7f | 0x20);
    bytes
}

#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    Raw,
    /// Four bytes of length, big-endian, come first.
    Length,
    Varint,
    Lines,
}

pub fn varint(mut number: usize) -> arrayvec::ArrayVec<u8, 10> {
    let mut bytes = arrayvec::ArrayVec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

/// A connection, with what is left of its current exchange.
struct Link {
    stream: Box<dyn Stream>,
    /// Where the reply comes out, if not at `stream`.
    far_end: Option<Socket>,
    unsent: &'static [u8],
    awaited: &'static [u8],
    piece: usize,
}

fn unless_blocked(result: io::Result<usize>) -> Result<usize> {
    match result {
        Ok(0) => Err("the server closed the connection".into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        other => Ok(other?),
    }
}

impl Link {
    fn begin(&mut self, (request, reply): Exchange) -> Result {
        (self.unsent, self.awaited) = (request, reply);
        self.send()
    }

    fn send(&mut self) -> Result {
        if !self.unsent.is_empty() {
            let piece = &self.unsent[..self.unsent.len().min(self.piece)];
            self.unsent = &self.unsent[unless_blocked(self.stream.write(piece))?..];
        }
        Ok(())
    }

    /// Goes on with the exchange, and returns whether it is over.
    fn advance(&mut self, buffer: &mut [u8]) -> Result<bool> {
        self.send()?;
        if !self.awaited.is_empty() {
            let count = unless_blocked(match &mut self.far_end {
                Some(far_end) => far_end.read(buffer),
                None => self.stream.read(buffer),
            })?;
            self.awaited = self.awaited.strip_prefix(&buffer[..count]).ok_or("wrong bytes")?;
        }
        Ok(self.awaited.is_empty())
    }

    fn finish(&mut self, buffer: &mut [u8]) -> Result {
        while !self.advance(buffer)? {}
        Ok(())
    }
}

/// A request and its reply.
type Exchange = (&'static [u8], &'static [u8]);

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// What is sent comes back.
    Echo,
    /// What is sent comes out at the server's upstream.
    Relay,
    /// One byte is sent, and the pattern comes back.
    Download,
    #[cfg(feature = "rustls")]
    Tls,
}

/// What the client does. Each connection has one exchange under way, of `frames` frames.
#[derive(Clone, Copy)]
pub struct Load {
    pub connections: usize,
    /// Further connections, which fall silent after one exchange.
    pub idle: usize,
    /// The size of a frame on the wire.
    pub bytes: usize,
    pub frames: usize,
    /// The most that one send carries.
    pub piece: usize,
    pub framing: Framing,
    pub route: Route,
    /// Whether the client shares its cores with the server, and so must sleep when it waits.
    pub shares_cores: bool,
}

pub fn load(connections: usize, bytes: usize) -> Load {
    let (framing, route) = (Framing::Raw, Route::Echo);
    Load {
        connections,
        idle: 0,
        bytes,
        frames: 1,
        piece: usize::MAX,
        framing,
        route,
        shares_cores: false,
    }
}

/// A load under way.
struct Run<'a> {
    load: Load,
    server: &'a Server,
    exchanges: std::iter::Cycle<std::vec::IntoIter<Exchange>>,
    buffer: Vec<u8>,
    /// Whether connections end in a reset, so that thousands do not keep their ports for a minute.
    resets: bool,
}

impl<'a> Run<'a> {
    fn new(load: Load, server: &'a Server) -> Run<'a> {
        let Load { bytes, frames, .. } = load;
        let variants = if load.route == Route::Download { 1 } else { VARIANTS };
        let mut pool = pattern(bytes * frames * variants);
        for frame in pool.chunks_mut(bytes) {
            match load.framing {
                Framing::Raw => {}
                Framing::Length => frame[..4].copy_from_slice(&(bytes as u32 - 4).to_be_bytes()),
                Framing::Varint => {
                    let prefix = (1..)
                        .map(|width| varint(bytes - width))
                        .enumerate()
                        .find(|(index, it)| it.len() == index + 1);
                    prefix.inspect(|(_, prefix)| frame[..prefix.len()].copy_from_slice(prefix));
                }
                Framing::Lines => frame[bytes - 1] = b'\n',
            }
        }
        let exchange = |reply: &'static [u8]| match load.route {
            Route::Download => (&reply[..1], reply),
            _ => (reply, reply),
        };
        let exchanges: Vec<_> = pool.leak().chunks(bytes * frames).map(exchange).collect();
        let (exchanges, resets) = (exchanges.into_iter().cycle(), load.route == Route::Echo);
        Run { load, server, exchanges, buffer: vec![0; 256 << 10], resets }
    }

    fn connect(&self) -> Result<Link> {
        let address = match self.server.address.parse::<SocketAddr>() {
            Ok(address) => address.into(),
            Err(_) => SockAddr::unix(&self.server.address)?,
        };
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        socket.connect(&address)?;
        socket.set_nonblocking(!self.load.shares_cores)?;
        if !address.is_unix() {
            socket.set_tcp_nodelay(true)?;
            socket.set_linger(self.resets.then_some(Duration::ZERO))?;
        }
        let mut far_end = None;
        if self.load.route == Route::Relay {
            far_end.insert(Socket::from(self.server.upstream.accept()?.0)).set_nonblocking(true)?;
        }
        let stream: Box<dyn Stream> = match self.load.route {
            #[cfg(feature = "rustls")]
            Route::Tls => Box::new(crate::servers::tls::connect(socket)?),
            _ => Box::new(socket),
        };
        Ok(Link { stream, far_end, unsent: &[], awaited: &[], piece: self.load.piece })
    }

    /// Opens connections and makes one exchange on each, in lots that fit the listen queue.
    fn open(&mut self, count: usize) -> Result<Vec<Link>> {
        let mut links = Vec::new();
        while links.len() < count {
            let lot = (links.len()..count).take(100).map(|_| self.connect());
            let mut lot = lot.collect::<Result<Vec<_>>>()?;
            self.sweep(&mut lot)?;
            self.finish(&mut lot)?;
            links.append(&mut lot);
        }
        Ok(links)
    }

    fn begin(&mut self, link: &mut Link) -> Result {
        link.begin(self.exchanges.next().ok_or("no messages")?)
    }

    /// Ends each connection's exchange and begins its next. Replies come in about this order, so
    /// the client needs no selector, and costs less than any server.
    fn sweep(&mut self, links: &mut [Link]) -> Result {
        links
            .iter_mut()
            .try_for_each(|link| link.finish(&mut self.buffer).and_then(|()| self.begin(link)))
    }

    fn finish(&mut self, links: &mut [Link]) -> Result {
        links.iter_mut().try_for_each(|link| link.finish(&mut self.buffer))
    }
}

/// Microseconds for each unit of work.
pub struct Cost {
    pub elapsed: f64,
    pub server_cpu: f64,
}

/// Makes a figure of a cost.
pub trait Unit: Fn(Cost) -> f64 {}

impl<F: Fn(Cost) -> f64> Unit for F {}

pub fn cpu_nanos(cost: Cost) -> f64 {
    cost.server_cpu * 1e3
}

/// Measures `work`, which counts its units.
fn cost(server: &Server, work: impl FnOnce() -> Result<f64>) -> Result<Cost> {
    let (cpu, start) = (server.cpu()?, Instant::now());
    let units = work()?;
    let elapsed = micros(start.elapsed()) / units;
    Ok(Cost { elapsed, server_cpu: micros(server.cpu()? - cpu) / units })
}

/// Gives the cost of `work`, which runs for about the time given and counts its units.
fn costs(
    server: &Server,
    unit: impl Unit,
    mut work: impl FnMut(Duration) -> Result<f64>,
) -> Result {
    in_slices(|span| cost(server, || work(span)).map(&unit))
}

impl Load {
    /// Goes as fast as the server lets it. The cost is of a frame.
    pub fn saturate(self, server: &Server, unit: impl Unit) -> Result {
        if self.shares_cores {
            server.pin(Side::Both).and(Side::Both.pin())?;
        }
        let mut run = Run::new(self, server);
        let (_idle, mut links) = (run.open(self.idle)?, run.open(self.connections)?);
        costs(server, unit, |span| {
            let mut sweeps = repeat(span, || run.sweep(&mut links))?;
            // The first sweep only sends, so alone it is a burst and not a steady load.
            while span >= slice() && sweeps < 3.0 {
                run.sweep(&mut links)?;
                sweeps += 1.0;
            }
            run.finish(&mut links)?;
            Ok(sweeps * (self.connections * self.frames) as f64)
        })
    }

    /// Connects, makes one exchange and closes, over and over. Gives the server's CPU time for that.
    pub fn reconnect(self, server: &Server) -> Result {
        let mut run = Run { resets: false, ..Run::new(self, server) };
        let work = |span| {
            Ok(repeat(span, || run.open(self.connections).map(drop))? * self.connections as f64)
        };
        costs(server, |cost| cost.server_cpu, work)
    }

    /// Gives the microseconds of CPU that the server uses in a second of silence.
    pub fn rest(self, server: &Server) -> Result {
        let _links = Run::new(self, server).open(self.connections)?;
        std::thread::sleep(slice());
        let sleep = || {
            // Long enough to meet a timer that rings each second.
            let span = if is_quick() { slice() } else { Duration::from_millis(1100) };
            std::thread::sleep(span);
            Ok(span.as_secs_f64())
        };
        report(cost(server, sleep)?.server_cpu)
    }

    /// Gives the bytes that each connection adds to the server, after one exchange.
    pub fn memory(self, server: &Server) -> Result {
        let mut run = Run::new(self, server);
        let (_first, before) = (run.open(1)?, server.memory()?);
        let _links = run.open(self.connections)?;
        report((server.memory()? - before) / self.connections as f64)
    }

    /// Has each of `senders` write a line, and every connection read them all, in any order. A
    /// connection subscribes with an empty line, which is echoed. The cost is of a line delivered.
    pub fn fan_out(self, server: &Server, senders: usize) -> Result {
        let mut run = Run::new(Load { frames: senders, framing: Framing::Lines, ..self }, server);
        let mut senders = (0..senders).map(|_| run.connect()).collect::<Result<Vec<_>>>()?;
        let mut receivers = Vec::new();
        for _ in 0..self.connections {
            let mut link = run.connect()?;
            link.begin((b"\n", b"\n"))?;
            link.finish(&mut run.buffer)?;
            receivers.push(link);
        }
        let deliveries = (senders.len() * self.connections) as f64;
        let mut round = || {
            let (lines, _) = run.exchanges.next().ok_or("no messages")?;
            for (sender, line) in senders.iter_mut().zip(lines.chunks(self.bytes)) {
                sender.stream.write_all(line)?;
            }
            for receiver in &mut receivers {
                let (got, mut count) = (&mut run.buffer[..lines.len()], 0);
                while count < got.len() {
                    count += unless_blocked(receiver.stream.read(&mut got[count..]))?;
                }
                if !lines.chunks(self.bytes).all(|line| got.chunks(self.bytes).any(|l| l == line)) {
                    return Err("wrong lines".into());
                }
            }
            Ok(())
        };
        costs(server, cpu_nanos, |span| Ok(repeat(span, &mut round)? * deliveries))
    }
}

/// Has each of `peers` ask for `burst` datagrams of the pattern. The cost is of a datagram.
pub fn datagrams(server: &Server, peers: usize, burst: u8) -> Result {
    let connect = |_| {
        let socket = UdpSocket::bind("127.0.0.1:0")?;
        socket.connect(&server.address).and(socket.set_nonblocking(true)).map(|()| socket)
    };
    let sockets = (0..peers).map(connect).collect::<io::Result<Vec<_>>>()?;
    let (expected, mut buffer) = (pattern(usize::from(burst) * DATAGRAM_BYTES), [0; 2048]);
    let mut round = || {
        sockets.iter().try_for_each(|socket| socket.send(&[burst]).map(drop))?;
        for socket in &sockets {
            for datagram in expected.chunks(DATAGRAM_BYTES) {
                let mut count = 0;
                while count == 0 {
                    count = unless_blocked(socket.recv(&mut buffer))?;
                }
                if buffer[..count] != *datagram {
                    return Err("a wrong datagram".into());
                }
            }
        }
        Ok(())
    };
    costs(server, cpu_nanos, |span| Ok(repeat(span, &mut round)? * peers as f64 * f64::from(burst)))
}

/// Sends segmented bursts of 32 datagrams, and after each `bursts` of them checks the server's sum. The cost is of
/// a datagram.
pub fn segmented_bursts(server: &Server, bursts: usize) -> Result {
    const BURST_BYTES: usize = 32 * DATAGRAM_BYTES;
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    socket.connect(&server.address).and(socket.set_nonblocking(true))?;
    nix::sys::socket::setsockopt(
        &socket,
        nix::sys::socket::sockopt::UdpGsoSegment,
        &(DATAGRAM_BYTES as i32),
    )?;
    let (mut all, mut sum, mut answer) =
        (pattern(bursts * BURST_BYTES), crate::servers::receivers::Sum::default(), [0; 8]);
    all[bursts * BURST_BYTES - DATAGRAM_BYTES] = 0;
    let expected = all.chunks(DATAGRAM_BYTES).find_map(|datagram| sum.add(datagram));
    let mut round = || {
        all.chunks(BURST_BYTES).try_for_each(|burst| socket.send(burst).map(drop))?;
        while unless_blocked(socket.recv(&mut answer))? == 0 {}
        if Some(answer) == expected { Ok(()) } else { Err("a wrong sum".into()) }
    };
    costs(server, cpu_nanos, |span| Ok(repeat(span, &mut round)? * 32.0 * bursts as f64))
}
