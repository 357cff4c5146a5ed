//! The hard limits on queued output: each channel's cap, and the budget of its loop.

use std::io;

use crate::error::{Error, describe};

/// The bytes in the output queues of a loop's channels, and their limit.
#[derive(Clone, Copy)]
pub(crate) struct OutputBudget {
    pub(crate) used: usize,
    pub(super) limit: usize,
}

/// What a channel has queued, as far as the limits go.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    pub(crate) memory: usize,
    /// The longest write in the queue, which the cap leaves out so that one reply may be of any size.
    pub(crate) longest_write: usize,
    /// Whether the peer has yet to take earlier output. Only then does the budget apply.
    pub(crate) is_behind: bool,
}

impl OutputBudget {
    pub(crate) fn is_set(self) -> bool {
        self.limit < usize::MAX
    }
}

impl Load {
    /// Whether a write of `len` bytes may join the queue. `budget` does not include the write. Every
    /// write is admitted here, whether a handler, a handle or a datagram socket makes it.
    #[inline]
    pub(crate) fn admit(self, len: usize, cap: usize, budget: OutputBudget) -> io::Result<()> {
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
