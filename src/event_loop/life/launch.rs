//! A loop whose selector and queues exist now, and whose thread and state come with its first work.

use std::io;
use std::sync::{Arc, OnceLock, Weak, mpsc};

use super::starter::Starter;
use super::status::Status;
use crate::current::{Owning, Running};
use crate::error::Describe;
use crate::event_loop::clock::Clock;
use crate::event_loop::commons::Commons;
use crate::event_loop::handle::{LoopHandle, Shared};
use crate::event_loop::options::LoopOptions;
use crate::event_loop::turn::EventLoop;
use crate::sync::{Mutex, lock};
use crate::sys::Selector;
use crate::unwind;

/// All that a loop's thread runs.
pub(crate) type Body = Box<dyn FnOnce() + Send>;

pub(crate) type StateFactory<S> = Arc<dyn Fn(usize) -> S + Send + Sync>;

type Resources = (Box<dyn Selector>, Arc<Commons>);

/// What the loops of one group have in common.
pub(crate) struct Launcher<S: 'static> {
    options: LoopOptions<S>,
    commons: Arc<Commons>,
    make_state: StateFactory<S>,
}

/// What one loop's thread is given. It stays whole until the state has been built, so that a failed
/// start can be retried.
struct Launch<S: 'static> {
    /// Weak, because the loop's shared part holds this.
    shared: OnceLock<Weak<Shared<S>>>,
    resources: Mutex<Option<Resources>>,
    options: LoopOptions<S>,
    make_state: StateFactory<S>,
}

impl<S> Launcher<S> {
    pub(crate) fn new(
        options: LoopOptions<S>,
        loops: usize,
        make_state: StateFactory<S>,
    ) -> io::Result<Self> {
        options.check()?;
        Ok(Launcher { commons: options.make_commons(loops), options, make_state })
    }

    /// Builds a loop that calls `spawn` when it first has work.
    pub(crate) fn prepare(
        &self,
        index: usize,
        name: String,
        mut spawn: impl FnMut(Body) -> io::Result<()> + Send + 'static,
    ) -> io::Result<LoopHandle<S>> {
        let selector = (self.options.selector)().describe(format_args!("build {name}"))?;
        let waker = selector.waker();
        let launch = Arc::new(Launch {
            shared: OnceLock::new(),
            resources: Mutex::new(Some((selector, Arc::clone(&self.commons)))),
            options: self.options.clone(),
            make_state: Arc::clone(&self.make_state),
        });
        let for_starter = Arc::clone(&launch);
        let starter = Starter::new(&name, move || {
            let ((report, outcome), launch) = (mpsc::channel(), Arc::clone(&for_starter));
            unwind::catch(|| spawn(Box::new(move || launch.run(&report))))??;
            Ok(outcome)
        });
        let shared = Shared::new(
            &self.options,
            (index, name),
            Clock::system(),
            waker,
            Some(Box::new(starter)),
        );
        let shared = Arc::new(shared);
        _ = launch.shared.set(Arc::downgrade(&shared));
        Ok(LoopHandle(shared))
    }
}

/// Starts the loops side by side, so that none waits for another's state to be built. Returns how
/// each start went.
pub(crate) fn start_all<S>(loops: &[LoopHandle<S>]) -> Vec<io::Result<()>> {
    loops.iter().for_each(|each| each.0.inbox.begin_start());
    loops.iter().map(LoopHandle::start).collect()
}

impl<S> Launch<S> {
    fn run(self: Arc<Self>, report: &mpsc::Sender<io::Result<()>>) {
        let Some(shared) = self.shared.get().and_then(Weak::upgrade) else { return };
        // Mark the thread as a loop's already, so that it cannot wait for loops while the state is
        // built or dropped.
        let _running = Running::new(Arc::clone(&shared) as _);
        let owning = Owning::new(shared.id);
        let state = match unwind::catch(|| (self.make_state)(shared.index)) {
            Ok(state) => state,
            Err(panic) => return drop(report.send(Err(panic).describe("build its state"))),
        };
        let Some((selector, commons)) = lock(&self.resources).take() else { return };
        shared.life.advance(Status::Running);
        let handle = LoopHandle(shared);
        let mut event_loop =
            EventLoop::assemble(handle, owning, selector, commons, &self.options, state);
        drop(self);
        _ = report.send(Ok(()));
        event_loop.handle.0.inbox.await_opening();
        // Only the user's selector, strategy, queue or state can still panic here.
        if let Err(panic) = unwind::catch(|| event_loop.run_to_end()) {
            event_loop.fail(panic.into());
        }
        unwind::catch_and_log("a loop's state", || drop(event_loop));
    }
}
