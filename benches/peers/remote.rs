//! Work that goes to a loop from another thread.

use std::hint::{black_box, spin_loop};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;

use crate::Result;
use crate::measure::{in_slices, median_micros, micros, nanos_each, quantile, repeat};
use crate::process::Side;
use crate::servers::{netloop::one_loop, tokio::runtime};

const BATCH: usize = 1024;

/// What a loop's tasks work on.
#[derive(Default)]
pub struct Tally {
    count: u64,
    latencies: Vec<f64>,
}

type Boxed = Box<dyn FnOnce(&mut Tally) + Send>;

/// A loop on a thread of its own, which lives as long as the process.
pub trait Remote: Sync + Sized + 'static {
    /// Whether neither it nor its caller ever sleeps.
    const SPINS: bool = false;

    fn spawn() -> Result<Self>;

    fn post(&self, task: impl FnOnce(&mut Tally) + Send + 'static);

    /// Runs a task and waits for its result.
    fn ask<R: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Tally) -> R + Send + 'static,
    ) -> Result<R> {
        let (sender, mut result) = tokio::sync::oneshot::channel();
        self.post(move |tally| _ = sender.send(task(tally)));
        if Self::SPINS {
            while result.is_empty() {
                spin_loop();
            }
            return Ok(result.try_recv()?);
        }
        Ok(result.blocking_recv()?)
    }

    /// Returns a loop that is pinned apart from the caller.
    fn start() -> Result<&'static Self> {
        let remote = Box::leak(Box::new(Self::spawn()?));
        remote.ask(|_| Side::Server.pin())??;
        Side::Client(0).pin()?;
        Ok(remote)
    }
}

pub struct Netloop(netloop::LoopHandle<Tally>);

impl Remote for Netloop {
    fn spawn() -> Result<Self> {
        Ok(Netloop(Box::leak(Box::new(one_loop()?)).next().clone()))
    }

    fn post(&self, task: impl FnOnce(&mut Tally) + Send + 'static) {
        self.0.execute(move |_, tally| task(tally)).expect("a running loop");
    }

    fn ask<R: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Tally) -> R + Send + 'static,
    ) -> Result<R> {
        Ok(self.0.submit(move |_, tally| task(tally)).wait()?)
    }
}

/// A lock-free queue, and a waker that is used only if the loop may be asleep, which one that
/// `SPINS` never is.
pub struct TunedMio<const SPINS: bool = false>(
    Arc<(SegQueue<Boxed>, CachePadded<AtomicBool>)>,
    mio::Waker,
);

impl<const SPINS: bool> Remote for TunedMio<SPINS> {
    const SPINS: bool = SPINS;

    fn spawn() -> Result<Self> {
        let (mut poll, mut events) = (mio::Poll::new()?, mio::Events::with_capacity(8));
        let remote = Self(Arc::default(), mio::Waker::new(poll.registry(), mio::Token(0))?);
        let (shared, mut tally) = (Arc::clone(&remote.0), Tally::default());
        thread::spawn(move || {
            let (queue, is_asleep) = &*shared;
            loop {
                while let Some(task) = queue.pop() {
                    task(&mut tally);
                }
                if SPINS {
                    poll.poll(&mut events, Some(Duration::ZERO)).expect("a poll");
                    continue;
                }
                is_asleep.store(true, Ordering::SeqCst);
                if queue.is_empty() {
                    poll.poll(&mut events, None).expect("a wait");
                }
                is_asleep.store(false, Ordering::Relaxed);
            }
        });
        Ok(remote)
    }

    fn post(&self, task: impl FnOnce(&mut Tally) + Send + 'static) {
        let (queue, is_asleep) = &*self.0;
        queue.push(Box::new(task));
        if is_asleep.load(Ordering::SeqCst) && is_asleep.swap(false, Ordering::SeqCst) {
            self.1.wake().expect("a wake");
        }
    }
}

/// A channel to one task, which is quicker than a spawn for each.
pub struct Tokio(tokio::sync::mpsc::UnboundedSender<Boxed>, tokio::runtime::Handle);

impl Remote for Tokio {
    fn spawn() -> Result<Self> {
        let (runtime, (sender, mut tasks)) = (runtime()?, tokio::sync::mpsc::unbounded_channel());
        let remote = Tokio(sender, runtime.handle().clone());
        thread::spawn(move || {
            runtime.block_on(async {
                let (mut batch, mut tally) = (Vec::new(), Tally::default());
                while tasks.recv_many(&mut batch, BATCH).await > 0 {
                    batch.drain(..).for_each(|task| task(&mut tally));
                }
            })
        });
        Ok(remote)
    }

