//! Blocks that are selected by index from two block tables, and that remain index pairs until they are posted. Writing
//! and reading back 100,000 descriptors would take longer than a GPU takes to copy the blocks.

use std::borrow::Cow;
use std::ops::Range;

use super::packing::{PackingState, supports_packing};
use crate::abi::Span;
use crate::interface::route::get_max_block_len;
use crate::interface::step::EndpointContext;
use crate::provider::{IndexedTransfer, RmaDescriptor, Token};
use crate::{BlockTable, Direction, OpError, Region, RemoteKey, Route};

/// The number of index pairs that are expanded to descriptors at a time. A chunk saturates a device, and still fits in
/// the CPU cache.
const PAIRS_PER_CHUNK: usize = 4096;

/// Validated index pairs whose blocks all take the same mapped or native route.
#[derive(Clone)]
pub(in crate::interface) struct Selection {
    pub local: BlockTable<Region>,
    pub remote: BlockTable<RemoteKey>,
    /// The selection's range in its batch's index pairs.
    pub pair_range: Range<usize>,
    pub total_bytes: u64,
    pub max_block_len: u32,
    pub route: Route,
    /// Whether the local table's keys belong to the interface's domain.
    pub is_registered: bool,
    /// Whether the selection meets the preconditions of the provider's `transfer_indexed`.
    pub allows_indexed_transfer: bool,
}

/// Returns the total and the maximum length of the blocks that `index_pairs` select. Returns `None` if an index is out of
/// range, or if the two blocks of a pair differ in length.
pub(super) fn measure_pairs(
    local: &BlockTable<Region>,
    remote: &BlockTable<RemoteKey>,
    index_pairs: &[[u32; 2]],
) -> Option<(u64, u32)> {
    if let Some(len) = local.uniform_len().filter(|&len| Some(len) == remote.uniform_len()) {
        let [local_count, remote_count] =
            [local.len(), remote.len()].map(|count| count.try_into().unwrap_or(u32::MAX));
        // The loop has no early exit, so that the compiler vectorizes it.
        let out_of_range = index_pairs.iter().fold(0, |flags, pair| {
            flags | u32::from(pair[0] >= local_count) | u32::from(pair[1] >= remote_count)
        });
        return (out_of_range == 0).then_some((index_pairs.len() as u64 * u64::from(len), len));
    }
    let (local_lens, remote_lens) = (local.block_lens(), remote.block_lens());
    index_pairs.iter().try_fold((0, 0), |(total_bytes, max_len), &[local_index, remote_index]| {
        let len = *local_lens.get(local_index as usize)?;
        (len == *remote_lens.get(remote_index as usize)?)
            .then_some((total_bytes + u64::from(len), len.max(max_len)))
    })
}

impl Selection {
    fn to_indexed_transfer<'a>(&'a self, index_pairs: &'a [[u32; 2]]) -> IndexedTransfer<'a> {
        IndexedTransfer {
            local: Span::new(self.local.blocks()),
            remote: Span::new(self.remote.blocks()),
            table_ids: [self.local.id(), self.remote.id()],
            index_pairs: Span::new(index_pairs),
            total_bytes: self.total_bytes,
            max_block_len: self.max_block_len,
        }
    }

    /// Converts `index_pairs` to descriptors in the empty vector `descriptors`, and merges adjacent blocks up to
    /// `max_block_len` bytes.
    fn expand_pairs(
        &self,
        index_pairs: &[[u32; 2]],
        max_block_len: u64,
        descriptors: &mut Vec<RmaDescriptor>,
    ) {
        let (local_blocks, remote_blocks) = (self.local.blocks(), self.remote.blocks());
        let mut last_sources = (u32::MAX, u32::MAX);
        for &[local_index, remote_index] in index_pairs {
            let (local, remote) =
                (local_blocks[local_index as usize], remote_blocks[remote_index as usize]);
            let len = u64::from(local.len);
            match descriptors.last_mut() {
                _ if len == 0 => continue,
                Some(last)
                    if last.local + last.len == local.address
                        && last.remote.wrapping_add(last.len) == remote.address
                        && last_sources == (local.source, remote.source)
                        && last.len + len <= max_block_len =>
                {
                    last.len += len;
                }
                _ => descriptors.push(RmaDescriptor {
                    local: local.address,
                    remote: remote.address,
                    len,
                    remote_key: self.remote.get_provider_key(remote),
                    local_key: if self.is_registered {
                        self.local.get_provider_key(local) as u32
                    } else {
                        0
                    },
                    count: 1,
                    ..RmaDescriptor::default()
                }),
            }
            last_sources = (local.source, remote.source);
        }
    }
}

