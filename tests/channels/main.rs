//! Channels, their pipelines, and the servers and clients that make them.

#[path = "../common/mod.rs"]
mod common;
mod probe;

mod closing;
mod codecs;
mod flow;
mod layers;
mod pipeline;
mod streams;
mod timeouts;
