//! How a loop starts and ends.
//!
//! A shutdown comes after the tasks that were submitted before it. The loop then drains, closes its
//! queues, runs what it had accepted, and cuts the rest. Its timeout bounds all the waiting.

mod group_drain;
mod launch;
mod requests;
mod starter;
mod status;
mod stop_signals;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::group_drain::GroupDrain;
use self::group_drain::Progress;
pub(crate) use self::launch::{Launcher, start_all};
pub(crate) use self::status::Parent;
pub(super) use self::status::SharedLife;
pub use self::status::{ShutdownReport, Status};
use super::clock::Time;
use super::context::Context;
use super::tasks::{Allowance, LocalTask, TaskCounts};
use crate::error::Rejected;

/// The longest that a loop puts its drain off for siblings that are still at earlier tasks. One of
/// them may be stuck.
const LONGEST_WAIT_FOR_SIBLINGS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Stage {
    Serving,
    /// A shutdown has been asked for, and these tasks were there first.
    RunningEarlierTasks(TaskCounts),
    /// Until its siblings have run theirs too.
    AwaitingSiblings {
        until: Time,
    },
    /// The drain has begun, and channels deliver the input that had arrived. No handler is told yet, as it would
    /// close a channel that such input may be passed on to.
    Delivering {
        until: Time,
    },
    /// Until its siblings have delivered theirs too.
    AwaitingDeliveries {
        until: Time,
    },
    /// Until the messages that this input has sent here have run.
    RunningForwardedMessages,
    /// The same for these tasks.
    RunningForwardedTasks(TaskCounts),
    /// The same for the guest's work before this serial number, and for what that goes on to do.
    RunningForwardedFutures(u64),
    Draining {
        last_task: Time,
    },
    /// It has nothing left to do, and stays for as long as a sibling may need it.
    Idle {
        last_task: Time,
    },
}

pub(super) struct Life<S: 'static> {
    stage: Stage,
    quiet: Duration,
    deadline: Time,
    group_drain: Option<Arc<GroupDrain<S>>>,
    hooks: Vec<LocalTask<S>>,
    /// Why the loop is ending, if nobody asked it to.
    failure: Option<io::Error>,
}

impl<S> Life<S> {
    pub(super) fn new() -> Self {
        Life {
            stage: Stage::Serving,
            quiet: Duration::MAX,
            deadline: Time::NEVER,
            group_drain: None,
            hooks: Vec::new(),
            failure: None,
        }
    }

    #[inline]
    pub(super) fn is_draining(&self) -> bool {
        !matches!(
            self.stage,
            Stage::Serving | Stage::RunningEarlierTasks(_) | Stage::AwaitingSiblings { .. }
        )
    }

    pub(super) fn failure(&self) -> Option<&io::Error> {
        self.failure.as_ref()
    }

    pub(super) fn take_failure(&mut self) -> Option<io::Error> {
        self.failure.take()
    }
}

impl<S> Context<S> {
    /// Runs `hook` once as the loop ends, after its last task and its last `on_close`. Hooks run in
    /// the order in which they were added.
    ///
    /// # Errors
    ///
    /// Hands the hook back if the loop has shut down already.
    #[track_caller]
    pub fn on_shutdown<F>(&mut self, hook: F) -> Result<(), Rejected<F>>
    where
        F: FnOnce(&mut Context<S>, &mut S) + 'static,
    {
        if let Err(error) = self.check_open() {
            return Err(Rejected::new(error, hook));
        }
        self.life.hooks.push(LocalTask::new(hook));
        Ok(())
    }

    fn announce_shutdown(&mut self, quiet: Duration, deadline: Time) {
        self.life.quiet = self.life.quiet.min(quiet);
        self.life.deadline = self.life.deadline.min(deadline);
        if let Stage::Serving = self.life.stage {
            self.life.stage = Stage::RunningEarlierTasks(self.waiting_tasks());
        }
    }

    /// Ends this loop and its group, for a cause that their owner will be told.
    pub(super) fn fail(&mut self, cause: io::Error) {
        if self.life.failure.is_none() {
            if let Some(group) = self.handle.parent() {
                group.fail();
            }
            self.life.failure = Some(cause);
            _ = self.handle.shutdown_now();
        }
    }

    fn tell_siblings(&self, progress: Progress) {
        if let Some(group_drain) = &self.life.group_drain {
            group_drain.record(self.handle.index(), progress);
        }
    }

    /// Called before a turn takes anything from its queues, so that its siblings never see it idle
    /// with a task in hand.
    #[inline]
    pub(super) fn leave_idleness(&mut self) {
        if let Stage::Idle { last_task } = self.life.stage {
            self.life.stage = Stage::Draining { last_task };
            self.tell_siblings(Progress::Draining);
        }
    }

    /// Called after a turn's tasks, of which `ran` have run.
    #[inline]
    pub(super) fn advance_shutdown(&mut self, state: &mut S, ran: TaskCounts) {
        if !matches!(self.life.stage, Stage::Serving) {
            self.advance_towards_drain(state, ran);
        }
    }

