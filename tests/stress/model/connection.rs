//! One connection as the driver sees it: the peer's socket, and what both ends must have seen.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use netloop::CloseReason;
use socket2::Socket;

use super::faults;
use super::subject::{Command, Subject};
use crate::tape::Tape;

#[derive(Debug)]
pub struct Connection {
    pub subject: Subject,
    /// The two ways of writing have no order between them, so a channel keeps to one.
    pub writes_by_handle: bool,
    /// `None` once the peer has reset the connection.
    peer: Option<Socket>,
    sent: Tape,
    received: Tape,
    commands: usize,
    has_half_closed: bool,
    has_seen_end: bool,
    error: Option<ErrorKind>,
    is_closed_by_handle: bool,
}

impl Connection {
    pub fn new(subject: Subject, peer: Option<Socket>, tapes: [Tape; 2], by_handle: bool) -> Self {
        peer.iter().for_each(|peer| peer.set_nonblocking(true).unwrap());
        Connection {
            subject,
            writes_by_handle: by_handle,
            peer,
            sent: tapes[0],
            received: tapes[1],
            commands: 0,
            has_half_closed: false,
            has_seen_end: false,
            error: None,
            is_closed_by_handle: false,
        }
    }

    pub fn tell(&mut self, command: Command) {
        let handle = self.subject.record().handle.clone();
        if handle.is_some_and(|handle| handle.notify((self.commands, command)).is_ok()) {
            self.commands += 1;
        }
    }

    pub fn write_by_handle(&mut self, len: usize) {
        let record = &mut *self.subject.record();
        if record.handle.as_ref().is_some_and(|h| h.write(record.written.peek(len)).is_ok()) {
            record.written.position += len;
        }
    }

    pub fn close_by_handle(&mut self) {
        self.is_closed_by_handle = true;
        self.subject.record().handle.iter().for_each(|handle| handle.close());
    }

    fn note(&mut self, error: &std::io::Error) {
        self.error =
            self.error.or(Some(error.kind()).filter(|&kind| kind != ErrorKind::WouldBlock));
    }

    pub fn peer_send(&mut self, len: usize) {
        let Some(peer) = self.peer.as_mut().filter(|_| !self.has_half_closed) else { return };
        match peer.write(self.sent.peek(len)) {
            Ok(count) => self.sent.position += count,
            Err(error) => self.note(&error),
        }
    }

    pub fn peer_receive(&mut self, mut most: usize) {
        let (Some(peer), mut buffer) = (&mut self.peer, [0; 32 << 10]) else { return };
        while most > 0 && !self.has_seen_end {
            match peer.read(&mut buffer[..most.min(32 << 10)]) {
                Ok(0) => self.has_seen_end = true,
                Ok(count) => {
                    self.received.expect(&buffer[..count]);
                    most -= count;
                }
                Err(error) => return self.note(&error),
            }
        }
    }

    pub fn peer_half_close(&mut self) {
        self.has_half_closed = true;
        self.peer.iter().for_each(|peer| _ = peer.shutdown(Shutdown::Write));
    }

    pub fn peer_reset(&mut self) {
        self.peer.take().into_iter().for_each(|peer| _ = peer.set_linger(Some(Duration::ZERO)));
    }

    /// Lets the peer read, and returns whether all that is owed so far has happened.
    pub fn has_settled(&mut self) -> bool {
        self.peer_receive(usize::MAX);
        let record = self.subject.record();
        if record.reason.is_some() || self.peer.is_none() {
            return true;
        }
        let has_output =
            self.received.position == record.written.position && record.marks.is_empty();
        if record.is_closing || self.is_closed_by_handle {
            return has_output && self.has_seen_end && !self.has_half_closed;
        }
        let has_input = record.read.position == self.sent.position
            && record.has_input_ended == self.has_half_closed;
        has_output
            && (has_input || record.is_paused)
            && self.has_seen_end == record.has_output_ended
            && record.commands_done == self.commands
            && record.timer.is_none()
            && record.moving_to.is_none()
    }

    /// Lets the peer read, and returns whether both ends are done.
    pub fn has_ended(&mut self) -> bool {
        self.peer_receive(usize::MAX);
        let is_peer_done = self.peer.is_none() || self.has_seen_end || self.error.is_some();
        is_peer_done && self.subject.record().reason.is_some()
    }

    /// Checks the outcome, once the loops have ended.
    pub fn audit(&self, may_be_cut: bool) {
        assert!(self.subject.is_dropped_by_its_loop(), "the handler has leaked");
        let record = self.subject.record();
        let is_reset = self.peer.is_none();
        let is_explained = match record.reason.as_ref().expect("no on_close") {
            CloseReason::Finished => !record.is_aborted,
            CloseReason::Aborted => record.is_aborted,
            CloseReason::ShutDown => may_be_cut,
            CloseReason::Failed(error) => is_reset || faults::is_injected(error),
            _ => false,
        };
        let has_all_output = self.received.position == record.written.position;
        let has_finished = matches!(record.reason, Some(CloseReason::Finished)) && !is_reset;
        let is_tcp = |peer: &Socket| peer.local_addr().is_ok_and(|address| !address.is_unix());
        let looks_whole = self.has_seen_end && self.error.is_none() && self.peer.iter().any(is_tcp);
        let has_all_input = self.has_half_closed && record.read.position == self.sent.position;
        // Part of a write may have left by the time that the socket fails it.
        let has_failed = matches!(record.reason, Some(CloseReason::Failed(_)));
        let has_too_much = self.received.position > record.written.position;
        let broken = [
            (!is_explained, "nothing explains the reason for the close"),
            (has_finished && !may_be_cut && !has_all_output, "output is lost"),
            (has_finished && !record.marks.is_empty(), "a mark is lost"),
            (looks_whole && !has_all_output, "output that was cut off looks whole"),
            (record.has_input_ended && !is_reset && !has_all_input, "input is lost"),
            (has_too_much && !has_failed, "a refused write has gone out"),
        ];
        let broken = broken.iter().find(|(is_broken, _)| *is_broken);
        drop(record);
        assert!(broken.is_none(), "{broken:?}: {self:?}");
    }
}
