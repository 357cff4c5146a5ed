//! Half-closes, resets, and the ways in which a channel ends.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown::Write as Output;

use netloop::codec::Raw;
use netloop::{CloseReason, Error};

use crate::probe::*;

#[test]
fn a_paused_channel_hears_nothing_and_then_every_byte_and_one_end() {
    let (live, mut peer) = Live::tcp(defaults(), passive);
    live.act(|ch| ch.pause());
    let sender = std::thread::spawn(move || peer.write_all(&pattern(MIB)).unwrap());
    live.assert_goes_quiet();
    assert_eq!(live.log.events(), [Open]);
    live.act(|ch| ch.resume());
    sender.join().unwrap();
    live.log.wait_for(End);
    live.assert_goes_quiet();
    assert!(live.log.messages().concat() == pattern(MIB));
    assert_eq!((live.log.count(&End), live.log.events().pop()), (1, Some(End)));
}

#[test]
fn a_hang_up_during_a_pause_loses_no_input() {
    let (ours, mut peer) = unix_pair();
    let live = Live::adopt(ours, defaults(), Raw, polite);
    live.act(|ch| ch.pause());
    peer.write_all(b"last words").unwrap();
    drop(peer);
    live.assert_goes_quiet();
    live.act(|ch| ch.resume());
    live.log.closed();
    assert_eq!(live.log.events(), [Open, message("last words"), End, Closed(Finished)]);
}

#[test]
fn a_peer_that_half_closes_then_stalls_then_resets_never_causes_a_spin() {
    for is_paused in [false, true] {
        let (live, peer) = Live::tcp(defaults(), passive);
        live.act(move |ch| is_paused.then(|| ch.pause()));
        peer.shutdown(Output).unwrap();
        if !is_paused {
            live.log.wait_for(End);
        }
        live.assert_goes_quiet();
        live.handle.write(&b"reply"[..]).unwrap();
        assert_eq!(read_exactly(&peer, 5), b"reply");
        live.handle.write(vec![0; 32 * MIB]).unwrap();
        live.log.wait_for(Writable(false));
        live.assert_goes_quiet();
        reset(peer);
        assert!(matches!(live.log.closed(), Io(_)));
        live.assert_goes_quiet();
        assert_eq!(live.log.count(&End), usize::from(!is_paused));
        assert_eq!(live.group.loops()[0].snapshot().channels, 0);
    }
}

#[test]
fn a_reset_reclaims_a_channel_that_is_neither_reading_nor_writing() {
    for is_paused in [false, true] {
        let (live, peer) = Live::tcp(defaults(), passive);
        live.act(move |ch| is_paused.then(|| ch.pause()));
        peer.shutdown(Output).unwrap();
        live.assert_goes_quiet();
        reset(peer);
        assert!(matches!(live.log.closed(), Io(_)), "{:?}", live.log.events());
    }
}

#[test]
fn a_close_with_unread_input_still_delivers_the_whole_reply() {
    let (live, mut peer) = Live::tcp(defaults(), passive);
    live.act(|ch| ch.pause());
    peer.write_all(&[0; 10_000]).unwrap();
    live.handle.write(pattern(8 * MIB)).unwrap();
    live.handle.close();
    let start = read_exactly(&peer, MIB);
    peer.write_all(b"more").unwrap();
    assert!([start, read_to_end(peer)].concat() == pattern(8 * MIB));
    assert_eq!(live.log.closed(), Finished);
}

#[test]
fn a_peer_that_never_reads_cannot_hold_a_closing_channel() {
    let (live, mut peer) = Live::tcp(defaults().linger(ms(100)), passive);
    live.handle.write(vec![0; 32 * MIB]).unwrap();
    live.handle.close();
    assert_eq!(live.log.closed(), Io(ErrorKind::TimedOut));
    assert_eq!(refusal(peer.read_to_end(&mut Vec::new())), Io(ErrorKind::ConnectionReset));
}

#[test]
fn a_close_waits_for_as_long_as_the_peer_makes_progress() {
    let (mut test, id, log) = simulate(defaults(), Raw, passive);
    test.set_window(id, 1);
    act(&mut test, id, |ch| ch.write(b"12345").map(|()| ch.close()).unwrap());
    for &byte in b"1234" {
        test.advance(secs(29));
        assert_eq!(test.output(id), [byte]);
    }
    test.advance(secs(2));
    assert_eq!((test.output(id), log.closed()), (b"5".to_vec(), Finished));
}

