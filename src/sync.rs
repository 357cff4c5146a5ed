//! The standard library's synchronisation, without poisoning: a contained panic must not take a
//! lock with it. `tests/loom.rs` has a module of the same shape.

pub(crate) use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
pub(crate) use std::sync::{Condvar, Mutex};
use std::sync::{MutexGuard, PoisonError};
pub(crate) use std::thread::yield_now;
use std::time::Duration;

pub(crate) use crate::sys::thread::fence_after_update;

#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn wait<'a, T>(condvar: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
    condvar.wait(guard).unwrap_or_else(PoisonError::into_inner)
}

/// Waits until `pending` is false, or `timeout` has passed.
pub(crate) fn wait_while<'a, T>(
    condvar: &Condvar,
    guard: MutexGuard<'a, T>,
    timeout: Duration,
    pending: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    condvar.wait_timeout_while(guard, timeout, pending).unwrap_or_else(PoisonError::into_inner).0
}
