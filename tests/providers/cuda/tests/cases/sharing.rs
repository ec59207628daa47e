//! Exporting and importing the memory of every allocator, and the lifetime of imports.
//!
//! An `Any` case runs on a GPU or else on the mock driver, with the listed environment variables. A `Mock` case always
//! runs on the mock driver, which `MOCK_CUDA` configures. A `GpuNode` is a `cuda_ipc` interface, and a `PeerProcess` is
//! another process that owns GPU memory. The helpers that create a region end with `len, seed`, and fill it with
//! `pattern(seed, len)` unless `seed` is 0.

use uct_core::{ErrorKind, OpError, RemoteKey};
use uct_cuda_tests::*;
use uct_test_support::{MIB, assert_bytes, assert_contains, assert_error, pattern};

crate::declare_cases! {
    Any(&[]) => [
        malloc_memory_is_shared, vmm_memory_is_shared, pool_memory_is_shared,
        memory_without_a_handle_is_rejected_with_a_reason, memory_of_any_allocator_can_be_the_local_side,
        regions_of_one_allocation_share_a_mapping, new_allocation_at_an_old_address_gets_a_new_mapping,
        process_imports_its_own_memory, allocation_outlives_its_region_while_a_key_maps_it,
        dead_peers_memory_is_readable_until_released,
        orderly_close_is_distinguished_from_death, stopped_exporter_does_not_block_the_importer,
        key_of_a_deregistered_region_is_rejected, range_beyond_its_allocation_is_rejected,
        key_longer_than_its_allocation_is_rejected,
    ],
    Mock(&[]) => [pool_memory_is_unmapped_with_its_last_key],
    Mock(&[("MOCK_CUDA", "fabric_handles=1")]) => [fabric_handles_are_used_where_permitted],
}

pub fn get_mapped_address(key: &RemoteKey) -> usize {
    key.direct().unwrap().as_ptr() as usize
}

/// Gets and puts an unaligned part of an allocation of `len` bytes in a peer.
fn check_get_and_put(allocator: Allocator, len: usize) {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let endpoint = peer.connect(&mut node);
    peer.register_new_memory(allocator, len, 1);
    let (offset, part_len) = (len / 16 + 3, len - len / 8);
    let key = peer.request(PeerCommand::Register {
        region_id: 1,
        memory_id: 0,
        offset,
        len: part_len,
        seed: 0,
    });
    let (key, mut expected) = (node.unpack(endpoint, &key), pattern(1, len));
    assert_bytes(&node.read_remote(&key), &expected[offset..][..part_len], "the result of the get");

    let source = node.allocate_on_gpu(part_len, 2);
    node.post_put(source.slice(..), &key, 0);
    node.wait_all();
    expected[offset..][..part_len].copy_from_slice(&pattern(2, part_len));
    assert_bytes(&peer.read_region(0), &expected, "the allocation after the put");
}

fn malloc_memory_is_shared() {
    check_get_and_put(Allocator::Malloc, 1000);
    check_get_and_put(Allocator::Malloc, 5 * MIB);
}

fn vmm_memory_is_shared() {
    // This is more chunks than one reply of the handle server holds.
    check_get_and_put(Allocator::Vmm(FD_HANDLE), 80 * MIB);
}

fn pool_memory_is_shared() {
    check_get_and_put(Allocator::Pool(FD_HANDLE), 3 * MIB);
}

fn fabric_handles_are_used_where_permitted() {
    for allocator in [
        Allocator::Vmm(FABRIC_HANDLE),
        Allocator::Vmm(FD_HANDLE | FABRIC_HANDLE),
        Allocator::Pool(FABRIC_HANDLE),
    ] {
        check_get_and_put(allocator, 6 * MIB);
    }
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let key = peer.share_region(&mut node, 100, 1);
    assert_bytes(&node.read_remote(&key), &pattern(1, 100), "the peer's region");
}

