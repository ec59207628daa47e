//! Memory copies that avoid the slow cases of the C library's `memcpy`.

use std::mem::MaybeUninit;

pub use arch::copy_non_temporal;

/// A copy that is longer than this evicts its own output from the cache, so non-temporal stores are
/// faster for it.
pub const NON_TEMPORAL_THRESHOLD: usize = 16 << 20;

/// Copies `len` bytes like [`std::ptr::copy`], with no function call for up to 128 bytes.
///
/// # Safety
/// The requirements of [`std::ptr::copy`] apply, and the source bytes are initialised.
#[inline(always)]
pub unsafe fn copy(source: *const u8, destination: *mut u8, len: usize) {
    // SAFETY: both ranges are valid for `len` bytes, and each arm satisfies `N <= len <= 2 * N`.
    unsafe {
        match len {
            8 => std::ptr::copy(source, destination, 8),
            9..=16 => copy_head_and_tail::<8>(source, destination, len),
            17..=32 => copy_head_and_tail::<16>(source, destination, len),
            33..=64 => copy_head_and_tail::<32>(source, destination, len),
            65..=128 => copy_head_and_tail::<64>(source, destination, len),
            129.. => arch::copy_long(source, destination, len),
            // These are ranges, because the compiler tests all single values before the first arm.
            4.. => copy_head_and_tail::<4>(source, destination, len),
            2.. => copy_head_and_tail::<2>(source, destination, len),
            1.. => std::ptr::copy(source, destination, 1),
            _ => {}
        }
    }
}

/// Copies the next `len` bytes of a transfer that has `remaining_len` bytes left, with non-temporal stores if those would
/// evict them from the cache anyway.
///
/// # Safety
/// The requirements of [`copy_non_temporal`] apply.
#[inline]
pub unsafe fn copy_part(source: *const u8, destination: *mut u8, len: usize, remaining_len: usize) {
    // SAFETY: the caller meets the requirements of both functions.
    unsafe {
        if remaining_len > NON_TEMPORAL_THRESHOLD {
            copy_non_temporal(source, destination, len);
        } else {
            copy(source, destination, len);
        }
    }
}

