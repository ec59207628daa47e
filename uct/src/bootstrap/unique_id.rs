//! The unique id: the addresses of a bootstrap server, and the secret that authenticates its clients.

use std::fmt::{self, Debug, Display};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use ucs::settings::Settings;
use ucs::{Context, Error, Result};
use uct_core::settings::NET_DEVICES;
use uct_tcp::bootstrap::Server;

use super::join::JoinServer;

/// Starts the secret of a created id, and gives the version of its format.
const CREATED_PREFIX: &str = "uct1:";

/// The addresses of a bootstrap server, and its secret. It is passed around as one line of text: see [`Display`] and
/// [`FromStr`].
///
/// [`create`](Self::create) returns an id that serves one world. An id can also be written as `SECRET@HOST:PORT`;
/// rank 0 then listens on that address, for any number of successive worlds.
#[derive(Clone, PartialEq, Eq)]
#[doc(alias = "ncclUniqueId")]
pub struct UniqueId {
    secret: String,
    /// The host name or IP address, and the port, of each server address.
    endpoints: Vec<(String, u16)>,
}

impl UniqueId {
    /// The maximum length of an id's text, in bytes.
    pub const MAX_LEN: usize = 1023;

    /// Starts a bootstrap server with a random secret on a new thread. This process need not be a rank, but it must
    /// keep running until all ranks have joined. The thread then exits, as it does when no rank has been connected for
    /// `UCT_BOOTSTRAP_TIMEOUT`.
    pub fn create(settings: &Settings) -> Result<Self> {
        let (id, listener) = Self::bind_random(settings)?;
        let (server, timeout) = (JoinServer::standalone(listener)?, super::read_timeout(settings)?);
        std::thread::Builder::new()
            .name("uct-bootstrap".into())
            .spawn(move || server.run_standalone(timeout))
            .context("starting the bootstrap server thread")?;
        Ok(id)
    }

    /// Listens on the devices in `UCT_NET_DEVICES`, and returns an id with a random secret for those addresses.
    pub(super) fn bind_random(settings: &Settings) -> Result<(Self, Server)> {
        let secret = format!("{CREATED_PREFIX}{:032x}", u128::from_le_bytes(ucs::random()));
        let listener =
            Server::bind_devices(&settings.name_filter(&NET_DEVICES), None, &secret, settings)?;
        let endpoints =
            listener.addresses().iter().filter_map(|address| parse_endpoint(&address.to_string()));
        let mut id = Self { endpoints: endpoints.collect(), secret };
        while id.to_string().len() > Self::MAX_LEN {
            id.endpoints.pop();
        }
        Ok((id, listener))
    }

    /// Builds an id from `address`, which is one or more `HOST:PORT` with commas between them, and `secret`.
    pub(super) fn from_parts(address: &str, secret: &str) -> Result<Self> {
        if secret.is_empty() {
            return Err(Error::invalid("secret", "must not be empty"));
        }
        let endpoints = address.split(',').map(parse_endpoint).collect::<Option<_>>();
        let endpoints = endpoints.ok_or_else(|| {
            Error::invalid(format_args!("address={address:?}"), "expected HOST:PORT")
        })?;
        Ok(Self { secret: secret.into(), endpoints })
    }

    /// Returns whether the id comes from [`create`](Self::create), so that rank 0 is not the server.
    pub(super) fn is_created(&self) -> bool {
        self.secret.starts_with(CREATED_PREFIX)
    }

    pub(super) fn has_wildcard_port(&self) -> bool {
        self.endpoints.iter().any(|(_, port)| *port == 0)
    }

    pub(super) fn secret(&self) -> &str {
        &self.secret
    }

    /// Resolves the host names, which may block.
    pub(super) fn resolve_addresses(&self) -> Result<Vec<SocketAddr>> {
        let mut addresses = Vec::new();
        for (host, port) in &self.endpoints {
            for address in (host.as_str(), *port)
                .to_socket_addrs()
                .context(format_args!("resolving {host}"))?
            {
                if !addresses.contains(&address) {
                    addresses.push(address);
                }
            }
        }
        Ok(addresses)
    }

