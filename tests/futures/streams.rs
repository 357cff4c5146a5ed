//! Receiving and sending.

use std::io;
use std::rc::Rc;

use futures_util::future::join;
use futures_util::{AsyncReadExt, AsyncWriteExt, FutureExt};
use netloop::codec::{Lines, Raw, Utf8};
use netloop::task::{self, Stream};
use netloop::{
    Channel, ChannelOptions, Codec, Error, EventLoop, Handler, HangUp, Input, Output, Pipeline,
    Promise, Server, TestLoop,
};

use crate::common::{address_of, ms, random_bytes};
use crate::{Log, echo_lines, serve, serve_with};

#[test]
fn messages_are_the_same_however_they_are_split() {
    let sent = b"one\r\n\ntwo and more\nlast";
    for piece in 1..=sent.len() {
        let mut test = TestLoop::new(());
        let id = serve(&mut test, Lines::default().allow_unterminated(), echo_lines);
        sent.chunks(piece).for_each(|piece| test.feed(id, piece));
        test.end_input(id);
        assert_eq!(test.output(id), b"one\n\ntwo and more\nlast\n");
        assert!(test.has_output_ended(id) && !test.was_reset(id));
    }
}

#[test]
fn a_connected_stream_has_its_stages_and_a_typed_id() {
    let mut test = TestLoop::new(());
    let reply = test.with(|cx, _| {
        cx.spawn(async {
            let stream = Stream::connect("backend:1", Lines::default().then(Utf8)).await?;
            stream.send("by the stream").await?;
            task::with_loop(|cx, _: &mut ()| cx.channel(stream.id())?.write("by the id"))?;
            stream.recv().await
        })
    });
    let (id, _) = test.accept().unwrap();
    assert_eq!(test.output(id), b"by the stream\nby the id\n");
    test.feed(id, "é\n".as_bytes());
    assert_eq!(reply.wait().unwrap().unwrap().unwrap(), "é");
    assert!(test.has_output_ended(id) && !test.was_reset(id));
}

/// Each byte is a count, and stands for that many messages.
#[derive(Default)]
struct Countdown(u8);

impl Codec for Countdown {
    type In<'a> = u8;
    type Out = u8;

    fn decode(&mut self, input: &mut Input<'_>) -> io::Result<Option<u8>> {
        self.0 = if self.0 > 1 { self.0 - 1 } else { input.take(1).map_or(0, |count| count[0]) };
        Ok((self.0 > 0).then_some(self.0))
    }

    fn encode(&mut self, count: &u8, output: &mut Output<'_>) -> io::Result<()> {
        output.put(&[*count]);
        Ok(())
    }
}

#[test]
fn messages_that_need_no_more_bytes_come_after_a_wait_or_a_pause() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Countdown::default(), |stream| async move {
        while let Some(count) = stream.recv_with(|count| count).await? {
            task::sleep(ms(1)).await;
            stream.send(&count).await?;
        }
        Ok(())
    });
    test.feed(id, &[3]);
    test.with(|cx, _| cx.channel(id).unwrap().pause());
    test.advance(ms(10));
    assert_eq!(test.output(id), [3]);
    test.with(|cx, _| cx.channel(id).unwrap().resume());
    test.advance(ms(10));
    assert_eq!(test.output(id), [2, 1]);
}

fn serve_counts_slowly(test: &mut TestLoop, log: Log) -> netloop::ChannelId<u8> {
    serve(test, Countdown::default(), |stream| async move {
        while let Some(count) = stream.recv_with(|count| count).await? {
            log.add(count);
            task::sleep(ms(1)).await;
        }
        Ok(())
    })
}

#[test]
fn messages_that_need_no_more_bytes_come_before_a_reset_or_a_drain() {
    for is_reset in [true, false] {
        let (mut test, log) = (TestLoop::new(()), Log::default());
        let id = serve_counts_slowly(&mut test, log.clone());
        test.feed(id, &[3]);
        match is_reset {
            true => test.reset(id),
            false => _ = test.with(|cx, _| cx.loop_handle().shutdown_gracefully(ms(0), ms(100))),
        }
        test.advance(ms(10));
        assert_eq!(log.take(), ["3", "2", "1"]);
    }
}

#[test]
fn nothing_more_is_read_while_the_codec_may_have_messages() {
    let mut test = TestLoop::new(());
    let id = serve_counts_slowly(&mut test, Log::default());
    for _ in 0..50 {
        test.feed(id, &[100]);
        test.advance(ms(1));
    }
    assert_eq!(test.with(|cx, _| cx.channel(id).unwrap().bytes_received()), 1);
}

