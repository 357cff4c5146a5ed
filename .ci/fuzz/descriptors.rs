//! Control messages, through the kernel: any mix of bytes and descriptors over a Unix stream. Those
//! that are taken come in order, and all the rest are closed.

#![no_main]

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use netloop::codec::Lines;
use netloop::{Channel, EventLoop, Handler};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

/// Takes as many descriptors as each line is long, and notes which file each is.
struct Taker;

impl Handler<Vec<u64>> for Taker {
    type Codec = Lines;

    fn on_read(
        &mut self,
        ch: &mut Channel<[u8], Vec<u64>>,
        taken: &mut Vec<u64>,
        line: &[u8],
    ) -> io::Result<()> {
        for fd in std::iter::from_fn(|| ch.take_fd().ok()).take(line.len()) {
            taken.push(File::from(fd).metadata()?.ino());
        }
        Ok(())
    }
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Each step is a count of descriptors, then two bytes to send with them.
fn exchange(steps: &[u8]) {
    let mut event_loop = EventLoop::new(Vec::new()).unwrap();
    let (ours, theirs) = UnixStream::pair().unwrap();
    let options = netloop::ChannelOptions::new().receive_fds(true);
    event_loop.register_with(ours, &options, Lines::max(32), Taker).unwrap();
    let mut sent = Vec::new();
    for step in steps.chunks_exact(3).take(16) {
        let file = File::from(std::os::fd::OwnedFd::from(io::pipe().unwrap().0));
        let fds = vec![file.as_raw_fd(); usize::from(step[0]).min(253)];
        let (data, control) = ([IoSlice::new(&step[1..])], [ControlMessage::ScmRights(&fds)]);
        if sendmsg::<()>(theirs.as_raw_fd(), &data, &control, MsgFlags::MSG_NOSIGNAL, None).is_ok()
        {
            sent.extend(fds.iter().map(|_| file.metadata().unwrap().ino()));
        }
        for _ in 0..step[1] % 3 {
            event_loop.turn(Some(Duration::ZERO)).unwrap();
        }
    }
    let mut sent = sent.iter();
    assert!(event_loop.state().iter().all(|taken| sent.any(|each| each == taken)));
    assert_eq!(event_loop.loop_handle().snapshot().panics, 0);
}

libfuzzer_sys::fuzz_target!(|steps: &[u8]| {
    let before = open_descriptors();
    exchange(steps);
    assert_eq!(open_descriptors(), before);
});
