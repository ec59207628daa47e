//! While the program has GPU work that cannot finish, progress makes no call that synchronizes the device.
//!
//! That work is a `BlockedStream`, which waits until it is dropped. A violation hangs on a GPU, and aborts on the mock
//! driver because of `ABORT_ON_SYNC`. An `Any` case runs on either, and a `Mock` case always on the mock.
//!
//! An *idle mapping* is an imported allocation whose last key has been dropped. A `GpuNode` is a `cuda_ipc` interface,
//! and a `PeerProcess` is another process that owns GPU memory. The helpers that create a region end with `len, seed`,
//! and fill it with `pattern(seed, len)` unless `seed` is 0.

use std::sync::Arc;
use std::time::Duration;

use uct_core::provider::ResourceRequest;
use uct_core::{Access, BlockTable, Direction, MemoryType, OpError};
use uct_cuda_tests::cuda::BlockedStream;
use uct_cuda_tests::*;
use uct_test_support::{
    MIB, Random, assert_bytes, assert_contains, pattern, read_region, self_command,
};

use crate::ABORT_ON_SYNC;
use crate::sharing::get_mapped_address;

crate::declare_cases! {
    Any(&[ABORT_ON_SYNC]) => [
        dropped_keys_stay_mapped_until_an_explicit_release, dead_peers_memory_stays_mapped_until_an_explicit_release,
        abandoned_import_is_unmapped_later, first_transfer_into_a_bounce_buffer_loads_no_module,
        replacing_a_stale_block_table_frees_nothing, surplus_pinned_buffer_is_freed_by_an_explicit_release,
        closing_the_domain_unmaps_idle_mappings, first_batch_and_signals_load_no_module,
        failed_allocation_unmaps_idle_mappings,
    ],
    Mock(&[ABORT_ON_SYNC]) => [mock_driver_detects_a_synchronizing_call],
}

fn dropped_keys_stay_mapped_until_an_explicit_release() {
    const ALLOCATION_COUNT: usize = 70;
    const LEN: usize = 1000;
    cuda::select_gpu();
    for allocator in [Allocator::Malloc, Allocator::Vmm(FD_HANDLE)] {
        let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
        let target = node.allocate_on_gpu(ALLOCATION_COUNT * LEN, 0);
        let packed_keys = Vec::from_iter((0..ALLOCATION_COUNT as u32).map(|id| {
            peer.request(PeerCommand::AllocateMemory { memory_id: id, allocator, len: 2 * MIB });
            let seed = u64::from(id) + 1;
            peer.request(PeerCommand::Register {
                region_id: id,
                memory_id: id,
                offset: 0,
                len: LEN,
                seed,
            })
        }));

        let blocked_stream = BlockedStream::start();
        let (endpoint, mut addresses) = (peer.connect(&mut node), Vec::new());
        for (index, packed_key) in packed_keys.iter().enumerate() {
            let key = node.unpack(endpoint, packed_key);
            node.get_into(target.slice(index * LEN..(index + 1) * LEN), &key);
            addresses.push(get_mapped_address(&key));
        }
        node.progress_for(Duration::from_millis(1200));
        assert!(addresses.iter().all(|&address| node.is_gpu_address(address)));
        let live_key = node.unpack(endpoint, &packed_keys[0]);
        assert_eq!(get_mapped_address(&live_key), addresses[0], "an idle mapping is reused");
        drop(blocked_stream);

        node.accelerator.release_idle_memory();
        assert!(!addresses[1..].iter().any(|&address| node.is_gpu_address(address)));
        assert_bytes(&node.read_remote(&live_key), &pattern(1, LEN), "the region of the live key");
        let expected =
            Vec::from_iter((1..=ALLOCATION_COUNT as u64).flat_map(|seed| pattern(seed, LEN)));
        assert_bytes(&read_region(&target), &expected, "the targets of the gets");
    }
}

fn dead_peers_memory_stays_mapped_until_an_explicit_release() {
    cuda::select_gpu();
    for allocator in [Allocator::Malloc, Allocator::Vmm(FD_HANDLE)] {
        let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
        let endpoint = peer.connect(&mut node);
        let key = node.unpack(endpoint, &peer.register_new_memory(allocator, 4 * MIB, 1));
        let address = get_mapped_address(&key);

        let blocked_stream = BlockedStream::start();
        drop((key, peer));
        assert_eq!(node.wait_closed(endpoint).error, OpError::PeerLost);
        drop(blocked_stream);

        assert!(node.is_gpu_address(address));
        node.accelerator.release_idle_memory();
        assert!(!node.is_gpu_address(address));
    }
}

