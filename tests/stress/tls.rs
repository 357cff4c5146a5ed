//! The two ends of TLS, with the tests' certificate.

#![allow(deprecated, reason = "`ring` is the provider that the feature builds")]
#![allow(dead_code, reason = "each binary uses a part")]

use std::sync::{Arc, LazyLock};

use netloop::rustls::crypto::ring;
use netloop::rustls::pki_types::pem::PemObject;
use netloop::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use netloop::rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig};
use netloop::{ChannelOptions, Tls};

fn certificate() -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(include_bytes!("../certs/localhost.crt")).unwrap()
}

pub fn server_config() -> Arc<ServerConfig> {
    let key = PrivateKeyDer::from_pem_slice(include_bytes!("../certs/localhost.key")).unwrap();
    let builder = ServerConfig::builder_with_provider(ring::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    Arc::new(builder.with_single_cert(vec![certificate()], key).unwrap())
}

pub fn server() -> ChannelOptions {
    let config = server_config();
    ChannelOptions::new().layer(move || Tls::server(config.clone()))
}

pub fn client_config() -> Arc<ClientConfig> {
    static CONFIG: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add(certificate()).unwrap();
        let builder = ClientConfig::builder_with_provider(ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        builder.with_root_certificates(roots).with_no_client_auth().into()
    });
    CONFIG.clone()
}

pub fn client() -> ClientConnection {
    ClientConnection::new(client_config(), "localhost".try_into().unwrap()).unwrap()
}
