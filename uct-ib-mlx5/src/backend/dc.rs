//! The backend of `dc_mlx5`. One DC target (DCT) receives from all peers, and the endpoints share a
//! small pool of DC initiators (DCIs).

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;

use ucs::{Poller, Result};
use uct_core::OpError;
use uct_core::provider::{ArmStatus, Segment};
use uct_ib::rc::{
    Backend, DISCONNECT_IMM_DATA, DctAddress, INVALID_IMM_DATA, Opcode, Payload, QpConnection,
    WorkCompletion, WorkRequest,
};
use uct_ib::verbs::{AsyncEvent, Qpn};

use super::QueueSet;
use super::address_table::{AddressTable, DcAddress};
use super::dci_pool::DciState;
use super::disconnect_queue::DisconnectQueue;
use super::queue_set::CompletedWqe;
use super::send_queue::compute_max_inline;
use crate::ring::{decode_status, wqe};

pub struct DcBackend {
    queues: QueueSet<DciState>,
    dct: DctAddress,
    /// DCIs are created along with endpoints, up to this number.
    max_dcis: usize,
    /// Whether the last attempt to create a DCI failed.
    dci_creation_failed: bool,
    endpoint_count: usize,
    /// The connection ids of the endpoints that are waiting for a DCI, oldest first.
    wait_queue: VecDeque<u64>,
    /// The index at which the last search for a free DCI ended.
    dci_cursor: usize,
    addresses: AddressTable,
    disconnects: DisconnectQueue,
    port_is_down: bool,
}

/// The virtual QP of one endpoint.
pub struct DcQp {
    connection_id: u64,
    address: DcAddress,
    /// The DCI that the endpoint was last assigned, which another endpoint may have taken since.
    dci_index: u16,
    /// Whether the endpoint is in the wait queue.
    is_waiting: bool,
}

impl DcBackend {
    pub fn new(
        mut queues: QueueSet<DciState>,
        dc_key: u64,
        identity: u64,
        max_dcis: usize,
    ) -> Result<Self> {
        // Without a DCI, the interface could not respond to a connect request.
        queues.create_dci()?;
        let dct = DctAddress { dctn: Qpn(queues.create_dct(dc_key)?), dc_key, identity };
        Ok(Self {
            queues,
            dct,
            max_dcis,
            dci_creation_failed: false,
            endpoint_count: 0,
            wait_queue: VecDeque::new(),
            dci_cursor: 0,
            addresses: AddressTable::default(),
            disconnects: DisconnectQueue::default(),
            port_is_down: false,
        })
    }

    #[inline]
    fn owns_dci(&self, qp: &DcQp) -> bool {
        let dci = self.queues.send_queues.get(qp.dci_index.into());
        dci.is_some_and(|dci| dci.state.owner == Some(qp.connection_id))
    }

    /// Assigns a DCI to `qp` if one is free and nothing waits. Otherwise adds `qp` to the wait queue.
    #[inline(never)]
    fn acquire_dci_or_wait(&mut self, qp: &mut DcQp) -> bool {
        if self.wait_queue.is_empty() && self.queues.find_free_dci(&mut self.dci_cursor).is_some() {
            self.assign_send_queue(qp);
            return true;
        }
        if !std::mem::replace(&mut qp.is_waiting, true) {
            self.wait_queue.push_back(qp.connection_id);
        }
        false
    }

    /// Whether a disconnect may occupy another DCI. A disconnect to a dead peer holds its DCI until
    /// its retries are exhausted, so disconnects get at most a quarter of the DCIs. One that is sent
    /// while the port is down would be lost.
    #[cold]
    fn can_send_disconnect(&self) -> bool {
        let max_in_flight = (self.queues.send_queues.len() / 4).max(1);
        !self.port_is_down && self.queues.disconnects_in_flight().count() < max_in_flight
    }

    fn has_disconnect_in_flight(&self) -> bool {
        self.queues.disconnects_in_flight().next().is_some()
    }

