//! Every short sequence of operations, on test loops, so that no pair of features goes untried.
//!
//! Pairs run in every setting, and triples in a few. `NETLOOP_MODEL_DEPTH` asks for longer sequences,
//! and `NETLOOP_MODEL_EVERY_SETTING=1` for all settings at that depth.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::Duration;

use netloop::{ChannelOptions, LoopHandle, Promise, ShutdownReport, TestLoop};

use super::audit::{Circumstances, audit};
use super::command::Command;
use super::connection::{Connection, Left};
use super::peer::MemoryPeer;
use super::pipeline::{Greeting, Pieces};
use super::record::{Access, OnDrain, OnError, Record, Traits};
use super::subject::Subject;
use crate::setting;
use crate::tape::Tape;

const TIMEOUT: Duration = Duration::from_secs(2);
const LINGER: Duration = Duration::from_secs(30);

/// More than the peer's window and the high water mark together.
const LONG_WRITE: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    Write,
    WriteInVain,
    Mark,
    AddGreeting,
    Upgrade,
    Pause,
    Resume,
    Hold,
    Ask,
    Reserve,
    Offload,
    Link,
    Unlink,
    Relay,
    SetTimer,
    SetTimeouts,
    Move,
    HalfClose,
    Close,
    Abort,
    Detach,
    Fail,
    CloseByHandle,
    PeerSend,
    PeerReceive,
    PeerHalfClose,
    PeerReset,
    /// The other channel, which a link or a relay joins this one to.
    FillPartner,
    PartnerSend,
    PartnerReset,
    Wait,
    Shutdown,
}

use Operation::*;

