//! Send queue accounting: the available capacity, which work requests ask for a CQE
//! (`IBV_SEND_SIGNALED`), and what each CQE releases. A CQE also completes all earlier requests on
//! its queue.
//!
//! Requests have sequence numbers that start at 1 on each queue.

use slab::Slab;
use uct_core::Width;
use uct_core::provider::Token;

/// The send queue entries that user operations leave free: one for a credit grant or a flush request, and
/// one for the disconnect message.
const RESERVED_ENTRIES: u32 = 2;

/// The send resources that all endpoints of an interface share.
pub struct TxPool {
    tx_queue_len: u32,
    /// The number of CQ entries that no outstanding request has reserved.
    cq_available: u32,
    /// Indices of free send buffers. The list is never empty, so that a message can be packed before
    /// it is known to fit inline.
    free_buffers: Vec<u32>,
    /// Every request is signaled while `cq_available` is below this threshold. An idle endpoint, whose
    /// last unsignaled requests never complete, therefore cannot hold many CQ entries.
    cq_threshold: u32,
    /// Every request with a buffer is signaled while fewer buffers than this are free.
    buffer_threshold: usize,
    operations: Slab<OutstandingOperation>,
}

impl TxPool {
    pub fn new(tx_queue_len: u32, tx_cq_len: u32, buffer_count: u32) -> Self {
        Self {
            tx_queue_len,
            cq_available: tx_cq_len,
            free_buffers: (0..buffer_count).rev().collect(),
            cq_threshold: tx_cq_len - tx_cq_len / 4,
            buffer_threshold: (buffer_count - buffer_count / 4) as usize,
            operations: Slab::with_capacity(tx_cq_len as usize),
        }
    }

    /// Returns the index of the buffer that the next request with `uses_buffer` will take.
    #[inline]
    pub fn peek_buffer(&self) -> u32 {
        self.free_buffers[self.free_buffers.len() - 1]
    }
}

/// The resources that a work request holds until it completes, and how its completion is reported.
#[derive(Clone, Copy, Debug, Default)]
pub struct PostOptions {
    /// The request takes the buffer that [`TxPool::peek_buffer`] returns.
    pub uses_buffer: bool,
    /// The token to report on completion. A token implies `signaled`.
    pub token: Option<Token>,
    /// The width of the atomic result that the buffer receives and the token reports.
    pub fetch_width: Option<Width>,
    /// The request accesses the user's memory.
    pub zero_copy: bool,
    /// The request must generate a CQE.
    pub signaled: bool,
}

/// A request that holds a buffer or a token. Those of one queue form a circular linked list.
struct OutstandingOperation {
    sequence: u64,
    buffer_index: Option<u32>,
    token: Option<Token>,
    fetch_width: Option<Width>,
    next_index: u32,
}

/// The index of the send buffer that holds an atomic's result, and the result's width.
pub type FetchResult = (u32, Width);

/// The accounting state of one endpoint's send queue.
#[derive(Default)]
pub struct SendQueue {
    last_posted: u64,
    last_completed: u64,
    last_signaled: u64,
    last_zero_copy: u64,
    /// Maintained only if the backend's fence does not order RDMA writes.
    last_write: u64,
    buffer_count: u16,
    /// The number of this queue's entries in [`TxPool::operations`].
    operation_count: u16,
    /// The index of this queue's newest entry, whose `next_index` is that of the oldest entry.
    newest_operation: u32,
}

impl SendQueue {
    /// Returns the sequence number of the latest request.
    #[inline]
    pub fn last_posted(&self) -> u64 {
        self.last_posted
    }

    #[inline]
    pub fn outstanding_count(&self) -> u32 {
        (self.last_posted - self.last_completed) as u32
    }

    /// Whether a signaled request is outstanding, so that a completion will arrive.
    pub fn expects_completion(&self) -> bool {
        self.last_signaled > self.last_completed
    }

