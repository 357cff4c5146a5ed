//! Brings results that are made elsewhere back to the loop.

use std::any::Any;
use std::io;
use std::panic::Location;

use super::pool::Admission;
use super::task::Origin;
use super::{Context, Promise, Resolver};
use crate::Error;
use crate::table::{Key, Table};

type AnyResult = io::Result<Box<dyn Any + Send>>;
type Callback<S> = dyn FnOnce(&mut Context<S>, &mut S, AnyResult);

struct Awaiting<S: 'static> {
    callback: Box<Callback<S>>,
    origin: Origin,
    is_offload: bool,
}

/// Callbacks that wait for a result. They stay on the loop, so they need not be `Send`.
pub(super) struct Continuations<S: 'static> {
    awaiting: Table<Awaiting<S>>,
    /// How many of them a graceful shutdown waits for.
    pub(super) offloads: usize,
}

impl<S> Continuations<S> {
    pub(super) fn new() -> Self {
        Continuations { awaiting: Table::default(), offloads: 0 }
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
        let promise = self.pool.submit(admission, job)?;
        self.continue_after(promise, true, done);
        Ok(())
    }

    /// Runs `job` on the offload pool, and resolves `resolver` with what comes of it.
    pub(crate) fn offload_into<R: Send + 'static>(
        &mut self,
        resolver: Resolver<R>,
        job: impl FnOnce() -> io::Result<R> + Send + 'static,
    ) {
        match self.pool.submit(Admission::Bounded, job) {
            Ok(promise) => {
                promise.listen(|result| resolver.resolve(result.and_then(|inner| inner)))
            }
            Err(error) => resolver.resolve(Err(error)),
        }
    }

    pub(crate) fn has_offloads(&self) -> bool {
        self.continuations.offloads > 0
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
        self.continuations.offloads += usize::from(is_offload);
        let key = self.continuations.awaiting.insert(Awaiting { callback, origin, is_offload });
        let handle = self.handle.clone();
        promise.listen(move |result| {
            let result: AnyResult = result.map(|value| Box::new(value) as _);
            // A loop that refuses this has given the callback its error.
            _ = handle.post(move |cx, state| cx.resume(key, result, state));
        });
    }

    fn resume(&mut self, key: Key, result: AnyResult, state: &mut S) {
        if let Some(awaiting) = self.continuations.awaiting.remove(key) {
            self.continuations.offloads -= usize::from(awaiting.is_offload);
            _ = self.guard(awaiting.origin, |cx| (awaiting.callback)(cx, state, result));
        }
    }

    pub(super) fn abandon_continuations(&mut self, state: &mut S) {
        for key in self.continuations.awaiting.keys() {
            self.resume(key, Err(Error::ShutDown.into()), state);
        }
    }
}
