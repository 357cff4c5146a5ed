//! The interface between a loop and the kernel's readiness calls.

use std::io;
use std::os::fd::BorrowedFd;
use std::task::Waker;
use std::time::Instant;

use super::{Interest, ReadyKeys, Trigger};

/// How long a [`Selector`] may block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Not at all.
    Poll,
    /// Until this instant.
    Until(Instant),
    /// Without limit.
    Forever,
}

/// A source of readiness for one loop.
///
/// Implement it to wrap or replace [`SystemSelector`](super::SystemSelector), and install it with
/// [`LoopOptions::selector`](crate::LoopOptions::selector). The loop registers a descriptor at most
/// once at a time, and removes it before closing it.
pub trait Selector: Send + 'static {
    /// Starts reporting `fd` under `token`.
    ///
    /// With an empty `interest`, only a failure (and perhaps a hang-up) is reported, and once for
    /// each change whatever the trigger, so that a dead descriptor cannot spin the loop.
    fn register(
        &mut self,
        fd: BorrowedFd<'_>,
        token: u64,
        interest: Interest,
        trigger: Trigger,
    ) -> io::Result<()>;

    /// Replaces the interest of a registered descriptor, and reports it afresh if it is ready.
    ///
    /// The change may be put off until the next wait; [`ReadyKeys::refuse`] then reports a failure.
    fn reregister(
        &mut self,
        fd: BorrowedFd<'_>,
        token: u64,
        interest: Interest,
        trigger: Trigger,
    ) -> io::Result<()>;

    /// Stops reporting `fd`, which may stay open.
    fn deregister(&mut self, fd: BorrowedFd<'_>) -> io::Result<()>;

    /// Stops reporting `fd`, which the caller closes before the next wait.
    fn forget(&mut self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.deregister(fd)
    }

    /// Waits for readiness, a wake-up or the deadline, and fills the empty `keys` with at most one
    /// key for each descriptor.
    ///
    /// A wait that ends early for a reason of its own pushes [`ReadyKeys::WAKE`], and one that a
    /// signal ends returns [`io::ErrorKind::Interrupted`]. After a long run of other empty early
    /// returns, or any other error, the loop replaces the selector.
    fn wait(&mut self, keys: &mut ReadyKeys, wait: Wait) -> io::Result<()>;

    /// Returns what ends the current wait, or else the next, from any thread. It must stay harmless
    /// after the selector is dropped.
    fn waker(&self) -> Waker;

    /// Returns a descriptor that is readable whenever a wait would report something, if there is
    /// one.
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Returns whether changes are put off, so that [`fd`](Self::fd) does not reflect them yet.
    fn has_queued_changes(&self) -> bool {
        false
    }

    /// Returns whether an edge-triggered read is reported with [`Ready::BREAK`](super::Ready::BREAK)
    /// when that is due, and again for each arrival. TCP channels are then read in edge mode, which
    /// is faster; otherwise they are level-triggered.
    fn reports_breaks(&self) -> bool {
        false
    }
}
