//! Shutdown.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use netloop::{
    Context, Error, EventLoop, EventLoopGroup, Interest, LoopOptions, Next, Status, TestLoop,
    Threads, Trigger,
};

use crate::common::*;
use crate::tasks::requeue_for_ever;
use crate::{cause, one_loop};

#[test]
fn producers_that_race_a_shutdown_have_each_task_run_or_handed_back() {
    for round in 0..150 {
        let options = LoopOptions::<()>::new;
        let queues = [options(), options().max_pending_tasks(16), options().unbounded_tasks()];
        let group = one_loop(queues[round % 3].clone());
        let ran = Arc::new(AtomicUsize::new(0));
        let produce = || {
            let (mut accepted, mut promises) = (0, Vec::new());
            loop {
                promises.push(group.submit(|_, _| ()));
                let ran = Arc::clone(&ran);
                match group.execute(move |_, _| _ = ran.fetch_add(1, SeqCst)) {
                    Ok(()) => accepted += 1,
                    refused => return (cause(refused), accepted, promises),
                }
            }
        };
        let outcomes = thread::scope(|scope| {
            let producers = [scope.spawn(produce), scope.spawn(produce)];
            wait_until("some have run", || ran.load(SeqCst) >= round);
            resolve(group.shutdown_now()).unwrap();
            producers.map(|producer| producer.join().unwrap())
        });
        assert_eq!(ran.load(SeqCst), outcomes.iter().map(|outcome| outcome.1).sum());
        for (cause, _, promises) in outcomes {
            assert!(
                cause == Error::ShutDown && promises.iter().all(|promise| promise.is_resolved())
            );
        }
    }
}

#[test]
fn a_late_wake_up_never_lands_on_a_reused_descriptor() {
    for _ in 0..100 {
        let group = one_loop::<()>(LoopOptions::new().select_strategy(netloop::Select::Block));
        let handle = group[0].clone();
        handle.start().unwrap();
        let producer = thread::spawn(move || while handle.submit(|_, _| ()).wait().is_ok() {});
        drop(group);
        let pairs: Vec<_> = (0..3).map(|_| crate::descriptors::pair()).collect();
        producer.join().unwrap();
        for (mut ours, mut theirs) in pairs {
            theirs.set_nonblocking(true).unwrap();
            assert!(ours.read(&mut [0; 8]).is_err() && theirs.read(&mut [0; 8]).is_err());
        }
    }
}

#[test]
fn a_loop_that_never_started_ends_at_once_without_starting() {
    let group =
        EventLoopGroup::<()>::builder().threads(2).build_with(|_| panic!("started")).unwrap();
    assert!(group.shutdown_gracefully(PATIENCE, PATIENCE).is_resolved());
    assert_eq!(
        (group.status(), cause(group.execute(|_, _| ()))),
        (Status::Terminated, Error::ShutDown)
    );
}

#[test]
fn the_stages_are_passed_in_order_and_hooks_run_once() {
    let (group, (sender, statuses)) = (group_of(1), mpsc::channel());
    let timer = group.schedule(PATIENCE, |_, _| ());
    let add_hook = move |cx: &mut netloop::Context, _: &mut ()| {
        let hook = move |cx: &mut netloop::Context, _: &mut ()| {
            sender.send((cx.loop_handle().status(), cause(cx.execute(|_, _| ())))).unwrap();
        };
        cx.on_shutdown(hook).unwrap();
    };
    group.execute(add_hook).unwrap();
    let stalled = stall(&group[0]);
    let ended = group.shutdown_gracefully(Duration::ZERO, PATIENCE);
    assert!(group.status() == Status::ShuttingDown && !group.await_termination(ms(1)).unwrap());
    let late = group.submit(|_, _| "still admitted");
    drop(stalled);
    assert_eq!(resolve(ended).unwrap().timers_cancelled, 1);
    assert!(group.status() == Status::Terminated && group[0].await_termination(ms(0)).unwrap());
    assert_eq!(
        (late.wait().unwrap(), cause(timer.into_promise().wait())),
        ("still admitted", Error::Cancelled)
    );
    drop(group);
    assert_eq!(statuses.iter().collect::<Vec<_>>(), [(Status::ShutDown, Error::ShutDown)]);
}

