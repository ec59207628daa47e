//! Batches: many puts or gets with one completion. `table` has block lists that are prepared once and indexed often.
//!
//! A *lane* is one transport endpoint of the connection to the peer. A block that no lane can transfer natively is
//! *staged*: it passes through bounce buffers. A *signal* is an increment of a remote counter.

mod table;

use std::sync::Arc;

pub use table::{LocalTable, RemoteTable};
use uct_core::{Direction, OpError, Strides};

use crate::memory::LocalBuffer;
use crate::{Peer, Region, Remote, RemoteKey, Slice};

/// A list of puts or gets for one peer, over any number of regions. The blocks are unordered among themselves.
///
/// Blocks are validated as they are added, and adjacent ones are merged; a call that fails adds nothing. A batch can be
/// [posted](crate::Worker::post) any number of times, and modified while an earlier post is in flight.
#[derive(Clone)]
pub struct Batch(pub(crate) Arc<BatchContents>);

/// The blocks of a [`Batch`], which its clones and its posts share until one of them is modified.
#[derive(Clone)]
pub(crate) struct BatchContents {
    pub peer: Peer,
    pub direction: Direction,
    /// The blocks that transports move: one transport batch per lane, each with a key of that lane.
    pub lane_batches: Vec<(RemoteKey, uct_core::Batch)>,
    /// The blocks that no transport reaches.
    pub staged: Vec<StagedBlock>,
    /// The local regions. They are declared after `lane_batches`, so that they outlive their registrations there.
    regions: Vec<Region>,
    pub bytes: u64,
    /// The signal that follows the data.
    pub counter: Option<(RemoteKey, u64)>,
    /// The tag and payload of the message that follows the data.
    pub notification: Option<(u64, Vec<u8>)>,
}

/// `len` bytes between a local region and a remote key, each with its offset.
#[derive(Clone)]
pub(crate) struct StagedBlock {
    local: (Region, usize),
    remote: (RemoteKey, u64),
    len: usize,
}

impl StagedBlock {
    pub fn get_buffers(&self) -> (LocalBuffer<'_>, Remote<'_>) {
        let Self { local: (region, start), remote: (key, offset), len } = self;
        (
            LocalBuffer::from_slice(Slice { region, start: *start, len: *len }, false),
            key.at(*offset),
        )
    }
}

const SINGLE_BLOCK: Strides = Strides { count: 1, local: 0, remote: 0 };

impl Batch {
    /// The maximum number of blocks in a batch, after merging, and after expanding strides where the transport needs it.
    pub const MAX_BLOCKS: usize = uct_core::Batch::MAX_BLOCKS;

    /// Creates an empty batch of puts or gets for `peer`.
    pub fn new(peer: Peer, direction: Direction) -> Self {
        Self(Arc::new(BatchContents {
            peer,
            direction,
            lane_batches: Vec::new(),
            staged: Vec::new(),
            regions: Vec::new(),
            bytes: 0,
            counter: None,
            notification: None,
        }))
    }

    /// Adds one block.
    #[inline]
    pub fn push(&mut self, local: Slice<'_>, remote: Remote<'_>) -> Result<(), OpError> {
        Arc::make_mut(&mut self.0).add_blocks(local, remote, SINGLE_BLOCK)
    }

    /// Adds `strides.count` blocks, of which `local` and `remote` describe the first.
    pub fn push_strided(
        &mut self,
        local: Slice<'_>,
        remote: Remote<'_>,
        strides: Strides,
    ) -> Result<(), OpError> {
        Arc::make_mut(&mut self.0).add_blocks(local, remote, strides)
    }

    /// Adds, for each pair of indices, the local block and the remote block, which must have the same length.
    pub fn select(
        &mut self,
        local: &LocalTable,
        local_indices: &[u32],
        remote: &RemoteTable,
        remote_indices: &[u32],
    ) -> Result<(), OpError> {
        let contents = Arc::make_mut(&mut self.0);
        if local_indices.len() != remote_indices.len() {
            return Err(OpError::Invalid.record_arguments(format_args!(
                "local_index_count={}, remote_index_count={}",
                local_indices.len(),
                remote_indices.len()
            )));
        }
        if let Some((key, remote_blocks)) =
            remote.get_transport_table().filter(|(key, _)| key.peer() == contents.peer)
            && let Some(local_blocks) = local.get_transport_table(key)
        {
            let lane_batch = contents.get_lane_batch(key)?;
            let previous_bytes = lane_batch.bytes();
            match lane_batch.select(&local_blocks, local_indices, remote_blocks, remote_indices) {
                Err(OpError::Unsupported) => {}
                selected => {
                    contents.bytes += selected.map(|()| lane_batch.bytes() - previous_bytes)?;
                    contents.regions.extend_from_slice(local.regions());
                    return Ok(());
                }
            }
        }
        let mut extended = contents.clone();
        for (&local_index, &remote_index) in std::iter::zip(local_indices, remote_indices) {
            match (local.get(local_index)?, remote.get(remote_index)?) {
                (local, (remote, len)) if len == local.len => {
                    extended.add_blocks(local, remote, SINGLE_BLOCK)?
                }
                (Slice { len, .. }, (_, remote_len)) => return Err(OpError::Invalid.record_arguments(format_args!("block lengths differ: local_index={local_index}, local_length={len}, remote_index={remote_index}, remote_length={remote_len}"))),
            }
        }
        *contents = extended;
        Ok(())
    }

