//! Several loops, a thread each, behind one handle.

mod builder;
mod chooser;
mod handle;
mod threads;

use std::ops::Deref;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::{fmt, io, slice};

pub use self::builder::GroupBuilder;
pub use self::chooser::{ByKey, Chooser, LeastLoaded, Loops, RoundRobin};
pub use self::handle::GroupHandle;
pub use self::threads::{ThreadFactory, Threads};
use crate::current::is_running_a_loop;
use crate::event_loop::{LoopHandle, ShutdownReport};
use crate::sync::{Mutex, lock};

/// The owner of a group of loops, each with a thread and a state `S` of its own.
///
/// It dereferences to a [`GroupHandle`], which has the methods for giving it work. Dropping it shuts
/// the loops down at once and joins their threads.
///
/// ```
/// use std::time::Duration;
/// use netloop::EventLoopGroup;
///
/// let group = EventLoopGroup::builder().threads(2).build_with(|_| 0)?;
/// for _ in 0..10 {
///     group.execute(|_, count| *count += 1)?;
/// }
/// for count in group.submit_to_all(|_, count| *count) {
///     assert_eq!(count.wait()?, 5);
/// }
/// group.shutdown_gracefully(Duration::ZERO, Duration::from_secs(5)).wait()?;
/// # std::io::Result::Ok(())
/// ```
pub struct EventLoopGroup<S: 'static = ()> {
    handle: GroupHandle<S>,
    threads: Arc<Mutex<Vec<JoinHandle<()>>>>,
}

impl EventLoopGroup {
    /// Builds a group with the default settings and no state.
    pub fn new() -> io::Result<EventLoopGroup> {
        EventLoopGroup::builder().build()
    }
}

impl<S> EventLoopGroup<S> {
    /// Returns a builder, for other settings or for state.
    pub fn builder() -> GroupBuilder<S> {
        GroupBuilder::new()
    }

    /// Returns the handle, which other threads may clone.
    pub fn handle(&self) -> &GroupHandle<S> {
        &self.handle
    }

    /// Blocks until the group has been shut down, by a signal or through a handle, and its threads
    /// have ended.
    ///
    /// # Errors
    ///
    /// Why the group stopped by itself, if it did: a selector kept failing, or user code panicked
    /// under [`stop_on_panic`](crate::LoopOptions::stop_on_panic).
    pub fn join(self) -> io::Result<ShutdownReport> {
        self.termination().wait()
    }
}

impl<S> Drop for EventLoopGroup<S> {
    fn drop(&mut self) {
        _ = self.shutdown_now();
        // A loop must not block, least of all on itself; the threads then end unobserved.
        if !is_running_a_loop() {
            let threads = std::mem::take(&mut *lock(&self.threads));
            let others =
                threads.into_iter().filter(|t| t.thread().id() != std::thread::current().id());
            others.for_each(|thread| _ = thread.join());
        }
    }
}

impl<S> Deref for EventLoopGroup<S> {
    type Target = GroupHandle<S>;

    fn deref(&self) -> &GroupHandle<S> {
        &self.handle
    }
}

impl<'a, S> IntoIterator for &'a EventLoopGroup<S> {
    type Item = &'a LoopHandle<S>;
    type IntoIter = slice::Iter<'a, LoopHandle<S>>;

    fn into_iter(self) -> Self::IntoIter {
        self.loops().iter()
    }
}

impl<S> fmt::Debug for EventLoopGroup<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EventLoopGroup").field(&self.handle).finish()
    }
}
