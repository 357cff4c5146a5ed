//! Attempts to break the API from safe code. They are worth running under valgrind too.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{mem, panic};

use netloop::codec::Raw;
use netloop::{
    Bytes, Channel, Context, Error, EventLoop, Handler, Interest, Next, TestLoop, Trigger,
};

use crate::common::*;

const NEVER: Duration = Duration::from_secs(86_400);

#[derive(Clone, Default)]
struct Drops(Arc<AtomicUsize>);

impl Drops {
    fn count(&self) -> usize {
        self.0.load(SeqCst)
    }

    fn token(&self) -> Token {
        Token(self.clone())
    }

    fn bomb(&self) -> Bomb {
        Bomb(self.token())
    }
}

struct Token(Drops);

impl Drop for Token {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, SeqCst);
    }
}

/// Panics when it is dropped.
struct Bomb(#[expect(dead_code, reason = "it counts the drop")] Token);

impl Drop for Bomb {
    fn drop(&mut self) {
        // Without the panic hook, whose output would bury that of a real failure.
        panic::resume_unwind(Box::new("a destructor's panic"));
    }
}

impl AsRef<[u8]> for Bomb {
    fn as_ref(&self) -> &[u8] {
        &[7; 100_000]
    }
}

impl std::borrow::Borrow<[u8]> for Bomb {
    fn borrow(&self) -> &[u8] {
        b"bomb"
    }
}

impl Handler for Bomb {
    type Codec = Raw;

    fn on_read(&mut self, _: &mut Channel, _: &mut (), _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

/// Sends closures that hold `value` down every path: run, cancelled, dropped with the loop, refused.
fn carry<T: Copy + PartialEq + Send + 'static>(value: T) {
    let (drops, runs) = (Drops::default(), Drops::default());
    let task = || {
        let (token, runs) = (drops.token(), runs.clone());
        move |_: &mut Context, _: &mut ()| {
            let held = std::hint::black_box(&value);
            assert!(std::ptr::from_ref(held).is_aligned() && *held == value);
            drop((token, runs.token()));
        }
    };
    let mut event_loop = EventLoop::new(()).unwrap();
    let handle = event_loop.loop_handle().clone();
    handle.execute(task()).unwrap();
    handle.execute_tail(task()).unwrap();
    drop(handle.submit(task()));
    event_loop.execute(task()).unwrap();
    event_loop.schedule(Duration::ZERO, task());
    wait_until("they have run", || event_loop.turn(Some(ms(1))).is_ok() && runs.count() == 5);
    let cancelled = event_loop.schedule(NEVER, task());
    assert!(event_loop.cancel_timer(cancelled));
    event_loop.schedule(NEVER, task());
    drop(event_loop);
    drop(handle.execute(task()).unwrap_err());
    assert_eq!((runs.count(), drops.count(), handle.snapshot().panics), (5, 8, 0));
}

#[test]
fn closures_of_any_size_and_alignment_run_and_drop_once() {
    macro_rules! aligned {
        ($($bytes:literal)*) => {$({
            #[derive(Clone, Copy, PartialEq)]
            #[repr(align($bytes))]
            struct Aligned<T>(T);
            carry(Aligned(()));
            carry(Aligned(0xA5u8));
        })*};
    }
    aligned!(1 8 16 32 64 4096);
    // With the two counters, these straddle the room for a closure that is stored in place.
    carry([0xA5u8; 23]);
    carry([0xA5u8; 24]);
    carry([0xA5u8; 25]);
    carry([u64::MAX; 1024]);
}

#[test]
fn a_zero_sized_closure_is_still_dropped() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    #[repr(align(64))]
    struct Nothing;
    impl Drop for Nothing {
        fn drop(&mut self) {
            assert!(std::ptr::from_mut(self).is_aligned());
            DROPS.fetch_add(1, SeqCst);
        }
    }
    let task = |nothing: Nothing| move |_: &mut Context, _: &mut ()| drop(nothing);
    assert_eq!(size_of_val(&task(Nothing)), 0);
    let group = group_of(1);
    group.execute(task(Nothing)).unwrap();
    resolve(group.shutdown_now()).unwrap();
    drop(group.execute(task(Nothing)).unwrap_err());
    assert_eq!(DROPS.load(SeqCst), 3);
}

type Hide = fn(&mut Context, Bomb);

/// Each way of leaving a value with a loop, by name.
const HIDING_PLACES: [(&str, Hide); 14] = [
    ("a task", |cx, bomb| cx.execute(move |_, _| drop(bomb)).unwrap()),
    ("a task's result", |cx, bomb| drop(cx.loop_handle().submit(move |_, _| bomb))),
    ("a cancelled task", |cx, bomb| _ = cx.loop_handle().submit(move |_, _| drop(bomb)).cancel()),
    ("a panic's payload", |cx, bomb| {
        cx.execute(move |_, _| panic::resume_unwind(Box::new(bomb))).unwrap()
    }),
    ("a pending timer", |cx, bomb| _ = cx.schedule(NEVER, move |_, _| drop(bomb))),
    ("a timer from a handle", |cx, bomb| {
        drop(cx.loop_handle().schedule(NEVER, move |_, _| drop(bomb)))
    }),
    ("a periodic timer", |cx, bomb| {
        let tick = move |cx: &mut Context, _: &mut ()| {
            let _held = &bomb;
            cx.current_timer().into_iter().for_each(|timer| _ = cx.cancel_timer(timer));
        };
        cx.schedule_fixed_rate(ms(1), tick).unwrap();
    }),
    ("an offloaded job's result", |cx, bomb| _ = cx.offload(move || bomb, |_, _, _| ())),
    ("a descriptor's handler", |cx, bomb| {
        let handler = move |_: &_, _, _: &mut Context, _: &mut ()| {
            let _held = &bomb;
            Ok(Next::Keep)
        };
        cx.watch(UnixStream::pair().unwrap().0, Interest::empty(), Trigger::Edge, handler).unwrap();
    }),
    ("a channel's handler", |cx, bomb| _ = cx.register(UnixStream::pair().unwrap().0, Raw, bomb)),
    ("a user event", |cx, bomb| with_channel(cx, |ch| ch.notify(bomb))),
    ("an event for an aborted channel", |cx, bomb| {
        with_channel(cx, |ch| {
            ch.notify(bomb);
            ch.abort();
        });
    }),
    ("a write through a handle", |cx, bomb| {
        with_channel(cx, |ch| ch.channel_handle().write(bomb).unwrap())
    }),
    ("a shared buffer", |cx, bomb| {
        let put = |output: &mut netloop::Output<'_>| {
            output.put(b"queued first");
            output.put_shared(Bytes::from_owner(bomb));
            Ok(())
        };
        with_channel(cx, |ch| _ = ch.write_with(put));
    }),
];

