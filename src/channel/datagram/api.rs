//! What user code sees of a datagram socket.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{fmt, io};

use super::DatagramPeer;
use super::endpoint::{Endpoint, Fate, Pauses, Pressure};
use crate::current::LoopId;
use crate::error::Describe;
use crate::event_loop::Context;
use crate::pipeline::CloseReason;
use crate::sys::marks::Ecn;
use crate::table::Key;
use crate::wire::Address;

/// Names a datagram socket on its loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DatagramId {
    pub(super) owner: LoopId,
    pub(super) key: Key,
}

/// A datagram socket, lent by a loop whose state is `S`. It dereferences to the loop's [`Context`].
pub struct DatagramSocket<'a, S: 'static = ()> {
    pub(super) cx: &'a mut Context<S>,
    pub(super) key: Key,
}

impl<S> DatagramSocket<'_, S> {
    fn endpoint(&self) -> &Endpoint<S> {
        let channels = self.cx.existing_channels();
        let endpoint = channels.and_then(|channels| channels.datagrams.endpoints.get(self.key));
        endpoint.expect("a lent socket is in its loop's table")
    }

    /// Returns the id by which any code on this loop can reach the socket.
    pub fn id(&self) -> DatagramId {
        DatagramId { owner: self.cx.loop_id(), key: self.key }
    }

    /// Queues a datagram, which is sent at the end of the turn; on a busy loop, within a few turns. On
    /// Linux, a burst of equal size for one peer goes in a single send.
    ///
    /// # Errors
    ///
    /// It is too long for UDP, `to` is a host name or unnamed, the queue is
    /// [full](super::DatagramOptions::max_output), or the socket is closed. A later failure goes to
    /// [`on_error`](super::DatagramHandler::on_error).
    #[inline]
    pub fn send_to(&mut self, data: &[u8], to: impl Into<DatagramPeer>) -> io::Result<()> {
        self.send_with_ecn(data, to, Ecn::NotEct)
    }

    /// Like [`send_to`](Self::send_to), with a congestion mark. The rest of the traffic class (DSCP) is what
    /// the socket had at the first such send. NetBSD, OpenBSD and DragonFly mark only over IPv6.
    #[inline]
    pub fn send_with_ecn(
        &mut self,
        data: &[u8],
        to: impl Into<DatagramPeer>,
        ecn: Ecn,
    ) -> io::Result<()> {
        let to = to.into();
        if to.address.socket_addr().is_none() {
            to.address.to_raw().describe(format_args!("send a datagram to {to}"))?;
        }
        self.queue(data, (Some(to), ecn))
    }

    /// Like [`send_to`](Self::send_to), to the peer given to [`set_peer`](Self::set_peer).
    #[inline]
    pub fn send(&mut self, data: &[u8]) -> io::Result<()> {
        self.queue(data, (None, Ecn::NotEct))
    }

    #[inline]
    fn queue(&mut self, data: &[u8], to: (Option<DatagramPeer>, Ecn)) -> io::Result<()> {
        let channels = self.cx.channels();
        channels.datagrams.send(self.key, data, to, &channels.account)
    }

    /// Connects the socket to one peer: only its datagrams arrive, and its refusals (ICMP errors)
    /// reach `on_error`. The BSDs then refuse a send to any other.
    ///
    /// # Errors
    ///
    /// The address is bad, or the kernel has not yet taken what was queued for the former peer.
    pub fn set_peer(&mut self, peer: impl Into<Address>) -> io::Result<()> {
        let peer = peer.into();
        self.cx.flush_datagrams(self.key, self.cx.turn_began(), false);
        while self.cx.flush_next_step(self.key) {}
        let connect = |endpoint: &mut Endpoint<S>| match endpoint.queue.is_empty() {
            true => endpoint.port.connect(&peer),
            false => Err(io::Error::new(io::ErrorKind::WouldBlock, "datagrams are still queued")),
        };
        let connected = self.cx.channels().datagrams.change(self.key, connect).unwrap_or(Ok(()));
        connected.describe(format_args!("connect to {peer}"))
    }

    #[cfg(feature = "async")]
    pub(crate) fn has_peer(&self) -> bool {
        super::queue::connected_peer(&self.endpoint().port).is_some()
    }

    /// Returns whether the socket takes datagrams and its queue is within the
    /// [water marks](super::DatagramOptions::water_marks). A producer stops when it is not, and goes
    /// on in [`on_writability`](super::DatagramHandler::on_writability). Stopping also lets the
    /// loop's other work run.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.endpoint().is_open() && self.endpoint().pressure == Pressure::Writable
    }

    /// Has [`on_timer`](super::DatagramHandler::on_timer) called after `delay`, in place of any earlier setting.
    pub fn set_timer(&mut self, delay: Duration) {
        if self.endpoint().timer.is_some_and(|timer| self.cx.reset_timer(timer, delay)) {
            return;
        }
        let key = self.key;
        let timer = self.cx.schedule(delay, move |cx, state| {
            cx.open_datagram(state, key);
            cx.tell_datagram(state, key, |handler, socket, state| handler.on_timer(socket, state));
        });
        self.cx.endpoint(key).into_iter().for_each(|endpoint| endpoint.timer = Some(timer));
    }

    /// Undoes [`set_timer`](Self::set_timer). Returns whether the timer was pending.
    pub fn clear_timer(&mut self) -> bool {
        self.endpoint().timer.is_some_and(|timer| self.cx.cancel_timer(timer))
    }

    /// Returns how many bytes are waiting for the kernel, with some for each datagram's bookkeeping.
    pub fn queued_output(&self) -> usize {
        self.endpoint().queue.memory()
    }

    /// Joins a multicast group on the interface that has the address `interface`, or on the default
    /// one for [`Ipv4Addr::UNSPECIFIED`].
    pub fn join_multicast_v4(&mut self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        membership(
            "join",
            group,
            self.endpoint().port.socket().join_multicast_v4(&group, &interface),
        )
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&mut self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        membership(
            "leave",
            group,
            self.endpoint().port.socket().leave_multicast_v4(&group, &interface),
        )
    }

    /// Joins a multicast group on the interface with this index, or on the default one for 0.
    pub fn join_multicast_v6(&mut self, group: Ipv6Addr, interface: u32) -> io::Result<()> {
        membership(
            "join",
            group,
            self.endpoint().port.socket().join_multicast_v6(&group, interface),
        )
    }

    /// Undoes [`join_multicast_v6`](Self::join_multicast_v6).
    pub fn leave_multicast_v6(&mut self, group: Ipv6Addr, interface: u32) -> io::Result<()> {
        membership(
            "leave",
            group,
            self.endpoint().port.socket().leave_multicast_v6(&group, interface),
        )
    }

    /// Receives nothing more until [`resume`](Self::resume). The rest of a batch that has already
    /// been received is still delivered.
    pub fn pause(&mut self) {
        self.set_pause(Pauses::USER, true);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self) {
        self.set_pause(Pauses::USER, false);
    }

    #[cfg(feature = "async")]
    pub(crate) fn pause_for_owner(&mut self, is_paused: bool) {
        self.set_pause(Pauses::OWNER, is_paused);
    }

    fn set_pause(&mut self, pause: Pauses, is_paused: bool) {
        self.cx
            .channels()
            .datagrams
            .change(self.key, |endpoint| endpoint.pauses.set(pause, is_paused));
    }

    /// Delivers nothing more, sends what is queued, and closes. If any of that cannot be sent,
    /// `on_close` is told why.
    pub fn close(&mut self) {
        self.cx.channels().datagrams.change(self.key, |endpoint| endpoint.end(Fate::Close));
    }

    /// Like [`close`](Self::close), but gives the socket back, in [`CloseReason::Detached`]. The
    /// rest of a batch that has already been received is still delivered. So is all that has arrived,
    /// if the kernel has been merging this socket's bursts: the next owner could not split them.
    /// What a flood keeps adding meanwhile is dropped.
    pub fn detach(&mut self) {
        self.cx.channels().datagrams.change(self.key, |endpoint| endpoint.end(Fate::Detach));
    }

    /// Closes at once, dropping what is queued.
    pub fn abort(&mut self) {
        self.cx.channels().datagrams.end(self.key, CloseReason::Aborted);
    }

    /// Returns the socket's own address.
    pub fn local_address(&self) -> io::Result<Address> {
        self.endpoint().port.local_address()
    }

    /// Lends the socket, for options that [`DatagramOptions`](super::DatagramOptions) does not have.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.endpoint().port.socket().as_fd()
    }
}

fn membership(verb: &str, group: impl Into<IpAddr>, result: io::Result<()>) -> io::Result<()> {
    result.describe(format_args!("{verb} the multicast group {}", group.into()))
}

impl<S> Deref for DatagramSocket<'_, S> {
    type Target = Context<S>;

    fn deref(&self) -> &Context<S> {
        self.cx
    }
}

impl<S> DerefMut for DatagramSocket<'_, S> {
    fn deref_mut(&mut self) -> &mut Context<S> {
        self.cx
    }
}

impl<S> fmt::Debug for DatagramSocket<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DatagramSocket").field(&self.id()).finish()
    }
}
