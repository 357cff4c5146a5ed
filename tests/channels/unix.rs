//! Unix streams: socket files, credentials and descriptors.

use std::fs::{self, File};
use std::io::{ErrorKind, IoSlice, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use netloop::codec::{Lines, Raw};
use netloop::{Address, Client, EventLoopGroup, Listener, Server};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use crate::probe::*;

fn listen(group: &EventLoopGroup, path: &Path) -> std::io::Result<Listener> {
    resolve(Server::new(group).bind(path, |_| (Raw, Echo)))
}

pub fn send_fd(socket: &UnixStream, bytes: &[u8], fd: impl AsRawFd) {
    let rights = [ControlMessage::ScmRights(&[fd.as_raw_fd()])];
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], &rights, MsgFlags::empty(), None)
        .unwrap();
}

#[test]
fn a_client_reaches_a_path_and_the_file_goes_with_the_listener() {
    let (group, path, log) = (group_of(1), TempPath::new(), Log::default());
    let (listener, probe) = (listen(&group, &path.0).unwrap(), log.probe(passive));
    assert_eq!(*listener.local_address(), Address::from(&path.0));
    let channel = resolve(Client::new(&group).connect(&path.0, || (Raw, probe))).unwrap();
    channel.write(&b"a"[..]).unwrap();
    log.wait_for(message("a"));
    resolve(listener.close()).unwrap();
    assert!(!path.0.exists());
}

#[test]
fn an_overlong_path_is_an_error() {
    let (group, path) = (group_of(1), std::env::temp_dir().join("x".repeat(200)));
    assert_eq!(refusal(listen(&group, &path)), Io(ErrorKind::InvalidInput));
    let connected = resolve(Client::new(&group).connect(path, || (Raw, Echo)));
    assert_eq!(refusal(connected), Io(ErrorKind::InvalidInput));
}

#[test]
fn only_a_stale_socket_file_is_replaced() {
    // Alone, because another test's fork would keep the stale socket alive for a moment.
    in_own_process(|| {
        let (group, path) = (group_of(1), TempPath::new());
        drop(UnixListener::bind(&path.0).unwrap());
        listen(&group, &path.0).unwrap();
        assert_eq!(refusal(listen(&group, &path.0)), Io(ErrorKind::AddrInUse));
        assert_echoes(UnixStream::connect(&path.0).unwrap(), b"a");

        let other = TempPath::new();
        fs::write(&other.0, "precious").unwrap();
        listen(&group, &other.0).unwrap_err();
        assert_eq!(fs::read(&other.0).unwrap(), b"precious");
    });
}

#[test]
fn a_socket_file_that_has_been_replaced_is_not_removed() {
    let (group, path) = (group_of(1), TempPath::new());
    let listener = listen(&group, &path.0).unwrap();
    fs::remove_file(&path.0).and_then(|()| fs::write(&path.0, "new")).unwrap();
    resolve(listener.close()).unwrap();
    assert!(path.0.exists());
}

#[test]
#[cfg(epoll)]
fn an_abstract_name_works_and_a_full_backlog_is_waited_out() {
    let (group, name) = (group_of(1), format!("\0netloop-{}", std::process::id()));
    let name = Path::new(&name);
    let listener = resolve(Server::new(&group).backlog(1).bind(name, |_| (Raw, Echo))).unwrap();
    assert_eq!(*listener.local_address(), Address::from(name));
    listener.pause();
    let connects = [(); 6].map(|()| Client::new(&group).connect(name, || (Raw, Echo)));
    wait_until("all have tried", || group.loops()[0].snapshot().channels == 6);
    listener.resume();
    connects.into_iter().for_each(|connect| drop(resolve(connect).unwrap()));
}

#[test]
fn the_peers_credentials_are_known() {
    let (ours, _theirs) = unix_pair();
    let found =
        Live::adopt(ours, defaults(), Raw, passive).act(|ch| ch.peer_credentials().unwrap());
    assert_eq!(
        (found.uid, found.gid),
        (nix::unistd::geteuid().into(), nix::unistd::getegid().into())
    );
    assert!(found.pid.is_none_or(|pid| pid == std::process::id()));
}

#[test]
fn bytes_then_a_descriptor_then_bytes_all_arrive() {
    let ((a, b), (mut pipe, pipe_end)) = (unix_pair(), std::io::pipe().unwrap());
    let receiver =
        Live::adopt(b, defaults().receive_fds(true), Lines::default(), |ch, seen| match seen {
            Message(line) if line == b"with" => {
                File::from(ch.take_fd().unwrap()).write_all(b"got it")
            }
            _ => polite(ch, seen),
        });
    let sender = Live::adopt(a, defaults(), Lines::default(), passive);
    sender.act(|ch| {
        ch.write(b"before")
            .and(ch.write_fd(b"wi", pipe_end))
            .and(ch.write_and_flush(b"th"))
            .unwrap();
        ch.write(b"after").unwrap();
        ch.close();
    });
    assert_eq!(receiver.log.closed(), Finished);
    assert_eq!(receiver.log.messages(), [&b"before"[..], b"with", b"after"]);
    assert_eq!(read_to_end(&mut pipe), b"got it");
}

#[test]
fn a_descriptor_waits_for_its_frame_and_is_closed_if_that_does_not_claim_it() {
    let ((ours, mut theirs), (watched, passed)) = (unix_pair(), unix_pair());
    let live = Live::adopt(ours, defaults().receive_fds(true), Lines::default(), passive);
    send_fd(&theirs, b"half", watched);
    live.assert_goes_quiet();
    (&passed).write_all(b"still open").unwrap();
    theirs.write_all(b"\n").unwrap();
    live.log.wait_for(message("half"));
    assert_eq!(refusal(live.act(|ch| ch.take_fd())), Io(ErrorKind::InvalidData));
    // The unread bytes make this a reset on some systems.
    let end = (&passed).read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)), "{end:?}");
}

#[test]
fn a_descriptor_needs_a_unix_socket_and_a_byte() {
    let ((tcp, _peer), (ours, _theirs)) = (Live::tcp(defaults(), passive), unix_pair());
    let unix = Live::adopt(ours, defaults(), Raw, passive);
    for (live, bytes) in [(tcp, &b"x"[..]), (unix, b"")] {
        let result = live.act(|ch| ch.write_fd(bytes, std::io::pipe().unwrap().0));
        assert_eq!(refusal(result), Io(ErrorKind::InvalidInput));
    }
}

#[test]
fn descriptors_that_were_not_asked_for_are_closed_and_taking_one_names_the_option() {
    let ((ours, theirs), (watched, passed)) = (unix_pair(), unix_pair());
    let live = Live::adopt(ours, defaults(), Lines::default(), passive);
    send_fd(&theirs, b"line\nhalf", watched);
    assert_eq!(read_to_end(passed), b"");
    live.log.wait_for(message("line"));
    let error = live.act(|ch| ch.take_fd()).unwrap_err();
    assert!(error.to_string().contains("receive_fds"), "{error}");
}
