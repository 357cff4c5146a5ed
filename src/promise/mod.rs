//! A result that comes later. Dropping the producing half resolves it, so none is left pending.

mod latch;
mod listeners;
mod nesting;
mod waiters;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{self, Poll};
use std::time::Duration;
use std::{fmt, io, mem};

pub(crate) use self::latch::Latch;
use self::listeners::{Listener, Listeners, Seat};
pub(crate) use self::waiters::Waiters;
use crate::current::{self, LoopId};
use crate::error::{Error, Rejected, duplicate};
use crate::spin::{SPIN_WINDOW, spin_while};
use crate::sync::{Condvar, Mutex, Ordering, lock, wait_while};
use crate::unwind;

/// What a cancellation must reach, beside the promise.
pub(crate) trait Cancellable: Send + Sync {
    fn cancel(self: Arc<Self>);
}

enum Progress<T> {
    /// Not begun, so it can be cancelled.
    Waiting(Option<Arc<dyn Cancellable>>),
    Begun,
    Resolved(io::Result<T>),
    /// Not stored as an error, which is seldom read and would cost two allocations.
    Cancelled,
    Taken,
}

struct State<T> {
    progress: Progress<T>,
    listeners: Listeners<T>,
    /// Set once the promise has been cloned. The result then stays, and each is given a copy.
    copy: Option<fn(&T) -> T>,
}

struct Slot<T> {
    state: Mutex<State<T>>,
    /// Lets a waiter watch without taking the lock from the resolver.
    done: AtomicBool,
    resolved: Condvar,
}

impl<T> State<T> {
    #[inline]
    fn take_result(&mut self) -> Option<io::Result<T>> {
        if self.is_pending() {
            return None;
        }
        match (&self.progress, self.copy) {
            (Progress::Resolved(Ok(value)), Some(copy)) => {
                return Some(unwind::catch(|| copy(value)).map_err(io::Error::from));
            }
            (Progress::Resolved(Err(error)), Some(_)) => return Some(Err(duplicate(error))),
            (Progress::Cancelled, _) => return Some(Err(Error::Cancelled.into())),
            _ => {}
        }
        match mem::replace(&mut self.progress, Progress::Taken) {
            Progress::Resolved(result) => Some(result),
            _ => Some(Err(io::Error::other("the promise's result was already taken"))),
        }
    }

    #[inline]
    fn is_pending(&self) -> bool {
        matches!(self.progress, Progress::Waiting(_) | Progress::Begun)
    }
}

impl<T> Slot<T> {
    /// Resolves if `may` allows, and returns the progress that it replaced.
    #[inline]
    fn resolve_if(
        &self,
        may: impl FnOnce(&State<T>) -> bool,
        outcome: Progress<T>,
    ) -> Option<Progress<T>> {
        let mut state = lock(&self.state);
        if !may(&state) {
            return None;
        }
        let before = mem::replace(&mut state.progress, outcome);
        // Seats may then be given out again, which is harmless: nobody waits any more.
        let listeners = mem::take(&mut state.listeners);
        drop(state);
        self.done.store(true, Ordering::Release);
        listeners.tell_each(|listener| self.tell(listener));
        Some(before)
    }

    #[inline]
    fn tell(&self, listener: Listener<T>) {
        match listener {
            Listener::Thread => self.resolved.notify_all(),
            Listener::Future(waker) => unwind::catch_and_log("a waker", || waker.wake()),
            Listener::Callback(callback) => {
                let Some(result) = lock(&self.state).take_result() else { return };
                unwind::catch_and_log("a promise's listener", || callback(result));
            }
        }
    }
}

/// The result of work that runs elsewhere: wait for it, listen for it, cancel it, or `.await` it on
/// any executor.
///
/// It always resolves. If the work is refused, panics or is dropped by a loop that ends, the error
/// says so. Dropping a promise does not cancel the work.
///
/// For several listeners, clone it: each clone gets a copy of the result, and any can cancel the work.
/// To make one that your own code resolves, call [`pair`](Self::pair).
///
/// ```
/// let group = netloop::EventLoopGroup::new()?;
/// assert_eq!(group.submit(|_, _| 6 * 7).wait()?, 42);
/// # std::io::Result::Ok(())
/// ```
#[must_use = "the work goes on, but its failure would be lost"]
pub struct Promise<T> {
    slot: Arc<Slot<T>>,
    /// The loop that must run for it to resolve, if there is just one.
    resolved_by: Option<LoopId>,
    seat: Seat,
}

