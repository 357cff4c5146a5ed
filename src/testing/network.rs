//! What a test loop has in place of the kernel: pipes in memory, and a selector over them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::task::Waker;

use crate::channel::{ChannelId, StandIn};
use crate::current::LoopId;
use crate::sync::{Mutex, lock};
use crate::sys::{Interest, Ready, ReadyKeys, Selector, Trigger, Wait};
use crate::wire::{Address, MemoryPipe, MemoryPort, TestDatagram, Transport};

/// Where the ports begin that a bind to port 0 is given.
const FIRST_FREE_PORT: u16 = 49_152;

pub(super) type Pipe = Arc<Mutex<MemoryPipe>>;

#[derive(Default)]
struct Pipes {
    /// Under every id that its channel has had on this loop.
    by_id: BTreeMap<ChannelId, Pipe>,
    /// Each once, in the order in which they came to this loop, which is the order of reporting.
    in_order: Vec<(LoopId, Pipe)>,
    /// Channels that code on the loop has connected, until the test accepts them.
    dialled: VecDeque<(ChannelId, Address)>,
    ports: Vec<Weak<Mutex<MemoryPort>>>,
    sent: Arc<Mutex<Vec<TestDatagram>>>,
}

#[derive(Clone, Default)]
pub(super) struct Network(Arc<Mutex<Pipes>>);

impl Network {
    pub(super) fn add(&self, id: ChannelId, pipe: &Pipe) {
        let mut pipes = lock(&self.0);
        let has_moved = lock(pipe).owner.replace(id.owner()).is_some();
        pipes.by_id.insert(id, Arc::clone(pipe));
        if !has_moved || !pipes.in_order.iter().any(|it| Arc::ptr_eq(&it.1, pipe)) {
            pipes.in_order.push((id.owner(), Arc::clone(pipe)));
        }
    }

    pub(super) fn pipe(&self, id: ChannelId) -> Option<Pipe> {
        lock(&self.0).by_id.get(&id).cloned()
    }

    pub(super) fn next_dialled(&self) -> Option<(ChannelId, Address)> {
        lock(&self.0).dialled.pop_front()
    }

    fn ports(&self) -> Vec<Arc<Mutex<MemoryPort>>> {
        let ports = &mut lock(&self.0).ports;
        ports.retain(|port| port.strong_count() > 0);
        ports.iter().filter_map(Weak::upgrade).collect()
    }

    fn port_at(&self, address: &Address) -> Option<Arc<Mutex<MemoryPort>>> {
        self.ports().into_iter().find(|port| lock(port).covers(address))
    }

    pub(super) fn bind(&self, address: &Address) -> io::Result<Arc<Mutex<MemoryPort>>> {
        let is_free = |address: &Address| self.port_at(address).is_none();
        let address = match address.socket_addr().filter(|it| it.port() == 0) {
            Some(any) => {
                (FIRST_FREE_PORT..=u16::MAX).map(|port| (any.ip(), port).into()).find(is_free)
            }
            None => Some(address.clone()).filter(is_free),
        };
        let (address, mut pipes) = (address.ok_or(io::ErrorKind::AddrInUse)?, lock(&self.0));
        let (input, sent) = (VecDeque::new(), Arc::clone(&pipes.sent));
        let port =
            Arc::new(Mutex::new(MemoryPort { address, peer: None, input, sent, watch: None }));
        pipes.ports.push(Arc::downgrade(&port));
        Ok(port)
    }

    /// Returns whether a socket has taken it.
    pub(super) fn deliver(&self, datagram: TestDatagram) -> bool {
        let Some(port) = self.port_at(&datagram.to) else { return false };
        let port = &mut *lock(&port);
        let is_wanted = port.peer.as_ref().is_none_or(|peer| *peer == datagram.from);
        port.input.extend(is_wanted.then_some(datagram));
        is_wanted
    }

    pub(super) fn take_sent(&self) -> Vec<TestDatagram> {
        std::mem::take(&mut lock(&lock(&self.0).sent))
    }

    pub(super) fn has_ready(&self) -> bool {
        let mut keys = 0;
        self.for_each_ready(|_, _| keys += 1);
        keys > 0
    }

    fn for_each_ready(&self, mut report: impl FnMut(u64, Ready)) {
        for (token, ready) in self.ports().iter().filter_map(|port| lock(port).readiness()) {
            report(token, ready);
        }
        for (this_loop, pipe) in &lock(&self.0).in_order {
            let pipe = lock(pipe);
            // One that has moved away is its new loop's to report.
            if let Some((token, ready)) =
                pipe.readiness().filter(|_| pipe.owner == Some(*this_loop))
            {
                report(token, ready);
            }
        }
    }
}

impl StandIn for Network {
    fn connect(&mut self, id: ChannelId, address: &Address) -> Transport {
        let pipe = Arc::new(Mutex::new(MemoryPipe::new()));
        self.add(id, &pipe);
        lock(&self.0).dialled.push_back((id, address.clone()));
        Transport::Memory(pipe)
    }

    fn adopt(&mut self, id: ChannelId, transport: &Transport) {
        if let Transport::Memory(pipe) = transport {
            self.add(id, pipe);
        }
    }
}

fn no_descriptors() -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "a TestLoop cannot watch real descriptors"))
}

impl Selector for Network {
    fn register(&mut self, _: BorrowedFd<'_>, _: u64, _: Interest, _: Trigger) -> io::Result<()> {
        no_descriptors()
    }

    fn reregister(&mut self, _: BorrowedFd<'_>, _: u64, _: Interest, _: Trigger) -> io::Result<()> {
        no_descriptors()
    }

    fn deregister(&mut self, _: BorrowedFd<'_>) -> io::Result<()> {
        no_descriptors()
    }

    fn wait(&mut self, keys: &mut ReadyKeys, _: Wait) -> io::Result<()> {
        self.for_each_ready(|token, ready| _ = keys.push(token, ready));
        Ok(())
    }

    fn waker(&self) -> Waker {
        Waker::noop().clone()
    }
}
