//! A group's budget, and the choice of who pays when it is spent.

use std::cmp::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::ledger::Ledger;
use crate::event_loop::Time;
use crate::sync::{AtomicUsize, Mutex, Ordering::Relaxed, lock};

/// The step in which totals are added to the pool's, unless the budget is small.
const LONGEST_STEP: usize = 256 << 10;

/// A peer that behaves may make no progress for this long. Up to here, size counts for more than time.
const ORDINARY_DELAY: Duration = Duration::from_millis(250);

pub(crate) struct MemoryPool {
    pub(super) limit: usize,
    pub(super) step: usize,
    used: AtomicUsize,
    /// The parts of that which are about to be shed, and which wait in mailboxes.
    condemned: AtomicUsize,
    in_mailboxes: AtomicUsize,
    /// Locked for the whole of a choice, so that two loops do not both make up for one excess.
    ledgers: Mutex<Vec<Weak<Ledger>>>,
}

struct Candidate {
    byte_seconds: f64,
    memory: usize,
    ledger: usize,
    slot: usize,
    owner: u64,
}

impl Candidate {
    fn rank(&self) -> (bool, f64) {
        let ordinary_debt = self.memory as f64 * ORDINARY_DELAY.as_secs_f64();
        (self.byte_seconds > ordinary_debt, self.byte_seconds + ordinary_debt)
    }
}

impl MemoryPool {
    pub(crate) fn new(limit: usize) -> Arc<MemoryPool> {
        let (used, condemned, in_mailboxes, ledgers) = Default::default();
        let step = (limit / 512).clamp(1, LONGEST_STEP);
        Arc::new(MemoryPool { limit, step, used, condemned, in_mailboxes, ledgers })
    }

    pub(super) fn enlist(&self, ledger: &Arc<Ledger>) {
        lock(&self.ledgers).push(Arc::downgrade(ledger));
    }

    /// One of the totals that make up the pool's has changed.
    pub(super) fn replace(&self, before: usize, after: usize) {
        self.used.fetch_add(after.wrapping_sub(before), Relaxed);
    }

    /// A condemned holding has been shed or spared.
    pub(super) fn lift_sentence(&self, memory: usize) {
        self.condemned.fetch_sub(memory, Relaxed);
    }

    /// What is condemned counts as freed, but only up to half the budget: its loop may be stuck.
    pub(super) fn excess(&self) -> usize {
        let excused = self.condemned.load(Relaxed).min(self.limit / 2);
        self.used.load(Relaxed).saturating_sub(excused).saturating_sub(self.limit)
    }

    /// Condemns enough to bring the group a little under its budget, and summons the loops that must
    /// shed, except the caller's.
    pub(super) fn condemn(&self, now: Time, own: &Arc<Ledger>) {
        let ledgers = lock(&self.ledgers);
        let mut wanted = match self.excess() {
            0 => return,
            // The margin pays for going through every holding.
            excess => excess + self.limit / 16,
        };
        let loops: Vec<_> = ledgers.iter().filter_map(Weak::upgrade).collect();
        for Candidate { memory, ledger, slot, owner, .. } in worst_first(&loops, now) {
            let mut entries = lock(&loops[ledger].entries);
            let Some(holding) = entries.holdings.get_mut(slot).filter(|it| it.owner == owner)
            else {
                continue;
            };
            holding.condemned = Some(memory);
            self.condemned.fetch_add(memory, Relaxed);
            entries.condemned.push(slot);
            if entries.condemned.len() == 1 && !Arc::ptr_eq(&loops[ledger], own) {
                (loops[ledger].summon)();
            }
            wanted = wanted.saturating_sub(memory);
            if wanted == 0 {
                break;
            }
        }
    }
}

