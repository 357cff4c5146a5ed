//! Which of the host's addresses a datagram came to, and sending one from there.
//!
//! A UDP socket that is bound to a wildcard otherwise replies from the address that routing picks,
//! and a peer that wrote to another one drops the reply.

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use libc::{IPPROTO_IP, IPPROTO_IPV6, c_int};

use super::control::{self, Control};
use super::socket::Socket;

const V6_MESSAGE: (c_int, c_int) = (IPPROTO_IPV6, libc::IPV6_PKTINFO);

#[cfg(any(target_os = "linux", target_os = "macos"))]
mod v4 {
    pub(super) const OPTION: libc::c_int = libc::IP_PKTINFO;

    /// For a broadcast, Linux gives the interface's own address too.
    pub(super) fn decode(info: libc::in_pktinfo) -> libc::in_addr {
        if info.ipi_spec_dst.s_addr == 0 { info.ipi_addr } else { info.ipi_spec_dst }
    }

    pub(super) fn encode(address: libc::in_addr) -> libc::in_pktinfo {
        libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: address, ipi_addr: address }
    }
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
mod v4 {
    pub(super) use std::convert::{identity as decode, identity as encode};

    /// `IP_SENDSRCADDR` is the same number.
    pub(super) const OPTION: libc::c_int = libc::IP_RECVDSTADDR;
}

/// Has the kernel report the address with each datagram, if `socket` is `bound` to a wildcard.
pub(crate) fn report_if_wildcard(socket: &Socket, bound: Option<SocketAddr>) -> io::Result<()> {
    let (level, option) = match bound.map(|bound| bound.ip()) {
        Some(IpAddr::V4(ip)) if ip.is_unspecified() => (IPPROTO_IP, v4::OPTION),
        Some(IpAddr::V6(ip)) if ip.to_canonical().is_unspecified() => {
            (IPPROTO_IPV6, libc::IPV6_RECVPKTINFO)
        }
        _ => return Ok(()),
    };
    super::socket::set_int_option(socket, (level, option), 1)
}

/// Returns the address in a received control message, if there is one that a reply can come from.
pub(super) fn decode((kind, data): ((c_int, c_int), &[u8])) -> Option<IpAddr> {
    let ip = match kind {
        V6_MESSAGE => IpAddr::from(control::read::<libc::in6_pktinfo>(data)?.ipi6_addr.s6_addr),
        (IPPROTO_IP, v4::OPTION) => {
            let address: libc::in_addr = v4::decode(control::read(data)?);
            IpAddr::from(address.s_addr.to_ne_bytes())
        }
        _ => return None,
    };
    let plain = ip.to_canonical();
    // A broadcast address cannot be a reply's source. Linux reports the interface's address instead,
    // or refuses the reply; the BSDs would send it.
    let is_broadcast = matches!(plain, IpAddr::V4(ip) if ip.is_broadcast() || cfg!(kqueue) && is_subnet_broadcast(ip));
    (!plain.is_multicast() && !is_broadcast).then_some(ip)
}

/// How long a list of the host's subnets is taken to be true.
const SUBNETS_LIFETIME: Duration = Duration::from_secs(5);

fn is_subnet_broadcast(ip: Ipv4Addr) -> bool {
    thread_local! {
        static KNOWN: RefCell<Option<(Instant, Vec<Ipv4Addr>)>> = const { RefCell::new(None) };
    }
    // The smallest subnet with a broadcast address has four addresses.
    ip.to_bits() & 3 == 3
        && KNOWN.with_borrow_mut(|known| {
            known.take_if(|(read_at, _)| read_at.elapsed() >= SUBNETS_LIFETIME);
            known.get_or_insert_with(|| (Instant::now(), subnet_broadcasts())).1.contains(&ip)
        })
}

fn subnet_broadcasts() -> Vec<Ipv4Addr> {
    let v4 =
        |address: Option<nix::sys::socket::SockaddrStorage>| Some(address?.as_sockaddr_in()?.ip());
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let subnets = interfaces.filter_map(|it| Some((v4(it.address)?, !v4(it.netmask)?)));
    subnets
        .filter(|(_, hosts)| hosts.to_bits() >= 3)
        .map(|(address, hosts)| address | hosts)
        .collect()
}

pub(super) fn push<const N: usize>(control: &mut Control<N>, source: IpAddr) {
    // An IPv4 peer of an IPv6 socket too: macOS ignores the other message for it.
    match source.to_canonical() {
        IpAddr::V4(ip) => {
            let address = libc::in_addr { s_addr: u32::from_ne_bytes(ip.octets()) };
            control.push((IPPROTO_IP, v4::OPTION), v4::encode(address));
        }
        IpAddr::V6(ip) => {
            let ipi6_addr = libc::in6_addr { s6_addr: ip.octets() };
            control.push(V6_MESSAGE, libc::in6_pktinfo { ipi6_addr, ipi6_ifindex: 0 });
        }
    }
}

/// Whether a send may have failed for its source: a subnet's broadcast address, or one that the host
/// has since lost.
pub(crate) fn is_refused(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EADDRNOTAVAIL | libc::ENETUNREACH))
}
