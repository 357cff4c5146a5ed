//! Rate limits. Their accuracy is checked on the manual clock; on real sockets, only that nothing is early.

use std::io::{ErrorKind, Write};
use std::thread;
use std::time::{Duration, Instant};

use netloop::codec::Raw;
use netloop::{Channel, ChannelId, Client, RateLimit, Server, TestLoop, Timeout};

use crate::probe::*;

/// Within 1%, and the burst that a rest allows.
#[track_caller]
fn assert_near(moved: u64, rate: u64, time: Duration) {
    let expected = rate as f64 * time.as_secs_f64();
    let range = 0.99 * expected..=1.01 * expected + 0.02 * rate as f64;
    assert!(range.contains(&(moved as f64)), "{moved} bytes in {time:?} at {rate}");
}

fn sent(test: &mut TestLoop, id: ChannelId) -> u64 {
    act(test, id, |ch| ch.bytes_sent())
}

#[test]
fn a_slow_limit_and_a_fast_one_are_accurate_each_way() {
    for (rate, time) in
        [(10, secs(100)), (8000, secs(10)), (1_234_567, secs(2)), (100_000_000, ms(200))]
    {
        let options = defaults().read_rate(RateLimit::each(rate)).write_rate(RateLimit::each(rate));
        let (mut test, id, log) = simulate(options, Raw, passive);
        let bytes = pattern((1.5 * rate as f64 * time.as_secs_f64()) as usize);
        test.feed(id, &bytes);
        act(&mut test, id, |ch| ch.write(&bytes).unwrap());
        test.advance(time);
        assert_near(act(&mut test, id, |ch| ch.bytes_received()), rate, time);
        assert_near(sent(&mut test, id), rate, time);
        test.advance(time);
        assert!(test.output(id) == bytes && log.messages().concat() == bytes);
    }
}

#[test]
fn channels_take_turns_at_a_shared_limit_and_a_quiet_one_costs_its_bytes() {
    let (options, mut test) =
        (defaults().write_rate(RateLimit::shared(1_000_000)), TestLoop::new(()));
    let ids = [(); 21].map(|()| open(&mut test, options.clone(), Raw, passive).0);
    ids[1..].iter().for_each(|&id| act(&mut test, id, |ch| ch.write(&pattern(MIB)).unwrap()));
    for _ in 0..20 {
        act(&mut test, ids[0], |ch| ch.write(b"ping").unwrap());
        test.advance(ms(250));
        assert_eq!(test.output(ids[0]), b"ping");
    }
    let shares = ids[1..].iter().map(|&id| sent(&mut test, id)).collect::<Vec<_>>();
    assert_near(shares.iter().sum(), 1_000_000, secs(5));
    assert!(shares.iter().all(|share| (225_000..275_000).contains(share)), "{shares:?}");
}

#[test]
fn short_connections_cannot_slip_past_a_shared_limit() {
    let (options, mut test) =
        (defaults().write_rate(RateLimit::shared(100_000)), TestLoop::new(()));
    let ids = [(); 500].map(|()| open(&mut test, options.clone(), Raw, passive).0);
    ids.iter().for_each(|&id| act(&mut test, id, |ch| ch.write(&[0; 500]).unwrap()));
    test.advance(secs(1));
    assert_near(ids.iter().map(|&id| sent(&mut test, id)).sum(), 100_000, secs(1));
}

#[test]
fn the_stricter_of_two_limits_holds_and_a_change_takes_effect_at_once() {
    let options = defaults().write_rate(RateLimit::shared(50_000).and_each(10_000));
    let (mut test, id, _) = simulate(options, Raw, passive);
    act(&mut test, id, |ch| ch.write(&pattern(MIB)).unwrap());
    for _ in 0..100 {
        // That is no new limit, and brings no new burst.
        act(&mut test, id, |ch| ch.set_options(ch.options().linger(secs(9))).unwrap());
        test.advance(ms(10));
    }
    assert_near(sent(&mut test, id), 10_000, secs(1));
    let zero = act(&mut test, id, |ch| ch.set_options(defaults().read_rate(RateLimit::each(0))));
    assert_eq!(refusal(zero), Io(ErrorKind::InvalidInput));
    act(&mut test, id, |ch| ch.set_options(defaults()).unwrap());
    assert_eq!(sent(&mut test, id), MIB as u64);
}

