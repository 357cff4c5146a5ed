//! The whole protocol between a loop and the threads that give it work: lazy start, admission,
//! sleep and wake, waiting for room, and closing.
//!
//! One word holds the flags and the count of producers in mid-push. Both sides change it only by
//! read-modify-write, so their steps fall into one order: either the loop, going to sleep or
//! closing, sees the producer's push, or the producer sees the loop's flag. That holds for any
//! queue, whatever ordering it uses itself.
//!
//! A queue that can be sealed needs no count, so its producers only read the word: before the push,
//! and again after it. A fence on each side then does what the one order did.
//!
//! `tests/loom.rs` compiles this very file against loom, so it imports only from `crate::sync`.

use crate::sync::{
    AtomicU64, AtomicUsize, Condvar, Mutex, Ordering, fence_after_update, lock, wait, yield_now,
};

const UNSTARTED: usize = 1;
const CLOSED: usize = 2;
const ASLEEP: usize = 4;
const ONE_PRODUCER: usize = 8;

/// Why the gate let a producer in no further.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Barred {
    Unstarted,
    Closed,
}

/// `T` is whatever starts the loop's thread.
pub(super) struct Gate<T> {
    state: AtomicUsize,
    /// When the sleeping loop wakes by itself. Published by setting `ASLEEP`.
    wakes_at: AtomicU64,
    /// Held for the whole of a start, so that only one thread tries at a time.
    starter: Mutex<Option<T>>,
}

/// A producer's permission to push. The gate cannot finish closing until it is given up.
pub(super) struct Pass<'a, T>(&'a Gate<T>);

impl<T> Gate<T> {
    /// Without a starter, the loop counts as started.
    pub(super) fn new(starter: Option<T>) -> Gate<T> {
        let state = AtomicUsize::new(if starter.is_some() { UNSTARTED } else { 0 });
        Gate { state, wakes_at: AtomicU64::new(0), starter: Mutex::new(starter) }
    }

    #[inline]
    pub(super) fn enter(&self) -> Result<Pass<'_, T>, Barred> {
        // Looking first keeps refused producers out of the count that `close` waits on.
        barred(self.state.load(Ordering::Relaxed))?;
        let state = self.state.fetch_add(ONE_PRODUCER, Ordering::Acquire);
        let pass = Pass(self);
        barred(state).map(|()| pass)
    }

    /// Whether to push without a pass, to a queue that is sealed once the gate has closed.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        barred(self.state.load(Ordering::Acquire)).is_ok()
    }

    /// [`Pass::leave`] for a push without a pass, which was a read-modify-write.
    #[inline]
    pub(super) fn must_wake_after_update(&self, due: u64) -> bool {
        fence_after_update();
        self.claim_wake(self.state.load(Ordering::Acquire), due)
    }

    #[inline]
    fn claim_wake(&self, state: usize, due: u64) -> bool {
        state & ASLEEP != 0
            && due < self.wakes_at.load(Ordering::Relaxed)
            && self.state.fetch_and(!ASLEEP, Ordering::Relaxed) & ASLEEP != 0
    }

    /// Starts the loop by `start`, unless it is started or closed. A failed start can be retried.
    pub(super) fn start<E>(&self, start: impl FnOnce(&mut T) -> Result<(), E>) -> Result<(), E> {
        let mut slot = lock(&self.starter);
        if let Some(starter) = &mut *slot {
            start(starter)?;
            *slot = None;
            self.state.fetch_and(!UNSTARTED, Ordering::Release);
        }
        Ok(())
    }

    /// Lends the starter, unless the loop is started or closed.
    pub(super) fn prepare(&self, prepare: impl FnOnce(&mut T)) {
        if let Some(starter) = &mut *lock(&self.starter) {
            prepare(starter);
        }
    }

    /// Closes a loop that has not started, which has admitted nothing, and returns its starter. If
    /// what was prepared `has_started` it after all, the gate opens instead.
    pub(super) fn close_unstarted(&self, has_started: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let mut slot = lock(&self.starter);
        let mut starter = slot.take()?;
        if has_started(&mut starter) {
            self.state.fetch_and(!UNSTARTED, Ordering::Release);
            return None;
        }
        self.state.fetch_or(CLOSED, Ordering::Relaxed);
        Some(starter)
    }

    /// Gives no more passes. When it returns, every push under one is over.
    pub(super) fn close(&self) {
        self.state.fetch_or(CLOSED, Ordering::Relaxed);
        while self.state.load(Ordering::Acquire) >= ONE_PRODUCER {
            yield_now();
        }
    }

    /// The loop must look at its queues after this, and block only if they are empty.
    pub(super) fn announce_sleep(&self, until: u64) {
        self.wakes_at.store(until, Ordering::Relaxed);
        self.state.fetch_or(ASLEEP, Ordering::AcqRel);
        fence_after_update();
    }

    /// Returns whether a producer has claimed this sleep's wake-up.
    pub(super) fn announce_awake(&self) -> bool {
        self.state.fetch_and(!ASLEEP, Ordering::Relaxed) & ASLEEP == 0
    }
}

#[inline]
fn barred(state: usize) -> Result<(), Barred> {
    match state & (UNSTARTED | CLOSED) {
        0 => Ok(()),
        UNSTARTED => Err(Barred::Unstarted),
        _ => Err(Barred::Closed),
    }
}

impl<T> Pass<'_, T> {
    /// Leaves, having pushed work that must be looked at by `due`. Returns whether the caller must
    /// wake the loop, which is true for at most one producer in each sleep.
    #[inline]
    #[must_use]
    pub(super) fn leave(self, due: u64) -> bool {
        let gate = self.0;
        std::mem::forget(self);
        gate.claim_wake(gate.state.fetch_sub(ONE_PRODUCER, Ordering::AcqRel), due)
    }
}

impl<T> Drop for Pass<'_, T> {
    fn drop(&mut self) {
        self.0.state.fetch_sub(ONE_PRODUCER, Ordering::Release);
    }
}

/// Where producers wait while the queue is full.
pub(super) struct Room {
    wanted: AtomicUsize,
    turnstile: Mutex<()>,
    made: Condvar,
}

impl Room {
    pub(super) fn new() -> Room {
        Room { wanted: AtomicUsize::new(0), turnstile: Mutex::new(()), made: Condvar::new() }
    }

    /// Repeats `attempt` until it has an answer, sleeping between tries until room is announced.
    pub(super) fn wait_for<R>(&self, mut attempt: impl FnMut() -> Option<R>) -> R {
        let mut turnstile = lock(&self.turnstile);
        loop {
            self.wanted.fetch_or(1, Ordering::AcqRel);
            if let Some(answer) = attempt() {
                return answer;
            }
            turnstile = wait(&self.made, turnstile);
        }
    }

    /// Called after taking tasks from the queue, and after closing the gate.
    pub(super) fn announce(&self) {
        if self.wanted.fetch_and(0, Ordering::AcqRel) != 0 {
            drop(lock(&self.turnstile));
            self.made.notify_all();
        }
    }
}
