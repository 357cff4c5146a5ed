//! A strict model of a BSD over real Linux descriptors: `kqueue` and `kevent`, from FreeBSD's kqueue(2),
//! and the socket calls.
//!
//! `--cfg 'netloop_model="freebsd"'`, or another system's name, compiles it into the library.
//!
//! Where systems differ, it does what is hardest on the caller. Where the manual is silent, it
//! aborts: a panic would be contained by the loop.
//!
//! Linux cannot show it everything:
//! - A socket's error cannot be read without clearing it, so `fflags` is always `ECONNRESET`.
//! - Both filters share one epoll registration, so an edge of one can repeat the other's.
//! - A close goes unseen if the same open file returns to the same number before the next look.

mod filter;
mod host;
#[cfg(kqueue_model)]
mod linux;
mod queue;
#[cfg(kqueue_model)]
mod sockets;
mod system;
#[cfg(kqueue_model)]
mod transfers;

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, process};

use nix::errno::Errno;

use self::queue::Queue;

pub const EVFILT_READ: i16 = -1;
pub const EVFILT_WRITE: i16 = -2;
pub const EVFILT_USER: i16 = -11;

pub const EV_ADD: u16 = 0x1;
pub const EV_DELETE: u16 = 0x2;
pub const EV_ENABLE: u16 = 0x4;
pub const EV_DISABLE: u16 = 0x8;
pub const EV_ONESHOT: u16 = 0x10;
pub const EV_CLEAR: u16 = 0x20;
pub const EV_RECEIPT: u16 = 0x40;
pub const EV_DISPATCH: u16 = 0x80;
pub const EV_ERROR: u16 = 0x4000;
pub const EV_EOF: u16 = 0x8000;

pub const NOTE_TRIGGER: u32 = 0x0100_0000;

#[allow(non_camel_case_types, reason = "it stands in for libc's")]
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct kevent {
    pub ident: usize,
    pub filter: i16,
    pub flags: u16,
    pub fflags: u32,
    pub data: i64,
    pub udata: *mut c_void,
    pub ext: [u64; 4],
}

/// The entry of a closed queue stays until a new queue takes its number.
static QUEUES: Mutex<BTreeMap<RawFd, Arc<Mutex<Queue>>>> = Mutex::new(BTreeMap::new());

fn undefined(what: fmt::Arguments<'_>) -> ! {
    // Not `eprintln!`: the test harness would capture that, and lose it in the abort.
    _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("kqueue model: {what}\n"));
    process::abort()
}

fn find(kq: RawFd) -> Result<Arc<Mutex<Queue>>, Errno> {
    QUEUES.lock().unwrap().get(&kq).cloned().ok_or(Errno::EBADF)
}

fn to_c<T: From<i8>>(result: Result<T, Errno>) -> T {
    result.unwrap_or_else(|errno| {
        errno.set();
        T::from(-1)
    })
}

/// Makes the queue's next `EV_ADD` of `filter` fail. Tests reach it by its symbol.
#[unsafe(no_mangle)]
extern "C" fn kqueue_model_refuse_next_add(kq: RawFd, filter: i16, errno: c_int) {
    find(kq).unwrap().lock().unwrap().refuse_next_add(filter, Errno::from_raw(errno));
}

/// # Safety
///
/// Always safe; it is declared as libc's is.
pub unsafe fn kqueue() -> c_int {
    to_c(host::open().inspect(|&kq| {
        QUEUES.lock().unwrap().insert(kq, Arc::new(Mutex::new(Queue::new(kq))));
    }))
}

/// # Safety
///
/// Each list has the stated length, and `timeout` is null or valid.
pub unsafe fn kevent(
    kq: c_int,
    changelist: *const kevent,
    nchanges: c_int,
    eventlist: *mut kevent,
    nevents: c_int,
    timeout: *const libc::timespec,
) -> c_int {
    if nchanges < 0 || nevents < 0 {
        undefined(format_args!("a negative count: {nchanges} changes, {nevents} events"));
    }
    // SAFETY: the index is inside the list. It is copied, as the two lists may be one array.
    let changes = (0..nchanges as usize).map(|index| unsafe { changelist.add(index).read() });
    let mut events = EventList { start: eventlist, room: nevents as usize, len: 0 };
    // SAFETY: the caller's promise.
    let timeout = unsafe { timeout.as_ref() };
    to_c(change_and_wait(kq, changes, &mut events, timeout).map(|()| events.len as c_int))
}

/// Invariant: `start` has space for `room` events.
struct EventList {
    start: *mut kevent,
    room: usize,
    len: usize,
}

impl EventList {
    fn is_full(&self) -> bool {
        self.len == self.room
    }

    fn push(&mut self, event: kevent) {
        assert!(!self.is_full());
        // SAFETY: by the invariant, as `len < room`.
        unsafe { self.start.add(self.len).write(event) };
        self.len += 1;
    }
}

fn change_and_wait(
    kq: RawFd,
    changes: impl Iterator<Item = kevent>,
    events: &mut EventList,
    timeout: Option<&libc::timespec>,
) -> Result<(), Errno> {
    let deadline = timeout.map(deadline_of).transpose()?;
    let shared = find(kq)?;
    let mut queue = shared.lock().unwrap();
    queue.check_open()?;
    let applied = apply_all(&mut queue, changes, events);
    queue.publish();
    // Any answer to a change ends the call, with no events collected.
    if applied.is_err() || events.len > 0 || events.room == 0 {
        return applied;
    }
    loop {
        queue.collect(events);
        queue.publish();
        let left = deadline.map(|deadline| deadline.duration_since(Instant::now()));
        if events.len > 0 || left == Some(Duration::ZERO) {
            return Ok(());
        }
        drop(queue);
        host::sleep(kq, left)?;
        queue = shared.lock().unwrap();
        if queue.check_open().is_err() {
            undefined(format_args!("queue {kq} was closed during a wait"));
        }
    }
}

fn apply_all(
    queue: &mut Queue,
    changes: impl Iterator<Item = kevent>,
    events: &mut EventList,
) -> Result<(), Errno> {
    for change in changes {
        let result = queue.apply(&change);
        if result.is_err() || change.flags & EV_RECEIPT != 0 {
            if events.is_full() {
                if system::SYSTEM.overruns_event_list && !events.start.is_null() {
                    undefined(format_args!("the answer to {change:?} overruns the event list"));
                }
                // The later changes are skipped.
                return result;
            }
            let data = result.err().map_or(0, |errno| errno as i64);
            events.push(kevent { flags: EV_ERROR, data, ..change });
        }
    }
    Ok(())
}

fn deadline_of(timeout: &libc::timespec) -> Result<Instant, Errno> {
    // macOS refuses more than this, and FreeBSD silently waits a day at most.
    if !(0..=100_000_000).contains(&timeout.tv_sec)
        || !(0..1_000_000_000).contains(&timeout.tv_nsec)
    {
        return Err(Errno::EINVAL);
    }
    let timeout = Duration::new(timeout.tv_sec as u64, timeout.tv_nsec as u32);
    Ok(Instant::now() + timeout.min(Duration::from_secs(86_400)))
}
