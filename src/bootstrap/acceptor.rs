//! Accepting on one loop, and backing off when accepts fail or the workers have no room.

use std::io;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::handover::{Accepted, Destination, Handed, STUCK_AFTER};
use super::listener::{Accepting, ListenerState, ListeningSocket};
use crate::channel::Permits;
use crate::event_loop::{
    Context, Line, LoopHandle, Next, Status, Throttle, TimerId, WatchId, Worker,
};
use crate::sync::{Mutex, Ordering, lock};
use crate::sys::socket::{self, AcceptError, SockAddr, Socket};
use crate::sys::{Interest, Trigger};
use crate::wire::Address;

/// The pause after a failed accept starts at `SHORTEST_REST`, and doubles up to `LONGEST_REST`.
const SHORTEST_REST: Duration = Duration::from_millis(10);
const LONGEST_REST: Duration = Duration::from_secs(1);

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// No kernel holds more connections for one socket.
const LONGEST_BACKLOG: usize = 1 << 16;

enum Watch {
    /// The selector does not have the socket yet.
    Waiting(Arc<ListeningSocket>),
    Active(WatchId<Arc<ListeningSocket>>),
    Gone,
}

struct State {
    watch: Watch,
    rest: Option<TimerId>,
    next_rest: Duration,
    warnings: Throttle,
    /// Looks for connections that wait at a loop that is stuck.
    rescue: Option<TimerId>,
    /// Whether it waits among the loop's newcomers.
    is_in_line: bool,
}

pub(super) enum Role<B: 'static> {
    Primary,
    /// It accepts only while that loop, which has the same socket, is stuck. Otherwise a new connection only
    /// makes it check again a little later, so a standby costs a few turns a second at most.
    StandbyFor(LoopHandle<B>),
}

/// Lives for as long as its loop holds it: in the socket's handler, a timer or a message.
pub(super) struct Acceptor<B: 'static> {
    boss: LoopHandle<B>,
    role: Role<B>,
    shared: Arc<ListenerState>,
    permits: Arc<Permits>,
    destination: Arc<dyn Destination>,
    socket: Weak<ListeningSocket>,
    /// Whether a nudge is on its way.
    is_nudged: AtomicBool,
    /// Only the boss's thread locks it.
    state: Mutex<State>,
}

impl<B> Acceptor<B> {
    pub(super) fn start(
        boss: &LoopHandle<B>,
        role: Role<B>,
        socket: Arc<ListeningSocket>,
        shared: Arc<ListenerState>,
        destination: Arc<dyn Destination>,
    ) -> io::Result<()> {
        let weak_socket = Arc::downgrade(&socket);
        let (watch, warnings) = (Watch::Waiting(socket), Throttle::default());
        let state = Mutex::new(State {
            watch,
            rest: None,
            next_rest: SHORTEST_REST,
            warnings,
            rescue: None,
            is_in_line: false,
        });
        let counted = Arc::clone(&shared);
        let permits = Permits::new(move || counted.leave());
        let acceptor = Acceptor {
            boss: boss.clone(),
            role,
            shared,
            permits,
            destination,
            socket: weak_socket,
            is_nudged: AtomicBool::new(false),
            state,
        };
        let acceptor = Arc::new(acceptor);
        acceptor.shared.enlist(boss.id(), Arc::downgrade(&acceptor) as _);
        Ok(boss.post(move |cx, _| acceptor.update(cx))?)
    }

