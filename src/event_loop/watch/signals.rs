//! Signals as loop events.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::{AtShutdown, Next, WatchId};
use crate::error::Describe;
use crate::event_loop::context::Context;
use crate::sys::signal::{Signal, SignalPipe};
use crate::sys::{Interest, Trigger};

/// A subscription to a signal. [`Context::unwatch`] ends it.
#[derive(Debug)]
pub struct SignalWatch(SignalPipe);

impl AsFd for SignalWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<S> Context<S> {
    /// Calls `handler` on this loop after `signal` arrives. Several arrivals may merge into one call.
    ///
    /// No thread needs a signal mask, and handlers that were installed earlier are still called.
    /// The signal's earlier action returns once its last watcher has gone. A forked child has that
    /// action from the start.
    #[track_caller]
    pub fn watch_signal(
        &mut self,
        signal: Signal,
        mut handler: impl FnMut(&mut Context<S>, &mut S) + 'static,
    ) -> io::Result<WatchId<SignalWatch>> {
        let pipe = SignalPipe::new(signal).describe(format_args!("watch the {signal:?} signal"))?;
        let id = self.watch(
            SignalWatch(pipe),
            Interest::READ,
            Trigger::Level,
            move |pipe, _, cx, state| {
                if pipe.0.take() > 0 {
                    handler(cx, state);
                }
                Ok(Next::Keep)
            },
        )?;
        self.watches.set_at_shutdown(id.key, AtShutdown::StaysUncounted);
        Ok(id)
    }
}
