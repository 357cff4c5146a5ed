//! Input that is reported once must all be read, wherever a read or a pass stops.
//!
//! Everything is sent before the loop looks, so no later arrival can hide a lost report.

use std::io::Write;
use std::net::{Shutdown, TcpStream};

use netloop::codec::Raw;
use netloop::{ChannelId, EventLoop};
use socket2::SockRef;

use crate::probe::*;

struct Rig {
    event_loop: EventLoop,
    log: Log,
}

impl Rig {
    fn new() -> Rig {
        Rig { event_loop: EventLoop::new(()).unwrap(), log: Log::default() }
    }

    fn open(&mut self, script: impl Script) -> (ChannelId, TcpStream) {
        let (ours, theirs) = tcp_pair();
        let id = self.event_loop.register(ours, Raw, self.log.probe(script)).unwrap();
        assert_sleeps(&mut self.event_loop);
        (id, theirs)
    }

    fn received(&self) -> Vec<u8> {
        self.log.messages().concat()
    }

    #[track_caller]
    fn run_until(&mut self, is_done: impl Fn(&Rig) -> bool) {
        wait_until("all is read", || self.event_loop.turn(Some(ms(0))).unwrap() && is_done(self));
        assert_sleeps(&mut self.event_loop);
    }
}

#[test]
fn the_end_is_seen_when_it_comes_with_the_last_bytes() {
    let mut rig = Rig::new();
    let (_, mut peer) = rig.open(passive);
    peer.write_all(b"last").and(peer.shutdown(Shutdown::Write)).unwrap();
    rig.run_until(|rig| rig.log.count(&End) == 1);
    assert_eq!(rig.log.events(), [Open, message("last"), End]);
}

#[test]
fn a_reset_is_seen_when_it_comes_with_the_last_bytes() {
    let mut rig = Rig::new();
    let (_, mut peer) = rig.open(passive);
    peer.write_all(b"last").unwrap();
    reset(peer);
    rig.run_until(|rig| rig.log.count(&Closed(Io(std::io::ErrorKind::ConnectionReset))) == 1);
}

#[test]
fn urgent_data_hides_nothing_behind_it_and_does_not_spin_the_loop() {
    for (before, after) in [("ab", "cd"), ("", "cd"), ("ab", ""), ("", "")] {
        let mut rig = Rig::new();
        let (_, mut peer) = rig.open(passive);
        peer.write_all(before.as_bytes()).unwrap();
        SockRef::from(&peer).send_out_of_band(b"!").unwrap();
        peer.write_all(after.as_bytes()).unwrap();
        rig.run_until(|rig| rig.received() == [before, after].concat().as_bytes());
        peer.write_all(b"ef").unwrap();
        rig.run_until(|rig| rig.received() == [before, after, "ef"].concat().as_bytes());
    }
}

// Other systems' default limits on socket buffers are too low for the rest.
#[cfg(target_os = "linux")]
mod backlog {
    use std::os::fd::AsRawFd;

    use super::*;

    const READ: usize = 64 << 10;

    impl Rig {
        /// Streams until the window has opened for `len` bytes, and leaves that many there.
        /// Returns how many it has sent in all.
        fn fill(&mut self, id: ChannelId, mut peer: &TcpStream, len: usize) -> usize {
            let receiver = self.event_loop.channel(id).unwrap().fd().unwrap().try_clone_to_owned();
            let (receiver, mut sent) = (TcpStream::from(receiver.unwrap()), 0);
            // Linux grows the buffer to fit the mark, past what `SO_RCVBUF` may ask for. Left to
            // itself, it grows it only if the timing suits.
            set_receive_low_water(receiver.as_raw_fd(), 2 * MIB as i32);
            set_receive_low_water(receiver.as_raw_fd(), 1);
            peer.set_nonblocking(true).unwrap();
            loop {
                let count = peer.write(&vec![7; len]).unwrap();
                std::thread::sleep(ms(20));
                if receiver.peek(&mut vec![0; len]).unwrap() == len {
                    return sent + len;
                }
                sent += count;
                assert!(sent < 100 * len, "the socket never holds {len} bytes");
                self.run_until(|rig| rig.received().len() == sent);
            }
        }
    }

    #[test]
    fn more_than_a_turns_share_is_read_in_later_turns() {
        for len in [READ, 4 * READ, 4 * READ + 1, 9 * READ] {
            let mut rig = Rig::new();
            let (id, peer) = rig.open(passive);
            let sent = rig.fill(id, &peer, len);
            rig.run_until(|rig| rig.received().len() == sent);
        }
    }

    #[test]
    fn a_pause_that_ends_within_its_turn_leaves_nothing_unread() {
        let mut rig = Rig::new();
        let (id, peer) = rig.open(|ch, seen| {
            if let Message(_) = seen {
                let id = ch.id();
                ch.pause();
                ch.execute(move |cx, _| cx.channel(id).unwrap().resume())?;
            }
            Ok(())
        });
        let sent = rig.fill(id, &peer, 3 * READ);
        rig.run_until(|rig| rig.received().len() == sent);
    }
}
