//! UDP and Unix datagram sockets. As with streams, calls change state and the turn's end acts on it.

mod api;
mod options;
mod queue;

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use arrayvec::ArrayVec;

pub use self::api::{Datagram, DatagramHandler, DatagramId, Packet};
pub use self::options::DatagramOptions;
use self::queue::SendQueue;
use super::DATAGRAM_TAG;
use super::deadlines::RETRY_DELAY;
use crate::error::{describe, invalid};
use crate::event_loop::Time;
use crate::sys::datagram::{self, BATCH};
use crate::sys::socket::{Domain, Socket};
use crate::sys::{Interest, Ready, Selector, Trigger};
use crate::table::{Key, Table};
use crate::wire::{Progress, SocketFile};
use crate::{Address, CloseReason, Context, Error, TimerId};

/// One socket's share of a turn.
const PACKETS_PER_TURN: usize = 64;

/// From this much on, the queue is flushed without waiting for the turn's end.
const EAGER_FLUSH_BYTES: usize = 256 * 1024;

/// How long a datagram that the kernel will not take may hold up those behind it.
const LONGEST_HOLD_UP: Duration = Duration::from_secs(5);

/// What an idle socket's queue may keep.
const KEPT_QUEUE_BYTES: usize = 128 * 1024;

enum Stage {
    Open,
    Flushing { detaches: bool },
    Ended(CloseReason),
}

/// When the queue is next flushed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gate {
    Now,
    WhenWritable,
    /// The socket polls as writable and still takes nothing, as one does whose Unix peer is full.
    OnTimer,
}

struct Endpoint<S: 'static> {
    socket: Socket,
    file: Option<SocketFile>,
    /// Lifted out while it runs.
    handler: Option<Box<dyn DatagramHandler<S>>>,
    handler_name: &'static str,
    options: DatagramOptions,
    longest_send: usize,
    queue: SendQueue,
    gate: Gate,
    /// Since when the first datagram has been refused.
    stuck_since: Option<Time>,
    /// Reopens the gate, if nothing else does first.
    retry: Option<TimerId>,
    stage: Stage,
    registered: Interest,
    is_paused: bool,
    is_dirty: bool,
    owes_open: bool,
    owes_drain: bool,
}

impl<S> Endpoint<S> {
    fn new(
        socket: Socket,
        file: Option<SocketFile>,
        options: DatagramOptions,
        handler: Box<dyn DatagramHandler<S>>,
        handler_name: &'static str,
    ) -> Endpoint<S> {
        let longest_send = match socket.local_addr().map(|address| address.domain()) {
            Ok(Domain::IPV4) => 65_507,
            Ok(Domain::IPV6) => 65_527,
            _ => usize::MAX,
        };
        Endpoint {
            queue: SendQueue::new(&socket),
            socket,
            file,
            handler: Some(handler),
            handler_name,
            options,
            longest_send,
            gate: Gate::Now,
            stuck_since: None,
            retry: None,
            stage: Stage::Open,
            registered: Interest::READ,
            is_paused: false,
            is_dirty: false,
            owes_open: false,
            owes_drain: false,
        }
    }

    fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    /// Whether packets that have been received are still given to the handler. After a detach they
    /// are, since the socket's next owner cannot get them.
    fn takes_packets(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Flushing { detaches: true })
    }

    /// Flushes if it may. If that shuts the gate, returns how long it may stay shut.
    fn flush(&mut self, now: Time) -> Option<Duration> {
        if self.gate != Gate::Now || matches!(self.stage, Stage::Ended(_)) {
            return None;
        }
        let before = self.queue.len();
        let progress = self.queue.flush(&self.socket);
        if progress == Progress::Done || self.queue.len() < before {
            self.stuck_since = None;
        }
        self.gate = match (progress, self.stuck_since) {
            (Progress::Done, _) => return None,
            (Progress::Blocked, None) => Gate::WhenWritable,
            _ => Gate::OnTimer,
        };
        if now.since(*self.stuck_since.get_or_insert(now)) >= LONGEST_HOLD_UP {
            self.queue.abandon_first_peer();
            (self.stuck_since, self.gate) = (None, Gate::OnTimer);
        }
        Some(if self.gate == Gate::OnTimer { RETRY_DELAY } else { LONGEST_HOLD_UP })
    }
}

