//! A datagram that has arrived, and the way back to its sender.

use std::net::IpAddr;
use std::{fmt, io};

use crate::error::subject_of;
use crate::sys::marks::Ecn;
use crate::wire::Address;

/// A datagram that has arrived.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// Its bytes, which may be none.
    pub data: &'a [u8],
    /// Who sent it. Clone this to reply later.
    pub from: &'a DatagramPeer,
    /// Whether it was longer than [`max_datagram`](super::DatagramOptions::max_datagram), and has lost
    /// the rest.
    pub is_truncated: bool,
    /// Which of the host's addresses it came to. There is none on a Unix socket, and for a broadcast or a
    /// multicast there may be none.
    pub local_ip: Option<IpAddr>,
    /// Its congestion mark. NetBSD, OpenBSD and DragonFly report it only over IPv6.
    pub ecn: Ecn,
}

/// Where a datagram came from, or goes to. Whatever converts to an [`Address`] converts to this.
///
/// A peer taken from a [`Packet`] also records which local address it wrote to, and datagrams sent to
/// it use that address as their source. So replies get through even from a socket that is bound to
/// `0.0.0.0` or `[::]`. To ask only who the peer is, compare its [`address`](Self::address).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DatagramPeer {
    pub(super) address: Address,
    pub(super) local_ip: Option<IpAddr>,
}

impl DatagramPeer {
    /// Returns the peer's address.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Sets the source address of datagrams sent to this peer to `ip`, one of the host's addresses.
    #[must_use]
    pub fn with_local_ip(self, ip: impl Into<Option<IpAddr>>) -> DatagramPeer {
        DatagramPeer { local_ip: ip.into(), ..self }
    }

    /// Returns the peer that an error from [`on_error`](super::DatagramHandler::on_error) is about: the one
    /// that a datagram could not be sent to, or the connected peer that refused one.
    pub fn of(error: &io::Error) -> Option<&DatagramPeer> {
        subject_of(error)
    }
}

impl<A: Into<Address>> From<A> for DatagramPeer {
    #[inline]
    fn from(address: A) -> DatagramPeer {
        DatagramPeer { address: address.into(), local_ip: None }
    }
}

impl From<&DatagramPeer> for DatagramPeer {
    #[inline]
    fn from(peer: &DatagramPeer) -> DatagramPeer {
        peer.clone()
    }
}

impl fmt::Display for DatagramPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
