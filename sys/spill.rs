//! A box for a value that is made on one thread and soon used up on another.
//!
//! Freeing another thread's allocation costs twenty times what a queue's slot does. So each thread
//! writes such values one after another into a chunk, and whoever takes the last of them frees that.

use std::alloc::{Layout, alloc_zeroed, dealloc, handle_alloc_error};
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

/// One value that is kept keeps its whole chunk, so this is no larger than it must be.
const CHUNK_BYTES: usize = 8192;

/// The count has a cache line to itself, which the writing thread leaves alone.
const HEADER_BYTES: usize = 64;

const LAYOUT: Layout = match Layout::from_size_align(CHUNK_BYTES, HEADER_BYTES) {
    Ok(layout) => layout,
    Err(_) => unreachable!(),
};

/// A chunk starts with this many references, all its thread's, so handing one out is not atomic. Each
/// value takes at least a byte.
const REFERENCES: usize = CHUNK_BYTES;

/// An allocation of `LAYOUT`, which begins with the count of its references.
#[derive(Clone, Copy)]
struct Chunk(NonNull<AtomicUsize>);

impl Chunk {
    fn new() -> Chunk {
        // Zeroing takes all its cache lines from the core that read them last. Otherwise the queue's
        // atomic operation would wait for each in turn.
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(LAYOUT) });
        let count = start.unwrap_or_else(|| handle_alloc_error(LAYOUT)).cast();
        // SAFETY: the allocation is new, and large enough and aligned for the count.
        unsafe { count.write(AtomicUsize::new(REFERENCES)) };
        Chunk(count)
    }

    /// # Safety
    ///
    /// The caller owns that many references, at least one, and has done with what they were for.
    unsafe fn release(self, references: usize) {
        // SAFETY: the caller's references keep the chunk allocated.
        if unsafe { self.0.as_ref() }.fetch_sub(references, Ordering::AcqRel) == references {
            // SAFETY: they were the last, so nobody uses the chunk now.
            unsafe { dealloc(self.0.as_ptr().cast(), LAYOUT) };
        }
    }
}

/// The chunk that a thread is filling.
struct Filling {
    chunk: Cell<Option<Chunk>>,
    /// `CHUNK_BYTES` while there is no chunk.
    used: Cell<usize>,
    references: Cell<usize>,
}

thread_local! {
    static FILLING: Filling = const {
        Filling { chunk: Cell::new(None), used: Cell::new(CHUNK_BYTES), references: Cell::new(0) }
    };
    static EMPTYING: Emptying = const { Emptying(Cell::new(None)) };
}

impl Filling {
    /// Returns room for a `T` that [fits](Spilled::FITS), and one reference to its chunk.
    #[inline]
    fn take<T>(&self) -> (NonNull<T>, Chunk) {
        let start = self.used.get().next_multiple_of(align_of::<T>());
        let (chunk, start) = match self.chunk.get() {
            Some(chunk) if start + size_of::<T>() <= CHUNK_BYTES => (chunk, start),
            _ => (self.start_afresh(), HEADER_BYTES),
        };
        self.used.set(start + size_of::<T>());
        self.references.set(self.references.get() - 1);
        // SAFETY: the offset is within the chunk.
        (unsafe { chunk.0.byte_add(start) }.cast(), chunk)
    }

    #[cold]
    fn start_afresh(&self) -> Chunk {
        self.leave_chunk();
        let chunk = Chunk::new();
        self.chunk.set(Some(chunk));
        self.references.set(REFERENCES);
        chunk
    }

    fn leave_chunk(&self) {
        if let Some(chunk) = self.chunk.take() {
            // SAFETY: the thread owns these, and the header leaves it at least one.
            unsafe { chunk.release(self.references.get()) };
        }
    }
}

impl Drop for Filling {
    fn drop(&mut self) {
        self.leave_chunk();
    }
}

/// References that a thread has done with, all to one chunk. Giving each up by itself would add half to
/// the cost of a task.
struct Emptying(Cell<Option<(Chunk, usize)>>);

