//! How long a drain waits for futures that take no input.
//!
//! Input that a future has taken may reach other channels by any route, so a drain tells nobody while the loop has
//! work. That work may be unrelated and endless, so the wait also ends once no future has taken input for a while.

use std::cell::Cell;
use std::time::Duration;

use crate::event_loop::Time;

const LONGEST: Duration = Duration::from_millis(100);

/// A slow callback or a stalled process must not use that time up before the futures have been polled.
const FEWEST_TURNS: u32 = 16;

/// When a drain first found that no input was being taken, and for how many turns it has found so.
#[derive(Default)]
pub(super) struct Lull(Cell<Option<(Time, u32)>>);

impl Lull {
    #[inline]
    pub(super) fn end(&self) {
        self.0.set(None);
    }

    /// Returns whether the lull is still short.
    pub(super) fn count_turn(&self, now: Time) -> bool {
        let (began, turns) = self.0.get().unwrap_or((now, 0));
        self.0.set(Some((began, turns.saturating_add(1))));
        now < began + LONGEST || turns < FEWEST_TURNS
    }
}
