//! TLS as a byte layer, on `rustls`.

use std::io::{self, BufRead, Read, Write};
use std::sync::Arc;

use arrayvec::ArrayVec;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

use super::Layer;
use crate::error::{Describe, invalid};
use crate::wire::Output;

/// The most input that rustls holds.
const LONGEST_HANDSHAKE_MESSAGE: usize = 64 << 10;

/// TLS, for either end of a channel. It needs the `rustls` feature.
///
/// The handshake must end within
/// [`ChannelOptions::handshake_timeout`](crate::ChannelOptions::handshake_timeout). A peer that ends
/// its output without `close_notify` fails the channel with [`io::ErrorKind::UnexpectedEof`], since
/// the data may have been cut short; see [`allow_missing_close_notify`](Self::allow_missing_close_notify).
///
/// If a server's configuration allows 0-RTT data, that is delivered once the handshake has ended, when
/// it can no longer be a replay.
///
/// ```
/// use std::sync::Arc;
/// use netloop::{ChannelOptions, Tls, rustls::ServerConfig};
///
/// fn secure(config: Arc<ServerConfig>) -> ChannelOptions {
///     ChannelOptions::new().layer(move || Tls::server(config.clone()))
/// }
/// ```
#[derive(Debug)]
pub struct Tls {
    connection: Connection,
    peer_has_closed: bool,
    /// What has been received since the last plaintext or the handshake's end. rustls does not say how
    /// much it holds.
    undecoded: usize,
    /// Kept only if the input may end without `close_notify`.
    records: Option<Records>,
}

/// Follows the records' lengths. rustls does not say whether it holds a part of one.
#[derive(Debug, Default)]
struct Records {
    header: ArrayVec<u8, 5>,
    body_left: usize,
}

impl Records {
    fn follow(&mut self, mut wire: &[u8]) {
        while let Some(&byte) = wire.first() {
            let count = self.body_left.min(wire.len());
            self.body_left -= count;
            if count == 0 {
                self.header.push(byte);
            }
            if let [_, _, _, high, low] = self.header[..] {
                self.body_left = u16::from_be_bytes([high, low]).into();
                self.header.clear();
            }
            wire = &wire[count.max(1)..];
        }
    }

    fn is_between_two(&self) -> bool {
        self.header.is_empty() && self.body_left == 0
    }
}

impl Tls {
    /// Makes the server's end.
    pub fn server(config: Arc<ServerConfig>) -> io::Result<Tls> {
        Ok(Tls::new(ServerConnection::new(config).map_err(tls_error)?.into()))
    }

    /// Makes the client's end, which accepts only a certificate for `server_name`.
    pub fn client(config: Arc<ClientConfig>, server_name: &str) -> io::Result<Tls> {
        let name = ServerName::try_from(server_name.to_owned())
            .map_err(|_| invalid(format!("{server_name:?} is not a host name or an IP address")))?;
        Ok(Tls::new(ClientConnection::new(config, name).map_err(tls_error)?.into()))
    }

    fn new(mut connection: Connection) -> Tls {
        // The channel bounds what is encoded at a time.
        connection.set_buffer_limit(None);
        Tls { connection, peer_has_closed: false, undecoded: 0, records: None }
    }

    /// Takes a FIN between two records for a clean end, as many HTTP peers send it. Anyone on the
    /// path can forge one, so use this only if the protocol's own framing detects truncation.
    ///
    /// ```
    /// # use netloop::{ChannelOptions, Tls};
    /// # fn lenient(config: std::sync::Arc<netloop::rustls::ServerConfig>) -> ChannelOptions {
    /// ChannelOptions::new().layer(move || Tls::server(config.clone()).map(Tls::allow_missing_close_notify))
    /// # }
    /// ```
    #[must_use]
    pub fn allow_missing_close_notify(mut self) -> Tls {
        self.records.get_or_insert_default();
        self
    }

    /// Returns the session, for the ALPN protocol, the peer's certificates and the like.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    fn put_records(&mut self, wire: &mut Output<'_>) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(wire)?;
        }
        Ok(())
    }

    fn decrypt(&mut self, mut wire: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
        while !wire.is_empty() && !self.peer_has_closed {
            let before = (plain.len(), self.is_ready());
            self.undecoded += self.connection.read_tls(&mut wire).describe("TLS")?;
            let processed = self.connection.process_new_packets();
            // Early data must be delivered: once it is accepted, the client does not send it again.
            if let Connection::Server(server) = &mut self.connection
                && let Some(mut early_data) = server.early_data()
            {
                // It ends in `WouldBlock` while more may come.
                _ = early_data.read_to_end(plain);
            }
            // Records that came before a bad one are good.
            let mut reader = self.connection.reader();
            while let Ok(bytes @ [_, ..]) = reader.fill_buf() {
                plain.extend_from_slice(bytes);
                let count = bytes.len();
                reader.consume(count);
            }
            if before != (plain.len(), self.is_ready()) {
                self.undecoded = 0;
            }
            self.peer_has_closed = processed.map_err(tls_error)?.peer_has_closed();
        }
        Ok(())
    }
}

fn tls_error(error: rustls::Error) -> io::Error {
    crate::error::describe("TLS", io::Error::new(io::ErrorKind::InvalidData, error))
}

impl Layer for Tls {
    fn start(&mut self, wire: &mut Output<'_>) -> io::Result<()> {
        self.put_records(wire)
    }

    fn decode(
        &mut self,
        wire: &[u8],
        plain: &mut Vec<u8>,
        reply: &mut Output<'_>,
    ) -> io::Result<()> {
        self.records.iter_mut().for_each(|records| records.follow(wire));
        let result = self.decrypt(wire, plain);
        // After a failure too: the alert tells the peer why.
        self.put_records(reply).and(result)
    }

    fn encode(&mut self, plain: &[u8], wire: &mut Output<'_>) -> io::Result<()> {
        self.connection.writer().write_all(plain)?;
        self.put_records(wire)
    }

    fn finish(&mut self, wire: &mut Output<'_>) -> io::Result<()> {
        self.connection.send_close_notify();
        self.put_records(wire)
    }

    fn is_ready(&self) -> bool {
        !self.connection.is_handshaking()
    }

    fn has_input_ended(&self) -> bool {
        self.peer_has_closed
    }

    fn input_memory(&self) -> usize {
        self.undecoded.min(LONGEST_HANDSHAKE_MESSAGE)
    }

    fn check_end(&self) -> io::Result<()> {
        let cause = match self.is_ready() {
            true if self.records.as_ref().is_some_and(Records::is_between_two) => return Ok(()),
            true => "TLS: the input was truncated: it ended without close_notify",
            false => "TLS: the input ended during the handshake",
        };
        Err(io::Error::new(io::ErrorKind::UnexpectedEof, cause))
    }
}
