//! A task, the queues that can carry one between threads, and what happens when they are full.

use std::panic::Location;
use std::sync::Arc;
use std::{error, fmt, io};

use crossbeam_queue::{ArrayQueue, SegQueue};

use super::{Context, LoopHandle};
use crate::sys::{InlineFn, SendFn};

/// Where in the user's source a piece of work came from, for logs.
pub(crate) type Origin = &'static Location<'static>;

/// A closure on its way to a loop. One of up to 40 bytes is stored without allocating.
pub struct Task<S: 'static = ()> {
    run: SendFn<Context<S>, S>,
    pub(super) origin: Origin,
}

impl<S> Task<S> {
    #[inline]
    #[track_caller]
    pub(crate) fn new(f: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static) -> Task<S> {
        Task { run: SendFn::new(f), origin: Location::caller() }
    }

    /// Runs the closure.
    #[inline]
    pub fn run(self, cx: &mut Context<S>, state: &mut S) {
        self.run.call(cx, state);
    }
}

impl<S> fmt::Debug for Task<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Task({})", self.origin)
    }
}

/// A closure that stays on its loop's thread.
pub(super) struct LocalTask<S: 'static> {
    pub(super) run: InlineFn<Context<S>, S>,
    pub(super) origin: Origin,
}

impl<S> LocalTask<S> {
    #[inline]
    #[track_caller]
    pub(super) fn new(f: impl FnOnce(&mut Context<S>, &mut S) + 'static) -> LocalTask<S> {
        LocalTask { run: InlineFn::new(f), origin: Location::caller() }
    }
}

/// Something that a loop refused, handed back with the reason. `?` keeps just the reason.
pub struct Rejected<T> {
    /// Why it was refused.
    pub error: io::Error,
    /// What was refused.
    pub item: T,
}

impl<T> Rejected<T> {
    #[cold]
    pub(crate) fn new(error: impl Into<io::Error>, item: T) -> Rejected<T> {
        Rejected { error: error.into(), item }
    }
}

impl<T> From<Rejected<T>> for io::Error {
    fn from(rejected: Rejected<T>) -> io::Error {
        rejected.error
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejected").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> error::Error for Rejected<T> {}

/// A queue of your own for tasks from other threads, installed with
/// [`LoopOptions::task_queue`](super::LoopOptions::task_queue).
///
/// No method may block or panic. Only the loop pops.
pub trait TaskQueue<S: 'static>: Send + Sync + 'static {
    /// Adds a task, or hands it back if the queue is full.
    fn push(&self, task: Task<S>) -> Result<(), Task<S>>;

    /// Takes the next task to run.
    fn pop(&self) -> Option<Task<S>>;

    /// Returns the number of tasks waiting.
    fn len(&self) -> usize;

    /// Returns whether no task is waiting.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<S> TaskQueue<S> for SegQueue<Task<S>> {
    fn push(&self, task: Task<S>) -> Result<(), Task<S>> {
        SegQueue::push(self, task);
        Ok(())
    }

    fn pop(&self) -> Option<Task<S>> {
        SegQueue::pop(self)
    }

    fn len(&self) -> usize {
        SegQueue::len(self)
    }
}

/// The default queue is named, so that its calls inline.
#[allow(clippy::large_enum_variant, reason = "there is one per loop, and the large one is hot")]
pub(super) enum Queue<S: 'static> {
    Bounded(ArrayQueue<Task<S>>),
    Other(Box<dyn TaskQueue<S>>),
}

impl<S> Queue<S> {
    #[inline]
    pub(super) fn push(&self, task: Task<S>) -> Result<(), Task<S>> {
        match self {
            Queue::Bounded(queue) => queue.push(task),
            Queue::Other(queue) => queue.push(task),
        }
    }

    #[inline]
    pub(super) fn pop(&self) -> Option<Task<S>> {
        match self {
            Queue::Bounded(queue) => queue.pop(),
            Queue::Other(queue) => queue.pop(),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Queue::Bounded(queue) => queue.len(),
            Queue::Other(queue) => queue.len(),
        }
    }
}

type FullQueuePolicy<S> =
    dyn Fn(Rejected<Task<S>>, &LoopHandle<S>) -> Result<(), Rejected<Task<S>>> + Send + Sync;

/// What [`LoopHandle::execute`] does when the queue is full.
pub enum WhenFull<S: 'static = ()> {
    /// Waits for room. A thread that owns a loop never waits, since two loops could deadlock: it
    /// gets the task back. This is the default.
    Wait,
    /// Hands the task back.
    Reject,
    /// Calls this, on the submitting thread, and returns what it returns.
    Custom(Arc<FullQueuePolicy<S>>),
}

impl<S> Clone for WhenFull<S> {
    fn clone(&self) -> Self {
        match self {
            WhenFull::Wait => WhenFull::Wait,
            WhenFull::Reject => WhenFull::Reject,
            WhenFull::Custom(policy) => WhenFull::Custom(Arc::clone(policy)),
        }
    }
}

impl<S> fmt::Debug for WhenFull<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            WhenFull::Wait => "Wait",
            WhenFull::Reject => "Reject",
            WhenFull::Custom(_) => "Custom(..)",
        })
    }
}
