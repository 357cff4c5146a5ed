//! Work that a loop gives itself: events, tasks, timers, offloaded jobs and connects.

use std::cell::Cell;
use std::io;
use std::os::fd::AsRawFd;
use std::task::Waker;
use std::time::{Duration, Instant};

use netloop::codec::Raw;
use netloop::{Channel, CloseReason, EventLoop, EventLoopGroup, Handler, Interest, Next, Trigger};
use nix::sys::eventfd::EventFd;
use nix::time::ClockId;
use tokio::task::{LocalSet, spawn_local, yield_now};

use crate::Result;
use crate::measure::{in_slices, mean_nanos_each, median_micros, micros, nanos_each, repeat};
use crate::process::{Server, Side};
use crate::servers::{keep_alive, tokio::runtime};

pub const BATCH: usize = 1000;
const TIMER_DELAY: Duration = Duration::from_micros(200);

/// Pins the thread, once its loop has been built.
pub fn pinned<T, E: std::error::Error + Send + Sync + 'static>(
    built: std::result::Result<T, E>,
) -> Result<T> {
    Side::Server.pin()?;
    Ok(built?)
}

/// Turns a loop whose state is a count, until that has grown by `count`.
fn count_up(event_loop: &mut EventLoop<usize>, count: usize) -> Result {
    while *event_loop.state() < count {
        event_loop.turn(None)?;
    }
    assert_eq!(std::mem::take(event_loop.state_mut()), count);
    Ok(())
}

fn event_fds() -> Result<&'static [EventFd]> {
    Ok((0..BATCH).map(|_| EventFd::new()).collect::<nix::Result<Vec<_>>>()?.leak())
}

/// Gives the nanoseconds for each event. Both loops are edge-triggered, since mio has no other
/// way, and raising the events is not timed.
fn dispatch(fds: &[EventFd], mut handle_all: impl FnMut() -> Result) -> Result {
    // A batch's microseconds are an event's nanoseconds.
    const _: () = assert!(BATCH == 1000);
    median_micros(|| {
        fds.iter().try_for_each(|fd| fd.write(1).map(drop))?;
        let start = Instant::now();
        handle_all().map(|()| start.elapsed())
    })
}

pub fn netloop_dispatch() -> Result {
    let (mut event_loop, fds) = (pinned(EventLoop::new(0))?, event_fds()?);
    for fd in fds {
        let watched = event_loop.watch(fd, Interest::READ, Trigger::Edge, |_, _, _, count| {
            *count += 1;
            Ok(Next::Keep)
        });
        watched.map_err(io::Error::from)?;
    }
    dispatch(fds, || count_up(&mut event_loop, BATCH))
}

pub fn mio_dispatch() -> Result {
    type Callback = Box<dyn FnMut(&mio::event::Event, &mut usize)>;
    let (mut poll, fds) = (pinned(mio::Poll::new())?, event_fds()?);
    let (mut events, mut handlers) =
        (mio::Events::with_capacity(1024), slab::Slab::<Callback>::new());
    for fd in fds {
        let token = mio::Token(handlers.insert(Box::new(|_, count| *count += 1)));
        let source = &mut mio::unix::SourceFd(&fd.as_raw_fd());
        poll.registry().register(source, token, mio::Interest::READABLE)?;
    }
    dispatch(fds, || {
        let mut count = 0;
        while count < BATCH {
            poll.poll(&mut events, None)?;
            events.iter().for_each(|event| handlers[event.token().0](event, &mut count));
        }
        Ok(())
    })
}

pub fn netloop_tasks() -> Result {
    let mut event_loop = pinned(EventLoop::new(0))?;
    nanos_each(BATCH, || {
        for _ in 0..BATCH {
            event_loop.execute(|_, count| *count += 1).map_err(io::Error::from)?;
        }
        count_up(&mut event_loop, BATCH)
    })
}

pub fn tokio_tasks() -> Result {
    let (runtime, set) = (pinned(runtime())?, LocalSet::new());
    let count: &Cell<usize> = Box::leak(Box::default());
    nanos_each(BATCH, || {
        set.block_on(&runtime, async {
            for _ in 1..BATCH {
                spawn_local(async move { count.set(count.get() + 1) });
            }
            assert_eq!(spawn_local(async move { count.take() + 1 }).await?, BATCH);
            Ok(())
        })
    })
}

/// Polls a future, has `complete` give it 1, and takes that.
fn await_one<E: std::fmt::Debug>(
    mut future: impl Future<Output = std::result::Result<usize, E>> + Unpin,
    complete: impl FnOnce(),
) {
    let cx = &mut std::task::Context::from_waker(Waker::noop());
    assert!(std::pin::Pin::new(&mut future).poll(cx).is_pending());
    complete();
    assert!(matches!(std::pin::Pin::new(&mut future).poll(cx), std::task::Poll::Ready(Ok(1))));
}

