//! A group's budget, and the choice of who pays when it is spent.

use std::sync::{Arc, Weak};

use super::ledger::Ledger;
use crate::event_loop::Time;
use crate::sync::{AtomicUsize, Mutex, Ordering::Relaxed, lock};

/// The step in which totals are added to the pool's, unless the budget is small.
const LONGEST_STEP: usize = 256 << 10;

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

/// Leaves out those that hold under half the mean, however old: cutting them would free little.
fn worst_first(loops: &[Arc<Ledger>], now: Time) -> Vec<Candidate> {
    let mut all = Vec::new();
    for (ledger, each) in loops.iter().enumerate() {
        let entries = lock(&each.entries);
        for (slot, holding) in entries.holdings.iter().filter(|(_, it)| it.condemned.is_none()) {
            let (byte_seconds, memory) = (holding.byte_seconds(now), holding.memory());
            all.push(Candidate { byte_seconds, memory, ledger, slot, owner: holding.owner });
        }
    }
    let mean = all.iter().map(|it| it.memory).sum::<usize>() / all.len().max(1);
    all.retain(|it| it.memory >= mean / 2);
    all.sort_by(|a, b| b.byte_seconds.total_cmp(&a.byte_seconds).then(b.memory.cmp(&a.memory)));
    all
}

/// One mailbox's part of the budget. Mailboxes are filled by the program and not by its peers, so at
/// half the budget they refuse writes, and leave the rest to the sockets.
pub(crate) struct MailboxShare {
    pool: Arc<MemoryPool>,
    reserved: usize,
}

/// The step in which a mailbox reserves. Its first is free, so that a light user touches no shared
/// count and is never refused.
const MAILBOX_STEP: usize = 64 << 10;

impl MailboxShare {
    pub(super) fn new(pool: Arc<MemoryPool>) -> MailboxShare {
        MailboxShare { pool, reserved: 0 }
    }

    #[inline]
    pub(crate) fn covers(&self, memory: usize) -> bool {
        memory <= self.reserved + MAILBOX_STEP
    }

    /// The limit that forbids mailboxes to take more, if they have reached it.
    pub(crate) fn reached_limit(&self) -> Option<usize> {
        Some(self.pool.limit / 2).filter(|&limit| self.pool.in_mailboxes.load(Relaxed) >= limit)
    }

    pub(crate) fn set(&mut self, memory: usize) {
        let wanted = memory / MAILBOX_STEP * MAILBOX_STEP;
        let before = std::mem::replace(&mut self.reserved, wanted);
        if wanted != before {
            self.pool.in_mailboxes.fetch_add(wanted.wrapping_sub(before), Relaxed);
            self.pool.replace(before, wanted);
        }
    }
}

impl Drop for MailboxShare {
    fn drop(&mut self) {
        self.set(0);
    }
}
