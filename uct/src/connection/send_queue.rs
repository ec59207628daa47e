//! What a connection has to send and its transport has not accepted yet.
//!
//! A *lane* is one transport endpoint of the connection. A batch's *staged* blocks are those that pass through bounce
//! buffers, and its *notification* is a tagged message that follows its data.

use std::collections::VecDeque;

use uct_core::{Atomic, Direction};

use crate::proto::wire::{Control, DataTarget};
use crate::request::PendingToken;
use crate::tag::MessageHeader;
use crate::{Batch, RemoteKey};

/// A key and an offset in its region.
type RemoteAddress = (RemoteKey, u64);

/// The next step of a queued operation. The operation's pool entry has its local buffer.
pub enum Operation {
    /// A tagged or active message.
    Send {
        header: MessageHeader,
        is_synchronous: bool,
    },
    /// A put or get, and the signal that follows it.
    Transfer {
        direction: Direction,
        remote: RemoteAddress,
        signal: Option<RemoteAddress>,
    },
    Batch {
        batch: Batch,
        step: BatchStep,
    },
    Atomic {
        remote: RemoteAddress,
        atomic: Atomic,
        is_fetching: bool,
    },
    /// An increment of the remote counter at this address.
    Signal(RemoteAddress),
    Fence,
    /// A flush. With `covers_sends`, it also waits for the earlier rendezvous sends.
    Flush {
        covers_sends: bool,
    },
    /// Completes as soon as the connection is open.
    Connect,
}

/// The next step of a batch: its data, then its optional signal, and then its optional notification.
#[derive(Clone, Copy)]
pub enum BatchStep {
    /// The lane batches and then the staged blocks, from this position on.
    Transfers(usize),
    FenceBeforeSignal,
    Signal,
    FenceBeforeNotification,
}

impl Operation {
    /// Returns whether the operation must not wait for the peer's progress, and so not behind a send that does.
    fn is_one_sided(&self) -> bool {
        !matches!(self, Self::Send { .. } | Self::Connect)
    }
}

/// A protocol message that the peer is waiting for.
pub enum Reply {
    /// A control message, such as an RTR or an ATS.
    Control(Control),
    /// Rendezvous data out of the host buffer of the operation `token`.
    Data { token: PendingToken, offset: usize, len: usize, target: DataTarget },
    /// A pipeline fragment that is ready for its transport.
    Fragment(u32),
}

impl From<Control> for Reply {
    fn from(control: Control) -> Self {
        Self::Control(control)
    }
}

pub struct QueuedOperation {
    pub token: PendingToken,
    pub operation: Operation,
}

#[derive(Default)]
pub struct SendQueue {
    /// The program's operations in posting order, with their sequence numbers. A cancelled one leaves `None`.
    operations: VecDeque<(u64, Option<QueuedOperation>)>,
    operation_count: usize,
    one_sided_count: usize,
    next_sequence: u64,
    /// Whether the first operation is a send that waits for credits.
    pub is_credit_blocked: bool,
    /// They are sent before `operations`.
    pub replies: VecDeque<Reply>,
    /// The operations that the transport has accepted, but still buffers in user space.
    pub buffered: Vec<PendingToken>,
}

impl SendQueue {
    /// Returns the number of queued operations, without replies.
    pub fn len(&self) -> usize {
        self.operation_count
    }

    pub fn is_idle(&self) -> bool {
        self.operation_count == 0 && self.replies.is_empty()
    }

    pub fn has_one_sided_operations(&self) -> bool {
        self.one_sided_count > 0
    }

    /// Appends an operation, and returns the sequence number by which it can be removed.
    pub fn push_back(&mut self, queued: QueuedOperation) -> u64 {
        self.count_insertion(&queued);
        self.next_sequence += 1;
        self.operations.push_back((self.next_sequence, Some(queued)));
        self.next_sequence
    }

    /// Returns what [`pop_front`](Self::pop_front) has removed.
    pub fn push_front(&mut self, sequence: u64, queued: QueuedOperation) {
        self.count_insertion(&queued);
        self.operations.push_front((sequence, Some(queued)));
    }

    pub fn pop_front(&mut self) -> Option<(u64, QueuedOperation)> {
        loop {
            if let (sequence, Some(queued)) = self.operations.pop_front()? {
                self.count_removal(&queued);
                return Some((sequence, queued));
            }
        }
    }

    /// Removes the first operation, if it is a flush.
    pub fn pop_flush(&mut self) -> Option<PendingToken> {
        let (sequence, queued) = self.pop_front()?;
        if let Operation::Flush { .. } = queued.operation {
            return Some(queued.token);
        }
        self.push_front(sequence, queued);
        None
    }

    /// Removes the operation with `sequence`, in amortized logarithmic time.
    pub fn remove(&mut self, sequence: u64) -> Option<PendingToken> {
        let position =
            self.operations.binary_search_by_key(&sequence, |(sequence, _)| *sequence).ok()?;
        let queued = self.operations[position].1.take()?;
        self.count_removal(&queued);
        if self.operations.len() > 2 * self.operation_count {
            self.operations.retain(|(_, queued)| queued.is_some());
        }
        Some(queued.token)
    }

    /// Returns the tokens of everything that is queued or buffered.
    pub fn into_tokens(self) -> impl Iterator<Item = PendingToken> {
        let operations = self.operations.into_iter().filter_map(|(_, queued)| Some(queued?.token));
        let data = self.replies.into_iter().filter_map(|reply| match reply {
            Reply::Data { token, .. } => Some(token),
            _ => None,
        });
        self.buffered.into_iter().chain(operations).chain(data)
    }

    fn count_insertion(&mut self, queued: &QueuedOperation) {
        self.operation_count += 1;
        self.one_sided_count += usize::from(queued.operation.is_one_sided());
    }

    fn count_removal(&mut self, queued: &QueuedOperation) {
        self.operation_count -= 1;
        self.one_sided_count -= usize::from(queued.operation.is_one_sided());
    }
}
