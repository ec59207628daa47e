//! The copy kernel and the queue that feeds it. The checks cover every byte of the target, including untouched ones.
//!
//! An `Any` case runs on a GPU or else on the mock driver, with the listed environment variables. A `Mock` case always
//! runs on the mock driver, which `MOCK_CUDA` configures. A `Real` case needs a GPU. A `GpuNode` is a `cuda_ipc`
//! interface, and a `PeerProcess` is another process that owns GPU memory. The helpers that create a region end with
//! `len, seed`, and fill it with `pattern(seed, len)` unless `seed` is 0.

use std::sync::Arc;

use uct_core::{BlockTable, Direction, OpError, Strides};
use uct_cuda_tests::*;
use uct_test_support::worker::TIMEOUT;
use uct_test_support::{
    MIB, Overrides, Random, assert_bytes, assert_contains, pattern, read_region,
};

use crate::sharing::get_mapped_address;

crate::declare_cases! {
    Any(&[]) => [
        kernel_copies_any_alignment_and_length, kernel_copies_strided_blocks, kernel_respects_sm_limit,
        kernel_stays_inside_allocations, kernel_copies_indexed_blocks_of_mixed_sizes,
        batches_larger_than_the_ring_complete, indexed_batch_spans_many_regions, fence_orders_overlapping_puts,
        signal_follows_its_data, pending_signal_keeps_its_mapping, host_memory_can_be_the_local_side,
        abort_completes_every_operation,
    ],
    Real => [application_kernels_use_direct_pointers_and_signals],
    Mock(&[]) => [multiprocessor_limit_bounds_every_launch, gpu_fault_fails_the_endpoints],
    Mock(&[("MOCK_CUDA", "hang_kernels=1")]) => [memory_that_a_hung_gpu_may_access_is_quarantined],
}

/// One entry of a batch.
#[derive(Clone, Copy)]
struct Block {
    local_offset: usize,
    remote_offset: usize,
    len: usize,
    strides: Strides,
}

const CONTIGUOUS: Strides = Strides { count: 1, local: 0, remote: 0 };

/// Gets and then puts `blocks` as one batch each, between two regions of `region_len` bytes.
fn check_batches(overrides: Overrides<'_>, region_len: usize, blocks: &[Block]) {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(overrides));
    let key = peer.share_region(&mut node, region_len, 1);
    for direction in [Direction::Get, Direction::Put] {
        let region = node.allocate_on_gpu(region_len, 2);
        let (mut expected_local, mut expected_remote) =
            (pattern(2, region_len), pattern(1, region_len));
        let mut batch = node.interface().batch(key.endpoint(), direction);
        for &Block { local_offset, remote_offset, len, strides } in blocks {
            let local = region.slice(local_offset..local_offset + len);
            batch.push_strided(local, key.at(remote_offset as u64), strides).unwrap();
            for row in 0..strides.count as usize {
                let local =
                    &mut expected_local[local_offset + row * strides.local as usize..][..len];
                let remote =
                    &mut expected_remote[remote_offset + row * strides.remote as usize..][..len];
                match direction {
                    Direction::Put => remote.copy_from_slice(local),
                    Direction::Get => local.copy_from_slice(remote),
                }
            }
        }
        node.post_batch(&batch, &key);
        node.wait_all();
        assert_bytes(
            &read_region(&region),
            &expected_local,
            format_args!("the local side of a {direction:?}"),
        );
        assert_bytes(
            &peer.read_region(0),
            &expected_remote,
            format_args!("the remote side of a {direction:?}"),
        );
    }
}

/// Places `blocks` one after another, with their offsets relative to a multiple of 16. Returns the total length too.
fn lay_out_blocks(blocks: impl Iterator<Item = Block>) -> (usize, Vec<Block>) {
    let mut end = 0_usize;
    let blocks = Vec::from_iter(blocks.map(|block @ Block { len, strides, .. }| {
        let start = end.next_multiple_of(16);
        end = start
            + 32
            + len
            + (strides.count as usize - 1) * strides.local.max(strides.remote) as usize;
        Block {
            local_offset: start + block.local_offset,
            remote_offset: start + block.remote_offset,
            ..block
        }
    }));
    (end, blocks)
}

