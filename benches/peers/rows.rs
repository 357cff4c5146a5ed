//! The table: each row's cases, contenders and targets.

use std::time::Duration;

use ::netloop::Trigger::{Edge, Level};

use crate::client::{self, Framing, Load, Route, cpu_nanos, load};
use crate::harness::Case;
use crate::local::Timing::{Late, Spent};
use crate::local::{self, Churn};
use crate::remote::{self, Calloop, Netloop, Tokio, TunedMio};
use crate::servers::mio::Style::{Plain, Tuned};
use crate::servers::{FILE_BYTES, floor, mio, netloop, receivers, shards, tokio};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Adds the four loops that take tasks from other threads, each to run the generic `$work`.
macro_rules! on_every_loop {
    ($case:expr, $target:expr, $work:ident $(<$words:literal>)? ($($arg:expr),*)) => {
        $case
            .run("netloop", move || remote::$work::<Netloop $(, $words)?>($($arg),*))
            .run("tuned mio", move || remote::$work::<TunedMio $(, $words)?>($($arg),*))
            .run("tokio", move || remote::$work::<Tokio $(, $words)?>($($arg),*))
            .run("calloop", move || remote::$work::<Calloop $(, $words)?>($($arg),*))
            .against(&["tuned mio", "tokio", "calloop"], $target)
    };
}

/// The same, beside a peer that never sleeps.
macro_rules! beside_spinning {
    ($case:expr, $target:expr, $work:ident ($($arg:expr),*)) => {
        $case
            .run("netloop", || remote::$work::<Netloop>($($arg),*))
            .run("spinning mio", || remote::$work::<TunedMio<true>>($($arg),*))
            .one_by_one()
            .against(&["spinning mio"], $target)
    };
}

/// Returns the core cases and the extra ones.
pub fn all() -> [Vec<Case>; 2] {
    let (mut core, mut extra) = (Vec::new(), Vec::new());
    echoes(&mut core);
    tasks_and_timers(&mut core);
    crate::fairness::add(&mut core, &mut extra);
    footprint(&mut core);
    services(&mut core);
    sharded(&mut core);
    transfers(&mut core);
    #[cfg(feature = "async")]
    crate::futures::add(&mut core);
    extra_threads(&mut extra);
    codecs(&mut extra);
    extra_streams(&mut extra);
    loop_counts(&mut extra);
    rates(&mut extra);
    #[cfg(feature = "rustls")]
    tls(&mut extra);
    [core, extra]
}

fn size(bytes: usize) -> String {
    match bytes {
        MIB.. => format!("{} MiB", bytes / MIB),
        KIB.. => format!("{} KiB", bytes / KIB),
        _ => format!("{bytes} B"),
    }
}

fn cpu_per_message(row: &'static str, name: impl Into<String>, load: Load) -> Case {
    Case::new(row, name, "CPU ns/message").client(move |s| load.saturate(s, cpu_nanos))
}

fn cpu_per_gib(row: &'static str, name: &str, load: Load) -> Case {
    let per_gib = (KIB * MIB) as f64 / load.bytes as f64 / 1e3;
    Case::new(row, name, "CPU ms/GiB").client(move |s| load.saturate(s, |c| c.server_cpu * per_gib))
}

fn with_mio(case: Case) -> Case {
    case.server("mio", || mio::echo(Plain, false)).server("tuned mio", || mio::echo(Tuned, false))
}

fn with_echoes(case: Case, bytes: usize) -> Case {
    with_mio(case.server("netloop", netloop::echo)).server("tokio", move || tokio::echo(bytes))
}

