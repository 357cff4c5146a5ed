//! TLS, against a blocking `rustls` peer and against itself.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown::Write as Output, TcpStream};
use std::sync::Arc;

use netloop::codec::{Lines, Raw};
use netloop::rustls::crypto::{CryptoProvider, ring};
use netloop::rustls::pki_types::pem::PemObject;
use netloop::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use netloop::rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned,
    SupportedProtocolVersion, version,
};
use netloop::{Channel, ChannelOptions, Client, Server, Tls};

use crate::probe::*;

#[allow(deprecated, reason = "`ring` lacks post-quantum algorithms, which these tests do not need")]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

fn certificate() -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(include_bytes!("../certs/localhost.crt")).unwrap()
}

fn server_end() -> std::io::Result<Tls> {
    Tls::server(server_config().into())
}

fn server_config() -> ServerConfig {
    let key = PrivateKeyDer::from_pem_slice(include_bytes!("../certs/localhost.key")).unwrap();
    let builder =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let mut config =
        builder.unwrap().with_no_client_auth().with_single_cert(vec![certificate()], key).unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"echo".to_vec()];
    config
}

fn client_config(version: &'static SupportedProtocolVersion) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(certificate()).unwrap();
    let builder =
        ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[version]);
    let mut config = builder.unwrap().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"echo".to_vec()];
    config.into()
}

fn as_server() -> ChannelOptions {
    defaults().layer(server_end)
}

fn as_client(name: &'static str) -> ChannelOptions {
    defaults().layer(move || Tls::client(client_config(&version::TLS13), name))
}

type Peer = StreamOwned<ClientConnection, TcpStream>;

fn secure(stream: TcpStream, version: &'static SupportedProtocolVersion) -> Peer {
    let connection = ClientConnection::new(client_config(version), "localhost".try_into().unwrap());
    let mut peer = StreamOwned::new(connection.unwrap(), stream);
    peer.conn.complete_io(&mut peer.sock).unwrap();
    peer
}

/// A server's channel that is through its handshake, and its client.
fn pair(version: &'static SupportedProtocolVersion, script: impl Script) -> (Live, Peer) {
    let (ours, theirs) = tcp_pair();
    let peer = std::thread::spawn(move || secure(theirs, version));
    (Live::adopt(ours, as_server(), Raw, script), peer.join().unwrap())
}

fn say_goodbye(peer: &mut Peer) {
    peer.conn.send_close_notify();
    peer.flush().unwrap();
}

fn protocol(ch: &mut Channel) -> Vec<u8> {
    ch.layer::<Tls>().unwrap().connection().alpn_protocol().unwrap().to_vec()
}

#[test]
fn a_server_agrees_on_a_protocol_echoes_and_closes_cleanly() {
    for version in [&version::TLS12, &version::TLS13] {
        let (live, mut peer) = pair(version, echo);
        assert_eq!(live.act(protocol), b"echo");
        assert_echoes(&mut peer, b"secret");
        say_goodbye(&mut peer);
        assert_eq!(read_to_end(peer), b"");
        live.log.closed();
        assert_eq!(live.log.events(), [Open, Handshake, message("secret"), End, Closed(Finished)]);
    }
}

#[test]
fn bulk_passes_between_two_netloop_ends() {
    let (group, log) = (group_of(2), Log::default());
    let (address, probe) =
        (serve_echo(Server::new(&group).options(as_server())), log.probe(polite));
    let client = Client::new(&group).options(as_client("localhost"));
    let channel = resolve(client.connect(address, || (Raw, probe))).unwrap();
    assert_eq!(on_loop(&channel, protocol), b"echo");
    channel.write(pattern(20 * MIB)).unwrap();
    on_loop(&channel, |ch| ch.shutdown_output());
    assert_eq!(log.closed(), Finished);
    assert!(log.messages().concat() == pattern(20 * MIB));
}

