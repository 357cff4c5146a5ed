//! No future keeps the loop from other work. Each test would hang if one did.

use std::io::{self, Read, Write};
use std::time::Duration;

use netloop::codec::{Lines, Raw};
use netloop::task::{self, Stream};
use netloop::{EventLoop, Server};

use crate::common::{
    PATIENCE, address_of, assert_echoes, assert_goes_quiet, connect, group_of, ms, resolve, turn,
};
use crate::echo_lines;

#[test]
fn futures_that_never_rest_starve_nobody() {
    let group = group_of(1);
    let listener = resolve(
        Server::new(&group).bind("127.0.0.1:0", |_| task::serve(Lines::default(), echo_lines)),
    )
    .unwrap();
    let mut yielded = group[0].spawn(|| async {
        task::spawn(async {
            loop {
                task::sleep(Duration::ZERO).await;
            }
        });
        task::spawn(async {
            loop {
                _ = task::timeout(Duration::ZERO, std::future::pending::<()>()).await;
            }
        });
        // Two that wake each other, and so never count as having yielded.
        task::spawn(async {
            loop {
                _ = task::spawn(async {}).await;
            }
        });
        for _ in 0..100 {
            task::yield_now().await;
        }
        task::spawn(async {
            loop {
                task::yield_now().await;
            }
        });
        task::sleep(ms(1)).await;
    });
    yielded.wait_timeout(PATIENCE).unwrap().unwrap();
    assert_echoes(connect(address_of(&listener)), b"hello\n");
    resolve(group.submit(|_, _| ())).unwrap();
}

#[test]
fn a_future_with_endless_output_for_a_fast_reader_starves_nobody() {
    async fn produce(stream: Stream) -> io::Result<()> {
        loop {
            stream.send(b"row").await?;
        }
    }
    let group = group_of(1);
    let listener =
        resolve(Server::new(&group).bind("127.0.0.1:0", |_| task::serve(Raw, produce))).unwrap();
    let mut client = connect(address_of(&listener));
    client.read_exact(&mut [0; 3]).unwrap();
    std::thread::spawn(move || io::copy(&mut client, &mut io::sink()));
    resolve(group[0].spawn(|| task::sleep(ms(1)))).unwrap();
}

#[test]
fn a_long_batch_of_slow_messages_takes_many_turns() {
    async fn count_slowly(stream: Stream<Lines>) -> io::Result<()> {
        while stream.recv().await?.is_some() {
            std::thread::sleep(ms(1));
            task::with_loop(|_, count: &mut usize| *count += 1);
        }
        Ok(())
    }
    let mut event_loop = EventLoop::new(0_usize).unwrap();
    let listener = Server::new(event_loop.loop_handle())
        .bind("127.0.0.1:0", |_| task::serve(Lines::default(), count_slowly));
    let mut client = connect(address_of(&listener.wait().unwrap()));
    client.write_all(&[b'\n'; 60]).unwrap();
    while *event_loop.state() < 60 {
        let before = *event_loop.state();
        turn(&mut event_loop, PATIENCE);
        assert!(*event_loop.state() - before <= 12, "from {before} to {}", event_loop.state());
    }
}

#[test]
fn the_replies_to_a_long_batch_are_gathered_but_do_not_wait_for_a_future_that_stops_in_it() {
    const ANSWERED: usize = 12;
    async fn answer_a_few(stream: Stream<Lines>) -> io::Result<()> {
        for _ in 0..ANSWERED {
            let line = stream.recv().await?.unwrap();
            std::thread::sleep(ms(1));
            stream.send(&line).await?;
            task::with_loop(|_, count: &mut usize| *count += 1);
        }
        std::future::pending().await
    }
    let mut event_loop = EventLoop::new(0_usize).unwrap();
    let listener = Server::new(event_loop.loop_handle())
        .bind("127.0.0.1:0", |_| task::serve(Lines::default(), answer_a_few));
    let mut client = connect(address_of(&listener.wait().unwrap()));
    client.write_all(&[b'\n'; 2 * ANSWERED]).unwrap();
    let mut turns_at_work = 0;
    while *event_loop.state() < ANSWERED {
        assert_eq!(event_loop.loop_handle().snapshot().bytes_sent, 0);
        turn(&mut event_loop, PATIENCE);
        turns_at_work += usize::from(*event_loop.state() > 0);
    }
    assert!(turns_at_work > 1);
    client.read_exact(&mut [0; ANSWERED]).unwrap();
}

#[test]
fn a_stream_that_nobody_reads_does_not_make_the_loop_spin() {
    let group = group_of(1);
    let hold = |stream: Stream| async move {
        stream.recv().await?;
        task::draining().await;
        stream.send(b"").await
    };
    let listener =
        resolve(Server::new(&group).bind("127.0.0.1:0", move |_| task::serve(Raw, hold))).unwrap();
    let mut clients = [(); 2].map(|()| connect(address_of(&listener)));
    clients.iter_mut().for_each(|client| client.write_all(b"read").unwrap());
    assert_goes_quiet(&group[0]);
    clients[0].write_all(b"unread").unwrap();
    clients.iter().for_each(|client| client.shutdown(std::net::Shutdown::Write).unwrap());
    assert_goes_quiet(&group[0]);
}
