//! A datagram socket's part in a turn: flushing, calling its handler, and its end.

use std::io;

use super::endpoint::{Endpoint, Fate, Pressure, Reading};
use super::{DatagramHandler, DatagramSocket};
use crate::channel::DATAGRAM_TAG;
use crate::channel::lift::with_handler;
use crate::channel::memory::Side;
use crate::channel::phase::{Awaits, Phase};
use crate::error::Error;
use crate::event_loop::{Context, Line, Slice, Time, Worker};
use crate::pipeline::CloseReason;
use crate::sys::{Interest, Ready, datagram};
use crate::table::Key;

/// About how much longer it takes to send a datagram than to receive one.
const SENDING_TO_RECEIVING: u32 = 3;

/// What an idle socket's queue may keep.
pub(super) const KEPT_QUEUE_BYTES: usize = 128 * 1024;

impl<S> Context<S> {
    pub(super) fn endpoint(&mut self, key: Key) -> Option<&mut Endpoint<S>> {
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

    pub(super) fn call_datagram_if(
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

    /// Calls `callback` on an open socket, and `on_error` with its error.
    pub(super) fn tell_datagram(
        &mut self,
        state: &mut S,
        key: Key,
        callback: impl FnOnce(
            &mut dyn DatagramHandler<S>,
            &mut DatagramSocket<'_, S>,
            &mut S,
        ) -> io::Result<()>,
    ) {
        self.call_datagram(key, |handler, socket| {
            if let Err(error) = callback(handler, socket, state) {
                handler.on_error(socket, state, &error);
            }
        });
    }

    pub(super) fn open_datagram(&mut self, state: &mut S, key: Key) {
        if self.endpoint(key).is_some_and(|endpoint| std::mem::take(&mut endpoint.owes_open)) {
            self.tell_datagram(state, key, |handler, socket, state| handler.on_open(socket, state));
        }
    }

    fn tell_writability(&mut self, state: &mut S, key: Key) {
        for (from, to) in
            [(Pressure::Untold, Pressure::Unwritable), (Pressure::Unwritable, Pressure::Writable)]
        {
            let Some(endpoint) = self.endpoint(key).filter(|it| it.pressure == from) else {
                continue;
            };
            let is_writable = to == Pressure::Writable;
            if !is_writable || endpoint.queue.backlog() <= endpoint.options.low_mark {
                endpoint.pressure = to;
                self.tell_datagram(state, key, |handler, socket, state| {
                    handler.on_writability(socket, state, is_writable)
                });
            }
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
                .for_each(|it| datagram::discard_queued_errors(it.port.socket()));
        }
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

    /// Sends the next step of an unfinished flush. Returns whether there was one.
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

    /// Drops the send queue. The socket stays open, since it may have other peers that do keep up.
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
            // `on_error` is about to report the loss, so `on_close` need not.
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
            self.advance_datagram_drain(state, key);
            self.flush_datagrams(key, self.turn_began(), false);
            let Some(endpoint) = self.endpoint(key) else { continue };
            endpoint.dirty.clear();
            self.tell_datagram_errors(state, key);
            self.tell_writability(state, key);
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
        datagrams.traffic.sent += endpoint.queue.take_sent();
        datagrams.has_swollen |= endpoint.queue.footprint() > KEPT_QUEUE_BYTES;
        let mut interest = Interest::empty();
        interest.set(
            Interest::READ,
            endpoint.wants_packets() && endpoint.reading == Reading::WhenReady,
        );
        interest.set(Interest::WRITE, endpoint.awaits == Awaits::Writable);
        match endpoint.phase() {
            Phase::Ended => self.remove_datagram(state, key),
            Phase::Closing if endpoint.queue.is_empty() => {
                self.stop_merging_for_detach(state, key);
                self.remove_datagram(state, key);
            }
            _ if interest == endpoint.registered => {}
            _ => match endpoint.port.watch(selector, owner, interest, true) {
                Ok(()) => endpoint.registered = interest,
                Err(error) => datagrams.end(key, CloseReason::Failed(error)),
            },
        }
    }

    fn remove_datagram(&mut self, state: &mut S, key: Key) {
        let Some(endpoint) = self.channels().datagrams.endpoints.remove(key) else { return };
        let Endpoint {
            port,
            file,
            handler,
            handler_name,
            fate,
            retry,
            timer,
            queue,
            mut charge,
            ..
        } = endpoint;
        self.channels().account.release(&mut charge);
        for timer in retry.into_iter().chain(timer) {
            self.cancel_timer(timer);
        }
        if let Err(error) = port.unwatch(self.channels_and_selector().1) {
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
                CloseReason::Detached { socket: port.into_socket().into(), unread: Vec::new() }
            }
            fate => {
                drop((port, file));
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
