//! Timers: the calls that set them, and the phase of a turn that runs them.
//!
//! None fires early, and equal deadlines fire in the order of setting. A round runs only the timers
//! that were set before it began.

mod heap;
mod remote;
mod wheel;

use std::io;
use std::panic::Location;
use std::time::{Duration, Instant};

use self::heap::TimerStore;
pub use self::remote::Scheduled;
use super::clock::{Time, nanos};
use super::context::Context;
use super::tasks::{Allowance, Lane, LocalTask, Origin};
use crate::current::LoopId;
use crate::error::invalid;
use crate::table::Key;

/// Names a timer on its loop. Once the timer is over, and on any other loop, it names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TimerId {
    owner: LoopId,
    key: Key,
}

#[derive(Clone, Copy)]
enum Repeat {
    FixedRate(Duration),
    FixedDelay(Duration),
}

impl Repeat {
    fn checked(self) -> io::Result<Repeat> {
        let (Repeat::FixedRate(period) | Repeat::FixedDelay(period)) = self;
        if period.is_zero() { Err(invalid("a repeating timer's period is zero")) } else { Ok(self) }
    }

    /// The next deadline, after a run that was due at `deadline` has ended at `now`.
    fn next(self, deadline: Time, now: Time) -> Time {
        match self {
            Repeat::FixedDelay(delay) => now + delay,
            Repeat::FixedRate(period) => {
                let past_grid = nanos(now.since(deadline)) % nanos(period);
                Time(now.0 - past_grid) + period
            }
        }
    }
}

type RepeatingFn<S> = dyn FnMut(&mut Context<S>, &mut S);

struct Repeating<S: 'static> {
    run: Box<RepeatingFn<S>>,
    repeat: Repeat,
    origin: Origin,
}

enum Action<S: 'static> {
    Once(LocalTask<S>),
    Repeating(Repeating<S>),
    /// Lifted out to run.
    Running,
}

pub(super) struct Timers<S: 'static> {
    store: TimerStore<Action<S>>,
    /// The repeating timer whose task is running.
    running: Option<TimerId>,
}

impl<S> Timers<S> {
    pub(super) fn new() -> Self {
        Timers { store: TimerStore::new(), running: None }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.store.len()
    }

    #[inline]
    pub(super) fn may_be_due(&self, now: Time) -> bool {
        self.store.earliest_bound() <= now
    }

    /// The first deadline, or an earlier time if that is far from `now`.
    #[inline]
    pub(super) fn earliest(&mut self, now: Time) -> Time {
        self.store.earliest(now)
    }

    pub(super) fn shrink(&mut self) {
        self.store.shrink();
    }
}

/// Timers never fire early, and those with equal deadlines fire in the order in which they were
/// set. Those still pending when the loop ends are dropped.
///
/// ```
/// use std::time::Duration;
///
/// let mut event_loop = netloop::EventLoop::new(0)?;
/// event_loop.schedule_fixed_rate(Duration::from_millis(1), |cx, ticks| {
///     *ticks += 1;
///     if *ticks == 3 {
///         _ = cx.loop_handle().shutdown_now();
///     }
/// })?;
/// event_loop.run()?;
/// assert!(*event_loop.state() >= 3);
/// # std::io::Result::Ok(())
/// ```
impl<S> Context<S> {
    /// Returns the time by the loop's clock, which in a [`TestLoop`](crate::TestLoop) is manual.
    pub fn now(&self) -> Instant {
        self.clock.instant_of(self.clock.now())
    }

    /// Runs `task` once `delay` has passed.
    #[inline]
    #[track_caller]
    pub fn schedule(
        &mut self,
        delay: Duration,
        task: impl FnOnce(&mut Context<S>, &mut S) + 'static,
    ) -> TimerId {
        // Before the clock is read: copying a closure just after it was written would stall the core.
        let task = Action::Once(LocalTask::new(task));
        self.add_timer(self.clock.now() + delay, task)
    }

    /// Runs `task` once `deadline` has come.
    #[inline]
    #[track_caller]
    pub fn schedule_at(
        &mut self,
        deadline: Instant,
        task: impl FnOnce(&mut Context<S>, &mut S) + 'static,
    ) -> TimerId {
        self.set_timer_for(self.clock.time_of(deadline), task)
    }

    /// Runs `task` at each multiple of `period` from now, until it is cancelled or panics. Runs
    /// that a busy loop has missed are skipped, not made up.
    ///
    /// # Errors
    ///
    /// `period` is zero.
    #[track_caller]
    pub fn schedule_fixed_rate(
        &mut self,
        period: Duration,
        task: impl FnMut(&mut Context<S>, &mut S) + 'static,
    ) -> io::Result<TimerId> {
        let repeat = Repeat::FixedRate(period).checked()?;
        Ok(self.repeat_timer(self.clock.now() + period, repeat, Location::caller(), task))
    }

