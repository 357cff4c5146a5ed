//! A channel and other threads: handles, offloaded jobs, tasks for other loops, and moves.

use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use netloop::codec::{FixedLength, Lines, Raw};
use netloop::{Channel, Client, Error, Handler, LoopHandle, TestLoop};

use crate::probe::*;

#[test]
fn writes_through_handles_keep_each_threads_order_and_come_before_the_close() {
    let (live, peer) = Live::tcp(defaults().water_marks(100, 1000).max_output(4000), passive);
    let reader = thread::spawn(|| read_to_end(peer));
    thread::scope(|scope| {
        for writer in 0..4 {
            let handle = live.handle.clone();
            scope.spawn(move || {
                for [high, low] in (0..2000).map(u16::to_be_bytes) {
                    while handle.write([writer, high, low]).is_err() {
                        resolve(handle.writable()).unwrap();
                    }
                }
            });
        }
    });
    live.handle.close();
    let wire = reader.join().unwrap();
    for writer in 0..4 {
        let own = wire.chunks(3).filter(|record| record[0] == writer);
        assert!(own.map(|record| u16::from_be_bytes([record[1], record[2]])).eq(0..2000));
    }
    resolve(live.handle.closed()).unwrap();
    assert_eq!(live.log.closed(), Finished);
}

#[test]
fn the_loops_writes_go_ahead_of_waiting_ones_and_its_close_behind_them() {
    let (mut test, id, _) = simulate(defaults(), Raw, passive);
    act(&mut test, id, |ch| {
        let handle = ch.channel_handle();
        handle.write(*b"2").unwrap();
        ch.write(b"1").unwrap();
        ch.close();
        assert_eq!(handle.write(*b"3").unwrap_err().item, *b"3");
    });
    assert_eq!(test.output(id), b"12");
}

#[test]
fn a_handle_is_held_to_the_cap_and_told_when_there_is_room() {
    let (mut test, id, log) =
        simulate(defaults().water_marks(0, 100).max_output(5000), Raw, passive);
    test.set_window(id, 0);
    let handle = act(&mut test, id, |ch| ch.channel_handle());
    let accepted = (0..99).take_while(|_| handle.write(vec![0; 1000]).is_ok()).count();
    assert!(accepted == 5 && !handle.is_writable());
    let room = handle.writable();
    test.run();
    assert!(!room.is_resolved() && !handle.is_writable());
    test.set_window(id, usize::MAX);
    assert!(room.is_resolved() && handle.is_writable());
    assert_eq!((test.output(id).len(), log.events().pop()), (5000, Some(Writable(true))));
}

#[test]
fn a_message_that_the_loop_cannot_write_ends_the_stream_with_no_gap() {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), passive);
    let handle = act(&mut test, id, |ch| ch.channel_handle());
    ["a", "b\nb", "c"].into_iter().for_each(|line| handle.write(line.as_bytes()).unwrap());
    test.end_input(id);
    assert_eq!((test.output(id), log.closed()), (b"a\n".to_vec(), Io(ErrorKind::InvalidInput)));
}

#[test]
fn a_waiting_write_does_not_change_why_the_channel_ended() {
    let (mut test, id, log) = simulate(defaults(), Raw, passive);
    act(&mut test, id, |ch| {
        ch.channel_handle().write(*b"dropped").unwrap();
        ch.abort();
    });
    assert_eq!(log.closed(), Aborted);
}

#[test]
fn a_handle_of_a_closed_channel_hands_everything_back() {
    let (live, peer) = Live::tcp(defaults(), passive);
    live.handle.notify(7_u32).unwrap();
    live.log.wait_for(User(7));
    live.handle.write(vec![0; 32 * MIB]).unwrap();
    let room = live.handle.writable();
    reset(peer);
    assert_eq!(refusal(resolve(room)), Own(Error::Closed));
    resolve(live.handle.closed()).unwrap();
    assert_eq!(why(&live.handle.write(*b"a").unwrap_err().error), Own(Error::Closed));
    assert_eq!(live.handle.notify(8_u32).unwrap_err().item, 8);
    assert!(live.handle.location().is_none());
}

#[test]
fn offloaded_replies_keep_their_order_and_come_before_the_end_of_input() {
    let (mut test, id, log) =
        simulate(defaults(), Lines::default(), |ch, seen| match seen.clone() {
            Message(line) if line[0] == b'!' => ch.offload_in_order(
                move || line.repeat(2),
                |_: &mut Probe<Lines>, ch, _, doubled| ch.write(&doubled),
            ),
            _ => echo(ch, seen),
        });
    act(&mut test, id, |ch| ch.pause());
    test.feed(id, b"!a\nb\n!c\n!d\n");
    test.end_input(id);
    act(&mut test, id, |ch| ch.resume());
    assert_eq!((test.output(id), log.closed()), (b"!a!a\nb\n!c!c\n!d!d\n".to_vec(), Finished));
}

