//! A panic in user code costs one channel, and never its loop.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use netloop::codec::Raw;
use netloop::{Bytes, Client, Codec, Error, EventLoopGroup, Input, Layer, Output, Server};

use crate::probe::*;

fn boom() -> Why {
    Own(Error::Panicked("boom".into()))
}

#[track_caller]
fn assert_survived(group: &EventLoopGroup, panics: u64) {
    assert_echoes(connect(serve_echo(Server::new(group))), b"alive");
    wait_until("the panics are counted", || group.loops()[0].snapshot().panics >= panics);
    assert_eq!(group.loops()[0].snapshot().panics, panics);
}

#[test]
fn a_panic_in_any_callback_closes_that_channel() {
    for victim in [Open, message("a"), ReadComplete, End, Timer, User(1), Sent(2)] {
        let fatal = victim.clone();
        let (live, mut peer) = Live::tcp(defaults(), move |ch, seen| {
            assert!(*seen != fatal, "boom");
            if *seen == Open {
                ch.set_timer(ms(1));
                ch.notify(1_u32);
                ch.mark(2)?;
            }
            Ok(())
        });
        _ = peer.write_all(b"a").and_then(|()| peer.shutdown(std::net::Shutdown::Write));
        assert_eq!(live.log.closed(), boom(), "{victim:?}");
        assert_survived(&live.group, 1);
    }
}

/// Panics in whatever part it is given.
struct Bomb;

impl Codec for Bomb {
    type In<'a> = &'a [u8];
    type Out = [u8];

    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        assert!(input.bytes().is_empty(), "boom");
        Ok(None)
    }

    fn encode(&mut self, _: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        output.put(b"half");
        panic!("boom")
    }
}

impl Layer for Bomb {
    fn decode(&mut self, _: &[u8], _: &mut Vec<u8>, _: &mut Output<'_>) -> io::Result<()> {
        panic!("boom")
    }

    fn encode(&mut self, _: &[u8], _: &mut Output<'_>) -> io::Result<()> {
        panic!("boom")
    }
}

#[test]
fn a_panic_in_a_decoder_closes_that_channel() {
    let (ours, mut peer) = tcp_pair();
    let live = Live::adopt(ours, defaults(), Bomb, passive);
    peer.write_all(b"a").unwrap();
    assert_eq!(live.log.closed(), boom());
    assert_survived(&live.group, 1);
}

#[test]
fn a_panic_in_an_encoder_closes_its_own_channel_and_not_the_writers() {
    let ((writer, peer), (ours, mut theirs), log) =
        (Live::tcp(defaults(), echo), tcp_pair(), Log::default());
    let probe = log.probe(passive);
    let result = writer.act(|ch| {
        let id = ch.register(ours, Bomb, probe)?;
        ch.channel(id)?.write(b"a")
    });
    assert_eq!((refusal(result), log.closed()), (boom(), boom()));
    theirs.read(&mut [0]).unwrap_err();
    assert_echoes(peer, b"alive");
    assert_survived(&writer.group, 1);
}

#[test]
fn a_panic_in_a_layer_closes_that_channel() {
    for is_inbound in [true, false] {
        let (live, mut peer) = Live::tcp(defaults().layer(|| Ok(Bomb)), passive);
        match is_inbound {
            true => peer.write_all(b"a").unwrap(),
            false => live.handle.write(*b"a").unwrap(),
        }
        assert_eq!(live.log.closed(), boom());
        assert_survived(&live.group, 1);
    }
}

#[test]
fn a_panic_in_a_servers_factory_drops_one_connection_and_frees_its_place() {
    let (group, is_first) = (group_of(1), AtomicBool::new(true));
    let bound = Server::new(&group).max_connections(1).bind(ANY_PORT, move |_| {
        assert!(!is_first.swap(false, Ordering::Relaxed), "boom");
        (Raw, Echo)
    });
    let address = address_of(&resolve(bound).unwrap());
    assert_eq!(read_to_end(connect(address)), b"");
    assert_echoes(connect(address), b"a");
    assert_survived(&group, 1);
}

#[test]
fn a_panic_in_a_clients_factory_or_a_layers_fails_the_promise() {
    let group = group_of(1);
    let made = group.register::<Echo>(unix_pair().0, || panic!("boom"));
    assert_eq!(refusal(resolve(made)), boom());
    let client = Client::new(&group).options(defaults().layer::<Bomb>(|| panic!("boom")));
    let (ours, _theirs) = unix_pair();
    assert_eq!(refusal(resolve(client.register(ours, || (Raw, Echo)))), boom());
    assert_survived(&group, 2);
}

#[test]
fn a_panic_in_an_offloaded_job_fails_its_channel() {
    let (live, peer) = Live::tcp(defaults(), passive);
    live.act(|ch| ch.offload_in_order(|| panic!("boom"), |_: &mut Probe<Raw>, _, _, ()| Ok(())))
        .unwrap();
    assert_eq!(read_to_reset(peer), b"");
    assert_eq!(live.log.closed(), boom());
    assert_survived(&live.group, 1);
}

struct BadDrop([u8; 1000]);

impl Drop for BadDrop {
    fn drop(&mut self) {
        panic!("boom");
    }
}

impl AsRef<[u8]> for BadDrop {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[test]
fn a_panic_in_a_handlers_destructor_is_contained() {
    let held = BadDrop([0; 1000]);
    let (live, _peer) = Live::tcp(defaults(), move |_, _| Ok(_ = held.as_ref()));
    live.handle.abort();
    assert_eq!(live.log.closed(), Aborted);
    assert_survived(&live.group, 1);
}

#[test]
fn a_panic_in_a_buffers_destructor_is_contained_whether_it_was_sent_or_not() {
    for is_sent in [true, false] {
        let (live, _peer) = Live::tcp(defaults(), passive);
        live.act(move |ch| {
            write_shared(ch, Bytes::from_owner(BadDrop([0; 1000]))).unwrap();
            if !is_sent {
                ch.abort();
            }
        });
        assert_eq!(live.log.closed(), if is_sent { boom() } else { Aborted });
        assert_survived(&live.group, 1);
    }
}

#[test]
fn many_destructors_that_panic_together_do_not_abort_the_process() {
    struct Bomb(Vec<u8>);
    impl std::borrow::Borrow<[u8]> for Bomb {
        fn borrow(&self) -> &[u8] {
            &self.0
        }
    }
    impl AsRef<[u8]> for Bomb {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("boom")
        }
    }
    fn bombs() -> impl Iterator<Item = Bomb> {
        (0..3).map(|_| Bomb(vec![0; 1000]))
    }
    let ways: [Action; 3] = [
        |ch| bombs().for_each(|bomb| ch.channel_handle().write(bomb).unwrap()),
        |ch| {
            bombs().for_each(|bomb| write_shared(ch, netloop::Bytes::from_owner(bomb)).unwrap());
            ch.abort();
        },
        |ch| {
            bombs().for_each(|bomb| ch.channel_handle().notify(bomb).unwrap());
            ch.abort();
        },
    ];
    in_own_process(|| {
        for way in ways {
            let mut event_loop = unsliced_loop(());
            let ((ours, _peer), log) = (tcp_pair(), Log::default());
            let id = event_loop.register(ours, netloop::codec::Raw, log.probe(passive)).unwrap();
            way(&mut event_loop.channel(id).unwrap());
            poll_turns(&mut event_loop, 3);
            assert!(log.closed() != Finished && event_loop.loop_handle().snapshot().panics > 0);
        }
    });
}
