//! A channel's timeouts, which share one of the loop's timers.
//!
//! Moving a deadline later only stores the new time. The timer is left to fire early, and is then
//! set again, so traffic that keeps putting a timeout off costs no timer work.
//!
//! A timeout looks at the socket before it fires. The loop may have been too busy to read it, and a
//! slow reader drains the kernel's queue for a long time before the socket is writable again.

use std::io;
use std::time::Duration;

use crate::channel::phase::Awaits;
use crate::channel::stream::Entry;
use crate::channel::stream::io::ReadCause;
use crate::channel::stream::state::{Deadline, Deadlines, Hold, KernelQueues, OutputStage, Step};
use crate::error::describe;
use crate::event_loop::{Context, Time};
use crate::pipeline::{CloseReason, Event, Timeout};
use crate::sys::Interest;
use crate::table::Key;

/// How long a closed channel, whose output has all been taken, waits for a silent peer's FIN.
const FAREWELL_SILENCE: Duration = Duration::from_secs(1);

/// How much longer it waits for a peer that keeps sending.
const LONGEST_FAREWELL: Duration = Duration::from_secs(2);

/// A timeout is late by at most the gap between two looks at the socket: the timeout divided by this.
const LOOKS_PER_TIMEOUT: u32 = 4;

/// The longest gap between two looks at output that is waiting for its peer.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// The gap while a reset waits for the peer to acknowledge what came before it: about a delayed
/// acknowledgement.
const GAP_BEFORE_RESET: Duration = Duration::from_millis(50);

fn timed_out(operation: impl std::fmt::Display, cause: impl std::fmt::Display) -> CloseReason {
    CloseReason::Failed(describe(
        operation,
        io::Error::new(io::ErrorKind::TimedOut, cause.to_string()),
    ))
}

impl<S> Context<S> {
    pub(crate) fn update_alarm(&mut self, key: Key) {
        let Some(entry) = self.entry(key) else { return };
        let extras = entry.conn.extras();
        let alarm = match (extras.alarm, extras.portable.deadlines.earliest()) {
            (None, Time::NEVER) => return,
            (Some((timer, _)), Time::NEVER) => {
                self.cancel_timer(timer);
                None
            }
            (Some((_, fires_at)), earliest) if fires_at <= earliest => return,
            (Some((timer, _)), earliest) => {
                self.move_timer(timer, earliest).then_some((timer, earliest))
            }
            (None, earliest) => {
                let fire = move |cx: &mut Context<S>, state: &mut S| cx.fire_deadlines(state, key);
                Some((self.set_timer_for(earliest, fire), earliest))
            }
        };
        if let Some(entry) = self.entry(key) {
            entry.conn.extras().alarm = alarm;
        }
    }

    fn fire_deadlines(&mut self, state: &mut S, key: Key) {
        let now = self.clock().now();
        for deadline in Deadline::ALL {
            let Some(mut entry) = self.entry(key) else { return };
            entry.conn.extras().alarm = None;
            entry.mark_dirty();
            if !entry.state().life.is_live() || entry.deadlines().get(deadline) > now {
                continue;
            }
            entry.clear_deadline(deadline);
            match deadline {
                Deadline::User => {
                    entry.deadlines().fire_timer();
                    entry.notify(Event::Timer);
                }
                Deadline::Look => _ = entry.look(),
                Deadline::Read => entry.check_read_timeout(),
                Deadline::Idle => entry.check_idle_timeout(),
                Deadline::WriteIdle => entry.check_write_idle_timeout(),
                Deadline::ReadRate => entry.set_hold(Hold::Rate, false),
                Deadline::Write => entry.check_write_timeout(),
                Deadline::Linger => entry.check_linger(),
                Deadline::Farewell => entry.check_farewell(now),
                Deadline::Handshake => self.check_handshake_timeout(state, key),
                Deadline::Connect => self.pass_connect_deadline(key),
                Deadline::Retry if entry.is_connecting() => self.attempt_connect(key),
                Deadline::Retry => entry.change().outflow.wait_for(Awaits::Nothing),
            }
        }
    }

    fn check_handshake_timeout(&mut self, state: &mut S, key: Key) {
        // No message is delivered during a handshake, so this overtakes nothing.
        self.take_turn(state, key);
        self.read_channel(state, key, ReadCause::Readable);
        if let Some(mut entry) = self.entry(key).filter(Entry::is_handshaking) {
            let peer = &entry.conn.stream.peer;
            entry.cut(timed_out(format_args!("handshake with {peer}"), "timed out"));
        }
    }
}