#[test]
fn a_second_job_is_refused_and_a_closed_channel_is_not_called_back() {
    let (mut test, id, log) = simulate(defaults(), Raw, passive);
    act(&mut test, id, |ch| {
        let mut offload = || ch.offload_in_order(|| (), |_: &mut Probe<Raw>, _, _, ()| panic!());
        assert_eq!(refusal(offload().and(offload())), Io(ErrorKind::InvalidInput));
        ch.abort();
    });
    assert_eq!(log.events(), [Open, Closed(Aborted)]);
}

#[test]
fn tasks_for_a_loop_that_is_behind_hold_their_channel_and_keep_their_order() {
    static DONE: AtomicUsize = AtomicUsize::new(0);
    let (other, (release, gate)) = (group_of(1), mpsc::channel::<()>());
    let target = other.loops()[0].clone();
    let (is_blocked, blocked) = mpsc::channel();
    target.execute(move |_, _| is_blocked.send(()).map_or((), |()| _ = gate.recv())).unwrap();
    blocked.recv_timeout(PATIENCE).unwrap();
    let mut sent = 0..;
    let (mut test, id, log) = simulate(defaults(), FixedLength::new(1), move |ch, seen| {
        if let Message(_) = seen {
            let index = sent.next().unwrap();
            ch.execute_on(&target, move |_, _| {
                _ = DONE.compare_exchange(index, index + 1, Ordering::SeqCst, Ordering::SeqCst)
            })?;
        }
        Ok(())
    });
    test.feed(id, &[0; 5000]);
    let delivered = log.messages().len();
    drop(release);
    assert_eq!(delivered, 4097);
    wait_until("all have run, in order", || test.run() && DONE.load(Ordering::SeqCst) == 5000);
}

#[test]
fn large_messages_for_a_loop_that_is_behind_hold_their_channel_sooner() {
    let other = group_of(1);
    let (target, _stalled) = (other[0].clone(), crate::common::stall(&other[0]));
    let (mut test, id, log) = simulate(defaults(), FixedLength::new(MIB / 2), move |ch, seen| {
        if let Message(_) = seen {
            ch.execute_on(&target, |_, _| ())?;
        }
        Ok(())
    });
    test.feed(id, &vec![0; 8 * MIB]);
    assert_eq!(log.messages().len(), 9);
}

#[test]
fn handles_are_equal_if_they_are_of_one_channel() {
    let mut test = netloop::TestLoop::new(());
    let ids = [(); 2].map(|()| test.open(netloop::codec::Raw, crate::common::Echo));
    let handles =
        [0, 0, 1].map(|index| test.with(|cx, _| cx.channel(ids[index]).unwrap().channel_handle()));
    assert!(handles[0] == handles[1] && handles[0] != handles[2]);
}

/// Answers each line with the index of its loop, and then moves to the next.
struct Nomad(Vec<LoopHandle>, Log);

impl Handler for Nomad {
    type Codec = Lines;

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), line: &[u8]) -> io::Result<()> {
        let here = ch.loop_handle().index();
        ch.write(&[line, b"@", here.to_string().as_bytes()].concat())?;
        ch.move_to(&self.0[(here + 1) % self.0.len()], self)
    }

    fn on_moved(&mut self, _: &mut Channel, _: &mut ()) -> io::Result<()> {
        self.1.push(Moved);
        Ok(())
    }

    fn on_timer(&mut self, _: &mut Channel, _: &mut ()) -> io::Result<()> {
        self.1.push(Timer);
        Ok(())
    }

    fn on_close(&mut self, _: &mut Channel, _: &mut (), reason: netloop::CloseReason) {
        self.1.close_with(reason);
    }
}

fn nomad(loops: &[LoopHandle]) -> (netloop::ChannelHandle, Log, std::net::TcpStream) {
    let ((ours, peer), log) = (tcp_pair(), Log::default());
    let nomad = Nomad(loops.to_vec(), log.clone());
    (
        resolve(Client::new(&loops[0]).register(ours, || (Lines::default(), nomad))).unwrap(),
        log,
        peer,
    )
}

#[test]
fn a_channel_moves_with_its_undecoded_input_and_leaves_nothing_behind() {
    let group = group_of(2);
    let (_, log, mut peer) = nomad(group.loops());
    peer.write_all((0..200).map(|n| format!("{n}\n")).collect::<String>().as_bytes()).unwrap();
    peer.shutdown(std::net::Shutdown::Write).unwrap();
    let expected: String = (0..200).map(|n| format!("{n}@{}\n", n % 2)).collect();
    assert_eq!(read_to_end(peer), expected.as_bytes());
    assert_eq!((log.closed(), log.count(&Moved)), (Finished, 200));
    let is_clean =
        |it: &LoopHandle| (it.snapshot().channels, it.snapshot().queued_output) == (0, 0);
    wait_until("both loops are empty", || group.loops().iter().all(is_clean));
}

