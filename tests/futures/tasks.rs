//! Spawning, waking, joining, cancelling and panicking.

use std::future::{pending, poll_fn};
use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::mpsc;
use std::task::Poll;
use std::thread;
use std::time::Duration;

use netloop::task::{self, Signals};
use netloop::{Error, EventLoop, EventLoopGroup, LoopOptions, Promise, Signal, TestLoop};

use crate::common::{PATIENCE, assert_goes_quiet, group_of, in_own_process, ms, resolve, stall};
use crate::{Log, OnDrop};

#[test]
fn a_future_that_is_not_send_reaches_the_state_and_joins_another() {
    let mut event_loop = EventLoop::new(vec![1]).unwrap();
    let sum = event_loop.block_on(async {
        let local = Rc::new(2);
        let child =
            task::spawn(async move { task::with_loop(|_, all: &mut Vec<i32>| all.push(*local)) });
        child.await.unwrap();
        task::with_loop(|_, all: &mut Vec<i32>| all.iter().sum::<i32>())
    });
    assert_eq!(sum.unwrap(), 3);
}

#[test]
fn the_loop_cannot_be_borrowed_twice_or_as_another_type() {
    let mut event_loop = EventLoop::new(()).unwrap();
    let twice = event_loop
        .block_on(async { task::with_loop(|_, _: &mut ()| task::with_loop(|_, _: &mut ()| ())) });
    assert!(twice.unwrap_err().to_string().contains("not inside `with_loop`"));
    let mistyped = event_loop.block_on(async { task::with_loop(|_, _: &mut u8| ()) });
    assert!(mistyped.unwrap_err().to_string().contains("state is not a u8"));
    event_loop.block_on(async { task::with_loop(|_, _: &mut ()| ()) }).unwrap();
}

#[test]
fn a_loop_can_run_inside_another_loops_future() {
    let mut outer = EventLoop::new(1_u8).unwrap();
    let read = || task::with_loop(|_, state: &mut u8| *state);
    let seen = outer.block_on(async move {
        (EventLoop::new(2_u8).unwrap().block_on(async move { read() }).unwrap(), read())
    });
    assert_eq!(seen.unwrap(), (2, 1));
}

#[test]
fn another_thread_can_wait_for_a_join_handle() {
    let (group, (gate, opener)) = (group_of(1), Promise::pair());
    let handle = resolve(group.submit(|cx, _| cx.spawn(gate))).unwrap();
    assert!(!handle.is_finished());
    thread::spawn(|| opener.resolve(Ok(7)));
    assert_eq!(handle.wait().unwrap().unwrap(), 7);
}

#[test]
fn waiting_for_a_future_on_its_own_thread_is_an_error() {
    let mut event_loop = EventLoop::new(()).unwrap();
    let error = event_loop.spawn(async {}).wait().unwrap_err();
    assert_eq!(Error::of(&error), Some(&Error::WouldDeadlock));
}

#[test]
fn a_future_that_another_thread_cancels_is_dropped_on_its_own() {
    let (group, (events, heard)) = (group_of(1), mpsc::channel());
    let make = move || async move {
        let own = thread::current().id();
        let _guard = OnDrop(|| events.send(thread::current().id() == own).unwrap());
        events.send(true).unwrap();
        pending::<()>().await;
    };
    let promise = group[0].spawn(make.clone());
    assert_eq!(heard.recv_timeout(PATIENCE), Ok(true));
    assert!(promise.cancel());
    assert_eq!(heard.recv_timeout(PATIENCE), Ok(true));

    let handle = resolve(group.submit(|cx, _| cx.spawn(make()))).unwrap();
    assert_eq!(heard.recv_timeout(PATIENCE), Ok(true));
    handle.cancel();
    assert_eq!(heard.recv_timeout(PATIENCE), Ok(true));
    assert_eq!(resolve(group.shutdown_now()).unwrap().futures_cut, 0);
}

#[test]
fn no_wake_is_lost_to_a_full_task_queue() {
    let options = LoopOptions::new().max_pending_tasks(16);
    let group = EventLoopGroup::builder().threads(1).options(options).build().unwrap();
    let (promises, resolvers): (Vec<Promise<usize>>, Vec<_>) =
        (0..5000).map(|_| Promise::pair()).unzip();
    let sum = group[0].spawn(|| async {
        let mut sum = 0;
        for handle in promises.into_iter().map(task::spawn).collect::<Vec<_>>() {
            sum += handle.await.unwrap().unwrap();
        }
        sum
    });
    assert_goes_quiet(&group[0]);
    let stalled = stall(&group[0]);
    while group[0].try_execute(|_, _| ()).is_ok() {}
    resolvers.into_iter().for_each(|resolver| resolver.resolve(Ok(1)));
    drop(stalled);
    assert_eq!(resolve(sum).unwrap(), 5000);
}

