//! RC queue pairs (`ibv_qp`) and address handles (`ibv_ah`).

use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucs::{Error, Result};

use super::{
    AsyncEventQueue, CompletionQueue, ProtectionDomain, SharedReceiveQueue, check_pointer,
    check_status,
};
use crate::fabric::Path;
use crate::sys;

/// A queue pair number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Qpn(pub u32);

/// The capacity of a send queue, named as in `ibv_qp_cap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpCapacity {
    /// The maximum number of outstanding work requests.
    pub max_send_wr: u32,
    /// The maximum number of scatter/gather entries in a work request.
    pub max_send_sge: u32,
    /// The maximum number of inline bytes in a work request.
    pub max_inline_data: u32,
}

/// The values that a peer needs in order to connect to a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpAddress {
    /// The QP number.
    pub qpn: Qpn,
    /// The initial 24-bit packet sequence number. It is random, so that stale packets of an earlier
    /// connection between the same QP numbers are dropped.
    pub psn: u32,
}

/// The retransmission parameters of a QP, which determine when an unresponsive peer has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryPolicy {
    /// The time to wait for an ACK before retransmitting.
    pub ack_timeout: Duration,
    /// The number of retransmissions, at most 7.
    pub retry_count: u8,
}

impl RetryPolicy {
    /// Returns the QP's `timeout` attribute: the smallest n with 4.096 µs × 2^n ≥ `ack_timeout`.
    pub fn encode_timeout(&self) -> u8 {
        // 0 would disable the timeout.
        (1..31).find(|n| 4096u128 << n >= self.ack_timeout.as_nanos()).unwrap_or(31)
    }
}

/// An RC queue pair that receives through an SRQ.
pub struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    post_send: unsafe extern "C" fn(
        *mut sys::ibv_qp,
        *mut sys::ibv_send_wr,
        *mut *mut sys::ibv_send_wr,
    ) -> c_int,
    qpn: Qpn,
    pd: Arc<ProtectionDomain>,
    _cq: Arc<CompletionQueue>,
    _srq: Arc<SharedReceiveQueue>,
}

