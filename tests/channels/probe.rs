//! A handler that records what it is told and follows a script, and the fixtures that go with it.

use std::any::Any;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::marker::PhantomData;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use netloop::codec::Raw;
use netloop::{
    Channel, ChannelHandle, ChannelId, ChannelOptions, Client, CloseReason, Error, EventLoopGroup,
    Handler, HangUp, Listener, Pipeline, TestLoop, Timeout,
};

pub use self::Seen::*;
pub use self::Why::*;
pub use crate::common::*;

#[derive(Clone, Debug, PartialEq)]
pub enum Seen {
    Open,
    Message(Vec<u8>),
    Skipped,
    ReadComplete,
    Handshake,
    Writable(bool),
    Sent(u64),
    HungUp(HangUp),
    End,
    Timer,
    TimedOut(Timeout),
    User(u32),
    Moved,
    Drain,
    Fault(Why),
    Closed(Why),
}

/// A close reason or an error, in a form that can be compared.
#[derive(Clone, Debug, PartialEq)]
pub enum Why {
    Finished,
    Aborted,
    Shutdown,
    Detached,
    Own(Error),
    Io(ErrorKind),
}

pub fn why(error: &io::Error) -> Why {
    Error::of(error).map_or(Io(error.kind()), |own| Own(own.clone()))
}

#[track_caller]
pub fn refusal<T>(result: io::Result<T>) -> Why {
    why(&result.err().expect("it should have failed"))
}

pub fn message(bytes: impl AsRef<[u8]>) -> Seen {
    Message(bytes.as_ref().to_vec())
}

#[derive(Clone, Default)]
pub struct Log {
    seen: Arc<Mutex<Vec<Seen>>>,
    reason: Arc<Mutex<Option<CloseReason>>>,
}

impl Log {
    pub fn push(&self, seen: Seen) {
        self.seen.lock().unwrap().push(seen);
    }

    pub fn all(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    /// Leaves out the ends of batches and the hang-ups, whose places depend on how the kernel splits the
    /// input.
    pub fn events(&self) -> Vec<Seen> {
        self.all().into_iter().filter(|seen| !matches!(seen, ReadComplete | HungUp(_))).collect()
    }

    pub fn messages(&self) -> Vec<Vec<u8>> {
        let bytes = |seen| if let Message(bytes) = seen { Some(bytes) } else { None };
        self.all().into_iter().filter_map(bytes).collect()
    }

    pub fn count(&self, wanted: &Seen) -> usize {
        self.seen.lock().unwrap().iter().filter(|seen| *seen == wanted).count()
    }

    #[track_caller]
    pub fn wait_for(&self, wanted: Seen) {
        wait_until(&format!("{wanted:?} is seen"), || self.count(&wanted) > 0);
    }

    /// Waits for the close, which must be the last event and the only one of its kind.
    #[track_caller]
    pub fn closed(&self) -> Why {
        let first = || self.seen.lock().unwrap().iter().position(|seen| matches!(seen, Closed(_)));
        wait_until("the channel closes", || first().is_some());
        match &self.all()[first().unwrap()..] {
            [Closed(why)] => why.clone(),
            rest => panic!("events after the close: {rest:?}"),
        }
    }

    #[track_caller]
    pub fn take_reason(&self) -> CloseReason {
        self.closed();
        self.reason.lock().unwrap().take().unwrap()
    }

    pub fn close_with(&self, reason: CloseReason) {
        let why = match &reason {
            CloseReason::Finished => Finished,
            CloseReason::Aborted => Aborted,
            CloseReason::ShutDown => Shutdown,
            CloseReason::Detached { .. } => Detached,
            failed => why(failed.error().unwrap()),
        };
        *self.reason.lock().unwrap() = Some(reason);
        self.push(Closed(why));
    }

    pub fn probe<C>(&self, script: impl Script) -> Probe<C> {
        Probe { log: self.clone(), script: Box::new(script), codec: PhantomData }
    }
}

pub type Action = fn(&mut Channel);

pub trait Script: FnMut(&mut Channel, &Seen) -> io::Result<()> + Send + 'static {}

impl<F: FnMut(&mut Channel, &Seen) -> io::Result<()> + Send + 'static> Script for F {}

/// Does nothing at all: not even the closing that a handler does by default.
pub fn passive(_: &mut Channel, _: &Seen) -> io::Result<()> {
    Ok(())
}

/// Closes when a handler would by default.
pub fn polite(ch: &mut Channel, seen: &Seen) -> io::Result<()> {
    if matches!(seen, End | Drain) {
        ch.close();
    }
    Ok(())
}

pub fn echo(ch: &mut Channel, seen: &Seen) -> io::Result<()> {
    if let Message(bytes) = seen { ch.write(bytes) } else { polite(ch, seen) }
}

pub struct Probe<C> {
    log: Log,
    script: Box<dyn Script>,
    codec: PhantomData<fn(C)>,
}

impl<C> Probe<C> {
    fn see(&mut self, ch: &mut Channel, seen: Seen) -> io::Result<()> {
        self.log.push(seen.clone());
        (self.script)(ch, &seen)
    }
}

pub trait Framing: for<'a> Pipeline<In<'a> = &'a [u8], Out = [u8]> {}

impl<C: for<'a> Pipeline<In<'a> = &'a [u8], Out = [u8]>> Framing for C {}

macro_rules! record {
    ($($method:ident($($argument:ident: $type:ty)?) => $seen:expr;)*) => {$(
        fn $method(&mut self, ch: &mut Channel, _: &mut () $(, $argument: $type)?) -> io::Result<()> {
            self.see(ch, $seen)
        }
    )*};
}

impl<C: Framing> Handler for Probe<C> {
    type Codec = C;

