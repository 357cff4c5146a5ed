//! What a handle accepts is sent, and the rest is handed back.

use std::io::{self, ErrorKind, Write};

use netloop::codec::{Lines, Raw, Utf8};
use netloop::{Channel, Codec, Error, EventLoopGroup, Handler, Input, LoopOptions, Output};
use netloop::{Pipeline, Staged};

use crate::probe::*;

#[test]
fn writes_that_were_accepted_behind_a_long_one_are_all_sent() {
    let (mut test, id, log) = simulate(defaults(), Raw, passive);
    test.set_window(id, 4 * MIB);
    let (handle, mut accepted) = (act(&mut test, id, |ch| ch.channel_handle()), 6 * MIB);
    handle.write(vec![7; accepted]).unwrap();
    for _ in 0..2 {
        while handle.write(vec![7; 16 << 10]).is_ok() {
            accepted += 16 << 10;
        }
        test.run();
    }
    handle.close();
    assert_eq!(read_all(&mut test, id).len(), accepted);
    test.end_input(id);
    assert_eq!(log.closed(), Finished);
}

/// Its message owns its bytes, and so weighs 24 by its size.
struct Owned;

impl Codec for Owned {
    type In<'a> = ();
    type Out = Vec<u8>;

    fn decode(&mut self, _: &mut Input<'_>) -> io::Result<Option<()>> {
        Ok(None)
    }

    fn encode(&mut self, message: &Vec<u8>, output: &mut Output<'_>) -> io::Result<()> {
        output.write_all(message)
    }
}

impl Handler for Owned {
    type Codec = Owned;

    fn on_read(&mut self, _: &mut Channel<Vec<u8>>, _: &mut (), (): ()) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn messages_that_own_their_bytes_all_arrive_and_come_to_count_for_them() {
    let mut test = netloop::TestLoop::new(());
    let id = test.open(Owned, Owned);
    test.set_window(id, MIB);
    let handle = test.with(|cx, _| cx.channel(id).unwrap().channel_handle());
    let (mut bursts, mut received) = (vec![0], 0);
    for _ in 0..1024 {
        while !handle.is_writable() {
            received += test.output(id).len();
            bursts.push(0);
        }
        if bursts == [700] {
            // Between the question and the write, the loop finds 44 MiB.
            test.run();
        }
        handle.write(vec![7; 64 << 10]).unwrap();
        *bursts.last_mut().unwrap() += 1;
    }
    test.run();
    while let count @ 1.. = test.output(id).len() {
        received += count;
    }
    assert_eq!(received, 64 * MIB);
    assert!(bursts[1..].iter().all(|&burst| burst <= 2), "{bursts:?}");
}

#[test]
fn the_loops_budget_hands_a_handles_write_back() {
    let options = LoopOptions::new().output_budget(MIB);
    let group = EventLoopGroup::builder().threads(1).options(options).build().unwrap();
    let ((ours, theirs), mut accepted) = (unix_pair(), 0);
    let handle = resolve(group.register(ours, || (Raw, Echo))).unwrap();
    let refused = loop {
        match handle.write(vec![0; 100_000]) {
            Ok(()) => accepted += on_loop(&handle, |_| 100_000),
            Err(refused) => break refused.error,
        }
    };
    assert_eq!(why(&refused), Own(Error::OutputFull { limit: MIB }));
    handle.close();
    assert_eq!(read_to_end(theirs).len(), accepted);
}

struct Text;

impl Handler for Text {
    type Codec = Staged<Lines, Utf8>;

    fn on_read(&mut self, _: &mut Channel<str>, _: &mut (), _: &str) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn an_upgrade_to_another_message_type_sends_what_was_accepted_and_hands_the_rest_back() {
    let (mut test, id, _) = simulate(defaults(), Raw, |ch, seen| {
        if let User(_) = seen {
            ch.channel_handle().write(*b"accepted")?;
            ch.upgrade(Lines::default().then(Utf8), Text);
        }
        Ok(())
    });
    let handle = act(&mut test, id, |ch| ch.channel_handle());
    handle.notify(0_u32).unwrap();
    test.run();
    assert_eq!(handle.write(*b"late").unwrap_err().error.kind(), ErrorKind::InvalidInput);
    assert_eq!((test.output(id), test.has_output_ended(id)), (b"accepted".to_vec(), false));
}
