//! What a channel shares with its handles: their operations, and their view of its output.

use std::any::{Any, TypeId};
use std::borrow::Borrow;
use std::marker::PhantomData;
use std::sync::Arc;
use std::{io, mem};

use crate::channel::memory::{Load, MailboxShare, OutputBudget};
use crate::channel::stream::Entry;
use crate::channel::stream::handler::message_type;
use crate::channel::stream::io::Writer;
use crate::channel::stream::notices::Notice;
use crate::channel::stream::options::ChannelOptions;
use crate::error::{Error, Rejected, describe, invalid};
use crate::event_loop::{Context, LoopHandle};
use crate::pipeline::CloseReason;
use crate::promise::{Latch, Promise, Waiters};
use crate::sync::{Mutex, lock};
use crate::table::Key;
use crate::unwind::DroppedApart;

/// What an operation counts for, beside its message.
const OPERATION_WEIGHT: usize = 64;

/// About how many messages the usual weight is taken over.
const MESSAGES_IN_THE_MEAN: usize = 256;

/// Something that a handle has asked of its channel.
trait Operation<S>: Any + Send {
    /// Returns how many bytes it has added to the output.
    fn run(self: Box<Self>, cx: &mut Context<S>, key: Key) -> usize;
}

impl<S: 'static, F: FnOnce(&mut Context<S>, Key) + Send + 'static> Operation<S> for F {
    fn run(self: Box<Self>, cx: &mut Context<S>, key: Key) -> usize {
        self(cx, key);
        0
    }
}

/// Consecutive writes of one type, which so share an allocation.
struct Writes<T, M: ?Sized>(DroppedApart<T>, PhantomData<fn(&M)>);

impl<S: 'static, M: ?Sized + 'static, T: Borrow<M> + Send + 'static> Operation<S> for Writes<T, M> {
    fn run(self: Box<Self>, cx: &mut Context<S>, key: Key) -> usize {
        let mut encoded = 0;
        let written = cx.channel_by_key::<M>(key).map(|ch| ch.encoder()).and_then(|encode| {
            self.0.0.iter().try_for_each(|message| {
                cx.write_to(key, Writer::Handle, |pipeline, output| {
                    let before = output.queued();
                    encode(pipeline, message.borrow(), output)?;
                    encoded += output.queued() - before;
                    Ok(())
                })
            })
        });
        // A channel that takes no more writes has its own reason.
        if let (Err(error), Some(mut entry)) = (written, cx.entry(key))
            && entry.state().takes_writes()
        {
            entry.fail(describe("write through a handle", error));
        }
        encoded
    }
}

/// Consecutive events of one type, which also share an allocation.
struct Events<E>(DroppedApart<E>);

impl<S: 'static, E: Any + Send> Operation<S> for Events<E> {
    fn run(mut self: Box<Self>, cx: &mut Context<S>, key: Key) -> usize {
        if let Some(mut entry) = cx.entry(key) {
            self.0.0.drain(..).for_each(|event| entry.notify(Notice::FromHandle(Box::new(event))));
        }
        0
    }
}

/// The operations that the loop has not finished.
#[derive(Clone, Copy, Default)]
struct InFlight {
    count: usize,
    weight: usize,
}

/// The channel's output, as the loop last saw it.
struct View {
    backlog: usize,
    load: Load,
    budget: OutputBudget,
    options: ChannelOptions,
}

/// What the channel still takes. It only advances.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Intake {
    Everything,
    NoWrites,
    Nothing,
}

/// The later overrides the earlier, and each is sent only once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ending {
    Close,
    Abort,
}

