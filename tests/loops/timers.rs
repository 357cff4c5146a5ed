//! Timers, from the loop and from other threads.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use netloop::{Error, EventLoop, LoopOptions, Signal, TestLoop};

use crate::common::*;
use crate::{cause, one_loop};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_timer_is_never_early() {
    let mut event_loop = unsliced_loop(Vec::new());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let (delay, set) = (Duration::from_nanos(random.u64(0..20_000_000)), Instant::now());
        event_loop.schedule(delay, move |_, early| early.push(set.elapsed() < delay));
    }
    turn_until(&mut event_loop, |early| early.len() == 500);
    assert!(!event_loop.state().contains(&true));
}

#[test]
fn equal_deadlines_fire_in_the_order_of_setting() {
    let mut event_loop = unsliced_loop(Vec::new());
    let deadline = Instant::now() + ms(2);
    (0..500)
        .for_each(|number| _ = event_loop.schedule_at(deadline, move |_, log| log.push(number)));
    turn_until(&mut event_loop, |log| log.len() == 500);
    assert!(event_loop.state().is_sorted());
}

#[test]
fn a_zero_period_is_an_error() {
    let mut event_loop = unsliced_loop(());
    assert!(event_loop.schedule_fixed_rate(Duration::ZERO, |_, _| ()).is_err());
    assert!(event_loop.schedule_fixed_delay(Duration::ZERO, |_, _| ()).is_err());
    assert!(event_loop.loop_handle().schedule_fixed_rate(Duration::ZERO, |_, _| ()).is_err());
}

#[test]
fn a_fixed_rate_keeps_its_grid_and_skips_missed_runs() {
    let mut test = TestLoop::new(Vec::new());
    let start = test.with(|cx, _| cx.now());
    test.with(|cx, _| {
        cx.schedule_fixed_rate(ms(10), move |cx, runs| runs.push(cx.now() - start)).unwrap()
    });
    test.advance(ms(35));
    assert_eq!(*test.state(), [ms(10), ms(20), ms(30)]);

    let mut event_loop = unsliced_loop(0);
    let set = Instant::now();
    event_loop.schedule_fixed_rate(ms(20), |_, runs| *runs += 1).unwrap();
    thread::sleep(ms(210));
    let late = Instant::now();
    poll_turns(&mut event_loop, 10);
    assert!(
        (1..=2 + late.elapsed().as_millis() / 20).contains(event_loop.state()),
        "{:?}",
        set.elapsed()
    );
}

#[test]
fn a_fixed_delay_counts_from_the_end_of_the_run() {
    let mut event_loop = unsliced_loop(Vec::new());
    let run = |_: &mut _, runs: &mut Vec<Instant>| {
        runs.push(Instant::now());
        thread::sleep(ms(7));
    };
    event_loop.schedule_fixed_delay(ms(5), run).unwrap();
    turn_until(&mut event_loop, |runs| runs.len() >= 4);
    assert!(event_loop.state().windows(2).all(|pair| pair[1] - pair[0] >= ms(12)));
}

#[test]
fn extreme_delays_neither_overflow_nor_spin() {
    let mut event_loop = unsliced_loop(Vec::new());
    for delay in
        [ms(1 << 31), 100 * 365 * 24 * HOUR, Duration::MAX, Duration::from_nanos(1), ms(10)]
    {
        event_loop.schedule(delay, move |_, fired| fired.push(delay));
        event_loop.schedule_fixed_rate(delay.max(HOUR), |_, _| panic!("too soon")).unwrap();
        event_loop
            .loop_handle()
            .schedule(delay.max(HOUR), |_, _| panic!("too soon"))
            .reset(Duration::MAX);
    }
    turn_until(&mut event_loop, |fired| fired.len() == 2);
    assert_sleeps(&mut event_loop);
    assert_eq!(*event_loop.state(), [Duration::from_nanos(1), ms(10)]);
    assert_eq!(event_loop.loop_handle().snapshot().panics, 0);
}

#[test]
fn signals_that_interrupt_the_wait_do_not_move_a_timer() {
    in_own_process(|| {
        let mut event_loop =
            EventLoop::with_options(None, LoopOptions::new().rebuild_threshold(3)).unwrap();
        // Another loop watches it, so that here it only interrupts.
        let mut other = unsliced_loop(());
        other.watch_signal(Signal::User1, |_, _| ()).unwrap();
        let (start, this_thread, done) =
            (Instant::now(), nix::sys::pthread::pthread_self(), AtomicBool::new(false));
        event_loop.schedule(ms(200), move |_, fired| *fired = Some(start.elapsed()));
        #[allow(clippy::unnecessary_cast, reason = "the type differs between systems")]
        let this_thread = this_thread as usize;
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) && start.elapsed() < PATIENCE {
                    nix::sys::pthread::pthread_kill(this_thread as _, nix::sys::signal::SIGUSR1)
                        .unwrap();
                    thread::sleep(ms(10));
                }
            });
            while event_loop.state().is_none() {
                event_loop.turn(None).unwrap();
            }
            done.store(true, Ordering::Relaxed);
        });
        assert!((ms(200)..PATIENCE).contains(&event_loop.state().unwrap()));
        assert_eq!(event_loop.loop_handle().snapshot().rebuilds, 0);
    });
}

