//! Batches: many puts or gets on one endpoint, with one completion.
//!
//! This file validates, merges and splits blocks as they are added. `table` describes blocks once for repeated use, and
//! `selection` posts blocks that are selected from such tables by index. `transfer` is the step that posts those blocks,
//! or the blocks of the emulated route, or those that `packing` combines into contiguous native transfers.
//!
//! An *incarnation* is the random id of one opened memory domain. Comparing it shows whether local memory is registered
//! with the interface's domain.

mod packing;
mod selection;
mod table;
#[cfg(test)]
mod tests;
mod transfer;

use packing::{PackingState, get_max_packed_count, supports_packing};
use selection::{SelectedBlocks, Selection, measure_pairs};
pub use table::BlockTable;
pub(super) use transfer::BatchTransfer;

use super::engine::Engine;
use super::operations::CompletionMode;
use super::poster::check_message;
use super::route::{get_max_block_len, plan_signal, plan_transfer, split_descriptor};
use super::step::Step;
use crate::emulation::{can_gather, get_max_gathered_count};
use crate::memory::{KeepAlive, ResolvedRemote};
use crate::provider::RmaDescriptor;
use crate::{
    Access, Capabilities, Direction, Endpoint, Features, OpError, Region, Remote, RemoteKey, Route,
    Slice,
};

/// Describes how a block of a strided transfer repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strides {
    /// The number of blocks.
    pub count: u32,
    /// The distance in bytes between the starts of consecutive local blocks.
    pub local: u64,
    /// The distance in bytes between the starts of consecutive remote blocks.
    pub remote: u64,
}

/// A set of mutually unordered puts or gets on one endpoint. Blocks are validated as they are added, and adjacent blocks
/// are merged. On the [emulated](Route::Emulated) route, small blocks of one region share messages. A call that fails adds nothing.
///
/// A batch can be [posted](crate::Poster::post) any number of times, and can be modified while a post is outstanding.
#[derive(Clone)]
pub struct Batch {
    endpoint: Endpoint,
    direction: Direction,
    capabilities: Capabilities,
    /// The incarnation id of the domain of the interface that created the batch.
    incarnation: u64,
    /// The descriptors of each route, in the order of `ROUTES`.
    descriptors: [Vec<RmaDescriptor>; 3],
    /// The instance ids of the last descriptor's region and key, and its route. A block can merge only if these match.
    merge_key: Option<(usize, usize, Route)>,
    selections: Vec<Selection>,
    /// The local and remote indices of all `selections`.
    index_pairs: Vec<[u32; 2]>,
    keep_alives: Vec<KeepAlive>,
    total_bytes: u64,
    signal: Option<ResolvedRemote>,
    /// The handler id and the bytes of the message that follows the data.
    notification: Option<(u8, Vec<u8>)>,
}

/// All routes, indexed by their discriminants.
const ROUTES: [Route; 3] = [Route::Mapped, Route::Native, Route::Emulated];

impl Batch {
    /// The maximum number of blocks in a batch, counted after merging and after any expansion of strides.
    pub const MAX_BLOCKS: usize = 1 << 24;

    pub(super) fn new(
        endpoint: Endpoint,
        direction: Direction,
        capabilities: Capabilities,
        incarnation: u64,
    ) -> Self {
        Self {
            endpoint,
            direction,
            capabilities,
            incarnation,
            descriptors: Default::default(),
            merge_key: None,
            selections: Vec::new(),
            index_pairs: Vec::new(),
            keep_alives: Vec::new(),
            total_bytes: 0,
            signal: None,
            notification: None,
        }
    }

    /// Adds a transfer between `local` and `remote`.
    #[inline]
    pub fn push(&mut self, local: Slice<'_>, remote: Remote<'_>) -> Result<(), OpError> {
        let previous_merge_key = self.merge_key;
        self.append_block(local, remote)?;
        if self.merge_key != previous_merge_key {
            self.add_keep_alives(local, remote);
        }
        Ok(())
    }

