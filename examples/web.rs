//! hyper on netloop, over HTTP/1.1 and cleartext HTTP/2: `/` says hello, and `POST /echo` returns the body. Run it
//! with `--features hyper`, and try it with `curl 127.0.0.1:7009`.

mod support;

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{self, Either};
use http_body_util::Either::{Left, Right};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::server::conn::auto;
use netloop::codec::Raw;
use netloop::task::{self, Hyper, Stream};
use netloop::{ChannelOptions, Server};

type Body = http_body_util::Either<String, Incoming>;

async fn respond(request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/") => (StatusCode::OK, Left("Hello, world!\n".into())),
        (&Method::POST, "/echo") => (StatusCode::OK, Right(request.into_body())),
        _ => (StatusCode::NOT_FOUND, Left("Not found\n".into())),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    Ok(response)
}

async fn serve(stream: Stream) -> io::Result<()> {
    let mut builder = auto::Builder::new(Hyper);
    builder.http1().timer(Hyper).half_close(true);
    let connection = pin!(builder.serve_connection(stream, service_fn(respond)));
    let served = match future::select(connection, pin!(task::draining())).await {
        Either::Left((served, _)) => served,
        Either::Right(((), mut connection)) => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    match served {
        // hyper has answered a malformed request itself, or the client had not begun one when the drain came.
        Err(error) if is_clean_end(&*error) => Ok(()),
        served => served.map_err(io::Error::other),
    }
}

fn is_clean_end(error: &(dyn std::error::Error + 'static)) -> bool {
    error.downcast_ref().is_some_and(hyper::Error::is_parse)
        || error
            .downcast_ref()
            .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::Interrupted)
}

fn main() -> std::process::ExitCode {
    support::main(7009, "", |args| {
        let group = args.group().build()?;
        let server = Server::new(&group)
            .options(ChannelOptions::new().idle_timeout(Duration::from_secs(75)));
        let listener = server.bind(args.address, |_peer| task::serve(Raw, serve)).wait()?;
        support::serve(group, listener.local_address())
    })
}
