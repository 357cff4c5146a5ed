//! The descriptor that an outer poller watches, which stays the same when the selector is replaced.
//!
//! It is a second selector, in which only the first is registered.

use std::io;
use std::os::fd::BorrowedFd;

use crate::sys::{Interest, ReadyKeys, Selector, SystemSelector, Trigger, Wait};

pub(super) struct Doorbell(SystemSelector);

impl Doorbell {
    pub(super) fn new(inner: &dyn Selector) -> io::Result<Doorbell> {
        let mut doorbell = Doorbell(SystemSelector::new()?);
        doorbell.attach(inner).map(|()| doorbell)
    }

    fn attach(&mut self, inner: &dyn Selector) -> io::Result<()> {
        let fd = inner.fd().ok_or_else(|| io::Error::other("the selector has no descriptor"))?;
        self.0.register(fd, 0, Interest::READ, Trigger::Level)
    }

    /// On failure nothing has changed.
    pub(super) fn replace(&mut self, old: &dyn Selector, new: &dyn Selector) -> io::Result<()> {
        self.attach(new)?;
        // The old one may be being replaced for having been closed.
        old.fd().into_iter().for_each(|fd| _ = self.0.deregister(fd));
        Ok(())
    }

    pub(super) fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.fd()
    }

    /// Whether the selector has something to report. An edge-triggered poller is not told so twice.
    pub(super) fn is_ringing(&mut self, keys: &mut ReadyKeys) -> bool {
        keys.clear();
        self.0.wait(keys, Wait::Poll).is_err() || keys.has_news()
    }
}
