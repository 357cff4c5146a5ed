//! One descriptor's two filters: what is wanted, what the kernel has, and the changes between.

use std::os::fd::RawFd;

use super::ffi::{Filter, Flags, Kevent};
use crate::sys::{Interest, Ready, Trigger};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Absent,
    Level,
    Edge,
}

const FILTERS: [Filter; 2] = [Filter::Read, Filter::Write];

#[derive(Debug)]
pub(super) struct Registration {
    fd: RawFd,
    pub(super) token: u64,
    trigger: Trigger,
    /// `None` once a one-shot has fired, and when the descriptor is being removed.
    interest: Option<Interest>,
    /// Set once the input has ended under an empty interest. Only the write filter can then tell
    /// that the peer has gone altogether; any earlier, it would wake the loop for every send.
    awaits_hang_up: bool,
    /// What the kernel holds, in the order of `FILTERS`.
    applied: [Mode; 2],
    /// Whether it is on the selector's list of registrations to bring up to date.
    pub(super) queued: bool,
    /// Where its key last stood in the ready keys, so that its second event can join the first.
    pub(super) key_position: usize,
}

impl Registration {
    pub(super) fn new(fd: RawFd, token: u64, interest: Interest, trigger: Trigger) -> Self {
        Registration {
            fd,
            token,
            trigger,
            interest: Some(interest),
            awaits_hang_up: false,
            applied: [Mode::Absent; 2],
            queued: false,
            key_position: 0,
        }
    }

    pub(super) fn want(&mut self, token: u64, interest: Interest, trigger: Trigger) {
        (self.token, self.interest, self.trigger) = (token, Some(interest), trigger);
        self.awaits_hang_up = false;
    }

    pub(super) fn want_nothing(&mut self) {
        self.interest = None;
    }

    pub(super) fn trigger(&self) -> Trigger {
        self.trigger
    }

    fn wanted(&self) -> [Mode; 2] {
        // A one-shot is a level filter that the selector deletes after its event: `EV_ONESHOT`
        // would leave the other filter armed.
        let mode = if self.trigger == Trigger::Edge { Mode::Edge } else { Mode::Level };
        match self.interest {
            None => [Mode::Absent; 2],
            Some(_) if self.awaits_hang_up => [Mode::Edge; 2],
            // Only a filter can report a reset. An edge filter does so without repeating.
            Some(interest) if interest.is_empty() => [Mode::Edge, Mode::Absent],
            Some(interest) => {
                let wanted =
                    |direction| if interest.contains(direction) { mode } else { Mode::Absent };
                let reads =
                    if self.watches_input_end() { Mode::Edge } else { wanted(Interest::READ) };
                [reads, wanted(Interest::WRITE)]
            }
        }
    }

    /// Appends the changes that bring the kernel up to date, and counts them as applied.
    pub(super) fn take_changes(&mut self, index: usize, extra: Flags, changes: &mut Vec<Kevent>) {
        let wanted = self.wanted();
        for ((filter, applied), wanted) in FILTERS.into_iter().zip(self.applied).zip(wanted) {
            let mut change =
                |flags| changes.push(Kevent::new(self.fd as usize, filter, flags | extra, index));
            // A second `EV_ADD` keeps the first one's flags, so a new mode needs a delete.
            if applied != Mode::Absent && applied != wanted {
                change(Flags::DELETE);
            }
            match wanted {
                Mode::Level if applied != wanted => change(Flags::ADD | Flags::ENABLE),
                // Adding an edge filter again makes the kernel look at it afresh.
                Mode::Edge => change(Flags::ADD | Flags::ENABLE | Flags::CLEAR),
                Mode::Level | Mode::Absent => {}
            }
        }
        self.applied = wanted;
    }

    /// Notes that the kernel did not take a filter.
    pub(super) fn mark_absent(&mut self, filter: Filter) {
        self.applied[usize::from(filter == Filter::Write)] = Mode::Absent;
    }

    /// Whether readiness that lasts is reported in every wait.
    pub(super) fn repeats(&self) -> bool {
        self.trigger == Trigger::Level && self.interest.is_some_and(|wanted| !wanted.is_empty())
    }

    /// Whether the descriptor is of no use without this filter.
    pub(super) fn needs(&self, filter: Filter) -> bool {
        !(self.awaits_hang_up && filter == Filter::Write)
    }

    /// Returns whether the event calls for a change of filters.
    pub(super) fn observe(&mut self, event: &Kevent) -> bool {
        let input_ended = event.flags().contains(Flags::EOF) && !event.has_socket_error();
        self.is_paused() && input_ended && !std::mem::replace(&mut self.awaits_hang_up, true)
    }

    fn is_paused(&self) -> bool {
        self.interest.is_some_and(|interest| interest.is_empty())
    }

    fn watches_input_end(&self) -> bool {
        self.interest
            .is_some_and(|it| it.contains(Interest::INPUT_END) && !it.contains(Interest::READ))
    }

    /// What an event means for this descriptor: nothing, if it was not asked for.
    pub(super) fn readiness(&self, event: &Kevent) -> Ready {
        let writes = event.filter() == Filter::Write;
        let mut ready = Ready::empty();
        if !writes && self.watches_input_end() {
            ready.set(Ready::BREAK, event.flags().contains(Flags::EOF));
        } else if !self.is_paused() {
            ready = if writes { Ready::WRITE } else { Ready::READ };
        }
        ready.set(Ready::ERROR, event.has_socket_error());
        // On the read filter `EV_EOF` only ends the input, and the read will find that.
        ready.set(Ready::HANG_UP, writes && event.flags().contains(Flags::EOF));
        ready
    }
}
