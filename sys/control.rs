//! Control messages, which travel beside the bytes of `sendmsg` and `recvmsg`.
//!
//! `nix` allocates for each one that it sends, and hides those of a truncated receive, whose
//! descriptors would then leak.

use libc::{c_int, cmsghdr};

/// A C value that is valid for any bytes, and has no padding.
///
/// # Safety
///
/// Both must be so.
pub(super) unsafe trait Plain: Copy {}

// SAFETY: an integer.
unsafe impl Plain for u8 {}
// SAFETY: an integer.
unsafe impl Plain for u16 {}
// SAFETY: an integer.
unsafe impl Plain for c_int {}
// SAFETY: one integer.
unsafe impl Plain for libc::in_addr {}
// SAFETY: sixteen bytes and a 32-bit integer.
unsafe impl Plain for libc::in6_pktinfo {}
#[cfg(any(target_os = "linux", target_os = "macos"))]
// SAFETY: three 32-bit integers.
unsafe impl Plain for libc::in_pktinfo {}
// SAFETY: a length and two `int`s; where the length is narrow, musl makes its padding a field.
unsafe impl Plain for cmsghdr {}

/// Returns the value at the start of `bytes`, if they are long enough.
pub(super) fn read<T: Plain>(bytes: &[u8]) -> Option<T> {
    // SAFETY: there are enough bytes, and any make a valid `T`.
    (bytes.len() >= size_of::<T>()).then(|| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

fn write<T: Plain>(bytes: &mut [u8], value: T) {
    // SAFETY: the slice is as long as a `T`, which leaves none of it uninitialised.
    unsafe { bytes[..size_of::<T>()].as_mut_ptr().cast::<T>().write_unaligned(value) }
}

/// The bytes that a message with this much data takes: up to its end, and up to the next.
fn extent(data_len: usize) -> (usize, usize) {
    // SAFETY: these only do arithmetic.
    unsafe { (libc::CMSG_LEN(data_len as _) as usize, libc::CMSG_SPACE(data_len as _) as usize) }
}

/// Returns the header of a receive into `buffer`, with no address and no control messages.
pub(super) fn header_for(buffer: &mut libc::iovec) -> libc::msghdr {
    // SAFETY: all its fields are integers or raw pointers, and some systems have private ones.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (buffer, 1);
    header
}

/// Room for `N` bytes of control messages.
#[repr(C, align(8))]
pub(super) struct Control<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

impl<const N: usize> Control<N> {
    pub(super) fn new() -> Self {
        Control { bytes: [0; N], len: 0 }
    }

    /// Adds a message to send. It must fit.
    pub(super) fn push<T: Plain>(&mut self, (level, kind): (c_int, c_int), value: T) {
        let ((len, space), room) = (extent(size_of::<T>()), &mut self.bytes[self.len..]);
        let mut header: cmsghdr = read(room).expect("room for a control message");
        (header.cmsg_len, header.cmsg_level, header.cmsg_type) = (len as _, level, kind);
        write(room, header);
        write(&mut room[extent(0).0..], value);
        self.len += space;
    }

    pub(super) fn pushed(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    /// Has a receive with `header` fill it.
    pub(super) fn lend_to(&mut self, header: &mut libc::msghdr) {
        (header.msg_control, header.msg_controllen) = (self.bytes.as_mut_ptr().cast(), N as _);
    }

    /// Returns the level, type and data of each message that a receive with `header` has left in it.
    #[allow(clippy::unnecessary_cast, reason = "the lengths' type differs between systems")]
    pub(super) fn received(
        &self,
        header: &libc::msghdr,
    ) -> impl Iterator<Item = ((c_int, c_int), &[u8])> {
        let mut rest = &self.bytes[..N.min(header.msg_controllen as usize)];
        std::iter::from_fn(move || {
            let message: cmsghdr = read(rest)?;
            // macOS leaves the length of a truncated message as it was.
            let data = rest.get(extent(0).0..rest.len().min(message.cmsg_len as usize))?;
            rest = rest.get(extent(data.len()).1..).unwrap_or_default();
            Some(((message.cmsg_level, message.cmsg_type), data))
        })
    }
}
