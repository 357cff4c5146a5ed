//! Descriptors that the user owns, each with a handler of its own.
//!
//! A descriptor is removed from the selector before it is closed or given back.

mod drain;
mod raw;
mod signals;

use std::any::Any;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::panic::Location;
use std::rc::Rc;

use self::drain::AtShutdown;
pub use self::raw::RawWatch;
pub use self::signals::SignalWatch;
use super::context::Context;
use super::tasks::Origin;
use crate::current::LoopId;
use crate::error::{Describe, Error, Rejected, invalid};
use crate::sys::{self, Interest, Ready, Selector, Trigger};
use crate::table::{Key, Table, impl_id_traits};

/// The tag of this table in a selector token.
pub(super) const TAG: u32 = 0;

/// Names a watched descriptor of type `T` on its loop.
pub struct WatchId<T: ?Sized> {
    owner: LoopId,
    key: Key,
    source: PhantomData<fn(&T)>,
}

impl_id_traits!(WatchId);

/// What a descriptor's handler wants next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Next {
    /// Nothing changes. A one-shot stays disarmed.
    Keep,
    /// Watch for this instead. That also arms a one-shot again.
    Watch(Interest),
    /// Stop watching, and drop the descriptor and the handler.
    Close,
}

trait AnyFd: Any {
    fn fd(&self) -> BorrowedFd<'_>;
}

impl<T: AsFd + Any> AnyFd for T {
    fn fd(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}

/// The user's handler, under the loop's guard. It returns nothing for [`Next::Keep`], which is the usual answer.
type SourceHandler<S> = dyn FnMut(Ready, &mut Context<S>, &mut S) -> Option<io::Result<Next>>;

struct Source<S: 'static> {
    /// Lifted out while it runs.
    handler: Option<Box<SourceHandler<S>>>,
    /// The handler holds the only other reference.
    fd: Rc<dyn AnyFd>,
    origin: Origin,
    interest: Interest,
    trigger: Trigger,
    /// False for a one-shot that has fired.
    armed: bool,
    at_shutdown: AtShutdown<S>,
}

pub(super) struct Watches<S: 'static> {
    sources: Table<Source<S>>,
    /// How many of them a graceful shutdown waits for.
    awaited: usize,
    /// The one whose handler ran last, and is running if it is lifted out.
    last_called: Option<Key>,
}

impl<S> Watches<S> {
    pub(super) fn new() -> Self {
        Watches { sources: Table::default(), awaited: 0, last_called: None }
    }

    pub(super) fn shrink(&mut self) {
        self.sources.shrink();
    }
}

