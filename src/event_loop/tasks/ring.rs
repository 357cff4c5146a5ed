//! The bounded queue for tasks from other threads.
//!
//! It can start small, so that a loop which gets few tasks never allocates the slots for a flood. It
//! can also be sealed, after which every push fails; so a producer need not ask the gate first.

use std::iter::repeat_with;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_queue::ArrayQueue;

pub(crate) struct Ring<T> {
    first: ArrayQueue<T>,
    /// Once it exists, a producer that sees it pushes nowhere else.
    grown: OnceLock<ArrayQueue<T>>,
    capacity: usize,
    is_sealed: AtomicBool,
}

/// How many items a queue held at one moment, and so may be popped in order.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) older: usize,
    pub(super) newer: usize,
}

impl Batch {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.older + self.newer
    }
}

impl<T> Ring<T> {
    /// What is left of the first `initial` items when it grows comes on top of `capacity`.
    pub(super) fn new(initial: usize, capacity: usize) -> Ring<T> {
        let (first, is_sealed) = (ArrayQueue::new(initial), AtomicBool::new(false));
        Ring { first, grown: OnceLock::new(), capacity, is_sealed }
    }

    /// A push that succeeds is a read-modify-write of what [`batch`](Self::batch) reads.
    #[inline]
    pub(super) fn push(&self, item: T) -> Result<(), T> {
        self.grown.get().unwrap_or(&self.first).push(item)
    }

    /// Must not race with [`seal`](Self::seal).
    pub(super) fn push_or_grow(&self, item: T) -> Result<(), T> {
        self.push(item).or_else(|item| {
            if self.first.capacity() == self.capacity {
                return Err(item);
            }
            self.grown.get_or_init(|| ArrayQueue::new(self.capacity));
            self.push(item)
        })
    }

    #[inline]
    pub(super) fn batch(&self) -> Batch {
        if self.is_sealed.load(Ordering::Relaxed) {
            return Batch::default();
        }
        // In this order: whatever a producer pushed before one of the newer items is then counted.
        let newer = self.grown.get().map_or(0, ArrayQueue::len);
        Batch { older: self.first.len(), newer }
    }

    #[inline]
    pub(super) fn pop(&self, batch: &mut Batch) -> Option<T> {
        let (slots, left) = match batch.older {
            0 => (self.grown.get()?, &mut batch.newer),
            _ => (&self.first, &mut batch.older),
        };
        *left = left.checked_sub(1)?;
        slots.pop()
    }

    /// Makes every later push fail, by filling the ring with plugs. Gives `keep` all that it held, in
    /// order, and some plugs.
    pub(super) fn seal(&self, plug: impl Fn() -> T, mut keep: impl FnMut(T)) {
        self.is_sealed.store(true, Ordering::Relaxed);
        for slots in [&self.first].into_iter().chain(self.grown.get()) {
            while slots.push(plug()).is_ok() {}
            // Unlike a pop, this never leaves room for a producer that has been held up.
            let items = repeat_with(|| slots.force_push(plug())).take(slots.capacity());
            items.flatten().for_each(&mut keep);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn it_grows_once_and_keeps_the_order() {
        let ring = Ring::new(2, 4);
        assert_eq!([0, 1, 2].map(|item| ring.push(item)), [Ok(()), Ok(()), Err(2)]);
        assert_eq!((2..10).find_map(|item| ring.push_or_grow(item).err()), Some(6));
        let mut batch = ring.batch();
        assert!(std::iter::from_fn(|| ring.pop(&mut batch)).eq(0..6));
        assert_eq!((0..10).find_map(|item| ring.push_or_grow(item).err()), Some(4));
    }

    #[test]
    fn a_push_that_races_the_seal_is_kept_or_handed_back() {
        for round in 0..300 {
            let (ring, stop) = (Ring::new(4, 4), AtomicBool::new(false));
            let (mut kept, mut pushed) = (Vec::new(), 0);
            thread::scope(|scope| {
                scope.spawn(|| {
                    while !stop.load(Ordering::Relaxed) {
                        match ring.push(pushed) {
                            Ok(()) => pushed += 1,
                            Err(_) => thread::yield_now(),
                        }
                    }
                });
                while kept.len() <= round % 20 {
                    match ring.pop(&mut ring.batch()) {
                        Some(item) => kept.push(item),
                        None => thread::yield_now(),
                    }
                }
                ring.seal(|| -1, |item| kept.extend((item >= 0).then_some(item)));
                stop.store(true, Ordering::Relaxed);
            });
            assert!(kept.into_iter().eq(0..pushed), "round {round}");
            assert_eq!((ring.push(0), ring.batch().len()), (Err(0), 0));
        }
    }
}
