//! One queue: its registered events ("notes"), and those of them that wait to be retrieved.

use std::collections::{HashMap, VecDeque};
use std::os::fd::RawFd;
use std::{mem, process};

use nix::errno::Errno;

use super::filter::{self, Condition, Kind};
use super::system::SYSTEM;
use super::{
    EV_ADD, EV_CLEAR, EV_DELETE, EV_DISABLE, EV_DISPATCH, EV_ENABLE, EV_EOF, EV_ONESHOT,
    EV_RECEIPT, EVFILT_READ, EVFILT_USER, EVFILT_WRITE, EventList, NOTE_TRIGGER, host, kevent,
    undefined,
};

/// The filters of a descriptor, each with the epoll events that run it. The manual promises no
/// order, so it is the one that a caller is less likely to expect.
const FILTERS: [(i16, i32); 2] =
    [(EVFILT_WRITE, libc::EPOLLOUT), (EVFILT_READ, libc::EPOLLIN | libc::EPOLLRDHUP)];

/// An identifier and a filter.
type Key = (usize, i16);

#[derive(Default)]
struct Note {
    /// Those of the first `EV_ADD`: on FreeBSD a later one does not change them.
    flags: u16,
    udata: usize,
    disabled: bool,
    /// Whether it is in `Queue::pending`.
    pending: bool,
    /// For the user filter.
    triggered: bool,
}

/// An open file that has a note.
#[derive(Clone, Copy)]
struct File {
    kind: Kind,
    /// Tells its epoll events from those of an earlier file, kept alive by a duplicate.
    tag: u64,
}

pub(super) struct Queue {
    kq: RawFd,
    process: u32,
    notes: HashMap<Key, Note>,
    files: HashMap<RawFd, File>,
    files_seen: u64,
    pending: VecDeque<Key>,
    ringing: bool,
    refusal: Option<(i16, Errno)>,
}

impl Queue {
    pub(super) fn new(kq: RawFd) -> Queue {
        Queue {
            kq,
            process: process::id(),
            notes: HashMap::new(),
            files: HashMap::new(),
            files_seen: 0,
            pending: VecDeque::new(),
            ringing: false,
            refusal: None,
        }
    }

    /// A forked child does not inherit the queue.
    pub(super) fn check_open(&self) -> Result<(), Errno> {
        if self.process != process::id() {
            return Err(Errno::EBADF);
        }
        host::set_bell(self.kq, self.ringing)
    }

    pub(super) fn refuse_next_add(&mut self, filter: i16, errno: Errno) {
        self.refusal = Some((filter, errno));
    }

    /// Makes the queue's descriptor readable while notes are pending. As in the kernel, a level
    /// note stays pending until a retrieval finds that its condition has ended.
    pub(super) fn publish(&mut self) {
        let ringing = !self.pending.is_empty();
        if mem::replace(&mut self.ringing, ringing) != ringing {
            _ = host::set_bell(self.kq, ringing);
        }
    }

    pub(super) fn apply(&mut self, change: &kevent) -> Result<(), Errno> {
        check_defined(change);
        let has = |flags| change.flags & flags != 0;
        let key = (change.ident, change.filter);
        let kind = match change.filter {
            EVFILT_USER if SYSTEM.has_user_filter => None,
            EVFILT_USER => return Err(Errno::EINVAL),
            _ => {
                let fd = RawFd::try_from(change.ident).map_err(|_| Errno::EBADF)?;
                self.notice_close(fd);
                Some(Kind::of(fd)?)
            }
        };
        if has(EV_ADD)
            && let Some((_, errno)) = self.refusal.take_if(|(filter, _)| *filter == change.filter)
        {
            return Err(errno);
        }
        if !self.notes.contains_key(&key) {
            if !has(EV_ADD) {
                return Err(Errno::ENOENT);
            }
            self.attach(key, kind, change.flags)?;
        }
        if has(EV_DELETE) {
            self.detach(key);
            return Ok(());
        }

        let note = self.notes.get_mut(&key).unwrap();
        // Every change overwrites it, even a trigger.
        note.udata = change.udata as usize;
        // On FreeBSD a second `EV_ADD` does not enable.
        note.disabled = has(EV_DISABLE) || (note.disabled && !has(EV_ENABLE));
        // On FreeBSD `EV_CLEAR` in a change cancels the trigger.
        note.triggered = (note.triggered || change.fflags & NOTE_TRIGGER != 0) && !has(EV_CLEAR);
        if self.run_filter(key).is_some() {
            self.activate(key);
        }
        Ok(())
    }

    /// Retrieves the pending notes whose conditions still hold.
    pub(super) fn collect(&mut self, events: &mut EventList) {
        host::drain(self.kq, |tag, happened| {
            let fd = tag as u32 as RawFd;
            if self.files.get(&fd).is_some_and(|file| file.tag == tag) {
                for (filter, runs_it) in FILTERS {
                    if happened & (runs_it | libc::EPOLLERR | libc::EPOLLHUP) != 0 {
                        self.activate((fd as usize, filter));
                    }
                }
            }
        });
        // Level notes go to the back, and must not be met twice.
        for _ in 0..self.pending.len() {
            if events.is_full() {
                return;
            }
            let Some(key) = self.pending.pop_front() else { return };
            if let Some(event) = self.retrieve(key) {
                events.push(event);
            }
        }
    }