    fn post(&self, task: impl FnOnce(&mut Tally) + Send + 'static) {
        self.0.send(Box::new(task)).expect("a running loop");
    }
}

pub struct Calloop(calloop::channel::Sender<Boxed>);

impl Remote for Calloop {
    fn spawn() -> Result<Self> {
        let (sender, tasks) = calloop::channel::channel::<Boxed>();
        thread::spawn(move || {
            let mut event_loop = calloop::EventLoop::try_new()?;
            event_loop.handle().insert_source(tasks, |event, _, tally| {
                if let calloop::channel::Event::Msg(task) = event {
                    task(tally);
                }
            })?;
            event_loop.run(None, &mut Tally::default(), |_| {})
        });
        Ok(Calloop(sender))
    }

    fn post(&self, task: impl FnOnce(&mut Tally) + Send + 'static) {
        self.0.send(Box::new(task)).expect("a running loop");
    }
}

/// Gives the nanoseconds for each closure of `WORDS` words, until the last has run.
pub fn tasks<L: Remote, const WORDS: usize>(producers: usize) -> Result {
    let remote = L::start()?;
    in_slices(|span| {
        let produce = move |index| {
            Side::Client(index).pin()?;
            repeat(span, || {
                for _ in 0..BATCH {
                    let words = [black_box(1_u64); WORDS];
                    remote.post(move |tally| tally.count += words.iter().sum::<u64>());
                }
                Ok(())
            })
        };
        let start = Instant::now();
        let threads: Vec<_> = (0..producers).map(|i| thread::spawn(move || produce(i))).collect();
        let batches = threads.into_iter().map(|thread| thread.join().expect("a producer"));
        let count = batches.sum::<Result<f64>>()? * BATCH as f64;
        let sum = remote.ask(|tally| std::mem::take(&mut tally.count))?;
        assert_eq!(sum, count as u64 * WORDS as u64, "every task runs once");
        Ok(start.elapsed().as_nanos() as f64 / count)
    })
}

/// Gives the median microseconds from queueing a task to its start, with a task every 5 µs.
pub fn hand_off<L: Remote>() -> Result {
    let (remote, mut last) = (L::start()?, Instant::now());
    let mut post = || {
        while last.elapsed() < Duration::from_micros(5) {}
        last = Instant::now();
        remote.post(move |tally| tally.latencies.push(micros(last.elapsed())));
        Ok(())
    };
    in_slices(|span| {
        repeat(span, &mut post)?;
        remote.ask(|tally| quantile(&mut tally.latencies.drain(..).collect::<Vec<_>>(), 0.5))
    })
}

/// Gives the median microseconds to run a task and get its result.
pub fn submit<L: Remote>() -> Result {
    let remote = L::start()?;
    median_micros(|| {
        let start = Instant::now();
        assert_eq!(remote.ask(move |_| start)?, start);
        Ok(start.elapsed())
    })
}

/// Gives the nanoseconds for each hop of a message that two loops pass to and fro.
pub fn loop_to_loop<L: Remote>() -> Result {
    fn hop<L: Remote>(to: &'static L, from: &'static L, left: usize, done: mpsc::Sender<()>) {
        to.post(move |_| if left > 1 { hop(from, to, left - 1, done) } else { _ = done.send(()) });
    }
    // Both are running before `start` pins this thread.
    let near: &L = Box::leak(Box::new(L::spawn()?));
    near.ask(|_| Side::Client(0).pin())??;
    let (far, (done, finished)) = (L::start()?, mpsc::channel());
    nanos_each(BATCH, || {
        hop(near, far, BATCH, done.clone());
        Ok(finished.recv()?)
    })
}

/// Gives the nanoseconds to set a timer from another thread and cancel it.
pub fn netloop_timers() -> Result {
    let (remote, mut timers) = (Netloop::start()?, Vec::new());
    nanos_each(BATCH, || {
        timers.extend((0..BATCH).map(|_| remote.0.schedule(Duration::from_secs(60), |_, _| ())));
        remote.ask(|_| ())?;
        timers.drain(..).for_each(|timer| assert!(timer.cancel()));
        remote.ask(|_| ())
    })
}

pub fn tokio_timers() -> Result {
    let (remote, mut timers) = (Tokio::start()?, Vec::new());
    let sleep = || async { tokio::time::sleep(Duration::from_secs(60)).await };
    // Spawned tasks run in order, so this one waits for those before it.
    let catch_up = || remote.1.block_on(remote.1.spawn(async {}));
    nanos_each(BATCH, || {
        timers.extend((0..BATCH).map(|_| remote.1.spawn(sleep())));
        catch_up()?;
        timers.drain(..).for_each(|timer| timer.abort());
        Ok(catch_up()?)
    })
}