    /// Adds `strides.count` equally spaced blocks, the first of which is between `local` and `remote`.
    pub fn push_strided(
        &mut self,
        local: Slice<'_>,
        remote: Remote<'_>,
        strides: Strides,
    ) -> Result<(), OpError> {
        let (route, first) = self.plan_block(local, remote)?;
        let block_count = u64::from(strides.count);
        if block_count == 0 || first.len == 0 {
            return Ok(());
        }
        let get_span = |stride: u64| {
            let last_offset = (block_count - 1).checked_mul(stride);
            last_offset.and_then(|offset| offset.checked_add(first.len)).ok_or_else(|| {
                OpError::OutOfBounds
                    .record_arguments(format_args!("count={block_count}, stride={stride}"))
            })
        };
        Slice { len: get_span(strides.local)? as usize, ..local }.resolve()?;
        remote.resolve(get_span(strides.remote)?, Access::empty())?;

        let strided =
            RmaDescriptor { local_stride: strides.local, remote_stride: strides.remote, ..first };
        let max_count = match route {
            Route::Mapped => u32::MAX,
            Route::Native if self.capabilities.has(Features::STRIDES) => u32::MAX,
            Route::Native => get_max_packed_count(&self.capabilities, self.direction, &strided),
            Route::Emulated => get_max_gathered_count(&self.capabilities, &strided),
        };
        let first = if max_count > 1 { strided } else { first };
        let expanded_count = u64::from(strides.count.div_ceil(max_count));
        let max_block_len = get_max_block_len(&self.capabilities, route);
        let descriptors = &mut self.descriptors[route as usize];
        let added_count = expanded_count.saturating_mul(first.len.div_ceil(max_block_len));
        if added_count > Self::MAX_BLOCKS.saturating_sub(descriptors.len()) as u64 {
            return Err(reject_block_count(added_count));
        }
        descriptors.extend((0..expanded_count).flat_map(|descriptor_index| {
            let index = descriptor_index * u64::from(max_count);
            let count = max_count.min((block_count - index) as u32);
            let (local, remote) =
                (first.local + index * strides.local, first.remote + index * strides.remote);
            split_descriptor(RmaDescriptor { local, remote, count, ..first }, max_block_len)
        }));
        self.merge_key = None;
        self.total_bytes = self.total_bytes.saturating_add(first.len.saturating_mul(block_count));
        self.add_keep_alives(local, remote);
        Ok(())
    }

    /// Adds a transfer between the blocks `local_indices[i]` of `local` and `remote_indices[i]` of `remote`, for each
    /// `i`. The two blocks of each pair must have the same length.
    pub fn select(
        &mut self,
        local: &BlockTable<Region>,
        local_indices: &[u32],
        remote: &BlockTable<RemoteKey>,
        remote_indices: &[u32],
    ) -> Result<(), OpError> {
        if local_indices.len() != remote_indices.len() {
            return Err(OpError::Invalid.record_arguments(format_args!(
                "local_index_count={}, remote_index_count={}",
                local_indices.len(),
                remote_indices.len()
            )));
        }
        let first_pair = self.index_pairs.len();
        if local_indices.len() > Self::MAX_BLOCKS - first_pair {
            return Err(reject_block_count(local_indices.len() as u64));
        }
        let index_pairs = std::iter::zip(local_indices, remote_indices);
        self.index_pairs.extend(index_pairs.map(|(&local, &remote)| [local, remote]));
        if let Some(selection) = self.plan_selection(local, remote, first_pair) {
            self.total_bytes = self.total_bytes.saturating_add(selection.total_bytes);
            self.selections.push(selection);
        } else {
            let index_pairs = self.index_pairs.split_off(first_pair);
            self.append_indexed_blocks(local, remote, &index_pairs)?;
        }
        self.keep_alives.extend([local.keep_alive(), remote.keep_alive()]);
        Ok(())
    }

    /// Makes the batch increment the [signal](crate::Poster::signal) `counter` after its data has been written or read.
    pub fn signal(&mut self, counter: Remote<'_>) -> Result<(), OpError> {
        self.signal = Some(plan_signal(&self.capabilities, self.endpoint, counter)?);
        self.keep_alives.push(counter.key.keep_alive());
        Ok(())
    }

    /// Makes the batch send `message` to the handler `id`, which receives it after the data has been written or read.
    pub fn notify(&mut self, id: u8, message: &[u8]) -> Result<(), OpError> {
        check_message(&self.capabilities, id, message.len())?;
        self.notification = Some((id, message.to_vec()));
        Ok(())
    }