struct Contents<S: 'static> {
    /// `None` while the channel is between loops, and once it has closed.
    home: Option<(LoopHandle<S>, Key)>,
    intake: Intake,
    ending: Option<Ending>,
    message_type: TypeId,
    operations: Vec<Box<dyn Operation<S>>>,
    in_flight: InFlight,
    share: MailboxShare,
    heaviest: usize,
    /// By how much each of the latest messages outweighed its size, as one does that owns a buffer.
    hidden_weight: usize,
    /// `hidden_weight` averaged over many messages. Writes are refused by it, so one large message
    /// must not sway it.
    usual_hidden_weight: usize,
    view: View,
    /// `is_writable` has said yes, and the loop may since have found the output far larger.
    has_promised_room: bool,
    is_emptying: bool,
    awaiting_room: Waiters<()>,
}

pub(crate) struct Mailbox<S: 'static> {
    contents: Mutex<Contents<S>>,
    closed: Latch<()>,
}

impl<S> Contents<S> {
    #[inline]
    fn expected_memory(&self) -> usize {
        self.in_flight
            .count
            .saturating_mul(self.usual_hidden_weight)
            .saturating_add(self.in_flight.weight)
    }

    /// What the water marks count.
    fn expected_backlog(&self) -> usize {
        let hidden = self.in_flight.count.saturating_mul(self.hidden_weight);
        self.view.backlog.saturating_add(self.in_flight.weight).saturating_add(hidden)
    }

    /// Charges the budget for what is in flight. One more operation may come on top.
    #[inline]
    fn reserve(&mut self) -> Result<(), usize> {
        let memory = self.expected_memory();
        if !self.share.covers(memory) {
            self.share.reached_limit().map_or(Ok(()), Err)?;
            self.share.set(memory, self.in_flight.weight);
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.expected_backlog() <= self.view.options.0.low_mark
    }

    #[inline]
    fn admit(&mut self, message_type: TypeId, weight: usize) -> io::Result<()> {
        if self.intake != Intake::Everything {
            return Err(Error::Closed.into());
        }
        if message_type != self.message_type {
            return Err(invalid("the channel has been upgraded to another message type"));
        }
        if mem::take(&mut self.has_promised_room) {
            return Ok(());
        }
        let spent = |limit| {
            describe(
                "handles have used their half of the memory budget",
                Error::OutputFull { limit }.into(),
            )
        };
        self.reserve().map_err(spent)?;
        let View { load, mut budget, ref options, .. } = self.view;
        let memory = load.memory.saturating_add(self.in_flight.weight);
        let load = Load { memory, longest_write: load.longest_write.max(self.heaviest), ..load };
        let home = self.home.as_ref().filter(|_| load.is_behind);
        let used = home.map_or(0, |(home, _)| home.metrics().queued_output.get() as usize);
        budget.used = used.saturating_add(self.in_flight.weight);
        load.admit(weight, options.0.output_limit(), budget)
    }

    fn count(&mut self, weight: usize) {
        self.in_flight.count += 1;
        self.in_flight.weight += weight;
        self.heaviest = self.heaviest.max(weight);
    }

    fn last_if<O: Operation<S>>(&mut self) -> Option<&mut O> {
        (&mut **self.operations.last_mut()? as &mut dyn Any).downcast_mut()
    }

    fn push(&mut self, operation: impl Operation<S>) {
        self.operations.push(Box::new(operation));
        if let (1, Some((home, key))) = (self.operations.len(), &self.home) {
            let key = *key;
            // A loop that refuses is about to close the channel.
            _ = home.post(move |cx, _| cx.empty_mailbox(key));
        }
    }
}

/// What handles do.
impl<S> Mailbox<S> {
    pub(super) fn write<T, M>(&self, message: T) -> Result<(), Rejected<T>>
    where
        T: Borrow<M> + Send + 'static,
        M: ?Sized + 'static,
    {
        let weight = size_of_val(message.borrow()) + OPERATION_WEIGHT;
        let mut contents = lock(&self.contents);
        if let Err(cause) = contents.admit(message_type::<M>(), weight) {
            return Err(Rejected::new(cause, message));
        }
        contents.count(weight);
        match contents.last_if::<Writes<T, M>>() {
            Some(writes) => writes.0.0.push(message),
            None => contents.push(Writes::<T, M>(DroppedApart(vec![message]), PhantomData)),
        }
        Ok(())
    }

