//! The soak's load, in a process of its own so that it has its own descriptors and memory. It uses
//! plain blocking sockets, checks every byte, and takes one order a line.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use fastrand::Rng;
use socket2::{Domain, SockRef, Socket, Type};

use super::SOCKET_BUFFER;
use crate::common::{PATIENCE, this_test};
use crate::tape::Tape;

const SERVER: &str = "NETLOOP_SOAK_SERVER_PORT";
const DONE: &str = "order done";

/// Requests that are in flight together.
pub const BATCH: usize = 50;

pub struct ClientProcess(Child, BufReader<ChildStdout>);

impl ClientProcess {
    /// Runs the calling test again, which must begin with [`serve_if_child`].
    pub fn start(port: u16) -> ClientProcess {
        let mut command = this_test();
        command.env(SERVER, port.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        ClientProcess(child, output)
    }

    pub fn order(&mut self, verb: &str, count: usize) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{verb} {count}").unwrap();
        let is_done = (&mut self.1).lines().any(|line| line.unwrap().ends_with(DONE));
        assert!(is_done, "the client has failed in `{verb} {count}`");
    }
}

impl Drop for ClientProcess {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub fn serve_if_child() {
    let Some(port) = crate::setting(SERVER) else { return };
    let server = SocketAddr::from(([127, 0, 0, 1], port as u16));
    let mut load = Load { server, rng: Rng::with_seed(6), peers: Vec::new() };
    for line in io::stdin().lines().map(Result::unwrap) {
        let (verb, count) = line.split_once(' ').unwrap();
        let count = count.parse().unwrap();
        match verb {
            "hold" => load.hold(count),
            "ping" => (0..count / BATCH).for_each(|_| load.exchange(false)),
            "churn" => (0..count / BATCH).for_each(|_| load.exchange(true)),
            "flood" => load.peers[..count].iter_mut().for_each(Peer::flood),
            "drain" => load.peers[..count].iter_mut().for_each(Peer::catch_up),
            _ => panic!("no such order: {line}"),
        }
        println!("{DONE}");
    }
    std::process::exit(0);
}

struct Peer {
    stream: TcpStream,
    sent: Tape,
    received: Tape,
}

impl Peer {
    fn connect(server: SocketAddr, rng: &mut Rng) -> Peer {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_recv_buffer_size(SOCKET_BUFFER).unwrap();
        socket.set_send_buffer_size(SOCKET_BUFFER).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        socket.set_tcp_nodelay(true).unwrap();
        // One source address has too few ports.
        socket.bind(&SocketAddr::from(([127, 0, 0, rng.u8(2..250)], 0)).into()).unwrap();
        socket.connect(&server.into()).unwrap();
        let tape = Tape::new(rng);
        Peer { stream: socket.into(), sent: tape, received: tape }
    }

    fn send(&mut self, len: usize) {
        self.stream.write_all(self.sent.take(len)).unwrap();
    }

    /// Sends until the server stops reading.
    fn flood(&mut self) {
        self.stream.set_write_timeout(Some(Duration::from_millis(2))).unwrap();
        for _ in 0..16 {
            match self.stream.write(self.sent.peek(SOCKET_BUFFER)) {
                Ok(count) => self.sent.position += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => panic!("{error}"),
            }
        }
        self.stream.set_write_timeout(Some(PATIENCE)).unwrap();
    }

    fn catch_up(&mut self) {
        let mut echo = vec![0; self.sent.position - self.received.position];
        self.stream.read_exact(&mut echo).unwrap();
        self.received.expect(&echo);
    }
}

struct Load {
    server: SocketAddr,
    rng: Rng,
    peers: Vec<Peer>,
}

impl Load {
    fn hold(&mut self, count: usize) {
        self.peers.truncate(count);
        while self.peers.len() < count {
            let mut peer = Peer::connect(self.server, &mut self.rng);
            peer.send(1);
            peer.catch_up();
            self.peers.push(peer);
        }
    }

    /// One echo on each of a batch of connections, which first replace others if `churns`.
    fn exchange(&mut self, churns: bool) {
        let (rng, first) = (&mut self.rng.fork(), self.rng.usize(..=self.peers.len() - BATCH));
        let (batch, mut leaving) = (&mut self.peers[first..first + BATCH], Vec::new());
        for peer in batch.iter_mut() {
            if churns {
                leaving.push(std::mem::replace(peer, Peer::connect(self.server, rng)));
            }
            peer.send(if churns { (rng.usize(..16 << 10) >> rng.u8(..12)) + 1 } else { 64 });
        }
        batch.iter_mut().for_each(Peer::catch_up);
        leaving.retain_mut(|peer| {
            peer.send(rng.usize(1..200));
            let resets = rng.u8(..4) == 0;
            match resets {
                true => SockRef::from(&peer.stream).set_linger(Some(Duration::ZERO)).unwrap(),
                false => peer.stream.shutdown(Shutdown::Write).unwrap(),
            }
            !resets
        });
        for mut peer in leaving {
            peer.catch_up();
            assert_eq!(peer.stream.read(&mut [0]).unwrap(), 0, "a byte too many");
        }
    }
}
