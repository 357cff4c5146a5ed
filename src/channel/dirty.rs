//! The channels of one kind that must be settled at the end of the turn.

use std::collections::VecDeque;

use crate::table::Key;

/// Slots that an idle loop keeps in a list.
pub(super) const KEPT_SLOTS: usize = 1024;

/// Kept in each channel: whether it is on the list, so that it is there only once.
#[derive(Default)]
pub(super) struct DirtyMark(bool);

impl DirtyMark {
    #[inline]
    pub(super) fn is_set(&self) -> bool {
        self.0
    }

    /// Until the mark is cleared, changes made while settling the channel do not list it again.
    #[inline]
    pub(super) fn clear(&mut self) {
        self.0 = false;
    }
}

#[derive(Default)]
pub(super) struct DirtyList(VecDeque<Key>);

impl DirtyList {
    #[inline]
    pub(super) fn add(&mut self, key: Key, mark: &mut DirtyMark) {
        if !mark.0 {
            mark.0 = true;
            self.0.push_back(key);
        }
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Key> {
        self.0.pop_front()
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<Key> {
        self.0.get(index).copied()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(super) fn wants_trim(&self) -> bool {
        self.0.capacity() > 2 * KEPT_SLOTS
    }

    pub(super) fn trim(&mut self) {
        self.0.shrink_to(KEPT_SLOTS);
    }
}
