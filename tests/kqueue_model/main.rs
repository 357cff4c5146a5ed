//! Checks that the model has kqueue's traps. On FreeBSD the same tests ask the real kernel, so a
//! failure there means that the model is wrong.

// Not with the library over the model: it already holds the model's symbol.
#![cfg(any(epoll, target_os = "freebsd"))]

#[cfg(epoll)]
#[path = "mod.rs"]
mod os;

use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(not(epoll))]
use libc as os;
use os::{
    EV_ADD, EV_CLEAR, EV_DELETE, EV_DISABLE, EV_ENABLE, EV_EOF, EV_ERROR, EV_ONESHOT, EV_RECEIPT,
    EVFILT_READ, EVFILT_USER, EVFILT_WRITE, NOTE_TRIGGER,
};

/// Tests take turns, because some depend on which descriptor numbers are free.
struct Kqueue(OwnedFd, #[expect(dead_code, reason = "only held")] MutexGuard<'static, ()>);

impl Kqueue {
    fn new() -> Kqueue {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the call takes no arguments, and its descriptor is new.
        Kqueue(unsafe { OwnedFd::from_raw_fd(os::kqueue()) }, turn)
    }

    /// Calls `kevent` without waiting. An error is its errno.
    fn call(&self, changes: &[os::kevent], room: usize) -> Result<Vec<os::kevent>, i32> {
        let mut events = vec![change(0, 0, 0); room];
        let now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        let (kq, len) = (self.0.as_raw_fd(), changes.len() as _);
        // SAFETY: each list has the stated length.
        let count =
            unsafe { os::kevent(kq, changes.as_ptr(), len, events.as_mut_ptr(), room as _, &now) };
        let errno = |_| io::Error::last_os_error().raw_os_error().unwrap();
        events.truncate(count.try_into().map_err(errno)?);
        Ok(events)
    }

    fn count(&self, changes: &[os::kevent]) -> usize {
        self.call(changes, 8).unwrap().len()
    }
}

fn change(ident: i32, filter: i16, flags: u16) -> os::kevent {
    let udata = std::ptr::null_mut();
    os::kevent { ident: ident as usize, filter, flags, fflags: 0, data: 0, udata, ext: [0; 4] }
}

/// A socket with three bytes to read, its number, and its peer.
fn readable() -> (UnixStream, i32, UnixStream) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(b"abc").unwrap();
    let fd = ours.as_raw_fd();
    (ours, fd, theirs)
}

#[test]
fn each_filter_is_an_event_and_a_second_add_is_none() {
    let (kq, (_ours, fd, _theirs)) = (Kqueue::new(), readable());
    let (read, write) = (change(fd, EVFILT_READ, EV_ADD), change(fd, EVFILT_WRITE, EV_ADD));
    assert_eq!(kq.count(&[read, write, read]), 2);
    assert_eq!(kq.count(&[]), 2);
}

#[test]
fn a_second_add_keeps_the_first_mode() {
    let (kq, (_ours, fd, _theirs)) = (Kqueue::new(), readable());
    assert_eq!(kq.count(&[change(fd, EVFILT_READ, EV_ADD | EV_CLEAR)]), 1);
    assert_eq!(kq.count(&[change(fd, EVFILT_READ, EV_ADD)]), 1);
    assert_eq!(kq.count(&[]), 0);
}

#[test]
fn a_disabled_filter_is_silent_and_a_one_shot_is_deleted() {
    let (kq, (_ours, fd, _theirs)) = (Kqueue::new(), readable());
    assert_eq!(kq.count(&[change(fd, EVFILT_READ, EV_ADD | EV_ONESHOT | EV_DISABLE)]), 0);
    assert_eq!(kq.count(&[change(fd, EVFILT_READ, EV_ENABLE)]), 1);
    assert_eq!(kq.call(&[change(fd, EVFILT_READ, EV_DELETE)], 0).err(), Some(libc::ENOENT));
}

#[test]
fn a_failed_change_with_no_room_skips_the_later_ones() {
    let (kq, (_ours, fd, _theirs)) = (Kqueue::new(), readable());
    let changes = [change(fd, EVFILT_WRITE, EV_DELETE), change(fd, EVFILT_READ, EV_ADD)];
    assert_eq!(kq.call(&changes, 0).err(), Some(libc::ENOENT));
    assert_eq!(kq.count(&[]), 0);
    let [answer] = kq.call(&changes, 8).unwrap()[..] else { panic!("events came too") };
    assert_eq!((answer.flags & EV_ERROR, answer.data), (EV_ERROR, libc::ENOENT.into()));
    assert_eq!(kq.count(&[]), 1);
}

#[test]
fn a_receipt_keeps_events_back() {
    let (kq, (_ours, fd, _theirs)) = (Kqueue::new(), readable());
    let answers = kq.call(&[change(fd, EVFILT_READ, EV_ADD | EV_RECEIPT)], 8).unwrap();
    let [answer] = answers[..] else { panic!("events came too") };
    assert_eq!((answer.flags & EV_ERROR, answer.data), (EV_ERROR, 0));
}

#[test]
fn closing_removes_the_filters_although_a_duplicate_lives() {
    let (kq, (ours, fd, mut theirs)) = (Kqueue::new(), readable());
    assert_eq!(kq.count(&[change(fd, EVFILT_READ, EV_ADD)]), 1);
    let _duplicate = ours.try_clone().unwrap();
    drop(ours);
    theirs.write_all(b"more").unwrap();
    assert_eq!(kq.count(&[]), 0);
    let delete = [change(fd, EVFILT_READ, EV_DELETE)];
    assert_eq!(kq.call(&delete, 0).err(), Some(libc::EBADF));
    let (_next, reissued, _peer) = readable();
    assert_eq!(reissued, fd);
    assert_eq!(kq.call(&delete, 0).err(), Some(libc::ENOENT));
}

#[test]
fn the_end_comes_with_unread_bytes() {
    let (kq, (_ours, fd, theirs)) = (Kqueue::new(), readable());
    drop(theirs);
    let event = kq.call(&[change(fd, EVFILT_READ, EV_ADD)], 1).unwrap()[0];
    assert_eq!((event.flags & EV_EOF, event.data, event.fflags), (EV_EOF, 3, 0));
}

#[test]
fn a_pipe_without_a_reader_is_refused() {
    let (kq, (_, writer)) = (Kqueue::new(), io::pipe().unwrap());
    let add = change(writer.as_raw_fd(), EVFILT_WRITE, EV_ADD);
    assert_eq!(kq.call(&[add], 0).err(), Some(libc::EPIPE));
}

#[test]
fn a_user_event_needs_clear_when_added_and_not_when_triggered() {
    let kq = Kqueue::new();
    let trigger = |id, flags| os::kevent { fflags: NOTE_TRIGGER, ..change(id, EVFILT_USER, flags) };
    assert_eq!(kq.call(&[trigger(1, 0)], 0).err(), Some(libc::ENOENT));
    assert_eq!(kq.count(&[change(1, EVFILT_USER, EV_ADD | EV_CLEAR), trigger(1, 0)]), 1);
    assert_eq!(kq.count(&[]), 0);
    assert_eq!(kq.count(&[trigger(1, EV_CLEAR)]), 0);
    assert_eq!(kq.count(&[change(2, EVFILT_USER, EV_ADD), trigger(2, 0)]), 1);
    assert_eq!(kq.count(&[]), 1);
}
