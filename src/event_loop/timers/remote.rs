//! Timers set from other threads.
//!
//! The loop's timer is only an alarm. When it fires, the shared plan decides whether the task runs,
//! so a cancel or reset that has returned `true` holds even if its message is still on the way.

use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, io};

use super::{Repeat, TimerId};
use crate::event_loop::clock::Time;
use crate::event_loop::context::Context;
use crate::event_loop::handle::{LoopHandle, Shared};
use crate::event_loop::tasks::Task;
use crate::promise::{Cancellable, Promise, Resolver};
use crate::sync::{Mutex, lock};
use crate::unwind;

#[derive(Default)]
struct Plan {
    alarm: Option<TimerId>,
    /// A reset that the alarm does not reflect yet.
    moved_to: Option<Time>,
    is_over: bool,
    /// By when the loop will see an update that is on its way.
    update_due: Option<Time>,
}

struct RemoteTimer<S: 'static> {
    /// Weak, because the loop's queue may hold this.
    shared: Weak<Shared<S>>,
    plan: Mutex<Plan>,
}

impl<S> RemoteTimer<S> {
    /// Tells the loop that the plan has changed. It need not wake before `due`.
    fn send_update(self: Arc<Self>, shared: Arc<Shared<S>>, due: Time) {
        // Hold the lock until the update is posted, or a nearer one might wake the loop before there
        // is a message.
        let (handle, mut plan) = (LoopHandle(shared), lock(&self.plan));
        match plan.update_due {
            Some(sent) if sent <= due => return,
            Some(_) => handle.0.inbox.wake_by(due),
            None => {
                let timer = Arc::clone(&self);
                // A loop that has shut down has no alarms left.
                _ = handle.post_by(due, move |cx, _| {
                    lock(&timer.plan).update_due = None;
                    timer.update_alarm(cx);
                });
            }
        }
        plan.update_due = Some(due);
    }

    /// Brings the alarm into line with the plan. Returns whether it already was.
    fn update_alarm(&self, cx: &mut Context<S>) -> bool {
        let mut plan = lock(&self.plan);
        let Some(alarm) = plan.alarm else { return false };
        let (is_over, moved_to) = (plan.is_over, plan.moved_to.take());
        drop(plan);
        match (is_over, moved_to) {
            (true, _) => _ = cx.cancel_timer(alarm),
            (false, Some(deadline)) => _ = cx.move_timer(alarm, deadline),
            (false, None) => return true,
        }
        false
    }

    /// Claims a one-shot's only run, unless a reset got in first.
    fn claim(&self) -> bool {
        let mut plan = lock(&self.plan);
        plan.is_over |= plan.moved_to.is_none();
        plan.is_over
    }
}

impl<S> Cancellable for RemoteTimer<S> {
    fn cancel(self: Arc<Self>) {
        lock(&self.plan).is_over = true;
        if let Some(shared) = self.shared.upgrade() {
            self.send_update(shared, Time::NEVER);
        }
    }
}

trait Resettable: Send + Sync {
    fn reset(self: Arc<Self>, delay: Duration) -> bool;
}

impl<S> Resettable for RemoteTimer<S> {
    fn reset(self: Arc<Self>, delay: Duration) -> bool {
        let Some(shared) = self.shared.upgrade() else { return false };
        let deadline = shared.clock.now() + delay;
        let mut plan = lock(&self.plan);
        if plan.is_over {
            return false;
        }
        plan.moved_to = Some(deadline);
        drop(plan);
        self.send_update(shared, deadline);
        true
    }
}

/// A timer set through a [`LoopHandle`]. It dereferences to its [`Promise`], through which it is
/// cancelled. Dropping it leaves the timer running.
///
/// The promise of a repeating timer only ever fails: cancelled, or with its task's panic.
///
/// ```
/// use std::time::Duration;
///
/// let group = netloop::EventLoopGroup::new()?;
/// let timer = group.schedule(Duration::from_secs(3600), |_, _| "rang");
/// assert!(timer.reset(Duration::from_millis(1)));
/// assert_eq!(timer.wait()?, "rang");
/// # std::io::Result::Ok(())
/// ```
pub struct Scheduled<R> {
    promise: Promise<R>,
    timer: Arc<dyn Resettable>,
}

impl<R> Scheduled<R> {
    /// Moves the next run to `delay` from now. Returns `false` if the timer is over.
    pub fn reset(&self, delay: Duration) -> bool {
        !self.promise.is_resolved() && Arc::clone(&self.timer).reset(delay)
    }

