//! One measurement, as the client describes it to the server.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use uct::transport::{AtomicKind, Direction, MemoryType};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub test: Test,
    pub transport: String,
    /// The client's device. The server prefers a device of this name, unless its own options or route select another.
    pub device: String,
    /// Whether tagged messages use the transport that the library selects, and not `transport`.
    pub automatic: bool,
    /// The memory types of the initiator and of the target.
    pub memory: [MemoryType; 2],
    pub layout: Layout,
    /// The length of one transfer or block, in bytes.
    pub size: usize,
    /// The number of blocks in a batch. It is 1 in the other tests.
    pub blocks: usize,
    /// The misalignment of each buffer, in bytes.
    pub offset: usize,
    pub length: PhaseLength,
    pub warmup: PhaseLength,
    /// The maximum number of outstanding operations.
    pub window: u64,
    pub bidirectional: bool,
    pub senders: usize,
    pub wait: WaitMode,
    pub verify: bool,
}

impl Job {
    /// Returns the number of bytes that one operation transfers.
    pub fn bytes_per_operation(&self) -> usize {
        self.size * self.blocks
    }

    /// Returns the number of processes that initiate operations concurrently.
    pub fn stream_count(&self) -> usize {
        if self.bidirectional { 2 } else { self.senders }
    }
}

/// The length of the warm-up or of the timed phase.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PhaseLength {
    /// A number of iterations.
    Count(u64),
    Time(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Test {
    /// Active message ping-pong
    AmLat,
    /// A stream of active messages
    AmBw,
    /// Put ping-pong; each side polls the last byte
    PutLat,
    /// A stream of puts
    PutBw,
    /// Gets, one at a time
    Get,
    /// A stream of gets
    GetBw,
    /// Atomic fetch-and-add, one at a time
    Fadd,
    /// Atomic swap, one at a time
    Swap,
    /// Atomic compare-and-swap, one at a time
    Cswap,
    /// A stream of atomic adds
    AddMr,
    /// Ping-pong of puts with a signal
    SignalLat,
    /// Batches of puts to scattered blocks
    PutBatch,
    /// Batches of gets from scattered blocks
    GetBatch,
    /// Tagged message ping-pong between heap buffers
    MsgLat,
    /// A stream of tagged messages between heap buffers
    MsgBw,
}

impl Test {
    pub fn is_ping_pong(self) -> bool {
        matches!(self, Self::AmLat | Self::PutLat | Self::SignalLat | Self::MsgLat)
    }

    pub fn is_one_at_a_time(self) -> bool {
        matches!(self, Self::Get | Self::Fadd | Self::Swap | Self::Cswap)
    }

    pub fn is_active_message(self) -> bool {
        matches!(self, Self::AmLat | Self::AmBw)
    }

    pub fn is_tagged(self) -> bool {
        matches!(self, Self::MsgLat | Self::MsgBw)
    }

    pub fn is_batch(self) -> bool {
        matches!(self, Self::PutBatch | Self::GetBatch)
    }

    pub fn atomic_kind(self) -> Option<AtomicKind> {
        match self {
            Self::Fadd | Self::AddMr => Some(AtomicKind::Add),
            Self::Swap => Some(AtomicKind::Swap),
            Self::Cswap => Some(AtomicKind::CompareSwap),
            _ => None,
        }
    }

    /// Returns whether data moves to the target or from it.
    pub fn direction(self) -> Direction {
        match self {
            Self::Get | Self::GetBw | Self::GetBatch => Direction::Get,
            _ => Direction::Put,
        }
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().unwrap_or_default().get_name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// A slice, copied by the call
    Short,
    /// Packed by a callback; a get returns the data in its completion
    Bcopy,
    /// Registered memory, with no copy
    Zcopy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum WaitMode {
    /// Busy-poll, and yield the CPU in a long wait
    Poll,
    /// Sleep on the interface's file descriptor
    Sleep,
}
