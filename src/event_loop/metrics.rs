//! What a loop publishes about itself. Only the loop writes most of it, so plain stores are enough.

use std::sync::atomic::AtomicU8;
use std::time::Duration;

use super::clock::{Time, nanos};
use crate::sync::{AtomicU64, Ordering::Relaxed};

/// What a loop is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Blocked or spinning, or not running at all.
    Waiting,
    /// Calling the handlers of ready descriptors.
    Io,
    /// Running timers and tasks.
    Tasks,
    /// Sending what was written, and delivering channel notices.
    Flush,
}

/// A loop's figures at one moment, from [`LoopHandle::snapshot`](super::LoopHandle::snapshot).
///
/// Totals are as of the end of the last turn. The fields are read one by one, so they may straddle
/// a turn.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// What it is doing now.
    pub phase: Phase,
    /// How long the current turn has been at work: large for a stuck loop, zero while it waits.
    pub busy_for: Duration,
    /// The share of about the last tenth of a second that it has spent at work, from 0 to 1.
    pub load: f32,
    /// Tasks waiting to run.
    pub pending_tasks: usize,
    /// Open channels and datagram sockets.
    pub channels: usize,
    /// Bytes of output queued on its channels.
    pub queued_output: usize,
    /// Bytes that its channels hold against the [`memory_budget`](crate::LoopOptions::memory_budget).
    pub held_memory: usize,
    /// Pending timers, its channels' among them.
    pub timers: usize,
    /// Turns completed.
    pub turns: u64,
    /// Sleeps that another thread ended.
    pub wakeups: u64,
    /// Time spent on ready descriptors and on flushing.
    pub io_time: Duration,
    /// Time spent on timers and tasks.
    pub task_time: Duration,
    /// Time spent blocked or spinning.
    pub idle_time: Duration,
    /// How long the timers that ran last had been due.
    pub timer_lag: Duration,
    /// The longest turn so far, not counting its wait.
    pub longest_turn: Duration,
    /// Panics in user code.
    pub panics: u64,
    /// Tasks refused.
    pub rejections: u64,
    /// Times that the selector was replaced.
    pub rebuilds: u64,
    /// Channels cut, and datagram queues dropped, to keep within the memory budget.
    pub shed_for_memory: u64,
    /// Silent channels cut to free a descriptor for a new connection.
    pub shed_for_descriptors: u64,
    /// Jobs of closed channels that were dropped before they ran.
    pub shed_jobs: u64,
    /// New connections that went to another loop because this one was taking none.
    pub passed_over: u64,
    /// Channels that [rebalancing](crate::Server::rebalance) has moved away.
    pub rebalanced: u64,
    /// Bytes read from its channels and datagram sockets.
    pub bytes_received: u64,
    /// Bytes that the kernel has taken from them to send.
    pub bytes_sent: u64,
    /// Connections that a listener has given it.
    pub accepted: u64,
    /// Connections that it has turned away for [`accept_if`](crate::Server::accept_if).
    pub refused: u64,
    /// Channels that have failed on it.
    pub failures: Failures,
}

/// How many channels have closed as [`Failed`](crate::CloseReason::Failed), by the kind of error. Each is
/// counted once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failures {
    /// A connect was refused, timed out or could not be begun.
    pub connect: u64,
    /// The peer reset the connection, or could no longer be reached.
    pub reset: u64,
    /// A timeout passed.
    pub timeout: u64,
    /// A codec, a layer or the handler refused the input, or it ended too soon.
    pub bad_input: u64,
    /// The channel was over a limit, or was shed.
    pub limit: u64,
    /// The other side of its relay failed or left.
    pub relay: u64,
    /// Anything else, such as a handler's own error or a panic.
    pub other: u64,
}

/// In the order of [`Failures`].
#[derive(Clone, Copy)]
pub(crate) enum FailureKind {
    Connect,
    Reset,
    Timeout,
    BadInput,
    Limit,
    Relay,
    Other,
}

/// The load is taken over between one and two of these.
pub(crate) const LOAD_WINDOW: Duration = Duration::from_millis(50);

/// A figure that only the loop's thread writes.
#[derive(Default)]
pub(crate) struct Figure(AtomicU64);

impl Figure {
    #[inline]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// How long the loop had worked by some time.
#[derive(Default)]
struct WorkMark {
    at: Figure,
    worked_ns: Figure,
}

#[derive(Default)]
pub(crate) struct Metrics {
    phase: AtomicU8,
    busy_since: Figure,
    pub(super) local_tasks: Figure,
    pub(super) timers: Figure,
    pub(crate) queued_output: Figure,
    turns: Figure,
    pub(super) wakeups: Figure,
    io_ns: Figure,
    task_ns: Figure,
    idle_ns: Figure,
    /// The start of the last window, and of this one.
    marks: [WorkMark; 2],
    pub(super) timer_lag_ns: Figure,
    longest_turn_ns: Figure,
    pub(super) panics: Figure,
    pub(super) rebuilds: Figure,
    pub(crate) channels: Figure,
    pub(crate) held_memory: Figure,
    pub(super) shed_for_memory: Figure,
    pub(super) shed_for_descriptors: Figure,
    pub(super) shed_jobs: Figure,
    pub(super) rejections: AtomicU64,
    pub(crate) passed_over: AtomicU64,
    pub(crate) rebalanced: Figure,
    pub(crate) bytes_received: Figure,
    pub(crate) bytes_sent: Figure,
    pub(crate) accepted: Figure,
    pub(crate) refused: Figure,
    failures: [Figure; 7],
    /// Until when it takes no more rebalanced channels, as its load does not reflect the last ones yet.
    claimed_until: AtomicU64,
}

/// The clock's readings between the phases of one turn.
#[derive(Clone, Copy)]
pub(super) struct TurnTimes {
    pub(super) wait_began: Time,
    pub(super) woke: Time,
    /// When tasks began and ended, if there were any.
    pub(super) tasks: Option<(Time, Time)>,
    pub(super) ended: Time,
}

impl TurnTimes {
    pub(super) fn busy(&self) -> Duration {
        self.ended.since(self.woke)
    }

