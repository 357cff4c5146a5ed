//! Records, fails or shortens the system calls of chosen threads.
//!
//! A seccomp filter stops each call and hands it to a supervisor thread. That shares the caller's
//! memory and descriptors, so it can also make the call in the caller's place.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};
use std::{io, mem, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Never stopped: a thread may make these under the allocator's lock, which the supervisor needs
/// too. The clock is a system call only on some machines.
const UNSEEN: [i64; 8] = [
    libc::SYS_futex,
    libc::SYS_brk,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_mprotect,
    libc::SYS_madvise,
    libc::SYS_clock_gettime,
];

/// An `epoll_wait` that cannot block is recorded under this name.
pub const POLL: &str = "epoll_wait(0)";

fn name_of(call: &libc::seccomp_data) -> &'static str {
    macro_rules! named {
        ($($constant:ident)*) => {
            match i64::from(call.nr) {
                $(libc::$constant => &stringify!($constant)["SYS_".len()..],)*
                libc::SYS_epoll_pwait => "epoll_wait",
                #[cfg(target_arch = "x86_64")]
                libc::SYS_epoll_wait => "epoll_wait",
                libc::SYS_clone | libc::SYS_clone3 => "clone",
                _ => "other",
            }
        };
    }
    let name = named!(
        SYS_accept SYS_accept4 SYS_bind SYS_close SYS_connect SYS_epoll_create1 SYS_epoll_ctl
        SYS_epoll_pwait2 SYS_eventfd2 SYS_fcntl SYS_fstat SYS_getpeername SYS_getsockname
        SYS_getsockopt SYS_ioctl SYS_listen SYS_newfstatat SYS_pipe2 SYS_pread64 SYS_read
        SYS_recvfrom SYS_recvmmsg SYS_recvmsg SYS_sched_getaffinity SYS_sched_setaffinity
        SYS_sendfile SYS_sendmsg SYS_sendto SYS_setpriority SYS_setsockopt SYS_shutdown SYS_socket
        SYS_socketpair SYS_splice SYS_timerfd_create SYS_timerfd_settime SYS_write
    );
    if name == "epoll_wait" && call.args[3] as i32 == 0 { POLL } else { name }
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The call is not made, and fails so.
    Fail(Errno),
    /// The call is made for at most this many bytes.
    Short(usize),
}

struct Rule {
    call: &'static str,
    fault: Fault,
    /// Which of the coming calls of that name it strikes, counted from 0.
    strikes: std::ops::Range<usize>,
    seen: usize,
}

#[derive(Default)]
struct State {
    calls: Vec<&'static str>,
    rules: Vec<Rule>,
    struck: usize,
}

impl State {
    fn record(&mut self, call: &'static str) -> Option<Fault> {
        self.calls.push(call);
        let rule = self.rules.iter_mut().find(|rule| rule.call == call)?;
        let strikes = rule.strikes.contains(&rule.seen);
        rule.seen += 1;
        self.struck += usize::from(strikes);
        strikes.then_some(rule.fault)
    }
}

/// A thread that is observed must call nothing but [`attach`](Self::attach) on this.
#[derive(Clone, Default)]
pub struct Observer(Arc<Mutex<State>>);

impl Observer {
    /// Observes the calling thread, and the threads that it starts, for the rest of their lives.
    pub fn attach(&self) {
        // Once the filter is on, this thread can make no call until the supervisor has the listener.
        let slot = Arc::new(AtomicI32::new(0));
        let (observer, listener) = (self.clone(), Arc::clone(&slot));
        thread::spawn(move || {
            loop {
                match listener.load(Ordering::Acquire) {
                    0 => thread::yield_now(),
                    -1 => return,
                    // SAFETY: `install_filter` has just opened it, and nothing else owns it.
                    fd => return observer.supervise(&unsafe { OwnedFd::from_raw_fd(fd) }),
                }
            }
        });
        let installed = install_filter();
        slot.store(*installed.as_ref().unwrap_or(&-1), Ordering::Release);
        installed.expect("these tests need seccomp's user notification");
    }

