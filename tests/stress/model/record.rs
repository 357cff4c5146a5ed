//! The reference model of one channel: what it was asked, and what it has been told.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use netloop::{ChannelHandle, ChannelId, CloseReason, HangUp, LoopHandle};

use super::command::Command;
use super::pipeline::Pieces;
use super::subject::Subject;
use crate::tape::Tape;

/// What the handler does with an error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnError {
    Nothing,
    LastWord,
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnDrain {
    Default,
    Close,
    Stay,
}

/// How the channel is driven.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// By its id alone, so that it never has a mailbox.
    Id,
    /// Commands go through a handle.
    Handle,
    /// Writes do too. The two ways of writing have no order between them, so a channel keeps to one.
    HandleWrites,
}

/// The choices that a handler's author makes.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    pub access: Access,
    pub codec: Pieces,
    pub on_error: OnError,
    pub on_drain: OnDrain,
    pub closes_at_end: bool,
    pub fails_at_timeout: bool,
}

/// How the handler has ended the channel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ended {
    Closed,
    ClosedByDrain,
    Aborted,
    Detached,
    /// `on_error` has run.
    Failed,
}

#[derive(Debug)]
pub struct Relay {
    pub partner: Subject,
    /// What goes out after all that was written: the partner's input, from where the relay began.
    pub output: Tape,
}

#[derive(Debug, Default)]
pub struct Holds {
    pub pause: bool,
    pub reply: bool,
    pub named: bool,
    pub job: bool,
    /// Whether anything may have been written since the reply was asked for. A `resume` would then be
    /// taken for the replier's.
    pub may_have_replied: bool,
    /// One of two pauses has been resumed, and the channel cannot know which.
    pub is_ambiguous: bool,
}

impl Holds {
    pub fn any(&self) -> bool {
        self.pause || self.reply || self.named || self.job
    }
}

#[derive(Debug)]
pub struct Record {
    pub traits: Traits,
    pub read: Tape,
    pub written: Tape,
    pub location: Option<(LoopHandle, ChannelId)>,
    pub handle: Option<ChannelHandle>,
    pub commands_done: usize,
    /// How many had been given when a shutdown was asked for.
    pub commands_before_shutdown: usize,
    /// Obeyed inside the next `on_read`.
    pub on_next_read: Vec<Command>,
    /// Bytes to write as the channel's writability allows.
    pub to_produce: usize,
    pub holds: Holds,
    pub marks: VecDeque<u64>,
    pub timer: Option<Instant>,
    pub moving_to: Option<LoopHandle>,
    /// From `on_moving` until `on_moved`.
    pub is_rebalancing: bool,
    /// Counts upgrades: the handler that is in charge, and the one that is to be.
    pub generation: usize,
    pub next_generation: usize,
    pub relay: Option<Relay>,
    pub is_open: bool,
    pub is_writable: bool,
    pub is_mid_batch: bool,
    pub has_greeting: bool,
    pub has_shaken_hands: bool,
    pub timeout: Option<(Duration, Instant)>,
    /// Input that had arrived before the read timeout could be due.
    pub in_time: usize,
    pub has_timed_out: bool,
    pub hang_up: Option<HangUp>,
    pub has_input_ended: bool,
    pub has_output_ended: bool,
    pub is_closed_by_handle: bool,
    pub was_refused_a_write: bool,
    pub has_reserved: bool,
    pub was_refused_by_a_loop: bool,
    pub has_raised_an_error: bool,
    /// A last word, a close or a half-close has asked for a clean end.
    pub wants_clean_end: bool,
    pub has_drained: bool,
    pub ended: Option<Ended>,
    pub reason: Option<CloseReason>,
    /// The bytes that the channel had received and sent, as it told `on_close`.
    pub traffic: (usize, usize),
    pub closed_during_shutdown: bool,
}

impl Record {
    pub fn new(traits: Traits, read: Tape, written: Tape) -> Record {
        Record {
            traits,
            read,
            written,
            location: None,
            handle: None,
            commands_done: 0,
            commands_before_shutdown: 0,
            on_next_read: Vec::new(),
            to_produce: 0,
            holds: Holds::default(),
            marks: VecDeque::new(),
            timer: None,
            moving_to: None,
            is_rebalancing: false,
            generation: 0,
            next_generation: 0,
            relay: None,
            is_open: false,
            is_writable: true,
            is_mid_batch: false,
            has_greeting: false,
            has_shaken_hands: false,
            timeout: None,
            in_time: 0,
            has_timed_out: false,
            hang_up: None,
            has_input_ended: false,
            has_output_ended: false,
            is_closed_by_handle: false,
            was_refused_a_write: false,
            has_reserved: false,
            was_refused_by_a_loop: false,
            has_raised_an_error: false,
            wants_clean_end: false,
            has_drained: false,
            ended: None,
            reason: None,
            traffic: (0, 0),
            closed_during_shutdown: false,
        }
    }

    pub fn is_handshaking(&self) -> bool {
        self.has_greeting && !self.has_shaken_hands
    }

    /// Whether this end has asked for the channel to close.
    pub fn is_ending(&self) -> bool {
        self.ended.is_some() || self.is_closed_by_handle
    }
}