#[test]
fn cancel_and_reset_do_what_they_say_inside_a_callback_and_after_firing() {
    let mut test = TestLoop::new(Vec::new());
    let start = test.with(|cx, _| cx.now());
    let (once, repeating) = test.with(|cx, _| {
        let repeating = cx.schedule_fixed_rate(ms(10), move |cx, runs: &mut Vec<Duration>| {
            runs.push(cx.now() - start);
            let own = cx.current_timer().unwrap();
            match runs.len() {
                1 => assert!(cx.reset_timer(own, ms(3))),
                3 => assert!(cx.cancel_timer(own)),
                _ => {}
            }
        });
        (cx.schedule(ms(1), move |cx, runs| runs.push(cx.now() - start)), repeating.unwrap())
    });
    assert!(test.with(|cx, _| cx.reset_timer(once, ms(50))));
    test.advance(HOUR);
    assert_eq!(*test.state(), [ms(10), ms(13), ms(23), ms(50)]);
    for over in [once, repeating] {
        assert!(test.with(|cx, _| !cx.cancel_timer(over) && !cx.reset_timer(over, ms(1))));
    }
}

#[test]
fn a_cancel_or_reset_from_another_thread_holds_even_if_the_timer_is_already_due() {
    let group = one_loop::<Vec<&str>>(LoopOptions::new());
    let cancelled = group.schedule(HOUR, |_, log| log.push("cancelled"));
    let postponed = group.schedule(HOUR, |_, log| log.push("postponed"));
    let stalled = stall(&group[0]);
    assert!(cancelled.reset(Duration::ZERO) && postponed.reset(Duration::ZERO));
    assert!(cancelled.cancel() && postponed.reset(HOUR));
    drop(stalled);
    resolve(group.schedule(ms(5), |_, log| assert!(log.is_empty())).into_promise()).unwrap();
    assert!(!cancelled.reset(ms(1)) && postponed.reset(ms(1)));
    assert_eq!(cause(resolve(cancelled.into_promise())), Error::Cancelled);
    wait_until("it has run", || postponed.is_resolved());
    assert!(!postponed.reset(ms(1)) && !postponed.cancel());
    assert_eq!(resolve(group.submit(|_, log| log.clone())).unwrap(), ["postponed"]);
}

#[test]
fn timers_cancelled_from_another_thread_are_freed() {
    let group = group_of(1);
    let repeating = group[0].schedule_fixed_delay(ms(1), |_, _| ()).unwrap();
    (0..20_000).for_each(|_| assert!(group.schedule(HOUR, |_, _| ()).cancel()));
    assert!(repeating.cancel());
    wait_until("no timer is left", || {
        resolve(group.submit(|cx, _| cx.loop_handle().snapshot().timers)).unwrap() == 0
    });
}

#[test]
fn only_an_earlier_timer_wakes_a_sleeping_loop() {
    let group = group_of(1);
    group.schedule(HOUR, |_, _| ());
    assert_goes_quiet(&group[0]);
    let before = group[0].snapshot();
    group.schedule(2 * HOUR, |_, _| ());
    assert_goes_quiet(&group[0]);
    assert_eq!(group[0].snapshot().turns, before.turns);
    resolve(group.schedule(ms(1), |_, _| ()).into_promise()).unwrap();
    assert_eq!(group[0].snapshot().wakeups, before.wakeups + 1);
}

#[test]
fn resets_from_another_thread_merge_and_the_last_one_holds() {
    let group = group_of(1);
    let (timer, stalled) = (group.schedule(10 * PATIENCE, |_, _| ()), stall(&group[0]));
    assert!((0..10_000).all(|_| timer.reset(10 * PATIENCE)));
    assert!(group[0].snapshot().pending_tasks <= 2);
    drop(stalled);
    assert_goes_quiet(&group[0]);
    // The first is left for a sleeping loop to find, and the second must wake it.
    assert!(timer.reset(20 * PATIENCE) && timer.reset(ms(1)));
    resolve(timer.into_promise()).unwrap();
}

#[test]
fn timers_that_outlive_a_burst_keep_their_ids_and_their_order() {
    let mut event_loop = unsliced_loop(Vec::new());
    let burst = |event_loop: &mut EventLoop<Vec<u64>>| -> Vec<_> {
        (0..5000).map(|n| event_loop.schedule(PATIENCE, move |_, fired| fired.push(n))).collect()
    };
    let (survivors, rest): (Vec<_>, Vec<_>) =
        burst(&mut event_loop).into_iter().enumerate().partition(|(n, _)| n % 50 == 0);
    assert!(rest.iter().all(|&(_, timer)| event_loop.cancel_timer(timer)));
    assert_sleeps(&mut event_loop);
    // These take the slots that the survivors have left.
    let later = burst(&mut event_loop);
    assert!(survivors.iter().all(|&(_, timer)| event_loop.reset_timer(timer, ms(600))));
    assert!(later.iter().all(|&timer| event_loop.cancel_timer(timer)));
    turn_until(&mut event_loop, |fired| fired.len() == 100);
    assert!(event_loop.state().iter().copied().eq((0..5000).step_by(50)));
}
