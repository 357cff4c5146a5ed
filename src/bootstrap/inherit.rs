//! Passing descriptors to a new process, in systemd's way: `LISTEN_FDS` counts them, from number 3 up.

use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::{env, io, process};

use crate::error::{Describe, invalid};
use crate::sync::Ordering::SeqCst;
use crate::sys::foreign::{self, FIRST_PASSED};

/// Takes the descriptors that systemd, or a parent's [`pass_fds`], has given this process, for
/// [`Server::register_all`](crate::Server::register_all) or
/// [`register_datagram`](crate::Context::register_datagram).
///
/// There are none if `LISTEN_FDS` is unset or was meant for another process, or on a second call. This
/// process's own children do not inherit them.
///
/// # Errors
///
/// `LISTEN_FDS` or `LISTEN_PID` is no number, or a descriptor that was meant for this process is not there.
pub fn inherited_fds() -> io::Result<Vec<OwnedFd>> {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    let (count, pid) = (number("LISTEN_FDS")?.unwrap_or(0), number("LISTEN_PID")?);
    if pid.is_some_and(|pid| pid != process::id()) || HAS_RUN.swap(true, SeqCst) {
        return Ok(Vec::new());
    }
    let fds: Vec<_> =
        (FIRST_PASSED..).take(count as usize).map_while(foreign::take_inherited).collect();
    if fds.len() == count as usize {
        return Ok(fds);
    }
    let cause = format!("LISTEN_FDS is {count}, but {} descriptors were inherited", fds.len());
    // Grandchildren inherit `LISTEN_FDS` too. Without `LISTEN_PID` it may not be meant for us, so only warn.
    if fds.is_empty() && pid.is_none() {
        log::warn!("{cause}");
        return Ok(fds);
    }
    Err(invalid(cause))
}

fn number(name: &str) -> io::Result<Option<u32>> {
    let Some(text) = env::var_os(name) else { return Ok(None) };
    match text.to_string_lossy().trim() {
        "" => Ok(None),
        text => text
            .parse()
            .map(Some)
            .map_err(|_| invalid(format!("{name} is {text:?}, and not a number"))),
    }
}

/// Passes `fds` to the process that `command` starts, which gets them from [`inherited_fds`]. With
/// [`Listener::lend`](crate::Listener::lend), that restarts a server and loses no connection:
///
/// ```no_run
/// # fn restart(listener: &netloop::Listener) -> std::io::Result<()> {
/// let mut command = std::process::Command::new("/usr/sbin/server");
/// netloop::pass_fds(&mut command, listener.lend()?)?;
/// let successor = command.spawn()?;
/// // Both accept now. Shut down gracefully once the successor says that it serves.
/// # Ok(()) }
/// ```
///
/// Call it once for a command, which holds the descriptors until it is dropped. `LISTEN_PID` is left unset,
/// as it is not known before the start.
///
/// # Errors
///
/// The process is out of descriptors.
pub fn pass_fds(command: &mut Command, fds: Vec<OwnedFd>) -> io::Result<()> {
    let count = fds.len().to_string();
    foreign::pass_on(command, fds).describe("pass descriptors on")?;
    command.env("LISTEN_FDS", count).env_remove("LISTEN_PID").env_remove("LISTEN_FDNAMES");
    Ok(())
}
