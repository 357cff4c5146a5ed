//! What a shutdown does to futures and their streams.

use std::cell::RefCell;
use std::future::{pending, poll_fn};
use std::io;
use std::sync::mpsc;
use std::task::Poll;
use std::thread;
use std::time::Duration;

use netloop::codec::{Lines, Raw};
use netloop::task::{self, Datagrams, Stream};
use netloop::{Error, EventLoop, Promise, ShutdownReport, TestDatagram, TestLoop};

use crate::common::{Echo, PATIENCE, group_of, ms, resolve};
use crate::{Log, OnDrop, echo_lines, serve};

fn shut_down(test: &mut TestLoop, timeout: Duration) -> Promise<ShutdownReport> {
    test.with(|cx, _| cx.loop_handle().shutdown_gracefully(Duration::ZERO, timeout))
}

#[test]
fn it_tells_futures_waits_for_them_and_drops_the_rest() {
    let (mut test, log) = (TestLoop::new(()), Log::default());
    let (polite, deaf) = (log.clone(), log.clone());
    test.with(|cx, _| {
        cx.spawn(async move {
            task::draining().await;
            task::sleep(ms(10)).await;
            polite.add("finished");
        })
    });
    let never = test.with(|cx, _| {
        cx.spawn(async move {
            let _guard = OnDrop(|| deaf.add("dropped"));
            pending::<()>().await;
        })
    });
    let report = shut_down(&mut test, ms(100));
    test.advance(ms(99));
    assert_eq!(log.take(), ["finished"]);
    test.advance(ms(1));
    assert_eq!((log.take(), resolve(report).unwrap().futures_cut), (vec!["dropped".into()], 1));
    assert_eq!(Error::of(&never.wait().unwrap_err()), Some(&Error::Cancelled));
    let late = test.with(|cx, _| cx.spawn(async {}));
    assert_eq!(Error::of(&late.wait().unwrap_err()), Some(&Error::ShutDown));
}

#[test]
fn input_that_had_arrived_is_answered_and_then_the_stream_closes_cleanly() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Lines::default(), |stream| async move {
        while let Some(line) = stream.recv().await? {
            let upstream = Stream::connect("backend:1", Lines::default()).await?;
            upstream.send(&line).await?;
            stream.send(&upstream.recv().await?.unwrap()).await?;
        }
        panic!("a drain is no end of the input");
    });
    test.feed(id, b"1\n2\n");
    let report = shut_down(&mut test, PATIENCE);
    for reply in [b"one\n", b"two\n"] {
        let (upstream, _) = test.accept().unwrap();
        test.feed(upstream, reply);
        test.end_input(upstream);
    }
    assert_eq!(test.output(id), b"one\ntwo\n");
    assert!(test.has_output_ended(id) && !test.was_reset(id));
    test.end_input(id);
    let report = resolve(report).unwrap();
    assert_eq!((report.channels_drained, report.channels_cut, report.futures_cut), (3, 0, 0));
}

#[test]
fn a_future_can_finish_its_request_after_it_is_told() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Lines::default(), |stream| async move {
        assert_eq!(Error::of(&stream.recv().await.unwrap_err()), Some(&Error::Draining));
        echo_lines(stream).await
    });
    _ = shut_down(&mut test, PATIENCE);
    test.feed(id, b"the rest\n");
    assert_eq!(test.output(id), b"the rest\n");
}

#[test]
fn only_a_streams_own_notice_of_the_drain_closes_it_cleanly() {
    for is_connected in [false, true] {
        let mut test = TestLoop::new(());
        let id = serve(&mut test, Lines::default(), move |stream| async move {
            stream.send(b"head").await?;
            let socket = Datagrams::bind("0.0.0.0:4000")?;
            if is_connected {
                task::with_loop(|cx, _: &mut ()| {
                    cx.datagram(socket.id())?.set_peer("192.0.2.2:53")
                })?;
            }
            stream.send(&socket.recv_from().await?.0).await
        });
        _ = shut_down(&mut test, PATIENCE);
        test.feed_datagram(TestDatagram::new("192.0.2.2:53", "192.0.2.1:4000", "body"));
        let expected = if is_connected { &b"head\nbody\n"[..] } else { b"head\n" };
        assert_eq!((&test.output(id)[..], test.was_reset(id)), (expected, !is_connected));
    }
}

#[test]
fn a_handler_that_a_future_upgrades_to_in_a_drain_is_told() {
    let mut test = TestLoop::new(());
    test.with(|cx, _| {
        cx.spawn(async {
            let stream = Stream::connect("backend:1", Raw).await?;
            stream.recv().await?;
            task::with_loop(|cx, _: &mut ()| {
                cx.channel(stream.id()).map(|mut ch| ch.upgrade(Raw, Echo))
            })
        })
    });
    let ((id, _), _) = (test.accept().unwrap(), shut_down(&mut test, PATIENCE));
    test.feed(id, b"upgrade");
    assert!(test.has_output_ended(id) && !test.was_reset(id));
}

#[test]
fn a_stream_whose_future_is_cut_is_reset() {
    let mut test = TestLoop::new(());
    let id = serve(&mut test, Raw, |stream| async move {
        stream.send(b"a part").await?;
        pending::<io::Result<()>>().await
    });
    let report = shut_down(&mut test, ms(10));
    test.advance(ms(10));
    assert!(test.output(id) == b"a part" && test.was_reset(id));
    let report = resolve(report).unwrap();
    assert_eq!((report.channels_cut, report.futures_cut), (1, 1));
}

#[test]
fn dropping_a_loop_drops_futures_that_never_ran_or_never_rest() {
    let (mut event_loop, log) = (EventLoop::new(()).unwrap(), Log::default());
    for has_run in [true, false] {
        let log = log.clone();
        let guard = OnDrop(move || log.add(task::spawn(async {}).is_finished()));
        event_loop.spawn(async move {
            let _guard = guard;
            loop {
                task::yield_now().await;
            }
        });
        crate::common::poll_turns(&mut event_loop, usize::from(has_run));
    }
    drop(event_loop);
    assert_eq!(log.take(), ["true", "true"]);
}

#[test]
fn a_future_that_other_threads_keep_waking_is_still_dropped_on_its_own() {
    for _ in 0..200 {
        let (group, (wakers, waker), (drops, dropped)) =
            (group_of(1), mpsc::sync_channel(1), mpsc::channel());
        _ = group[0].spawn(|| async move {
            let own = thread::current().id();
            let _guard = OnDrop(|| drops.send(thread::current().id() == own).unwrap());
            poll_fn(|task| {
                _ = wakers.try_send(task.waker().clone());
                Poll::<()>::Pending
            })
            .await;
        });
        let (waker, report) = (waker.recv_timeout(PATIENCE).unwrap(), group.shutdown_now());
        while !report.is_resolved() {
            waker.wake_by_ref();
            thread::yield_now();
        }
        assert_eq!((dropped.try_recv(), resolve(report).unwrap().futures_cut), (Ok(true), 1));
    }
}

#[test]
fn a_loop_that_lives_in_a_thread_local_drops_its_futures_as_the_thread_ends() {
    thread_local!(static LOOP: RefCell<EventLoop> = EventLoop::new(()).unwrap().into());
    let (drops, dropped) = mpsc::channel();
    thread::spawn(|| {
        LOOP.with_borrow_mut(|event_loop| {
            event_loop.on_shutdown(move |_, _| drops.send(()).unwrap()).unwrap();
            event_loop.spawn(pending::<()>());
            event_loop.block_on(async {}).unwrap();
        });
    });
    dropped.recv_timeout(PATIENCE).unwrap();
}
