//! Ends a `kevent` wait from another thread: by `EVFILT_USER`, or by a pipe where the running
//! kernel lacks that filter (OpenBSD before 7.8, NetBSD before 10).

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::task::Wake;

use super::ffi::{Filter, Flags, Kevent, Kqueue};
use crate::error::Describe;
use crate::sys::{retry_interrupted, set_nonblocking};

/// The `udata` of the waker's events. No registration has this index.
pub(super) const UDATA: usize = usize::MAX;

#[derive(Debug)]
pub(super) enum KqueueWaker {
    User(Arc<Kqueue>),
    /// Both ends live as long as any waker, so a write can never raise `SIGPIPE`.
    Pipe(PipeReader, PipeWriter),
}

impl KqueueWaker {
    pub(super) fn new(kqueue: &Arc<Kqueue>) -> io::Result<KqueueWaker> {
        if kqueue.apply(Kevent::new(0, Filter::User, Flags::ADD | Flags::CLEAR, UDATA)).is_ok() {
            return Ok(KqueueWaker::User(Arc::clone(kqueue)));
        }
        let (reader, writer) = io::pipe().describe("pipe")?;
        set_nonblocking(reader.as_fd()).describe("fcntl")?;
        set_nonblocking(writer.as_fd()).describe("fcntl")?;
        let ident = reader.as_raw_fd() as usize;
        kqueue.apply(Kevent::new(ident, Filter::Read, Flags::ADD, UDATA)).describe("kevent")?;
        Ok(KqueueWaker::Pipe(reader, writer))
    }

    /// Consumes the wake-up that a wait has reported.
    pub(super) fn acknowledge(&self) {
        if let KqueueWaker::Pipe(reader, _) = self {
            // The filter is level-triggered, so whatever this misses is reported again.
            _ = (&*reader).read(&mut [0; 256]);
        }
    }
}

impl Wake for KqueueWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let result = match &**self {
            // No flags: on FreeBSD, `EV_CLEAR` here would cancel the trigger.
            KqueueWaker::User(kqueue) => {
                kqueue.apply(Kevent::new(0, Filter::User, Flags::empty(), UDATA).triggering())
            }
            KqueueWaker::Pipe(_, writer) => retry_interrupted(|| (&*writer).write(&[1])).map(drop),
        };
        // A full pipe means that a wake-up is already waiting.
        if let Err(error) = result
            && error.kind() != io::ErrorKind::WouldBlock
        {
            log::error!("cannot wake a loop: {error}");
        }
    }
}
