//! All that user code can do to a channel, and what each does to the model.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use netloop::{Bytes, Channel, ChannelId, Context, Error, LoopHandle, RateLimit};

use super::pipeline::{Greeting, Transparent};
use super::record::{Access, Ended, Record, Relay};
use super::subject::Subject;
use crate::tape::{self, Tape};

#[derive(Clone, Debug)]
pub enum Command {
    Write(usize),
    WriteShared(usize),
    WriteFile(usize),
    /// A write that fails after it has put this many bytes, none of which may go out.
    WriteInVain(usize),
    /// Writes this much in pieces, while the channel is writable.
    Produce(usize),
    Flush,
    Mark,
    AddLayer,
    AddGreeting,
    Upgrade,
    Pause,
    Resume,
    Hold,
    Release,
    /// Pauses for a reply, which comes by way of this loop.
    Ask(LoopHandle),
    /// Reserves a reply of this length, which that loop writes after a delay.
    Reserve(usize, LoopHandle, Duration),
    Offload,
    Link(Subject),
    Unlink(Subject),
    Relay(Subject),
    SetTimer(Duration),
    ClearTimer,
    SetTimeouts(Option<Duration>),
    /// For reading, and for writing.
    SetRates([Option<RateLimit>; 2]),
    /// Keeps the loop busy, so that timeouts come due behind its back.
    Stall(Duration),
    Move(LoopHandle),
    HalfClose,
    Close,
    Abort,
    Detach,
    /// The callback returns an error.
    Fail,
    OnNextRead(Box<Command>),
}

impl Subject {
    /// The error is for the callback to return, if this runs in one.
    pub fn obey(&self, command: Command, ch: &mut Channel) -> io::Result<()> {
        // The other's record is locked first, and alone, or two loops could deadlock.
        let other = match &command {
            Command::Link(other) | Command::Unlink(other) | Command::Relay(other) => {
                other.id_on(ch.loop_handle()).filter(|&other| other != ch.id())
            }
            _ => None,
        };
        let (id, record) = (ch.id(), &mut *self.record());
        match command {
            Command::Write(len) => _ = record.write(ch, len, |ch, tape| ch.write(tape.peek(len))),
            Command::WriteShared(len) => {
                _ = record.write(ch, len, |ch, tape| {
                    let (head, body) = tape.peek(len).split_at(len.min(7));
                    ch.write_with(|output| {
                        output.put(head);
                        output.put_shared(Bytes::from_static(body));
                        Ok(())
                    })
                });
            }
            Command::WriteFile(len) => {
                _ = record.write(ch, len, |ch, tape| {
                    ch.write_with(|output| {
                        output.put_file(Arc::clone(&tape::FILE), tape.region(len));
                        Ok(())
                    })
                });
            }
            Command::WriteInVain(len) => {
                let outcome = ch.write_with(|output| {
                    output.put(record.read.peek(len));
                    Err(Error::Cancelled.into())
                });
                record.was_refused_a_write |=
                    Error::of(&outcome.unwrap_err()) == Some(&Error::Closed);
            }
            Command::Produce(len) => {
                record.to_produce += len;
                record.produce(ch);
            }
            Command::Flush => _ = ch.flush(),
            Command::Mark => {
                let tag = record.marks.back().map_or(0, |last| last + 1);
                let is_accepted = ch.mark(tag).is_ok();
                record.marks.extend(is_accepted.then_some(tag));
                record.was_refused_a_write |= !is_accepted;
                record.holds.may_have_replied = true;
            }
            Command::AddLayer if !record.has_input_ended => _ = ch.add_layer(Transparent),
            Command::AddGreeting if !record.has_greeting => {
                record.has_greeting = ch.add_layer(Greeting::default()).is_ok();
            }
            Command::Upgrade if record.ended.is_none() => {
                (record.next_generation, record.moving_to) = (record.next_generation + 1, None);
                ch.upgrade(record.traits.codec, self.of_generation(record.next_generation));
            }
            Command::Pause if !record.holds.pause && !record.holds.is_ambiguous => {
                record.holds.pause = true;
                ch.pause();
            }
            Command::Resume
                if record.holds.pause && !(record.holds.reply && record.holds.may_have_replied) =>
            {
                (record.holds.pause, record.holds.is_ambiguous) = (false, record.holds.reply);
                ch.resume();
            }
            Command::Hold => {
                record.holds.named = true;
                ch.hold("model");
            }
            Command::Release => {
                record.holds.named = false;
                ch.release("model");
            }
            Command::Ask(other) if !record.holds.reply && !record.holds.is_ambiguous => {
                let (subject, home) = (self.clone(), ch.loop_handle().clone());
                let answer = move |cx: &mut Context, _: &mut ()| subject.answer(cx, id);
                let ask = move |_: &mut Context, _: &mut ()| {
                    // The home's queue may be full, and the answer must not be lost.
                    std::thread::spawn(move || _ = home.execute(answer));
                };
                if ch.execute_on(&other, ask).is_ok() {
                    record.holds.reply = true;
                    record.holds.may_have_replied = record.traits.access == Access::HandleWrites;
                    ch.pause_for_reply();
                } else {
                    record.was_refused_by_a_loop = true;
                }
            }
            Command::Reserve(len, other, delay) => {
                let mut is_refused = false;
                _ = record.write(ch, len, |ch, tape| {
                    let (reply, bytes) = (ch.reserve_reply()?, tape.peek(len));
                    let answer = move |cx: &mut Context, _: &mut ()| {
                        _ = cx.schedule(delay, move |_, _| reply.write(bytes))
                    };
                    is_refused = ch.execute_on(&other, answer).is_err();
                    Ok(())
                });
                record.has_reserved = true;
                record.was_refused_by_a_loop |= is_refused;
            }
            Command::SetRates([read, write]) => {
                ch.set_options(ch.options().read_rate(read).write_rate(write)).unwrap()
            }
            Command::Offload => {
                let done = |subject: &mut Subject, ch: &mut Channel, _: &mut (), ()| {
                    let record = &mut *subject.while_open(ch);
                    assert!(std::mem::take(&mut record.holds.job), "a job has come back twice");
                    record.reply(ch)
                };
                record.holds.job |= ch.offload_in_order(|| (), done).is_ok();
            }
            Command::Link(_) => other.into_iter().for_each(|sink| _ = ch.link(id, sink)),
            Command::Unlink(_) => other.into_iter().for_each(|sink| _ = ch.unlink(id, sink)),
            Command::Relay(partner) => {
                let Some(other) = other else { return Ok(()) };
                let theirs = &mut *partner.record();
                if ch.relay(id, other).is_ok() {
                    theirs.relay = Some(Relay { partner: self.clone(), output: record.read });
                    record.relay = Some(Relay { partner: partner.clone(), output: theirs.read });
                }
            }
            Command::SetTimer(delay) => {
                record.timer = Some(ch.now() + delay);
                ch.set_timer(delay);
            }
            Command::ClearTimer => {
                record.timer = None;
                ch.clear_timer();
            }
            Command::SetTimeouts(time) => {
                record.timeout = time.map(|time| (time, Instant::now() + time));
                record.in_time = 0;
                let options = ch.options().read_timeout(time).write_timeout(time);
                ch.set_options(options.idle_timeout(time).write_idle_timeout(time)).unwrap();
            }
            Command::Stall(time) => std::thread::sleep(time),
            // A second move is only asked for once the first is known to be done.
            Command::Move(target) if record.moving_to.is_none() => {
                record.moving_to = ch.move_to(&target, self).is_ok().then_some(target);
            }
            Command::HalfClose => {
                (record.has_output_ended, record.wants_clean_end) = (true, true);
                ch.shutdown_output();
            }
            Command::Close => record.close(ch, Ended::Closed),
            Command::Abort => {
                record.ended = Some(Ended::Aborted);
                ch.abort();
            }
            Command::Detach if ch.detach().is_ok() => record.ended = Some(Ended::Detached),
            Command::Fail => return Err(Error::Cancelled.into()),
            Command::OnNextRead(command) => record.on_next_read.push(*command),
            _ => {}
        }
        Ok(())
    }

