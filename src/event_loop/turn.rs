//! A loop with its state, and the order of one turn.

use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::backlog::Grant;
use super::clock::{Clock, Throttle, Time};
use super::commons::Commons;
use super::context::Context;
use super::handle::{LoopHandle, Shared};
use super::life::ShutdownReport;
use super::metrics::{Phase, TurnTimes};
use super::options::LoopOptions;
use super::tasks::{Allowance, TaskCounts, outbox};
use super::wait::Waiter;
use super::watch;
use crate::current::{Owning, Running};
use crate::error::{Error, duplicate};
use crate::sys::{ReadyKeys, Selector};
use crate::table::Key;

/// The least time between two warnings of a slow turn.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

/// A loop that runs on the caller's thread, with user state `S`.
///
/// It dereferences to its [`Context`], through which work is set up before it runs. Dropping it
/// shuts it down at once.
///
/// ```
/// use std::time::Duration;
///
/// let mut event_loop = netloop::EventLoop::new(Vec::new())?;
/// event_loop.schedule(Duration::from_millis(1), |cx, log| {
///     log.push("timer");
///     _ = cx.loop_handle().shutdown_now();
/// });
/// event_loop.execute(|_, log| log.push("task"))?;
/// event_loop.run()?;
/// assert_eq!(event_loop.state().len(), 2);
/// # std::io::Result::Ok(())
/// ```
///
/// A loop stays on the thread that built it:
///
/// ```compile_fail,E0277
/// let mut event_loop = netloop::EventLoop::new(()).unwrap();
/// std::thread::spawn(move || event_loop.run());
/// ```
pub struct EventLoop<S: 'static = ()> {
    cx: Context<S>,
    state: S,
    keys: Box<ReadyKeys>,
    waiter: Waiter,
    /// Whether `prepare_wait` has told producers that the loop sleeps.
    sleeps_outside: bool,
    slow_turn: Duration,
    warnings: Throttle,
    _owning: Owning,
    /// Last, so that a group's loop is announced as ended only when all else has been dropped.
    termination: Termination<S>,
}

/// Announces the loop's end when it is dropped, if nothing has done so before.
struct Termination<S: 'static> {
    shared: Arc<Shared<S>>,
    report: Option<ShutdownReport>,
    failure: Option<io::Error>,
}

impl<S> Termination<S> {
    fn announce(&mut self) {
        let report = self.report.unwrap_or_default();
        self.shared.life.terminate(self.failure.take().map_or(Ok(report), Err));
    }
}

impl<S> Drop for Termination<S> {
    fn drop(&mut self) {
        self.announce();
    }
}

impl<S> EventLoop<S> {
    /// Builds a loop with the default settings.
    pub fn new(state: S) -> io::Result<EventLoop<S>> {
        EventLoop::with_options(state, LoopOptions::new())
    }

    /// Builds a loop.
    ///
    /// # Errors
    ///
    /// A setting is out of range, or the selector cannot be opened.
    pub fn with_options(state: S, options: LoopOptions<S>) -> io::Result<EventLoop<S>> {
        EventLoop::with_clock(state, &options, Clock::system())
    }

    pub(crate) fn with_clock(state: S, options: &LoopOptions<S>, clock: Clock) -> io::Result<Self> {
        options.check()?;
        let selector = (options.selector)()?;
        let name = std::thread::current().name().unwrap_or("netloop").to_owned();
        let shared = Arc::new(Shared::new(options, (0, name), clock, selector.waker(), None));
        let (owning, commons) = (Owning::new(shared.id), options.make_commons(1));
        Ok(EventLoop::assemble(LoopHandle(shared), owning, selector, commons, options, state))
    }

    pub(super) fn assemble(
        handle: LoopHandle<S>,
        owning: Owning,
        selector: Box<dyn Selector>,
        commons: Arc<Commons>,
        options: &LoopOptions<S>,
        state: S,
    ) -> EventLoop<S> {
        EventLoop {
            termination: Termination { shared: Arc::clone(&handle.0), report: None, failure: None },
            cx: Context::new(handle, selector, commons, options),
            state,
            keys: ReadyKeys::new(),
            waiter: Waiter::new((options.select_strategy)()),
            sleeps_outside: false,
            slow_turn: options.slow_turn,
            warnings: Throttle::default(),
            _owning: owning,
        }
    }

