//! A TCP echo server, as an `async fn`. Run it with `--features async`, and try it with `nc 127.0.0.1 7008`.

mod support;

use std::io;

use netloop::Server;
use netloop::codec::Raw;
use netloop::task::{self, Stream};

async fn echo(stream: Stream) -> io::Result<()> {
    while let Some(data) = stream.recv().await? {
        stream.send(&data).await?;
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    support::main(7008, "", |args| {
        let group = args.group().build()?;
        let listener =
            Server::new(&group).bind(args.address, |_peer| task::serve(Raw, echo)).wait()?;
        support::serve(group, listener.local_address())
    })
}
