//! The ways in which a channel ends: closed, failed or cut.
//!
//! A close flushes, sends the FIN, and then throws input away until the peer's FIN: closing a socket
//! with unread input sends a reset, which can destroy a reply that is still on its way. A failure
//! flushes, waits until the peer has that, and resets. A cut resets at once.

use std::io;

use crate::channel::phase::{Drain, Phase};
use crate::channel::stream::Entry;
use crate::channel::stream::notices::Notice;
use crate::channel::stream::settle::Registration;
use crate::channel::stream::state::{Activity, OutputStage, Setup, Step};
use crate::channel::stream::tally::RelayPartner;
use crate::error::{Error, describe_about, duplicate};
use crate::event_loop::Context;
use crate::pipeline::CloseReason;
use crate::table::Key;
use crate::wire::Transport;

impl<S> Context<S> {
    /// Closes the channel gracefully, after the writes that its handles have accepted.
    pub(crate) fn close_channel(&mut self, key: Key) {
        self.seal_mailbox(key);
        let Some(entry) = self.entry(key).filter(|entry| entry.state().life.is_open()) else {
            return;
        };
        let partner = entry.conn.relays_to().and_then(|partner| self.entry(partner));
        let is_output_cut = partner.is_some_and(|partner| partner.is_in_mid_stream());
        let Some(mut entry) = self.entry(key) else { return };
        if is_output_cut || entry.conn.relays_to().is_some() && entry.is_in_mid_stream() {
            entry.record_loss();
        }
        if is_output_cut {
            entry.change().outflow.fail();
        }
        entry.close();
    }

    /// Ends the channel's output, after the writes that its handles have accepted.
    pub(crate) fn end_output(&mut self, key: Key) {
        self.seal_mailbox(key);
        if let Some(mut entry) = self.entry(key) {
            entry.change().outflow.finish();
        }
    }

    /// The peer has ended its output in order, and then gone. The channel closes as `Finished` if no
    /// output was on its way to the peer.
    pub(crate) fn end_unanswered(&mut self, key: Key) {
        self.end_output(key);
        if let Some(mut entry) = self.entry(key) {
            entry.break_output("connection with", io::ErrorKind::BrokenPipe.into());
        }
    }

    /// Fails the channel, after the writes that its handles have accepted.
    pub(crate) fn fail_channel(&mut self, key: Key, error: io::Error) {
        self.seal_mailbox(key);
        if let Some(mut entry) = self.entry(key) {
            entry.fail(error);
        }
    }

    pub(crate) fn cut_channel(&mut self, key: Key, reason: CloseReason) {
        if let Some(mut entry) = self.entry(key) {
            entry.cut(reason);
        }
    }

    /// A relayed channel that is no longer open takes its partner with it.
    pub(crate) fn end_relay_if_closing(&mut self, key: Key) {
        let Some(entry) = self.entry(key) else { return };
        if entry.state().life.is_open() || entry.conn.relays_to().is_none() {
            return;
        }
        let by_partner = |error| {
            CloseReason::Failed(describe_about(RelayPartner, "the other side of the relay", error))
        };
        let partner_has = |what| by_partner(io::Error::new(io::ErrorKind::ConnectionAborted, what));
        let reason = entry.conn.extras().reason.as_ref().map(|reason| match reason {
            CloseReason::ShutDown => CloseReason::ShutDown,
            CloseReason::Failed(error) => by_partner(duplicate(error)),
            _ => partner_has("it was ended in mid-stream"),
        });
        let Some(partner) = self.leave_relay(key) else { return };
        self.leave_relay(partner);
        self.seal_mailbox(partner);
        let Some(mut entry) = self.entry(partner).filter(|it| it.state().life.is_open()) else {
            return;
        };
        let dropped = || entry.has_waiting_input().then(|| partner_has("it has closed"));
        match reason.or_else(dropped) {
            Some(reason) => {
                entry.record_output_error();
                entry.fail_with(reason);
            }
            None => entry.close(),
        }
    }

