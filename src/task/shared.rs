//! What a channel's handler shares with its async streams, and each step that a stream can take.
//!
//! The lock is only for `Send`. It is never held across user code.

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::task::{self, Poll, ready};

use super::executor::Executor;
use super::home::Home;
use super::host::Host;
use super::supervised::HAS_CANCELLED;
use super::waiters::Waiters;
use crate::channel::pull::{Decode, Pulled, Put, Unit};
use crate::error::{Error, duplicate};
use crate::pipeline::{HangUp, Layer};
use crate::sync::{Mutex, Ordering, lock};
use crate::table::Key;
use crate::wire::Address;

/// Far from the tags that an earlier handler of the channel is likely to have left in its output.
const FIRST_TAG: u64 = 1 << 63;

/// What the handler has been told.
pub(super) enum News {
    Sent(u64),
    HangUp(HangUp),
    Drain,
    Failing(io::Error),
    Closed(io::Result<()>),
    HandlerGone,
    /// Something that a waiting future finds out by asking the channel.
    Other,
}

#[derive(Default)]
enum Receiving {
    #[default]
    Open,
    /// The next `recv` says that the loop is draining.
    DrainUntold,
    /// The last `recv` said so.
    DrainJustTold,
    Ended,
    /// The input was bad. The channel is still open, for a last word.
    Failed {
        error: io::Error,
        has_last_word: bool,
    },
}

#[derive(Default)]
enum Life {
    #[default]
    Open,
    Failing(io::Error),
    Closed(io::Result<()>),
    /// The channel has another handler.
    Upgraded,
}

#[derive(Default)]
struct Status {
    life: Life,
    receiving: Receiving,
    /// Whether bytes have been taken past the codec since it last looked.
    is_codec_passed_by: bool,
    hang_up: Option<HangUp>,
    has_ended_output: bool,
    /// Whether an owner has cancelled a future and then let go in good order, and nothing has been sent since. A
    /// cancelled future is dropped a moment later, so its clone would otherwise decide the ending.
    expects_cancel: bool,
    /// How many marks it has made, and how many of those have reached the kernel.
    marked: u64,
    sent: u64,
}

impl Status {
    /// Fails unless the channel is open.
    #[inline]
    fn check(&self) -> io::Result<()> {
        match &self.life {
            Life::Open => Ok(()),
            Life::Failing(error) | Life::Closed(Err(error)) => Err(duplicate(error)),
            Life::Closed(Ok(())) | Life::Upgraded => Err(Error::Closed.into()),
        }
    }
}

/// What a channel's handler shares with its [`Stream`]s.
pub(super) struct Shared {
    pub(super) home: Arc<Home>,
    pub(super) key: Key,
    pub(super) peer: OnceLock<Address>,
    streams: AtomicUsize,
    status: Mutex<Status>,
    pub(super) readers: Waiters,
    /// Those who wait for anything else.
    pub(super) others: Waiters,
}

impl Shared {
    pub(super) fn new(executor: &Executor, key: Key) -> Arc<Shared> {
        let (peer, streams, status, readers, others) = Default::default();
        Arc::new(Shared {
            home: Arc::clone(executor.home()),
            key,
            peer,
            streams,
            status,
            readers,
            others,
        })
    }

    pub(super) fn record(&self, news: News) {
        let mut status = lock(&self.status);
        match news {
            News::Sent(tag) => {
                status.sent +=
                    u64::from(tag == FIRST_TAG + status.sent && status.sent < status.marked)
            }
            News::HangUp(how) => status.hang_up = Some(how),
            News::Drain if matches!(status.receiving, Receiving::Open) => {
                status.receiving = Receiving::DrainUntold
            }
            News::Failing(error) => status.life = Life::Failing(error),
            News::Closed(outcome) => status.life = Life::Closed(outcome),
            News::HandlerGone if !matches!(status.life, Life::Closed(_)) => {
                status.life = Life::Upgraded
            }
            News::Drain | News::HandlerGone | News::Other => {}
        }
    }

    pub(super) fn add_owner(&self) {
        self.streams.fetch_add(1, Ordering::Relaxed);
    }

