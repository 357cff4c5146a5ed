//! Both TLS servers and the client's end, all on rustls with the same settings.

#![allow(deprecated, reason = "`ring` lacks post-quantum algorithms, but is the easiest to build")]

use std::sync::{Arc, LazyLock};

use netloop::rustls::client::Resumption;
use netloop::rustls::crypto::ring;
use netloop::rustls::pki_types::pem::PemObject;
use netloop::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use netloop::rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};
use netloop::{ChannelOptions, Tls};
use socket2::Socket;

use crate::Result;

const CERTIFICATE: &[u8] = include_bytes!("../../../tests/certs/localhost.crt");
const KEY: &[u8] = include_bytes!("../../../tests/certs/localhost.key");

fn server_config() -> Result<Arc<ServerConfig>> {
    let (chain, key) =
        (CertificateDer::from_pem_slice(CERTIFICATE)?, PrivateKeyDer::from_pem_slice(KEY)?);
    let builder = ServerConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()?;
    Ok(builder.with_no_client_auth().with_single_cert(vec![chain], key)?.into())
}

pub fn connect(socket: Socket) -> Result<StreamOwned<ClientConnection, Socket>> {
    Ok(StreamOwned::new(client()?, socket))
}

/// A client's first bytes.
pub fn hello() -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    client()?.write_tls(&mut bytes)?;
    Ok(bytes)
}

fn client() -> Result<ClientConnection> {
    static CONFIG: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::from_pem_slice(CERTIFICATE));
        let mut config = ClientConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .expect("a protocol version")
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.resumption = Resumption::disabled();
        config.into()
    });
    Ok(ClientConnection::new(CONFIG.clone(), "localhost".try_into()?)?)
}

pub fn netloop() -> Result {
    let config = server_config()?;
    super::netloop::echo_with(ChannelOptions::new().layer(move || Tls::server(config.clone())))
}

pub fn tokio(bytes: usize) -> Result {
    let acceptor = tokio_rustls::TlsAcceptor::from(server_config()?);
    super::tokio::serve(|stream| {
        let handshake = acceptor.accept(stream);
        async move { super::tokio::copy(handshake.await?, bytes).await }
    })
}
