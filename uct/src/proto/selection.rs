//! Chooses the protocol from the operation, the memory types, the length and the lanes. It does no I/O.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use uct_core::{Capabilities, Features, MemoryType};

use super::wire::EXTENDED_HEADER_LEN;
use crate::connection::MAX_EAGER_LEN;

/// A shorter transfer takes no longer through the host than two processes take to switch contexts on one GPU.
pub const PUT_RENDEZVOUS_THRESHOLD: usize = 512 << 10;

/// Returns the length of the longest eager message on a transport. It is a multiple of 64.
pub fn get_eager_limit(capabilities: &Capabilities) -> usize {
    capabilities.max_message.saturating_sub(EXTENDED_HEADER_LEN).min(MAX_EAGER_LEN) & !63
}

/// Returns whether a message in host memory is sent by the eager protocol, when there are credits for it.
#[inline(always)]
pub fn is_eager(len: usize, is_synchronous: bool, eager_limit: usize) -> bool {
    len <= eager_limit && !is_synchronous
}

/// Returns whether the RTS for a registered source carries its key: only a NIC or a GPU gets faster than the sender sends.
pub fn offers_key(source: MemoryType, capabilities: &Capabilities) -> bool {
    source == MemoryType::Gpu || capabilities.has(Features::NEEDS_REGISTRATION)
}

/// What a GPU's copy engine can do for one end of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EngineAccess {
    /// Nothing worthwhile: the transfer is short, or its process does not use a GPU.
    None,
    Host,
    Gpu,
}

impl EngineAccess {
    /// `uses_gpu` tells whether the process may drive a GPU for a host buffer. It is called only if that matters.
    pub fn select(memory: MemoryType, len: usize, uses_gpu: impl FnOnce() -> bool) -> Self {
        match memory {
            _ if len < PUT_RENDEZVOUS_THRESHOLD => Self::None,
            MemoryType::Gpu => Self::Gpu,
            MemoryType::Host if uses_gpu() => Self::Host,
            MemoryType::Host => Self::None,
        }
    }
}

/// A way to move the data of a message, put or get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// The message travels with its tag in one active message.
    Eager,
    /// After an RTS and an RTR, the sender streams the data as active messages.
    AmRendezvous,
    /// After an RTS, the receiver copies the data from the sender's process, with the sender's help if that polls, and an
    /// ATS follows. Where cross-memory attach is denied, [`AmRendezvous`](Self::AmRendezvous) replaces it.
    CooperativeRendezvous,
    /// After an RTS, the receiver's NIC or GPU reads the sender's region, and an ATS follows.
    GetRendezvous,
    /// After an RTS and an RTR, the sender's copy engine writes bounce buffers on the receiver's GPU.
    PutRendezvous,
    /// GPU memory passes through host bounce buffers, in overlapping fragments.
    Pipeline,
    /// The transport does the put or get by itself.
    Native,
    /// Active messages emulate the put or get.
    Emulated,
}

/// Chooses how a receiver fetches data that it does not get by itself.
pub fn select_fetch(
    source: EngineAccess,
    target: EngineAccess,
    target_memory: MemoryType,
    len: usize,
) -> Protocol {
    use EngineAccess::{Gpu, Host};
    match (source, target) {
        (Gpu, Gpu | Host) | (Host, Gpu) => Protocol::PutRendezvous,
        _ if target_memory == MemoryType::Gpu && len > 0 => Protocol::Pipeline,
        _ => Protocol::AmRendezvous,
    }
}

/// One row of the [protocol table](crate::Worker::protocol_table).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProtocolRange {
    /// The transport that carries the connection's messages, such as `shm`.
    pub transport: String,
    /// `send`, or `put/get`.
    pub operation: &'static str,
    /// The memory at both ends, such as `host to GPU`.
    pub memory: &'static str,
    /// The lengths, in bytes.
    pub lengths: RangeInclusive<usize>,
    /// The protocol that runs.
    pub protocol: Protocol,
}

