//! Two channels joined so that bytes pass between them without their pipelines.
//!
//! Small transfers are copied, which gathers them and takes fewer calls. Once a read is large, the
//! next goes by `splice` through the loop's one pipe. What the sink does not take is read back into
//! its queue, so the pipe is empty between transfers and no channel needs one of its own.

use std::io;

use super::write::Writer;
use crate::channel::stream::calls::ChannelId;
use crate::channel::stream::handler::{Batch, Stopped};
use crate::channel::stream::state::{Activity, Call, Hold};
use crate::channel::stream::tally::RelayPartner;
use crate::channel::stream::{Conn, Entry};
use crate::error::{describe_about, invalid};
use crate::event_loop::Context;
use crate::sys::zero_copy::SplicePipe;
use crate::table::Key;
use crate::wire::{Output, Progress};

/// The least that makes `splice` cheaper than copying.
const BULK_BYTES: usize = 32 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transfer {
    Copy,
    /// The last read was large enough for `splice` to be cheaper than copying.
    Splice,
    /// `splice` does not work here.
    AlwaysCopy,
}

/// One channel's half of a relay.
pub(crate) struct Relay {
    partner: Key,
    transfer: Transfer,
}

impl Relay {
    pub(crate) fn to(partner: Key) -> Relay {
        Relay { partner, transfer: Transfer::Copy }
    }
}

impl<S> Conn<S> {
    #[inline]
    pub(crate) fn relays_to(&self) -> Option<Key> {
        Some(self.extras.as_ref()?.relay.as_ref()?.partner)
    }

    #[inline]
    pub(super) fn expects_bulk(&self) -> bool {
        let relay = self.extras.as_ref().and_then(|extras| extras.relay.as_ref());
        relay.is_some_and(|relay| relay.transfer == Transfer::Splice)
    }
}

impl<S> Context<S> {
    /// Joins two channels of this loop: from now on what either receives is sent to the other as it
    /// is, with back-pressure, by `splice` where that helps. Either may still be connecting, or have
    /// layers.
    ///
    /// The end of one's input ends the other's output, and when one closes so does the other. Their
    /// handlers get no more messages, and no `on_end_of_input`. If one fails, is cut or is closed
    /// with bytes still to pass, the other sends what it has and is then reset, so that its peer
    /// cannot take a part for the whole; its close reason has the first channel's error, with its
    /// kind and code. By default a shutdown lets a relay go on until its timeout.
    ///
    /// # Errors
    ///
    /// Either id is stale or foreign, or is closing, relayed or moving, or they are the same.
    pub fn relay<A: ?Sized, B: ?Sized>(
        &mut self,
        a: ChannelId<A>,
        b: ChannelId<B>,
    ) -> io::Result<()> {
        let (a, b) = (self.live_key(a)?, self.live_key(b)?);
        if a == b {
            return Err(invalid("a channel cannot be relayed to itself"));
        }
        for key in [a, b] {
            // What its handles have accepted goes ahead of the partner's bytes.
            self.empty_mailbox(key);
        }
        for key in [a, b] {
            self.entry(key).map_or(Ok(()), |entry| entry.state().permits(Call::Relay))?;
        }
        for (source, sink) in [(a, b), (b, a)] {
            let is_full = self.entry(sink).is_some_and(|it| it.conn.extras().links.is_holding());
            let Some(mut entry) = self.entry(source) else { continue };
            entry.conn.extras().relay = Some(Relay::to(sink));
            entry.set_hold(Hold::Relay, is_full);
            // Stops a decoding that is under way, and forwards what that leaves.
            entry.set_hold(Hold::Reroute, true);
            // The partner's bytes take the place of a reply, so `pause_for_reply` ends.
            entry.set_hold(Hold::Reply, false);
            entry.set_hold(Hold::Pull, false);
            entry.change().life.begin(Activity::Relaying);
            entry.change().inflow.deliver_end_again();
        }
        self.update_sources(a);
        self.update_sources(b);
        Ok(())
    }

    /// Parts a channel from its relay. Returns its partner.
    pub(crate) fn leave_relay(&mut self, key: Key) -> Option<Key> {
        let mut entry = self.entry(key)?;
        let relay = entry.conn.extras.as_mut()?.relay.take()?;
        entry.change().life.stop(Activity::Relaying);
        Some(relay.partner)
    }

