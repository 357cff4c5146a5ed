//! Descriptors that are known only by their numbers: a C library's, and those that pass between processes.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Mutex;

use super::{check, retry_interrupted};

/// The first number after the standard streams.
pub(crate) const FIRST_PASSED: RawFd = 3;

/// Duplicates `fd` to the first free number from `least` up. A number that is not open is an error.
pub(crate) fn duplicate(fd: RawFd, least: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer, and changes nothing about `fd`.
    let copy = check(unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, least) })?;
    // SAFETY: it has just been made, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy as RawFd) })
}

/// Takes a descriptor that the parent process has said it passed on, unless it has an owner here.
///
/// One that has crossed an `exec` is not close-on-exec, while all that Rust opens is. Setting that flag
/// marks it as taken.
pub(crate) fn take_inherited(fd: RawFd) -> Option<OwnedFd> {
    static TAKING: Mutex<()> = Mutex::new(());
    let _taking = TAKING.lock();
    // SAFETY: these calls take no pointer, and fail on a number that is not open.
    let is_ours = unsafe {
        libc::fcntl(fd, libc::F_GETFD) == 0 && libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) == 0
    };
    // SAFETY: it is open and was passed to this process, and the flag shows that nobody took it before.
    is_ours.then(|| unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Has the child of `command` find `fds` at the numbers from [`FIRST_PASSED`] up.
pub(crate) fn pass_on(command: &mut Command, fds: Vec<OwnedFd>) -> io::Result<()> {
    let end = FIRST_PASSED + fds.len() as RawFd;
    let sources = fds.iter().map(|fd| duplicate(fd.as_raw_fd(), end));
    let sources = sources.collect::<io::Result<Vec<_>>>()?;
    // The spawn opens descriptors of its own, which must not get numbers that the child overwrites.
    drop(fds);
    let mut plugs = Vec::new();
    while let Some(any) = sources.first() {
        match duplicate(any.as_raw_fd(), FIRST_PASSED)? {
            plug if plug.as_raw_fd() < end => plugs.push(plug),
            _ => break,
        }
    }
    let renumber = move || {
        let _kept = &plugs;
        (FIRST_PASSED..).zip(&sources).try_for_each(|(number, source)| {
            // SAFETY: this is the child, which uses none of its descriptors again before the `exec`.
            retry_interrupted(|| check(unsafe { libc::dup2(source.as_raw_fd(), number) })).map(drop)
        })
    };
    // SAFETY: between the fork and the `exec` it only calls `dup2`, which is safe there.
    unsafe { command.pre_exec(renumber) };
    Ok(())
}
