//! Moving a live channel to another loop, with its buffers, layers, deadlines and handles.

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use crate::channel::phase::{Awaits, Drain};
use crate::channel::stream::calls::{Channel, ChannelId};
use crate::channel::stream::handler::{AnyPipeline, Handler, Parts, wrong_handler};
use crate::channel::stream::io::Relay;
use crate::channel::stream::notices::Notice;
use crate::channel::stream::state::{Activity, Call, Hold};
use crate::channel::stream::{Conn, Entry, Extras, PortableExtras, Stream};
use crate::event_loop::{Context, LoopHandle};
use crate::pipeline::{Event, Timeout};
use crate::table::Key;

/// How often a move goes to the back of the queue, for events that its handler keeps raising.
const MOST_DELAYS: u32 = 64;

type Packed<S> = Box<dyn FnOnce() -> Parts<S> + Send>;

/// The ids that a move has made stale, and the keys that have replaced them.
pub(crate) type MovedIds = Rc<BTreeMap<ChannelId, Key>>;

/// Remembers, from when the types were known, that a handler and its pipeline can cross threads.
pub(crate) struct Movable<S: 'static> {
    is_for: fn(&dyn Any) -> bool,
    pack: fn(Parts<S>) -> Option<Packed<S>>,
}

impl<S> Movable<S> {
    pub(crate) fn of<H: Handler<S, Codec: Send> + Send>() -> Movable<S> {
        Movable { is_for: |handler| handler.is::<H>(), pack: pack::<H, S> }
    }

    pub(super) fn is_for(self, handler: &dyn Any) -> bool {
        (self.is_for)(handler)
    }
}

impl<S> Clone for Movable<S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for Movable<S> {}

/// A move that a handler has asked for.
pub(crate) struct Departure<S: 'static> {
    target: LoopHandle<S>,
    movable: Movable<S>,
    misfit: fn() -> io::Error,
    delays: u32,
}

/// A notice that can cross threads.
enum Carried {
    FromHandle(Box<dyn Any + Send>),
    Handshake,
    Writability(bool),
    Sent(u64),
    Timer,
    Timeout(Timeout),
}

/// A channel between two loops.
struct Traveller<S: 'static> {
    old_id: ChannelId,
    /// These two are keys on the old loop.
    sources: Vec<Key>,
    relays_to: Option<Key>,
    stream: Stream,
    extras: PortableExtras<S>,
    notices: Vec<Carried>,
    parts: Packed<S>,
}

impl<M: ?Sized, S> Channel<'_, M, S> {
    /// Moves the channel to another loop, as soon as no event is waiting for it here. `handler` is
    /// the channel's own, and only shows the compiler that it is `Send`; any other type fails the
    /// channel.
    ///
    /// No message is delivered until [`on_moved`](Handler::on_moved) has run on the other loop.
    /// Buffered input and output, layers, timers and handles go along. The id goes stale and links
    /// end. If the channel closes first, it does so here.
    ///
    /// An event from [`notify`](Self::notify) cannot leave its thread. If the handler raises a new event from
    /// each one, the move waits for at least 64 events, and then drops the last with a warning: start such a
    /// chain again in `on_moved`. Events from a [handle](crate::ChannelHandle::notify) go along.
    ///
    /// # Errors
    ///
    /// The channel is closed, connecting, relayed, moving, being upgraded, or waiting for a reply
    /// (reserved or not) or an offloaded job.
    ///
    /// ```compile_fail,E0277
    /// use netloop::{Channel, Handler, codec::Raw};
    ///
    /// struct Local(std::rc::Rc<()>);
    ///
    /// impl Handler for Local {
    ///     type Codec = Raw;
    ///
    ///     fn on_read(&mut self, ch: &mut Channel, _: &mut (), _: &[u8]) -> std::io::Result<()> {
    ///         let target = ch.loop_handle().clone();
    ///         ch.move_to(&target, self)
    ///     }
    /// }
    /// ```
    pub fn move_to<H>(&mut self, target: &LoopHandle<S>, handler: &H) -> io::Result<()>
    where
        H: Handler<S, Codec: Send> + Send,
    {
        _ = handler;
        let mut entry = self.own();
        entry.state().permits(Call::Move)?;
        entry.change().life.begin(Activity::Moving);
        entry.set_hold(Hold::Move, true);
        let (movable, misfit) = (Movable::of::<H>(), wrong_handler::<H>);
        let departure = Departure { target: target.clone(), movable, misfit, delays: 0 };
        entry.conn.extras().departure = Some(Box::new(departure));
        entry.notify(Notice::Move);
        Ok(())
    }

    /// Returns the id that a channel has now, if it came to this loop in this one's last move, and
    /// otherwise `id` itself. In [`on_moved`](Handler::on_moved), pass each id that the handler keeps
    /// through this.
    pub fn moved_id<N: ?Sized>(&self, id: ChannelId<N>) -> ChannelId<N> {
        let ids = self.conn().extras.as_ref().and_then(|extras| extras.moved_ids.as_ref());
        let key = ids.and_then(|ids| ids.get(&id.untyped()));
        key.map_or(id, |&key| ChannelId::new(self.cx.loop_id(), key))
    }
}

