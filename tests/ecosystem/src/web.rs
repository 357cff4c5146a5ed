//! An axum router and hyper's client, both on netloop. No tokio runtime is running.

use std::io;

use axum::extract::{Path, Request, State};
use axum::routing::{get, post};
use axum::{Router, body::Body};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Response, StatusCode};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use netloop::codec::Raw;
use netloop::task::{self, Hyper, Stream};
use netloop::{Address, EventLoopGroup, Server};

use crate::PATIENCE;

type Questions = async_channel::Sender<(u32, async_channel::Sender<u32>)>;

async fn double(State(questions): State<Questions>, Path(number): Path<u32>) -> String {
    let (answer, answered) = async_channel::bounded(1);
    questions.send((number, answer)).await.unwrap();
    task::sleep(std::time::Duration::from_micros(100)).await;
    answered.recv().await.unwrap().to_string()
}

async fn upgrade(request: Request) -> StatusCode {
    task::spawn(async {
        let upgraded = hyper::upgrade::on(request).await.unwrap();
        let parts = auto::upgrade::downcast::<Stream>(upgraded).unwrap();
        parts.io.send(b"another protocol").await
    });
    StatusCode::SWITCHING_PROTOCOLS
}

fn start() -> (EventLoopGroup, Address) {
    let (questions, asked): (Questions, _) = async_channel::bounded(4);
    std::thread::spawn(move || {
        while let Ok((number, answer)) = asked.recv_blocking() {
            answer.send_blocking(2 * number).unwrap();
        }
    });
    let router = Router::new()
        .route("/double/{number}", get(double))
        .route("/echo", post(async |body: Body| body))
        .route("/upgrade", get(upgrade))
        .with_state(questions);
    let serve = move |_: &_| {
        let service = TowerToHyperService::new(router.clone());
        task::serve(Raw, |stream| async move {
            auto::Builder::new(Hyper)
                .serve_connection_with_upgrades(stream, service)
                .await
                .map_err(io::Error::other)
        })
    };
    let group = EventLoopGroup::builder().threads(2).build().unwrap();
    let address =
        Server::new(&group).bind("127.0.0.1:0", serve).wait().unwrap().local_address().clone();
    (group, address)
}

fn request(path: &str, body: impl Into<Bytes>) -> hyper::Request<Full<Bytes>> {
    let body = body.into();
    let method = if body.is_empty() { "GET" } else { "POST" };
    hyper::Request::builder()
        .method(method)
        .uri(format!("http://localhost{path}"))
        .body(Full::new(body))
        .unwrap()
}

async fn body_of(response: impl Future<Output = hyper::Result<Response<Incoming>>>) -> Bytes {
    response.await.unwrap().collect().await.unwrap().to_bytes()
}

fn large_body() -> Bytes {
    (0..2_000_000_u32).flat_map(u32::to_le_bytes).collect()
}

/// Runs a client on the server's own loops. Once it has left, they have nothing to wait for.
fn visit<F: Future<Output = ()> + 'static>(client: fn(Stream) -> F) {
    let (group, address) = start();
    let mut visit = group[0]
        .spawn(move || async move { client(Stream::connect(address, Raw).await.unwrap()).await });
    visit.wait_timeout(PATIENCE).unwrap().unwrap();
    let report = group.shutdown_gracefully(Default::default(), PATIENCE).wait().unwrap();
    assert_eq!((report.futures_cut, report.channels_cut), (0, 0));
}

#[test]
fn hypers_client_talks_http1_to_axum_and_upgrades() {
    visit(|stream| async {
        let (mut sender, connection) = http1::handshake(stream).await.unwrap();
        task::spawn(connection.with_upgrades());
        for number in 0..100 {
            sender.ready().await.unwrap();
            let body =
                body_of(sender.send_request(request(&format!("/double/{number}"), ""))).await;
            assert_eq!(body, (2 * number).to_string());
        }
        sender.ready().await.unwrap();
        assert!(body_of(sender.send_request(request("/echo", large_body()))).await == large_body());

        let mut asking = request("/upgrade", "");
        asking.headers_mut().insert("upgrade", "other".try_into().unwrap());
        sender.ready().await.unwrap();
        let upgraded =
            hyper::upgrade::on(sender.send_request(asking).await.unwrap()).await.unwrap();
        let parts = upgraded.downcast::<Stream>().unwrap();
        let mut received = parts.read_buf.to_vec();
        while let Some(more) = parts.io.recv().await.unwrap() {
            received.extend(more);
        }
        assert_eq!(received, b"another protocol");
    });
}

#[test]
fn hypers_client_talks_http2_to_axum_on_many_streams() {
    visit(|stream| async {
        let (mut sender, connection) = http2::handshake(Hyper, stream).await.unwrap();
        task::spawn(connection);
        let echoed = task::spawn(body_of(sender.send_request(request("/echo", large_body()))));
        let ask = |number| {
            task::spawn(body_of(sender.send_request(request(&format!("/double/{number}"), ""))))
        };
        for (number, answer) in (0..150).map(ask).collect::<Vec<_>>().into_iter().enumerate() {
            assert_eq!(answer.await.unwrap(), (2 * number).to_string());
        }
        assert!(echoed.await.unwrap() == large_body());
    });
}
