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
