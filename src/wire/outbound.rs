//! A channel's output, in order, until the kernel takes it.
//!
//! Copied bytes gather in `tail`. Everything else is a segment ahead of that, and no byte segment is
//! empty. In the usual turn there are no segments: the tail is filled, sent whole, and reused.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrayvec::ArrayVec;
use bytes::{Buf, Bytes};

use super::Transport;
use super::spares::{Reusable, Spares};
use crate::sys::socket::{self, MAX_TRANSFER_BYTES};
use crate::sys::{ancillary, zero_copy};
use crate::unwind;

/// A tail this long becomes a segment instead of growing, so that its memory goes once it is sent.
const LONGEST_TAIL: usize = 64 * 1024;

/// A shared buffer shorter than this is copied: that is cheaper than a segment.
const SHORTEST_SHARED: usize = 256;

/// How much of a file is read at a time, where it cannot be sent directly.
const FILE_CHUNK: u64 = 64 * 1024;

/// Every system takes 1,024, but more than this would rarely fit in the socket's buffer.
const PARTS_PER_SEND: usize = 256;

/// However little a send carries, it takes about as long as this many bytes do.
const SEND_WEIGHT: usize = 16 * 1024;

/// What a segment that holds a descriptor counts as, so that the limits on bytes bound those too.
const DESCRIPTOR_WEIGHT: usize = 4096;

enum Segment {
    /// With the bytes of its allocation that are sent or were never filled.
    Bytes(Bytes, usize),
    /// A descriptor, and the bytes that it travels with.
    WithFd(Bytes, OwnedFd),
    File {
        file: Arc<File>,
        offset: u64,
        len: u64,
        must_copy: bool,
    },
    Mark(u64),
}

impl Segment {
    fn slack(&self) -> usize {
        if let Segment::Bytes(_, slack) = self { *slack } else { 0 }
    }

    /// Its bytes in memory, and its bytes in a file.
    fn weight(&self) -> (usize, u64) {
        match self {
            Segment::Bytes(bytes, _) => (bytes.len(), 0),
            Segment::WithFd(bytes, _) => (bytes.len() + DESCRIPTOR_WEIGHT, 0),
            Segment::File { len, .. } => (DESCRIPTOR_WEIGHT, *len),
            Segment::Mark(_) => (size_of::<Segment>(), 0),
        }
    }
}

/// How far a flush came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Done,
    /// Go on when the socket is writable.
    Blocked,
    /// The transport might take more, but the channel has had its share.
    Unfinished,
    /// The kernel is short of memory. Go on after a pause.
    Starved,
}

/// Where a flush stops.
#[derive(Clone, Copy)]
pub(crate) struct Quota {
    /// The channel's share of the loop's time, in bytes. Each send counts for some too.
    pub(crate) share: usize,
    pub(crate) most_bytes: usize,
}

/// The front of the queue, for a layer to encode.
pub(crate) enum Piece<'a> {
    Bytes(&'a [u8]),
    Mark(u64),
}

/// The end of the queue at some moment. It holds until something is taken from the front.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    segments: usize,
    tail: usize,
}

#[derive(Default)]
pub(crate) struct Outbound {
    segments: VecDeque<Segment>,
    tail: Vec<u8>,
    segment_memory: usize,
    slack: usize,
    file_bytes: u64,
    /// The longest single write since the queue was last empty. The cap on output leaves it out.
    pub(crate) longest_write: usize,
}

impl Drop for Outbound {
    fn drop(&mut self) {
        // Dropping a shared buffer can run a user's destructor, which may panic.
        unwind::drop_each(self.segments.drain(..));
    }
}

impl Reusable for Outbound {
    #[inline]
    fn footprint(&self) -> usize {
        size_of::<Outbound>()
            + self.tail.capacity()
            + self.segment_memory
            + self.slack
            + self.segments.capacity() * size_of::<Segment>()
    }
}

impl Spares<Outbound> {
    #[inline]
    pub(crate) fn recycle_if_empty(&mut self, slot: &mut Option<Box<Outbound>>) {
        // A very large one is freed, or some slow reader's few bytes would come to pin it.
        if let Some(mut queue) = slot.take_if(|queue| queue.is_empty())
            && queue.footprint() <= 8 * LONGEST_TAIL
        {
            queue.longest_write = 0;
            self.give(queue);
        }
    }
}

