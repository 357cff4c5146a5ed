//! The `http` example.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};

use crate::common::random_bytes;
use crate::program::{Example, rest_of};

const GET: &str = "GET / HTTP/1.1\r\nHost: test\r\n\r\n";

struct Browser(BufReader<TcpStream>);

impl Browser {
    fn send(server: &Example, requests: &str) -> Browser {
        let mut stream = server.connect();
        stream.write_all(requests.as_bytes()).unwrap();
        Browser(BufReader::new(stream))
    }

    /// The next response's status and length.
    fn head(&mut self) -> (u16, usize) {
        let lines = (&mut self.0).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let status = head[0].strip_prefix("HTTP/1.1 ").unwrap()[..3].parse().unwrap();
        assert!(head.iter().any(|line| line.starts_with("Date: ") && line.ends_with(" GMT")));
        let len = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
        (status, len.parse().unwrap())
    }

    fn response(&mut self) -> (u16, Vec<u8>) {
        let (status, len) = self.head();
        let mut body = vec![0; len];
        self.0.read_exact(&mut body).unwrap();
        (status, body)
    }

    #[track_caller]
    fn assert_greeted(&mut self) {
        assert_eq!(self.response(), (200, b"Hello, world!\n".into()));
    }
}

#[test]
fn answers_pipelined_requests_in_order_and_keeps_the_connection() {
    let server = Example::start("http", &[]);
    // The body looks like a request, and must not be taken for one.
    let post =
        format!("POST / HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n{GET}", GET.len());
    let requests = [GET, &GET.replace("/ ", "/file "), &post, &GET.replace("GET", "HEAD"), GET];
    let mut browser = Browser::send(&server, &requests.concat());
    browser.assert_greeted();
    assert_eq!([browser.response().0, browser.response().0], [404, 405]);
    assert_eq!(browser.head(), (200, 14));
    browser.assert_greeted();
    GET.bytes().for_each(|byte| browser.0.get_ref().write_all(&[byte]).unwrap());
    browser.assert_greeted();
}

#[test]
fn closes_when_the_client_asks_or_is_old() {
    let server = Example::start("http", &[]);
    for request in
        ["GET / HTTP/1.1\r\nHost: test\r\nConnection: Close\r\n\r\n", "GET / HTTP/1.0\r\n\r\n"]
    {
        let mut browser = Browser::send(&server, &[request, GET].concat());
        browser.assert_greeted();
        assert_eq!(rest_of(browser.0), "");
    }
}

#[test]
fn sends_the_file_whole_and_in_its_turn() {
    let (path, content) = (
        format!("{}/http-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id()),
        random_bytes(3, 5 << 20),
    );
    std::fs::write(&path, &content).unwrap();
    let server = Example::start("http", &["--file", &path]);
    std::fs::remove_file(path).unwrap();
    let mut browser =
        Browser::send(&server, &[&GET.replace("/ ", "/file "), GET].concat().repeat(2));
    browser.0.get_ref().shutdown(Shutdown::Write).unwrap();
    for _ in 0..2 {
        assert!(browser.response() == (200, content.clone()), "the file differs");
        browser.assert_greeted();
    }
    assert_eq!(rest_of(browser.0), "");
}

#[test]
fn malformed_or_oversized_input_gets_its_status_and_closes_only_its_connection() {
    let server = Example::start("http", &[]);
    let mut bystander = Browser::send(&server, "");
    let with = |headers: &str| format!("POST / HTTP/1.1\r\nHost: test\r\n{headers}\r\n");
    for (request, status) in [
        ("\x01 nonsense\r\n\r\n".into(), 400),
        ("GET / HTTP/1.1\r\nHost: cut sh".into(), 400),
        (with("Content-Length: -1\r\n"), 400),
        (with("Content-Length: 1\r\nContent-Length: 2\r\n"), 400),
        ("GET / HTTP/1.1\r\n\r\n".into(), 400),
        ("GET / HTTP/1.1\r\nHost: a b\r\n\r\n".into(), 400),
        (with("host: another\r\n"), 400),
        (with("Transfer-Encoding: chunked, pigeon\r\n"), 400),
        (GET.replace("/ ", &format!("/{} ", "x".repeat(20_000))), 414),
        (with("Transfer-Encoding: chunked\r\n"), 411),
        (with("Content-Length: 99999999999999999999999\r\n"), 413),
        (with(&format!("Long: {}\r\n", "x".repeat(100_000))), 431),
        (with(&"Many: x\r\n".repeat(200)), 431),
    ] {
        let mut browser = Browser::send(&server, &[GET, &request].concat());
        browser.0.get_ref().shutdown(Shutdown::Write).unwrap();
        browser.assert_greeted();
        assert_eq!(browser.response().0, status, "{request:.60?}");
        assert_eq!(rest_of(browser.0), "");
        bystander.0.get_ref().write_all(GET.as_bytes()).unwrap();
        bystander.assert_greeted();
    }
}

#[test]
fn a_target_may_be_a_whole_url_and_an_error_for_head_has_no_body() {
    let server = Example::start("http", &[]);
    let urls = ["http://a/ ", "HTTP://a?q "].map(|url| GET.replace("/ ", url)).concat();
    let mut browser = Browser::send(&server, &[&urls, "HEAD / HTTP/1.1\r\n\r\n"].concat());
    (0..2).for_each(|_| browser.assert_greeted());
    assert_eq!((browser.head().0, rest_of(browser.0)), (400, "".into()));
}

#[test]
fn a_drain_answers_a_request_that_crosses_it_and_then_closes() {
    let server = Example::start("http", &[]);
    let [mut busy, mut idle] = [(); 2].map(|()| Browser::send(&server, GET));
    [&mut busy, &mut idle].into_iter().for_each(Browser::assert_greeted);
    server.signal(nix::sys::signal::Signal::SIGTERM);
    // Until an answer says that it is the last.
    let mut last = String::new();
    while !last.contains("Connection: close") {
        busy.0.get_ref().write_all(GET.as_bytes()).unwrap();
        last = (&mut busy.0)
            .lines()
            .map(Result::unwrap)
            .take_while(|line| line != "Hello, world!")
            .collect();
        assert!(last.starts_with("HTTP/1.1 200"), "{last:?}");
    }
    assert_eq!([rest_of(busy.0), rest_of(idle.0)], ["", ""]);
    server.assert_exits_cleanly();
}
