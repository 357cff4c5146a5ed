//! A UDP echo server. Try it with `nc -u 127.0.0.1 7005`.

mod support;

use std::io;
use std::net::UdpSocket;

use netloop::{DatagramHandler, DatagramOptions, DatagramSocket, Packet};

struct Echo;

impl DatagramHandler for Echo {
    fn on_packet(
        &mut self,
        socket: &mut DatagramSocket,
        _: &mut (),
        packet: Packet,
    ) -> io::Result<()> {
        socket.send_to(packet.data, packet.from)
    }
}

fn main() -> std::process::ExitCode {
    support::main(7005, "", |args| {
        // Sockets that share a port would also share it with a second server, so claim it alone first.
        let claim = UdpSocket::bind(args.address.to_string()).and_then(|alone| alone.local_addr());
        let address =
            claim.map_err(|error| io::Error::other(format!("bind {}: {error}", args.address)))?;

        let group = args.group().build()?;
        let options = DatagramOptions::new().reuse_port(true).receive_buffer(1 << 20);
        for bound in
            group.submit_to_all(move |cx, _| cx.bind_datagram_with(address, &options, Echo))
        {
            bound.wait()??;
        }
        support::serve(group, &address.into())
    })
}
