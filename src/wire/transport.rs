//! What a stream channel reads and writes: a TCP or Unix socket, or memory in a test.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use super::MemoryPipe;
use crate::error::Error;
use crate::sync::{Mutex, lock};
use crate::sys::socket::{self, Domain, Socket};
use crate::sys::{Interest, Selector, Trigger, ancillary};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    /// A short read takes all there is, unless it stops at the input's end or an urgent mark.
    Tcp,
    /// Adopted, and used as TCP is. Its reads may stop anywhere, as SCTP's do at each message.
    LikeTcp,
    Unix,
}

impl Family {
    /// For a socket that is made here.
    pub(crate) fn of_domain(domain: Domain) -> Family {
        if domain == Domain::UNIX { Family::Unix } else { Family::Tcp }
    }

    pub(crate) fn of_adopted(socket: &Socket) -> io::Result<Family> {
        Ok(match Family::of_domain(socket.local_addr()?.domain()) {
            Family::Tcp if !socket::is_plain_tcp(socket) => Family::LikeTcp,
            family => family,
        })
    }
}

#[derive(Debug, Default)]
pub(crate) enum Transport {
    /// Before a connect has a socket, and after the close.
    #[default]
    Absent,
    Socket(Socket, Family),
    Memory(Arc<Mutex<MemoryPipe>>),
}

impl Transport {
    pub(crate) fn socket(&self) -> io::Result<&Socket> {
        match self {
            Transport::Socket(socket, _) => Ok(socket),
            _ => Err(io::Error::new(io::ErrorKind::NotConnected, "the channel has no socket")),
        }
    }

    pub(crate) fn unix_socket(&self) -> Option<&Socket> {
        match self {
            Transport::Socket(socket, Family::Unix) => Some(socket),
            _ => None,
        }
    }

    pub(crate) fn ip_socket(&self) -> Option<&Socket> {
        match self {
            Transport::Socket(socket, Family::Tcp | Family::LikeTcp) => Some(socket),
            _ => None,
        }
    }

    /// Appends up to `max` bytes to `buffer`, and the descriptors that came with them to `fds`.
    /// Without that, they are closed.
    #[inline(always)]
    pub(crate) fn receive(
        &self,
        buffer: &mut Vec<u8>,
        max: usize,
        fds: Option<&mut Vec<OwnedFd>>,
    ) -> io::Result<usize> {
        match self {
            Transport::Socket(socket, Family::Unix)
                if fds.is_some() || !ancillary::PLAIN_RECEIVE_CLOSES_FDS =>
            {
                ancillary::receive_with_fds(socket, buffer, max, fds.unwrap_or(&mut Vec::new()))
            }
            Transport::Socket(socket, _) => socket::receive(socket, buffer, max),
            Transport::Memory(pipe) => lock(pipe).receive(buffer, max),
            Transport::Absent => Err(Error::Closed.into()),
        }
    }

    #[inline(always)]
    pub(crate) fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match self {
            Transport::Socket(socket, _) => socket::send(socket, parts),
            Transport::Memory(pipe) => lock(pipe).send(parts),
            Transport::Absent => Err(Error::Closed.into()),
        }
    }

    pub(crate) fn end_output(&self) -> io::Result<()> {
        if let Transport::Memory(pipe) = self {
            lock(pipe).output_ended = true;
            return Ok(());
        }
        // After a reset this fails only with "not connected", which hides the cause.
        self.socket()?.shutdown(Shutdown::Write).or_else(|error| self.check().and(Err(error)))
    }

    /// Returns the failure that is pending, if one is.
    pub(crate) fn check(&self) -> io::Result<()> {
        match self {
            Transport::Socket(socket, _) => socket.take_error()?.map_or(Ok(()), Err),
            Transport::Memory(pipe) => lock(pipe).check(),
            Transport::Absent => Ok(()),
        }
    }

    pub(crate) fn unacknowledged_bytes(&self) -> usize {
        self.socket().ok().and_then(socket::unacknowledged_bytes).unwrap_or(0)
    }

    /// Whether a close now could cost the peer bytes that were sent. A Unix peer holds them already.
    pub(crate) fn has_bytes_in_flight(&self) -> bool {
        // Linux counts the FIN as one.
        self.ip_socket().is_some() && self.unacknowledged_bytes() > 1
    }

    /// Makes the coming close a reset, so that the peer cannot take cut-off data for whole.
    pub(crate) fn reset_on_close(&self) {
        if let Some(socket) = self.ip_socket() {
            // It fails only on a connection that is dead already.
            _ = socket.set_linger(Some(Duration::ZERO));
        }
    }

    /// Registers with `selector`, or renews the registration, so that what is ready now is reported.
    /// Returns whether there now is one.
    pub(crate) fn watch(
        &self,
        selector: &mut dyn Selector,
        token: u64,
        interest: Interest,
        is_registered: bool,
    ) -> io::Result<bool> {
        match self {
            Transport::Socket(socket, family) => {
                // In level mode the kernel looks at each reported socket again in the next wait.
                let is_steady = *family == Family::Tcp && interest == Interest::READ;
                let is_edge = is_steady && selector.reports_breaks();
                let trigger = if is_edge { Trigger::Edge } else { Trigger::Level };
                match is_registered {
                    true => selector.reregister(socket.as_fd(), token, interest, trigger)?,
                    false => selector.register(socket.as_fd(), token, interest, trigger)?,
                }
            }
            Transport::Memory(pipe) => lock(pipe).watch = Some((token, interest)),
            Transport::Absent => return Ok(false),
        }
        Ok(true)
    }

    /// Removes the registration. `closes` says that the transport is dropped next.
    pub(crate) fn unwatch(&self, selector: &mut dyn Selector, closes: bool) -> io::Result<()> {
        match self {
            Transport::Socket(socket, _) if closes => selector.forget(socket.as_fd()),
            Transport::Socket(socket, _) => selector.deregister(socket.as_fd()),
            Transport::Memory(pipe) => {
                let mut pipe = lock(pipe);
                pipe.watch = None;
                pipe.output_ended |= closes;
                Ok(())
            }
            Transport::Absent => Ok(()),
        }
    }
}
