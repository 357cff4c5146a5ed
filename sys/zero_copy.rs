//! Transfers that bypass user space: `sendfile` and `splice`.
//!
//! Both answer `Unsupported` where the OS lacks them, forbids them or cannot use these descriptors;
//! the caller then copies.

use std::fs::File;
use std::io;

use super::socket::Socket;

#[cfg(any(sendfile, splice))]
fn or_unsupported(errno: nix::errno::Errno) -> io::Error {
    // The last two are different numbers on macOS.
    let refusals = [libc::ENOSYS, libc::EPERM, libc::EINVAL, libc::EOPNOTSUPP, libc::ENOTSUP];
    if refusals.contains(&(errno as i32)) {
        io::ErrorKind::Unsupported.into()
    } else {
        errno.into()
    }
}

/// Runs a transfer of `len` bytes that takes no `MSG_NOSIGNAL`, and swallows its `SIGPIPE`.
#[cfg(all(sendfile, not(target_os = "macos")))]
fn without_sigpipe(len: usize, call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    use nix::sys::signal::{SigSet, SigmaskHow, Signal};
    let sigpipe = SigSet::from(Signal::SIGPIPE);
    let before = sigpipe.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let result = super::retry_interrupted(call);
    if before.contains(Signal::SIGPIPE) {
        return result;
    }
    // The signal can also come with a short count, if the peer left in mid-transfer.
    let may_have_raised = match &result {
        Ok(sent) => *sent < len,
        Err(error) => error.kind() == io::ErrorKind::BrokenPipe,
    };
    if may_have_raised {
        let at_once = nix::sys::time::TimeSpec::new(0, 0);
        _ = super::retry_interrupted(|| {
            // SAFETY: the set and the timeout are valid, and no information is asked for.
            super::check(unsafe {
                libc::sigtimedwait(sigpipe.as_ref(), std::ptr::null_mut(), at_once.as_ref())
            })
        });
    }
    // The bytes have gone, so the count must reach the caller; and this call cannot fail.
    _ = sigpipe.thread_unblock();
    result
}

/// macOS sockets have `SO_NOSIGPIPE`.
#[cfg(target_os = "macos")]
fn without_sigpipe(_: usize, call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    super::retry_interrupted(call)
}

/// Sends up to `len` bytes of `file`, from `offset`. `len` is not zero, which some systems take to
/// mean "all". Returns zero at the end of the file.
#[cfg(sendfile)]
pub(crate) fn send_file(
    socket: &Socket,
    file: &File,
    offset: u64,
    len: usize,
) -> io::Result<usize> {
    use nix::sys::sendfile;
    // A 32-bit `off_t` does not reach every offset.
    let end = offset.saturating_add(len as u64);
    libc::off_t::try_from(end).map_err(|_| io::ErrorKind::Unsupported)?;
    let offset = offset as libc::off_t;
    without_sigpipe(len, || {
        #[cfg(target_os = "linux")]
        return sendfile::sendfile(socket, file, Some(&mut { offset }), len)
            .map_err(or_unsupported);
        #[cfg(not(target_os = "linux"))]
        {
            use nix::errno::Errno::{EAGAIN, EINTR, ENOBUFS, ENOMEM, ENOTCONN, EPIPE};
            #[cfg(target_os = "freebsd")]
            let (result, sent) = {
                let flags = sendfile::SfFlags::empty();
                sendfile::sendfile(file, socket, offset, Some(len), None, None, flags, 0)
            };
            #[cfg(target_os = "dragonfly")]
            let (result, sent) = sendfile::sendfile(file, socket, offset, Some(len), None, None);
            #[cfg(target_os = "macos")]
            let (result, sent) =
                sendfile::sendfile(file, socket, offset, Some(len as i64), None, None);
            match result {
                // These come with the count of what was sent before them.
                Err(EAGAIN | EINTR | ENOBUFS | ENOMEM) if sent > 0 => Ok(sent as usize),
                Err(ENOTCONN) => Err(EPIPE.into()),
                result => result.map(|()| sent as usize).map_err(or_unsupported),
            }
        }
    })
}

#[cfg(not(sendfile))]
pub(crate) fn send_file(_: &Socket, _: &File, _: u64, _: usize) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}

/// A pipe that carries bytes from one socket to another inside the kernel.
#[derive(Debug)]
#[cfg_attr(not(splice), allow(dead_code, reason = "`new` always fails"))]
pub(crate) struct SplicePipe {
    reader: io::PipeReader,
    writer: io::PipeWriter,
}

impl SplicePipe {
    /// Takes out what a socket would not accept.
    pub(crate) fn read_back(&self, bytes: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(&mut &self.reader, bytes)
    }
}

#[cfg(splice)]
impl SplicePipe {
    /// The most that one `fill` takes, and so the most that a slow receiver leaves to be queued.
    const CAPACITY: usize = 256 * 1024;

    pub(crate) fn new() -> io::Result<SplicePipe> {
        use nix::fcntl::{FcntlArg, OFlag, fcntl};
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // Past the user's limit the pipe keeps its smaller size, and works all the same.
        _ = fcntl(&writer, FcntlArg::F_SETPIPE_SZ(Self::CAPACITY as i32));
        Ok(SplicePipe { reader: reader.into(), writer: writer.into() })
    }

    pub(crate) fn fill(&self, from: &Socket) -> io::Result<usize> {
        super::retry_interrupted(|| splice(from, &self.writer, Self::CAPACITY))
    }

    pub(crate) fn drain(&self, to: &Socket, len: usize) -> io::Result<usize> {
        without_sigpipe(len, || splice(&self.reader, to, len))
    }
}

#[cfg(splice)]
fn splice(
    from: impl std::os::fd::AsFd,
    to: impl std::os::fd::AsFd,
    len: usize,
) -> io::Result<usize> {
    let flags = nix::fcntl::SpliceFFlags::SPLICE_F_NONBLOCK;
    nix::fcntl::splice(from, None, to, None, len, flags).map_err(or_unsupported)
}

#[cfg(not(splice))]
impl SplicePipe {
    pub(crate) fn new() -> io::Result<SplicePipe> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn fill(&self, _: &Socket) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn drain(&self, _: &Socket, _: usize) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
