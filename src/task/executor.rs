//! A loop's futures: which are ready, and when each is polled.
//!
//! A future that a socket or a timer wakes is polled at once, in that event's callback. So a request is answered in
//! the turn that reads it, while its bytes are in the cache, and a quiet client never waits behind busy futures.
//! All others are polled by one local task, for its lane's time: first those that were woken, and then those that
//! yielded.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use slab::Slab;

use super::home::{Home, Runnable};
use super::host::Host;
use super::lull::Lull;
use crate::event_loop::{self, Context, Guest, KEPT_SLOTS, Slice, Worker};
use crate::sys::loan::Loan;
use crate::table::Key;

/// How many polls a run makes beyond the futures that were ready at its start. No time passes in a test loop, and
/// its turns must still end.
const EXTRA_POLLS: usize = 1024;

/// The steps that each poll gets whatever the time. A request, its reply and the wait for the next then cost no
/// reading of the clock.
const FREE_STEPS: u8 = 3;

thread_local! {
    /// It is empty between polls. With no destructor, it still works for a loop that another thread-local's drops.
    static CURRENT: ManuallyDrop<Cell<Option<Rc<Executor>>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Serving,
    Draining,
    Ended,
}

enum Time {
    Left(Slice),
    Spent,
}

struct Yielded {
    runnable: Runnable,
    /// The channel whose replies wait for its next poll.
    in_batch: Option<Key>,
}

/// Is told whether the poll that it waited for has failed.
pub(super) type AfterPoll = Box<dyn FnOnce(&mut dyn Host, Option<&io::Error>)>;

pub(super) struct Executor {
    home: Arc<Home>,
    host: Loan<dyn Host>,
    state: Loan<dyn Any>,
    stage: Cell<Stage>,
    lull: Lull,
    woken: RefCell<VecDeque<Runnable>>,
    /// How many have been taken from the front of `woken`.
    served: Cell<u64>,
    yielded: RefCell<VecDeque<Yielded>>,
    is_run_queued: Cell<bool>,
    time: RefCell<Time>,
    free_steps: Cell<u8>,
    /// The channel at whose step the slice ended, until its future has been queued.
    interrupted: Cell<Option<Key>>,
    after_poll: RefCell<Vec<AfterPoll>>,
    /// How many futures the loop's end has dropped.
    cut: Cell<usize>,
    /// A waker for each future that has ever been pending, by which the loop's end can drop it.
    pending: RefCell<Slab<Waker>>,
}

/// Makes an executor the thread's current one while it lives.
struct Entered(Option<Rc<Executor>>);

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        CURRENT.with(|current| current.set(self.0.take()));
    }
}

impl Executor {
    #[inline]
    pub(super) fn of<S>(cx: &mut Context<S>) -> Rc<Executor> {
        cx.guest(|cx| Executor {
            home: Arc::new(Home::new(cx.loop_handle().clone())),
            host: Loan::new(),
            state: Loan::new(),
            stage: Cell::new(match (cx.may_tell_of_drain(), cx.is_ending()) {
                (_, true) => Stage::Ended,
                (true, _) => Stage::Draining,
                (false, _) => Stage::Serving,
            }),
            lull: Lull::default(),
            woken: RefCell::default(),
            served: Cell::new(0),
            yielded: RefCell::default(),
            is_run_queued: Cell::new(false),
            time: RefCell::new(Time::Spent),
            free_steps: Cell::new(0),
            interrupted: Cell::new(None),
            after_poll: RefCell::default(),
            cut: Cell::new(0),
            pending: RefCell::default(),
        })
    }

