//! Servers whose requests are answered by another thread, with each connection's replies in order.

use std::io;

use bytes::{Buf, BytesMut};
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use netloop::codec::FixedLength;
use netloop::{Channel, EventLoopGroup, Server};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};

use super::LOOPBACK;
use super::netloop::{listen, on_read};
use crate::Result;

pub const REQUEST_BYTES: usize = 32;
/// netloop's default.
const WINDOW: usize = 128;

type Request = [u8; REQUEST_BYTES];

pub fn netloop() -> Result {
    let group = EventLoopGroup::builder().threads(2).build()?;
    let shard = group[1].clone();
    shard.start()?;
    let ask = move |ch: &mut Channel, request: &[u8]| {
        let (reply, request) =
            (ch.reserve_reply()?, Request::try_from(request).map_err(io::Error::other)?);
        Ok(ch.execute_on(&shard, move |_, _| reply.write(request))?)
    };
    listen(Server::new(&group[0]), LOOPBACK, move || {
        on_read(FixedLength::new(REQUEST_BYTES), ask.clone())
    })?;
    Ok(group.join().map(drop)?)
}

/// It takes requests in batches, and writes all the replies that are ready at once.
pub fn tokio() -> Result {
    let (shard, mut requests) = mpsc::channel::<(Request, oneshot::Sender<Request>)>(1024);
    let runtime = super::tokio::runtime()?;
    std::thread::spawn(move || {
        runtime.block_on(async {
            let mut batch = Vec::new();
            while requests.recv_many(&mut batch, 1024).await > 0 {
                batch.drain(..).for_each(|(request, reply)| _ = reply.send(request));
            }
        });
    });
    super::tokio::serve(|mut stream| {
        let shard = shard.clone();
        async move {
            let (mut input, mut output, mut replies) =
                (BytesMut::with_capacity(8192), Vec::new(), FuturesOrdered::new());
            loop {
                while replies.len() < WINDOW
                    && let Some(&request) = input.first_chunk()
                {
                    let (reply, answer) = oneshot::channel();
                    shard.send((request, reply)).await?;
                    replies.push_back(answer);
                    input.advance(REQUEST_BYTES);
                }
                input.reserve(4096);
                tokio::select! {
                    biased;
                    Some(first) = replies.next() => {
                        output.extend_from_slice(&first?);
                        while let Some(Some(next)) = replies.next().now_or_never() {
                            output.extend_from_slice(&next?);
                        }
                        stream.write_all(&output).await?;
                        output.clear();
                    }
                    count = stream.read_buf(&mut input), if replies.len() < WINDOW => if count? == 0 {
                        return Ok(());
                    }
                }
            }
        }
    })
}
