//! The provider's settings, and their parsed values.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use ucs::Result;
use ucs::settings::{Kind, Setting, Settings};

/// The addresses that a device may listen on.
pub const BIND_ADDRESS: Setting = Setting {
    name: "UCT_TCP_BIND_ADDRESS",
    kind: Kind::Text,
    default: "auto",
    doc: "Addresses or subnets to listen on, such as `10.1.0.0/16,fd00::7`; `0.0.0.0` is any IPv4 address and `::` \
          any IPv6 one. A device with none of them is not used.",
};

/// The addresses that peers connect to.
pub const ADVERTISE_ADDRESS: Setting = Setting {
    name: "UCT_TCP_ADVERTISE_ADDRESS",
    kind: Kind::Text,
    default: "auto",
    doc: "Addresses that peers connect to in place of the device's own, behind NAT or a port mapping: `IP` or \
          `IP:PORT`, separated by commas.",
};

/// The ports that listeners may bind.
pub const PORT_RANGE: Setting = Setting {
    name: "UCT_TCP_PORT_RANGE",
    kind: Kind::Text,
    default: "auto",
    doc: "Ports to listen on, such as `5000-5099` or `5000`. Each open interface takes one.",
};

/// The timeout for an unresponsive remote host.
pub const TIMEOUT: Setting = Setting {
    name: "UCT_TCP_TIMEOUT",
    kind: Kind::Duration,
    default: "30s",
    doc: "The longest network outage that a connection survives, from 2s to 24h. An endpoint fails when the peer's \
          host has not answered for somewhat longer. Connecting retries an unreachable host for as long. A peer that is merely busy or stopped never times out.",
};

pub const SCHEMA: &[Setting] = &[BIND_ADDRESS, ADVERTISE_ADDRESS, PORT_RANGE, TIMEOUT];

/// TCP keepalive counts in whole seconds, and needs one of idle time and one for a probe.
const TIMEOUT_RANGE: RangeInclusive<Duration> =
    Duration::from_secs(2)..=Duration::from_secs(24 * 3600);

/// The effective values of the settings.
#[derive(Clone, Debug)]
pub struct Config {
    pub bind: Vec<Scoped<Subnet>>,
    /// Port 0 stands for the listener's port.
    pub advertise: Vec<Scoped<SocketAddr>>,
    pub ports: RangeInclusive<u16>,
    pub timeout: Duration,
}

impl Config {
    /// Reads and validates the provider's settings.
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        let ports = match settings.text(&PORT_RANGE)? {
            None => 0..=0,
            Some(text) => parse_ports(&text).ok_or_else(|| {
                settings.reject(&PORT_RANGE, format!("`{text}` is not a range such as 5000-5099"))
            })?,
        };
        let timeout = settings.duration(&TIMEOUT)?.filter(|time| TIMEOUT_RANGE.contains(time));
        Ok(Self {
            bind: parse_list(settings, &BIND_ADDRESS, "an IP address or subnet", Subnet::parse)?,
            advertise: parse_list(
                settings,
                &ADVERTISE_ADDRESS,
                "a host's IP or IP:PORT",
                parse_target,
            )?,
            ports,
            timeout: timeout.ok_or_else(|| {
                settings.reject(
                    &TIMEOUT,
                    format_args!("`{}` is outside the range 2s to 24h", settings.raw(&TIMEOUT).0),
                )
            })?,
        })
    }
}

fn parse_list<T>(
    settings: &Settings,
    setting: &Setting,
    expected_form: &str,
    parse: fn(&str) -> Option<T>,
) -> Result<Vec<Scoped<T>>> {
    let text = settings.text(setting)?.unwrap_or_default();
    let entries = text.split([',', ' ']).filter(|entry| !entry.is_empty());
    entries
        .map(|entry| {
            let (address, scope) = split_scope(entry);
            let value = parse(&address).ok_or_else(|| {
                settings.reject(setting, format!("`{entry}` is not {expected_form}"))
            })?;
            Ok(Scoped { value, scope })
        })
        .collect()
}

/// Removes the scope from an address such as `fe80::1%eth0/64` or `[fe80::1%2]:5000`, and returns both.
fn split_scope(text: &str) -> (String, Option<String>) {
    match text.split_once('%') {
        Some((address, rest)) if address.contains(':') && !rest.is_empty() => {
            let (scope, suffix) = rest.split_at(rest.find([']', '/']).unwrap_or(rest.len()));
            (format!("{address}{suffix}"), Some(scope.into()))
        }
        _ => (text.into(), None),
    }
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (first <= last && (first > 0 || last == 0)).then_some(first..=last)
}

