//! Turns a signal into a readable descriptor.
//!
//! A handler writes to a socket pair. Unlike signalfd, that needs no signal mask on any thread.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{MsgFlags, send};
use signal_hook_registry::SigId;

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
    reader: UnixStream,
    action: SigId,
}

impl SignalPipe {
    pub(crate) fn new(signal: Signal) -> io::Result<SignalPipe> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        // A full buffer already says that the signal came.
        let notify = move || _ = send(writer.as_raw_fd(), &[1], MsgFlags::empty());
        // SAFETY: the action makes one async-signal-safe call and cannot panic; the registry saves
        // `errno`. The action owns its descriptor, and is removed before the other end closes.
        let action = unsafe { signal_hook_registry::register(signal as i32, notify) }?;
        Ok(SignalPipe { reader, action })
    }

    /// Returns whether the signal has arrived since the last call.
    pub(crate) fn take(&self) -> bool {
        (&self.reader).read(&mut [0; 256]).is_ok_and(|count| count > 0)
    }
}

impl AsFd for SignalPipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

impl Drop for SignalPipe {
    fn drop(&mut self) {
        signal_hook_registry::unregister(self.action);
    }
}
