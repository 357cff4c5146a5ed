//! Keeps a panic in user code from unwinding through the library.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::error::Error;

/// Runs `f`, turning a panic into [`Error::Panicked`].
#[inline(always)]
pub(crate) fn catch<R>(f: impl FnOnce() -> R) -> Result<R, Error> {
    catch_unwind(AssertUnwindSafe(f)).map_err(to_error)
}

/// For user code that runs where no loop can count a panic.
pub(crate) fn catch_and_log(what: &str, f: impl FnOnce()) {
    if let Err(error) = catch(f) {
        log::error!("{what} {error}");
    }
}

/// Drops the user's values one at a time, since a panic while another unwinds aborts the process.
/// The first panic goes on once all are dropped, and any others are logged.
pub(crate) fn drop_each<T>(values: impl IntoIterator<Item = T>) {
    let mut first = None;
    for value in values.into_iter().take_while(|_| std::mem::needs_drop::<T>()) {
        match catch_unwind(AssertUnwindSafe(|| drop(value))) {
            Err(panic) if first.is_none() && !std::thread::panicking() => first = Some(panic),
            Err(panic) => log::error!("a destructor {}", to_error(panic)),
            Ok(()) => {}
        }
    }
    if let Some(panic) = first {
        resume_unwind(panic);
    }
}

/// A list of the user's values, which are [dropped one at a time](drop_each).
pub(crate) struct DroppedApart<T>(pub(crate) Vec<T>);

impl<T> Drop for DroppedApart<T> {
    fn drop(&mut self) {
        drop_each(self.0.drain(..));
    }
}

#[cold]
fn to_error(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let message = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message").into();
    // The payload's own destructor may panic, and so may that panic's, without end.
    let discard = |payload| catch_unwind(AssertUnwindSafe(|| drop(payload))).err();
    std::mem::forget(discard(payload).and_then(discard));
    Error::Panicked(message)
}
