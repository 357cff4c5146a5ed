//! Waiting for a time, by the loop's timers and its clock.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{self, Poll, Waker};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::executor::{self, Executor};
use super::home::{Home, away_from_home};
use crate::event_loop::TimerId;

/// Far enough to stand for never, and near enough for any system's `Instant`.
const LONGEST_DELAY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Clone, Copy, Debug)]
enum Due {
    /// The loop's clock, which may be manual, has not been read for it yet.
    AfterFirstPoll(Duration),
    At(Instant),
}

struct Alarm {
    home: Arc<Home>,
    timer: TimerId,
    waker: Waker,
}

impl Drop for Alarm {
    fn drop(&mut self) {
        let timer = self.timer;
        self.home.soon(move |host, _| host.cancel_timer(timer));
    }
}

/// The future of [`sleep`] and [`sleep_until`]. It is never early.
#[must_use = "it does nothing unless it is awaited"]
pub struct Sleep {
    due: Due,
    alarm: Option<Alarm>,
}

pub(super) fn now() -> Option<Instant> {
    Executor::current()?.with_host(|host| host.now())
}

/// Waits for `delay`. In a [`TestLoop`](crate::TestLoop) that is by the manual clock.
pub fn sleep(delay: Duration) -> Sleep {
    let delay = delay.min(LONGEST_DELAY);
    Sleep { due: now().map_or(Due::AfterFirstPoll(delay), |now| Due::At(now + delay)), alarm: None }
}

/// Waits until `deadline`.
pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep { due: Due::At(deadline), alarm: None }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<()> {
        task::ready!(self.poll_deadline(task));
        executor::poll_step(task)
    }
}

impl Sleep {
    fn poll_deadline(&mut self, task: &task::Context<'_>) -> Poll<()> {
        let executor = Executor::expect_current();
        let now = now().unwrap_or_else(|| panic!("{}", away_from_home()));
        let deadline = match self.due {
            Due::AfterFirstPoll(delay) => now + delay,
            Due::At(deadline) => deadline,
        };
        self.due = Due::At(deadline);
        if now >= deadline {
            return Poll::Ready(());
        }
        if !self.alarm.as_ref().is_some_and(|alarm| alarm.waker.will_wake(task.waker())) {
            let timer = executor.with_host(|host| host.wake_at(deadline, task.waker().clone()));
            self.alarm = timer.map(|timer| Alarm {
                home: Arc::clone(executor.home()),
                timer,
                waker: task.waker().clone(),
            });
        }
        Poll::Pending
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sleep").field(&self.due).finish()
    }
}

/// Waits for `future`, for at most `limit` from when it is first pending.
///
/// # Errors
///
/// [`TimedOut`](io::ErrorKind::TimedOut), and the future is dropped. Streams that it owned are reset, after what was
/// queued; those that it borrowed go on.
pub async fn timeout<F: IntoFuture>(limit: Duration, future: F) -> io::Result<F::Output> {
    let (mut future, mut limit) = (
        pin!(Some(future.into_future())),
        Sleep { due: Due::AfterFirstPoll(limit.min(LONGEST_DELAY)), alarm: None },
    );
    let mut has_yielded = false;
    poll_fn(|task| {
        if let Some(Poll::Ready(output)) = future.as_mut().as_pin_mut().map(|it| it.poll(task)) {
            return Poll::Ready(Ok(output));
        }
        task::ready!(limit.poll_deadline(task));
        // The future may be pending only because the slice is spent, so it then gets one more poll.
        if !std::mem::replace(&mut has_yielded, true) {
            task::ready!(executor::poll_step(task));
        }
        let timed_out = io::ErrorKind::TimedOut.into();
        Executor::expect_current().abandon(&timed_out, || future.set(None));
        Poll::Ready(Err(timed_out))
    })
    .await
}
