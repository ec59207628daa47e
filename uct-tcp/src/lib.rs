//! The `tcp` provider: active messages, bulk streams and flush between any two hosts, over IPv4 or
//! IPv6. The core emulates put, get, atomics and signals with them. `docs/tcp.md` is the manual.
//!
//! - `settings`: the `UCT_TCP_*` settings. `device`: the host's network interfaces.
//! - `address`: the address of an interface. `route`: which of a peer's IP addresses a device reaches.
//! - `handshake`: connection establishment, which checks the version, the identity and the secret.
//! - `frame`: the wire format, with no I/O. `buffer`: pooled send and receive buffers.
//! - `socket`: socket options, system calls and the detection of dead hosts. `timeouts`: the intervals
//!   and deadlines of that detection.
//! - `connection`: sending, receiving, flushing and closing on one established socket.
//! - `deferred_send`: the timer thread that writes coalesced posts if their sender makes no further call.
//! - `exit`: delivers the kernel's send queues when the process exits.
//! - `interface`: the endpoints of one device, and their progress. `busy_poll`: which socket is read
//!   without epoll.
//! - [`bootstrap`]: password-authenticated connections for use before any interface is open.

mod address;
pub mod bootstrap;
mod buffer;
mod busy_poll;
mod connection;
mod deferred_send;
mod device;
mod exit;
mod frame;
mod handshake;
mod interface;
mod route;
mod settings;
mod socket;
mod timeouts;

use ucs::settings::{Setting, Settings};
use ucs::{Error, Result};
use uct_core::provider::{Device, Domain, InterfaceOptions, OpenInterface, Provider};

use crate::device::NetDevice;
use crate::interface::TcpInterface;
use crate::settings::Config;

/// The TCP provider.
#[derive(Debug)]
pub struct Tcp;

impl Provider for Tcp {
    const NAME: &'static str = "tcp";
    const SETTINGS: &'static [Setting] = settings::SCHEMA;

    fn devices(settings: &Settings) -> Result<Vec<Device>> {
        let config = Config::from_settings(settings)?;
        let devices = NetDevice::enumerate()?;
        if devices.is_empty() {
            return Err(Error::unavailable("tcp", "no network interface has an IP address")
                .with_hint("bring one up (`ip link set lo up`)"));
        }
        Ok(devices.iter().map(|device| device.describe(&config)).collect())
    }

    fn open_domain(_name: &str, _settings: &Settings) -> Result<Box<dyn Domain>> {
        Ok(Box::new(TcpDomain))
    }
}

/// The memory domain of all devices. Sockets need no memory registration, so it has no state.
struct TcpDomain;

// SAFETY: the domain neither allocates nor registers memory; the core performs every remote access.
unsafe impl Domain for TcpDomain {
    fn open_interface(&self, options: &InterfaceOptions<'_>) -> Result<OpenInterface> {
        TcpInterface::open(options)
            .map(OpenInterface::new)
            .map_err(|error| error.with_context(format_args!("tcp on {}", options.device)))
    }
}
