//! What a stream channel reads and writes: a TCP or Unix socket, or memory in a test.

use std::io::{self, IoSlice};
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
    /// Without `fds`, they are closed.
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
            return lock(pipe).end_output();
        }
        socket::end_output(self.socket()?)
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

    /// How many of the bytes sent a reset now could cost the peer. A Unix peer holds them already.
    pub(crate) fn bytes_in_flight(&self) -> usize {
        self.ip_socket().and_then(socket::unacknowledged_bytes).unwrap_or(0)
    }

    pub(crate) fn unread_bytes(&self) -> usize {
        match self {
            Transport::Socket(socket, _) => socket::unread_bytes(socket),
            Transport::Memory(pipe) => lock(pipe).input.len(),
            Transport::Absent => 0,
        }
    }

    /// Whether the selector would report it in this direction now.
    pub(crate) fn is_ready(&self, direction: Interest) -> bool {
        match self {
            Transport::Socket(socket, _) => socket::is_ready(socket, direction),
            Transport::Memory(pipe) => !lock(pipe).ready_for(direction).is_empty(),
            Transport::Absent => false,
        }
    }

    /// Whether the failure `error` is known to have cost bytes that the kernel had taken. The last
    /// `goodbye` of them, on a channel with layers, do not count.
    ///
    /// What was sent and not acknowledged does not count either. A peer that reads all and then resets
    /// seldom acknowledges first.
    pub(crate) fn has_lost_output(&self, error: &io::Error, goodbye: Option<usize>) -> bool {
        let is_reset = error.kind() == io::ErrorKind::ConnectionReset;
        match self {
            _ if !is_reset && error.kind() != io::ErrorKind::BrokenPipe => true,
            // A Unix socket reports a reset when the peer has closed with input unread.
            Transport::Socket(_, Family::Unix) => is_reset && goodbye.is_none(),
            Transport::Socket(socket, _) => {
                socket::unsent_bytes(socket).is_some_and(|unsent| unsent > goodbye.unwrap_or(0) + 1)
            }
            _ => false,
        }
    }

    /// Passes on the count from a `sendfile` or a `splice`. One that stops short may have hit a reset
    /// and consumed its error, after which the end of the input would look clean.
    pub(crate) fn confirm_zero_copy(&self, sent: usize, offered: usize) -> io::Result<usize> {
        if sent < offered && self.ip_socket().is_some_and(|socket| socket.peer_addr().is_err()) {
            self.check()?;
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        Ok(sent)
    }

    /// Makes the coming close a reset, so that the peer cannot take cut-off data for whole.
    pub(crate) fn reset_on_close(&self) {
        if let Transport::Memory(pipe) = self {
            let mut pipe = lock(pipe);
            pipe.was_reset = !pipe.output_ended;
        } else if let Some(socket) = self.ip_socket() {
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
                // Prefer edge mode: in level mode the kernel polls each reported socket again in the
                // next wait.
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