    fn retrieve(&mut self, key: Key) -> Option<kevent> {
        let (ident, filter) = key;
        self.notes.get_mut(&key)?.pending = false;
        if filter != EVFILT_USER && !host::is_watched(self.kq, ident as RawFd) {
            // Closed. The other note may be pending, and will come here by itself.
            self.notes.remove(&key);
            return None;
        }
        let Condition { eof, fflags, data } = self.run_filter(key)?;
        let reader_left =
            eof && filter == EVFILT_WRITE && self.files[&(ident as RawFd)].kind == Kind::Pipe;
        let note = self.notes.get_mut(&key).filter(|note| !note.disabled)?;
        // A pipe's write note hangs on the other end, and some systems drop it with that end.
        let flags =
            note.flags | if eof { EV_EOF } else { 0 } | if reader_left { EV_ONESHOT } else { 0 };
        let udata = note.udata as _;
        note.disabled = flags & EV_DISPATCH != 0;
        if flags & EV_ONESHOT != 0 {
            self.detach(key);
        } else if flags & EV_CLEAR != 0 {
            note.triggered = false;
        } else {
            self.activate(key);
        }
        Some(kevent { ident, filter, flags, fflags, data, udata, ext: [0; 4] })
    }

    fn run_filter(&self, key @ (ident, filter): Key) -> Option<Condition> {
        if filter == EVFILT_USER {
            return self.notes[&key].triggered.then(Condition::default);
        }
        filter::run(ident as RawFd, self.files.get(&(ident as RawFd))?.kind, filter)
    }

    fn activate(&mut self, key: Key) {
        if let Some(note) = self.notes.get_mut(&key)
            && !note.disabled
            && !mem::replace(&mut note.pending, true)
        {
            self.pending.push_back(key);
        }
    }

    fn attach(&mut self, key: Key, kind: Option<Kind>, flags: u16) -> Result<(), Errno> {
        self.notes.insert(key, Note { flags, ..Note::default() });
        let Some(kind) = kind else { return Ok(()) };
        let fd = key.0 as RawFd;
        self.files_seen += 1;
        self.files.entry(fd).or_insert(File { kind, tag: self.files_seen << 32 | fd as u64 });
        let reader_left = (kind, key.1) == (Kind::Pipe, EVFILT_WRITE)
            && self.run_filter(key).is_some_and(|condition| condition.eof);
        let result = if reader_left { Err(SYSTEM.readerless_pipe) } else { self.rewatch(fd) };
        result.inspect_err(|_| self.detach(key))
    }

    fn detach(&mut self, key: Key) {
        self.remove_note(key);
        if key.1 != EVFILT_USER {
            _ = self.rewatch(key.0 as RawFd);
        }
    }

    fn remove_note(&mut self, key: Key) {
        if self.notes.remove(&key).is_some_and(|note| note.pending) {
            self.pending.retain(|other| *other != key);
        }
    }

    /// Brings the file's epoll registration into line with its notes.
    fn rewatch(&mut self, fd: RawFd) -> Result<(), Errno> {
        let events = FILTERS
            .iter()
            .filter(|(filter, _)| self.notes.contains_key(&(fd as usize, *filter)))
            .fold(0, |all, (_, events)| all | events);
        if events == 0 {
            self.files.remove(&fd);
            host::unwatch(self.kq, fd);
            return Ok(());
        }
        host::watch(self.kq, fd, events, self.files[&fd].tag).map_err(|errno| match errno {
            // A device with no filters.
            Errno::EPERM => Errno::ENODEV,
            _ => Errno::ENOMEM,
        })
    }

    /// Closing a descriptor removes its notes, even if a duplicate lives on.
    fn notice_close(&mut self, fd: RawFd) {
        if self.files.contains_key(&fd) && !host::is_watched(self.kq, fd) {
            self.files.remove(&fd);
            for (filter, _) in FILTERS {
                self.remove_note((fd as usize, filter));
            }
        }
    }
}

fn check_defined(change: &kevent) {
    const ACTIONS: u16 = EV_ADD | EV_DELETE | EV_ENABLE | EV_DISABLE | EV_RECEIPT;
    const MODES: u16 = EV_ONESHOT | EV_CLEAR | EV_DISPATCH;
    let has = |flags| change.flags & flags != 0;
    let known_fflags = if change.filter == EVFILT_USER { NOTE_TRIGGER } else { 0 };
    let fault = if ![EVFILT_READ, EVFILT_WRITE, EVFILT_USER].contains(&change.filter) {
        "a filter that is not modelled"
    } else if has(!(ACTIONS | MODES)) {
        "a flag that is unknown, or only for output"
    } else if has(EV_DELETE) && has(!(EV_DELETE | EV_RECEIPT)) {
        "EV_DELETE with another action"
    } else if has(EV_ENABLE) && has(EV_DISABLE) {
        "EV_ENABLE with EV_DISABLE"
    } else if change.fflags & !known_fflags != 0 || change.data != 0 || change.ext != [0; 4] {
        "fflags, data or ext that are not zeroed, or not modelled"
    } else {
        return;
    };
    undefined(format_args!("{fault}: {change:?}"));
}
