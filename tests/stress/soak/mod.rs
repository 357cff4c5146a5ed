//! Churn at scale against an echo server, with tasks and timers from other threads.
//!
//! `cargo test --release --test stress -- --ignored --nocapture soak` prints its figures as it goes.
//! `NETLOOP_SOAK_SECONDS`, `NETLOOP_SOAK_OPEN` and `NETLOOP_SOAK_TOTAL` change its size.

mod client;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use netloop::codec::Raw;
use netloop::{Channel, ChannelOptions, CloseReason, EventLoopGroup, Handler, LoopHandle, Server};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::time::ClockId;

use self::client::{BATCH, ClientProcess};
use crate::common::{
    address_of, assert_goes_quiet, group_of, in_own_process, ms, resolve, wait_until,
};
use crate::gauges::{heap, take_peak};
use crate::model::work::Work;
use crate::setting;

/// Small enough that a burst queues in the server and not in the kernel.
const SOCKET_BUFFER: usize = 32 << 10;

/// What the loops may keep beyond their channels: spare buffers, and queues that have grown.
const HEAP_SLACK: usize = 8 << 20;

/// The spare buffers that two loops keep for good.
const BURST_SLACK: usize = 1 << 20;

static OPENED: AtomicUsize = AtomicUsize::new(0);
static CLOSED: AtomicUsize = AtomicUsize::new(0);

#[test]
#[ignore = "takes ten minutes and over 15,000 descriptors"]
fn soak() {
    client::serve_if_child();
    let size = |name, default| setting(name).unwrap_or(default) as usize;
    let (open, total) = (size("NETLOOP_SOAK_OPEN", 15_000), size("NETLOOP_SOAK_TOTAL", 1_000_000));
    let time = Duration::from_secs(setting("NETLOOP_SOAK_SECONDS").unwrap_or(600));
    let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, limit, limit).unwrap();
    let most = (limit as usize - 4 * BATCH).min(100_000);
    assert!(open <= most, "the limit of {limit} descriptors allows NETLOOP_SOAK_OPEN={most}");

    let mut soak = Soak::start();
    for count in [(open / 10).max(BATCH), open, most] {
        soak.measure_costs(count);
    }
    soak.churn(open, total, time);
    soak.burst(open.min(1000));
    soak.finish();
}

#[test]
fn brief_churn_leaves_nothing_behind() {
    client::serve_if_child();
    in_own_process(|| {
        let mut soak = Soak::start();
        soak.measure_costs(BATCH);
        soak.churn(200, 2000, Duration::ZERO);
        soak.burst(20);
        soak.finish();
    });
}

struct Counted;

impl Handler for Counted {
    type Codec = Raw;

    fn on_open(&mut self, _: &mut Channel, _: &mut ()) -> io::Result<()> {
        OPENED.fetch_add(1, Relaxed);
        Ok(())
    }

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: &[u8]) -> io::Result<()> {
        ch.write(data)
    }

    fn on_close(&mut self, _: &mut Channel, _: &mut (), _: CloseReason) {
        CLOSED.fetch_add(1, Relaxed);
    }
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn memory() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or("unknown");
    format!("heap {} KiB, resident {}", heap() >> 10, resident.trim())
}

/// Gives the loop tasks and timers until told to stop, and returns them with their number.
fn pester(event_loop: &LoopHandle, stop: &AtomicBool) -> (Work, usize) {
    let (mut work, mut rng, mut count) = (Work::new(event_loop), fastrand::Rng::with_seed(7), 0);
    while !stop.load(Relaxed) {
        for _ in 0..20 {
            assert!(work.add_task());
            work.add_timer(Duration::from_micros(rng.u64(..20_000)));
            if rng.bool() {
                work.cancel_last_timer();
            }
            count += 1;
        }
        work.audit_timers();
    }
    (work, count)
}

struct Soak {
    client: ClientProcess,
    group: EventLoopGroup,
    work: Vec<Work>,
    idle_descriptors: usize,
    idle_heap: usize,
}

