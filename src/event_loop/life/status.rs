//! The stages of a loop's life, as other threads see them.

use std::any::Any;
use std::io;
use std::sync::atomic::AtomicU8;
use std::sync::{OnceLock, Weak};
use std::time::Duration;

use crate::event_loop::clock::Time;
use crate::promise::{Latch, Promise};
use crate::sync::{Mutex, Ordering, lock};

/// How far a loop or group has come. Stages only advance, and compare in that order, so
/// `status >= Status::ShuttingDown` asks whether a shutdown has begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Status {
    /// Its thread starts with its first work.
    NotStarted,
    /// It is serving.
    Running,
    /// It is draining, and still admits tasks.
    ShuttingDown,
    /// It admits nothing more, and is running what it had accepted.
    ShutDown,
    /// It has ended.
    Terminated,
}

/// What a shutdown drained and what it cut.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Channels and datagram sockets that closed during the shutdown, as
    /// [`Finished`](crate::CloseReason::Finished) or [`Detached`](crate::CloseReason::Detached).
    pub channels_drained: usize,
    /// Those that closed for any other reason, and so may have lost input or output.
    pub channels_cut: usize,
    /// Futures that were dropped unfinished.
    pub futures_cut: usize,
    /// Watched descriptors that were still open.
    pub watches_cut: usize,
    /// Timers that were still pending, the library's own among them.
    pub timers_cancelled: usize,
    /// Offloaded jobs whose results had not come back.
    pub offloads_abandoned: usize,
}

impl std::ops::AddAssign for ShutdownReport {
    fn add_assign(&mut self, other: ShutdownReport) {
        self.channels_drained += other.channels_drained;
        self.channels_cut += other.channels_cut;
        self.futures_cut += other.futures_cut;
        self.watches_cut += other.watches_cut;
        self.timers_cancelled += other.timers_cancelled;
        self.offloads_abandoned += other.offloads_abandoned;
    }
}

/// The group that a loop belongs to.
pub(crate) trait Parent: Any + Send + Sync {
    /// One loop cannot go on, so none may.
    fn fail(&self);

    fn shut_down(&self, quiet: Duration, timeout: Duration);

    fn termination(&self) -> Promise<ShutdownReport>;
}

/// The shortest quiet period and the nearest deadline that a shutdown has been asked for with.
#[derive(Default)]
pub(super) struct Requests(Mutex<Option<(Duration, Time)>>);

impl Requests {
    /// Whether this one could end the loop sooner. Others are not sent, so that asking again and again
    /// piles nothing up at a loop that is stuck.
    pub(super) fn is_nearer(&self, quiet: Duration, deadline: Time) -> bool {
        let mut asked = lock(&self.0);
        let nearest = asked.map_or((quiet, deadline), |it| (quiet.min(it.0), deadline.min(it.1)));
        asked.replace(nearest) != Some(nearest)
    }
}

pub(crate) struct SharedLife {
    status: AtomicU8,
    pub(super) termination: Latch<ShutdownReport>,
    pub(super) requests: Requests,
    pub(super) parent: OnceLock<Weak<dyn Parent>>,
}

impl SharedLife {
    pub(crate) fn new(started: bool) -> SharedLife {
        let status = if started { Status::Running } else { Status::NotStarted };
        let (termination, requests, parent) = Default::default();
        SharedLife { status: AtomicU8::new(status as u8), termination, requests, parent }
    }

    pub(super) fn status(&self) -> Status {
        use Status::*;
        [NotStarted, Running, ShuttingDown, ShutDown, Terminated]
            [usize::from(self.status.load(Ordering::Acquire))]
    }

    pub(super) fn advance(&self, status: Status) {
        self.status.fetch_max(status as u8, Ordering::AcqRel);
    }

    pub(crate) fn terminate(&self, outcome: io::Result<ShutdownReport>) {
        self.advance(Status::Terminated);
        self.termination.announce(outcome);
    }
}
