//! Rate limits: how many bytes a channel may move, and when. There is no I/O here.
//!
//! A bucket stores only the time at which the rate catches up with the bytes granted so far. A
//! channel that finds it empty books its bytes and sleeps until then. So channels that share a bucket
//! are served in order, with one timer for each transfer and no race among them.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use crate::error::invalid;
use crate::event_loop::Time;
use crate::sync::{Mutex, lock};

/// One transfer moves at most what the rate allows in this time.
const QUANTUM: Duration = Duration::from_millis(10);
/// How far ahead of the rate a channel may be, and so how late its timer may fire without loss.
const BURST: Duration = Duration::from_millis(20);
/// When a shared bucket is booked for longer than this, transfers shrink, so that turns come sooner.
const LONG_QUEUE: Duration = Duration::from_millis(100);
/// They shrink no further than this, where the system call would cost more than its bytes.
const SMALLEST_SHRUNK: usize = 1024;

/// A limit on bytes a second, for [`ChannelOptions::read_rate`](crate::ChannelOptions::read_rate) and
/// [`write_rate`](crate::ChannelOptions::write_rate).
///
/// It counts the bytes on the wire, so TLS records, files and relayed bytes too. After a rest, 20 ms' worth
/// can pass at once.
///
/// ```
/// use netloop::{ChannelOptions, RateLimit};
///
/// // 1 MB a second for each client, and 100 MB for all together, whichever loops they are on.
/// let options = ChannelOptions::new().write_rate(RateLimit::shared(100_000_000).and_each(1_000_000));
/// ```
#[derive(Clone)]
#[must_use]
pub struct RateLimit {
    each: Option<u64>,
    shared: Option<Arc<Mutex<Bucket>>>,
}

impl RateLimit {
    /// Allows each channel this many bytes a second.
    pub fn each(bytes_per_second: u64) -> RateLimit {
        RateLimit { each: Some(bytes_per_second), shared: None }
    }

    /// Allows this many bytes a second to all the channels that have this limit or a clone of it. They
    /// take turns, and what one does not use goes to the others.
    pub fn shared(bytes_per_second: u64) -> RateLimit {
        RateLimit { each: None, shared: Some(Arc::new(Mutex::new(Bucket::new(bytes_per_second)))) }
    }

    /// Also limits each channel by itself.
    pub fn and_each(self, bytes_per_second: u64) -> RateLimit {
        RateLimit { each: Some(bytes_per_second), ..self }
    }

    fn shared_rate(&self) -> Option<u64> {
        self.shared.as_ref().map(|bucket| lock(bucket).rate)
    }

    pub(super) fn check(&self) -> io::Result<()> {
        if [self.each, self.shared_rate()].contains(&Some(0)) {
            return Err(invalid("a rate limit is zero; to stop the input, pause the channel"));
        }
        Ok(())
    }

    pub(super) fn is_same_as(&self, other: &RateLimit) -> bool {
        let bucket = |limit: &RateLimit| limit.shared.as_ref().map(Arc::as_ptr);
        self.each == other.each && bucket(self) == bucket(other)
    }
}

impl fmt::Debug for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimit")
            .field("each", &self.each)
            .field("shared", &self.shared_rate())
            .finish()
    }
}

struct Bucket {
    rate: u64,
    paid_at: Time,
}

impl Bucket {
    fn new(rate: u64) -> Bucket {
        Bucket { rate, paid_at: Time::default() }
    }

    fn cost(&self, bytes: usize) -> Duration {
        let nanos = (bytes as u128 * 1_000_000_000).div_ceil(self.rate.into());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }

    fn quantum(&self, now: Time) -> usize {
        let whole = ((self.rate as f64 * QUANTUM.as_secs_f64()) as usize).clamp(1, 1 << 30);
        let share = LONG_QUEUE.div_duration_f64(self.paid_at.since(now).max(LONG_QUEUE));
        ((whole as f64 * share) as usize).max(SMALLEST_SHRUNK).min(whole)
    }

    fn has_room_for(&self, bytes: usize, now: Time) -> bool {
        self.paid_at.since(now) + self.cost(bytes) <= BURST
    }

    /// Returns when the bytes may pass.
    fn book(&mut self, bytes: usize, now: Time) -> Time {
        self.paid_at = self.paid_at.max(now) + self.cost(bytes);
        now + self.paid_at.since(now).saturating_sub(BURST)
    }
}

/// What a pacer allows.
pub(super) enum Allowed {
    Bytes(usize),
    NothingUntil(Time),
}

/// One direction of one channel, under its limit.
pub(super) struct Pacer {
    limit: RateLimit,
    own: Option<Bucket>,
    /// Bytes that are booked, and may pass from `booked_for` on.
    booked: usize,
    booked_for: Time,
}

impl Pacer {
    pub(super) fn new(limit: &RateLimit) -> Pacer {
        let own = limit.each.map(Bucket::new);
        Pacer { limit: limit.clone(), own, booked: 0, booked_for: Time::default() }
    }

    pub(super) fn limit(&self) -> &RateLimit {
        &self.limit
    }

    fn for_each_bucket(&mut self, mut visit: impl FnMut(&mut Bucket)) {
        self.own.iter_mut().for_each(&mut visit);
        self.limit.shared.iter().for_each(|shared| visit(&mut lock(shared)));
    }

    /// `waiting` tells how many bytes there are to move. Only those are booked, so a channel with
    /// little data barely delays the others.
    pub(super) fn ask(&mut self, now: Time, waiting: impl FnOnce() -> usize) -> Allowed {
        if self.booked == 0 {
            let (mut quantum, mut has_room) = (usize::MAX, true);
            self.for_each_bucket(|bucket| {
                quantum = quantum.min(bucket.quantum(now));
                has_room &= bucket.has_room_for(quantum, now);
            });
            // With nothing waiting, the transfer may be about to find the end of the stream.
            let wanted = if has_room { 0 } else { waiting().min(quantum) };
            if wanted == 0 {
                return Allowed::Bytes(quantum);
            }
            (self.booked, self.booked_for) = (wanted, self.book(wanted, now));
        }
        if now >= self.booked_for {
            Allowed::Bytes(self.booked)
        } else {
            Allowed::NothingUntil(self.booked_for)
        }
    }

    /// Counts a transfer against the buckets, as far as it was not booked.
    pub(super) fn spend(&mut self, bytes: usize, now: Time) {
        let unbooked = bytes.saturating_sub(self.booked);
        self.booked -= bytes - unbooked;
        if unbooked > 0 {
            self.book(unbooked, now);
        }
    }

    fn book(&mut self, bytes: usize, now: Time) -> Time {
        let mut latest = now;
        self.for_each_bucket(|bucket| latest = latest.max(bucket.book(bytes, now)));
        latest
    }
}