impl Emptying {
    /// # Safety
    ///
    /// As for [`Chunk::release`], of one reference.
    #[inline]
    unsafe fn add(&self, chunk: Chunk) {
        match self.0.get() {
            Some((same, count)) if same.0 == chunk.0 => self.0.set(Some((chunk, count + 1))),
            _ => drop(Emptying(Cell::new(self.0.replace(Some((chunk, 1)))))),
        }
    }
}

impl Drop for Emptying {
    fn drop(&mut self) {
        if let Some((chunk, count)) = self.0.get() {
            // SAFETY: `add` was given each of them.
            unsafe { chunk.release(count) };
        }
    }
}

/// Invariant: it owns the live `T` at `value`, and one reference to the chunk that holds that.
pub(super) struct Spilled<T> {
    value: NonNull<T>,
    chunk: Chunk,
}

// SAFETY: it owns its value as a box does, and the chunk's count is atomic.
unsafe impl<T: Send> Send for Spilled<T> {}

impl<T> Spilled<T> {
    const FITS: bool =
        size_of::<T>() > 0 && size_of::<T>() <= CHUNK_BYTES / 4 && align_of::<T>() <= HEADER_BYTES;

    /// Hands the value back if it is too large, or the thread is ending.
    #[inline]
    pub(super) fn new(value: T) -> Result<Spilled<T>, T> {
        let room = if Self::FITS { FILLING.try_with(Filling::take).ok() } else { None };
        let Some((place, chunk)) = room else { return Err(value) };
        // SAFETY: the room is unused, and large enough and aligned for a `T`.
        unsafe { place.write(value) };
        Ok(Spilled { value: place, chunk })
    }

    #[inline]
    pub(super) fn into_inner(self) -> T {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is never used or dropped again.
        unsafe { this.take() }
    }

    /// # Safety
    ///
    /// It is not used again.
    #[inline]
    unsafe fn take(&self) -> T {
        // SAFETY: by the invariant. The value has left the chunk before that is released.
        unsafe {
            let value = self.value.read();
            EMPTYING.try_with(|it| it.add(self.chunk)).unwrap_or_else(|_| self.chunk.release(1));
            value
        }
    }
}

impl<T> Drop for Spilled<T> {
    fn drop(&mut self) {
        // SAFETY: nothing uses it after this.
        drop(unsafe { self.take() });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};
    use std::thread;

    use super::*;

    #[repr(align(64))]
    struct Aligned([u64; 9]);

    fn spill<T>(value: T) -> Spilled<T> {
        Spilled::new(value).ok().expect("it fits")
    }

    #[test]
    fn values_outlive_their_thread_and_are_taken_or_dropped_once() {
        let (owner, (sender, receiver)) = (Arc::new(()), mpsc::sync_channel(300));
        let shared = Arc::clone(&owner);
        let producer = thread::spawn(move || {
            for n in 0..2000_u64 {
                let odd = spill([n as u8; 41]);
                sender.send((odd, spill((Aligned([n; 9]), Arc::clone(&shared))))).unwrap();
            }
        });
        let mut kept = Vec::new();
        for (n, (odd, aligned)) in (0..).zip(receiver) {
            assert_eq!(odd.into_inner(), [n as u8; 41]);
            assert!(aligned.value.is_aligned());
            kept.extend((n % 100 == 0).then_some((n, aligned)));
        }
        producer.join().unwrap();
        assert_eq!(Arc::strong_count(&owner), 21);
        assert!(kept.into_iter().all(|(n, aligned)| aligned.into_inner().0.0 == [n; 9]));
        assert_eq!(Arc::strong_count(&owner), 1);
    }

    #[test]
    fn what_cannot_fit_is_handed_back() {
        assert!(Spilled::new([0_u8; 2048]).is_ok());
        assert!(Spilled::new([0_u8; 2049]).is_err() && Spilled::new(()).is_err());
    }
}
