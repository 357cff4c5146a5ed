//! Datagrams on their way out.
//!
//! They lie end to end in one buffer, so a run of equal size for one peer is already in the shape
//! that segmentation offload wants, and goes through the network stack once.

use std::collections::VecDeque;
use std::io;

use super::DatagramPeer;
use crate::error::{describe, duplicate};
use crate::sys::datagram::{self, MAX_SEGMENTED_BYTES, MAX_SEGMENTS};
use crate::sys::local_ip;
use crate::sys::socket::{self, Socket};
use crate::wire::Progress;

/// One socket's share of a flush, after which the others get their turn.
const SENDS_PER_FLUSH: usize = 1024;

struct Queued {
    len: usize,
    /// `None` for the connected peer.
    to: Option<DatagramPeer>,
}

pub(super) struct SendQueue {
    bytes: Vec<u8>,
    /// Where the first datagram begins in `bytes`.
    start: usize,
    datagrams: VecDeque<Queued>,
    /// Datagrams from this size up go one by one: the kernel has refused to segment them.
    unsegmentable_from: usize,
    /// Failures of single datagrams, for the handler.
    pub(super) errors: VecDeque<io::Error>,
    /// The first of them that cost a datagram, for a socket that has closed and hears no errors.
    pub(super) loss: Option<io::Error>,
}

impl SendQueue {
    pub(super) fn new(socket: &Socket) -> SendQueue {
        let unsegmentable_from = if datagram::can_segment(socket) { usize::MAX } else { 0 };
        let (bytes, datagrams, errors) = Default::default();
        SendQueue { bytes, start: 0, datagrams, unsegmentable_from, errors, loss: None }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.datagrams.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.datagrams.len()
    }

    /// Empty datagrams take memory too.
    pub(super) fn memory(&self) -> usize {
        self.bytes.len() - self.start + self.datagrams.len() * size_of::<Queued>()
    }

    pub(super) fn footprint(&self) -> usize {
        self.bytes.capacity() + self.datagrams.capacity() * size_of::<Queued>()
    }

    pub(super) fn shrink(&mut self) {
        self.bytes.shrink_to_fit();
        self.datagrams.shrink_to_fit();
    }

    pub(super) fn push(&mut self, data: &[u8], to: Option<DatagramPeer>) {
        if self.start > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        self.bytes.extend_from_slice(data);
        self.datagrams.push_back(Queued { len: data.len(), to });
    }

    fn pop(&mut self, count: usize) {
        self.start += self.datagrams.drain(..count).map(|sent| sent.len).sum::<usize>();
        if self.datagrams.is_empty() {
            self.bytes.clear();
            self.start = 0;
        }
    }

    /// Drops, with one error, all that is queued for the peer that is holding the others up.
    pub(super) fn abandon_first_peer(&mut self) {
        let Some(stuck) = self.datagrams.front().map(|first| first.to.clone()) else { return };
        let count = self.datagrams.iter().filter(|queued| queued.to == stuck).count();
        let cause = format!("nothing is being taken, so {count} queued datagrams were dropped");
        self.report(io::Error::new(io::ErrorKind::TimedOut, cause));
        self.note_loss();
        let (bytes, mut at) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.start));
        for Queued { len, to } in std::mem::take(&mut self.datagrams) {
            if to != stuck {
                self.push(&bytes[at..at + len], to);
            }
            at += len;
        }
    }

    fn note_loss(&mut self) {
        if self.loss.is_none() {
            self.loss = self.errors.back().map(duplicate);
        }
    }

    fn report(&mut self, error: io::Error) {
        self.errors.push_back(match self.datagrams.front().and_then(|first| first.to.as_ref()) {
            Some(to) => describe(format_args!("send a datagram to {to}"), error),
            None => describe("send a datagram", error),
        });
    }

    /// The count and the bytes of the datagrams at the front that can go in one send.
    fn run(&self, first: &Queued) -> (usize, usize) {
        let (mut count, mut bytes) = (1, first.len);
        if first.len < self.unsegmentable_from {
            for next in self.datagrams.iter().take(MAX_SEGMENTS).skip(1) {
                let fits =
                    (1..=first.len).contains(&next.len) && bytes + next.len <= MAX_SEGMENTED_BYTES;
                if !fits || next.to != first.to {
                    break;
                }
                (count, bytes) = (count + 1, bytes + next.len);
                // Only the last may be shorter.
                if next.len < first.len {
                    break;
                }
            }
        }
        (count, bytes)
    }

    pub(super) fn flush(&mut self, socket: &Socket) -> Progress {
        let mut is_retry = false;
        for _ in 0..SENDS_PER_FLUSH {
            let Some(first) = self.datagrams.front() else { break };
            let ((count, bytes), len) = (self.run(first), first.len);
            let data = &self.bytes[self.start..][..bytes];
            let to = first.to.as_ref().map(|to| to.address.to_raw()).transpose();
            let source = first.to.as_ref().and_then(|to| to.local_ip);
            let segment_bytes = (count > 1).then_some(len as u16);
            let result =
                to.and_then(|to| datagram::send(socket, data, to.as_ref(), source, segment_bytes));
            match (result, std::mem::take(&mut is_retry)) {
                (Ok(()), _) => self.pop(count),
                (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Progress::Blocked;
                }
                (Err(error), _) if socket::is_out_of_buffers(&error) => return Progress::Starved,
                (Err(error), _) if count > 1 && datagram::refuses_segmentation(&error) => {
                    self.unsegmentable_from = len;
                }
                (Err(error), _) if source.is_some() && local_ip::is_refused(&error) => {
                    // Routing picks another.
                    if let Some(to) = &mut self.datagrams[0].to {
                        to.local_ip = None;
                    }
                }
                (Err(error), false) if datagram::may_be_earlier_error(&error) => {
                    self.report(error);
                    is_retry = true;
                }
                // It was this datagram's own, and has been reported.
                (Err(error), true) if datagram::may_be_earlier_error(&error) => {
                    self.note_loss();
                    self.pop(1);
                }
                (Err(error), _) => {
                    self.report(error);
                    self.note_loss();
                    self.pop(1);
                }
            }
        }
        if self.is_empty() { Progress::Done } else { Progress::Blocked }
    }
}
