//! Faults in waiting, waking, timing and registering, and in setting a thread up.

use std::io::{self, Write};
use std::sync::mpsc;
use std::time::Instant;

use netloop::{EventLoopGroup, Interest, Next, Threads, Trigger};
use nix::errno::Errno::*;

use crate::common::*;
use crate::observer::Fault::Fail;
use crate::observer::{Observer, POLL};
use crate::rig::*;

/// Timers must run in the order of their deadlines, none early.
fn assert_timers_work(rig: &Rig) {
    let (fired, order) = mpsc::channel();
    rig.on_loop(move |cx| {
        let start = Instant::now();
        for delay in [ms(60), ms(1) / 5, ms(20)] {
            let fired = fired.clone();
            cx.schedule_at(start + delay, move |_, _| {
                fired.send((delay, start.elapsed())).unwrap()
            });
        }
    });
    for expected in [ms(1) / 5, ms(20), ms(60)] {
        let (delay, elapsed) = order.recv_timeout(PATIENCE).unwrap();
        assert!(delay == expected && elapsed >= delay, "{delay:?} ran after {elapsed:?}");
    }
}

/// A loop that is held up finds its timers due, and has no need of `call`.
fn run_timers_until_struck(rig: &Rig) {
    wait_until("the fault has struck", || {
        assert_timers_work(rig);
        rig.observer.struck() > 0
    });
    rig.observer.heal();
}

#[test]
fn timers_are_right_where_epoll_pwait2_is_forbidden() {
    fault_test(|rig| {
        rig.observer.inject("epoll_pwait2", Fail(EPERM), ALWAYS);
        assert_timers_work(rig);
        assert_eq!(rig.observer.heal(), 0, "a filter that kills would have ended the process");
    });
}

#[test]
fn an_interrupted_wait_moves_no_timer_and_rebuilds_nothing() {
    fault_test(|rig| {
        rig.observer.inject("epoll_wait", Fail(EINTR), 0..1000);
        run_timers_until_struck(rig);
        assert_eq!(rig.group.next().snapshot().rebuilds, 0);
    });
}

#[test]
fn a_failed_wait_or_timer_setting_costs_no_timer_and_no_connection() {
    fault_test(|rig| {
        let address = rig.serve(ECHO);
        let client = connect(address);
        assert_echoes(&client, b"before");
        for (call, errno) in
            [("epoll_wait", EBADF), ("epoll_wait", ENOMEM), ("timerfd_settime", ENOMEM)]
        {
            rig.observer.inject(call, Fail(errno), 0..2);
            run_timers_until_struck(rig);
            assert_echoes(&client, b"after");
            assert_echoes(connect(address), b"new");
        }
        assert!(rig.group.next().snapshot().rebuilds > 0);
    });
}

#[test]
fn a_loop_that_can_never_wait_ends_with_the_cause_and_closes_its_channels() {
    in_own_process(|| {
        assert_no_leak(|| {
            let rig = Rig::new();
            let client = connect(rig.serve(ECHO));
            assert_echoes(&client, b"before");
            rig.observer.inject("epoll_wait", Fail(ENOSYS), ALWAYS);
            rig.observer.inject(POLL, Fail(ENOSYS), ALWAYS);
            _ = rig.group.execute(|_, _| ());
            rig.next_close();
            assert_explains(&rig.group.join().unwrap_err(), "epoll_wait", ENOSYS);
        });
    });
}

#[test]
fn a_failed_rebuild_keeps_the_old_selector() {
    fault_test(|rig| {
        let client = connect(rig.serve(ECHO));
        assert_echoes(&client, b"before");
        let opens = ["epoll_create1", "eventfd2", "timerfd_create"].map(|call| (call, EMFILE, 0));
        // The waker, the timer, the listener and the channel.
        for (call, errno, nth) in
            opens.into_iter().chain((0..4).map(|nth| ("epoll_ctl", ENOSPC, nth)))
        {
            let before = open_fds();
            rig.observer.inject(call, Fail(errno), nth..nth + 1);
            assert_explains(
                &resolve(rig.group.next().rebuild_selector()).unwrap_err(),
                "rebuild",
                errno,
            );
            rig.observer.heal();
            assert_echoes(&client, b"after");
            assert_eq!(open_fds(), before);
        }
    });
}

