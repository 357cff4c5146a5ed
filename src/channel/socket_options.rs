//! Socket options that streams and datagram sockets both have.

use std::io;

use crate::error::Describe;
use crate::sys::socket::{Socket, set_buffer_size};

pub(super) fn set_buffer_sizes(
    socket: &Socket,
    send: Option<usize>,
    receive: Option<usize>,
) -> io::Result<()> {
    if let Some(bytes) = send {
        set_buffer_size(socket, Socket::set_send_buffer_size, bytes).describe("set SO_SNDBUF")?;
    }
    if let Some(bytes) = receive {
        set_buffer_size(socket, Socket::set_recv_buffer_size, bytes).describe("set SO_RCVBUF")?;
    }
    Ok(())
}
