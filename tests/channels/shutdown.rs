//! What the end of a loop does to its channels, and what it reports.

use std::io::{ErrorKind, Read, Write};

use netloop::codec::{Lines, Raw};
use netloop::{EventLoopGroup, Server, ShutdownReport};

use crate::probe::*;

fn drained_and_cut(report: std::io::Result<ShutdownReport>) -> (usize, usize) {
    report.map(|report| (report.channels_drained, report.channels_cut)).unwrap()
}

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
#[cfg(target_os = "linux")]
fn output_that_only_the_kernel_has_taken_by_the_deadline_counts_as_cut() {
    let (live, peer) = Live::tcp(defaults(), polite);
    socket2::SockRef::from(&peer).set_recv_buffer_size(4096).unwrap();
    live.act(|ch| {
        socket2::SockRef::from(&ch.fd().unwrap()).set_send_buffer_size(MIB).unwrap();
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
