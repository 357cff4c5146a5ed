//! Seeded runs of two datagram sockets on a real loop. Whatever the kernel merges, and whatever is done to the
//! receiver, each datagram must come once, whole, in order and with its mark.

use std::collections::VecDeque;
use std::io;
use std::net::UdpSocket;
use std::time::Duration;

use fastrand::Rng;
use netloop::{
    CloseReason, Context, DatagramHandler, DatagramId, DatagramOptions, DatagramSocket, Ecn,
    EventLoop, LoopOptions, Packet,
};

use crate::common::{PATIENCE, poll_turns, turn_until};
use crate::setting;
use crate::tape::Tape;

/// So that no kernel's buffer overflows.
const MOST_IN_FLIGHT: usize = 48;

#[derive(Default)]
struct Model {
    in_flight: VecDeque<(&'static [u8], Ecn)>,
    is_mid_batch: bool,
    is_timer_set: bool,
    detached: Option<UdpSocket>,
}

struct End {
    longest: usize,
}

impl DatagramHandler<Model> for End {
    fn on_packet(
        &mut self,
        _: &mut DatagramSocket<Model>,
        model: &mut Model,
        packet: Packet,
    ) -> io::Result<()> {
        let (data, ecn) = model.in_flight.pop_front().expect("a datagram that was never sent");
        assert!(
            packet.data == &data[..data.len().min(self.longest)],
            "{} bytes for {}",
            packet.data.len(),
            data.len()
        );
        assert_eq!(packet.is_truncated, data.len() > self.longest);
        assert_eq!(packet.ecn, if cfg!(ipv4_marks) { ecn } else { Ecn::NotEct });
        model.is_mid_batch = true;
        Ok(())
    }

    fn on_read_complete(
        &mut self,
        _: &mut DatagramSocket<Model>,
        model: &mut Model,
    ) -> io::Result<()> {
        assert!(std::mem::take(&mut model.is_mid_batch), "the end of an empty batch");
        Ok(())
    }

    fn on_timer(&mut self, _: &mut DatagramSocket<Model>, model: &mut Model) -> io::Result<()> {
        assert!(
            std::mem::take(&mut model.is_timer_set) && !model.is_mid_batch,
            "a timer out of place"
        );
        Ok(())
    }

    fn on_error(&mut self, _: &mut DatagramSocket<Model>, _: &mut Model, error: &io::Error) {
        panic!("{error}");
    }

    fn on_close(&mut self, _: &mut Context<Model>, model: &mut Model, reason: CloseReason) {
        if let CloseReason::Detached { socket, .. } = reason {
            (model.detached, model.is_mid_batch, model.is_timer_set) =
                (Some(socket.into()), false, false);
        }
    }
}

/// Takes the socket back, and reads some of what is left as any other program would.
fn detach(event_loop: &mut EventLoop<Model>, id: DatagramId, rng: &mut Rng) -> UdpSocket {
    event_loop.datagram(id).unwrap().detach();
    turn_until(event_loop, |model| model.detached.is_some());
    poll_turns(event_loop, 3);
    let (model, mut buffer) = (event_loop.state_mut(), [0; 65_536]);
    let socket = model.detached.take().unwrap();
    socket.set_nonblocking(false).and(socket.set_read_timeout(Some(PATIENCE))).unwrap();
    for (data, _) in model.in_flight.drain(..rng.usize(..=model.in_flight.len())) {
        let len = socket.recv(&mut buffer).unwrap();
        assert!(buffer[..len] == *data, "the next owner has {len} bytes for {}", data.len());
    }
    socket
}

fn play(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let (mut tape, longest) = (Tape::new(&mut rng), rng.choice([700, 65_536]).unwrap());
    let options = DatagramOptions::new().max_datagram(longest).receive_buffer(1 << 20);
    let mut event_loop =
        EventLoop::with_options(Model::default(), LoopOptions::new().stop_on_panic(true)).unwrap();
    let [sender, mut receiver] = [(); 2]
        .map(|()| event_loop.bind_datagram_with("127.0.0.1:0", &options, End { longest }).unwrap());
    let to = event_loop.datagram(receiver).unwrap().local_address().unwrap();
    for _ in 0..200 {
        match rng.u8(..20) {
            0..8 => {
                let (len, ecn) = (
                    rng.usize(..1400),
                    rng.choice([Ecn::NotEct, Ecn::Ect0, Ecn::Ect1, Ecn::Ce]).unwrap(),
                );
                for _ in 0..rng.usize(..=MOST_IN_FLIGHT - event_loop.state().in_flight.len()) {
                    let data = tape.take(if rng.u8(..16) == 0 { len / 2 } else { len });
                    event_loop.datagram(sender).unwrap().send_with_ecn(data, &to, ecn).unwrap();
                    event_loop.state_mut().in_flight.push_back((data, ecn));
                }
            }
            8 => event_loop.datagram(receiver).unwrap().pause(),
            9..12 => event_loop.datagram(receiver).unwrap().resume(),
            12 => {
                event_loop
                    .datagram(receiver)
                    .unwrap()
                    .set_timer(Duration::from_micros(rng.u64(..500)));
                event_loop.state_mut().is_timer_set = true;
            }
            13 => {
                wait_until_sent(&mut event_loop, sender);
                let socket = detach(&mut event_loop, receiver, &mut rng);
                receiver =
                    event_loop.register_datagram_with(socket, &options, End { longest }).unwrap();
            }
            14 => drop(event_loop.loop_handle().rebuild_selector()),
            _ => poll_turns(&mut event_loop, 1),
        }
    }
    event_loop.datagram(receiver).unwrap().resume();
    turn_until(&mut event_loop, |model| {
        model.in_flight.is_empty() && !model.is_timer_set && !model.is_mid_batch
    });
}

fn wait_until_sent(event_loop: &mut EventLoop<Model>, sender: DatagramId) {
    crate::common::wait_until("all is sent", || {
        poll_turns(event_loop, 1);
        event_loop.datagram(sender).unwrap().queued_output() == 0
    });
}

#[test]
fn random_runs_of_datagrams_lose_and_merge_nothing() {
    let first = setting("NETLOOP_MODEL_SEED").unwrap_or(0);
    for seed in (first..).take(setting("NETLOOP_MODEL_RUNS").unwrap_or(60) as usize) {
        println!("NETLOOP_MODEL_SEED={seed}");
        play(seed);
    }
}
