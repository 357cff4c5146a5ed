//! Slots with generations: a key that has outlived its entry finds nothing.

use std::collections::BTreeMap;

use slab::Slab;

/// Past this many slots, a table that is seven eighths empty gives its memory back.
const KEPT_SLOTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    slot: u32,
    generation: u32,
}

/// There are no more slots than descriptors, so two bits of a token are free to name the table.
const TAG_SHIFT: u32 = 30;

impl Key {
    #[inline]
    pub(crate) fn slot(self) -> usize {
        self.slot as usize
    }

    /// The selector token for this key in the table numbered `tag`, from 0 to 2.
    #[inline]
    pub(crate) fn token(self, tag: u32) -> u64 {
        u64::from(self.generation) << 32 | u64::from(tag << TAG_SHIFT | self.slot)
    }

    #[inline]
    pub(crate) fn from_token(token: u64) -> (u32, Key) {
        let (low, generation) = (token as u32, (token >> 32) as u32);
        (low >> TAG_SHIFT, Key { slot: low & ((1 << TAG_SHIFT) - 1), generation })
    }
}

/// Generations count through the whole table, not per slot, so that slots can be freed.
#[derive(Debug)]
pub(crate) struct Table<T> {
    slots: Slab<(u32, T)>,
    /// Entries that outlived a burst, whose slots have been freed.
    stragglers: BTreeMap<Key, T>,
    next_generation: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Table { slots: Slab::new(), stragglers: BTreeMap::new(), next_generation: 0 }
    }
}

impl<T> Table<T> {
    /// The key that the next `insert` returns.
    #[inline]
    pub(crate) fn next_key(&self) -> Key {
        Key { slot: self.slots.vacant_key() as u32, generation: self.next_generation }
    }

    #[inline]
    pub(crate) fn insert(&mut self, value: T) -> Key {
        let generation = self.next_generation;
        self.next_generation = generation.wrapping_add(1);
        Key { slot: self.slots.insert((generation, value)) as u32, generation }
    }

    #[inline(always)]
    pub(crate) fn get(&self, key: Key) -> Option<&T> {
        match self.slots.get(key.slot as usize) {
            Some((generation, value)) if *generation == key.generation => Some(value),
            _ => find_straggler(&self.stragglers, key),
        }
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        match self.slots.get_mut(key.slot as usize) {
            Some((generation, value)) if *generation == key.generation => Some(value),
            _ => find_straggler_mut(&mut self.stragglers, key),
        }
    }

    /// Whether an entry that is in the table has left its slot, which another may have taken.
    pub(crate) fn is_straggler(&self, key: Key) -> bool {
        self.key_at(key.slot as usize) != Some(key)
    }

    /// The key of what is in `slot` now.
    #[inline]
    pub(crate) fn key_at(&self, slot: usize) -> Option<Key> {
        self.slots.get(slot).map(|&(generation, _)| Key { slot: slot as u32, generation })
    }

    #[inline]
    pub(crate) fn remove(&mut self, key: Key) -> Option<T> {
        let is_in_its_slot = self.key_at(key.slot as usize) == Some(key);
        let slot = if is_in_its_slot { key.slot as usize } else { self.recall_straggler(key)? };
        Some(self.slots.remove(slot).1)
    }

