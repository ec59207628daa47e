//! Software emulation of put, get, atomics, signals, flush and large messages over a transport's active messages.
//!
//! `wire` defines the message format, `send` sends requests and replies, and `receive` validates and serves what
//! arrives. `gather` sends many small blocks in one message, and `strided` copies them. This file holds the per-endpoint state.
//!
//! A receiver always consumes its messages, and replies bypass the queue of pending requests, so two peers that flood
//! each other cannot deadlock.

mod gather;
mod receive;
mod send;
mod strided;
mod wire;

use std::collections::VecDeque;

pub(crate) use gather::{can_gather, get_max_gathered_count};
pub(crate) use receive::{EndpointFailure, LargeMessageHeader};
pub(crate) use strided::copy_strided;
pub(crate) use wire::FRAGMENT_AM_ID;

use self::gather::{GatheredGets, GatheredReply};
use crate::OpError;
use crate::provider::{Target, Token};

/// The emulation state of one endpoint. It is allocated on first use, so an endpoint that needs none stays small.
#[derive(Default)]
pub(crate) struct Emulation(Option<Box<EmulationState>>);

#[derive(Default)]
struct EmulationState {
    /// The payload that is being sent. Nothing else is sent on the endpoint until this payload has been sent.
    outbound: Option<Payload>,
    /// The payload that is being received.
    inbound: Option<Payload>,
    /// Whether `inbound` belongs to a large message for which the handler can still post a receive.
    is_claimable: bool,
    /// The replies to the peer's requests that have not been sent yet, in request order.
    unsent_replies: VecDeque<Reply>,
    /// The replies that local requests wait for, in request order.
    pending_replies: VecDeque<PendingReply>,
    gathered_gets: GatheredGets,
    /// Whether a put or atomic has been sent since the last ping.
    has_unconfirmed_writes: bool,
    /// Whether a request of the peer was rejected. No later request takes effect.
    has_rejected_request: bool,
    /// The number of bytes that local requests have transferred.
    emulated_bytes: u64,
}

impl Emulation {
    /// Returns whether a payload is partially sent.
    #[inline]
    pub fn is_sending(&self) -> bool {
        self.0.as_ref().is_some_and(|state| state.outbound.is_some())
    }

    /// Returns whether an emulated operation may not have taken effect at the target yet.
    #[inline]
    pub fn has_unflushed_operations(&self) -> bool {
        self.0
            .as_ref()
            .is_some_and(|state| state.has_unconfirmed_writes || !state.pending_replies.is_empty())
    }

    /// Returns `WouldBlock` until every reply has arrived, and so every emulated get has read its data. All other
    /// emulated operations take effect in the order in which they were sent.
    #[inline]
    pub fn check_no_pending_replies(&self) -> Result<(), OpError> {
        let is_waiting = self.0.as_ref().is_some_and(|state| !state.pending_replies.is_empty());
        if is_waiting { Err(OpError::WouldBlock) } else { Ok(()) }
    }

    pub fn has_rejected_request(&self) -> bool {
        self.0.as_ref().is_some_and(|state| state.has_rejected_request)
    }

    pub fn emulated_bytes(&self) -> u64 {
        self.0.as_ref().map_or(0, |state| state.emulated_bytes)
    }

    /// Returns the payload length of the large message whose header has just arrived, unless a receive has claimed it.
    pub fn claimable_len(&self) -> Option<u64> {
        let state = self.0.as_ref().filter(|state| state.is_claimable)?;
        Some(state.inbound.map_or(0, |payload| payload.remaining_len))
    }

    /// Ends the period in which a receive can claim the current large message. An unclaimed payload is discarded.
    pub fn expire_claim(&mut self) {
        self.state().is_claimable = false;
    }

    /// Calls `visit` with the operation, the current address and the remaining length of each payload that is being sent
    /// from or received into an operation's memory.
    pub fn visit_local_payloads(&mut self, visit: impl Fn(Token, &mut u64, u64)) {
        let Some(state) = &mut self.0 else { return };
        for payload in [&mut state.outbound, &mut state.inbound].into_iter().flatten() {
            if let PayloadMemory::Local { address, op } = &mut payload.memory {
                visit(*op, address, payload.remaining_len);
            }
        }
    }

    fn state(&mut self) -> &mut EmulationState {
        self.0.get_or_insert_default()
    }
}

/// The part of a payload that has not been sent or received yet.
#[derive(Clone, Copy)]
struct Payload {
    memory: PayloadMemory,
    remaining_len: u64,
}

/// The source or destination of a payload on the local side.
#[derive(Clone, Copy)]
enum PayloadMemory {
    /// Memory that `op` keeps valid. The payload holds a pending count of `op`.
    Local { address: u64, op: Token },
    /// An offset in an exposed region, which is validated for every fragment because it can be deregistered at any time.
    Exposed(Target),
    /// The payload is received and discarded.
    Discard,
}

impl Payload {
    fn advance(&mut self, len: usize) {
        self.remaining_len -= len as u64;
        if let PayloadMemory::Local { address, .. }
        | PayloadMemory::Exposed(Target { address, .. }) = &mut self.memory
        {
            *address += len as u64;
        }
    }
}

/// A reply to one of the peer's requests.
#[derive(Clone, Copy)]
enum Reply {
    /// The reply to a get: this many bytes of an exposed region.
    Data(Target, u64),
    Blocks(GatheredReply),
    /// The reply to a fetching atomic or a ping.
    Value(u64),
    Rejected(OpError, Target, u64),
}

/// A reply that a local request waits for.
#[derive(Clone, Copy)]
enum PendingReply {
    /// The data of a get, with its destination.
    Data(Payload),
    /// The data of a get is being received. The target reads its memory as it sends, so the get stays pending until all
    /// of the data has arrived.
    PartialData,
    /// The `data_len` bytes of a gathered get of `op`, for the next `run_count` destinations in [`GatheredGets`].
    Blocks { run_count: usize, data_len: usize, op: Token },
    /// The value of a fetching atomic or a ping, with the operation that it completes, if any.
    Value(Option<Token>),
}
