//! [`Backend`], the trait through which the RC transport creates QPs, posts work requests and polls
//! the CQ. libibverbs and the mlx5 rings each implement it.

use std::io;
use std::mem::MaybeUninit;

use serde::{Deserialize, Serialize};
use ucs::{Poller, Result, Secret};
use uct_core::OpError;
use uct_core::provider::{ArmStatus, Segment};

use super::work_request::{Opcode, Payload, WorkCompletion, WorkRequest};
use crate::fabric::Path;
use crate::verbs::{AsyncEvent, QpAddress, Qpn};

/// The maximum number of completions that one [`Backend::poll_cq`] call is asked for.
pub const MAX_POLL_BATCH: usize = 32;

/// The parameters for connecting a QP.
#[derive(Clone, Copy, Debug)]
pub struct QpConnection {
    /// The path from the local port to the remote port.
    pub path: Path,
    /// The local QPN and initial PSN.
    pub local: QpAddress,
    /// The remote QPN and initial PSN. For DC, the QPN is the number of the remote DCT.
    pub remote: QpAddress,
    /// The access key of the remote DCT, or 0 for RC.
    pub dc_key: u64,
}

/// The address of a DC target (DCT), through which a connectionless backend receives from all peers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DctAddress {
    /// The DCT number.
    pub dctn: Qpn,
    /// The DC access key. The device rejects packets that have another key.
    pub dc_key: u64,
    /// The incarnation of the DCT's memory domain.
    pub identity: u64,
}

impl DctAddress {
    /// Derives the DC access key from an interface's secret, so that the device authenticates peers.
    pub fn derive_key(secret: Secret) -> u64 {
        let bits = u128::from_le_bytes(secret.0);
        (bits >> 64) as u64 ^ bits as u64
    }
}

