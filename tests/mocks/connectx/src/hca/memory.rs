//! The HCA's access to host memory: DMA ranges, UMEMs, and address translation through mkeys.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::ObjectTable;

/// A range of host memory that the HCA may access, concurrently with the driver.
///
/// The range stays mapped for as long as an HCA object refers to it.
#[derive(Clone, Copy)]
pub struct DmaRange {
    pub address: usize,
    pub len: usize,
}

impl DmaRange {
    /// Returns the range `address..address + len`, or `None` if part of it is not mapped.
    ///
    /// # Safety
    /// The range stays mapped until it is deregistered. Unlike hardware, the mock pins no pages.
    pub unsafe fn from_mapped(address: usize, len: usize) -> Option<Self> {
        // SAFETY: neither call modifies memory, and `msync` fails on a range with unmapped pages.
        let is_mapped = unsafe {
            let offset = address % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            libc::msync((address - offset) as _, len.checked_add(offset)?, libc::MS_ASYNC) == 0
        };
        is_mapped.then_some(Self { address, len })
    }

    /// Returns the `len` bytes at `offset`. Exceeding the range is a violation.
    pub fn slice(self, offset: usize, len: usize) -> Self {
        require!(
            offset.checked_add(len).is_some_and(|end| end <= self.len),
            "DMA out of bounds: offset={offset}, len={len}, buffer_len={}",
            self.len
        );
        Self { address: self.address + offset, len }
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: the range is mapped, `reserve` provided capacity for `self.len` more bytes, and
        // the copy initializes them before `set_len`.
        unsafe {
            bytes.as_mut_ptr().add(bytes.len()).copy_from(self.address as *const u8, self.len);
            bytes.set_len(bytes.len() + self.len);
        }
    }

    pub fn read(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }

    /// Writes `bytes` at the start of the range. If they end on an 8-byte boundary, the final 8
    /// bytes are written last and with one atomic store, so that the driver can poll them.
    pub fn write(self, bytes: &[u8]) {
        let end = self.slice(0, bytes.len()).address + bytes.len();
        let split = bytes.split_last_chunk().filter(|_| end.is_multiple_of(8));
        let head = split.map_or(bytes, |(head, _)| head);
        // SAFETY: the range is mapped, and `slice` checked that `bytes`, and so `head`, fits in it.
        unsafe { (self.address as *mut u8).copy_from(head.as_ptr(), head.len()) };
        if let Some((_, last_word)) = split {
            // Release: pairs with the driver's barrier after it has polled this word.
            self.as_atomic_u64(head.len()).store(u64::from_ne_bytes(*last_word), Ordering::Release);
        }
    }

    pub fn as_atomic_u32(&self, offset: usize) -> &AtomicU32 {
        let address = self.slice(offset, 4).address;
        require!(address.is_multiple_of(4), "misaligned 4-byte access: address={address:#x}");
        // SAFETY: the range is mapped, and the bounds and the alignment were checked above.
        unsafe { AtomicU32::from_ptr(address as _) }
    }

    pub fn as_atomic_u64(&self, offset: usize) -> &AtomicU64 {
        let address = self.slice(offset, 8).address;
        require!(address.is_multiple_of(8), "misaligned 8-byte access: address={address:#x}");
        // SAFETY: the range is mapped, and the bounds and the alignment were checked above.
        unsafe { AtomicU64::from_ptr(address as _) }
    }

    /// Loads the big-endian 32-bit counter at `index` of a doorbell record.
    pub fn load_counter(self, index: usize) -> u32 {
        // Acquire: pairs with the driver's barrier between the WQEs and the doorbell record.
        u32::from_be(self.as_atomic_u32(4 * index).load(Ordering::Acquire))
    }

    /// Stores the big-endian 32-bit counter at `index` of a doorbell record.
    pub fn store_counter(self, index: usize, value: u32) {
        // Release: pairs with the Acquire in `load_counter`.
        self.as_atomic_u32(4 * index).store(value.to_be(), Ordering::Release);
    }
}

/// A zeroed, page-aligned allocation that the mock owns.
pub struct DmaBuffer(DmaRange);

impl DmaBuffer {
    fn get_layout(len: usize) -> Layout {
        Layout::from_size_align(len.max(1), 4096).expect("queue sizes are bounded")
    }

    pub fn new(len: usize) -> Self {
        // SAFETY: `get_layout` returns a layout of nonzero size.
        let address = unsafe { alloc_zeroed(Self::get_layout(len)) } as usize;
        require!(address != 0, "cannot allocate a DMA buffer: len={len}");
        Self(DmaRange { address, len })
    }

    pub fn as_range(&self) -> DmaRange {
        self.0
    }
}

