//! A cache that speaks memcached's text protocol. Try it with `nc 127.0.0.1 7007`.
//!
//! Each key belongs to one loop, so there is no lock. A request for another loop's key reserves its reply and
//! goes there, and pipelined replies stay in order.

mod protocol;
mod shard;
#[path = "../support/mod.rs"]
mod support;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;

use netloop::{Channel, Handler, LoopHandle, Server};
use protocol::{Request, Response, Text};
use shard::Shard;

struct Shards {
    loops: Vec<LoopHandle<Shard>>,
    hasher: RandomState,
}

struct Session(Arc<Shards>);

/// Writes what `work` returns on the loop `owner`.
fn ask(
    ch: &mut Channel<Response, Shard>,
    own: &mut Shard,
    owner: &LoopHandle<Shard>,
    work: impl FnOnce(&mut Shard) -> Response + Send + 'static,
) -> io::Result<()> {
    if owner == ch.loop_handle() {
        return ch.write(&work(own));
    }
    let reply = ch.reserve_reply()?;
    Ok(ch.execute_on(owner, move |_, shard| reply.write(work(shard)))?)
}

impl Handler<Shard> for Session {
    type Codec = Text;

    fn on_read(
        &mut self,
        ch: &mut Channel<Response, Shard>,
        own: &mut Shard,
        request: Request,
    ) -> io::Result<()> {
        let Shards { loops, hasher } = &*self.0;
        match request {
            Request::Keyed { key, operation, is_quiet } => {
                let owner = &loops[hasher.hash_one(&key) as usize % loops.len()];
                ask(ch, own, owner, move |shard| shard.apply(key, operation).unless(is_quiet))
            }
            Request::FlushAll { at, is_quiet } => {
                for owner in loops {
                    ask(ch, own, owner, move |shard| shard.flush(at))?;
                }
                ch.write(&Response::Line("OK").unless(is_quiet))
            }
            Request::Answered(response) => ch.write(&response),
            Request::Quit => {
                ch.close();
                Ok(())
            }
        }
    }

    fn on_error(&mut self, ch: &mut Channel<Response, Shard>, _: &mut Shard, error: &io::Error) {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => ch.close(),
            io::ErrorKind::InvalidData => {
                _ = ch.write(&Response::Line("CLIENT_ERROR line too long"))
            }
            _ => {}
        }
    }
}

fn main() -> std::process::ExitCode {
    support::main(7007, "", |args| {
        let group = args.group().build_with(|_| Shard::default())?;
        let shards = Arc::new(Shards { loops: group.loops().to_vec(), hasher: RandomState::new() });
        let session = move |_: &_| (Text::default(), Session(Arc::clone(&shards)));
        let listener = Server::new(&group).bind(args.address, session).wait()?;
        support::serve(group, listener.local_address())
    })
}