// SAFETY: libibverbs calls on a QP are thread-safe.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Creates a QP in the RESET state. Its work requests are unsignaled by default.
    pub fn new(
        pd: &Arc<ProtectionDomain>,
        cq: &Arc<CompletionQueue>,
        srq: &Arc<SharedReceiveQueue>,
        capacity: QpCapacity,
        async_events: &AsyncEventQueue,
    ) -> Result<Self> {
        let context = pd.context();
        let post_send = context.require_op("post_send", context.ops().post_send)?;
        let QpCapacity { max_send_wr, max_send_sge, max_inline_data } = capacity;
        let mut init_attr = sys::ibv_qp_init_attr {
            qp_context: async_events.user_context(),
            send_cq: cq.as_ptr(),
            recv_cq: cq.as_ptr(),
            srq: srq.as_ptr(),
            cap: sys::ibv_qp_cap {
                max_send_wr,
                max_send_sge,
                max_inline_data,
                ..Default::default()
            },
            qp_type: sys::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the PD, CQ and SRQ are alive, and the result holds references to them.
        let raw = unsafe { context.functions().ibv_create_qp(pd.as_ptr(), &mut init_attr) };
        let raw = check_pointer(raw).map_err(|error| {
            let wqe_size = (64 + max_inline_data as usize).next_power_of_two();
            let operation = format!("ibv_create_qp(max_send_wr={max_send_wr})");
            context.make_queue_error(&operation, max_send_wr as usize * wqe_size, error)
        })?;
        // SAFETY: `raw` is the QP that was just created.
        let qpn = Qpn(unsafe { raw.as_ref().qp_num });
        Ok(Self { raw, post_send, qpn, pd: pd.clone(), _cq: cq.clone(), _srq: srq.clone() })
    }

    /// Returns the QP number.
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// Moves the QP from RESET through INIT and RTR to RTS. With `allow_atomics`, the QP also
    /// executes the peer's atomics.
    pub fn connect(
        &self,
        path: &Path,
        local: QpAddress,
        remote: QpAddress,
        retry_policy: RetryPolicy,
        allow_atomics: bool,
    ) -> Result<()> {
        let atomic_flag = if allow_atomics { sys::IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        // Soft-RoCE treats retry_cnt=7 as infinite, and would never report a dead peer.
        let max_retry_count = if self.pd.context().device().is_software() { 6 } else { 7 };
        let attr = sys::ibv_qp_attr {
            port_num: path.port_num,
            pkey_index: path.pkey_index,
            qp_access_flags: sys::IBV_ACCESS_REMOTE_READ
                | sys::IBV_ACCESS_REMOTE_WRITE
                | atomic_flag,
            ah_attr: make_ah_attr(path),
            path_mtu: path.mtu as u32,
            dest_qp_num: remote.qpn.0 & 0xff_ffff,
            rq_psn: remote.psn & 0xff_ffff,
            sq_psn: local.psn & 0xff_ffff,
            max_dest_rd_atomic: path.max_dest_rd_atomic,
            max_rd_atomic: path.max_rd_atomic,
            timeout: retry_policy.encode_timeout(),
            retry_cnt: retry_policy.retry_count.min(max_retry_count),
            // An RNR NAK shows that the peer is alive, so retry indefinitely, every 0.64 ms.
            min_rnr_timer: 12,
            rnr_retry: 7,
            ..Default::default()
        };
        let transitions = [
            (
                sys::IBV_QPS_INIT,
                sys::IBV_QP_PORT | sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_ACCESS_FLAGS,
            ),
            (
                sys::IBV_QPS_RTR,
                sys::IBV_QP_AV
                    | sys::IBV_QP_PATH_MTU
                    | sys::IBV_QP_DEST_QPN
                    | sys::IBV_QP_RQ_PSN
                    | sys::IBV_QP_MAX_DEST_RD_ATOMIC
                    | sys::IBV_QP_MIN_RNR_TIMER,
            ),
            (
                sys::IBV_QPS_RTS,
                sys::IBV_QP_SQ_PSN
                    | sys::IBV_QP_MAX_QP_RD_ATOMIC
                    | sys::IBV_QP_TIMEOUT
                    | sys::IBV_QP_RETRY_CNT
                    | sys::IBV_QP_RNR_RETRY,
            ),
        ];
        transitions.into_iter().try_for_each(|(qp_state, attr_mask)| {
            self.modify_qp(sys::ibv_qp_attr { qp_state, ..attr }, attr_mask)
                .map_err(|error| make_path_error(&self.pd, "ibv_modify_qp", path, error))
        })
    }

    /// Moves the QP to the error state, in which the QP stops responding and its work requests are flushed.
    pub fn move_to_error(&self) -> io::Result<()> {
        self.modify_qp(sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() }, 0)
    }

    /// Posts a linked list of work requests. After an error, a prefix of the list may be posted.
    ///
    /// # Safety
    /// `first_wr` is a well-formed list, and each buffer stays valid until its work request completes.
    #[inline]
    pub unsafe fn post_send(&self, first_wr: *mut sys::ibv_send_wr) -> io::Result<()> {
        let mut bad_wr = ptr::null_mut();
        // SAFETY: the QP is alive, and the caller guarantees the list and its buffers.
        check_status(unsafe { (self.post_send)(self.raw.as_ptr(), first_wr, &mut bad_wr) })
    }

    fn modify_qp(&self, mut attr: sys::ibv_qp_attr, attr_mask: u32) -> io::Result<()> {
        let context = self.pd.context();
        if context.is_inherited() {
            return Err(io::Error::other("the QP belongs to the parent process"));
        }
        let attr_mask = (attr_mask | sys::IBV_QP_STATE) as c_int;
        // SAFETY: the QP is alive.
        check_status(unsafe {
            context.functions().ibv_modify_qp(self.raw.as_ptr(), &mut attr, attr_mask)
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: `self` owns the QP, and its async events are acknowledged as soon as they are read.
        self.pd
            .context()
            .destroy_object("a QP", |verbs| unsafe { verbs.ibv_destroy_qp(self.raw.as_ptr()) });
    }
}

/// An address handle: a path that the kernel has resolved, including the next-hop MAC on Ethernet.
pub struct AddressHandle {
    pd: Arc<ProtectionDomain>,
    raw: NonNull<sys::ibv_ah>,
}

// SAFETY: an address handle is immutable, and any thread may destroy it.
unsafe impl Send for AddressHandle {}

impl AddressHandle {
    /// Creates an address handle for `path`.
    pub fn new(pd: &Arc<ProtectionDomain>, path: &Path) -> Result<Self> {
        let verbs = pd.context().functions();
        // SAFETY: the PD is alive, and the result holds a reference to it.
        let raw =
            check_pointer(unsafe { verbs.ibv_create_ah(pd.as_ptr(), &mut make_ah_attr(path)) })
                .map_err(|error| make_path_error(pd, "ibv_create_ah", path, error))?;
        Ok(Self { pd: pd.clone(), raw })
    }

    /// Returns the libibverbs object, which is valid while `self` lives.
    pub fn as_ptr(&self) -> *mut sys::ibv_ah {
        self.raw.as_ptr()
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: `self` owns the address handle.
        self.pd.context().destroy_object("an address handle", |verbs| unsafe {
            verbs.ibv_destroy_ah(self.as_ptr())
        });
    }
}

/// Converts `path` to a verbs address vector.
pub fn make_ah_attr(path: &Path) -> sys::ibv_ah_attr {
    let grh = path.grh.map(|grh| sys::ibv_global_route {
        dgid: sys::ibv_gid { raw: grh.dgid.bytes },
        // With no flow label, the kernel and the driver derive the UDP source port from the QPNs.
        flow_label: 0,
        sgid_index: grh.sgid.index,
        hop_limit: grh.hop_limit,
        traffic_class: grh.traffic_class,
    });
    sys::ibv_ah_attr {
        is_global: grh.is_some().into(),
        grh: grh.unwrap_or_default(),
        dlid: path.dlid,
        sl: path.service_level,
        port_num: path.port_num,
        ..Default::default()
    }
}

fn make_path_error(pd: &ProtectionDomain, verb: &str, path: &Path, cause: io::Error) -> Error {
    let device_name = pd.context().device().name();
    Error::failed(format!("{device_name} port {}: {verb} ({path})", path.port_num), cause).with_hint(
        "check that the two addresses can ping each other, or set UCT_IB_GID_INDEX to ones that can",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ack_timeout_rounds_up_and_is_never_infinite() {
        let encode = |ack_timeout| RetryPolicy { ack_timeout, retry_count: 7 }.encode_timeout();
        assert_eq!(encode(Duration::ZERO), 1);
        assert_eq!(encode(Duration::from_millis(67)), 14);
        assert_eq!(encode(Duration::from_secs(1)), 18);
        assert_eq!(encode(Duration::MAX), 31);
    }
}
