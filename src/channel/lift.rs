//! Calling a handler that lives inside the context which it is given.

use std::io;

use crate::event_loop::Context;

/// Lifts the handler out of `slot`, runs `call` under the loop's guard, and puts it back. Returns the
/// panic, if there was one. Nothing runs if the slot is gone or empty.
#[inline(always)]
pub(super) fn with_handler<S, H: ?Sized>(
    cx: &mut Context<S>,
    slot: impl Fn(&mut Context<S>) -> Option<&mut Option<Box<H>>>,
    name: impl FnOnce(&H) -> &'static str,
    call: impl FnOnce(&mut H, &mut Context<S>),
) -> io::Result<()> {
    let Some(mut handler) = slot(cx).and_then(Option::take) else { return Ok(()) };
    let outcome = cx.guard(
        name(&handler),
        #[inline(always)]
        |cx| call(&mut handler, cx),
    );
    if let Some(slot) = slot(cx) {
        *slot = Some(handler);
    }
    outcome
}
