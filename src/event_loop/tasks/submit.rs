//! Giving a loop tasks from any thread.

use std::panic::Location;

use super::inbox::{AT_ONCE, Refused};
use super::queue::WhenFull;
use super::task::Task;
use crate::error::Rejected;
use crate::event_loop::clock::Time;
use crate::event_loop::context::Context;
use crate::event_loop::handle::LoopHandle;
use crate::promise::Promise;
use crate::sync::Ordering;
use crate::{current, unwind};

impl<S> LoopHandle<S> {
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
        let offered = self.0.inbox.offer(Task::new(task), AT_ONCE);
        offered.map_err(|refused| self.count_rejection(refused.into()))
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
        self.execute(move |cx, _| cx.tasks.push_accepted_tail(task))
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
    pub(crate) fn queue(&self, task: Task<S>, due: Time) -> Result<(), Rejected<Task<S>>> {
        self.0.inbox.offer(task, due).or_else(|refused| self.apply_policy(refused, due))
    }

    #[cold]
    fn apply_policy(&self, refused: Refused<S>, due: Time) -> Result<(), Rejected<Task<S>>> {
        match (refused, &self.0.inbox.when_full) {
            (Refused::Full(task), WhenFull::Wait) if !current::owns_any() => {
                self.0.inbox.offer_until_room(task, due).map_err(Rejected::from)
            }
            (full @ Refused::Full(_), WhenFull::Custom(policy)) => policy(full.into(), self),
            (refused, _) => Err(refused.into()),
        }
        .map_err(|rejected| self.count_rejection(rejected))
    }

    /// Sends one of the library's own messages, which a full queue cannot refuse.
    #[track_caller]
    pub(crate) fn post(
        &self,
        message: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static,
    ) -> Result<(), Rejected<Task<S>>> {
        self.post_by(AT_ONCE, message)
    }

    /// Like [`post`](Self::post), but a sleeping loop need not wake before `due`.
    #[track_caller]
    pub(crate) fn post_by(
        &self,
        due: Time,
        message: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static,
    ) -> Result<(), Rejected<Task<S>>> {
        self.0.inbox.post(Task::new(message), due)
    }

    /// How many of the library's own messages are waiting.
    pub(crate) fn posted(&self) -> usize {
        self.0.inbox.messages.len()
    }

    #[cold]
    pub(super) fn count_rejection<T>(&self, rejected: Rejected<T>) -> Rejected<T> {
        self.0.metrics.rejections.fetch_add(1, Ordering::Relaxed);
        rejected
    }
}
