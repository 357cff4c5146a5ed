//! What the test binaries share.

#![allow(dead_code, reason = "each binary uses a part")]

use std::cell::Cell;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::panic;
use std::process::{Command, Output};
use std::sync::{Mutex, Once, mpsc};
use std::time::{Duration, Instant};

use netloop::codec::Raw;
use netloop::{Channel, EventLoop, EventLoopGroup, Handler, Listener, LoopHandle, Promise, Server};
use socket2::{Domain, SockRef, Socket, Type};

/// How long anything that should happen may take, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

thread_local! {
    static IS_TURNING_A_LOOP: Cell<bool> = const { Cell::new(false) };
}

/// A loop catches a panic and goes on, so a failed check there would fail no test. From the first call
/// on, such a panic ends the test binary. One that a test raises on purpose says "boom".
pub fn fail_on_loop_panics() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            report(panic);
            let thread = std::thread::current();
            let is_on_a_loop = IS_TURNING_A_LOOP.get()
                || thread.name().is_some_and(|it| it.starts_with("netloop"));
            if is_on_a_loop && !panic.to_string().contains("boom") {
                // Past the harness, which keeps what a test prints until that test has ended.
                _ = io::stderr().write_all(format!("on a loop: {panic}\n").as_bytes());
                std::process::exit(101);
            }
        }));
    });
}

/// One turn on the test's own thread.
pub fn turn<S>(event_loop: &mut EventLoop<S>, timeout: Duration) {
    fail_on_loop_panics();
    IS_TURNING_A_LOOP.set(true);
    let outcome = event_loop.turn(Some(timeout));
    IS_TURNING_A_LOOP.set(false);
    outcome.unwrap();
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    fail_on_loop_panics();
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(ms(1));
    }
}

/// `wait`, except that a hang fails the test.
#[track_caller]
pub fn resolve<T>(mut promise: Promise<T>) -> io::Result<T> {
    fail_on_loop_panics();
    promise.wait_timeout(PATIENCE).expect("the promise never resolved")
}

/// Passes once the loop has gone 100 ms without a turn, which a spinning one never does.
#[track_caller]
pub fn assert_goes_quiet<S>(event_loop: &LoopHandle<S>) {
    wait_until("the loop is quiet", || {
        let before = event_loop.snapshot().turns;
        std::thread::sleep(ms(100));
        let after = event_loop.snapshot();
        after.turns == before && after.phase == netloop::Phase::Waiting
    });
}

#[track_caller]
pub fn turn_until<S>(event_loop: &mut EventLoop<S>, done: impl Fn(&S) -> bool) {
    let start = Instant::now();
    while !done(event_loop.state()) {
        assert!(start.elapsed() < PATIENCE, "gave up turning the loop");
        turn(event_loop, ms(100));
    }
}

/// For a test that counts what one turn does, which otherwise depends on the machine's speed.
pub fn unsliced<S>() -> netloop::LoopOptions<S> {
    netloop::LoopOptions::new().time_slice(Duration::from_secs(1))
}

pub fn unsliced_loop<S>(state: S) -> EventLoop<S> {
    EventLoop::with_options(state, unsliced()).unwrap()
}

pub fn poll_turns<S>(event_loop: &mut EventLoop<S>, count: usize) {
    for _ in 0..count {
        turn(event_loop, Duration::ZERO);
    }
}

/// A spinning loop returns from every turn early; a quiet one soon waits out the whole timeout.
#[track_caller]
pub fn assert_sleeps<S>(event_loop: &mut EventLoop<S>) {
    let slept = (0..10).any(|_| {
        let start = Instant::now();
        turn(event_loop, ms(50));
        start.elapsed() >= ms(50)
    });
    assert!(slept, "the loop never sleeps");
}

pub fn group_of(threads: usize) -> EventLoopGroup {
    fail_on_loop_panics();
    EventLoopGroup::builder().threads(threads).build().unwrap()
}

pub struct Echo;

impl<S: 'static> Handler<S> for Echo {
    type Codec = Raw;

    fn on_read(&mut self, ch: &mut Channel<[u8], S>, _: &mut S, data: &[u8]) -> io::Result<()> {
        ch.write(data)
    }
}

pub fn address_of(listener: &Listener) -> SocketAddr {
    listener.local_address().socket_addr().unwrap()
}

pub fn serve_echo<S>(server: Server<S>) -> SocketAddr {
    address_of(&resolve(server.bind("127.0.0.1:0", |_| (Raw, Echo))).unwrap())
}

