//! Two channels joined back to back.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown::Write as Output, TcpStream};

use netloop::codec::{Lines, Raw};
use netloop::{ChannelId, Server, TestLoop};

use crate::probe::*;

/// A relay's loop, the log of both its channels, and the peers at its two ends.
fn relayed() -> (Live, TcpStream, TcpStream) {
    let ((live, left), (ours, right)) = (Live::tcp(defaults(), passive), tcp_pair());
    let probe = live.log.probe(passive);
    live.act(|ch| {
        let (a, b) = (ch.id(), ch.register(ours, Raw, probe).unwrap());
        ch.relay(a, b).unwrap();
    });
    (live, left, right)
}

#[test]
fn bulk_passes_both_ways_at_once_and_each_end_of_input_is_passed_on() {
    let (live, left, right) = relayed();
    std::thread::scope(|scope| {
        for (mut from, to, len) in [(&left, &right, 24 * MIB), (&right, &left, 5 * MIB)] {
            scope.spawn(move || {
                split(1, &pattern(len), 300_000).for_each(|piece| from.write_all(piece).unwrap());
                from.shutdown(Output).unwrap();
            });
            scope.spawn(move || assert!(read_to_end(to) == pattern(len)));
        }
    });
    wait_until("both close", || live.log.count(&Closed(Finished)) == 2);
    assert_eq!((live.log.messages().len(), live.log.count(&End)), (0, 0));
}

#[test]
fn a_stalled_reader_stops_the_writer_and_then_gets_everything() {
    let (live, mut left, right) = relayed();
    left.set_write_timeout(Some(ms(200))).unwrap();
    let (bytes, mut sent) = (pattern(64 * MIB), 0);
    while let Ok(count @ 1..) = left.write(&bytes[sent..]) {
        sent += count;
    }
    live.assert_goes_quiet();
    assert!(sent < bytes.len() && live.group.loops()[0].snapshot().queued_output < 2 * MIB);
    drop(left);
    assert!(read_to_end(right) == bytes[..sent]);
}

#[test]
fn a_reply_still_passes_after_a_half_close() {
    let (_live, left, mut right) = relayed();
    left.shutdown(Output).unwrap();
    assert_eq!(read_to_end(&right), b"");
    right.write_all(b"reply").unwrap();
    drop(right);
    assert_eq!(read_to_end(left), b"reply");
}

#[test]
fn a_reset_on_one_side_resets_the_other() {
    let (live, left, mut right) = relayed();
    reset(left);
    assert_eq!(refusal(right.read(&mut [0])), Io(ErrorKind::ConnectionReset));
    live.log.wait_for(Closed(Io(ErrorKind::ConnectionReset)));
    live.log.wait_for(Closed(Io(ErrorKind::ConnectionReset)));
}

#[test]
fn what_came_before_a_failure_is_still_delivered() {
    let (mut test, a, _) = simulate(defaults(), Raw, passive);
    let (b, log) = open(&mut test, defaults(), Raw, passive);
    test.with(|cx, _| cx.relay(a, b).unwrap());
    test.set_window(b, 2);
    test.feed(a, b"last words");
    test.reset(a);
    assert_eq!(read_all(&mut test, b), b"last words");
    assert_eq!(log.closed(), Io(ErrorKind::ConnectionReset));
}

#[test]
fn closing_one_side_closes_the_other_in_good_order() {
    let (mut test, a, _) = simulate(defaults(), Raw, passive);
    let (b, log) = open(&mut test, defaults(), Raw, passive);
    test.with(|cx, _| cx.relay(a, b).unwrap());
    act(&mut test, a, |ch| ch.close());
    test.feed(b, b"too late");
    test.advance(secs(3));
    assert_eq!(log.closed(), Finished);
}

#[test]
fn a_proxy_relays_to_an_upstream_that_is_still_connecting_or_never_does() {
    let (group, (refusing, _held)) = (group_of(1), refusing_address());
    for upstream in [serve_echo(Server::new(&group)), refusing] {
        let (listener, _) = serve(Server::new(&group), move |ch, seen| {
            if *seen == Open {
                let (client, upstream) = (ch.id(), ch.connect(upstream, Raw, Echo)?);
                ch.relay(client, upstream)?;
            }
            Ok(())
        });
        let mut client = connect(address_of(&listener));
        if upstream == refusing {
            assert_eq!(read_to_reset(client), b"");
        } else {
            client.write_all(b"early").and_then(|()| client.shutdown(Output)).unwrap();
            assert_eq!(read_to_end(client), b"early");
        }
    }
}

