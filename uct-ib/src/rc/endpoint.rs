//! The state of one RC or DC endpoint: its connection state, its credits, and the ordering that its
//! next work request needs.

use std::time::Instant;

use super::SignalMode;
use super::send_queue::SendQueue;
use super::signal_slots::SignalSlots;
use super::wire::{ImmData, MessageType, PeerAttributes};
use crate::fabric::LocalPort;
use crate::verbs::QpAddress;

/// The states of an endpoint, in chronological order. An endpoint may skip states.
pub enum EndpointState {
    /// The QP is not connected yet. Holds the local port and QP that are sent to the peer.
    Created(Box<(LocalPort, QpAddress)>),
    /// The QP is in RTS, but no work request has completed in either direction.
    Connecting { deadline: Instant },
    /// A DC connect request is queued or sent, and no message has arrived from the peer.
    ConnectRequested { deadline: Instant },
    /// The connection is established.
    Connected,
    /// The connection has failed, but earlier completions are still being delivered.
    Failing,
    /// The connection has failed, and nothing more is delivered.
    Failed,
    /// The endpoint is closed, and its disconnect message is in flight.
    Disconnecting { deadline: Instant },
    /// The QP is in the error state, and may still flush receive buffers that it took from the SRQ.
    Draining { deadline: Instant },
    /// The endpoint is destroyed once the completions that are now in the CQ have been processed.
    Drained,
}

/// One connection. A DC interface can have tens of thousands, so the size of this structure matters.
pub struct Endpoint<Qp> {
    pub qp: Qp,
    pub state: EndpointState,
    pub send_queue: SendQueue,
    pub peer: PeerAttributes,
    pub signal_mode: SignalMode,
    /// The number of messages and signals in immediate data that may still be sent.
    pub tx_credits: u16,
    /// The number of received messages whose credits have not been returned to the peer.
    pub credits_to_return: u16,
    pub ordering: OrderingState,
    pub pending_control: PendingControl,
    /// Whether an operation has returned `WouldBlock`, so that a `writable` event must follow.
    pub is_blocked: bool,
    /// Whether a disconnect message has been delivered in either direction.
    pub disconnect_done: bool,
    /// Allocated by the first signal in immediate data in either direction.
    pub signal_slots: Option<Box<SignalSlots>>,
}

/// The fence and barrier requirements of the next work requests. See `tx::ordering`.
#[derive(Default)]
pub struct OrderingState {
    /// The next work request is posted with the fence flag.
    pub fence_next: bool,
    /// The next RDMA read or write needs a barrier if writes from before a fence are outstanding.
    pub needs_write_barrier: bool,
    /// The next transfer with a relaxed-ordering rkey needs a barrier, because it follows a fence.
    pub needs_relaxed_barrier: bool,
    /// A read that flushes puts into GPU memory may be outstanding, so the next signal is fenced.
    pub has_gpu_flush: bool,
    /// A posted work request is not yet covered by a flush request.
    pub has_unflushed_requests: bool,
    /// An RDMA read or an atomic may be outstanding.
    pub has_reads: bool,
}

/// The transport's own work requests that are waiting for send resources.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct PendingControl {
    pub connect_request: bool,
    pub credit_grant: bool,
    pub flush_request: bool,
}

impl PendingControl {
    #[inline]
    pub fn is_empty(self) -> bool {
        self == Self::default()
    }
}

impl<Qp> Endpoint<Qp> {
    pub fn new(qp: Qp, state: EndpointState) -> Self {
        Self {
            qp,
            state,
            send_queue: SendQueue::default(),
            peer: PeerAttributes::default(),
            signal_mode: SignalMode::Atomic,
            tx_credits: 0,
            credits_to_return: 0,
            ordering: OrderingState::default(),
            pending_control: PendingControl::default(),
            is_blocked: false,
            disconnect_done: false,
            signal_slots: None,
        }
    }

    #[inline]
    pub fn is_connected(&self) -> bool {
        matches!(self.state, EndpointState::Connected)
    }

    /// Whether the QP is ready to send, but the connection is not confirmed yet.
    #[inline]
    pub fn is_connecting(&self) -> bool {
        use EndpointState::{ConnectRequested, Connecting};
        matches!(self.state, Connecting { .. } | ConnectRequested { .. })
    }

    /// Whether work requests may be posted to the QP.
    #[inline]
    pub fn can_post(&self) -> bool {
        self.is_connected() || self.is_connecting()
    }

    /// Builds the immediate data of the next send. Consumes a credit if `message_type` needs one, and
    /// piggybacks the credits to return.
    #[inline]
    pub fn make_imm_data(&mut self, message_type: MessageType, argument: u16) -> u32 {
        use MessageType::{ConnectRequest, CreditGrant, Disconnect};
        let is_control = matches!(message_type, CreditGrant | Disconnect | ConnectRequest);
        self.tx_credits -= u16::from(!is_control);
        let credits = std::mem::take(&mut self.credits_to_return).min(ImmData::MAX_CREDITS);
        ImmData { message_type, credits, argument }.pack()
    }
}
