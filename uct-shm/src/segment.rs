//! The layout of shared memory. Everything that a peer can write is an atomic word, or is accessed
//! through a raw pointer.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crossbeam::utils::CachePadded;
use rustix::mm::{Advice, MprotectFlags, madvise, mprotect};
use ucs::{Context, Mapping, Result};
use uct_core::CONTROL_BLOCK_LEN;

use crate::prefetch::CACHE_LINE;
use crate::ring::Doorbell;
use crate::{pool, ring};

/// The maximum length of a message that is stored in the ring itself.
pub const MAX_INLINE_LEN: usize = 256;

const RING_WORDS: usize = 2048;

/// Each control word is padded to avoid false sharing. The padding also aligns `words`.
#[repr(C)]
struct RingLayout {
    tail: CachePadded<AtomicU64>,
    consumer_flag: CachePadded<AtomicU64>,
    producer_flag: CachePadded<AtomicU64>,
    words: [AtomicU64; RING_WORDS + MAX_INLINE_LEN / 8],
}

/// A pointer to one ring of a [`ConnectionSegment`]. It is valid while that segment is mapped.
#[derive(Clone, Copy)]
pub struct Ring(NonNull<RingLayout>);

// SAFETY: a ring points only to atomics, and moves between threads together with its segment.
unsafe impl Send for Ring {}

impl Ring {
    #[inline]
    fn layout(&self) -> &RingLayout {
        // SAFETY: the segment outlives its rings, and holds only atomics.
        unsafe { self.0.as_ref() }
    }

    /// Returns a pointer to the [`MAX_INLINE_LEN`] bytes after the header at `position`.
    #[inline]
    pub fn payload(&self, position: u64) -> *mut u8 {
        self.layout().words.as_ptr().wrapping_add(position as usize % RING_WORDS + 1) as *mut u8
    }
}

impl ring::RingMemory for Ring {
    type AtomicWord = AtomicU64;
    const WORD_COUNT: u64 = RING_WORDS as u64;
    const WORDS_PER_LINE: u64 = CACHE_LINE as u64 / 8;

    #[inline]
    fn word(&self, position: u64) -> &AtomicU64 {
        &self.layout().words[position as usize % RING_WORDS]
    }
    #[inline]
    fn tail(&self) -> &AtomicU64 {
        &self.layout().tail
    }
    #[inline]
    fn consumer_flag(&self) -> &AtomicU64 {
        &self.layout().consumer_flag
    }
    #[inline]
    fn producer_flag(&self) -> &AtomicU64 {
        &self.layout().producer_flag
    }
}

/// The memory that the two endpoints of a connection share: for each side a control block, which belongs to the layer
/// above, and the ring that this side writes.
#[derive(Clone)]
pub struct ConnectionSegment(Arc<Mapping>);

impl ConnectionSegment {
    const RINGS_OFFSET: usize = 2 * CONTROL_BLOCK_LEN;
    const LEN: usize = Self::RINGS_OFFSET + 2 * size_of::<RingLayout>();

    pub fn create() -> Result<(Self, OwnedFd)> {
        Mapping::shared("uct-rings", Self::LEN)
            .map(|(mapping, memfd)| (Self(mapping.into()), memfd))
    }

    pub fn map(memfd: impl AsFd) -> Result<Self> {
        Mapping::from_fd(memfd, Self::LEN).map(|mapping| Self(mapping.into()))
    }

    /// Returns the server's control block if `of_server` is set, or else the client's.
    pub fn control_block(&self, of_server: bool) -> *mut u8 {
        self.0.as_ptr().wrapping_add(usize::from(of_server) * CONTROL_BLOCK_LEN)
    }

    /// Returns the ring that the server writes if `from_server` is set, or else the client's.
    ///
    /// # Safety
    /// The ring is not used after the segment is dropped.
    pub unsafe fn ring(&self, from_server: bool) -> Ring {
        let rings = self.0.as_ptr().wrapping_add(Self::RINGS_OFFSET);
        let layout = rings.cast::<RingLayout>().wrapping_add(from_server.into());
        Ring(NonNull::new(layout).expect("a mapping is never at null"))
    }
}

/// The memory that an interface shares with all its peers: its doorbell and its pool. Only the pages
/// that have been touched take physical memory.
pub struct InterfaceSegment(Mapping);

impl InterfaceSegment {
    /// A multiple of every page size.
    const POOL_OFFSET: usize = 64 << 10;
    const LEN: usize = Self::POOL_OFFSET + pool::POOL_LEN;

    pub fn create() -> Result<(Self, OwnedFd)> {
        Mapping::shared("uct-pool", Self::LEN).map(|(mapping, memfd)| (Self::new(mapping), memfd))
    }

    /// Maps a peer's segment. The pool is read-only, so that a stray write in this process cannot
    /// corrupt the peer's messages to others.
    pub fn map(memfd: impl AsFd) -> Result<Self> {
        let segment = Self::new(Mapping::from_fd(memfd, Self::LEN)?);
        // SAFETY: the range is within the new mapping, and this process never writes a peer's pool.
        unsafe { mprotect(segment.pool().cast(), pool::POOL_LEN, MprotectFlags::READ) }
            .context("protecting a peer's pool")?;
        Ok(segment)
    }

    fn new(mapping: Mapping) -> Self {
        // A core dump would touch every page of every peer's pool.
        // SAFETY: the range is that of `mapping`, and this advice does not change its contents.
        let _ = unsafe { madvise(mapping.as_ptr().cast(), Self::LEN, Advice::LinuxDontDump) };
        Self(mapping)
    }

    #[inline]
    pub fn doorbell(&self) -> &Doorbell<AtomicU64> {
        // SAFETY: the doorbell occupies the start of the mapping, and consists only of atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// Returns a pointer to the pool's [`pool::POOL_LEN`] bytes.
    #[inline]
    pub fn pool(&self) -> *mut u8 {
        self.0.as_ptr().wrapping_add(Self::POOL_OFFSET)
    }
}
