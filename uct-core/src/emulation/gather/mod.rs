//! Gathers many small puts or gets for one region into one message.
//!
//! The message lists the remote blocks as [`BlockRun`] descriptors. A put's data follows them, and a get's data returns in
//! one `Data` reply. The initiator packs directly into the transport's buffer, and the target unpacks directly from it.

use std::collections::VecDeque;

use zerocopy::{FromBytes, IntoBytes};

use super::strided::copy_strided;
use super::wire::{BlockRun, HEADER_AM_ID, Header, MAX_GATHER_LEN, MAX_PENDING_REPLIES, Opcode};
use super::{PendingReply, Reply};
use crate::abi::ProviderInterface;
use crate::interface::EndpointContext;
use crate::provider::{EndpointId, RmaDescriptor, Target, Token};
use crate::{Access, Capabilities, Direction, OpError};

/// Copying a longer block costs far more than a message of its own.
const MAX_GATHERED_BLOCK_LEN: u64 = 2 << 10;

/// Returns the maximum total length of the descriptors and the data of one gathered request.
fn get_gather_capacity(capabilities: &Capabilities) -> u64 {
    capabilities.max_message.saturating_sub(size_of::<Header>()).min(MAX_GATHER_LEN) as u64
}

/// Returns whether `descriptor`, which is on the emulated route, can be sent as one [`BlockRun`].
#[inline]
pub(crate) fn can_gather(capabilities: &Capabilities, descriptor: &RmaDescriptor) -> bool {
    (1..=MAX_GATHERED_BLOCK_LEN).contains(&descriptor.len)
        && descriptor.remote_stride <= u32::MAX.into()
        && get_gathered_len(descriptor) <= get_gather_capacity(capabilities)
}

/// Returns the maximum block count of a descriptor on the emulated route that has the length and strides of `descriptor`.
pub(crate) fn get_max_gathered_count(
    capabilities: &Capabilities,
    descriptor: &RmaDescriptor,
) -> u32 {
    if !can_gather(capabilities, &RmaDescriptor { count: 1, ..*descriptor }) {
        return 1;
    }
    ((get_gather_capacity(capabilities) - size_of::<BlockRun>() as u64) / descriptor.len) as u32
}

#[inline]
fn get_gathered_len(descriptor: &RmaDescriptor) -> u64 {
    size_of::<BlockRun>() as u64 + descriptor.len * u64::from(descriptor.count)
}

/// `count` blocks of `len` bytes in this process, of which block `i` starts at `address + i * stride`.
#[derive(Clone, Copy)]
pub(super) struct StridedBlocks {
    address: u64,
    stride: u64,
    len: u16,
    count: u16,
}

impl StridedBlocks {
    /// Returns the local blocks of a descriptor for which [`can_gather`] holds.
    fn from_descriptor(descriptor: &RmaDescriptor) -> Self {
        let RmaDescriptor { local: address, local_stride: stride, len, count, .. } = *descriptor;
        Self { address, stride, len: len as u16, count: count as u16 }
    }

    /// Returns the blocks of `run` in the region that starts at `base`.
    fn from_run(run: &BlockRun, base: *mut u8) -> Self {
        let (address, stride) = (base as u64 + run.offset.get(), run.stride.get().into());
        Self { address, stride, len: run.len.get(), count: run.count.get() }
    }

    fn packed_len(&self) -> usize {
        usize::from(self.len) * usize::from(self.count)
    }
}

/// Copies all `blocks` to consecutive bytes of `packed`. Panics if they do not fit.
///
/// # Safety
/// The blocks are readable.
unsafe fn pack_blocks(blocks: impl IntoIterator<Item = StridedBlocks>, mut packed: &mut [u8]) {
    for blocks @ StridedBlocks { address, stride, len, count } in blocks {
        let chunk;
        (chunk, packed) = packed.split_at_mut(blocks.packed_len());
        // SAFETY: the blocks are readable, and `chunk` has `len * count` bytes.
        unsafe {
            copy_strided(
                (address, stride),
                (chunk.as_mut_ptr() as u64, len.into()),
                len.into(),
                count.into(),
            )
        };
    }
}

