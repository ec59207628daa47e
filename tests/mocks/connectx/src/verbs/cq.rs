//! The driver side of completion queues: creation, polling, arming and completion channels.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::device::IbvContext;
use super::receive::RqProducer;
use super::send::SqProducer;
use super::{EventSyncPadding, lock};
use crate::devx::queries::LOG_MAX_CQ_SIZE;
use crate::hca::cq::{self, Cq, syndrome};
use crate::hca::events::{EventChannel, EventType, Subscription};
use crate::hca::memory::{DmaBuffer, read_be};
use crate::hca::{CQ_DOORBELL_OFFSET, lock_hca, wqe};
use crate::{fail_with, return_errno};

/// `struct ibv_comp_channel`, followed by the mock's state.
#[repr(C)]
pub struct IbvCompChannel {
    context: &'static IbvContext,
    fd: c_int,
    refcnt: c_int,
    /// The cookie of each event is a CQ number.
    events: Arc<EventChannel>,
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: &'static IbvContext) -> Option<Box<IbvCompChannel>> {
    let events = EventChannel::new()?;
    Some(Box::new(IbvCompChannel { context, fd: events.fd(), refcnt: 0, events }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(_: Box<IbvCompChannel>) -> c_int {
    0
}

/// `struct ibv_cq`, followed by the mock's state.
#[repr(C)]
pub struct IbvCq {
    pub context: &'static IbvContext,
    channel: Option<&'static IbvCompChannel>,
    cq_context: usize,
    /// The C field `handle`.
    pub cqn: u32,
    /// The C field `cqe`, which is one less than the number of CQEs in the buffer.
    capacity: u32,
    padding: EventSyncPadding,
    pub buffer: DmaBuffer,
    pub doorbell_record: DmaBuffer,
    pub cqe_size: usize,
    pub consumer: Mutex<CqConsumer>,
}

/// The send queue and receive queue of a QP, which map a CQE's `wqe_counter` to its `wr_id`.
pub type WorkQueues = (Option<Arc<Mutex<SqProducer>>>, Option<Arc<Mutex<RqProducer>>>);

/// The driver's polling state of a CQ.
#[derive(Default)]
pub struct CqConsumer {
    /// The work queues of each QP that uses the CQ, by QP number.
    pub work_queues: HashMap<u32, WorkQueues>,
    /// Whether `mlx5dv_init_obj` has exposed the CQ, after which the program reads the CQEs itself.
    pub is_dv_owned: bool,
    consumer_counter: u32,
    /// The completions that have been read from the buffer, but not yet returned by `ibv_poll_cq`.
    backlog: VecDeque<IbvWc>,
    /// The number of completion events received. Its low 2 bits are the arm sequence number.
    event_count: u32,
    unacknowledged_event_count: u32,
}

/// `struct ibv_wc`.
#[repr(C)]
#[derive(Default)]
pub struct IbvWc {
    wr_id: u64,
    status: u32,
    opcode: u32,
    vendor_err: u32,
    byte_len: u32,
    imm_data: u32,
    qp_num: u32,
    src_qp: u32,
    wc_flags: u32,
    pkey_index: u16,
    slid: u16,
    sl: u8,
    dlid_path_bits: u8,
}

pub fn create_cq(
    context: &'static IbvContext,
    min_capacity: u32,
    cq_context: usize,
    channel: Option<&'static IbvCompChannel>,
    cqe_size: usize,
) -> Option<Box<IbvCq>> {
    if !(1..1 << LOG_MAX_CQ_SIZE).contains(&min_capacity) {
        return fail_with(libc::EINVAL, None);
    }
    let cqe_count = (min_capacity + 1).next_power_of_two();
    let buffer = DmaBuffer::new(cqe_count as usize * cqe_size);
    let doorbell_record = DmaBuffer::new(8);
    // The last byte of each CQE holds its opcode and owner bit.
    for index in 1..=cqe_count as usize {
        buffer.as_range().slice(index * cqe_size - 1, 1).write(&[cq::CQE_INVALID << 4]);
    }
    let mut hca = lock_hca();
    let hardware_cq =
        Cq::new(buffer.as_range(), doorbell_record.as_range(), cqe_size, context.uar.page_id);
    let cqn = hca.add_object(|hca| &mut hca.cqs, hardware_cq);
    let cq = Box::new(IbvCq {
        context,
        channel,
        cq_context,
        cqn,
        capacity: cqe_count - 1,
        padding: EventSyncPadding::default(),
        buffer,
        doorbell_record,
        cqe_size,
        consumer: Mutex::default(),
    });
    hca.cqs[cqn].verbs_handle = &raw const *cq as usize;
    if let Some(IbvCompChannel { events, .. }) = channel {
        let subscription = Subscription::new(EventType::Completion as u16, events, cqn.into());
        hca.cqs[cqn].subscriptions.push(subscription);
    }
    Some(cq)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: &'static IbvContext,
    min_capacity: u32,
    cq_context: usize,
    channel: Option<&'static IbvCompChannel>,
) -> Option<Box<IbvCq>> {
    create_cq(context, min_capacity, cq_context, channel, 64)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(cq: Box<IbvCq>) -> c_int {
    let event_count = lock(&cq.consumer).unacknowledged_event_count;
    require!(
        event_count == 0,
        "ibv_destroy_cq would block on {event_count} unacknowledged events: cqn={:#x}",
        cq.cqn
    );
    let mut hca = lock_hca();
    if hca.qps.objects.values().any(|qp| qp.uses_cq(cq.cqn)) {
        Box::leak(cq);
        return return_errno(libc::EBUSY);
    }
    hca.cqs.objects.remove(&cq.cqn);
    0
}

impl IbvCq {
    /// Moves the next CQE from the buffer to the backlog. Returns false if the CQ is empty.
    fn consume_cqe(&self, consumer: &mut CqConsumer) -> bool {
        let cqe_count = self.capacity + 1;
        let end = (consumer.consumer_counter % cqe_count + 1) as usize * self.cqe_size;
        let cqe64 = self.buffer.as_range().slice(end - 64, 64);
        // Acquire: pairs with the HCA's Release store of the CQE's last 8 bytes.
        let op_own = cqe64.as_atomic_u64(56).load(Ordering::Acquire).to_ne_bytes()[7];
        let expected_owner = (consumer.consumer_counter / cqe_count) & 1;
        if op_own >> 4 == cq::CQE_INVALID || u32::from(op_own & 1) != expected_owner {
            return false;
        }
        let completion = decode_cqe(&cqe64.read(), &consumer.work_queues);
        consumer.backlog.extend(completion);
        consumer.consumer_counter = consumer.consumer_counter.wrapping_add(1);
        let consumer_index = consumer.consumer_counter & 0xff_ffff;
        self.doorbell_record.as_range().store_counter(cq::CQ_SET_CI, consumer_index);
        true
    }

    /// Discards the completions of the QP `qpn`, which has been reset or destroyed.
    pub fn discard_completions(&self, qpn: u32) {
        let mut consumer = lock(&self.consumer);
        while !consumer.is_dv_owned && self.consume_cqe(&mut consumer) {}
        consumer.backlog.retain(|completion| completion.qp_num != qpn);
    }
}

/// Converts a CQE to a work completion and retires its WQE. Returns `None` if its QP is unknown.
fn decode_cqe(cqe64: &[u8], work_queues: &HashMap<u32, WorkQueues>) -> Option<IbvWc> {
    let cqe_opcode = cqe64[63] >> 4;
    let (qp_num, wqe_counter) = (read_be(&cqe64[57..60]) as u32, read_be(&cqe64[60..62]) as u16);
    let (sq, rq) = work_queues.get(&qp_num)?;
    let (wr_id, opcode) = match cqe_opcode {
        cq::CQE_REQ | cq::CQE_REQ_ERR => {
            // The values of `enum ibv_wc_opcode`.
            let opcode = match cqe64[56] {
                wqe::RDMA_WRITE | wqe::RDMA_WRITE_IMM => 1,
                wqe::RDMA_READ => 2,
                wqe::ATOMIC_CS => 3,
                wqe::ATOMIC_FA => 4,
                _ => 0, // IBV_WC_SEND
            };
            (lock(sq.as_ref()?).retire_wqes(wqe_counter), opcode)
        }
        _ => {
            // `IBV_WC_RECV` is 128, and `IBV_WC_RECV_RDMA_WITH_IMM` is 129.
            let opcode = 128 + u32::from(cqe_opcode == cq::CQE_RESP_WR_IMM);
            (lock(rq.as_ref()?).free_wqe(wqe_counter), opcode)
        }
    };
    // The values of `enum ibv_wc_status`.
    let status = match cqe64[55] {
        0 => 0,
        syndrome::LOCAL_LENGTH_ERR => 1,
        syndrome::LOCAL_PROT_ERR => 4,
        syndrome::WR_FLUSH_ERR => 5,
        syndrome::REMOTE_INVAL_REQ_ERR => 9,
        syndrome::REMOTE_ACCESS_ERR => 10,
        syndrome::REMOTE_OP_ERR => 11,
        syndrome::TRANSPORT_RETRY_EXC_ERR => 12,
        syndrome::RNR_RETRY_EXC_ERR => 13,
        _ => 21, // IBV_WC_GENERAL_ERR
    };
    // The mock sets only these three fields in an error completion.
    let completion = IbvWc { wr_id, status, qp_num, ..IbvWc::default() };
    if status != 0 {
        return Some(completion);
    }
    const WC_WITH_IMM: u32 = 2;
    let has_immediate = matches!(cqe_opcode, cq::CQE_RESP_WR_IMM | cq::CQE_RESP_SEND_IMM);
    Some(IbvWc {
        opcode,
        byte_len: read_be(&cqe64[44..48]) as u32,
        imm_data: (read_be(&cqe64[36..40]) as u32).to_be(),
        src_qp: read_be(&cqe64[25..28]) as u32,
        wc_flags: if has_immediate { WC_WITH_IMM } else { 0 },
        slid: read_be(&cqe64[22..24]) as u16,
        ..completion
    })
}

/// Implements `ibv_poll_cq`.
///
/// # Safety
/// `completions` is writable for `max_count` entries.
pub unsafe extern "C" fn poll_cq(cq: &IbvCq, max_count: c_int, completions: *mut IbvWc) -> c_int {
    let (mut consumer, max_count) = (lock(&cq.consumer), max_count.max(0) as usize);
    while consumer.backlog.len() < max_count && cq.consume_cqe(&mut consumer) {}
    let count = max_count.min(consumer.backlog.len());
    for (index, completion) in consumer.backlog.drain(..count).enumerate() {
        // SAFETY: `index < count <= max_count`, which is the length of the `completions` array.
        unsafe { completions.add(index).write(completion) };
    }
    count as c_int
}

/// Implements `ibv_req_notify_cq`: writes the arm request, and rings the CQ doorbell.
pub extern "C" fn req_notify_cq(cq: &IbvCq, solicited_only: c_int) -> c_int {
    let consumer = lock(&cq.consumer);
    let polled_counter =
        consumer.consumer_counter.wrapping_sub(consumer.backlog.len() as u32) & 0xff_ffff;
    let arm_request =
        (consumer.event_count & 3) << 28 | u32::from(solicited_only != 0) << 24 | polled_counter;
    cq.doorbell_record.as_range().store_counter(cq::CQ_ARM_DB, arm_request);
    let doorbell = u64::from(arm_request) << 32 | u64::from(cq.cqn);
    cq.context.uar.page.slice(CQ_DOORBELL_OFFSET, 8).write(&doorbell.to_be_bytes());
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(
    channel: &IbvCompChannel,
    cq_handle: &mut usize,
    cq_context: &mut usize,
) -> c_int {
    while let Some(cqn) = channel.events.read_cookie() {
        // The unread events of a destroyed CQ are discarded.
        let Some(handle) = lock_hca().cqs.objects.get(&(cqn as u32)).map(|cq| cq.verbs_handle)
        else {
            continue;
        };
        // SAFETY: `handle` is the address of a live CQ's `IbvCq`, and the program does not destroy
        // a CQ before it has acknowledged the CQ's events.
        let cq = unsafe { &*(handle as *const IbvCq) };
        let mut consumer = lock(&cq.consumer);
        consumer.event_count = consumer.event_count.wrapping_add(1);
        consumer.unacknowledged_event_count += 1;
        (*cq_handle, *cq_context) = (handle, cq.cq_context);
        return 0;
    }
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: &IbvCq, event_count: u32) {
    let mut consumer = lock(&cq.consumer);
    require!(
        event_count <= consumer.unacknowledged_event_count,
        "ibv_ack_cq_events has nevents={event_count}, but only {} events are unacknowledged",
        consumer.unacknowledged_event_count
    );
    consumer.unacknowledged_event_count -= event_count;
}
