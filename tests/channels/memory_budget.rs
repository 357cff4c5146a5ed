//! Who pays when a group's memory runs out.

use std::io::Write;
use std::net::TcpStream;

use netloop::codec::{LengthField, Raw};
use netloop::{Client, Error, EventLoopGroup, LoopHandle, LoopOptions};
use socket2::SockRef;

use crate::probe::*;

const MIB: usize = 1 << 20;
const BUDGET: usize = 16 * MIB;

fn group() -> EventLoopGroup {
    let options = LoopOptions::new().memory_budget(BUDGET);
    EventLoopGroup::builder().threads(2).options(options).build().unwrap()
}

fn open_on(event_loop: &LoopHandle, script: impl Script) -> (TcpStream, Log) {
    let ((ours, peer), log) = (tcp_pair(), Log::default());
    SockRef::from(&ours).set_send_buffer_size(16 << 10).unwrap();
    let probe = log.probe(script);
    resolve(Client::new(event_loop).register(ours, || (LengthField::default(), probe))).unwrap();
    (peer, log)
}

fn frame(len: usize) -> Vec<u8> {
    [&(len as u32).to_be_bytes()[..], &pattern(len)].concat()
}

/// Has a new channel hold all but the last byte of a frame.
fn hold_input(event_loop: &LoopHandle, len: usize) -> (TcpStream, Log) {
    let (mut peer, log) = open_on(event_loop, passive);
    _ = peer.write_all(&frame(len)[..len + 3]);
    assert_goes_quiet(event_loop);
    (peer, log)
}

fn is_shed(log: &Log) -> bool {
    matches!(log.all().last(), Some(Closed(Own(Error::OverBudget { limit: BUDGET, .. }))))
}

fn held(group: &EventLoopGroup) -> usize {
    group.loops().iter().map(|each| each.snapshot().held_memory).sum()
}

#[test]
fn the_oldest_large_holders_are_cut_even_on_an_idle_loop_and_a_small_one_is_not() {
    let group = group();
    let (mut small, small_log) = hold_input(&group[0], 20_000);
    let old: Vec<_> = (0..6).map(|_| hold_input(&group[0], 2 * MIB)).collect();
    assert!(!old.iter().any(|(_, log)| is_shed(log)) && held(&group) > 12 * MIB);

    let (honest, _) = open_on(&group[1], echo);
    assert_echoes(&honest, &frame(2 * MIB));
    wait_until("the oldest is cut", || is_shed(&old[0].1));
    read_to_reset(&old[0].0);
    assert!(!is_shed(&old[5].1) && held(&group) <= BUDGET);
    let cut = old.iter().filter(|(_, log)| is_shed(log)).count() as u64;
    assert_eq!([0, 1].map(|index| group[index].snapshot().shed_for_memory), [cut, 0]);

    small.write_all(&frame(20_000)[20_003..]).unwrap();
    small_log.wait_for(message(pattern(20_000)));
    drop(old);
    wait_until("nothing is held", || held(&group) == 0);
}

#[test]
fn peers_that_never_read_are_cut_and_an_older_one_that_reads_is_not() {
    let group = group();
    let reply = |ch: &mut netloop::Channel, seen: &Seen| match seen {
        Open => ch.write(&pattern(2 * MIB)),
        _ => Ok(()),
    };
    let (reader, _) = open_on(&group[0], reply);
    let (mut deaf, mut read) = (Vec::new(), Vec::new());
    for index in 0..16 {
        read.extend(read_exactly(&reader, 2 * MIB / 16));
        deaf.push(open_on(&group[index % 2], reply));
        std::thread::sleep(ms(20));
    }
    assert!(read == frame(2 * MIB)[..2 * MIB]);
    wait_until("half are cut", || deaf.iter().filter(|(_, log)| is_shed(log)).count() >= 8);
    assert!(is_shed(&deaf[0].1) && !is_shed(&deaf[15].1));
}

#[test]
fn a_stuck_loop_that_holds_the_budget_does_not_starve_its_sibling() {
    let group = group();
    let holders: Vec<_> = (0..6).map(|_| hold_input(&group[0], 2 * MIB)).collect();
    let stalled = stall(&group[0]);
    let (honest, _) = open_on(&group[1], echo);
    (0..5).for_each(|_| assert_echoes(&honest, &frame(2 * MIB)));
    drop(stalled);
    wait_until("the loop catches up", || is_shed(&holders[0].1));
}

#[test]
fn a_peer_that_waits_for_its_busy_loop_is_not_taken_for_stalled() {
    let group = group();
    let (mut honest, log) = open_on(&group[0], passive);
    SockRef::from(&honest).set_send_buffer_size(LARGE_BUFFER).unwrap();
    honest.write_all(&frame(2 * MIB)[..MIB + MIB / 2]).unwrap();
    assert_goes_quiet(&group[0]);
    let stalled = stall(&group[0]);
    honest.write_all(&frame(2 * MIB)[MIB + MIB / 2..][..200_000]).unwrap();
    let holders: Vec<_> = (0..8).map(|_| hold_input(&group[1], 2 * MIB)).collect();
    drop(stalled);
    assert_goes_quiet(&group[0]);
    honest.write_all(&frame(2 * MIB)[MIB + MIB / 2 + 200_000..]).unwrap();
    log.wait_for(message(pattern(2 * MIB)));
    assert!(is_shed(&holders[0].1));
}

