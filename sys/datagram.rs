//! Datagram calls: batched and merged receive, and plain and segmented send.

use std::io;
use std::net::IpAddr;
use std::num::NonZero;
use std::os::fd::AsRawFd;

use arrayvec::ArrayVec;
use socket2::SockAddrStorage;

use super::control::{self, Control};
use super::marks::{self, Class, Ecn};
use super::socket::{SockAddr, Socket, set_buffer_size};
use super::{check, local_ip, retry_interrupted};

/// Room for the local address, the mark and the segments' size, and for what else the user may have turned on.
const CONTROL_BYTES: usize = 192;

/// The most that a receive of merged datagrams gives.
pub(crate) const MERGED_BYTES: usize = if cfg!(udp_gro) { 64 << 10 } else { 0 };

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
    pub(crate) local_ip: Option<IpAddr>,
    pub(crate) ecn: Ecn,
    /// If the kernel has merged several datagrams, the length of each. The last may be shorter.
    pub(crate) segment_bytes: Option<NonZero<usize>>,
}

/// Where and how a datagram goes. The default is plainly, to the connected peer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Envelope<'a> {
    pub(crate) to: Option<&'a SockAddr>,
    pub(crate) source: Option<IpAddr>,
    pub(crate) class: Option<Class>,
    /// Has the data go as datagrams of this size, of which the last may be shorter; all go, or none.
    pub(crate) segment_bytes: Option<u16>,
}

/// All that the kernel writes for one datagram, beside its header.
struct Slot {
    bytes: libc::iovec,
    from: SockAddrStorage,
    control: Control<CONTROL_BYTES>,
}

/// Kept from one receive to the next, as clearing them would cost more than a merged burst does.
pub(crate) struct Slots([Slot; BATCH]);

impl Default for Slots {
    fn default() -> Slots {
        let bytes = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };
        Slots(std::array::from_fn(|_| Slot {
            bytes,
            from: SockAddrStorage::zeroed(),
            control: Control::new(),
        }))
    }
}

impl Slot {
    /// Returns the header of a receive into `bytes`.
    #[inline(always)]
    fn header(&mut self, bytes: &mut [u8], is_ip: bool) -> libc::msghdr {
        self.bytes = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let mut header = control::header_for(&mut self.bytes);
        header.msg_namelen = self.from.size_of();
        header.msg_name = (&raw mut self.from).cast();
        // No control buffer for a Unix socket: its peer could pass descriptors through it.
        if is_ip {
            self.control.lend_to(&mut header);
        }
        header
    }

    /// # Safety
    ///
    /// `header` is the slot's own, and a receive has succeeded with it.
    #[inline(always)]
    unsafe fn finish(&mut self, header: &libc::msghdr, len: usize) -> Received {
        let from = std::mem::replace(&mut self.from, SockAddrStorage::zeroed());
        let (mut local_ip, mut ecn) = (None, None);
        #[allow(unused_mut, reason = "only Linux merges")]
        let mut segment_bytes = None;
        for message in self.control.received(header) {
            local_ip = local_ip.or_else(|| local_ip::decode(message));
            ecn = ecn.or_else(|| marks::decode(message));
            #[cfg(udp_gro)]
            if let ((libc::SOL_UDP, libc::UDP_GRO), data) = message {
                segment_bytes = control::read::<libc::c_int>(data);
            }
        }
        Received {
            len: len.min(self.bytes.iov_len),
            truncated: header.msg_flags & libc::MSG_TRUNC != 0,
            // SAFETY: the kernel has written an address of this length into zeroed storage.
            from: unsafe { SockAddr::new(from, header.msg_namelen) },
            local_ip,
            ecn: ecn.unwrap_or_default(),
            segment_bytes: segment_bytes
                .and_then(|bytes: libc::c_int| NonZero::new(bytes as usize)),
        }
    }
}

/// Makes both buffers large enough for the longest UDP datagram, as Linux's are from the start. On the
/// BSDs the send buffer bounds a datagram, at 9,216 bytes for UDP and 2,048 for Unix.
pub(crate) fn make_room_for_longest(socket: &Socket) -> io::Result<()> {
    if cfg!(epoll) {
        return Ok(());
    }
    const ROOM: usize = 128 * 1024;
    if socket.send_buffer_size()? < ROOM {
        set_buffer_size(socket, Socket::set_send_buffer_size, ROOM)?;
    }
    if socket.recv_buffer_size()? < ROOM {
        set_buffer_size(socket, Socket::set_recv_buffer_size, ROOM)?;
    }
    Ok(())
}