/// The allocation has more chunks than one reply holds, so the endpoint closes with a partial mapping.
fn abandoned_import_is_unmapped_later() {
    cuda::select_gpu();
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let packed_key = peer.register_new_memory(Allocator::Vmm(FD_HANDLE), 80 * MIB, 0);
    let endpoint = peer.connect(&mut node);

    let blocked_stream = BlockedStream::start();
    for _ in 0..2 {
        assert!(node.interface().unpack(endpoint, &packed_key).unwrap().is_none());
        node.log.blocked.insert(endpoint);
        node.wait_until("the exporter's reply", |node| node.log.blocked.is_empty());
    }
    node.interface().abort(endpoint);
    node.wait_closed(endpoint);
    drop(blocked_stream);
    node.accelerator.release_idle_memory();
}

/// These are the steps of a first receive, all of which run inside a progress call.
fn first_transfer_into_a_bounce_buffer_loads_no_module() {
    cuda::select_gpu();
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let packed_key = peer.request(PeerCommand::AllocateRegion { region_id: 0, len: MIB, seed: 1 });

    let blocked_stream = BlockedStream::start();
    // SAFETY: the request refers to no existing memory, and the region owns the new memory.
    let bounce_buffer = unsafe {
        let memory = node.accelerator.create_resource(0, ResourceRequest::Memory(2 * MIB)).unwrap();
        node.domain.register_owned(
            memory.handle as _,
            2 * MIB,
            Access::all(),
            Some(Arc::new(memory.owner)),
        )
    };
    let (bounce_buffer, endpoint) = (bounce_buffer.unwrap(), peer.connect(&mut node));
    let key = node.unpack(endpoint, &packed_key);
    // Corked posts would go to the kernel if it were loaded.
    node.interface().cork();
    node.get_into(bounce_buffer.slice(..MIB), &key);
    drop(blocked_stream);

    assert_bytes(
        &read_region(&bounce_buffer),
        &[pattern(1, MIB), vec![0; MIB]].concat(),
        "the bounce buffer",
    );
}

/// The process has a context with blocked work, and has registered no GPU memory.
fn first_batch_and_signals_load_no_module() {
    const BLOCK_COUNT: u32 = 300;
    const LEN: usize = BLOCK_COUNT as usize * 8;
    cuda::select_gpu();
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let mut expected = pattern(1, LEN);
    // SAFETY: the region is dropped before `expected` changes.
    let source =
        unsafe { node.domain.register(expected.as_mut_ptr(), LEN, Access::empty()) }.unwrap();

    let blocked_stream = BlockedStream::start();
    let key = peer.share_region(&mut node, LEN + 16, 0);
    let indices = Random(1).next_permutation(BLOCK_COUNT as usize);
    let blocks = || (0..u64::from(BLOCK_COUNT)).map(|index| (0, 8 * index, 8));
    let local = BlockTable::local(vec![source.clone()], blocks()).unwrap();
    let remote = BlockTable::remote(vec![key.clone()], blocks()).unwrap();
    let mut batch = node.interface().batch(key.endpoint(), Direction::Put);
    batch.select(&local, &indices, &remote, &indices).unwrap();
    node.post_batch(&batch, &key);
    for counter_index in [0, 1, 0, 0, 1] {
        let counter = key.at(LEN as u64 + 8 * counter_index);
        node.post(key.endpoint(), |poster, token| {
            poster.put_signal_from(source.slice(..8), key.at(0), counter, token)
        });
    }
    node.wait_all();
    node.flush(key.endpoint());
    drop((blocked_stream, batch, local, source));

    expected.extend([3_u64, 2].map(u64::to_ne_bytes).concat());
    assert_bytes(&peer.read_region(0), &expected, "the blocks and the counters");
}

fn failed_allocation_unmaps_idle_mappings() {
    cuda::select_gpu();
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let endpoint = peer.connect(&mut node);
    let address = get_mapped_address(
        &node.unpack(endpoint, &peer.register_new_memory(Allocator::Malloc, 2 * MIB, 1)),
    );
    let _region = node.allocate_on_gpu(MIB, 0);
    assert!(node.is_gpu_address(address));
    node.domain.allocate(1 << 50, MemoryType::Gpu, Access::all()).unwrap_err();
    assert!(!node.is_gpu_address(address));
}