    /// Listens on the address of a written id.
    pub(super) fn bind(&self, settings: &Settings) -> Result<Server> {
        let (addresses, (host, port)) = (self.resolve_addresses()?, &self.endpoints[0]);
        // Many hosts resolve their own name to a loopback address, which other hosts cannot reach.
        let is_literal = host == "localhost"
            || host.parse::<IpAddr>().is_ok()
            || addresses.iter().all(|address| !address.ip().is_loopback());
        if is_literal && let Some(listener) = Server::bind(&addresses, &self.secret, settings)? {
            return Ok(listener);
        }
        // The address may also belong to a service or a port mapping that forwards to a local device.
        let devices = settings.name_filter(&NET_DEVICES);
        let mut listener = Server::bind_devices(&devices, Some(*port), &self.secret, settings)?;
        listener.bind_additional(addresses.iter().filter(|address| address.ip().is_loopback()))?;
        Ok(listener)
    }

    /// Returns the id's text without the secret.
    pub(super) fn format_endpoints(&self) -> String {
        let endpoints = self.endpoints.iter().map(|(host, port)| {
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
        });
        endpoints.collect::<Vec<_>>().join(",")
    }
}

/// Parses `HOST:PORT`. An IPv6 scope keeps its case, as it may be an interface name.
fn parse_endpoint(text: &str) -> Option<(String, u16)> {
    let (host, port) = text.trim().rsplit_once(':')?;
    let host = host.trim_matches(['[', ']']);
    let (name, scope) = host.split_at(host.find('%').unwrap_or(host.len()));
    let port = port.parse().ok().filter(|_| !name.is_empty())?;
    Some((name.to_ascii_lowercase() + scope, port))
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // The text may contain a secret, so no error quotes it.
        let create_error = |reason: &str| Error::invalid("unique id", reason);
        if text.len() > Self::MAX_LEN {
            return Err(create_error(&format!(
                "length={} exceeds {} bytes",
                text.len(),
                Self::MAX_LEN
            )));
        }
        let parts = text.trim().rsplit_once('@').filter(|(secret, _)| !secret.is_empty());
        let (secret, address) =
            parts.ok_or_else(|| create_error("no secret; expected SECRET@HOST:PORT"))?;
        let id = Self::from_parts(address, secret).ok().filter(|id| !id.has_wildcard_port());
        id.ok_or_else(|| {
            create_error("expected HOST:PORT after the `@`, with a port from 1 to 65535")
        })
    }
}

/// Writes the whole id, including the secret.
impl Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.secret, self.format_endpoints())
    }
}

impl Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId(..@{})", self.format_endpoints())
    }
}

#[test]
fn id_round_trips_as_text_and_malformed_text_is_rejected() {
    let id: UniqueId = " p@ss word@Head:29501, [fd00::1]:7\r\n".parse().unwrap();
    assert_eq!(id.to_string(), "p@ss word@head:29501,[fd00::1]:7");
    assert_eq!(id.to_string().parse(), Ok(id));
    for text in ["", "head:1", "@head:1", "s@head", "s@:1", "s@head:0", "s@head:65536", "s@a:1,"] {
        assert!(text.parse::<UniqueId>().is_err(), "{text}");
    }
}

#[test]
fn ipv6_scope_is_preserved() {
    let id: UniqueId = "s@[FE80::1%enP1s0]:7".parse().unwrap();
    assert_eq!(id.to_string(), "s@[fe80::1%enP1s0]:7");
    let id: UniqueId = "s@[fe80::1%1]:7".parse().unwrap();
    assert_eq!(id.resolve_addresses().unwrap(), ["[fe80::1%1]:7".parse().unwrap()]);
}
