//! What a Unix stream carries beside bytes: descriptors, and the peer's identity.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use super::control::{self, Control};
use super::socket::{self, Socket};
use super::{check, retry_interrupted};

/// Room for Linux's limit of 253 descriptors in a message.
const CONTROL_BYTES: usize = 1088;

/// Who is at the other end of a Unix stream, as of when it connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// The effective user.
    pub uid: u32,
    /// The effective group.
    pub gid: u32,
    /// The process. Only Linux reports it.
    pub pid: Option<u32>,
}

pub(crate) fn peer_credentials(socket: &Socket) -> io::Result<Credentials> {
    #[cfg(target_os = "linux")]
    {
        use nix::sys::socket::{getsockopt, sockopt};
        let peer = getsockopt(socket, sockopt::PeerCredentials)?;
        // Zero stands for a process outside our namespace.
        let pid = u32::try_from(peer.pid()).ok().filter(|&pid| pid != 0);
        Ok(Credentials { uid: peer.uid(), gid: peer.gid(), pid })
    }
    #[cfg(not(target_os = "linux"))]
    {
        let (uid, gid) = nix::unistd::getpeereid(socket)?;
        Ok(Credentials { uid: uid.as_raw(), gid: gid.as_raw(), pid: None })
    }
}

/// Sends `fd` with the first byte of `data`.
pub(crate) fn send_with_fd(socket: &Socket, data: &[u8], fd: BorrowedFd<'_>) -> io::Result<usize> {
    let fds = [fd.as_raw_fd()];
    let flags = MsgFlags::from_bits_retain(libc::MSG_NOSIGNAL);
    // Where `ENOBUFS` can hide a partial send, send one byte: that is queued whole or not at all.
    let parts = [IoSlice::new(if cfg!(lossy_enobufs) { &data[..data.len().min(1)] } else { data })];
    let sent = retry_interrupted(|| {
        let control = [ControlMessage::ScmRights(&fds)];
        Ok(sendmsg::<()>(socket.as_raw_fd(), &parts, &control, flags, None)?)
    });
    sent.map_err(|error| match error.raw_os_error() {
        // macOS gives `EMSGSIZE` for a socket that polls as writable and has no room for the descriptor.
        // Linux gives `ETOOMANYREFS` when peers have too many descriptors still to receive.
        Some(libc::EMSGSIZE | libc::ETOOMANYREFS) => io::Error::from_raw_os_error(libc::ENOBUFS),
        _ => socket::explain_failed_send(error, &parts),
    })
}

/// Whether a plain receive is known to close the descriptors that came along.
pub(crate) const PLAIN_RECEIVE_CLOSES_FDS: bool = cfg!(epoll);

/// Like [`receive`](super::socket::receive), and appends the descriptors that came along.
pub(crate) fn receive_with_fds(
    socket: &Socket,
    buffer: &mut Vec<u8>,
    max: usize,
    fds: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    #[cfg(atomic_flags)]
    const FLAGS: libc::c_int = libc::MSG_CMSG_CLOEXEC;
    #[cfg(not(atomic_flags))]
    const FLAGS: libc::c_int = 0;

    buffer.reserve(max);
    let mut control = Control::<CONTROL_BYTES>::new();
    let room = &mut buffer.spare_capacity_mut()[..max];
    let mut iov = libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
    let mut header = control::header_for(&mut iov);
    control.lend_to(&mut header);
    let count = retry_interrupted(|| {
        // SAFETY: the header points to buffers of the stated sizes, which outlive the call.
        check(unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut header, FLAGS) })
    })?;
    // SAFETY: the kernel has written `count` bytes, at most `max`, at the start of the spare room.
    unsafe { buffer.set_len(buffer.len() + count) };

    let first_new = fds.len();
    for (kind, data) in control.received(&header) {
        if kind == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
            let numbers = data.chunks(size_of::<RawFd>()).filter_map(control::read);
            // SAFETY: each number in `SCM_RIGHTS` is a new descriptor that nothing owns.
            fds.extend(numbers.map(|number| unsafe { OwnedFd::from_raw_fd(number) }));
        }
    }
    if FLAGS == 0 {
        fds[first_new..].iter().try_for_each(|fd| super::set_cloexec(fd.as_fd()))?;
    }
    if header.msg_flags & libc::MSG_CTRUNC != 0 {
        return Err(io::Error::other(
            "descriptors sent by the peer were lost: too many, or this process is at its limit",
        ));
    }
    Ok(count)
}
