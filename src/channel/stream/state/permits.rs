//! The one table of which call is allowed when.

use std::io;

use super::{Activity, Hold, Setup, State};
use crate::error::{Error, invalid};

/// The calls that can be refused for the channel's state.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Call {
    Write,
    Reserve,
    Flush,
    AddLayer,
    Offload,
    Upgrade,
    Move,
    Relay,
    Detach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Obstacle {
    Ended,
    Closing,
    OutputEnded,
    OutputBroken,
    Connecting,
    Moving,
    Upgrading,
    Relaying,
    AwaitingJob,
    AwaitingReply,
    OwingReplies,
}

impl Call {
    /// What forbids it. The first that applies is named in the refusal.
    fn obstacles(self) -> &'static [Obstacle] {
        use Obstacle::*;
        match self {
            Call::Write => &[Ended, OutputEnded],
            Call::Reserve => &[Ended, OutputEnded, Moving],
            Call::AddLayer => &[Ended, OutputEnded, OwingReplies],
            Call::Flush => &[Ended, OutputBroken],
            Call::Offload => &[Closing, Moving, AwaitingJob],
            // A pending move does not block an upgrade: the upgrade cancels the move.
            Call::Upgrade => &[Closing],
            Call::Move => &[
                Closing,
                Connecting,
                Moving,
                Upgrading,
                Relaying,
                AwaitingJob,
                AwaitingReply,
                OwingReplies,
            ],
            Call::Relay => &[Closing, Moving, Relaying],
            Call::Detach => &[Ended, OutputEnded, Connecting, Relaying],
        }
    }

    fn verb(self) -> &'static str {
        match self {
            Call::Write => "be written to",
            Call::Reserve => "reserve a reply",
            Call::Flush => "be flushed",
            Call::AddLayer => "take a layer",
            Call::Offload => "offload a job",
            Call::Upgrade => "be upgraded",
            Call::Move => "move",
            Call::Relay => "be relayed",
            Call::Detach => "be detached",
        }
    }
}

impl State {
    fn has(&self, obstacle: Obstacle) -> bool {
        let State { life, inflow, outflow } = *self;
        match obstacle {
            Obstacle::Ended => !life.is_live(),
            Obstacle::Closing => !life.is_open(),
            Obstacle::OutputEnded => !outflow.is_open(),
            Obstacle::OutputBroken => outflow.is_broken(),
            Obstacle::Connecting => life.setup() == Setup::Connecting,
            Obstacle::Moving => life.is(Activity::Moving),
            Obstacle::Upgrading => inflow.is_held_by(Hold::Upgrade),
            Obstacle::Relaying => life.is(Activity::Relaying),
            Obstacle::AwaitingJob => inflow.is_held_by(Hold::Job),
            Obstacle::OwingReplies => outflow.owes_replies(),
            Obstacle::AwaitingReply => inflow.is_held_by(Hold::Reply),
        }
    }

    pub(crate) fn permits(&self, call: Call) -> io::Result<()> {
        let Some(&obstacle) = call.obstacles().iter().find(|&&it| self.has(it)) else {
            return Ok(());
        };
        let reason = match obstacle {
            Obstacle::Connecting => "is still connecting",
            Obstacle::Moving => "is moving",
            Obstacle::Upgrading => "is being upgraded",
            Obstacle::Relaying => "is relayed",
            Obstacle::AwaitingJob => "is waiting for an offloaded job",
            Obstacle::OwingReplies => "has replies reserved",
            Obstacle::AwaitingReply => "is paused for a reply",
            Obstacle::Ended
            | Obstacle::Closing
            | Obstacle::OutputEnded
            | Obstacle::OutputBroken => {
                return Err(Error::Closed.into());
            }
        };
        Err(invalid(format!("a channel that {reason} cannot {}", call.verb())))
    }

    /// [`Call::Write`]'s row, for the path that every message takes.
    #[inline]
    pub(crate) fn takes_writes(&self) -> bool {
        self.outflow.is_open() && self.life.is_live()
    }
}
