//! The kqueue backend.
//!
//! The kernel knows a descriptor as two filters. Their events are merged into one key, so the loop
//! dispatches the same way as on epoll. An event's `udata` is the index of its registration, which
//! fits a 32-bit pointer where a token would not.
//!
//! A change of interest only marks its registration; the changes are worked out when the next wait
//! begins, so none is ever sent for a descriptor that was closed in between.

mod ffi;
mod registration;
mod waker;

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fmt, io};

use slab::Slab;

use self::ffi::{Events, Filter, Flags, Kevent, Kqueue};
use self::registration::Registration;
use self::waker::KqueueWaker;
use super::{Interest, Ready, ReadyKeys, Selector, Trigger, Wait};
use crate::error::Describe;

/// A delete and an add for each filter.
const MOST_CHANGES_EACH: usize = 4;

/// The event list then has room for every change's error, so the kernel skips none.
const REGISTRATIONS_PER_CALL: usize = ReadyKeys::CAPACITY / MOST_CHANGES_EACH;

/// The operating system's selector: epoll on Linux, kqueue elsewhere.
pub struct SystemSelector {
    kqueue: Arc<Kqueue>,
    waker: Arc<KqueueWaker>,
    registrations: Slab<Registration>,
    /// For changes only: events carry the index.
    index_by_fd: HashMap<RawFd, usize>,
    /// Registrations whose filters may be out of date.
    queued: Vec<usize>,
    changes: Vec<Kevent>,
    events: Box<Events>,
}

impl SystemSelector {
    /// Opens a selector.
    pub fn new() -> io::Result<SystemSelector> {
        let kqueue = Arc::new(Kqueue::new()?);
        Ok(SystemSelector {
            waker: Arc::new(KqueueWaker::new(&kqueue)?),
            kqueue,
            registrations: Slab::new(),
            index_by_fd: HashMap::new(),
            queued: Vec::new(),
            changes: Vec::new(),
            events: Box::default(),
        })
    }

    fn index_of(&self, fd: BorrowedFd<'_>) -> io::Result<usize> {
        let missing = || io::Error::from_raw_os_error(libc::ENOENT);
        self.index_by_fd.get(&fd.as_raw_fd()).copied().ok_or_else(missing)
    }

    fn queue(&mut self, index: usize) {
        if !std::mem::replace(&mut self.registrations[index].queued, true) {
            self.queued.push(index);
        }
    }

    /// Sends `self.changes`, which all ask for receipts, and leaves those in `self.events`.
    fn send_with_receipts(&mut self) -> io::Result<()> {
        self.events.clear();
        if self.changes.is_empty() {
            // With nothing to answer, the call would collect events instead.
            return Ok(());
        }
        let result = self.kqueue.kevent(&self.changes, &mut self.events, Some(Duration::ZERO));
        self.changes.clear();
        match result {
            // An interrupted call has applied its changes.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            result => result.describe("kevent"),
        }
    }

    /// Brings one registration up to date now.
    fn apply_now(&mut self, index: usize) -> io::Result<()> {
        self.registrations[index].take_changes(index, Flags::RECEIPT, &mut self.changes);
        self.send_with_receipts()?;
        let mut result = Ok(());
        for position in 0..self.events.len() {
            let event = self.events[position];
            let Some(errno @ 1..) = event.receipt() else { continue };
            self.registrations[index].mark_absent(event.filter());
            if means_hung_up(errno) {
                // The next wait tries again, and reports it.
                self.queue(index);
            } else {
                result = Err(io::Error::from_raw_os_error(errno)).describe("kevent");
            }
        }
        result
    }

    /// Moves the changes of up to one call's worth of `queued` into `self.changes`.
    fn take_changes(&mut self, queued: &mut Vec<usize>, extra: Flags) {
        for index in queued.drain(queued.len().saturating_sub(REGISTRATIONS_PER_CALL)..) {
            // The slot may have been freed, or even taken again, since it was queued.
            if let Some(registration) = self.registrations.get_mut(index)
                && std::mem::take(&mut registration.queued)
            {
                registration.take_changes(index, extra, &mut self.changes);
            }
        }
    }

    /// Turns `self.events` into keys. Returns whether they were answers to changes.
    fn collect(&mut self, keys: &mut ReadyKeys) -> bool {
        let mut answers = false;
        for position in 0..self.events.len() {
            let event = self.events[position];
            let index = event.udata();
            answers |= event.receipt().is_some();
            match (event.receipt(), self.registrations.get_mut(index)) {
                (Some(0), _) => {}
                (Some(errno), Some(_)) if means_hung_up(errno) => {
                    self.lose_filter(index, event.filter());
                    self.report(index, Ready::HANG_UP, keys);
                }
                (Some(errno), Some(registration)) => {
                    registration.mark_absent(event.filter());
                    if registration.needs(event.filter()) {
                        let error = io::Error::from_raw_os_error(errno);
                        keys.refuse(registration.token, crate::error::describe("kevent", error));
                    }
                }
                (None, Some(registration)) => {
                    let ready = registration.readiness(&event);
                    if registration.observe(&event) {
                        self.queue(index);
                    }
                    // Never asked for: the kernel is dropping the filter of a pipe's closed end.
                    if event.flags().contains(Flags::ONESHOT) {
                        self.lose_filter(index, event.filter());
                    }
                    self.report(index, ready, keys);
                }
                (_, None) if index == waker::UDATA => {
                    self.waker.acknowledge();
                    keys.push(ReadyKeys::WAKE, Ready::empty());
                }
                // A forgotten descriptor is still open. Reporting it as a wake-up would spin the loop for
                // ever. Ignoring it causes empty returns, after which the loop replaces the selector.
                (_, None) => {}
            }
        }
        answers
    }

