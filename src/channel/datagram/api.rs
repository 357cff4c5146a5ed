//! What user code sees of a datagram socket.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{fmt, io};

use super::endpoint::{Endpoint, Fate};
use super::{DatagramOptions, DatagramPeer, Packet};
use crate::channel::phase::{Drain, Phase};
use crate::channel::socket_options::set_buffer_sizes;
use crate::current::LoopId;
use crate::error::{Describe, Error, invalid};
use crate::event_loop::Context;
use crate::pipeline::CloseReason;
use crate::sys::socket::{self, Domain, Socket, Type};
use crate::table::Key;
use crate::wire::{Address, SocketFile};

/// Linux charges what a Unix peer has not read to the sender. With systemd's queues of 512, one deaf
/// peer would fill the default buffer, however short its datagrams.
const UNIX_SEND_BUFFER: usize = 4 << 20;

/// Names a datagram socket on its loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DatagramId {
    owner: LoopId,
    key: Key,
}

/// What a datagram socket does, on a loop whose state is `S`.
///
/// One socket serves many peers, so an error does not close it. A panic does.
///
/// ```
/// use std::{io, net::UdpSocket};
/// use netloop::{DatagramSocket, DatagramHandler, EventLoop, Packet};
///
/// struct Echo;
///
/// impl DatagramHandler for Echo {
///     fn on_packet(&mut self, socket: &mut DatagramSocket, _: &mut (), packet: Packet) -> io::Result<()> {
///         socket.send_to(packet.data, packet.from)
///     }
/// }
///
/// let mut event_loop = EventLoop::new(())?;
/// let id = event_loop.bind_datagram("127.0.0.1:0", Echo)?;
/// let address = event_loop.datagram(id)?.local_address()?.socket_addr().unwrap();
///
/// let client = UdpSocket::bind("127.0.0.1:0")?;
/// client.send_to(b"ping", address)?;
/// event_loop.turn(None)?;
/// assert_eq!(client.recv(&mut [0; 16])?, 4);
/// # io::Result::Ok(())
/// ```
#[allow(unused_variables, reason = "the names are documentation")]
pub trait DatagramHandler<S: 'static = ()>: 'static {
    /// The socket is on its loop. This comes once, before anything else. An error goes to
    /// [`on_error`](Self::on_error).
    fn on_open(&mut self, socket: &mut DatagramSocket<'_, S>, state: &mut S) -> io::Result<()> {
        Ok(())
    }

    /// A datagram has arrived. An error goes to [`on_error`](Self::on_error).
    fn on_packet(
        &mut self,
        socket: &mut DatagramSocket<'_, S>,
        state: &mut S,
        packet: Packet<'_>,
    ) -> io::Result<()>;

    /// A datagram could not be sent, or was refused by its peer, or a callback failed. By default
    /// this is logged at the debug level.
    fn on_error(&mut self, socket: &mut DatagramSocket<'_, S>, state: &mut S, error: &io::Error) {
        log::debug!("datagram socket: {error}");
    }

    /// The loop is shutting down, and the datagrams that had arrived have been delivered. By default
    /// this closes the socket. An error goes to [`on_error`](Self::on_error).
    fn on_drain(&mut self, socket: &mut DatagramSocket<'_, S>, state: &mut S) -> io::Result<()> {
        socket.close();
        Ok(())
    }

    /// The socket has closed. This comes exactly once, and last. By default a failure is logged.
    fn on_close(&mut self, cx: &mut Context<S>, state: &mut S, reason: CloseReason) {
        if let Some(error) = reason.error() {
            log::warn!("datagram socket closed: {error}");
        }
    }
}

impl<S> Context<S> {
    /// Binds a UDP or Unix datagram socket on this loop, with the default options. One on `[::]` also
    /// hears IPv4, on every system that allows it.
    ///
    /// # Errors
    ///
    /// The address is taken or is a host name, or the loop has shut down.
    pub fn bind_datagram(
        &mut self,
        address: impl Into<Address>,
        handler: impl DatagramHandler<S>,
    ) -> io::Result<DatagramId> {
        self.bind_datagram_with(address, &DatagramOptions::new(), handler)
    }

