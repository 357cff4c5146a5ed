//! Which loop of a group gets the next piece of work.

use std::fmt;

use crate::event_loop::{LoopHandle, Snapshot};
use crate::sync::{AtomicU64, Ordering};

/// Picks a loop for each connection or task.
pub trait Chooser: Send + Sync + 'static {
    /// Returns the index of a loop; one out of range wraps around.
    ///
    /// `key` is a hash of the peer's IP address for an accepted connection, or of what was given to
    /// [`GroupHandle::next_for`](super::GroupHandle::next_for).
    fn choose(&self, loops: &Loops<'_>, key: Option<u64>) -> usize;
}

pub(super) trait Observe {
    fn snapshot_of(&self, index: usize) -> Snapshot;
}

impl<S> Observe for Vec<LoopHandle<S>> {
    fn snapshot_of(&self, index: usize) -> Snapshot {
        self[index].snapshot()
    }
}

/// The loops that a [`Chooser`] picks from.
pub struct Loops<'a> {
    pub(super) count: usize,
    pub(super) loops: &'a dyn Observe,
}

impl Loops<'_> {
    /// Returns how many there are: at least one.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Returns the figures of one.
    ///
    /// # Panics
    ///
    /// `index` is out of range.
    pub fn snapshot(&self, index: usize) -> Snapshot {
        self.loops.snapshot_of(index)
    }
}

impl fmt::Debug for Loops<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loops").field("count", &self.count).finish_non_exhaustive()
    }
}

/// Takes each loop in turn. The default.
#[derive(Debug, Default)]
pub struct RoundRobin {
    /// Wide enough never to wrap, which would make the rotation stumble.
    next: AtomicU64,
}

impl Chooser for RoundRobin {
    fn choose(&self, loops: &Loops<'_>, _: Option<u64>) -> usize {
        let (ticket, count) = (self.next.fetch_add(1, Ordering::Relaxed), loops.count as u64);
        (if count.is_power_of_two() { ticket & (count - 1) } else { ticket % count }) as usize
    }
}

/// Takes the loop with the fewest channels and pending tasks, and rotates among equals. But a loop
/// that is over half [loaded](Snapshot::load) ranks after those that are not, and one over three
/// quarters loaded ranks last.
#[derive(Debug, Default)]
pub struct LeastLoaded {
    first: RoundRobin,
}

impl Chooser for LeastLoaded {
    fn choose(&self, loops: &Loops<'_>, key: Option<u64>) -> usize {
        let first = self.first.choose(loops, key);
        let load = |&index: &usize| {
            let snapshot = loops.snapshot(index);
            // Load is compared in coarse steps, or a burst would all go to one loop before its load
            // had risen.
            let step = u8::from(snapshot.load > 0.5) + u8::from(snapshot.load > 0.75);
            (step, snapshot.channels + snapshot.pending_tasks)
        };
        (first..loops.count).chain(0..first).min_by_key(load).unwrap_or(first)
    }
}

/// Gives equal keys the same loop, so that one client's connections meet on one thread. Work with
/// no key goes round robin.
#[derive(Debug, Default)]
pub struct ByKey {
    keyless: RoundRobin,
}

impl Chooser for ByKey {
    fn choose(&self, loops: &Loops<'_>, key: Option<u64>) -> usize {
        match key {
            Some(key) => (key % loops.count as u64) as usize,
            None => self.keyless.choose(loops, None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rotation_stays_even_past_32_bits() {
        let no_loops: Vec<LoopHandle> = Vec::new();
        for count in 1..=9 {
            let chooser = RoundRobin { next: AtomicU64::new(u64::from(u32::MAX) - 20) };
            let loops = Loops { count, loops: &no_loops };
            let picks: Vec<usize> = (0..40).map(|_| chooser.choose(&loops, None)).collect();
            assert!(picks.windows(2).all(|pair| pair[1] == (pair[0] + 1) % count), "{picks:?}");
        }
    }
}
