//! Replies that are reserved, and filled later in any order.

use std::io::{self, ErrorKind, Write};
use std::sync::{Arc, Mutex};

use netloop::codec::{FixedLength, Lines, Raw};
use netloop::{
    Channel, ChannelId, ChannelOptions, Codec, Error, EventLoopGroup, Input, LoopOptions, Output,
    Reply, Server, TestLoop,
};

use crate::probe::*;

/// A channel that reserves a reply for each line but `now`, which it answers at once.
struct Desk {
    test: TestLoop,
    id: ChannelId,
    log: Log,
    replies: Arc<Mutex<Vec<Option<Reply>>>>,
}

impl Desk {
    fn new(options: ChannelOptions, requests: &str) -> Desk {
        Desk::with_codec(options, Lines::max(8), requests)
    }

    fn with_codec(options: ChannelOptions, codec: impl Framing, requests: &str) -> Desk {
        let replies = Arc::new(Mutex::new(Vec::new()));
        let reserved = Arc::clone(&replies);
        let (mut test, id, log) =
            simulate(options, codec, move |ch: &mut Channel, seen: &Seen| match seen {
                Message(line) if line == b"now" => ch.write(line),
                Message(_) => {
                    ch.reserve_reply().map(|reply| reserved.lock().unwrap().push(Some(reply)))
                }
                Fault(Own(Error::FrameTooLong { .. })) => ch.write(b"too long"),
                seen => polite(ch, seen),
            });
        test.feed(id, requests.as_bytes());
        Desk { test, id, log, replies }
    }

    fn take(&self, index: usize) -> Reply {
        self.replies.lock().unwrap()[index].take().unwrap()
    }

    /// Returns what has been sent since the last call.
    fn fill(&mut self, index: usize, text: &str) -> String {
        self.take(index).write(text.as_bytes().to_vec());
        self.test.run();
        String::from_utf8(self.test.output(self.id)).unwrap()
    }
}

#[test]
fn replies_and_plain_writes_leave_in_the_order_of_the_requests() {
    let mut desk = Desk::new(defaults(), "now\na\nb\nnow\nnow\nc\nnow\n");
    assert_eq!(desk.fill(2, "C"), "now\n");
    assert_eq!(desk.fill(0, "A"), "A\n");
    assert_eq!(desk.fill(1, "B"), "B\nnow\nnow\nC\nnow\n");
    assert_eq!(act(&mut desk.test, desk.id, |ch| ch.queued_output()), 0);
}

#[test]
fn files_shared_buffers_and_marks_keep_their_places() {
    let (mut desk, bytes) = (Desk::new(defaults(), "a\nb\n"), pattern(3000));
    act(&mut desk.test, desk.id, |ch| {
        write_file(ch, &file_of(&bytes), 0..1000).and(ch.mark(7)).unwrap();
        write_shared(ch, bytes[1000..].to_vec()).unwrap();
    });
    desk.take(1).write_with(|output| output.write_all(b"raw"));
    assert_eq!((desk.test.run(), desk.log.count(&Sent(7))), (true, 0));
    desk.take(0).write_with(|_| Ok(()));
    desk.test.run();
    assert!(desk.test.output(desk.id) == [b"raw", &bytes[..]].concat());
    assert_eq!(desk.log.count(&Sent(7)), 1);
}

#[test]
fn a_codec_sees_replies_in_the_order_of_the_wire() {
    struct Numbered(u8);

    impl Codec for Numbered {
        type In<'a> = &'a [u8];
        type Out = [u8];

        fn decode<'a>(&mut self, input: &mut Input<'a>) -> io::Result<Option<&'a [u8]>> {
            Ok(input.take(1))
        }

        fn encode(&mut self, message: &[u8], output: &mut Output<'_>) -> io::Result<()> {
            self.0 += 1;
            output.put_all([&[self.0], message]);
            Ok(())
        }
    }

    let mut desk = Desk::with_codec(defaults(), Numbered(b'0'), "abc");
    assert_eq!([desk.fill(2, "c"), desk.fill(1, "b"), desk.fill(0, "a")].concat(), "1a2b3c");
}