    #[inline]
    fn has_ready_disconnect(&self) -> bool {
        self.disconnects.has_unsent()
            && self.can_send_disconnect()
            && self.disconnects.has_ready(self.has_disconnect_in_flight())
    }

    /// Posts a short request whose extended address vector does not fit one WQEBB.
    ///
    /// # Safety
    /// The conditions of [`Backend::post_short`] hold.
    #[inline(never)]
    unsafe fn post_with_extended_av(
        &mut self,
        qp: &DcQp,
        opcode: Opcode,
        parts: [&[u8]; 2],
        ring_now: bool,
    ) {
        let payload = Payload::Inline(parts[0], parts[1]);
        // SAFETY: the conditions of `post_short` include those of `post_send`.
        unsafe { self.post_send(qp, WorkRequest { opcode, payload, wr_id: None, fenced: false }) };
        if ring_now {
            self.queues.ring_doorbell(qp.dci_index.into(), true);
        }
    }

    /// Sends the next queued disconnect message on the free DCI at `dci_index`.
    fn send_queued_disconnect(&mut self, dci_index: usize) {
        let Some((connection_id, address)) = self.disconnects.pop() else { return };
        let request = WorkRequest {
            opcode: Opcode::SendWithImm { imm_data: DISCONNECT_IMM_DATA },
            payload: Payload::Inline(&[], &[]),
            wr_id: None,
            fenced: false,
        };
        let dci = &mut self.queues.send_queues[dci_index];
        dci.assign_owner(None);
        dci.state.disconnecting_id = Some(connection_id);
        let destination = self.addresses.get_destination(address, connection_id);
        // SAFETY: the DCI is idle, and the request refers to no memory.
        unsafe { dci.post_request(request, wqe::FenceMode::None, Some(destination)) };
        self.queues.ring_doorbell(dci_index, true);
    }
}

// SAFETY: all outstanding requests of an endpoint are on one DCI, which completes them in order.
// Dropping `QueueSet` destroys every queue.
unsafe impl Backend for DcBackend {
    type Qp = DcQp;
    const CONNECTIONLESS: bool = true;
    /// A fenced WQE uses strong ordering wherever writes can be reordered.
    const FENCE_ORDERS_WRITES: bool = true;
    /// Each send starts with the receiver's connection id.
    const SEND_HEADER_LEN: usize = size_of::<u64>();
    /// The inline data that fits one WQEBB, after the control, compact AV and remote address segments.
    const MAX_SHORT: usize = wqe::WQEBB_SIZE - 3 * wqe::SEGMENT_SIZE - wqe::INLINE_HEADER_SIZE;

    fn max_inline(&self) -> usize {
        // An RDMA write has up to three AV segments, and one remote address segment.
        compute_max_inline(4)
    }

    fn create_qp(&mut self, connection_id: u64) -> Result<DcQp> {
        // A disconnect to a dead peer may occupy one DCI.
        let has_disconnects = self.disconnects.has_unsent() || self.has_pending_disconnects();
        let target_count = self.endpoint_count + 1 + usize::from(has_disconnects);
        if self.queues.send_queues.len() < self.max_dcis.min(target_count) {
            let result = self.queues.create_dci();
            let failed_before = std::mem::replace(&mut self.dci_creation_failed, result.is_err());
            match (result, self.queues.send_queues.len()) {
                (Err(error), 0) => return Err(error),
                (Err(error), dci_count) if !failed_before => tracing::warn!(
                    "dc_mlx5 on {}: continuing with {dci_count} of {} DC initiators, which limits \
                     how many peers can have operations in flight: {error}",
                    self.queues.factory.config.port,
                    self.max_dcis
                ),
                _ => {}
            }
        }
        self.endpoint_count += 1;
        Ok(DcQp { connection_id, address: DcAddress::default(), dci_index: 0, is_waiting: false })
    }

    fn get_qp_id(qp: &DcQp) -> u64 {
        qp.connection_id
    }