#[test]
fn a_relay_begun_in_mid_stream_forwards_what_was_not_decoded() {
    let (mut test, far, _) = simulate(defaults(), Lines::default(), passive);
    test.feed(far, b"unfinished");
    let (near, log) = open(&mut test, defaults(), Lines::default(), move |ch, seen| match seen {
        Message(_) => {
            let near = ch.id();
            ch.relay(near, far).and(ch.write(b"connected"))
        }
        _ => Ok(()),
    });
    test.feed(near, b"CONNECT\nraw\nbytes");
    assert_eq!(log.messages(), [b"CONNECT"]);
    assert_eq!(test.output(far), b"raw\nbytes");
    assert_eq!(test.output(near), b"connected\nunfinished");
    assert_eq!(test.with(|cx, _| refusal(cx.relay(far, near))), Io(ErrorKind::InvalidInput));
}

#[test]
fn an_input_that_ended_before_the_relay_is_passed_on() {
    let (mut test, a, _) = simulate(defaults(), Raw, passive);
    let (b, _) = open(&mut test, defaults(), Raw, passive);
    test.end_input(a);
    test.with(|cx, _| cx.relay(a, b).unwrap());
    assert!(test.has_output_ended(b) && !test.has_output_ended(a));
}

#[test]
#[cfg(any(target_os = "linux", target_os = "netbsd"))]
fn a_refusal_in_mid_upload_reaches_the_uploader() {
    let (live, mut left, mut right) = relayed();
    left.set_write_timeout(Some(ms(200))).unwrap();
    while left.write(&[0; 64 << 10]).is_ok() {}
    // While the loop is held here, so that it finds the answer and the reset at once.
    live.act(move |_| {
        right.write_all(b"too large").unwrap();
        reset(right);
    });
    assert_eq!(read_exactly(&left, 9), b"too large");
    assert_eq!(refusal(left.read(&mut [0])), Io(ErrorKind::ConnectionReset));
}

/// Two relayed channels on a test loop, and the log of both.
fn simulated_relay(script: impl Script + Clone) -> (TestLoop, [ChannelId; 2], Log) {
    let (mut test, log) = (TestLoop::new(()), Log::default());
    let [a, b] = [(); 2].map(|()| test.open(Raw, log.probe(script.clone())));
    test.with(|cx, _| cx.relay(a, b)).unwrap();
    (test, [a, b], log)
}

#[test]
fn a_relay_keeps_its_back_pressure_through_an_unlink() {
    let (mut test, [a, b], _) = simulated_relay(passive);
    assert!(!test.with(|cx, _| cx.unlink(a, b) | cx.unlink(b, a)));
    test.set_window(b, 0);
    test.feed(a, &pattern(20 * MIB));
    assert!(act(&mut test, b, |ch| ch.queued_output()) <= 128 << 10);
    test.set_window(b, usize::MAX);
    assert!(test.output(b) == pattern(20 * MIB));
}

#[test]
fn by_default_a_shutdown_lets_a_relay_finish_and_resets_one_that_does_not() {
    for finishes in [true, false] {
        let mut test = TestLoop::new(());
        let [a, b] = [(); 2].map(|()| test.open(Raw, Echo));
        test.with(|cx, _| cx.relay(a, b)).unwrap();
        let report = shut_down(&mut test);
        test.feed(a, b"more");
        if finishes {
            [a, b].into_iter().for_each(|id| test.end_input(id));
        }
        test.advance(PATIENCE);
        assert_eq!((test.output(b), test.was_reset(b)), (b"more".to_vec(), !finishes));
        assert_eq!(drained_and_cut(resolve(report)), if finishes { (2, 0) } else { (0, 2) });
    }
}

#[test]
fn a_handler_that_closes_a_relay_at_a_drain_resets_it_and_it_counts_as_cut() {
    let (mut test, [a, b], log) = simulated_relay(polite);
    test.feed(a, b"part");
    assert_eq!(drained_and_cut(resolve(shut_down(&mut test))), (0, 2));
    assert_eq!(
        (test.was_reset(a), test.was_reset(b), log.count(&Closed(Shutdown))),
        (true, true, 2)
    );
}

#[test]
fn a_close_that_drops_bytes_which_were_waiting_to_pass_is_a_reset() {
    let (mut test, [a, b], log) = simulated_relay(passive);
    act(&mut test, a, |ch| ch.pause());
    test.feed(a, b"the rest");
    act(&mut test, b, |ch| ch.close());
    assert!(test.was_reset(b) && log.count(&Closed(Aborted)) == 1);
}
