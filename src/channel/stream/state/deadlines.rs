//! A stream's deadlines, and what it last saw in the kernel's queues.

use std::time::Duration;

use crate::event_loop::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Deadline {
    /// By `set_timer`.
    User,
    /// The next look at the kernel's queues. It precedes the timeouts, so that progress it finds can
    /// postpone them.
    Look,
    Read,
    Idle,
    WriteIdle,
    Write,
    /// For a closing channel whose peer takes nothing, and a broken one that delivers nothing.
    Linger,
    /// For a closing channel that waits only for its peer's FIN.
    Farewell,
    Handshake,
    Connect,
    /// For a connect or a send.
    Retry,
    ReadRate,
}

impl Deadline {
    pub(crate) const ALL: [Deadline; 12] = {
        use Deadline::*;
        [
            User, Look, Read, Idle, WriteIdle, Write, Linger, Farewell, Handshake, Connect, Retry,
            ReadRate,
        ]
    };
}

/// The lengths of a socket's two queues in the kernel.
#[derive(Clone, Copy, Default)]
pub(crate) struct KernelQueues {
    pub(crate) unacknowledged: usize,
    pub(crate) unread: usize,
}

pub(crate) struct Deadlines {
    times: [Time; Deadline::ALL.len()],
    /// The user's timer has fired, and the handler has not been called yet.
    is_timer_due: bool,
    /// Shows progress by a slow reader, who can drain the send queue for long before the socket is writable.
    last_seen: KernelQueues,
    last_heard: Time,
    /// When a peer that has taken all our output is no longer waited for, whatever it sends.
    farewell_limit: Time,
}

impl Default for Deadlines {
    fn default() -> Deadlines {
        Deadlines {
            times: [Time::NEVER; Deadline::ALL.len()],
            is_timer_due: false,
            last_seen: KernelQueues::default(),
            last_heard: Time::default(),
            farewell_limit: Time::NEVER,
        }
    }
}

impl Deadlines {
    pub(crate) fn earliest(&self) -> Time {
        self.times.into_iter().fold(Time::NEVER, Time::min)
    }

    #[inline]
    pub(crate) fn get(&self, deadline: Deadline) -> Time {
        self.times[deadline as usize]
    }

    /// Returns what it was.
    #[inline]
    pub(crate) fn set(&mut self, deadline: Deadline, time: Time) -> Time {
        std::mem::replace(&mut self.times[deadline as usize], time)
    }

    pub(crate) fn fire_timer(&mut self) {
        self.is_timer_due = true;
    }

    /// Returns whether the timer had fired and the handler had not been called yet. That call is now
    /// cancelled.
    #[inline]
    pub(crate) fn take_due_timer(&mut self) -> bool {
        std::mem::take(&mut self.is_timer_due)
    }

    /// Returns what the look before this one saw.
    pub(crate) fn record_look(&mut self, queues: KernelQueues) -> KernelQueues {
        std::mem::replace(&mut self.last_seen, queues)
    }

    pub(crate) fn record_input(&mut self, now: Time) {
        (self.last_heard, self.last_seen.unread) = (now, 0);
    }

    /// When to stop waiting for a peer that has all our output: after `silence`, or at the latest
    /// `longest` after the first call.
    pub(crate) fn end_of_farewell(
        &mut self,
        now: Time,
        silence: Duration,
        longest: Duration,
    ) -> Time {
        self.farewell_limit = self.farewell_limit.min(now + longest);
        self.farewell_limit.min(self.last_heard + silence)
    }
}