impl<T> Promise<T> {
    /// Makes a promise, and the half that resolves it from any thread.
    ///
    /// A loop that waits for it with [`when`](crate::Context::when) gets the result however full its task
    /// queue is, so this is also the way back from another loop.
    ///
    /// ```
    /// let (promise, resolver) = netloop::Promise::pair();
    /// let second = promise.clone();
    /// std::thread::spawn(move || resolver.resolve(Ok(42)));
    /// assert_eq!((promise.wait()?, second.wait()?), (42, 42));
    /// # std::io::Result::Ok(())
    /// ```
    pub fn pair() -> (Promise<T>, Resolver<T>) {
        Promise::new(None)
    }

    pub(crate) fn new(resolved_by: Option<LoopId>) -> (Promise<T>, Resolver<T>) {
        let state = State {
            progress: Progress::Waiting(None),
            listeners: Listeners::default(),
            copy: None,
        };
        let (done, resolved) = (AtomicBool::new(false), Condvar::new());
        let slot = Arc::new(Slot { state: Mutex::new(state), done, resolved });
        (
            Promise { slot: Arc::clone(&slot), resolved_by, seat: Seat::default() },
            Resolver(Some(slot)),
        )
    }

    pub(crate) fn resolved(result: io::Result<T>) -> Promise<T> {
        let (promise, resolver) = Promise::new(None);
        resolver.resolve(result);
        promise
    }

    /// If its work was refused, fails it with the reason, before that work is dropped.
    pub(crate) fn unless_refused<W>(self, queued: Result<(), Rejected<W>>) -> Promise<T> {
        if let Err(Rejected { error, item }) = queued {
            self.slot.resolve_if(State::is_pending, Progress::Resolved(Err(error)));
            drop(item);
        }
        self
    }

    /// Blocks until it resolves.
    ///
    /// # Errors
    ///
    /// The work's own, or [`Error::WouldDeadlock`] on a thread that is running a loop or that owns
    /// the loop in question. There, use [`Context::when`](crate::Context::when).
    pub fn wait(mut self) -> io::Result<T> {
        loop {
            if let Some(result) = self.wait_timeout(Duration::MAX) {
                return result;
            }
        }
    }

    /// Like [`wait`](Self::wait), but returns `None` if `timeout` passes first. The promise can then
    /// be used again.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<io::Result<T>> {
        if !self.is_resolved() && !timeout.is_zero() {
            if current::is_running_a_loop() || self.resolved_by.is_some_and(current::owns) {
                return Some(Err(Error::WouldDeadlock.into()));
            }
            spin_while(timeout.min(SPIN_WINDOW), || !self.is_resolved());
        }
        let mut state = lock(&self.slot.state);
        if state.is_pending() {
            state.listeners.set(self.seat, Listener::Thread);
            state = wait_while(&self.slot.resolved, state, timeout, |state| state.is_pending());
        }
        state.take_result()
    }

    /// Returns whether it has resolved.
    pub fn is_resolved(&self) -> bool {
        self.slot.done.load(Ordering::Acquire)
    }

    /// Calls `listener` with the result, on the thread that resolves it, or here and now if it has
    /// resolved. The listener must not block.
    ///
    /// Listeners nest at most 16 deep. One that would go deeper runs once the outermost has returned.
    pub fn listen(self, listener: impl FnOnce(io::Result<T>) + Send + 'static)
    where
        T: 'static,
    {
        let listener = |result| nesting::run(|| listener(result));
        let mut state = lock(&self.slot.state);
        match state.take_result() {
            Some(result) => {
                drop(state);
                listener(result);
            }
            None => state.listeners.set(self.seat, Listener::Callback(Box::new(listener))),
        }
    }

    /// Cancels work that has not begun, resolving the promise as [`Error::Cancelled`]. Returns
    /// `false` if it is too late.
    pub fn cancel(&self) -> bool {
        let waiting = |state: &State<T>| matches!(state.progress, Progress::Waiting(_));
        let before = self.slot.resolve_if(waiting, Progress::Cancelled);
        let Some(Progress::Waiting(work)) = before else { return false };
        if let Some(work) = work {
            work.cancel();
        }
        true
    }
}

