//! Draining the loops of a group as one.
//!
//! They begin once all have run their earlier tasks, tell their handlers once all have delivered the input that
//! had arrived, and end once all are idle with empty queues. A
//! loop stops being idle before it takes from its queues, and becomes so only after it has sent what
//! it had to. So while that holds for all of them, under one lock, nothing is passing between them.
//!
//! A loop that has not started counts as idle, and can still be started by a sibling's work.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::status::{Requests, Status};
use crate::event_loop::context::Context;
use crate::event_loop::handle::{LoopHandle, Shared};
use crate::event_loop::tasks::Task;
use crate::sync::{Mutex, Ordering, lock};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    AtEarlierTasks,
    Delivering,
    Draining,
    Idle,
}

pub(crate) struct GroupDrain<S: 'static> {
    /// Weak, because their queues hold this.
    loops: Vec<Weak<Shared<S>>>,
    progress: Mutex<Vec<Progress>>,
    has_begun: AtomicBool,
    has_delivered: AtomicBool,
    requests: Requests,
}

impl<S> GroupDrain<S> {
    pub(crate) fn new(loops: &[LoopHandle<S>]) -> Arc<GroupDrain<S>> {
        Arc::new(GroupDrain {
            loops: loops.iter().map(|each| Arc::downgrade(&each.0)).collect(),
            progress: Mutex::new(vec![Progress::AtEarlierTasks; loops.len()]),
            has_begun: AtomicBool::new(false),
            has_delivered: AtomicBool::new(false),
            requests: Requests::default(),
        })
    }

    fn loops(&self) -> impl Iterator<Item = LoopHandle<S>> {
        self.loops.iter().filter_map(Weak::upgrade).map(LoopHandle)
    }

    /// Asks every loop to shut down. A later call can bring the end nearer.
    pub(crate) fn request(self: &Arc<Self>, quiet: Duration, timeout: Duration) {
        let Some(deadline) = self.loops().next().map(|it| it.0.clock.now() + timeout) else {
            return;
        };
        if !self.requests.is_nearer(quiet, deadline) {
            return;
        }
        for each in self.loops() {
            let group_drain = Arc::clone(self);
            each.0.life.advance(Status::ShuttingDown);
            each.0.inbox.leave_message(Task::new(move |cx: &mut Context<S>, _: &mut S| {
                cx.announce_shutdown(quiet, deadline);
                // It may have been shut down alone, and be past its earlier tasks.
                if cx.life.group_drain.replace(group_drain).is_none() && cx.life.is_draining() {
                    cx.tell_siblings(Progress::Draining);
                }
            }));
        }
        // Perhaps no loop has started, or the last one has ended meanwhile, so check now.
        self.advance();
    }

    pub(super) fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::Acquire)
    }

    pub(super) fn has_delivered(&self) -> bool {
        self.has_delivered.load(Ordering::Acquire)
    }

    pub(super) fn record(&self, index: usize, progress: Progress) {
        lock(&self.progress)[index] = progress;
        if progress == Progress::Idle || !self.has_delivered() {
            self.advance();
        }
    }

    fn advance(&self) {
        let progress = lock(&self.progress);
        let running: Vec<_> = self.loops().filter(|each| each.0.inbox.is_open()).collect();
        let is_any = |wanted| running.iter().any(|each| progress[each.index()] == wanted);
        if is_any(Progress::AtEarlierTasks) {
            return;
        }
        let have_all_delivered = !is_any(Progress::Delivering);
        let is_news = !self.has_begun.swap(true, Ordering::AcqRel)
            | (have_all_delivered && !self.has_delivered.swap(true, Ordering::AcqRel));
        let are_all_idle = have_all_delivered && !is_any(Progress::Draining);
        // A lazy task does not wake its loop, which would then be waited for until the timeout.
        let must_wake = |each: &&LoopHandle<S>| is_news || are_all_idle && each.0.inbox.has_work();
        let woken: Vec<_> = running.iter().filter(must_wake).collect();
        drop(progress);
        if are_all_idle && woken.is_empty() {
            self.loops().for_each(|each| each.release_from_group());
        }
        woken.into_iter().for_each(|each| _ = each.post(|_, _| ()));
    }
}

impl<S> LoopHandle<S> {
    /// No sibling needs the loop any more. It ends at once, unless another thread has just given it
    /// something to drain.
    fn release_from_group(&self) {
        if !self.end_if_unstarted() {
            _ = self.post(|cx, _| (cx.life.group_drain, cx.life.quiet) = (None, Duration::ZERO));
        }
    }
}
