//! A restart that no client notices. On `SIGUSR2` the server starts a copy of itself on the same sockets,
//! and that sends it `SIGTERM` once it serves. If the copy fails, the server just goes on.

use std::process::{self, Command};
use std::sync::Mutex;
use std::{env, io, thread};

use netloop::{Listener, LoopHandle, Signal};
use nix::sys::signal::{SIGTERM, kill};
use nix::unistd::getppid;

/// The environment variable that holds the id of the process to be replaced.
const PREDECESSOR: &str = "HTTP_PREDECESSOR";

pub fn on_signal<S>(event_loop: &LoopHandle<S>, listener: Listener) -> io::Result<()> {
    let restart = move |_: &mut _, _: &mut S| {
        let listener = listener.clone();
        thread::spawn(move || {
            run_successor(&listener).inspect_err(|error| log::error!("restart: {error}"))
        });
    };
    event_loop.submit(|cx, _| cx.watch_signal(Signal::User2, restart).map(drop)).wait()?
}

/// If all goes well, this process ends before it returns.
fn run_successor(listener: &Listener) -> io::Result<()> {
    static UNDER_WAY: Mutex<()> = Mutex::new(());
    let _only_one = UNDER_WAY.try_lock().map_err(|_| io::Error::other("one is under way"))?;
    // By the name that it was started with, which may be a new build by now.
    let mut args = env::args_os();
    let mut command = Command::new(args.next().unwrap_or_default());
    command.args(args).env(PREDECESSOR, process::id().to_string());
    netloop::pass_fds(&mut command, listener.lend()?)?;
    let mut successor = command.spawn()?;
    drop(command);
    log::info!("process {} has started process {}", process::id(), successor.id());
    Err(io::Error::other(format!("the new process has ended, with {}", successor.wait()?)))
}

/// Tells the process that started this one, if that was a restart, to drain.
pub fn relieve_predecessor() -> io::Result<()> {
    let parent = getppid();
    if env::var(PREDECESSOR).is_ok_and(|id| id == parent.to_string()) {
        kill(parent, SIGTERM)?;
    }
    Ok(())
}
