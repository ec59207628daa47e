//! Combines small blocks into contiguous native transfers through a bounce buffer.
//!
//! Cross-memory attach pins the pages of each remote block separately, which costs as much as copying several KiB. Puts
//! are combined if their remote blocks are adjacent. Gets are combined if their remote blocks are close together, and
//! then also read the gaps. The target takes no part, as on every native route.

use std::sync::Arc;

use crate::emulation::copy_strided;
use crate::interface::step::EndpointContext;
use crate::provider::{RmaDescriptor, Token};
use crate::{Capabilities, Direction, Features, MemoryType, OpError, Route};

/// Copying a longer block, or reading a longer gap, costs more than a descriptor of its own.
const MAX_BLOCK_LEN: u64 = 2 << 10;
const MAX_GAP_LEN: u64 = 1 << 10;
/// Fewer blocks do not repay the system calls of a separate transfer.
const MIN_BLOCK_COUNT: u64 = 8;
const MAX_BOUNCE_LEN: u64 = 64 << 10;

/// Returns whether every native block of a transport is host memory, and any heap memory can take its place.
pub(super) fn supports_packing(capabilities: &Capabilities) -> bool {
    !capabilities.features.intersects(Features::NEEDS_REGISTRATION | Features::STRIDES)
        && !capabilities.memory.has(MemoryType::Gpu)
}

/// Returns the maximum block count of a native descriptor that has the length and strides of `descriptor`.
pub(super) fn get_max_packed_count(
    capabilities: &Capabilities,
    direction: Direction,
    descriptor: &RmaDescriptor,
) -> u32 {
    let RmaDescriptor { len, remote_stride, .. } = *descriptor;
    if !supports_packing(capabilities)
        || len > MAX_BLOCK_LEN
        || !is_near(direction, len, remote_stride)
    {
        return 1;
    }
    (get_max_bounce_len(capabilities) / remote_stride).max(1) as u32
}

fn get_max_bounce_len(capabilities: &Capabilities) -> u64 {
    MAX_BOUNCE_LEN.min(capabilities.max_transfer as u64)
}

/// Returns whether one transfer can cover a remote block that ends at `end` and the next, which starts at `next_start`.
#[inline]
fn is_near(direction: Direction, end: u64, next_start: u64) -> bool {
    let max_gap_len = if direction == Direction::Get { MAX_GAP_LEN } else { 0 };
    next_start.checked_sub(end).is_some_and(|gap_len| gap_len <= max_gap_len)
}

/// The leading descriptors that one transfer can cover.
#[derive(Default)]
struct Group {
    descriptor_count: usize,
    block_count: u64,
    /// The length of the remote range from the first block's start to the last block's end.
    span_len: u64,
}

impl Group {
    fn measure(direction: Direction, descriptors: &[RmaDescriptor], max_len: u64) -> Self {
        let (first, mut group) = (&descriptors[0], Self::default());
        for descriptor in descriptors {
            let start = descriptor.remote.wrapping_sub(first.remote);
            let last_offset = u64::from(descriptor.count - 1) * descriptor.remote_stride;
            let end = start.saturating_add(last_offset + descriptor.len);
            if descriptor.len > MAX_BLOCK_LEN
                || descriptor.remote_key != first.remote_key
                || !is_near(direction, group.span_len, start)
                || end > max_len
            {
                break;
            }
            group.descriptor_count += 1;
            (group.block_count, group.span_len) =
                (group.block_count + u64::from(descriptor.count), end);
        }
        group
    }
}

/// The progress of posting a list of descriptors, whose block counts respect [`get_max_packed_count`].
#[derive(Default)]
pub(in crate::interface) struct PackingState {
    /// The number of descriptors that have been posted in a group, or moved to `single_blocks`.
    consumed_count: usize,
    /// The blocks that are posted as they are, after all groups. The first `posted_count` have been posted.
    single_blocks: Vec<RmaDescriptor>,
    posted_count: usize,
    /// Whether a get has not completed during its post, so that no step can unpack its bounce buffer.
    is_asynchronous: bool,
}

impl PackingState {
    /// Posts as many of `descriptors` as possible for `op`. After `WouldBlock`, call this method again to continue.
    pub fn post(
        &mut self,
        context: &mut EndpointContext<'_>,
        direction: Direction,
        descriptors: &[RmaDescriptor],
        op: Token,
    ) -> Result<(), OpError> {
        let max_len = get_max_bounce_len(&context.provider.capabilities);
        while let remaining @ [_, ..] = &descriptors[self.consumed_count..] {
            let Group { descriptor_count, block_count, span_len } =
                Group::measure(direction, remaining, max_len);
            let group = &remaining[..descriptor_count.max(1)];
            let is_packed = block_count >= MIN_BLOCK_COUNT && !self.is_asynchronous;
            if is_packed {
                self.is_asynchronous = !post_group(context, direction, group, span_len, op)?;
            }
            if !is_packed || self.is_asynchronous {
                self.single_blocks.extend(group.iter().flat_map(expand_strides));
            }
            self.consumed_count += group.len();
        }
        context.post_all_descriptors(
            direction,
            Route::Native,
            &self.single_blocks,
            &mut self.posted_count,
            op,
        )
    }
}

/// Transfers the `span_len` remote bytes that `group` covers through a bounce buffer. Returns `false` if that is a get
/// that is still in progress, in which case its blocks must be read again, directly.
fn post_group(
    context: &mut EndpointContext<'_>,
    direction: Direction,
    group: &[RmaDescriptor],
    span_len: u64,
    op: Token,
) -> Result<bool, OpError> {
    let mut buffer = Vec::<u8>::with_capacity(span_len as usize);
    let (address, RmaDescriptor { remote, remote_key, .. }) =
        (buffer.as_mut_ptr() as u64, group[0]);
    let copy_blocks = || {
        for descriptor in group {
            let local = (descriptor.local, descriptor.local_stride);
            let bounce =
                (address + descriptor.remote.wrapping_sub(remote), descriptor.remote_stride);
            let (source, destination) =
                if direction == Direction::Put { (local, bounce) } else { (bounce, local) };
            // SAFETY: `op` keeps the local blocks valid for `direction`, and every remote block lies in the span. The
            // blocks of a put cover the whole buffer, and a get has filled it before this closure is called.
            unsafe { copy_strided(source, destination, descriptor.len as usize, descriptor.count) };
        }
    };
    if direction == Direction::Put {
        copy_blocks();
    }
    let span = RmaDescriptor {
        local: address,
        remote,
        remote_key,
        len: span_len,
        count: 1,
        ..Default::default()
    };
    let previous_pending_count = context.operations[op].pending_count;
    let result = context.post_all_descriptors(direction, Route::Native, &[span], &mut 0, op);
    let is_pending = context.operations[op].pending_count > previous_pending_count;
    if is_pending {
        context.operations[op].keep_alives.push(Arc::new(buffer));
    } else if direction == Direction::Get && result.is_ok() {
        copy_blocks();
    }
    result.map(|()| direction == Direction::Put || !is_pending)
}

fn expand_strides(descriptor: &RmaDescriptor) -> impl Iterator<Item = RmaDescriptor> {
    (0..u64::from(descriptor.count)).map(|index| RmaDescriptor {
        local: descriptor.local + index * descriptor.local_stride,
        remote: descriptor.remote + index * descriptor.remote_stride,
        count: 1,
        local_stride: 0,
        remote_stride: 0,
        ..*descriptor
    })
}
