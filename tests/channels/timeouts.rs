//! A channel's timer, and its read, write and idle timeouts.

use std::io::{ErrorKind, Write};

use netloop::codec::Raw;
use netloop::{TestLoop, Timeout};

use crate::probe::*;

#[test]
fn the_timer_fires_once_at_its_latest_setting() {
    let (mut test, id, log) = simulate(defaults(), Raw, passive);
    for delay in [5, 1, 3] {
        act(&mut test, id, |ch| ch.set_timer(secs(delay)));
    }
    test.advance(ms(2999));
    assert_eq!(log.count(&Timer), 0);
    test.advance(ms(1));
    assert_eq!(log.count(&Timer), 1);
    assert!(!act(&mut test, id, |ch| ch.clear_timer()));
    act(&mut test, id, |ch| ch.set_timer(secs(1)));
    assert!(act(&mut test, id, |ch| ch.clear_timer()));
    test.advance(secs(60));
    assert_eq!(log.count(&Timer), 1);
}

#[test]
fn a_timer_that_is_cleared_or_moved_in_the_turn_that_it_is_due_does_not_fire() {
    for clears in [true, false] {
        let (mut test, id, log) = simulate(defaults(), Raw, passive);
        act(&mut test, id, |ch| ch.set_timer(secs(1)));
        let change = move |cx: &mut netloop::Context, _: &mut ()| match clears {
            true => assert!(cx.channel(id).unwrap().clear_timer()),
            false => cx.channel(id).unwrap().set_timer(secs(9)),
        };
        test.with(|cx, _| cx.schedule(secs(1), change));
        test.advance(secs(9));
        assert_eq!(log.count(&Timer), 0);
        test.advance(secs(1));
        assert_eq!(log.count(&Timer), usize::from(!clears));
    }
}

#[test]
fn input_puts_the_read_timeout_off_and_output_does_not() {
    let (mut test, id, log) = simulate(defaults().read_timeout(secs(10)), Raw, passive);
    test.advance(secs(9));
    test.feed(id, b"a");
    test.advance(secs(9));
    act(&mut test, id, |ch| ch.write(b"b").unwrap());
    for (wait, count) in [(0, 0), (1, 1), (9, 1), (1, 2)] {
        test.advance(secs(wait));
        assert_eq!(log.count(&TimedOut(Timeout::Read)), count);
    }
}

#[test]
fn a_pause_does_not_count_towards_the_read_timeout() {
    let (mut test, id, log) = simulate(defaults().read_timeout(secs(10)), Raw, passive);
    act(&mut test, id, |ch| ch.pause());
    test.advance(secs(95));
    act(&mut test, id, |ch| ch.resume());
    test.advance(secs(9));
    assert_eq!(log.events(), [Open]);
    test.advance(secs(1));
    assert_eq!(log.events(), [Open, TimedOut(Timeout::Read)]);
}

#[test]
fn a_pause_within_one_turn_does_not_lose_the_read_timeout() {
    let mut test = TestLoop::new(());
    let id = std::rc::Rc::new(std::cell::OnceCell::new());
    let later = id.clone();
    test.with(|cx, _| {
        cx.schedule(secs(10), move |cx, _| cx.channel(*later.get().unwrap()).unwrap().pause())
    });
    let (opened, log) = open(&mut test, defaults().read_timeout(secs(10)), Raw, passive);
    id.set(opened).unwrap();
    test.with(|cx, _| cx.schedule(secs(10), move |cx, _| cx.channel(opened).unwrap().resume()));
    test.advance(secs(20));
    assert_eq!(log.events(), [Open, TimedOut(Timeout::Read)]);
}

#[test]
fn traffic_either_way_puts_the_idle_timeout_off() {
    let (mut test, id, log) = simulate(defaults().idle_timeout(secs(10)), Raw, passive);
    test.advance(secs(9));
    test.feed(id, b"a");
    test.advance(secs(9));
    act(&mut test, id, |ch| ch.write(b"b").unwrap());
    test.advance(secs(9));
    assert_eq!(log.count(&TimedOut(Timeout::Idle)), 0);
    test.advance(secs(1));
    assert_eq!(log.count(&TimedOut(Timeout::Idle)), 1);
}

