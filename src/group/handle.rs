//! How any thread uses a group.

use std::any::Any;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Index;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io, slice};

use super::{Chooser, Loops};
use crate::error::Rejected;
use crate::event_loop::{
    Context, GroupDrain, LoopHandle, Parent, Scheduled, ShutdownReport, Status, Task, start_all,
};
use crate::promise::{Latch, Promise};
use crate::sync::{Mutex, lock};

struct Inner<S: 'static> {
    loops: Vec<LoopHandle<S>>,
    chooser: Box<dyn Chooser>,
    termination: Arc<Latch<ShutdownReport>>,
    drain: OnceLock<Arc<GroupDrain<S>>>,
}

impl<S> Parent for Inner<S> {
    fn fail(&self) {
        self.shut_down(Duration::ZERO, Duration::ZERO);
    }

    fn shut_down(&self, quiet: Duration, timeout: Duration) {
        if timeout.is_zero() {
            self.loops.iter().for_each(|each| _ = each.shutdown_now());
        } else {
            self.drain.get_or_init(|| GroupDrain::new(&self.loops)).request(quiet, timeout);
        }
    }

    fn termination(&self) -> Promise<ShutdownReport> {
        self.termination.promise(None)
    }
}

/// A group of loops, as any thread may use it. Clones are cheap, and do not keep the loops running.
///
/// An [`EventLoopGroup`](super::EventLoopGroup) dereferences to this.
pub struct GroupHandle<S: 'static = ()>(Arc<Inner<S>>);

impl<S> GroupHandle<S> {
    pub(super) fn new(loops: Vec<LoopHandle<S>>, chooser: Box<dyn Chooser>) -> GroupHandle<S> {
        let termination = Arc::new(Latch::default());
        let progress = Arc::new(Mutex::new((loops.len(), Ok(ShutdownReport::default()))));
        for each in &loops {
            let (termination, progress) = (Arc::clone(&termination), Arc::clone(&progress));
            each.termination().listen(move |outcome| {
                let mut progress = lock(&progress);
                let (running, total) = &mut *progress;
                match (&mut *total, outcome) {
                    (Ok(total), Ok(report)) => *total += report,
                    (Ok(_), failure) => *total = failure,
                    (Err(_), _) => {}
                }
                *running -= 1;
                if *running == 0 {
                    let total = std::mem::replace(total, Ok(ShutdownReport::default()));
                    drop(progress);
                    termination.announce(total);
                }
            });
        }
        let inner = Arc::new(Inner { loops, chooser, termination, drain: OnceLock::new() });
        inner.loops.iter().for_each(|each| each.set_parent(Arc::downgrade(&inner) as _));
        GroupHandle(inner)
    }

    /// Returns the loop that the chooser picks.
    #[inline]
    pub fn next(&self) -> &LoopHandle<S> {
        self.choose(None)
    }

    /// Returns the loop that the chooser picks for `key`. [`ByKey`](super::ByKey) always picks the
    /// same one for equal keys.
    pub fn next_for(&self, key: impl Hash) -> &LoopHandle<S> {
        self.choose(Some(BuildHasherDefault::<DefaultHasher>::default().hash_one(key)))
    }

    #[inline]
    fn choose(&self, key: Option<u64>) -> &LoopHandle<S> {
        let loops = &self.0.loops;
        let index = self.0.chooser.choose(&Loops { count: loops.len(), loops }, key);
        loops.get(index).unwrap_or_else(|| &loops[index % loops.len()])
    }

    /// Returns every loop, in order of index. There is at least one.
    pub fn loops(&self) -> &[LoopHandle<S>] {
        &self.0.loops
    }

    /// [`LoopHandle::execute`] on the next loop.
    #[inline]
    #[track_caller]
    pub fn execute(
        &self,
        task: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static,
    ) -> Result<(), Rejected<Task<S>>> {
        self.next().execute(task)
    }

