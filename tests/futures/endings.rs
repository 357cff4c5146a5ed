//! The rules on endings, for async streams.

use std::future::pending;
use std::io::{self, ErrorKind, Write};
use std::net::TcpListener;

use netloop::codec::{Lines, Raw};
use netloop::task::{self, Stream};
use netloop::{ChannelOptions, Error, EventLoop, HangUp, Server, TestLoop};

use crate::common::{address_of, connect, group_of, ms, read_to_reset, resolve};
use crate::{Log, echo_lines, serve, serve_with};

#[test]
fn dropping_a_stream_sends_what_is_queued_and_closes_even_if_its_future_goes_on() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Raw, |stream| async move {
        stream.recv().await?;
        stream.send(b"all of it").await?;
        drop(stream);
        pending().await
    });
    test.set_window(id, 3);
    test.feed(id, b"go");
    assert_eq!((0..3).flat_map(|_| test.output(id)).collect::<Vec<u8>>(), b"all of it");
    assert!(test.has_output_ended(id) && !test.was_reset(id));
}

#[test]
fn an_error_resets_the_stream_and_its_upstream_after_what_was_queued() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Raw, |stream| async move {
        let upstream = Stream::connect("backend:1", Raw).await?;
        while let Some(part) = stream.recv().await? {
            upstream.send(&part).await?;
            stream.send(b"ok").await?;
            assert_eq!(part, b"a part");
            Err::<(), _>(io::Error::other("no more"))?;
        }
        Ok(())
    });
    let (upstream, _) = test.accept().unwrap();
    test.feed(id, b"a part");
    assert_eq!((test.output(id), test.output(upstream)), (b"ok".to_vec(), b"a part".to_vec()));
    assert!(test.was_reset(id) && test.was_reset(upstream));
}

#[test]
fn an_error_leaves_a_stream_that_others_share_alone() {
    let mut test = TestLoop::new(());
    let shared =
        test.with(|cx, _| cx.spawn(Stream::connect("backend:1", Raw))).wait().unwrap().unwrap();
    let ((upstream, _), clone) = (test.accept().unwrap(), shared.clone());
    let id = serve(&mut test, Raw, |own| async move {
        own.send(b"x").await?;
        clone.send(b"x").await.and(Err(io::Error::other("bad")))
    });
    assert!(test.was_reset(id) && !test.has_output_ended(upstream));
}

#[test]
fn a_panic_resets_the_stream_even_if_a_clone_lives_on() {
    let group = group_of(1);
    let run = |stream: Stream| async move {
        let keeps_a_clone = stream.recv().await?.unwrap() == b"y";
        if keeps_a_clone {
            let clone = stream.clone();
            task::spawn(async move { clone.hung_up().await });
        }
        stream.send(b"a part").await?;
        panic!("boom");
    };
    let listener =
        resolve(Server::new(&group).bind("127.0.0.1:0", move |_| task::serve(Raw, run))).unwrap();
    for request in [b"y", b"n"] {
        let mut client = connect(address_of(&listener));
        client.write_all(request).unwrap();
        // The BSDs may drop input at a reset.
        assert!(b"a part".starts_with(&read_to_reset(client)));
    }
    assert_eq!(group[0].snapshot().panics, 2);
}

#[test]
fn a_future_that_is_given_up_resets_the_streams_that_it_owns_and_no_others() {
    async fn stop_in_mid_message() -> io::Result<()> {
        let (whole, cut) =
            (Stream::connect("whole:1", Raw).await?, Stream::connect("cut:1", Raw).await?);
        cut.send(b"a part").await?;
        drop(whole);
        pending().await
    }
    let ways: [fn(&mut TestLoop); 4] = [
        |test| {
            let handle = test.with(|cx, _| cx.spawn(stop_in_mid_message()));
            handle.cancel();
        },
        |test| {
            let promise = test.with(|cx, _| cx.loop_handle().spawn(stop_in_mid_message));
            assert!(promise.cancel());
        },
        |test| _ = test.with(|cx, _| cx.spawn(task::timeout(ms(1), stop_in_mid_message()))),
        // The time is up in the very poll that drops the whole one.
        |test| {
            test.with(|cx, _| {
                cx.spawn(async {
                    let (whole, cut) = (
                        Stream::connect("whole:1", Raw).await?,
                        Stream::connect("cut:1", Raw).await?,
                    );
                    cut.send(b"a part").await?;
                    task::timeout(ms(0), async move {
                        let _cut = cut;
                        drop(whole);
                        pending::<()>().await;
                    })
                    .await
                })
            });
        },
    ];
    for (index, give_up) in ways.into_iter().enumerate() {
        let mut test = TestLoop::new(());
        give_up(&mut test);
        let [whole, cut] = [(); 2].map(|()| test.accept().unwrap().0);
        test.advance(ms(1));
        assert_eq!(test.output(cut), b"a part");
        assert!(test.was_reset(cut), "way {index}");
        assert!(test.has_output_ended(whole) && !test.was_reset(whole), "way {index}");
    }
}