    /// The last owner to let go ends the channel, and so does any that panics.
    pub(super) fn drop_owner(self: &Arc<Self>) {
        let (is_last, has_cancelled) =
            (self.streams.fetch_sub(1, Ordering::AcqRel) == 1, HAS_CANCELLED.get());
        self.after_poll(move |shared, host, failure| {
            let mut status = lock(&shared.status);
            let is_expected =
                |error| status.expects_cancel && Error::of(error) == Some(&Error::Cancelled);
            let failure = failure.filter(|&error| !is_expected(error));
            status.expects_cancel = failure.is_none() && (status.expects_cancel || has_cancelled);
            drop(status);
            let ends = match failure {
                Some(error) => is_last || matches!(Error::of(error), Some(Error::Panicked(_))),
                None => is_last && !host.is_handed_over(shared.key),
            };
            if ends {
                shared.release(host, failure);
            }
        });
    }

    /// Calls `then` after the poll that is under way, when it is known whether that has failed.
    pub(super) fn after_poll(
        self: &Arc<Self>,
        then: impl FnOnce(Arc<Shared>, &mut dyn Host, Option<&io::Error>) + Send + 'static,
    ) {
        let shared = Arc::clone(self);
        let panic = std::thread::panicking()
            .then(|| io::Error::from(Error::Panicked("the stream's owner".into())));
        self.home.soon(move |_, executor| {
            executor.after_poll(Box::new(move |host, failure| {
                then(shared, host, failure.or(panic.as_ref()))
            }));
        });
    }

    /// Whether `error` is the notice of a drain that the last `recv` gave.
    pub(super) fn is_own_drain(&self, error: &io::Error) -> bool {
        Error::of(error) == Some(&Error::Draining)
            && matches!(lock(&self.status).receiving, Receiving::DrainJustTold)
    }

    pub(super) fn wake_all(&self) {
        self.readers.wake_all();
        self.others.wake_all();
    }

    /// Ends the channel for an owner that has done with it, because of `failure` if there is one.
    pub(super) fn release(&self, host: &mut dyn Host, failure: Option<&io::Error>) {
        let status = lock(&self.status);
        let ending = match (&status.life, &status.receiving, failure) {
            (Life::Open, _, Some(error)) => Some((duplicate(error), false)),
            (Life::Open, Receiving::Failed { error, has_last_word }, _) => {
                Some((duplicate(error), *has_last_word))
            }
            (Life::Open, ..) => None,
            _ => return,
        };
        drop(status);
        match ending {
            Some((error, has_last_word)) => host.fail(self.key, error, has_last_word),
            None => host.close(self.key),
        }
    }

    #[inline]
    fn poll_with_host<T>(
        &self,
        call: impl FnOnce(&mut dyn Host, &Executor) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.home.with_host(call)?
    }

    /// Is ready once `decode` has taken something, or the input has ended.
    pub(super) fn poll_receive(
        &self,
        task: &task::Context<'_>,
        unit: Unit,
        decode: &mut Decode<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_with_host(|host, executor| {
            ready!(executor.poll_channel_step(host, task, self.key));
            let mut status = lock(&self.status);
            match &status.receiving {
                Receiving::Ended => return Poll::Ready(Ok(())),
                Receiving::Failed { error, .. } => return Poll::Ready(Err(duplicate(error))),
                Receiving::DrainUntold if unit == Unit::Message => {
                    status.receiving = Receiving::DrainJustTold;
                    return Poll::Ready(Err(Error::Draining.into()));
                }
                Receiving::DrainJustTold => {
                    status.receiving = Receiving::Open;
                    status.check()?;
                }
                Receiving::Open | Receiving::DrainUntold => status.check()?,
            }
            let is_replaced =
                std::mem::replace(&mut status.is_codec_passed_by, unit == Unit::Bytes);
            drop(status);
            let unit =
                if is_replaced && unit == Unit::Message { Unit::MessageAfterBytes } else { unit };
            match host.pull(self.key, unit, decode) {
                Ok(Pulled::Message) => {
                    executor.note_input_taken();
                    Poll::Ready(Ok(()))
                }
                Ok(Pulled::Nothing) => Poll::Pending,
                Ok(Pulled::End) => {
                    lock(&self.status).receiving = Receiving::Ended;
                    Poll::Ready(Ok(()))
                }
                Err(error) => {
                    lock(&self.status).receiving =
                        Receiving::Failed { error: duplicate(&error), has_last_word: false };
                    self.readers.wake_all();
                    Poll::Ready(Err(error))
                }
            }
        })
    }

