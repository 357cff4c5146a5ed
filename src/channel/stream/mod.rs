//! Stream channels: TCP and Unix sockets, or memory in a test.
//!
//! An idle channel is a `Conn`, its codec and its handler. Buffers are borrowed from the loop while
//! they hold bytes, and what few channels need is in `Extras`. What settling has to tell a handler is
//! queued as a *notice*, and a channel stays in its table until `on_close` has run.
//!
//! Each folder imports only those before it in this order: `state`, `io`, `remote`, `life`.

mod calls;
mod flush;
mod handler;
mod holds;
mod io;
mod life;
mod links;
mod notices;
mod options;
mod producers;
mod rate;
mod remote;
mod settle;
mod state;
mod tally;
mod turns;
mod window;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

pub use self::calls::{Channel, ChannelId};
use self::flush::Replies;
use self::handler::{AnyHandler, AnyPipeline, Parts};
pub use self::handler::{Handler, OutMessage};
use self::holds::{Forwarded, Job, UserHolds};
#[cfg(feature = "async")]
pub(crate) use self::io::pull;
use self::io::{Pacers, Relay};
use self::life::{Balancer, Departure, Dial, LookUps, MovedIds, SilentChannels};
pub(crate) use self::life::{Movable, Movables, Permit, Permits, StandIn};
use self::links::Links;
use self::notices::{Notice, QueuedNotices};
pub use self::options::ChannelOptions;
use self::producers::{Burst, Producers};
pub use self::rate::RateLimit;
use self::remote::Mailbox;
pub use self::remote::{ChannelHandle, Reply};
use self::settle::Registration;
use self::state::{Buffers, Deadlines, Hold, Origin, State};
use self::window::Window;
use super::dirty::{DirtyList, DirtyMark, KEPT_SLOTS};
use super::memory::{Account, Charge, Side, Usage};
use super::phase::Phase;
use super::{Channels, STREAM_TAG, Traffic};
use crate::error::Error;
use crate::event_loop::{Clock, CoarseTime, Context, Time, TimerId};
use crate::pipeline::{CloseReason, Layers, ScratchBuffers};
use crate::sys::Selector;
use crate::sys::zero_copy::SplicePipe;
use crate::table::{Key, Table};
use crate::wire::{
    Address, Inbound, InboundSpares, Outbound, READ_BYTES, Reusable, Spares, Transport,
};

/// About how fast a kernel takes output.
const BYTES_PER_MICROSECOND: usize = 6500;

/// A loop's stream channels.
pub(super) struct Streams<S: 'static> {
    table: Table<Conn<S>>,
    common: Common<S>,
    default_options: ChannelOptions,
    /// Sinks whose drain waits for the channels that are linked to them.
    draining_sinks: Vec<Key>,
    /// Channels that may still be delivering the input that had arrived when the drain began.
    delivering: Vec<Key>,
    look_ups: LookUps,
    silent: SilentChannels,
    stand_in: Option<Box<dyn StandIn>>,
}

/// What the streams of one loop share.
struct Common<S: 'static> {
    clock: Clock,
    /// Counts turns, for `sent_directly_in`. It wraps: a false match only costs a copy.
    turn: u16,
    /// How many bytes the kernel should take in one slice. A send syscall cannot be cut short, so its
    /// size is capped.
    bytes_per_flush: usize,
    /// The channels that have sent `bytes_per_flush` in this turn, and have more.
    unfinished_sends: VecDeque<Key>,
    dirty: DirtyList,
    replies: Replies,
    notices: VecDeque<(Key, Notice<S>)>,
    /// The notices of channels that wait in the middle of a batch.
    parked: BTreeMap<Key, Vec<Notice<S>>>,
    producers: Producers,
    balancer: Balancer,
    /// The channel whose input is being answered.
    replying: Option<Key>,
    /// The channel whose owner is being offered a read buffer, which is not yet trimmed or charged.
    offering: Option<Key>,
    /// The bytes behind the message that is being answered.
    undelivered: usize,
    forwarded: Forwarded,
    /// Panics caught where no `Context` was at hand, with their culprits. The turn's end reports them.
    panics: Vec<(&'static str, Error)>,
    outbound: Spares<Outbound>,
    inbound: InboundSpares,
    windows: Spares<Window>,
    traffic: Traffic,
    /// Lifted out while messages borrow it.
    scratch: Option<Box<ScratchBuffers>>,
    /// Empty between uses, as are the next three.
    encoded_input: Inbound,
    marks: Vec<u64>,
    fds: Vec<OwnedFd>,
    splice_pipe: Option<SplicePipe>,
}

