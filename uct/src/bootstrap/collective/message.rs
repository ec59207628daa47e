//! The control messages of a collective, and the data that they carry.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use ucs::{Error, Result};

use crate::bootstrap::wire::{ByteBuffer, WireError};

/// An all-gather part of at most this length travels through the tree, whatever the world size.
const INLINE_PART_THRESHOLD: usize = 4 << 10;

/// A longer part also travels through the tree if parts of its length add up to at most this.
const INLINE_TOTAL_THRESHOLD: usize = 64 << 10;

/// A collective operation with the arguments that must be equal on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    Barrier,
    /// An all-gather in which every rank contributes `length` bytes.
    AllGather {
        length: usize,
    },
    /// An all-gather in which the lengths can differ, like `MPI_Allgatherv`.
    AllGatherUneven,
    Broadcast {
        root: usize,
    },
}

impl Operation {
    /// Returns the prefix of the operation's error messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::AllGather { .. } | Self::AllGatherUneven => "all-gather",
            Self::Broadcast { .. } => "broadcast",
        }
    }

    /// Returns the number of parts in the result, in a world of `size` ranks.
    pub fn part_count(self, size: usize) -> usize {
        match self {
            Self::Barrier => 0,
            Self::AllGather { .. } | Self::AllGatherUneven => size,
            Self::Broadcast { .. } => 1,
        }
    }

    /// Returns whether a part of `length` bytes travels through the tree, and not around the ring.
    pub fn is_inline(self, length: usize, size: usize) -> bool {
        matches!(self, Self::Broadcast { .. })
            || length <= INLINE_PART_THRESHOLD
            || length.saturating_mul(size) <= INLINE_TOTAL_THRESHOLD
    }
}

impl Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Barrier => f.write_str("a barrier"),
            Self::AllGather { length } => write!(f, "an all-gather of {length} bytes"),
            Self::AllGatherUneven => f.write_str("an uneven all-gather"),
            Self::Broadcast { root } => write!(f, "a broadcast from rank {root}"),
        }
    }
}

/// The parts that the ranks of a subtree contribute, in rank order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parts {
    pub lengths: Vec<usize>,
    /// The concatenated parts, or `None` if any of them is too long to be inline.
    pub data: Option<ByteBuffer>,
}

impl Parts {
    pub fn new(part: Option<&[u8]>, is_inline: bool) -> Self {
        Self {
            lengths: part.map(<[u8]>::len).into_iter().collect(),
            data: is_inline.then(|| ByteBuffer(part.unwrap_or_default().into())),
        }
    }

    pub fn append(&mut self, other: Self) {
        self.lengths.extend(other.lengths);
        match (&mut self.data, other.data) {
            (Some(data), Some(other_data)) => data.0.extend(other_data.0),
            _ => self.data = None,
        }
    }

    /// Splits inline data into its parts. Returns `None` if the data is not inline.
    pub fn split(&self, expected_count: usize) -> Result<Option<Vec<Vec<u8>>>> {
        let create_error = || {
            let (count, length) =
                (self.lengths.len(), self.data.as_ref().map_or(0, |data| data.0.len()));
            let reason =
                format!("part_count={count}, expected {expected_count}, data_length={length}");
            Error::invalid("malformed result", reason)
        };
        if self.lengths.len() != expected_count {
            return Err(create_error());
        }
        let Some(ByteBuffer(data)) = &self.data else { return Ok(None) };
        let mut remaining = &data[..];
        let parts = self.lengths.iter().map(|&length| remaining.split_off(..length).map(Vec::from));
        parts.collect::<Option<_>>().map(Some).ok_or_else(create_error)
    }
}

/// A control message between two ranks that are in the same collective.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// Child to parent: every rank of the child's subtree has arrived. The error is an operation mismatch.
    Gather(Operation, Result<Parts, WireError>),
    /// Parent to child: every rank has arrived, and this is the result.
    Release(Result<Parts, WireError>),
    /// The collective has failed. The receiver forwards this to its tree neighbours.
    Abort(WireError),
    /// The sender's timeout has expired, and it asks the receiver to find the missing ranks.
    Timeout,
    /// The reply to `Timeout`.
    TimeoutAck,
    /// Asks whether the receiver has arrived.
    StatusRequest,
    /// The reply to `StatusRequest`, with the children whose `Gather` the sender still lacks.
    Status { pending_children: Vec<usize> },
}
