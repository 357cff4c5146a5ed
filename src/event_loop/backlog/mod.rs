//! The backlog: work that has spent its slice, and which of it goes on in each turn.
//!
//! What is newly ready runs first, for a slice. Then one kind of waiting work is granted more, so the
//! selector is polled between any two such grants. Tasks and I/O share the loop by `io_ratio`.
//! Newcomers have half of I/O's part, and sockets take turns with the rest.

mod share;

use std::collections::VecDeque;
use std::time::Duration;

use self::share::Share;
use super::context::Context;
use super::metrics::TurnTimes;
use super::tasks::{KEPT_SLOTS, LocalTask};

/// The longest that one grant keeps the loop from its selector, in slices.
pub(super) const LONGEST_GRANT: u32 = 50;

/// The two queues of I/O.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Line {
    /// Streams, producers and datagram sockets that have more to do.
    Sockets,
    /// Accepts and handshakes. They wait here from the start, or every new connection would get a
    /// slice ahead of the waiting work.
    Newcomers,
}

/// Which waiting work goes on in this turn, and for how long.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Grant {
    #[default]
    Nothing,
    Tasks(Duration),
    Io(Line, Duration),
}

pub(super) struct Backlog<S: 'static> {
    lines: [VecDeque<LocalTask<S>>; 2],
    tasks_share: Share,
    newcomers_share: Share,
    turn: TurnRecord,
}

#[derive(Default)]
struct TurnRecord {
    /// Whether sockets were waiting when the turn began. Those that join during it have just had a slice.
    had_waiting_sockets: bool,
    /// How many ready keys did nothing but queue an accept or a handshake.
    keys_put_off: usize,
    /// Whether any I/O but newcomers' wanted time.
    has_other_io: bool,
    newcomers_time: Duration,
    grant: Grant,
}

impl<S> Backlog<S> {
    pub(super) fn new() -> Self {
        let (lines, tasks_share, newcomers_share, turn) = Default::default();
        Backlog { lines, tasks_share, newcomers_share, turn }
    }

    #[inline]
    fn len(&self, line: Line) -> usize {
        self.lines[line as usize].len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.lines.iter().all(VecDeque::is_empty)
    }

    #[inline]
    pub(super) fn begin_turn(&mut self) {
        let had_waiting_sockets = self.len(Line::Sockets) > 0;
        self.turn = TurnRecord { had_waiting_sockets, ..TurnRecord::default() };
    }

    fn note_grant(&mut self, grant: Grant) {
        self.turn.grant = grant;
        if let Grant::Io(line, _) = grant {
            self.tasks_share.note_rival_served();
            if line == Line::Sockets {
                self.newcomers_share.note_rival_served();
            }
        }
    }

    pub(super) fn shrink(&mut self) {
        self.lines.iter_mut().for_each(|line| line.shrink_to(KEPT_SLOTS));
    }
}

impl<S> Context<S> {
    /// Has `go_on` called when its turn comes, to work for one slice. Each socket may have only a
    /// fixed number of these waiting.
    #[track_caller]
    pub(crate) fn wait_in(&mut self, line: Line, go_on: impl FnOnce(&mut Self, &mut S) + 'static) {
        self.backlog.lines[line as usize].push_back(LocalTask::new(go_on));
    }

    pub(crate) fn has_waiting(&self, line: Line) -> bool {
        self.backlog.len(line) > 0
    }

    /// The ready key that is being dispatched is a newcomer's, and no rival to the others.
    pub(crate) fn note_key_put_off(&mut self) {
        self.backlog.turn.keys_put_off += 1;
    }

    /// What tasks have earned by `io_time` of I/O.
    fn tasks_part(&self, io_time: Duration) -> Duration {
        let ratio = u32::from(self.handle.io_ratio());
        io_time * (100 - ratio) / ratio
    }