#[test]
fn tokios_channels_work_between_loops_and_threads() {
    let (group, (sender, mut receiver)) = (group_of(2), tokio::sync::mpsc::channel(1));
    let from_thread = sender.clone();
    thread::spawn(move || (0..5000).for_each(|n| from_thread.blocking_send(n).unwrap()));
    _ = group[0].spawn(|| async move {
        for n in 5000..10_000_u64 {
            sender.send(n).await.unwrap();
        }
    });
    let sum = group[1].spawn(|| async move {
        let mut sum = 0;
        while let Some(n) = receiver.recv().await {
            sum += n;
        }
        sum
    });
    assert_eq!(resolve(sum).unwrap(), (0..10_000).sum());
}

#[test]
fn a_callback_can_wake_a_future() {
    let (mut test, (promise, resolver)) = (TestLoop::new(()), Promise::pair());
    let handle = test.with(|cx, _| cx.spawn(promise));
    test.with(|cx, _| cx.schedule(ms(5), |_, _| resolver.resolve(Ok(()))));
    test.advance(ms(5));
    handle.wait().unwrap().unwrap();
}

#[test]
fn a_panic_fails_only_its_own_future_wherever_it_is_raised() {
    let group = group_of(1);
    let error = resolve(group[0].spawn(|| async { panic!("boom") })).unwrap_err();
    assert_eq!(Error::of(&error), Some(&Error::Panicked("boom".into())));
    let survivor = group[0].spawn(|| async {
        let bomb = || OnDrop(|| panic!("boom"));
        let error = task::spawn(async { panic!("boom") }).await.unwrap_err();
        task::spawn(async move { bomb() });
        let held = bomb();
        let cancelled = task::spawn(async move {
            let _held = held;
            pending::<()>().await;
        });
        task::yield_now().await;
        cancelled.cancel();
        task::yield_now().await;
        Error::of(&error).cloned()
    });
    assert_eq!(resolve(survivor).unwrap(), Some(Error::Panicked("boom".into())));
    assert_eq!(group[0].snapshot().panics, 3);
}

#[test]
fn sleeps_end_in_order_and_never_early_and_a_dropped_one_leaves_no_timer() {
    let (mut test, log) = (TestLoop::new(()), Log::default());
    for millis in [30, 10, 20] {
        let log = log.clone();
        test.with(|cx, _| {
            cx.spawn(async move {
                let outcome = task::timeout(ms(25), task::sleep(ms(millis))).await;
                log.add(format!("{millis} {:?}", outcome.map_err(|error| error.kind())));
            })
        });
    }
    test.advance(ms(10) - Duration::from_nanos(1));
    assert!(log.take().is_empty());
    test.advance(ms(15) + Duration::from_nanos(1));
    assert_eq!(log.take(), ["10 Ok(())", "20 Ok(())", "30 Err(TimedOut)"]);
    assert_eq!(test.with(|cx, _| cx.loop_handle().snapshot().timers), 0);
}

#[test]
fn a_sleep_follows_its_latest_waker_and_may_be_for_ever() {
    let mut test = TestLoop::new(());
    let handle = test.with(|cx, _| {
        cx.spawn(async {
            let mut sleep = task::sleep(ms(5));
            poll_fn(|task| Poll::Ready(std::pin::Pin::new(&mut sleep).poll(task).is_pending()))
                .await;
            task::spawn(sleep).await.unwrap();
            task::timeout(ms(1), task::sleep(Duration::MAX)).await
        })
    });
    test.advance(ms(6));
    assert_eq!(handle.wait().unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_job_gives_its_result_or_its_panic() {
    let outcomes = EventLoop::new(()).unwrap().block_on(async {
        let own = thread::current().id();
        (
            task::offload(move || thread::current().id() != own).await,
            task::offload(|| panic!("boom")).await,
        )
    });
    let (is_elsewhere, panicked) = outcomes.unwrap();
    assert!(is_elsewhere.unwrap());
    assert_eq!(Error::of(&panicked.unwrap_err()), Some(&Error::Panicked("boom".into())));
}

#[test]
fn no_shutdown_waits_for_a_job_that_nobody_awaits() {
    let (group, (_release, released)) = (group_of(1), mpsc::channel::<()>());
    let gave_up = group[0].spawn(|| task::timeout(ms(1), task::offload(move || released.recv())));
    assert!(resolve(gave_up).unwrap().is_err());
    resolve(group.shutdown_gracefully(Duration::ZERO, 10 * PATIENCE)).unwrap();
}

#[test]
fn a_signal_can_be_awaited_until_the_drain() {
    in_own_process(|| {
        let seen = EventLoop::new(()).unwrap().block_on(async {
            let mut signals = Signals::watch(Signal::User1).unwrap();
            for _ in 0..2 {
                nix::sys::signal::raise(nix::sys::signal::SIGUSR1).unwrap();
                signals.recv().await.unwrap();
            }
            task::with_loop(|cx, _: &mut ()| {
                _ = cx.loop_handle().shutdown_gracefully(Duration::ZERO, PATIENCE)
            });
            signals.recv().await
        });
        assert_eq!(Error::of(&seen.unwrap().unwrap_err()), Some(&Error::Draining));
    });
}
