//! One datagram socket: its state, and when its queue may be sent.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::drain::Drain;
use super::parked::LONGEST_HOLD_UP;
use super::queue::SendQueue;
use super::{DatagramHandler, DatagramOptions, DatagramPeer};
use crate::channel::dirty::DirtyMark;
use crate::channel::memory::{Account, Charge, Load};
use crate::channel::phase::{Awaits, Phase, RETRY_DELAY};
use crate::error::{Error, invalid};
use crate::event_loop::{Time, TimerId};
use crate::pipeline::CloseReason;
use crate::sys::Interest;
use crate::sys::datagram::BATCH;
use crate::sys::marks::Ecn;
use crate::wire::{Port, Progress, SocketFile};

/// From this much on, the queue is flushed without waiting for the turn's end.
const EAGER_FLUSH_BYTES: usize = 256 * 1024;

/// What becomes of the socket at its end.
pub(super) enum Fate {
    /// It is closed. That is a failure if a queued datagram is lost meanwhile.
    Close,
    Detach,
    Cut(CloseReason),
}

bitflags::bitflags! {
    /// Who has stopped it from receiving.
    #[derive(Clone, Copy)]
    pub(super) struct Pauses: u8 {
        const USER = 1;
        /// A future has yet to take the last batch. A drain waits for this pause.
        const OWNER = 2;
    }
}

/// How a socket is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reading {
    WhenReady,
    /// It has spent its slice, and waits in the backlog.
    InTurn,
}

/// Whether the kernel merges the datagrams of a burst.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Merging {
    /// Merging is off until a burst arrives: a merging socket cannot be handed back with its input unread.
    NotYet,
    On,
    Impossible,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pressure {
    Writable,
    /// It has passed the high water mark, and the handler has not been told yet.
    Untold,
    Unwritable,
}

pub(super) struct Endpoint<S: 'static> {
    pub(super) port: Port,
    pub(super) file: Option<SocketFile>,
    /// Lifted out while it runs.
    pub(super) handler: Option<Box<dyn DatagramHandler<S>>>,
    pub(super) handler_name: &'static str,
    pub(super) options: DatagramOptions,
    longest_send: usize,
    pub(super) merging: Merging,
    pub(super) pressure: Pressure,
    /// By `set_timer`.
    pub(super) timer: Option<TimerId>,
    pub(super) queue: SendQueue,
    pub(super) awaits: Awaits,
    /// Since when the first datagram has been refused.
    stuck_since: Option<Time>,
    /// Tries the queue again, if nothing else does first.
    pub(super) retry: Option<TimerId>,
    phase: Phase,
    pub(super) fate: Fate,
    pub(super) drain: Drain,
    pub(super) registered: Interest,
    pub(super) pauses: Pauses,
    pub(super) reading: Reading,
    /// How many datagrams one receive takes: as many as its handler has lately dealt with in a slice.
    pub(super) batch_len: usize,
    /// Who sent the last datagram that came alone, if that was over IP.
    pub(super) lone_sender: Option<SocketAddr>,
    pub(super) owes_open: bool,
    pub(super) dirty: DirtyMark,
    pub(super) charge: Charge,
}

