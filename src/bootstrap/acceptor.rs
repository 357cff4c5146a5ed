//! Accepting on one loop, and handing each connection to its worker.

use std::any::Any;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Workers;
use super::listener::{Accepting, ListenerState, ListeningSocket};
use crate::channel::{ChannelOptions, Handler, Permit, Permits};
use crate::event_loop::{Context, LoopHandle, Next, Time, TimerId, WatchId};
use crate::sync::{Mutex, Ordering, lock};
use crate::sys::socket::{self, AcceptError, Socket};
use crate::sys::{Interest, Trigger};
use crate::wire::{Address, Family, Transport};

/// One listener's share of a turn.
const ACCEPTS_PER_TURN: usize = 64;

/// The pause after a failed accept starts at the first, and doubles up to the second.
const SHORTEST_REST: Duration = Duration::from_millis(10);
const LONGEST_REST: Duration = Duration::from_secs(1);

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Accepted {
    socket: Socket,
    peer: Address,
    permit: Permit,
}

/// Where accepted connections go. The boss does not know the workers' state type.
pub(super) trait Destination: Send + Sync {
    /// `boss` is the accepting loop's context.
    fn take(self: Arc<Self>, boss: &mut dyn Any, accepted: Accepted);
}

pub(super) struct Handover<S: 'static, F> {
    pub(super) workers: Workers<S>,
    pub(super) options: ChannelOptions,
    pub(super) family: Family,
    pub(super) inherits_options: bool,
    pub(super) make: Arc<F>,
}

impl<S, H, F> Destination for Handover<S, F>
where
    H: Handler<S>,
    F: Fn(&Address) -> (H::Codec, H) + Send + Sync + 'static,
{
    fn take(self: Arc<Self>, boss: &mut dyn Any, accepted: Accepted) {
        let worker = self.workers.next(accepted.peer.socket_addr().map(|peer| peer.ip()));
        match boss.downcast_mut::<Context<S>>() {
            Some(cx) if cx.loop_handle() == worker => self.open(cx, accepted),
            _ => {
                let handover = Arc::clone(&self);
                if let Err(refused) = worker.post(move |cx, _| handover.open(cx, accepted)) {
                    log::debug!("dropping a new connection: {refused}");
                }
            }
        }
    }
}

impl<S, H, F> Handover<S, F>
where
    H: Handler<S>,
    F: Fn(&Address) -> (H::Codec, H),
{
    fn open(&self, cx: &mut Context<S>, Accepted { socket, peer, permit }: Accepted) {
        let prepared = cx.check_open().and_then(|()| match self.inherits_options {
            true => Ok(()),
            false => self.options.apply(&socket, self.family),
        });
        match prepared.and_then(|()| cx.guard("a server's factory", |_| (self.make)(&peer))) {
            Ok((codec, handler)) => {
                let transport = Transport::Socket(socket, self.family);
                cx.open_channel(transport, peer, &self.options, Some(permit), codec, handler);
            }
            Err(error) => log::debug!("dropping the connection from {peer}: {error}"),
        }
    }
}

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
    next_warning: Time,
}

/// Lives for as long as its loop holds it: in the socket's handler, a timer or a message.
pub(super) struct Acceptor<B: 'static> {
    boss: LoopHandle<B>,
    shared: Arc<ListenerState>,
    permits: Arc<Permits>,
    destination: Arc<dyn Destination>,
    socket: Weak<ListeningSocket>,
    /// Only the boss's thread locks it.
    state: Mutex<State>,
}

impl<B> Acceptor<B> {
    pub(super) fn start(
        boss: &LoopHandle<B>,
        socket: ListeningSocket,
        shared: Arc<ListenerState>,
        destination: Arc<dyn Destination>,
    ) -> io::Result<()> {
        let socket = Arc::new(socket);
        let weak_socket = Arc::downgrade(&socket);
        let (watch, next_warning) = (Watch::Waiting(socket), Time::default());
        let state = Mutex::new(State { watch, rest: None, next_rest: SHORTEST_REST, next_warning });
        let counted = Arc::clone(&shared);
        let permits = Permits::new(move || counted.leave());
        let acceptor = Acceptor {
            boss: boss.clone(),
            shared,
            permits,
            destination,
            socket: weak_socket,
            state,
        };
        let acceptor = Arc::new(acceptor);
        acceptor.shared.enlist(boss.id(), Arc::downgrade(&acceptor) as _);
        Ok(boss.post(move |cx, _| acceptor.update(cx))?)
    }

    /// Brings the registration into line with the listener's state.
    fn update(self: Arc<Self>, cx: &mut Context<B>) {
        let mut state = lock(&self.state);
        let must_close = self.shared.is_closed() || !cx.is_serving();
        // Only a freed descriptor cuts a rest short: the failed accept may itself cause a nudge.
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
                let accept =
                    move |socket: &Arc<ListeningSocket>, _, cx: &mut Context<B>, _: &mut B| {
                        Ok(acceptor.accept(&socket.socket, cx))
                    };
                match cx.watch(socket, interest, Trigger::Level, accept) {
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
            self.rest(cx, &error);
        }
    }

    fn accept(self: &Arc<Self>, listener: &Socket, cx: &mut Context<B>) -> Next {
        for _ in (0..ACCEPTS_PER_TURN).take_while(|&n| n == 0 || socket::may_have_caller(listener))
        {
            // Whoever makes room, or resumes the listener, nudges it.
            if !self.shared.reserve() {
                return Next::Watch(Interest::empty());
            }
            match socket::accept(listener).inspect_err(|_| self.shared.cancel_reservation()) {
                Ok((socket, peer)) => {
                    let permit = self.permits.issue();
                    let accepted = Accepted { socket, peer: Address::from_raw(&peer), permit };
                    // A chooser is user code, and must not cost the listener its life.
                    _ = cx
                        .guard("a chooser", |cx| Arc::clone(&self.destination).take(cx, accepted));
                }
                Err(AcceptError::Empty) => break,
                Err(AcceptError::Skipped) => {}
                Err(AcceptError::Stalled(error)) => {
                    self.rest(cx, &error);
                    return Next::Watch(Interest::empty());
                }
            }
        }
        lock(&self.state).next_rest = SHORTEST_REST;
        Next::Keep
    }

    /// The connection stays in the backlog, so going on at once would spin.
    fn rest(self: &Arc<Self>, cx: &mut Context<B>, cause: &io::Error) {
        let (mut state, now) = (lock(&self.state), cx.clock().now());
        if now >= state.next_warning {
            state.next_warning = now + WARNING_INTERVAL;
            log::warn!(
                "cannot accept on {} for now, and will keep trying: {cause}",
                self.shared.address
            );
        }
        self.shared.is_stalled.store(true, Ordering::SeqCst);
        let (acceptor, rest) = (Arc::clone(self), state.next_rest);
        state.next_rest = (2 * rest).min(LONGEST_REST);
        let timer = cx.schedule(rest, move |cx, _| {
            lock(&acceptor.state).rest = None;
            acceptor.update(cx);
        });
        if let Some(earlier) = state.rest.replace(timer) {
            cx.cancel_timer(earlier);
        }
    }
}

impl<B> Accepting for Acceptor<B> {
    fn nudge(self: Arc<Self>) {
        // A loop that refuses has closed its listeners.
        _ = self.boss.clone().post(move |cx, _| self.update(cx));
    }

    fn duplicate_socket(&self) -> Option<io::Result<OwnedFd>> {
        Some(self.socket.upgrade()?.socket.try_clone().map(OwnedFd::from))
    }
}