fn with_channel(cx: &mut Context, use_it: impl FnOnce(&mut Channel)) {
    let id = cx.register(UnixStream::pair().unwrap().0, Raw, Echo).unwrap();
    use_it(&mut cx.channel(id).unwrap());
}

#[test]
fn a_panicking_destructor_runs_once_and_the_loop_lives() {
    for (place, hide) in HIDING_PLACES {
        let (group, drops) = (group_of(1), Drops::default());
        let client = connect(serve_echo(netloop::Server::new(&group)));
        // Two, because a second panic during the first one's unwinding would abort the process.
        let bombs = [drops.bomb(), drops.bomb()];
        let hidden = group.submit(move |cx, _| bombs.into_iter().for_each(|bomb| hide(cx, bomb)));
        resolve(hidden).expect(place);
        assert_echoes(&client, place.as_bytes());
        resolve(group.shutdown_now()).expect(place);
        group.join().expect(place);
        wait_until(place, || drops.count() >= 2);
        assert_eq!(drops.count(), 2, "{place}");
    }
}

#[test]
fn dropping_a_loop_survives_panicking_destructors() {
    for (place, hide) in HIDING_PLACES {
        let (mut event_loop, drops) = (EventLoop::new(()).unwrap(), Drops::default());
        (0..2).for_each(|_| hide(&mut event_loop, drops.bomb()));
        drop(event_loop);
        wait_until(place, || drops.count() >= 2);
        assert_eq!(drops.count(), 2, "{place}");
    }
}