#[test]
fn a_full_window_holds_the_input_until_its_oldest_reply_is_written() {
    let mut desk = Desk::new(defaults().reply_window(2), "a\nb\nc\nd\ne\n");
    assert_eq!((desk.fill(1, "B"), desk.log.messages().len()), ("".into(), 2));
    assert_eq!((desk.fill(0, "A"), desk.log.messages().len()), ("A\nB\n".into(), 4));
    act(&mut desk.test, desk.id, |ch| ch.set_options(defaults()).unwrap());
    assert_eq!(desk.log.messages().len(), 5);
}

#[test]
fn what_waits_behind_a_place_pushes_back_and_has_a_cap() {
    let options = defaults().water_marks(100, 1000).max_output(5000);
    let mut desk = Desk::new(options, &["a\n", &"now\n".repeat(1000)].concat());
    assert!(desk.log.messages().len() < 300 && desk.log.count(&Writable(false)) == 1);
    let refused = act(&mut desk.test, desk.id, |ch| {
        (0..100).try_for_each(|_| ch.write_with(|it| it.write_all(&[0; 100])))
    });
    assert_eq!(refusal(refused), Own(Error::OutputFull { limit: 5000 }));
    assert_eq!(desk.fill(0, "A").matches("now").count(), 1000);
}

#[test]
fn replies_that_the_peer_does_not_read_hold_the_input() {
    let mut desk = Desk::new(defaults().reply_window(1).water_marks(10, 100), "a\nb\n");
    desk.test.set_window(desk.id, 0);
    desk.fill(0, &"x".repeat(200));
    assert_eq!(desk.log.messages().len(), 1);
    desk.test.set_window(desk.id, 1000);
    assert_eq!(desk.log.messages().len(), 2);
}

#[test]
fn a_linked_upstream_is_not_held_by_output_that_waits_for_it() {
    let mut desk = Desk::new(defaults().water_marks(10, 100), "a\nb\n");
    let (upstream, heard) = open(&mut desk.test, defaults(), Raw, passive);
    desk.test.with(|cx, _| cx.link(upstream, desk.id)).unwrap();
    desk.fill(1, &"x".repeat(200));
    desk.test.feed(upstream, b"A");
    assert_eq!((desk.log.count(&Writable(false)), heard.messages().len()), (1, 1));
}

#[test]
fn a_half_close_waits_for_the_replies_however_long_they_take() {
    let mut desk = Desk::new(defaults(), "a\nnow\n");
    desk.test.end_input(desk.id);
    desk.test.advance(secs(600));
    assert!(desk.log.count(&End) == 1 && !desk.test.has_output_ended(desk.id));
    assert_eq!((desk.fill(0, "A"), desk.log.closed()), ("A\nnow\n".into(), Finished));
}

#[test]
fn a_drain_answers_all_that_had_arrived() {
    let mut desk = Desk::new(defaults().reply_window(1), "a\nb\n");
    let report = shut_down(&mut desk.test);
    assert_eq!((desk.fill(0, "A"), desk.log.count(&Drain)), ("A\n".into(), 0));
    assert_eq!((desk.fill(1, "B"), desk.log.count(&Drain)), ("B\n".into(), 1));
    desk.test.end_input(desk.id);
    assert_eq!(drained_and_cut(resolve(report)), (1, 0));

    let mut desk = Desk::new(defaults(), "a\n");
    let report = shut_down(&mut desk.test);
    desk.test.advance(PATIENCE);
    assert_eq!((drained_and_cut(resolve(report)), desk.test.was_reset(desk.id)), ((0, 1), true));
    assert_eq!(desk.fill(0, "late"), "");
}

