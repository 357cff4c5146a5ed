//! Where a socket is.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use crate::error::invalid;
use crate::sys::socket::{self, SockAddr, Socket};

/// Where to listen, connect or send.
///
/// Text converts to an IP address if it is one, and otherwise to a host name. `:80` and `*:80` are every
/// interface, of both families where one socket can serve them, and `[fe80::1%eth0]:80` names an interface. A [`Path`] converts to
/// a Unix address; text never does, so that a name from a peer cannot reach a local socket.
///
/// ```
/// use netloop::Address;
///
/// assert!(matches!(Address::from("[::1]:80"), Address::Ip(_)));
/// assert_eq!(Address::from(("::1", 80)), Address::from("[::1]:80"));
/// assert_eq!(Address::from(("example.org", 80)), Address::from("example.org:80"));
/// assert!(matches!(Address::from("example.org:80"), Address::Host(_)));
/// assert!(matches!(Address::from(std::path::Path::new("app.sock")), Address::Unix(_)));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Address {
    /// An IPv4 or IPv6 address with its port.
    Ip(SocketAddr),
    /// `HOST:PORT`, yet to be resolved.
    Host(Arc<str>),
    /// A Unix socket's path. On Linux, a leading NUL byte means the abstract namespace.
    Unix(Arc<Path>),
    /// A socket with no address, as most Unix clients are.
    Unnamed,
}

impl Address {
    /// Returns the IP address and port, if that is what this is.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        match self {
            Address::Ip(address) => Some(*address),
            _ => None,
        }
    }

    pub(crate) fn from_raw(raw: &SockAddr) -> Address {
        let unix = || socket::unix_path(raw).map_or(Address::Unnamed, Address::from);
        raw.as_socket().map_or_else(unix, Address::Ip)
    }

    pub(crate) fn to_raw(&self) -> io::Result<SockAddr> {
        match self {
            Address::Ip(address) => Ok((*address).into()),
            Address::Unix(path) => match path.as_os_str().as_encoded_bytes() {
                [] => Err(invalid("a Unix socket's path is empty")),
                // The kernel would cut the path at the NUL, and reach another socket.
                [1..=255, rest @ ..] if rest.contains(&0) => {
                    Err(invalid("a Unix socket's path holds a NUL"))
                }
                _ => SockAddr::unix(path)
                    .map_err(|_| invalid("the path is too long for a Unix socket's address")),
            },
            Address::Host(_) => Err(invalid("this takes an IP address and port, not a host name")),
            Address::Unnamed => Err(invalid("the address is unnamed")),
        }
    }

    pub(crate) fn is_host(&self) -> bool {
        matches!(self, Address::Host(_))
    }

    /// What to connect to, for an address that is no name. The wildcard `[::]` means both loopback addresses.
    pub(crate) fn to_dial(&self) -> Vec<Address> {
        match self.socket_addr().filter(|it| it.ip() == Ipv6Addr::UNSPECIFIED).map(|it| it.port()) {
            Some(port) => {
                vec![(Ipv6Addr::LOCALHOST, port).into(), (Ipv4Addr::LOCALHOST, port).into()]
            }
            None => vec![self.clone()],
        }
    }

    /// Returns the addresses that it resolves to: at least one. Blocks for a host name.
    pub(crate) fn resolve(&self) -> io::Result<Vec<Address>> {
        let Address::Host(host) = self else { return Ok(vec![self.clone()]) };
        let Some((name, port)) = split_port(host).filter(|_| !host.contains('/')) else {
            return Err(invalid("expected HOST:PORT, with a port from 0 to 65535"));
        };
        if let Some((_, zone)) = name.trim_end_matches(']').split_once('%') {
            return Err(invalid(format!(
                "no network interface is named {zone:?}, or the address is not in brackets"
            )));
        }
        if name.contains([':', '[']) {
            return Err(invalid("expected HOST:PORT, or an IPv6 address as [ADDRESS]:PORT"));
        }
        let mut found = Vec::new();
        for address in (name, port).to_socket_addrs()?.map(Address::Ip) {
            if !found.contains(&address) {
                found.push(address);
            }
        }
        if found.is_empty() {
            return Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
        }
        Ok(found)
    }

    /// Binds `socket` here, replacing a socket file that no socket is bound to any more.
    pub(crate) fn bind(&self, socket: &Socket) -> io::Result<Option<SocketFile>> {
        let raw = self.to_raw()?;
        let Address::Unix(path) = self else { return socket.bind(&raw).map(|()| None) };
        match socket.bind(&raw) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                if !is_stale(path, &raw) {
                    return Err(error);
                }
                fs::remove_file(path)?;
                socket.bind(&raw)?;
            }
            result => result?,
        }
        Ok(SocketFile::identify(path).map(|identity| SocketFile { path: path.clone(), identity }))
    }
}