    /// Ends the batch by incrementing a [signal](crate::Worker::signal), after its data has been written or read.
    pub fn signal(&mut self, counter: Remote<'_>) -> Result<(), OpError> {
        counter.check_signal(self.0.peer)?;
        Arc::make_mut(&mut self.0).counter = Some(counter.to_owned());
        Ok(())
    }

    /// Ends the batch with a tagged message, which arrives after the data has been written or read.
    pub fn notify(&mut self, tag: u64, message: &[u8]) {
        Arc::make_mut(&mut self.0).notification = Some((tag, message.to_vec()));
    }

    /// Removes all blocks. The allocated capacity is kept, unless a post of the batch is in flight.
    pub fn clear(&mut self) {
        match Arc::get_mut(&mut self.0) {
            Some(contents) => {
                contents.lane_batches.iter_mut().for_each(|(_, lane_batch)| lane_batch.clear());
                contents.staged.clear();
                contents.regions.clear();
                (contents.bytes, contents.counter, contents.notification) = (0, None, None);
            }
            None => *self = Self::new(self.0.peer, self.0.direction),
        }
    }

    /// Returns the number of bytes that one post transfers.
    pub fn bytes(&self) -> u64 {
        self.0.bytes
    }
}

impl BatchContents {
    #[inline]
    fn add_blocks(
        &mut self,
        local: Slice<'_>,
        remote: Remote<'_>,
        strides: Strides,
    ) -> Result<(), OpError> {
        if remote.key.peer() != self.peer {
            return Err(OpError::Invalid.record_arguments(format_args!(
                "`remote` belongs to another peer than the batch"
            )));
        }
        match self.add_native(local, remote, strides) {
            Err(OpError::Unsupported) => self.add_staged(local, remote, strides)?,
            added => added?,
        }
        if self.regions.last().is_none_or(|last| !last.ptr_eq(local.region)) {
            self.regions.push(local.region.clone());
        }
        self.bytes =
            self.bytes.saturating_add((local.len as u64).saturating_mul(strides.count.into()));
        Ok(())
    }

    #[inline]
    fn add_native(
        &mut self,
        local: Slice<'_>,
        remote: Remote<'_>,
        strides: Strides,
    ) -> Result<(), OpError> {
        let imported = remote.key.imported().ok_or(OpError::Unsupported)?;
        // A region that the lane's domain cannot register can still be copied, if it is host memory.
        let region = imported.get_registration(local.region).unwrap_or(local.region);
        let local_slice = region.slice(local.start..local.start.saturating_add(local.len));
        let (remote_address, lane_batch) =
            (imported.key.at(remote.offset), self.get_lane_batch(remote.key)?);
        if strides == SINGLE_BLOCK {
            lane_batch.push(local_slice, remote_address)
        } else {
            lane_batch.push_strided(local_slice, remote_address, strides)
        }
    }

    fn add_staged(
        &mut self,
        local: Slice<'_>,
        remote: Remote<'_>,
        strides: Strides,
    ) -> Result<(), OpError> {
        let Some(last_block) = u64::from(strides.count).checked_sub(1).filter(|_| local.len > 0)
        else {
            return Ok(());
        };
        let span = |stride: u64| last_block.saturating_mul(stride).saturating_add(local.len as u64);
        Slice { len: span(strides.local) as usize, ..local }
            .check(self.direction == Direction::Get)?;
        remote.check(self.direction, span(strides.remote))?;
        if self.staged.len() + strides.count as usize > Batch::MAX_BLOCKS {
            return Err(OpError::TooLarge.record_arguments(format_args!(
                "added_block_count={}, MAX_BLOCKS={}",
                strides.count,
                Batch::MAX_BLOCKS
            )));
        }
        for block in 0..=last_block {
            let (start, offset) = (
                local.start + (block * strides.local) as usize,
                remote.offset + block * strides.remote,
            );
            match self.staged.last_mut() {
                Some(last)
                    if last.local.0.ptr_eq(local.region)
                        && last.remote.0.region_id() == remote.key.region_id()
                        && (last.local.1 + last.len, last.remote.1 + last.len as u64)
                            == (start, offset) =>
                {
                    last.len += local.len;
                }
                _ => self.staged.push(StagedBlock {
                    local: (local.region.clone(), start),
                    remote: (remote.key.clone(), offset),
                    len: local.len,
                }),
            }
        }
        Ok(())
    }

    /// Returns the transport batch for the lane of `key`, and creates it on first use.
    #[inline]
    fn get_lane_batch(&mut self, key: &RemoteKey) -> Result<&mut uct_core::Batch, OpError> {
        let imported = key.imported().ok_or(OpError::Unsupported)?;
        let index = self
            .lane_batches
            .iter()
            .position(|(_, lane_batch)| lane_batch.endpoint() == imported.key.endpoint());
        let index = index.unwrap_or_else(|| {
            self.lane_batches
                .push((key.clone(), imported.empty_batches[self.direction as usize].clone()));
            self.lane_batches.len() - 1
        });
        Ok(&mut self.lane_batches[index].1)
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let BatchContents { direction, bytes, peer, .. } = &*self.0;
        write!(f, "Batch({direction:?} of {bytes} bytes, {peer:?})")
    }
}
