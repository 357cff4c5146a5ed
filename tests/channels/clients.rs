//! Connecting, and adopting sockets that are connected.

use std::io::{ErrorKind, Write};
use std::net::{TcpListener, UdpSocket};

use netloop::codec::Raw;
use netloop::{Address, ChannelOptions, Client, Error, EventLoopGroup, Server};
use socket2::SockRef;

use crate::probe::*;

/// Connects from the loop itself, and runs `then` before the connect can have ended.
fn dial(
    group: &EventLoopGroup,
    address: impl Into<Address>,
    options: ChannelOptions,
    then: fn(&mut netloop::Channel),
) -> Log {
    let (log, address) = (Log::default(), address.into());
    let probe = log.probe(polite);
    let dialled = group.submit(move |cx, _| {
        let id = cx.connect_with(address, &options, Raw, probe).unwrap();
        cx.channel(id).into_iter().for_each(|mut ch| then(&mut ch));
    });
    resolve(dialled).unwrap();
    log
}

/// A listener whose backlog is full, so that connects to it hang.
#[cfg(any(target_os = "linux", target_os = "netbsd"))]
fn full_listener() -> (std::net::SocketAddr, impl Sized) {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    SockRef::from(&listener).listen(1).unwrap();
    let address = listener.local_addr().unwrap();
    let attempt = |_| std::net::TcpStream::connect_timeout(&address, ms(200)).ok();
    let queued: Vec<_> = (0..16).map_while(attempt).collect();
    (address, (listener, queued))
}

#[test]
fn writes_made_while_connecting_by_name_are_sent() {
    let group = group_of(1);
    let address = serve_echo(Server::new(&group));
    let log = dial(&group, format!("localhost:{}", address.port()), defaults(), |ch| {
        assert!(matches!(ch.peer_address(), Address::Host(_)));
        ch.write(b"early").unwrap();
        ch.shutdown_output();
    });
    log.closed();
    assert_eq!(log.events(), [Open, message("early"), End, Closed(Finished)]);
}

#[test]
fn a_refused_connect_names_the_address_and_loses_its_writes_openly() {
    let (group, (address, _held)) = (group_of(1), refusing_address());
    let log = dial(&group, address, defaults(), |ch| ch.write(b"lost").and(ch.mark(1)).unwrap());
    assert!(log.take_reason().to_string().contains(&format!("connect to {address}")));
    assert_eq!(log.events(), [Closed(Io(ErrorKind::ConnectionRefused))]);
    let promised = resolve(Client::new(&group).connect(address, || (Raw, Echo)));
    assert_eq!(refusal(promised), Io(ErrorKind::ConnectionRefused));
}

#[test]
fn a_name_without_a_port_is_refused() {
    let group = group_of(1);
    assert_eq!(dial(&group, "localhost", defaults(), |_| ()).closed(), Io(ErrorKind::InvalidInput));
}

#[test]
#[cfg(any(target_os = "linux", target_os = "netbsd"))]
fn a_connect_times_out() {
    let (group, (address, _held)) = (group_of(1), full_listener());
    let log = dial(&group, address, defaults().connect_timeout(ms(50)), |_| ());
    assert_eq!((log.closed(), log.count(&Open)), (Io(ErrorKind::TimedOut), 0));
}

#[test]
#[cfg(any(target_os = "linux", target_os = "netbsd"))]
fn cancelling_the_promise_aborts_the_connect() {
    let (group, log, (address, _held)) = (group_of(1), Log::default(), full_listener());
    let probe = log.probe(passive);
    let promise = Client::new(&group).connect(address, || (Raw, probe));
    wait_until("it is connecting", || group.loops()[0].snapshot().channels == 1);
    assert!(promise.cancel());
    assert_eq!(log.closed(), Aborted);
}

#[test]
fn closing_while_connecting_gives_one_on_close_and_still_sends_what_was_written() {
    let (group, listener) = (group_of(1), TcpListener::bind(ANY_PORT).unwrap());
    let address = listener.local_addr().unwrap();
    let written =
        dial(&group, address, defaults(), |ch| ch.write(b"x").map(|()| ch.close()).unwrap());
    assert_eq!(read_to_end(listener.accept().unwrap().0), b"x");
    let closed = dial(&group, address, defaults(), |ch| ch.close());
    let aborted =
        dial(&group, format!("localhost:{}", address.port()), defaults(), |ch| ch.abort());
    for (log, expected) in [(written, Finished), (closed, Finished), (aborted, Aborted)] {
        log.closed();
        assert_eq!(log.events(), [Closed(expected)]);
    }
}

#[test]
fn a_channel_that_we_connected_reads_on_while_its_replies_are_full() {
    let (group, listener) = (group_of(1), TcpListener::bind(ANY_PORT).unwrap());
    let client = Client::new(&group).options(defaults().send_buffer(64 << 10));
    resolve(client.connect(listener.local_addr().unwrap(), || (Raw, Echo))).unwrap();
    let peer = listener.accept().unwrap().0;
    peer.set_write_timeout(Some(PATIENCE)).unwrap();
    assert_echoes(peer, &pattern(15 * MIB));
}

#[test]
fn the_socket_hook_runs_before_the_connect_and_can_refuse_it() {
    let group = group_of(1);
    let address = serve_echo(Server::new(&group));
    let connect =
        |options| resolve(Client::new(&group).options(options).connect(address, || (Raw, Echo)));
    let channel =
        connect(defaults().configure_socket(|fd| SockRef::from(&fd).set_ttl_v4(7))).unwrap();
    assert_eq!(on_loop(&channel, |ch| SockRef::from(&ch.fd().unwrap()).ttl_v4().unwrap()), 7);
    let refused = connect(defaults().configure_socket(|_| Err(ErrorKind::NotFound.into())));
    assert_eq!(refusal(refused), Io(ErrorKind::NotFound));
}

#[test]
fn only_a_connected_stream_is_adopted() {
    let group = group_of(1);
    let (ours, mut theirs) = tcp_pair();
    theirs.write_all(b"early").unwrap();
    resolve(group.register(ours, || (Raw, Echo))).unwrap();
    assert_eq!(read_exactly(theirs, 5), b"early");
    resolve(group.register(UdpSocket::bind(ANY_PORT).unwrap(), || (Raw, Echo))).unwrap_err();
    resolve(group.register(TcpListener::bind(ANY_PORT).unwrap(), || (Raw, Echo))).unwrap_err();
    resolve(group.register(std::io::pipe().unwrap().0, || (Raw, Echo))).unwrap_err();
}

#[test]
fn a_group_that_has_shut_down_neither_connects_nor_listens() {
    let (group, (address, _held)) = (group_of(1), refusing_address());
    resolve(group.shutdown_now()).unwrap();
    let connected = resolve(Client::new(&group).connect(address, || (Raw, Echo)));
    assert_eq!(refusal(connected), Own(Error::ShutDown));
    let bound = resolve(Server::new(&group).bind(ANY_PORT, |_| (Raw, Echo)));
    assert_eq!(refusal(bound), Own(Error::ShutDown));
}