fn split_port(text: &str) -> Option<(&str, u16)> {
    let (host, port) = text.rsplit_once(':')?;
    Some((host.trim(), port.trim().parse().ok()?))
}

/// `None` if it is a name, or nothing that we know. An IPv6 address is in brackets.
fn parse_ip(host: &str, port: u16) -> Option<SocketAddr> {
    let Some(inner) = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) else {
        return Some(match host {
            "" | "*" if socket::has_dual_stack() => (Ipv6Addr::UNSPECIFIED, port).into(),
            "" | "*" => (Ipv4Addr::UNSPECIFIED, port).into(),
            _ => (host.parse::<Ipv4Addr>().ok()?, port).into(),
        });
    };
    let (ip, zone) = inner.trim().split_once('%').unwrap_or((inner.trim(), "0"));
    let interface = zone.parse().ok().or_else(|| socket::interface_index(zone))?;
    Some(SocketAddrV6::new(ip.parse().ok()?, port, 0, interface).into())
}

fn is_stale(path: &Path, raw: &SockAddr) -> bool {
    fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && socket::is_abandoned(raw)
}

/// The file that binding a Unix socket made. Dropping this removes it, unless it has been replaced.
#[derive(Debug)]
pub(crate) struct SocketFile {
    path: Arc<Path>,
    identity: (u64, u64),
}

impl SocketFile {
    fn identify(path: &Path) -> Option<(u64, u64)> {
        use std::os::unix::fs::MetadataExt;
        fs::symlink_metadata(path).ok().map(|file| (file.dev(), file.ino()))
    }

    /// Leaves the file in place, for a socket that lives on elsewhere.
    pub(crate) fn keep(mut self) {
        self.path = Path::new("").into();
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if SocketFile::identify(&self.path) == Some(self.identity) {
            _ = fs::remove_file(&self.path);
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Escaped, because a peer chooses its own path, and this goes into logs.
        match self {
            Address::Ip(address) => address.fmt(f),
            Address::Host(host) => host.escape_debug().fmt(f),
            Address::Unix(path) => path.to_string_lossy().escape_debug().fmt(f),
            Address::Unnamed => f.write_str("(unnamed)"),
        }
    }
}

impl From<&str> for Address {
    fn from(text: &str) -> Address {
        let text = text.trim();
        let ip = split_port(text).and_then(|(host, port)| parse_ip(host, port));
        ip.map_or_else(|| Address::Host(text.into()), Address::Ip)
    }
}

impl From<(&str, u16)> for Address {
    fn from((host, port): (&str, u16)) -> Address {
        match host.trim() {
            host if host.contains(':') && !host.starts_with('[') => {
                format!("[{host}]:{port}").into()
            }
            host => format!("{host}:{port}").into(),
        }
    }
}

impl From<&Path> for Address {
    fn from(path: &Path) -> Address {
        Address::Unix(path.into())
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Address {
        Address::Ip(address)
    }
}

macro_rules! address_from {
    ($($source:ty => |$value:ident| $through:expr;)*) => {$(
        impl From<$source> for Address {
            fn from($value: $source) -> Address {
                $through.into()
            }
        }
    )*};
}

address_from! {
    String => |text| text.as_str();
    &String => |text| text.as_str();
    PathBuf => |path| path.as_path();
    &PathBuf => |path| path.as_path();
    SocketAddrV4 => |address| SocketAddr::V4(address);
    SocketAddrV6 => |address| SocketAddr::V6(address);
    (IpAddr, u16) => |pair| SocketAddr::from(pair);
    (Ipv4Addr, u16) => |pair| SocketAddr::from(pair);
    (Ipv6Addr, u16) => |pair| SocketAddr::from(pair);
    &SocketAddr => |address| (*address);
    &Address => |address| address.clone();
}
