//! Task queues, waking, fairness and panics.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use netloop::{
    Context, Error, EventLoop, Interest, LoopHandle, LoopOptions, Next, Select, Task, TaskQueue,
    Trigger, WhenFull,
};

use crate::common::*;
use crate::descriptors::pair;
use crate::{cause, one_loop};

fn submit_and_wait(rounds: u32) {
    for select in [Select::SpinThenBlock, Select::Block] {
        let group = one_loop::<()>(LoopOptions::new().select_strategy(select));
        for round in 0..rounds {
            assert_eq!(resolve(group.submit(move |_, _| round)).unwrap(), round);
        }
    }
}

#[test]
fn no_wake_up_is_lost() {
    submit_and_wait(20_000);
}

#[test]
#[ignore = "long"]
fn no_wake_up_is_lost_in_a_million_rounds() {
    submit_and_wait(1_000_000);
}

#[test]
fn each_threads_tasks_run_once_and_in_order_through_every_kind_of_queue() {
    let options = LoopOptions::<[u32; 3]>::new;
    for options in [options(), options().max_pending_tasks(16), options().unbounded_tasks()] {
        let group = one_loop(options);
        thread::scope(|scope| {
            for (producer, handle) in [&group[0]; 3].into_iter().enumerate() {
                scope.spawn(move || {
                    for number in 0..20_000 {
                        let step = move |_: &mut _, next: &mut [u32; 3]| {
                            next[producer] += u32::from(next[producer] == number);
                        };
                        handle.execute(step).unwrap();
                    }
                });
            }
        });
        assert_eq!(resolve(group.submit(|_, next| *next)).unwrap(), [20_000; 3]);
    }
}

fn fill(handle: &LoopHandle<u32>) -> usize {
    std::iter::from_fn(|| handle.try_execute(|_, count| *count += 1).ok()).count()
}

#[test]
fn a_full_queue_hands_the_task_back_or_calls_the_policy() {
    let parked = Arc::new(Mutex::new(Vec::new()));
    let for_policy = Arc::clone(&parked);
    let park = WhenFull::Custom(Arc::new(move |rejected, _| {
        for_policy.lock().unwrap().push(rejected.item);
        Ok(())
    }));
    for policy in [WhenFull::Reject, park] {
        let group = one_loop(LoopOptions::new().max_pending_tasks(16).when_full(policy));
        let stalled = stall(&group[0]);
        assert_eq!(fill(&group[0]), 16);
        let task = match group.execute(|_, count| *count += 100) {
            Ok(()) => parked.lock().unwrap().pop().unwrap(),
            Err(rejected) => {
                assert_eq!(cause(Err::<(), _>(rejected.error)), Error::QueueFull);
                assert_eq!(cause(resolve(group.submit(|_, _| ()))), Error::QueueFull);
                rejected.item
            }
        };
        drop(stalled);
        wait_until("there is room", || group[0].snapshot().pending_tasks == 0);
        group.execute(|cx, count| task.run(cx, count)).unwrap();
        assert_eq!(resolve(group.submit(|_, count| *count)).unwrap(), 116);
        assert!(group[0].snapshot().rejections >= 1);
    }
}

#[test]
fn a_thread_that_owns_a_loop_never_waits_for_room() {
    let mut event_loop =
        EventLoop::with_options(0, LoopOptions::new().max_pending_tasks(16)).unwrap();
    assert_eq!(fill(event_loop.loop_handle()), 16);
    assert_eq!(cause(event_loop.loop_handle().execute(|_, _| ())), Error::QueueFull);
    assert_eq!(std::iter::from_fn(|| event_loop.execute(|_, count| *count += 1).ok()).count(), 16);
    poll_turns(&mut event_loop, 1);
    assert_eq!(*event_loop.state(), 32);
}

#[test]
fn a_lazy_task_waits_for_the_next_turn_unless_the_queue_fills() {
    let group = one_loop::<u32>(LoopOptions::new().max_pending_tasks(16));
    group[0].start().unwrap();
    assert_goes_quiet(&group[0]);
    let turns = group[0].snapshot().turns;
    group[0].execute_lazy(|_, count| *count += 1).unwrap();
    assert_goes_quiet(&group[0]);
    assert_eq!((group[0].snapshot().turns, group[0].snapshot().pending_tasks), (turns, 1));
    (0..1000).for_each(|_| group[0].execute_lazy(|_, count| *count += 1).unwrap());
    assert_eq!(resolve(group.submit(|_, count| *count)).unwrap(), 1001);
}

#[test]
fn tail_tasks_run_once_after_the_others() {
    let mut event_loop = unsliced_loop(Vec::new());
    event_loop.execute_tail(|_, log| log.push("local tail")).unwrap();
    event_loop.loop_handle().execute_tail(|_, log| log.push("remote tail")).unwrap();
    event_loop.execute(|_, log| log.push("local")).unwrap();
    event_loop.loop_handle().execute(|_, log| log.push("remote")).unwrap();
    poll_turns(&mut event_loop, 3);
    assert_eq!(*event_loop.state(), ["remote", "local", "local tail", "remote tail"]);
}

pub fn requeue_for_ever<S>(cx: &mut Context<S>) {
    fn task<S>(cx: &mut Context<S>, _: &mut S) {
        _ = cx.execute(task);
    }
    fn remote<S>(cx: &mut Context<S>, _: &mut S) {
        _ = cx.loop_handle().execute(remote);
    }
    fn tail<S>(cx: &mut Context<S>, _: &mut S) {
        _ = cx.execute_tail(tail);
    }
    fn timer<S>(cx: &mut Context<S>, _: &mut S) {
        cx.schedule(Duration::ZERO, timer);
    }
    fn timer_in_the_past<S>(cx: &mut Context<S>, _: &mut S) {
        cx.schedule_at(Instant::now() - Duration::from_secs(1), timer_in_the_past);
    }
    for each in [task, remote, tail, timer, timer_in_the_past] {
        cx.execute(each).unwrap();
    }
}

