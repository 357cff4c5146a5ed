//! The queues through which other threads give a loop work, and the waking that goes with it.

use std::io;
use std::task::Waker;

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;

use super::gate::{Barred, Gate, Pass, Room};
use super::queue::{Queue, WhenFull};
use super::task::Task;
use crate::current::{self, LoopId};
use crate::error::{Error, Rejected};
use crate::event_loop::clock::Time;
use crate::spin::{SPIN_WINDOW, spin_while};
use crate::sync::{Mutex, lock};

/// Work that is due now.
pub(super) const AT_ONCE: Time = Time(0);

/// The library's own messages that may wait unseen before the loop is woken for them.
const UNSEEN_MESSAGES: usize = 128;

/// Starts a loop's thread, in two steps so that several starts can overlap.
pub(crate) trait Start: Send {
    fn begin(&mut self);

    /// Begins if need be, and waits until the loop exists. After a failure it can begin again.
    fn finish(&mut self) -> io::Result<()>;

    /// Finishes a start that has begun, and returns whether there now is a loop.
    fn has_succeeded(&mut self) -> bool;
}

type Starter = Box<dyn Start>;

pub(crate) struct Inbox<S: 'static> {
    /// Written by every producer, so it has a cache line to itself.
    gate: CachePadded<Gate<Starter>>,
    pub(super) tasks: Queue<S>,
    /// The library's own: never refused for room, because each kind is bounded at its source.
    pub(super) messages: SegQueue<Task<S>>,
    pub(super) room: CachePadded<Room>,
    pub(super) when_full: WhenFull<S>,
    /// Replaced with the selector, and dropped with it, so handles keep no descriptor open.
    waker: Mutex<Option<Waker>>,
    owner: LoopId,
}

impl<S> Inbox<S> {
    /// Without a starter, the loop counts as started.
    pub(crate) fn new(
        owner: LoopId,
        tasks: Queue<S>,
        when_full: WhenFull<S>,
        waker: Waker,
        starter: Option<Starter>,
    ) -> Inbox<S> {
        Inbox {
            gate: CachePadded::new(Gate::new(starter)),
            tasks,
            messages: SegQueue::new(),
            room: CachePadded::new(Room::new()),
            when_full,
            waker: Mutex::new(Some(waker)),
            owner,
        }
    }

    pub(crate) fn set_waker(&self, waker: Option<Waker>) {
        *lock(&self.waker) = waker;
    }

    /// Whether the loop has started, and has not closed.
    pub(crate) fn is_open(&self) -> bool {
        self.gate.is_open()
    }

    #[inline]
    fn enter(&self) -> io::Result<Pass<'_, Starter>> {
        self.gate.enter().or_else(|barred| self.start_and_enter(barred))
    }

    #[cold]
    fn start_and_enter(&self, barred: Barred) -> io::Result<Pass<'_, Starter>> {
        if barred == Barred::Unstarted {
            // The caller is the state's factory, and would wait for itself to return.
            if current::owns(self.owner) {
                return Err(Error::WouldDeadlock.into());
            }
            self.gate.start(|starter| starter.finish())?;
        }
        self.gate.enter().map_err(|_| Error::ShutDown.into())
    }

    /// Sets the thread going, and does not wait for it.
    pub(crate) fn begin_start(&self) {
        if !self.gate.is_open() && !current::owns(self.owner) {
            self.gate.prepare(|starter| starter.begin());
        }
    }

    /// For the loop's own thread, once it has reported its start. A message may be waiting for its first turn, and
    /// what that posts must not be refused because the starting thread has yet to open the gate.
    pub(crate) fn await_opening(&self) {
        _ = self.gate.start(|starter| starter.finish());
    }

    pub(crate) fn start(&self) -> io::Result<()> {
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
        // If the queue is full, wake the loop at once: a queue full of lazy tasks would otherwise stay full.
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

    /// Like `post`, but the caller must wake the loop later.
    #[inline]
    pub(super) fn post_unannounced(&self, message: Task<S>) -> Result<(), Rejected<Task<S>>> {
        match self.enter() {
            Ok(_pass) => {
                self.messages.push(message);
                Ok(())
            }
            Err(error) => Err(Rejected::new(error, message)),
        }
    }

    /// Has the loop look at its queues by `due`.
    pub(crate) fn wake_by(&self, due: Time) {
        if let Ok(pass) = self.enter() {
            self.leave(pass, due);
        }
    }

    /// Queues a message that does not start the loop. It is never run if the loop does not start, or
    /// has ended.
    pub(crate) fn leave_message(&self, message: Task<S>) {
        self.messages.push(message);
        self.wake();
    }

    /// Closes the inbox of a loop that has not started. Returns `false` if it has.
    pub(crate) fn close_unstarted(&self) -> bool {
        self.gate.close_unstarted(|starter| starter.has_succeeded()).is_some()
    }

    /// Admits nothing more. When it returns, the queues hold all that was ever admitted.
    pub(crate) fn close(&self) {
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
    pub(crate) fn has_work(&self) -> bool {
        self.tasks.batch().len() > 0 || !self.messages.is_empty()
    }

    /// How many tasks and messages are waiting.
    pub(crate) fn len(&self) -> usize {
        self.tasks.batch().len() + self.messages.len()
    }

    /// Tells producers that the loop sleeps until `deadline`. It must look for work after this.
    pub(crate) fn announce_sleep(&self, deadline: Time) {
        self.gate.announce_sleep(deadline.0);
    }

    /// Returns whether another thread ended the sleep.
    pub(crate) fn announce_awake(&self) -> bool {
        self.gate.announce_awake()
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
