//! Bytes that have been read and not yet decoded.
//!
//! A read goes into one of the loop's read buffers, of which there is usually just one. A short
//! remainder is then copied to a small buffer of the channel's own. A long one stays where it is,
//! and the channel keeps that read buffer, so a large frame is never copied piece by piece.
//! A buffer that a large frame has swollen is lent only to another such frame.

use super::spares::{Reusable, Spares};

/// The most that one read takes.
pub(crate) const READ_BYTES: usize = 64 * 1024;

const LONGEST_COPIED_REMAINDER: usize = 16 * 1024;

/// A read buffer that has doubled once.
const LARGEST_ORDINARY: usize = 2 * (READ_BYTES + LONGEST_COPIED_REMAINDER);

/// Unused bytes at the start of a buffer for large frames. glibc puts such a buffer 16 bytes into a page, and on
/// AMD's cores the kernel's copy is four times slower when its target is just ahead of its source within a page.
/// This halves the cost of a frame of 1 MiB there.
const LEAD_IN: usize = 48;

#[derive(Default)]
pub(crate) struct Inbound {
    bytes: Vec<u8>,
    decoded: usize,
}

impl Inbound {
    #[inline]
    pub(crate) fn pending(&self) -> &[u8] {
        &self.bytes[self.decoded..]
    }

    #[inline]
    pub(crate) fn consume(&mut self, count: usize) {
        self.decoded += count;
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.bytes.clear();
        self.decoded = 0;
    }

    /// Returns the pending bytes, to append to.
    #[inline]
    pub(crate) fn appendable(&mut self) -> &mut Vec<u8> {
        if self.decoded > 0 {
            let unused = if self.is_swollen() { self.decoded.min(LEAD_IN) } else { 0 };
            self.bytes.drain(unused..std::mem::replace(&mut self.decoded, unused));
        }
        &mut self.bytes
    }

    /// Shrinks it if it is larger than growing by doubling would have made it.
    pub(crate) fn compact(&mut self) {
        if self.bytes.capacity() > 3 * self.pending().len() {
            *self = Inbound { bytes: self.pending().to_vec(), decoded: 0 };
        }
    }

    #[inline]
    fn is_swollen(&self) -> bool {
        self.bytes.capacity() > LARGEST_ORDINARY
    }

    #[inline]
    fn is_read_buffer(&self) -> bool {
        self.bytes.capacity() >= READ_BYTES
    }
}

impl Reusable for Inbound {
    #[inline]
    fn footprint(&self) -> usize {
        size_of::<Inbound>() + self.bytes.capacity()
    }
}

pub(crate) struct InboundSpares {
    swollen: Spares<Inbound>,
    read_buffers: Spares<Inbound>,
    remainders: Spares<Inbound>,
}

impl InboundSpares {
    /// For a loop with this share of the memory budget.
    pub(crate) fn within(share: usize) -> InboundSpares {
        let [swollen, read_buffers, remainders] = [share; 3].map(Spares::within);
        InboundSpares { swollen, read_buffers, remainders }
    }

    /// Returns a buffer fit to read into, which starts with what `kept` held.
    #[inline]
    pub(crate) fn for_reading(&mut self, kept: Option<Box<Inbound>>) -> Box<Inbound> {
        let is_large_frame =
            |kept: &Inbound| kept.pending().len() >= READ_BYTES && !kept.is_swollen();
        let (mut buffer, remainder) = match kept {
            Some(kept) if is_large_frame(&kept) && !self.swollen.is_empty() => {
                let mut buffer = self.swollen.take();
                buffer.bytes.resize(LEAD_IN, 0);
                buffer.decoded = LEAD_IN;
                (buffer, Some(kept))
            }
            Some(kept) if kept.is_read_buffer() => return kept,
            kept => (self.read_buffers.take(), kept),
        };
        buffer.bytes.reserve_exact(READ_BYTES + LONGEST_COPIED_REMAINDER);
        if let Some(remainder) = remainder {
            buffer.bytes.extend_from_slice(remainder.pending());
            self.recycle(remainder);
        }
        buffer
    }

    /// Returns what the channel must keep of `buffer`, if anything.
    #[inline]
    pub(crate) fn keep_remainder(&mut self, buffer: Box<Inbound>) -> Option<Box<Inbound>> {
        let pending = buffer.pending();
        let remainder = match pending.len() {
            0 => None,
            1..=LONGEST_COPIED_REMAINDER if buffer.is_read_buffer() => {
                let mut remainder = self.remainders.take();
                remainder.bytes.extend_from_slice(pending);
                Some(remainder)
            }
            _ => return Some(buffer),
        };
        self.recycle(buffer);
        remainder
    }

    #[inline]
    pub(crate) fn recycle(&mut self, mut buffer: Box<Inbound>) {
        buffer.clear();
        match buffer.is_read_buffer() {
            true if buffer.is_swollen() => self.swollen.give(buffer),
            true => self.read_buffers.give(buffer),
            false => self.remainders.give(buffer),
        }
    }

    #[inline]
    pub(crate) fn wants_trim(&self) -> bool {
        self.read_buffers.wants_trim() || self.remainders.wants_trim() || self.swollen.wants_trim()
    }

    pub(crate) fn trim(&mut self) {
        self.read_buffers.trim();
        self.remainders.trim();
        self.swollen.trim();
    }
}
