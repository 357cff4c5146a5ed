//! The signal handler, and its table of subscribers.
//!
//! A signal that has no subscriber in this process does what it did before. That covers the time
//! after the last one has left, and a forked child, which inherits the table and the sockets.
//! `signal-hook-registry` can do neither, as it never gives a signal back.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};
use nix::unistd::Pid;

use super::Signal;
use crate::sys::check;

/// Above the number of every [`Signal`], on every system.
const SIGNALS: usize = 32;

#[derive(Clone)]
struct Subscribers {
    /// The action that our handler replaced, and calls.
    previous: libc::sigaction,
    sockets: Vec<(Pid, RawFd)>,
}

/// Each is null, or from `Box::into_raw` and never changed; it is freed only once it has been
/// replaced and `HANDLERS_RUNNING` has been zero.
static TABLE: [AtomicPtr<Subscribers>; SIGNALS] =
    [const { AtomicPtr::new(ptr::null_mut()) }; SIGNALS];
static HANDLERS_RUNNING: AtomicUsize = AtomicUsize::new(0);
static CHANGING: Mutex<()> = Mutex::new(());

/// `socket` must stay open until it is unsubscribed.
pub(super) fn subscribe(signal: Signal, socket: RawFd) -> io::Result<()> {
    let _changing = CHANGING.lock().unwrap_or_else(PoisonError::into_inner);
    let (number, present) = (signal as c_int, swap_action(signal as c_int, None)?);
    // A handler that was put over ours calls ours, so ours must not be put over that in turn.
    let installed = copy_of(number).filter(|_| has_handler(&present));
    let must_install = installed.is_none();
    let mut subscribers = installed.unwrap_or_else(|| Subscribers {
        previous: present,
        sockets: copy_of(number).map(|old| old.sockets).unwrap_or_default(),
    });
    subscribers.sockets.push((Pid::this(), socket));
    publish(number, Some(subscribers));
    if must_install {
        let mut ours = present;
        (ours.sa_sigaction, ours.sa_flags) = (our_handler(), libc::SA_SIGINFO | libc::SA_RESTART);
        swap_action(number, Some(&ours)).inspect_err(|_| publish(number, None))?;
    }
    Ok(())
}

/// When this returns, no handler will touch `socket` again.
pub(super) fn unsubscribe(signal: Signal, socket: RawFd) {
    let _changing = CHANGING.lock().unwrap_or_else(PoisonError::into_inner);
    let number = signal as c_int;
    let Some(mut subscribers) = copy_of(number) else { return };
    subscribers.sockets.retain(|&(_, each)| each != socket);
    let is_given_back = subscribers.sockets.is_empty()
        && is_ours(number)
        && swap_action(number, Some(&subscribers.previous)).is_ok();
    publish(number, (!is_given_back).then_some(subscribers));
}

/// The caller holds `CHANGING`.
fn copy_of(number: c_int) -> Option<Subscribers> {
    // SAFETY: only a holder of `CHANGING` frees an entry.
    unsafe { TABLE[number as usize].load(SeqCst).as_ref() }.cloned()
}

/// The caller holds `CHANGING`.
fn publish(number: c_int, subscribers: Option<Subscribers>) {
    let new = subscribers.map_or(ptr::null_mut(), |it| Box::into_raw(Box::new(it)));
    let old = TABLE[number as usize].swap(new, SeqCst);
    while HANDLERS_RUNNING.load(SeqCst) > 0 {
        std::thread::yield_now();
    }
    if !old.is_null() {
        // SAFETY: it is from `Box::into_raw`, and every handler that saw it has finished with it.
        drop(unsafe { Box::from_raw(old) });
    }
}

/// Returns the action that was in force. nix's wrapper cannot ask without setting.
fn swap_action(number: c_int, new: Option<&libc::sigaction>) -> io::Result<libc::sigaction> {
    // SAFETY: all zeros is a valid `sigaction`. `new` is our own handler, or what the process had.
    unsafe {
        let mut old = std::mem::zeroed();
        check(libc::sigaction(number, new.map_or(ptr::null(), ptr::from_ref), &raw mut old))?;
        Ok(old)
    }
}

fn has_handler(action: &libc::sigaction) -> bool {
    ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
}

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

fn our_handler() -> libc::sighandler_t {
    // A static, because two casts of one function need not give one address.
    static HANDLER: Handler = handle;
    HANDLER as libc::sighandler_t
}

fn is_ours(number: c_int) -> bool {
    swap_action(number, None).is_ok_and(|present| present.sa_sigaction == our_handler())
}

/// Makes only async-signal-safe calls, and neither allocates nor locks.
extern "C" fn handle(number: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let errno = Errno::last_raw();
    HANDLERS_RUNNING.fetch_add(1, SeqCst);
    // SAFETY: an entry is not freed while `HANDLERS_RUNNING` counts this call.
    let subscribers = TABLE.get(number as usize).and_then(|it| unsafe { it.load(SeqCst).as_ref() });
    let (previous, this) = (subscribers.map(|it| it.previous), Pid::this());
    let mut is_watched = false;
    for &(_, socket) in subscribers.iter().flat_map(|it| &it.sockets).filter(|it| it.0 == this) {
        // A full buffer already says that the signal came.
        _ = send(socket, &[1], MsgFlags::empty());
        is_watched = true;
    }
    HANDLERS_RUNNING.fetch_sub(1, SeqCst);
    match previous {
        // SAFETY: the kernel would have called this address, in the way that its flags say.
        Some(previous) if has_handler(&previous) => unsafe {
            match previous.sa_flags & libc::SA_SIGINFO {
                0 => std::mem::transmute::<usize, extern "C" fn(c_int)>(previous.sa_sigaction)(
                    number,
                ),
                _ => std::mem::transmute::<usize, Handler>(previous.sa_sigaction)(
                    number, info, context,
                ),
            }
        },
        Some(previous) if !is_watched && is_ours(number) => {
            _ = swap_action(number, Some(&previous));
            // SAFETY: the call takes only an integer. The signal is blocked until this returns.
            unsafe { libc::raise(number) };
        }
        _ => {}
    }
    Errno::set_raw(errno);
}
