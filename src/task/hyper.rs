//! hyper's executor and timer.

use std::pin::Pin;
use std::time::{Duration, Instant};

use hyper::rt;

use super::spawn::spawn;
use super::time::{self, Sleep};

/// The executor and the timer to give hyper's builders, with the `hyper` feature. A [`Stream`](super::Stream) is
/// its I/O as it stands. The `web` example has a whole server.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hyper;

impl<F: Future + 'static> rt::Executor<F> for Hyper {
    fn execute(&self, future: F) {
        spawn(future);
    }
}

impl rt::Sleep for Sleep {}

impl rt::Timer for Hyper {
    fn sleep(&self, delay: Duration) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(time::sleep(delay))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(time::sleep_until(deadline))
    }

    fn now(&self) -> Instant {
        time::now().unwrap_or_else(Instant::now)
    }
}