    fn advance_towards_drain(&mut self, state: &mut S, ran: TaskCounts) {
        let (now, waiting) = (self.clock.now(), self.waiting_tasks());
        if let Stage::RunningEarlierTasks(earlier) = &mut self.life.stage {
            if !earlier.count_off(ran, waiting) {
                return;
            }
            let patience = LONGEST_WAIT_FOR_SIBLINGS.min(self.life.deadline.since(now) / 2);
            self.life.stage = Stage::AwaitingSiblings { until: now + patience };
            self.tell_siblings(Progress::Delivering);
        }
        if let Stage::RunningForwardedTasks(forwarded) = &mut self.life.stage
            && forwarded.count_off(ran, waiting)
        {
            self.life.stage = Stage::RunningForwardedFutures(self.waiting_at_guest().end);
        }
        let are_siblings_ready = || self.life.group_drain.as_ref().is_none_or(|it| it.has_begun());
        match self.life.stage {
            Stage::AwaitingSiblings { until } if now >= until || are_siblings_ready() => {
                // A sibling that is stuck has been waited for long enough.
                let patience = if are_siblings_ready() {
                    self.life.deadline.since(now) / 2
                } else {
                    Duration::ZERO
                };
                self.begin_drain(state, now + patience);
            }
            Stage::Draining { .. } if ran.total() > 0 => {
                self.life.stage = Stage::Draining { last_task: now };
            }
            _ => {}
        }
    }

    fn is_delivering(&mut self, now: Time) -> bool {
        self.upper.hooks().is_some_and(|hooks| hooks.is_delivering(self))
            || self.is_guest_at_work(now)
    }

    fn is_guest_at_work(&self, now: Time) -> bool {
        self.has_work() && self.guest.as_ref().is_some_and(|it| it.may_be_taking_input(now))
    }

    fn waiting_at_guest(&self) -> Range<u64> {
        self.guest.as_ref().map_or(0..0, |guest| guest.waiting())
    }

    fn advance_deliveries(&mut self, state: &mut S, now: Time) {
        if let Stage::Delivering { until } = self.life.stage
            && (now >= until || !self.is_delivering(now))
        {
            self.life.stage = Stage::AwaitingDeliveries { until };
            self.tell_siblings(Progress::Draining);
        }
        if let Stage::AwaitingDeliveries { until } = self.life.stage
            && (now >= until || self.life.group_drain.as_ref().is_none_or(|it| it.has_delivered()))
        {
            self.life.stage = Stage::RunningForwardedMessages;
            // Through the queue, behind what that input has sent here.
            _ = self
                .handle
                .post(|cx, _| cx.life.stage = Stage::RunningForwardedTasks(cx.waiting_tasks()));
        }
        if let Stage::RunningForwardedFutures(end) = self.life.stage
            && self.waiting_at_guest().start >= end
            && !self.is_guest_at_work(now)
        {
            self.tell_of_drain(state);
        }
    }

    fn tell_of_drain(&mut self, state: &mut S) {
        self.life.stage = Stage::Draining { last_task: self.clock.now() };
        if let Some(hooks) = self.upper.hooks() {
            hooks.tell_of_drain(self);
        }
        if let Some(guest) = self.guest.clone() {
            guest.drain(self, state);
        }
    }

    /// Whether a drain has come to where handlers are told of it.
    #[inline]
    pub(crate) fn may_tell_of_drain(&self) -> bool {
        matches!(self.life.stage, Stage::Draining { .. } | Stage::Idle { .. })
    }

    fn begin_drain(&mut self, state: &mut S, until: Time) {
        self.life.stage = Stage::Delivering { until };
        self.drain_watches(state);
        if let Some(hooks) = self.upper.hooks() {
            hooks.drain(self);
        }
    }

    /// When the shutdown takes its next step, unless something happens first.
    #[inline]
    pub(super) fn shutdown_deadline(&self) -> Time {
        match self.life.stage {
            Stage::AwaitingSiblings { until }
            | Stage::Delivering { until }
            | Stage::AwaitingDeliveries { until } => self.life.deadline.min(until),
            Stage::Draining { last_task } if !self.is_busy() => {
                self.life.deadline.min(last_task + self.life.quiet)
            }
            _ => self.life.deadline,
        }
    }

    fn is_busy(&self) -> bool {
        self.has_work()
            || self.has_offloads()
            || self.watches.has_awaited()
            || self.guest.as_ref().is_some_and(|guest| guest.is_busy())
            || self.upper.hooks().is_some_and(|hooks| hooks.open_count(self) > 0)
    }

    /// Called as a turn ends. Returns whether the loop does too.
    #[inline]
    pub(super) fn must_end(&mut self, state: &mut S, now: Time) -> bool {
        if matches!(self.life.stage, Stage::Serving) {
            return false;
        }
        self.advance_deliveries(state, now);
        if now < self.shutdown_deadline() {
            return false;
        }
        match self.life.stage {
            _ if now >= self.life.deadline => true,
            Stage::Draining { last_task } if self.life.group_drain.is_some() => {
                self.life.stage = Stage::Idle { last_task };
                self.tell_siblings(Progress::Idle);
                false
            }
            stage => matches!(stage, Stage::Draining { .. }),
        }
    }

    pub(super) fn finish(&mut self, state: &mut S) -> ShutdownReport {
        self.close_task_queues();
        self.handle.0.life.advance(Status::ShutDown);
        while self.run_tasks(state, Allowance::Unlimited).total() > 0 {}
        // Handlers are told to drain even if the loop was just dropped.
        if !self.life.is_draining() {
            self.begin_drain(state, Time::NEVER);
        }
        self.tell_of_drain(state);
        let offloads_abandoned = self.abandon_continuations(state);
        self.serve_all_waiting(state);
        let hooks = self.upper.hooks();
        let (channels_drained, channels_cut) = hooks.map_or((0, 0), |h| h.close_all(self, state));
        let futures_cut = self.guest.clone().map_or(0, |guest| guest.end(self, state));
        for hook in std::mem::take(&mut self.life.hooks) {
            self.run_local(hook, state);
        }
        let (watches_cut, timers_cancelled) = (self.close_watches(), self.drop_timers());
        self.handle.0.inbox.set_waker(None);
        self.tell_siblings(Progress::Idle);
        ShutdownReport {
            channels_drained,
            channels_cut,
            futures_cut,
            watches_cut,
            timers_cancelled,
            offloads_abandoned,
        }
    }
}
