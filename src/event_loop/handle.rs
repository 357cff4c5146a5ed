//! The part of a loop that other threads reach. Each part adds its own methods to the handle.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::task::Waker;
use std::{fmt, io};

use crossbeam_utils::CachePadded;

use super::clock::Clock;
use super::life::SharedLife;
use super::metrics::{Metrics, Snapshot};
use super::options::{LoopOptions, check_io_ratio};
use super::tasks::{Inbox, Start};
use crate::current::{self, LoopId};
use crate::promise::Promise;
use crate::sync::Ordering;

pub(super) struct Shared<S: 'static> {
    pub(super) inbox: Inbox<S>,
    pub(super) life: SharedLife,
    pub(super) metrics: CachePadded<Metrics>,
    pub(super) id: LoopId,
    pub(super) index: usize,
    pub(super) name: String,
    pub(super) clock: Clock,
    io_ratio: AtomicU8,
}

impl<S> Shared<S> {
    pub(super) fn new(
        options: &LoopOptions<S>,
        (index, name): (usize, String),
        clock: Clock,
        waker: Waker,
        starter: Option<Box<dyn Start>>,
    ) -> Shared<S> {
        let id = LoopId::next();
        Shared {
            life: SharedLife::new(starter.is_none()),
            inbox: Inbox::new(id, options.make_queue(), options.when_full.clone(), waker, starter),
            metrics: CachePadded::default(),
            id,
            index,
            name,
            clock,
            io_ratio: AtomicU8::new(options.io_ratio),
        }
    }
}

/// A loop, as any thread may use it. Clones are cheap, and may outlive the loop.
///
/// A task that is accepted runs exactly once, on this loop, in the order in which its thread
/// submitted it. One that is refused is handed back.
///
/// ```
/// let mut event_loop = netloop::EventLoop::new(0)?;
/// let handle = event_loop.loop_handle().clone();
/// std::thread::spawn(move || {
///     handle.execute(|_, count| *count += 1)?;
///     assert_eq!(handle.submit(|_, count| *count).wait()?, 1);
///     handle.shutdown_now().wait()
/// });
/// event_loop.run()?;
/// assert_eq!(*event_loop.state(), 1);
/// # std::io::Result::Ok(())
/// ```
pub struct LoopHandle<S: 'static = ()>(pub(super) Arc<Shared<S>>);

impl<S> LoopHandle<S> {
    /// Returns the loop that the calling thread is running, if there is one with this state type.
    pub fn current() -> Option<LoopHandle<S>> {
        current::running()?.downcast().ok().map(LoopHandle)
    }

    /// Returns whether the calling thread is the loop's own.
    pub fn in_event_loop(&self) -> bool {
        current::owns(self.0.id)
    }

    /// Returns the loop's position in its group, or 0 outside one.
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// Starts the loop's thread now, and not with its first work.
    ///
    /// # Errors
    ///
    /// The thread cannot start, which a later call may get past, or the loop has shut down.
    pub fn start(&self) -> io::Result<()> {
        self.0.inbox.start()
    }

    /// Changes [`LoopOptions::io_ratio`], from the next turn on.
    pub fn set_io_ratio(&self, percent: u8) -> io::Result<()> {
        check_io_ratio(percent)?;
        self.0.io_ratio.store(percent, Ordering::Relaxed);
        Ok(())
    }

    /// Returns the loop's `io_ratio`.
    pub fn io_ratio(&self) -> u8 {
        self.0.io_ratio.load(Ordering::Relaxed)
    }

    /// Moves every registration to a new selector. On failure the old one stays. The request travels
    /// as a task does.
    pub fn rebuild_selector(&self) -> Promise<()> {
        let (promise, resolver) = Promise::new(Some(self.0.id));
        let queued = self.execute(|cx, _| {
            if resolver.begin() {
                resolver.resolve(cx.rebuild_selector());
            }
        });
        promise.unless_refused(queued)
    }

    /// Returns the loop's figures. It takes no lock, so it works while the loop is stuck.
    pub fn snapshot(&self) -> Snapshot {
        self.0.metrics.snapshot(self.0.clock.now(), self.0.inbox.len())
    }

    pub(crate) fn load(&self) -> f32 {
        self.0.metrics.load(self.0.clock.now())
    }

    pub(crate) fn busy_for(&self) -> std::time::Duration {
        self.0.metrics.activity(self.0.clock.now()).1
    }

    #[inline]
    pub(crate) fn id(&self) -> LoopId {
        self.0.id
    }

    #[inline]
    pub(crate) fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }
}

impl<S> Clone for LoopHandle<S> {
    fn clone(&self) -> Self {
        LoopHandle(Arc::clone(&self.0))
    }
}

impl<S> PartialEq for LoopHandle<S> {
    fn eq(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }
}

impl<S> Eq for LoopHandle<S> {}

impl<S> fmt::Debug for LoopHandle<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LoopHandle({}, {:?})", self.0.name, self.status())
    }
}