/// At least as many datagrams as the socket's buffer can hold.
pub(crate) fn most_waiting(socket: &Socket) -> usize {
    /// The least that a datagram takes of the buffer. The BSDs allow eight times its size for their own records.
    const LEAST_CHARGE: usize = if cfg!(epoll) { 256 } else { 32 };
    socket.recv_buffer_size().unwrap_or(0) / LEAST_CHARGE + 1
}

/// Receives up to [`BATCH`] datagrams, each into its own `slot_bytes` of `buffer`.
pub(crate) fn receive_batch(
    socket: &Socket,
    is_ip: bool,
    (buffer, slot_bytes): (&mut [u8], usize),
    Slots(slots): &mut Slots,
    received: &mut ArrayVec<Received, BATCH>,
) -> io::Result<()> {
    #[cfg(mmsg)]
    {
        let with_header = |(slot, bytes): (&mut Slot, _)| libc::mmsghdr {
            msg_hdr: slot.header(bytes, is_ip),
            msg_len: 0,
        };
        let mut headers = ArrayVec::<_, BATCH>::new();
        headers.extend(slots.iter_mut().zip(buffer.chunks_exact_mut(slot_bytes)).map(with_header));
        let count = retry_interrupted(|| {
            let (fd, len) = (socket.as_raw_fd(), headers.len());
            // SAFETY: each header points to buffers of the stated sizes, which outlive the call.
            check(unsafe {
                libc::recvmmsg(fd, headers.as_mut_ptr(), len as _, 0, std::ptr::null_mut())
            })
        });
        match count {
            // A sandbox may forbid the call.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => {}
            count => {
                for (header, slot) in headers[..count?].iter().zip(slots) {
                    // SAFETY: the receive has succeeded for the first `count`.
                    received.push(unsafe { slot.finish(&header.msg_hdr, header.msg_len as _) });
                }
                return Ok(());
            }
        }
    }
    let slot = &mut slots[0];
    let mut header = slot.header(&mut buffer[..slot_bytes], is_ip);
    let len = retry_interrupted(|| {
        // SAFETY: the header points to buffers of the stated sizes, which outlive the call.
        check(unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut header, 0) })
    })?;
    // SAFETY: the receive has just succeeded.
    received.push(unsafe { slot.finish(&header, len) });
    Ok(())
}

/// Has the kernel merge the datagrams of a burst, or stop that. Returns whether it can.
pub(crate) fn set_merging(socket: &Socket, merges: bool) -> bool {
    #[cfg(udp_gro)]
    return super::socket::set_int_option(socket, (libc::SOL_UDP, libc::UDP_GRO), merges.into())
        .is_ok();
    #[cfg(not(udp_gro))]
    {
        _ = (socket, merges);
        false
    }
}

pub(crate) fn send(socket: &Socket, data: &[u8], envelope: Envelope<'_>) -> io::Result<()> {
    let Envelope { to, source, class, segment_bytes } = envelope;
    let mut control = Control::<CONTROL_BYTES>::new();
    if let Some(source) = source {
        local_ip::push(&mut control, source);
    }
    if let Some(class) = class {
        class.push(&mut control);
    }
    match segment_bytes {
        #[cfg(udp_gso)]
        Some(bytes) => control.push((libc::SOL_UDP, libc::UDP_SEGMENT), bytes),
        #[cfg(not(udp_gso))]
        Some(_) => return Err(io::ErrorKind::Unsupported.into()),
        None => {}
    }
    let parts = [io::IoSlice::new(data)];
    retry_interrupted(|| match (control.pushed(), to) {
        ([], Some(to)) => socket.send_to_with_flags(data, to, libc::MSG_NOSIGNAL),
        ([], None) => socket.send_with_flags(data, libc::MSG_NOSIGNAL),
        (control, to) => {
            let mut header = socket2::MsgHdr::new().with_buffers(&parts).with_control(control);
            if let Some(to) = to {
                header = header.with_addr(to);
            }
            socket.sendmsg(&header, libc::MSG_NOSIGNAL)
        }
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

/// Whether a segmented send failed because this route or driver cannot segment.
pub(crate) fn refuses_segmentation(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE | libc::ENOSYS | libc::EPERM)
    )
}

/// Throws away up to a batch of what `IP_RECVERR` or timestamping has queued. Until that queue is
/// empty the socket is reported as having an error.
pub(crate) fn discard_queued_errors(socket: &Socket) {
    // Other families ignore the flag, and would lose a datagram to this call.
    #[cfg(target_os = "linux")]
    if socket.local_addr().is_ok_and(|address| address.as_socket().is_some()) {
        _ = (0..64).all(|_| socket.recv_with_flags(&mut [], libc::MSG_ERRQUEUE).is_ok());
    }
    _ = socket;
}
