//! Using a channel from any thread.
//!
//! Handles share one mailbox with their channel. It keeps their operations in order, also across a
//! move to another loop, and counts waiting writes against the channel's cap.

use std::any::Any;
use std::borrow::Borrow;
use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, mem};

use super::{Channel, ChannelId, ChannelOptions, Entry};
use crate::error::{Error, Rejected, describe};
use crate::event_loop::{Context, LoopHandle};
use crate::pipeline::Event;
use crate::promise::{Latch, Promise, Resolver};
use crate::sync::{Mutex, lock};
use crate::table::Key;

/// Something that a handle has asked of its channel.
trait Operation<S>: Any + Send {
    fn run(self: Box<Self>, cx: &mut Context<S>, key: Key);
}

impl<S: 'static, F: FnOnce(&mut Context<S>, Key) + Send + 'static> Operation<S> for F {
    fn run(self: Box<Self>, cx: &mut Context<S>, key: Key) {
        self(cx, key);
    }
}

/// Consecutive writes of one type, which so share an allocation.
struct Writes<T, M: ?Sized>(Vec<T>, PhantomData<fn(&M)>);

impl<S: 'static, M: ?Sized + 'static, T: Borrow<M> + Send + 'static> Operation<S> for Writes<T, M> {
    fn run(self: Box<Self>, cx: &mut Context<S>, key: Key) {
        let id = ChannelId::<M>::new(cx.loop_id(), key);
        // A channel that has ended already keeps its own reason.
        if cx.live_key(id).is_err() {
            return;
        }
        let write_all = |mut ch: Channel<'_, M, S>| {
            self.0.iter().try_for_each(|message| ch.write(message.borrow()))
        };
        if let Err(error) =
            cx.channel(id).and_then(write_all).or_else(|error| cx.excuse(key, error))
        {
            cx.close_channel(key, Some(describe("write through a handle", error)));
        }
    }
}

/// What an operation counts for, beside its message.
const OPERATION_WEIGHT: usize = 64;

struct State<S: 'static> {
    /// `None` while the channel is between loops, and once it has closed.
    home: Option<(LoopHandle<S>, Key)>,
    operations: Vec<Box<dyn Operation<S>>>,
    /// The weight of the operations that the loop has not finished, and the heaviest of them.
    in_flight: usize,
    heaviest: usize,
    /// As the loop last published them.
    backlog: usize,
    options: ChannelOptions,
    takes_writes: bool,
    is_emptying: bool,
    is_closed: bool,
    awaiting_room: Vec<Resolver<()>>,
}

pub(super) struct Mailbox<S: 'static> {
    state: Mutex<State<S>>,
    closed: Latch<()>,
}

impl<S> State<S> {
    fn queued(&self) -> usize {
        self.backlog.saturating_add(self.in_flight)
    }

    /// Has the loop look into the mailbox.
    fn ring(&self) {
        if let Some((home, key)) = &self.home {
            let key = *key;
            // A loop that refuses is about to close the channel.
            _ = home.post(move |cx, _| cx.empty_mailbox(key));
        }
    }

    fn count(&mut self, weight: usize) {
        self.in_flight += weight;
        self.heaviest = self.heaviest.max(weight);
    }

    fn push(&mut self, operation: impl Operation<S>) {
        self.operations.push(Box::new(operation));
        if self.operations.len() == 1 {
            self.ring();
        }
    }

    fn admit(&self, weight: usize) -> Result<(), Error> {
        let limit = self.options.0.output_limit();
        let load = self.queued().saturating_add(weight).saturating_sub(self.heaviest.max(weight));
        if load > limit { Err(Error::OutputFull { limit }) } else { Ok(()) }
    }
}

impl<S> Mailbox<S> {
    /// Tells the handles how much output is queued.
    pub(super) fn publish(&self, backlog: usize, options: &ChannelOptions) {
        self.update(|state| (state.backlog, state.options) = (backlog, options.clone()));
    }

    fn update(&self, change: impl FnOnce(&mut State<S>)) {
        let mut state = lock(&self.state);
        change(&mut state);
        if state.queued() <= state.options.0.low_mark {
            state.heaviest = 0;
            let (awaiting, is_open) = (mem::take(&mut state.awaiting_room), state.takes_writes);
            drop(state);
            for resolver in awaiting {
                resolver.resolve(if is_open { Ok(()) } else { Err(Error::Closed.into()) });
            }
        }
    }

    pub(super) fn set_home(&self, home: Option<(LoopHandle<S>, Key)>) {
        let mut state = lock(&self.state);
        state.home = home;
        if !state.operations.is_empty() {
            state.ring();
        }
    }

