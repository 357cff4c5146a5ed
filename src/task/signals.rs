//! Signals that a future awaits.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::Poll;
use std::{fmt, io};

use super::home::Home;
use super::spawn::draining;
use super::waiters::Waiters;
use crate::error::Error;
use crate::event_loop::{SignalWatch, WatchId};
use crate::sync::Ordering;
use crate::sys::signal::Signal;

#[derive(Default)]
struct Arrivals {
    has_come: AtomicBool,
    waiters: Waiters,
}

/// [`Context::watch_signal`](crate::Context::watch_signal) for a future. The watch ends when this is dropped.
pub struct Signals {
    home: Arc<Home>,
    watch: WatchId<SignalWatch>,
    arrivals: Arc<Arrivals>,
    has_told_of_drain: bool,
}

impl Signals {
    /// Watches `signal` from now on.
    pub fn watch(signal: Signal) -> io::Result<Signals> {
        let home = Home::current()?;
        let arrivals = Arc::new(Arrivals::default());
        let shared = Arc::clone(&arrivals);
        let on_signal = move || {
            shared.has_come.store(true, Ordering::Relaxed);
            shared.waiters.wake_all();
        };
        let watch = home.with_host(|host, _| host.watch_signal(signal, Box::new(on_signal)))??;
        Ok(Signals { home, watch, arrivals, has_told_of_drain: false })
    }

    /// Waits until the signal has come, since the last call. Several arrivals may merge into one. It is safe to cancel.
    ///
    /// # Errors
    ///
    /// [`Error::Draining`], once.
    pub async fn recv(&mut self) -> io::Result<()> {
        self.home.with_host(|_, _| ())?;
        let (arrivals, has_told, mut draining) =
            (&self.arrivals, &mut self.has_told_of_drain, pin!(draining()));
        arrivals
            .waiters
            .until(|task| {
                if arrivals.has_come.swap(false, Ordering::Relaxed) {
                    return Poll::Ready(Ok(()));
                }
                if *has_told
                    || draining
                        .as_mut()
                        .poll(&mut std::task::Context::from_waker(task.waker()))
                        .is_pending()
                {
                    return Poll::Pending;
                }
                *has_told = true;
                Poll::Ready(Err(Error::Draining.into()))
            })
            .await
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let watch = self.watch;
        self.home.soon(move |host, _| host.unwatch_signal(watch));
    }
}

impl fmt::Debug for Signals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signals").finish_non_exhaustive()
    }
}
