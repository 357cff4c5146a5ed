//! What the end of a loop does to its channels, and what it reports.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, UdpSocket};

use netloop::codec::{Lines, Raw};
use netloop::{
    Channel, Context, DatagramHandler, DatagramId, DatagramSocket, EventLoopGroup, Handler,
    LoopHandle, Packet, Server, ShutdownReport,
};

use crate::probe::*;

fn begin(group: &EventLoopGroup) -> netloop::Promise<ShutdownReport> {
    group.shutdown_gracefully(ms(0), 2 * PATIENCE)
}

#[test]
fn a_graceful_shutdown_stops_accepting_and_counts_the_channels_of_all_loops() {
    let group = group_of(2);
    let (listener, log) = serve(Server::new(&group), echo);
    let clients = [(); 4].map(|()| connect(address_of(&listener)));
    clients.iter().for_each(|client| assert_echoes(client, b"a"));
    let report = begin(&group);
    clients.into_iter().for_each(|client| assert_eq!(read_to_end(client), b""));
    assert_eq!(drained_and_cut(resolve(report)), (4, 0));
    assert_eq!((log.count(&Drain), log.count(&Closed(Finished))), (4, 4));
    assert_port_is_freed(&listener);
}

#[test]
fn a_graceful_shutdown_waits_for_a_slow_reader() {
    let (live, peer) = Live::tcp(defaults(), polite);
    live.handle.write(pattern(16 * MIB)).unwrap();
    let report = begin(&live.group);
    live.log.wait_for(Drain);
    live.assert_goes_quiet();
    assert!(read_to_end(peer) == pattern(16 * MIB));
    assert_eq!(drained_and_cut(resolve(report)), (1, 0));
}

#[test]
fn a_handler_may_finish_its_request_during_the_drain() {
    let (live, mut peer) = Live::tcp(defaults(), |ch, seen| match seen {
        Message(bytes) => ch.write(bytes).map(|()| ch.close()),
        _ => Ok(()),
    });
    let report = begin(&live.group);
    live.log.wait_for(Drain);
    peer.write_all(b"last").unwrap();
    assert_eq!(read_to_end(peer), b"last");
    assert_eq!(drained_and_cut(resolve(report)), (1, 0));
}

#[test]
fn at_the_deadline_the_rest_are_cut_with_a_reset() {
    let (live, mut peer) = Live::tcp(defaults(), passive);
    assert_eq!(drained_and_cut(resolve(live.group.shutdown_gracefully(ms(0), ms(50)))), (0, 1));
    assert_eq!(live.log.events(), [Open, Drain, Closed(Shutdown)]);
    assert_eq!(refusal(peer.read(&mut [0])), Io(ErrorKind::ConnectionReset));
    resolve(live.handle.closed()).unwrap();
}

#[test]
fn the_drain_waits_for_an_offloaded_reply() {
    let (release, gate) = std::sync::mpsc::channel::<()>();
    let (mut gate, (ours, mut peer)) = (Some(gate), tcp_pair());
    let live = Live::adopt(ours, defaults(), Lines::default(), move |ch, seen| match seen {
        Message(_) => {
            let gate = gate.take().unwrap();
            ch.offload_in_order(
                move || gate.recv(),
                |_: &mut Probe<Lines>, ch, _, _| ch.write(b"done"),
            )
        }
        _ => polite(ch, seen),
    });
    peer.write_all(b"work\n").unwrap();
    live.log.wait_for(message("work"));
    let report = begin(&live.group);
    live.assert_goes_quiet();
    drop(release);
    assert_eq!(read_to_end(peer), b"done\n");
    assert_eq!(drained_and_cut(resolve(report)), (1, 0));
}

#[test]
fn requests_held_back_by_full_replies_are_answered_before_the_drain() {
    let (mut test, id, log) = simulate(defaults().water_marks(0, 1), Lines::default(), echo);
    test.set_window(id, 2);
    test.feed(id, &b"abc\n".repeat(5));
    test.with(|cx, _| _ = cx.loop_handle().shutdown_gracefully(ms(0), secs(9)));
    test.feed(id, b"too late\n");
    assert_eq!(read_all(&mut test, id), b"abc\n".repeat(5));
    assert_eq!(log.count(&Drain), 1);
}

