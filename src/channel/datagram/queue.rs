//! Datagrams on their way out.
//!
//! They lie end to end in one buffer, so a run of equal size for one peer is already in the shape
//! that segmentation offload wants, and goes through the network stack once.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use super::DatagramPeer;
use super::parked::{Parked, abandoned, has_no_room};
use crate::channel::memory::Usage;
use crate::error::{Error, describe, describe_about, duplicate};
use crate::event_loop::Time;
use crate::sys::datagram::{self, MAX_SEGMENTED_BYTES, MAX_SEGMENTS};
use crate::sys::local_ip;
use crate::sys::marks::Ecn;
use crate::sys::socket;
use crate::wire::{Port, Progress, Route};

/// A flush stops after this many sends, so that its caller can look at the time.
const SENDS_PER_STEP: usize = 8;

struct Queued {
    len: usize,
    /// `None` for the connected peer.
    to: Option<DatagramPeer>,
    ecn: Ecn,
}

pub(super) struct SendQueue {
    bytes: Vec<u8>,
    /// Where the first datagram begins in `bytes`.
    start: usize,
    datagrams: VecDeque<Queued>,
    parked: Parked,
    /// The bytes that the kernel has taken since the last `take_sent`.
    sent: u64,
    /// The bytes that have left the queue since the last `take_usage`.
    moved: usize,
    /// Datagrams from this size up go one by one: the kernel has refused to segment them.
    unsegmentable_from: usize,
    /// Failures of single datagrams, for the handler.
    pub(super) errors: VecDeque<io::Error>,
    /// The first error that lost a datagram. A closing socket gets no `on_error`, so `on_close` reports this.
    pub(super) loss: Option<io::Error>,
}

impl SendQueue {
    pub(super) fn new(port: &Port) -> SendQueue {
        let unsegmentable_from = if port.can_segment() { usize::MAX } else { 0 };
        let (bytes, datagrams, parked, errors) = Default::default();
        SendQueue {
            bytes,
            start: 0,
            datagrams,
            parked,
            sent: 0,
            moved: 0,
            unsegmentable_from,
            errors,
            loss: None,
        }
    }

    pub(super) fn take_sent(&mut self) -> u64 {
        std::mem::take(&mut self.sent)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.datagrams.is_empty() && self.parked.memory() == 0
    }

    pub(super) fn len(&self) -> usize {
        self.datagrams.len()
    }

