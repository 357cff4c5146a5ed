//! The rules on endings, checked once the loops have ended.

use std::io::ErrorKind;

use netloop::{CloseReason, HangUp, ShutdownReport};

use super::connection::{Connection, Left, PeerLog};
use super::faults;
use super::record::{Access, Ended, Record};

/// The bytes that a greeting adds to each direction.
const MARKS: usize = 2;

/// What a driver did that excuses a loss.
#[derive(Clone, Copy, Debug, Default)]
pub struct Circumstances {
    /// The shutdown had too little time.
    pub may_be_cut: bool,
    /// A loop was shut down ahead of its group.
    pub has_lone_shutdown: bool,
    /// A fault may end a connection, even one that has a reason already.
    pub has_fatal_faults: bool,
    /// The memory budget may run out, and so cut a connection in the same way.
    pub has_small_budget: bool,
}

pub fn audit(connections: &[Connection], report: ShutdownReport, circumstances: Circumstances) {
    let (mut drained, mut cut) = (0, 0);
    for connection in connections {
        let record = connection.subject.record();
        let partner = record.relay.as_ref().map(|relay| {
            connections.iter().find(|other| other.subject.is(&relay.partner)).unwrap()
        });
        let theirs = partner.map(|partner| (&partner.log, partner.subject.record()));
        let broken = broken_rule(
            End { peer: &connection.log, record: &record },
            theirs.as_ref().map(|(peer, record)| End { peer, record }),
            circumstances,
        );
        match record.reason {
            _ if !record.closed_during_shutdown => {}
            Some(CloseReason::Finished | CloseReason::Detached { .. }) => drained += 1,
            _ => cut += 1,
        }
        drop((record, theirs));
        assert!(broken.is_none(), "{broken:?}\n{connection:?}\npartner: {partner:?}");
    }
    let counts = (report.channels_drained, report.channels_cut);
    assert_eq!(counts, (drained, cut), "the report of drained and cut channels is not true");
    for mut record in connections.iter().map(|connection| connection.subject.record()) {
        (record.relay, record.on_next_read) = (None, Vec::new());
    }
    let is_dropped = |connection: &Connection| connection.subject.is_dropped_by_its_loop();
    crate::common::wait_until("no handler has leaked", || connections.iter().all(is_dropped));
}

#[derive(Clone, Copy)]
struct End<'a> {
    peer: &'a PeerLog,
    record: &'a Record,
}

impl End<'_> {
    fn reason(&self) -> &CloseReason {
        self.record.reason.as_ref().expect("no on_close")
    }

    fn is_finished(&self) -> bool {
        matches!(self.reason(), CloseReason::Finished)
    }

    fn has_failed_by(&self, kinds: &[ErrorKind]) -> bool {
        self.reason().error().is_some_and(|error| kinds.contains(&error.kind()))
    }

    fn has_failed_by_partner(&self) -> bool {
        self.reason()
            .error()
            .is_some_and(|it| it.to_string().contains("the other side of the relay"))
    }

    fn has_failed_by_reset(&self) -> bool {
        self.has_failed_by(&[ErrorKind::ConnectionReset, ErrorKind::BrokenPipe])
    }

    /// Whether anything but the peer's leaving, and a shutdown, may have stopped the input.
    fn may_have_stopped_reading(&self, circumstances: Circumstances) -> bool {
        self.record.is_ending()
            || self.record.is_handshaking()
            || circumstances.has_fatal_faults && self.reason().error().is_some()
            || circumstances.may_be_cut
            || self.was_shed()
            || self.has_lost_a_reply()
    }

    /// The loop that was to write it has ended.
    fn has_lost_a_reply(&self) -> bool {
        self.record.has_reserved
            && self.reason().error().is_some_and(|it| it.to_string().contains("reserved reply"))
    }

    fn was_shed(&self) -> bool {
        matches!(
            self.reason().error().and_then(netloop::Error::of),
            Some(netloop::Error::OverBudget { .. })
        )
    }

    /// Whether the peer was told, by a FIN or by the layer, that it had all there was.
    fn looks_whole(&self) -> bool {
        let PeerLog { has_seen_end, error, sees_resets, has_seen_hello, .. } = *self.peer;
        self.peer.has_seen_goodbye
            || has_seen_end && error.is_none() && sees_resets && !has_seen_hello
    }
}

