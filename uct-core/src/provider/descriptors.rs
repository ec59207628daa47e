//! The arguments and results of a provider's data-path calls: endpoint ids, tokens, keys and RMA descriptors.

use std::num::NonZeroU32;

use crate::abi::Span;
use crate::{Access, MemoryType};

/// The provider's index for an endpoint. Ids must be dense and below 2^24, and an id can be reused after `close`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct EndpointId(pub u32);

/// Identifies an operation in its completion event, like a verbs `wr_id`. A token is never 0. Several posts may share a
/// token, and each of them completes once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Token(pub NonZeroU32);

/// The direction of an RMA transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Direction {
    /// The transfer writes local data to remote memory.
    Put,
    /// The transfer reads remote data into local memory.
    Get,
}

/// A remote address with the key that grants access to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Target {
    /// The remote address is the imported key's `base` plus the offset in the region.
    pub address: u64,
    /// The remote key is the imported key's `handle`.
    pub key: u64,
}

/// Describes a put or get of `count` equally spaced blocks of `len` bytes each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct RmaDescriptor {
    /// The first block starts at this local address.
    pub local: u64,
    /// The first block starts at this remote address, which is the imported key's `base` plus the offset in the region.
    pub remote: u64,
    /// Each block has this length in bytes, which is at least 1.
    pub len: u64,
    /// The remote key is the imported key's `handle`.
    pub remote_key: u64,
    /// The local key is the registration's `local_key`, or 0 for unregistered memory.
    pub local_key: u32,
    /// The block count is at least 1, and is exactly 1 unless the provider has the `STRIDES` feature.
    pub count: u32,
    /// Consecutive local blocks start this many bytes apart.
    pub local_stride: u64,
    /// Consecutive remote blocks start this many bytes apart.
    pub remote_stride: u64,
}

/// One entry of a block table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Block {
    /// The block starts at this address. In a remote table, the address is the imported key's `base` plus the offset.
    pub address: u64,
    /// The block has this length in bytes, which may be 0.
    pub len: u32,
    /// The block lies in the table's region or remote key with this index. Only the core interprets the index.
    pub source: u32,
}

/// Describes a transfer between blocks that are selected by index from a local and a remote block table. The local
/// blocks are registered, and have the same memory type as the remote blocks.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct IndexedTransfer<'a> {
    /// The first index of each pair refers to this table of local blocks.
    pub local: Span<'a, Block>,
    /// The second index of each pair refers to this table of remote blocks.
    pub remote: Span<'a, Block>,
    /// These ids identify the local and the remote table. Tables are immutable and ids are never reused, so a provider
    /// can cache a table by its id.
    pub table_ids: [u64; 2],
    /// Each pair holds a local index and a remote index, and the two blocks have the same length.
    pub index_pairs: Span<'a, [u32; 2]>,
    /// The lengths of the selected blocks add up to this many bytes.
    pub total_bytes: u64,
    /// No selected block is longer than this many bytes.
    pub max_block_len: u32,
}

/// One scatter/gather entry: a range of registered local memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    /// The range starts at this address.
    pub address: u64,
    /// The range has this length in bytes, which is at least 1.
    pub len: u32,
    /// The local key is the registration's `local_key`.
    pub local_key: u32,
}

/// Reports how much of a `transfer` call the provider has accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct AcceptedTransfer {
    /// The provider accepted this many leading descriptors, at least 1. The core posts the remaining ones again.
    pub count: usize,
    /// If this flag is true, one completion event with the token follows. Otherwise the accepted descriptors are complete.
    pub pending: bool,
}

/// The path by which puts, gets and atomics reach a remote region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Route {
    /// The region is host memory that is mapped into this process, and the core accesses it with loads and stores. A
    /// provider that uses this route must complete its other transfers before their calls return.
    Mapped,
    /// The provider's own RMA operations access the region.
    Native,
    /// The core emulates RMA with active messages, which requires the target to make progress.
    Emulated,
}

/// A peer's remote key, as passed to [`Interface::import`](super::Interface::import).
#[derive(Clone, Copy, Debug)]
pub struct KeyToImport<'a> {
    /// The peer's [`Registered::packed`](super::Registered::packed).
    pub packed: &'a [u8],
    /// The region length that the key claims, at least 1. After a successful import, the core's bounds checks trust it.
    pub len: u64,
    /// The memory type of the region.
    pub memory: MemoryType,
    /// The access rights that the key claims.
    pub access: Access,
}

/// An imported (unpacked) remote key.
pub struct Import {
    /// The path by which the core reaches the region.
    pub route: Route,
    /// The address that operations use for offset 0 of the region.
    pub base: u64,
    /// An opaque value that the core passes back in [`Target::key`] and [`RmaDescriptor::remote_key`].
    pub handle: u64,
    /// Whether `base` is a pointer that the application's code or GPU kernels can dereference.
    pub direct: bool,
    /// Whether [`Interface::signal`](super::Interface::signal) can increment a counter in the region. This applies
    /// only to [`Route::Native`].
    pub signals: bool,
    /// Dropping this value releases the import. The core drops it on any thread, possibly after the interface, once
    /// every operation that has a token and uses this key has completed. An operation without a token may still be in
    /// flight.
    pub owner: Box<dyn Send + Sync>,
}

impl Import {
    /// Returns an import that makes the core emulate every access to the region.
    pub fn emulated() -> Self {
        Self {
            route: Route::Emulated,
            base: 0,
            handle: 0,
            direct: false,
            signals: false,
            owner: Box::new(()),
        }
    }
}

/// The peer process of an endpoint, from which the core makes an [`Attachment`](crate::Attachment).
pub struct PeerProcess {
    /// The peer's process id, or `None` if cross-memory attach must not be used.
    pub pid: Option<i32>,
    /// This side's control block: [`CONTROL_BLOCK_LEN`](crate::CONTROL_BLOCK_LEN) bytes of shared memory, which are
    /// aligned to 64 and hold zeros at first.
    pub local_block: *mut u8,
    /// The peer's `local_block`.
    pub remote_block: *mut u8,
    /// Keeps both blocks mapped.
    pub owner: Box<dyn Send>,
}
