//! Tests of the memory that a worker maps and pins for GPU messages, and of when it releases that memory.
//!
//! An `Any` case runs on a GPU or else on the mock driver, with the listed environment variables. A `Mock` case always
//! runs on the mock driver, which `MOCK_CUDA` configures. A `BlockedStream` is a CUDA stream that waits until it is
//! dropped. With `ABORT_ON_SYNC`, the mock aborts on any call that would synchronize the device meanwhile.

use uct::{Access, Context, Peer, Region, Source, Target, Worker};
use uct_cuda_tests::cuda::BlockedStream;
use uct_cuda_tests::*;
use uct_test_support::worker::{TIMEOUT, read_region};
use uct_test_support::{ChildProcess, ControlChannel, MIB, assert_bytes, pattern};

use crate::ABORT_ON_SYNC;

crate::declare_cases! {
    Any(&[ABORT_ON_SYNC]) => [
        first_unregistered_messages_do_not_synchronize_the_gpu, last_reference_of_a_region_can_end_inside_a_wait,
        allocation_releases_nothing, new_region_unpins_a_destroyed_region_without_an_owner,
    ],
    Any(&[]) => [host_only_peer_of_a_gpu_process_does_not_initialize_cuda],
    Mock(&[ABORT_ON_SYNC]) => [finished_send_leaves_no_mapping_of_its_source, removing_a_dead_peer_unmaps_its_memory],
    Mock(&[("MOCK_CUDA", "gpus=2")]) => [short_messages_within_one_gpu_use_shared_host_buffers],
}

/// Returns the length of each block of mock GPU memory that this process has mapped.
fn list_mapping_lens() -> Vec<usize> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let ranges = maps.lines().filter(|line| line.contains("mock-gpu"));
    Vec::from_iter(ranges.map(|line| {
        let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        let start = bounds.next().unwrap();
        bounds.next().unwrap() - start
    }))
}

/// Returns whether any shared mapping of host memory is pinned.
fn has_pinned_shared_memory(context: &Context) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut shared = maps.lines().filter(|line| line.contains(" rw-s ") && !line.contains("mock-"));
    shared.any(|line| {
        let end = usize::from_str_radix(line.split(['-', ' ']).nth(1).unwrap(), 16).unwrap();
        context.accelerator().unwrap().query_pointer(end - MIB / 2).pinned
    })
}

/// Joins a job of two processes that have only a worker, and so have not loaded the provider's kernels.
fn run_worker_pair(parent: impl FnOnce(&mut Worker, Peer), child: impl FnOnce(&mut Worker, Peer)) {
    fn run_side(control: &ControlChannel, body: impl FnOnce(&mut Worker, Peer)) {
        let mut worker = JobConfig::MAPPED.create_context().worker().unwrap();
        control.send(worker.address());
        let peer = worker.add_peer(&control.recv()).unwrap();
        body(&mut worker, peer);
        control.send(&[]);
        while !control.is_readable() {
            worker.progress();
            std::thread::yield_now();
        }
        control.recv();
    }
    // SAFETY: this process has one thread.
    let process = unsafe { ChildProcess::fork(|control| run_side(&control, child)) };
    run_side(process.control(), parent);
    process.join();
}

fn send_unregistered(worker: &mut Worker, peer: Peer, memory: &GpuMemory, len: usize) {
    // SAFETY: `memory` has `len` bytes, and outlives the wait.
    let source = unsafe { Source::raw(worker.context(), memory.address as _, len, None) };
    let request = worker.send(peer, 0, source).unwrap();
    worker.wait(request).unwrap();
}

fn send_region(worker: &mut Worker, peer: Peer, region: &Region) {
    let request = worker.send(peer, 0, region.slice(..)).unwrap();
    worker.wait(request).unwrap();
}

fn receive_region(worker: &mut Worker, peer: Peer, region: &Region) {
    let request = worker.receive((peer, 0), region.slice(..)).unwrap();
    worker.wait(request).unwrap();
}

fn allocate_filled(context: &Context, len: usize, seed: u64) -> Region {
    let region = context.allocate_on_gpu(0, len, Access::all()).unwrap();
    region.write(0, &pattern(seed, len)).map(|()| region).unwrap()
}

