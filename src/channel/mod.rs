//! Sockets with buffering, back-pressure and a pipeline, owned by a loop.
//!
//! What user code does to a channel only changes its state and marks it dirty. At the end of the
//! turn each dirty channel is *settled*: its output is sent, and its interest and timer are brought
//! into line with its state. So callbacks never nest.
//!
//! `stream` and `datagram` know nothing of each other. The files beside this one are what they share.

mod datagram;
mod dirty;
mod hooks;
mod lift;
mod memory;
mod phase;
mod shed;
mod socket_options;
mod stream;

use self::memory::{Account, MemoryPool};
use std::sync::Arc;

use self::datagram::Datagrams;
pub use self::datagram::{
    DatagramHandler, DatagramId, DatagramOptions, DatagramPeer, DatagramSocket, Packet,
};
use self::phase::Tally;
use self::stream::Streams;
#[cfg(feature = "async")]
pub(crate) use self::stream::pull;
pub use self::stream::{
    Channel, ChannelHandle, ChannelId, ChannelOptions, Handler, OutMessage, RateLimit, Reply,
};
pub(crate) use self::stream::{Movable, Movables, Permit, Permits, StandIn};
use crate::event_loop::Context;
use crate::pipeline::CloseReason;
use crate::sys::Selector;

/// The tags of the two tables in a selector token.
const STREAM_TAG: u32 = 1;
const DATAGRAM_TAG: u32 = 2;

/// Counts of bytes.
#[derive(Clone, Copy, Default)]
struct Traffic {
    received: u64,
    sent: u64,
}

/// A loop's channel layer.
struct Channels<S: 'static> {
    streams: Streams<S>,
    datagrams: Datagrams<S>,
    account: Account,
    tally: Tally,
    is_trim_scheduled: bool,
}

impl<S> Context<S> {
    #[inline(always)]
    fn channels(&mut self) -> &mut Channels<S> {
        self.channels_and_selector().0
    }

    /// `None` until the loop has had a channel.
    #[inline]
    fn existing_channels(&self) -> Option<&Channels<S>> {
        self.upper().get()
    }

    #[inline(always)]
    fn channels_and_selector(&mut self) -> (&mut Channels<S>, &mut dyn Selector) {
        if self.existing_channels().is_none() {
            self.install_channels();
        }
        let (upper, selector) = self.upper_and_selector();
        (upper.get_mut().expect("channels are the only upper layer"), selector)
    }

    #[cold]
    fn install_channels(&mut self) {
        let (commons, handle) = (self.commons(), self.loop_handle().clone());
        let pool = Arc::clone(commons.upper(|| MemoryPool::new(commons.memory_budget)));
        let summon = move || _ = handle.post(|cx, _| cx.shed());
        let channels = Channels::<S> {
            streams: Streams::new(
                self.clock().clone(),
                commons.memory_budget / commons.loops,
                self.slice_length(),
            ),
            datagrams: Datagrams::new(),
            account: Account::new(pool, self.output_budget(), summon),
            tally: Tally::default(),
            is_trim_scheduled: false,
        };
        self.upper_and_selector().0.install(channels, &hooks::ChannelHooks);
    }

    /// Called just before each `on_close`.
    fn count_close(&mut self, reason: &CloseReason) {
        if !self.is_serving() {
            self.channels().tally.count(reason);
        }
    }
}
