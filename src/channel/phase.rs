//! The states that streams and datagram sockets both go through.

use std::time::Duration;

use crate::pipeline::CloseReason;

/// The pause before a send or a connect that the kernel had no room for is tried again.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(10);

/// Phases only advance, and compare in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Phase {
    Open,
    /// It delivers nothing more, and is sending what is queued.
    Closing,
    /// It is torn down when it is next settled.
    Ended,
    /// Only `on_close` remains.
    Closed,
}

/// What queued output waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Awaits {
    Nothing,
    Writable,
    /// The socket polls as writable and still takes nothing, so only a timer can say when to retry.
    Timer,
    /// It has sent for a slice, and waits in the loop's backlog.
    Turn,
    /// It has sent what its rate limit allows for now.
    Rate,
}

/// How far a shutdown has come with one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Drain {
    NotBegun,
    /// It is reading what had arrived when the drain began.
    Reading,
    /// It reads no more, and is delivering what it has read.
    Answering,
    /// The notice that calls `on_drain` is queued.
    Queued,
    /// It serves on, because a channel that is linked to it is still answering.
    AwaitingSources,
    Told,
}

/// How the channels that closed during a shutdown did so.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) drained: usize,
    pub(super) cut: usize,
}

impl Tally {
    pub(super) fn count(&mut self, reason: &CloseReason) {
        match reason {
            CloseReason::Finished | CloseReason::Detached { .. } => self.drained += 1,
            _ => self.cut += 1,
        }
    }
}
