//! Datagrams for Unix peers that have no room, set aside so that they hold nobody else up.
//!
//! No event says when such a peer has room again, so they are retried on a timer.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::time::Duration;

use super::DatagramPeer;
use crate::channel::phase::RETRY_DELAY;
use crate::event_loop::Time;

use crate::sys::socket;
use crate::wire::{Port, Route};

/// How long a datagram that the kernel will not take is kept.
pub(super) const LONGEST_HOLD_UP: Duration = Duration::from_secs(5);

/// A peer that has taken nothing for this long may lose its backlog when another needs the room.
const DEAF_AFTER: Duration = Duration::from_millis(250);

/// What a datagram counts for, beside its bytes.
const OVERHEAD: usize = 64;

#[derive(Default)]
struct Backlog {
    datagrams: VecDeque<Box<[u8]>>,
    memory: usize,
    /// Since when the peer has taken nothing.
    stuck_since: Option<Time>,
}

#[derive(Default)]
pub(super) struct Parked {
    peers: HashMap<DatagramPeer, Backlog>,
    memory: usize,
    last_retry: Time,
}

pub(super) fn has_no_room(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock || socket::is_out_of_buffers(error)
}

pub(super) fn abandoned(count: usize) -> io::Error {
    let cause = format!("nothing is being taken, so {count} queued datagrams were dropped");
    io::Error::new(io::ErrorKind::TimedOut, cause)
}

impl Parked {
    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.memory
    }

    #[inline]
    pub(super) fn has(&self, peer: Option<&DatagramPeer>) -> bool {
        self.memory > 0 && peer.is_some_and(|peer| self.peers.contains_key(peer))
    }

    pub(super) fn push(&mut self, data: &[u8], to: DatagramPeer) {
        let backlog = self.peers.entry(to).or_default();
        backlog.datagrams.push_back(data.into());
        backlog.memory += data.len() + OVERHEAD;
        self.memory += data.len() + OVERHEAD;
    }

    /// Drops the largest backlog of a peer that is not reading, and returns whose it was, with an error.
    pub(super) fn drop_largest(&mut self) -> Option<(DatagramPeer, io::Error)> {
        let is_deaf = |it: &Backlog| {
            it.stuck_since.is_some_and(|since| self.last_retry.since(since) >= DEAF_AFTER)
        };
        let peer = self
            .peers
            .iter()
            .filter(|(_, it)| is_deaf(it))
            .max_by_key(|(_, it)| it.memory)?
            .0
            .clone();
        let backlog = self.peers.remove(&peer)?;
        self.memory -= backlog.memory;
        Some((peer, abandoned(backlog.datagrams.len())))
    }

    /// Sends what each peer will take, and calls `lose` for what is dropped. If any is left, returns
    /// when to try again.
    pub(super) fn retry(
        &mut self,
        port: &Port,
        now: Time,
        sent: &mut u64,
        mut lose: impl FnMut(&DatagramPeer, io::Error),
    ) -> Option<Duration> {
        let before = self.memory;
        self.last_retry = now;
        self.peers.retain(|peer, backlog| {
            self.memory -= backlog.memory;
            *sent += backlog.send(port, peer, &mut lose);
            if now.since(*backlog.stuck_since.get_or_insert(now)) >= LONGEST_HOLD_UP {
                lose(peer, abandoned(backlog.datagrams.len()));
                return false;
            }
            self.memory += backlog.memory;
            !backlog.datagrams.is_empty()
        });
        if self.peers.is_empty() {
            self.peers.shrink_to_fit();
            return None;
        }
        Some(if self.memory < before { Duration::ZERO } else { RETRY_DELAY })
    }
}

impl Backlog {
    /// Returns how many bytes have gone.
    fn send(
        &mut self,
        port: &Port,
        to: &DatagramPeer,
        mut lose: impl FnMut(&DatagramPeer, io::Error),
    ) -> u64 {
        let mut sent = 0;
        while let Some(data) = self.datagrams.front() {
            match port.send(data, Route { to: Some(&to.address), ..Route::default() }) {
                Err(error) if has_no_room(&error) => break,
                Err(error) => lose(to, error),
                Ok(()) => sent += data.len() as u64,
            }
            self.memory -= data.len() + OVERHEAD;
            self.datagrams.pop_front();
            self.stuck_since = None;
        }
        sent
    }
}
