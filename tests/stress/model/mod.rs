//! Seeded random runs of real loops and sockets against a reference model.
//!
//! `NETLOOP_MODEL_RUNS` sets how many, and `NETLOOP_MODEL_SEED` the first seed. A seed fixes the
//! operations and each loop's sequence of faults, but not how threads interleave, so a replay may
//! need `NETLOOP_MODEL_REPEATS`.

mod connection;
mod faults;
mod pipeline;
mod relay;
mod subject;
pub mod work;

use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{panic, thread};

use fastrand::Rng;
use netloop::{ChannelOptions, Client, EventLoopGroup, Listener, LoopOptions, Server};
use socket2::Socket;

use self::connection::Connection;
use self::pipeline::{Pieces, Transparent};
use self::subject::{Command, Subject};
use self::work::Work;
use crate::common::{
    PATIENCE, address_of, assert_goes_quiet, in_own_process, open_fds, resolve, wait_until,
};
use crate::setting;
use crate::tape::Tape;

const STEPS: usize = 400;

#[test]
fn random_runs_keep_every_invariant() {
    static SEED: AtomicU64 = AtomicU64::new(0);
    in_own_process(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            report(panic);
            eprintln!("replay with NETLOOP_MODEL_SEED={} NETLOOP_MODEL_RUNS=1", SEED.load(SeqCst));
            // A loop would catch the panic and go on.
            std::process::exit(1);
        }));
        std::sync::LazyLock::force(&crate::tape::FILE);
        let (first, descriptors) = (setting("NETLOOP_MODEL_SEED").unwrap_or(0), open_fds());
        for seed in (first..).take(setting("NETLOOP_MODEL_RUNS").unwrap_or(60) as usize) {
            SEED.store(seed, SeqCst);
            for _ in 0..setting("NETLOOP_MODEL_REPEATS").unwrap_or(1) {
                Run::new(seed).play();
                wait_until("no descriptor is left", || open_fds() == descriptors);
            }
        }
    });
}

fn random_options(rng: &mut Rng) -> ChannelOptions {
    let high_mark = 1 << rng.u8(..18);
    let options = ChannelOptions::new()
        .water_marks(rng.usize(..=high_mark), high_mark)
        .send_buffer(1 << rng.u8(14..19));
    if rng.u8(..4) == 0 { options.layer(|| Ok(Transparent)) } else { options }
}

struct Run {
    rng: Rng,
    group: EventLoopGroup,
    options: ChannelOptions,
    listener: Listener,
    /// The handler for the next connection that is accepted.
    next_subject: mpsc::Sender<(Pieces, Subject)>,
    connections: Vec<Connection>,
    work: Vec<Work>,
}

impl Run {
    fn new(seed: u64) -> Run {
        let mut rng = Rng::with_seed(seed);
        let loops =
            LoopOptions::new().io_ratio(rng.u8(1..=100)).max_pending_tasks(1 << rng.u8(4..12));
        let group =
            EventLoopGroup::builder().threads(rng.usize(1..=3)).options(loops).build().unwrap();
        let (has_faults, may_be_fatal) = (rng.u8(..4) > 0, rng.bool());
        for event_loop in group.loops().iter().filter(|_| has_faults) {
            let seed = rng.u64(..);
            let inject =
                event_loop.submit(move |_, _| faults::inject_on_this_thread(seed, may_be_fatal));
            resolve(inject).unwrap();
        }
        let options = random_options(&mut rng);
        let server = Server::new(&group).options(options.clone());
        let server = if rng.bool() { server.per_loop() } else { server };
        let (next_subject, subjects) = mpsc::channel();
        let subjects = std::sync::Mutex::new(subjects);
        let make = move |_: &_| subjects.lock().unwrap().try_recv().unwrap();
        let listener = resolve(server.bind("127.0.0.1:0", make)).unwrap();
        let work = group.loops().iter().map(Work::new).collect();
        Run { rng, group, options, listener, next_subject, connections: Vec::new(), work }
    }

    fn open(&mut self) {
        let tapes = [Tape::new(&mut self.rng), Tape::new(&mut self.rng)];
        let subject = Subject::new(tapes[0], tapes[1]);
        let (handler, client) =
            (subject.clone(), Client::new(&self.group).options(self.options.clone()));
        let parts = (Pieces(1 << self.rng.u8(8..18)), handler);
        let peer: Option<Socket> = match self.rng.u8(..4) {
            0 => {
                let (ours, theirs) = UnixStream::pair().unwrap();
                _ = resolve(client.register(ours, || parts));
                Some(theirs.into())
            }
            1 => {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                let connected = client.connect(listener.local_addr().unwrap(), || parts);
                resolve(connected).ok().map(|_| listener.accept().unwrap().0.into())
            }
            _ => {
                self.next_subject.send(parts).unwrap();
                Some(TcpStream::connect(address_of(&self.listener)).unwrap().into())
            }
        };
        // This fails on a Unix socket, which has no delay to turn off.
        peer.iter().for_each(|peer| _ = peer.set_tcp_nodelay(true));
        wait_until("the channel opens or fails", || {
            let record = subject.record();
            record.handle.is_some() || record.reason.is_some()
        });
        self.connections.push(Connection::new(subject, peer, tapes, self.rng.u8(..3) == 0));
    }