fn kernel_copies_any_alignment_and_length() {
    let lens = (1..=66).chain([511, 512, 513, 2047, 2048, 2079, 4096, 4097, 9001]);
    let (region_len, blocks) = lay_out_blocks(lens.flat_map(|len| {
        // Every combination of 16 local and 16 remote misalignments.
        (0..256).map(move |index| Block {
            local_offset: index / 16,
            remote_offset: index % 16,
            len,
            strides: CONTIGUOUS,
        })
    }));
    check_batches(&[], region_len, &blocks);
}

fn make_strided_blocks() -> (usize, Vec<Block>) {
    let lens_and_counts = [
        (1, 700),
        (4, 700),
        (8, 5000),
        (16, 300),
        (24, 33),
        (100, 2),
        (511, 40),
        (512, 40),
        (1001, 9),
        (70_000, 3),
    ];
    let offsets_and_gaps = [(0, 0, 0, 16), (0, 8, 8, 64), (4, 0, 4, 0), (3, 9, 1, 7)];
    lay_out_blocks(lens_and_counts.into_iter().flat_map(|(len, count)| {
        offsets_and_gaps.map(|(local_offset, remote_offset, local_gap, remote_gap)| {
            let strides =
                Strides { count, local: len as u64 + local_gap, remote: len as u64 + remote_gap };
            Block { local_offset, remote_offset, len, strides }
        })
    }))
}

fn kernel_copies_strided_blocks() {
    let (region_len, blocks) = make_strided_blocks();
    check_batches(&[], region_len, &blocks);
}

/// A thread block occupies one multiprocessor, so the grid size is the number in use. Only the mock reports it.
fn kernel_respects_sm_limit() {
    let (end, mut blocks) = make_strided_blocks();
    // Under either limit, this block is long enough for the copy engines.
    blocks.push(Block {
        local_offset: end + 1,
        remote_offset: end + 2,
        len: MIB,
        strides: CONTIGUOUS,
    });
    for (limit, expected_grid_size) in [("3", 3..=3), ("0", 0..=0), ("auto", 4..=usize::MAX)] {
        check_batches(&[("cuda_ipc_multiprocessors", limit)], end + 2 * MIB, &blocks);
        if let Some(grid_size) = cuda::take_max_grid_size() {
            assert!(
                expected_grid_size.contains(&grid_size),
                "limit={limit}, grid_size={grid_size}"
            );
        }
    }
}

/// Checks the grid sizes also on a machine with a GPU, and for the kernel that resolves indices.
fn multiprocessor_limit_bounds_every_launch() {
    kernel_respects_sm_limit();
    check_indexed_gets::<1000, 4099>(&[("cuda_ipc_multiprocessors", "2")], 1);
    assert_eq!(cuda::take_max_grid_size(), Some(2));
}

/// Under `compute-sanitizer`, a read beyond either end of these allocations is an error.
fn kernel_stays_inside_allocations() {
    cuda::select_gpu();
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let key = peer.share_region(&mut node, 4096, 0);
    for len in [1, 17, 33, 100, 1003] {
        let memory = GpuMemory::allocate(Allocator::Malloc, len);
        // SAFETY: the region is dropped before `memory`.
        let region = unsafe { node.register(&memory, 0, len, 1) }.unwrap();
        for offset in 0..16 {
            node.interface().cork();
            node.post_put(region.slice(..), &key, offset as u64);
            node.wait_all();
            assert_bytes(
                &peer.read_region(0)[offset..][..len],
                &pattern(1, len),
                format_args!("offset {offset}"),
            );
        }
    }
}

fn batches_larger_than_the_ring_complete() {
    const BLOCK_COUNT: usize = 100_000;
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let len = 3 * BLOCK_COUNT * 4;
    let (key, region) = (peer.share_region(&mut node, len, 1), node.allocate_on_gpu(len, 2));
    let (source, mut expected) = (pattern(2, len), pattern(1, len));
    // The second batch fills the ring and wraps around its end.
    for indices in [0..BLOCK_COUNT, BLOCK_COUNT..3 * BLOCK_COUNT] {
        let mut batch = node.interface().batch(key.endpoint(), Direction::Put);
        for offset in indices.map(|index| 4 * index) {
            batch.push(region.slice(offset..offset + 3), key.at(offset as u64)).unwrap();
            expected[offset..offset + 3].copy_from_slice(&source[offset..offset + 3]);
        }
        node.try_post(key.endpoint(), |poster, token| poster.post(&batch, token)).unwrap();
    }
    node.wait_all();
    assert_bytes(&peer.read_region(0), &expected, "the peer's region");
}