    fn connect_qp(&mut self, qp: &mut DcQp, connection: &QpConnection) -> Result<()> {
        let (factory, path) = (&self.queues.factory, &connection.path);
        let is_extended = path.grh.is_some() || !factory.config.has_compact_av;
        let av = factory.resolve_address_vector(path)?;
        let (base, extension) = wqe::make_dc_address_vector(av, connection, is_extended);
        qp.address = self.addresses.intern_address(base, extension);
        Ok(())
    }

    fn stop_qp(&mut self, qp: &mut DcQp, disconnect_done: bool) {
        let mut peer_is_unresponsive = false;
        if self.owns_dci(qp) {
            let dci_index = qp.dci_index.into();
            peer_is_unresponsive = self.queues.send_queues[dci_index].state.peer_is_unresponsive;
            self.queues.release_dci(dci_index);
        }
        if !disconnect_done {
            self.disconnects.push(qp.connection_id, qp.address, peer_is_unresponsive);
        }
    }

    fn is_qp_idle(&self, qp: &DcQp) -> bool {
        !self.owns_dci(qp) || self.queues.send_queues[qp.dci_index.into()].is_available()
    }

    fn destroy_qp(&mut self, _: DcQp) {
        self.endpoint_count -= 1;
    }

    #[inline(always)]
    unsafe fn post_send(&mut self, qp: &DcQp, request: WorkRequest<'_>) {
        let fence_mode = self.queues.fence_mode;
        let destination = self.addresses.get_destination(qp.address, qp.connection_id);
        // SAFETY: `qp` has acquired the DCI at `dci_index`, and the caller guarantees the request.
        unsafe {
            let dci = self.queues.send_queues.get_unchecked_mut(qp.dci_index.into());
            dci.post_request(request, fence_mode, Some(destination));
        }
    }

    #[inline(always)]
    unsafe fn post_short(
        &mut self,
        qp: &DcQp,
        opcode: Opcode,
        parts: [&[u8]; 2],
        ring_now: bool,
    ) -> io::Result<()> {
        // SAFETY: `acquire_send_queue` has selected the endpoint's DCI, and `MAX_SHORT` bytes with a
        // compact AV fit one WQEBB.
        unsafe {
            match qp.address.as_compact() {
                Some(av) => {
                    let destination = Some((av, qp.connection_id ^ 1));
                    self.queues.post_short(opcode, parts, destination, ring_now);
                }
                None => self.post_with_extended_av(qp, opcode, parts, ring_now),
            }
        }
        Ok(())
    }

    /// Requests a CQE with each doorbell, which shows when the DCI becomes idle.
    #[inline(always)]
    fn ring_doorbell(&mut self, qp: &DcQp) -> io::Result<()> {
        self.queues.ring_doorbell(qp.dci_index.into(), true);
        Ok(())
    }

    unsafe fn post_receives(
        &mut self,
        buffers: impl Iterator<Item = (u32, Segment)>,
    ) -> io::Result<()> {
        // SAFETY: the caller lets the HCA write the buffers, and the SRQ has a WQE to spare.
        unsafe { self.queues.srq_ring.post_buffers(buffers) };
        Ok(())
    }

    #[inline(always)]
    fn may_have_completions(&mut self) -> bool {
        self.queues.consume_progress_cqes()
    }

    #[inline]
    fn poll_cq(&mut self, completions: &mut [MaybeUninit<WorkCompletion>]) -> io::Result<usize> {
        Ok(self.queues.poll_cq(completions, |queues, wqe, completion| match wqe {
            CompletedWqe::Send { index, wqe_counter } => {
                let qp_id = queues.handle_dci_completion(index, wqe_counter, completion.status)?;
                let must_report = completion.wr_id.is_some() || completion.status != 0;
                must_report.then_some(WorkCompletion { qp_id, ..completion })
            }
            CompletedWqe::Receive(message) => Some(match message.first_chunk() {
                Some(header) => WorkCompletion { qp_id: u64::from_le_bytes(*header), ..completion },
                // The sender may have failed in mid-message. Only the buffer is returned.
                None => WorkCompletion { imm_data: INVALID_IMM_DATA, ..completion },
            }),
        }))
    }

