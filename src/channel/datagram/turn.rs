//! A datagram socket's part in a turn: receiving, flushing, and calling its handler.

use std::io;
use std::os::fd::AsFd;

use arrayvec::ArrayVec;

use super::endpoint::{Endpoint, Fate, Reading};
use super::{DatagramHandler, DatagramPeer, DatagramSocket, Packet};
use crate::channel::DATAGRAM_TAG;
use crate::channel::lift::with_handler;
use crate::channel::memory::Side;
use crate::channel::phase::{Awaits, Drain, Phase};
use crate::error::{Error, describe};
use crate::event_loop::{Context, Line, Slice, Time, Worker};
use crate::pipeline::CloseReason;
use crate::sys::datagram::{self, BATCH};
use crate::sys::{Interest, Ready, Trigger};
use crate::table::Key;
use crate::wire::Address;

/// How many datagrams are delivered ahead of `on_drain`: more than a default socket buffer holds.
const PACKETS_BEFORE_DRAIN: usize = 4096;

/// About how much longer it takes to send a datagram than to receive one.
const SENDING_TO_RECEIVING: u32 = 3;

/// What an idle socket's queue may keep.
const KEPT_QUEUE_BYTES: usize = 128 * 1024;

impl<S> Context<S> {
    fn endpoint(&mut self, key: Key) -> Option<&mut Endpoint<S>> {
        self.channels().datagrams.endpoints.get_mut(key)
    }