    pub(super) fn poll_send(
        &self,
        task: &task::Context<'_>,
        put: &mut Put<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_with_host(|host, executor| {
            ready!(executor.poll_channel_step(host, task, self.key));
            let mut status = lock(&self.status);
            status.check()?;
            status.expects_cancel = false;
            let is_last_word = matches!(status.receiving, Receiving::Failed { .. });
            drop(status);
            if !host.put_if_writable(self.key, put)? {
                return Poll::Pending;
            }
            if is_last_word {
                self.ask_for_clean_end();
            }
            Poll::Ready(Ok(()))
        })
    }

    fn ask_for_clean_end(&self) {
        if let Receiving::Failed { has_last_word, .. } = &mut lock(&self.status).receiving {
            *has_last_word = true;
        }
    }

    pub(super) fn poll_sent(&self, mark: u64) -> Poll<io::Result<()>> {
        let status = lock(&self.status);
        match status.life {
            _ if status.sent >= mark => Poll::Ready(Ok(())),
            Life::Closed(Ok(())) => Poll::Ready(Ok(())),
            Life::Open if status.hang_up == Some(HangUp::Reset) => {
                Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()))
            }
            _ => status.check().map_or_else(|error| Poll::Ready(Err(error)), |()| Poll::Pending),
        }
    }

    /// The I/O traits' flush, which only reports a failure.
    pub(super) fn check_flush(&self) -> io::Result<()> {
        let status = lock(&self.status);
        if matches!(status.life, Life::Closed(Ok(()))) { Ok(()) } else { status.check() }
    }

    /// Returns the number of a mark that comes after all that has been written.
    pub(super) fn last_mark(&self, host: &mut dyn Host) -> io::Result<u64> {
        let status = lock(&self.status);
        if status.has_ended_output || matches!(status.life, Life::Closed(Ok(()))) {
            return Ok(status.marked);
        }
        status.check()?;
        let tag = FIRST_TAG + status.marked;
        drop(status);
        let is_marked = host.mark(self.key, tag)?;
        let mut status = lock(&self.status);
        status.marked += u64::from(is_marked);
        Ok(status.marked)
    }

    pub(super) fn poll_shutdown(&self) -> Poll<io::Result<()>> {
        self.poll_with_host(|host, _| {
            let mark = self.last_mark(host)?;
            if !std::mem::replace(&mut lock(&self.status).has_ended_output, true) {
                host.shutdown_output(self.key);
            }
            self.poll_sent(mark)
        })
    }

    pub(super) fn add_layer(&self, layer: Box<dyn Layer>) -> io::Result<()> {
        lock(&self.status).check()?;
        self.home.with_host(|host, _| host.add_layer(self.key, layer))?
    }

    pub(super) fn close(&self) -> io::Result<()> {
        self.ask_for_clean_end();
        self.home.with_host(|host, _| self.release(host, None))
    }

    pub(super) fn abort(&self, host: &mut dyn Host) {
        if !matches!(lock(&self.status).life, Life::Upgraded) {
            host.abort(self.key);
        }
    }

    pub(super) fn poll_closed(&self) -> Poll<io::Result<()>> {
        match &lock(&self.status).life {
            Life::Open | Life::Failing(_) => Poll::Pending,
            Life::Closed(outcome) => Poll::Ready(outcome.as_ref().copied().map_err(duplicate)),
            Life::Upgraded => Poll::Ready(Err(Error::Closed.into())),
        }
    }

    pub(super) fn poll_hang_up(&self) -> Poll<HangUp> {
        let status = lock(&self.status);
        let has_closed = !matches!(status.life, Life::Open);
        status.hang_up.or(has_closed.then_some(HangUp::Reset)).map_or(Poll::Pending, Poll::Ready)
    }

    pub(super) async fn established(&self) -> io::Result<()> {
        let attempt = |host: &mut dyn Host, _: &Executor| {
            lock(&self.status).check()?;
            if host.is_established(self.key) { Poll::Ready(Ok(())) } else { Poll::Pending }
        };
        self.others.until(|_| self.poll_with_host(attempt)).await
    }
}
