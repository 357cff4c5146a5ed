//! A `&mut` that code further down the stack can borrow, with no argument to carry it: a future's `poll` has none.

use std::cell::Cell;
use std::ptr::NonNull;

/// Invariant: a pointer in the cell comes from a `lend` that is still running, and nothing else is using it.
pub(crate) struct Loan<T: ?Sized>(Cell<Option<NonNull<T>>>);

/// Puts back what the cell held before, also on a panic.
struct Restore<'a, T: ?Sized>(&'a Loan<T>, Option<NonNull<T>>);

impl<T: ?Sized> Drop for Restore<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.set(self.1);
    }
}

impl<T: ?Sized> Loan<T> {
    pub(crate) fn new() -> Self {
        Loan(Cell::new(None))
    }

    /// Makes `value` available to [`borrow`](Self::borrow) while `scope` runs.
    #[inline]
    pub(crate) fn lend<R>(&self, value: &mut T, scope: impl FnOnce() -> R) -> R {
        let _restore = Restore(self, self.0.replace(Some(value.into())));
        scope()
    }

    /// Returns `None` if nothing is lent, or it is borrowed already.
    #[inline]
    pub(crate) fn borrow<R>(&self, user: impl FnOnce(&mut T) -> R) -> Option<R> {
        let mut value = self.0.take()?;
        let _restore = Restore(self, Some(value));
        // SAFETY: by the invariant. The cell is empty until `user` returns, and the reference cannot outlive that.
        Some(user(unsafe { value.as_mut() }))
    }
}