    /// Removes all blocks, the signal and the notification, and keeps the allocated capacity.
    pub fn clear(&mut self) {
        self.descriptors.iter_mut().for_each(Vec::clear);
        self.selections.clear();
        self.index_pairs.clear();
        self.keep_alives.clear();
        (self.merge_key, self.total_bytes, self.signal, self.notification) = (None, 0, None, None);
    }

    /// Returns the number of bytes that the batch transfers.
    pub fn bytes(&self) -> u64 {
        self.total_bytes
    }

    /// Returns the endpoint on which the batch is posted.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Submits the whole batch to `engine` as one operation.
    pub(super) fn submit(&self, engine: &mut Engine, token: u64) -> Result<(), OpError> {
        let Self { endpoint, direction, .. } = *self;
        if self.incarnation != engine.domain.incarnation()
            || self.capabilities != engine.provider.capabilities
        {
            return Err(OpError::Invalid.record_arguments(format_args!(
                "another interface than {} created `batch`",
                engine.resource
            )));
        }
        let op = engine.start_operation(endpoint, CompletionMode::Report(token))?;
        for (route, descriptors) in std::iter::zip(ROUTES, &self.descriptors) {
            if !descriptors.is_empty() {
                let (descriptors, posted_count) = (descriptors.into(), 0);
                let step = if route == Route::Emulated {
                    Step::Batch(BatchTransfer::Emulated { direction, descriptors, posted_count })
                } else if route == Route::Native && supports_packing(&self.capabilities) {
                    let state = PackingState::default();
                    Step::Batch(BatchTransfer::Packed { direction, descriptors, state })
                } else {
                    Step::Transfer { direction, route, descriptors, posted_count }
                };
                engine.submit_step(endpoint, op, step);
            }
        }
        for selection in &self.selections {
            let blocks = SelectedBlocks::new(direction, selection, &self.index_pairs);
            engine.submit_step(endpoint, op, Step::Batch(BatchTransfer::Selected(blocks)));
        }
        if let Some(counter) = self.signal {
            // A signal is ordered after puts by itself, but not after gets.
            if direction == Direction::Get {
                engine.submit_step(endpoint, op, Step::Fence);
            }
            engine.submit_step(endpoint, op, Step::Signal(counter));
        }
        if let Some((id, ref bytes)) = self.notification {
            engine.submit_step(endpoint, op, Step::MessageFence);
            engine.submit_step(endpoint, op, Step::Message { id, bytes: bytes.into() });
        }
        engine.commit_operation(op, None, |keep_alives| {
            keep_alives.extend_from_slice(&self.keep_alives)
        });
        Ok(())
    }

    /// Validates `index_pairs[first_pair..]` in bulk. Returns `None` if a pair is invalid, or if the blocks do not all
    /// take one mapped or native route without being split.
    fn plan_selection(
        &self,
        local: &BlockTable<Region>,
        remote: &BlockTable<RemoteKey>,
        first_pair: usize,
    ) -> Option<Selection> {
        let (region, key) = (local.representative_source()?, remote.representative_source()?);
        let (route, _) = self.plan_block(region.slice(..0), key.at(0)).ok()?;
        let (total_bytes, max_block_len) =
            measure_pairs(local, remote, &self.index_pairs[first_pair..])?;
        if route == Route::Emulated
            || u64::from(max_block_len) > get_max_block_len(&self.capabilities, route)
        {
            return None;
        }
        let is_registered = region.resolve(0, 0).ok()?.incarnation == self.incarnation;
        Some(Selection {
            local: local.clone(),
            remote: remote.clone(),
            pair_range: first_pair..self.index_pairs.len(),
            total_bytes,
            max_block_len,
            route,
            is_registered,
            allows_indexed_transfer: route == Route::Native
                && is_registered
                && region.memory() == key.memory()
                && self.capabilities.has(Features::BATCH),
        })
    }

