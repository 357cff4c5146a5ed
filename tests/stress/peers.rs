//! Peers that misbehave cost bounded memory, no idle processor time and few lines of log, and a good
//! client on the same loop is served throughout.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};

use netloop::codec::{LengthField, Lines, Raw};
use netloop::{
    Channel, ChannelOptions, CloseReason, Codec, Error, EventLoopGroup, Handler, Listener, Server,
};
use socket2::SockRef;

use crate::common::*;
use crate::gauges::{heap, take_peak};

const KIB: usize = 1024;
const MIB: usize = KIB * KIB;

/// The high water mark, a read and a reply to it, in buffers that may have doubled.
const PER_CONNECTION: usize = 512 * KIB;

/// The loop's own buffers and spares.
const PER_LOOP: usize = MIB;

static HUGE_REPLY: [u8; MIB] = [b'x'; MIB];

/// Echoes, except that it answers `huge` at length. It reports why it closed.
struct Responder<C>(Sender<CloseReason>, std::marker::PhantomData<C>);

impl<C: for<'a> Codec<In<'a> = &'a [u8], Out = [u8]>> Handler for Responder<C> {
    type Codec = C;

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), message: &[u8]) -> io::Result<()> {
        ch.write(if message == b"huge" { &HUGE_REPLY } else { message })
    }

    fn on_close(&mut self, _: &mut Channel, _: &mut (), reason: CloseReason) {
        _ = self.0.send(reason);
    }
}

struct Scene {
    group: EventLoopGroup,
    listener: Listener,
    address: SocketAddr,
    closes: Receiver<CloseReason>,
    good_client: TcpStream,
    idle_heap: usize,
}

impl Scene {
    /// Runs `test` in its own process, and then checks that the loop is left as it was found.
    fn play<C>(codec: fn() -> C, configure: fn(Server) -> Server, test: impl FnOnce(&Scene))
    where
        C: for<'a> Codec<In<'a> = &'a [u8], Out = [u8]>,
    {
        in_own_process(|| {
            logged();
            let (group, (reasons, closes)) = (group_of(1), mpsc::channel());
            let make = move |_: &_| (codec(), Responder(reasons.clone(), std::marker::PhantomData));
            let listener =
                resolve(configure(Server::new(&group)).bind("127.0.0.1:0", make)).unwrap();
            let address = address_of(&listener);
            let good_client = connect(serve_echo(Server::new(&group)));
            assert_echoes(&good_client, b"before");
            let descriptors = open_fds();
            take_peak();
            let scene = Scene { group, listener, address, closes, good_client, idle_heap: heap() };
            test(&scene);
            wait_until("every descriptor is closed", || open_fds() == descriptors);
            scene.assert_unharmed();
            wait_until("the memory is returned", || heap() < scene.idle_heap + PER_LOOP);
            assert!(logged().len() <= 2, "{:?}", logged());
        });
    }

    fn assert_unharmed(&self) {
        assert_goes_quiet(&self.group[0]);
        assert_echoes(&self.good_client, b"still served");
        assert_eq!(self.group[0].snapshot().panics, 0);
    }

    #[track_caller]
    fn assert_memory_peaked_under(&self, bytes: usize) {
        let used = take_peak().saturating_sub(self.idle_heap);
        assert!(used < bytes + PER_LOOP, "{used} bytes were used");
    }

    fn next_close(&self) -> CloseReason {
        self.closes.recv_timeout(PATIENCE).expect("no channel has closed")
    }

    #[track_caller]
    fn next_failure(&self) -> io::Error {
        match self.next_close() {
            CloseReason::Failed(error) => error,
            other => panic!("the channel has not failed: {other}"),
        }
    }
}

fn defaults(server: Server) -> Server {
    server
}

/// Sends `bytes` over and over until the server takes no more, and fails if it never stops.
fn send_until_blocked(mut peer: &TcpStream, bytes: &[u8]) {
    SockRef::from(peer).set_send_buffer_size(64 * KIB).unwrap();
    peer.set_write_timeout(Some(ms(50))).unwrap();
    let mut sent = 0;
    while let Ok(count) = peer.write(&bytes[sent % bytes.len()..]) {
        sent += count;
        assert!(sent < 256 * MIB, "the server never pushes back");
    }
}

fn is_too_long(error: &io::Error) -> bool {
    matches!(Error::of(error), Some(Error::FrameTooLong { .. }))
}

#[test]
fn peers_that_never_read_are_no_longer_read() {
    Scene::play(
        || Raw,
        defaults,
        |scene| {
            let peers: Vec<_> = (0..8).map(|_| connect(scene.address)).collect();
            peers.iter().for_each(|peer| send_until_blocked(peer, &HUGE_REPLY));
            scene.assert_unharmed();
            scene.assert_memory_peaked_under(peers.len() * PER_CONNECTION);
            assert!(scene.closes.try_recv().is_err(), "a slow peer is not an error");
        },
    );
}

