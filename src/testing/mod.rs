//! The real loop and pipeline, over memory and a manual clock.

mod network;
#[cfg(test)]
mod slice_tests;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use self::network::{Network, Pipe};
use crate::channel::{ChannelId, ChannelOptions, Handler, OutMessage};
use crate::event_loop::{Clock, Context, EventLoop, LoopOptions, Select};
use crate::sync::{Mutex, lock};
use crate::wire::{Address, MemoryPipe, TestDatagram, Transport};

/// A loop that has not come to rest after this many turns never will.
const MOST_TURNS: usize = 1_000_000;

/// A loop for testing protocols: the same code as a real one, with no sockets and a manual clock.
///
/// The test plays each channel's peer. Every method that changes something runs the loop until it
/// comes to rest. No time passes meanwhile, so no work is cut short for having spent its slice.
///
/// # Panics
///
/// A method panics if user code on the loop does, if the loop never comes to rest, or if it is given
/// another loop's id. It cannot listen, or watch or adopt real descriptors.
///
/// ```
/// use std::{io, time::Duration};
/// use netloop::{Channel, ChannelOptions, Handler, TestLoop, codec::Lines};
///
/// struct Count;
///
/// impl Handler<u32> for Count {
///     type Codec = Lines;
///
///     fn on_read(&mut self, ch: &mut Channel<[u8], u32>, total: &mut u32, _: &[u8]) -> io::Result<()> {
///         *total += 1;
///         ch.write(total.to_string().as_bytes())
///     }
/// }
///
/// let mut test = TestLoop::new(0);
/// let options = ChannelOptions::new().idle_timeout(Duration::from_secs(30));
/// let id = test.open_with(&options, Lines::max(64), Count);
/// test.feed(id, b"a\nb\nc");
/// assert_eq!(test.output(id), b"1\n2\n");
/// test.advance(Duration::from_secs(31));
/// assert!(test.has_output_ended(id));
/// ```
pub struct TestLoop<S: 'static = ()> {
    event_loop: EventLoop<S>,
    network: Network,
}

impl<S> TestLoop<S> {
    /// Builds a loop with this state.
    pub fn new(state: S) -> TestLoop<S> {
        let network = Network::default();
        let provided = network.clone();
        let options = LoopOptions::new()
            .selector(move || Ok(provided.clone()))
            .select_strategy(Select::Poll)
            .stop_on_panic(true);
        let mut event_loop = EventLoop::with_clock(state, &options, Clock::manual())
            .expect("these options are valid");
        event_loop.set_stand_in(Box::new(network.clone()));
        let ports = network.clone();
        event_loop.set_datagram_stand_in(Box::new(move |address| ports.bind(address)));
        TestLoop { event_loop, network }
    }

    /// Opens a channel, as if it had been accepted.
    pub fn open<H: Handler<S>>(
        &mut self,
        codec: H::Codec,
        handler: H,
    ) -> ChannelId<OutMessage<H, S>> {
        self.open_with(&ChannelOptions::new(), codec, handler)
    }

    /// Like [`open`](Self::open), with options.
    #[track_caller]
    pub fn open_with<H: Handler<S>>(
        &mut self,
        options: &ChannelOptions,
        codec: H::Codec,
        handler: H,
    ) -> ChannelId<OutMessage<H, S>> {
        options.check().and_then(|()| self.event_loop.check_open()).expect("cannot open a channel");
        let pipe = Arc::new(Mutex::new(MemoryPipe::new()));
        let transport = Transport::Memory(Arc::clone(&pipe));
        let id = self.event_loop.open_channel(
            transport,
            Address::Unnamed,
            options,
            None,
            codec,
            handler,
        );
        self.network.add(id.untyped(), &pipe);
        self.run();
        id
    }

    /// Returns the oldest channel that code on the loop has connected, with the address that it asked
    /// for, so that the test can play the upstream. Every connect succeeds at once.
    pub fn accept(&mut self) -> Option<(ChannelId, Address)> {
        self.network.next_dialled()
    }

    #[track_caller]
    fn pipe<M: ?Sized>(&self, id: ChannelId<M>) -> Pipe {
        self.network.pipe(id.untyped()).expect("that id is not of a channel of this TestLoop")
    }

    #[track_caller]
    fn as_peer<M: ?Sized, R>(
        &mut self,
        id: ChannelId<M>,
        act: impl FnOnce(&mut MemoryPipe) -> R,
    ) -> R {
        let result = act(&mut lock(&self.pipe(id)));
        self.run();
        result
    }

    /// Sends bytes to the channel.
    #[track_caller]
    pub fn feed<M: ?Sized>(&mut self, id: ChannelId<M>, bytes: &[u8]) {
        self.as_peer(id, |pipe| pipe.input.extend(if pipe.is_reset { &[] } else { bytes }));
    }

