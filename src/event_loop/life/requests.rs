//! Asking a loop to shut down, from any thread, and waiting for its end.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::status::{Parent, ShutdownReport, Status};
use crate::event_loop::handle::LoopHandle;
use crate::promise::Promise;

impl<S> LoopHandle<S> {
    /// Returns how far the loop has come.
    pub fn status(&self) -> Status {
        self.0.life.status()
    }

    /// Begins a graceful shutdown, and returns the promise of its end.
    ///
    /// The tasks that were submitted before it run first. Then listeners close and every handler is
    /// told to drain. The loop ends once its channels have closed, its offloaded jobs are back and no
    /// task has run for `quiet`; or, whatever is left, after `timeout`. A closed channel waits about
    /// a second for a peer that does not close its end.
    ///
    /// A later call can bring the end nearer. A loop that never started ends at once.
    pub fn shutdown_gracefully(
        &self,
        quiet: Duration,
        timeout: Duration,
    ) -> Promise<ShutdownReport> {
        let shared = &self.0;
        shared.life.advance(Status::ShuttingDown);
        let deadline = shared.clock.now() + timeout;
        if !self.end_if_unstarted() && shared.life.requests.is_nearer(quiet, deadline) {
            // A refusal means that it has shut down already.
            _ = self.post(move |cx, _| cx.announce_shutdown(quiet, deadline));
        }
        self.termination()
    }

    /// Ends a loop that has not started. Returns whether it did.
    pub(super) fn end_if_unstarted(&self) -> bool {
        // The loop's own thread cannot be waiting to start, and may be what a start is waiting for.
        let is_unstarted = !self.in_event_loop() && self.0.inbox.close_unstarted();
        if is_unstarted {
            self.0.inbox.set_waker(None);
            self.0.life.terminate(Ok(ShutdownReport::default()));
        }
        is_unstarted
    }

    /// Shuts down with no quiet period and no time to drain. Accepted tasks still run.
    pub fn shutdown_now(&self) -> Promise<ShutdownReport> {
        self.shutdown_gracefully(Duration::ZERO, Duration::ZERO)
    }

    /// Returns a promise of the loop's end. If the loop stopped by itself, that fails with the cause.
    pub fn termination(&self) -> Promise<ShutdownReport> {
        self.0.life.termination.promise(Some(self.0.id))
    }

    /// Waits for the loop's end for at most `timeout`, and returns whether it came.
    ///
    /// # Errors
    ///
    /// [`Error::WouldDeadlock`](crate::Error::WouldDeadlock) on a loop's thread; or why the loop stopped
    /// by itself.
    pub fn await_termination(&self, timeout: Duration) -> io::Result<bool> {
        Ok(self.termination().wait_timeout(timeout).transpose()?.is_some())
    }

    pub(crate) fn parent(&self) -> Option<Arc<dyn Parent>> {
        self.0.life.parent.get()?.upgrade()
    }

    pub(crate) fn set_parent(&self, parent: Weak<dyn Parent>) {
        _ = self.0.life.parent.set(parent);
    }
}