fn echoes(cases: &mut Vec<Case>) {
    let ping_pong = |name| {
        Case::new("ping-pong", name, "µs/round trip")
            .client(|s| load(1, 64).saturate(s, |cost| cost.elapsed))
    };
    cases.extend([
        with_echoes(ping_pong("64 B"), 64).against(&["tuned mio"], 2.0),
        ping_pong("64 B, floor")
            .server("netloop", netloop::echo)
            .server("spinning epoll", || floor::echo(Edge, true))
            .one_by_one()
            .against(&["spinning epoll"], None),
    ]);

    for connections in [100, 5000] {
        for bytes in [64, KIB, 16 * KIB] {
            let name = format!("{connections} x {}", size(bytes));
            cases.push(
                with_echoes(cpu_per_message("echo", name, load(connections, bytes)), bytes)
                    .server("epoll", || floor::echo(Level, false))
                    .server("edge epoll", || floor::echo(Edge, false))
                    .against(&["epoll", "edge epoll"], 0.98)
                    .against(&["mio", "tokio"], 1.0)
                    .against(&["tuned mio"], None),
            );
        }
    }
}

fn tasks_and_timers(cases: &mut Vec<Case>) {
    let tasks = |name| Case::new("tasks", name, "ns/task");
    let sized = |name| Case::new("task-sizes", name, "ns/task");
    let hand_off = |name| Case::new("hand-off", name, "µs");
    cases.extend([
        Case::new("dispatch", "1000 ready", "ns/event")
            .run("netloop", local::netloop_dispatch)
            .run("mio", local::mio_dispatch)
            .against(&["mio"], 1.0),
        on_every_loop!(tasks("1 producer, 32 B"), 8.0, tasks<4>(1)),
        on_every_loop!(tasks("3 producers, 32 B"), None, tasks<4>(3)),
        on_every_loop!(sized("48 B"), 8.0, tasks<6>(1)),
        on_every_loop!(sized("104 B"), 3.0, tasks<13>(1)),
        on_every_loop!(sized("200 B"), 3.0, tasks<25>(1)),
        on_every_loop!(sized("1 KiB"), None, tasks<128>(1)),
        on_every_loop!(hand_off("every 5 us"), None, hand_off()),
        beside_spinning!(hand_off("every 5 us, floor"), 0.95, hand_off()),
        Case::new("local-tasks", "1000 at once", "ns/task")
            .run("netloop", local::netloop_tasks)
            .run("tokio", local::tokio_tasks)
            .against(&["tokio"], 20.0),
        Case::new("timer-lateness", "200 us", "µs late")
            .run("netloop", || local::netloop_lateness(Late))
            .run("tokio", || local::tokio_lateness(Late))
            .run("calloop", || local::calloop_lateness(Late))
            .against(&["tokio"], 200.0)
            .against(&["calloop"], 1.0),
        Case::new("timer-lateness", "what that costs", "CPU µs/timer")
            .run("netloop", || local::netloop_lateness(Spent))
            .run("calloop", || local::calloop_lateness(Spent))
            .against(&["calloop"], None),
    ]);
    let timeout = Duration::from_secs(30);
    for (name, churn, target) in
        [("set, cancel", Churn::Replace, 2.0), ("reset", Churn::Reset, 1.0)]
    {
        for pending in [1000, 1_000_000] {
            let case = timer_churn(format!("{name} among {pending}"), pending, timeout, churn);
            cases.push(case.against(&["tokio"], target));
        }
    }
    // Those that are too near or too far for netloop's wheel.
    let (near, far) = (Duration::from_millis(200), Duration::from_secs(3600));
    for (name, pending, shortest) in [("200 ms", 1000, near), ("hours", 1_000_000, far)] {
        let name = format!("{name}, among {pending}");
        cases.push(timer_churn(name, pending, shortest, Churn::Replace).against(&["tokio"], None));
    }
}

fn timer_churn(name: String, pending: usize, shortest: Duration, churn: Churn) -> Case {
    Case::new("timer-churn", name, "ns")
        .run("netloop", move || local::netloop_churn(pending, shortest, churn))
        .run("tokio", move || local::tokio_churn(pending, shortest, churn))
}

