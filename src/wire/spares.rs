//! Emptied buffers, kept for the next channel that needs one, so that a warm loop allocates nothing.

/// The most that one kind of spare may hold between two trims.
const MOST_BYTES: usize = 32 << 20;

/// What a trim leaves of one kind.
const KEPT_BYTES: usize = 192 << 10;

pub(crate) trait Reusable: Default {
    /// The memory that it holds while empty.
    fn footprint(&self) -> usize;
}

#[derive(Default)]
pub(crate) struct Spares<T> {
    items: Vec<Box<T>>,
    bytes: usize,
}

impl<T: Reusable> Spares<T> {
    #[inline]
    pub(crate) fn take(&mut self) -> Box<T> {
        let Some(item) = self.items.pop() else { return Box::default() };
        self.bytes -= item.footprint();
        item
    }

    /// `item` is empty.
    #[inline]
    pub(crate) fn give(&mut self, item: Box<T>) {
        if self.bytes + item.footprint() <= MOST_BYTES {
            self.bytes += item.footprint();
            self.items.push(item);
        }
    }

    #[inline]
    pub(crate) fn wants_trim(&self) -> bool {
        self.bytes > KEPT_BYTES
    }

    pub(crate) fn trim(&mut self) {
        self.bytes = 0;
        self.items.retain(|item| {
            let keep = self.bytes + item.footprint() <= KEPT_BYTES;
            self.bytes += if keep { item.footprint() } else { 0 };
            keep
        });
        self.items.shrink_to_fit();
    }
}