#[test]
fn a_peer_that_never_reads_cannot_hold_a_closed_channel() {
    let options = |server: Server| {
        server.options(
            ChannelOptions::new().linger(ms(100)).send_buffer(8 * KIB).water_marks(0, 8 * MIB),
        )
    };
    Scene::play(Lines::default, options, |scene| {
        let mut peer = connect(scene.address);
        peer.write_all(&b"huge\n".repeat(7)).unwrap();
        peer.shutdown(Shutdown::Write).unwrap();
        assert_eq!(scene.next_failure().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn small_requests_for_huge_replies_are_answered_one_at_a_time() {
    Scene::play(Lines::default, defaults, |scene| {
        let mut peer = connect(scene.address);
        peer.write_all(&b"huge\n".repeat(200)).unwrap();
        peer.shutdown(Shutdown::Write).unwrap();
        peer.peek(&mut [0]).unwrap();
        scene.assert_unharmed();
        assert_eq!(io::copy(&mut peer, &mut io::sink()).unwrap(), 200 * (MIB as u64 + 1));
        scene.assert_memory_peaked_under(3 * MIB + PER_CONNECTION);
    });
}

#[test]
fn dripping_peers_cost_little_more_than_their_bytes() {
    Scene::play(Lines::default, defaults, |scene| {
        let peers: Vec<_> = (0..100).map(|_| connect(scene.address)).collect();
        wait_until("all are accepted", || scene.group[0].snapshot().channels == peers.len() + 1);
        for _ in 0..20 {
            peers.iter().for_each(|mut peer| peer.write_all(b"a").unwrap());
            assert_echoes(&scene.good_client, b"between drips");
        }
        scene.assert_unharmed();
        scene.assert_memory_peaked_under(peers.len() * 2 * KIB);
        for mut peer in &peers {
            let mut line = [0; 21];
            peer.write_all(b"\n").and_then(|()| peer.read_exact(&mut line)).unwrap();
            assert_eq!(&line, b"aaaaaaaaaaaaaaaaaaaa\n");
        }
    });
}

#[test]
fn an_endless_line_fails_its_channel_though_the_peer_goes_on() {
    let options = |server: Server| server.options(ChannelOptions::new().linger(ms(100)));
    Scene::play(Lines::default, options, |scene| {
        let mut peer = connect(scene.address);
        wait_until("the peer is cut off", || peer.write_all(&HUGE_REPLY[..64 * KIB]).is_err());
        assert!(is_too_long(&scene.next_failure()));
        scene.assert_memory_peaked_under(PER_CONNECTION);
    });
}

#[test]
fn a_codec_without_a_limit_is_held_to_the_channels() {
    Scene::play(
        || Lines::max(usize::MAX),
        defaults,
        |scene| {
            let mut peer = connect(scene.address);
            _ = (0..20).try_for_each(|_| peer.write_all(&HUGE_REPLY));
            drop(peer);
            assert!(is_too_long(&scene.next_failure()));
            // A buffer that doubles holds the old bytes and the new room for a moment.
            scene.assert_memory_peaked_under(4 * 16 * MIB);
        },
    );
}

#[test]
fn a_huge_length_is_refused_at_its_header() {
    Scene::play(
        || LengthField::default().width(8),
        defaults,
        |scene| {
            for length in [u64::MAX, u64::MAX - 7, 1 << 63, 1 << 32, 1 << 30] {
                let mut peer = connect(scene.address);
                peer.write_all(&length.to_be_bytes()).unwrap();
                assert_eq!(read_to_reset(peer), b"");
                assert!(is_too_long(&scene.next_failure()));
            }
            scene.assert_memory_peaked_under(0);
        },
    );
}

#[test]
fn an_allowed_length_reserves_nothing_before_its_bytes_come() {
    Scene::play(
        || LengthField::max(8 * MIB).width(4),
        defaults,
        |scene| {
            let peers: Vec<_> = (0..50).map(|_| connect(scene.address)).collect();
            peers
                .iter()
                .for_each(|mut peer| peer.write_all(&(8 * MIB as u32).to_be_bytes()).unwrap());
            scene.assert_unharmed();
            scene.assert_memory_peaked_under(peers.len() * 2 * KIB);
        },
    );
}

#[test]
fn short_remainders_do_not_pin_the_buffers_of_large_frames() {
    Scene::play(LengthField::default, defaults, |scene| {
        let frame = [&(4 * MIB as u32).to_be_bytes()[..], &vec![0; 4 * MIB]].concat();
        let (sender, mut holders) = (connect(scene.address), Vec::new());
        for _ in 0..20 {
            assert_echoes(&sender, &frame);
            holders.push(connect(scene.address));
            holders.last().unwrap().write_all(&frame[..20_000]).unwrap();
        }
        let held = || scene.group[0].snapshot().held_memory;
        assert!(held() < 4 * MIB + frame.len() * 2, "{} bytes are held", held());
        drop(frame);
        wait_until("they hold only their bytes", || (400_000..500_000).contains(&held()));
        wait_until("nothing else is kept", || heap() < scene.idle_heap + MIB + PER_LOOP);
    });
}

#[test]
fn tables_shrink_after_a_burst_though_its_last_entry_lives() {
    Scene::play(
        || Raw,
        defaults,
        |scene| {
            let burst = scene.group.submit(|cx, _| {
                let timers: Vec<_> =
                    (0..200_000).map(|_| cx.schedule(10 * PATIENCE, |_, _| ())).collect();
                timers[..199_999].iter().for_each(|&timer| assert!(cx.cancel_timer(timer)));
                let me = cx.loop_handle().clone();
                (0..50_000).for_each(|_| cx.when(me.submit(|_, _| ()), |_, _, _| ()).unwrap());
                cx.when(me.termination(), |_, _, _| ()).unwrap();
            });
            resolve(burst).unwrap();
            wait_until("the memory is returned", || heap() < scene.idle_heap + PER_LOOP);
        },
    );
}

#[test]
fn a_flood_of_connections_waits_at_the_limit() {
    Scene::play(
        || Raw,
        |server| server.max_connections(10),
        |scene| {
            let peers: Vec<_> = (0..100).map(|_| connect(scene.address)).collect();
            wait_until("the limit is reached", || scene.group[0].snapshot().channels == 11);
            scene.assert_unharmed();
            assert_eq!(scene.listener.connections(), 10);
            peers.into_iter().for_each(|peer| assert_echoes(peer, b"in my turn"));
            scene.assert_memory_peaked_under(0);
        },
    );
}

#[test]
fn a_flood_that_uses_up_the_descriptors_neither_spins_nor_fills_the_log() {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    Scene::play(
        || Raw,
        defaults,
        |scene| {
            let (soft, hard) = getrlimit(RLIMIT_NOFILE).unwrap();
            let open = || socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None);
            let peers: Vec<_> = (0..100).map(|_| open().unwrap()).collect();
            setrlimit(RLIMIT_NOFILE, (open_fds().len() + 10) as _, hard).unwrap();
            peers.iter().for_each(|peer| peer.connect(&scene.address.into()).unwrap());
            wait_until("accepting has failed", || !logged().is_empty());
            scene.assert_unharmed();
            setrlimit(RLIMIT_NOFILE, soft, hard).unwrap();
            // Some systems drop the connection that could not be accepted, so not all can be asked.
            let last = peers.last().unwrap();
            last.set_read_timeout(Some(PATIENCE)).unwrap();
            assert_echoes(last, b"in my turn");
        },
    );
}

#[test]
fn a_reset_at_any_stage_frees_its_channel() {
    let stages: [fn(&TcpStream); 7] = [
        |_| {},
        |peer| assert_echoes(peer, b"idle\n"),
        |mut peer| peer.write_all(b"half a li").unwrap(),
        |mut peer| peer.write_all(b"unread\n").unwrap(),
        |mut peer| _ = peer.write_all(&b"huge\n".repeat(50)).and_then(|()| peer.peek(&mut [0])),
        |mut peer| _ = peer.write_all(b"huge\n").and_then(|()| peer.shutdown(Shutdown::Write)),
        |mut peer| _ = peer.write_all(&HUGE_REPLY[..70 * KIB]).and_then(|()| peer.read(&mut [0])),
    ];
    Scene::play(Lines::default, defaults, |scene| {
        for stage in stages.iter().cycle().take(20 * stages.len()) {
            let peer = connect(scene.address);
            stage(&peer);
            reset(peer);
            assert_echoes(&scene.good_client, b"between resets");
        }
        scene.listener.pause();
        scene.assert_unharmed();
        (0..20).for_each(|_| reset(connect(scene.address)));
        scene.listener.resume();
        assert_echoes(connect(scene.address), b"behind the dead\n");
    });
}

#[cfg(feature = "rustls")]
#[test]
fn a_stalled_tls_handshake_times_out() {
    let with_tls = |server: Server| server.options(crate::tls::server().handshake_timeout(ms(500)));
    Scene::play(
        || Raw,
        with_tls,
        |scene| {
            let mut hello = Vec::new();
            crate::tls::client().write_tls(&mut hello).unwrap();
            let peers = [0, 1, 5, hello.len() - 1, hello.len()].map(|len| {
                let mut peer = connect(scene.address);
                peer.write_all(&hello[..len]).unwrap();
                peer
            });
            scene.assert_unharmed();
            peers.iter().for_each(|_| assert_eq!(scene.next_failure().kind(), ErrorKind::TimedOut));

            // Progress must not extend the time.
            let mut dripper = connect(scene.address);
            let is_cut = hello.iter().any(|&byte| {
                std::thread::sleep(ms(50));
                dripper.write_all(&[byte]).is_err()
            });
            assert!(is_cut && scene.next_failure().kind() == ErrorKind::TimedOut);
            scene.assert_memory_peaked_under(peers.len() * 64 * KIB);
        },
    );
}