    /// Called after the turn's `keys` have been dispatched.
    #[inline]
    pub(super) fn choose_grant(&mut self, keys: usize) -> Grant {
        let turn = &mut self.backlog.turn;
        turn.has_other_io = keys > turn.keys_put_off || turn.had_waiting_sockets;
        if self.backlog.is_empty() && !self.tasks.is_behind() {
            return Grant::Nothing;
        }
        let grant = self.choose_among_waiting();
        self.backlog.note_grant(grant);
        grant
    }

    fn choose_among_waiting(&self) -> Grant {
        let (backlog, slice) = (&self.backlog, self.slice_length());
        let TurnRecord { had_waiting_sockets, has_other_io, .. } = backlog.turn;
        let has_newcomers = backlog.len(Line::Newcomers) > 0;
        // Ready keys get their time in every turn, so a grant that comes in every second one must be
        // twice as long to match them.
        let ready_time = self.clock.now().since(self.turn_began());
        let bounded = |time: Duration| time.clamp(slice, slice * LONGEST_GRANT);
        if self.tasks.is_behind()
            && (backlog.tasks_share.is_due(Duration::ZERO, has_newcomers || had_waiting_sockets)
                || !has_other_io && !has_newcomers)
        {
            Grant::Tasks(bounded(2 * self.tasks_part(ready_time)))
        } else if has_newcomers
            && (backlog.newcomers_share.is_due(slice, had_waiting_sockets) || !has_other_io)
        {
            Grant::Io(Line::Newcomers, bounded(2 * ready_time))
        } else if had_waiting_sockets {
            Grant::Io(Line::Sockets, bounded(ready_time))
        } else {
            Grant::Nothing
        }
    }

    /// Gives a slice to each that is in the line now, until `time` is up.
    pub(super) fn serve_line(&mut self, state: &mut S, line: Line, time: Duration) {
        let began = self.read_clock();
        let mut now = began;
        for _ in 0..self.backlog.len(line) {
            let Some(go_on) = self.backlog.lines[line as usize].pop_front() else { break };
            self.run_local(go_on, state);
            self.meter.count_step();
            now = self.read_clock();
            if now >= began + time {
                break;
            }
        }
        if line == Line::Newcomers {
            self.backlog.turn.newcomers_time = now.since(began);
        }
    }

    /// For a loop that is ending.
    pub(crate) fn serve_all_waiting(&mut self, state: &mut S) {
        for line in [Line::Newcomers, Line::Sockets] {
            self.serve_line(state, line, Duration::MAX);
        }
    }

    #[inline]
    pub(super) fn record_shares(&mut self, times: &TurnTimes) {
        let backlog = &self.backlog;
        let is_level = backlog.tasks_share.is_level() && backlog.newcomers_share.is_level();
        let has_claims = self.tasks.is_behind() || !backlog.turn.newcomers_time.is_zero();
        if has_claims || !is_level {
            self.update_shares(times);
        }
    }

    fn update_shares(&mut self, times: &TurnTimes) {
        let io_time = times.busy().saturating_sub(times.task_time());
        let (tasks_part, slice) = (self.tasks_part(io_time), self.slice_length());
        let backlog = &mut self.backlog;
        let TurnRecord { has_other_io, newcomers_time, grant, .. } = backlog.turn;
        let has_newcomers = backlog.len(Line::Newcomers) > 0;
        if self.tasks.is_behind() && (has_other_io || has_newcomers || !newcomers_time.is_zero()) {
            let (share, task_time) = (&mut backlog.tasks_share, times.task_time());
            match grant {
                Grant::Tasks(_) => share.record(tasks_part, task_time, Some(slice)),
                // Lanes that are not behind compete with those that are, so their time is credited
                // and not charged.
                _ => share.record(tasks_part + task_time, Duration::ZERO, None),
            }
        } else {
            backlog.tasks_share.clear();
        }
        if has_other_io {
            let granted = matches!(grant, Grant::Io(Line::Newcomers, _)).then_some(slice);
            backlog.newcomers_share.record(
                io_time.saturating_sub(newcomers_time),
                newcomers_time,
                granted,
            );
        } else {
            backlog.newcomers_share.clear();
        }
        if !has_newcomers {
            backlog.newcomers_share.forfeit();
        }
    }
}
