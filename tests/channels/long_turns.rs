//! What a busy loop puts off, or sends early, changes no outcome.

use std::io::Write;
use std::os::unix::net::UnixStream;

use netloop::EventLoop;
use netloop::codec::{Lines, Raw};

use crate::probe::*;

/// Returns the peers of 100 echoing channels.
fn open_crowd(event_loop: &mut EventLoop) -> Vec<UnixStream> {
    let open = |_| {
        let (ours, theirs) = unix_pair();
        event_loop.register(ours, Raw, Echo).unwrap();
        theirs
    };
    let peers = (0..100).map(open).collect();
    poll_turns(event_loop, 3);
    peers
}

fn speak(peers: &[UnixStream]) {
    peers.iter().for_each(|mut peer| peer.write_all(b"ab").unwrap());
}

#[test]
fn an_upgrade_still_waits_for_the_end() {
    let (mut event_loop, (ours, mut theirs)) = (unsliced_loop(()), unix_pair());
    let probe = Log::default().probe(|ch, seen| {
        if let Message(_) = seen {
            ch.channel_handle().write(*b"101")?;
            ch.upgrade(Raw, Echo);
        }
        Ok(())
    });
    event_loop.register(ours, Lines::default(), probe).unwrap();
    let crowd = open_crowd(&mut event_loop);
    theirs.write_all(b"upgrade\nraw").unwrap();
    speak(&crowd);
    poll_turns(&mut event_loop, 3);
    assert_eq!(read_exactly(theirs, 7), b"101\nraw");
}

// The other BSDs may drop input on a reset.
#[cfg(any(target_os = "linux", target_os = "netbsd"))]
#[test]
fn a_pause_that_ends_in_its_turn_costs_no_input_before_a_reset() {
    let (mut event_loop, (ours, mut theirs)) = (unsliced_loop(()), tcp_pair());
    let log = Log::default();
    let id = event_loop.register(ours, Raw, log.probe(passive)).unwrap();
    let crowd = open_crowd(&mut event_loop);
    speak(&crowd);
    theirs.write_all(b"last").unwrap();
    reset(theirs);
    event_loop.channel(id).unwrap().pause();
    event_loop.execute(move |cx, _| cx.channel(id).unwrap().resume()).unwrap();
    poll_turns(&mut event_loop, 5);
    assert_eq!(log.messages(), [b"last"]);
}

/// Everything is cut at every step.
fn hurried_loop() -> EventLoop {
    let options = netloop::LoopOptions::new().time_slice(std::time::Duration::from_micros(1));
    EventLoop::with_options((), options).unwrap()
}

fn roomy_pair() -> (std::net::TcpStream, std::net::TcpStream) {
    let listener = std::net::TcpListener::bind(ANY_PORT).unwrap();
    socket2::SockRef::from(&listener).set_recv_buffer_size(LARGE_BUFFER).unwrap();
    let theirs = connect(listener.local_addr().unwrap());
    socket2::SockRef::from(&theirs).set_send_buffer_size(LARGE_BUFFER).unwrap();
    (listener.accept().unwrap().0, theirs)
}

#[test]
fn a_loop_that_is_dropped_delivers_all_that_had_arrived() {
    let (mut event_loop, (ours, mut theirs), log) = (hurried_loop(), roomy_pair(), Log::default());
    let looking_glass = ours.try_clone().unwrap();
    event_loop.register(ours, Lines::default(), log.probe(polite)).unwrap();
    poll_turns(&mut event_loop, 2);
    theirs.write_all(&[&[b'x'; 99][..], b"\n"].concat().repeat(1500)).unwrap();
    wait_until("it has all arrived", || {
        looking_glass.peek(&mut vec![0; 150_000]).ok() == Some(150_000)
    });
    drop(event_loop);
    assert_eq!((log.messages().len(), log.closed()), (1500, Finished));
}

#[test]
fn output_that_awaits_its_turn_counts_against_no_limit() {
    for flushes in [false, true] {
        let (mut event_loop, (theirs, ours)) = (hurried_loop(), roomy_pair());
        let options = if flushes { defaults() } else { defaults().max_output(20_000) };
        let id = event_loop.register_with(ours, &options, Raw, Echo).unwrap();
        let mut ch = event_loop.channel(id).unwrap();
        for len in [150_000, 30_000] {
            ch.write_with(|output| output.write_all(&pattern(len))).unwrap();
        }
        assert!(!flushes || ch.flush().is_ok() && ch.queued_output() == 0);
        poll_turns(&mut event_loop, 5);
        read_exactly(theirs, 180_000);
    }
}

#[test]
fn a_long_run_of_datagrams_is_sent_over_several_turns_and_before_a_close() {
    struct Mute;

    impl netloop::DatagramHandler for Mute {
        fn on_packet(
            &mut self,
            _: &mut netloop::DatagramSocket,
            _: &mut (),
            _: netloop::Packet,
        ) -> std::io::Result<()> {
            Ok(())
        }
    }

    let (mut event_loop, peers) =
        (hurried_loop(), [(); 50].map(|()| std::net::UdpSocket::bind(ANY_PORT).unwrap()));
    let id = event_loop.bind_datagram(ANY_PORT, Mute).unwrap();
    let mut socket = event_loop.datagram(id).unwrap();
    for peer in peers.iter().cycle().take(1000) {
        socket.send_to(b"news", peer.local_addr().unwrap()).unwrap();
        peer.set_nonblocking(true).unwrap();
    }
    socket.close();
    let (mut received, mut turns) = (0, 0);
    wait_until("all have come", || {
        turns += usize::from(event_loop.datagram(id).is_ok());
        poll_turns(&mut event_loop, 1);
        received += peers
            .iter()
            .flat_map(|peer| std::iter::from_fn(|| peer.recv(&mut [0; 9]).ok()))
            .count();
        received == 1000
    });
    assert!(turns > 1 && event_loop.datagram(id).is_err());
}
