//! Connecting a channel: resolving its name, and racing its addresses as RFC 8305 has it.
//!
//! The latest attempt is the channel's transport. Those that it has overtaken go on as watched descriptors,
//! and the first to connect wins.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use crate::channel::phase::RETRY_DELAY;
use crate::channel::stream::calls::ChannelId;
use crate::channel::stream::handler::{Handler, OutMessage};
use crate::channel::stream::options::ChannelOptions;
use crate::channel::stream::state::{Deadline, Origin, Setup};
use crate::channel::stream::{Entry, Stream};
use crate::error::describe;
use crate::event_loop::{Context, Next, Time, WatchId};
use crate::pipeline::CloseReason;
use crate::sys::socket::{self, ConnectStart, Socket, Type};
use crate::sys::{Interest, Trigger};
use crate::table::Key;
use crate::wire::{Address, Family, Transport};

/// How long an attempt has before the next begins beside it.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// Past this many overtaken attempts, the oldest is given up.
const MOST_OVERTAKEN: usize = 7;

/// A connect that is under way.
pub(crate) struct Dial {
    untried: VecDeque<Address>,
    latest: Option<Address>,
    overtaken: VecDeque<(Address, WatchId<Socket>)>,
    deadline: Time,
}

/// Keeps the resolver's order within each family, and lets the two alternate.
fn interleave(found: Vec<Address>) -> VecDeque<Address> {
    let is_v6 = |address: &Address| address.socket_addr().is_some_and(|it| it.is_ipv6());
    let mut seen = [0, 0];
    let first = found.first().is_some_and(is_v6);
    let rank = |address: Address| {
        let family = usize::from(is_v6(&address) != first);
        seen[family] += 1;
        ((seen[family], family), address)
    };
    let mut ranked: Vec<_> = found.into_iter().map(rank).collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, address)| address).collect()
}

fn timed_out() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "timed out")
}

