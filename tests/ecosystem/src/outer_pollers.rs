//! A loop that mio or tokio drives. Both are edge-triggered.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use netloop::codec::Raw;
use netloop::{Channel, EventLoop, Handler, Server};
use tokio::io::unix::AsyncFd;

use crate::PATIENCE;

struct Echo;

impl Handler for Echo {
    type Codec = Raw;

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: &[u8]) -> io::Result<()> {
        ch.write(data)
    }
}

/// Returns a loop, and a thread that gives it bytes, tasks, timers and new selectors, and then ends it.
fn loop_with_visitor() -> (EventLoop, JoinHandle<()>) {
    let event_loop = EventLoop::new(()).unwrap();
    let handle = event_loop.loop_handle().clone();
    let listener = Server::new(&handle).bind("127.0.0.1:0", |_| (Raw, Echo)).wait().unwrap();
    let visitor = std::thread::spawn(move || {
        let mut client =
            TcpStream::connect(listener.local_address().socket_addr().unwrap()).unwrap();
        for round in 0..200_u8 {
            let sent = vec![round; 1 + usize::from(round) * 500];
            let mut echoed = vec![0; sent.len()];
            client.write_all(&sent).and_then(|()| client.read_exact(&mut echoed)).unwrap();
            assert!(echoed == sent, "the echo differs");
            let (fired, resolver) = netloop::Promise::pair();
            let fire = move |_: &mut _, _: &mut ()| resolver.resolve(Ok(round));
            handle.execute(|cx, _| _ = cx.schedule(Duration::from_micros(300), fire)).unwrap();
            assert_eq!(fired.wait().unwrap(), round);
            if round % 20 == 0 {
                handle.rebuild_selector().wait().unwrap();
            }
        }
        assert_eq!(handle.snapshot().rebuilds, 10);
        _ = handle.shutdown_now();
    });
    (event_loop, visitor)
}

#[test]
fn mio_drives_a_loop_across_rebuilds() {
    let ((mut event_loop, visitor), mut poll) = (loop_with_visitor(), mio::Poll::new().unwrap());
    let fd = event_loop.fd().unwrap().as_raw_fd();
    poll.registry()
        .register(&mut mio::unix::SourceFd(&fd), mio::Token(0), mio::Interest::READABLE)
        .unwrap();
    let (mut events, began) = (mio::Events::with_capacity(8), Instant::now());
    while event_loop.turn(Some(Duration::ZERO)).unwrap() {
        poll.poll(&mut events, event_loop.prepare_wait().or(Some(PATIENCE))).unwrap();
        assert!(began.elapsed() < PATIENCE, "a wake-up was lost");
    }
    visitor.join().unwrap();
}

#[tokio::test]
async fn tokio_drives_a_loop_across_rebuilds() {
    let (mut event_loop, visitor) = loop_with_visitor();
    let fd = event_loop.fd().unwrap().try_clone_to_owned().unwrap();
    // SAFETY: it owns the descriptor.
    let fd = unsafe { AsyncFd::register_with_interest(fd, tokio::io::Interest::READABLE) }.unwrap();
    let began = Instant::now();
    while event_loop.turn(Some(Duration::ZERO)).unwrap() {
        let longest = event_loop.prepare_wait().unwrap_or(PATIENCE);
        if let Ok(readable) = tokio::time::timeout(longest, fd.readable()).await {
            readable.unwrap().clear_ready();
        }
        assert!(began.elapsed() < PATIENCE, "a wake-up was lost");
    }
    visitor.join().unwrap();
}