#[test]
fn no_timeout_blames_the_peer_for_our_own_limit() {
    let slow = defaults().read_rate(RateLimit::each(1)).write_rate(RateLimit::each(1));
    let options =
        slow.read_timeout(ms(300)).write_timeout(ms(300)).idle_timeout(ms(300)).linger(ms(300));
    let (mut test, id, log) = simulate(options, Raw, echo);
    test.feed(id, b"slowly");
    test.end_input(id);
    test.advance(secs(10));
    assert_eq!((test.output(id), log.closed()), (b"slowly".into(), Finished));
    assert!(
        !log.all()
            .iter()
            .any(|seen| matches!(seen, TimedOut(Timeout::Read | Timeout::Write | Timeout::Idle)))
    );
}

#[test]
fn a_drain_delivers_what_a_limit_had_kept_waiting() {
    let (mut test, id, log) = simulate(defaults().read_rate(RateLimit::each(1000)), Raw, echo);
    test.feed(id, &[7; 3000]);
    let report = shut_down(&mut test);
    test.advance(secs(10));
    assert_eq!(
        (test.output(id).len(), log.closed(), drained_and_cut(resolve(report))),
        (3000, Finished, (1, 0))
    );
}

/// At this rate, the bytes take a quarter of a second.
const RATE: u64 = 8 << 20;
const LEN: usize = 2 * MIB;

#[track_caller]
fn assert_is_not_early(transfer: impl FnOnce()) {
    let began = Instant::now();
    transfer();
    assert!(began.elapsed() >= ms(220), "it took {:?}", began.elapsed());
}

#[test]
fn large_writes_shared_buffers_and_files_obey() {
    let writes: [Action; 3] = [
        |ch| ch.write_and_flush(&pattern(LEN)).unwrap(),
        |ch| write_shared(ch, pattern(LEN)).unwrap(),
        |ch| write_file(ch, &file_of(&pattern(LEN)), 0..LEN).unwrap(),
    ];
    for write in writes {
        let (live, peer) = Live::tcp(defaults().write_rate(RateLimit::each(RATE)), passive);
        assert_is_not_early(|| {
            live.act(write);
            assert!(read_exactly(peer, LEN) == pattern(LEN));
        });
    }
}

#[test]
fn a_relay_obeys_the_limit_of_either_side() {
    let limited =
        [defaults().read_rate(RateLimit::each(RATE)), defaults().write_rate(RateLimit::each(RATE))];
    for options in [[limited[0].clone(), defaults()], [defaults(), limited[1].clone()]] {
        let (group, (near, mut sender), (far, receiver)) = (group_of(1), tcp_pair(), tcp_pair());
        let relay = group.submit(move |cx, _| {
            let near = cx.register_with(near, &options[0], Raw, Echo)?;
            let far = cx.register_with(far, &options[1], Raw, Echo)?;
            cx.relay(near, far)
        });
        resolve(relay).unwrap().unwrap();
        assert_is_not_early(|| {
            let sending = thread::spawn(move || sender.write_all(&pattern(LEN)));
            assert!(read_to_end(receiver) == pattern(LEN));
            sending.join().unwrap().unwrap();
        });
    }
}

#[test]
fn a_shared_limit_holds_across_loops_and_across_a_move() {
    let (group, options) = (group_of(2), defaults().write_rate(RateLimit::shared(RATE)));
    let download = |ch: &mut Channel, seen: &Seen| {
        if *seen == Open { ch.write(&pattern(LEN / 4)) } else { Ok(()) }
    };
    let (listener, _) = serve(Server::new(&group).options(options.clone()), download);
    assert_is_not_early(|| {
        let clients = [(); 4].map(|()| connect(address_of(&listener)));
        clients
            .iter()
            .for_each(|client| assert!(read_exactly(client, LEN / 4) == pattern(LEN / 4)));
    });

    let (ours, theirs) = tcp_pair();
    let channel =
        resolve(Client::new(&group[0]).options(options).register(ours, || (Raw, Echo))).unwrap();
    assert_is_not_early(|| {
        let other = group[1].clone();
        on_loop(&channel, move |ch| ch.write(&pattern(LEN)).and(ch.move_to(&other, &Echo)))
            .unwrap();
        assert!(read_exactly(theirs, LEN) == pattern(LEN));
    });
}
