//! What can be asked of a descriptor, what it answers, and the flat array of answers.

use std::{fmt, io};

use arrayvec::ArrayVec;

bitflags::bitflags! {
    /// The directions in which a descriptor is watched.
    ///
    /// With none, a failure of the descriptor is still reported, once.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Interest: u8 {
        /// A read or an accept would not block.
        const READ = 0x01;
        /// A write would not block, or a connect has ended.
        const WRITE = 0x04;
    }
}

impl Interest {
    /// The peer's end of its output, on a socket that is not being read. It is reported as
    /// [`Ready::BREAK`]. This is for the loop, and no part of [`all`](Self::all): a
    /// [`Selector`](super::Selector) that cannot tell treats it as no interest.
    pub const INPUT_END: Interest = Interest::from_bits_retain(0x02);
}

bitflags::bitflags! {
    /// What a descriptor is ready for.
    ///
    /// A handler that is given `ERROR` or `HANG_UP` is also given each direction that it watches,
    /// so that its next read or write finds the cause.
    // The values are epoll's, so the kernel can fill the keys.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Ready: u8 {
        /// A read or an accept would not block.
        const READ = 0x01;
        /// The input holds its end, or TCP's urgent mark, so a short read may not have taken it all.
        /// This is for the loop, from a selector that [reports it](super::Selector::reports_breaks) or
        /// was asked for [`Interest::INPUT_END`]; no handler is given it.
        const BREAK = 0x02;
        /// A write would not block, or a connect has ended.
        const WRITE = 0x04;
        /// The descriptor has failed.
        const ERROR = 0x08;
        /// The other end is gone. A hint only: unread input may remain, and systems differ on when
        /// they set it. Take the end of input from a read of zero bytes.
        const HANG_UP = 0x10;
    }
}

impl Ready {
    #[inline]
    pub(super) const fn from_raw(events: u32) -> Ready {
        // `EPOLLRDHUP` joins `EPOLLPRI`.
        Ready::from_bits_truncate((events | events >> 12 & Ready::BREAK.bits() as u32) as u8)
    }

    /// Keeps the directions in `interest`, and maps a failure or hang-up onto all of them.
    #[inline]
    pub(crate) fn for_interest(self, interest: Interest) -> Ready {
        let watched = Ready::from_bits_retain(interest.bits());
        let ended = self & (Ready::ERROR | Ready::HANG_UP);
        if ended.is_empty() { self & watched } else { ended | watched }
    }
}

/// When a ready descriptor is reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Trigger {
    /// In every turn for as long as it is ready.
    #[default]
    Level,
    /// Once for each change. Read or write until `WouldBlock`, or no further report may come.
    Edge,
    /// Once, and then not until its interest is set again.
    OneShot,
}

#[cfg(epoll)]
pub(super) type RawKey = libc::epoll_event;

#[cfg(kqueue)]
pub(super) struct RawKey {
    pub(super) events: u32,
    pub(super) u64: u64,
}

/// A loop's flat, fixed array of ready keys, which a [`Selector`](super::Selector) fills.
pub struct ReadyKeys {
    pub(super) keys: ArrayVec<RawKey, { ReadyKeys::CAPACITY }>,
    refused: Vec<(u64, io::Error)>,
}

impl ReadyKeys {
    /// The most keys that one wait can report. Further ready descriptors come in later waits.
    pub const CAPACITY: usize = 1024;

    /// The token of a key that only says why the wait ended, such as a wake-up. No descriptor is
    /// registered under it, nor under the number below it.
    pub const WAKE: u64 = u64::MAX;

    /// The lower of the two reserved tokens, for a backend's own timer.
    pub(super) const TIMER: u64 = ReadyKeys::WAKE - 1;

    pub(crate) fn new() -> Box<ReadyKeys> {
        Box::new(ReadyKeys { keys: ArrayVec::new(), refused: Vec::new() })
    }

    /// Adds a key. Returns `false`, adding nothing, if the array is full.
    pub fn push(&mut self, token: u64, ready: Ready) -> bool {
        self.keys.try_push(RawKey { events: ready.bits().into(), u64: token }).is_ok()
    }

    /// Reports that a change of interest, which the selector had put off, failed. The loop then
    /// closes what it had registered under `token`.
    pub fn refuse(&mut self, token: u64, error: io::Error) {
        self.refused.push((token, error));
    }

    /// Returns the number of keys.
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    /// Returns whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Returns each key's token and readiness.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (u64, Ready)> + '_ {
        self.keys.iter().map(|key| (key.u64, Ready::from_raw(key.events)))
    }

    /// Removes every key.
    #[inline]
    pub fn clear(&mut self) {
        self.keys.clear();
    }

    #[inline]
    pub(crate) fn pop_refused(&mut self) -> Option<(u64, io::Error)> {
        self.refused.pop()
    }

    /// Whether there is more than the selector's own keys.
    pub(crate) fn names_a_descriptor(&self) -> bool {
        self.iter().any(|(token, _)| token < ReadyKeys::TIMER) || !self.refused.is_empty()
    }

    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        !self.keys.is_empty() || !self.refused.is_empty()
    }
}

impl fmt::Debug for ReadyKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
