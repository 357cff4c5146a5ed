//! One result, for any number of listeners, early or late.

use super::{Promise, Resolver};
use crate::current::LoopId;
use crate::sync::{Mutex, lock};

#[derive(Default)]
pub(crate) struct Latch<T>(Mutex<(Option<T>, Vec<Resolver<T>>)>);

impl<T: Copy> Latch<T> {
    pub(crate) fn promise(&self, resolved_by: Option<LoopId>) -> Promise<T> {
        let (promise, resolver) = Promise::new(resolved_by);
        let (result, waiting) = &mut *lock(&self.0);
        match result {
            Some(result) => resolver.resolve(Ok(*result)),
            None => {
                // Waiting with a timeout, again and again, must not pile up.
                waiting.retain(Resolver::is_awaited);
                waiting.push(resolver);
            }
        }
        promise
    }

    /// Only the first call counts.
    pub(crate) fn announce(&self, result: T) {
        let mut state = lock(&self.0);
        state.0.get_or_insert(result);
        let waiting = std::mem::take(&mut state.1);
        drop(state);
        waiting.into_iter().for_each(|resolver| resolver.resolve(Ok(result)));
    }
}
