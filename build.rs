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
    // FreeBSD's `recvmmsg` is a loop in its C library, and saves no call.
    ("mmsg", &[LINUX, NETBSD]),
    ("udp_gso", &[LINUX]),
    ("udp_gro", &[LINUX]),
    // It has `IP_RECVTOS`, takes `IP_TOS` with a datagram, and can forbid IPv4 fragments.
    ("ipv4_marks", &[LINUX, APPLE, FREEBSD]),
    ("splice", &[LINUX]),
    ("sendfile", &[LINUX, APPLE, FREEBSD, DRAGONFLY]),
    ("balanced_reuseport", &[LINUX, FREEBSD, DRAGONFLY]),
    ("affinity", &[LINUX, FREEBSD, DRAGONFLY]),
    // It can say how much of a socket's output the peer has not acknowledged.
    ("send_queue_size", &[LINUX, APPLE, FREEBSD, NETBSD]),
    // Its `sendfile` is kept from raising `SIGPIPE` by a socket option.
    ("nosigpipe", &[APPLE]),
    // A send that fails with `ENOBUFS` may have queued some of its bytes.
    ("lossy_enobufs", &[APPLE]),
    // An `accept` that finds no free descriptor drops the client.
    ("lossy_accept", &[APPLE]),
];

/// For netloop's own tests, `--cfg 'netloop_model="freebsd"'` builds that system's paths on Linux,
/// over the model in `tests/kqueue_model`. The published package does not hold the model.
const MODELS: [(&str, bool); 5] = [
    (APPLE, cfg!(netloop_model = "macos")),
    (FREEBSD, cfg!(netloop_model = "freebsd")),
    (NETBSD, cfg!(netloop_model = "netbsd")),
    (OPENBSD, cfg!(netloop_model = "openbsd")),
    (DRAGONFLY, cfg!(netloop_model = "dragonfly")),
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let target = env::var("CARGO_CFG_TARGET_OS").unwrap_or_default();
    let model = MODELS.iter().find(|&&(_, is_chosen)| is_chosen && target == LINUX);
    let os = model.map_or(target.as_str(), |&(system, _)| system);
    let mut enabled: Vec<&str> = Vec::new();
    for (capability, systems) in CAPABILITIES {
        println!("cargo::rustc-check-cfg=cfg({capability})");
        if systems.contains(&os) {
            enabled.push(capability);
        }
    }
    if enabled.is_empty() {
        println!(
            "cargo::error=netloop needs epoll or kqueue: it supports Linux, macOS, FreeBSD, \
             NetBSD, OpenBSD and DragonFly, not {os}"
        );
    }

    println!("cargo::rustc-check-cfg=cfg(kqueue_model)");
    enabled.extend(model.map(|_| "kqueue_model"));
    // The system that the code runs on, or that the model stands for.
    println!("cargo::rustc-check-cfg=cfg(system, values(any()))");
    println!("cargo::rustc-cfg=system=\"{os}\"");

    for capability in enabled {
        println!("cargo::rustc-cfg={capability}");
    }
}
