//! Ending a sleep a little before its deadline, to make up for the time that waking takes.

use std::time::Duration;

use crate::event_loop::clock::{Time, nanos};

/// Bounds the spin that follows a wake-up which came sooner than all recent ones.
const LONGEST: Duration = Duration::from_micros(50);

/// It closes this fraction of the gap to a slower wake-up.
const CAUTION: u32 = 16;

/// About the quickest of the recent wake-ups, so that few come early enough to need a spin.
#[derive(Default)]
pub(super) struct HeadStart(Duration);

impl HeadStart {
    /// When a sleep that begins `now` should be set to end.
    pub(super) fn alarm(&self, now: Time, deadline: Time) -> Time {
        let applies = deadline != Time::NEVER && deadline.since(now) > self.0;
        if applies { Time(deadline.0 - nanos(self.0)) } else { deadline }
    }

    pub(super) fn record_waking(&mut self, took: Duration) {
        self.0 = took.min(self.0 + (took.min(LONGEST).saturating_sub(self.0)) / CAUTION);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the mean microseconds by which sleeps end early, and late, if waking takes `range`.
    fn errors(range: std::ops::RangeInclusive<u64>) -> (u128, u128) {
        let (mut head_start, mut random) = (HeadStart::default(), fastrand::Rng::with_seed(1));
        let (deadline, mut early, mut late) = (Time(1_000_000), Duration::ZERO, Duration::ZERO);
        for _ in 0..10_000 {
            let waking = Duration::from_micros(random.u64(range.clone()));
            let woke = head_start.alarm(Time(0), deadline) + waking;
            (early, late) = (early + deadline.since(woke), late + woke.since(deadline));
            head_start.record_waking(waking);
        }
        ((early / 10_000).as_micros(), (late / 10_000).as_micros())
    }

    #[test]
    fn it_takes_up_most_of_the_delay_and_seldom_more() {
        assert_eq!(errors(30..=30), (0, 0));
        assert!(matches!(errors(25..=45), (0, ..10)));
        assert_eq!(errors(1000..=1000), (0, 950));
    }

    #[test]
    fn a_deadline_that_is_too_near_or_never_comes_is_left_alone() {
        let head_start = HeadStart(Duration::from_nanos(500));
        let alarms =
            [Time(1400), Time(1600), Time::NEVER].map(|at| head_start.alarm(Time(1000), at));
        assert_eq!(alarms, [Time(1400), Time(1100), Time::NEVER]);
    }
}
