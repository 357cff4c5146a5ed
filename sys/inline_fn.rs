//! A `FnOnce(&mut A, &mut B)` that is stored in place when it is small.
//!
//! Boxing each task caps a queue at the rate at which one thread can free another's allocations.
//! The `smallbox` crate spends 24 more bytes on each closure, which would push a queue slot past
//! one cache line.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::spill::Spilled;

type Storage = MaybeUninit<[u64; 5]>;

struct Vtable<A, B> {
    call: unsafe fn(*mut Storage, &mut A, &mut B),
    drop: unsafe fn(*mut Storage),
}

/// Invariant: while there is a `vtable`, `storage` holds a live value of the type it was made for.
// The order is fixed so that loads of the closure line up with the stores that copied it.
#[repr(C)]
pub(crate) struct InlineFn<A: 'static, B: 'static> {
    storage: Storage,
    vtable: Option<&'static Vtable<A, B>>,
    /// The closure may be neither `Send` nor `Sync`.
    thread_bound: PhantomData<*mut ()>,
}

impl<A, B> InlineFn<A, B> {
    #[inline]
    pub(crate) fn new<F: FnOnce(&mut A, &mut B) + 'static>(f: F) -> Self {
        if fits::<F>() { Self::in_place(f) } else { Self::in_place(Box::new(f)) }
    }

    #[inline]
    fn in_place<F: FnOnce(&mut A, &mut B) + 'static>(f: F) -> Self {
        assert!(fits::<F>());
        let mut storage = Storage::uninit();
        // SAFETY: the storage is large enough and aligned for `F`, as just asserted.
        unsafe { storage.as_mut_ptr().cast::<F>().write(f) };
        let vtable = const {
            &Vtable::<A, B> {
                // SAFETY: the caller gives storage that holds an `F`, and never uses it again.
                call: |storage, a, b| unsafe { storage.cast::<F>().read()(a, b) },
                // SAFETY: as for `call`.
                drop: |storage| unsafe { storage.cast::<F>().drop_in_place() },
            }
        };
        InlineFn { storage, vtable: Some(vtable), thread_bound: PhantomData }
    }

    /// Calls the closure where it lies, which saves copying it. Later calls do nothing.
    #[inline]
    pub(crate) fn call(&mut self, a: &mut A, b: &mut B) {
        if let Some(vtable) = self.vtable.take() {
            // SAFETY: by the invariant; taking the vtable prevents a second use, even after a panic.
            unsafe { (vtable.call)(&raw mut self.storage, a, b) }
        }
    }
}

const fn fits<F>() -> bool {
    size_of::<F>() <= size_of::<Storage>() && align_of::<F>() <= align_of::<Storage>()
}

impl<A, B> Drop for InlineFn<A, B> {
    #[inline]
    fn drop(&mut self) {
        if let Some(vtable) = self.vtable {
            // SAFETY: by the invariant, and nothing uses the storage after this.
            unsafe { (vtable.drop)(&raw mut self.storage) }
        }
    }
}

/// An [`InlineFn`] whose closure is `Send`. A large one is [spilled](Spilled), and not boxed.
pub(crate) struct SendFn<A: 'static, B: 'static>(InlineFn<A, B>);

// SAFETY: Only `new` stores a closure, and it demands `Send`. No `A` or `B` is stored.
unsafe impl<A, B> Send for SendFn<A, B> {}
// SAFETY: a shared reference gives no access to the closure.
unsafe impl<A, B> Sync for SendFn<A, B> {}

impl<A, B> SendFn<A, B> {
    #[inline]
    pub(crate) fn new<F: FnOnce(&mut A, &mut B) + Send + 'static>(f: F) -> Self {
        if fits::<F>() {
            return SendFn(InlineFn::in_place(f));
        }
        SendFn(match Spilled::new(f) {
            Ok(spilled) => {
                InlineFn::in_place(move |a: &mut A, b: &mut B| spilled.into_inner()(a, b))
            }
            Err(f) => InlineFn::new(f),
        })
    }

    /// One that has no closure, as after a call.
    pub(crate) fn spent() -> Self {
        SendFn(InlineFn { storage: Storage::uninit(), vtable: None, thread_bound: PhantomData })
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.0.vtable.is_none()
    }

    #[inline]
    pub(crate) fn call(&mut self, a: &mut A, b: &mut B) {
        self.0.call(a, b);
    }
}
