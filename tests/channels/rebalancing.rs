//! Moving channels off a busy loop. The handlers sleep, so the loads do not depend on the cores.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use netloop::codec::Raw;
use netloop::{Channel, ChannelId, EventLoopGroup, Handler, LeastLoaded, Server};

use crate::common::keep_busy;
use crate::probe::*;

/// Each callback about a move, with the index of its loop.
type Moves = Arc<Mutex<Vec<(&'static str, usize)>>>;

/// Takes a millisecond for each message, and passes it to its partner, or back.
#[derive(Clone, Default)]
struct Heavy {
    moves: Moves,
    dials: Option<(SocketAddr, Join)>,
    partner: Option<ChannelId>,
}

#[derive(Clone, Copy, PartialEq)]
enum Join {
    Links,
    Relay,
}

/// The same, as a type that the server does not know by itself.
struct Upstream(Heavy);

impl Handler for Heavy {
    type Codec = Raw;

    fn on_open(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let Some((address, join)) = self.dials else { return Ok(()) };
        let near = ch.id();
        let upstream =
            Upstream(Heavy { moves: self.moves.clone(), dials: None, partner: Some(near) });
        let far = *self.partner.insert(ch.connect(address, Raw, upstream)?);
        match join {
            Join::Links => ch.link(near, far).and(ch.link(far, near)),
            Join::Relay => ch.relay(near, far),
        }
    }

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: &[u8]) -> io::Result<()> {
        thread::sleep(ms(1));
        let to = self.partner.unwrap_or(ch.id());
        ch.channel(to)?.write(data)
    }

    fn on_moving(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        self.moves.lock().unwrap().push(("moving", ch.loop_handle().index()));
        Ok(())
    }

    fn on_moved(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        self.partner = self.partner.map(|id| ch.moved_id(id));
        if let (Some(partner), Some((_, Join::Links))) = (self.partner, self.dials) {
            let me = ch.id();
            assert!(ch.unlink(me, partner) && ch.unlink(partner, me), "a link was lost");
            ch.link(me, partner).and(ch.link(partner, me))?;
        }
        self.moves.lock().unwrap().push(("moved", ch.loop_handle().index()));
        Ok(())
    }
}

impl Handler for Upstream {
    type Codec = Raw;

    fn on_read(&mut self, ch: &mut Channel, state: &mut (), data: &[u8]) -> io::Result<()> {
        self.0.on_read(ch, state, data)
    }

    fn on_moved(&mut self, ch: &mut Channel, state: &mut ()) -> io::Result<()> {
        self.0.on_moved(ch, state)
    }
}

/// Connects `count` clients, which a group of two takes in turn.
fn clients(address: SocketAddr, count: usize) -> Vec<TcpStream> {
    (0..count).map(|_| connect(address)).inspect(|it| assert_echoes(it, b"hello")).collect()
}

/// Keeps each client's loop busy, checking every byte, until `is_done`.
fn press<'a>(clients: impl Iterator<Item = &'a TcpStream>, is_done: impl Fn() -> bool + Sync) {
    let (start, is_done) = (Instant::now(), &is_done);
    thread::scope(|scope| {
        for client in clients {
            scope.spawn(move || {
                while !is_done() {
                    assert!(start.elapsed() < PATIENCE, "never done");
                    assert_echoes(client, &start.elapsed().as_nanos().to_be_bytes());
                }
            });
        }
    });
}

fn press_for<'a>(clients: impl Iterator<Item = &'a TcpStream>, millis: u64) {
    let start = Instant::now();
    press(clients, || start.elapsed() > ms(millis));
}

fn moved(group: &EventLoopGroup) -> [u64; 2] {
    [0, 1].map(|index| group[index].snapshot().rebalanced)
}

#[test]
fn heavy_channels_on_one_loop_spread_and_then_stay() {
    let (group, heavy) = (group_of(2), Heavy::default());
    let moves = heavy.moves.clone();
    let bound = Server::new(&group).rebalance().bind(ANY_PORT, move |_| (Raw, heavy.clone()));
    let clients = clients(address_of(&resolve(bound).unwrap()), 16);
    press(clients.iter().step_by(2), || moved(&group) != [0, 0]);
    press_for(clients.iter().step_by(2), 800);
    let (counts, moves) = (moved(&group), moves.lock().unwrap());
    let (from, count) = (moves[0].1, counts[moves[0].1] as usize);
    assert!((2..=5).contains(&count) && counts[1 - from] == 0, "{counts:?}");
    let told = |what| moves.iter().filter(|&&it| it == what).count();
    assert_eq!(
        [told(("moving", from)), told(("moved", 1 - from)), moves.len()],
        [count, count, 2 * count]
    );
}

#[test]
fn nothing_moves_under_an_even_load_or_for_one_heavy_channel() {
    let group = group_of(2);
    let bound = Server::new(&group).rebalance().bind(ANY_PORT, |_| (Raw, Heavy::default()));
    let clients = clients(address_of(&resolve(bound).unwrap()), 8);
    press_for(clients.iter(), 600);
    assert_goes_quiet(&group[0]);
    press_for(clients.iter().take(1), 600);
    assert_eq!(moved(&group), [0, 0]);
    assert_goes_quiet(&group[0]);
}

#[test]
fn joined_channels_move_together_if_the_server_knows_them_all() {
    let upstreams = group_of(1);
    let upstream = serve_echo(Server::new(&upstreams));
    for (join, is_known) in [(Join::Links, true), (Join::Relay, true), (Join::Relay, false)] {
        let (group, heavy) =
            (group_of(2), Heavy { dials: Some((upstream, join)), ..Heavy::default() });
        let server = Server::new(&group).rebalance();
        let server = if is_known { server.also_moving::<Upstream>() } else { server };
        let bound = server.bind(ANY_PORT, move |_| (Raw, heavy.clone()));
        let clients = clients(address_of(&resolve(bound).unwrap()), 1);
        let from = usize::from(group[0].snapshot().channels == 0);
        group[from].execute(keep_busy::<1000>).unwrap();
        press(clients.iter(), || !is_known || moved(&group)[from] > 0);
        press_for(clients.iter(), if is_known { 50 } else { 500 });
        let count = if is_known { 2 } else { 0 };
        assert_eq!(
            (moved(&group)[from], group[1 - from].snapshot().channels),
            (count, count as usize)
        );
    }
}

#[test]
fn least_loaded_passes_over_a_busy_loop_that_has_fewer_channels() {
    let group =
        EventLoopGroup::builder().threads(2).chooser(LeastLoaded::default()).build().unwrap();
    let _idle = clients(serve_echo(Server::new(&group[1])), 5);
    group[0].execute(keep_busy::<1000>).unwrap();
    wait_until("the loads show", || {
        group[0].snapshot().load > 0.8 && group[1].snapshot().load < 0.1
    });
    assert!((0..10).all(|_| group.next() == &group[1]));
}
