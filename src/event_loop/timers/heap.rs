//! Pending timers, in order of deadline and then of setting.
//!
//! A binary heap of tickets points into a table of timers. Cancelling, and moving a timer later,
//! touch only the table; the ticket left behind is thrown away or reissued when it reaches the top,
//! or in a sweep once most tickets are stale. So both take constant time, and memory stays within a
//! fixed multiple of the table's.
//!
//! Once there are many timers, those that are not due soon wait in a [`Wheel`], and get a ticket only
//! if they live until their deadline is near.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::wheel::Wheel;
use crate::event_loop::clock::Time;
use crate::table::{Key, Table};

/// Stale tickets that are tolerated on top of one for each timer.
const SLACK: usize = 1024;

/// Up to this many timers the heap is as quick as the wheel, so the wheel's memory and wake-ups are saved.
const FEW: usize = 64;

/// The most stale tickets that one look at the top clears, and the most timers that it takes from the
/// wheel.
const CLEARED_PER_LOOK: usize = 4096;

/// How near a postponed timer's old ticket must be to get reissued. Reissuing sooner would do that
/// work for every postponement; this costs an idle loop at most one needless turn in each such span.
const HORIZON: Duration = Duration::from_millis(250);

/// A timer's position in the order of firing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    deadline: Time,
    serial: u64,
}

/// Where a timer is looked at next, which is never after its rank.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Filed {
    /// It is running.
    Nowhere,
    /// At its one valid ticket.
    InHeap(Rank),
    /// In the tick that begins then.
    InWheel(Time),
}

struct Timer<T> {
    rank: Rank,
    filed: Filed,
    value: T,
}

pub(super) struct TimerStore<T> {
    timers: Table<Timer<T>>,
    tickets: BinaryHeap<Reverse<(Rank, Key)>>,
    wheel: Wheel,
    next_serial: u64,
    /// The time and serial of the current round.
    round: Rank,
}

impl<T> TimerStore<T> {
    pub(super) fn new() -> Self {
        let round = Rank { deadline: Time::default(), serial: 0 };
        let (timers, tickets, wheel) = Default::default();
        TimerStore { timers, tickets, wheel, next_serial: 0, round }
    }

    #[inline]
    fn next_rank(&mut self, deadline: Time) -> Rank {
        self.next_serial += 1;
        // Not before the round's time, or a timer that keeps setting itself in the past would stay
        // ahead of all others.
        Rank { deadline: deadline.max(self.round.deadline), serial: self.next_serial }
    }

    // Inlined: a call would copy the closure twice, which adds a tenth to setting a timer.
    #[inline(always)]
    pub(super) fn insert(&mut self, deadline: Time, value: T) -> Key {
        let rank = self.next_rank(deadline);
        let filed = self.file(self.timers.next_key(), rank);
        self.timers.insert(Timer { rank, filed, value })
    }

    #[inline]
    pub(super) fn reset(&mut self, key: Key, deadline: Time) -> bool {
        let rank = self.next_rank(deadline);
        let Some(timer) = self.timers.get_mut(key) else { return false };
        timer.rank = rank;
        match timer.filed {
            Filed::InHeap(ticket) if ticket <= rank => return true,
            Filed::InWheel(tick) if tick <= rank.deadline => return true,
            Filed::InWheel(_) => self.wheel.remove(key.slot()),
            Filed::InHeap(_) | Filed::Nowhere => {}
        }
        self.refile(key);
        true
    }

    #[inline]
    pub(super) fn remove(&mut self, key: Key) -> Option<T> {
        let timer = self.timers.remove(key)?;
        self.unfile(key, timer.filed);
        Some(timer.value)
    }

    /// Like `remove`, with one copy less of the value. Returns whether there was one.
    #[inline(always)]
    pub(super) fn delete(&mut self, key: Key) -> bool {
        let removed = self.timers.remove(key);
        removed.as_ref().map(|timer| self.unfile(key, timer.filed)).is_some()
    }

    #[inline]
    fn unfile(&mut self, key: Key, filed: Filed) {
        if let Filed::InWheel(_) = filed {
            self.wheel.remove(key.slot());
        }
        if self.timers.len() == 0 {
            self.tickets.clear();
        }
    }

