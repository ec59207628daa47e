//! Creates and destroys verbs QPs: RC QPs, and through direct verbs also DCIs and DCTs.

use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use zerocopy::FromZeros;

use super::cq::IbvCq;
use super::device::{COOKIE_QPN_SHIFT, IbvContext, MAX_SGE};
use super::memory::IbvPd;
use super::modify_qp::IbvQpAttr;
use super::receive::{IbvSrq, RqProducer};
use super::send::SqProducer;
use super::{EventSyncPadding, lock};
use crate::fail_with;
use crate::hca::addressing::HcaId;
use crate::hca::events::{EventType, Subscription};
use crate::hca::lock_hca;
use crate::hca::qp::{Qp, QpType, SendQueue};

pub const IBV_QPT_RC: u32 = 2;

/// The hardware events of a QP, each with the `ibv_event_type` that reports it.
const ASYNC_EVENT_TYPES: [(EventType, u64); 3] = [
    (EventType::InvalidRequestError, 2),
    (EventType::AccessError, 3),
    (EventType::LastWqeReached, 16),
];

/// `struct ibv_qp_cap`.
#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct IbvQpCap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

/// `struct ibv_qp_init_attr` without its tail padding, where `ibv_qp_init_attr_ex` has `comp_mask`.
#[repr(C, packed(4))]
pub struct IbvQpInitAttr {
    qp_context: usize,
    send_cq: &'static IbvCq,
    recv_cq: &'static IbvCq,
    srq: Option<&'static IbvSrq>,
    cap: IbvQpCap,
    pub qp_type: u32,
    sq_sig_all: c_int,
}

/// The attributes that only `mlx5dv_create_qp` can set.
#[derive(Default)]
pub struct DirectQpOptions {
    pub dc_key: u64,
    /// Enables or disables scatter-to-CQE. `None` selects libmlx5's default.
    pub scatter_to_cqe: Option<bool>,
    /// Whether the QP allows out-of-order data placement for all operations.
    pub ooo_dp: bool,
}

/// `struct ibv_qp`, followed by the mock's state.
#[repr(C)]
pub struct IbvQp {
    pub context: &'static IbvContext,
    qp_context: usize,
    pd: &'static IbvPd,
    pub send_cq: &'static IbvCq,
    pub recv_cq: &'static IbvCq,
    srq: Option<&'static IbvSrq>,
    handle: u32,
    /// Equal to `qpn`, except that a DCT reports 0 until it has reached RTR.
    pub qp_num: AtomicU32,
    pub state: AtomicU32,
    qp_type: u32,
    padding: EventSyncPadding,
    pub qpn: u32,
    pub ooo_dp: bool,
    /// The capacities and the attributes of the transition to RTR, which `ibv_query_qp` returns.
    pub saved_attr: Mutex<IbvQpAttr>,
    /// `None` for a DCT.
    pub sq: Option<Arc<Mutex<SqProducer>>>,
    /// The QP's own receive queue, which only an RC QP without an SRQ has.
    pub rq: Option<Arc<Mutex<RqProducer>>>,
}

impl IbvQp {
    /// Returns the HCA and the QP number for a DEVX command, or `None` if the context has no DEVX.
    pub fn get_devx_target(&self) -> Option<(HcaId, u32)> {
        self.context.has_devx.then_some((self.context.hca_id, self.qpn))
    }
}