#[test]
fn a_reader_that_waits_is_woken_for_what_another_leaves() {
    let (mut test, log) = (TestLoop::new(()), Log::default());
    let events = log.clone();
    let id = serve(&mut test, Lines::default(), |stream| async move {
        stream.recv().await?;
        task::with_loop(|cx, _: &mut ()| cx.channel(stream.id()).map(|mut ch| ch.pause()))?;
        let other = stream.clone();
        let waiting = task::spawn(async move { other.recv().await });
        task::sleep(ms(1)).await;
        task::with_loop(|cx, _: &mut ()| cx.channel(stream.id()).map(|mut ch| ch.resume()))?;
        events.add(stream.recv().await?.unwrap().escape_ascii());
        events.add(waiting.await??.unwrap().escape_ascii());
        Ok(())
    });
    test.feed(id, b"1\n2\n3\n");
    test.advance(ms(1));
    assert_eq!(log.take(), ["2", "3"]);
}

#[test]
fn a_cancelled_receive_loses_nothing() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Lines::default(), |stream| async move {
        loop {
            match task::timeout(ms(1), stream.recv()).await {
                Ok(line) => stream.send(&line?.unwrap()).await?,
                Err(_) => task::sleep(ms(2)).await,
            }
        }
    });
    for byte in b"one\ntwo\nthree\n" {
        test.feed(id, &[*byte]);
        test.advance(ms(1));
    }
    test.advance(ms(5));
    assert_eq!(test.output(id), b"one\ntwo\nthree\n");
}

#[test]
fn a_send_waits_at_the_water_mark_while_receiving_goes_on() {
    let (mut test, log) = (TestLoop::new(()), Log::default());
    let (options, events) = (ChannelOptions::new().water_marks(100, 200), log.clone());
    let id = serve_with(&mut test, &options, Lines::default(), |stream| async move {
        stream.recv().await?;
        let (reader, heard) = (stream.clone(), events.clone());
        task::spawn(async move {
            while let Ok(Some(line)) = reader.recv().await {
                heard.add(line.escape_ascii());
            }
        });
        for _ in 0..1000 {
            stream.send(&[b'x'; 9]).await?;
        }
        events.add("all sent");
        Ok(())
    });
    test.set_window(id, 50);
    test.feed(id, b"go\n");
    assert_eq!(test.with(|cx, _| cx.channel(id).unwrap().queued_output()), 210);
    test.feed(id, b"still heard\n");
    assert_eq!(log.take(), ["still heard"]);
    assert_eq!((0..200).map(|_| test.output(id).len()).sum::<usize>(), 10_000);
    assert_eq!(log.take(), ["all sent"]);
}

#[test]
fn each_of_many_blocked_senders_gets_its_turn_and_flush_waits_for_the_kernel() {
    let (mut test, log) = (TestLoop::new(()), Log::default());
    let (options, events) = (ChannelOptions::new().water_marks(0, 1), log.clone());
    let id = serve_with(&mut test, &options, Raw, |stream| async move {
        stream.recv().await?;
        let stream = Rc::new(stream);
        let send = |byte| {
            let stream = Rc::clone(&stream);
            task::spawn(async move { stream.send(&[byte; 4]).await })
        };
        for sender in (0..50).map(send).collect::<Vec<_>>() {
            sender.await??;
        }
        stream.flush().await?;
        events.add("flushed");
        Ok(())
    });
    test.set_window(id, 1);
    test.feed(id, b"go");
    let mut received: Vec<u8> = (0..198).flat_map(|_| test.output(id)).collect();
    assert!(log.take().is_empty());
    received.extend((0..2).flat_map(|_| test.output(id)));
    assert_eq!(log.take(), ["flushed"]);
    received.sort_unstable();
    assert_eq!(received, (0..50).flat_map(|byte| [byte; 4]).collect::<Vec<u8>>());
}

#[test]
fn plain_bytes_can_be_taken_between_messages() {
    let sent = b"5\nab\ncdnext\n";
    for piece in 1..=sent.len() {
        let mut test = TestLoop::new(());
        let id = serve(&mut test, Lines::default(), move |mut stream| async move {
            let mut body = vec![0; usize::from(stream.recv().await?.unwrap()[0] - b'0')];
            // The codec looks at what there is, and must forget that.
            if piece == 1 {
                assert!(stream.recv().now_or_never().is_none());
            }
            stream.read_exact(&mut body).await?;
            stream.write_all(&body).await?;
            echo_lines(stream).await
        });
        sent.chunks(piece).for_each(|piece| test.feed(id, piece));
        assert_eq!(test.output(id), b"ab\ncdnext\n");
    }
}

#[test]
fn an_idle_stream_holds_no_buffer_and_input_that_waits_is_counted() {
    let (mut test, (gate, opener)) = (TestLoop::new(()), Promise::pair());
    let id = serve(&mut test, Lines::default(), |stream| async move {
        gate.await?;
        echo_lines(stream).await
    });
    let held = |test: &mut TestLoop| test.with(|cx, _| cx.loop_handle().snapshot().held_memory);
    test.feed(id, &b"123456789\n".repeat(100_000));
    assert!((60_000..100_000).contains(&held(&mut test)), "one read, and no more");
    opener.resolve(Ok(()));
    test.run();
    assert_eq!((test.output(id).len(), held(&mut test)), (1_000_000, 0));
}

