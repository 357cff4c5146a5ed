//! A peer that has left before netloop first looks at its socket, or while it is not looking. Each system
//! answers the calls on such a socket in its own way.

use std::io::{ErrorKind, Write};
use std::net::TcpListener;
use std::os::unix::net::{UnixListener, UnixStream};

use netloop::codec::Raw;
use netloop::{Address, EventLoop, Server};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::probe::*;

fn run_until_closed(event_loop: &mut EventLoop, log: &Log) -> Vec<Seen> {
    let turns = (0..50).take_while(|_| {
        turn(event_loop, ms(100));
        !matches!(log.all().last(), Some(Closed(_)))
    });
    assert!(turns.count() < 49, "it spins or hangs: {:?}", log.all());
    log.events()
}

fn last_words(text: &str) -> Vec<Seen> {
    let said = (!text.is_empty()).then(|| message(text));
    [Open].into_iter().chain(said).chain([End, Closed(Finished)]).collect()
}

#[test]
fn a_server_that_has_left_before_the_connect_is_seen_to_end() {
    for text in ["go away", ""] {
        let (path, mut event_loop) = (TempPath::new(), unsliced_loop(()));
        let (unix, tcp) =
            (UnixListener::bind(&path.0).unwrap(), TcpListener::bind(ANY_PORT).unwrap());
        let log = Log::default();
        event_loop.connect(&path.0, Raw, log.probe(polite)).unwrap();
        unix.accept().unwrap().0.write_all(text.as_bytes()).unwrap();
        assert_eq!(run_until_closed(&mut event_loop, &log), last_words(text));

        let log = Log::default();
        event_loop.connect(tcp.local_addr().unwrap(), Raw, log.probe(polite)).unwrap();
        tcp.accept().unwrap().0.write_all(text.as_bytes()).unwrap();
        assert_eq!(run_until_closed(&mut event_loop, &log), last_words(text));
    }
}

#[test]
fn a_socket_whose_peer_has_left_is_registered_with_any_options() {
    for text in ["done", ""] {
        let ((ours, mut theirs), log) = (unix_pair(), Log::default());
        theirs.write_all(text.as_bytes()).unwrap();
        drop(theirs);
        let (mut event_loop, options) = (unsliced_loop(()), defaults().send_buffer(20_000));
        event_loop.register_with(ours, &options, Raw, log.probe(polite)).unwrap();
        assert_eq!(run_until_closed(&mut event_loop, &log), last_words(text));
    }
}

#[test]
fn a_client_that_has_left_before_the_accept_is_heard() {
    let (path, mut event_loop) = (TempPath::new(), unsliced_loop(()));
    let server = Server::new(event_loop.loop_handle()).options(defaults().send_buffer(20_000));
    let log = Log::default();
    let shared = log.clone();
    let _listener = server.bind(&path.0, move |_| (Raw, shared.probe(polite))).wait().unwrap();
    UnixStream::connect(&path.0).unwrap().write_all(b"note").unwrap();
    assert_eq!(run_until_closed(&mut event_loop, &log), last_words("note"));
}

// The others may drop a connection that is reset in the backlog.
#[cfg(target_os = "linux")]
#[test]
fn a_client_that_has_reset_before_the_accept_is_heard() {
    let (log, mut event_loop) = (Log::default(), unsliced_loop(()));
    let (server, shared) = (Server::new(event_loop.loop_handle()), log.clone());
    let listener = server.bind(ANY_PORT, move |_| (Raw, shared.probe(polite))).wait().unwrap();
    let mut client = connect(address_of(&listener));
    client.write_all(b"note").unwrap();
    reset(client);
    assert_eq!(run_until_closed(&mut event_loop, &log)[..2], [Open, message("note")]);
}

#[test]
fn ending_the_output_to_a_unix_peer_that_has_left_costs_none_of_its_reply() {
    let ((ours, mut theirs), log, mut event_loop) =
        (unix_pair(), Log::default(), unsliced_loop(()));
    let id = event_loop.register(ours, Raw, log.probe(polite)).unwrap();
    poll_turns(&mut event_loop, 2);
    theirs.write_all(b"reply").unwrap();
    drop(theirs);
    let mut ch = event_loop.channel(id).unwrap();
    ch.pause();
    ch.shutdown_output();
    poll_turns(&mut event_loop, 3);
    event_loop.channel(id).unwrap().resume();
    assert_eq!(run_until_closed(&mut event_loop, &log), last_words("reply"));

    let (ours, theirs) = unix_pair();
    let live = Live::adopt(ours, defaults(), Raw, passive);
    live.act(move |ch| {
        drop(theirs);
        ch.close();
    });
    assert_eq!(live.log.closed(), Finished);
}

#[test]
fn a_swamped_unix_server_keeps_its_file_and_its_callers_wait() {
    let (path, mut event_loop) = (TempPath::new(), unsliced_loop(()));
    let (address, open) = (SockAddr::unix(&path.0).unwrap(), || {
        Socket::new(Domain::UNIX, Type::STREAM, None).unwrap()
    });
    let swamped = open();
    swamped.bind(&address).and(swamped.listen(1)).unwrap();
    let call =
        || Some(open()).filter(|it| it.set_nonblocking(true).and(it.connect(&address)).is_ok());
    let callers: Vec<Socket> = std::iter::from_fn(call).take(1000).collect();

    let bound = Server::new(event_loop.loop_handle()).bind(&path.0, |_| (Raw, Echo)).wait();
    assert_eq!(bound.unwrap_err().kind(), ErrorKind::AddrInUse);
    let log = Log::default();
    event_loop.connect(Address::from(&path.0), Raw, log.probe(polite)).unwrap();
    poll_turns(&mut event_loop, 3);
    assert_eq!(log.all(), []);
    callers.iter().for_each(|_| drop(swamped.accept().unwrap()));
    std::thread::spawn(move || drop(swamped.accept().unwrap()));
    assert_eq!(run_until_closed(&mut event_loop, &log), last_words(""));
}

/// The kernel sends its SYN only with the first write, and until then the socket has no peer.
#[cfg(target_os = "linux")]
#[test]
fn a_connect_that_fast_open_defers_is_open_at_once() {
    use nix::sys::socket::{setsockopt, sockopt::TcpFastOpenConnect};
    use std::os::fd::AsRawFd;
    let options = defaults().configure_socket(|fd| {
        let on: libc::c_int = 1;
        // SAFETY: the option's value is an `int`, which outlives the call.
        unsafe {
            libc::setsockopt(
                fd.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_FASTOPEN_NO_COOKIE,
                (&raw const on).cast(),
                4,
            )
        };
        // Where the system has it turned off, this is an ordinary connect.
        _ = setsockopt(&fd, TcpFastOpenConnect, &true);
        Ok(())
    });
    let (listener, log, mut event_loop) =
        (TcpListener::bind(ANY_PORT).unwrap(), Log::default(), unsliced_loop(()));
    let id = event_loop
        .connect_with(listener.local_addr().unwrap(), &options, Raw, log.probe(polite))
        .unwrap();
    event_loop.channel(id).unwrap().write(b"hello").unwrap();
    std::thread::spawn(move || assert_eq!(read_exactly(listener.accept().unwrap().0, 5), b"hello"));
    assert_eq!(run_until_closed(&mut event_loop, &log), last_words(""));
}
