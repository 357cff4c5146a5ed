//! The settings of one loop.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::commons::Commons;
use super::offload::Pools;
use super::tasks::{Queue, TaskQueue, Unbounded, WhenFull};
use super::wait::{Select, SelectStrategy};
use crate::error::invalid;
use crate::sys::{Selector, SystemSelector, memory};

/// The default queue takes 4 KiB until it first fills, and then 512 KiB.
const FIRST_PENDING_TASKS: usize = 64;
const DEFAULT_PENDING_TASKS: usize = 8192;
/// Large, because the loop cannot wait for room in its own queue, and one callback may queue a task
/// per channel.
const DEFAULT_LOCAL_TASKS: usize = 1 << 20;
/// A bounded queue takes all its memory at once, and this many slots are 1 GiB.
const MOST_PENDING_TASKS: usize = 1 << 24;

/// The budget is one of this many shares of the process's memory. The others are for the program, the
/// allocator's slack, and the kernel's socket buffers, which a cgroup counts too.
const DEFAULT_MEMORY_SHARES: usize = 6;

type Maker<T> = Arc<dyn Fn() -> T + Send + Sync>;
pub(super) type SelectorProvider = Maker<io::Result<Box<dyn Selector>>>;

/// The settings of a loop, for [`EventLoop::with_options`](super::EventLoop::with_options) or for
/// each loop of a group. They are checked when the loop is built.
///
/// ```
/// use netloop::{EventLoop, LoopOptions, Select, WhenFull};
///
/// let options = LoopOptions::new()
///     .max_pending_tasks(1024)
///     .when_full(WhenFull::Reject)
///     .select_strategy(Select::Block);
/// let event_loop = EventLoop::with_options((), options)?;
/// # std::io::Result::Ok(())
/// ```
#[must_use]
pub struct LoopOptions<S: 'static = ()> {
    pub(super) io_ratio: u8,
    pub(super) time_slice: Duration,
    max_pending_tasks: Option<usize>,
    task_queue: Option<Maker<Box<dyn TaskQueue<S>>>>,
    pub(super) when_full: WhenFull<S>,
    pub(super) selector: SelectorProvider,
    pub(super) select_strategy: Maker<Box<dyn SelectStrategy>>,
    pub(super) rebuild_threshold: u32,
    pub(super) slow_turn: Duration,
    pub(super) slow_callback: Option<Duration>,
    pub(super) stop_on_panic: bool,
    offload_threads: usize,
    max_pending_offloads: usize,
    pub(super) output_budget: usize,
    memory_budget: Option<usize>,
}

impl<S> LoopOptions<S> {
    /// Returns the defaults.
    pub fn new() -> LoopOptions<S> {
        LoopOptions {
            io_ratio: 50,
            time_slice: Duration::from_micros(80),
            max_pending_tasks: None,
            task_queue: None,
            when_full: WhenFull::Wait,
            selector: Arc::new(|| Ok(Box::new(SystemSelector::new()?))),
            select_strategy: Arc::new(|| Box::new(Select::SpinThenBlock)),
            rebuild_threshold: 512,
            slow_turn: Duration::from_millis(100),
            slow_callback: None,
            stop_on_panic: false,
            offload_threads: 16,
            max_pending_offloads: 8192,
            output_budget: usize::MAX,
            memory_budget: None,
        }
    }

    /// Sets the share of a busy loop's time that goes to I/O and not to tasks, from 1 to 100 (default
    /// 50).
    ///
    /// It holds over many [slices](Self::time_slice), while both want more. As in Netty, 100 turns the
    /// balancing off: every task that was waiting runs.
    pub fn io_ratio(mut self, percent: u8) -> Self {
        self.io_ratio = percent;
        self
    }

    /// Sets how long one channel, producer or queue of tasks may keep the rest of the loop waiting,
    /// from 1 µs to 1 s (default 80 µs). A callback is never interrupted, so it can overrun this.
    pub fn time_slice(mut self, length: Duration) -> Self {
        self.time_slice = length;
        self
    }

    /// Bounds the tasks waiting from other threads (default about 8,192) and, separately, those from
    /// the loop's own (default 1,048,576). From 16 to 16,777,216. Unlike the default queue, which
    /// starts small, this one takes its 64 bytes a task at once.
    pub fn max_pending_tasks(mut self, count: usize) -> Self {
        (self.max_pending_tasks, self.task_queue) = (Some(count), None);
        self
    }

    /// Lets any number of tasks wait.
    pub fn unbounded_tasks(mut self) -> Self {
        self = self.task_queue(Unbounded::new);
        self.max_pending_tasks = Some(usize::MAX);
        self
    }

    /// Gives each loop a queue made by `make`, for tasks from other threads.
    pub fn task_queue<Q: TaskQueue<S>>(
        mut self,
        make: impl Fn() -> Q + Send + Sync + 'static,
    ) -> Self {
        self.task_queue = Some(Arc::new(move || Box::new(make())));
        self
    }

    /// Sets what happens to a task that finds the queue full.
    pub fn when_full(mut self, policy: WhenFull<S>) -> Self {
        self.when_full = policy;
        self
    }

    /// Has `provider` open each loop's selector, and each replacement for one.
    pub fn selector<T: Selector>(
        mut self,
        provider: impl Fn() -> io::Result<T> + Send + Sync + 'static,
    ) -> Self {
        self.selector = Arc::new(move || Ok(Box::new(provider()?)));
        self
    }

