//! The example programs, run as their users run them.

mod command_line;
#[path = "../common/mod.rs"]
mod common;
mod http;
mod kv;
mod memcached;
mod program;
mod relays;
#[cfg(feature = "hyper")]
mod web;
