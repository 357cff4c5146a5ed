//! An echo server under TLS. Try it with `openssl s_client -connect 127.0.0.1:7006`.

mod support;

use std::io;
use std::sync::Arc;

use netloop::codec::Raw;
use netloop::rustls::ServerConfig;
use netloop::rustls::crypto::ring;
use netloop::rustls::pki_types::pem::PemObject;
use netloop::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use netloop::{Channel, ChannelOptions, Handler, Server, Tls};

struct Echo;

impl Handler for Echo {
    type Codec = Raw;

    fn on_read(&mut self, ch: &mut Channel, _: &mut (), data: &[u8]) -> io::Result<()> {
        ch.write(data)
    }
}

#[allow(deprecated, reason = "`ring` lacks post-quantum algorithms, but is the easiest to build")]
fn load(cert: &str, key: &str) -> io::Result<ServerConfig> {
    let chain = CertificateDer::pem_file_iter(cert)
        .and_then(Iterator::collect)
        .map_err(|error| support::bad_argument(format!("--cert {cert:?}: {error}")))?;
    let secret = PrivateKeyDer::from_pem_file(key)
        .map_err(|error| support::bad_argument(format!("--key {key:?}: {error}")))?;
    let config = ServerConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret));
    config.map_err(|error| support::bad_argument(format!("{cert:?} with {key:?}: {error}")))
}

fn main() -> std::process::ExitCode {
    support::main(7006, "--cert PEM --key PEM", |args| {
        let config = Arc::new(load(args.required("--cert")?, args.required("--key")?)?);
        let options = ChannelOptions::new().layer(move || Tls::server(config.clone()));
        let group = args.group().build()?;
        let server = Server::new(&group).options(options);
        let listener = server.bind(args.address, |_peer| (Raw, Echo)).wait()?;
        support::serve(group, listener.local_address())
    })
}
