//! What a QUIC server needs of a datagram socket: marks, addresses, batches, a timer and writability.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr};

use netloop::{
    Address, Context, DatagramHandler, DatagramId, DatagramOptions, DatagramPeer, DatagramSocket,
    Ecn, EventLoop, Packet, TestDatagram, TestLoop,
};

use crate::probe::*;

#[derive(Default)]
struct Notes {
    seen: Vec<Seen>,
    marks: Vec<(Ecn, Option<IpAddr>)>,
    culprits: Vec<Option<Address>>,
    to_produce: usize,
}

struct Noter;

type Socket<'a> = DatagramSocket<'a, Notes>;

const PEER: &str = "192.0.2.1:4000";

fn produce(socket: &mut Socket, notes: &mut Notes) -> io::Result<()> {
    while notes.to_produce > 0 && socket.is_writable() {
        notes.to_produce -= 1;
        socket.send_to(&[0; 1000], PEER)?;
    }
    Ok(())
}

impl DatagramHandler<Notes> for Noter {
    fn on_packet(&mut self, _: &mut Socket, notes: &mut Notes, packet: Packet) -> io::Result<()> {
        notes.seen.push(message(packet.data));
        notes.marks.push((packet.ecn, packet.local_ip));
        Ok(())
    }

    fn on_read_complete(&mut self, _: &mut Socket, notes: &mut Notes) -> io::Result<()> {
        notes.seen.push(ReadComplete);
        Ok(())
    }

    fn on_writability(
        &mut self,
        socket: &mut Socket,
        notes: &mut Notes,
        is_writable: bool,
    ) -> io::Result<()> {
        notes.seen.push(Writable(is_writable));
        produce(socket, notes)
    }

    fn on_timer(&mut self, _: &mut Socket, notes: &mut Notes) -> io::Result<()> {
        notes.seen.push(Timer);
        Ok(())
    }

    fn on_error(&mut self, _: &mut Socket, notes: &mut Notes, error: &io::Error) {
        notes.culprits.push(DatagramPeer::of(error).map(|peer| peer.address().clone()));
    }
}

fn simulated(address: &str) -> (TestLoop<Notes>, DatagramId) {
    let mut test = TestLoop::new(Notes::default());
    let id = test.with(|cx, _| cx.bind_datagram(address, Noter)).unwrap();
    (test, id)
}

fn bind(cx: &mut Context<Notes>, address: &str, options: DatagramOptions) -> (DatagramId, u16) {
    let id = cx.bind_datagram_with(address, &options, Noter).unwrap();
    (id, cx.datagram(id).unwrap().local_address().unwrap().socket_addr().unwrap().port())
}

#[test]
fn a_batch_ends_with_one_read_complete() {
    let (mut test, id) = simulated("0.0.0.0:443");
    test.with(|cx, _| cx.datagram(id).unwrap().pause());
    for data in ["a", ""] {
        assert!(test.feed_datagram(TestDatagram::new(PEER, "192.0.2.2:443", data)));
    }
    test.with(|cx, _| cx.datagram(id).unwrap().resume());
    match cfg!(mmsg) {
        true => assert_eq!(test.state().seen, [message("a"), message(""), ReadComplete]),
        false => {
            assert_eq!(test.state().seen, [message("a"), ReadComplete, message(""), ReadComplete])
        }
    }
}

#[test]
fn a_test_loop_routes_by_address_and_frees_a_closed_port() {
    let (mut test, id) = simulated("192.0.2.2:0");
    let own = test.with(|cx, _| cx.datagram(id)?.local_address()).unwrap();
    assert_eq!(refusal(test.with(|cx, _| cx.bind_datagram(&own, Noter))), Io(ErrorKind::AddrInUse));
    test.with(|cx, _| cx.datagram(id)?.set_peer(PEER).and(cx.datagram(id)?.send(b"hi"))).unwrap();
    assert_eq!(test.datagrams(), [TestDatagram::new(&own, PEER, "hi")]);
    assert!(!test.feed_datagram(TestDatagram::new("192.0.2.9:1", &own, "a stranger")));
    test.with(|cx, _| cx.datagram(id).unwrap().close());
    assert!(!test.feed_datagram(TestDatagram::new(PEER, &own, "too late")));
    test.with(|cx, _| cx.bind_datagram(&own, Noter)).unwrap();
}

#[test]
fn the_timer_fires_once_at_its_latest_setting_and_goes_with_its_socket() {
    let (mut test, id) = simulated("0.0.0.0:443");
    let mut after = |time, act: fn(&mut Socket)| {
        test.with(|cx, _| act(&mut cx.datagram(id).unwrap()));
        test.advance(time);
        (test.state().seen.len(), test.with(|cx, _| cx.loop_handle().snapshot().timers))
    };
    assert_eq!(after(ms(9), |socket| socket.set_timer(ms(10))), (0, 1));
    assert_eq!(after(ms(9), |socket| socket.set_timer(ms(10))), (0, 1));
    assert_eq!(after(ms(50), |_| ()), (1, 0));
    assert_eq!(after(ms(0), |socket| socket.set_timer(ms(10))), (1, 1));
    assert_eq!(
        after(ms(50), |socket| assert!(socket.clear_timer() && !socket.clear_timer())),
        (1, 0)
    );
    assert_eq!(after(ms(0), |socket| socket.set_timer(ms(10))), (1, 1));
    assert_eq!(after(ms(0), |socket| socket.close()), (1, 0));
}

