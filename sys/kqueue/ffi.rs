//! The two kqueue calls, behind types that are the same on every OS.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;
use std::{io, mem, ptr};

use arrayvec::ArrayVec;
#[cfg(not(kqueue_model))]
use libc as os;
use nix::sys::time::TimeSpec;

#[cfg(kqueue_model)]
#[path = "../../tests/kqueue_model/mod.rs"]
mod os;

use crate::error::Describe;
use crate::sys::{ReadyKeys, check, set_cloexec};

/// macOS refuses very long timeouts, and FreeBSD cuts them to a day.
const LONGEST_WAIT: Duration = Duration::from_secs(86_399);

// NetBSD's flags are 32 bits wide, the others' 16.
bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Flags: u64 {
        const ADD = os::EV_ADD as u64;
        const DELETE = os::EV_DELETE as u64;
        const ENABLE = os::EV_ENABLE as u64;
        const ONESHOT = os::EV_ONESHOT as u64;
        const CLEAR = os::EV_CLEAR as u64;
        const RECEIPT = os::EV_RECEIPT as u64;
        const EOF = os::EV_EOF as u64;
        const ERROR = os::EV_ERROR as u64;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Filter {
    Read,
    Write,
    User,
}

/// A change or an event.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Kevent(os::kevent);

// SAFETY: the only pointer, `udata`, carries an index and is never followed.
unsafe impl Send for Kevent {}

pub(super) type Events = ArrayVec<Kevent, { ReadyKeys::CAPACITY }>;

impl Kevent {
    pub(super) fn new(ident: usize, filter: Filter, flags: Flags, udata: usize) -> Kevent {
        // SAFETY: all its fields are integers or raw pointers, and some systems have extra ones.
        let mut raw: os::kevent = unsafe { mem::zeroed() };
        raw.ident = ident;
        raw.filter = match filter {
            Filter::Read => os::EVFILT_READ,
            Filter::Write => os::EVFILT_WRITE,
            Filter::User => os::EVFILT_USER,
        };
        raw.flags = flags.bits() as _;
        raw.udata = udata as _;
        Kevent(raw)
    }

    pub(super) fn triggering(mut self) -> Kevent {
        self.0.fflags = os::NOTE_TRIGGER;
        self
    }

    pub(super) fn filter(&self) -> Filter {
        match self.0.filter {
            os::EVFILT_READ => Filter::Read,
            os::EVFILT_WRITE => Filter::Write,
            _ => Filter::User,
        }
    }

    pub(super) fn flags(&self) -> Flags {
        Flags::from_bits_retain(self.0.flags.into())
    }

    pub(super) fn udata(&self) -> usize {
        self.0.udata as usize
    }

    /// For the answer to a change: its errno, or zero for success.
    pub(super) fn receipt(&self) -> Option<i32> {
        // `ENOENT` answers the delete of a filter that the kernel had dropped by itself.
        let errno = if self.0.data as i32 == libc::ENOENT { 0 } else { self.0.data as i32 };
        self.flags().contains(Flags::ERROR).then_some(errno)
    }

    pub(super) fn has_socket_error(&self) -> bool {
        self.flags().contains(Flags::EOF) && self.0.fflags != 0
    }
}

#[derive(Debug)]
pub(super) struct Kqueue(OwnedFd);

impl Kqueue {
    pub(super) fn new() -> io::Result<Kqueue> {
        // SAFETY: the call takes no arguments.
        let fd = check(unsafe { os::kqueue() }).describe("kqueue")?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd as i32) };
        set_cloexec(fd.as_fd()).describe("fcntl")?;
        Ok(Kqueue(fd))
    }

    /// Applies `changes`, then fills `events`.
    pub(super) fn kevent<const ROOM: usize>(
        &self,
        changes: &[Kevent],
        events: &mut ArrayVec<Kevent, ROOM>,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        // DragonFly writes a failed change's answer without looking for room.
        assert!(changes.len() <= ROOM);
        events.clear();
        let timeout = timeout.map(|timeout| TimeSpec::from(timeout.min(LONGEST_WAIT)));
        let timeout = timeout.as_ref().map_or(ptr::null(), |time| ptr::from_ref(time.as_ref()));
        // SAFETY: `Kevent` is transparent; each list holds as many as is stated, and the lists and
        // the timeout outlive the call.
        let count = check(unsafe {
            os::kevent(
                self.0.as_raw_fd(),
                changes.as_ptr().cast(),
                changes.len() as _,
                events.as_mut_ptr().cast(),
                ROOM as _,
                timeout,
            )
        })?;
        // SAFETY: the kernel has written the first `count` events, and `count <= ROOM`.
        unsafe { events.set_len(count) };
        Ok(())
    }

    /// Applies one change now.
    pub(super) fn apply(&self, mut change: Kevent) -> io::Result<()> {
        // With a receipt to return, the call collects no event.
        change.0.flags |= os::EV_RECEIPT;
        let mut answers = ArrayVec::<_, 1>::new();
        match self.kevent(&[change], &mut answers, Some(Duration::ZERO)) {
            // An interrupted call has applied its changes.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            Err(error) => Err(error),
            Ok(()) => match answers.first().map(|answer| answer.0.data as i32) {
                Some(errno @ 1..) => Err(io::Error::from_raw_os_error(errno)),
                _ => Ok(()),
            },
        }
    }
}

impl AsFd for Kqueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
