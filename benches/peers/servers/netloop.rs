//! Servers on netloop, with default settings, written as the examples are.

use std::io;
use std::marker::PhantomData;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use netloop::codec::{Delimited, FixedLength, LengthField, Lines, Raw, Utf8, VarintLength};
use netloop::{
    Address, Channel, ChannelHandle, ChannelId, ChannelOptions, DatagramHandler, DatagramSocket,
    EventLoop, EventLoopGroup, Handler, LoopOptions, Packet, Pipeline, RateLimit, Scratch, Select,
    Server, Sink, Stage, Staged,
};

use super::{
    FILE_BYTES, LOOPBACK, MAX_FRAME_BYTES, bursts, cached_file, producer, scratch_path, upstream,
};
use crate::Result;
use crate::client::beside::ALONE;
use crate::measure::work_for;

pub fn one_loop<S: Default>() -> io::Result<EventLoopGroup<S>> {
    EventLoopGroup::builder().threads(1).build_with(|_| S::default())
}

pub(super) fn listen<S: 'static, H: Handler<S>>(
    server: Server<S>,
    address: impl Into<Address>,
    make: impl Fn() -> (H::Codec, H) + Send + Sync + 'static,
) -> Result {
    let listener = server.bind(address, move |_| make()).wait()?;
    match listener.local_address().socket_addr() {
        Some(address) => println!("{address}"),
        None => println!("{}", scratch_path().display()),
    }
    Ok(())
}

/// Neighbours that are alone are not sliced either, so that what slicing costs them shows.
pub(super) fn main_loop<S: Default>() -> io::Result<EventLoop<S>> {
    let (default, is_alone) = (LoopOptions::new(), std::env::args().any(|it| it == ALONE));
    let options = if is_alone { default.time_slice(Duration::from_secs(1)) } else { default };
    EventLoop::with_options(S::default(), options)
}

/// Runs one loop on this thread, as the peers do. A second thread in the process would make each
/// system call dearer, in the C library and in the kernel's table of descriptors.
fn serve_on<S: Default + 'static, H: Handler<S>>(
    configure: impl FnOnce(Server<S>) -> Server<S>,
    address: impl Into<Address>,
    make: impl Fn() -> (H::Codec, H) + Send + Sync + 'static,
) -> Result {
    let mut event_loop = main_loop()?;
    listen(configure(Server::new(event_loop.loop_handle())), address, make)?;
    Ok(event_loop.run().map(drop)?)
}

pub(super) fn serve<S: Default + 'static, H: Handler<S>>(
    make: impl Fn() -> (H::Codec, H) + Send + Sync + 'static,
) -> Result {
    serve_on(|server| server, LOOPBACK, make)
}

fn echo_on(group: EventLoopGroup, work: Duration) -> Result {
    let answer = move |ch: &mut Channel, data: &[u8]| {
        work_for(work);
        ch.write(data)
    };
    listen(Server::new(&group), LOOPBACK, move || on_read(Raw, answer))?;
    Ok(group.join().map(drop)?)
}

/// Calls a function with each message.
pub(super) struct OnRead<P, F>(F, PhantomData<P>);

impl<P, F> Handler for OnRead<P, F>
where
    P: for<'a> Pipeline<In<'a> = &'a [u8], Out = [u8]>,
    F: Fn(&mut Channel, &[u8]) -> io::Result<()> + 'static,
{
    type Codec = P;

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: P::In<'_>) -> io::Result<()> {
        self.0(ch, data)
    }
}

pub(super) fn on_read<P, F: Fn(&mut Channel, &[u8]) -> io::Result<()>>(
    codec: P,
    f: F,
) -> (P, OnRead<P, F>) {
    (codec, OnRead(f, PhantomData))
}

fn echoing<P>(codec: P) -> (P, impl Handler<Codec = P>)
where
    P: for<'a> Pipeline<In<'a> = &'a [u8], Out = [u8]>,
{
    on_read(codec, |ch, data| ch.write(data))
}

pub fn echo() -> Result {
    echo_with(ChannelOptions::new())
}

pub(super) fn echo_with(options: ChannelOptions) -> Result {
    serve_on(|server| server.options(options), LOOPBACK, || echoing(Raw))
}

pub fn limited_echo(rate: u64) -> Result {
    echo_with(ChannelOptions::new().read_rate(RateLimit::each(rate)))
}

pub fn unix_echo() -> Result {
    serve_on(|server| server, scratch_path().as_path(), || echoing(Raw))
}

pub fn four_loops(spins: bool) -> Result {
    let default = LoopOptions::new();
    let options = if spins { default } else { default.select_strategy(Select::Block) };
    echo_on(EventLoopGroup::builder().threads(4).options(options).build()?, Duration::ZERO)
}

pub fn group_echo(loops: usize, work: Duration) -> Result {
    echo_on(EventLoopGroup::builder().threads(loops).build()?, work)
}

