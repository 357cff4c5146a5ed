//! A datagram socket, as a future uses it.
//!
//! What has been received waits here until it is taken. The socket is paused meanwhile, so that is one batch at most.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{self, Poll, ready};
use std::{fmt, io};

use super::executor::Executor;
use super::home::Home;
use super::session::outcome_of;
use super::waiters::Waiters;
use crate::channel::{
    DatagramHandler, DatagramId, DatagramOptions, DatagramPeer, DatagramSocket, Packet,
};
use crate::error::{Error, duplicate};
use crate::event_loop::Context;
use crate::pipeline::CloseReason;
use crate::sync::{Mutex, lock};
use crate::sys::marks::Ecn;
use crate::wire::Address;

struct Received {
    data: Vec<u8>,
    from: DatagramPeer,
    is_truncated: bool,
    local_ip: Option<IpAddr>,
    ecn: Ecn,
}

#[derive(Default)]
struct Inbox {
    packets: VecDeque<Received>,
    is_paused: bool,
    /// The first that no `recv` has given yet.
    error: Option<io::Error>,
    is_drain_untold: bool,
    closed: Option<io::Error>,
}

#[derive(Default)]
pub(super) struct Shared {
    inbox: Mutex<Inbox>,
    waiters: Waiters,
}

struct Receiver(Arc<Shared>);

impl Receiver {
    fn tell<S>(
        &self,
        cx: &mut Context<S>,
        state: &mut S,
        change: impl FnOnce(&mut Inbox),
    ) -> io::Result<()> {
        change(&mut lock(&self.0.inbox));
        Executor::of(cx).wake_now(cx, state, || self.0.waiters.wake_all());
        Ok(())
    }
}

impl<S: 'static> DatagramHandler<S> for Receiver {
    fn on_packet(
        &mut self,
        _: &mut DatagramSocket<'_, S>,
        _: &mut S,
        packet: Packet<'_>,
    ) -> io::Result<()> {
        let Packet { data, from, is_truncated, local_ip, ecn } = packet;
        let received =
            Received { data: data.to_vec(), from: from.clone(), is_truncated, local_ip, ecn };
        lock(&self.0.inbox).packets.push_back(received);
        Ok(())
    }

    fn on_read_complete(
        &mut self,
        socket: &mut DatagramSocket<'_, S>,
        state: &mut S,
    ) -> io::Result<()> {
        self.tell(socket, state, |_| ())?;
        let mut inbox = lock(&self.0.inbox);
        if !inbox.packets.is_empty() {
            inbox.is_paused = true;
            socket.pause_for_owner(true);
        }
        Ok(())
    }

    fn on_writability(
        &mut self,
        socket: &mut DatagramSocket<'_, S>,
        state: &mut S,
        _: bool,
    ) -> io::Result<()> {
        self.tell(socket, state, |_| ())
    }

    fn on_error(&mut self, socket: &mut DatagramSocket<'_, S>, state: &mut S, error: &io::Error) {
        log::debug!("datagram socket: {error}");
        if socket.has_peer() {
            _ = self.tell(socket, state, |inbox| {
                _ = inbox.error.get_or_insert_with(|| duplicate(error))
            });
        }
    }

    fn on_drain(&mut self, socket: &mut DatagramSocket<'_, S>, state: &mut S) -> io::Result<()> {
        // As with a stream that a future has connected, a request may be in flight.
        let is_client = socket.has_peer();
        self.tell(socket, state, |inbox| inbox.is_drain_untold = !is_client)
    }

    fn on_close(&mut self, cx: &mut Context<S>, state: &mut S, reason: CloseReason) {
        let error = outcome_of(reason).err().unwrap_or_else(|| Error::Closed.into());
        _ = self.tell(cx, state, |inbox| inbox.closed = Some(error));
    }
}

/// The part of [`Host`](super::host::Host) for datagram sockets.
pub(super) trait DatagramHost {
    fn bind(
        &mut self,
        address: Address,
        options: &DatagramOptions,
        shared: Arc<Shared>,
    ) -> io::Result<(DatagramId, Address)>;

    /// Returns whether the socket was writable.
    fn send_if_writable(
        &mut self,
        id: DatagramId,
        data: &[u8],
        to: &DatagramPeer,
    ) -> io::Result<bool>;

    fn resume_datagrams(&mut self, id: DatagramId);

    fn close_datagrams(&mut self, id: DatagramId);
}

impl<S> DatagramHost for Context<S> {
    fn bind(
        &mut self,
        address: Address,
        options: &DatagramOptions,
        shared: Arc<Shared>,
    ) -> io::Result<(DatagramId, Address)> {
        let id = self.bind_datagram_with(address, options, Receiver(shared))?;
        Ok((id, self.datagram(id)?.local_address()?))
    }

    fn send_if_writable(
        &mut self,
        id: DatagramId,
        data: &[u8],
        to: &DatagramPeer,
    ) -> io::Result<bool> {
        let mut socket = self.datagram(id)?;
        if socket.is_writable() { socket.send_to(data, to).map(|()| true) } else { Ok(false) }
    }

