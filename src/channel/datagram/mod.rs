//! UDP and Unix datagram sockets. As with streams, calls change state and the turn's end acts on it.

mod api;
mod drain;
mod endpoint;
mod handler;
mod open;
mod options;
mod packet;
mod parked;
mod queue;
mod receive;
mod turn;

use std::io;
use std::sync::Arc;

pub use self::api::{DatagramId, DatagramSocket};
use self::endpoint::{Endpoint, Fate};
pub use self::handler::DatagramHandler;
pub use self::options::DatagramOptions;
pub use self::packet::{DatagramPeer, Packet};
use super::dirty::DirtyList;
use super::memory::{Account, Charge};

use super::{DATAGRAM_TAG, Traffic};
use crate::error::Error;
use crate::pipeline::CloseReason;
use crate::sync::Mutex;
use crate::sys::Selector;
use crate::sys::datagram::Slots;
use crate::sys::marks::Ecn;
use crate::table::{Key, Table};
use crate::wire::{Address, MemoryPort};

/// Binds a socket in a test loop.
pub(crate) type BindInMemory = dyn Fn(&Address) -> io::Result<Arc<Mutex<MemoryPort>>>;

/// A loop's datagram sockets.
pub(super) struct Datagrams<S: 'static> {
    endpoints: Table<Endpoint<S>>,
    dirty: DirtyList,
    /// A slot for each datagram of a batch. Pages that no datagram reaches are never touched.
    buffer: Vec<u8>,
    slots: Option<Box<Slots>>,
    /// Whether long datagrams have touched much of `buffer`, or a send queue has grown large.
    has_swollen: bool,
    traffic: Traffic,
    stand_in: Option<Box<BindInMemory>>,
}

impl<S> Datagrams<S> {
    pub(super) fn new() -> Self {
        Datagrams {
            endpoints: Table::default(),
            dirty: DirtyList::default(),
            buffer: Vec::new(),
            slots: None,
            has_swollen: false,
            traffic: Traffic::default(),
            stand_in: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.endpoints.len()
    }

    #[inline]
    pub(super) fn traffic(&self) -> Traffic {
        self.traffic
    }

    pub(super) fn charge(&self, key: Key) -> Option<&Charge> {
        self.endpoints.get(key).map(|endpoint| &endpoint.charge)
    }

    #[inline]
    pub(super) fn work_count(&self) -> usize {
        self.dirty.len()
    }

    fn insert(&mut self, endpoint: Endpoint<S>, selector: &mut dyn Selector) -> io::Result<Key> {
        let token = self.endpoints.next_key().token(DATAGRAM_TAG);
        endpoint.port.watch(selector, token, endpoint.registered, false)?;
        Ok(self.endpoints.insert(endpoint))
    }

    pub(super) fn register_all(&self, selector: &mut dyn Selector) -> io::Result<()> {
        self.endpoints.iter().try_for_each(|(key, endpoint)| {
            endpoint.port.watch(selector, key.token(DATAGRAM_TAG), endpoint.registered, false)
        })
    }

    /// Applies `change`, and has the socket settled at the end of the turn.
    #[inline]
    fn change<R>(&mut self, key: Key, change: impl FnOnce(&mut Endpoint<S>) -> R) -> Option<R> {
        let endpoint = self.endpoints.get_mut(key)?;
        self.dirty.add(key, &mut endpoint.dirty);
        Some(change(endpoint))
    }

    #[inline]
    fn send(
        &mut self,
        key: Key,
        data: &[u8],
        to: (Option<DatagramPeer>, Ecn),
        account: &Account,
    ) -> io::Result<()> {
        self.change(key, |endpoint| endpoint.send(data, to, account))
            .unwrap_or_else(|| Err(Error::Closed.into()))
    }

    /// Cuts the socket. If it was cut already, the earlier reason is kept.
    pub(super) fn end(&mut self, key: Key, reason: CloseReason) {
        self.change(key, |endpoint| endpoint.end(Fate::Cut(reason)));
    }

    pub(super) fn drain(&mut self) {
        for key in self.endpoints.keys() {
            self.change(key, Endpoint::begin_drain);
        }
    }

    pub(super) fn cut_all(&mut self) {
        self.endpoints.keys().into_iter().for_each(|key| self.end(key, CloseReason::ShutDown));
    }

    #[inline]
    pub(super) fn wants_trim(&self) -> bool {
        self.has_swollen || self.endpoints.wants_shrink() || self.dirty.wants_trim()
    }

    pub(super) fn trim(&mut self) {
        self.endpoints.shrink();
        self.dirty.trim();
        if std::mem::take(&mut self.has_swollen) {
            self.buffer = Vec::new();
            self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.queue.shrink());
        }
    }
}