    /// Removes the channel from the selector. `closes` says that its socket is dropped next.
    pub(super) fn unwatch_channel(&mut self, key: Key, closes: bool) {
        let Some((entry, selector)) = self.entry_and_selector(key) else { return };
        let before = std::mem::replace(&mut entry.conn.registration, Registration::None);
        let transport = &entry.conn.stream.transport;
        if (before != Registration::None || matches!(transport, Transport::Memory(_)))
            && let Err(error) = transport.unwatch(selector, closes)
        {
            self.distrust_selector(&error);
        }
    }

    /// Releases all that an ended channel holds, except its handler and pipeline.
    pub(crate) fn tear_down(&mut self, key: Key) {
        let Some(entry) = self.entry(key) else { return };
        let has_reason = entry.conn.extras.as_ref().is_some_and(|it| it.reason.is_some());
        let is_detached = entry.state().life.is(Activity::Detaching) && !has_reason;
        self.unwatch_channel(key, !is_detached);
        let Some(mut entry) = self.entry(key) else { return };
        entry.conn.stream.state.life.advance(Phase::Closed);
        let transport = std::mem::take(&mut entry.conn.stream.transport);
        let unread = entry.conn.stream.input.take();
        if let (true, Transport::Socket(socket, _)) = (is_detached, transport) {
            let unread = unread.as_ref().map(|input| input.pending().to_vec()).unwrap_or_default();
            entry.conn.extras().reason =
                Some(CloseReason::Detached { socket: socket.into(), unread });
        }
        if let Some(buffer) = unread {
            entry.common.inbound.recycle(buffer);
        }
        entry.conn.stream.permit = None;
        entry.account.release(&mut entry.conn.charge);
        entry.notify(Notice::Closed);
        let (unsent, has_extras) = (entry.conn.stream.output.take(), entry.conn.extras.is_some());
        self.discard(unsent);
        if has_extras {
            self.tear_down_extras(key);
        }
    }

    fn tear_down_extras(&mut self, key: Key) {
        self.update_sources(key);
        self.end_relay_if_closing(key);
        let Some(mut entry) = self.entry(key) else { return };
        entry.drop_window();
        let is_established = entry.state().life.setup() == Setup::Established;
        let name = entry.conn.stream.peer.is_host().then(|| entry.conn.stream.peer.clone());
        let extras = entry.conn.extras();
        let job = extras.job.as_ref().map(|job| job.id);
        let (alarm, mailbox) = (extras.alarm.take(), extras.portable.mailbox.take());
        if let Some(on_ready) = extras.portable.on_ready.take() {
            on_ready(match &extras.reason {
                None if is_established => Ok(()),
                Some(CloseReason::Failed(error)) => Err(duplicate(error)),
                Some(CloseReason::ShutDown) => Err(Error::ShutDown.into()),
                _ => Err(Error::Closed.into()),
            });
        }
        if let Some((alarm, _)) = alarm {
            self.cancel_timer(alarm);
        }
        if let Some(mailbox) = mailbox {
            self.discard(mailbox.close());
        }
        if let Some(job) = job {
            self.orphan_job(job);
        }
        self.end_dial(key);
        if let Some(name) = name {
            self.leave_look_up(key, &name);
        }
    }
}