/// One CQ, one SRQ, and any number of reliable QPs that use both.
///
/// The QPs of a *connectionless* (DC) backend are virtual. They share a pool of send queues (DCIs),
/// all receive through one DCT, and connect by an in-band request instead of an offer and an answer.
///
/// # Safety
/// A send completion means that the device no longer accesses the memory of that work request, or of
/// any earlier one on its QP. After the backend and its QPs are dropped, the device accesses nothing.
#[allow(unused_variables)]
pub unsafe trait Backend: Send + 'static {
    /// The local end of a connection.
    type Qp: Send;

    /// Whether the backend is connectionless.
    const CONNECTIONLESS: bool = false;

    /// Whether [`WorkRequest::fenced`] also orders a request after earlier RDMA writes when the
    /// fabric reorders them. If not, the transport enforces that order itself.
    const FENCE_ORDERS_WRITES: bool;

    /// The length of the header that the backend prepends to each send. The header remains at the
    /// start of the receive buffer.
    const SEND_HEADER_LEN: usize = 0;

    /// The maximum payload length for [`post_short`](Self::post_short).
    const MAX_SHORT: usize = 32;

    /// Returns the maximum length of a [`Payload::Inline`].
    fn max_inline(&self) -> usize;

    /// Creates a QP. A connectionless backend uses `connection_id` as the QP's id, and the id of the
    /// remote end is `connection_id ^ 1`.
    fn create_qp(&mut self, connection_id: u64) -> Result<Self::Qp>;

    /// Returns the [`WorkCompletion::qp_id`] of `qp`: its QPN, or its connection id if it is virtual.
    fn get_qp_id(qp: &Self::Qp) -> u64;

    /// Moves a new QP to the RTS state.
    fn connect_qp(&mut self, qp: &mut Self::Qp, connection: &QpConnection) -> Result<()>;

    /// Moves `qp` to the error state, which flushes its work requests. `disconnect_done` tells whether
    /// a disconnect message has been delivered in either direction.
    fn stop_qp(&mut self, qp: &mut Self::Qp, disconnect_done: bool);

    /// Whether the device is known to hold no work request or receive buffer of `qp`, so that there
    /// is nothing to drain after [`stop_qp`](Self::stop_qp).
    fn is_qp_idle(&self, qp: &Self::Qp) -> bool {
        false
    }

    /// Destroys a QP that is stopped or was never connected.
    fn destroy_qp(&mut self, qp: Self::Qp) {}

    /// Queues `request` without ringing the doorbell, and copies its inline data and segment list.
    /// [`ring_doorbell`](Self::ring_doorbell) is called for `qp` before another QP is used.
    ///
    /// # Safety
    /// `qp` is connected, has acquired its send queue, and has fewer than `tx_queue_len` outstanding
    /// requests. `request` is within the configured limits, and its segments stay valid until it
    /// completes.
    unsafe fn post_send(&mut self, qp: &Self::Qp, request: WorkRequest<'_>);

    /// Queues an unsignaled, unfenced send or RDMA write of 1 to [`MAX_SHORT`](Self::MAX_SHORT) inline
    /// bytes. With `ring_now`, no other request is queued, and the doorbell is rung immediately.
    ///
    /// # Safety
    /// The conditions of [`post_send`](Self::post_send) hold, and `qp` is the last QP that acquired a
    /// send queue.
    #[inline(always)]
    unsafe fn post_short(
        &mut self,
        qp: &Self::Qp,
        opcode: Opcode,
        parts: [&[u8]; 2],
        ring_now: bool,
    ) -> io::Result<()> {
        let payload = Payload::Inline(parts[0], parts[1]);
        // SAFETY: the conditions of `post_short` include those of `post_send`.
        unsafe { self.post_send(qp, WorkRequest { opcode, payload, wr_id: None, fenced: false }) };
        if ring_now { self.ring_doorbell(qp) } else { Ok(()) }
    }

    /// Submits the queued requests, of which there is at least one. An error is fatal to `qp`.
    fn ring_doorbell(&mut self, qp: &Self::Qp) -> io::Result<()>;

    /// Posts buffers to the SRQ. The index of each is returned in [`WorkCompletion::wr_id`].
    ///
    /// # Safety
    /// The device may write each buffer until its receive completes, and at most `rx_queue_len`
    /// buffers are posted at a time.
    unsafe fn post_receives(
        &mut self,
        buffers: impl Iterator<Item = (u32, Segment)>,
    ) -> io::Result<()>;

    /// Returns `false` if a check that is cheaper than [`poll_cq`](Self::poll_cq) finds the CQ empty.
    #[inline]
    fn may_have_completions(&mut self) -> bool {
        true
    }

    /// Moves the oldest completions into `completions`, which has at most [`MAX_POLL_BATCH`] elements,
    /// and returns their number. A result below `completions.len()` means that the CQ is empty.
    fn poll_cq(&mut self, completions: &mut [MaybeUninit<WorkCompletion>]) -> io::Result<usize>;

    /// Converts a non-zero [`WorkCompletion::status`] to an error and a description.
    fn decode_status(&self, status: u32) -> (OpError, String);

    /// Adds the file descriptors for completion events and asynchronous events to `poller`.
    fn register_fds(&self, poller: &Poller) -> Result<()>;

    /// Requests an event for the next completion. Existing completions need not generate one.
    fn arm_cq(&mut self) -> io::Result<ArmStatus>;

    /// Returns the asynchronous events since the last call. With `was_armed`, also consumes the
    /// completion events, so that no file descriptor stays readable.
    fn take_async_events(&mut self, was_armed: bool) -> Vec<AsyncEvent>;

    /// Returns the address of the DCT if the backend is connectionless.
    fn dct_address(&self) -> Option<DctAddress> {
        None
    }

    /// Acquires a send queue for `qp`, until the next call of this method or of
    /// [`pop_waiter`](Self::pop_waiter). If none is free, adds `qp` to the wait queue and returns
    /// `false`. With `ignore_quota`, `qp` may keep its send queue although other QPs are waiting.
    #[inline]
    fn acquire_send_queue(&mut self, qp: &mut Self::Qp, ignore_quota: bool) -> bool {
        true
    }

    /// Acquires a send queue for the disconnect message of `qp`. After a result of `false`,
    /// [`stop_qp`](Self::stop_qp) is responsible for sending that message.
    fn acquire_for_disconnect(&mut self, qp: &mut Self::Qp) -> bool {
        true
    }

    /// Whether disconnect messages of stopped QPs are in flight or ready to send.
    fn has_pending_disconnects(&self) -> bool {
        false
    }

    /// Whether a QP or a disconnect message is waiting for a send queue.
    #[inline]
    fn has_waiters(&self) -> bool {
        false
    }

    /// Removes the first QP from the wait queue and returns its id, if a send queue is free.
    fn pop_waiter(&mut self) -> Option<u64> {
        None
    }

    /// Assigns the free send queue that [`pop_waiter`](Self::pop_waiter) found to `qp`.
    fn assign_send_queue(&mut self, qp: &mut Self::Qp) {}

    /// Handles a message for the closed connection `qp_id`, whose peer has missed the disconnect.
    fn handle_stale_message(&mut self, qp_id: u64) {}
}