fn indexed_batch_spans_many_regions() {
    const LAYER_COUNT: usize = 6;
    const PAGE_COUNT: usize = 50;
    const PAGE_LEN: usize = 5000;
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let (endpoint, len) = (peer.connect(&mut node), PAGE_COUNT * PAGE_LEN);
    let keys = Vec::from_iter((0..LAYER_COUNT as u32).map(|region_id| {
        node.unpack(
            endpoint,
            &peer.request(PeerCommand::AllocateRegion { region_id, len, seed: 0 }),
        )
    }));
    let regions = (1..=LAYER_COUNT as u64).map(|seed| node.allocate_on_gpu(len, seed)).collect();
    let list_pages = || {
        (0..LAYER_COUNT * PAGE_COUNT)
            .map(|page| (page / PAGE_COUNT, (page % PAGE_COUNT * PAGE_LEN) as u64, PAGE_LEN as u64))
    };
    let local = BlockTable::local(regions, list_pages()).unwrap();
    let remote = BlockTable::remote(keys.clone(), list_pages()).unwrap();
    let [source_pages, target_pages] =
        [1, 2].map(|seed| Random(seed).next_permutation(local.len()));
    let mut batch = node.interface().batch(endpoint, Direction::Put);
    batch.select(&local, &source_pages, &remote, &target_pages).unwrap();
    node.post_batch(&batch, &keys[0]);
    node.wait_all();

    let source = Vec::from_iter((1..=LAYER_COUNT as u64).flat_map(|seed| pattern(seed, len)));
    let target =
        Vec::from_iter((0..LAYER_COUNT as u32).flat_map(|region_id| peer.read_region(region_id)));
    for (source_page, target_page) in std::iter::zip(source_pages, target_pages) {
        assert_bytes(
            &target[target_page as usize * PAGE_LEN..][..PAGE_LEN],
            &source[source_page as usize * PAGE_LEN..][..PAGE_LEN],
            format_args!("page {target_page}"),
        );
    }
}

fn kernel_copies_indexed_blocks_of_mixed_sizes() {
    // The host resolves the indices of short blocks, and three such posts exceed the ring.
    check_indexed_gets::<60_000, 32>(&[], 3);
    // The GPU resolves the indices of long blocks.
    check_indexed_gets::<1000, 4099>(&[], 2);
}

/// Posts one indexed batch `post_count` times. Each block starts at a multiple of `STRIDE`, and is at most that long.
fn check_indexed_gets<const BLOCK_COUNT: usize, const STRIDE: usize>(
    overrides: Overrides<'_>,
    post_count: usize,
) {
    let (peer, mut node, mut random) =
        (PeerProcess::spawn(&[]), GpuNode::open(overrides), Random(1));
    let region_len = BLOCK_COUNT * STRIDE;
    let (key, region) =
        (peer.share_region(&mut node, region_len, 1), node.allocate_on_gpu(region_len, 2));
    // Some blocks are empty, and half are adjacent to the next one, so that they can be merged.
    let lens: Vec<_> =
        (0..BLOCK_COUNT).map(|_| random.next_below(2 * STRIDE).min(STRIDE)).collect();
    let list_blocks =
        || lens.iter().enumerate().map(|(index, &len)| (0, (index * STRIDE) as u64, len as u64));
    let mut batch = node.interface().batch(key.endpoint(), Direction::Get);
    let local = BlockTable::local(vec![region.clone()], list_blocks()).unwrap();
    let remote = BlockTable::remote(vec![key.clone()], list_blocks()).unwrap();

    let mismatched = lens.iter().position(|&len| len != lens[0]).unwrap() as u32;
    assert_eq!(batch.select(&local, &[1, 0], &remote, &[1, mismatched]), Err(OpError::Invalid));
    assert_eq!(
        batch.select(&local, &[0], &remote, &[BLOCK_COUNT as u32]),
        Err(OpError::OutOfBounds)
    );
    let mut indices = random.next_permutation(BLOCK_COUNT).split_off(BLOCK_COUNT / 10);
    indices[..BLOCK_COUNT / 2].sort_unstable();
    batch.select(&local, &indices, &remote, &indices).unwrap();
    assert_eq!(
        batch.bytes(),
        indices.iter().map(|&index| lens[index as usize] as u64).sum::<u64>()
    );
    for _ in 0..post_count {
        node.try_post(key.endpoint(), |poster, token| poster.post(&batch, token)).unwrap();
    }
    node.wait_all();

    let (source, mut expected) = (pattern(1, region_len), pattern(2, region_len));
    for index in indices.iter().map(|&index| index as usize) {
        let block = index * STRIDE..index * STRIDE + lens[index];
        expected[block.clone()].copy_from_slice(&source[block]);
    }
    assert_bytes(&read_region(&region), &expected, "the local region");
}

