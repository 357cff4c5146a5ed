//! Seeded random runs of real loops and sockets.
//!
//! `NETLOOP_MODEL_RUNS` sets how many, and `NETLOOP_MODEL_SEED` the first seed. A seed fixes the
//! operations and each loop's sequence of faults, but not how threads interleave, so a replay may
//! need `NETLOOP_MODEL_REPEATS`.

use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{panic, thread};

use fastrand::Rng;
use netloop::{
    ChannelOptions, Context, EventLoopGroup, Listener, LoopHandle, LoopOptions, RateLimit, Server,
};
use socket2::Socket;

use super::audit::{Circumstances, audit};
use super::command::Command;
use super::connection::{Connection, Left};
use super::faults;
use super::pipeline::{Greeting, Pieces, Transparent};
use super::record::{Access, OnDrain, OnError, Record, Traits};
use super::subject::Subject;
use super::work::Work;
use crate::common::{
    PATIENCE, address_of, assert_goes_quiet, in_own_process, keep_busy, open_fds, resolve,
    wait_until,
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

pub fn random_options(rng: &mut Rng) -> ChannelOptions {
    let high_mark = 1 << rng.u8(..18);
    let options = ChannelOptions::new()
        .water_marks(rng.usize(..=high_mark), high_mark)
        .reply_window(1 << rng.u8(..8))
        .send_buffer(1 << rng.u8(14..19));
    if rng.u8(..5) == 0 { options.layer(|| Ok(Transparent)) } else { options }
}

fn random_traits(rng: &mut Rng) -> Traits {
    Traits {
        access: rng.choice([Access::Id, Access::Handle, Access::HandleWrites]).unwrap(),
        codec: Pieces(1 << rng.u8(8..18)),
        on_error: rng.choice([OnError::Nothing, OnError::LastWord, OnError::Close]).unwrap(),
        on_drain: rng.choice([OnDrain::Default, OnDrain::Close, OnDrain::Stay]).unwrap(),
        closes_at_end: rng.bool(),
        fails_at_timeout: rng.u8(..4) == 0,
    }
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
    shared_rate: RateLimit,
    circumstances: Circumstances,
    /// How long a shutdown may take.
    timeout: Duration,
    /// Whether one loop is kept busy, and the run slow, so that channels are rebalanced.
    is_skewed: bool,
    has_shut_down: bool,
}

impl Run {
    fn new(seed: u64) -> Run {
        let mut rng = Rng::with_seed(seed);
        let loops =
            LoopOptions::new().io_ratio(rng.u8(1..=100)).max_pending_tasks(1 << rng.u8(4..12));
        // Mostly so short that all work is cut at every step.
        let loops = loops.time_slice(Duration::from_micros([1, 1, 10, 100][seed as usize / 8 % 4]));
        let has_small_budget = seed % 8 == 7;
        let loops =
            if has_small_budget { loops.memory_budget(rng.usize(100_000..600_000)) } else { loops };
        let group =
            EventLoopGroup::builder().threads(rng.usize(1..=3)).options(loops).build().unwrap();
        let (has_faults, may_be_fatal) = (rng.u8(..4) > 0, rng.u8(..3) == 0);
        for event_loop in group.loops().iter().filter(|_| has_faults) {
            let seed = rng.u64(..);
            let inject =
                event_loop.submit(move |_, _| faults::inject_on_this_thread(seed, may_be_fatal));
            resolve(inject).unwrap();
        }
        let options = random_options(&mut rng);
        let server = Server::new(&group).options(options.clone()).rebalance();
        let server = if rng.bool() { server.per_loop() } else { server };
        let (next_subject, subjects) = mpsc::channel();
        let subjects = Mutex::new(subjects);
        let make = move |_: &_| subjects.lock().unwrap().try_recv().unwrap();
        let listener = resolve(server.bind("127.0.0.1:0", make)).unwrap();
        let is_skewed = seed % 16 == 5;
        if is_skewed {
            group[0].execute(keep_busy::<200>).unwrap();
        }
        let work = group.loops().iter().map(Work::new).collect();
        let may_be_cut = rng.u8(..4) == 0;
        Run {
            timeout: if may_be_cut { Duration::from_micros(rng.u64(..2000)) } else { PATIENCE },
            circumstances: Circumstances {
                may_be_cut,
                has_fatal_faults: has_faults && may_be_fatal || has_small_budget,
                has_small_budget,
                has_lone_shutdown: false,
            },
            rng,
            group,
            options,
            listener,
            next_subject,
            connections: Vec::new(),
            work,
            shared_rate: RateLimit::shared(30_000_000),
            is_skewed,
            has_shut_down: false,
        }
    }

    fn any_loop(&mut self) -> LoopHandle {
        self.group[self.rng.usize(..self.work.len())].clone()
    }

    fn open(&mut self) {
        let tapes = [Tape::new(&mut self.rng), Tape::new(&mut self.rng)];
        let traits = random_traits(&mut self.rng);
        let subject = Subject::new(Record::new(traits, tapes[0], tapes[1]));
        let peer = match self.rng.u8(..4) {
            // The listener closes as a shutdown begins.
            2.. if !self.has_shut_down => {
                self.next_subject.send((traits.codec, subject.clone())).unwrap();
                let peer = TcpStream::connect(address_of(&self.listener)).unwrap();
                wait_until("the channel opens or fails", || {
                    let record = subject.record();
                    record.is_open || record.reason.is_some()
                });
                Some(peer.into())
            }
            kind => match self.open_from_a_loop(&subject, kind == 0) {
                Ok(peer) => peer,
                Err(_) => return,
            },
        };
        // Turning the delay off fails on a Unix socket, which has none.
        peer.iter().for_each(|peer: &Socket| _ = peer.set_tcp_nodelay(true));
        peer.iter().for_each(|peer| peer.set_nonblocking(true).unwrap());
        let mut connection = Connection::new(subject, peer.map(|peer| Box::new(peer) as _), tapes);
        connection.log.came_late = self.has_shut_down;
        self.connections.push(connection);
    }

    /// Adopts or connects a channel, which obeys a few commands before it has opened.
    fn open_from_a_loop(
        &mut self,
        subject: &Subject,
        adopts: bool,
    ) -> std::io::Result<Option<Socket>> {
        let (listener, (ours, theirs)) = (TcpListener::bind("127.0.0.1:0")?, UnixStream::pair()?);
        let (address, handler) = (listener.local_addr()?, subject.clone());
        let count = self.rng.usize(..8).saturating_sub(4);
        let early: Vec<Command> = (0..count).map(|_| self.random_command()).collect();
        let mut options = self.options.clone();
        if self.rng.u8(..3) == 0 {
            options = options.layer(|| Ok(Greeting::default()));
            subject.record().has_greeting = true;
        }
        let open = move |cx: &mut Context, _: &mut ()| {
            let codec = handler.record().traits.codec;
            let id = match adopts {
                true => cx.register_with(ours, &options, codec, handler.clone())?,
                false => cx.connect_with(address, &options, codec, handler.clone())?,
            };
            let mut ch = cx.channel(id)?;
            handler.locate(&mut ch);
            early.into_iter().for_each(|command| _ = handler.obey(command, &mut ch));
            std::io::Result::Ok(())
        };
        resolve(self.any_loop().submit(open))??;
        Ok(Some(if adopts { theirs.into() } else { listener.accept()?.0.into() }))
    }

    /// One of the latest few, so that most steps find an open channel.
    fn recent(&mut self) -> Option<usize> {
        let count = self.connections.len();
        (count > 0).then(|| self.rng.usize(count.saturating_sub(4)..count))
    }

    fn random_len(&mut self) -> usize {
        (self.rng.usize(..400_000) >> self.rng.u8(..18)) + 1
    }

    fn random_delay(&mut self) -> Duration {
        Duration::from_micros(self.rng.u64(..3000) >> self.rng.u8(..8))
    }

    fn random_rate(&mut self) -> Option<RateLimit> {
        let (each, shared) = (4_000_000 << self.rng.u8(..4), self.shared_rate.clone());
        self.rng
            .choice([
                None,
                Some(RateLimit::each(each)),
                Some(shared.clone()),
                Some(shared.and_each(each)),
            ])
            .flatten()
    }

    fn random_command(&mut self) -> Command {
        let (len, delay, event_loop) = (self.random_len(), self.random_delay(), self.any_loop());
        let other = self.recent().map(|index| self.connections[index].subject.clone());
        match (self.rng.u8(..160), other) {
            (0..21, _) => Command::Write(len),
            (21..25, _) => Command::Produce(len),
            (25..31, _) => Command::WriteShared(len),
            (31..35, _) => Command::WriteFile(len),
            (35..38, _) => Command::WriteInVain(len),
            (38..41, _) => Command::Flush,
            (41..46, _) => Command::Mark,
            (46, _) => Command::AddLayer,
            (47..49, _) => Command::AddGreeting,
            (49..53, _) => Command::Upgrade,
            (53..59, _) => Command::Pause,
            (59..67, _) => Command::Resume,
            (67..70, _) => Command::Hold,
            (70..75, _) => Command::Release,
            (75..81, _) => Command::Ask(event_loop),
            (81..87, _) => Command::Offload,
            (87..91, Some(other)) => Command::Link(other),
            (91..93, Some(other)) => Command::Unlink(other),
            (93..97, Some(other)) => Command::Relay(other),
            (97..102, _) => Command::SetTimer(delay),
            (102..104, _) => Command::ClearTimer,
            (104..106, _) => Command::SetTimeouts(Some(delay + Duration::from_millis(1))),
            (106..108, _) => Command::SetTimeouts(None),
            (108, _) => Command::Stall(delay),
            (109..118, _) => Command::Move(event_loop),
            (118..120, _) => Command::HalfClose,
            (120, _) => Command::Close,
            (121, _) => Command::Abort,
            (122, _) => Command::Detach,
            (123, _) => Command::Fail,
            (124..138, _) => Command::Reserve(len, event_loop, delay),
            (138..142, _) => Command::SetRates([self.random_rate(), self.random_rate()]),
            _ => Command::OnNextRead(Box::new(self.random_command())),
        }
    }

    fn step(&mut self) {
        if self.is_skewed {
            thread::sleep(Duration::from_millis(3));
        }
        let (len, delay, command) = (self.random_len(), self.random_delay(), self.random_command());
        let Some(recent) = self.recent() else { return self.open() };
        let connection = &mut self.connections[recent];
        let index = self.rng.usize(..self.work.len());
        let (event_loop, work) = (&self.group[index], &mut self.work[index]);
        match self.rng.u8(..200) {
            0..30 => connection.peer_send(len),
            30..50 => connection.peer_receive(len),
            50..150 => connection.tell(command),
            150 => connection.close_by_handle(),
            151..153 => connection.peer_half_close(),
            153 => connection.peer_leave(Left::Reset),
            154 => connection.peer_leave(Left::Closed),
            155..165 => _ = (0..len % 100).all(|_| work.add_task()),
            165..171 => work.add_timer(delay),
            171..173 => work.cancel_last_timer(),
            173..176 => drop(event_loop.rebuild_selector()),
            176..189 => _ = resolve(event_loop.submit(|_, _| ())),
            189..191 => self.settle(),
            _ => self.open(),
        }
    }

    /// With nothing more to prod the loops, a lost wake-up shows here.
    fn settle(&mut self) {
        // A drain stops the reading of a channel that owes a reply, until the reply is written.
        if !self.has_shut_down {
            self.await_all("settled", Connection::has_settled);
            wait_until("tasks and timers have run", || self.work.iter().all(Work::has_settled));
        }
    }

    fn await_all(&mut self, what: &str, is_done: fn(&mut Connection) -> bool) {
        let start = Instant::now();
        loop {
            let late = self.connections.iter_mut().filter_map(|c| (!is_done(c)).then_some(c));
            let late: Vec<_> = late.collect();
            if late.is_empty() {
                return;
            }
            assert!(start.elapsed() < PATIENCE / 2, "never {what}: {late:#?}");
            thread::sleep(Duration::from_micros(200));
        }
    }

    fn shut_down(&mut self) {
        self.has_shut_down = true;
        self.connections.iter_mut().for_each(Connection::note_shutdown);
        if self.rng.u8(..3) == 0 {
            // Channels that are on their way to this loop have to turn back.
            self.circumstances.has_lone_shutdown = true;
            drop(self.group[0].shutdown_gracefully(Duration::ZERO, self.timeout));
        }
        drop(self.group.shutdown_gracefully(Duration::ZERO, self.timeout));
    }

    fn end_all(&mut self) {
        self.await_all("ended", |connection| {
            connection.wind_down();
            connection.has_ended()
        });
    }

    fn play(mut self) {
        (0..self.rng.usize(1..STEPS)).for_each(|_| self.step());
        match self.rng.u8(..20) {
            // Whatever is paused, blocked, half-closed or reset by now must not make a loop spin.
            0 if !self.is_skewed => {
                self.settle();
                self.connections.iter_mut().for_each(|it| it.tell(Command::SetTimeouts(None)));
                let is_timed = |it: &Connection| it.subject.record().timeout.is_some();
                let is_open = |it: &&Connection| it.subject.record().reason.is_none();
                if !self.connections.iter().filter(is_open).any(is_timed) {
                    self.group.loops().iter().for_each(assert_goes_quiet);
                }
            }
            1..5 => {
                self.end_all();
                wait_until("the loops hold nothing", || {
                    let mut figures = self.group.loops().iter().map(LoopHandle::snapshot);
                    figures.all(|now| (now.channels, now.queued_output, now.timers) == (0, 0, 0))
                });
            }
            _ => {}
        }
        let mut rival = Work::new(&self.group[0]);
        let rival = thread::spawn(move || {
            _ = (0..2000).all(|_| rival.add_task());
            rival
        });
        self.shut_down();
        (0..self.rng.usize(..STEPS / 4)).for_each(|_| self.step());
        self.end_all();
        resolve(self.group.termination()).unwrap();
        let report = self.group.join().unwrap();
        audit(&self.connections, report, self.circumstances);
        self.work.into_iter().chain([rival.join().unwrap()]).for_each(Work::audit);
        assert_eq!(self.listener.connections(), 0);
    }
}
