//! The wire format of a worker's address, which lists the address of each of its interfaces.

use serde::{Deserialize, Serialize};
use ucs::blob::Format;

/// The version also covers the messages of `proto::wire`.
pub const ADDRESS_FORMAT: Format = Format { name: "worker address", tag: *b"wrk", version: 3 };

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WorkerAddress {
    /// Random, so that a restarted worker is never mistaken for the old one.
    pub worker_id: u64,
    /// The id of the worker's context, whose keys it serves.
    pub context_id: u64,
    /// The host name and process id, for error messages.
    pub name: String,
    /// The worker's `UCT_MAX_PENDING`, which bounds the transfers that it has in progress with one peer.
    pub max_pending: usize,
    pub interfaces: Vec<InterfaceAddress>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InterfaceAddress {
    pub transport: String,
    pub device: String,
    /// The owner's index of the memory domain, under which remote keys list the transport's key.
    pub domain: usize,
    /// The time of a typical transfer, in nanoseconds.
    pub cost: u32,
    /// Whether the interface only carries the endpoint addresses that other transports exchange to connect.
    pub is_auxiliary: bool,
    pub address: Vec<u8>,
}
