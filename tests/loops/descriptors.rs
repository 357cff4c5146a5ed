//! Watching descriptors that the user owns.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use netloop::{Context, Error, EventLoop, Interest, Next, Ready, ReadyKeys, Trigger, WatchId};
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::cause;
use crate::common::*;

type Seen = Vec<Ready>;

pub fn pair() -> (UnixStream, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    (ours, theirs)
}

fn record<T>(_: &T, ready: Ready, _: &mut Context<Seen>, seen: &mut Seen) -> io::Result<Next> {
    seen.push(ready);
    Ok(Next::Keep)
}

/// What three turns report.
fn reported(event_loop: &mut EventLoop<Seen>) -> Seen {
    poll_turns(event_loop, 3);
    std::mem::take(event_loop.state_mut())
}

fn watched(trigger: Trigger) -> (EventLoop<Seen>, WatchId<UnixStream>, UnixStream) {
    let (mut event_loop, (ours, mut theirs)) = (unsliced_loop(Seen::new()), pair());
    let id = event_loop.watch(ours, Interest::READ, trigger, record).unwrap();
    assert_eq!(reported(&mut event_loop), []);
    theirs.write_all(b"x").unwrap();
    (event_loop, id, theirs)
}

#[test]
fn level_repeats_until_drained() {
    let (mut event_loop, id, _theirs) = watched(Trigger::Level);
    assert_eq!(reported(&mut event_loop), [Ready::READ; 3]);
    event_loop.watched(id).unwrap().read_exact(&mut [0]).unwrap();
    assert_eq!(reported(&mut event_loop), []);
}

#[test]
fn edge_fires_once_for_each_change_and_survives_a_change_of_interest() {
    let (mut event_loop, id, mut theirs) = watched(Trigger::Edge);
    assert_eq!(reported(&mut event_loop), [Ready::READ]);
    theirs.write_all(b"y").unwrap();
    assert_eq!(reported(&mut event_loop), [Ready::READ]);
    event_loop.set_interest(id, Interest::WRITE).unwrap();
    assert_eq!(reported(&mut event_loop), [Ready::WRITE]);
    event_loop.set_interest(id, Interest::WRITE).unwrap();
    assert_eq!(reported(&mut event_loop), [Ready::WRITE]);
}

#[test]
fn one_shot_fires_once_until_it_is_armed_again() {
    let (mut event_loop, id, mut theirs) = watched(Trigger::OneShot);
    assert_eq!(reported(&mut event_loop), [Ready::READ]);
    theirs.write_all(b"y").unwrap();
    assert_eq!(reported(&mut event_loop), []);
    event_loop.set_interest(id, Interest::all()).unwrap();
    assert_eq!(reported(&mut event_loop), [Ready::READ | Ready::WRITE]);
    drop(theirs);
    assert_sleeps(&mut event_loop);
    assert_eq!(reported(&mut event_loop), []);
}

#[test]
fn only_the_new_interest_fires_and_a_descriptor_can_be_taken_back_and_watched_again() {
    let (mut event_loop, id, _theirs) = watched(Trigger::Level);
    for (interest, expected) in [
        (Interest::WRITE, vec![Ready::WRITE; 3]),
        (Interest::empty(), vec![]),
        (Interest::all(), vec![Ready::READ | Ready::WRITE; 3]),
    ] {
        event_loop.set_interest(id, interest).unwrap();
        assert_eq!(reported(&mut event_loop), expected);
    }
    let ours = event_loop.unwatch(id).unwrap();
    assert_sleeps(&mut event_loop);
    assert_eq!(cause(event_loop.set_interest(id, Interest::READ)), Error::Closed);
    event_loop.watch(ours, Interest::READ, Trigger::Level, record).unwrap();
    assert_eq!(reported(&mut event_loop), [Ready::READ; 3]);
}

#[test]
fn a_dead_descriptor_with_no_interest_does_not_spin() {
    let (mut event_loop, id, theirs) = watched(Trigger::Level);
    event_loop.set_interest(id, Interest::empty()).unwrap();
    drop(theirs);
    assert_sleeps(&mut event_loop);
    assert!(event_loop.state().len() <= 1);
}

#[test]
fn a_regular_file_or_a_second_watch_is_refused_and_handed_back() {
    let mut event_loop = unsliced_loop(Seen::new());
    let file = File::open(std::env::current_exe().unwrap()).unwrap();
    let refused = event_loop.watch(file, Interest::READ, Trigger::Level, record).unwrap_err();
    assert!(refused.to_string().contains("regular file"), "{refused}");
    assert!(refused.item.metadata().unwrap().is_file());

    let (ours, _theirs) = pair();
    let shared = Rc::new(ours);
    event_loop.watch(shared.clone(), Interest::WRITE, Trigger::Level, record).unwrap();
    let refused = event_loop.watch(shared, Interest::READ, Trigger::Level, record).unwrap_err();
    assert_eq!(refused.error.kind(), io::ErrorKind::AlreadyExists);
    assert_eq!(reported(&mut event_loop), [Ready::WRITE; 3]);
}

