//! What a test loop has in place of the kernel: pipes in memory, and a selector over them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;

use crate::channel::{ChannelId, StandIn};
use crate::current::LoopId;
use crate::sync::{Mutex, lock};
use crate::sys::{Interest, Ready, ReadyKeys, Selector, Trigger, Wait};
use crate::wire::{Address, MemoryPipe, Transport};

pub(super) type Pipe = Arc<Mutex<MemoryPipe>>;

#[derive(Default)]
struct Pipes {
    /// Under every id that its channel has had on this loop.
    by_id: BTreeMap<ChannelId, Pipe>,
    /// Each once, in the order in which they came to this loop, which is the order of reporting.
    in_order: Vec<(LoopId, Pipe)>,
    /// Channels that code on the loop has connected, until the test accepts them.
    dialled: VecDeque<(ChannelId, Address)>,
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

    pub(super) fn has_ready(&self) -> bool {
        let mut keys = 0;
        self.for_each_ready(|_, _| keys += 1);
        keys > 0
    }

    fn for_each_ready(&self, mut report: impl FnMut(u64, Ready)) {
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
