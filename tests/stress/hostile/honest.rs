//! Clients that behave. Any error or wrong byte fails the soak.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::server::{GREETING, filler};
use super::{Door, Link};
use crate::common::{PATIENCE, assert_echoes, ms, random_bytes};

pub fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

pub fn request_for(len: usize) -> Vec<u8> {
    frame(&(len as u32).to_be_bytes())
}

pub(super) fn move_in(door: Door) -> Box<dyn Link> {
    let mut link = door.link(door.knock(2 * PATIENCE).unwrap());
    assert_echoes(&mut link, &frame(GREETING));
    link
}

/// Small and large echoes, pipelined downloads that are read slowly, and frames that come in two
/// halves. Returns how many bytes it has checked.
pub(super) fn keep_working(mut link: Box<dyn Link>, door: Door, seed: u64) -> usize {
    let (mut rng, mut checked) = (fastrand::Rng::with_seed(seed), 0);
    while door.is_open() {
        let len = rng.usize(5..[100, 100, 20_000, 1 << 20][rng.clone().usize(..4)]);
        let mut expected = frame(&random_bytes(rng.u64(..), len));
        if rng.u8(..4) == 0 {
            link.write_all(&request_for(len).repeat(8)).unwrap();
            expected = frame(&filler(len)).repeat(8);
        } else {
            link.write_all(&expected[..len / 2]).unwrap();
            sleep(ms(rng.u64(..20)));
            link.write_all(&expected[len / 2..]).unwrap();
        }
        for part in expected.chunks(256 << 10) {
            let mut reply = vec![0; part.len()];
            link.read_exact(&mut reply).unwrap();
            assert!(reply == part, "a wrong byte");
            sleep(ms(rng.u64(..10)));
        }
        checked += expected.len();
    }
    checked
}

/// Returns the longest that a new connection waited for its first answer.
pub(super) fn keep_visiting(door: Door) -> Duration {
    let mut longest = Duration::ZERO;
    while door.is_open() {
        let began = Instant::now();
        move_in(door);
        longest = longest.max(began.elapsed());
        sleep(ms(100));
    }
    longest
}
