//! An epoll/kqueue reactor with Netty's event-loop model, for Linux and BSD servers.
//!
//! ```
//! use std::io;
//! use netloop::{Channel, EventLoopGroup, Handler, Server, codec::Raw};
//!
//! struct Echo;
//!
//! impl Handler for Echo {
//!     type Codec = Raw;
//!
//!     fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: &[u8]) -> io::Result<()> {
//!         ch.write(data)
//!     }
//! }
//!
//! let group = EventLoopGroup::new()?;
//! let listener = Server::new(&group).bind("127.0.0.1:0", |_peer| (Raw, Echo)).wait()?;
//! println!("listening on {}", listener.local_address());
//! # _ = group.shutdown_now();
//! group.join()?;
//! # io::Result::Ok(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | Run loops on threads, or one on this thread | [`EventLoopGroup`], [`EventLoop`] |
//! | Give a loop tasks and timers | [`LoopHandle`] from any thread, [`Context`] from its own |
//! | Listen and connect | [`Server`], [`Client`], [`Context::connect`] |
//! | Speak a protocol | [`Handler`], [`Channel`], [`codec`], [`Codec`], [`Stage`], [`Layer`] |
//! | Use UDP | [`DatagramHandler`] |
//! | Watch any other descriptor | [`Context::watch`] |
//! | Block without blocking a loop | [`Context::offload`], [`Channel::offload_in_order`] |
//! | Write `async` code, or use hyper | `task`, with the `async` feature |
//! | Test without sockets | [`TestLoop`] |
//!
//! Each loop has a state of your type `S`, which every callback is given and which need not be
//! `Send`. The `rustls` feature adds `Tls`; `tokio` and `hyper` add those crates' traits to `task`.
//! The manual is in the package's `docs` folder.

#![deny(missing_docs, unsafe_code)]

mod bootstrap;
mod channel;
pub mod codec;
mod current;
mod error;
mod event_loop;
mod group;
mod pipeline;
mod promise;
mod spin;
mod sync;
#[allow(unsafe_code)]
#[path = "../sys/mod.rs"]
mod sys;
mod table;
#[cfg(feature = "async")]
pub mod task;
mod testing;
mod unwind;
mod wire;

pub use bootstrap::{
    Client, Fixed, Listener, Placement, Rebalanced, Server, Workers, inherited_fds, pass_fds,
};
pub use bytes::Bytes;
pub use channel::{
    Channel, ChannelHandle, ChannelId, ChannelOptions, DatagramHandler, DatagramId,
    DatagramOptions, DatagramPeer, DatagramSocket, Handler, OutMessage, Packet, RateLimit, Reply,
};
pub use error::{Error, Rejected};
pub use event_loop::{
    Context, EventLoop, Failures, LoopHandle, LoopOptions, Next, Phase, RawWatch, Scheduled,
    Select, SelectStrategy, ShutdownReport, SignalWatch, Snapshot, Status, Task, TaskQueue,
    TimerId, WatchId, WhenFull,
};
pub use group::{
    ByKey, Chooser, EventLoopGroup, GroupBuilder, GroupHandle, LeastLoaded, Loops, RoundRobin,
    ThreadFactory, Threads,
};
#[cfg(feature = "rustls")]
pub use pipeline::Tls;
pub use pipeline::{
    CloseReason, Codec, Event, HangUp, Input, Layer, Pipeline, Scratch, Sink, Stage, Staged,
    Timeout,
};
pub use promise::{Promise, Resolver};
#[cfg(feature = "rustls")]
pub use rustls;
pub use sys::ancillary::Credentials;
pub use sys::marks::Ecn;
pub use sys::signal::Signal;
pub use sys::{Interest, Ready, ReadyKeys, Selector, SystemSelector, Trigger, Wait};
pub use testing::TestLoop;
pub use wire::{Address, Output, TestDatagram};

/// Has the tests compile and run every code block of the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/recipes.md")]
#[doc = include_str!("../docs/architecture.md")]
#[doc = include_str!("../docs/guarantees.md")]
#[doc = include_str!("../docs/platforms.md")]
#[doc = include_str!("../docs/performance.md")]
#[doc = include_str!("../docs/benchmarks.md")]
#[doc = include_str!("../docs/from-netty.md")]
#[doc = include_str!("../docs/from-mio.md")]
struct Manual;
