//! A stream channel, as a future uses it.

use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{self, Poll, ready};
use std::{fmt, io};

use super::executor;
use super::home::Home;
use super::host::Host;
use super::shared::Shared;
use super::waiters::Seat;
use crate::channel::pull::{self, AnyPipeline, Unit};
use crate::channel::{ChannelId, ChannelOptions};
use crate::codec::Raw;
use crate::pipeline::{HangUp, Layer, Pipeline};
use crate::wire::Address;

/// A channel with the codec `C`, for futures on its loop. It comes from [`serve`](super::serve) or
/// [`connect`](Self::connect), and has the options, layers, limits and endings of any channel.
///
/// One future can receive while others send, through a reference or a clone. An idle stream holds no buffer.
///
/// Dropping the last clone sends what is queued and closes the channel. If its future has met a [`timeout`](super::timeout)
/// or been cancelled, the channel is reset instead, so that the peer cannot take a part for the whole; a panic resets it
/// through any clone. A future that cancels a helper and then drops its own clone counts as the last. To give up in
/// mid-message then, or in a `select`, call [`abort`](Self::abort).
///
/// It also reads and writes plain bytes, past the codec, by the traits of `futures-io`, and with the features of those
/// names by tokio's and hyper's. Their flush leaves the sending to the end of the turn, and their reads are not
/// interrupted by a shutdown.
pub struct Stream<C = Raw> {
    pub(super) shared: Arc<Shared>,
    /// For the I/O traits, whose calls are no futures with seats of their own.
    pub(super) read_seat: Seat,
    pub(super) write_seat: Seat,
    codec: PhantomData<fn() -> C>,
}

impl<C: Pipeline> Stream<C> {
    /// Connects, as [`Context::connect`](crate::Context::connect) does, and waits for any handshakes.
    pub async fn connect(address: impl Into<Address>, codec: C) -> io::Result<Stream<C>> {
        Stream::connect_with(address, &ChannelOptions::new(), codec).await
    }

    /// Like [`connect`](Self::connect), with options.
    pub async fn connect_with(
        address: impl Into<Address>,
        options: &ChannelOptions,
        codec: C,
    ) -> io::Result<Stream<C>> {
        std::future::poll_fn(|task| executor::poll_step(task)).await;
        let connect = |host: &mut dyn Host, _: &_| {
            host.connect(address.into(), options, AnyPipeline::new(codec))
        };
        let stream = Stream::new(Home::current()?.with_host(connect)??);
        stream.shared.established().await?;
        Ok(stream)
    }

    /// Returns a copy of the next message, or `None` once the peer has ended its output in good order. It is for
    /// codecs whose message is a reference, such as `&[u8]` or `&str`; [`recv_with`](Self::recv_with) takes any.
    ///
    /// It is safe to cancel: a message is taken only by the poll that returns it. A frame that the codec
    /// [skips](crate::codec::Lines::skip_too_long) is passed over.
    ///
    /// # Errors
    ///
    /// The channel has failed, or the input is bad. After bad input you can still send a last word; without one,
    /// dropping the stream resets it.
    ///
    /// In a graceful shutdown an accepted stream gives [`Error::Draining`](crate::Error::Draining), once, after the input that had arrived.
    /// Pass that on with `?`, or call again to finish a request.
    pub async fn recv<T>(&self) -> io::Result<Option<T::Owned>>
    where
        T: ToOwned + ?Sized + 'static,
        C: for<'a> Pipeline<In<'a> = &'a T>,
    {
        self.recv_with(T::to_owned).await
    }

    /// Like [`recv`](Self::recv), but lends the message to `take`, and returns what that does. `take` cannot use
    /// streams or [`with_loop`](super::with_loop).
    pub async fn recv_with<R>(&self, take: impl FnOnce(C::In<'_>) -> R) -> io::Result<Option<R>> {
        let (shared, mut take) = (&*self.shared, Some(take));
        let attempt = |task: &task::Context<'_>| {
            let mut result = None;
            ready!(shared.poll_receive(task, Unit::Message, &mut |pipeline, input, output| {
                let message = pull::typed::<C>(pipeline).inbound(input, output)?;
                result = message.and_then(|message| Some(take.take()?(message)));
                Ok(result.is_some())
            }))?;
            Poll::Ready(Ok(result))
        };
        shared.readers.until(attempt).await
    }

