//! Faults in `sendfile` and `splice`, and in the copying that stands in for them.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use netloop::codec::Raw;
use netloop::{Channel, CloseReason, Handler, Server};
use nix::errno::Errno::*;

use crate::common::{address_of, connect, group_of, random_bytes, resolve, serve_echo};
use crate::observer::Fault::{Fail, Short};
use crate::rig::*;

const FORBIDDEN: [crate::observer::Fault; 3] = [Fail(ENOSYS), Fail(EPERM), Fail(EINVAL)];

/// Serves a region of a file between two plain writes. Returns the address and the whole reply.
fn serve_file(rig: &Rig) -> (SocketAddr, Vec<u8>) {
    let path = std::env::temp_dir().join(format!("netloop-file-{}", std::process::id()));
    let content = random_bytes(5, 200_000);
    fs::write(&path, &content).unwrap();
    let file = Arc::new(File::open(&path).unwrap());
    fs::remove_file(path).unwrap();
    let address = rig.serve(move |ch, _| {
        ch.write_with(|output| {
            output.put(b"head");
            output.put_file(Arc::clone(&file), 3..199_000);
            output.put(b"tail");
            Ok(())
        })
    });
    (address, [b"head", &content[3..199_000], b"tail"].concat())
}

fn assert_fetches(mut client: &TcpStream, expected: &[u8]) {
    let mut reply = vec![0; expected.len()];
    client.write_all(b"?").unwrap();
    client.read_exact(&mut reply).unwrap();
    assert!(reply == expected, "the file differs");
}

#[test]
fn a_file_arrives_whole_whether_sendfile_falters_or_is_forbidden() {
    fault_test(|rig| {
        let (address, expected) = serve_file(rig);
        let client = connect(address);
        for fault in PASSING_SEND_FAULTS.into_iter().chain(FORBIDDEN) {
            rig.with_fault("sendfile", fault, 4, || assert_fetches(&client, &expected));
        }
        for fault in [Fail(EINTR), Short(1001)] {
            rig.observer.inject("sendfile", Fail(ENOSYS), 0..1);
            rig.observer.inject("pread64", fault, 0..4);
            assert_fetches(&client, &expected);
            assert_eq!(rig.observer.heal(), 1 + 4);
        }
    });
}

#[test]
fn a_file_that_cannot_be_read_fails_its_channel() {
    fault_test(|rig| {
        let (address, _) = serve_file(rig);
        for (sendfile_errno, operation) in [(EIO, "send to"), (ENOSYS, "read the file")] {
            let mut client = connect(address);
            rig.observer.inject("pread64", Fail(EIO), ALWAYS);
            rig.with_fault("sendfile", Fail(sendfile_errno), 1, || {
                client.write_all(b"?").unwrap();
                rig.assert_fails(operation, EIO);
            });
        }
    });
}

/// Relays its channel to a new one for this address.
struct Relay(SocketAddr, Probe<Reply>);

impl Handler for Relay {
    type Codec = Raw;

    fn on_open(&mut self, ch: &mut Channel, _: &mut ()) -> std::io::Result<()> {
        let (near, far) = (ch.id(), ch.connect(self.0, Raw, self.1.clone())?);
        ch.relay(near, far)
    }

    fn on_read(&mut self, _: &mut Channel, _: &mut (), _: &[u8]) -> std::io::Result<()> {
        unreachable!("a relayed channel has no messages")
    }

    fn on_close(&mut self, ch: &mut Channel, state: &mut (), reason: CloseReason) {
        self.1.on_close(ch, state, reason);
    }
}

fn serve_relay(rig: &Rig, to: SocketAddr) -> SocketAddr {
    let probe = Probe(ECHO, rig.closes.clone());
    let bound =
        Server::new(&rig.group).bind("127.0.0.1:0", move |_| (Raw, Relay(to, probe.clone())));
    address_of(&resolve(bound).unwrap())
}

#[test]
fn a_relay_loses_nothing_whether_splice_falters_or_is_forbidden() {
    fault_test(|rig| {
        let upstream = group_of(1);
        let (address, data) =
            (serve_relay(rig, serve_echo(Server::new(&upstream))), random_bytes(6, 1 << 20));
        let pipes = [EMFILE, ENOMEM, ENOSYS].map(|errno| ("pipe2", Fail(errno), ALWAYS));
        let faults = PASSING_SEND_FAULTS.into_iter().chain(FORBIDDEN);
        // The first splice fills the pipe, and the second empties it.
        let splices = faults.flat_map(|fault| [("splice", fault, 0..4), ("splice", fault, 1..2)]);
        for (call, fault, strikes) in pipes.into_iter().chain(splices) {
            println!("{call} {strikes:?}: {fault:?}");
            rig.observer.inject(call, fault, strikes);
            let client = connect(address);
            // Only a read that finds many bytes waiting leads to a splice.
            crate::common::wait_until("the relay splices", || {
                assert_echoes_in_bulk(&client, &data);
                rig.observer.struck() > 0
            });
            rig.observer.heal();
        }
        resolve(upstream.shutdown_now()).unwrap();
    });
}

#[cfg(epoll)]
#[test]
fn a_relay_of_large_pieces_copies_only_the_first() {
    let (rig, upstream) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut client = connect(serve_relay(&rig, upstream.local_addr().unwrap()));
    let mut sink = upstream.accept().unwrap().0;
    for _ in 0..5 {
        crate::common::assert_goes_quiet(rig.group.next());
        // From the loop's own thread, so that it finds the piece whole.
        client = rig.on_loop(move |_| client.write_all(&[7; 33_000]).map(|()| client).unwrap());
        sink.read_exact(&mut [0; 33_000]).unwrap();
    }
    let sends = rig.observer.calls().into_iter().filter(|&call| call == "sendto").count();
    assert_eq!(sends, 5 + 1, "the client's five, and one copy");
}

#[test]
fn a_broken_splice_closes_both_sides_and_says_why() {
    fault_test(|rig| {
        let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = connect(serve_relay(rig, upstream.local_addr().unwrap()));
        let mut sink = upstream.accept().unwrap().0;
        rig.with_fault("splice", Fail(ECONNRESET), 1, || {
            let drain = std::thread::spawn(move || std::io::copy(&mut sink, &mut std::io::sink()));
            crate::common::wait_until("the client is cut off", || {
                client.write_all(&[7; 1 << 18]).is_err()
            });
            rig.assert_fails("receive from", ECONNRESET);
            rig.next_close();
            _ = drain.join().unwrap();
        });
    });
}
