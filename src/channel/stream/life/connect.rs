//! Connecting a channel: resolving its name, and trying each address in turn.

use std::io;
use std::time::Duration;

use crate::channel::phase::RETRY_DELAY;
use crate::channel::stream::calls::ChannelId;
use crate::channel::stream::handler::{Handler, Out};
use crate::channel::stream::options::ChannelOptions;
use crate::channel::stream::state::{Deadline, Origin, Setup};
use crate::channel::stream::{Entry, Stream};
use crate::error::describe;
use crate::event_loop::{Context, Time};
use crate::pipeline::CloseReason;
use crate::sys::socket::{self, ConnectStart, Type};
use crate::table::Key;
use crate::wire::{Address, Family, Transport};

/// A connect that is under way.
pub(crate) struct Dial {
    /// What is still to be tried, last first. The last is being tried.
    addresses: Vec<Address>,
    deadline: Time,
}

impl<S> Context<S> {
    /// Connects a channel on this loop, with the default options.
    ///
    /// It can be written to at once. The outcome comes as `on_open`, or as `on_close` with the
    /// error. A host name is resolved on another thread, and its addresses are tried in turn.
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
        let options = self.streams().default_options.clone();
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
        let (address, deadline) = (address.into(), self.clock().now() + options.0.connect_timeout);
        let mut stream =
            Stream::new(Origin::Dialled, Transport::Absent, address.clone(), options.clone());
        let id = ChannelId::new(self.loop_id(), self.streams().table.next_key());
        if let Some(stand_in) = &mut self.streams().stand_in {
            stream.transport = stand_in.connect(id, &address);
            return Ok(self.open_stream(stream, codec, handler));
        }
        let mut entry = self.add_channel(stream, codec, handler);
        entry.set_deadline(Deadline::Connect, deadline);
        let key = entry.key;
        self.drain_if_late(key);
        match address.is_host() {
            true => self.dial_once_found(key, address, deadline),
            false => self.dial(key, Ok(vec![address]), deadline),
        }
        Ok(ChannelId::new(self.loop_id(), key))
    }

    pub(super) fn dial(&mut self, key: Key, found: io::Result<Vec<Address>>, deadline: Time) {
        let Some(entry) = self.entry(key).filter(Entry::is_connecting) else {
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
            entry.set_deadline(Deadline::Connect, now + share);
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
            Ok(None) => entry.set_deadline_in(Deadline::Retry, RETRY_DELAY),
            Err(error)
                if socket::is_out_of_descriptors(&error) && self.displace_silent_channel() =>
            {
                self.entry(key)
                    .iter_mut()
                    .for_each(|it| it.set_deadline_in(Deadline::Retry, Duration::ZERO));
            }
            Err(error) => self.abandon_attempt(key, error),
        }
    }

    /// The connecting socket is ready.
    pub(crate) fn continue_connect(&mut self, key: Key) {
        let Some(mut entry) = self.entry(key).filter(Entry::is_connecting) else { return };
        let reset = match entry.conn.stream.transport.socket().and_then(socket::connect_result) {
            Ok(false) => return,
            Ok(true) => None,
            // It did connect, and the peer may have said why it left.
            Err(error) if socket::was_connected(&error) => Some(error),
            Err(error) => return self.abandon_attempt(key, error),
        };
        let dial = entry.conn.extras().dial.take();
        if let Some(address) = dial.and_then(|mut dial| dial.addresses.pop()) {
            entry.conn.stream.peer = address;
        }
        entry.clear_deadline(Deadline::Connect);
        entry.come_up();
        if let Some(error) = reset {
            entry.break_output("connection with", error);
        }
    }

    /// Goes on to the next address, or fails the channel with `error` if there is none.
    pub(super) fn abandon_attempt(&mut self, key: Key, mut error: io::Error) {
        self.unwatch_channel(key, true);
        let Some(mut entry) = self.entry(key) else { return };
        entry.conn.stream.transport = Transport::Absent;
        entry.clear_deadline(Deadline::Retry);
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
        let error = describe(format_args!("connect to {}", entry.conn.stream.peer), error);
        entry.cut(CloseReason::Failed(error));
    }
}

impl<S> Entry<'_, S> {
    pub(super) fn is_connecting(&self) -> bool {
        self.state().life.is_live() && self.state().life.setup() == Setup::Connecting
    }
}

/// Returns `None` if it must be tried again later.
fn start_connect(address: &Address, options: &ChannelOptions) -> io::Result<Option<Transport>> {
    let raw = address.to_raw()?;
    let socket = socket::open(raw.domain(), Type::STREAM)?;
    let family = Family::of_domain(raw.domain());
    options.configure(&socket, family)?;
    let is_under_way = socket::connect(&socket, &raw)? == ConnectStart::UnderWay;
    Ok(is_under_way.then_some(Transport::Socket(socket, family)))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::channel::stream::calls::Channel;
    use crate::codec::Raw;
    use crate::event_loop::EventLoop;

    type Outcome = Option<Result<Address, String>>;

    struct Report;

    impl Handler<Outcome> for Report {
        type Codec = Raw;

        fn on_open(&mut self, ch: &mut Channel<[u8], Outcome>, to: &mut Outcome) -> io::Result<()> {
            *to = Some(Ok(ch.peer_address().clone()));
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
        let stream =
            Stream::new(Origin::Dialled, Transport::Absent, "name:1".into(), ChannelOptions::new());
        let key = event_loop.add_channel(stream, Raw, Report).key;
        event_loop.channel_by_key(key).unwrap().write(&b"early"[..]).unwrap();
        let deadline = event_loop.clock().now() + Duration::from_secs(30);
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