#[test]
fn a_wake_that_is_interrupted_or_finds_the_counter_full_still_wakes() {
    fault_test(|rig| {
        for fault in RETRIED {
            assert_goes_quiet(rig.group.next());
            let (producer, event_loop) = (Observer::default(), rig.group.next());
            producer.inject("write", fault, 0..3);
            assert_eq!(resolve(producer.run(|| event_loop.submit(|_, _| 7))).unwrap(), 7);
            assert_eq!(producer.heal(), 3);
        }
    });
}

#[test]
fn a_refused_watch_hands_the_descriptor_back() {
    fault_test(|rig| {
        for errno in [ENOSPC, ENOMEM, EPERM] {
            let (reader, mut writer) = io::pipe().unwrap();
            let watch = |cx: &mut netloop::Context<()>| {
                cx.watch(reader, Interest::READ, Trigger::Level, |_, _, _, _| Ok(Next::Keep))
                    .unwrap_err()
            };
            let refused = rig.with_fault("epoll_ctl", Fail(errno), 1, || rig.on_loop(watch));
            assert_explains(&refused.error, "epoll_ctl", errno);
            writer.write_all(b"the reader is still open").unwrap();
        }
    });
}

#[test]
fn a_connection_that_cannot_be_registered_is_closed_alone() {
    fault_test(|rig| {
        let address = rig.serve(ECHO);
        for errno in [ENOSPC, ENOMEM] {
            rig.with_fault("epoll_ctl", Fail(errno), 1, || {
                // The reset may come before the connect returns.
                let _client = std::net::TcpStream::connect(address);
                rig.assert_fails("epoll_ctl", errno);
            });
        }
        assert_echoes(connect(address), b"served");
    });
}

#[test]
fn a_channel_that_cannot_wait_for_room_fails_instead_of_hanging() {
    fault_test(|rig| {
        let mut client = connect(rig.serve(ECHO));
        assert_echoes(&client, b"before");
        rig.observer.inject("sendto", Fail(EAGAIN), 0..1);
        rig.with_fault("epoll_ctl", Fail(ENOMEM), 1, || {
            client.write_all(b"?").unwrap();
            rig.assert_fails("epoll_ctl", ENOMEM);
        });
    });
}

#[test]
fn a_registration_that_cannot_be_removed_does_not_spin() {
    fault_test(|rig| {
        let (reader, mut writer) = io::pipe().unwrap();
        let watch = |cx: &mut netloop::Context<()>| {
            cx.watch(reader, Interest::READ, Trigger::Level, |_, _, _, _| Ok(Next::Keep)).unwrap()
        };
        let id = rig.on_loop(watch);
        let _reader = rig
            .with_fault("epoll_ctl", Fail(ENOMEM), 1, || rig.on_loop(move |cx| cx.unwatch(id)))
            .unwrap();
        writer.write_all(b"ready for ever").unwrap();
        assert_goes_quiet(rig.group.next());
    });
}

#[test]
fn a_thread_that_cannot_be_set_up_fails_the_start_and_the_next_start_works() {
    in_own_process(|| {
        let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap();
        let core = (0..).find(|&core| allowed.is_set(core).unwrap()).unwrap();
        let cases = [
            ("clone", EAGAIN, "start"),
            ("sched_setaffinity", EPERM, "pin"),
            ("setpriority", EPERM, "priority"),
        ];
        for (call, errno, operation) in cases {
            assert_no_leak(|| {
                let threads = Threads::default().pin_to([core]).priority(19);
                let group =
                    EventLoopGroup::builder().threads(1).thread_factory(threads).build().unwrap();
                let observer = Observer::default();
                observer.inject(call, Fail(errno), 0..1);
                assert_explains(
                    &observer.run(|| group.next().start()).unwrap_err(),
                    operation,
                    errno,
                );
                assert_eq!(resolve(group.submit(|_, _| 7)).unwrap(), 7);
                resolve(group.shutdown_now()).unwrap();
            });
        }
    });
}
