//! Bytes on their way to and from a socket: addresses, transports, queues and spare buffers.

mod address;
mod inbound;
mod memory;
mod memory_port;
mod outbound;
mod output;
mod port;
mod spares;
mod transport;

pub use self::address::Address;
pub(crate) use self::address::SocketFile;
pub(crate) use self::inbound::{Inbound, InboundSpares, READ_BYTES};
pub(crate) use self::memory::MemoryPipe;
pub(crate) use self::memory_port::MemoryPort;
pub use self::memory_port::TestDatagram;
pub(crate) use self::outbound::{Checkpoint, Outbound, Piece, Progress, Quota};
pub use self::output::Output;
pub(crate) use self::port::{Port, Route};
pub(crate) use self::spares::{Reusable, Spares};
pub(crate) use self::transport::{Family, Transport};
