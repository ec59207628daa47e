//! The server side of bootstrap connections.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use ucs::net::Acceptor;
use ucs::settings::{NameFilter, Settings};
use ucs::{Context, Error, Interest, Reactor, Result};

use super::{Connection, DescriptorBudget, create_connection, derive_credentials};
use crate::device::{NetDevice, bind_listener, get_local_addresses, is_link_local};
use crate::handshake::ServerHandshake;
use crate::settings::Config;

/// The maximum number of authenticated clients whose first message has not arrived. One more evicts
/// the oldest. There is no timeout, because a client may be busy for any length of time.
const MAX_WAITING_CLIENTS: usize = 4096;

/// Handshakes leave one in this many free descriptors to the rest of the process. Further clients connect again.
const RESERVE_DIVISOR: u64 = 8;

/// Accepts the clients that know the password. Its descriptor is readable when
/// [`accept`](Self::accept) has work to do, provided that the last call returned `None`.
pub struct Server {
    acceptor: Acceptor<ServerHandshake>,
    reactor: Reactor,
    addresses: Vec<SocketAddr>,
    /// The authenticated clients whose first message has not arrived, by token, oldest first.
    waiting_clients: BTreeMap<u64, Connection>,
    next_token: u64,
    /// The clients that `accept` has yet to return, each with its first message.
    ready_clients: VecDeque<(Connection, Vec<u8>)>,
}

impl Server {
    /// Listens on the devices that `filter` allows. If it allows none, as when it names only RDMA
    /// devices, listens on all. Without a `port`, `UCT_TCP_PORT_RANGE` selects one for each address.
    pub fn bind_devices(
        filter: &NameFilter,
        port: Option<u16>,
        password: &str,
        settings: &Settings,
    ) -> Result<Self> {
        let mut config = Config::from_settings(settings)?;
        config.ports = port.map_or(config.ports, |port| port..=port);
        let mut devices = NetDevice::enumerate()?;
        devices.retain(|device| device.get_usable_ips(&config).is_ok());
        if devices.iter().any(|device| filter.allows(&device.name)) {
            devices.retain(|device| filter.allows(&device.name));
        }
        let (mut listeners, mut addresses) = (Vec::new(), Vec::new());
        let mut last_error = Error::unavailable("listening", "no network interface is usable")
            .with_hint("`uct_info` gives the reason for each");
        for device in &devices {
            match device.listen(&config, usize::MAX) {
                Ok(device_listeners) => {
                    let bound = get_local_addresses(&device_listeners)?;
                    let advertised = device.get_advertised_addresses(&config, bound[0].port());
                    addresses.extend(if advertised.is_empty() { bound } else { advertised });
                    listeners.extend(device_listeners);
                }
                Err(error) => last_error = error,
            }
        }
        if listeners.is_empty() {
            return Err(last_error);
        }
        Self::new(listeners, addresses, password, &config)
    }

    /// Listens on those of `addresses` that belong to this host. Returns `None` if none does.
    pub fn bind(
        addresses: &[SocketAddr],
        password: &str,
        settings: &Settings,
    ) -> Result<Option<Self>> {
        let mut listeners = Vec::new();
        for address in addresses {
            let Some(address) = resolve_scope(*address)? else { continue };
            match bind_listener(address) {
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT)
                    ) => {}
                result => listeners.push(result.context(format_args!("listening on {address}"))?),
            }
        }
        if listeners.is_empty() {
            return Ok(None);
        }
        let (addresses, config) =
            (get_local_addresses(&listeners)?, Config::from_settings(settings)?);
        Self::new(listeners, addresses, password, &config).map(Some)
    }

    fn new(
        listeners: Vec<TcpListener>,
        addresses: Vec<SocketAddr>,
        password: &str,
        config: &Config,
    ) -> Result<Self> {
        let (reactor, (tokens, secret)) = (Reactor::new()?, derive_credentials(password));
        let budget = DescriptorBudget::measure(RESERVE_DIVISOR);
        let handshake = ServerHandshake { tokens, secret, timeout: config.timeout, budget };
        Ok(Self {
            acceptor: handshake.into_acceptor(listeners, &reactor)?,
            reactor,
            addresses,
            waiting_clients: BTreeMap::new(),
            next_token: 0,
            ready_clients: VecDeque::new(),
        })
    }

    /// Also listens on each of `addresses` that the server does not listen on yet.
    pub fn bind_additional<'a>(
        &mut self,
        addresses: impl Iterator<Item = &'a SocketAddr>,
    ) -> Result<()> {
        for address in addresses {
            if !self.addresses.contains(address) {
                let listener =
                    bind_listener(*address).context(format_args!("listening on {address}"))?;
                self.acceptor.add_listener(listener, &self.reactor)?;
                self.addresses.push(*address);
            }
        }
        Ok(())
    }

    /// Returns the addresses that clients should connect to, in order of preference. A link-local
    /// IPv6 address has its scope id.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Blocks until a client has authenticated and sent a message, and returns its connection and
    /// that message. Returns `None` at `deadline`. With a deadline in the past, polls once.
    pub fn accept(&mut self, deadline: Instant) -> Option<(Connection, Vec<u8>)> {
        let mut ready_events = Vec::new();
        while self.ready_clients.is_empty() {
            let timeout = deadline.saturating_duration_since(Instant::now());
            self.reactor.wait(Some(timeout));
            self.reactor.poll(&mut ready_events);
            ready_events.iter().for_each(|ready| self.handle_event(ready.token));
            if timeout.is_zero() {
                break;
            }
        }
        self.ready_clients.pop_front()
    }

    fn handle_event(&mut self, token: u64) {
        if !self.acceptor.handles_token(token) {
            return self.receive_first_message(token);
        }
        self.acceptor.handle_event(token, &mut self.reactor);
        while let Some((pending, _identity)) = self.acceptor.pop_connection() {
            let poller = self.reactor.poller();
            self.next_token += 1;
            if poller.add(&pending.socket, self.next_token, Interest::Read).is_ok() {
                self.waiting_clients.insert(self.next_token, create_connection(pending.socket));
            }
            if self.waiting_clients.len() > MAX_WAITING_CLIENTS
                && let Some((_, oldest)) = self.waiting_clients.pop_first()
            {
                poller.remove(oldest);
            }
        }
    }

    fn receive_first_message(&mut self, token: u64) {
        let Some(mut connection) = self.waiting_clients.remove(&token) else { return };
        let Some(result) = connection.try_receive().transpose() else {
            self.waiting_clients.insert(token, connection);
            return;
        };
        self.reactor.poller().remove(&connection);
        if let Ok(message) = result {
            self.ready_clients.push_back((connection, message));
        }
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reactor.as_fd()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}

/// Gives a link-local IPv6 `address` the scope of the device that has it, or returns `None` if no
/// device does. Returns any other address unchanged.
fn resolve_scope(address: SocketAddr) -> Result<Option<SocketAddr>> {
    let SocketAddr::V6(ipv6) = address else { return Ok(Some(address)) };
    if !is_link_local(address.ip()) {
        return Ok(Some(address));
    }
    let owners = NetDevice::enumerate()?.into_iter().filter(|device| device.has_ip(address.ip()));
    let owner = owners.min_by_key(|device| device.index != ipv6.scope_id());
    Ok(owner.map(|device| device.to_socket_address(address.ip(), address.port())))
}
