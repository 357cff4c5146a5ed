//! The settings of a datagram socket.

use std::io;

use crate::channel::socket_options::{check_water_marks, set_buffer_sizes};
use crate::error::{Describe, invalid};
use crate::sys::socket::{self, Socket};
use crate::sys::{datagram, marks};

/// Above what any system lets a Unix datagram be by default.
const LONGEST_DATAGRAM: usize = 4 << 20;

/// The settings of a datagram socket. They are checked when they are used.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DatagramOptions {
    pub(super) max_datagram: usize,
    pub(super) max_output: usize,
    pub(super) low_mark: usize,
    pub(super) high_mark: usize,
    dont_fragment: bool,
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
            low_mark: 64 << 10,
            high_mark: 128 << 10,
            dont_fragment: false,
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

    /// Makes the socket [unwritable](super::DatagramSocket::is_writable) when more than `high` bytes are queued,
    /// until no more than `low` are (default 64 and 128 KiB).
    pub fn water_marks(mut self, low: usize, high: usize) -> Self {
        (self.low_mark, self.high_mark) = (low, high);
        self
    }

    /// Forbids splitting a datagram into IP fragments, as QUIC must. One that is too long for the interface
    /// fails, and one that is too long for the path is lost. For IPv4, NetBSD, OpenBSD and DragonFly refuse this.
    pub fn dont_fragment(mut self, forbids: bool) -> Self {
        self.dont_fragment = forbids;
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
        check_water_marks(self.low_mark, self.high_mark)?;
        if self.dont_fragment
            && let Some(local) = socket.local_addr()?.as_socket()
        {
            marks::forbid_fragments(socket, local.is_ipv6()).describe("forbid fragments")?;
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
