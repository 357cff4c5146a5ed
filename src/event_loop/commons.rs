//! What the loops of a group share. A lone loop has its own.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use super::offload::Pools;

pub(crate) struct Commons {
    pub(super) pools: Arc<Pools>,
    pub(crate) loops: usize,
    pub(crate) memory_budget: usize,
    /// The shared part of the layer above.
    upper: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Commons {
    pub(super) fn new(pools: Pools, loops: usize, memory_budget: usize) -> Arc<Commons> {
        Arc::new(Commons { pools: Arc::new(pools), loops, memory_budget, upper: OnceLock::new() })
    }

    /// The first loop to ask has it made.
    pub(crate) fn upper<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> &T {
        let upper = self.upper.get_or_init(|| Box::new(make()));
        upper.downcast_ref().expect("there is only one upper layer")
    }
}