/// Copies consecutive bytes of `packed` to all `blocks`. Panics if `packed` is too short.
///
/// # Safety
/// The blocks are writable.
unsafe fn unpack_blocks(blocks: impl IntoIterator<Item = StridedBlocks>, mut packed: &[u8]) {
    for blocks @ StridedBlocks { address, stride, len, count } in blocks {
        let chunk;
        (chunk, packed) = packed.split_at(blocks.packed_len());
        // SAFETY: the blocks are writable, and `chunk` has `len * count` bytes.
        unsafe {
            copy_strided(
                (chunk.as_ptr() as u64, len.into()),
                (address, stride),
                len.into(),
                count.into(),
            )
        };
    }
}

/// The blocks of the gathered gets on one endpoint, in request order.
#[derive(Default)]
pub(super) struct GatheredGets {
    /// The destinations of the local gets that await a reply.
    destinations: VecDeque<StridedBlocks>,
    /// The sources of the peer's gets that have not been answered.
    sources: VecDeque<BlockRun>,
}

/// A gathered get of the peer that has been validated.
#[derive(Clone, Copy)]
pub(super) struct GatheredReply {
    region_id: u64,
    /// The number of the request's entries in `GatheredGets::sources`.
    run_count: usize,
    /// The offset in the region at which the last block ends.
    end_offset: u64,
    data_len: usize,
}