#[test]
fn the_write_timeout_spares_a_slow_reader_and_not_a_stalled_one() {
    let (mut test, id, log) = simulate(defaults().write_timeout(secs(10)), Raw, passive);
    test.advance(secs(60));
    test.set_window(id, 1);
    act(&mut test, id, |ch| ch.write(&[0; 100]).unwrap());
    for _ in 0..5 {
        test.advance(secs(9));
        test.output(id);
    }
    assert_eq!(log.events(), [Open]);
    test.advance(secs(10));
    assert_eq!(log.events(), [Open, TimedOut(Timeout::Write)]);
}

#[test]
fn by_default_each_timeout_ends_the_channel() {
    let (read, write) = (defaults().read_timeout(secs(5)), defaults().write_timeout(secs(5)));
    for (options, window) in [(read, 9), (write, 0), (defaults().idle_timeout(secs(5)), 9)] {
        let mut test = TestLoop::new(());
        let id = test.open_with(&options, Raw, Echo);
        test.set_window(id, window);
        test.feed(id, b"a");
        test.advance(secs(4));
        assert!(!test.has_output_ended(id));
        test.advance(secs(1));
        assert!(test.has_output_ended(id));
    }
}

#[test]
fn timeouts_can_be_turned_on_and_off_on_a_live_channel() {
    let (mut test, id, log) = simulate(defaults().read_timeout(secs(1)), Raw, passive);
    act(&mut test, id, |ch| {
        let zero = ch.set_options(defaults().idle_timeout(secs(0)));
        assert_eq!(refusal(zero), Io(ErrorKind::InvalidInput));
        ch.set_options(ch.options().read_timeout(None).idle_timeout(secs(5))).unwrap();
    });
    test.advance(secs(5));
    assert_eq!(log.events(), [Open, TimedOut(Timeout::Idle)]);
}

#[test]
fn a_timeout_that_comes_due_in_a_slow_turn_looks_for_input_first() {
    for options in [defaults().read_timeout(ms(300)), defaults().idle_timeout(ms(300))] {
        let (mut event_loop, (ours, mut theirs)) = (unsliced_loop(()), tcp_pair());
        let log = Log::default();
        event_loop.register_with(ours, &options, Raw, log.probe(passive)).unwrap();
        let (slow, mut trigger) = unix_pair();
        let stall = Log::default().probe(move |ch, seen| {
            if let Message(_) = seen {
                theirs.write_all(b"alive")?;
                // With a task waiting, the timers' phase reads the clock afresh.
                ch.execute(|_, _| ())?;
                std::thread::sleep(ms(350));
            }
            Ok(())
        });
        event_loop.register(slow, Raw, stall).unwrap();
        poll_turns(&mut event_loop, 1);
        trigger.write_all(b"!").unwrap();
        poll_turns(&mut event_loop, 2);
        assert_eq!(log.events(), [Open, message("alive")]);
    }
}

/// Elsewhere the kernel may not say how much it holds.
#[test]
#[cfg(all(send_queue_size, target_os = "linux"))]
fn a_reader_that_drains_the_kernels_queue_is_not_idle_and_one_that_stops_is() {
    let (ours, peer) = unix_pair();
    let live = Live::adopt(ours, defaults().idle_timeout(secs(1)), Raw, passive);
    // The kernel frees what has been read one send at a time.
    live.act(|ch| (0..40).try_for_each(|_| ch.write_and_flush(&[0; 1000]))).unwrap();
    for _ in 0..30 {
        std::thread::sleep(ms(80));
        read_exactly(&peer, 1000);
    }
    assert_eq!(live.log.events(), [Open]);
    live.log.wait_for(TimedOut(Timeout::Idle));
}

#[test]
fn a_heartbeat_is_due_when_nothing_has_been_written_whatever_is_read() {
    let beat = |ch: &mut netloop::Channel, seen: &Seen| match seen {
        TimedOut(Timeout::WriteIdle) => ch.write(b"."),
        _ => Ok(()),
    };
    let (mut test, id, _) = simulate(defaults().write_idle_timeout(secs(10)), Raw, beat);
    for _ in 0..25 {
        test.feed(id, b"chatter");
        test.advance(secs(1));
    }
    act(&mut test, id, |ch| ch.write(b"news").unwrap());
    test.advance(secs(9));
    assert_eq!(test.output(id), b"..news");
    // Heartbeats must not pile up behind one that the peer does not take.
    test.set_window(id, 0);
    test.advance(secs(100));
    assert_eq!(act(&mut test, id, |ch| ch.queued_output()), 1);
}
