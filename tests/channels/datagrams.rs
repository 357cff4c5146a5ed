//! UDP and Unix datagram sockets, on a loop that the test turns by hand.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::net::UnixDatagram;

use netloop::{
    Address, CloseReason, Context, DatagramHandler, DatagramId, DatagramOptions, DatagramSocket,
    Error, EventLoop, Packet,
};
use socket2::SockRef;

use crate::probe::*;

type Reaction = fn(&mut DatagramSocket, Packet) -> io::Result<()>;

struct Recorder(Log, Reaction);

impl DatagramHandler for Recorder {
    fn on_packet(
        &mut self,
        socket: &mut DatagramSocket,
        _: &mut (),
        packet: Packet,
    ) -> io::Result<()> {
        self.0
            .push(message([packet.data, if packet.is_truncated { b"..." } else { b"" }].concat()));
        self.1(socket, packet)
    }

    fn on_error(&mut self, _: &mut DatagramSocket, _: &mut (), error: &io::Error) {
        self.0.push(Fault(why(error)));
    }

    fn on_close(&mut self, _: &mut Context, _: &mut (), reason: CloseReason) {
        self.0.close_with(reason);
    }
}

const IGNORE: Reaction = |_, _| Ok(());
const REPLY: Reaction = |socket, packet| socket.send_to(packet.data, packet.from);

struct Rig {
    event_loop: EventLoop,
    id: DatagramId,
    log: Log,
}

impl Rig {
    fn bind(address: impl Into<Address>, options: DatagramOptions, reaction: Reaction) -> Rig {
        let (mut event_loop, log) = (unsliced_loop(()), Log::default());
        let id = event_loop.bind_datagram_with(address, &options, Recorder(log.clone(), reaction));
        Rig { id: id.unwrap(), event_loop, log }
    }

    /// With a peer that is connected to it.
    fn udp(options: DatagramOptions, reaction: Reaction) -> (Rig, UdpSocket) {
        let (mut rig, peer) = (Rig::bind(ANY_PORT, options, reaction), udp_socket());
        peer.connect(rig.address()).unwrap();
        (rig, peer)
    }

    fn socket(&mut self) -> DatagramSocket<'_> {
        self.event_loop.datagram(self.id).unwrap()
    }

    fn address(&mut self) -> SocketAddr {
        self.socket().local_address().unwrap().socket_addr().unwrap()
    }

    #[track_caller]
    fn turn_until(&mut self, mut is_done: impl FnMut(&Log) -> bool) {
        wait_until("the socket gets there", || {
            self.event_loop.turn(Some(ms(1))).unwrap();
            is_done(&self.log)
        });
    }

    /// Turns until `count` events have been seen, and a few more times to catch any beyond them.
    #[track_caller]
    fn events(&mut self, count: usize) -> Vec<Seen> {
        self.turn_until(|log| log.all().len() >= count);
        (0..3).for_each(|_| self.turn_until(|_| true));
        self.log.all()
    }
}

fn udp_socket() -> UdpSocket {
    let socket = UdpSocket::bind(ANY_PORT).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = vec![0; 65_536];
    let len = socket.recv(&mut buffer).unwrap();
    buffer[..len].to_vec()
}

/// A port that refuses datagrams, as a closed one does: its socket hears only itself.
fn refusing_port() -> (SocketAddr, UdpSocket) {
    let socket = udp_socket();
    socket.connect(socket.local_addr().unwrap()).unwrap();
    (socket.local_addr().unwrap(), socket)
}

#[test]
fn an_empty_datagram_is_a_message_and_a_truncated_one_is_flagged() {
    let (mut rig, peer) = Rig::udp(DatagramOptions::new().max_datagram(4), REPLY);
    for data in ["", "1234", "12345"] {
        peer.send(data.as_bytes()).unwrap();
    }
    assert_eq!(rig.events(3), ["", "1234", "1234..."].map(message));
    assert_eq!([(); 3].map(|()| receive(&peer)), [&b""[..], b"1234", b"1234"]);
}

