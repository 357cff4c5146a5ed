//! The seam for a layer that keeps work of its own on a loop. It runs that in ordinary tasks, so only a
//! shutdown has to know of it.

use std::any::Any;
use std::rc::Rc;

use super::context::Context;

pub(crate) trait Guest<S>: Any {
    /// The drain has begun.
    fn drain(self: Rc<Self>, cx: &mut Context<S>, state: &mut S);

    /// Whether it has work that could go on now.
    fn is_waiting_for_time(&self) -> bool;

    /// Whether a graceful shutdown must still wait for it.
    fn is_busy(&self) -> bool;

    /// The loop is ending, and its channels have closed. Returns how much work was cut.
    fn end(self: Rc<Self>, cx: &mut Context<S>, state: &mut S) -> usize;
}

impl<S> Context<S> {
    pub(crate) fn is_guest_waiting_for_time(&self) -> bool {
        self.guest.as_ref().is_some_and(|guest| guest.is_waiting_for_time())
    }

    /// Returns the loop's one guest, which `make` gives at the first call.
    #[inline]
    #[cfg(feature = "async")]
    pub(crate) fn guest<G: Guest<S>>(&mut self, make: impl FnOnce(&Self) -> G) -> Rc<G> {
        let guest = self.guest.clone().unwrap_or_else(|| {
            let guest = Rc::new(make(self));
            Rc::clone(self.guest.insert(guest))
        });
        (guest as Rc<dyn Any>).downcast().expect("a loop has one kind of guest")
    }
}
