//! What user code can do to a stream channel on its own loop.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{fmt, io};

use super::handler::{Encode, Handler, wrong_handler};
use super::io::Writer;
use super::options::ChannelOptions;
use super::state::{Call, Deadline, Hold};
use super::{Conn, Entry};
use crate::current::LoopId;
use crate::error::{Error, invalid};
use crate::event_loop::Context;
use crate::pipeline::{CloseReason, Event, Layer, Pipeline};
use crate::table::{Key, impl_id_traits};
use crate::wire::{Address, Output};

/// Names a stream channel whose outbound message is `M`, on its loop.
///
/// A stale or foreign id gives an error; it never reaches another connection.
pub struct ChannelId<M: ?Sized = [u8]> {
    owner: LoopId,
    pub(crate) key: Key,
    message: PhantomData<fn(&M)>,
}

impl_id_traits!(ChannelId);

impl<M: ?Sized> ChannelId<M> {
    pub(crate) fn new(owner: LoopId, key: Key) -> ChannelId<M> {
        ChannelId { owner, key, message: PhantomData }
    }

    pub(crate) fn owner(self) -> LoopId {
        self.owner
    }

    /// The same id, whatever its message.
    pub(crate) fn untyped(self) -> ChannelId {
        ChannelId::new(self.owner, self.key)
    }
}

impl<S> Context<S> {
    /// Lends a channel of this loop, to write to it, pause it or close it.
    ///
    /// # Errors
    ///
    /// It has closed or moved, belongs to another loop, or has been upgraded to another message type.
    #[inline]
    pub fn channel<M: ?Sized + 'static>(
        &mut self,
        id: ChannelId<M>,
    ) -> io::Result<Channel<'_, M, S>> {
        self.check_owner(id.owner)?;
        let entry = self.entry(id.key).filter(|it| it.state().life.is_live());
        let encode = entry.ok_or(Error::Closed)?.conn.pipeline.encode()?;
        Ok(Channel::new(self, id.key, encode))
    }

    #[inline]
    pub(super) fn channel_by_key<M: ?Sized + 'static>(
        &mut self,
        key: Key,
    ) -> io::Result<Channel<'_, M, S>> {
        let encode = self.entry(key).ok_or(Error::Closed)?.conn.pipeline.encode()?;
        Ok(Channel::new(self, key, encode))
    }

    #[inline]
    pub(super) fn live_key<M: ?Sized>(&mut self, id: ChannelId<M>) -> io::Result<Key> {
        self.check_owner(id.owner)?;
        match self.streams().table.get(id.key) {
            Some(conn) if conn.stream.state.life.is_live() => Ok(id.key),
            _ => Err(Error::Closed.into()),
        }
    }
}

/// A stream channel whose outbound message is `M`, lent by a loop whose state is `S`.
///
/// A handler is given its own; [`Context::channel`] lends any other. It dereferences to the loop's
/// [`Context`]. A call through that cannot borrow the channel in its arguments too, so take the id
/// first: `let me = ch.id(); ch.relay(me, upstream)`.
pub struct Channel<'a, M: ?Sized = [u8], S: 'static = ()> {
    pub(super) cx: &'a mut Context<S>,
    pub(super) key: Key,
    encode: Encode<M>,
}

/// Only `on_close` removes a channel, and that cannot run while this borrows the loop.
const STILL_THERE: &str = "a lent channel is in its loop's table";

impl<'a, M: ?Sized, S> Channel<'a, M, S> {
    #[inline]
    pub(super) fn new(cx: &'a mut Context<S>, key: Key, encode: Encode<M>) -> Self {
        Channel { cx, key, encode }
    }

