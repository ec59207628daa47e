//! The buffers that the library allocates for incoming messages.
//!
//! Such a buffer is not initialized, and can hold an earlier message. It is read only after its entry has completed
//! without a failure, which means that every byte has been written.

use std::mem;

use super::buffer::{allocate_uninitialized, create_allocation_failure};
use super::{Backing, LocalBuffer, buffer_cache};
use crate::Failure;

/// The address of a buffer whose allocation is deferred.
const DEFERRED_ADDRESS: usize = 0;

impl LocalBuffer<'_> {
    /// Allocates a buffer for an incoming message of `len` bytes.
    pub fn allocate(len: usize) -> Result<Self, Failure> {
        buffer_cache::allocate(len).map(|vector| Self::from_spare_capacity(vector, len))
    }

    /// As [`allocate`](Self::allocate), for a vector that the program will own. It bypasses the cache, to which the vector
    /// would not return.
    pub fn allocate_for_caller(len: usize) -> Result<Self, Failure> {
        let vector = allocate_uninitialized(len).ok_or_else(|| create_allocation_failure(len))?;
        Ok(Self::from_spare_capacity(vector, len))
    }

    fn from_spare_capacity(mut vector: Vec<u8>, len: usize) -> Self {
        Self::on_host(vector.as_mut_ptr() as usize, len, Backing::Copy(vector))
    }

    /// Releases the memory of a long temporary buffer that has no data yet, until [`ensure_allocated`]. Messages that
    /// arrive in sequence then reuse one allocation, which stays in the CPU's cache.
    ///
    /// [`ensure_allocated`]: Self::ensure_allocated
    pub fn defer_allocation(&mut self) {
        match &mut self.backing {
            _ if self.len < buffer_cache::MIN_CACHED_LEN => return,
            Backing::Scatter(target) => buffer_cache::recycle(target.take_vector()),
            Backing::Copy(vector) => *vector = Vec::new(),
            _ => return,
        }
        self.address = DEFERRED_ADDRESS;
    }

    /// Allocates the memory that [`defer_allocation`](Self::defer_allocation) has released, if any.
    #[inline]
    pub fn ensure_allocated(&mut self) -> Result<(), Failure> {
        match &mut self.backing {
            _ if self.address != DEFERRED_ADDRESS => {}
            Backing::Scatter(target) => self.address = target.allocate_packed(self.len)?,
            Backing::Copy(_) => *self = Self::allocate_for_caller(self.len)?,
            _ => {}
        }
        Ok(())
    }

    /// Takes the contents of the buffer without a copy, if they are in a vector of the library.
    ///
    /// # Safety
    /// Every byte of the buffer has been written.
    pub unsafe fn take_contents(&mut self) -> Option<Vec<u8>> {
        let mut vector = match &mut self.backing {
            Backing::Copy(vector) => mem::take(vector),
            Backing::Scatter(target) => {
                Some(target.take_vector()).filter(|it| it.capacity() > 0)?
            }
            _ => return None,
        };
        // SAFETY: the buffer is the first `self.len` bytes of the vector's allocation, which the caller has written.
        unsafe { vector.set_len(self.len) };
        vector.shrink_to_fit();
        Some(vector)
    }
}
