//! A `Box<dyn Any>` whose downcast is a comparison, and not a virtual call.
//!
//! The channel layer, and a channel's pipeline, are each reached through one several times for every
//! message.

use std::any::{Any, TypeId};

/// Invariant: `value` is of the type that `type_id` names.
pub(crate) struct AnyBox {
    type_id: TypeId,
    value: Box<dyn Any>,
}

impl AnyBox {
    pub(crate) fn new<T: Any>(value: T) -> AnyBox {
        AnyBox { type_id: TypeId::of::<T>(), value: Box::new(value) }
    }

    pub(crate) fn into_any(self) -> Box<dyn Any> {
        self.value
    }

    #[inline(always)]
    pub(crate) fn get<T: Any>(&self) -> Option<&T> {
        // SAFETY: by the invariant, the value is a `T`.
        let cast = || unsafe { &*(&raw const *self.value).cast::<T>() };
        (self.type_id == TypeId::of::<T>()).then(cast)
    }

    #[inline(always)]
    pub(crate) fn get_mut<T: Any>(&mut self) -> Option<&mut T> {
        let value = &raw mut *self.value;
        // SAFETY: by the invariant, the value is a `T`; and the result borrows `self`.
        (self.type_id == TypeId::of::<T>()).then(|| unsafe { &mut *value.cast::<T>() })
    }
}