impl<S> Endpoint<S> {
    pub(super) fn new(
        port: Port,
        file: Option<SocketFile>,
        options: DatagramOptions,
        handler: Box<dyn DatagramHandler<S>>,
        handler_name: &'static str,
    ) -> Endpoint<S> {
        let longest_send = match port.bound_ip() {
            Some(IpAddr::V4(_)) => 65_507,
            Some(IpAddr::V6(_)) => 65_527,
            None => usize::MAX,
        };
        Endpoint {
            queue: SendQueue::new(&port),
            merging: Merging::NotYet,
            pressure: Pressure::Writable,
            timer: None,
            port,
            file,
            handler: Some(handler),
            handler_name,
            options,
            longest_send,
            awaits: Awaits::Nothing,
            stuck_since: None,
            retry: None,
            phase: Phase::Open,
            fate: Fate::Close,
            drain: Drain::NotBegun,
            registered: Interest::READ,
            pauses: Pauses::empty(),
            reading: Reading::WhenReady,
            batch_len: BATCH,
            lone_sender: None,
            owes_open: true,
            dirty: DirtyMark::default(),
            charge: Charge::default(),
        }
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Keeps an earlier fate, unless the new one is more abrupt.
    pub(super) fn end(&mut self, fate: Fate) {
        let phase = if matches!(fate, Fate::Cut(_)) { Phase::Ended } else { Phase::Closing };
        if phase > self.phase {
            (self.phase, self.fate) = (phase, fate);
        }
    }

    /// Whether packets that have been received are still given to the handler. After a detach they
    /// are, since the socket's next owner cannot get them.
    pub(super) fn takes_packets(&self) -> bool {
        self.is_open() || matches!(self.fate, Fate::Detach)
    }

    #[inline]
    pub(super) fn send(
        &mut self,
        data: &[u8],
        (to, ecn): (Option<DatagramPeer>, Ecn),
        account: &Account,
    ) -> io::Result<()> {
        let (limit, longest) = (self.options.max_output, self.longest_send);
        if !self.is_open() {
            return Err(Error::Closed.into());
        }
        if data.len() > longest {
            return Err(invalid(format!(
                "a datagram of {} bytes is over UDP's {longest}",
                data.len()
            )));
        }
        if self.queue.memory() >= EAGER_FLUSH_BYTES.min(limit) && !self.is_refused() {
            // Whatever stops this is found again, and dealt with, at the turn's end.
            while self.queue.flush(&self.port) == Progress::Unfinished {}
        }
        while let Err(error) = self.admit(data.len(), account) {
            if !self.queue.make_room_for(to.as_ref()) {
                return Err(error);
            }
        }
        self.queue.push(data, to, ecn);
        if self.pressure == Pressure::Writable && self.queue.backlog() > self.options.high_mark {
            self.pressure = Pressure::Untold;
        }
        Ok(())
    }

    /// Whether it is the kernel that keeps the queue waiting.
    #[inline]
    fn is_refused(&self) -> bool {
        matches!(self.awaits, Awaits::Writable | Awaits::Timer)
    }

    /// Returns whether the queue was waiting for its turn.
    pub(super) fn end_wait_for_turn(&mut self) -> bool {
        let was_waiting = self.awaits == Awaits::Turn;
        if was_waiting {
            self.awaits = Awaits::Nothing;
        }
        was_waiting
    }

    #[inline]
    fn admit(&self, len: usize, account: &Account) -> io::Result<()> {
        let (memory, is_behind) = (self.queue.memory(), self.is_refused());
        // The datagram itself is left out of the cap, so one of any size can be sent.
        let load = Load { memory, longest_write: 0, is_behind };
        load.admit(len, self.options.max_output, account.output_with(&self.charge, memory))
    }

    /// Flushes if it may. If something must then wait, returns for how long at most.
    pub(super) fn flush(&mut self, now: Time) -> Option<Duration> {
        if self.phase == Phase::Ended {
            return None;
        }
        let delay = self.flush_queue(now);
        // The pending timer will retry the parked datagrams, unless a new timer is about to replace it.
        if self.retry.is_some() && delay.is_none() {
            return None;
        }
        self.queue.retry_parked(&self.port, now).into_iter().chain(delay).min()
    }

    fn flush_queue(&mut self, now: Time) -> Option<Duration> {
        if self.awaits != Awaits::Nothing {
            return None;
        }
        let before = self.queue.len();
        let progress = self.queue.flush(&self.port);
        let has_advanced = self.queue.len() < before;
        if progress == Progress::Done || has_advanced {
            self.stuck_since = None;
        }
        self.awaits = match (progress, self.stuck_since) {
            (Progress::Done, _) => return None,
            (Progress::Unfinished, _) => {
                self.awaits = Awaits::Turn;
                return None;
            }
            (Progress::Blocked, None) => Awaits::Writable,
            _ => Awaits::Timer,
        };
        if now.since(*self.stuck_since.get_or_insert(now)) >= LONGEST_HOLD_UP {
            self.queue.abandon_first_peer(&self.port);
            (self.stuck_since, self.awaits) = (None, Awaits::Timer);
        }
        Some(match self.awaits {
            Awaits::Timer if has_advanced => Duration::ZERO,
            Awaits::Timer => RETRY_DELAY,
            _ => LONGEST_HOLD_UP,
        })
    }
}