    /// [`LoopHandle::submit`] on the next loop.
    #[track_caller]
    pub fn submit<R: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Context<S>, &mut S) -> R + Send + 'static,
    ) -> Promise<R> {
        self.next().submit(task)
    }

    /// Submits a clone of `task` to every loop, and returns their promises in order of index.
    #[track_caller]
    pub fn submit_to_all<R: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Context<S>, &mut S) -> R + Clone + Send + 'static,
    ) -> Vec<Promise<R>> {
        let mut promises = Vec::new();
        for (each, started) in self.into_iter().zip(start_all(self.loops())) {
            promises.push(match started {
                Ok(()) => each.submit(task.clone()),
                Err(error) => Promise::resolved(Err(error)),
            });
        }
        promises
    }

    /// [`LoopHandle::schedule`] on the next loop.
    #[track_caller]
    pub fn schedule<R: Send + 'static>(
        &self,
        delay: Duration,
        task: impl FnOnce(&mut Context<S>, &mut S) -> R + Send + 'static,
    ) -> Scheduled<R> {
        self.next().schedule(delay, task)
    }

    /// Returns how far the group has come: running once any loop is, and at each later stage once
    /// all its loops are.
    pub fn status(&self) -> Status {
        let statuses = || self.loops().iter().map(LoopHandle::status);
        match statuses().min() {
            Some(Status::NotStarted) | None if statuses().all(|s| s == Status::NotStarted) => {
                Status::NotStarted
            }
            least => least.unwrap_or(Status::Running).max(Status::Running),
        }
    }

    /// [`LoopHandle::shutdown_gracefully`] on every loop, as one: they begin to drain once all have
    /// run their earlier tasks, and none ends while another may still give it work. The report adds up
    /// theirs.
    pub fn shutdown_gracefully(
        &self,
        quiet: Duration,
        timeout: Duration,
    ) -> Promise<ShutdownReport> {
        self.0.shut_down(quiet, timeout);
        self.termination()
    }

    /// [`LoopHandle::shutdown_now`] on every loop.
    pub fn shutdown_now(&self) -> Promise<ShutdownReport> {
        self.shutdown_gracefully(Duration::ZERO, Duration::ZERO)
    }

    /// [`Context::shutdown_on_signals`], from any thread.
    pub fn shutdown_on_signals(&self, timeout: Duration) -> io::Result<()> {
        self[0].start().and_then(|()| self[0].stop_on_signals(timeout))
    }

    /// Returns a promise of the end of the last loop. If a loop stopped by itself, that fails with
    /// the cause.
    pub fn termination(&self) -> Promise<ShutdownReport> {
        self.0.termination()
    }

    /// [`LoopHandle::await_termination`] for the whole group.
    pub fn await_termination(&self, timeout: Duration) -> io::Result<bool> {
        Ok(self.termination().wait_timeout(timeout).transpose()?.is_some())
    }
}

impl<S> LoopHandle<S> {
    /// Returns the group that the loop belongs to, if it does and that still exists.
    pub fn group(&self) -> Option<GroupHandle<S>> {
        (self.parent()? as Arc<dyn Any + Send + Sync>).downcast().ok().map(GroupHandle)
    }
}

impl<S> Context<S> {
    /// Returns the group that this loop belongs to, if it does.
    pub fn group(&self) -> Option<GroupHandle<S>> {
        self.loop_handle().group()
    }
}

impl<S> Index<usize> for GroupHandle<S> {
    type Output = LoopHandle<S>;

    fn index(&self, index: usize) -> &LoopHandle<S> {
        &self.0.loops[index]
    }
}

impl<'a, S> IntoIterator for &'a GroupHandle<S> {
    type Item = &'a LoopHandle<S>;
    type IntoIter = slice::Iter<'a, LoopHandle<S>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.loops.iter()
    }
}

impl<S> Clone for GroupHandle<S> {
    fn clone(&self) -> Self {
        GroupHandle(Arc::clone(&self.0))
    }
}

impl<S> fmt::Debug for GroupHandle<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self).finish()
    }
}