    record! {
        on_open() => Open;
        on_read(bytes: &[u8]) => message(bytes);
        on_frame_skipped() => Skipped;
        on_read_complete() => ReadComplete;
        on_handshake() => Handshake;
        on_writability(is_writable: bool) => Writable(is_writable);
        on_sent(tag: u64) => Sent(tag);
        on_hang_up(how: HangUp) => HungUp(how);
        on_end_of_input() => End;
        on_timer() => Timer;
        on_timeout(timeout: Timeout) => TimedOut(timeout);
        on_user_event(event: Box<dyn Any>) => User(*event.downcast().unwrap());
        on_moved() => Moved;
        on_drain() => Drain;
    }

    fn on_error(&mut self, ch: &mut Channel, _: &mut (), error: &io::Error) {
        _ = self.see(ch, Fault(why(error)));
    }

    fn on_close(&mut self, _: &mut Channel, _: &mut (), reason: CloseReason) {
        self.log.close_with(reason);
    }
}

/// Opens a probe on a test loop.
pub fn open<C: Framing>(
    test: &mut TestLoop,
    options: ChannelOptions,
    codec: C,
    script: impl Script,
) -> (ChannelId, Log) {
    let log = Log::default();
    (test.open_with(&options, codec, log.probe(script)), log)
}

/// A test loop with one probe.
pub fn simulate<C: Framing>(
    options: ChannelOptions,
    codec: C,
    script: impl Script,
) -> (TestLoop, ChannelId, Log) {
    let mut test = TestLoop::new(());
    let (id, log) = open(&mut test, options, codec, script);
    (test, id, log)
}

pub fn act<R>(test: &mut TestLoop, id: ChannelId, action: impl FnOnce(&mut Channel) -> R) -> R {
    test.with(|cx, _| action(&mut cx.channel(id).unwrap()))
}

/// Reads as a slow peer does, until nothing more comes.
pub fn read_all(test: &mut TestLoop, id: ChannelId) -> Vec<u8> {
    std::iter::repeat_with(|| test.output(id))
        .take_while(|part| !part.is_empty())
        .flatten()
        .collect()
}

/// A probe on a real socket, with a loop to itself.
pub struct Live {
    pub group: EventLoopGroup,
    pub handle: ChannelHandle,
    pub log: Log,
}

impl Live {
    pub fn adopt<C: Framing + Send>(
        socket: impl Into<OwnedFd>,
        options: ChannelOptions,
        codec: C,
        script: impl Script,
    ) -> Live {
        let (group, log) = (group_of(1), Log::default());
        let probe = log.probe(script);
        let handle = Client::new(&group).options(options).register(socket, || (codec, probe));
        Live { handle: resolve(handle).unwrap(), group, log }
    }

    /// A raw TCP channel, and its peer.
    pub fn tcp(options: ChannelOptions, script: impl Script) -> (Live, TcpStream) {
        let (ours, theirs) = tcp_pair();
        (Live::adopt(ours, options, Raw, script), theirs)
    }

