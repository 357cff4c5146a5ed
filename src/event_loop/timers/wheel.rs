//! Where timers wait, in no order, until their deadlines draw near.
//!
//! Most timers are timeouts, which are cancelled or put off long before they are due, so sorting
//! them would be wasted. The wheel has a list for each tick of about a quarter of a second, and
//! reaches 18 minutes ahead. It knows a timer only by its slot in the table.

use crate::event_loop::clock::Time;

const TICK_BITS: u32 = 28;
const TICKS: usize = 4096;

#[derive(Clone, Copy)]
struct Node {
    previous: u32,
    next: u32,
}

/// Invariant: each timer's tick is in `first..first + TICKS`, so no two ticks share a list.
#[derive(Default)]
pub(super) struct Wheel {
    /// Circular lists: a head for each tick, and then a node for each slot. Empty until it is used.
    nodes: Vec<Node>,
    len: usize,
    first: u64,
    /// The first tick that takes timers. Those before it have been asked for.
    first_open: u64,
}

impl Wheel {
    /// Takes a timer if `deadline` is in reach, and returns the time at which its tick begins.
    #[inline]
    pub(super) fn insert(&mut self, slot: usize, deadline: Time) -> Option<Time> {
        let tick = deadline.0 >> TICK_BITS;
        let first = if self.len == 0 { tick } else { self.first.min(tick) };
        if !(self.first_open..self.first_open.min(first) + TICKS as u64).contains(&tick) {
            return None;
        }
        let (head, node) = (tick as usize % TICKS, TICKS + slot);
        if node >= self.nodes.len() {
            self.grow(node);
        }
        let next = std::mem::replace(&mut self.nodes[head].next, node as u32);
        self.nodes[next as usize].previous = node as u32;
        self.nodes[node] = Node { previous: head as u32, next };
        (self.first, self.len) = (first, self.len + 1);
        Some(Time(tick << TICK_BITS))
    }

    #[cold]
    fn grow(&mut self, node: usize) {
        let alone = |index: usize| Node { previous: index as u32, next: index as u32 };
        self.nodes.extend((self.nodes.len()..=node).map(alone));
    }

    /// `slot` is in the wheel.
    #[inline]
    pub(super) fn remove(&mut self, slot: usize) {
        let Node { previous, next } = self.nodes[TICKS + slot];
        self.nodes[previous as usize].next = next;
        self.nodes[next as usize].previous = previous;
        self.len -= 1;
    }

    /// No timer in the wheel is due before this.
    #[inline]
    pub(super) fn earliest_bound(&self) -> Time {
        if self.len == 0 { Time::NEVER } else { Time(self.first << TICK_BITS) }
    }

    /// Takes out a timer whose tick begins by `horizon`. Such ticks take no more timers.
    #[inline]
    pub(super) fn pop(&mut self, horizon: Time) -> Option<usize> {
        self.first_open = self.first_open.max((horizon.0 >> TICK_BITS) + 1);
        while self.earliest_bound() <= horizon && self.len > 0 {
            match self.first_of(self.first) {
                Some(slot) => {
                    self.remove(slot);
                    return Some(slot);
                }
                None => {
                    self.first = (self.first..).find(|&tick| self.first_of(tick).is_some())?;
                }
            }
        }
        None
    }

    fn first_of(&self, tick: u64) -> Option<usize> {
        (self.nodes[tick as usize % TICKS].next as usize).checked_sub(TICKS)
    }
}
