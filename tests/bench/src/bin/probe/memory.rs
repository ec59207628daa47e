//! Measures the hardware limits of communication between two cores through memory, without the library. Threads share
//! caches in the same way as processes. Each `time_*` function returns nanoseconds per operation.

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use ucs::Mapping;

use crate::Options;

/// A counter that is alone in the pair of cache lines that the prefetcher loads together.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicU64);

impl Counter {
    /// The release store pairs with the acquire load in `wait_until_at_least`, and orders all earlier accesses to a
    /// slot.
    #[inline]
    fn set(&self, value: u64) {
        self.0.store(value, Release);
    }

    /// Spins until the counter is at least `value`, and returns the counter.
    #[inline]
    fn wait_until_at_least(&self, value: u64) -> u64 {
        loop {
            let current = self.0.load(Acquire);
            if current >= value {
                return current;
            }
        }
    }
}

/// Returns page-aligned memory whose pages have been faulted in.
fn allocate_resident(len: usize) -> Mapping {
    let mapping = Mapping::anonymous(len.max(1)).unwrap();
    // SAFETY: the mapping is writable for at least `len` bytes.
    unsafe { mapping.as_ptr().write_bytes(1, len) };
    mapping
}

/// Times the one-way transfer of a cache line, as half of a ping-pong.
pub fn time_cache_line(options: &Options) -> f64 {
    let (ping, pong) = &<(Counter, Counter)>::default();
    let (mut sent, mut answered) = (0, 0);
    let first = move |count| {
        for _ in 0..count {
            sent += 1;
            ping.set(sent);
            pong.wait_until_at_least(sent);
        }
    };
    let second = move |count| {
        for _ in 0..count {
            answered = ping.wait_until_at_least(answered + 1);
            pong.set(answered);
        }
    };
    options.time_threads(first, second) / 2.0
}

/// Times a `memcpy` of `size` bytes on one core.
pub fn time_memcpy(options: &Options, size: usize) -> f64 {
    let (source, destination) = (allocate_resident(size), allocate_resident(size));
    // SAFETY: `source` and `destination` are distinct mappings of at least `size` bytes.
    let copy = |_| unsafe {
        black_box(destination.as_ptr()).copy_from_nonoverlapping(source.as_ptr(), size)
    };
    options.time_threads(|count| (0..count).for_each(copy), |_| {})
}

/// A single-producer, single-consumer ring. Each side reads the other's counter only when its cached copy is
/// exhausted.
struct Ring {
    memory: Mapping,
    produced: Counter,
    consumed: Counter,
}

impl Ring {
    /// Times operations of `fragment_count` slots each, in a ring whose `slot_count` is a power of two.
    /// The closures get the slot's address and the fragment's index.
    #[inline(always)]
    fn time_operations(
        options: &Options,
        (slot_len, slot_count): (usize, u64),
        fragment_count: u64,
        write_slot: impl Fn(*mut u8, u64) + Send,
        read_slot: impl Fn(*mut u8, u64) + Send,
    ) -> f64 {
        let memory = allocate_resident(slot_len * slot_count as usize);
        let ring = &Self { memory, produced: Counter::default(), consumed: Counter::default() };
        let slot = move |position: u64| {
            ring.memory.as_ptr().wrapping_add((position & (slot_count - 1)) as usize * slot_len)
        };
        let first = move |count| {
            let (mut position, mut write_limit) = (ring.produced.wait_until_at_least(0), 0);
            for _ in 0..count {
                for fragment in 0..fragment_count {
                    if position >= write_limit {
                        write_limit = ring
                            .consumed
                            .wait_until_at_least((position + 1).saturating_sub(slot_count))
                            + slot_count;
                    }
                    write_slot(slot(position), fragment);
                    position += 1;
                    ring.produced.set(position);
                }
            }
            ring.consumed.wait_until_at_least(position);
        };
        let second = move |count| {
            let (mut position, mut read_limit) = (ring.consumed.wait_until_at_least(0), 0);
            for _ in 0..count {
                for fragment in 0..fragment_count {
                    if position >= read_limit {
                        read_limit = ring.produced.wait_until_at_least(position + 1);
                    }
                    read_slot(slot(position), fragment);
                    position += 1;
                    ring.consumed.set(position);
                }
            }
        };
        options.time_threads(first, second)
    }
}

