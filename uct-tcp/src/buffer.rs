//! Send and receive buffers. A connection holds a buffer only while it has bytes queued, so an idle
//! connection holds none.

use std::ops::Range;
use std::ptr::NonNull;

use crate::frame::MAX_MESSAGE_LEN;

/// The size of every buffer: two frames of the maximum length, plus slack for headers.
pub const BUFFER_CAPACITY: usize = 2 * MAX_MESSAGE_LEN + 4096;

/// The number of free buffers that trimming keeps: one for each direction.
const MIN_FREE_BUFFERS: usize = 2;

/// Initialized heap memory. Unlike with a `Box`, moving it or borrowing a range asserts no exclusive access to the rest,
/// which the timer thread may be reading.
#[derive(Debug)]
struct RawMemory(NonNull<[u8]>);

// SAFETY: the value owns its allocation, as a `Box` does.
unsafe impl Send for RawMemory {}

impl RawMemory {
    fn allocate(len: usize) -> Self {
        Self(NonNull::from(Box::leak(vec![0; len].into_boxed_slice())))
    }

    #[inline]
    fn capacity(&self) -> usize {
        self.0.len()
    }

    /// Returns a pointer to `range`. Panics if `range` is out of bounds.
    #[inline]
    fn get_range(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.start <= range.end && range.end <= self.capacity());
        let start = self.0.as_ptr().cast::<u8>().wrapping_add(range.start);
        std::ptr::slice_from_raw_parts_mut(start, range.end - range.start)
    }
}

impl Default for RawMemory {
    #[inline]
    fn default() -> Self {
        Self(NonNull::slice_from_raw_parts(NonNull::dangling(), 0))
    }
}

impl Drop for RawMemory {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the pointer comes from a `Box`, or is an aligned pointer to an empty slice.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A byte queue. The default value has no memory, and so no capacity.
#[derive(Debug, Default)]
pub struct Buffer {
    memory: RawMemory,
    start: usize,
    end: usize,
}

impl Buffer {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is initialized, and is written only through a mutable borrow of `self`.
        unsafe { &*self.memory.get_range(self.start..self.end) }
    }

    /// Returns a pointer to the queued bytes, which is also valid for the bytes that are appended later.
    pub fn as_ptr(&self) -> *const u8 {
        self.memory.get_range(self.start..self.end).cast()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// Returns the unused memory after the queued bytes.
    #[inline]
    pub fn spare_capacity(&mut self) -> &mut [u8] {
        // SAFETY: the range is initialized, and the timer thread reads only committed bytes.
        unsafe { &mut *self.memory.get_range(self.end..self.memory.capacity()) }
    }

    /// Appends the first `len` bytes of the spare capacity to the queue.
    #[inline]
    pub fn commit(&mut self, len: usize) {
        self.end += len;
    }

    /// Appends `bytes`. Panics if they exceed the spare capacity.
    pub fn append(&mut self, bytes: &[u8]) {
        let destination = &mut self.spare_capacity()[..bytes.len()];
        // SAFETY: both slices are `bytes.len()` bytes long.
        unsafe { ucs::copy(bytes.as_ptr(), destination.as_mut_ptr(), bytes.len()) };
        self.commit(bytes.len());
    }

    /// Removes `len` bytes from the front. They stay intact until `compact` or [`BufferPool::release`].
    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.start += len;
    }

    /// Moves the queued bytes to the front of the memory.
    #[inline]
    pub fn compact(&mut self) {
        if self.start > 0 {
            // SAFETY: the range is initialized. Only receive buffers are compacted, and they are never published.
            unsafe { &mut *self.memory.get_range(0..self.end) }.copy_within(self.start.., 0);
            (self.start, self.end) = (0, self.len());
        }
    }
}

/// The free buffers of an interface.
#[derive(Debug, Default)]
pub struct BufferPool {
    free_list: Vec<RawMemory>,
    /// The minimum length of the free list since the last `trim`.
    min_free_count: usize,
}

impl BufferPool {
    /// Gives `buffer` memory, unless it already has some.
    #[inline]
    pub fn acquire(&mut self, buffer: &mut Buffer) {
        if buffer.memory.capacity() == 0 {
            buffer.memory =
                self.free_list.pop().unwrap_or_else(|| RawMemory::allocate(BUFFER_CAPACITY));
            self.min_free_count = self.min_free_count.min(self.free_list.len());
        }
    }

    /// Returns the memory of `buffer` to the free list, and discards its contents.
    #[inline]
    pub fn release(&mut self, buffer: &mut Buffer) {
        if buffer.memory.capacity() > 0 {
            self.free_list.push(std::mem::take(buffer).memory);
        }
    }

    /// Deallocates the buffers that have been free since the previous call.
    pub fn trim(&mut self) {
        self.free_list.drain(..self.min_free_count.saturating_sub(MIN_FREE_BUFFERS));
        self.min_free_count = self.free_list.len();
    }

    /// Deallocates all free buffers above the minimum.
    pub fn shrink(&mut self) {
        self.min_free_count = self.free_list.len();
        self.trim();
    }
}

#[test]
fn buffers_from_a_burst_are_freed_after_one_idle_interval() {
    let mut pool = BufferPool::default();
    let mut buffers: Vec<_> = (0..10).map(|_| Buffer::default()).collect();
    buffers.iter_mut().for_each(|buffer| pool.acquire(buffer));
    buffers.iter_mut().for_each(|buffer| pool.release(buffer));
    pool.trim();
    assert_eq!(pool.free_list.len(), 10);
    pool.trim();
    assert_eq!(pool.free_list.len(), 2);
}