/// Those that are stalled come first, and then those that have held the most for the longest.
///
/// Small holders are left out however old they are, unless they have a quarter of the memory between
/// them. Otherwise they would pay for a burst of large ones, which have had no time to run up a debt.
fn worst_first(loops: &[Arc<Ledger>], now: Time) -> Vec<Candidate> {
    let mut all = Vec::new();
    for (ledger, each) in loops.iter().enumerate() {
        let entries = lock(&each.entries);
        for (slot, holding) in entries.holdings.iter().filter(|(_, it)| it.condemned.is_none()) {
            let (byte_seconds, memory) = (holding.byte_seconds(now), holding.memory());
            all.push(Candidate { byte_seconds, memory, ledger, slot, owner: holding.owner });
        }
    }
    all.sort_by_key(|it| it.memory);
    let (quarter, mut below) = (all.iter().map(|it| it.memory).sum::<usize>() / 4, 0);
    let at_the_quarter = all.iter().map(|it| it.memory).find(|memory| {
        below += memory;
        below >= quarter
    });
    all.retain(|it| Some(2 * it.memory) >= at_the_quarter);
    all.sort_by(|a, b| b.rank().partial_cmp(&a.rank()).unwrap_or(Ordering::Equal));
    all
}

/// One mailbox's part of the budget. Mailboxes are filled by the program and not by its peers, so at
/// half the budget they refuse writes, and leave the rest to the sockets.
pub(crate) struct MailboxShare {
    pool: Arc<MemoryPool>,
    /// What its messages are expected to hold, and the part of that which is known for sure.
    reserved: usize,
    charged: usize,
}

/// The step in which a mailbox reserves. Its first is free, so that a light user touches no shared
/// count and is never refused.
const MAILBOX_STEP: usize = 64 << 10;

impl MailboxShare {
    pub(super) fn new(pool: Arc<MemoryPool>) -> MailboxShare {
        MailboxShare { pool, reserved: 0, charged: 0 }
    }

    #[inline]
    pub(crate) fn covers(&self, memory: usize) -> bool {
        memory <= self.reserved + MAILBOX_STEP
    }

    /// The limit that forbids mailboxes to take more, if they have reached it.
    pub(crate) fn reached_limit(&self) -> Option<usize> {
        Some(self.pool.limit / 2).filter(|&limit| self.pool.in_mailboxes.load(Relaxed) >= limit)
    }

    /// Only `known` counts against the budget itself: nobody is cut for a guess.
    pub(crate) fn set(&mut self, expected: usize, known: usize) {
        let MailboxShare { pool, reserved, charged } = self;
        for (memory, own, total) in
            [(expected, reserved, &pool.in_mailboxes), (known, charged, &pool.used)]
        {
            let wanted = memory / MAILBOX_STEP * MAILBOX_STEP;
            if wanted != *own {
                total.fetch_add(wanted.wrapping_sub(std::mem::replace(own, wanted)), Relaxed);
            }
        }
    }
}

impl Drop for MailboxShare {
    fn drop(&mut self) {
        self.set(0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::super::ledger::{Holding, Usage};
    use super::*;

    /// Each group is a count of holders, their KiB, and the milliseconds since their last progress.
    /// Returns the group of the first to be cut.
    fn first_to_pay(groups: &[(usize, usize, u64)]) -> u64 {
        let at = |millis| Time::default() + Duration::from_millis(millis);
        let ledger = Arc::new(Ledger { entries: Mutex::default(), summon: Box::new(|| ()) });
        for (&(count, kib, age), owner) in groups.iter().zip(0..) {
            for _ in 0..count {
                let mut holding = Holding { owner, ..Holding::default() };
                holding.sides[0]
                    .update(Usage { memory: kib << 10, ..Usage::default() }, at(1_000_000 - age));
                lock(&ledger.entries).holdings.insert(holding);
            }
        }
        worst_first(&[ledger], at(1_000_000))[0].owner
    }

    #[test]
    fn the_honest_client_is_not_the_first_to_pay() {
        // The honest one is the first of each.
        let (slow_reader, busy_reader, uploader) =
            ((1, 128, 600_000), (1, 2048, 100), (1, 16_384, 5));
        let (burst, drippers) = ((16, 8192, 0), (400, 160, 1000));
        assert_eq!(first_to_pay(&[slow_reader, burst]), 1);
        assert_eq!(first_to_pay(&[(1, 2048, 5000), (100, 160, 1000), burst]), 2);
        assert_eq!(first_to_pay(&[busy_reader, drippers, burst]), 1);
        assert_eq!(first_to_pay(&[busy_reader, (400, 160, 50), burst]), 2);
        assert_eq!(first_to_pay(&[uploader, drippers]), 1);
        assert_eq!(first_to_pay(&[uploader, (128, 1024, 300)]), 1);
    }
}
