//! Nothing is lost under load, faults and misbehaving peers.

#[path = "../common/mod.rs"]
mod common;
mod gauges;
#[cfg(target_os = "linux")]
mod hostile;
mod model;
mod parsers;
mod peers;
#[cfg(target_os = "linux")]
mod soak;
mod soundness;
mod tape;
#[cfg(feature = "rustls")]
mod tls;

/// The number in the environment variable `name`, if that is set.
fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}