    /// Runs `f` with the handler of an open socket lifted out. Its panic ends the socket.
    fn call_datagram(
        &mut self,
        key: Key,
        f: impl FnOnce(&mut dyn DatagramHandler<S>, &mut DatagramSocket<'_, S>),
    ) {
        self.call_datagram_if(Endpoint::is_open, key, f);
    }

    fn call_datagram_if(
        &mut self,
        may: fn(&Endpoint<S>) -> bool,
        key: Key,
        f: impl FnOnce(&mut dyn DatagramHandler<S>, &mut DatagramSocket<'_, S>),
    ) {
        let Some(endpoint) = self.endpoint(key).filter(|endpoint| may(endpoint)) else { return };
        let name = endpoint.handler_name;
        let outcome = with_handler(
            self,
            |cx| cx.endpoint(key).map(|endpoint| &mut endpoint.handler),
            |_| name,
            |handler, cx| f(handler, &mut DatagramSocket { cx, key }),
        );
        if let Err(panic) = outcome {
            self.channels().datagrams.end(key, CloseReason::Failed(panic));
        }
    }

    fn open_datagram(&mut self, state: &mut S, key: Key) {
        if self.endpoint(key).is_some_and(|endpoint| std::mem::take(&mut endpoint.owes_open)) {
            self.call_datagram(key, |handler, socket| {
                if let Err(error) = handler.on_open(socket, state) {
                    handler.on_error(socket, state, &error);
                }
            });
        }
    }

    pub(in crate::channel) fn datagram_ready(&mut self, state: &mut S, key: Key, ready: Ready) {
        self.open_datagram(state, key);
        let Some(interest) = self.endpoint(key).map(|endpoint| endpoint.registered) else { return };
        let ready = ready.for_interest(interest);
        if ready.contains(Ready::WRITE) {
            let now = self.turn_began();
            self.flush_datagrams(key, now, true);
        }
        if ready.contains(Ready::READ) {
            self.receive_for_a_slice(state, key);
        }
        if ready.contains(Ready::ERROR) && !interest.is_empty() {
            // First, so that `on_error` can read the kernel's queue of errors itself.
            self.tell_datagram_errors(state, key);
            self.endpoint(key)
                .into_iter()
                .for_each(|it| datagram::discard_queued_errors(&it.socket));
        }
    }

    fn receive_for_a_slice(&mut self, state: &mut S, key: Key) {
        if self.endpoint(key).is_none_or(|endpoint| endpoint.reading == Reading::InTurn) {
            return;
        }
        let mut slice = self.begin_slice(Worker::Socket);
        while self.receive_packets(state, key).is_some() {
            if self.must_yield(&mut slice) {
                self.channels().datagrams.change(key, |it| it.reading = Reading::InTurn);
                return self.wait_in(Line::Sockets, move |cx, state| {
                    cx.channels().datagrams.change(key, |it| it.reading = Reading::WhenReady);
                    cx.receive_for_a_slice(state, key);
                });
            }
        }
    }

    fn receive_before_drain(&mut self, state: &mut S, key: Key) {
        let mut received = 0;
        while received < PACKETS_BEFORE_DRAIN
            && let Some(count) = self.receive_packets(state, key)
        {
            received += count;
        }
    }

    /// Returns how many it has delivered, if there may be more.
    fn receive_packets(&mut self, state: &mut S, key: Key) -> Option<usize> {
        let datagrams = &mut self.channels().datagrams;
        let endpoint = datagrams.endpoints.get(key).filter(|it| it.is_open() && !it.is_paused)?;
        let batch_len = endpoint.batch_len;
        let slot_bytes = endpoint.options.max_datagram;
        let mut buffer = std::mem::take(&mut datagrams.buffer);
        if buffer.len() < slot_bytes * BATCH {
            buffer = vec![0; slot_bytes * BATCH];
        }
        let mut batch = ArrayVec::new();
        let slots = (&mut buffer[..slot_bytes * batch_len], slot_bytes);
        let result =
            datagram::receive_batch(&endpoint.socket, endpoint.is_wildcard, slots, &mut batch);
        datagrams.has_swollen |=
            batch.iter().map(|packet| packet.len).sum::<usize>() > KEPT_QUEUE_BYTES;
        let began = (batch.len() > 1 || batch_len < BATCH).then(|| self.clock().now());
        for (received, slot) in batch.iter().zip(buffer.chunks(slot_bytes)) {
            let (data, address) = (&slot[..received.len], Address::from_raw(&received.from));
            let from = &DatagramPeer { address, local_ip: received.local_ip };
            self.call_datagram_if(Endpoint::takes_packets, key, |handler, socket| {
                let packet = Packet { data, from, is_truncated: received.truncated };
                if let Err(error) = handler.on_packet(socket, state, packet) {
                    socket.cx.channels().datagrams.change(key, |e| e.queue.errors.push_back(error));
                }
            });
        }
        if let Some(began) = began.filter(|_| !batch.is_empty()) {
            self.fit_batch_to_slice(key, batch.len(), began);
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
        (batch.len() == batch_len).then_some(batch_len)
    }

    /// A datagram that has been received is delivered at once, so a slice can end only between batches.
    fn fit_batch_to_slice(&mut self, key: Key, delivered: usize, began: Time) {
        let (took, slice) = (self.clock().now().since(began), self.slice_length());
        let fitting = (slice * delivered as u32).div_duration_f32(took) as usize;
        self.endpoint(key).into_iter().for_each(|it| it.batch_len = fitting.clamp(1, BATCH));
    }

    pub(in crate::channel) fn send_datagram_replies(&mut self) {
        for index in 0..self.channels().datagrams.dirty.len() {
            let key = self.channels().datagrams.dirty.get(index);
            key.into_iter().for_each(|key| self.flush_datagrams(key, self.turn_began(), false));
        }
    }

    /// Sends for a slice. `reopens` says that whatever the queue was waiting for has come.
    pub(super) fn flush_datagrams(&mut self, key: Key, now: Time, reopens: bool) {
        if self.awaits_turn_to_send(key) && !reopens {
            return;
        }
        self.flush_a_step(key, now, reopens);
        if !self.awaits_turn_to_send(key) {
            return;
        }
        // Long enough for the replies to what this turn has received.
        let length = self
            .slice_length()
            .max(SENDING_TO_RECEIVING * self.read_clock().since(self.turn_began()));
        let mut slice = self.begin_own_slice(Slice::new(Worker::Flush, length));
        while self.flush_next_step(key) && self.awaits_turn_to_send(key) {
            if self.must_yield(&mut slice) && !self.is_ending() {
                return self.wait_in(Line::Sockets, move |cx, _| {
                    if cx.endpoint(key).is_some_and(Endpoint::end_wait_for_turn) {
                        cx.flush_datagrams(key, cx.turn_began(), false);
                    }
                });
            }
        }
    }

    fn awaits_turn_to_send(&mut self, key: Key) -> bool {
        self.endpoint(key).is_some_and(|endpoint| endpoint.awaits == Awaits::Turn)
    }

    /// Returns whether there was one.
    pub(super) fn flush_next_step(&mut self, key: Key) -> bool {
        let is_due = self.endpoint(key).is_some_and(Endpoint::end_wait_for_turn);
        if is_due {
            self.flush_a_step(key, self.turn_began(), false);
        }
        is_due
    }

    fn flush_a_step(&mut self, key: Key, now: Time, reopens: bool) {
        let flush = |endpoint: &mut Endpoint<S>| {
            if reopens {
                endpoint.awaits = Awaits::Nothing;
            }
            (endpoint.retry.take_if(|_| reopens), endpoint.flush(now))
        };
        let Some((spent, delay)) = self.channels().datagrams.change(key, flush) else { return };
        if let Some(timer) = spent {
            self.cancel_timer(timer);
        }
        if let Some(delay) = delay {
            let timer =
                self.schedule(delay, move |cx, _| cx.flush_datagrams(key, cx.clock().now(), true));
            if let Some(earlier) = self.endpoint(key).and_then(|it| it.retry.replace(timer)) {
                self.cancel_timer(earlier);
            }
        }
    }

    /// The socket stays open, as it has other peers than those that do not keep up.
    pub(in crate::channel) fn shed_datagrams(&mut self, key: Key, cause: &Error) -> bool {
        let channels = self.channels();
        let shed = channels.datagrams.change(key, |endpoint| {
            endpoint.queue.drop_all(cause);
            channels.account.release(&mut endpoint.charge);
        });
        shed.is_some()
    }

    fn tell_datagram_errors(&mut self, state: &mut S, key: Key) {
        let Some(endpoint) = self.endpoint(key) else { return };
        if endpoint.is_open() {
            // `on_error` is about to tell of it.
            endpoint.queue.loss = None;
        }
        for error in std::mem::take(&mut endpoint.queue.errors) {
            self.call_datagram(key, |handler, socket| handler.on_error(socket, state, &error));
        }
    }

    pub(in crate::channel) fn settle_datagrams(&mut self, state: &mut S) {
        for _ in 0..self.channels().datagrams.dirty.len() {
            let Some(key) = self.channels().datagrams.dirty.pop() else { break };
            self.open_datagram(state, key);
            if self.endpoint(key).is_some_and(|endpoint| endpoint.drain == Drain::Reading) {
                self.receive_before_drain(state, key);
                self.channels().datagrams.change(key, |endpoint| endpoint.drain = Drain::Told);
                self.call_datagram(key, |handler, socket| {
                    if let Err(error) = handler.on_drain(socket, state) {
                        handler.on_error(socket, state, &error);
                    }
                });
            }
            self.flush_datagrams(key, self.turn_began(), false);
            let Some(endpoint) = self.endpoint(key) else { continue };
            endpoint.dirty.clear();
            self.tell_datagram_errors(state, key);
            self.update_datagram(state, key);
        }
    }

    fn update_datagram(&mut self, state: &mut S, key: Key) {
        let now = self.turn_began();
        let (channels, selector) = self.channels_and_selector();
        let datagrams = &mut channels.datagrams;
        let Some(endpoint) = datagrams.endpoints.get_mut(key) else { return };
        let (owner, usage) = (key.token(DATAGRAM_TAG), endpoint.queue.take_usage());
        channels.account.charge(&mut endpoint.charge, owner, Side::Output, usage, now);
        datagrams.has_swollen |= endpoint.queue.footprint() > KEPT_QUEUE_BYTES;
        let mut interest = Interest::empty();
        let is_asking = !endpoint.is_paused && endpoint.reading == Reading::WhenReady;
        interest.set(Interest::READ, endpoint.is_open() && is_asking);
        interest.set(Interest::WRITE, endpoint.awaits == Awaits::Writable);
        match endpoint.phase() {
            Phase::Ended => self.remove_datagram(state, key),
            Phase::Closing if endpoint.queue.is_empty() => self.remove_datagram(state, key),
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
        let Endpoint {
            socket, file, handler, handler_name, fate, retry, queue, mut charge, ..
        } = endpoint;
        self.channels().account.release(&mut charge);
        if let Some(timer) = retry {
            self.cancel_timer(timer);
        }
        if let Err(error) = self.channels_and_selector().1.deregister(socket.as_fd()) {
            self.distrust_selector(&error);
        }
        let reason = match fate {
            Fate::Detach => {
                if let Some(error) = queue.loss {
                    log::warn!("before a detach: {error}");
                }
                if let Some(file) = file {
                    file.keep();
                }
                CloseReason::Detached { socket: socket.into(), unread: Vec::new() }
            }
            fate => {
                drop((socket, file));
                if let Fate::Cut(reason) = fate {
                    reason
                } else {
                    queue.loss.map_or(CloseReason::Finished, CloseReason::Failed)
                }
            }
        };
        self.count_close(&reason);
        if let Some(mut handler) = handler {
            _ = self.guard(handler_name, |cx| handler.on_close(cx, state, reason));
            self.discard(handler);
        }
    }
}