impl<S> Context<S> {
    /// Connects a channel on this loop, with the default options.
    ///
    /// It can be written to at once. The outcome comes as `on_open`, or as `on_close` with the
    /// error. A host name is resolved on another thread, and its addresses race: the next
    /// is tried when one fails or has had 250 ms, the two families by turns, and the first to connect wins.
    ///
    /// # Errors
    ///
    /// The loop has shut down.
    pub fn connect<H: Handler<S>>(
        &mut self,
        address: impl Into<Address>,
        codec: H::Codec,
        handler: H,
    ) -> io::Result<ChannelId<OutMessage<H, S>>> {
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
    ) -> io::Result<ChannelId<OutMessage<H, S>>> {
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
            false => self.dial(key, Ok(address.to_dial()), deadline),
        }
        Ok(ChannelId::new(self.loop_id(), key))
    }

    pub(super) fn dial(&mut self, key: Key, found: io::Result<Vec<Address>>, deadline: Time) {
        let Some(entry) = self.entry(key).filter(Entry::is_connecting) else {
            return;
        };
        match found {
            Ok(found) => {
                let (untried, overtaken) = (interleave(found), VecDeque::new());
                entry.conn.extras().dial =
                    Some(Box::new(Dial { untried, latest: None, overtaken, deadline }));
                self.try_next_address(key);
            }
            Err(error) => self.abandon_attempt(key, error),
        }
    }

    fn dial_of(&mut self, key: Key) -> Option<&mut Dial> {
        self.entry(key).filter(Entry::is_connecting)?.conn.extras.as_mut()?.dial.as_deref_mut()
    }

    fn try_next_address(&mut self, key: Key) {
        let now = self.clock().now();
        let Some(dial) = self.dial_of(key) else { return };
        // Under a short timeout every address still gets its try.
        let share = dial.deadline.since(now) / dial.untried.len().max(1) as u32;
        dial.latest = dial.untried.pop_front();
        let next =
            if dial.untried.is_empty() { dial.deadline } else { now + share.min(ATTEMPT_DELAY) };
        self.entry(key).iter_mut().for_each(|entry| entry.set_deadline(Deadline::Connect, next));
        self.attempt_connect(key);
    }

    /// It is time for the next attempt, or for giving up. A busy loop may have missed an attempt that
    /// has ended.
    pub(super) fn pass_connect_deadline(&mut self, key: Key) {
        self.continue_all_overtaken(key);
        self.continue_connect(key);
        let Some(mut entry) = self.entry(key).filter(Entry::is_connecting) else { return };
        if entry.deadlines().get(Deadline::Connect) != Time::NEVER {
            return;
        }
        if self.dial_of(key).is_some_and(|dial| !dial.untried.is_empty()) {
            self.overtake_latest(key);
            return self.try_next_address(key);
        }
        let latest = self.dial_of(key).and_then(|dial| dial.latest.take());
        self.fail_connect(key, latest, timed_out());
    }

    /// Takes the latest attempt from the channel.
    fn take_latest(&mut self, key: Key, closes: bool) -> Option<(Address, Transport)> {
        self.unwatch_channel(key, closes);
        let mut entry = self.entry(key)?;
        entry.clear_deadline(Deadline::Retry);
        let transport = std::mem::take(&mut entry.conn.stream.transport);
        Some((entry.conn.extras().dial.as_mut()?.latest.take()?, transport))
    }

    fn overtake_latest(&mut self, key: Key) {
        let Some((address, Transport::Socket(socket, _))) = self.take_latest(key, false) else {
            return;
        };
        // A socket cannot be taken back inside its own handler.
        let when_ended = move |_: &_, _, cx: &mut Context<S>, _: &mut S| {
            cx.schedule(Duration::ZERO, move |cx, _| cx.continue_all_overtaken(key));
            Ok(Next::Keep)
        };
        let Ok(id) = self.watch(socket, Interest::WRITE, Trigger::OneShot, when_ended) else {
            return;
        };
        let oldest = self.dial_of(key).and_then(|dial| {
            dial.overtaken.push_back((address, id));
            if dial.overtaken.len() > MOST_OVERTAKEN { dial.overtaken.pop_front() } else { None }
        });
        oldest.into_iter().for_each(|(_, id)| _ = self.close_watch(id));
    }

    fn continue_all_overtaken(&mut self, key: Key) {
        let overtaken = self.dial_of(key).map(|dial| dial.overtaken.clone()).unwrap_or_default();
        overtaken.into_iter().for_each(|(address, id)| self.continue_overtaken(key, address, id));
    }

    fn continue_overtaken(&mut self, key: Key, address: Address, id: WatchId<Socket>) {
        let Some(outcome) = self.watched(id).ok().and_then(outcome_of) else { return };
        let Ok(socket) = self.unwatch(id) else { return };
        let Some(dial) = self.dial_of(key) else { return };
        dial.overtaken.retain(|&(_, other)| other != id);
        match outcome {
            Ok(reset) => {
                drop(self.take_latest(key, true));
                if let Some(entry) = self.entry(key) {
                    entry.conn.stream.transport = Transport::Socket(socket, Family::Tcp);
                }
                self.finish_connect(key, address, reset);
            }
            Err(error) if dial.latest.is_none() && dial.overtaken.is_empty() => {
                self.fail_connect(key, Some(address), error)
            }
            Err(error) => log::debug!("connect to {address}: {error}"),
        }
    }

    /// Gives up the attempts that have been overtaken.
    pub(super) fn end_dial(&mut self, key: Key) {
        let dial = self.entry(key).and_then(|entry| entry.conn.extras.as_mut()?.dial.take());
        dial.into_iter()
            .flat_map(|dial| dial.overtaken)
            .for_each(|(_, id)| _ = self.close_watch(id));
    }

    pub(super) fn attempt_connect(&mut self, key: Key) {
        let Some(mut entry) = self.entry(key) else { return };
        let options = entry.conn.stream.options.clone();
        let dial = entry.conn.extras().dial.as_ref();
        let Some(address) = dial.and_then(|dial| dial.latest.as_ref()) else { return };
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

    /// The latest attempt may have ended.
    pub(crate) fn continue_connect(&mut self, key: Key) {
        let Some(entry) = self.entry(key).filter(Entry::is_connecting) else { return };
        match entry.conn.stream.transport.socket().ok().and_then(outcome_of) {
            None => {}
            Some(Ok(reset)) => {
                if let Some(address) = self.dial_of(key).and_then(|dial| dial.latest.take()) {
                    self.finish_connect(key, address, reset);
                }
            }
            Some(Err(error)) => self.abandon_attempt(key, error),
        }
    }

    fn finish_connect(&mut self, key: Key, address: Address, reset: Option<io::Error>) {
        self.end_dial(key);
        let Some(mut entry) = self.entry(key) else { return };
        entry.conn.stream.peer = address;
        entry.clear_deadline(Deadline::Connect);
        entry.come_up();
        if let Some(error) = reset {
            entry.break_output("connection with", error);
        }
    }

    /// Goes on to the next address, or fails the channel with `error` if no attempt is left.
    fn abandon_attempt(&mut self, key: Key, error: io::Error) {
        let tried = self.take_latest(key, true).map(|(address, _)| address);
        match (self.dial_of(key), tried) {
            (Some(dial), Some(tried)) if !dial.untried.is_empty() || !dial.overtaken.is_empty() => {
                log::debug!("connect to {tried}: {error}");
                self.try_next_address(key);
            }
            (_, tried) => self.fail_connect(key, tried, error),
        }
    }

    fn fail_connect(&mut self, key: Key, tried: Option<Address>, mut error: io::Error) {
        let Some(mut entry) = self.entry(key) else { return };
        let peer = &entry.conn.stream.peer;
        if let Some(tried) = tried.filter(|tried| tried != peer) {
            error = describe(tried, error);
        }
        entry.cut(CloseReason::Failed(describe(format_args!("connect to {peer}"), error)));
    }
}

