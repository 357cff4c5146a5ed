//! New connections, when loops are stuck or descriptors have run out.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use netloop::codec::Raw;
use netloop::{Client, Error, Server};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use crate::probe::*;

#[test]
fn a_stuck_loop_is_passed_over_and_what_waited_for_it_is_served() {
    let group = group_of(3);
    let address = serve_echo(Server::new(&group));
    let _stalled = stall(&group[2]);
    let clients: Vec<_> = (0..3).map(|_| connect(address)).collect();
    clients.iter().for_each(|client| assert_echoes(client, b"first"));
    (0..300).for_each(|_| assert_echoes(connect(address), b"later"));
    let stuck = group[2].snapshot();
    assert!(stuck.passed_over >= 100 && stuck.pending_tasks <= 1, "{stuck:?}");
}

#[test]
fn a_stuck_loop_that_accepts_has_a_standby_which_ends_with_it() {
    let group = group_of(3);
    let (listener, _) = serve(Server::new(&group), echo);
    assert_echoes(connect(address_of(&listener)), b"before");
    let stalled = stall(&group[0]);
    (0..30).for_each(|_| assert_echoes(connect(address_of(&listener)), b"meanwhile"));
    drop(stalled);
    resolve(group[0].shutdown_now()).unwrap();
    wait_until("the listener has closed", || {
        std::net::TcpStream::connect(address_of(&listener)).is_err()
    });
}

#[test]
fn with_every_worker_stuck_clients_wait_in_the_backlog() {
    let (boss, workers) = (group_of(1), group_of(1));
    let (listener, _) = serve(Server::new(&workers).boss(&boss), echo);
    let stalled = stall(&workers[0]);
    let clients: Vec<_> = (0..100).map(|_| connect(address_of(&listener))).collect();
    wait_until("the lane is full", || listener.connections() >= 64);
    std::thread::sleep(ms(700));
    assert_eq!(listener.connections(), 64);
    drop(stalled);
    clients.iter().for_each(|client| assert_echoes(client, b"served"));
}

#[test]
fn only_a_silent_accepted_channel_gives_way_to_a_newcomer_or_a_connect() {
    in_own_process(|| {
        let group = group_of(2);
        let (adopted, adopted_peer) = tcp_pair();
        resolve(group.register(adopted, || (Raw, Echo))).unwrap();
        let (listener, log) =
            serve(Server::new(&group), |ch: &mut netloop::Channel, seen: &Seen| {
                match seen {
                    Message(bytes) if bytes == b"wait" => ch.pause_for_reply(),
                    Message(bytes) if bytes == b"feed me" => ch.set_timer(ms(500)),
                    Timer => return ch.write(b".").map(|()| ch.set_timer(ms(500))),
                    Message(bytes) if bytes == b"ping" => return ch.write(bytes),
                    _ => {}
                }
                Ok(())
            });
        let address = address_of(&listener);
        let began = Instant::now();
        let [mut waiting, mut fed, mut talker] = [(); 3].map(|()| connect(address));
        waiting.write_all(b"wait").and_then(|()| fed.write_all(b"feed me")).unwrap();
        let silent = [(); 8].map(|()| connect(address));
        wait_until("all are accepted", || listener.connections() == 11);

        let (upstream, newcomer) = (
            std::net::TcpListener::bind(ANY_PORT).unwrap(),
            Socket::new(Domain::IPV4, Type::STREAM, None).unwrap(),
        );
        setrlimit(RLIMIT_NOFILE, 128, getrlimit(RLIMIT_NOFILE).unwrap().1).unwrap();
        let _all_the_rest: Vec<_> = std::iter::from_fn(|| upstream.try_clone().ok()).collect();
        newcomer
            .connect(&address.into())
            .and_then(|()| newcomer.set_read_timeout(Some(ms(500))))
            .unwrap();
        (&newcomer).write_all(b"ping").unwrap();
        while (&newcomer).read(&mut [0; 4]).is_err() {
            talker.write_all(b"unanswered").unwrap();
            assert!(began.elapsed() < PATIENCE, "the newcomer is locked out");
        }
        assert!(began.elapsed() >= Duration::from_secs(10));

        std::thread::sleep(ms(500));
        resolve(Client::new(&group).connect(upstream.local_addr().unwrap(), || (Raw, Echo)))
            .unwrap();
        wait_until("both are told", || log.count(&Closed(Own(Error::Displaced))) >= 2);
        let is_cut = |peer: &std::net::TcpStream| peer.take_error().unwrap().is_some();
        let shed: u64 = group.loops().iter().map(|each| each.snapshot().shed_for_descriptors).sum();
        assert_eq!(silent.iter().filter(|peer| is_cut(peer)).count() as u64, shed);
        assert!(shed <= 3 && ![waiting, fed, talker, adopted_peer].iter().any(is_cut));
    });
}
