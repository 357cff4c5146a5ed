//! Shutting down on `SIGTERM` and `SIGINT`. A thread of its own watches them, as any loop may be stuck.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use crate::error::Describe;
use crate::event_loop::context::Context;
use crate::event_loop::handle::LoopHandle;
use crate::sys::signal::{Signal, SignalPipe, await_readable, die_of};

/// How long the loops have to end after a second signal.
const LAST_CHANCE: Duration = Duration::from_secs(1);

impl<S> Context<S> {
    /// Makes `SIGTERM` and `SIGINT` shut this loop down gracefully, with its group if it has one, and
    /// with `timeout` to drain.
    ///
    /// A second signal cuts the drain short. If a loop has still not ended a second later, that
    /// signal ends the process. Once all have ended, both signals do what they did before.
    ///
    /// # Errors
    ///
    /// The process is out of descriptors, or cannot start the thread that watches.
    pub fn shutdown_on_signals(&mut self, timeout: Duration) -> io::Result<()> {
        self.check_open()?;
        self.handle.stop_on_signals(timeout)
    }
}

impl<S> LoopHandle<S> {
    pub(crate) fn stop_on_signals(&self, timeout: Duration) -> io::Result<()> {
        let start = || {
            let pipes = [SignalPipe::new(Signal::Terminate)?, SignalPipe::new(Signal::Interrupt)?];
            let ((ended, running), handle) = (UnixStream::pair()?, self.clone());
            ended.set_nonblocking(true).and(running.set_nonblocking(true))?;
            let thread =
                thread::Builder::new().name("netloop-signals".into()).spawn(move || {
                    if let Err(error) = handle.watch_stop_signals(&pipes, &ended, timeout) {
                        log::error!("cannot wait for a stop signal: {error}");
                    }
                })?;
            io::Result::Ok((thread, running))
        };
        let (thread, running) = start().describe("watch the stop signals")?;
        let termination = self.parent().map_or_else(|| self.termination(), |it| it.termination());
        termination.listen(move |_| {
            // Shut the socket down, since dropping it is not enough: a forked child may hold a copy.
            _ = running.shutdown(std::net::Shutdown::Both);
            // Loops that never started end on the thread that stops them.
            if thread.thread().id() != thread::current().id() {
                _ = thread.join();
            }
        });
        Ok(())
    }

    /// Returns once `ended` is readable.
    fn watch_stop_signals(
        &self,
        pipes: &[SignalPipe; 2],
        ended: &UnixStream,
        timeout: Duration,
    ) -> io::Result<()> {
        let (mut count, mut last_chance) = (0, None::<(Instant, Signal)>);
        loop {
            let left = last_chance.map(|(end, _)| end.saturating_duration_since(Instant::now()));
            if let [true, ..] =
                await_readable([ended.as_fd(), pipes[0].as_fd(), pipes[1].as_fd()], left)?
            {
                return Ok(());
            }
            // Not logged: the stuck loop may hold the logger's lock.
            if let (Some(Duration::ZERO), Some((_, signal))) = (left, last_chance) {
                die_of(signal);
            }
            for signal in pipes.iter().flat_map(|it| std::iter::repeat_n(it.signal(), it.take())) {
                count += 1;
                if count == 2 {
                    last_chance = Some((Instant::now() + LAST_CHANCE, signal));
                }
                let timeout = if count == 1 { timeout } else { Duration::ZERO };
                match self.parent() {
                    Some(group) => group.shut_down(Duration::ZERO, timeout),
                    None => _ = self.shutdown_gracefully(Duration::ZERO, timeout),
                }
            }
        }
    }
}