    /// [`Promise::wait`].
    pub fn wait(self) -> io::Result<R> {
        self.promise.wait()
    }

    /// Returns the promise, to listen or `.await`.
    pub fn into_promise(self) -> Promise<R> {
        self.promise
    }
}

impl<R> Deref for Scheduled<R> {
    type Target = Promise<R>;

    fn deref(&self) -> &Promise<R> {
        &self.promise
    }
}

impl<R> DerefMut for Scheduled<R> {
    fn deref_mut(&mut self) -> &mut Promise<R> {
        &mut self.promise
    }
}

impl<R> fmt::Debug for Scheduled<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scheduled").field(&self.promise).finish()
    }
}

impl<S> LoopHandle<S> {
    /// Runs `task` on the loop once `delay` has passed. A sleeping loop is woken only if it would
    /// otherwise sleep past that.
    ///
    /// The timer travels as a task does; if it is refused, its promise fails with the reason.
    #[track_caller]
    pub fn schedule<R: Send + 'static>(
        &self,
        delay: Duration,
        task: impl FnOnce(&mut Context<S>, &mut S) -> R + Send + 'static,
    ) -> Scheduled<R> {
        let (mut task, origin) = (Some(task), Location::caller());
        let never_again = Repeat::FixedDelay(Duration::MAX);
        self.set_alarm(delay, never_again, move |cx, state, timer, resolver| {
            if timer.claim()
                && let (Some(task), Some(resolver)) = (task.take(), resolver.take())
                && resolver.begin()
            {
                let result = unwind::catch(|| task(cx, state));
                resolver.resolve(result.map_err(|panic| cx.report_panic(&origin, panic)));
            }
        })
    }

    /// [`Context::schedule_fixed_rate`], from any thread.
    #[track_caller]
    pub fn schedule_fixed_rate(
        &self,
        period: Duration,
        task: impl FnMut(&mut Context<S>, &mut S) + Send + 'static,
    ) -> io::Result<Scheduled<()>> {
        Ok(self.repeat(period, Repeat::FixedRate(period).checked()?, task))
    }

    /// [`Context::schedule_fixed_delay`], from any thread.
    #[track_caller]
    pub fn schedule_fixed_delay(
        &self,
        delay: Duration,
        task: impl FnMut(&mut Context<S>, &mut S) + Send + 'static,
    ) -> io::Result<Scheduled<()>> {
        Ok(self.repeat(delay, Repeat::FixedDelay(delay).checked()?, task))
    }

    #[track_caller]
    fn repeat(
        &self,
        first: Duration,
        repeat: Repeat,
        mut task: impl FnMut(&mut Context<S>, &mut S) + Send + 'static,
    ) -> Scheduled<()> {
        let origin = Location::caller();
        self.set_alarm(first, repeat, move |cx, state, timer, resolver| {
            if resolver.as_ref().is_some_and(|resolver| !resolver.is_cancelled())
                && let Err(panic) = unwind::catch(|| task(cx, state))
                && let Some(resolver) = resolver.take()
            {
                lock(&timer.plan).is_over = true;
                resolver.resolve(Err(cx.report_panic(&origin, panic)));
            }
        })
    }

    #[track_caller]
    fn set_alarm<R: Send + 'static>(
        &self,
        delay: Duration,
        repeat: Repeat,
        mut ring: impl FnMut(&mut Context<S>, &mut S, &RemoteTimer<S>, &mut Option<Resolver<R>>)
        + Send
        + 'static,
    ) -> Scheduled<R> {
        let deadline = self.0.clock.now() + delay;
        let timer =
            Arc::new(RemoteTimer { shared: Arc::downgrade(&self.0), plan: Mutex::default() });
        let (promise, resolver) = Promise::new(Some(self.0.id));
        resolver.on_cancel(Arc::clone(&timer) as _);

        let (mut resolver, origin) = (Some(resolver), Location::caller());
        let for_loop = Arc::clone(&timer);
        let set = Task::new(move |cx: &mut Context<S>, _: &mut S| {
            let timer = Arc::clone(&for_loop);
            let alarm = cx.repeat_timer(deadline, repeat, origin, move |cx, state| {
                if timer.update_alarm(cx) {
                    ring(cx, state, &timer, &mut resolver);
                    timer.update_alarm(cx);
                }
            });
            lock(&for_loop.plan).alarm = Some(alarm);
            for_loop.update_alarm(cx);
        });
        Scheduled { promise: promise.unless_refused(self.queue(set, deadline)), timer }
    }
}