    /// Waits until the output is within the [water marks](ChannelOptions::water_marks), and then queues the message,
    /// which is sent at the end of the turn. If it is cancelled, nothing has been queued.
    ///
    /// # Errors
    ///
    /// As for [`Channel::write`](crate::Channel::write).
    pub async fn send(&self, message: &C::Out) -> io::Result<()> {
        let attempt = |task: &task::Context<'_>| {
            self.shared.poll_send(task, &mut |pipeline, output| {
                pull::encode::<C>(pipeline, message, output)
            })
        };
        self.shared.others.until(attempt).await
    }

    /// Returns the channel's id, for [`with_loop`](super::with_loop) and for callbacks. All of
    /// [`Channel`](crate::Channel) is at hand that way, except `mark`, which the stream uses.
    pub fn id(&self) -> ChannelId<C::Out> {
        ChannelId::new(self.shared.home.id, self.shared.key)
    }
}

impl<C> Stream<C> {
    pub(super) fn new(shared: Arc<Shared>) -> Stream<C> {
        shared.add_owner();
        Stream {
            shared,
            read_seat: Seat::default(),
            write_seat: Seat::default(),
            codec: PhantomData,
        }
    }

    /// Adds a layer, as [`Channel::add_layer`](crate::Channel::add_layer) does, and waits for its handshake. Input
    /// that no `recv` has returned goes through the layer.
    pub async fn add_layer(&self, layer: impl Layer) -> io::Result<()> {
        self.shared.add_layer(Box::new(layer))?;
        self.shared.established().await
    }

    /// Waits until all that has been queued so far has reached the kernel.
    pub async fn flush(&self) -> io::Result<()> {
        let mark = self.shared.home.with_host(|host, _| self.shared.last_mark(host))??;
        self.shared.others.until(|_| self.shared.poll_sent(mark)).await
    }

    /// Ends the output, and waits until all of it has reached the kernel. Receiving goes on.
    pub async fn shutdown_output(&self) -> io::Result<()> {
        self.shared.others.until(|_| self.shared.poll_shutdown()).await
    }

    /// Closes the channel, for all clones, and waits to learn whether it [finished](crate::CloseReason::Finished).
    pub async fn close(self) -> io::Result<()> {
        self.shared.close()?;
        self.shared.others.until(|_| self.shared.poll_closed()).await
    }

    /// Closes at once, for all clones: queued output is dropped, and a TCP peer sees a reset.
    pub fn abort(self) {
        let shared = Arc::clone(&self.shared);
        self.shared.home.soon(move |host, _| shared.abort(host));
    }

    /// Waits until the peer has left, even if input is still to be received. A channel that has closed for any other
    /// reason counts as reset. Race slow work against this, to drop it when nobody waits for its result.
    pub async fn hung_up(&self) -> HangUp {
        self.shared.others.until(|_| self.shared.poll_hang_up()).await
    }

    /// Returns the peer's address.
    pub fn peer_address(&self) -> &Address {
        self.shared.peer.get().unwrap_or(&Address::Unnamed)
    }

    /// Returns our end's address.
    pub fn local_address(&self) -> io::Result<Address> {
        self.shared.home.with_host(|host, _| host.local_address(self.shared.key))?
    }
}

impl<C> Clone for Stream<C> {
    fn clone(&self) -> Self {
        Stream::new(Arc::clone(&self.shared))
    }
}

impl<C> Drop for Stream<C> {
    fn drop(&mut self) {
        self.shared.readers.leave(&mut self.read_seat);
        self.shared.others.leave(&mut self.write_seat);
        self.shared.drop_owner();
    }
}

impl<C> fmt::Debug for Stream<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("peer", self.peer_address()).finish_non_exhaustive()
    }
}
