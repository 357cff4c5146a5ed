//! The promises that wait for one event.

use super::Resolver;

#[derive(Default)]
pub(crate) struct Waiters<T>(Vec<Resolver<T>>);

impl<T> Waiters<T> {
    pub(crate) fn add(&mut self, resolver: Resolver<T>) {
        // Waiting with a timeout, again and again, must not pile up.
        if self.0.len() == self.0.capacity() {
            self.0.retain(Resolver::is_awaited);
            self.0.reserve(self.0.len());
        }
        self.0.push(resolver);
    }

    pub(crate) fn take(&mut self) -> Vec<Resolver<T>> {
        std::mem::take(&mut self.0)
    }
}
