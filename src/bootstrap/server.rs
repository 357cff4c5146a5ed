//! Binding a listener, and choosing which loops accept and which serve.

use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fmt, io};

use super::acceptor::{Acceptor, Role};
use super::bind::{Binding, Bound};
use super::handover::{Destination, Handover, PeerFilter, Recipe};
use super::listener::{ListenerState, ListeningSocket};
use super::placement::{Fixed, Placement, Rebalanced};
use super::{Listener, Workers};
use crate::channel::{ChannelOptions, Handler, Movable};
use crate::current::is_running_a_loop;
use crate::error::{Describe, invalid};
use crate::event_loop::start_all;
use crate::promise::Promise;
use crate::sys::socket::{self, Socket, Type};
use crate::wire::{Address, Family};

/// Starts an acceptor on a loop whose state type may differ from the workers'.
type StartBoss = dyn Fn(Arc<ListeningSocket>, Arc<ListenerState>, Arc<dyn Destination>) -> io::Result<()>
    + Send
    + Sync;

#[derive(Clone)]
enum Shape {
    /// One of the workers accepts for all.
    Shared,
    Boss(Arc<StartBoss>),
    PerLoop,
}

/// Listens for TCP or Unix stream connections, and spreads them over loops.
///
/// By default one loop of the group accepts, and the group's chooser places each channel. One server
/// can bind any number of addresses.
///
/// ```
/// use std::io::{self, Read, Write};
/// use netloop::{Channel, EventLoopGroup, Handler, Server, codec::Raw};
///
/// struct Echo;
///
/// impl Handler for Echo {
///     type Codec = Raw;
///
///     fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: &[u8]) -> io::Result<()> {
///         ch.write(data)
///     }
/// }
///
/// let boss = EventLoopGroup::builder().threads(1).build()?;
/// let workers = EventLoopGroup::new()?;
/// let listener = Server::new(&workers).boss(&boss).bind("127.0.0.1:0", |_| (Raw, Echo)).wait()?;
///
/// let mut client = std::net::TcpStream::connect(listener.local_address().socket_addr().unwrap())?;
/// client.write_all(b"hi")?;
/// client.read_exact(&mut [0; 2])?;
/// # io::Result::Ok(())
/// ```
#[must_use]
pub struct Server<S: 'static = (), P = Fixed> {
    workers: Workers<S>,
    shape: Shape,
    options: ChannelOptions,
    backlog: i32,
    max_connections: usize,
    only_v6: bool,
    filter: Option<Arc<PeerFilter>>,
    companions: Vec<Movable<S>>,
    placement: PhantomData<fn() -> P>,
}

impl<S> Server<S> {
    /// Serves on these loops: a group, or one loop's handle.
    pub fn new(workers: impl Into<Workers<S>>) -> Server<S> {
        Server {
            workers: workers.into(),
            shape: Shape::Shared,
            options: ChannelOptions::new(),
            backlog: 65_535,
            max_connections: usize::MAX,
            only_v6: false,
            filter: None,
            companions: Vec::new(),
            placement: PhantomData,
        }
    }

