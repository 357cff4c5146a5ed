//! The seam for a layer that keeps work of its own on a loop. It runs that in ordinary tasks, so only a
//! shutdown has to know of it.

use std::any::Any;
use std::ops::Range;
use std::rc::Rc;

use super::clock::Time;
use super::context::Context;

pub(crate) trait Guest<S>: Any {
    /// Handlers are now told of the drain.
    fn drain(self: Rc<Self>, cx: &mut Context<S>, state: &mut S);

    /// Whether the loop's pending work may be its taking of input. It is asked once a turn, while a drain waits for
    /// input to be delivered.
    fn may_be_taking_input(&self, now: Time) -> bool;

    /// The serial numbers of its work that is new or has been woken, which it runs in order.
    fn waiting(&self) -> Range<u64>;

    /// Whether a graceful shutdown must still wait for it.
    fn is_busy(&self) -> bool;

    /// The loop is ending, and its channels have closed. Returns how much work was cut.
    fn end(self: Rc<Self>, cx: &mut Context<S>, state: &mut S) -> usize;
}

impl<S> Context<S> {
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