    pub(super) fn notify<E: Any + Send>(&self, event: E) -> Result<(), Rejected<E>> {
        let mut contents = lock(&self.contents);
        if contents.intake == Intake::Nothing {
            return Err(Rejected::new(Error::Closed, event));
        }
        if contents.in_flight.weight > contents.view.options.0.max_output
            || contents.reserve().is_err()
        {
            return Err(Rejected::new(Error::QueueFull, event));
        }
        contents.count(size_of::<E>() + OPERATION_WEIGHT);
        match contents.last_if::<Events<E>>() {
            Some(events) => events.0.0.push(event),
            None => contents.push(Events(DroppedApart(vec![event]))),
        }
        Ok(())
    }

    pub(super) fn end(&self, ending: Ending) {
        let mut contents = lock(&self.contents);
        if contents.intake != Intake::Nothing && contents.ending < Some(ending) {
            (contents.intake, contents.ending) = (Intake::NoWrites, Some(ending));
            contents.push(move |cx: &mut Context<S>, key| match ending {
                Ending::Close => cx.close_channel(key),
                Ending::Abort => cx.cut_channel(key, CloseReason::Aborted),
            });
        }
    }

    pub(super) fn is_writable(&self) -> bool {
        let mut contents = lock(&self.contents);
        let is_writable = contents.intake == Intake::Everything
            && contents.expected_backlog() <= contents.view.options.0.high_mark;
        contents.has_promised_room |= is_writable;
        is_writable
    }

    pub(super) fn writable(&self) -> Promise<()> {
        let mut contents = lock(&self.contents);
        if contents.intake != Intake::Everything {
            return Promise::resolved(Err(Error::Closed.into()));
        }
        let (promise, resolver) = Promise::new(contents.home.as_ref().map(|(home, _)| home.id()));
        if contents.has_room() {
            resolver.resolve(Ok(()));
        } else {
            contents.awaiting_room.add(resolver);
        }
        promise
    }

    pub(super) fn closed(&self) -> Promise<()> {
        self.closed.promise(self.home().map(|(home, _)| home.id()))
    }

    pub(super) fn home(&self) -> Option<(LoopHandle<S>, Key)> {
        lock(&self.contents).home.clone()
    }
}

/// What the loop does.
impl<S> Mailbox<S> {
    fn update(&self, change: impl FnOnce(&mut Contents<S>)) {
        let mut contents = lock(&self.contents);
        change(&mut contents);
        let is_open = contents.intake == Intake::Everything;
        if contents.has_room() || !is_open {
            let awaiting = contents.awaiting_room.take();
            drop(contents);
            for resolver in awaiting {
                resolver.resolve(if is_open { Ok(()) } else { Err(Error::Closed.into()) });
            }
        }
    }

    /// The new home must empty the mailbox.
    pub(crate) fn set_home(&self, home: Option<(LoopHandle<S>, Key)>) {
        lock(&self.contents).home = home;
    }

    /// Returns the operations that will never run, which may hold the user's values.
    pub(crate) fn close(&self) -> impl Sized + use<S> {
        let mut dropped = Vec::new();
        self.update(|contents| {
            (contents.home, contents.intake) = (None, Intake::Nothing);
            contents.share.set(0, 0);
            dropped = mem::take(&mut contents.operations);
        });
        self.closed.announce(Ok(()));
        DroppedApart(dropped)
    }
}

impl<S> Entry<'_, S> {
    fn view(&self) -> (View, Intake) {
        let view = View {
            backlog: self.conn.backlog(),
            load: self.load(),
            budget: self.account.output(),
            options: self.conn.stream.options.clone(),
        };
        (view, if self.state().takes_writes() { Intake::Everything } else { Intake::NoWrites })
    }

    fn mailbox(&self) -> Option<&Arc<Mailbox<S>>> {
        self.conn.extras.as_ref()?.portable.mailbox.as_ref()
    }