/// The buffers of a message.
#[derive(Clone, Copy)]
struct MessageCase {
    name: &'static str,
    source: MemoryType,
    target: MemoryType,
    is_registered: bool,
}

/// Chooses the protocol of a message as the sender and the receiver do together. `shares_gpu` tells whether their GPUs
/// map each other's memory.
fn select_message(
    capabilities: &Capabilities,
    case: MessageCase,
    len: usize,
    shares_gpu: bool,
) -> Protocol {
    let MessageCase { source, target, is_registered, .. } = case;
    let can_get = capabilities.memory.has(source) && capabilities.memory.has(target)
        || source == MemoryType::Gpu && shares_gpu;
    let get_access = |memory| EngineAccess::select(memory, len, || true);
    match select_fetch(get_access(source), get_access(target), target, len) {
        _ if (source == MemoryType::Host || len == 0)
            && is_eager(len, false, get_eager_limit(capabilities)) =>
        {
            Protocol::Eager
        }
        _ if is_registered && offers_key(source, capabilities) && can_get => {
            Protocol::GetRendezvous
        }
        Protocol::PutRendezvous if shares_gpu => Protocol::PutRendezvous,
        _ if source == MemoryType::Gpu || target == MemoryType::Gpu => Protocol::Pipeline,
        _ if capabilities.has(Features::ATTACH) => Protocol::CooperativeRendezvous,
        _ => Protocol::AmRendezvous,
    }
}

/// Lists the protocols of a connection over `transport`. GPU memory is listed if `has_gpu`.
pub fn list_protocols(
    transport: &str,
    capabilities: &Capabilities,
    has_gpu: bool,
    shares_gpu: bool,
) -> Vec<ProtocolRange> {
    use MemoryType::{Gpu, Host};
    let cases = [
        ("host to host", Host, Host, false),
        ("host to host, registered", Host, Host, true),
        ("host to GPU", Host, Gpu, false),
        ("GPU to host", Gpu, Host, false),
        ("GPU to GPU", Gpu, Gpu, false),
        ("GPU to GPU, key unpacked", Gpu, Gpu, true),
    ];
    let mut boundaries = [0, 1, get_eager_limit(capabilities) + 1, PUT_RENDEZVOUS_THRESHOLD];
    boundaries.sort_unstable();
    let mut rows = Vec::<ProtocolRange>::new();
    let mut add_row = |operation, memory, start: usize, protocol| match rows.last_mut() {
        Some(last) if start > 0 && last.protocol == protocol => {}
        last => {
            if let Some(last) = last.filter(|_| start > 0) {
                last.lengths = *last.lengths.start()..=start - 1;
            }
            rows.push(ProtocolRange {
                transport: transport.into(),
                operation,
                memory,
                lengths: start..=usize::MAX,
                protocol,
            });
        }
    };
    for (name, source, target, is_registered) in cases {
        let case = MessageCase { name, source, target, is_registered };
        for start in boundaries.into_iter().filter(|_| has_gpu || (source, target) == (Host, Host))
        {
            add_row(
                "send",
                case.name,
                start,
                select_message(capabilities, case, start, shares_gpu),
            );
        }
    }
    let is_native = capabilities.has(Features::TRANSFER);
    add_row(
        "put/get",
        "host to host, allocated",
        0,
        if is_native { Protocol::Native } else { Protocol::Emulated },
    );
    if has_gpu {
        let is_native = shares_gpu || is_native && capabilities.memory.has(Gpu);
        add_row(
            "put/get",
            "GPU to GPU, registered",
            0,
            if is_native { Protocol::Native } else { Protocol::Pipeline },
        );
    }
    rows
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Eager => "eager",
            Self::AmRendezvous => "rendezvous, active messages",
            Self::CooperativeRendezvous => "rendezvous, cooperative",
            Self::GetRendezvous => "rendezvous, get",
            Self::PutRendezvous => "rendezvous, put into bounce buffers",
            Self::Pipeline => "pipeline through host bounce buffers",
            Self::Native => "native",
            Self::Emulated => "emulated by active messages",
        })
    }
}