#[test]
fn a_skipped_frame_is_passed_over() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Lines::max(4).skip_too_long(), echo_lines);
    test.feed(id, b"a\nfar too long\nb\n");
    assert_eq!(test.output(id), b"a\nb\n");
}

struct Greeter;

impl Handler for Greeter {
    type Codec = Lines;

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), line: &[u8]) -> io::Result<()> {
        let (codec, handler) = task::serve(Lines::default(), |stream| async move {
            let line = stream.recv().await?.unwrap();
            stream.send(&[b"future ", &line[..]].concat()).await?;
            task::with_loop(|cx, _: &mut ()| {
                cx.channel(stream.id()).map(|mut ch| ch.upgrade(Lines::default(), Greeter))
            })?;
            assert_eq!(Error::of(&stream.recv().await.unwrap_err()), Some(&Error::Closed));
            Ok(())
        });
        ch.upgrade(codec, handler);
        ch.write(&[b"callback ", line].concat())
    }
}

#[test]
fn a_channel_passes_between_callbacks_and_a_future_by_upgrades() {
    let mut test = TestLoop::new(());
    let id = test.open(Lines::default(), Greeter);
    test.feed(id, b"1\n2\n3\n");
    assert_eq!(test.output(id), b"callback 1\nfuture 2\ncallback 3\n");
    assert!(!test.has_output_ended(id));
}

#[test]
fn a_future_can_upgrade_its_channel_and_return() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Lines::default(), |stream| async move {
        stream.recv().await?;
        let (codec, handler) = task::serve(Lines::default(), echo_lines);
        task::with_loop(|cx, _: &mut ()| {
            cx.channel(stream.id()).map(|mut ch| ch.upgrade(codec, handler))
        })
    });
    test.feed(id, b"upgrade\nhello\n");
    assert!(test.output(id) == b"hello\n" && !test.has_output_ended(id));
}

#[test]
fn a_future_that_takes_over_after_the_end_of_the_input_learns_of_it() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Raw, |stream| async move {
        stream.recv().await?;
        let (codec, handler) = task::serve(Raw, |stream| async move {
            assert_eq!((stream.hung_up().await, stream.recv().await?), (HangUp::Fin, None));
            stream.send(b"heard").await
        });
        task::with_loop(|cx, _: &mut ()| {
            cx.channel(stream.id()).map(|mut ch| ch.upgrade(codec, handler))
        })
    });
    test.end_input(id);
    assert_eq!(test.output(id), b"heard");
}

#[test]
fn closing_a_relayed_stream_ends_the_relay() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Raw, |stream| async move {
        let upstream = Stream::connect("backend:1", Raw).await?;
        task::with_loop(|cx, _: &mut ()| cx.relay(stream.id(), upstream.id()))?;
        stream.close().await
    });
    let (upstream, _) = test.accept().unwrap();
    assert!(test.has_output_ended(id) && test.has_output_ended(upstream));
}

#[test]
fn a_relay_takes_what_no_receive_has_returned_and_outlives_its_streams() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Lines::default(), |stream| async move {
        let name = String::from_utf8(stream.recv().await?.unwrap()).unwrap();
        let upstream = Stream::connect(&*name, Raw).await?;
        task::with_loop(|cx, _: &mut ()| cx.relay(stream.id(), upstream.id()))
    });
    test.feed(id, b"backend:1\nearly");
    let (upstream, _) = test.accept().unwrap();
    test.feed(id, b" late");
    test.feed(upstream, b"back");
    assert_eq!(
        (test.output(upstream), test.output(id)),
        (b"early late".to_vec(), b"back".to_vec())
    );
}

#[test]
fn off_its_loop_a_stream_gives_an_error_and_dropping_it_there_closes_it() {
    let mut test = TestLoop::new(());
    let stream =
        test.with(|cx, _| cx.spawn(Stream::connect("backend:1", Raw))).wait().unwrap().unwrap();
    let (id, _) = test.accept().unwrap();
    let error = std::thread::spawn(move || stream.send(b"x").now_or_never().unwrap().unwrap_err())
        .join()
        .unwrap();
    assert!(error.to_string().contains("its own loop"), "{error}");
    test.run();
    assert!(test.has_output_ended(id) && !test.was_reset(id));
}

