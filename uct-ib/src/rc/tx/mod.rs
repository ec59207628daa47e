//! The send path of an interface.
//!
//! This file reserves send resources, posts work requests and rings doorbells.
//!
//! - `operations`: active messages, puts, gets, atomics and signals.
//! - `ordering`: fences, flushes, and the barriers that they need.
//! - `fast_path`: the state of the inline fast path.

mod fast_path;
mod operations;
mod ordering;

use std::fmt::Display;
use std::sync::Arc;

use ucs::Result;
use uct_core::provider::{EndpointId, Events, Segment, pack_parts};
use uct_core::{OpError, Width};

use super::buffers::{Buffers, as_mut_slice};
use super::endpoint::{EndpointState, PendingControl};
use super::endpoint_table::EndpointTable;
use super::send_queue::{PostOptions, TxPool};
use super::wire::MessageType;
use super::{Backend, InterfaceConfig, Opcode, Payload, WorkCompletion, WorkRequest};
use crate::domain::IbDomain;
use fast_path::FastPath;

/// The resources that an operation needs before it posts anything.
#[derive(Clone, Copy)]
struct Resources {
    request_count: u32,
    buffer: bool,
    credit: bool,
}

impl Resources {
    const ONE_REQUEST: Self = Self { request_count: 1, buffer: false, credit: false };
}

/// Posts work requests on the endpoints of `table`, and owns the send resources that they share.
pub struct Transmitter<B: Backend> {
    // `table` drops first, so the device has stopped before the buffers are unmapped.
    pub table: EndpointTable<B>,
    pub buffers: Buffers,
    domain: Arc<IbDomain>,
    pool: TxPool,
    fast_path: FastPath,

    /// Whether doorbells are postponed until the interface is uncorked.
    pub is_corked: bool,
    /// The endpoint that has queued requests for which the doorbell has not been rung.
    pending_doorbell: Option<EndpointId>,
    /// The endpoints that are waiting for a `writable` event.
    blocked_endpoints: Vec<EndpointId>,
    /// Whether send resources or credits have been freed since `blocked_endpoints` was last emptied.
    pub resources_freed: bool,
    /// The endpoints whose `pending_control` is not empty.
    control_endpoints: Vec<EndpointId>,
    /// The payload of this interface's DC connect requests.
    connect_request: Vec<u8>,

    pub max_inline: usize,
    /// The maximum number of requests in one chain of RDMA operations. Several chains fit in a send
    /// queue, so that the NIC has work while the completion of the first chain is processed.
    max_chain_len: u32,
    has_atomics: bool,
    has_masked_atomics: bool,
    has_hardware_fence: bool,
    may_reorder: bool,
}

impl<B: Backend> Transmitter<B> {
    pub fn new(domain: Arc<IbDomain>, config: &InterfaceConfig, backend: B) -> Result<Self> {
        Ok(Self {
            max_inline: backend.max_inline(),
            buffers: Buffers::new(domain.registrar(), config)?,
            table: EndpointTable::new(backend, config)?,
            domain,
            pool: TxPool::new(config.tx_queue_len, config.tx_cq_len, config.send_buffer_count()),
            fast_path: FastPath::INACTIVE,
            is_corked: false,
            pending_doorbell: None,
            blocked_endpoints: Vec::new(),
            resources_freed: false,
            control_endpoints: Vec::new(),
            connect_request: Vec::new(),
            max_chain_len: config.tx_queue_len / 4,
            has_atomics: config.has_atomics,
            has_masked_atomics: config.has_masked_atomics,
            has_hardware_fence: config.has_hardware_fence,
            may_reorder: config.may_reorder,
        })
    }

