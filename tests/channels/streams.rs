//! Bulk data over real sockets: copied, shared, and from files.

use std::io::{ErrorKind, Read, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use netloop::codec::Raw;
use netloop::{Bytes, Client, Server};

use crate::probe::*;

#[test]
fn fifty_mebibytes_in_random_pieces_pass_through_small_buffers_unchanged() {
    let (group, bytes) = (group_of(1), pattern(50 * MIB));
    // Any smaller, and loopback TCP waits on its timers.
    let options = defaults().send_buffer(64 << 10).receive_buffer(64 << 10);
    let peer = connect(serve_echo(Server::new(&group).options(options)));
    thread::scope(|scope| {
        scope.spawn(|| {
            split(1, &bytes, 100_000).for_each(|piece| (&peer).write_all(piece).unwrap())
        });
        assert!(split(2, &bytes, 100_000).all(|piece| read_exactly(&peer, piece.len()) == piece));
    });
}

#[test]
fn thousands_of_queued_pieces_leave_in_order_through_a_tiny_buffer() {
    let (ours, peer) = unix_pair();
    let live = Live::adopt(ours, defaults().send_buffer(4096), Raw, passive);
    let bytes = Bytes::from(pattern(2 * MIB));
    let queued = bytes.clone();
    live.act(move |ch| {
        for (index, piece) in split(3, &queued, 1000).enumerate() {
            match index % 4 {
                0 => ch.write(piece).and(ch.write(b"")).unwrap(),
                _ => write_shared(ch, queued.slice_ref(piece)).and(write_shared(ch, "")).unwrap(),
            }
        }
        ch.close();
    });
    assert!(read_to_end(peer) == bytes);
}

#[test]
fn one_huge_reply_reaches_a_slow_reader_on_default_settings() {
    let (live, mut peer) = Live::tcp(defaults(), |ch, seen| match seen {
        Message(_) => ch.write(b"head").and(ch.write(&pattern(64 * MIB))).and(ch.write(b"tail")),
        _ => polite(ch, seen),
    });
    peer.write_all(b"?").unwrap();
    peer.shutdown(std::net::Shutdown::Write).unwrap();
    live.log.wait_for(Writable(false));
    assert_eq!(read_exactly(&peer, 4), b"head");
    assert!(
        pattern(64 * MIB).chunks(50_000).all(|piece| read_exactly(&peer, piece.len()) == piece)
    );
    assert_eq!(read_to_end(peer), b"tail");
    assert_eq!(live.log.closed(), Finished);
}

/// Writes its bytes at once, and checks that the same come back.
struct Exchange(Bytes, &'static AtomicUsize);

impl netloop::Handler for Exchange {
    type Codec = Raw;

    fn on_open(&mut self, ch: &mut netloop::Channel, _: &mut ()) -> std::io::Result<()> {
        write_shared(ch, self.0.clone())
    }

    fn on_read(
        &mut self,
        _: &mut netloop::Channel,
        _: &mut (),
        data: &[u8],
    ) -> std::io::Result<()> {
        assert!(self.0.split_to(data.len()) == data);
        self.1.fetch_add(data.len(), Ordering::Relaxed);
        Ok(())
    }
}

#[test]
fn a_client_and_a_server_that_both_write_a_lot_at_once_do_not_deadlock() {
    static RECEIVED: AtomicUsize = AtomicUsize::new(0);
    let (group, bytes) = (group_of(2), Bytes::from(pattern(64 * MIB)));
    let make = move || (Raw, Exchange(bytes.clone(), &RECEIVED));
    let for_client = make.clone();
    let listener = resolve(Server::new(&group).bind(ANY_PORT, move |_| make())).unwrap();
    resolve(Client::new(&group).connect(listener.local_address(), for_client)).unwrap();
    wait_until("both have everything", || RECEIVED.load(Ordering::Relaxed) == 128 * MIB);
}

#[test]
fn a_flood_takes_only_its_share_of_each_turn() {
    let (mut test, flood, log) = simulate(defaults(), Raw, passive);
    let other = test.open(Raw, log.probe(passive));
    for id in [flood, other] {
        act(&mut test, id, |ch| ch.pause());
    }
    test.feed(flood, &vec![0; 4 * MIB]);
    test.feed(other, b"me too");
    test.with(|cx, _| [flood, other].map(|id| cx.channel(id).unwrap().resume()));
    let ahead = log.messages().into_iter().take_while(|bytes| bytes != b"me too");
    assert!(ahead.map(|bytes| bytes.len()).sum::<usize>() <= 256 << 10);
}

#[test]
fn other_clients_are_served_during_a_flood() {
    let (group, is_done) = (group_of(1), AtomicBool::new(false));
    let address = serve_echo(Server::new(&group));
    let (flood, other) = (connect(address), connect(address));
    thread::scope(|scope| {
        scope.spawn(|| {
            let chunk = vec![0; MIB];
            for _ in (0..1000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                (&flood).write_all(&chunk).unwrap();
            }
            flood.shutdown(std::net::Shutdown::Write).unwrap();
        });
        read_exactly(&flood, MIB);
        scope.spawn(|| std::io::copy(&mut &flood, &mut std::io::sink()).unwrap());
        (0..50).for_each(|_| assert_echoes(&other, b"ping"));
        is_done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn a_shared_buffer_is_queued_without_a_copy_and_let_go_once_sent() {
    let (mut test, id, _) = simulate(defaults(), Raw, passive);
    let bytes = Bytes::from(pattern(10_000));
    test.set_window(id, 1000);
    act(&mut test, id, |ch| write_shared(ch, bytes.clone()).unwrap());
    assert!(!bytes.is_unique());
    assert!(read_all(&mut test, id) == bytes && bytes.is_unique());
}

#[test]
fn file_regions_keep_their_place_between_buffers() {
    let (bytes, (live, peer)) = (pattern(9 * MIB), Live::tcp(defaults(), passive));
    let file = file_of(&bytes);
    live.act(move |ch| {
        ch.write(b"<").and(write_file(ch, &file, 1234..8 * MIB)).and(ch.write(b"|")).unwrap();
        write_file(ch, &file, 5..5).and(write_file(ch, &file, 0..3)).and(ch.write(b">")).unwrap();
        ch.close();
    });
    assert!(read_to_end(peer) == [b"<", &bytes[1234..8 * MIB], b"|", &bytes[..3], b">"].concat());
    assert_eq!(live.log.closed(), Finished);
}

#[test]
fn a_file_that_shrinks_in_mid_send_fails_the_channel() {
    let (file, (live, mut peer)) = (file_of(b""), Live::tcp(defaults(), passive));
    file.set_len(64 << 20).unwrap();
    let queued = file.clone();
    live.act(move |ch| write_file(ch, &queued, 0..64 * MIB).unwrap());
    file.set_len(100).unwrap();
    assert_eq!(refusal(peer.read_to_end(&mut Vec::new())), Io(ErrorKind::ConnectionReset));
    assert_eq!(live.log.closed(), Io(ErrorKind::UnexpectedEof));
}

#[test]
fn a_file_is_copied_where_it_cannot_be_sent_directly() {
    let (mut test, id, log) = simulate(defaults(), Raw, passive);
    let (bytes, file) = (pattern(200_000), file_of(&pattern(200_000)));
    test.set_window(id, 30_000);
    act(&mut test, id, |ch| write_file(ch, &file, 7..200_000).unwrap());
    assert!(read_all(&mut test, id) == bytes[7..]);
    _ = act(&mut test, id, |ch| write_file(ch, &file, 199_999..200_001));
    assert_eq!(log.closed(), Io(ErrorKind::UnexpectedEof));
}
