//! The GPU work of one interface: one stream, fed from a ring of work items in pinned memory.
//!
//! Work items accumulate in the ring until they are launched together. Each launch ends with the stream writing the
//! launch's sequence number to pinned memory, so polling for completions is one load and no driver call.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use ucs::Result;
use uct_core::OpError;
use uct_core::provider::{Direction, IndexedTransfer, RmaDescriptor};

use super::tables::{LaunchContext, TableCache};
use crate::domain::{ActiveGpu, HOST_LOCAL_KEY};
use crate::driver::{Driver, DriverError, DriverResult, is_complete};
use crate::gpu::Gpu;
use crate::kernel::Kernels;
use crate::memory::import::ImportedMapping;
use crate::memory::pinned::PinnedBuffer;
use crate::partition::{
    CopyPartitioner, HOST_ENGINE_THRESHOLD, StridedCopy, WorkItem, compute_engine_threshold,
};
use crate::settings::MultiprocessorLimit;
use crate::stream::OwnedStream;

/// The sequence number of a launch. The first launch is 1.
pub type LaunchSequence = u64;

/// The number of work items in the ring, and so the maximum in one launch.
const RING_CAPACITY: u64 = 1 << 17;
/// The driver blocks the caller once about a thousand commands are queued, and a launch is up to four commands.
const MAX_PENDING_LAUNCHES: usize = 128;
/// The maximum number of copy engine calls for one post, for the same reason.
const MAX_ENGINE_CALLS: usize = 256;
/// This many work items are launched without waiting for more. The threshold doubles for each pending launch.
const LAUNCH_THRESHOLD: u64 = 1024;
/// An indexed transfer of fewer blocks is posted as descriptors, which can share a launch with other posts.
const MIN_INDEXED_BLOCKS: u64 = 256;
/// Below this average block length, the host resolves the indices, because it also merges adjacent blocks.
const GPU_LOOKUP_THRESHOLD: u64 = 2048;
/// A post of at most this many bytes may wait for the rest of a burst.
const MAX_COALESCED_LEN: u64 = 64 << 10;
/// How long closing an endpoint or interface waits for the GPU.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_micros(20);

/// Everything that queued GPU work accesses. It is leaked if that work never finishes.
struct QueueResources {
    gpu: Arc<Gpu>,
    /// `None` until the domain has loaded the kernels. Until then the copy engines do all transfers.
    kernels: Option<Arc<Kernels>>,
    stream: OwnedStream,
    /// The ring, followed by the sequence number of the latest completed launch and by a copy of a signal counter.
    ring: PinnedBuffer,
    tables: TableCache,
    /// Mappings that must stay alive until the given launch completes.
    retained_mappings: VecDeque<(LaunchSequence, Arc<ImportedMapping>)>,
}

pub struct CopyQueue {
    domain: Arc<ActiveGpu>,
    resources: ManuallyDrop<QueueResources>,
    limit: MultiprocessorLimit,
    /// The block length from which the copy engines are used. It is 0 while there are no kernels.
    engine_threshold: u64,
    /// The ring position up to which the GPU has consumed the items. Positions grow, and wrap only as indices.
    consumed_position: u64,
    /// The ring position up to which the items have been launched.
    launched_position: u64,
    /// The ring position up to which the items have been written.
    written_position: u64,
    /// The end position of each launch that has not completed.
    pending_launches: VecDeque<u64>,
    /// The latest launch that is known to be complete.
    completed_sequence: LaunchSequence,
    /// Whether there is work that no launch covers yet.
    has_unlaunched_work: bool,
    /// The counter of a signal that is posted without the kernels. The latest launch reads it, and the next one writes
    /// the incremented value. No other work is accepted in between.
    pending_signal: Option<u64>,
    /// The number of posts since the last progress call.
    burst_post_count: usize,
    /// Whether the previous burst had more than one post.
    expects_burst: bool,
    error: Option<DriverError>,
}

