//! Time slices, on real sockets and a clock that moves only when the work under test says so.

use std::any::Any;
use std::io::{self, Read, Write};
use std::net::UdpSocket;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::channel::{
    Channel, ChannelId, ChannelOptions, DatagramHandler, DatagramSocket, Handler, Packet,
};
use crate::codec::Lines;
use crate::event_loop::{Clock, Context, EventLoop, LoopOptions, Next};
use crate::pipeline::Layer;
use crate::sys::{Interest, Trigger};
use crate::wire::Output;

const SLICE: u64 = 100;

/// What has run, and for how many microseconds.
type Log = Vec<(&'static str, u64)>;

type Ch<'a> = Channel<'a, [u8], Log>;

fn spend(clock: &Clock, micros: u64) {
    clock.advance_to(clock.now() + Duration::from_micros(micros));
}

fn work(cx: &Context<Log>, log: &mut Log, name: &'static str, micros: u64) {
    spend(cx.clock(), micros);
    log.push((name, micros));
}

fn time_of(log: &Log, name: &str) -> u64 {
    log.iter().filter(|it| it.0 == name).map(|it| it.1).sum()
}

struct Rig(EventLoop<Log>);

impl Rig {
    fn new() -> Rig {
        Rig::with(LoopOptions::new())
    }

    fn with(options: LoopOptions<Log>) -> Rig {
        let options = options.time_slice(Duration::from_micros(SLICE)).stop_on_panic(true);
        Rig(EventLoop::with_clock(Log::new(), &options, Clock::manual()).unwrap())
    }

    fn open_with(
        &mut self,
        options: &ChannelOptions,
        handler: impl Handler<Log, Codec = Lines>,
    ) -> (ChannelId, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        theirs.set_nonblocking(true).unwrap();
        for end in [&ours, &theirs].map(socket2::SockRef::from) {
            end.set_send_buffer_size(100_000).and(end.set_recv_buffer_size(100_000)).unwrap();
        }
        let id = self.0.register_with(ours, options, Lines::default(), handler).unwrap();
        self.turns(2);
        (id, theirs)
    }

    fn open(&mut self, name: &'static str, micros: u64) -> UnixStream {
        self.open_with(&ChannelOptions::new(), Echo(name, micros)).1
    }

    /// Work that would otherwise be alone, and so go on, now always keeps somebody waiting.
    fn add_rival(&mut self) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        self.0.watch(ours, Interest::WRITE, Trigger::Level, |_, _, _, _| Ok(Next::Keep)).unwrap();
        theirs
    }

    /// Returns what ran in them.
    fn turns(&mut self, count: usize) -> Log {
        (0..count).for_each(|_| assert!(self.0.turn(Some(Duration::ZERO)).unwrap()));
        std::mem::take(self.0.state_mut())
    }

    /// The quiet peer is answered in the next turn, which gives one slice at most to anything else.
    #[track_caller]
    fn assert_answers_at_once(&mut self, quiet: &UnixStream, overrun: u64) {
        send(quiet, 1);
        let began = self.0.now();
        let log = self.turns(1);
        assert_eq!((log[0].0, received(quiet)), ("quiet", 2), "{log:?}");
        let took = self.0.now() - began;
        assert!(took <= Duration::from_micros(SLICE + overrun), "{took:?} for {log:?}");
    }
}

fn send(mut peer: &UnixStream, lines: usize) {
    peer.write_all(&b"x\n".repeat(lines)).unwrap();
}

fn received(mut peer: &UnixStream) -> usize {
    let mut bytes = Vec::new();
    _ = peer.read_to_end(&mut bytes);
    bytes.len()
}

