//! What code on a loop's thread can reach, and the guard that all user code runs under.
//!
//! The methods for timers, descriptors, tasks and the rest stand in the files of those parts.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::clock::{Clock, Time};
use super::current::LoopId;
use super::offload::Continuations;
use super::pool::Pool;
use super::queues::LocalQueues;
use super::rebuild::Rebuilder;
use super::shutdown::Ending;
use super::sources::Source;
use super::timer_store::TimerStore;
use super::timers::Action;
use super::upper::Upper;
use super::{LoopHandle, LoopOptions, TimerId};
use crate::sys::Selector;
use crate::table::Table;
use crate::{Error, unwind};

/// A loop, as the code that runs on it sees it: every task, timer and handler is given one.
///
/// It cannot leave its thread, so nothing done through it needs an atomic or a lock, and no closure
/// given to it need be `Send`.
///
/// ```compile_fail,E0277
/// let mut event_loop = netloop::EventLoop::new(()).unwrap();
/// let cx: &mut netloop::Context = &mut event_loop;
/// std::thread::scope(|scope| drop(scope.spawn(|| cx.execute(|_, _| ()).is_ok())));
/// ```
pub struct Context<S: 'static = ()> {
    pub(crate) id: LoopId,
    pub(crate) clock: Clock,
    /// When this turn's wait ended: cheaper than the clock, where a little early does no harm.
    pub(crate) turn_began: Time,
    /// Set when nobody would gain by the next event's being seen sooner.
    pub(crate) skips_spin: bool,
    pub(crate) selector: Box<dyn Selector>,
    pub(crate) upper: Upper<S>,
    pub(crate) output_budget: usize,
    pub(super) handle: LoopHandle<S>,
    pub(super) sources: Table<Source<S>>,
    pub(super) timers: TimerStore<Action<S>>,
    pub(super) current_timer: Option<TimerId>,
    pub(super) local: LocalQueues<S>,
    pub(super) continuations: Continuations<S>,
    pub(super) pool: Arc<Pool>,
    pub(super) rebuilder: Rebuilder,
    pub(super) ending: Ending<S>,
    slow_callback: Option<Duration>,
    stop_on_panic: bool,
}

impl<S> Context<S> {
    pub(super) fn new(
        handle: LoopHandle<S>,
        selector: Box<dyn Selector>,
        pool: Arc<Pool>,
        options: &LoopOptions<S>,
    ) -> Context<S> {
        Context {
            id: handle.0.id,
            clock: handle.0.clock.clone(),
            turn_began: Time::default(),
            skips_spin: false,
            selector,
            upper: Upper::empty(),
            output_budget: options.output_budget,
            handle,
            sources: Table::default(),
            timers: TimerStore::new(),
            current_timer: None,
            local: LocalQueues::new(options.max_local_tasks()),
            continuations: Continuations::new(),
            pool,
            rebuilder: Rebuilder::new(options),
            ending: Ending::new(),
            slow_callback: options.slow_callback,
            stop_on_panic: options.stop_on_panic,
        }
    }

    /// Returns the handle by which other threads reach this loop.
    #[inline]
    pub fn loop_handle(&self) -> &LoopHandle<S> {
        &self.handle
    }

    #[inline]
    pub(crate) fn check_owner(&self, owner: LoopId) -> io::Result<()> {
        if owner == self.id { Ok(()) } else { Err(Error::ForeignId.into()) }
    }

    /// Runs user code, which the logs know as `culprit`. A panic is reported and becomes the error.
    #[inline(always)]
    pub(crate) fn guard<R>(
        &mut self,
        culprit: impl fmt::Display,
        f: impl FnOnce(&mut Self) -> R,
    ) -> io::Result<R> {
        let began = self.slow_callback.map(|_| self.clock.now());
        let result = unwind::catch(
            #[inline(always)]
            || f(self),
        );
        if let Some(began) = began {
            self.warn_if_slow(&culprit, began);
        }
        result.map_err(|panic| self.report_panic(&culprit, panic))
    }

    /// Drops a value of the user's, whose destructor may panic.
    #[inline]
    pub(crate) fn discard<T>(&mut self, value: T) {
        _ = self.guard("a destructor", |_| drop(value));
    }

    #[cold]
    fn warn_if_slow(&self, culprit: &dyn fmt::Display, began: Time) {
        let took = self.clock.now().since(began);
        if self.slow_callback.is_some_and(|threshold| took > threshold) {
            log::warn!("{}: slow callback: {culprit} took {took:.1?}", self.handle.0.name);
        }
    }

    #[cold]
    pub(crate) fn report_panic(&mut self, culprit: &dyn fmt::Display, panic: Error) -> io::Error {
        log::error!("{}: {culprit} {panic}", self.handle.0.name);
        self.handle.0.metrics.panics.add(1);
        if self.stop_on_panic {
            self.fail(panic.clone().into());
        }
        panic.into()
    }
}

impl<S> fmt::Debug for Context<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("handle", &self.handle).finish_non_exhaustive()
    }
}
