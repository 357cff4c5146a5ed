//! Calls into a channel's handler, and the queue of those that had to wait.

use std::any::Any;
use std::io;

use super::handler::AnyHandler;
use super::migrate::Departure;
use super::state::{Flags, Link};
use super::write::means_peer_is_gone;
use crate::error::Error;
use crate::event_loop::Context;
use crate::pipeline::{CloseReason, Event};
use crate::table::Key;

/// Is given the handler, as its own type.
pub(super) type Visit<S> = dyn FnOnce(&mut dyn Any, &mut Context<S>, &mut S) -> io::Result<()>;

pub(super) enum Notice<S: 'static> {
    Event(Event),
    /// Decoding may go on, or a drain that was put off may be told.
    Resume,
    /// The socket was readable while other notices were waiting.
    Readable,
    /// The peer is gone, and what it sent before that has yet to be read.
    LastInput,
    /// The offloaded job is back.
    Offloaded(Box<Visit<S>>),
    Move(Departure<S>),
    Closed,
}

impl<S> From<Event> for Notice<S> {
    fn from(event: Event) -> Notice<S> {
        Notice::Event(event)
    }
}

impl<S> Context<S> {
    /// Runs `f` with the channel's handler lifted out. Its error closes the channel; its panic
    /// aborts it.
    #[inline(always)]
    pub(super) fn call(
        &mut self,
        state: &mut S,
        key: Key,
        f: impl FnOnce(&mut dyn AnyHandler<S>, &mut Context<S>, &mut S) -> io::Result<()>,
    ) {
        let Some(entry) = self.entry(key) else { return };
        let Some(mut handler) = entry.conn.handler.take() else { return };
        let outcome = self.guard(
            handler.name(),
            #[inline(always)]
            |cx| {
                if let Err(error) = f(&mut *handler, cx, state) {
                    cx.handle_error(&mut *handler, state, key, error);
                }
            },
        );
        let Some(mut entry) = self.entry(key) else { return };
        entry.conn.handler = Some(handler);
        if let Err(panic) = outcome {
            entry.fail(panic);
        }
    }

    /// Like [`call`](Self::call), for an `f` whose writes to the channel are replies to its input.
    #[inline(always)]
    pub(super) fn call_for_replies(
        &mut self,
        state: &mut S,
        key: Key,
        f: impl FnOnce(&mut dyn AnyHandler<S>, &mut Context<S>, &mut S) -> io::Result<()>,
    ) {
        self.channels().common.replying = Some(key);
        self.call(state, key, f);
        let common = &mut self.channels().common;
        (common.replying, common.has_more_input) = (None, false);
    }

    /// Drops an error that only passes on a send's finding the peer gone. Closing for it would throw
    /// the peer's last input away, and the channel ends with that cause anyway.
    #[cold]
    pub(super) fn excuse(&mut self, key: Key, error: io::Error) -> io::Result<()> {
        let is_from_send = means_peer_is_gone(&error) || Error::of(&error) == Some(&Error::Closed);
        match self.entry(key) {
            Some(entry) if is_from_send && entry.has(Flags::PEER_GONE) => Ok(()),
            _ => Err(error),
        }
    }

    #[cold]
    fn handle_error(
        &mut self,
        handler: &mut dyn AnyHandler<S>,
        state: &mut S,
        key: Key,
        error: io::Error,
    ) {
        if self.entry(key).is_some_and(|entry| entry.takes_events()) {
            handler.error(self, state, key, &error);
        }
        self.close_channel(key, Some(error));
    }

