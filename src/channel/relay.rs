//! Two channels joined so that bytes pass between them without their pipelines.
//!
//! Small transfers are copied, which gathers them and takes fewer calls. Once a read is large, the
//! next goes by `splice` through the loop's one pipe. What the sink does not take is read back into
//! its queue, so the pipe is empty between transfers and no channel needs one of its own.

use std::io;

use super::read::Decoded;
use super::state::{Conn, Flags, Reading};
use super::{ChannelId, Channels, Entry};
use crate::error::{describe, invalid};
use crate::event_loop::Context;
use crate::sys::zero_copy::SplicePipe;
use crate::table::Key;
use crate::wire::Progress;

/// The least that makes `splice` cheaper than copying.
const BULK_BYTES: usize = 32 * 1024;

impl<S> Context<S> {
    /// Joins two channels of this loop: from now on what either receives is sent to the other as it
    /// is, with back-pressure, by `splice` where that helps. Either may still be connecting, or have
    /// layers.
    ///
    /// The end of one's input ends the other's output, and when one closes so does the other. Their
    /// handlers get no more messages, and no `on_end_of_input`. If one fails in mid-stream, the other
    /// delivers what it has and is then reset, so that its peer cannot take a part for the whole.
    ///
    /// # Errors
    ///
    /// Either id is stale or foreign, or is relayed or moving already, or they are the same.
    pub fn relay<A: ?Sized, B: ?Sized>(
        &mut self,
        a: ChannelId<A>,
        b: ChannelId<B>,
    ) -> io::Result<()> {
        let (a, b) = (self.live_key(a)?, self.live_key(b)?);
        let channels = self.channels();
        let is_taken = |key| {
            let conn = channels.streams.get(key);
            conn.is_some_and(|c| c.relays_to().is_some() || c.stream.flags.contains(Flags::MOVING))
        };
        if a == b || is_taken(a) || is_taken(b) {
            return Err(invalid("a relay needs two channels that are neither relayed nor moving"));
        }
        for (source, sink) in [(a, b), (b, a)] {
            self.channels().link(source, sink);
            let Some(mut entry) = self.entry(source) else { continue };
            entry.conn.extras().relays_to = Some(sink);
            // Stops a decoding that is under way, and forwards what that leaves.
            entry.set(Flags::RESHAPING, true);
            if entry.conn.stream.reading == Reading::Ended {
                // So that the end is passed on, after whatever the caller writes next.
                entry.conn.stream.reading = Reading::EndSeen;
            }
        }
        Ok(())
    }

    pub(super) fn forward(&mut self, source: Key, sink: Key, bytes: &[u8]) -> Decoded {
        let mut decoded = Decoded { left: bytes.len(), had_message: false, needs_more: false };
        let Some(mut entry) = self.entry(source).filter(|entry| entry.conn.stream.may_decode())
        else {
            return decoded;
        };
        entry.note_relayed(bytes.len());
        (decoded.left, decoded.needs_more) = (0, true);
        let put = |_: &mut _, output: &mut crate::Output<'_>| {
            output.put(bytes);
            Ok(())
        };
        if !bytes.is_empty()
            && let Err(error) = self.write_to(sink, put)
            // A sink that is ending closes the source itself, in the way that its end calls for.
            && self.entry(sink).is_some_and(|sink| sink.takes_events() && !sink.has(Flags::PEER_GONE))
        {
            self.close_channel(source, Some(describe("relay", error)));
        }
        decoded
    }
}

impl<S> Channels<S> {
    /// Moves bytes from `source` to its partner inside the kernel. Returns `false` if it moved none;
    /// an ordinary read must then find out why, since `splice` also stops at TCP's urgent mark.
    pub(super) fn splice(&mut self, source: Key) -> bool {
        let Some(sink) = self.splice_partner(source) else { return false };
        let Ok(pipe) = self.common.splice_pipe.take().map_or_else(SplicePipe::new, Ok) else {
            if let Some(conn) = self.streams.get_mut(source) {
                conn.stream.flags.insert(Flags::NO_SPLICE);
            }
            return false;
        };
        let count = self.entry(source).map_or(0, |mut entry| entry.fill_pipe(&pipe));
        if count == 0 || self.empty_pipe(&pipe, sink, count) {
            self.common.splice_pipe = Some(pipe);
        }
        count > 0
    }

    /// The channel that `source` relays to, if nothing lies between their sockets now.
    fn splice_partner(&mut self, source: Key) -> Option<Key> {
        let conn = self.streams.get(source)?;
        let is_drained = conn.stream.may_decode() && conn.stream.input.is_none();
        let may_splice = is_drained && !conn.stream.flags.contains(Flags::NO_SPLICE);
        let sink = conn.relays_to().filter(|_| may_splice && is_bare(conn))?;
        let entry = self.entry(sink)?;
        (entry.is_unobstructed() && entry.conn.backlog() == 0 && is_bare(entry.conn))
            .then_some(sink)
    }

    /// Sends the pipe's `count` bytes, or queues them. Returns whether it is empty again.
    fn empty_pipe(&mut self, pipe: &SplicePipe, sink: Key, count: usize) -> bool {
        let Some(mut entry) = self.entry(sink) else { return false };
        let drained = entry.conn.stream.transport.socket().and_then(|to| pipe.drain(to, count));
        let sent = match drained {
            Ok(sent) => sent,
            Err(error) if is_fatal(&error) => {
                entry.fail_send(error);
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
        queued.map_err(|error| self.entry(sink).map(|mut entry| entry.fail_send(error))).is_ok()
    }
}

impl<S> Entry<'_, S> {
    /// A read that finds nothing says nothing of the next one's size.
    fn note_relayed(&mut self, count: usize) {
        if count > 0 {
            self.conn.stream.flags.set(Flags::BULK, count >= BULK_BYTES);
        }
    }

    /// Returns how many bytes it has moved from the socket into `pipe`.
    fn fill_pipe(&mut self, pipe: &SplicePipe) -> usize {
        let filled = self.conn.stream.transport.socket().and_then(|from| pipe.fill(from));
        let count = *filled.as_ref().unwrap_or(&0);
        self.note_relayed(count);
        match filled {
            Ok(0) => {}
            Ok(_) => self.note_received(),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                self.conn.stream.flags.insert(Flags::NO_SPLICE);
            }
            Err(error) if is_fatal(&error) => self.fail_receive(error),
            Err(_) => {}
        }
        count
    }
}

/// Whether the channel's bytes are a TCP socket's own.
fn is_bare<S>(conn: &Conn<S>) -> bool {
    conn.layers().is_none() && conn.stream.transport.ip_socket().is_some()
}

fn is_fatal(error: &io::Error) -> bool {
    !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Unsupported)
        && !crate::sys::socket::is_out_of_buffers(error)
}
