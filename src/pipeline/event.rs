//! What can happen to a channel, other than a message.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::{fmt, io};

/// An event on its way through the stages. Each reaches the [`Handler`](crate::Handler) method of
/// the like name, which says what it means.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// See [`on_open`](crate::Handler::on_open).
    Open,
    /// See [`on_handshake`](crate::Handler::on_handshake).
    Handshake,
    /// See [`on_frame_skipped`](crate::Handler::on_frame_skipped).
    FrameSkipped,
    /// See [`on_read_complete`](crate::Handler::on_read_complete).
    ReadComplete,
    /// See [`on_writability`](crate::Handler::on_writability).
    Writability(bool),
    /// See [`on_sent`](crate::Handler::on_sent).
    Sent(u64),
    /// See [`on_hang_up`](crate::Handler::on_hang_up).
    HangUp(HangUp),
    /// See [`on_end_of_input`](crate::Handler::on_end_of_input).
    EndOfInput,
    /// See [`on_timer`](crate::Handler::on_timer).
    Timer,
    /// See [`on_timeout`](crate::Handler::on_timeout).
    Timeout(Timeout),
    /// See [`on_user_event`](crate::Handler::on_user_event).
    User(Box<dyn Any>),
    /// See [`on_moving`](crate::Handler::on_moving).
    Moving,
    /// See [`on_moved`](crate::Handler::on_moved).
    Moved,
    /// See [`on_drain`](crate::Handler::on_drain).
    Drain,
}

/// How a peer has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HangUp {
    /// It sends no more. It has either closed, or ended its output and still reads: only a write can
    /// show which.
    Fin,
    /// The connection is gone, by a reset or another failure. Writes fail from now on.
    Reset,
}

/// Which of a channel's timeouts has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timeout {
    /// [`ChannelOptions::read_timeout`](crate::ChannelOptions::read_timeout).
    Read,
    /// [`ChannelOptions::write_timeout`](crate::ChannelOptions::write_timeout).
    Write,
    /// [`ChannelOptions::idle_timeout`](crate::ChannelOptions::idle_timeout).
    Idle,
    /// [`ChannelOptions::write_idle_timeout`](crate::ChannelOptions::write_idle_timeout).
    WriteIdle,
}

/// Why a channel or a datagram socket has closed. Of several causes, it is the first.
#[derive(Debug)]
#[non_exhaustive]
pub enum CloseReason {
    /// In good order: all that was written has reached the kernel. A reset that comes when only our
    /// FIN or TLS `close_notify` was left to send does not change that.
    Finished,
    /// By `abort`; or by `close` on a relay that had bytes still to pass.
    Aborted,
    /// A shutdown cut it: its loop ended first, or it closed in the drain with input undelivered.
    ShutDown,
    /// By an error of the socket, the pipeline or the handler. Data may have been lost.
    Failed(io::Error),
    /// By `detach`: the socket is open, still non-blocking, and yours.
    Detached {
        /// The socket. The standard library's socket types convert from this.
        socket: OwnedFd,
        /// Bytes that had been read and not yet decoded.
        unread: Vec<u8>,
    },
}

impl CloseReason {
    /// Returns the error, if there was one.
    pub fn error(&self) -> Option<&io::Error> {
        match self {
            CloseReason::Failed(error) => Some(error),
            _ => None,
        }
    }
}

impl fmt::Display for CloseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            CloseReason::Finished => f.write_str("finished"),
            CloseReason::Aborted => f.write_str("aborted"),
            CloseReason::ShutDown => f.write_str("cut by the shutdown"),
            CloseReason::Failed(error) => write!(f, "failed: {error}"),
            CloseReason::Detached { .. } => f.write_str("detached"),
        }
    }
}
