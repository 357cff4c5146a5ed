//! Passes a ready channel on, and brings a dirty one's socket, interest and timer into line with its
//! state.

use super::notices::Notice;
use super::state::{Deadline, Hold, InputEnd, InputStage, Setup};
use super::{Conn, Entry};
use crate::channel::STREAM_TAG;
use crate::channel::phase::{Awaits, Drain, Phase};
use crate::error::describe;
use crate::event_loop::Context;
use crate::pipeline::{CloseReason, HangUp};
use crate::sys::{Interest, Ready, Selector};
use crate::table::Key;

/// How many channels are read before their replies are sent, in a turn that serves more. One by one is
/// 2% dearer, and by the turn's end the sockets would have left the cache, which costs up to a tenth.
const READS_PER_FLUSH: usize = 32;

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
        // New input must not overtake what the handler has yet to be told.
        if entry.conn.notices.any() {
            return entry.notify(Notice::Readable);
        }
        self.read_channel(state, key, true);
        self.flush_in_a_long_turn();
    }

    /// Only sends. All else waits for the turn's end, so that load changes no channel's behaviour.
    #[inline(always)]
    fn flush_in_a_long_turn(&mut self) {
        let common = &mut self.streams().common;
        let unflushed = common.flushed..common.dirty.len();
        common.reads_since_flush += 1;
        // A broadcast waits for longer, so that each receiver gets many messages in one send.
        if common.reads_since_flush < READS_PER_FLUSH.max(unflushed.len() / 2) {
            return;
        }
        (common.flushed, common.reads_since_flush) = (unflushed.end, 0);
        for index in unflushed {
            let key = self.streams().common.dirty.get(index);
            if let Some(mut entry) = key.and_then(|key| self.entry(key)) {
                _ = entry.transmit();
            }
        }
    }

    pub(in crate::channel) fn settle_streams(&mut self) {
        let common = &mut self.streams().common;
        (common.flushed, common.reads_since_flush) = (0, 0);
        // Settling one channel can dirty a linked one, or itself. That waits for the next call.
        for _ in 0..common.dirty.len() {
            let Some(key) = self.streams().common.dirty.pop() else { break };
            self.settle(key);
        }
    }

    #[inline]
    pub(in crate::channel) fn end_streams_turn(&mut self) {
        while let Some((culprit, panic)) = self.streams().common.panics.pop() {
            self.report_panic(&culprit, panic);
        }
        let streams = self.streams();
        streams.common.turn = streams.common.turn.wrapping_add(1);
        if !streams.draining_sinks.is_empty() {
            self.wake_draining_sinks();
        }
    }

    #[inline(always)]
    fn settle(&mut self, key: Key) {
        let Some((mut entry, selector)) = self.entry_and_selector(key) else { return };
        if entry.state().life.is_live() {
            entry.advance(selector);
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
            // Not even `WouldBlock` proves anything: a signal causes one at an urgent mark.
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

    pub(super) fn renew_registration_later(&mut self) {
        if let Registration::Current(interest) = self.conn.registration {
            self.conn.registration = Registration::Stale(interest);
        }
        self.mark_dirty();
    }

    #[inline(always)]
    fn advance(&mut self, selector: &mut dyn Selector) {
        if self.conn.stream.state.inflow.release(Hold::Reroute) {
            self.reroute_input();
        }
        _ = self.transmit();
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
        if self.state().life.drain() != Drain::NotBegun {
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
            (state.outflow.is_broken(), has(|it| it.portable.output_error.is_some())),
        ];
        assert!(pairs.iter().all(|(state, record)| state == record), "{pairs:?} in {state:?}");
        assert!(!state.life.is_open() || !has(|it| it.reason.is_some()), "a reason in {state:?}");
        assert!(!state.outflow.is_broken() || self.backlog() == 0, "output in {state:?}");
    }
}
