//! Peers that misbehave. Each keeps a number of connections, and replaces its oldest as it goes.

use std::collections::VecDeque;
use std::thread::sleep;
use std::time::{Duration, Instant};

use socket2::SockRef;

use super::honest::{frame, request_for};
use super::server::LONGEST_FRAME;
use super::{Door, Link};
use crate::common::ms;

pub(super) const ALL: [fn(Door, usize); 4] =
    [leave_frames_unfinished, never_read, drip, send_and_reset];

/// An attacker gives up sooner than an honest client.
const PATIENCE: Duration = ms(300);

/// The pause that brings `count` new connections in a second.
fn pace(count: usize) -> Duration {
    Duration::from_secs(1) / count as u32
}

fn send_and_stay(
    door: Door,
    count: usize,
    bytes: &[u8],
    mut then: impl FnMut(&mut VecDeque<Box<dyn Link>>),
) {
    let mut links = VecDeque::new();
    while door.is_open() {
        if let Ok(stream) = door.knock(PATIENCE) {
            // The kernel's buffers are no part of the test, and would take gigabytes.
            _ = SockRef::from(&stream).set_send_buffer_size(256 << 10);
            let mut link = door.link(stream);
            _ = link.write_all(bytes);
            links.push_back(link);
        }
        if links.len() > count {
            links.pop_front();
        }
        then(&mut links);
        sleep(pace(count));
    }
}

fn leave_frames_unfinished(door: Door, count: usize) {
    send_and_stay(door, count, &frame(&vec![0; LONGEST_FRAME])[..LONGEST_FRAME + 3], |_| ());
}

fn never_read(door: Door, count: usize) {
    send_and_stay(door, count, &request_for(LONGEST_FRAME).repeat(100), |_| ());
}

fn drip(door: Door, count: usize) {
    let mut last_drop = Instant::now();
    send_and_stay(door, count, &frame(&vec![0; LONGEST_FRAME])[..100_000], |links| {
        if last_drop.elapsed() > ms(100) {
            links.retain_mut(|link| door.is_open() && link.write(&[0]).is_ok());
            last_drop = Instant::now();
        }
    });
}

fn send_and_reset(door: Door, count: usize) {
    while door.is_open() {
        if let Ok(stream) = door.knock(PATIENCE) {
            _ = SockRef::from(&stream).set_linger(Some(Duration::ZERO));
            _ = door.link(stream).write_all(&request_for(100_000).repeat(10));
        }
        sleep(pace(count));
    }
}

/// More than the server has descriptors. They come all at once each minute, after the other attacks
/// have had a start, and between those times each is replaced after 20 s.
pub(super) fn say_nothing(doors: &[Door], count: usize) {
    let (mut streams, mut next_wave) = (VecDeque::new(), Instant::now() + Duration::from_secs(3));
    for door in doors.iter().cycle().take_while(|door| door.is_open()) {
        let is_wave = Instant::now() > next_wave;
        if is_wave {
            next_wave += Duration::from_secs(60);
        }
        // The plain door has no handshake to time out.
        let (door, newcomers) = if is_wave { (&doors[0], count) } else { (door, 1) };
        for _ in (0..newcomers).take_while(|_| door.is_open()) {
            streams.drain(..(streams.len() + 1).saturating_sub(count));
            streams.extend(door.knock(PATIENCE));
        }
        sleep(20 * pace(count));
    }
}
