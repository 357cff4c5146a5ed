//! Passes a ready channel on, and brings a dirty one's socket, interest and timer into line with its
//! state.

use super::deadlines::Kind;
use super::notices::Notice;
use super::state::{Flags, Link, Reading, Writing};
use super::{Entry, STREAM_TAG};
use crate::error::describe;
use crate::event_loop::Context;
use crate::pipeline::Event;
use crate::sys::{Interest, Ready, Selector};
use crate::table::Key;

/// How many channels are read before their replies are sent, in a turn that serves more. One by one is
/// 2% dearer, and by the turn's end the sockets would have left the cache, which costs up to a tenth.
const READS_PER_FLUSH: usize = 32;

impl<S> Context<S> {
    #[inline(always)]
    pub(super) fn stream_ready(&mut self, state: &mut S, key: Key, ready: Ready) {
        let Some(mut entry) = self.entry(key) else { return };
        let Some(interest) = entry.conn.registered else { return };
        match entry.conn.stream.link {
            Link::Up if interest.is_empty() => entry.check_unwatched(ready),
            Link::Up => {
                if ready.contains(Ready::READ | Ready::BREAK) {
                    // Not even `WouldBlock` proves anything: a signal causes one at an urgent mark.
                    entry.set(Flags::UNREAD, true);
                }
                let ready = ready.for_interest(interest);
                if ready.contains(Ready::WRITE) {
                    entry.set(Flags::BLOCKED, false);
                    _ = entry.transmit();
                }
                match ready.contains(Ready::READ) {
                    // New input must not overtake what the handler has yet to be told.
                    true if entry.conn.notices > 0 => entry.notify(Notice::Readable),
                    true => {
                        self.read_channel(state, key, true);
                        self.flush_in_a_long_turn();
                    }
                    false => {}
                }
            }
            Link::Connecting => self.continue_connect(key),
            Link::Ending | Link::Down => {}
        }
    }

    /// Only sends. All else waits for the turn's end, so that load changes no channel's behaviour.
    #[inline]
    fn flush_in_a_long_turn(&mut self) {
        let channels = self.channels();
        let common = &mut channels.common;
        let unflushed = common.flushed..common.dirty.len();
        common.reads_since_flush += 1;
        // A broadcast waits for longer, so that each receiver gets many messages in one send.
        if common.reads_since_flush < READS_PER_FLUSH.max(unflushed.len() / 2) {
            return;
        }
        (common.flushed, common.reads_since_flush) = (unflushed.end, 0);
        for index in unflushed {
            if let Some(mut entry) = channels.entry(channels.common.dirty[index]) {
                _ = entry.transmit();
            }
        }
    }

    pub(super) fn settle_streams(&mut self) {
        let common = &mut self.channels().common;
        (common.flushed, common.reads_since_flush) = (0, 0);
        // Settling one channel can dirty a linked one, or itself. That waits for the next call.
        for _ in 0..common.dirty.len() {
            let Some(key) = self.channels().common.dirty.pop_front() else { break };
            self.settle(key);
        }
    }

    #[inline(always)]
    fn settle(&mut self, key: Key) {
        let (channels, selector) = self.channels_and_selector();
        let Some(mut entry) = channels.entry(key) else { return };
        if entry.conn.stream.is_live() {
            entry.advance(selector);
        }
        entry.conn.stream.flags.remove(Flags::DIRTY);
        match entry.conn.stream.link {
            Link::Ending => self.tear_down(key),
            Link::Connecting | Link::Up if entry.conn.extras.is_some() => self.settle_extras(key),
            _ => {}
        }
    }

    fn settle_extras(&mut self, key: Key) {
        self.channels().update_feeders(key);
        self.update_alarm(key);
        let Some(mut entry) = self.entry(key) else { return };
        let (backlog, settings) = (entry.conn.backlog(), entry.conn.stream.options.clone());
        let is_ready = entry.conn.stream.link == Link::Up && !entry.has(Flags::HANDSHAKING);
        let has_failed = entry.conn.extras().reason.is_some();
        let on_ready = entry.conn.extras().luggage.on_ready.take_if(|_| is_ready && !has_failed);
        if let Some(mailbox) = &entry.conn.extras().luggage.mailbox {
            mailbox.publish(backlog, &settings);
        }
        let retired = entry.apply_upgrade();
        if let Some(on_ready) = on_ready {
            on_ready(Ok(()));
        }
        if let Some((pipeline, handler)) = retired {
            self.discard(pipeline);
            self.discard(handler);
        }
    }
}

impl<S> Entry<'_, S> {
    #[inline(always)]
    fn advance(&mut self, selector: &mut dyn Selector) {
        if self.has(Flags::RESHAPING) {
            self.reshape();
        }
        if self.transmit().is_err() {
            return;
        }
        if self.conn.stream.writing != Writing::Open {
            self.advance_ending();
        }
        if !self.conn.stream.is_live() {
            return;
        }
        if self.has(Flags::BLOCKED | Flags::CLOSING | Flags::DETACHING) {
            self.update_stall_watch();
        }
        let interest = self.conn.stream.interest();
        if self.conn.registered != Some(interest) || self.has(Flags::UNREAD) {
            self.renew_watch(selector, interest);
        }
        let stream = &self.conn.stream;
        let has_input = self.has(Flags::UNDECODED) || stream.reading == Reading::EndSeen;
        let can_go_on = has_input && stream.may_decode() || stream.is_drain_due();
        if can_go_on && !self.has(Flags::RESUMING) {
            self.conn.stream.flags.insert(Flags::RESUMING);
            self.notify(Notice::Resume);
        }
    }

    fn renew_watch(&mut self, selector: &mut dyn Selector, interest: Interest) {
        self.conn.stream.flags.remove(Flags::UNREAD);
        let (stream, before) = (&self.conn.stream, self.conn.registered);
        let token = self.key.token(STREAM_TAG);
        match stream.transport.watch(selector, token, interest, before.is_some()) {
            Ok(is_watched) => self.conn.registered = is_watched.then_some(interest),
            Err(error) => self.fail(describe(format_args!("watch {}", stream.peer), error)),
        }
        if interest.difference(before.unwrap_or(Interest::empty())).contains(Interest::READ) {
            self.restart(Kind::Read);
        }
    }

    /// Gives input that is waiting to a layer that has just been added.
    fn reshape(&mut self) {
        if self.conn.extras().upgrade.is_some() {
            // The new handler must have `on_open` first.
            self.conn.stream.flags.insert(Flags::UNOPENED);
        }
        self.conn.stream.flags.remove(Flags::RESHAPING);
        self.conn.stream.flags.insert(Flags::UNDECODED);
        let mut buffer = self.common.inbound.for_reading(self.conn.stream.input.take());
        self.pass_through_layers(&mut buffer);
        self.conn.stream.input = self.common.inbound.keep_remainder(buffer);
    }

    fn apply_upgrade(&mut self) -> Option<(impl Sized + use<S>, impl Sized + use<S>)> {
        let (pipeline, handler) = self.conn.extras().upgrade.take()?;
        if self.conn.stream.link == Link::Up {
            self.notify(Event::Open);
        }
        Some((
            std::mem::replace(&mut self.conn.pipeline, pipeline),
            self.conn.handler.replace(handler),
        ))
    }
}
