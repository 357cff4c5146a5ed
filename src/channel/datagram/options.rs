//! The settings of a datagram socket.

use std::io;

use crate::channel::socket_options::set_buffer_sizes;
use crate::error::{Describe, invalid};
use crate::sys::datagram;
use crate::sys::socket::{self, Socket};

/// Above what any system lets a Unix datagram be by default.
const LONGEST_DATAGRAM: usize = 4 << 20;

/// The settings of a datagram socket. They are checked when they are used.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DatagramOptions {
    pub(super) max_datagram: usize,
    pub(super) max_output: usize,
    broadcast: bool,
    reuse_port: bool,
    send_buffer: Option<usize>,
    receive_buffer: Option<usize>,
}

impl DatagramOptions {
    /// Returns the defaults.
    pub fn new() -> DatagramOptions {
        DatagramOptions {
            max_datagram: 64 << 10,
            max_output: 4 << 20,
            broadcast: false,
            reuse_port: false,
            send_buffer: None,
            receive_buffer: None,
        }
    }

    /// Sets the longest datagram that is received whole, up to 4 MiB. The default, 64 KiB, fits any
    /// over UDP.
    pub fn max_datagram(mut self, bytes: usize) -> Self {
        self.max_datagram = bytes;
        self
    }

    /// Refuses a send while more than this is waiting for the kernel (default 4 MiB).
    pub fn max_output(mut self, bytes: usize) -> Self {
        self.max_output = bytes;
        self
    }

    /// Sets `SO_BROADCAST`.
    pub fn broadcast(mut self, broadcast: bool) -> Self {
        self.broadcast = broadcast;
        self
    }

    /// Lets several sockets, one on each loop say, bind the same port. Linux, FreeBSD and DragonFly
    /// spread the peers over them; elsewhere one socket gets them all.
    pub fn reuse_port(mut self, reuse: bool) -> Self {
        self.reuse_port = reuse;
        self
    }

    /// Sets `SO_SNDBUF`, up to the system's limit. On the BSDs it bounds a datagram, and is 128 KiB by
    /// default. A Unix socket that netloop binds asks for 4 MiB.
    pub fn send_buffer(mut self, bytes: usize) -> Self {
        self.send_buffer = Some(bytes);
        self
    }

    /// Sets `SO_RCVBUF`, which is what absorbs a burst, up to the system's limit.
    pub fn receive_buffer(mut self, bytes: usize) -> Self {
        self.receive_buffer = Some(bytes);
        self
    }

    pub(super) fn apply(&self, socket: &Socket) -> io::Result<()> {
        if !(1..=LONGEST_DATAGRAM).contains(&self.max_datagram) {
            let given = self.max_datagram;
            return Err(invalid(format!(
                "max_datagram must be from 1 to {LONGEST_DATAGRAM}, not {given}"
            )));
        }
        if self.broadcast {
            socket.set_broadcast(true).describe("set SO_BROADCAST")?;
        }
        if self.reuse_port {
            socket::set_balanced_reuse_port(socket).describe("set SO_REUSEPORT")?;
        }
        datagram::make_room_for_longest(socket).describe("enlarge the buffers")?;
        set_buffer_sizes(socket, self.send_buffer, self.receive_buffer)
    }
}

impl Default for DatagramOptions {
    fn default() -> DatagramOptions {
        DatagramOptions::new()
    }
}
