//! Model-checks the loop's real gate (wake-up, lazy start, waiting for room, closing) under every
//! interleaving and every reordering that the memory model allows.
//!
//! The queue here is a relaxed counter, weaker than any real one, so only the gate orders anything.
//! Sealing the ring is crossbeam's work, which loom cannot see; `ring.rs` races it on real threads.
//! Each `should_panic` test weakens one of the gate's orderings, to show that the check bites.

#[path = "../src/event_loop/tasks/gate.rs"]
mod gate;

use std::sync::atomic::Ordering::Relaxed;

use gate::{Barred, Gate, Room};
use loom::sync::Arc;
use loom::sync::atomic::AtomicUsize;
use loom::thread;

/// What `src/sync.rs` gives the gate, on loom's types.
mod sync {
    use std::cell::Cell;
    pub use std::sync::atomic::Ordering;

    use loom::sync::MutexGuard;
    pub use loom::sync::atomic::AtomicU64;
    pub use loom::sync::{Condvar, Mutex};
    pub use loom::thread::yield_now;

    thread_local! {
        /// The operation that is made relaxed. Loom runs all of a model's threads on this one.
        pub static WEAKENED: Cell<&'static str> = const { Cell::new("") };
    }

    pub struct AtomicUsize(loom::sync::atomic::AtomicUsize);

    fn ordering(operation: &str, asked: Ordering) -> Ordering {
        if WEAKENED.get() == operation { Ordering::Relaxed } else { asked }
    }

    macro_rules! read_modify_write {
        ($($name:ident),*) => {$(
            pub fn $name(&self, value: usize, asked: Ordering) -> usize {
                self.0.$name(value, ordering(stringify!($name), asked))
            }
        )*};
    }

    impl AtomicUsize {
        pub fn new(value: usize) -> AtomicUsize {
            AtomicUsize(loom::sync::atomic::AtomicUsize::new(value))
        }

        pub fn load(&self, asked: Ordering) -> usize {
            self.0.load(ordering("load", asked))
        }

        read_modify_write!(fetch_add, fetch_sub, fetch_or, fetch_and);
    }

    pub fn fence_after_update() {
        if WEAKENED.get() != "fence" {
            loom::sync::atomic::fence(Ordering::SeqCst);
        }
    }

    pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    pub fn wait<'a, T>(condvar: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        condvar.wait(guard).unwrap()
    }
}

const FOREVER: u64 = u64::MAX;

struct Loop {
    gate: Gate<()>,
    queued: AtomicUsize,
}

impl Loop {
    fn new() -> Arc<Loop> {
        Arc::new(Loop { gate: Gate::new(None), queued: AtomicUsize::new(0) })
    }

    /// Returns whether it must wake the loop.
    fn push<const HAS_PASS: bool>(&self, due: u64) -> Result<bool, Barred> {
        if !HAS_PASS && self.gate.is_open() {
            self.queued.fetch_add(1, Relaxed);
            return Ok(self.gate.must_wake_after_update(due));
        }
        let pass = self.gate.enter()?;
        self.queued.fetch_add(1, Relaxed);
        Ok(pass.leave(due))
    }
}

fn check(weakened: &'static str, model: fn()) {
    sync::WEAKENED.set(weakened);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(4);
    builder.check(model);
}

fn spawn<T: 'static, R: 'static>(shared: &Arc<T>, run: fn(&T) -> R) -> thread::JoinHandle<R> {
    let shared = Arc::clone(shared);
    thread::spawn(move || run(&shared))
}

fn waking<const HAS_PASS: bool>() {
    let shared = Loop::new();
    let producers = [(); 2].map(|()| spawn(&shared, |shared| shared.push::<HAS_PASS>(0).unwrap()));
    shared.gate.announce_sleep(FOREVER);
    let seen = shared.queued.load(Relaxed);
    let wakes =
        producers.map(|producer| usize::from(producer.join().unwrap())).iter().sum::<usize>();
    let was_woken = shared.gate.announce_awake();
    drop(shared);
    assert!(wakes <= 1 && was_woken == (wakes == 1), "woken twice in one sleep");
    assert!(seen == 2 || wakes == 1, "a wake-up was lost");
}

