//! A closure for a loop to run.

use std::fmt;
use std::panic::Location;

use crate::event_loop::context::Context;
use crate::sys::{InlineFn, SendFn};

/// Where in the user's source a piece of work came from, for logs.
pub(crate) type Origin = &'static Location<'static>;

/// A closure on its way to a loop. One of up to 40 bytes is stored without allocating. Those of up to
/// 2 KiB share allocations of 8 KiB, which last until each closure in them has run or been dropped.
///
/// To offer a refused one again, wrap it: `handle.execute(|cx, state| task.run(cx, state))`.
#[repr(C)]
pub struct Task<S: 'static = ()> {
    pub(super) run: SendFn<Context<S>, S>,
    pub(super) origin: Origin,
}

impl<S> Task<S> {
    #[inline]
    #[track_caller]
    pub(crate) fn new(f: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static) -> Task<S> {
        Task { run: SendFn::new(f), origin: Location::caller() }
    }

    /// What fills a sealed queue.
    pub(super) fn plug() -> Task<S> {
        Task { run: SendFn::spent(), origin: Location::caller() }
    }

    /// Runs the closure.
    #[inline]
    pub fn run(mut self, cx: &mut Context<S>, state: &mut S) {
        self.run.call(cx, state);
    }
}

impl<S> fmt::Debug for Task<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Task({})", self.origin)
    }
}

/// A closure that stays on its loop's thread.
pub(crate) struct LocalTask<S: 'static> {
    pub(super) run: InlineFn<Context<S>, S>,
    pub(super) origin: Origin,
}

impl<S> LocalTask<S> {
    #[inline]
    #[track_caller]
    pub(crate) fn new(f: impl FnOnce(&mut Context<S>, &mut S) + 'static) -> LocalTask<S> {
        LocalTask { run: InlineFn::new(f), origin: Location::caller() }
    }
}