    fn resume_datagrams(&mut self, id: DatagramId) {
        _ = self.datagram(id).map(|mut socket| socket.pause_for_owner(false));
    }

    fn close_datagrams(&mut self, id: DatagramId) {
        _ = self.datagram(id).map(|mut socket| socket.close());
    }
}

/// A UDP or Unix datagram socket, for futures on its loop. Dropping it sends what is queued, and closes it.
///
/// ```
/// use netloop::task::Datagrams;
///
/// let reply = netloop::EventLoop::new(())?.block_on(async {
///     let (a, b) = (Datagrams::bind("127.0.0.1:0")?, Datagrams::bind("127.0.0.1:0")?);
///     a.send_to(b"ping", b.local_address()).await?;
///     b.recv_from().await
/// })??;
/// assert_eq!(reply.0, b"ping");
/// # std::io::Result::Ok(())
/// ```
pub struct Datagrams {
    home: Arc<Home>,
    id: DatagramId,
    address: Address,
    shared: Arc<Shared>,
}

impl Datagrams {
    /// Binds a socket, as [`Context::bind_datagram`] does, on this future's loop.
    pub fn bind(address: impl Into<Address>) -> io::Result<Datagrams> {
        Datagrams::bind_with(address, &DatagramOptions::new())
    }

    /// Like [`bind`](Self::bind), with options.
    pub fn bind_with(
        address: impl Into<Address>,
        options: &DatagramOptions,
    ) -> io::Result<Datagrams> {
        let (home, shared) = (Home::current()?, Arc::default());
        let (id, address) =
            home.with_host(|host, _| host.bind(address.into(), options, Arc::clone(&shared)))??;
        Ok(Datagrams { home, id, address, shared })
    }

    /// Returns the next datagram and its sender. It is safe to cancel.
    ///
    /// # Errors
    ///
    /// The socket has closed. Any other error is given once, and the socket goes on. On a
    /// [connected](DatagramSocket::set_peer) socket that is a failure to reach its peer. On any other it is
    /// [`Error::Draining`], after the datagrams that had arrived; there such failures are only logged,
    /// so that one bad peer does not end a server's loop.
    pub async fn recv_from(&self) -> io::Result<(Vec<u8>, DatagramPeer)> {
        self.next().await.map(|received| (received.data, received.from))
    }

    /// Like [`recv_from`](Self::recv_from), but lends `take` all that is known of the datagram.
    pub async fn recv_with<R>(&self, take: impl FnOnce(Packet<'_>) -> R) -> io::Result<R> {
        let Received { ref data, ref from, is_truncated, local_ip, ecn } = self.next().await?;
        Ok(take(Packet { data, from, is_truncated, local_ip, ecn }))
    }

    async fn next(&self) -> io::Result<Received> {
        let attempt = |task: &task::Context<'_>| {
            self.home.with_host(|host, executor| {
                ready!(executor.poll_step(host, task));
                let inbox = &mut *lock(&self.shared.inbox);
                let next = inbox.packets.pop_front().inspect(|_| executor.note_input_taken());
                // The notice of a drain goes ahead of the next batch.
                let is_through =
                    inbox.packets.is_empty() && (next.is_none() || !inbox.is_drain_untold);
                if is_through && std::mem::take(&mut inbox.is_paused) {
                    host.resume_datagrams(self.id);
                }
                let drain =
                    || std::mem::take(&mut inbox.is_drain_untold).then(|| Error::Draining.into());
                let error = || {
                    inbox
                        .error
                        .take()
                        .or_else(drain)
                        .or_else(|| inbox.closed.as_ref().map(duplicate))
                };
                next.map(Ok).or_else(|| error().map(Err)).map_or(Poll::Pending, Poll::Ready)
            })?
        };
        self.shared.waiters.until(attempt).await
    }

    /// Waits until the queue is within its [water marks](DatagramOptions::water_marks), and then queues a datagram.
    ///
    /// # Errors
    ///
    /// As for [`DatagramSocket::send_to`].
    pub async fn send_to(&self, data: &[u8], to: impl Into<DatagramPeer>) -> io::Result<()> {
        let to = to.into();
        let attempt = |task: &task::Context<'_>| {
            self.home.with_host(|host, executor| {
                ready!(executor.poll_step(host, task));
                if host.send_if_writable(self.id, data, &to)? {
                    Poll::Ready(Ok(()))
                } else {
                    Poll::Pending
                }
            })?
        };
        self.shared.waiters.until(attempt).await
    }

    /// Returns the socket's own address.
    pub fn local_address(&self) -> &Address {
        &self.address
    }

    /// Returns the socket's id, by which [`with_loop`](super::with_loop) reaches all of [`DatagramSocket`].
    pub fn id(&self) -> DatagramId {
        self.id
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        let id = self.id;
        self.home.soon(move |host, _| host.close_datagrams(id));
    }
}

impl fmt::Debug for Datagrams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Datagrams").field(&self.address).finish()
    }
}
