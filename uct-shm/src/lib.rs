//! The `shm` provider, for processes on one host and threads in one process. `docs/shm.md` is the manual.
//!
//! The two endpoints of a connection share a small segment with one ring for each direction. Longer
//! messages are stored in the sender's pool. Allocated memory is a sealed memfd that peers map, and
//! registered memory is accessed by cross-memory attach (CMA). A Unix socket carries the handshake,
//! descriptors and wake-ups, and together with a pidfd it reports the peer's exit.
//!
//! - `ring`: the record ring and its parking protocol, which have no I/O and are checked with loom.
//! - `segment`: the layout of shared memory. `pool`: the allocator for longer messages.
//! - `channel`: the messages of one connection. `copy_mode`: cached or non-temporal stores for them.
//! - `barrier`: the asymmetric fence. `prefetch`: cache hints.
//! - `domain`: allocating and registering memory. `cma`: cross-memory attach.
//! - `address`, `packet`: what peers exchange. `socket_directory`: sockets for peers in other network
//!   namespaces.
//! - `interface`: progress, connection establishment, peer exit, and importing remote keys.

mod address;
mod barrier;
mod channel;
mod cma;
mod copy_mode;
mod domain;
mod interface;
mod packet;
mod pool;
mod prefetch;
mod ring;
mod segment;
mod socket_directory;

use ucs::Result;
use ucs::settings::{Kind, Setting, Settings};
use uct_core::provider::{Device, Domain, Provider};
use uct_core::{Atomics, Capabilities, Features, MemoryTypes};

const CMA: Setting = Setting {
    name: "UCT_SHM_CMA",
    kind: Kind::Choice("yes|no|try|auto"),
    default: "try",
    doc: "Reach a peer's registered memory and long messages by cross-memory attach. Where that is denied or off, they \
          are copied through the ring; `yes` makes unpacking such a key an error instead.",
};

const MEMBARRIER: Setting = Setting {
    name: "UCT_SHM_MEMBARRIER",
    kind: Kind::Choice("yes|no|try|auto"),
    default: "try",
    doc: "Let a busy receiver call `membarrier` when it goes idle, which interrupts the cores of its peers, so that \
          senders need no fence. Where that is denied or off, every send has a full fence.",
};

const SOCKET_DIR: Setting = Setting {
    name: "UCT_SHM_SOCKET_DIR",
    kind: Kind::Text,
    default: "",
    doc: "A directory that is shared with peers in other network namespaces, under any path. Sockets are created there \
          as well as in the abstract namespace; those of killed processes are removed by the next process that starts.",
};

/// The shared-memory provider.
#[derive(Debug)]
pub struct Shm;

impl Provider for Shm {
    const NAME: &'static str = "shm";
    const SETTINGS: &'static [Setting] = &[CMA, MEMBARRIER, SOCKET_DIR];

    fn devices(settings: &Settings) -> Result<Vec<Device>> {
        ucs::HostId::current()?;
        ucs::Mapping::shared("uct-probe", 1)?;
        let notes = barrier::describe_mode(barrier::is_available(settings)?, settings)
            + "\n"
            + &cma::describe_mode(settings)?;
        let (transport, name) = (Self::NAME.into(), "memory".to_owned());
        Ok(vec![Device {
            transport,
            domain: name.clone(),
            name,
            capabilities: CAPABILITIES,
            notes,
            ..Device::default()
        }])
    }

    fn open_domain(_name: &str, _settings: &Settings) -> Result<Box<dyn Domain>> {
        Ok(Box::<domain::ShmDomain>::default())
    }
}

const CAPABILITIES: Capabilities = Capabilities {
    features: Features::MESSAGES
        .union(Features::TRANSFER)
        .union(Features::BATCH)
        .union(Features::SIGNAL)
        .union(Features::FLUSH)
        .union(Features::DIRECT)
        .union(Features::ATTACH),
    memory: MemoryTypes::HOST,
    atomics32: Atomics::all(),
    atomics64: Atomics::all(),
    max_message: pool::CHUNK_LEN,
    max_inline_put: uct_core::MAX_COPY,
    max_transfer: cma::MAX_TRANSFER_LEN,
    latency_ns: 70,
    bytes_per_s: 25_000_000_000,
};
