//! Moving a live channel to another loop, with its buffers, layers, deadlines and handles.

use std::any::Any;
use std::io;

use super::handler::AnyPipeline;
use super::holds::wrong_handler;
use super::notices::Notice;
use super::state::{Conn, Extras, Flags, Link, Luggage, Parts, Stream};
use super::{Channel, Handler};
use crate::error::{Error, invalid};
use crate::event_loop::{Context, LoopHandle};
use crate::pipeline::Event;
use crate::table::Key;

type Packed<S> = Box<dyn FnOnce() -> Parts<S> + Send>;

/// Remembers, from when the types were known, that the handler and pipeline can cross threads.
pub(super) struct Departure<S: 'static> {
    target: LoopHandle<S>,
    fits: fn(&Conn<S>) -> io::Result<()>,
    pack: fn(Parts<S>) -> Option<Packed<S>>,
}

impl<M: ?Sized, S> Channel<'_, M, S> {
    /// Moves the channel to another loop, as soon as no event is waiting for it here. `handler` is
    /// the channel's own, and only shows the compiler that it is `Send`; any other type fails the
    /// channel.
    ///
    /// No message is delivered until [`on_moved`](Handler::on_moved) has run on the other loop.
    /// Buffered input and output, layers, timers and handles go along. The id goes stale and links
    /// end. If the channel closes first, it does so here.
    ///
    /// # Errors
    ///
    /// The channel is closed, connecting, relayed, moving, or waiting for an offloaded job.
    ///
    /// ```compile_fail,E0277
    /// use netloop::{Channel, Handler, codec::Raw};
    ///
    /// struct Local(std::rc::Rc<()>);
    ///
    /// impl Handler for Local {
    ///     type Codec = Raw;
    ///
    ///     fn on_read(&mut self, ch: &mut Channel, _: &mut (), _: &[u8]) -> std::io::Result<()> {
    ///         let target = ch.loop_handle().clone();
    ///         ch.move_to(&target, self)
    ///     }
    /// }
    /// ```
    pub fn move_to<H>(&mut self, target: &LoopHandle<S>, handler: &H) -> io::Result<()>
    where
        H: Handler<S, Codec: Send> + Send,
    {
        _ = handler;
        let mut entry = self.own();
        if !entry.takes_events() {
            return Err(Error::Closed.into());
        }
        if entry.conn.stream.link != Link::Up
            || entry.has(Flags::MOVING | Flags::OFFLOADING)
            || entry.conn.relays_to().is_some()
        {
            return Err(invalid("a connecting, relayed, moving or offloading channel cannot move"));
        }
        entry.set(Flags::MOVING, true);
        let departure =
            Departure { target: target.clone(), fits: fits::<H, S>, pack: pack::<H, S> };
        entry.notify(Notice::Move(departure));
        Ok(())
    }
}

fn fits<H: Handler<S>, S: 'static>(conn: &Conn<S>) -> io::Result<()> {
    let is_same = conn.handler.as_deref().is_some_and(|handler| (handler as &dyn Any).is::<H>());
    let is_staying = conn.extras.as_ref().is_none_or(|extras| extras.upgrade.is_none());
    if is_same && is_staying { Ok(()) } else { Err(wrong_handler::<H>()) }
}

fn pack<H, S: 'static>((pipeline, handler): Parts<S>) -> Option<Packed<S>>
where
    H: Handler<S, Codec: Send> + Send,
{
    let pipeline = pipeline.value.into_any().downcast::<H::Codec>().ok()?;
    let handler = (handler as Box<dyn Any>).downcast::<H>().ok()?;
    Some(Box::new(move || (AnyPipeline::new(*pipeline), handler as _)))
}

impl<S> Context<S> {
    pub(super) fn depart(&mut self, state: &mut S, key: Key, departure: Departure<S>) {
        let Some(mut entry) = self.entry(key) else { return };
        entry.set(Flags::MOVING, false);
        if !entry.takes_events() {
            return;
        }
        if let Err(error) = (departure.fits)(entry.conn) {
            return self.close_channel(key, Some(error));
        }
        // Lets go of the channels that feed it.
        let was_unwritable = entry.has(Flags::UNWRITABLE);
        entry.set(Flags::UNWRITABLE, false);
        entry.common.queued -= entry.conn.counted;
        self.channels().update_feeders(key);
        self.unwatch_channel(key, false);

        let Some(conn) = self.channels().streams.remove(key) else { return };
        let Conn { mut stream, pipeline, handler, extras, .. } = conn;
        stream.flags.set(Flags::UNWRITABLE, was_unwritable);
        stream.flags.remove(Flags::DIRTY | Flags::HELD | Flags::DRAIN_OWED);
        let luggage = extras.map(|extras| {
            if let Some((alarm, _)) = extras.alarm {
                self.cancel_timer(alarm);
            }
            if let Some(mailbox) = &extras.luggage.mailbox {
                mailbox.set_home(None);
            }
            extras.luggage
        });
        let Some(unpack) = handler.and_then(|handler| (departure.pack)((pipeline, handler))) else {
            return;
        };
        let arrive = move |cx: &mut Context<S>, _: &mut S| cx.arrive(stream, luggage, unpack());
        if let Err(refused) = departure.target.post(arrive) {
            log::debug!("a channel stays on its loop: {refused}");
            refused.item.run(self, state);
        }
    }

    /// Also on a loop that has shut down, so that the handler gets its `on_close`.
    fn arrive(&mut self, stream: Stream, luggage: Option<Luggage<S>>, parts: Parts<S>) {
        let (home, is_serving) = (self.loop_handle().clone(), self.is_serving());
        let mut conn = Conn::new(stream, parts);
        conn.extras = luggage.map(|luggage| Box::new(Extras { luggage, ..Extras::default() }));
        let key = self.channels().streams.insert(conn);
        let Some(mut entry) = self.entry(key) else { return };
        // Until the handler has been told, which releases it.
        entry.hold();
        entry.notify(Event::Moved);
        if !is_serving {
            entry.notify(Event::Drain);
        }
        if let Some(mailbox) = &entry.conn.extras().luggage.mailbox {
            mailbox.set_home(Some((home, key)));
        }
    }
}