#[test]
fn a_certificate_for_another_name_fails_both_ends() {
    let group = group_of(1);
    let (listener, log) = serve(Server::new(&group).options(as_server()), echo);
    let client = Client::new(&group).options(as_client("other.invalid"));
    let connected = resolve(client.connect(listener.local_address(), || (Raw, Echo)));
    assert_eq!(refusal(connected), Io(ErrorKind::InvalidData));
    assert_eq!((log.closed(), log.count(&Handshake)), (Io(ErrorKind::InvalidData), 0));
}

#[test]
fn a_handshake_that_stalls_times_out_and_one_that_is_cut_or_garbled_fails() {
    let cases = [
        (&b"\x16\x03\x01"[..], false, ErrorKind::TimedOut),
        (b"\x16\x03\x01", true, ErrorKind::UnexpectedEof),
        (b"GET / HTTP/1.1\r\n\r\n", false, ErrorKind::InvalidData),
    ];
    for (input, ends, expected) in cases {
        let (mut test, id, log) = simulate(as_server(), Raw, echo);
        test.feed(id, input);
        if ends {
            test.end_input(id);
        }
        test.advance(secs(10));
        assert_eq!(log.events(), [Open, Closed(Io(expected))]);
    }
}

#[test]
fn an_end_without_close_notify_is_truncation() {
    let (live, mut peer) = pair(&version::TLS13, polite);
    peer.write_all(b"part").and_then(|()| peer.sock.shutdown(Output)).unwrap();
    assert!(live.log.take_reason().to_string().contains("truncated"));
    let cut = Io(ErrorKind::UnexpectedEof);
    assert_eq!(live.log.events()[2..], [message("part"), Fault(cut.clone()), Closed(cut)]);
}

#[test]
fn a_damaged_record_fails_the_channel_after_the_good_ones() {
    let (live, mut peer) = pair(&version::TLS13, passive);
    let mut wire = Vec::new();
    for text in ["good", "bad"] {
        peer.conn
            .writer()
            .write_all(text.as_bytes())
            .and_then(|()| peer.conn.write_tls(&mut wire))
            .unwrap();
    }
    *wire.last_mut().unwrap() ^= 1;
    peer.sock.write_all(&wire).unwrap();
    assert_eq!(refusal(peer.read(&mut [0])), Io(ErrorKind::InvalidData));
    drop(peer);
    assert_eq!(
        (live.log.closed(), live.log.messages()),
        (Io(ErrorKind::InvalidData), vec![b"good".to_vec()])
    );
}

#[test]
fn two_ends_agree_under_any_split_of_their_records() {
    for seed in 0..6 {
        let (mut test, server, _) = simulate(as_server(), Raw, echo);
        let (client, log) = open(&mut test, as_client("localhost"), Raw, polite);
        act(&mut test, client, |ch| {
            ch.write(&pattern(40_000)).map(|()| ch.shutdown_output()).unwrap()
        });
        for (from, to) in [(client, server), (server, client)].repeat(4) {
            let wire = test.output(from);
            split(seed, &wire, 20 << (2 * seed)).for_each(|piece| test.feed(to, piece));
        }
        assert!(log.messages().concat() == pattern(40_000) && log.count(&End) == 1, "seed {seed}");
    }
}

fn start_tls(ch: &mut Channel, seen: &Seen) -> std::io::Result<()> {
    if *seen == message("STARTTLS") {
        return ch.write(b"GO").and_then(|()| ch.add_layer(server_end()?));
    }
    echo(ch, seen)
}

#[test]
fn starttls_protects_what_follows() {
    let (ours, mut peer) = tcp_pair();
    let live = Live::adopt(ours, defaults(), Lines::default(), start_tls);
    peer.write_all(b"STARTTLS\n").unwrap();
    assert_eq!(read_exactly(&peer, 3), b"GO\n");
    assert_echoes(secure(peer, &version::TLS13), b"secret\n");
    assert_eq!(live.log.events()[..4], [Open, message("STARTTLS"), Handshake, message("secret")]);
}

