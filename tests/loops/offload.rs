//! The pool for blocking jobs.

use std::rc::Rc;
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use netloop::{Error, EventLoop, LoopOptions};

use crate::cause;
use crate::common::*;

#[test]
fn jobs_run_side_by_side_and_their_results_come_home_past_a_full_queue() {
    let options = LoopOptions::new().max_pending_tasks(16).offload_pool(4, 100);
    let mut event_loop = EventLoop::with_options(Vec::new(), options).unwrap();
    while event_loop.loop_handle().try_execute(|_, _| ()).is_ok() {}
    let (all_four, home) = (Arc::new(Barrier::new(4)), Rc::new(thread::current().id()));
    for _ in 0..40 {
        let (all_four, home) = (Arc::clone(&all_four), Rc::clone(&home));
        let job = move || (all_four.wait(), thread::current().id()).1;
        let done = move |_: &mut _, threads: &mut Vec<_>, ran_on: std::io::Result<_>| {
            assert_eq!(thread::current().id(), *home);
            threads.push(ran_on.unwrap());
        };
        event_loop.offload(job, done).unwrap();
    }
    turn_until(&mut event_loop, |threads| threads.len() == 40);
    let threads: std::collections::HashSet<_> = event_loop.state().iter().collect();
    assert!(threads.len() == 4 && !threads.contains(&*home));
}

#[test]
fn a_full_pool_refuses_and_a_stuck_job_does_not_defeat_the_shutdown() {
    let mut event_loop =
        EventLoop::with_options(Vec::new(), LoopOptions::new().offload_pool(1, 2)).unwrap();
    let ((_release, released), (enter, entered)) = (mpsc::channel::<()>(), mpsc::channel());
    let note = |_: &mut _, causes: &mut Vec<Error>, result| causes.push(cause(result));
    event_loop.offload(move || _ = (enter.send(()), released.recv()), note).unwrap();
    entered.recv_timeout(PATIENCE).unwrap();
    (0..2).for_each(|_| event_loop.offload(|| (), note).unwrap());
    assert_eq!(cause(event_loop.offload(|| (), note)), Error::QueueFull);
    _ = event_loop.loop_handle().shutdown_gracefully(Duration::ZERO, ms(20));
    assert_eq!(event_loop.run().unwrap().offloads_abandoned, 3);
    assert_eq!(*event_loop.state(), vec![Error::ShutDown; 3]);
}

#[test]
fn a_graceful_shutdown_waits_for_a_job_and_a_panic_becomes_its_error() {
    let mut event_loop = EventLoop::new(None).unwrap();
    let job = || {
        thread::sleep(ms(30));
        panic!("boom in a job")
    };
    event_loop.offload::<()>(job, |_, got, result| *got = Some(cause(result))).unwrap();
    _ = event_loop.loop_handle().shutdown_gracefully(Duration::ZERO, PATIENCE);
    assert_eq!(event_loop.run().unwrap().offloads_abandoned, 0);
    assert_eq!(*event_loop.state(), Some(Error::Panicked("boom in a job".into())));
}

#[test]
#[cfg(all(affinity, target_os = "linux"))]
fn jobs_of_a_pinned_loop_may_use_every_core() {
    let cores = || nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap();
    let threads = netloop::Threads::default().pin_to([nix::sched::sched_getcpu().unwrap()]);
    let group =
        netloop::EventLoopGroup::builder().threads(1).thread_factory(threads).build().unwrap();
    let (tell, told) = mpsc::channel();
    let done =
        move |_: &mut _, _: &mut _, found: std::io::Result<_>| tell.send(found.unwrap()).unwrap();
    resolve(group.submit(move |cx, _| cx.offload(cores, done))).unwrap().unwrap();
    assert_eq!(told.recv_timeout(PATIENCE).unwrap(), cores());
}