/// The part of a channel that can move to another thread.
struct Stream {
    state: State,
    transport: Transport,
    input: Option<Box<Inbound>>,
    output: Option<Box<Outbound>>,
    options: ChannelOptions,
    peer: Address,
    permit: Option<Permit>,
    traffic: Traffic,
}

struct Conn<S: 'static> {
    stream: Stream,
    pipeline: AnyPipeline,
    /// Lifted out while it runs.
    handler: Option<Box<dyn AnyHandler<S>>>,
    extras: Option<Box<Extras<S>>>,
    registration: Registration,
    dirty: DirtyMark,
    charge: Charge,
    /// When it last delivered a message, was written to, or sent.
    active_at: CoarseTime,
    notices: QueuedNotices,
    /// The `Common::turn` in which a write last bypassed its queue.
    sent_directly_in: u16,
    /// How many slices it has waited for. It wraps.
    slices_waited: u8,
    burst: Burst,
}

/// The extras that can move to another thread.
struct PortableExtras<S: 'static> {
    layers: Option<Layers>,
    deadlines: Deadlines,
    user_holds: UserHolds,
    pacers: Pacers,
    /// Received, and not yet taken.
    fds: VecDeque<OwnedFd>,
    /// Why the input ended. It is raised after the messages that came before it.
    input_error: Option<std::io::Error>,
    /// Why the output is broken.
    output_error: Option<std::io::Error>,
    mailbox: Option<Arc<Mailbox<S>>>,
    /// Set by a server that rebalances.
    movables: Option<Movables<S>>,
    /// Called once it is connected and through its handshakes, or never will be.
    on_ready: Option<Box<dyn FnOnce(std::io::Result<()>) + Send>>,
}

struct Extras<S: 'static> {
    portable: PortableExtras<S>,
    /// The loop's timer, which fires no later than any of the deadlines.
    alarm: Option<(TimerId, Time)>,
    /// `None` stands for `Finished`.
    reason: Option<CloseReason>,
    dial: Option<Box<Dial>>,
    upgrade: Option<Parts<S>>,
    departure: Option<Box<Departure<S>>>,
    moved_ids: Option<MovedIds>,
    job: Option<Job>,
    window: Option<Box<Window>>,
    links: Links,
    relay: Option<Relay>,
    /// How many loops are far behind with its `execute_on` tasks.
    loops_behind: u32,
    /// How much of the input that had arrived when a drain began is still in the kernel.
    unread_at_drain: usize,
}

/// One channel, with what it needs from its loop.
struct Entry<'a, S: 'static> {
    key: Key,
    conn: &'a mut Conn<S>,
    common: &'a mut Common<S>,
    account: &'a mut Account,
    turn_began: Time,
    step: u32,
}