impl Drop for DmaBuffer {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this address with the same layout, and only `drop` frees it.
        unsafe { dealloc(self.0.address as _, Self::get_layout(self.0.len)) }
    }
}

/// A counted reference from a queue to a UMEM. Deregistering a referenced UMEM is a violation.
pub type UmemReference = Arc<()>;

/// User memory that is registered with DEVX for queue buffers and doorbell records.
pub struct Umem {
    pub range: DmaRange,
    pub is_writable: bool,
    pub reference: UmemReference,
}

// The values of `enum ibv_access_flags`. Local read access is always granted.
pub const ACCESS_LOCAL_WRITE: u32 = 1;
pub const ACCESS_REMOTE_WRITE: u32 = 2;
pub const ACCESS_REMOTE_READ: u32 = 4;
pub const ACCESS_REMOTE_ATOMIC: u32 = 8;
pub const ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

/// A range of virtual addresses under an lkey or rkey.
#[derive(Clone, Copy, Default)]
pub struct DataSegment {
    pub mkey: u32,
    pub address: u64,
    pub len: u32,
}

impl DataSegment {
    /// Decodes a 16-byte `mlx5_wqe_data_seg`.
    pub fn decode(bytes: &[u8]) -> Self {
        let (len, mkey) = (read_be(&bytes[..4]) as u32, read_be(&bytes[4..8]) as u32);
        Self { len, mkey, address: read_be(&bytes[8..16]) }
    }
}

/// Reads a big-endian integer of up to 8 bytes.
pub fn read_be(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

/// The context of a memory key.
pub struct Mkey {
    /// The low byte (`mkey_7_0`) that an lkey or rkey must have.
    pub tag: u8,
    pub pdn: u32,
    pub access_flags: u32,
    pub start_address: u64,
    pub len: u64,
    pub translation: Translation,
}

/// How an mkey maps its addresses to host memory.
pub enum Translation {
    /// The mkey maps one contiguous range.
    Direct(DmaRange),
    /// The mkey is indirect: each entry maps `entity_size` bytes to a range of another mkey.
    Ksm { entity_size: u64, entries: Vec<DataSegment> },
}

impl ObjectTable<Mkey> {
    /// Returns the host memory that `segment` addresses. Returns `None` unless its mkey exists,
    /// belongs to the protection domain `pdn`, grants `access_flags` and covers the segment.
    pub fn translate_segment(
        &self,
        pdn: u32,
        segment: DataSegment,
        access_flags: u32,
    ) -> Option<Vec<DmaRange>> {
        if segment.len == 0 {
            return Some(Vec::new());
        }
        let mkey = self.objects.get(&(segment.mkey >> 8))?;
        let mut offset = segment.address.checked_sub(mkey.start_address)?;
        let end = offset.checked_add(segment.len.into())?;
        let is_permitted = mkey.tag == segment.mkey as u8
            && mkey.pdn == pdn
            && mkey.access_flags & access_flags == access_flags;
        if !is_permitted || end > mkey.len {
            return None;
        }
        match &mkey.translation {
            Translation::Direct(range) => Some(vec![range.slice(offset as _, segment.len as _)]),
            Translation::Ksm { entity_size, entries } => {
                let mut ranges = Vec::new();
                while offset < end {
                    let entry = entries.get((offset / entity_size) as usize)?;
                    let len = (entity_size - offset % entity_size).min(end - offset);
                    let address = entry.address + offset % entity_size;
                    let target = DataSegment { mkey: entry.mkey, address, len: len as u32 };
                    ranges.extend(self.translate_segment(pdn, target, access_flags)?);
                    offset += len;
                }
                Some(ranges)
            }
        }
    }

    /// Translates a scatter/gather list. Returns `None` if any segment fails to translate.
    pub fn translate_segments(
        &self,
        pdn: u32,
        segments: &[DataSegment],
        access_flags: u32,
    ) -> Option<Vec<DmaRange>> {
        let ranges =
            segments.iter().map(|segment| self.translate_segment(pdn, *segment, access_flags));
        Some(ranges.collect::<Option<Vec<_>>>()?.concat())
    }

    pub fn has_relaxed_ordering(&self, rkey: u32) -> bool {
        let mkey = self.objects.get(&(rkey >> 8));
        mkey.is_some_and(|mkey| mkey.access_flags & ACCESS_RELAXED_ORDERING != 0)
    }
}

/// Writes `data` across `ranges`, filling each range before the next.
pub fn scatter_data(mut data: &[u8], ranges: &[DmaRange]) {
    for range in ranges {
        let (head, remainder) = data.split_at(range.len.min(data.len()));
        range.write(head);
        data = remainder;
    }
}
