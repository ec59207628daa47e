//! The buffers of a test, and the data that `--verify` expects in them.
//!
//! Each process has an *initiator* region for the operations that it posts, and a *target* region that its peers
//! access. In a ping-pong, and with `--both`, every process uses both.

use ucs::{Error, Result};
use uct::transport::{Access, Direction, MemoryType, Region};

use crate::control::ControlChannel;
use crate::job::{Job, Layout, Test};
use crate::pattern;
use crate::wireup::Role;

/// With `--verify`, a round moves about this many bytes, in at most `MAX_VERIFIED_TRANSFERS` transfers.
const VERIFIED_BYTES: usize = 4 << 20;
const MAX_VERIFIED_TRANSFERS: usize = 1 << 16;
/// `put_lat` alternates between two sources at this distance, whose last bytes are 0 and 1.
const ALTERNATE_OFFSET: usize = 64;
const PAGE_SIZE: usize = 4096;

/// The offsets within the regions. The target region has one segment per client, which holds the transfer slots and
/// then a counter. The initiator region holds the slots only. Without `--verify`, all transfers share one slot.
#[derive(Clone, Copy)]
pub struct BufferLayout {
    pub slots: usize,
    /// The distance between the slots of consecutive transfers.
    pub stride: usize,
    /// The offset that is added to the source of every odd transfer.
    alternate: usize,
    offset: usize,
    counter: usize,
    segment_len: usize,
}

impl BufferLayout {
    fn new(job: &Job) -> Self {
        let (slots, stride) = if job.verify && !job.test.is_batch() {
            ((VERIFIED_BYTES / job.size.max(1)).clamp(1, MAX_VERIFIED_TRANSFERS), job.size)
        } else {
            (1, 0)
        };
        let alternate = if job.test == Test::PutLat && !job.verify { ALTERNATE_OFFSET } else { 0 };
        let counter = (job.offset + slots * job.bytes_per_operation()).next_multiple_of(8);
        let segment_len = (counter + ALTERNATE_OFFSET).next_multiple_of(PAGE_SIZE);
        Self { slots, stride, alternate, offset: job.offset, counter, segment_len }
    }

    /// Returns the offset of transfer `index` of a round in the initiator region.
    #[inline]
    pub fn initiator_offset(&self, index: u64) -> usize {
        self.offset + index as usize * self.stride + (index & 1) as usize * self.alternate
    }

    /// Returns the offset of the first slot of `segment` in the target region.
    #[inline]
    pub fn target_offset(&self, segment: usize) -> usize {
        segment * self.segment_len + self.offset
    }

    /// Returns the offset of the signal or atomic word of `segment` in the target region.
    pub fn counter_offset(&self, segment: usize) -> usize {
        segment * self.segment_len + self.counter
    }
}

pub struct TestMemory<'a> {
    job: &'a Job,
    role: Role,
    pub buffer_layout: BufferLayout,
    pub is_initiator: bool,
    /// The index of this process's segment in the peer's target region.
    pub segment: usize,
    /// The number of segments in the local target region.
    pub segment_count: usize,
    pub initiator_region: Region,
    pub target_region: Region,
    /// A copy of `initiator_region`, for the calls that take a byte slice.
    pub host_copy: Vec<u8>,
    /// The block indices of a batch, in the initiator region and in the target region.
    pub block_indices: [Vec<u32>; 2],
    /// The region, offset and bytes that the current round must produce.
    expected: Vec<(Region, usize, Vec<u8>)>,
}

impl<'a> TestMemory<'a> {
    /// Calls `allocate` for the initiator region, and then for the target region.
    pub fn allocate(
        job: &'a Job,
        control: &ControlChannel,
        mut allocate: impl FnMut(usize, MemoryType, Access) -> Result<Region>,
    ) -> Result<Self> {
        let ControlChannel { role, client_index: segment, .. } = *control;
        let (buffer_layout, is_symmetric) =
            (BufferLayout::new(job), job.bidirectional || job.test.is_ping_pong());
        let is_initiator = role == Role::Client || is_symmetric;
        let segment_count = if role == Role::Server { job.senders } else { is_symmetric.into() };
        let access = if job.test.atomic_kind().is_some() || job.test == Test::SignalLat {
            Access::REMOTE_ATOMIC
        } else {
            Access::REMOTE_READ | Access::REMOTE_WRITE
        };
        let initiator_len = usize::from(is_initiator) * buffer_layout.segment_len;
        let initiator_region = allocate(initiator_len, job.memory[0], Access::LOCAL_WRITE)?;
        let target_region =
            allocate(segment_count * buffer_layout.segment_len, job.memory[1], access)?;
        fill_random(&initiator_region, 0, initiator_len)?;
        for segment in 0..segment_count {
            fill_random(
                &target_region,
                buffer_layout.target_offset(segment),
                buffer_layout.slots * job.bytes_per_operation(),
            )?;
        }
        if buffer_layout.alternate > 0 {
            initiator_region.write(buffer_layout.initiator_offset(0) + job.size - 1, &[0])?;
            initiator_region.write(buffer_layout.initiator_offset(1) + job.size - 1, &[1])?;
        }
        let host_copy = vec![0; if job.layout == Layout::Zcopy { 0 } else { initiator_len }];
        let block_indices = [0, 1].map(|side| pattern::generate_permutation(side, job.blocks));
        let expected = Vec::new();
        let mut memory = Self {
            job,
            role,
            buffer_layout,
            is_initiator,
            segment,
            segment_count,
            initiator_region,
            target_region,
            host_copy,
            block_indices,
            expected,
        };
        memory.initiator_region.read(0, &mut memory.host_copy).map(|()| memory)
    }

