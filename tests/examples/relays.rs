//! The examples that pass bytes on unchanged: the echoes, `chat` and `proxy`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::thread;

use nix::sys::signal::Signal;

use crate::common::{PATIENCE, assert_echoes, ms, random_bytes, wait_until};
use crate::program::{Example, assert_receives, rest_of};

/// Sends more than any buffer holds and then the end, and expects the same back.
fn assert_echoes_to_the_end(mut stream: &TcpStream) {
    let (mut writer, sent, mut received) = (stream, random_bytes(1, 8 << 20), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| {
            writer.write_all(&sent).and_then(|()| writer.shutdown(Shutdown::Write)).unwrap()
        });
        stream.read_to_end(&mut received).unwrap();
    });
    assert!(received == sent, "the echo differs");
}

#[test]
fn echo_returns_everything_before_it_closes() {
    let echo = Example::start("echo", &[]);
    assert_echoes_to_the_end(&echo.connect());
}

#[test]
fn udp_echo_answers_each_peer_with_its_own_datagram() {
    let echo = Example::start("udp_echo", &[]);
    for len in [0, 1, 1200, 2000] {
        let (client, sent, mut buffer) =
            (UdpSocket::bind("127.0.0.1:0").unwrap(), random_bytes(2, len), [0; 4096]);
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.send_to(&sent, echo.address).unwrap();
        assert_eq!(client.recv_from(&mut buffer).unwrap(), (len, echo.address));
        assert_eq!(buffer[..len], sent);
    }
}

#[test]
#[cfg(feature = "rustls")]
fn tls_echo_answers_plain_text_with_an_alert() {
    let keys = ["--cert", "tests/certs/localhost.crt", "--key", "tests/certs/localhost.key"];
    let echo = Example::start("tls_echo", &keys);
    let mut client = echo.connect();
    client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let record = crate::common::read_to_reset(client);
    assert!(matches!(record[..], [21, 3, _, 0, 2, 2, _]), "no fatal alert: {record:?}");
}

/// Members, on both loops, that are known to be in the room and have nothing left to read.
fn join<const N: usize>(chat: &Example) -> [BufReader<TcpStream>; N] {
    let mut members = [(); N].map(|()| BufReader::new(chat.connect()));
    // The server says nothing on a join, so a visitor calls until all have heard.
    let mut visitor = chat.connect();
    for member in &mut members {
        member.get_ref().set_read_timeout(Some(ms(10))).unwrap();
        wait_until("the member hears", || {
            visitor.write_all(b"anyone?\n").and(member.fill_buf()).is_ok()
        });
        member.get_ref().set_read_timeout(Some(PATIENCE)).unwrap();
    }
    visitor.write_all(b"bye\n").unwrap();
    members
        .iter_mut()
        .for_each(|member| assert!(member.lines().any(|line| line.unwrap() == "bye")));
    members
}

#[test]
fn chat_sends_each_line_in_order_to_everyone_else() {
    let chat = Example::start("chat", &[]);
    let mut members = join::<4>(&chat);
    // A line that came back to its speaker would be ahead of the next speaker's.
    for speaker in [0, 1, 2, 3, 0] {
        let lines: String = (0..200).map(|line| format!(" {speaker} says «{line}» \n\n")).collect();
        lines
            .as_bytes()
            .chunks(1001)
            .for_each(|piece| members[speaker].get_ref().write_all(piece).unwrap());
        (0..4)
            .filter(|&other| other != speaker)
            .for_each(|other| assert_receives(&mut members[other], &lines));
    }
}

#[test]
fn chat_drops_only_the_member_whose_line_is_too_long() {
    let chat = Example::start("chat", &[]);
    let [rambler, speaker, hearer] = join(&chat);
    rambler.get_ref().write_all(&[b'x'; 100_000]).unwrap();
    assert_eq!(rest_of(rambler), "error: a frame is longer than 65536 bytes\n");
    speaker.get_ref().write_all(b"still here\n").unwrap();
    assert_receives(hearer, "still here\n");
}

fn proxy_to_listener() -> (Example, TcpListener) {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    upstream.set_nonblocking(true).unwrap();
    (Example::start("proxy", &["--to", &upstream.local_addr().unwrap().to_string()]), upstream)
}

fn accept(upstream: &TcpListener) -> TcpStream {
    let mut accepted = None;
    wait_until("the proxy connects", || {
        accepted = upstream.accept().ok();
        accepted.is_some()
    });
    let stream = accepted.unwrap().0;
    stream.set_nonblocking(false).and_then(|()| stream.set_read_timeout(Some(PATIENCE))).unwrap();
    stream
}

#[test]
fn proxy_carries_bulk_both_ways() {
    let echo = Example::start("echo", &[]);
    let proxy = Example::start("proxy", &["--to", &echo.address.to_string()]);
    assert_echoes_to_the_end(&proxy.connect());
}

#[test]
fn proxy_passes_a_half_close_either_way() {
    let (proxy, upstream) = proxy_to_listener();
    for client_ends_first in [true, false] {
        let (client, server) = (proxy.connect(), accept(&upstream));
        let (first, second) =
            if client_ends_first { (&client, &server) } else { (&server, &client) };
        for (mut from, to) in [(first, second), (second, first)] {
            from.write_all(b"last words").and_then(|()| from.shutdown(Shutdown::Write)).unwrap();
            assert_eq!(rest_of(to), "last words");
        }
    }
}

#[test]
fn proxy_stops_a_sender_whose_receiver_does_not_read() {
    let (proxy, upstream) = proxy_to_listener();
    let (mut client, mut server, mut sent) = (proxy.connect(), accept(&upstream), 0);
    client.set_write_timeout(Some(ms(200))).unwrap();
    while let Ok(count) = client.write(&[7; 1 << 16]) {
        sent += count as u64;
        assert!(sent < 256 << 20, "it has taken more than the sockets can hold");
    }
    drop(client);
    assert_eq!(std::io::copy(&mut server, &mut std::io::sink()).unwrap(), sent);
}

#[test]
fn proxy_closes_the_client_of_a_failed_upstream_and_goes_on() {
    let (proxy, upstream) = proxy_to_listener();
    for _ in 0..2 {
        let (mut client, server) = (proxy.connect(), accept(&upstream));
        // Closing with input unread is a reset.
        client.write_all(b"?").and_then(|()| server.peek(&mut [0])).unwrap();
        drop(server);
        let end = client.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
}

#[test]
fn proxy_lets_a_transfer_finish_after_a_signal() {
    let echo = Example::start("echo", &[]);
    let proxy = Example::start("proxy", &["--to", &echo.address.to_string()]);
    let client = proxy.connect();
    assert_echoes(&client, b"before");
    proxy.signal(Signal::SIGTERM);
    thread::sleep(ms(200));
    assert_echoes(client, b"after");
    proxy.assert_exits_cleanly();
}

#[test]
fn proxy_limits_each_way_and_logs_the_counts() {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = Example::start(
        "proxy",
        &["--to", &upstream.local_addr().unwrap().to_string(), "--rate", "8000"],
    );
    let (client, server) = (proxy.connect(), upstream.accept().unwrap().0);
    for (mut from, to, len) in [(&client, &server, 2000), (&server, &client, 2400)] {
        let began = std::time::Instant::now();
        from.write_all("x".repeat(len).as_bytes()).and(from.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(rest_of(to).len(), len);
        assert!(began.elapsed() >= ms(len as u64 / 8 - 25));
    }
    proxy.signal(Signal::SIGTERM);
    let log = proxy.assert_exits_cleanly();
    assert!(log.contains("2000 bytes in, 2400 bytes out, finished"), "{log}");
}