#[test]
fn a_reply_that_is_dropped_or_refused_fails_the_channel_in_its_turn() {
    let spoilers: [(fn(Reply), Why); 3] = [
        (drop, Own(Error::Cancelled)),
        (|reply| reply.write(*b"two\nlines"), Io(ErrorKind::InvalidInput)),
        (
            |reply| {
                reply.write_with(|it| it.write_all(b"half").and(Err(ErrorKind::NotFound.into())))
            },
            Io(ErrorKind::NotFound),
        ),
    ];
    for ((spoil, why), has_closed) in
        spoilers.into_iter().flat_map(|it| [(it.clone(), false), (it, true)])
    {
        let mut desk = Desk::new(defaults(), "a\nb\nnow\nc\n");
        if has_closed {
            desk.test.end_input(desk.id);
        }
        spoil(desk.take(1));
        assert_eq!((desk.fill(0, "A"), desk.log.closed()), ("A\n".into(), why));
        assert!(desk.test.was_reset(desk.id));
        assert_eq!(desk.fill(2, "C"), "");
    }
}

#[test]
fn a_last_word_comes_after_the_replies_and_waits_only_for_the_linger_time() {
    let mut desk = Desk::new(defaults(), "a\nfar too long a line\n");
    assert_eq!(desk.fill(0, "A"), "A\ntoo long\n");
    assert!(desk.test.has_output_ended(desk.id) && !desk.test.was_reset(desk.id));

    let mut desk = Desk::new(defaults(), "a\nfar too long a line\n");
    desk.test.advance(secs(31));
    assert!(desk.test.was_reset(desk.id));
}

#[test]
fn a_failure_or_a_reset_does_not_wait_for_replies() {
    let mut desk = Desk::new(defaults(), "a\ncut");
    desk.test.end_input(desk.id);
    assert_eq!(
        (desk.log.closed(), desk.test.was_reset(desk.id)),
        (Own(Error::PartialFrame { len: 3 }), true)
    );

    let mut desk = Desk::new(defaults().reply_window(1), "a\nb\n");
    desk.test.reset(desk.id);
    assert_eq!((desk.log.closed(), desk.log.messages().len()), (Io(ErrorKind::ConnectionReset), 2));
}

#[test]
fn an_upgrade_waits_for_the_replies_and_a_move_is_refused() {
    let (mut desk, next) = (Desk::new(defaults(), "a\n"), Log::default());
    act(&mut desk.test, desk.id, |ch| {
        let home = ch.loop_handle().clone();
        assert!(ch.move_to(&home, &Echo).unwrap_err().to_string().contains("has replies reserved"));
        ch.upgrade(Raw, next.probe(passive));
    });
    assert_eq!(next.all(), []);
    assert_eq!((desk.fill(0, "A"), next.all()), ("A\n".into(), vec![Open]));
}

#[test]
fn no_reply_from_another_loop_is_lost_to_a_full_queue() {
    fail_on_loop_panics();
    let options = LoopOptions::new().max_pending_tasks(16);
    let group = EventLoopGroup::builder().threads(2).options(options).build().unwrap();
    let loops = group.loops().to_vec();
    let script = move |ch: &mut Channel, seen: &Seen| {
        let Message(request) = seen.clone() else { return polite(ch, seen) };
        let (reply, owner) = (ch.reserve_reply()?, &loops[usize::from(request[0] % 2)]);
        Ok(ch.execute_on(owner, move |_, _| reply.write(request))?)
    };
    let make = move |_: &_| (FixedLength::new(8), Log::default().probe(script.clone()));
    let address = address_of(&resolve(Server::new(&group).bind(ANY_PORT, make)).unwrap());
    let clients = Vec::from_iter((0..100).map(|seed| (connect(address), random_bytes(seed, 4000))));
    clients.iter().for_each(|(client, requests)| (&*client).write_all(requests).unwrap());
    for (client, requests) in clients {
        client.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(read_to_end(client) == requests);
    }
}
