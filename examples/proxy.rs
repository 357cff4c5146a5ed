//! A TCP proxy, with back-pressure and half-close both ways.

mod support;

use std::io;

use netloop::codec::Raw;
use netloop::{Address, Channel, CloseReason, Handler, Server};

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

    fn on_close(&mut self, _: &mut Channel, _: &mut (), reason: CloseReason) {
        reason.error().into_iter().for_each(|error| log::info!("{error}"));
    }
}

fn main() -> std::process::ExitCode {
    support::main(7002, "--to HOST:PORT", |args| {
        let to = args.required("--to")?.trim();
        if !to
            .rsplit_once(':')
            .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
        {
            return Err(support::bad_argument(format!("--to takes HOST:PORT, not {to:?}")));
        }
        let (upstream, group) = (Address::from(to), args.group().build()?);
        let client = move |_: &_| (Raw, Side::Client { upstream: upstream.clone() });
        let listener = Server::new(&group).bind(args.address, client).wait()?;
        support::serve(group, listener.local_address())
    })
}
