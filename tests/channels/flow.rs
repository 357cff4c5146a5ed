//! Water marks, links, and the hard limits on output.

use std::io::{ErrorKind, Write};

use netloop::codec::{Lines, Raw};
use netloop::{Error, EventLoopGroup, LoopOptions, TestLoop};

use crate::probe::*;

#[test]
fn a_producer_that_resumes_only_when_told_gets_everything_through() {
    let mut numbers = 0..2000_u32;
    let (mut test, id, log) = simulate(defaults().water_marks(0, 1), Raw, move |ch, seen| {
        while matches!(seen, User(_) | Writable(true)) && ch.is_writable() {
            let Some(number) = numbers.next() else { break };
            ch.write(&number.to_be_bytes())?;
            assert!(ch.queued_output() <= 5);
        }
        Ok(())
    });
    test.set_window(id, 7);
    act(&mut test, id, |ch| ch.notify(0_u32));
    assert!(read_all(&mut test, id).into_iter().eq((0..2000_u32).flat_map(u32::to_be_bytes)));
    assert!(log.events()[2..].chunks(2).all(|pair| pair == [Writable(false), Writable(true)]));
}

#[test]
fn full_replies_stop_decoding_until_the_low_mark() {
    let (mut test, id, log) = simulate(defaults().water_marks(4, 10), Lines::default(), echo);
    test.set_window(id, 4);
    test.feed(id, &b"abc\n".repeat(50));
    for (delivered, writable) in [(4, 0), (4, 0), (6, 1)] {
        assert_eq!((log.messages().len(), log.count(&Writable(true))), (delivered, writable));
        test.output(id);
    }
    assert_eq!(read_all(&mut test, id), b"abc\n".repeat(47));
}

#[test]
fn the_pause_on_full_replies_can_be_turned_off() {
    let (mut test, id, log) = simulate(defaults().water_marks(4, 10), Lines::default(), echo);
    test.set_window(id, 0);
    test.feed(id, &b"abc\n".repeat(50));
    act(&mut test, id, |ch| ch.set_options(ch.options().pause_on_full_replies(false)).unwrap());
    assert_eq!(log.messages().len(), 50);
}

#[test]
fn only_a_linked_source_is_paused_by_a_full_sink() {
    let (mut test, sink, sink_log) =
        simulate(defaults().water_marks(0, 5), Lines::default(), passive);
    let (source, log) = open(&mut test, defaults(), Lines::default(), move |ch, seen| match seen {
        Message(line) => ch.channel(sink)?.write(line),
        _ => Ok(()),
    });
    test.set_window(sink, 0);
    test.feed(source, &b"abc\n".repeat(3));
    test.feed(sink, b"still heard\n");
    assert_eq!((log.messages().len(), sink_log.messages().len()), (3, 1));

    test.with(|cx, _| cx.link(source, sink).unwrap());
    test.feed(source, &b"abc\n".repeat(10));
    assert_eq!(log.messages().len(), 3);
    test.set_window(sink, 12);
    assert_eq!(log.messages().len(), 5);
    assert!(test.with(|cx, _| cx.unlink(source, sink) && !cx.unlink(source, sink)));
    assert_eq!(log.messages().len(), 13);
}

#[test]
fn sources_take_turns_at_a_slow_sink() {
    let (mut test, sink, _) = simulate(defaults().water_marks(0, 5), Raw, passive);
    test.set_window(sink, 0);
    for name in b'a'..=b'e' {
        let (source, _) =
            open(&mut test, defaults(), Lines::default(), move |ch, seen| match seen {
                Message(line) => ch.channel(sink)?.write(line),
                _ => Ok(()),
            });
        test.with(|cx, _| cx.link(source, sink).unwrap());
        test.feed(source, &[name, name, name, b'\n'].repeat(100));
    }
    test.set_window(sink, 6);
    let sent: Vec<u8> = (0..50).flat_map(|_| test.output(sink)).collect();
    let counts = (b'a'..=b'e').map(|name| sent.iter().filter(|&&it| it == name).count());
    assert!(
        counts.clone().all(|count| count.abs_diff(sent.len() / 5) <= 12),
        "{:?}",
        Vec::from_iter(counts)
    );
}

#[test]
fn a_source_goes_on_once_each_of_its_full_sinks_has_drained_or_closed() {
    let (mut test, source, log) = simulate(defaults(), Raw, passive);
    let sinks = [(); 2].map(|()| open(&mut test, defaults().water_marks(0, 0), Raw, passive).0);
    for sink in sinks {
        test.set_window(sink, 0);
        act(&mut test, sink, |ch| ch.link(source, sink).and(ch.write(b"full")).unwrap());
    }
    test.feed(source, b"a");
    test.set_window(sinks[0], 99);
    assert_eq!(log.events(), [Open]);
    test.reset(sinks[1]);
    assert_eq!(log.events(), [Open, message("a")]);
}

