//! All that a stream channel is, and the questions that can be answered from that alone.
//!
//! An idle channel is a `Conn`, its codec and its handler. Buffers are borrowed from the loop while
//! they hold bytes, and what few channels need is in `Extras`.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::connect::Dial;
use super::deadlines::Deadlines;
use super::handler::{AnyHandler, AnyPipeline};
use super::open::Permit;
use super::options::ChannelOptions;
use super::remote::Mailbox;
use crate::event_loop::{Time, TimerId};
use crate::pipeline::{CloseReason, Layers};
use crate::sys::Interest;
use crate::table::Key;
use crate::wire::{Address, Inbound, Outbound, Transport};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    Connecting,
    Up,
    /// It has ended, and is torn down when it is next settled.
    Ending,
    /// Only `on_close` remains.
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reading {
    Open,
    /// No more bytes will come; some may still be undecoded.
    EndSeen,
    /// The handler has been told of the end.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Writing {
    Open,
    /// No more writes are taken; what is queued goes out, and then the FIN.
    Finishing,
    Ended,
}

bitflags::bitflags! {
    /// Facts that are independent of one another and of the three enums.
    #[derive(Clone, Copy, Debug)]
    pub(super) struct Flags: u32 {
        /// It is on the dirty list.
        const DIRTY = 1 << 0;

        // Reasons not to decode.
        /// The handler has not had `on_open`.
        const UNOPENED = 1 << 1;
        /// By the user.
        const PAUSED = 1 << 2;
        /// Its own replies are over the high water mark.
        const REPLIES_FULL = 1 << 3;
        /// `Extras::holds` is not zero.
        const HELD = 1 << 4;
        /// Its layers or its codec change when it is next settled.
        const RESHAPING = 1 << 5;
        /// It is about to go to another loop.
        const MOVING = 1 << 6;
        /// It is flushing, to hand its socket back.
        const DETACHING = 1 << 7;
        /// It is flushing, to close; input is thrown away.
        const CLOSING = 1 << 8;

        /// Decoding stopped for one of those reasons, and must be tried again.
        const UNDECODED = 1 << 9;
        /// A notice to do so is queued.
        const RESUMING = 1 << 10;
        /// The transport has reached the end of its input.
        const FIN_SEEN = 1 << 11;
        /// A layer's handshake is under way.
        const HANDSHAKING = 1 << 12;

        /// The socket takes no more for now.
        const BLOCKED = 1 << 13;
        /// With `BLOCKED`: a timer, not the selector, says when to go on.
        const STARVED = 1 << 14;
        /// Its output has passed the high water mark, and not yet fallen to the low one.
        const UNWRITABLE = 1 << 15;
        /// It has a hold on each of `Extras::feeders`.
        const HOLDS_FEEDERS = 1 << 16;

        /// We connected it.
        const DIALLED = 1 << 17;
        /// It is waiting for an offloaded job.
        const OFFLOADING = 1 << 18;
        /// It reads no more, and is told to drain once what it has read is answered.
        const DRAIN_OWED = 1 << 19;
        /// Its last relayed read was large enough for `splice` to pay.
        const BULK = 1 << 20;
        /// `splice` does not work here.
        const NO_SPLICE = 1 << 21;
        /// Its timer has rung, and the handler has not been told yet.
        const TIMER_DUE = 1 << 22;
        /// With `CLOSING`: its output is incomplete, so it ends in a reset once that is delivered.
        const CUT_SHORT = 1 << 23;
        /// A send has found the peer gone. What the kernel still holds is delivered, and then it ends.
        const PEER_GONE = 1 << 24;
        /// With `PAUSED`: the handler has yet to write the reply to its last message.
        const OWES_REPLY = 1 << 25;
        /// Input that was reported may be left in the socket, and in edge mode is not reported again
        /// until the registration is renewed.
        const UNREAD = 1 << 26;
    }
}

impl Flags {
    pub(super) const STOPS_DECODING: Flags = Flags::UNOPENED
        .union(Flags::PAUSED)
        .union(Flags::REPLIES_FULL)
        .union(Flags::HELD)
        .union(Flags::RESHAPING)
        .union(Flags::MOVING)
        .union(Flags::DETACHING)
        .union(Flags::CLOSING);
}

/// The part of a channel that can move to another thread.
pub(super) struct Stream {
    pub(super) transport: Transport,
    pub(super) input: Option<Box<Inbound>>,
    pub(super) output: Option<Box<Outbound>>,
    pub(super) options: ChannelOptions,
    pub(super) link: Link,
    pub(super) reading: Reading,
    pub(super) writing: Writing,
    pub(super) flags: Flags,
    pub(super) peer: Address,
    pub(super) permit: Option<Permit>,
}

pub(super) struct Conn<S: 'static> {
    pub(super) stream: Stream,
    pub(super) pipeline: AnyPipeline,
    /// Lifted out while it runs.
    pub(super) handler: Option<Box<dyn AnyHandler<S>>>,
    pub(super) extras: Option<Box<Extras<S>>>,
    /// What the selector has been told.
    pub(super) registered: Option<Interest>,
    /// Its share of `Common::queued`.
    pub(super) counted: usize,
    /// How many notices are queued for it.
    pub(super) notices: u32,
    /// The `Common::turn` in which a write last went past its queue.
    pub(super) sent_directly_in: u16,
}