/// A blocking client whose reads and writes fail instead of hanging.
pub fn connect(address: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
    // First, as the BSDs refuse options once the server has reset.
    socket.set_read_timeout(Some(PATIENCE)).and(socket.set_write_timeout(Some(PATIENCE))).unwrap();
    socket.set_tcp_nodelay(true).and(socket.connect(&address.into())).unwrap();
    socket.into()
}

/// Closes with a reset.
pub fn reset(stream: TcpStream) {
    // macOS refuses this once the connection is over anyway.
    _ = SockRef::from(&stream).set_linger(Some(Duration::ZERO));
}

/// What every system lets a socket's buffer be.
pub const LARGE_BUFFER: usize = 220_000;

#[track_caller]
pub fn assert_echoes(mut stream: impl io::Read + Write, message: &[u8]) {
    stream.write_all(message).unwrap();
    let mut reply = vec![0; message.len()];
    stream.read_exact(&mut reply).unwrap();
    assert!(reply == message, "the echo differs");
}

/// Returns what comes before a reset, which must come.
#[track_caller]
pub fn read_to_reset(mut stream: impl io::Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    let ending = stream.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert_eq!(ending, Err(io::ErrorKind::ConnectionReset));
    bytes
}

pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Runs `test` in a process of its own: for tests of descriptor counts, limits, signals or the log.
/// Call it as the whole body of a `#[test]`.
pub fn in_own_process(test: impl FnOnce()) {
    let Some(output) = run_in_own_process(test) else { return };
    let (out, err) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && out.contains("1 passed"), "{}\n{out}\n{err}", output.status);
}

/// Returns how that process ended, or `None` inside it.
pub fn run_in_own_process(test: impl FnOnce()) -> Option<Output> {
    const MARKER: &str = "NETLOOP_TEST_CHILD";
    if std::env::var_os(MARKER).is_some() {
        test();
        return None;
    }
    Some(this_test().env(MARKER, "1").output().unwrap())
}

/// A command that runs the calling test again.
pub fn this_test() -> Command {
    let name = std::thread::current().name().expect("a test's thread bears its name").to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([&name, "--exact", "--include-ignored", "--nocapture"]);
    command
}

/// Keeps the loop inside a task until the result is dropped.
pub fn stall<S>(event_loop: &LoopHandle<S>) -> mpsc::Sender<()> {
    let ((release, released), (enter, entered)) = (mpsc::channel(), mpsc::channel());
    let task = move |_: &mut _, _: &mut S| {
        enter.send(()).unwrap();
        _ = released.recv();
    };
    event_loop.execute(task).unwrap();
    entered.recv_timeout(PATIENCE).unwrap();
    assert_eq!(event_loop.snapshot().phase, netloop::Phase::Tasks);
    release
}

/// Has Linux report a TCP socket's input as if it had just arrived. TCP cuts a read short only if the
/// rest is yet to come, so whatever fakes that must call this.
#[cfg(target_os = "linux")]
pub fn announce_input(fd: i32) {
    // It has this value already, but setting it wakes readers.
    set_receive_low_water(fd, 1);
}

#[cfg(target_os = "linux")]
pub fn set_receive_low_water(fd: i32, least: i32) {
    let len = size_of::<i32>() as libc::socklen_t;
    // SAFETY: this option reads one `int`.
    unsafe {
        libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, (&raw const least).cast(), len)
    };
}

/// The process's open descriptors.
pub fn open_fds() -> Vec<i32> {
    // SAFETY: `F_GETFD` only reads a flag, and fails on a number that is not open.
    (0..4096).filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } != -1).collect()
}

/// The process's threads, where the OS shows them.
pub fn thread_count() -> Option<usize> {
    std::fs::read_dir("/proc/self/task").ok().map(Iterator::count)
}

/// Returns all that has been logged, from the info level up, since the first call. Use it
/// [`in_own_process`].
pub fn logged() -> Vec<String> {
    static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let keep = |_: &mut _, record: &log::Record<'_>| {
            LINES.lock().unwrap().push(format!("{} {}", record.level(), record.args()));
            Ok(())
        };
        env_logger::Builder::new().filter_level(log::LevelFilter::Info).format(keep).init();
    });
    LINES.lock().unwrap().clone()
}

/// A task that keeps a loop busy until it ends, whatever its channels do.
pub fn keep_busy<const MICROS: u64>(cx: &mut netloop::Context, _: &mut ()) {
    std::thread::sleep(Duration::from_micros(MICROS));
    if cx.is_serving() {
        cx.execute(keep_busy::<MICROS>).unwrap();
    }
}
