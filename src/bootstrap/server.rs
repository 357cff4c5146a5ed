//! Binding a listener, and choosing which loops accept and which serve.

use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fmt, io};

use super::acceptor::{Acceptor, Role};
use super::handover::{Destination, Handover, Recipe};
use super::listener::{ListenerState, ListeningSocket};
use super::placement::{Fixed, Placement, Rebalanced};
use super::{Listener, Workers};
use crate::channel::{ChannelOptions, Handler, Movable};
use crate::current::is_running_a_loop;
use crate::error::{Describe, invalid};
use crate::event_loop::start_all;
use crate::promise::Promise;
use crate::sys::socket::{self, Socket, Type};
use crate::wire::{Address, Family, SocketFile};

/// Starts an acceptor on a loop whose state type is its own affair.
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
            companions: Vec::new(),
            placement: PhantomData,
        }
    }

    /// Moves channels from a loop that stays busy to one of its group that does not, by the time that
    /// each has taken. That happens about a fifth of a second after the loads part, and never while
    /// they are even. The handler and its codec must be `Send`.
    ///
    /// A move changes the channel's id, so the handler is told before and after, in
    /// [`on_moving`](Handler::on_moving) and [`on_moved`](Handler::on_moved). Handles follow it. A channel
    /// stays while it waits for a job or [a reply](crate::Channel::pause_for_reply).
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

    /// Sets how many connections the kernel holds for us. The default is as many as it allows.
    pub fn backlog(mut self, connections: u32) -> Self {
        self.backlog = connections.try_into().unwrap_or(i32::MAX);
        self
    }

    /// Stops a listener accepting while it has this many connections open. By default the only limit
    /// is the process's on descriptors, at which it also just pauses.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.max_connections = connections;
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
    /// host name: that is looked up on another thread. Of a name's addresses, the first that works
    /// is used. A Unix socket file that nobody answers at is replaced.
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
        let socket = Socket::from(socket.into());
        let adopt = || {
            self.check()?;
            if socket.r#type()? != Type::STREAM || !socket::is_listening(&socket)? {
                return Err(invalid("it is not a listening stream socket"));
            }
            socket::prepare_adopted(&socket)?;
            self.options.configure(&socket, Family::of_adopted(&socket)?)?;
            // Connections that are in its backlog already have not inherited anything.
            self.serve(vec![socket], None, false, make)
        };
        Promise::resolved(adopt().describe("register a listener"))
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
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for candidate in address.resolve()? {
            outcome = self.open_sockets(&candidate);
            // Quietly taking another address would hide that a second server is running.
            if !outcome.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::AddrInUse) {
                break;
            }
        }
        let (sockets, file) = outcome?;
        self.serve(sockets, file, socket::ACCEPT_INHERITS_OPTIONS, make)
    }

    fn open_sockets(&self, address: &Address) -> io::Result<(Vec<Socket>, Option<SocketFile>)> {
        let is_per_loop = matches!(self.shape, Shape::PerLoop)
            && socket::BALANCES_REUSED_PORTS
            && address.socket_addr().is_some();
        let (first, file) = self.listen(address, is_per_loop)?;
        let bound = Address::from_raw(&first.local_addr()?);
        let mut sockets = vec![first];
        while is_per_loop && sockets.len() < self.workers.all().len() {
            sockets.push(self.listen(&bound, true)?.0);
        }
        Ok((sockets, file))
    }

    fn listen(
        &self,
        address: &Address,
        shares_port: bool,
    ) -> io::Result<(Socket, Option<SocketFile>)> {
        let raw = address.to_raw()?;
        let socket = socket::open(raw.domain(), Type::STREAM)?;
        if !raw.is_unix() {
            // So that a restart need not wait for old connections to time out.
            socket.set_reuse_address(true).describe("set SO_REUSEADDR")?;
        }
        if shares_port {
            socket::set_balanced_reuse_port(&socket).describe("set SO_REUSEPORT")?;
        }
        if raw.is_ipv6() {
            // OpenBSD and DragonFly refuse dual-stack sockets.
            let result = socket.set_only_v6(self.only_v6);
            result
                .or_else(|error| if self.only_v6 { Err(error) } else { Ok(()) })
                .describe("set IPV6_V6ONLY")?;
        }
        self.options.configure(&socket, Family::of_domain(raw.domain()))?;
        let file = address.bind(&socket)?;
        socket.listen(self.backlog)?;
        Ok((socket, file))
    }

    fn serve<H: Handler<S>>(
        &self,
        sockets: Vec<Socket>,
        file: Option<SocketFile>,
        inherits_options: bool,
        make: impl Fn(&Address) -> (H::Codec, H) + Send + Sync + 'static,
    ) -> io::Result<Listener>
    where
        P: Placement<H, S>,
    {
        // Now, so that a failure reaches the caller, and the boss never waits for a thread.
        start_all(self.workers.all()).into_iter().collect::<io::Result<()>>()?;
        let local = sockets[0].local_addr()?;
        let family = Family::of_adopted(&sockets[0])?;
        let inherits_options = inherits_options && family != Family::Unix;
        let own = P::movable().0.filter(|_| self.workers.all().len() > 1);
        let movables = own.map(|own| self.companions.iter().copied().chain([own]).collect());
        let options = self.options.clone();
        let recipe = Arc::new(Recipe { movables, options, family, inherits_options, make });
        let shared = ListenerState::new(Address::from_raw(&local), self.max_connections, file);
        let destination = |workers: Workers<S>| -> Arc<dyn Destination> {
            Arc::new(Handover::new(workers, Arc::clone(&recipe), Arc::clone(&shared)))
        };
        let sockets: Vec<_> =
            sockets.into_iter().map(|s| Arc::new(ListeningSocket::new(s, &shared))).collect();
        let is_per_loop = sockets.len() > 1;
        let started =
            sockets.into_iter().zip(self.workers.all()).try_for_each(|(socket, worker)| {
                let (shared, all) = (Arc::clone(&shared), self.workers.clone());
                match &self.shape {
                    _ if is_per_loop => Acceptor::start(
                        worker,
                        Role::Primary,
                        socket,
                        shared,
                        destination(worker.into()),
                    ),
                    Shape::Boss(start) => start(socket, shared, destination(all)),
                    _ => {
                        let roles = [Role::Primary, Role::StandbyFor(worker.clone())];
                        let destination = destination(all);
                        self.workers.all().iter().zip(roles).try_for_each(|(each, role)| {
                            let (socket, shared) = (Arc::clone(&socket), Arc::clone(&shared));
                            Acceptor::start(each, role, socket, shared, Arc::clone(&destination))
                        })
                    }
                }
            });
        started.inspect_err(|_| shared.close())?;
        Ok(Listener(shared))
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