/// The extras that can move to another thread.
pub(super) struct Luggage<S: 'static> {
    pub(super) layers: Option<Layers>,
    pub(super) deadlines: Deadlines,
    /// Received, and not yet taken.
    pub(super) fds: VecDeque<OwnedFd>,
    /// Why the input ended. It is raised after the messages that came before it.
    pub(super) input_error: Option<io::Error>,
    pub(super) mailbox: Option<Arc<Mailbox<S>>>,
    /// Called once it is connected and through its handshakes, or never will be.
    pub(super) on_ready: Option<Box<dyn FnOnce(io::Result<()>) + Send>>,
}

pub(super) type Parts<S> = (AnyPipeline, Box<dyn AnyHandler<S>>);

pub(super) struct Extras<S: 'static> {
    pub(super) luggage: Luggage<S>,
    /// The loop's timer, which rings no later than any of the deadlines.
    pub(super) alarm: Option<(TimerId, Time)>,
    /// `None` stands for `Finished`.
    pub(super) reason: Option<CloseReason>,
    pub(super) dial: Option<Box<Dial>>,
    pub(super) upgrade: Option<Parts<S>>,
    /// How many things it waits for before it decodes again.
    pub(super) holds: u32,
    /// Channels that stop reading while this one is unwritable.
    pub(super) feeders: Vec<Key>,
    pub(super) relays_to: Option<Key>,
}

impl<S> Default for Extras<S> {
    fn default() -> Self {
        let luggage = Luggage {
            layers: None,
            deadlines: Deadlines::default(),
            fds: VecDeque::new(),
            input_error: None,
            mailbox: None,
            on_ready: None,
        };
        Extras {
            luggage,
            alarm: None,
            reason: None,
            dial: None,
            upgrade: None,
            holds: 0,
            feeders: Vec::new(),
            relays_to: None,
        }
    }
}

impl Stream {
    pub(super) fn new(transport: Transport, peer: Address, options: ChannelOptions) -> Stream {
        Stream {
            transport,
            input: None,
            output: None,
            options,
            link: Link::Connecting,
            reading: Reading::Open,
            writing: Writing::Open,
            flags: Flags::UNOPENED,
            peer,
            permit: None,
        }
    }

    #[inline]
    pub(super) fn is_live(&self) -> bool {
        matches!(self.link, Link::Connecting | Link::Up)
    }

    #[inline]
    pub(super) fn takes_writes(&self) -> bool {
        self.writing == Writing::Open && self.is_live()
    }

    #[inline]
    pub(super) fn may_decode(&self) -> bool {
        !self.flags.intersects(Flags::STOPS_DECODING)
            && self.link == Link::Up
            && self.reading != Reading::Ended
    }

    /// Whether to read from the transport, leaving aside the reasons in `ignored`.
    #[inline]
    pub(super) fn wants_bytes(&self, ignored: Flags) -> bool {
        let flags = self.flags.difference(ignored);
        if self.link != Link::Up || flags.intersects(Flags::FIN_SEEN | Flags::DETACHING) {
            return false;
        }
        // A handshake must go on whatever the pauses, or the writes behind it would never drain.
        let is_due = flags.contains(Flags::HANDSHAKING) && !flags.contains(Flags::RESHAPING);
        let is_stopped = flags.intersects(Flags::STOPS_DECODING | Flags::DRAIN_OWED);
        flags.contains(Flags::CLOSING) || self.reading == Reading::Open && (is_due || !is_stopped)
    }

    /// Whether it is owed a drain, and no request that it has read still waits for its reply.
    #[inline]
    pub(super) fn is_drain_due(&self) -> bool {
        let is_held_back = self.flags.contains(Flags::REPLIES_FULL) && self.input.is_some();
        self.flags.contains(Flags::DRAIN_OWED)
            && !self.flags.intersects(Flags::OFFLOADING | Flags::OWES_REPLY)
            && !is_held_back
    }

    #[inline]
    pub(super) fn interest(&self) -> Interest {
        let mut interest = Interest::empty();
        // `on_open` comes within a turn, and waiting for it would cost a change of interest.
        interest.set(Interest::READ, self.wants_bytes(Flags::UNOPENED));
        let is_blocked =
            self.flags.contains(Flags::BLOCKED) && !self.flags.contains(Flags::STARVED);
        interest.set(Interest::WRITE, is_blocked || self.link == Link::Connecting);
        interest
    }

    pub(super) fn pauses_on_full_replies(&self) -> bool {
        self.options.0.pause_on_full_replies.unwrap_or(!self.flags.contains(Flags::DIALLED))
    }
}

impl<S> Conn<S> {
    pub(super) fn new(stream: Stream, (pipeline, handler): Parts<S>) -> Conn<S> {
        let handler = Some(handler);
        Conn {
            stream,
            pipeline,
            handler,
            extras: None,
            registered: None,
            counted: 0,
            notices: 0,
            sent_directly_in: u16::MAX,
        }
    }

    pub(super) fn extras(&mut self) -> &mut Extras<S> {
        self.extras.get_or_insert_default()
    }

    #[inline]
    pub(super) fn layers(&self) -> Option<&Layers> {
        self.extras.as_ref()?.luggage.layers.as_ref()
    }

    #[inline]
    pub(super) fn relays_to(&self) -> Option<Key> {
        self.extras.as_ref()?.relays_to
    }

    /// Adds up `measure` over its own output queue and its layers'.
    #[inline]
    fn sum(&self, measure: fn(&Outbound) -> usize) -> usize {
        let own = self.stream.output.as_deref().map_or(0, measure);
        let Some(layers) = self.layers() else { return own };
        layers.queues().map(measure).fold(own, usize::saturating_add)
    }

    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.sum(Outbound::backlog)
    }

    #[inline]
    pub(super) fn output_memory(&self) -> usize {
        self.sum(Outbound::memory)
    }
}
