//! Signals as loop events.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::{Context, Next, WatchId};
use crate::error::Describe;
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
    /// Makes `SIGTERM` and `SIGINT` shut this loop down gracefully, with its group if it has one, and
    /// with `timeout` to drain. A second signal cuts the drain short.
    pub fn shutdown_on_signals(&mut self, timeout: Duration) -> io::Result<()> {
        let on_signal = move |cx: &mut Context<S>, _: &mut S| {
            let timeout = if cx.is_serving() { timeout } else { Duration::ZERO };
            match cx.handle.parent() {
                Some(group) => group.stop_for_signal(cx.id, timeout),
                None => _ = cx.handle.shutdown_gracefully(Duration::ZERO, timeout),
            }
        };
        self.watch_signal(Signal::Terminate, on_signal)?;
        self.watch_signal(Signal::Interrupt, on_signal).map(drop)
    }

    /// Calls `handler` on this loop after `signal` arrives. Several arrivals may merge into one call.
    ///
    /// No thread needs a signal mask, and handlers that were installed earlier are still called.
    /// The signal's default action is gone for the rest of the process's life.
    #[track_caller]
    pub fn watch_signal(
        &mut self,
        signal: Signal,
        mut handler: impl FnMut(&mut Context<S>, &mut S) + 'static,
    ) -> io::Result<WatchId<SignalWatch>> {
        let pipe = SignalPipe::new(signal).describe(format_args!("watch the {signal:?} signal"))?;
        Ok(self.watch(
            SignalWatch(pipe),
            Interest::READ,
            Trigger::Level,
            move |pipe, _, cx, state| {
                if pipe.0.take() {
                    handler(cx, state);
                }
                Ok(Next::Keep)
            },
        )?)
    }
}