fn pack<H, S: 'static>((pipeline, handler): Parts<S>) -> Option<Packed<S>>
where
    H: Handler<S, Codec: Send> + Send,
{
    let pipeline = pipeline.value.into_any().downcast::<H::Codec>().ok()?;
    let handler = (handler as Box<dyn Any>).downcast::<H>().ok()?;
    Some(Box::new(move || (AnyPipeline::new(*pipeline), handler as _)))
}

impl<S> Entry<'_, S> {
    pub(crate) fn is_moving(&self) -> bool {
        self.state().life.is(Activity::Moving)
    }

    /// Whether a move now would lose none of the handler's queued notices.
    pub(super) fn can_carry_all_notices(&self) -> bool {
        let mut own = self.common.notices.iter().filter(|(key, _)| *key == self.key);
        let is_bound_here =
            |(_, notice): &(Key, Notice<S>)| matches!(notice, Notice::Event(Event::User(_)));
        !self.is_in_batch() && (!self.conn.notices.any() || !own.any(is_bound_here))
    }

    /// Not during `pause_for_reply`: the reply is addressed to the current id. `resume` requests the
    /// move again.
    fn may_depart(&self) -> bool {
        self.is_moving() && !self.state().inflow.is_held_by(Hold::Reply)
    }
}

impl<S> Context<S> {
    /// Sends the move to the back of the queue, if notices would be left behind. Returns whether it
    /// did.
    pub(crate) fn put_off_move(&mut self, key: Key) -> bool {
        let entry = self.entry(key).filter(|entry| entry.may_depart() && entry.conn.notices.any());
        let Some(mut entry) = entry else { return false };
        let departure = entry.conn.extras().departure.as_mut();
        let Some(departure) = departure.filter(|it| it.delays < MOST_DELAYS) else { return false };
        departure.delays += 1;
        entry.notify(Notice::Move);
        true
    }

    pub(crate) fn depart(&mut self, state: &mut S, key: Key) {
        let Some(entry) = self.entry(key).filter(Entry::may_depart) else { return };
        let Some(departure) = entry.conn.extras().departure.take() else { return };
        if !entry.conn.handler.as_deref().is_some_and(|handler| departure.movable.is_for(handler)) {
            return self.fail_channel(key, (departure.misfit)());
        }
        self.send_off(state, &[(key, departure.movable)], &departure.target);
    }

    /// Links and relays among the members go along. Links to others end.
    pub(super) fn send_off(
        &mut self,
        state: &mut S,
        members: &[(Key, Movable<S>)],
        target: &LoopHandle<S>,
    ) {
        members.iter().for_each(|&(key, _)| self.hold_sources(key, false));
        let party =
            members.iter().filter_map(|&(key, movable)| self.pack_up(key, movable)).collect();
        if let Err(refused) = target.post(move |cx, _| cx.arrive(party)) {
            log::debug!("a channel stays on its loop: {refused}");
            refused.item.run(self, state);
        }
    }