    pub(super) fn forward(&mut self, source: Key, sink: Key, batch: &mut Batch<'_>) -> Stopped {
        let bytes = std::mem::take(&mut batch.bytes);
        let Some(mut entry) = self.entry(source).filter(|_| !bytes.is_empty()) else {
            return Stopped::NeedsMore;
        };
        entry.note_relayed(bytes.len());
        let put = |_: &mut _, output: &mut Output<'_>| {
            output.allow_direct_send();
            output.put(bytes);
            Ok(())
        };
        let Err(error) = self.write_to(sink, Writer::Handler, put) else {
            return Stopped::NeedsMore;
        };
        // A sink whose peer has gone still has input to pass on, and ends the relay after that. Until
        // then this side is read and dropped, or its own peer might never get to reading.
        if self.entry(sink).is_some_and(|sink| !sink.state().outflow.is_broken()) {
            let cause = format!("its other side takes no more: {error}");
            let error = io::Error::new(io::ErrorKind::ConnectionAborted, cause);
            self.fail_channel(source, describe_about(RelayPartner, "relay", error));
        }
        Stopped::NeedsMore
    }

    /// Moves bytes from `source` to its partner inside the kernel. Returns `false` if it moved none;
    /// an ordinary read must then find out why, since `splice` also stops at TCP's urgent mark.
    pub(super) fn splice(&mut self, source: Key) -> bool {
        let Some(sink) = self.splice_partner(source) else { return false };
        let Some(mut entry) = self.entry(source) else { return false };
        let Ok(pipe) = entry.common.splice_pipe.take().map_or_else(SplicePipe::new, Ok) else {
            entry.set_transfer(Transfer::AlwaysCopy);
            return false;
        };
        let count = entry.fill_pipe(&pipe);
        if count == 0 || self.empty_pipe(&pipe, sink, count) {
            self.streams().common.splice_pipe = Some(pipe);
        }
        count > 0
    }

    /// The channel that `source` relays to, if nothing lies between their sockets now.
    fn splice_partner(&mut self, source: Key) -> Option<Key> {
        let entry = self.entry(source)?;
        let is_drained = entry.state().may_decode() && !entry.has_input();
        let is_free = is_drained && is_bare(entry.conn) && !entry.conn.has_read_rate();
        let sink = entry.conn.relays_to().filter(|_| is_free)?;
        let entry = self.entry(sink)?;
        (entry.is_unobstructed() && entry.conn.backlog() == 0 && is_bare(entry.conn))
            .then_some(sink)
    }

    /// Sends the pipe's `count` bytes, or queues them. Returns whether it is empty again.
    fn empty_pipe(&mut self, pipe: &SplicePipe, sink: Key, count: usize) -> bool {
        let Some(mut entry) = self.entry(sink) else { return false };
        let transport = &entry.conn.stream.transport;
        let drained = transport.socket().and_then(|to| pipe.drain(to, count));
        let sent = match drained.and_then(|sent| transport.confirm_zero_copy(sent, count)) {
            Ok(sent) => sent,
            Err(error) if is_fatal(&error) => {
                entry.lose_write(error);
                return false;
            }
            Err(_) => 0,
        };
        entry.record_send(sent, Progress::Done);
        if sent == count {
            return true;
        }
        let mut rest = vec![0; count - sent];
        let queued = pipe.read_back(&mut rest).and_then(|()| {
            self.run_stages(sink, |_, output| {
                output.put_shared(rest);
                Ok(())
            })
        });
        queued.map_err(|error| self.entry(sink).map(|mut entry| entry.lose_write(error))).is_ok()
    }
}

impl<S> Entry<'_, S> {
    fn set_transfer(&mut self, transfer: Transfer) {
        let relay = self.conn.extras().relay.as_mut();
        if let Some(relay) = relay.filter(|relay| relay.transfer != Transfer::AlwaysCopy) {
            relay.transfer = transfer;
        }
    }

    fn note_relayed(&mut self, count: usize) {
        self.set_transfer(if count >= BULK_BYTES { Transfer::Splice } else { Transfer::Copy });
    }

    /// Returns how many bytes it has moved from the socket into `pipe`.
    fn fill_pipe(&mut self, pipe: &SplicePipe) -> usize {
        match self.conn.stream.transport.socket().and_then(|from| pipe.fill(from)) {
            // A read that finds nothing says nothing of the next one's size.
            Ok(0) => {}
            Ok(count) => {
                self.note_relayed(count);
                self.count_received(count);
                self.note_received(count);
                self.note_delivered();
                self.note_activity();
                return count;
            }
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                self.set_transfer(Transfer::AlwaysCopy);
            }
            Err(error) if is_fatal(&error) => self.fail_receive(error),
            Err(_) => {}
        }
        0
    }
}

/// Whether the channel is a TCP socket with no layers.
fn is_bare<S>(conn: &Conn<S>) -> bool {
    conn.layers().is_none() && conn.stream.transport.ip_socket().is_some()
}

fn is_fatal(error: &io::Error) -> bool {
    !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Unsupported)
        && !crate::sys::socket::is_out_of_buffers(error)
}
