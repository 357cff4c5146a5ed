//! A listening address, as any thread controls it, and the count of its connections.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::{fmt, io};

use crate::current::LoopId;
use crate::error::Error;
use crate::promise::{Latch, Promise};
use crate::sync::{AtomicUsize, Mutex, Ordering::SeqCst, lock};
use crate::sys::socket::Socket;
use crate::wire::{Address, Family, SocketFile};

/// One loop's accepting, as other threads see it.
pub(super) trait Accepting: Send + Sync {
    /// Makes the acceptor read the [`ListenerState`] again.
    fn nudge(self: Arc<Self>);
}

pub(super) struct ListenerState {
    /// There is at least one.
    pub(super) addresses: Vec<Address>,
    limit: usize,
    open: AtomicUsize,
    is_paused: AtomicBool,
    is_closed: AtomicBool,
    /// An acceptor is out of descriptors or of workers, and nothing has changed since.
    pub(super) is_stalled: AtomicBool,
    acceptors: Mutex<Vec<(LoopId, Weak<dyn Accepting>)>>,
    file: Mutex<Option<SocketFile>>,
    sockets: Mutex<Vec<Weak<ListeningSocket>>>,
    open_sockets: AtomicUsize,
    all_closed: Latch<()>,
}

impl ListenerState {
    pub(super) fn new(
        addresses: Vec<Address>,
        limit: usize,
        file: Option<SocketFile>,
    ) -> Arc<ListenerState> {
        Arc::new(ListenerState {
            addresses,
            limit,
            open: AtomicUsize::new(0),
            is_paused: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            is_stalled: AtomicBool::new(false),
            acceptors: Mutex::default(),
            file: Mutex::new(file),
            sockets: Mutex::default(),
            open_sockets: AtomicUsize::new(0),
            all_closed: Latch::default(),
        })
    }

    pub(super) fn enlist(&self, on: LoopId, acceptor: Weak<dyn Accepting>) {
        lock(&self.acceptors).push((on, acceptor));
    }

    fn acceptors(&self) -> Vec<Arc<dyn Accepting>> {
        lock(&self.acceptors).iter().filter_map(|(_, acceptor)| acceptor.upgrade()).collect()
    }

    pub(super) fn nudge(&self) {
        self.acceptors().into_iter().for_each(Accepting::nudge);
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.nudge();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub(super) fn is_accepting(&self) -> bool {
        !self.is_paused.load(SeqCst) && !self.is_closed() && self.open.load(SeqCst) < self.limit
    }

    /// Counts a connection whatever the limit.
    pub(super) fn reserve_anyway(&self) {
        self.open.fetch_add(1, SeqCst);
    }

    /// Reserves a connection under the limit, if there is room and the listener is accepting. The
    /// caller then makes a permit of it, or cancels it.
    pub(super) fn reserve(&self) -> bool {
        let one_more = |open| (open < self.limit && self.is_accepting()).then_some(open + 1);
        self.open.fetch_update(SeqCst, SeqCst, one_more).is_ok()
    }

    pub(super) fn cancel_reservation(&self) {
        if self.open.fetch_sub(1, SeqCst) == self.limit {
            self.nudge();
        }
    }

    /// One of its connections has closed its socket.
    pub(super) fn leave(&self) {
        self.cancel_reservation();
        self.end_stall();
    }

    /// A descriptor has been freed, or a worker has taken its connections.
    pub(super) fn end_stall(&self) {
        if self.is_stalled.load(SeqCst) && self.is_stalled.swap(false, SeqCst) {
            self.nudge();
        }
    }
}

/// One of a listener's sockets. The last one to close resolves `all_closed`.
pub(super) struct ListeningSocket {
    pub(super) socket: Socket,
    pub(super) family: Family,
    /// Set when its listener is detached, and another socket is the one that lives on.
    pub(super) must_be_emptied: AtomicBool,
    /// After `socket`, so that it is dropped after it.
    _counted: Counted,
}

struct Counted(Arc<ListenerState>);

impl ListeningSocket {
    pub(super) fn new(
        socket: Socket,
        shared: &Arc<ListenerState>,
    ) -> io::Result<Arc<ListeningSocket>> {
        let (family, must_be_emptied) = (Family::of_adopted(&socket)?, AtomicBool::new(false));
        shared.open_sockets.fetch_add(1, SeqCst);
        let socket = Arc::new(ListeningSocket {
            socket,
            family,
            must_be_emptied,
            _counted: Counted(Arc::clone(shared)),
        });
        lock(&shared.sockets).push(Arc::downgrade(&socket));
        Ok(socket)
    }
}

impl AsFd for ListeningSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        if self.0.open_sockets.fetch_sub(1, SeqCst) == 1 {
            drop(lock(&self.0.file).take());
            self.0.all_closed.announce(Ok(()));
        }
    }
}