    /// Checks that the endpoint has `required`, and acquires its send queue. Returns the number of
    /// requests that it may post. After `WouldBlock`, a `writable` event follows.
    #[inline(always)]
    fn reserve_resources(&mut self, id: EndpointId, required: Resources) -> Result<u32, OpError> {
        self.end_fast_path();
        let endpoint = &mut self.table.endpoints[id];
        let available_count = endpoint.send_queue.available_count(&self.pool);
        let has_resources = endpoint.is_connected()
            && available_count >= required.request_count
            && (!required.buffer || endpoint.send_queue.can_take_buffer(&self.pool))
            && (!required.credit || endpoint.tx_credits > 0);
        if !has_resources {
            Err(self.block_endpoint(id, required))
        } else if self.table.backend.acquire_send_queue(&mut endpoint.qp, false) {
            Ok(available_count)
        } else {
            // `serve_waiters` reports `writable` when the endpoint gets a send queue.
            self.ring_doorbell();
            Err(OpError::WouldBlock)
        }
    }

    /// Schedules a `writable` event for the endpoint, and returns `WouldBlock`.
    #[cold]
    fn block_endpoint(&mut self, id: EndpointId, required: Resources) -> OpError {
        let endpoint = &mut self.table.endpoints[id];
        if !std::mem::replace(&mut endpoint.is_blocked, true) {
            self.blocked_endpoints.push(id);
        }
        // The endpoint may be waiting for its own unsignaled requests, which a flush request completes.
        let lacks_credit = required.credit && endpoint.tx_credits == 0;
        let queue = &endpoint.send_queue;
        if !lacks_credit && queue.outstanding_count() > 0 && !queue.expects_completion() {
            self.schedule_control(id, |pending| pending.flush_request = true);
        }
        self.ring_doorbell();
        OpError::WouldBlock
    }

    /// Reports `writable` for blocked endpoints, if resources have been freed.
    #[inline]
    pub fn report_writable(&mut self, events: &mut Events<'_>) {
        while self.resources_freed && events.remaining() > 0 {
            let Some(id) = self.blocked_endpoints.pop() else {
                self.resources_freed = false;
                break;
            };
            let endpoint = &mut self.table.endpoints[id];
            if std::mem::take(&mut endpoint.is_blocked) && endpoint.is_connected() {
                events.writable(id);
            }
        }
    }

    /// Assigns the free send queues of a connectionless backend to the endpoints that wait for one.
    pub fn serve_waiters(&mut self, events: &mut Events<'_>) {
        self.end_fast_path();
        while events.remaining() > 0
            && let Some(qp_id) = self.table.backend.pop_waiter()
        {
            let Some(id) = self.table.find_by_qp(qp_id) else { continue };
            let endpoint = &mut self.table.endpoints[id];
            if !endpoint.can_post() {
                continue;
            }
            self.table.backend.assign_send_queue(&mut endpoint.qp);
            if !endpoint.pending_control.is_empty() {
                self.control_endpoints.push(id);
            }
            if endpoint.is_connected() {
                events.writable(id);
            }
        }
    }

    /// Queues a request on an endpoint that has reserved the resources for it.
    ///
    /// # Safety
    /// The segments of `payload` stay valid until the request completes.
    #[inline(always)]
    unsafe fn post_request(
        &mut self,
        id: EndpointId,
        opcode: Opcode,
        payload: Payload<'_>,
        mut options: PostOptions,
    ) {
        self.select_endpoint(id);
        let endpoint = &mut self.table.endpoints[id];
        // A completion soon after a fence usually makes the write barrier unnecessary.
        options.signaled |= !B::FENCE_ORDERS_WRITES && endpoint.ordering.fence_next;
        let wr_id = endpoint.send_queue.push_request(&mut self.pool, options);
        if !B::FENCE_ORDERS_WRITES && matches!(opcode, Opcode::RdmaWrite { .. }) {
            endpoint.send_queue.mark_write();
        }
        let ordering = &mut endpoint.ordering;
        ordering.has_unflushed_requests = true;
        ordering.has_reads |= matches!(opcode, Opcode::RdmaRead { .. } | Opcode::Atomic { .. });
        let request = WorkRequest {
            opcode,
            payload,
            wr_id,
            fenced: std::mem::take(&mut ordering.fence_next),
        };
        // SAFETY: the resources are reserved, and the caller keeps the segments valid.
        unsafe { self.table.backend.post_send(&endpoint.qp, request) };
    }