    fn decode_status(&self, status: u32) -> (OpError, String) {
        decode_status(status)
    }

    fn register_fds(&self, poller: &Poller) -> Result<()> {
        self.queues.factory.register_fds(poller)
    }

    fn arm_cq(&mut self) -> io::Result<ArmStatus> {
        self.queues.cq_ring.request_notification();
        let can_serve_waiter =
            self.has_waiters() && self.queues.send_queues.iter().any(|(_, dci)| dci.is_available());
        Ok(if can_serve_waiter { ArmStatus::Busy } else { ArmStatus::Armed })
    }

    fn take_async_events(&mut self, was_armed: bool) -> Vec<AsyncEvent> {
        let mut events = self.queues.take_async_events(was_armed);
        let port_num = self.queues.factory.config.port.port_num;
        for &event in &events {
            if event == AsyncEvent::PortDown(port_num) {
                self.port_is_down = true;
                for connection_id in self.queues.disconnects_in_flight() {
                    self.disconnects.schedule_resend(connection_id);
                }
            } else if event == AsyncEvent::PortActive(port_num) {
                self.port_is_down = false;
            }
        }
        // Endpoints cannot send if the last DCI has failed and could not be replaced.
        if self.endpoint_count > 0 && self.queues.send_queues.is_empty() {
            events.push(AsyncEvent::Fatal);
        }
        events
    }

    fn dct_address(&self) -> Option<DctAddress> {
        Some(self.dct)
    }

    #[inline]
    fn acquire_send_queue(&mut self, qp: &mut DcQp, ignore_quota: bool) -> bool {
        let may_keep_dci = |this: &Self| {
            ignore_quota
                || this.wait_queue.is_empty()
                || this.queues.send_queues[qp.dci_index.into()].has_quota()
        };
        let is_acquired = self.owns_dci(qp) && may_keep_dci(self) || self.acquire_dci_or_wait(qp);
        if is_acquired {
            self.queues.select_send_queue(qp.dci_index.into());
        }
        is_acquired
    }

    fn acquire_for_disconnect(&mut self, qp: &mut DcQp) -> bool {
        // A disconnect that follows the endpoint's outstanding requests occupies no additional DCI.
        let has_outstanding =
            self.owns_dci(qp) && !self.queues.send_queues[qp.dci_index.into()].is_idle();
        let is_acquired =
            (has_outstanding || self.can_send_disconnect()) && self.acquire_send_queue(qp, true);
        if is_acquired {
            let dci = &mut self.queues.send_queues[qp.dci_index.into()];
            dci.state.disconnecting_id = Some(qp.connection_id);
        }
        is_acquired
    }

    fn has_pending_disconnects(&self) -> bool {
        self.has_ready_disconnect() || self.has_disconnect_in_flight()
    }

    #[inline]
    fn has_waiters(&self) -> bool {
        !self.wait_queue.is_empty() || self.has_ready_disconnect()
    }

    fn pop_waiter(&mut self) -> Option<u64> {
        if self.has_ready_disconnect() {
            let dci_index = self.queues.find_free_dci(&mut self.dci_cursor)?;
            self.send_queued_disconnect(dci_index);
        }
        self.wait_queue.front()?;
        self.queues.find_free_dci(&mut self.dci_cursor)?;
        self.wait_queue.pop_front()
    }

    fn assign_send_queue(&mut self, qp: &mut DcQp) {
        // An endpoint that still owns a DCI keeps it, because it may have outstanding requests there.
        if !self.owns_dci(qp) {
            qp.dci_index = self.dci_cursor as u16;
        }
        qp.is_waiting = false;
        self.queues.send_queues[qp.dci_index.into()].assign_owner(Some(qp.connection_id));
    }

    fn handle_stale_message(&mut self, connection_id: u64) {
        self.disconnects.schedule_resend(connection_id);
    }
}
