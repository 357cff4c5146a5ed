//! Calls into a channel's handler, and the queue of those that had to wait.

use std::any::Any;
use std::io;

use super::handler::AnyHandler;
use super::io::ReadCause;
use super::state::Hold;
use super::{Conn, Entry};
use crate::channel::lift::with_handler;
use crate::error::Error;
use crate::event_loop::{Context, Worker};
use crate::pipeline::{CloseReason, Event};
use crate::table::Key;

/// Past this many, notices are delivered whatever the time. Nothing else slows those who raise them.
pub(super) const MOST_WAITING_NOTICES: usize = 16_384;

/// Is given the handler, as its own type.
pub(super) type Visit<S> = dyn FnOnce(&mut dyn Any, &mut Context<S>, &mut S) -> io::Result<()>;

pub(super) enum Notice<S: 'static> {
    Event(Event),
    /// A user event that can follow its channel to another thread.
    FromHandle(Box<dyn Any + Send>),
    /// There is something to deliver that no readiness will announce.
    Resume,
    /// The socket was readable while other notices were waiting.
    Readable,
    /// The offloaded job is back.
    Offloaded(Box<Visit<S>>),
    /// Does nothing itself: a pending upgrade is made after any notice, and this ensures that there is one.
    Upgrade,
    Move,
    Drain,
    Closed,
}

impl<S> From<Event> for Notice<S> {
    fn from(event: Event) -> Notice<S> {
        Notice::Event(event)
    }
}

/// Kept in each channel: what is queued for it.
#[derive(Default)]
pub(super) struct QueuedNotices {
    count: u32,
    has_resume: bool,
    has_readable: bool,
}

impl QueuedNotices {
    #[inline]
    pub(super) fn any(&self) -> bool {
        self.count > 0
    }

    pub(super) fn len(&self) -> usize {
        self.count as usize
    }
}

impl<S> Entry<'_, S> {
    pub(super) fn notify(&mut self, notice: impl Into<Notice<S>>) {
        self.conn.notices.count += 1;
        self.common.notices.push_back((self.key, notice.into()));
    }

    pub(super) fn notify_resume(&mut self) {
        if !std::mem::replace(&mut self.conn.notices.has_resume, true) {
            self.notify(Notice::Resume);
        }
    }

    pub(super) fn notify_readable(&mut self) {
        if !std::mem::replace(&mut self.conn.notices.has_readable, true) {
            self.notify(Notice::Readable);
        }
    }

    /// Whether a callback now would overtake nothing.
    pub(super) fn may_be_told_now(&self) -> bool {
        !self.conn.notices.any() && !self.is_in_batch()
    }

    pub(super) fn is_in_batch(&self) -> bool {
        self.state().inflow.is_held_by(Hold::TurnInBatch)
    }

    /// If the channel's batch is over, puts its parked notices back at the front of the queue.
    pub(super) fn release_parked_notices(&mut self) {
        if !self.is_in_batch() {
            let parked = self.common.parked.remove(&self.key).into_iter().flatten();
            parked.rev().for_each(|notice| self.common.notices.push_front((self.key, notice)));
        }
    }

    /// Takes this channel's notices out of the queue, which means going through all of it.
    pub(super) fn take_notices(&mut self) -> Vec<Notice<S>> {
        if !std::mem::take(&mut self.conn.notices).any() {
            return Vec::new();
        }
        let (own, others): (Vec<_>, _) =
            self.common.notices.drain(..).partition(|(key, _)| *key == self.key);
        self.common.notices.extend(others);
        own.into_iter().map(|(_, notice)| notice).collect()
    }
}

impl<S> Context<S> {
    /// Runs `f` with the channel's handler lifted out. Its error or panic fails the channel.
    #[inline(always)]
    pub(super) fn call(
        &mut self,
        state: &mut S,
        key: Key,
        f: impl FnOnce(&mut dyn AnyHandler<S>, &mut Context<S>, &mut S) -> io::Result<()>,
    ) {
        self.call_as(None, state, key, f);
    }

    #[inline(always)]
    fn call_as(
        &mut self,
        replying: Option<Key>,
        state: &mut S,
        key: Key,
        f: impl FnOnce(&mut dyn AnyHandler<S>, &mut Context<S>, &mut S) -> io::Result<()>,
    ) {
        let common = &mut self.streams().common;
        common.replying = replying;
        let began = common.balancer.is_timing().then(|| common.clock.now());
        let outcome = with_handler(
            self,
            #[inline(always)]
            |cx| cx.streams().table.get_mut(key).map(|conn| &mut conn.handler),
            |handler| handler.name(),
            #[inline(always)]
            |handler, cx| {
                if let Err(error) = f(handler, cx, state) {
                    cx.handle_error(handler, state, key, error);
                }
            },
        );
        if let Some(began) = began {
            self.count_work(key, began);
        }
        if let Err(panic) = outcome {
            self.fail_channel(key, panic);
        }
    }

    /// Like [`call`](Self::call), for an `f` whose writes to the channel are replies to its input.
    #[inline(always)]
    pub(super) fn call_for_replies(
        &mut self,
        state: &mut S,
        key: Key,
        f: impl FnOnce(&mut dyn AnyHandler<S>, &mut Context<S>, &mut S) -> io::Result<()>,
    ) {
        self.call_as(Some(key), state, key, f);
        let common = &mut self.streams().common;
        (common.replying, common.undelivered) = (None, 0);
    }

