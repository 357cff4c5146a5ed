//! Servers on tokio, on a runtime of one thread unless they say otherwise, with a task for each connection.

use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{broadcast, mpsc};
use tokio_util::codec::{AnyDelimiterCodec, Decoder, Encoder, LengthDelimitedCodec, LinesCodec};

use super::{BUFFER_BYTES, MAX_FRAME_BYTES, listen, producer, scratch_path, upstream};
use crate::Result;
use crate::measure::work_for;

pub fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

pub(super) fn serve<F>(task: impl Fn(TcpStream) -> F) -> Result
where
    F: Future<Output = Result> + Send + 'static,
{
    serve_on(runtime()?, task)
}

fn serve_on<F>(runtime: Runtime, task: impl Fn(TcpStream) -> F) -> Result
where
    F: Future<Output = Result> + Send + 'static,
{
    runtime.block_on(async {
        let listener = TcpListener::from_std(listen()?)?;
        loop {
            tokio::spawn(task(listener.accept().await?.0));
        }
    })
}

/// Echoes through a buffer that suits messages of `bytes`. It has room to spare, for tokio takes a
/// short read to mean that the socket is drained.
pub(super) async fn copy(mut stream: impl AsyncRead + AsyncWrite + Unpin, bytes: usize) -> Result {
    let mut buffer = vec![0; (2 * bytes).clamp(4096, BUFFER_BYTES)];
    while let count @ 1.. = stream.read(&mut buffer).await? {
        stream.write_all(&buffer[..count]).await?;
        stream.flush().await?;
    }
    Ok(())
}

pub fn echo(bytes: usize) -> Result {
    serve(|stream| copy(stream, bytes))
}

/// Sleeps whenever it is more than netloop's 20 ms ahead of the rate.
pub fn limited_echo(rate: u64) -> Result {
    serve(|mut stream| async move {
        let (mut buffer, mut paid_until) = (vec![0; BUFFER_BYTES], tokio::time::Instant::now());
        while let count @ 1.. = stream.read(&mut buffer).await? {
            stream.write_all(&buffer[..count]).await?;
            let now = tokio::time::Instant::now();
            paid_until = paid_until.max(now) + Duration::from_secs_f64(count as f64 / rate as f64);
            if paid_until > now + Duration::from_millis(20) {
                tokio::time::sleep_until(paid_until - Duration::from_millis(10)).await;
            }
        }
        Ok(())
    })
}

pub fn two_workers(work: Duration) -> Result {
    let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    serve_on(runtime, |mut stream| async move {
        let mut buffer = vec![0; 4096];
        while let count @ 1.. = stream.read(&mut buffer).await? {
            work_for(work);
            stream.write_all(&buffer[..count]).await?;
        }
        Ok(())
    })
}

/// Holds no buffer while it waits.
pub fn lean_echo() -> Result {
    serve(|mut stream| async move {
        loop {
            stream.readable().await?;
            let mut buffer = Vec::with_capacity(4096);
            match stream.try_read_buf(&mut buffer) {
                Ok(1..) => stream.write_all(&buffer).await?,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                _ => return Ok(()),
            }
        }
    })
}

pub fn unix_echo(bytes: usize) -> Result {
    runtime()?.block_on(async {
        let listener = UnixListener::bind(scratch_path())?;
        println!("{}", scratch_path().display());
        loop {
            tokio::spawn(copy(listener.accept().await?.0, bytes));
        }
    })
}

/// Echoes frames, and flushes only when there is no whole one left to decode.
pub(super) async fn reframe<C, T>(
    mut stream: TcpStream,
    mut codec: C,
    reply: impl Fn(C::Item) -> T,
) -> Result
where
    C: Decoder<Error: std::error::Error + Send + Sync + 'static>,
    C: Encoder<T, Error = <C as Decoder>::Error>,
{
    let (mut input, mut output) = (BytesMut::with_capacity(8192), BytesMut::new());
    while stream.read_buf(&mut input).await? > 0 {
        while let Some(frame) = codec.decode(&mut input)? {
            codec.encode(reply(frame), &mut output)?;
        }
        stream.write_all_buf(&mut output).await?;
        input.reserve(8192);
    }
    Ok(())
}

pub fn length_frames() -> Result {
    serve(|stream| reframe(stream, LengthDelimitedCodec::new(), BytesMut::freeze))
}

