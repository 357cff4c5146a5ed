//! Passes a ready channel on, and brings a dirty one's socket, interest and timer into line with its
//! state.

use super::state::{Deadline, Hold, InputEnd, InputStage, Setup};
use super::{Conn, Entry};
use crate::channel::STREAM_TAG;
use crate::channel::phase::{Awaits, Phase};
use crate::error::describe;
use crate::event_loop::Context;
use crate::pipeline::{CloseReason, HangUp};
use crate::sys::{Interest, Ready, Selector};
use crate::table::Key;

/// What the selector has been told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Registration {
    None,
    Current(Interest),
    /// Input that was reported may be left in the socket. In edge mode that is not reported again
    /// until the registration is renewed.
    Stale(Interest),
}

impl Registration {
    #[inline]
    pub(super) fn interest(self) -> Option<Interest> {
        match self {
            Registration::None => None,
            Registration::Current(interest) | Registration::Stale(interest) => Some(interest),
        }
    }
}

impl<S> Context<S> {
    #[inline(always)]
    pub(in crate::channel) fn stream_ready(&mut self, state: &mut S, key: Key, ready: Ready) {
        let Some(mut entry) = self.entry(key) else { return };
        let Some(interest) = entry.conn.registration.interest() else { return };
        if !entry.state().life.is_connected() {
            return self.continue_connect(key);
        }
        if ready != Ready::READ && entry.attend_to(ready, interest) {
            return self.end_unanswered(key);
        }
        if !ready.for_interest(interest).contains(Ready::READ) {
            return;
        }
        if entry.is_handshaking() {
            if !entry.state().inflow.awaits_turn() {
                self.wait_for_turn(key, Hold::Turn);
            }
            return self.note_key_put_off();
        }
        // New input must not overtake the handler's queued notices.
        if entry.conn.notices.any() {
            return entry.notify_readable();
        }
        let before = entry.before_read();
        self.read_for_replies(state, key, before);
    }

    #[inline]
    pub(in crate::channel) fn end_streams_turn(&mut self) {
        while let Some((culprit, panic)) = self.streams().common.panics.pop() {
            self.report_panic(&culprit, panic);
        }
        let (now, streams) = (self.turn_began(), self.streams());
        let common = &mut streams.common;
        common.turn = common.turn.wrapping_add(1);
        let has_waiting = !common.unfinished_sends.is_empty() || common.producers.work_count() > 0;
        if has_waiting || common.balancer.is_review_due(now) || !streams.draining_sinks.is_empty() {
            self.queue_unfinished_sends();
            self.queue_stopped_producers();
            self.review_load_if_due();
            self.wake_draining_sinks();
        }
    }

    pub(super) fn settle_next(&mut self) {
        let Some(key) = self.streams().common.dirty.pop() else { return };
        let may_tell_of_drain = self.may_tell_of_drain();
        let Some((mut entry, selector)) = self.entry_and_selector(key) else { return };
        if entry.state().life.is_live() {
            entry.advance(selector, may_tell_of_drain);
        }
        entry.conn.dirty.clear();
        if cfg!(debug_assertions) {
            entry.conn.check_invariants();
        }
        match entry.state().life.phase() {
            Phase::Ended => self.tear_down(key),
            Phase::Open | Phase::Closing if entry.conn.extras.is_some() => self.settle_extras(key),
            _ => {}
        }
    }

    fn settle_extras(&mut self, key: Key) {
        self.update_sources(key);
        self.update_alarm(key);
        self.end_relay_if_closing(key);
        let Some(entry) = self.entry(key) else { return };
        entry.publish();
        let (state, extras) = (*entry.state(), entry.conn.extras());
        let is_ready = state.life.setup() == Setup::Established && !state.outflow.is_broken();
        let is_ready = is_ready && extras.reason.is_none();
        if let Some(on_ready) = extras.portable.on_ready.take_if(|_| is_ready) {
            on_ready(Ok(()));
        }
    }
}

