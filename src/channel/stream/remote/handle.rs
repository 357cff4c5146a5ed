//! The handle by which any thread writes to a channel.

use std::any::Any;
use std::borrow::Borrow;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::mailbox::{Ending, Mailbox};
use crate::channel::stream::calls::{Channel, ChannelId};
use crate::error::Rejected;
use crate::event_loop::LoopHandle;
use crate::promise::{Cancellable, Promise};

impl<M: ?Sized + 'static, S> Channel<'_, M, S> {
    /// Returns a handle by which any thread can write to this channel or close it.
    pub fn channel_handle(&mut self) -> ChannelHandle<M, S> {
        let (home, mut entry) = (self.cx.loop_handle().clone(), self.own());
        let (mailbox, is_live) = (entry.open_mailbox(home), entry.state().life.is_live());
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
    /// A message that is accepted is sent. If its codec refuses it, the channel fails, so the peer
    /// never sees a gap. Until it is encoded, it counts against the cap by its `size_of_val`.
    ///
    /// # Errors
    ///
    /// Hands the message back if the channel is closed, has been upgraded to another message type, or
    /// is over [`max_output`](crate::ChannelOptions::max_output); see [`writable`](Self::writable).
    pub fn write<T: Borrow<M> + Send + 'static>(&self, message: T) -> Result<(), Rejected<T>> {
        self.mailbox.write::<T, M>(message)
    }

    /// Gives `event` to the handler's [`on_user_event`](crate::Handler::on_user_event).
    ///
    /// # Errors
    ///
    /// Hands the event back if the channel is closed, or its loop is too far behind.
    pub fn notify<E: Any + Send>(&self, event: E) -> Result<(), Rejected<E>> {
        self.mailbox.notify(event)
    }

    /// [`Channel::close`], after the writes before it.
    pub fn close(&self) {
        self.mailbox.end(Ending::Close);
    }

    /// [`Channel::abort`].
    pub fn abort(&self) {
        self.mailbox.end(Ending::Abort);
    }

    /// Returns whether the channel takes writes and is under its high water mark, counting the writes
    /// that are on their way to it. If so, the next write is not refused for lack of room.
    pub fn is_writable(&self) -> bool {
        self.mailbox.is_writable()
    }

    /// Returns a promise that resolves once the channel is at its low water mark, or fails when it
    /// closes.
    pub fn writable(&self) -> Promise<()> {
        self.mailbox.writable()
    }

    /// Returns a promise that resolves once the channel has closed. Its handler learns why.
    pub fn closed(&self) -> Promise<()> {
        self.mailbox.closed()
    }

    /// Returns the loop that the channel is on and its id there, unless it is moving or has closed.
    pub fn location(&self) -> Option<(LoopHandle<S>, ChannelId<M>)> {
        let (home, key) = self.mailbox.home()?;
        let id = ChannelId::new(home.id(), key);
        Some((home, id))
    }
}

impl<M: ?Sized + 'static, S> Cancellable for ChannelHandle<M, S> {
    fn cancel(self: Arc<Self>) {
        self.abort();
    }
}

impl<M: ?Sized, S> Clone for ChannelHandle<M, S> {
    fn clone(&self) -> Self {
        ChannelHandle { mailbox: Arc::clone(&self.mailbox), message: PhantomData }
    }
}

/// Handles are equal if they are of one channel.
impl<M: ?Sized, S> PartialEq for ChannelHandle<M, S> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.mailbox, &other.mailbox)
    }
}

impl<M: ?Sized, S> Eq for ChannelHandle<M, S> {}

impl<M: ?Sized, S> std::hash::Hash for ChannelHandle<M, S> {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.mailbox).hash(hasher);
    }
}

impl<M: ?Sized + 'static, S> fmt::Debug for ChannelHandle<M, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChannelHandle").field(&self.location().map(|(_, id)| id)).finish()
    }
}
