//! A group's budget, and the choice of which sockets to shed when it is exceeded.

use std::cmp::Ordering;
use std::sync::{Arc, Weak};

use super::ledger::{Ledger, Standing};
use crate::event_loop::Time;
use crate::sync::{AtomicUsize, Mutex, Ordering::Relaxed, lock};

/// The step in which totals are added to the pool's, unless the budget is small.
const LONGEST_STEP: usize = 256 << 10;

pub(crate) struct MemoryPool {
    pub(super) limit: usize,
    pub(super) step: usize,
    used: AtomicUsize,
    /// The memory that is about to be shed, and the memory that waits in mailboxes.
    condemned: AtomicUsize,
    in_mailboxes: AtomicUsize,
    /// Locked for the whole of a choice, so that two loops do not both make up for one excess.
    ledgers: Mutex<Vec<Weak<Ledger>>>,
}

struct Candidate {
    standing: Standing,
    ledger: usize,
    slot: usize,
    owner: u64,
    is_condemned: bool,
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

    /// Condemned memory counts as freed, but only up to this much: the loop that must free it may be stuck.
    fn most_excused(&self) -> usize {
        self.limit / 2
    }

    pub(super) fn is_under_half(&self) -> bool {
        self.used.load(Relaxed) < self.limit / 2
    }

    pub(super) fn excess(&self) -> usize {
        let excused = self.condemned.load(Relaxed).min(self.most_excused());
        self.used.load(Relaxed).saturating_sub(excused).saturating_sub(self.limit)
    }

    /// Condemns enough to bring the group a little under its budget, and summons the loops that must
    /// shed, except the caller's, which holds `own_memory`.
    pub(super) fn condemn(&self, now: Time, own: &Arc<Ledger>, mut own_memory: usize) {
        let ledgers = lock(&self.ledgers);
        let mut wanted = match self.excess() {
            0 => return,
            // Free a margin too, so that the scan of every holding is not repeated at once.
            excess => excess + self.limit / 16,
        };
        let loops: Vec<_> = ledgers.iter().filter_map(Weak::upgrade).collect();
        for Candidate { standing, ledger, slot, owner, .. } in worst_first(&loops, now) {
            let memory = standing.memory;
            let is_own = Arc::ptr_eq(&loops[ledger], own);
            // When the other loops are behind with their shedding, this one must free its own. But it
            // keeps enough to go on serving those that make progress.
            let is_needed = !standing.is_stalled() && own_memory <= self.limit / loops.len() / 2;
            if self.condemned.load(Relaxed) >= self.most_excused() && (!is_own || is_needed) {
                continue;
            }
            let mut entries = lock(&loops[ledger].entries);
            let Some(holding) = entries.holdings.get_mut(slot).filter(|it| it.owner == owner)
            else {
                continue;
            };
            holding.condemned = Some(standing);
            self.condemned.fetch_add(memory, Relaxed);
            entries.condemned.push(slot);
            if entries.condemned.len() == 1 && !is_own {
                (loops[ledger].summon)();
            }
            own_memory = own_memory.saturating_sub(if is_own { memory } else { 0 });
            wanted = wanted.saturating_sub(memory);
            if wanted == 0 {
                break;
            }
        }
    }
}

/// Small holders are left out however old they are, unless they have a quarter of the memory between them.
/// Otherwise they would be shed in place of a burst of large ones, which are too new to count as stalled.
fn worst_first(loops: &[Arc<Ledger>], now: Time) -> Vec<Candidate> {
    let mut all = Vec::new();
    for (ledger, each) in loops.iter().enumerate() {
        let entries = lock(&each.entries);
        for (slot, holding) in entries.holdings.iter() {
            let standing = holding.standing(now);
            all.push(Candidate {
                standing,
                ledger,
                slot,
                owner: holding.owner,
                is_condemned: holding.condemned.is_some(),
            });
        }
    }
    all.sort_by_key(|it| it.standing.memory);
    let (quarter, mut below) = (all.iter().map(|it| it.standing.memory).sum::<usize>() / 4, 0);
    let at_the_quarter = all.iter().map(|it| it.standing.memory).find(|memory| {
        below += memory;
        below >= quarter
    });
    all.retain(|it| !it.is_condemned && Some(2 * it.standing.memory) >= at_the_quarter);
    all.sort_by(|a, b| {
        b.standing.rank().partial_cmp(&a.standing.rank()).unwrap_or(Ordering::Equal)
    });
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

/// The step in which a mailbox reserves. The first step is not counted, so that a light user touches
/// no shared count and is never refused.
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

    /// Only `known` counts against the budget itself, so no socket is shed because of an estimate.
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
    use std::time::Duration;

    use super::super::ledger::{Holding, Usage};
    use super::*;

    /// Each group is a count of holders, their KiB, and the milliseconds since their last progress.
    /// Only the first can have credit. Returns the group of the first to be cut.
    fn first_to_pay(has_credit: bool, groups: &[(usize, usize, u64)]) -> u64 {
        let at = |millis| Time::default() + Duration::from_millis(millis);
        let ledger = Arc::new(Ledger { entries: Mutex::default(), summon: Box::new(|| ()) });
        for (&(count, kib, age), owner) in groups.iter().zip(0..) {
            for _ in 0..count {
                let mut holding =
                    Holding { owner, has_credit: has_credit && owner == 0, ..Holding::default() };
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
        assert_eq!(first_to_pay(false, &[slow_reader, burst]), 1);
        assert_eq!(first_to_pay(false, &[(1, 2048, 5000), (100, 160, 1000), burst]), 2);
        assert_eq!(first_to_pay(false, &[busy_reader, drippers, burst]), 1);
        assert_eq!(first_to_pay(false, &[busy_reader, (400, 160, 50), burst]), 2);
        assert_eq!(first_to_pay(false, &[(1, 2048, 400), drippers]), 1);
        assert_eq!(first_to_pay(false, &[uploader, drippers]), 1);
        assert_eq!(first_to_pay(false, &[uploader, (128, 1024, 300)]), 1);
        let fresh_drippers = (400, 160, 10);
        assert_eq!(first_to_pay(true, &[uploader, fresh_drippers]), 1);
        assert_eq!(first_to_pay(true, &[(1, 2048, 1500), fresh_drippers]), 1);
        assert_eq!(first_to_pay(true, &[(1, 2048, 2500), fresh_drippers]), 0, "credit runs out");
    }
}
