//! Ways in which a channel stops reading until something else has caught up: a linked channel, an
//! offloaded job, another loop.

use std::io;

use super::handler::own_channel;
use super::notices::Notice;
use super::state::Flags;
use super::{Channel, ChannelId, Channels, Entry, Handler, Out};
use crate::error::{Error, Rejected, invalid};
use crate::event_loop::{Admission, Context, LoopHandle, Task};
use crate::table::Key;

/// Messages that may wait at another loop before a channel that sends more is held.
const UNHELD_MESSAGES: usize = 1024;

impl<S> Entry<'_, S> {
    pub(super) fn hold(&mut self) {
        self.conn.extras().holds += 1;
        self.set(Flags::HELD, true);
    }

    pub(super) fn release(&mut self) {
        let holds = &mut self.conn.extras().holds;
        *holds = holds.saturating_sub(1);
        let is_held = *holds > 0;
        self.set(Flags::HELD, is_held);
    }
}

impl<S> Channels<S> {
    /// Holds or releases the channels that feed this one, if its writability has changed.
    #[inline]
    pub(super) fn update_feeders(&mut self, key: Key) {
        let Some(conn) = self.streams.get_mut(key) else { return };
        let must_hold = conn.stream.flags.contains(Flags::UNWRITABLE) && conn.stream.is_live();
        if must_hold != conn.stream.flags.contains(Flags::HOLDS_FEEDERS) {
            conn.stream.flags.toggle(Flags::HOLDS_FEEDERS);
            let mut feeders = std::mem::take(&mut conn.extras().feeders);
            feeders.retain(|&feeder| self.set_held(feeder, must_hold));
            if let Some(conn) = self.streams.get_mut(key) {
                conn.extras().feeders = feeders;
            }
        }
    }

    /// Adds or removes one hold. Returns whether the channel exists.
    fn set_held(&mut self, key: Key, is_held: bool) -> bool {
        let Some(mut entry) = self.entry(key) else { return false };
        if is_held {
            entry.hold()
        } else {
            entry.release()
        }
        true
    }

    pub(super) fn link(&mut self, source: Key, sink: Key) {
        let Some(conn) = self.streams.get_mut(sink) else { return };
        let is_holding = conn.stream.flags.contains(Flags::HOLDS_FEEDERS);
        let mut feeders = std::mem::take(&mut conn.extras().feeders);
        if feeders.len() == feeders.capacity() {
            // A long-lived sink must not collect the keys of sources that have closed.
            feeders.retain(|&feeder| self.streams.get(feeder).is_some());
            feeders.reserve(feeders.len());
        }
        feeders.push(source);
        if let Some(conn) = self.streams.get_mut(sink) {
            conn.extras().feeders = feeders;
        }
        if is_holding {
            self.set_held(source, true);
        }
        self.update_feeders(sink);
    }
}

impl<S> Context<S> {
    /// Stops `source` reading, between frames, whenever `sink` is unwritable: for a channel whose
    /// messages are written to another. Link both ways for a two-way flow.
    ///
    /// The link lasts until [`unlink`](Self::unlink), or until either closes or moves.
    ///
    /// # Errors
    ///
    /// Either id is stale or foreign.
    pub fn link<A: ?Sized, B: ?Sized>(
        &mut self,
        source: ChannelId<A>,
        sink: ChannelId<B>,
    ) -> io::Result<()> {
        let (source, sink) = (self.live_key(source)?, self.live_key(sink)?);
        self.channels().link(source, sink);
        Ok(())
    }

    /// Undoes one [`link`](Self::link). Returns whether there was one.
    pub fn unlink<A: ?Sized, B: ?Sized>(
        &mut self,
        source: ChannelId<A>,
        sink: ChannelId<B>,
    ) -> bool {
        let (Ok(source), Ok(sink)) = (self.live_key(source), self.live_key(sink)) else {
            return false;
        };
        let Some(entry) = self.entry(sink) else { return false };
        let is_holding = entry.has(Flags::HOLDS_FEEDERS);
        let feeders = &mut entry.conn.extras().feeders;
        let Some(position) = feeders.iter().rposition(|&feeder| feeder == source) else {
            return false;
        };
        feeders.swap_remove(position);
        if is_holding {
            self.channels().set_held(source, false);
        }
        true
    }
}