/// An address that a [`Server`](super::Server) is listening on. Clones are cheap, and dropping one
/// changes nothing: it listens until it is closed or its loop shuts down.
#[derive(Clone)]
pub struct Listener(pub(super) Arc<ListenerState>);

impl Listener {
    /// Returns the address, with the real port if 0 was asked for. Of several, it is the first.
    pub fn local_address(&self) -> &Address {
        &self.0.addresses[0]
    }

    /// Returns every address: a name may stand for several.
    pub fn local_addresses(&self) -> &[Address] {
        &self.0.addresses
    }

    /// Returns how many of its connections are open. An accept that is under way counts as one.
    pub fn connections(&self) -> usize {
        self.0.open.load(SeqCst)
    }

    /// Stops accepting. Clients wait in the kernel's backlog.
    pub fn pause(&self) {
        self.0.is_paused.store(true, SeqCst);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.0.is_paused.store(false, SeqCst);
        self.0.nudge();
    }

    /// Stops listening, and leaves its connections open. The promise resolves once the address is
    /// free. A Unix socket's file is removed.
    pub fn close(&self) -> Promise<()> {
        self.0.close();
        let first_loop = lock(&self.0.acceptors).first().map(|&(on, _)| on);
        self.0.all_closed.promise(first_loop)
    }

    /// Returns duplicates of all its sockets, and goes on accepting. Whoever is given them, by
    /// [`pass_fds`](crate::pass_fds) or [`Server::register_all`](super::Server::register_all), shares
    /// the backlogs, so this listener can then close and no client notices. A Unix socket's file is
    /// then no longer removed on close.
    ///
    /// # Errors
    ///
    /// It has closed, or the process is out of descriptors; then nothing changes.
    pub fn lend(&self) -> io::Result<Vec<OwnedFd>> {
        self.duplicate(&self.sockets()?)
    }

    /// Stops listening, and gives the socket back with its backlog, for another process to take over.
    ///
    /// If there are several sockets, as under [`per_loop`](super::Server::per_loop), it returns the first.
    /// The others' backlogs are accepted here before they close. To hand all over, use [`lend`](Self::lend).
    ///
    /// # Errors
    ///
    /// It has closed, or the process is out of descriptors; then nothing changes.
    pub fn detach(&self) -> io::Result<OwnedFd> {
        let sockets = self.sockets()?;
        let first = self.duplicate(&sockets[..1])?.remove(0);
        sockets[1..].iter().for_each(|other| other.must_be_emptied.store(true, SeqCst));
        drop(sockets);
        self.0.close();
        Ok(first)
    }

    /// At least one.
    fn sockets(&self) -> io::Result<Vec<Arc<ListeningSocket>>> {
        let sockets: Vec<_> = lock(&self.0.sockets).iter().filter_map(Weak::upgrade).collect();
        if sockets.is_empty() { Err(Error::Closed.into()) } else { Ok(sockets) }
    }

    fn duplicate(&self, sockets: &[Arc<ListeningSocket>]) -> io::Result<Vec<OwnedFd>> {
        let copies =
            sockets.iter().map(|it| it.as_fd().try_clone_to_owned()).collect::<io::Result<_>>()?;
        if let Some(file) = lock(&self.0.file).take() {
            file.keep();
        }
        Ok(copies)
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(self.local_address()).finish()
    }
}
