//! Byte layers of the user's own.

use std::io::{self, ErrorKind};

use netloop::codec::{Lines, Raw};
use netloop::{Channel, ChannelOptions, Layer, Output};

use crate::probe::*;

/// Each end sends `+`, then its bytes with `key` added, then a zero.
struct Shift {
    key: u8,
    is_ready: bool,
    has_ended: bool,
}

fn shift(key: u8) -> Shift {
    Shift { key, is_ready: false, has_ended: false }
}

fn shifted() -> ChannelOptions {
    defaults().layer(|| Ok(shift(1)))
}

impl Layer for Shift {
    fn start(&mut self, wire: &mut Output<'_>) -> io::Result<()> {
        wire.put(b"+");
        Ok(())
    }

    fn decode(&mut self, wire: &[u8], plain: &mut Vec<u8>, _: &mut Output<'_>) -> io::Result<()> {
        for &byte in wire {
            match byte {
                b'+' if !self.is_ready => self.is_ready = true,
                _ if !self.is_ready => return Err(ErrorKind::InvalidData.into()),
                0 => self.has_ended = true,
                _ => plain.push(byte - self.key),
            }
        }
        Ok(())
    }

    fn encode(&mut self, plain: &[u8], wire: &mut Output<'_>) -> io::Result<()> {
        wire.put(&plain.iter().map(|byte| byte + self.key).collect::<Vec<_>>());
        Ok(())
    }

    fn finish(&mut self, wire: &mut Output<'_>) -> io::Result<()> {
        wire.put(&[0]);
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.is_ready
    }

    fn has_input_ended(&self) -> bool {
        self.has_ended
    }

    fn check_end(&self) -> io::Result<()> {
        Err(ErrorKind::UnexpectedEof.into())
    }
}

#[test]
fn writes_and_marks_wait_for_the_handshake() {
    let (mut test, id, log) = simulate(shifted(), Raw, echo);
    act(&mut test, id, |ch| ch.write(b"a").and(ch.mark(1)).unwrap());
    assert_eq!((test.output(id), log.events()), (b"+".to_vec(), vec![Open]));
    test.feed(id, b"+y\0");
    assert_eq!(test.output(id), b"by\0");
    test.end_input(id);
    assert_eq!(log.events(), [Open, Handshake, Sent(1), message("x"), End, Closed(Finished)]);
}

#[test]
fn layers_stack_with_the_first_next_to_the_socket() {
    let (mut test, id, log) = simulate(shifted().layer(|| Ok(shift(2))), Raw, echo);
    test.feed(id, b"+,d");
    assert_eq!((log.messages(), test.output(id)), (vec![b"a".to_vec()], b"+,d".to_vec()));
    assert_eq!(act(&mut test, id, |ch| ch.layer::<Shift>().unwrap().key), 2);
}

#[test]
fn a_handshake_goes_on_while_the_channel_is_paused_or_closing() {
    let (mut test, id, _) = simulate(shifted(), Raw, passive);
    act(&mut test, id, |ch| {
        ch.pause();
        ch.write(b"a").unwrap();
        ch.close();
    });
    test.feed(id, b"+");
    assert_eq!(test.output(id), b"+b\0");
}

#[test]
fn a_handshake_times_out() {
    let (mut test, _, log) = simulate(shifted().handshake_timeout(secs(3)), Raw, passive);
    test.advance(ms(2999));
    assert_eq!(log.events(), [Open]);
    test.advance(ms(1));
    assert_eq!(log.closed(), Io(ErrorKind::TimedOut));
}

#[test]
fn an_end_that_the_layer_refuses_comes_after_the_messages_before_it() {
    let (mut test, id, log) = simulate(shifted(), Raw, polite);
    test.feed(id, b"+b");
    test.end_input(id);
    let cut = Io(ErrorKind::UnexpectedEof);
    assert_eq!(log.events(), [Open, Handshake, message("a"), Fault(cut.clone()), Closed(cut)]);
}

#[test]
fn a_layer_that_cannot_be_made_fails_the_channel() {
    let options = defaults().layer(|| Err::<Shift, _>(ErrorKind::NotFound.into()));
    assert_eq!(simulate(options, Raw, passive).2.events(), [Closed(Io(ErrorKind::NotFound))]);
}

fn start_on_request(ch: &mut Channel, seen: &Seen) -> io::Result<()> {
    if *seen == message("START") {
        return ch.write(b"OK").and_then(|()| ch.add_layer(shift(1)));
    }
    echo(ch, seen)
}

#[test]
fn a_layer_added_in_mid_stream_takes_the_undecoded_input_and_not_the_earlier_output() {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), start_on_request);
    test.feed(id, b"START\n+b\x0b");
    assert_eq!(log.events(), [Open, message("START"), Handshake, message("a")]);
    assert_eq!(test.output(id), b"OK\n+b\x0b");
}

#[test]
fn bytes_behind_the_request_for_a_layer_never_pass_it_by() {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), start_on_request);
    test.feed(id, b"START\nplain\n");
    test.end_input(id);
    assert_eq!(log.events(), [Open, message("START"), Closed(Io(ErrorKind::InvalidData))]);
}

#[test]
fn nor_do_they_when_a_lower_layer_has_already_ended_the_input() {
    for (behind, expected) in [("plain\n", ErrorKind::InvalidData), ("", ErrorKind::UnexpectedEof)]
    {
        let options = defaults().layer(|| Ok(shift(0)));
        let (mut test, id, log) = simulate(options, Lines::default(), start_on_request);
        test.feed(id, format!("+START\n{behind}\0").as_bytes());
        test.advance(secs(2));
        assert_eq!(log.events(), [Open, Handshake, message("START"), Closed(Io(expected))]);
    }
}

#[test]
fn a_half_close_waits_for_the_handshake_even_with_nothing_queued() {
    let (mut test, id, log) = simulate(shifted(), Raw, passive);
    act(&mut test, id, |ch| ch.shutdown_output());
    test.advance(secs(5));
    assert_eq!((test.output(id), test.has_output_ended(id)), (b"+".to_vec(), false));
    test.feed(id, b"+b");
    assert_eq!((test.output(id), test.has_output_ended(id)), (b"\0".to_vec(), true));
    assert_eq!(log.messages(), [b"a"]);
}

#[test]
fn a_close_with_nothing_queued_gives_a_silent_peers_handshake_a_second() {
    let (mut test, id, log) = simulate(shifted(), Raw, passive);
    act(&mut test, id, |ch| ch.close());
    test.advance(secs(1));
    assert_eq!((test.output(id), log.closed()), (b"+".to_vec(), Finished));
}

#[test]
fn a_codec_searches_afresh_what_a_new_layer_has_made_of_its_unfinished_frame() {
    fn check<C: Framing>(codec: C) {
        let (mut test, id, log) = simulate(defaults(), codec, passive);
        test.feed(id, b"+pof\x0buxp\x0b");
        act(&mut test, id, |ch| ch.hold("test"));
        act(&mut test, id, |ch| ch.add_layer(shift(1))).unwrap();
        test.feed(id, b"uisff\x0b");
        act(&mut test, id, |ch| ch.release("test"));
        assert_eq!(log.messages(), [&b"one"[..], b"two", b"three"]);
    }
    check(Lines::default());
    check(netloop::codec::Delimited::new(b"\n", 99));
}
