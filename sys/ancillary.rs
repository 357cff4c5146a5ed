//! What a Unix stream carries beside bytes: descriptors, and the peer's identity.

use std::io::{self, IoSlice};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use super::socket::Socket;
use super::{check, retry_interrupted};

/// Room for Linux's limit of 253 descriptors in a message, aligned for a `cmsghdr`.
type ControlBuffer = [u64; 136];

/// Who is at the other end of a Unix stream, as of when it connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// The effective user.
    pub uid: u32,
    /// The effective group.
    pub gid: u32,
    /// The process. Only Linux tells.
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
    retry_interrupted(|| {
        let control = [ControlMessage::ScmRights(&fds)];
        Ok(sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(data)], &control, flags, None)?)
    })
}

/// Like [`receive`](super::socket::receive), and appends the descriptors that came along.
///
/// `nix` cannot do this: it hides the descriptors of a truncated message, which would leak them.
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
    let mut control = MaybeUninit::<ControlBuffer>::uninit();
    let room = &mut buffer.spare_capacity_mut()[..max];
    let mut iov = libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
    // SAFETY: all its fields are integers or raw pointers, and some systems have private ones.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    header.msg_iov = &raw mut iov;
    header.msg_iovlen = 1;
    header.msg_control = control.as_mut_ptr().cast();
    header.msg_controllen = size_of::<ControlBuffer>() as _;
    let count = retry_interrupted(|| {
        // SAFETY: the header points to buffers of the stated sizes, which outlive the call.
        check(unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut header, FLAGS) })
    })?;
    // SAFETY: the kernel has written `count` bytes, at most `max`, at the start of the spare room.
    unsafe { buffer.set_len(buffer.len() + count) };

    let first_new = fds.len();
    // SAFETY: `recvmsg` has just filled the header, and nothing else has seen its descriptors.
    unsafe { take_fds(&header, fds) };
    if FLAGS == 0 {
        fds[first_new..]
            .iter()
            .try_for_each(|fd| super::set_cloexec(std::os::fd::AsFd::as_fd(fd)))?;
    }
    if header.msg_flags & libc::MSG_CTRUNC != 0 {
        return Err(io::Error::other(
            "descriptors sent by the peer were lost: too many, or this process is at its limit",
        ));
    }
    Ok(count)
}

/// # Safety
///
/// `header` was filled by `recvmsg`, its control buffer is alive, and this is its only reading.
unsafe fn take_fds(header: &libc::msghdr, fds: &mut Vec<OwnedFd>) {
    #[allow(clippy::unnecessary_cast, reason = "the lengths' type differs between systems")]
    // SAFETY: the `CMSG_` functions yield only headers that lie inside the control buffer. A
    // message's data is cut to the part that the kernel wrote, since macOS leaves the length of a
    // truncated one as it was. Each number in `SCM_RIGHTS` is a new descriptor that nothing owns.
    unsafe {
        let end = header.msg_control as usize + header.msg_controllen as usize;
        let mut message = libc::CMSG_FIRSTHDR(header);
        while !message.is_null() {
            if (*message).cmsg_level == libc::SOL_SOCKET && (*message).cmsg_type == libc::SCM_RIGHTS
            {
                let data = libc::CMSG_DATA(message).cast::<RawFd>();
                let data_end = end.min(message as usize + (*message).cmsg_len as usize);
                for index in 0..data_end.saturating_sub(data as usize) / size_of::<RawFd>() {
                    fds.push(OwnedFd::from_raw_fd(data.add(index).read_unaligned()));
                }
            }
            message = libc::CMSG_NXTHDR(header, message);
        }
    }
}
