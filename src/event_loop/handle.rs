//! How other threads use a loop.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::clock::Time;
use super::current::{self, LoopId};
use super::metrics::Metrics;
use super::options::check_io_ratio;
use super::shared::{AT_ONCE, Parent, Refused, Shared};
use super::starter::Starter;
use super::{Context, Promise, Rejected, ShutdownReport, Snapshot, Status, Task, WhenFull};
use crate::sync::Ordering;
use crate::unwind;

/// A loop, as any thread may use it. Clones are cheap, and may outlive the loop.
///
/// A task that is accepted runs exactly once, on this loop, in the order in which its thread
/// submitted it. One that is refused is handed back.
///
/// ```
/// let mut event_loop = netloop::EventLoop::new(0)?;
/// let handle = event_loop.loop_handle().clone();
/// std::thread::spawn(move || {
///     handle.execute(|_, count| *count += 1)?;
///     assert_eq!(handle.submit(|_, count| *count).wait()?, 1);
///     handle.shutdown_now().wait()
/// });
/// event_loop.run()?;
/// assert_eq!(*event_loop.state(), 1);
/// # std::io::Result::Ok(())
/// ```
pub struct LoopHandle<S: 'static = ()>(pub(super) Arc<Shared<S>>);

impl<S> LoopHandle<S> {
    /// Returns the loop that the calling thread is running, if there is one with this state type.
    pub fn current() -> Option<LoopHandle<S>> {
        current::running()?.downcast().ok().map(LoopHandle)
    }

    /// Returns whether the calling thread is the loop's own.
    pub fn in_event_loop(&self) -> bool {
        current::owns(self.0.id)
    }

    /// Returns the loop's position in its group, or 0 outside one.
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// Queues `task`. If the queue is full, does as [`WhenFull`] says.
    ///
    /// # Errors
    ///
    /// Hands the task back if the queue is full, the loop has shut down, or its thread cannot start.
    #[inline]
    #[track_caller]
    pub fn execute(
        &self,
        task: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static,
    ) -> Result<(), Rejected<Task<S>>> {
        self.queue(Task::new(task), AT_ONCE)
    }

    /// Like [`execute`](Self::execute), but hands the task back at once if the queue is full.
    #[inline]
    #[track_caller]
    pub fn try_execute(
        &self,
        task: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static,
    ) -> Result<(), Rejected<Task<S>>> {
        let offered = self.0.offer(Task::new(task), AT_ONCE);
        offered.map_err(|refused| self.0.count_rejection(refused.into()))
    }

    /// Like [`execute`](Self::execute), but leaves a sleeping loop asleep: the task runs in
    /// whichever turn comes next.
    #[inline]
    #[track_caller]
    pub fn execute_lazy(
        &self,
        task: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static,
    ) -> Result<(), Rejected<Task<S>>> {
        self.queue(Task::new(task), Time::NEVER)
    }

    /// Like [`execute`](Self::execute), but the task runs after the turn's other tasks.
    #[track_caller]
    pub fn execute_tail(
        &self,
        task: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static,
    ) -> Result<(), Rejected<Task<S>>> {
        let task = Task::new(task);
        self.execute(move |cx, _| cx.local.push_accepted_tail(task))
    }

