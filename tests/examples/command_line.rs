//! What all the examples promise: their first line, their errors and their exit.

use nix::sys::signal::Signal;

use crate::common::assert_echoes;
use crate::program::{Example, Program, rest_of};

/// Each example, with the arguments that it requires. No client comes, so the proxy connects nowhere.
const EXAMPLES: &[(&str, &[&str])] = &[
    #[cfg(feature = "async")]
    ("async_echo", &[]),
    ("chat", &[]),
    ("echo", &[]),
    ("http", &[]),
    ("kv", &[]),
    ("memcached", &[]),
    ("proxy", &["--to", "127.0.0.1:0"]),
    #[cfg(feature = "rustls")]
    ("tls_echo", &["--cert", "tests/certs/localhost.crt", "--key", "tests/certs/localhost.key"]),
    ("udp_echo", &[]),
    #[cfg(feature = "hyper")]
    ("web", &[]),
];

#[track_caller]
fn assert_refuses(name: &str, args: &[&str], culprit: &str) {
    let output = Program::spawn(name, args).finish();
    let error = String::from_utf8_lossy(&output.stderr);
    assert_eq!(
        (output.status.code(), &*output.stdout),
        (Some(1), &[][..]),
        "{name} {args:?}: {error}"
    );
    assert!(error.lines().count() == 1 && error.contains(culprit), "{name} {args:?}: {error}");
}

#[test]
fn each_tells_its_real_port_and_exits_cleanly_on_either_signal() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let start = |&(name, required): &(_, _)| {
            let example = Example::start(name, required);
            assert!(example.address.ip().is_loopback() && example.address.port() != 0);
            example.signal(signal);
            example
        };
        let stopping: Vec<_> = EXAMPLES.iter().map(start).collect();
        stopping.into_iter().for_each(|example| _ = example.assert_exits_cleanly());
    }
}

#[test]
fn a_signal_closes_connections_in_good_order() {
    for name in ["echo"].into_iter().chain(cfg!(feature = "async").then_some("async_echo")) {
        let example = Example::start(name, &[]);
        let client = example.connect();
        assert_echoes(&client, b"hello");
        example.signal(Signal::SIGTERM);
        assert_eq!(rest_of(client), "");
        example.assert_exits_cleanly();
    }
}

#[test]
fn each_explains_a_bad_argument_in_one_line() {
    let cases: [(&[&str], &str); 6] = [
        (&["127.0.0.1:0", "--bogus"], "--bogus"),
        (&["127.0.0.1:0", "--threads"], "--threads"),
        (&["127.0.0.1:0", "--threads", "many"], "many"),
        (&["127.0.0.1:0", "surplus"], "surplus"),
        (&["127.0.0.1:99999"], "127.0.0.1:99999"),
        (&["127.0.0.1"], "127.0.0.1"),
    ];
    for (name, required) in EXAMPLES {
        cases
            .iter()
            .for_each(|(args, culprit)| assert_refuses(name, &[required, *args].concat(), culprit));
    }
}

#[test]
fn a_missing_or_bad_option_of_one_example_is_explained() {
    assert_refuses("proxy", &["127.0.0.1:0"], "--to");
    assert_refuses("proxy", &["127.0.0.1:0", "--to", "portless"], "portless");
    for rate in ["0", "-1", "fast"] {
        assert_refuses("proxy", &["127.0.0.1:0", "--to", "127.0.0.1:1", "--rate", rate], "--rate");
    }
    assert_refuses("http", &["127.0.0.1:0", "--file", "missing.txt"], "missing.txt");
    assert_refuses("http", &["127.0.0.1:0", "--file", "tests"], "not a regular file");
    if cfg!(feature = "rustls") {
        assert_refuses("tls_echo", &["127.0.0.1:0"], "--cert");
        let keyless = ["127.0.0.1:0", "--cert", "tests/certs/localhost.crt", "--key", "LICENSE"];
        assert_refuses("tls_echo", &keyless, "LICENSE");
    }
}

#[test]
fn each_explains_a_taken_port_in_one_line() {
    for (name, required) in EXAMPLES {
        let first = Example::start(name, required);
        let address = first.address.to_string();
        assert_refuses(
            name,
            &[required, &[&*address][..]].concat(),
            &format!("{address}: Address"),
        );
    }
}

#[test]
fn each_shows_its_usage() {
    for (name, _) in EXAMPLES {
        let output = Program::spawn(name, &["--help"]).finish();
        let usage = format!("usage: {name} [ADDR] [--threads N]");
        assert!(
            output.status.success() && output.stdout.starts_with(usage.as_bytes()),
            "{output:?}"
        );
    }
}
