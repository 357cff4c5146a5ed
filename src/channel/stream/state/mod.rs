//! A stream's state, and every question that can be answered from that alone. There is no I/O here.
//!
//! The lifecycle, the inflow and the outflow each own their fields, and change by named transitions.
//! The two directions end separately. [`State::interest`] derives what the selector watches, and
//! [`State::next_step`] decides whether the channel has ended, and how. What must hold between the
//! three is in [`State::check_invariants`].

mod deadlines;
mod inflow;
mod lifecycle;
mod outflow;
mod permits;
#[cfg(test)]
mod tests;

pub(super) use self::deadlines::{Deadline, Deadlines, KernelQueues};
pub(super) use self::inflow::{Hold, Holds, Inflow, InputEnd, InputStage, Leftover};
pub(super) use self::lifecycle::{Activity, Lifecycle, Origin, Setup};
pub(super) use self::outflow::{Breakage, Outflow, OutputStage};
pub(super) use self::permits::Call;
use crate::channel::phase::{Awaits, Drain, Phase};
use crate::pipeline::HangUp;
use crate::sys::Interest;

/// Holds that only user code releases, and so perhaps never.
const USERS_HOLDS: Holds = Holds::of([Hold::Pause, Hold::Named, Hold::Reply]);

/// Holds that a drain does not wait for.
const PLAIN_PAUSES: Holds = Holds::of([Hold::Pause, Hold::Named]);

/// Holds that a drain waits for, whether or not there is input behind them.
const WORK_IN_HAND: Holds =
    Holds::of([Hold::Job, Hold::Reply, Hold::Pull, Hold::Move, Hold::Upgrade, Hold::Reroute]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct State {
    pub(super) life: Lifecycle,
    pub(super) inflow: Inflow,
    pub(super) outflow: Outflow,
}

/// What a channel holds beside its state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffers {
    pub(super) has_input: bool,
    pub(super) has_output: bool,
    pub(super) has_layers: bool,
}

/// What a channel must do next towards its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Step {
    /// Both directions have ended.
    Close,
    SayGoodbye,
    SendFin,
    /// It waits for nothing but its peer's FIN, and not for long.
    AwaitPeer,
    /// It ends in good order, unless a reason was recorded.
    End,
    /// It ends with a reset, once the peer has what the kernel holds.
    Reset,
    /// It ends with the error that broke its output.
    EndBroken,
}

impl State {
    pub(super) fn new(origin: Origin) -> State {
        State { life: Lifecycle::new(origin), inflow: Inflow::new(), outflow: Outflow::new() }
    }

    /// Delivers no more, and ends the output cleanly unless it has failed.
    pub(super) fn close(&mut self) {
        self.outflow.finish();
        self.life.advance(Phase::Closing);
    }

    pub(super) fn fail(&mut self) {
        // Its output was stopped for the next owner to go on with, and not because it was whole.
        if self.life.stop(Activity::Detaching) {
            self.outflow.cut_short();
        }
        self.outflow.fail();
        self.life.advance(Phase::Closing);
    }

    pub(super) fn detach(&mut self) {
        self.close();
        self.life.begin(Activity::Detaching);
    }

    /// Returns whether a move was under way.
    pub(super) fn call_off_move(&mut self) -> bool {
        self.life.stop(Activity::Moving) && self.inflow.release(Hold::Move)
    }

    /// The reserved replies have all been written, or never will be.
    pub(super) fn pay_off_replies(&mut self) {
        self.outflow.pay_off_replies();
        self.inflow.release(Hold::Window);
    }

    pub(super) fn break_output(&mut self, has_lost: bool) {
        self.outflow.break_off(has_lost);
        self.inflow.release(Hold::OwnOutput);
        self.inflow.note_hang_up(HangUp::Reset);
    }

    #[inline]
    pub(super) fn may_decode(&self) -> bool {
        !self.inflow.is_held() && self.life.is_open() && !self.inflow.is_end_delivered()
    }

    /// Whether to read from the transport.
    #[inline]
    pub(super) fn wants_bytes(&self, has_input: bool) -> bool {
        self.wants_bytes_despite(Holds::NONE, has_input)
    }

