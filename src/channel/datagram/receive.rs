//! The way in for datagrams: batches for one slice of time, split where the kernel has merged them.

use std::io;

use arrayvec::ArrayVec;

use super::drain::{Drain, LAST_PACKETS};
use super::endpoint::{Endpoint, Fate, Merging, Reading};
use super::queue::connected_peer;
use super::turn::KEPT_QUEUE_BYTES;
use super::{DatagramPeer, Packet};
use crate::error::{describe, describe_about};
use crate::event_loop::{Context, Line, Time, Worker};
use crate::sys::datagram::{BATCH, MERGED_BYTES, Received, most_waiting};
use crate::sys::{Interest, socket};
use crate::table::Key;
use crate::wire::Address;

/// This many datagrams in a row, of one length and from one peer, are a burst that could have been merged.
const SHORTEST_BURST: usize = 4;
/// Protocols that send bursts fill their datagrams.
const SHORTEST_IN_BURST: usize = 512;
/// How often a detach tries to find a moment at which nothing merged is waiting.
const ATTEMPTS_TO_UNMERGE: usize = 8;

/// Each slot begins on a cache line. Where glibc would put it, a burst costs an eighth more on AMD's cores.
const SLOT_ALIGNMENT: usize = 64;

fn has_burst(batch: &[Received]) -> bool {
    let mut runs =
        batch.chunk_by(|a, b| a.len == b.len && a.len >= SHORTEST_IN_BURST && a.from == b.from);
    runs.any(|run| run.len() >= SHORTEST_BURST || run[0].segment_bytes.is_some())
}

/// Drops what was in the socket's buffer when this began. Under a flood that is the lesser evil: the socket's next
/// owner is prepared for loss, and not for two datagrams in one.
fn discard_waiting(socket: &socket::Socket) {
    _ = (0..most_waiting(socket)).try_for_each(|_| socket.recv(&mut []).map(drop));
}

impl<S> Endpoint<S> {
    pub(super) fn wants_packets(&self) -> bool {
        self.is_open() && self.pauses.is_empty() && self.drain != Drain::AwaitingOthers
    }

    /// Returns whether `batch` goes on with a conversation, as the next lone datagram of the same peer does. A burst or
    /// a crowd goes no faster for a spin, and the loop cannot tell those from one peer by their socket.
    fn note_senders(&mut self, batch: &[Received]) -> bool {
        let lone = match batch {
            [only] if only.segment_bytes.is_none() => Some(only.from.as_socket()),
            _ => None,
        };
        lone.is_some_and(|sender| std::mem::replace(&mut self.lone_sender, sender) == sender)
    }

    /// The user may have turned merging on, so a UDP slot always has room for a merged burst.
    fn slot_bytes(&self) -> usize {
        self.options.max_datagram.max(if self.port.bound_ip().is_some() { MERGED_BYTES } else { 0 })
    }
}

impl<S> Context<S> {
    pub(super) fn receive_for_a_slice(&mut self, state: &mut S, key: Key) {
        if self.endpoint(key).is_none_or(|endpoint| endpoint.reading == Reading::InTurn) {
            return;
        }
        let mut slice = self.begin_slice(Worker::Socket);
        while self.receive_packets(state, key, Endpoint::wants_packets).is_some() {
            if self.must_yield(&mut slice) {
                self.channels().datagrams.change(key, |it| it.reading = Reading::InTurn);
                return self.wait_in(Line::Sockets, move |cx, state| {
                    cx.channels().datagrams.change(key, |it| it.reading = Reading::WhenReady);
                    cx.receive_for_a_slice(state, key);
                });
            }
        }
    }

    fn receive_last_packets(&mut self, state: &mut S, key: Key, may: fn(&Endpoint<S>) -> bool) {
        let mut received = 0;
        while received < LAST_PACKETS
            && let Some(count) = self.receive_packets(state, key, may)
        {
            received += count;
        }
    }

    /// The socket's next owner would take merged datagrams for one, so those that have come are delivered here.
    pub(super) fn stop_merging_for_detach(&mut self, state: &mut S, key: Key) {
        let is_due =
            |it: &Endpoint<S>| matches!(it.fate, Fate::Detach) && it.merging == Merging::On;
        for attempts_left in (0..ATTEMPTS_TO_UNMERGE).rev() {
            self.receive_last_packets(state, key, is_due);
            let Some(endpoint) = self.endpoint(key).filter(|it| is_due(it)) else { return };
            endpoint.port.set_merging(false);
            if !socket::is_ready(endpoint.port.socket(), Interest::READ) {
                return;
            }
            if attempts_left == 0 {
                return discard_waiting(endpoint.port.socket());
            }
            // More has arrived. The kernel reports segment sizes only while merging is on, so turn it
            // back on.
            endpoint.port.set_merging(true);
        }
    }

