//! Connections: everything that a worker keeps for one peer. A [`Peer`] is a handle to one.
//!
//! - `table`: the connections by handle, worker id and endpoint; `lanes`: a connection's endpoints.
//! - `credits`: flow control of eager messages.
//! - `send_queue`: operations and replies that wait for the transport; `scheduler`: runs them in order.
//! - `close`: delivers what was sent, then ends the connection; `teardown`: ends it at once.
//!
//! A *lane* is one transport endpoint of a connection, as in UCP. A worker has one *primary* connection to each peer.
//! Any further one, such as `add_peer_with` opens, is *secondary*: its messages are matched as the primary's, and it
//! ends with the primary.

pub(crate) mod close;
mod credits;
mod delivery;
mod lanes;
pub(crate) mod scheduler;
mod send_queue;
mod table;
pub(crate) mod teardown;

use std::fmt::Display;
use std::sync::Arc;

#[cfg(test)]
pub(crate) use credits::CREDIT_WINDOW;
pub(crate) use credits::{MAX_EAGER_LEN, RxCredits, TxCredits};
pub(crate) use lanes::{EndpointRef, Lane, Lanes, MESSAGE_LANE};
pub(crate) use send_queue::{BatchStep, Operation, Reply, SendQueue};
pub(crate) use table::Connections;
pub(crate) use teardown::EndedPeers;
use uct_core::OpError;
use uct_core::handle_table::Handle;

use crate::Failure;
use crate::proto::flush::FlushState;
use crate::proto::rndv::RendezvousState;
use crate::settings::Policy;
use crate::tag::matcher::PeerQueues;
use crate::wireup::handshake::{ConnectAttempt, ConnectRequest};
use crate::wireup::keys::KeyCache;
use crate::wireup::{Candidates, WorkerAddress};

/// The default of `UCT_MAX_PENDING`: how many operations can wait for one peer.
pub const MAX_PENDING: usize = 1 << 22;

/// A handle to another worker, or to this one. Handles are never reused. The default value names no peer.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[doc(alias = "ep", alias = "endpoint")]
pub struct Peer(Handle);

impl Peer {
    /// Returns a small number that no other peer of the worker has at the same time, for indexing the caller's own table.
    #[inline]
    pub fn index(self) -> usize {
        self.0.index()
    }

    /// Converts the handle to an integer, for other languages.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0.to_bits()
    }

    /// Converts an integer to a handle. Every call refuses one that names no peer.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(Handle::from_bits(bits))
    }
}

impl std::fmt::Debug for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Peer({})", self.0.generation())
    }
}

/// The traffic between a worker and one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counters {
    /// The number of sends, puts, gets, batches, atomics and signals that were accepted.
    pub operations: u64,
    /// The total length of the accepted operations, in bytes.
    pub bytes: u64,
    /// The number of messages that have arrived, by either the eager or the rendezvous protocol.
    pub messages_received: u64,
    /// The total length of the messages that have arrived, in bytes.
    pub bytes_received: u64,
    /// The number of operations that had to wait for the connection, for the transport, or for credits.
    pub stalls: u64,
    /// The number of operations that failed after they were accepted.
    pub errors: u64,
    /// The number of bytes of puts, gets, atomics and signals that were emulated by active messages.
    pub emulated_bytes: u64,
    /// The number of bytes of GPU memory that were copied through bounce buffers.
    pub staged_bytes: u64,
}

/// The state of a connection.
#[derive(Default)]
pub(crate) enum Stage {
    /// Connecting has not started. It starts on first use.
    #[default]
    Idle,
    /// The handshake is in progress.
    Connecting(Box<ConnectAttempt>),
    /// The connection carries data.
    Open,
    /// The connection has been closed or aborted, or has failed. New operations get this failure.
    Ended(Failure),
}

/// Who keeps a connection in the table after it has ended.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Ownership {
    /// The peer has connected by itself. The entry goes when its last message has been received.
    #[default]
    Implicit,
    /// The program has added the peer, and will remove it.
    Added,
    /// The program has removed the peer. The entry remains only until the earlier sends are delivered.
    Removed,
}

/// The state of one connection, which corresponds to a `ucp_ep_h`.
#[derive(Default)]
pub(crate) struct Connection {
    pub handle: Peer,
    /// The connection that this one's messages count as coming from: itself, unless it is a secondary connection.
    pub primary: Peer,
    /// The message lane, while the connection is open and nothing waits ahead of a new operation.
    pub ready_lane: Option<EndpointRef>,
    /// The length of the longest eager message.
    pub eager_limit: usize,
    /// Whether the transport can buffer accepted posts in user space.
    pub coalesces: bool,
    pub tx_credits: TxCredits,
    pub rx_credits: RxCredits,
    pub counters: Counters,
    pub delivery: delivery::DeliveryState,
    /// Used only in a primary connection.
    pub matching: PeerQueues,

    pub stage: Stage,
    pub ownership: Ownership,
    /// Whether the connection is about to end, because an operation or the peer has broken it.
    pub is_failed: bool,
    /// Whether it is in the table's list of connections that have something to send.
    is_scheduled: bool,
    /// What errors call the peer.
    pub name: String,
    pub policy: Policy,
    /// The secondary connections of this primary one that have not ended.
    pub secondaries: Vec<Peer>,

    pub lanes: Lanes,
    pub wireup: WireupState,
    pub keys: KeyCache,
    pub send_queue: SendQueue,
    pub rendezvous: RendezvousState,
    pub flush: FlushState,
    /// The value of `counters.operations` when the program last posted a flush that covers sends.
    pub flushed_operation_count: u64,
    pub closing: Option<close::Closing>,
}

/// What a connection knows about the ways to its peer.
#[derive(Default)]
pub(crate) struct WireupState {
    pub address: Arc<WorkerAddress>,
    pub candidates: Arc<Candidates>,
    /// The peer's own connect request, which is accepted if this connection fails.
    pub held_request: Option<ConnectRequest>,
    /// Whether the connection waits to connect until an earlier, removed connection to the same worker has ended.
    pub is_deferred: bool,
    /// The interfaces that have failed to connect, with the reasons.
    pub failed_interfaces: Vec<(usize, String)>,
    /// The local GPU last asked about, and whether the peer has a route to it. Finding out can take milliseconds.
    pub gpu_route: Option<(u32, bool)>,
}

impl Connection {
    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    pub fn is_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended(_))
    }

    #[inline]
    pub fn is_removed(&self) -> bool {
        self.ownership == Ownership::Removed
    }

    /// Returns whether another operation is accepted.
    pub fn has_room(&self) -> bool {
        self.send_queue.len() + self.rendezvous.transfers.len() < self.policy.max_pending
    }

    /// Creates a failure that names the peer.
    #[cold]
    pub fn create_failure(&self, code: OpError, reason: impl Display) -> Failure {
        match reason.to_string() {
            reason if reason == code.to_string() => Failure::from_code(&self.name, code),
            reason => Failure::new(code, format_args!("{}: {code}: {reason}", self.name)),
        }
    }

    #[inline]
    pub fn count_operation(&mut self, byte_count: usize) {
        self.counters.operations += 1;
        self.counters.bytes += byte_count as u64;
    }
}
