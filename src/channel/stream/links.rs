//! Links: a source stops delivering while a sink that it writes to is unwritable.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound::{Excluded, Unbounded};

use super::calls::ChannelId;
use super::state::Hold;
use crate::event_loop::Context;
use crate::table::Key;

#[derive(Default)]
struct Linked {
    /// How often each is linked.
    counts: BTreeMap<Key, u32>,
    /// At this many, those that have closed are weeded out.
    next_sweep: usize,
}

impl Linked {
    /// Returns whether it is new.
    fn add<S>(&mut self, cx: &mut Context<S>, key: Key) -> bool {
        if self.counts.len() >= self.next_sweep {
            self.counts.retain(|&key, _| cx.entry(key).is_some());
            self.next_sweep = 2 * self.counts.len();
        }
        let count = self.counts.entry(key).or_default();
        *count = count.saturating_add(1);
        *count == 1
    }

    /// Returns how often it was linked.
    fn remove_one(&mut self, key: Key) -> Option<u32> {
        let count = self.counts.remove(&key)?;
        self.counts.extend((count > 1).then_some((key, count - 1)));
        Some(count)
    }
}

/// A channel's part in links, as a sink and as a source.
#[derive(Default)]
pub(super) struct Links {
    sources: Linked,
    sinks: Linked,
    /// Whether it has a hold on each of its sources, and on the channel that relays to it.
    is_holding: bool,
    /// The source that last filled it. Those after it go first when there is room again.
    filled_by: Option<Key>,
    full_sinks: u32,
}

impl Links {
    pub(super) fn sources(&self) -> impl Iterator<Item = &Key> {
        self.sources.counts.keys()
    }

    /// Each source, as often as it is linked.
    pub(super) fn each_link(&self) -> impl Iterator<Item = Key> {
        self.sources
            .counts
            .iter()
            .flat_map(|(&key, &count)| std::iter::repeat_n(key, count as usize))
    }

    /// Its sources and its sinks, some of which may have gone.
    pub(super) fn neighbours(&self) -> impl Iterator<Item = Key> {
        self.sources().chain(self.sinks.counts.keys()).copied()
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
    /// The link lasts until [`unlink`](Self::unlink), or until either closes or calls
    /// [`move_to`](crate::Channel::move_to). At a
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
        self.link_keys(source, sink);
        Ok(())
    }

    pub(super) fn link_keys(&mut self, source: Key, sink: Key) {
        let mut is_new = false;
        self.edit(source, |links| &mut links.sinks, |cx, sinks| _ = sinks.add(cx, sink));
        let is_holding = self.edit_sources(sink, |cx, sources| is_new = sources.add(cx, source));
        if is_holding && is_new {
            self.count_full_sink(source, true);
        }
        self.update_sources(sink);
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
        self.edit(source, |links| &mut links.sinks, |_, sinks| _ = sinks.remove_one(sink));
        let is_holding = self.edit_sources(sink, |_, sources| count = sources.remove_one(source));
        if is_holding && count == Some(1) {
            self.count_full_sink(source, false);
        }
        count.is_some()
    }

    /// Lends `edit` the sink's sources. Returns whether the sink is holding them.
    fn edit_sources(&mut self, sink: Key, edit: impl FnOnce(&mut Self, &mut Linked)) -> bool {
        self.edit(sink, |links| &mut links.sources, edit);
        self.entry(sink).is_some_and(|entry| entry.conn.extras().links.is_holding)
    }

    fn edit(
        &mut self,
        key: Key,
        side: fn(&mut Links) -> &mut Linked,
        edit: impl FnOnce(&mut Self, &mut Linked),
    ) {
        let Some(entry) = self.entry(key) else { return };
        let mut linked = std::mem::take(side(&mut entry.conn.extras().links));
        edit(self, &mut linked);
        if let Some(entry) = self.entry(key) {
            *side(&mut entry.conn.extras().links) = linked;
        }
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
        // A source may be the upstream that brings the reply which the output waits for.
        let needs_sources = entry.conn.only_awaits_replies() && entry.conn.relays_to().is_none();
        let must_hold = is_full && state.life.is_live() && !needs_sources;
        if entry.conn.extras.as_ref().is_some_and(|it| it.links.is_holding != must_hold) {
            self.hold_sources(sink, must_hold);
        }
    }

    pub(super) fn hold_sources(&mut self, sink: Key, must_hold: bool) {
        let Some(entry) = self.entry(sink) else { return };
        if std::mem::replace(&mut entry.conn.extras().links.is_holding, must_hold) == must_hold {
            return;
        }
        let links = &mut entry.conn.extras.get_or_insert_default().links;
        if must_hold {
            let filler = entry.common.replying.filter(|it| links.sources.counts.contains_key(it));
            links.filled_by = filler.or(links.filled_by);
        }
        let filled_by = links.filled_by;
        if let Some(mut partner) = entry.conn.relays_to().and_then(|key| self.entry(key)) {
            partner.set_hold(Hold::Relay, must_hold);
        }
        self.edit_sources(sink, |cx, sources| {
            sources.counts.retain(|&source, _| cx.count_full_sink(source, must_hold));
            if let Some(last) = filled_by.filter(|_| !must_hold && sources.counts.len() > 1) {
                let after = sources.counts.range((Excluded(last), Unbounded));
                // Wake the sources in rotation. The selector would use its own order, behind the
                // source with buffered input.
                for (&source, _) in after.chain(sources.counts.range(..=last)) {
                    cx.entry(source).iter_mut().for_each(|entry| entry.notify_readable());
                }
            }
        });
    }
}
