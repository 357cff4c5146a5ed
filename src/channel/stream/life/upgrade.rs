//! Replacing a channel's codec and handler.

use std::any::Any;

use crate::channel::phase::Drain;
use crate::channel::stream::calls::Channel;
use crate::channel::stream::handler::{AnyHandler, AnyPipeline, Handler};
use crate::channel::stream::notices::Notice;
use crate::channel::stream::state::{Call, Hold};
use crate::channel::stream::{Conn, Entry};
use crate::event_loop::Context;
use crate::pipeline::Event;
use crate::table::Key;

impl<M: ?Sized, S> Channel<'_, M, S> {
    /// Replaces the codec and the handler by the end of the turn, as for HTTP turning into WebSocket.
    ///
    /// Until then no message is delivered, and writes use the old codec. The new handler then gets
    /// `on_open`, the bytes that were not yet decoded, and in the end `on_close`; the old one is just
    /// dropped. If the channel is closed, aborted or fails before that, there is no upgrade: the old
    /// handler gets `on_close`, and the new one is dropped.
    ///
    /// The timer, marks, holds and waiting events are the channel's, and so pass to the new handler. A job
    /// that the old handler has offloaded comes back first, as do reserved replies. A move that has not
    /// happened is called off. Ids and handles go on working if the outbound message's type is the same.
    pub fn upgrade<H: Handler<S>>(&mut self, codec: H::Codec, handler: H) {
        let mut entry = self.own();
        let mut parts = Some((AnyPipeline::new(codec), Box::new(handler) as _));
        if entry.state().permits(Call::Upgrade).is_ok() {
            entry.change().call_off_move();
            entry.set_hold(Hold::Upgrade, true);
            entry.notify(Notice::Upgrade);
            std::mem::swap(&mut entry.conn.extras().upgrade, &mut parts);
        }
        if let Some((pipeline, handler)) = parts {
            self.cx.discard(pipeline);
            self.cx.discard(handler);
        }
    }
}

impl<S> Context<S> {
    /// Called between callbacks, so that the new handler has `on_open` before anything can end it.
    #[inline]
    pub(crate) fn upgrade_if_due(&mut self, state: &mut S, key: Key) {
        if self.entry(key).is_some_and(|entry| entry.is_upgrade_due()) {
            self.upgrade_now(state, key);
        }
    }

    fn upgrade_now(&mut self, state: &mut S, key: Key) {
        let upgrade = self.entry(key).and_then(|entry| entry.conn.extras().upgrade.as_ref());
        let Some(message_type) = upgrade.map(|(pipeline, _)| pipeline.message_type()) else {
            return;
        };
        self.retype_mailbox(key, message_type);
        // A handle may just have closed it.
        let Some(mut entry) = self.entry(key).filter(Entry::is_upgrade_due) else { return };
        let Some((pipeline, handler)) = entry.conn.extras().upgrade.take() else { return };
        entry.set_hold(Hold::Upgrade, false);
        entry.set_hold(Hold::Pull, false);
        entry.change().inflow.put_off_decoding();
        // One handler can pass the news of a drain on to the next, but not to or from a future.
        let has_future = handler.serves_futures()
            || entry.conn.handler.as_ref().is_some_and(|it| it.serves_futures());
        if has_future && entry.state().life.drain() == Drain::Told {
            entry.change().life.set_drain(Drain::Answering);
        }
        let old_pipeline = std::mem::replace(&mut entry.conn.pipeline, pipeline);
        let old_handler = entry.conn.handler.replace(handler);
        let is_open_still_to_come = entry.state().inflow.is_held_by(Hold::Open);
        self.discard(old_pipeline);
        self.discard(old_handler);
        if !is_open_still_to_come {
            self.tell(state, key, Event::Open);
        }
    }
}

impl<S> Entry<'_, S> {
    #[inline]
    fn is_upgrade_due(&self) -> bool {
        let state = self.state();
        state.inflow.is_held_by(Hold::Upgrade)
            && state.life.is_open()
            && !state.outflow.owes_replies()
            && !self.conn.has_job_for_old_handler()
    }
}

impl<S> Conn<S> {
    fn has_job_for_old_handler(&self) -> bool {
        let Some(extras) = &self.extras else { return false };
        let (Some(job), Some((_, new))) = (&extras.job, &extras.upgrade) else { return false };
        let is_for = |handler: &dyn AnyHandler<S>| (handler as &dyn Any).type_id() == job.handler;
        self.handler.as_deref().is_some_and(is_for) && !is_for(&**new)
    }
}