    /// Returns the operations that will never run, which may hold the user's values.
    pub(super) fn close(&self) -> impl Sized + use<S> {
        let mut state = lock(&self.state);
        (state.home, state.takes_writes, state.is_closed) = (None, false, true);
        let (dropped, awaiting) =
            (mem::take(&mut state.operations), mem::take(&mut state.awaiting_room));
        drop(state);
        awaiting.into_iter().for_each(|resolver| resolver.resolve(Err(Error::Closed.into())));
        self.closed.announce(());
        dropped
    }
}

impl<S> Context<S> {
    fn mailbox(&mut self, key: Key) -> Option<Arc<Mailbox<S>>> {
        self.entry(key)?.conn.extras.as_ref()?.luggage.mailbox.clone()
    }

    fn empty_mailbox(&mut self, key: Key) {
        let Some(mailbox) = self.mailbox(key) else { return };
        let (operations, weight) = {
            let mut state = lock(&mailbox.state);
            // An operation that closes the channel comes back here; the rest must not overtake.
            if state.operations.is_empty() || mem::replace(&mut state.is_emptying, true) {
                return;
            }
            (mem::take(&mut state.operations), state.in_flight)
        };
        // These are not the channel's replies, even if its own callback is running.
        let replying = self.channels().common.replying.take();
        for operation in operations {
            _ = self.guard("a channel handle's operation", |cx| operation.run(cx, key));
        }
        self.channels().common.replying = replying;
        let look = |entry: Entry<'_, S>| (entry.conn.backlog(), entry.conn.stream.takes_writes());
        let (backlog, takes_writes) = self.entry(key).map_or((0, false), look);
        mailbox.update(|state| {
            (state.in_flight, state.backlog) = (state.in_flight - weight, backlog);
            // A channel that failed in this turn has no backlog, and must not look writable for it.
            state.takes_writes &= takes_writes;
            state.is_emptying = false;
        });
    }

    /// Refuses further writes through handles, and carries out those that have been accepted.
    pub(super) fn seal_mailbox(&mut self, key: Key) {
        if let Some(mailbox) = self.mailbox(key) {
            lock(&mailbox.state).takes_writes = false;
        }
        self.empty_mailbox(key);
    }
}

impl<M: ?Sized + 'static, S> Channel<'_, M, S> {
    /// Returns a handle by which any thread can write to this channel or close it.
    pub fn channel_handle(&mut self) -> ChannelHandle<M, S> {
        let (home, entry) = (self.cx.loop_handle().clone(), self.own());
        let (stream, backlog) = (&entry.conn.stream, entry.conn.backlog());
        let is_live = stream.is_live();
        let state = State {
            home: Some((home, entry.key)),
            operations: Vec::new(),
            in_flight: 0,
            heaviest: 0,
            backlog,
            options: stream.options.clone(),
            takes_writes: stream.takes_writes(),
            is_emptying: false,
            is_closed: false,
            awaiting_room: Vec::new(),
        };
        let new = || Arc::new(Mailbox { state: Mutex::new(state), closed: Latch::default() });
        let mailbox = Arc::clone(entry.conn.extras().luggage.mailbox.get_or_insert_with(new));
        if !is_live {
            self.cx.discard(mailbox.close());
        }
        ChannelHandle { mailbox, message: PhantomData }
    }
}

/// A channel whose outbound message is `M`, as any thread may use it. Clones are cheap, follow the
/// channel if it moves, and do not keep it open.
///
/// All handles of a channel share one order, in which their calls take effect. A write made on the
/// loop itself goes ahead of those that the loop has not picked up yet. A graceful close, from either
/// side, comes after every write that was accepted.
///
/// ```
/// use std::io::Read;
/// use netloop::{Channel, EventLoopGroup, Handler, codec::Lines};
///
/// struct Deaf;
///
/// impl Handler for Deaf {
///     type Codec = Lines;
///
///     fn on_read(&mut self, _: &mut Channel, _: &mut (), _: &[u8]) -> std::io::Result<()> {
///         Ok(())
///     }
/// }
///
/// let (ours, mut theirs) = std::os::unix::net::UnixStream::pair()?;
/// let group = EventLoopGroup::new()?;
/// let channel = group.register(ours, || (Lines::default(), Deaf)).wait()?;
/// channel.write(b"hello".to_vec())?;
/// channel.close();
/// let mut text = String::new();
/// theirs.read_to_string(&mut text)?;
/// assert_eq!(text, "hello\n");
/// # std::io::Result::Ok(())
/// ```
pub struct ChannelHandle<M: ?Sized = [u8], S: 'static = ()> {
    mailbox: Arc<Mailbox<S>>,
    message: PhantomData<fn(&M)>,
}