    fn tell(&mut self, state: &mut S, key: Key, event: Event) {
        let Some(mut entry) = self.entry(key) else { return self.discard(event) };
        if !entry.takes_events() && !matches!(event, Event::Sent(_)) {
            return self.discard(event);
        }
        let awaits_open = entry.has(Flags::UNOPENED)
            && entry.conn.stream.link == Link::Up
            && entry.takes_events();
        match event {
            Event::Open if awaits_open => entry.set(Flags::UNOPENED, false),
            Event::Open => return,
            // It was queued before an upgrade, and so ahead of the new handler's `Open`.
            _ if awaits_open => {
                self.tell(state, key, Event::Open);
                return self.tell(state, key, event);
            }
            Event::Timer if entry.take_due_timer() => {}
            Event::Timer => return,
            Event::Handshake | Event::Moved => entry.release(),
            _ => {}
        }
        self.call(state, key, |handler, cx, state| handler.event(cx, state, key, event));
    }

    /// Delivers the notices that are queued now. Those that they cause wait for the next turn.
    pub(super) fn deliver_notices(&mut self, state: &mut S) {
        let (mut left, mut may_extend) = (self.channels().common.notices.len(), true);
        while left > 0 {
            left -= 1;
            let Some((key, notice)) = self.channels().common.notices.pop_front() else { break };
            let Some(mut entry) = self.entry(key) else {
                self.discard(notice);
                continue;
            };
            entry.conn.notices -= 1;
            match notice {
                Notice::Event(Event::Drain) => self.drain_channel(state, key),
                Notice::Event(event) => self.tell(state, key, event),
                Notice::Resume => {
                    entry.set(Flags::RESUMING, false);
                    self.read_channel(state, key, false);
                    self.drain_if_due(state, key);
                }
                Notice::Readable => self.read_channel(state, key, true),
                Notice::LastInput => {
                    // An upgrade's `Open` is queued behind this.
                    self.tell(state, key, Event::Open);
                    self.read_channel(state, key, true);
                    self.abort_channel(key);
                }
                Notice::Offloaded(visit) => self.finish_offload(state, key, visit),
                // What is queued under this key must not be left behind.
                Notice::Move(departure) if entry.conn.notices > 0 => {
                    entry.notify(Notice::Move(departure));
                    // It is reached again in this round: the next turn's tasks could queue more.
                    if std::mem::take(&mut may_extend) {
                        left = entry.common.notices.len();
                    }
                }
                Notice::Move(departure) => self.depart(state, key, departure),
                Notice::Closed => self.remove_channel(state, key),
            }
        }
    }

    fn drain_channel(&mut self, state: &mut S, key: Key) {
        // A request that has already arrived is answered first.
        if self.entry(key).is_some_and(|entry| entry.conn.stream.link == Link::Up) {
            self.read_channel(state, key, true);
        }
        if let Some(mut entry) = self.entry(key) {
            entry.set(Flags::DRAIN_OWED, true);
        }
        self.drain_if_due(state, key);
    }

    fn drain_if_due(&mut self, state: &mut S, key: Key) {
        if let Some(mut entry) = self.entry(key).filter(|entry| entry.conn.stream.is_drain_due()) {
            entry.set(Flags::DRAIN_OWED, false);
            self.tell(state, key, Event::Drain);
        }
    }

    fn finish_offload(&mut self, state: &mut S, key: Key, visit: Box<Visit<S>>) {
        let Some(mut entry) = self.entry(key) else { return };
        entry.release();
        entry.set(Flags::OFFLOADING, false);
        match entry.takes_events() {
            true => self.call_for_replies(state, key, |handler, cx, state| {
                visit(handler, cx, state).or_else(|error| cx.excuse(key, error))
            }),
            false => self.discard(visit),
        }
    }

    fn remove_channel(&mut self, state: &mut S, key: Key) {
        let reason = self.entry(key).and_then(|entry| entry.conn.extras.as_mut()?.reason.take());
        self.call(state, key, |handler, cx, state| {
            handler.close(cx, state, key, reason.unwrap_or(CloseReason::Finished));
            Ok(())
        });
        let channels = self.channels();
        channels.common.closed += 1;
        if let Some(mut conn) = channels.streams.remove(key) {
            // One at a time: a second panic while the first unwinds would abort the process.
            self.discard(conn.handler.take());
            self.discard(conn.extras.take());
            self.discard(conn);
        }
    }
}
