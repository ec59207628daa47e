//! Requests: the handles of accepted operations, and their results.
//!
//! - `pool`: the state of every operation, and the completion queue.
//! - `mailbox`: drops, cancellations and wake-ups that arrive from other threads.
//! - `withdraw`: cancelling an operation, or detaching it from the caller's memory.

mod mailbox;
mod pool;
pub(crate) mod withdraw;

pub use mailbox::{Canceller, Waker};
pub(crate) use mailbox::{Mail, Mailbox};
pub(crate) use pool::{
    Action, ChildKind, Entry, FinishedSend, Kind, Notifier, PendingToken, Phase, Protocol,
    RequestPool, assign_bytes,
};

use crate::{Failure, Peer};

/// An accepted operation. [`Worker::wait`](crate::Worker::wait) returns its result.
///
/// Dropping a request is safe. A send, put or get continues. A receive is [withdrawn](crate::Worker::withdraw): a
/// message that it has matched returns to the unexpected queue, for another receive.
#[derive(Debug)]
#[must_use = "only `Worker::wait` reports whether the operation succeeded"]
pub struct Request(u64);

impl Request {
    /// The request of an operation that completed in the posting call and returns no buffer. No worker has id 0.
    pub(crate) const DONE: Self = Self(0);

    /// The exclusive upper bound of a pool index.
    pub(crate) const INDEX_LIMIT: u32 = 1 << 31;
    const RECEIVE_FLAG: u64 = Self::INDEX_LIMIT as u64;

    #[inline(always)]
    pub(crate) fn new(worker_id: u32, index: u32, is_receive: bool) -> Self {
        let flag = if is_receive { Self::RECEIVE_FLAG } else { 0 };
        Self(u64::from(worker_id) << 32 | flag | u64::from(index))
    }

    #[inline(always)]
    pub(crate) fn worker_id(&self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Returns whether this is [`DONE`](Self::DONE).
    #[inline(always)]
    pub(crate) fn is_immediate(&self) -> bool {
        self.0 == 0
    }

    /// Returns the index of the operation in its worker's pool.
    #[inline(always)]
    pub(crate) fn index(&self) -> u32 {
        (self.0 & (Self::RECEIVE_FLAG - 1)) as u32
    }

    /// Returns the pool index, and makes the caller responsible for the entry.
    #[inline(always)]
    pub(crate) fn into_index(self) -> u32 {
        std::mem::ManuallyDrop::new(self).index()
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if !self.is_immediate() {
            mailbox::report_drop(self.worker_id(), self.index(), self.0 & Self::RECEIVE_FLAG != 0);
        }
    }
}

/// Names an operation without owning it, in order to cancel it. The id of a completed operation names nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

impl RequestId {
    #[inline(always)]
    pub(crate) fn new(generation: u32, index: u32) -> Self {
        Self(u64::from(generation) << 32 | u64::from(index + 1))
    }

    /// Returns the generation and the pool index.
    #[inline(always)]
    pub(crate) fn split(self) -> (u32, u32) {
        ((self.0 >> 32) as u32, (self.0 as u32).wrapping_sub(1))
    }

    /// Converts the id to an integer, for other languages.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// Converts an integer to an id. Any value is safe.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// The result of an operation that succeeded.
#[derive(Debug, Default)]
#[doc(alias = "Status", alias = "recv_info")]
pub struct Done {
    /// The sender of a received message.
    pub peer: Peer,
    /// The tag of a received message.
    pub tag: u64,
    /// The number of bytes that a receive has written.
    pub len: usize,
    /// The length of a received message. It exceeds `len` only if the receive has truncated the message.
    pub message_len: usize,
    /// The immediate data of a received message.
    pub immediate: u64,
    /// The previous value of the word that a fetching atomic has modified.
    pub value: u64,
    /// The `Vec` that the operation owned or allocated. It is empty if there is none.
    pub buffer: Vec<u8>,
}

impl Done {
    /// Returns the message, if it was received into a `Vec`.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.buffer.get(..self.len).unwrap_or_default()
    }
}

/// An entry of a worker's completion queue.
#[derive(Debug)]
#[doc(alias = "CQE")]
pub struct Completion {
    /// The word that was passed to [`Worker::track`](crate::Worker::track).
    pub user_data: u64,
    /// The result of the operation.
    pub result: Result<Done, Failure>,
}
