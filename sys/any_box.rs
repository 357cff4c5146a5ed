//! A `Box<dyn Any>` whose downcast is a comparison, and not a virtual call.
//!
//! The channel layer, and a channel's pipeline, are each reached through one several times for every
//! message.

use std::any::{Any, TypeId};

/// Never inlined, so that a type's copy usually has one address.
#[inline(never)]
fn id_of<T: Any>() -> TypeId {
    TypeId::of::<T>()
}

/// Invariant: `value` is of the type that `type_id` returns.
pub(crate) struct AnyBox {
    type_id: fn() -> TypeId,
    value: Box<dyn Any>,
}

impl AnyBox {
    pub(crate) fn new<T: Any>(value: T) -> AnyBox {
        AnyBox { type_id: id_of::<T>, value: Box::new(value) }
    }

    pub(crate) fn into_any(self) -> Box<dyn Any> {
        self.value
    }

    /// Compares the functions' addresses first: equal addresses mean equal ids, and that takes half as long.
    #[inline(always)]
    fn is<T: Any>(&self) -> bool {
        std::ptr::fn_addr_eq(self.type_id, id_of::<T> as fn() -> TypeId)
            || agree(self.type_id, id_of::<T>)
    }

    #[inline(always)]
    pub(crate) fn get<T: Any>(&self) -> Option<&T> {
        // SAFETY: by the invariant, the value is a `T`.
        let cast = || unsafe { &*(&raw const *self.value).cast::<T>() };
        self.is::<T>().then(cast)
    }

    #[inline(always)]
    pub(crate) fn get_mut<T: Any>(&mut self) -> Option<&mut T> {
        let value = &raw mut *self.value;
        // SAFETY: by the invariant, the value is a `T`; and the result borrows `self`.
        self.is::<T>().then(|| unsafe { &mut *value.cast::<T>() })
    }
}

#[cold]
fn agree(own: fn() -> TypeId, other: fn() -> TypeId) -> bool {
    own() == other()
}
