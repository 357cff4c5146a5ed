//! Counts what a loop gives up under overload, and warns of it at a bounded rate.

use std::fmt::Display;
use std::time::Duration;

use super::clock::Throttle;
use super::context::Context;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(crate) enum Shedding {
    Memory,
    Descriptor,
    Job,
}

/// One for each kind of [`Shedding`].
#[derive(Default)]
pub(super) struct Warnings([Throttle; 3]);

impl<S> Context<S> {
    #[cold]
    pub(crate) fn count_shedding(&mut self, kind: Shedding, cause: impl Display) {
        let metrics = self.handle.metrics();
        let (count, what) = match kind {
            Shedding::Memory => (&metrics.shed_for_memory, "shed a socket's buffers"),
            Shedding::Descriptor => (&metrics.shed_for_descriptors, "cut a channel"),
            Shedding::Job => (&metrics.shed_jobs, "dropped a job"),
        };
        count.add(1);
        if self.warnings.0[kind as usize].allows(self.clock.now(), WARNING_INTERVAL) {
            log::warn!("{}: {what} ({} so far): {cause}", self.handle.0.name, count.get());
        }
    }
}
