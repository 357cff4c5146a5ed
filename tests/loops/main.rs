//! Loops and groups, on real descriptors and threads.

#[path = "../common/mod.rs"]
mod common;

mod descriptors;
mod embedding;
mod ending;
mod groups;
mod observing;
mod offload;
mod promises;
mod selectors;
mod signals;
mod tasks;
mod timers;

use netloop::{Error, EventLoopGroup, LoopOptions};

fn one_loop<S: Default>(options: LoopOptions<S>) -> EventLoopGroup<S> {
    common::fail_on_loop_panics();
    EventLoopGroup::builder().threads(1).options(options).build_with(|_| S::default()).unwrap()
}

#[track_caller]
fn cause<T>(result: Result<T, impl Into<std::io::Error>>) -> Error {
    let error = result.err().expect("it should have failed").into();
    Error::of(&error).unwrap_or_else(|| panic!("not one of netloop's errors: {error}")).clone()
}
