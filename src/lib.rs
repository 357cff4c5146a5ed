//! An epoll/kqueue reactor with Netty's event-loop model.

#![deny(missing_docs, unsafe_code)]

mod bootstrap;
mod channel;
pub mod codec;
mod error;
mod event_loop;
mod group;
mod pipeline;
mod sync;
#[allow(unsafe_code)]
#[path = "../sys/mod.rs"]
mod sys;
mod table;
mod test_loop;
mod unwind;
mod wire;

pub use bootstrap::{Client, Listener, Server, Workers};
pub use bytes::Bytes;
pub use channel::{
    Channel, ChannelHandle, ChannelId, ChannelOptions, Datagram, DatagramHandler, DatagramId,
    DatagramOptions, Handler, Packet,
};
pub use error::Error;
pub use event_loop::{
    Context, EventLoop, LoopHandle, LoopOptions, Next, Phase, Promise, Rejected, Scheduled, Select,
    SelectStrategy, ShutdownReport, SignalWatch, Snapshot, Status, Task, TaskQueue, TimerId,
    WatchId, WhenFull,
};
pub use group::{
    ByKey, Chooser, EventLoopGroup, GroupBuilder, GroupHandle, LeastLoaded, Loops, RoundRobin,
    ThreadFactory, Threads,
};
#[cfg(feature = "rustls")]
pub use pipeline::Tls;
pub use pipeline::{
    CloseReason, Codec, Event, Input, Layer, Pipeline, Scratch, Sink, Stage, Staged, Timeout,
};
#[cfg(feature = "rustls")]
pub use rustls;
pub use sys::ancillary::Credentials;
pub use sys::signal::Signal;
pub use sys::{Interest, Ready, ReadyKeys, Selector, SystemSelector, Trigger, Wait};
pub use test_loop::TestLoop;
pub use wire::{Address, Output};
