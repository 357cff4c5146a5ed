//! The calls that make, join, set up and end sockets, with the system's rules.
//!
//! They replace libc's in the whole process, so a test's own sockets obey those rules too.

use std::ffi::{c_int, c_long, c_void};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::Mutex;

use libc::{IPPROTO_IPV6, IPPROTO_TCP, IPV6_V6ONLY, SO_RCVBUF, SO_SNDBUF, SOL_SOCKET, syscall};
use nix::errno::Errno;

use super::system::{DualStack, Options, SYSTEM, UDP_BUFFER, UNIX_DATAGRAM_BUFFER};
use super::{filter, linux, to_c};

/// macOS's number. Linux has no such option, and no need of it.
const SO_NOSIGPIPE: c_int = 0x1022;

fn plain(result: c_long) -> Result<c_int, Errno> {
    Errno::result(result as c_int)
}

fn has_lost_unix_peer(fd: RawFd) -> bool {
    linux::is_over(fd) && linux::is_unix(fd)
}

fn set_defaults(fd: RawFd) {
    if linux::is_unix(fd) && !linux::is_datagram(fd) {
        // Linux doubles it, and charges each write some hundreds of bytes more than it holds.
        linux::set_option(fd, SOL_SOCKET, SO_SNDBUF, SYSTEM.unix_stream_buffer);
    }
}

/// What the system would call the send buffer of a datagram socket.
pub(super) fn datagram_buffer(fd: RawFd) -> c_int {
    static LINUX_DEFAULT: Mutex<Option<c_int>> = Mutex::new(None);
    let read =
        || std::fs::read_to_string("/proc/sys/net/core/wmem_default").ok()?.trim().parse().ok();
    let mut default = LINUX_DEFAULT.lock().unwrap();
    *default = default.or_else(read);
    match linux::option(fd, SOL_SOCKET, SO_SNDBUF) {
        size if Some(size) != *default => size / 2,
        _ if linux::is_unix(fd) => UNIX_DATAGRAM_BUFFER,
        _ => UDP_BUFFER,
    }
}

#[unsafe(no_mangle)]
extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: the call takes only integers.
    to_c(plain(unsafe { syscall(libc::SYS_socket, domain, kind, protocol) }).inspect(|&fd| {
        if domain == libc::AF_INET6 && SYSTEM.dual_stack != DualStack::ByDefault {
            linux::set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 1);
        }
        set_defaults(fd);
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn socketpair(
    domain: c_int,
    kind: c_int,
    protocol: c_int,
    ends: *mut [c_int; 2],
) -> c_int {
    // SAFETY: the caller's arguments; and after a success both ends have been written.
    to_c(unsafe {
        plain(syscall(libc::SYS_socketpair, domain, kind, protocol, ends))
            .inspect(|_| (*ends).into_iter().for_each(set_defaults))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn accept(fd: c_int, peer: *mut c_void, len: *mut u32) -> c_int {
    // SAFETY: the caller's arguments.
    unsafe { accept4(fd, peer, len, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn accept4(fd: c_int, peer: *mut c_void, len: *mut u32, flags: c_int) -> c_int {
    // SAFETY: the caller's arguments.
    let accepted = unsafe { linux::accept(fd, peer, len, flags) };
    if accepted == Err(Errno::EMFILE) && SYSTEM.drops_client_without_descriptor {
        drop_a_client(fd);
    }
    to_c(accepted.inspect(|&new| set_defaults(new)))
}

/// Takes the client with a descriptor above the soft limit, if that is what has run out.
fn drop_a_client(listener: RawFd) {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    // SAFETY: each call takes only integers and null pointers, and closes what it has just made.
    unsafe {
        match libc::dup(listener) {
            -1 => {}
            spare => return drop(OwnedFd::from_raw_fd(spare)),
        }
        let Ok((soft, hard)) = getrlimit(RLIMIT_NOFILE) else { return };
        _ = setrlimit(RLIMIT_NOFILE, hard, hard);
        libc::close(syscall(libc::SYS_accept, listener, 0_usize, 0_usize) as c_int);
        _ = setrlimit(RLIMIT_NOFILE, soft, hard);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn connect(fd: c_int, to: *const c_void, len: u32) -> c_int {
    // SAFETY: the caller's arguments.
    to_c(match plain(unsafe { syscall(libc::SYS_connect, fd, to, len) }) {
        // A full backlog. A blocking connect still waits, as Linux's does.
        Err(Errno::EAGAIN) if linux::is_unix(fd) => Err(Errno::ECONNREFUSED),
        result => result,
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getpeername(fd: c_int, peer: *mut c_void, len: *mut u32) -> c_int {
    if has_lost_unix_peer(fd) {
        return to_c(Err(SYSTEM.departed_peer));
    }
    // SAFETY: the caller's arguments.
    unsafe { syscall(libc::SYS_getpeername, fd, peer, len) as c_int }
}

#[unsafe(no_mangle)]
extern "C" fn shutdown(fd: c_int, how: c_int) -> c_int {
    if SYSTEM.refuses_shutdown_after_peer && has_lost_unix_peer(fd) {
        return to_c(Err(Errno::ENOTCONN));
    }
    let is_second = how == libc::SHUT_WR && filter::has_sent_fin(fd);
    let how = if is_second && SYSTEM.second_shutdown_ends_input { libc::SHUT_RDWR } else { how };
    // SAFETY: the call takes only integers.
    unsafe { syscall(libc::SYS_shutdown, fd, how) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_int,
    len: u32,
) -> c_int {
    // SAFETY: the caller's promise that there are `len` bytes.
    let number = if len == 4 { unsafe { value.read_unaligned() } } else { 0 };
    let (refusal, refused) = SYSTEM.option_when_over;
    to_c(match (level, name) {
        _ if (refused == Options::All || level == IPPROTO_TCP) && linux::is_over(fd) => {
            Err(refusal)
        }
        (SOL_SOCKET, SO_NOSIGPIPE) if cfg!(nosigpipe) => Ok(0),
        (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) if number > SYSTEM.largest_buffer => {
            Err(Errno::ENOBUFS)
        }
        (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) if number < 1 => Err(Errno::EINVAL),
        (IPPROTO_IPV6, IPV6_V6ONLY) if number == 0 && SYSTEM.dual_stack == DualStack::Never => {
            Err(Errno::EINVAL)
        }
        // SAFETY: the caller's arguments.
        _ => plain(unsafe { syscall(libc::SYS_setsockopt, fd, level, name, value, len) }),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_int,
    len: *mut u32,
) -> c_int {
    if (level, name) == (SOL_SOCKET, libc::SO_ACCEPTCONN) && !SYSTEM.can_tell_a_listener {
        return to_c(Err(Errno::ENOPROTOOPT));
    }
    // SAFETY: the caller's arguments, which for a buffer's size have room for an `int`.
    to_c(unsafe {
        plain(syscall(libc::SYS_getsockopt, fd, level, name, value, len)).inspect(|_| {
            if (level, name) == (SOL_SOCKET, SO_SNDBUF) && linux::is_datagram(fd) {
                value.write_unaligned(datagram_buffer(fd));
            }
        })
    })
}