fn memory_without_a_handle_is_rejected_with_a_reason() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let endpoint = peer.connect(&mut node);
    for (allocator, reason) in [
        (Allocator::Managed, "managed"),
        (Allocator::DefaultPool, "pool"),
        (Allocator::Vmm(0), "handle type"),
    ] {
        let error =
            node.try_unpack(endpoint, &peer.register_new_memory(allocator, MIB, 1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert_contains(error, &[reason]);
        peer.request(PeerCommand::Deregister { region_id: 0 });
    }
}

fn memory_of_any_allocator_can_be_the_local_side() {
    cuda::select_gpu();
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let key = peer.share_region(&mut node, 3 * MIB, 0);
    for (allocator, seed) in Allocator::all().zip(1..) {
        let memory = GpuMemory::allocate(allocator, 4 * MIB);
        // SAFETY: the region is dropped before `memory`.
        let region = unsafe { node.register(&memory, 5, 3 * MIB, seed) }.unwrap();
        // Corked posts go to the kernel, which accepts fewer kinds of memory than the copy engines.
        node.interface().cork();
        node.post_put(region.slice(..), &key, 0);
        node.wait_all();
        assert_bytes(
            &peer.read_region(0),
            &pattern(seed, 3 * MIB),
            format_args!("a put from {allocator:?}"),
        );
    }
}

fn regions_of_one_allocation_share_a_mapping() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let endpoint = peer.connect(&mut node);
    peer.request(PeerCommand::AllocateMemory {
        memory_id: 0,
        allocator: Allocator::Malloc,
        len: 2 * MIB,
    });
    let [first, second] = [0, 1].map(|region_id| {
        let (offset, seed) = (512 + region_id as usize * MIB, 1 + u64::from(region_id));
        let key =
            peer.request(PeerCommand::Register { region_id, memory_id: 0, offset, len: 999, seed });
        node.unpack(endpoint, &key)
    });
    assert_eq!(get_mapped_address(&second) - get_mapped_address(&first), MIB);
    assert_bytes(&node.read_remote(&first), &pattern(1, 999), "the first region");
    drop(first);
    node.accelerator.release_idle_memory();
    peer.request(PeerCommand::Deregister { region_id: 0 });
    assert_bytes(&node.read_remote(&second), &pattern(2, 999), "the second region");
}

fn new_allocation_at_an_old_address_gets_a_new_mapping() {
    for allocator in Allocator::SHAREABLE {
        let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
        let (endpoint, len) = (peer.connect(&mut node), 4 * MIB);
        let mut packed_key = peer.register_new_memory(allocator, len, 1);
        for seed in 1..5 {
            let key = node.unpack(endpoint, &packed_key);
            assert_bytes(
                &node.read_remote(&key),
                &pattern(seed, len),
                format_args!("{allocator:?}, seed {seed}"),
            );
            drop(key);
            peer.request(PeerCommand::Deregister { region_id: 0 });
            peer.request(PeerCommand::ReallocateMemory { memory_id: 0 });
            packed_key = peer.request(PeerCommand::Register {
                region_id: 0,
                memory_id: 0,
                offset: 0,
                len,
                seed: seed + 1,
            });
        }
    }
}

fn process_imports_its_own_memory() {
    cuda::select_gpu();
    let (exporter, mut node) = (GpuNode::open(&[]), GpuNode::open(&[]));
    let endpoint = node.connect(&exporter.address()).unwrap();
    for allocator in Allocator::all() {
        let memory = GpuMemory::allocate(allocator, 4 * MIB);
        // SAFETY: the region and the key are dropped before `memory`.
        let region = unsafe { exporter.register(&memory, 7, 3 * MIB, 1) }.unwrap();
        let key = node.unpack(endpoint, &region.key());
        assert_bytes(&node.read_remote(&key), &pattern(1, 3 * MIB), format_args!("{allocator:?}"));
    }
}

fn allocation_outlives_its_region_while_a_key_maps_it() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let remote_key = peer.share_region(&mut node, MIB, 1);
    peer.request(PeerCommand::Deregister { region_id: 0 });
    peer.request(PeerCommand::AllocateRegion { region_id: 0, len: MIB, seed: 2 });
    assert_bytes(&node.read_remote(&remote_key), &pattern(1, MIB), "the peer's dropped region");

    let (address, region) = (node.address(), node.allocate_on_gpu(MIB, 3));
    let endpoint = node.connect(&address).unwrap();
    let local_key = node.unpack(endpoint, &region.key());
    drop(region);
    let _next_region = node.allocate_on_gpu(MIB, 4);
    assert_bytes(&node.read_remote(&local_key), &pattern(3, MIB), "the local dropped region");
}

