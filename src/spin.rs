//! Waiting briefly without sleeping.

use std::time::{Duration, Instant};

use crate::sys;

/// About what a sleep and a wake-up cost.
pub(crate) const SPIN_WINDOW: Duration = Duration::from_micros(10);

/// Spins for at most `limit`, unless there is no other core on which anything could change.
pub(crate) fn spin_while(limit: Duration, is_pending: impl Fn() -> bool) {
    if sys::thread::usable_cores() > 1 {
        let start = Instant::now();
        while is_pending() && start.elapsed() < limit {
            std::hint::spin_loop();
        }
    }
}
