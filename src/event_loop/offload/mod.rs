//! Work that runs elsewhere, and the callbacks that wait on the loop for its results.
//!
//! Each callback runs exactly once: with its result, or with an error as the loop ends.

mod pool;

use std::any::Any;
use std::io;
use std::panic::Location;
use std::sync::Arc;

pub(crate) use self::pool::Admission;
pub(super) use self::pool::Pool;
use super::context::Context;
use super::tasks::Origin;
use crate::error::Error;
use crate::promise::{Promise, Resolver};
use crate::table::{Key, Table};

type AnyResult = io::Result<Box<dyn Any + Send>>;
type Callback<S> = dyn FnOnce(&mut Context<S>, &mut S, AnyResult);

struct Awaiting<S: 'static> {
    callback: Box<Callback<S>>,
    origin: Origin,
    is_offload: bool,
}

pub(super) struct Offloads<S: 'static> {
    pool: Arc<Pool>,
    /// These stay on the loop, so they need not be `Send`.
    awaiting: Table<Awaiting<S>>,
    /// How many of them wait for a job, which a graceful shutdown waits for too.
    jobs: usize,
}

impl<S> Offloads<S> {
    pub(super) fn new(pool: Arc<Pool>) -> Self {
        Offloads { pool, awaiting: Table::default(), jobs: 0 }
    }
}

impl<S> Context<S> {
    /// Runs `job`, which may block, on the offload pool, and then `done` with its result on this
    /// loop. To keep a channel's replies in order, use
    /// [`Channel::offload_in_order`](crate::Channel::offload_in_order).
    ///
    /// `done` runs exactly once. It is given an error if the job panics or the loop ends first.
    ///
    /// # Errors
    ///
    /// The pool's queue is full, it cannot start a thread, or the loop has shut down. Neither closure
    /// runs.
    ///
    /// ```
    /// let mut event_loop = netloop::EventLoop::new(0)?;
    /// event_loop.offload(
    ///     || (1..=100).sum(),
    ///     |cx, total, result| {
    ///         *total = result.unwrap();
    ///         _ = cx.loop_handle().shutdown_now();
    ///     },
    /// )?;
    /// event_loop.run()?;
    /// assert_eq!(*event_loop.state(), 5050);
    /// # std::io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn offload<R: Send + 'static>(
        &mut self,
        job: impl FnOnce() -> R + Send + 'static,
        done: impl FnOnce(&mut Context<S>, &mut S, io::Result<R>) + 'static,
    ) -> io::Result<()> {
        self.offload_as(Admission::Bounded, job, done)
    }

    #[track_caller]
    pub(crate) fn offload_as<R: Send + 'static>(
        &mut self,
        admission: Admission,
        job: impl FnOnce() -> R + Send + 'static,
        done: impl FnOnce(&mut Context<S>, &mut S, io::Result<R>) + 'static,
    ) -> io::Result<()> {
        self.check_open()?;
        let promise = self.offloads.pool.submit(admission, job)?;
        self.continue_after(promise, true, done);
        Ok(())
    }

    /// Runs `job` on the offload pool, and resolves `resolver` with what comes of it.
    pub(crate) fn offload_into<R: Send + 'static>(
        &mut self,
        resolver: Resolver<R>,
        job: impl FnOnce() -> io::Result<R> + Send + 'static,
    ) {
        match self.offloads.pool.submit(Admission::Bounded, job) {
            Ok(promise) => {
                promise.listen(|result| resolver.resolve(result.and_then(|inner| inner)))
            }
            Err(error) => resolver.resolve(Err(error)),
        }
    }

    pub(crate) fn has_offloads(&self) -> bool {
        self.offloads.jobs > 0
    }

    /// Runs `done` on this loop once `promise` resolves: the way for a loop to wait.
    ///
    /// `done` runs exactly once, and is given [`Error::ShutDown`] if this loop ends first.
    ///
    /// # Errors
    ///
    /// The loop has shut down already. `done` does not run.
    #[track_caller]
    pub fn when<R: Send + 'static>(
        &mut self,
        promise: Promise<R>,
        done: impl FnOnce(&mut Context<S>, &mut S, io::Result<R>) + 'static,
    ) -> io::Result<()> {
        self.check_open()?;
        self.continue_after(promise, false, done);
        Ok(())
    }

    #[track_caller]
    fn continue_after<R: Send + 'static>(
        &mut self,
        promise: Promise<R>,
        is_offload: bool,
        done: impl FnOnce(&mut Context<S>, &mut S, io::Result<R>) + 'static,
    ) {
        let origin = Location::caller();
        let callback = Box::new(move |cx: &mut Context<S>, state: &mut S, result: AnyResult| {
            if let (true, Err(error)) = (is_offload, &result)
                && let Some(panic @ Error::Panicked(_)) = Error::of(error)
            {
                cx.report_panic(&origin, panic.clone());
            }
            let value = |any: Box<dyn Any + Send>| *any.downcast().expect("it was boxed as an `R`");
            done(cx, state, result.map(value));
        });
        self.offloads.jobs += usize::from(is_offload);
        let key = self.offloads.awaiting.insert(Awaiting { callback, origin, is_offload });
        let handle = self.handle.clone();
        promise.listen(move |result| {
            let result: AnyResult = result.map(|value| Box::new(value) as _);
            // A loop that refuses this has given the callback its error.
            _ = handle.post(move |cx, state| cx.resume(key, result, state));
        });
    }

    fn resume(&mut self, key: Key, result: AnyResult, state: &mut S) {
        if let Some(awaiting) = self.offloads.awaiting.remove(key) {
            self.offloads.jobs -= usize::from(awaiting.is_offload);
            _ = self.guard(awaiting.origin, |cx| (awaiting.callback)(cx, state, result));
        }
    }

    /// Gives each waiting callback its error. Returns how many were waiting for a job.
    pub(super) fn abandon_continuations(&mut self, state: &mut S) -> usize {
        let jobs = self.offloads.jobs;
        for key in self.offloads.awaiting.keys() {
            self.resume(key, Err(Error::ShutDown.into()), state);
        }
        jobs
    }
}
