//! The `web` example over HTTP/1.1. `.ci/clients` has real clients for both versions.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use nix::sys::signal::Signal;

use crate::program::{Example, assert_receives, rest_of};

fn skip_head(mut client: &TcpStream) {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(0);
        client.read_exact(head.last_chunk_mut::<1>().unwrap()).unwrap();
    }
}

#[test]
fn pipelined_requests_are_answered_after_a_half_close_and_a_malformed_one_gets_its_error() {
    let example = Example::start("web", &[]);
    let mut client = example.connect();
    client.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\nPOST /echo HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\n\r\nabc").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let replies = rest_of(client);
    assert!(replies.contains("Hello, world!\n") && replies.ends_with("\r\n\r\nabc"), "{replies}");

    let mut client = example.connect();
    client.write_all(b"not HTTP at all\r\n\r\n").unwrap();
    assert!(rest_of(client).starts_with("HTTP/1.1 400"));
}

#[test]
fn a_drain_closes_idle_connections_and_finishes_a_request() {
    let example = Example::start("web", &[]);
    let [silent, mut idle, mut busy] = [(); 3].map(|()| example.connect());
    idle.write_all(b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    skip_head(&idle);
    busy.write_all(b"POST /echo HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\n\r\nab").unwrap();
    skip_head(&busy);
    assert_receives(&busy, "ab");

    example.signal(Signal::SIGTERM);
    assert_eq!((rest_of(silent), rest_of(idle)), (String::new(), String::new()));
    busy.write_all(b"cd").unwrap();
    assert_eq!(rest_of(busy), "cd");
    example.assert_exits_cleanly();
}