fn first_unregistered_messages_do_not_synchronize_the_gpu() {
    const MESSAGE_COUNT: usize = 70;
    let get_len = |index: usize| [100, 100_000, MIB][index % 3];
    let allocate_all = || {
        cuda::select_gpu();
        [(); MESSAGE_COUNT].map(|()| GpuMemory::allocate(Allocator::Malloc, 2 * MIB))
    };
    run_worker_pair(
        |worker, peer| {
            let (memories, context) = (allocate_all(), worker.context().clone());
            let blocked_stream = BlockedStream::start();
            for (index, memory) in memories.iter().enumerate() {
                // SAFETY: the range is inside `memory`, which outlives the wait.
                let target =
                    unsafe { Target::raw(&context, memory.address as _, get_len(index), None) };
                let request = worker.receive((peer, 0), target).unwrap();
                worker.wait(request).unwrap();
            }
            drop(blocked_stream);
            for (index, memory) in memories.iter().enumerate() {
                let mut actual = vec![0; get_len(index)];
                let accelerator = context.accelerator().unwrap();
                // SAFETY: both ranges have `actual.len()` bytes.
                unsafe {
                    accelerator.copy(actual.as_mut_ptr() as usize, memory.address, actual.len())
                }
                .unwrap();
                assert_bytes(
                    &actual,
                    &pattern(index as u64, actual.len()),
                    format_args!("message {index}"),
                );
            }
        },
        |worker, peer| {
            let (memories, accelerator) =
                (allocate_all(), worker.context().accelerator().unwrap().clone());
            for (index, memory) in memories.iter().enumerate() {
                let bytes = pattern(index as u64, get_len(index));
                // SAFETY: both ranges have `bytes.len()` bytes.
                unsafe { accelerator.copy(memory.address, bytes.as_ptr() as usize, bytes.len()) }
                    .unwrap();
            }
            let _blocked_stream = BlockedStream::start();
            for (index, memory) in memories.iter().enumerate() {
                send_unregistered(worker, peer, memory, get_len(index));
            }
        },
    );
}

/// The operations hold the only references to a GPU region and to a host region that the GPU has pinned.
fn last_reference_of_a_region_can_end_inside_a_wait() {
    run_worker_pair(
        |worker, peer| {
            cuda::select_gpu();
            let context = worker.context().clone();
            let sources =
                [allocate_filled(&context, MIB, 1), context.allocate(MIB, Access::all()).unwrap()];
            let _blocked_stream = BlockedStream::start();
            let requests = sources.map(|source| worker.send(peer, 0, source.slice(..)).unwrap());
            for request in requests {
                worker.wait(request).unwrap();
            }
        },
        |worker, peer| {
            let target = allocate_filled(worker.context(), MIB, 2);
            for expected in [pattern(1, MIB), vec![0; MIB]] {
                receive_region(worker, peer, &target);
                assert_bytes(&read_region(&target), &expected, "the message");
            }
        },
    );
}

/// The process has an idle mapping, and a GPU region whose last reference has ended inside a wait.
fn allocation_releases_nothing() {
    run_worker_pair(
        |worker, peer| {
            cuda::select_gpu();
            let context = worker.context().clone();
            let request = worker.receive((peer, 1), Target::any_size()).unwrap();
            let packed_key = worker.wait(request).unwrap();
            let key = worker.unpack(peer, packed_key.bytes(), TIMEOUT).unwrap();
            let request = worker.get(allocate_filled(&context, MIB, 2).slice(..), key.at(0));
            worker.wait(request.unwrap()).unwrap();
            drop(key);

            let blocked_stream = BlockedStream::start();
            let region = allocate_filled(&context, MIB, 3);
            drop(blocked_stream);
            send_region(worker, peer, &region);
        },
        |worker, peer| {
            let region = allocate_filled(worker.context(), MIB, 1);
            worker.send_and_wait(peer, 1, region.key(), TIMEOUT).unwrap();
            receive_region(worker, peer, &region);
            assert_bytes(&read_region(&region), &pattern(3, MIB), "the message");
        },
    );
}

/// A pin that outlived its memory would make the GPU access the old pages at the new region's address.
fn new_region_unpins_a_destroyed_region_without_an_owner() {
    run_worker_pair(
        |worker, peer| {
            cuda::select_gpu();
            let (context, mut bytes) = (worker.context().clone(), pattern(1, MIB));
            let address = bytes.as_mut_ptr();
            // SAFETY: `bytes` outlives both regions and the send.
            let register = || unsafe { context.register(address, MIB, Access::empty(), None) };
            let is_pinned = || context.accelerator().unwrap().query_pointer(address.addr()).pinned;
            let region = register().unwrap();
            send_region(worker, peer, &region);
            assert!(is_pinned());
            let request = worker.send(peer, 0, region.slice(..)).unwrap();
            drop(region);
            worker.wait(request).unwrap();
            let _region = register().unwrap();
            assert!(!is_pinned());
        },
        |worker, peer| {
            let target = allocate_filled(worker.context(), MIB, 2);
            (0..2).for_each(|_| receive_region(worker, peer, &target));
        },
    );
}