#[test]
fn a_channel_adopted_during_the_drain_is_told_to_drain() {
    let ((live, _peer), (ours, _theirs), late) =
        (Live::tcp(defaults(), passive), tcp_pair(), Log::default());
    let (_report, probe) = (begin(&live.group), late.probe(passive));
    live.log.wait_for(Drain);
    live.act(|ch| ch.register(ours, Raw, probe).unwrap());
    late.wait_for(Drain);
    resolve(live.group.shutdown_now()).unwrap();
    assert_eq!(late.events(), [Open, Drain, Closed(Shutdown)]);
}

#[test]
fn dropping_a_loop_gives_each_channel_its_on_close() {
    let (test, _, log) = simulate(defaults(), Raw, passive);
    drop(test);
    assert_eq!(log.closed(), Shutdown);
}

#[test]
#[cfg(all(send_queue_size, any(target_os = "linux", target_os = "netbsd")))]
fn output_that_only_the_kernel_has_taken_by_the_deadline_counts_as_cut() {
    let (live, peer) = Live::tcp(defaults(), polite);
    socket2::SockRef::from(&peer).set_recv_buffer_size(4096).unwrap();
    live.act(|ch| {
        socket2::SockRef::from(&ch.fd().unwrap()).set_send_buffer_size(LARGE_BUFFER).unwrap();
        ch.write_and_flush(&pattern(200_000)).unwrap();
        assert_eq!(ch.queued_output(), 0);
    });
    assert_eq!(drained_and_cut(resolve(live.group.shutdown_gracefully(ms(0), ms(50)))), (0, 1));
    assert_eq!(live.log.closed(), Shutdown);
}

#[test]
fn a_drain_waits_for_every_reply_that_is_owed() {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), |ch, seen| {
        if let Message(_) = seen {
            ch.pause_for_reply();
        }
        polite(ch, seen)
    });
    test.feed(id, b"a\nb\n");
    test.with(|cx, _| _ = cx.loop_handle().shutdown_gracefully(ms(0), PATIENCE));
    for reply in [b"1", b"2"] {
        assert_eq!(log.count(&Drain), 0);
        act(&mut test, id, |ch| ch.write(reply).map(|()| ch.resume())).unwrap();
    }
    assert_eq!(log.events(), [Open, message("a"), message("b"), Drain]);
    assert_eq!((test.output(id), test.has_output_ended(id)), (b"1\n2\n".to_vec(), true));
}

#[test]
fn a_shutdown_comes_after_the_tasks_submitted_before_it_on_any_loop() {
    for writing_loop in 0..2 {
        let (group, (ours, theirs)) = (group_of(2), tcp_pair());
        let handle =
            resolve(netloop::Client::new(&group[0]).register(ours, || (Raw, Echo))).unwrap();
        let (release, gate) = std::sync::mpsc::channel::<()>();
        group[writing_loop].execute(move |_, _| _ = gate.recv()).unwrap();
        for _ in 0..5000 {
            let handle = handle.clone();
            group[writing_loop].execute(move |_, _| handle.write(*b"x").unwrap()).unwrap();
        }
        let report = begin(&group);
        drop(release);
        assert_eq!(read_to_end(theirs).len(), 5000);
        assert_eq!(drained_and_cut(resolve(report)), (1, 0));
    }
}

#[test]
fn a_stuck_loop_does_not_keep_its_siblings_from_draining() {
    let (group, (ours, theirs), (_release, gate)) =
        (group_of(2), tcp_pair(), std::sync::mpsc::channel::<()>());
    resolve(netloop::Client::new(&group[0]).register(ours, || (Raw, Echo))).unwrap();
    group[1].execute(move |_, _| _ = gate.recv()).unwrap();
    drop(begin(&group));
    assert_eq!(read_to_end(theirs), b"");
}

