//! What code on a loop's thread can reach, and the guard that all user code runs under.
//!
//! The context only holds the parts, and answers the questions that span several. Each part's own
//! methods stand in its folder, where its fields are private.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::backlog::Backlog;
use super::clock::{Clock, Time};
use super::commons::Commons;
use super::guest::Guest;
use super::handle::LoopHandle;
use super::life::Life;
use super::offload::Offloads;
use super::options::LoopOptions;
use super::shedding::Warnings;
use super::slice::Meter;
use super::tasks::LocalQueues;
use super::timers::Timers;
use super::upper::Upper;
use super::wait::Poller;
use super::watch::Watches;
use crate::current::LoopId;
use crate::error::Error;
use crate::sys::Selector;
use crate::unwind;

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
    pub(super) handle: LoopHandle<S>,
    pub(super) clock: Clock,
    pub(super) tasks: LocalQueues<S>,
    pub(super) meter: Meter,
    pub(super) backlog: Backlog<S>,
    pub(super) timers: Timers<S>,
    pub(super) poller: Poller,
    pub(super) watches: Watches<S>,
    pub(super) offloads: Offloads<S>,
    pub(super) life: Life<S>,
    pub(super) upper: Upper<S>,
    pub(super) guest: Option<Rc<dyn Guest<S>>>,
    pub(super) warnings: Warnings,
    commons: Arc<Commons>,
    id: LoopId,
    turn_began: Time,
    skips_spin: bool,
    output_budget: usize,
    slow_callback: Option<Duration>,
    stop_on_panic: bool,
}

impl<S> Context<S> {
    pub(super) fn new(
        handle: LoopHandle<S>,
        selector: Box<dyn Selector>,
        commons: Arc<Commons>,
        options: &LoopOptions<S>,
    ) -> Context<S> {
        Context {
            clock: handle.0.clock.clone(),
            tasks: LocalQueues::new(options.max_local_tasks()),
            meter: Meter::new(options.time_slice),
            backlog: Backlog::new(),
            timers: Timers::new(),
            poller: Poller::new(selector, options),
            watches: Watches::new(),
            offloads: Offloads::new(Arc::clone(&commons.pools)),
            life: Life::new(),
            upper: Upper::empty(),
            guest: None,
            warnings: Warnings::default(),
            commons,
            id: handle.0.id,
            handle,
            turn_began: Time::default(),
            skips_spin: false,
            output_budget: options.output_budget,
            slow_callback: options.slow_callback,
            stop_on_panic: options.stop_on_panic,
        }
    }

    /// Returns the handle by which other threads reach this loop.
    #[inline]
    pub fn loop_handle(&self) -> &LoopHandle<S> {
        &self.handle
    }

    /// Returns `false` once a shutdown has reached this loop: the time to finish what is under way,
    /// and to take on nothing new.
    #[inline]
    pub fn is_serving(&self) -> bool {
        !self.life.is_draining() && !self.is_ending()
    }

    /// Whether the loop admits nothing more, and so is in its last moments.
    #[inline]
    pub(crate) fn is_ending(&self) -> bool {
        self.tasks.is_closed()
    }

    /// Fails once the loop admits nothing more.
    #[inline]
    pub(crate) fn check_open(&self) -> io::Result<()> {
        if self.is_ending() { Err(Error::ShutDown.into()) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn loop_id(&self) -> LoopId {
        self.id
    }

    #[inline]
    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    /// When this turn's wait ended: cheaper than the clock, where a little early does no harm.
    #[inline]
    pub(crate) fn turn_began(&self) -> Time {
        self.turn_began
    }

    #[inline]
    pub(super) fn begin_turn(&mut self, now: Time, ready_keys: usize) {
        self.turn_began = now;
        self.meter.begin_turn(now, ready_keys);
        self.backlog.begin_turn();
        self.handle.metrics().begin_turn(now);
        self.leave_idleness();
    }

    /// Sets whether the next wait skips spinning, because lower latency for the next event would gain
    /// nothing.
    #[inline]
    pub(crate) fn skip_next_spin(&mut self, skips: bool) {
        self.skips_spin = skips;
    }

    #[inline]
    pub(super) fn take_spin_hint(&mut self) -> bool {
        std::mem::take(&mut self.skips_spin)
    }

    pub(crate) fn commons(&self) -> &Commons {
        &self.commons
    }

    pub(crate) fn output_budget(&self) -> usize {
        self.output_budget
    }

    #[inline]
    pub(crate) fn upper(&self) -> &Upper<S> {
        &self.upper
    }

    #[inline]
    pub(crate) fn upper_and_selector(&mut self) -> (&mut Upper<S>, &mut dyn Selector) {
        (&mut self.upper, self.poller.selector_mut())
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.has_tasks()
            || !self.backlog.is_empty()
            || self.upper.hooks().is_some_and(|hooks| hooks.work_count(self) > 0)
    }

    pub(super) fn send_replies(&mut self) {
        if let Some(hooks) = self.upper.hooks() {
            hooks.send_replies(self);
        }
    }

    pub(crate) fn next_deadline(&mut self) -> Time {
        let timer = self.timers.earliest(self.turn_began);
        timer.min(self.shutdown_deadline()).min(self.poller.deadline())
    }

    /// Gives a new selector every registration.
    pub(super) fn register_all(&self, selector: &mut dyn Selector) -> io::Result<()> {
        self.register_sources(selector)?;
        self.upper.hooks().map_or(Ok(()), |hooks| hooks.register_all(self, selector))
    }

    /// Gives back memory before a sleep.
    pub(super) fn shrink_tables(&mut self) {
        self.tasks.shrink();
        self.backlog.shrink();
        self.timers.shrink();
        self.watches.shrink();
        self.offloads.shrink();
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
