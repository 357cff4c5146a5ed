//! Setting a socket's options, with the same outcome on every system.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use super::{Socket, is_out_of_buffers, is_ready};
use crate::sys::{Interest, check, set_cloexec, set_nonblocking};

/// The BSDs refuse a buffer of no size, and would take one of a byte.
const SMALLEST_BUFFER: usize = 1024;

/// Spelled out for the model, where `libc` is Linux's.
#[cfg(nosigpipe)]
const SO_NOSIGPIPE: libc::c_int = 0x1022;
#[cfg(target_os = "macos")]
const _: () = assert!(SO_NOSIGPIPE == libc::SO_NOSIGPIPE);

/// For an option whose value is an `int`, and which `socket2` does not have.
pub(in crate::sys) fn set_int_option(
    socket: &Socket,
    (level, name): (libc::c_int, libc::c_int),
    value: libc::c_int,
) -> io::Result<()> {
    let size = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the value has the stated size, and outlives the call.
    check(unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size)
    })
    .map(drop)
}

pub(in crate::sys) fn int_option(
    socket: &Socket,
    (level, name): (libc::c_int, libc::c_int),
) -> io::Result<libc::c_int> {
    let (mut value, mut size) = (0, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: it writes at most `size` bytes, which the value has.
    check(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut value).cast(), &raw mut size)
    })?;
    Ok(value)
}

/// Gives a socket that was made elsewhere the flags that [`open`](super::open) sets.
pub(crate) fn prepare_adopted(socket: &Socket) -> io::Result<()> {
    #[cfg(nosigpipe)]
    unless_over(socket, set_int_option(socket, (libc::SOL_SOCKET, SO_NOSIGPIPE), 1))?;
    set_cloexec(socket.as_fd())?;
    set_nonblocking(socket.as_fd())
}

/// Excuses a failure to set an option on a connection that is over, which the BSDs refuse. Such a
/// connection needs no options, and its input may still be there to read.
pub(crate) fn unless_over(socket: &Socket, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| {
        if socket.peer_addr().is_err() && is_ready(socket, Interest::READ) {
            Ok(())
        } else {
            Err(error)
        }
    })
}

/// Sets a buffer's size by `set`, or one near the system's limit. Linux caps a size that is too
/// large, but the BSDs refuse it.
pub(crate) fn set_buffer_size(
    socket: &Socket,
    set: fn(&Socket, usize) -> io::Result<()>,
    bytes: usize,
) -> io::Result<()> {
    let mut bytes = bytes.clamp(SMALLEST_BUFFER, i32::MAX as usize);
    loop {
        match set(socket, bytes) {
            Err(error) if is_out_of_buffers(&error) && bytes > 2 * SMALLEST_BUFFER => {
                bytes -= bytes / 4
            }
            result => return result,
        }
    }
}

pub(crate) fn set_balanced_reuse_port(socket: &Socket) -> io::Result<()> {
    #[cfg(target_os = "freebsd")]
    return socket.set_reuse_port_lb(true);
    #[cfg(not(target_os = "freebsd"))]
    socket.set_reuse_port(true)
}

/// Turns keep-alive on, with the idle time where the OS can set it for one socket.
pub(crate) fn set_keep_alive(socket: &Socket, idle: std::time::Duration) -> io::Result<()> {
    socket.set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(idle))
}
