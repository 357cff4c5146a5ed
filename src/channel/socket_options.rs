//! Options that streams and datagram sockets both have.

use std::io;

use crate::error::{Describe, invalid};
use crate::sys::socket::{Socket, set_buffer_size};

pub(super) fn check_water_marks(low: usize, high: usize) -> io::Result<()> {
    if low > high {
        return Err(invalid(format!("the low water mark, {low}, is above the high one, {high}")));
    }
    Ok(())
}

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
