//! A quiet client beside busy neighbours, all driven by one thread.

use std::collections::VecDeque;
use std::io::Write;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use super::{Link, Load, Route, Run, load, unless_blocked};
use crate::Result;
use crate::measure::{in_slices, is_quick, micros, pooled, quantile};
use crate::process::{Server, Side};

/// The contender whose neighbours have the server to themselves.
pub const ALONE: &str = "alone";

/// Requests of one byte that ask a fan-out server for more than an echo.
pub const SUBSCRIBE: &[u8] = b"\0";
pub const PUBLISH: &[u8] = b"\x01";

/// The quiet client's mean pause between a reply and its next request.
const PAUSE_MICROS: u64 = 1000;

/// A tail needs many samples, so its slices are this many times as long.
const LONG_SLICE: u32 = 5;

/// What keeps the server busy.
#[derive(Clone, Copy)]
pub enum Neighbours {
    Streams(Load),
    /// This many datagrams are in flight, and each is echoed.
    Datagrams(usize),
    /// One message at a time goes to this many subscribers.
    Audience(usize),
    /// This many clients each send a recorded TLS hello and leave at the answer. That costs the server
    /// its key exchange and its signature, and the client's one core nothing.
    #[cfg(feature = "rustls")]
    Hellos(usize),
}

#[derive(Clone, Copy)]
pub enum Figure {
    /// A quantile of the quiet client's round trips, in microseconds.
    Wait(f64),
    /// Microseconds for each of the neighbours' exchanges.
    NeighboursTime,
}

/// Does a little, and begins another exchange if told to. Returns how many ended, and how many are open.
type Step<'a> = Box<dyn FnMut(bool) -> Result<(usize, usize)> + 'a>;

/// Goes round `links`. `advance` returns whether an exchange is over.
fn in_rotation<'a, T: 'a>(
    links: Vec<T>,
    mut begin: impl FnMut(&mut T) -> Result + 'a,
    mut advance: impl FnMut(&mut T) -> Result<bool> + 'a,
) -> Step<'a> {
    let (mut idle, mut open) = (links, VecDeque::new());
    Box::new(move |goes_on| {
        let mut ended = 0;
        if let Some(mut link) = open.pop_front() {
            ended = usize::from(advance(&mut link)?);
            if ended > 0 { idle.push(link) } else { open.push_back(link) }
        }
        if let Some(mut link) = idle.pop_if(|_| goes_on) {
            begin(&mut link)?;
            open.push_back(link);
        }
        Ok((ended, open.len()))
    })
}

impl Neighbours {
    fn start(self, server: &Server) -> Result<Step<'_>> {
        match self {
            Neighbours::Streams(load) => streams(Run::new(load, server)),
            Neighbours::Datagrams(count) => datagrams(server, count),
            Neighbours::Audience(count) => audience(Run::new(load(count, 1), server)),
            #[cfg(feature = "rustls")]
            Neighbours::Hellos(count) => hellos(Run::new(load(count, 1), server)),
        }
    }

    fn quiet_load(self) -> Load {
        match self {
            Neighbours::Streams(busy) if busy.route != Route::Download => {
                Load { framing: busy.framing, route: busy.route, ..load(1, 32) }
            }
            #[cfg(feature = "rustls")]
            Neighbours::Hellos(_) => Load { route: Route::Tls, ..load(1, 32) },
            _ => load(1, 32),
        }
    }

    pub fn measure(self, server: &Server, figure: Figure) -> Result {
        let mut run = Run::new(self.quiet_load(), server);
        let (mut quiet, mut step) = (run.open(1)?.remove(0), self.start(server)?);
        let mut random = fastrand::Rng::with_seed(1);
        let mut sample = |span: Duration| {
            let (start, mut waits, mut exchanges) = (Instant::now(), Vec::new(), 0);
            while waits.is_empty() || start.elapsed() < LONG_SLICE * span {
                let due = Instant::now() + Duration::from_micros(random.u64(..2 * PAUSE_MICROS));
                while Instant::now() < due {
                    exchanges += step(true)?.0;
                }
                let asked = Instant::now();
                if server.contender != ALONE {
                    run.begin(&mut quiet)?;
                }
                while !quiet.advance(&mut run.buffer)? {
                    exchanges += step(true)?.0;
                }
                waits.push(micros(asked.elapsed()));
            }
            let mut open = 1;
            while open > 0 {
                let (ended, left) = step(false)?;
                (exchanges, open) = (exchanges + ended, left);
            }
            Result::Ok((waits, micros(start.elapsed()) / exchanges.max(1) as f64))
        };
        match figure {
            Figure::Wait(share) => pooled(|span| Ok(sample(span)?.0), |all| quantile(all, share)),
            Figure::NeighboursTime => in_slices(|span| Ok(sample(span)?.1)),
        }
    }
}

