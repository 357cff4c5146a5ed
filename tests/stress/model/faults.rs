//! Stands in for libc's socket calls, and makes them fail at random on the threads that ask.

use std::cell::Cell;

thread_local! {
    /// The state of this thread's generator, and whether a fault may end a connection.
    static PLAN: Cell<Option<(u64, bool)>> = const { Cell::new(None) };
}

/// The errors that end a connection. Loopback never gives them of itself.
const FATAL: [i32; 2] = [libc::EHOSTUNREACH, libc::ENOSPC];

pub fn inject_on_this_thread(seed: u64, may_be_fatal: bool) {
    #[cfg(kqueue_model)]
    calls::put_under_model();
    PLAN.set(Some((seed, may_be_fatal)));
}

pub fn is_injected(error: &std::io::Error) -> bool {
    FATAL.iter().any(|&code| std::io::Error::from_raw_os_error(code).kind() == error.kind())
}

#[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
mod calls {
    use libc::{EAGAIN, EINTR, ENOBUFS, c_int, c_long, c_void, msghdr, syscall};

    use super::{FATAL, PLAN};

    fn draw<T>(pick: impl FnOnce(&mut fastrand::Rng, bool) -> Option<T>) -> Option<T> {
        let (seed, may_be_fatal) = PLAN.get()?;
        let mut rng = fastrand::Rng::with_seed(seed);
        let picked = pick(&mut rng, may_be_fatal);
        PLAN.set(Some((rng.get_seed(), may_be_fatal)));
        picked
    }

    /// Fails with one of `passing`, or more rarely with `fatal`, or else makes the call.
    fn or_fault(passing: &[c_int], fatal: Option<c_int>, call: impl FnOnce() -> c_long) -> c_long {
        let fault = draw(|rng, may_be_fatal| match rng.u8(..100) {
            0..2 if may_be_fatal => fatal,
            2..16 => rng.choice(passing).copied(),
            _ => None,
        });
        fault.map_or_else(call, |code| {
            nix::errno::Errno::set_raw(code);
            -1
        })
    }

    fn shorten(len: usize) -> usize {
        let cut = draw(|rng, _| (rng.u8(..4) == 0).then(|| rng.usize(..=len) >> rng.u8(..12)));
        cut.map_or(len, |cut| cut.max(1).min(len))
    }

    const RECEIVING: &[c_int] = &[EINTR, EAGAIN];
    const SENDING: &[c_int] = &[EINTR, EINTR, EINTR, EAGAIN, EAGAIN, EAGAIN, EAGAIN, NO_MEMORY];

    /// Where a send that fails so may have sent a part, it ends the connection.
    const NO_MEMORY: c_int = if cfg!(lossy_enobufs) { EAGAIN } else { ENOBUFS };

    #[unsafe(no_mangle)]
    unsafe extern "C" fn recv(fd: c_int, to: *mut c_void, len: usize, flags: c_int) -> c_long {
        let mut asked = 0;
        let result = or_fault(RECEIVING, Some(FATAL[0]), || {
            asked = shorten(len);
            // SAFETY: the caller's arguments, with a length that is no greater.
            unsafe { syscall(libc::SYS_recvfrom, fd, to, asked, flags, 0u64, 0u64) }
        });
        if asked < len {
            let errno = nix::errno::Errno::last_raw();
            crate::common::announce_input(fd);
            nix::errno::Errno::set_raw(errno);
        }
        result
    }

    #[cfg_attr(not(kqueue_model), unsafe(no_mangle))]
    unsafe extern "C" fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> c_long {
        // SAFETY: the caller's arguments.
        let call = || unsafe { syscall(libc::SYS_recvmsg, fd, message, flags) };
        or_fault(RECEIVING, Some(FATAL[0]), call)
    }

    #[cfg(not(kqueue_model))]
    #[unsafe(no_mangle)]
    unsafe extern "C" fn send(fd: c_int, from: *const c_void, len: usize, flags: c_int) -> c_long {
        // SAFETY: the caller's arguments, with a length that is no greater.
        let call =
            || unsafe { syscall(libc::SYS_sendto, fd, from, shorten(len), flags, 0u64, 0u64) };
        or_fault(SENDING, Some(FATAL[0]), call)
    }

    #[cfg_attr(not(kqueue_model), unsafe(no_mangle))]
    unsafe extern "C" fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> c_long {
        // SAFETY: a copy of the caller's header, with no more parts or bytes than it has.
        or_fault(SENDING, Some(FATAL[0]), || unsafe {
            let mut message = msghdr { msg_iovlen: shorten((*message).msg_iovlen), ..*message };
            let mut only = *message.msg_iov;
            if message.msg_iovlen == 1 {
                only.iov_len = shorten(only.iov_len);
                message.msg_iov = &raw mut only;
            }
            syscall(libc::SYS_sendmsg, fd, &raw const message, flags)
        })
    }

    #[cfg_attr(not(kqueue_model), unsafe(no_mangle))]
    unsafe extern "C" fn accept4(
        fd: c_int,
        peer: *mut c_void,
        len: *mut u32,
        flags: c_int,
    ) -> c_int {
        // SAFETY: the caller's arguments.
        let call = || unsafe { syscall(libc::SYS_accept4, fd, peer, len, flags) };
        or_fault(&[EINTR, EAGAIN, libc::ECONNABORTED, libc::EMFILE, ENOBUFS], None, call) as c_int
    }

    /// The model has replaced these calls itself, and passes them on.
    #[cfg(kqueue_model)]
    pub fn put_under_model() {
        #[repr(C)]
        struct Faults(*const (), *const (), *const ());
        unsafe extern "C" {
            fn kqueue_model_inject(faults: Faults);
        }
        // SAFETY: it takes functions of these types, in this order.
        unsafe { kqueue_model_inject(Faults(sendmsg as _, recvmsg as _, accept4 as _)) };
    }

    /// The model of kqueue makes this call itself, and does not expect it to fail.
    #[cfg(not(kqueue_model))]
    #[unsafe(no_mangle)]
    unsafe extern "C" fn epoll_ctl(
        epoll: c_int,
        op: c_int,
        fd: c_int,
        event: *mut c_void,
    ) -> c_int {
        // SAFETY: the caller's arguments.
        let call = || unsafe { syscall(libc::SYS_epoll_ctl, epoll, op, fd, event) };
        or_fault(&[], (op == libc::EPOLL_CTL_ADD).then_some(FATAL[1]), call) as c_int
    }
}