    /// Returns how many it has delivered, if there may be more.
    pub(super) fn receive_packets(
        &mut self,
        state: &mut S,
        key: Key,
        may: fn(&Endpoint<S>) -> bool,
    ) -> Option<usize> {
        let datagrams = &mut self.channels().datagrams;
        let endpoint = datagrams.endpoints.get_mut(key).filter(|it| may(it))?;
        let is_last_chance = matches!(endpoint.drain, Drain::Reading(_));
        let (batch_len, slot_bytes) = (endpoint.batch_len, endpoint.slot_bytes());
        let mut unaligned = std::mem::take(&mut datagrams.buffer);
        if unaligned.len() < SLOT_ALIGNMENT + slot_bytes * BATCH {
            unaligned = vec![0; SLOT_ALIGNMENT + slot_bytes * BATCH];
        }
        let lead_in = unaligned.as_ptr().addr().wrapping_neg() % SLOT_ALIGNMENT;
        let buffer = &mut unaligned[lead_in..];
        let mut batch = ArrayVec::new();
        let result = endpoint.port.receive(
            (&mut buffer[..slot_bytes * batch_len], slot_bytes),
            datagrams.slots.get_or_insert_default(),
            &mut batch,
        );
        let starts_merging = endpoint.merging == Merging::NotYet && has_burst(&batch);
        if starts_merging {
            endpoint.merging =
                if endpoint.port.set_merging(true) { Merging::On } else { Merging::Impossible };
        }
        let bytes = batch.iter().map(|packet| packet.len).sum::<usize>();
        datagrams.has_swollen |= bytes > KEPT_QUEUE_BYTES;
        datagrams.traffic.received += bytes as u64;
        if !batch.is_empty() {
            let is_conversation = endpoint.note_senders(&batch);
            self.skip_next_spin(!is_conversation);
        }

        let began = (batch.len() > 1 || batch_len < BATCH).then(|| self.clock().now());
        let slots = batch.iter().zip(buffer.chunks(slot_bytes));
        let delivered =
            slots.map(|(received, slot)| self.deliver_packets(state, key, received, slot)).sum();
        if let Some(began) = began.filter(|_| !batch.is_empty()) {
            self.fit_batch_to_slice(key, batch.len(), began);
        }
        self.channels().datagrams.buffer = unaligned;
        if starts_merging
            && let Some(endpoint) = self.endpoint(key).filter(|it| it.merging == Merging::On)
        {
            // Each slot may now bring 64 times the work.
            endpoint.batch_len = 1;
        }
        if !batch.is_empty() {
            self.tell_datagram(state, key, |handler, socket, state| {
                handler.on_read_complete(socket, state)
            });
        }
        if let Some(error) = result.err().filter(|it| it.kind() != io::ErrorKind::WouldBlock) {
            self.channels().datagrams.change(key, |endpoint| {
                endpoint.queue.errors.push_back(match connected_peer(&endpoint.port) {
                    Some(peer) => describe_about(peer, "receive a datagram", error),
                    None => describe("receive a datagram", error),
                });
            });
            // An error, such as a peer's refusal, comes ahead of the datagrams that are waiting.
            return is_last_chance.then_some(1);
        }
        (batch.len() == batch_len).then_some(delivered)
    }

    /// Returns how many datagrams the slot held.
    #[inline]
    fn deliver_packets(
        &mut self,
        state: &mut S,
        key: Key,
        received: &Received,
        slot: &[u8],
    ) -> usize {
        let from = &DatagramPeer {
            address: Address::from_raw(&received.from),
            local_ip: received.local_ip,
        };
        let each = received.segment_bytes.map_or(received.len.max(1), usize::from);
        let count = received.len.div_ceil(each).max(1);
        let Some(endpoint) = self.endpoint(key) else { return count };
        let longest = endpoint.options.max_datagram;
        let local_ip =
            received.local_ip.or(endpoint.port.bound_ip().filter(|it| !it.is_unspecified()));
        self.call_datagram_if(Endpoint::takes_packets, key, |handler, socket| {
            for start in (0..count).map(|index| index * each) {
                if !socket.cx.endpoint(key).is_some_and(|it| it.takes_packets()) {
                    return;
                }
                let len = each.min(received.len - start);
                let packet = Packet {
                    data: &slot[start..][..len.min(longest)],
                    from,
                    is_truncated: len > longest
                        || received.truncated && start + len == received.len,
                    local_ip,
                    ecn: received.ecn,
                };
                if let Err(error) = handler.on_packet(socket, state, packet) {
                    socket
                        .cx
                        .channels()
                        .datagrams
                        .change(key, |it| it.queue.errors.push_back(error));
                }
            }
        });
        count
    }

    /// A datagram that has been received is delivered at once, so a slice can end only between batches.
    fn fit_batch_to_slice(&mut self, key: Key, slots: usize, began: Time) {
        let (took, slice) = (self.clock().now().since(began), self.slice_length());
        let fitting = (slice * slots as u32).div_duration_f32(took) as usize;
        self.endpoint(key).into_iter().for_each(|it| it.batch_len = fitting.clamp(1, BATCH));
    }
}
