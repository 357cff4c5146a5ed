//! What a codec, a stage or a layer writes its bytes to.

use std::fmt;
use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::{Outbound, Spares, Transport};
use crate::sys::socket::{self, MAX_TRANSFER_BYTES};

/// From this size on, copying costs more than sharing a send with other writes could save.
const SHORTEST_DIRECT_SEND: usize = 8 * 1024;

/// The same, when other writes are likely to follow.
const SHORTEST_UNGATHERED: usize = 32 * 1024;

/// The end of a channel's output. Bytes leave in the order in which they are put.
///
/// It implements [`io::Write`], which never fails, so `write!` works on it.
pub struct Output<'a> {
    /// Filled only when something must be queued.
    queue: &'a mut Option<Box<Outbound>>,
    spares: &'a mut Spares<Outbound>,
    /// Where a large write may go at once, if nothing is queued ahead of it.
    direct: Option<&'a Transport>,
    /// What has left cannot be taken back, so only a writer that will not fail may send at once.
    allows_direct_send: bool,
    /// Whether other writes are likely to follow in this turn.
    pub(crate) expects_more: bool,
    /// What came of a direct send: the bytes sent and whether the socket is now full, or its failure.
    sent_directly: Option<io::Result<(usize, bool)>>,
}

impl<'a> Output<'a> {
    #[inline]
    pub(crate) fn new(
        queue: &'a mut Option<Box<Outbound>>,
        spares: &'a mut Spares<Outbound>,
        direct: Option<&'a Transport>,
    ) -> Output<'a> {
        Output {
            queue,
            spares,
            direct,
            allows_direct_send: false,
            expects_more: false,
            sent_directly: None,
        }
    }

    #[inline]
    pub(crate) fn finish(self) -> Option<io::Result<(usize, bool)>> {
        self.sent_directly
    }

    #[inline]
    pub(crate) fn allow_direct_send(&mut self) {
        self.allows_direct_send = true;
    }

    /// The memory in the queue.
    #[inline]
    pub(crate) fn queued(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.memory())
    }

    #[inline]
    pub(crate) fn queue(&mut self) -> &mut Outbound {
        self.queue.get_or_insert_with(|| self.spares.take())
    }

    /// Appends bytes.
    #[inline]
    pub fn put(&mut self, bytes: &[u8]) {
        self.put_all([bytes]);
    }

    /// Appends several pieces, such as a header and a body. If they are large, and the codec
    /// [allows it](crate::Codec::FAILS_ONLY_BEFORE_PUT), they can leave in one send without being
    /// copied, which separate calls to [`put`](Self::put) would prevent.
    #[inline(always)]
    pub fn put_all<const N: usize>(&mut self, parts: [&[u8]; N]) {
        let len = parts.iter().map(|part| part.len()).sum();
        if len >= SHORTEST_DIRECT_SEND {
            return self.put_large(parts, len);
        }
        self.queue().put_all(parts, len);
    }

    fn put_large<const N: usize>(&mut self, parts: [&[u8]; N], len: usize) {
        let mut skip = self.send_directly(parts, len);
        for part in parts {
            let skipped = skip.min(part.len());
            skip -= skipped;
            if skipped < part.len() {
                self.queue().put(&part[skipped..]);
            }
        }
    }

    #[inline(always)]
    fn send_directly<const N: usize>(&mut self, parts: [&[u8]; N], len: usize) -> usize {
        let may = self.allows_direct_send
            && N <= 16
            && (len >= SHORTEST_UNGATHERED || !self.expects_more)
            && len <= MAX_TRANSFER_BYTES
            && self.queue.as_ref().is_none_or(|q| q.is_empty());
        let Some(transport) = self.direct.take().filter(|_| may) else { return 0 };
        let result = match transport.send(&parts.map(IoSlice::new)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            Err(error) if socket::is_out_of_buffers(&error) => return 0,
            result => result,
        };
        // After a failure the channel closes, so there is no point in queueing the rest.
        let done = *result.as_ref().unwrap_or(&len);
        self.sent_directly = Some(result.map(|sent| (sent, sent < len)));
        done
    }

    /// Appends an owned or shared buffer, such as a `Vec<u8>` or [`Bytes`], without copying it
    /// (unless it is under 256 bytes). Queued buffers are gathered into one send.
    pub fn put_shared(&mut self, bytes: impl Into<Bytes>) {
        self.queue().put_shared(bytes.into());
    }

    /// Appends a region of a file, which goes by `sendfile` where that exists and the channel has no
    /// layer. The file's position is not used. If the file turns out shorter, the channel fails.
    ///
    /// The file is read on the loop's thread, so it should be one that the OS has cached.
    pub fn put_file(&mut self, file: impl Into<Arc<File>>, region: Range<u64>) {
        self.queue().put_file(file.into(), region.start, region.end.saturating_sub(region.start));
    }
}

impl io::Write for Output<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.put(bytes);
        Ok(bytes.len())
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        parts.iter().for_each(|part| self.queue().put(part));
        Ok(parts.iter().map(|part| part.len()).sum())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Output<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output").finish_non_exhaustive()
    }
}