    /// Moves channels from a loop that stays busy to one of its group that does not, choosing them by
    /// how much of the loop's time each has used. That happens about 200 ms after the loads diverge,
    /// and never while they are even. The handler and its codec must be `Send`.
    ///
    /// A move changes the channel's id, so the handler is told before and after, in
    /// [`on_moving`](Handler::on_moving) and [`on_moved`](Handler::on_moved). Handles follow it. A channel
    /// stays while it waits for a job or a reply, [reserved](crate::Channel::reserve_reply) or
    /// [paused for](crate::Channel::pause_for_reply).
    ///
    /// Channels that links or a relay join move together, up to 256 of them, and stay joined. Each must
    /// have a handler of the server's own type, or one given to [`also_moving`](Server::also_moving).
    ///
    /// ```
    /// # use netloop::{Channel, EventLoopGroup, Handler, Server, codec::Raw};
    /// # struct Echo;
    /// # impl Handler for Echo { type Codec = Raw;
    /// #     fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: &[u8]) -> std::io::Result<()> { ch.write(data) } }
    /// let group = EventLoopGroup::new()?;
    /// Server::new(&group).rebalance().bind("127.0.0.1:0", |_| (Raw, Echo)).wait()?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// ```compile_fail,E0277
    /// # use netloop::{Channel, EventLoopGroup, Handler, Server, codec::Raw};
    /// struct Local(std::rc::Rc<()>);
    /// # impl Handler for Local { type Codec = Raw;
    /// #     fn on_read(&mut self, _: &mut Channel, _: &mut (), _: &[u8]) -> std::io::Result<()> { Ok(()) } }
    /// let group = EventLoopGroup::new().unwrap();
    /// Server::new(&group).rebalance().bind("127.0.0.1:0", |_| (Raw, Local(Default::default())));
    /// ```
    pub fn rebalance(self) -> Server<S, Rebalanced> {
        self.copy()
    }
}

impl<S> Server<S, Rebalanced> {
    /// Lets channels whose handler is an `H` move too: those that the server's own are linked or
    /// relayed to, such as upstreams, and those that have been upgraded.
    pub fn also_moving<H: Handler<S, Codec: Send> + Send>(mut self) -> Self {
        self.companions.push(Movable::of::<H>());
        self
    }
}

impl<S, P> Server<S, P> {
    fn copy<Q>(&self) -> Server<S, Q> {
        Server {
            workers: self.workers.clone(),
            shape: self.shape.clone(),
            options: self.options.clone(),
            backlog: self.backlog,
            max_connections: self.max_connections,
            only_v6: self.only_v6,
            filter: self.filter.clone(),
            companions: self.companions.clone(),
            placement: PhantomData,
        }
    }

    /// Accepts on one of these loops, and not on a worker. Shut the boss down first.
    pub fn boss<B>(mut self, boss: impl Into<Workers<B>>) -> Self
    where
        B: 'static,
    {
        let boss = boss.into();
        self.shape = Shape::Boss(Arc::new(move |socket, shared, destination| {
            Acceptor::start(boss.any(), Role::Primary, socket, shared, destination)
        }));
        self
    }

    /// Gives every worker a listening socket of its own, so that nothing is handed over. The kernel
    /// then places connections by a hash, whatever the load.
    ///
    /// Only Linux, FreeBSD and DragonFly can, and only for TCP; otherwise one worker accepts for all.
    /// Any process of the same user can join such a port.
    pub fn per_loop(mut self) -> Self {
        self.shape = Shape::PerLoop;
        self
    }

    /// Sets the options of accepted channels.
    pub fn options(mut self, options: ChannelOptions) -> Self {
        self.options = options;
        self
    }

    /// Sets the listen backlog: how many unaccepted connections the kernel holds. The default is as
    /// many as it allows.
    pub fn backlog(mut self, connections: u32) -> Self {
        self.backlog = connections.try_into().unwrap_or(i32::MAX);
        self
    }

