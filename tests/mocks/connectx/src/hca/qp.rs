//! RC QPs, DCIs and DCTs: their contexts and their state.

use std::time::Instant;

use super::addressing::{AddressPath, HcaId};
use super::events::Subscription;
use super::memory::{DmaRange, UmemReference};
use super::wqe::Wqe;
use crate::switches::get_switches;

/// The index of the send counter in a QP's doorbell record.
pub const SND_DBR: usize = 1;
/// A PSN has 24 bits.
pub const PSN_MASK: u32 = 0xff_ffff;

/// The variant names are part of the trace format, as in `Dci.SEND`.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum QpType {
    Rc,
    Dci,
    Dct,
}

/// The values are the same in `enum ibv_qp_state` and in the firmware's QP context.
#[derive(Clone, Copy, PartialEq, Debug, Default)]
pub enum QpState {
    #[default]
    Reset = 0,
    Init = 1,
    Rtr = 2,
    Rts = 3,
    Error = 6,
}

/// The fields of the QP context that state transitions set, and that a reset clears.
#[derive(Default, Clone, Copy)]
pub struct QpContext {
    pub state: QpState,
    pub path: AddressPath,
    pub remote_qpn: u32,
    /// The path MTU is `128 << mtu` bytes.
    pub mtu: u8,
    /// The enabled remote operations, as the `ACCESS_REMOTE_*` flags of [`super::memory`].
    pub access_flags: u32,
    /// 0 disables atomics, 1 enables the standard ones, and 3 also enables the masked ones.
    pub atomic_mode: u8,
    pub dp_ordering: u8,
    pub dp_ordering_force: bool,
    /// The ACK timeout is `4096 << ack_timeout` ns. 0 means an infinite timeout.
    pub ack_timeout: u8,
    pub retry_count: u8,
    /// The number of retries after an RNR NAK. 7 means unlimited.
    pub rnr_retry: u8,
    /// The mock advances both PSNs once per message, whereas hardware does so once per packet.
    pub next_send_psn: u32,
    pub next_rcv_psn: u32,
}

/// The requester's position in a send queue. The `*_counter` fields count WQEBBs, and wrap.
#[derive(Default)]
pub struct RequesterState {
    /// The value of the doorbell record at the most recent doorbell.
    pub posted_counter: u16,
    /// The end of the last completed WQE.
    pub completed_counter: u16,
    /// The end of the last WQE that produced a CQE. The driver may reuse the WQEBBs before it.
    pub reported_counter: u16,
    /// The end of the last decoded WQE, so that a retransmitted WQE is traced only once.
    pub traced_counter: u16,
    pub outstanding_batch: Option<Batch>,
    pub retry: Option<RetryState>,
    /// How many consecutive periodic checks found the doorbell record ahead of `posted_counter`.
    pub missing_doorbell_count: u8,
}

/// The WQEs that were sent in one request frame, and that await its response.
pub struct Batch {
    pub id: u64,
    pub responder_node_id: u8,
    pub wqes: Vec<Wqe>,
}

/// The retransmission state of the oldest WQE, after it found no responder or no receive WQE.
pub struct RetryState {
    /// The start of the transport timeout, which an RNR NAK restarts.
    pub started_at: Instant,
    pub retry_at: Instant,
    pub rnr_nak_count: u8,
}

pub struct SendQueue {
    pub buffer: DmaRange,
    pub doorbell_record: DmaRange,
    pub uar_page: u32,
    pub cqn: u32,
    /// The maximum length of a read or atomic response that is scattered to the CQE (`cs_req`).
    pub max_scatter_len: usize,
}

pub struct Qp {
    pub qp_type: QpType,
    pub hca_id: HcaId,
    pub pdn: u32,
    pub user_index: u32,
    /// `None` for a DCT.
    pub sq: Option<SendQueue>,
    /// The number of the QP's own receive queue, or of its SRQ.
    pub rqn: Option<u32>,
    pub receive_cqn: u32,
    /// The maximum length of a received message that is scattered to the CQE (`cs_res`).
    pub max_receive_scatter_len: usize,
    pub dc_key: u64,
    pub context: QpContext,
    pub requester: RequesterState,
    pub subscriptions: Vec<Subscription>,
    pub umem_references: Vec<UmemReference>,
    /// The address of the `ibv_qp` that `ibv_get_async_event` returns.
    pub verbs_handle: usize,
}

impl Qp {
    pub fn new(qp_type: QpType, hca_id: HcaId, pdn: u32, receive_cqn: u32) -> Self {
        Self {
            qp_type,
            hca_id,
            pdn,
            user_index: 0,
            sq: None,
            rqn: None,
            receive_cqn,
            max_receive_scatter_len: 0,
            dc_key: 0,
            context: QpContext::default(),
            requester: RequesterState::default(),
            subscriptions: Vec::new(),
            umem_references: Vec::new(),
            verbs_handle: 0,
        }
    }

    pub fn uses_cq(&self, cqn: u32) -> bool {
        self.receive_cqn == cqn || self.sq.as_ref().is_some_and(|sq| sq.cqn == cqn)
    }

    /// Returns whether data on service level `sl` may be placed out of order. Unless the QP sets
    /// `dp_ordering_force`, adaptive routing on `sl` permits that even with `dp_ordering` 0.
    pub fn allows_out_of_order(&self, sl: u8) -> bool {
        let switches = get_switches();
        let is_adaptive =
            !self.hca_id.is_roce() && switches.ooo_sl_mask.unwrap_or(0) >> sl & 1 == 1;
        let is_enabled_by_sl =
            is_adaptive && switches.max_dp_ordering > 0 && !self.context.dp_ordering_force;
        self.context.dp_ordering > 0 || is_enabled_by_sl
    }
}
