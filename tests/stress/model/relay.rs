//! A relay's two directions, under faults that pass.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::thread;

use netloop::codec::Raw;
use netloop::{Channel, ChannelOptions, Handler, Server};

use super::faults;
use crate::common::{Echo, address_of, connect, group_of, resolve, serve_echo, wait_until};
use crate::tape::Tape;

struct Front(SocketAddr, ChannelOptions);

impl Handler for Front {
    type Codec = Raw;

    fn on_open(&mut self, ch: &mut Channel, _: &mut ()) -> io::Result<()> {
        let (front, back) = (ch.id(), ch.connect_with(self.0, &self.1, Raw, Echo)?);
        ch.relay(front, back)
    }

    fn on_read(&mut self, _: &mut Channel, _: &mut (), _: &[u8]) -> io::Result<()> {
        unreachable!("a relayed channel has no messages")
    }
}

#[test]
fn a_relay_passes_every_byte_and_then_the_end() {
    for seed in 0..crate::setting("NETLOOP_MODEL_RUNS").unwrap_or(10) {
        println!("seed {seed}");
        let (mut rng, group) = (fastrand::Rng::with_seed(seed), group_of(1));
        resolve(group.submit(move |_, _| faults::inject_on_this_thread(seed, false))).unwrap();
        let options = super::random::random_options(&mut rng);
        let server = Server::new(&group).options(options.clone());
        let echo = serve_echo(server.clone());
        let front =
            resolve(server.bind("127.0.0.1:0", move |_| (Raw, Front(echo, options.clone()))));
        let peer = connect(address_of(&front.unwrap()));
        let mut tape = Tape::new(&mut rng);
        let mut expected = tape;
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..20 {
                    (&peer).write_all(tape.take(rng.usize(..400_000) >> rng.u8(..8))).unwrap();
                }
                peer.shutdown(Shutdown::Write).unwrap();
            });
            let mut buffer = vec![0; 50_000];
            while let count @ 1.. = (&peer).read(&mut buffer).unwrap() {
                expected.expect(&buffer[..count]);
            }
        });
        assert_eq!(expected.position, tape.position);
        wait_until("all three channels have closed", || group[0].snapshot().channels == 0);
    }
}