#[test]
fn a_producer_is_stopped_and_restarted_until_it_has_sent_all() {
    let (mut test, id) = simulated("0.0.0.0:443");
    test.with(|cx, notes| {
        notes.to_produce = 10_000;
        produce(&mut cx.datagram(id).unwrap(), notes).unwrap();
        assert!((9800..9900).contains(&notes.to_produce));
    });
    assert_eq!(test.datagrams().len(), 10_000);
    assert!(test.state().seen.chunks(2).all(|pair| pair == [Writable(false), Writable(true)]));
    assert_eq!(test.with(|cx, _| cx.loop_handle().snapshot().bytes_sent), 10_000_000);
}

#[test]
fn marks_and_the_local_address_cross_a_real_socket() {
    const MARKS: [Ecn; 6] = [Ecn::Ect0, Ecn::Ect0, Ecn::NotEct, Ecn::Ce, Ecn::Ect1, Ecn::Ect1];
    let cases = [
        ("127.0.0.1:0", "127.0.0.1", cfg!(ipv4_marks)),
        ("0.0.0.0:0", "127.0.0.1", cfg!(ipv4_marks)),
        ("[::]:0", "::1", has_ipv6()),
        ("[::]:0", "::ffff:127.0.0.1", cfg!(epoll) && has_ipv6()),
    ];
    for (bound, ip, _) in cases.into_iter().filter(|case| case.2) {
        let (mut event_loop, ip) =
            (EventLoop::new(Notes::default()).unwrap(), ip.parse::<IpAddr>().unwrap());
        let [(sender, _), (_, port)] =
            [(); 2].map(|()| bind(&mut event_loop, bound, DatagramOptions::new()));
        let to = DatagramPeer::from((ip, port)).with_local_ip(ip);
        for ecn in MARKS {
            event_loop.datagram(sender).unwrap().send_with_ecn(&[1; 1200], &to, ecn).unwrap();
        }
        turn_until(&mut event_loop, |notes| notes.marks.len() == MARKS.len());
        assert_eq!(event_loop.state().marks, MARKS.map(|ecn| (ecn, Some(ip))), "{bound}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_mark_keeps_the_sockets_service_class() {
    use std::os::fd::AsRawFd;

    use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};

    let (mut event_loop, peer) =
        (EventLoop::new(Notes::default()).unwrap(), std::net::UdpSocket::bind(ANY_PORT).unwrap());
    setsockopt(&peer, sockopt::IpRecvTos, &true).unwrap();
    let (id, _) = bind(&mut event_loop, ANY_PORT, DatagramOptions::new());
    let mut socket = event_loop.datagram(id).unwrap();
    setsockopt(&socket.fd(), sockopt::Ipv4Tos, &0xb8).unwrap();
    socket.send_with_ecn(b"", peer.local_addr().unwrap(), Ecn::Ect0).unwrap();
    poll_turns(&mut event_loop, 1);
    let mut control = nix::cmsg_space!(u64);
    let received =
        recvmsg::<()>(peer.as_raw_fd(), &mut [], Some(&mut control), MsgFlags::empty()).unwrap();
    let expected = if cfg!(ipv4_marks) { 0xba } else { 0xb8 };
    assert_eq!(received.cmsgs().unwrap().next(), Some(ControlMessageOwned::Ipv4Tos(expected)));
}

#[test]
fn an_error_names_its_peer() {
    let mut event_loop = EventLoop::new(Notes::default()).unwrap();
    let (id, _) = bind(&mut event_loop, ANY_PORT, DatagramOptions::new());
    let deaf = std::net::UdpSocket::bind(ANY_PORT).unwrap();
    let (nowhere, refusing) = (Address::from((Ipv4Addr::LOCALHOST, 0)), deaf.local_addr().unwrap());
    deaf.connect(refusing).unwrap();
    let mut socket = event_loop.datagram(id).unwrap();
    socket
        .send_to(b"lost", &nowhere)
        .and(socket.set_peer(refusing))
        .and(socket.send(b"refused"))
        .unwrap();
    turn_until(&mut event_loop, |notes| notes.culprits.len() == 2);
    assert_eq!(event_loop.state().culprits, [Some(nowhere), Some(refusing.into())]);
}

#[test]
fn a_datagram_that_may_not_be_split_fails_if_it_is_over_the_interfaces_limit() {
    let mut event_loop = EventLoop::new(Notes::default()).unwrap();
    let whole = DatagramOptions::new().dont_fragment(true);
    assert_eq!(event_loop.bind_datagram_with(ANY_PORT, &whole, Noter).is_ok(), cfg!(ipv4_marks));
    if !has_ipv6() {
        return eprintln!(
            "skipped: only over IPv6 can a datagram be too long for the loopback interface"
        );
    }
    for options in [DatagramOptions::new(), whole] {
        let (id, port) = bind(&mut event_loop, "[::1]:0", options);
        event_loop.datagram(id).unwrap().send_to(&[0; 65_527], ("::1", port)).unwrap();
    }
    turn_until(&mut event_loop, |notes| (notes.marks.len(), notes.culprits.len()) == (1, 1));
}

#[test]
#[cfg(udp_gro)]
fn datagrams_come_apart_even_if_the_user_has_them_merged() {
    use nix::sys::socket::{setsockopt, sockopt::UdpGroSegment};

    let mut event_loop = EventLoop::new(Notes::default()).unwrap();
    let (id, port) = bind(&mut event_loop, ANY_PORT, DatagramOptions::new().max_datagram(3));
    let mut socket = event_loop.datagram(id).unwrap();
    setsockopt(&socket.fd(), UdpGroSegment, &true).unwrap();
    ["one!", "two!", "x"]
        .iter()
        .for_each(|it| socket.send_to(it.as_bytes(), ("127.0.0.1", port)).unwrap());
    turn_until(&mut event_loop, |notes| notes.seen.contains(&ReadComplete));
    assert_eq!(
        event_loop.state().seen,
        [message("one"), message("two"), message("x"), ReadComplete]
    );
}