fn host_only_peer_of_a_gpu_process_does_not_initialize_cuda() {
    const LEN: usize = 2 * MIB;
    run_worker_pair(
        |worker, peer| {
            let region = worker.context().allocate(LEN, Access::all()).unwrap();
            receive_region(worker, peer, &region);
            assert_bytes(&read_region(&region), &pattern(1, LEN), "the message from GPU memory");
            region.write(0, &pattern(2, LEN)).unwrap();
            send_region(worker, peer, &region);
            assert!(!cuda::is_initialized());
        },
        |worker, peer| {
            let region = allocate_filled(worker.context(), LEN, 1);
            send_region(worker, peer, &region);
            receive_region(worker, peer, &region);
            assert_bytes(&read_region(&region), &pattern(2, LEN), "the message from host memory");
        },
    );
}

fn finished_send_leaves_no_mapping_of_its_source() {
    // No bounce buffer or other allocation has this length.
    const ALLOCATION_LEN: usize = 6 * MIB;
    const ALLOCATORS: [Allocator; 2] = [Allocator::Malloc, Allocator::Pool(FD_HANDLE)];
    run_worker_pair(
        |worker, peer| {
            let target = allocate_filled(worker.context(), MIB, 1);
            for index in 0..2 * ALLOCATORS.len() + 1 {
                receive_region(worker, peer, &target);
                assert!(!list_mapping_lens().contains(&ALLOCATION_LEN), "message {index}");
            }
        },
        |worker, peer| {
            cuda::select_gpu();
            let context = worker.context().clone();
            for allocator in ALLOCATORS {
                let memory = GpuMemory::allocate(allocator, ALLOCATION_LEN);
                send_unregistered(worker, peer, &memory, MIB);
                // SAFETY: the region is dropped before `memory`.
                let region =
                    unsafe { context.register(memory.address as _, MIB, Access::all(), None) };
                send_region(worker, peer, &region.unwrap());
            }
            let region = allocate_filled(&context, ALLOCATION_LEN, 1);
            let request = worker.send(peer, 0, region.slice(..MIB)).unwrap();
            worker.wait(request).unwrap();
        },
    );
}

fn short_messages_within_one_gpu_use_shared_host_buffers() {
    const GPU_BUFFER_LEN: usize = 8 * MIB;
    for (target_gpu, len, uses_gpu_buffer) in
        [(0, MIB, false), (0, 4 * MIB - 77, false), (0, 5 * MIB, true), (1, MIB, true)]
    {
        let run_case = |_| {
            run_worker_pair(
                |worker, peer| {
                    let source = allocate_filled(worker.context(), len, 1);
                    send_region(worker, peer, &source);
                    assert_eq!(list_mapping_lens().contains(&GPU_BUFFER_LEN), uses_gpu_buffer);
                    // The sender has pinned a buffer of the peer, and so has not fallen back to active messages.
                    assert_eq!(has_pinned_shared_memory(worker.context()), !uses_gpu_buffer);
                },
                |worker, peer| {
                    let context = worker.context().clone();
                    let target = context.allocate_on_gpu(target_gpu, len, Access::all()).unwrap();
                    receive_region(worker, peer, &target);
                    assert_bytes(&read_region(&target), &pattern(1, len), "the message");
                },
            );
        };
        // SAFETY: this process has one thread, and has not initialized CUDA.
        unsafe { ChildProcess::fork(run_case) }.join();
    }
}

fn removing_a_dead_peer_unmaps_its_memory() {
    const REGION_LEN: usize = 6 * MIB;
    const BOUNCE_BUFFER_LEN: usize = 8 * MIB;
    const MESSAGE_LEN: usize = 10 * MIB;
    run_ranks(2, &[JobConfig::MAPPED], |mut rank| {
        cuda::select_gpu();
        let peer = rank.world.peer(1 - rank.index);
        if rank.index == 1 {
            let (region, target) = (rank.allocate(1, REGION_LEN), rank.allocate(0, MESSAGE_LEN));
            rank.exchange_bytes(region.key());
            receive_region(&mut rank.worker, peer, &target);
            rank.exchange_bytes(&[]);
            rank.crash();
        }
        let (packed_key, source) = (rank.exchange_bytes(&[]), rank.allocate(2, MESSAGE_LEN));
        let key = rank.worker.unpack(peer, &packed_key, TIMEOUT).unwrap();
        // The send maps a bounce buffer of the peer.
        send_region(&mut rank.worker, peer, &source);
        let is_mapped = |len| list_mapping_lens().contains(&len);
        assert!(is_mapped(REGION_LEN) && is_mapped(BOUNCE_BUFFER_LEN));

        let blocked_stream = BlockedStream::start();
        // The other rank may die before its message has been sent.
        let _ = rank.world.send_receive(&mut rank.worker, 1, 1, 1, &[]);
        rank.worker.wait_until(TIMEOUT, |worker| worker.check(peer).err()).unwrap();
        drop(blocked_stream);

        drop(key);
        rank.worker.remove_peer(peer);
        assert!(!is_mapped(REGION_LEN) && !is_mapped(BOUNCE_BUFFER_LEN));
    });
}