#[test]
fn a_loop_with_no_channels_stays_for_the_siblings_that_ask_it_even_if_it_had_not_started() {
    for has_started in [true, false] {
        let (group, (ours, mut theirs), log) = (group_of(2), tcp_pair(), Log::default());
        if has_started {
            group[1].start().unwrap();
        }
        let shard = group[1].clone();
        let probe = log.probe(move |ch, seen| {
            let (id, home) = (ch.id(), ch.loop_handle().clone());
            let answer = move |cx: &mut Context, _: &mut ()| {
                let mut ch = cx.channel(id).unwrap();
                ch.write(b"answer").map(|()| ch.resume()).unwrap();
            };
            match seen {
                Open => ch.pause_for_reply(),
                Message(_) => {
                    ch.pause_for_reply();
                    ch.execute_on(&shard, move |_, _| home.execute(answer).unwrap())?;
                }
                _ => {}
            }
            polite(ch, seen)
        });
        theirs.write_all(&b"ask\n".repeat(20)).unwrap();
        let handle = netloop::Client::new(&group[0]).register(ours, || (Lines::default(), probe));
        let (handle, report) = (resolve(handle).unwrap(), begin(&group));
        wait_until("the drain begins", || !on_loop(&handle, |ch| ch.is_serving()));
        on_loop(&handle, |ch| ch.resume());
        assert_eq!(read_to_end(theirs), b"answer\n".repeat(20));
        assert_eq!(drained_and_cut(resolve(report)), (1, 0));
    }
}

#[test]
fn input_behind_a_link_is_delivered_before_either_end_is_told_to_drain() {
    let (mut test, sink, _) = simulate(defaults().water_marks(0, 1), Raw, polite);
    let (source, log) = open(&mut test, defaults(), Lines::default(), move |ch, seen| match seen {
        Message(line) => ch.channel(sink)?.write(line),
        _ => polite(ch, seen),
    });
    test.with(|cx, _| cx.link(source, sink)).unwrap();
    test.set_window(sink, 8);
    // The second hundred stay in the socket.
    (0..2).for_each(|_| test.feed(source, &b"go\n".repeat(100)));
    let report = shut_down(&mut test);
    assert_eq!((read_all(&mut test, sink).len(), log.messages().len()), (400, 200));
    test.advance(secs(1));
    assert_eq!(drained_and_cut(resolve(report)), (2, 0));
}

#[test]
fn a_drain_that_drops_input_or_meets_a_failure_counts_as_a_cut() {
    let mut test = netloop::TestLoop::new(());
    let [paused, unfinished, failed, idle] =
        [(); 4].map(|()| open(&mut test, defaults(), Lines::default(), echo));
    act(&mut test, paused.0, |ch| ch.pause());
    test.set_window(failed.0, 0);
    for (id, input) in [(paused.0, &b"held\n"[..]), (unfinished.0, b"half"), (failed.0, b"echo\n")]
    {
        test.feed(id, input);
    }
    let report = shut_down(&mut test);
    test.reset(failed.0);
    test.advance(secs(1));
    let reasons = [paused, unfinished, failed, idle].map(|(_, log)| log.closed());
    assert_eq!(reasons, [Shutdown, Shutdown, Io(ErrorKind::ConnectionReset), Finished]);
    assert_eq!(drained_and_cut(resolve(report)), (1, 3));
}

#[test]
fn a_channel_connected_during_the_drain_is_told_to_drain() {
    let ((live, _peer), late) = (Live::tcp(defaults(), passive), Log::default());
    let (server, probe) = (std::net::TcpListener::bind(ANY_PORT).unwrap(), late.probe(passive));
    let (_report, address) = (begin(&live.group), server.local_addr().unwrap());
    live.log.wait_for(Drain);
    live.act(move |ch| ch.connect(address, Raw, probe).unwrap());
    late.wait_for(Drain);
}

#[test]
fn a_channel_whose_job_outlasts_the_shutdown_is_cut_and_not_failed() {
    let ((live, peer), (_release, gate)) =
        (Live::tcp(defaults(), polite), std::sync::mpsc::channel::<()>());
    live.act(|ch| ch.offload_in_order(move || gate.recv(), |_: &mut Probe<Raw>, _, _, _| Ok(())))
        .unwrap();
    assert_eq!(drained_and_cut(resolve(live.group.shutdown_gracefully(ms(0), ms(20)))), (0, 1));
    assert_eq!((live.log.events(), read_to_reset(peer)), (vec![Open, Closed(Shutdown)], vec![]));
}

/// Passes each line on to every member of every loop.
struct Member;

type Room = Vec<netloop::ChannelId>;

impl netloop::Handler<Room> for Member {
    type Codec = Lines;