    #[inline]
    pub(super) fn task_time(&self) -> Duration {
        self.tasks.map_or(Duration::ZERO, |(began, ended)| ended.since(began))
    }

    pub(super) fn slowest_phase(&self) -> &'static str {
        let Some((began, ended)) = self.tasks else { return "I/O" };
        let io = (began.since(self.woke), "I/O");
        io.max((ended.since(began), "tasks")).max((self.ended.since(ended), "flush")).1
    }
}

impl Metrics {
    #[inline]
    pub(super) fn enter(&self, phase: Phase) {
        self.phase.store(phase as u8, Relaxed);
    }

    #[inline]
    pub(super) fn begin_turn(&self, now: Time) {
        self.busy_since.set(now.0);
        self.enter(Phase::Io);
    }

    #[inline]
    pub(super) fn end_turn(&self, times: &TurnTimes) {
        let busy_ns = times.ended.0.saturating_sub(times.woke.0);
        let task_ns = nanos(times.task_time());
        if times.woke >= Time(self.marks[1].at.get()) + LOAD_WINDOW {
            self.begin_window(times.woke);
        }
        self.idle_ns.add(times.woke.0.saturating_sub(times.wait_began.0));
        self.task_ns.add(task_ns);
        self.io_ns.add(busy_ns.saturating_sub(task_ns));
        self.longest_turn_ns.set(self.longest_turn_ns.get().max(busy_ns));
        self.turns.add(1);
        self.enter(Phase::Waiting);
    }

    fn worked_ns(&self) -> u64 {
        self.io_ns.get() + self.task_ns.get()
    }

    #[cold]
    fn begin_window(&self, now: Time) {
        let [last, this] = &self.marks;
        // A window that a long sleep or a long turn has stretched is scaled back, keeping its load.
        let (length, worked) = (now.0 - this.at.get(), self.worked_ns() - this.worked_ns.get());
        let scale = nanos(LOAD_WINDOW) as f64 / length as f64;
        last.at.set(now.0 - nanos(LOAD_WINDOW));
        last.worked_ns.set(self.worked_ns() - (worked as f64 * scale) as u64);
        this.at.set(now.0);
        this.worked_ns.set(self.worked_ns());
    }

    pub(super) fn load(&self, now: Time) -> f32 {
        let since = &self.marks[0];
        let worked =
            self.worked_ns().saturating_sub(since.worked_ns.get()) + nanos(self.activity(now).1);
        let window = now.since(Time(since.at.get())).max(LOAD_WINDOW);
        (worked as f32 / nanos(window) as f32).min(1.0)
    }

    pub(crate) fn count_failure(&self, kind: FailureKind) {
        self.failures[kind as usize].add(1);
    }

    /// Returns whether no other loop has claimed it lately.
    pub(crate) fn claim(&self, now: Time) -> bool {
        let claim = |until| (until <= now.0).then_some((now + 2 * LOAD_WINDOW).0);
        self.claimed_until.fetch_update(Relaxed, Relaxed, claim).is_ok()
    }

    /// What the loop is doing, and for how long its turn has been at work.
    pub(super) fn activity(&self, now: Time) -> (Phase, Duration) {
        let phases = [Phase::Waiting, Phase::Io, Phase::Tasks, Phase::Flush];
        let phase = phases[usize::from(self.phase.load(Relaxed))];
        let busy_since = if phase == Phase::Waiting { now } else { Time(self.busy_since.get()) };
        (phase, now.since(busy_since))
    }

    pub(super) fn snapshot(&self, now: Time, queued_tasks: usize) -> Snapshot {
        let (phase, busy_for) = self.activity(now);
        let duration = |figure: &Figure| Duration::from_nanos(figure.get());
        let [connect, reset, timeout, bad_input, limit, relay, other] =
            self.failures.each_ref().map(Figure::get);
        Snapshot {
            phase,
            busy_for,
            load: self.load(now),
            pending_tasks: queued_tasks + self.local_tasks.get() as usize,
            channels: self.channels.get() as usize,
            queued_output: self.queued_output.get() as usize,
            timers: self.timers.get() as usize,
            turns: self.turns.get(),
            wakeups: self.wakeups.get(),
            io_time: duration(&self.io_ns),
            task_time: duration(&self.task_ns),
            idle_time: duration(&self.idle_ns),
            timer_lag: duration(&self.timer_lag_ns),
            longest_turn: duration(&self.longest_turn_ns),
            panics: self.panics.get(),
            rejections: self.rejections.load(Relaxed),
            rebuilds: self.rebuilds.get(),
            held_memory: self.held_memory.get() as usize,
            shed_for_memory: self.shed_for_memory.get(),
            shed_for_descriptors: self.shed_for_descriptors.get(),
            shed_jobs: self.shed_jobs.get(),
            rebalanced: self.rebalanced.get(),
            passed_over: self.passed_over.load(Relaxed),
            bytes_received: self.bytes_received.get(),
            bytes_sent: self.bytes_sent.get(),
            accepted: self.accepted.get(),
            refused: self.refused.get(),
            failures: Failures { connect, reset, timeout, bad_input, limit, relay, other },
        }
    }
}
