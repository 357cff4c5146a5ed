//! Selectors and strategies from outside the crate, and rebuilding.

use std::cell::Cell;
use std::io::{self, Write};
use std::net::UdpSocket;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Waker;

use netloop::{
    DatagramHandler, DatagramSocket, EventLoop, Interest, LoopOptions, Next, Packet, ReadyKeys,
    Select, SelectStrategy, Selector, Server, SystemSelector, Trigger, Wait,
};

use crate::common::*;
use crate::descriptors::pair;
use crate::one_loop;

type Fault = fn(Wait) -> Option<io::Result<()>>;

/// The system's selector, except that each wait may be replaced by `fault`'s answer.
struct Faulty {
    inner: SystemSelector,
    fault: Fault,
}

impl Selector for Faulty {
    fn register(
        &mut self,
        fd: BorrowedFd<'_>,
        token: u64,
        interest: Interest,
        trigger: Trigger,
    ) -> io::Result<()> {
        self.inner.register(fd, token, interest, trigger)
    }

    fn reregister(
        &mut self,
        fd: BorrowedFd<'_>,
        token: u64,
        interest: Interest,
        trigger: Trigger,
    ) -> io::Result<()> {
        self.inner.reregister(fd, token, interest, trigger)
    }

    fn deregister(&mut self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.inner.deregister(fd)
    }

    fn wait(&mut self, keys: &mut ReadyKeys, wait: Wait) -> io::Result<()> {
        (self.fault)(wait).unwrap_or_else(|| self.inner.wait(keys, wait))
    }

    fn waker(&self) -> Waker {
        self.inner.waker()
    }
}

/// Options under which the first `count` selectors have `fault`.
fn faulty(count: usize, fault: Fault) -> LoopOptions {
    let opened = AtomicUsize::new(0);
    LoopOptions::new().selector(move || {
        let fault = if opened.fetch_add(1, SeqCst) < count { fault } else { |_| None };
        Ok(Faulty { inner: SystemSelector::new()?, fault })
    })
}

#[test]
fn traffic_timers_and_wake_ups_survive_a_rebuild() {
    let group = group_of(1);
    let address = serve_echo(Server::new(&group));
    let client = connect(address);
    for round in 1..=5 {
        let timer = group.schedule(ms(10), |_, _| ());
        resolve(group[0].rebuild_selector()).unwrap();
        resolve(timer.into_promise()).unwrap();
        assert_echoes(&client, b"old");
        assert_echoes(connect(address), b"new");
        assert_eq!(
            resolve(group.submit(|cx, _| cx.loop_handle().snapshot().rebuilds)).unwrap(),
            round
        );
    }
    assert_goes_quiet(&group[0]);
}

#[test]
fn a_fired_one_shot_stays_disarmed_across_a_rebuild() {
    let (mut event_loop, (ours, mut theirs)) = (unsliced_loop(0), pair());
    let count = |_: &_, _, _: &mut _, calls: &mut u32| {
        *calls += 1;
        Ok(Next::Keep)
    };
    let id = event_loop.watch(ours, Interest::READ, Trigger::OneShot, count).unwrap();
    theirs.write_all(b"x").unwrap();
    _ = event_loop.loop_handle().rebuild_selector();
    poll_turns(&mut event_loop, 4);
    assert_eq!((*event_loop.state(), event_loop.loop_handle().snapshot().rebuilds), (1, 1));
    event_loop.set_interest(id, Interest::READ).unwrap();
    poll_turns(&mut event_loop, 4);
    assert_eq!(*event_loop.state(), 2);
}

#[test]
fn a_failed_rebuild_keeps_the_old_selector() {
    let opened = AtomicUsize::new(0);
    let group =
        one_loop::<()>(LoopOptions::new().selector(move || match opened.fetch_add(1, SeqCst) {
            0 => SystemSelector::new(),
            _ => Err(io::Error::other("only one")),
        }));
    let client = connect(serve_echo(Server::new(&group)));
    assert!(resolve(group[0].rebuild_selector()).unwrap_err().to_string().contains("only one"));
    assert_echoes(client, b"hello");
}