#[test]
fn a_peer_that_keeps_sending_holds_a_closed_channel_for_three_seconds() {
    let (mut test, id, log) = simulate(defaults(), Raw, passive);
    act(&mut test, id, |ch| ch.close());
    for _ in 0..6 {
        assert_eq!(log.events(), [Open]);
        test.feed(id, b"x");
        test.advance(ms(500));
    }
    assert_eq!(log.events(), [Open, Closed(Finished)]);
}

#[test]
fn after_ending_its_output_a_channel_reads_on_and_closes_with_its_input() {
    let (live, mut peer) = Live::tcp(defaults(), passive);
    let late = live.act(|ch| {
        ch.write(b"bye").unwrap();
        ch.shutdown_output();
        ch.write(b"late")
    });
    assert_eq!(refusal(late), Own(Error::Closed));
    assert_eq!(read_to_end(&peer), b"bye");
    peer.write_all(b"x").unwrap();
    drop(peer);
    live.log.closed();
    assert_eq!(live.log.events(), [Open, message("x"), End, Closed(Finished)]);
}

#[test]
fn closing_twice_gives_one_on_close_and_later_writes_fail() {
    let (mut test, id, log) = simulate(defaults(), Raw, passive);
    act(&mut test, id, |ch| {
        ch.close();
        ch.close();
        assert!(!ch.is_writable());
        assert_eq!(refusal(ch.write(b"late")), Own(Error::Closed));
    });
    act(&mut test, id, |ch| ch.close());
    test.end_input(id);
    assert_eq!(log.events(), [Open, Closed(Finished)]);
}

#[test]
fn an_abort_is_a_reset() {
    let (live, mut peer) = Live::tcp(defaults(), passive);
    live.handle.abort();
    assert_eq!(live.log.closed(), Aborted);
    assert_eq!(refusal(peer.read(&mut [0])), Io(ErrorKind::ConnectionReset));
}

#[test]
fn sending_to_a_peer_that_is_gone_is_an_error_and_not_a_signal() {
    in_own_process(|| {
        // SAFETY: restoring a signal's default action runs no code of ours.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        for (is_unix, sends_file) in [(false, false), (false, true), (true, false), (true, true)] {
            let (ours, peer): (std::os::fd::OwnedFd, std::os::fd::OwnedFd) = match is_unix {
                true => Some(unix_pair()).map(|(a, b)| (a.into(), b.into())).unwrap(),
                false => Some(tcp_pair()).map(|(a, b)| (a.into(), b.into())).unwrap(),
            };
            let (live, file) = (Live::adopt(ours, defaults(), Raw, passive), file_of(b"file"));
            let error = live.act(move |ch| {
                drop(peer);
                let mut outcome = Ok(());
                wait_until("a send fails", || {
                    let queued =
                        if sends_file { write_file(ch, &file, 0..4) } else { ch.write(b"x") };
                    outcome = queued.and_then(|()| ch.flush());
                    outcome.is_err()
                });
                refusal(outcome)
            });
            assert!(
                matches!(error, Io(ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)),
                "{error:?}"
            );
            assert_eq!(live.log.closed(), error);
        }
    });
}

#[test]
fn a_detach_flushes_and_hands_back_the_socket_with_its_unread_bytes() {
    let (ours, mut peer) = tcp_pair();
    let live =
        Live::adopt(ours, defaults(), netloop::codec::Lines::default(), |ch, seen| match seen {
            Message(_) => write_shared(ch, pattern(8 * MIB)).and_then(|()| ch.detach()),
            _ => Ok(()),
        });
    peer.write_all(b"take\nrest\n").unwrap();
    assert!(read_exactly(&peer, 8 * MIB) == pattern(8 * MIB));
    let CloseReason::Detached { socket, unread } = live.log.take_reason() else { panic!() };
    assert_eq!(unread, b"rest\n");
    peer.write_all(b"again").unwrap();
    live.assert_goes_quiet();
    resolve(live.group.register(socket, || (Raw, Echo))).unwrap();
    assert_eq!(read_exactly(&peer, 5), b"again");
}
