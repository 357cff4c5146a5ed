//! The calls by which user code holds a channel's input back: pauses, jobs, and tasks for other loops.

use std::any::TypeId;
use std::io;

use super::calls::Channel;
use super::handler::{Handler, OutMessage, own_channel, wrong_handler};
use super::notices::{Notice, Visit};
use super::state::{Call, Hold};
use crate::error::{Error, Rejected};
use crate::event_loop::{Admission, Context, LoopHandle, OffloadId, Task};
use crate::table::Key;

/// Messages that may wait at another loop before a channel that sends more is held.
const UNHELD_MESSAGES: usize = 4096;

/// The same in bytes, if all were as large as the input that this one stands for.
const UNHELD_BYTES: usize = 4 << 20;

/// Estimates the size of a task for another loop, by the input that was delivered since the last such task.
#[derive(Default)]
pub(super) struct Forwarded {
    undelivered: usize,
    weight: usize,
}

impl Forwarded {
    #[inline]
    pub(super) fn before(undelivered: usize) -> Forwarded {
        Forwarded { undelivered, weight: 0 }
    }

    /// Several tasks for one message each have its weight.
    fn weigh(&mut self, undelivered: usize) -> usize {
        if undelivered < self.undelivered {
            *self = Forwarded { undelivered, weight: self.undelivered - undelivered };
        }
        self.weight
    }
}

/// The hard limit. Pausing senders is not enough: short-lived channels can each leave a task behind.
const MOST_MESSAGES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct UserHolds {
    names: Vec<&'static str>,
    /// The outflow's count of writes at `pause_for_reply`.
    writes_before_reply: u16,
}

impl UserHolds {
    pub(super) fn has_names(&self) -> bool {
        !self.names.is_empty()
    }
}

/// An offloaded job that a channel waits for.
pub(super) struct Job {
    /// The type of handler that its result is for.
    pub(super) handler: TypeId,
    pub(super) id: OffloadId,
}