#[test]
fn a_future_that_is_cancelled_before_it_begins_resets_the_stream_that_it_was_given() {
    let mut test = TestLoop::new(());
    let stream =
        test.with(|cx, _| cx.spawn(Stream::connect("backend:1", Raw))).wait().unwrap().unwrap();
    let (id, _) = test.accept().unwrap();
    let send_the_rest = || async move { stream.send(b"the rest").await };
    assert!(test.with(|cx, _| cx.loop_handle().spawn(send_the_rest).cancel()));
    assert!(test.output(id).is_empty() && test.was_reset(id));
}

#[test]
fn cancelling_a_helper_resets_the_stream_only_if_the_other_owner_had_let_go_before() {
    for writes_on in [false, true] {
        let mut test = TestLoop::new(());
        let id = serve(&mut test, Raw, move |stream| async move {
            let clone = stream.clone();
            let helper = task::spawn(async move {
                while clone.send(b".").await.is_ok() {
                    task::sleep(ms(2)).await;
                }
            });
            stream.recv().await?;
            stream.send(b"a reply").await?;
            if writes_on {
                drop(stream);
                task::sleep(ms(3)).await;
            }
            helper.cancel();
            Ok(())
        });
        test.feed(id, b"go");
        test.advance(ms(3));
        assert_eq!(test.output(id), if writes_on { &b".a reply."[..] } else { b".a reply" });
        assert_eq!((test.has_output_ended(id), test.was_reset(id)), (true, writes_on));
    }
}

#[test]
fn a_clone_that_was_dropped_earlier_does_not_make_a_cancel_or_a_failure_clean() {
    for is_cancelled in [false, true] {
        let mut test = TestLoop::new(());
        serve(&mut test, Raw, move |_| async move {
            let (upstream, is_cut) =
                (Stream::connect("backend:1", Raw).await?, Err(io::Error::other("cut")));
            upstream.send(b"a part").await?;
            let clone = upstream.clone();
            if !is_cancelled {
                task::with_loop(|_, _: &mut ()| drop(clone));
                return is_cut;
            }
            drop(clone);
            task::spawn(async move { upstream.hung_up().await }).cancel();
            Ok(())
        });
        let (id, _) = test.accept().unwrap();
        assert!(test.output(id) == b"a part" && test.was_reset(id), "cancelled: {is_cancelled}");
    }
}

#[test]
fn a_helpers_panic_resets_a_stream_that_its_owner_would_close() {
    let group = group_of(1);
    let run = |stream: Stream| async move {
        let clone = stream.clone();
        let helper =
            task::spawn(async move { clone.send(b"a part").await.map(|()| panic!("boom")) });
        assert!(helper.await.is_err());
        Ok(())
    };
    let listener = Server::new(&group).bind("127.0.0.1:0", move |_| task::serve(Raw, run));
    assert!(
        b"a part".starts_with(&read_to_reset(connect(address_of(&resolve(listener).unwrap()))))
    );
}

#[test]
fn bad_input_ends_in_a_reset_unless_there_is_a_last_word() {
    for (input, cause) in [
        (&b"far too long\n"[..], Error::FrameTooLong { limit: 4 }),
        (b"cut", Error::PartialFrame { len: 3 }),
    ] {
        for has_last_word in [false, true] {
            let (mut test, cause) = (TestLoop::new(()), cause.clone());
            let id = serve(&mut test, Lines::max(4), move |stream| async move {
                for _ in 0..2 {
                    assert_eq!(Error::of(&stream.recv().await.unwrap_err()), Some(&cause));
                    task::sleep(ms(1)).await;
                }
                if has_last_word { stream.send(b"bad").await } else { Ok(()) }
            });
            test.feed(id, input);
            test.end_input(id);
            test.advance(ms(2));
            assert_eq!(test.output(id), if has_last_word { &b"bad\n"[..] } else { b"" });
            assert_eq!((test.has_output_ended(id), test.was_reset(id)), (true, !has_last_word));
            assert_eq!(test.with(|cx, _| cx.loop_handle().snapshot().failures.bad_input), 1);
        }
    }
}

#[test]
fn a_reset_is_heard_at_once_and_comes_after_the_input_as_an_error() {
    let (mut test, log) = (TestLoop::new(()), Log::default());
    let events = log.clone();
    let id = serve(&mut test, Lines::default(), |stream| async move {
        assert_eq!(stream.hung_up().await, HangUp::Reset);
        events.add(format!("{:?}", stream.send(b"x").await.unwrap_err().kind()));
        loop {
            let line = stream
                .recv()
                .await
                .inspect_err(|error| events.add(format!("{:?}", error.kind())))?;
            events.add(line.expect("a reset is no end").escape_ascii());
            task::sleep(ms(1)).await;
        }
    });
    test.feed(id, b"one\ntwo\nthr");
    test.reset(id);
    test.advance(ms(5));
    assert_eq!(log.take(), ["ConnectionReset", "one", "two", "ConnectionReset"]);
}