fn replacing_a_stale_block_table_frees_nothing() {
    const BLOCK_COUNT: usize = 256;
    const BLOCK_LEN: usize = 4096;
    const LEN: usize = BLOCK_COUNT * BLOCK_LEN;
    cuda::select_gpu();
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let (key, target) = (peer.share_region(&mut node, LEN, 1), node.allocate_on_gpu(LEN, 0));
    let get_with_new_tables = |node: &mut GpuNode, remote_order: &[u32]| {
        let indices = Vec::from_iter(0..BLOCK_COUNT as u32);
        let describe_block =
            |&index: &u32| (0, u64::from(index) * BLOCK_LEN as u64, BLOCK_LEN as u64);
        let local =
            BlockTable::local(vec![target.clone()], indices.iter().map(describe_block)).unwrap();
        let remote =
            BlockTable::remote(vec![key.clone()], remote_order.iter().map(describe_block)).unwrap();
        let mut batch = node.interface().batch(key.endpoint(), Direction::Get);
        batch.select(&local, &indices, &remote, &indices).unwrap();
        node.post_batch(&batch, &key);
        node.wait_all();
    };
    get_with_new_tables(&mut node, &Random(1).next_permutation(BLOCK_COUNT));
    // A table becomes stale after two seconds.
    std::thread::sleep(Duration::from_millis(2100));

    let (blocked_stream, remote_order) =
        (BlockedStream::start(), Random(2).next_permutation(BLOCK_COUNT));
    get_with_new_tables(&mut node, &remote_order);
    drop(blocked_stream);

    let source = pattern(1, LEN);
    let blocks =
        remote_order.iter().map(|&index| &source[index as usize * BLOCK_LEN..][..BLOCK_LEN]);
    assert_bytes(
        &read_region(&target),
        &Vec::from_iter(blocks).concat(),
        "the target of the batch",
    );
}

fn surplus_pinned_buffer_is_freed_by_an_explicit_release() {
    cuda::select_gpu();
    let accelerator = GpuNode::open(&[]).accelerator;
    // SAFETY: the request refers to no existing memory.
    let allocate_pinned =
        |len| unsafe { accelerator.create_resource(0, ResourceRequest::PinnedMemory(len)) };
    // The free list retains at most 256 MiB, so the large buffer is surplus.
    let [small, large] = [MIB, 257 * MIB].map(|len| allocate_pinned(len).unwrap());
    let addresses = [small.handle, large.handle];

    let blocked_stream = BlockedStream::start();
    drop((small, large));
    assert_eq!(
        allocate_pinned(200 * MIB).unwrap().handle,
        addresses[1],
        "a surplus buffer is reused"
    );
    drop(blocked_stream);

    accelerator.release_idle_memory();
    assert_eq!(addresses.map(|address| accelerator.query_pointer(address).pinned), [true, false]);
}

fn closing_the_domain_unmaps_idle_mappings() {
    cuda::select_gpu();
    let (peer, mut node, observer) =
        (PeerProcess::spawn(&[]), GpuNode::open(&[]), GpuNode::open(&[]));
    let endpoint = peer.connect(&mut node);
    let address = get_mapped_address(
        &node.unpack(endpoint, &peer.register_new_memory(Allocator::Malloc, 2 * MIB, 1)),
    );
    assert!(observer.is_gpu_address(address));
    drop(node);
    assert!(!observer.is_gpu_address(address));
}

/// The other cases of this module rely on this detection.
fn mock_driver_detects_a_synchronizing_call() {
    if std::env::args().nth(2).is_some() {
        cuda::select_gpu();
        let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
        let endpoint = peer.connect(&mut node);
        node.unpack(endpoint, &peer.register_new_memory(Allocator::Malloc, MIB, 1));
        let _blocked_stream = BlockedStream::start();
        return node.accelerator.release_idle_memory();
    }
    let output =
        self_command(&[], "case").args(std::env::args().skip(1)).arg("child").output().unwrap();
    assert!(!output.status.success());
    assert_contains(
        String::from_utf8_lossy(&output.stderr),
        &["cuIpcCloseMemHandle can synchronize"],
    );
}
