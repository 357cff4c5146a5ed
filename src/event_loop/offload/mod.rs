//! Work that runs elsewhere, and the callbacks that wait on the loop for its results.
//!
//! Each callback runs exactly once: with its result, or with an error as the loop ends.

mod pool;

use std::any::Any;
use std::io;
use std::panic::Location;
use std::sync::Arc;

pub(crate) use self::pool::Admission;
use self::pool::{Pool, Ticket};
use super::context::Context;
use super::shedding::Shedding;
use super::tasks::Origin;
use crate::error::Error;
use crate::promise::{Promise, Resolver};
use crate::table::{Key, Table};

type AnyResult = io::Result<Box<dyn Any + Send>>;
type Callback<S> = dyn FnOnce(&mut Context<S>, &mut S, AnyResult);

/// The threads for look-ups, which mostly wait.
const LOOK_UP_THREADS: usize = 32;

/// Name look-ups have threads of their own, so that neither kind of work can starve the other.
pub(super) struct Pools {
    jobs: Pool,
    look_ups: Pool,
}

impl Pools {
    pub(super) fn new(threads: usize, max_pending: usize) -> Pools {
        Pools {
            jobs: Pool::new(threads, max_pending),
            look_ups: Pool::new(LOOK_UP_THREADS, max_pending),
        }
    }
}

/// Names a job or a look-up on its loop.
#[derive(Clone, Copy)]
pub(crate) struct OffloadId(Key);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaited {
    Promise,
    /// The only kind that a graceful shutdown waits for.
    Job(Ticket),
    Orphan,
    LookUp(Ticket),
}

impl Awaited {
    fn is_a_job(self) -> bool {
        matches!(self, Awaited::Job(_) | Awaited::Orphan)
    }
}

struct Awaiting<S: 'static> {
    callback: Box<Callback<S>>,
    origin: Origin,
    awaited: Awaited,
}

pub(super) struct Offloads<S: 'static> {
    pools: Arc<Pools>,
    /// These stay on the loop, so they need not be `Send`.
    awaiting: Table<Awaiting<S>>,
    /// How many of them are [`Awaited::Job`].
    jobs: usize,
}

impl<S> Offloads<S> {
    pub(super) fn new(pools: Arc<Pools>) -> Self {
        Offloads { pools, awaiting: Table::default(), jobs: 0 }
    }

    pub(super) fn shrink(&mut self) {
        self.awaiting.shrink();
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
        self.offload_as(Admission::Bounded, job, done).map(drop)
    }

    #[track_caller]
    pub(crate) fn offload_as<R: Send + 'static>(
        &mut self,
        admission: Admission,
        job: impl FnOnce() -> R + Send + 'static,
        done: impl FnOnce(&mut Context<S>, &mut S, io::Result<R>) + 'static,
    ) -> io::Result<OffloadId> {
        self.check_open()?;
        let (promise, ticket) = self.offloads.pools.jobs.submit(admission, job)?;
        Ok(self.continue_after(promise, Awaited::Job(ticket), done))
    }

    /// Like `offload_as`, on the threads for look-ups. Each look-up belongs to a connect, which
    /// bounds their number. A shutdown waits for the connect, not the look-up.
    pub(crate) fn look_up<R: Send + 'static>(
        &mut self,
        look_up: impl FnOnce() -> R + Send + 'static,
        done: impl FnOnce(&mut Context<S>, &mut S, io::Result<R>) + 'static,
    ) -> io::Result<OffloadId> {
        let (promise, ticket) = self.offloads.pools.look_ups.submit(Admission::Always, look_up)?;
        Ok(self.continue_after(promise, Awaited::LookUp(ticket), done))
    }

    /// Takes a look-up back, with its callback, unless it has begun. Returns whether it did.
    pub(crate) fn withdraw_look_up(&mut self, OffloadId(key): OffloadId) -> bool {
        let Offloads { pools, awaiting, .. } = &mut self.offloads;
        let Some(Awaited::LookUp(ticket)) = awaiting.get(key).map(|it| it.awaited) else {
            return false;
        };
        pools.look_ups.withdraw(ticket).is_some() && awaiting.remove(key).is_some()
    }

    /// Nobody wants the job's result any more.
    pub(crate) fn orphan_job(&mut self, OffloadId(key): OffloadId) {
        let Some(awaiting) = self.offloads.awaiting.get_mut(key) else { return };
        let Awaited::Job(ticket) = awaiting.awaited else { return };
        awaiting.awaited = Awaited::Orphan;
        self.offloads.jobs -= 1;
        if let Some(oldest) = self.offloads.pools.jobs.orphan(ticket) {
            self.count_shedding(Shedding::Job, "its channel had closed, like those of many others");
            self.discard(oldest);
        }
    }

    /// Runs `job`, which looks a name up, and resolves `resolver` with what comes of it.
    pub(crate) fn look_up_into<R: Send + 'static>(
        &mut self,
        resolver: Resolver<R>,
        job: impl FnOnce() -> io::Result<R> + Send + 'static,
    ) {
        match self.offloads.pools.look_ups.submit(Admission::Bounded, job) {
            Ok((promise, _)) => {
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
        self.continue_after(promise, Awaited::Promise, done);
        Ok(())
    }

    #[track_caller]
    fn continue_after<R: Send + 'static>(
        &mut self,
        promise: Promise<R>,
        awaited: Awaited,
        done: impl FnOnce(&mut Context<S>, &mut S, io::Result<R>) + 'static,
    ) -> OffloadId {
        let origin = Location::caller();
        let callback = Box::new(move |cx: &mut Context<S>, state: &mut S, result: AnyResult| {
            if let (true, Err(error)) = (awaited.is_a_job(), &result)
                && let Some(panic @ Error::Panicked(_)) = Error::of(error)
            {
                cx.report_panic(&origin, panic.clone());
            }
            let value = |any: Box<dyn Any + Send>| *any.downcast().expect("it was boxed as an `R`");
            done(cx, state, result.map(value));
        });
        self.offloads.jobs += usize::from(matches!(awaited, Awaited::Job(_)));
        let key = self.offloads.awaiting.insert(Awaiting { callback, origin, awaited });
        let handle = self.handle.clone();
        promise.listen(move |result| {
            let result: AnyResult = result.map(|value| Box::new(value) as _);
            // A loop that refuses this is ending, and calls the callback with an error itself.
            _ = handle.post(move |cx, state| cx.resume(key, result, state));
        });
        OffloadId(key)
    }

    fn resume(&mut self, key: Key, result: AnyResult, state: &mut S) {
        if let Some(awaiting) = self.offloads.awaiting.remove(key) {
            self.offloads.jobs -= usize::from(matches!(awaiting.awaited, Awaited::Job(_)));
            _ = self.guard(awaiting.origin, |cx| (awaiting.callback)(cx, state, result));
        }
    }

    /// Gives each waiting callback its error. Returns how many were waiting for a job.
    pub(super) fn abandon_continuations(&mut self, state: &mut S) -> usize {
        let jobs = self.offloads.awaiting.iter().filter(|(_, it)| it.awaited.is_a_job()).count();
        for key in self.offloads.awaiting.keys() {
            self.resume(key, Err(Error::ShutDown.into()), state);
        }
        jobs
    }
}
