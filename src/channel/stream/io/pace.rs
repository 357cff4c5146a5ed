//! Reading and sending under a rate limit.
//!
//! A limited direction never sends directly or splices, so all its bytes pass through here.

use std::io;

use crate::channel::phase::Awaits;
use crate::channel::stream::rate::{Allowed, Pacer, RateLimit};
use crate::channel::stream::state::{Deadline, Hold};
use crate::channel::stream::{Conn, Entry};
use crate::wire::{Progress, READ_BYTES};

#[derive(Default)]
pub(crate) struct Pacers {
    read: Option<Box<Pacer>>,
    write: Option<Box<Pacer>>,
}

/// Returns whether it has changed. An unchanged limit keeps its pacer, and so the bytes already counted.
fn set_limit(pacer: &mut Option<Box<Pacer>>, limit: Option<&RateLimit>) -> bool {
    let is_same = match (&*pacer, limit) {
        (Some(pacer), Some(limit)) => pacer.limit().is_same_as(limit),
        (pacer, limit) => pacer.is_none() && limit.is_none(),
    };
    if !is_same {
        *pacer = limit.map(|limit| Box::new(Pacer::new(limit)));
    }
    !is_same
}

impl<S> Conn<S> {
    #[inline]
    pub(super) fn has_read_rate(&self) -> bool {
        self.extras.as_ref().is_some_and(|it| it.portable.pacers.read.is_some())
    }

    #[inline]
    pub(super) fn has_write_rate(&self) -> bool {
        self.extras.as_ref().is_some_and(|it| it.portable.pacers.write.is_some())
    }
}

impl<S> Entry<'_, S> {
    /// Brings the pacers into line with the options.
    pub(crate) fn update_pacers(&mut self) {
        let settings = &self.conn.stream.options.0;
        let (read, write) = (settings.read_rate.as_ref(), settings.write_rate.as_ref());
        if read.or(write).is_none() && self.conn.extras.is_none() {
            return;
        }
        let pacers = &mut self.conn.extras.get_or_insert_default().portable.pacers;
        let changed = (set_limit(&mut pacers.read, read), set_limit(&mut pacers.write, write));
        if changed.0 {
            self.set_hold(Hold::Rate, false);
        }
        if changed.1 {
            self.change().outflow.stop_waiting_for(Awaits::Rate);
        }
    }

    /// How much the next read may take. `None` if it must wait, for which this holds the input.
    pub(super) fn allowed_to_read(&mut self) -> Option<usize> {
        // What a closing channel reads is thrown away, and its peer must not be kept waiting for that.
        let is_open = self.state().life.is_open();
        let extras = self.conn.extras.as_mut().filter(|_| is_open);
        let Some(pacer) = extras.and_then(|it| it.portable.pacers.read.as_mut()) else {
            return Some(READ_BYTES);
        };
        match pacer.ask(self.common.clock.now(), || self.conn.stream.transport.unread_bytes()) {
            Allowed::Bytes(bytes) => Some(bytes.min(READ_BYTES)),
            Allowed::NothingUntil(time) => {
                self.set_hold(Hold::Rate, true);
                self.set_deadline(Deadline::ReadRate, time);
                None
            }
        }
    }

    pub(super) fn pay_for_read(&mut self, count: usize) {
        if self.state().life.is_open()
            && let Some(pacer) = &mut self.conn.extras().portable.pacers.read
        {
            pacer.spend(count, self.common.clock.now());
        }
    }

    /// Flushes as far as the rate allows, and then waits for it.
    #[inline(never)]
    pub(super) fn flush_paced(&mut self, sent: &mut usize) -> io::Result<Progress> {
        loop {
            let (now, waiting, before) = (self.common.clock.now(), self.conn.sendable(), *sent);
            let pacer = self.conn.extras().portable.pacers.write.as_mut();
            let allowed = match pacer.map(|pacer| pacer.ask(now, || waiting)) {
                None => usize::MAX,
                Some(Allowed::Bytes(bytes)) => bytes,
                Some(Allowed::NothingUntil(time)) => {
                    self.change().outflow.wait_for(Awaits::Rate);
                    self.set_deadline(Deadline::Retry, time);
                    return Ok(Progress::Done);
                }
            };
            let progress = self.flush_up_to(before.saturating_add(allowed), sent);
            if let Some(pacer) = &mut self.conn.extras().portable.pacers.write {
                pacer.spend(*sent - before, now);
            }
            if !matches!(progress, Ok(Progress::Unfinished)) || *sent - before < allowed {
                return progress;
            }
        }
    }
}