#[test]
fn an_oversize_send_or_one_to_a_name_is_an_error_and_the_socket_goes_on() {
    let (mut rig, peer) = Rig::udp(DatagramOptions::new(), IGNORE);
    let to = peer.local_addr().unwrap();
    assert_eq!(refusal(rig.socket().send_to(&[0; 65_508], to)), Io(ErrorKind::InvalidInput));
    let by_name = rig.socket().send_to(b"", format!("localhost:{}", to.port()));
    assert_eq!(refusal(by_name), Io(ErrorKind::InvalidInput));
    rig.socket().send_to(&[1; 9000], to).unwrap();
    assert_eq!((rig.events(0), receive(&peer)), (vec![], vec![1; 9000]));
}

#[test]
fn a_refusal_is_reported_once_and_the_socket_goes_on() {
    let (mut rig, (closed, peer)) =
        (Rig::bind(ANY_PORT, DatagramOptions::new(), IGNORE), refusing_port());
    rig.socket().set_peer(closed).and_then(|()| rig.socket().send(b"anyone?")).unwrap();
    let refused = Fault(Io(ErrorKind::ConnectionRefused));
    assert_eq!(rig.events(1), std::slice::from_ref(&refused));
    peer.connect(rig.address()).and_then(|()| peer.send(b"here")).unwrap();
    rig.socket().send(b"good").unwrap();
    assert_eq!((rig.events(2), receive(&peer)), (vec![refused, message("here")], b"good".to_vec()));
}

#[test]
fn a_burst_beyond_one_turns_share_all_arrives() {
    let (mut rig, peer) = Rig::udp(DatagramOptions::new().receive_buffer(MIB), IGNORE);
    (0..150).for_each(|index| _ = peer.send(&[index]).unwrap());
    assert!(rig.events(150).into_iter().eq((0..150).map(|index| message([index]))));
}

fn sends_bursts_unchanged(prepare: impl FnOnce(&mut DatagramSocket)) {
    let mut rig = Rig::bind(ANY_PORT, DatagramOptions::new(), IGNORE);
    prepare(&mut rig.socket());
    let (peers, mut random) = ([udp_socket(), udp_socket()], fastrand::Rng::with_seed(1));
    for _ in 0..20 {
        let mut sent = Vec::new();
        for _ in 0..5 {
            let (peer, len) =
                (&peers[random.usize(..2)], [0, 1, 300, 301, 1200][random.usize(..5)]);
            sent.extend((0..random.u8(1..6)).map(|_| (peer, random_bytes(random.u64(..), len))));
        }
        for (peer, data) in &sent {
            rig.socket().send_to(data, peer.local_addr().unwrap()).unwrap();
        }
        rig.turn_until(|_| true);
        sent.iter().for_each(|(peer, data)| assert_eq!(receive(peer), *data));
    }
    assert_eq!(rig.log.all(), []);
}

#[test]
fn bursts_keep_their_boundaries_order_and_peers() {
    sends_bursts_unchanged(|_| ());
}

#[test]
#[cfg(target_os = "linux")]
fn datagrams_go_one_by_one_when_the_kernel_refuses_to_segment() {
    use std::os::fd::AsRawFd;
    // Linux does not segment for a socket that sends no checksums.
    sends_bursts_unchanged(|socket| {
        let (fd, on) = (socket.fd().as_raw_fd(), 1_i32);
        // SAFETY: the option's value is an `int` that outlives the call.
        unsafe {
            libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_NO_CHECK, (&raw const on).cast(), 4)
        };
    });
}