impl CopyQueue {
    /// Creates the queue. This runs inside progress calls, so it loads the kernels only if no GPU work can exist.
    pub fn new(domain: Arc<ActiveGpu>, limit: MultiprocessorLimit) -> Result<Self> {
        if !domain.gpu.has_primary_context()? {
            domain.load_kernels();
        }
        if let Some(Err(error)) = domain.find_loaded_kernels() {
            return Err(error.clone());
        }
        let gpu = domain.gpu.clone();
        let ring_len = RING_CAPACITY as usize * size_of::<WorkItem>() + 2 * size_of::<u64>();
        let resources = QueueResources {
            ring: PinnedBuffer::allocate(&gpu, ring_len)?,
            stream: OwnedStream::new(&gpu)?,
            gpu,
            kernels: None,
            tables: TableCache::default(),
            retained_mappings: VecDeque::new(),
        };
        Ok(Self {
            domain,
            resources: ManuallyDrop::new(resources),
            limit,
            engine_threshold: 0,
            consumed_position: 0,
            launched_position: 0,
            written_position: 0,
            pending_launches: VecDeque::with_capacity(2 * MAX_PENDING_LAUNCHES),
            completed_sequence: 0,
            has_unlaunched_work: false,
            pending_signal: None,
            burst_post_count: 0,
            expects_burst: false,
            error: None,
        })
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.resources.gpu
    }

    /// The launch whose completion implies that all work posted so far is complete.
    pub fn posted_sequence(&self) -> LaunchSequence {
        self.launched_sequence() + u64::from(self.has_unlaunched_work)
    }

    /// The latest launch that has been submitted to the stream.
    pub fn launched_sequence(&self) -> LaunchSequence {
        self.completed_sequence + self.pending_launches.len() as u64
    }

    pub fn completed_sequence(&self) -> LaunchSequence {
        self.completed_sequence
    }

    pub fn is_idle(&self) -> bool {
        self.posted_sequence() == self.completed_sequence
    }

    /// The error that has stopped the queue permanently, if any.
    pub fn error(&self) -> Option<DriverError> {
        self.error
    }

    fn item_pointer(&self, position: u64) -> *mut WorkItem {
        (self.resources.ring.address() as *mut WorkItem)
            .wrapping_add((position % RING_CAPACITY) as usize)
    }

    fn completion_word(&self) -> *mut u64 {
        self.item_pointer(0).wrapping_add(RING_CAPACITY as usize).cast()
    }

    /// The pinned word into which the counter of `pending_signal` is read.
    fn counter_copy(&self) -> *mut u64 {
        self.completion_word().wrapping_add(1)
    }

    /// Makes driver calls unless the queue has failed. An error later fails all endpoints and their operations.
    fn call_driver(&mut self, calls: impl FnOnce(&Self, &Driver) -> DriverResult) {
        if self.error.is_none() {
            self.error =
                self.resources.gpu.push_context().and_then(|cuda| calls(self, &cuda)).err();
        }
    }

    /// Returns whether the kernels can be launched. `block_count` is the size of the post that asks.
    #[inline]
    fn acquire_kernels(&mut self, block_count: usize) -> bool {
        self.resources.kernels.is_some() || self.attach_kernels(block_count)
    }