impl<S> Entry<'_, S> {
    /// Takes every step towards the end that can be taken now.
    pub(crate) fn advance_ending(&mut self) {
        if self.state().outflow.stage() == OutputStage::Resetting {
            // Do not wait for reserved replies: they may depend on whatever has failed.
            self.drop_window();
        }
        while let Some(step) = self.state().next_step(self.conn.buffers()) {
            match step {
                Step::Close => self.close(),
                Step::SayGoodbye => {
                    self.change().outflow.say_goodbye();
                    _ = self.transmit();
                }
                Step::SendFin => match self.conn.stream.transport.end_output() {
                    Ok(()) => self.change().outflow.send_fin(),
                    Err(error) => _ = self.break_output("send to", error),
                },
                Step::AwaitPeer => return self.await_farewell(),
                // A reset discards the kernel's send queue, so wait until the peer has acknowledged it.
                Step::Reset if self.is_output_in_flight() => return self.await_delivery(),
                Step::Reset => self.cut(CloseReason::Aborted),
                Step::End => self.end(),
                Step::EndBroken => self.end_broken(),
            }
        }
    }

    pub(super) fn is_output_in_flight(&self) -> bool {
        self.state().life.is_connected() && self.conn.stream.transport.bytes_in_flight() > 0
    }

    fn has_waiting_input(&self) -> bool {
        self.has_input()
            || self.state().life.is_connected()
                && !self.state().inflow.is_end_delivered()
                && self.conn.stream.transport.unread_bytes() > 0
    }

    /// Whether ending a relay now would cut what this side receives. A shutdown cannot know that a
    /// silent peer has no more to send.
    fn is_in_mid_stream(&self) -> bool {
        let is_draining = self.state().life.drain() != Drain::NotBegun;
        is_draining && !self.state().inflow.is_end_delivered() || self.has_waiting_input()
    }

    /// Begins a graceful close.
    fn close(&mut self) {
        self.change().close();
        self.drop_input();
    }

    /// Drops the input of a channel that is no longer open. One that is detaching keeps it for the
    /// next owner.
    pub(crate) fn drop_input(&mut self) {
        let life = self.state().life;
        if life.is(Activity::Detaching) {
            return;
        }
        let is_unread = self.conn.extras.as_ref().is_some_and(|it| it.unread_at_drain > 0);
        // Outside a drain or a relay, the handler chose to close, so dropped input is no loss.
        let is_loss = life.drain() != Drain::NotBegun || life.is(Activity::Relaying);
        if is_loss && (self.has_input() || is_unread) {
            self.record_loss();
        }
        if let Some(buffer) = self.conn.stream.input.take() {
            self.common.inbound.recycle(buffer);
        }
        self.charge_input(0);
    }

    /// A close has dropped bytes that the handler could not have meant to drop.
    fn record_loss(&mut self) {
        self.record_output_error();
        let is_draining = self.state().life.drain() != Drain::NotBegun;
        self.record(if is_draining { CloseReason::ShutDown } else { CloseReason::Aborted });
    }

    /// Records the close reason, unless there is one already.
    fn record(&mut self, reason: CloseReason) {
        if self.state().life.phase() != Phase::Closed {
            self.conn.extras().reason.get_or_insert(reason);
        }
    }

    /// If the output is broken, makes its error the reason. That came before whatever ends it now.
    pub(crate) fn record_output_error(&mut self) {
        let extras = self.conn.extras.as_mut().filter(|extras| extras.reason.is_none());
        let Some(error) = extras.and_then(|it| it.portable.output_error.as_mut()) else { return };
        // The reason gets the original, which holds the OS's error.
        let copy = duplicate(error);
        let original = std::mem::replace(error, copy);
        self.record(CloseReason::Failed(original));
    }

    /// Sends what is queued, and then resets, unless the output was whole.
    #[cold]
    pub(crate) fn fail(&mut self, error: io::Error) {
        self.fail_with(CloseReason::Failed(error));
    }

    fn fail_with(&mut self, reason: CloseReason) {
        self.record(reason);
        self.change().fail();
        self.drop_input();
    }

    /// Ends the channel now, with a reset.
    pub(crate) fn cut(&mut self, reason: CloseReason) {
        if self.state().life.is_live() {
            self.record_output_error();
            self.record(reason);
            self.conn.stream.transport.reset_on_close();
            self.end();
        }
    }

    /// Ends a channel whose output is broken. An error in its input came before that.
    pub(super) fn end_broken(&mut self) {
        if let Some(error) = self.conn.extras().portable.input_error.take() {
            self.record(CloseReason::Failed(error));
        }
        self.cut(CloseReason::Aborted);
    }

    /// Ends the channel now, with no reset.
    pub(super) fn end(&mut self) {
        self.change().life.advance(Phase::Ended);
    }

    /// The loop is ending.
    pub(super) fn cut_for_shutdown(&mut self) {
        if self.state().next_step(self.conn.buffers()) != Some(Step::AwaitPeer) {
            return self.cut(CloseReason::ShutDown);
        }
        // Linux counts the FIN as one byte in flight. After a close with no reset the kernel goes on
        // sending, but only until the peer sends any data.
        let goodbye = 1 + self.conn.layers().map_or(0, |layers| layers.goodbye_len());
        if self.conn.stream.transport.bytes_in_flight() > goodbye && !self.is_handshaking() {
            self.record(CloseReason::ShutDown);
        }
        self.end();
    }
}
