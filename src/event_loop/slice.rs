//! Time slices: how long one piece of work may keep the others waiting.
//!
//! Work is a series of steps, such as frames or tasks, and asks between two of them whether to stop.
//! So it always gets one step. The clock is read after the first, and then as rarely as the steps so
//! far allow.

use std::cell::Cell;
use std::time::Duration;

use super::clock::{Time, nanos};
use super::context::Context;
use super::tasks::Lane;
use crate::sys::{Interest, socket};

/// The clock is read about this often in a slice.
const LOOKS_PER_SLICE: u64 = 4;

/// The most steps between two readings, and so the most by which work can overrun if its steps
/// suddenly get slow. At this many, the clock adds under a nanosecond to each.
const LONGEST_STRIDE: u32 = 64;

/// How much one reading can lengthen the stride: one quick step says little about the next.
const STRIDE_GROWTH: u32 = 16;

/// Work that keeps nobody waiting goes on for this many slices. The turn must still end, for its
/// caller and for the loop's figures.
const SLICES_ALONE: u32 = 10;

/// Whose slice it is. Its own pending work is no reason for it to stop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Worker {
    Lane(Lane),
    Socket,
    Flush,
}

#[derive(Clone, Copy)]
pub(crate) struct Slice {
    worker: Worker,
    length_ns: u64,
    /// [`Time::NEVER`] until the clock has been read for it.
    ends: Time,
    looked_at: Time,
    stride: u32,
    steps_to_look: u32,
}

impl Slice {
    /// One that begins when it is first asked whether it is spent.
    #[inline]
    pub(crate) fn new(worker: Worker, length: Duration) -> Slice {
        let (ends, looked_at) = (Time::NEVER, Time::default());
        Slice { worker, length_ns: nanos(length), ends, looked_at, stride: 1, steps_to_look: 1 }
    }

    #[inline]
    fn begin_at(&mut self, now: Time) {
        (self.looked_at, self.ends) = (now, Time(now.0.saturating_add(self.length_ns)));
    }

    /// Counts a step, unless it is time to ask the loop whether the slice is spent.
    #[inline]
    #[cfg(feature = "async")]
    pub(crate) fn pass_step(&mut self) -> bool {
        let passes = self.steps_to_look > 1;
        self.steps_to_look -= u32::from(passes);
        passes
    }

    /// Returns how many steps may run before it is next asked whether it is spent.
    #[inline]
    pub(super) fn take_stride(&mut self) -> usize {
        std::mem::replace(&mut self.steps_to_look, 1) as usize
    }
}

/// What all the slices of a loop share.
pub(super) struct Meter {
    length_ns: u64,
    /// Counts steps, so that equal counts mean the same callback. It wraps.
    step: Cell<u32>,
    /// The clock's last reading, and the step that it came before.
    looked_at: Cell<Time>,
    step_looked_before: Cell<u32>,
    /// Whether this turn has several ready keys.
    is_crowded: bool,
}

impl Meter {
    pub(super) fn new(length: Duration) -> Meter {
        let (step, looked_at) = Default::default();
        Meter {
            length_ns: nanos(length),
            step,
            looked_at,
            step_looked_before: Cell::new(1),
            is_crowded: false,
        }
    }

    #[inline]
    pub(super) fn begin_turn(&mut self, now: Time, ready_keys: usize) {
        self.count_step();
        self.record_look(now);
        self.is_crowded = ready_keys > 1;
    }

    #[inline]
    pub(super) fn count_step(&self) {
        self.step.set(self.step.get().wrapping_add(1));
    }

    #[inline]
    fn record_look(&self, now: Time) {
        self.looked_at.set(now);
        self.step_looked_before.set(self.step.get());
    }
}

impl<S> Context<S> {
    #[inline]
    pub(crate) fn slice_length(&self) -> Duration {
        Duration::from_nanos(self.meter.length_ns)
    }

    /// Differs from one callback to the next.
    #[inline]
    pub(crate) fn step(&self) -> u32 {
        self.meter.step.get()
    }

    /// Reads the clock, so that a slice which begins next is timed from its first step.
    #[inline]
    pub(crate) fn read_clock(&self) -> Time {
        let now = self.clock.now();
        self.meter.record_look(now);
        now
    }

