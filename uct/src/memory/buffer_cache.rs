//! Recycles the long temporary vectors of the library: packed or copied sources, and buffers for incoming messages.
//!
//! The allocator returns freed long vectors to the kernel, so each message would otherwise fault its pages in again. The
//! cache belongs to the process, because a source is packed before its worker is known. No caller waits for the lock: a
//! contending thread, or a forked child that has inherited a held lock, uses the allocator instead.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::buffer::{allocate_uninitialized, create_allocation_failure};
use crate::Failure;

/// The allocator recycles shorter vectors without page faults.
pub const MIN_CACHED_LEN: usize = 16 << 10;
const MAX_TOTAL_LEN: usize = 128 << 20;
/// Bounds the time of a search.
const MAX_VECTOR_COUNT: usize = 256;
/// A vector that has been unused for this long is freed by the next [`free_idle`].
pub const IDLE_TIMEOUT: Duration = Duration::from_millis(500);

static CACHE: BufferCache = BufferCache::new();

struct BufferCache {
    /// The empty vectors with the time of their release, oldest first.
    vectors: Mutex<VecDeque<(Vec<u8>, Instant)>>,
    /// The sum of their capacities. It changes only under the lock, and publishes no data.
    total_len: AtomicUsize,
}

impl BufferCache {
    const fn new() -> Self {
        Self { vectors: Mutex::new(VecDeque::new()), total_len: AtomicUsize::new(0) }
    }

    fn total_len(&self) -> usize {
        self.total_len.load(Ordering::Relaxed)
    }

    /// Removes the newest vector with a capacity of `len` to twice `len`, which is the likeliest to be in a CPU cache.
    fn take(&self, len: usize) -> Option<Vec<u8>> {
        let mut vectors = self.vectors.try_lock().ok()?;
        let capacities = len..=len.saturating_mul(2);
        let index = vectors.iter().rposition(|(vector, _)| capacities.contains(&vector.capacity()));
        let (vector, _) = vectors.remove(index?)?;
        self.total_len.fetch_sub(vector.capacity(), Ordering::Relaxed);
        Some(vector)
    }

    fn insert(&self, mut vector: Vec<u8>) {
        if vector.capacity() <= MAX_TOTAL_LEN
            && let Ok(mut vectors) = self.vectors.try_lock()
        {
            vector.clear();
            self.total_len.fetch_add(vector.capacity(), Ordering::Relaxed);
            vectors.push_back((vector, Instant::now()));
            while vectors.len() > MAX_VECTOR_COUNT || self.total_len() > MAX_TOTAL_LEN {
                self.free_oldest(&mut vectors);
            }
        }
    }

    fn free_idle(&self, timeout: Duration) {
        if let Ok(mut vectors) = self.vectors.try_lock() {
            while vectors.front().is_some_and(|(_, released_at)| released_at.elapsed() >= timeout) {
                self.free_oldest(&mut vectors);
            }
        }
    }

    fn free_oldest(&self, vectors: &mut VecDeque<(Vec<u8>, Instant)>) {
        if let Some((vector, _)) = vectors.pop_front() {
            self.total_len.fetch_sub(vector.capacity(), Ordering::Relaxed);
        }
    }
}

/// Returns an empty vector with a capacity of at least `len`. Its spare capacity can hold an earlier message.
#[inline]
pub fn allocate(len: usize) -> Result<Vec<u8>, Failure> {
    if len < MIN_CACHED_LEN {
        return allocate_uninitialized(len).ok_or_else(|| create_allocation_failure(len));
    }
    allocate_long(len)
}

#[inline(never)]
fn allocate_long(len: usize) -> Result<Vec<u8>, Failure> {
    let allocate_after_clearing = || {
        free_idle(Duration::ZERO);
        allocate_uninitialized(len)
    };
    (CACHE.take(len).or_else(|| allocate_uninitialized(len)).or_else(allocate_after_clearing))
        .ok_or_else(|| create_allocation_failure(len))
}

/// Returns a copy of `bytes`, in a cached vector if there is one.
pub fn copy_bytes(bytes: &[u8]) -> Vec<u8> {
    let cached = (bytes.len() >= MIN_CACHED_LEN).then(|| CACHE.take(bytes.len())).flatten();
    let Some(mut copy) = cached else { return bytes.to_vec() };
    copy.extend_from_slice(bytes);
    copy
}

/// Caches or frees `vector`.
#[inline]
pub fn recycle(vector: Vec<u8>) {
    if vector.capacity() >= MIN_CACHED_LEN {
        CACHE.insert(vector);
    }
}

/// Frees the vectors that have been unused for `timeout`.
pub fn free_idle(timeout: Duration) {
    CACHE.free_idle(timeout);
}

#[inline]
pub fn is_empty() -> bool {
    CACHE.total_len() == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn newest_vector_of_a_similar_capacity_is_reused_empty() {
        let cache = BufferCache::new();
        let vectors = [vec![1; MIB], vec![2; MIB], vec![3; 3 * MIB], vec![4; MIB - 1]];
        let addresses = vectors.each_ref().map(|vector| vector.as_ptr());
        for vector in vectors {
            cache.insert(vector);
        }
        for expected_address in [addresses[1], addresses[0]] {
            let vector = cache.take(MIB).unwrap();
            assert_eq!((vector.as_ptr(), vector.len()), (expected_address, 0));
        }
        assert!(cache.take(MIB).is_none());
        assert_eq!(cache.total_len(), 4 * MIB - 1);
    }

    #[test]
    fn total_length_and_vector_count_are_bounded() {
        for (len, expected_total_len) in [
            (MIB, MAX_TOTAL_LEN),
            (MIN_CACHED_LEN, MAX_VECTOR_COUNT * MIN_CACHED_LEN),
            (MAX_TOTAL_LEN + 1, 0),
        ] {
            let cache = BufferCache::new();
            for _ in 0..2 * MAX_VECTOR_COUNT {
                cache.insert(Vec::with_capacity(len));
            }
            assert_eq!(cache.total_len(), expected_total_len, "len={len}");
        }
    }

    #[test]
    fn vectors_are_freed_only_after_the_timeout() {
        let cache = BufferCache::new();
        cache.insert(Vec::with_capacity(MIB));
        cache.free_idle(Duration::MAX);
        assert_eq!(cache.total_len(), MIB);
        cache.free_idle(Duration::ZERO);
        assert_eq!(cache.total_len(), 0);
    }
}
