//! Listening: the shapes of a server, its limits, and control of its listeners.

use std::collections::HashSet;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::AsRawFd;

use netloop::codec::Raw;
use netloop::{Channel, Server};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, SockRef, Socket, Type};

use crate::probe::*;

fn say_loop(ch: &mut Channel, seen: &Seen) -> std::io::Result<()> {
    let index = ch.loop_handle().index() as u8;
    if *seen == Open { ch.write(&[index]) } else { polite(ch, seen) }
}

fn loops_of(listener: &netloop::Listener, clients: usize) -> Vec<u8> {
    (0..clients).map(|_| read_exactly(connect(address_of(listener)), 1)[0]).collect()
}

#[test]
fn one_group_accepts_and_serves_on_all_its_loops() {
    let group = group_of(3);
    let mut loops = loops_of(&serve(Server::new(&group), say_loop).0, 6);
    loops.sort_unstable();
    assert_eq!(loops, [0, 0, 1, 1, 2, 2]);
}

#[test]
fn a_boss_only_accepts_and_its_channels_outlive_it() {
    let (boss, workers) = (group_of(1), group_of(2));
    let (listener, _) = serve(Server::new(&workers).boss(&boss), echo);
    let clients = [(); 4].map(|()| connect(address_of(&listener)));
    clients.iter().for_each(|client| assert_echoes(client, b"a"));
    wait_until("each has two", || workers.loops().iter().all(|it| it.snapshot().channels == 2));
    assert_eq!(resolve(boss.shutdown_now()).unwrap().channels_cut, 0);
    resolve(listener.close()).unwrap();
    clients.iter().for_each(|client| assert_echoes(client, b"b"));
}

#[test]
fn a_listener_on_each_loop_serves_on_all_of_them_and_closes_as_one() {
    let group = group_of(2);
    let (listener, _) = serve(Server::new(&group).per_loop(), say_loop);
    assert_eq!(HashSet::<u8>::from_iter(loops_of(&listener, 64)).len(), 2);
    resolve(listener.close()).unwrap();
    assert_port_is_freed(&listener);
}

#[test]
fn closing_one_listener_frees_its_port_and_leaves_the_rest() {
    let group = group_of(1);
    let [first, second] = [(); 2].map(|()| serve(Server::new(&group), echo).0);
    let client = connect(address_of(&first));
    assert_echoes(&client, b"a");
    resolve(first.close()).unwrap();
    resolve(first.close()).unwrap();
    assert_port_is_freed(&first);
    assert_echoes(&client, b"b");
    assert_echoes(connect(address_of(&second)), b"c");
}

#[test]
fn at_the_limit_clients_wait_quietly_for_a_place() {
    for is_per_loop in [false, true] {
        let group = group_of(2);
        let server = Server::new(&group).max_connections(2);
        let (listener, log) = serve(if is_per_loop { server.per_loop() } else { server }, echo);
        let [first, _second] = [(); 2].map(|()| {
            let client = connect(address_of(&listener));
            assert_echoes(&client, b"a");
            client
        });
        let third = connect(address_of(&listener));
        group.loops().iter().for_each(assert_goes_quiet);
        assert_eq!((log.count(&Open), listener.connections()), (2, 2));
        drop(first);
        assert_echoes(third, b"b");
        group.loops().iter().for_each(assert_goes_quiet);
    }
}

#[test]
fn a_paused_listener_leaves_clients_in_the_backlog() {
    let group = group_of(1);
    let (listener, log) = serve(Server::new(&group), echo);
    listener.pause();
    let client = connect(address_of(&listener));
    assert_goes_quiet(&group.loops()[0]);
    assert_eq!(log.events(), []);
    listener.resume();
    assert_echoes(client, b"a");
}

#[test]
fn connections_reset_in_the_backlog_do_not_stop_the_listener() {
    let group = group_of(1);
    let (listener, _) = serve(Server::new(&group), echo);
    listener.pause();
    (0..20).for_each(|_| reset(connect(address_of(&listener))));
    listener.resume();
    assert_echoes(connect(address_of(&listener)), b"a");
    wait_until("all are gone", || listener.connections() == 0);
}

#[test]
fn out_of_descriptors_a_listener_rests_warns_once_and_recovers() {
    in_own_process(|| {
        logged();
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, 64, hard).unwrap();
        for (round, limit) in [usize::MAX, 1].into_iter().enumerate() {
            let group = group_of(1);
            let (listener, log) = serve(Server::new(&group).max_connections(limit), echo);
            assert_goes_quiet(&group.loops()[0]);
            listener.pause();
            let mut client = connect(address_of(&listener));
            let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            listener.resume();
            wait_until("it warns", || logged().len() > round);
            assert_goes_quiet(&group.loops()[0]);
            assert_eq!((log.count(&Open), logged().len()), (0, round + 1), "{:?}", logged());
            drop(hoard);
            client.write_all(b"a").unwrap();
            log.wait_for(message("a"));
        }
    });
}

