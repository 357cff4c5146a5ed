//! How a stream channel comes to be: connected, accepted or adopted.

use std::any::Any;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::deadlines::{Kind, RETRY_DELAY};
use super::handler::AnyPipeline;
use super::state::{Conn, Flags, Link, Stream};
use super::{ChannelHandle, ChannelId, ChannelOptions, Entry, Handler, Out};
use crate::error::{Describe, describe, invalid};
use crate::event_loop::{Resolver, Time};
use crate::sys::socket::{self, ConnectStart, Socket, Type};
use crate::table::Key;
use crate::wire::{Family, Transport};
use crate::{Address, CloseReason, Context, Event, Layer, unwind};

/// Whatever an accepted channel holds against its listener's limit, until its socket closes.
pub(crate) type Permit = Box<dyn Any + Send>;

/// A connect that is under way.
pub(super) struct Dial {
    /// What is still to be tried, last first. The last is being tried.
    addresses: Vec<Address>,
    deadline: Time,
}

impl<S> Context<S> {
    /// Connects a channel on this loop, with the default options.
    ///
    /// It can be written to at once. The outcome comes as `on_open`, or as `on_close` with the
    /// error. A host name is resolved on the offload pool, and its addresses are tried in turn.
    ///
    /// # Errors
    ///
    /// The loop has shut down.
    pub fn connect<H: Handler<S>>(
        &mut self,
        address: impl Into<Address>,
        codec: H::Codec,
        handler: H,
    ) -> io::Result<ChannelId<Out<H, S>>> {
        let options = self.channels().default_options.clone();
        self.connect_with(address, &options, codec, handler)
    }

    /// Like [`connect`](Self::connect), with options, which may be refused.
    pub fn connect_with<H: Handler<S>>(
        &mut self,
        address: impl Into<Address>,
        options: &ChannelOptions,
        codec: H::Codec,
        handler: H,
    ) -> io::Result<ChannelId<Out<H, S>>> {
        self.check_open().and_then(|()| options.check())?;
        let (address, deadline) = (address.into(), self.clock.now() + options.0.connect_timeout);
        let mut stream = Stream::new(Transport::Absent, address.clone(), options.clone());
        stream.flags.insert(Flags::DIALLED);
        let mut entry = self.add_channel(stream, codec, handler);
        entry.set_deadline(Kind::Connect, deadline);
        let key = entry.key;
        if !address.is_host() {
            self.dial(key, Ok(vec![address]), deadline);
        } else if let Err(error) = self.offload(
            move || address.resolve(),
            move |cx, _, found| cx.dial(key, found.and_then(|found| found), deadline),
        ) {
            self.dial(key, Err(error), deadline);
        }
        Ok(ChannelId::new(self.id, key))
    }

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
        let (owner, is_serving) = (self.id, self.is_serving());
        let stream = Stream { permit, ..Stream::new(transport, peer, options.clone()) };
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
        let for_cancel = handle.clone();
        if !resolver.on_cancel(move || for_cancel.abort()) {
            return entry.cut(CloseReason::Aborted);
        }
        let on_ready = move |result: io::Result<()>| resolver.resolve(result.map(|()| handle));
        entry.conn.extras().luggage.on_ready = Some(Box::new(on_ready));
    }

    fn add_channel<H: Handler<S>>(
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

    fn dial(&mut self, key: Key, found: io::Result<Vec<Address>>, deadline: Time) {
        let Some(entry) = self.entry(key).filter(|e| e.conn.stream.link == Link::Connecting) else {
            return;
        };
        match found {
            Ok(mut addresses) => {
                addresses.reverse();
                entry.conn.extras().dial = Some(Box::new(Dial { addresses, deadline }));
                self.try_next_address(key);
            }
            Err(error) => self.abandon_attempt(key, error),
        }
    }

    fn try_next_address(&mut self, key: Key) {
        let Some(mut entry) = self.entry(key) else { return };
        let now = entry.common.clock.now();
        if let Some(dial) = &entry.conn.extras().dial {
            let share = dial.deadline.since(now) / dial.addresses.len() as u32;
            entry.set_deadline(Kind::Connect, now + share);
            self.attempt_connect(key);
        }
    }

    pub(super) fn attempt_connect(&mut self, key: Key) {
        let Some(mut entry) = self.entry(key) else { return };
        let options = entry.conn.stream.options.clone();
        let dial = entry.conn.extras().dial.as_ref();
        let Some(address) = dial.and_then(|dial| dial.addresses.last()) else { return };
        match start_connect(address, &options) {
            Ok(Some(transport)) => {
                entry.conn.stream.transport = transport;
                entry.mark_dirty();
            }
            Ok(None) => entry.set_deadline_in(Kind::Retry, RETRY_DELAY),
            Err(error) => self.abandon_attempt(key, error),
        }
    }

    /// The connecting socket is ready.
    pub(super) fn continue_connect(&mut self, key: Key) {
        let Some(mut entry) = self.entry(key) else { return };
        match entry.conn.stream.transport.socket().and_then(socket::connect_result) {
            Ok(false) => {}
            Ok(true) => {
                let dial = entry.conn.extras().dial.take();
                if let Some(address) = dial.and_then(|mut dial| dial.addresses.pop()) {
                    entry.conn.stream.peer = address;
                }
                entry.clear_deadline(Kind::Connect);
                entry.come_up();
            }
            Err(error) => self.abandon_attempt(key, error),
        }
    }

    /// Goes on to the next address, or fails the channel with `error` if there is none.
    pub(super) fn abandon_attempt(&mut self, key: Key, mut error: io::Error) {
        self.unwatch_channel(key, true);
        let Some(mut entry) = self.entry(key) else { return };
        entry.conn.stream.transport = Transport::Absent;
        entry.clear_deadline(Kind::Retry);
        let is_host = entry.conn.stream.peer.is_host();
        if let Some(dial) = &mut entry.conn.extras().dial
            && let Some(tried) = dial.addresses.pop()
        {
            if !dial.addresses.is_empty() {
                log::debug!("connect to {tried}: {error}");
                return self.try_next_address(key);
            }
            error = if is_host { describe(tried, error) } else { error };
        }
        entry.fail(describe(format_args!("connect to {}", entry.conn.stream.peer), error));
    }
}

