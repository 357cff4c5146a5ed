//! libcurl's multi interface on a loop. Each redirect closes a socket and opens another, usually with the same
//! number, from inside that socket's own handler.

use std::collections::HashMap;
use std::io;
use std::os::fd::RawFd;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use curl::easy::Easy;
use curl::multi::{Events, Multi, SocketEvents};
use netloop::codec::Delimited;
use netloop::{
    Channel, Context, EventLoop, EventLoopGroup, Handler, Interest, Next, RawWatch, Ready, Server,
    TimerId, Trigger, WatchId,
};

use crate::PATIENCE;

const REDIRECTS: u32 = 300;

/// Sends `/N` on to `/N-1`, on a new connection.
struct Countdown;

impl Handler for Countdown {
    type Codec = Delimited;

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), head: &[u8]) -> io::Result<()> {
        let left: u32 =
            String::from_utf8_lossy(head).split(['/', ' ']).nth(2).unwrap().parse().unwrap();
        let status = left
            .checked_sub(1)
            .map_or("200 OK".into(), |next| format!("302 Found\r\nLocation: /{next}"));
        ch.write(
            format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: 0").as_bytes(),
        )?;
        ch.close();
        Ok(())
    }
}

/// What libcurl asks for in its callbacks, which cannot borrow the loop.
enum Wish {
    Socket(RawFd, SocketEvents),
    Timer(Option<Duration>),
}

struct Transfers {
    multi: Multi,
    wishes: mpsc::Receiver<Wish>,
    watches: HashMap<RawFd, WatchId<RawWatch>>,
    timer: Option<TimerId>,
    results: Vec<Result<(), curl::Error>>,
}

impl Transfers {
    fn on_ready(
        fd: RawFd,
        ready: Ready,
        cx: &mut Context<Self>,
        this: &mut Self,
    ) -> io::Result<Next> {
        let mut events = Events::new();
        events.input(ready.contains(Ready::READ)).output(ready.contains(Ready::WRITE));
        this.multi.action(fd, &events).unwrap();
        this.grant_wishes(cx);
        Ok(Next::Keep)
    }

    fn on_timer(cx: &mut Context<Self>, this: &mut Self) {
        this.multi.timeout().unwrap();
        this.grant_wishes(cx);
    }

    fn grant_wishes(&mut self, cx: &mut Context<Self>) {
        for wish in self.wishes.try_iter() {
            match wish {
                Wish::Socket(fd, events) => {
                    if let Some(old) = self.watches.remove(&fd) {
                        cx.close_watch(old).unwrap();
                    }
                    let mut interest = Interest::empty();
                    interest.set(Interest::READ, events.input());
                    interest.set(Interest::WRITE, events.output());
                    // One that is closed already has its removal next in the queue.
                    if !events.remove()
                        && let Ok(id) = cx.watch_raw(fd, interest, Trigger::Level, Self::on_ready)
                    {
                        self.watches.insert(fd, id);
                    }
                }
                Wish::Timer(delay) => {
                    self.timer.inspect(|&old| _ = cx.cancel_timer(old));
                    self.timer = delay.map(|delay| cx.schedule(delay, Self::on_timer));
                }
            }
        }
        self.multi.messages(|message| self.results.extend(message.result()));
    }
}

#[test]
fn libcurl_follows_300_redirects() {
    let group = EventLoopGroup::builder().threads(1).build().unwrap();
    let listener = Server::new(&group)
        .bind("127.0.0.1:0", |_| (Delimited::new(b"\r\n\r\n", 4096), Countdown))
        .wait()
        .unwrap();

    let (mut multi, (sender, wishes)) = (Multi::new(), mpsc::channel());
    let timer_sender = sender.clone();
    multi.socket_function(move |fd, events, _| _ = sender.send(Wish::Socket(fd, events))).unwrap();
    multi.timer_function(move |delay| timer_sender.send(Wish::Timer(delay)).is_ok()).unwrap();
    let transfers = [(); 4].map(|()| {
        let mut easy = Easy::new();
        easy.url(&format!("http://{}/{REDIRECTS}", listener.local_address())).unwrap();
        easy.noproxy("*")
            .and(easy.follow_location(true))
            .and(easy.max_redirections(REDIRECTS))
            .unwrap();
        multi.add(easy).unwrap()
    });

    let state =
        Transfers { multi, wishes, watches: HashMap::new(), timer: None, results: Vec::new() };
    let (mut event_loop, began) = (EventLoop::new(state).unwrap(), Instant::now());
    event_loop.execute(|cx, this| this.grant_wishes(cx)).unwrap();
    while event_loop.state().results.len() < transfers.len() {
        assert!(began.elapsed() < PATIENCE, "libcurl has stalled");
        event_loop.turn(Some(PATIENCE)).unwrap();
    }
    assert_eq!(event_loop.state().results, [Ok(()), Ok(()), Ok(()), Ok(())]);
    for transfer in transfers {
        let easy = event_loop.state().multi.remove(transfer).unwrap();
        assert_eq!((easy.response_code(), easy.redirect_count()), (Ok(200), Ok(REDIRECTS)));
    }
    assert_eq!(event_loop.loop_handle().snapshot().panics, 0);
    assert!(event_loop.state().watches.is_empty());
}
