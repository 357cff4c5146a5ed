//! Signals that a future awaits.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::{fmt, io};

use super::home::Home;
use super::spawn::draining;
use super::waiters::Arrival;
use crate::error::Error;
use crate::event_loop::{SignalWatch, WatchId};
use crate::sys::signal::Signal;

/// [`Context::watch_signal`](crate::Context::watch_signal) for a future. The watch ends when this is dropped.
pub struct Signals {
    home: Arc<Home>,
    watch: WatchId<SignalWatch>,
    arrival: Arc<Arrival>,
    has_told_of_drain: bool,
}

impl Signals {
    /// Watches `signal` from now on.
    pub fn watch(signal: Signal) -> io::Result<Signals> {
        let home = Home::current()?;
        let arrival = Arc::new(Arrival::default());
        let shared = Arc::clone(&arrival);
        let on_signal = move || shared.announce();
        let watch = home.with_host(|host, _| host.watch_signal(signal, Box::new(on_signal)))??;
        Ok(Signals { home, watch, arrival, has_told_of_drain: false })
    }

    /// Waits until the signal has come, since the last call. Several arrivals may merge into one. It is safe to cancel.
    ///
    /// # Errors
    ///
    /// [`Error::Draining`], once.
    pub async fn recv(&mut self) -> io::Result<()> {
        self.home.with_host(|_, _| ())?;
        let (mut arrival, mut draining) = (pin!(self.arrival.take()), pin!(draining()));
        poll_fn(|task| {
            if arrival.as_mut().poll(task).is_ready() {
                return Poll::Ready(Ok(()));
            }
            if self.has_told_of_drain || draining.as_mut().poll(task).is_pending() {
                return Poll::Pending;
            }
            self.has_told_of_drain = true;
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