    /// Returns the user state.
    pub fn state(&self) -> &S {
        &self.state
    }

    /// Returns the user state.
    pub fn state_mut(&mut self) -> &mut S {
        &mut self.state
    }

    pub(crate) fn split(&mut self) -> (&mut Context<S>, &mut S) {
        (&mut self.cx, &mut self.state)
    }

    /// Runs until the loop has been shut down through its [`loop_handle`](Context::loop_handle).
    ///
    /// # Errors
    ///
    /// The selector kept failing, or user code panicked under
    /// [`stop_on_panic`](LoopOptions::stop_on_panic). The loop has ended all the same.
    pub fn run(&mut self) -> io::Result<ShutdownReport> {
        let _running = self.enter();
        self.run_to_end();
        self.announce_end().map(Option::unwrap_or_default)
    }

    /// Runs one turn, waiting for work for at most `timeout`, or without limit for `None`. Returns
    /// `false` once the loop has ended.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    pub fn turn(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        let _running = self.enter();
        if self.termination.report.is_none() {
            let now = self.cx.clock.now();
            self.one_turn(now, timeout.map_or(Time::NEVER, |timeout| now + timeout));
        }
        Ok(self.announce_end()?.is_none())
    }

    /// For driving the loop from an outer poller: returns how long that may wait on
    /// [`fd`](Self::fd), with `None` for no limit, and has other threads' tasks make it readable.
    ///
    /// Call this just before each wait, and `turn(Some(Duration::ZERO))` just after, however that
    /// wait ended. The outer poller may be edge-triggered.
    pub fn prepare_wait(&mut self) -> Option<Duration> {
        let deadline = self.cx.next_deadline();
        let is_busy = self.cx.has_work()
            || self.cx.poller.selector().has_queued_changes()
            || self.cx.poller.has_news_for_outer(&mut self.keys);
        if is_busy || self.termination.report.is_some() || !self.cx.announce_sleep(deadline) {
            return Some(Duration::ZERO);
        }
        self.sleeps_outside = true;
        (deadline != Time::NEVER).then(|| deadline.since(self.cx.clock.now()))
    }

    /// Returns a descriptor that is readable when a turn has work, for an outer poller. It stays the same
    /// for the loop's life, even if the selector is rebuilt. There is none if a custom selector has none,
    /// or the process is out of descriptors at the first call.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.cx.poller.outer_fd()
    }

    fn enter(&mut self) -> Running {
        if std::mem::take(&mut self.sleeps_outside) {
            self.cx.announce_awake();
        }
        Running::new(Arc::clone(&self.cx.handle.0) as _)
    }

    pub(super) fn run_to_end(&mut self) {
        let mut now = self.cx.clock.now();
        while self.termination.report.is_none() {
            now = self.one_turn(now, Time::NEVER);
        }
    }

    /// Runs the turn that begins at `wait_began`, and returns when it ended.
    fn one_turn(&mut self, wait_began: Time, limit: Time) -> Time {
        let woke = match self.waiter.wait(&mut self.cx, &mut self.keys, wait_began, limit) {
            Ok(woke) => woke,
            Err(error) => {
                log::error!("{}: cannot go on: {error}", self.cx.handle.0.name);
                self.cx.fail(error);
                self.finish();
                return wait_began;
            }
        };
        self.cx.begin_turn(woke, self.keys.len());

        let dispatched = self.dispatch();
        outbox::wake_all();
        let grant = self.cx.choose_grant(dispatched);
        if grant != Grant::Nothing {
            self.cx.send_replies();
        }
        if let Grant::Io(line, time) = grant {
            self.cx.serve_line(&mut self.state, line, time);
        }
        let (ran, tasks) = self.run_timers_and_tasks(grant, dispatched);
        self.cx.advance_shutdown(&mut self.state, ran);
        if let Some(hooks) = self.cx.upper.hooks() {
            self.cx.handle.metrics().enter(Phase::Flush);
            hooks.end_turn(&mut self.cx, &mut self.state);
        }

        outbox::wake_all();
        let ended = self.cx.clock.now();
        self.record_turn(&TurnTimes { wait_began, woke, tasks, ended });
        if self.cx.must_end(&mut self.state, ended) {
            self.finish();
        }
        ended
    }

    /// Calls the handler of each ready key. Returns how many there were.
    #[inline]
    fn dispatch(&mut self) -> usize {
        let (cx, state) = (&mut self.cx, &mut self.state);
        while let Some((token, error)) = self.keys.pop_refused() {
            match (Key::from_token(token), cx.upper.hooks()) {
                ((watch::TAG, key), _) => cx.fail_source(key, &error),
                ((tag, key), Some(hooks)) => hooks.refused(cx, tag, key, error),
                (_, None) => {}
            }
        }
        let mut count = self.keys.len();
        for (token, ready) in self.keys.iter() {
            match (Key::from_token(token), cx.upper.hooks()) {
                ((watch::TAG, key), _) => {
                    cx.meter.count_step();
                    cx.dispatch_source(key, ready, state);
                }
                ((tag @ (1 | 2), key), Some(hooks)) => {
                    hooks.ready(cx, state, tag, key, ready);
                }
                // The selector's own keys have done their job by ending the wait.
                _ => count -= 1,
            }
        }
        count
    }

    /// Returns how many tasks ran; and when the phase began and ended, if it had anything to do.
    #[inline]
    fn run_timers_and_tasks(
        &mut self,
        grant: Grant,
        dispatched: usize,
    ) -> (TaskCounts, Option<(Time, Time)>) {
        let (cx, state) = (&mut self.cx, &mut self.state);
        let woke = cx.turn_began();
        if !cx.timers.may_be_due(woke) && !cx.has_tasks() && !cx.tasks.is_behind() {
            return Default::default();
        }
        cx.handle.metrics().enter(Phase::Tasks);
        let began = if dispatched == 0 && grant == Grant::Nothing { woke } else { cx.read_clock() };
        let allowance = match grant {
            _ if cx.handle.io_ratio() == 100 => Allowance::Unlimited,
            Grant::Tasks(time) => Allowance::Granted(time),
            _ => Allowance::NewWork,
        };
        cx.run_timers(state, began, allowance);
        let ran = cx.run_tasks(state, allowance);
        let ended = cx.clock.now();
        self.waiter.record_tasks(ran);
        (ran, Some((began, ended)))
    }

    #[inline]
    fn record_turn(&mut self, times: &TurnTimes) {
        self.cx.record_shares(times);
        let shared = &self.cx.handle.0;
        shared.metrics.local_tasks.set(self.cx.tasks.len() as u64);
        shared.metrics.timers.set(self.cx.timers.len() as u64);
        shared.metrics.end_turn(times);
        if times.busy() > self.slow_turn && self.warnings.allows(times.ended, WARNING_INTERVAL) {
            let (name, took, phase) = (&shared.name, times.busy(), times.slowest_phase());
            log::warn!("{name}: slow turn: it took {took:.1?}, most of it in {phase}");
        }
    }

    fn finish(&mut self) {
        if self.termination.report.is_none() {
            self.termination.report = Some(self.cx.finish(&mut self.state));
            outbox::wake_all();
            self.termination.failure = self.cx.life.failure().map(duplicate);
        }
    }

    /// If the loop has ended, tells those who wait for that, and returns how.
    fn announce_end(&mut self) -> io::Result<Option<ShutdownReport>> {
        let Some(report) = self.termination.report else { return Ok(None) };
        self.termination.announce();
        self.cx.life.take_failure().map_or(Ok(Some(report)), Err)
    }
}

impl<S> Drop for EventLoop<S> {
    fn drop(&mut self) {
        let _running = self.enter();
        if std::thread::panicking() && self.termination.report.is_none() {
            self.cx.fail(Error::Panicked("the thread that owns the loop".into()).into());
        }
        self.finish();
    }
}

impl<S> Deref for EventLoop<S> {
    type Target = Context<S>;

    fn deref(&self) -> &Context<S> {
        &self.cx
    }
}

impl<S> DerefMut for EventLoop<S> {
    fn deref_mut(&mut self) -> &mut Context<S> {
        &mut self.cx
    }
}

impl<S> fmt::Debug for EventLoop<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventLoop").field("handle", &self.cx.handle).finish_non_exhaustive()
    }
}
