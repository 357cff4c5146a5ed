//! How a socket that is connected, whether accepted or adopted, becomes a channel.

use std::any::Any;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::deadlines::Kind;
use super::handler::AnyPipeline;
use super::state::{Conn, Flags, Link, Stream};
use super::{ChannelHandle, ChannelId, ChannelOptions, Entry, Handler, Out};
use crate::error::{Describe, describe, invalid};
use crate::event_loop::Context;
use crate::pipeline::{CloseReason, Event};
use crate::promise::{Cancellable, Resolver};
use crate::sys::socket::{self, Socket, Type};
use crate::unwind;
use crate::wire::{Address, Family, Transport};

/// Whatever an accepted channel holds against its listener's limit, until its socket closes.
pub(crate) type Permit = Box<dyn Any + Send>;

impl<S> Context<S> {
    /// Makes a channel, with the default options, of a connected stream socket: a
    /// [`TcpStream`](std::net::TcpStream), a [`UnixStream`](std::os::unix::net::UnixStream) or an
    /// inherited descriptor. [`Channel::detach`](super::Channel::detach) gives it back.
    ///
    /// # Errors
    ///
    /// It is not such a socket, or the loop has shut down. The descriptor is closed.
    pub fn register<H: Handler<S>>(
        &mut self,
        socket: impl Into<OwnedFd>,
        codec: H::Codec,
        handler: H,
    ) -> io::Result<ChannelId<Out<H, S>>> {
        let options = self.channels().default_options.clone();
        self.register_with(socket, &options, codec, handler)
    }

    /// Like [`register`](Self::register), with options, which may be refused.
    pub fn register_with<H: Handler<S>>(
        &mut self,
        socket: impl Into<OwnedFd>,
        options: &ChannelOptions,
        codec: H::Codec,
        handler: H,
    ) -> io::Result<ChannelId<Out<H, S>>> {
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
    ) -> ChannelId<Out<H, S>> {
        let stream = Stream { permit, ..Stream::new(transport, peer, options.clone()) };
        self.open_stream(stream, codec, handler)
    }

    pub(super) fn open_stream<H: Handler<S>>(
        &mut self,
        stream: Stream,
        codec: H::Codec,
        handler: H,
    ) -> ChannelId<Out<H, S>> {
        let (owner, is_serving) = (self.loop_id(), self.is_serving());
        let mut entry = self.add_channel(stream, codec, handler);
        entry.come_up();
        if !is_serving {
            entry.notify(Event::Drain);
        }
        ChannelId::new(owner, entry.key)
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
        entry.conn.extras().luggage.on_ready = Some(Box::new(on_ready));
    }

    pub(super) fn add_channel<H: Handler<S>>(
        &mut self,
        stream: Stream,
        codec: H::Codec,
        handler: H,
    ) -> Entry<'_, S> {
        let channels = self.channels();
        let key = channels
            .streams
            .insert(Conn::new(stream, (AnyPipeline::new(codec), Box::new(handler))));
        let mut entry = channels.entry(key).expect("it has just been inserted");
        entry.mark_dirty();
        for index in 0..entry.conn.stream.options.0.layers.len() {
            let make = Arc::clone(&entry.conn.stream.options.0.layers[index]);
            let made = unwind::catch(|| make());
            match made.unwrap_or_else(|panic| Err(entry.panicked("a layer's factory", panic))) {
                Ok(layer) => _ = entry.add_layer(layer),
                Err(error) => entry.fail(describe("make a layer", error)),
            }
        }
        entry
    }
}

impl<M: ?Sized + 'static, S> Cancellable for ChannelHandle<M, S> {
    fn cancel(self: Arc<Self>) {
        self.abort();
    }
}

fn adopt(socket: &Socket, options: &ChannelOptions) -> io::Result<(Family, Address)> {
    if socket.r#type()? != Type::STREAM {
        return Err(invalid("it is not a stream socket"));
    }
    let family = Family::of_adopted(socket)?;
    let peer = Address::from_raw(&socket.peer_addr()?);
    socket::prepare_adopted(socket)?;
    options.configure(socket, family)?;
    Ok((family, peer))
}

impl<S> Entry<'_, S> {
    pub(super) fn come_up(&mut self) {
        if self.conn.stream.link != Link::Connecting {
            return;
        }
        self.conn.stream.link = Link::Up;
        self.mark_dirty();
        self.restart(Kind::Idle);
        self.notify(Event::Open);
        if self.has(Flags::HANDSHAKING) {
            self.begin_handshake();
        }
    }
}