/// Returns `None` if it must be tried again later.
fn start_connect(address: &Address, options: &ChannelOptions) -> io::Result<Option<Transport>> {
    let raw = address.to_raw()?;
    let (socket, family) = (socket::open(raw.domain(), Type::STREAM)?, raw.domain().into());
    options.configure(&socket, family)?;
    let is_under_way = socket::connect(&socket, &raw)? == ConnectStart::UnderWay;
    Ok(is_under_way.then_some(Transport::Socket(socket, family)))
}

fn adopt(socket: &Socket, options: &ChannelOptions) -> io::Result<(Family, Address)> {
    if socket.r#type()? != Type::STREAM {
        return Err(invalid("it is not a stream socket"));
    }
    let family = socket.local_addr()?.domain().into();
    let peer = Address::from_raw(&socket.peer_addr()?);
    socket::prepare_adopted(socket)?;
    options.configure(socket, family)?;
    Ok((family, peer))
}

impl<S> Entry<'_, S> {
    fn come_up(&mut self) {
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

    /// If the layer cannot start, the channel fails.
    pub(super) fn add_layer(&mut self, layer: Box<dyn Layer>) -> io::Result<()> {
        let layers =
            self.conn.extras.get_or_insert_default().luggage.layers.get_or_insert_default();
        let (queued, spares) = (&mut self.conn.stream.output, &mut self.common.outbound);
        let added =
            unwind::catch(|| layers.push(layer, queued, spares).map(|()| layers.are_ready()));
        let added = added.unwrap_or_else(|panic| Err(self.panicked("a layer", panic)));
        match added.describe("start a layer") {
            Ok(is_ready) => {
                self.set(Flags::RESHAPING, true);
                self.set(Flags::HANDSHAKING, !is_ready);
                if !is_ready && self.conn.stream.link == Link::Up {
                    self.begin_handshake();
                }
                Ok(())
            }
            Err(error) => {
                self.fail(crate::error::duplicate(&error));
                Err(error)
            }
        }
    }

    fn begin_handshake(&mut self) {
        self.set_deadline_in(Kind::Handshake, self.conn.stream.options.0.handshake_timeout);
    }

    pub(super) fn finish_handshake(&mut self) {
        self.set(Flags::HANDSHAKING, false);
        self.clear_deadline(Kind::Handshake);
        // Until the handler has been told, which releases it.
        self.hold();
        self.notify(Event::Handshake);
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use super::*;
    use crate::codec::Raw;
    use crate::{Channel, EventLoop};

    type Outcome = Option<Result<Address, String>>;

    struct Report;

    impl Handler<Outcome> for Report {
        type Codec = Raw;

        fn on_open(&mut self, ch: &mut Channel<[u8], Outcome>, to: &mut Outcome) -> io::Result<()> {
            *to = Some(Ok(ch.peer().clone()));
            Ok(())
        }

        fn on_read(
            &mut self,
            _: &mut Channel<[u8], Outcome>,
            _: &mut Outcome,
            _: &[u8],
        ) -> io::Result<()> {
            Ok(())
        }

        fn on_close(&mut self, _: &mut Channel<[u8], Outcome>, to: &mut Outcome, why: CloseReason) {
            to.get_or_insert(Err(why.to_string()));
        }
    }

    /// Connects as if a name had resolved to `found`, which no real name can be relied on to do.
    fn connect_to_any(found: &[Address]) -> Outcome {
        let mut event_loop = EventLoop::new(None).unwrap();
        let stream = Stream::new(Transport::Absent, "name:1".into(), ChannelOptions::new());
        let key = event_loop.add_channel(stream, Raw, Report).key;
        event_loop.channel_by_key(key).unwrap().write(&b"early"[..]).unwrap();
        let deadline = event_loop.clock.now() + Duration::from_secs(30);
        event_loop.dial(key, Ok(found.to_vec()), deadline);
        while event_loop.state().is_none() {
            event_loop.turn(None).unwrap();
        }
        event_loop.state().clone()
    }

    #[test]
    fn a_names_addresses_are_tried_in_turn() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let good = listener.local_addr().unwrap();
        // A client's port refuses connections, and nobody else can take it.
        let client = TcpStream::connect(good).unwrap();
        let (bad, _accepted) = (Address::from(client.local_addr().unwrap()), listener.accept());

        let found = [bad.clone(), Address::Unnamed, good.into(), bad.clone()];
        assert_eq!(connect_to_any(&found), Some(Ok(good.into())));
        let mut early = [0; 5];
        io::Read::read_exact(&mut listener.accept().unwrap().0, &mut early).unwrap();
        assert_eq!(&early, b"early");

        let error = connect_to_any(&found[..1]).unwrap().unwrap_err();
        assert!(error.contains(&format!("connect to name:1: {bad}: ")), "{error}");
    }
}
