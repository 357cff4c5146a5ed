//! Output that must wait for reserved replies, and its release as they come.
//!
//! A reply is never refused for room: its place was admitted. One that cannot be written fails the channel,
//! so the peer never sees a gap.

use std::io;

use super::write::Writer;
use crate::channel::stream::handler::AnyPipeline;
use crate::channel::stream::notices::Notice;
use crate::channel::stream::state::{Call, Hold};
use crate::channel::stream::window::{Place, Window};
use crate::channel::stream::{Conn, Entry};
use crate::error::describe;
use crate::event_loop::Context;
use crate::sys::AnyBox;
use crate::table::Key;
use crate::wire::Output;

impl<S> Conn<S> {
    #[inline]
    pub(crate) fn window(&self) -> Option<&Window> {
        self.extras.as_ref()?.window.as_deref()
    }

    #[inline]
    fn window_mut(&mut self) -> Option<&mut Window> {
        self.extras.as_mut()?.window.as_deref_mut()
    }

    /// Whether it is our own replies that the output waits for, and not the peer.
    pub(crate) fn only_awaits_replies(&self) -> bool {
        self.stream.state.outflow.owes_replies() && self.sendable() == 0
    }
}

impl<S> Context<S> {
    /// `weight` is what the reply counts for if it has to wait.
    #[inline]
    pub(in crate::channel::stream) fn fill_place(
        &mut self,
        key: Key,
        place: Place,
        weight: usize,
        put: impl FnOnce(&mut AnyPipeline, &mut Output<'_>) -> io::Result<()> + 'static,
    ) {
        let Some(mut entry) = self.entry(key).filter(|it| it.state().life.is_live()) else {
            return;
        };
        let Some(window) = entry.conn.window_mut() else { return };
        if !window.take_if_first(place) {
            window.fill(place, Box::new(put), weight);
        } else if let Err(error) = entry.write_reply(put).and_then(|()| entry.write_waiting()) {
            entry.drop_window();
            entry.change().outflow.cut_short();
            return entry.fail(describe("write a reserved reply", error));
        }
        entry.mark_dirty();
        entry.push_back_on_replies();
        if entry.account.is_pressed() {
            self.shed();
        }
    }
}

impl<S> Entry<'_, S> {
    #[inline]
    pub(crate) fn reserve_place(&mut self) -> io::Result<Place> {
        if !self.state().takes_writes() || self.is_moving() {
            self.change().outflow.refuse_write();
            self.state().permits(Call::Reserve)?;
        }
        let most = self.conn.stream.options.0.reply_window;
        // A full window stops `on_read`, but other code can still reserve, so apply the output limits.
        if self.conn.window().is_some_and(|window| window.places() >= most) {
            self.admit_more(1)?;
        }
        let spares = &mut self.common.windows;
        let window = self.conn.extras().window.get_or_insert_with(|| spares.take());
        let (place, is_full) = (window.reserve(), window.places() >= most);
        self.set_hold(Hold::Window, is_full);
        self.change().outflow.owe_replies();
        self.change().outflow.count_write();
        Ok(place)
    }

    #[inline]
    fn write_reply(
        &mut self,
        put: impl FnOnce(&mut AnyPipeline, &mut Output<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let queue = self.conn.stream.output.as_deref();
        let (end, memory) = queue.map(|it| (it.checkpoint(), it.memory())).unwrap_or_default();
        let written = self.guard("a codec", |entry| {
            let mut output =
                Output::new(&mut entry.conn.stream.output, &mut entry.common.outbound, None);
            put(&mut entry.conn.pipeline, &mut output)
        });
        match (&mut self.conn.stream.output, &written) {
            (Some(queue), Ok(())) => queue.note_write(queue.memory() - memory),
            (Some(queue), Err(_)) => queue.roll_back(end),
            (None, _) => {}
        }
        written
    }

    /// Writes all that was waiting for the place which has just been written.
    fn write_waiting(&mut self) -> io::Result<()> {
        while let Some(window) = self.conn.extras.as_mut().and_then(|it| it.window.as_deref_mut())
            && let Some(put) = window.release(&mut Output::new(
                &mut self.conn.stream.output,
                &mut self.common.outbound,
                None,
            ))
        {
            self.write_reply(put)?;
        }
        self.update_window_hold();
        if let Some(window) = self.conn.extras().window.take_if(|it| it.places() == 0) {
            self.common.windows.give(window);
            self.stop_owing();
        }
        Ok(())
    }

    pub(crate) fn update_window_hold(&mut self) {
        let most = self.conn.stream.options.0.reply_window;
        let is_full = self.conn.window().is_some_and(|window| window.places() >= most);
        self.set_hold(Hold::Window, is_full);
    }

    fn stop_owing(&mut self) {
        self.change().pay_off_replies();
        if self.state().inflow.is_held_by(Hold::Upgrade) {
            self.notify(Notice::Upgrade);
        }
    }

    /// Drops the reserved places of output that can never be completed. Replies that come later are
    /// discarded.
    pub(crate) fn drop_window(&mut self) {
        if let Some(window) = self.conn.extras.as_mut().and_then(|it| it.window.take()) {
            self.stop_owing();
            _ = self.guard("a destructor", |_| {
                drop(window);
                Ok(())
            });
        }
    }

    #[inline]
    fn push_back_on_replies(&mut self) {
        if self.conn.backlog() > self.conn.stream.options.0.high_mark {
            _ = self.transmit();
            self.hold_if_replies_are_full();
        }
    }

    /// A write, or a stage's answer, that has places ahead of it.
    #[inline(never)]
    pub(super) fn run_behind_places<R>(
        mut self,
        writer: Writer,
        run: impl FnOnce(&mut AnyBox, &mut Output<'_>) -> io::Result<R>,
    ) -> io::Result<R> {
        let mut written = None;
        let mut output = Output::new(&mut written, &mut self.common.outbound, None);
        let result = run(&mut self.conn.pipeline.value, &mut output)?;
        self.common.outbound.recycle_if_empty(&mut written);
        let Some(written) = written else { return Ok(result) };
        if !self.state().takes_writes() {
            self.change().outflow.refuse_write();
            return Ok(result);
        }
        if writer == Writer::Handler {
            self.admit_more(written.memory())?;
        }
        if let Some(window) = self.conn.window_mut() {
            window.push(written, &mut self.common.outbound);
        }
        self.mark_dirty();
        if self.common.replying == Some(self.key) {
            self.push_back_on_replies();
        } else if self.conn.backlog() > self.conn.stream.options.0.high_mark {
            _ = self.transmit();
        }
        Ok(result)
    }
}
