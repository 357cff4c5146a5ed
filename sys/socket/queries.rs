//! What a socket can say about itself, without changing.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{Domain, SockAddr, Socket, Type, open};
use crate::sys::{Interest, check, retry_interrupted};

/// Whether a selector would report the socket in this direction now.
pub(crate) fn is_ready(socket: &impl AsFd, direction: Interest) -> bool {
    let events = if direction == Interest::READ { PollFlags::POLLIN } else { PollFlags::POLLOUT };
    let mut asked = [PollFd::new(socket.as_fd(), events)];
    retry_interrupted(|| Ok(poll(&mut asked, PollTimeout::ZERO)?)).ok() != Some(0)
}

/// Whether a stream socket with no peer has had one. The BSDs forget even a Unix peer when it closes.
pub(crate) fn has_had_peer(socket: &Socket) -> bool {
    // Avoid a peek where possible: it would touch any descriptors that came with the input.
    unread_bytes(socket) > 0
        || socket
            .recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_PEEK | libc::MSG_DONTWAIT)
            .is_ok()
}

/// Whether a Unix address is known to have no socket any more.
///
/// It is asked by a datagram socket, which a listener refuses for its type. So a full backlog does not
/// matter, and no server sees a connection.
pub(crate) fn is_abandoned(address: &SockAddr) -> bool {
    let answer = open(Domain::UNIX, Type::DGRAM).and_then(|probe| probe.connect(address));
    answer.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Whether one socket on `[::]` can receive IPv4 too. OpenBSD and DragonFly refuse, and a host may
/// have no IPv6.
pub(crate) fn has_dual_stack() -> bool {
    open(Domain::IPV6, Type::DGRAM).is_ok_and(|probe| probe.set_only_v6(false).is_ok())
}

/// Returns the index of the network interface with this name.
pub(crate) fn interface_index(name: &str) -> Option<u32> {
    nix::net::if_::if_nametoindex(name).ok()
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
    #[cfg(all(send_queue_size, target_os = "linux"))]
    return count_by_ioctl!(socket, TIOCOUTQ);
    #[cfg(any(target_os = "freebsd", target_os = "netbsd"))]
    return count_by_ioctl!(socket, FIONWRITE);
    #[cfg(target_os = "macos")]
    return super::int_option(socket, (libc::SOL_SOCKET, libc::SO_NWRITE)).ok()?.try_into().ok();
    #[cfg(not(send_queue_size))]
    {
        _ = socket;
        None
    }
}

/// Returns how many bytes a TCP socket had taken and never sent, with the FIN as one. Only Linux
/// remembers that after a reset.
pub(crate) fn unsent_bytes(socket: &Socket) -> Option<usize> {
    #[cfg(epoll)]
    return count_by_ioctl!(socket, SIOCOUTQNSD);
    #[cfg(not(epoll))]
    {
        _ = socket;
        None
    }
}

/// Whether a socket from elsewhere is known to be TCP with nothing on top, such as the kernel's TLS.
pub(crate) fn is_plain_tcp(socket: &Socket) -> bool {
    #[cfg(epoll)]
    {
        let (fd, mut layer, mut len) = (socket.as_raw_fd(), [0_u8; 16], 16);
        let (level, name) = (libc::IPPROTO_TCP, libc::TCP_ULP);
        // SAFETY: it writes at most `len` bytes. On failure, as before Linux 4.13, it writes none.
        unsafe { libc::getsockopt(fd, level, name, layer.as_mut_ptr().cast(), &raw mut len) };
        layer[0] == 0 && socket.protocol().is_ok_and(|it| it == Some(socket2::Protocol::TCP))
    }
    #[cfg(not(epoll))]
    {
        _ = socket;
        false
    }
}

/// Whether the socket has been told to `listen`.
pub(crate) fn is_listening(socket: &Socket) -> io::Result<bool> {
    match nix::sys::socket::getsockopt(socket, nix::sys::socket::sockopt::AcceptConn) {
        // macOS lacks the option, so a listener cannot be told from a socket that was never used.
        Err(nix::errno::Errno::ENOPROTOOPT) => {
            Ok(socket.peer_addr().is_err() && !has_had_peer(socket))
        }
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

#[cfg(all(test, epoll))]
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
