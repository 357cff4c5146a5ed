//! What the executor wraps each future in: it counts the future, and keeps its panics to itself.
//!
//! `async-task` aborts the process if a future's destructor panics, or that of a result which nobody takes.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{self, Poll};

use super::executor::Executor;
use crate::error::Error;
use crate::event_loop::Origin;
use crate::unwind;

thread_local! {
    /// Whether the future that is being polled has ever cancelled another. Between polls, whether other code has.
    pub(super) static HAS_CANCELLED: Cell<bool> = const { Cell::new(false) };
}

pin_project_lite::pin_project! {
    pub(super) struct Supervised<F> {
        #[pin]
        future: Option<F>,
        origin: Origin,
        slot: Option<usize>,
        has_cancelled: bool,
    }

    impl<F> PinnedDrop for Supervised<F> {
        fn drop(this: Pin<&mut Self>) {
            if this.future.is_some() || this.slot.is_some() {
                this.end();
            }
        }
    }
}

pub(super) struct Outcome<T>(Option<Result<T, Box<Error>>>);

impl<T> Outcome<T> {
    pub(super) fn into_result(mut self) -> Result<T, Error> {
        self.0.take().map_or(Err(Error::Cancelled), |result| result.map_err(|panic| *panic))
    }
}

impl<T> Drop for Outcome<T> {
    #[inline]
    fn drop(&mut self) {
        if std::mem::needs_drop::<T>() {
            unwind::catch_and_log("the destructor of a future's result", || self.0 = None);
        }
    }
}

#[cold]
pub(super) fn report_panic(origin: Origin, panic: Error) {
    if let Some(executor) = Executor::current() {
        executor.finish_poll(Some(&panic.clone().into()));
        executor.with_host(|host| host.report_panic(origin, panic));
    }
}

impl<F> Supervised<F> {
    #[inline]
    pub(super) fn new(future: F, origin: Origin) -> Self {
        Supervised { future: Some(future), origin, slot: None, has_cancelled: false }
    }

    #[inline(never)]
    fn end(self: Pin<&mut Self>) {
        let mut this = self.project();
        let is_unfinished = this.future.is_some();
        let mut drop_it = || {
            if let Err(panic) = unwind::catch(|| this.future.set(None)) {
                report_panic(this.origin, panic);
            }
        };
        let Some(executor) = Executor::current() else { return drop_it() };
        if is_unfinished {
            executor.abandon(&Error::Cancelled.into(), drop_it);
        }
        executor.count_end(*this.slot, is_unfinished);
    }
}

impl<F: Future> Future for Supervised<F> {
    type Output = Outcome<F::Output>;

    #[inline]
    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        HAS_CANCELLED.set(*this.has_cancelled);
        let polled = unwind::catch(|| {
            let polled =
                this.future.as_mut().as_pin_mut().map_or(Poll::Pending, |it| it.poll(task));
            if polled.is_ready() {
                this.future.set(None);
            }
            polled
        });
        *this.has_cancelled = HAS_CANCELLED.replace(false);
        match polled {
            Ok(Poll::Ready(value)) => Poll::Ready(Outcome(Some(Ok(value)))),
            Ok(Poll::Pending) => {
                this.slot.get_or_insert_with(|| {
                    Executor::expect_current().add_pending(task.waker().clone())
                });
                Poll::Pending
            }
            Err(panic) => {
                // First, so that the streams which it still holds are reset too.
                unwind::catch_and_log("a destructor", || this.future.set(None));
                report_panic(this.origin, panic.clone());
                Poll::Ready(Outcome(Some(Err(Box::new(panic)))))
            }
        }
    }
}
