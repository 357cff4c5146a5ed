//! Handing accepted connections to their loops.
//!
//! Each loop has a short lane in which they wait. While the lane of a working loop is full, nothing is
//! accepted, and clients wait in the kernel's backlog. A loop that is stuck is passed over, and what
//! waits in its lane goes to the others.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Workers;
use super::listener::ListenerState;
use crate::channel::{ChannelOptions, Handler, Movables, Permit};
use crate::event_loop::{Context, Line, LoopHandle, Status, Worker};
use crate::sync::{
    AtomicUsize, Mutex,
    Ordering::{Relaxed, SeqCst},
    lock,
};
use crate::sys::socket::{self, Socket};
use crate::wire::{Address, Family, Transport};

const LANE_LENGTH: usize = 64;

/// A loop is stuck once it has spent this long in one turn, or left its lane waiting for this long.
/// Any sooner, and a loop that is only slow would lose the connections that its chooser gave it.
pub(super) const STUCK_AFTER: Duration = Duration::from_millis(500);

pub(super) struct Accepted {
    pub(super) socket: Socket,
    pub(super) family: Family,
    pub(super) peer: Address,
    pub(super) permit: Permit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Handed {
    Over,
    /// Its loop may turn out to be stuck, so `rescue` must be called later.
    ToALane,
}

/// Where accepted connections go. The boss does not know the workers' state type.
pub(super) trait Destination: Send + Sync {
    fn has_room(&self) -> bool;

    fn allows(&self, peer: &Address) -> bool;

    /// `boss` is the accepting loop's context.
    fn take(self: Arc<Self>, boss: &mut dyn Any, accepted: Accepted) -> Handed;

    /// Moves what waits for stuck loops to working ones.
    fn rescue(self: Arc<Self>) -> Handed;

    /// Asks the loops to close one silent channel. If one does, ends the listener's stall.
    fn free_a_descriptor(&self);
}

#[derive(Default)]
struct Lane {
    waiting: VecDeque<Accepted>,
    /// Since when a message has been asking the loop to take them.
    asked_at: Option<Instant>,
}

pub(super) type PeerFilter = dyn Fn(&Address) -> bool + Send + Sync;

/// What a loop needs to make a channel of a connection.
pub(super) struct Recipe<S: 'static, F> {
    pub(super) movables: Option<Movables<S>>,
    pub(super) options: ChannelOptions,
    /// Whether a TCP connection comes with its listener's socket options.
    pub(super) inherits_options: bool,
    pub(super) filter: Option<Arc<PeerFilter>>,
    pub(super) make: F,
}

pub(super) struct Handover<S: 'static, F> {
    workers: Workers<S>,
    recipe: Arc<Recipe<S, F>>,
    listener: Arc<ListenerState>,
    lanes: Vec<Mutex<Lane>>,
    /// In all the lanes together.
    waiting: AtomicUsize,
    /// Rotates the loop that takes a stuck one's place, and the first that is asked for a descriptor.
    next_turn: AtomicUsize,
}

impl<S, H, F> Handover<S, F>
where
    H: Handler<S>,
    F: Fn(&Address) -> (H::Codec, H) + Send + Sync + 'static,
{
    pub(super) fn new(
        workers: Workers<S>,
        recipe: Arc<Recipe<S, F>>,
        listener: Arc<ListenerState>,
    ) -> Self {
        let lanes = workers.all().iter().map(|_| Mutex::default()).collect();
        let (waiting, next_turn) = Default::default();
        Handover { workers, recipe, listener, lanes, waiting, next_turn }
    }

    fn is_stuck(&self, lane: usize) -> bool {
        let asked_at = lock(&self.lanes[lane]).asked_at;
        asked_at.is_some_and(|it| it.elapsed() >= STUCK_AFTER)
            || is_stuck(&self.workers.all()[lane])
    }

    fn is_full(&self, lane: usize) -> bool {
        lock(&self.lanes[lane]).waiting.len() >= LANE_LENGTH
    }

    /// The lane to use in place of one whose loop is stuck.
    fn stand_in_for(&self, stuck: usize) -> Option<usize> {
        let (first, count) = (self.next_turn.fetch_add(1, Relaxed), self.lanes.len());
        let lane =
            (0..count).map(|it| (first % count + it) % count).find(|&it| !self.is_stuck(it))?;
        self.workers.all()[stuck].metrics().passed_over.fetch_add(1, Relaxed);
        Some(lane)
    }

    fn push(self: &Arc<Self>, index: usize, accepted: Accepted) {
        self.waiting.fetch_add(1, SeqCst);
        let mut lane = lock(&self.lanes[index]);
        lane.waiting.push_back(accepted);
        if lane.asked_at.is_none() {
            lane.asked_at = Some(Instant::now());
            drop(lane);
            self.ask(index);
        }
    }

    fn ask(self: &Arc<Self>, index: usize) {
        let handover = Arc::clone(self);
        if let Err(refused) =
            self.workers.all()[index].post(move |cx, _| match cx.has_waiting(Line::Newcomers) {
                true => handover.get_in_line(cx, index),
                false => handover.open_waiting(cx, index),
            })
        {
            log::debug!("dropping new connections: {refused}");
            while self.pop(index).is_some() {}
        }
    }

    /// Also returns how many are left. If none is, the next connection sends the loop a new message.
    fn pop(&self, index: usize) -> Option<(Accepted, usize)> {
        let mut lane = lock(&self.lanes[index]);
        let (next, left) = (lane.waiting.pop_front(), lane.waiting.len());
        lane.asked_at = (left > 0).then(Instant::now);
        next.inspect(|_| _ = self.waiting.fetch_sub(1, SeqCst)).map(|next| (next, left))
    }

    fn get_in_line(self: Arc<Self>, cx: &mut Context<S>, index: usize) {
        cx.wait_in(Line::Newcomers, move |cx, _| self.open_waiting(cx, index));
    }

    fn open_waiting(self: Arc<Self>, cx: &mut Context<S>, index: usize) {
        let (mut slice, mut was_full) = (cx.begin_slice(Worker::Socket), false);
        while let Some((accepted, left)) = self.pop(index) {
            was_full |= left + 1 >= LANE_LENGTH;
            self.recipe.open(cx, accepted);
            if left == 0 {
                break;
            }
            if cx.must_yield(&mut slice) && !cx.is_ending() {
                Arc::clone(&self).get_in_line(cx, index);
                break;
            }
        }
        if was_full {
            self.listener.end_stall();
        }
    }
}

