//! Seeded runs of async streams on real loops and sockets, with the same options, faults and tapes as the handlers get.
//!
//! Each stream has a future that receives and one that sends, which wait, give up and borrow the channel at random.
//! Its peer is two threads. The audit holds both ends to the rules on endings.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use futures_util::{AsyncReadExt, AsyncWriteExt};
use netloop::task::{self, Stream};
use netloop::{Channel, Error, EventLoopGroup, LoopOptions, RateLimit, Server};

use super::faults;
use super::pipeline::Pieces;
use super::random::random_options;
use crate::common::{PATIENCE, address_of, connect, in_own_process, open_fds, resolve, wait_until};
use crate::setting;
use crate::tape::Tape;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Drop,
    Close,
    HalfClose,
    Fail,
    Panic,
    Abort,
    Cancel,
    TimeOut,
}

#[derive(Clone, Copy, Debug)]
struct Plan {
    seed: u64,
    inbound: Tape,
    outbound: Tape,
    inbound_len: usize,
    outbound_len: usize,
    ending: Ending,
    /// Whether the peer resets once it has written, and does not end its output.
    peer_resets: bool,
}

#[derive(Debug, Default)]
struct Record {
    received: usize,
    has_input_ended: bool,
    sent: usize,
    has_ended_output: bool,
    error: Option<String>,
}

type Shared = Arc<Mutex<Record>>;

fn random_len(rng: &mut Rng) -> usize {
    (rng.usize(..400_000) >> rng.u8(..14)) + 1
}

fn short_time(rng: &mut Rng) -> Duration {
    Duration::from_micros(rng.u64(..1000) >> rng.u8(..8))
}

async fn dawdle(stream: &Stream<Pieces>, rng: &mut Rng) {
    let id = stream.id();
    let with_channel = move |call: &dyn Fn(&mut Channel)| {
        task::with_loop(|cx, _: &mut ()| _ = cx.channel(id).map(|mut ch| call(&mut ch)))
    };
    match rng.u8(..60) {
        0..4 => task::yield_now().await,
        4 => task::sleep(short_time(rng)).await,
        5 => _ = task::offload(|| ()).await,
        6 => {
            let time = short_time(rng);
            with_channel(&|ch| ch.hold("model"));
            task::spawn(async move {
                task::sleep(time).await;
                with_channel(&|ch| ch.release("model"));
            });
        }
        7 => {
            let rate = rng.bool().then(|| RateLimit::each(20_000_000));
            with_channel(&|ch| {
                _ = ch.set_options(ch.options().read_rate(rate.clone()).write_rate(rate.clone()))
            });
        }
        8 => task::with_loop(|cx, _: &mut ()| drop(cx.loop_handle().rebuild_selector())),
        _ => {}
    }
}