#[test]
fn what_a_full_peer_does_not_take_is_kept_up_to_the_cap_and_sent_before_the_close() {
    let (path, peer_path) = (TempPath::new(), TempPath::new());
    let peer = UnixDatagram::bind(&peer_path.0).unwrap();
    peer.set_nonblocking(true).unwrap();
    let mut rig = Rig::bind(&path.0, DatagramOptions::new().max_output(20_000), IGNORE);
    let mut send =
        |index: u32| rig.socket().send_to(&index.to_be_bytes().repeat(250), &peer_path.0);
    let accepted = (0..100_000).take_while(|&index| send(index).is_ok()).count() as u32;
    assert_eq!(refusal(send(0)), Own(Error::OutputFull { limit: 20_000 }));
    rig.socket().close();
    let (mut next, mut buffer) = (0_u32, [0; 2000]);
    rig.turn_until(|_| {
        while let Ok(len) = peer.recv(&mut buffer) {
            assert_eq!(buffer[..len], next.to_be_bytes().repeat(250));
            next += 1;
        }
        next == accepted
    });
    assert_eq!(rig.events(1), [Closed(Finished)]);
    assert!(!path.0.exists());
}

#[test]
fn after_a_close_in_the_callback_neither_packets_nor_errors_are_delivered() {
    let (mut rig, peer) = Rig::udp(DatagramOptions::new(), |socket, packet| {
        socket.send_to(b"bye", packet.from)?;
        socket.close();
        Err(ErrorKind::Other.into())
    });
    (0..3).for_each(|_| _ = peer.send(b"a").unwrap());
    assert_eq!(
        (rig.events(2), receive(&peer)),
        (vec![message("a"), Closed(Finished)], b"bye".to_vec())
    );
    assert_eq!(refusal(rig.event_loop.datagram(rig.id)), Own(Error::Closed));
}

#[test]
fn an_error_leaves_the_socket_open_and_a_panic_closes_it() {
    let (mut rig, peer) = Rig::udp(DatagramOptions::new(), |_, packet| match packet.data {
        b"error" => Err(ErrorKind::InvalidData.into()),
        _ => panic!("boom"),
    });
    peer.send(b"error").unwrap();
    assert_eq!(rig.events(2)[1], Fault(Io(ErrorKind::InvalidData)));
    peer.send(b"panic").unwrap();
    assert_eq!(rig.events(4)[3], Closed(Own(Error::Panicked("boom".into()))));
}

#[test]
fn a_paused_socket_receives_nothing_until_it_resumes() {
    let (mut rig, peer) = Rig::udp(DatagramOptions::new(), IGNORE);
    rig.socket().pause();
    peer.send(b"a").unwrap();
    assert_eq!(rig.events(0), []);
    rig.socket().resume();
    assert_eq!(rig.events(1), [message("a")]);
}

#[test]
fn a_socket_is_given_back_and_adopted_again() {
    let (mut rig, peer) = Rig::udp(DatagramOptions::new(), IGNORE);
    rig.socket().detach();
    rig.events(1);
    let CloseReason::Detached { socket, .. } = rig.log.take_reason() else { panic!() };
    peer.send(b"kept").unwrap();
    rig.event_loop.register_datagram(socket, Recorder(rig.log.clone(), IGNORE)).unwrap();
    assert_eq!(rig.events(2)[1], message("kept"));
    let stream = rig.event_loop.register_datagram(unix_pair().0, Recorder(Log::default(), IGNORE));
    assert_eq!(refusal(stream), Io(ErrorKind::InvalidInput));
}

#[test]
fn unix_and_ipv6_datagrams_are_answered() {
    let (path, peer_path, mut buffer) = (TempPath::new(), TempPath::new(), [0; 9]);
    let (mut rig, peer) = (
        Rig::bind(&path.0, DatagramOptions::new(), REPLY),
        UnixDatagram::bind(&peer_path.0).unwrap(),
    );
    peer.set_read_timeout(Some(PATIENCE)).and_then(|()| peer.send_to(b"unix", &path.0)).unwrap();
    assert_eq!((rig.events(1), peer.recv(&mut buffer).unwrap()), (vec![message("unix")], 4));
    if has_ipv6() {
        let (mut rig, peer) = (
            Rig::bind("[::1]:0", DatagramOptions::new(), REPLY),
            UdpSocket::bind("[::1]:0").unwrap(),
        );
        peer.set_read_timeout(Some(PATIENCE))
            .and_then(|()| peer.send_to(b"six", rig.address()))
            .unwrap();
        assert_eq!((rig.events(1), receive(&peer)), (vec![message("six")], b"six".to_vec()));
    }
}