    /// Like [`bind_datagram`](Self::bind_datagram), with options, which may be refused.
    pub fn bind_datagram_with(
        &mut self,
        address: impl Into<Address>,
        options: &DatagramOptions,
        handler: impl DatagramHandler<S>,
    ) -> io::Result<DatagramId> {
        let address = address.into();
        let bind = || {
            let domain = address.to_raw()?.domain();
            let socket = socket::open(domain, Type::DGRAM)?;
            match domain {
                Domain::UNIX => set_buffer_sizes(&socket, Some(UNIX_SEND_BUFFER), None)?,
                // Systems differ in their default, and OpenBSD and DragonFly refuse.
                Domain::IPV6 => _ = socket.set_only_v6(false),
                _ => {}
            }
            options.apply(&socket)?;
            Ok((address.bind(&socket)?, socket))
        };
        bind()
            .and_then(|(file, socket)| self.add_datagram(socket, file, options, handler))
            .describe(format_args!("bind {address}"))
    }

    /// Takes a [`UdpSocket`](std::net::UdpSocket), a
    /// [`UnixDatagram`](std::os::unix::net::UnixDatagram) or an inherited descriptor, with the default
    /// options. [`DatagramSocket::detach`] gives it back.
    ///
    /// # Errors
    ///
    /// It is not such a socket, or the loop has shut down. The descriptor is closed.
    pub fn register_datagram(
        &mut self,
        socket: impl Into<OwnedFd>,
        handler: impl DatagramHandler<S>,
    ) -> io::Result<DatagramId> {
        self.register_datagram_with(socket, &DatagramOptions::new(), handler)
    }

    /// Like [`register_datagram`](Self::register_datagram), with options, which may be refused.
    pub fn register_datagram_with(
        &mut self,
        socket: impl Into<OwnedFd>,
        options: &DatagramOptions,
        handler: impl DatagramHandler<S>,
    ) -> io::Result<DatagramId> {
        let socket = Socket::from(socket.into());
        let prepare = || match socket.r#type()? {
            Type::DGRAM => socket::prepare_adopted(&socket).and_then(|()| options.apply(&socket)),
            _ => Err(invalid("it is not a datagram socket")),
        };
        prepare()
            .and_then(|()| self.add_datagram(socket, None, options, handler))
            .describe("register a datagram socket")
    }

    fn add_datagram<H: DatagramHandler<S>>(
        &mut self,
        socket: Socket,
        file: Option<SocketFile>,
        options: &DatagramOptions,
        handler: H,
    ) -> io::Result<DatagramId> {
        self.check_open()?;
        let endpoint =
            Endpoint::new(socket, file, *options, Box::new(handler), std::any::type_name::<H>())?;
        let drain = if self.is_serving() { Drain::NotBegun } else { Drain::Reading };
        let (channels, selector) = self.channels_and_selector();
        let key = channels.datagrams.insert(endpoint, selector)?;
        channels.datagrams.change(key, |endpoint| endpoint.drain = drain);
        Ok(DatagramId { owner: self.loop_id(), key })
    }

    /// Lends a datagram socket of this loop.
    ///
    /// # Errors
    ///
    /// It has closed, or belongs to another loop.
    pub fn datagram(&mut self, id: DatagramId) -> io::Result<DatagramSocket<'_, S>> {
        self.check_owner(id.owner)?;
        match self.channels().datagrams.endpoints.get(id.key) {
            Some(endpoint) if endpoint.phase() != Phase::Ended => {
                Ok(DatagramSocket { cx: self, key: id.key })
            }
            _ => Err(Error::Closed.into()),
        }
    }
}

/// A datagram socket, lent by a loop whose state is `S`. It dereferences to the loop's [`Context`].
pub struct DatagramSocket<'a, S: 'static = ()> {
    pub(super) cx: &'a mut Context<S>,
    pub(super) key: Key,
}