    /// Like [`execute`](Self::execute), with a promise of the task's result. If the task is
    /// refused, the promise fails with the reason.
    #[track_caller]
    pub fn submit<R: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Context<S>, &mut S) -> R + Send + 'static,
    ) -> Promise<R> {
        let (promise, resolver) = Promise::new(Some(self.0.id));
        let origin = Location::caller();
        let queued = self.execute(move |cx, state| {
            if resolver.begin() {
                let result = unwind::catch(|| task(cx, state));
                resolver.resolve(result.map_err(|panic| cx.report_panic(&origin, panic)));
            }
        });
        promise.unless_refused(queued)
    }

    #[inline]
    pub(super) fn queue(&self, task: Task<S>, due: Time) -> Result<(), Rejected<Task<S>>> {
        self.0.offer(task, due).or_else(|refused| self.apply_policy(refused, due))
    }

    #[cold]
    fn apply_policy(&self, refused: Refused<S>, due: Time) -> Result<(), Rejected<Task<S>>> {
        match (refused, &self.0.when_full) {
            (Refused::Full(task), WhenFull::Wait) if !current::owns_any() => {
                self.0.offer_until_room(task, due).map_err(Rejected::from)
            }
            (full @ Refused::Full(_), WhenFull::Custom(policy)) => policy(full.into(), self),
            (refused, _) => Err(refused.into()),
        }
        .map_err(|rejected| self.0.count_rejection(rejected))
    }

    /// Sends one of the library's own messages, which a full queue cannot refuse.
    #[track_caller]
    pub(crate) fn post(
        &self,
        message: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static,
    ) -> Result<(), Rejected<Task<S>>> {
        self.0.post(Task::new(message), AT_ONCE)
    }

    /// How many of the library's own messages are waiting.
    pub(crate) fn posted(&self) -> usize {
        self.0.messages.len()
    }

    /// Starts the loop's thread now, and not with its first work.
    ///
    /// # Errors
    ///
    /// The thread cannot start, which a later call may get past, or the loop has shut down.
    pub fn start(&self) -> io::Result<()> {
        self.0.start()
    }

    /// Changes [`LoopOptions::io_ratio`](super::LoopOptions::io_ratio), from the next turn on.
    pub fn set_io_ratio(&self, percent: u8) -> io::Result<()> {
        check_io_ratio(percent)?;
        self.0.io_ratio.store(percent, Ordering::Relaxed);
        Ok(())
    }

    /// Returns the loop's `io_ratio`.
    pub fn io_ratio(&self) -> u8 {
        self.0.io_ratio.load(Ordering::Relaxed)
    }

    /// Moves every registration to a new selector. On failure the old one stays.
    pub fn rebuild_selector(&self) -> Promise<()> {
        let (promise, resolver) = Promise::new(Some(self.0.id));
        let posted = self.post(|cx, _| {
            if resolver.begin() {
                resolver.resolve(cx.rebuild_selector());
            }
        });
        promise.unless_refused(posted)
    }

    /// Returns the loop's figures. It takes no lock, so it works while the loop is stuck.
    pub fn snapshot(&self) -> Snapshot {
        let queued = self.0.tasks.batch().len() + self.0.messages.len();
        self.0.metrics.snapshot(self.0.clock.now(), queued)
    }

    /// Returns how far the loop has come.
    pub fn status(&self) -> Status {
        self.0.lifecycle.status()
    }

    /// Begins a graceful shutdown, and returns the promise of its end.
    ///
    /// Listeners close and every handler is told to drain. The loop ends once its channels have
    /// closed, its offloaded jobs are back and no task has run for `quiet`; or, whatever is left,
    /// after `timeout`. A channel whose peer does not close in turn takes a second.
    ///
    /// A later call can bring the end nearer. A loop that never started ends at once.
    pub fn shutdown_gracefully(
        &self,
        quiet: Duration,
        timeout: Duration,
    ) -> Promise<ShutdownReport> {
        let shared = &self.0;
        shared.lifecycle.advance(Status::ShuttingDown);
        // The loop's own thread cannot be waiting to start, and may be what a start is waiting for.
        if !self.in_event_loop()
            && let Some(starter) = shared.gate.close_unstarted(Starter::has_succeeded)
        {
            drop(starter);
            shared.set_waker(None);
            shared.lifecycle.terminate(ShutdownReport::default());
        } else {
            let deadline = shared.clock.now() + timeout;
            // A refusal means that it has shut down already.
            _ = self.post(move |cx, _| cx.begin_shutdown(quiet, deadline));
        }
        self.termination()
    }

    /// Shuts down with no quiet period and no time to drain. Accepted tasks still run.
    pub fn shutdown_now(&self) -> Promise<ShutdownReport> {
        self.shutdown_gracefully(Duration::ZERO, Duration::ZERO)
    }

    /// Returns a promise of the loop's end.
    pub fn termination(&self) -> Promise<ShutdownReport> {
        self.0.lifecycle.termination.promise(Some(self.0.id))
    }

    /// Waits for the loop's end for at most `timeout`, and returns whether it came.
    ///
    /// # Errors
    ///
    /// [`Error::WouldDeadlock`](crate::Error::WouldDeadlock) on a loop's thread.
    pub fn await_termination(&self, timeout: Duration) -> io::Result<bool> {
        Ok(self.termination().wait_timeout(timeout).transpose()?.is_some())
    }

    #[inline]
    pub(crate) fn id(&self) -> LoopId {
        self.0.id
    }

    #[inline]
    pub(crate) fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    pub(crate) fn parent(&self) -> Option<Arc<dyn Parent>> {
        self.0.parent()
    }

    pub(crate) fn set_parent(&self, parent: std::sync::Weak<dyn Parent>) {
        _ = self.0.parent.set(parent);
    }
}

impl<S> Clone for LoopHandle<S> {
    fn clone(&self) -> Self {
        LoopHandle(Arc::clone(&self.0))
    }
}

impl<S> PartialEq for LoopHandle<S> {
    fn eq(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }
}

impl<S> Eq for LoopHandle<S> {}

impl<S> fmt::Debug for LoopHandle<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LoopHandle({}, {:?})", self.0.name, self.status())
    }
}