    /// Makes `id` the endpoint that is queueing requests, after ringing the previous one's doorbell.
    #[inline(always)]
    fn select_endpoint(&mut self, id: EndpointId) {
        if self.pending_doorbell != Some(id) {
            self.ring_doorbell();
            self.pending_doorbell = Some(id);
        }
    }

    /// Queues a request with `parts` as its inline data.
    #[inline(always)]
    fn post_inline(
        &mut self,
        id: EndpointId,
        opcode: Opcode,
        parts: [&[u8]; 2],
        options: PostOptions,
    ) {
        // SAFETY: an inline payload has no segments.
        unsafe { self.post_request(id, opcode, Payload::Inline(parts[0], parts[1]), options) };
    }

    /// Queues a request whose local memory is the first `len` bytes of the next free send buffer.
    #[inline(always)]
    fn post_buffer(&mut self, id: EndpointId, opcode: Opcode, len: usize, options: PostOptions) {
        let segments = [self.buffers.send_buffer(self.pool.peek_buffer(), len)];
        let options = PostOptions { uses_buffer: true, ..options };
        // SAFETY: the request holds the buffer until it completes.
        unsafe { self.post_request(id, opcode, Payload::Segments(&segments), options) };
    }

    /// Queues an RDMA read or an atomic, and discards its `len` bytes of result.
    #[inline(always)]
    fn post_discarding_result(
        &mut self,
        id: EndpointId,
        opcode: Opcode,
        len: u32,
        options: PostOptions,
    ) {
        let segments = [self.buffers.scratch_word(len)];
        // SAFETY: the scratch word outlives the QPs.
        unsafe { self.post_request(id, opcode, Payload::Segments(&segments), options) };
    }

    /// Copies both parts into the next free send buffer, and returns the filled segment.
    fn fill_send_buffer(&mut self, [first, second]: [&[u8]; 2]) -> Segment {
        let segment = self.buffers.send_buffer(self.pool.peek_buffer(), first.len() + second.len());
        // SAFETY: the buffer is on the free list, so no work request uses it.
        pack_parts(unsafe { as_mut_slice(segment) }, first, second);
        segment
    }

    #[inline(always)]
    pub fn has_pending_doorbell(&self) -> bool {
        self.pending_doorbell.is_some()
    }

    /// Ends an operation.
    #[inline(always)]
    fn ring_doorbell_unless_corked(&mut self) {
        if !self.is_corked {
            self.ring_doorbell();
        }
    }

    /// Submits the queued requests, if there are any, to the device.
    #[inline(always)]
    pub fn ring_doorbell(&mut self) {
        if let Some(id) = self.pending_doorbell.take()
            && let Err(error) = self.table.backend.ring_doorbell(&self.table.endpoints[id].qp)
        {
            self.handle_post_error(id, &error);
        }
    }

    /// Starts the fast path on an endpoint that has just posted, and therefore has its send queue and
    /// no pending fence flag.
    #[inline]
    fn begin_fast_path(&mut self, id: EndpointId) {
        let endpoint = &mut self.table.endpoints[id];
        if !B::FENCE_ORDERS_WRITES && endpoint.ordering.needs_write_barrier {
            // A put on the fast path would skip the barrier.
            if endpoint.send_queue.has_outstanding_write() {
                return;
            }
            endpoint.ordering.needs_write_barrier = false;
        }
        if endpoint.is_connected()
            && self.max_inline >= B::MAX_SHORT
            && !self.table.backend.has_waiters()
        {
            let unsignaled_count = endpoint.send_queue.available_unsignaled_count(&self.pool);
            self.fast_path = FastPath::new(id, unsignaled_count.min(endpoint.tx_credits.into()));
        }
    }

