//! Handing a listener's sockets on, in this process and to another.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use netloop::codec::Raw;
use netloop::{Server, inherited_fds, pass_fds};

use crate::probe::*;

fn callers(address: SocketAddr) -> Vec<TcpStream> {
    (0..100).map(|_| connect(address)).collect()
}

#[test]
fn lent_sockets_keep_their_backlogs_whatever_shape_takes_them_over() {
    type Shape = fn(Server) -> Server;
    let shapes: [(usize, Shape); 4] =
        [(4, Server::per_loop), (3, Server::per_loop), (5, Server::per_loop), (2, |server| server)];
    for (threads, shape) in shapes {
        let (old, new) = (group_of(4), group_of(threads));
        let (listener, _) = serve(Server::new(&old).per_loop(), echo);
        let sockets = listener.lend().unwrap();
        assert_echoes(connect(address_of(&listener)), b"still serving");
        resolve(listener.close()).unwrap();
        let waiting = callers(address_of(&listener));
        let successor =
            resolve(shape(Server::new(&new)).register_all(sockets, |_| (Raw, Echo))).unwrap();
        assert_eq!(successor.local_addresses(), listener.local_addresses());
        waiting.iter().for_each(|client| assert_echoes(client, b"hi"));
    }
}

#[test]
fn a_detach_loses_no_caller_of_the_other_loops_sockets() {
    let group = group_of(4);
    let (listener, _) = serve(Server::new(&group).per_loop(), echo);
    listener.pause();
    let waiting = callers(address_of(&listener));
    resolve(Server::new(&group).register(listener.detach().unwrap(), |_| (Raw, Echo))).unwrap();
    waiting.iter().for_each(|client| assert_echoes(client, b"hi"));
}

#[test]
fn one_listener_takes_sockets_of_any_family_and_a_lent_file_stays() {
    let (group, path) = (group_of(2), TempPath::new());
    let unix = resolve(Server::new(&group).bind(&path.0, |_| (Raw, Echo))).unwrap();
    let mut sockets = unix.lend().unwrap();
    resolve(unix.close()).unwrap();
    sockets.push(TcpListener::bind(ANY_PORT).unwrap().into());
    let both = resolve(Server::new(&group).register_all(sockets, |_| (Raw, Echo))).unwrap();
    assert_echoes(UnixStream::connect(&path.0).unwrap(), b"unix");
    assert_echoes(connect(both.local_addresses()[1].socket_addr().unwrap()), b"tcp");
    assert!(unix.lend().is_err());
    assert!(
        resolve(Server::new(&group).register_all(Vec::<OwnedFd>::new(), |_| (Raw, Echo))).is_err()
    );
}

#[test]
fn a_child_inherits_what_is_passed_once_and_in_order() {
    if std::env::var_os("LISTEN_FDS").is_some() {
        let fds = inherited_fds().unwrap();
        assert!(inherited_fds().unwrap().is_empty());
        return (0..)
            .zip(fds)
            .for_each(|(number, fd)| UnixStream::from(fd).write_all(&[number]).unwrap());
    }
    let (ours, theirs): (Vec<_>, Vec<_>) = (0..40).map(|_| unix_pair()).unzip();
    let mut command = this_test();
    pass_fds(&mut command, ours.into_iter().map(OwnedFd::from).collect()).unwrap();
    assert!(command.output().unwrap().status.success());
    (0..).zip(theirs).for_each(|(number, peer)| assert_eq!(read_exactly(peer, 1), [number]));
}

#[test]
fn descriptors_that_were_not_inherited_are_never_taken() {
    if let Ok(case) = std::env::var("NETLOOP_TEST_CASE") {
        let _at_number_three = TcpListener::bind(ANY_PORT).unwrap();
        let outcome = inherited_fds().map(|fds| fds.len()).unwrap_or_else(|error| {
            assert!(error.to_string().contains("LISTEN_"), "{error}");
            usize::MAX
        });
        return assert_eq!(outcome, if case == "error" { usize::MAX } else { 0 });
    }
    for (count, pid, case) in
        [("1", "", "none"), ("1", "1", "none"), ("one", "", "error"), ("1", "-", "error")]
    {
        let output = this_test()
            .envs([("LISTEN_FDS", count), ("LISTEN_PID", pid), ("NETLOOP_TEST_CASE", case)])
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn keep_alive_is_turned_off_on_an_adopted_socket_that_had_it() {
    let (ours, _theirs) = tcp_pair();
    socket2::SockRef::from(&ours).set_keepalive(true).unwrap();
    let live = Live::adopt(ours, defaults().tcp_keep_alive(None), Raw, passive);
    assert!(!live.act(|ch| socket2::SockRef::from(&ch.fd().unwrap()).keepalive().unwrap()));
}