/// Creates a QP in the reset state, and writes its actual capacities to `attr.cap`.
pub fn create_qp(
    pd: &'static IbvPd,
    attr: &mut IbvQpInitAttr,
    qp_type: QpType,
    options: DirectQpOptions,
) -> Option<Box<IbvQp>> {
    let IbvQpInitAttr { qp_context, send_cq, recv_cq, srq, mut cap, .. } = *attr;
    let (context, sq_sig_all) = (pd.context, attr.sq_sig_all != 0);
    // The outer `None` means invalid attributes. A DCT has no send queue, and requires an SRQ.
    let sq = match qp_type {
        _ if cap.max_send_sge > MAX_SGE => None,
        QpType::Rc => SqProducer::new(&mut cap, 16, sq_sig_all).map(Some),
        QpType::Dci => SqProducer::new(&mut cap, 64, sq_sig_all).map(Some),
        QpType::Dct => srq.map(|_| None),
    };
    let sq = sq.or_else(|| fail_with(libc::EINVAL, None))?;
    let rq = match (qp_type, srq) {
        (QpType::Rc, None) => Some(RqProducer::new(pd, cap.max_recv_wr, cap.max_recv_sge, false)?),
        _ => None,
    };
    attr.cap = cap;

    let mut qp = Qp::new(qp_type, context.hca_id, pd.pdn, recv_cq.cqn);
    // As in libmlx5, the requester scatters to the CQE only on request, or with `sq_sig_all`.
    let scatters_responses = options.scatter_to_cqe.unwrap_or(sq_sig_all);
    let scatters_receives =
        options.scatter_to_cqe != Some(false) && (qp_type == QpType::Rc || recv_cq.cqe_size == 128);
    qp.max_receive_scatter_len = if scatters_receives { recv_cq.cqe_size / 2 } else { 0 };
    qp.dc_key = options.dc_key;
    qp.rqn = rq.as_ref().map(|rq| rq.rqn).or(srq.map(|srq| srq.srqn));
    qp.sq = sq.as_ref().map(|sq| SendQueue {
        buffer: sq.buffer.as_range(),
        doorbell_record: sq.doorbell_record.as_range(),
        uar_page: context.uar.page_id,
        cqn: send_cq.cqn,
        max_scatter_len: if scatters_responses { send_cq.cqe_size / 2 } else { 0 },
    });
    let qpn = lock_hca().add_object(|hca| &mut hca.qps, qp);
    let verbs_qp = Box::new(IbvQp {
        context,
        qp_context,
        pd,
        send_cq,
        recv_cq,
        srq,
        handle: 0,
        qp_num: AtomicU32::new(if qp_type == QpType::Dct { 0 } else { qpn }),
        state: AtomicU32::new(0),
        qp_type: attr.qp_type,
        padding: EventSyncPadding::default(),
        qpn,
        ooo_dp: options.ooo_dp,
        saved_attr: Mutex::new(IbvQpAttr::with_cap(cap)),
        sq: sq.map(|sq| Arc::new(Mutex::new(sq))),
        rq: rq.map(|rq| Arc::new(Mutex::new(rq))),
    });
    let rq_or_srq = verbs_qp.rq.clone().or(srq.map(|srq| srq.rq.clone()));
    for cq in [send_cq, recv_cq] {
        lock(&cq.consumer).work_queues.insert(qpn, (verbs_qp.sq.clone(), rq_or_srq.clone()));
    }
    let qp = &mut lock_hca().qps[qpn];
    qp.verbs_handle = &raw const *verbs_qp as usize;
    for (event_type, verbs_event_type) in ASYNC_EVENT_TYPES {
        let cookie = u64::from(qpn) << COOKIE_QPN_SHIFT | verbs_event_type;
        qp.subscriptions.push(Subscription::new(event_type as u16, &context.async_events, cookie));
    }
    Some(verbs_qp)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: &'static IbvPd, attr: &mut IbvQpInitAttr) -> Option<Box<IbvQp>> {
    if attr.qp_type != IBV_QPT_RC {
        return fail_with(libc::EOPNOTSUPP, None);
    }
    create_qp(pd, attr, QpType::Rc, DirectQpOptions::default())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(qp: Box<IbvQp>) -> c_int {
    lock_hca().qps.objects.remove(&qp.qpn);
    for cq in [qp.send_cq, qp.recv_cq] {
        cq.discard_completions(qp.qpn);
        lock(&cq.consumer).work_queues.remove(&qp.qpn);
    }
    if let Some(rqn) = qp.rq.as_ref().map(|rq| lock(rq).rqn) {
        lock_hca().rqs.objects.remove(&rqn);
    }
    0
}
