//! netloop with other people's libraries.

#![cfg(test)]

mod libcurl;
mod outer_pollers;
mod quic;
mod web;

use std::time::Duration;

/// How long anything that should happen may take, even on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(60);
