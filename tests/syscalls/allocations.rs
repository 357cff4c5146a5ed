//! How often the warm paths allocate, and how much an idle loop holds.
//!
//! The counts are per thread, so each test drives a loop on its own thread, turn by turn.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use netloop::codec::{Lines, Raw};
use netloop::{Channel, ChannelOptions, EventLoop, Handler, Server};

use crate::common::{Echo, PATIENCE, address_of, connect, in_own_process, ms, unsliced_loop};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: both calls are passed on unchanged, and the counters never allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

/// The allocations in 1,000 runs of `step`, after 100 to warm up.
fn allocations_once_warm(mut step: impl FnMut()) -> usize {
    (0..100).for_each(|_| step());
    allocations_in(|| (0..1000).for_each(|_| step()))
}

fn listen<H: Handler>(
    event_loop: &EventLoop<()>,
    options: ChannelOptions,
    make: fn() -> (H::Codec, H),
) -> SocketAddr {
    let server = Server::new(event_loop.loop_handle()).options(options);
    address_of(&server.bind("127.0.0.1:0", move |_| make()).wait().unwrap())
}

fn nonblocking_client(address: SocketAddr) -> TcpStream {
    let client = connect(address);
    client.set_nonblocking(true).unwrap();
    client
}

/// Turns the loop until all of `message` has been sent and has come back. It allocates nothing itself.
fn echo(event_loop: &mut EventLoop<()>, mut client: &TcpStream, message: &[u8]) {
    let (mut unsent, mut awaited, start) = (message, message, Instant::now());
    let mut buffer = [0; 1 << 16];
    while !awaited.is_empty() {
        assert!(start.elapsed() < PATIENCE, "no echo");
        unsent = &unsent[client.write(unsent).unwrap_or(0)..];
        event_loop.turn(Some(Duration::ZERO)).unwrap();
        let len = client.read(&mut buffer).unwrap_or(0);
        awaited = awaited.strip_prefix(&buffer[..len]).expect("the echo differs");
    }
}

/// Echoes each line, and puts off its timer.
struct Session;

impl Handler for Session {
    type Codec = Lines;

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), line: &[u8]) -> io::Result<()> {
        ch.set_timer(10 * PATIENCE);
        ch.write(line)
    }
}

#[test]
fn the_allocator_counts() {
    assert_eq!(allocations_in(|| drop(std::hint::black_box(Box::new(7)))), 1);
}

#[test]
fn a_warm_read_decode_timer_reset_and_reply_allocate_nothing() {
    let mut event_loop = unsliced_loop(());
    let options = ChannelOptions::new().idle_timeout(10 * PATIENCE).read_timeout(10 * PATIENCE);
    let client = nonblocking_client(listen(&event_loop, options, || (Lines::default(), Session)));
    assert_eq!(allocations_once_warm(|| echo(&mut event_loop, &client, b"one\ntwo\nthree\n")), 0);
}

#[test]
fn warm_reserved_replies_with_writes_between_them_allocate_only_in_the_loops_queue() {
    struct Reserving;

    impl Handler for Reserving {
        type Codec = Lines;

        fn on_read(&mut self, ch: &mut Channel, _: &mut (), line: &[u8]) -> io::Result<()> {
            if line == b"later" {
                ch.reserve_reply().map(|reply| reply.write(*b"later"))
            } else {
                ch.write(line)
            }
        }
    }

    let mut event_loop = unsliced_loop(());
    let options = ChannelOptions::new().write_rate(netloop::RateLimit::shared(1 << 40));
    let client = nonblocking_client(listen(&event_loop, options, || (Lines::default(), Reserving)));
    let count =
        allocations_once_warm(|| echo(&mut event_loop, &client, b"later\nnow\nlater\nnow\n"));
    // That queue takes a block for every 31 messages.
    assert!(count <= 2000 / 31 + 1, "{count}");
}

#[cfg(feature = "async")]
#[test]
fn a_warm_async_receive_with_a_timeout_and_its_reply_allocate_nothing() {
    use netloop::task::{self, Stream};

    async fn reply(stream: Stream<Lines>) -> io::Result<()> {
        while let Some(line) =
            task::timeout(PATIENCE, stream.recv_with(|line| <[u8; 3]>::try_from(line).unwrap()))
                .await??
        {
            stream.send(&line).await?;
        }
        Ok(())
    }
    let mut event_loop = unsliced_loop(());
    let client = nonblocking_client(listen(&event_loop, ChannelOptions::new(), || {
        task::serve(Lines::default(), reply)
    }));
    assert_eq!(allocations_once_warm(|| echo(&mut event_loop, &client, b"one\ntwo\n")), 0);
}

