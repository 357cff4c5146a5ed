//! A channel's deadlines, which share one of the loop's timers.
//!
//! Moving a deadline later only stores the new time. The timer is left to ring early, and is then
//! set again, so traffic that keeps putting a timeout off costs no timer work.

use std::io;
use std::time::Duration;

use super::Entry;
use super::state::{Flags, Link, Writing};
use crate::error::describe;
use crate::event_loop::{Context, Time};
use crate::pipeline::{Event, Timeout};
use crate::sys::Interest;
use crate::table::Key;

/// How long after its last input a closed channel, whose output has all been taken, still waits for
/// the peer's FIN. It is also the longest gap between two looks at a stalled peer.
const TICK: Duration = Duration::from_secs(1);

/// The pause before a send or a connect that the kernel had no room for is tried again.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    User,
    Read,
    Idle,
    /// The next look at output that is waiting for the peer.
    Stall,
    Handshake,
    Connect,
    Retry,
}

const KINDS: [Kind; 7] =
    [Kind::User, Kind::Read, Kind::Idle, Kind::Stall, Kind::Handshake, Kind::Connect, Kind::Retry];

pub(super) struct Deadlines {
    times: [Time; KINDS.len()],
    /// When the peer was last seen to take output, and when it last sent anything.
    last_progress: Time,
    last_heard: Time,
    /// What the kernel held at the last look. A slow reader drains that for a long time before the
    /// socket is writable again.
    unacknowledged: usize,
}

impl Default for Deadlines {
    fn default() -> Deadlines {
        let (last_progress, last_heard) = Default::default();
        Deadlines {
            times: [Time::NEVER; KINDS.len()],
            last_progress,
            last_heard,
            unacknowledged: 0,
        }
    }
}

impl Deadlines {
    pub(super) fn earliest(&self) -> Time {
        self.times.into_iter().fold(Time::NEVER, Time::min)
    }
}

fn timed_out(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, cause.to_string())
}

impl<S> Context<S> {
    pub(super) fn update_alarm(&mut self, key: Key) {
        let Some(mut entry) = self.entry(key) else { return };
        entry.update_stall_watch();
        let extras = entry.conn.extras();
        let alarm = match (extras.alarm, extras.luggage.deadlines.earliest()) {
            (None, Time::NEVER) => return,
            (Some((timer, _)), Time::NEVER) => {
                self.cancel_timer(timer);
                None
            }
            (Some((_, rings_at)), earliest) if rings_at <= earliest => return,
            (Some((timer, _)), earliest) => {
                self.move_timer(timer, earliest).then_some((timer, earliest))
            }
            (None, earliest) => {
                Some((self.set_timer_for(earliest, move |cx, _| cx.ring(key)), earliest))
            }
        };
        if let Some(entry) = self.entry(key) {
            entry.conn.extras().alarm = alarm;
        }
    }

    fn ring(&mut self, key: Key) {
        let now = self.clock().now();
        for kind in KINDS {
            let Some(mut entry) = self.entry(key) else { return };
            entry.conn.extras().alarm = None;
            entry.mark_dirty();
            if !entry.conn.stream.is_live() || entry.deadlines().times[kind as usize] > now {
                continue;
            }
            entry.clear_deadline(kind);
            let is_connecting = entry.conn.stream.link == Link::Connecting;
            match kind {
                Kind::User => {
                    entry.set(Flags::TIMER_DUE, true);
                    entry.notify(Event::Timer);
                }
                Kind::Read => entry.time_out(kind, Timeout::Read),
                Kind::Idle => entry.time_out(kind, Timeout::Idle),
                Kind::Stall => entry.check_stall(now),
                Kind::Handshake => {
                    let operation = format!("handshake with {}", entry.conn.stream.peer);
                    entry.fail(describe(operation, timed_out("timed out")));
                }
                Kind::Connect => self.abandon_attempt(key, timed_out("timed out")),
                Kind::Retry if is_connecting => self.attempt_connect(key),
                Kind::Retry => entry.set(Flags::BLOCKED | Flags::STARVED, false),
            }
        }
    }
}

