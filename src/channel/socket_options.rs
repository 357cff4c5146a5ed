//! Socket options that streams and datagram sockets both have.

use std::io;

use crate::error::Describe;
use crate::sys::socket::Socket;

pub(super) fn set_buffer_sizes(
    socket: &Socket,
    send: Option<usize>,
    receive: Option<usize>,
) -> io::Result<()> {
    let fit = |bytes: usize| bytes.min(i32::MAX as usize);
    if let Some(bytes) = send {
        socket.set_send_buffer_size(fit(bytes)).describe("set SO_SNDBUF")?;
    }
    if let Some(bytes) = receive {
        socket.set_recv_buffer_size(fit(bytes)).describe("set SO_RCVBUF")?;
    }
    Ok(())
}
