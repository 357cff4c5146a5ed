//! Exactly which calls the common paths make.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::sync::mpsc;
use std::thread::sleep;
use std::time::Duration;

use netloop::codec::FixedLength;
use netloop::{Bytes, Channel, DatagramHandler, DatagramSocket, Handler, Packet, Server};

use crate::common::{
    PATIENCE, address_of, assert_echoes, assert_goes_quiet, connect, ms, resolve, wait_until,
};
use crate::observer::{Observer, POLL};
use crate::rig::{ECHO, Reply, Rig};

const REQUESTS: usize = 100;
const HOUR: Duration = Duration::from_secs(3600);

fn wait_for_sleep(rig: &Rig) {
    wait_until("the loop blocks", || rig.observer.calls().last() == Some(&"epoll_wait"));
}

/// The loop's calls from one sleep, through `work`, up to and with its next sleep.
fn calls_for(rig: &Rig, work: impl FnOnce()) -> Vec<&'static str> {
    let settle = || {
        assert_goes_quiet(rig.group.next());
        wait_for_sleep(rig);
    };
    settle();
    let before = rig.observer.calls().len();
    work();
    settle();
    rig.observer.calls().split_off(before)
}

fn count(calls: &[&str], name: &str) -> usize {
    calls.iter().filter(|&&call| call == name).count()
}

