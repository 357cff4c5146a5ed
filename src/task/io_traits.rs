//! A stream as plain bytes, by the traits of `futures-io`, tokio and hyper.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::stream::Stream;
use crate::channel::pull::Unit;

/// The most that one write takes. What the kernel refuses of it is copied, and waits in the channel.
const LONGEST_WRITE: usize = 256 * 1024;

impl<C> Stream<C> {
    /// Gives `put` up to `room` bytes, and returns how many. None means the end of the input.
    fn poll_read_bytes(
        &mut self,
        task: &Context<'_>,
        room: usize,
        mut put: impl FnMut(&[u8]),
    ) -> Poll<io::Result<usize>> {
        let mut count = 0;
        if room > 0 {
            let polled = self.shared.poll_receive(task, Unit::Bytes, &mut |_, input, _| {
                count = input.bytes().len().min(room);
                input.take(count).into_iter().for_each(&mut put);
                Ok(count > 0)
            });
            ready!(self.shared.readers.wait_if(polled, &mut self.read_seat, task))?;
        }
        Poll::Ready(Ok(count))
    }

    fn poll_write_bytes(
        &mut self,
        task: &Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut room = LONGEST_WRITE;
        let polled = self.shared.poll_send(task, &mut |_, output| {
            let mut parts = parts.iter().map(|part| {
                let taken = part.len().min(room);
                room -= taken;
                &part[..taken]
            });
            // A head and a large body can leave in one send, without being copied.
            output.allow_direct_send();
            output.put_all([(); 2].map(|()| parts.next().unwrap_or_default()));
            parts.for_each(|part| output.put(part));
            Ok(())
        });
        self.shared
            .others
            .wait_if(polled, &mut self.write_seat, task)
            .map_ok(|()| LONGEST_WRITE - room)
    }

    fn poll_shutdown_output(&mut self, task: &Context<'_>) -> Poll<io::Result<()>> {
        self.shared.others.wait_if(self.shared.poll_shutdown(), &mut self.write_seat, task)
    }
}

/// The three crates' traits for writing differ only in their names.
macro_rules! impl_write {
    ($trait:path, $end_output:ident $(, $is_vectored:ident)?) => {
        impl<C> $trait for Stream<C> {
            fn poll_write(self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
                self.get_mut().poll_write_bytes(task, &[IoSlice::new(bytes)])
            }

            fn poll_write_vectored(self: Pin<&mut Self>, task: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
                self.get_mut().poll_write_bytes(task, parts)
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(self.shared.check_flush())
            }

            fn $end_output(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.get_mut().poll_shutdown_output(task)
            }

            $(fn $is_vectored(&self) -> bool {
                true
            })?
        }
    };
}

impl_write!(futures_io::AsyncWrite, poll_close);
#[cfg(feature = "tokio")]
impl_write!(tokio::io::AsyncWrite, poll_shutdown, is_write_vectored);
#[cfg(feature = "hyper")]
impl_write!(hyper::rt::Write, poll_shutdown, is_write_vectored);

impl<C> futures_io::AsyncRead for Stream<C> {
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_read_bytes(task, buffer.len(), |bytes| {
            buffer[..bytes.len()].copy_from_slice(bytes)
        })
    }
}

#[cfg(feature = "tokio")]
impl<C> tokio::io::AsyncRead for Stream<C> {
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut()
            .poll_read_bytes(task, buffer.remaining(), |bytes| buffer.put_slice(bytes))
            .map_ok(drop)
    }
}

#[cfg(feature = "hyper")]
impl<C> hyper::rt::Read for Stream<C> {
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        mut buffer: hyper::rt::ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut()
            .poll_read_bytes(task, buffer.remaining(), |bytes| buffer.put_slice(bytes))
            .map_ok(drop)
    }
}
