//! Several reasons to hold a channel's input back at once, and what each does to a relay or a move.

use std::io::ErrorKind;

use netloop::codec::{Lines, Raw};
use netloop::{Channel, ChannelId, TestLoop};

use crate::probe::*;

/// A channel that is waiting for the reply to `a`, with `b` behind it.
fn asking() -> (TestLoop, ChannelId, Log) {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), |ch, seen| {
        if let Message(_) = seen {
            ch.pause_for_reply();
        }
        Ok(())
    });
    test.feed(id, b"a\nb\n");
    (test, id, log)
}

fn reply(ch: &mut Channel) {
    ch.write(b"reply").unwrap();
    ch.resume();
}

fn move_in_place(ch: &mut Channel) -> std::io::Result<()> {
    ch.move_to(&ch.loop_handle().clone(), &Log::default().probe::<Lines>(passive))
}

#[test]
fn a_rate_limiter_and_a_reply_each_release_only_their_own_hold() {
    let limiters: [[Action; 2]; 2] =
        [[|ch| ch.pause(), |ch| ch.resume()], [|ch| ch.hold("rate"), |ch| ch.release("rate")]];
    for [stop, go] in limiters {
        for [first, second] in [[go, reply], [reply, go]] {
            let (mut test, id, log) = asking();
            for (step, delivered) in [(stop, 1), (stop, 1), (first, 1), (second, 2)] {
                act(&mut test, id, step);
                assert_eq!(log.messages().len(), delivered);
            }
        }
    }
}

#[test]
fn messages_flow_only_once_every_name_is_released() {
    let (mut test, id, log) = simulate(defaults(), Raw, passive);
    act(&mut test, id, |ch| ["rate", "quota"].map(|name| ch.hold(name)));
    test.feed(id, b"a");
    for (name, delivered) in [("unknown", 0), ("rate", 0), ("rate", 0), ("quota", 1)] {
        act(&mut test, id, |ch| ch.release(name));
        assert_eq!(log.messages().len(), delivered);
    }
}

#[test]
fn a_relay_ends_a_pause_for_a_reply() {
    let (mut test, id, _) = asking();
    let (upstream, _) = open(&mut test, defaults(), Raw, passive);
    test.with(|cx, _| cx.relay(id, upstream)).unwrap();
    assert_eq!(test.output(upstream), b"b\n");
}

#[test]
fn a_move_is_refused_by_name_while_a_reply_is_owed() {
    let (mut test, id, _) = asking();
    let error = act(&mut test, id, move_in_place).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_eq!(error.to_string(), "a channel that is paused for a reply cannot move");
}

#[test]
fn a_move_that_was_asked_for_first_waits_for_the_reply() {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), passive);
    act(&mut test, id, |ch| move_in_place(ch).map(|()| ch.pause_for_reply())).unwrap();
    assert_eq!(log.events(), [Open]);
    act(&mut test, id, reply);
    assert_eq!((log.events(), test.output(id)), (vec![Open, Moved], b"reply\n".to_vec()));
}

#[test]
fn a_handler_that_answers_each_event_with_another_still_moves_and_reads() {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), |ch, seen| match seen {
        &User(count) => ch.mark(count.into()).and(ch.flush()).map(|()| ch.notify(count + 1)),
        _ => echo(ch, seen),
    });
    act(&mut test, id, |ch| move_in_place(ch).map(|()| ch.notify(0_u32))).unwrap();
    test.feed(id, b"a\n");
    assert_eq!((log.count(&Moved), test.output(id)), (1, b"a\n".to_vec()));
    let count = |is_it: fn(&Seen) -> bool| log.all().into_iter().filter(is_it).count();
    assert_eq!((count(|it| matches!(it, User(_))), count(|it| matches!(it, Sent(_)))), (64, 64));
}

#[test]
fn a_channel_can_move_to_another_test_loop() {
    let ((mut here, id, log), mut there) =
        (simulate(defaults(), Lines::default(), echo), TestLoop::new(()));
    let target = there.with(|cx, _| cx.loop_handle().clone());
    let handle = act(&mut here, id, |ch| {
        ch.move_to(&target, &log.probe::<Lines>(passive)).unwrap();
        ch.channel_handle()
    });
    there.run();
    let id = handle.location().unwrap().1;
    there.feed(id, b"a\n");
    assert_eq!(there.output(id), b"a\n");
}

#[test]
#[should_panic(expected = "not of a channel of this TestLoop")]
fn a_test_loop_refuses_anothers_id() {
    let [(mut test, ..), (_, foreign, _)] = [(); 2].map(|()| simulate(defaults(), Raw, passive));
    test.feed(foreign, b"a");
}