pub fn netloop_promises() -> Result {
    nanos_each(BATCH, || {
        for (promise, resolver) in (0..BATCH).map(|_| netloop::Promise::pair()) {
            await_one(promise, || resolver.resolve(Ok(1)));
        }
        Ok(())
    })
}

pub fn tokio_promises() -> Result {
    nanos_each(BATCH, || {
        for (sender, receiver) in (0..BATCH).map(|_| tokio::sync::oneshot::channel()) {
            await_one(receiver, || _ = sender.send(1));
        }
        Ok(())
    })
}

/// What is measured of a timer.
#[derive(Clone, Copy)]
pub enum Timing {
    Late,
    /// The CPU time to set it and wait for it.
    Spent,
}

impl Timing {
    fn measure(self, mut run_one: impl FnMut() -> Result<Duration>) -> Result {
        let cpu = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
        match self {
            Timing::Late => median_micros(run_one),
            Timing::Spent => in_slices(|span| {
                let (before, count) = (cpu()?, repeat(span, || run_one().map(drop))?);
                Ok(micros(cpu()? - before) / count)
            }),
        }
    }
}

pub fn netloop_lateness(timing: Timing) -> Result {
    let mut event_loop = pinned(EventLoop::new(None))?;
    timing.measure(|| {
        let due = Instant::now() + TIMER_DELAY;
        event_loop.schedule_at(due, move |_, late| *late = Some(lateness(due)));
        while event_loop.state().is_none() {
            event_loop.turn(None)?;
        }
        Ok(event_loop.state_mut().take().unwrap_or_default())
    })
}

pub fn tokio_lateness(timing: Timing) -> Result {
    let runtime = pinned(runtime())?;
    timing.measure(|| {
        runtime.block_on(async {
            let due = Instant::now() + TIMER_DELAY;
            tokio::time::sleep_until(due.into()).await;
            Ok(lateness(due))
        })
    })
}

pub fn calloop_lateness(timing: Timing) -> Result {
    let mut event_loop = pinned(calloop::EventLoop::try_new())?;
    timing.measure(|| {
        let (timer, mut late) = (calloop::timer::Timer::from_duration(TIMER_DELAY), None);
        let inserted = event_loop.handle().insert_source(timer, |due, _, late| {
            *late = Some(lateness(due));
            calloop::timer::TimeoutAction::Drop
        });
        inserted.map_err(|refused| refused.error)?;
        while late.is_none() {
            event_loop.dispatch(None, &mut late)?;
        }
        Ok(late.unwrap_or_default())
    })
}

fn lateness(due: Instant) -> Duration {
    Instant::now().checked_duration_since(due).expect("a timer is never early")
}

/// What is done to each pending timer in turn.
#[derive(Clone, Copy)]
pub enum Churn {
    /// It is cancelled, and another is set.
    Replace,
    /// It is put off, as a timeout is by traffic.
    Reset,
}

/// Returns delays of one to two times `shortest`.
fn delays(shortest: Duration) -> impl FnMut() -> Duration {
    let (mut random, millis) = (fastrand::Rng::with_seed(1), shortest.as_millis() as u64);
    move || Duration::from_millis(random.u64(millis..2 * millis))
}

/// A step goes through every timer, so that it includes any sweep of the cancelled ones.
fn churn_all<T>(timers: &mut [T], mut churn: impl FnMut(&mut [T]) -> Result) -> Result {
    mean_nanos_each(timers.len(), || timers.chunks_mut(BATCH).try_for_each(&mut churn))
}

/// The loop turns after each batch, so that work which is put off is counted too.
pub fn netloop_churn(pending: usize, shortest: Duration, churn: Churn) -> Result {
    let (mut event_loop, mut delay) = (pinned(EventLoop::new(()))?, delays(shortest));
    let mut timers: Vec<_> =
        (0..pending).map(|_| event_loop.schedule(delay(), |_, _| ())).collect();
    churn_all(&mut timers, |batch| {
        let later = Instant::now() + 2 * shortest;
        for timer in batch {
            match churn {
                Churn::Reset => assert!(event_loop.reset_timer_at(*timer, later)),
                Churn::Replace => {
                    assert!(event_loop.cancel_timer(*timer));
                    *timer = event_loop.schedule(delay(), |_, _| ());
                }
            }
        }
        Ok(event_loop.turn(Some(Duration::ZERO)).map(drop)?)
    })
}

/// A timer is a bare `Sleep`, without a task, and a new one reuses the old one's memory.
pub fn tokio_churn(pending: usize, shortest: Duration, churn: Churn) -> Result {
    let (runtime, mut delay) = (pinned(runtime())?, delays(shortest));
    let (_entered, cx) = (runtime.enter(), &mut std::task::Context::from_waker(Waker::noop()));
    let mut timers: Vec<_> = (0..pending).map(|_| Box::pin(tokio::time::sleep(delay()))).collect();
    // The first poll is what sets it.
    timers.iter_mut().for_each(|timer| assert!(timer.as_mut().poll(cx).is_pending()));
    churn_all(&mut timers, |batch| {
        let later = (Instant::now() + 2 * shortest).into();
        for timer in batch {
            match churn {
                Churn::Reset => timer.as_mut().reset(later),
                Churn::Replace => {
                    timer.set(tokio::time::sleep(delay()));
                    assert!(timer.as_mut().poll(cx).is_pending());
                }
            }
        }
        runtime.block_on(yield_now());
        Ok(())
    })
}