pub(super) struct Datagrams<S: 'static> {
    endpoints: Table<Endpoint<S>>,
    dirty: VecDeque<Key>,
    /// A slot for each datagram of a batch. Pages that no datagram reaches are never touched.
    buffer: Vec<u8>,
    /// Whether long datagrams have touched much of it, or a queue has grown large.
    has_swollen: bool,
}

impl<S> Datagrams<S> {
    pub(super) fn new() -> Self {
        Datagrams {
            endpoints: Table::default(),
            dirty: VecDeque::new(),
            buffer: Vec::new(),
            has_swollen: false,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.endpoints.len()
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.dirty.is_empty()
    }

    fn insert(&mut self, endpoint: Endpoint<S>, selector: &mut dyn Selector) -> io::Result<Key> {
        let token = self.endpoints.next_key().token(DATAGRAM_TAG);
        selector.register(endpoint.socket.as_fd(), token, endpoint.registered, Trigger::Level)?;
        Ok(self.endpoints.insert(endpoint))
    }

    pub(super) fn register_all(&self, selector: &mut dyn Selector) -> io::Result<()> {
        self.endpoints.iter().try_for_each(|(key, endpoint)| {
            let (fd, token) = (endpoint.socket.as_fd(), key.token(DATAGRAM_TAG));
            selector.register(fd, token, endpoint.registered, Trigger::Level)
        })
    }

    /// Applies `change`, and has the socket settled at the end of the turn.
    #[inline]
    fn change<R>(&mut self, key: Key, change: impl FnOnce(&mut Endpoint<S>) -> R) -> Option<R> {
        let endpoint = self.endpoints.get_mut(key)?;
        if !std::mem::replace(&mut endpoint.is_dirty, true) {
            self.dirty.push_back(key);
        }
        Some(change(endpoint))
    }

    #[inline]
    fn send(&mut self, key: Key, data: &[u8], to: Option<Address>) -> io::Result<()> {
        let queue = |endpoint: &mut Endpoint<S>| {
            let (limit, longest) = (endpoint.options.max_output, endpoint.longest_send);
            if !endpoint.is_open() {
                return Err(Error::Closed.into());
            }
            if data.len() > longest {
                return Err(invalid(format!(
                    "a datagram of {} bytes is over UDP's {longest}",
                    data.len()
                )));
            }
            if endpoint.queue.memory() >= EAGER_FLUSH_BYTES.min(limit) && endpoint.gate == Gate::Now
            {
                // Whatever stops this is found again, and dealt with, at the turn's end.
                endpoint.queue.flush(&endpoint.socket);
            }
            if !endpoint.queue.is_empty() && endpoint.queue.memory() >= limit {
                return Err(Error::OutputFull { limit }.into());
            }
            endpoint.queue.push(data, to);
            Ok(())
        };
        self.change(key, queue).unwrap_or_else(|| Err(Error::Closed.into()))
    }

    /// An earlier reason stands.
    pub(super) fn end(&mut self, key: Key, reason: CloseReason) {
        self.change(key, |endpoint| {
            if !matches!(endpoint.stage, Stage::Ended(_)) {
                endpoint.stage = Stage::Ended(reason);
            }
        });
    }

    pub(super) fn drain(&mut self) {
        for key in self.endpoints.keys() {
            self.change(key, |endpoint| endpoint.owes_drain = true);
        }
    }

    /// Ends every socket, and returns how many had not ended.
    pub(super) fn cut_all(&mut self) -> usize {
        let count =
            self.endpoints.iter().filter(|(_, e)| !matches!(e.stage, Stage::Ended(_))).count();
        self.endpoints.keys().into_iter().for_each(|key| self.end(key, CloseReason::Shutdown));
        count
    }

    #[inline]
    pub(super) fn wants_trim(&self) -> bool {
        self.has_swollen
    }

    pub(super) fn trim(&mut self) {
        if std::mem::take(&mut self.has_swollen) {
            self.buffer = Vec::new();
            for key in self.endpoints.keys() {
                self.endpoints
                    .get_mut(key)
                    .into_iter()
                    .for_each(|endpoint| endpoint.queue.shrink());
            }
        }
    }
}

impl<S> Context<S> {
    fn endpoint(&mut self, key: Key) -> Option<&mut Endpoint<S>> {
        self.channels().datagrams.endpoints.get_mut(key)
    }

