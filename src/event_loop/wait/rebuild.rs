//! A loop's selector, which is replaced when it has failed or keeps returning with nothing.

use std::cell::OnceCell;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::doorbell::Doorbell;
use crate::error::Describe;
use crate::event_loop::clock::Time;
use crate::event_loop::context::Context;
use crate::event_loop::options::{LoopOptions, SelectorProvider};
use crate::sys::{ReadyKeys, Selector};
use crate::unwind;

/// The least time between two rebuilds that nobody asked for.
const REBUILD_INTERVAL: Duration = Duration::from_secs(1);

/// How long the loop rests after each bad wait while it may not rebuild, so that it does not spin.
const REST: Duration = Duration::from_millis(1);

/// Waits that may fail in a row, across rebuilds, before the loop gives up.
const TOLERATED_FAILURES: u32 = 100;

pub(crate) struct Poller {
    selector: Box<dyn Selector>,
    provider: SelectorProvider,
    /// Made when an outer poller first asks for it.
    doorbell: OnceCell<Doorbell>,
    threshold: u32,
    empty_returns: u32,
    failures: u32,
    /// The selector may hold registrations that the loop knows nothing of.
    is_broken: bool,
    not_before: Time,
}

impl Poller {
    pub(crate) fn new<S>(selector: Box<dyn Selector>, options: &LoopOptions<S>) -> Poller {
        Poller {
            selector,
            provider: options.selector.clone(),
            doorbell: OnceCell::new(),
            threshold: options.rebuild_threshold,
            empty_returns: 0,
            failures: 0,
            is_broken: false,
            not_before: Time::default(),
        }
    }

    #[inline]
    pub(crate) fn selector(&self) -> &dyn Selector {
        &*self.selector
    }

    #[inline]
    pub(crate) fn selector_mut(&mut self) -> &mut dyn Selector {
        &mut *self.selector
    }

    pub(crate) fn outer_fd(&self) -> Option<BorrowedFd<'_>> {
        if self.doorbell.get().is_none() {
            let made = Doorbell::new(self.selector());
            _ = self.doorbell.set(
                made.inspect_err(|error| log::warn!("no descriptor for an outer poller: {error}"))
                    .ok()?,
            );
        }
        self.doorbell.get()?.fd()
    }

    /// Whether an outer poller has been told of something that is still to do. It overwrites `keys`.
    pub(crate) fn has_news_for_outer(&mut self, keys: &mut ReadyKeys) -> bool {
        self.doorbell.get_mut().is_some_and(|doorbell| doorbell.is_ringing(keys))
    }

    fn replace_selector(&mut self, new: Box<dyn Selector>) -> io::Result<()> {
        if let Some(doorbell) = self.doorbell.get_mut() {
            doorbell.replace(&*self.selector, &*new)?;
        }
        self.selector = new;
        Ok(())
    }

    /// When a broken selector may be replaced.
    #[inline]
    pub(crate) fn deadline(&self) -> Time {
        if self.is_broken { self.not_before } else { Time::NEVER }
    }
}

impl<S> Context<S> {
    /// All or nothing. The loop is awake, so no wake-up is owed through the old selector.
    pub(crate) fn rebuild_selector(&mut self) -> io::Result<()> {
        let rebuilt = unwind::catch(|| (self.poller.provider)())?
            .and_then(|mut selector| self.register_all(&mut *selector).map(|()| selector));
        rebuilt
            .and_then(|new| self.poller.replace_selector(new))
            .describe("rebuild the selector")?;
        self.handle.0.inbox.set_waker(Some(self.poller.selector.waker()));
        self.handle.0.metrics.rebuilds.add(1);
        (self.poller.empty_returns, self.poller.is_broken) = (0, false);
        log::info!("{}: rebuilt the selector", self.handle.0.name);
        Ok(())
    }

    /// Rebuilds if the rate allows. Returns whether it did.
    #[cold]
    fn try_rebuild(&mut self, cause: &dyn std::fmt::Display) -> bool {
        let now = self.clock.now();
        if now < self.poller.not_before {
            return false;
        }
        self.poller.not_before = now + REBUILD_INTERVAL;
        log::warn!("{}: rebuilding the selector: {cause}", self.handle.0.name);
        self.rebuild_selector().inspect_err(|error| log::error!("{error}")).is_ok()
    }

    /// For a registration that could not be removed, and so may go on firing.
    #[cold]
    pub(crate) fn distrust_selector(&mut self, error: &io::Error) {
        log::debug!("{}: cannot remove a registration: {error}", self.handle.0.name);
        self.poller.is_broken = true;
    }

    /// Deals with the result of a wait. An error means that the loop cannot go on.
    #[inline]
    pub(super) fn check_wait(&mut self, result: io::Result<()>) -> io::Result<()> {
        match result {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => self.recover(error),
            _ => {
                self.poller.failures = 0;
                Ok(())
            }
        }
    }

    #[cold]
    fn recover(&mut self, error: io::Error) -> io::Result<()> {
        self.poller.failures += 1;
        if self.poller.failures > TOLERATED_FAILURES {
            return Err(error);
        }
        // Changes that rode on the failed wait may be lost.
        self.poller.is_broken = true;
        if !self.try_rebuild(&error) {
            std::thread::sleep(REST);
        }
        Ok(())
    }

    /// Counts blocking waits that ended with no cause.
    #[inline]
    pub(super) fn record_return(&mut self, had_cause: bool) {
        let Poller { threshold, empty_returns, .. } = &mut self.poller;
        *empty_returns = if had_cause { 0 } else { empty_returns.saturating_add(1) };
        if *threshold != 0 && empty_returns >= threshold {
            let cause = format!("{empty_returns} waits in a row ended early with nothing");
            if !self.try_rebuild(&cause) {
                std::thread::sleep(REST);
            }
        }
    }

    /// Replaces a broken selector, if the rate allows.
    #[inline]
    pub(super) fn mend_selector(&mut self) {
        if self.poller.is_broken {
            self.try_rebuild(&"a call on it failed");
        }
    }
}
