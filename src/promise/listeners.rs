//! Those who wait for one promise. There is usually just one, who then costs no list.

use std::collections::BTreeMap;
use std::io;
use std::task::Waker;

pub(super) type Callback<T> = Box<dyn FnOnce(io::Result<T>) + Send>;

pub(super) enum Listener<T> {
    Thread,
    Future(Waker),
    Callback(Callback<T>),
}

/// Tells the clones of a promise apart. The original has the default.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Seat(u64);

pub(super) struct Listeners<T> {
    original: Option<Listener<T>>,
    clones: BTreeMap<Seat, Listener<T>>,
    last_seat: Seat,
}

impl<T> Default for Listeners<T> {
    fn default() -> Self {
        Listeners { original: None, clones: BTreeMap::new(), last_seat: Seat::default() }
    }
}

impl<T> Listeners<T> {
    pub(super) fn new_seat(&mut self) -> Seat {
        self.last_seat.0 += 1;
        self.last_seat
    }

    pub(super) fn set(&mut self, seat: Seat, listener: Listener<T>) {
        match seat {
            Seat(0) => self.original = Some(listener),
            _ => _ = self.clones.insert(seat, listener),
        }
    }

    /// A clone has been dropped. Its callback still wants the result.
    pub(super) fn leave(&mut self, seat: Seat) {
        if !matches!(self.clones.get(&seat), Some(Listener::Callback(_))) {
            self.clones.remove(&seat);
        }
    }

    pub(super) fn has_callback(&self) -> bool {
        let mut all = self.original.iter().chain(self.clones.values());
        all.any(|listener| matches!(listener, Listener::Callback(_)))
    }

    /// The original's first, and then the clones' in the order in which those were made.
    pub(super) fn take(&mut self) -> (Option<Listener<T>>, Vec<Listener<T>>) {
        let clones = if self.clones.is_empty() {
            Vec::new()
        } else {
            std::mem::take(&mut self.clones).into_values().collect()
        };
        (self.original.take(), clones)
    }
}