    #[inline]
    fn file(&mut self, key: Key, rank: Rank) -> Filed {
        if self.timers.len() > FEW
            && let Some(tick) = self.wheel.insert(key.slot(), rank.deadline)
        {
            return Filed::InWheel(tick);
        }
        self.file_in_heap(key, rank)
    }

    #[inline]
    fn file_in_heap(&mut self, key: Key, rank: Rank) -> Filed {
        // By slots and not by timers, because a sweep passes over the free ones too.
        if self.tickets.len() >= 2 * self.timers.slots() + SLACK {
            self.sweep();
        }
        self.tickets.push(Reverse((rank, key)));
        Filed::InHeap(rank)
    }

    /// Files a timer that is in the table and not in the wheel, at its rank.
    fn refile(&mut self, key: Key) {
        let Some(timer) = self.timers.get_mut(key) else { return };
        timer.filed = Filed::Nowhere;
        let rank = timer.rank;
        let filed = if self.timers.is_straggler(key) {
            self.file_in_heap(key, rank)
        } else {
            self.file(key, rank)
        };
        if let Some(timer) = self.timers.get_mut(key) {
            timer.filed = filed;
        }
    }

    /// Issues every ticket afresh. Going through the table in order is several times faster than
    /// looking up each old ticket's timer.
    #[cold]
    fn sweep(&mut self) {
        let mut tickets = std::mem::take(&mut self.tickets).into_vec();
        tickets.clear();
        for (key, timer) in self.timers.iter_mut() {
            if let Filed::InHeap(ticket) = &mut timer.filed {
                *ticket = timer.rank;
                tickets.push(Reverse((timer.rank, key)));
            }
        }
        self.tickets = tickets.into();
    }

    /// No timer is due before this, though none may be due at it.
    #[inline]
    pub(super) fn earliest_bound(&self) -> Time {
        let top = self.tickets.peek().map_or(Time::NEVER, |Reverse((rank, _))| rank.deadline);
        top.min(self.wheel.earliest_bound())
    }

    /// The first deadline, if that is within `HORIZON` of `now`. Otherwise, or if one look cannot
    /// clear the way to it, it may be an earlier time.
    pub(super) fn earliest(&mut self, now: Time) -> Time {
        self.clear_top(now + HORIZON);
        self.earliest_bound()
    }

    /// Returns the top ticket once it stands exactly for its timer. One past `horizon` whose timer
    /// has been put off is left alone.
    fn clear_top(&mut self, horizon: Time) -> Option<(Rank, Key)> {
        if !self.take_from_wheel(horizon) {
            return None;
        }
        // After a mass cancellation, one sweep is cheaper than popping them all.
        if self.tickets.len() > 4 * self.timers.len() + self.timers.slots() / 4 + SLACK {
            self.sweep();
        }
        for _ in 0..CLEARED_PER_LOOK {
            let &Reverse((ticket, key)) = self.tickets.peek()?;
            let timer = self.timers.get(key).filter(|timer| timer.filed == Filed::InHeap(ticket));
            match timer.map(|timer| timer.rank) {
                Some(rank) if rank == ticket => return Some((ticket, key)),
                Some(_) if ticket.deadline > horizon => return None,
                Some(_) => {
                    self.tickets.pop();
                    self.refile(key);
                }
                None => _ = self.tickets.pop(),
            }
        }
        None
    }

    /// Returns whether every timer that is due by `horizon` is now in the heap.
    fn take_from_wheel(&mut self, horizon: Time) -> bool {
        for _ in 0..CLEARED_PER_LOOK {
            let slot = self.wheel.pop(horizon);
            let Some(key) = slot.and_then(|slot| self.timers.key_at(slot)) else { return true };
            self.refile(key);
        }
        false
    }

    /// Begins a round, in which the timers that are due at `now` and already set can be popped.
    pub(super) fn begin_round(&mut self, now: Time) {
        self.round = Rank { deadline: now, serial: self.next_serial };
    }

    /// Returns the round's next timer and its deadline. The timer stays in the store, unscheduled,
    /// until it is reset or removed.
    pub(super) fn pop_due(&mut self) -> Option<(Key, Time, &mut T)> {
        let (rank, key) =
            self.clear_top(self.round.deadline).filter(|&(rank, _)| rank <= self.round)?;
        self.tickets.pop();
        let timer = self.timers.get_mut(key)?;
        timer.filed = Filed::Nowhere;
        Some((key, rank.deadline, &mut timer.value))
    }