/// Its name, and the microseconds that each line takes.
struct Echo(&'static str, u64);

impl Handler<Log> for Echo {
    type Codec = Lines;

    fn on_read(&mut self, ch: &mut Ch, log: &mut Log, line: &[u8]) -> io::Result<()> {
        work(ch, log, self.0, self.1);
        ch.write(line)
    }

    fn on_read_complete(&mut self, ch: &mut Ch, log: &mut Log) -> io::Result<()> {
        work(ch, log, "complete", 0);
        Ok(())
    }

    fn on_user_event(&mut self, ch: &mut Ch, log: &mut Log, _: Box<dyn Any>) -> io::Result<()> {
        work(ch, log, "event", self.1);
        Ok(())
    }
}

#[test]
fn a_quiet_channel_goes_ahead_of_any_number_of_floods() {
    let mut rig = Rig::new();
    let (floods, quiet) = ([(); 20].map(|()| rig.open("flood", 10)), rig.open("quiet", 0));
    floods.iter().for_each(|flood| send(flood, 1000));
    assert!(time_of(&rig.turns(1), "flood") <= 20 * (SLICE + 10));
    (0..50).for_each(|_| rig.assert_answers_at_once(&quiet, 0));
}

#[test]
fn floods_get_equal_time_whatever_their_frames_cost() {
    let mut rig = Rig::new();
    let floods = [rig.open("light", 1), rig.open("heavy", 50)];
    floods.iter().for_each(|flood| send(flood, 10_000));
    rig.turns(1);
    let log = rig.turns(100);
    assert_eq!([time_of(&log, "light"), time_of(&log, "heavy")], [50 * SLICE; 2]);
}

// A kqueue shows the channel's own event until the next wait, which costs it one turn more.
#[cfg(epoll)]
#[test]
fn a_batch_that_keeps_nobody_waiting_just_goes_on() {
    let mut rig = Rig::new();
    let peer = rig.open("line", 10);
    send(&peer, 90);
    assert_eq!((time_of(&rig.turns(1), "line"), received(&peer)), (900, 180));
    send(&peer, 1000);
    assert_eq!(time_of(&rig.turns(1), "line"), 10 * SLICE, "a turn still ends");
}

#[test]
fn a_sliced_batch_is_one_batch_with_one_send_and_no_event_inside() {
    let mut rig = Rig::new();
    let ((id, peer), other) =
        (rig.open_with(&ChannelOptions::new(), Echo("line", 10)), rig.open("other", 10));
    send(&peer, 50);
    send(&other, 50);
    let mut log = rig.turns(2);
    rig.0.channel(id).unwrap().notify(());
    log.extend(rig.turns(2));
    assert_eq!(received(&peer), 0);
    log.extend(rig.turns(10));
    let own: Vec<_> = log.iter().map(|it| it.0).filter(|&it| it != "other").collect();
    assert_eq!(own[..50], ["line"; 50]);
    assert_eq!((&own[50..52], own.len(), received(&peer)), (&["complete", "event"][..], 53, 100));
}

#[test]
fn a_channel_that_was_quick_is_sliced_once_it_turns_slow() {
    let mut rig = Rig::new();
    let ((id, peer), quiet) =
        (rig.open_with(&ChannelOptions::new(), Echo("line", 0)), rig.open("quiet", 0));
    send(&peer, 10);
    rig.turns(1);
    rig.0.channel(id).unwrap().handler_mut::<Echo>().unwrap().1 = 500;
    send(&peer, 8);
    let time = time_of(&rig.turns(1), "line");
    assert!(time <= 1000, "{time}");
    rig.assert_answers_at_once(&quiet, 400);
}

fn task_flood(cx: &mut Context<Log>, log: &mut Log) {
    work(cx, log, "task", 5);
    _ = cx.execute(task_flood);
}

#[test]
fn io_ratio_holds_over_many_slices() {
    for ratio in [10, 50, 80] {
        let mut rig = Rig::with(LoopOptions::new().io_ratio(ratio));
        let flood = rig.open("flood", 10);
        send(&flood, 20_000);
        (0..1000).for_each(|_| rig.0.execute(task_flood).unwrap());
        let log = rig.turns(1000);
        let (io, tasks) = (time_of(&log, "flood"), time_of(&log, "task"));
        assert!(
            (100 * io / (io + tasks)).abs_diff(ratio.into()) <= 1,
            "{io} to {tasks} at {ratio}"
        );
    }
}

#[test]
fn ready_keys_that_never_wait_leave_tasks_and_floods_their_share() {
    let mut rig = Rig::new();
    let (crowd, flood) = ([(); 20].map(|()| rig.open("crowd", 50)), rig.open("flood", 10));
    send(&flood, 20_000);
    (0..1000).for_each(|_| rig.0.execute(task_flood).unwrap());
    let mut log = Log::new();
    for _ in 0..100 {
        crowd.iter().for_each(|peer| send(peer, 1));
        log.extend(rig.turns(1));
    }
    let [crowd, flood, tasks] = ["crowd", "flood", "task"].map(|name| time_of(&log, name));
    assert!(
        tasks.abs_diff(crowd + flood) < tasks / 10 && flood >= 30 * SLICE,
        "{crowd} {flood} {tasks}"
    );
}

#[test]
fn a_lane_that_never_spends_its_slice_starves_none_that_does() {
    let mut rig = Rig::new();
    let _rival = rig.add_rival();
    rig.0.execute(task_flood).unwrap();
    (0..200).for_each(|_| _ = rig.0.schedule(Duration::ZERO, |cx, log| work(cx, log, "timer", 5)));
    assert_eq!(time_of(&rig.turns(250), "timer"), 1000);
}

#[test]
fn a_flood_in_one_lane_holds_up_neither_sockets_nor_other_lanes() {
    let fills: [fn(&mut Context<Log>, ChannelId); 4] = [
        |cx, _| cx.execute(|cx, log| work(cx, log, "flood", 5)).unwrap(),
        |cx, _| cx.loop_handle().execute(|cx, log| work(cx, log, "flood", 5)).unwrap(),
        |cx, _| _ = cx.schedule(Duration::ZERO, |cx, log| work(cx, log, "flood", 5)),
        |cx, id| cx.channel(id).unwrap().notify(()),
    ];
    for fill in fills {
        let mut rig = Rig::new();
        let ((id, _peer), quiet) =
            (rig.open_with(&ChannelOptions::new(), Echo("flood", 5)), rig.open("quiet", 0));
        let _rival = rig.add_rival();
        (0..2000).for_each(|_| fill(&mut rig.0, id));
        rig.turns(1);
        (0..10).for_each(|_| rig.assert_answers_at_once(&quiet, 5));
        rig.0.loop_handle().post(|cx, log| work(cx, log, "message", 1)).unwrap();
        assert_eq!(time_of(&rig.turns(1), "message"), 1);
    }
}

/// On a line, writes this many bytes in each row for as long as it may. A row takes 10 µs.
struct Producer(usize, bool);

impl Handler<Log> for Producer {
    type Codec = Lines;

    fn on_read(&mut self, ch: &mut Ch, log: &mut Log, _: &[u8]) -> io::Result<()> {
        while ch.is_writable() {
            work(ch, log, "row", 10);
            ch.write(&vec![b'x'; self.0])?;
        }
        Ok(())
    }

    fn on_writability(&mut self, ch: &mut Ch, log: &mut Log, is_writable: bool) -> io::Result<()> {
        assert_ne!(std::mem::replace(&mut self.1, is_writable), is_writable);
        self.on_read(ch, log, b"")
    }
}

#[test]
fn a_producer_with_a_fast_reader_takes_turns() {
    let mut rig = Rig::new();
    let options = ChannelOptions::new().water_marks(512, 1024);
    let ((_, reader), quiet) = (rig.open_with(&options, Producer(99, true)), rig.open("quiet", 0));
    send(&reader, 1);
    rig.turns(1);
    received(&reader);
    for _ in 0..20 {
        rig.assert_answers_at_once(&quiet, 10);
        assert_eq!(received(&reader), 100 * SLICE as usize / 10);
    }
}

#[test]
fn lack_of_time_makes_no_channel_unwritable_for_a_broadcast() {
    let mut rig = Rig::new();
    let room = [(); 20].map(|()| rig.open_with(&ChannelOptions::new(), Echo("member", 0)));
    let ids = room.each_ref().map(|member| member.0);
    let broadcast = move |cx: &mut Context<Log>, log: &mut Log| {
        for &id in ids.iter().cycle().take(1000) {
            work(cx, log, "message", 50);
            let mut ch = cx.channel(id).unwrap();
            assert!(ch.is_writable());
            ch.write(&[b'x'; 100]).unwrap();
        }
    };
    rig.0.execute(broadcast).unwrap();
    assert_eq!(time_of(&rig.turns(1), "message"), 50_000);
}

/// Passes bytes on, slowly.
struct Slow {
    clock: Clock,
    micros: u64,
    is_ready: bool,
}

impl Layer for Slow {
    fn decode(&mut self, _: &[u8], _: &mut Vec<u8>, reply: &mut Output<'_>) -> io::Result<()> {
        spend(&self.clock, self.micros);
        reply.put(b"!");
        Ok(())
    }

    fn encode(&mut self, plain: &[u8], wire: &mut Output<'_>) -> io::Result<()> {
        spend(&self.clock, self.micros);
        wire.put(plain);
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.is_ready
    }
}

fn open_slow(rig: &mut Rig, micros: u64, is_ready: bool) -> [(ChannelId, UnixStream); 40] {
    let clock = rig.0.clock().clone();
    let options =
        ChannelOptions::new().layer(move || Ok(Slow { clock: clock.clone(), micros, is_ready }));
    [(); 40].map(|()| rig.open_with(&options, Echo("slow", 0)))
}

#[test]
fn handshakes_together_get_half_of_a_busy_loop() {
    let mut rig = Rig::new();
    let (newcomers, flood, quiet) =
        (open_slow(&mut rig, 300, false), rig.open("flood", 10), rig.open("quiet", 0));
    newcomers.iter().for_each(|(_, peer)| send(peer, 1));
    send(&flood, 20_000);
    let (flood_time, steps) =
        (time_of(&rig.turns(120), "flood"), newcomers.iter().map(|it| received(&it.1)));
    let handshake_time = 300 * steps.sum::<usize>() as u64;
    assert!(handshake_time.abs_diff(flood_time) <= 400, "{handshake_time} to {flood_time}");
    (0..10).for_each(|_| rig.assert_answers_at_once(&quiet, 200));
}

#[test]
fn tasks_whose_output_costs_more_than_they_do_starve_no_socket() {
    fn write_for_ever(id: ChannelId) -> impl FnOnce(&mut Context<Log>, &mut Log) {
        move |cx, log| {
            work(cx, log, "task", 5);
            cx.channel(id).unwrap().write(b"").unwrap();
            _ = cx.execute(write_for_ever(id));
        }
    }
    let mut rig = Rig::new();
    let (room, flood) = (open_slow(&mut rig, 500, true), rig.open("flood", 10));
    room.iter()
        .cycle()
        .take(400)
        .for_each(|&(id, _)| assert!(rig.0.execute(write_for_ever(id)).is_ok()));
    send(&flood, 20_000);
    assert!(time_of(&rig.turns(60), "flood") >= 20 * SLICE);
}

#[test]
fn newcomers_that_need_little_starve_no_socket() {
    let mut rig = Rig::new();
    let (newcomers, flood, busy) =
        (open_slow(&mut rig, 1, false), rig.open("flood", 10), rig.open("busy", 300));
    send(&flood, 20_000);
    let turn = |(_, newcomer): &(_, _)| {
        send(newcomer, 1);
        send(&busy, 1);
        time_of(&rig.turns(1), "flood")
    };
    assert!(newcomers.iter().map(turn).sum::<u64>() >= 15 * SLICE);
}

#[test]
fn producers_in_one_long_grant_each_get_a_slice() {
    let (mut rig, options) = (Rig::new(), ChannelOptions::new().water_marks(512, 1024));
    let (readers, busy) =
        ([(); 6].map(|()| rig.open_with(&options, Producer(99, true)).1), rig.open("busy", 300));
    readers.iter().for_each(|reader| send(reader, 1));
    let mut totals = [0; 6];
    for _ in 0..60 {
        send(&busy, 1);
        rig.turns(1);
        readers.iter().zip(&mut totals).for_each(|(reader, total)| *total += received(reader));
    }
    assert!(totals.iter().all(|total| total.abs_diff(totals[0]) <= totals[0] / 10), "{totals:?}");
}

#[test]
fn a_reply_does_not_wait_for_a_broadcast_to_be_sent() {
    let mut rig = Rig::new();
    let (room, quiet) = (open_slow(&mut rig, 50, true), rig.open("quiet", 0));
    let _rival = rig.add_rival();
    room.iter().for_each(|&(id, _)| rig.0.channel(id).unwrap().write(b"news").unwrap());
    rig.turns(1);
    (0..5).for_each(|_| rig.assert_answers_at_once(&quiet, 50));
    rig.turns(20);
    assert!(room.iter().all(|(_, peer)| received(peer) == 5));
}

#[test]
fn a_datagram_flood_takes_turns() {
    struct Sink;

    impl DatagramHandler<Log> for Sink {
        fn on_packet(
            &mut self,
            socket: &mut DatagramSocket<Log>,
            log: &mut Log,
            _: Packet,
        ) -> io::Result<()> {
            work(socket, log, "packet", 25);
            Ok(())
        }
    }

    let mut rig = Rig::new();
    let (id, quiet) = (rig.0.bind_datagram("127.0.0.1:0", Sink).unwrap(), rig.open("quiet", 0));
    let to = rig.0.datagram(id).unwrap().local_address().unwrap().socket_addr().unwrap();
    let from = UdpSocket::bind("127.0.0.1:0").unwrap();
    (0..100).for_each(|_| _ = from.send_to(b"x", to).unwrap());
    let first = time_of(&rig.turns(1), "packet");
    (0..5).for_each(|_| rig.assert_answers_at_once(&quiet, 0));
    assert_eq!(first + 5 * SLICE + time_of(&rig.turns(20), "packet"), 100 * 25);
}
