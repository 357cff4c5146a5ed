//! Making channels from any thread.

use std::os::fd::OwnedFd;
use std::{fmt, io};

use super::Workers;
use crate::channel::{ChannelHandle, ChannelId, ChannelOptions, Handler, OutMessage};
use crate::event_loop::Context;
use crate::group::GroupHandle;
use crate::promise::Promise;
use crate::unwind;
use crate::wire::Address;

/// Connects channels, or adopts sockets, from any thread. A handler that wants a channel on its own
/// loop calls [`Context::connect`].
///
/// The codec and handler are made on the loop that gets the channel, so they need not be `Send`.
/// The promise resolves once the channel is connected and through its handshakes; cancelling it
/// before that aborts the channel.
///
/// ```
/// use std::{io, net::TcpListener};
/// use netloop::{Channel, Client, EventLoopGroup, Handler, codec::Lines};
///
/// struct Print;
///
/// impl Handler for Print {
///     type Codec = Lines;
///
///     fn on_read(&mut self, _: &mut Channel, _: &mut (), line: &[u8]) -> io::Result<()> {
///         Ok(println!("{}", line.escape_ascii()))
///     }
/// }
///
/// let server = TcpListener::bind("127.0.0.1:0")?;
/// let group = EventLoopGroup::new()?;
/// let client = Client::new(&group);
/// let channel = client.connect(server.local_addr()?, || (Lines::default(), Print)).wait()?;
/// channel.write(&b"hello"[..])?;
/// # io::Result::Ok(())
/// ```
#[must_use]
pub struct Client<S: 'static = ()> {
    workers: Workers<S>,
    options: ChannelOptions,
}

impl<S> Client<S> {
    /// Makes channels on these loops, with the default options.
    pub fn new(workers: impl Into<Workers<S>>) -> Client<S> {
        Client { workers: workers.into(), options: ChannelOptions::new() }
    }

    /// Sets the options of the channels.
    pub fn options(mut self, options: ChannelOptions) -> Self {
        self.options = options;
        self
    }

    /// [`Context::connect`] on the next loop.
    #[track_caller]
    pub fn connect<H: Handler<S>>(
        &self,
        address: impl Into<Address>,
        make: impl FnOnce() -> (H::Codec, H) + Send + 'static,
    ) -> Promise<ChannelHandle<OutMessage<H, S>, S>> {
        let address = address.into();
        self.open(make, |cx, options, codec, handler| {
            cx.connect_with(address, options, codec, handler)
        })
    }

    /// [`Context::register`] on the next loop.
    #[track_caller]
    pub fn register<H: Handler<S>>(
        &self,
        socket: impl Into<OwnedFd>,
        make: impl FnOnce() -> (H::Codec, H) + Send + 'static,
    ) -> Promise<ChannelHandle<OutMessage<H, S>, S>> {
        let socket = socket.into();
        self.open(make, |cx, options, codec, handler| {
            cx.register_with(socket, options, codec, handler)
        })
    }

    #[track_caller]
    fn open<H: Handler<S>>(
        &self,
        make: impl FnOnce() -> (H::Codec, H) + Send + 'static,
        open: impl FnOnce(
            &mut Context<S>,
            &ChannelOptions,
            H::Codec,
            H,
        ) -> io::Result<ChannelId<OutMessage<H, S>>>
        + Send
        + 'static,
    ) -> Promise<ChannelHandle<OutMessage<H, S>, S>> {
        let (worker, options) = (self.workers.any(), self.options.clone());
        let (promise, resolver) = Promise::new(Some(worker.id()));
        let queued = worker.execute(move |cx, _| {
            if resolver.is_cancelled() {
                return;
            }
            let made =
                unwind::catch(make).map_err(|panic| cx.report_panic(&"a channel's factory", panic));
            match made.and_then(|(codec, handler)| open(cx, &options, codec, handler)) {
                Ok(id) => cx.resolve_when_ready(id, resolver),
                Err(error) => resolver.resolve(Err(error)),
            }
        });
        promise.unless_refused(queued)
    }
}

impl<S> GroupHandle<S> {
    /// [`Client::register`], with the default options.
    #[track_caller]
    pub fn register<H: Handler<S>>(
        &self,
        socket: impl Into<OwnedFd>,
        make: impl FnOnce() -> (H::Codec, H) + Send + 'static,
    ) -> Promise<ChannelHandle<OutMessage<H, S>, S>> {
        Client::new(self).register(socket, make)
    }
}

impl<S> Clone for Client<S> {
    fn clone(&self) -> Self {
        Client { workers: self.workers.clone(), options: self.options.clone() }
    }
}

impl<S> fmt::Debug for Client<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("workers", &self.workers)
            .field("options", &self.options)
            .finish()
    }
}