fn fence_orders_overlapping_puts() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let (key, region) = (peer.share_region(&mut node, 5000, 0), node.allocate_on_gpu(6000, 1));
    // This is more launches than the queue accepts at once.
    for offset in 0..300 {
        node.interface().cork();
        node.post_put(region.slice(offset..offset + 5000), &key, 0);
        node.interface().fence(key.endpoint()).unwrap();
    }
    node.wait_all();
    assert_bytes(&peer.read_region(0), &pattern(1, 6000)[299..5299], "the last put");
}

fn signal_follows_its_data() {
    const BLOCK_LEN: usize = 16 << 10;
    const BLOCK_COUNT: usize = 200;
    const COUNTER_OFFSET: usize = BLOCK_COUNT * BLOCK_LEN;
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let (key, region) = (
        peer.share_region(&mut node, COUNTER_OFFSET + 8, 0),
        node.allocate_on_gpu(COUNTER_OFFSET, 1),
    );
    let (base, expected, accelerator) =
        (get_mapped_address(&key), pattern(1, COUNTER_OFFSET), node.accelerator.clone());
    let read_remote = move |offset: usize, bytes: &mut [u8]| {
        // SAFETY: the key covers the range, and outlives the thread.
        unsafe { accelerator.copy(bytes.as_mut_ptr() as usize, base + offset, bytes.len()) }
            .unwrap();
    };
    let observer = std::thread::spawn(move || {
        let (mut counter, mut block) = ([0; 8], [0; BLOCK_LEN]);
        while usize::from_ne_bytes(counter) < BLOCK_COUNT {
            read_remote(COUNTER_OFFSET, &mut counter);
            let Some(latest) = usize::from_ne_bytes(counter).checked_sub(1) else { continue };
            read_remote(latest * BLOCK_LEN, &mut block);
            assert_bytes(
                &block,
                &expected[latest * BLOCK_LEN..][..BLOCK_LEN],
                format_args!("block {latest}"),
            );
        }
    });
    for offset in (0..COUNTER_OFFSET).step_by(BLOCK_LEN) {
        let (source, counter) =
            (region.slice(offset..offset + BLOCK_LEN), key.at(COUNTER_OFFSET as u64));
        node.post(key.endpoint(), |poster, token| {
            poster.put_signal_from(source, key.at(offset as u64), counter, token)
        });
    }
    node.wait_all();
    node.flush(key.endpoint());
    observer.join().unwrap();
    assert_eq!(peer.read_region(0)[COUNTER_OFFSET..], BLOCK_COUNT.to_ne_bytes());
}

fn pending_signal_keeps_its_mapping() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let key = peer.share_region(&mut node, 8, 0);
    let endpoint = key.endpoint();
    (0..50).for_each(|_| node.interface().signal(key.at(0)).unwrap());
    drop(key);
    node.accelerator.release_idle_memory();
    node.flush(endpoint);
    assert_eq!(peer.read_region(0), 50_u64.to_ne_bytes());
}

fn host_memory_can_be_the_local_side() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let (key, expected) = (peer.share_region(&mut node, MIB + 300, 0), pattern(1, MIB + 300));
    // The two small buffers share a page of the heap.
    let buffers = [(0, 100), (100, 100), (200, MIB)].map(|(offset, len)| {
        (offset, node.domain.register_buffer(expected[offset..][..len].to_vec()).unwrap())
    });
    for (offset, buffer) in buffers {
        node.post_owned(key.endpoint(), buffer, |poster, source, token| {
            poster.put_from(source, key.at(offset as u64), token)
        });
    }
    node.interface().put(&expected[MIB + 200..], key.at(MIB as u64 + 200)).unwrap();
    node.wait_all();
    node.flush(key.endpoint());
    assert_bytes(&peer.read_region(0), &expected, "the peer's region");

    let token = node.post(key.endpoint(), |poster, token| poster.get(key.at(5), 1000, token));
    assert_bytes(&node.wait_success(token).bytes, &expected[5..1005], "the copied get");

    // No GPU memory has been registered, but the connection has loaded the kernels into its new context.
    let mut source = pattern(2, 200);
    // SAFETY: the region is dropped before `source`.
    let region =
        unsafe { node.domain.register(source.as_mut_ptr(), 200, uct_core::Access::empty()) }
            .unwrap();
    let mut batch = node.interface().batch(key.endpoint(), Direction::Put);
    batch
        .push_strided(region.slice(..10), key.at(0), Strides { count: 10, local: 20, remote: 10 })
        .unwrap();
    node.post_batch(&batch, &key);
    node.wait_all();
    let rows = Vec::from_iter(source.chunks(20).map(|row| &row[..10])).concat();
    assert_bytes(&peer.read_region(0)[..100], &rows, "the strided put");
    assert_ne!(cuda::take_max_grid_size(), Some(0));
}

