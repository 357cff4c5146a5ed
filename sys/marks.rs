//! What an IP header says of a datagram: its congestion mark, and whether it may be fragmented.

use std::io;

use libc::{IPPROTO_IP, IPPROTO_IPV6, c_int};

use super::control::{self, Control};
use super::socket::{Socket, set_int_option};

/// The two bits of the traffic class that are not the differentiated service.
const ECN_BITS: u8 = 0b11;

/// A datagram's explicit congestion notification, as RFC 3168 names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Ecn {
    /// Its transport does not use ECN, or the system cannot tell.
    #[default]
    NotEct = 0b00,
    /// ECT(1): its transport uses ECN, in the way of L4S.
    Ect1 = 0b01,
    /// ECT(0): its transport uses ECN.
    Ect0 = 0b10,
    /// A router has met congestion.
    Ce = 0b11,
}

#[cfg(ipv4_marks)]
const RECEIVED_TOS: c_int = if cfg!(target_os = "linux") { libc::IP_TOS } else { libc::IP_RECVTOS };

/// Has the kernel report each datagram's mark, as far as it can. An IPv6 socket may receive IPv4 too.
pub(crate) fn report_ecn(socket: &Socket, is_v6: bool) {
    #[cfg(ipv4_marks)]
    {
        _ = set_int_option(socket, (IPPROTO_IP, libc::IP_RECVTOS), 1);
    }
    if is_v6 {
        _ = set_int_option(socket, (IPPROTO_IPV6, libc::IPV6_RECVTCLASS), 1);
    }
}

pub(super) fn decode((kind, data): ((c_int, c_int), &[u8])) -> Option<Ecn> {
    let class = match kind {
        #[cfg(ipv4_marks)]
        (IPPROTO_IP, RECEIVED_TOS) => *data.first()?,
        // macOS sends one byte, and the others an `int`.
        (IPPROTO_IPV6, libc::IPV6_TCLASS) => {
            control::read::<c_int>(data).map_or(*data.first()?, |it| it as u8)
        }
        _ => return None,
    };
    Some([Ecn::NotEct, Ecn::Ect1, Ecn::Ect0, Ecn::Ce][usize::from(class & ECN_BITS)])
}

/// The traffic class to send one datagram with.
#[derive(Clone, Copy)]
pub(crate) struct Class {
    value: u8,
    is_v4: bool,
}

impl Class {
    /// Combines the mark with the socket's DSCP bits, since a per-datagram class replaces the
    /// socket's whole class.
    pub(crate) fn of(socket: &Socket, ecn: Ecn, is_v4: bool) -> Class {
        let option =
            if is_v4 { (IPPROTO_IP, libc::IP_TOS) } else { (IPPROTO_IPV6, libc::IPV6_TCLASS) };
        let service = super::socket::int_option(socket, option).map_or(0, |it| it.max(0) as u8);
        Class { value: service & !ECN_BITS | ecn as u8, is_v4 }
    }

    pub(super) fn push<const N: usize>(self, control: &mut Control<N>) {
        match self.is_v4 {
            false => control.push((IPPROTO_IPV6, libc::IPV6_TCLASS), c_int::from(self.value)),
            true if !cfg!(ipv4_marks) => {}
            true if cfg!(target_os = "freebsd") => {
                control.push((IPPROTO_IP, libc::IP_TOS), self.value)
            }
            true => control.push((IPPROTO_IP, libc::IP_TOS), c_int::from(self.value)),
        }
    }
}

/// Has a datagram that is too long for its path refused or dropped, and never split.
pub(crate) fn forbid_fragments(socket: &Socket, is_v6: bool) -> io::Result<()> {
    if is_v6 {
        set_int_option(socket, (IPPROTO_IPV6, libc::IPV6_DONTFRAG), 1)?;
        // The path's MTU is then the user's to find, and a forged ICMP notice cannot lower it.
        #[cfg(target_os = "linux")]
        set_int_option(socket, (IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER), libc::IPV6_PMTUDISC_PROBE)?;
    }
    #[cfg(all(ipv4_marks, target_os = "linux"))]
    let v4 = set_int_option(socket, (IPPROTO_IP, libc::IP_MTU_DISCOVER), libc::IP_PMTUDISC_PROBE);
    #[cfg(all(ipv4_marks, not(target_os = "linux")))]
    let v4 = set_int_option(socket, (IPPROTO_IP, libc::IP_DONTFRAG), 1);
    #[cfg(not(ipv4_marks))]
    let v4 =
        Err(io::Error::new(io::ErrorKind::Unsupported, "this system has no such option for IPv4"));
    // Only Linux lets an IPv6 socket have the other family's options.
    if is_v6 { Ok(()) } else { v4 }
}