/// Releases a hold when it is dropped, on whichever thread.
struct Hold<S: 'static> {
    home: LoopHandle<S>,
    key: Key,
}

impl<S> Drop for Hold<S> {
    fn drop(&mut self) {
        let key = self.key;
        _ = self.home.post(move |cx, _| _ = cx.channels().set_held(key, false));
    }
}

impl<M: ?Sized, S> Channel<'_, M, S> {
    /// Runs `job`, which may block, on the offload pool, and then `done` with the handler and the
    /// result. No message is delivered meanwhile, so replies keep the order of their requests.
    ///
    /// A full pool never refuses such a job: the channel just waits longer. If the job panics, or
    /// the handler is not an `H` by then, the channel fails. If it closes first, `done` does not run.
    ///
    /// # Errors
    ///
    /// The channel is closed or is waiting for another job, or the pool cannot start a thread.
    ///
    /// ```
    /// use std::io;
    /// use netloop::{Channel, Handler, codec::Lines};
    ///
    /// struct Sizes;
    ///
    /// impl Handler for Sizes {
    ///     type Codec = Lines;
    ///
    ///     fn on_read(&mut self, ch: &mut Channel, _: &mut (), name: &[u8]) -> io::Result<()> {
    ///         let name = String::from_utf8_lossy(name).into_owned();
    ///         ch.offload_in_order(
    ///             move || std::fs::metadata(name),
    ///             |_: &mut Self, ch, _, found| ch.write(found?.len().to_string().as_bytes()),
    ///         )
    ///     }
    /// }
    /// ```
    #[track_caller]
    pub fn offload_in_order<H: Handler<S>, R: Send + 'static>(
        &mut self,
        job: impl FnOnce() -> R + Send + 'static,
        done: impl FnOnce(&mut H, &mut Channel<'_, Out<H, S>, S>, &mut S, R) -> io::Result<()> + 'static,
    ) -> io::Result<()> {
        let (key, entry) = (self.key, self.own());
        if !entry.takes_events() {
            return Err(Error::Closed.into());
        }
        if entry.has(Flags::OFFLOADING | Flags::MOVING) {
            return Err(invalid("the channel is moving, or already waiting for an offloaded job"));
        }
        self.cx.offload_as(Admission::Always, job, move |cx, _, result| {
            let Some(mut entry) = cx.entry(key) else { return };
            entry.notify(Notice::Offloaded(Box::new(move |handler, cx, state| {
                let handler = handler.downcast_mut().ok_or_else(wrong_handler::<H>)?;
                done(handler, &mut own_channel::<H, S>(cx, key), state, result?)
            })));
        })?;
        let mut entry = self.own();
        entry.hold();
        entry.set(Flags::OFFLOADING, true);
        Ok(())
    }

    /// Queues `task` on a loop, this one or another, on this channel's account. It is never refused
    /// for lack of room: if that loop is far behind, the channel stops reading until it has caught
    /// up. Tasks sent this way from one loop to another keep their order.
    ///
    /// # Errors
    ///
    /// Hands the task back if that loop has shut down, or its thread cannot start.
    #[track_caller]
    pub fn execute_on<T>(
        &mut self,
        target: &LoopHandle<T>,
        task: impl FnOnce(&mut Context<T>, &mut T) + Send + 'static,
    ) -> Result<(), Rejected<Task<T>>> {
        target.post(task)?;
        if target.posted() > UNHELD_MESSAGES {
            self.own().hold();
            let hold = Hold { home: self.cx.loop_handle().clone(), key: self.key };
            _ = target.post(move |_, _| drop(hold));
        }
        Ok(())
    }
}

pub(super) fn wrong_handler<H>() -> io::Error {
    invalid(format!("the channel's handler is not a {}", std::any::type_name::<H>()))
}
