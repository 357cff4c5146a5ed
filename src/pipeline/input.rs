//! What a codec reads from, and where a message can keep bytes that are not in the input.

use std::slice;

const SCRATCH_BUFFERS: usize = 8;

/// A scratch buffer that has grown past this is freed when its loop tidies up.
const KEPT_SCRATCH_BYTES: usize = 16 * 1024;

#[derive(Default)]
pub(crate) struct ScratchBuffers([Vec<u8>; SCRATCH_BUFFERS]);

impl ScratchBuffers {
    pub(crate) fn wants_trim(&self) -> bool {
        self.0.iter().any(|buffer| buffer.capacity() > KEPT_SCRATCH_BYTES)
    }
}

/// Lends the loop's scratch buffers for as long as one message lives: for unescaped or decompressed
/// bytes, say.
#[derive(Debug)]
pub struct Scratch<'a>(slice::IterMut<'a, Vec<u8>>);

impl<'a> Scratch<'a> {
    /// Returns an empty buffer.
    ///
    /// # Panics
    ///
    /// The codec and stages together have taken more than eight for one message.
    pub fn buffer(&mut self) -> &'a mut Vec<u8> {
        let buffer = self.0.next().expect("a message can take at most eight scratch buffers");
        buffer.clear();
        buffer
    }
}

/// The bytes that have arrived and are not yet decoded.
#[derive(Debug)]
pub struct Input<'a> {
    bytes: &'a [u8],
    is_last: bool,
    is_replaced: bool,
    /// The codec made a message, even if it took no bytes for it and a stage then dropped it.
    made_message: bool,
    has_skipped: bool,
    scratch: Scratch<'a>,
}

impl<'a> Input<'a> {
    #[inline]
    pub(crate) fn new(
        bytes: &'a [u8],
        is_last: bool,
        is_replaced: bool,
        scratch: &'a mut ScratchBuffers,
    ) -> Self {
        Input {
            bytes,
            is_last,
            is_replaced,
            made_message: false,
            has_skipped: false,
            scratch: Scratch(scratch.0.iter_mut()),
        }
    }

    #[inline]
    pub(super) fn note_message(&mut self) {
        self.made_message = true;
    }

    #[inline]
    pub(crate) fn made_message(&self) -> bool {
        self.made_message
    }

    #[inline]
    pub(crate) fn has_skipped(&self) -> bool {
        self.has_skipped
    }

    /// Has [`on_frame_skipped`](crate::Handler::on_frame_skipped) called, for a frame that the codec
    /// throws away. Call it once for each, and return `None`.
    pub fn report_skipped(&mut self) {
        self.has_skipped = true;
    }

    /// Returns the bytes, without taking them.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Takes `count` bytes from the front, or nothing if there are fewer.
    #[inline]
    pub fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.bytes.split_off(..count)
    }

    /// Returns whether the peer has ended its output, so that no more bytes will come.
    #[inline]
    pub fn is_last(&self) -> bool {
        self.is_last
    }

    /// Returns whether the bytes that were left by the last call have been replaced, as they are when
    /// a layer is added. A codec that remembers how far it has looked must start over.
    #[inline]
    pub fn is_replaced(&self) -> bool {
        self.is_replaced
    }

    /// Returns the scratch buffers that the message may borrow.
    #[inline]
    pub fn scratch(&mut self) -> &mut Scratch<'a> {
        &mut self.scratch
    }
}
