//! The driver side of receive queues: creates SRQs, and posts WQEs to an SRQ or to a QP's own RQ.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use super::device::{IbvContext, MAX_SGE};
use super::memory::IbvPd;
use super::qp::IbvQp;
use super::send::IbvSge;
use super::{EventSyncPadding, lock};
use crate::devx::queries::LOG_MAX_WQ_SIZE;
use crate::hca::lock_hca;
use crate::hca::memory::{DmaBuffer, DmaRange};
use crate::hca::rq::{INVALID_LKEY, RCV_DBR, ReceiveQueue};
use crate::{fail_with, return_errno};

/// The driver side of a receive queue. Its free WQEs form a linked list, whose tail is never posted.
pub struct RqProducer {
    pub rqn: u32,
    pub buffer: DmaBuffer,
    pub doorbell_record: DmaBuffer,
    /// The size of one WQE in bytes: a 16-byte next segment, and the data segments.
    pub stride: usize,
    /// The `wr_id` of each WQE, by WQE index.
    pub wr_ids: Vec<u64>,
    /// A copy of each WQE's `next_wqe_index`.
    next_indices: Vec<u16>,
    free_head: u16,
    free_tail: u16,
    posted_counter: u16,
}

impl RqProducer {
    /// Creates the queue in the HCA. Returns `None`, with `errno` set, if a limit is exceeded.
    pub fn new(pd: &IbvPd, max_wr: u32, max_sge: u32, is_shared: bool) -> Option<Self> {
        if max_wr >= 1 << LOG_MAX_WQ_SIZE || max_sge > MAX_SGE {
            return fail_with(libc::EINVAL, None);
        }
        let wqe_count = (max_wr as usize + 1).next_power_of_two().max(2);
        let stride = (16 + 16 * max_sge.max(1) as usize).next_power_of_two();
        let (buffer, doorbell_record) = (DmaBuffer::new(wqe_count * stride), DmaBuffer::new(8));
        let mut rq =
            ReceiveQueue::new(pd.pdn, buffer.as_range(), doorbell_record.as_range(), stride, true);
        rq.is_shared = is_shared;
        let rqn = lock_hca().add_object(|hca| &mut hca.rqs, rq);
        let mut producer = Self {
            rqn,
            buffer,
            doorbell_record,
            stride,
            wr_ids: vec![0; wqe_count],
            next_indices: vec![0; wqe_count],
            free_head: 0,
            free_tail: 0,
            posted_counter: 0,
        };
        producer.reset();
        Some(producer)
    }

    /// Links all WQEs into the free list, in index order.
    pub fn reset(&mut self) {
        (self.free_head, self.free_tail, self.posted_counter) = (0, 0, 0);
        for wqe_index in 1..self.wr_ids.len() {
            self.free_wqe(wqe_index as u16);
        }
    }

    fn get_wqe(&self, wqe_index: u16) -> DmaRange {
        self.buffer.as_range().slice(usize::from(wqe_index) * self.stride, self.stride)
    }

    /// Appends a WQE to the free list, and returns the `wr_id` that it was posted with.
    pub fn free_wqe(&mut self, wqe_index: u16) -> u64 {
        self.get_wqe(self.free_tail).slice(2, 2).write(&wqe_index.to_be_bytes());
        self.next_indices[usize::from(self.free_tail)] = wqe_index;
        self.free_tail = wqe_index;
        self.wr_ids[usize::from(wqe_index)]
    }

    fn post_wr(&mut self, wr: &IbvRecvWr) -> Result<(), c_int> {
        // SAFETY: the verbs API requires `sg_list` to point to `num_sge` entries.
        let sges = unsafe { IbvSge::slice_from_raw(wr.sg_list, wr.num_sge) };
        if 16 + 16 * sges.len() > self.stride {
            return Err(libc::EINVAL);
        }
        if self.free_head == self.free_tail {
            return Err(libc::ENOMEM);
        }
        let terminator = IbvSge { address: 0, len: 0, lkey: INVALID_LKEY };
        let segments: Vec<u8> =
            sges.iter().chain([&terminator]).flat_map(IbvSge::to_data_segment).collect();
        // A scatter list that fills the WQE has no terminator.
        let len = segments.len().min(self.stride - 16);
        self.get_wqe(self.free_head).slice(16, len).write(&segments[..len]);
        self.wr_ids[usize::from(self.free_head)] = wr.wr_id;
        self.free_head = self.next_indices[usize::from(self.free_head)];
        self.posted_counter = self.posted_counter.wrapping_add(1);
        self.doorbell_record.as_range().store_counter(RCV_DBR, self.posted_counter.into());
        Ok(())
    }

    /// Posts a linked list of work requests until one fails. Returns 0 or an `errno`.
    fn post_wr_list(&mut self, first_wr: &IbvRecvWr, bad_wr: &mut *const IbvRecvWr) -> c_int {
        for wr in std::iter::successors(Some(first_wr), |wr| wr.next) {
            if let Err(errno) = self.post_wr(wr) {
                *bad_wr = wr;
                return errno;
            }
        }
        0
    }
}

/// `struct ibv_recv_wr`.
#[repr(C)]
pub struct IbvRecvWr {
    wr_id: u64,
    next: Option<&'static IbvRecvWr>,
    sg_list: *const IbvSge,
    num_sge: c_int,
}

/// `struct ibv_srq`, followed by the mock's state.
#[repr(C)]
pub struct IbvSrq {
    context: &'static IbvContext,
    srq_context: usize,
    pd: &'static IbvPd,
    /// The C field `handle`.
    pub srqn: u32,
    padding: EventSyncPadding,
    pub rq: Arc<Mutex<RqProducer>>,
}

/// The leading fields of `struct ibv_srq_init_attr`.
#[repr(C)]
struct IbvSrqInitAttr {
    srq_context: usize,
    max_wr: u32,
    max_sge: u32,
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: &'static IbvPd, attr: &mut IbvSrqInitAttr) -> Option<Box<IbvSrq>> {
    let rq = RqProducer::new(pd, attr.max_wr, attr.max_sge, true)?;
    attr.max_wr = rq.wr_ids.len() as u32 - 1;
    Some(Box::new(IbvSrq {
        context: pd.context,
        srq_context: attr.srq_context,
        pd,
        srqn: rq.rqn,
        padding: EventSyncPadding::default(),
        rq: Arc::new(Mutex::new(rq)),
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_srq(srq: Box<IbvSrq>) -> c_int {
    let mut hca = lock_hca();
    if hca.qps.objects.values().any(|qp| qp.rqn == Some(srq.srqn)) {
        Box::leak(srq);
        return return_errno(libc::EBUSY);
    }
    hca.rqs.objects.remove(&srq.srqn);
    0
}

/// Implements `ibv_post_srq_recv`.
pub extern "C" fn post_srq_recv(
    srq: &IbvSrq,
    first_wr: &IbvRecvWr,
    bad_wr: &mut *const IbvRecvWr,
) -> c_int {
    lock(&srq.rq).post_wr_list(first_wr, bad_wr)
}

/// Implements `ibv_post_recv`, which fails on a QP that has no receive queue of its own.
pub extern "C" fn post_recv(
    qp: &IbvQp,
    first_wr: &IbvRecvWr,
    bad_wr: &mut *const IbvRecvWr,
) -> c_int {
    *bad_wr = first_wr;
    qp.rq.as_ref().map_or(libc::EINVAL, |rq| lock(rq).post_wr_list(first_wr, bad_wr))
}
