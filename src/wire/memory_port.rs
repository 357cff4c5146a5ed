//! A stand-in for a datagram socket, with the test as the rest of the network.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::Address;
use crate::sync::{Mutex, lock};
use crate::sys::datagram::{BATCH, Received};
use crate::sys::marks::Ecn;
use crate::sys::{Interest, Ready};

/// A datagram on the network of a [`TestLoop`](crate::TestLoop).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TestDatagram {
    /// Its sender.
    pub from: Address,
    /// Where it goes.
    pub to: Address,
    /// Its bytes.
    pub data: Vec<u8>,
    /// Its congestion mark.
    pub ecn: Ecn,
}

impl TestDatagram {
    /// Makes one with no mark.
    pub fn new(
        from: impl Into<Address>,
        to: impl Into<Address>,
        data: impl Into<Vec<u8>>,
    ) -> TestDatagram {
        TestDatagram { from: from.into(), to: to.into(), data: data.into(), ecn: Ecn::NotEct }
    }
}

#[derive(Debug)]
pub(crate) struct MemoryPort {
    pub(crate) address: Address,
    pub(crate) peer: Option<Address>,
    pub(crate) input: VecDeque<TestDatagram>,
    /// What all the loop's ports have sent.
    pub(crate) sent: Arc<Mutex<Vec<TestDatagram>>>,
    pub(crate) watch: Option<(u64, Interest)>,
}

impl MemoryPort {
    /// Whether what is sent to `address` comes here, or a second socket there would clash with this one.
    pub(crate) fn covers(&self, address: &Address) -> bool {
        match (self.address.socket_addr(), address.socket_addr()) {
            (Some(own), Some(other)) if own.ip().is_unspecified() => own.port() == other.port(),
            _ => self.address == *address,
        }
    }

    /// What a selector would report.
    pub(crate) fn readiness(&self) -> Option<(u64, Ready)> {
        let (token, interest) = self.watch?;
        (interest.contains(Interest::READ) && !self.input.is_empty())
            .then_some((token, Ready::READ))
    }

    pub(super) fn receive(
        &mut self,
        (buffer, slot_bytes): (&mut [u8], usize),
        received: &mut ArrayVec<Received, BATCH>,
    ) -> io::Result<()> {
        for slot in buffer.chunks_exact_mut(slot_bytes) {
            let Some(TestDatagram { from, to, data, ecn }) = self.input.pop_front() else { break };
            let len = data.len().min(slot_bytes);
            slot[..len].copy_from_slice(&data[..len]);
            let local_ip = to.socket_addr().map(|it| it.ip()).filter(|_| to != self.address);
            let (truncated, from) = (len < data.len(), from.to_raw()?);
            received.push(Received { len, truncated, from, local_ip, ecn, segment_bytes: None });
        }
        Ok(())
    }

    pub(super) fn send(&self, data: &[u8], route: &super::Route<'_>) -> io::Result<()> {
        let to = route.to.or(self.peer.as_ref()).ok_or(io::ErrorKind::NotConnected)?.clone();
        let from = match (route.source, self.address.socket_addr()) {
            (Some(ip), Some(own)) => (ip, own.port()).into(),
            _ => self.address.clone(),
        };
        lock(&self.sent).push(TestDatagram { from, to, data: data.to_vec(), ecn: route.ecn });
        Ok(())
    }
}
