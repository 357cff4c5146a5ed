//! The part of a channel's output that waits for reserved replies. There is no I/O here.
//!
//! It is a list of places and of the writes that were made between them. Its first item is a place, and a
//! channel has no window while it has no place.

use std::collections::VecDeque;
use std::io;

use super::handler::AnyPipeline;
use crate::unwind;
use crate::wire::{Outbound, Output, Reusable, Spares};

/// Encodes a reply. That waits for its turn, so that a codec sees replies in the order of the wire.
pub(super) type Put = dyn FnOnce(&mut AnyPipeline, &mut Output<'_>) -> io::Result<()>;

/// Names a place in its window. It wraps.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Place(u32);

enum Item {
    Reserved,
    /// With what it counts for.
    Filled(Box<Put>, usize),
    /// This many of the window's `bytes`.
    Copied(usize),
    /// A write that is more than copied bytes.
    Queue(Box<Outbound>),
}

impl Item {
    /// Its bytes in memory, and that plus its bytes in files.
    fn weight(&self) -> (usize, usize) {
        match self {
            Item::Reserved => (0, 0),
            &(Item::Filled(_, len) | Item::Copied(len)) => (len, len),
            Item::Queue(queue) => (queue.footprint(), queue.backlog()),
        }
    }
}

#[derive(Default)]
pub(super) struct Window {
    items: VecDeque<Item>,
    first: Place,
    places: usize,
    bytes: VecDeque<u8>,
    /// The sums of the items' weights. The second wraps, as a file's region may be of any length.
    weight: (usize, usize),
    /// As [`Outbound::longest_write`].
    longest_write: usize,
}

impl Drop for Window {
    fn drop(&mut self) {
        unwind::drop_each(self.items.drain(..));
    }
}

impl Reusable for Window {
    fn footprint(&self) -> usize {
        let lists = self.items.capacity() * size_of::<Item>() + self.bytes.capacity();
        size_of::<Window>() + lists + self.weight.0 - self.bytes.len()
    }
}

impl Window {
    #[inline]
    pub(super) fn places(&self) -> usize {
        self.places
    }

    /// What the hard limits count.
    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.items.len() * size_of::<Item>() + self.weight.0
    }

    /// What the water marks count. It is not zero while there is a place.
    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.weight.1.saturating_add(self.items.len() * size_of::<Item>())
    }

    pub(super) fn longest_write(&self) -> usize {
        self.longest_write
    }

    #[inline]
    fn count(&mut self, item: &Item) {
        let (memory, backlog) = item.weight();
        self.weight = (self.weight.0 + memory, self.weight.1.wrapping_add(backlog));
        self.longest_write = self.longest_write.max(memory);
    }

    #[inline]
    fn pop(&mut self) -> Option<Item> {
        let item = self.items.pop_front()?;
        let (memory, backlog) = item.weight();
        self.weight = (self.weight.0 - memory, self.weight.1.wrapping_sub(backlog));
        self.first.0 = self.first.0.wrapping_add(1);
        self.places -= usize::from(matches!(item, Item::Reserved | Item::Filled(..)));
        if self.items.is_empty() {
            self.longest_write = 0;
        }
        Some(item)
    }

    #[inline]
    pub(super) fn reserve(&mut self) -> Place {
        let place = Place(self.first.0.wrapping_add(self.items.len() as u32));
        self.items.push_back(Item::Reserved);
        self.places += 1;
        place
    }

    /// Removes `place` if it is the first, and returns whether it was.
    #[inline]
    pub(super) fn take_if_first(&mut self, place: Place) -> bool {
        place == self.first && self.pop().is_some()
    }

    pub(super) fn fill(&mut self, place: Place, put: Box<Put>, weight: usize) {
        let item = Item::Filled(put, weight);
        self.count(&item);
        self.items[place.0.wrapping_sub(self.first.0) as usize] = item;
    }

    /// Adds a write after the last place.
    pub(super) fn push(&mut self, mut write: Box<Outbound>, spares: &mut Spares<Outbound>) {
        let Some(bytes) = write.as_plain_bytes() else {
            write.compact();
            let item = Item::Queue(write);
            self.count(&item);
            return self.items.push_back(item);
        };
        self.count(&Item::Copied(bytes.len()));
        self.bytes.extend(bytes);
        match self.items.back_mut() {
            Some(Item::Copied(len)) => *len += bytes.len(),
            _ => self.items.push_back(Item::Copied(bytes.len())),
        }
        write.clear_plain_bytes();
        spares.recycle_if_empty(&mut Some(write));
    }

    /// Moves the writes at the front to `output`. Returns the reply that comes next, if it has been filled.
    #[inline]
    pub(super) fn release(&mut self, output: &mut Output<'_>) -> Option<Box<Put>> {
        while !matches!(self.items.front()?, Item::Reserved) {
            let longest = self.longest_write;
            match self.pop()? {
                Item::Filled(put, _) => return Some(put),
                Item::Copied(len) => {
                    let (head, rest) = self.bytes.as_slices();
                    let split = len.min(head.len());
                    output.put_all([&head[..split], &rest[..len - split]]);
                    self.bytes.drain(..len);
                }
                Item::Queue(mut queue) => output.queue().append(&mut queue),
                Item::Reserved => {}
            }
            output.queue().note_write(longest);
        }
        None
    }
}
