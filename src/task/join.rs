//! The result of a future that has been spawned on its own loop's thread.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker};
use std::thread::Thread;
use std::{fmt, io, thread};

use async_task::FallibleTask;

use super::home::Home;
use super::supervised::{HAS_CANCELLED, Outcome};
use crate::current;
use crate::error::Error;

/// A future that has been [spawned](super::spawn). Await it, on any executor, for its result.
///
/// That is an error if the future panics, or its loop ends first. Dropping the handle leaves the future running.
/// It is a [`Promise`](crate::Promise) that costs no allocation of its own.
pub struct JoinHandle<T> {
    /// There is none if the loop had shut down.
    pub(super) task: Option<FallibleTask<Outcome<T>, Arc<Home>>>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl<T> JoinHandle<T> {
    /// Has the future dropped, on its loop's thread, and not polled again. Streams that it alone owned are
    /// [reset](super::Stream), after what was queued.
    pub fn cancel(mut self) {
        HAS_CANCELLED.set(true);
        self.task = None;
    }

    /// Returns whether the future has finished, panicked or been dropped.
    pub fn is_finished(&self) -> bool {
        self.task.as_ref().is_none_or(FallibleTask::is_finished)
    }

    /// Blocks until the future has finished.
    ///
    /// # Errors
    ///
    /// As for awaiting it; or [`Error::WouldDeadlock`] if it has not finished and this thread has a loop.
    pub fn wait(mut self) -> io::Result<T> {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            match Pin::new(&mut self).poll(&mut task::Context::from_waker(&waker)) {
                Poll::Ready(result) => return result,
                Poll::Pending if current::owns_any() => return Err(Error::WouldDeadlock.into()),
                Poll::Pending => thread::park(),
            }
        }
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = io::Result<T>;

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<io::Result<T>> {
        let Some(spawned) = &mut self.task else { return Poll::Ready(Err(Error::ShutDown.into())) };
        Pin::new(spawned)
            .poll(task)
            .map(|outcome| Ok(outcome.ok_or(Error::Cancelled)?.into_result()?))
    }
}

impl<T> Drop for JoinHandle<T> {
    #[inline]
    fn drop(&mut self) {
        self.task.take().into_iter().for_each(FallibleTask::detach);
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").field("finished", &self.is_finished()).finish()
    }
}
