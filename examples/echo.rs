//! A TCP echo server. Try it with `nc 127.0.0.1 7000`.

mod support;

use std::io;

use netloop::codec::Raw;
use netloop::{Channel, Handler, Server};

struct Echo;

impl Handler for Echo {
    type Codec = Raw;

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: &[u8]) -> io::Result<()> {
        ch.write(data)
    }
}

fn main() -> std::process::ExitCode {
    support::main(7000, "", |args| {
        let group = args.group().build()?;
        let listener = Server::new(&group).bind(args.address, |_peer| (Raw, Echo)).wait()?;
        support::serve(group, listener.local_address())
    })
}