#[test]
fn many_megabytes_pass_both_ways_at_once_by_the_io_traits() {
    async fn copy(stream: Stream) -> io::Result<()> {
        futures_util::io::copy(stream.clone(), &mut { stream }).await.map(drop)
    }
    let (mut event_loop, sent) = (EventLoop::new(()).unwrap(), random_bytes(1, 20 << 20));
    let listener =
        Server::new(event_loop.loop_handle()).bind("127.0.0.1:0", |_| task::serve(Raw, copy));
    let address = address_of(&listener.wait().unwrap());
    let is_whole = event_loop.block_on(async move {
        let mut reader = Stream::connect(address, Raw).await.unwrap();
        assert_eq!(reader.peer_address().socket_addr(), Some(address));
        let (mut writer, mut echoed) = (reader.clone(), Vec::new());
        let write = async { writer.write_all(&sent).await.and(writer.shutdown_output().await) };
        let (written, read) = join(write, futures_util::io::copy(&mut reader, &mut echoed)).await;
        written.and(read).unwrap();
        reader.close().await.unwrap();
        echoed == sent
    });
    assert!(is_whole.unwrap());
}

#[cfg(feature = "tokio")]
#[test]
fn tokios_traits_work() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Raw, |stream| async move {
        let (mut reader, mut writer) = tokio::io::split(stream);
        tokio::io::copy(&mut reader, &mut writer).await?;
        tokio::io::AsyncWriteExt::shutdown(&mut writer).await
    });
    test.feed(id, b"hello");
    test.end_input(id);
    assert_eq!(test.output(id), b"hello");
    assert!(test.has_output_ended(id) && !test.was_reset(id));
}

#[cfg(feature = "rustls")]
mod starttls {
    use netloop::Tls;

    use super::*;
    use crate::tls;

    async fn server(stream: Stream<Lines>) -> io::Result<()> {
        stream.recv().await?;
        stream.send(b"go ahead").await?;
        // The client's hello comes meanwhile, and must not meet the codec.
        task::sleep(ms(20)).await;
        stream.add_layer(Tls::server(tls::server_config())?).await?;
        echo_lines(stream).await
    }

    fn talk(first: &'static [u8]) -> io::Result<Option<Vec<u8>>> {
        let mut event_loop = EventLoop::new(()).unwrap();
        let listener = Server::new(event_loop.loop_handle())
            .bind("127.0.0.1:0", |_| task::serve(Lines::default(), server));
        let address = address_of(&listener.wait().unwrap());
        event_loop.block_on(async move {
            let stream = Stream::connect(address, Lines::default()).await?;
            stream.send(first).await?;
            stream.recv().await?;
            stream.add_layer(Tls::client(tls::client_config(), "localhost")?).await?;
            stream.send(b"secret").await?;
            stream.recv().await
        })?
    }

    #[test]
    fn a_goodbye_that_comes_with_the_handshakes_end_is_heard() {
        let (mut test, log, mut client) = (TestLoop::new(()), Log::default(), tls::client());
        let events = log.clone();
        let id = serve_with(&mut test, &tls::server(), Raw, |stream| async move {
            events.add(stream.hung_up().await == HangUp::Fin);
            Ok(())
        });
        let send = |test: &mut TestLoop, client: &mut netloop::rustls::ClientConnection| {
            let mut wire = Vec::new();
            while client.wants_write() {
                client.write_tls(&mut wire).unwrap();
            }
            test.feed(id, &wire);
        };
        send(&mut test, &mut client);
        client.read_tls(&mut &test.output(id)[..]).unwrap();
        client.process_new_packets().unwrap();
        client.send_close_notify();
        send(&mut test, &mut client);
        assert_eq!(log.take(), ["true"]);
    }

    #[test]
    fn tls_is_added_in_mid_stream() {
        assert_eq!(talk(b"STARTTLS").unwrap().unwrap(), b"secret");
    }

    #[test]
    fn a_command_sent_ahead_of_the_handshake_is_never_taken_for_protected() {
        assert!(talk(b"STARTTLS\ninjected").is_err());
    }
}

#[test]
fn a_flush_does_not_take_an_earlier_handlers_mark_for_its_own() {
    struct First(Log);

    impl netloop::Handler for First {
        type Codec = Raw;

        fn on_read(&mut self, ch: &mut netloop::Channel, _: &mut (), _: &[u8]) -> io::Result<()> {
            ch.write(b"old").and(ch.mark(1))?;
            let log = self.0.clone();
            let (codec, handler) = task::serve(Raw, |stream| async move {
                stream.send(b"the rest").await?;
                stream.flush().await.map(|()| log.add("flushed"))
            });
            ch.upgrade(codec, handler);
            Ok(())
        }
    }

    let (mut test, log) = (TestLoop::new(()), Log::default());
    let id = test.open(Raw, First(log.clone()));
    test.set_window(id, 6);
    test.feed(id, b"go");
    assert!(log.take().is_empty());
    assert_eq!([test.output(id), test.output(id)].concat(), b"oldthe rest");
    assert_eq!(log.take(), ["flushed"]);
}
