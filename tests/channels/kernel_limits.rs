//! Socket buffers, datagram sizes and source addresses, whose defaults and limits differ by system.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::net::UnixDatagram;

use netloop::codec::{Lines, Raw};
use netloop::{
    DatagramHandler, DatagramId, DatagramOptions, DatagramSocket, EventLoop, Packet, Server,
};
use socket2::SockRef;

use crate::probe::*;

struct Mirror;

impl DatagramHandler for Mirror {
    fn on_packet(
        &mut self,
        socket: &mut DatagramSocket,
        _: &mut (),
        packet: Packet,
    ) -> io::Result<()> {
        socket.send_to(packet.data, packet.from)
    }
}

/// Returns its port too.
fn mirror(address: &str, options: DatagramOptions) -> (EventLoop, DatagramId, u16) {
    let mut event_loop = unsliced_loop(());
    let id = event_loop.bind_datagram_with(address, &options, Mirror).unwrap();
    let port =
        event_loop.datagram(id).unwrap().local_address().unwrap().socket_addr().unwrap().port();
    (event_loop, id, port)
}

fn client() -> UdpSocket {
    let socket = UdpSocket::bind(ANY_PORT).unwrap();
    let roomy = SockRef::from(&socket);
    roomy.set_send_buffer_size(100_000).and(roomy.set_recv_buffer_size(200_000)).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

/// Returns the reply's length and source.
fn ask(
    event_loop: &mut EventLoop,
    client: &UdpSocket,
    to: (&str, u16),
    len: usize,
) -> (usize, SocketAddr) {
    client.send_to(&vec![7; len], to).unwrap();
    let reply = |_| {
        turn(event_loop, ms(100));
        client.recv_from(&mut [0; 1 << 16]).ok()
    };
    (0..30).find_map(reply).expect("no reply")
}

#[test]
fn a_buffer_size_beyond_the_systems_limit_is_capped() {
    for bytes in [0, 16 * MIB, usize::MAX] {
        let (group, options) = (group_of(1), defaults().send_buffer(bytes).receive_buffer(bytes));
        assert_echoes(connect(serve_echo(Server::new(&group).options(options))), b"hello");
    }
    let (mut event_loop, id, _) = mirror(ANY_PORT, DatagramOptions::new().receive_buffer(1 << 30));
    assert!(
        SockRef::from(&event_loop.datagram(id).unwrap().fd()).recv_buffer_size().unwrap() > 150_000
    );
}

#[test]
fn the_longest_udp_datagram_is_sent_on_default_settings() {
    let (mut event_loop, _, port) = mirror(ANY_PORT, DatagramOptions::new());
    for len in [9217, 65_507] {
        assert_eq!(ask(&mut event_loop, &client(), ("127.0.0.1", port), len).0, len);
    }
}

#[test]
fn a_long_datagram_is_sent_on_an_adopted_unix_socket() {
    let ((ours, theirs), mut event_loop) = (UnixDatagram::pair().unwrap(), unsliced_loop(()));
    SockRef::from(&theirs).set_recv_buffer_size(100_000).and(theirs.set_nonblocking(true)).unwrap();
    let id = event_loop.register_datagram(ours, Mirror).unwrap();
    event_loop.datagram(id).unwrap().send(&[0; 7000]).unwrap();
    poll_turns(&mut event_loop, 2);
    assert_eq!(theirs.recv(&mut [0; 8000]).unwrap(), 7000);
}

#[test]
fn a_connected_socket_can_still_name_its_peer() {
    let (client, local) = (client(), "127.0.0.1");
    for address in [ANY_PORT, "0.0.0.0:0"] {
        let (mut event_loop, id, port) = mirror(address, DatagramOptions::new());
        event_loop.datagram(id).unwrap().set_peer(client.local_addr().unwrap()).unwrap();
        assert_eq!(ask(&mut event_loop, &client, (local, port), 4).0, 4);
    }
    let (adopted, mut event_loop) = (UdpSocket::bind(ANY_PORT).unwrap(), unsliced_loop(()));
    let port =
        adopted.connect(client.local_addr().unwrap()).and(adopted.local_addr()).unwrap().port();
    event_loop.register_datagram(adopted, Mirror).unwrap();
    assert_eq!(ask(&mut event_loop, &client, (local, port), 4).0, 4);
}

#[cfg(not(any(system = "openbsd", system = "dragonfly")))]
#[test]
fn an_ipv6_wildcard_answers_ipv4_from_the_address_that_was_asked() {
    if has_ipv6() {
        let (mut event_loop, _, port) = mirror("[::]:0", DatagramOptions::new());
        // Only Linux has the rest of that subnet without being told.
        let asked = if cfg!(target_os = "linux") { "127.0.0.2" } else { "127.0.0.1" };
        assert_eq!(ask(&mut event_loop, &client(), (asked, port), 4).1.ip().to_string(), asked);
    }
}

#[test]
fn descriptors_wait_for_room_as_bytes_do() {
    let (ours, theirs) = unix_pair();
    let sender = Live::adopt(ours, defaults(), Raw, passive);
    sender.act(|ch| {
        let (pipe, line) = (io::pipe().unwrap().0, [&[b'x'; 8000][..], b"\n"].concat());
        (0..40).for_each(|_| ch.write_fd(&line, pipe.try_clone().unwrap()).unwrap());
        ch.close();
    });
    let receiver = Live::adopt(
        theirs,
        defaults().receive_fds(true),
        Lines::default(),
        |ch, seen| match seen {
            Message(_) => ch.take_fd().map(drop),
            _ => polite(ch, seen),
        },
    );
    assert_eq!((receiver.log.closed(), sender.log.closed()), (Finished, Finished));
    assert_eq!(receiver.log.messages().len(), 40);
}

#[cfg(kqueue_model)]
#[test]
fn a_send_that_runs_out_of_memory_never_repeats_a_byte() {
    use std::io::Read;
    use std::os::fd::AsRawFd;
    unsafe extern "C" {
        safe fn kqueue_model_starve_next_send(fd: i32);
    }
    for len in [1000, 5000, 50_000] {
        let (live, mut peer) = Live::tcp(defaults(), passive);
        live.act(move |ch| {
            kqueue_model_starve_next_send(ch.fd().unwrap().as_raw_fd());
            _ = ch.write(&pattern(len));
            ch.close();
        });
        let mut received = Vec::new();
        let is_whole = peer.read_to_end(&mut received).is_ok();
        assert!(pattern(len).starts_with(&received), "{} of {len}", received.len());
        assert_eq!([is_whole, received.len() == len], [!cfg!(lossy_enobufs) || len == 1000; 2]);
        drop(peer);
        assert_eq!(live.log.closed() == Finished, is_whole);
    }
}