fn parse_ip(text: &str) -> Option<IpAddr> {
    text.trim_start_matches('[').trim_end_matches(']').parse().ok()
}

fn parse_target(text: &str) -> Option<SocketAddr> {
    let target = text.parse().ok().or_else(|| Some(SocketAddr::new(parse_ip(text)?, 0)))?;
    (!target.ip().is_unspecified()).then_some(target)
}

/// An address from a setting, which an IPv6 scope restricts to one device.
#[derive(Clone, Debug)]
pub struct Scoped<T> {
    value: T,
    /// The name or index of the device.
    scope: Option<String>,
}

impl<T> Scoped<T> {
    /// Returns the address, unless its scope is a device other than `name` or `index`.
    pub fn get_for_device(&self, name: &str, index: u32) -> Option<&T> {
        let matches = |scope: &String| scope == name || scope.parse() == Ok(index);
        self.scope.as_ref().is_none_or(matches).then_some(&self.value)
    }
}

/// An IP address with the prefix length of its subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    pub ip: IpAddr,
    pub prefix_len: u8,
}

impl Subnet {
    pub fn parse(text: &str) -> Option<Self> {
        let (ip, prefix_len) = text.split_once('/').map_or((text, None), |(ip, n)| (ip, Some(n)));
        let ip = parse_ip(ip)?;
        let bits = if ip.is_ipv4() { 32 } else { 128 };
        let prefix_len = match prefix_len {
            Some(digits) => digits.parse().ok().filter(|prefix_len| *prefix_len <= bits)?,
            None if ip.is_unspecified() => 0,
            None => bits,
        };
        Some(Self { ip, prefix_len })
    }

    pub fn contains(&self, other: IpAddr) -> bool {
        let common_prefix_len = match (self.ip, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common_prefix_len >= self.prefix_len.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invalid_value_names_its_setting() {
        for (setting, values) in [
            (PORT_RANGE, &["9-5", "0-5", "70000", "5-", "x"][..]),
            (BIND_ADDRESS, &["eth0", "10.0.0.0/33", "10.0.0.1,nope"]),
            (ADVERTISE_ADDRESS, &["0.0.0.0", "10.0.0.1:x", "10.0.0.0/8"]),
            (TIMEOUT, &["0", "1s", "2 days", "soon"]),
        ] {
            for value in values {
                let error = Config::from_settings(&Settings::default().with(setting.name, value));
                assert!(error.unwrap_err().to_string().contains(setting.name), "{value}");
            }
        }
    }

    #[test]
    fn ipv6_scope_restricts_an_address_to_one_device() {
        let settings = Settings::default()
            .with(BIND_ADDRESS.name, "fe80::1%eth0, fe80::%3/64")
            .with(ADVERTISE_ADDRESS.name, "[fe80::1%eth0]:5000");
        let Config { bind, advertise, .. } = Config::from_settings(&settings).unwrap();
        assert_eq!(bind[0].get_for_device("eth0", 2), Subnet::parse("fe80::1").as_ref());
        assert_eq!(bind[1].get_for_device("eth1", 3), Subnet::parse("fe80::/64").as_ref());
        assert_eq!(advertise[0].get_for_device("eth0", 2).unwrap().to_string(), "[fe80::1]:5000");
        assert!(
            bind[0].get_for_device("eth1", 3).is_none()
                && bind[1].get_for_device("eth0", 2).is_none()
        );
    }

    #[test]
    fn subnets_contain_their_own_addresses_only() {
        let contains_ip = |net, ip: &str| Subnet::parse(net).unwrap().contains(ip.parse().unwrap());
        assert!(
            contains_ip("10.1.0.0/16", "10.1.255.3") && !contains_ip("10.1.0.0/16", "10.0.255.3")
        );
        assert!(contains_ip("10.1.0.7", "10.1.0.7") && !contains_ip("10.1.0.7", "10.1.0.6"));
        assert!(contains_ip("0.0.0.0", "192.0.2.1") && !contains_ip("0.0.0.0", "::1"));
        assert!(contains_ip("[fd00::]/8", "fd12::1") && !contains_ip("::", "192.0.2.1"));
    }
}