    /// Ignores a handler's error that only repeats a write's failure on broken output. Failing the channel
    /// for it would throw the rest of the input away, and the channel ends with that cause anyway.
    #[cold]
    pub(super) fn excuse(&mut self, key: Key, error: io::Error) -> io::Result<()> {
        let extras = self.entry(key).and_then(|entry| entry.conn.extras.as_ref());
        match extras.and_then(|extras| extras.portable.output_error.as_ref()) {
            Some(cause) if cause.kind() == error.kind() => Ok(()),
            Some(_) if Error::of(&error) == Some(&Error::Closed) => Ok(()),
            _ => Err(error),
        }
    }

    #[cold]
    fn handle_error(
        &mut self,
        handler: &mut dyn AnyHandler<S>,
        state: &mut S,
        key: Key,
        error: io::Error,
    ) {
        // Seal first, so that what `on_error` writes is the last output, and a handle's write is not
        // mistaken for it.
        self.seal_mailbox(key);
        let Some(entry) = self.entry(key) else { return };
        let before = *entry.state();
        if before.life.is_open() {
            handler.error(self, state, key, &error);
        }
        let Some(mut entry) = self.entry(key) else { return };
        if entry.state().outflow.writes() != before.outflow.writes() {
            entry.change().outflow.finish();
        }
        // If the handler closed or aborted in `on_error`, this error is still the reason.
        entry.conn.extras().reason.take_if(|reason| reason.error().is_none());
        entry.fail(error);
    }

    pub(super) fn tell(&mut self, state: &mut S, key: Key, event: Event) {
        let Some(mut entry) = self.entry(key) else { return self.discard(event) };
        if !entry.state().life.is_open() && !matches!(event, Event::Sent(_)) {
            return self.discard(event);
        }
        match event {
            Event::Open => entry.set_hold(Hold::Open, false),
            Event::Handshake => entry.release_handshake(),
            Event::Moved => entry.set_hold(Hold::Move, entry.is_moving()),
            Event::Writability(_) => entry.conn.burst.expect_producer(entry.step),
            Event::Timer if !entry.deadlines().take_due_timer() => return,
            _ => {}
        }
        self.call(state, key, |handler, cx, state| handler.event(cx, state, key, event));
    }

    /// Delivers the notices that are queued now, for a slice. Those that they cause wait for the next
    /// turn.
    pub(in crate::channel) fn deliver_notices(&mut self, state: &mut S) {
        let (mut left, mut may_extend) = (self.streams().common.notices.len(), true);
        let mut slice = self.begin_slice(Worker::Flush);
        let first = left;
        while left > 0 {
            // A move that has been put off is reached in this round.
            if left < first && self.must_yield(&mut slice) && may_extend && self.may_leave_notices()
            {
                break;
            }
            left -= 1;
            let Some((key, notice)) = self.streams().common.notices.pop_front() else { break };
            let Some(entry) = self.entry(key) else {
                self.discard(notice);
                continue;
            };
            if entry.is_in_batch() {
                entry.common.parked.entry(key).or_default().push(notice);
                continue;
            }
            entry.conn.notices.count -= 1;
            entry.conn.notices.has_readable &= !matches!(notice, Notice::Readable);
            entry.conn.notices.has_resume &= !matches!(notice, Notice::Resume);
            self.upgrade_if_due(state, key);
            match notice {
                Notice::Event(event) => self.tell(state, key, event),
                Notice::FromHandle(event) => self.tell(state, key, Event::User(event)),
                Notice::Resume => self.read_channel(state, key, ReadCause::Resumed),
                Notice::Readable => self.read_channel(state, key, ReadCause::Readable),
                Notice::Offloaded(visit) => self.finish_offload(state, key, visit),
                Notice::Upgrade => {}
                // It is reached again in this round: the next turn's tasks could queue more.
                Notice::Move if self.put_off_move(key) => {
                    if std::mem::take(&mut may_extend) {
                        left = self.streams().common.notices.len();
                    }
                }
                Notice::Move => self.depart(state, key),
                Notice::Drain => self.tell_to_drain(state, key),
                Notice::Closed => self.remove_channel(state, key),
            }
            self.upgrade_if_due(state, key);
        }
    }

    fn may_leave_notices(&mut self) -> bool {
        !self.is_ending() && self.streams().common.notices.len() <= MOST_WAITING_NOTICES
    }

    fn remove_channel(&mut self, state: &mut S, key: Key) {
        let reason = self.entry(key).and_then(|entry| entry.conn.extras.as_mut()?.reason.take());
        let reason = reason.unwrap_or(CloseReason::Finished);
        self.count_close(&reason);
        if let Some(kind) = reason.error().and_then(|it| Some(self.entry(key)?.kind_of_failure(it)))
        {
            self.loop_handle().metrics().count_failure(kind);
        }
        self.call(state, key, |handler, cx, state| {
            handler.close(cx, state, key, reason);
            Ok(())
        });
        if let Some(Conn { handler, extras, pipeline, .. }) = self.streams().table.remove(key) {
            // One at a time: a second panic while the first unwinds would abort the process.
            self.discard(handler);
            self.discard(extras);
            self.discard(pipeline);
        }
    }
}