fn waking_for_a_timer<const HAS_PASS: bool>() {
    let shared = Loop::new();
    let producer = spawn(&shared, |shared| shared.push::<HAS_PASS>(10).unwrap());
    shared.gate.announce_sleep(5);
    shared.gate.announce_awake();
    shared.gate.announce_sleep(20);
    let seen = shared.queued.load(Relaxed);
    let woke = producer.join().unwrap();
    drop(shared);
    assert!(seen == 1 || woke, "the loop sleeps past a timer");
}

fn closing() {
    let shared = Loop::new();
    let producer = spawn(&shared, |shared| shared.push::<true>(0).is_ok());
    shared.gate.close();
    let drained = shared.queued.load(Relaxed);
    let accepted = usize::from(producer.join().unwrap());
    drop(shared);
    assert_eq!(drained, accepted, "an accepted task was never run");
}

fn starting() {
    let shared = Arc::new((Gate::new(Some(())), AtomicUsize::new(0)));
    let use_loop = |(gate, attempts): &(Gate<()>, AtomicUsize)| {
        // The first attempt to start fails.
        let start = |_: &mut ()| if attempts.fetch_add(1, Relaxed) == 0 { Err(()) } else { Ok(()) };
        if gate.enter().err() == Some(Barred::Unstarted) && gate.start(start).is_err() {
            return None;
        }
        let entered = gate.enter().map(drop);
        Some((entered, attempts.load(Relaxed)))
    };
    let producers = [(); 2].map(|()| spawn(&shared, use_loop));
    let closed_unstarted = shared.0.close_unstarted(|()| false).is_some();
    let outcomes = producers.map(|producer| producer.join().unwrap());
    drop(shared);
    for (entered, attempts) in outcomes.into_iter().flatten() {
        match closed_unstarted {
            true => assert_eq!(entered, Err(Barred::Closed)),
            false => assert_eq!((entered, attempts), (Ok(()), 2)),
        }
    }
}

/// The starter says whether a start has begun.
fn closing_during_a_start() {
    let gate = Arc::new(Gate::new(Some(false)));
    let producer = spawn(&gate, |gate| {
        let mut has_begun = false;
        gate.prepare(|starter| (*starter, has_begun) = (true, true));
        (has_begun, gate.start(|_| Ok::<_, ()>(())).is_ok() && gate.is_open())
    });
    let closed_unstarted = gate.close_unstarted(|has_begun| *has_begun).is_some();
    let outcome = producer.join().unwrap();
    drop(gate);
    assert_eq!(outcome, (!closed_unstarted, !closed_unstarted), "a thread was left behind");
}

/// Loom reports a deadlock if the producer is left waiting.
fn waiting_for_room() {
    let shared = Arc::new((Room::new(), AtomicUsize::new(0)));
    let producer =
        spawn(&shared, |(room, free)| room.wait_for(|| (free.load(Relaxed) > 0).then_some(())));
    shared.1.store(1, Relaxed);
    shared.0.announce();
    producer.join().unwrap();
}

#[test]
fn no_wake_up_is_lost_and_each_sleep_gets_at_most_one() {
    for model in [waking::<true>, waking::<false>] {
        check("", model);
    }
    for model in [waking_for_a_timer::<true>, waking_for_a_timer::<false>] {
        check("", model);
    }
}

#[test]
fn closing_sees_every_accepted_task() {
    check("", closing);
}

#[test]
fn a_loop_starts_once_or_is_closed_unstarted() {
    check("", starting);
    check("", closing_during_a_start);
}

#[test]
fn a_producer_that_waits_for_room_is_told() {
    check("", waiting_for_room);
}

#[test]
#[should_panic = "a wake-up was lost"]
fn a_relaxed_leave_loses_a_wake_up() {
    check("fetch_sub", waking::<true>);
}

#[test]
#[should_panic = "a wake-up was lost"]
fn without_the_fences_a_push_with_no_pass_loses_a_wake_up() {
    check("fence", waking::<false>);
}

#[test]
#[should_panic = "the loop sleeps past a timer"]
fn a_relaxed_announcement_of_sleep_loses_a_timer() {
    check("fetch_or", waking_for_a_timer::<true>);
}

#[test]
#[should_panic = "an accepted task was never run"]
fn a_relaxed_close_loses_a_task() {
    check("load", closing);
}
