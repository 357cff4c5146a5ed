//! The counts of bytes, accepts and failures, and what an error tells of its cause.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;

use netloop::codec::{Lines, Raw};
use netloop::{Channel, CloseReason, Error, Failures, Handler, Server, TestLoop};

use crate::probe::*;

struct Meter(mpsc::Sender<(u64, u64)>);

impl Handler for Meter {
    type Codec = Raw;

    fn on_read(&mut self, _: &mut Channel, _: &mut (), _: &[u8]) -> io::Result<()> {
        unreachable!("it is relayed")
    }

    fn on_close(&mut self, ch: &mut Channel, _: &mut (), _: CloseReason) {
        self.0.send((ch.bytes_received(), ch.bytes_sent())).unwrap();
    }
}

#[test]
fn relayed_bytes_are_counted_whether_copied_or_spliced() {
    let (group, (near, mut client), (far, mut server)) = (group_of(1), tcp_pair(), tcp_pair());
    let [(near_total, near_count), (far_total, far_count)] = [(); 2].map(|()| mpsc::channel());
    let relay = group.submit(move |cx, _| {
        let (near, far) =
            (cx.register(near, Raw, Meter(near_total))?, cx.register(far, Raw, Meter(far_total))?);
        cx.relay(near, far)
    });
    resolve(relay).unwrap().unwrap();
    let download =
        std::thread::spawn(move || (read_to_end(&server), server.write_all(&pattern(8 * MIB))));
    client.write_all(b"get").and(client.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(read_to_end(client).len(), 8 * MIB);
    assert_eq!(download.join().unwrap().0, b"get");
    let (all, counts) =
        (8 * MIB as u64, [near_count, far_count].map(|it| it.recv_timeout(PATIENCE).unwrap()));
    assert_eq!(counts, [(3, all), (all, 3)]);
    let totals = || (group[0].snapshot().bytes_received, group[0].snapshot().bytes_sent);
    wait_until("the loop has published them", || totals() == (all + 3, all + 3));
}

#[test]
fn each_failure_is_counted_once_under_its_kind() {
    let mut test = TestLoop::new(());
    let strict = |ch: &mut Channel, seen: &Seen| match seen {
        Message(line) if line == b"flood" => (0..9).try_for_each(|_| ch.write(&[0; 50])),
        Message(_) => Err(io::Error::other("no")),
        TimedOut(_) => Err(ErrorKind::TimedOut.into()),
        seen => polite(ch, seen),
    };
    let options = defaults().water_marks(1, 1).max_output(99).read_timeout(secs(1)).linger(secs(1));
    let [reset, garbled, flooded, refused, _silent, finished, near, far] =
        [(); 8].map(|()| open(&mut test, options.clone(), Lines::max(99), strict).0);
    test.reset(reset);
    test.feed(garbled, &[0; 100]);
    test.set_window(flooded, 0);
    test.feed(flooded, b"flood\n");
    test.feed(refused, b"hi\n");
    test.end_input(finished);
    test.with(|cx, _| cx.relay(near, far)).unwrap();
    test.reset(near);
    test.advance(secs(5));
    let Failures { connect, reset, timeout, bad_input, limit, relay, other, .. } =
        test.with(|cx, _| cx.loop_handle().snapshot().failures);
    assert_eq!([connect, reset, timeout, bad_input, limit, relay, other], [0, 2, 1, 1, 1, 1, 1]);
}

#[test]
fn a_relay_fails_with_its_partners_cause_and_its_code() {
    let (group, (upstream, _guard)) = (group_of(1), refusing_address());
    let script = move |ch: &mut Channel, seen: &Seen| {
        if *seen != Open {
            return Ok(());
        }
        let (near, far) = (ch.id(), ch.connect(upstream, Raw, Echo)?);
        ch.relay(near, far)
    };
    let (listener, log) = serve(Server::new(&group), script);
    let _client = connect(address_of(&listener));
    let reason = log.take_reason();
    let error = reason.error().unwrap();
    assert_eq!(
        (error.kind(), Error::os_code(error)),
        (ErrorKind::ConnectionRefused, Some(libc::ECONNREFUSED)),
        "{error}"
    );
    assert!(error.to_string().contains(&upstream.to_string()), "{error}");
    wait_until("both are counted", || {
        let failures = group[0].snapshot().failures;
        (failures.connect, failures.relay) == (1, 1)
    });
}

#[test]
fn a_peer_that_is_refused_is_reset_and_gets_no_handler() {
    static IS_WELCOME: AtomicBool = AtomicBool::new(false);
    let group = group_of(1);
    let allows = |peer: &netloop::Address| {
        peer.socket_addr().unwrap().ip().is_loopback() && IS_WELCOME.load(SeqCst)
    };
    let (listener, log) = serve(Server::new(&group).max_connections(1).accept_if(allows), echo);
    (0..3).for_each(|_| assert_eq!(read_to_reset(connect(address_of(&listener))), b""));
    assert_eq!(log.all(), []);
    IS_WELCOME.store(true, SeqCst);
    assert_echoes(connect(address_of(&listener)), b"hi");
    wait_until("all are counted", || {
        (group[0].snapshot().accepted, group[0].snapshot().refused) == (1, 3)
    });
}
