//! Jobs and look-ups whose channels have gone.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;

use netloop::codec::Raw;
use netloop::{Context, EventLoop, LoopOptions};

use crate::probe::*;

/// Leaves `job` in the pool, from a channel that then closes.
fn orphan(event_loop: &mut EventLoop, job: impl FnOnce() + Send + 'static) {
    let (ours, _peer) = unix_pair();
    let id = event_loop.register(ours, Raw, Echo).unwrap();
    let mut ch = event_loop.channel(id).unwrap();
    ch.offload_in_order(job, |_: &mut Echo, _, _, ()| panic!("its channel has closed")).unwrap();
    ch.abort();
    poll_turns(event_loop, 1);
}

/// Takes a thread of the pool until `gate` can be read.
fn block_a_thread(cx: &mut Context, gate: &Arc<RwLock<()>>) {
    let gate = Arc::clone(gate);
    cx.offload(move || drop(gate.read()), |_, _, _| ()).unwrap();
}

#[test]
fn orphans_run_after_live_jobs_and_only_the_latest_are_kept() {
    let mut event_loop =
        EventLoop::with_options((), LoopOptions::new().offload_pool(1, 4)).unwrap();
    let (gate, ran) = (Arc::new(RwLock::new(())), Arc::new(Mutex::new(Vec::new())));
    let closed = gate.write().unwrap();
    block_a_thread(&mut event_loop, &gate);
    let note = |number| {
        let ran = Arc::clone(&ran);
        move || ran.lock().unwrap().push(number)
    };
    (1..=300).for_each(|number| orphan(&mut event_loop, note(number)));
    event_loop.offload(note(0), |_, _, _| ()).unwrap();
    drop(closed);
    turn_until(&mut event_loop, |_| ran.lock().unwrap().len() == 257);
    assert!(ran.lock().unwrap().iter().copied().eq([0].into_iter().chain(45..=300)));
    assert_eq!(event_loop.loop_handle().snapshot().shed_jobs, 44);
}

#[test]
fn orphans_leave_half_of_the_threads_and_hold_no_shutdown_up() {
    let mut event_loop =
        EventLoop::with_options((), LoopOptions::new().offload_pool(2, 4)).unwrap();
    let ([first, second], begun) =
        ([(); 2].map(|()| Arc::new(RwLock::new(()))), Arc::new(AtomicUsize::new(0)));
    let (first_closed, _second_closed) = (first.write().unwrap(), second.write().unwrap());
    (0..2).for_each(|_| block_a_thread(&mut event_loop, &first));
    for _ in 0..5 {
        let (second, begun) = (Arc::clone(&second), Arc::clone(&begun));
        orphan(&mut event_loop, move || drop((begun.fetch_add(1, SeqCst), second.read())));
    }
    drop(first_closed);
    turn_until(&mut event_loop, |_| begun.load(SeqCst) > 0);
    event_loop.offload(|| std::thread::sleep(ms(50)), |_, _, result| result.unwrap()).unwrap();
    let termination = event_loop.loop_handle().shutdown_gracefully(Duration::ZERO, 10 * PATIENCE);
    turn_until(&mut event_loop, |_| termination.is_resolved());
    assert_eq!((termination.wait().unwrap().offloads_abandoned, begun.load(SeqCst)), (5, 1));
}

#[test]
fn a_pool_that_is_full_of_jobs_holds_no_look_up_up() {
    let mut event_loop =
        EventLoop::with_options((), LoopOptions::new().offload_pool(1, 2)).unwrap();
    let (gate, listener, log) =
        (Arc::new(RwLock::new(())), std::net::TcpListener::bind(ANY_PORT).unwrap(), Log::default());
    let _closed = gate.write().unwrap();
    (0..2).for_each(|_| block_a_thread(&mut event_loop, &gate));
    let name = format!("localhost:{}", listener.local_addr().unwrap().port());
    let ids = [(); 4].map(|()| event_loop.connect(name.as_str(), Raw, log.probe(passive)).unwrap());
    // The look-up that they share must outlive the connect that began it.
    event_loop.channel(ids[0]).unwrap().abort();
    turn_until(&mut event_loop, |_| log.count(&Open) == 3);
}
