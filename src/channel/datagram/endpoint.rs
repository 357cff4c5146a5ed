//! One datagram socket: its state, and when its queue may be sent.

use std::io;
use std::time::Duration;

use super::queue::SendQueue;
use super::{DatagramHandler, DatagramOptions, DatagramPeer};
use crate::channel::deadlines::RETRY_DELAY;
use crate::error::{Describe, Error, invalid};
use crate::event_loop::{Time, TimerId};
use crate::pipeline::CloseReason;
use crate::sys::socket::{Domain, Socket};
use crate::sys::{Interest, local_ip};
use crate::wire::{Progress, SocketFile};

/// From this much on, the queue is flushed without waiting for the turn's end.
const EAGER_FLUSH_BYTES: usize = 256 * 1024;

/// How long a datagram that the kernel will not take may hold up those behind it.
const LONGEST_HOLD_UP: Duration = Duration::from_secs(5);

pub(super) enum Stage {
    Open,
    Flushing { detaches: bool },
    Ended(CloseReason),
}

/// When the queue is next flushed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Gate {
    Now,
    WhenWritable,
    /// The socket polls as writable and still takes nothing, as one does whose Unix peer is full.
    OnTimer,
}

pub(super) struct Endpoint<S: 'static> {
    pub(super) socket: Socket,
    pub(super) file: Option<SocketFile>,
    /// Lifted out while it runs.
    pub(super) handler: Option<Box<dyn DatagramHandler<S>>>,
    pub(super) handler_name: &'static str,
    pub(super) options: DatagramOptions,
    longest_send: usize,
    pub(super) is_wildcard: bool,
    pub(super) queue: SendQueue,
    pub(super) gate: Gate,
    /// Since when the first datagram has been refused.
    stuck_since: Option<Time>,
    /// Reopens the gate, if nothing else does first.
    pub(super) retry: Option<TimerId>,
    pub(super) stage: Stage,
    pub(super) registered: Interest,
    pub(super) is_paused: bool,
    pub(super) is_dirty: bool,
    pub(super) owes_open: bool,
    pub(super) owes_drain: bool,
}

impl<S> Endpoint<S> {
    pub(super) fn new(
        socket: Socket,
        file: Option<SocketFile>,
        options: DatagramOptions,
        handler: Box<dyn DatagramHandler<S>>,
        handler_name: &'static str,
    ) -> io::Result<Endpoint<S>> {
        let bound = socket.local_addr().describe("ask for local addresses")?;
        let longest_send = match bound.domain() {
            Domain::IPV4 => 65_507,
            Domain::IPV6 => 65_527,
            _ => usize::MAX,
        };
        Ok(Endpoint {
            queue: SendQueue::new(&socket),
            is_wildcard: local_ip::report_if_wildcard(&socket, bound.as_socket())
                .describe("ask for local addresses")?,
            socket,
            file,
            handler: Some(handler),
            handler_name,
            options,
            longest_send,
            gate: Gate::Now,
            stuck_since: None,
            retry: None,
            stage: Stage::Open,
            registered: Interest::READ,
            is_paused: false,
            is_dirty: false,
            owes_open: false,
            owes_drain: false,
        })
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    /// Whether packets that have been received are still given to the handler. After a detach they
    /// are, since the socket's next owner cannot get them.
    pub(super) fn takes_packets(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Flushing { detaches: true })
    }

    #[inline]
    pub(super) fn send(&mut self, data: &[u8], to: Option<DatagramPeer>) -> io::Result<()> {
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
        if self.queue.memory() >= EAGER_FLUSH_BYTES.min(limit) && self.gate == Gate::Now {
            // Whatever stops this is found again, and dealt with, at the turn's end.
            self.queue.flush(&self.socket);
        }
        if !self.queue.is_empty() && self.queue.memory() >= limit {
            return Err(Error::OutputFull { limit }.into());
        }
        self.queue.push(data, to);
        Ok(())
    }

    /// Flushes if it may. If that shuts the gate, returns how long it may stay shut.
    pub(super) fn flush(&mut self, now: Time) -> Option<Duration> {
        if self.gate != Gate::Now || matches!(self.stage, Stage::Ended(_)) {
            return None;
        }
        let before = self.queue.len();
        let progress = self.queue.flush(&self.socket);
        if progress == Progress::Done || self.queue.len() < before {
            self.stuck_since = None;
        }
        self.gate = match (progress, self.stuck_since) {
            (Progress::Done, _) => return None,
            (Progress::Blocked, None) => Gate::WhenWritable,
            _ => Gate::OnTimer,
        };
        if now.since(*self.stuck_since.get_or_insert(now)) >= LONGEST_HOLD_UP {
            self.queue.abandon_first_peer();
            (self.stuck_since, self.gate) = (None, Gate::OnTimer);
        }
        Some(if self.gate == Gate::OnTimer { RETRY_DELAY } else { LONGEST_HOLD_UP })
    }
}
