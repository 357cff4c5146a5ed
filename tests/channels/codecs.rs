//! The provided codecs, and how decoding stops and goes on.

use std::io::{self, ErrorKind};
use std::time::Instant;

use netloop::codec::{Delimited, FixedLength, LengthField, Lines, Raw, VarintLength};
use netloop::{Codec, Error, Input, Output};

use crate::probe::*;

/// Encodes random frames, and decodes them again under random splits.
fn survives_any_split<C: Framing + Clone>(codec: C, frame: fn(&mut fastrand::Rng) -> Vec<u8>) {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let frames: Vec<_> = (0..30).map(|_| frame(&mut random)).collect();
        let (mut test, id, log) = simulate(defaults(), codec.clone(), polite);
        act(&mut test, id, |ch| frames.iter().for_each(|frame| ch.write(frame).unwrap()));
        let wire = test.output(id);
        let longest = [1, 7, 300, 100_000][seed as usize % 4].max(wire.len() / 1000);
        split(seed, &wire, longest).for_each(|piece| test.feed(id, piece));
        test.end_input(id);
        assert!(log.messages() == frames, "seed {seed}");
        assert_eq!(log.closed(), Finished, "seed {seed}");
    }
}

fn text(random: &mut fastrand::Rng, alphabet: &[u8]) -> Vec<u8> {
    (0..random.usize(..40)).map(|_| *random.choice(alphabet).unwrap()).collect()
}

#[test]
fn lines_survive_any_split() {
    survives_any_split(Lines::max(39), |random| text(random, b"ab \0"));
    survives_any_split(Lines::max(39).crlf(), |random| text(random, b"ab\r"));
}

#[test]
fn delimited_frames_survive_any_split() {
    survives_any_split(Delimited::new(b"aab", 39), |random| text(random, b"ax"));
    survives_any_split(Delimited::new(b"\0", 39), |random| text(random, b"ab"));
}

#[test]
fn fixed_length_frames_survive_any_split() {
    survives_any_split(FixedLength::new(13), |random| random_bytes(random.u64(..), 13));
}

#[test]
fn length_fields_survive_any_split() {
    let short = |random: &mut _| text(random, b"\0\x01\xff");
    survives_any_split(LengthField::max(39).width(1), short);
    survives_any_split(LengthField::max(39).width(3).little_endian().counts_itself(), short);
    survives_any_split(LengthField::max(39).width(8), short);
}

#[test]
fn frames_longer_than_a_read_survive_any_split() {
    survives_any_split(LengthField::default(), |random| {
        let longest = if random.u8(..8) == 0 { 150_000 } else { 100 };
        random_bytes(random.u64(..), random.usize(..longest))
    });
}

#[test]
fn raw_delivers_every_byte_and_no_empty_message() {
    let (mut test, id, log) = simulate(defaults(), Raw, polite);
    let bytes = pattern(MIB);
    split(1, &bytes, 200_000).for_each(|piece| test.feed(id, piece));
    test.end_input(id);
    assert!(log.messages().concat() == bytes && !log.messages().contains(&vec![]));
}

#[test]
fn lf_and_crlf_both_end_a_line() {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), echo);
    test.feed(id, b"a\nb\r\n\r\nc\rd\n");
    assert_eq!(log.messages(), [&b"a"[..], b"b", b"", b"c\rd"]);
    assert_eq!(test.output(id), b"a\nb\n\nc\rd\n");
}

#[test]
fn length_fields_have_the_documented_layout() {
    let wire = |codec: LengthField| {
        let (mut test, id, _) = simulate(defaults(), codec, passive);
        act(&mut test, id, |ch| ch.write(b"abc").unwrap());
        test.output(id)
    };
    assert_eq!(wire(LengthField::default()), b"\0\0\0\x03abc");
    assert_eq!(wire(LengthField::default().width(2).little_endian()), b"\x03\0abc");
    assert_eq!(wire(LengthField::default().counts_itself()), b"\0\0\0\x07abc");
}

/// Searching or copying the whole frame again for each piece would go over 80 GiB, and so turn a
/// fraction of a second into a hang.
#[test]
fn a_long_frame_in_small_pieces_is_not_searched_again_and_again() {
    fn check<C: Framing>(codec: C) {
        let (mut test, id, log) = simulate(defaults().max_frame(64 * MIB), codec, passive);
        let deadline = Instant::now() + PATIENCE;
        test.feed(id, &vec![b'x'; 4 * MIB]);
        for _ in 0..20_000 {
            test.feed(id, b"x");
            assert!(Instant::now() < deadline, "decoding takes quadratic time");
        }
        test.feed(id, b"\r\n");
        assert_eq!(log.messages()[0].len(), 4 * MIB + 20_000);
    }
    check(Lines::max(usize::MAX));
    check(Delimited::new(b"\r\n", usize::MAX));
}

fn outcome<C: Framing>(codec: C, input: &[u8]) -> (usize, Why) {
    let (mut test, id, log) = simulate(defaults(), codec, polite);
    test.feed(id, input);
    test.end_input(id);
    (log.messages().len(), log.closed())
}

