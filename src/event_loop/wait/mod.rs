//! The first step of a turn: poll, spin or block, until there is something to do.
//!
//! The loop blocks only after it has told producers so, and has then found its queues empty.

mod doorbell;
mod head_start;
mod rebuild;
mod spinning;
mod strategy;

use std::io;
use std::time::Duration;

use self::head_start::HeadStart;
pub(super) use self::rebuild::Poller;
use self::spinning::AdaptiveSpin;
pub use self::strategy::{Select, SelectStrategy};
use super::clock::Time;
use super::context::Context;
use super::tasks::TaskCounts;
use crate::spin::spin_while;
use crate::sys::{self, ReadyKeys, Wait};

/// How long the loop leaves a busy queue alone. Looking again at once would pull its cache lines
/// from the producer for every task, which costs a tenth of the rate between near cores and far more
/// between distant ones.
const STAY_OFF_QUEUE: Duration = Duration::from_micros(1);

/// A batch this large has already spread the cost of those cache lines.
const AMPLE_BATCH: usize = 512;

pub(super) struct Waiter {
    strategy: Box<dyn SelectStrategy>,
    spin: AdaptiveSpin,
    head_start: HeadStart,
    queue_is_busy: bool,
}

impl Waiter {
    pub(super) fn new(strategy: Box<dyn SelectStrategy>) -> Waiter {
        let spin = AdaptiveSpin::new(sys::thread::usable_cores());
        Waiter { strategy, spin, head_start: HeadStart::default(), queue_is_busy: false }
    }

    pub(super) fn record_tasks(&mut self, ran: TaskCounts) {
        self.queue_is_busy = (2..AMPLE_BATCH).contains(&(ran.from_other_threads + ran.others));
    }

    /// Fills `keys`, waiting from `now` until `limit` at the latest. Returns when the wait ended.
    #[inline]
    pub(super) fn wait<S>(
        &mut self,
        cx: &mut Context<S>,
        keys: &mut ReadyKeys,
        now: Time,
        limit: Time,
    ) -> io::Result<Time> {
        keys.clear();
        cx.mend_selector();
        if std::mem::take(&mut self.queue_is_busy) {
            spin_while(STAY_OFF_QUEUE, || true);
        }
        let (has_work, skips_spin) = (cx.has_work(), cx.take_spin_hint());
        let select = self.strategy.select(has_work);
        let deadline = if has_work { now } else { cx.next_deadline().min(limit) };
        match select {
            Select::Skip => Ok(now),
            Select::Poll => poll(cx, keys),
            _ if deadline <= now => poll(cx, keys),
            Select::BusyWait => Ok(spin(cx, keys, deadline)?.0),
            Select::SpinThenBlock if self.spin.is_worthwhile() && !skips_spin => {
                let (now, found_work) =
                    spin(cx, keys, deadline.min(now + self.spin.take_window()))?;
                if found_work || now < deadline {
                    self.spin.record_spin(found_work, first_token(keys));
                }
                if found_work || now >= deadline {
                    Ok(now)
                } else {
                    self.block_punctually(cx, keys, now, deadline)
                }
            }
            Select::SpinThenBlock => self.block_punctually(cx, keys, now, deadline),
            Select::Block => self.block(cx, keys, now, deadline),
        }
    }

    #[inline]
    fn block_punctually<S>(
        &mut self,
        cx: &mut Context<S>,
        keys: &mut ReadyKeys,
        now: Time,
        deadline: Time,
    ) -> io::Result<Time> {
        let alarm = self.head_start.alarm(now, deadline);
        let woke = self.block(cx, keys, now, alarm)?;
        if woke < alarm || !self.spin.has_spare_core() {
            return Ok(woke);
        }
        self.head_start.record_waking(woke.since(alarm));
        if woke >= deadline || keys.names_a_descriptor() {
            return Ok(woke);
        }
        keys.clear();
        Ok(spin(cx, keys, deadline)?.0)
    }

    fn block<S>(
        &mut self,
        cx: &mut Context<S>,
        keys: &mut ReadyKeys,
        now: Time,
        deadline: Time,
    ) -> io::Result<Time> {
        if !cx.announce_sleep(deadline) {
            return poll(cx, keys);
        }
        let wait = match deadline {
            Time::NEVER => Wait::Forever,
            deadline => Wait::Until(cx.clock.instant_of(deadline)),
        };
        let result = cx.poller.selector_mut().wait(keys, wait);
        let (was_woken, woke) = (cx.announce_awake(), cx.clock.now());
        let token = (!was_woken).then(|| first_token(keys).unwrap_or(ReadyKeys::WAKE));
        self.spin.record_sleep(woke.since(now), token);
        let had_cause = keys.has_news() || was_woken || woke >= deadline || result.is_err();
        cx.check_wait(result)?;
        cx.record_return(had_cause);
        Ok(woke)
    }
}

fn first_token(keys: &ReadyKeys) -> Option<u64> {
    keys.iter().next().map(|(token, _)| token)
}

#[inline]
fn poll<S>(cx: &mut Context<S>, keys: &mut ReadyKeys) -> io::Result<Time> {
    let result = cx.poller.selector_mut().wait(keys, Wait::Poll);
    cx.check_wait(result)?;
    Ok(cx.clock.now())
}

/// Polls until `deadline`. Returns the time, and whether work came. Producers see the loop as
/// awake, so they make no system call.
fn spin<S>(cx: &mut Context<S>, keys: &mut ReadyKeys, deadline: Time) -> io::Result<(Time, bool)> {
    loop {
        let now = poll(cx, keys)?;
        let found_work = keys.has_news() || cx.handle.0.inbox.has_work();
        if found_work || now >= deadline {
            return Ok((now, found_work));
        }
    }
}

impl<S> Context<S> {
    /// Tells producers that the loop sleeps until `deadline`. Returns `false`, staying awake, if a
    /// task has slipped in.
    pub(super) fn announce_sleep(&mut self, deadline: Time) -> bool {
        let inbox = &self.handle.0.inbox;
        inbox.announce_sleep(deadline);
        if inbox.has_work() {
            self.announce_awake();
            return false;
        }
        self.shrink_tables();
        true
    }

    /// Returns whether another thread ended the sleep.
    pub(super) fn announce_awake(&self) -> bool {
        let was_woken = self.handle.0.inbox.announce_awake();
        self.handle.0.metrics.wakeups.add(was_woken.into());
        was_woken
    }
}