    /// Runs `task` after `delay`, and again `delay` after the end of each run, until it is
    /// cancelled or panics.
    ///
    /// # Errors
    ///
    /// `delay` is zero.
    #[track_caller]
    pub fn schedule_fixed_delay(
        &mut self,
        delay: Duration,
        task: impl FnMut(&mut Context<S>, &mut S) + 'static,
    ) -> io::Result<TimerId> {
        let repeat = Repeat::FixedDelay(delay).checked()?;
        Ok(self.repeat_timer(self.clock.now() + delay, repeat, Location::caller(), task))
    }

    /// Cancels a timer. Returns `false` if it was over, as a one-shot is from the start of its run.
    #[inline]
    pub fn cancel_timer(&mut self, timer: TimerId) -> bool {
        timer.owner == self.loop_id() && self.timers.store.delete(timer.key)
    }

    /// Moves a timer's next run to `delay` from now; a fixed rate then counts from there. Returns
    /// `false` if it was over.
    #[inline]
    pub fn reset_timer(&mut self, timer: TimerId, delay: Duration) -> bool {
        self.move_timer(timer, self.clock.now() + delay)
    }

    /// Like [`reset_timer`](Self::reset_timer), to a deadline.
    #[inline]
    pub fn reset_timer_at(&mut self, timer: TimerId, deadline: Instant) -> bool {
        self.move_timer(timer, self.clock.time_of(deadline))
    }

    /// Returns the repeating timer whose task is running, so that it can cancel or reset itself.
    pub fn current_timer(&self) -> Option<TimerId> {
        self.timers.running
    }

    #[inline]
    #[track_caller]
    pub(crate) fn set_timer_for(
        &mut self,
        deadline: Time,
        task: impl FnOnce(&mut Context<S>, &mut S) + 'static,
    ) -> TimerId {
        self.add_timer(deadline, Action::Once(LocalTask::new(task)))
    }

    #[inline(always)]
    fn add_timer(&mut self, deadline: Time, action: Action<S>) -> TimerId {
        TimerId { owner: self.loop_id(), key: self.timers.store.insert(deadline, action) }
    }

    fn repeat_timer(
        &mut self,
        first: Time,
        repeat: Repeat,
        origin: Origin,
        task: impl FnMut(&mut Context<S>, &mut S) + 'static,
    ) -> TimerId {
        let action = Action::Repeating(Repeating { run: Box::new(task), repeat, origin });
        self.add_timer(first, action)
    }

    #[inline]
    pub(crate) fn move_timer(&mut self, timer: TimerId, deadline: Time) -> bool {
        timer.owner == self.loop_id() && self.timers.store.reset(timer.key, deadline)
    }

    /// Runs the timers that are due at `now`, as far as the allowance goes.
    pub(super) fn run_timers(&mut self, state: &mut S, now: Time, allowance: Allowance) {
        let count = if self.timers.may_be_due(now) { self.timers.len() } else { 0 };
        if count > 0 {
            self.timers.store.begin_round(now);
        }
        let mut first = None;
        self.run_lane(Lane::Timers, count, allowance, |cx| {
            cx.run_due_timer(state).map(|deadline| _ = first.get_or_insert(deadline))
        });
        if let Some(deadline) = first {
            self.handle.0.metrics.timer_lag_ns.set(nanos(now.since(deadline)));
        }
    }

    /// Returns how many there were.
    pub(super) fn drop_timers(&mut self) -> usize {
        let keys = self.timers.store.keys();
        for &key in &keys {
            let timer = self.timers.store.remove(key);
            self.discard(timer);
        }
        keys.len()
    }

    /// Runs the round's next timer, and returns its deadline.
    fn run_due_timer(&mut self, state: &mut S) -> Option<Time> {
        let (key, deadline, action) = self.timers.store.pop_due()?;
        match std::mem::replace(action, Action::Running) {
            Action::Once(task) => {
                self.timers.store.remove(key);
                self.run_local(task, state);
            }
            Action::Repeating(timer) => self.run_repeating(key, deadline, timer, state),
            Action::Running => {}
        }
        Some(deadline)
    }

    fn run_repeating(&mut self, key: Key, deadline: Time, mut timer: Repeating<S>, state: &mut S) {
        let Repeating { origin, repeat, .. } = timer;
        self.timers.running = Some(TimerId { owner: self.loop_id(), key });
        let survived = self.guard(origin, |cx| (timer.run)(cx, state)).is_ok();
        self.timers.running = None;
        match self.timers.store.get_mut(key) {
            Some((action, was_reset)) if survived => {
                *action = Action::Repeating(timer);
                if !was_reset {
                    self.timers.store.reset(key, repeat.next(deadline, self.clock.now()));
                }
            }
            _ => {
                self.timers.store.remove(key);
                self.discard(timer);
            }
        }
    }
}
