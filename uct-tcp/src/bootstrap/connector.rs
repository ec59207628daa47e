//! The client side of a bootstrap connection.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use ucs::settings::Settings;
use ucs::{Reactor, Result};

use super::{Connection, create_connection, derive_credentials};
use crate::device::{NetDevice, is_link_local};
use crate::handshake::{ClientHandshake, ClientStatus};
use crate::route::Route;
use crate::settings::Config;

/// Connects to a [`Server`](super::Server) over the first of its addresses that works. Its
/// descriptor is readable when [`wait`](Self::wait) has work to do.
#[derive(Debug)]
pub struct Connector {
    handshake: ClientHandshake,
    reactor: Reactor,
}

/// The state of a [`Connector`].
#[derive(Debug)]
pub enum ConnectStatus {
    /// At least one address may still answer.
    Pending,
    /// A server that knows the password has accepted the connection.
    Connected(Connection),
    /// No server answered at any address. The string gives the reason for each.
    Unreachable(String),
    /// A server answered, and has no capacity for the connection now. The string gives the reason for each address.
    Overloaded(String),
    /// A server answered and rejected the connection. The string gives the reason for each address.
    Refused(String),
}

impl Connector {
    /// Prepares to connect to `addresses`, in order of preference. The first [`wait`](Self::wait)
    /// opens a socket.
    pub fn new(addresses: &[SocketAddr], password: &str, settings: &Settings) -> Result<Self> {
        let mut routes = Vec::new();
        for address in addresses {
            for destination in expand_scope(*address)? {
                routes.push(Route { destination, source: None });
            }
        }
        let timeout = Config::from_settings(settings)?.timeout;
        let handshake = ClientHandshake::new(0, routes, derive_credentials(password), 0, timeout);
        Ok(Self { handshake, reactor: Reactor::new()? })
    }

    /// Blocks until the connect succeeds or fails, or until `deadline`. With a deadline in the
    /// past, polls once.
    pub fn wait(&mut self, deadline: Instant) -> ConnectStatus {
        loop {
            self.reactor.clear_timer();
            match self.handshake.advance(&mut self.reactor) {
                ClientStatus::Pending => {}
                ClientStatus::Connected(socket) => {
                    return ConnectStatus::Connected(create_connection(socket));
                }
                ClientStatus::Failed(reason) if self.handshake.was_overloaded() => {
                    return ConnectStatus::Overloaded(reason);
                }
                ClientStatus::Failed(reason) if self.handshake.was_rejected() => {
                    return ConnectStatus::Refused(reason);
                }
                ClientStatus::Failed(reason) => return ConnectStatus::Unreachable(reason),
            }
            let Some(timeout) = deadline.checked_duration_since(Instant::now()) else {
                return ConnectStatus::Pending;
            };
            self.reactor.wait(Some(timeout));
        }
    }
}

impl AsFd for Connector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reactor.as_fd()
    }
}

/// Returns a link-local IPv6 `address` once for each local link, starting with its own scope, and
/// any other address unchanged. The scope id may be an interface index of the server's host.
fn expand_scope(address: SocketAddr) -> Result<Vec<SocketAddr>> {
    let SocketAddr::V6(ipv6) = address else { return Ok(vec![address]) };
    if !is_link_local(address.ip()) {
        return Ok(vec![address]);
    }
    let mut devices = NetDevice::enumerate()?;
    devices.retain(|device| {
        !device.is_loopback() && device.addresses.iter().any(|subnet| subnet.ip.is_ipv6())
    });
    devices.sort_by_key(|device| device.index != ipv6.scope_id());
    let scoped =
        devices.iter().map(|device| device.to_socket_address(address.ip(), address.port()));
    Ok(if devices.is_empty() { vec![address] } else { scoped.collect() })
}