impl<M: ?Sized, S> Channel<'_, M, S> {
    /// Delivers no more messages, not even those already read, until [`resume`](Self::resume).
    pub fn pause(&mut self) {
        self.own().set_hold(Hold::Pause, true);
    }

    /// Like [`pause`](Self::pause), for a request whose reply comes from elsewhere, such as an
    /// upstream. Write the reply and then [`resume`](Self::resume), and replies keep their order.
    ///
    /// [`on_drain`](Handler::on_drain) waits too, so a shutdown answers every request that was read.
    /// So does a move that was asked for earlier. A [`relay`](Context::relay) ends this pause.
    pub fn pause_for_reply(&mut self) {
        let mut entry = self.own();
        let writes = entry.state().outflow.writes();
        entry.conn.extras().portable.user_holds.writes_before_reply = writes;
        entry.set_hold(Hold::Reply, true);
    }

    /// Undoes [`pause`](Self::pause) or [`pause_for_reply`](Self::pause_for_reply).
    ///
    /// If both are in force each needs its own call, and a call made after a write ends `pause_for_reply`'s
    /// pause. Code that stops the input for reasons of its own is safer with [`hold`](Self::hold).
    pub fn resume(&mut self) {
        let mut entry = self.own();
        let state = *entry.state();
        let has_replied = entry.conn.extras.as_ref().is_some_and(|extras| {
            extras.portable.user_holds.writes_before_reply != state.outflow.writes()
        });
        let is_for_reply = has_replied || !state.inflow.is_held_by(Hold::Pause);
        if !is_for_reply || !entry.change().inflow.release(Hold::Reply) {
            return entry.set_hold(Hold::Pause, false);
        }
        entry.hold_if_replies_are_full();
        if entry.is_moving() {
            entry.notify(Notice::Move);
        }
    }

    /// Like [`pause`](Self::pause), until [`release`](Self::release) is called with the same name.
    /// Messages flow only while there is no hold and no pause, so parts of a program that know nothing
    /// of each other can each stop the input. Holding a name twice is the same as once.
    ///
    /// ```
    /// # use netloop::{Channel, Handler, TestLoop, codec::Lines};
    /// # struct Echo;
    /// # impl Handler for Echo { type Codec = Lines;
    /// #     fn on_read(&mut self, ch: &mut Channel, _: &mut (), line: &[u8]) -> std::io::Result<()> { ch.write(line) } }
    /// let mut test = TestLoop::new(());
    /// let id = test.open(Lines::default(), Echo);
    /// test.with(|cx, _| cx.channel(id).map(|mut ch| ch.hold("rate limit")))?;
    /// test.feed(id, b"hi\n");
    /// test.with(|cx, _| cx.channel(id).map(|mut ch| ch.resume()))?;
    /// assert_eq!(test.output(id), b"");
    /// test.with(|cx, _| cx.channel(id).map(|mut ch| ch.release("rate limit")))?;
    /// assert_eq!(test.output(id), b"hi\n");
    /// # std::io::Result::Ok(())
    /// ```
    pub fn hold(&mut self, name: &'static str) {
        let mut entry = self.own();
        let names = &mut entry.conn.extras().portable.user_holds.names;
        if !names.contains(&name) {
            names.push(name);
        }
        entry.set_hold(Hold::Named, true);
    }

    /// Undoes [`hold`](Self::hold), if that name is held.
    pub fn release(&mut self, name: &str) {
        let mut entry = self.own();
        let holds = &mut entry.conn.extras().portable.user_holds;
        holds.names.retain(|&held| held != name);
        let is_held = holds.has_names();
        entry.set_hold(Hold::Named, is_held);
    }

    /// Runs `job`, which may block, on the offload pool, and then `done` with the handler and the
    /// result. No message is delivered meanwhile, so replies keep the order of their requests.
    ///
    /// A full pool never refuses such a job: the channel just waits longer. If the job panics, or
    /// the handler is not an `H` by then, the channel fails. If it closes first, `done` does not run,
    /// and a job that has not begun waits behind all others. It may then never run: only the latest 256
    /// such are kept, and no shutdown waits for them.
    ///
    /// # Errors
    ///
    /// The channel is closed, moving or waiting for another job, or the pool cannot start a thread.
    ///
    /// ```
    /// use std::io;
    /// use netloop::{Channel, Handler, codec::Lines};
    ///
    /// struct Sizes;
    ///
    /// impl Handler for Sizes {
    ///     type Codec = Lines;
    ///
    ///     fn on_read(&mut self, ch: &mut Channel, _: &mut (), name: &[u8]) -> io::Result<()> {
    ///         let name = String::from_utf8_lossy(name).into_owned();
    ///         ch.offload_in_order(
    ///             move || std::fs::metadata(name),
    ///             |_: &mut Self, ch, _, found| ch.write(found?.len().to_string().as_bytes()),
    ///         )
    ///     }
    /// }
    /// ```
    #[track_caller]
    pub fn offload_in_order<H: Handler<S>, R: Send + 'static>(
        &mut self,
        job: impl FnOnce() -> R + Send + 'static,
        done: impl FnOnce(&mut H, &mut Channel<'_, OutMessage<H, S>, S>, &mut S, R) -> io::Result<()>
        + 'static,
    ) -> io::Result<()> {
        let key = self.key;
        self.conn().stream.state.permits(Call::Offload)?;
        let id = self.cx.offload_as(Admission::Always, job, move |cx, _, result| {
            // The loop has stopped waiting for the job, and is about to cut the channel.
            if result.as_ref().is_err_and(|error| Error::of(error) == Some(&Error::ShutDown)) {
                return;
            }
            let Some(mut entry) = cx.entry(key) else { return };
            entry.notify(Notice::Offloaded(Box::new(move |handler, cx, state| {
                let handler = handler.downcast_mut().ok_or_else(wrong_handler::<H>)?;
                done(handler, &mut own_channel::<H, S>(cx, key), state, result?)
            })));
        })?;
        let mut entry = self.own();
        entry.conn.extras().job = Some(Job { handler: TypeId::of::<H>(), id });
        entry.set_hold(Hold::Job, true);
        Ok(())
    }

    /// Queues `task` on a loop, this one or another, on this channel's account. A full task queue does
    /// not refuse it: if that loop is far behind, the channel stops reading until it has caught up. That is
    /// at 4,096 tasks, or at 4 MiB, where a task counts as the input that was delivered for it.
    /// Tasks sent this way from one loop to another keep their order. A sleeping loop is woken once for all
    /// that a turn has sent it.
    ///
    /// # Errors
    ///
    /// Hands the task back if that loop has shut down, cannot start its thread, or is a million such
    /// tasks behind.
    #[track_caller]
    pub fn execute_on<T>(
        &mut self,
        target: &LoopHandle<T>,
        task: impl FnOnce(&mut Context<T>, &mut T) + Send + 'static,
    ) -> Result<(), Rejected<Task<T>>> {
        let waiting = target.posted();
        if waiting >= MOST_MESSAGES {
            return Err(Rejected::new(Error::QueueFull, Task::new(task)));
        }
        target.post_in_batch(task)?;
        let common = self.own().common;
        let weight =
            if common.replying.is_some() { common.forwarded.weigh(common.undelivered) } else { 0 };
        if waiting >= UNHELD_MESSAGES || waiting.saturating_mul(weight) >= UNHELD_BYTES {
            self.cx.count_loop_behind(self.key, true);
            let caught_up = CaughtUp { home: self.cx.loop_handle().clone(), key: self.key };
            _ = target.post(move |_, _| drop(caught_up));
        }
        Ok(())
    }
}

/// Tells a channel's loop that another has caught up, when it is dropped on whichever thread.
struct CaughtUp<S: 'static> {
    home: LoopHandle<S>,
    key: Key,
}

impl<S> Drop for CaughtUp<S> {
    fn drop(&mut self) {
        let key = self.key;
        _ = self.home.post(move |cx, _| cx.count_loop_behind(key, false));
    }
}

impl<S> Context<S> {
    fn count_loop_behind(&mut self, key: Key, is_behind: bool) {
        let Some(mut entry) = self.entry(key) else { return };
        let count = &mut entry.conn.extras().loops_behind;
        *count = if is_behind { *count + 1 } else { *count - 1 };
        let is_held = *count > 0;
        entry.set_hold(Hold::OtherLoop, is_held);
    }

    pub(super) fn finish_offload(&mut self, state: &mut S, key: Key, visit: Box<Visit<S>>) {
        let Some(mut entry) = self.entry(key) else { return };
        entry.conn.extras().job = None;
        entry.set_hold(Hold::Job, false);
        match entry.state().life.is_open() {
            true => self.call_for_replies(state, key, |handler, cx, state| {
                visit(handler, cx, state).or_else(|error| cx.excuse(key, error))
            }),
            false => self.discard(visit),
        }
    }
}
