//! Messages between processes, from and into GPU memory that is not registered.
//!
//! An `Any` case runs on a GPU or else on the mock driver, with the listed environment variables. Bytes are *staged* if
//! they pass through bounce buffers. Each round reallocates the memory, so that a cached mapping would read stale data.

use uct::{Source, Target};
use uct_cuda_tests::*;
use uct_test_support::{MIB, assert_bytes, pattern};

crate::declare_cases! {
    Any(&[]) => [unregistered_memory_of_any_allocator_is_never_read_stale],
}

fn unregistered_memory_of_any_allocator_is_never_read_stale() {
    const LEN: usize = 9 * MIB + 5;
    run_ranks(2, &[JobConfig::MAPPED], |mut rank| {
        cuda::select_gpu();
        let (context, peer) = (rank.worker.context().clone(), rank.world.peer(1 - rank.index));
        let accelerator = context.accelerator().unwrap();
        for (allocator_index, allocator) in Allocator::all().enumerate() {
            let staged_before = rank.worker.counters(peer).unwrap().staged_bytes;
            let mut memory = GpuMemory::allocate(allocator, LEN + 3);
            for round in 0..2 {
                let (address, expected) =
                    (memory.address + 3, pattern(2 * allocator_index as u64 + round, LEN));
                let mut actual = vec![0; LEN];
                // SAFETY: each range is inside its allocation, which outlives the wait.
                unsafe {
                    let request = if rank.index == 0 {
                        accelerator.copy(address, expected.as_ptr() as usize, LEN).unwrap();
                        rank.worker.send(peer, 0, Source::raw(&context, address as _, LEN, None))
                    } else {
                        rank.worker
                            .receive((peer, 0), Target::raw(&context, address as _, LEN, None))
                    };
                    rank.worker.wait(request.unwrap()).unwrap();
                    accelerator.copy(actual.as_mut_ptr() as usize, address, LEN).unwrap();
                }
                assert_bytes(&actual, &expected, format_args!("{allocator:?}, round {round}"));
                memory = memory.reallocate();
            }
            let staged_bytes = rank.worker.counters(peer).unwrap().staged_bytes - staged_before;
            // Unregistered memory is never mapped by a peer, whatever its allocator.
            assert_eq!(staged_bytes, 2 * LEN as u64, "{allocator:?}");
        }
        rank.barrier();
    });
}
