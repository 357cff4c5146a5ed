//! What a peer said before it reset is delivered, whichever send meets the reset. Only Linux and NetBSD
//! are known to keep that input.

use std::io::Write;
use std::net::TcpStream;

use netloop::codec::{Lines, Raw};
use netloop::{Channel, Error};

use crate::probe::*;

/// Returns once the reset has reached `ch`'s socket, without using its error up.
pub fn refuse(ch: &Channel, mut peer: TcpStream, last_words: &[u8]) {
    peer.write_all(last_words).unwrap();
    reset(peer);
    wait_until("the reset arrives", || {
        socket2::SockRef::from(&ch.fd().unwrap()).peer_addr().is_err()
    });
}

#[test]
fn after_a_failed_send_writes_fail_and_the_close_has_its_error() {
    let (live, peer) = Live::tcp(defaults(), passive);
    let error = live.act(move |ch| {
        refuse(ch, peer, b"too large");
        let error = refusal(ch.write_and_flush(b"upload"));
        assert_eq!([ch.write(b"x"), ch.flush()].map(refusal), [(); 2].map(|()| Own(Error::Closed)));
        error
    });
    assert_eq!(live.log.closed(), error);
    assert_eq!(live.log.events(), [Open, message("too large"), Closed(error)]);
}

#[test]
fn callbacks_that_return_their_writes_errors_still_get_every_message() {
    let (ours, theirs) = tcp_pair();
    let mut peer = Some(theirs);
    let live = Live::adopt(ours, defaults(), Lines::default(), move |ch, seen| match seen {
        User(_) => {
            refuse(ch, peer.take().unwrap(), b"too\nlarge\n");
            ch.write(&[0; 100_000])
        }
        _ => echo(ch, seen),
    });
    live.handle.notify(1_u32).unwrap();
    let why = live.log.closed();
    assert_eq!(live.log.events(), [Open, User(1), message("too"), message("large"), Closed(why)]);
}

#[test]
fn a_write_through_a_handle_loses_nothing() {
    let (live, peer) = Live::tcp(defaults(), passive);
    let handle = live.handle.clone();
    live.act(move |ch| {
        refuse(ch, peer, b"too large");
        handle.write(vec![0; 10]).unwrap();
        assert!(ch.write_and_flush(b"upload").is_err());
        // This carries the handle's write out before the last input is read.
        ch.shutdown_output();
    });
    live.log.closed();
    assert_eq!(live.log.messages(), [b"too large"]);
}

#[test]
fn an_upgraded_handler_is_opened_and_then_told() {
    let ((live, peer), log) = (Live::tcp(defaults(), passive), Log::default());
    let probe = log.probe::<Raw>(passive);
    live.act(move |ch| {
        refuse(ch, peer, b"last words");
        ch.write(b"switching").unwrap();
        ch.upgrade(Raw, probe);
    });
    let why = log.closed();
    assert_eq!(log.events(), [Open, message("last words"), Closed(why)]);
}

#[test]
fn a_unix_read_that_stops_at_a_descriptor_is_not_the_last() {
    let (ours, mut theirs) = unix_pair();
    let live = Live::adopt(ours, defaults(), Lines::default(), passive);
    live.act(move |ch| {
        crate::unix::send_fd(&theirs, b"one\n", unix_pair().0);
        theirs.write_all(b"two\n").unwrap();
        theirs.shutdown(std::net::Shutdown::Both).unwrap();
        ch.write(b"x").unwrap();
    });
    live.log.closed();
    assert_eq!(live.log.messages(), [b"one", b"two"]);
}
