//! What only a Unix stream can do: pass descriptors, and tell who the peer is.

use std::io;
use std::os::fd::OwnedFd;

use crate::channel::stream::Entry;
use crate::channel::stream::calls::Channel;
use crate::error::{Describe, invalid};
use crate::sys::ancillary::{self, Credentials};
use crate::sys::socket::Socket;

/// Descriptors that may wait for the message that claims them. Linux allows 253 in one send.
const MOST_WAITING_FDS: usize = 256;

impl<M: ?Sized, S> Channel<'_, M, S> {
    fn unix_socket(&self) -> io::Result<&Socket> {
        let socket = self.conn().stream.transport.unix_socket();
        socket.ok_or_else(|| invalid("the channel has no Unix socket"))
    }

    /// Returns who is at the other end of a Unix stream.
    pub fn peer_credentials(&self) -> io::Result<Credentials> {
        ancillary::peer_credentials(self.unix_socket()?).describe("get the peer's credentials")
    }

    /// Sends a descriptor over a Unix stream, along with `bytes`, which pass the codec by.
    ///
    /// # Errors
    ///
    /// As for [`write`](Self::write); or `bytes` is empty, or this is not a bare Unix stream.
    pub fn write_fd(&mut self, bytes: &[u8], fd: impl Into<OwnedFd>) -> io::Result<()> {
        self.unix_socket()?;
        if bytes.is_empty() || self.conn().layers().is_some() {
            return Err(invalid("a descriptor needs at least one byte to carry it, and no layer"));
        }
        self.write_with(|output| {
            output.queue().put_with_fd(bytes, fd.into());
            Ok(())
        })
    }

    /// Takes the oldest descriptor that has come over a Unix stream. Each is there by the time that
    /// the bytes which carried it are delivered. Those not taken are closed once no input is left
    /// undecoded.
    ///
    /// # Errors
    ///
    /// None has come, or the channel lacks [`receive_fds`](crate::ChannelOptions::receive_fds).
    pub fn take_fd(&mut self) -> io::Result<OwnedFd> {
        let conn = self.own().conn;
        match conn.extras.as_mut().and_then(|extras| extras.portable.fds.pop_front()) {
            Some(fd) => Ok(fd),
            None if conn.stream.options.0.receives_fds => {
                Err(io::Error::new(io::ErrorKind::InvalidData, "no descriptor has come"))
            }
            None => Err(invalid("descriptors are closed on arrival: `receive_fds` is off")),
        }
    }
}

impl<S> Entry<'_, S> {
    #[cold]
    pub(super) fn keep_fds(&mut self) {
        let waiting = &mut self.conn.extras().portable.fds;
        waiting.extend(self.common.fds.drain(..));
        if waiting.len() > MOST_WAITING_FDS {
            let cause = format!("more than {MOST_WAITING_FDS} descriptors came with one frame");
            waiting.clear();
            self.fail(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
    }
}