impl<S> Entry<'_, S> {
    /// Deals with all of `ready` but new input. Returns whether the peer is gone with all its input
    /// delivered, and no error to show for it, as a Unix peer that has closed is.
    fn attend_to(&mut self, ready: Ready, interest: Interest) -> bool {
        if ready.contains(Ready::READ | Ready::BREAK) {
            // Input may be left even after `WouldBlock`, which a signal causes at an urgent mark, so
            // renew the registration.
            self.renew_registration_later();
        }
        if ready.contains(Ready::ERROR)
            && !self.state().outflow.is_broken()
            && let Err(error) = self.conn.stream.transport.check()
        {
            self.break_output("connection with", error);
        }
        if interest.contains(Interest::INPUT_END) && ready.intersects(Ready::BREAK | Ready::HANG_UP)
        {
            self.change().inflow.note_hang_up(HangUp::Fin);
        }
        if ready.for_interest(interest).contains(Ready::WRITE) {
            self.change().outflow.wait_for(Awaits::Nothing);
            _ = self.transmit();
        }
        let state = self.state();
        ready.contains(Ready::HANG_UP)
            && state.inflow.stage() == InputStage::EndDelivered(InputEnd::Clean)
            && state.outflow.is_open()
    }

    /// A batch's replies leave together, however many slices it takes.
    #[inline(always)]
    pub(super) fn send_unless_in_batch(&mut self) {
        if self.state().inflow.is_in_mid_batch() && self.state().outflow.is_open() {
            self.reborrow().count_unsent();
        } else {
            _ = self.transmit();
        }
    }

    pub(super) fn renew_registration_later(&mut self) {
        if let Registration::Current(interest) = self.conn.registration {
            self.conn.registration = Registration::Stale(interest);
        }
        self.mark_dirty();
    }

    #[inline(always)]
    fn advance(&mut self, selector: &mut dyn Selector, may_tell_of_drain: bool) {
        if self.conn.stream.state.inflow.release(Hold::Reroute) {
            self.reroute_input();
        }
        self.send_unless_in_batch();
        if !self.state().outflow.is_open() {
            self.advance_ending();
            if !self.state().life.is_live() {
                return;
            }
        }
        let interest = self.state().interest();
        if self.conn.registration != Registration::Current(interest) {
            self.renew_registration(selector, interest);
        }
        if self.conn.extras.is_some() || self.state().outflow.is_waiting() {
            self.update_deadlines();
        }
        if self.state().must_resume(self.has_input()) {
            self.notify_resume();
        }
        if may_tell_of_drain {
            self.advance_drain();
        }
    }

    fn renew_registration(&mut self, selector: &mut dyn Selector, interest: Interest) {
        let (stream, before) = (&self.conn.stream, self.conn.registration.interest());
        let token = self.key.token(STREAM_TAG);
        match stream.transport.watch(selector, token, interest, before.is_some()) {
            Ok(true) => self.conn.registration = Registration::Current(interest),
            Ok(false) => {}
            Err(error) => {
                self.cut(CloseReason::Failed(describe(
                    format_args!("watch {}", stream.peer),
                    error,
                )));
            }
        }
        if interest.difference(before.unwrap_or(Interest::empty())).contains(Interest::READ) {
            self.restart(Deadline::Read);
        }
    }
}

impl<S> Conn<S> {
    /// Each activity and hold must have the record that goes with it.
    fn check_invariants(&self) {
        use super::state::Activity;
        let (state, extras) = (&self.stream.state, self.extras.as_deref());
        state.check_invariants();
        let has = |is_there: fn(&super::Extras<S>) -> bool| extras.is_some_and(is_there);
        let pairs = [
            (state.life.is(Activity::Relaying), has(|it| it.relay.is_some())),
            (state.inflow.is_held_by(Hold::Job), has(|it| it.job.is_some())),
            (state.inflow.is_held_by(Hold::Upgrade), has(|it| it.upgrade.is_some())),
            (state.inflow.is_held_by(Hold::Link), has(|it| it.links.has_full_sink())),
            (state.inflow.is_held_by(Hold::Named), has(|it| it.portable.user_holds.has_names())),
            (state.inflow.is_held_by(Hold::OtherLoop), has(|it| it.loops_behind > 0)),
            (state.outflow.owes_replies(), has(|it| it.window.is_some())),
            (state.outflow.is_broken(), has(|it| it.portable.output_error.is_some())),
        ];
        assert!(pairs.iter().all(|(state, record)| state == record), "{pairs:?} in {state:?}");
        assert!(!state.life.is_open() || !has(|it| it.reason.is_some()), "a reason in {state:?}");
        assert!(!state.outflow.is_broken() || self.backlog() == 0, "output in {state:?}");
    }
}