    pub(super) fn open_mailbox(&mut self, home: LoopHandle<S>) -> Arc<Mailbox<S>> {
        if let Some(mailbox) = self.mailbox() {
            return Arc::clone(mailbox);
        }
        let (view, intake) = self.view();
        let contents = Mutex::new(Contents {
            home: Some((home, self.key)),
            intake,
            ending: None,
            message_type: self.conn.pipeline.message_type(),
            operations: Vec::new(),
            in_flight: InFlight::default(),
            share: self.account.mailbox_share(),
            heaviest: 0,
            hidden_weight: 0,
            usual_hidden_weight: 0,
            view,
            has_promised_room: false,
            is_emptying: false,
            awaiting_room: Waiters::default(),
        });
        let mailbox = Arc::new(Mailbox { contents, closed: Latch::default() });
        Arc::clone(self.conn.extras().portable.mailbox.insert(mailbox))
    }

    /// Shows the handles the output as it is now.
    pub(crate) fn publish(&self) {
        self.publish_with(|_| ());
    }

    fn publish_with(&self, change: impl FnOnce(&mut Contents<S>)) {
        let Some(mailbox) = self.mailbox() else { return };
        let (view, intake) = self.view();
        mailbox.update(|contents| {
            (contents.view, contents.intake) = (view, contents.intake.max(intake));
            change(contents);
        });
    }
}

impl<S> Context<S> {
    /// Carries out the operations that handles have had accepted.
    pub(crate) fn empty_mailbox(&mut self, key: Key) {
        self.change_and_empty_mailbox(key, |_| ());
    }

    /// Refuses further writes through handles, and carries out those that have been accepted.
    pub(crate) fn seal_mailbox(&mut self, key: Key) {
        self.change_and_empty_mailbox(key, |it| it.intake = it.intake.max(Intake::NoWrites));
    }

    /// From now on accepts only messages of this type. Those before are encoded by the present codec.
    pub(crate) fn retype_mailbox(&mut self, key: Key, message_type: TypeId) {
        self.change_and_empty_mailbox(key, |contents| contents.message_type = message_type);
    }

    fn change_and_empty_mailbox(&mut self, key: Key, change: impl FnOnce(&mut Contents<S>)) {
        let Some(entry) = self.entry(key) else { return };
        let Some(mut contents) = entry.mailbox().map(|mailbox| lock(&mailbox.contents)) else {
            return;
        };
        change(&mut contents);
        // An operation that closes the channel comes back here; the rest must not overtake.
        if contents.operations.is_empty() || mem::replace(&mut contents.is_emptying, true) {
            return;
        }
        let (operations, taken) = (mem::take(&mut contents.operations), contents.in_flight);
        drop(contents);
        // These are not the channel's replies, even if its own callback is running.
        let replying = entry.common.replying.take();
        let mut encoded = 0_usize;
        for operation in operations {
            match self.guard("a channel handle's operation", |cx| operation.run(cx, key)) {
                Ok(bytes) => encoded = encoded.saturating_add(bytes),
                // The writes behind the one that panicked are lost.
                Err(panic) => self.fail_channel(key, panic),
            }
        }
        let Some(entry) = self.entry(key) else { return };
        entry.common.replying = replying;
        entry.publish_with(|contents| {
            contents.in_flight.count -= taken.count;
            contents.in_flight.weight -= taken.weight;
            if contents.in_flight.count == 0 {
                contents.heaviest = 0;
            }
            if encoded > 0 {
                contents.hidden_weight = encoded.saturating_sub(taken.weight) / taken.count;
            }
            let earlier = contents.usual_hidden_weight.saturating_mul(MESSAGES_IN_THE_MEAN);
            let hidden = earlier.saturating_add(encoded.saturating_sub(taken.weight));
            contents.usual_hidden_weight = hidden / (MESSAGES_IN_THE_MEAN + taken.count);
            contents.share.set(contents.expected_memory(), contents.in_flight.weight);
            contents.is_emptying = false;
        });
    }
}
