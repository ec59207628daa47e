//! Block tables: lists of blocks that are described once, and selected by index many times.
//!
//! A *lane* is one transport endpoint of the connection to a peer.

use std::sync::{Arc, Mutex};

use uct_core::{BlockTable, OpError};

use crate::sync::lock;
use crate::{Context, Region, Remote, RemoteKey, Slice};

/// The index of each block's region or key, with the block's offset and length.
type Blocks = Vec<(usize, u64, u64)>;

/// A table of blocks in local regions, for [`Batch::select`](crate::Batch::select). Clones share it.
#[derive(Clone)]
pub struct LocalTable(Arc<LocalBlocks>);

struct LocalBlocks {
    /// The transport's table for each memory domain that has been used, with the domain's index.
    tables: Mutex<Vec<(usize, Option<BlockTable<uct_core::Region>>)>>,
    regions: Vec<Region>,
    blocks: Blocks,
}

/// A table of blocks in a peer's regions. Clones share it.
#[derive(Clone)]
pub struct RemoteTable(Arc<RemoteBlocks>);

struct RemoteBlocks {
    /// The transport's table, if all keys belong to one lane.
    table: Option<BlockTable<uct_core::RemoteKey>>,
    keys: Vec<RemoteKey>,
    blocks: Blocks,
}

fn get_block(blocks: &Blocks, index: u32) -> Result<&(usize, u64, u64), OpError> {
    blocks.get(index as usize).ok_or_else(|| {
        OpError::OutOfBounds
            .record_arguments(format_args!("index={index}, block_count={}", blocks.len()))
    })
}

/// Checks each of `blocks` against the length of the region or key that it selects from `sources`.
fn validate_blocks<S>(
    blocks: impl IntoIterator<Item = (usize, u64, u64)>,
    sources: &[S],
    get_region_len: impl Fn(&S) -> u64,
) -> Result<Blocks, OpError> {
    let validate_block = |(index, (source, offset, len)): (usize, (usize, u64, u64))| {
        match (offset.checked_add(len), sources.get(source).map(&get_region_len)) {
            _ if len > u32::MAX.into() => Err(OpError::TooLarge.record_arguments(format_args!(
                "block_index={index}, length={len}, max_length={}",
                u32::MAX
            ))),
            (Some(end), Some(size)) if end <= size => Ok((source, offset, len)),
            (_, Some(size)) => Err(OpError::OutOfBounds.record_arguments(format_args!(
                "block_index={index}, source={source}, offset={offset}, length={len}, region_length={size}"
            ))),
            (_, None) => Err(OpError::OutOfBounds.record_arguments(format_args!(
                "source is not the index of a region or key: block_index={index}, source={source}, source_count={}",
                sources.len()
            ))),
        }
    };
    blocks.into_iter().enumerate().map(validate_block).collect()
}

impl LocalTable {
    /// Creates a table. Each of `blocks` is an index into `regions`, an offset, and a length below 4 GiB.
    pub fn new(
        regions: Vec<Region>,
        blocks: impl IntoIterator<Item = (usize, u64, u64)>,
    ) -> Result<Self, OpError> {
        let blocks = validate_blocks(blocks, &regions, |region| region.len() as u64)?;
        Ok(Self(Arc::new(LocalBlocks { tables: Mutex::default(), regions, blocks })))
    }

    /// Drops this clone, and frees at once the memory that is no longer in use, as [`Region::close`] does.
    pub fn close(self) {
        let context = self.0.regions.first().map(|region| region.context().clone());
        drop(self);
        context.inspect(Context::release_idle_memory);
    }

    pub(super) fn regions(&self) -> &[Region] {
        &self.0.regions
    }

    pub(super) fn get(&self, index: u32) -> Result<Slice<'_>, OpError> {
        let &(source, start, len) = get_block(&self.0.blocks, index)?;
        Ok(Slice { region: &self.0.regions[source], start: start as usize, len: len as usize })
    }

    /// Returns the table for the transport of `key`, and creates it on first use.
    pub(super) fn get_transport_table(
        &self,
        key: &RemoteKey,
    ) -> Option<BlockTable<uct_core::Region>> {
        let imported = key.imported()?;
        let mut tables = lock(&self.0.tables);
        if let Some((_, table)) = tables.iter().find(|(domain, _)| *domain == imported.domain_index)
        {
            return table.clone();
        }
        let regions =
            self.0.regions.iter().map(|region| imported.get_registration(region).cloned());
        let table = regions
            .collect::<Option<_>>()
            .and_then(|regions| BlockTable::local(regions, self.0.blocks.iter().copied()).ok());
        tables.push((imported.domain_index, table.clone()));
        table
    }
}

impl RemoteTable {
    /// Creates a table. Each of `blocks` is an index into `keys`, an offset, and a length below 4 GiB.
    pub fn new(
        keys: Vec<RemoteKey>,
        blocks: impl IntoIterator<Item = (usize, u64, u64)>,
    ) -> Result<Self, OpError> {
        let blocks = validate_blocks(blocks, &keys, RemoteKey::len)?;
        let transport_keys: Option<Vec<_>> =
            keys.iter().map(|key| Some(key.imported()?.key.clone())).collect();
        let table = transport_keys
            .filter(|keys| keys.windows(2).all(|pair| pair[0].endpoint() == pair[1].endpoint()))
            .map(|keys| BlockTable::remote(keys, blocks.iter().copied()))
            .transpose()?;
        Ok(Self(Arc::new(RemoteBlocks { table, keys, blocks })))
    }

    /// Drops this clone, and unmaps at once the memory that no key uses any more, as [`RemoteKey::close`] does.
    pub fn close(self) {
        let context = self.0.keys.first().map(|key| key.context().clone());
        drop(self);
        context.inspect(Context::release_idle_memory);
    }

    pub(super) fn get(&self, index: u32) -> Result<(Remote<'_>, usize), OpError> {
        let &(source, offset, len) = get_block(&self.0.blocks, index)?;
        Ok((self.0.keys[source].at(offset), len as usize))
    }

    pub(super) fn get_transport_table(
        &self,
    ) -> Option<(&RemoteKey, &BlockTable<uct_core::RemoteKey>)> {
        self.0.keys.first().zip(self.0.table.as_ref())
    }
}