    #[track_caller]
    pub fn act<R: Send + 'static>(
        &self,
        action: impl FnOnce(&mut Channel) -> R + Send + 'static,
    ) -> R {
        on_loop(&self.handle, action)
    }

    #[track_caller]
    pub fn assert_goes_quiet(&self) {
        assert_goes_quiet(&self.group.loops()[0]);
    }
}

#[track_caller]
pub fn on_loop<R: Send + 'static>(
    handle: &ChannelHandle,
    action: impl FnOnce(&mut Channel) -> R + Send + 'static,
) -> R {
    let (home, id) = handle.location().expect("the channel is on a loop");
    resolve(home.submit(move |cx, _| action(&mut cx.channel(id).unwrap()))).unwrap()
}

pub fn shut_down(test: &mut TestLoop) -> netloop::Promise<netloop::ShutdownReport> {
    test.with(|cx, _| cx.loop_handle().shutdown_gracefully(ms(0), PATIENCE))
}

pub fn drained_and_cut(report: io::Result<netloop::ShutdownReport>) -> (usize, usize) {
    report.map(|report| (report.channels_drained, report.channels_cut)).unwrap()
}

pub fn defaults() -> ChannelOptions {
    ChannelOptions::new()
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const MIB: usize = 1 << 20;
pub const ANY_PORT: &str = "127.0.0.1:0";

/// An accepted socket and its client, whose reads and writes fail instead of hanging.
pub fn tcp_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let theirs = connect(listener.local_addr().unwrap());
    (listener.accept().unwrap().0, theirs)
}

#[track_caller]
pub fn read_to_end(mut stream: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn read_exactly(mut stream: impl Read, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// Bytes that are quick to make in a debug build. The period is a prime, so a lost or repeated
/// buffer shows.
pub fn pattern(len: usize) -> Vec<u8> {
    const PERIOD: usize = 65_521;
    let mut bytes = random_bytes(len as u64, PERIOD).repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// Cuts `bytes` into pieces of one to `longest` bytes.
pub fn split(seed: u64, mut bytes: &[u8], longest: usize) -> impl Iterator<Item = &[u8]> {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::from_fn(move || bytes.split_off(..random.usize(1..=longest).min(bytes.len()).max(1)))
}

/// A path of the test's own. Whatever is there in the end is removed.
pub struct TempPath(pub PathBuf);

impl TempPath {
    pub fn new() -> TempPath {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let name =
            format!("netloop-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        TempPath(std::env::temp_dir().join(name))
    }
}

impl Drop for TempPath {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

pub fn file_of(bytes: &[u8]) -> Arc<File> {
    let path = TempPath::new();
    fs::write(&path.0, bytes).unwrap();
    File::options().read(true).write(true).open(&path.0).unwrap().into()
}

pub fn write_file(
    ch: &mut Channel,
    file: &Arc<File>,
    region: std::ops::Range<usize>,
) -> io::Result<()> {
    ch.write_with(|output| {
        output.put_file(Arc::clone(file), region.start as u64..region.end as u64);
        Ok(())
    })
}

pub fn write_shared(ch: &mut Channel, bytes: impl Into<netloop::Bytes>) -> io::Result<()> {
    ch.write_with(|output| {
        output.put_shared(bytes);
        Ok(())
    })
}

/// Serves raw probes, which share one log.
pub fn serve(server: netloop::Server, script: impl Script + Clone + Sync) -> (Listener, Log) {
    let log = Log::default();
    let shared = log.clone();
    (resolve(server.bind(ANY_PORT, move |_| (Raw, shared.probe(script.clone())))).unwrap(), log)
}

/// An address at which connects are refused, and the sockets that keep others from taking it.
pub fn refusing_address() -> (SocketAddr, impl Sized) {
    let (accepted, client) = tcp_pair();
    (client.local_addr().unwrap(), (accepted, client))
}

pub fn unix_pair() -> (UnixStream, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    theirs.set_read_timeout(Some(PATIENCE)).unwrap();
    (ours, theirs)
}

/// Some containers have no IPv6.
pub fn has_ipv6() -> bool {
    TcpListener::bind("[::1]:0").is_ok()
}

/// It may take a moment: a child that another test has forked holds the socket until its `exec`.
#[track_caller]
pub fn assert_port_is_freed(listener: &Listener) {
    wait_until("the port is free", || TcpListener::bind(address_of(listener)).is_ok());
}