    #[inline]
    pub(super) fn own(&mut self) -> Entry<'_, S> {
        self.cx.entry(self.key).expect(STILL_THERE)
    }

    #[inline]
    pub(super) fn conn(&self) -> &Conn<S> {
        self.cx
            .existing_channels()
            .and_then(|it| it.streams.table.get(self.key))
            .expect(STILL_THERE)
    }

    pub(super) fn encoder(&self) -> Encode<M> {
        self.encode
    }

    /// Returns the id by which any code on this loop can reach the channel.
    #[inline]
    pub fn id(&self) -> ChannelId<M> {
        ChannelId::new(self.cx.loop_id(), self.key)
    }

    /// Encodes a message into the output, which is sent at the end of the turn; on a busy loop, within
    /// a few turns. A large write to an empty queue may be sent at once.
    ///
    /// # Errors
    ///
    /// The codec refuses it, the output is over its [cap](ChannelOptions::max_output) or has been
    /// ended, or the socket has failed. Nothing of the message is queued.
    #[inline]
    pub fn write(&mut self, message: &M) -> io::Result<()> {
        let encode = self.encode;
        self.cx.write_to(self.key, Writer::Handler, |pipeline, output| {
            encode(pipeline, message, output)
        })
    }

    /// [`write`](Self::write) for broadcasts: a reader that is too slow for the
    /// [cap](ChannelOptions::max_output) is reset, with [`Error::OutputFull`] as its reason, so it
    /// never sees a gap. One that is closing is left to finish. Returns whether it was queued.
    ///
    /// # Errors
    ///
    /// Only the codec's refusal of the message, which is the writer's fault and not the reader's.
    #[inline]
    pub fn write_or_abort(&mut self, message: &M) -> io::Result<bool> {
        let Err(error) = self.write(message) else { return Ok(true) };
        match Error::of(&error) {
            Some(Error::OutputFull { .. }) => self.own().cut(CloseReason::Failed(error)),
            _ if self.conn().stream.state.takes_writes() => return Err(error),
            _ => {}
        }
        Ok(false)
    }

    /// Like [`write`](Self::write), but `put` supplies the bytes, and the codec and stages are passed
    /// by. This is the way to send formatted text, shared buffers and files.
    ///
    /// ```
    /// # use std::{fs::File, io::{self, Write}, sync::Arc};
    /// fn send_file(ch: &mut netloop::Channel, file: Arc<File>, len: u64) -> io::Result<()> {
    ///     ch.write_with(|output| {
    ///         write!(output, "{len}\r\n")?;
    ///         output.put_file(file, 0..len);
    ///         Ok(())
    ///     })
    /// }
    /// ```
    #[inline]
    pub fn write_with(
        &mut self,
        put: impl FnOnce(&mut Output<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        self.cx.write_to(self.key, Writer::Handler, |_, output| put(output))
    }

    /// Sends the output now, not at the end of the turn, as far as the kernel and any rate limit allow.
    ///
    /// # Errors
    ///
    /// The channel has closed, or fails during the send.
    pub fn flush(&mut self) -> io::Result<()> {
        let mut entry = self.own();
        entry.state().permits(Call::Flush)?;
        entry.send_out_of_turn()
    }

    /// [`write`](Self::write), then [`flush`](Self::flush).
    pub fn write_and_flush(&mut self, message: &M) -> io::Result<()> {
        self.write(message).and_then(|()| self.flush())
    }

    /// Asks for [`on_sent`](Handler::on_sent) with `tag`, once all that has been written so far has
    /// reached the kernel. It fails as a write does.
    pub fn mark(&mut self, tag: u64) -> io::Result<()> {
        self.write_with(|output| {
            output.queue().put_mark(tag);
            Ok(())
        })
    }

    /// Returns whether the channel takes writes and its output is within the
    /// [water marks](ChannelOptions::water_marks). A producer stops when it is not, and goes on in
    /// [`on_writability`](Handler::on_writability).
    ///
    /// Stopping also lets the loop's other work run. Within `on_writability`, and in any callback
    /// that has sent a high mark's worth, the channel turns unwritable once the
    /// [slice](crate::LoopOptions::time_slice) is spent.
    #[inline]
    pub fn is_writable(&self) -> bool {
        let (conn, state) = (self.conn(), &self.conn().stream.state);
        state.takes_writes()
            && state.outflow.is_writable()
            && !self.cx.is_out_of_time(self.key, conn)
    }

    /// Returns about how many bytes have been written and have not reached the kernel.
    pub fn queued_output(&self) -> usize {
        self.conn().backlog()
    }

    /// Sends what is queued and then the end of the output. Reading goes on, and the channel closes
    /// when the input has ended too. The end waits for a handshake that is under way.
    pub fn shutdown_output(&mut self) {
        self.cx.end_output(self.key);
    }

    /// Closes gracefully: delivers no more messages, sends what is queued, and waits for the peer to
    /// take it, for as long as the peer [makes progress](ChannelOptions::linger).
    pub fn close(&mut self) {
        self.cx.close_channel(self.key);
    }

    /// Closes at once: queued output is dropped, and a TCP peer sees a reset.
    pub fn abort(&mut self) {
        self.own().cut(CloseReason::Aborted);
    }

    /// Sends what is queued, and then gives the socket back, in [`CloseReason::Detached`].
    ///
    /// # Errors
    ///
    /// The channel is closed, connecting or relayed, or has layers.
    pub fn detach(&mut self) -> io::Result<()> {
        let conn = self.conn();
        conn.stream.state.permits(Call::Detach)?;
        if conn.layers().is_some() {
            return Err(invalid("a channel that has layers cannot be detached"));
        }
        conn.stream.transport.socket()?;
        self.cx.seal_mailbox(self.key);
        // Check again: a write from the mailbox may just have failed the channel.
        self.conn().stream.state.permits(Call::Detach)?;
        self.own().change().detach();
        Ok(())
    }

    /// Has [`on_timer`](Handler::on_timer) called after `delay`, in place of any earlier setting. A
    /// channel has one such timer; for more, [`schedule`](Context::schedule) a task that calls
    /// [`notify`](Self::notify).
    #[inline]
    pub fn set_timer(&mut self, delay: Duration) {
        let mut entry = self.own();
        entry.deadlines().take_due_timer();
        entry.set_deadline_in(Deadline::User, delay);
    }

    /// Undoes [`set_timer`](Self::set_timer). Returns whether the timer was pending.
    pub fn clear_timer(&mut self) -> bool {
        let mut entry = self.own();
        entry.deadlines().take_due_timer() | entry.clear_deadline(Deadline::User)
    }

    /// Gives `event` to the handler's [`on_user_event`](Handler::on_user_event), after this callback
    /// and before the next batch of messages. The rest of a batch that is being delivered
    /// comes first, unless the channel is [paused](Self::pause).
    ///
    /// Such an event cannot leave its thread, so a [move](Self::move_to) waits for it.
    pub fn notify(&mut self, event: impl Any) {
        self.own().notify(Event::User(Box::new(event)));
    }

    /// Returns the channel's options.
    pub fn options(&self) -> ChannelOptions {
        self.conn().stream.options.clone()
    }

    /// Changes the channel's marks, limits, rates and timeouts; the read and idle timeouts start over.
    /// Socket options and layers apply only when a channel is made.
    ///
    /// # Errors
    ///
    /// A setting is out of range. Nothing is changed.
    pub fn set_options(&mut self, options: ChannelOptions) -> io::Result<()> {
        options.check()?;
        let mut entry = self.own();
        let before = std::mem::replace(&mut entry.conn.stream.options, options);
        entry.restart(Deadline::Read);
        entry.restart(Deadline::Idle);
        entry.restart(Deadline::WriteIdle);
        entry.update_pacers();
        entry.update_window_hold();
        entry.clear_deadline(Deadline::Write);
        if before.0.max_frame != entry.conn.stream.options.0.max_frame {
            // A batch that is being decoded uses the old limit, so interrupt it.
            entry.set_hold(Hold::Reroute, true);
        }
        let was_held = entry.state().inflow.is_held_by(Hold::OwnOutput);
        entry.set_hold(Hold::OwnOutput, was_held && entry.pauses_on_full_replies());
        Ok(())
    }

    /// Adds a layer above any others, as STARTTLS does. What has been written so far goes out without it.
    /// Input that has not been decoded goes through it, so plaintext is never mistaken for protected input.
    ///
    /// # Errors
    ///
    /// The channel takes no writes or has replies reserved; or the layer cannot start, which fails the channel.
    pub fn add_layer(&mut self, layer: impl Layer) -> io::Result<()> {
        self.add_boxed_layer(Box::new(layer))
    }

    pub(super) fn add_boxed_layer(&mut self, layer: Box<dyn Layer>) -> io::Result<()> {
        self.cx.empty_mailbox(self.key);
        let mut entry = self.own();
        entry.state().permits(Call::AddLayer)?;
        entry.add_layer(layer)
    }

    /// Returns the topmost layer of type `L`.
    pub fn layer<L: Layer>(&self) -> Option<&L> {
        self.conn().layers()?.find()
    }

    /// Returns the channel's codec with its stages, if that is a `P`.
    pub fn codec_mut<P: Pipeline>(&mut self) -> Option<&mut P> {
        self.own().conn.pipeline.value.get_mut()
    }

    /// Returns the channel's handler.
    ///
    /// # Errors
    ///
    /// It is not an `H`, or it is the one whose callback is running, which has it as `self`.
    pub fn handler_mut<H: Handler<S>>(&mut self) -> io::Result<&mut H> {
        let running = || invalid("the channel's handler is the one that is running: use `self`");
        let handler: &mut dyn Any = self.own().conn.handler.as_deref_mut().ok_or_else(running)?;
        handler.downcast_mut().ok_or_else(wrong_handler::<H>)
    }

    /// Returns the peer's address; while connecting, the address that was asked for.
    pub fn peer_address(&self) -> &Address {
        &self.conn().stream.peer
    }

    /// Returns our end's address.
    pub fn local_address(&self) -> io::Result<Address> {
        Ok(Address::from_raw(&self.conn().stream.transport.socket()?.local_addr()?))
    }

    /// Lends the socket, for options that [`ChannelOptions`] does not have. Do not read from it, take
    /// its pending error, or change how it is read: for the kernel's TLS, [`detach`](Self::detach) it
    /// and register it again.
    ///
    /// # Errors
    ///
    /// The channel has no socket yet, or has closed it.
    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.conn().stream.transport.socket()?.as_fd())
    }
}

impl<M: ?Sized, S> Deref for Channel<'_, M, S> {
    type Target = Context<S>;

    #[inline]
    fn deref(&self) -> &Context<S> {
        self.cx
    }
}

impl<M: ?Sized, S> DerefMut for Channel<'_, M, S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Context<S> {
        self.cx
    }
}

impl<M: ?Sized, S> fmt::Debug for Channel<'_, M, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel")
            .field("id", &self.id())
            .field("peer", self.peer_address())
            .finish()
    }
}
