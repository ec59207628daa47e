//! Implements an endpoint's fence and flush, and the flush of GPUDirect writes, with RDMA reads,
//! atomics and `IBV_SEND_FENCE`.
//!
//! These are the only ordering rules that the transport relies on:
//!
//! 1. Sends, atomics and receive completions are ordered after all earlier RDMA writes on their QP, even with
//!    out-of-order data placement. So signals, and messages after a fence, need no barrier.
//! 2. With adaptive routing, an RDMA read or write can pass earlier writes.
//! 3. A fenced request waits for earlier reads and atomics. rdma-core's manual says that
//!    `IBV_SEND_FENCE` waits for all earlier requests, but the InfiniBand specification and ConnectX
//!    exclude writes, so that is assumed only if [`Backend::FENCE_ORDERS_WRITES`].
//! 4. Requests complete in order, and a write completes once the responder's NIC has received it.
//! 5. On the responder's PCIe bus, a read is ordered after earlier writes to the same device. A write with
//!    relaxed ordering can pass earlier writes.
//!
//! Each interface registers 8 bytes, its *flush word*, like UCX's flush MR. A *flush request* is an
//! RDMA read of the peer's flush word, or a fetch-and-add of 0 if a read could pass a write, and so
//! completes when all earlier writes are in host memory (rules 1, 2 and 5). A *barrier* is a flush
//! request followed by a fenced request (rule 3). If either end lacks atomics, fences and flushes
//! return `WouldBlock` until the earlier writes have completed (rule 4).

use uct_core::provider::{EndpointId, Token};
use uct_core::{Atomic, AtomicKind, OpError, Width};

use super::{Resources, Transmitter};
use crate::rc::send_queue::PostOptions;
use crate::rc::{Backend, Opcode, RemoteAddress};

impl<B: Backend> Transmitter<B> {
    /// The number of extra work requests that ordering a read or write after earlier writes can take.
    pub(super) const WRITE_BARRIER_WR_COUNT: u32 = if B::FENCE_ORDERS_WRITES { 0 } else { 1 };
    /// The maximum number of work requests that [`post_gpu_flush`](Self::post_gpu_flush) queues.
    pub(super) const GPU_FLUSH_WR_COUNT: u32 = Self::WRITE_BARRIER_WR_COUNT + 1;

    /// Orders all later operations on the endpoint after the earlier ones. Barriers are posted
    /// lazily, by the first operation that needs one.
    pub fn post_fence(&mut self, id: EndpointId) -> Result<(), OpError> {
        self.end_fast_path();
        self.check_writes_orderable(id)?;
        let can_pass_writes = self.can_pass_writes(id);
        let endpoint = &mut self.table.endpoints[id];
        let ordering = &mut endpoint.ordering;
        if self.has_hardware_fence {
            (ordering.fence_next, ordering.needs_relaxed_barrier) = (true, true);
            ordering.needs_write_barrier = can_pass_writes;
            return Ok(());
        }
        ordering.has_reads &= endpoint.send_queue.outstanding_count() > 0;
        if ordering.has_reads {
            Err(self.block_endpoint(id, Resources::ONE_REQUEST))
        } else {
            Ok(())
        }
    }

    /// Completes `token` when all earlier operations have taken effect at the peer. Returns `false`,
    /// and does not use `token`, if they already have.
    pub fn post_flush(&mut self, id: EndpointId, token: Token) -> Result<bool, OpError> {
        self.end_fast_path();
        let endpoint = &self.table.endpoints[id];
        if endpoint.is_connected()
            && endpoint.send_queue.outstanding_count() == 0
            && !endpoint.ordering.has_unflushed_requests
        {
            return Ok(false);
        }
        self.check_writes_orderable(id)?;
        self.reserve_resources(id, Resources::ONE_REQUEST)?;
        self.post_flush_request(id, Some(token));
        self.ring_doorbell();
        Ok(true)
    }

    /// Whether an RDMA read or write that is posted now could pass an earlier write, even if fenced.
    #[inline(always)]
    fn can_pass_writes(&self, id: EndpointId) -> bool {
        !B::FENCE_ORDERS_WRITES
            && self.may_reorder
            && self.table.endpoints[id].send_queue.has_outstanding_write()
    }

    fn supports_atomic_flush(&self, id: EndpointId) -> bool {
        self.has_atomics && self.table.endpoints[id].peer.has_atomics
    }

    /// Returns `WouldBlock` while writes are outstanding that a flush request could pass.
    #[inline]
    fn check_writes_orderable(&mut self, id: EndpointId) -> Result<(), OpError> {
        if self.can_pass_writes(id) && !self.supports_atomic_flush(id) {
            return Err(self.block_endpoint(id, Resources::ONE_REQUEST));
        }
        Ok(())
    }

    /// Returns whether the next RDMA read or write needs a barrier, which the caller then posts.
    #[inline(always)]
    pub(super) fn take_write_barrier(&mut self, id: EndpointId) -> bool {
        !B::FENCE_ORDERS_WRITES && {
            let endpoint = &mut self.table.endpoints[id];
            std::mem::take(&mut endpoint.ordering.needs_write_barrier)
                && endpoint.send_queue.has_outstanding_write()
        }
    }

    /// Queues one request, after which the next request waits until all earlier writes are placed.
    pub(super) fn post_barrier(&mut self, id: EndpointId) {
        self.post_flush_request(id, None);
        self.table.endpoints[id].ordering.fence_next = true;
    }

    /// Queues a signaled flush request. An ACK shows only that the peer's NIC has received a write, whereas a
    /// flush request's response shows that the write is in memory. A flush request also serves as a keepalive.
    pub(super) fn post_flush_request(&mut self, id: EndpointId, token: Option<Token>) {
        let remote = self.table.endpoints[id].peer.flush_word();
        let options = PostOptions { token, signaled: true, ..PostOptions::default() };
        let can_pass_writes = self.can_pass_writes(id);
        let is_atomic = can_pass_writes && self.supports_atomic_flush(id);
        if is_atomic {
            let atomic = Atomic::new(AtomicKind::Add, Width::U64, 0);
            self.post_discarding_result(id, Opcode::Atomic { remote, atomic }, 8, options);
        } else {
            self.post_read_after_writes(id, remote, 8, options);
        }
        self.table.endpoints[id].ordering.has_unflushed_requests = can_pass_writes && !is_atomic;
    }

    /// Queues a one-byte read of `remote`, which flushes the earlier puts into that GPU's memory.
    /// PCIe does not order writes to different devices, so a later signal, or a message after a
    /// fence, waits for this read before it reaches host memory.
    #[cold]
    pub(super) fn post_gpu_flush(
        &mut self,
        id: EndpointId,
        remote: RemoteAddress,
        options: PostOptions,
    ) {
        if self.can_pass_writes(id) {
            // Without atomics the flush request is a read, which still completes after the writes (rule 4).
            self.post_barrier(id);
        }
        self.post_read_after_writes(id, remote, 1, options);
        self.table.endpoints[id].ordering.has_gpu_flush = true;
    }

    /// Queues a read whose result is discarded, with the fence flag if that orders it after writes.
    fn post_read_after_writes(
        &mut self,
        id: EndpointId,
        remote: RemoteAddress,
        len: u32,
        options: PostOptions,
    ) {
        self.table.endpoints[id].ordering.fence_next |= B::FENCE_ORDERS_WRITES && self.may_reorder;
        self.post_discarding_result(id, Opcode::RdmaRead { remote }, len, options);
    }
}
