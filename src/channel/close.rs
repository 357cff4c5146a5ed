//! The ways in which a channel ends.
//!
//! A graceful close flushes, sends the FIN, and then throws input away until the peer's FIN: closing
//! a socket with unread input sends a reset, which can destroy a reply that is still on its way.

use std::io;

use super::Entry;
use super::notices::Notice;
use super::state::{Flags, Link, Reading, Writing};
use crate::error::{Error, describe, duplicate};
use crate::event_loop::Context;
use crate::pipeline::CloseReason;
use crate::sys::Ready;
use crate::table::Key;
use crate::wire::Transport;

impl<S> Context<S> {
    /// Closes the channel gracefully, after the writes that its handles have accepted.
    pub(super) fn close_channel(&mut self, key: Key, error: Option<io::Error>) {
        self.seal_mailbox(key);
        if let Some(mut entry) = self.entry(key) {
            entry.close(error);
        }
    }

    /// Ends the channel's output, after the writes that its handles have accepted.
    pub(super) fn end_output(&mut self, key: Key) {
        self.seal_mailbox(key);
        if let Some(mut entry) = self.entry(key) {
            entry.stop_writes();
        }
    }

    /// An earlier reason stands.
    pub(super) fn abort_channel(&mut self, key: Key) {
        if let Some(mut entry) = self.entry(key) {
            entry.cut(CloseReason::Aborted);
        }
    }

    pub(super) fn fail_channel(&mut self, key: Key, error: io::Error) {
        if let Some(mut entry) = self.entry(key) {
            entry.fail(error);
        }
    }

    /// Removes the channel from the selector. `closes` says that its socket is dropped next.
    pub(super) fn unwatch_channel(&mut self, key: Key, closes: bool) {
        let (channels, selector) = self.channels_and_selector();
        let Some(conn) = channels.streams.get_mut(key) else { return };
        let is_known = conn.registered.take().is_some();
        if (is_known || matches!(conn.stream.transport, Transport::Memory(_)))
            && let Err(error) = conn.stream.transport.unwatch(selector, closes)
        {
            self.distrust_selector(&error);
        }
    }

    /// Releases all that an ended channel holds, except its handler and pipeline.
    pub(super) fn tear_down(&mut self, key: Key) {
        let is_detaching = |entry: Entry<'_, S>| {
            entry.has(Flags::DETACHING)
                && entry.conn.extras.as_ref().is_none_or(|e| e.reason.is_none())
        };
        let is_detaching = self.entry(key).is_some_and(is_detaching);
        self.unwatch_channel(key, !is_detaching);
        let Some(mut entry) = self.entry(key) else { return };
        entry.conn.stream.link = Link::Down;
        let transport = std::mem::take(&mut entry.conn.stream.transport);
        let unread = entry.conn.stream.input.take();
        if let (true, Transport::Socket(socket, _)) = (is_detaching, transport) {
            let unread = unread.as_ref().map(|input| input.pending().to_vec()).unwrap_or_default();
            entry.conn.extras().reason =
                Some(CloseReason::Detached { socket: socket.into(), unread });
        }
        if let Some(buffer) = unread {
            entry.common.inbound.recycle(buffer);
        }
        entry.conn.stream.permit = None;
        entry.common.queued -= std::mem::take(&mut entry.conn.counted);
        entry.notify(Notice::Closed);
        let (unsent, has_extras) = (entry.conn.stream.output.take(), entry.conn.extras.is_some());
        self.discard(unsent);
        if has_extras {
            self.tear_down_extras(key);
        }
    }

    fn tear_down_extras(&mut self, key: Key) {
        self.channels().update_feeders(key);
        let Some(entry) = self.entry(key) else { return };
        let has_cut_input =
            entry.conn.stream.reading != Reading::Ended && !entry.has(Flags::UNOPENED);
        let extras = entry.conn.extras();
        let is_failure =
            matches!(extras.reason, Some(CloseReason::Failed(_) | CloseReason::Aborted));
        let (alarm, partner) = (extras.alarm.take(), extras.relays_to.take());
        let mailbox = extras.luggage.mailbox.take();
        if let Some(on_ready) = extras.luggage.on_ready.take() {
            on_ready(Err(match &extras.reason {
                Some(CloseReason::Failed(error)) => duplicate(error),
                Some(CloseReason::ShutDown) => Error::ShutDown.into(),
                _ => Error::Closed.into(),
            }));
        }
        if let Some((alarm, _)) = alarm {
            self.cancel_timer(alarm);
        }
        if let Some(mailbox) = mailbox {
            self.discard(mailbox.close());
        }
        if let Some(partner) = partner {
            let is_cut_short = is_failure
                && has_cut_input
                && self.entry(partner).is_some_and(|entry| entry.conn.stream.takes_writes());
            let cause = "the other side of the relay has failed";
            let error =
                is_cut_short.then(|| io::Error::new(io::ErrorKind::ConnectionAborted, cause));
            self.close_channel(partner, error);
        }
    }
}