fn footprint(cases: &mut Vec<Case>) {
    cases.push(
        Case::new("memory", "10000 idle", "B/connection")
            .client(|s| load(10_000, 64).memory(s))
            .server("netloop", netloop::echo)
            .server("tokio", || tokio::echo(64))
            .server("tuned tokio", tokio::lean_echo)
            .against(&["tokio"], 16.0)
            .against(&["tuned tokio"], None),
    );

    let light = |case: Case, target| {
        with_mio(case.server("netloop", netloop::echo)).against(&["mio"], target)
    };
    for (peers, rate, target) in [
        (10, 1000, Some(0.9)),
        (1, 10_000, Some(0.9)),
        (1, 25_000, Some(0.9)),
        (100, 80_000, Some(0.9)),
        // Few enough and fast enough for the loop to spin.
        (4, 80_000, None),
    ] {
        let case =
            Case::new("cpu-light", format!("{rate} a second from {peers}"), "CPU µs/request");
        cases.push(light(case.client(move |s| load(peers, 64).pace(s, rate)), target));
    }
    let median = |s: &_| load(4, 64).latency(s, 80_000);
    cases.push(light(
        Case::new("cpu-light", "80000 from 4, latency", "µs, median").client(median),
        None,
    ));
    let idle = Case::new("cpu-light", "idle", "CPU µs/s").client(|s| load(10, 64).rest(s));
    cases.push(light(idle, Some(0.9)));

    for connections in [4, 100] {
        let shared = Load { shares_cores: true, ..load(connections, 64) };
        cases.push(
            Case::new("oversubscribed", format!("{connections} x 64 B"), "µs/message")
                .client(move |s| shared.saturate(s, |cost| cost.elapsed))
                .server("netloop", || netloop::four_loops(true))
                .server("no spinning", || netloop::four_loops(false))
                .against(&["no spinning"], 0.95),
        );
    }
}

fn pipelined(bytes: usize, framing: Framing) -> Load {
    Load { frames: 16, framing, ..load(100, bytes) }
}

fn services(cases: &mut Vec<Case>) {
    let accept = |name| {
        Case::new("accept", name, "CPU µs/connection")
            .client(|s| load(32, 64).reconnect(s))
            .against(&["mio"], 1.0)
    };
    let frames = |name, load| {
        cpu_per_message("pipelined", name, load)
            .server("netloop", netloop::length_frames)
            .server("mio", || mio::echo(Plain, true))
            .server("tuned mio", || mio::echo(Tuned, true))
    };
    cases.extend([
        with_mio(accept("per loop").server("netloop", netloop::per_loop)),
        accept("through a boss")
            .server("netloop", netloop::boss)
            .server("mio", || mio::boss(Plain))
            .server("tuned mio", || mio::boss(Tuned)),
        frames("16 x 64 B", pipelined(64, Framing::Length))
            .against(&["mio"], 10.0)
            .against(&["tuned mio"], 1.0),
        frames("4 x 10 KiB", Load { frames: 4, ..pipelined(10 * KIB, Framing::Length) })
            .against(&["mio"], None)
            .against(&["tuned mio"], None),
        Case::new("fan-out", "10 to 1000", "CPU ns/delivery")
            .client(|s| load(1000, 64).fan_out(s, 10))
            .server("netloop", netloop::fan_out)
            .server("tokio", || tokio::fan_out(false))
            .server("tuned tokio", || tokio::fan_out(true))
            .against(&["tokio"], 3.0)
            .against(&["tuned tokio"], None),
    ]);
}

fn sharded(cases: &mut Vec<Case>) {
    for (connections, frames, shares_cores, target) in [
        (100, 16, false, Some(2.0)),
        (100, 16, true, Some(2.0)),
        (4, 512, true, None),
        (100, 1, true, None),
    ] {
        let name = format!(
            "{connections} x {frames}, {}",
            if shares_cores { "two cores" } else { "one core" }
        );
        cases.push(
            cpu_per_message(
                "shards",
                name,
                Load { frames, shares_cores, ..load(connections, shards::REQUEST_BYTES) },
            )
            .server("netloop", shards::netloop)
            .server("tokio", shards::tokio)
            .server("no shard", || floor::echo(Edge, false))
            .against(&["tokio"], target),
        );
    }
}

