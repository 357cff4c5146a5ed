//! A loop's time: nanoseconds since the process built its first loop, from the system or set by
//! hand. The epoch is shared, so that a deadline can move between loops.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

/// Saturates at [`Time::NEVER`], 584 years in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub(super) u64);

impl Time {
    pub(crate) const NEVER: Time = Time(u64::MAX);

    #[inline]
    pub(crate) fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A [`Time`] in half the space, rounded up to an eighth of a second. It wraps after 18 years.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CoarseTime(u32);

const COARSE_BITS: u32 = 27;

impl From<Time> for CoarseTime {
    #[inline]
    fn from(time: Time) -> CoarseTime {
        CoarseTime(((time.0 >> COARSE_BITS) + 1) as u32)
    }
}

impl From<CoarseTime> for Time {
    fn from(time: CoarseTime) -> Time {
        Time(u64::from(time.0) << COARSE_BITS)
    }
}

/// Lets something happen at most once in an interval.
#[derive(Default)]
pub(crate) struct Throttle {
    next: Time,
}

impl Throttle {
    #[inline]
    pub(crate) fn allows(&mut self, now: Time, interval: Duration) -> bool {
        let is_due = now >= self.next;
        if is_due {
            self.next = now + interval;
        }
        is_due
    }
}

impl std::ops::Add<Duration> for Time {
    type Output = Time;

    #[inline]
    fn add(self, delay: Duration) -> Time {
        Time(self.0.saturating_add(nanos(delay)))
    }
}

#[inline]
pub(super) fn nanos(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1_000_000_000).saturating_add(duration.subsec_nanos().into())
}

#[derive(Clone, Debug)]
pub(crate) struct Clock {
    epoch: Instant,
    manual: Option<Arc<AtomicU64>>,
}

impl Clock {
    pub(crate) fn system() -> Clock {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        Clock { epoch: *EPOCH, manual: None }
    }

    pub(crate) fn manual() -> Clock {
        Clock { epoch: Instant::now(), manual: Some(Arc::default()) }
    }

    /// Moves a manual clock forward to `time`.
    pub(crate) fn advance_to(&self, time: Time) {
        if let Some(manual) = &self.manual {
            manual.fetch_max(time.0, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> Time {
        match &self.manual {
            None => self.time_of(Instant::now()),
            Some(manual) => Time(manual.load(Ordering::Relaxed)),
        }
    }

    #[inline]
    pub(super) fn time_of(&self, instant: Instant) -> Time {
        Time(nanos(instant.duration_since(self.epoch)))
    }

    pub(super) fn instant_of(&self, time: Time) -> Instant {
        self.epoch + Duration::from_nanos(time.0)
    }
}
