//! One result, for any number of listeners, early or late.

use std::io;

use super::{Promise, Waiters};
use crate::current::LoopId;
use crate::error::duplicate;
use crate::sync::{Mutex, lock};

#[derive(Default)]
pub(crate) struct Latch<T>(Mutex<(Option<io::Result<T>>, Waiters<T>)>);

fn copy<T: Copy>(result: &io::Result<T>) -> io::Result<T> {
    result.as_ref().copied().map_err(duplicate)
}

impl<T: Copy> Latch<T> {
    /// What it waits for cannot be cancelled, so neither can the promise.
    pub(crate) fn promise(&self, resolved_by: Option<LoopId>) -> Promise<T> {
        let (promise, resolver) = Promise::new(resolved_by);
        resolver.begin();
        let (result, waiting) = &mut *lock(&self.0);
        match result {
            Some(result) => resolver.resolve(copy(result)),
            None => waiting.add(resolver),
        }
        promise
    }

    /// Only the first call counts.
    pub(crate) fn announce(&self, result: io::Result<T>) {
        let mut state = lock(&self.0);
        let result = copy(state.0.get_or_insert(result));
        let waiting = state.1.take();
        drop(state);
        waiting.into_iter().for_each(|resolver| resolver.resolve(copy(&result)));
    }
}
