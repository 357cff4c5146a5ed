//! Sharing descriptors with other code: a C library's inside the loop, and the loop's inside another poller.

use std::io::{self, ErrorKind, Read, Write};
use std::net::UdpSocket;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use netloop::{
    Context, DatagramHandler, DatagramSocket, EventLoop, Interest, Next, Packet, Trigger,
};

use crate::common::*;
use crate::descriptors::pair;

/// Stands for a C library that follows redirects: each time, it replaces its socket by a new one at the same
/// number, which is readable at once.
struct Library {
    socket: OwnedFd,
    redirects: usize,
}

impl Library {
    fn new() -> Library {
        let mut library = Library { socket: pair().0.into(), redirects: 0 };
        library.reconnect();
        library
    }

    fn reconnect(&mut self) -> RawFd {
        nix::unistd::dup2(pair().0, &mut self.socket).unwrap();
        self.redirects += 1;
        self.socket.as_raw_fd()
    }
}

#[test]
fn a_library_may_close_and_reuse_its_number_inside_the_handler() {
    fn by_number(cx: &mut Context<Library>, fd: RawFd) {
        let follow = move |told, _, cx: &mut Context<Library>, library: &mut Library| {
            assert_eq!(told, fd);
            by_number(cx, library.reconnect());
            Ok(Next::Close)
        };
        cx.watch_raw(fd, Interest::READ, Trigger::Level, follow).unwrap();
    }

    fn borrowed(cx: &mut Context<Library>, fd: RawFd) {
        let follow = |_: &_, _, cx: &mut Context<Library>, library: &mut Library| {
            borrowed(cx, library.reconnect());
            Ok(Next::Close)
        };
        // SAFETY: the number stays open for as long as the loop, whose state owns it.
        cx.watch(unsafe { BorrowedFd::borrow_raw(fd) }, Interest::READ, Trigger::Level, follow)
            .unwrap();
    }

    for watch in [by_number, borrowed] {
        let mut event_loop = EventLoop::new(Library::new()).unwrap();
        let fd = event_loop.state().socket.as_raw_fd();
        watch(&mut event_loop, fd);
        turn_until(&mut event_loop, |library| library.redirects > 300);
        _ = event_loop.loop_handle().shutdown_now();
        assert_eq!(event_loop.run().unwrap().watches_cut, 1);
    }
    assert!(
        EventLoop::new(())
            .unwrap()
            .watch_raw(-1, Interest::READ, Trigger::Level, |_, _, _, _| Ok(Next::Keep))
            .is_err()
    );
}

#[test]
fn a_watch_that_is_closed_from_its_own_handler_ends_whatever_that_returns() {
    let (mut event_loop, (ours, mut theirs)) = (EventLoop::new((None, 0)).unwrap(), pair());
    let id = event_loop.watch(
        ours,
        Interest::WRITE,
        Trigger::Level,
        |mut stream: &UnixStream, _, cx, (id, calls)| {
            *calls += 1;
            cx.close_watch(id.unwrap()).unwrap();
            stream.write_all(b"still lent")?;
            Ok(Next::Watch(Interest::WRITE))
        },
    );
    let id = *event_loop.state_mut().0.insert(id.unwrap());
    poll_turns(&mut event_loop, 3);
    assert!(event_loop.state().1 == 1 && event_loop.close_watch(id).is_err());
    let mut text = String::new();
    theirs.set_nonblocking(false).and(theirs.read_to_string(&mut text)).unwrap();
    assert_eq!(text, "still lent");
}

#[test]
fn a_one_shot_that_would_block_is_armed_again() {
    let (mut event_loop, (ours, _theirs)) = (EventLoop::new(0).unwrap(), pair());
    let handler = |_: &_, _, _: &mut _, calls: &mut usize| {
        *calls += 1;
        [Err(ErrorKind::WouldBlock), Err(ErrorKind::Interrupted), Ok(Next::Keep)][*calls - 1]
            .map_err(io::Error::from)
    };
    event_loop.watch(ours, Interest::WRITE, Trigger::OneShot, handler).unwrap();
    poll_turns(&mut event_loop, 9);
    assert_eq!(*event_loop.state(), 3);
}

struct Count;

impl DatagramHandler<usize> for Count {
    fn on_packet(
        &mut self,
        _: &mut DatagramSocket<usize>,
        count: &mut usize,
        _: Packet,
    ) -> io::Result<()> {
        *count += 1;
        Ok(())
    }
}

#[test]
fn an_edge_triggered_outer_poller_misses_nothing_even_after_a_rebuild() {
    let (mut event_loop, mut outer) = (EventLoop::new(0).unwrap(), EventLoop::new(()).unwrap());
    let fd = event_loop.fd().unwrap().as_raw_fd();
    outer.watch_raw(fd, Interest::READ, Trigger::Edge, |_, _, _, _| Ok(Next::Keep)).unwrap();
    let mut drive_to = |event_loop: &mut EventLoop<usize>, goal| {
        let end = Instant::now() + PATIENCE;
        while *event_loop.state() < goal {
            turn(&mut outer, event_loop.prepare_wait().unwrap_or(PATIENCE));
            assert!(Instant::now() < end, "asleep at {} of {goal}", event_loop.state());
            turn(event_loop, Duration::ZERO);
        }
    };
    // Each call takes one byte, so the rest makes no new edge.
    let ((ours, mut theirs), handle) = (pair(), event_loop.loop_handle().clone());
    let take_one = |mut stream: &UnixStream, _, _: &mut _, count: &mut usize| {
        stream.read(&mut [0]).map(|len| *count += len).and(Ok(Next::Keep))
    };
    event_loop.watch(ours, Interest::READ, Trigger::Level, take_one).unwrap();
    let id = event_loop.bind_datagram("127.0.0.1:0", Count).unwrap();
    let to = event_loop.datagram(id).unwrap().local_address().unwrap().socket_addr().unwrap();
    for round in 1..4 {
        let sender = UdpSocket::bind("127.0.0.1:0").unwrap();
        (0..100).for_each(|_| _ = sender.send_to(b"", to).unwrap());
        theirs.write_all(&[0; 99]).unwrap();
        drive_to(&mut event_loop, 200 * round - 1);
        let rebuilt = handle.rebuild_selector();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                resolve(rebuilt).unwrap();
                std::thread::sleep(ms(20));
                handle.execute(|_, count| *count += 1).unwrap();
            });
            drive_to(&mut event_loop, 200 * round);
        });
    }
}
