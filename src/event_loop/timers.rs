//! Timers, as the loop's own thread sets and runs them.

use std::io;
use std::panic::Location;
use std::time::{Duration, Instant};

use super::Context;
use super::clock::{Time, nanos};
use super::current::LoopId;
use super::task::{LocalTask, Origin};
use crate::error::invalid;
use crate::table::Key;

/// Names a timer on its loop. Once the timer is over, and on any other loop, it names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TimerId {
    owner: LoopId,
    key: Key,
}

#[derive(Clone, Copy)]
pub(super) enum Repeat {
    FixedRate(Duration),
    FixedDelay(Duration),
}

impl Repeat {
    pub(super) fn checked(self) -> io::Result<Repeat> {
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

pub(super) struct Repeating<S: 'static> {
    run: Box<RepeatingFn<S>>,
    repeat: Repeat,
    origin: Origin,
}

pub(super) enum Action<S: 'static> {
    Once(LocalTask<S>),
    Repeating(Repeating<S>),
    /// Lifted out to run.
    Running,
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
        self.set_timer_for(self.clock.now() + delay, task)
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
        timer.owner == self.id && self.timers.remove(timer.key).is_some()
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
        self.current_timer
    }

    #[inline]
    #[track_caller]
    pub(crate) fn set_timer_for(
        &mut self,
        deadline: Time,
        task: impl FnOnce(&mut Context<S>, &mut S) + 'static,
    ) -> TimerId {
        let key = self.timers.insert(deadline, Action::Once(LocalTask::new(task)));
        TimerId { owner: self.id, key }
    }

    pub(super) fn repeat_timer(
        &mut self,
        first: Time,
        repeat: Repeat,
        origin: Origin,
        task: impl FnMut(&mut Context<S>, &mut S) + 'static,
    ) -> TimerId {
        let action = Action::Repeating(Repeating { run: Box::new(task), repeat, origin });
        TimerId { owner: self.id, key: self.timers.insert(first, action) }
    }

    #[inline]
    pub(crate) fn move_timer(&mut self, timer: TimerId, deadline: Time) -> bool {
        timer.owner == self.id && self.timers.reset(timer.key, deadline)
    }

    /// Runs the round's next timer, and returns its deadline.
    pub(super) fn run_due_timer(&mut self, state: &mut S) -> Option<Time> {
        let (key, deadline, action) = self.timers.pop_due()?;
        match std::mem::replace(action, Action::Running) {
            Action::Once(task) => {
                self.timers.remove(key);
                self.run_local(task, state);
            }
            Action::Repeating(timer) => self.run_repeating(key, deadline, timer, state),
            Action::Running => {}
        }
        Some(deadline)
    }

    fn run_repeating(&mut self, key: Key, deadline: Time, mut timer: Repeating<S>, state: &mut S) {
        let Repeating { origin, repeat, .. } = timer;
        self.current_timer = Some(TimerId { owner: self.id, key });
        let survived = self.guard(origin, |cx| (timer.run)(cx, state)).is_ok();
        self.current_timer = None;
        match self.timers.get_mut(key) {
            Some((action, was_reset)) if survived => {
                *action = Action::Repeating(timer);
                if !was_reset {
                    self.timers.reset(key, repeat.next(deadline, self.clock.now()));
                }
            }
            _ => {
                self.timers.remove(key);
                self.discard(timer);
            }
        }
    }
}
