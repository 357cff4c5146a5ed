//! Sockets with buffering, back-pressure and a pipeline, owned by a loop.
//!
//! What user code does to a channel only changes its state and marks it dirty. At the end of the
//! turn each dirty channel is *settled*: its output is sent, and its interest and timer are brought
//! into line with its state. What that has to tell the handler is queued as a *notice*. So callbacks
//! never nest, and a channel stays in its table until `on_close` has run.

mod api;
mod close;
mod connect;
mod datagram;
mod deadlines;
mod handler;
mod holds;
mod hooks;
mod layers;
mod migrate;
mod notices;
mod open;
mod options;
mod read;
mod relay;
mod remote;
mod settle;
mod state;
mod unix;
mod write;

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

pub use self::api::{Channel, ChannelId};
use self::connect::StandIn;
use self::datagram::Datagrams;
pub use self::datagram::{
    DatagramHandler, DatagramId, DatagramOptions, DatagramPeer, DatagramSocket, Packet,
};
pub use self::handler::Handler;
pub(crate) use self::handler::Out;
use self::notices::Notice;
pub use self::options::ChannelOptions;
pub use self::remote::ChannelHandle;
use self::state::{Conn, Flags};
use crate::error::Error;
use crate::event_loop::{Clock, Context};
use crate::pipeline::ScratchBuffers;
use crate::sys::Selector;
use crate::sys::zero_copy::SplicePipe;
use crate::table::{Key, Table};
use crate::wire::{Inbound, InboundSpares, Outbound, Spares};

/// The tags of the two tables in a selector token.
const STREAM_TAG: u32 = 1;
const DATAGRAM_TAG: u32 = 2;

/// A loop's channel layer.
struct Channels<S: 'static> {
    streams: Table<Conn<S>>,
    datagrams: Datagrams<S>,
    common: Common<S>,
    default_options: ChannelOptions,
    is_trim_due: bool,
    /// In a test loop, what gives a connect its transport.
    stand_in: Option<Box<StandIn>>,
}

/// What the channels of one loop share.
struct Common<S: 'static> {
    clock: Clock,
    /// It wraps: a false match only costs a copy.
    turn: u16,
    dirty: VecDeque<Key>,
    /// How many of those, from the front, have had their output sent early in this turn.
    flushed: usize,
    reads_since_flush: usize,
    notices: VecDeque<(Key, Notice<S>)>,
    /// The channel whose input is being answered.
    replying: Option<Key>,
    /// Whether there are bytes behind the message that is being answered.
    has_more_input: bool,
    /// The memory in all channels' output queues, and its limit.
    queued: usize,
    budget: usize,
    /// How many have closed since a shutdown began.
    closed: usize,
    /// Caught where the loop was out of reach, with their culprits. The turn's end reports them.
    panics: Vec<(&'static str, Error)>,
    outbound: Spares<Outbound>,
    inbound: InboundSpares,
    /// Lifted out while messages borrow it.
    scratch: Option<Box<ScratchBuffers>>,
    /// Empty between uses, as are the next three.
    encoded_input: Inbound,
    marks: Vec<u64>,
    fds: Vec<OwnedFd>,
    splice_pipe: Option<SplicePipe>,
}

/// One channel, with what it needs from its loop.
struct Entry<'a, S: 'static> {
    key: Key,
    conn: &'a mut Conn<S>,
    common: &'a mut Common<S>,
}

impl<S> Channels<S> {
    fn new(clock: Clock, budget: usize) -> Channels<S> {
        let common = Common {
            clock,
            turn: 0,
            dirty: VecDeque::new(),
            flushed: 0,
            reads_since_flush: 0,
            notices: VecDeque::new(),
            replying: None,
            has_more_input: false,
            queued: 0,
            budget,
            closed: 0,
            panics: Vec::new(),
            outbound: Spares::default(),
            inbound: InboundSpares::default(),
            scratch: None,
            encoded_input: Inbound::default(),
            marks: Vec::new(),
            fds: Vec::new(),
            splice_pipe: None,
        };
        let (streams, datagrams) = (Table::default(), Datagrams::new());
        Channels {
            streams,
            datagrams,
            common,
            default_options: ChannelOptions::new(),
            is_trim_due: false,
            stand_in: None,
        }
    }

    #[inline]
    fn entry(&mut self, key: Key) -> Option<Entry<'_, S>> {
        Some(Entry { key, conn: self.streams.get_mut(key)?, common: &mut self.common })
    }
}

impl<S> Entry<'_, S> {
    /// Has the channel settled at the end of the turn.
    #[inline]
    fn mark_dirty(&mut self) {
        if !self.conn.stream.flags.contains(Flags::DIRTY) {
            self.conn.stream.flags.insert(Flags::DIRTY);
            self.common.dirty.push_back(self.key);
        }
    }

    fn set(&mut self, flags: Flags, value: bool) {
        self.conn.stream.flags.set(flags, value);
        self.mark_dirty();
    }

    #[inline]
    fn has(&self, flags: Flags) -> bool {
        self.conn.stream.flags.intersects(flags)
    }

    /// Makes an error of a panic that has been caught, and has it reported.
    #[cold]
    fn panicked(&mut self, culprit: &'static str, panic: Error) -> io::Error {
        self.common.panics.push((culprit, panic.clone()));
        panic.into()
    }

    fn notify(&mut self, notice: impl Into<Notice<S>>) {
        self.conn.notices += 1;
        self.common.notices.push_back((self.key, notice.into()));
    }
}

impl<S> Context<S> {
    #[inline]
    fn channels(&mut self) -> &mut Channels<S> {
        self.channels_and_selector().0
    }

    #[inline]
    fn channels_and_selector(&mut self) -> (&mut Channels<S>, &mut dyn Selector) {
        if !self.upper().is_installed() {
            self.install_channels();
        }
        let (upper, selector) = self.upper_and_selector();
        (upper.get_mut().expect("channels are the only upper layer"), selector)
    }

    #[cold]
    fn install_channels(&mut self) {
        let channels = Channels::<S>::new(self.clock().clone(), self.output_budget());
        self.upper_and_selector().0.install(channels, &hooks::ChannelHooks);
    }

    #[inline]
    fn entry(&mut self, key: Key) -> Option<Entry<'_, S>> {
        self.channels().entry(key)
    }
}
