//! The entries of a port's GID table, and the order in which automatic GID selection prefers them.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

/// The global identifier of a port, with its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gid {
    /// The GID in network byte order. On RoCE it is an IPv6 or an IPv4-mapped address.
    pub bytes: [u8; 16],
    /// The protocol that the GID is used with.
    pub gid_type: GidType,
}

/// The protocol that a GID is used with, in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GidType {
    /// InfiniBand.
    InfiniBand,
    /// RoCE over UDP, which is routable.
    RoceV2,
    /// RoCE directly over Ethernet.
    RoceV1,
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// The index in the table. `sgid_index` has 8 bits, so entries past 255 are unusable.
    pub index: u8,
    /// The GID at that index.
    pub gid: Gid,
}

/// Two GIDs can communicate only if their classes are equal. The preferred class sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GidClass {
    gid_type: GidType,
    is_link_local: bool,
    is_ipv6: bool,
}

impl Gid {
    /// Whether this is an unused table entry. Some drivers leave the link-local prefix in those.
    pub fn is_empty(&self) -> bool {
        let bits = u128::from_be_bytes(self.bytes);
        bits == 0
            || bits == 0xfe80 << 112
            || self.gid_type == GidType::InfiniBand && bits as u64 == 0
    }

    /// Returns the GID as an IP address.
    pub fn to_ip(&self) -> IpAddr {
        Ipv6Addr::from(self.bytes).to_canonical()
    }

    pub(super) fn class(&self) -> GidClass {
        let is_link_local = match self.to_ip() {
            // The default InfiniBand subnet prefix is fe80::/64, which implies nothing about scope.
            _ if self.gid_type == GidType::InfiniBand => false,
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        GidClass { gid_type: self.gid_type, is_link_local, is_ipv6: self.to_ip().is_ipv6() }
    }

    /// Returns the length of the common prefix in bits. 64 or more means one InfiniBand subnet.
    pub(super) fn common_prefix_len(&self, other: &Self) -> u32 {
        (u128::from_be_bytes(self.bytes) ^ u128::from_be_bytes(other.bytes)).leading_zeros()
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gid_type = match self.gid_type {
            GidType::InfiniBand => "InfiniBand",
            GidType::RoceV2 => "RoCE v2",
            GidType::RoceV1 => "RoCE v1",
        };
        let scope = if self.class().is_link_local { ", link-local" } else { "" };
        write!(f, "{}, {gid_type}{scope}", self.to_ip())
    }
}

impl fmt::Display for GidEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.index, self.gid)
    }
}
