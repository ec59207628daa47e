//! The hardware side of a completion queue: writes CQEs, and raises completion events when armed.

use std::sync::atomic::Ordering;

use super::events::{EventType, Subscription, raise_event};
use super::memory::{DmaRange, UmemReference};

// The CQE opcodes, named like rdma-core's `MLX5_CQE_*`.
pub const CQE_REQ: u8 = 0;
pub const CQE_RESP_WR_IMM: u8 = 1;
pub const CQE_RESP_SEND: u8 = 2;
pub const CQE_RESP_SEND_IMM: u8 = 3;
pub const CQE_REQ_ERR: u8 = 13;
pub const CQE_RESP_ERR: u8 = 14;
pub const CQE_INVALID: u8 = 15;

/// The syndromes of error CQEs, named like rdma-core's `MLX5_CQE_SYNDROME_*`.
pub mod syndrome {
    pub const LOCAL_LENGTH_ERR: u8 = 0x01;
    pub const LOCAL_PROT_ERR: u8 = 0x04;
    pub const WR_FLUSH_ERR: u8 = 0x05;
    pub const REMOTE_INVAL_REQ_ERR: u8 = 0x12;
    pub const REMOTE_ACCESS_ERR: u8 = 0x13;
    pub const REMOTE_OP_ERR: u8 = 0x14;
    pub const TRANSPORT_RETRY_EXC_ERR: u8 = 0x15;
    pub const RNR_RETRY_EXC_ERR: u8 = 0x16;
}

/// The index of the consumer counter in a CQ's doorbell record.
pub const CQ_SET_CI: usize = 0;
/// The index of the arm request in a CQ's doorbell record.
pub const CQ_ARM_DB: usize = 1;

/// The value with which the mock overwrites an arm request that it has read. 0 is a valid request.
const NO_ARM_REQUEST: u32 = u32::MAX;
/// The producer and consumer counters have 24 bits.
const COUNTER_MASK: u32 = 0xff_ffff;

/// The fields of a CQE, before encoding.
#[derive(Default)]
pub struct Cqe<'a> {
    pub opcode: u8,
    pub syndrome: u8,
    pub qpn: u32,
    pub user_index: u32,
    pub wqe_counter: u16,
    /// The opcode of the send WQE that a requester CQE completes.
    pub wqe_opcode: u8,
    pub byte_count: u32,
    pub immediate: u32,
    /// The service level in the top byte, and the requester's QP number below it.
    pub sl_rqpn: u32,
    pub slid: u16,
    pub solicited: bool,
    pub inline_scatter: InlineScatter<'a>,
}