/// Times messages of `SIZE` bytes through a single-producer ring.
pub fn time_ring<const SIZE: usize>(options: &Options) -> f64 {
    // SAFETY: `slot` has `SIZE` bytes, and the producer owns it until it advances `produced`.
    let write_slot = |slot: *mut u8, _| unsafe { slot.cast::<[u8; SIZE]>().write([1; SIZE]) };
    // SAFETY: `slot` has `SIZE` bytes, and the consumer owns it until it advances `consumed`.
    let read_slot = |slot: *mut u8, _| _ = black_box(unsafe { slot.cast::<[u8; SIZE]>().read() });
    Ring::time_operations(options, (SIZE, 4096), 1, write_slot, read_slot)
}

/// Times messages of `size` bytes that the sender copies into a ring, and the receiver out of it.
pub fn time_two_copies(options: &Options, size: usize) -> f64 {
    const RING_LEN: usize = 256 << 10;
    const MAX_FRAGMENT_LEN: usize = 32 << 10;
    let fragment_len = size.clamp(1, MAX_FRAGMENT_LEN);
    // Short records share cache lines, and longer ones start at a line.
    let slot_len = fragment_len.next_multiple_of(if size < 64 { 8 } else { 64 });
    let slot_count = (RING_LEN / slot_len).next_power_of_two() as u64;
    let (source, destination) = (allocate_resident(size), allocate_resident(size));
    let locate_fragment = |buffer: &Mapping, fragment: u64| {
        let start = fragment as usize * fragment_len;
        (buffer.as_ptr().wrapping_add(start), fragment_len.min(size - start))
    };
    let write_slot = |slot: *mut u8, fragment| {
        let (start, len) = locate_fragment(&source, fragment);
        // SAFETY: the fragment lies within `source` and fits `slot`, which the producer owns until it advances
        // `produced`.
        unsafe { slot.copy_from_nonoverlapping(start, len) }
    };
    let read_slot = |slot: *mut u8, fragment| {
        let (start, len) = locate_fragment(&destination, fragment);
        // SAFETY: the fragment lies within `destination` and fits `slot`, which the consumer owns until it advances
        // `consumed`.
        unsafe { slot.copy_to_nonoverlapping(start, len) }
    };
    Ring::time_operations(
        options,
        (slot_len, slot_count),
        size.div_ceil(fragment_len).max(1) as u64,
        write_slot,
        read_slot,
    )
}

/// Times messages of which the sender copies the last `sender_len` bytes with `process_vm_writev`, and the receiver the
/// rest with `process_vm_readv`. A ring of empty slots limits the sender to 64 outstanding messages.
pub fn time_attach(options: &Options, size: usize, sender_len: usize) -> f64 {
    let (source, destination) = (allocate_resident(size), allocate_resident(size));
    // The two parts share no cache line.
    let boundary = (size - sender_len).next_multiple_of(64).min(size);
    let pid = std::process::id() as libc::pid_t;
    let copy_range = |is_write: bool, offset: usize, iov_len: usize| {
        let [from, to] = [&source, &destination].map(|buffer| libc::iovec {
            iov_base: buffer.as_ptr().wrapping_add(offset).cast(),
            iov_len,
        });
        // SAFETY: the range lies within both mappings, and only this thread accesses that range of `destination`.
        let copied_len = unsafe {
            match (iov_len, is_write) {
                (0, _) => 0,
                (_, true) => libc::process_vm_writev(pid, &from, 1, &to, 1, 0),
                (_, false) => libc::process_vm_readv(pid, &to, 1, &from, 1, 0),
            }
        };
        assert_eq!(copied_len, iov_len as isize, "{}", std::io::Error::last_os_error());
    };
    Ring::time_operations(
        options,
        (0, 64),
        1,
        |_, _| copy_range(true, boundary, size - boundary),
        |_, _| copy_range(false, 0, boundary),
    )
}
