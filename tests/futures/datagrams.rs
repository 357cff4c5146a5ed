//! Datagram sockets in futures.

use std::io;
use std::time::Duration;

use netloop::task::{self, Datagrams};
use netloop::{Error, EventLoop, TestDatagram, TestLoop};

use crate::common::{PATIENCE, ms};

const SERVER: &str = "192.0.2.2:53";
const CLIENT: &str = "192.0.2.1:4000";

#[test]
fn a_slow_server_gets_every_datagram_in_order_and_is_told_of_the_drain() {
    let mut test = TestLoop::new(());
    let served = test.with(|cx, _| {
        cx.spawn::<_>(async {
            let socket = Datagrams::bind("0.0.0.0:53")?;
            loop {
                let (data, from) = socket.recv_from().await?;
                task::sleep(ms(1)).await;
                socket.send_to(&data, from).await?;
                if data.is_empty() {
                    return io::Result::Ok(());
                }
            }
        })
    });
    (0..100).for_each(|n| assert!(test.feed_datagram(TestDatagram::new(CLIENT, SERVER, [n]))));
    test.advance(ms(100));
    assert_eq!(
        test.datagrams(),
        Vec::from_iter((0..100).map(|n| TestDatagram::new(SERVER, CLIENT, [n])))
    );
    let report = test.with(|cx, _| cx.loop_handle().shutdown_gracefully(Duration::ZERO, PATIENCE));
    assert_eq!(Error::of(&served.wait().unwrap().unwrap_err()), Some(&Error::Draining));
    assert_eq!(report.wait().unwrap().channels_drained, 1);
}

#[test]
fn the_drain_comes_after_all_that_had_arrived_however_slowly_that_is_taken() {
    let mut test = TestLoop::new(());
    let served = test.with(|cx, _| {
        cx.spawn(async {
            let (socket, mut count) = (Datagrams::bind("0.0.0.0:53").unwrap(), 0);
            while socket.recv_from().await.is_ok() {
                task::sleep(ms(1)).await;
                count += 1;
            }
            count
        })
    });
    (0..100).for_each(|n| assert!(test.feed_datagram(TestDatagram::new(CLIENT, SERVER, [n]))));
    _ = test.with(|cx, _| cx.loop_handle().shutdown_gracefully(Duration::ZERO, PATIENCE));
    test.advance(ms(100));
    assert_eq!(served.wait().unwrap(), 100);
}

#[test]
fn a_server_that_never_catches_up_is_still_told_of_the_drain() {
    let mut test = TestLoop::new(());
    let served = test.with(|cx, _| {
        cx.spawn(async {
            let socket = Datagrams::bind("0.0.0.0:53").unwrap();
            while socket.recv_from().await.is_ok() {
                task::sleep(ms(1)).await;
            }
        })
    });
    let feed = |test: &mut TestLoop| test.feed_datagram(TestDatagram::new(CLIENT, SERVER, "x"));
    (0..100).for_each(|_| assert!(feed(&mut test)));
    let report = test.with(|cx, _| cx.loop_handle().shutdown_gracefully(Duration::ZERO, ms(6000)));
    while !served.is_finished() {
        feed(&mut test);
        test.advance(ms(1));
    }
    assert_eq!(report.wait().unwrap().channels_cut, 0);
}

#[test]
fn a_connected_socket_hears_of_a_refusal() {
    let closed = std::net::UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let outcome = EventLoop::new(()).unwrap().block_on(async move {
        let socket = Datagrams::bind("127.0.0.1:0")?;
        task::with_loop(|cx, _: &mut ()| {
            let mut socket = cx.datagram(socket.id())?;
            socket.set_peer(closed).and_then(|()| socket.send(b"hello"))
        })?;
        task::timeout(PATIENCE, socket.recv_with(|packet| packet.data.len())).await?
    });
    assert_eq!(outcome.unwrap().unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
}

#[test]
fn a_sender_waits_at_the_water_mark() {
    let most_queued = EventLoop::new(()).unwrap().block_on(async {
        let (sender, receiver) = (Datagrams::bind("127.0.0.1:0")?, Datagrams::bind("127.0.0.1:0")?);
        let mut most = 0;
        for _ in 0..10_000 {
            sender.send_to(&[0; 1000], receiver.local_address()).await?;
            most = most.max(task::with_loop(|cx, _: &mut ()| {
                cx.datagram(sender.id()).map(|it| it.queued_output())
            })?);
        }
        io::Result::Ok(most)
    });
    assert!(most_queued.unwrap().unwrap() < 140_000);
}
