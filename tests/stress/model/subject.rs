//! The handler under test: it does as it is told, and checks each callback against its record.

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use netloop::{Bytes, Channel, ChannelHandle, CloseReason, Error, Handler, LoopHandle};

use super::pipeline::{Pieces, Transparent};
use crate::tape::{self, Tape};

#[derive(Debug)]
pub enum Command {
    Write(usize),
    WriteShared(usize),
    WriteFile(usize),
    /// A write that fails after it has put bytes, none of which may go out.
    WriteInVain,
    AddLayer,
    Flush,
    Mark,
    Pause,
    /// Pauses from within the next `on_read`.
    PauseLater,
    Resume,
    SetTimer(Duration),
    ClearTimer,
    Move(LoopHandle),
    HalfClose,
    Close,
    Abort,
}

/// The reference model of one channel.
#[derive(Debug)]
pub struct Record {
    pub read: Tape,
    pub written: Tape,
    pub handle: Option<ChannelHandle>,
    pub commands_done: usize,
    pub marks: VecDeque<u64>,
    pub timer: Option<Instant>,
    pub moving_to: Option<LoopHandle>,
    pub is_paused: bool,
    pub has_input_ended: bool,
    pub has_output_ended: bool,
    pub is_closing: bool,
    pub is_aborted: bool,
    pub reason: Option<CloseReason>,
    home: Option<LoopHandle>,
    pauses_on_read: bool,
    is_writable: bool,
}

#[derive(Clone, Debug)]
pub struct Subject(Arc<Mutex<Record>>);

impl Subject {
    pub fn new(read: Tape, written: Tape) -> Subject {
        Subject(Arc::new(Mutex::new(Record {
            read,
            written,
            handle: None,
            commands_done: 0,
            marks: VecDeque::new(),
            timer: None,
            moving_to: None,
            is_paused: false,
            has_input_ended: false,
            has_output_ended: false,
            is_closing: false,
            is_aborted: false,
            reason: None,
            home: None,
            pauses_on_read: false,
            is_writable: true,
        })))
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock().expect("a check in a callback has failed")
    }

    pub fn is_dropped_by_its_loop(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// The record, for a callback that only an open channel may get.
    #[track_caller]
    fn while_open(&self, ch: &Channel) -> MutexGuard<'_, Record> {
        let record = self.record();
        assert!(record.reason.is_none(), "a callback after on_close");
        assert!(!record.is_closing, "a callback after close or abort");
        assert!(record.handle.is_some(), "a callback before on_open");
        let is_home = [&record.home, &record.moving_to]
            .iter()
            .any(|at| at.as_ref() == Some(ch.loop_handle()));
        assert!(is_home && ch.loop_handle().in_event_loop(), "a callback on the wrong loop");
        record
    }
}

impl Record {
    fn count_write(&mut self, len: usize, outcome: io::Result<()>) {
        if outcome.is_ok() {
            assert!(!self.has_output_ended, "a write was accepted after the half-close");
            self.written.position += len;
        }
    }

    fn obey(&mut self, command: Command, ch: &mut Channel, handler: &Subject) {
        match command {
            Command::Write(len) => self.count_write(len, ch.write(self.written.peek(len))),
            Command::WriteShared(len) => {
                let (head, body) = self.written.peek(len).split_at(len.min(7));
                let outcome = ch.write_with(|output| {
                    output.put(head);
                    output.put_shared(Bytes::from_static(body));
                    Ok(())
                });
                self.count_write(len, outcome);
            }
            Command::WriteInVain => {
                let outcome = ch.write_with(|output| {
                    output.put(b"never sent");
                    Err(Error::Cancelled.into())
                });
                assert!(outcome.is_err());
            }
            Command::WriteFile(len) => {
                let outcome = ch.write_with(|output| {
                    output.put_file(Arc::clone(&tape::FILE), self.written.region(len));
                    Ok(())
                });
                self.count_write(len, outcome);
            }
            Command::AddLayer => _ = ch.add_layer(Transparent),
            Command::Flush => _ = ch.flush(),
            Command::Mark => {
                let tag = self.commands_done as u64;
                self.marks.extend(ch.mark(tag).ok().map(|()| tag));
            }
            Command::Pause => {
                self.is_paused = true;
                ch.pause();
            }
            Command::PauseLater => self.pauses_on_read = true,
            Command::Resume => {
                (self.is_paused, self.pauses_on_read) = (false, false);
                ch.resume();
            }
            Command::SetTimer(delay) => {
                self.timer = Some(ch.now() + delay);
                ch.set_timer(delay);
            }
            Command::ClearTimer => {
                self.timer = None;
                ch.clear_timer();
            }
            Command::Move(target) => {
                // A second move is only asked for once the first is known to be done.
                if self.moving_to.is_none() && ch.move_to(&target, handler).is_ok() {
                    self.moving_to = Some(target);
                }
            }
            Command::HalfClose => {
                self.has_output_ended = true;
                ch.shutdown_output();
            }
            Command::Close => {
                self.is_closing = true;
                ch.close();
            }
            Command::Abort => {
                (self.is_closing, self.is_aborted) = (true, true);
                ch.abort();
            }
        }
    }
}

impl Handler for Subject {
    type Codec = Pieces;

    fn on_open(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let mut record = self.record();
        assert!(record.handle.is_none() && record.reason.is_none(), "on_open is not the first");
        (record.handle, record.home) = (Some(ch.channel_handle()), Some(ch.loop_handle().clone()));
        Ok(())
    }

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: &[u8]) -> io::Result<()> {
        let mut record = self.while_open(ch);
        assert!(!record.is_paused, "a message while paused");
        assert!(record.moving_to.is_none(), "a message while moving");
        assert!(!record.has_input_ended, "a message after the end of the input");
        record.read.expect(data);
        if record.pauses_on_read {
            record.obey(Command::Pause, ch, self);
        }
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
        record.obey(command, ch, self);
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
        assert!(Instant::now() >= due, "a timer has fired early");
        Ok(())
    }

    fn on_moved(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let mut record = self.while_open(ch);
        assert!(record.moving_to.take().is_some(), "on_moved without a move");
        record.home = Some(ch.loop_handle().clone());
        Ok(())
    }

    fn on_end_of_input(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let mut record = self.while_open(ch);
        assert!(!record.has_input_ended, "the input has ended twice");
        record.has_input_ended = true;
        Ok(())
    }

    fn on_drain(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        self.while_open(ch).obey(Command::Close, ch, self);
        Ok(())
    }

    fn on_close(&mut self, _: &mut Channel, _: &mut (), reason: CloseReason) {
        let earlier = self.record().reason.replace(reason);
        assert!(earlier.is_none(), "a second on_close, after {earlier:?}");
    }
}