impl Outbound {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.tail.is_empty() && self.segments.is_empty()
    }

    /// What the hard limits count.
    #[inline]
    pub(crate) fn memory(&self) -> usize {
        self.segment_memory + self.tail.len()
    }

    /// What the water marks count: file regions too.
    #[inline]
    pub(crate) fn backlog(&self) -> usize {
        self.memory().saturating_add(self.file_bytes.try_into().unwrap_or(usize::MAX))
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, bytes: &[u8]) {
        self.put_all([bytes], bytes.len());
    }

    /// `len` is the sum of the parts' lengths.
    #[inline(always)]
    pub(super) fn put_all<const N: usize>(&mut self, parts: [&[u8]; N], len: usize) {
        if self.tail.capacity() - self.tail.len() < len {
            self.make_room(len);
        }
        for part in parts {
            self.tail.extend_from_slice(part);
        }
    }

    #[cold]
    fn make_room(&mut self, len: usize) {
        if self.tail.len() >= LONGEST_TAIL {
            self.seal_tail();
        }
        self.tail.reserve(len);
    }

    pub(crate) fn put_shared(&mut self, bytes: Bytes) {
        match bytes.len() {
            ..SHORTEST_SHARED => self.put(&bytes),
            _ => self.push(Segment::Bytes(bytes, 0)),
        }
    }

    pub(crate) fn put_file(&mut self, file: Arc<File>, offset: u64, len: u64) {
        if len > 0 {
            self.push(Segment::File { file, offset, len, must_copy: false });
        }
    }

    /// Moves all of `other` to the end.
    pub(crate) fn append(&mut self, other: &mut Outbound) {
        while let Some(segment) = other.pop_front() {
            self.push(segment);
        }
        self.put(&other.tail);
        other.tail.clear();
    }

    /// All that it holds, if that is only copied bytes.
    pub(crate) fn as_plain_bytes(&self) -> Option<&[u8]> {
        self.segments.is_empty().then_some(&self.tail)
    }

    pub(crate) fn clear_plain_bytes(&mut self) {
        self.tail.clear();
    }

    #[inline]
    pub(crate) fn note_write(&mut self, len: usize) {
        self.longest_write = self.longest_write.max(len);
    }

    /// `bytes` is not empty.
    pub(crate) fn put_with_fd(&mut self, bytes: &[u8], fd: OwnedFd) {
        self.push(Segment::WithFd(Bytes::copy_from_slice(bytes), fd));
    }

    pub(crate) fn put_mark(&mut self, tag: u64) {
        self.push(Segment::Mark(tag));
    }

    fn push(&mut self, segment: Segment) {
        self.seal_tail();
        self.count(&segment);
        self.segments.push_back(segment);
    }

    fn seal_tail(&mut self) {
        if self.tail.is_empty() {
            return;
        }
        // A segment must not pin much more memory than it counts for.
        let segment = if self.tail.len() < self.tail.capacity() / 2 {
            let copy = Bytes::copy_from_slice(&self.tail);
            self.tail.clear();
            Segment::Bytes(copy, 0)
        } else {
            let slack = self.tail.capacity() - self.tail.len();
            Segment::Bytes(std::mem::take(&mut self.tail).into(), slack)
        };
        self.count(&segment);
        self.segments.push_back(segment);
    }

    fn count(&mut self, segment: &Segment) {
        let (memory, file_bytes) = segment.weight();
        self.slack += segment.slack();
        self.segment_memory += memory;
        self.file_bytes = self.file_bytes.wrapping_add(file_bytes);
    }

    fn uncount(&mut self, segment: Option<Segment>) -> Option<Segment> {
        let (memory, file_bytes) = segment.as_ref()?.weight();
        self.slack -= segment.as_ref()?.slack();
        self.segment_memory -= memory;
        self.file_bytes = self.file_bytes.wrapping_sub(file_bytes);
        segment
    }

    fn pop_front(&mut self) -> Option<Segment> {
        let front = self.segments.pop_front();
        self.uncount(front)
    }

    fn push_front(&mut self, segment: Segment) {
        if !matches!(&segment, Segment::File { len: 0, .. }) && segment.weight() != (0, 0) {
            self.count(&segment);
            self.segments.push_front(segment);
        }
    }

    /// Gives back the room that its tail and its list of segments have far beyond their need.
    pub(crate) fn compact(&mut self) {
        self.tail.shrink_to(2 * self.tail.len());
        self.segments.shrink_to(2 * self.segments.len());
    }

    #[inline]
    pub(crate) fn checkpoint(&self) -> Checkpoint {
        Checkpoint { segments: self.segments.len(), tail: self.tail.len() }
    }

    /// Takes back all that was put since `checkpoint`.
    pub(crate) fn roll_back(&mut self, checkpoint: Checkpoint) {
        while self.segments.len() > checkpoint.segments {
            let back = self.segments.pop_back();
            self.tail.clear();
            // The first new segment begins with the old tail.
            if let Some(Segment::Bytes(bytes, _)) = self.uncount(back)
                && self.segments.len() == checkpoint.segments
            {
                self.tail.extend_from_slice(&bytes[..checkpoint.tail]);
            }
        }
        self.tail.truncate(checkpoint.tail);
        self.tail.shrink_to(2 * LONGEST_TAIL);
    }

    /// Drops `count` bytes from the run of plain bytes at the front.
    fn advance(&mut self, mut count: usize) {
        while count > 0 {
            match self.segments.front_mut() {
                Some(Segment::Bytes(bytes, slack)) if count < bytes.len() => {
                    bytes.advance(count);
                    (*slack, self.slack) = (*slack + count, self.slack + count);
                    self.segment_memory -= std::mem::take(&mut count);
                }
                Some(_) => count -= self.pop_front().map_or(0, |sent| sent.weight().0),
                None if count < self.tail.len() => self.seal_tail(),
                None => return self.tail.clear(),
            }
        }
    }

    /// Sends what the transport will take, until `sent` has reached the quota. Adds the bytes sent to
    /// `sent`, and the marks that were passed to `marks`.
    #[inline(always)]
    pub(crate) fn flush(
        &mut self,
        transport: &Transport,
        sent: &mut usize,
        quota: Quota,
        marks: &mut Vec<u64>,
    ) -> io::Result<Progress> {
        let mut sends = 0;
        while !self.is_empty() {
            let left = quota.share.saturating_sub(*sent + sends * SEND_WEIGHT);
            let left = left.min(quota.most_bytes - *sent).min(MAX_TRANSFER_BYTES);
            let outcome = match self.segments.front() {
                Some(&Segment::Mark(tag)) => {
                    marks.push(tag);
                    self.pop_front();
                    continue;
                }
                _ if left == 0 => return Ok(Progress::Unfinished),
                None if self.tail.len() <= left => self.send_tail(transport),
                None | Some(Segment::Bytes(..)) => self.send_gathered(transport, left),
                Some(_) => self.send_special(transport, left),
            };
            sends += 1;
            match outcome {
                Ok((count, is_full)) => {
                    *sent += count;
                    if is_full {
                        return Ok(Progress::Blocked);
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Ok(Progress::Blocked);
                }
                Err(error) if socket::is_out_of_buffers(&error) => return Ok(Progress::Starved),
                Err(error) => return Err(error),
            }
        }
        Ok(Progress::Done)
    }

    /// This and the next two return the bytes sent, and whether the socket is now full.
    #[inline(always)]
    fn send_tail(&mut self, transport: &Transport) -> io::Result<(usize, bool)> {
        let count = transport.send(&[IoSlice::new(&self.tail)])?;
        if count == self.tail.len() {
            self.tail.clear();
            return Ok((count, false));
        }
        self.advance(count);
        Ok((count, true))
    }

    fn send_gathered(&mut self, transport: &Transport, left: usize) -> io::Result<(usize, bool)> {
        let mut parts = ArrayVec::<IoSlice<'_>, PARTS_PER_SEND>::new();
        let mut offered = 0;
        let run = self.segments.iter().map(|segment| match segment {
            Segment::Bytes(bytes, _) => Some(&bytes[..]),
            _ => None,
        });
        for bytes in run.chain([Some(&self.tail[..])]).map_while(|bytes| bytes).take(PARTS_PER_SEND)
        {
            let bytes = &bytes[..bytes.len().min(left - offered)];
            offered += bytes.len();
            parts.extend((!bytes.is_empty()).then(|| IoSlice::new(bytes)));
        }
        let count = transport.send(&parts)?;
        drop(parts);
        self.advance(count);
        Ok((count, count < offered))
    }

    fn send_special(&mut self, transport: &Transport, left: usize) -> io::Result<(usize, bool)> {
        match self.segments.front_mut() {
            Some(Segment::WithFd(bytes, fd)) => {
                let offered = &bytes[..bytes.len().min(left)];
                let count = ancillary::send_with_fd(transport.socket()?, offered, fd.as_fd())?;
                let rest = bytes.slice(count..);
                self.pop_front();
                self.push_front(Segment::Bytes(rest, count));
                Ok((count, false))
            }
            Some(Segment::File { file, offset, len, must_copy }) => {
                let offered = (*len).min(left as u64) as usize;
                let result = match transport.socket() {
                    Ok(socket) if !*must_copy => {
                        zero_copy::send_file(socket, file, *offset, offered)
                    }
                    _ => Err(io::ErrorKind::Unsupported.into()),
                };
                match result {
                    Ok(0) => Err(file_too_short()),
                    Ok(count) => {
                        self.advance_file(transport.confirm_zero_copy(count, offered)? as u64);
                        Ok((count, count < offered))
                    }
                    Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                        *must_copy = true;
                        self.read_file_chunk()?;
                        self.send_gathered(transport, left)
                    }
                    Err(error) => Err(error),
                }
            }
            _ => Ok((0, false)),
        }
    }

    fn advance_file(&mut self, count: u64) {
        if let Some(Segment::File { file, offset, len, must_copy }) = self.pop_front() {
            let (offset, len) = (offset + count, len - count);
            self.push_front(Segment::File { file, offset, len, must_copy });
        }
    }

    /// If a file region is at the front, turns its beginning into bytes.
    fn read_file_chunk(&mut self) -> io::Result<()> {
        let Some(Segment::File { file, offset, len, .. }) = self.segments.front() else {
            return Ok(());
        };
        let mut chunk = vec![0; (*len).min(FILE_CHUNK) as usize];
        file.read_exact_at(&mut chunk, *offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => file_too_short(),
            _ => crate::error::describe("read the file", error),
        })?;
        self.advance_file(chunk.len() as u64);
        self.push_front(Segment::Bytes(chunk.into(), 0));
        Ok(())
    }

    /// Gives `take` the front of a queue that is not empty, up to `max` bytes, and drops that.
    /// Returns the number of bytes.
    pub(crate) fn take_front(
        &mut self,
        max: usize,
        take: impl FnOnce(Piece<'_>) -> io::Result<()>,
    ) -> io::Result<usize> {
        self.read_file_chunk()?;
        let bytes = match self.segments.front() {
            None => &self.tail[..],
            Some(Segment::Bytes(bytes, _)) => bytes,
            Some(&Segment::Mark(tag)) => {
                self.pop_front();
                return take(Piece::Mark(tag)).map(|()| 0);
            }
            Some(_) => {
                return Err(crate::error::invalid("a descriptor cannot pass through a layer"));
            }
        };
        let count = bytes.len().min(max);
        take(Piece::Bytes(&bytes[..count]))?;
        self.advance(count);
        Ok(count)
    }
}