    /// Runs `f` with the handler of an open socket lifted out. Its panic ends the socket.
    fn call_datagram(
        &mut self,
        key: Key,
        f: impl FnOnce(&mut dyn DatagramHandler<S>, &mut Datagram<'_, S>),
    ) {
        self.call_datagram_if(Endpoint::is_open, key, f);
    }

    fn call_datagram_if(
        &mut self,
        may: fn(&Endpoint<S>) -> bool,
        key: Key,
        f: impl FnOnce(&mut dyn DatagramHandler<S>, &mut Datagram<'_, S>),
    ) {
        let Some(endpoint) = self.endpoint(key).filter(|endpoint| may(endpoint)) else { return };
        let (Some(mut handler), name) = (endpoint.handler.take(), endpoint.handler_name) else {
            return;
        };
        let outcome = self.guard(name, |cx| f(&mut *handler, &mut Datagram { cx, key }));
        if let Some(endpoint) = self.endpoint(key) {
            endpoint.handler = Some(handler);
        }
        if let Err(panic) = outcome {
            self.channels().datagrams.end(key, CloseReason::Failed(panic));
        }
    }

    fn open_datagram(&mut self, state: &mut S, key: Key) {
        if self.endpoint(key).is_some_and(|endpoint| std::mem::take(&mut endpoint.owes_open)) {
            self.call_datagram(key, |handler, socket| {
                if let Err(error) = handler.on_open(socket, state) {
                    handler.on_error(socket, state, error);
                }
            });
        }
    }

    pub(super) fn datagram_ready(&mut self, state: &mut S, key: Key, ready: Ready) {
        self.open_datagram(state, key);
        let Some(interest) = self.endpoint(key).map(|endpoint| endpoint.registered) else { return };
        let ready = ready.for_interest(interest);
        if ready.contains(Ready::WRITE) {
            let now = self.turn_began;
            self.flush_datagrams(key, now, true);
        }
        if ready.contains(Ready::READ) {
            for _ in 0..PACKETS_PER_TURN / BATCH {
                if !self.receive_packets(state, key) {
                    break;
                }
            }
        }
    }

    /// Returns whether there may be more.
    fn receive_packets(&mut self, state: &mut S, key: Key) -> bool {
        let datagrams = &mut self.channels().datagrams;
        let Some(endpoint) = datagrams.endpoints.get(key).filter(|e| e.is_open() && !e.is_paused)
        else {
            return false;
        };
        let slot_bytes = endpoint.options.max_datagram;
        let mut buffer = std::mem::take(&mut datagrams.buffer);
        if buffer.len() < slot_bytes * BATCH {
            buffer = vec![0; slot_bytes * BATCH];
        }
        let mut batch = ArrayVec::new();
        let result = datagram::receive_batch(&endpoint.socket, &mut buffer, slot_bytes, &mut batch);
        datagrams.has_swollen |=
            batch.iter().map(|packet| packet.len).sum::<usize>() > KEPT_QUEUE_BYTES;
        for (received, slot) in batch.iter().zip(buffer.chunks(slot_bytes)) {
            let (data, from) = (&slot[..received.len], &Address::from_raw(&received.from));
            self.call_datagram_if(Endpoint::takes_packets, key, |handler, socket| {
                let packet = Packet { data, from, is_truncated: received.truncated };
                if let Err(error) = handler.on_packet(socket, state, packet) {
                    socket.cx.channels().datagrams.change(key, |e| e.queue.errors.push_back(error));
                }
            });
        }
        let datagrams = &mut self.channels().datagrams;
        datagrams.buffer = buffer;
        match result {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => {
                let error = describe("receive a datagram", error);
                datagrams.change(key, |endpoint| endpoint.queue.errors.push_back(error));
            }
            Ok(()) => {}
        }
        batch.is_full()
    }

    fn flush_datagrams(&mut self, key: Key, now: Time, reopens: bool) {
        let flush = |endpoint: &mut Endpoint<S>| {
            if reopens {
                endpoint.gate = Gate::Now;
            }
            (endpoint.retry.take_if(|_| reopens), endpoint.flush(now))
        };
        let Some((spent, delay)) = self.channels().datagrams.change(key, flush) else { return };
        spent.into_iter().for_each(|timer| _ = self.cancel_timer(timer));
        if let Some(delay) = delay {
            let timer =
                self.schedule(delay, move |cx, _| cx.flush_datagrams(key, cx.clock.now(), true));
            self.endpoint(key).into_iter().for_each(|endpoint| endpoint.retry = Some(timer));
        }
    }

    pub(super) fn settle_datagrams(&mut self, state: &mut S) {
        for _ in 0..self.channels().datagrams.dirty.len() {
            let Some(key) = self.channels().datagrams.dirty.pop_front() else { break };
            self.open_datagram(state, key);
            if self.endpoint(key).is_some_and(|endpoint| std::mem::take(&mut endpoint.owes_drain)) {
                self.call_datagram(key, |handler, socket| handler.on_drain(socket, state));
            }
            self.flush_datagrams(key, self.turn_began, false);
            let Some(endpoint) = self.endpoint(key) else { continue };
            endpoint.is_dirty = false;
            if endpoint.is_open() {
                // `on_error` is about to tell of it.
                endpoint.queue.loss = None;
            }
            for error in std::mem::take(&mut endpoint.queue.errors) {
                self.call_datagram(key, |handler, socket| handler.on_error(socket, state, error));
            }
            self.update_datagram(state, key);
        }
    }

    fn update_datagram(&mut self, state: &mut S, key: Key) {
        let (channels, selector) = self.channels_and_selector();
        let datagrams = &mut channels.datagrams;
        let Some(endpoint) = datagrams.endpoints.get_mut(key) else { return };
        datagrams.has_swollen |= endpoint.queue.footprint() > KEPT_QUEUE_BYTES;
        let mut interest = Interest::empty();
        interest.set(Interest::READ, endpoint.is_open() && !endpoint.is_paused);
        interest.set(Interest::WRITE, endpoint.gate == Gate::WhenWritable);
        match endpoint.stage {
            Stage::Ended(_) => self.remove_datagram(state, key),
            Stage::Flushing { .. } if endpoint.queue.is_empty() => self.remove_datagram(state, key),
            _ if interest == endpoint.registered => {}
            _ => {
                let (fd, token) = (endpoint.socket.as_fd(), key.token(DATAGRAM_TAG));
                match selector.reregister(fd, token, interest, Trigger::Level) {
                    Ok(()) => endpoint.registered = interest,
                    Err(error) => datagrams.end(key, CloseReason::Failed(error)),
                }
            }
        }
    }

    fn remove_datagram(&mut self, state: &mut S, key: Key) {
        let Some(endpoint) = self.channels().datagrams.endpoints.remove(key) else { return };
        self.channels().common.closed += 1;
        let Endpoint { socket, file, handler, handler_name, stage, retry, queue, .. } = endpoint;
        retry.into_iter().for_each(|timer| _ = self.cancel_timer(timer));
        if let Err(error) = self.selector.deregister(socket.as_fd()) {
            self.distrust_selector(&error);
        }
        let reason = match stage {
            Stage::Flushing { detaches: true } => {
                queue.loss.into_iter().for_each(|error| log::warn!("before a detach: {error}"));
                file.into_iter().for_each(SocketFile::keep);
                CloseReason::Detached { socket: socket.into(), unread: Vec::new() }
            }
            stage => {
                drop((socket, file));
                if let Stage::Ended(reason) = stage {
                    reason
                } else {
                    queue.loss.map_or(CloseReason::Finished, CloseReason::Failed)
                }
            }
        };
        if let Some(mut handler) = handler {
            _ = self.guard(handler_name, |cx| handler.on_close(cx, state, reason));
            self.discard(handler);
        }
    }
}
