//! Block tables: blocks that are validated once, and then selected by index in many batches.
//!
//! An *incarnation* is the random id of one opened memory domain. Comparing it shows whether local memory is registered
//! with the interface's domain.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::memory::{KeepAlive, check_bounds};
use crate::provider::Block;
use crate::{OpError, Region, RemoteKey};

/// An immutable array of blocks in one or more regions. `BlockTable<Region>` describes local blocks, and
/// `BlockTable<RemoteKey>` describes a peer's blocks. Clones share the table.
#[derive(Debug)]
pub struct BlockTable<S>(Arc<TableState<S>>);

#[derive(Debug)]
struct TableState<S> {
    /// An id that no other table in the process ever has.
    id: u64,
    /// The regions or remote keys in which the blocks lie.
    sources: Vec<S>,
    source_ranges: Vec<SourceRange>,
    /// Whether all sources have the same access rights and route, so that validating one source validates all.
    is_homogeneous: bool,
    blocks: Vec<Block>,
    /// A dense copy of the blocks' lengths, which is all that validating a selection reads.
    block_lens: Vec<u32>,
    /// The length of every block, if all blocks have the same length.
    uniform_len: Option<u32>,
}

/// The base address, length and provider key of a region or remote key.
#[derive(Debug)]
struct SourceRange {
    base: u64,
    len: u64,
    key: u64,
}

impl BlockTable<Region> {
    /// Validates `blocks`, and builds a table of them. Each block is an index into `regions`, an offset, and a
    /// length below 4 GiB.
    pub fn local(
        regions: Vec<Region>,
        blocks: impl IntoIterator<Item = (usize, u64, u64)>,
    ) -> Result<Self, OpError> {
        Self::new(regions, blocks, |region| {
            let local = region.resolve(0, region.len())?;
            let range =
                SourceRange { base: local.address, len: local.len, key: local.local_key.into() };
            Ok((range, (local.incarnation, local.memory, local.writable)))
        })
    }
}

impl BlockTable<RemoteKey> {
    /// Validates `blocks`, and builds a table of them. Each block is an index into `keys`, an offset, and a
    /// length below 4 GiB.
    pub fn remote(
        keys: Vec<RemoteKey>,
        blocks: impl IntoIterator<Item = (usize, u64, u64)>,
    ) -> Result<Self, OpError> {
        Self::new(keys, blocks, |key| {
            let start = key.at(0).resolve(0, key.access())?.native;
            let range = SourceRange { base: start.address, len: key.len(), key: start.key };
            Ok((range, (key.endpoint(), key.route(), key.memory(), key.access())))
        })
    }
}

impl<S: Send + Sync + 'static> BlockTable<S> {
    /// `describe_source` returns a source's range, and the properties that determine its access rights and route.
    fn new<K: PartialEq>(
        sources: Vec<S>,
        blocks: impl IntoIterator<Item = (usize, u64, u64)>,
        describe_source: fn(&S) -> Result<(SourceRange, K), OpError>,
    ) -> Result<Self, OpError> {
        let (source_ranges, properties): (Vec<_>, Vec<_>) =
            sources.iter().map(describe_source).collect::<Result<_, _>>()?;
        let validate_block = |(source, offset, len): (usize, u64, u64)| {
            let range = source_ranges.get(source).ok_or_else(|| {
                OpError::OutOfBounds.record_arguments(format_args!(
                    "source={source}, source_count={}",
                    sources.len()
                ))
            })?;
            check_bounds(offset, len, range.len).map_err(|error| {
                error.record_arguments(format_args!(
                    "source={source}, offset={offset}, length={len}, region_length={}",
                    range.len
                ))
            })?;
            Ok(Block {
                address: range.base.wrapping_add(offset),
                len: len.try_into().map_err(|_| {
                    OpError::TooLarge
                        .record_arguments(format_args!("length={len}, max_length={}", u32::MAX))
                })?,
                source: source as u32,
            })
        };
        let blocks: Vec<_> =
            blocks.into_iter().map(validate_block).collect::<Result<_, OpError>>()?;
        let block_lens: Vec<_> = blocks.iter().map(|block| block.len).collect();
        let uniform_len =
            block_lens.first().copied().filter(|first| block_lens.iter().all(|len| len == first));
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let is_homogeneous = properties.iter().all(|other| *other == properties[0]);
        Ok(Self(Arc::new(TableState {
            id,
            sources,
            source_ranges,
            is_homogeneous,
            blocks,
            block_lens,
            uniform_len,
        })))
    }

    /// Returns the number of blocks.
    pub fn len(&self) -> usize {
        self.0.blocks.len()
    }

    /// Returns whether the table has no blocks.
    pub fn is_empty(&self) -> bool {
        self.0.blocks.is_empty()
    }

    /// Returns the region or key, the offset and the length of the block at `index`.
    #[inline]
    pub fn get(&self, index: u32) -> Result<(&S, u64, u32), OpError> {
        let TableState { sources, source_ranges, blocks, .. } = &*self.0;
        let block = blocks.get(index as usize).ok_or_else(|| {
            OpError::OutOfBounds
                .record_arguments(format_args!("index={index}, block_count={}", blocks.len()))
        })?;
        let source = block.source as usize;
        Ok((&sources[source], block.address.wrapping_sub(source_ranges[source].base), block.len))
    }

    /// Returns one source whose access rights and route hold for all sources, or `None` if the sources differ.
    pub(super) fn representative_source(&self) -> Option<&S> {
        self.0.sources.first().filter(|_| self.0.is_homogeneous)
    }

    pub(super) fn id(&self) -> u64 {
        self.0.id
    }

    pub(super) fn blocks(&self) -> &[Block] {
        &self.0.blocks
    }

    pub(super) fn block_lens(&self) -> &[u32] {
        &self.0.block_lens
    }

    pub(super) fn uniform_len(&self) -> Option<u32> {
        self.0.uniform_len
    }

    /// Returns the provider's local or remote key for `block`.
    #[inline]
    pub(super) fn get_provider_key(&self, block: Block) -> u64 {
        self.0.source_ranges[block.source as usize].key
    }

    pub(super) fn keep_alive(&self) -> KeepAlive {
        self.0.clone()
    }
}

impl<S> Clone for BlockTable<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
