//! A transport's capabilities, and whether each operation is native, emulated or unsupported.

use bitflags::bitflags;

use crate::{AtomicKind, Width};

/// The operations that a transport implements natively, and its ordering and registration properties.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Features(u32);

bitflags! {
    impl Features: u32 {
        /// The transport has reliable, ordered active messages, with which the core can emulate every other operation.
        const MESSAGES = 1 << 0;
        /// The transport sends zero-copy active messages that are gathered from registered memory.
        const GATHER = 1 << 1;
        /// A message can be followed by a bulk byte stream, which is written from and read into the caller's memory.
        const BULK = 1 << 2;
        /// The transport has native put and get operations.
        const TRANSFER = 1 << 3;
        /// Posting many blocks in one call is cheaper than posting each block separately.
        const BATCH = 1 << 4;
        /// The transport accepts strided RMA descriptors, so the core does not expand them.
        const STRIDES = 1 << 5;
        /// The transport can increment a remote counter after the data of earlier puts has been written.
        const SIGNAL = 1 << 6;
        /// The transport has a native flush. Without this feature, a flush is a round trip of active messages.
        const FLUSH = 1 << 7;
        /// An imported key can provide a pointer to the remote memory.
        const DIRECT = 1 << 8;
        /// Endpoints connect by exchanging their addresses out of band, as with `UCT_IFACE_FLAG_CONNECT_TO_EP`. The
        /// active side's address is the offer, and the passive side's is the answer.
        const OFFERS = 1 << 9;
        /// Native transfers require registered local memory. The core emulates transfers of unregistered memory.
        const NEEDS_REGISTRATION = 1 << 10;
        /// The transport prefers to register GPU memory through a dma-buf.
        const DMABUF = 1 << 11;
        /// The target validates keys, bounds and access rights, and deregistering a region revokes its key.
        const ENFORCES_KEYS = 1 << 12;
        /// Puts are written to remote memory in the order in which they were posted, even without a fence.
        const ORDERED = 1 << 13;
        /// Posted operations can stay in user space until the next `uncork` or `progress` call.
        const COALESCES = 1 << 14;
        /// A native signal increments its counter only when the target makes progress.
        const SIGNALS_NEED_PROGRESS = 1 << 15;
        /// The local side of a transfer can be host memory, although the transport cannot access remote host memory.
        const LOCAL_HOST = 1 << 16;
        /// The peers are processes on this host, and an endpoint can provide an attachment to its peer.
        const ATTACH = 1 << 17;
    }
}

/// The type of a memory range.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
#[repr(u32)]
pub enum MemoryType {
    /// The CPU can load and store the memory. This includes pinned memory.
    #[default]
    Host = 1,
    /// The memory belongs to an accelerator. This includes managed memory.
    Gpu = 2,
}

/// A set of memory types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct MemoryTypes(u32);

bitflags! {
    impl MemoryTypes: u32 {
        /// The set contains host memory.
        const HOST = MemoryType::Host as u32;
        /// The set contains GPU memory.
        const GPU = MemoryType::Gpu as u32;
    }
}

impl MemoryTypes {
    /// Returns whether the set contains `memory`.
    #[inline]
    pub fn has(self, memory: MemoryType) -> bool {
        self.0 & memory as u32 != 0
    }
}

/// A set of atomic operation kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Atomics(u32);

bitflags! {
    impl Atomics: u32 {
        /// The set contains the `Add` operation.
        const ADD = 1 << AtomicKind::Add as u32;
        /// The set contains the `And` operation.
        const AND = 1 << AtomicKind::And as u32;
        /// The set contains the `Or` operation.
        const OR = 1 << AtomicKind::Or as u32;
        /// The set contains the `Xor` operation.
        const XOR = 1 << AtomicKind::Xor as u32;
        /// The set contains the `Swap` operation.
        const SWAP = 1 << AtomicKind::Swap as u32;
        /// The set contains the `CompareSwap` operation.
        const COMPARE_SWAP = 1 << AtomicKind::CompareSwap as u32;
    }
}

/// The features, limits and performance estimates of one transport on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Capabilities {
    /// The transport has these native operations and properties.
    pub features: Features,
    /// Puts and gets support these memory types, on both the local and the remote side.
    pub memory: MemoryTypes,
    /// The transport implements these 32-bit atomic operations natively.
    pub atomics32: Atomics,
    /// The transport implements these 64-bit atomic operations natively.
    pub atomics64: Atomics,
    /// An active message has at most this many bytes. The limit is at least 512 with the `MESSAGES` feature, else 0.
    pub max_message: usize,
    /// The provider's `put_inline` accepts at most this many bytes.
    pub max_inline_put: usize,
    /// A block of an RMA descriptor has at most this many bytes. The core splits longer blocks.
    pub max_transfer: usize,
    /// A small operation has this estimated one-way latency, in nanoseconds.
    pub latency_ns: u64,
    /// Large transfers have this estimated bandwidth, in bytes per second.
    pub bytes_per_s: u64,
}