    fn on_read(
        &mut self,
        ch: &mut netloop::Channel<[u8], Room>,
        room: &mut Room,
        line: &[u8],
    ) -> std::io::Result<()> {
        if line == b"join" {
            room.push(ch.id());
            return ch.write(line);
        }
        for each in ch.group().iter().flatten() {
            ch.execute_on(each, |cx, room| {
                room.iter().for_each(|&id| _ = cx.channel(id).map(|mut ch| ch.write(b"x")))
            })?;
        }
        Ok(())
    }
}

#[test]
fn input_that_had_arrived_reaches_the_channels_that_it_is_passed_on_to() {
    const LINES: usize = 10_000;
    for threads in [1, 2, 3] {
        let group = EventLoopGroup::builder().threads(threads).build_with(|_| Room::new()).unwrap();
        let listener =
            resolve(Server::new(&group).bind("127.0.0.1:0", |_| (Lines::default(), Member)))
                .unwrap();
        let mut members = [(); 3].map(|()| connect(address_of(&listener)));
        members.iter().for_each(|member| assert_echoes(member, b"join\n"));
        let stalled: Vec<_> = group.loops().iter().map(crate::common::stall).collect();
        members[0].write_all(&[b'\n'; LINES]).unwrap();
        let report = group.shutdown_gracefully(ms(0), 2 * PATIENCE);
        drop(stalled);
        for member in members {
            assert_eq!(read_to_end(member).len(), 2 * LINES);
        }
        assert_eq!(drained_and_cut(resolve(report)), (3, 0));
    }
}

#[test]
fn input_that_had_arrived_reaches_the_datagram_socket_that_it_is_passed_on_to() {
    /// Sends all that it gets out of a socket on another loop, to `sink`.
    #[derive(Clone)]
    struct Gateway {
        exit: Option<(LoopHandle, DatagramId)>,
        sink: SocketAddr,
    }

    impl Gateway {
        fn pass_on(&self, data: &[u8]) -> io::Result<()> {
            let (Some((home, exit)), data, sink) = (self.exit.clone(), data.to_vec(), self.sink)
            else {
                return Ok(());
            };
            // Each loop takes many slices over its part.
            std::thread::sleep(ms(1));
            Ok(home.execute(move |cx, _| {
                std::thread::sleep(ms(2));
                _ = cx.datagram(exit).and_then(|mut socket| socket.send_to(&data, sink));
            })?)
        }
    }

    impl Handler for Gateway {
        type Codec = Lines;

        fn on_read(&mut self, ch: &mut Channel, _: &mut (), line: &[u8]) -> io::Result<()> {
            if line == b"join" { ch.write(line) } else { self.pass_on(line) }
        }
    }

    impl DatagramHandler for Gateway {
        fn on_packet(
            &mut self,
            _: &mut DatagramSocket,
            _: &mut (),
            packet: Packet,
        ) -> io::Result<()> {
            self.pass_on(packet.data)
        }
    }

    let (group, sink) = (group_of(2), UdpSocket::bind("127.0.0.1:0").unwrap());
    let bind = |index: usize, gateway: Gateway| {
        let bound = group[index].submit(|cx, _| {
            let id = cx.bind_datagram("127.0.0.1:0", gateway).unwrap();
            (id, cx.datagram(id).unwrap().local_address().unwrap().socket_addr().unwrap())
        });
        resolve(bound).unwrap()
    };
    let mut gateway = Gateway { exit: None, sink: sink.local_addr().unwrap() };
    gateway.exit = Some((group[1].clone(), bind(1, gateway.clone()).0));
    let entrance = bind(0, gateway.clone()).1;
    let listener =
        Server::new(&group[0]).bind("127.0.0.1:0", move |_| (Lines::default(), gateway.clone()));
    let mut client = connect(address_of(&resolve(listener).unwrap()));
    assert_echoes(&client, b"join\n");

    let stalled = crate::common::stall(&group[0]);
    client.write_all(&b"x\n".repeat(20)).unwrap();
    (0..20).for_each(|_| _ = sink.send_to(b"x", entrance).unwrap());
    let report = group.shutdown_gracefully(ms(0), 2 * PATIENCE);
    drop(stalled);
    assert_eq!(read_to_end(client), b"");
    assert_eq!(drained_and_cut(resolve(report)), (3, 0));
    sink.set_nonblocking(true).unwrap();
    assert_eq!((0..).take_while(|_| sink.recv(&mut [0]).is_ok()).count(), 40);
}
