//! The handler under test: it does as it is told, and checks each callback against its record.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, io};

use netloop::{Channel, ChannelId, CloseReason, Error, Handler, HangUp, LoopHandle, Timeout};

use super::command::Command;
use super::pipeline::Pieces;
use super::record::{Access, Ended, OnDrain, OnError, Record};

#[derive(Clone)]
pub struct Subject {
    record: Arc<Mutex<Record>>,
    generation: usize,
}

impl Subject {
    pub fn new(record: Record) -> Subject {
        Subject { record: Arc::new(Mutex::new(record)), generation: 0 }
    }

    pub fn of_generation(&self, generation: usize) -> Subject {
        Subject { generation, ..self.clone() }
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().expect("a check in a callback has failed")
    }

    pub fn is(&self, other: &Subject) -> bool {
        Arc::ptr_eq(&self.record, &other.record)
    }

    pub fn is_dropped_by_its_loop(&self) -> bool {
        Arc::strong_count(&self.record) == 1
    }

    pub fn id_on(&self, event_loop: &LoopHandle) -> Option<ChannelId> {
        self.record().location.as_ref().filter(|(home, _)| home == event_loop).map(|&(_, id)| id)
    }

    /// Notes where the channel is, and takes a handle if the model is to use one.
    pub fn locate(&self, ch: &mut Channel) {
        let mut record = self.record();
        record.location = Some((ch.loop_handle().clone(), ch.id()));
        if record.traits.access != Access::Id && record.handle.is_none() {
            record.handle = Some(ch.channel_handle());
        }
    }

    /// The record, for a callback that is no part of a batch, however that is sliced.
    #[track_caller]
    pub fn while_open(&self, ch: &Channel) -> MutexGuard<'_, Record> {
        let record = self.in_batch(ch);
        assert!(!record.is_mid_batch, "another callback in the middle of a batch");
        record
    }

    /// The record, for a callback that a channel which is closing must not get.
    #[track_caller]
    fn in_batch(&self, ch: &Channel) -> MutexGuard<'_, Record> {
        let record = self.record();
        assert!(record.reason.is_none(), "a callback after on_close");
        assert_eq!(record.ended, None, "a callback after the handler ended the channel");
        let is_in_charge = !record.is_open || self.generation == record.generation;
        assert!(is_in_charge, "a callback to a handler that has not had on_open, or was replaced");
        let home = record.location.as_ref().map(|(home, _)| home);
        let is_home = [home, record.moving_to.as_ref()].contains(&Some(ch.loop_handle()))
            || record.is_rebalancing;
        assert!(is_home && ch.loop_handle().in_event_loop(), "a callback on the wrong loop");
        record
    }
}

impl fmt::Debug for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subject({:p})", self.record)
    }
}

/// Has every default callback.
struct Plain;

impl Handler for Plain {
    type Codec = Pieces;

