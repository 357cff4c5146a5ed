//! The user's end of a datagram socket.

use std::io;

use super::{DatagramSocket, Packet};
use crate::event_loop::Context;
use crate::pipeline::CloseReason;

/// What a datagram socket does, on a loop whose state is `S`.
///
/// One socket serves many peers, so an error does not close it: one from any callback goes to
/// [`on_error`](Self::on_error). A panic closes it.
///
/// ```
/// use std::{io, net::UdpSocket};
/// use netloop::{DatagramSocket, DatagramHandler, EventLoop, Packet};
///
/// struct Echo;
///
/// impl DatagramHandler for Echo {
///     fn on_packet(&mut self, socket: &mut DatagramSocket, _: &mut (), packet: Packet) -> io::Result<()> {
///         socket.send_to(packet.data, packet.from)
///     }
/// }
///
/// let mut event_loop = EventLoop::new(())?;
/// let id = event_loop.bind_datagram("127.0.0.1:0", Echo)?;
/// let address = event_loop.datagram(id)?.local_address()?.socket_addr().unwrap();
///
/// let client = UdpSocket::bind("127.0.0.1:0")?;
/// client.send_to(b"ping", address)?;
/// event_loop.turn(None)?;
/// assert_eq!(client.recv(&mut [0; 16])?, 4);
/// # io::Result::Ok(())
/// ```
#[allow(unused_variables, reason = "the names are documentation")]
pub trait DatagramHandler<S: 'static = ()>: 'static {
    /// The socket is on its loop. This comes once, before anything else.
    fn on_open(&mut self, socket: &mut DatagramSocket<'_, S>, state: &mut S) -> io::Result<()> {
        Ok(())
    }

    /// A datagram has arrived.
    fn on_packet(
        &mut self,
        socket: &mut DatagramSocket<'_, S>,
        state: &mut S,
        packet: Packet<'_>,
    ) -> io::Result<()>;

    /// The last datagram of a batch has been delivered: the time to answer them all at once.
    fn on_read_complete(
        &mut self,
        socket: &mut DatagramSocket<'_, S>,
        state: &mut S,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The queue has passed the high water mark (`false`), or fallen to the low one (`true`).
    fn on_writability(
        &mut self,
        socket: &mut DatagramSocket<'_, S>,
        state: &mut S,
        is_writable: bool,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The time given to [`DatagramSocket::set_timer`] has passed.
    fn on_timer(&mut self, socket: &mut DatagramSocket<'_, S>, state: &mut S) -> io::Result<()> {
        Ok(())
    }

    /// A datagram could not be sent, or was refused by its peer, or a callback failed.
    /// [`DatagramPeer::of`](super::DatagramPeer::of) says which peer. By default this is logged at the debug level.
    fn on_error(&mut self, socket: &mut DatagramSocket<'_, S>, state: &mut S, error: &io::Error) {
        log::debug!("datagram socket: {error}");
    }

    /// The loop is shutting down, and what had arrived, here and at the group's other sockets, has been
    /// delivered. By default this closes the socket.
    fn on_drain(&mut self, socket: &mut DatagramSocket<'_, S>, state: &mut S) -> io::Result<()> {
        socket.close();
        Ok(())
    }

    /// The socket has closed. This comes exactly once, and last. By default a failure is logged.
    fn on_close(&mut self, cx: &mut Context<S>, state: &mut S, reason: CloseReason) {
        if let Some(error) = reason.error() {
            log::warn!("datagram socket closed: {error}");
        }
    }
}
