//! The host's network interfaces, and listening on their addresses.

use std::cmp::Reverse;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6, TcpListener};
use std::path::Path;

use if_addrs::IfAddr;
use socket2::{Socket, Type};
use ucs::{Context, Error, Result};
use uct_core::provider::Device;
use uct_core::{Capabilities, Features, MemoryTypes};

use crate::frame::MAX_MESSAGE_LEN;
use crate::settings::{BIND_ADDRESS, Config, PORT_RANGE, Subnet};

/// The maximum number of IP addresses that a device listens on, and that an interface address lists.
pub const MAX_ADDRESSES: usize = 8;

/// The speed assumed, in Mb/s, for a link that reports none.
const DEFAULT_SPEED_MBPS: u64 = 1000;

/// A network interface that has at least one IP address.
#[derive(Clone, Debug)]
pub struct NetDevice {
    pub name: String,
    pub index: u32,
    /// Sorted by preference: IPv4, then IPv6, then link-local.
    pub addresses: Vec<Subnet>,
    is_up: bool,
    /// The link speed that sysfs reports.
    speed_mbps: Option<u64>,
    /// Whether this is a bridge with no physical port, such as `docker0`. Such a bridge seldom reaches
    /// another host.
    is_local_bridge: bool,
}

impl NetDevice {
    /// Lists the devices of this thread's network namespace, fastest first. Low-priority devices
    /// follow the others, and loopback is last.
    pub fn enumerate() -> Result<Vec<Self>> {
        let mut devices: Vec<Self> = Vec::new();
        for entry in if_addrs::get_if_addrs().context("listing network interfaces")? {
            // `eth0:1` labels a second address of `eth0`.
            let name = entry.name.split(':').next().unwrap_or_default();
            let (IfAddr::V4(if_addrs::Ifv4Addr { prefixlen, .. })
            | IfAddr::V6(if_addrs::Ifv6Addr { prefixlen, .. })) = entry.addr;
            let position =
                devices.iter().position(|device| device.name == name).unwrap_or_else(|| {
                    devices.push(Self::read_from_sysfs(
                        name,
                        entry.index.unwrap_or(0),
                        entry.is_oper_up(),
                    ));
                    devices.len() - 1
                });
            devices[position].addresses.push(Subnet { ip: entry.ip(), prefix_len: prefixlen });
        }
        for device in &mut devices {
            device.addresses.sort_by_key(|subnet| (is_link_local(subnet.ip), subnet.ip.is_ipv6()));
        }
        devices.sort_by_key(|d| {
            (d.is_loopback(), d.has_low_priority(), Reverse(d.effective_speed_mbps()))
        });
        Ok(devices)
    }

    fn read_from_sysfs(name: &str, index: u32, is_up: bool) -> Self {
        let directory = Path::new("/sys/class/net").join(name);
        let speed = std::fs::read_to_string(directory.join("speed")).ok();
        let is_local_bridge = std::fs::read_dir(directory.join("brif")).is_ok_and(|ports| {
            ports.flatten().all(|port| port.file_name().as_encoded_bytes().starts_with(b"veth"))
        });
        Self {
            name: name.into(),
            index,
            addresses: Vec::new(),
            is_up,
            speed_mbps: speed.and_then(|text| text.trim().parse().ok()).filter(|speed| *speed > 0),
            is_local_bridge,
        }
    }

    /// Returns whether the device reaches only this network namespace.
    pub fn is_loopback(&self) -> bool {
        self.addresses.iter().any(|subnet| subnet.ip.is_loopback())
    }

    fn has_low_priority(&self) -> bool {
        self.is_local_bridge || self.addresses.iter().all(|subnet| is_link_local(subnet.ip))
    }

    fn effective_speed_mbps(&self) -> u64 {
        self.speed_mbps.unwrap_or(DEFAULT_SPEED_MBPS)
    }