fn dead_peers_memory_is_readable_until_released() {
    for allocator in [Allocator::Malloc, Allocator::Vmm(FD_HANDLE)] {
        let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
        let endpoint = peer.connect(&mut node);
        let key = node.unpack(endpoint, &peer.register_new_memory(allocator, 4 * MIB, 1));
        drop(peer);
        assert_eq!(node.wait_closed(endpoint).error, OpError::PeerLost);
        node.accelerator.release_idle_memory();

        let (address, mut bytes) = (get_mapped_address(&key), [0; 100]);
        // SAFETY: the mapped address is valid while its key lives.
        unsafe { node.accelerator.copy(bytes.as_mut_ptr() as usize, address, bytes.len()) }
            .unwrap();
        assert_bytes(&bytes, &pattern(1, 100), "the dead peer's memory");
        drop(key);
        node.accelerator.release_idle_memory();
        assert!(!node.is_gpu_address(address));
    }
}

/// CUDA requires an importer to free pool memory before its exporter does.
fn pool_memory_is_unmapped_with_its_last_key() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let endpoint = peer.connect(&mut node);
    let packed_key = peer.register_new_memory(Allocator::Pool(FD_HANDLE), MIB, 1);
    let [first, second] = [(); 2].map(|()| node.unpack(endpoint, &packed_key));
    let address = get_mapped_address(&first);
    drop(first);
    assert_bytes(&node.read_remote(&second), &pattern(1, MIB), "the pool memory");
    drop(second);
    assert!(!node.is_gpu_address(address));
}

fn orderly_close_is_distinguished_from_death() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let address = peer.request(PeerCommand::GetAddress);
    let endpoint = node.connect(&address).unwrap();
    peer.join();
    assert_eq!(node.wait_closed(endpoint).error, OpError::PeerClosed);
    assert_error(node.interface().connect(&address), &["has exited or closed"]);
}

fn stopped_exporter_does_not_block_the_importer() {
    let (mut peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let address = peer.request(PeerCommand::GetAddress);
    let packed_key = peer.register_new_memory(Allocator::Vmm(FD_HANDLE), MIB, 1);
    peer.process.stop();
    let endpoint = node.connect(&address).unwrap();
    for _ in 0..10 {
        assert!(node.interface().unpack(endpoint, &packed_key).unwrap().is_none());
        node.interface().progress(|_, event| panic!("unexpected event: {event:?}"));
    }
    peer.process.resume();
    let key = node.unpack(endpoint, &packed_key);
    assert_bytes(&node.read_remote(&key), &pattern(1, MIB), "the peer's region");
}

fn key_of_a_deregistered_region_is_rejected() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let endpoint = peer.connect(&mut node);
    let packed_key = peer.register_new_memory(Allocator::Vmm(FD_HANDLE), MIB, 1);
    peer.request(PeerCommand::Deregister { region_id: 0 });
    assert_error(node.try_unpack(endpoint, &packed_key), &["deregistered"]);
}

fn range_beyond_its_allocation_is_rejected() {
    cuda::select_gpu();
    let node = GpuNode::open(&[]);
    for allocator in [Allocator::Malloc, Allocator::Pool(FD_HANDLE), Allocator::Managed] {
        let memory = GpuMemory::allocate(allocator, 2 * MIB);
        // SAFETY: the provider validates the range before any access, and any region is dropped before `memory`.
        assert_error(unsafe { node.register(&memory, 1, 2 * MIB, 0) }, &["past the end"]);
    }
}

/// Recomputes the FNV-1a checksum at the end of a `ucs::blob`.
fn update_checksum(blob: &mut [u8]) {
    let (body, checksum) = blob.split_last_chunk_mut().unwrap();
    let hash_byte = |hash: u32, &byte: &u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    *checksum = body.iter().fold(0x811c_9dc5, hash_byte).to_le_bytes();
}

fn key_longer_than_its_allocation_is_rejected() {
    for (allocator, reason) in
        [(Allocator::Malloc, "past the end"), (Allocator::Pool(FD_HANDLE), "shorter than its key")]
    {
        let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
        let (endpoint, mut key) =
            (peer.connect(&mut node), peer.register_new_memory(allocator, 4 * MIB, 1));
        // The provider's key ends the core's key. After 20 bytes it has the base and the length as varints.
        let provider_key = key.windows(4).position(|tag| tag == b"cuk\x01").unwrap()..key.len() - 4;
        let last_length_byte =
            (provider_key.start + 20..).filter(|&index| key[index] < 0x80).nth(1).unwrap();
        // A byte below 0x80 ends a varint. This makes the length exceed the allocation, with the same encoded size.
        key[last_length_byte] += 64;
        update_checksum(&mut key[provider_key]);
        update_checksum(&mut key);
        assert_error(node.try_unpack(endpoint, &key), &[reason]);
    }
}
