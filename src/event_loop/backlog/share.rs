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
}

impl Share {
    /// Whether it is ahead of its share by less than `slack`.
    #[inline]
    pub(super) fn is_due(&self, slack: Duration) -> bool {
        self.owed_ns + nanos(slack) as i64 >= 0
    }

    pub(super) fn record(&mut self, earned: Duration, spent: Duration) {
        let change = nanos(earned) as i64 - nanos(spent) as i64;
        self.owed_ns = (self.owed_ns + change).clamp(-LONGEST_DEBT_NS, LONGEST_DEBT_NS);
    }

    /// For when it has nothing more to do: time that it did not use is not saved up.
    pub(super) fn forfeit(&mut self) {
        self.owed_ns = self.owed_ns.min(0);
    }

    /// For when it has no rival: time that nobody else wanted is free.
    pub(super) fn clear(&mut self) {
        self.owed_ns = 0;
    }

    #[inline]
    pub(super) fn is_level(&self) -> bool {
        self.owed_ns == 0
    }
}
