//! The part of a loop that other threads reach, and how work gets through it.

use std::any::Any;
use std::io;
use std::sync::atomic::AtomicU8;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::Duration;

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;

use super::clock::{Clock, Time};
use super::current::{self, LoopId};
use super::gate::{Barred, Gate, Pass, Room};
use super::lifecycle::Lifecycle;
use super::metrics::Metrics;
use super::starter::Starter;
use super::strategy::{SPIN_WINDOW, spin_while};
use super::task_queue::Queue;
use super::{LoopOptions, Rejected, Task, WhenFull};
use crate::Error;
use crate::sync::{Mutex, Ordering, lock};

/// Work that is due now.
pub(super) const AT_ONCE: Time = Time(0);

/// The library's own messages that may wait unseen before the loop is woken for them.
const UNSEEN_MESSAGES: usize = 128;

/// The group that a loop belongs to.
pub(crate) trait Parent: Any + Send + Sync {
    /// One loop cannot go on, so none may.
    fn fail(&self, cause: &io::Error);

    /// Shuts every loop down, for a signal that `heard_by` has had.
    fn stop_for_signal(&self, heard_by: LoopId, timeout: Duration);
}

pub(super) struct Shared<S: 'static> {
    /// Written by every producer, so it has a cache line to itself.
    pub(super) gate: CachePadded<Gate<Starter>>,
    pub(super) tasks: Queue<S>,
    /// The library's own: never refused for room, because each kind is bounded at its source.
    pub(super) messages: SegQueue<Task<S>>,
    pub(super) room: CachePadded<Room>,
    pub(super) metrics: CachePadded<Metrics>,
    pub(super) when_full: WhenFull<S>,
    /// Replaced with the selector, and dropped with it, so handles keep no descriptor open.
    waker: Mutex<Option<Waker>>,
    pub(super) id: LoopId,
    pub(super) index: usize,
    pub(super) name: String,
    pub(super) clock: Clock,
    pub(super) io_ratio: AtomicU8,
    pub(super) lifecycle: Lifecycle,
    pub(super) parent: OnceLock<Weak<dyn Parent>>,
}

impl<S> Shared<S> {
    pub(super) fn new(
        options: &LoopOptions<S>,
        (index, name): (usize, String),
        clock: Clock,
        waker: Waker,
        starter: Option<Starter>,
    ) -> Shared<S> {
        Shared {
            lifecycle: Lifecycle::new(starter.is_none()),
            gate: CachePadded::new(Gate::new(starter)),
            tasks: options.make_queue(),
            messages: SegQueue::new(),
            room: CachePadded::new(Room::new()),
            metrics: CachePadded::default(),
            when_full: options.when_full.clone(),
            waker: Mutex::new(Some(waker)),
            id: LoopId::next(),
            index,
            name,
            clock,
            io_ratio: AtomicU8::new(options.io_ratio),
            parent: OnceLock::new(),
        }
    }

    pub(super) fn set_waker(&self, waker: Option<Waker>) {
        *lock(&self.waker) = waker;
    }

    pub(super) fn parent(&self) -> Option<Arc<dyn Parent>> {
        self.parent.get()?.upgrade()
    }

    #[inline]
    fn enter(&self) -> io::Result<Pass<'_, Starter>> {
        self.gate.enter().or_else(|barred| self.start_and_enter(barred))
    }

    #[cold]
    fn start_and_enter(&self, barred: Barred) -> io::Result<Pass<'_, Starter>> {
        if barred == Barred::Unstarted {
            // The state's factory would be waiting for its own end.
            if current::owns(self.id) {
                return Err(Error::WouldDeadlock.into());
            }
            self.gate.start(Starter::finish)?;
        }
        self.gate.enter().map_err(|_| Error::ShutDown.into())
    }

    /// Sets the thread going, and does not wait for it.
    pub(super) fn begin_start(&self) {
        if !self.gate.is_open() && !current::owns(self.id) {
            self.gate.prepare(Starter::begin);
        }
    }

    pub(super) fn start(&self) -> io::Result<()> {
        self.enter().map(drop)
    }

    #[inline]
    fn leave(&self, pass: Pass<'_, Starter>, due: Time) {
        if pass.leave(due.0) {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        if let Some(waker) = &*lock(&self.waker) {
            waker.wake_by_ref();
        }
    }

    /// Queues a task that must be looked at by `due`, without waiting for room.
    #[inline]
    pub(super) fn offer(&self, task: Task<S>, due: Time) -> Result<(), Refused<S>> {
        let pushed = match &self.tasks {
            // A pass would double the cost of a task, and `close` seals the ring.
            Queue::Ring(ring) if self.gate.is_open() => ring.push(task),
            _ => Err(task),
        };
        match pushed {
            Ok(()) if self.gate.must_wake_after_update(due.0) => self.wake(),
            Ok(()) => {}
            Err(task) => return self.offer_with_pass(task, due),
        }
        Ok(())
    }

    #[inline(never)]
    fn offer_with_pass(&self, task: Task<S>, due: Time) -> Result<(), Refused<S>> {
        let pass = match self.enter() {
            Ok(pass) => pass,
            Err(error) => return Err(Refused::Barred(Rejected::new(error, task))),
        };
        let pushed = self.tasks.push(task);
        // A queue full of lazy tasks would otherwise stay full.
        self.leave(pass, if pushed.is_ok() { due } else { AT_ONCE });
        pushed.map_err(Refused::Full)
    }

    pub(super) fn offer_until_room(&self, task: Task<S>, due: Time) -> Result<(), Refused<S>> {
        // Taking each slot as it is freed would fight the loop for every cache line.
        spin_while(SPIN_WINDOW, || true);
        let mut task = Some(task);
        let mut attempt = || match self.offer(task.take()?, due) {
            Err(Refused::Full(back)) => {
                task = Some(back);
                None
            }
            answer => Some(answer),
        };
        // The first attempt is made without the room's lock.
        attempt().unwrap_or_else(|| self.room.wait_for(attempt))
    }

    /// Queues one of the library's own messages.
    pub(super) fn post(&self, message: Task<S>, due: Time) -> Result<(), Rejected<Task<S>>> {
        match self.enter() {
            Ok(pass) => {
                self.messages.push(message);
                let many = due != AT_ONCE && self.messages.len() > UNSEEN_MESSAGES;
                self.leave(pass, if many { AT_ONCE } else { due });
                Ok(())
            }
            Err(error) => Err(Rejected::new(error, message)),
        }
    }

    /// Admits nothing more. When it returns, the queues hold all that was ever admitted.
    pub(super) fn close(&self) {
        self.gate.close();
        if let Queue::Ring(ring) = &self.tasks {
            ring.seal(Task::plug, |task| {
                if !task.run.is_spent() {
                    self.messages.push(task);
                }
            });
        }
        self.room.announce();
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        self.tasks.batch().len() > 0 || !self.messages.is_empty()
    }

    #[cold]
    pub(super) fn count_rejection<T>(&self, rejected: Rejected<T>) -> Rejected<T> {
        self.metrics.rejections.fetch_add(1, Ordering::Relaxed);
        rejected
    }
}

pub(super) enum Refused<S: 'static> {
    Full(Task<S>),
    Barred(Rejected<Task<S>>),
}

impl<S> From<Refused<S>> for Rejected<Task<S>> {
    fn from(refused: Refused<S>) -> Self {
        match refused {
            Refused::Full(task) => Rejected::new(Error::QueueFull, task),
            Refused::Barred(rejected) => rejected,
        }
    }
}
