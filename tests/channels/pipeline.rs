//! Events, stages, marks and upgrades.

use std::io::{self, ErrorKind, Write};

use netloop::codec::{FixedLength, Lines, Logged, Raw, Utf8};
use netloop::{
    Channel, CloseReason, Error, Event, Handler, Pipeline, Scratch, Sink, Stage, Staged, TestLoop,
};

use crate::probe::*;

#[test]
fn events_come_in_order_with_one_end_for_each_batch() {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), polite);
    test.feed(id, b"a\nb\nc");
    test.feed(id, b"c");
    test.feed(id, b"\n");
    act(&mut test, id, |ch| ch.notify(7_u32));
    test.end_input(id);
    let (a, b, c) = (message("a"), message("b"), message("cc"));
    assert_eq!(
        log.all(),
        [
            Open,
            a,
            b,
            ReadComplete,
            c,
            ReadComplete,
            User(7),
            HungUp(netloop::HangUp::Fin),
            End,
            Closed(Finished)
        ]
    );
}

#[test]
fn a_handlers_error_is_answered_and_then_closes_the_channel() {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), |ch, seen| match seen {
        Message(_) => Err(ErrorKind::InvalidData.into()),
        Fault(_) => ch.write(b"sorry"),
        _ => Ok(()),
    });
    test.feed(id, b"a\nb\n");
    assert_eq!(test.output(id), b"sorry\n");
    test.end_input(id);
    let bad = Io(ErrorKind::InvalidData);
    assert_eq!(log.events(), [Open, message("a"), Fault(bad.clone()), Closed(bad)]);
}

#[test]
fn a_failed_write_leaves_nothing_behind() {
    let (mut test, id, _) = simulate(defaults(), Raw, passive);
    act(&mut test, id, |ch| {
        ch.write(b"a").unwrap();
        let failed = ch.write_with(|output| {
            write!(output, "{}", 1)?;
            output.put_shared(vec![0; 1000]);
            Err(ErrorKind::Other.into())
        });
        assert_eq!(refusal(failed), Io(ErrorKind::Other));
        ch.write(b"b").unwrap();
    });
    assert_eq!(test.output(id), b"ab");
}

#[test]
fn a_flush_sends_before_the_turn_ends() {
    let (mut test, id, _) = simulate(defaults(), Raw, passive);
    act(&mut test, id, |ch| {
        ch.write(b"a").unwrap();
        assert_eq!(ch.queued_output(), 1);
        ch.write_and_flush(b"b").unwrap();
        ch.write(b"lost").unwrap();
        ch.abort();
    });
    assert_eq!(test.output(id), b"ab");
}

#[test]
fn a_mark_is_told_once_the_bytes_before_it_have_gone_even_while_closing() {
    let (mut test, id, log) = simulate(defaults(), Raw, passive);
    test.set_window(id, 4);
    act(&mut test, id, |ch| {
        ch.mark(0).and(ch.write(b"123456")).and(ch.mark(1)).unwrap();
        ch.write(b"7890").and(ch.mark(2)).unwrap();
        ch.close();
    });
    for sent in 0..3 {
        assert_eq!(log.events().last(), Some(&Sent(sent)));
        test.output(id);
    }
}

#[test]
fn an_id_reaches_only_its_own_channel_on_its_own_loop() {
    let (mut test, id, _) = simulate(defaults(), Raw, passive);
    let (mut other, ..) = simulate(defaults(), Raw, passive);
    assert_eq!(other.with(|cx, _| refusal(cx.channel(id))), Own(Error::ForeignId));
    test.reset(id);
    open(&mut test, defaults(), Raw, passive);
    assert_eq!(test.with(|cx, _| refusal(cx.channel(id))), Own(Error::Closed));
}

/// Answers pings, drops comments, shouts the rest, and brackets what is written.
struct Gate(Log);

impl Stage<Lines> for Gate {
    type In<'a> = &'a [u8];
    type Out = [u8];

    fn inbound<'a>(
        &mut self,
        line: &'a [u8],
        scratch: &mut Scratch<'a>,
        sink: &mut Sink<Lines>,
    ) -> io::Result<Option<&'a [u8]>> {
        match line {
            b"ping" => sink.write(b"pong").map(|()| None),
            [b'#', ..] => Ok(None),
            _ => {
                let shouted = scratch.buffer();
                shouted.extend(line.to_ascii_uppercase());
                Ok(Some(shouted))
            }
        }
    }

    fn outbound(&mut self, line: &[u8], sink: &mut Sink<Lines>) -> io::Result<()> {
        sink.write(&[b"[", line, b"]"].concat())
    }

    fn on_event(&mut self, event: Event, sink: &mut Sink<Lines>) -> io::Result<Option<Event>> {
        match event {
            Event::Timer => sink.write(b"tick").map(|()| None),
            event => Ok(Some(event)),
        }
    }

    fn on_close(&mut self, _: &CloseReason) {
        self.0.push(User(0));
    }
}

#[test]
fn a_stage_passes_changes_drops_and_answers() {
    let (mut test, log) = (TestLoop::new(()), Log::default());
    let id = test.open(Lines::default().then(Gate(log.clone())), log.probe(echo));
    test.feed(id, b"a\nping\n# no\nb\n");
    act(&mut test, id, |ch| ch.set_timer(secs(1)));
    test.advance(secs(1));
    test.end_input(id);
    assert_eq!(test.output(id), b"[A]\npong\n[B]\ntick\n");
    assert_eq!(log.events(), [Open, message("A"), message("B"), End, User(0), Closed(Finished)]);
}