#[test]
fn an_end_that_came_before_a_reset_is_clean_however_late_it_is_received() {
    let (mut test, log) = (TestLoop::new(()), Log::default());
    let events = log.clone();
    let id = serve(&mut test, Lines::default(), |stream| async move {
        stream.recv().await?;
        task::sleep(ms(1)).await;
        events.add(stream.recv().await?.is_none());
        Ok(())
    });
    test.feed(id, b"whole\n");
    test.end_input(id);
    test.reset(id);
    test.advance(ms(1));
    assert_eq!(log.take(), ["true"]);
}

#[test]
fn a_reset_channel_waits_for_a_future_that_never_receives_only_for_the_linger_time() {
    let mut test = TestLoop::new(());
    let id =
        serve_with(&mut test, &ChannelOptions::new().linger(ms(100)), Raw, |stream| async move {
            stream.recv().await?;
            pending().await
        });
    test.feed(id, b"x");
    test.reset(id);
    test.advance(ms(200));
    assert!(test.with(|cx, _| cx.channel(id).is_err()));
}

#[test]
fn a_flush_after_the_channel_has_ended_its_output_does_not_wait_for_ever() {
    let (mut test, log) = (TestLoop::new(()), Log::default());
    let events = log.clone();
    serve(&mut test, Raw, |stream| async move {
        stream.send(b"x").await?;
        task::with_loop(|cx, _: &mut ()| {
            cx.channel(stream.id()).map(|mut ch| ch.shutdown_output())
        })?;
        events.add(stream.flush().await.is_ok());
        task::sleep(ms(1)).await;
        events.add(stream.flush().await.is_ok());
        Ok(())
    });
    test.advance(ms(1));
    assert_eq!(log.take(), ["false", "true"]);
}

#[test]
fn a_reset_wakes_a_sender_that_waits() {
    let (mut test, log) = (TestLoop::new(()), Log::default());
    let events = log.clone();
    let id = serve(&mut test, Raw, |stream| async move {
        stream.recv().await?;
        stream.send(&[0; 100_000]).await?;
        let (sent, flushed) = futures_util::future::join(stream.send(b"x"), stream.flush()).await;
        events.add(sent.is_err() && flushed.is_err());
        Ok(())
    });
    test.set_window(id, 1);
    test.feed(id, b"go");
    test.feed(id, b"unread");
    test.reset(id);
    assert_eq!(log.take(), ["true"]);
}

#[test]
fn replies_still_go_after_the_peers_half_close() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Lines::default(), |stream| async move {
        assert_eq!((stream.recv().await?, stream.recv().await?), (None, None));
        task::sleep(ms(1)).await;
        stream.send(b"late").await
    });
    test.end_input(id);
    test.advance(ms(1));
    assert_eq!(test.output(id), b"late\n");
    assert!(test.has_output_ended(id) && !test.was_reset(id));
}

#[test]
fn input_still_comes_after_our_half_close_and_close_tells_the_outcome() {
    let mut test = TestLoop::new(());
    let outcome = test.with(|cx, _| {
        cx.spawn(async {
            let stream = Stream::connect("backend:1", Lines::default()).await?;
            stream.shutdown_output().await?;
            stream.flush().await?;
            assert!(stream.send(b"x").await.is_err());
            task::sleep(ms(1)).await;
            let all = (stream.recv().await?, stream.recv().await?);
            stream.close().await.map(|()| all)
        })
    });
    let (id, _) = test.accept().unwrap();
    assert!(test.has_output_ended(id));
    test.feed(id, b"reply\n");
    test.end_input(id);
    test.advance(ms(1));
    assert_eq!(outcome.wait().unwrap().unwrap(), (Some(b"reply".to_vec()), None));
}

#[test]
fn a_channels_timeout_fails_its_stream() {
    let mut test = TestLoop::new(());
    let id = serve_with(
        &mut test,
        &ChannelOptions::new().idle_timeout(ms(100)),
        Lines::default(),
        echo_lines,
    );
    test.advance(ms(200));
    assert!(test.was_reset(id));
    let handle = test.with(|cx, _| cx.loop_handle().clone());
    let report = handle.shutdown_now();
    test.run();
    assert_eq!(resolve(report).unwrap().futures_cut, 0);
}

#[test]
fn a_connect_fails_with_its_cause_and_one_that_is_given_up_leaves_nothing() {
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut event_loop = EventLoop::new(()).unwrap();
    let refused = event_loop.block_on(Stream::connect(closed, Raw)).unwrap().unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused, "{refused}");
    let malformed = event_loop.block_on(Stream::connect("no port", Raw)).unwrap().unwrap_err();
    assert!(malformed.to_string().contains("no port"), "{malformed}");
    let gave_up = event_loop
        .block_on(async move { task::timeout(ms(0), Stream::connect(closed, Raw)).await });
    assert_eq!(gave_up.unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
    crate::common::poll_turns(&mut event_loop, 2);
    assert_eq!(event_loop.loop_handle().snapshot().channels, 0);
}