async fn receive(mut stream: Stream<Pieces>, plan: Plan, record: Shared) -> io::Result<()> {
    let (mut rng, mut tape) = (Rng::with_seed(plan.seed), plan.inbound);
    loop {
        dawdle(&stream, &mut rng).await;
        let limit = if rng.u8(..4) == 0 { short_time(&mut rng) } else { 10 * PATIENCE };
        let next = async {
            if rng.u8(..4) > 0 {
                return Ok(stream.recv_with(|data| tape.expect(data)).await?.is_some());
            }
            let mut buffer = vec![0; random_len(&mut rng)];
            let count = stream.read(&mut buffer).await?;
            tape.expect(&buffer[..count]);
            Ok(count > 0)
        };
        let outcome: io::Result<bool> = task::timeout(limit, next).await.unwrap_or(Ok(true));
        let mut record = record.lock().unwrap();
        record.received = tape.position;
        match outcome {
            Ok(true) => {}
            Ok(false) => break record.has_input_ended = true,
            Err(error) if Error::of(&error) == Some(&Error::Draining) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

async fn send(stream: &mut Stream<Pieces>, plan: Plan, record: &Shared) -> io::Result<()> {
    let (mut rng, mut tape) = (Rng::with_seed(!plan.seed), plan.outbound);
    while tape.position < plan.outbound_len {
        dawdle(stream, &mut rng).await;
        let data = tape.peek(random_len(&mut rng).min(plan.outbound_len - tape.position));
        tape.position += match rng.u8(..8) {
            0 => stream.flush().await.map(|()| 0)?,
            1 | 2 => stream.write(data).await?,
            3 => task::timeout(short_time(&mut rng), stream.send(data))
                .await
                .map_or(Ok(0), |sent| sent.map(|()| data.len()))?,
            _ => stream.send(data).await.map(|()| data.len())?,
        };
        record.lock().unwrap().sent = tape.position;
    }
    Ok(())
}

async fn hold_for_ever(_stream: Stream<Pieces>) {
    std::future::pending::<()>().await;
}

struct Cancels(Option<task::JoinHandle<()>>);

impl Drop for Cancels {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(task::JoinHandle::cancel);
    }
}

async fn run(mut stream: Stream<Pieces>, plan: Plan, record: Shared) -> io::Result<()> {
    let receiver = task::spawn(receive(stream.clone(), plan, Arc::clone(&record)));
    let bystander = (plan.ending == Ending::Drop && plan.seed.is_multiple_of(2))
        .then(|| task::spawn(hold_for_ever(stream.clone())));
    let _cancelled_at_the_end = Cancels(bystander);
    let note = |error: &io::Error| record.lock().unwrap().error = Some(error.to_string());
    send(&mut stream, plan, &record).await.inspect_err(note)?;
    match plan.ending {
        Ending::Fail => return Err(io::Error::other("as planned")),
        Ending::Panic => panic!("boom"),
        Ending::Abort => {
            stream.abort();
            return Ok(());
        }
        Ending::Cancel | Ending::TimeOut => {
            // Its clone must be gone, for only the last owner ends a stream.
            _ = receiver.await;
            let stalled = hold_for_ever(stream);
            match plan.ending {
                Ending::Cancel => task::spawn(stalled).cancel(),
                _ => _ = task::timeout(Duration::from_micros(plan.seed % 100), stalled).await,
            }
            return Ok(());
        }
        Ending::HalfClose => {
            record.lock().unwrap().has_ended_output = true;
            stream.shutdown_output().await.inspect_err(note)?;
        }
        Ending::Drop | Ending::Close => {}
    }
    receiver.await.and_then(|received| received).inspect_err(note)?;
    record.lock().unwrap().has_ended_output = true;
    if plan.ending == Ending::Close { stream.close().await.inspect_err(note) } else { Ok(()) }
}

/// Returns how much the peer received, and whether that ended cleanly.
fn play_peer(mut socket: TcpStream, plan: Plan) -> (usize, bool) {
    let (mut writer, mut rng) = (socket.try_clone().unwrap(), Rng::with_seed(plan.seed + 1));
    let writing = thread::spawn(move || {
        let mut tape = plan.inbound;
        while tape.position < plan.inbound_len {
            writer
                .write_all(tape.take(random_len(&mut rng).min(plan.inbound_len - tape.position)))?;
        }
        if plan.peer_resets { Ok(()) } else { writer.shutdown(Shutdown::Write) }
    });
    if plan.peer_resets {
        _ = writing.join().unwrap();
        crate::common::reset(socket);
        return (0, false);
    }
    let (mut tape, mut buffer) = (plan.outbound, vec![0; 1 << 16]);
    let ended = loop {
        match socket.read(&mut buffer) {
            Ok(0) => break Ok(()),
            Ok(count) => tape.expect(&buffer[..count]),
            Err(error) => break Err(error.kind()),
        }
    };
    assert_ne!(ended, Err(ErrorKind::WouldBlock), "the stream hangs: {plan:?}");
    // The writer may have taken the report of a reset.
    let has_written = writing.join().unwrap().is_ok();
    (tape.position, ended.is_ok() && has_written)
}

fn audit(plan: Plan, record: &Record, (peer_received, is_clean): (usize, bool), may_be_cut: bool) {
    let story = format!("{plan:?} {record:?}, and the peer has {peer_received}, clean: {is_clean}");
    if record.has_input_ended {
        assert!(
            !plan.peer_resets && record.received == plan.inbound_len,
            "a part passed for the whole input: {story}"
        );
    }
    if is_clean {
        assert!(
            record.has_ended_output && peer_received == plan.outbound_len,
            "a part passed for the whole output: {story}"
        );
    }
    if matches!(plan.ending, Ending::Drop | Ending::Close | Ending::HalfClose)
        && !plan.peer_resets
        && !may_be_cut
    {
        assert!(
            is_clean && record.has_input_ended && record.error.is_none(),
            "a success has failed: {story}"
        );
    }
}

fn play(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let loops = LoopOptions::new().io_ratio(rng.u8(1..=100)).max_pending_tasks(1 << rng.u8(4..12));
    let loops = loops.time_slice(Duration::from_micros(rng.choice([1, 10, 100]).unwrap()));
    let (has_small_budget, has_short_drain, has_faults) =
        (rng.u8(..8) == 0, rng.u8(..6) == 0, rng.bool());
    let loops =
        if has_small_budget { loops.memory_budget(rng.usize(100_000..600_000)) } else { loops };
    let group = EventLoopGroup::builder().threads(rng.usize(1..=2)).options(loops).build().unwrap();
    for event_loop in group.loops().iter().filter(|_| has_faults) {
        resolve(event_loop.submit(move |_, _| faults::inject_on_this_thread(seed, false))).unwrap();
    }

    let (plans, next_plan) = mpsc::channel::<(Plan, Shared)>();
    let (next_plan, (starts, started)) = (Mutex::new(next_plan), mpsc::channel());
    let make = move |_: &_| {
        let ((plan, record), starts) = (next_plan.lock().unwrap().recv().unwrap(), starts.clone());
        task::serve(Pieces(256 << (plan.seed % 10)), move |stream| {
            starts.send(()).unwrap();
            run(stream, plan, record)
        })
    };
    let listener =
        resolve(Server::new(&group).options(random_options(&mut rng)).bind("127.0.0.1:0", make))
            .unwrap();
    let open = |_| {
        use Ending::*;
        let plan = Plan {
            seed: rng.u64(..1 << 60),
            inbound: Tape::new(&mut rng),
            outbound: Tape::new(&mut rng),
            inbound_len: random_len(&mut rng) - 1,
            outbound_len: random_len(&mut rng) - 1,
            ending: rng
                .choice([
                    Drop, Drop, Close, Close, HalfClose, HalfClose, Fail, Panic, Abort, Cancel,
                    TimeOut,
                ])
                .unwrap(),
            peer_resets: rng.u8(..6) == 0,
        };
        let record = Shared::default();
        plans.send((plan, Arc::clone(&record))).unwrap();
        let socket = connect(address_of(&listener));
        started.recv_timeout(PATIENCE).unwrap();
        (plan, record, thread::spawn(move || play_peer(socket, plan)))
    };
    let connections: Vec<_> = (0..6).map(open).collect();

    thread::sleep(10 * short_time(&mut rng));
    let timeout = if has_short_drain { short_time(&mut rng) } else { 10 * PATIENCE };
    let report = resolve(group.shutdown_gracefully(Duration::ZERO, timeout)).unwrap();
    assert!(has_short_drain || report.futures_cut == 0, "{report:?}");
    let panics: u64 = group.loops().iter().map(|each| each.snapshot().panics).sum();
    assert!(
        panics as usize <= connections.iter().filter(|it| it.0.ending == Ending::Panic).count()
    );
    for (plan, record, peer) in connections {
        assert_eq!(Arc::strong_count(&record), 1, "a future has outlived its loop");
        audit(
            plan,
            &record.lock().unwrap(),
            peer.join().unwrap(),
            has_small_budget || has_short_drain,
        );
    }
}

#[test]
fn random_runs_of_async_streams_keep_the_rules_on_endings() {
    in_own_process(|| {
        let (first, descriptors) = (setting("NETLOOP_MODEL_SEED").unwrap_or(0), open_fds());
        for seed in (first..).take(setting("NETLOOP_MODEL_RUNS").unwrap_or(100) as usize) {
            println!("NETLOOP_MODEL_SEED={seed}");
            play(seed);
            wait_until("no descriptor is left", || open_fds() == descriptors);
        }
    });
}