    #[inline]
    fn wants_bytes_despite(&self, ignored: Holds, has_input: bool) -> bool {
        let State { life, inflow, outflow } = *self;
        if !life.is_connected() || inflow.is_exhausted() || inflow.awaits_turn() {
            return false;
        }
        if !life.is_open() {
            // Read only to discard: closing a socket with unread input sends a reset.
            return !life.is(Activity::Detaching);
        }
        if inflow.stage() != InputStage::Open || inflow.is_held_by(Hold::Rate) {
            return false;
        }
        let is_drain_waiting = matches!(life.drain(), Drain::Answering | Drain::Queued);
        if !inflow.is_held_except_by(ignored) && !is_drain_waiting {
            return true;
        }
        // A handshake goes on whatever the holds, or the writes behind it would never leave. A broken
        // channel reads one buffer ahead, to learn whether anything is left to deliver.
        let has_message_waiting = has_input && inflow.has_undecoded();
        !inflow.is_held_by(Hold::Reroute)
            && (life.setup() == Setup::Handshaking || outflow.is_broken() && !has_message_waiting)
    }

    /// What the selector must watch.
    #[inline]
    pub(super) fn interest(&self) -> Interest {
        let State { life, inflow, outflow } = *self;
        if life.setup() == Setup::Connecting {
            return Interest::WRITE;
        }
        let mut interest = Interest::empty();
        // A dead socket is always ready, so it is not watched. Its remaining input is read without
        // the selector.
        if outflow.is_broken() {
            return interest;
        }
        // `on_open` comes within a turn, and waiting for it would cost a change of interest.
        // Likewise, an owner that has pulled all the bytes usually comes back before more arrive.
        let ignored = match inflow.has_undecoded() {
            true => const { Holds::of([Hold::Open]) },
            false => const { Holds::of([Hold::Open, Hold::Pull]) },
        };
        if self.wants_bytes_despite(ignored, false) {
            interest = Interest::READ;
        } else if life.is_open() && inflow.is_peer_present() && !inflow.awaits_turn() {
            interest = Interest::INPUT_END;
        }
        interest.set(Interest::WRITE, outflow.awaits() == Awaits::Writable);
        interest
    }

    /// Whether to read without waiting for the selector.
    #[inline]
    pub(super) fn must_read_unasked(&self, has_input: bool) -> bool {
        let is_due = self.outflow.is_broken() || self.life.drain() == Drain::Reading;
        is_due && self.life.is_open() && self.wants_bytes(has_input)
    }

    /// Whether the handler can be given something that no readiness will announce.
    #[inline]
    pub(super) fn must_resume(&self, has_input: bool) -> bool {
        let has_news = self.inflow.has_undecoded() || self.inflow.stage() != InputStage::Open;
        has_news && self.may_decode()
            || self.inflow.has_untold_hang_up() && self.life.is_open()
            || self.must_read_unasked(has_input)
    }

    /// Whether a drain that has begun no longer waits for this channel's input to be answered.
    pub(super) fn has_answered(&self, has_input: bool) -> bool {
        let State { life, inflow, .. } = *self;
        if !life.is_open() || life.is(Activity::Relaying) || life.drain() == Drain::Told {
            return true;
        }
        if inflow.is_held_by_any(WORK_IN_HAND)
            || inflow.awaits_turn()
            || self.outflow.owes_replies()
        {
            return false;
        }
        if inflow.is_held_by_any(PLAIN_PAUSES) {
            return true;
        }
        let is_unread = life.drain() == Drain::Reading && inflow.stage() == InputStage::Open;
        let is_undecoded =
            has_input && inflow.has_undecoded() && life.setup() == Setup::Established;
        !is_unread && !is_undecoded
    }

    /// Whether input that had arrived before the drain is on its way to the handler, and waits only for a loop's time.
    pub(super) fn is_delivering_for_drain(&self, has_input: bool) -> bool {
        const FOR_TIME: Holds =
            Holds::of([Hold::Open, Hold::Reroute, Hold::OtherLoop, Hold::Turn, Hold::TurnInBatch]);
        let State { life, inflow, .. } = *self;
        let has_some = life.drain() == Drain::Reading && inflow.may_have_more()
            || has_input && inflow.has_undecoded();
        life.is_open()
            && !life.is(Activity::Relaying)
            && !inflow.is_held_except_by(FOR_TIME)
            && (has_some || inflow.awaits_turn())
    }