impl<S> Entry<'_, S> {
    pub(crate) fn deadlines(&mut self) -> &mut Deadlines {
        &mut self.conn.extras().portable.deadlines
    }

    #[inline]
    fn is_set(&self, deadline: Deadline) -> bool {
        self.conn
            .extras
            .as_ref()
            .is_some_and(|it| it.portable.deadlines.get(deadline) != Time::NEVER)
    }

    #[inline]
    pub(crate) fn set_deadline(&mut self, deadline: Deadline, time: Time) {
        if time < self.deadlines().set(deadline, time) {
            self.mark_dirty();
        }
    }

    #[inline]
    pub(crate) fn set_deadline_in(&mut self, deadline: Deadline, delay: Duration) {
        self.set_deadline(deadline, self.common.clock.now() + delay);
    }

    /// Returns whether it was set.
    #[inline]
    pub(crate) fn clear_deadline(&mut self, deadline: Deadline) -> bool {
        let was_set = self.is_set(deadline);
        if was_set {
            self.deadlines().set(deadline, Time::NEVER);
            self.mark_dirty();
        }
        was_set
    }

    /// How long one of the timeouts is, if it applies to the channel as it is now.
    #[inline]
    fn timeout(&self, deadline: Deadline) -> Option<Duration> {
        let (settings, state) = (&self.conn.stream.options.0, self.state());
        let is_serving = state.life.is_open() && !state.outflow.is_broken();
        let timeout = match deadline {
            Deadline::Linger => Some(settings.linger).filter(|_| !is_serving),
            _ if !is_serving => None,
            Deadline::Read => settings.read_timeout,
            Deadline::Idle => settings.idle_timeout,
            Deadline::WriteIdle => settings.write_idle_timeout,
            _ => settings.write_timeout.filter(|_| state.outflow.is_waiting()),
        };
        timeout.filter(|_| state.life.is_connected())
    }

    /// Starts one of the timeouts over, as the options now have it.
    #[inline]
    pub(crate) fn restart(&mut self, deadline: Deadline) {
        match self.timeout(deadline) {
            Some(timeout) => self.set_deadline_in(deadline, timeout),
            None => _ = self.clear_deadline(deadline),
        }
    }

    /// Starts and stops the timeouts that depend on the channel's state.
    pub(crate) fn update_deadlines(&mut self) {
        for deadline in [Deadline::Write, Deadline::Linger] {
            if self.timeout(deadline).is_some() != self.is_set(deadline) {
                self.restart(deadline);
                self.look_again_later();
            }
        }
        // Restarts a read timeout that expired during a pause. A pause within one turn never changes
        // the interest.
        let is_reading = || self.state().wants_bytes(self.has_input());
        if self.timeout(Deadline::Read).is_some() && !self.is_set(Deadline::Read) && is_reading() {
            self.restart(Deadline::Read);
        }
    }

    pub(crate) fn note_received(&mut self, count: usize) {
        self.restart(Deadline::Read);
        self.restart(Deadline::Idle);
        if self.is_set(Deadline::Idle) || self.is_set(Deadline::Farewell) {
            let now = self.common.clock.now();
            self.deadlines().record_input(now);
        }
        self.count_for_drain(count);
    }

    /// Input has gone to the handler, or to a relay's other side.
    pub(crate) fn note_delivered(&mut self) {
        if self.state().life.is_open() {
            self.restart(Deadline::Linger);
        }
    }

    pub(crate) fn note_sent(&mut self) {
        self.restart(Deadline::WriteIdle);
        self.note_output_taken();
        self.look_again_later();
    }

    fn note_output_taken(&mut self) {
        for deadline in [Deadline::Idle, Deadline::Write, Deadline::Linger] {
            if self.is_set(deadline) {
                self.restart(deadline);
            }
        }
    }

    /// Sets the next look, if none is set and a timeout depends on what it finds.
    fn look_again_later(&mut self) {
        if self.is_set(Deadline::Look) {
            return;
        }
        let gap = |deadline| self.timeout(deadline).map(|timeout| timeout / LOOKS_PER_TIMEOUT);
        let stalled = gap(Deadline::Write).or(gap(Deadline::Linger)).map(|it| it.min(LONGEST_GAP));
        if let Some(gap) = stalled.into_iter().chain(gap(Deadline::Idle)).min() {
            self.set_deadline_in(Deadline::Look, gap);
        }
    }

    pub(super) fn is_ready(&self, direction: Interest) -> bool {
        self.conn.stream.transport.is_ready(direction)
    }

    /// Puts the timeouts off if the peer has taken output since the last look, and returns whether it
    /// has. Input that has come meanwhile puts the idle timeout off.
    fn look(&mut self) -> bool {
        let transport = &self.conn.stream.transport;
        let is_idle_timed = self.timeout(Deadline::Idle).is_some();
        let unread = if is_idle_timed { transport.unread_bytes() } else { 0 };
        let now = KernelQueues { unacknowledged: transport.unacknowledged_bytes(), unread };
        let before = self.deadlines().record_look(now);
        let has_taken = now.unacknowledged < before.unacknowledged
            || matches!(self.state().outflow.awaits(), Awaits::Turn | Awaits::Rate)
            || self.state().outflow.awaits() == Awaits::Writable && self.is_ready(Interest::WRITE);
        if has_taken {
            self.note_output_taken();
        }
        if has_taken || now.unread > before.unread {
            self.restart(Deadline::Idle);
        }
        if now.unacknowledged > 0 {
            self.look_again_later();
        }
        has_taken
    }

    fn is_only_awaiting_loop(&self) -> bool {
        self.state().must_resume(self.has_input())
            || self.state().inflow.awaits_turn()
            || self.state().inflow.is_held_by(Hold::Rate)
    }

    fn has_input_to_read(&self) -> bool {
        self.is_only_awaiting_loop()
            || self.state().wants_bytes(self.has_input()) && self.is_ready(Interest::READ)
    }

    fn check_read_timeout(&mut self) {
        let is_reading = self.state().wants_bytes(self.has_input());
        if self.timeout(Deadline::Read).is_some() && is_reading && !self.has_input_to_read() {
            self.notify(Event::Timeout(Timeout::Read));
        }
    }

    fn check_idle_timeout(&mut self) {
        self.look();
        let is_active = self.is_set(Deadline::Idle) || self.has_input_to_read();
        if self.timeout(Deadline::Idle).is_some() && !is_active {
            self.notify(Event::Timeout(Timeout::Idle));
        }
        self.restart(Deadline::Idle);
    }

    fn check_write_idle_timeout(&mut self) {
        let is_idle = self.conn.sendable() == 0 && !self.is_handshaking();
        if self.timeout(Deadline::WriteIdle).is_some() && is_idle {
            self.notify(Event::Timeout(Timeout::WriteIdle));
        }
        self.restart(Deadline::WriteIdle);
    }

    fn check_write_timeout(&mut self) {
        if self.timeout(Deadline::Write).is_some() && !self.look() {
            self.notify(Event::Timeout(Timeout::Write));
        }
    }

    fn check_linger(&mut self) {
        if self.state().outflow.is_broken() {
            if !self.is_only_awaiting_loop() {
                self.end_broken();
            }
        } else if self.is_only_awaiting_peer() {
            self.end();
        } else if self.conn.only_awaits_replies() && self.conn.extras().reason.is_none() {
            // The output waits for our own replies, not for the peer, so keep waiting, unless the
            // channel has failed.
            self.restart(Deadline::Linger);
        } else if !self.look() {
            let (peer, limit) = (&self.conn.stream.peer, self.conn.stream.options.0.linger);
            let cause = format!("the peer has taken nothing for {limit:?}");
            self.cut(timed_out(format_args!("close the channel with {peer}"), cause));
        }
    }

    fn is_only_awaiting_peer(&self) -> bool {
        self.state().next_step(self.conn.buffers()) == Some(Step::AwaitPeer)
            && !self.is_output_in_flight()
    }

    pub(super) fn await_farewell(&mut self) {
        if !self.is_set(Deadline::Farewell) {
            self.set_deadline_in(Deadline::Farewell, FAREWELL_SILENCE);
        }
    }

    fn check_farewell(&mut self, now: Time) {
        // Otherwise it is set again when the channel is settled.
        if !self.is_only_awaiting_peer() {
            return;
        }
        if self.is_ready(Interest::READ) {
            self.deadlines().record_input(now);
        }
        match self.deadlines().end_of_farewell(now, FAREWELL_SILENCE, LONGEST_FAREWELL) {
            end if now >= end => self.end(),
            end => self.set_deadline(Deadline::Farewell, end),
        }
    }

    /// No event says that the peer has acknowledged everything, so poll the send queue before the reset.
    pub(super) fn await_delivery(&mut self) {
        debug_assert_eq!(self.state().outflow.stage(), OutputStage::Resetting);
        let soon = self.common.clock.now() + GAP_BEFORE_RESET;
        if soon < self.deadlines().get(Deadline::Look) {
            self.set_deadline(Deadline::Look, soon);
        }
    }
}