    /// The reply to an `Ask` is back on the loop that asked.
    fn answer(&self, cx: &mut Context, id: ChannelId) {
        let record = &mut *self.record();
        let Ok(mut ch) = cx.channel(id) else {
            let is_elsewhere = record.location.as_ref().is_some_and(|&(_, now)| now != id);
            return assert!(!is_elsewhere, "the channel has moved away from its reply");
        };
        _ = record.reply(&mut ch);
        (record.holds.reply, record.holds.is_ambiguous) = (false, record.holds.pause);
        ch.resume();
    }
}

impl Record {
    /// Writes the next `len` bytes by `write`, unless that would mix two sources of output.
    pub fn write(
        &mut self,
        ch: &mut Channel,
        len: usize,
        write: impl FnOnce(&mut Channel, &Tape) -> io::Result<()>,
    ) -> io::Result<bool> {
        if self.relay.is_some() || self.traits.access == Access::HandleWrites {
            return Ok(false);
        }
        write(ch, &self.written).inspect_err(|_| self.was_refused_a_write = true)?;
        assert!(!self.has_output_ended, "a write was accepted after the half-close");
        self.written.position += len;
        self.holds.may_have_replied = true;
        Ok(true)
    }

    pub fn produce(&mut self, ch: &mut Channel) {
        while self.to_produce > 0 && ch.is_writable() {
            let len = self.to_produce.min(3000);
            let written = self.write(ch, len, |ch, tape| ch.write(tape.peek(len)));
            self.to_produce = if written.is_ok_and(|it| it) { self.to_produce - len } else { 0 };
        }
    }

    /// As a handler does with `?`, it passes on only a failure that its peer has caused.
    pub fn reply(&mut self, ch: &mut Channel) -> io::Result<()> {
        match self.write(ch, 3, |ch, tape| ch.write(tape.peek(3))) {
            Err(error) if self.hang_up == Some(netloop::HangUp::Reset) => Err(error),
            _ => Ok(()),
        }
    }

    pub fn close(&mut self, ch: &mut Channel, how: Ended) {
        self.wants_clean_end |= self.ended.is_none();
        self.ended.get_or_insert(how);
        ch.close();
    }
}
