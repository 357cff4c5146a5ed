//! The time slice of a producer: code that writes for as long as its channel is writable.
//!
//! With a peer that keeps up, that would be for ever. So once its slice is spent the channel is
//! unwritable, until its turn comes. Other code drops messages for an unwritable channel, and must not
//! do so for lack of time. So only two kinds of callback count as producers: `on_writability`, and one
//! that has itself sent a high water mark's worth, which a slower peer would have stopped too.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use super::{Conn, Entry};
use crate::event_loop::{Context, Line, Slice, Worker};
use crate::pipeline::Event;
use crate::table::Key;

/// Kept in each channel: how much the latest callback to send on it has sent.
#[derive(Default)]
pub(super) struct Burst {
    /// The low half of the loop's step. A false match only begins a slice.
    step: u16,
    kib: u16,
    /// Its producer has been stopped, and not yet been told to go on.
    is_stopped: Cell<bool>,
}

impl Burst {
    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped.get()
    }

    /// A write of `len` bytes in this step has had `sent` bytes go to the kernel.
    #[inline]
    pub(super) fn count(&mut self, step: u32, len: usize, sent: usize) {
        let is_same = self.step == step as u16;
        // A send may include output queued before this callback, so its first write counts only its
        // own length.
        let (before, own) = if is_same { (self.kib, sent) } else { (0, len) };
        let kib = u16::try_from(own.div_ceil(1024)).unwrap_or(u16::MAX);
        (self.step, self.kib) = (step as u16, before.saturating_add(kib));
    }

    /// The callback in this step is a producer from its start.
    pub(super) fn expect_producer(&mut self, step: u32) {
        (self.step, self.kib) = (step as u16, u16::MAX);
    }

    #[inline]
    fn is_of_producer(&self, step: u32, high_mark: usize) -> bool {
        self.step == step as u16 && usize::from(self.kib) >= (high_mark / 1024).min(u16::MAX.into())
    }

    /// Returns whether its producer was stopped, and so must now be told to go on.
    pub(super) fn take_stop(&self) -> bool {
        self.is_stopped.take()
    }
}

/// In cells, because a producer asks through a shared reference.
pub(super) struct Producers {
    /// The slice of the producer that is running, and its step.
    slice: RefCell<(u32, Slice)>,
    /// Stopped in this turn.
    stopped: RefCell<VecDeque<Key>>,
}

impl Producers {
    pub(super) fn new() -> Producers {
        let slice = RefCell::new((0, Slice::new(Worker::Socket, Duration::ZERO)));
        Producers { slice, stopped: RefCell::default() }
    }

    #[inline]
    pub(super) fn work_count(&self) -> usize {
        self.stopped.borrow().len()
    }
}

impl<S> Context<S> {
    /// Whether the channel's producer must stop for the others' sake.
    #[inline]
    pub(super) fn is_out_of_time(&self, key: Key, conn: &Conn<S>) -> bool {
        conn.burst.is_stopped()
            || conn.burst.is_of_producer(self.step(), conn.stream.options.0.high_mark)
                && self.stop_producer_if_due(key, &conn.burst)
    }

    #[inline]
    fn stop_producer_if_due(&self, key: Key, burst: &Burst) -> bool {
        let Some(channels) = self.existing_channels() else { return false };
        let producers = &channels.streams.common.producers;
        let (step, slice) = &mut *producers.slice.borrow_mut();
        if *step != self.step() {
            (*step, *slice) = (self.step(), self.begin_slice_within_step());
            return false;
        }
        let must_stop = self.must_yield_within_step(slice);
        if must_stop {
            burst.is_stopped.set(true);
            producers.stopped.borrow_mut().push_back(key);
        }
        must_stop
    }

    #[inline]
    pub(super) fn queue_stopped_producers(&mut self) {
        while let Some(key) = self.streams().common.producers.stopped.get_mut().pop_front() {
            self.wait_in(Line::Sockets, move |cx, state| cx.restart_producer(state, key));
        }
    }

    fn restart_producer(&mut self, state: &mut S, key: Key) {
        let is_due =
            |entry: &Entry<S>| entry.conn.burst.take_stop() && entry.state().outflow.is_writable();
        // A channel that has since passed its high mark gets `on_writability` when it falls to the low one.
        let Some(mut entry) = self.entry(key).filter(is_due) else { return };
        if !entry.may_be_told_now() {
            return entry.notify_restart();
        }
        entry.conn.burst.is_stopped.set(true);
        self.tell(state, key, Event::Writability(false));
        let Some(entry) = self.entry(key) else { return };
        entry.conn.burst.is_stopped.set(false);
        // This goes ahead of any crossing that the handler has just caused, so `false` and `true` alternate.
        self.tell(state, key, Event::Writability(true));
    }
}

impl<S> Entry<'_, S> {
    pub(super) fn notify_restart(&mut self) {
        self.notify(Event::Writability(false));
        self.notify(Event::Writability(true));
    }
}
