//! An observed loop, a handler that reports its end, and the check for leaks.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use netloop::codec::Raw;
use netloop::{Channel, CloseReason, Context, EventLoopGroup, Handler, Server, Threads};
use nix::errno::Errno;

use crate::common::{
    PATIENCE, address_of, in_own_process, ms, open_fds, resolve, unsliced, wait_until,
};
use crate::observer::{Fault, Observer};

pub const ALWAYS: std::ops::Range<usize> = 0..usize::MAX;

/// Failures after which a transfer is simply tried again.
pub const RETRIED: [Fault; 2] = [Fault::Fail(Errno::EINTR), Fault::Fail(Errno::EAGAIN)];

/// All that a send must ride out.
pub const PASSING_SEND_FAULTS: [Fault; 6] = [
    RETRIED[0],
    RETRIED[1],
    // Where that can hide a count, it ends the connection.
    Fault::Fail(if cfg!(lossy_enobufs) { Errno::ENOMEM } else { Errno::ENOBUFS }),
    Fault::Fail(Errno::ENOMEM),
    Fault::Short(1),
    Fault::Short(1001),
];

/// What a channel does with the bytes that it reads.
pub type Reply = fn(&mut Channel, &[u8]) -> io::Result<()>;

pub const ECHO: Reply = |ch, data| ch.write(data);

/// Answers by a function, and reports why it closed.
#[derive(Clone)]
pub struct Probe<F>(pub F, pub Sender<CloseReason>);

impl<F: FnMut(&mut Channel, &[u8]) -> io::Result<()> + 'static> Handler for Probe<F> {
    type Codec = Raw;

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: &[u8]) -> io::Result<()> {
        self.0(ch, data)
    }

    fn on_close(&mut self, _: &mut Channel, _: &mut (), reason: CloseReason) {
        _ = self.1.send(reason);
    }
}

/// One running loop whose thread is observed.
pub struct Rig {
    pub group: EventLoopGroup,
    pub observer: Observer,
    pub closes: Sender<CloseReason>,
    closed: Receiver<CloseReason>,
}

impl Rig {
    pub fn new() -> Rig {
        let observer = Observer::default();
        let for_loop = observer.clone();
        let threads = Threads::default().on_start(move |_| for_loop.attach());
        let builder = EventLoopGroup::builder().threads(1).options(unsliced());
        let group = builder.thread_factory(threads).build().unwrap();
        group.next().start().unwrap();
        let (closes, closed) = mpsc::channel();
        Rig { group, observer, closes, closed }
    }

    /// Runs `task` on the loop, and returns its result.
    pub fn on_loop<R: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Context<()>) -> R + Send + 'static,
    ) -> R {
        resolve(self.group.submit(|cx, _| task(cx))).unwrap()
    }

    pub fn serve(
        &self,
        reply: impl Fn(&mut Channel, &[u8]) -> io::Result<()> + Clone + Send + Sync + 'static,
    ) -> SocketAddr {
        let probe = Probe(reply, self.closes.clone());
        let bound = Server::new(&self.group).bind("127.0.0.1:0", move |_| (Raw, probe.clone()));
        let address = address_of(&resolve(bound).unwrap());
        // The listener is registered by a message, and that must not meet the test's faults.
        self.on_loop(|_| ());
        self.on_loop(|_| ());
        address
    }

    /// Runs `work` while the next `times` calls named `call` meet `fault`, as at least one must.
    #[track_caller]
    pub fn with_fault<R>(
        &self,
        call: &'static str,
        fault: Fault,
        times: usize,
        work: impl FnOnce() -> R,
    ) -> R {
        println!("{call}: {fault:?}");
        self.observer.inject(call, fault, 0..times);
        let result = work();
        assert!(self.observer.heal() > 0, "no {call} was made");
        result
    }

    /// Fails every `call` from `provoke` on, and checks that the loop tries again, at most once in each
    /// `pause`. Then lets it succeed.
    #[track_caller]
    pub fn assert_backs_off<R>(
        &self,
        call: &'static str,
        errno: Errno,
        pause: Duration,
        provoke: impl FnOnce() -> R,
    ) -> R {
        let start = Instant::now();
        self.observer.inject(call, Fault::Fail(errno), ALWAYS);
        let result = provoke();
        wait_until("it has been tried again", || self.observer.struck() >= 3);
        thread::sleep(ms(50));
        let (tries, took) = (self.observer.heal(), start.elapsed());
        assert!(
            tries <= 4 + took.div_duration_f64(pause) as usize,
            "{tries} of {call} in {took:?}"
        );
        result
    }

    #[track_caller]
    pub fn next_close(&self) -> CloseReason {
        self.closed.recv_timeout(PATIENCE).expect("nothing closed")
    }

    /// The next channel to close must have failed in `operation`, with `errno`.
    #[track_caller]
    pub fn assert_fails(&self, operation: &str, errno: Errno) {
        let reason = self.next_close();
        assert_explains(
            reason.error().unwrap_or_else(|| panic!("it was {reason}")),
            operation,
            errno,
        );
    }
}

#[track_caller]
pub fn assert_explains(error: &io::Error, operation: &str, errno: Errno) {
    let (text, cause) = (error.to_string(), io::Error::from(errno));
    assert!(
        text.contains(operation) && text.ends_with(&cause.to_string()),
        "{operation}, {errno}: {text}"
    );
    assert_eq!(error.kind(), cause.kind());
}

/// Like `assert_echoes`, for more than the sockets' buffers hold.
#[track_caller]
pub fn assert_echoes_in_bulk(mut stream: &TcpStream, message: &[u8]) {
    let (mut writer, mut reply) = (stream, vec![0; message.len()]);
    thread::scope(|scope| {
        scope.spawn(move || writer.write_all(message).unwrap());
        stream.read_exact(&mut reply).unwrap();
    });
    assert!(reply == message, "the echo differs");
}

/// Checks that `work` closes every descriptor that it opens. Use it in a process of its own.
#[track_caller]
pub fn assert_no_leak<R>(work: impl FnOnce() -> R) -> R {
    let before = open_fds();
    let result = work();
    wait_until("every descriptor is closed", || open_fds() == before);
    result
}

/// The whole body of a test of faults: no descriptor may leak, and the loop must live without a panic.
pub fn fault_test(test: impl FnOnce(&Rig)) {
    in_own_process(|| {
        assert_no_leak(|| {
            let rig = Rig::new();
            test(&rig);
            assert_eq!(rig.on_loop(|cx| cx.loop_handle().snapshot().panics), 0);
            resolve(rig.group.shutdown_now()).unwrap();
        });
    });
}
