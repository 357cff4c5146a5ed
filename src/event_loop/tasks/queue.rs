//! The queues that can carry a task between threads, and what happens when they are full.

use std::fmt;
use std::sync::Arc;

use crossbeam_queue::SegQueue;

use super::ring::{Batch, Ring};
use super::task::Task;
use crate::error::Rejected;
use crate::event_loop::handle::LoopHandle;

/// A queue of your own for tasks from other threads, installed with
/// [`LoopOptions::task_queue`](crate::LoopOptions::task_queue).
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

/// Wrapped, so that crossbeam's version is no part of the public API.
pub(crate) struct Unbounded<S: 'static>(SegQueue<Task<S>>);

impl<S> Unbounded<S> {
    pub(crate) fn new() -> Self {
        Unbounded(SegQueue::new())
    }
}

impl<S> TaskQueue<S> for Unbounded<S> {
    fn push(&self, task: Task<S>) -> Result<(), Task<S>> {
        self.0.push(task);
        Ok(())
    }

    fn pop(&self) -> Option<Task<S>> {
        self.0.pop()
    }

    fn len(&self) -> usize {
        self.0.len()
    }
}

/// The default queue is named, so that its calls inline.
#[allow(clippy::large_enum_variant, reason = "there is one per loop, and the large one is hot")]
pub(crate) enum Queue<S: 'static> {
    Ring(Ring<Task<S>>),
    Other(Box<dyn TaskQueue<S>>),
}

impl<S> Queue<S> {
    /// The default queue, which has `initial` slots until it first fills.
    pub(crate) fn bounded(initial: usize, capacity: usize) -> Queue<S> {
        Queue::Ring(Ring::new(initial, capacity))
    }

    pub(super) fn push(&self, task: Task<S>) -> Result<(), Task<S>> {
        match self {
            Queue::Ring(ring) => ring.push_or_grow(task),
            Queue::Other(queue) => queue.push(task),
        }
    }

    #[inline]
    pub(super) fn batch(&self) -> Batch {
        match self {
            Queue::Ring(ring) => ring.batch(),
            Queue::Other(queue) => Batch { older: queue.len(), newer: 0 },
        }
    }

    /// The caller pops no more than the batch holds.
    #[inline]
    pub(super) fn pop(&self, batch: &mut Batch) -> Option<Task<S>> {
        match self {
            Queue::Ring(ring) => ring.pop(batch),
            Queue::Other(queue) => queue.pop(),
        }
    }
}

type FullQueuePolicy<S> =
    dyn Fn(Rejected<Task<S>>, &LoopHandle<S>) -> Result<(), Rejected<Task<S>>> + Send + Sync;

/// What [`LoopHandle::execute`] does when the queue is full.
#[non_exhaustive]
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
