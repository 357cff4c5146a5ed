//! Turns a signal into a readable descriptor.
//!
//! A handler writes to a socket pair. Unlike signalfd, that needs no signal mask on any thread.

mod handler;

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// A signal that a loop can watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum Signal {
    /// `SIGHUP`.
    Hangup = libc::SIGHUP,
    /// `SIGINT`.
    Interrupt = libc::SIGINT,
    /// `SIGQUIT`.
    Quit = libc::SIGQUIT,
    /// `SIGTERM`.
    Terminate = libc::SIGTERM,
    /// `SIGUSR1`.
    User1 = libc::SIGUSR1,
    /// `SIGUSR2`.
    User2 = libc::SIGUSR2,
    /// `SIGCHLD`.
    Child = libc::SIGCHLD,
    /// `SIGWINCH`.
    WindowChange = libc::SIGWINCH,
}

/// Readable once its signal has arrived.
#[derive(Debug)]
pub(crate) struct SignalPipe {
    signal: Signal,
    reader: UnixStream,
    writer: UnixStream,
}

impl SignalPipe {
    pub(crate) fn new(signal: Signal) -> io::Result<SignalPipe> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        handler::subscribe(signal, writer.as_raw_fd())?;
        Ok(SignalPipe { signal, reader, writer })
    }

    pub(crate) fn signal(&self) -> Signal {
        self.signal
    }

    /// Returns how often the signal has arrived since the last call.
    pub(crate) fn take(&self) -> usize {
        (&self.reader).read(&mut [0; 256]).unwrap_or(0)
    }
}

impl AsFd for SignalPipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

impl Drop for SignalPipe {
    fn drop(&mut self) {
        handler::unsubscribe(self.signal, self.writer.as_raw_fd());
    }
}

/// Blocks until some of `fds` are readable, and says which. All are `false` after `timeout` or an
/// interruption.
pub(crate) fn await_readable<const N: usize>(
    fds: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut asked = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    let millis = timeout.map(|it| it.as_millis().saturating_add(1).try_into().unwrap_or(u16::MAX));
    match poll(&mut asked, PollTimeout::from(millis)) {
        Ok(_) | Err(Errno::EINTR) => Ok(asked.map(|fd| fd.any() != Some(false))),
        Err(errno) => Err(errno.into()),
    }
}

/// Ends the process as `signal` does by default, whatever has been installed for it.
pub(crate) fn die_of(signal: Signal) -> ! {
    // SAFETY: these calls take only integers, and the default action runs no code of ours.
    unsafe {
        libc::signal(signal as i32, libc::SIG_DFL);
        libc::raise(signal as i32);
        // Exit if that did not: this thread may block the signal, and a container's first process is
        // immune to it.
        libc::_exit(128 + signal as i32)
    }
}
