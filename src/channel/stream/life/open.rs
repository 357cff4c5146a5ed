//! How a socket that is connected, whether accepted or adopted, becomes a channel.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::channel::stream::calls::ChannelId;
use crate::channel::stream::handler::{AnyPipeline, Handler, OutMessage};
use crate::channel::stream::options::ChannelOptions;
use crate::channel::stream::remote::ChannelHandle;
use crate::channel::stream::state::{Deadline, Origin, Setup};
use crate::channel::stream::{Conn, Entry, Stream};
use crate::error::{Describe, describe, invalid};
use crate::event_loop::Context;
use crate::pipeline::{CloseReason, Event};
use crate::promise::Resolver;
use crate::sys::socket::{self, Socket, Type};
use crate::table::Key;
use crate::wire::{Address, Family, Transport};

/// Issues a listener's permits, and calls `on_end` when each is dropped.
pub(crate) struct Permits {
    on_end: Box<dyn Fn() + Send + Sync>,
}

/// Held by an accepted connection until its socket closes. It is one word, as every channel has room
/// for one.
pub(crate) struct Permit(Arc<Permits>);

impl Permits {
    pub(crate) fn new(on_end: impl Fn() + Send + Sync + 'static) -> Arc<Permits> {
        Arc::new(Permits { on_end: Box::new(on_end) })
    }

    pub(crate) fn issue(self: &Arc<Self>) -> Permit {
        Permit(Arc::clone(self))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        (self.0.on_end)();
    }
}

/// Stands in for the network, in a test loop.
pub(crate) trait StandIn {
    /// Returns the transport of a connect, which succeeds at once.
    fn connect(&mut self, id: ChannelId, address: &Address) -> Transport;

    /// A channel has moved to this loop.
    fn adopt(&mut self, id: ChannelId, transport: &Transport);
}

impl<S> Context<S> {
    pub(crate) fn set_stand_in(&mut self, stand_in: Box<dyn StandIn>) {
        self.streams().stand_in = Some(stand_in);
        // Its sends take no time.
        self.streams().common.bytes_per_flush = usize::MAX;
    }

    /// Makes a channel, with the default options, of a connected stream socket: a
    /// [`TcpStream`](std::net::TcpStream), a [`UnixStream`](std::os::unix::net::UnixStream) or an
    /// inherited descriptor. [`Channel::detach`](crate::Channel::detach) gives it back.
    ///
    /// # Errors
    ///
    /// It is not such a socket, or the loop has shut down. The descriptor is closed.
    pub fn register<H: Handler<S>>(
        &mut self,
        socket: impl Into<OwnedFd>,
        codec: H::Codec,
        handler: H,
    ) -> io::Result<ChannelId<OutMessage<H, S>>> {
        let options = self.streams().default_options.clone();
        self.register_with(socket, &options, codec, handler)
    }

    /// Like [`register`](Self::register), with options, which may be refused.
    pub fn register_with<H: Handler<S>>(
        &mut self,
        socket: impl Into<OwnedFd>,
        options: &ChannelOptions,
        codec: H::Codec,
        handler: H,
    ) -> io::Result<ChannelId<OutMessage<H, S>>> {
        self.check_open().and_then(|()| options.check())?;
        let socket = Socket::from(socket.into());
        let (family, peer) = adopt(&socket, options).describe("register a socket")?;
        Ok(self.open_channel(
            Transport::Socket(socket, family),
            peer,
            options,
            None,
            codec,
            handler,
        ))
    }

    /// Makes a channel of a transport that is connected.
    pub(crate) fn open_channel<H: Handler<S>>(
        &mut self,
        transport: Transport,
        peer: Address,
        options: &ChannelOptions,
        permit: Option<Permit>,
        codec: H::Codec,
        handler: H,
    ) -> ChannelId<OutMessage<H, S>> {
        let stream =
            Stream { permit, ..Stream::new(Origin::Accepted, transport, peer, options.clone()) };
        self.open_stream(stream, codec, handler)
    }

    pub(super) fn open_stream<H: Handler<S>>(
        &mut self,
        stream: Stream,
        codec: H::Codec,
        handler: H,
    ) -> ChannelId<OutMessage<H, S>> {
        let owner = self.loop_id();
        let mut entry = self.add_channel(stream, codec, handler);
        entry.come_up();
        let key = entry.key;
        self.drain_if_late(key);
        ChannelId::new(owner, key)
    }

    /// A shutdown reaches the channels that come to the loop during it.
    pub(super) fn drain_if_late(&mut self, key: Key) {
        if !self.is_serving() {
            self.entry(key).iter_mut().for_each(Entry::begin_drain);
        }
    }

    /// Resolves `resolver` with a handle once the new channel is connected and through its
    /// handshakes. Cancelling the promise before that aborts the channel.
    pub(crate) fn resolve_when_ready<M: ?Sized + 'static>(
        &mut self,
        id: ChannelId<M>,
        resolver: Resolver<ChannelHandle<M, S>>,
    ) {
        let Ok(handle) = self.channel_by_key(id.key).map(|mut ch| ch.channel_handle()) else {
            return;
        };
        let Some(mut entry) = self.entry(id.key) else { return };
        if !resolver.on_cancel(Arc::new(handle.clone())) {
            return entry.cut(CloseReason::Aborted);
        }
        let on_ready = move |result: io::Result<()>| resolver.resolve(result.map(|()| handle));
        entry.conn.extras().portable.on_ready = Some(Box::new(on_ready));
    }

    pub(super) fn add_channel<H: Handler<S>>(
        &mut self,
        stream: Stream,
        codec: H::Codec,
        handler: H,
    ) -> Entry<'_, S> {
        let parts = (AnyPipeline::new(codec), Box::new(handler) as _);
        let key = self.streams().table.insert(Conn::new(stream, parts));
        let mut entry = self.entry(key).expect("it has just been inserted");
        entry.conn.active_at = entry.common.clock.now().into();
        entry.mark_dirty();
        entry.update_pacers();
        for index in 0..entry.conn.stream.options.0.layers.len() {
            let make = Arc::clone(&entry.conn.stream.options.0.layers[index]);
            match entry.guard("a layer's factory", |_| make()) {
                Ok(layer) => _ = entry.add_layer(layer),
                Err(error) => entry.cut(CloseReason::Failed(describe("make a layer", error))),
            }
        }
        entry
    }
}

fn adopt(socket: &Socket, options: &ChannelOptions) -> io::Result<(Family, Address)> {
    if socket.r#type()? != Type::STREAM {
        return Err(invalid("it is not a stream socket"));
    }
    let family = match Family::of_adopted(socket) {
        // After a reset, some systems forget a TCP socket's own address too.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Family::LikeTcp,
        family => family?,
    };
    let peer = match socket.peer_addr() {
        Ok(peer) => Address::from_raw(&peer),
        Err(_) if socket::has_had_peer(socket) => Address::Unnamed,
        Err(error) => return Err(error),
    };
    socket::prepare_adopted(socket)?;
    socket::unless_over(socket, options.configure(socket, family))?;
    Ok((family, peer))
}

impl<S> Entry<'_, S> {
    pub(super) fn come_up(&mut self) {
        if !self.state().life.is_live() || self.state().life.setup() != Setup::Connecting {
            return;
        }
        self.change().life.connect();
        self.restart(Deadline::Idle);
        self.restart(Deadline::WriteIdle);
        self.notify(Event::Open);
        self.begin_handshake_if_due();
    }
}
