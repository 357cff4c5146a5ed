//! Where a stream is in its life, and the one thing that it may be busy with.

use crate::channel::phase::{Drain, Phase};

/// How far the connection has been set up. A channel that is closing may still be at any of these,
/// because its output cannot leave before the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Setup {
    Connecting,
    Handshaking,
    Established,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Activity {
    Moving,
    Detaching,
    Relaying,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    /// Accepted or adopted.
    Accepted,
    Dialled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lifecycle {
    setup: Setup,
    phase: Phase,
    activity: Option<Activity>,
    drain: Drain,
    origin: Origin,
}

impl Lifecycle {
    pub(super) fn new(origin: Origin) -> Lifecycle {
        let (setup, phase) = (Setup::Connecting, Phase::Open);
        Lifecycle { setup, phase, activity: None, drain: Drain::NotBegun, origin }
    }

    #[inline]
    pub(crate) fn setup(self) -> Setup {
        self.setup
    }

    #[inline]
    pub(crate) fn phase(self) -> Phase {
        self.phase
    }

    #[inline]
    pub(crate) fn is(self, activity: Activity) -> bool {
        self.activity == Some(activity)
    }

    #[inline]
    pub(crate) fn drain(self) -> Drain {
        self.drain
    }

    pub(crate) fn origin(self) -> Origin {
        self.origin
    }

    /// Whether the handler is still told of events.
    #[inline]
    pub(crate) fn is_open(self) -> bool {
        self.phase == Phase::Open
    }

    /// Whether it is open or closing.
    #[inline]
    pub(crate) fn is_live(self) -> bool {
        self.phase <= Phase::Closing
    }

    /// Whether bytes can pass through its transport.
    #[inline]
    pub(crate) fn is_connected(self) -> bool {
        self.is_live() && self.setup != Setup::Connecting
    }

    pub(crate) fn connect(&mut self) {
        debug_assert_eq!(self.setup, Setup::Connecting);
        self.setup = Setup::Established;
    }

    pub(crate) fn begin_handshake(&mut self) {
        debug_assert_ne!(self.setup, Setup::Connecting);
        self.setup = Setup::Handshaking;
    }

    /// The handshake has succeeded, or never will.
    pub(crate) fn end_handshake(&mut self) {
        if self.setup == Setup::Handshaking {
            self.setup = Setup::Established;
        }
    }

    pub(crate) fn begin(&mut self, activity: Activity) {
        debug_assert_eq!(self.activity, None);
        self.activity = Some(activity);
    }

    /// Returns whether that was its activity.
    pub(crate) fn stop(&mut self, activity: Activity) -> bool {
        self.activity.take_if(|current| *current == activity).is_some()
    }

    pub(crate) fn set_drain(&mut self, drain: Drain) {
        self.drain = drain;
    }

    /// A channel that closes does so on the loop where it is.
    pub(crate) fn advance(&mut self, phase: Phase) {
        self.stop(Activity::Moving);
        self.phase = self.phase.max(phase);
    }
}