#[test]
fn a_frame_over_the_limit_is_refused_before_it_has_arrived() {
    let refused = (1, Own(Error::FrameTooLong { limit: 4 }));
    assert_eq!(outcome(Lines::max(4), b"1234\r\n12345"), refused);
    assert_eq!(outcome(Delimited::new(b"--", 4), b"1234--123456"), refused);
    assert_eq!(outcome(LengthField::max(4).width(1), b"\x041234\x05"), refused);
    assert_eq!(outcome(LengthField::max(4).width(8), &[[0; 8], [0xff; 8]].concat()), refused);
}

#[test]
fn a_length_shorter_than_its_own_field_is_refused() {
    let codec = LengthField::default().counts_itself();
    assert_eq!(outcome(codec, b"\0\0\0\x03"), (0, Io(ErrorKind::InvalidData)));
}

#[test]
fn a_partial_frame_at_the_end_of_input_is_reported() {
    let partial = (1, Own(Error::PartialFrame { len: 2 }));
    assert_eq!(outcome(Lines::default(), b"a\nbc"), partial);
    assert_eq!(outcome(Delimited::new(b"--", 9), b"a--b-"), partial);
    assert_eq!(outcome(FixedLength::new(3), b"abcde"), partial);
    assert_eq!(outcome(LengthField::default(), b"\0\0\0\0\0\0"), partial);
}

#[test]
fn the_channel_caps_an_unfinished_frame_whatever_the_codec_allows() {
    let (mut test, id, log) = simulate(defaults().max_frame(10), FixedLength::new(99), polite);
    test.feed(id, &[0; 10]);
    assert_eq!(log.events(), [Open]);
    test.feed(id, &[0]);
    let too_long = Own(Error::FrameTooLong { limit: 10 });
    assert_eq!(log.events(), [Open, Fault(too_long.clone()), Closed(too_long)]);
}

#[test]
fn a_message_that_would_break_the_framing_is_refused_and_the_channel_goes_on() {
    fn check<C: Framing>(codec: C, bad: &[u8], good_on_the_wire: &[u8]) {
        let (mut test, id, _) = simulate(defaults(), codec, passive);
        act(&mut test, id, |ch| ch.write(bad).unwrap_err());
        act(&mut test, id, |ch| ch.write(b"ok").unwrap());
        assert_eq!(test.output(id), good_on_the_wire);
    }
    check(Lines::default(), b"a\nb", b"ok\n");
    check(Delimited::new(b"--", 9), b"a--b", b"ok--");
    check(Delimited::new(b"--", 9), b"a-", b"ok--");
    check(FixedLength::new(2), b"abc", b"ok");
    check(LengthField::default().width(1), &[0; 256], b"\x02ok");
}

#[test]
fn a_pause_stops_between_frames_and_a_resume_needs_no_new_input() {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), |ch, seen| {
        if let Message(_) = seen {
            ch.pause();
        }
        Ok(())
    });
    test.feed(id, b"a\nb\nc\n");
    test.end_input(id);
    for delivered in 1..=3 {
        assert_eq!((log.messages().len(), log.count(&End)), (delivered, 0));
        act(&mut test, id, |ch| ch.resume());
    }
    assert_eq!(log.events(), [Open, message("a"), message("b"), message("c"), End]);
}

#[test]
fn no_frame_is_delivered_after_a_close_or_an_abort() {
    for expected in [Finished, Aborted] {
        let aborts = expected == Aborted;
        let (mut test, id, log) = simulate(defaults(), Lines::default(), move |ch, seen| {
            match seen {
                Message(_) if aborts => ch.abort(),
                Message(_) => ch.close(),
                _ => {}
            }
            Ok(())
        });
        test.feed(id, b"a\nb\n");
        test.feed(id, b"c\n");
        test.end_input(id);
        assert_eq!(log.all(), [Open, message("a"), Closed(expected)]);
    }
}

/// The whole input, backwards, as one message.
struct Reversed;

impl Codec for Reversed {
    type In<'a> = &'a [u8];
    type Out = [u8];

    fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
        if !input.is_last() {
            return Ok(None);
        }
        let Some(bytes) = input.take(input.bytes().len().max(1)) else { return Ok(None) };
        let reversed = input.scratch().buffer();
        reversed.extend(bytes.iter().rev());
        Ok(Some(reversed))
    }

    fn encode(&mut self, bytes: &[u8], output: &mut Output<'_>) -> io::Result<()> {
        output.put(bytes);
        Ok(())
    }
}

#[test]
fn a_users_codec_can_end_a_frame_at_the_end_of_input_and_build_it_in_scratch() {
    let (mut test, id, log) = simulate(defaults(), Reversed, echo);
    test.feed(id, b"ab");
    test.feed(id, b"c");
    test.end_input(id);
    assert_eq!(log.events(), [Open, message("cba"), End, Closed(Finished)]);
    assert_eq!(test.output(id), b"cba");
}

