//! What the kqueue backend must hide from a loop. Most of it holds for epoll too, so it runs there.

mod common;

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use common::{PATIENCE, assert_echoes, connect, in_own_process, ms, open_fds, wait_until};
use netloop::{EventLoop, Interest, Next, Ready, ReadyKeys, Server, Trigger, WatchId};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// A loop whose state is the label and readiness of each handler call.
type Recorder = EventLoop<Vec<(usize, Ready)>>;

const BOTH: Interest = Interest::READ.union(Interest::WRITE);

fn recorder() -> Recorder {
    EventLoop::new(Vec::new()).unwrap()
}

/// Watches `source` with a handler that leaves it as ready as it was.
fn record<T: AsFd + 'static>(
    recorder: &mut Recorder,
    label: usize,
    source: T,
    interest: Interest,
    trigger: Trigger,
) -> WatchId<T> {
    let watched = recorder.watch(source, interest, trigger, move |_, ready, _, calls| {
        calls.push((label, ready));
        Ok(Next::Keep)
    });
    watched.map_err(io::Error::from).unwrap()
}

/// The calls of one turn that does not wait.
fn turn(recorder: &mut Recorder) -> Vec<(usize, Ready)> {
    recorder.turn(Some(Duration::ZERO)).unwrap();
    std::mem::take(recorder.state_mut())
}

fn readable_pair() -> (UnixStream, UnixStream) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(b"x").unwrap();
    (ours, theirs)
}

/// Asserts that the selector has nothing to report, not even what the loop would discard.
#[track_caller]
fn assert_settles(recorder: &mut Recorder) {
    for _ in 0..3 {
        assert_eq!(turn(recorder), []);
    }
    assert!(
        recorder.fd().is_some() && recorder.prepare_wait() != Some(Duration::ZERO),
        "the loop is still busy"
    );
    let mut selector = [PollFd::new(recorder.fd().unwrap(), PollFlags::POLLIN)];
    assert_eq!(poll(&mut selector, 0u8), Ok(0), "the selector is still readable");
}

#[test]
fn both_directions_come_in_one_call() {
    let (mut recorder, (ours, _theirs)) = (recorder(), readable_pair());
    record(&mut recorder, 0, ours, BOTH, Trigger::Level);
    assert_eq!(turn(&mut recorder), [(0, Ready::READ | Ready::WRITE)]);
}

#[test]
fn a_one_shot_disarms_both_directions() {
    let (mut recorder, (ours, mut theirs)) = (recorder(), UnixStream::pair().unwrap());
    record(&mut recorder, 0, ours, BOTH, Trigger::OneShot);
    assert_eq!(turn(&mut recorder), [(0, Ready::WRITE)]);
    theirs.write_all(b"x").unwrap();
    assert_settles(&mut recorder);
}

#[test]
fn level_mode_survives_a_pause() {
    let (mut recorder, (ours, _theirs)) = (recorder(), readable_pair());
    let id = record(&mut recorder, 0, ours, Interest::READ, Trigger::Level);
    recorder.set_interest(id, Interest::empty()).unwrap();
    assert_settles(&mut recorder);
    recorder.set_interest(id, Interest::READ).unwrap();
    for _ in 0..3 {
        assert_eq!(turn(&mut recorder), [(0, Ready::READ)]);
    }
}

#[test]
fn a_descriptor_that_is_taken_back_leaves_no_filter() {
    let (mut recorder, (ours, _theirs)) = (recorder(), readable_pair());
    let id = record(&mut recorder, 0, ours, BOTH, Trigger::Level);
    recorder.set_interest(id, Interest::READ).unwrap();
    let _still_open = recorder.unwatch(id).unwrap();
    assert_settles(&mut recorder);
}

#[test]
fn a_queued_change_does_not_reach_the_next_owner_of_the_number() {
    in_own_process(|| {
        let (mut recorder, (ours, _theirs)) = (recorder(), UnixStream::pair().unwrap());
        let number = ours.as_raw_fd();
        let id = record(&mut recorder, 0, ours, Interest::READ, Trigger::Level);
        recorder.set_interest(id, BOTH).unwrap();
        drop(recorder.unwatch(id).unwrap());
        let (next, _peer) = UnixStream::pair().unwrap();
        assert_eq!(next.as_raw_fd(), number);
        record(&mut recorder, 1, next, Interest::READ, Trigger::Level);
        assert_settles(&mut recorder);
    });
}

