//! The epoll backend.
//!
//! Deadlines go to a timerfd, not to the wait's own timeout. That is exact to the nanosecond on
//! every kernel, needs no `epoll_pwait2`, escapes the thread's 50 µs timer slack, and costs no call
//! while the earliest deadline stays the same or moves later.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::{Interest, Ready, ReadyKeys, Selector, Trigger, Wait, check};
use crate::error::Describe;

/// Fits a 32-bit `time_t`. A longer wait is simply resumed.
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

const _: () = assert!(
    Ready::READ.bits() as i32 == libc::EPOLLIN
        && Ready::WRITE.bits() as i32 == libc::EPOLLOUT
        && Ready::BREAK.bits() as i32 == libc::EPOLLPRI
        && Ready::BREAK.bits() == Ready::from_raw(libc::EPOLLRDHUP as u32).bits()
        && Ready::ERROR.bits() as i32 == libc::EPOLLERR
        && Ready::HANG_UP.bits() as i32 == libc::EPOLLHUP
);

/// The operating system's selector: epoll on Linux, kqueue elsewhere.
#[derive(Debug)]
pub struct SystemSelector {
    epoll: Epoll,
    waker: Arc<EventFdWaker>,
    timer: TimerFd,
    /// When the timer fires, until a wait has reported it.
    timer_deadline: Option<Instant>,
}

impl SystemSelector {
    /// Opens a selector.
    pub fn new() -> io::Result<SystemSelector> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).describe("epoll_create1")?;
        let waker = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .describe("eventfd")?;
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags).describe("timerfd_create")?;
        // In edge mode each write and each expiry is an event, so neither is ever read.
        for (fd, token) in [(waker.as_fd(), ReadyKeys::WAKE), (timer.as_fd(), ReadyKeys::TIMER)] {
            epoll.add(fd, event(token, Interest::READ, Trigger::Edge)).describe("epoll_ctl")?;
        }
        let waker = Arc::new(EventFdWaker(waker));
        Ok(SystemSelector { epoll, waker, timer, timer_deadline: None })
    }

    fn fire_timer_by(&mut self, deadline: Instant) -> io::Result<()> {
        if self.timer_deadline.is_some_and(|armed| armed <= deadline) {
            return Ok(());
        }
        // Zero would disarm it.
        let delay = deadline.duration_since(Instant::now());
        let delay = delay.clamp(Duration::from_nanos(1), LONGEST_WAIT);
        self.timer
            .set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())
            .describe("timerfd_settime")?;
        self.timer_deadline = Some(deadline);
        Ok(())
    }
}

fn event(token: u64, interest: Interest, trigger: Trigger) -> EpollEvent {
    let mode = match trigger {
        Trigger::OneShot => EpollFlags::EPOLLONESHOT,
        // Errors and hang-ups cannot be masked: in level mode they would repeat for ever.
        Trigger::Level if !interest.is_empty() => EpollFlags::empty(),
        Trigger::Edge if interest.contains(Interest::READ) => {
            EpollFlags::EPOLLET | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLPRI
        }
        Trigger::Level | Trigger::Edge => EpollFlags::EPOLLET,
    };
    let mut events = EpollFlags::from_bits_retain((interest & Interest::all()).bits().into());
    events.set(EpollFlags::EPOLLRDHUP, interest.contains(Interest::INPUT_END));
    EpollEvent::new(events | mode, token)
}

impl Selector for SystemSelector {
    fn register(
        &mut self,
        fd: BorrowedFd<'_>,
        token: u64,
        interest: Interest,
        trigger: Trigger,
    ) -> io::Result<()> {
        self.epoll.add(fd, event(token, interest, trigger)).describe("epoll_ctl")
    }

    fn reregister(
        &mut self,
        fd: BorrowedFd<'_>,
        token: u64,
        interest: Interest,
        trigger: Trigger,
    ) -> io::Result<()> {
        self.epoll.modify(fd, &mut event(token, interest, trigger)).describe("epoll_ctl")
    }

    // Also before a close: while a duplicate lives, closing alone leaves the registration firing.
    fn deregister(&mut self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.epoll.delete(fd).describe("epoll_ctl")
    }

    fn wait(&mut self, ready: &mut ReadyKeys, wait: Wait) -> io::Result<()> {
        if let Wait::Until(deadline) = wait {
            self.fire_timer_by(deadline)?;
        }
        let timeout_ms = if wait == Wait::Poll { 0 } else { -1 };
        let (epoll, keys) = (self.epoll.0.as_raw_fd(), &mut ready.keys);
        // SAFETY: the array has room for `CAPACITY` events, and is borrowed for the call.
        let count = check(unsafe {
            libc::epoll_wait(epoll, keys.as_mut_ptr(), ReadyKeys::CAPACITY as i32, timeout_ms)
        })
        .describe("epoll_wait")?;
        // SAFETY: the kernel has written the first `count` events, and `count <= CAPACITY`.
        unsafe { keys.set_len(count) };
        if self.timer_deadline.is_some() && ready.iter().any(|(token, _)| token == ReadyKeys::TIMER)
        {
            self.timer_deadline = None;
        }
        Ok(())
    }

    fn waker(&self) -> Waker {
        Arc::clone(&self.waker).into()
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.0.as_fd())
    }

    fn reports_breaks(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct EventFdWaker(EventFd);

impl Wake for EventFdWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        loop {
            match self.0.write(1) {
                Ok(_) => return,
                Err(Errno::EINTR) => {}
                // The counter is full: reading empties it.
                Err(Errno::EAGAIN) => _ = self.0.read(),
                Err(error) => return log::error!("cannot wake a loop: eventfd write: {error}"),
            }
        }
    }
}