#[test]
fn plain_bytes_behind_starttls_are_never_taken_as_protected() {
    let (mut test, id, log) = simulate(defaults(), Lines::default(), start_tls);
    test.feed(id, b"STARTTLS\ninjected\n");
    test.end_input(id);
    assert_eq!(log.events(), [Open, message("STARTTLS"), Closed(Io(ErrorKind::InvalidData))]);
    assert!(test.output(id).starts_with(b"GO\n"));
}

#[test]
fn files_shared_buffers_and_marks_pass_through_tls() {
    let ((live, peer), bytes) = (pair(&version::TLS13, passive), pattern(6 * MIB));
    let file = file_of(&bytes);
    live.act(move |ch| {
        write_shared(ch, pattern(999)).and(write_file(ch, &file, 5..6 * MIB)).unwrap();
        ch.mark(1).and(ch.write(b"end")).unwrap();
        ch.close();
    });
    assert!(read_to_end(peer) == [&pattern(999), &bytes[5..], b"end"].concat());
    assert_eq!((live.log.closed(), live.log.count(&Sent(1))), (Finished, 1));
}

#[test]
fn a_relay_terminates_tls_with_half_close() {
    let ((live, mut peer), (ours, mut plain)) = (pair(&version::TLS13, passive), tcp_pair());
    live.act(|ch| {
        let (a, b) = (ch.id(), ch.register(ours, Raw, Echo).unwrap());
        ch.relay(a, b).unwrap();
    });
    let upstream = std::thread::spawn(move || {
        let request = read_to_end(&plain);
        plain.write_all(&request).unwrap();
    });
    peer.write_all(&pattern(8 * MIB)).unwrap();
    say_goodbye(&mut peer);
    assert!(read_to_end(peer) == pattern(8 * MIB));
    upstream.join().unwrap();
    assert_eq!(live.log.closed(), Finished);
}

#[test]
fn a_relay_does_not_pass_a_failure_off_as_a_clean_end() {
    let ((live, mut peer), (ours, mut plain)) = (pair(&version::TLS13, passive), tcp_pair());
    live.act(|ch| {
        let (a, b) = (ch.id(), ch.register(ours, Raw, Echo).unwrap());
        ch.relay(a, b).unwrap();
    });
    plain.write_all(b"part").unwrap();
    assert_eq!(read_exactly(&mut peer, 4), b"part");
    reset(plain);
    peer.read(&mut [0]).unwrap_err();
}

#[test]
fn a_move_during_the_handshake_keeps_the_connects_promise() {
    let group = group_of(2);
    let (listener, _) = serve(Server::new(&group).options(as_server()), echo);
    listener.pause();
    let (log, target) = (Log::default(), group.loops()[1].clone());
    let probe = log.probe(move |ch, seen| match seen {
        Open => ch.move_to(&target, &Log::default().probe::<Raw>(passive)),
        _ => Ok(()),
    });
    let client = Client::new(&group.loops()[0]).options(as_client("localhost"));
    let promise = client.connect(listener.local_address(), || (Raw, probe));
    log.wait_for(Moved);
    listener.resume();
    resolve(promise).unwrap().write(*b"a").unwrap();
    log.wait_for(message("a"));
}

#[test]
#[cfg(any(target_os = "linux", target_os = "netbsd"))]
fn data_that_comes_with_the_end_of_the_handshake_outlives_a_reset() {
    let (ours, mut peer) = tcp_pair();
    let live = {
        let (group, log) = (group_of(1), Log::default());
        let probe = log.probe(passive);
        let register = move |cx: &mut netloop::Context, _: &mut ()| {
            let id = cx.register_with(ours, &as_server(), Raw, probe).unwrap();
            cx.channel(id).unwrap().channel_handle()
        };
        Live { handle: resolve(group.submit(register)).unwrap(), group, log }
    };
    let name = "localhost".try_into().unwrap();
    let mut client = ClientConnection::new(client_config(&version::TLS13), name).unwrap();
    client.write_tls(&mut peer).unwrap();
    while client.is_handshaking() {
        client.read_tls(&mut peer).unwrap();
        client.process_new_packets().unwrap();
    }
    client.writer().write_all(b"last words").unwrap();
    let mut records = Vec::new();
    while client.write_tls(&mut records).unwrap() > 0 {}
    // It is the server's session tickets that meet the reset.
    live.act(move |ch| crate::resets::refuse(ch, peer, &records));
    live.log.closed();
    assert_eq!(live.log.messages(), [b"last words"]);
}

