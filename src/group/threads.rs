//! How a group's threads are made.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{fmt, io};

use crate::error::Describe;
use crate::{sys, unwind};

/// Makes the thread of each loop in a group, when that loop first has work.
pub trait ThreadFactory: Send + Sync + 'static {
    /// Runs `body` on a new thread, for the loop at `index`. An error reaches whoever gave the loop
    /// its work, and the next work tries again.
    fn spawn(&self, index: usize, body: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>>;

    /// Returns what logs and errors call the loop at `index`.
    fn name(&self, index: usize) -> String {
        format!("netloop-{index}")
    }
}

type Hook = Arc<dyn Fn(usize) + Send + Sync>;

/// The standard [`ThreadFactory`].
///
/// ```
/// use netloop::{EventLoopGroup, Threads};
///
/// let threads = Threads::named("edge").stack_size(1 << 20);
/// let group = EventLoopGroup::builder().threads(1).thread_factory(threads).build()?;
/// let name = group.submit(|_, _| std::thread::current().name().map(String::from)).wait()?;
/// assert_eq!(name.as_deref(), Some("edge-0"));
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Threads {
    prefix: String,
    stack_size: Option<usize>,
    nice: Option<i32>,
    cores: Vec<usize>,
    on_start: Option<Hook>,
    on_stop: Option<Hook>,
}

impl Threads {
    /// Names the threads `prefix-0`, `prefix-1` and so on. The default prefix is `netloop`.
    pub fn named(prefix: impl Into<String>) -> Threads {
        let (prefix, cores) = (prefix.into(), Vec::new());
        Threads { prefix, stack_size: None, nice: None, cores, on_start: None, on_stop: None }
    }

    /// Sets each thread's stack size.
    pub fn stack_size(mut self, bytes: usize) -> Self {
        self.stack_size = Some(bytes);
        self
    }

    /// Sets each thread's priority as a nice value, from -20 (first) to 19 (last). Only Linux has
    /// that for a single thread; elsewhere the start fails.
    pub fn priority(mut self, nice: i32) -> Self {
        self.nice = Some(nice);
        self
    }

    /// Pins the first loop to the first of `cores`, and so on, starting over if there are more
    /// loops. Only Linux, FreeBSD and DragonFly can; elsewhere the start fails.
    pub fn pin_to(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.cores = cores.into_iter().collect();
        self
    }

    /// Runs `hook` with the loop's index on each new thread, before its state is built. A panic
    /// fails the start. The hook must not give work to the group.
    pub fn on_start(mut self, hook: impl Fn(usize) + Send + Sync + 'static) -> Self {
        self.on_start = Some(Arc::new(hook));
        self
    }

    /// Runs `hook` with the loop's index as the last thing on each thread that `on_start` ran on.
    pub fn on_stop(mut self, hook: impl Fn(usize) + Send + Sync + 'static) -> Self {
        self.on_stop = Some(Arc::new(hook));
        self
    }

    fn set_up(&self, index: usize) -> io::Result<()> {
        if let Some(&core) = self.cores.iter().cycle().nth(index) {
            sys::thread::pin_to_core(core).describe(format_args!("pin to core {core}"))?;
        }
        if let Some(nice) = self.nice {
            sys::thread::set_nice(nice).describe(format_args!("set priority {nice}"))?;
        }
        unwind::catch(|| self.on_start.iter().for_each(|hook| hook(index))).describe("on_start")
    }
}

impl ThreadFactory for Threads {
    fn spawn(&self, index: usize, body: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
        if self.prefix.contains('\0') {
            return Err(crate::error::invalid("a thread's name cannot hold a NUL byte"));
        }
        let mut builder = thread::Builder::new().name(self.name(index));
        if let Some(bytes) = self.stack_size {
            builder = builder.stack_size(bytes);
        }
        let (settings, (report, outcome)) = (self.clone(), mpsc::channel());
        let thread = builder.spawn(move || {
            let set_up = settings.set_up(index);
            let may_run = set_up.is_ok();
            _ = report.send(set_up);
            if may_run {
                body();
                let on_stop = || settings.on_stop.iter().for_each(|hook| hook(index));
                unwind::catch_and_log("on_stop", on_stop);
            }
        })?;
        // Waiting for the answer costs a sleep, so do that only if the set-up can fail.
        let can_fail = !self.cores.is_empty() || self.nice.is_some() || self.on_start.is_some();
        if can_fail && let Ok(Err(error)) = outcome.recv() {
            _ = thread.join();
            return Err(error);
        }
        Ok(thread)
    }

    fn name(&self, index: usize) -> String {
        format!("{}-{index}", self.prefix)
    }
}

impl Default for Threads {
    fn default() -> Threads {
        Threads::named("netloop")
    }
}

impl fmt::Debug for Threads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Threads").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
