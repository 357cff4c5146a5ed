//! A stream's input: how far it has come, and who is holding it back.

use crate::pipeline::HangUp;

/// A reason to deliver no message. Whoever takes one releases it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Hold {
    /// Until `on_open`.
    Open,
    /// From when a layer is added until `on_handshake`.
    Handshake,
    /// From `move_to` until `on_moved`.
    Move,
    /// From `upgrade` until the new handler's `on_open`.
    Upgrade,
    /// The input's way has changed, as by a new layer or a relay. Released when it is next settled.
    Reroute,
    /// By `pause`.
    Pause,
    /// By `hold`, under at least one name.
    Named,
    /// By `pause_for_reply`.
    Reply,
    /// Its owner pulls messages, and has yet to find that there is none left.
    Pull,
    /// That owner has spent its slice with input left. Until it is next polled, its replies wait for the rest.
    PullInBatch,
    /// By `offload_in_order`.
    Job,
    /// Its window of reserved replies is full.
    Window,
    /// It has read what its rate limit allows for now.
    Rate,
    /// Its own replies are over the high water mark.
    OwnOutput,
    /// At least one channel that it is linked to is unwritable.
    Link,
    /// The channel that it relays to is unwritable.
    Relay,
    /// At least one loop is far behind with its `execute_on` tasks.
    OtherLoop,
    /// It has more to read, and waits in the loop's backlog.
    Turn,
    /// The same in the middle of a batch. Its notices wait too, so its handler cannot tell.
    TurnInBatch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Holds(u32);

impl Holds {
    pub(crate) const NONE: Holds = Holds(0);

    pub(crate) const fn of<const N: usize>(holds: [Hold; N]) -> Holds {
        let (mut bits, mut index) = (0, 0);
        while index < N {
            bits |= 1 << holds[index] as u32;
            index += 1;
        }
        Holds(bits)
    }
}

/// Whether the input is whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum InputEnd {
    Clean,
    Unclean,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum InputStage {
    Open,
    /// No more bytes will come; some may still be undecoded.
    EndSeen(InputEnd),
    EndDelivered(InputEnd),
}

/// What the transport may still give. A layer can end the input before the transport does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Source {
    Open,
    /// A syscall has returned the reset, and none will again: a read of zero bytes does not mean a clean end.
    Reset,
    Exhausted,
}

