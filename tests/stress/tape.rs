//! Endless byte streams that both ends know, so that a lost, repeated or stray byte shows.

use std::sync::LazyLock;

/// A prime, so that no buffer's size is a multiple of it.
const PERIOD: usize = 1_000_003;

static BYTES: LazyLock<Vec<u8>> =
    LazyLock::new(|| crate::common::random_bytes(1, PERIOD).repeat(2));

/// A position in one stream.
#[derive(Clone, Copy, Debug)]
pub struct Tape {
    start: usize,
    pub position: usize,
}

impl Tape {
    pub fn new(rng: &mut fastrand::Rng) -> Tape {
        Tape { start: rng.usize(..PERIOD), position: 0 }
    }

    /// The next `len` bytes, up to a million.
    pub fn peek(&self, len: usize) -> &'static [u8] {
        &BYTES[(self.start + self.position) % PERIOD..][..len]
    }

    pub fn take(&mut self, len: usize) -> &'static [u8] {
        let bytes = self.peek(len);
        self.position += len;
        bytes
    }

    #[track_caller]
    pub fn expect(&mut self, bytes: &[u8]) {
        let at = self.position;
        assert!(self.take(bytes.len()) == bytes, "a wrong byte in the {} from {at}", bytes.len());
    }
}