impl<S> Streams<S> {
    /// `memory` is the loop's share of the budget, by which its spare buffers are bounded.
    pub(super) fn new(clock: Clock, memory: usize, slice: Duration) -> Streams<S> {
        let common = Common {
            clock,
            turn: 0,
            unfinished_sends: VecDeque::new(),
            bytes_per_flush: (slice.as_micros() as usize)
                .saturating_mul(BYTES_PER_MICROSECOND)
                .max(READ_BYTES),
            dirty: DirtyList::default(),
            replies: Replies::default(),
            parked: BTreeMap::new(),
            producers: Producers::new(),
            balancer: Balancer::new(),
            notices: VecDeque::new(),
            replying: None,
            offering: None,
            undelivered: 0,
            forwarded: Forwarded::default(),
            panics: Vec::new(),
            outbound: Spares::within(memory),
            inbound: InboundSpares::within(memory),
            windows: Spares::within(memory),
            traffic: Traffic::default(),
            scratch: None,
            encoded_input: Inbound::default(),
            marks: Vec::new(),
            fds: Vec::new(),
            splice_pipe: None,
        };
        Streams {
            table: Table::default(),
            common,
            default_options: ChannelOptions::new(),
            draining_sinks: Vec::new(),
            delivering: Vec::new(),
            look_ups: LookUps::default(),
            silent: SilentChannels::default(),
            stand_in: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    #[inline]
    pub(super) fn traffic(&self) -> Traffic {
        self.common.traffic
    }

    pub(super) fn charge(&self, key: Key) -> Option<&Charge> {
        self.table.get(key).map(|conn| &conn.charge)
    }

    #[inline]
    pub(super) fn has_notices(&self) -> bool {
        !self.common.notices.is_empty()
    }

    #[inline]
    pub(super) fn work_count(&self) -> usize {
        self.common.dirty.len() + self.common.notices.len() + self.common.producers.work_count()
    }

    pub(super) fn register_all(&self, selector: &mut dyn Selector) -> std::io::Result<()> {
        for (key, conn) in self.table.iter() {
            if let Some(interest) = conn.registration.interest() {
                conn.stream.transport.watch(selector, key.token(STREAM_TAG), interest, false)?;
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn wants_trim(&self) -> bool {
        let common = &self.common;
        common.outbound.wants_trim()
            || common.inbound.wants_trim()
            || common.windows.wants_trim()
            || common.dirty.wants_trim()
            || common.notices.capacity() > 2 * KEPT_SLOTS
            || common.marks.capacity() > 2 * KEPT_SLOTS
            || common.scratch.as_ref().is_some_and(|scratch| scratch.wants_trim())
            || common.splice_pipe.is_some()
            || self.table.wants_shrink()
    }

    pub(super) fn trim(&mut self) {
        let common = &mut self.common;
        common.outbound.trim();
        common.inbound.trim();
        common.windows.trim();
        common.dirty.trim();
        common.notices.shrink_to(KEPT_SLOTS);
        common.marks.shrink_to(KEPT_SLOTS);
        (common.scratch, common.splice_pipe) = (None, None);
        self.table.shrink();
    }
}

impl Stream {
    fn new(origin: Origin, transport: Transport, peer: Address, options: ChannelOptions) -> Stream {
        let state = State::new(origin);
        Stream {
            state,
            transport,
            input: None,
            output: None,
            options,
            peer,
            permit: None,
            traffic: Traffic::default(),
        }
    }
}

impl<S> Default for PortableExtras<S> {
    fn default() -> Self {
        PortableExtras {
            layers: None,
            deadlines: Deadlines::default(),
            user_holds: UserHolds::default(),
            pacers: Pacers::default(),
            fds: VecDeque::new(),
            input_error: None,
            output_error: None,
            mailbox: None,
            movables: None,
            on_ready: None,
        }
    }
}

impl<S> Default for Extras<S> {
    fn default() -> Self {
        Extras {
            portable: PortableExtras::default(),
            alarm: None,
            reason: None,
            dial: None,
            upgrade: None,
            departure: None,
            moved_ids: None,
            job: None,
            window: None,
            links: Links::default(),
            relay: None,
            loops_behind: 0,
            unread_at_drain: 0,
        }
    }
}

impl<S> Conn<S> {
    fn new(stream: Stream, (pipeline, handler): Parts<S>) -> Conn<S> {
        Conn {
            stream,
            pipeline,
            handler: Some(handler),
            extras: None,
            registration: Registration::None,
            dirty: DirtyMark::default(),
            charge: Charge::default(),
            active_at: CoarseTime::default(),
            notices: QueuedNotices::default(),
            sent_directly_in: u16::MAX,
            slices_waited: 0,
            burst: Burst::default(),
        }
    }

    fn extras(&mut self) -> &mut Extras<S> {
        self.extras.get_or_insert_default()
    }

    #[inline]
    fn layers(&self) -> Option<&Layers> {
        self.extras.as_ref()?.portable.layers.as_ref()
    }

    /// Adds up `measure` over its own output queue and its layers', and `waiting` of its window.
    #[inline]
    fn sum(&self, measure: fn(&Outbound) -> usize, waiting: fn(&Window) -> usize) -> usize {
        let own = self.stream.output.as_deref().map_or(0, measure);
        let Some(extras) = &self.extras else { return own };
        let own = own.saturating_add(extras.window.as_deref().map_or(0, waiting));
        let Some(layers) = &extras.portable.layers else { return own };
        layers.queues().map(measure).fold(own, usize::saturating_add)
    }

    #[inline]
    fn backlog(&self) -> usize {
        self.sum(Outbound::backlog, Window::backlog)
    }

    /// The part of the backlog that waits for no reply.
    #[inline]
    fn sendable(&self) -> usize {
        self.sum(Outbound::backlog, |_| 0)
    }

    #[inline]
    fn output_memory(&self) -> usize {
        self.sum(Outbound::memory, Window::memory)
    }

    fn buffers(&self) -> Buffers {
        Buffers {
            has_input: self.stream.input.is_some(),
            has_output: self.backlog() > 0,
            has_layers: self.layers().is_some(),
        }
    }
}

impl<S> Entry<'_, S> {
    #[inline]
    fn state(&self) -> &State {
        &self.conn.stream.state
    }

    /// A rare path takes its entry by value, so that the usual one can keep its own in registers.
    #[inline]
    fn reborrow(&mut self) -> Entry<'_, S> {
        Entry {
            key: self.key,
            conn: self.conn,
            common: self.common,
            account: self.account,
            turn_began: self.turn_began,
            step: self.step,
        }
    }

    /// Returns the state, and has the channel settled at the end of the turn.
    #[inline]
    fn change(&mut self) -> &mut State {
        self.mark_dirty();
        &mut self.conn.stream.state
    }

    #[inline]
    fn mark_dirty(&mut self) {
        self.common.dirty.add(self.key, &mut self.conn.dirty);
    }

    #[inline]
    fn has_input(&self) -> bool {
        self.conn.stream.input.is_some()
    }

    #[inline]
    fn note_activity(&mut self) {
        self.conn.active_at = self.turn_began.into();
    }

    /// `moved` is how many bytes have been received or delivered since it was last charged.
    fn charge_input(&mut self, moved: usize) {
        let own = self.conn.stream.input.as_deref().map_or(0, Reusable::footprint);
        let memory = own + self.conn.layers().map_or(0, Layers::input_memory);
        self.charge(Side::Input, Usage { memory, queued: 0, moved });
    }

    #[inline]
    fn charge_output(&mut self, sent: usize) {
        let (memory, queued) =
            (self.conn.sum(Outbound::footprint, Window::footprint), self.conn.output_memory());
        self.charge(Side::Output, Usage { memory, queued, moved: sent });
    }

    #[inline(always)]
    fn charge(&mut self, side: Side, usage: Usage) {
        // Its charge was released for good when it was torn down.
        if usage.memory > 0 && self.state().life.phase() != Phase::Closed
            || self.conn.charge.is_some()
        {
            let (owner, now) = (self.key.token(STREAM_TAG), self.common.clock.now());
            self.account.charge(&mut self.conn.charge, owner, side, usage, now);
        }
    }

    fn set_hold(&mut self, hold: Hold, is_held: bool) {
        let inflow = &mut self.change().inflow;
        if is_held { inflow.hold(hold) } else { _ = inflow.release(hold) }
    }

    /// Runs user code where no `Context` is at hand. A panic becomes the error, and is reported at
    /// the turn's end.
    #[inline(always)]
    fn guard<R>(
        &mut self,
        culprit: &'static str,
        run: impl FnOnce(&mut Self) -> std::io::Result<R>,
    ) -> std::io::Result<R> {
        crate::unwind::catch(
            #[inline(always)]
            || run(self),
        )
        .unwrap_or_else(|panic| {
            self.common.panics.push((culprit, panic.clone()));
            Err(panic.into())
        })
    }
}

impl<S> Context<S> {
    #[inline(always)]
    fn streams(&mut self) -> &mut Streams<S> {
        &mut self.channels().streams
    }

    #[inline(always)]
    fn entry(&mut self, key: Key) -> Option<Entry<'_, S>> {
        self.entry_and_selector(key).map(|(entry, _)| entry)
    }

    #[inline(always)]
    fn entry_and_selector(&mut self, key: Key) -> Option<(Entry<'_, S>, &mut dyn Selector)> {
        let (turn_began, step) = (self.turn_began(), self.step());
        let (upper, selector) = self.upper_and_selector();
        let channels = upper.get_mut::<Channels<S>>()?;
        let (streams, account) = (&mut channels.streams, &mut channels.account);
        let conn = streams.table.get_mut(key)?;
        Some((
            Entry { key, conn, common: &mut streams.common, account, turn_began, step },
            selector,
        ))
    }
}
