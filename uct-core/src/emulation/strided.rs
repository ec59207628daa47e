//! Copies equally spaced blocks with the CPU.

/// Copies `count` blocks of `len` bytes. `source` and `destination` are each a first address and a stride.
///
/// # Safety
/// The source blocks are readable, and the destination blocks are writable.
#[inline]
pub unsafe fn copy_strided(source: (u64, u64), destination: (u64, u64), len: usize, count: u32) {
    #[inline(always)]
    unsafe fn copy_each(source: (u64, u64), destination: (u64, u64), len: usize, count: u32) {
        for index in 0..u64::from(count) {
            let (from, to) = (source.0 + index * source.1, destination.0 + index * destination.1);
            // SAFETY: the caller of `copy_strided` guarantees that both blocks are valid.
            unsafe { ucs::copy(from as *const u8, to as *mut u8, len) };
        }
    }

    // SAFETY: each arm copies exactly the caller's blocks. A constant length compiles to a loop with no branch on the length.
    unsafe {
        match len {
            _ if source.1 == len as u64 && destination.1 == len as u64 => {
                copy_each(source, destination, len * count as usize, 1)
            }
            4 => copy_each(source, destination, 4, count),
            8 => copy_each(source, destination, 8, count),
            16 => copy_each(source, destination, 16, count),
            _ => copy_each(source, destination, len, count),
        }
    }
}
