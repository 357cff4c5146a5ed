//! Tasks and timers from other threads, with a count of how often each must have run.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use netloop::{LoopHandle, Scheduled};

use crate::common::resolve;

/// What one thread has given to one loop.
pub struct Work {
    target: LoopHandle,
    accepted: usize,
    ran: Arc<AtomicUsize>,
    timers: Vec<(Scheduled<()>, Arc<AtomicUsize>)>,
}

impl Work {
    pub fn new(target: &LoopHandle) -> Work {
        Work { target: target.clone(), accepted: 0, ran: Arc::default(), timers: Vec::new() }
    }

    /// Returns whether the task was accepted.
    pub fn add_task(&mut self) -> bool {
        let (number, ran) = (self.accepted, Arc::clone(&self.ran));
        let outcome = self.target.execute(move |_, _| assert_eq!(ran.fetch_add(1, SeqCst), number));
        self.accepted += usize::from(outcome.is_ok());
        outcome.is_ok()
    }

    pub fn add_timer(&mut self, delay: Duration) {
        let (due, runs) = (Instant::now() + delay, Arc::new(AtomicUsize::new(0)));
        let counter = Arc::clone(&runs);
        let timer = self.target.schedule(delay, move |_, _| {
            assert!(Instant::now() >= due, "a timer has fired early");
            counter.fetch_add(1, SeqCst);
        });
        self.timers.push((timer, runs));
    }

    pub fn cancel_last_timer(&mut self) {
        self.timers.last().into_iter().for_each(|(timer, _)| _ = timer.cancel());
    }

    pub fn has_settled(&self) -> bool {
        self.ran.load(SeqCst) == self.accepted && self.timers.iter().all(|(t, _)| t.is_resolved())
    }

    /// Waits for the timers, and checks that each has run once or, if it was cancelled, never.
    pub fn audit_timers(&mut self) {
        for (timer, runs) in self.timers.drain(..) {
            let has_run = resolve(timer.into_promise()).is_ok();
            assert_eq!(runs.load(SeqCst), usize::from(has_run));
        }
    }

    /// Checks the outcome, once the loop has ended.
    pub fn audit(mut self) {
        self.audit_timers();
        assert_eq!(self.ran.load(SeqCst), self.accepted, "tasks run, and tasks accepted");
        assert_eq!(self.target.snapshot().panics, 0, "a check on the loop has failed");
    }
}