    /// Returns the sequence number of the last outstanding request that accesses the user's memory.
    pub fn last_zero_copy(&self) -> Option<u64> {
        Some(self.last_zero_copy).filter(|&sequence| sequence > self.last_completed)
    }

    /// Marks the latest request as an RDMA write.
    #[inline]
    pub fn mark_write(&mut self) {
        self.last_write = self.last_posted;
    }

    /// Whether a request that was marked with [`mark_write`](Self::mark_write) is outstanding.
    #[inline]
    pub fn has_outstanding_write(&self) -> bool {
        self.last_write > self.last_completed
    }

    /// Returns how many requests user operations may post. A queue never takes more CQ entries than it
    /// leaves for the other queues, so a stalled peer does not stall the interface.
    #[inline]
    pub fn available_count(&self, pool: &TxPool) -> u32 {
        let limit = pool.tx_queue_len.min(pool.cq_available);
        limit.saturating_sub(self.outstanding_count() + RESERVED_ENTRIES)
    }

    /// Whether this queue may take a send buffer. A queue never holds more buffers than remain free.
    #[inline]
    pub fn can_take_buffer(&self, pool: &TxPool) -> bool {
        self.buffer_count as usize + 1 < pool.free_buffers.len()
    }

    /// Returns how many requests can be posted before one must be signaled.
    #[inline]
    pub fn available_unsignaled_count(&self, pool: &TxPool) -> u32 {
        let unsignaled_count = (self.last_posted - self.last_signaled) as u32;
        let until_signaled = (pool.tx_queue_len / 4).saturating_sub(unsignaled_count + 1);
        let until_threshold = pool.cq_available.saturating_sub(pool.cq_threshold);
        self.available_count(pool).min(until_signaled).min(until_threshold)
    }

    /// Records `count` unsignaled requests that hold no buffer or token.
    #[inline]
    pub fn push_unsignaled(&mut self, pool: &mut TxPool, count: u32) {
        self.last_posted += u64::from(count);
        pool.cq_available -= count;
    }

    /// Whether one control request fits and leaves `keep_free` entries of this queue unused.
    pub fn can_post_control(&self, pool: &TxPool, keep_free: u32) -> bool {
        pool.cq_available > 0 && self.outstanding_count() + keep_free < pool.tx_queue_len
    }

    /// Records a request whose resources are available. Returns its `wr_id` if it must be signaled.
    #[inline(always)]
    pub fn push_request(&mut self, pool: &mut TxPool, options: PostOptions) -> Option<u32> {
        let PostOptions { uses_buffer, token, fetch_width, zero_copy, signaled } = options;
        self.push_unsignaled(pool, 1);
        let sequence = self.last_posted;
        let buffer_index = if uses_buffer { pool.free_buffers.pop() } else { None };
        self.buffer_count += u16::from(uses_buffer);
        if uses_buffer || token.is_some() {
            let index = pool.operations.vacant_key() as u32;
            let next_index = if self.operation_count == 0 {
                index
            } else {
                let newest = &mut pool.operations[self.newest_operation as usize];
                std::mem::replace(&mut newest.next_index, index)
            };
            let operation =
                OutstandingOperation { sequence, buffer_index, token, fetch_width, next_index };
            pool.operations.insert(operation);
            (self.operation_count, self.newest_operation) = (self.operation_count + 1, index);
        }
        if zero_copy {
            self.last_zero_copy = sequence;
        }
        let signaled = signaled
            || token.is_some()
            || sequence - self.last_signaled >= u64::from(pool.tx_queue_len / 4)
            || pool.cq_available < pool.cq_threshold
            || uses_buffer && pool.free_buffers.len() < pool.buffer_threshold;
        if signaled {
            self.last_signaled = sequence;
        }
        signaled.then_some(sequence as u32)
    }

