//! One loop on one thread: wait, dispatch, run tasks, flush.
//!
//! All work is bounded by time, no callback runs inside another, and an idle loop makes no system call.
//!
//! Each folder is a part that owns its fields, and imports only the parts before it in this order:
//! `tasks`, `backlog`, `timers`, `wait`, `watch`, `offload`, `life`. The files beside this one join the parts,
//! and any part may name them: every callback is given the whole [`Context`].

mod backlog;
mod clock;
mod commons;
mod context;
mod guest;
mod handle;
mod life;
mod metrics;
mod offload;
mod options;
mod shedding;
mod slice;
mod tasks;
mod timers;
mod turn;
mod upper;
mod wait;
mod watch;

pub(crate) use self::backlog::Line;
pub(crate) use self::clock::{Clock, CoarseTime, Throttle, Time};
pub use self::context::Context;
#[cfg(feature = "async")]
pub(crate) use self::guest::Guest;
pub use self::handle::LoopHandle;
pub(crate) use self::life::{GroupDrain, Launcher, Parent, start_all};
pub use self::life::{ShutdownReport, Status};
pub(crate) use self::metrics::{FailureKind, LOAD_WINDOW};
pub use self::metrics::{Failures, Phase, Snapshot};
pub(crate) use self::offload::{Admission, OffloadId};
pub use self::options::LoopOptions;
pub(crate) use self::shedding::Shedding;
pub(crate) use self::slice::{Slice, Worker};
#[cfg(feature = "async")]
pub(crate) use self::tasks::{KEPT_SLOTS, Origin};
pub use self::tasks::{Task, TaskQueue, WhenFull};
pub use self::timers::{Scheduled, TimerId};
pub use self::turn::EventLoop;
pub(crate) use self::upper::Hooks;
pub use self::wait::{Select, SelectStrategy};
pub use self::watch::{Next, RawWatch, SignalWatch, WatchId};