#[test]
fn a_task_restarts_the_quiet_period_until_the_timeout() {
    for (tasks, expected) in [(0, 100), (3, 340), (20, 1000)] {
        let mut test = TestLoop::new(());
        let (handle, start) = test.with(|cx, _| (cx.loop_handle().clone(), cx.now()));
        _ = handle.shutdown_gracefully(ms(100), ms(1000));
        for _ in 0..tasks {
            test.advance(ms(80));
            _ = handle.execute(|_, _| ());
        }
        test.advance(PATIENCE);
        assert_eq!(
            (handle.status(), test.with(|cx, _| cx.now()) - start),
            (Status::Terminated, ms(expected))
        );
    }
}

#[test]
fn the_quiet_period_is_slept_through() {
    let mut event_loop = EventLoop::new(()).unwrap();
    let start = Instant::now();
    _ = event_loop.loop_handle().shutdown_gracefully(ms(100), PATIENCE);
    event_loop.run().unwrap();
    assert!(start.elapsed() >= ms(100) && event_loop.loop_handle().snapshot().turns <= 3);
}

#[test]
fn work_that_queues_itself_cannot_defeat_the_timeout() {
    let group = group_of(1);
    resolve(group.submit(|cx, _| requeue_for_ever(cx))).unwrap();
    let start = Instant::now();
    resolve(group.shutdown_gracefully(ms(10), ms(50))).unwrap();
    assert!(start.elapsed() >= ms(50));
}

#[test]
fn a_panic_can_be_made_to_stop_the_whole_group() {
    let options = LoopOptions::new().stop_on_panic(true);
    let group = EventLoopGroup::builder().threads(3).options(options).build().unwrap();
    group[0].start().unwrap();
    group[1].execute(|_, _| panic!("boom")).unwrap();
    for termination in [group[1].termination(), group.termination()] {
        assert_eq!(cause(resolve(termination)), Error::Panicked("boom".into()));
    }
    assert_eq!(cause(group.join()), Error::Panicked("boom".into()));
}

#[test]
fn a_group_that_is_dropped_on_its_own_loop_waits_for_no_thread() {
    let group = group_of(2);
    let (handle, stalled) = (group.handle().clone(), stall(&group[1]));
    resolve(handle[0].submit(move |_, _| drop(group))).unwrap();
    drop(stalled);
    assert!(handle.await_termination(PATIENCE).unwrap());
}

#[test]
fn a_group_that_is_dropped_on_one_of_its_threads_does_not_join_that() {
    let (owner, (dropped, has_dropped)) =
        (Arc::new(Mutex::new(None::<EventLoopGroup>)), mpsc::channel());
    let for_hook = Arc::clone(&owner);
    let threads = Threads::default().on_stop(move |_| {
        drop(for_hook.lock().unwrap().take());
        dropped.send(()).unwrap();
    });
    let group = EventLoopGroup::builder().threads(1).thread_factory(threads).build().unwrap();
    let handle = group[0].clone();
    *owner.lock().unwrap() = Some(group);
    resolve(handle.submit(|cx, _| drop(cx.loop_handle().shutdown_now()))).unwrap();
    has_dropped.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn a_watched_descriptor_can_hear_of_the_drain_and_hold_it_open() {
    let mut event_loop = EventLoop::new(0).unwrap();
    let [(held, mut peer), (plain, _other)] = [(); 2].map(|()| crate::descriptors::pair());
    let close = |_: &_, _, _: &mut Context<u32>, _: &mut u32| Ok(Next::Close);
    let held = event_loop.watch(held, Interest::READ, Trigger::Level, close).unwrap();
    event_loop.watch(plain, Interest::READ, Trigger::Level, close).unwrap();
    event_loop.drain_with(held, |_, drains| *drains += 1).unwrap();
    let end = event_loop.loop_handle().shutdown_gracefully(ms(0), PATIENCE);
    assert_sleeps(&mut event_loop);
    assert_eq!((*event_loop.state(), end.is_resolved()), (1, false));
    peer.write_all(b"done").unwrap();
    assert_eq!(event_loop.run().unwrap().watches_cut, 1);
}

#[test]
fn a_shutdown_cannot_be_cancelled_and_asking_again_piles_nothing_up() {
    let group = group_of(1);
    let stalled = stall(&group[0]);
    for _ in 0..1000 {
        assert!(!group.shutdown_gracefully(Duration::ZERO, PATIENCE).cancel());
        assert!(!group[0].shutdown_now().cancel());
    }
    assert!(group[0].snapshot().pending_tasks < 10);
    drop(stalled);
    resolve(group.termination()).unwrap();
}
