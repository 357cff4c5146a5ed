//! One loop's part of its group's memory.

use std::sync::Arc;

use super::admission::OutputBudget;
use super::ledger::{Holding, Ledger, Side, Usage};
use super::pool::{MailboxShare, MemoryPool};
use crate::channel::dirty::KEPT_SLOTS;
use crate::event_loop::Time;
use crate::sync::{Mutex, lock};

/// Kept in each socket, in one small word: one more than the slot of its holding if it has one, and
/// whether it [has credit](Holding::has_credit).
#[derive(Default)]
pub(crate) struct Charge(u32);

const CREDIT: u32 = 1 << 31;

impl Charge {
    #[inline]
    pub(crate) fn is_some(&self) -> bool {
        self.0 & !CREDIT != 0
    }

    #[inline]
    fn slot(&self) -> Option<usize> {
        ((self.0 & !CREDIT) as usize).checked_sub(1)
    }

    fn has_credit(&self) -> bool {
        self.0 & CREDIT != 0
    }

    fn set(&mut self, slot: Option<usize>, has_credit: bool) {
        self.0 = slot.map_or(0, |slot| slot as u32 + 1) | if has_credit { CREDIT } else { 0 };
    }
}

pub(crate) struct Account {
    pool: Arc<MemoryPool>,
    ledger: Arc<Ledger>,
    held: usize,
    /// The value of `held` that was last added to the pool's total.
    published: usize,
    output: OutputBudget,
    is_pressed: bool,
    /// Since the last trim.
    has_grown: bool,
    has_many_slots: bool,
}

impl Account {
    /// Another loop calls `summon` when it has condemned holdings of this one.
    pub(crate) fn new(
        pool: Arc<MemoryPool>,
        output_limit: usize,
        summon: impl Fn() + Send + Sync + 'static,
    ) -> Account {
        let ledger = Arc::new(Ledger { entries: Mutex::default(), summon: Box::new(summon) });
        pool.enlist(&ledger);
        let output = OutputBudget { used: 0, limit: output_limit };
        Account {
            pool,
            ledger,
            held: 0,
            published: 0,
            output,
            is_pressed: false,
            has_grown: false,
            has_many_slots: false,
        }
    }

    #[inline]
    pub(crate) fn held(&self) -> usize {
        self.held
    }

    pub(crate) fn limit(&self) -> usize {
        self.pool.limit
    }

    #[inline]
    pub(crate) fn output(&self) -> OutputBudget {
        self.output
    }

    /// The output budget as it would be if the socket had `queued` bytes.
    #[inline]
    pub(crate) fn output_with(&self, charge: &Charge, queued: usize) -> OutputBudget {
        let charged = charge.slot().map_or(0, |slot| self.queued_by(slot));
        OutputBudget { used: self.output.used - charged + queued, ..self.output }
    }

    fn queued_by(&self, slot: usize) -> usize {
        lock(&self.ledger.entries).holdings[slot].queued
    }

    pub(crate) fn mailbox_share(&self) -> MailboxShare {
        MailboxShare::new(Arc::clone(&self.pool))
    }

    /// Whether under half the budget is in use, so that memory can be spent just to cut latency.
    pub(crate) fn has_ample_room(&self) -> bool {
        self.pool.is_under_half()
    }

    /// Whether there may be something to shed.
    #[inline]
    pub(crate) fn is_pressed(&self) -> bool {
        self.is_pressed
    }

    /// Records what one side of the socket with the token `owner` holds now.
    pub(crate) fn charge(
        &mut self,
        charge: &mut Charge,
        owner: u64,
        side: Side,
        usage: Usage,
        now: Time,
    ) {
        if usage.memory == 0 && !charge.is_some() {
            return;
        }
        let mut entries = lock(&self.ledger.entries);
        let slot = charge.slot();
        let slot = slot
            .unwrap_or_else(|| entries.holdings.insert(Holding { owner, ..Holding::default() }));
        self.has_many_slots |= slot > KEPT_SLOTS;
        self.is_pressed |= !entries.condemned.is_empty();
        let holding = &mut entries.holdings[slot];
        let debt = &mut holding.sides[side as usize];
        self.held = self.held - debt.memory + usage.memory;
        self.has_grown |= usage.memory > debt.memory;
        holding.has_credit = charge.has_credit() || debt.is_repaid_by(usage);
        charge.set(Some(slot), holding.has_credit);
        debt.update(usage, now);
        if let Side::Output = side {
            self.output.used = self.output.used - holding.queued + usage.queued;
            holding.queued = usage.queued;
        }
        let is_empty = holding.memory() == 0;
        drop(entries);
        if is_empty { self.release(charge) } else { self.publish() }
    }

    #[inline]
    pub(crate) fn release(&mut self, charge: &mut Charge) {
        let Some(slot) = charge.slot() else { return };
        charge.set(None, charge.has_credit());
        let holding = lock(&self.ledger.entries).holdings.remove(slot);
        self.held -= holding.memory();
        self.output.used -= holding.queued;
        self.publish();
        holding.condemned.into_iter().for_each(|then| self.pool.lift_sentence(then.memory));
    }

    fn publish(&mut self) {
        if self.held.abs_diff(self.published) >= self.pool.step {
            let before = std::mem::replace(&mut self.published, self.held);
            self.pool.replace(before, self.held);
            self.is_pressed |= self.held > before && self.pool.excess() > 0;
        }
    }

    /// Condemns what the group must shed. Returns the tokens of this loop's condemned sockets.
    pub(crate) fn take_condemned(&mut self, now: Time) -> Vec<u64> {
        self.is_pressed = false;
        self.pool.condemn(now, &self.ledger, self.held);
        let mut entries = lock(&self.ledger.entries);
        let slots = std::mem::take(&mut entries.condemned);
        let holdings = slots.into_iter().filter_map(|slot| entries.holdings.get(slot));
        holdings.filter(|it| it.condemned.is_some()).map(|it| it.owner).collect()
    }

    /// Returns what a condemned socket holds, or spares it if it has improved since.
    pub(crate) fn review(&mut self, charge: &Charge, now: Time) -> Option<usize> {
        let holding = &mut lock(&self.ledger.entries).holdings[charge.slot()?];
        let standing = holding.standing(now);
        let Some(spared) = holding.condemned.take_if(|then| standing.has_improved_on(*then)) else {
            return holding.condemned.and(Some(standing.memory));
        };
        self.pool.lift_sentence(spared.memory);
        // Another socket may have to be shed instead.
        self.is_pressed = true;
        None
    }

    #[inline]
    pub(crate) fn wants_trim(&self) -> bool {
        self.has_grown && self.held > 0 || self.held == 0 && self.has_many_slots
    }

    /// Returns the owners of the holdings, which may have more memory than they need.
    pub(crate) fn trim(&mut self) -> Vec<u64> {
        self.has_grown = false;
        let holdings = &mut lock(&self.ledger.entries).holdings;
        holdings.shrink_to_fit();
        self.has_many_slots = holdings.capacity() > KEPT_SLOTS;
        holdings.iter().map(|(_, holding)| holding.owner).collect()
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.pool.replace(self.published, 0);
    }
}