fn abort_completes_every_operation() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let (key, region) = (peer.share_region(&mut node, MIB, 0), node.allocate_on_gpu(MIB, 1));
    let tokens = Vec::from_iter((0..50).map(|_| node.post_put(region.slice(..), &key, 0)));
    node.interface().abort(key.endpoint());
    // The event log fails the test if an operation completes twice, or after `Closed`.
    node.wait_closed(key.endpoint());
    assert!(tokens.into_iter().all(|token| !node.wait_completion(token).quarantined));

    let key = peer.share_region(&mut node, 100, 2);
    assert_bytes(&node.read_remote(&key), &pattern(2, 100), "a get on a new endpoint");
}

fn application_kernels_use_direct_pointers_and_signals() {
    cuda::select_gpu();
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let (key, region) = (peer.share_region(&mut node, 32, 0), node.allocate_on_gpu(8, 0));
    region.write(0, &40_u64.to_ne_bytes()).unwrap();
    // `relay(flag, input, output)` waits for `flag`, and then stores `input` plus 1 in `output`. The peer's kernel
    // waits for the signal. The local kernel waits for the peer's kernel, through the mapping.
    peer.request(PeerCommand::LaunchRelay { region_id: 0 });
    let (base, stream) = (get_mapped_address(&key) as u64, cuda::create_stream());
    // SAFETY: the key covers these words, and outlives the kernel.
    unsafe { cuda::launch_kernel(c"relay", (1, 1), stream, &[base + 16, base + 16, base + 24]) };
    node.post(key.endpoint(), |poster, token| {
        poster.put_signal_from(region.slice(..), key.at(8), key.at(0), token)
    });
    node.wait_all();
    cuda::synchronize_stream(stream);
    assert_eq!(peer.read_region(0), [1_u64, 40, 41, 42].map(u64::to_ne_bytes).as_flattened());
}

fn gpu_fault_fails_the_endpoints() {
    cuda::select_gpu();
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let (key, memory) =
        (peer.share_region(&mut node, 100, 0), GpuMemory::allocate(Allocator::Malloc, 100));
    // SAFETY: the memory is freed early on purpose. The mock driver turns the access into a sticky error.
    let region = unsafe { node.register(&memory, 0, 100, 0) }.unwrap();
    drop(memory);
    node.interface().cork();
    let token = node.post_put(region.slice(..), &key, 0);
    assert_contains(node.wait_closed(key.endpoint()).reason, &["illegal memory access"]);
    assert_eq!(node.wait_completion(token).result, Err(OpError::Device));
}

fn memory_that_a_hung_gpu_may_access_is_quarantined() {
    cuda::select_gpu();
    let (memory, owner) = (GpuMemory::allocate(Allocator::Malloc, 100), Arc::new(()));
    run_ranks(1, &[JobConfig::MAPPED], |mut rank| {
        let (peer, source, worker) = (rank.world.peer(0), rank.allocate(1, 100), &mut rank.worker);
        // SAFETY: `memory` outlives the job.
        let target = unsafe {
            worker.context().register(
                memory.address as _,
                100,
                uct::Access::LOCAL_WRITE,
                Some(owner.clone()),
            )
        };
        let key = worker.unpack(peer, source.key(), TIMEOUT).unwrap();
        let mut batch = uct::Batch::new(peer, Direction::Get);
        let strides = Strides { count: 2, local: 50, remote: 50 };
        batch.push_strided(target.unwrap().slice(..10), key.at(0), strides).unwrap();
        let request = worker.post(&batch).unwrap();
        worker.abort(peer);
        let failure = worker.wait(request).unwrap_err();
        assert!(failure.code() == OpError::Aborted && failure.is_quarantined(), "{failure}");
    });
    assert!(Arc::strong_count(&owner) > 1);
}
