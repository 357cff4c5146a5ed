//! When spinning before a sleep pays. It halves a round trip with a peer on another core.

use std::time::Duration;

use crate::spin::SPIN_WINDOW;

/// A sleep this short, which includes the time to wake, is one that spinning might have saved.
const PROMPT_SLEEP: Duration = Duration::from_micros(35);

/// Two loops that pass tasks to and fro can start to spin only if one outlasts the other's waking. So
/// the first few spins after a task has woken the loop are this long, and earn nothing.
const OPENING_WINDOW: Duration = Duration::from_micros(50);
const OPENING_SPINS: u32 = 8;

/// A wasted spin costs about as much as this many useful ones save.
const WASTE_WEIGHT: u32 = 4;

const LONGEST_PENALTY: u32 = 1024;

/// How many of the latest waits a peer must be among to count as in conversation with the loop.
const RECENT_WAITS: usize = 8;

/// Allows spinning only while it has been paying off.
///
/// A spin that finds nothing must be followed by a number of prompt sleeps before the next is
/// tried. That number doubles with each waste and shrinks with each success, so traffic that only
/// looks dense, such as a client that needs this very core, soon stops the spinning.
///
/// Only a peer in conversation counts: its whole rate hangs on our waking. A crowd that takes turns
/// goes no faster for it, and would keep the core busy for good.
pub(super) struct AdaptiveSpin {
    has_spare_core: bool,
    prompt_sleeps_needed: u32,
    penalty: u32,
    opening_spins: u32,
    recent: [Option<u64>; RECENT_WAITS],
}

impl AdaptiveSpin {
    pub(super) fn new(usable_cores: usize) -> AdaptiveSpin {
        AdaptiveSpin {
            has_spare_core: usable_cores > 1,
            prompt_sleeps_needed: WASTE_WEIGHT,
            penalty: 0,
            opening_spins: 0,
            recent: [None; RECENT_WAITS],
        }
    }

    pub(super) fn has_spare_core(&self) -> bool {
        self.has_spare_core
    }

    pub(super) fn is_worthwhile(&self) -> bool {
        self.has_spare_core && self.prompt_sleeps_needed == 0
    }

    /// Returns how long the spin that begins now may last.
    pub(super) fn take_window(&mut self) -> Duration {
        self.opening_spins = self.opening_spins.saturating_sub(1);
        if self.opening_spins > 0 { OPENING_WINDOW } else { SPIN_WINDOW }
    }

    /// `token` is of the key that ended a wait, and `None` if a task did.
    fn is_in_conversation(&mut self, token: Option<u64>) -> bool {
        let is_recent = token.is_none() || self.recent.contains(&token);
        self.recent.rotate_right(1);
        self.recent[0] = token;
        is_recent
    }

    pub(super) fn record_spin(&mut self, found_work: bool, token: Option<u64>) {
        if !(found_work && self.is_in_conversation(token)) {
            self.penalty = (2 * self.penalty + WASTE_WEIGHT).min(LONGEST_PENALTY);
            self.prompt_sleeps_needed = self.penalty;
        } else if self.opening_spins == 0 {
            self.penalty = self.penalty.saturating_sub(1);
        }
    }

    pub(super) fn record_sleep(&mut self, slept: Duration, token: Option<u64>) {
        let (longest, opening_spins) = match token {
            Some(_) => (PROMPT_SLEEP, 0),
            None => (PROMPT_SLEEP + OPENING_WINDOW, OPENING_SPINS),
        };
        self.opening_spins = opening_spins;
        self.prompt_sleeps_needed = match slept < longest && self.is_in_conversation(token) {
            true => self.prompt_sleeps_needed.saturating_sub(1),
            false => self.prompt_sleeps_needed.max(WASTE_WEIGHT),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn micros(count: u64) -> Duration {
        Duration::from_micros(count)
    }

    /// Has `spin` wait for work that comes after `gap`. Returns whether it spun, and whether it slept.
    fn wait(
        spin: &mut AdaptiveSpin,
        gap: Duration,
        waking: Duration,
        token: Option<u64>,
    ) -> [bool; 2] {
        let spins = spin.is_worthwhile();
        let sleeps = !spins || gap > spin.take_window();
        if spins {
            spin.record_spin(!sleeps, token);
        }
        if sleeps {
            spin.record_sleep(gap + waking, token);
        }
        [spins, sleeps]
    }

    /// Returns how many of the waits, with work arriving after each gap from each peer in turn, began
    /// with a spin. With no peers, the work is tasks.
    fn spins(cores: usize, peers: u64, gaps_us: impl Iterator<Item = u64>) -> usize {
        let (mut spin, mut tokens) = (AdaptiveSpin::new(cores), (0..peers).cycle());
        gaps_us.filter(|&gap| wait(&mut spin, micros(gap), micros(10), tokens.next())[0]).count()
    }

    #[test]
    fn two_loops_that_are_slow_to_wake_come_to_spin_for_each_other() {
        let (mut loops, waking) = ([2, 2].map(AdaptiveSpin::new), micros(30));
        let mut other_slept = true;
        let slept = (0..1000).filter(|hop| {
            let gap = micros(1) + waking * u32::from(other_slept);
            other_slept = wait(&mut loops[hop % 2], gap, waking, None)[1];
            other_slept
        });
        assert!(slept.count() < 10);
    }

    #[test]
    fn tasks_that_come_slower_than_the_window_get_few_spins() {
        let mut random = fastrand::Rng::with_seed(1);
        assert!(spins(2, 0, std::iter::repeat_n(40, 100_000)) < 1000);
        assert!(spins(2, 0, std::iter::repeat_with(|| random.u64(..30)).take(100_000)) < 2000);
        assert_eq!(spins(2, 0, std::iter::repeat_n(100, 100_000)), 0);
    }

    #[test]
    fn spins_under_dense_traffic_from_a_few_peers_only() {
        let steady = |gap_us| std::iter::repeat_n(gap_us, 10_000);
        assert!(spins(2, 1, steady(5)) > 9_990);
        assert!(spins(2, 4, steady(5)) > 9_990);
        assert_eq!(spins(2, 100, steady(5)), 0);
        assert_eq!(spins(1, 1, steady(5)), 0);
        assert_eq!(spins(2, 1, steady(100)), 0);
        assert!(spins(2, 1, steady(22)) < 25);
        assert_eq!(spins(2, 1, [5, 5, 1000].into_iter().cycle().take(10_000)), 0);
    }
}
