//! Channels, their pipelines, and the servers and clients that make them.

#[path = "../common/mod.rs"]
mod common;
mod probe;

mod addresses;
mod clients;
mod closing;
mod codecs;
mod counts;
mod datagram_events;
mod datagrams;
mod departed_peers;
mod edges;
mod failures;
mod flow;
mod hand_overs;
mod handles;
mod hang_ups;
mod holds;
mod kernel_limits;
mod layers;
mod long_turns;
mod memory_budget;
mod orphans;
mod panics;
mod pipeline;
mod rates;
mod rebalancing;
mod relay;
mod replies;
#[cfg(any(target_os = "linux", target_os = "netbsd"))]
mod resets;
mod restarts;
mod servers;
mod shutdown;
mod streams;
mod threads;
mod timeouts;
#[cfg(feature = "rustls")]
mod tls;
mod unix;
mod upgrades;
