//! The settings of a stream channel.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::rate::RateLimit;
use crate::channel::socket_options::{check_water_marks, set_buffer_sizes};
use crate::error::{Describe, invalid};
use crate::pipeline::Layer;
use crate::sys::socket::{self, Socket};
use crate::wire::Family;

type LayerFactory = dyn Fn() -> io::Result<Box<dyn Layer>> + Send + Sync;
type SocketHook = dyn Fn(BorrowedFd<'_>) -> io::Result<()> + Send + Sync;

/// Room for a header, so that a message of a round 16 MiB fits the default limit on a frame.
const FRAMING_BYTES: usize = 1024;

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) low_mark: usize,
    pub(super) high_mark: usize,
    pub(super) max_output: usize,
    pub(super) max_frame: usize,
    pub(super) pause_on_full_replies: Option<bool>,
    pub(super) read_timeout: Option<Duration>,
    pub(super) write_timeout: Option<Duration>,
    pub(super) idle_timeout: Option<Duration>,
    pub(super) write_idle_timeout: Option<Duration>,
    pub(super) reply_window: usize,
    pub(super) read_rate: Option<RateLimit>,
    pub(super) write_rate: Option<RateLimit>,
    pub(super) connect_timeout: Duration,
    pub(super) handshake_timeout: Duration,
    pub(super) linger: Duration,
    pub(super) layers: Vec<Arc<LayerFactory>>,
    pub(super) receives_fds: bool,
    no_delay: bool,
    keep_alive: Option<Duration>,
    send_buffer: Option<usize>,
    receive_buffer: Option<usize>,
    socket_hook: Option<Arc<SocketHook>>,
}

impl Settings {
    /// The cap on queued output, for writes on the loop and through handles alike.
    #[inline]
    pub(super) fn output_limit(&self) -> usize {
        self.max_output.max(self.high_mark)
    }
}

/// The settings of a stream channel. Clones are cheap. They are checked when they are used.
///
/// ```
/// use std::time::Duration;
/// use netloop::ChannelOptions;
///
/// let options = ChannelOptions::new()
///     .idle_timeout(Duration::from_secs(60))
///     .water_marks(128 << 10, 256 << 10);
/// ```
#[derive(Clone)]
#[must_use]
pub struct ChannelOptions(pub(super) Arc<Settings>);

impl ChannelOptions {
    /// Returns the defaults.
    pub fn new() -> ChannelOptions {
        ChannelOptions(Arc::new(Settings {
            low_mark: 32 << 10,
            high_mark: 64 << 10,
            max_output: 16 << 20,
            max_frame: (16 << 20) + FRAMING_BYTES,
            pause_on_full_replies: None,
            read_timeout: None,
            write_timeout: None,
            idle_timeout: None,
            write_idle_timeout: None,
            reply_window: 128,
            read_rate: None,
            write_rate: None,
            connect_timeout: Duration::from_secs(30),
            handshake_timeout: Duration::from_secs(10),
            linger: Duration::from_secs(30),
            layers: Vec::new(),
            receives_fds: false,
            no_delay: true,
            keep_alive: Some(Duration::from_secs(60)),
            send_buffer: None,
            receive_buffer: None,
            socket_hook: None,
        }))
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// Makes the channel unwritable when more than `high` bytes wait for the kernel, until no more
    /// than `low` do (default 32 and 64 KiB).
    pub fn water_marks(self, low: usize, high: usize) -> Self {
        self.with(|settings| (settings.low_mark, settings.high_mark) = (low, high))
    }

    /// Refuses a write that would queue more than `bytes` (default 16 MiB). The longest write in the
    /// queue does not count, so one reply may be of any size. The high water mark, if it is larger,
    /// takes this limit's place.
    pub fn max_output(self, bytes: usize) -> Self {
        self.with(|settings| settings.max_output = bytes)
    }

    /// Fails the channel if the codec must be shown more than `bytes` and still has no message,
    /// whatever its own limit and however the input is split (default 16 MiB, and 1 KiB for framing).
    pub fn max_frame(self, bytes: usize) -> Self {
        self.with(|settings| settings.max_frame = bytes)
    }

    /// Sets whether reading stops while the channel's own replies are over the high water mark. Replies
    /// are what it writes while its input is being delivered, or as an offloaded job comes back, and what
    /// fills a [reserved place](crate::Channel::reserve_reply).
    ///
    /// By default it does, except on channels that we connected, so that two ends that both write a
    /// lot cannot stop each other. Turn it off on one end of a socket pair for the same reason.
    pub fn pause_on_full_replies(self, pause: bool) -> Self {
        self.with(|settings| settings.pause_on_full_replies = Some(pause))
    }

    /// Stops delivering messages while this many [reserved replies](crate::Channel::reserve_reply) are
    /// unwritten (default 128).
    pub fn reply_window(self, replies: usize) -> Self {
        self.with(|settings| settings.reply_window = replies)
    }

    /// Limits how fast the channel reads. The rest waits in the kernel, which slows the peer. Off by default.
    pub fn read_rate(self, limit: impl Into<Option<RateLimit>>) -> Self {
        self.with(|settings| settings.read_rate = limit.into())
    }

    /// Limits how fast the channel sends. The rest waits in its queue, as it would for a slow peer, though no
    /// timeout counts that wait. Off by default.
    pub fn write_rate(self, limit: impl Into<Option<RateLimit>>) -> Self {
        self.with(|settings| settings.write_rate = limit.into())
    }

    /// Raises [`Timeout::Read`](crate::Timeout::Read) when nothing has arrived for this long. Time
    /// during which reading is paused does not count, and input that waits in the kernel has arrived.
    /// Off by default, as are the next three.
    pub fn read_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.with(|settings| settings.read_timeout = timeout.into())
    }

