//! A TCP proxy, with back-pressure and half-close both ways. `--rate` limits each connection to that many
//! bytes a second, each way.

mod support;

use std::io;

use netloop::codec::Raw;
use netloop::{Address, Channel, ChannelOptions, CloseReason, Handler, RateLimit, Server};

enum Side {
    Client { upstream: Address },
    Upstream,
}

impl Handler for Side {
    type Codec = Raw;

    fn on_open(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let Side::Client { upstream } = self else { return Ok(()) };
        let (client, upstream) = (ch.id(), ch.connect(&*upstream, Raw, Side::Upstream)?);
        ch.relay(client, upstream)
    }

    fn on_read(&mut self, _: &mut Channel, _: &mut (), _: &[u8]) -> io::Result<()> {
        unreachable!("a relayed channel has no messages")
    }

    fn on_close(&mut self, ch: &mut Channel, _: &mut (), reason: CloseReason) {
        // If the upstream has failed, the client's reason has its error.
        if let Side::Client { .. } = self {
            let (peer, received, sent) = (ch.peer_address(), ch.bytes_received(), ch.bytes_sent());
            log::info!("{peer}: {received} bytes in, {sent} bytes out, {reason}");
        }
    }
}

fn parse_rate(text: &str) -> io::Result<RateLimit> {
    match text.trim().parse() {
        Ok(bytes @ 1..) => Ok(RateLimit::each(bytes)),
        _ => Err(support::bad_argument(format!(
            "--rate takes bytes a second, from 1 up, not {text:?}"
        ))),
    }
}

fn main() -> std::process::ExitCode {
    support::main(7002, "--to HOST:PORT [--rate BYTES]", |args| {
        let to = args.required("--to")?.trim();
        if !to
            .rsplit_once(':')
            .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
        {
            return Err(support::bad_argument(format!("--to takes HOST:PORT, not {to:?}")));
        }
        let rate = args.optional("--rate").map(parse_rate).transpose()?;
        let options = ChannelOptions::new().read_rate(rate.clone()).write_rate(rate);
        let (upstream, group) = (Address::from(to), args.group().build()?);
        let client = move |_: &_| (Raw, Side::Client { upstream: upstream.clone() });
        let listener = Server::new(&group).options(options).bind(args.address, client).wait()?;
        support::serve(group, listener.local_address())
    })
}
