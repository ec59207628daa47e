//! Creates the queues of one interface and changes their states, with DEVX or direct verbs.

use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;

use ucs::{Interest, Poller, Result};
use uct_ib::fabric::{LocalPort, Path};
use uct_ib::rc::QpConnection;
use uct_ib::sys::{IBV_QPS_ERR, IBV_QPS_RESET};
use uct_ib::verbs::{AddressHandle, AsyncEvent, AsyncEventQueue, ProtectionDomain, RetryPolicy};

use super::command::{Command, TO_ERROR_QP, TO_RESET_QP};
use super::event_channel::{CqChannel, DevxEventChannel};
use super::objects::{RawObject, Uar, make_layout_error};
use super::{AtomicSupport, Hca, Queue, QueueObject};
use crate::adaptive_routing::RoutingConfig;
use crate::ring::{CqRing, Doorbell};
use crate::settings::DevxObjects;
use crate::sys;

/// An RNR NAK shows that the peer is alive, so a requester retries indefinitely, every 0.96 ms.
pub(super) const MIN_RNR_TIMER: u8 = 13;
pub(super) const RNR_RETRY: u8 = 7;

/// The attributes that all queues of an interface share.
#[derive(Clone, Debug)]
pub struct QueueConfig {
    pub is_dc: bool,
    pub devx_objects: DevxObjects,
    pub port: LocalPort,
    pub routing: RoutingConfig,
    pub retry_policy: RetryPolicy,
    pub atomics: AtomicSupport,
    /// Whether an address vector without a GRH can be 16 bytes instead of 48.
    pub has_compact_av: bool,
}

/// The queues that every QP, DCI and DCT of an interface uses. The SRQ drops before the CQ.
pub struct SharedQueues {
    pub srq: Queue,
    pub cq: Queue,
}

/// Creates queues, and owns the UAR and the event channels that they use. The queues must be dropped first.
pub struct QueueFactory {
    pub config: QueueConfig,
    pub cq_channel: CqChannel,
    /// The events of the device, its ports, and the queues that are created with verbs.
    pub(super) async_events: AsyncEventQueue,
    /// The events of the RC QPs that are created with DEVX.
    pub(super) qp_channel: Option<DevxEventChannel>,
    pub(super) uar: Option<Uar>,
    pub(super) hca: Arc<Hca>,
    pub(super) pd: Arc<ProtectionDomain>,
    /// The firmware's number for `pd`.
    pub(super) pdn: u32,
}

impl QueueFactory {
    pub fn new(hca: &Arc<Hca>, pd: &Arc<ProtectionDomain>, config: QueueConfig) -> Result<Self> {
        let mut dv_pd = sys::mlx5dv_pd::default();
        // SAFETY: the PD is alive, and `dv_pd` is valid for writes.
        unsafe {
            hca.init_dv_object(sys::MLX5DV_OBJ_PD, |object| {
                (object.pd.in_, object.pd.out) = (pd.as_ptr(), &mut dv_pd)
            })
        }?;
        let has_devx_qps = config.devx_objects.requester;
        Ok(Self {
            cq_channel: CqChannel::new(hca, config.devx_objects.cq)?,
            async_events: AsyncEventQueue::new(&hca.context)?,
            qp_channel: (has_devx_qps && !config.is_dc)
                .then(|| DevxEventChannel::new(hca))
                .transpose()?,
            uar: has_devx_qps.then(|| Uar::new(hca)).transpose()?,
            hca: hca.clone(),
            pd: pd.clone(),
            pdn: dv_pd.pdn,
            config,
        })
    }

    /// Returns the doorbell that all DEVX QPs share. Call this only once.
    pub fn create_devx_doorbell(&self) -> Option<Doorbell> {
        let uar = self.uar.as_ref()?;
        let register = NonNull::new(uar.as_raw().reg_addr)?;
        // SAFETY: the UAR is private to this interface or non-cached, and lives as long as `self`.
        Some(unsafe { Doorbell::new_dedicated(register.cast(), uar.has_blueflame) })
    }