    /// Returns a timer's value, and whether it is scheduled.
    pub(super) fn get_mut(&mut self, key: Key) -> Option<(&mut T, bool)> {
        self.timers.get_mut(key).map(|timer| (&mut timer.value, timer.filed != Filed::Nowhere))
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.timers.len()
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        self.timers.keys()
    }

    pub(super) fn shrink(&mut self) {
        if !self.timers.wants_shrink() {
            return;
        }
        // The wheel knows timers by their slots, which some are about to leave.
        self.wheel = Wheel::default();
        self.timers.shrink();
        for (_, timer) in self.timers.iter_mut().filter(|(_, it)| it.filed != Filed::Nowhere) {
            timer.filed = Filed::InHeap(timer.rank);
        }
        self.sweep();
        self.tickets.shrink_to(2 * SLACK);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_sorted_list() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut store = TimerStore::new();
            // Kept in order of setting, so that a stable sort by deadline gives the order of firing.
            let mut list: Vec<(Time, Key)> = Vec::new();
            // From microseconds to hours: within a tick, across the wheel, and past its reach.
            let (mut now, spread) = (Time(0), random.u64(1..100) << (10 + seed % 30));
            for _ in 0..5000 {
                let deadline = Time(now.0 + random.u64(0..spread));
                match random.u8(0..20) {
                    0..10 => list.push((deadline, store.insert(deadline, ()))),
                    10..19 if !list.is_empty() => {
                        let (_, key) = list.remove(random.usize(..list.len()));
                        if random.bool() {
                            assert!(store.reset(key, deadline), "seed {seed}");
                            list.push((deadline, key));
                        } else {
                            assert!(store.remove(key).is_some(), "seed {seed}");
                            assert!(!store.reset(key, deadline), "seed {seed}");
                        }
                    }
                    _ => {
                        list.sort_by_key(|&(deadline, _)| deadline);
                        let first = list.first().map_or(Time::NEVER, |&(deadline, _)| deadline);
                        // A busy loop goes from round to round without asking.
                        if random.bool() {
                            let earliest = store.earliest(now);
                            let is_far = first > now + HORIZON && earliest > now + HORIZON;
                            assert!(earliest == first || is_far, "seed {seed}");
                        }
                        assert!(store.earliest_bound() <= first, "seed {seed}");
                        now.0 += random.u64(0..=spread / [2000, 200, 1][seed as usize / 34]);
                        store.begin_round(now);
                        let mut fired = Vec::new();
                        while let Some((key, deadline, ())) = store.pop_due() {
                            fired.push((deadline, key));
                            store.remove(key);
                        }
                        let due = list.partition_point(|&(deadline, _)| deadline <= now);
                        assert_eq!(fired, list.drain(..due).collect::<Vec<_>>(), "seed {seed}");
                    }
                }
                assert_eq!(store.len(), list.len(), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_crowded_tick_fires_in_order_over_several_looks() {
        let (mut store, later) = (TimerStore::new(), Time(0) + Duration::from_secs(30));
        let count = 3 * CLEARED_PER_LOOK as u64;
        (0..count).for_each(|index| _ = store.insert(Time(later.0 + index / 2), index));
        assert!(store.tickets.len() <= FEW + 1, "the wheel takes the rest");
        let (mut fired, mut rounds) = (Vec::new(), 0);
        while store.earliest_bound() != Time::NEVER {
            store.begin_round(later + HORIZON);
            rounds += 1;
            while let Some((key, _, &mut index)) = store.pop_due() {
                fired.push(index);
                store.remove(key);
            }
        }
        assert!(fired.into_iter().eq(0..count) && rounds <= 4, "{rounds} rounds");
    }

    #[test]
    fn stale_tickets_stay_bounded() {
        let mut store = TimerStore::new();
        let early = store.insert(Time(1), ());
        let moved = store.insert(Time::NEVER, ());
        for step in 0..100_000 {
            let key = store.insert(Time(1000), ());
            store.remove(key);
            store.reset(moved, Time(1_000_000 - step));
            assert!(
                store.tickets.len() <= 2 * store.timers.slots() + SLACK
                    && store.timers.slots() < 10
            );
        }
        store.begin_round(Time(1));
        assert_eq!(store.pop_due().map(|(key, ..)| key), Some(early));
    }
}