/// Nothing is pinned, for the pool's threads would inherit the core.
pub fn netloop_offload(at_once: usize) -> Result {
    let mut event_loop = EventLoop::new(0)?;
    nanos_each(at_once, || {
        for _ in 0..at_once {
            event_loop.offload(|| 1, |_, count, one| *count += one.expect("a job's result"))?;
        }
        count_up(&mut event_loop, at_once)
    })
}

pub fn tokio_offload(at_once: usize) -> Result {
    let (runtime, mut jobs) = (runtime()?, Vec::new());
    nanos_each(at_once, || {
        runtime.block_on(async {
            jobs.extend((0..at_once).map(|_| tokio::task::spawn_blocking(|| 1)));
            for job in jobs.drain(..) {
                assert_eq!(job.await?, 1);
            }
            Ok(())
        })
    })
}

/// Starts four loops, runs four tasks, and stops.
pub fn netloop_group() -> Result {
    median_micros(|| {
        let (start, group) = (Instant::now(), EventLoopGroup::builder().threads(4).build()?);
        group.submit_to_all(|_, _| ()).into_iter().try_for_each(|task| task.wait())?;
        drop(group);
        Ok(start.elapsed())
    })
}

pub fn tokio_group() -> Result {
    median_micros(|| {
        let start = Instant::now();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build()?;
        [(); 4]
            .map(|()| runtime.spawn(async {}))
            .into_iter()
            .try_for_each(|task| runtime.block_on(task))?;
        drop(runtime);
        Ok(start.elapsed())
    })
}

/// Four runtimes of one thread, which like a group have a selector each.
pub fn tokio_runtimes() -> Result {
    median_micros(|| {
        let (start, mut running) = (Instant::now(), Vec::new());
        for _ in 0..4 {
            let (runtime, (stop, stopped)) = (runtime()?, tokio::sync::oneshot::channel::<()>());
            let (task, handle) = (runtime.spawn(async {}), runtime.handle().clone());
            let thread = std::thread::spawn(move || runtime.block_on(stopped));
            running.push((task, handle, stop, thread));
        }
        running.iter_mut().try_for_each(|(task, handle, ..)| handle.block_on(task))?;
        // Dropping each `stop` ends its runtime.
        let threads: Vec<_> = running.into_iter().map(|(.., thread)| thread).collect();
        threads.into_iter().for_each(|thread| assert!(thread.join().is_ok()));
        Ok(start.elapsed())
    })
}

const CONNECTS_AT_ONCE: usize = 32;

/// Gives the nanoseconds to connect to another process, exchange a byte and close.
fn connects(mut batch: impl FnMut(std::net::SocketAddr) -> Result) -> Result {
    let server = Server::start(["--serve", "ping-pong", "64 B", "tuned mio"])?;
    let address = server.address.parse()?;
    nanos_each(CONNECTS_AT_ONCE, || batch(address))
}

pub fn netloop_connects() -> Result {
    struct Visit;

    impl Handler<usize> for Visit {
        type Codec = Raw;

        fn on_open(&mut self, ch: &mut Channel<[u8], usize>, _: &mut usize) -> io::Result<()> {
            ch.write(b"x")
        }

        fn on_read(
            &mut self,
            ch: &mut Channel<[u8], usize>,
            _: &mut usize,
            data: &[u8],
        ) -> io::Result<()> {
            assert_eq!(data, b"x");
            ch.close();
            Ok(())
        }

        fn on_close(&mut self, _: &mut Channel<[u8], usize>, count: &mut usize, why: CloseReason) {
            assert!(matches!(why, CloseReason::Finished), "{why}");
            *count += 1;
        }
    }

    let mut event_loop = EventLoop::new(0)?;
    connects(|address| {
        (0..CONNECTS_AT_ONCE)
            .try_for_each(|_| event_loop.connect(address, Raw, Visit).map(drop))?;
        count_up(&mut event_loop, CONNECTS_AT_ONCE)
    })
}

pub fn tokio_connects() -> Result {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let runtime = runtime()?;
    connects(|address| {
        let visit = || async move {
            let mut stream = tokio::net::TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            socket2::SockRef::from(&stream).set_tcp_keepalive(&keep_alive())?;
            stream.write_u8(b'x').await?;
            // netloop's close, too, sends its FIN and waits for the peer's.
            let byte = stream.read_u8().await?;
            stream.shutdown().await?;
            stream.read(&mut [0]).await.map(|_| byte)
        };
        runtime.block_on(async {
            for visit in [(); CONNECTS_AT_ONCE].map(|()| tokio::spawn(visit())) {
                assert_eq!(visit.await??, b'x');
            }
            Ok(())
        })
    })
}