    /// Returns the maximum number of operations in a round.
    pub fn max_round_size(&self) -> u64 {
        if self.job.verify { self.buffer_layout.slots as u64 } else { u64::MAX }
    }

    /// Fills each source with its pattern, and each destination with the complement. `completed_count` operations
    /// precede this round of `count`.
    pub fn prepare(&mut self, completed_count: u64, count: u64) -> Result<()> {
        let job = self.job;
        if self.buffer_layout.alternate > 0 {
            self.target_region.write(self.buffer_layout.target_offset(0) + job.size - 1, &[1])?;
        }
        if !job.verify || job.test.atomic_kind().is_some() {
            return Ok(());
        }
        self.expected.clear();
        let initiator =
            self.is_initiator.then_some((0, self.segment, &self.initiator_region, job.offset));
        let targets = (0..self.segment_count).map(|segment| {
            (1, segment, &self.target_region, self.buffer_layout.target_offset(segment))
        });
        for (side, segment, region, start) in initiator.into_iter().chain(targets) {
            // `side` is 0 for the initiator region, and 1 for the target region.
            let from_client = (side == 0) == (self.role == Role::Client);
            let segment = if self.role == Role::Client { self.segment } else { segment };
            let seed = [completed_count, segment as u64, from_client.into()];
            let bytes = scatter_blocks(
                pattern::generate_bytes(seed, count as usize * job.bytes_per_operation()),
                &self.block_indices[side],
            );
            // The source is the initiator region of a put or send, and the target region of a get.
            if (side == 0) == (job.test.direction() == Direction::Put) {
                region.write(start, &bytes)?;
            } else {
                region.write(start, &pattern::complement(&bytes))?;
                self.expected.push((region.clone(), start, bytes));
            }
        }
        self.initiator_region.read(0, &mut self.host_copy)
    }

    /// Verifies a whole round of `count` operations.
    pub fn verify_round(&self, completed_count: u64, count: u64) -> Result<()> {
        match self.job.test.atomic_kind() {
            _ if !self.job.verify => Ok(()),
            None => self.verify_transfers(completed_count, 0, count),
            Some(_) => (0..self.segment_count).try_for_each(|segment| {
                let mut word = [0; 8];
                self.target_region
                    .read(self.buffer_layout.counter_offset(segment), &mut word[..self.job.size])?;
                let word32 = u32::from_ne_bytes([word[0], word[1], word[2], word[3]]);
                let actual =
                    if self.job.size == 4 { word32.into() } else { u64::from_ne_bytes(word) };
                self.verify_word(actual, completed_count + count)
            }),
        }
    }

    /// Verifies `count` transfers of this round, starting at transfer `first`.
    pub fn verify_transfers(&self, completed_count: u64, first: u64, count: u64) -> Result<()> {
        let size = self.job.bytes_per_operation();
        let mut actual = vec![0; count as usize * size];
        self.expected.iter().try_for_each(|(region, start, expected)| {
            let skipped = first as usize * size;
            region.read(start + skipped, &mut actual)?;
            pattern::verify_bytes(
                &actual,
                &expected[skipped..][..actual.len()],
                size,
                completed_count + first,
            )
        })
    }

    /// Verifies an atomic word, which every atomic test increments once per operation.
    pub fn verify_word(&self, actual: u64, operations: u64) -> Result<()> {
        if actual == operations & u64::MAX >> (64 - 8 * self.job.size) {
            return Ok(());
        }
        Err(Error::failed(
            "--verify",
            format_args!("atomic word mismatch: value={actual} after {operations} operations"),
        ))
    }

    /// Returns whether the last byte of the peer's put `index` has arrived.
    #[inline]
    pub fn has_arrived(&self, index: u64) -> Result<bool> {
        let last = index as usize * self.buffer_layout.stride + self.job.size - 1;
        let initial_value =
            self.expected.first().map_or(!index as u8 & 1, |(.., expected)| !expected[last]);
        let (offset, mut byte) = (self.buffer_layout.target_offset(0) + last, [0]);
        match self.target_region.memory() {
            MemoryType::Host => {
                byte[0] = self.target_region.signal(offset & !7)?.to_ne_bytes()[offset & 7]
            }
            MemoryType::Gpu => self.target_region.read(offset, &mut byte)?,
        }
        Ok(byte[0] != initial_value)
    }
}

pub fn check_length(actual: usize, expected: usize) -> Result<()> {
    let reason = format_args!("received {actual} bytes, expected {expected}");
    if actual == expected { Ok(()) } else { Err(Error::failed("message length mismatch", reason)) }
}

/// Writes random data, so that the pages are allocated and do not all map the zero page.
fn fill_random(region: &Region, start: usize, len: usize) -> Result<()> {
    let random_bytes = pattern::generate_bytes([0; 3], len.min(1 << 20));
    (0..len).step_by(1 << 20).try_for_each(|offset| {
        region.write(start + offset, &random_bytes[..random_bytes.len().min(len - offset)])
    })
}

/// Moves block `i` of `bytes` to index `order[i]`.
fn scatter_blocks(bytes: Vec<u8>, order: &[u32]) -> Vec<u8> {
    let size = bytes.len() / order.len();
    if order.len() == 1 || size == 0 {
        return bytes;
    }
    let mut scattered = vec![0; bytes.len()];
    for (block, &index) in bytes.chunks(size).zip(order) {
        scattered[index as usize * size..][..size].copy_from_slice(block);
    }
    scattered
}