pub fn per_loop() -> Result {
    serve_on(Server::per_loop, LOOPBACK, || echoing(Raw))
}

pub fn boss() -> Result {
    let boss = one_loop::<()>()?;
    serve_on(|server| server.boss(&boss), LOOPBACK, || echoing(Raw))
}

pub fn length_frames() -> Result {
    serve(|| echoing(LengthField::max(MAX_FRAME_BYTES)))
}

pub fn varint_frames() -> Result {
    serve(|| echoing(VarintLength::max(MAX_FRAME_BYTES)))
}

pub fn lines() -> Result {
    struct Text;

    impl Handler for Text {
        type Codec = Staged<Lines, Utf8>;

        fn on_read(&mut self, ch: &mut Channel<str>, _: &mut (), line: &str) -> io::Result<()> {
            ch.write(line)
        }
    }

    serve(|| (Lines::max(MAX_FRAME_BYTES).then(Utf8), Text))
}

pub fn delimited() -> Result {
    let codec = Delimited::new(b"\n", MAX_FRAME_BYTES);
    serve(move || echoing(codec.clone()))
}

pub fn fixed_length(bytes: usize) -> Result {
    serve(move || echoing(FixedLength::new(bytes)))
}

pub fn five_stages() -> Result {
    struct Pass;

    impl<P: for<'a> Pipeline<In<'a> = &'a [u8], Out = [u8]>> Stage<P> for Pass {
        type In<'a> = &'a [u8];
        type Out = [u8];

        fn inbound<'a>(
            &mut self,
            frame: P::In<'a>,
            _: &mut Scratch<'a>,
            _: &mut Sink<P>,
        ) -> io::Result<Option<Self::In<'a>>> {
            Ok(Some(frame))
        }

        fn outbound(&mut self, frame: &[u8], sink: &mut Sink<P>) -> io::Result<()> {
            sink.write(frame)
        }
    }

    serve(|| {
        let codec = LengthField::max(MAX_FRAME_BYTES);
        echoing(codec.then(Pass).then(Pass).then(Pass).then(Pass).then(Pass))
    })
}

pub fn fan_out() -> Result {
    type Room = Vec<ChannelId>;
    struct Member;

    impl Handler<Room> for Member {
        type Codec = Lines;

        fn on_read(
            &mut self,
            ch: &mut Channel<[u8], Room>,
            room: &mut Room,
            line: &[u8],
        ) -> io::Result<()> {
            if line.is_empty() {
                room.push(ch.id());
                return ch.write(line);
            }
            room.iter().try_for_each(|&id| ch.channel(id)?.write(line))
        }
    }

    serve(|| (Lines::default(), Member))
}

pub fn file() -> Result {
    let file = Arc::new(cached_file()?);
    serve(move || {
        let file = Arc::clone(&file);
        on_read(Raw, move |ch, _| {
            ch.write_with(|output| {
                output.put_file(Arc::clone(&file), 0..FILE_BYTES as u64);
                Ok(())
            })
        })
    })
}

pub fn relay() -> Result {
    struct Relayed(Option<std::net::SocketAddr>);

    impl Handler for Relayed {
        type Codec = Raw;

        fn on_open(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
            let Some(upstream) = self.0 else { return Ok(()) };
            let (near, far) = (ch.id(), ch.connect(upstream, Raw, Relayed(None))?);
            ch.relay(near, far)
        }

        fn on_read(&mut self, _: &mut Channel, _: &mut (), _: &[u8]) -> io::Result<()> {
            unreachable!("a relayed channel has no messages")
        }
    }

    let upstream = upstream()?;
    serve(move || (Raw, Relayed(Some(upstream))))
}

/// Another thread writes the reply in pieces, through the channel's handle.
pub fn handle_writes(bytes: usize) -> Result {
    let requests: mpsc::Sender<ChannelHandle> =
        producer(bytes, |to: &ChannelHandle, piece| to.write(piece).expect("room for a reply"));
    serve(move || {
        let requests = requests.clone();
        on_read(Raw, move |ch, _| {
            requests.send(ch.channel_handle()).map_err(|_| io::ErrorKind::BrokenPipe.into())
        })
    })
}

pub fn udp() -> Result {
    struct Bursts<F>(F);

    impl<F: Fn(&[u8]) -> std::slice::Chunks<'static, u8> + 'static> DatagramHandler for Bursts<F> {
        fn on_packet(
            &mut self,
            socket: &mut DatagramSocket,
            _: &mut (),
            packet: Packet,
        ) -> io::Result<()> {
            self.0(packet.data).try_for_each(|data| socket.send_to(data, packet.from))
        }
    }

    let mut event_loop = EventLoop::new(())?;
    let id = event_loop.bind_datagram(LOOPBACK, Bursts(bursts()))?;
    println!("{}", event_loop.datagram(id)?.local_address()?);
    Ok(event_loop.run().map(drop)?)
}