#[test]
fn a_write_past_the_cap_is_refused_whole_and_one_long_write_does_not_count() {
    let mut test = TestLoop::new(());
    let (id, _) = open(&mut test, defaults().water_marks(5, 10).max_output(100), Raw, passive);
    test.set_window(id, 0);
    act(&mut test, id, |ch| {
        ch.write(&[1; 60]).and(ch.write(&[2; 5000])).and(ch.write(&[3; 40])).unwrap();
        assert_eq!(refusal(ch.write(&[4])), Own(Error::OutputFull { limit: 100 }));
    });
    test.set_window(id, usize::MAX);
    act(&mut test, id, |ch| ch.write(&[5]).unwrap());
    assert_eq!(test.output(id), [&[1; 60][..], &[2; 5000], &[3; 40], &[5]].concat());
}

#[test]
fn the_loops_budget_refuses_stalled_channels_and_spares_the_rest() {
    let options = LoopOptions::new().output_budget(MIB);
    let group = EventLoopGroup::builder().threads(1).options(options).build().unwrap();
    let [(stalled, _peer), (healthy, peer)] = [(); 2].map(|()| {
        let (ours, theirs) = unix_pair();
        (resolve(group.register(ours, || (Raw, Echo))).unwrap(), theirs)
    });
    let refused = on_loop(&stalled, |ch| (0..800).try_for_each(|_| ch.write(&[0; 10_000])));
    assert_eq!(refusal(refused), Own(Error::OutputFull { limit: MIB }));
    wait_until("it is counted", || group.loops()[0].snapshot().queued_output > MIB - 10_000);
    // Within what any system's Unix socket holds.
    assert_echoes(&peer, &pattern(2000));
    assert!(healthy.is_writable());
    stalled.abort();
    wait_until("the memory is given back", || group.loops()[0].snapshot().queued_output == 0);
}

#[test]
fn a_peer_that_writes_and_never_reads_is_stopped_and_costs_nothing() {
    let (live, mut peer) = Live::tcp(defaults(), echo);
    peer.set_write_timeout(Some(ms(200))).unwrap();
    let chunk = pattern(MIB);
    let stopped = (0..256).try_for_each(|_| peer.write_all(&chunk));
    assert_eq!(refusal(stopped), Io(ErrorKind::WouldBlock));
    live.assert_goes_quiet();
    assert!(live.act(|ch| ch.queued_output()) <= 128 << 10);
}

#[test]
fn crossed_water_marks_are_refused() {
    let (mut test, id, _) = simulate(defaults(), Raw, passive);
    let result = act(&mut test, id, |ch| ch.set_options(defaults().water_marks(2, 1)));
    assert_eq!(refusal(result), Io(ErrorKind::InvalidInput));
}

#[test]
fn a_ping_to_a_stalled_peer_is_no_reply_and_does_not_stop_the_read_timeout() {
    let options = defaults().water_marks(0, 1).read_timeout(secs(1));
    let (mut test, id, log) = simulate(options, Raw, |ch, seen| match seen {
        TimedOut(_) => ch.write(b"ping"),
        _ => Ok(()),
    });
    test.set_window(id, 0);
    test.advance(secs(3));
    assert_eq!(log.count(&TimedOut(netloop::Timeout::Read)), 3);
}

#[test]
fn a_broadcast_resets_a_slow_reader_and_leaves_a_closing_one_to_finish() {
    let mut test = TestLoop::new(());
    let [(slow, slow_log), (closing, closing_log)] = [(); 2].map(|()| {
        let (id, log) = open(&mut test, defaults().water_marks(0, 1).max_output(4), Raw, passive);
        test.set_window(id, 0);
        for bytes in [b"1234", b"5678"] {
            assert!(act(&mut test, id, |ch| ch.write_or_abort(bytes)).unwrap());
        }
        (id, log)
    });
    act(&mut test, closing, |ch| ch.close());
    assert_eq!(
        [slow, closing].map(|id| act(&mut test, id, |ch| ch.write_or_abort(b"9")).unwrap()),
        [false; 2]
    );
    assert_eq!(slow_log.closed(), Own(Error::OutputFull { limit: 4 }));
    test.set_window(closing, 99);
    test.end_input(closing);
    assert_eq!((test.output(closing), closing_log.closed()), (b"12345678".to_vec(), Finished));
}

#[test]
fn a_broadcast_that_the_codec_refuses_is_the_writers_error() {
    let (mut test, id, log) = simulate(defaults(), netloop::codec::Lines::default(), passive);
    let result = act(&mut test, id, |ch| ch.write_or_abort(b"two\nlines"));
    assert_eq!((refusal(result), log.events()), (Io(std::io::ErrorKind::InvalidInput), vec![Open]));
}

#[test]
fn late_replies_that_pile_up_stop_the_requests() {
    let ask_elsewhere = |ch: &mut netloop::Channel, seen: &Seen| {
        if let Message(_) = seen {
            ch.pause_for_reply();
        }
        Ok(())
    };
    let (options, lines) = (defaults().water_marks(0, 4), netloop::codec::Lines::default());
    let (mut test, id, log) = simulate(options, lines, ask_elsewhere);
    test.set_window(id, 0);
    test.feed(id, b"a\nb\n");
    act(&mut test, id, |ch| ch.write(b"a long reply").map(|()| ch.resume())).unwrap();
    assert_eq!(log.messages(), [b"a"]);
    test.set_window(id, 99);
    assert_eq!(log.messages(), [b"a", b"b"]);
}