impl<S> Entry<'_, S> {
    pub(super) fn advance_ending(&mut self) {
        let is_flushed = self.conn.backlog() == 0 && !self.has(Flags::BLOCKED);
        let stream = &self.conn.stream;
        if stream.link == Link::Connecting {
            if is_flushed && self.has(Flags::CLOSING) {
                self.end(None);
            }
            return;
        }
        if self.has(Flags::CUT_SHORT) {
            // A reset destroys what the kernel still holds. The watch on stalls comes back here.
            if is_flushed && stream.transport.unacknowledged_bytes() == 0 {
                self.cut(CloseReason::Aborted);
            }
            return;
        }
        if stream.writing == Writing::Finishing && is_flushed {
            // A close sends the FIN itself, and a socket that is handed back must not have one.
            let closes_now = stream.flags.contains(Flags::CLOSING | Flags::FIN_SEEN);
            if closes_now || self.has(Flags::DETACHING) {
                return self.end(None);
            }
            if let Err(error) = stream.transport.end_output() {
                self.fail_send(error);
                return;
            }
            self.conn.stream.writing = Writing::Ended;
        }
        let stream = &mut self.conn.stream;
        if stream.reading == Reading::Ended {
            stream.flags.insert(Flags::CLOSING);
        }
        if stream.writing == Writing::Ended
            && stream.flags.contains(Flags::CLOSING | Flags::FIN_SEEN)
        {
            self.end(None);
        }
    }

    /// A failure or hang-up of a socket that is being neither read nor written.
    #[cold]
    pub(super) fn check_unwatched(&mut self, ready: Ready) {
        if !ready.intersects(Ready::ERROR | Ready::HANG_UP) {
            return;
        }
        let stream = &self.conn.stream;
        match stream.transport.check() {
            Err(error) => {
                self.fail(describe(format_args!("connection with {}", stream.peer), error))
            }
            // The peer is gone altogether, and there is nothing left to read.
            Ok(()) if stream.reading == Reading::Ended => self.close(None),
            Ok(()) => {}
        }
    }

    #[inline]
    pub(super) fn takes_events(&self) -> bool {
        self.conn.stream.is_live() && !self.has(Flags::CLOSING | Flags::DETACHING)
    }

    pub(super) fn stop_writes(&mut self) {
        if self.conn.stream.writing == Writing::Open {
            self.conn.stream.writing = Writing::Finishing;
            self.mark_dirty();
        }
    }

    /// Begins a graceful close. The first error that is given becomes its reason.
    pub(super) fn close(&mut self, error: Option<io::Error>) {
        if let Some(error) = error
            && self.conn.stream.link != Link::Down
        {
            let reason = &mut self.conn.extras().reason;
            if !matches!(reason, Some(CloseReason::Failed(_) | CloseReason::ShutDown)) {
                *reason = Some(CloseReason::Failed(error));
            }
            self.conn.stream.flags.remove(Flags::DETACHING);
            if self.conn.relays_to().is_some() && self.conn.stream.takes_writes() {
                self.conn.stream.flags.insert(Flags::CUT_SHORT);
            }
        }
        if self.takes_events() {
            self.stop_writes();
            self.set(Flags::CLOSING, true);
            if let Some(buffer) = self.conn.stream.input.take() {
                self.common.inbound.recycle(buffer);
            }
        }
    }

    /// Ends the channel now, with a reset.
    #[cold]
    pub(super) fn fail(&mut self, error: io::Error) {
        self.cut(CloseReason::Failed(error));
    }

    pub(super) fn cut(&mut self, reason: CloseReason) {
        if self.conn.stream.is_live() {
            self.conn.stream.transport.reset_on_close();
            self.end(Some(reason));
        }
    }

    /// Ends the channel now. An earlier reason stands.
    pub(super) fn end(&mut self, reason: Option<CloseReason>) {
        if let Some(reason) = reason {
            self.conn.extras().reason.get_or_insert(reason);
        }
        self.conn.stream.link = Link::Ending;
        self.mark_dirty();
    }
}