#[test]
fn options_reach_the_socket_and_a_port_is_shared_only_on_request() {
    let options = DatagramOptions::new().broadcast(true).reuse_port(true);
    let mut rig = Rig::bind(ANY_PORT, options, IGNORE);
    assert!(SockRef::from(&rig.socket().fd()).broadcast().unwrap());
    let address = rig.address();
    assert_eq!(Rig::bind(address, options, IGNORE).address(), address);
    let error =
        rig.event_loop.bind_datagram(address, Recorder(Log::default(), IGNORE)).unwrap_err();
    assert!(
        error.kind() == ErrorKind::AddrInUse && error.to_string().contains(&address.to_string())
    );
}

#[test]
#[cfg(any(target_os = "linux", target_os = "netbsd"))]
fn a_multicast_group_is_joined_and_left_on_loopback() {
    let (group, interface) = ([239, 255, 77, 1].into(), std::net::Ipv4Addr::LOCALHOST);
    let mut rig = Rig::bind(ANY_PORT, DatagramOptions::new(), IGNORE);
    let mut socket = rig.socket();
    socket
        .join_multicast_v4(group, interface)
        .and(socket.leave_multicast_v4(group, interface))
        .unwrap();
    let error = socket.leave_multicast_v4(group, interface).unwrap_err();
    assert!(error.to_string().starts_with("leave the multicast group 239.255.77.1"), "{error}");
}

#[test]
fn a_graceful_shutdown_sends_what_is_queued() {
    let (mut rig, peer) = Rig::udp(DatagramOptions::new(), IGNORE);
    rig.socket().send_to(b"last", peer.local_addr().unwrap()).unwrap();
    _ = rig.event_loop.loop_handle().shutdown_gracefully(ms(0), PATIENCE);
    let report = rig.event_loop.run().unwrap();
    assert_eq!((report.channels_drained, report.channels_cut), (1, 0));
    assert_eq!((rig.log.closed(), receive(&peer)), (Finished, b"last".to_vec()));
}

#[test]
fn on_open_comes_once_and_first_with_or_without_a_packet() {
    struct Greeter(Log);

    impl DatagramHandler for Greeter {
        fn on_open(&mut self, socket: &mut DatagramSocket, _: &mut ()) -> io::Result<()> {
            self.0.push(Open);
            socket.send(b"hello")
        }

        fn on_packet(
            &mut self,
            _: &mut DatagramSocket,
            _: &mut (),
            packet: Packet,
        ) -> io::Result<()> {
            self.0.push(message(packet.data));
            Ok(())
        }
    }

    for expected in [&[Open][..], &[Open, message("early")]] {
        let (mut event_loop, log) = (unsliced_loop(()), Log::default());
        let (ours, peer) = (udp_socket(), udp_socket());
        ours.connect(peer.local_addr().unwrap()).unwrap();
        if expected.len() > 1 {
            peer.send_to(b"early", ours.local_addr().unwrap()).unwrap();
        }
        let id = event_loop.register_datagram(ours, Greeter(log.clone())).unwrap();
        assert_eq!(Rig { event_loop, id, log }.events(expected.len()), expected);
        assert_eq!(receive(&peer), b"hello");
    }
}

#[test]
fn a_datagram_goes_to_the_peer_that_was_connected_when_it_was_queued() {
    let ((mut rig, first), second) = (Rig::udp(DatagramOptions::new(), IGNORE), udp_socket());
    for (peer, data) in [(&first, b"one"), (&second, b"two")] {
        rig.socket().set_peer(peer.local_addr().unwrap()).unwrap();
        rig.socket().send(data).unwrap();
    }
    rig.event_loop.turn(Some(ms(0))).unwrap();
    assert_eq!((receive(&first), receive(&second)), (b"one".to_vec(), b"two".to_vec()));
}

