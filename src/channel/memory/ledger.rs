//! Who holds how much on one loop, and since when.

use slab::Slab;

use crate::event_loop::Time;
use crate::sync::Mutex;

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Input,
    Output,
}

/// What one side of a socket holds now.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// The capacity of its buffers.
    pub(crate) memory: usize,
    /// The bytes in them, for output.
    pub(crate) queued: usize,
    /// The bytes that it has received, delivered or sent since it was last charged.
    pub(crate) moved: usize,
}

/// Moving this much clears a debt, however large the buffer that it passes through.
const FULL_PAYMENT: usize = 128 << 10;

/// One side's memory, and its *debt*: the byte-seconds for which it has been held. Moving bytes reduces the
/// debt, so it stays low for a peer that keeps up, and a peer that trickles bytes barely lowers it.
#[derive(Clone, Copy, Default)]
pub(super) struct Debt {
    pub(super) memory: usize,
    byte_seconds: f64,
    as_of: Time,
}

impl Debt {
    fn at(self, now: Time) -> f64 {
        self.byte_seconds + self.memory as f64 * now.since(self.as_of).as_secs_f64()
    }

    /// Whether `usage` shows that a large buffer has been emptied by delivering or sending it.
    pub(super) fn is_repaid_by(self, usage: Usage) -> bool {
        self.memory >= FULL_PAYMENT / 2 && usage.moved > 0 && usage.memory == 0
    }

    pub(super) fn update(&mut self, usage: Usage, now: Time) {
        let fraction = |part: usize, whole: usize| (part as f64 / whole.max(1) as f64).min(1.0);
        let unpaid = 1.0 - fraction(usage.moved, self.memory.min(FULL_PAYMENT));
        let byte_seconds = self.at(now) * unpaid.min(fraction(usage.memory, self.memory));
        *self = Debt { memory: usage.memory, byte_seconds, as_of: now };
    }
}

#[derive(Default)]
pub(super) struct Holding {
    /// The socket's token in its selector.
    pub(super) owner: u64,
    pub(super) sides: [Debt; 2],
    pub(super) queued: usize,
    /// Whether its socket has completed a large transfer before. If so, it may stall for longer.
    pub(super) has_credit: bool,
    /// How it stood when it was condemned, if it is.
    pub(super) condemned: Option<Standing>,
}

impl Holding {
    pub(super) fn memory(&self) -> usize {
        self.sides.iter().map(|side| side.memory).sum()
    }

    pub(super) fn standing(&self, now: Time) -> Standing {
        let byte_seconds: f64 = self.sides.iter().map(|side| side.at(now)).sum();
        Standing {
            memory: self.memory(),
            has_credit: self.has_credit,
            seconds: byte_seconds / self.memory().max(1) as f64,
        }
    }
}

/// A peer that behaves may make no progress for this many seconds. Past it, it is *stalled*.
const ORDINARY_DELAY: f64 = 0.25;
const DELAY_ON_CREDIT: f64 = 2.0;

/// How much a socket holds, and for how long that has gone without progress.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    pub(super) memory: usize,
    seconds: f64,
    has_credit: bool,
}

impl Standing {
    pub(super) fn is_stalled(self) -> bool {
        self.seconds > if self.has_credit { DELAY_ON_CREDIT } else { ORDINARY_DELAY }
    }

    /// Higher is shed first. Stalled sockets rank highest, by how long they have stalled; the others
    /// rank mostly by size. Those with credit come last: in a burst of new peers, nothing else marks
    /// an honest one.
    pub(super) fn rank(self) -> (u8, f64) {
        match self.is_stalled() {
            true => (2, self.seconds),
            false => {
                (u8::from(!self.has_credit), self.memory as f64 * (self.seconds + ORDINARY_DELAY))
            }
        }
    }

    /// Whether what it was condemned for no longer holds.
    pub(super) fn has_improved_on(self, condemned: Standing) -> bool {
        self.memory <= condemned.memory / 2 || condemned.is_stalled() && !self.is_stalled()
    }
}

#[derive(Default)]
pub(super) struct Entries {
    pub(super) holdings: Slab<Holding>,
    /// Slots whose holdings were condemned, and may have ended since.
    pub(super) condemned: Vec<usize>,
}

pub(super) struct Ledger {
    /// Another loop locks this only to condemn.
    pub(super) entries: Mutex<Entries>,
    /// Has the loop shed what is condemned.
    pub(super) summon: Box<dyn Fn() + Send + Sync>,
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The debt after a minute of holding 1,000 bytes, of which `moved` leave each second.
    fn after_a_minute(moved: usize) -> f64 {
        let (mut debt, at) =
            (Debt::default(), |second| Time::default() + Duration::from_secs(second));
        (0..=60)
            .for_each(|second| debt.update(Usage { memory: 1000, queued: 0, moved }, at(second)));
        debt.at(at(60))
    }

    #[test]
    fn progress_pays_a_debt_off_and_a_drip_does_not() {
        assert_eq!(after_a_minute(0), 60_000.0);
        assert!(after_a_minute(1) > 58_000.0);
        assert!(after_a_minute(500) <= 1000.0);
        assert_eq!(after_a_minute(1000), 0.0);
    }
}