    /// Decides whether the channel has ended, and how. `None` if it must wait, or goes on serving.
    pub(super) fn next_step(&self, buffers: Buffers) -> Option<Step> {
        let State { life, inflow, outflow } = *self;
        let is_closing = life.phase() == Phase::Closing;
        let is_flushed = !buffers.has_output && !outflow.owes_replies() && !outflow.is_waiting();
        let can_just_close = is_closing && inflow.is_exhausted();
        match outflow.stage() {
            _ if !life.is_live() => None,
            OutputStage::Open => None,
            OutputStage::Broken(breakage) => self.step_when_broken(breakage, buffers),
            // What waits for a connect or a handshake cannot be sent.
            OutputStage::Resetting => (!outflow.is_waiting()).then_some(Step::Reset),
            _ if !is_closing && inflow.is_end_delivered() => Some(Step::Close),
            OutputStage::Finished if can_just_close => Some(Step::End),
            OutputStage::Finished => is_closing.then_some(Step::AwaitPeer),
            _ if !is_flushed => None,
            _ if life.setup() == Setup::Connecting => is_closing.then_some(Step::End),
            _ if life.setup() == Setup::Handshaking => is_closing.then_some(Step::AwaitPeer),
            OutputStage::Finishing if buffers.has_layers => Some(Step::SayGoodbye),
            // A close sends the FIN itself, and a socket that is handed back must not have one.
            _ if can_just_close || life.is(Activity::Detaching) => Some(Step::End),
            _ => Some(Step::SendFin),
        }
    }

    fn step_when_broken(&self, breakage: Breakage, buffers: Buffers) -> Option<Step> {
        let State { life, inflow, .. } = *self;
        let is_harmless = breakage == Breakage::Harmless && !life.is(Activity::Detaching);
        let end =
            |is_whole| Some(if is_harmless && is_whole { Step::End } else { Step::EndBroken });
        match inflow.stage() {
            _ if !life.is_open() => end(true),
            _ if inflow.has_untold_hang_up() || inflow.awaits_turn() => None,
            InputStage::Open => None,
            InputStage::EndDelivered(input_end) => end(input_end == InputEnd::Clean),
            InputStage::EndSeen(_) if !inflow.is_held() => None,
            InputStage::EndSeen(InputEnd::Unclean)
                if buffers.has_input && inflow.has_undecoded() || inflow.is_held_by(Hold::Pull) =>
            {
                None
            }
            // A clean end is worth waiting for, behind a hold that is sure to be released.
            InputStage::EndSeen(InputEnd::Clean)
                if buffers.has_input || !inflow.is_held_by_any(USERS_HOLDS) =>
            {
                None
            }
            InputStage::EndSeen(_) => end(false),
        }
    }

    /// # Panics
    ///
    /// The three parts contradict each other.
    pub(super) fn check_invariants(&self) {
        let State { life, inflow, outflow } = *self;
        let implies = |premise: bool, conclusion: bool| assert!(!premise || conclusion, "{self:?}");
        let has_sent_an_end =
            matches!(outflow.stage(), OutputStage::SayingGoodbye | OutputStage::Finished);
        implies(life.phase() == Phase::Closing, !outflow.is_open());
        implies(outflow.stage() == OutputStage::Resetting, !life.is_open());
        implies(has_sent_an_end, life.setup() == Setup::Established);
        implies(outflow.is_broken(), !outflow.is_waiting() && !inflow.is_peer_present());
        implies(inflow.is_exhausted(), inflow.stage() != InputStage::Open);
        implies(inflow.is_held_by(Hold::OwnOutput), !outflow.is_writable() && !outflow.is_broken());
        implies(inflow.is_held_by(Hold::Window), outflow.owes_replies());
        implies(outflow.owes_replies(), !has_sent_an_end && !life.is(Activity::Moving));
        implies(life.is(Activity::Detaching), !life.is_open());
        implies(life.is(Activity::Moving), life.is_open() && inflow.is_held_by(Hold::Move));
        implies(life.is(Activity::Moving), !inflow.is_held_by(Hold::Job));
        implies(life.is(Activity::Moving), !inflow.is_held_by(Hold::Upgrade));
        implies(life.setup() == Setup::Handshaking, inflow.is_held_by(Hold::Handshake));
        implies(life.setup() == Setup::Connecting, inflow.is_held_by(Hold::Open));
    }
}
