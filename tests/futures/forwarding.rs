//! In a drain, input that had arrived reaches the stream that a future passes it on to.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, UdpSocket};
use std::thread;
use std::time::Duration;

use netloop::codec::{Lines, Raw};
use netloop::task::{self, Datagrams, Stream};
use netloop::{EventLoop, Server};

use crate::common::{
    Echo, PATIENCE, address_of, connect, group_of, ms, poll_turns, resolve, stall, turn,
};

const MESSAGES: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    Stream,
    /// It waits for a flush after each message, and is then not ready for a moment.
    FlushingStream,
    Datagrams,
}

async fn pass_on(sink: &Stream<Lines>, message: &[u8]) -> io::Result<()> {
    thread::sleep(ms(1));
    sink.send(message).await
}

fn feed_and_forward(
    event_loop: &mut EventLoop,
    source: Source,
    sink: Stream<Lines>,
) -> Option<std::net::TcpStream> {
    if source == Source::Datagrams {
        let socket =
            event_loop.block_on(async { Datagrams::bind("127.0.0.1:0") }).unwrap().unwrap();
        let (client, address) = (
            UdpSocket::bind("127.0.0.1:0").unwrap(),
            socket.local_address().socket_addr().unwrap(),
        );
        (0..MESSAGES).for_each(|_| _ = client.send_to(b"x", address).unwrap());
        event_loop.spawn(async move {
            while let Ok((message, _)) = socket.recv_from().await {
                pass_on(&sink, &message).await.unwrap();
            }
        });
        return None;
    }
    let (codec, handler) = task::serve(Lines::default(), move |stream| async move {
        while let Some(line) = stream.recv().await? {
            pass_on(&sink, &line).await?;
            if source == Source::FlushingStream {
                stream.send(b"ok").await?;
                stream.flush().await?;
            }
        }
        Ok(())
    });
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = connect(listener.local_addr().unwrap());
    client.write_all(&b"x\n".repeat(MESSAGES)).and(client.shutdown(Shutdown::Write)).unwrap();
    event_loop.register(listener.accept().unwrap().0, codec, handler).unwrap();
    Some(client)
}

#[test]
fn no_future_is_told_until_all_has_been_passed_on() {
    for source in [Source::Stream, Source::FlushingStream, Source::Datagrams] {
        let (mut event_loop, listener) =
            (EventLoop::new(()).unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let connecting = Stream::connect(listener.local_addr().unwrap(), Lines::default());
        let sink = event_loop.block_on(connecting).unwrap().unwrap();
        let receiver = listener.accept().unwrap().0;
        receiver.shutdown(Shutdown::Write).unwrap();
        let _client = feed_and_forward(&mut event_loop, source, sink.clone());
        event_loop.spawn(async move {
            task::draining().await;
            sink.close().await
        });
        _ = event_loop.loop_handle().shutdown_gracefully(Duration::ZERO, PATIENCE);
        let report = event_loop.run().unwrap();
        assert_eq!(io::read_to_string(receiver).unwrap(), "x\n".repeat(MESSAGES), "{source:?}");
        assert_eq!((report.channels_cut, report.futures_cut), (0, 0));
    }
}

#[test]
fn a_busy_future_that_takes_no_input_puts_the_drain_off_only_briefly() {
    let mut event_loop = EventLoop::new(()).unwrap();
    event_loop.spawn(async {
        loop {
            thread::sleep(ms(10));
            task::yield_now().await;
        }
    });
    let told = event_loop.spawn(task::draining());
    _ = event_loop.loop_handle().shutdown_gracefully(Duration::ZERO, 100 * PATIENCE);
    poll_turns(&mut event_loop, 2);
    (0..40).take_while(|_| !told.is_finished()).for_each(|_| turn(&mut event_loop, PATIENCE));
    assert!(told.is_finished());
}

#[test]
fn futures_that_the_input_has_spawned_on_another_loop_run_first() {
    const LINES: usize = 200;
    let (group, listener) = (group_of(2), TcpListener::bind("127.0.0.1:0").unwrap());
    let (receiver, home) = (connect(listener.local_addr().unwrap()), group[1].clone());
    let accepted = listener.accept().unwrap().0;
    let sink = resolve(home.submit(|cx, _| cx.register(accepted, Raw, Echo).unwrap())).unwrap();
    let write = move || async move {
        thread::sleep(ms(1));
        task::with_loop(|cx, _: &mut ()| cx.channel(sink)?.write(b"x"))
    };
    let forward = move |stream: Stream<Lines>| async move {
        stream.send(b"ready").await?;
        while stream.recv().await?.is_some() {
            _ = home.spawn(write);
        }
        Ok(())
    };
    let server = Server::new(&group[0])
        .bind("127.0.0.1:0", move |_| task::serve(Lines::default(), forward.clone()));
    let mut client = connect(address_of(&resolve(server).unwrap()));
    client.read_exact(&mut [0; 6]).unwrap();
    let stalled = stall(&group[0]);
    client.write_all(&[b'\n'; LINES]).unwrap();
    _ = group.shutdown_gracefully(Duration::ZERO, PATIENCE);
    drop(stalled);
    assert_eq!(io::read_to_string(receiver).unwrap().len(), LINES);
}