impl<S> Entry<'_, S> {
    fn deadlines(&mut self) -> &mut Deadlines {
        &mut self.conn.extras().luggage.deadlines
    }

    #[inline]
    pub(super) fn set_deadline(&mut self, kind: Kind, deadline: Time) {
        if deadline < std::mem::replace(&mut self.deadlines().times[kind as usize], deadline) {
            self.mark_dirty();
        }
    }

    #[inline]
    pub(super) fn set_deadline_in(&mut self, kind: Kind, delay: Duration) {
        self.set_deadline(kind, self.common.clock.now() + delay);
    }

    /// Returns whether it was set.
    pub(super) fn clear_deadline(&mut self, kind: Kind) -> bool {
        let Some(extras) = &mut self.conn.extras else { return false };
        let time = &mut extras.luggage.deadlines.times[kind as usize];
        let was_set = std::mem::replace(time, Time::NEVER) != Time::NEVER;
        if was_set {
            self.mark_dirty();
        }
        was_set
    }

    /// Returns whether the timer has rung untold. Its notice is void from now on.
    #[inline]
    pub(super) fn take_due_timer(&mut self) -> bool {
        let is_due = self.has(Flags::TIMER_DUE);
        self.conn.stream.flags.remove(Flags::TIMER_DUE);
        is_due
    }

    /// Starts the read or the idle timeout over, as the options now have it.
    #[inline]
    pub(super) fn restart(&mut self, kind: Kind) {
        let settings = &self.conn.stream.options.0;
        match if kind == Kind::Read { settings.read_timeout } else { settings.idle_timeout } {
            Some(timeout) if self.conn.stream.link == Link::Up => {
                self.set_deadline_in(kind, timeout)
            }
            _ => _ = self.clear_deadline(kind),
        }
    }

    fn time_out(&mut self, kind: Kind, timeout: Timeout) {
        let is_due = kind == Kind::Idle || self.conn.stream.wants_bytes(Flags::empty());
        if is_due {
            self.notify(Event::Timeout(timeout));
        }
        // A read timeout that passes during a pause starts over when the interest comes back, but a
        // pause that ends within its turn never changes the interest.
        if is_due || self.conn.registered.is_some_and(|it| it.contains(Interest::READ)) {
            self.restart(kind);
        }
    }

    pub(super) fn note_received(&mut self) {
        self.restart(Kind::Read);
        self.restart(Kind::Idle);
        if self.has(Flags::CLOSING) {
            self.deadlines().last_heard = self.common.clock.now();
        }
    }

    pub(super) fn note_sent(&mut self) {
        self.restart(Kind::Idle);
        if self.deadlines().times[Kind::Stall as usize] != Time::NEVER {
            self.deadlines().last_progress = self.common.clock.now();
        }
    }

    #[cold]
    pub(super) fn starve(&mut self) {
        self.set(Flags::STARVED, true);
        self.set_deadline_in(Kind::Retry, RETRY_DELAY);
    }

    /// How long the peer may take nothing, if that is being watched.
    fn stall_limit(&self) -> Option<Duration> {
        let settings = &self.conn.stream.options.0;
        if self.conn.stream.link != Link::Up {
            None
        } else if self.has(Flags::CLOSING | Flags::DETACHING) {
            Some(settings.linger)
        } else {
            settings.write_timeout.filter(|_| self.has(Flags::BLOCKED))
        }
    }

    pub(super) fn update_stall_watch(&mut self) {
        match self.stall_limit() {
            Some(limit) if self.deadlines().times[Kind::Stall as usize] == Time::NEVER => {
                let (now, unacknowledged) = (self.common.clock.now(), self.unacknowledged());
                let deadlines = self.deadlines();
                (deadlines.last_progress, deadlines.last_heard) = (now, now);
                deadlines.unacknowledged = unacknowledged;
                deadlines.times[Kind::Stall as usize] = now + limit.min(TICK);
            }
            Some(_) => {}
            None => _ = self.clear_deadline(Kind::Stall),
        }
    }

    fn unacknowledged(&self) -> usize {
        self.conn.stream.transport.unacknowledged_bytes()
    }

    fn check_stall(&mut self, now: Time) {
        let Some(limit) = self.stall_limit() else { return };
        let unacknowledged = self.unacknowledged();
        let is_delivered = self.conn.stream.writing == Writing::Ended && unacknowledged == 0;
        let is_ending = !self.takes_events();
        let deadlines = self.deadlines();
        if unacknowledged < std::mem::replace(&mut deadlines.unacknowledged, unacknowledged) {
            deadlines.last_progress = now;
        }
        let gives_up_at = deadlines.last_progress + limit;
        if is_delivered && now >= gives_up_at.min(deadlines.last_heard + TICK) {
            self.end(None);
        } else if now < gives_up_at {
            self.set_deadline(Kind::Stall, gives_up_at.min(now + TICK));
        } else if is_ending {
            let operation = format!("close the channel with {}", self.conn.stream.peer);
            let cause = format!("the peer has taken nothing for {limit:?}");
            self.fail(describe(operation, timed_out(cause)));
        } else {
            self.notify(Event::Timeout(Timeout::Write));
        }
    }
}
