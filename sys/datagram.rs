//! Datagram calls: batched receive, and plain and segmented send.

use std::io;

use arrayvec::ArrayVec;

use super::retry_interrupted;
use super::socket::{SockAddr, Socket};

/// How many datagrams one receive can take.
pub(crate) const BATCH: usize = if cfg!(mmsg) { 16 } else { 1 };

/// The most datagrams in one segmented send: 1 where there is no such thing.
pub(crate) const MAX_SEGMENTS: usize = if cfg!(udp_gso) { 64 } else { 1 };

/// The most bytes in one segmented send, which travels as a single UDP datagram over IPv4.
pub(crate) const MAX_SEGMENTED_BYTES: usize = 65_507;

#[derive(Debug)]
pub(crate) struct Received {
    pub(crate) len: usize,
    pub(crate) truncated: bool,
    pub(crate) from: SockAddr,
}

/// Receives up to [`BATCH`] datagrams, each into its own `slot_bytes` of `buffer`.
pub(crate) fn receive_batch(
    socket: &Socket,
    buffer: &mut [u8],
    slot_bytes: usize,
    received: &mut ArrayVec<Received, BATCH>,
) -> io::Result<()> {
    #[cfg(mmsg)]
    match receive_many(socket, buffer, slot_bytes, received) {
        // A sandbox may forbid the call.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => {}
        result => return result,
    }
    receive_one(socket, buffer, slot_bytes, received)
}

#[cfg(mmsg)]
fn receive_many(
    socket: &Socket,
    buffer: &mut [u8],
    slot_bytes: usize,
    received: &mut ArrayVec<Received, BATCH>,
) -> io::Result<()> {
    use socket2::SockAddrStorage;
    use std::os::fd::AsRawFd;

    let mut slots: ArrayVec<(libc::iovec, SockAddrStorage), BATCH> = buffer
        .chunks_exact_mut(slot_bytes)
        .take(received.remaining_capacity())
        .map(|slot| libc::iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: slot.len() })
        .map(|iov| (iov, SockAddrStorage::zeroed()))
        .collect();
    let mut headers: ArrayVec<libc::mmsghdr, BATCH> = ArrayVec::new();
    for (iov, address) in &mut slots {
        // SAFETY: all its fields are integers or raw pointers, and some systems have private ones.
        let mut header: libc::mmsghdr = unsafe { std::mem::zeroed() };
        header.msg_hdr.msg_namelen = address.size_of();
        header.msg_hdr.msg_name = std::ptr::from_mut(address).cast();
        header.msg_hdr.msg_iov = iov;
        header.msg_hdr.msg_iovlen = 1;
        headers.push(header);
    }
    let count = retry_interrupted(|| {
        let (fd, len) = (socket.as_raw_fd(), headers.len());
        // SAFETY: each header points to a slot and an address of the stated sizes, and they all
        // outlive the call.
        super::check(unsafe {
            libc::recvmmsg(fd, headers.as_mut_ptr(), len as _, 0, std::ptr::null_mut())
        })
    })?;
    for (header, (_, address)) in headers.iter().zip(slots).take(count) {
        #[allow(clippy::unnecessary_cast, reason = "the length's type differs between systems")]
        received.push(Received {
            len: (header.msg_len as usize).min(slot_bytes),
            truncated: header.msg_hdr.msg_flags & libc::MSG_TRUNC != 0,
            // SAFETY: the kernel has written an address of this length into zeroed storage.
            from: unsafe { SockAddr::new(address, header.msg_hdr.msg_namelen) },
        });
    }
    Ok(())
}

/// Receives one datagram into the first `slot_bytes` of `buffer`.
fn receive_one(
    socket: &Socket,
    buffer: &mut [u8],
    slot_bytes: usize,
    received: &mut ArrayVec<Received, BATCH>,
) -> io::Result<()> {
    let slot = std::ptr::from_mut(&mut buffer[..slot_bytes]) as *mut [std::mem::MaybeUninit<u8>];
    // SAFETY: the layouts are the same, and socket2 promises to write only initialised bytes.
    let mut slot = [socket2::MaybeUninitSlice::new(unsafe { &mut *slot })];
    let (len, flags, from) = retry_interrupted(|| socket.recv_from_vectored(&mut slot))?;
    received.push(Received { len: len.min(slot_bytes), truncated: flags.is_truncated(), from });
    Ok(())
}

/// Sends one datagram, to the connected peer if `to` is `None`.
pub(crate) fn send(socket: &Socket, data: &[u8], to: Option<&SockAddr>) -> io::Result<()> {
    retry_interrupted(|| match to {
        Some(to) => socket.send_to_with_flags(data, to, libc::MSG_NOSIGNAL),
        None => socket.send_with_flags(data, libc::MSG_NOSIGNAL),
    })
    .map(drop)
}

/// Whether this kernel can segment. An older one ignores the request, and would send the whole
/// burst as one datagram.
pub(crate) fn can_segment(socket: &Socket) -> bool {
    #[cfg(udp_gso)]
    return nix::sys::socket::getsockopt(socket, nix::sys::socket::sockopt::UdpGsoSegment).is_ok();
    #[cfg(not(udp_gso))]
    {
        _ = socket;
        false
    }
}

/// Sends `data` as datagrams of `segment_bytes` each; the last may be shorter. All go, or none.
pub(crate) fn send_segmented(
    socket: &Socket,
    data: &[u8],
    segment_bytes: u16,
    to: Option<&SockAddr>,
) -> io::Result<()> {
    #[cfg(udp_gso)]
    {
        // The padding is a field, because implicit padding is never initialised.
        #[repr(C)]
        struct Control(libc::cmsghdr, u16, [u8; size_of::<usize>() - size_of::<u16>()]);
        const _: () =
            assert!(size_of::<Control>() == size_of::<libc::cmsghdr>() + size_of::<usize>());
        // SAFETY: all its fields are integers, and some systems have private ones.
        let mut control: Control = unsafe { std::mem::zeroed() };
        // SAFETY: `CMSG_LEN` only does arithmetic.
        control.0.cmsg_len = unsafe { libc::CMSG_LEN(size_of::<u16>() as u32) } as _;
        control.0.cmsg_level = libc::SOL_UDP;
        control.0.cmsg_type = libc::UDP_SEGMENT;
        control.1 = segment_bytes;
        // SAFETY: every byte of `control` belongs to a field, and it outlives the slice.
        let control = unsafe {
            std::slice::from_raw_parts((&raw const control).cast::<u8>(), size_of::<Control>())
        };
        let parts = [io::IoSlice::new(data)];
        let mut header = socket2::MsgHdr::new().with_buffers(&parts).with_control(control);
        if let Some(to) = to {
            header = header.with_addr(to);
        }
        retry_interrupted(|| socket.sendmsg(&header, libc::MSG_NOSIGNAL)).map(drop)
    }
    #[cfg(not(udp_gso))]
    {
        _ = (socket, data, segment_bytes, to);
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Whether a segmented send failed because this route or driver cannot segment.
pub(crate) fn refuses_segmentation(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE | libc::ENOSYS | libc::EPERM)
    )
}

/// Whether a failed send may be reporting an ICMP error that an earlier datagram caused, in which
/// case this one was never tried.
pub(crate) fn may_be_earlier_error(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ECONNREFUSED | libc::EHOSTUNREACH))
}