#[test]
fn work_that_queues_itself_starves_nothing_at_any_io_ratio() {
    for ratio in [1, 50, 100] {
        let mut event_loop =
            EventLoop::with_options((0, false), LoopOptions::new().io_ratio(ratio)).unwrap();
        requeue_for_ever(&mut event_loop);
        let (ours, _theirs) = pair();
        let on_ready = |_: &_, _, _: &mut _, (events, _): &mut (u32, bool)| {
            *events += 1;
            Ok(Next::Keep)
        };
        event_loop.watch(ours, Interest::WRITE, Trigger::Level, on_ready).unwrap();
        event_loop.schedule(ms(5), |_, (_, rang)| *rang = true);
        turn_until(&mut event_loop, |&(events, rang)| events > 100 && rang);
    }
}

#[test]
fn io_ratio_bounds_a_turns_tasks_and_can_change() {
    let mut event_loop = EventLoop::new(0).unwrap();
    let slow = |_: &mut Context<u32>, count: &mut u32| {
        thread::sleep(Duration::from_micros(20));
        *count += 1;
    };
    (0..300).for_each(|_| event_loop.execute(slow).unwrap());
    poll_turns(&mut event_loop, 1);
    assert!((1..=64).contains(event_loop.state()), "ten slices are a millisecond");
    event_loop.loop_handle().set_io_ratio(100).unwrap();
    poll_turns(&mut event_loop, 1);
    assert_eq!(*event_loop.state(), 300);
    for bad in [0, 101] {
        assert!(
            event_loop
                .loop_handle()
                .set_io_ratio(bad)
                .unwrap_err()
                .to_string()
                .contains("io_ratio")
        );
    }
}

#[test]
fn a_queue_of_ones_own_decides_the_order() {
    #[derive(Default)]
    struct Stack(Mutex<VecDeque<Task<Vec<u8>>>>);
    impl TaskQueue<Vec<u8>> for Stack {
        fn push(&self, task: Task<Vec<u8>>) -> Result<(), Task<Vec<u8>>> {
            self.0.lock().unwrap().push_front(task);
            Ok(())
        }
        fn pop(&self) -> Option<Task<Vec<u8>>> {
            self.0.lock().unwrap().pop_front()
        }
        fn len(&self) -> usize {
            self.0.lock().unwrap().len()
        }
    }
    let options = LoopOptions::new().task_queue(Stack::default);
    let mut event_loop = EventLoop::with_options(Vec::new(), options).unwrap();
    (1..=3).for_each(|number| {
        event_loop.loop_handle().execute(move |_, log| log.push(number)).unwrap()
    });
    poll_turns(&mut event_loop, 1);
    assert_eq!(*event_loop.state(), [3, 2, 1]);
}

#[test]
fn a_panic_is_logged_fails_its_promise_and_leaves_the_loop_serving() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("boom in a destructor");
        }
    }
    in_own_process(|| {
        logged();
        let group = group_of(1);
        let submitted = group.submit(|_, _| panic!("boom in a task"));
        assert_eq!(cause(resolve::<()>(submitted)), Error::Panicked("boom in a task".into()));
        let scheduled = group.schedule(ms(1), |_, _| panic!("boom in a timer")).into_promise();
        assert_eq!(cause(resolve::<()>(scheduled)), Error::Panicked("boom in a timer".into()));
        let repeating = group[0].schedule_fixed_rate(ms(1), |_, _| panic!("boom again")).unwrap();
        assert_eq!(cause(resolve(repeating.into_promise())), Error::Panicked("boom again".into()));
        let bomb = Bomb;
        group.execute(move |_, _| drop(bomb)).unwrap();
        group.execute(|_, _| std::panic::resume_unwind(Box::new(Bomb))).unwrap();
        assert_eq!(resolve(group.submit(|_, _| 1)).unwrap(), 1);
        assert_eq!(group[0].snapshot().panics, 5);
        let names_its_place =
            |line: &&String| line.contains("netloop-0") && line.contains("tasks.rs");
        assert_eq!(logged().iter().filter(names_its_place).count(), 5, "{:?}", logged());
    });
}

#[test]
fn bad_options_are_named() {
    for (options, name) in [
        (LoopOptions::new().io_ratio(0), "io_ratio"),
        (LoopOptions::new().max_pending_tasks(15), "max_pending_tasks"),
        (LoopOptions::new().max_pending_tasks(usize::MAX), "max_pending_tasks"),
        (LoopOptions::new().offload_pool(0, 1), "offload_pool"),
    ] {
        assert!(EventLoop::with_options((), options).unwrap_err().to_string().contains(name));
    }
}

#[test]
fn the_default_queue_grows_to_its_limit_and_a_shutdown_runs_it_all_in_order() {
    let mut event_loop = unsliced_loop(Vec::new());
    let handle = event_loop.loop_handle().clone();
    let offer = |&number: &usize| handle.try_execute(move |_, ran| ran.push(number)).is_ok();
    let accepted = (0..).take_while(offer).count();
    assert_eq!((accepted, handle.snapshot().pending_tasks), (8192 + 64, 8192 + 64));
    _ = handle.shutdown_now();
    event_loop.run().unwrap();
    assert!(event_loop.state().iter().copied().eq(0..accepted));
    assert_eq!(cause(handle.execute(|_, _| ())), Error::ShutDown);
    assert_eq!(handle.snapshot().pending_tasks, 0);
}
