//! A peer that leaves: the handler hears at once, and what the peer had sent is still delivered.

use std::io::ErrorKind;
#[cfg(target_os = "linux")]
use std::io::Write;

use netloop::HangUp;
use netloop::codec::{Lines, Raw};
#[cfg(target_os = "linux")]
use netloop::{Channel, EventLoop};

use crate::probe::*;

#[test]
fn a_client_that_hangs_up_during_a_pause_for_its_reply_is_heard() {
    for (how, is_blocked) in [(HangUp::Fin, false), (HangUp::Fin, true), (HangUp::Reset, false)] {
        let (live, peer) = Live::tcp(defaults(), |ch, seen| {
            if let HungUp(_) = seen {
                ch.abort();
            }
            Ok(())
        });
        live.act(move |ch| {
            ch.pause_for_reply();
            write_shared(ch, vec![0; usize::from(is_blocked) * 32 * MIB]).unwrap();
        });
        live.assert_goes_quiet();
        let expected = match how {
            HangUp::Fin => peer.shutdown(std::net::Shutdown::Write).map(|()| Aborted).unwrap(),
            _ => {
                reset(peer);
                // The peer began it.
                Io(ErrorKind::ConnectionReset)
            }
        };
        assert_eq!((live.log.closed(), live.log.count(&HungUp(how))), (expected, 1));
    }
}

#[test]
fn each_kind_of_hang_up_is_told_once_and_ahead_of_the_end_of_the_input() {
    let (mut test, id, log) = simulate(defaults(), Raw, passive);
    test.end_input(id);
    test.reset(id);
    let (fin, reset) = (HungUp(HangUp::Fin), HungUp(HangUp::Reset));
    assert_eq!(log.all(), [Open, fin, End, reset, Closed(Io(ErrorKind::BrokenPipe))]);
}

#[test]
fn a_unix_peer_that_closes_after_its_request_is_heard_to_be_gone() {
    let (ours, theirs) = unix_pair();
    let live = Live::adopt(ours, defaults(), Raw, passive);
    drop(theirs);
    assert_eq!((live.log.closed(), live.log.count(&HungUp(HangUp::Reset))), (Finished, 1));
}

#[test]
fn input_outlives_a_reset_behind_a_pause_and_a_hold_that_never_ends_is_given_up() {
    for resumes in [true, false] {
        let (mut test, id, log) = simulate(defaults(), Lines::default(), |ch, seen| {
            if let Message(_) = seen {
                ch.pause();
            }
            Ok(())
        });
        test.feed(id, b"a\nb\n");
        test.feed(id, b"c\nunfinished");
        test.reset(id);
        assert_eq!(log.count(&HungUp(HangUp::Reset)), 1);
        for _ in 0..2 {
            test.advance(secs(29));
            if resumes {
                act(&mut test, id, |ch| ch.resume());
            }
        }
        test.advance(secs(30));
        assert_eq!(log.closed(), Io(ErrorKind::ConnectionReset));
        assert_eq!(log.messages().len(), if resumes { 3 } else { 1 });
    }
}

#[test]
fn a_close_in_answer_to_a_reset_is_the_peers_doing() {
    let (mut test, id, log) = simulate(defaults(), Raw, |ch, seen| {
        if let HungUp(_) = seen {
            ch.close();
        }
        Ok(())
    });
    test.reset(id);
    assert_eq!(log.closed(), Io(ErrorKind::ConnectionReset));
}

#[test]
fn a_reset_that_meets_only_our_goodbye_is_a_finish_and_one_that_meets_output_is_not() {
    for (unsent, expected) in [(0, Finished), (1, Io(ErrorKind::ConnectionReset))] {
        let (mut test, id, log) = simulate(defaults(), Raw, passive);
        test.set_window(id, 4);
        act(&mut test, id, |ch| ch.write(&b"12345"[..4 + unsent]).map(|()| ch.close())).unwrap();
        test.reset(id);
        assert_eq!(log.closed(), expected);
    }
}

/// The BSDs may drop input at a reset.
#[cfg(target_os = "linux")]
mod input_before_a_reset {
    #[cfg(epoll)]
    use std::io::Read;
    use std::net::TcpListener;

    use super::*;

