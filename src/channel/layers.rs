//! A channel's byte layers: adding one, its handshake, and input and its end passing through them.

use std::io;

use super::Entry;
use super::deadlines::Kind;
use super::state::{Flags, Link, Reading};
use crate::error::{Describe, Error, duplicate};
use crate::pipeline::{Event, Layer};
use crate::unwind;
use crate::wire::Inbound;

impl<S> Entry<'_, S> {
    /// If the layer cannot start, the channel fails.
    pub(super) fn add_layer(&mut self, layer: Box<dyn Layer>) -> io::Result<()> {
        let layers =
            self.conn.extras.get_or_insert_default().luggage.layers.get_or_insert_default();
        let (queued, spares) = (&mut self.conn.stream.output, &mut self.common.outbound);
        let added =
            unwind::catch(|| layers.push(layer, queued, spares).map(|()| layers.are_ready()));
        let added = added.unwrap_or_else(|panic| Err(self.panicked("a layer", panic)));
        match added.describe("start a layer") {
            Ok(is_ready) => {
                self.set(Flags::RESHAPING, true);
                self.set(Flags::HANDSHAKING, !is_ready);
                if !is_ready && self.conn.stream.link == Link::Up {
                    self.begin_handshake();
                }
                Ok(())
            }
            Err(error) => {
                self.fail(duplicate(&error));
                Err(error)
            }
        }
    }

    pub(super) fn begin_handshake(&mut self) {
        self.set_deadline_in(Kind::Handshake, self.conn.stream.options.0.handshake_timeout);
    }

    fn finish_handshake(&mut self) {
        self.set(Flags::HANDSHAKING, false);
        self.clear_deadline(Kind::Handshake);
        // Until the handler has been told, which releases it.
        self.hold();
        self.notify(Event::Handshake);
    }

    /// The transport has reached the end of its input, which the layers may not allow.
    pub(super) fn see_fin(&mut self) {
        self.set(Flags::FIN_SEEN, true);
        // A closing channel has no use for more input, unless its output waits on a handshake.
        let matters = !self.has(Flags::CLOSING) || self.has(Flags::HANDSHAKING);
        let layers = self.conn.layers().filter(|_| matters);
        let checked = layers.map(|layers| unwind::catch(|| layers.check_end()));
        match checked.map(|it| it.unwrap_or_else(|panic| Err(self.panicked("a layer", panic)))) {
            Some(Err(error)) => self.fail_input(error, self.has(Flags::HANDSHAKING)),
            _ if self.has(Flags::HANDSHAKING) => self.fail_handshake_at_end(),
            _ => self.see_end(),
        }
    }

    fn fail_handshake_at_end(&mut self) {
        let cause = "the input ended during the handshake";
        self.fail_input(io::Error::new(io::ErrorKind::UnexpectedEof, cause), true);
    }

    fn see_end(&mut self) {
        if self.conn.stream.reading == Reading::Open {
            self.conn.stream.reading = Reading::EndSeen;
            self.mark_dirty();
        }
    }

    /// Ends the input with an error of the layers. If that has broken them, what has been written
    /// and not yet encoded is lost.
    fn fail_input(&mut self, error: io::Error, has_broken_layers: bool) {
        self.see_end();
        let was_handshaking = self.has(Flags::HANDSHAKING);
        if has_broken_layers {
            self.conn.stream.output = None;
            if let Some(layers) = &mut self.conn.extras().luggage.layers {
                layers.stop();
            }
            self.stop_writes();
            self.set(Flags::HANDSHAKING, false);
        }
        if was_handshaking || self.has(Flags::CLOSING) {
            // No message can come before it, so it need not wait for a pause to end.
            self.close(Some(error));
        } else {
            self.conn.extras().luggage.input_error.get_or_insert(error);
        }
    }

    /// Decodes what has just been read, and anything in `buffer` that a new layer has not seen.
    pub(super) fn pass_through_layers(&mut self, buffer: &mut Inbound) {
        let is_needed = !self.has(Flags::CLOSING) || self.has(Flags::HANDSHAKING);
        if self.conn.stream.reading != Reading::Open {
            // Nothing counts after the end, but what came before it must not pass a new layer by.
            self.common.encoded_input.clear();
        }
        let common = &mut *self.common;
        let result = match &mut self.conn.extras().luggage.layers {
            Some(layers) if is_needed => unwind::catch(|| {
                let (wire, plain) = (common.encoded_input.pending(), buffer.appendable());
                layers.catch_up(plain, &mut common.outbound)?;
                layers.decode(wire, plain, &mut common.outbound)?;
                Ok((layers.are_ready(), layers.has_input_ended()))
            }),
            _ => return common.encoded_input.clear(),
        };
        common.encoded_input.clear();
        // They may have answered.
        self.mark_dirty();
        match result.unwrap_or_else(|panic| Err(self.panicked("a layer", panic))) {
            Ok((are_ready, has_ended)) => {
                if are_ready && self.has(Flags::HANDSHAKING) {
                    self.finish_handshake();
                }
                if has_ended {
                    self.see_end();
                }
                if self.has(Flags::HANDSHAKING) && self.conn.stream.reading != Reading::Open {
                    self.fail_handshake_at_end();
                }
                self.check_layer_replies();
            }
            Err(error) => self.fail_input(error, true),
        }
    }

    /// A peer that makes the layers answer, and never reads, must not grow their queues for ever.
    fn check_layer_replies(&mut self) {
        let limit = self.conn.stream.options.0.max_output.max(1 << 20);
        let replies = self.conn.layers().map_or(0, |layers| layers.replies_queued());
        if replies > limit {
            self.fail(Error::OutputFull { limit }.into());
        }
    }
}
