//! How a datagram socket comes to a loop.

use std::io;
use std::os::fd::OwnedFd;

use super::endpoint::Endpoint;
use super::{BindInMemory, DatagramHandler, DatagramId, DatagramOptions, DatagramSocket};
use crate::channel::phase::Phase;
use crate::channel::socket_options::set_buffer_sizes;
use crate::error::{Describe, Error, invalid};
use crate::event_loop::Context;
use crate::sys::socket::{self, Domain, Socket, Type};
use crate::wire::{Address, Port, SocketFile};

/// Linux charges what a Unix peer has not read to the sender. With systemd's queues of 512, one peer
/// that stops reading would fill the default buffer, however short its datagrams.
const UNIX_SEND_BUFFER: usize = 4 << 20;

impl<S> Context<S> {
    pub(crate) fn set_datagram_stand_in(&mut self, bind: Box<BindInMemory>) {
        self.channels().datagrams.stand_in = Some(bind);
    }

    /// Binds a UDP or Unix datagram socket on this loop, with the default options. One on `[::]` also
    /// receives IPv4, on every system that allows it.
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
        let stand_in = self.channels().datagrams.stand_in.as_deref();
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
            match stand_in {
                None => Ok((address.bind(&socket)?, Port::new(socket)?)),
                Some(bind) => Ok((None, Port::in_memory(socket, bind(&address)?))),
            }
        };
        bind()
            .and_then(|(file, port)| self.add_datagram(port, file, options, handler))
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
            .and_then(|()| self.add_datagram(Port::new(socket)?, None, options, handler))
            .describe("register a datagram socket")
    }

    fn add_datagram<H: DatagramHandler<S>>(
        &mut self,
        port: Port,
        file: Option<SocketFile>,
        options: &DatagramOptions,
        handler: H,
    ) -> io::Result<DatagramId> {
        self.check_open()?;
        let endpoint =
            Endpoint::new(port, file, *options, Box::new(handler), std::any::type_name::<H>());
        let is_draining = !self.is_serving();
        let (channels, selector) = self.channels_and_selector();
        let key = channels.datagrams.insert(endpoint, selector)?;
        channels.datagrams.change(key, |endpoint| is_draining.then(|| endpoint.begin_drain()));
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