/// tokio-util has no such codec, so this is one as its documentation teaches.
pub fn varint_frames() -> Result {
    struct Varint;

    impl Decoder for Varint {
        type Item = BytesMut;
        type Error = io::Error;

        fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<BytesMut>> {
            let Some(last) = input.iter().take(5).position(|&byte| byte < 0x80) else {
                return Ok(None);
            };
            let len =
                input[..=last].iter().rfold(0, |len, &byte| len << 7 | usize::from(byte & 0x7f));
            if input.len() <= last + len {
                input.reserve(len.min(MAX_FRAME_BYTES) + last + 1 - input.len());
                return Ok(None);
            }
            input.advance(last + 1);
            Ok(Some(input.split_to(len)))
        }
    }

    impl Encoder<BytesMut> for Varint {
        type Error = io::Error;

        fn encode(&mut self, frame: BytesMut, output: &mut BytesMut) -> io::Result<()> {
            output.extend_from_slice(&crate::client::varint(frame.len()));
            output.extend_from_slice(&frame);
            Ok(())
        }
    }

    serve(|stream| reframe(stream, Varint, |frame| frame))
}

/// `LinesCodec` also checks for UTF-8, so its netloop counterpart does too.
pub fn lines() -> Result {
    serve(|stream| reframe(stream, LinesCodec::new_with_max_length(MAX_FRAME_BYTES), |line| line))
}

/// `AnyDelimiterCodec` writes only text, and checking the bytes would be extra work, so the replies
/// are framed by hand.
pub fn delimited() -> Result {
    struct Delimited(AnyDelimiterCodec);

    impl Decoder for Delimited {
        type Item = Bytes;
        type Error = io::Error;

        fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Bytes>> {
            self.0.decode(input).map_err(io::Error::other)
        }
    }

    impl Encoder<Bytes> for Delimited {
        type Error = io::Error;

        fn encode(&mut self, frame: Bytes, output: &mut BytesMut) -> io::Result<()> {
            output.reserve(frame.len() + 1);
            output.extend_from_slice(&frame);
            output.extend_from_slice(b"\n");
            Ok(())
        }
    }

    serve(|stream| {
        let codec = AnyDelimiterCodec::new_with_max_length(vec![b'\n'], vec![], MAX_FRAME_BYTES);
        reframe(stream, Delimited(codec), |frame| frame)
    })
}

/// tokio-util has no such codec, so this is one as its documentation teaches.
pub fn fixed_length(bytes: usize) -> Result {
    struct Fixed(usize);

    impl Decoder for Fixed {
        type Item = BytesMut;
        type Error = io::Error;

        fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<BytesMut>> {
            input.reserve(self.0.saturating_sub(input.len()));
            Ok((input.len() >= self.0).then(|| input.split_to(self.0)))
        }
    }

    impl Encoder<BytesMut> for Fixed {
        type Error = io::Error;

        fn encode(&mut self, frame: BytesMut, output: &mut BytesMut) -> io::Result<()> {
            output.extend_from_slice(&frame);
            Ok(())
        }
    }

    serve(|stream| reframe(stream, Fixed(bytes), |frame| frame))
}

/// If it `gathers`, a receiver writes all the lines that are waiting at once.
pub fn fan_out(gathers: bool) -> Result {
    let room = broadcast::Sender::<Bytes>::new(1024);
    serve(|stream| {
        let room = room.clone();
        async move {
            let (mut stream, mut line) = (BufReader::new(stream), Vec::new());
            while stream.read_until(b'\n', &mut line).await? > 1 {
                room.send(std::mem::take(&mut line).into())?;
            }
            let mut lines = room.subscribe();
            stream.write_all(&line).await?;
            loop {
                let first = lines.recv().await?;
                if gathers {
                    line.clear();
                    line.extend_from_slice(&first);
                    while let Ok(next) = lines.try_recv() {
                        line.extend_from_slice(&next);
                    }
                }
                stream.write_all(if gathers { &line } else { &first }).await?;
            }
        }
    })
}

pub fn relay() -> Result {
    serve(|mut near| async move {
        let mut far = TcpStream::connect(upstream()?).await?;
        far.set_nodelay(true)?;
        tokio::io::copy_bidirectional_with_sizes(&mut near, &mut far, BUFFER_BYTES, BUFFER_BYTES)
            .await?;
        Ok(())
    })
}

/// Another thread sends the reply in pieces to a task, which writes all that are waiting at once.
pub fn handle_writes(bytes: usize) -> Result {
    let requests = producer(bytes, |to: &mpsc::UnboundedSender<_>, piece| _ = to.send(piece));
    serve(|stream| {
        let ((mut reader, mut writer), requests) = (stream.into_split(), requests.clone());
        let ((sender, mut pieces), mut batch) = (mpsc::unbounded_channel(), Vec::new());
        tokio::spawn(async move {
            while reader.read_u8().await.is_ok() && requests.send(sender.clone()).is_ok() {}
        });
        async move {
            while pieces.recv_many(&mut batch, 4096).await > 0 {
                writer.write_all(batch.as_flattened()).await?;
                batch.clear();
            }
            Ok(())
        }
    })
}