impl<T> Future for Promise<T> {
    type Output = io::Result<T>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<T>> {
        let mut state = lock(&self.slot.state);
        match state.take_result() {
            Some(result) => Poll::Ready(result),
            None => {
                state.listeners.set(self.seat, Listener::Future(cx.waker().clone()));
                Poll::Pending
            }
        }
    }
}

impl<T: Clone> Clone for Promise<T> {
    fn clone(&self) -> Self {
        let mut state = lock(&self.slot.state);
        state.copy = Some(T::clone);
        let seat = state.listeners.new_seat();
        Promise { slot: Arc::clone(&self.slot), resolved_by: self.resolved_by, seat }
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        // Clones that each wait a while and give up must not pile up.
        if self.seat != Seat::default() && !self.is_resolved() {
            lock(&self.slot.state).listeners.leave(self.seat);
        }
    }
}

impl<T> fmt::Debug for Promise<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Promise").field("resolved", &self.is_resolved()).finish()
    }
}

/// The producing half of a [`Promise`], from [`Promise::pair`]. Dropped unused, it resolves the
/// promise as [`Error::Cancelled`].
#[must_use = "dropping it cancels the promise"]
pub struct Resolver<T>(Option<Arc<Slot<T>>>);

impl<T> Resolver<T> {
    /// Passes the point where the work can be cancelled. Returns `false` if it has been.
    pub(crate) fn begin(&self) -> bool {
        self.replace_waiting(Progress::Begun)
    }

    /// Sets what a cancellation reaches. Returns `false` if one has already come.
    pub(crate) fn on_cancel(&self, work: Arc<dyn Cancellable>) -> bool {
        self.replace_waiting(Progress::Waiting(Some(work)))
    }

    fn replace_waiting(&self, progress: Progress<T>) -> bool {
        self.0.as_ref().is_some_and(|slot| {
            let mut state = lock(&slot.state);
            let pending = state.is_pending();
            if pending {
                state.progress = progress;
            }
            pending
        })
    }

    /// Returns whether the promise has been [cancelled](Promise::cancel), so that no result is wanted.
    pub fn is_cancelled(&self) -> bool {
        self.0.as_ref().is_some_and(|slot| !lock(&slot.state).is_pending())
    }

    /// Whether anyone can still learn the result.
    fn is_awaited(&self) -> bool {
        self.0.as_ref().is_some_and(|slot| {
            Arc::strong_count(slot) > 1 || lock(&slot.state).listeners.has_callback()
        })
    }

    /// Resolves the promise, unless it has been cancelled. Its listeners run on this thread.
    #[inline]
    pub fn resolve(mut self, result: io::Result<T>) {
        if let Some(slot) = self.0.take() {
            slot.resolve_if(State::is_pending, Progress::Resolved(result));
        }
    }
}

impl<T> fmt::Debug for Resolver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resolver").finish_non_exhaustive()
    }
}

impl<T> Drop for Resolver<T> {
    fn drop(&mut self) {
        if let Some(slot) = self.0.take() {
            slot.resolve_if(State::is_pending, Progress::Cancelled);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_chain_of_listeners_does_not_recurse() {
        let (mut last, first) = Promise::<u32>::new(None);
        for _ in 0..50_000 {
            let (promise, resolver) = Promise::new(None);
            mem::replace(&mut last, promise)
                .listen(|count| resolver.resolve(count.map(|it| it + 1)));
        }
        first.resolve(Ok(0));
        assert_eq!(last.wait_timeout(Duration::ZERO).unwrap().unwrap(), 50_000);
    }
}