impl<S> DatagramSocket<'_, S> {
    fn endpoint(&self) -> &Endpoint<S> {
        let channels = self.cx.existing_channels();
        let endpoint = channels.and_then(|channels| channels.datagrams.endpoints.get(self.key));
        endpoint.expect("a lent socket is in its loop's table")
    }

    /// Returns the id by which any code on this loop can reach the socket.
    pub fn id(&self) -> DatagramId {
        DatagramId { owner: self.cx.loop_id(), key: self.key }
    }

    /// Queues a datagram, which is sent at the end of the turn; on a busy loop, within a few turns. On
    /// Linux, a burst of equal size for one peer goes in a single send.
    ///
    /// # Errors
    ///
    /// It is too long for UDP, `to` is a host name or unnamed, the queue is
    /// [full](DatagramOptions::max_output), or the socket is closed. A later failure goes to
    /// [`on_error`](DatagramHandler::on_error).
    #[inline]
    pub fn send_to(&mut self, data: &[u8], to: impl Into<DatagramPeer>) -> io::Result<()> {
        let to = to.into();
        if to.address.socket_addr().is_none() {
            to.address.to_raw().describe(format_args!("send a datagram to {to}"))?;
        }
        self.queue(data, Some(to))
    }

    /// Like [`send_to`](Self::send_to), to the peer given to [`set_peer`](Self::set_peer).
    #[inline]
    pub fn send(&mut self, data: &[u8]) -> io::Result<()> {
        self.queue(data, None)
    }

    #[inline]
    fn queue(&mut self, data: &[u8], to: Option<DatagramPeer>) -> io::Result<()> {
        let channels = self.cx.channels();
        channels.datagrams.send(self.key, data, to, &channels.account)
    }

    /// Connects the socket to one peer: only its datagrams arrive, and its refusals reach `on_error`.
    /// The BSDs then refuse a send to any other.
    ///
    /// # Errors
    ///
    /// The address is bad, or the kernel has not yet taken what was queued for the former peer.
    pub fn set_peer(&mut self, peer: impl Into<Address>) -> io::Result<()> {
        let peer = peer.into();
        self.cx.flush_datagrams(self.key, self.cx.turn_began(), false);
        while self.cx.flush_next_step(self.key) {}
        let connected = match self.endpoint().queue.is_empty() {
            true => peer.to_raw().and_then(|raw| self.endpoint().socket.connect(&raw)),
            false => Err(io::Error::new(io::ErrorKind::WouldBlock, "datagrams are still queued")),
        };
        self.cx.channels().datagrams.change(self.key, |it| it.queue.note_peer(&it.socket));
        connected.describe(format_args!("connect to {peer}"))
    }

    /// Returns how many bytes are waiting for the kernel, with some for each datagram's bookkeeping.
    pub fn queued_output(&self) -> usize {
        self.endpoint().queue.memory()
    }

    /// Joins a multicast group on the interface that has the address `interface`, or on the default
    /// one for [`Ipv4Addr::UNSPECIFIED`].
    pub fn join_multicast_v4(&mut self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        membership("join", group, self.endpoint().socket.join_multicast_v4(&group, &interface))
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&mut self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        membership("leave", group, self.endpoint().socket.leave_multicast_v4(&group, &interface))
    }

    /// Joins a multicast group on the interface with this index, or on the default one for 0.
    pub fn join_multicast_v6(&mut self, group: Ipv6Addr, interface: u32) -> io::Result<()> {
        membership("join", group, self.endpoint().socket.join_multicast_v6(&group, interface))
    }

    /// Undoes [`join_multicast_v6`](Self::join_multicast_v6).
    pub fn leave_multicast_v6(&mut self, group: Ipv6Addr, interface: u32) -> io::Result<()> {
        membership("leave", group, self.endpoint().socket.leave_multicast_v6(&group, interface))
    }

    /// Receives nothing more until [`resume`](Self::resume). The rest of a batch that has already
    /// been received is still delivered.
    pub fn pause(&mut self) {
        self.cx.channels().datagrams.change(self.key, |endpoint| endpoint.is_paused = true);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self) {
        self.cx.channels().datagrams.change(self.key, |endpoint| endpoint.is_paused = false);
    }

    /// Delivers nothing more, sends what is queued, and closes. If any of that cannot be sent,
    /// `on_close` is told why.
    pub fn close(&mut self) {
        self.cx.channels().datagrams.change(self.key, |endpoint| endpoint.end(Fate::Close));
    }

    /// Like [`close`](Self::close), but gives the socket back, in [`CloseReason::Detached`]. The
    /// rest of a batch that has already been received is still delivered.
    pub fn detach(&mut self) {
        self.cx.channels().datagrams.change(self.key, |endpoint| endpoint.end(Fate::Detach));
    }

    /// Closes at once, dropping what is queued.
    pub fn abort(&mut self) {
        self.cx.channels().datagrams.end(self.key, CloseReason::Aborted);
    }

    /// Returns the socket's own address.
    pub fn local_address(&self) -> io::Result<Address> {
        Ok(Address::from_raw(&self.endpoint().socket.local_addr()?))
    }

    /// Lends the socket, for options that [`DatagramOptions`] does not have.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.endpoint().socket.as_fd()
    }
}

fn membership(verb: &str, group: impl Into<IpAddr>, result: io::Result<()>) -> io::Result<()> {
    result.describe(format_args!("{verb} the multicast group {}", group.into()))
}

impl<S> Deref for DatagramSocket<'_, S> {
    type Target = Context<S>;

    fn deref(&self) -> &Context<S> {
        self.cx
    }
}

impl<S> DerefMut for DatagramSocket<'_, S> {
    fn deref_mut(&mut self) -> &mut Context<S> {
        self.cx
    }
}

impl<S> fmt::Debug for DatagramSocket<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DatagramSocket").field(&self.id()).finish()
    }
}
