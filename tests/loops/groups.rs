//! Building groups, starting their threads, and choosing among their loops.

use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use netloop::{
    ByKey, Chooser, EventLoopGroup, LeastLoaded, LoopHandle, LoopOptions, Loops, Status,
    SystemSelector, ThreadFactory, Threads,
};

use crate::common::*;

fn with_chooser(chooser: impl Chooser) -> EventLoopGroup {
    EventLoopGroup::builder().threads(3).chooser(chooser).build().unwrap()
}

#[test]
fn a_thread_starts_with_its_first_work_and_builds_its_own_state() {
    let group = EventLoopGroup::builder()
        .threads(2)
        .build_with(|index| Rc::new((index, thread::current().id())))
        .unwrap();
    assert_eq!(group.status(), Status::NotStarted);
    let seen = group[1].submit(|cx, state| {
        let is_home = cx.loop_handle().in_event_loop() && state.1 == thread::current().id();
        (
            state.0,
            is_home,
            LoopHandle::current().as_ref() == Some(cx.loop_handle()),
            cx.group().unwrap().loops().len(),
        )
    });
    assert_eq!(resolve(seen).unwrap(), (1, true, true, 2));
    assert_eq!(
        [group[0].status(), group[1].status(), group.status()],
        [Status::NotStarted, Status::Running, Status::Running]
    );
    assert!(!group[1].in_event_loop() && LoopHandle::<()>::current().is_none());
}

#[test]
fn a_failed_start_is_reported_and_can_be_retried() {
    struct FailsOnce(AtomicUsize);
    impl ThreadFactory for FailsOnce {
        fn spawn(&self, _: usize, body: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
            match self.0.fetch_add(1, SeqCst) {
                0 => Err(io::Error::other("no threads left")),
                _ => Ok(thread::spawn(body)),
            }
        }
    }
    let states_built = AtomicUsize::new(0);
    let make_state = move |_| assert!(states_built.fetch_add(1, SeqCst) > 0, "boom yet");
    let builder = EventLoopGroup::builder().threads(1).thread_factory(FailsOnce(0.into()));
    let group = builder.build_with(make_state).unwrap();
    for expected in ["no threads left", "boom yet"] {
        let message = group.execute(|_, _| ()).unwrap_err().to_string();
        assert!(message.contains("netloop-0") && message.contains(expected), "{message}");
    }
    assert_eq!(resolve(group.submit(|_, _| 1)).unwrap(), 1);
}

#[test]
fn a_group_that_fails_to_build_leaves_nothing() {
    in_own_process(|| {
        let (before, opened) = (open_fds(), AtomicUsize::new(0));
        let options = LoopOptions::new().selector(move || match opened.fetch_add(1, SeqCst) {
            2 => Err(io::Error::other("no third")),
            _ => SystemSelector::new(),
        });
        let error = EventLoopGroup::builder().threads(4).options(options).build().unwrap_err();
        assert_eq!((error.to_string().as_str(), open_fds()), ("build netloop-2: no third", before));
    });
}

#[test]
fn the_environment_sets_the_default_number_of_threads() {
    in_own_process(|| {
        // SAFETY: no other thread of this process reads the environment.
        let set = |value| unsafe { std::env::set_var("NETLOOP_THREADS", value) };
        set("3");
        assert_eq!(
            (EventLoopGroup::new().unwrap().loops().len(), group_of(5).loops().len()),
            (3, 5)
        );
        set("many");
        assert!(EventLoopGroup::new().unwrap_err().to_string().contains("NETLOOP_THREADS"));
    });
}

#[test]
fn hooks_run_on_the_named_thread_around_the_loop() {
    let log = Arc::new(Mutex::new(Vec::new()));
    let note = |what: &'static str| {
        let log = Arc::clone(&log);
        move |index| {
            log.lock()
                .unwrap()
                .push(format!("{what} {index} {}", thread::current().name().unwrap()))
        }
    };
    let threads =
        Threads::named("w").stack_size(32 << 20).on_start(note("start")).on_stop(note("stop"));
    let group = EventLoopGroup::builder()
        .threads(2)
        .thread_factory(threads)
        .build_with(note("state"))
        .unwrap();
    // More than the default stack holds.
    resolve(group[1].submit(|_, _| std::hint::black_box(&mut [0u8; 4 << 20])[9])).unwrap();
    drop(group);
    assert_eq!(*log.lock().unwrap(), ["start 1 w-1", "state 1 w-1", "stop 1 w-1"]);
}

