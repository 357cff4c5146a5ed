//! The hard limits on queued output: each channel's cap, and the budget of its loop.

use std::io;

use crate::error::{Error, describe};

/// The memory in the output queues of a loop's channels, and its limit.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    used: usize,
    limit: usize,
}

/// Kept in each channel: its part of [`Budget::used`].
#[derive(Default)]
pub(super) struct Charge(usize);

impl Budget {
    pub(super) fn new(limit: usize) -> Budget {
        Budget { used: 0, limit }
    }

    #[inline]
    pub(super) fn used(self) -> usize {
        self.used
    }

    /// The same limit, with another thread's reading of what is used.
    pub(super) fn with_used(self, used: usize) -> Budget {
        Budget { used, ..self }
    }

    /// Sets a channel's charge to `memory`.
    #[inline]
    pub(super) fn charge(&mut self, charge: &mut Charge, memory: usize) {
        self.used = self.used - charge.0 + memory;
        charge.0 = memory;
    }

    /// The budget as it would be if the channel were charged `memory`.
    pub(super) fn after(self, charge: &Charge, memory: usize) -> Budget {
        self.with_used(self.used - charge.0 + memory)
    }
}

/// What a channel has queued, as far as the limits go.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub(super) memory: usize,
    /// The longest write in the queue, which the cap leaves out so that one reply may be of any size.
    pub(super) longest_write: usize,
    /// Whether the peer has yet to take earlier output. Only then does the budget apply.
    pub(super) is_behind: bool,
}

impl Load {
    /// Whether a write of `len` bytes may join the queue. `budget` does not include the write. Every
    /// write is admitted here, whether a handler, a handle or a datagram socket makes it.
    #[inline]
    pub(super) fn admit(self, len: usize, cap: usize, budget: Budget) -> io::Result<()> {
        if self.memory.saturating_add(len).saturating_sub(self.longest_write.max(len)) > cap {
            return Err(Error::OutputFull { limit: cap }.into());
        }
        if self.is_behind && self.memory > 0 && budget.used.saturating_add(len) > budget.limit {
            let error = Error::OutputFull { limit: budget.limit };
            return Err(describe("the loop's output budget is spent", error.into()));
        }
        Ok(())
    }
}