fn streams(mut run: Run<'_>) -> Result<Step<'_>> {
    let links = (0..run.load.connections).map(|_| run.connect()).collect::<Result<Vec<Link>>>()?;
    let mut buffer = vec![0; 64 << 10];
    Ok(in_rotation(links, move |link| run.begin(link), move |link| link.advance(&mut buffer)))
}

#[cfg(feature = "rustls")]
fn hellos(run: Run<'_>) -> Result<Step<'_>> {
    let (hello, places) = (crate::servers::tls::hello()?, (0..run.load.connections).map(|_| None));
    let begin = move |place: &mut Option<Link>| {
        Ok(place.insert(run.connect()?).stream.write_all(&hello)?)
    };
    let is_answered = |place: &mut Option<Link>| {
        let link = place.as_mut().ok_or("no connection")?;
        let is_answered = unless_blocked(std::io::Read::read(&mut link.stream, &mut [0]))? > 0;
        Ok(place.take_if(|_| is_answered).is_some())
    };
    Ok(in_rotation(places.collect(), begin, is_answered))
}

fn datagrams(server: &Server, count: usize) -> Result<Step<'_>> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    socket.connect(&server.address).and(socket.set_nonblocking(true))?;
    let mut open = 0;
    Ok(Box::new(move |goes_on| {
        let ended = usize::from(unless_blocked(socket.recv(&mut [0; 16]))? > 0);
        open -= ended;
        if goes_on && open < count {
            open += usize::from(socket.send(b"a datagram")? > 0);
        }
        Ok((ended, open))
    }))
}

fn audience(mut run: Run<'_>) -> Result<Step<'_>> {
    let (mut publisher, mut links) = (run.connect()?, Vec::new());
    for _ in 0..run.load.connections {
        let mut link = run.connect()?;
        link.begin((SUBSCRIBE, SUBSCRIBE))?;
        link.finish(&mut run.buffer)?;
        links.push(link);
    }
    let mut unread = 0;
    Ok(Box::new(move |goes_on| {
        if unread == 0 && goes_on {
            publisher.stream.write_all(PUBLISH)?;
            links.iter_mut().for_each(|link| link.awaited = PUBLISH);
            unread = links.len();
        }
        let next = links.len() - unread;
        let has_read = unread > 0 && links[next].advance(&mut run.buffer)?;
        unread -= usize::from(has_read);
        Ok(((has_read && unread == 0).into(), unread))
    }))
}

/// Gives the microseconds for each request when only every second connection makes any.
pub fn skewed(server: &Server, busy: usize) -> Result {
    server.pin(Side::Both).and(Side::Both.pin())?;
    let mut run = Run::new(Load { shares_cores: true, ..load(busy, 64) }, server);
    let (mut links, mut idle) = (Vec::new(), Vec::new());
    for _ in 0..busy {
        links.append(&mut run.open(1)?);
        idle.append(&mut run.open(1)?);
    }
    let mut time_each = |span| {
        let start = Instant::now();
        let sweeps = crate::measure::repeat(span, || run.sweep(&mut links))?;
        run.finish(&mut links)?;
        Ok(micros(start.elapsed()) / sweeps / busy as f64)
    };
    // The time in which a server must have settled.
    time_each(Duration::from_millis(if is_quick() { 1 } else { 500 }))?;
    in_slices(time_each)
}