#[rustfmt::skip]
const OPERATIONS: [Operation; 32] = [
    Write, WriteInVain, Mark, AddGreeting, Upgrade, Pause, Resume, Hold, Ask, Reserve, Offload, Link,
    Unlink, Relay, SetTimer, SetTimeouts, Move, HalfClose, Close, Abort, Detach, Fail, CloseByHandle,
    PeerSend, PeerReceive, PeerHalfClose, PeerReset, FillPartner, PartnerSend, PartnerReset, Wait, Shutdown,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Start {
    Accepted,
    Dialled,
    Handshaking,
    Layered,
}

#[derive(Clone, Copy, Debug)]
struct Setting {
    start: Start,
    access: Access,
    /// The commands all run inside one `on_read`, with more input behind it and after all that the
    /// peers do. Otherwise the loops come to rest after each operation.
    is_one_callback: bool,
    /// Whether the handler closes at the end of the input and at a drain, and has a last word.
    is_polite: bool,
}

fn every_setting() -> Vec<Setting> {
    let mut settings = Vec::new();
    for start in [Start::Accepted, Start::Dialled, Start::Handshaking, Start::Layered] {
        for access in [Access::Id, Access::Handle, Access::HandleWrites] {
            for [is_one_callback, is_polite] in [0, 1, 2, 3].map(|n| [n & 1 > 0, n & 2 > 0]) {
                settings.push(Setting { start, access, is_one_callback, is_polite });
            }
        }
    }
    settings
}

#[test]
fn pairs_of_operations_keep_the_rules() {
    enumerate(2, &every_setting());
}

#[test]
fn triples_of_operations_keep_the_rules() {
    let few = [
        Setting {
            start: Start::Accepted,
            access: Access::Id,
            is_one_callback: true,
            is_polite: true,
        },
        Setting {
            start: Start::Layered,
            access: Access::HandleWrites,
            is_one_callback: false,
            is_polite: false,
        },
    ];
    let settings = setting("NETLOOP_MODEL_EVERY_SETTING").map_or(few.into(), |_| every_setting());
    enumerate(setting("NETLOOP_MODEL_DEPTH").unwrap_or(3) as u32, &settings);
}

fn enumerate(depth: u32, settings: &[Setting]) {
    let count = OPERATIONS.len();
    // A prime, so that a sample has every operation in every position.
    let stride = if crate::setting("NETLOOP_MODEL_EVERY_SEQUENCE").is_some() { 1 } else { 13 };
    for number in (0..count.pow(depth)).step_by(stride) {
        let digit = |place| OPERATIONS[number / count.pow(place) % count];
        let sequence: Vec<Operation> = (0..depth).rev().map(digit).collect();
        for &setting in settings {
            let outcome = catch_unwind(AssertUnwindSafe(|| Scene::new(setting).play(&sequence)));
            assert!(outcome.is_ok(), "{sequence:?} in {setting:?}");
        }
    }
}

struct Scene {
    setting: Setting,
    loops: [Rc<RefCell<TestLoop>>; 2],
    handles: [LoopHandle; 2],
    /// The channel under test, and its partner.
    connections: Vec<Connection>,
    reports: Vec<Promise<ShutdownReport>>,
}

impl Scene {
    fn new(setting: Setting) -> Scene {
        let loops = [(); 2].map(|()| Rc::new(RefCell::new(TestLoop::new(()))));
        let handles =
            loops.each_ref().map(|it| it.borrow_mut().with(|cx, _| cx.loop_handle().clone()));
        let mut scene = Scene { setting, loops, handles, connections: vec![], reports: vec![] };
        scene.open(setting.start, 1);
        scene.open(Start::Accepted, 2);
        if setting.start == Start::Layered {
            scene.connections[0].peer_receive(usize::MAX);
        }
        scene
    }

    fn open(&mut self, start: Start, seed: u64) {
        let Setting { access, is_polite, .. } = self.setting;
        let traits = Traits {
            access,
            codec: Pieces(2),
            on_error: if is_polite { OnError::LastWord } else { OnError::Nothing },
            on_drain: if is_polite { OnDrain::Default } else { OnDrain::Stay },
            closes_at_end: is_polite,
            fails_at_timeout: true,
        };
        let mut rng = fastrand::Rng::with_seed(seed);
        let tapes = [Tape::new(&mut rng), Tape::new(&mut rng)];
        let mut record = Record::new(traits, tapes[0], tapes[1]);
        let mut options = ChannelOptions::new().water_marks(4, 8).linger(LINGER);
        if matches!(start, Start::Handshaking | Start::Layered) {
            (options, record.has_greeting) = (options.layer(|| Ok(Greeting::default())), true);
        }
        let (subject, test) = (Subject::new(record), &mut *self.loops[0].borrow_mut());
        let handler = subject.clone();
        let id = if start == Start::Dialled {
            test.with(|cx, _| cx.connect_with("upstream:1", &options, traits.codec, handler))
                .unwrap();
            test.accept().unwrap().0
        } else {
            test.open_with(&options, traits.codec, handler)
        };
        test.set_window(id, 16);
        let peer = MemoryPeer { test: Rc::clone(&self.loops[0]), id, unread: Default::default() };
        self.connections.push(Connection::new(subject, Some(Box::new(peer)), tapes));
    }

    /// Runs both loops until neither has anything more for the other.
    fn rest(&mut self) {
        crate::common::wait_until("the loops rest", || {
            for _ in 0..3 {
                self.loops.iter().for_each(|each| _ = each.borrow_mut().run());
            }
            let record = self.connections[0].subject.record();
            !record.holds.reply || record.ended.is_some() || record.reason.is_some()
        });
    }

    fn advance(&mut self, time: Duration) {
        self.loops.iter().for_each(|each| each.borrow_mut().advance(time));
    }

    fn command(&self, operation: Operation) -> Option<Command> {
        let (partner, other_loop) = (self.connections[1].subject.clone(), self.handles[1].clone());
        Some(match operation {
            Write => Command::Write(LONG_WRITE),
            WriteInVain => Command::WriteInVain(10_000),
            Mark => Command::Mark,
            AddGreeting => Command::AddGreeting,
            Upgrade => Command::Upgrade,
            Pause => Command::Pause,
            Resume => Command::Resume,
            Hold => Command::Hold,
            Ask => Command::Ask(other_loop),
            Reserve => Command::Reserve(3, other_loop, Duration::ZERO),
            Offload => Command::Offload,
            Link => Command::Link(partner),
            Unlink => Command::Unlink(partner),
            Relay => Command::Relay(partner),
            SetTimer => Command::SetTimer(TIMEOUT / 2),
            SetTimeouts => Command::SetTimeouts(Some(TIMEOUT)),
            Move => Command::Move(other_loop),
            HalfClose => Command::HalfClose,
            Close => Command::Close,
            Abort => Command::Abort,
            Detach => Command::Detach,
            Fail => Command::Fail,
            _ => return None,
        })
    }

    fn perform(&mut self, operation: Operation) {
        let (command, is_one_callback) = (self.command(operation), self.setting.is_one_callback);
        let [ours, partner] = &mut self.connections[..] else { unreachable!() };
        match (command, operation) {
            (Some(command), Write) if self.setting.access == Access::HandleWrites => {
                ours.tell(command)
            }
            (Some(command), _) if is_one_callback => {
                ours.subject.record().on_next_read.push(command)
            }
            (Some(command), _) => ours.tell(command),
            (_, CloseByHandle) => ours.close_by_handle(),
            (_, PeerSend) => ours.peer_send(LONG_WRITE),
            (_, PeerReceive) => ours.peer_receive(usize::MAX),
            (_, PeerHalfClose) => ours.peer_half_close(),
            (_, PeerReset) => ours.peer_leave(Left::Reset),
            (_, FillPartner) => partner.tell(Command::Write(LONG_WRITE)),
            (_, PartnerSend) => partner.peer_send(LONG_WRITE),
            (_, PartnerReset) => partner.peer_leave(Left::Reset),
            (_, Wait) => self.advance(TIMEOUT),
            _ => self.shut_down(),
        }
        self.rest();
    }

    /// The second loop is left running, as a group would leave it while the first has channels.
    fn shut_down(&mut self) {
        self.connections.iter_mut().for_each(Connection::note_shutdown);
        _ = self.handles[0].shutdown_gracefully(Duration::ZERO, 10 * LINGER);
    }

    fn play(mut self, sequence: &[Operation]) {
        if self.setting.is_one_callback {
            self.connections[0].tell(Command::Hold);
            self.rest();
            self.connections[0].peer_send(5);
        }
        sequence.iter().for_each(|&operation| self.perform(operation));
        if self.setting.is_one_callback {
            self.connections[0].tell(Command::Release);
            self.rest();
        }
        self.await_all("settled", Connection::has_settled);
        self.await_all("ended", |connection| {
            connection.wind_down();
            connection.has_ended()
        });
        self.reports.extend(self.handles.iter().map(LoopHandle::shutdown_now));
        self.advance(Duration::ZERO);
        let mut report = ShutdownReport::default();
        self.reports.drain(..).for_each(|each| report += each.wait().unwrap());
        let circumstances = Circumstances { has_lone_shutdown: true, ..Circumstances::default() };
        audit(&self.connections, report, circumstances);
    }

    /// The clock moves only when nothing else does, and never as far as the linger time.
    fn await_all(&mut self, what: &str, is_done: fn(&mut Connection) -> bool) {
        for round in 0..12 {
            if self.connections.iter_mut().map(is_done).filter(|is_done| !is_done).count() == 0 {
                return;
            }
            self.rest();
            if round >= 8 {
                self.advance(TIMEOUT / 2);
            }
        }
        panic!("never {what}: {:#?}", self.connections);
    }
}
