//! A chat room across all loops: each line goes to every other client. Try it with two of
//! `nc 127.0.0.1 7001`.

mod support;

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;

use netloop::codec::Lines;
use netloop::{Channel, ChannelId, CloseReason, Context, Handler, Server};

/// The members that are on one loop.
type Room = HashSet<ChannelId>;

#[derive(Default)]
struct Member {
    /// The lines of the current read, which go out together.
    batch: Vec<u8>,
}

impl Handler<Room> for Member {
    type Codec = Lines;

    fn on_open(&mut self, ch: &mut Channel<[u8], Room>, room: &mut Room) -> io::Result<()> {
        room.insert(ch.id());
        Ok(())
    }

    fn on_read(
        &mut self,
        _: &mut Channel<[u8], Room>,
        _: &mut Room,
        line: &[u8],
    ) -> io::Result<()> {
        self.batch.extend(line.iter().chain(b"\n"));
        Ok(())
    }

    fn on_read_complete(&mut self, ch: &mut Channel<[u8], Room>, _: &mut Room) -> io::Result<()> {
        let (sender, lines) = (ch.id(), Arc::<[u8]>::from(std::mem::take(&mut self.batch)));
        for each_loop in ch.group().iter().flatten() {
            let lines = Arc::clone(&lines);
            // If that loop falls behind, this sender is paused. Only one that has ended refuses.
            _ = ch.execute_on(each_loop, move |cx, room| broadcast(cx, room, sender, &lines));
        }
        Ok(())
    }

    fn on_error(&mut self, ch: &mut Channel<[u8], Room>, _: &mut Room, error: &io::Error) {
        _ = ch.write(format!("error: {error}").as_bytes());
    }

    fn on_close(&mut self, ch: &mut Channel<[u8], Room>, room: &mut Room, reason: CloseReason) {
        log::debug!("{} left: {reason}", ch.peer_address());
        room.remove(&ch.id());
    }
}

fn broadcast(cx: &mut Context<Room>, room: &Room, sender: ChannelId, lines: &[u8]) {
    for &id in room.iter().filter(|&&id| id != sender) {
        // A member that is too far behind is dropped, so that it cannot stop the room.
        if let Ok(mut member) = cx.channel(id)
            && let Err(error) = member.write_with(|output| output.write_all(lines))
            && error.kind() == io::ErrorKind::QuotaExceeded
        {
            member.abort();
        }
    }
}

fn main() -> std::process::ExitCode {
    support::main(7001, "", |args| {
        let group = args.group().build_with(|_| Room::new())?;
        let member = |_: &_| (Lines::default(), Member::default());
        let listener = Server::new(&group).bind(args.address, member).wait()?;
        support::serve(group, listener.local_address())
    })
}