#[test]
fn an_id_from_another_loop_is_refused() {
    let ((mut first, id, _a), (mut second, _, _b)) =
        (watched(Trigger::Level), watched(Trigger::Level));
    assert_eq!(cause(second.unwatch(id)), Error::ForeignId);
    let timer = first.schedule(PATIENCE, |_, _| ());
    second.schedule(PATIENCE, |_, _| ());
    assert!(!second.cancel_timer(timer) && first.cancel_timer(timer));
}

#[test]
fn a_descriptor_that_takes_over_a_number_gets_none_of_the_old_events() {
    in_own_process(|| {
        #[derive(Default)]
        struct State {
            ids: Vec<WatchId<UnixStream>>,
            newcomers: Vec<UnixStream>,
        }
        let mut event_loop = unsliced_loop(State::default());
        let mut peers = Vec::new();
        for index in 0..2 {
            let (ours, mut theirs) = pair();
            theirs.write_all(b"x").unwrap();
            peers.push(theirs);
            let replace_other = move |_: &_, _, cx: &mut Context<State>, state: &mut State| {
                let number = cx.unwatch(state.ids[1 - index]).unwrap().as_raw_fd();
                let (newcomer, its_peer) = pair();
                assert_eq!(newcomer.as_raw_fd(), number);
                state.newcomers.push(its_peer);
                cx.watch(newcomer, Interest::READ, Trigger::Level, |_, _, _, _| {
                    panic!("stale event")
                })?;
                Ok(Next::Close)
            };
            let id = event_loop.watch(ours, Interest::READ, Trigger::Level, replace_other).unwrap();
            event_loop.state_mut().ids.push(id);
        }
        poll_turns(&mut event_loop, 3);
        assert_eq!(
            (event_loop.state().newcomers.len(), event_loop.loop_handle().snapshot().panics),
            (1, 0)
        );
    });
}

#[test]
fn a_closed_pipe_is_quiet_even_while_a_duplicate_lives() {
    let mut event_loop = unsliced_loop(Seen::new());
    let (reader, mut writer) = io::pipe().unwrap();
    let _duplicate = reader.try_clone().unwrap();
    event_loop.watch(reader, Interest::READ, Trigger::Level, |_, _, _, _| Ok(Next::Close)).unwrap();
    writer.write_all(b"x").unwrap();
    poll_turns(&mut event_loop, 1);
    drop(writer);
    assert_sleeps(&mut event_loop);
}

#[test]
fn closing_either_end_of_a_full_pipe_tells_the_other() {
    let full_pipe = || {
        let (reader, mut writer) = io::pipe().unwrap();
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        let filled: usize = std::iter::from_fn(|| writer.write(&[0; 4096]).ok()).sum();
        (reader, writer, filled)
    };
    let mut event_loop = unsliced_loop((0, None));
    let (reader, writer, filled) = full_pipe();
    let read = |mut reader: &io::PipeReader, _, _: &mut _, state: &mut (usize, _)| {
        let count = reader.read(&mut [0; 4096])?;
        state.0 += count.max(1);
        Ok(if count == 0 { Next::Close } else { Next::Keep })
    };
    event_loop.watch(reader, Interest::READ, Trigger::Level, read).unwrap();
    drop(writer);
    turn_until(&mut event_loop, |state| state.0 == filled + 1);

    // Its kernel wakes no writer for that.
    if cfg!(system = "netbsd") {
        return;
    }
    let (reader, writer, _) = full_pipe();
    let write = |mut writer: &io::PipeWriter, _, _: &mut _, state: &mut (_, Option<_>)| {
        state.1 = writer.write(b"x").err().map(|error| error.kind());
        Ok(Next::Keep)
    };
    event_loop.watch(writer, Interest::WRITE, Trigger::Level, write).unwrap();
    drop(reader);
    turn_until(&mut event_loop, |state| state.1 == Some(io::ErrorKind::BrokenPipe));
}

#[test]
#[cfg(target_os = "linux")]
fn a_terminals_last_output_is_not_cut_off() {
    in_own_process(|| {
        let terminal = nix::pty::openpty(None, None).unwrap();
        File::from(terminal.slave).write_all(&[b'a'; 3000]).unwrap();
        let mut event_loop = unsliced_loop((0, false));
        let read = |mut master: &File, _, _: &mut _, (total, ended): &mut (usize, bool)| {
            let count = master.read(&mut [0; 100]).unwrap_or(0);
            (*total, *ended) = (*total + count, count == 0);
            Ok(if *ended { Next::Close } else { Next::Keep })
        };
        event_loop
            .watch(File::from(terminal.master), Interest::READ, Trigger::Level, read)
            .unwrap();
        turn_until(&mut event_loop, |&(_, ended)| ended);
        assert_eq!(event_loop.state().0, 3000);
    });
}