    /// Posts a send or an RDMA write on the fast path. Returns `false` if that path does not apply.
    #[inline(always)]
    pub fn try_post_short(&mut self, id: EndpointId, opcode: Opcode, parts: [&[u8]; 2]) -> bool {
        let fast_path = &mut self.fast_path;
        if fast_path.id != id
            || fast_path.remaining == 0
            || !(1..=B::MAX_SHORT).contains(&(parts[0].len() + parts[1].len()))
        {
            return false;
        }
        fast_path.remaining -= 1;
        fast_path.send_count += u16::from(matches!(opcode, Opcode::SendWithImm { .. }));

        // SAFETY: the fast path ends before an endpoint is destroyed, and before another endpoint
        // reserves resources or acquires a send queue. Its budget covers this request.
        let result = unsafe {
            let qp = &self.table.endpoints.get_unchecked(id).qp;
            if self.is_corked {
                self.pending_doorbell = Some(id);
                self.table.backend.post_short(qp, opcode, parts, false)
            } else {
                self.table.backend.post_short(qp, opcode, parts, true)
            }
        };
        if let Err(error) = result {
            self.handle_post_error(id, &error);
        }
        true
    }

    /// Ends the fast path, and charges its requests and credits to its endpoint.
    #[inline]
    pub fn end_fast_path(&mut self) {
        if self.fast_path.budget > 0 {
            let FastPath { id, remaining, budget, send_count } =
                std::mem::replace(&mut self.fast_path, FastPath::INACTIVE);
            let endpoint = &mut self.table.endpoints[id];
            endpoint.send_queue.push_unsignaled(&mut self.pool, budget - remaining);
            endpoint.tx_credits -= send_count;
            if !B::FENCE_ORDERS_WRITES && budget - remaining > send_count.into() {
                endpoint.send_queue.mark_write();
            }
        }
    }

    /// Releases the requests that a send completion covers, and reports its token.
    #[inline]
    pub fn handle_send_completion(
        &mut self,
        id: EndpointId,
        completion: &WorkCompletion,
        events: &mut Events<'_>,
    ) {
        let endpoint = &mut self.table.endpoints[id];
        let queue = &mut endpoint.send_queue;
        let sequence = completion.wr_id.and_then(|wr_id| queue.find_sequence(wr_id));
        let completed =
            sequence.and_then(|sequence| queue.complete_through(&mut self.pool, sequence));
        self.resources_freed = true;
        if completion.status != 0 {
            return self.handle_error_completion(id, completion.status);
        }
        if matches!(endpoint.state, EndpointState::Disconnecting { .. })
            && queue.outstanding_count() == 0
        {
            endpoint.disconnect_done = true;
            return self.table.start_drain(id);
        }
        // The ACK of a DC connect request confirms nothing, because the peer may still reject it.
        if !matches!(endpoint.state, EndpointState::ConnectRequested { .. })
            && self.table.confirm_connection(id, events)
            && let Some((token, fetch_result)) = completed
        {
            // SAFETY: the atomic has written the aligned buffer, and no request has reused it since.
            let value = fetch_result.map(|(buffer_index, width)| unsafe {
                let address = self.buffers.send_buffer(buffer_index, 8).address;
                match width {
                    Width::U32 => u32::from_be((address as *const u32).read()).into(),
                    Width::U64 => (address as *const u64).read(),
                }
            });
            events.completed(id, token, Ok(value.unwrap_or(0)));
        }
    }

    /// Fails the endpoint because a work completion has the non-zero `status`.
    #[cold]
    pub fn handle_error_completion(&mut self, id: EndpointId, status: u32) {
        let (error, reason) = self.table.backend.decode_status(status);
        let is_connecting = self.table.endpoints[id].is_connecting();
        self.fail_endpoint(id, if is_connecting { OpError::Unreachable } else { error }, &reason);
    }

    #[cold]
    fn handle_post_error(&mut self, id: EndpointId, error: &std::io::Error) {
        self.fail_endpoint(id, OpError::Device, &format_args!("ibv_post_send failed: {error}"));
    }

    /// Stops posting on the endpoint, and reports `error` after its earlier completions.
    #[cold]
    pub fn fail_endpoint(&mut self, id: EndpointId, error: OpError, reason: &dyn Display) {
        self.end_fast_path();
        self.table.mark_failed(id, error, reason);
    }

