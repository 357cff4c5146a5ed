//! A channel's byte layers: adding one, its handshake, and input and its end passing through them.

use std::io;

use crate::channel::stream::Entry;
use crate::channel::stream::state::{Deadline, Hold, InputEnd, InputStage, Setup};
use crate::error::{Describe, Error, duplicate};
use crate::pipeline::{CloseReason, Event, HangUp, Layer, Layers};
use crate::wire::Inbound;

impl<S> Entry<'_, S> {
    /// If the layer cannot start, the channel fails.
    pub(crate) fn add_layer(&mut self, layer: Box<dyn Layer>) -> io::Result<()> {
        let added = self.guard("a layer", |entry| {
            let layers =
                entry.conn.extras.get_or_insert_default().portable.layers.get_or_insert_default();
            layers.push(layer, &mut entry.conn.stream.output, &mut entry.common.outbound)?;
            Ok(layers.are_ready())
        });
        let is_ready = added
            .describe("start a layer")
            .inspect_err(|error| self.cut(CloseReason::Failed(duplicate(error))))?;
        self.set_hold(Hold::Reroute, true);
        self.change().inflow.replace_leftover();
        if !is_ready {
            self.set_hold(Hold::Handshake, true);
            self.begin_handshake_if_due();
        }
        Ok(())
    }

    pub(crate) fn is_handshaking(&self) -> bool {
        self.state().life.setup() == Setup::Handshaking
    }

    /// For a channel that has just connected, or been given a layer that is not ready.
    pub(crate) fn begin_handshake_if_due(&mut self) {
        if self.state().life.is_connected() && self.state().inflow.is_held_by(Hold::Handshake) {
            self.change().life.begin_handshake();
            self.set_deadline_in(Deadline::Handshake, self.conn.stream.options.0.handshake_timeout);
        }
    }

    fn end_handshake(&mut self) {
        self.change().life.end_handshake();
        self.clear_deadline(Deadline::Handshake);
    }

    /// Called for `on_handshake`. The hold stays if a layer that was added since is still handshaking.
    pub(crate) fn release_handshake(&mut self) {
        self.set_hold(Hold::Handshake, self.is_handshaking());
    }

    /// Gives input that is waiting to a layer that has just been added, or to a new relay.
    pub(crate) fn reroute_input(&mut self) {
        self.conn.stream.state.inflow.put_off_decoding();
        let mut buffer = self.common.inbound.for_reading(self.conn.stream.input.take());
        self.pass_through_layers(&mut buffer);
        self.conn.stream.input = self.common.inbound.keep_remainder(buffer);
    }

    /// The transport has no more input, which the layers may not allow.
    pub(super) fn see_end_of_transport(&mut self) {
        let end = self.change().inflow.exhaust();
        // A closing channel has no use for more input, unless its output waits on a handshake.
        let matters = self.state().life.is_open() || self.is_handshaking();
        let checked = match end {
            InputEnd::Clean if matters && self.conn.extras.is_some() => {
                self.guard("a layer", |entry| entry.conn.layers().map_or(Ok(()), Layers::check_end))
            }
            _ => Ok(()),
        };
        self.change().inflow.note_hang_up(HangUp::Fin);
        match checked {
            Err(error) => self.fail_input(error, self.is_handshaking()),
            Ok(()) => self.see_end(end),
        }
    }

    fn see_end(&mut self, end: InputEnd) {
        self.change().inflow.see_end(end);
        if self.is_handshaking() {
            self.record_output_error();
            let cause = "the input ended during the handshake";
            self.fail_input(io::Error::new(io::ErrorKind::UnexpectedEof, cause), true);
        }
    }

    /// Ends the input with an error of the layers. If that has broken them, what has been written
    /// and not yet encoded is lost.
    fn fail_input(&mut self, error: io::Error, has_broken_layers: bool) {
        self.change().inflow.see_end(InputEnd::Unclean);
        // In these states no message can precede the error, so it is raised without waiting for a
        // pause to end.
        let is_due = self.is_handshaking() || !self.state().life.is_open();
        if has_broken_layers {
            self.drop_output(Layers::stop);
            self.end_handshake();
            self.change().outflow.cut_short();
        }
        if is_due {
            self.fail(error);
        } else {
            self.conn.extras().portable.input_error.get_or_insert(error);
        }
    }

    /// Decodes what has just been read, and anything in `buffer` that a new layer has not seen.
    pub(super) fn pass_through_layers(&mut self, buffer: &mut Inbound) {
        if self.state().inflow.stage() != InputStage::Open {
            // Drop bytes that come after the end of input. Earlier bytes must still go through a new layer.
            self.common.encoded_input.clear();
        }
        let is_needed = self.state().life.is_open() || self.is_handshaking();
        let decoded = self.guard("a layer", |entry| {
            let layers = entry.conn.extras.as_mut().and_then(|it| it.portable.layers.as_mut());
            let Some(layers) = layers.filter(|_| is_needed) else { return Ok(None) };
            let (wire, plain) = (entry.common.encoded_input.pending(), buffer.appendable());
            layers.catch_up(plain, &mut entry.common.outbound)?;
            layers.decode(wire, plain, &mut entry.common.outbound)?;
            Ok(Some((layers.are_ready(), layers.has_input_ended())))
        });
        self.common.encoded_input.clear();
        // The layers may have queued a reply to the peer.
        self.mark_dirty();
        match decoded {
            Ok(None) => {}
            Ok(Some((are_ready, has_ended))) => {
                if are_ready && self.is_handshaking() {
                    self.end_handshake();
                    self.notify(Event::Handshake);
                }
                if has_ended {
                    self.change().inflow.note_hang_up(HangUp::Fin);
                }
                if has_ended || self.state().inflow.stage() != InputStage::Open {
                    self.see_end(InputEnd::Clean);
                }
            }
            Err(error) => self.fail_input(error, true),
        }
        self.check_layer_replies();
    }

    /// A peer that makes the layers answer, and never reads, must not grow their queues for ever.
    fn check_layer_replies(&mut self) {
        if self.state().outflow.is_broken() {
            return self.drop_output(Layers::drop_queues);
        }
        let limit = self.conn.stream.options.0.max_output.max(1 << 20);
        if self.conn.layers().is_some_and(|layers| layers.replies_queued() > limit) {
            self.cut(CloseReason::Failed(Error::OutputFull { limit }.into()));
        }
    }
}
