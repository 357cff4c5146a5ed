//! Tasks: the queues that hold them, and the phase of a turn that runs them.
//!
//! A task that is accepted runs exactly once. Each queue is drained only of what it held when its
//! drain began, so nothing that queues itself again can keep the phase going.

mod gate;
mod inbox;
mod queue;
mod ring;
mod submit;
mod task;

use std::collections::VecDeque;
use std::time::Duration;

pub(super) use self::inbox::{Inbox, Start};
pub(super) use self::queue::{Queue, Unbounded};
pub use self::queue::{TaskQueue, WhenFull};
pub use self::task::Task;
pub(super) use self::task::{LocalTask, Origin};
use super::clock::Time;
use super::context::Context;
use crate::error::{Error, Rejected};
use crate::sys::InlineFn;

/// Tasks between two looks at the clock, and so the least that each queue gets in a turn.
const BATCH: usize = 64;

/// The longest that tasks may keep the loop from its descriptors.
const LONGEST_TASK_PHASE: Duration = Duration::from_millis(1);

/// Slots that an idle loop keeps in each local queue.
const KEPT_SLOTS: usize = 1024;

/// The queues that only the loop's own thread uses.
pub(super) struct LocalQueues<S: 'static> {
    ordinary: VecDeque<LocalTask<S>>,
    tail: VecDeque<LocalTask<S>>,
    /// `None` once the loop admits nothing more.
    max_len: Option<usize>,
}

impl<S> LocalQueues<S> {
    pub(super) fn new(max_len: usize) -> Self {
        LocalQueues { ordinary: VecDeque::new(), tail: VecDeque::new(), max_len: Some(max_len) }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.ordinary.len() + self.tail.len()
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.max_len.is_none()
    }

    /// Takes a task that the cross-thread queue has already admitted.
    fn push_accepted_tail(&mut self, task: Task<S>) {
        let origin = task.origin;
        self.tail.push_back(LocalTask { run: InlineFn::new(|cx, s| task.run(cx, s)), origin });
    }

    pub(super) fn shrink(&mut self) {
        self.ordinary.shrink_to(KEPT_SLOTS);
        self.tail.shrink_to(KEPT_SLOTS);
    }
}

/// A number of tasks from each queue.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct TaskCounts {
    /// The library's own messages, and tail tasks.
    pub(super) others: usize,
    pub(super) from_other_threads: usize,
    pub(super) local: usize,
}

impl TaskCounts {
    #[inline]
    pub(super) fn total(self) -> usize {
        self.others + self.from_other_threads + self.local
    }
}

impl<S> Context<S> {
    /// Queues `task` to run on this loop after the current callback, without any atomic operation.
    ///
    /// # Errors
    ///
    /// Hands the task back if the queue is full or the loop has shut down.
    #[inline]
    #[track_caller]
    pub fn execute<F>(&mut self, task: F) -> Result<(), Rejected<F>>
    where
        F: FnOnce(&mut Context<S>, &mut S) + 'static,
    {
        let task = self.admit(self.tasks.ordinary.len(), task)?;
        self.tasks.ordinary.push_back(LocalTask::new(task));
        Ok(())
    }

    /// Like [`execute`](Self::execute), but the task runs after the turn's other tasks, just before
    /// what is left of its output is flushed.
    #[track_caller]
    pub fn execute_tail<F>(&mut self, task: F) -> Result<(), Rejected<F>>
    where
        F: FnOnce(&mut Context<S>, &mut S) + 'static,
    {
        let task = self.admit(self.tasks.tail.len(), task)?;
        self.tasks.tail.push_back(LocalTask::new(task));
        Ok(())
    }

    #[inline]
    fn admit<F>(&self, queued: usize, task: F) -> Result<F, Rejected<F>> {
        let cause = match self.tasks.max_len {
            Some(max_len) if queued < max_len => return Ok(task),
            Some(_) => Error::QueueFull,
            None => Error::ShutDown,
        };
        Err(self.handle.count_rejection(Rejected::new(cause, task)))
    }

    /// Admits no more tasks, from any thread. Those that were accepted stay queued.
    pub(super) fn close_task_queues(&mut self) {
        self.handle.0.inbox.close();
        self.tasks.max_len = None;
    }

    /// The tasks that the next phases would run first.
    pub(super) fn waiting_tasks(&self) -> TaskCounts {
        let from_other_threads = self.handle.0.inbox.tasks.batch().len();
        TaskCounts { others: 0, from_other_threads, local: self.tasks.ordinary.len() }
    }

    #[inline]
    pub(super) fn has_tasks(&self) -> bool {
        self.tasks.len() > 0 || self.handle.0.inbox.has_work()
    }

    /// When a task phase that begins at `now`, after `io_time` of I/O, should end.
    pub(super) fn task_deadline(&self, now: Time, io_time: Option<Duration>) -> Time {
        match (u32::from(self.handle.io_ratio()), io_time) {
            (100, _) => Time::NEVER,
            (_, None) => now + LONGEST_TASK_PHASE,
            (ratio, Some(io)) => now + (io * (100 - ratio) / ratio).min(LONGEST_TASK_PHASE),
        }
    }

    pub(super) fn run_tasks(&mut self, state: &mut S, until: Time) -> TaskCounts {
        let messages = self.run_until(self.handle.0.inbox.messages.len(), until, |cx| {
            cx.handle.0.inbox.messages.pop().as_mut().map(|message| cx.run_task(message, state))
        });
        let mut batch = self.handle.0.inbox.tasks.batch();
        let from_other_threads = self.run_until(batch.len(), until, |cx| {
            cx.handle.0.inbox.tasks.pop(&mut batch).as_mut().map(|task| cx.run_task(task, state))
        });
        if from_other_threads > 0 {
            self.handle.0.inbox.room.announce();
        }
        let local = self.run_until(self.tasks.ordinary.len(), until, |cx| {
            cx.tasks.ordinary.pop_front().map(|task| cx.run_local(task, state))
        });
        let tail = self.run_until(self.tasks.tail.len(), Time::NEVER, |cx| {
            cx.tasks.tail.pop_front().map(|task| cx.run_local(task, state))
        });
        TaskCounts { others: messages + tail, from_other_threads, local }
    }

    /// Calls `run_one` up to `count` times or until the time is up. Returns how often it had something
    /// to run.
    #[inline]
    pub(super) fn run_until(
        &mut self,
        count: usize,
        until: Time,
        mut run_one: impl FnMut(&mut Self) -> Option<()>,
    ) -> usize {
        let mut ran = 0;
        while ran < count && run_one(self).is_some() {
            ran += 1;
            if ran % BATCH == 0 && self.clock.now() >= until {
                break;
            }
        }
        ran
    }

    #[inline]
    fn run_task(&mut self, task: &mut Task<S>, state: &mut S) {
        _ = self.guard(task.origin, |cx| task.run.call(cx, state));
    }

    #[inline]
    pub(super) fn run_local(&mut self, mut task: LocalTask<S>, state: &mut S) {
        _ = self.guard(task.origin, |cx| task.run.call(cx, state));
    }
}