    /// Each of these answers a line later, and so meets the reset that the first answer causes.
    #[test]
    fn a_client_that_sends_its_lines_and_closes_has_them_all_delivered() {
        let by_job = |ch: &mut Channel| {
            ch.offload_in_order(|| (), |_: &mut Probe<Lines>, ch, _, ()| ch.write(b"ok"))
        };
        let by_timer = |ch: &mut Channel| {
            ch.pause();
            ch.set_timer(ms(1));
            ch.write(b"ok")
        };
        for answer in [by_job, by_timer] {
            let (ours, mut theirs) = tcp_pair();
            theirs.write_all(&b"record\n".repeat(100)).unwrap();
            drop(theirs);
            let live = Live::adopt(ours, defaults(), Lines::default(), move |ch, seen| {
                match seen {
                    Message(_) => return answer(ch),
                    Timer => ch.resume(),
                    _ => {}
                }
                polite(ch, seen)
            });
            assert_eq!(live.log.closed(), Io(ErrorKind::BrokenPipe));
            assert_eq!(live.log.messages().len(), 100);
        }
    }

    #[test]
    fn so_has_one_whose_lines_wait_behind_a_link_or_a_relay() {
        for relays in [false, true] {
            let ((ours, mut client), (sink, mut upstream)) = (tcp_pair(), unix_pair());
            let options = defaults().water_marks(0, 1).send_buffer(4096);
            let (live, log) = (Live::adopt(sink, options, Raw, passive), Log::default());
            let sink = live.handle.location().unwrap().1;
            let probe = log.probe(move |ch, seen| match seen {
                Message(line) => ch.channel(sink)?.write(line).and(ch.write(b"ok")),
                _ => polite(ch, seen),
            });
            let sent = [&[b'x'; 399][..], b"\n"].concat().repeat(100);
            client.write_all(&sent).unwrap();
            drop(client);
            upstream.write_all(b"a reply, which the client's kernel answers with a reset").unwrap();
            live.act(move |ch| {
                let source = ch.register(ours, Lines::default(), probe).unwrap();
                ch.channel(source).unwrap().write_and_flush(b"hello").unwrap();
                if relays { ch.relay(source, sink) } else { ch.link(source, sink) }.unwrap();
            });
            log.wait_for(HungUp(HangUp::Reset));
            read_exactly(&upstream, if relays { 40_000 } else { 39_900 });
            log.closed();
        }
    }

    #[test]
    fn a_greeting_that_comes_with_a_reset_before_the_connect_is_seen_is_delivered() {
        for adopts in [false, true] {
            let (server, log) = (TcpListener::bind(ANY_PORT).unwrap(), Log::default());
            let (mut event_loop, address) =
                (EventLoop::new(()).unwrap(), server.local_addr().unwrap());
            let ours = adopts.then(|| connect(address));
            if !adopts {
                event_loop.connect(address, Raw, log.probe(passive)).unwrap();
            }
            let mut peer = server.accept().unwrap().0;
            peer.write_all(b"421 too many clients").unwrap();
            reset(peer);
            if let Some(ours) = ours {
                wait_until("the reset arrives", || ours.peer_addr().is_err());
                event_loop.register(ours, Raw, log.probe(passive)).unwrap();
            }
            let closed = Closed(Io(ErrorKind::ConnectionReset));
            wait_until("it closes", || {
                turn(&mut event_loop, ms(10));
                log.count(&closed) > 0
            });
            assert_eq!(log.events(), [Open, message("421 too many clients"), closed]);
        }
    }

    #[test]
    fn a_close_after_the_peers_last_word_is_a_finish_even_if_it_has_reset() {
        let (live, peer) = Live::tcp(defaults(), |ch, seen| {
            if let Message(_) = seen {
                ch.close();
            }
            Ok(())
        });
        live.act(move |ch| crate::resets::refuse(ch, peer, b"221 bye"));
        assert_eq!(live.log.closed(), Finished);
    }

    // Only Linux remembers what it had not sent.
    #[cfg(epoll)]
    #[test]
    fn output_that_the_kernel_never_sent_is_a_loss() {
        let (live, mut peer) = Live::tcp(defaults().send_buffer(MIB), passive);
        socket2::SockRef::from(&peer).set_recv_buffer_size(4096).unwrap();
        live.act(|ch| {
            ch.write_and_flush(&pattern(200_000)).map(|()| ch.close()).unwrap();
            assert_eq!(ch.queued_output(), 0);
        });
        peer.read_exact(&mut [0]).unwrap();
        reset(peer);
        assert_eq!(live.log.closed(), Io(ErrorKind::ConnectionReset));
    }
}