    fn on_read(&mut self, _: &mut Channel, _: &mut (), _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

impl Handler for Subject {
    type Codec = Pieces;

    fn on_open(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        self.locate(ch);
        let mut record = self.record();
        assert!(record.reason.is_none() && record.ended.is_none(), "on_open after the end");
        assert!(!record.is_open || record.generation < self.generation, "a second on_open");
        // An upgrade waits for reserved replies, so the first handler may still open.
        let is_in_charge =
            self.generation == record.next_generation || record.has_reserved && !record.is_open;
        assert!(is_in_charge, "on_open of a replaced handler");
        (record.is_open, record.generation) = (true, self.generation);
        Ok(())
    }

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: &[u8]) -> io::Result<()> {
        let mut record = self.in_batch(ch);
        assert!(record.is_open, "a message before on_open");
        assert!(!record.holds.any(), "a message under a hold: {:?}", record.holds);
        assert!(!record.is_handshaking(), "a message before on_handshake");
        assert!(record.moving_to.is_none() && !record.is_rebalancing, "a message while moving");
        assert!(record.generation == record.next_generation, "a message while upgrading");
        assert!(record.relay.is_none(), "a message while relaying");
        assert!(!record.has_input_ended, "a message after the end of the input");
        record.read.expect(data);
        record.is_mid_batch = true;
        let commands = std::mem::take(&mut record.on_next_read);
        drop(record);
        let outcome = commands.into_iter().try_for_each(|command| self.obey(command, ch));
        outcome.inspect_err(|_| self.record().has_raised_an_error = true)
    }

    fn on_read_complete(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let was_mid_batch = std::mem::take(&mut self.in_batch(ch).is_mid_batch);
        assert!(was_mid_batch, "the end of an empty batch");
        Ok(())
    }

    fn on_user_event(
        &mut self,
        ch: &mut Channel,
        _: &mut (),
        event: Box<dyn Any>,
    ) -> io::Result<()> {
        let (number, command) = *event.downcast::<(usize, Command)>().unwrap();
        let mut record = self.while_open(ch);
        assert_eq!(number, record.commands_done, "{command:?} is out of order");
        record.commands_done += 1;
        drop(record);
        self.obey(command, ch).inspect_err(|_| self.record().has_raised_an_error = true)
    }

    fn on_handshake(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let mut record = self.while_open(ch);
        assert!(record.is_handshaking(), "on_handshake without a handshake");
        record.has_shaken_hands = true;
        Ok(())
    }

    fn on_writability(
        &mut self,
        ch: &mut Channel,
        _: &mut (),
        is_writable: bool,
    ) -> io::Result<()> {
        let mut record = self.while_open(ch);
        assert_ne!(record.is_writable, is_writable, "the same crossing twice");
        record.is_writable = is_writable;
        record.produce(ch);
        Ok(())
    }

    fn on_sent(&mut self, _: &mut Channel, _: &mut (), tag: u64) -> io::Result<()> {
        let mut record = self.record();
        assert!(record.reason.is_none(), "on_sent after on_close");
        assert_eq!(record.marks.pop_front(), Some(tag), "a mark is out of order");
        Ok(())
    }

    fn on_timer(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let due = self.while_open(ch).timer.take().expect("a timer that is not set has fired");
        assert!(ch.now() >= due, "a timer has fired early");
        Ok(())
    }

    fn on_timeout(&mut self, ch: &mut Channel, _: &mut (), timeout: Timeout) -> io::Result<()> {
        let mut record = self.while_open(ch);
        let is_plain = !record.has_greeting && record.relay.is_none();
        if timeout == Timeout::Read && is_plain {
            assert!(record.read.position >= record.in_time, "a read timeout with input unread");
        }
        if !record.traits.fails_at_timeout {
            return Ok(());
        }
        record.has_timed_out = true;
        if timeout == Timeout::Write {
            record.ended = Some(Ended::Aborted);
        }
        Plain.on_timeout(ch, &mut (), timeout)
    }

    fn on_moving(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let mut record = self.while_open(ch);
        assert!(record.moving_to.is_none() && !record.is_rebalancing, "two moves at once");
        assert!(!record.holds.job, "a move away from a job");
        record.is_rebalancing = true;
        Ok(())
    }

    fn on_moved(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let mut record = self.while_open(ch);
        let is_due =
            std::mem::take(&mut record.is_rebalancing) || record.moving_to.take().is_some();
        assert!(is_due, "on_moved without a move");
        drop(record);
        self.locate(ch);
        Ok(())
    }

    fn on_hang_up(&mut self, ch: &mut Channel, _: &mut (), how: HangUp) -> io::Result<()> {
        let before = self.while_open(ch).hang_up.replace(how);
        assert!(before != Some(how) && before != Some(HangUp::Reset), "{how:?} after {before:?}");
        Ok(())
    }

    fn on_end_of_input(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let mut record = self.while_open(ch);
        assert!(!record.has_input_ended, "the input has ended twice");
        assert!(record.hang_up.is_some(), "the input has ended, and no hang-up was told");
        record.has_input_ended = true;
        if record.traits.closes_at_end {
            record.close(ch, Ended::Closed);
        }
        Ok(())
    }

    fn on_drain(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let mut record = self.while_open(ch);
        assert!(!ch.is_serving(), "on_drain without a shutdown");
        record.has_drained = true;
        match record.traits.on_drain {
            OnDrain::Default if record.relay.is_some() => return Plain.on_drain(ch, &mut ()),
            OnDrain::Default | OnDrain::Close => record.close(ch, Ended::ClosedByDrain),
            OnDrain::Stay => {}
        }
        Ok(())
    }

    fn on_error(&mut self, ch: &mut Channel, _: &mut (), error: &io::Error) {
        let mut record = self.while_open(ch);
        assert!(Error::of(error) != Some(&Error::Closed), "a peer's reset is the handler's error");
        match record.traits.on_error {
            OnError::Nothing => {}
            OnError::LastWord => {
                let said = record.write(ch, 5, |ch, tape| ch.write(tape.peek(5)));
                record.wants_clean_end |= said.is_ok_and(|said| said);
            }
            OnError::Close => record.close(ch, Ended::Failed),
        }
        record.ended = Some(Ended::Failed);
    }

    fn on_close(&mut self, ch: &mut Channel, _: &mut (), reason: CloseReason) {
        let mut record = self.record();
        let is_in_charge = !record.is_open || self.generation == record.generation;
        assert!(is_in_charge, "on_close of a handler that has not had on_open, or was replaced");
        record.traffic = (ch.bytes_received() as usize, ch.bytes_sent() as usize);
        record.closed_during_shutdown = !ch.is_serving();
        let earlier = record.reason.replace(reason);
        assert!(earlier.is_none(), "a second on_close, after {earlier:?}");
    }
}
