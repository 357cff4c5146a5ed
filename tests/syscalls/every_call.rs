//! Runs a whole life of a group over and over, failing each of its calls in turn.
//!
//! Every run must work or report the injected cause, without a hang, a panic or a leak.

use std::io::{self, ErrorKind::BrokenPipe, ErrorKind::ConnectionReset};
use std::net::{TcpListener, UdpSocket};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use netloop::codec::Raw;
use netloop::{
    Address, Channel, ChannelOptions, Client, CloseReason, DatagramHandler, DatagramOptions,
    DatagramSocket, EventLoopGroup, Listener, Packet, Promise, Server, Signal,
};
use nix::errno::Errno::{self, *};

use crate::common::{PATIENCE, in_own_process, resolve};
use crate::observer::{Fault, Observer};
use crate::rig::{ECHO, Probe, Reply, assert_no_leak};

const SOCKET_FAULTS: &[(&str, Errno)] = &[
    ("accept", ECONNABORTED),
    ("accept4", EMFILE),
    ("bind", ENOSPC),
    ("clone", EAGAIN),
    ("connect", ENOBUFS),
    ("listen", EADDRINUSE),
    ("sendmsg", ENOMEM),
    ("sendto", ENOBUFS),
    ("setsockopt", ENOMEM),
    ("shutdown", ENOBUFS),
    ("socket", EMFILE),
    ("socketpair", EMFILE),
];

/// The kqueue model makes some of these itself.
const EPOLL_FAULTS: &[(&str, Errno)] = &[
    ("epoll_create1", EMFILE),
    ("epoll_ctl", ENOSPC),
    ("epoll_wait", EINTR),
    ("epoll_wait", ENOMEM),
    ("eventfd2", EMFILE),
    ("fcntl", ENOMEM),
    ("fstat", ENOMEM),
    ("getpeername", ENOBUFS),
    ("getsockname", ENOBUFS),
    ("getsockopt", ENOBUFS),
    ("ioctl", EPERM),
    ("newfstatat", ENOMEM),
    ("recvfrom", ENOMEM),
    ("recvmsg", ENOMEM),
    ("timerfd_create", ENOMEM),
    ("timerfd_settime", ENOMEM),
];

/// `prepare` runs unobserved, and returns the life. That is given a group of two loops.
fn fail_each_call<L>(must_strike: &[&str], prepare: impl Fn() -> L)
where
    L: FnOnce(&EventLoopGroup) -> io::Result<()> + Send,
{
    let run = |observer: &Observer| {
        assert_no_leak(|| {
            let life = prepare();
            observer.run(|| {
                let group = EventLoopGroup::builder().threads(2).build()?;
                let outcome = life(&group);
                resolve(group.shutdown_now()).unwrap();
                assert!(group.loops().iter().all(|each| each.snapshot().panics == 0));
                outcome
            })
        })
    };
    in_own_process(|| {
        run(&Observer::default()).unwrap();
        let mut struck = Vec::new();
        for &(call, errno) in
            SOCKET_FAULTS.iter().chain(if cfg!(epoll) { EPOLL_FAULTS } else { &[] })
        {
            for nth in 0.. {
                println!("{call} number {nth}: {errno}");
                let observer = Observer::default();
                observer.inject(call, Fault::Fail(errno), nth..nth + 1);
                if let Err(error) = run(&observer) {
                    let (text, cause) = (error.to_string(), io::Error::from(errno).to_string());
                    assert!(
                        text.contains(&format!(": {cause}")),
                        "no operation and cause in: {text}"
                    );
                }
                if observer.heal() == 0 {
                    break;
                }
                struck.push(call);
            }
        }
        assert!(must_strike.iter().all(|call| struck.contains(call)), "struck only {struck:?}");
    });
}

/// One end's failure fails the other too, so the error tells of both.
fn all_finished(reasons: &[CloseReason]) -> io::Result<()> {
    assert!(!reasons.is_empty(), "nothing closed");
    match reasons.iter().all(|reason| matches!(reason, CloseReason::Finished)) {
        true => Ok(()),
        false => Err(io::Error::other(
            reasons.iter().map(|reason| format!("{reason}; ")).collect::<String>(),
        )),
    }
}

