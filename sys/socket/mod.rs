//! Making, accepting, connecting and using stream sockets.
//!
//! The whole way from a turn down to [`receive`] and [`send`] is `inline(always)`. A system call
//! costs the processor its record of return addresses, so each frame that is live across one ends in
//! a misprediction.

mod options;
mod queries;

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::AsRawFd;

pub(crate) use socket2::{Domain, SockAddr, Socket, Type};

pub(super) use self::options::{int_option, set_int_option};
pub(crate) use self::options::{
    prepare_adopted, set_balanced_reuse_port, set_buffer_size, set_keep_alive, unless_over,
};
pub(crate) use self::queries::{
    has_dual_stack, has_had_peer, interface_index, is_abandoned, is_listening, is_plain_tcp,
    is_ready, unacknowledged_bytes, unix_path, unread_bytes, unsent_bytes,
};
use super::{Interest, check, retry_interrupted};

/// Whether `listen` on one port from several sockets spreads connections over them.
pub(crate) const BALANCES_REUSED_PORTS: bool = cfg!(balanced_reuseport);

/// Whether an accepted socket is known to start with its listener's TCP options.
pub(crate) const ACCEPT_INHERITS_OPTIONS: bool = cfg!(epoll);

/// macOS refuses a transfer above 2 GiB, and no socket buffer is near this.
pub(crate) const MAX_TRANSFER_BYTES: usize = 1 << 30;

/// The BSDs queue a send of up to this many bytes whole or not at all.
const CLUSTER_BYTES: usize = 2048;

pub(crate) fn open(domain: Domain, kind: Type) -> io::Result<Socket> {
    // `Socket::new` adds close-on-exec, and `SO_NOSIGPIPE` on macOS.
    #[cfg(atomic_flags)]
    return Socket::new(domain, kind.nonblocking(), None);
    #[cfg(not(atomic_flags))]
    {
        let socket = Socket::new(domain, kind, None)?;
        socket.set_nonblocking(true)?;
        Ok(socket)
    }
}

/// What a failed `accept` means for the listener.
#[derive(Debug)]
pub(crate) enum AcceptError {
    /// Nobody is waiting.
    Empty,
    /// This connection failed; the next may not.
    Skipped,
    /// Most often a lack of descriptors or memory. The connection stays queued, so trying again at
    /// once would spin.
    Stalled(io::Error),
}

pub(crate) fn accept(listener: &Socket) -> Result<(Socket, SockAddr), AcceptError> {
    // Where a failed `accept` drops the client, test for a free descriptor first, so it stays in the backlog.
    if cfg!(lossy_accept) {
        listener.try_clone().map_err(AcceptError::Stalled)?;
    }
    #[cfg(atomic_flags)]
    let accepted = listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
    #[cfg(not(atomic_flags))]
    let accepted = match listener.accept_raw() {
        Ok((socket, _)) if prepare_adopted(&socket).is_err() => return Err(AcceptError::Skipped),
        accepted => accepted,
    };
    accepted.map_err(|error| match error.raw_os_error().unwrap_or_default() {
        libc::EAGAIN => AcceptError::Empty,
        libc::EINTR | libc::ECONNABORTED | libc::ECONNRESET | libc::EPROTO => AcceptError::Skipped,
        // Linux passes on errors that are pending on the new connection.
        libc::ENETDOWN | libc::ENETUNREACH | libc::EHOSTDOWN | libc::EHOSTUNREACH => {
            AcceptError::Skipped
        }
        libc::ENOPROTOOPT | libc::EOPNOTSUPP => AcceptError::Skipped,
        #[cfg(target_os = "linux")]
        libc::ENONET => AcceptError::Skipped,
        _ => AcceptError::Stalled(error),
    })
}

/// Whether a socket could not be made or bound because the host has no such address or family.
pub(crate) fn is_not_of_this_host(error: &io::Error) -> bool {
    let is_family =
        matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EPROTONOSUPPORT));
    is_family || error.kind() == io::ErrorKind::AddrNotAvailable
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Whether the backlog may hold a connection. An `accept` on an empty backlog costs several times as
/// much as this poll, because the kernel makes the new socket first.
pub(crate) fn may_have_caller(listener: &Socket) -> bool {
    is_ready(listener, Interest::READ)
}

/// How a `connect` began.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ConnectStart {
    /// The socket becomes writable when the attempt ends; then ask [`connect_result`].
    UnderWay,
    /// A Unix socket with a full backlog: nothing is under way, so try again later.
    Busy,
}

