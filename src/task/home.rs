//! The way back to a loop's futures, from other threads and from its own callbacks.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use async_task::ScheduleInfo;
use crossbeam_queue::SegQueue;

use super::executor::Executor;
use super::host::Host;
use super::waiters::Waiters;
use crate::current::LoopId;
use crate::error::invalid;
use crate::event_loop::LoopHandle;
use crate::sync::Ordering;

pub(super) type Runnable = async_task::Runnable<Arc<Home>>;
type Errand = Box<dyn FnOnce(&Executor) + Send>;

pub(super) struct Home {
    pub(super) id: LoopId,
    /// A future is in at most one queue, so this needs no limit. The loop empties it even after its own queues have
    /// closed, because a future must be dropped on its own thread.
    woken: SegQueue<Runnable>,
    /// Whether the loop is due to look at `woken`.
    is_announced: AtomicBool,
    post: Box<dyn Fn(Errand) + Send + Sync>,
    /// Those that wait for the drain to begin.
    pub(super) until_drain: Waiters,
}

/// What a future's waker does.
#[inline]
pub(super) fn schedule(runnable: Runnable, info: ScheduleInfo) {
    match runnable.metadata().if_current() {
        Some(executor) => executor.push(runnable, info.woken_while_running),
        None => Arc::clone(runnable.metadata()).send(runnable),
    }
}

impl Home {
    pub(super) fn new<S>(handle: LoopHandle<S>) -> Home {
        Home {
            id: handle.id(),
            woken: SegQueue::new(),
            is_announced: AtomicBool::new(false),
            // A loop that refuses has closed all that an errand could be about.
            post: Box::new(move |errand| {
                _ = handle.post(|cx, state| Executor::of(cx).enter(cx, state, errand))
            }),
            until_drain: Waiters::default(),
        }
    }

    /// Returns that of the future which is being polled.
    pub(super) fn current() -> io::Result<Arc<Home>> {
        Ok(Arc::clone(Executor::current().ok_or_else(away_from_home)?.home()))
    }

    #[inline]
    fn if_current(&self) -> Option<std::rc::Rc<Executor>> {
        Executor::current().filter(|executor| executor.home().id == self.id)
    }

    fn send(&self, runnable: Runnable) {
        self.woken.push(runnable);
        if !self.is_announced.swap(true, Ordering::AcqRel) {
            (self.post)(Box::new(|executor| executor.home().hand_over(executor)));
        }
    }

    pub(super) fn hand_over(&self, executor: &Executor) {
        // A swap, so that it sees the push of each waker that found it set.
        self.is_announced.swap(false, Ordering::AcqRel);
        (0..self.woken.len())
            .map_while(|_| self.woken.pop())
            .for_each(|it| executor.push(it, false));
    }

    /// Runs `call` if this is a future on the loop.
    #[inline]
    pub(super) fn with_host<R>(
        &self,
        call: impl FnOnce(&mut dyn Host, &Executor) -> R,
    ) -> io::Result<R> {
        let executor = self.if_current().ok_or_else(away_from_home)?;
        executor.with_host(|host| call(host, &executor)).ok_or_else(away_from_home)
    }

    /// For destructors: runs `errand` now if the loop is at hand, and otherwise in one of its next turns.
    pub(super) fn soon(&self, errand: impl FnOnce(&mut dyn Host, &Executor) + Send + 'static) {
        let mut errand = Some(errand);
        _ = self.with_host(|host, executor| errand.take().map(|errand| errand(host, executor)));
        if let Some(errand) = errand {
            (self.post)(Box::new(|executor| _ = executor.with_host(|host| errand(host, executor))));
        }
    }
}

#[cold]
pub(super) fn away_from_home() -> io::Error {
    invalid(
        "this works only in a future on its own loop, and not inside `with_loop` or `recv_with`",
    )
}
