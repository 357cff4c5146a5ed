//! Servers that echo for a quiet client, and work hard for its neighbours.
//!
//! A request of one byte asks for that work. Each job has a server on netloop and one on tokio.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use ::netloop::codec::{Lines, Raw};
use ::netloop::{
    Bytes, Channel, ChannelId, Context, DatagramHandler, DatagramSocket, EventLoop, EventLoopGroup,
    Handler, Packet, Server,
};
use ::tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use ::tokio::net::{TcpStream, UdpSocket};
use ::tokio::sync::{broadcast, oneshot};
use tokio_util::codec::LinesCodec;

use super::netloop::{listen, main_loop, on_read, serve};
use super::{LOOPBACK, tokio};
use crate::Result;
use crate::client::beside::{PUBLISH, SUBSCRIBE};
use crate::client::pattern;
use crate::measure::work_for;

/// A batch is this many tasks or timers, each of which works for this long.
const BATCH: (usize, Duration) = (2000, Duration::from_micros(5));

/// A producer makes its reply in rows of this many bytes, each of which takes this long.
const ROW: (usize, Duration) = (64, Duration::from_nanos(100));
pub const REPLY_BYTES: usize = 4 << 20;

const DATAGRAM_WORK: Duration = Duration::from_micros(20);

/// The quiet client's lines are the longer ones.
pub(super) fn work_on(line: &[u8], work: Duration) {
    if line.len() < 16 {
        work_for(work);
    }
}

pub fn netloop_lines(work: Duration) -> Result {
    serve(move || {
        on_read(Lines::default(), move |ch, line| {
            work_on(line, work);
            ch.write(line)
        })
    })
}

pub fn tokio_lines(work: Duration) -> Result {
    tokio::serve(|stream| {
        tokio::reframe(stream, LinesCodec::new(), move |line: String| {
            work_on(line.as_bytes(), work);
            line
        })
    })
}

fn netloop_on_request(
    job: impl Fn(&mut Channel, u8) -> io::Result<()> + Clone + Send + Sync + 'static,
) -> Result {
    serve(move || {
        let job = job.clone();
        on_read(
            Raw,
            move |ch, data| if let &[byte] = data { job(ch, byte) } else { ch.write(data) },
        )
    })
}