    #[cold]
    fn attach_kernels(&mut self, block_count: usize) -> bool {
        let Some(Ok(kernels)) = self.domain.find_loaded_kernels() else {
            if block_count as u64 >= MIN_INDEXED_BLOCKS {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    tracing::warn!(
                        "a batch of {block_count} blocks takes one driver call per block, because the copy kernels \
                         are not loaded on {}; registering or allocating any memory of that GPU loads them",
                        self.resources.gpu.name()
                    );
                });
            }
            return false;
        };
        self.resources.kernels = Some(kernels.clone());
        self.engine_threshold = compute_engine_threshold(self.limit);
        true
    }

    fn free_item_count(&self) -> u64 {
        RING_CAPACITY - (self.written_position - self.consumed_position)
    }

    fn check_launch_capacity(&self) -> Result<(), OpError> {
        if self.pending_launches.len() < MAX_PENDING_LAUNCHES && self.pending_signal.is_none() {
            Ok(())
        } else {
            Err(OpError::WouldBlock)
        }
    }

    /// Returns whether the queue is idle. If so, resets the ring, so that the largest batch fits without wrapping.
    fn reset_if_idle(&mut self) -> bool {
        let is_idle = self.is_idle();
        if is_idle {
            (self.consumed_position, self.launched_position, self.written_position) = (0, 0, 0);
        }
        is_idle
    }

    /// Launches all of `transfer`. Returns `Unsupported` unless it has many blocks, they fit in the ring, and each
    /// is one work item. The core then posts the blocks as descriptors.
    ///
    /// # Safety
    /// The blocks stay valid until [`posted_sequence`](Self::posted_sequence) completes.
    pub unsafe fn post_indexed(
        &mut self,
        direction: Direction,
        transfer: &IndexedTransfer<'_>,
    ) -> Result<(), OpError> {
        // SAFETY: the core keeps the three arrays valid during this call.
        let (tables, mut index_pairs) =
            unsafe { ([transfer.local.get(), transfer.remote.get()], transfer.index_pairs.get()) };
        let partitioner = CopyPartitioner::for_total_bytes(transfer.total_bytes);
        let (block_count, max_block_len) =
            (index_pairs.len() as u64, u64::from(transfer.max_block_len));
        if !(MIN_INDEXED_BLOCKS..=RING_CAPACITY).contains(&block_count)
            || partitioner.splits_row(max_block_len)
            || !self.acquire_kernels(index_pairs.len())
            || max_block_len >= self.engine_threshold
        {
            return Err(OpError::Unsupported);
        }
        self.check_launch_capacity()?;
        self.reset_if_idle();
        if block_count > self.free_item_count() {
            return Err(OpError::WouldBlock);
        }
        if transfer.total_bytes >= GPU_LOOKUP_THRESHOLD * block_count {
            self.launch_pending();
            let (completed_sequence, sequence) =
                (self.completed_sequence, self.launched_sequence() + 1);
            let QueueResources { gpu, stream, tables: cache, .. } = &mut *self.resources;
            let launch =
                LaunchContext { gpu, stream: stream.handle(), completed_sequence, sequence };
            if let [Some(local), Some(remote)] = [0, 1]
                .map(|side| cache.make_resident(transfer.table_ids[side], tables[side], &launch))
            {
                // SAFETY: the blocks are valid as this function requires, and the ring has an item for each pair.
                unsafe { self.launch_index_pairs(direction, [local, remote], index_pairs) };
                return Ok(());
            }
        }
        // The GPU copies each batch of items while the host resolves the next, which is twice as large.
        let mut batch_len = CopyPartitioner::TARGET_ITEM_COUNT;
        while !index_pairs.is_empty() {
            let contiguous_count = RING_CAPACITY - self.written_position % RING_CAPACITY;
            let count = batch_len.min(contiguous_count).min(index_pairs.len() as u64) as usize;
            // SAFETY: these items are inside the ring, and no pending launch reads them.
            let items = unsafe {
                std::slice::from_raw_parts_mut(self.item_pointer(self.written_position), count)
            };
            self.written_position +=
                partitioner.resolve_indices(direction, tables, &index_pairs[..count], items) as u64;
            self.has_unlaunched_work = true;
            self.launch_pending();
            (index_pairs, batch_len) = (&index_pairs[count..], (2 * batch_len).min(RING_CAPACITY));
        }
        Ok(())
    }

    /// Launches the kernel that resolves `index_pairs` in the resident `tables`. All earlier work has been launched.
    ///
    /// # Safety
    /// The blocks stay valid until the launch completes, and the ring has one free item for each pair.
    unsafe fn launch_index_pairs(
        &mut self,
        direction: Direction,
        tables: [u64; 2],
        index_pairs: &[[u32; 2]],
    ) {
        // Four pairs share one item, so the pairs fit even if the items at the end of the ring are skipped.
        let item_count = size_of_val(index_pairs).div_ceil(size_of::<WorkItem>()) as u64;
        if self.written_position % RING_CAPACITY + item_count > RING_CAPACITY {
            self.written_position = self.written_position.next_multiple_of(RING_CAPACITY);
        }
        let first_pair = self.item_pointer(self.written_position).cast::<[u32; 2]>();
        // SAFETY: these items are inside the ring, and no pending launch reads them.
        unsafe { first_pair.copy_from_nonoverlapping(index_pairs.as_ptr(), index_pairs.len()) };
        let pinned_pairs = std::ptr::slice_from_raw_parts(first_pair, index_pairs.len());
        self.call_driver(|queue, cuda| {
            let QueueResources { kernels, stream, .. } = &*queue.resources;
            let kernels = kernels.as_ref().expect("`post_indexed` acquires the kernels");
            // SAFETY: the pairs, the tables and the blocks all stay valid until the launch completes.
            unsafe {
                kernels.launch_indexed_copy(
                    cuda,
                    stream.handle(),
                    pinned_pairs,
                    (direction, tables),
                    queue.limit,
                )
            }
        });
        self.written_position += item_count;
        self.launched_position = self.written_position;
        self.launch_with_signal(None);
    }

    /// Records that the caller has stopped posting for now, and launches the accumulated work.
    #[inline]
    pub fn end_burst(&mut self) {
        if self.burst_post_count > 0 {
            self.expects_burst = std::mem::take(&mut self.burst_post_count) > 1;
        }
        self.launch_pending();
    }

    /// Accepts as many of `descriptors` as fit, at least 1, and returns their count. The launch is postponed if
    /// `is_corked`, or for small copies while the GPU is busy or a burst is expected.
    ///
    /// # Safety
    /// The memory that the descriptors name stays valid until [`posted_sequence`](Self::posted_sequence) completes.
    pub unsafe fn post_copies(
        &mut self,
        direction: Direction,
        descriptors: &[RmaDescriptor],
        is_corked: bool,
    ) -> Result<usize, OpError> {
        self.check_launch_capacity()?;
        let is_single_block = matches!(descriptors, [RmaDescriptor { count: 1, .. }]);
        self.acquire_kernels(descriptors.len());
        let is_idle = self.reset_if_idle();
        // Launching the first post of a burst by itself would take as long as all the others together.
        let expects_more = is_corked
            || self.expects_burst
                && is_single_block
                && descriptors[0].len <= MAX_COALESCED_LEN
                && self.written_position - self.launched_position < LAUNCH_THRESHOLD;
        self.burst_post_count += 1;
        // For one block of any length, an engine call finishes sooner than a kernel.
        let gpu_threshold =
            if is_idle && !expects_more && is_single_block { 0 } else { self.engine_threshold };
        let host_threshold = gpu_threshold.min(HOST_ENGINE_THRESHOLD);
        let (partitioner, ring) = (CopyPartitioner::new(descriptors), self.item_pointer(0));
        let (mut accepted_count, mut engine_call_count) = (0, 0);
        for descriptor in descriptors {
            let copy = StridedCopy::new(descriptor, direction);
            let threshold =
                if descriptor.local_key == HOST_LOCAL_KEY { host_threshold } else { gpu_threshold };
            if descriptor.len >= threshold {
                // SAFETY: the memory stays valid until the next launch completes, as this function requires.
                unsafe { self.copy_with_engine(&copy) };
                engine_call_count += copy.row_count as usize;
            } else if partitioner.count_items(&copy) <= self.free_item_count() {
                let mut position = self.written_position;
                partitioner.split_copy(&copy, |item| {
                    // SAFETY: the item is inside the ring, and no pending launch reads it.
                    unsafe { ring.add((position % RING_CAPACITY) as usize).write(item) };
                    position += 1;
                });
                self.written_position = position;
            } else {
                break;
            }
            accepted_count += 1;
            if engine_call_count >= MAX_ENGINE_CALLS {
                break;
            }
        }
        if accepted_count == 0 {
            return Err(if is_idle { OpError::TooLarge } else { OpError::WouldBlock });
        }
        self.has_unlaunched_work = true;
        let launch_threshold = LAUNCH_THRESHOLD << self.pending_launches.len().min(5);
        if engine_call_count > 0
            || !expects_more
                && (is_idle || self.written_position - self.launched_position >= launch_threshold)
        {
            self.launch_pending();
        }
        Ok(accepted_count)
    }

    /// # Safety
    /// The memory of `copy` stays valid until the next launch completes.
    #[inline(never)]
    unsafe fn copy_with_engine(&mut self, copy: &StridedCopy) {
        self.call_driver(|queue, cuda| {
            (0..copy.row_count).map(|row| copy.row_addresses(row)).try_for_each(
                |(source, target)| {
                    // SAFETY: both rows stay valid until the stream has copied them, as this function requires.
                    unsafe {
                        cuda.cuMemcpyAsync(
                            target,
                            source,
                            copy.len as usize,
                            queue.resources.stream.handle(),
                        )
                    }
                },
            )
        });
    }

    /// Increments the word at `counter` after all work posted so far.
    ///
    /// # Safety
    /// `counter` is an aligned 64-bit word inside `mapping`.
    pub unsafe fn post_signal(
        &mut self,
        counter: u64,
        mapping: Arc<ImportedMapping>,
    ) -> Result<(), OpError> {
        self.check_launch_capacity()?;
        if self.acquire_kernels(0) {
            self.launch_with_signal(Some(counter));
        } else {
            let (source, target) = (counter, self.counter_copy() as u64);
            // SAFETY: both words stay valid until the launch after this one completes.
            self.call_driver(|queue, cuda| unsafe {
                cuda.cuMemcpyAsync(target, source, 8, queue.resources.stream.handle())
            });
            self.launch_with_signal(None);
            (self.pending_signal, self.has_unlaunched_work) = (Some(counter), true);
        }
        self.retain_until_complete(mapping);
        Ok(())
    }

    /// Writes the incremented value of `counter`, which the completed launches have read.
    #[cold]
    fn finish_pending_signal(&mut self, counter: u64) {
        // SAFETY: the stream has written the copy, and the counter's mapping is retained until this launch completes.
        self.call_driver(|queue, cuda| unsafe {
            let count = queue.counter_copy().read_volatile().wrapping_add(1);
            cuda.cuStreamWriteValue64_v2(queue.resources.stream.handle(), counter, count, 0)
        });
        self.launch_with_signal(None);
    }

    /// Keeps `mapping` alive until all work posted so far is complete.
    pub fn retain_until_complete(&mut self, mapping: Arc<ImportedMapping>) {
        let sequence = self.posted_sequence();
        self.resources.retained_mappings.push_back((sequence, mapping));
    }

    /// Submits the accumulated work to the GPU. Later work starts after it.
    #[inline]
    pub fn launch_pending(&mut self) {
        if self.has_unlaunched_work && self.pending_signal.is_none() {
            self.launch_with_signal(None);
        }
    }

    /// Enqueues the copy kernel for the unlaunched items, the increment of `counter`, and the completion write.
    fn launch_with_signal(&mut self, counter: Option<u64>) {
        let sequence = self.launched_sequence() + 1;
        self.call_driver(|queue, cuda| {
            let stream = queue.resources.stream.handle();
            let (launched, written) = (queue.launched_position, queue.written_position);
            let wrap = written.min((launched / RING_CAPACITY + 1) * RING_CAPACITY);
            // SAFETY: the items stay in the ring, and their memory and the counter stay valid, until the completion
            // write has been observed.
            unsafe {
                // Without the kernels there are neither items nor signals.
                if let Some(kernels) = &queue.resources.kernels {
                    for (start, end) in [(launched, wrap), (wrap, written)] {
                        if start < end {
                            let (items, item_count) =
                                (queue.item_pointer(start), (end - start) as u32);
                            kernels.launch_copy(cuda, stream, items, item_count, queue.limit)?;
                        }
                    }
                    if let Some(counter) = counter {
                        kernels.launch_signal(cuda, stream, counter)?;
                    }
                }
                cuda.cuStreamWriteValue64_v2(stream, queue.completion_word() as u64, sequence, 0)
            }
        });
        (self.launched_position, self.has_unlaunched_work) = (self.written_position, false);
        self.pending_launches.push_back(self.launched_position);
    }

    /// Retires the launches that the GPU has completed.
    #[inline]
    pub fn poll_completions(&mut self) {
        // SAFETY: the word is aligned, lives as long as `self`, and only the stream writes it.
        let word = unsafe { AtomicU64::from_ptr(self.completion_word()) };
        // Pairs with the stream's fence before its write: the copies are complete, and the items have been read.
        let sequence = word.load(Ordering::Acquire);
        while self.completed_sequence < sequence
            && let Some(end_position) = self.pending_launches.pop_front()
        {
            self.completed_sequence += 1;
            self.consumed_position = end_position;
        }
        if let Some(counter) = self.pending_signal.take_if(|_| self.pending_launches.is_empty()) {
            self.finish_pending_signal(counter);
        }
        let mappings = &mut self.resources.retained_mappings;
        while mappings.pop_front_if(|(last_use, _)| *last_use <= sequence).is_some() {}
    }

    /// Asks the driver about the stream, and records any error. Returns whether the stream is idle or has failed.
    pub fn query_stream(&mut self) -> bool {
        let QueueResources { gpu, stream, .. } = &*self.resources;
        // SAFETY: the queue owns the stream.
        let is_idle = gpu
            .push_context()
            .and_then(|cuda| is_complete(unsafe { cuda.cuStreamQuery(stream.handle()) }));
        self.error = self.error.or(is_idle.err());
        is_idle.unwrap_or(true)
    }

    /// Waits up to [`DRAIN_TIMEOUT`]. Returns whether the work up to `sequence` can no longer access memory.
    pub fn drain(&mut self, sequence: LaunchSequence) -> bool {
        if sequence > self.launched_sequence() {
            self.launch_pending();
        }
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        loop {
            self.poll_completions();
            if self.completed_sequence >= sequence
                || self.query_stream() && (self.pending_signal.is_none() || self.error.is_some())
            {
                return true;
            }
            if Instant::now() > deadline {
                return false;
            }
            std::thread::sleep(DRAIN_POLL_INTERVAL);
        }
    }
}

impl Drop for CopyQueue {
    fn drop(&mut self) {
        if self.drain(self.posted_sequence()) {
            // SAFETY: the resources are dropped only here, and the GPU no longer uses them.
            unsafe { ManuallyDrop::drop(&mut self.resources) };
        }
    }
}