#[test]
fn a_reset_does_not_pass_for_the_end_of_such_a_frame() {
    let (mut test, id, log) = simulate(defaults(), Reversed, echo);
    test.feed(id, b"ab");
    test.reset(id);
    assert_eq!(log.events(), [Open, Closed(Io(io::ErrorKind::ConnectionReset))]);
}

#[test]
fn varint_frames_survive_any_split_and_have_the_usual_form() {
    survives_any_split(VarintLength::default(), |random| {
        random_bytes(1, random.usize(..40_000) >> random.u8(..12))
    });
    let (mut test, id, log) = simulate(defaults(), VarintLength::max(300), passive);
    act(&mut test, id, |ch| ch.write(&[7; 300]).unwrap());
    assert_eq!(test.output(id)[..3], [0xac, 0x02, 7]);
    assert_eq!(
        refusal(act(&mut test, id, |ch| ch.write(&[7; 301]))),
        Own(Error::FrameTooLong { limit: 300 })
    );
    test.feed(id, &[0x80; 10]);
    assert_eq!(log.closed(), Io(ErrorKind::InvalidData));
}

/// What the handler is told of `wire`, which must be the same for any split.
#[track_caller]
fn assert_reads<C: Framing + Clone>(codec: C, wire: &[u8], expected: &[Seen]) {
    for (seed, longest) in (0..30).zip([1, 3, 1000].into_iter().cycle()) {
        let (mut test, id, log) = simulate(defaults(), codec.clone(), polite);
        split(seed, wire, longest).for_each(|piece| test.feed(id, piece));
        test.end_input(id);
        assert_eq!(
            log.events(),
            [&[Open], expected, &[End, Closed(Finished)]].concat(),
            "seed {seed}"
        );
    }
}

#[test]
fn a_kept_delimiter_is_read_as_it_came_and_written_once() {
    assert_reads(
        Lines::max(1).keep_delimiter(),
        b"a\r\n\nb\n",
        &["a\r\n", "\n", "b\n"].map(message),
    );
    assert_reads(Delimited::new(b"--", 1).keep_delimiter(), b"a----", &["a--", "--"].map(message));
    let (mut test, lines, _) = simulate(defaults(), Lines::default().keep_delimiter(), echo);
    let (dashes, _) = open(&mut test, defaults(), Delimited::new(b"--", 9).keep_delimiter(), echo);
    for (id, wire, all) in [(lines, "a\r\n", "a\r\nb\n"), (dashes, "a--", "a--b--")] {
        test.feed(id, wire.as_bytes());
        act(&mut test, id, |ch| {
            assert!(ch.write(b"b").is_ok() && ch.write(all.as_bytes()).is_err())
        });
        assert_eq!(test.output(id), all.as_bytes());
    }
}

#[test]
fn an_unterminated_last_frame_counts_only_after_a_clean_end() {
    assert_reads(Lines::max(2).allow_unterminated(), b"a\nbc", &["a", "bc"].map(message));
    assert_reads(Lines::max(2).allow_unterminated(), b"a\n", &[message("a")]);
    assert_reads(
        Delimited::new(b"--", 2).allow_unterminated(),
        b"a--b-",
        &["a", "b-"].map(message),
    );
    let (mut test, id, log) = simulate(defaults(), Lines::default().allow_unterminated(), polite);
    test.feed(id, b"cut sh");
    test.reset(id);
    assert_eq!((log.closed(), log.messages().len()), (Io(ErrorKind::ConnectionReset), 0));
}

#[test]
fn a_frame_that_is_too_long_can_be_skipped_in_its_place() {
    let expected = [message("ab"), Skipped, Skipped, message("c"), Skipped];
    assert_reads(
        Lines::max(2).skip_too_long(),
        b"ab\r\nabc\nmuch longer\r\nc\nendless\r",
        &expected,
    );
    assert_reads(
        Lines::max(2).skip_too_long().allow_unterminated(),
        b"ab\nabc\nabcd\nc\nab\r",
        &expected,
    );
    assert_reads(
        Delimited::new(b"-+-", 2).skip_too_long(),
        b"ab-+-abc-+-a-+b--+-c-+-endless-+",
        &expected,
    );
    let counted = b"\x02ab\x03abc\x06longer\x01c\x7fendless";
    assert_reads(LengthField::max(2).width(1).skip_too_long(), counted, &expected);
    assert_reads(VarintLength::max(2).skip_too_long(), counted, &expected);
}

#[test]
fn a_frame_that_is_being_skipped_is_not_held() {
    let (mut test, id, log) =
        simulate(defaults().max_frame(100), Lines::max(9).skip_too_long(), polite);
    test.feed(id, &vec![b'x'; MIB]);
    assert_eq!(test.with(|cx, _| cx.loop_handle().snapshot().held_memory), 0);
    test.feed(id, b"\nok\n");
    assert_eq!(log.events(), [Open, Skipped, message("ok")]);
}