    pub fn has_ip(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|subnet| subnet.ip == ip)
            || (ip.is_loopback() && self.is_loopback())
    }

    /// Combines `ip` and `port`, with this device as the scope of a link-local IPv6 address.
    pub fn to_socket_address(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(v6) if is_link_local(ip) => {
                SocketAddrV6::new(v6, port, 0, self.index).into()
            }
            _ => SocketAddr::new(ip, port),
        }
    }

    /// Formats `ip`, with the name of this device as the scope of a link-local IPv6 address.
    pub fn format_ip(&self, ip: IpAddr) -> String {
        if ip.is_ipv6() && is_link_local(ip) {
            format!("{ip}%{}", self.name)
        } else {
            ip.to_string()
        }
    }

    /// Returns the addresses that the settings allow, or the reason why the device is unusable.
    pub fn get_usable_ips(&self, config: &Config) -> Result<Vec<IpAddr>, String> {
        if !self.is_up {
            return Err(format!("its link is down; see `ip link show {}`", self.name));
        }
        let mut ips: Vec<_> = self.addresses.iter().map(|subnet| subnet.ip).collect();
        if !config.bind.is_empty() {
            let allowed =
                config.bind.iter().filter_map(|entry| entry.get_for_device(&self.name, self.index));
            // Loopback accepts all of 127.0.0.0/8, though it lists one address.
            for subnet in allowed.clone() {
                if subnet.prefix_len == 32 && self.has_ip(subnet.ip) && !ips.contains(&subnet.ip) {
                    ips.push(subnet.ip);
                }
            }
            ips.retain(|ip| allowed.clone().any(|subnet| subnet.contains(*ip)));
        }
        if ips.iter().any(|ip| !is_link_local(*ip)) {
            ips.retain(|ip| !is_link_local(*ip));
        }
        ips.truncate(MAX_ADDRESSES);
        if ips.is_empty() {
            return Err(format!("it has no address that {} allows", BIND_ADDRESS.name));
        }
        Ok(ips)
    }

    /// Listens on up to `max_count` usable addresses. An address that cannot be bound, such as an
    /// IPv6 address that another host also has, is skipped; it is an error if none can be bound.
    pub fn listen(&self, config: &Config, max_count: usize) -> Result<Vec<TcpListener>> {
        let ips =
            self.get_usable_ips(config).map_err(|reason| Error::unavailable(&self.name, reason))?;
        let (mut listeners, mut first_error) = (Vec::new(), None);
        for ip in ips {
            match self.listen_on_free_port(ip, config) {
                Ok(listener) => listeners.push(listener),
                Err(error) => {
                    tracing::info!(device = self.name, "{error}");
                    first_error.get_or_insert(error);
                }
            }
            if listeners.len() == max_count {
                break;
            }
        }
        first_error.filter(|_| listeners.is_empty()).map_or(Ok(listeners), Err)
    }

    fn listen_on_free_port(&self, ip: IpAddr, config: &Config) -> Result<TcpListener> {
        let subject = format!("listening on {}", self.format_ip(ip));
        for port in config.ports.clone() {
            match bind_listener(self.to_socket_address(ip, port)) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && port != 0 => {}
                result => return result.context(subject),
            }
        }
        let cause =
            format!("ports {} to {} are all in use", config.ports.start(), config.ports.end());
        Err(Error::failed(subject, cause).with_hint(format_args!("widen {}", PORT_RANGE.name)))
    }

    /// Returns the entries of `UCT_TCP_ADVERTISE_ADDRESS` that apply to this device. An entry
    /// without a port gets `listener_port`.
    pub fn get_advertised_addresses(&self, config: &Config, listener_port: u16) -> Vec<SocketAddr> {
        let entries = config
            .advertise
            .iter()
            .filter_map(|entry| entry.get_for_device(&self.name, self.index));
        entries
            .filter(|address| address.ip().is_loopback() == self.is_loopback())
            .map(|address| {
                let port = if address.port() == 0 { listener_port } else { address.port() };
                self.to_socket_address(address.ip(), port)
            })
            .take(MAX_ADDRESSES)
            .collect()
    }

    pub fn capabilities(&self) -> Capabilities {
        let (latency_ns, bytes_per_s) = match (self.is_loopback(), self.has_low_priority()) {
            (true, _) => (4_000, 8_000_000_000),
            (_, true) => (30_000, self.effective_speed_mbps().min(DEFAULT_SPEED_MBPS) * 125_000),
            // One connection is never faster than it is over loopback.
            _ => (20_000, (self.effective_speed_mbps() * 125_000).min(8_000_000_000)),
        };
        Capabilities {
            features: Features::MESSAGES
                | Features::BULK
                | Features::FLUSH
                | Features::COALESCES
                | Features::ENFORCES_KEYS
                | Features::ORDERED,
            memory: MemoryTypes::HOST,
            max_message: MAX_MESSAGE_LEN,
            latency_ns,
            bytes_per_s,
            ..Capabilities::default()
        }
    }

    pub fn describe(&self, config: &Config) -> Device {
        let usable = self.get_usable_ips(config);
        let mut notes: Vec<_> =
            usable.iter().flatten().map(|ip| format!("address: {}", self.format_ip(*ip))).collect();
        match self.speed_mbps {
            _ if self.is_loopback() => {}
            _ if self.is_local_bridge => {
                notes.push("rank: low (a bridge with no physical port)".into())
            }
            Some(speed) => notes.push(format!("speed: {speed} Mb/s (as the link reports)")),
            None => notes
                .push(format!("speed: {DEFAULT_SPEED_MBPS} Mb/s (assumed: the link reports none)")),
        }
        Device {
            transport: "tcp".into(),
            name: self.name.clone(),
            domain: "tcp".into(),
            capabilities: self.capabilities(),
            network: true,
            explicit_only: false,
            unusable: usable.err(),
            notes: notes.join("\n"),
        }
    }
}

