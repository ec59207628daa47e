//! The state that one GPU stream shares with two host threads: the proxy, which runs transfer tasks on its behalf, and
//! the release thread, which drops the memory of its completed operations.
//!
//! The stream starts a batch of tasks by writing the batch's sequence number to the *doorbell*, and waits until the
//! proxy stores that number in the *completion counter*. An *indirect copy* is a queued copy that reads its addresses
//! and length from a descriptor, which the proxy writes just before the copy runs.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use ucs::{Error, Result};
use uct_core::Access;
use uct_core::provider::{self, CopyDescriptor};

use super::in_flight::InFlightList;
use super::lock;
use super::proxy::Task;
use super::signal::UNBLOCKED;
use crate::{Context, Region};

const DOORBELL_OFFSET: usize = 0;
const COMPLETION_COUNTER_OFFSET: usize = 64;
const DESCRIPTORS_OFFSET: usize = 128;

/// Tasks that the proxy starts together, in order, once the doorbell reaches `sequence`.
pub struct TaskBatch {
    pub sequence: u64,
    pub tasks: Vec<Task>,
}

/// A point in a stream's work. The stream has passed it when it has written `doorbell`, and the proxy has completed
/// the batch with the sequence number `batch`.
#[derive(Clone, Copy, Default)]
pub struct StreamPosition {
    pub doorbell: u64,
    pub batch: u64,
}

/// One stream's task queue, synchronization words and unreported failure.
pub struct ProxyQueue {
    /// Host memory that the stream accesses: the doorbell, which the stream writes; the completion counter, which is
    /// the sequence number of the last completed batch; and the descriptors of the stream's indirect copies.
    control_region: Region,
    /// The batches that the proxy has not taken yet.
    submitted_batches: Mutex<VecDeque<TaskBatch>>,
    /// The first failure that has not been reported.
    failure: Mutex<Option<Error>>,
    staged_bytes: AtomicU64,
    /// Keeps the memory of queued operations alive until they have completed.
    pub in_flight: InFlightList,
    /// The GPU stream that uses this queue. It is cleared before that stream can be destroyed.
    pub gpu_stream: Mutex<Option<provider::Stream>>,
}

impl ProxyQueue {
    /// The maximum number of indirect copies in one group of operations.
    pub const MAX_DESCRIPTORS: usize = 4096;

    pub fn new(context: &Context) -> Result<Self> {
        let len = get_descriptor_offset(Self::MAX_DESCRIPTORS);
        Ok(Self {
            control_region: context.allocate(len, Access::LOCAL_WRITE)?,
            submitted_batches: Mutex::default(),
            failure: Mutex::default(),
            staged_bytes: AtomicU64::new(0),
            in_flight: InFlightList::default(),
            gpu_stream: Mutex::default(),
        })
    }

    pub fn control_region(&self) -> &Region {
        &self.control_region
    }

    fn get_word(&self, offset: usize) -> &AtomicU64 {
        self.control_region.atomic_u64(offset).expect("control words are aligned and in bounds")
    }

    pub fn doorbell(&self) -> &AtomicU64 {
        self.get_word(DOORBELL_OFFSET)
    }

    pub fn completion_counter(&self) -> &AtomicU64 {
        self.get_word(COMPLETION_COUNTER_OFFSET)
    }

    pub fn has_passed(&self, position: StreamPosition) -> bool {
        // These pair with the stream's write and the proxy's release store. Neither accesses earlier memory afterwards.
        self.doorbell().load(Ordering::Acquire) >= position.doorbell
            && self.completion_counter().load(Ordering::Acquire) >= position.batch
    }

    pub fn get_descriptor_address(&self, index: usize) -> usize {
        self.get_word(get_descriptor_offset(index)).as_ptr() as usize
    }

    /// Writes the descriptor of an indirect copy. The next store to the completion counter publishes it.
    pub fn set_descriptor(&self, index: usize, CopyDescriptor { to, from, len }: CopyDescriptor) {
        for (offset, value) in
            std::iter::zip((get_descriptor_offset(index)..).step_by(8), [to, from, len])
        {
            self.get_word(offset).store(value, Ordering::Relaxed);
        }
    }

    /// Lets the stream run to its end without a proxy. Its indirect copies then copy nothing.
    pub fn unblock_stream(&self) {
        for index in 0..Self::MAX_DESCRIPTORS {
            let len_offset =
                get_descriptor_offset(index) + std::mem::offset_of!(CopyDescriptor, len);
            self.get_word(len_offset).store(0, Ordering::Relaxed);
        }
        // Pairs with the stream's wait, after which the empty descriptors are visible.
        self.completion_counter().store(UNBLOCKED, Ordering::Release);
    }

    pub fn lock_submitted_batches(&self) -> MutexGuard<'_, VecDeque<TaskBatch>> {
        lock(&self.submitted_batches)
    }

    /// Records `error`, unless an earlier failure is still unreported.
    pub fn record_failure(&self, error: Error) {
        lock(&self.failure).get_or_insert(error);
    }

    /// Records the `error` with which a peer's connection has ended. A connection that has timed out is reported as
    /// unavailable, because `TimedOut` from `synchronize` means that the stream is still running.
    pub fn record_peer_failure(&self, error: Error) {
        let is_timeout = error.kind() == ucs::ErrorKind::TimedOut;
        self.record_failure(if is_timeout {
            error.with_kind(ucs::ErrorKind::Unavailable)
        } else {
            error
        });
    }

    pub fn take_failure(&self) -> Result<()> {
        lock(&self.failure).take().map_or(Ok(()), Err)
    }

    pub fn staged_bytes(&self) -> u64 {
        self.staged_bytes.load(Ordering::Relaxed)
    }

    pub fn add_staged_bytes(&self, len: usize) {
        self.staged_bytes.fetch_add(len as u64, Ordering::Relaxed);
    }

    /// Prepares the queue of a dropped stream for a new one.
    pub fn reset(&self) {
        self.staged_bytes.store(0, Ordering::Relaxed);
        if let Err(error) = self.take_failure() {
            tracing::warn!("a dropped stream had an unreported failure: {error}");
        }
    }
}

const fn get_descriptor_offset(index: usize) -> usize {
    DESCRIPTORS_OFFSET + index * size_of::<CopyDescriptor>()
}