    /// Validates and appends the block of each pair separately. After an error, the batch is unchanged.
    fn append_indexed_blocks(
        &mut self,
        local: &BlockTable<Region>,
        remote: &BlockTable<RemoteKey>,
        index_pairs: &[[u32; 2]],
    ) -> Result<(), OpError> {
        let (old_lens, old_total_bytes) =
            (self.descriptors.each_ref().map(Vec::len), self.total_bytes);
        // Merging into an earlier descriptor could not be undone by truncation.
        self.merge_key = None;
        let result = index_pairs.iter().try_for_each(|&[local_index, remote_index]| {
            let (region, local_offset, len) = local.get(local_index)?;
            let (key, remote_offset, remote_len) = remote.get(remote_index)?;
            if len != remote_len {
                return Err(OpError::Invalid.record_arguments(format_args!("block lengths differ: local_index={local_index}, local_length={len}, remote_index={remote_index}, remote_length={remote_len}")));
            }
            self.append_block(
                Slice::new(region, local_offset as usize, len as usize),
                key.at(remote_offset),
            )
        });
        self.merge_key = None;
        if result.is_err() {
            for (descriptors, old_len) in std::iter::zip(&mut self.descriptors, old_lens) {
                descriptors.truncate(old_len);
            }
            self.total_bytes = old_total_bytes;
        }
        result
    }

    #[inline]
    fn plan_block(
        &self,
        local: Slice<'_>,
        remote: Remote<'_>,
    ) -> Result<(Route, RmaDescriptor), OpError> {
        if remote.key.endpoint() != self.endpoint {
            return Err(self.reject_key(remote.key));
        }
        plan_transfer(
            &self.capabilities,
            self.incarnation,
            self.direction,
            local.resolve()?,
            remote,
        )
    }

    /// Appends one block, which is merged into the last descriptor if it is adjacent or, on the emulated route, continues
    /// its stride. A block that is too long is split.
    #[inline]
    fn append_block(&mut self, local: Slice<'_>, remote: Remote<'_>) -> Result<(), OpError> {
        let (route, block) = self.plan_block(local, remote)?;
        let max_block_len = get_max_block_len(&self.capabilities, route);
        let descriptors = &mut self.descriptors[route as usize];
        if descriptors.len() >= Self::MAX_BLOCKS {
            return Err(reject_block_count(1));
        }
        let merge_key =
            Some((local.region.map_or(0, Region::instance_id), remote.key.instance_id(), route));
        match descriptors.last_mut().filter(|_| self.merge_key == merge_key) {
            _ if block.len == 0 => return Ok(()),
            Some(last)
                if last.count == 1
                    && (last.local + last.len, last.remote + last.len)
                        == (block.local, block.remote)
                    && last.len + block.len <= max_block_len =>
            {
                last.len += block.len;
            }
            Some(last)
                if route == Route::Emulated
                    && let Some(extended) = extend_stride(last, &block)
                    && can_gather(&self.capabilities, &extended) =>
            {
                *last = extended;
            }
            _ if block.len <= max_block_len => descriptors.push(block),
            _ => descriptors.extend(split_descriptor(block, max_block_len)),
        }
        (self.merge_key, self.total_bytes) =
            (merge_key, self.total_bytes.saturating_add(block.len));
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn reject_key(&self, key: &RemoteKey) -> OpError {
        OpError::Invalid.record_arguments(format_args!(
            "key_endpoint={}, batch_endpoint={}",
            key.endpoint().index(),
            self.endpoint.index()
        ))
    }

    fn add_keep_alives(&mut self, local: Slice<'_>, remote: Remote<'_>) {
        self.keep_alives.extend(local.keep_alive());
        self.keep_alives.push(remote.key.keep_alive());
    }
}

/// Returns `descriptor` with `block` as its next block, if `block` has the same length and continues both strides. Any
/// later block continues a descriptor of one block.
#[inline]
fn extend_stride(descriptor: &RmaDescriptor, block: &RmaDescriptor) -> Option<RmaDescriptor> {
    let offsets =
        (block.local.checked_sub(descriptor.local)?, block.remote.checked_sub(descriptor.remote)?);
    let (local_stride, remote_stride) = if descriptor.count == 1 {
        offsets
    } else {
        (descriptor.local_stride, descriptor.remote_stride)
    };
    let count = u64::from(descriptor.count);
    (block.len == descriptor.len && offsets == (count * local_stride, count * remote_stride))
        .then_some(RmaDescriptor {
            count: descriptor.count + 1,
            local_stride,
            remote_stride,
            ..*descriptor
        })
}

#[cold]
#[inline(never)]
fn reject_block_count(added_count: u64) -> OpError {
    OpError::TooLarge.record_arguments(format_args!(
        "added_block_count={added_count}, MAX_BLOCKS={}",
        Batch::MAX_BLOCKS
    ))
}
