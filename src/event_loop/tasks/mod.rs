//! Tasks: the queues that hold them, and the phase of a turn that runs them.
//!
//! A task that is accepted runs exactly once. Each queue is drained only of what it held when its
//! drain began, and for one slice, so nothing that queues itself again can keep the phase going.

mod gate;
mod inbox;
pub(super) mod outbox;
mod queue;
mod ring;
mod submit;
mod task;

use std::collections::VecDeque;
use std::time::Duration;

pub(super) use self::inbox::{Inbox, Start};
pub(super) use self::queue::{Queue, Unbounded};
pub use self::queue::{TaskQueue, WhenFull};
pub(super) use self::task::LocalTask;
pub(crate) use self::task::Origin;
pub use self::task::Task;
use super::clock::Time;
use super::context::Context;
use super::slice::{Slice, Worker};
use crate::error::{Error, Rejected};
use crate::sys::InlineFn;

/// Slots that an idle loop keeps in each local queue.
pub(crate) const KEPT_SLOTS: usize = 1024;

/// The parts of the task phase, in their order. Each has a slice of its own, so a flood in one does
/// not hold the others up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    Timers,
    /// The library's own.
    Messages,
    OtherThreads,
    Local,
}

impl Lane {
    pub(super) const ALL: [Lane; 4] =
        [Lane::Timers, Lane::Messages, Lane::OtherThreads, Lane::Local];
}

/// How long the lanes may run in one turn.
#[derive(Clone, Copy)]
pub(super) enum Allowance {
    /// One slice for each lane that is not behind.
    NewWork,
    /// The same, and this long for each lane that is behind.
    Granted(Duration),
    Unlimited,
}

/// The queues that only the loop's own thread uses.
pub(super) struct LocalQueues<S: 'static> {
    ordinary: VecDeque<LocalTask<S>>,
    tail: VecDeque<LocalTask<S>>,
    /// `None` once the loop admits nothing more.
    max_len: Option<usize>,
    /// For each lane, whether it spent its last slice.
    is_behind: [bool; Lane::ALL.len()],
    /// How long the lane that is running may run.
    lane_time: Duration,
}

impl<S> LocalQueues<S> {
    pub(super) fn new(max_len: usize) -> Self {
        let (ordinary, tail, is_behind, lane_time) = Default::default();
        LocalQueues { ordinary, tail, max_len: Some(max_len), is_behind, lane_time }
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        self.is_behind != [false; Lane::ALL.len()]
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

    /// For counts of tasks that were once at the front of their queues. Returns whether all of those have run.
    pub(super) fn count_off(&mut self, ran: TaskCounts, waiting: TaskCounts) -> bool {
        let left = |count: fn(&TaskCounts) -> usize| {
            count(self).saturating_sub(count(&ran)).min(count(&waiting))
        };
        *self = TaskCounts {
            others: 0,
            from_other_threads: left(|n| n.from_other_threads),
            local: left(|n| n.local),
        };
        self.total() == 0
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

    pub(super) fn has_work_in(&self, lane: Lane, now: Time) -> bool {
        match lane {
            Lane::Timers => self.timers.may_be_due(now),
            Lane::Messages => !self.handle.0.inbox.messages.is_empty(),
            Lane::OtherThreads => self.handle.0.inbox.tasks.batch().len() > 0,
            Lane::Local => !self.tasks.ordinary.is_empty(),
        }
    }

    pub(super) fn run_tasks(&mut self, state: &mut S, allowance: Allowance) -> TaskCounts {
        let count = self.handle.0.inbox.messages.len();
        let messages = self.run_lane(Lane::Messages, count, allowance, |cx| {
            cx.handle.0.inbox.messages.pop().as_mut().map(|message| cx.run_task(message, state))
        });
        let mut batch = self.handle.0.inbox.tasks.batch();
        let from_other_threads = self.run_lane(Lane::OtherThreads, batch.len(), allowance, |cx| {
            cx.handle.0.inbox.tasks.pop(&mut batch).as_mut().map(|task| cx.run_task(task, state))
        });
        if from_other_threads > 0 {
            self.handle.0.inbox.room.announce();
        }
        let local = self.run_lane(Lane::Local, self.tasks.ordinary.len(), allowance, |cx| {
            cx.tasks.ordinary.pop_front().map(|task| cx.run_local(task, state))
        });
        let tail = self.tasks.tail.len();
        for _ in 0..tail {
            self.tasks.tail.pop_front().into_iter().for_each(|task| self.run_local(task, state));
        }
        TaskCounts { others: messages + tail, from_other_threads, local }
    }

    /// Calls `run_one` up to `count` times, or until the lane must yield. Returns how often it had
    /// something to run.
    #[inline]
    pub(super) fn run_lane(
        &mut self,
        lane: Lane,
        count: usize,
        allowance: Allowance,
        mut run_one: impl FnMut(&mut Self) -> Option<()>,
    ) -> usize {
        let was_behind = std::mem::take(&mut self.tasks.is_behind[lane as usize]);
        let length = match allowance {
            _ if count == 0 => return 0,
            Allowance::Unlimited => Duration::MAX,
            _ if !was_behind => self.slice_length(),
            Allowance::Granted(length) => length,
            Allowance::NewWork => {
                self.tasks.is_behind[lane as usize] = true;
                return 0;
            }
        };
        self.tasks.lane_time = length;
        if was_behind {
            self.read_clock();
        }
        let (mut slice, mut ran) =
            (self.begin_own_slice(Slice::new(Worker::Lane(lane), length)), 0);
        loop {
            let goal = count.min(ran + slice.take_stride());
            while ran < goal {
                if run_one(self).is_none() {
                    return ran;
                }
                self.meter.count_step();
                ran += 1;
            }
            if ran == count {
                break;
            }
            if self.must_yield(&mut slice) {
                self.tasks.is_behind[lane as usize] = true;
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

/// For a local task that runs a queue of its own, and shares the loop's time as a lane does.
#[cfg(feature = "async")]
impl<S> Context<S> {
    /// Called by that task, for the time that its lane has.
    pub(crate) fn begin_slice_of_lane(&self) -> Slice {
        let length = self.tasks.lane_time.min(self.slice_length() * super::backlog::LONGEST_GRANT);
        self.begin_own_slice(Slice::new(Worker::Lane(Lane::Local), length))
    }

    /// Queues it however full the queue is, unless the loop is ending. One that `is_behind` has spent its slice.
    pub(crate) fn queue_worker(&mut self, is_behind: bool, task: fn(&mut Context<S>, &mut S)) {
        if !self.is_ending() {
            self.tasks.ordinary.push_back(LocalTask::new(task));
            self.tasks.is_behind[Lane::Local as usize] |= is_behind;
        }
    }
}