    #[inline]
    pub(super) fn current() -> Option<Rc<Executor>> {
        CURRENT.with(|current| {
            let executor = current.take();
            current.set(executor.clone());
            executor
        })
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn expect_current() -> Rc<Executor> {
        Executor::current().expect("this works only in a future on a netloop loop")
    }

    #[inline]
    pub(super) fn home(&self) -> &Arc<Home> {
        &self.home
    }

    #[inline]
    pub(super) fn stage(&self) -> Stage {
        self.stage.get()
    }

    #[inline]
    pub(super) fn note_input_taken(&self) {
        self.lull.end();
    }

    /// Returns `None` if the loop is borrowed already.
    #[inline]
    pub(super) fn with_host<R>(&self, call: impl FnOnce(&mut dyn Host) -> R) -> Option<R> {
        self.host.borrow(|host| call(host))
    }

    #[inline]
    pub(super) fn with_state<R>(&self, call: impl FnOnce(&mut dyn Any) -> R) -> Option<R> {
        self.state.borrow(call)
    }

    /// Lends the loop while `work` runs, and then sees that the futures which it has woken are polled.
    #[inline]
    pub(super) fn enter<S, R>(
        self: Rc<Self>,
        cx: &mut Context<S>,
        state: &mut S,
        work: impl FnOnce(&Executor) -> R,
    ) -> R {
        let result = self.lend(cx, state, work);
        self.queue_run(cx, false);
        result
    }

    #[inline]
    fn lend<S, R>(
        self: &Rc<Self>,
        cx: &mut Context<S>,
        state: &mut S,
        work: impl FnOnce(&Executor) -> R,
    ) -> R {
        let _entered = Entered(CURRENT.with(|it| it.replace(Some(Rc::clone(self)))));
        self.host.lend(cx, || {
            self.state.lend(state, || {
                let result = work(self);
                self.finish_poll(None);
                result
            })
        })
    }

    /// Polls the futures that `wake` wakes, for one slice.
    #[inline]
    pub(super) fn wake_now<S>(
        self: Rc<Self>,
        cx: &mut Context<S>,
        state: &mut S,
        wake: impl FnOnce(),
    ) {
        self.time.replace(Time::Left(cx.begin_slice(Worker::Socket)));
        self.enter(cx, state, |executor| {
            let first = executor.woken.borrow().len();
            wake();
            let count = executor.woken.borrow().len() - first;
            executor.poll_up_to(count, || executor.woken.borrow_mut().remove(first));
        });
    }

    #[inline]
    pub(super) fn push(&self, runnable: Runnable, has_yielded: bool) {
        if !has_yielded {
            return self.woken.borrow_mut().push_back(runnable);
        }
        let is_in_batch =
            |key: &Key| self.with_host(|host| host.interrupt_batch(*key)) == Some(true);
        let in_batch = self.interrupted.take().filter(is_in_batch);
        self.yielded.borrow_mut().push_back(Yielded { runnable, in_batch });
    }

    #[inline]
    fn pop_yielded(&self) -> Option<Runnable> {
        let Yielded { runnable, in_batch } = self.yielded.borrow_mut().pop_front()?;
        if let Some(key) = in_batch {
            self.with_host(|host| host.resume_batch(key));
        }
        Some(runnable)
    }

    #[inline]
    fn ready(&self) -> usize {
        self.woken.borrow().len() + self.yielded.borrow().len()
    }

    #[inline]
    pub(super) fn queue_run<S>(&self, cx: &mut Context<S>, is_behind: bool) {
        if self.ready() > 0 && !self.is_run_queued.replace(true) {
            cx.queue_worker(is_behind, |cx, state| {
                let executor = Executor::of(cx);
                executor.is_run_queued.set(false);
                executor.lend(cx, state, Executor::run);
                let is_behind = matches!(*executor.time.borrow(), Time::Spent);
                executor.queue_run(cx, is_behind);
            });
        }
    }

    fn run(&self) {
        let is_yielded_owed = Cell::new(!self.yielded.borrow().is_empty());
        let next_yielded = || {
            is_yielded_owed.set(false);
            self.pop_yielded()
        };
        self.begin_slice();
        self.poll_up_to(self.ready() + EXTRA_POLLS, || {
            let woken = self.woken.borrow_mut().pop_front();
            woken.inspect(|_| self.served.set(self.served.get() + 1)).or_else(next_yielded)
        });
        if is_yielded_owed.get() {
            self.begin_slice();
            let count = self.yielded.borrow().len();
            self.poll_up_to(count, next_yielded);
        }
        if self.ready() == 0 {
            self.woken.borrow_mut().shrink_to(KEPT_SLOTS);
            self.yielded.borrow_mut().shrink_to(KEPT_SLOTS);
        }
    }

    fn begin_slice(&self) {
        self.time
            .replace(self.with_host(|host| host.begin_slice()).map_or(Time::Spent, Time::Left));
    }

    /// The first is polled even if the time is spent.
    #[inline]
    fn poll_up_to(&self, count: usize, mut next: impl FnMut() -> Option<Runnable>) {
        for left in (0..count).rev() {
            let Some(runnable) = next() else { return };
            self.free_steps.set(FREE_STEPS);
            runnable.run();
            self.finish_poll(None);
            if left > 0
                && !self.pass_step()
                && self.with_host(|host| self.must_yield(host)) != Some(false)
            {
                return;
            }
        }
    }

    #[inline]
    fn pass_step(&self) -> bool {
        match &mut *self.time.borrow_mut() {
            Time::Left(slice) => slice.pass_step(),
            Time::Spent => false,
        }
    }

    fn must_yield(&self, host: &dyn Host) -> bool {
        let time = &mut *self.time.borrow_mut();
        if let Time::Left(slice) = time
            && !host.must_yield(slice)
        {
            return false;
        }
        *time = Time::Spent;
        true
    }

    /// Called before each read or write, so that a future which always has more to do still shares the loop.
    #[inline]
    pub(super) fn poll_step(&self, host: &mut dyn Host, task: &task::Context<'_>) -> Poll<()> {
        // The future goes on, so what it has dropped so far was not dropped by a failure.
        if !self.after_poll.borrow().is_empty() {
            self.release_dropped(host, None);
        }
        if let Some(left) = self.free_steps.get().checked_sub(1) {
            self.free_steps.set(left);
        } else if !self.pass_step() && self.must_yield(host) {
            task.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    /// [`poll_step`](Self::poll_step) for a read or a write of the channel `key`.
    #[inline]
    pub(super) fn poll_channel_step(
        &self,
        host: &mut dyn Host,
        task: &task::Context<'_>,
        key: Key,
    ) -> Poll<()> {
        let polled = self.poll_step(host, task);
        if polled.is_pending() {
            self.interrupted.set(Some(key));
        }
        polled
    }

    pub(super) fn after_poll(&self, then: AfterPoll) {
        self.after_poll.borrow_mut().push(then);
    }

    #[inline(always)]
    pub(super) fn finish_poll(&self, failure: Option<&io::Error>) {
        if !self.after_poll.borrow().is_empty() {
            self.with_host(|host| self.release_dropped(host, failure));
        }
    }

    /// Gives up an unfinished future, which `drop_it` drops. The streams that it owned may be in mid-message, so
    /// they fail with `cause`.
    pub(super) fn abandon(&self, cause: &io::Error, drop_it: impl FnOnce()) {
        self.finish_poll(None);
        drop_it();
        self.finish_poll(Some(cause));
    }

    #[cold]
    fn release_dropped(&self, host: &mut dyn Host, failure: Option<&io::Error>) {
        while !self.after_poll.borrow().is_empty() {
            self.after_poll.take().into_iter().for_each(|then| then(host, failure));
        }
    }

    pub(super) fn add_pending(&self, waker: Waker) -> usize {
        self.pending.borrow_mut().insert(waker)
    }

    /// `slot` is from [`add_pending`](Self::add_pending).
    #[inline]
    pub(super) fn count_end(&self, slot: Option<usize>, is_unfinished: bool) {
        self.cut.set(self.cut.get() + usize::from(is_unfinished && self.stage() == Stage::Ended));
        if let Some(slot) = slot {
            let mut pending = self.pending.borrow_mut();
            pending.remove(slot);
            if pending.is_empty() && pending.capacity() > KEPT_SLOTS {
                *pending = Slab::new();
            }
        }
    }

    fn has_futures(&self) -> bool {
        self.ready() > 0 || !self.pending.borrow().is_empty()
    }

    fn drop_all(&self) -> usize {
        let wakers = self.pending.borrow().clone();
        wakers.into_iter().for_each(|(_, waker)| waker.wake());
        while self.has_futures() {
            self.home.hand_over(self);
            if self.ready() == 0 {
                // Another thread is in the middle of waking one.
                std::thread::yield_now();
            }
            drop((self.woken.take(), self.yielded.take()));
        }
        self.cut.get()
    }
}

/// For a call that may be ready at once, so that a future which repeats it still shares the loop.
pub(super) fn poll_step(task: &task::Context<'_>) -> Poll<()> {
    Executor::current()
        .and_then(|it| it.with_host(|host| it.poll_step(host, task)))
        .unwrap_or(Poll::Ready(()))
}

impl<S> Guest<S> for Executor {
    fn drain(self: Rc<Self>, cx: &mut Context<S>, state: &mut S) {
        if self.stage() == Stage::Serving {
            self.stage.set(Stage::Draining);
            self.enter(cx, state, |executor| executor.home.until_drain.wake_all());
        }
    }

    fn may_be_taking_input(&self, now: event_loop::Time) -> bool {
        self.lull.count_turn(now)
    }

    fn waiting(&self) -> Range<u64> {
        self.served.get()..self.served.get() + self.woken.borrow().len() as u64
    }

    fn is_busy(&self) -> bool {
        self.has_futures()
    }

    fn end(self: Rc<Self>, cx: &mut Context<S>, state: &mut S) -> usize {
        self.lend(cx, state, |executor| {
            // Each that has been told of the drain, or whose channel has been cut, gets to see that.
            executor.home.hand_over(executor);
            let yielded = executor.yielded.take().into_iter().map(|it| it.runnable);
            for runnable in executor.woken.take().into_iter().chain(yielded) {
                executor.begin_slice();
                executor.free_steps.set(FREE_STEPS);
                runnable.run();
            }
            executor.stage.set(Stage::Ended);
            executor.drop_all()
        })
    }
}
