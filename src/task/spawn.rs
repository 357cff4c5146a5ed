//! Starting futures, and what any of them can ask of its loop.

use std::any::{Any, type_name};
use std::future::poll_fn;
use std::io;
use std::panic::Location;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use async_task::WithInfo;

use super::executor::{self, Executor, Stage};
use super::home::{Home, away_from_home, schedule};
use super::join::JoinHandle;
use super::supervised::{HAS_CANCELLED, Supervised, report_panic};
use super::waiters::Arrival;
use crate::error::Error;
use crate::event_loop::{Context, EventLoop, LoopHandle, OffloadId, Origin};
use crate::group::GroupHandle;
use crate::promise::{Cancellable, Promise};
use crate::unwind;

impl Executor {
    #[inline]
    pub(super) fn spawn<F: Future + 'static>(
        &self,
        future: F,
        origin: Origin,
    ) -> JoinHandle<F::Output> {
        if self.stage() == Stage::Ended {
            return JoinHandle { task: None };
        }
        let builder = async_task::Builder::new().metadata(Arc::clone(self.home()));
        let (runnable, task) =
            builder.spawn_local(|_| Supervised::new(future, origin), WithInfo(schedule));

        self.push(runnable, false);
        JoinHandle { task: Some(task.fallible()) }
    }
}

/// Starts another future on this future's loop. A callback uses [`Context::spawn`], and another thread
/// [`LoopHandle::spawn`].
#[inline]
#[track_caller]
pub fn spawn<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
    Executor::expect_current().spawn(future, Location::caller())
}

impl<S> Context<S> {
    /// Starts a future on this loop, after the current callback. No full queue refuses it.
    #[inline]
    #[track_caller]
    pub fn spawn<F: Future + 'static>(&mut self, future: F) -> JoinHandle<F::Output> {
        let executor = Executor::of(self);
        let handle = executor.spawn(future, Location::caller());
        executor.queue_run(self, false);
        handle
    }
}

impl<S> EventLoop<S> {
    /// Runs the loop until `future` has finished. The loop can be run again afterwards.
    ///
    /// # Errors
    ///
    /// The future panics, or the loop ends first.
    #[track_caller]
    pub fn block_on<F: Future + 'static>(&mut self, future: F) -> io::Result<F::Output> {
        let handle = self.spawn(future);
        while !handle.is_finished() && self.turn(None)? {}
        handle.wait()
    }
}

impl Cancellable for Arrival {
    fn cancel(self: Arc<Self>) {
        HAS_CANCELLED.set(true);
        self.announce();
    }
}

impl<S> LoopHandle<S> {
    /// Starts the future that `make` returns on this loop, so the future need not be `Send`. It travels as
    /// [`submit`](Self::submit)'s task does. Cancelling the promise, at any time, drops the future and
    /// resets its streams.
    ///
    /// ```
    /// use std::{rc::Rc, time::Duration};
    ///
    /// let group = netloop::EventLoopGroup::new()?;
    /// let answer = group.spawn(|| async {
    ///     let local = Rc::new(42);
    ///     netloop::task::sleep(Duration::from_millis(1)).await;
    ///     *local
    /// });
    /// assert_eq!(answer.wait()?, 42);
    /// # std::io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn spawn<F>(&self, make: impl FnOnce() -> F + Send + 'static) -> Promise<F::Output>
    where
        F: Future<Output: Send> + 'static,
    {
        let ((promise, resolver), origin) = (Promise::new(Some(self.id())), Location::caller());
        let queued = self.execute(move |cx, _| {
            let cancellation = Arc::new(Arrival::default());
            if !resolver.on_cancel(Arc::clone(&cancellation) as _) {
                cancellation.announce();
            }
            let future = async move {
                let (mut work, mut cancelled) =
                    (Box::pin(async { make().await }), pin!(cancellation.take()));
                let outcome = poll_fn(|task| match cancelled.as_mut().poll(task) {
                    Poll::Ready(()) => Poll::Ready(Err(Error::Cancelled)),
                    Poll::Pending => unwind::catch(|| work.as_mut().poll(task))?.map(Ok),
                });
                let outcome = outcome.await;
                match &outcome {
                    Ok(_) => {}
                    Err(panic @ Error::Panicked(_)) => report_panic(origin, panic.clone()),
                    Err(cause) => {
                        Executor::expect_current().abandon(&cause.clone().into(), || drop(work))
                    }
                }
                resolver.resolve(outcome.map_err(io::Error::from));
            };
            let executor = Executor::of(cx);
            executor.spawn(future, origin);
            executor.queue_run(cx, false);
        });
        promise.unless_refused(queued)
    }
}

impl<S> GroupHandle<S> {
    /// [`LoopHandle::spawn`] on the next loop.
    #[track_caller]
    pub fn spawn<F>(&self, make: impl FnOnce() -> F + Send + 'static) -> Promise<F::Output>
    where
        F: Future<Output: Send> + 'static,
    {
        self.next().spawn(make)
    }
}

/// Runs `call` with this future's loop and its state, as a callback would have them.
///
/// ```
/// let mut event_loop = netloop::EventLoop::new(0_u32)?;
/// event_loop.block_on(async { netloop::task::with_loop(|_, count: &mut u32| *count += 1) })?;
/// assert_eq!(*event_loop.state(), 1);
/// # std::io::Result::Ok(())
/// ```
///
/// # Panics
///
/// The loop's state is not an `S`, or this is inside another such call.
#[track_caller]
pub fn with_loop<S: 'static, R>(call: impl FnOnce(&mut Context<S>, &mut S) -> R) -> R {
    let executor = Executor::expect_current();
    let result = executor.with_host(|host| {
        let cx = (host as &mut dyn Any).downcast_mut()?;
        executor.with_state(|state| Some(call(cx, state.downcast_mut()?)))?
    });
    match result {
        Some(Some(result)) => result,
        Some(None) => panic!("this loop's state is not a {}", type_name::<S>()),
        None => panic!("{}", away_from_home()),
    }
}

/// Lets the loop's other work go first. Streams and sockets do that by themselves, once the time slice is spent.
pub async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|task| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        task.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Waits until a shutdown has reached this loop, and the input that had arrived has been delivered, unless a pause or
/// a rate holds it. The shutdown waits for every future, so one that would run for ever must watch this.
pub async fn draining() {
    let home = Arc::clone(Executor::expect_current().home());
    let is_serving = || Executor::expect_current().stage() == Stage::Serving;
    home.until_drain.until(|_| if is_serving() { Poll::Pending } else { Poll::Ready(()) }).await;
}

/// A job whose result is still wanted.
struct AwaitedJob(Arc<Home>, OffloadId);

impl Drop for AwaitedJob {
    fn drop(&mut self) {
        let job = self.1;
        self.0.soon(move |host, _| host.orphan_job(job));
    }
}

/// Runs `job`, which may block, on the offload pool. If this future is dropped before the job has begun, the job waits
/// behind all others and may never run.
///
/// # Errors
///
/// The job panics, the pool's queue is full, or the loop ends first.
pub async fn offload<R: Send + 'static>(job: impl FnOnce() -> R + Send + 'static) -> io::Result<R> {
    poll_fn(|task| executor::poll_step(task)).await;
    let (promise, resolver) = Promise::pair();
    let home = Home::current()?;
    let id = home.with_host(|host, _| host.offload(Box::new(|| Box::new(job())), resolver))??;
    let _awaited = AwaitedJob(home, id);
    Ok(*promise.await?.downcast().map_err(|_| Error::Cancelled)?)
}