    /// Gives each loop a clone of `strategy` to choose how it waits. A [`Select`] is a strategy
    /// that always chooses itself; the default is [`Select::SpinThenBlock`].
    pub fn select_strategy(mut self, strategy: impl SelectStrategy + Clone + Sync) -> Self {
        self.select_strategy = Arc::new(move || Box::new(strategy.clone()));
        self
    }

    /// Replaces the selector after this many waits in a row have ended early with nothing to
    /// report (default 512; 0 for never).
    pub fn rebuild_threshold(mut self, empty_returns: u32) -> Self {
        self.rebuild_threshold = empty_returns;
        self
    }

    /// Logs a warning, at most one a second, for a turn longer than this (default 100 ms;
    /// `Duration::MAX` for never).
    pub fn warn_slow_turn(mut self, threshold: Duration) -> Self {
        self.slow_turn = threshold;
        self
    }

    /// Times every callback, and logs the handler's type or the task's origin for one longer than
    /// this. It is off by default, as it reads the clock twice for each.
    pub fn warn_slow_callback(mut self, threshold: Duration) -> Self {
        self.slow_callback = Some(threshold);
        self
    }

    /// Makes a panic in user code stop the loop and its whole group. By default the panic is logged
    /// and closes only the channel whose code raised it.
    pub fn stop_on_panic(mut self, stop: bool) -> Self {
        self.stop_on_panic = stop;
        self
    }

    /// Bounds the threads (default 16) and the waiting jobs (default 8,192) of the pool behind
    /// [`Context::offload`](super::Context::offload). The loops of a group share one pool.
    pub fn offload_pool(mut self, threads: usize, max_pending: usize) -> Self {
        (self.offload_threads, self.max_pending_offloads) = (threads, max_pending);
        self
    }

    /// Bounds the memory that all the channels and datagram sockets of the group, or of a lone loop,
    /// hold in unfinished input and unsent output. Past it, those that have held the most for the
    /// longest are cut, with [`Error::OverBudget`](crate::Error::OverBudget).
    ///
    /// The default is a sixth of what the process may use: the least of the physical memory, its
    /// cgroup's limit and its resource limits.
    pub fn memory_budget(mut self, bytes: usize) -> Self {
        self.memory_budget = Some(bytes);
        self
    }

    /// Bounds the output queued on all of one loop's channels together (default: no bound but the
    /// [`memory_budget`](Self::memory_budget)). Past it, a write fails on any channel that already has
    /// output waiting for its peer, however well that peer behaves.
    pub fn output_budget(mut self, bytes: usize) -> Self {
        self.output_budget = bytes;
        self
    }

    pub(super) fn check(&self) -> io::Result<()> {
        check_io_ratio(self.io_ratio)?;
        if !(Duration::from_micros(1)..=Duration::from_secs(1)).contains(&self.time_slice) {
            let length = self.time_slice;
            return Err(invalid(format!("time_slice must be from 1 µs to 1 s, not {length:?}")));
        }
        if let (Some(count), None) = (self.max_pending_tasks, &self.task_queue)
            && !(16..=MOST_PENDING_TASKS).contains(&count)
        {
            return Err(invalid(format!(
                "max_pending_tasks must be from 16 to {MOST_PENDING_TASKS}, not {count}"
            )));
        }
        if self.memory_budget == Some(0) {
            return Err(invalid("memory_budget must be at least 1; `usize::MAX` turns it off"));
        }
        if self.offload_threads == 0 || self.max_pending_offloads == 0 {
            return Err(invalid("offload_pool needs at least one thread and one pending job"));
        }
        Ok(())
    }

    pub(super) fn make_queue(&self) -> Queue<S> {
        match (&self.task_queue, self.max_pending_tasks) {
            (Some(make), _) => Queue::Other(make()),
            (None, Some(count)) => Queue::bounded(count, count),
            (None, None) => Queue::bounded(FIRST_PENDING_TASKS, DEFAULT_PENDING_TASKS),
        }
    }

    pub(super) fn make_commons(&self, loops: usize) -> Arc<Commons> {
        let pools = Pools::new(self.offload_threads, self.max_pending_offloads);
        let budget = self.memory_budget.unwrap_or_else(|| memory::usable() / DEFAULT_MEMORY_SHARES);
        Commons::new(pools, loops, budget)
    }

    pub(super) fn max_local_tasks(&self) -> usize {
        self.max_pending_tasks.unwrap_or(DEFAULT_LOCAL_TASKS)
    }
}

pub(super) fn check_io_ratio(percent: u8) -> io::Result<()> {
    match percent {
        1..=100 => Ok(()),
        _ => Err(invalid(format!("io_ratio must be from 1 to 100, not {percent}"))),
    }
}

impl<S> Default for LoopOptions<S> {
    fn default() -> Self {
        LoopOptions::new()
    }
}

impl<S> Clone for LoopOptions<S> {
    fn clone(&self) -> Self {
        LoopOptions {
            task_queue: self.task_queue.clone(),
            when_full: self.when_full.clone(),
            selector: Arc::clone(&self.selector),
            select_strategy: Arc::clone(&self.select_strategy),
            ..*self
        }
    }
}

impl<S> fmt::Debug for LoopOptions<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoopOptions")
            .field("io_ratio", &self.io_ratio)
            .field("max_pending_tasks", &self.max_pending_tasks)
            .field("when_full", &self.when_full)
            .finish_non_exhaustive()
    }
}
