//! How a loop chooses to wait.

/// A way to look for ready descriptors. With work pending, each way that would wait just polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Select {
    /// Spin for up to 10 µs if recent waits were that short and were ended by the same few peers, then
    /// block. The default: it never spins under sparse traffic, for a crowd, or with only one core.
    /// While tasks keep waking the loop, it now and then tries a few spins of up to 50 µs.
    ///
    /// A sleep is set to end early by the time that waking takes, and a spin makes up any difference.
    SpinThenBlock,
    /// Block at once.
    Block,
    /// Spin until there is work, for the lowest latency at the price of a whole core.
    BusyWait,
    /// Poll once, and go on with the turn.
    Poll,
    /// Leave the descriptors alone for this turn, and go on to the tasks.
    Skip,
}

/// Chooses, before each turn, how the loop waits.
pub trait SelectStrategy: Send + 'static {
    /// Returns the way for this turn. `has_work` says whether tasks or output are pending.
    fn select(&mut self, has_work: bool) -> Select;
}

impl SelectStrategy for Select {
    fn select(&mut self, _: bool) -> Select {
        *self
    }
}