/// Data that is scattered to the CQE instead of to the WQE's buffers.
#[derive(Default)]
pub enum InlineScatter<'a> {
    #[default]
    None,
    /// Up to 32 bytes, which replace the first fields of the 64-byte CQE.
    Scatter32(&'a [u8]),
    /// Up to 64 bytes, in the first half of a 128-byte CQE.
    Scatter64(&'a [u8]),
}

pub struct Cq {
    pub buffer: DmaRange,
    pub doorbell_record: DmaRange,
    pub cqe_size: usize,
    pub uar_page: u32,
    pub ignore_overrun: bool,
    /// False for a CQ that the mock's `ibv_poll_cq` reads, which does not support scatter-to-CQE.
    pub allows_scatter: bool,
    pub subscriptions: Vec<Subscription>,
    pub umem_references: Vec<UmemReference>,
    /// The address of the `ibv_cq` that `ibv_get_cq_event` returns.
    pub verbs_handle: usize,
    producer_counter: u32,
    /// The value of `producer_counter` after the most recent solicited or error CQE.
    last_solicited_counter: Option<u32>,
    /// `Some(solicited_only)` while the CQ is armed.
    armed: Option<bool>,
    /// The number of completion events raised. Its low 2 bits are the arm sequence number.
    event_count: u32,
}

impl Cq {
    pub fn new(
        buffer: DmaRange,
        doorbell_record: DmaRange,
        cqe_size: usize,
        uar_page: u32,
    ) -> Self {
        doorbell_record.store_counter(CQ_ARM_DB, NO_ARM_REQUEST);
        Self {
            buffer,
            doorbell_record,
            cqe_size,
            uar_page,
            ignore_overrun: false,
            allows_scatter: false,
            subscriptions: Vec::new(),
            umem_references: Vec::new(),
            verbs_handle: 0,
            producer_counter: 0,
            last_solicited_counter: None,
            armed: None,
            event_count: 0,
        }
    }

    /// Writes `cqe` at the producer index, and raises a completion event if the CQ is armed for it.
    pub fn write_cqe(&mut self, cqe: Cqe) {
        let cqe_count = (self.buffer.len / self.cqe_size) as u32;
        let consumer_counter = self.doorbell_record.load_counter(CQ_SET_CI);
        let unpolled_count = self.producer_counter.wrapping_sub(consumer_counter) & COUNTER_MASK;
        require!(
            self.ignore_overrun || unpolled_count < cqe_count,
            "CQ overrun: cqe_count={cqe_count}, unpolled_count={unpolled_count}"
        );

        let mut cqe128 = [0; 128];
        let (first_half, cqe64) = cqe128.split_at_mut(64);
        cqe64[22..24].copy_from_slice(&cqe.slid.to_be_bytes());
        cqe64[24..28].copy_from_slice(&cqe.sl_rqpn.to_be_bytes());
        cqe64[32..36].copy_from_slice(&cqe.user_index.to_be_bytes());
        cqe64[36..40].copy_from_slice(&cqe.immediate.to_be_bytes());
        cqe64[44..48].copy_from_slice(&cqe.byte_count.to_be_bytes());
        cqe64[55] = cqe.syndrome;
        cqe64[56..60].copy_from_slice(&(u32::from(cqe.wqe_opcode) << 24 | cqe.qpn).to_be_bytes());
        cqe64[60..62].copy_from_slice(&cqe.wqe_counter.to_be_bytes());
        let cqe_format = match cqe.inline_scatter {
            InlineScatter::None => 0,
            InlineScatter::Scatter32(data) => {
                cqe64[..data.len()].copy_from_slice(data);
                4
            }
            InlineScatter::Scatter64(data) => {
                first_half[..data.len()].copy_from_slice(data);
                8
            }
        };
        let owner_bit = (self.producer_counter / cqe_count) as u8 & 1;
        cqe64[63] = cqe.opcode << 4 | cqe_format | u8::from(cqe.solicited) << 1 | owner_bit;
        let offset = (self.producer_counter % cqe_count) as usize * self.cqe_size;
        self.buffer.slice(offset, self.cqe_size).write(&cqe128[128 - self.cqe_size..]);

        self.producer_counter = self.producer_counter.wrapping_add(1);
        let is_solicited = cqe.solicited || cqe.syndrome != 0;
        if is_solicited {
            self.last_solicited_counter = Some(self.producer_counter);
        }
        if self.armed.is_some_and(|solicited_only| is_solicited || !solicited_only) {
            self.raise_completion_event();
        }
    }

    /// Arms the CQ as its doorbell record requests. A request with a stale sequence number is
    /// ignored. If a matching CQE lies beyond the request's consumer index, the event is immediate.
    pub fn process_arm_request(&mut self) {
        let arm_word = self.doorbell_record.as_atomic_u32(4 * CQ_ARM_DB);
        // Acquire: pairs with the driver's barrier between the doorbell record and the UAR write.
        let request = u32::from_be(arm_word.swap(NO_ARM_REQUEST, Ordering::Acquire));
        if request == NO_ARM_REQUEST || request >> 28 != self.event_count & 3 {
            return;
        }
        let solicited_only = request >> 24 & 1 == 1;
        self.armed = Some(solicited_only && self.armed != Some(false));
        let last_matching_counter =
            if solicited_only { self.last_solicited_counter } else { Some(self.producer_counter) };
        let get_distance = |counter: u32| counter.wrapping_sub(request) & COUNTER_MASK;
        let unpolled = 1..=get_distance(self.producer_counter);
        if last_matching_counter.is_some_and(|counter| unpolled.contains(&get_distance(counter))) {
            self.raise_completion_event();
        }
    }

    fn raise_completion_event(&mut self) {
        self.armed = None;
        self.event_count = self.event_count.wrapping_add(1);
        raise_event(&self.subscriptions, EventType::Completion);
    }
}