    /// Brings the registration into line with the listener's state.
    fn update(self: Arc<Self>, cx: &mut Context<B>) {
        let is_closed = self.shared.is_closed();
        if is_closed {
            self.empty_backlog_if_due(cx);
        }
        let mut state = lock(&self.state);
        let has_lost_primary =
            matches!(&self.role, Role::StandbyFor(it) if it.status() >= Status::ShuttingDown);
        let must_close = is_closed || !cx.is_serving() || has_lost_primary;
        // Only new room cuts a rest short: the failed accept may itself cause a nudge.
        if state.rest.is_some() && self.shared.is_stalled.load(Ordering::SeqCst) && !must_close {
            return;
        }
        if let Some(timer) = state.rest.take() {
            cx.cancel_timer(timer);
        }
        let interest = if self.shared.is_accepting() { Interest::READ } else { Interest::empty() };
        let outcome = match std::mem::replace(&mut state.watch, Watch::Gone) {
            Watch::Active(id) if must_close => return drop(cx.unwatch(id)),
            Watch::Active(id) => {
                state.watch = Watch::Active(id);
                cx.set_interest(id, interest)
            }
            Watch::Waiting(socket) if !must_close => {
                let acceptor = Arc::clone(&self);
                let on_caller =
                    move |_: &_, _, cx: &mut Context<B>, _: &mut B| Ok(acceptor.get_in_line(cx));
                match cx.watch(socket, interest, Trigger::Level, on_caller) {
                    Ok(id) => {
                        cx.close_at_shutdown(id);
                        state.watch = Watch::Active(id);
                        Ok(())
                    }
                    Err(refused) => {
                        state.watch = Watch::Waiting(refused.item);
                        Err(refused.error)
                    }
                }
            }
            Watch::Waiting(_) | Watch::Gone => return,
        };
        drop(state);
        if let Err(error) = outcome
            && self.socket.strong_count() > 0
        {
            self.back_off(cx, &error);
        }
    }

    fn get_in_line(self: &Arc<Self>, cx: &mut Context<B>) -> Next {
        if matches!(&self.role, Role::StandbyFor(primary) if primary.busy_for() < STUCK_AFTER) {
            self.update_after(cx, STUCK_AFTER);
            return Next::Watch(Interest::empty());
        }
        cx.note_key_put_off();
        if !std::mem::replace(&mut lock(&self.state).is_in_line, true) {
            let acceptor = Arc::clone(self);
            cx.wait_in(Line::Newcomers, move |cx, _| acceptor.take_turn(cx));
        }
        Next::Keep
    }

    fn take_turn(self: Arc<Self>, cx: &mut Context<B>) {
        let mut state = lock(&self.state);
        state.is_in_line = false;
        let (Watch::Active(id), Some(listener)) = (&state.watch, self.socket.upgrade()) else {
            return;
        };
        let id = *id;
        drop(state);
        if cx.is_serving()
            && let Next::Watch(interest) = self.accept(&listener, cx)
            && let Err(error) = cx.set_interest(id, interest)
        {
            self.back_off(cx, &error);
        }
    }

    /// Accepts for one slice. The selector reports what is left again.
    fn accept(self: &Arc<Self>, listener: &ListeningSocket, cx: &mut Context<B>) -> Next {
        let mut slice = cx.begin_slice(Worker::Socket);
        loop {
            if !self.destination.has_room() {
                self.rest(cx, SHORTEST_REST);
                // A worker may have made room before the stall was flagged, and so sent no nudge:
                // check again.
                if self.destination.has_room() {
                    self.shared.end_stall();
                }
                return Next::Watch(Interest::empty());
            }
            // Whoever makes room, or resumes the listener, nudges it.
            if !self.shared.reserve() {
                return Next::Watch(Interest::empty());
            }
            match socket::accept(&listener.socket).inspect_err(|_| self.shared.cancel_reservation())
            {
                Ok(accepted) => self.hand_over(cx, listener, accepted),
                Err(AcceptError::Empty) => break,
                Err(AcceptError::Skipped) => {}
                Err(AcceptError::Stalled(error)) => {
                    self.back_off(cx, &error);
                    if socket::is_out_of_descriptors(&error) {
                        self.destination.free_a_descriptor();
                    }
                    return Next::Watch(Interest::empty());
                }
            }
            if !socket::may_have_caller(&listener.socket) || cx.must_yield(&mut slice) {
                break;
            }
        }
        lock(&self.state).next_rest = SHORTEST_REST;
        Next::Keep
    }

