//! What the read and write filters say about a descriptor at this moment.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP};
use nix::errno::Errno;

use super::system::SYSTEM;
use super::{EVFILT_READ, host, undefined};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Socket,
    Pipe,
    Device,
}

impl Kind {
    pub(super) fn of(fd: RawFd) -> Result<Kind, Errno> {
        let mut status = MaybeUninit::<libc::stat>::uninit();
        // SAFETY: the call fills the structure, which is read only if it succeeds.
        let mode = unsafe {
            Errno::result(libc::fstat(fd, status.as_mut_ptr()))?;
            status.assume_init().st_mode
        };
        Ok(match mode & libc::S_IFMT {
            libc::S_IFSOCK => Kind::Socket,
            libc::S_IFIFO => Kind::Pipe,
            libc::S_IFREG | libc::S_IFDIR => undefined(format_args!(
                "{fd} is a file or directory, which each system treats its own way"
            )),
            _ => Kind::Device,
        })
    }
}

/// A condition that holds.
#[derive(Default)]
pub(super) struct Condition {
    pub(super) eof: bool,
    pub(super) fflags: u32,
    pub(super) data: i64,
}

pub(super) fn run(fd: RawFd, kind: Kind, filter: i16) -> Option<Condition> {
    let state = loop {
        match host::poll(fd, POLLIN | POLLOUT | POLLRDHUP, Some(Duration::ZERO)) {
            Ok(state) => break state,
            Err(Errno::EINTR) => {}
            Err(errno) => undefined(format_args!("ppoll failed under the model: {errno}")),
        }
    };
    let has = |events| state & events != 0;
    let reads = filter == EVFILT_READ;
    let eof = match kind {
        // Linux's way to say "never connected", which is no event for either filter.
        Kind::Socket if has(POLLHUP) && !has(POLLRDHUP | POLLERR) => return None,
        Kind::Socket if reads => has(POLLRDHUP),
        Kind::Socket => has(POLLHUP) || has_sent_fin(fd),
        Kind::Pipe if !reads && !has(POLLOUT) && !SYSTEM.tells_full_pipes_writer => return None,
        Kind::Pipe | Kind::Device => has(POLLHUP | POLLERR),
    };
    // An error that ends nothing, as on UDP, is plain readiness.
    (eof || has(POLLERR) || has(if reads { POLLIN } else { POLLOUT })).then(|| Condition {
        eof,
        fflags: if eof && kind == Kind::Socket && has(POLLERR) {
            libc::ECONNRESET as u32
        } else {
            0
        },
        // Only a hint, so the backlog and the send space are the least that they could be.
        data: if reads { unread_bytes(fd).unwrap_or(1) } else { 1 },
    })
}

fn unread_bytes(fd: RawFd) -> Option<i64> {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    (unsafe { libc::ioctl(fd, libc::FIONREAD, &raw mut count) } == 0).then_some(count.into())
}

pub(super) fn has_sent_fin(fd: RawFd) -> bool {
    const FIN_WAIT_1: u8 = 4;
    const FIN_WAIT_2: u8 = 5;
    let (mut state, mut size) = (0u8, 1);
    // SAFETY: the option is cut to the one byte that is offered, which is the connection's state.
    unsafe {
        libc::getsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut state).cast(),
            &raw mut size,
        )
    };
    matches!(state, FIN_WAIT_1 | FIN_WAIT_2)
}