#[test]
fn more_ready_descriptors_than_the_array_holds_are_all_served() {
    in_own_process(|| {
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, hard.min(4096), hard).unwrap();
        // Under a hard limit of 1,024 the array cannot overflow; the rest still holds.
        let count = (ReadyKeys::CAPACITY + 300).min(hard as usize - 64) / 2 * 2;
        let mut event_loop = unsliced_loop(vec![0; count]);
        let sockets = (0..count / 2).flat_map(|_| <[_; 2]>::from(pair()));
        let watch = |(index, socket)| {
            let tally = move |_: &_, _, _: &mut _, calls: &mut Vec<u32>| {
                calls[index] += 1;
                Ok(Next::Keep)
            };
            event_loop.watch(socket, Interest::READ, Trigger::Level, tally).unwrap()
        };
        for id in sockets.enumerate().map(watch).collect::<Vec<_>>() {
            event_loop.set_interest(id, Interest::WRITE).unwrap();
        }
        poll_turns(&mut event_loop, 4);
        assert!(event_loop.state().iter().all(|&calls| calls >= 2));
    });
}

#[test]
fn a_failing_or_panicking_handler_closes_only_its_descriptor() {
    let (mut event_loop, _, _theirs) = watched(Trigger::Level);
    let failures: [fn() -> io::Result<Next>; 2] =
        [|| Err(io::Error::other("no")), || panic!("boom")];
    for fail in failures {
        let (ours, mut theirs) = pair();
        event_loop.watch(ours, Interest::WRITE, Trigger::Level, move |_, _, _, _| fail()).unwrap();
        assert_eq!(reported(&mut event_loop), [Ready::READ; 3]);
        assert_eq!(theirs.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn an_outer_poller_notices_descriptors_tasks_and_timers() {
    let drive_until = |event_loop: &mut EventLoop<Vec<&str>>, expected: &str| {
        while !event_loop.state().contains(&expected) {
            let timeout = event_loop.prepare_wait();
            let limit = PollTimeout::try_from(timeout.map_or(PATIENCE, |timeout| timeout + ms(1)));
            let mut fds = [PollFd::new(event_loop.fd().unwrap(), PollFlags::POLLIN)];
            assert!(poll(&mut fds, limit.unwrap()).unwrap() > 0 || timeout.is_some(), "{expected}");
            poll_turns(event_loop, 1);
        }
    };
    let (mut event_loop, (ours, mut theirs)) = (unsliced_loop(Vec::new()), pair());
    let on_ready = |_: &_, _, _: &mut _, log: &mut Vec<&str>| {
        log.push("descriptor");
        Ok(Next::Close)
    };
    let id = event_loop.watch(ours, Interest::empty(), Trigger::Level, on_ready).unwrap();
    event_loop.set_interest(id, Interest::READ).unwrap();
    theirs.write_all(b"x").unwrap();
    drive_until(&mut event_loop, "descriptor");
    event_loop.schedule(ms(5), |_, log| log.push("timer"));
    drive_until(&mut event_loop, "timer");
    let handle = event_loop.loop_handle().clone();
    assert_eq!(event_loop.prepare_wait(), None);
    std::thread::spawn(move || handle.execute(|_, log| log.push("task")).unwrap()).join().unwrap();
    let mut fds = [PollFd::new(event_loop.fd().unwrap(), PollFlags::POLLIN)];
    assert_eq!(poll(&mut fds, PollTimeout::try_from(PATIENCE).unwrap()), Ok(1));
    drive_until(&mut event_loop, "task");
}

#[test]
fn every_descriptor_is_close_on_exec_and_none_outlives_its_group() {
    in_own_process(|| {
        let (fds, threads) = (open_fds(), thread_count());
        let mut handles = Vec::new();
        for _ in 0..30 {
            let group = group_of(3);
            group.shutdown_on_signals(PATIENCE).unwrap();
            let client = connect(serve_echo(netloop::Server::new(&group)));
            assert_echoes(&client, b"hello");
            resolve(group.submit(|cx, _| cx.offload(|| (), |_, _, _| ()))).unwrap().unwrap();
            for fd in open_fds().into_iter().filter(|fd| !fds.contains(fd)) {
                // SAFETY: the group, which owns it, is idle and outlives this.
                let fd = unsafe { BorrowedFd::borrow_raw(fd) };
                assert_eq!(fcntl(fd, FcntlArg::F_GETFD), Ok(FdFlag::FD_CLOEXEC.bits()));
                let is_socket =
                    nix::sys::stat::fstat(fd).unwrap().st_mode & libc::S_IFMT == libc::S_IFSOCK;
                let blocks = fcntl(fd, FcntlArg::F_GETFL).unwrap() & libc::O_NONBLOCK == 0;
                assert!(!(is_socket && blocks) || fd.as_raw_fd() == client.as_fd().as_raw_fd());
            }
            handles.push(group.handle().clone());
        }
        assert_eq!(open_fds(), fds);
        wait_until("the threads are gone", || thread_count() == threads);
    });
}