impl<S, H, F> Destination for Handover<S, F>
where
    H: Handler<S>,
    F: Fn(&Address) -> (H::Codec, H) + Send + Sync + 'static,
{
    fn has_room(&self) -> bool {
        if self.waiting.load(SeqCst) < LANE_LENGTH {
            return true;
        }
        let mut working = (0..self.lanes.len()).filter(|&it| !self.is_stuck(it)).peekable();
        working.peek().is_some() && working.all(|it| !self.is_full(it))
    }

    fn allows(&self, peer: &Address) -> bool {
        self.recipe.filter.as_ref().is_none_or(|allows| allows(peer))
    }

    fn take(self: Arc<Self>, boss: &mut dyn Any, accepted: Accepted) -> Handed {
        let chosen = self.workers.next(accepted.peer.socket_addr().map(|peer| peer.ip()));
        if let Some(cx) = boss.downcast_mut::<Context<S>>().filter(|cx| cx.loop_handle() == chosen)
        {
            self.recipe.open(cx, accepted);
            return Handed::Over;
        }
        // A single worker may have any index in its group.
        let lane = chosen.index() % self.lanes.len();
        let stand_in = if self.is_stuck(lane) { self.stand_in_for(lane) } else { None };
        self.push(stand_in.unwrap_or(lane), accepted);
        if self.lanes.len() > 1 { Handed::ToALane } else { Handed::Over }
    }

    fn rescue(self: Arc<Self>) -> Handed {
        for stuck in (0..self.lanes.len()).filter(|&it| self.is_stuck(it)) {
            let count = lock(&self.lanes[stuck]).waiting.len();
            for lane in (0..count).map_while(|_| self.stand_in_for(stuck)) {
                // Not `pop`: the loop has taken nothing, and its message is still on its way.
                let Some(accepted) = lock(&self.lanes[stuck]).waiting.pop_front() else { break };
                self.waiting.fetch_sub(1, SeqCst);
                self.push(lane, accepted);
            }
        }
        if self.waiting.load(SeqCst) > 0 { Handed::ToALane } else { Handed::Over }
    }

    fn free_a_descriptor(&self) {
        let own = self.workers.all();
        let mut loops = own[0].group().map_or_else(|| own.to_vec(), |group| group.loops().to_vec());
        let first = self.next_turn.fetch_add(1, Relaxed) % loops.len();
        loops.rotate_left(first);
        ask_for_a_descriptor(loops, Arc::clone(&self.listener));
    }
}

fn is_stuck<S>(worker: &LoopHandle<S>) -> bool {
    worker.busy_for() >= STUCK_AFTER || worker.status() >= Status::ShutDown
}

/// Asks one loop after another, until one has closed a channel.
fn ask_for_a_descriptor<S>(mut loops: Vec<LoopHandle<S>>, listener: Arc<ListenerState>) {
    let may_answer = |it: &LoopHandle<S>| it.status() != Status::NotStarted && !is_stuck(it);
    let Some(next) = std::iter::from_fn(|| loops.pop()).find(may_answer) else { return };
    // The listener tries again after its rest.
    _ = next.post(move |cx, _| match cx.displace_silent_channel() {
        true => listener.end_stall(),
        false => ask_for_a_descriptor(loops, listener),
    });
}

impl<S, F> Recipe<S, F> {
    fn open<H: Handler<S>>(
        &self,
        cx: &mut Context<S>,
        Accepted { socket, family, peer, permit }: Accepted,
    ) where
        F: Fn(&Address) -> (H::Codec, H),
    {
        let prepared =
            cx.check_open().and_then(|()| match self.inherits_options && family != Family::Unix {
                true => Ok(()),
                false => socket::unless_over(&socket, self.options.apply(&socket, family)),
            });
        match prepared.and_then(|()| cx.guard("a server's factory", |_| (self.make)(&peer))) {
            Ok((codec, handler)) => {
                cx.loop_handle().metrics().accepted.add(1);
                let transport = Transport::Socket(socket, family);
                let id =
                    cx.open_channel(transport, peer, &self.options, Some(permit), codec, handler);
                if let Some(movables) = &self.movables {
                    cx.allow_rebalancing(id, Arc::clone(movables));
                }
            }
            Err(error) => log::debug!("dropping the connection from {peer}: {error}"),
        }
    }
}
