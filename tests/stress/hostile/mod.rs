//! A server on default settings, with 512 MiB and few descriptors, under every kind of abuse at once.
//!
//! `cargo test --release --all-features --test stress -- --ignored --nocapture hostile` runs it for ten
//! minutes. `NETLOOP_HOSTILE_SECONDS` changes that, and `NETLOOP_HOSTILE_SCALE` multiplies the attackers.

mod attacks;
mod honest;
mod server;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};

use self::server::{CAP, ServerProcess};
use crate::common::{in_own_process, wait_until};
use crate::setting;

/// What the loops keep for good: spare buffers, and small tables.
const HEAP_SLACK: usize = 1280 << 10;

trait Link: Read + Write + Send {}

impl<T: Read + Write + Send> Link for T {}

/// One of the server's listeners, for as long as the soak lasts.
#[derive(Clone, Copy)]
struct Door {
    address: SocketAddr,
    has_tls: bool,
    closes_at: Instant,
}

impl Door {
    fn is_open(self) -> bool {
        Instant::now() < self.closes_at
    }

    fn knock(self, patience: Duration) -> io::Result<TcpStream> {
        let stream = TcpStream::connect_timeout(&self.address, patience)?;
        stream.set_read_timeout(Some(patience))?;
        stream.set_write_timeout(Some(patience))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    /// A handshake is made with the first read or write.
    fn link(self, stream: TcpStream) -> Box<dyn Link> {
        match self.has_tls {
            #[cfg(feature = "rustls")]
            true => Box::new(netloop::rustls::StreamOwned::new(crate::tls::client(), stream)),
            _ => Box::new(stream),
        }
    }
}

#[test]
#[ignore = "takes ten minutes"]
fn hostile_soak() {
    server::serve_if_child();
    let time = Duration::from_secs(setting("NETLOOP_HOSTILE_SECONDS").unwrap_or(600));
    let scale = setting("NETLOOP_HOSTILE_SCALE").unwrap_or(1) as usize;
    soak(time, scale, if scale == 1 { 1024 } else { 800 * scale });
}

#[test]
fn a_short_siege_harms_no_honest_client() {
    server::serve_if_child();
    // A hard limit of 1,024 leaves the attackers too few to use up as many.
    let descriptors = getrlimit(RLIMIT_NOFILE).unwrap().1.min(2048) as usize / 2;
    in_own_process(|| soak(Duration::from_secs(16), 1, descriptors));
}

fn soak(time: Duration, scale: usize, descriptors: usize) {
    let (_, limit) = getrlimit(RLIMIT_NOFILE).unwrap();
    setrlimit(RLIMIT_NOFILE, limit, limit).unwrap();
    let mut server = ServerProcess::start(descriptors);
    let doors = server.doors(Instant::now() + time);
    let before = server.figures();
    let silent = descriptors.min(1024) * scale * 11 / 10;

    let (bytes, longest_wait) = thread::scope(|scope| {
        let residents = doors.iter().flat_map(|&door| [door; 2]).zip(0..);
        let residents: Vec<_> =
            residents.map(|(door, seed)| (honest::move_in(door), door, seed)).collect();
        let residents: Vec<_> = residents
            .into_iter()
            .map(|(link, door, seed)| scope.spawn(move || honest::keep_working(link, door, seed)))
            .collect();
        let visitors: Vec<_> =
            doors.iter().map(|&door| scope.spawn(move || honest::keep_visiting(door))).collect();
        for &door in &doors {
            for attack in attacks::ALL {
                scope.spawn(move || attack(door, descriptors.min(1024) / 20 * scale));
            }
        }
        scope.spawn(|| attacks::say_nothing(&doors, silent));
        let bytes: usize = residents.into_iter().map(|each| each.join().unwrap()).sum();
        (bytes, visitors.into_iter().map(|each| each.join().unwrap()).max().unwrap())
    });

    wait_until("the server is as it began", || {
        let now = server.figures();
        now.descriptors == before.descriptors && now.heap < before.heap + now.loops * HEAP_SLACK
    });
    // Spare buffers go a second later.
    thread::sleep(Duration::from_millis(1500));
    let after = server.figures();
    println!(
        "honest clients checked {} MiB; a newcomer waited at most {longest_wait:.1?}",
        bytes >> 20
    );
    println!("before: {before:?}\nafter: {after:?}");
    assert!(after.peak_heap.max(after.peak_resident) < CAP && after.panics == 0);
    assert!(after.shed_for_memory > 0 && after.shed_for_descriptors > 0, "an attack fell short");
}
