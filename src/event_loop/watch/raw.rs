//! Watching a descriptor that other code owns, and may close at any time.
//!
//! The loop watches a duplicate. So its registration is always its own to remove, and a number that has
//! been closed and issued again is never mistaken for the old one.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use super::{AnyFd, Next, WatchId};
use crate::error::Describe;
use crate::event_loop::context::Context;
use crate::sys::{Interest, Ready, Trigger, foreign};

/// The loop's duplicate of a descriptor given to [`Context::watch_raw`].
#[derive(Debug)]
pub struct RawWatch(OwnedFd);

// Not `AsFd`, which would let safe code use any descriptor of the process.
impl AnyFd for RawWatch {
    fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<S> Context<S> {
    /// Like [`watch`](Self::watch), for a descriptor that a C library owns.
    ///
    /// The library may close it and use the number again, before or after you call
    /// [`close_watch`](Self::close_watch), and even inside `handler`. That is safe because the loop watches
    /// a duplicate, which also keeps the connection open until the watch ends.
    ///
    /// # Errors
    ///
    /// It is not open or is a regular file, or the process is out of descriptors.
    #[track_caller]
    pub fn watch_raw(
        &mut self,
        fd: RawFd,
        interest: Interest,
        trigger: Trigger,
        mut handler: impl FnMut(RawFd, Ready, &mut Context<S>, &mut S) -> io::Result<Next> + 'static,
    ) -> io::Result<WatchId<RawWatch>> {
        let copy = foreign::duplicate(fd, foreign::FIRST_PASSED)
            .describe(format_args!("watch descriptor {fd}"))?;
        let handler = move |_: &_, ready, cx: &mut _, state: &mut _| handler(fd, ready, cx, state);
        Ok(self.add_source(RawWatch(copy), interest, trigger, handler)?)
    }
}
