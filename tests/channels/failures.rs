//! A channel that fails sends what it can and then resets, unless its handler asks for a clean end.

use std::io::{self, ErrorKind};

use netloop::codec::{Delimited, LengthField, Lines, Raw};
use netloop::{Channel, Codec, Error, Input, Output};

use crate::probe::*;

#[test]
fn a_failure_after_half_a_reply_is_a_reset_that_comes_after_that_half() {
    let fail = |_: &mut Channel| Err(io::Error::other("the backend has gone"));
    for end in [fail, |_: &mut Channel| panic!("boom")] {
        let (live, peer) = Live::tcp(defaults(), move |ch, seen| match seen {
            User(_) => write_shared(ch, pattern(8 * MIB)).and_then(|()| end(ch)),
            _ => Ok(()),
        });
        live.handle.notify(0_u32).unwrap();
        let received = read_to_reset(peer);
        assert!(pattern(8 * MIB).starts_with(&received));
        // Only where the kernel says what it still holds can the reset wait for that.
        assert!(received.len() == 8 * MIB || !cfg!(send_queue_size));
    }
}

#[test]
fn a_last_word_a_close_or_an_earlier_half_close_makes_the_end_clean() {
    let ways: [(Action, bool); 4] = [
        (|_| (), true),
        (|ch| ch.write(b"error").unwrap(), false),
        (|ch| ch.close(), false),
        (|ch| ch.shutdown_output(), false),
    ];
    for (on_error, is_reset) in ways {
        let (mut test, id, log) = simulate(defaults(), Lines::max(2), move |ch, seen| {
            if let Fault(_) = seen {
                on_error(ch);
            }
            Ok(())
        });
        test.feed(id, b"long");
        test.advance(secs(1));
        assert_eq!(log.closed(), Own(Error::FrameTooLong { limit: 2 }));
        assert_eq!((test.has_output_ended(id), test.was_reset(id)), (true, is_reset));
    }
}

#[test]
fn a_timeout_is_a_reset() {
    let mut test = netloop::TestLoop::new(());
    let id = test.open_with(&defaults().idle_timeout(secs(1)), Raw, Echo);
    test.feed(id, b"half");
    test.advance(secs(1));
    assert_eq!((test.output(id), test.was_reset(id)), (b"half".to_vec(), true));
}

#[test]
fn the_end_of_a_batch_comes_before_the_error_that_ends_it() {
    for last in [&b"too long\n"[..], b"no\n"] {
        let (mut test, id, log) = simulate(defaults(), Lines::max(2), |_, seen| {
            if *seen == message("no") { Err(ErrorKind::InvalidData.into()) } else { Ok(()) }
        });
        test.feed(id, &[b"a\nb\nc\n", last].concat());
        assert!(matches!(log.all()[..], [.., Message(_), ReadComplete, Fault(_), Closed(_)]));
    }
}

/// Fails after it has put a message that ends in zero.
struct Fickle;

impl Codec for Fickle {
    type In<'a> = &'a [u8];
    type Out = [u8];

    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        Raw.decode(input)
    }

    fn encode(&mut self, bytes: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        Raw.encode(bytes, output)?;
        if bytes.ends_with(&[0]) { Err(ErrorKind::InvalidInput.into()) } else { Ok(()) }
    }
}

#[test]
fn a_write_that_fails_is_taken_back_at_any_size() {
    let (mut test, id, log) = simulate(defaults(), Fickle, passive);
    for len in [1, 8191, 8192, 32 << 10, 4 * MIB] {
        act(&mut test, id, |ch| {
            ch.write(&vec![0; len]).unwrap_err();
            ch.write_with(|output| Fickle.encode(&vec![0; len], output)).unwrap_err();
            ch.write(b"ok").unwrap();
        });
        assert_eq!((test.output(id), log.events()), (b"ok".to_vec(), vec![Open]));
    }
}

#[test]
fn a_frame_of_sixteen_mebibytes_is_accepted_however_late_its_last_byte() {
    let frame = [&(16 * MIB as u32).to_be_bytes()[..], &vec![7; 16 * MIB]].concat();
    for late in [0, 1, 5] {
        let (mut test, id, log) = simulate(defaults(), LengthField::max(16 * MIB), passive);
        let (first, last) = frame.split_at(frame.len() - late);
        [first, last].iter().for_each(|part| test.feed(id, part));
        assert!(matches!(&log.events()[..], [Open, Message(bytes)] if bytes.len() == 16 * MIB));
    }
}

#[test]
fn the_channels_cap_on_a_frame_is_the_same_for_every_split() {
    for (len, is_accepted) in [(10, true), (11, false)] {
        let frame = [&vec![b'x'; len][..], b"|"].concat();
        for split in 0..=frame.len() {
            let (mut test, id, log) =
                simulate(defaults().max_frame(10), Delimited::new(b"|", 99), passive);
            [&frame[..split], &frame[split..]].iter().for_each(|part| test.feed(id, part));
            assert_eq!(log.messages().len(), usize::from(is_accepted), "{len} split at {split}");
        }
    }
}

#[test]
fn a_cap_that_a_message_raises_applies_to_the_next_in_its_batch() {
    let (mut test, id, log) =
        simulate(defaults().max_frame(5), Lines::default(), |ch, seen| match seen {
            Message(_) => ch.set_options(defaults()),
            _ => Ok(()),
        });
    test.feed(id, b"auth\na much longer line\n");
    assert_eq!(log.messages().len(), 2);
}
