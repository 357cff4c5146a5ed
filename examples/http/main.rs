//! An HTTP/1.1 server with keep-alive and pipelining: `/` says hello, and `/file` sends the file given
//! with `--file`. Try it with `curl 127.0.0.1:7004`. It takes its listener from `LISTEN_FDS` if that is set, and
//! restarts on `SIGUSR2`.

mod protocol;
mod restart;
#[path = "../support/mod.rs"]
mod support;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use netloop::{Channel, ChannelOptions, Handler, Server};
use protocol::{BAD_REQUEST, Body, Http, Request, Response, Status};

/// How long a drain waits for the next request of a connection that is between two.
const LAST_CALL: Duration = Duration::from_millis(500);

/// Every loop's state: the file to serve, if there is one.
type Site = Option<Arc<File>>;

struct Connection;

impl Handler<Site> for Connection {
    type Codec = Http;

    fn on_read(
        &mut self,
        ch: &mut Channel<Response, Site>,
        site: &mut Site,
        request: Request,
    ) -> io::Result<()> {
        let (status, body) = match (request.method, request.path, site) {
            ("GET" | "HEAD", "/", _) => ("200 OK", Body::Text("Hello, world!\n")),
            ("GET" | "HEAD", "/file", Some(file)) => {
                ("200 OK", Body::File(file.clone(), file.metadata()?.len()))
            }
            ("GET" | "HEAD", ..) => ("404 Not Found", Body::Text("Not found\n")),
            _ => ("405 Method Not Allowed", Body::Text("Method not allowed\n")),
        };
        let (is_head_only, keep_alive) =
            (request.method == "HEAD", request.keep_alive && ch.is_serving());
        ch.write(&Response { status: Status(status), body, is_head_only, keep_alive })?;
        if !keep_alive {
            ch.close();
        }
        Ok(())
    }

    // A request may be on its way, which a close now would lose. The answer to it tells the client to leave.
    fn on_drain(&mut self, ch: &mut Channel<Response, Site>, _: &mut Site) -> io::Result<()> {
        ch.set_timer(LAST_CALL);
        Ok(())
    }

    fn on_timer(&mut self, ch: &mut Channel<Response, Site>, _: &mut Site) -> io::Result<()> {
        ch.close();
        Ok(())
    }

    fn on_error(&mut self, ch: &mut Channel<Response, Site>, _: &mut Site, error: &io::Error) {
        let status = match (error.kind(), error.get_ref().and_then(|cause| cause.downcast_ref())) {
            (_, Some(&status)) => status,
            // Between requests there is nothing that a clean end could cut short.
            (io::ErrorKind::TimedOut, _) if ch.queued_output() == 0 => return ch.close(),
            (io::ErrorKind::TimedOut, _) => return,
            (io::ErrorKind::UnexpectedEof, _) => BAD_REQUEST,
            _ => Status("500 Internal Server Error"),
        };
        let is_head_only = ch.codec_mut::<Http>().is_some_and(|codec| codec.is_head);
        _ = ch.write(&Response {
            status,
            body: Body::Text(status.0),
            is_head_only,
            keep_alive: false,
        });
    }
}

fn open(path: &str) -> io::Result<Arc<File>> {
    let opened = std::fs::metadata(path).and_then(|found| match found.is_file() {
        true => File::open(path).map(Arc::new),
        false => Err(io::Error::other("not a regular file")),
    });
    opened.map_err(|error| support::bad_argument(format!("--file {path:?}: {error}")))
}

fn main() -> std::process::ExitCode {
    support::main(7004, "[--file PATH]", |args| {
        let site = args.optional("--file").map(open).transpose()?;
        let group = args.group().build_with(move |_| site.clone())?;
        let server = Server::new(&group)
            .options(ChannelOptions::new().idle_timeout(Duration::from_secs(75)));
        let make = |_: &_| (Http::default(), Connection);
        let listener = match netloop::inherited_fds()? {
            none if none.is_empty() => server.bind(args.address, make).wait()?,
            sockets => server.register_all(sockets, make).wait()?,
        };
        restart::on_signal(&group[0], listener.clone())?;
        support::announce(&group, listener.local_address())?;
        restart::relieve_predecessor()?;
        support::join(group)
    })
}