const HANG_UP: Reply = |ch: &mut Channel, data| {
    assert_eq!(data, b"!");
    ch.close();
    Ok(())
};

/// Listens by `listen`, connects, has a byte echoed, and closes.
fn converse(
    group: &EventLoopGroup,
    listen: impl FnOnce(Server, Probe<Reply>) -> Promise<Listener>,
) -> io::Result<()> {
    let (closes, closed) = mpsc::channel();
    let options =
        ChannelOptions::new().tcp_keep_alive(PATIENCE).send_buffer(1 << 16).receive_buffer(1 << 16);
    let listener =
        resolve(listen(Server::new(group).options(options.clone()), Probe(ECHO, closes.clone())))?;
    let client = Client::new(group).options(options);
    // A failed connect is also a reason for a close.
    if let Ok(channel) =
        resolve(client.connect(listener.local_address(), || (Raw, Probe(HANG_UP, closes))))
    {
        _ = channel.write(&b"!"[..]);
        resolve(channel.closed())?;
    }
    resolve(group.shutdown_gracefully(Duration::ZERO, PATIENCE))?;
    match &closed.try_iter().collect::<Vec<_>>()[..] {
        // A connection that fails before it has a handler is only logged, and its client cut off.
        [CloseReason::Failed(error)] if matches!(error.kind(), ConnectionReset | BrokenPipe) => {
            Ok(())
        }
        reasons => all_finished(reasons),
    }
}

#[test]
fn of_a_tcp_server_and_client() {
    fail_each_call(&["socket", "bind", "listen", "connect", "sendto", "shutdown"], || {
        |group| {
            converse(group, |server, echo| {
                server.per_loop().bind("127.0.0.1:0", move |_| (Raw, echo.clone()))
            })
        }
    });
}

#[test]
fn of_a_unix_server_and_client() {
    fail_each_call(&["bind", "listen", "connect"], || {
        |group| {
            let path = std::env::temp_dir().join(format!("netloop-sweep-{}", std::process::id()));
            let outcome =
                converse(group, |server, echo| server.bind(&path, move |_| (Raw, echo.clone())));
            _ = std::fs::remove_file(path);
            outcome
        }
    });
}

#[test]
fn of_an_adopted_listener() {
    fail_each_call(&["setsockopt"], || {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        |group| {
            converse(group, |server, echo| server.register(listener, move |_| (Raw, echo.clone())))
        }
    });
}

#[test]
fn of_adopted_streams() {
    fail_each_call(&["sendto", "shutdown"], || {
        let (near, far) = UnixStream::pair().unwrap();
        |group| {
            let (closes, closed) = mpsc::channel();
            let echo = Probe(ECHO, closes.clone());
            resolve(group.register(far, || (Raw, echo)))?;
            _ = resolve(group.register(near, || (Raw, Probe(HANG_UP, closes))))?.write(&b"!"[..]);
            all_finished(&[(); 2].map(|()| closed.recv_timeout(PATIENCE).unwrap()))
        }
    });
}

#[test]
fn of_opening_datagram_sockets() {
    struct Ignore;
    impl DatagramHandler for Ignore {
        fn on_packet(&mut self, _: &mut DatagramSocket, _: &mut (), _: Packet) -> io::Result<()> {
            Ok(())
        }
    }
    fail_each_call(&["socket", "setsockopt", "bind", "connect"], || {
        let adopted = UdpSocket::bind("127.0.0.1:0").unwrap();
        let peer = Address::from(adopted.local_addr().unwrap());
        |group| {
            resolve(group.submit(|cx, _| {
                let options = DatagramOptions::new().reuse_port(true).receive_buffer(1 << 16);
                cx.register_datagram_with(adopted, &options, Ignore)?;
                let id = cx.bind_datagram_with("127.0.0.1:0", &options, Ignore)?;
                cx.datagram(id)?.set_peer(peer)
            }))?
        }
    });
}

#[test]
fn of_watching_a_signal() {
    fail_each_call(&["socketpair"], || {
        |group| resolve(group.submit(|cx, _| cx.watch_signal(Signal::User1, |_, _| ()).map(drop)))?
    });
}