/// Keeps what it is told, for tests that look at a whole ending.
#[derive(Default)]
struct Ending {
    packets: usize,
    errors: Vec<ErrorKind>,
    reason: Option<CloseReason>,
}

struct Detaches;

impl DatagramHandler<Ending> for Detaches {
    fn on_packet(
        &mut self,
        socket: &mut DatagramSocket<Ending>,
        seen: &mut Ending,
        _: Packet,
    ) -> io::Result<()> {
        seen.packets += 1;
        socket.detach();
        Ok(())
    }

    fn on_error(&mut self, _: &mut DatagramSocket<Ending>, seen: &mut Ending, error: &io::Error) {
        seen.errors.push(error.kind());
    }

    fn on_close(&mut self, _: &mut Context<Ending>, seen: &mut Ending, reason: CloseReason) {
        seen.reason = Some(reason);
    }
}

fn close_reason(event_loop: &mut EventLoop<Ending>) -> CloseReason {
    wait_until("it closes", || {
        event_loop.turn(Some(ms(10))).unwrap();
        event_loop.state().reason.is_some()
    });
    event_loop.state_mut().reason.take().unwrap()
}

#[test]
fn a_detach_in_mid_batch_loses_no_datagram() {
    let (mut event_loop, (ours, theirs)) =
        (unsliced_loop(Ending::default()), UnixDatagram::pair().unwrap());
    (0..5).for_each(|_| _ = theirs.send(b"x").unwrap());
    event_loop.register_datagram(ours, Detaches).unwrap();
    let CloseReason::Detached { socket, .. } = close_reason(&mut event_loop) else {
        panic!("not detached")
    };
    let socket = UnixDatagram::from(socket);
    let left = std::iter::from_fn(|| socket.recv(&mut [0]).ok()).count();
    assert_eq!(event_loop.state().packets + left, 5);
}

#[test]
fn a_datagram_lost_after_a_close_is_the_reason_of_the_close() {
    let mut event_loop = unsliced_loop(Ending::default());
    let id = event_loop.register_datagram(UnixDatagram::unbound().unwrap(), Detaches).unwrap();
    let mut socket = event_loop.datagram(id).unwrap();
    socket.send_to(b"x", std::path::Path::new("no such socket")).unwrap();
    socket.close();
    assert_eq!(close_reason(&mut event_loop).error().unwrap().kind(), ErrorKind::NotFound);
    assert_eq!(event_loop.state().errors, []);
}