#[test]
fn one_callback_cannot_write_past_the_budget() {
    let group = group();
    let (tell, ids) = std::sync::mpsc::channel();
    let tell_id = move |ch: &mut netloop::Channel, seen: &Seen| {
        _ = matches!(seen, Open).then(|| tell.send(ch.id()));
        Ok(())
    };
    let deaf: Vec<_> = (0..30).map(|_| open_on(&group[0], tell_id.clone())).collect();
    let ids: Vec<_> = ids.iter().take(deaf.len()).collect();
    let queued = group[0].submit(move |cx, _| {
        ids.iter().for_each(|&id| cx.channel(id).unwrap().write(&[0; 2 * MIB]).unwrap());
        ids.iter().filter_map(|&id| Some(cx.channel(id).ok()?.queued_output())).sum::<usize>()
    });
    assert!((BUDGET / 2..=BUDGET).contains(&resolve(queued).unwrap()));
}

#[test]
fn a_channel_takes_its_charge_to_another_loop() {
    let group = group();
    let target = group[1].clone();
    let (mut peer, log) =
        open_on(&group[0], move |ch: &mut netloop::Channel, seen: &Seen| match seen {
            Message(_) => ch
                .write(&[0; MIB])
                .and_then(|()| ch.move_to(&target, &Log::default().probe::<LengthField>(passive))),
            _ => Ok(()),
        });
    peer.write_all(&frame(1)).unwrap();
    log.wait_for(Moved);
    let held = || [0, 1].map(|index| group[index].snapshot().held_memory);
    wait_until("the charge has moved", || matches!(held(), [0, 500_000..=BUDGET]));
    read_exactly(&peer, MIB + 4);
    wait_until("it is released", || held() == [0, 0]);
}

#[test]
fn handles_of_a_stuck_loop_are_refused_at_half_the_budget_and_lose_nothing() {
    let group = group();
    let open = |_| {
        let ((ours, peer), probe) = (tcp_pair(), Log::default().probe(passive));
        (resolve(Client::new(&group[0]).register(ours, || (Raw, probe))).unwrap(), peer)
    };
    let (channels, stalled) = ((0..4).map(open).collect::<Vec<_>>(), stall(&group[0]));
    let fill = |handle: &netloop::ChannelHandle| {
        (0..).take_while(|_| handle.write(vec![1; 10_000]).is_ok()).count() * 10_000
    };
    let accepted: Vec<usize> = channels.iter().map(|(handle, _)| fill(handle)).collect();
    assert!(accepted.iter().all(|&it| it > 60_000), "{accepted:?}");
    assert!((7 * MIB..9 * MIB).contains(&accepted.iter().sum()), "{accepted:?}");
    (0..10_000).for_each(|_| channels[1].0.close());
    drop(stalled);
    for ((_, peer), len) in channels.iter().zip(accepted) {
        read_exactly(peer, len);
    }
    assert!(fill(&channels[3].0) > MIB);
}

#[test]
fn one_large_message_does_not_make_a_handle_refuse_small_ones() {
    struct Owned;
    impl netloop::Codec for Owned {
        type In<'a> = ();
        type Out = Vec<u8>;
        fn decode(&mut self, _: &mut netloop::Input<'_>) -> std::io::Result<Option<()>> {
            Ok(None)
        }
        fn encode(
            &mut self,
            bytes: &Vec<u8>,
            output: &mut netloop::Output<'_>,
        ) -> std::io::Result<()> {
            output.write_all(bytes)
        }
    }
    impl netloop::Handler for Owned {
        type Codec = Owned;
        fn on_read(
            &mut self,
            _: &mut netloop::Channel<Vec<u8>>,
            _: &mut (),
            (): (),
        ) -> std::io::Result<()> {
            Ok(())
        }
    }
    let (group, (ours, peer)) = (group(), tcp_pair());
    let handle = resolve(Client::new(&group[0]).register(ours, || (Owned, Owned))).unwrap();
    handle.write(vec![0; 4 * MIB]).unwrap();
    read_exactly(&peer, 4 * MIB);
    let _stalled = stall(&group[0]);
    assert!((0..200).all(|_| handle.write(vec![0; 10]).is_ok()));
}

#[test]
fn what_a_layer_holds_is_charged_and_released_even_if_on_close_panics() {
    struct Hoard;
    impl netloop::Layer for Hoard {
        fn decode(
            &mut self,
            _: &[u8],
            _: &mut Vec<u8>,
            _: &mut netloop::Output<'_>,
        ) -> std::io::Result<()> {
            Ok(())
        }
        fn encode(&mut self, plain: &[u8], wire: &mut netloop::Output<'_>) -> std::io::Result<()> {
            wire.write_all(plain)
        }
        fn input_memory(&self) -> usize {
            MIB
        }
    }
    impl netloop::Handler for Hoard {
        type Codec = Raw;
        fn on_read(
            &mut self,
            _: &mut netloop::Channel,
            _: &mut (),
            _: &[u8],
        ) -> std::io::Result<()> {
            Ok(())
        }
        fn on_close(&mut self, _: &mut netloop::Channel, _: &mut (), _: netloop::CloseReason) {
            panic!("boom");
        }
    }
    let (group, (ours, mut peer)) = (group(), tcp_pair());
    let client = Client::new(&group[0]).options(defaults().layer(|| Ok(Hoard)));
    resolve(client.register(ours, || (Raw, Hoard))).unwrap();
    peer.write_all(b"x").unwrap();
    wait_until("it is charged", || held(&group) == MIB);
    reset(peer);
    wait_until("it is released", || group[0].snapshot().panics == 1 && held(&group) == 0);
    assert_goes_quiet(&group[0]);
    assert_eq!(held(&group), 0);
}

#[test]
fn a_budget_of_nothing_is_refused() {
    let error =
        netloop::EventLoop::with_options((), LoopOptions::new().memory_budget(0)).unwrap_err();
    assert!(error.to_string().contains("memory_budget"), "{error}");
}
