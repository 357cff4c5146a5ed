//! A QUIC echo server on `quinn-proto`, against quinn's client.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use netloop::rustls::RootCertStore;
use netloop::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use netloop::{
    DatagramHandler, DatagramOptions, DatagramPeer, DatagramSocket, Ecn, EventLoopGroup, Packet,
};
use quinn_proto::{
    Connection, ConnectionHandle, DatagramEvent, Dir, EcnCodepoint, Endpoint, ReadError,
    ServerConfig, StreamId, Transmit,
};

use crate::PATIENCE;

const CERTIFICATE: &[u8] = include_bytes!("../../certs/localhost.crt");
const KEY: &[u8] = include_bytes!("../../certs/localhost.key");
const MOST_SEGMENTS: usize = 32;

/// The loop's state: how many datagrams have come with a congestion mark.
type Marked = usize;
type Socket<'a> = DatagramSocket<'a, Marked>;

struct Session {
    connection: Connection,
    /// For each stream, what has been read and not yet written back.
    unechoed: HashMap<StreamId, Bytes>,
}

impl Session {
    fn echo(&mut self) {
        let Session { connection, unechoed } = self;
        while connection.poll().is_some() {}
        while let Some(id) = connection.streams().accept(Dir::Bi) {
            unechoed.insert(id, Bytes::new());
        }
        unechoed.retain(|&id, rest| {
            loop {
                if !rest.is_empty() {
                    let Ok(count) = connection.send_stream(id).write(rest) else { return true };
                    *rest = rest.slice(count..);
                    continue;
                }
                let next = connection.recv_stream(id).read(true).unwrap().next(usize::MAX);
                match next {
                    Ok(Some(chunk)) => *rest = chunk.bytes,
                    Ok(None) => return connection.send_stream(id).finish().is_err(),
                    Err(error) => return error == ReadError::Blocked,
                }
            }
        });
    }
}

struct Quic {
    endpoint: Endpoint,
    sessions: HashMap<ConnectionHandle, Session>,
}

fn send(socket: &mut Socket, transmit: &Transmit, buffer: &mut Vec<u8>) -> io::Result<()> {
    let to = DatagramPeer::from(transmit.destination).with_local_ip(transmit.src_ip);
    let ecn = if transmit.ecn.is_some() { Ecn::Ect0 } else { Ecn::NotEct };
    for datagram in buffer.chunks(transmit.segment_size.unwrap_or(transmit.size)) {
        socket.send_with_ecn(datagram, &to, ecn)?;
    }
    buffer.clear();
    Ok(())
}

impl Quic {
    fn drive(&mut self, socket: &mut Socket) -> io::Result<()> {
        let (now, buffer) = (socket.now(), &mut Vec::new());
        for (&handle, session) in &mut self.sessions {
            session.connection.handle_timeout(now);
            session.echo();
            while let Some(event) = session.connection.poll_endpoint_events() {
                if let Some(answer) = self.endpoint.handle_event(handle, event) {
                    session.connection.handle_event(answer);
                }
            }
            while socket.is_writable()
                && let Some(transmit) = session.connection.poll_transmit(now, MOST_SEGMENTS, buffer)
            {
                send(socket, &transmit, buffer)?;
            }
        }
        self.sessions.retain(|_, session| !session.connection.is_drained());
        if let Some(next) =
            self.sessions.values_mut().filter_map(|it| it.connection.poll_timeout()).min()
        {
            socket.set_timer(next - now);
        }
        Ok(())
    }
}

impl DatagramHandler<Marked> for Quic {
    fn on_packet(
        &mut self,
        socket: &mut Socket,
        marked: &mut Marked,
        packet: Packet,
    ) -> io::Result<()> {
        let (now, buffer) = (socket.now(), &mut Vec::new());
        let (from, ecn) = (
            packet.from.address().socket_addr().unwrap(),
            EcnCodepoint::from_bits(packet.ecn as u8),
        );
        *marked += usize::from(ecn.is_some());
        match self.endpoint.handle(now, from, packet.local_ip, ecn, packet.data.into(), buffer) {
            Some(DatagramEvent::NewConnection(incoming)) => {
                let (handle, connection) =
                    self.endpoint.accept(incoming, now, buffer, None).unwrap();
                self.sessions.insert(handle, Session { connection, unechoed: HashMap::new() });
            }
            Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                self.sessions.get_mut(&handle).unwrap().connection.handle_event(event);
            }
            Some(DatagramEvent::Response(transmit)) => send(socket, &transmit, buffer)?,
            None => {}
        }
        Ok(())
    }

    fn on_read_complete(&mut self, socket: &mut Socket, _: &mut Marked) -> io::Result<()> {
        self.drive(socket)
    }

    fn on_timer(&mut self, socket: &mut Socket, _: &mut Marked) -> io::Result<()> {
        self.drive(socket)
    }

    fn on_writability(&mut self, socket: &mut Socket, _: &mut Marked, _: bool) -> io::Result<()> {
        self.drive(socket)
    }
}

async fn exchange(server: SocketAddr, certificate: CertificateDer<'static>, seed: u32) -> u16 {
    let mut roots = RootCertStore::empty();
    roots.add(certificate).unwrap();
    let config = quinn::ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();
    let client = quinn::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
    let connection = client.connect_with(config, server, "localhost").unwrap().await.unwrap();
    let sent: Vec<u8> = (seed..seed + (1 << 20)).flat_map(u32::to_le_bytes).collect();
    let (mut output, mut input) = connection.open_bi().await.unwrap();
    let write = async {
        output.write_all(&sent).await.unwrap();
        output.finish().unwrap();
    };
    let ((), echoed) = tokio::join!(write, input.read_to_end(usize::MAX));
    assert!(echoed.unwrap() == sent, "the echo differs");
    connection.stats().path.current_mtu
}

#[tokio::test]
async fn quinn_clients_get_their_bytes_back_with_marks_and_a_larger_mtu() {
    let certificate = CertificateDer::from_pem_slice(CERTIFICATE).unwrap();
    let config = ServerConfig::with_single_cert(
        vec![certificate.clone()],
        PrivateKeyDer::from_pem_slice(KEY).unwrap(),
    )
    .unwrap();
    let group = EventLoopGroup::builder().threads(1).build_with(|_| 0).unwrap();
    let bound = group.submit(|cx, _| {
        let endpoint = Endpoint::new(Arc::default(), Some(Arc::new(config)), true, None);
        let (options, quic) = (
            DatagramOptions::new().dont_fragment(true),
            Quic { endpoint, sessions: HashMap::new() },
        );
        let id = cx.bind_datagram_with("127.0.0.1:0", &options, quic)?;
        cx.datagram(id)?.local_address()
    });
    let server = bound.await.unwrap().unwrap().socket_addr().unwrap();

    let clients: tokio::task::JoinSet<_> =
        (0..4).map(|seed| exchange(server, certificate.clone(), seed)).collect();
    let mtus = tokio::time::timeout(PATIENCE, clients.join_all()).await.unwrap();
    assert!(mtus.iter().all(|&mtu| mtu > 1200), "{mtus:?}");
    // A client stops marking after its first flight, unless the server reports the marks.
    assert!(group.submit(|_, marked| *marked).await.unwrap() > 5000);
    assert_eq!(group[0].snapshot().panics, 0);
}