    /// For a connection that has been reserved.
    fn hand_over(
        self: &Arc<Self>,
        cx: &mut Context<B>,
        listener: &ListeningSocket,
        (socket, peer): (Socket, SockAddr),
    ) {
        let (peer, permit) = (Address::from_raw(&peer), self.permits.issue());
        // The filter and the chooser are user code, and a panic in them must not close the listener.
        if !cx.guard("accept_if", |_| self.destination.allows(&peer)).unwrap_or(false) {
            // Close with a reset, so that the kernel keeps no TIME_WAIT state.
            _ = socket.set_linger(Some(Duration::ZERO));
            return cx.loop_handle().metrics().refused.add(1);
        }
        let accepted = Accepted { socket, family: listener.family, peer, permit };
        let take = |cx: &mut Context<B>| Arc::clone(&self.destination).take(cx, accepted);
        if let Ok(Handed::ToALane) = cx.guard("a chooser", take) {
            self.rescue_later(cx);
        }
    }

    /// Accepts the whole backlog of a socket that a detach is about to close. Closing would reset
    /// those clients.
    fn empty_backlog_if_due(self: &Arc<Self>, cx: &mut Context<B>) {
        let is_due = |it: &Arc<ListeningSocket>| it.must_be_emptied.swap(false, Ordering::SeqCst);
        let Some(listener) = self.socket.upgrade().filter(is_due) else { return };
        for _ in 0..LONGEST_BACKLOG {
            match socket::accept(&listener.socket) {
                Ok(accepted) => {
                    self.shared.reserve_anyway();
                    self.hand_over(cx, &listener, accepted);
                }
                Err(AcceptError::Skipped) => {}
                Err(_) => break,
            }
        }
    }

    fn rescue_later(self: &Arc<Self>, cx: &mut Context<B>) {
        lock(&self.state).rescue.get_or_insert_with(|| {
            // Weak, so that it keeps no closed listener's state.
            let acceptor = Arc::downgrade(self);
            cx.schedule(STUCK_AFTER, move |cx, _| {
                let Some(acceptor) = acceptor.upgrade() else { return };
                lock(&acceptor.state).rescue = None;
                if Arc::clone(&acceptor.destination).rescue() == Handed::ToALane {
                    acceptor.rescue_later(cx);
                }
            })
        });
    }

    /// The connection stays in the backlog, so going on at once would spin.
    fn back_off(self: &Arc<Self>, cx: &mut Context<B>, cause: &io::Error) {
        let mut state = lock(&self.state);
        if state.warnings.allows(cx.clock().now(), WARNING_INTERVAL) {
            let address = &self.shared.addresses[0];
            log::warn!("cannot accept on {address} for now, and will keep trying: {cause}");
        }
        let rest = state.next_rest;
        state.next_rest = (2 * rest).min(LONGEST_REST);
        drop(state);
        self.rest(cx, rest);
    }

    /// Accepts again after `rest`, or as soon as the stall is ended.
    fn rest(self: &Arc<Self>, cx: &mut Context<B>, rest: Duration) {
        self.shared.is_stalled.store(true, Ordering::SeqCst);
        self.update_after(cx, rest);
    }

    fn update_after(self: &Arc<Self>, cx: &mut Context<B>, delay: Duration) {
        let (acceptor, mut state) = (Arc::clone(self), lock(&self.state));
        let timer = cx.schedule(delay, move |cx, _| {
            lock(&acceptor.state).rest = None;
            acceptor.update(cx);
        });
        if let Some(earlier) = state.rest.replace(timer) {
            cx.cancel_timer(earlier);
        }
    }
}

impl<B> Drop for Acceptor<B> {
    /// A standby ends with its primary.
    fn drop(&mut self) {
        if let Role::Primary = self.role {
            self.shared.nudge();
        }
    }
}

impl<B> Accepting for Acceptor<B> {
    fn nudge(self: Arc<Self>) {
        if !self.is_nudged.swap(true, Ordering::SeqCst) {
            // A loop that refuses has closed its listeners.
            _ = self.boss.clone().post(move |cx, _| {
                self.is_nudged.store(false, Ordering::SeqCst);
                self.update(cx);
            });
        }
    }
}
