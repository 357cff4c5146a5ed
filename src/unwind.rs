//! Keeps a panic in user code from unwinding through the library.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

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

#[cold]
fn to_error(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let message = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message").into();
    // The payload's own destructor may panic, and so may that panic's, without end.
    let discard = |payload| catch_unwind(AssertUnwindSafe(|| drop(payload))).err();
    std::mem::forget(discard(payload).and_then(discard));
    Error::Panicked(message)
}