impl EndpointContext<'_> {
    /// Posts a non-empty prefix of `descriptors` on the emulated route, and returns its length. `op` keeps the local memory
    /// valid. A descriptor has several blocks only if [`can_gather`] holds for it.
    pub fn emulate_transfers(
        &mut self,
        direction: Direction,
        descriptors: &[RmaDescriptor],
        op: Token,
    ) -> Result<usize, OpError> {
        let (capabilities, first) = (&self.provider.capabilities, &descriptors[0]);
        let (mut gathered_len, capacity) = (0, get_gather_capacity(capabilities));
        let fits_in_request = |descriptor: &&RmaDescriptor| {
            descriptor.remote_key == first.remote_key && can_gather(capabilities, descriptor) && {
                gathered_len += get_gathered_len(descriptor);
                gathered_len <= capacity
            }
        };
        let gathered_count = descriptors.iter().take_while(fits_in_request).count();
        if gathered_count > 1 || first.count > 1 {
            return self
                .send_gathered(direction, &descriptors[..gathered_count], op)
                .map(|()| gathered_count);
        }
        let target = Target { address: first.remote, key: first.remote_key };
        match direction {
            Direction::Put => self.emulate_put(target, first.local, first.len, op).map(|()| 1),
            Direction::Get => self.emulate_get(target, first.local, first.len, op).map(|()| 1),
        }
    }

    /// Sends one request for all `descriptors`, which have one remote key and fit in one message.
    fn send_gathered(
        &mut self,
        direction: Direction,
        descriptors: &[RmaDescriptor],
        op: Token,
    ) -> Result<(), OpError> {
        let local_blocks = descriptors.iter().map(StridedBlocks::from_descriptor);
        let data_len: usize = local_blocks.clone().map(|blocks| blocks.packed_len()).sum();
        let (opcode, sent_data_len) = match direction {
            Direction::Put => (Opcode::PutBlocks, data_len),
            Direction::Get
                if self.emulation.state().pending_replies.len() >= MAX_PENDING_REPLIES =>
            {
                return Err(OpError::WouldBlock);
            }
            Direction::Get => (Opcode::GetBlocks, 0),
        };
        let header = Header::new(opcode, 0, data_len as u64)
            .with_target(Target { address: 0, key: descriptors[0].remote_key });
        self.finish_outbound()?;
        let runs_len = descriptors.len() * size_of::<BlockRun>();
        send_packed_body(
            self.provider,
            self.endpoint,
            &header,
            runs_len + sent_data_len,
            |body| {
                let (runs, data) = body.split_at_mut(runs_len);
                for (run, descriptor) in std::iter::zip(runs.as_chunks_mut().0, descriptors) {
                    *run = BlockRun::encode(descriptor);
                }
                if direction == Direction::Put {
                    // SAFETY: `op` keeps the local blocks valid.
                    unsafe { pack_blocks(local_blocks.clone(), data) };
                }
            },
        )?;
        if direction == Direction::Put {
            self.record_write(data_len as u64);
            return Ok(());
        }
        let state = self.emulation.state();
        state.gathered_gets.destinations.extend(local_blocks);
        state.pending_replies.push_back(PendingReply::Blocks {
            run_count: descriptors.len(),
            data_len,
            op,
        });
        state.emulated_bytes += data_len as u64;
        self.operations.add_pending(op);
        Ok(())
    }

    /// Serves a `PutBlocks` or `GetBlocks` request. If any block is invalid, the whole request is rejected.
    pub(super) fn serve_gathered(&mut self, header: &Header, body: &[u8]) -> Result<(), OpError> {
        let (region_id, data_len) = (header.region_id.get(), header.len.get());
        let is_put = header.opcode == Opcode::PutBlocks;
        let runs_len = (body.len() as u64).checked_sub(if is_put { data_len } else { 0 });
        let (runs, data) = body.split_at(runs_len.ok_or(OpError::Protocol)? as usize);
        let gathered_len = data_len.saturating_add(runs.len() as u64);
        let runs = <[BlockRun]>::ref_from_bytes(runs).map_err(|_| OpError::Protocol)?;
        let (total_len, end_offset) = runs.iter().fold((0, 0), |(total_len, end_offset), run| {
            (total_len + run.packed_len(), run.end_offset().max(end_offset))
        });
        if total_len != data_len
            || gathered_len > get_gather_capacity(&self.provider.capabilities)
            || runs.iter().any(|run| run.packed_len() == 0)
        {
            return Err(OpError::Protocol);
        }
        let region_start = Target { address: 0, key: region_id };
        if is_put {
            self.access_or_reject(region_start, end_offset, Access::REMOTE_WRITE, |base| {
                // SAFETY: `base` has `end_offset` writable bytes, which contain every block.
                unsafe {
                    unpack_blocks(runs.iter().map(|run| StridedBlocks::from_run(run, base)), data)
                }
            });
        } else if self
            .access_or_reject(region_start, end_offset, Access::REMOTE_READ, drop)
            .is_some()
        {
            let reply = GatheredReply {
                region_id,
                run_count: runs.len(),
                end_offset,
                data_len: data_len as usize,
            };
            let state = self.emulation.state();
            state.gathered_gets.sources.extend(runs);
            state.unsent_replies.push_back(Reply::Blocks(reply));
        }
        Ok(())
    }

    /// Sends the data of the peer's oldest gathered get. The region is validated again, as it may have been deregistered.
    pub(super) fn send_gathered_reply(&mut self, reply: GatheredReply) -> Result<(), OpError> {
        let GatheredReply { region_id, run_count, end_offset, data_len } = reply;
        self.finish_outbound()?;
        let sources = &mut self.emulation.state().gathered_gets.sources;
        let header = Header::new(Opcode::Data, 0, data_len as u64);
        self.domain.exposed_regions().access_range(
            region_id,
            0,
            end_offset,
            Access::REMOTE_READ,
            |base| {
                let blocks =
                    sources.range(..run_count).map(|run| StridedBlocks::from_run(run, base));
                // SAFETY: `base` has `end_offset` readable bytes, which contain every block.
                let pack = |data: &mut [u8]| unsafe { pack_blocks(blocks, data) };
                send_packed_body(self.provider, self.endpoint, &header, data_len, pack)
            },
        )??;
        sources.drain(..run_count);
        Ok(())
    }

    /// Completes the oldest pending reply, which is a gathered get of `op` with `run_count` descriptors, with its `data`.
    pub(super) fn complete_gathered_get(&mut self, run_count: usize, data: &[u8], op: Token) {
        let state = self.emulation.state();
        // SAFETY: `op` keeps the destinations valid and writable until its pending count is released below.
        unsafe { unpack_blocks(state.gathered_gets.destinations.drain(..run_count), data) };
        state.pending_replies.pop_front();
        self.operations.finish_pending(op);
    }
}

/// Sends `header` and a body of `body_len` bytes, which `pack` writes into the transport's buffer.
fn send_packed_body(
    provider: &mut ProviderInterface,
    endpoint: EndpointId,
    header: &Header,
    body_len: usize,
    pack: impl FnOnce(&mut [u8]),
) -> Result<(), OpError> {
    let message_len = size_of::<Header>() + body_len;
    provider.send_packed(endpoint, HEADER_AM_ID, message_len, |message| {
        let (header_bytes, body) = message[..message_len].split_at_mut(size_of::<Header>());
        header_bytes.copy_from_slice(header.as_bytes());
        pack(body);
        message_len
    })
}

#[cfg(test)]
mod tests;
