//! Turns the target OS into capability cfgs, so that no list of systems is written twice.

use std::env;

const LINUX: &str = "linux";
const APPLE: &str = "macos";
const FREEBSD: &str = "freebsd";
const NETBSD: &str = "netbsd";
const OPENBSD: &str = "openbsd";
const DRAGONFLY: &str = "dragonfly";

/// Each capability, and the systems that have it.
const CAPABILITIES: &[(&str, &[&str])] = &[
    ("epoll", &[LINUX]),
    ("kqueue", &[APPLE, FREEBSD, NETBSD, OPENBSD, DRAGONFLY]),
    // `accept4`, `SOCK_NONBLOCK` and `MSG_CMSG_CLOEXEC`: flags set as the descriptor is made.
    ("atomic_flags", &[LINUX, FREEBSD, NETBSD, OPENBSD, DRAGONFLY]),
    ("mmsg", &[LINUX, FREEBSD, NETBSD]),
    ("udp_gso", &[LINUX]),
    ("splice", &[LINUX]),
    ("sendfile", &[LINUX, APPLE, FREEBSD, DRAGONFLY]),
    ("balanced_reuseport", &[LINUX, FREEBSD, DRAGONFLY]),
    ("affinity", &[LINUX, FREEBSD, DRAGONFLY]),
];

fn main() {
    let os = env::var("CARGO_CFG_TARGET_OS").unwrap_or_default();
    let mut enabled: Vec<&str> = Vec::new();
    for (capability, systems) in CAPABILITIES {
        println!("cargo::rustc-check-cfg=cfg({capability})");
        if systems.contains(&os.as_str()) {
            enabled.push(capability);
        }
    }
    if enabled.is_empty() {
        println!(
            "cargo::error=netloop needs epoll or kqueue: it supports Linux, macOS, FreeBSD, \
             NetBSD, OpenBSD and DragonFly, not {os}"
        );
    }

    // For netloop's own tests: the kqueue backend and every portable path, on Linux, over the
    // model in `tests/kqueue_model`. The published package does not hold the model.
    println!("cargo::rustc-check-cfg=cfg(kqueue_model)");
    println!("cargo::rerun-if-env-changed=NETLOOP_TEST_KQUEUE_MODEL");
    if os == LINUX && env::var_os("NETLOOP_TEST_KQUEUE_MODEL").is_some() {
        enabled = vec!["kqueue", "kqueue_model", "affinity"];
    }

    for capability in enabled {
        println!("cargo::rustc-cfg={capability}");
    }
}