    /// Describes how doorbells are rung, with the reason.
    pub fn describe_doorbell(&self) -> &'static str {
        match &self.uar {
            Some(uar) if uar.has_blueflame => "BlueFlame (the HCA supports it)",
            Some(_) => "plain (the HCA or the host has no write combining)",
            None => "plain, under a lock (verbs QPs can share a doorbell register)",
        }
    }

    /// Adds the file descriptors of all event channels to `poller`.
    pub fn register_fds(&self, poller: &Poller) -> Result<()> {
        let channel_fds = self.qp_channel.iter().map(AsFd::as_fd).chain([self.cq_channel.as_fd()]);
        channel_fds
            .chain(self.async_events.fds())
            .try_for_each(|fd| poller.add(fd, 0, Interest::Read))
    }

    /// Returns the asynchronous events since the last call.
    pub fn take_async_events(&self) -> Vec<AsyncEvent> {
        let mut events = self.async_events.take_events();
        if let Some(channel) = &self.qp_channel {
            events.extend(channel.read_cookies().map(super::devx::decode_qp_event));
        }
        events
    }

    /// Creates a CQ. The returned ring may be used only while the queue lives.
    pub fn create_cq(&self, cqe_count: u32) -> Result<(Queue, CqRing)> {
        let (cq, uar_page) = match &self.cq_channel {
            CqChannel::Devx(channel) => self.create_devx_cq(cqe_count, channel)?,
            CqChannel::Verbs(channel) => self.create_verbs_cq(cqe_count, channel)?,
        };
        let uar_page =
            NonNull::new(uar_page).ok_or_else(|| make_layout_error("CQ", "the UAR is null"))?;
        // SAFETY: the CQ is new, and the caller keeps it alive as long as the ring.
        let ring = unsafe { CqRing::new(cq.layout, uar_page) };
        Ok((cq, ring))
    }

    /// Creates an SRQ with at least `wqe_count` WQEs.
    pub fn create_srq(&self, wqe_count: u32) -> Result<Queue> {
        if self.config.devx_objects.srq {
            self.create_devx_srq(wqe_count)
        } else {
            self.create_verbs_srq(wqe_count)
        }
    }

    /// Creates an RC QP or a DCI with at least `wqebb_count` WQEBBs. A verbs QP has its own doorbell.
    pub fn create_qp(
        &self,
        wqebb_count: u32,
        shared: &SharedQueues,
    ) -> Result<(Queue, Option<Doorbell>)> {
        if self.config.devx_objects.requester {
            return Ok((self.create_devx_qp(wqebb_count, shared)?, None));
        }
        self.create_verbs_qp(wqebb_count, shared).map(|(qp, doorbell)| (qp, Some(doorbell)))
    }

    /// Creates a DCT that is ready to receive, and returns it with its number.
    pub fn create_dct(&self, dc_key: u64, shared: &SharedQueues) -> Result<(QueueObject, u32)> {
        if self.config.devx_objects.responder {
            self.create_devx_dct(dc_key, shared)
        } else {
            self.create_verbs_dct(dc_key, shared)
        }
    }

    /// Moves `qp` from RESET to RTS. `connection` is `None` for a DCI.
    pub fn move_to_rts(&self, qp: &Queue, connection: Option<&QpConnection>) -> Result<()> {
        match qp.object.raw {
            RawObject::Qp(raw) => self.move_verbs_qp_to_rts(raw, connection),
            _ => self.move_devx_qp_to_rts(qp, connection),
        }
    }

    /// Moves `qp` to the error state, which flushes its outstanding WQEs.
    pub fn move_to_error(&self, qp: &Queue) -> Result<()> {
        match qp.object.raw {
            RawObject::Qp(raw) => {
                self.modify_verbs_qp(raw, Default::default(), &[(IBV_QPS_ERR, 0)])
            }
            _ => self.modify_devx_qp(qp, Command::new(TO_ERROR_QP)),
        }
    }

    /// Moves `qp` to RESET, which discards its outstanding WQEs.
    pub fn move_to_reset(&self, qp: &Queue) -> Result<()> {
        match qp.object.raw {
            RawObject::Qp(raw) => {
                self.modify_verbs_qp(raw, Default::default(), &[(IBV_QPS_RESET, 0)])
            }
            _ => self.modify_devx_qp(qp, Command::new(TO_RESET_QP)),
        }
    }

    /// Converts `path` to an `mlx5_wqe_av`. On Ethernet, the kernel resolves the next-hop MAC address.
    pub fn resolve_address_vector(&self, path: &Path) -> Result<[u8; 48]> {
        let ah = AddressHandle::new(&self.pd, path)?;
        let mut dv_ah = sys::mlx5dv_ah::default();
        // SAFETY: `ah` is alive until the end of this function, and owns the 48 bytes at `dv_ah.av`.
        unsafe {
            self.hca.init_dv_object(sys::MLX5DV_OBJ_AH, |object| {
                (object.ah.in_, object.ah.out) = (ah.as_ptr(), &mut dv_ah)
            })?;
            Ok(dv_ah.av.cast::<[u8; 48]>().read())
        }
    }
}
