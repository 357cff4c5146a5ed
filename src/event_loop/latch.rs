//! One piece of news, for any number of listeners, early or late.

use super::current::LoopId;
use super::promise::{Promise, Resolver};
use crate::sync::{Mutex, lock};

#[derive(Default)]
pub(crate) struct Latch<T>(Mutex<(Option<T>, Vec<Resolver<T>>)>);

impl<T: Copy> Latch<T> {
    pub(crate) fn promise(&self, resolved_by: Option<LoopId>) -> Promise<T> {
        let (promise, resolver) = Promise::new(resolved_by);
        let (news, waiting) = &mut *lock(&self.0);
        match news {
            Some(news) => resolver.resolve(Ok(*news)),
            None => {
                // Waiting with a timeout, again and again, must not pile up.
                waiting.retain(Resolver::is_awaited);
                waiting.push(resolver);
            }
        }
        promise
    }

    /// Only the first call counts.
    pub(crate) fn announce(&self, news: T) {
        let mut state = lock(&self.0);
        state.0.get_or_insert(news);
        let waiting = std::mem::take(&mut state.1);
        drop(state);
        waiting.into_iter().for_each(|resolver| resolver.resolve(Ok(news)));
    }
}