impl<S> Context<S> {
    /// Takes a descriptor, and calls `handler` whenever it is ready in a direction of `interest`.
    ///
    /// The descriptor should be non-blocking. It is only lent to the handler, which therefore cannot
    /// close it while it is registered; the standard sockets and pipes read and write through `&`.
    /// A handler that panics, or fails with anything but `WouldBlock` or `Interrupted`, is logged
    /// and closed; those two arm a one-shot again. A shutdown waits for it only after
    /// [`drain_with`](Self::drain_with).
    ///
    /// Watching the same descriptor number from inside its handler replaces that watch.
    ///
    /// # Errors
    ///
    /// Hands the descriptor back if it is a regular file, is watched already, or the kernel refuses.
    ///
    /// ```
    /// use std::io::{Read, Write};
    /// use std::os::unix::net::UnixStream;
    /// use netloop::{EventLoop, Interest, Next, Trigger};
    ///
    /// let (ours, mut theirs) = UnixStream::pair()?;
    /// ours.set_nonblocking(true)?;
    /// let mut event_loop = EventLoop::new(0)?;
    /// event_loop.watch(ours, Interest::READ, Trigger::Level, |mut stream, _, _, total| {
    ///     let count = stream.read(&mut [0; 1024])?;
    ///     *total += count;
    ///     Ok(if count == 0 { Next::Close } else { Next::Keep })
    /// })?;
    /// theirs.write_all(b"hello")?;
    /// event_loop.turn(None)?;
    /// assert_eq!(*event_loop.state(), 5);
    /// # std::io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn watch<T: AsFd + 'static>(
        &mut self,
        source: T,
        interest: Interest,
        trigger: Trigger,
        handler: impl FnMut(&T, Ready, &mut Context<S>, &mut S) -> io::Result<Next> + 'static,
    ) -> Result<WatchId<T>, Rejected<T>> {
        self.retire_running_watch_of(source.as_fd());
        self.add_source(source, interest, trigger, handler)
    }

    /// The running handler may have closed its descriptor behind the loop's back, and been given the
    /// number again. Removing the old registration later would remove the new one.
    fn retire_running_watch_of(&mut self, fd: BorrowedFd<'_>) {
        let is_replaced = |key: &Key| {
            self.watches.sources.get(*key).is_some_and(|source| {
                source.handler.is_none() && (*source.fd).fd().as_raw_fd() == fd.as_raw_fd()
            })
        };
        if let Some(key) = self.watches.last_called.filter(is_replaced) {
            self.close_source(key);
        }
    }

    #[track_caller]
    fn add_source<T: AnyFd>(
        &mut self,
        source: T,
        interest: Interest,
        trigger: Trigger,
        mut handler: impl FnMut(&T, Ready, &mut Context<S>, &mut S) -> io::Result<Next> + 'static,
    ) -> Result<WatchId<T>, Rejected<T>> {
        let (fd, token) = (source.fd(), self.watches.sources.next_key().token(TAG));
        let registered = self
            .check_open()
            .and_then(|()| sys::check_pollable(fd))
            .and_then(|()| self.poller.selector_mut().register(fd, token, interest, trigger))
            .describe("watch a descriptor");
        if let Err(error) = registered {
            return Err(Rejected::new(error, source));
        }
        let fd = Rc::new(source);
        let (lent, origin) = (Rc::clone(&fd), Location::caller());
        // The guard is inside the box, where the compiler can merge it with the handler.
        let guarded = move |ready, cx: &mut Context<S>, state: &mut S| match cx
            .guard(origin, |cx| handler(&lent, ready, cx, state))
        {
            Ok(Ok(Next::Keep)) => None,
            outcome => Some(outcome.unwrap_or(Ok(Next::Close))),
        };
        let key = self.watches.sources.insert(Source {
            handler: Some(Box::new(guarded)),
            fd,
            origin,
            interest,
            trigger,
            armed: true,
            at_shutdown: AtShutdown::Stays,
        });
        Ok(WatchId { owner: self.loop_id(), key, source: PhantomData })
    }

    /// Changes what a descriptor is watched for, keeping its trigger. That also arms a one-shot
    /// again.
    pub fn set_interest<T>(&mut self, id: WatchId<T>, interest: Interest) -> io::Result<()> {
        self.check_owner(id.owner)?;
        self.rewatch(id.key, interest)
    }

    /// Lends a watched descriptor.
    pub fn watched<T: 'static>(&self, id: WatchId<T>) -> io::Result<&T> {
        self.check_owner(id.owner)?;
        let source = self.watches.sources.get(id.key).ok_or(Error::Closed)?;
        Ok((&*source.fd as &dyn Any).downcast_ref().ok_or(Error::Closed)?)
    }

    /// Stops watching a descriptor, drops its handler, and gives it back.
    ///
    /// # Errors
    ///
    /// The id is stale or foreign, or the descriptor is lent to its running handler. From there,
    /// call [`close_watch`](Self::close_watch), or this in a task.
    pub fn unwatch<T: 'static>(&mut self, id: WatchId<T>) -> io::Result<T> {
        self.watched(id)?;
        if self.watches.sources.get(id.key).is_some_and(|source| source.handler.is_none()) {
            return Err(invalid("a descriptor cannot be taken back from inside its own handler"));
        }
        let fd: Rc<dyn Any> = self.remove_source(id.key).ok_or(Error::Closed)?;
        Ok(fd.downcast().ok().and_then(Rc::into_inner).ok_or(Error::Closed)?)
    }

    /// Stops watching a descriptor at once, and drops it and its handler. From inside that handler they
    /// are dropped when it returns, and what it returns is ignored.
    ///
    /// # Errors
    ///
    /// The id is stale or foreign.
    pub fn close_watch<T>(&mut self, id: WatchId<T>) -> io::Result<()> {
        self.check_owner(id.owner)?;
        self.watches.sources.get(id.key).ok_or(Error::Closed)?;
        self.close_source(id.key);
        Ok(())
    }

    fn rewatch(&mut self, key: Key, interest: Interest) -> io::Result<()> {
        let source = self.watches.sources.get_mut(key).ok_or(Error::Closed)?;
        if source.interest != interest || source.trigger != Trigger::Level {
            self.poller.selector_mut().reregister(
                (*source.fd).fd(),
                key.token(TAG),
                interest,
                source.trigger,
            )?;
            (source.interest, source.armed) = (interest, true);
        }
        Ok(())
    }

    fn remove_source(&mut self, key: Key) -> Option<Rc<dyn AnyFd>> {
        let Source { handler, fd, at_shutdown, .. } = self.watches.sources.remove(key)?;
        self.watches.awaited -= usize::from(at_shutdown.is_awaited());
        if let Err(error) = self.poller.selector_mut().deregister((*fd).fd()) {
            self.distrust_selector(&error);
        }
        self.discard(handler);
        self.discard(at_shutdown);
        Some(fd)
    }

    fn close_source(&mut self, key: Key) {
        let fd = self.remove_source(key);
        self.discard(fd);
    }

    #[cold]
    pub(super) fn fail_source(&mut self, key: Key, error: &io::Error) {
        if let Some(source) = self.watches.sources.get(key) {
            log::warn!("closing the descriptor watched at {}: {error}", source.origin);
            self.close_source(key);
        }
    }

    #[inline(always)]
    pub(super) fn dispatch_source(&mut self, key: Key, ready: Ready, state: &mut S) {
        let Some(source) = self.watches.sources.get_mut(key) else { return };
        // An earlier handler in this batch may have changed the interest.
        let ready = ready.for_interest(source.interest);
        if ready.is_empty() || !source.armed {
            return;
        }
        let Some(mut handler) = source.handler.take() else { return };
        source.armed = source.trigger != Trigger::OneShot;
        self.watches.last_called = Some(key);
        let change = handler(ready, self, state);
        match self.watches.sources.get_mut(key) {
            // The slot is empty, so nothing is forgotten, and no code is needed to drop it.
            Some(source) => std::mem::forget(source.handler.replace(handler)),
            None => self.discard(handler),
        }
        if let Some(change) = change {
            self.change_source(key, change);
        }
    }

    #[inline(never)]
    fn change_source(&mut self, key: Key, change: io::Result<Next>) {
        let outcome = match change {
            Ok(Next::Keep) => Ok(()),
            Ok(Next::Watch(interest)) => self.rewatch(key, interest),
            Ok(Next::Close) => return self.close_source(key),
            Err(error) if is_try_again(&error) => match self.watches.sources.get(key) {
                Some(source) if !source.armed => self.rewatch(key, source.interest),
                _ => Ok(()),
            },
            Err(error) => Err(error),
        };
        if let Err(error) = outcome {
            self.fail_source(key, &error);
        }
    }

    pub(super) fn register_sources(&self, selector: &mut dyn Selector) -> io::Result<()> {
        self.watches.sources.iter().try_for_each(|(key, source)| {
            let interest = if source.armed { source.interest } else { Interest::empty() };
            selector.register((*source.fd).fd(), key.token(TAG), interest, source.trigger)
        })
    }
}

/// Readiness can be spurious, so a handler's `?` on a read must not close a sound descriptor.
fn is_try_again(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