#[test]
fn a_pipe_whose_reader_has_left_is_reported_in_every_turn_and_starves_nobody() {
    // A process that another test starts would hold the reader for a moment.
    in_own_process(|| {
        for leaves_first in [true, false] {
            let (mut recorder, (other, _theirs)) = (recorder(), readable_pair());
            let (reader, writer) = io::pipe().unwrap();
            let reader = (!leaves_first).then_some(reader);
            let id = record(&mut recorder, 0, writer, Interest::WRITE, Trigger::Level);
            record(&mut recorder, 1, other, Interest::READ, Trigger::Level);
            drop(reader);
            for _ in 0..3 {
                let mut calls = turn(&mut recorder);
                calls.sort_by_key(|&(label, _)| label);
                let [(0, pipe), (1, Ready::READ)] = calls[..] else { panic!("{calls:?}") };
                assert!(pipe.contains(Ready::WRITE), "{pipe:?}");
                assert!(pipe.intersects(Ready::HANG_UP | Ready::ERROR), "{pipe:?}");
            }
            let error = recorder.unwatch(id).unwrap().write(b"x").unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
        }
    });
}

#[test]
fn with_no_interest_a_peer_that_leaves_after_its_half_close_is_reported_once() {
    in_own_process(|| {
        let (mut recorder, (ours, theirs)) = (recorder(), UnixStream::pair().unwrap());
        record(&mut recorder, 0, ours, Interest::empty(), Trigger::Level);
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        assert_settles(&mut recorder);
        drop(theirs);
        assert_eq!(turn(&mut recorder), [(0, Ready::HANG_UP)]);
        assert_settles(&mut recorder);
    });
}

#[test]
fn input_that_comes_with_the_end_is_all_read() {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(b"last words").unwrap();
    drop(theirs);
    let mut event_loop = EventLoop::new(Vec::new()).unwrap();
    let watched = event_loop.watch(ours, Interest::READ, Trigger::Level, |mut ours, _, _, all| {
        let mut byte = [0];
        let count = ours.read(&mut byte)?;
        all.extend_from_slice(&byte[..count]);
        Ok(if count == 0 { Next::Close } else { Next::Keep })
    });
    let id = watched.unwrap();
    wait_until("the end is read", || {
        event_loop.turn(Some(ms(1))).unwrap();
        event_loop.watched(id).is_err()
    });
    assert_eq!(event_loop.state(), b"last words");
}

#[test]
fn more_changes_and_events_than_one_call_holds_all_arrive() {
    in_own_process(|| {
        let count = ReadyKeys::CAPACITY * 3;
        let (needed, (_, hard)) = (count as u64 + 64, getrlimit(Resource::RLIMIT_NOFILE).unwrap());
        if setrlimit(Resource::RLIMIT_NOFILE, needed as _, hard).is_err() {
            return eprintln!("skipped: {needed} descriptors are not allowed");
        }
        for trigger in [Trigger::Level, Trigger::Edge, Trigger::OneShot] {
            let (mut recorder, (ours, _theirs)) = (recorder(), readable_pair());
            for label in 0..count {
                let copy = ours.try_clone().unwrap();
                let id = record(&mut recorder, label, copy, Interest::empty(), trigger);
                recorder.set_interest(id, BOTH).unwrap();
            }
            let mut seen = vec![false; count];
            for (label, _) in (0..8).flat_map(|_| turn(&mut recorder)) {
                let again = std::mem::replace(&mut seen[label], true);
                assert!(!again || trigger != Trigger::OneShot, "{label} fired twice");
            }
            assert_eq!(seen.iter().position(|seen| !seen), None, "{trigger:?}");
        }
    });
}

#[test]
fn every_wake_up_ends_a_wait_and_none_lingers() {
    let mut recorder = recorder();
    for round in 0..100 {
        assert_eq!(recorder.prepare_wait(), None);
        let handle = recorder.loop_handle().clone();
        let task = move |_: &mut _, calls: &mut Vec<_>| calls.push((round, Ready::empty()));
        std::thread::spawn(move || handle.execute(task).unwrap()).join().unwrap();
        let mut selector = [PollFd::new(recorder.fd().unwrap(), PollFlags::POLLIN)];
        assert_eq!(poll(&mut selector, PATIENCE.as_millis() as u16), Ok(1));
        assert_eq!(turn(&mut recorder), [(round, Ready::empty())]);
        assert_settles(&mut recorder);
    }
}