/// `job` is lent the stream, and gives it back.
fn tokio_on_request<F>(job: impl Fn(TcpStream, u8) -> F + Clone + Send + 'static) -> Result
where
    F: Future<Output = Result<TcpStream>> + Send,
{
    tokio::serve(|mut stream| {
        let (job, mut buffer) = (job.clone(), [0; 64]);
        async move {
            loop {
                match stream.read(&mut buffer).await? {
                    0 => return Ok(()),
                    1 => stream = job(stream, buffer[0]).await?,
                    count => stream.write_all(&buffer[..count]).await?,
                }
            }
        }
    })
}

/// Returns what has a thread of its own run a closure.
fn other_thread() -> mpsc::Sender<Box<dyn FnOnce() + Send>> {
    let (sender, jobs) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
    std::thread::spawn(move || jobs.into_iter().for_each(|job| job()));
    sender
}

fn answer(id: ChannelId, byte: u8) -> impl FnOnce(&mut Context, &mut ()) {
    move |cx, _| cx.channel(id).and_then(|mut ch| ch.write(&[byte])).expect("a client that waits")
}

pub fn netloop_tasks() -> Result {
    let thread = other_thread();
    netloop_on_request(move |ch, byte| {
        let (handle, id) = (ch.loop_handle().clone(), ch.id());
        let batch = move || {
            (0..BATCH.0).for_each(|_| handle.execute(|_, _| work_for(BATCH.1)).expect("a loop"));
            handle.execute(answer(id, byte)).expect("a loop");
        };
        thread.send(Box::new(batch)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    })
}

pub fn tokio_tasks() -> Result {
    let thread = other_thread();
    tokio_on_request(move |mut stream, byte| {
        let ((done, is_done), runtime) = (oneshot::channel(), ::tokio::runtime::Handle::current());
        _ = thread.send(Box::new(move || {
            (0..BATCH.0).for_each(|_| drop(runtime.spawn(async { work_for(BATCH.1) })));
            runtime.spawn(async { done.send(()) });
        }));
        async move {
            is_done.await?;
            Ok(stream.write_u8(byte).await.map(|()| stream)?)
        }
    })
}

pub fn netloop_timers() -> Result {
    netloop_on_request(|ch, byte| {
        let (now, id) = (ch.now(), ch.id());
        (0..BATCH.0).for_each(|_| _ = ch.schedule_at(now, |_, _| work_for(BATCH.1)));
        ch.schedule_at(now, answer(id, byte));
        Ok(())
    })
}

pub fn tokio_timers() -> Result {
    tokio_on_request(|mut stream, byte| async move {
        let now = ::tokio::time::Instant::now();
        let ring = || async move {
            ::tokio::time::sleep_until(now).await;
            work_for(BATCH.1);
        };
        ::tokio::task::JoinSet::from_iter((0..BATCH.0).map(|_| ring())).join_all().await;
        Ok(stream.write_u8(byte).await.map(|()| stream)?)
    })
}

pub fn netloop_producer() -> Result {
    struct Rows {
        all: &'static [u8],
        unsent: &'static [u8],
    }

    impl Handler for Rows {
        type Codec = Raw;

        fn on_read(&mut self, ch: &mut Channel, state: &mut (), data: &[u8]) -> io::Result<()> {
            if data.len() > 1 {
                return ch.write(data);
            }
            self.unsent = self.all;
            self.on_writability(ch, state, true)
        }

        fn on_writability(&mut self, ch: &mut Channel, _: &mut (), _: bool) -> io::Result<()> {
            while ch.is_writable()
                && let Some(row) = self.unsent.split_off(..ROW.0)
            {
                work_for(ROW.1);
                ch.write(row)?;
            }
            Ok(())
        }
    }

    let all: &[u8] = pattern(REPLY_BYTES).leak();
    serve(move || (Raw, Rows { all, unsent: &[] }))
}

pub fn tokio_producer() -> Result {
    let all: &[u8] = pattern(REPLY_BYTES).leak();
    tokio_on_request(move |stream, _| async move {
        let mut writer = BufWriter::new(stream);
        for row in all.chunks(ROW.0) {
            work_for(ROW.1);
            writer.write_all(row).await?;
        }
        writer.flush().await?;
        Ok(writer.into_inner())
    })
}

pub fn netloop_download() -> Result {
    let all = Bytes::from(pattern(REPLY_BYTES));
    netloop_on_request(move |ch, _| {
        ch.write_with(|output| {
            output.put_shared(all.clone());
            Ok(())
        })
    })
}

pub fn tokio_download() -> Result {
    let all: &[u8] = pattern(REPLY_BYTES).leak();
    tokio_on_request(move |mut stream, _| async move {
        Ok(stream.write_all(all).await.map(|()| stream)?)
    })
}

pub fn netloop_audience() -> Result {
    let room = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    netloop_on_request(move |ch, byte| {
        let mut room = room.lock().expect("no panic");
        if [byte] == PUBLISH {
            return room.iter().try_for_each(|&id| ch.channel(id)?.write(PUBLISH));
        }
        room.push(ch.id());
        ch.write(SUBSCRIBE)
    })
}

pub fn tokio_audience() -> Result {
    let room = broadcast::Sender::new(16);
    tokio_on_request(move |mut stream, byte| {
        let room = room.clone();
        async move {
            if [byte] == PUBLISH {
                return Ok(room.send(()).map(|_| stream)?);
            }
            let mut messages = room.subscribe();
            stream.write_all(SUBSCRIBE).await?;
            loop {
                messages.recv().await?;
                stream.write_all(PUBLISH).await?;
            }
        }
    })
}

pub fn netloop_datagrams() -> Result {
    struct Slow;

    impl DatagramHandler for Slow {
        fn on_packet(
            &mut self,
            socket: &mut DatagramSocket,
            _: &mut (),
            packet: Packet,
        ) -> io::Result<()> {
            work_for(DATAGRAM_WORK);
            socket.send_to(packet.data, packet.from)
        }
    }

    let mut event_loop: EventLoop = main_loop()?;
    let id = event_loop.bind_datagram(LOOPBACK, Slow)?;
    let address = event_loop.datagram(id)?.local_address()?;
    listen(Server::new(event_loop.loop_handle()), address, || {
        on_read(Raw, |ch, data| ch.write(data))
    })?;
    Ok(event_loop.run().map(drop)?)
}

pub fn tokio_datagrams() -> Result {
    async fn answer_all(socket: UdpSocket) -> Result {
        let mut buffer = [0; 2048];
        loop {
            let (count, from) = socket.recv_from(&mut buffer).await?;
            work_for(DATAGRAM_WORK);
            socket.send_to(&buffer[..count], from).await?;
        }
    }

    // The quiet client comes first, and shows the port.
    tokio::serve(|stream| async move {
        ::tokio::spawn(answer_all(UdpSocket::bind(stream.local_addr()?).await?));
        tokio::copy(stream, 64).await
    })
}

pub fn netloop_rebalanced(work: Duration) -> Result {
    let group = EventLoopGroup::builder().threads(2).build()?;
    let answer = move |ch: &mut Channel, data: &[u8]| {
        work_for(work);
        ch.write(data)
    };
    let listener = Server::new(&group).rebalance().bind(LOOPBACK, move |_| on_read(Raw, answer));
    println!("{}", listener.wait()?.local_address());
    Ok(group.join().map(drop)?)
}
