//! Endless byte streams that both ends know, so that a lost, repeated or stray byte shows.

use std::fs::{self, File};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

/// A prime, so that no buffer's size is a multiple of it.
const PERIOD: usize = 1_000_003;

/// No tape holds these two, so a layer can send them between its bytes.
pub const HELLO: u8 = 0xfe;
pub const GOODBYE: u8 = 0xff;

static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let bytes = crate::common::random_bytes(1, PERIOD).into_iter().map(|byte| byte % HELLO);
    bytes.collect::<Vec<u8>>().repeat(2)
});

/// The same bytes in a file, which has no name.
pub static FILE: LazyLock<Arc<File>> = LazyLock::new(|| {
    let path = format!("{}/tape-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let file = fs::write(&path, &*BYTES).and_then(|()| File::open(&path)).unwrap();
    fs::remove_file(path).unwrap();
    Arc::new(file)
});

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

    /// Where [`FILE`] has the next `len` bytes.
    pub fn region(&self, len: usize) -> Range<u64> {
        let start = (self.start + self.position) % PERIOD;
        start as u64..(start + len) as u64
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