#[test]
fn a_selector_that_keeps_returning_empty_or_fails_is_replaced_and_logged() {
    in_own_process(|| {
        logged();
        for fault in [|_| Some(Ok(())), |_| Some(Err(io::Error::other("broken")))] {
            let group = one_loop(faulty(1, fault));
            assert_echoes(connect(serve_echo(Server::new(&group))), b"hello");
            assert_goes_quiet(&group[0]);
            assert_eq!(group[0].snapshot().rebuilds, 1);
        }
        let warnings: Vec<_> =
            logged().into_iter().filter(|line| line.contains("rebuilding")).collect();
        assert!(matches!(&warnings[..], [a, b] if a.contains("512 waits") && b.contains("broken")));
    });
}

#[test]
fn rebuilding_is_rate_limited_and_the_loop_rests_meanwhile() {
    let group = one_loop(faulty(usize::MAX, |_| Some(Ok(()))).rebuild_threshold(4));
    let start = std::time::Instant::now();
    resolve(group.schedule(ms(200), |_, _| ()).into_promise()).unwrap();
    let (snapshot, elapsed) = (group[0].snapshot(), start.elapsed());
    assert!((1..=1 + elapsed.as_secs()).contains(&snapshot.rebuilds));
    assert!(u128::from(snapshot.turns) < elapsed.as_millis() + 100, "{snapshot:?}");
}

#[test]
fn a_selector_that_never_works_stops_the_group_with_its_error() {
    let group = one_loop(faulty(usize::MAX, |_| Some(Err(io::Error::other("hopeless")))));
    group[0].start().unwrap();
    assert_eq!(resolve(group[0].termination()).unwrap_err().to_string(), "hopeless");
    assert_eq!(group.await_termination(PATIENCE).unwrap_err().to_string(), "hopeless");
    assert_eq!(group.join().unwrap_err().to_string(), "hopeless");
}

#[test]
fn every_way_of_selecting_serves() {
    #[derive(Clone)]
    struct SkipsEveryOther(Arc<AtomicUsize>);
    impl SelectStrategy for SkipsEveryOther {
        fn select(&mut self, _: bool) -> Select {
            [Select::Skip, Select::Block][self.0.fetch_add(1, SeqCst) % 2]
        }
    }
    let asked = Arc::new(AtomicUsize::new(0));
    let built_in = [Select::Block, Select::BusyWait, Select::Poll];
    let built_in = built_in.map(|select| LoopOptions::new().select_strategy(select));
    let own = LoopOptions::new().select_strategy(SkipsEveryOther(Arc::clone(&asked)));
    for options in built_in.into_iter().chain([own]) {
        let group = one_loop::<()>(options);
        assert_echoes(connect(serve_echo(Server::new(&group))), b"hello");
        resolve(group.schedule(ms(1), |_, _| ()).into_promise()).unwrap();
    }
    assert!(asked.load(SeqCst) >= 4);
}

#[test]
fn a_crowd_on_one_datagram_socket_causes_no_spinning() {
    struct Count;

    impl DatagramHandler<usize> for Count {
        fn on_packet(
            &mut self,
            _: &mut DatagramSocket<usize>,
            count: &mut usize,
            _: Packet,
        ) -> io::Result<()> {
            *count += 1;
            Ok(())
        }
    }

    thread_local!(static POLLS: Cell<usize> = const { Cell::new(0) });
    let fault: Fault = |wait| {
        POLLS.set(POLLS.get() + usize::from(wait == Wait::Poll));
        None
    };
    let options = LoopOptions::new()
        .time_slice(ms(1000))
        .selector(move || Ok(Faulty { inner: SystemSelector::new()?, fault }));
    let mut event_loop = EventLoop::with_options(0, options).unwrap();
    let id = event_loop.bind_datagram("127.0.0.1:0", Count).unwrap();
    let address = event_loop.datagram(id).unwrap().local_address().unwrap().socket_addr().unwrap();
    let peers = [(); 20].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    poll_turns(&mut event_loop, 2);
    POLLS.set(0);
    for (sent, peer) in peers.iter().cycle().take(1000).enumerate() {
        peer.send_to(b"?", address).unwrap();
        while *event_loop.state() == sent {
            event_loop.turn(Some(PATIENCE)).unwrap();
        }
    }
    assert_eq!(POLLS.get(), 0);
}
