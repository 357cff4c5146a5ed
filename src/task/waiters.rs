//! The futures that wait for one thing. Each has a seat, so one that gives up leaves nothing behind.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::task::{self, Poll, Waker};

use slab::Slab;

use crate::sync::{Mutex, Ordering, lock};

#[derive(Default)]
pub(super) struct Waiters(Mutex<Slab<Option<Waker>>>);

#[derive(Default)]
pub(super) struct Seat(Option<usize>);

struct Seated<'a>(&'a Waiters, Seat);

impl Drop for Seated<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.leave(&mut self.1);
    }
}

impl Waiters {
    /// Passes `poll` on, and has the task woken later if it is pending.
    #[inline]
    pub(super) fn wait_if<T>(
        &self,
        poll: Poll<T>,
        seat: &mut Seat,
        task: &task::Context<'_>,
    ) -> Poll<T> {
        if poll.is_pending() {
            self.wait(seat, task.waker());
        }
        poll
    }

    fn wait(&self, seat: &mut Seat, waker: &Waker) {
        let mut seats = lock(&self.0);
        let index = *seat.0.get_or_insert_with(|| seats.insert(None));
        if !seats[index].as_ref().is_some_and(|known| known.will_wake(waker)) {
            // A waker's destructor is the user's code, so it runs after the lock has gone.
            let _former = seats[index].replace(waker.clone());
            drop(seats);
        }
    }

    #[inline]
    pub(super) fn leave(&self, seat: &mut Seat) {
        let _waker = seat.0.take().map(|index| lock(&self.0).remove(index));
    }

    /// Tries `attempt` now, and again after each [`wake_all`](Self::wake_all).
    #[inline]
    pub(super) fn until<T>(
        &self,
        mut attempt: impl FnMut(&task::Context<'_>) -> Poll<T>,
    ) -> impl Future<Output = T> {
        let mut seated = Seated(self, Seat::default());
        poll_fn(move |task| {
            let Seated(waiters, seat) = &mut seated;
            waiters.wait_if(attempt(task), seat, task)
        })
    }

    pub(super) fn wake_all(&self) {
        let mut seats = lock(&self.0);
        if seats.len() <= 1 {
            let only = seats.iter_mut().next().and_then(|(_, waker)| waker.take());
            drop(seats);
            return only.into_iter().for_each(Waker::wake);
        }
        let wakers: Vec<_> = seats.iter_mut().filter_map(|(_, waker)| waker.take()).collect();
        drop(seats);
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// News that any thread can bring, and that is kept until a future takes it.
#[derive(Default)]
pub(super) struct Arrival {
    has_come: AtomicBool,
    waiters: Waiters,
}

impl Arrival {
    pub(super) fn announce(&self) {
        self.has_come.store(true, Ordering::Release);
        self.waiters.wake_all();
    }

    pub(super) async fn take(&self) {
        // The waker is left before the flag is read, as another thread may set that at any time.
        let mut waiting = pin!(self.waiters.until(|_| Poll::<()>::Pending));
        poll_fn(|task| {
            _ = waiting.as_mut().poll(task);
            if self.has_come.swap(false, Ordering::Acquire) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }
}