    /// Stops a listener accepting while it has this many connections open. By default the only limit
    /// is the process's descriptor limit, at which the listener also just pauses.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.max_connections = connections;
        self
    }

    /// Asks `allows` about each peer, on the loop that accepts. One that it refuses is reset at once, before any
    /// handler, layer or channel is made for it. On an IPv6 listener an IPv4 peer's address is mapped, so compare
    /// its [`to_canonical`](std::net::IpAddr::to_canonical).
    pub fn accept_if(mut self, allows: impl Fn(&Address) -> bool + Send + Sync + 'static) -> Self {
        self.filter = Some(Arc::new(allows));
        self
    }

    /// Keeps an IPv6 listener from taking IPv4 connections too, which by default it does on every
    /// system that allows it.
    pub fn only_v6(mut self, only: bool) -> Self {
        self.only_v6 = only;
        self
    }

    /// Listens on `address`, and starts the loops. `make` is given each peer's address, on the loop
    /// that gets the channel, and returns its codec and handler.
    ///
    /// The promise has resolved on return, so any thread can `wait` on it, except when a loop binds a
    /// host name: that is looked up on another thread. It listens on each of a name's addresses that
    /// the host has, at one port. A Unix socket file that no server is listening on is replaced.
    pub fn bind<H: Handler<S>>(
        &self,
        address: impl Into<Address>,
        make: impl Fn(&Address) -> (H::Codec, H) + Send + Sync + 'static,
    ) -> Promise<Listener>
    where
        P: Placement<H, S>,
    {
        let (address, server) = (address.into(), self.clone());
        let must_offload = address.is_host() && is_running_a_loop();
        let bind =
            move || server.bind_now(&address, make).describe(format_args!("listen on {address}"));
        if !must_offload {
            return Promise::resolved(bind());
        }
        let (promise, resolver) = Promise::new(None);
        let queued = self.workers.any().execute(move |cx, _| {
            if resolver.begin() {
                cx.look_up_into(resolver, bind);
            }
        });
        promise.unless_refused(queued)
    }

    /// Like [`bind`](Self::bind), with a socket that is listening already: a
    /// [`TcpListener`](std::net::TcpListener), a [`UnixListener`](std::os::unix::net::UnixListener) or
    /// an inherited descriptor. [`Listener::detach`] gives it back.
    pub fn register<H: Handler<S>>(
        &self,
        socket: impl Into<OwnedFd>,
        make: impl Fn(&Address) -> (H::Codec, H) + Send + Sync + 'static,
    ) -> Promise<Listener>
    where
        P: Placement<H, S>,
    {
        self.register_all([socket], make)
    }

    /// Like [`register`](Self::register), for several sockets as one listener: what [`Listener::lend`] or
    /// [`inherited_fds`](crate::inherited_fds) gives. Under [`per_loop`](Self::per_loop), those that share an
    /// address are dealt out to the loops, if there are enough.
    pub fn register_all<H: Handler<S>>(
        &self,
        sockets: impl IntoIterator<Item: Into<OwnedFd>>,
        make: impl Fn(&Address) -> (H::Codec, H) + Send + Sync + 'static,
    ) -> Promise<Listener>
    where
        P: Placement<H, S>,
    {
        let adopt = || {
            self.check()?;
            let sockets = sockets.into_iter().map(|socket| self.adopt(socket.into().into()));
            let bound = Bound { sockets: sockets.collect::<io::Result<_>>()?, file: None };
            // Connections already in a backlog have not inherited the socket options that were just set.
            self.serve(bound, false, make)
        };
        Promise::resolved(adopt().describe("register a listener"))
    }

    fn adopt(&self, socket: Socket) -> io::Result<Socket> {
        if socket.r#type()? != Type::STREAM || !socket::is_listening(&socket)? {
            return Err(invalid("it is not a listening stream socket"));
        }
        socket::prepare_adopted(&socket)?;
        self.options.configure(&socket, Family::of_adopted(&socket)?)?;
        Ok(socket)
    }

    fn check(&self) -> io::Result<()> {
        if self.max_connections == 0 {
            return Err(invalid("max_connections must be at least 1"));
        }
        self.options.check()
    }

    fn bind_now<H: Handler<S>>(
        &self,
        address: &Address,
        make: impl Fn(&Address) -> (H::Codec, H) + Send + Sync + 'static,
    ) -> io::Result<Listener>
    where
        P: Placement<H, S>,
    {
        self.check()?;
        let sharers = matches!(self.shape, Shape::PerLoop).then(|| self.workers.all().len());
        let binding = Binding {
            options: &self.options,
            backlog: self.backlog,
            only_v6: self.only_v6,
            sharers,
        };
        self.serve(binding.bind(address)?, socket::ACCEPT_INHERITS_OPTIONS, make)
    }

    fn serve<H: Handler<S>>(
        &self,
        Bound { sockets, file }: Bound,
        inherits_options: bool,
        make: impl Fn(&Address) -> (H::Codec, H) + Send + Sync + 'static,
    ) -> io::Result<Listener>
    where
        P: Placement<H, S>,
    {
        // Start the loops now, so that a failure reaches the caller, and the boss never waits for a thread.
        start_all(self.workers.all()).into_iter().collect::<io::Result<()>>()?;
        let mut by_address: Vec<(Address, Vec<Socket>)> = Vec::new();
        for socket in sockets {
            let address = Address::from_raw(&socket.local_addr()?);
            match by_address.iter_mut().find(|(known, _)| *known == address) {
                Some((_, sharers)) => sharers.push(socket),
                None => by_address.push((address, vec![socket])),
            }
        }
        if by_address.is_empty() {
            return Err(invalid("there is no socket"));
        }
        let own = P::movable().0.filter(|_| self.workers.all().len() > 1);
        let movables = own.map(|own| self.companions.iter().copied().chain([own]).collect());
        let (options, filter) = (self.options.clone(), self.filter.clone());
        let recipe = Arc::new(Recipe { movables, options, inherits_options, filter, make });
        let addresses = by_address.iter().map(|(address, _)| address.clone()).collect();
        let shared = ListenerState::new(addresses, self.max_connections, file);
        let destination = |workers: Workers<S>| -> Arc<dyn Destination> {
            Arc::new(Handover::new(workers, Arc::clone(&recipe), Arc::clone(&shared)))
        };
        // All are counted before any starts, or the first to close could pass for the last.
        let count = |socket| ListeningSocket::new(socket, &shared);
        let sockets =
            by_address.into_iter().map(|(_, sharers)| sharers.into_iter().map(count).collect());
        let sockets = sockets.collect::<io::Result<Vec<Vec<_>>>>()?;
        let started = sockets
            .into_iter()
            .try_for_each(|sharers| self.start_acceptors(sharers, &shared, &destination));
        started.inspect_err(|_| shared.close())?;
        Ok(Listener(shared))
    }

    /// For the sockets of one address.
    fn start_acceptors(
        &self,
        sockets: Vec<Arc<ListeningSocket>>,
        shared: &Arc<ListenerState>,
        destination: &dyn Fn(Workers<S>) -> Arc<dyn Destination>,
    ) -> io::Result<()> {
        let workers = self.workers.all();
        let has_one_each = workers.len() > 1 && sockets.len() >= workers.len();
        let start = |on, role, socket: &Arc<_>, destination: &Arc<_>| {
            Acceptor::start(
                on,
                role,
                Arc::clone(socket),
                Arc::clone(shared),
                Arc::clone(destination),
            )
        };
        let all = destination(self.workers.clone());
        sockets.iter().zip(workers.iter().cycle()).try_for_each(|(socket, worker)| {
            match &self.shape {
                Shape::PerLoop if has_one_each => {
                    start(worker, Role::Primary, socket, &destination(worker.into()))
                }
                Shape::Boss(start) => {
                    start(Arc::clone(socket), Arc::clone(shared), Arc::clone(&all))
                }
                _ => {
                    let roles = [Role::Primary, Role::StandbyFor(workers[0].clone())];
                    workers
                        .iter()
                        .zip(roles)
                        .try_for_each(|(each, role)| start(each, role, socket, &all))
                }
            }
        })
    }
}

impl<S, P> Clone for Server<S, P> {
    fn clone(&self) -> Self {
        self.copy()
    }
}

impl<S, P> fmt::Debug for Server<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("workers", &self.workers).finish_non_exhaustive()
    }
}
