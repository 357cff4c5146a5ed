//! Emptied buffers, kept for the next channel that needs one, so that a warm loop allocates nothing.

/// The most that one kind of spare may hold between two trims.
const MOST_BYTES: usize = 32 << 20;

/// Nor may it hold more than one of this many parts of its loop's share of the memory budget.
const PARTS_OF_A_SHARE: usize = 16;

/// What a trim leaves of one kind.
const KEPT_BYTES: usize = 192 << 10;

pub(crate) trait Reusable: Default {
    /// The memory that it holds, by capacity.
    fn footprint(&self) -> usize;
}

pub(crate) struct Spares<T> {
    items: Vec<Box<T>>,
    bytes: usize,
    most_bytes: usize,
}

impl<T: Reusable> Spares<T> {
    /// For a loop with this share of the memory budget.
    pub(crate) fn within(share: usize) -> Spares<T> {
        let most_bytes = (share / PARTS_OF_A_SHARE).clamp(KEPT_BYTES, MOST_BYTES);
        Spares { items: Vec::new(), bytes: 0, most_bytes }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Box<T> {
        let Some(item) = self.items.pop() else { return Box::default() };
        self.bytes -= item.footprint();
        item
    }

    /// `item` is empty.
    #[inline]
    pub(crate) fn give(&mut self, item: Box<T>) {
        if self.bytes + item.footprint() <= self.most_bytes {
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