fn transfers(cases: &mut Vec<Case>) {
    for (name, peers, burst, target) in [
        ("bursts of 32, 1 peer", 1, 32, Some(4.0)),
        ("bursts of 32, 8 peers", 8, 32, Some(4.0)),
        ("64 peers", 64, 1, None),
    ] {
        cases.push(
            Case::new("udp", name, "CPU ns/datagram")
                .client(move |s| client::datagrams(s, peers, burst))
                .server("netloop", netloop::udp)
                .server("mio", mio::udp)
                .against(&["mio"], target),
        );
    }
    for (name, bursts) in [("4 bursts at once", 4), ("each burst answered", 1)] {
        cases.push(
            Case::new("udp-receive", name, "CPU ns/datagram")
                .client(move |s| client::segmented_bursts(s, bursts))
                .server("netloop", receivers::netloop)
                .server("mio", receivers::mio)
                .server("blocking recv", || receivers::bare(false))
                .server("bare epoll", || receivers::bare(true))
                .against(&["mio"], 4.0)
                .against(&["bare epoll"], None),
        );
    }
    cases.extend([
        cpu_per_gib(
            "file",
            "16 MiB, cached",
            Load { route: Route::Download, ..load(1, FILE_BYTES) },
        )
        .server("netloop", netloop::file)
        .server("mio", mio::file)
        .server("sendfile", floor::file)
        .against(&["sendfile"], 0.98)
        .against(&["mio"], None),
        cpu_per_gib("relay", "one way", Load { route: Route::Relay, ..load(1, 4 * MIB) })
            .server("netloop", netloop::relay)
            .server("tokio", tokio::relay)
            .server("splice", floor::relay)
            .against(&["splice"], 0.95)
            .against(&["tokio"], None),
    ]);
}

type Measure = fn() -> crate::Result;

fn extra_threads(cases: &mut Vec<Case>) {
    let pair = |row, name: &str, unit, ours: Measure, theirs: Measure| {
        Case::new(row, name, unit)
            .run("netloop", ours)
            .run("tokio", theirs)
            .against(&["tokio"], 1.0)
    };
    const REPLY_BYTES: usize = 256 * KIB;
    let download = Load { route: Route::Download, ..load(1, REPLY_BYTES) };
    cases.extend([
        on_every_loop!(Case::new("submit", "and wait", "µs"), 1.0, submit()),
        beside_spinning!(Case::new("submit", "and wait, floor", "µs"), None, submit()),
        on_every_loop!(Case::new("loop-to-loop", "to and fro", "ns/hop"), 1.0, loop_to_loop()),
        pair(
            "promise",
            "make, resolve, take",
            "ns",
            local::netloop_promises,
            local::tokio_promises,
        ),
        pair("remote-timers", "set, cancel", "ns", remote::netloop_timers, remote::tokio_timers),
        pair(
            "offload",
            "1 at once",
            "ns/job",
            || local::netloop_offload(1),
            || local::tokio_offload(1),
        ),
        pair(
            "offload",
            "256 at once",
            "ns/job",
            || local::netloop_offload(256),
            || local::tokio_offload(256),
        ),
        pair("group", "start and stop 4", "µs", local::netloop_group, local::tokio_group)
            .run("four tokios", local::tokio_runtimes)
            .against(&["four tokios"], None),
        pair("connect", "32 at once", "ns", local::netloop_connects, local::tokio_connects),
        Case::new("handle-writes", "64 B", "ns/write")
            .client(move |s| {
                // The loop and the writing thread get a core each, as far as the client lets them.
                let shared = Load { shares_cores: true, ..download };
                shared.saturate(s, |cost| cost.elapsed * 1e3 / (REPLY_BYTES / 64) as f64)
            })
            .server("netloop", || netloop::handle_writes(REPLY_BYTES))
            .server("tokio", || tokio::handle_writes(REPLY_BYTES))
            .against(&["tokio"], 1.0),
    ]);
}

