//! The far end of a channel: a real socket, or a test loop's memory.

use std::cell::RefCell;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::rc::Rc;
use std::time::Duration;

use netloop::{ChannelId, TestLoop};
use socket2::Socket;

/// Dropping one is a plain `close`.
pub trait Peer: Read + Write {
    fn half_close(&mut self);

    fn reset(self: Box<Self>);

    /// At least how many of the bytes sent have not reached the other end's kernel; `None` if the OS
    /// cannot tell.
    fn in_flight(&self) -> Option<usize>;

    /// Whether a reset can be told from a clean end, which on a Unix socket it cannot.
    fn sees_resets(&self) -> bool;
}

impl Peer for Socket {
    fn half_close(&mut self) {
        _ = self.shutdown(Shutdown::Write);
    }

    fn reset(self: Box<Self>) {
        _ = self.set_linger(Some(Duration::ZERO));
    }

    fn in_flight(&self) -> Option<usize> {
        if self.sees_resets() { unacknowledged(self) } else { Some(0) }
    }

    fn sees_resets(&self) -> bool {
        !self.local_addr().is_ok_and(|address| address.is_unix())
    }
}

#[cfg(target_os = "linux")]
fn unacknowledged(socket: &Socket) -> Option<usize> {
    let (fd, mut count) = (std::os::fd::AsRawFd::as_raw_fd(socket), 0 as libc::c_int);
    // SAFETY: this request writes one `int`.
    (unsafe { libc::ioctl(fd, libc::TIOCOUTQ, &raw mut count) } == 0).then_some(count as usize)
}

#[cfg(not(target_os = "linux"))]
fn unacknowledged(_: &Socket) -> Option<usize> {
    None
}

pub struct MemoryPeer {
    pub test: Rc<RefCell<TestLoop>>,
    pub id: ChannelId,
    pub unread: io::Cursor<Vec<u8>>,
}

impl Read for MemoryPeer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let test = &mut *self.test.borrow_mut();
        if self.unread.position() == self.unread.get_ref().len() as u64 {
            let (was_reset, has_ended) = (test.was_reset(self.id), test.has_output_ended(self.id));
            self.unread = io::Cursor::new(test.output(self.id));
            match self.unread.get_ref().is_empty() {
                true if was_reset => return Err(ErrorKind::ConnectionReset.into()),
                true if !has_ended => return Err(ErrorKind::WouldBlock.into()),
                _ => {}
            }
        }
        self.unread.read(buffer)
    }
}

impl Write for MemoryPeer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.test.borrow_mut().feed(self.id, bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Peer for MemoryPeer {
    fn half_close(&mut self) {
        self.test.borrow_mut().end_input(self.id);
    }

    fn reset(self: Box<Self>) {
        self.test.borrow_mut().reset(self.id);
    }

    fn in_flight(&self) -> Option<usize> {
        Some(0)
    }

    fn sees_resets(&self) -> bool {
        true
    }
}
