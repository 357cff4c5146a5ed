//! Wake-ups for other loops, which a running loop defers until a phase of its turn is over.
//!
//! Woken for its first message, the other loop would take each one alone: across cores that moves cache lines for
//! each, and on a shared core it switches threads for each. Waiting halves the cost of a request between shards.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;

use super::inbox::AT_ONCE;
use super::task::Task;
use crate::current::{self, LoopId};
use crate::error::Rejected;
use crate::event_loop::context::Context;
use crate::event_loop::handle::{LoopHandle, Shared};

trait Sleeper: Any {
    fn wake(&self);
}

impl<S> Sleeper for Shared<S> {
    fn wake(&self) {
        if self.inbox.has_work() {
            self.inbox.wake_by(AT_ONCE);
        }
    }
}

thread_local! {
    static OWED: RefCell<Vec<(LoopId, Arc<dyn Sleeper>)>> = const { RefCell::new(Vec::new()) };
}

#[inline]
pub(crate) fn wake_all() {
    while let Ok(Some((_, sleeper))) = OWED.try_with(|owed| owed.borrow_mut().pop()) {
        sleeper.wake();
    }
}

impl<S> LoopHandle<S> {
    /// Has this loop woken at the end of the phase, if the thread is running one. Returns its index
    /// in `OWED`.
    #[inline]
    fn owe_wake(&self) -> Option<usize> {
        let find_or_add = |owed: &RefCell<Vec<(LoopId, Arc<dyn Sleeper>)>>| {
            let mut owed = owed.borrow_mut();
            owed.iter().position(|&(id, _)| id == self.id()).unwrap_or_else(|| {
                owed.push((self.id(), Arc::clone(&self.0) as _));
                owed.len() - 1
            })
        };
        current::is_running_a_loop().then(|| OWED.try_with(find_or_add).ok())?
    }

    /// Like [`post`](Self::post), for one of many.
    #[inline]
    #[track_caller]
    pub(crate) fn post_in_batch(
        &self,
        message: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static,
    ) -> Result<(), Rejected<Task<S>>> {
        match self.owe_wake() {
            Some(_) => self.0.inbox.post_unannounced(Task::new(message)),
            None => self.post(message),
        }
    }

    /// Like `post_in_batch`, for a handle that was cloned on the target loop. The handle goes back
    /// with the message, so that only one thread changes its reference count.
    #[inline]
    #[track_caller]
    pub(crate) fn post_back(self, message: impl FnOnce(&mut Context<S>, &mut S) + Send + 'static) {
        let Some(index) = self.owe_wake() else { return drop(self.post(message)) };
        let task = Task::new(move |cx, state| {
            drop(self);
            message(cx, state);
        });
        // A task that is refused is dropped after the borrow, for its destructor may post too.
        _ = OWED.with_borrow(|owed| {
            let home = (&*owed[index].1 as &dyn Any).downcast_ref::<Shared<S>>();
            home.expect("an id names one loop").inbox.post_unannounced(task)
        });
    }
}