#[test]
fn a_wait_of_years_is_not_refused() {
    let mut recorder = recorder();
    let handle = recorder.loop_handle().clone();
    let waker = std::thread::spawn(move || {
        wait_until("the loop waits", || handle.snapshot().phase == netloop::Phase::Waiting);
        std::thread::sleep(ms(20));
        handle.execute(|_, calls| calls.push((0, Ready::empty()))).unwrap();
    });
    while recorder.state().is_empty() {
        assert!(recorder.turn(Some(Duration::from_secs(200_000_000))).unwrap());
    }
    waker.join().unwrap();
    assert_eq!(recorder.loop_handle().snapshot().rebuilds, 0);
}

#[test]
fn a_selector_s_descriptors_close_on_exec_and_with_the_loop() {
    in_own_process(|| {
        let before = open_fds();
        let recorder = recorder();
        let opened: Vec<_> = open_fds().into_iter().filter(|fd| !before.contains(fd)).collect();
        if cfg!(kqueue_model) {
            let has_pipe = cfg!(any(system = "netbsd", system = "openbsd"));
            assert_eq!(opened.len(), if has_pipe { 3 } else { 1 });
        }
        for fd in opened {
            // SAFETY: `F_GETFD` only reads a flag.
            assert_eq!(unsafe { libc::fcntl(fd, libc::F_GETFD) }, libc::FD_CLOEXEC);
        }
        drop(recorder);
        assert_eq!(open_fds(), before);
    });
}

#[test]
fn connections_that_reuse_a_number_get_fresh_filters() {
    let group = common::group_of(1);
    let address = common::serve_echo(Server::new(&group));
    for round in 0..200u32 {
        assert_echoes(connect(address), &round.to_be_bytes());
    }
}

/// Failures that only the model can be made to give.
#[cfg(kqueue_model)]
mod refused {
    use super::*;

    const READ_FILTER: i16 = -1;
    const WRITE_FILTER: i16 = -2;

    thread_local! {
        /// The queue of the thread's latest loop. `EventLoop::fd` is another, which watches it.
        static QUEUE: std::cell::Cell<i32> = const { std::cell::Cell::new(-1) };
    }

    fn recorder() -> Recorder {
        let open = || {
            let selector = netloop::SystemSelector::new()?;
            QUEUE.set(netloop::Selector::fd(&selector).unwrap().as_raw_fd());
            Ok(selector)
        };
        EventLoop::with_options(Vec::new(), netloop::LoopOptions::new().selector(open)).unwrap()
    }

    fn refuse_next_add(filter: i16) {
        // SAFETY: this is its signature in the model.
        unsafe extern "C" {
            safe fn kqueue_model_refuse_next_add(kq: i32, filter: i16, errno: i32);
        }
        kqueue_model_refuse_next_add(QUEUE.get(), filter, libc::ENOMEM);
    }

    #[test]
    fn a_half_taken_registration_is_undone() {
        for filter in [READ_FILTER, WRITE_FILTER] {
            let (mut recorder, (ours, _theirs)) = (recorder(), readable_pair());
            let ours = std::rc::Rc::new(ours);
            refuse_next_add(filter);
            let refused = recorder.watch(ours.clone(), BOTH, Trigger::Level, |_, _, _, _| panic!());
            assert_eq!(io::Error::from(refused.unwrap_err()).kind(), io::ErrorKind::OutOfMemory);
            assert_settles(&mut recorder);
            record(&mut recorder, 0, ours, BOTH, Trigger::Level);
            assert_eq!(turn(&mut recorder), [(0, Ready::READ | Ready::WRITE)]);
        }
    }

    #[test]
    fn a_change_that_fails_in_the_wait_closes_only_its_descriptor() {
        // The larger count sends some of the changes ahead of the wait.
        for count in [2, 300] {
            let (mut recorder, (ours, _theirs)) = (recorder(), UnixStream::pair().unwrap());
            let mut ids = Vec::new();
            for label in 0..count {
                let copy = ours.try_clone().unwrap();
                ids.push(record(&mut recorder, label, copy, Interest::READ, Trigger::Level));
                recorder.set_interest(ids[label], Interest::WRITE).unwrap();
            }
            refuse_next_add(WRITE_FILTER);
            assert_eq!(turn(&mut recorder).len(), count - 1);
            assert_eq!(ids.iter().filter(|&&id| recorder.watched(id).is_err()).count(), 1);
            assert_eq!(recorder.loop_handle().snapshot().rebuilds, 0);
        }
    }
}