    fn step(&mut self) {
        let rng = &mut self.rng;
        // The latest few, so that most steps find an open channel.
        let count = self.connections.len();
        let connection = &mut self.connections[rng.usize(count.saturating_sub(4)..count)];
        let index = rng.usize(..self.work.len());
        let (event_loop, work) = (&self.group[index], &mut self.work[index]);
        let len = (rng.usize(..400_000) >> rng.u8(..18)) + 1;
        let delay = Duration::from_micros(rng.u64(..3000) >> rng.u8(..8));
        match rng.u8(..200) {
            0..30 => connection.peer_send(len),
            30..50 => connection.peer_receive(len),
            50..90 if connection.writes_by_handle => connection.write_by_handle(len),
            50..75 => connection.tell(Command::Write(len)),
            75..84 => connection.tell(Command::WriteShared(len)),
            84..90 => connection.tell(Command::WriteFile(len)),
            90 => connection.tell(Command::AddLayer),
            91..94 => connection.tell(Command::WriteInVain),
            94..98 => connection.tell(Command::Flush),
            98..106 => connection.tell(Command::Mark),
            106..111 => connection.tell(Command::Pause),
            111..115 => connection.tell(Command::PauseLater),
            115..125 => connection.tell(Command::Resume),
            125..133 => connection.tell(Command::SetTimer(delay)),
            133..136 => connection.tell(Command::ClearTimer),
            136..148 => connection.tell(Command::Move(event_loop.clone())),
            148..150 => connection.tell(Command::HalfClose),
            150 => connection.tell(Command::Close),
            151 => connection.tell(Command::Abort),
            152 => connection.close_by_handle(),
            153..155 => connection.peer_half_close(),
            155 => connection.peer_reset(),
            156..166 => (0..len % 100).for_each(|_| assert!(work.add_task())),
            166..174 => work.add_timer(delay),
            174..177 => work.cancel_last_timer(),
            177..180 => drop(event_loop.rebuild_selector()),
            180..192 => resolve(event_loop.submit(|_, _| ())).unwrap(),
            192..194 => self.settle(),
            _ => self.open(),
        }
    }

    /// With nothing more to prod the loops, a lost wake-up shows here.
    fn settle(&mut self) {
        self.await_all("settled", Connection::has_settled);
        wait_until("tasks and timers have run", || self.work.iter().all(Work::has_settled));
    }

    fn await_all(&mut self, what: &str, is_done: fn(&mut Connection) -> bool) {
        let start = Instant::now();
        loop {
            let late = self.connections.iter_mut().filter_map(|c| (!is_done(c)).then_some(c));
            let late: Vec<_> = late.collect();
            if late.is_empty() {
                return;
            }
            assert!(start.elapsed() < PATIENCE / 2, "never {what}: {late:?}");
            thread::sleep(Duration::from_micros(200));
        }
    }

    fn play(mut self) {
        self.open();
        (0..self.rng.usize(..STEPS)).for_each(|_| self.step());
        if self.rng.u8(..10) == 0 {
            // Whatever is paused, blocked, half-closed or reset by now must not make a loop spin.
            self.group.loops().iter().for_each(assert_goes_quiet);
        }
        let ending = self.rng.u8(..4);
        if ending == 0 {
            self.close_all();
        }
        let mut rival = Work::new(&self.group[0]);
        let rival = thread::spawn(move || {
            _ = (0..2000).all(|_| rival.add_task());
            rival
        });
        let may_be_cut = ending == 1;
        let timeout =
            if may_be_cut { Duration::from_micros(self.rng.u64(..2000)) } else { PATIENCE };
        if self.rng.bool() {
            // Channels that are on their way to this loop have to turn back.
            drop(self.group[0].shutdown_gracefully(Duration::ZERO, timeout));
        }
        let ended = self.group.shutdown_gracefully(Duration::ZERO, timeout);
        self.connections.iter_mut().for_each(Connection::peer_half_close);
        self.await_all("ended", Connection::has_ended);
        resolve(ended).unwrap();
        self.group.join().unwrap();
        self.connections.iter().for_each(|connection| connection.audit(may_be_cut));
        self.work.into_iter().chain([rival.join().unwrap()]).for_each(Work::audit);
        assert_eq!(self.listener.connections(), 0);
    }

    /// Ends every connection in good order, after which the loops must hold nothing.
    fn close_all(&mut self) {
        for connection in &mut self.connections {
            connection.tell(Command::Resume);
            connection.peer_half_close();
        }
        self.settle();
        self.connections.iter_mut().for_each(|connection| connection.tell(Command::HalfClose));
        self.await_all("ended", Connection::has_ended);
        wait_until("the loops hold nothing", || {
            let mut figures = self.group.loops().iter().map(|event_loop| event_loop.snapshot());
            figures.all(|now| (now.channels, now.queued_output, now.timers) == (0, 0, 0))
        });
    }
}
