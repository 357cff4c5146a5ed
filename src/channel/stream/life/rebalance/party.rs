//! Moving a party: a channel, with all that links and relays join it to. All go, or none.

use std::any::Any;
use std::collections::BTreeSet;

use crate::channel::phase::Drain;
use crate::channel::stream::Entry;
use crate::channel::stream::life::migrate::Movable;
use crate::channel::stream::state::{Hold, Holds, Setup};
use crate::event_loop::{Context, Line, LoopHandle};
use crate::pipeline::Event;
use crate::table::Key;

/// A larger party would keep both loops busy for milliseconds, and stays.
const LARGEST_PARTY: usize = 256;

/// Each of these holds is released by an event on this loop, so a channel that has one cannot move.
const UNFINISHED: Holds =
    Holds::of([Hold::Open, Hold::Handshake, Hold::Upgrade, Hold::Reroute, Hold::Reply, Hold::Job]);

type Party = BTreeSet<Key>;

impl<S> Context<S> {
    /// It stops looking once the party is too large.
    pub(super) fn party_of(&mut self, first: Key) -> Party {
        let (mut party, mut found) = (Party::new(), vec![first]);
        while party.len() <= LARGEST_PARTY
            && let Some(key) = found.pop()
        {
            let Some(entry) = self.entry(key).filter(|_| party.insert(key)) else { continue };
            let links = entry.conn.extras.iter().flat_map(|extras| extras.links.neighbours());
            found.extend(links.chain(entry.conn.relays_to()));
        }
        party
    }

    /// How to move each member, if one of them came from a server that rebalances and knows them all.
    fn movables_of(&mut self, party: &Party) -> Option<Vec<(Key, Movable<S>)>> {
        let known = |&key: &Key| self.entry(key)?.conn.extras.as_ref()?.portable.movables.clone();
        let known = party.iter().find_map(known).filter(|_| party.len() <= LARGEST_PARTY)?;
        let movable = |&key: &Key| {
            let entry = self.entry(key).filter(Entry::is_at_ease)?;
            let handler: &dyn Any = entry.conn.handler.as_deref()?;
            Some((key, *known.iter().find(|movable| movable.is_for(handler))?))
        };
        party.iter().map(movable).collect()
    }

    pub(super) fn may_rebalance(&mut self, party: &Party) -> bool {
        let is_free = |&key: &Key| self.entry(key).is_some_and(|it| !it.is_held_for_move());
        party.iter().all(is_free) && self.movables_of(party).is_some()
    }

    /// Stops the party's input, and moves it once each member's batch has ended.
    pub(super) fn gather_party(&mut self, key: Key, target: LoopHandle<S>) {
        let party = self.party_of(key);
        if !self.is_serving() || !self.may_rebalance(&party) {
            return;
        }
        for &key in &party {
            self.entry(key).iter_mut().for_each(|entry| entry.set_hold(Hold::Move, true));
        }
        // Those in the middle of a batch are ahead of this in the line.
        self.wait_in(Line::Sockets, move |cx, state| cx.move_party(state, &party, &target));
    }

    fn move_party(&mut self, state: &mut S, party: &Party, target: &LoopHandle<S>) {
        if self.ready_to_leave(party).is_none() {
            for &key in party {
                self.entry(key).iter_mut().for_each(|it| it.set_hold(Hold::Move, it.is_moving()));
            }
            return;
        }
        party.iter().for_each(|&key| self.tell(state, key, Event::Moving));
        let Some(members) = self.ready_to_leave(party) else {
            for &key in party {
                // One that has asked for a move of its own gets `on_moved` when that move is done.
                self.entry(key)
                    .iter_mut()
                    .filter(|it| !it.is_moving())
                    .for_each(|it| it.notify(Event::Moved));
            }
            return;
        };
        self.loop_handle().metrics().rebalanced.add(members.len() as u64);
        self.send_off(state, &members, target);
    }

    /// Any handler may have changed the party, or one of its members, since it was gathered.
    fn ready_to_leave(&mut self, party: &Party) -> Option<Vec<(Key, Movable<S>)>> {
        let is_ready = |&key: &Key| {
            self.entry(key)
                .is_some_and(|entry| entry.is_held_for_move() && entry.can_carry_all_notices())
        };
        let is_whole = party.iter().all(is_ready) && self.party_of(*party.first()?) == *party;
        self.movables_of(party).filter(|_| is_whole)
    }
}

impl<S> Entry<'_, S> {
    fn is_held_for_move(&self) -> bool {
        self.state().inflow.is_held_by(Hold::Move)
    }

    fn is_at_ease(&self) -> bool {
        let state = self.state();
        state.life.is_open()
            && state.life.setup() == Setup::Established
            && state.life.drain() == Drain::NotBegun
            && !self.is_moving()
            && !state.outflow.is_broken()
            && !state.outflow.owes_replies()
            && !state.inflow.is_held_by_any(UNFINISHED)
    }
}