/// Copies the first and the last `N` bytes.
///
/// # Safety
/// The requirements of [`copy`] apply, and `N <= len <= 2 * N`.
#[inline(always)]
unsafe fn copy_head_and_tail<const N: usize>(source: *const u8, destination: *mut u8, len: usize) {
    type Bytes<const N: usize> = MaybeUninit<[u8; N]>;
    // SAFETY: head and tail lie within the `len` bytes, and byte arrays need no alignment.
    unsafe {
        let (first, last) =
            (source.cast::<Bytes<N>>().read(), source.add(len - N).cast::<Bytes<N>>().read());
        destination.cast::<Bytes<N>>().write(first);
        destination.add(len - N).cast::<Bytes<N>>().write(last);
    }
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::x86_64::{__cpuid, __m256i, _mm_sfence, _mm256_stream_si256};
    use std::mem::MaybeUninit;
    use std::ops::Range;
    use std::sync::LazyLock;

    const CACHE_LINE: usize = 64;
    /// The lengths that glibc may copy with `rep movsb` on AMD processors: up to the L2 cache size.
    const REP_MOVSB_LENGTHS: Range<usize> = 2049..1 << 20;

    /// Whether this is an AMD processor from Zen 3 on. There, `rep movsb` is 15 times slower when the
    /// destination's page offset is 1 to 31 bytes above the source's, as for a large heap block. Both
    /// `rep movsb` and glibc's vector loop, which often runs backwards, are slow on cache lines that
    /// another core owns. glibc also uses non-temporal stores only far above the cache size.
    static HAS_SLOW_MEMCPY: LazyLock<bool> = LazyLock::new(|| {
        __cpuid(0).ebx.to_le_bytes() == *b"Auth"
            && is_x86_feature_detected!("ermsb")
            && is_x86_feature_detected!("avx")
    });

    /// # Safety
    /// The requirements of [`copy`](super::copy) apply.
    #[inline(never)]
    pub unsafe fn copy_long(source: *const u8, destination: *mut u8, len: usize) {
        let prefer_own_loop =
            || source.addr().abs_diff(destination.addr()) >= len && *HAS_SLOW_MEMCPY;
        // SAFETY: both ranges are valid for `len` bytes, and `prefer_own_loop` checks that they
        // are disjoint and that the processor has AVX.
        unsafe {
            match len {
                _ if REP_MOVSB_LENGTHS.contains(&len) && prefer_own_loop() => {
                    copy_forward(source, destination, len)
                }
                _ if len > super::NON_TEMPORAL_THRESHOLD && prefer_own_loop() => {
                    copy_non_temporal(source, destination, len)
                }
                _ => std::ptr::copy(source, destination, len),
            }
        }
    }

    /// Writes the destination's cache lines in ascending order, which suits the hardware prefetcher.
    ///
    /// # Safety
    /// The requirements of [`std::ptr::copy_nonoverlapping`] apply, `len >= 2 * CACHE_LINE`, and the
    /// processor has AVX.
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn copy_forward(source: *const u8, destination: *mut u8, len: usize) {
        type HalfLine = MaybeUninit<__m256i>;
        // SAFETY: every call below passes an `offset` of at most `len - 2 * CACHE_LINE`.
        let copy_two_lines = |offset: usize| unsafe {
            let (source, destination) =
                (source.add(offset).cast::<HalfLine>(), destination.add(offset).cast::<HalfLine>());
            (0..4).for_each(|n| destination.add(n).write_unaligned(source.add(n).read_unaligned()));
        };
        let (mut offset, last) =
            (2 * CACHE_LINE - destination.addr() % CACHE_LINE, len - 2 * CACHE_LINE);
        copy_two_lines(0);
        while offset < last {
            copy_two_lines(offset);
            offset += 2 * CACHE_LINE;
        }
        copy_two_lines(last);
    }

    /// Copies `len` bytes with non-temporal stores, which bypass the caches, if the processor has them.
    ///
    /// # Safety
    /// The requirements of [`std::ptr::copy_nonoverlapping`] apply, and the source bytes are
    /// initialised.
    pub unsafe fn copy_non_temporal(source: *const u8, destination: *mut u8, len: usize) {
        // SAFETY: both ranges are valid for `len` bytes and disjoint, and AVX is checked here.
        unsafe {
            if is_x86_feature_detected!("avx") {
                copy_with_streaming_stores(source, destination, len);
            } else {
                std::ptr::copy_nonoverlapping(source, destination, len);
            }
        }
    }

    /// # Safety
    /// The requirements of [`copy_non_temporal`] apply, and the processor has AVX.
    #[target_feature(enable = "avx")]
    unsafe fn copy_with_streaming_stores(source: *const u8, destination: *mut u8, len: usize) {
        let start = destination.align_offset(CACHE_LINE).min(len);
        let end = len - (len - start) % CACHE_LINE;
        // SAFETY: both ranges are valid for `len` bytes and disjoint. Each streaming store is aligned,
        // and nothing accesses its destination before the `sfence`, which a release fence cannot replace.
        unsafe {
            std::ptr::copy_nonoverlapping(source, destination, start);
            std::ptr::copy_nonoverlapping(source.add(end), destination.add(end), len - end);
            for line in (start..end).step_by(CACHE_LINE) {
                let (source, destination) =
                    (source.add(line).cast::<__m256i>(), destination.add(line).cast::<__m256i>());
                (0..2).for_each(|n| {
                    _mm256_stream_si256(destination.add(n), source.add(n).read_unaligned())
                });
            }
            _mm_sfence();
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod arch {
    pub use std::ptr::{copy as copy_long, copy_nonoverlapping as copy_non_temporal};
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_copies_exactly(
        copy: unsafe fn(*const u8, *mut u8, usize),
        len: usize,
        distance: isize,
    ) {
        let mut bytes: Vec<u8> = (0..16_000_u32).map(|n| (n % 251) as u8).collect();
        let (source, mut expected, base) = (5_400_usize, bytes.clone(), bytes.as_mut_ptr());
        let destination = source.strict_add_signed(distance);
        expected.copy_within(source..source + len, destination);
        // SAFETY: both ranges are inside `bytes`, and overlap only for a function that allows it.
        unsafe { copy(base.add(source), base.add(destination), len) };
        assert!(bytes == expected, "{len} bytes, distance={distance}");
    }

    #[test]
    fn copy_is_exact_for_overlapping_ranges() {
        for distance in [-5_300, -2_050, -3, 0, 3, 200, 2_050, 5_000, 5_300] {
            (0..190)
                .chain([2_048, 2_049, 5_000])
                .for_each(|len| assert_copies_exactly(copy, len, distance));
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn forward_copy_is_exact() {
        let copy_function =
            if is_x86_feature_detected!("avx") { arch::copy_forward } else { arch::copy_long };
        for distance in 1_000..1_064 {
            for len in [128, 129, 191, 192, 193, 255, 256, 257, 999] {
                assert_copies_exactly(copy_function, len, distance);
            }
        }
    }

    #[test]
    fn copy_above_the_non_temporal_threshold_may_overlap() {
        let len = NON_TEMPORAL_THRESHOLD + 77;
        for destination in [3, len + 3] {
            let mut bytes = Vec::from_iter(0..251).repeat(2 * len / 251 + 2);
            let (mut expected, base) = (bytes.clone(), bytes.as_mut_ptr());
            expected.copy_within(..len, destination);
            // SAFETY: both ranges are inside `bytes`.
            unsafe { copy(base, base.add(destination), len) };
            assert!(bytes == expected, "distance={destination}");
        }
    }

    #[test]
    fn non_temporal_copy_is_exact() {
        for distance in 1_000..1_064 {
            for len in [0, 1, 17, 63, 64, 65, 127, 128, 300] {
                assert_copies_exactly(copy_non_temporal, len, distance);
            }
        }
    }
}
