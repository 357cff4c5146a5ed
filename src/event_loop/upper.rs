//! The one seam through which a layer above, the channels, takes part in a turn.

use std::any::Any;
use std::io;

use super::context::Context;
use crate::sys::{AnyBox, Ready, Selector};
use crate::table::Key;

/// The layer's behaviour. Its data stays in the [`Context`], so that callbacks can reach it.
pub(crate) trait Hooks<S> {
    /// One of the layer's keys is ready. `tag` says of which of its tables.
    fn ready(&self, cx: &mut Context<S>, state: &mut S, tag: u32, key: Key, ready: Ready);

    /// The selector could not change a key's interest.
    fn refused(&self, cx: &mut Context<S>, tag: u32, key: Key, error: io::Error);

    /// The turn is ending.
    fn end_turn(&self, cx: &mut Context<S>, state: &mut S);

    /// Sends what the ready keys have been answered with so far, and does nothing else.
    fn send_replies(&self, cx: &mut Context<S>);

    /// How many things `end_turn` has to do.
    fn work_count(&self, cx: &Context<S>) -> usize;

    /// The selector is being replaced by `selector`.
    fn register_all(&self, cx: &Context<S>, selector: &mut dyn Selector) -> io::Result<()>;

    /// The drain has begun.
    fn drain(&self, cx: &mut Context<S>);

    /// Whether input that had arrived before the drain is still being delivered.
    fn is_delivering(&self, cx: &mut Context<S>) -> bool;

    /// That input has had its effects, on every loop of the group, so handlers may be told to drain.
    fn tell_of_drain(&self, cx: &mut Context<S>);

    /// How many things a graceful shutdown must still wait for.
    fn open_count(&self, cx: &Context<S>) -> usize;

    /// The loop is ending. Returns how many things were drained, and how many were cut.
    fn close_all(&self, cx: &mut Context<S>, state: &mut S) -> (usize, usize);
}

/// Empty until something uses the layer.
pub(crate) struct Upper<S: 'static> {
    data: AnyBox,
    hooks: Option<&'static dyn Hooks<S>>,
}

impl<S> Upper<S> {
    pub(super) fn empty() -> Self {
        Upper { data: AnyBox::new(()), hooks: None }
    }

    pub(crate) fn install(&mut self, data: impl Any, hooks: &'static dyn Hooks<S>) {
        *self = Upper { data: AnyBox::new(data), hooks: Some(hooks) };
    }

    #[inline]
    pub(super) fn hooks(&self) -> Option<&'static dyn Hooks<S>> {
        self.hooks
    }

    #[inline]
    pub(crate) fn get<T: Any>(&self) -> Option<&T> {
        self.data.get()
    }

    #[inline]
    pub(crate) fn get_mut<T: Any>(&mut self) -> Option<&mut T> {
        self.data.get_mut()
    }
}
