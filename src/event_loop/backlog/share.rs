//! One kind of work's share of the time that it and its rivals both want.

use std::time::Duration;

use crate::event_loop::clock::nanos;

/// The most that is carried over, either way. One callback that blocks must not decide for long
/// what runs after it.
const LONGEST_DEBT_NS: i64 = 10_000_000;

#[derive(Default)]
pub(super) struct Share {
    /// Negative when it has had more than its share.
    owed_ns: i64,
    /// Its last grant barely reduced `owed_ns`. It could then stay due for ever, so a rival goes next.
    must_give_way: bool,
}

impl Share {
    /// Whether it is ahead of its share by less than `slack`.
    #[inline]
    pub(super) fn is_due(&self, slack: Duration, has_waiting_rival: bool) -> bool {
        self.owed_ns + nanos(slack) as i64 >= 0 && !(self.must_give_way && has_waiting_rival)
    }

    pub(super) fn note_rival_served(&mut self) {
        self.must_give_way = false;
    }

    /// `granted` is the length of a slice, if the turn's grant was its own.
    pub(super) fn record(&mut self, earned: Duration, spent: Duration, granted: Option<Duration>) {
        self.must_give_way |= granted.is_some_and(|slice| spent < earned + slice / 2);
        let change = nanos(earned) as i64 - nanos(spent) as i64;
        self.owed_ns = (self.owed_ns + change).clamp(-LONGEST_DEBT_NS, LONGEST_DEBT_NS);
    }

    /// For when it has nothing more to do: time that it did not use is not saved up.
    pub(super) fn forfeit(&mut self) {
        self.owed_ns = self.owed_ns.min(0);
    }

    /// For when it has no rival: time that nobody else wanted is free.
    pub(super) fn clear(&mut self) {
        *self = Share::default();
    }

    #[inline]
    pub(super) fn is_level(&self) -> bool {
        self.owed_ns == 0
    }
}
