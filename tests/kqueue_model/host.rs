//! The Linux side. A queue's only descriptor is an epoll instance, so closing it frees everything.
//!
//! Its edge-triggered registrations stand for the kernel's calls to a filter. The bell, one
//! eventfd that is always readable, is switched on in it to show that events are queued.

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::time::TimeSpec;

use super::undefined;

const BELL_TAG: u64 = u64::MAX;

static BELL: AtomicI32 = AtomicI32::new(-1);

/// Runs before `main`, so that no test sees the bell as a leak.
#[used]
#[unsafe(link_section = ".init_array")]
static OPEN_BELL: extern "C" fn() = {
    extern "C" fn open_bell() {
        // SAFETY: the call takes only integers.
        BELL.store(unsafe { libc::eventfd(1, libc::EFD_CLOEXEC) }, Relaxed);
    }
    open_bell
};

fn control(kq: RawFd, operation: i32, fd: RawFd, events: i32, tag: u64) -> Result<(), Errno> {
    let mut event = libc::epoll_event { events: events as u32, u64: tag };
    // SAFETY: the event outlives the call.
    Errno::result(unsafe { libc::epoll_ctl(kq, operation, fd, &raw mut event) }).map(drop)
}

/// Like `kqueue`, it leaves close-on-exec to the caller.
pub(super) fn open() -> Result<RawFd, Errno> {
    // SAFETY: the call takes only an integer.
    let kq = Errno::result(unsafe { libc::epoll_create1(0) })?;
    control(kq, libc::EPOLL_CTL_ADD, BELL.load(Relaxed), 0, BELL_TAG).inspect_err(|_| {
        // SAFETY: nothing else has seen the descriptor.
        unsafe { libc::close(kq) };
    })?;
    Ok(kq)
}

/// Fails if `kq` is not, or is no longer, a queue.
pub(super) fn set_bell(kq: RawFd, ringing: bool) -> Result<(), Errno> {
    let events = if ringing { libc::EPOLLIN } else { 0 };
    control(kq, libc::EPOLL_CTL_MOD, BELL.load(Relaxed), events, BELL_TAG).map_err(|_| Errno::EBADF)
}

/// Has changes in `events` reported under `tag`.
pub(super) fn watch(kq: RawFd, fd: RawFd, events: i32, tag: u64) -> Result<(), Errno> {
    match control(kq, libc::EPOLL_CTL_MOD, fd, events | libc::EPOLLET, tag) {
        Err(Errno::ENOENT) => control(kq, libc::EPOLL_CTL_ADD, fd, events | libc::EPOLLET, tag),
        result => result,
    }
}

pub(super) fn unwatch(kq: RawFd, fd: RawFd) {
    _ = control(kq, libc::EPOLL_CTL_DEL, fd, 0, 0);
}

/// Whether `fd` is still the open file that was watched: epoll's key is the number and the file.
pub(super) fn is_watched(kq: RawFd, fd: RawFd) -> bool {
    let probe = control(kq, libc::EPOLL_CTL_ADD, fd, libc::EPOLLONESHOT, BELL_TAG);
    if probe.is_ok() {
        unwatch(kq, fd);
    }
    probe == Err(Errno::EEXIST)
}

/// Gives the tag and the events of each change since the last call.
pub(super) fn drain(kq: RawFd, mut each: impl FnMut(u64, i32)) {
    let mut batch = [libc::epoll_event { events: 0, u64: 0 }; 256];
    loop {
        // SAFETY: the array has the stated length.
        let count = unsafe { libc::epoll_wait(kq, batch.as_mut_ptr(), batch.len() as i32, 0) };
        let count = match Errno::result(count) {
            Ok(count) => count as usize,
            Err(Errno::EINTR) => continue,
            Err(errno) => undefined(format_args!("epoll_wait failed under the model: {errno}")),
        };
        for event in batch[..count].iter().filter(|event| event.u64 != BELL_TAG) {
            each(event.u64, event.events as i32);
        }
        if count < batch.len() {
            return;
        }
    }
}

/// Waits until `kq` is readable, the time has passed or a signal is handled.
pub(super) fn sleep(kq: RawFd, timeout: Option<Duration>) -> Result<(), Errno> {
    poll(kq, libc::POLLIN, timeout).map(drop)
}

pub(super) fn poll(fd: RawFd, events: i16, timeout: Option<Duration>) -> Result<i16, Errno> {
    let mut entry = libc::pollfd { fd, events, revents: 0 };
    let timeout = timeout.map(TimeSpec::from);
    let timeout = timeout.as_ref().map_or(ptr::null(), |time| ptr::from_ref(time.as_ref()));
    // SAFETY: there is one entry, and it and the timeout outlive the call.
    Errno::result(unsafe { libc::ppoll(&raw mut entry, 1, timeout, ptr::null()) })?;
    Ok(entry.revents)
}
