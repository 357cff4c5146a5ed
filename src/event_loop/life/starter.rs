//! Spawning a loop's thread, and waiting until it has built its loop.

use std::io;
use std::sync::mpsc::Receiver;

use crate::error::Describe;
use crate::event_loop::tasks::Start;

/// Says whether the thread has built its loop.
pub(super) type Outcome = Receiver<io::Result<()>>;

pub(super) struct Starter {
    spawn: Box<dyn FnMut() -> io::Result<Outcome> + Send>,
    operation: String,
    under_way: Option<io::Result<Outcome>>,
}

impl Starter {
    pub(super) fn new(
        name: &str,
        spawn: impl FnMut() -> io::Result<Outcome> + Send + 'static,
    ) -> Starter {
        Starter { spawn: Box::new(spawn), operation: format!("start {name}"), under_way: None }
    }
}

impl Start for Starter {
    fn begin(&mut self) {
        self.under_way.get_or_insert_with(&mut self.spawn);
    }

    fn finish(&mut self) -> io::Result<()> {
        let spawned = self.under_way.take().unwrap_or_else(&mut self.spawn);
        spawned
            .and_then(|outcome| outcome.recv().map_err(|_| io::Error::other("its thread ended"))?)
            .describe(&self.operation)
    }

    fn has_succeeded(&mut self) -> bool {
        self.under_way.is_some() && self.finish().is_ok()
    }
}