fn without_waits(mut calls: Vec<&'static str>) -> Vec<&'static str> {
    calls.retain(|call| !call.starts_with("epoll_wait"));
    calls
}

/// A connection that has made one exchange of a byte for `reply_len`.
fn warm_connection(reply: Reply, reply_len: usize) -> (Rig, TcpStream) {
    let rig = Rig::new();
    let mut client = connect(rig.serve(reply));
    exchange(&mut client, reply_len);
    (rig, client)
}

fn exchange(mut client: impl Read + Write, reply_len: usize) {
    client.write_all(b"?").unwrap();
    client.read_exact(&mut vec![0; reply_len]).unwrap();
}

#[test]
fn an_idle_loop_makes_no_call() {
    let (rig, _client) = warm_connection(ECHO, 1);
    rig.on_loop(|cx| cx.schedule(HOUR, |_, _| ()));
    assert_eq!(calls_for(&rig, || sleep(ms(2500))), [""; 0]);
}

#[test]
fn a_sparse_request_costs_one_receive_one_send_and_one_wait() {
    let (rig, mut client) = warm_connection(ECHO, 1);
    let calls = calls_for(&rig, || {
        for _ in 0..REQUESTS {
            assert_echoes(&mut client, &[7; 64]);
            wait_for_sleep(&rig);
            sleep(ms(1));
        }
    });
    assert_eq!(calls, ["recvfrom", "sendto", "epoll_wait"].repeat(REQUESTS));
}

#[test]
fn a_steady_connection_costs_no_epoll_ctl_and_at_most_one_blocking_wait_per_request() {
    let (rig, mut client) = warm_connection(ECHO, 1);
    let calls =
        calls_for(&rig, || (0..REQUESTS).for_each(|_| assert_echoes(&mut client, &[7; 1024])));
    assert!(count(&calls, "epoll_wait") <= REQUESTS, "{calls:?}");
    assert_eq!(without_waits(calls), ["recvfrom", "sendto"].repeat(REQUESTS));
}

#[test]
fn a_lone_caller_costs_one_accept() {
    let rig = Rig::new();
    let (address, mut client) = (rig.serve(ECHO), None);
    let calls = calls_for(&rig, || exchange(client.insert(connect(address)), 1));
    assert_eq!(count(&calls, "accept4"), 1, "{calls:?}");
}

#[test]
fn putting_off_a_channel_timer_costs_no_call() {
    let reply: Reply = |ch, data| {
        ch.set_timer(HOUR);
        ch.write(data)
    };
    let (rig, mut client) = warm_connection(reply, 1);
    let calls = calls_for(&rig, || (0..REQUESTS).for_each(|_| exchange(&mut client, 1)));
    assert_eq!(without_waits(calls), ["recvfrom", "sendto"].repeat(REQUESTS));
}

#[test]
fn many_small_writes_in_a_turn_cost_one_send() {
    let (rig, mut client) =
        warm_connection(|ch, _| (0..500).try_for_each(|_| ch.write(b"small")), 2500);
    assert_eq!(
        calls_for(&rig, || exchange(&mut client, 2500)),
        ["recvfrom", "sendto", "epoll_wait"]
    );
}

#[test]
fn a_run_of_large_writes_costs_two_sends() {
    let (rig, mut client) =
        warm_connection(|ch, _| (0..5).try_for_each(|_| ch.write(&[7; 9000])), 45_000);
    let calls = calls_for(&rig, || exchange(&mut client, 45_000));
    assert_eq!(calls, ["recvfrom", "sendto", "sendto", "epoll_wait"]);
}

#[test]
fn large_replies_to_pipelined_requests_cost_one_send() {
    struct Large;
    impl Handler for Large {
        type Codec = FixedLength;

        fn on_read(&mut self, ch: &mut Channel, _: &mut (), _: &[u8]) -> std::io::Result<()> {
            ch.write_with(|output| output.write_all(&[7; 9000]))
        }
    }
    let rig = Rig::new();
    let listener = Server::new(&rig.group).bind("127.0.0.1:0", |_| (FixedLength::new(1), Large));
    let mut client = connect(address_of(&resolve(listener).unwrap()));
    exchange(&mut client, 9000);
    let calls = calls_for(&rig, || {
        client.write_all(b"?????").unwrap();
        client.read_exact(&mut [0; 45_000]).unwrap();
    });
    assert_eq!(calls, ["recvfrom", "sendto", "epoll_wait"]);
}

#[test]
fn shared_buffers_are_gathered_into_one_send() {
    let reply: Reply = |ch, _| {
        ch.write_with(|output| {
            (0..16).for_each(|_| output.put_shared(Bytes::from_static(&[7; 512])));
            Ok(())
        })
    };
    let (rig, mut client) = warm_connection(reply, 8192);
    assert_eq!(
        calls_for(&rig, || exchange(&mut client, 8192)),
        ["recvfrom", "sendmsg", "epoll_wait"]
    );
}

#[test]
fn a_burst_of_datagrams_for_one_peer_costs_one_send() {
    struct Burst;
    impl DatagramHandler for Burst {
        fn on_packet(
            &mut self,
            socket: &mut DatagramSocket,
            _: &mut (),
            packet: Packet,
        ) -> std::io::Result<()> {
            (0..32).try_for_each(|_| socket.send_to(&[7; 100], packet.from))
        }
    }
    let rig = Rig::new();
    let address = rig.on_loop(|cx| {
        let id = cx.bind_datagram("127.0.0.1:0", Burst).unwrap();
        cx.datagram(id).unwrap().local_address().unwrap().socket_addr().unwrap()
    });
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    let calls = calls_for(&rig, || {
        client.send_to(b"?", address).unwrap();
        (0..32).for_each(|_| assert_eq!(client.recv(&mut [0; 200]).unwrap(), 100));
    });
    assert_eq!(calls, ["recvmmsg", "sendmsg", "epoll_wait"]);
}

#[test]
fn a_timer_costs_one_setting_and_one_wait() {
    let rig = Rig::new();
    let (fired, has_fired) = mpsc::channel();
    let calls = calls_for(&rig, || {
        rig.on_loop(|cx| cx.schedule(ms(200), move |_, _| fired.send(()).unwrap()));
        has_fired.recv_timeout(PATIENCE).unwrap();
    });
    // A loop that is held up for long enough finds the timer due, and needs neither.
    assert!(
        count(&calls, "timerfd_settime") <= 1 && count(&calls, POLL) <= 1 && calls.len() <= 4,
        "{calls:?}"
    );
}

/// How many wakes a producer makes for 1,000 tasks. The first holds the loop until all are queued.
fn wakes_for_many_tasks(rig: &Rig) -> usize {
    let (producer, event_loop) = (Observer::default(), rig.group.next());
    let (release, hold) = mpsc::channel::<()>();
    producer.run(|| {
        event_loop.execute(move |_, _| _ = hold.recv()).unwrap();
        (1..1000).for_each(|_| event_loop.execute(|_, _| ()).unwrap());
    });
    drop(release);
    count(&producer.calls(), "write")
}

#[test]
fn many_tasks_for_a_sleeping_loop_cost_one_wake() {
    let rig = Rig::new();
    let calls = calls_for(&rig, || assert_eq!(wakes_for_many_tasks(&rig), 1));
    assert_eq!(without_waits(calls), [""; 0], "the loop need not even read its waker");
}

#[test]
fn tasks_for_a_busy_loop_cost_no_wake() {
    let rig = Rig::new();
    let ((began, has_begun), (release, hold)) = (mpsc::channel(), mpsc::channel::<()>());
    let stay_busy = move |_: &mut _, _: &mut _| {
        began.send(()).unwrap();
        _ = hold.recv();
    };
    rig.group.execute(stay_busy).unwrap();
    has_begun.recv_timeout(PATIENCE).unwrap();
    assert_eq!(wakes_for_many_tasks(&rig), 0);
    drop(release);
}

#[test]
fn a_lazy_task_or_a_later_timer_costs_no_wake() {
    let (rig, producer) = (Rig::new(), Observer::default());
    rig.on_loop(|cx| cx.schedule(HOUR, |_, _| ()));
    let event_loop = rig.group.next();
    let calls = calls_for(&rig, || {
        producer.run(|| {
            event_loop.execute_lazy(|_, _| ()).unwrap();
            drop(event_loop.schedule(2 * HOUR, |_, _| ()));
        });
    });
    assert_eq!((count(&producer.calls(), "write"), calls), (0, vec![]));
}

#[test]
fn reserved_replies_and_rates_that_are_not_reached_cost_no_further_call() {
    let reply: Reply = |ch, data| {
        let rate = netloop::RateLimit::each(1 << 30);
        ch.set_options(ch.options().read_rate(rate.clone()).write_rate(rate))?;
        let (first, second) = (ch.reserve_reply()?, ch.reserve_reply()?);
        second.write(data.to_vec());
        first.write(data.to_vec());
        Ok(())
    };
    let (rig, mut client) = warm_connection(reply, 2);
    let plain = warm_connection(ECHO, 1);
    let calls = without_waits(calls_for(&rig, || exchange(&mut client, 2)));
    assert_eq!(calls, without_waits(calls_for(&plain.0, || exchange(&plain.1, 1))));
}

#[test]
fn a_burst_of_datagrams_costs_one_receive() {
    struct Acknowledge(usize);

    impl DatagramHandler for Acknowledge {
        fn on_packet(
            &mut self,
            socket: &mut DatagramSocket,
            _: &mut (),
            packet: Packet,
        ) -> std::io::Result<()> {
            self.0 += 1;
            if self.0.is_multiple_of(50) { socket.send_to(b"", packet.from) } else { Ok(()) }
        }
    }

    let (rig, client) = (Rig::new(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let address = rig.on_loop(|cx| {
        cx.bind_datagram("127.0.0.1:0", Acknowledge(0))
            .and_then(|id| cx.datagram(id)?.local_address())
    });
    client
        .connect(address.unwrap().socket_addr().unwrap())
        .and(client.set_read_timeout(Some(PATIENCE)))
        .unwrap();
    nix::sys::socket::setsockopt(&client, nix::sys::socket::sockopt::UdpGsoSegment, &1200).unwrap();
    let burst = || _ = client.send(&[0; 50 * 1200]).and(client.recv(&mut [])).unwrap();
    burst();
    assert_eq!(count(&calls_for(&rig, || (0..10).for_each(|_| burst())), "recvmmsg"), 10);
}

#[cfg(feature = "async")]
#[test]
fn a_future_that_waits_between_a_request_and_its_reply_costs_one_receive_and_one_send() {
    use netloop::task::{self, Stream};

    async fn reply(stream: Stream) -> std::io::Result<()> {
        while let Some(request) = stream.recv().await? {
            task::spawn(task::yield_now()).await?;
            stream.send(&request).await?;
            stream.send(&request).await?;
        }
        Ok(())
    }
    let rig = Rig::new();
    let listener =
        Server::new(&rig.group).bind("127.0.0.1:0", |_| task::serve(netloop::codec::Raw, reply));
    let mut client = connect(address_of(&resolve(listener).unwrap()));
    exchange(&mut client, 2);
    let calls = calls_for(&rig, || (0..REQUESTS).for_each(|_| exchange(&mut client, 2)));
    assert_eq!(without_waits(calls), ["recvfrom", "sendto"].repeat(REQUESTS));
}