#[test]
fn a_taken_port_is_named_in_the_error() {
    let (group, taken) = (group_of(1), TcpListener::bind(ANY_PORT).unwrap());
    let address = taken.local_addr().unwrap();
    let error = resolve(Server::new(&group).bind(address, |_| (Raw, Echo))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrInUse);
    assert!(error.to_string().contains(&address.to_string()), "{error}");
}

#[test]
fn bad_settings_are_refused_at_the_bind() {
    let group = group_of(1);
    let (none, crossed) = (Server::new(&group), defaults().water_marks(2, 1));
    for server in [none.clone().max_connections(0), none.options(crossed)] {
        let bound = resolve(server.bind(ANY_PORT, |_| (Raw, Echo)));
        assert_eq!(refusal(bound), Io(ErrorKind::InvalidInput));
    }
}

#[test]
fn ipv6_works() {
    if has_ipv6() {
        let group = group_of(1);
        let listener = resolve(Server::new(&group).bind("[::1]:0", |_| (Raw, Echo))).unwrap();
        assert!(address_of(&listener).is_ipv6());
        assert_echoes(connect(address_of(&listener)), b"six");
    }
}

#[test]
#[cfg(not(any(system = "openbsd", system = "dragonfly")))]
fn an_ipv6_listener_takes_ipv4_unless_told_not_to() {
    if has_ipv6() {
        let group = group_of(1);
        let bind = |server: Server| resolve(server.bind("[::ffff:127.0.0.1]:0", |_| (Raw, Echo)));
        let port = address_of(&bind(Server::new(&group)).unwrap()).port();
        assert_echoes(connect(([127, 0, 0, 1], port).into()), b"four");
        bind(Server::new(&group).only_v6(true)).unwrap_err();
    }
}

#[test]
fn a_loop_can_bind_a_name() {
    let group = group_of(1);
    let server = Server::new(&group);
    let bound = resolve(group.submit(move |_, _| server.bind("localhost:0", |_| (Raw, Echo))));
    assert_echoes(connect(address_of(&resolve(bound.unwrap()).unwrap())), b"a");
}

#[test]
fn a_listener_is_adopted_and_given_back_with_its_backlog() {
    let (group, socket) = (group_of(1), TcpListener::bind(ANY_PORT).unwrap());
    let early = connect(socket.local_addr().unwrap());
    let adopt = |socket| resolve(Server::new(&group).register::<Echo>(socket, |_| (Raw, Echo)));
    let first = adopt(std::os::fd::OwnedFd::from(socket)).unwrap();
    assert_echoes(early, b"a");
    let socket = first.detach().unwrap();
    resolve(first.close()).unwrap();
    let late = connect(address_of(&first));
    assert_goes_quiet(&group.loops()[0]);
    adopt(socket).unwrap();
    assert_echoes(late, b"b");

    let (udp, (connected, _peer)) = (UdpSocket::bind(ANY_PORT).unwrap(), tcp_pair());
    assert_eq!(refusal(adopt(udp.into())), Io(ErrorKind::InvalidInput));
    assert_eq!(refusal(adopt(connected.into())), Io(ErrorKind::InvalidInput));
}

#[test]
fn accepted_sockets_have_their_options_and_addresses() {
    const BUFFER: usize = 20_000;
    let reference = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    reference.set_send_buffer_size(BUFFER).unwrap();
    let changed = defaults().tcp_no_delay(false).tcp_keep_alive(None).send_buffer(BUFFER);
    for (options, is_default) in [(defaults(), true), (changed, false)] {
        let (group, (sender, accepted)) = (group_of(1), std::sync::mpsc::channel());
        let (listener, _) =
            serve(Server::new(&group).options(options).backlog(8), move |ch, seen| {
                if *seen == Open {
                    sender.send(ch.channel_handle()).unwrap();
                }
                Ok(())
            });
        let client = connect(address_of(&listener));
        let ends = (client.local_addr().ok(), client.peer_addr().ok());
        let buffer = reference.send_buffer_size().unwrap();
        on_loop(&accepted.recv_timeout(PATIENCE).unwrap(), move |ch| {
            assert_eq!(
                (ch.peer_address().socket_addr(), ch.local_address().unwrap().socket_addr()),
                ends
            );
            let fd = ch.fd().unwrap();
            let socket = SockRef::from(&fd);
            assert_eq!(
                (socket.tcp_nodelay().unwrap(), socket.keepalive().unwrap()),
                (is_default, is_default)
            );
            // Some systems round it up to whole segments.
            assert!(is_default || socket.send_buffer_size().unwrap() < 4 * buffer);
            assert!(socket.nonblocking().unwrap());
            // SAFETY: `F_GETFD` only reads a flag.
            assert_eq!(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_GETFD) }, libc::FD_CLOEXEC);
        });
    }
}
