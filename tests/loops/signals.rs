//! Signals, and what the process does when no loop can answer one.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use netloop::{EventLoop, LoopHandle, Server, Signal, Status};
use nix::sys::signal::{self, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SigHandler, kill, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::common::*;
use crate::tasks::requeue_for_ever;

fn set_action(which: signal::Signal, action: SigHandler) {
    // SAFETY: the only handler that is given here just adds to an atomic.
    unsafe { signal::signal(which, action) }.unwrap();
}

/// Runs `test` in a process of its own, which must then die of `expected`.
fn dies_of(expected: signal::Signal, test: impl FnOnce()) {
    let outcome = run_in_own_process(|| {
        set_action(expected, SigHandler::SigDfl);
        test();
        thread::sleep(PATIENCE);
    });
    if let Some(output) = outcome {
        assert_eq!(output.status.signal(), Some(expected as i32), "{output:?}");
    }
}

#[test]
fn a_signal_reaches_every_loop_that_watches_it() {
    in_own_process(|| {
        let mut loops = [(); 2].map(|()| EventLoop::new(0).unwrap());
        for each in &mut loops {
            each.watch_signal(Signal::User2, |_, count| *count += 1).unwrap();
        }
        for count in 1..=2 {
            thread::spawn(|| raise(SIGUSR2).unwrap()).join().unwrap();
            loops.iter_mut().for_each(|each| turn_until(each, |&seen| seen == count));
        }
    });
}

#[test]
fn a_signal_can_end_a_lone_loop() {
    in_own_process(|| {
        let mut event_loop = EventLoop::new(()).unwrap();
        event_loop.shutdown_on_signals(PATIENCE).unwrap();
        raise(SIGTERM).unwrap();
        assert!(event_loop.is_serving() && event_loop.run().is_ok() && !event_loop.is_serving());
    });
}

#[test]
fn a_second_signal_cuts_the_drain_short() {
    in_own_process(|| {
        let group = group_of(2);
        group.shutdown_on_signals(10 * PATIENCE).unwrap();
        resolve(group[1].submit(|cx, _| requeue_for_ever(cx))).unwrap();
        raise(SIGINT).unwrap();
        let is_draining =
            |each: &LoopHandle| !resolve(each.submit(|cx, _| cx.is_serving())).unwrap();
        wait_until("both loops drain", || group.loops().iter().all(is_draining));
        raise(SIGINT).unwrap();
        assert!(group.await_termination(PATIENCE).unwrap());
    });
}

#[test]
fn sigterm_and_sigint_drain_the_group() {
    in_own_process(|| {
        for signal in [SIGTERM, SIGINT] {
            let group = group_of(2);
            // Asking twice must not make one signal count as two.
            (0..2).for_each(|_| group.shutdown_on_signals(PATIENCE).unwrap());
            let mut client = connect(serve_echo(Server::new(&group)));
            assert_echoes(&client, b"hello");
            raise(signal).unwrap();
            assert_eq!(client.read(&mut [0]).unwrap(), 0);
            drop(client);
            let report = group.join().unwrap();
            assert_eq!((report.channels_drained, report.channels_cut), (1, 0));
        }
    });
}

fn signal_twice_with_a_stuck_loop(stuck: usize) {
    dies_of(SIGINT, || {
        let group = group_of(2);
        group.shutdown_on_signals(10 * PATIENCE).unwrap();
        let stalled = stall(&group[stuck]);
        raise(SIGTERM).unwrap();
        wait_until("the first is seen", || group.status() >= Status::ShuttingDown);
        raise(SIGINT).unwrap();
        std::mem::forget((group, stalled));
    });
}

#[test]
fn a_second_signal_ends_a_process_whose_first_loop_is_stuck() {
    signal_twice_with_a_stuck_loop(0);
}

#[test]
fn a_second_signal_ends_a_process_whose_last_loop_is_stuck() {
    signal_twice_with_a_stuck_loop(1);
}

#[test]
fn a_stop_signal_has_its_default_action_once_the_group_has_gone() {
    dies_of(SIGTERM, || {
        let threads = thread_count();
        group_of(2).shutdown_on_signals(PATIENCE).unwrap();
        wait_until("no thread is left", || thread_count() == threads);
        raise(SIGTERM).unwrap();
    });
}

#[test]
fn the_default_action_returns_with_the_last_watcher_and_no_sooner() {
    dies_of(SIGUSR1, || {
        let mut event_loop = EventLoop::new(0).unwrap();
        // Another signal, so that an early death fails the test.
        for (watched, raised) in [(Signal::User2, SIGUSR2), (Signal::User1, SIGUSR1)] {
            let [first, last] =
                [(); 2].map(|()| event_loop.watch_signal(watched, |_, count| *count += 1).unwrap());
            drop(event_loop.unwatch(first).unwrap());
            if raised == SIGUSR2 {
                raise(raised).unwrap();
                turn_until(&mut event_loop, |&count| count == 1);
            }
            drop(event_loop.unwatch(last).unwrap());
        }
        raise(SIGUSR1).unwrap();
    });
}

#[test]
fn an_earlier_handler_is_called_throughout_and_an_ignored_signal_is_ignored_again() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: i32) {
        CALLS.fetch_add(1, SeqCst);
    }
    in_own_process(|| {
        for action in [SigHandler::Handler(count), SigHandler::SigIgn] {
            set_action(SIGUSR1, action);
            let mut event_loop = EventLoop::new(false).unwrap();
            event_loop.watch_signal(Signal::User1, |_, seen| *seen = true).unwrap();
            raise(SIGUSR1).unwrap();
            turn_until(&mut event_loop, |&seen| seen);
            drop(event_loop);
            raise(SIGUSR1).unwrap();
            assert_eq!(CALLS.load(SeqCst), 2);
        }
    });
}

#[test]
fn a_signal_for_a_forked_child_ends_the_child_alone() {
    in_own_process(|| {
        let group = group_of(1);
        group.shutdown_on_signals(PATIENCE).unwrap();
        // SAFETY: the child makes only async-signal-safe calls.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            nix::unistd::sleep(PATIENCE.as_secs() as u32);
            // SAFETY: it takes only an integer.
            unsafe { libc::_exit(0) }
        };
        kill(child, SIGTERM).unwrap();
        assert!(matches!(waitpid(child, None).unwrap(), WaitStatus::Signaled(_, SIGTERM, _)));
        thread::sleep(ms(100));
        assert_eq!(group.status(), Status::Running);
    });
}