    /// Releases the endpoint's send resources and destroys it. Its QP is stopped or unconnected.
    pub fn destroy_endpoint(&mut self, id: EndpointId) {
        self.end_fast_path();
        self.ring_doorbell();
        let mut queue = std::mem::take(&mut self.table.endpoints[id].send_queue);
        self.table.remove_endpoint(id);
        self.resources_freed |= queue.outstanding_count() > 0;
        queue.complete_through(&mut self.pool, queue.last_posted());
        self.blocked_endpoints.retain(|&other| other != id);
        self.control_endpoints.retain(|&other| other != id);
    }

    /// Schedules the control requests that `set_flag` selects.
    pub fn schedule_control(&mut self, id: EndpointId, set_flag: impl FnOnce(&mut PendingControl)) {
        let pending = &mut self.table.endpoints[id].pending_control;
        if pending.is_empty() {
            self.control_endpoints.push(id);
        }
        set_flag(pending);
    }

    /// Schedules a DC connect request. `payload` describes the interface, so all endpoints share it.
    pub fn schedule_connect_request(&mut self, id: EndpointId, payload: Vec<u8>) {
        self.connect_request = payload;
        self.schedule_control(id, |pending| pending.connect_request = true);
    }

    #[inline(always)]
    pub fn has_pending_control(&self) -> bool {
        !self.control_endpoints.is_empty()
    }

    /// Posts the scheduled control requests that have resources. The others wait for a completion.
    pub fn post_pending_control(&mut self) {
        self.end_fast_path();
        let mut control_endpoints = std::mem::take(&mut self.control_endpoints);
        control_endpoints.retain(|&id| {
            let endpoint = &mut self.table.endpoints[id];
            // `serve_waiters` lists the endpoint again when it gets a send queue.
            if !endpoint.can_post()
                || !self.table.backend.acquire_send_queue(&mut endpoint.qp, true)
            {
                return false;
            }
            let mut pending = std::mem::take(&mut endpoint.pending_control);
            let has_buffer = endpoint.send_queue.can_take_buffer(&self.pool);
            let can_post =
                |this: &Self| this.table.endpoints[id].send_queue.can_post_control(&this.pool, 1);
            if pending.connect_request && has_buffer && can_post(self) {
                pending.connect_request = false;
                self.post_connect_request(id);
            }
            if pending.credit_grant && can_post(self) {
                pending.credit_grant = false;
                self.post_control_message(id, MessageType::CreditGrant);
            }
            if pending.flush_request && can_post(self) {
                pending.flush_request = false;
                self.post_flush_request(id, None);
            }
            self.table.endpoints[id].pending_control = pending;
            !pending.is_empty()
        });
        self.control_endpoints = control_endpoints;
        self.ring_doorbell();
    }

    /// Posts the endpoint's disconnect message and returns its sequence number, if resources allow.
    /// The fast path has ended, and no doorbell is pending.
    pub fn try_post_disconnect(&mut self, id: EndpointId) -> Option<u64> {
        let endpoint = &mut self.table.endpoints[id];
        let can_post = endpoint.can_post()
            && endpoint.send_queue.can_post_control(&self.pool, 0)
            && self.table.backend.acquire_for_disconnect(&mut endpoint.qp);
        can_post.then(|| {
            self.post_control_message(id, MessageType::Disconnect);
            self.table.endpoints[id].send_queue.last_posted()
        })
    }

    fn post_connect_request(&mut self, id: EndpointId) {
        let imm_data = self.table.endpoints[id].make_imm_data(MessageType::ConnectRequest, 0);
        let payload = self.connect_request.clone();
        self.fill_send_buffer([&payload, &[]]);
        let options = PostOptions { signaled: true, ..PostOptions::default() };
        self.post_buffer(id, Opcode::SendWithImm { imm_data }, payload.len(), options);
    }

    /// Queues a signaled send that has immediate data and no payload.
    fn post_control_message(&mut self, id: EndpointId, message_type: MessageType) {
        let imm_data = self.table.endpoints[id].make_imm_data(message_type, 0);
        let options = PostOptions { signaled: true, ..PostOptions::default() };
        self.post_inline(id, Opcode::SendWithImm { imm_data }, [&[], &[]], options);
    }
}