pub(crate) fn connect(socket: &Socket, address: &SockAddr) -> io::Result<ConnectStart> {
    let Err(error) = socket.connect(address) else { return Ok(ConnectStart::UnderWay) };
    match error.raw_os_error() {
        Some(libc::EINPROGRESS | libc::EINTR) => Ok(ConnectStart::UnderWay),
        Some(libc::EAGAIN) if address.is_unix() => Ok(ConnectStart::Busy),
        // The BSDs give `ECONNREFUSED` for a full backlog too.
        Some(libc::ECONNREFUSED) if cfg!(kqueue) && address.is_unix() && !is_abandoned(address) => {
            Ok(ConnectStart::Busy)
        }
        _ => Err(error),
    }
}

/// Returns whether the socket is connected yet, or why it never will be.
pub(crate) fn connect_result(socket: &Socket) -> io::Result<bool> {
    if let Ok(peer) = socket.peer_addr() {
        // With nobody at a local port, the kernel may pick that port for our end, and TCP then connects the
        // socket to itself.
        if peer
            .as_socket()
            .is_some_and(|peer| socket.local_addr().is_ok_and(|it| it.as_socket() == Some(peer)))
        {
            // So that the port is free at once.
            _ = socket.set_linger(Some(std::time::Duration::ZERO));
            return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
        }
        return Ok(true);
    }
    // It also has no peer once a Unix one has left, and while Fast Open waits for the first write.
    // In this order, so that an attempt which fails meanwhile is not taken for those.
    let has_ended = is_ready(socket, Interest::WRITE);
    socket.take_error()?.map_or(Ok(has_ended), Err)
}

/// Sends the FIN.
pub(crate) fn end_output(socket: &Socket) -> io::Result<()> {
    let Err(error) = socket.shutdown(Shutdown::Write) else { return Ok(()) };
    // After a reset it fails only with "not connected", which hides the cause.
    socket.take_error()?.map_or(Ok(()), Err)?;
    // The BSDs say the same once a Unix peer has closed, which Linux takes for no failure.
    if error.raw_os_error() == Some(libc::ENOTCONN)
        && socket.local_addr().is_ok_and(|it| it.is_unix())
    {
        Ok(())
    } else {
        Err(error)
    }
}

/// Whether this error from [`connect_result`] means that the connection was made, and then reset. A
/// reset in answer to the SYN is a refusal.
pub(crate) fn was_connected(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE))
}

/// Appends up to `max` received bytes to `buffer`, which grows only if it lacks the room.
#[inline(always)]
pub(crate) fn receive(socket: &Socket, buffer: &mut Vec<u8>, max: usize) -> io::Result<usize> {
    buffer.reserve(max);
    let room = &mut buffer.spare_capacity_mut()[..max];
    let count = retry_interrupted(|| {
        // SAFETY: `room` is writable for its length.
        check(unsafe { libc::recv(socket.as_raw_fd(), room.as_mut_ptr().cast(), room.len(), 0) })
    })?;
    // SAFETY: the kernel has written `count` bytes, at most `max`, at the start of the spare room.
    unsafe { buffer.set_len(buffer.len() + count) };
    Ok(count)
}

#[inline(always)]
pub(crate) fn send(socket: &Socket, parts: &[IoSlice<'_>]) -> io::Result<usize> {
    retry_interrupted(|| match parts {
        // SAFETY: `only` is readable for its length.
        [only] => check(unsafe {
            libc::send(socket.as_raw_fd(), only.as_ptr().cast(), only.len(), libc::MSG_NOSIGNAL)
        }),
        parts => socket.send_vectored_with_flags(parts, libc::MSG_NOSIGNAL),
    })
    .map_err(|error| explain_failed_send(error, parts))
}

/// Gives a stream's send the same errors on every system.
#[cold]
pub(super) fn explain_failed_send(error: io::Error, parts: &[IoSlice<'_>]) -> io::Error {
    let may_be_split = || parts.iter().map(|part| part.len()).sum::<usize>() > CLUSTER_BYTES;
    match error.raw_os_error() {
        // The BSDs give `ENOTCONN` for a Unix peer that has closed, and macOS `EPROTOTYPE` in mid-close.
        Some(libc::ENOTCONN | libc::EPROTOTYPE) => io::Error::from_raw_os_error(libc::EPIPE),
        // Trying again could send bytes twice.
        Some(libc::ENOBUFS) if cfg!(lossy_enobufs) && may_be_split() => io::Error::new(
            io::ErrorKind::ConnectionAborted,
            format!("{error}, after an unknown part of a send"),
        ),
        _ => error,
    }
}

/// Whether a send failed for a passing lack of kernel memory. The socket still polls as writable,
/// so only a timer can say when to try again.
pub(crate) fn is_out_of_buffers(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::ENOMEM))
}
