//! One connection as a driver sees it: its subject, its peer, and what the peer has seen.

use std::fmt;
use std::io::{self, ErrorKind};
use std::time::Instant;

use netloop::{CloseReason, Context, HangUp};

use super::command::Command;
use super::peer::Peer;
use super::pipeline::tape_parts;
use super::record::{Access, Record};
use super::subject::Subject;
use crate::tape::{GOODBYE, HELLO, Tape};

/// How the peer has left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Left {
    Closed,
    Reset,
}

/// What the peer has done and seen.
#[derive(Debug)]
pub struct PeerLog {
    pub sent: Tape,
    /// How much of that is known to have reached the channel's kernel.
    pub arrived: usize,
    pub arrived_before_shutdown: Option<usize>,
    /// It connected after the shutdown was asked for, and so perhaps as the loops were ending.
    pub came_late: bool,
    pub received: Tape,
    pub relayed: usize,
    pub sees_resets: bool,
    pub has_seen_hello: bool,
    pub has_said_hello: bool,
    pub has_seen_goodbye: bool,
    pub has_said_goodbye: bool,
    pub wants_to_end: bool,
    pub has_half_closed: bool,
    pub has_seen_end: bool,
    pub error: Option<ErrorKind>,
    pub left: Option<Left>,
}

pub struct Connection {
    pub subject: Subject,
    pub log: PeerLog,
    peer: Option<Box<dyn Peer>>,
    commands: usize,
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (subject, log, commands) = (&self.subject, &self.log, self.commands);
        write!(f, "{subject:?} after {commands} commands: {log:?} {:?}", subject.record())
    }
}

impl Connection {
    /// `tapes` are the subject's, as they were before it opened. A failed connect has no `peer`.
    pub fn new(subject: Subject, peer: Option<Box<dyn Peer>>, tapes: [Tape; 2]) -> Connection {
        let log = PeerLog {
            sent: tapes[0],
            arrived: 0,
            arrived_before_shutdown: None,
            came_late: false,
            received: tapes[1],
            relayed: 0,
            sees_resets: peer.as_ref().is_some_and(|peer| peer.sees_resets()),
            has_seen_hello: false,
            has_said_hello: false,
            has_seen_goodbye: false,
            has_said_goodbye: false,
            wants_to_end: false,
            has_half_closed: false,
            has_seen_end: false,
            error: None,
            left: peer.is_none().then_some(Left::Reset),
        };
        Connection { subject, log, peer, commands: 0 }
    }

    pub fn tell(&mut self, command: Command) {
        let record = self.subject.record();
        let (handle, location) = (record.handle.clone(), record.location.clone());
        let writes_by_handle = record.traits.access == Access::HandleWrites;
        drop(record);
        let subject = self.subject.clone();
        let is_accepted = match (command, handle, location) {
            (Command::Write(len), ..) if writes_by_handle => return self.write_by_handle(len),
            (command, Some(handle), _) => handle.notify((self.commands, command)).is_ok(),
            (command, None, Some((home, id))) => {
                let obey = move |cx: &mut Context, _: &mut ()| {
                    subject.record().commands_done += 1;
                    // The id is stale once the channel has moved. An error has nowhere to go.
                    _ = cx.channel(id).and_then(|mut ch| subject.obey(command, &mut ch));
                };
                home.execute(obey).is_ok()
            }
            _ => false,
        };
        self.commands += usize::from(is_accepted);
    }

    fn write_by_handle(&mut self, len: usize) {
        let record = &mut *self.subject.record();
        let Some(handle) = record.handle.as_ref().filter(|_| record.relay.is_none()) else {
            return;
        };
        match handle.write(record.written.peek(len)) {
            Ok(()) => record.written.position += len,
            Err(_) => record.was_refused_a_write = true,
        }
    }

    pub fn close_by_handle(&mut self) {
        let record = &mut *self.subject.record();
        if let Some(handle) = &record.handle {
            (record.is_closed_by_handle, record.wants_clean_end) = (true, true);
            handle.close();
        }
    }

    /// Call just before the channel's loop is asked to shut down.
    pub fn note_shutdown(&mut self) {
        self.note_arrivals();
        self.log.arrived_before_shutdown.get_or_insert(self.log.arrived);
        self.subject.record().commands_before_shutdown = self.commands;
    }

    fn note_arrivals(&mut self) {
        let Some(in_flight) = self.peer.as_ref().and_then(|peer| peer.in_flight()) else { return };
        self.log.arrived = self.log.arrived.max(self.log.sent.position.saturating_sub(in_flight));
        let mut record = self.subject.record();
        if record.timeout.is_some_and(|(_, not_before)| Instant::now() < not_before) {
            record.in_time = self.log.arrived;
        }
    }

    fn note(&mut self, error: &io::Error) {
        let kind = Some(error.kind()).filter(|&kind| kind != ErrorKind::WouldBlock);
        self.log.error = self.log.error.or(kind);
    }

    /// Returns how many bytes the socket took.
    fn send(&mut self, bytes: &[u8]) -> usize {
        let Some(peer) = self.peer.as_mut().filter(|_| !self.log.has_half_closed) else { return 0 };
        peer.write(bytes).unwrap_or_else(|error| {
            self.note(&error);
            0
        })
    }

    pub fn peer_send(&mut self, len: usize) {
        if !self.log.wants_to_end {
            self.log.sent.position += self.send(self.log.sent.peek(len));
            self.note_arrivals();
        }
    }

    pub fn peer_receive(&mut self, mut most: usize) {
        let mut buffer = vec![0; most.min(32 << 10)];
        while let Some(peer) = self.peer.as_mut().filter(|_| most > 0 && !self.log.has_seen_end) {
            match peer.read(&mut buffer[..most.min(32 << 10)]) {
                Ok(0) => self.log.has_seen_end = true,
                Ok(count) => {
                    self.check_received(&buffer[..count]);
                    most -= count;
                }
                Err(error) => {
                    self.note(&error);
                    break;
                }
            }
        }
        self.say_what_is_due();
    }

