//! The rows for futures.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

use netloop::{EventLoop, task};
use tokio::task::LocalSet;

use crate::Result;
use crate::client::{Framing, Load, cpu_nanos, load};
use crate::harness::Case;
use crate::local::{self, BATCH, pinned};
use crate::measure::nanos_each;
use crate::servers::tokio::runtime;
use crate::servers::{self, futures};

fn netloop_spawns() -> Result {
    let mut event_loop = pinned(EventLoop::new(()))?;
    let count: &Cell<usize> = Box::leak(Box::default());
    nanos_each(BATCH, || {
        let all = async move {
            for _ in 1..BATCH {
                task::spawn(async move { count.set(count.get() + 1) });
            }
            task::spawn(async move { count.take() + 1 }).await
        };
        assert_eq!(event_loop.block_on(all)??, BATCH);
        Ok(())
    })
}

/// Whose turn it is, and the waker of the other.
#[derive(Default)]
struct Table(Cell<usize>, Cell<Option<Waker>>);

/// One of two futures that wake each other.
async fn player(table: &Table, side: usize) {
    for _ in 0..BATCH / 2 {
        poll_fn(|task| {
            if table.0.get() == side {
                return Poll::Ready(());
            }
            table.1.set(Some(task.waker().clone()));
            Poll::Pending
        })
        .await;
        table.0.set(1 - side);
        table.1.take().into_iter().for_each(Waker::wake);
    }
}

fn netloop_wakes() -> Result {
    let (mut event_loop, table): (_, &Table) =
        (pinned(EventLoop::new(()))?, Box::leak(Box::default()));
    nanos_each(BATCH, || {
        event_loop.spawn(player(table, 0));
        Ok(event_loop.block_on(player(table, 1))?)
    })
}

fn tokio_wakes() -> Result {
    let (runtime, set, table): (_, _, &Table) =
        (pinned(runtime())?, LocalSet::new(), Box::leak(Box::default()));
    nanos_each(BATCH, || {
        set.spawn_local(player(table, 0));
        Ok(set.block_on(&runtime, set.spawn_local(player(table, 1)))?)
    })
}

/// Times out a future that is pending once, so that the timer is set and cancelled.
macro_rules! timeouts {
    ($timeout:path) => {
        async {
            for _ in 0..BATCH {
                let mut is_ready = false;
                let once = poll_fn(|task| {
                    task.waker().wake_by_ref();
                    if std::mem::replace(&mut is_ready, true) {
                        Poll::Ready(())
                    } else {
                        Poll::Pending
                    }
                });
                $timeout(Duration::from_secs(30), once).await?;
            }
            Ok(())
        }
    };
}

fn netloop_timeouts() -> Result {
    let mut event_loop = pinned(EventLoop::new(()))?;
    nanos_each(BATCH, || event_loop.block_on(timeouts!(task::timeout))?)
}

fn tokio_timeouts() -> Result {
    let (runtime, set) = (pinned(runtime())?, LocalSet::new());
    nanos_each(BATCH, || {
        set.block_on(&runtime, set.spawn_local(timeouts!(tokio::time::timeout)))?
    })
}

pub fn add(cases: &mut Vec<Case>) {
    let echo = |case: Case, bytes, target| {
        case.server("netloop", futures::echo)
            .server("tokio", move || servers::tokio::echo(bytes))
            .against(&["tokio"], target)
    };
    let saturated = |name, load: Load| {
        Case::new("async-echo", name, "CPU ns/message").client(move |s| load.saturate(s, cpu_nanos))
    };
    cases.extend([
        Case::new("async-spawn", "spawn and finish", "ns/future")
            .run("netloop", netloop_spawns)
            .run("tokio", local::tokio_tasks)
            .against(&["tokio"], 4.0),
        Case::new("async-spawn", "wake", "ns/wake")
            .run("netloop", netloop_wakes)
            .run("tokio", tokio_wakes)
            .against(&["tokio"], None),
        Case::new("async-spawn", "timeout", "ns")
            .run("netloop", netloop_timeouts)
            .run("tokio", tokio_timeouts)
            .against(&["tokio"], None),
        echo(
            Case::new("async-echo", "round trips", "µs/round trip")
                .client(|s| load(1, 64).saturate(s, |cost| cost.elapsed)),
            64,
            2.0,
        ),
        echo(saturated("100 x 64 B", load(100, 64)), 64, 1.0),
        echo(saturated("100 x 16 KiB", load(100, 16 << 10)), 16 << 10, 1.0),
        echo(saturated("5000 x 1 KiB", load(5000, 1 << 10)), 1 << 10, 1.0),
        echo(
            Case::new("async-echo", "10000 idle", "B/connection")
                .client(|s| load(10_000, 64).memory(s)),
            64,
            4.0,
        )
        .server("tuned tokio", servers::tokio::lean_echo)
        .against(&["tuned tokio"], None),
        saturated(
            "16 lines at once",
            Load { frames: 16, framing: Framing::Lines, ..load(100, 64) },
        )
        .server("netloop", || futures::lines(Duration::ZERO))
        .server("tokio-util", || servers::busy::tokio_lines(Duration::ZERO))
        .against(&["tokio-util"], None),
    ]);
    for (name, peers, burst) in [("futures, bursts of 32", 8, 32), ("futures, 64 peers", 64, 1)] {
        let case = Case::new("udp", name, "CPU ns/datagram")
            .client(move |s| crate::client::datagrams(s, peers, burst));
        cases.push(
            case.server("netloop", futures::netloop_udp)
                .server("tokio", futures::tokio_udp)
                .against(&["tokio"], None),
        );
    }
    #[cfg(feature = "hyper")]
    {
        use crate::client::http::{self, Version};
        let case = |name| Case::new("hyper", name, "CPU ns/request");
        for (case, version) in [
            (case("HTTP/1.1, 100").client(|s| http::http1(s, 100)), Version::One),
            (case("HTTP/2, 8 x 32").client(|s| http::http2(s, 8, 32)), Version::Two),
        ] {
            let case = case.server("netloop", move || futures::web::netloop(version));
            cases.push(
                case.server("tokio", move || futures::web::tokio(version)).against(&["tokio"], 1.0),
            );
        }
    }
}
