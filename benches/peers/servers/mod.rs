//! The servers. Each prints its address when it is ready, and serves until it is killed.

pub mod busy;
pub mod floor;
#[cfg(feature = "async")]
pub mod futures;
pub mod mio;
pub mod netloop;
pub mod receivers;
pub mod shards;
#[cfg(feature = "rustls")]
pub mod tls;
pub mod tokio;

use std::fs::File;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::{Result, client, process};

const LOOPBACK: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0);
const BUFFER_BYTES: usize = 64 << 10;
const MAX_FRAME_BYTES: usize = 2 << 20;
pub const FILE_BYTES: usize = 16 << 20;

/// Listens with netloop's socket options. Connections inherit no-delay, which saves a peer a call.
fn listen() -> Result<TcpListener> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&keep_alive())?;
    socket.bind(&LOOPBACK.into())?;
    socket.listen(65_535)?;
    let listener = TcpListener::from(socket);
    println!("{}", listener.local_addr()?);
    Ok(listener)
}

fn scratch_path() -> PathBuf {
    process::scratch_path(std::process::id())
}

/// Returns a file of the pattern, which is in the page cache.
fn cached_file() -> Result<File> {
    let mut file = File::options().read(true).write(true).create_new(true).open(scratch_path())?;
    std::fs::remove_file(scratch_path())?;
    std::io::Write::write_all(&mut file, &client::pattern(FILE_BYTES))?;
    Ok(file)
}

fn upstream() -> Result<SocketAddr> {
    Ok(std::env::var(process::UPSTREAM)?.parse()?)
}

/// Returns what gives the datagrams that a request asks for.
fn bursts() -> impl Fn(&[u8]) -> std::slice::Chunks<'static, u8> {
    let all: &[u8] = client::pattern(255 * client::DATAGRAM_BYTES).leak();
    |request| all[..usize::from(request[0]) * client::DATAGRAM_BYTES].chunks(client::DATAGRAM_BYTES)
}

/// Starts a thread that hands `write` the pattern in 64-byte pieces, once for each request.
fn producer<T: Send + 'static>(
    bytes: usize,
    write: impl Fn(&T, [u8; 64]) + Send + 'static,
) -> std::sync::mpsc::Sender<T> {
    let ((sender, requests), pattern) = (std::sync::mpsc::channel(), client::pattern(bytes));
    std::thread::spawn(move || {
        for target in requests {
            pattern.as_chunks().0.iter().for_each(|&piece| write(&target, piece));
        }
    });
    sender
}

/// netloop's default, which the peers get too.
pub fn keep_alive() -> socket2::TcpKeepalive {
    socket2::TcpKeepalive::new().with_time(Duration::from_secs(60))
}
