//! Translates active messages, puts, gets, atomics and signals (remote counter increments) into
//! work requests.

use uct_core::provider::{AcceptedTransfer, Direction, EndpointId, RmaDescriptor, Segment, Token};
use uct_core::{Atomic, AtomicKind, OpError, Width};

use super::{Resources, Transmitter};
use crate::domain::RemoteKeys;
use crate::rc::buffers::as_mut_slice;
use crate::rc::config::MAX_SGE;
use crate::rc::send_queue::PostOptions;
use crate::rc::wire::{MessageType, pack_counter_address};
use crate::rc::{Backend, Opcode, Payload, RemoteAddress, SignalMode, WorkRequest};

impl<B: Backend> Transmitter<B> {
    /// Sends a copy of `header` and `payload` as an active message, outside the fast path.
    #[inline(never)]
    pub fn send_copy(
        &mut self,
        id: EndpointId,
        am_id: u8,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), OpError> {
        let buffer = header.len() + payload.len() > self.max_inline;
        self.reserve_resources(id, Resources { request_count: 1, buffer, credit: true })?;
        let opcode = self.make_am_opcode(id, am_id);
        self.post_copy(id, opcode, [header, payload]);
        self.ring_doorbell_unless_corked();
        self.begin_fast_path(id);
        Ok(())
    }