    /// Ends the channel's input.
    #[track_caller]
    pub fn end_input<M: ?Sized>(&mut self, id: ChannelId<M>) {
        self.as_peer(id, |pipe| pipe.input_ended |= !pipe.is_reset);
    }

    /// Resets the connection. What was fed before is still delivered, and what is fed after is lost.
    #[track_caller]
    pub fn reset<M: ?Sized>(&mut self, id: ChannelId<M>) {
        self.as_peer(id, |pipe| pipe.is_reset = true);
    }

    /// Takes what the channel has sent since the last call.
    #[track_caller]
    pub fn output<M: ?Sized>(&mut self, id: ChannelId<M>) -> Vec<u8> {
        self.as_peer(id, |pipe| std::mem::take(&mut pipe.output))
    }

    /// Makes the peer a slow reader: it holds at most `bytes` until [`output`](Self::output) takes
    /// them.
    #[track_caller]
    pub fn set_window<M: ?Sized>(&mut self, id: ChannelId<M>, bytes: usize) {
        self.as_peer(id, |pipe| pipe.window = bytes);
    }

    /// Returns whether the channel has ended its output, by a half-close or any kind of close.
    #[track_caller]
    pub fn has_output_ended<M: ?Sized>(&self, id: ChannelId<M>) -> bool {
        lock(&self.pipe(id)).output_ended
    }

    /// Returns whether the channel has ended its output with a reset, and not cleanly.
    #[track_caller]
    pub fn was_reset<M: ?Sized>(&self, id: ChannelId<M>) -> bool {
        lock(&self.pipe(id)).was_reset
    }

    /// Sends a datagram to the socket that code on the loop has [bound](Context::bind_datagram) at
    /// its `to`. Returns whether there is such a socket, and it accepts datagrams from that sender.
    ///
    /// ```
    /// # use netloop::{DatagramHandler, DatagramSocket, Packet, TestDatagram, TestLoop};
    /// # struct Echo;
    /// # impl DatagramHandler for Echo {
    /// #     fn on_packet(&mut self, socket: &mut DatagramSocket, _: &mut (), packet: Packet) -> std::io::Result<()> {
    /// #         socket.send_to(packet.data, packet.from) } }
    /// let mut test = TestLoop::new(());
    /// test.with(|cx, _| cx.bind_datagram("0.0.0.0:53", Echo))?;
    /// test.feed_datagram(TestDatagram::new("192.0.2.1:4000", "192.0.2.2:53", "hi"));
    /// assert_eq!(test.datagrams(), [TestDatagram::new("192.0.2.2:53", "192.0.2.1:4000", "hi")]);
    /// # std::io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn feed_datagram(&mut self, datagram: TestDatagram) -> bool {
        datagram.from.to_raw().expect("a datagram needs a sender");
        let is_taken = self.network.deliver(datagram);
        self.run();
        is_taken
    }

    /// Takes what the loop's datagram sockets have sent since the last call.
    pub fn datagrams(&mut self) -> Vec<TestDatagram> {
        self.network.take_sent()
    }

    /// Moves the clock on, stopping at each timer on the way.
    #[track_caller]
    pub fn advance(&mut self, time: Duration) {
        let target = self.event_loop.clock().now() + time;
        while self.run() && self.event_loop.clock().now() < target {
            let next = self.event_loop.next_deadline().min(target);
            self.event_loop.clock().advance_to(next);
        }
    }

    /// Runs `task` on the loop, and returns its result.
    #[track_caller]
    pub fn with<R>(&mut self, task: impl FnOnce(&mut Context<S>, &mut S) -> R) -> R {
        let (cx, state) = self.event_loop.split();
        let result = task(cx, state);
        self.run();
        result
    }

    /// Returns the loop's state.
    pub fn state(&self) -> &S {
        self.event_loop.state()
    }

    /// Runs the loop until it is at rest, with every offloaded job back. Returns `false` if it has
    /// shut down. Call it after another thread has used the loop.
    #[track_caller]
    pub fn run(&mut self) -> bool {
        let mut turns = 0;
        while turns < MOST_TURNS {
            match self.event_loop.turn(Some(Duration::ZERO)) {
                Ok(true) => {}
                Ok(false) => return false,
                Err(error) => panic!("code on the TestLoop {error}"),
            }
            let is_due = self.event_loop.next_deadline() <= self.event_loop.clock().now();
            if is_due || self.event_loop.has_work() || self.network.has_ready() {
                turns += 1;
            } else if self.event_loop.has_offloads() {
                std::thread::sleep(Duration::from_micros(50));
            } else {
                return true;
            }
        }
        panic!("the TestLoop is still busy after {MOST_TURNS} turns");
    }
}

impl<S> fmt::Debug for TestLoop<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestLoop")
            .field("loop", self.event_loop.loop_handle())
            .finish_non_exhaustive()
    }
}