    /// Unless the clock has just been read, the slice's first step is free. So the usual work, which
    /// has only one step, never reads the clock.
    #[inline]
    pub(crate) fn begin_slice(&self, worker: Worker) -> Slice {
        self.begin_own_slice(Slice {
            length_ns: self.meter.length_ns,
            ..Slice::new(worker, Duration::ZERO)
        })
    }

    /// Like [`begin_slice`](Self::begin_slice), for one of another length.
    #[inline]
    pub(crate) fn begin_own_slice(&self, mut slice: Slice) -> Slice {
        let meter = &self.meter;
        if meter.step_looked_before.get() == meter.step.get() {
            slice.begin_at(meter.looked_at.get());
        }
        meter.count_step();
        slice
    }

    /// Called between two steps. Returns whether the slice is spent.
    #[inline(always)]
    fn is_spent(&self, slice: &mut Slice) -> bool {
        self.meter.count_step();
        self.is_due_to_look(slice) && self.look(slice)
    }

    /// Called between two steps. Returns whether to stop, because the slice is spent and other work
    /// is waiting.
    #[inline(always)]
    pub(crate) fn must_yield(&self, slice: &mut Slice) -> bool {
        self.is_spent(slice) && !self.renew_if_alone(slice)
    }

    /// For a slice that begins now, inside a callback.
    pub(crate) fn begin_slice_within_step(&self) -> Slice {
        let mut slice = Slice::new(Worker::Socket, self.slice_length());
        slice.begin_at(self.clock.now());
        slice
    }

    /// Like [`must_yield`](Self::must_yield), from inside a callback.
    #[inline]
    pub(crate) fn must_yield_within_step(&self, slice: &mut Slice) -> bool {
        if !self.is_due_to_look(slice) {
            return false;
        }
        let is_spent = self.look(slice);
        // The step goes on, so this reading is not when the next one begins.
        self.meter.step_looked_before.set(self.step().wrapping_sub(1));
        is_spent && !self.renew_if_alone(slice)
    }

    #[inline(always)]
    fn is_due_to_look(&self, slice: &mut Slice) -> bool {
        slice.steps_to_look -= 1;
        // A slice within this one's step may have read the clock.
        slice.steps_to_look == 0 || self.meter.looked_at.get() >= slice.ends
    }

    /// Reads the clock, and sets the stride to the next reading. Returns whether the slice is spent.
    fn look(&self, slice: &mut Slice) -> bool {
        let has_begun = slice.ends != Time::NEVER;
        // Timing from the loop's last reading can only overestimate the first step.
        let before = if has_begun { slice.looked_at } else { self.meter.looked_at.get() };
        let now = self.read_clock();
        let steps = u64::from(slice.stride - slice.steps_to_look);
        let (usual_gap, time_left) =
            (self.meter.length_ns / LOOKS_PER_SLICE, slice.ends.0.saturating_sub(now.0));
        let gap = if time_left > 0 { usual_gap.min(time_left) } else { usual_gap };
        let fitting = (steps * gap).div_ceil(now.0.saturating_sub(before.0).max(1));
        let longest = (slice.stride * STRIDE_GROWTH).min(LONGEST_STRIDE);
        slice.stride = fitting.clamp(1, longest.into()) as u32;
        (slice.steps_to_look, slice.looked_at) = (slice.stride, now);
        if !has_begun {
            slice.begin_at(now);
        }
        now >= slice.ends
    }

    #[inline(never)]
    fn renew_if_alone(&self, slice: &mut Slice) -> bool {
        let (now, worker) = (slice.looked_at, slice.worker);
        let own_work = match worker {
            Worker::Lane(_) => 0,
            Worker::Socket => 1,
            Worker::Flush => usize::MAX,
        };
        let is_waiting = |lane| worker != Worker::Lane(lane) && self.has_work_in(lane, now);
        let has_rival = self.meter.is_crowded
            || now >= self.turn_began() + self.slice_length() * SLICES_ALONE
            || !self.backlog.is_empty()
            || Lane::ALL.into_iter().any(is_waiting)
            || self.upper.hooks().is_some_and(|hooks| hooks.work_count(self) > own_work)
            || self.selector_may_have_news();
        if !has_rival {
            slice.ends = now + self.slice_length();
        }
        !has_rival
    }

    /// Polls the selector's descriptor without collecting events, since the turn's keys are still in use.
    fn selector_may_have_news(&self) -> bool {
        let selector = self.poller.selector();
        selector.has_queued_changes()
            || selector.fd().is_none_or(|fd| socket::is_ready(&fd, Interest::READ))
    }
}
