//! The `memcached` example.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::io::Write;
use std::net::Shutdown;
use std::thread;

use nix::sys::signal::Signal;

use crate::program::{Example, assert_receives, rest_of};

/// Random commands on keys of one client's own, and the replies that a cache must give.
fn conversation(seed: u64) -> (String, String) {
    let (mut rng, mut cache) = (fastrand::Rng::with_seed(seed), HashMap::<String, String>::new());
    let (mut requests, mut replies) = (String::new(), String::new());
    for _ in 0..300 {
        let [key, other] = [(); 2].map(|()| format!("{seed}:{}", rng.u8(..12)));
        let value = rng.u32(..).to_string().repeat(1 << rng.u8(..7));
        let (len, is_there) = (value.len(), cache.contains_key(&key));
        let reply = match rng.u8(..6) {
            0 => {
                write!(requests, "set {key} 5 0 {len} noreply\r\n{value}\r\n").unwrap();
                cache.insert(key, value);
                continue;
            }
            1 => {
                write!(requests, "append {key} 0 0 {len}\r\n{value}\r\n").unwrap();
                cache.entry(key).and_modify(|old| *old += &value);
                if is_there { "STORED" } else { "NOT_STORED" }
            }
            2 => {
                write!(requests, "delete {key}\r\n").unwrap();
                cache.remove(&key).map_or("NOT_FOUND", |_| "DELETED")
            }
            _ => {
                write!(requests, "get {key} {other}\r\n").unwrap();
                for (key, value) in [key, other].iter().filter_map(|key| cache.get_key_value(key)) {
                    write!(replies, "VALUE {key} 5 {}\r\n{value}\r\n", value.len()).unwrap();
                }
                "END"
            }
        };
        write!(replies, "{reply}\r\n").unwrap();
    }
    (requests, replies)
}

#[test]
fn two_hundred_pipelining_clients_get_every_byte_in_order() {
    let server = Example::start("memcached", &[]);
    thread::scope(|scope| {
        for (seed, client) in (0..200).map(|seed| (seed, server.connect())) {
            scope.spawn(move || {
                let (requests, replies) = conversation(seed);
                thread::scope(|scope| {
                    scope.spawn(|| {
                        (&client)
                            .write_all(requests.as_bytes())
                            .and(client.shutdown(Shutdown::Write))
                            .unwrap()
                    });
                    assert!(rest_of(&client) == replies, "the replies to client {seed} differ");
                });
            });
        }
    });
    server.signal(Signal::SIGTERM);
    assert_eq!(server.assert_exits_cleanly(), "");
}

#[test]
fn each_mistake_gets_its_answer_and_the_connection_goes_on() {
    let server = Example::start("memcached", &[]);
    let (mut client, long) = (server.connect(), "x".repeat((1 << 20) + 1));
    for (request, reply) in [
        ("\r\nget\r\nGET a\r\n".into(), "ERROR\r\nERROR\r\nERROR"),
        ("set a 0 0 x\r\n".into(), "CLIENT_ERROR bad command line format"),
        (format!("get {} b\r\n", &long[..251]), "CLIENT_ERROR bad command line format"),
        ("set a 0 0 1\r\nabc".into(), "CLIENT_ERROR bad data chunk"),
        (
            format!("set a 0 0 {}\r\n{long}\r\n", long.len()),
            "SERVER_ERROR object too large for cache",
        ),
        ("set a 0 -1 1\r\n1\r\nget  a \n".into(), "STORED\r\nEND"),
        (
            "set a 0 99 2\r\n10\r\ndecr a 11\r\nincr a x\r\n".into(),
            "STORED\r\n0\r\nCLIENT_ERROR invalid numeric delta argument",
        ),
        ("touch a 0\r\nflush_all\r\ntouch a 0\r\n".into(), "TOUCHED\r\nOK\r\nNOT_FOUND"),
    ] {
        client.write_all(request.as_bytes()).unwrap();
        assert_receives(&client, &format!("{reply}\r\n"));
    }
    client.write_all(&long.as_bytes()[..3000]).unwrap();
    assert_eq!(rest_of(client), "CLIENT_ERROR line too long\r\n");
}

#[test]
fn one_get_may_ask_for_more_than_any_queue_holds() {
    let server = Example::start("memcached", &[]);
    let (mut client, value) = (server.connect(), "x".repeat(1 << 20));
    write!(client, "set a 0 0 {}\r\n{value}\r\nget{}\r\nquit\r\n", value.len(), " a".repeat(40))
        .unwrap();
    let all = format!("VALUE a 0 {}\r\n{value}\r\n", value.len()).repeat(40);
    assert!(rest_of(client) == format!("STORED\r\n{all}END\r\n"));
}
