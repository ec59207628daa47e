//! The table of operations that have been accepted, and whose completion has not been dispatched yet.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use crate::memory::KeepAlive;
use crate::provider::{DrainStatus, RmaDescriptor, Token};
use crate::{Buffer, Endpoint, OpError};

/// How an operation's completion is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CompletionMode {
    /// A completion with this token of the caller returns the operation's buffer.
    Report(u64),
    /// A completion with this token of the caller borrows the contents of the operation's bounce buffer.
    ReportWithBytes(u64),
    /// No completion is reported, and an error fails the endpoint. Any buffer is a bounce buffer.
    Silent,
}

impl CompletionMode {
    /// Returns the caller's token, if a completion is reported.
    pub fn token(self) -> Option<u64> {
        match self {
            Self::Report(token) | Self::ReportWithBytes(token) => Some(token),
            Self::Silent => None,
        }
    }
}

pub(crate) struct OperationState {
    pub endpoint: Endpoint,
    pub mode: CompletionMode,
    /// The number of queued steps, provider completions and emulation replies that the operation waits for. The count
    /// is 0 if the operation has finished or the entry is free.
    pub pending_count: u32,
    pub result: Result<u64, OpError>,
    /// Whether any step may have reached the provider, after which the operation cannot be cancelled.
    pub started: bool,
    /// Whether a device might still access the operation's memory, which has therefore been leaked.
    pub quarantined: bool,
    pub buffer: Option<Buffer>,
    pub keep_alives: Vec<KeepAlive>,
}

/// An event that the core generated, and that the current or next progress call dispatches.
pub(super) enum PendingEvent {
    /// The operation with this index in the table has finished.
    Completed(Token),
    /// The flush with this token of the caller has timed out.
    FlushTimedOut(Endpoint, u64),
    /// A post that returned `WouldBlock` can be retried.
    Writable(Endpoint),
    /// The endpoint has closed, with this error and reason.
    Closed(Endpoint, OpError, String),
}

/// A pool of operations. An operation's provider [`Token`] is its index plus 1.
#[derive(Default)]
pub(crate) struct OperationTable {
    entries: Vec<OperationState>,
    free_list: Vec<Token>,
    pub(super) pending_events: VecDeque<PendingEvent>,
    /// An empty vector whose allocation the next expansion of a block selection reuses.
    pub descriptor_scratch: Vec<RmaDescriptor>,
}

impl OperationTable {
    /// Allocates an operation with a pending count of 1, which the posting call holds until it commits the operation.
    #[inline]
    pub(super) fn allocate(&mut self, endpoint: Endpoint, mode: CompletionMode) -> Token {
        let op = self.free_list.pop().unwrap_or_else(|| self.append_entry(endpoint));
        let entry = &mut self[op];
        (entry.endpoint, entry.mode, entry.pending_count) = (endpoint, mode, 1);
        (entry.result, entry.started, entry.quarantined) = (Ok(0), false, false);
        op
    }

    #[cold]
    fn append_entry(&mut self, endpoint: Endpoint) -> Token {
        self.entries.push(OperationState {
            endpoint,
            mode: CompletionMode::Silent,
            pending_count: 0,
            result: Ok(0),
            started: false,
            quarantined: false,
            buffer: None,
            keep_alives: Vec::new(),
        });
        index_to_token(self.entries.len() - 1)
    }

    /// Increments the pending count of `op`.
    #[inline]
    pub fn add_pending(&mut self, op: Token) {
        self[op].pending_count += 1;
    }

    /// Decrements the pending count of `op`, and queues its completion when the count reaches 0.
    #[inline]
    pub fn finish_pending(&mut self, op: Token) {
        let entry = &mut self[op];
        entry.pending_count -= 1;
        if entry.pending_count == 0 {
            self.pending_events.push_back(PendingEvent::Completed(op));
        }
    }

    /// Records `result`, unless `op` has already failed, and decrements the pending count of `op`.
    #[inline]
    pub fn finish_pending_with(&mut self, op: Token, result: Result<u64, OpError>) {
        let entry = &mut self[op];
        entry.result = entry.result.and(result);
        self.finish_pending(op);
    }

    /// Validates the token of a provider's completion. Returns `None` unless it names an outstanding operation on
    /// `endpoint`.
    #[inline]
    pub(super) fn find_outstanding(&self, raw_token: u32, endpoint: Endpoint) -> Option<Token> {
        let token = NonZeroU32::new(raw_token)?;
        self.entries
            .get(token.get() as usize - 1)
            .filter(|entry| entry.pending_count > 0 && entry.endpoint == endpoint)
            .map(|_| Token(token))
    }

    /// Completes every outstanding operation on the closed `endpoint` with `error`. Unless the endpoint has drained,
    /// the memory of each started operation is quarantined.
    pub(super) fn fail_all(
        &mut self,
        endpoint: Endpoint,
        error: OpError,
        drain_status: DrainStatus,
    ) {
        for (index, entry) in self.entries.iter_mut().enumerate() {
            if entry.pending_count == 0 || entry.endpoint != endpoint {
                continue;
            }
            entry.pending_count = 0;
            entry.result = entry.result.and(Err(error));
            entry.quarantined = entry.started && drain_status == DrainStatus::Unknown;
            if entry.quarantined {
                std::mem::forget((entry.buffer.take(), std::mem::take(&mut entry.keep_alives)));
            }
            self.pending_events.push_back(PendingEvent::Completed(index_to_token(index)));
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.free_list.len() >= self.entries.len()
    }

    #[inline]
    pub(super) fn release(&mut self, op: Token) {
        self[op].keep_alives.clear();
        self.free_list.push(op);
    }
}

fn index_to_token(index: usize) -> Token {
    Token(NonZeroU32::MIN.saturating_add(index as u32))
}

impl Index<Token> for OperationTable {
    type Output = OperationState;

    #[inline]
    fn index(&self, op: Token) -> &OperationState {
        &self.entries[op.0.get() as usize - 1]
    }
}

impl IndexMut<Token> for OperationTable {
    #[inline]
    fn index_mut(&mut self, op: Token) -> &mut OperationState {
        &mut self.entries[op.0.get() as usize - 1]
    }
}