    /// Runs `work` on a new thread that is observed.
    pub fn run<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        let observed = || {
            self.attach();
            work()
        };
        thread::scope(|scope| scope.spawn(observed).join().unwrap())
    }

    /// Strikes those of the coming calls named `call` whose number, from 0, is in `strikes`.
    pub fn inject(&self, call: &'static str, fault: Fault, strikes: std::ops::Range<usize>) {
        self.0.lock().unwrap().rules.push(Rule { call, fault, strikes, seen: 0 });
    }

    /// How many calls have been struck since the last [`heal`](Self::heal).
    pub fn struck(&self) -> usize {
        self.0.lock().unwrap().struck
    }

    /// Ends all faults, and returns how many calls they struck.
    pub fn heal(&self) -> usize {
        let mut state = self.0.lock().unwrap();
        state.rules.clear();
        mem::take(&mut state.struck)
    }

    /// The names of the calls begun so far, in order.
    #[cfg(epoll)]
    pub fn calls(&self) -> Vec<&'static str> {
        self.0.lock().unwrap().calls.clone()
    }

    /// Returns when the last observed thread has ended.
    fn supervise(&self, listener: &OwnedFd) {
        loop {
            let mut polled = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
            _ = poll(&mut polled, PollTimeout::NONE);
            match polled[0].revents() {
                Some(events) if events.contains(PollFlags::POLLIN) => self.answer(listener),
                Some(events) if events.contains(PollFlags::POLLHUP) => return,
                _ => {}
            }
        }
    }

    fn answer(&self, listener: &OwnedFd) {
        let fd = listener.as_raw_fd();
        // SAFETY: it is all integers, and the kernel wants it zeroed.
        let mut request: libc::seccomp_notif = unsafe { mem::zeroed() };
        // SAFETY: this request fills one `seccomp_notif`.
        if unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut request) } != 0 {
            // A signal has withdrawn the call.
            return;
        }
        let mut reply = libc::seccomp_notif_resp { id: request.id, val: 0, error: 0, flags: 0 };
        let fault = self.0.lock().unwrap().record(name_of(&request.data));
        if fault.is_some() && name_of(&request.data) == "recvfrom" {
            crate::common::announce_input(request.data.args[0] as i32);
        }
        match fault {
            None => reply.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            Some(Fault::Fail(errno)) => reply.error = -(errno as i32),
            // SAFETY: the caller is stopped in this very call until the reply.
            Some(Fault::Short(most)) => match unsafe { call_shortened(&request.data, most) } {
                -1 => reply.error = -Errno::last_raw(),
                count => reply.val = count,
            },
        }
        // SAFETY: this request reads one `seccomp_notif_resp`.
        unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut reply) };
    }
}

/// Returns the listener's descriptor.
fn install_filter() -> io::Result<i32> {
    let step = |code: u32, jt: usize, k: u32| libc::sock_filter {
        code: code as u16,
        jt: jt as u8,
        jf: 0,
        k,
    };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for (index, call) in UNSEEN.into_iter().enumerate() {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, UNSEEN.len() - index, call as u32));
    }
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_USER_NOTIF));
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs()?;
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program points to its stated number of steps, which the kernel copies.
    let fd = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    Ok(Errno::result(fd)? as i32)
}

/// # Safety
///
/// A thread of this process is stopped in `call`, so what the arguments point to is alive and idle.
unsafe fn call_shortened(call: &libc::seccomp_data, most: usize) -> i64 {
    let make = |[a, b, c, d, e, f]: [u64; 6]| {
        // SAFETY: it is the caller's own call, with a length that is no greater.
        unsafe { libc::syscall(call.nr.into(), a, b, c, d, e, f) }
    };
    let mut args = call.args;
    let length = match name_of(call) {
        "read" | "pread64" | "recvfrom" | "sendto" => 2,
        "sendfile" => 3,
        "splice" => 4,
        // SAFETY: the second argument of these is a header, whose parts are as many as it says.
        "sendmsg" | "recvmsg" => unsafe {
            let original = args[1] as *mut libc::msghdr;
            let (mut header, mut left) = (*original, most);
            let mut parts =
                std::slice::from_raw_parts(header.msg_iov, header.msg_iovlen as _).to_vec();
            for part in &mut parts {
                part.iov_len = part.iov_len.min(left);
                left -= part.iov_len;
            }
            header.msg_iov = parts.as_mut_ptr();
            args[1] = &raw mut header as u64;
            let count = make(args);
            if i64::from(call.nr) == libc::SYS_recvmsg {
                header.msg_iov = (*original).msg_iov;
                *original = header;
            }
            return count;
        },
        name => panic!("{name} has no length"),
    };
    args[length] = args[length].min(most as u64);
    make(args)
}