    /// Empty datagrams take memory too.
    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.backlog() + self.parked.memory()
    }

    /// What the water marks count. A Unix peer that has no room must not make the socket unwritable for all.
    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.bytes.len() - self.start + self.datagrams.len() * size_of::<Queued>()
    }

    pub(super) fn footprint(&self) -> usize {
        self.bytes.capacity()
            + self.datagrams.capacity() * size_of::<Queued>()
            + self.parked.memory()
    }

    /// The room that an empty queue keeps is spare, and goes at the next trim.
    pub(super) fn take_usage(&mut self) -> Usage {
        let memory = if self.is_empty() { 0 } else { self.footprint() };
        Usage { memory, queued: self.memory(), moved: std::mem::take(&mut self.moved) }
    }

    pub(super) fn shrink(&mut self) {
        self.bytes.shrink_to_fit();
        self.datagrams.shrink_to_fit();
    }

    #[inline]
    pub(super) fn push(&mut self, data: &[u8], to: Option<DatagramPeer>, ecn: Ecn) {
        if self.start > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        self.bytes.extend_from_slice(data);
        self.datagrams.push_back(Queued { len: data.len(), to, ecn });
    }

    fn pop(&mut self, count: usize) {
        let bytes: usize = self.datagrams.drain(..count).map(|sent| sent.len).sum();
        (self.start, self.moved) = (self.start + bytes, self.moved + bytes);
        if self.datagrams.is_empty() {
            self.bytes.clear();
            self.start = 0;
        }
    }

    /// Drops, with one error, all that is queued for the peer that is holding the others up.
    pub(super) fn abandon_first_peer(&mut self, port: &Port) {
        let Some(stuck) = self.datagrams.front().map(|first| first.to.clone()) else { return };
        let count = self.datagrams.iter().filter(|queued| queued.to == stuck).count();
        self.lose(stuck.clone().or_else(|| connected_peer(port)).as_ref(), abandoned(count));
        let (bytes, mut at) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.start));
        for Queued { len, to, ecn } in std::mem::take(&mut self.datagrams) {
            if to != stuck {
                self.push(&bytes[at..at + len], to, ecn);
            }
            at += len;
        }
    }

    /// Drops all that waits for the parked peer that has the most, unless the room is wanted for a
    /// parked peer too. Returns whether it did.
    pub(super) fn make_room_for(&mut self, to: Option<&DatagramPeer>) -> bool {
        let dropped = if self.parked.has(to) { None } else { self.parked.drop_largest() };
        dropped.map(|(peer, error)| self.lose(Some(&peer), error)).is_some()
    }

    pub(super) fn drop_all(&mut self, cause: &Error) {
        (self.bytes, self.start, self.datagrams, self.parked) = Default::default();
        self.lose(None, cause.clone().into());
    }

    fn lose(&mut self, to: Option<&DatagramPeer>, error: io::Error) {
        let error = describe_send(to, error);
        self.loss.get_or_insert_with(|| duplicate(&error));
        self.errors.push_back(error);
    }

    /// If some are still parked after that, returns when to try again.
    #[inline]
    pub(super) fn retry_parked(&mut self, port: &Port, now: Time) -> Option<Duration> {
        if self.parked.memory() == 0 {
            return None;
        }
        let mut lost = Vec::new();
        let delay = self
            .parked
            .retry(port, now, &mut self.sent, |to, error| lost.push((to.clone(), error)));
        lost.into_iter().for_each(|(to, error)| self.lose(Some(&to), error));
        delay
    }

    fn park_first(&mut self) {
        if let Some(Queued { len, to: Some(to), .. }) = self.datagrams.front() {
            self.parked.push(&self.bytes[self.start..][..*len], to.clone());
            self.pop(1);
        }
    }

    /// The count and the bytes of the datagrams at the front that can go in one send.
    fn run(&self, first: &Queued) -> (usize, usize) {
        let (mut count, mut bytes) = (1, first.len);
        if first.len < self.unsegmentable_from {
            for next in self.datagrams.iter().take(MAX_SEGMENTS).skip(1) {
                let fits =
                    (1..=first.len).contains(&next.len) && bytes + next.len <= MAX_SEGMENTED_BYTES;
                if !fits || next.to != first.to || next.ecn != first.ecn {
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

    pub(super) fn flush(&mut self, port: &Port) -> Progress {
        let mut attempt = Attempt::First;
        let mut sends = 0;
        while let Some(first) = self.datagrams.front() {
            if sends >= SENDS_PER_STEP && matches!(attempt, Attempt::First) {
                return Progress::Unfinished;
            }
            sends += 1;
            if self.parked.has(first.to.as_ref()) {
                self.park_first();
                continue;
            }
            let is_alone = matches!(attempt, Attempt::Unsegmented);
            let (count, bytes) = if is_alone { (1, first.len) } else { self.run(first) };
            let (data, to) = (&self.bytes[self.start..][..bytes], first.to.as_ref());
            let (source, segment_bytes) =
                (to.and_then(|to| to.local_ip), (count > 1).then_some(first.len as u16));
            let route =
                Route { to: to.map(|to| &to.address), source, ecn: first.ecn, segment_bytes };
            let is_unix =
                route.to.is_some_and(|to| to.socket_addr().is_none() && Some(to) != port.peer());
            let result = port.send(data, route);
            match (result, std::mem::replace(&mut attempt, Attempt::First)) {
                (Ok(()), earlier) => {
                    match earlier {
                        Attempt::First => {}
                        Attempt::Second(error) => self
                            .errors
                            .push_back(describe_send(connected_peer(port).as_ref(), error)),
                        Attempt::Unsegmented => self.unsegmentable_from = first.len,
                    }
                    self.sent += bytes as u64;
                    self.pop(count);
                }
                (Err(error), _) if has_no_room(&error) && is_unix => self.park_first(),
                (Err(error), _) if socket::is_out_of_buffers(&error) => return Progress::Starved,
                (Err(error), _) if has_no_room(&error) => return Progress::Blocked,
                (Err(error), Attempt::First) => attempt = Attempt::Second(error),
                (Err(error), _) if count > 1 && datagram::refuses_segmentation(&error) => {
                    attempt = Attempt::Unsegmented;
                }
                (Err(error), _) if source.is_some() && local_ip::is_refused(&error) => {
                    // The source address was refused, so let routing pick one.
                    if let Some(to) = &mut self.datagrams[0].to {
                        to.local_ip = None;
                    }
                }
                (Err(error), _) => {
                    self.lose(to.cloned().or_else(|| connected_peer(port)).as_ref(), error);
                    self.pop(1);
                }
            }
        }
        Progress::Done
    }
}

/// What has been tried with the first datagram.
enum Attempt {
    First,
    /// A send can fail with an ICMP error that an earlier datagram caused, and then has not tried this
    /// one. No error code tells the two apart.
    Second(io::Error),
    /// A bad address and a route that cannot segment give the same error. Only a plain send tells them apart.
    Unsegmented,
}

pub(super) fn connected_peer(port: &Port) -> Option<DatagramPeer> {
    port.peer().map(DatagramPeer::from)
}

fn describe_send(to: Option<&DatagramPeer>, error: io::Error) -> io::Error {
    match to {
        Some(to) => describe_about(to.clone(), format_args!("send a datagram to {to}"), error),
        None => describe("send a datagram", error),
    }
}