#[test]
fn a_stages_answers_pause_a_peer_that_does_not_read() {
    let pipeline = Lines::default().then(Gate(Log::default()));
    let (mut test, id, _) = simulate(defaults().water_marks(10, 20), pipeline, passive);
    test.set_window(id, 5);
    test.feed(id, &b"ping\n".repeat(100));
    assert_eq!(act(&mut test, id, |ch| ch.queued_output()), 25);
    assert_eq!(read_all(&mut test, id), b"pong\n".repeat(100));
}

struct Counter;

impl Handler for Counter {
    type Codec = Staged<Staged<Lines, Utf8>, Logged>;

    fn on_read(&mut self, ch: &mut Channel<str>, _: &mut (), line: &str) -> io::Result<()> {
        ch.write(&line.chars().count().to_string())
    }
}

fn text() -> <Counter as Handler>::Codec {
    Lines::default().then(Utf8).then(Logged::new("peer"))
}

#[test]
fn the_text_stage_ends_the_channel_at_bytes_that_are_not_utf8() {
    let mut test = TestLoop::new(());
    let id = test.open(text(), Counter);
    test.feed(id, b"\xc3\xa9\n\xff\na\n");
    assert_eq!((test.output(id), test.has_output_ended(id)), (b"1\n".to_vec(), true));
}

#[test]
fn the_logging_stage_shows_both_directions_and_cuts_long_messages() {
    static LINES: std::sync::Mutex<Vec<String>> = std::sync::Mutex::new(Vec::new());
    in_own_process(|| {
        let keep = |_: &mut _, record: &log::Record<'_>| {
            LINES.lock().unwrap().push(record.args().to_string());
            Ok(())
        };
        env_logger::Builder::new().parse_filters("netloop::codec=debug").format(keep).init();
        let mut test = TestLoop::new(());
        let id = test.open(text(), Counter);
        test.feed(id, format!("{}\n", "x".repeat(999)).as_bytes());
        test.with(|cx, _| cx.channel(id).unwrap().abort());
        let read = format!("read \"{}…", "x".repeat(255));
        let expected = ["Open", &read, "write \"999\"", "ReadComplete", "closed: aborted"];
        assert_eq!(*LINES.lock().unwrap(), expected.map(|line| format!("peer: {line}")));
    });
}

#[test]
fn an_upgrade_hands_the_undecoded_bytes_to_the_new_codec_and_handler() {
    let new = Log::default();
    let mut probe = Some(new.probe(echo));
    let (mut test, id, old) = simulate(defaults(), Lines::default(), move |ch, seen| {
        if let Message(_) = seen {
            ch.upgrade(FixedLength::new(2), probe.take().unwrap());
            ch.write(b"switching")?;
        }
        Ok(())
    });
    test.feed(id, b"upgrade\na\nbcd");
    test.feed(id, b"e");
    test.end_input(id);
    assert_eq!(test.output(id), b"switching\na\nbcde");
    assert_eq!(old.events(), [Open, message("upgrade")]);
    assert_eq!(
        new.events(),
        [Open, message("a\n"), message("bc"), message("de"), End, Closed(Finished)]
    );
}

#[test]
fn an_upgraded_handler_hears_nothing_before_its_on_open() {
    let (mut test, id, _) = simulate(defaults(), Raw, passive);
    let new = Log::default();
    act(&mut test, id, |ch| {
        ch.notify(1_u32);
        ch.upgrade(Raw, new.probe(passive));
    });
    assert_eq!(new.events(), [Open, User(1)]);
}

#[test]
fn an_upgrade_before_on_open_opens_the_new_handler_once() {
    let (group, new, (ours, _theirs)) = (group_of(1), Log::default(), tcp_pair());
    let probe = new.probe(polite);
    let upgrade = group.submit(|cx, _| {
        let id = cx.register(ours, Raw, Echo).unwrap();
        cx.channel(id).unwrap().upgrade(Raw, probe);
    });
    resolve(upgrade).unwrap();
    assert_goes_quiet(&group.loops()[0]);
    assert_eq!(new.events(), [Open]);
}

#[test]
fn an_id_of_the_old_message_type_is_refused_after_an_upgrade() {
    let (mut test, id, _) = simulate(defaults(), Raw, passive);
    act(&mut test, id, |ch| ch.upgrade(text(), Counter));
    assert_eq!(test.with(|cx, _| refusal(cx.channel(id))), Io(ErrorKind::InvalidInput));
    test.feed(id, b"abc\n");
    assert_eq!(test.output(id), b"3\n");
}

#[test]
#[should_panic(expected = "in the handler")]
fn a_test_loop_passes_a_panic_on_to_the_test() {
    simulate(defaults(), Raw, |_, _| panic!("in the handler"));
}

#[test]
fn new_input_neither_overtakes_an_event_nor_is_starved_by_a_chain_of_them() {
    let (ours, mut peer) = unix_pair();
    let live = Live::adopt(ours, defaults(), Raw, move |ch, seen| {
        if let &User(number @ ..9) = seen {
            ch.notify(number + 1);
        }
        if *seen == User(0) { peer.write_all(b"a") } else { Ok(()) }
    });
    live.handle.notify(0_u32).unwrap();
    live.log.wait_for(User(9));
    assert_eq!(live.log.events()[..5], [Open, User(0), User(1), message("a"), User(2)]);
}

#[test]
fn a_handler_is_lent_by_its_type_unless_it_is_running() {
    let (mut test, id, log) = simulate(defaults(), Raw, |ch, _| {
        assert!(ch.handler_mut::<Probe<Raw>>().is_err_and(|e| e.to_string().contains("running")));
        Ok(())
    });
    act(&mut test, id, |ch| {
        assert!(ch.handler_mut::<Echo>().is_err_and(|e| e.to_string().contains("Echo")));
        *ch.handler_mut().unwrap() = log.probe::<Raw>(echo);
    });
    test.feed(id, b"a");
    assert_eq!(test.output(id), b"a");
}