#[test]
fn a_failure_or_a_timeout_after_half_a_body_sends_no_close_notify() {
    for fails_at in [ReadComplete, TimedOut(netloop::Timeout::Idle)] {
        let (live, mut peer) = pair(&version::TLS13, move |ch, seen| match seen {
            Message(_) => ch.write(b"half").and(ch.set_options(ch.options().idle_timeout(ms(20)))),
            _ if *seen == fails_at => Err(ErrorKind::TimedOut.into()),
            _ => Ok(()),
        });
        peer.write_all(b"GET").unwrap();
        assert_eq!(read_to_reset(peer), b"half");
        assert_eq!(live.log.closed(), Io(ErrorKind::TimedOut));
    }
}

#[test]
fn a_client_that_reads_its_page_and_leaves_has_finished_whichever_end_closes_first() {
    for round in 0..20 {
        let (live, mut peer) = pair(&version::TLS13, move |ch, seen| match seen {
            Message(_) if round % 2 == 0 => ch.write(b"page").map(|()| ch.close()),
            Message(_) => ch.write(b"page"),
            _ => polite(ch, seen),
        });
        peer.write_all(b"GET").unwrap();
        assert_eq!(read_exactly(&mut peer, 4), b"page");
        say_goodbye(&mut peer);
        drop(peer);
        assert_eq!(live.log.closed(), Finished, "round {round}");
    }
}

#[test]
fn early_data_is_delivered_once_the_handshake_has_ended() {
    let mut server = server_config();
    server.max_early_data_size = 1024;
    let (server, mut client) = (Arc::new(server), (*client_config(&version::TLS13)).clone());
    client.enable_early_data = true;
    let (client, options) =
        (Arc::new(client), defaults().layer(move || Tls::server(server.clone())));
    let (mut test, mut accepted) = (netloop::TestLoop::new(()), Vec::new());
    // The first connection gets the ticket that the second resumes with.
    for _ in 0..2 {
        let (id, log) = open(&mut test, options.clone(), Raw, passive);
        let mut peer =
            ClientConnection::new(client.clone(), "localhost".try_into().unwrap()).unwrap();
        peer.early_data().into_iter().for_each(|mut early| early.write_all(b"early").unwrap());
        for flight in 0..2 {
            let mut wire = Vec::new();
            while peer.write_tls(&mut wire).unwrap() > 0 {}
            test.feed(id, &wire);
            assert!(flight > 0 || log.events() == [Open]);
            let answer = test.output(id);
            let mut answer = &answer[..];
            while !answer.is_empty() {
                peer.read_tls(&mut answer).unwrap();
                peer.process_new_packets().unwrap();
            }
        }
        accepted.push((peer.is_early_data_accepted(), log.messages().concat()));
    }
    assert_eq!(accepted, [(false, vec![]), (true, b"early".to_vec())]);
}

#[test]
fn a_missing_close_notify_can_be_allowed_but_never_inside_a_record() {
    let lenient = defaults().layer(|| server_end().map(Tls::allow_missing_close_notify));
    for (cut, why) in
        [(0, Finished), (3, Io(ErrorKind::UnexpectedEof)), (9, Io(ErrorKind::UnexpectedEof))]
    {
        let (ours, theirs) = tcp_pair();
        let peer = std::thread::spawn(move || secure(theirs, &version::TLS13));
        let (live, mut peer) =
            (Live::adopt(ours, lenient.clone(), Raw, echo), peer.join().unwrap());
        assert_echoes(&mut peer, b"whole");
        peer.sock
            .write_all(&b"\x17\x03\x03\x00\x40part"[..cut])
            .and(peer.sock.shutdown(Output))
            .unwrap();
        assert_eq!(live.log.closed(), why);
    }
}