    /// Returns the sequence number of the outstanding request whose low 32 bits are `wr_id`.
    #[inline]
    pub fn find_sequence(&self, wr_id: u32) -> Option<u64> {
        let distance = wr_id.wrapping_sub(self.last_completed as u32);
        let is_outstanding = (1..=self.outstanding_count()).contains(&distance);
        is_outstanding.then(|| self.last_completed + u64::from(distance))
    }

    /// Releases the resources of all requests up to and including `sequence`. If that request has a
    /// token, returns the token and the location of its result.
    #[inline]
    pub fn complete_through(
        &mut self,
        pool: &mut TxPool,
        sequence: u64,
    ) -> Option<(Token, Option<FetchResult>)> {
        pool.cq_available += (sequence - self.last_completed) as u32;
        self.last_completed = sequence;
        let mut completed = None;
        while let Some(operation) = self.pop_operation(pool, sequence) {
            pool.free_buffers.extend(operation.buffer_index);
            self.buffer_count -= u16::from(operation.buffer_index.is_some());
            let token = operation.token.filter(|_| operation.sequence == sequence);
            completed =
                token.map(|token| (token, operation.buffer_index.zip(operation.fetch_width)));
        }
        completed
    }

    /// Removes the oldest operation if its sequence number is at most `max_sequence`.
    #[inline]
    fn pop_operation(
        &mut self,
        pool: &mut TxPool,
        max_sequence: u64,
    ) -> Option<OutstandingOperation> {
        let (operations, newest) = (&mut pool.operations, self.newest_operation as usize);
        let oldest = (self.operation_count > 0).then(|| operations[newest].next_index as usize)?;
        (operations[oldest].sequence <= max_sequence).then(|| {
            operations[newest].next_index = operations[oldest].next_index;
            self.operation_count -= 1;
            operations.remove(oldest)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn one_request_per_quarter_queue_is_signaled_and_wr_ids_wrap() {
        let mut pool = TxPool::new(64, 1024, 16);
        let start = u64::from(u32::MAX) - 20;
        let mut queue = SendQueue {
            last_posted: start,
            last_completed: start,
            last_signaled: start,
            ..SendQueue::default()
        };
        let mut completion_count = 0;
        for _ in 0..160 {
            if let Some(wr_id) = queue.push_request(&mut pool, PostOptions::default()) {
                queue.complete_through(&mut pool, queue.find_sequence(wr_id).unwrap());
                assert_eq!(queue.find_sequence(wr_id), None);
                completion_count += 1;
            }
        }
        assert_eq!((completion_count, pool.cq_available), (10, 1024));
    }

    #[test]
    fn stalled_queue_leaves_half_of_the_buffers_free() {
        let mut pool = TxPool::new(256, 1024, 32);
        let mut stalled = SendQueue::default();
        while stalled.can_take_buffer(&pool) {
            stalled
                .push_request(&mut pool, PostOptions { uses_buffer: true, ..Default::default() });
        }
        assert_eq!(pool.free_buffers.len(), 16);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// Unsignaled requests generate no CQE, so a queue must never depend on them for resources.
        #[test]
        fn every_queue_has_resources_once_its_signaled_requests_complete(
            posts in prop::collection::vec((0..40usize, any::<bool>()), 0..600),
            buffer_count in 4..40u32,
        ) {
            let mut pool = TxPool::new(8, 32, buffer_count);
            let mut queues: Vec<_> = (0..40).map(|_| SendQueue::default()).collect();
            for (index, uses_buffer) in posts {
                let queue = &mut queues[index];
                if queue.available_count(&pool) > 0 && (!uses_buffer || queue.can_take_buffer(&pool)) {
                    queue.push_request(&mut pool, PostOptions { uses_buffer, ..Default::default() });
                }
            }
            for queue in &mut queues {
                queue.complete_through(&mut pool, queue.last_signaled);
            }
            // A put to a GPU after a fence needs the most entries: barrier, write, barrier and read.
            for queue in &queues {
                prop_assert!(queue.available_count(&pool) >= 4 && queue.can_take_buffer(&pool));
            }
        }
    }
}