    fn check_received(&mut self, wire: &[u8]) {
        let (log, record) = (&mut self.log, &mut *self.subject.record());
        assert!(!log.has_seen_goodbye, "bytes after the layer's goodbye");
        log.has_seen_hello |= memchr::memchr(HELLO, wire).is_some();
        log.has_seen_goodbye |= wire.ends_with(&[GOODBYE]);
        for part in tape_parts(wire) {
            let Some(relay) = &mut record.relay else {
                log.received.expect(part);
                continue;
            };
            let own = record.written.position.saturating_sub(log.received.position);
            let (own, relayed) = part.split_at(own.min(part.len()));
            log.received.expect(own);
            relay.output.expect(relayed);
            log.relayed += relayed.len();
        }
    }

    /// The layer's marks, and then the FIN, as soon as the socket has room for them.
    fn say_what_is_due(&mut self) {
        if self.log.has_seen_hello && !self.log.has_said_hello {
            self.log.has_said_hello = self.send(&[HELLO]) > 0;
        }
        if self.log.wants_to_end && self.log.has_said_hello && !self.log.has_said_goodbye {
            self.log.has_said_goodbye = self.send(&[GOODBYE]) > 0;
        }
        let owes_a_mark = self.log.has_seen_hello && !self.log.has_said_goodbye;
        if self.log.wants_to_end && !self.log.has_half_closed && !owes_a_mark {
            self.log.has_half_closed = true;
            self.peer.iter_mut().for_each(|peer| peer.half_close());
        }
    }

    pub fn peer_half_close(&mut self) {
        self.log.wants_to_end = true;
        self.say_what_is_due();
    }

    pub fn peer_leave(&mut self, how: Left) {
        if how == Left::Closed {
            self.peer_half_close();
        }
        self.note_arrivals();
        let Some(peer) = self.peer.take() else { return };
        self.log.left = Some(how);
        if how == Left::Reset {
            peer.reset();
        }
    }

    /// The hang-up that the handler must have heard of by now, paused or not.
    fn due_hang_up(&self, has_sent_fin: bool) -> Option<HangUp> {
        let has_fin_arrived = |peer: &dyn Peer| peer.in_flight() == Some(0);
        match (self.log.left, self.peer.as_deref()) {
            // After both FINs there is no connection left to reset.
            (Some(Left::Reset), _) if self.log.has_half_closed && has_sent_fin => None,
            (Some(Left::Reset), _) if self.log.sees_resets => Some(HangUp::Reset),
            (_, Some(peer)) if self.log.has_half_closed && has_fin_arrived(peer) => {
                Some(HangUp::Fin)
            }
            _ => None,
        }
    }

    /// Lets the peer read, and returns whether all that is owed so far has happened.
    pub fn has_settled(&mut self) -> bool {
        self.peer_receive(usize::MAX);
        let (log, record) = (&self.log, &*self.subject.record());
        if record.reason.is_some() {
            return true;
        }
        let has_heard = match self.due_hang_up(record.has_output_ended) {
            Some(HangUp::Fin) => record.hang_up.is_some(),
            Some(how) => record.hang_up == Some(how),
            None => true,
        };
        // A relay may be closing for its partner's sake. The audit checks what it has passed on.
        let may_be_closing =
            record.is_ending() || record.relay.is_some() || record.is_handshaking();
        let is_gone = log.left.is_some() || record.hang_up == Some(HangUp::Reset);
        if is_gone || record.relay.is_some() || record.is_handshaking() {
            return has_heard || may_be_closing;
        }
        let has_output =
            log.received.position == record.written.position && record.marks.is_empty();
        if may_be_closing {
            return has_output;
        }
        let has_input = record.read.position == log.sent.position
            && record.has_input_ended == log.has_half_closed;
        let is_paused = record.holds.pause || record.holds.named;
        has_output
            && has_heard
            && (has_input || is_paused)
            && log.has_seen_end == record.has_output_ended
            && record.commands_done == self.commands
            && (record.to_produce == 0 || record.has_output_ended)
            && (record.timer, record.holds.reply, record.holds.job) == (None, false, false)
            && !record.is_rebalancing
            && (record.moving_to.is_none() || record.holds.is_ambiguous)
    }

    /// Lifts all that keeps the channel from ending in good order. It may be repeated.
    pub fn wind_down(&mut self) {
        let record = self.subject.record();
        if record.reason.is_some() {
            return;
        }
        let Record { holds, relay, .. } = &*record;
        let is_due = [
            (holds.pause, Command::Resume),
            (holds.named, Command::Release),
            (relay.is_none() && !record.has_output_ended, Command::HalfClose),
        ];
        let (is_idle, waits_for_hello) = (
            record.commands_done == self.commands,
            record.has_greeting && !self.log.has_seen_hello,
        );
        drop(record);
        for (_, command) in is_due.into_iter().filter(|(is_due, _)| *is_due && is_idle) {
            self.tell(command);
        }
        if !waits_for_hello {
            self.peer_half_close();
        }
    }

    /// Lets the peer read, and returns whether both ends are done.
    pub fn has_ended(&mut self) -> bool {
        let has_closed = self.subject.record().reason.is_some();
        self.peer_receive(usize::MAX);
        let (log, record) = (&self.log, self.subject.record());
        let is_detached = matches!(record.reason, Some(CloseReason::Detached { .. }));
        let has_all = is_detached && log.received.position == record.written.position;
        has_closed && (log.left.is_some() || log.has_seen_end || log.error.is_some() || has_all)
    }
}
