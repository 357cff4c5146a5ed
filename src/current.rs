//! Which loops the calling thread owns, and which one it is running.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

/// Names one loop among all those of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LoopId(u32);

impl LoopId {
    pub(crate) fn next() -> LoopId {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        LoopId(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl std::fmt::Display for LoopId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

type AnyShared = Arc<dyn Any + Send + Sync>;

// `try_with` throughout: a handle may be used from another thread-local's destructor.
thread_local! {
    static OWNED: RefCell<Vec<LoopId>> = const { RefCell::new(Vec::new()) };
    static RUNNING: RefCell<Option<AnyShared>> = const { RefCell::new(None) };
}

pub(crate) fn owns(id: LoopId) -> bool {
    OWNED.try_with(|owned| owned.borrow().contains(&id)).unwrap_or(false)
}

pub(crate) fn owns_any() -> bool {
    OWNED.try_with(|owned| !owned.borrow().is_empty()).unwrap_or(false)
}

pub(crate) fn is_running_a_loop() -> bool {
    RUNNING.try_with(|running| running.borrow().is_some()).unwrap_or(false)
}

pub(crate) fn running() -> Option<AnyShared> {
    RUNNING.try_with(|running| running.borrow().clone()).ok().flatten()
}

/// Marks the thread as a loop's owner while it lives.
#[derive(Debug)]
pub(crate) struct Owning(LoopId);

impl Owning {
    pub(crate) fn new(id: LoopId) -> Owning {
        _ = OWNED.try_with(|owned| owned.borrow_mut().push(id));
        Owning(id)
    }
}

impl Drop for Owning {
    fn drop(&mut self) {
        _ = OWNED.try_with(|owned| owned.borrow_mut().retain(|&id| id != self.0));
    }
}

/// Marks the thread as running a loop while it lives.
pub(crate) struct Running {
    outer: Option<AnyShared>,
}

impl Running {
    pub(crate) fn new(shared: AnyShared) -> Running {
        Running { outer: RUNNING.try_with(|running| running.replace(Some(shared))).ok().flatten() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = RUNNING.try_with(|running| running.replace(self.outer.take()));
    }
}