    /// Moves a straggler into any free slot, so that `remove` has a single path, which need not copy
    /// the value.
    #[cold]
    fn recall_straggler(&mut self, key: Key) -> Option<usize> {
        self.stragglers.remove(&key).map(|value| self.slots.insert((key.generation, value)))
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.slots.len() + self.stragglers.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        let entries = self.slots.iter();
        entries
            .map(|(slot, &(generation, ref value))| (Key { slot: slot as u32, generation }, value))
            .chain(self.stragglers.iter().map(|(&key, value)| (key, value)))
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (Key, &mut T)> {
        let key = |slot: usize, generation| Key { slot: slot as u32, generation };
        self.slots
            .iter_mut()
            .map(move |(slot, (generation, value))| (key(slot, *generation), value))
            .chain(self.stragglers.iter_mut().map(|(&key, value)| (key, value)))
    }

    /// At least the number of slots, used or free.
    #[inline]
    pub(crate) fn slots(&self) -> usize {
        self.slots.capacity() + self.stragglers.len()
    }

    /// A list, so that the caller can change the table while going through it.
    pub(crate) fn keys(&self) -> Vec<Key> {
        self.iter().map(|(key, _)| key).collect()
    }

    #[inline]
    pub(crate) fn wants_shrink(&self) -> bool {
        self.slots.capacity() > KEPT_SLOTS.max(8 * self.slots.len())
    }

    /// Every key stays good.
    #[inline]
    pub(crate) fn shrink(&mut self) {
        if self.wants_shrink() {
            self.free_high_slots();
        }
    }

    #[cold]
    fn free_high_slots(&mut self) {
        let kept = (2 * self.slots.len()).max(KEPT_SLOTS);
        let high: Vec<_> =
            self.slots.iter().map(|(slot, _)| slot).filter(|&it| it >= kept).collect();
        for slot in high {
            let (generation, value) = self.slots.remove(slot);
            self.stragglers.insert(Key { slot: slot as u32, generation }, value);
        }
        self.slots.shrink_to_fit();
    }
}

#[cold]
fn find_straggler<T>(stragglers: &BTreeMap<Key, T>, key: Key) -> Option<&T> {
    stragglers.get(&key)
}

#[cold]
fn find_straggler_mut<T>(stragglers: &mut BTreeMap<Key, T>, key: Key) -> Option<&mut T> {
    stragglers.get_mut(&key)
}

/// Makes an id with the fields `owner` and `key` copyable, comparable and printable, whatever its
/// type parameter; a derive would demand as much of that.
macro_rules! impl_id_traits {
    ($id:ident) => {
        impl<T: ?Sized> Clone for $id<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T: ?Sized> Copy for $id<T> {}

        impl<T: ?Sized> PartialEq for $id<T> {
            fn eq(&self, other: &Self) -> bool {
                (self.owner, self.key) == (other.owner, other.key)
            }
        }

        impl<T: ?Sized> Eq for $id<T> {}

        impl<T: ?Sized> PartialOrd for $id<T> {
            fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
                Some(self.cmp(other))
            }
        }

        impl<T: ?Sized> Ord for $id<T> {
            fn cmp(&self, other: &Self) -> std::cmp::Ordering {
                (self.owner, self.key).cmp(&(other.owner, other.key))
            }
        }

        impl<T: ?Sized> std::hash::Hash for $id<T> {
            fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
                (self.owner, self.key).hash(hasher);
            }
        }

        impl<T: ?Sized> std::fmt::Debug for $id<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}({}:{})", stringify!($id), self.owner, self.key)
            }
        }
    };
}
pub(crate) use impl_id_traits;

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.slot, self.generation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_map_through_bursts_and_shrinks() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut table, mut live, mut stale) = (Table::default(), BTreeMap::new(), Vec::new());
        for burst in 0..30 {
            for value in 0..random.usize(..3000) {
                let expected = table.next_key();
                assert_eq!(table.insert((burst, value)), expected);
                live.insert(expected, (burst, value));
            }
            for key in table.keys().into_iter().filter(|_| random.u8(..30) > 0) {
                assert_eq!(table.remove(key), live.remove(&key));
                stale.push(key);
            }
            table.shrink();
            assert!(!table.wants_shrink() && table.slots() <= KEPT_SLOTS + 8 * live.len());
            assert_eq!(table.iter().map(|(key, &it)| (key, it)).collect::<BTreeMap<_, _>>(), live);
            assert!(live.iter_mut().all(|(&key, value)| table.get_mut(key) == Some(value)));
            assert!(stale.iter().all(|&key| table.get(key).is_none()));
            assert_eq!(table.len(), live.len());
        }
    }
}