/// A class of operations, for [`Capabilities::support`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Short and packed active messages.
    Message,
    /// Zero-copy active messages that are gathered from several buffers.
    Gather,
    /// Active messages of any length.
    LargeMessage,
    /// Put and get.
    Transfer,
    /// Batches of puts or gets.
    Batch,
    /// Remote counter increments that are ordered after earlier puts.
    Signal,
    /// The atomic operation of this kind and width.
    Atomic(AtomicKind, Width),
}

/// How a transport supports an [`Operation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Support {
    /// The operation is unsupported.
    No,
    /// The core emulates the operation with other operations.
    Emulated,
    /// The transport implements the operation natively.
    Native,
}

impl Capabilities {
    /// Returns the length of the next active message of a payload that has `remaining_len` bytes left to send. The last
    /// 64 KiB go in short messages, so that the sender's and the receiver's copies overlap even for a short payload.
    #[inline]
    pub fn get_fragment_len(&self, remaining_len: u64) -> usize {
        let max_len = if remaining_len <= 64 << 10 { 16 << 10 } else { u64::MAX };
        remaining_len.min(max_len).min(self.max_message as u64) as usize
    }

    /// Returns whether the transport has all of `features`.
    #[inline]
    pub fn has(&self, features: Features) -> bool {
        self.features.contains(features)
    }

    /// Returns whether native puts and gets accept the type `memory` on the local side.
    #[inline]
    pub fn supports_local_memory(&self, memory: MemoryType) -> bool {
        self.memory.has(memory) || memory == MemoryType::Host && self.has(Features::LOCAL_HOST)
    }

    /// Returns the best support that `operation` has on this transport. For the path that a particular region uses,
    /// see [`RemoteKey::route`](crate::RemoteKey::route).
    #[inline]
    pub fn support(&self, operation: Operation) -> Support {
        let has_messages = self.has(Features::MESSAGES);
        let (native, emulated) = match operation {
            Operation::Message => (has_messages, false),
            Operation::Gather => (self.has(Features::GATHER), has_messages),
            Operation::LargeMessage => (self.has(Features::BULK), has_messages),
            Operation::Transfer => (self.has(Features::TRANSFER), has_messages),
            Operation::Batch => {
                (self.has(Features::BATCH), has_messages || self.has(Features::TRANSFER))
            }
            Operation::Signal => (self.has(Features::SIGNAL), has_messages),
            Operation::Atomic(kind, width) => {
                let native_kinds =
                    if width == Width::U32 { self.atomics32 } else { self.atomics64 };
                (
                    native_kinds.0 & (1 << kind as u32) != 0,
                    has_messages || self.atomics64.contains(Atomics::COMPARE_SWAP),
                )
            }
        };
        match (native, emulated) {
            (true, _) => Support::Native,
            (_, true) => Support::Emulated,
            _ => Support::No,
        }
    }

    /// Returns whether puts and gets complete only while the target makes progress.
    pub fn target_must_progress(&self) -> bool {
        !self.has(Features::TRANSFER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn active_messages_make_every_other_operation_emulated() {
        let capabilities = Capabilities { features: Features::MESSAGES, ..Capabilities::default() };
        assert_eq!(capabilities.support(Operation::Message), Support::Native);
        let atomic = Operation::Atomic(AtomicKind::Xor, Width::U32);
        for operation in [Operation::Gather, Operation::Transfer, Operation::Signal, atomic] {
            assert_eq!(capabilities.support(operation), Support::Emulated, "{operation:?}");
            assert_eq!(Capabilities::default().support(operation), Support::No, "{operation:?}");
        }
    }

    #[test]
    fn a_native_compare_swap_emulates_the_other_atomics() {
        let capabilities =
            Capabilities { atomics64: Atomics::COMPARE_SWAP, ..Capabilities::default() };
        let get_support = |kind, width| capabilities.support(Operation::Atomic(kind, width));
        assert_eq!(get_support(AtomicKind::CompareSwap, Width::U64), Support::Native);
        assert_eq!(get_support(AtomicKind::CompareSwap, Width::U32), Support::Emulated);
        assert_eq!(get_support(AtomicKind::Add, Width::U64), Support::Emulated);
    }
}