#[test]
fn a_peer_that_never_reads_cannot_hold_a_closing_socket() {
    let (mut event_loop, (ours, _theirs)) =
        (unsliced_loop(Ending::default()), UnixDatagram::pair().unwrap());
    let id = event_loop.register_datagram(ours, Detaches).unwrap();
    let mut socket = event_loop.datagram(id).unwrap();
    while socket.send(&[0; 1000]).is_ok() {}
    socket.close();
    assert_eq!(close_reason(&mut event_loop).error().unwrap().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_socket_opened_during_a_shutdown_is_told_to_drain() {
    let mut event_loop = unsliced_loop(Ending::default());
    event_loop.execute(|cx, _| _ = cx.bind_datagram(ANY_PORT, Detaches).unwrap()).unwrap();
    _ = event_loop.loop_handle().shutdown_gracefully(ms(0), PATIENCE);
    let report = event_loop.run().unwrap();
    assert_eq!((report.channels_drained, report.channels_cut), (1, 0));
}

/// All of 127/8 is Linux's loopback, which so stands for a host with several addresses.
#[test]
#[cfg(target_os = "linux")]
fn a_wildcard_socket_replies_from_the_address_that_was_asked() {
    const TWICE: Reaction = |socket, packet| {
        let (data, peer) = (packet.data.to_vec(), packet.from.clone());
        let id = socket.id();
        socket.schedule(ms(1), move |cx, _| cx.datagram(id).unwrap().send_to(&data, peer).unwrap());
        (0..2).try_for_each(|_| socket.send_to(packet.data, packet.from))
    };
    let is_dual_stack = has_ipv6() && !cfg!(any(system = "openbsd", system = "dragonfly"));
    let wildcards = ["0.0.0.0:0", "[::]:0", "[::ffff:0.0.0.0]:0"];
    for &wildcard in &wildcards[..if is_dual_stack { 3 } else { 1 }] {
        let mut rig = Rig::bind(wildcard, DatagramOptions::new(), TWICE);
        let (port, peer) = (rig.address().port(), udp_socket());
        peer.set_nonblocking(true).and(peer.set_broadcast(true)).unwrap();
        // No datagram can come from a broadcast address, so there the kernel picks.
        let routes = [("127.0.0.2", 2), ("127.0.0.3", 3), ("127.255.255.255", 1)];
        for (asked, replier) in routes {
            peer.send_to(b"who?", (asked, port)).unwrap();
            let mut replies = Vec::new();
            rig.turn_until(|_| {
                replies.extend(std::iter::from_fn(|| peer.recv_from(&mut [0; 9]).ok()));
                replies.len() == 3
            });
            assert_eq!(replies, [(4, SocketAddr::from(([127, 0, 0, replier], port))); 3]);
        }
        assert_eq!(rig.log.all(), [(); 3].map(|()| message("who?")));
    }
}

#[test]
fn a_unix_peer_that_never_reads_holds_no_other_up_and_loses_its_place_at_the_cap() {
    let paths = [(); 3].map(|()| TempPath::new());
    let mut rig = Rig::bind(&paths[0].0, DatagramOptions::new().max_output(200_000), IGNORE);
    let [_deaf, honest] = [1, 2].map(|index| UnixDatagram::bind(&paths[index].0).unwrap());
    honest.set_nonblocking(true).unwrap();
    wait_until("the cap is reached", || {
        poll_turns(&mut rig.event_loop, 1);
        (0..100).any(|_| rig.socket().send_to(&[0; 100], &paths[1].0).is_err())
    });
    rig.events(0);
    while rig.socket().send_to(&[0; 100], &paths[1].0).is_ok() {}
    let began = std::time::Instant::now();
    rig.turn_until(|_| began.elapsed() > ms(400));
    while rig.socket().send_to(&[0; 100], &paths[1].0).is_ok() {}
    // More than its queue holds, so that it is parked too.
    (0..1000_u16).for_each(|n| rig.socket().send_to(&n.to_be_bytes(), &paths[2].0).unwrap());
    let (mut buffer, mut next) = ([0; 9], 0_u16);
    rig.turn_until(|_| {
        while let Ok(len) = honest.recv(&mut buffer) {
            assert_eq!(buffer[..len], next.to_be_bytes());
            next += 1;
        }
        next == 1000
    });
    assert_eq!(rig.log.all(), [Fault(Io(ErrorKind::TimedOut))]);
}

#[test]
fn past_the_memory_budget_the_queue_is_dropped_and_the_socket_stays() {
    let (paths, log) = ([(); 2].map(|()| TempPath::new()), Log::default());
    let mut event_loop =
        EventLoop::with_options((), netloop::LoopOptions::new().memory_budget(1 << 20)).unwrap();
    let id = event_loop.bind_datagram(&paths[0].0, Recorder(log.clone(), IGNORE)).unwrap();
    let (mut rig, deaf) = (Rig { event_loop, id, log }, UnixDatagram::bind(&paths[1].0).unwrap());
    (0..2000).for_each(|_| rig.socket().send_to(&[0; 1000], &paths[1].0).unwrap());
    assert!(matches!(rig.events(1)[..], [Fault(Own(Error::OverBudget { .. }))]));
    assert_eq!(rig.socket().queued_output(), 0);
    deaf.send_to(b"hello", &paths[0].0).unwrap();
    assert_eq!(rig.events(2)[1], message("hello"));
}

#[test]
#[cfg(epoll)]
fn the_kernels_queue_of_errors_gives_one_error_and_then_quiet() {
    use nix::sys::socket::{setsockopt, sockopt::Ipv4RecvErr};
    let (mut rig, (closed, _peer)) =
        (Rig::bind(ANY_PORT, DatagramOptions::new(), IGNORE), refusing_port());
    setsockopt(&rig.socket().fd(), Ipv4RecvErr, &true).unwrap();
    rig.socket().send_to(b"anyone?", closed).unwrap();
    assert_eq!(rig.events(1), [Fault(Io(ErrorKind::ConnectionRefused))]);
    assert_sleeps(&mut rig.event_loop);
}

#[test]
fn a_slow_unix_reader_keeps_what_was_accepted_for_it() {
    let paths = [(); 3].map(|()| TempPath::new());
    let mut rig = Rig::bind(&paths[0].0, DatagramOptions::new().max_output(200_000), IGNORE);
    let [slow, _other] = [1, 2].map(|index| UnixDatagram::bind(&paths[index].0).unwrap());
    slow.set_nonblocking(true).unwrap();
    let mut left =
        (0..).take_while(|_| rig.socket().send_to(&[0; 1000], &paths[1].0).is_ok()).count();
    assert!((0..3).any(|_| rig.socket().send_to(&[0; 2000], &paths[2].0).is_err()));
    rig.turn_until(|_| {
        left -= std::iter::from_fn(|| slow.recv(&mut [0]).ok()).count();
        left == 0
    });
    assert_eq!(rig.log.all(), []);
}

#[test]
#[cfg(target_os = "linux")]
fn a_burst_for_a_deaf_unix_peer_does_not_leave_others_waiting_for_writability() {
    let paths = [(); 3].map(|()| TempPath::new());
    let mut rig = Rig::bind(&paths[0].0, DatagramOptions::new(), IGNORE);
    let [_deaf, honest] = [1, 2].map(|index| UnixDatagram::bind(&paths[index].0).unwrap());
    honest.set_nonblocking(true).unwrap();
    (0..600).for_each(|_| rig.socket().send_to(&[0], &paths[1].0).unwrap());
    poll_turns(&mut rig.event_loop, 1);
    // Linux doubles it. So the buffer is half full, and the socket does not poll as writable.
    let (mut unread, fd) = (0_i32, std::os::fd::AsRawFd::as_raw_fd(&rig.socket().fd()));
    // SAFETY: this request writes one `int`.
    assert_eq!(unsafe { libc::ioctl(fd, libc::TIOCOUTQ, &raw mut unread) }, 0);
    SockRef::from(&rig.socket().fd()).set_send_buffer_size(unread as usize).unwrap();
    (0..1100).for_each(|_| rig.socket().send_to(&[0], &paths[1].0).unwrap());
    rig.socket().send_to(b"x", &paths[2].0).unwrap();
    poll_turns(&mut rig.event_loop, 10);
    assert_eq!(honest.recv(&mut [0]).unwrap(), 1);
}

#[test]
fn a_refusal_does_not_end_the_delivery_of_what_had_arrived_before_a_drain() {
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

    let (mut event_loop, peer) =
        (EventLoop::new(0).unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let id = event_loop.bind_datagram("127.0.0.1:0", Count).unwrap();
    event_loop.datagram(id).unwrap().set_peer(peer.local_addr().unwrap()).unwrap();
    // In a task, so that it all comes after the last poll before the drain.
    let arrive = move |cx: &mut netloop::Context<usize>, _: &mut usize| {
        let socket = cx.datagram(id).unwrap();
        let address = socket.local_address().unwrap().socket_addr().unwrap();
        (0..10).for_each(|_| _ = peer.send_to(b"x", address).unwrap());
        // It keeps its port, and refuses all others.
        peer.connect(peer.local_addr().unwrap()).unwrap();
        socket2::SockRef::from(&socket.fd()).send(b"x").unwrap();
    };
    event_loop.execute(arrive).unwrap();
    _ = event_loop.loop_handle().shutdown_gracefully(ms(0), PATIENCE);
    event_loop.run().unwrap();
    assert_eq!(*event_loop.state(), 10);
}
