//! How a loop ends: it drains, closes its gate, runs what it had accepted, and cuts the rest.

use std::io;
use std::time::Duration;

use super::clock::Time;
use super::task::LocalTask;
use super::{Context, Rejected, ShutdownReport, Status};
use crate::Error;

enum Stage {
    Serving,
    Draining { quiet: Duration, last_task: Time, deadline: Time },
    Closed,
}

pub(super) struct Ending<S: 'static> {
    stage: Stage,
    hooks: Vec<LocalTask<S>>,
    /// Why the loop is ending, if nobody asked it to.
    pub(super) failure: Option<io::Error>,
}

impl<S> Ending<S> {
    pub(super) fn new() -> Self {
        Ending { stage: Stage::Serving, hooks: Vec::new(), failure: None }
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        matches!(self.stage, Stage::Closed)
    }

    #[inline]
    pub(super) fn record_tasks(&mut self, now: Time) {
        if let Stage::Draining { last_task, .. } = &mut self.stage {
            *last_task = now;
        }
    }
}

impl<S> Context<S> {
    /// Runs `hook` once as the loop ends, after its last task and its last `on_close`. Hooks run in
    /// the order in which they were added.
    ///
    /// # Errors
    ///
    /// Hands the hook back if the loop has shut down already.
    #[track_caller]
    pub fn on_shutdown<F>(&mut self, hook: F) -> Result<(), Rejected<F>>
    where
        F: FnOnce(&mut Context<S>, &mut S) + 'static,
    {
        if let Err(error) = self.check_open() {
            return Err(Rejected::new(error, hook));
        }
        self.ending.hooks.push(LocalTask::new(hook));
        Ok(())
    }

    /// Fails once the loop admits nothing more.
    #[inline]
    pub(crate) fn check_open(&self) -> io::Result<()> {
        if self.ending.is_closed() { Err(Error::ShutDown.into()) } else { Ok(()) }
    }

    /// Returns `false` once a shutdown has begun on this loop: the time to finish what is under way,
    /// and to take on nothing new.
    #[inline]
    pub fn is_serving(&self) -> bool {
        matches!(self.ending.stage, Stage::Serving)
    }

    pub(super) fn begin_shutdown(&mut self, new_quiet: Duration, new_deadline: Time) {
        match &mut self.ending.stage {
            Stage::Serving => {
                let (quiet, last_task, deadline) = (new_quiet, self.clock.now(), new_deadline);
                self.ending.stage = Stage::Draining { quiet, last_task, deadline };
                self.close_sources(false);
                if let Some(hooks) = self.upper.hooks {
                    hooks.drain(self);
                }
            }
            Stage::Draining { quiet, deadline, .. } => {
                (*quiet, *deadline) = (new_quiet.min(*quiet), new_deadline.min(*deadline));
            }
            Stage::Closed => {}
        }
    }

    /// Ends this loop and its group, for a cause that their owner will be told.
    pub(super) fn fail(&mut self, cause: io::Error) {
        if self.ending.failure.is_none() {
            if let Some(group) = self.handle.parent() {
                group.fail(&cause);
            }
            self.ending.failure = Some(cause);
            _ = self.handle.shutdown_now();
        }
    }

    /// When the drain ends, unless something happens first.
    #[inline]
    pub(super) fn shutdown_deadline(&self) -> Time {
        let Stage::Draining { quiet, last_task, deadline } = self.ending.stage else {
            return Time::NEVER;
        };
        let is_busy = self.has_work()
            || self.has_offloads()
            || self.upper.hooks.is_some_and(|hooks| hooks.open_count(self) > 0);
        if is_busy { deadline } else { deadline.min(last_task + quiet) }
    }

    pub(super) fn finish(&mut self, state: &mut S) -> ShutdownReport {
        let shared = &self.handle.0;
        shared.close();
        shared.lifecycle.advance(Status::ShutDown);
        // What has been handed over must be told to drain even if the loop was just dropped.
        self.begin_shutdown(Duration::ZERO, Time::default());
        self.ending.stage = Stage::Closed;
        while self.run_tasks(state, Time::NEVER).total > 0 {}

        let offloads_abandoned = self.continuations.offloads;
        self.abandon_continuations(state);
        let hooks = self.upper.hooks;
        let (channels_drained, channels_cut) = hooks.map_or((0, 0), |h| h.close_all(self, state));
        for hook in std::mem::take(&mut self.ending.hooks) {
            self.run_local(hook, state);
        }
        self.close_sources(true);
        let timers_cancelled = self.timers.len();
        for key in self.timers.keys() {
            let timer = self.timers.remove(key);
            self.discard(timer);
        }
        self.handle.0.set_waker(None);
        ShutdownReport { channels_drained, channels_cut, timers_cancelled, offloads_abandoned }
    }
}