impl Soak {
    fn start() -> Soak {
        let group = group_of(2);
        let options = ChannelOptions::new().send_buffer(SOCKET_BUFFER).idle_timeout(ms(3_600_000));
        let bound = Server::new(&group).options(options).bind("127.0.0.1:0", |_| (Raw, Counted));
        let client = ClientProcess::start(address_of(&resolve(bound).unwrap()).port());
        let soak = Soak {
            client,
            group,
            work: Vec::new(),
            idle_descriptors: descriptors(),
            idle_heap: heap(),
        };
        println!("idle: {} descriptors, {}", soak.idle_descriptors, memory());
        soak
    }

    fn hold(&mut self, count: usize) {
        self.client.order("hold", count);
        wait_until("the server has as many open", || {
            OPENED.load(Relaxed) == CLOSED.load(Relaxed) + count
        });
        assert_eq!(descriptors(), self.idle_descriptors + count);
    }

    /// The processor time, in the kernel too, that the loops spend on each of `count`.
    fn cost(&mut self, verb: &str, count: usize) -> Duration {
        let spent = |group: &EventLoopGroup| -> Duration {
            let times = group.submit_to_all(|_, _| ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
            times.into_iter().map(|time| Duration::from(resolve(time).unwrap())).sum()
        };
        let before = spent(&self.group);
        self.client.order(verb, count);
        (spent(&self.group) - before) / count as u32
    }

    fn measure_costs(&mut self, open: usize) {
        self.hold(open);
        let count = if open > BATCH { 100_000 } else { 10 * BATCH };
        let (echo, churn) = (self.cost("ping", count), self.cost("churn", count / 10));
        println!("{open} open: {echo:.1?} an echo, {churn:.1?} a connection, {}", memory());
    }

    fn churn(&mut self, open: usize, total: usize, time: Duration) {
        const ROUNDS: u32 = 600;
        self.hold(open);
        let stop = Arc::new(AtomicBool::new(false));
        let spawn = |event_loop: &LoopHandle| {
            let (event_loop, stop) = (event_loop.clone(), Arc::clone(&stop));
            thread::spawn(move || pester(&event_loop, &stop))
        };
        let threads: Vec<_> = self.group.loops().iter().map(spawn).collect();
        let (start, level, mut churned) = (Instant::now(), heap(), 0);
        for round in 1..=ROUNDS {
            let due = (total * round as usize / ROUNDS as usize).next_multiple_of(BATCH);
            self.client.order("churn", due - churned);
            self.client.order("ping", due - churned);
            churned = due;
            if round % (ROUNDS / 10) == 0 {
                self.hold(open);
                let (elapsed, fds) = (start.elapsed(), descriptors());
                println!("{elapsed:4.0?}: {churned} opened, {fds} descriptors, {}", memory());
                assert!(heap() < level + HEAP_SLACK, "memory grows");
            }
            thread::sleep((time * round / ROUNDS).saturating_sub(start.elapsed()));
        }
        stop.store(true, Relaxed);
        for (work, count) in threads.into_iter().map(|thread| thread.join().unwrap()) {
            println!("{count} tasks and as many timers from another thread");
            self.work.push(work);
        }
    }

    fn burst(&mut self, peers: usize) {
        let level = heap();
        take_peak();
        self.client.order("flood", peers);
        println!("{peers} peers send and do not read: {}", memory());
        self.client.order("drain", peers);
        wait_until("the burst's memory is returned", || heap() < level + BURST_SLACK);
        println!("after the burst, which peaked at {} KiB: {}", take_peak() >> 10, memory());
    }

    fn finish(mut self) {
        self.hold(0);
        wait_until("all memory is returned", || heap() < self.idle_heap + HEAP_SLACK);
        self.group.loops().iter().for_each(assert_goes_quiet);
        println!(
            "{} opened and closed: {} descriptors, {}",
            CLOSED.load(Relaxed),
            descriptors(),
            memory()
        );
        resolve(self.group.shutdown_now()).unwrap();
        self.work.into_iter().for_each(Work::audit);
    }
}