#[test]
#[cfg(all(affinity, target_os = "linux"))]
fn threads_can_be_pinned_and_given_a_priority() {
    use nix::sched::{CpuSet, sched_getaffinity};
    let cores = || {
        let set = sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap();
        (0..CpuSet::count()).filter(|&core| set.is_set(core).unwrap()).collect::<Vec<_>>()
    };
    let build =
        |threads| EventLoopGroup::builder().threads(1).thread_factory(threads).build().unwrap();
    let last = *cores().last().unwrap();
    let group = build(Threads::default().pin_to([last]).priority(19));
    // SAFETY: the call takes only integers.
    let nice = || unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) };
    assert_eq!(resolve(group.submit(move |_, _| (cores(), nice()))).unwrap(), (vec![last], 19));
    let error = build(Threads::default().pin_to([100_000]))[0].start().unwrap_err();
    assert!(error.to_string().contains("core 100000"), "{error}");
}

#[test]
fn round_robin_is_even_for_any_number_of_loops() {
    for count in [1, 3, 4] {
        let group = group_of(count);
        assert!((0..24).all(|turn| group.next().index() == turn % count));
        assert!(group.into_iter().map(LoopHandle::index).eq(0..count));
    }
}

#[test]
fn least_loaded_avoids_a_loop_with_a_backlog() {
    let group = with_chooser(LeastLoaded::default());
    let _stalled = stall(&group[1]);
    group[1].execute(|_, _| ()).unwrap();
    let picks: Vec<usize> = (0..6).map(|_| group.next().index()).collect();
    assert!(picks.contains(&0) && !picks.contains(&1) && picks.contains(&2), "{picks:?}");
}

#[test]
fn by_key_is_stable_and_spreads() {
    let group = with_chooser(ByKey::default());
    let picks = || (0..60).map(|key| group.next_for(key).index()).collect::<Vec<_>>();
    assert!(picks() == picks() && (0..3).all(|index| picks().contains(&index)));
}

#[test]
fn a_chooser_of_ones_own_may_answer_out_of_range() {
    struct PastTheEnd;
    impl Chooser for PastTheEnd {
        fn choose(&self, loops: &Loops<'_>, _: Option<u64>) -> usize {
            loops.count() + 2
        }
    }
    let group = with_chooser(PastTheEnd);
    assert_eq!(resolve(group.submit(|cx, _| cx.loop_handle().index())).unwrap(), 2);
}

#[test]
fn a_task_for_every_loop_starts_them_side_by_side_and_reports_each_failure() {
    let building = std::sync::atomic::AtomicUsize::new(0);
    let make_state = move |index| {
        building.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        wait_until("all are starting", || building.load(std::sync::atomic::Ordering::SeqCst) >= 4);
        assert_ne!(index, 2, "boom");
        index
    };
    let group = EventLoopGroup::builder().threads(40).build_with(make_state).unwrap();
    for (index, promise) in group.submit_to_all(|_, index| *index).into_iter().enumerate() {
        match resolve(promise) {
            Ok(state) => assert!(state == index && index != 2),
            Err(error) => assert!(index == 2 && error.to_string().contains("boom"), "{error}"),
        }
    }
}

#[test]
fn a_loop_that_is_ready_takes_work_and_shuts_down_while_another_is_still_starting() {
    let gate = std::sync::Arc::new(std::sync::Barrier::new(2));
    let for_factory = std::sync::Arc::clone(&gate);
    let make_state = move |index| (0..2 * index).for_each(|_| _ = for_factory.wait());
    let group = EventLoopGroup::builder().threads(2).build_with(make_state).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| drop(group.submit_to_all(|_, _| ())));
        gate.wait();
        assert_eq!(resolve(group[0].submit(|_, _| 7)).unwrap(), 7);
        resolve(group[0].shutdown_now()).unwrap();
        gate.wait();
    });
    assert_eq!(resolve(group[1].submit(|_, _| 8)).unwrap(), 8);
}

#[test]
fn a_loop_that_is_started_in_a_drain_ends_however_late_its_starter_hears_of_it() {
    let slow_in_the_middle = |index| std::thread::sleep(ms(if index == 1 { 100 } else { 0 }));
    let group = EventLoopGroup::builder().threads(3).build_with(slow_in_the_middle).unwrap();
    let (release, released) = std::sync::mpsc::channel::<()>();
    let job = group[0].submit(|cx, _| cx.offload(move || released.recv(), |_, _, _| ()));
    resolve(job).unwrap().unwrap();
    let report = group.shutdown_gracefully(ms(0), 10 * PATIENCE);
    wait_until("the drain begins", || !resolve(group[0].submit(|cx, _| cx.is_serving())).unwrap());
    // It waits for the slow one before it turns to the last.
    group.submit_to_all(|_, _| ()).into_iter().for_each(|task| resolve(task).unwrap());
    drop(release);
    resolve(report).unwrap();
}
