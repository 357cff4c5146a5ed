//! The task phase of a turn, and the queues that only the loop's own thread uses.
//!
//! Each queue is drained only of what it held when its drain began, so nothing that queues itself
//! again can keep the phase going.

use std::collections::VecDeque;
use std::time::Duration;

use super::clock::{Time, nanos};
use super::task::LocalTask;
use super::{Context, Rejected, Task};
use crate::Error;
use crate::sys::InlineFn;

/// Tasks between two looks at the clock, and so the least that each queue gets in a turn.
const BATCH: usize = 64;

/// The longest that tasks may keep the loop from its descriptors.
const LONGEST_TASK_PHASE: Duration = Duration::from_millis(1);

/// Slots that an idle loop keeps in each local queue.
const KEPT_SLOTS: usize = 1024;

pub(super) struct LocalQueues<S: 'static> {
    tasks: VecDeque<LocalTask<S>>,
    tail: VecDeque<LocalTask<S>>,
    max_len: usize,
}

impl<S> LocalQueues<S> {
    pub(super) fn new(max_len: usize) -> Self {
        LocalQueues { tasks: VecDeque::new(), tail: VecDeque::new(), max_len }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.tasks.len() + self.tail.len()
    }

    /// Takes a task that the cross-thread queue has already admitted.
    pub(super) fn push_accepted_tail(&mut self, task: Task<S>) {
        let origin = task.origin;
        self.tail.push_back(LocalTask { run: InlineFn::new(|cx, s| task.run(cx, s)), origin });
    }

    pub(super) fn shrink(&mut self) {
        self.tasks.shrink_to(KEPT_SLOTS);
        self.tail.shrink_to(KEPT_SLOTS);
    }
}

/// How much the task phase did.
#[derive(Clone, Copy, Default)]
pub(super) struct TasksRun {
    /// Not counting timers.
    pub(super) total: usize,
    pub(super) from_other_threads: usize,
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
        let task = self.admit(self.local.tasks.len(), task)?;
        self.local.tasks.push_back(LocalTask::new(task));
        Ok(())
    }

    /// Like [`execute`](Self::execute), but the task runs after the turn's other tasks, just before
    /// what is left of its output is flushed.
    #[track_caller]
    pub fn execute_tail<F>(&mut self, task: F) -> Result<(), Rejected<F>>
    where
        F: FnOnce(&mut Context<S>, &mut S) + 'static,
    {
        let task = self.admit(self.local.tail.len(), task)?;
        self.local.tail.push_back(LocalTask::new(task));
        Ok(())
    }

    #[inline]
    fn admit<F>(&self, queued: usize, task: F) -> Result<F, Rejected<F>> {
        let cause = match self.ending.is_closed() {
            false if queued < self.local.max_len => return Ok(task),
            false => Error::QueueFull,
            true => Error::ShutDown,
        };
        Err(self.handle.0.count_rejection(Rejected::new(cause, task)))
    }

    #[inline]
    pub(super) fn has_tasks(&self) -> bool {
        self.local.len() > 0 || self.handle.0.has_work()
    }

    /// When a task phase that begins at `now`, after `io_time` of I/O, should end.
    pub(super) fn task_deadline(&self, now: Time, io_time: Option<Duration>) -> Time {
        match (u32::from(self.handle.io_ratio()), io_time) {
            (100, _) => Time::NEVER,
            (_, None) => now + LONGEST_TASK_PHASE,
            (ratio, Some(io)) => now + (io * (100 - ratio) / ratio).min(LONGEST_TASK_PHASE),
        }
    }

    pub(super) fn run_timers(&mut self, state: &mut S, now: Time, until: Time) {
        if self.timers.earliest_bound() > now {
            return;
        }
        self.timers.begin_round(now);
        if let Some(deadline) = self.run_due_timer(state) {
            self.handle.0.metrics.timer_lag_ns.set(nanos(now.since(deadline)));
            self.drain(usize::MAX, until, |cx| cx.run_due_timer(state).map(drop));
        }
    }

    pub(super) fn run_tasks(&mut self, state: &mut S, until: Time) -> TasksRun {
        let messages = self.drain(self.handle.0.messages.len(), until, |cx| {
            cx.handle.0.messages.pop().as_mut().map(|message| cx.run_task(message, state))
        });
        let mut batch = self.handle.0.tasks.batch();
        let from_other_threads = self.drain(batch.len(), until, |cx| {
            cx.handle.0.tasks.pop(&mut batch).as_mut().map(|task| cx.run_task(task, state))
        });
        if from_other_threads > 0 {
            self.handle.0.room.announce();
        }
        let local = self.drain(self.local.tasks.len(), until, |cx| {
            cx.local.tasks.pop_front().map(|task| cx.run_local(task, state))
        });
        let tail = self.drain(self.local.tail.len(), Time::NEVER, |cx| {
            cx.local.tail.pop_front().map(|task| cx.run_local(task, state))
        });
        TasksRun { total: messages + from_other_threads + local + tail, from_other_threads }
    }

    /// Calls `run_one` up to `count` times, and returns how often it had something to run.
    #[inline]
    fn drain(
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