/// `None` while the attempt is under way. `Ok(Some(error))` if it connected and has been reset since:
/// the peer may have sent data first.
fn outcome_of(socket: &Socket) -> Option<io::Result<Option<io::Error>>> {
    match socket::connect_result(socket) {
        Ok(has_connected) => has_connected.then_some(Ok(None)),
        Err(error) if socket::was_connected(&error) => Some(Ok(Some(error))),
        Err(error) => Some(Err(error)),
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
        _ = event_loop.loop_handle().shutdown_now();
        assert_eq!(event_loop.run().unwrap().watches_cut, 0, "an attempt has outlived its race");
        event_loop.state().clone()
    }

    #[test]
    fn an_address_that_refuses_gives_way_to_the_next() {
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

    #[test]
    fn the_families_alternate() {
        let found =
            ["[::1]:1", "[::2]:1", "[::3]:1", "127.0.0.1:1", "127.0.0.2:1"].map(Address::from);
        assert_eq!(interleave(found.to_vec()), [0, 3, 1, 4, 2].map(|index| found[index].clone()));
    }

    /// A listener whose backlog is full, so that Linux drops further SYNs, and what has filled it.
    fn silent_listener() -> Option<(TcpListener, Vec<TcpStream>)> {
        let socket = Socket::new(socket::Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&Address::from("127.0.0.1:0").to_raw().unwrap()).and(socket.listen(1)).unwrap();
        let (listener, mut callers) = (TcpListener::from(socket), Vec::new());
        let address = listener.local_addr().unwrap();
        loop {
            match TcpStream::connect_timeout(&address, Duration::from_millis(200)) {
                Ok(caller) => callers.push(caller),
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    return Some((listener, callers));
                }
                Err(error) => {
                    eprintln!("skipped: this system does not leave a caller waiting: {error}");
                    return None;
                }
            }
        }
    }

    #[test]
    fn a_silent_address_is_overtaken_and_may_still_win() {
        let Some((silent, _callers)) = silent_listener() else { return };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let [slow, good] = [&silent, &listener].map(|it| Address::from(it.local_addr().unwrap()));

        // Tried in turn, ten silent addresses would take nearly all of the 30 s.
        let (mut found, began) = (vec![slow.clone(); 10], std::time::Instant::now());
        found.push(good.clone());
        assert_eq!(connect_to_any(&found), Some(Ok(good)));
        assert!((10 * ATTEMPT_DELAY..Duration::from_secs(20)).contains(&began.elapsed()));

        // The second fails at once. The first is answered when it repeats its SYN.
        let makes_room = std::thread::spawn(move || {
            std::thread::sleep(2 * ATTEMPT_DELAY);
            (silent.accept(), silent.accept(), silent)
        });
        assert_eq!(connect_to_any(&[slow.clone(), Address::Unnamed]), Some(Ok(slow)));
        drop(makes_room.join());
    }
}
