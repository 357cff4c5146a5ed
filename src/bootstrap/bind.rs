//! Opening listening sockets: one for each address that a name resolves to, or one for each address and loop.

use std::io;

use crate::channel::ChannelOptions;
use crate::error::{Describe, describe};
use crate::sys::socket::{self, Socket, Type};
use crate::wire::{Address, Family, SocketFile};

/// How often to look for a port that is free at all of a name's addresses.
const PORT_ATTEMPTS: usize = 16;

pub(super) struct Binding<'a> {
    pub(super) options: &'a ChannelOptions,
    pub(super) backlog: i32,
    pub(super) only_v6: bool,
    /// How many sockets share each TCP address, if the kernel is to spread connections over them.
    pub(super) sharers: Option<usize>,
}

#[derive(Default)]
pub(super) struct Bound {
    pub(super) sockets: Vec<Socket>,
    pub(super) file: Option<SocketFile>,
}

impl Binding<'_> {
    /// Blocks for a host name.
    pub(super) fn bind(&self, address: &Address) -> io::Result<Bound> {
        let found = address.resolve()?;
        let picks_port = found.len() > 1 && found[0].socket_addr().is_some_and(|it| it.port() == 0);
        let mut attempts = if picks_port { PORT_ATTEMPTS } else { 1 };
        loop {
            attempts -= 1;
            match self.bind_all(&found) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && attempts > 0 => {}
                outcome => return outcome,
            }
        }
    }

    fn bind_all(&self, found: &[Address]) -> io::Result<Bound> {
        let (mut bound, mut skipped) = (Bound::default(), None);
        for address in found {
            let port = bound
                .sockets
                .first()
                .and_then(|it| it.local_addr().ok()?.as_socket())
                .map(|it| it.port());
            let address = match (address.socket_addr(), port) {
                (Some(mut address), Some(port)) => {
                    address.set_port(port);
                    address.into()
                }
                _ => address.clone(),
            };
            match self.bind_one(&address, &mut bound) {
                Ok(()) => {}
                Err(error) if found.len() == 1 => return Err(error),
                // A name may have addresses that this host has not, such as `::1` where IPv6 is off.
                Err(error) if socket::is_not_of_this_host(&error) => {
                    skipped = Some(describe(address, error))
                }
                // Fail: binding only some addresses would hide that a second server holds the others.
                Err(error) => return Err(describe(address, error)),
            }
        }
        skipped.filter(|_| bound.sockets.is_empty()).map_or(Ok(bound), Err)
    }

    fn bind_one(&self, address: &Address, bound: &mut Bound) -> io::Result<()> {
        let sharers = self
            .sharers
            .filter(|_| socket::BALANCES_REUSED_PORTS && address.socket_addr().is_some());
        let (first, file) = self.listen(address, sharers.is_some())?;
        let address = Address::from_raw(&first.local_addr()?);
        bound.sockets.push(first);
        bound.file = file;
        for _ in 1..sharers.unwrap_or(1) {
            bound.sockets.push(self.listen(&address, true)?.0);
        }
        Ok(())
    }

    fn listen(
        &self,
        address: &Address,
        shares_port: bool,
    ) -> io::Result<(Socket, Option<SocketFile>)> {
        let raw = address.to_raw()?;
        let socket = socket::open(raw.domain(), Type::STREAM)?;
        if !raw.is_unix() {
            // So that a restart need not wait for old connections to time out.
            socket.set_reuse_address(true).describe("set SO_REUSEADDR")?;
        }
        if shares_port {
            socket::set_balanced_reuse_port(&socket).describe("set SO_REUSEPORT")?;
        }
        if raw.is_ipv6() {
            // OpenBSD and DragonFly refuse dual-stack sockets.
            let result = socket.set_only_v6(self.only_v6);
            result
                .or_else(|error| if self.only_v6 { Err(error) } else { Ok(()) })
                .describe("set IPV6_V6ONLY")?;
        }
        self.options.configure(&socket, Family::of_domain(raw.domain()))?;
        let file = address.bind(&socket)?;
        socket.listen(self.backlog)?;
        Ok((socket, file))
    }
}
