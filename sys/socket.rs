//! Making, accepting, connecting and using stream sockets.
//!
//! The whole way from a turn down to [`receive`] and [`send`] is `inline(always)`. A system call
//! costs the processor its record of return addresses, so each frame that is live across one ends in
//! a misprediction.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
pub(crate) use socket2::{Domain, SockAddr, Socket, Type};

use super::{Interest, check, retry_interrupted};

/// Whether `listen` on one port from several sockets spreads connections over them.
pub(crate) const BALANCES_REUSED_PORTS: bool = cfg!(balanced_reuseport);

/// Whether an accepted socket is known to start with its listener's TCP options.
pub(crate) const ACCEPT_INHERITS_OPTIONS: bool = cfg!(epoll);

/// macOS refuses a transfer above 2 GiB, and no socket buffer is near this.
pub(crate) const MAX_TRANSFER_BYTES: usize = 1 << 30;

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

/// Gives a socket that was made elsewhere the flags that [`open`] sets.
pub(crate) fn prepare_adopted(socket: &Socket) -> io::Result<()> {
    #[cfg(target_os = "macos")]
    socket.set_nosigpipe(true)?;
    super::set_cloexec(socket.as_fd())?;
    super::set_nonblocking(socket.as_fd())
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
    #[cfg(atomic_flags)]
    let accepted = listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
    #[cfg(not(atomic_flags))]
    let accepted = match listener.accept_raw() {
        // Setting an option fails on a connection that has already died.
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

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Whether an `accept` might find somebody. One that finds nobody costs several times as much as
/// asking, for the kernel makes the new socket first.
pub(crate) fn may_have_caller(listener: &Socket) -> bool {
    is_ready(listener, Interest::READ)
}

/// Whether a selector would report the socket in this direction now.
pub(crate) fn is_ready(socket: &impl AsFd, direction: Interest) -> bool {
    let events = if direction == Interest::READ { PollFlags::POLLIN } else { PollFlags::POLLOUT };
    let mut asked = [PollFd::new(socket.as_fd(), events)];
    retry_interrupted(|| Ok(poll(&mut asked, PollTimeout::ZERO)?)).ok() != Some(0)
}

/// How a `connect` began.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ConnectStart {
    /// The socket becomes writable when the attempt ends; then ask [`connect_result`].
    UnderWay,
    /// A Linux Unix socket with a full backlog: nothing is under way, so try again later.
    Busy,
}

pub(crate) fn connect(socket: &Socket, address: &SockAddr) -> io::Result<ConnectStart> {
    let Err(error) = socket.connect(address) else { return Ok(ConnectStart::UnderWay) };
    match error.raw_os_error() {
        Some(libc::EINPROGRESS | libc::EINTR) => Ok(ConnectStart::UnderWay),
        Some(libc::EAGAIN) if address.is_unix() => Ok(ConnectStart::Busy),
        _ => Err(error),
    }
}

/// Returns whether the socket is connected yet, or why it never will be.
pub(crate) fn connect_result(socket: &Socket) -> io::Result<bool> {
    let Err(error) = socket.peer_addr() else { return Ok(true) };
    match socket.take_error()? {
        Some(cause) => Err(cause),
        None if error.raw_os_error() == Some(libc::ENOTCONN) => Ok(false),
        None => Err(error),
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
}

/// Whether a send failed for a passing lack of kernel memory. The socket still polls as writable,
/// so only a timer can say when to try again.
pub(crate) fn is_out_of_buffers(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::ENOMEM))
}

/// Makes an `ioctl` request, named in `libc`, that writes one `int`.
macro_rules! count_by_ioctl {
    ($socket:expr, $request:ident) => {{
        let mut count: libc::c_int = 0;
        let (fd, request) = ($socket.as_raw_fd(), libc::$request as _);
        // SAFETY: each request that this is used with writes one `int`.
        let result = unsafe { libc::ioctl(fd, request, &raw mut count) };
        check(result).ok().and_then(|_| usize::try_from(count).ok())
    }};
}

