//! Pending timers, in order of deadline and then of setting.
//!
//! A binary heap of tickets points into a table of timers. Cancelling, and moving a timer later,
//! touch only the table; the ticket left behind is thrown away or reissued when it reaches the top,
//! or in a sweep once most tickets are stale. So both take constant time, and memory stays within a
//! fixed multiple of the table's.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::clock::Time;
use crate::table::{Key, Table};

/// Stale tickets that are tolerated on top of one for each timer.
const SLACK: usize = 1024;

/// The most stale tickets that one look at the top clears.
const CLEARED_PER_LOOK: usize = 4096;

/// How near a postponed timer's old ticket must be to get reissued. Reissuing sooner would do that
/// work for every postponement; this costs an idle loop at most one needless turn in each such span.
const HORIZON: Duration = Duration::from_millis(250);

/// A place in the order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    deadline: Time,
    serial: u64,
}

struct Timer<T> {
    place: Place,
    /// Where its one valid ticket stands, which is never after `place`. `None` while it runs.
    ticket: Option<Place>,
    value: T,
}

pub(super) struct TimerStore<T> {
    timers: Table<Timer<T>>,
    tickets: BinaryHeap<Reverse<(Place, Key)>>,
    next_serial: u64,
    /// The time and serial of the current round.
    round: Place,
}

impl<T> TimerStore<T> {
    pub(super) fn new() -> Self {
        let round = Place { deadline: Time::default(), serial: 0 };
        TimerStore { timers: Table::default(), tickets: BinaryHeap::new(), next_serial: 0, round }
    }

    #[inline]
    fn next_place(&mut self, deadline: Time) -> Place {
        self.next_serial += 1;
        // Not before the round's time, or a timer that keeps setting itself in the past would stay
        // ahead of all others.
        Place { deadline: deadline.max(self.round.deadline), serial: self.next_serial }
    }

    #[inline]
    pub(super) fn insert(&mut self, deadline: Time, value: T) -> Key {
        let place = self.next_place(deadline);
        let key = self.timers.insert(Timer { place, ticket: Some(place), value });
        self.issue(place, key);
        key
    }

    #[inline]
    pub(super) fn reset(&mut self, key: Key, deadline: Time) -> bool {
        let place = self.next_place(deadline);
        let Some(timer) = self.timers.get_mut(key) else { return false };
        timer.place = place;
        if timer.ticket.is_none_or(|ticket| place < ticket) {
            timer.ticket = Some(place);
            self.issue(place, key);
        }
        true
    }

    #[inline]
    pub(super) fn remove(&mut self, key: Key) -> Option<T> {
        let timer = self.timers.remove(key)?;
        if self.timers.len() == 0 {
            self.tickets.clear();
        }
        Some(timer.value)
    }

    #[inline]
    fn issue(&mut self, place: Place, key: Key) {
        self.tickets.push(Reverse((place, key)));
        // By slots and not by timers, because a sweep passes over the free ones too.
        if self.tickets.len() > 2 * self.timers.slots() + SLACK {
            self.sweep();
        }
    }

    /// Issues every ticket afresh. Going through the table in order is several times faster than
    /// looking up each old ticket's timer.
    #[cold]
    fn sweep(&mut self) {
        let mut tickets = std::mem::take(&mut self.tickets).into_vec();
        tickets.clear();
        for (key, timer) in self.timers.iter_mut() {
            if let Some(ticket) = &mut timer.ticket {
                *ticket = timer.place;
                tickets.push(Reverse((timer.place, key)));
            }
        }
        self.tickets = tickets.into();
    }

    /// No timer is due before this, though none may be due at it.
    #[inline]
    pub(super) fn earliest_bound(&self) -> Time {
        self.tickets.peek().map_or(Time::NEVER, |Reverse((place, _))| place.deadline)
    }

    /// The first deadline, if that is within `HORIZON` of `now`. Otherwise, or if very many stale
    /// tickets are in the way, it may be an earlier time.
    pub(super) fn earliest(&mut self, now: Time) -> Time {
        self.clear_top(now + HORIZON);
        self.earliest_bound()
    }

    /// Returns the top ticket once it stands exactly for its timer. One past `horizon` whose timer
    /// has been put off is left alone.
    fn clear_top(&mut self, horizon: Time) -> Option<(Place, Key)> {
        // After a mass cancellation, one sweep is cheaper than popping them all.
        if self.tickets.len() > 4 * self.timers.len() + self.timers.slots() / 4 + SLACK {
            self.sweep();
        }
        for _ in 0..CLEARED_PER_LOOK {
            let mut top = self.tickets.peek_mut()?;
            let Reverse((ticket, key)) = *top;
            match self.timers.get_mut(key).filter(|timer| timer.ticket == Some(ticket)) {
                Some(timer) if timer.place == ticket => return Some((ticket, key)),
                Some(_) if ticket.deadline > horizon => return None,
                Some(timer) => {
                    timer.ticket = Some(timer.place);
                    *top = Reverse((timer.place, key));
                }
                None => _ = std::collections::binary_heap::PeekMut::pop(top),
            }
        }
        None
    }

    /// Begins a round, in which the timers that are due at `now` and already set can be popped.
    pub(super) fn begin_round(&mut self, now: Time) {
        self.round = Place { deadline: now, serial: self.next_serial };
    }

    /// Returns the round's next timer and its deadline. The timer stays in the store, unscheduled,
    /// until it is reset or removed.
    pub(super) fn pop_due(&mut self) -> Option<(Key, Time, &mut T)> {
        let (place, key) =
            self.clear_top(self.round.deadline).filter(|&(place, _)| place <= self.round)?;
        self.tickets.pop();
        let timer = self.timers.get_mut(key)?;
        timer.ticket = None;
        Some((key, place.deadline, &mut timer.value))
    }

    /// Returns a timer's value, and whether it is scheduled.
    pub(super) fn get_mut(&mut self, key: Key) -> Option<(&mut T, bool)> {
        self.timers.get_mut(key).map(|timer| (&mut timer.value, timer.ticket.is_some()))
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.timers.len()
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        self.timers.keys()
    }

    pub(super) fn shrink_if_empty(&mut self) {
        if self.timers.len() == 0 {
            self.timers.shrink_if_empty();
            self.tickets.shrink_to(2 * SLACK);
        }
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
            let (mut now, spread) = (Time(0), random.u64(1..100_000));
            for _ in 0..5000 {
                let deadline = Time(now.0 + random.u64(0..spread));
                match random.u8(0..20) {
                    0..8 => list.push((deadline, store.insert(deadline, ()))),
                    8..19 if !list.is_empty() => {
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
                        assert_eq!(store.earliest(now), first, "seed {seed}");
                        now.0 += random.u64(0..100);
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
