//! The settings of a group.

use std::ffi::OsStr;
use std::sync::Arc;
use std::{env, fmt, io};

use super::{Chooser, EventLoopGroup, GroupHandle, RoundRobin, ThreadFactory, Threads};
use crate::error::invalid;
use crate::event_loop::{Launcher, LoopOptions};
use crate::sync::{Mutex, lock};
use crate::sys;

const THREADS_VARIABLE: &str = "NETLOOP_THREADS";

/// Far above any machine, and low enough that a slip of the finger is refused at once.
const MOST_THREADS: usize = 4096;

/// Builds an [`EventLoopGroup`].
///
/// ```
/// use netloop::{EventLoopGroup, LeastLoaded};
///
/// let group = EventLoopGroup::builder()
///     .threads(2)
///     .chooser(LeastLoaded::default())
///     .build_with(|index| format!("state of loop {index}"))?;
/// assert_eq!(group[1].submit(|_, state| state.clone()).wait()?, "state of loop 1");
/// # std::io::Result::Ok(())
/// ```
#[must_use]
pub struct GroupBuilder<S: 'static = ()> {
    threads: usize,
    factory: Arc<dyn ThreadFactory>,
    chooser: Box<dyn Chooser>,
    options: LoopOptions<S>,
}

impl<S> GroupBuilder<S> {
    pub(super) fn new() -> GroupBuilder<S> {
        let (factory, chooser) = (Arc::new(Threads::default()), Box::new(RoundRobin::default()));
        GroupBuilder { threads: 0, factory, chooser, options: LoopOptions::new() }
    }

    /// Sets the number of loops, at most 4,096.
    ///
    /// The default, which 0 also asks for, is the environment variable `NETLOOP_THREADS`. If that is
    /// unset, empty or 0, it is twice the cores that the process may use.
    pub fn threads(mut self, count: usize) -> Self {
        self.threads = count;
        self
    }

    /// Sets what makes the threads. The default is [`Threads`].
    pub fn thread_factory(mut self, factory: impl ThreadFactory) -> Self {
        self.factory = Arc::new(factory);
        self
    }

    /// Sets what spreads work over the loops. The default is [`RoundRobin`].
    pub fn chooser(mut self, chooser: impl Chooser) -> Self {
        self.chooser = Box::new(chooser);
        self
    }

    /// Sets the options of every loop.
    pub fn options(mut self, options: LoopOptions<S>) -> Self {
        self.options = options;
        self
    }

    /// Builds the group. Each loop's state is made by `make_state` from its index, on its own
    /// thread, when that starts; so `S` need not be `Send`. `make_state` must not give work to the
    /// group or shut it down, since either waits for it; a panic in it fails that start.
    ///
    /// # Errors
    ///
    /// A setting is out of range, or a selector cannot be opened. Nothing is left behind.
    pub fn build_with(
        self,
        make_state: impl Fn(usize) -> S + Send + Sync + 'static,
    ) -> io::Result<EventLoopGroup<S>> {
        let count = thread_count(self.threads, env::var_os(THREADS_VARIABLE).as_deref())?;
        let launcher = Launcher::new(self.options, count, Arc::new(make_state))?;
        let threads = Arc::new(Mutex::new(Vec::new()));
        let prepare = |index| {
            let (factory, threads) = (Arc::clone(&self.factory), Arc::clone(&threads));
            launcher.prepare(index, self.factory.name(index), move |body| {
                factory.spawn(index, body).map(|thread| lock(&threads).push(thread))
            })
        };
        let loops = (0..count).map(prepare).collect::<io::Result<_>>()?;
        Ok(EventLoopGroup { handle: GroupHandle::new(loops, self.chooser), threads })
    }
}

impl GroupBuilder {
    /// Builds a group whose loops have no state. See [`build_with`](Self::build_with).
    pub fn build(self) -> io::Result<EventLoopGroup> {
        self.build_with(|_| ())
    }
}

fn thread_count(requested: usize, variable: Option<&OsStr>) -> io::Result<usize> {
    let text = variable.unwrap_or_default().to_string_lossy();
    let (count, setting) = match (requested, text.trim()) {
        (0, "") => (0, "threads"),
        (0, number) => {
            let unreadable = |_| invalid(format!("{THREADS_VARIABLE} is not a count: {text:?}"));
            (number.parse().map_err(unreadable)?, THREADS_VARIABLE)
        }
        (requested, _) => (requested, "threads"),
    };
    match count {
        0 => Ok(2 * sys::thread::usable_cores()),
        1..=MOST_THREADS => Ok(count),
        _ => Err(invalid(format!("{setting} must be at most {MOST_THREADS}, not {count}"))),
    }
}

impl<S> fmt::Debug for GroupBuilder<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GroupBuilder")
            .field("threads", &self.threads)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_builder_overrides_the_variable_which_overrides_the_cores() {
        let count = |requested, variable: &str| thread_count(requested, Some(variable.as_ref()));
        let default = 2 * sys::thread::usable_cores();
        assert_eq!(thread_count(0, None).unwrap(), default);
        for (variable, expected) in [("3", 3), (" 3\r\n", 3), ("0", default), ("", default)] {
            assert_eq!(count(0, variable).unwrap(), expected, "{variable:?}");
        }
        assert_eq!(count(5, "nonsense").unwrap(), 5);
        for bad in ["four", "-1", "2.5", "100000"] {
            let message = count(0, bad).unwrap_err().to_string();
            assert!(message.contains(THREADS_VARIABLE) && message.contains(bad), "{message}");
        }
    }
}
