//! Linux's own socket calls, beneath those that the model replaces, and what they say of a socket.

use std::ffi::{c_int, c_long};
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::time::Duration;

use libc::{SOL_SOCKET, msghdr, syscall};
use nix::errno::Errno;

use super::host;

/// What a test has put between the model and Linux.
#[repr(C)]
struct Faults {
    sendmsg: unsafe extern "C" fn(c_int, *const msghdr, c_int) -> c_long,
    recvmsg: unsafe extern "C" fn(c_int, *mut msghdr, c_int) -> c_long,
    accept4: unsafe extern "C" fn(c_int, *mut libc::c_void, *mut u32, c_int) -> c_int,
}

static FAULTS: OnceLock<Faults> = OnceLock::new();

/// Tests reach it by its symbol. They cannot replace these calls themselves, as the model has.
#[unsafe(no_mangle)]
extern "C" fn kqueue_model_inject(faults: Faults) {
    _ = FAULTS.set(faults);
}

/// # Safety
///
/// As for libc's.
pub(super) unsafe fn sendmsg(fd: RawFd, header: &msghdr, flags: c_int) -> Result<c_long, Errno> {
    // SAFETY: the caller's promise, that the header's pointers are valid.
    Errno::result(unsafe {
        match FAULTS.get() {
            Some(faults) => (faults.sendmsg)(fd, header, flags),
            // As libc would, for tests that watch the system calls.
            None if header.msg_iovlen == 1 && header.msg_controllen == 0 => {
                let (part, to) = (*header.msg_iov, header.msg_name);
                syscall(
                    libc::SYS_sendto,
                    fd,
                    part.iov_base,
                    part.iov_len,
                    flags,
                    to,
                    header.msg_namelen,
                )
            }
            None => syscall(libc::SYS_sendmsg, fd, header, flags),
        }
    })
}

/// # Safety
///
/// As for libc's.
pub(super) unsafe fn recvmsg(
    fd: RawFd,
    header: *mut msghdr,
    flags: c_int,
) -> Result<c_long, Errno> {
    // SAFETY: the caller's promise.
    Errno::result(unsafe {
        match FAULTS.get() {
            Some(faults) => (faults.recvmsg)(fd, header, flags),
            None => syscall(libc::SYS_recvmsg, fd, header, flags),
        }
    })
}

/// # Safety
///
/// As for libc's `accept4`, which this is if there are `flags`.
pub(super) unsafe fn accept(
    fd: RawFd,
    peer: *mut libc::c_void,
    len: *mut u32,
    flags: c_int,
) -> Result<c_int, Errno> {
    // SAFETY: the caller's promise.
    Errno::result(unsafe {
        match FAULTS.get() {
            Some(faults) => (faults.accept4)(fd, peer, len, flags),
            None if flags == 0 => syscall(libc::SYS_accept, fd, peer, len) as c_int,
            None => syscall(libc::SYS_accept4, fd, peer, len, flags) as c_int,
        }
    })
}

/// The first four bytes of an option, or zero.
pub(super) fn option(fd: RawFd, level: c_int, name: c_int) -> c_int {
    let (mut value, mut len): (c_int, u32) = (0, 4);
    // SAFETY: it writes at most `len` bytes.
    unsafe { syscall(libc::SYS_getsockopt, fd, level, name, &raw mut value, &raw mut len) };
    value
}

pub(super) fn set_option(fd: RawFd, level: c_int, name: c_int, value: c_int) {
    // SAFETY: it reads the stated length.
    unsafe { syscall(libc::SYS_setsockopt, fd, level, name, &raw const value, 4_u32) };
}

pub(super) fn is_unix(fd: RawFd) -> bool {
    option(fd, SOL_SOCKET, libc::SO_DOMAIN) == libc::AF_UNIX
}

pub(super) fn is_datagram(fd: RawFd) -> bool {
    option(fd, SOL_SOCKET, libc::SO_TYPE) == libc::SOCK_DGRAM
}

pub(super) fn has_peer(fd: RawFd) -> bool {
    let (mut address, mut len) = ([0_u64; 16], 128_u32);
    // SAFETY: it writes at most `len` bytes.
    unsafe { syscall(libc::SYS_getpeername, fd, &raw mut address, &raw mut len) == 0 }
}

/// Whether a stream has been connected, and both its directions have ended.
pub(super) fn is_over(fd: RawFd) -> bool {
    let ended = libc::POLLHUP | libc::POLLRDHUP;
    host::poll(fd, ended, Some(Duration::ZERO)).is_ok_and(|state| state & ended == ended)
}
