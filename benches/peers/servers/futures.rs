//! Servers that are written as futures, on netloop and on tokio.

use std::time::Duration;

use ::netloop::codec::{Lines, Raw};
use ::netloop::task::{self, Stream};

use super::netloop::serve;
use crate::Result;

pub fn echo() -> Result {
    serve::<(), _>(|| {
        task::serve(Raw, |stream: Stream| async move {
            while let Some(data) = stream.recv().await? {
                stream.send(&data).await?;
            }
            Ok(())
        })
    })
}

pub fn lines(work: Duration) -> Result {
    serve::<(), _>(move || {
        task::serve(Lines::default(), move |stream| async move {
            while let Some(line) = stream.recv().await? {
                super::busy::work_on(&line, work);
                stream.send(&line).await?;
            }
            Ok(())
        })
    })
}

pub fn netloop_udp() -> Result {
    ::netloop::EventLoop::new(())?.block_on(async {
        let (socket, burst) = (task::Datagrams::bind(super::LOOPBACK)?, super::bursts());
        println!("{}", socket.local_address());
        loop {
            let (request, peer) = socket.recv_from().await?;
            for data in burst(&request) {
                socket.send_to(data, &peer).await?;
            }
        }
    })?
}

pub fn tokio_udp() -> Result {
    super::tokio::runtime()?.block_on(async {
        let (socket, burst, mut request) =
            (tokio::net::UdpSocket::bind(super::LOOPBACK).await?, super::bursts(), [0; 2048]);
        println!("{}", socket.local_addr()?);
        loop {
            let (count, peer) = socket.recv_from(&mut request).await?;
            for data in burst(&request[..count]) {
                socket.send_to(data, peer).await?;
            }
        }
    })
}

#[cfg(feature = "hyper")]
pub mod web {
    use hyper::server::conn::{http1, http2};
    use hyper::service::service_fn;
    use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

    use super::*;
    use crate::client::http::{BODY, Version};

    async fn hello<B>(_: hyper::Request<B>) -> std::io::Result<hyper::Response<String>> {
        Ok(hyper::Response::new(BODY.into()))
    }

    /// The same service and settings on any runtime. With no date, each reply is the same.
    macro_rules! connection {
        ($version:expr, $io:expr, $executor:expr, $timer:expr) => {
            match $version {
                Version::One => {
                    http1::Builder::new()
                        .timer($timer)
                        .auto_date_header(false)
                        .serve_connection($io, service_fn(hello))
                        .await
                }
                Version::Two => {
                    http2::Builder::new($executor)
                        .timer($timer)
                        .serve_connection($io, service_fn(hello))
                        .await
                }
            }
        };
    }

    pub fn netloop(version: Version) -> Result {
        serve::<(), _>(move || {
            task::serve(Raw, move |stream| async move {
                connection!(version, stream, task::Hyper, task::Hyper)
                    .map_err(std::io::Error::other)
            })
        })
    }

    pub fn tokio(version: Version) -> Result {
        crate::servers::tokio::serve(|stream| async move {
            Ok(connection!(version, TokioIo::new(stream), TokioExecutor::new(), TokioTimer::new())?)
        })
    }
}
