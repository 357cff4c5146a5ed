//! Servers that only take datagrams. One whose first byte is zero asks for a sum over all since the last.

use std::io;

use mio::net::UdpSocket;
use mio::{Events, Interest, Poll, Token};
use netloop::{DatagramHandler, DatagramOptions, DatagramSocket, EventLoop, Packet};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::LOOPBACK;
use super::mio::{ready, retry};
use crate::Result;

const RECEIVE_BUFFER: usize = 1 << 20;

#[derive(Default)]
pub struct Sum(u64);

impl Sum {
    /// Returns the answer, if one is due.
    pub fn add(&mut self, datagram: &[u8]) -> Option<[u8; 8]> {
        let ends = [datagram.first()?, datagram.last()?].map(|&byte| u64::from(byte));
        self.0 = self.0.rotate_left(7) ^ (datagram.len() as u64) << 16 ^ ends[0] << 8 ^ ends[1];
        (ends[0] == 0).then(|| std::mem::take(&mut self.0).to_ne_bytes())
    }
}

impl DatagramHandler for Sum {
    fn on_packet(
        &mut self,
        socket: &mut DatagramSocket,
        _: &mut (),
        packet: Packet,
    ) -> io::Result<()> {
        self.add(packet.data).map_or(Ok(()), |answer| socket.send_to(&answer, packet.from))
    }
}

pub fn netloop() -> Result {
    let (mut event_loop, options) =
        (EventLoop::new(())?, DatagramOptions::new().receive_buffer(RECEIVE_BUFFER));
    let id = event_loop.bind_datagram_with(LOOPBACK, &options, Sum::default())?;
    println!("{}", event_loop.datagram(id)?.local_address()?);
    Ok(event_loop.run().map(drop)?)
}

pub fn mio() -> Result {
    let (mut poll, events) = (Poll::new()?, &mut Events::with_capacity(8));
    let (mut socket, mut sum, mut buffer) = (UdpSocket::bind(LOOPBACK)?, Sum::default(), [0; 2048]);
    socket2::SockRef::from(&socket).set_recv_buffer_size(RECEIVE_BUFFER)?;
    poll.registry().register(&mut socket, Token(0), Interest::READABLE)?;
    println!("{}", socket.local_addr()?);
    loop {
        let (count, peer) = retry(&mut poll, events, || ready(socket.recv_from(&mut buffer)))?;
        if let Some(answer) = sum.add(&buffer[..count]) {
            socket.send_to(&answer, peer)?;
        }
    }
}

/// The floors: a `recv` of merged bursts, whose size it knows. It blocks, or waits in a selector as any event loop must.
pub fn bare(has_selector: bool) -> Result {
    let (socket, mut sum, mut buffer) =
        (std::net::UdpSocket::bind(LOOPBACK)?, Sum::default(), vec![0; 1 << 16]);
    socket2::SockRef::from(&socket).set_recv_buffer_size(RECEIVE_BUFFER)?;
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::UdpGroSegment, &true)?;
    let selector = has_selector.then(|| Epoll::new(EpollCreateFlags::empty())).transpose()?;
    if let Some(selector) = &selector {
        selector.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
    }
    println!("{}", socket.local_addr()?);
    loop {
        if let Some(selector) = &selector {
            selector.wait(&mut [EpollEvent::empty()], EpollTimeout::NONE)?;
        }
        let (count, peer) = socket.recv_from(&mut buffer)?;
        for answer in
            buffer[..count].chunks(crate::client::DATAGRAM_BYTES).filter_map(|it| sum.add(it))
        {
            socket.send_to(&answer, peer)?;
        }
    }
}
