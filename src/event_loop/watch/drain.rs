//! What a shutdown does to watched descriptors.

use std::io;

use super::{WatchId, Watches};
use crate::error::Error;
use crate::event_loop::context::Context;
use crate::event_loop::tasks::LocalTask;
use crate::table::Key;

pub(super) enum AtShutdown<S: 'static> {
    /// It is served until the loop ends, and then closed and counted in the report.
    Stays,
    /// The same, for one that carries no data and so is not counted.
    StaysUncounted,
    /// It is closed as the drain begins, as a listener is.
    Closes,
    /// The drain waits for it. The hook is gone once it has run.
    Drains(Option<Box<LocalTask<S>>>),
}

impl<S> AtShutdown<S> {
    pub(super) fn is_awaited(&self) -> bool {
        matches!(self, AtShutdown::Drains(_))
    }
}

impl<S> Watches<S> {
    pub(crate) fn has_awaited(&self) -> bool {
        self.awaited > 0
    }

    /// Returns what it was before, or `None` if the key is stale.
    pub(super) fn set_at_shutdown(
        &mut self,
        key: Key,
        new: AtShutdown<S>,
    ) -> Option<AtShutdown<S>> {
        let source = self.sources.get_mut(key)?;
        self.awaited += usize::from(new.is_awaited());
        let old = std::mem::replace(&mut source.at_shutdown, new);
        self.awaited -= usize::from(old.is_awaited());
        Some(old)
    }
}

impl<S> Context<S> {
    /// Has a graceful shutdown run `hook` as it begins, and then wait, up to its timeout, until the
    /// descriptor is closed or unwatched. If the shutdown has begun already, `hook` runs as a task.
    ///
    /// Any other watched descriptor is served until the loop ends, and then closed. Those still open
    /// then are counted in [`watches_cut`](crate::ShutdownReport::watches_cut).
    ///
    /// # Errors
    ///
    /// The id is stale or foreign, or the task is refused.
    ///
    /// ```
    /// use std::{io::Write, os::unix::net::UnixStream, time::Duration};
    /// use netloop::{EventLoop, Interest, Next, Trigger};
    ///
    /// let (ours, _theirs) = UnixStream::pair()?;
    /// let mut event_loop = EventLoop::new(())?;
    /// let id = event_loop.watch(ours, Interest::READ, Trigger::Level, |_, _, _, _| Ok(Next::Keep))?;
    /// event_loop.drain_with(id, move |cx, _| {
    ///     _ = cx.unwatch(id).and_then(|mut stream| stream.write_all(b"goodbye"));
    /// })?;
    /// _ = event_loop.loop_handle().shutdown_gracefully(Duration::ZERO, Duration::from_secs(5));
    /// assert_eq!(event_loop.run()?.watches_cut, 0);
    /// # std::io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn drain_with<T>(
        &mut self,
        id: WatchId<T>,
        hook: impl FnOnce(&mut Context<S>, &mut S) + 'static,
    ) -> io::Result<()> {
        self.check_owner(id.owner)?;
        self.watches.sources.get(id.key).ok_or(Error::Closed)?;
        let hook = match self.is_serving() {
            true => Some(Box::new(LocalTask::new(hook))),
            false => self.execute(hook).map(|()| None)?,
        };
        let old = self.watches.set_at_shutdown(id.key, AtShutdown::Drains(hook));
        self.discard(old);
        Ok(())
    }

    /// Has the descriptor closed as soon as a drain begins.
    pub(crate) fn close_at_shutdown<T>(&mut self, id: WatchId<T>) {
        self.watches.set_at_shutdown(id.key, AtShutdown::Closes);
    }

    pub(crate) fn drain_watches(&mut self, state: &mut S) {
        for key in self.watches.sources.keys() {
            match self.watches.sources.get_mut(key).map(|source| &mut source.at_shutdown) {
                Some(AtShutdown::Closes) => self.close_source(key),
                Some(AtShutdown::Drains(hook)) => {
                    hook.take().into_iter().for_each(|hook| self.run_local(*hook, state));
                }
                _ => {}
            }
        }
    }

    /// Closes every descriptor, and returns how many of them count as cut.
    pub(crate) fn close_watches(&mut self) -> usize {
        let sources = self.watches.sources.iter().map(|(_, source)| &source.at_shutdown);
        let cut =
            sources.filter(|it| matches!(it, AtShutdown::Stays | AtShutdown::Drains(_))).count();
        self.watches.sources.keys().into_iter().for_each(|key| self.close_source(key));
        cut
    }
}
