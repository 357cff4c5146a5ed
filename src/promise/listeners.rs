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
    clones: Option<Box<Clones<T>>>,
}

struct Clones<T> {
    listeners: BTreeMap<Seat, Listener<T>>,
    last_seat: Seat,
}

impl<T> Default for Listeners<T> {
    #[inline]
    fn default() -> Self {
        Listeners { original: None, clones: None }
    }
}

impl<T> Listeners<T> {
    fn clones(&mut self) -> &mut Clones<T> {
        self.clones.get_or_insert_with(|| {
            Box::new(Clones { listeners: BTreeMap::new(), last_seat: Seat::default() })
        })
    }

    pub(super) fn new_seat(&mut self) -> Seat {
        let clones = self.clones();
        clones.last_seat.0 += 1;
        clones.last_seat
    }

    #[inline(always)]
    pub(super) fn set(&mut self, seat: Seat, listener: Listener<T>) {
        match seat {
            Seat(0) => self.original = Some(listener),
            _ => _ = self.clones().listeners.insert(seat, listener),
        }
    }

    /// A clone has been dropped. Its callback still wants the result.
    pub(super) fn leave(&mut self, seat: Seat) {
        let listeners = &mut self.clones().listeners;
        if !matches!(listeners.get(&seat), Some(Listener::Callback(_))) {
            listeners.remove(&seat);
        }
    }

    pub(super) fn has_callback(&self) -> bool {
        let clones = self.clones.iter().flat_map(|clones| clones.listeners.values());
        self.original.iter().chain(clones).any(|listener| matches!(listener, Listener::Callback(_)))
    }

    /// Tells the original's first, and then the clones' in the order in which those were made.
    #[inline(always)]
    pub(super) fn tell_each(self, tell: impl Fn(Listener<T>)) {
        self.original.into_iter().for_each(&tell);
        if let Some(clones) = self.clones {
            clones.listeners.into_values().for_each(tell);
        }
    }
}