fn broken_rule(
    end: End<'_>,
    partner: Option<End<'_>>,
    circumstances: Circumstances,
) -> Option<&'static str> {
    let (peer, record) = (end.peer, end.record);
    let has_all_output = peer.received.position == record.written.position;
    // A relay's input counts as delivered once the partner's peer has it.
    let delivered = record.read.position + partner.map_or(0, |partner| partner.peer.relayed);
    let is_partner_in_the_way = partner.is_some_and(|partner| {
        partner.may_have_stopped_reading(circumstances)
            || partner.peer.left.is_some()
            || partner.record.has_output_ended
            || record.has_output_ended
            || partner.has_failed_by(&[ErrorKind::UnexpectedEof])
    });
    let is_unhindered = !end.may_have_stopped_reading(circumstances) && !is_partner_in_the_way;
    let has_ended_cleanly = peer.has_half_closed && !record.has_shaken_hands
        || peer.has_said_goodbye
        || peer.left.is_some() && !peer.sees_resets;
    let is_relay_whole = partner.is_some_and(|partner| {
        partner.record.read.position + peer.relayed == partner.peer.sent.position
    });
    let was_asked_to_end = record.wants_clean_end
        || partner.is_some_and(|partner| partner.record.wants_clean_end)
        || is_relay_whole;
    let was_closed_by_drain = record.ended == Some(Ended::ClosedByDrain);
    let is_reset_harmless = record.ended == Some(Ended::Closed)
        && has_all_output
        // In a drain, a close that leaves input undelivered is a loss.
        && !(record.closed_during_shutdown && delivered < peer.sent.position)
        && record.marks.is_empty()
        && !(record.was_refused_a_write || record.has_greeting || partner.is_some());
    let rules = [
        (is_unhindered && delivered < peer.arrived, "1: input that had arrived is lost"),
        (
            record.has_input_ended
                && !(has_ended_cleanly && record.read.position == peer.sent.position),
            "1: a part of the input has passed for the whole",
        ),
        (
            end.has_failed_by_reset()
                && record.is_open
                && !record.is_handshaking()
                && !(record.is_ending() || partner.is_some() || circumstances.may_be_cut)
                && !(record.has_output_ended && record.has_input_ended)
                && record.hang_up != Some(HangUp::Reset),
            "2: the handler never heard of the reset",
        ),
        (end.looks_whole() && !has_all_output, "3: output that was cut off looks whole"),
        (end.looks_whole() && !was_asked_to_end, "3: a clean end that nobody asked for"),
        (
            end.looks_whole()
                && was_closed_by_drain
                && partner.is_some()
                && !is_relay_whole
                && !record.has_output_ended,
            "3: a relay that a shutdown cut looks whole",
        ),
        (is_reset_harmless && end.has_failed_by_reset(), "4: a success is called a failure"),
        (!is_explained(end, partner, circumstances), "4: nothing explains the reason"),
        (
            end.is_finished()
                && peer.left.is_none()
                && !circumstances.may_be_cut
                && !has_all_output,
            "4: output is lost, and the channel has finished",
        ),
        (end.is_finished() && !record.marks.is_empty(), "4: a mark is lost"),
        (
            end.is_finished()
                && was_closed_by_drain
                && !is_partner_in_the_way
                && !record.is_handshaking()
                && Some(delivered) < peer.arrived_before_shutdown,
            "6: a drain has dropped input, and calls that finished",
        ),
        (
            was_closed_by_drain
                && record.traits.access != Access::Id
                && !circumstances.may_be_cut
                && record.commands_done < record.commands_before_shutdown,
            "6: a shutdown has overtaken what was submitted before it",
        ),
        (
            record.was_refused_by_a_loop
                && !peer.came_late
                && !(circumstances.may_be_cut || circumstances.has_lone_shutdown),
            "6: a loop has ended while a sibling needed it",
        ),
        (
            !(delivered..=peer.sent.position + MARKS).contains(&record.traffic.0)
                || record.traffic.1 < peer.received.position + peer.relayed
                || end.looks_whole()
                    && record.traffic.1 > peer.received.position + peer.relayed + MARKS,
            "the counts of bytes are not true",
        ),
        (peer.received.position > record.written.position, "7: a refused write has gone out"),
    ];
    rules.into_iter().find(|(is_broken, _)| *is_broken).map(|(_, rule)| rule)
}

fn is_explained(end: End<'_>, partner: Option<End<'_>>, circumstances: Circumstances) -> bool {
    let (peer, record) = (end.peer, end.record);
    let has_raised = record.has_raised_an_error || record.has_timed_out;
    let relay_was_closed =
        partner.is_some_and(|partner| record.is_ending() || partner.record.is_ending());
    match end.reason() {
        CloseReason::Finished => {
            !has_raised && !matches!(record.ended, Some(Ended::Aborted | Ended::Failed))
        }
        CloseReason::Aborted => record.ended == Some(Ended::Aborted) || relay_was_closed,
        CloseReason::ShutDown => {
            let has_dropped_input = record.is_ending() && record.read.position < peer.sent.position;
            record.closed_during_shutdown
                && (circumstances.may_be_cut
                    || has_dropped_input
                    || record.is_ending() && record.has_greeting
                    || relay_was_closed)
        }
        CloseReason::Detached { unread, .. } => {
            record.ended == Some(Ended::Detached) && record.read.peek(unread.len()) == unread
        }
        CloseReason::Failed(error)
            if end.has_failed_by_partner() && error.kind() != ErrorKind::ConnectionAborted =>
        {
            partner.is_some_and(|partner| partner.has_failed_by(&[error.kind()]))
        }
        CloseReason::Failed(_) if end.has_lost_a_reply() => {
            circumstances.may_be_cut || circumstances.has_lone_shutdown || peer.came_late
        }
        CloseReason::Failed(_) if end.was_shed() => circumstances.has_small_budget,
        CloseReason::Failed(error) if faults::is_injected(error) => true,
        CloseReason::Failed(error) => match error.kind() {
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => peer.left.is_some(),
            ErrorKind::UnexpectedEof => record.has_greeting && !peer.has_said_goodbye,
            ErrorKind::TimedOut => record.has_timed_out,
            ErrorKind::ConnectionAborted => partner.is_some_and(|partner| {
                !partner.is_finished()
                    || partner.peer.left.is_some()
                    || partner.record.is_ending()
                    || partner.record.has_output_ended
            }),
            ErrorKind::Other => record.has_raised_an_error,
            _ => peer.left == Some(Left::Reset) && !record.is_open,
        },
        _ => false,
    }
}
