//! A task, and a refused one on its way back.

use std::panic::Location;
use std::{error, fmt, io};

use super::Context;
use crate::sys::{InlineFn, SendFn};

/// Where in the user's source a piece of work came from, for logs.
pub(crate) type Origin = &'static Location<'static>;

/// A closure on its way to a loop. One of up to 40 bytes is stored without allocating.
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
pub(super) struct LocalTask<S: 'static> {
    pub(super) run: InlineFn<Context<S>, S>,
    pub(super) origin: Origin,
}

impl<S> LocalTask<S> {
    #[inline]
    #[track_caller]
    pub(super) fn new(f: impl FnOnce(&mut Context<S>, &mut S) + 'static) -> LocalTask<S> {
        LocalTask { run: InlineFn::new(f), origin: Location::caller() }
    }
}

/// Something that a loop refused, handed back with the reason. `?` keeps just the reason.
pub struct Rejected<T> {
    /// Why it was refused.
    pub error: io::Error,
    /// What was refused.
    pub item: T,
}

impl<T> Rejected<T> {
    #[cold]
    pub(crate) fn new(error: impl Into<io::Error>, item: T) -> Rejected<T> {
        Rejected { error: error.into(), item }
    }
}

impl<T> From<Rejected<T>> for io::Error {
    fn from(rejected: Rejected<T>) -> io::Error {
        rejected.error
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejected").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> error::Error for Rejected<T> {}