    /// Notes that a hang-up has cost a filter. Adding it again repeats the report, if that is due.
    fn lose_filter(&mut self, index: usize, filter: Filter) {
        self.registrations[index].mark_absent(filter);
        if self.registrations[index].repeats() {
            self.queue(index);
        }
    }

    /// Adds `ready` to the descriptor's key.
    fn report(&mut self, index: usize, ready: Ready, keys: &mut ReadyKeys) {
        if ready.is_empty() {
            keys.push(ReadyKeys::WAKE, ready);
            return;
        }
        let registration = &mut self.registrations[index];
        if let Some(key) = keys.keys.get_mut(registration.key_position)
            && key.u64 == registration.token
        {
            key.events |= u32::from(ready.bits());
            return;
        }
        registration.key_position = keys.len();
        if !keys.push(registration.token, ready) {
            // Adding an edge filter again brings its event back.
            self.queue(index);
        } else if registration.trigger() == Trigger::OneShot {
            registration.want_nothing();
            self.queue(index);
        }
    }

    /// Sends the queued changes with the wait, or ahead of it if one call cannot hold them.
    fn change_and_wait(&mut self, keys: &mut ReadyKeys, wait: Wait) -> io::Result<()> {
        let mut queued = std::mem::take(&mut self.queued);
        while queued.len() > REGISTRATIONS_PER_CALL {
            self.take_changes(&mut queued, Flags::RECEIPT);
            self.send_with_receipts()?;
            self.collect(keys);
        }
        self.take_changes(&mut queued, Flags::empty());
        if self.queued.is_empty() {
            // Keeps the list's memory.
            self.queued = queued;
        }

        let timeout = match wait {
            _ if keys.has_news() => Some(Duration::ZERO),
            Wait::Poll => Some(Duration::ZERO),
            Wait::Until(deadline) => Some(deadline.duration_since(Instant::now())),
            Wait::Forever => None,
        };
        let result = self.kqueue.kevent(&self.changes, &mut self.events, timeout);
        self.changes.clear();
        result.describe("kevent")
    }
}

/// Some systems refuse a pipe whose other end has closed. That is reported to its handler as a
/// hang-up, and the next read or write finds the cause.
fn means_hung_up(errno: i32) -> bool {
    errno == libc::EPIPE || errno == libc::EPERM || errno == libc::EBADF
}

impl Selector for SystemSelector {
    fn register(
        &mut self,
        fd: BorrowedFd<'_>,
        token: u64,
        interest: Interest,
        trigger: Trigger,
    ) -> io::Result<()> {
        if self.index_of(fd).is_ok() {
            return Err(io::Error::from_raw_os_error(libc::EEXIST));
        }
        let registration = Registration::new(fd.as_raw_fd(), token, interest, trigger);
        let index = self.registrations.insert(registration);
        self.index_by_fd.insert(fd.as_raw_fd(), index);
        // One filter may have been taken before the other was refused.
        self.apply_now(index).inspect_err(|_| _ = self.deregister(fd))
    }

    fn reregister(
        &mut self,
        fd: BorrowedFd<'_>,
        token: u64,
        interest: Interest,
        trigger: Trigger,
    ) -> io::Result<()> {
        let index = self.index_of(fd)?;
        self.registrations[index].want(token, interest, trigger);
        self.queue(index);
        Ok(())
    }

    fn deregister(&mut self, fd: BorrowedFd<'_>) -> io::Result<()> {
        let index = self.index_of(fd)?;
        self.registrations[index].want_nothing();
        let result = self.apply_now(index);
        self.forget(fd).and(result)
    }

    // Closing a descriptor removes its filters.
    fn forget(&mut self, fd: BorrowedFd<'_>) -> io::Result<()> {
        let index = self.index_of(fd)?;
        self.index_by_fd.remove(&fd.as_raw_fd());
        self.registrations.remove(index);
        Ok(())
    }

    fn wait(&mut self, keys: &mut ReadyKeys, wait: Wait) -> io::Result<()> {
        self.change_and_wait(keys, wait)?;
        // A failed change makes the kernel return without events, which would starve the others.
        if self.collect(keys) {
            self.kqueue.kevent(&[], &mut self.events, Some(Duration::ZERO)).describe("kevent")?;
            self.collect(keys);
        }
        Ok(())
    }

    fn waker(&self) -> Waker {
        Arc::clone(&self.waker).into()
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.kqueue.as_fd())
    }

    fn has_queued_changes(&self) -> bool {
        !self.queued.is_empty()
    }
}

impl fmt::Debug for SystemSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SystemSelector").field("kqueue", &self.kqueue).finish_non_exhaustive()
    }
}
