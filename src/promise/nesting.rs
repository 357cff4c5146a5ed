//! Keeps a chain of listeners, each of which sets the next one off, from overflowing the stack.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use crate::unwind;

/// A listener that would run deeper than this waits for the outermost one to return.
const DEEPEST: usize = 16;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static PUT_OFF: RefCell<VecDeque<Box<dyn FnOnce()>>> = const { RefCell::new(VecDeque::new()) };
}

/// One listener's time on the stack, however it ends.
struct Level(usize);

impl Drop for Level {
    fn drop(&mut self) {
        if self.0 == 0 {
            while let Ok(Some(next)) = PUT_OFF.try_with(|queue| queue.borrow_mut().pop_front()) {
                unwind::catch_and_log("a promise's listener", next);
            }
            _ = PUT_OFF.try_with(RefCell::take);
        }
        DEPTH.set(self.0);
    }
}

pub(super) fn run(listener: impl FnOnce() + 'static) {
    // The queue is gone while the thread is ending.
    if DEPTH.get() >= DEEPEST && PUT_OFF.try_with(|_| ()).is_ok() {
        return PUT_OFF.with_borrow_mut(|queue| queue.push_back(Box::new(listener)));
    }
    let _level = Level(DEPTH.replace(DEPTH.get() + 1));
    listener();
}
