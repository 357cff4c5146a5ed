//! Which of the host's addresses a datagram came to, and sending one from there.
//!
//! A UDP socket that is bound to a wildcard otherwise replies from the address that routing picks,
//! and a peer that wrote to another one drops the reply.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;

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
/// Returns whether it is.
pub(crate) fn report_if_wildcard(socket: &Socket, bound: Option<SocketAddr>) -> io::Result<bool> {
    let (level, option) = match bound.map(|bound| bound.ip()) {
        Some(IpAddr::V4(ip)) if ip.is_unspecified() => (IPPROTO_IP, v4::OPTION),
        Some(IpAddr::V6(ip)) if ip.to_canonical().is_unspecified() => {
            (IPPROTO_IPV6, libc::IPV6_RECVPKTINFO)
        }
        _ => return Ok(false),
    };
    let (on, size): (c_int, _) = (1, size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the option's value is an `int`, which outlives the call.
    super::check(unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const on).cast(), size)
    })?;
    Ok(true)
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
    (!plain.is_multicast() && plain != Ipv4Addr::BROADCAST).then_some(ip)
}

pub(super) fn push<const N: usize>(control: &mut Control<N>, source: IpAddr) {
    match source {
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
