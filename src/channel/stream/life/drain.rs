//! What a shutdown does to a stream.
//!
//! The input that had arrived when the drain reached the channel is delivered, and no more is read
//! meanwhile. `on_drain` is called only when the other channels, on all loops of the group, have delivered
//! theirs too, since they may be passing it on to this one.

use crate::channel::phase::Drain;
use crate::channel::stream::notices::Notice;
use crate::channel::stream::{Conn, Entry};
use crate::event_loop::Context;
use crate::pipeline::Event;
use crate::table::Key;

impl<S> Context<S> {
    pub(crate) fn drain_streams(&mut self) {
        let keys = self.streams().table.keys();
        for &key in &keys {
            self.entry(key).iter_mut().for_each(Entry::begin_drain);
        }
        self.streams().delivering = keys;
    }

    pub(crate) fn is_delivering_for_drain(&mut self) -> bool {
        let streams = self.streams();
        let is_delivering =
            |it: &Conn<S>| it.stream.state.is_delivering_for_drain(it.stream.input.is_some());
        while streams
            .delivering
            .pop_if(|key| !streams.table.get(*key).is_some_and(is_delivering))
            .is_some()
        {}
        !streams.delivering.is_empty()
    }

    pub(crate) fn let_streams_be_told(&mut self) {
        for key in self.streams().table.keys() {
            self.entry(key).iter_mut().for_each(Entry::mark_dirty);
        }
    }

    pub(crate) fn cut_streams(&mut self) {
        for key in self.streams().table.keys() {
            self.entry(key).iter_mut().for_each(Entry::cut_for_shutdown);
        }
    }

    pub(crate) fn tell_to_drain(&mut self, state: &mut S, key: Key) {
        let has_busy_source = self.has_source_still_answering(key);
        let Some(mut entry) = self.entry(key) else { return };
        if !entry.has_answered() {
            // A notice ahead of this one has given it more to do.
            entry.read_on_for_drain();
        } else if has_busy_source {
            entry.change().life.set_drain(Drain::AwaitingSources);
            self.streams().draining_sinks.push(key);
        } else {
            entry.change().life.set_drain(Drain::Told);
            self.tell(state, key, Event::Drain);
        }
    }

    fn has_source_still_answering(&self, sink: Key) -> bool {
        let Some(table) = self.existing_channels().map(|it| &it.streams.table) else {
            return false;
        };
        let links = table.get(sink).and_then(|conn| Some(&conn.extras.as_ref()?.links));
        let mut sources = links.into_iter().flat_map(|links| links.sources());
        sources.any(|&source| {
            let stream = table.get(source).map(|conn| &conn.stream);
            stream.is_some_and(|stream| {
                stream.state.life.drain() != Drain::AwaitingSources
                    && !stream.state.has_answered(stream.input.is_some())
            })
        })
    }

    pub(crate) fn wake_draining_sinks(&mut self) {
        let mut sinks = std::mem::take(&mut self.streams().draining_sinks);
        sinks.retain(|&sink| {
            let must_wait = self.has_source_still_answering(sink);
            if let Some(mut entry) = self.entry(sink).filter(|_| !must_wait) {
                entry.read_on_for_drain();
            }
            must_wait
        });
        self.streams().draining_sinks = sinks;
    }
}

impl<S> Entry<'_, S> {
    pub(super) fn begin_drain(&mut self) {
        let life = self.state().life;
        if life.drain() != Drain::NotBegun || !life.is_open() {
            return;
        }
        if life.is_connected() && self.state().inflow.may_have_more() {
            let unread = self.conn.stream.transport.unread_bytes();
            if unread > 0 {
                self.conn.extras().unread_at_drain = unread;
            }
        }
        self.read_on_for_drain();
    }

    fn read_on_for_drain(&mut self) {
        let is_unread = self.conn.extras.as_ref().is_some_and(|it| it.unread_at_drain > 0);
        self.change().life.set_drain(if is_unread { Drain::Reading } else { Drain::Answering });
    }

    fn has_answered(&self) -> bool {
        self.state().has_answered(self.has_input())
    }

    pub(crate) fn advance_drain(&mut self) {
        let life = self.state().life;
        let is_owed = matches!(life.drain(), Drain::Reading | Drain::Answering);
        if is_owed && life.is_open() && self.has_answered() {
            self.change().life.set_drain(Drain::Queued);
            self.notify(Notice::Drain);
        }
    }

    /// Counts input against what had arrived when the drain began.
    pub(super) fn count_for_drain(&mut self, count: usize) {
        let Some(extras) = self.conn.extras.as_mut().filter(|it| it.unread_at_drain > 0) else {
            return;
        };
        extras.unread_at_drain = extras.unread_at_drain.saturating_sub(count);
        if self.state().life.drain() == Drain::Reading {
            self.read_on_for_drain();
        }
    }

    pub(crate) fn note_all_read(&mut self) {
        self.count_for_drain(usize::MAX);
    }
}