    fn pack_up(&mut self, key: Key, movable: Movable<S>) -> Option<Traveller<S>> {
        let mut entry = self.entry(key)?;
        entry.account.release(&mut entry.conn.charge);
        if entry.conn.burst.take_stop() && entry.state().outflow.is_writable() {
            entry.notify_restart();
        }
        let notices = entry.take_notices().into_iter().filter_map(|it| self.carry(it)).collect();
        self.unwatch_channel(key, false);

        let conn = self.streams().table.remove(key)?;
        let relays_to = conn.relays_to();
        let Conn { mut stream, pipeline, handler, extras, .. } = conn;
        stream.state.life.stop(Activity::Moving);
        stream.state.life.set_drain(Drain::NotBegun);
        // These holds would be released by the channel's key on this loop, which goes stale, so
        // release them now.
        stream.state.inflow.release(Hold::Link);
        stream.state.inflow.release(Hold::OtherLoop);
        stream.state.inflow.release(Hold::Turn);
        stream.state.outflow.stop_waiting_for(Awaits::Turn);
        let Extras { portable: extras, alarm, links, .. } = *extras.unwrap_or_default();
        if let Some((alarm, _)) = alarm {
            self.cancel_timer(alarm);
        }
        extras.mailbox.iter().for_each(|mailbox| mailbox.set_home(None));
        let parts = (movable.pack)((pipeline, handler?))?;
        let (old_id, sources) = (ChannelId::new(self.loop_id(), key), links.each_link().collect());
        Some(Traveller { old_id, sources, relays_to, stream, extras, notices, parts })
    }

    fn carry(&mut self, notice: Notice<S>) -> Option<Carried> {
        match notice {
            Notice::FromHandle(event) => Some(Carried::FromHandle(event)),
            Notice::Event(Event::Handshake) => Some(Carried::Handshake),
            Notice::Event(Event::Writability(is_writable)) => {
                Some(Carried::Writability(is_writable))
            }
            Notice::Event(Event::Sent(tag)) => Some(Carried::Sent(tag)),
            Notice::Event(Event::Timer) => Some(Carried::Timer),
            Notice::Event(Event::Timeout(timeout)) => Some(Carried::Timeout(timeout)),
            Notice::Event(Event::User(event)) => {
                log::warn!(
                    "a move has dropped a user event, after waiting for {MOST_DELAYS} others"
                );
                self.discard(event);
                None
            }
            // The other loop derives the rest from the channel's state.
            _ => None,
        }
    }

    /// Adds the moved channels, even to a loop that has shut down, so that each handler gets its `on_close`.
    fn arrive(&mut self, mut party: Vec<Traveller<S>>) {
        let ties =
            |it: &mut Traveller<S>| (it.old_id, std::mem::take(&mut it.sources), it.relays_to);
        let ties: Vec<_> = party.iter_mut().map(ties).collect();
        let ids = party.into_iter().map(|traveller| (traveller.old_id, self.unpack(traveller)));
        let ids = MovedIds::new(ids.collect());
        for (old_id, sources, relays_to) in ties {
            let (key, here) =
                (ids[&old_id], |key| ids.get(&ChannelId::new(old_id.owner(), key)).copied());
            if let Some(entry) = self.entry(key) {
                let extras = entry.conn.extras();
                (extras.relay, extras.moved_ids) =
                    (relays_to.and_then(here).map(Relay::to), Some(Rc::clone(&ids)));
            }
            sources.into_iter().filter_map(here).for_each(|source| self.link_keys(source, key));
        }
        for &key in ids.values() {
            self.empty_mailbox(key);
            self.drain_if_late(key);
        }
    }

    fn unpack(&mut self, Traveller { stream, extras, notices, parts, .. }: Traveller<S>) -> Key {
        let (home, owner, streams) = (self.loop_handle().clone(), self.loop_id(), self.streams());
        if extras.movables.is_some() {
            streams.common.balancer.enable();
        }
        if let Some(stand_in) = &mut streams.stand_in {
            stand_in.adopt(ChannelId::new(owner, streams.table.next_key()), &stream.transport);
        }
        let mut conn = Conn::new(stream, parts());
        conn.extras = Some(Box::new(Extras { portable: extras, ..Extras::default() }));
        let key = streams.table.insert(conn);
        let mut entry = self.entry(key).expect("it has just been inserted");
        entry.note_activity();
        entry.charge_input(0);
        entry.mark_dirty();
        entry.notify(Event::Moved);
        for notice in notices {
            entry.notify(match notice {
                Carried::FromHandle(event) => Notice::FromHandle(event),
                Carried::Handshake => Event::Handshake.into(),
                Carried::Writability(is_writable) => Event::Writability(is_writable).into(),
                Carried::Sent(tag) => Event::Sent(tag).into(),
                Carried::Timer => Event::Timer.into(),
                Carried::Timeout(timeout) => Event::Timeout(timeout).into(),
            });
        }
        if let Some(mailbox) = &entry.conn.extras().portable.mailbox {
            mailbox.set_home(Some((home, key)));
        }
        key
    }
}