fn codecs(cases: &mut Vec<Case>) {
    type Serve = fn(usize) -> crate::Result;
    let codecs: [(_, _, Serve, Serve); 5] = [
        ("varint", Framing::Varint, |_| netloop::varint_frames(), |_| tokio::varint_frames()),
        ("length", Framing::Length, |_| netloop::length_frames(), |_| tokio::length_frames()),
        ("lines", Framing::Lines, |_| netloop::lines(), |_| tokio::lines()),
        ("delimiter", Framing::Lines, |_| netloop::delimited(), |_| tokio::delimited()),
        ("fixed", Framing::Raw, netloop::fixed_length, tokio::fixed_length),
    ];
    for (name, framing, ours, theirs) in codecs {
        let (small, large) = (pipelined(16, framing), Load { framing, ..load(1, MIB + 1001) });
        // Only a codec that searches could be slowed by a frame's coming in pieces.
        let in_pieces = (framing == Framing::Lines).then_some(Load { piece: 1400, ..large });
        for load in [Load { frames: 256, ..small }, large].into_iter().chain(in_pieces) {
            let how = if load.piece < load.bytes { ", split" } else { "" };
            cases.push(
                cpu_per_message("codecs", format!("{name}, {}{how}", size(load.bytes)), load)
                    .server("netloop", move || ours(load.bytes))
                    .server("tokio-util", move || theirs(load.bytes))
                    .against(&["tokio-util"], 1.0),
            );
        }
    }
}

fn best(case: Case, bytes: usize) -> Case {
    with_echoes(case, bytes).against(&["mio", "tuned mio", "tokio"], 1.0)
}

fn extra_streams(cases: &mut Vec<Case>) {
    cases.extend([
        cpu_per_message("stages", "five", pipelined(64, Framing::Length))
            .server("netloop", netloop::five_stages)
            .server("no stages", netloop::length_frames)
            .against(&["no stages"], 1.0),
        cpu_per_message("unix", "100 x 64 B", load(100, 64))
            .server("netloop", netloop::unix_echo)
            .server("tokio", || tokio::unix_echo(64))
            .against(&["tokio"], 1.0),
        best(cpu_per_message("large", "1 MiB", load(1, MIB)), MIB),
        best(
            cpu_per_message("among-idle", "100 and 15000", Load { idle: 15_000, ..load(100, 64) }),
            64,
        ),
    ]);
}

fn loop_counts(cases: &mut Vec<Case>) {
    cases.push(
        cpu_per_message("loops", "a group of one", load(100, 64))
            .server("netloop", || netloop::group_echo(1, Duration::ZERO))
            .server("main thread", netloop::echo)
            .against(&["main thread"], None),
    );
    let shared = Load { shares_cores: true, ..load(100, 64) };
    for (name, micros) in [("two, echo", 0), ("two, 50 us of work", 50)] {
        let work = Duration::from_micros(micros);
        cases.push(
            Case::new("loops", name, "µs/message")
                .client(move |s| shared.saturate(s, |cost| cost.elapsed))
                .server("netloop", move || netloop::group_echo(2, work))
                .server("tokio", move || tokio::two_workers(work))
                .server("one loop", move || netloop::group_echo(1, work))
                .against(&["tokio"], 1.0)
                .against(&["one loop"], None),
        );
    }
}

fn rates(cases: &mut Vec<Case>) {
    const RATE: u64 = 100_000_000;
    cases.extend([
        cpu_per_gib("rate-limit", "100 MB a second", load(1, MIB))
            .server("netloop", || netloop::limited_echo(RATE))
            .server("tokio", || tokio::limited_echo(RATE))
            .against(&["tokio"], 1.0),
        cpu_per_message("rate-limit", "never reached", load(100, 64))
            .server("netloop", || netloop::limited_echo(100 * RATE))
            .server("no limit", netloop::echo)
            .against(&["no limit"], None),
    ]);
}

#[cfg(feature = "rustls")]
fn tls(cases: &mut Vec<Case>) {
    use crate::servers::tls;
    let secure = |connections, bytes| Load { route: Route::Tls, ..load(connections, bytes) };
    let handshakes = Case::new("tls", "handshakes", "CPU µs/connection")
        .client(move |s| secure(8, 64).reconnect(s));
    let small = cpu_per_message("tls", "100 x 64 B", secure(100, 64));
    for (case, bytes) in
        [(handshakes, 64), (small, 64), (cpu_per_gib("tls", "bulk", secure(1, MIB)), MIB)]
    {
        let case =
            case.server("netloop", tls::netloop).server("tokio-rustls", move || tls::tokio(bytes));
        cases.push(case.against(&["tokio-rustls"], 1.0));
    }
}