#[test]
fn a_warm_frame_that_comes_in_pieces_allocates_nothing() {
    let mut event_loop = unsliced_loop(());
    let mut client = nonblocking_client(listen(&event_loop, ChannelOptions::new(), || {
        (Lines::default(), Session)
    }));
    let step = || {
        client.write_all(b"first half, ").unwrap();
        event_loop.turn(Some(Duration::ZERO)).unwrap();
        client.write_all(b"second half\n").unwrap();
        let start = Instant::now();
        while client.read(&mut [0; 64]).is_err() {
            assert!(start.elapsed() < PATIENCE, "no echo");
            event_loop.turn(Some(Duration::ZERO)).unwrap();
        }
    };
    assert_eq!(allocations_once_warm(step), 0);
}

#[test]
fn a_small_task_allocates_nothing() {
    let mut event_loop = unsliced_loop(0);
    let (handle, words) = (event_loop.loop_handle().clone(), [1_u64; 4]);
    let task = move |_: &mut _, sum: &mut u64| *sum += words.iter().sum::<u64>();
    let local = allocations_once_warm(|| {
        event_loop.execute(task).unwrap();
        event_loop.turn(Some(Duration::ZERO)).unwrap();
    });
    let mut remote = || {
        let produce = || allocations_in(|| (0..1000).for_each(|_| handle.execute(task).unwrap()));
        let in_producer = std::thread::scope(|scope| scope.spawn(produce).join().unwrap());
        let goal = *event_loop.state() + 4000;
        let consume = || {
            while *event_loop.state() < goal {
                event_loop.turn(Some(Duration::ZERO)).unwrap();
            }
        };
        (in_producer, allocations_in(consume))
    };
    remote();
    assert_eq!((local, remote()), (0, (0, 0)));
}

#[test]
fn larger_tasks_share_allocations_however_they_cross_threads() {
    let mut event_loop = unsliced_loop(0);
    let (handle, words) = (event_loop.loop_handle().clone(), [1_u64; 25]);
    let task = move |_: &mut _, sum: &mut u64| *sum += words.iter().sum::<u64>();
    let mut count = |send: &dyn Fn()| {
        allocations_once_warm(|| {
            send();
            event_loop.turn(Some(Duration::ZERO)).unwrap();
        })
    };
    assert!((1..30).contains(&count(&|| handle.execute(task).unwrap())));
    let (large, small) =
        (count(&|| drop(handle.submit(task))), count(&|| drop(handle.submit(|_, _| ()))));
    assert!(large < small + 30, "{large} to {small}");
    let large = count(&|| drop(handle.schedule(ms(0), task)));
    let small = count(&|| drop(handle.schedule(ms(0), |_, _| ())));
    assert!(large < small + 40, "{large} to {small}");
}

#[test]
fn an_idle_loop_holds_under_a_mebibyte_even_after_heavy_traffic() {
    let (message, before) = (vec![7; 8 << 20], LIVE_BYTES.get());
    let mut event_loop = unsliced_loop(());
    let client = nonblocking_client(listen(&event_loop, ChannelOptions::new(), || (Raw, Echo)));
    echo(&mut event_loop, &client, b"light");
    assert!(LIVE_BYTES.get() - before < 1 << 20, "{} bytes", LIVE_BYTES.get() - before);

    echo(&mut event_loop, &client, &message);
    (0..50_000).for_each(|_| _ = event_loop.schedule(ms(1), |_, _| ()));
    let start = Instant::now();
    while LIVE_BYTES.get() - before >= 1 << 20 {
        assert!(start.elapsed() < PATIENCE, "{} bytes", LIVE_BYTES.get() - before);
        event_loop.turn(Some(ms(10))).unwrap();
    }
}

#[test]
fn an_idle_connection_holds_at_most_256_bytes() {
    // Both ends of them all must fit in 1,024 descriptors.
    const CONNECTIONS: usize = 480;
    in_own_process(|| {
        let mut event_loop = unsliced_loop(());
        let address = listen(&event_loop, ChannelOptions::new(), || (Raw, Echo));
        let mut clients = Vec::with_capacity(CONNECTIONS + 1);
        let mut open = |count| {
            for _ in 0..count {
                let client = nonblocking_client(address);
                echo(&mut event_loop, &client, &[7; 64]);
                clients.push(client);
            }
            LIVE_BYTES.get()
        };
        let (before, after) = (open(1), open(CONNECTIONS));
        let each = (after - before) as usize / CONNECTIONS;
        assert!(each <= 256, "{each} bytes each");
    });
}