/// Creates a non-blocking listener with the longest backlog that the system allows.
pub fn bind_listener(address: SocketAddr) -> io::Result<TcpListener> {
    let socket =
        Socket::new(socket2::Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // `SO_REUSEADDR` lets a restarted program bind its port while old connections are in TIME_WAIT.
    socket.set_reuse_address(address.port() != 0)?;
    match (socket.bind(&address.into()), address.ip()) {
        (Err(error), IpAddr::V6(ip))
            if error.kind() == io::ErrorKind::AddrNotAvailable && is_assigned(ip) =>
        {
            // Connecting to or from a tentative address is retried until the address is valid.
            socket.set_freebind_v6(true)?;
            socket.bind(&address.into())?;
        }
        (result, _) => result?,
    }
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// Returns whether a local device has `ip`, and duplicate address detection has not failed for it. The address may be
/// tentative, as it is for a second or two after its link has come up.
fn is_assigned(ip: Ipv6Addr) -> bool {
    let table = std::fs::read_to_string("/proc/thread-self/net/if_inet6").unwrap_or_default();
    // The columns are the address, the device index, the prefix length, the scope, the flags and the device name.
    table.lines().any(|line| {
        let mut columns =
            line.split_whitespace().map(|column| u128::from_str_radix(column, 16).ok());
        columns.next().flatten() == Some(ip.to_bits())
            && columns
                .nth(3)
                .flatten()
                .is_some_and(|flags| flags & u128::from(libc::IFA_F_DADFAILED) == 0)
    })
}

pub fn get_local_addresses(listeners: &[TcpListener]) -> Result<Vec<SocketAddr>> {
    listeners
        .iter()
        .map(|listener| listener.local_addr().context("reading a listener's address"))
        .collect()
}

pub fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(v4) => v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
    }
}

#[cfg(test)]
impl NetDevice {
    pub fn mock(name: &str, addresses: &[&str]) -> Self {
        let addresses = addresses.iter().map(|text| Subnet::parse(text).unwrap()).collect();
        Self {
            name: name.into(),
            index: 7,
            addresses,
            is_up: true,
            speed_mbps: None,
            is_local_bridge: false,
        }
    }
}
