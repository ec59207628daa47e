//! Tests of the heap memory that temporary buffers use. They have a program of their own, which replaces the allocator.

#[allow(dead_code, unused_imports, reason = "the tests in `cases` use the rest")]
#[path = "cases/fixture.rs"]
mod fixture;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use fixture::*;
use uct::{Access, Filter, OpError, Region, Source, Target};

/// No other allocation of the library or of these tests has this length.
const MESSAGE_LEN: usize = MIB + 2;

/// The numbers of allocations of [`MESSAGE_LEN`] bytes that have been made, and that have not been freed.
static TOTAL_COUNT: AtomicUsize = AtomicUsize::new(0);
static LIVE_COUNT: AtomicUsize = AtomicUsize::new(0);
/// Whether such an allocation fails.
static IS_EXHAUSTED: AtomicBool = AtomicBool::new(false);

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: every call fails, or is forwarded to the system allocator with the same arguments.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() == MESSAGE_LEN {
            if IS_EXHAUSTED.load(Relaxed) {
                return std::ptr::null_mut();
            }
            TOTAL_COUNT.fetch_add(1, Relaxed);
            LIVE_COUNT.fetch_add(1, Relaxed);
        }
        // SAFETY: `GlobalAlloc::alloc` requires `layout` to have a non-zero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        if layout.size() == MESSAGE_LEN {
            LIVE_COUNT.fetch_sub(1, Relaxed);
        }
        // SAFETY: `GlobalAlloc::dealloc` requires `pointer` to come from `alloc` with this `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Serializes the tests, which share the counters and the library's cache.
fn lock_counters() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn create_region(pair: &Pair) -> Region {
    pair.sender.context().share(vec![0; 2 * MESSAGE_LEN], Access::all()).unwrap()
}

fn create_strided_target(region: &Region) -> Target<'static> {
    Target::strided(region.slice(..MESSAGE_LEN / 2), 2, MESSAGE_LEN)
}

fn transfer_strided_message(pair: &mut Pair, region: &Region) {
    let source = Source::strided(region.slice(..MESSAGE_LEN / 2), 2, MESSAGE_LEN);
    let send = pair.sender.send(pair.to_receiver, 1, source).unwrap();
    pair.receive_into(Filter::ANY, create_strided_target(region)).unwrap();
    pair.wait_sender(send).unwrap();
}

#[test]
fn temporary_buffers_are_reused_and_then_freed_when_idle() {
    let _guard = lock_counters();
    for mut pair in Pair::create_all() {
        let (region, initial_count) = (create_region(&pair), TOTAL_COUNT.load(Relaxed));
        for _ in 0..50 {
            transfer_strided_message(&mut pair, &region);
        }
        // Two buffers suffice, unless the process is suspended for so long that they expire.
        let allocation_count = TOTAL_COUNT.load(Relaxed) - initial_count;
        assert!((2..20).contains(&allocation_count), "allocation_count={allocation_count}");
        pair.progress_until(|_, _| LIVE_COUNT.load(Relaxed) == 0);

        transfer_strided_message(&mut pair, &region);
        drop(pair);
        assert_eq!(LIVE_COUNT.load(Relaxed), 0);
    }
}

#[test]
fn matched_receives_on_one_host_hold_no_buffer_before_their_data_arrives() {
    let _guard = lock_counters();
    let mut pair = Pair::new(&host_settings("shm"));
    let (source, target) = (create_region(&pair), create_region(&pair));
    let mut receives = Vec::new();
    for tag in 0..16 {
        drop(pair.sender.send(pair.to_receiver, tag, source.slice(..MESSAGE_LEN)).unwrap());
    }
    pair.wait_for_message(15);
    for _ in 0..8 {
        for target in [create_strided_target(&target), Target::any_size()] {
            receives.push(pair.receiver.receive(Filter::ANY, target).unwrap());
        }
    }
    let live_count = LIVE_COUNT.load(Relaxed);
    assert!(live_count <= 2, "live_count={live_count}");
    for receive in receives {
        assert_eq!(pair.wait_receiver(receive).unwrap().len, MESSAGE_LEN);
    }
}

#[test]
fn allocation_failure_after_the_match_fails_only_that_receive() {
    let _guard = lock_counters();
    // A sender that makes progress streams the data. Otherwise the receiver reads it.
    for is_sender_active in [true, false] {
        let mut pair = Pair::new(&host_settings("shm"));
        let source = create_region(&pair);
        drop(pair.sender.send(pair.to_receiver, 1, source.slice(..MESSAGE_LEN)).unwrap());
        pair.wait_for_message(1);
        let receive = pair.receiver.receive(Filter::ANY, Target::any_size()).unwrap();
        IS_EXHAUSTED.store(true, Relaxed);
        let result = if is_sender_active {
            pair.sender.progress();
            pair.wait_receiver(receive)
        } else {
            wait_on_first(&mut [&mut pair.receiver], receive)
        };
        IS_EXHAUSTED.store(false, Relaxed);
        let failure = result.map(drop).unwrap_err();
        assert_eq!(failure.code(), OpError::TooLarge);
        assert!(failure.to_string().contains("out of memory"), "{failure}");

        let bytes = pattern(1, RENDEZVOUS_LEN);
        pair.post_send(2, &bytes);
        assert_bytes(&pair.receive(2), &bytes, is_sender_active);
    }
}
