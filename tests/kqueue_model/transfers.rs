//! The calls that send and receive, with the system's rules. Like those in `sockets`, they replace
//! libc's.

use std::ffi::{c_int, c_long, c_void};
use std::net::Ipv4Addr;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::{mem, ptr, slice};

use libc::{
    IP_PKTINFO, IPPROTO_IP, IPPROTO_IPV6, IPV6_PKTINFO, in_pktinfo, in6_pktinfo, iovec, msghdr,
};
use nix::errno::Errno;

use super::system::SYSTEM;
use super::{linux, sockets, to_c};

/// The only subnet that tests use.
const LOOPBACK_BROADCAST: Ipv4Addr = Ipv4Addr::new(127, 255, 255, 255);

/// A kernel takes a send in pieces of at least this size, each whole or not at all.
const CLUSTER_BYTES: usize = 2048;

static STARVED: AtomicI32 = AtomicI32::new(-1);

/// Makes the next send on `fd` run out of memory. Tests reach it by its symbol.
#[unsafe(no_mangle)]
extern "C" fn kqueue_model_starve_next_send(fd: RawFd) {
    STARVED.store(fd, SeqCst);
}

/// The data of the header's first control message, if it is of this kind.
///
/// # Safety
///
/// The header's control buffer is valid.
unsafe fn control<T>(header: &msghdr, kind: (c_int, c_int)) -> Option<*mut T> {
    // SAFETY: the caller's promise.
    unsafe {
        let first = libc::CMSG_FIRSTHDR(header).as_ref()?;
        ((first.cmsg_level, first.cmsg_type) == kind)
            .then(|| libc::CMSG_DATA(libc::CMSG_FIRSTHDR(header)).cast())
    }
}

/// # Safety
///
/// As for `sendmsg`.
unsafe fn send_datagram(
    fd: RawFd,
    mut header: msghdr,
    len: usize,
    flags: c_int,
) -> Result<c_long, Errno> {
    if header.msg_namelen > 0 && linux::has_peer(fd) {
        return Err(Errno::EISCONN);
    }
    if len > sockets::datagram_buffer(fd) as usize {
        return Err(Errno::EMSGSIZE);
    }
    // SAFETY: the caller's promise; and each kind of message holds the type that it is read as.
    unsafe {
        let v4 = control::<in_pktinfo>(&header, (IPPROTO_IP, IP_PKTINFO));
        let v4 =
            v4.map(|info| Ipv4Addr::from(info.read_unaligned().ipi_spec_dst.s_addr.to_ne_bytes()));
        let v6 = control::<in6_pktinfo>(&header, (IPPROTO_IPV6, IPV6_PKTINFO));
        let mapped = v6.and_then(|info| {
            std::net::Ipv6Addr::from(info.read_unaligned().ipi6_addr.s6_addr).to_ipv4_mapped()
        });
        if mapped.is_some() && !SYSTEM.takes_mapped_source {
            header.msg_controllen = 0;
        } else if v4.or(mapped) == Some(LOOPBACK_BROADCAST) {
            // It is sent, and every receiver drops it.
            return Ok(len as c_long);
        }
        match linux::sendmsg(fd, &header, flags) {
            // There is no waiting for a Unix peer's buffer.
            Err(Errno::EAGAIN) if linux::is_unix(fd) => Err(Errno::ENOBUFS),
            result => result,
        }
    }
}

/// # Safety
///
/// As for `sendmsg`.
unsafe fn send_bytes(
    fd: RawFd,
    header: msghdr,
    parts: &[iovec],
    flags: c_int,
) -> Result<c_long, Errno> {
    if STARVED.compare_exchange(fd, -1, SeqCst, SeqCst).is_ok() {
        if SYSTEM.loses_count && parts[0].iov_len > CLUSTER_BYTES {
            let mut first = iovec { iov_len: CLUSTER_BYTES, ..parts[0] };
            // SAFETY: the caller's header, with a part that is no longer.
            unsafe {
                linux::sendmsg(
                    fd,
                    &msghdr { msg_iov: &raw mut first, msg_iovlen: 1, ..header },
                    flags,
                )
            }?;
        }
        return Err(Errno::ENOBUFS);
    }
    // SAFETY: the caller's promise.
    match unsafe { linux::sendmsg(fd, &header, flags) } {
        Err(Errno::EAGAIN) if header.msg_controllen > 0 => Err(SYSTEM.no_room_for_descriptor),
        result => result,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendmsg(fd: c_int, header: *const msghdr, flags: c_int) -> c_long {
    // SAFETY: the caller's arguments.
    to_c(unsafe {
        let header = *header;
        let parts = if header.msg_iovlen == 0 {
            &[]
        } else {
            slice::from_raw_parts(header.msg_iov, header.msg_iovlen)
        };
        match linux::is_datagram(fd) {
            true => send_datagram(fd, header, parts.iter().map(|part| part.iov_len).sum(), flags),
            false => send_bytes(fd, header, parts, flags),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendto(
    fd: c_int,
    bytes: *mut c_void,
    len: usize,
    flags: c_int,
    to: *mut c_void,
    to_len: u32,
) -> c_long {
    let mut part = iovec { iov_base: bytes, iov_len: len };
    // SAFETY: a header of zeroes is an empty one, and it is given the caller's arguments.
    unsafe {
        let header = msghdr {
            msg_name: to,
            msg_namelen: to_len,
            msg_iov: &raw mut part,
            msg_iovlen: 1,
            ..mem::zeroed()
        };
        sendmsg(fd, &raw const header, flags)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn send(fd: c_int, bytes: *mut c_void, len: usize, flags: c_int) -> c_long {
    // SAFETY: the caller's arguments.
    unsafe { sendto(fd, bytes, len, flags, ptr::null_mut(), 0) }
}

/// The BSDs give a datagram's destination alone, and no address of the interface beside it.
///
/// # Safety
///
/// A receive has just filled the header.
unsafe fn forget_interface(header: &msghdr) {
    // SAFETY: the caller's promise; and this kind of message holds this type.
    unsafe {
        if let Some(info) = control::<in_pktinfo>(header, (IPPROTO_IP, IP_PKTINFO)) {
            info.write_unaligned(in_pktinfo {
                ipi_spec_dst: mem::zeroed(),
                ..info.read_unaligned()
            });
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recvmsg(fd: c_int, header: *mut msghdr, flags: c_int) -> c_long {
    // SAFETY: the caller's arguments.
    to_c(unsafe { linux::recvmsg(fd, header, flags).inspect(|_| forget_interface(&*header)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recvmmsg(
    fd: c_int,
    headers: *mut libc::mmsghdr,
    len: u32,
    flags: c_int,
    timeout: *mut c_void,
) -> c_int {
    // SAFETY: the caller's arguments, of which the first `count` headers have then been filled.
    to_c(unsafe {
        let count =
            Errno::result(
                libc::syscall(libc::SYS_recvmmsg, fd, headers, len, flags, timeout) as c_int
            );
        count.inspect(|&count| {
            (0..count as usize).for_each(|index| forget_interface(&(*headers.add(index)).msg_hdr))
        })
    })
}