/// The progress of posting one [`Selection`]. It borrows from the batch, and copies only if it has to be queued.
pub(in crate::interface) struct SelectedBlocks<'a> {
    direction: Direction,
    selection: Cow<'a, Selection>,
    index_pairs: Cow<'a, [[u32; 2]]>,
    /// The number of index pairs that have been expanded to descriptors.
    expanded_count: usize,
    /// The descriptors of the current chunk, of which `posted_count` have been posted.
    chunk: Vec<RmaDescriptor>,
    posted_count: usize,
    /// Replaces `posted_count` on a transport for which small blocks are packed.
    packing: PackingState,
}

impl<'a> SelectedBlocks<'a> {
    /// `batch_pairs` are all index pairs of the batch that `selection` belongs to.
    pub(super) fn new(
        direction: Direction,
        selection: &'a Selection,
        batch_pairs: &'a [[u32; 2]],
    ) -> Self {
        Self {
            direction,
            selection: Cow::Borrowed(selection),
            index_pairs: batch_pairs[selection.pair_range.clone()].into(),
            expanded_count: 0,
            chunk: Vec::new(),
            posted_count: 0,
            packing: PackingState::default(),
        }
    }

    pub fn into_owned(self) -> SelectedBlocks<'static> {
        let Self {
            direction,
            selection,
            index_pairs,
            expanded_count,
            chunk,
            posted_count,
            packing,
        } = self;
        let (selection, index_pairs) =
            (Cow::Owned(selection.into_owned()), index_pairs.into_owned().into());
        SelectedBlocks {
            direction,
            selection,
            index_pairs,
            expanded_count,
            chunk,
            posted_count,
            packing,
        }
    }

    /// Posts as many blocks as possible for `op`. After `WouldBlock`, call this method again to continue.
    pub fn execute(&mut self, context: &mut EndpointContext<'_>, op: Token) -> Result<(), OpError> {
        let Self { direction, ref selection, ref index_pairs, .. } = *self;
        if self.expanded_count == 0 {
            if selection.allows_indexed_transfer {
                let transfer = selection.to_indexed_transfer(index_pairs);
                // SAFETY: `op` keeps both tables, with their regions and imports, alive until it has completed.
                match unsafe {
                    context.provider.transfer_indexed(context.endpoint, direction, &transfer, op)
                } {
                    Err(OpError::Unsupported) => {}
                    result => return result.map(|()| context.operations.add_pending(op)),
                }
            }
            self.chunk = std::mem::take(&mut context.operations.descriptor_scratch);
        }
        let max_block_len = get_max_block_len(&context.provider.capabilities, selection.route);
        loop {
            if selection.route == Route::Native && supports_packing(&context.provider.capabilities)
            {
                self.packing.post(context, direction, &self.chunk, op)?;
            } else {
                context.post_all_descriptors(
                    direction,
                    selection.route,
                    &self.chunk,
                    &mut self.posted_count,
                    op,
                )?;
            }
            self.chunk.clear();
            let Some(next_pairs) =
                index_pairs[self.expanded_count..].chunks(PAIRS_PER_CHUNK).next()
            else {
                break;
            };
            selection.expand_pairs(next_pairs, max_block_len, &mut self.chunk);
            self.expanded_count += next_pairs.len();
            (self.posted_count, self.packing) = (0, PackingState::default());
        }
        context.operations.descriptor_scratch = std::mem::take(&mut self.chunk);
        if index_pairs.len() > PAIRS_PER_CHUNK {
            // A transport that coalesces may be waiting for another chunk.
            context.provider.uncork();
        }
        Ok(())
    }
}
