//! The ways to use a promise.

use std::sync::{Arc, mpsc};
use std::task::{self, Poll, Wake};

use netloop::{Error, EventLoop, LoopOptions};

use crate::common::*;
use crate::{cause, one_loop};

#[test]
fn a_wait_can_time_out_and_be_repeated() {
    let group = group_of(1);
    let stalled = stall(&group[0]);
    let mut promise = group.submit(|_, _| 7);
    assert!(promise.wait_timeout(ms(5)).is_none() && !promise.is_resolved());
    drop(stalled);
    assert_eq!(resolve(promise).unwrap(), 7);
}

#[test]
fn a_listener_is_called_whether_it_comes_early_or_late() {
    let (group, (sender, results)) = (group_of(1), mpsc::channel());
    let stalled = stall(&group[0]);
    let (early, late, for_late) = (group.submit(|_, _| 1), group.submit(|_, _| 2), sender.clone());
    early.listen(move |result| sender.send(result.unwrap()).unwrap());
    drop(stalled);
    wait_until("it resolves", || late.is_resolved());
    late.listen(move |result| for_late.send(result.unwrap()).unwrap());
    assert_eq!(results.try_iter().collect::<Vec<_>>(), [1, 2]);
}

#[test]
fn only_a_task_that_has_not_begun_can_be_cancelled() {
    let group = one_loop::<u32>(LoopOptions::new());
    let stalled = stall(&group[0]);
    let (cancelled, kept) = (group.submit(|_, count| *count += 1), group.submit(|_, count| *count));
    assert!(cancelled.cancel() && !cancelled.cancel());
    drop(stalled);
    wait_until("it resolves", || kept.is_resolved());
    assert!(!kept.cancel());
    assert_eq!((cause(cancelled.wait()), kept.wait().unwrap()), (Error::Cancelled, 0));
}

#[test]
fn a_promise_can_be_awaited_on_any_executor() {
    struct Signal(mpsc::Sender<()>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    let (group, (sender, woken)) = (group_of(1), mpsc::channel());
    let stalled = stall(&group[0]);
    let mut future = std::pin::pin!(async { group.submit(|_, _| 7).await.unwrap() + 1 });
    let waker = Arc::new(Signal(sender)).into();
    assert!(future.as_mut().poll(&mut task::Context::from_waker(&waker)).is_pending());
    drop(stalled);
    woken.recv_timeout(PATIENCE).unwrap();
    assert_eq!(future.poll(&mut task::Context::from_waker(&waker)), Poll::Ready(8));
}

#[test]
fn waiting_on_a_loops_thread_is_an_error() {
    let group = group_of(1);
    let causes = group.submit(|cx, _| {
        let (own, group) = (cx.loop_handle(), cx.group().unwrap());
        [
            cause(own.submit(|_, _| ()).wait()),
            cause(own.await_termination(PATIENCE)),
            cause(group.termination().wait()),
        ]
    });
    assert!(resolve(causes).unwrap().iter().all(|cause| *cause == Error::WouldDeadlock));
    let event_loop = EventLoop::new(()).unwrap();
    assert_eq!(cause(event_loop.loop_handle().submit(|_, _| ()).wait()), Error::WouldDeadlock);
}

#[test]
fn a_loop_gets_another_loops_result_through_when() {
    let (group, mut event_loop) = (group_of(1), EventLoop::new(None).unwrap());
    event_loop.when(group.submit(|_, _| 7), |_, got, result| *got = result.ok()).unwrap();
    turn_until(&mut event_loop, |got| *got == Some(7));
}

#[test]
fn listeners_that_set_each_other_off_do_not_recurse() {
    fn retry(group: netloop::GroupHandle, left: usize, done: mpsc::Sender<()>) {
        group.submit(|_, _| ()).listen(move |_| match left {
            0 => done.send(()).unwrap(),
            _ => retry(group, left - 1, done),
        });
    }
    let (group, (done, finished)) = (group_of(1), mpsc::channel());
    resolve(group.shutdown_now()).unwrap();
    retry(group.handle().clone(), 50_000, done);
    finished.try_recv().unwrap();
}

#[test]
fn many_listeners_for_one_end_are_all_told() {
    let (group, (tell, told)) = (group_of(1), mpsc::channel());
    for _ in 0..100_000 {
        let tell = tell.clone();
        group.termination().listen(move |report| tell.send(report.is_ok()).unwrap());
    }
    drop(group);
    assert_eq!(told.try_iter().filter(|&is_ok| is_ok).count(), 100_000);
}

#[test]
fn every_clone_of_a_promise_hears_the_result_however_it_listens() {
    let (group, (promise, resolver)) = (group_of(1), netloop::Promise::<String>::pair());
    let (heard, results) = std::sync::mpsc::channel();
    for number in 0..3 {
        let heard = heard.clone();
        promise
            .clone()
            .listen(move |result| heard.send(format!("{number} {}", result.unwrap())).unwrap());
    }
    let (for_loop, threads) = (
        promise.clone(),
        [(); 3].map(|()| promise.clone()).map(|it| std::thread::spawn(|| resolve(it))),
    );
    resolve(group.submit(|cx, _| {
        cx.when(for_loop, move |_, _, result| heard.send(result.unwrap()).unwrap())
    }))
    .unwrap()
    .unwrap();
    resolver.resolve(Ok("done".into()));
    assert_eq!(
        [(); 4].map(|()| results.recv_timeout(PATIENCE).unwrap()),
        ["0 done", "1 done", "2 done", "done"]
    );
    threads.into_iter().for_each(|thread| assert_eq!(thread.join().unwrap().unwrap(), "done"));
    assert_eq!([resolve(promise.clone()).unwrap(), resolve(promise).unwrap()], ["done"; 2]);
}

#[test]
fn clones_share_an_error_a_cancellation_and_a_dropped_resolver() {
    type Outcome = fn(&netloop::Promise<()>, netloop::Resolver<()>);
    let outcomes: [Outcome; 3] = [
        |_, resolver| resolver.resolve(Err(std::io::Error::from_raw_os_error(libc::EIO))),
        |promise, resolver| assert!(promise.clone().cancel() && resolver.is_cancelled()),
        |_, resolver| drop(resolver),
    ];
    for (index, end) in outcomes.into_iter().enumerate() {
        let (promise, resolver) = netloop::Promise::pair();
        let clone = promise.clone();
        end(&promise, resolver);
        for error in [promise, clone].map(|it| resolve(it).unwrap_err()) {
            let expected =
                if index == 0 { (Some(libc::EIO), None) } else { (None, Some(&Error::Cancelled)) };
            assert_eq!((Error::os_code(&error), Error::of(&error)), expected);
        }
    }
}
