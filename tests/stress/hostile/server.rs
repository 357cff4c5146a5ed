//! The server under attack, in a process of its own with hard limits.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Instant;

use netloop::codec::LengthField;
use netloop::{Channel, CloseReason, EventLoopGroup, Handler, Server, Snapshot};
use nix::sys::resource::{Resource, setrlimit};

use super::Door;
use crate::common::{address_of, fail_on_loop_panics, resolve, this_test};
use crate::gauges::{heap, take_peak};

pub const CAP: usize = 512 << 20;
pub const LONGEST_FRAME: usize = 8 << 20;

/// What honest clients say first, so that a failure can name its cause.
pub const GREETING: &[u8] = b"hello";

const DESCRIPTORS: &str = "NETLOOP_HOSTILE_SERVER_DESCRIPTORS";
const ANSWER: &str = "answer:";

/// Echoes a frame, except that one of four bytes asks for that many bytes of [`filler`].
#[derive(Default)]
struct Service {
    is_honest: bool,
}

pub fn filler(len: usize) -> Vec<u8> {
    let mut bytes = (0..251).collect::<Vec<u8>>().repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

impl Handler for Service {
    type Codec = LengthField;

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), frame: &[u8]) -> io::Result<()> {
        self.is_honest |= frame == GREETING;
        match frame.try_into() {
            Ok(len) => ch.write(&filler(u32::from_be_bytes(len) as usize)),
            Err(_) => ch.write(frame),
        }
    }

    fn on_close(&mut self, _: &mut Channel, _: &mut (), reason: CloseReason) {
        let cause = reason.error().and_then(netloop::Error::of);
        assert!(!self.is_honest || cause.is_none(), "an honest client's channel: {reason}");
    }
}

/// Says its ports, and then its figures for each line that it is sent.
pub fn serve_if_child() {
    let Some(descriptors) = crate::setting(DESCRIPTORS) else { return };
    setrlimit(Resource::RLIMIT_DATA, CAP as _, CAP as _).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, descriptors as _, descriptors as _).unwrap();
    fail_on_loop_panics();
    // The default on two cores. Stacks count against the cap, so it must not follow the machine.
    let group = EventLoopGroup::builder().threads(4).build().unwrap();
    let servers = [
        Server::new(&group),
        #[cfg(feature = "rustls")]
        Server::new(&group).options(crate::tls::server()),
    ];
    let bind = |server: Server| {
        resolve(server.bind("127.0.0.1:0", |_| (LengthField::default(), Service::default())))
    };
    answer(&servers.map(|server| address_of(&bind(server).unwrap()).port().into()));
    let mut peak_heap = 0;
    for _ in io::stdin().lines() {
        peak_heap = take_peak().max(peak_heap);
        let sum = |count: fn(Snapshot) -> u64| {
            group.loops().iter().map(|it| count(it.snapshot()) as usize).sum()
        };
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let peak =
            status.split_once("VmHWM:").and_then(|it| it.1.split_whitespace().next()?.parse().ok());
        answer(&[
            group.loops().len(),
            heap(),
            peak_heap,
            peak.map_or(usize::MAX, |kib: usize| kib << 10),
            std::fs::read_dir("/proc/self/fd").map_or(usize::MAX, Iterator::count),
            sum(|it| it.shed_for_memory),
            sum(|it| it.shed_for_descriptors),
            sum(|it| it.panics),
        ]);
    }
    std::process::exit(0);
}

fn answer(numbers: &[usize]) {
    println!("{ANSWER} {}", numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(" "));
}

#[derive(Debug)]
pub struct Figures {
    pub loops: usize,
    pub heap: usize,
    pub peak_heap: usize,
    pub peak_resident: usize,
    pub descriptors: usize,
    pub shed_for_memory: usize,
    pub shed_for_descriptors: usize,
    pub panics: usize,
}

pub struct ServerProcess(Child, BufReader<ChildStdout>);

impl ServerProcess {
    /// Runs the calling test again, which must begin with [`serve_if_child`].
    pub fn start(descriptors: usize) -> ServerProcess {
        let mut command = this_test();
        command
            .env(DESCRIPTORS, descriptors.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        ServerProcess(child, output)
    }

    fn next_answer(&mut self) -> Vec<usize> {
        let numbers = |line: String| {
            Some(
                line.split_once(ANSWER)?
                    .1
                    .split_whitespace()
                    .map(|it| it.parse().unwrap())
                    .collect(),
            )
        };
        (&mut self.1).lines().map(Result::unwrap).find_map(numbers).expect("the server has died")
    }

    pub(super) fn doors(&mut self, closes_at: Instant) -> Vec<Door> {
        let door = |(port, has_tls)| Door {
            address: ([127, 0, 0, 1], port as u16).into(),
            has_tls,
            closes_at,
        };
        self.next_answer().into_iter().zip([false, true]).map(door).collect()
    }

    pub fn figures(&mut self) -> Figures {
        writeln!(self.0.stdin.as_ref().unwrap()).expect("the server has died");
        let [
            loops,
            heap,
            peak_heap,
            peak_resident,
            descriptors,
            shed_for_memory,
            shed_for_descriptors,
            panics,
        ] = self.next_answer().try_into().unwrap();
        Figures {
            loops,
            heap,
            peak_heap,
            peak_resident,
            descriptors,
            shed_for_memory,
            shed_for_descriptors,
            panics,
        }
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
