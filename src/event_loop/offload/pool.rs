//! Threads for blocking jobs. They start on demand, up to a bound, and end after idling.
//!
//! A job whose result nobody wants any more is an *orphan*. Orphans run after the other jobs, on at
//! most half of the threads.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use slab::Slab;

use crate::error::{Describe, Error};
use crate::promise::Promise;
use crate::sync::{Condvar, Mutex, lock, wait_while};
use crate::{sys, unwind};

const IDLE_LIFETIME: Duration = Duration::from_secs(30);

/// Past this many waiting orphans, the oldest is dropped.
const MOST_ORPHANS: usize = 256;

/// Names a job that was submitted.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

/// Does the work, calls its argument, and only then reports the result. So by the time that anyone
/// knows of the result, the thread no longer counts as held by user code.
pub(super) type Job = Box<dyn FnOnce(&dyn Fn()) + Send>;

struct Worker {
    thread: JoinHandle<()>,
    in_user_code: bool,
}

#[derive(Default)]
struct State {
    jobs: BTreeMap<Ticket, Job>,
    last_ticket: Ticket,
    orphans: VecDeque<Job>,
    /// How many more orphans may start now.
    threads_for_orphans: usize,
    workers: Slab<Worker>,
    /// Workers that will look at `jobs` without running user code first.
    free: usize,
    /// Those of them that are asleep.
    sleeping: usize,
    closed: bool,
}

impl State {
    fn may_start_an_orphan(&self) -> bool {
        !self.orphans.is_empty() && self.threads_for_orphans > 0
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kinship {
    Wanted,
    Orphan,
}

struct Inner {
    state: Mutex<State>,
    work_came: Condvar,
}

pub(crate) struct Pool {
    inner: Arc<Inner>,
    max_threads: usize,
    max_pending: usize,
}

/// Whether a job counts against the bound on waiting jobs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    Bounded,
    /// For a job whose channel waits for it, which bounds such jobs at one for each channel.
    Always,
}

impl Pool {
    pub(crate) fn new(max_threads: usize, max_pending: usize) -> Pool {
        let state = State { threads_for_orphans: max_threads.div_ceil(2), ..State::default() };
        let inner = Arc::new(Inner { state: Mutex::new(state), work_came: Condvar::new() });
        Pool { inner, max_threads, max_pending }
    }

    pub(super) fn submit<R: Send + 'static>(
        &self,
        admission: Admission,
        job: impl FnOnce() -> R + Send + 'static,
    ) -> io::Result<(Promise<R>, Ticket)> {
        let mut state = lock(&self.inner.state);
        if admission == Admission::Bounded && state.jobs.len() >= self.max_pending {
            return Err(Error::QueueFull).describe("offload a job");
        }
        if state.jobs.len() >= state.free && state.workers.len() < self.max_threads {
            match self.spawn(&mut state) {
                // A failed spawn matters only if there is no other thread to run the job.
                Err(error) if state.workers.is_empty() => return Err(error),
                _ => {}
            }
        }
        let (promise, resolver) = Promise::new(None);
        state.last_ticket.0 += 1;
        let ticket = state.last_ticket;
        state.jobs.insert(
            ticket,
            Box::new(move |left_user_code| {
                let result = unwind::catch(job);
                left_user_code();
                resolver.resolve(result.map_err(io::Error::from));
            }),
        );
        let wake = state.sleeping > 0 && state.jobs.len() > state.free - state.sleeping;
        drop(state);
        if wake {
            self.inner.work_came.notify_one();
        }
        Ok((promise, ticket))
    }

    /// Takes a job back, unless it has begun.
    pub(super) fn withdraw(&self, ticket: Ticket) -> Option<Job> {
        lock(&self.inner.state).jobs.remove(&ticket)
    }

    /// Makes an orphan of a job, unless it has begun. Returns one that must go to make room.
    pub(super) fn orphan(&self, ticket: Ticket) -> Option<Job> {
        let mut state = lock(&self.inner.state);
        let job = state.jobs.remove(&ticket)?;
        state.orphans.push_back(job);
        if state.orphans.len() > MOST_ORPHANS { state.orphans.pop_front() } else { None }
    }

    fn spawn(&self, state: &mut State) -> io::Result<()> {
        let (inner, slot) = (Arc::clone(&self.inner), state.workers.vacant_key());
        let builder = thread::Builder::new().name("netloop-offload".into());
        let thread = builder.spawn(move || inner.work(slot)).describe("start an offload thread")?;
        state.workers.insert(Worker { thread, in_user_code: false });
        state.free += 1;
        Ok(())
    }
}

impl Inner {
    fn work(&self, slot: usize) {
        // The loop that started this thread may be pinned.
        sys::thread::unpin();
        while let Some((job, kinship)) = self.next_job(slot) {
            // Only a result's destructor is left to panic.
            unwind::catch_and_log("an offloaded job", || {
                job(&|| self.leave_user_code(slot, kinship))
            });
        }
    }

    fn next_job(&self, slot: usize) -> Option<(Job, Kinship)> {
        let mut state = lock(&self.state);
        state.sleeping += 1;
        state = wait_while(&self.work_came, state, IDLE_LIFETIME, |state| {
            state.jobs.is_empty() && !state.may_start_an_orphan() && !state.closed
        });
        state.sleeping -= 1;
        state.free -= 1;
        let job = match state.jobs.pop_first() {
            Some((_, job)) => Some((job, Kinship::Wanted)),
            None if state.may_start_an_orphan() => {
                state.threads_for_orphans -= 1;
                state.orphans.pop_front().map(|job| (job, Kinship::Orphan))
            }
            None => None,
        };
        match (&job, state.workers.get_mut(slot)) {
            (Some(_), Some(worker)) => worker.in_user_code = true,
            _ => _ = state.workers.try_remove(slot),
        }
        job
    }

    fn leave_user_code(&self, slot: usize, kinship: Kinship) {
        let mut state = lock(&self.state);
        state.free += 1;
        state.threads_for_orphans += usize::from(kinship == Kinship::Orphan);
        if let Some(worker) = state.workers.get_mut(slot) {
            worker.in_user_code = false;
        }
    }
}

impl Drop for Pool {
    /// Drops the jobs that have not begun. A running job cannot be stopped, and waiting for it would
    /// defeat the shutdown's timeout, so its thread is left to end by itself.
    fn drop(&mut self) {
        let mut state = lock(&self.inner.state);
        state.closed = true;
        let (jobs, workers) = (std::mem::take(&mut state.jobs), std::mem::take(&mut state.workers));
        let orphans = std::mem::take(&mut state.orphans);
        drop(state);
        self.inner.work_came.notify_all();
        for job in jobs.into_values().chain(orphans) {
            unwind::catch_and_log("a destructor", || drop(job));
        }
        for (_, worker) in workers.into_iter().filter(|(_, worker)| !worker.in_user_code) {
            _ = worker.thread.join();
        }
    }
}