    /// Sends the active message that `pack` writes into a buffer of `capacity` bytes. `pack` returns
    /// the message length, or `None` to send nothing.
    #[inline(always)]
    pub fn send_packed(
        &mut self,
        id: EndpointId,
        am_id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result<(), OpError> {
        let buffer = capacity > self.max_inline;
        self.reserve_resources(id, Resources { request_count: 1, buffer, credit: true })?;
        let segment = self.buffers.send_buffer(self.pool.peek_buffer(), capacity);
        // SAFETY: the buffer is on the free list, so no work request uses it.
        let destination = unsafe { as_mut_slice(segment) };
        let Some(len) = pack(destination) else { return Ok(()) };
        let message = destination.get(..len).ok_or(OpError::TooLarge)?;
        let opcode = self.make_am_opcode(id, am_id);
        if len <= self.max_inline {
            self.post_inline(id, opcode, [message, &[]], PostOptions::default());
        } else {
            self.post_buffer(id, opcode, len, PostOptions::default());
        }
        self.ring_doorbell_unless_corked();
        Ok(())
    }

    /// Sends an active message that consists of a copy of `header` and the user's `segments`.
    ///
    /// # Safety
    /// `segments` stay valid until `token` completes.
    pub unsafe fn send_zero_copy(
        &mut self,
        id: EndpointId,
        am_id: u8,
        header: &[u8],
        segments: &[Segment],
        token: Token,
    ) -> Result<(), OpError> {
        let buffer = !header.is_empty();
        self.reserve_resources(id, Resources { request_count: 1, buffer, credit: true })?;
        let mut sg_list = [self.fill_send_buffer([header, &[]]); MAX_SGE];
        sg_list[1..=segments.len()].copy_from_slice(segments);
        let sg_list = &sg_list[usize::from(!buffer)..=segments.len()];
        let opcode = self.make_am_opcode(id, am_id);
        let options = PostOptions {
            uses_buffer: buffer,
            token: Some(token),
            zero_copy: true,
            ..PostOptions::default()
        };
        // SAFETY: the request holds the header's buffer, and the caller keeps `segments` valid.
        unsafe { self.post_request(id, opcode, Payload::Segments(sg_list), options) };
        self.ring_doorbell_unless_corked();
        Ok(())
    }

    /// Puts a copy of `data`, outside the fast path. Such puts are small and often flags, so they use
    /// the strict rkey and never need a relaxed-ordering barrier.
    #[inline(never)]
    pub fn put_copy(
        &mut self,
        id: EndpointId,
        address: u64,
        keys: RemoteKeys,
        data: &[u8],
    ) -> Result<(), OpError> {
        let request_count = Self::WRITE_BARRIER_WR_COUNT + 1 + Self::GPU_FLUSH_WR_COUNT;
        let buffer = data.len() > self.max_inline;
        self.reserve_resources(id, Resources { request_count, buffer, credit: false })?;
        if self.take_write_barrier(id) {
            self.post_barrier(id);
        }
        let remote = keys.strict_address(address);
        self.post_copy(id, Opcode::RdmaWrite { remote }, [data, &[]]);
        if keys.is_gpu() {
            self.post_gpu_flush(id, remote, PostOptions::default());
        }
        self.ring_doorbell_unless_corked();
        self.begin_fast_path(id);
        Ok(())
    }

    /// Posts a prefix of `descriptors` as one chain of RDMA writes or reads.
    ///
    /// # Safety
    /// The local memory and the imported keys of `descriptors` stay valid until `token` completes.
    pub unsafe fn post_transfer(
        &mut self,
        id: EndpointId,
        direction: Direction,
        descriptors: &[RmaDescriptor],
        token: Token,
    ) -> Result<AcceptedTransfer, OpError> {
        // A barrier may precede the chain, and a GPU flush may follow it.
        let overhead = 1 + Self::GPU_FLUSH_WR_COUNT;
        let required = Resources { request_count: overhead + 1, ..Resources::ONE_REQUEST };
        let available_count = self.reserve_resources(id, required)? - overhead;
        let max_count = available_count.min(self.max_chain_len) as usize;
        let [first, ..] = descriptors else { return Err(OpError::Invalid) };
        // SAFETY: the caller keeps the import of each descriptor alive.
        let get_keys = |rma: &RmaDescriptor| unsafe { RemoteKeys::from_handle(rma.remote_key) };

        let needs_relaxed_barrier = get_keys(first).is_relaxed()
            && std::mem::take(&mut self.table.endpoints[id].ordering.needs_relaxed_barrier);
        if self.take_write_barrier(id) || needs_relaxed_barrier {
            self.post_barrier(id);
        }
        let (is_put, endpoint) = (direction == Direction::Put, &mut self.table.endpoints[id]);
        endpoint.ordering.has_reads |= !is_put;
        let is_gpu_put = |rma| is_put && get_keys(rma).is_gpu();
        // A chain ends after a GPU region, and before a region that needs the relaxed barrier.
        let (mut last, mut count, mut max_len) = (first, 0, 0);
        for rma in descriptors.iter().take(max_count) {
            if rma.remote_key != last.remote_key
                && (is_gpu_put(last)
                    || endpoint.ordering.needs_relaxed_barrier && get_keys(rma).is_relaxed())
            {
                break;
            }
            (last, count, max_len) = (rma, count + 1, rma.len.max(max_len));
        }

        // Inline data saves the NIC a PCIe read. The source must be host memory, and must not be the
        // destination of an outstanding get.
        let is_inline = is_put
            && max_len <= self.max_inline as u64
            && !self.domain.has_gpu_memory()
            && endpoint.send_queue.last_zero_copy().is_none();
        // If the transfer continues in the same GPU region, the flush after its last chain is enough.
        let needs_gpu_flush = is_gpu_put(last)
            && descriptors.get(count).is_none_or(|next| next.remote_key != last.remote_key);
        let chain = &descriptors[..count];
        let with_token =
            PostOptions { token: Some(token), zero_copy: true, ..PostOptions::default() };
        let options =
            if is_inline || needs_gpu_flush { PostOptions::default() } else { with_token };
        let make_write = |remote| Opcode::RdmaWrite { remote };
        let make_read = |remote| Opcode::RdmaRead { remote };
        // SAFETY: the caller keeps the memory valid until `token` completes. Unless the data is copied
        // inline, the last request of the chain or the GPU flush after it has that token.
        unsafe {
            match direction {
                _ if is_inline => self.post_chain::<true>(id, chain, options, make_write),
                Direction::Put => self.post_chain::<false>(id, chain, options, make_write),
                Direction::Get => self.post_chain::<false>(id, chain, options, make_read),
            }
        }
        if !B::FENCE_ORDERS_WRITES && is_put {
            self.table.endpoints[id].send_queue.mark_write();
        }
        if needs_gpu_flush {
            self.post_gpu_flush(id, get_keys(last).strict_address(last.remote), with_token);
        }
        self.ring_doorbell_unless_corked();
        Ok(AcceptedTransfer { count, pending: !is_inline || needs_gpu_flush })
    }

    /// Queues one request for each descriptor, with a single accounting step. Only the last request
    /// has `options` and can be signaled. The resources are reserved.
    ///
    /// # Safety
    /// The imports of `chain` are alive. With `INLINE`, each source is host memory of at most
    /// `max_inline` bytes; otherwise the local memory stays valid until the last request completes.
    #[inline(always)]
    unsafe fn post_chain<const INLINE: bool>(
        &mut self,
        id: EndpointId,
        chain: &[RmaDescriptor],
        options: PostOptions,
        make_opcode: impl Fn(RemoteAddress) -> Opcode,
    ) {
        self.select_endpoint(id);
        let (endpoint, backend) = (&mut self.table.endpoints[id], &mut self.table.backend);
        endpoint.send_queue.push_unsignaled(&mut self.pool, chain.len() as u32 - 1);
        let last_wr_id = endpoint.send_queue.push_request(&mut self.pool, options);
        endpoint.ordering.has_unflushed_requests = true;
        let mut fence_next = std::mem::take(&mut endpoint.ordering.fence_next);
        for (remaining, rma) in (0..chain.len()).rev().zip(chain) {
            let (address, len) = (rma.local, rma.len as u32);
            let segments = [Segment { address, len, local_key: rma.local_key }];
            // SAFETY: the caller guarantees the import and the local memory. The inline slice is only
            // read by the copy in `post_send`.
            unsafe {
                let payload = if INLINE {
                    Payload::Inline(std::slice::from_raw_parts(address as _, len as _), &[])
                } else {
                    Payload::Segments(&segments)
                };
                let keys = RemoteKeys::from_handle(rma.remote_key);
                let opcode = make_opcode(keys.data_address(rma.remote));
                let wr_id = last_wr_id.filter(|_| remaining == 0);
                let fenced = std::mem::take(&mut fence_next);
                backend.post_send(&endpoint.qp, WorkRequest { opcode, payload, wr_id, fenced });
            }
        }
    }

    /// Posts an atomic. With a `token`, its completion reports the original value.
    #[inline]
    pub fn post_atomic(
        &mut self,
        id: EndpointId,
        remote: RemoteAddress,
        atomic: &Atomic,
        token: Option<Token>,
    ) -> Result<(), OpError> {
        let is_standard = atomic.width == Width::U64
            && matches!(atomic.kind, AtomicKind::Add | AtomicKind::CompareSwap);
        let is_supported = if is_standard { self.has_atomics } else { self.has_masked_atomics };
        if !is_supported || !self.table.endpoints[id].peer.has_atomics {
            return Err(OpError::Unsupported);
        }
        self.reserve_resources(
            id,
            Resources { buffer: token.is_some(), ..Resources::ONE_REQUEST },
        )?;
        let (opcode, width) = (Opcode::Atomic { remote, atomic: *atomic }, atomic.width);
        if token.is_some() {
            let options = PostOptions { token, fetch_width: Some(width), ..PostOptions::default() };
            self.post_buffer(id, opcode, width as usize, options);
        } else {
            self.post_discarding_result(id, opcode, width as u32, PostOptions::default());
        }
        self.ring_doorbell_unless_corked();
        Ok(())
    }

    /// Increments the counter at `address` after the data of all earlier puts has been placed.
    #[inline]
    pub fn post_signal(
        &mut self,
        id: EndpointId,
        address: u64,
        keys: RemoteKeys,
    ) -> Result<(), OpError> {
        let remote = keys.strict_address(address);
        let is_immediate = self.table.endpoints[id].signal_mode == SignalMode::Immediate;
        let binding = pack_counter_address(remote);
        let buffer = is_immediate && binding.len() > self.max_inline;
        self.reserve_resources(id, Resources { request_count: 1, buffer, credit: is_immediate })?;
        let endpoint = &mut self.table.endpoints[id];
        endpoint.ordering.fence_next |= std::mem::take(&mut endpoint.ordering.has_gpu_flush);
        if is_immediate {
            let slots = endpoint.signal_slots.get_or_insert_default();
            let (slot, was_bound) = slots.bind_outgoing(remote);
            if was_bound {
                let imm_data = endpoint.make_imm_data(MessageType::Signal, slot);
                self.post_copy(id, Opcode::RdmaWriteWithImm { remote, imm_data }, [&[], &[]]);
            } else {
                let imm_data = endpoint.make_imm_data(MessageType::BindAndSignal, slot);
                self.post_copy(id, Opcode::SendWithImm { imm_data }, [&binding, &[]]);
            }
        } else {
            let atomic = Atomic::new(AtomicKind::Add, Width::U64, 1);
            let opcode = Opcode::Atomic { remote, atomic };
            self.post_discarding_result(id, opcode, 8, PostOptions::default());
        }
        self.ring_doorbell_unless_corked();
        Ok(())
    }

    /// Builds the send opcode of an active message, and consumes a credit.
    #[inline(always)]
    fn make_am_opcode(&mut self, id: EndpointId, am_id: u8) -> Opcode {
        let endpoint = &mut self.table.endpoints[id];
        let imm_data = endpoint.make_imm_data(MessageType::ActiveMessage, am_id.into());
        Opcode::SendWithImm { imm_data }
    }

    /// Queues a request with a copy of `parts`: inline if they fit, and otherwise in a send buffer.
    #[inline(always)]
    fn post_copy(&mut self, id: EndpointId, opcode: Opcode, parts: [&[u8]; 2]) {
        if parts[0].len() + parts[1].len() <= self.max_inline {
            self.post_inline(id, opcode, parts, PostOptions::default());
        } else {
            let len = self.fill_send_buffer(parts).len;
            self.post_buffer(id, opcode, len as usize, PostOptions::default());
        }
    }
}