/// Returns how many received bytes are waiting to be read.
pub(crate) fn unread_bytes(socket: &Socket) -> usize {
    count_by_ioctl!(socket, FIONREAD).unwrap_or(0)
}

/// Returns how many bytes the kernel has taken and the peer has not, where the OS can tell.
pub(crate) fn unacknowledged_bytes(socket: &Socket) -> Option<usize> {
    // `SIOCOUTQ` by its other name.
    #[cfg(target_os = "linux")]
    return count_by_ioctl!(socket, TIOCOUTQ);
    #[cfg(any(target_os = "freebsd", target_os = "netbsd"))]
    return count_by_ioctl!(socket, FIONWRITE);
    #[cfg(target_os = "macos")]
    {
        let (mut count, mut size) = (0 as libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
        let (fd, level, to) = (socket.as_raw_fd(), libc::SOL_SOCKET, (&raw mut count).cast());
        // SAFETY: this option writes one `int`, and `size` says so.
        let result = unsafe { libc::getsockopt(fd, level, libc::SO_NWRITE, to, &raw mut size) };
        check(result).ok().and_then(|_| count.try_into().ok())
    }
    #[cfg(any(target_os = "openbsd", target_os = "dragonfly"))]
    {
        _ = socket;
        None
    }
}

/// Returns how many bytes a TCP socket had taken and never sent, with the FIN as one. Only Linux
/// remembers that after a reset.
pub(crate) fn unsent_bytes(socket: &Socket) -> Option<usize> {
    #[cfg(target_os = "linux")]
    return count_by_ioctl!(socket, SIOCOUTQNSD);
    #[cfg(not(target_os = "linux"))]
    {
        _ = socket;
        None
    }
}

/// Whether a socket from elsewhere is known to be TCP with nothing on top, such as the kernel's TLS.
pub(crate) fn is_plain_tcp(socket: &Socket) -> bool {
    #[cfg(target_os = "linux")]
    {
        let (fd, mut layer, mut len) = (socket.as_raw_fd(), [0_u8; 16], 16);
        let (level, name) = (libc::IPPROTO_TCP, libc::TCP_ULP);
        // SAFETY: it writes at most `len` bytes. On failure, as before Linux 4.13, it writes none.
        unsafe { libc::getsockopt(fd, level, name, layer.as_mut_ptr().cast(), &raw mut len) };
        layer[0] == 0 && socket.protocol().is_ok_and(|it| it == Some(socket2::Protocol::TCP))
    }
    #[cfg(not(target_os = "linux"))]
    {
        _ = socket;
        false
    }
}

/// Whether the socket has been told to `listen`.
pub(crate) fn is_listening(socket: &Socket) -> io::Result<bool> {
    match nix::sys::socket::getsockopt(socket, nix::sys::socket::sockopt::AcceptConn) {
        // macOS cannot tell.
        Err(nix::errno::Errno::ENOPROTOOPT) => Ok(socket.peer_addr().is_err()),
        result => Ok(result?),
    }
}

/// Returns the path of a Unix address. A name in Linux's abstract namespace starts with a NUL.
pub(crate) fn unix_path(address: &SockAddr) -> Option<std::path::PathBuf> {
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    if let Some(name) = address.as_abstract_namespace() {
        return Some(std::ffi::OsString::from_vec([&[0], name].concat()).into());
    }
    // The BSDs may report the whole array, padded with NULs.
    let path = address.as_pathname()?.as_os_str().as_bytes().split(|&byte| byte == 0).next()?;
    (!path.is_empty()).then(|| std::ffi::OsStr::from_bytes(path).into())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use socket2::Protocol;

    use super::*;

    #[test]
    fn only_tcp_itself_is_plain_tcp() {
        let is_plain = |kind, protocol| {
            Socket::new(Domain::IPV4, kind, Some(protocol)).ok().map(|it| is_plain_tcp(&it))
        };
        assert_eq!(is_plain(Type::STREAM, Protocol::TCP), Some(true));
        assert_eq!(is_plain(Type::DGRAM, Protocol::UDP), Some(false));
        // Not every kernel has it.
        assert_ne!(is_plain(Type::STREAM, Protocol::MPTCP), Some(true));
    }
}