/// What is known of the bytes that the channel has kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Leftover {
    /// The codec needs more.
    Incomplete,
    /// Decoding stopped for a hold, and must be tried again.
    Undecoded,
    /// The same, and a new layer has replaced the bytes that the codec had looked at.
    Replaced,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Peer {
    Present,
    /// It has left, and the handler has not been told yet.
    Untold(HangUp),
    Told(HangUp),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Inflow {
    holds: Holds,
    stage: InputStage,
    source: Source,
    leftover: Leftover,
    peer: Peer,
}

impl Inflow {
    pub(super) fn new() -> Inflow {
        Inflow {
            holds: Holds::of([Hold::Open]),
            stage: InputStage::Open,
            source: Source::Open,
            leftover: Leftover::Incomplete,
            peer: Peer::Present,
        }
    }

    #[inline]
    pub(crate) fn hold(&mut self, hold: Hold) {
        self.holds.0 |= Holds::of([hold]).0;
    }

    /// Returns whether it was held.
    #[inline]
    pub(crate) fn release(&mut self, hold: Hold) -> bool {
        let was_held = self.is_held_by(hold);
        self.holds.0 &= !Holds::of([hold]).0;
        was_held
    }

    #[inline]
    pub(crate) fn is_held_by(self, hold: Hold) -> bool {
        self.is_held_by_any(Holds::of([hold]))
    }

    #[inline]
    pub(crate) fn is_held_by_any(self, holds: Holds) -> bool {
        self.holds.0 & holds.0 != 0
    }

    #[inline]
    pub(crate) fn is_held(self) -> bool {
        self.is_held_except_by(Holds::NONE)
    }

    #[inline]
    pub(crate) fn awaits_turn(self) -> bool {
        self.is_held_by_any(const { Holds::of([Hold::Turn, Hold::TurnInBatch]) })
    }

    /// Whether the messages of a read are only partly answered, for lack of time.
    #[inline]
    pub(crate) fn is_in_mid_batch(self) -> bool {
        self.is_held_by_any(const { Holds::of([Hold::TurnInBatch, Hold::PullInBatch]) })
    }

    #[inline]
    pub(super) fn is_held_except_by(self, ignored: Holds) -> bool {
        self.holds.0 & !ignored.0 != 0
    }

    #[inline]
    pub(crate) fn stage(self) -> InputStage {
        self.stage
    }

    pub(crate) fn may_have_more(self) -> bool {
        self.stage == InputStage::Open
    }

    #[inline]
    pub(crate) fn is_end_delivered(self) -> bool {
        matches!(self.stage, InputStage::EndDelivered(_))
    }

    #[inline]
    pub(crate) fn is_exhausted(self) -> bool {
        self.source == Source::Exhausted
    }

    pub(crate) fn note_reset(&mut self) {
        if self.source == Source::Open {
            self.source = Source::Reset;
        }
    }

    /// The transport has no more to give. Returns whether that shows the peer to have ended in order.
    pub(crate) fn exhaust(&mut self) -> InputEnd {
        match std::mem::replace(&mut self.source, Source::Exhausted) {
            Source::Open => InputEnd::Clean,
            _ => InputEnd::Unclean,
        }
    }

    /// Only the first end counts.
    pub(crate) fn see_end(&mut self, end: InputEnd) {
        if self.stage == InputStage::Open {
            self.stage = InputStage::EndSeen(end);
        }
    }

    pub(crate) fn deliver_end(&mut self) {
        if let InputStage::EndSeen(end) = self.stage {
            self.stage = InputStage::EndDelivered(end);
        }
    }

    /// For a relay, which must pass on an end that the handler has had.
    pub(crate) fn deliver_end_again(&mut self) {
        if let InputStage::EndDelivered(end) = self.stage {
            self.stage = InputStage::EndSeen(end);
        }
    }

    #[inline]
    pub(crate) fn has_undecoded(self) -> bool {
        self.leftover != Leftover::Incomplete
    }

    /// For decoding that begins now.
    #[inline]
    pub(crate) fn take_leftover(&mut self) -> Leftover {
        std::mem::replace(&mut self.leftover, Leftover::Incomplete)
    }

    #[inline]
    pub(crate) fn put_off_decoding(&mut self) {
        if self.leftover == Leftover::Incomplete {
            self.leftover = Leftover::Undecoded;
        }
    }

    pub(crate) fn replace_leftover(&mut self) {
        self.leftover = Leftover::Replaced;
    }

    #[inline]
    pub(super) fn is_peer_present(self) -> bool {
        self.peer == Peer::Present
    }

    /// A reset is reported even after a FIN. After a reset, nothing more is reported.
    pub(crate) fn note_hang_up(&mut self, how: HangUp) {
        if matches!(
            (self.peer, how),
            (Peer::Present, _)
                | (Peer::Untold(HangUp::Fin) | Peer::Told(HangUp::Fin), HangUp::Reset)
        ) {
            self.peer = Peer::Untold(how);
        }
    }

    #[cfg(feature = "async")]
    pub(crate) fn hang_up(self) -> Option<HangUp> {
        match self.peer {
            Peer::Present => None,
            Peer::Untold(how) | Peer::Told(how) => Some(how),
        }
    }

    #[inline]
    pub(crate) fn has_untold_hang_up(self) -> bool {
        matches!(self.peer, Peer::Untold(_))
    }

    #[inline]
    pub(crate) fn take_hang_up(&mut self) -> Option<HangUp> {
        let Peer::Untold(how) = self.peer else { return None };
        self.peer = Peer::Told(how);
        Some(how)
    }
}