#[test]
fn queued_output_the_timer_and_handles_follow_a_move() {
    let group = group_of(2);
    let ((handle, log, peer), target) = (nomad(group.loops()), group.loops()[1].clone());
    let (home, old_id) = handle.location().unwrap();
    on_loop(&handle, move |ch| {
        write_shared(ch, pattern(12 * MIB)).unwrap();
        ch.set_timer(ms(20));
        ch.move_to(&target, &Nomad(Vec::new(), Log::default())).unwrap();
    });
    handle.write(*b"after").unwrap();
    log.wait_for(Moved);
    log.wait_for(Timer);
    assert!(read_exactly(&peer, 12 * MIB + 6) == [&pattern(12 * MIB)[..], b"after\n"].concat());
    assert_eq!(handle.location().unwrap().0.index(), 1);
    assert!(resolve(home.submit(move |cx, _| cx.channel(old_id).is_err())).unwrap());
}

#[test]
fn writes_through_a_handle_keep_their_order_across_many_moves() {
    let group = group_of(2);
    let (handle, log, mut peer) = nomad(group.loops());
    peer.write_all(&b"\n".repeat(300)).unwrap();
    (0..5000).for_each(|n| handle.write(n.to_string().into_bytes()).unwrap());
    handle.close();
    let wire = String::from_utf8(read_to_end(peer)).unwrap();
    assert!(wire.lines().filter_map(|line| line.parse::<u32>().ok()).eq(0..5000));
    assert_eq!(log.closed(), Finished);
}

#[test]
fn a_move_to_a_loop_that_has_shut_down_leaves_the_channel_where_it_was() {
    let group = group_of(2);
    resolve(group.loops()[1].shutdown_now()).unwrap();
    let (_, _, mut peer) = nomad(group.loops());
    peer.write_all(b"a\nb\n").unwrap();
    assert_eq!(read_exactly(peer, 8), b"a@0\nb@0\n");
}

#[test]
fn a_move_with_another_handlers_type_fails_the_channel() {
    let mut test = TestLoop::new(());
    let (id, log) = open(&mut test, defaults(), Raw, passive);
    act(&mut test, id, |ch| ch.move_to(&ch.loop_handle().clone(), &Echo).unwrap());
    test.end_input(id);
    assert_eq!(log.closed(), Io(ErrorKind::InvalidInput));
}

#[test]
fn a_stream_of_events_from_tasks_cannot_put_a_move_off() {
    /// The state is how many events were sent, and how many had been when the move ended.
    type Counts = (u32, Option<u32>);
    struct Mover;

    impl netloop::Handler<Counts> for Mover {
        type Codec = netloop::codec::Raw;

        fn on_read(
            &mut self,
            ch: &mut netloop::Channel<[u8], Counts>,
            _: &mut Counts,
            _: &[u8],
        ) -> std::io::Result<()> {
            let (id, target) = (ch.id(), ch.loop_handle().clone());
            ch.move_to(&target, self)?;
            Ok(ch.execute(move |cx, counts| pester(cx, counts, id))?)
        }

        fn on_moved(
            &mut self,
            _: &mut netloop::Channel<[u8], Counts>,
            counts: &mut Counts,
        ) -> std::io::Result<()> {
            counts.1 = Some(counts.0);
            Ok(())
        }
    }

    fn pester(cx: &mut netloop::Context<Counts>, counts: &mut Counts, id: netloop::ChannelId) {
        if let (Ok(mut ch), ..100) = (cx.channel(id), counts.0) {
            counts.0 += 1;
            ch.notify(());
            cx.execute(move |cx, counts| pester(cx, counts, id)).unwrap();
        }
    }

    let mut test = netloop::TestLoop::new(Counts::default());
    let id = test.open(netloop::codec::Raw, Mover);
    test.feed(id, b"go");
    assert_eq!(test.state().1, Some(1));
}

#[test]
fn tasks_for_a_stuck_loop_are_refused_at_a_million() {
    let (mut test, id, _) = simulate(defaults(), netloop::codec::Raw, passive);
    let group = group_of(1);
    let _stalled = stall(&group[0]);
    let accepted = act(&mut test, id, |ch| {
        (0..2 << 20).take_while(|_| ch.execute_on(&group[0], |_, _| ()).is_ok()).count()
    });
    assert!((500_000..=1 << 20).contains(&accepted), "{accepted}");
}