fn file_too_short() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the file ended before the region being sent")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::{Mutex, lock};
    use crate::wire::MemoryPipe;

    const UNLIMITED: Quota = Quota { share: usize::MAX, most_bytes: usize::MAX };

    #[test]
    fn agrees_with_a_byte_vector() {
        let source = std::env::current_exe().unwrap();
        let file = Arc::new(File::open(&source).unwrap());
        let mut file_bytes = vec![0; 300_000];
        file.read_exact_at(&mut file_bytes, 0).unwrap();
        let file_bytes = Bytes::from(file_bytes);

        for seed in 0..60 {
            let mut random = fastrand::Rng::with_seed(seed);
            let pipe = Arc::new(Mutex::new(MemoryPipe::new()));
            let transport = Transport::Memory(Arc::clone(&pipe));
            let (mut queue, mut expected, mut sent) = (Outbound::default(), Vec::new(), 0);
            // A mark's tag is its position in the stream.
            let (mut marks, mut marks_put) = (Vec::new(), 0);
            for _ in 0..300 {
                let (checkpoint, before) = (queue.checkpoint(), (expected.len(), marks_put));
                for _ in 0..random.u8(0..4) {
                    let len = [0, 10, 300, 3000, 150_000][random.usize(..5)];
                    let offset = random.usize(..100_000);
                    let bytes = file_bytes.slice(offset..offset + random.usize(..=len));
                    match random.u8(0..7) {
                        0 => {
                            queue.put_mark(expected.len() as u64);
                            marks_put += 1;
                            continue;
                        }
                        1 => queue.put_file(Arc::clone(&file), offset as u64, bytes.len() as u64),
                        2 | 3 => queue.put_shared(bytes.clone()),
                        _ => queue.put(&bytes),
                    }
                    expected.extend_from_slice(&bytes);
                }
                if random.u8(0..5) == 0 {
                    queue.roll_back(checkpoint);
                    expected.truncate(before.0);
                    marks_put = before.1;
                }
                assert!(queue.backlog() >= expected.len() - sent, "seed {seed}");
                lock(&pipe).window = sent + [0, 1, 500, 200_000][random.usize(..4)];
                queue.flush(&transport, &mut sent, UNLIMITED, &mut marks).unwrap();
                assert!(
                    marks.last().is_none_or(|&position| position <= sent as u64),
                    "seed {seed}"
                );
            }
            lock(&pipe).window = usize::MAX;
            while queue.flush(&transport, &mut sent, UNLIMITED, &mut marks).unwrap()
                != Progress::Done
            {}
            assert!(lock(&pipe).output == expected, "seed {seed}");
            assert_eq!((queue.backlog(), marks.len()), (0, marks_put), "seed {seed}");
        }
    }
}