#[test]
fn handles_that_outlive_their_loop_refuse_work() {
    let group = group_of(1);
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let channel = resolve(group.register(ours, || (Raw, Echo))).unwrap();
    let listener =
        resolve(netloop::Server::new(&group).bind("127.0.0.1:0", |_| (Raw, Echo))).unwrap();
    let (handle, timer) = (group[0].clone(), group.schedule(NEVER, |_, _| ()));
    resolve(group.shutdown_now()).unwrap();
    group.join().unwrap();

    let is_shut_down = |error: io::Error| matches!(Error::of(&error), Some(Error::ShutDown));
    assert!(is_shut_down(handle.execute(|_, _| ()).unwrap_err().into()));
    assert!(is_shut_down(resolve(handle.rebuild_selector()).unwrap_err()));
    assert!(!timer.reset(ms(1)) && resolve(timer.into_promise()).is_err());
    assert!(channel.write(&b"late"[..]).is_err() && channel.notify(()).is_err());
    assert!(channel.location().is_none() && resolve(channel.writable()).is_err());
    channel.abort();
    resolve(channel.closed()).unwrap();
    listener.resume();
    assert!(listener.detach().is_err());
    resolve(listener.close()).unwrap();
    assert_eq!(theirs.read(&mut [0]).unwrap(), 0);
}

#[test]
fn an_id_from_a_dead_loop_reaches_nothing_on_a_new_one() {
    let populate = |test: &mut TestLoop| {
        (test.open(Raw, Echo), test.with(|cx, _| cx.schedule(NEVER, |_, _| ())))
    };
    let (channel, timer) = populate(&mut TestLoop::new(()));
    let mut test = TestLoop::new(());
    populate(&mut test);
    test.with(|cx, _| assert!(cx.channel(channel).is_err() && !cx.cancel_timer(timer)));
}

#[test]
fn leaking_what_a_loop_lends_does_it_no_harm() {
    let group = group_of(1);
    let (ours, theirs) = UnixStream::pair().unwrap();
    theirs.set_read_timeout(Some(PATIENCE)).unwrap();
    let leak = group.submit(|cx, _| {
        let id = cx.register(ours, Raw, Echo).unwrap();
        let mut lent = mem::ManuallyDrop::new(cx.channel(id).unwrap());
        mem::forget((
            lent.channel_handle().closed(),
            lent.channel_handle().writable(),
            lent.channel_handle(),
        ));
        mem::forget((cx.loop_handle().schedule(NEVER, |_, _| ()), cx.loop_handle().termination()));
    });
    resolve(leak).unwrap();
    assert_echoes(&theirs, b"unharmed");
    assert_eq!(resolve(group.shutdown_now()).unwrap().timers_cancelled, 1);
    group.join().unwrap();
}

#[test]
fn a_leaked_loop_leaves_its_thread_fit_for_another() {
    let mut leaked = mem::ManuallyDrop::new(EventLoop::new(()).unwrap());
    leaked.turn(Some(Duration::ZERO)).unwrap();
    let mut event_loop = EventLoop::new(0).unwrap();
    leaked.loop_handle().execute(|_, _| unreachable!("nobody runs this loop")).unwrap();
    event_loop.loop_handle().execute(|_, count| *count += 1).unwrap();
    drop(event_loop.loop_handle().shutdown_now());
    event_loop.run().unwrap();
    assert_eq!(*event_loop.state(), 1);
}
