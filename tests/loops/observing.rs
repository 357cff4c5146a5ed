//! Snapshots and warnings.

use std::thread;

use netloop::{EventLoop, LoopOptions, Phase, Server};

use crate::common::*;
use crate::one_loop;

#[test]
fn a_stuck_loop_can_be_seen_from_outside() {
    let group = group_of(1);
    let client = connect(serve_echo(Server::new(&group)));
    assert_echoes(&client, b"hello");
    group.schedule(PATIENCE, |_, _| ());
    resolve(group.submit(|_, _| ())).unwrap();
    assert_goes_quiet(&group[0]);

    let stalled = stall(&group[0]);
    let late = group.schedule(ms(0), |_, _| ());
    group.execute(|_, _| ()).unwrap();
    wait_until("it looks stuck", || group[0].snapshot().busy_for >= ms(30));
    let stuck = group[0].snapshot();
    assert_eq!(
        (stuck.phase, stuck.pending_tasks, stuck.channels, stuck.timers),
        (Phase::Tasks, 2, 1, 1)
    );
    drop(stalled);
    resolve(late.into_promise()).unwrap();
    assert_goes_quiet(&group[0]);

    let after = group[0].snapshot();
    assert!(
        after.longest_turn.min(after.task_time) >= ms(30) && after.timer_lag >= ms(20),
        "{after:?}"
    );
    assert!(
        after.idle_time >= ms(100) && after.wakeups >= 1 && !after.io_time.is_zero(),
        "{after:?}"
    );
    assert_eq!((after.busy_for, after.pending_tasks), (ms(0), 0));
}

#[test]
fn a_slow_turn_gets_one_warning_that_names_the_loop_and_the_phase() {
    in_own_process(|| {
        logged();
        let group = one_loop::<()>(LoopOptions::new());
        resolve(group.submit(|_, _| thread::sleep(ms(300)))).unwrap();
        resolve(group.shutdown_now()).unwrap();
        let lines = logged();
        assert!(
            lines[0].starts_with("WARN netloop-0: slow turn") && lines[0].ends_with("tasks"),
            "{lines:?}"
        );
        assert_eq!(lines.len(), 1);
    });
}

#[test]
fn a_slow_callback_is_named_by_its_origin_or_its_type() {
    in_own_process(|| {
        logged();
        let options = LoopOptions::new().warn_slow_callback(ms(0));
        let mut event_loop = EventLoop::with_options((), options).unwrap();
        let (queued, line) = (event_loop.execute(|_, _| thread::sleep(ms(1))), line!());
        queued.unwrap();
        let (ours, _theirs) = crate::descriptors::pair();
        event_loop.register(ours, netloop::codec::Raw, Echo).unwrap();
        poll_turns(&mut event_loop, 1);
        for name in [&format!("observing.rs:{line}"), "common::Echo"] {
            assert!(logged().iter().any(|line| line.contains(name)), "{:?}", logged());
        }
    });
}