impl<M: ?Sized + 'static, S> ChannelHandle<M, S> {
    /// Writes a message, which the loop encodes and flushes. It never waits.
    ///
    /// Until it is encoded, a message counts against the cap by its `size_of_val`. If the loop then
    /// cannot write it, the channel fails, so the peer never sees a gap.
    ///
    /// # Errors
    ///
    /// Hands the message back if the channel is closed, or over
    /// [`max_output`](ChannelOptions::max_output); see [`writable`](Self::writable).
    pub fn write<T: Borrow<M> + Send + 'static>(&self, message: T) -> Result<(), Rejected<T>> {
        let weight = size_of_val(message.borrow()) + OPERATION_WEIGHT;
        let mut state = lock(&self.mailbox.state);
        let admitted = if state.takes_writes { state.admit(weight) } else { Err(Error::Closed) };
        if let Err(cause) = admitted {
            return Err(Rejected::new(cause, message));
        }
        state.count(weight);
        let last = state.operations.last_mut().map(|last| &mut **last as &mut dyn Any);
        match last.and_then(|last| last.downcast_mut::<Writes<T, M>>()) {
            Some(writes) => writes.0.push(message),
            None => state.push(Writes::<T, M>(vec![message], PhantomData)),
        }
        Ok(())
    }

    /// Gives `event` to the handler's [`on_user_event`](super::Handler::on_user_event).
    ///
    /// # Errors
    ///
    /// Hands the event back if the channel is closed, or its loop is too far behind.
    pub fn notify<E: Any + Send>(&self, event: E) -> Result<(), Rejected<E>> {
        let weight = size_of::<E>() + OPERATION_WEIGHT;
        let mut state = lock(&self.mailbox.state);
        if state.is_closed || state.in_flight > state.options.0.max_output {
            let cause = if state.is_closed { Error::Closed } else { Error::QueueFull };
            return Err(Rejected::new(cause, event));
        }
        let notify = move |cx: &mut Context<S>, key: Key| {
            if let Some(mut entry) = cx.entry(key) {
                entry.notify(Event::User(Box::new(event)));
            }
        };
        state.count(weight);
        state.push(notify);
        Ok(())
    }

    /// [`Channel::close`], after the writes before it.
    pub fn close(&self) {
        self.end(|cx, key| cx.close_channel(key, None));
    }

    /// [`Channel::abort`].
    pub fn abort(&self) {
        self.end(Context::abort_channel);
    }

    fn end(&self, operation: fn(&mut Context<S>, Key)) {
        let mut state = lock(&self.mailbox.state);
        if !state.is_closed {
            state.takes_writes = false;
            state.push(operation);
        }
    }

    /// Returns whether the channel takes writes and is under its high water mark, counting the writes
    /// that are on their way to it.
    pub fn is_writable(&self) -> bool {
        let state = lock(&self.mailbox.state);
        state.takes_writes && state.queued() <= state.options.0.high_mark
    }

    /// Returns a promise that resolves once the channel is at its low water mark, or fails when it
    /// closes.
    pub fn writable(&self) -> Promise<()> {
        let mut state = lock(&self.mailbox.state);
        if !state.takes_writes {
            return Promise::resolved(Err(Error::Closed.into()));
        }
        let (promise, resolver) = Promise::new(state.home.as_ref().map(|(home, _)| home.id()));
        if state.queued() <= state.options.0.low_mark {
            resolver.resolve(Ok(()));
        } else {
            state.awaiting_room.retain(Resolver::is_awaited);
            state.awaiting_room.push(resolver);
        }
        promise
    }

    /// Returns a promise that resolves once the channel has closed. Its handler learns why.
    pub fn closed(&self) -> Promise<()> {
        let home = lock(&self.mailbox.state).home.as_ref().map(|(home, _)| home.id());
        self.mailbox.closed.promise(home)
    }

    /// Returns the loop that the channel is on and its id there, unless it is moving or has closed.
    pub fn location(&self) -> Option<(LoopHandle<S>, ChannelId<M>)> {
        let (home, key) = lock(&self.mailbox.state).home.clone()?;
        let id = ChannelId::new(home.id(), key);
        Some((home, id))
    }
}

impl<M: ?Sized, S> Clone for ChannelHandle<M, S> {
    fn clone(&self) -> Self {
        ChannelHandle { mailbox: Arc::clone(&self.mailbox), message: PhantomData }
    }
}

impl<M: ?Sized + 'static, S> fmt::Debug for ChannelHandle<M, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChannelHandle").field(&self.location().map(|(_, id)| id)).finish()
    }
}
