//! What a datagram socket receives from and sends to: the kernel, or memory in a test.

use std::cell::OnceCell;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::{Address, MemoryPort};
use crate::sync::{Mutex, lock};
use crate::sys::datagram::{self, BATCH, Envelope, Received, Slots};
use crate::sys::marks::{self, Class, Ecn};
use crate::sys::socket::Socket;
use crate::sys::{Interest, Selector, Trigger, local_ip};

/// Where and how a datagram goes.
#[derive(Default)]
pub(crate) struct Route<'a> {
    /// `None` for the connected peer.
    pub(crate) to: Option<&'a Address>,
    pub(crate) source: Option<IpAddr>,
    pub(crate) ecn: Ecn,
    pub(crate) segment_bytes: Option<u16>,
}

pub(crate) struct Port {
    /// In a test it is not bound, and is only there to be lent.
    socket: Socket,
    memory: Option<Arc<Mutex<MemoryPort>>>,
    /// As it was when the socket came to the loop.
    bound: Address,
    peer: Option<Address>,
    /// For each family and mark, once it has been sent.
    classes: [[OnceCell<Class>; 4]; 2],
}

impl Port {
    pub(crate) fn new(socket: Socket) -> io::Result<Port> {
        let bound = Address::from_raw(&socket.local_addr()?);
        local_ip::report_if_wildcard(&socket, bound.socket_addr())?;
        if let Some(bound) = bound.socket_addr() {
            marks::report_ecn(&socket, bound.is_ipv6());
        }
        Ok(Port {
            peer: peer_of(&socket),
            socket,
            memory: None,
            bound,
            classes: Default::default(),
        })
    }

    pub(crate) fn in_memory(socket: Socket, memory: Arc<Mutex<MemoryPort>>) -> Port {
        let bound = lock(&memory).address.clone();
        Port { socket, memory: Some(memory), bound, peer: None, classes: Default::default() }
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.socket
    }

    pub(crate) fn into_socket(self) -> Socket {
        self.socket
    }

    /// `None` for a Unix socket. It may be a wildcard.
    #[inline]
    pub(crate) fn bound_ip(&self) -> Option<IpAddr> {
        self.bound.socket_addr().map(|it| it.ip())
    }

    pub(crate) fn local_address(&self) -> io::Result<Address> {
        match self.memory {
            None => Ok(Address::from_raw(&self.socket.local_addr()?)),
            Some(_) => Ok(self.bound.clone()),
        }
    }

    #[inline]
    pub(crate) fn peer(&self) -> Option<&Address> {
        self.peer.as_ref()
    }

    pub(crate) fn connect(&mut self, peer: &Address) -> io::Result<()> {
        let raw = peer.to_raw()?;
        if let Some(memory) = &self.memory {
            (lock(memory).peer, self.peer) = (Some(peer.clone()), Some(peer.clone()));
            return Ok(());
        }
        let connected = self.socket.connect(&raw);
        self.peer = peer_of(&self.socket);
        connected
    }

    pub(crate) fn can_segment(&self) -> bool {
        self.memory.is_none() && datagram::can_segment(&self.socket)
    }

    /// Returns whether the kernel can merge.
    pub(crate) fn set_merging(&self, merges: bool) -> bool {
        self.memory.is_none() && datagram::set_merging(&self.socket, merges)
    }

    pub(crate) fn receive(
        &self,
        buffer: (&mut [u8], usize),
        slots: &mut Slots,
        received: &mut ArrayVec<Received, BATCH>,
    ) -> io::Result<()> {
        match &self.memory {
            None => datagram::receive_batch(
                &self.socket,
                self.bound_ip().is_some(),
                buffer,
                slots,
                received,
            ),
            Some(memory) => lock(memory).receive(buffer, received),
        }
    }

    pub(crate) fn send(&self, data: &[u8], route: Route<'_>) -> io::Result<()> {
        if let Some(memory) = &self.memory {
            return lock(memory).send(data, &route);
        }
        let peer = route.to.or(self.peer()).and_then(Address::socket_addr);
        let class = peer.filter(|_| route.ecn != Ecn::NotEct).map(|peer| {
            let is_v4 = peer.ip().to_canonical().is_ipv4();
            let class = &self.classes[usize::from(is_v4)][route.ecn as usize];
            *class.get_or_init(|| Class::of(&self.socket, route.ecn, is_v4))
        });
        // The BSDs refuse a send that names the peer of a connected socket, or the address of a bound one.
        let to = route.to.filter(|&to| Some(to) != self.peer());
        let source = route.source.filter(|&ip| to.is_some() && Some(ip) != self.bound_ip());
        let raw = to.map(Address::to_raw).transpose()?;
        let envelope =
            Envelope { to: raw.as_ref(), source, class, segment_bytes: route.segment_bytes };
        datagram::send(&self.socket, data, envelope)
    }

    pub(crate) fn watch(
        &self,
        selector: &mut dyn Selector,
        token: u64,
        interest: Interest,
        is_registered: bool,
    ) -> io::Result<()> {
        match (&self.memory, is_registered) {
            (Some(memory), _) => lock(memory).watch = Some((token, interest)),
            (None, true) => {
                selector.reregister(self.socket.as_fd(), token, interest, Trigger::Level)?
            }
            (None, false) => {
                selector.register(self.socket.as_fd(), token, interest, Trigger::Level)?
            }
        }
        Ok(())
    }

    pub(crate) fn unwatch(&self, selector: &mut dyn Selector) -> io::Result<()> {
        if self.memory.is_some() { Ok(()) } else { selector.deregister(self.socket.as_fd()) }
    }
}

fn peer_of(socket: &Socket) -> Option<Address> {
    socket.peer_addr().ok().map(|peer| Address::from_raw(&peer))
}
