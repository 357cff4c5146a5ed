//! Links: a source stops delivering while a sink that it writes to is unwritable.

use std::collections::BTreeMap;
use std::io;

use super::calls::ChannelId;
use super::state::Hold;
use crate::event_loop::Context;
use crate::table::Key;

#[derive(Default)]
struct Sources {
    /// How often each is linked.
    counts: BTreeMap<Key, u32>,
    /// At this many, those that have closed are weeded out.
    next_sweep: usize,
}

/// A channel's part in links, as a sink and as a source.
#[derive(Default)]
pub(super) struct Links {
    sources: Sources,
    /// Whether it has a hold on each of those, and on the channel that relays to it.
    is_holding: bool,
    full_sinks: u32,
}

impl Links {
    pub(super) fn sources(&self) -> impl Iterator<Item = &Key> {
        self.sources.counts.keys()
    }

    pub(super) fn is_holding(&self) -> bool {
        self.is_holding
    }

    pub(super) fn has_full_sink(&self) -> bool {
        self.full_sinks > 0
    }
}

impl<S> Context<S> {
    /// Stops `source` reading, between frames, whenever `sink` is unwritable: for a channel whose
    /// messages are written to another. Link both ways for a two-way flow.
    ///
    /// The link lasts until [`unlink`](Self::unlink), or until either closes or moves. At a
    /// shutdown, `sink` is told to drain only after `source` has delivered what it had received.
    ///
    /// # Errors
    ///
    /// Either id is stale or foreign.
    pub fn link<A: ?Sized, B: ?Sized>(
        &mut self,
        source: ChannelId<A>,
        sink: ChannelId<B>,
    ) -> io::Result<()> {
        let (source, sink) = (self.live_key(source)?, self.live_key(sink)?);
        let mut is_new = false;
        let is_holding = self.edit_sources(sink, |cx, sources| {
            if sources.counts.len() >= sources.next_sweep {
                sources.counts.retain(|&source, _| cx.entry(source).is_some());
                sources.next_sweep = 2 * sources.counts.len();
            }
            let count = sources.counts.entry(source).or_default();
            (is_new, *count) = (*count == 0, count.saturating_add(1));
        });
        if is_holding && is_new {
            self.count_full_sink(source, true);
        }
        self.update_sources(sink);
        Ok(())
    }

    /// Undoes one [`link`](Self::link). Returns whether there was one. A relay's own back-pressure is
    /// no link, and stays.
    pub fn unlink<A: ?Sized, B: ?Sized>(
        &mut self,
        source: ChannelId<A>,
        sink: ChannelId<B>,
    ) -> bool {
        let (Ok(source), Ok(sink)) = (self.live_key(source), self.live_key(sink)) else {
            return false;
        };
        let mut count = None;
        let is_holding = self.edit_sources(sink, |_, sources| {
            count = sources.counts.remove(&source);
            sources.counts.extend(count.filter(|&it| it > 1).map(|it| (source, it - 1)));
        });
        if is_holding && count == Some(1) {
            self.count_full_sink(source, false);
        }
        count.is_some()
    }

    /// Lends `edit` the sink's sources. Returns whether the sink is holding them.
    fn edit_sources(&mut self, sink: Key, edit: impl FnOnce(&mut Self, &mut Sources)) -> bool {
        let Some(entry) = self.entry(sink) else { return false };
        let mut sources = std::mem::take(&mut entry.conn.extras().links.sources);
        edit(self, &mut sources);
        let Some(entry) = self.entry(sink) else { return false };
        entry.conn.extras().links.sources = sources;
        entry.conn.extras().links.is_holding
    }

    /// Returns whether the source exists.
    fn count_full_sink(&mut self, source: Key, is_full: bool) -> bool {
        let Some(mut entry) = self.entry(source) else { return false };
        let links = &mut entry.conn.extras().links;
        links.full_sinks = if is_full { links.full_sinks + 1 } else { links.full_sinks - 1 };
        let is_held = links.has_full_sink();
        entry.set_hold(Hold::Link, is_held);
        true
    }

    /// Holds or releases the channels that write to this one, if its writability has changed.
    #[inline]
    pub(super) fn update_sources(&mut self, sink: Key) {
        let Some(entry) = self.entry(sink) else { return };
        let state = entry.state();
        let is_full = !state.outflow.is_writable() && !state.outflow.is_broken();
        let must_hold = is_full && state.life.is_live();
        if entry.conn.extras.as_ref().is_some_and(|it| it.links.is_holding != must_hold) {
            self.hold_sources(sink, must_hold);
        }
    }

    pub(super) fn hold_sources(&mut self, sink: Key, must_hold: bool) {
        let Some(entry) = self.entry(sink) else { return };
        if std::mem::replace(&mut entry.conn.extras().links.is_holding, must_hold) == must_hold {
            return;
        }
        if let Some(mut partner) = entry.conn.relays_to().and_then(|key| self.entry(key)) {
            partner.set_hold(Hold::Relay, must_hold);
        }
        self.edit_sources(sink, |cx, sources| {
            sources.counts.retain(|&source, _| cx.count_full_sink(source, must_hold));
        });
    }
}
