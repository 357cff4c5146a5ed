//! A turn that reads many channels sends early, and changes nothing else before its end.

use std::io::Write;
use std::os::unix::net::UnixStream;

use netloop::EventLoop;
use netloop::codec::{Lines, Raw};

use crate::probe::*;

/// Returns the peers of 100 echoing channels.
fn open_crowd(event_loop: &mut EventLoop) -> Vec<UnixStream> {
    let open = |_| {
        let (ours, theirs) = unix_pair();
        event_loop.register(ours, Raw, Echo).unwrap();
        theirs
    };
    let peers = (0..100).map(open).collect();
    poll_turns(event_loop, 3);
    peers
}

fn speak(peers: &[UnixStream]) {
    peers.iter().for_each(|mut peer| peer.write_all(b"ab").unwrap());
}

#[test]
fn an_upgrade_still_waits_for_the_end() {
    let (mut event_loop, (ours, mut theirs)) = (EventLoop::new(()).unwrap(), unix_pair());
    let probe = Log::default().probe(|ch, seen| {
        if let Message(_) = seen {
            ch.channel_handle().write(*b"101")?;
            ch.upgrade(Raw, Echo);
        }
        Ok(())
    });
    event_loop.register(ours, Lines::default(), probe).unwrap();
    let crowd = open_crowd(&mut event_loop);
    theirs.write_all(b"upgrade\nraw").unwrap();
    speak(&crowd);
    poll_turns(&mut event_loop, 3);
    assert_eq!(read_exactly(theirs, 7), b"101\nraw");
}

// The BSDs may drop input on a reset.
#[cfg(target_os = "linux")]
#[test]
fn a_pause_that_ends_in_its_turn_costs_no_input_before_a_reset() {
    let (mut event_loop, (ours, mut theirs)) = (EventLoop::new(()).unwrap(), tcp_pair());
    let log = Log::default();
    let id = event_loop.register(ours, Raw, log.probe(passive)).unwrap();
    let crowd = open_crowd(&mut event_loop);
    speak(&crowd);
    theirs.write_all(b"last").unwrap();
    reset(theirs);
    event_loop.channel(id).unwrap().pause();
    event_loop.execute(move |cx, _| cx.channel(id).unwrap().resume()).unwrap();
    poll_turns(&mut event_loop, 5);
    assert_eq!(log.messages(), [b"last"]);
}
