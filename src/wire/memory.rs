//! A stand-in for a TCP socket on Linux, with the test holding the other end.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};

use crate::current::LoopId;
use crate::sys::{Interest, Ready};

#[derive(Debug)]
pub(crate) struct MemoryPipe {
    pub(crate) input: VecDeque<u8>,
    pub(crate) input_ended: bool,
    pub(crate) output: Vec<u8>,
    pub(crate) output_ended: bool,
    /// The most that `output` may hold.
    pub(crate) window: usize,
    /// By the test.
    pub(crate) is_reset: bool,
    is_reset_reported: bool,
    /// By the channel.
    pub(crate) was_reset: bool,
    /// The loop that its channel is on.
    pub(crate) owner: Option<LoopId>,
    /// The token and interest, while the channel is watching.
    pub(crate) watch: Option<(u64, Interest)>,
}

impl MemoryPipe {
    pub(crate) fn new() -> MemoryPipe {
        MemoryPipe {
            input: VecDeque::new(),
            input_ended: false,
            output: Vec::new(),
            output_ended: false,
            window: usize::MAX,
            is_reset: false,
            is_reset_reported: false,
            was_reset: false,
            owner: None,
            watch: None,
        }
    }

    pub(super) fn ready_for(&self, interest: Interest) -> Ready {
        let mut ready = Ready::empty();
        ready.set(Ready::READ, !self.input.is_empty() || self.input_ended);
        ready.set(Ready::BREAK, self.input_ended);
        ready.set(Ready::WRITE, self.output.len() < self.window);
        ready.set(Ready::ERROR, self.is_reset);
        ready.for_interest(interest)
    }

    /// What a selector would report.
    pub(crate) fn readiness(&self) -> Option<(u64, Ready)> {
        let (token, interest) = self.watch?;
        let is_news = !interest.is_empty() || !self.is_reset_reported;
        Some((token, self.ready_for(interest))).filter(|(_, ready)| is_news && !ready.is_empty())
    }

    pub(super) fn check(&mut self) -> io::Result<()> {
        self.is_reset_reported = self.is_reset;
        match (self.is_reset, self.input_ended) {
            (false, _) => Ok(()),
            (true, false) => Err(io::ErrorKind::ConnectionReset.into()),
            (true, true) => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }

    pub(super) fn receive(&mut self, buffer: &mut Vec<u8>, max: usize) -> io::Result<usize> {
        let count = max.min(self.input.len());
        if count == 0 && !self.input_ended {
            self.check()?;
            return Err(io::ErrorKind::WouldBlock.into());
        }
        (&mut self.input).take(count as u64).read_to_end(buffer)
    }

    pub(super) fn end_output(&mut self) -> io::Result<()> {
        self.check().map(|()| self.output_ended = true)
    }

    pub(super) fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.check()?;
        let before = self.output.len();
        for part in parts {
            let room = self.window.saturating_sub(self.output.len());
            self.output.extend_from_slice(&part[..room.min(part.len())]);
        }
        match self.output.len() - before {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            sent => Ok(sent),
        }
    }
}
