//! A stream's output: how far it has come, and what it waits for.

use crate::channel::phase::Awaits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum OutputStage {
    Open,
    /// No more writes are taken. What is queued goes out, and then a clean end.
    Finishing,
    /// All that was written has reached the kernel, and the layers have put their own end.
    SayingGoodbye,
    /// The FIN is sent.
    Finished,
    /// The output is incomplete. What is queued goes out, and then a reset.
    Resetting,
    /// Nothing more can be sent.
    Broken(Breakage),
}

/// What a reset or a failed send has cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Breakage {
    /// Nothing so far, but the output had not been ended.
    Interrupted,
    /// Nothing: all output had been sent, and only our FIN or a layer's closing bytes were left.
    Harmless,
    Lossy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Pressure {
    Writable,
    /// It has passed the high water mark, and not yet fallen to the low one.
    Unwritable,
}

/// Where a write goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Route {
    ToQueue,
    /// Into the window, behind replies that are reserved and not yet written.
    BehindReplies,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Outflow {
    stage: OutputStage,
    awaits: Awaits,
    pressure: Pressure,
    route: Route,
    /// It wraps, and only shows whether there was a write between two moments.
    writes: u16,
}

impl Outflow {
    pub(super) fn new() -> Outflow {
        let (stage, pressure) = (OutputStage::Open, Pressure::Writable);
        Outflow { stage, awaits: Awaits::Nothing, pressure, route: Route::ToQueue, writes: 0 }
    }

    #[inline]
    pub(crate) fn stage(self) -> OutputStage {
        self.stage
    }

    #[inline]
    pub(crate) fn is_open(self) -> bool {
        self.stage == OutputStage::Open
    }

    #[inline]
    pub(crate) fn is_broken(self) -> bool {
        matches!(self.stage, OutputStage::Broken(_))
    }

    #[inline]
    pub(crate) fn awaits(self) -> Awaits {
        self.awaits
    }

    #[inline]
    pub(crate) fn is_waiting(self) -> bool {
        self.awaits != Awaits::Nothing
    }

    #[inline]
    pub(crate) fn wait_for(&mut self, awaits: Awaits) {
        if !self.is_broken() {
            self.awaits = awaits;
        }
    }

    /// Returns whether that is what it was waiting for.
    pub(crate) fn stop_waiting_for(&mut self, awaits: Awaits) -> bool {
        let was_waiting = self.awaits == awaits;
        if was_waiting {
            self.awaits = Awaits::Nothing;
        }
        was_waiting
    }

    #[inline]
    pub(crate) fn owes_replies(self) -> bool {
        self.route == Route::BehindReplies
    }

    #[inline]
    pub(crate) fn owe_replies(&mut self) {
        self.route = Route::BehindReplies;
    }

    pub(super) fn pay_off_replies(&mut self) {
        self.route = Route::ToQueue;
    }

    #[inline]
    pub(crate) fn is_writable(self) -> bool {
        self.pressure == Pressure::Writable
    }

    pub(crate) fn cross_mark(&mut self) {
        self.pressure = if self.is_writable() { Pressure::Unwritable } else { Pressure::Writable };
    }

    #[inline]
    pub(crate) fn writes(self) -> u16 {
        self.writes
    }

    #[inline]
    pub(crate) fn count_write(&mut self) {
        self.writes = self.writes.wrapping_add(1);
    }

    pub(crate) fn refuse_write(&mut self) {
        if self.stage == OutputStage::Broken(Breakage::Interrupted) {
            self.stage = OutputStage::Broken(Breakage::Lossy);
        }
    }

    /// The output is whole.
    pub(crate) fn finish(&mut self) {
        self.stage = match self.stage {
            OutputStage::Open => OutputStage::Finishing,
            OutputStage::Broken(Breakage::Interrupted) => OutputStage::Broken(Breakage::Harmless),
            stage => stage,
        };
    }

    pub(crate) fn say_goodbye(&mut self) {
        debug_assert_eq!(self.stage, OutputStage::Finishing);
        self.stage = OutputStage::SayingGoodbye;
    }

    pub(crate) fn send_fin(&mut self) {
        debug_assert!(matches!(self.stage, OutputStage::Finishing | OutputStage::SayingGoodbye));
        self.stage = OutputStage::Finished;
    }

    /// The channel has failed. Output that was declared whole before that still ends cleanly.
    pub(crate) fn fail(&mut self) {
        if self.is_open() {
            self.stage = OutputStage::Resetting;
        }
    }

    /// Some of the output will never be sent, even if it was declared whole.
    pub(crate) fn cut_short(&mut self) {
        use OutputStage::*;
        if matches!(self.stage, Open | Finishing | SayingGoodbye) {
            self.stage = Resetting;
        }
    }

    /// `has_lost` says whether anything that was written had yet to be sent.
    pub(crate) fn break_off(&mut self, has_lost: bool) {
        self.awaits = Awaits::Nothing;
        self.stage = OutputStage::Broken(match self.stage {
            OutputStage::Broken(breakage) => breakage,
            OutputStage::Resetting => Breakage::Lossy,
            _ if has_lost => Breakage::Lossy,
            OutputStage::Open => Breakage::Interrupted,
            _ => Breakage::Harmless,
        });
    }
}
