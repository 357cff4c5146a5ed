//! The platform layer: every `unsafe` block and every OS conditional of the crate.
//!
//! # The backend contract
//!
//! A backend is one type, `SystemSelector`, with `new()` and the [`Selector`] trait, whose
//! methods carry the details. In short:
//!
//! | Call | Promise | epoll | kqueue |
//! |---|---|---|---|
//! | `register` | Takes effect or fails now | `EPOLL_CTL_ADD` | `EV_ADD` with receipts |
//! | `reregister` | Takes effect by the next wait | `EPOLL_CTL_MOD` | Rides on the wait |
//! | `deregister` | No later wait reports it | `EPOLL_CTL_DEL` | `EV_DELETE` with receipts |
//! | `forget` | The same, just before a close | `EPOLL_CTL_DEL` | Drops queued changes |
//! | `wait` | One key per descriptor, never early | The kernel fills the keys; a timerfd ends it | Both filters merge into one key |
//! | `reports_breaks` | An edge read says if a short read may leave input | `EPOLLRDHUP`, `EPOLLPRI` | No, so channels stay level-triggered |
//! | `waker` | Ends this wait or the next, from any thread | eventfd | `EVFILT_USER`, else a pipe |
//!
//! Everything else here is a thin safe wrapper. Each descriptor made is non-blocking and
//! close-on-exec, each transfer retries `EINTR`, and none raises `SIGPIPE`. Where an OS lacks a
//! fast call, the wrapper answers `Unsupported` or does the same job the slow way.

pub(crate) mod ancillary;
mod any_box;
mod control;
pub(crate) mod datagram;
pub(crate) mod foreign;
mod inline_fn;
#[cfg(feature = "async")]
pub(crate) mod loan;
pub(crate) mod local_ip;
pub(crate) mod marks;
pub(crate) mod memory;
mod ready;
mod selector;
pub(crate) mod signal;
pub(crate) mod socket;
mod spill;
pub(crate) mod thread;
pub(crate) mod zero_copy;

#[cfg(epoll)]
#[path = "epoll.rs"]
mod backend;
#[cfg(kqueue)]
#[path = "kqueue/mod.rs"]
mod backend;

use std::io;
use std::os::fd::BorrowedFd;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

pub(crate) use any_box::AnyBox;
pub use backend::SystemSelector;
pub(crate) use inline_fn::{InlineFn, SendFn};
pub use ready::{Interest, Ready, ReadyKeys, Trigger};
pub use selector::{Selector, Wait};

/// Turns the -1 of a failed call into its error.
#[inline(always)]
fn check<T: TryInto<usize>>(returned: T) -> io::Result<usize> {
    returned.try_into().map_err(|_| io::Error::last_os_error())
}

#[inline(always)]
fn retry_interrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// Refuses regular files and directories: epoll does too, but kqueue takes them and then behaves
/// differently on each OS. On macOS it refuses named FIFOs too.
pub(crate) fn check_pollable(fd: BorrowedFd<'_>) -> io::Result<()> {
    match nix::sys::stat::fstat(fd)?.st_mode & libc::S_IFMT {
        libc::S_IFREG | libc::S_IFDIR => Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "a regular file or directory is always ready, so it cannot be watched",
        )),
        // Only a named pipe has a path.
        #[cfg(target_os = "macos")]
        libc::S_IFIFO if fcntl(fd, FcntlArg::F_GETPATH(&mut Default::default())).is_ok() => {
            let cause =
                "macOS does not report a named FIFO's last writer leaving, so it cannot be watched";
            Err(io::Error::new(io::ErrorKind::Unsupported, cause))
        }
        _ => Ok(()),
    }
}

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    let flags = OFlag::from_bits_retain(fcntl(fd, FcntlArg::F_GETFL)?);
    if !flags.contains(OFlag::O_NONBLOCK) {
        fcntl(fd, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
    }
    Ok(())
}

pub(crate) fn set_cloexec(fd: BorrowedFd<'_>) -> io::Result<()> {
    fcntl(fd, FcntlArg::F_SETFD(nix::fcntl::FdFlag::FD_CLOEXEC))?;
    Ok(())
}