    /// Raises [`Timeout::Write`](crate::Timeout::Write) when output is waiting and the peer has taken
    /// none for this long.
    pub fn write_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.with(|settings| settings.write_timeout = timeout.into())
    }

    /// Raises [`Timeout::Idle`](crate::Timeout::Idle) when nothing has moved either way for this long.
    /// A peer that is taking what the kernel holds for it is not idle.
    pub fn idle_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.with(|settings| settings.idle_timeout = timeout.into())
    }

    /// Raises [`Timeout::WriteIdle`](crate::Timeout::WriteIdle) when nothing has been sent for this long and
    /// nothing is queued: the time for [`on_timeout`](crate::Handler::on_timeout) to write a heartbeat.
    pub fn write_idle_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.with(|settings| settings.write_idle_timeout = timeout.into())
    }

    /// Bounds a connect, with its name lookup and all the name's addresses (default 30 s).
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        self.with(|settings| settings.connect_timeout = timeout)
    }

    /// Bounds a layer's handshake (default 10 s).
    pub fn handshake_timeout(self, timeout: Duration) -> Self {
        self.with(|settings| settings.handshake_timeout = timeout)
    }

    /// Sets how long a closing channel waits for a peer that takes nothing, before it resets the
    /// connection (default 30 s). This stands in for `SO_LINGER`, which would block the loop. It also
    /// bounds how long a pause may keep back the last input of a peer that has gone.
    pub fn linger(self, timeout: Duration) -> Self {
        self.with(|settings| settings.linger = timeout)
    }

    /// Gives each channel a layer made by `make`, above any added before.
    pub fn layer<L: Layer>(self, make: impl Fn() -> io::Result<L> + Send + Sync + 'static) -> Self {
        self.with(|settings| settings.layers.push(Arc::new(move || Ok(Box::new(make()?)))))
    }

    /// Keeps the descriptors that come over a Unix stream, for [`take_fd`](crate::Channel::take_fd).
    /// By default they are closed, so that a peer cannot use up this process's descriptors.
    pub fn receive_fds(self, receive: bool) -> Self {
        self.with(|settings| settings.receives_fds = receive)
    }

    /// Sets `TCP_NODELAY` (default on: a turn's writes are gathered anyway).
    pub fn tcp_no_delay(self, no_delay: bool) -> Self {
        self.with(|settings| settings.no_delay = no_delay)
    }

    /// Sets how long TCP stays silent before it probes the peer (default 60 s), so that a peer that
    /// has vanished does not hold its channel for ever. `None` turns that off.
    pub fn tcp_keep_alive(self, idle: impl Into<Option<Duration>>) -> Self {
        self.with(|settings| settings.keep_alive = idle.into())
    }

    /// Sets `SO_SNDBUF`. By default the kernel tunes it.
    pub fn send_buffer(self, bytes: usize) -> Self {
        self.with(|settings| settings.send_buffer = Some(bytes))
    }

    /// Sets `SO_RCVBUF`. By default the kernel tunes it.
    pub fn receive_buffer(self, bytes: usize) -> Self {
        self.with(|settings| settings.receive_buffer = Some(bytes))
    }

    /// Lends `hook` each socket before it binds or connects, for any other option. For a server, that
    /// is the listening socket; [`Channel::fd`](crate::Channel::fd) lends an accepted socket.
    pub fn configure_socket(
        self,
        hook: impl Fn(BorrowedFd<'_>) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.socket_hook = Some(Arc::new(hook)))
    }

    pub(crate) fn check(&self) -> io::Result<()> {
        let Settings { low_mark, high_mark, read_timeout, write_timeout, idle_timeout, .. } =
            *self.0;
        check_water_marks(low_mark, high_mark)?;
        if [read_timeout, write_timeout, idle_timeout, self.0.write_idle_timeout]
            .contains(&Some(Duration::ZERO))
        {
            return Err(invalid("a read, write or idle timeout is zero; `None` turns one off"));
        }
        if self.0.reply_window == 0 {
            return Err(invalid("reply_window must be at least 1"));
        }
        self.0.read_rate.iter().chain(&self.0.write_rate).try_for_each(RateLimit::check)
    }

    /// Sets up a socket that is about to bind or connect, or that has been adopted.
    pub(crate) fn configure(&self, socket: &Socket, family: Family) -> io::Result<()> {
        self.apply(socket, family)?;
        let run_hook = || self.0.socket_hook.iter().try_for_each(|hook| hook(socket.as_fd()));
        crate::unwind::catch(run_hook)?.describe("configure_socket")
    }

    /// Sets the socket options.
    pub(crate) fn apply(&self, socket: &Socket, family: Family) -> io::Result<()> {
        if family != Family::Unix {
            socket.set_tcp_nodelay(self.0.no_delay).describe("set TCP_NODELAY")?;
            match self.0.keep_alive {
                // The kernel counts it in seconds.
                Some(idle) => socket::set_keep_alive(socket, idle.max(Duration::from_secs(1))),
                // An adopted socket may have it on.
                None => socket.set_keepalive(false),
            }
            .describe("set keep-alive")?;
        }
        set_buffer_sizes(socket, self.0.send_buffer, self.0.receive_buffer)
    }
}

impl Default for ChannelOptions {
    fn default() -> ChannelOptions {
        ChannelOptions::new()
    }
}

impl fmt::Debug for ChannelOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChannelOptions")
            .field("water_marks", &(self.0.low_mark, self.0.high_mark))
            .field("max_output", &self.0.max_output)
            .field("layers", &self.0.layers.len())
            .finish_non_exhaustive()
    }
}
