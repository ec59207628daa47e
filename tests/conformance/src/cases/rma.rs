//! Tests of remote memory access: puts and gets.

use uct_core::Direction::{Get, Put};
use uct_core::{Access, Features, MAX_COPY, MAX_OUTSTANDING, MemoryType, OpError, Route};
use uct_test_support::{MIB, assert_bytes, pattern, read_region};

use crate::buffers::{FULL_ACCESS, MEMORY_KINDS, MemoryKind, RmaBuffers};
use crate::layout::{Block, list_sizes, scatter_blocks};
use crate::side::Side;

cases! {
    [Memory] => [
        put_every_size,
        get_every_size,
        whole_regions_of_odd_size,
        full_queue_blocks_and_recovers,
        source_is_reusable_after_completion,
        region_and_key_can_be_dropped_in_flight,
    ],
    [Memory, LocalHost] => [
        put_copied,
        put_packed,
        get_copied,
        owned_buffer_is_returned,
        local_region_in_host_memory,
    ],
    [Memory, Feature(Features::TRANSFER)] => [native_rma_needs_no_target_progress],
    [Memory, Feature(Features::DIRECT)] => [direct_pointer_maps_remote_memory],
}

fn transfer_every_size(side: &mut Side, direction: uct_core::Direction, local_type: MemoryType) {
    let (blocks, len) = scatter_blocks(side.list_all_sizes());
    for memory_kind in MEMORY_KINDS {
        let mut buffers = RmaBuffers::with_local_type(side, local_type, memory_kind, len);
        for &block in &blocks {
            buffers.post_transfer(side, direction, block);
        }
        buffers.verify(side);
    }
}

fn put_every_size(side: &mut Side) {
    transfer_every_size(side, Put, side.memory_type);
}

fn get_every_size(side: &mut Side) {
    transfer_every_size(side, Get, side.memory_type);
}

fn local_region_in_host_memory(side: &mut Side) {
    let (blocks, len) = scatter_blocks(list_sizes(&side.capabilities, 70_000));
    let mut buffers =
        RmaBuffers::with_local_type(side, MemoryType::Host, MemoryKind::Allocated, len);
    for (n, &block) in blocks.iter().enumerate() {
        buffers.post_transfer(side, [Put, Get][n % 2], block);
    }
    buffers.verify(side);
}

/// Calls `body` with three blocks of every size up to `MAX_COPY`, which exhausts the interface's bounce buffers.
fn for_each_copied_size(side: &mut Side, body: impl Fn(&mut Side, &mut RmaBuffers, &[Block])) {
    let (blocks, len) = scatter_blocks(list_sizes(&side.capabilities, MAX_COPY).repeat(3));
    for memory_kind in MEMORY_KINDS {
        let mut buffers = RmaBuffers::new(side, memory_kind, len);
        body(side, &mut buffers, &blocks);
        buffers.verify(side);
    }
}

fn put_copied(side: &mut Side) {
    let endpoint = side.endpoint;
    for_each_copied_size(side, |side, buffers, blocks| {
        for &block in blocks {
            let mut bytes = buffers.local_data[block.local_range()].to_vec();
            side.post_untracked(endpoint, |poster| {
                poster.put(&bytes, buffers.remote_address(block))
            });
            bytes.fill(0);
            buffers.expect_transfer(Put, block);
        }
        let oversized = side.poster(endpoint).put(&[0; MAX_COPY + 1], buffers.key.at(0));
        assert_eq!(oversized, Err(OpError::TooLarge));
    });
}

fn put_packed(side: &mut Side) {
    let endpoint = side.endpoint;
    for_each_copied_size(side, |side, buffers, blocks| {
        for &block in blocks {
            side.post_untracked(endpoint, |poster| {
                poster.put_packed(
                    buffers.remote_address(block),
                    MAX_COPY.min(block.len + 9),
                    |destination| {
                        destination.fill(0xee);
                        destination[..block.len]
                            .copy_from_slice(&buffers.local_data[block.local_range()]);
                        block.len
                    },
                )
            });
            buffers.expect_transfer(Put, block);
        }
    });
}

fn get_copied(side: &mut Side) {
    let endpoint = side.endpoint;
    for_each_copied_size(side, |side, buffers, blocks| {
        let mut get = |block: &Block| {
            side.post(endpoint, |poster, token| {
                poster.get(buffers.remote_address(*block), block.len, token)
            })
        };
        let tokens: Vec<_> = blocks.iter().map(&mut get).collect();
        for (block, token) in std::iter::zip(blocks, tokens) {
            assert_bytes(
                &side.wait_success(token).bytes,
                &buffers.peer_target_data[block.remote_range()],
                "the data of a copied get",
            );
        }
        let oversized = side.poster(endpoint).get(buffers.key.at(0), MAX_COPY + 1, 0);
        assert_eq!(oversized, Err(OpError::TooLarge));
    });
}

fn owned_buffer_is_returned(side: &mut Side) {
    let (endpoint, (blocks, len)) =
        (side.endpoint, scatter_blocks(list_sizes(&side.capabilities, 140_000)));
    let accepts_unregistered =
        side.memory_type == MemoryType::Host || !side.has_features(Features::NEEDS_REGISTRATION);
    for memory_kind in MEMORY_KINDS {
        let mut buffers = RmaBuffers::new(side, memory_kind, len);
        for (n, &block) in blocks.iter().enumerate() {
            let bytes = [&[1; 3], &buffers.local_data[block.local_range()], &[2; 5]].concat();
            let is_unregistered = accepts_unregistered && n % 2 == 0;
            let mut buffer = if is_unregistered {
                bytes.into()
            } else {
                side.domain.register_buffer(bytes).unwrap()
            };
            buffer.select(3..3 + block.len).unwrap();
            let token = side.post_owned(endpoint, buffer, |poster, buffer, token| {
                poster.put_from(buffer, buffers.remote_address(block), token)
            });
            let mut buffer = side.wait_success(token).buffer.unwrap();
            buffers.expect_transfer(Put, block);
            buffer.fill(0);
            side.post_untracked(endpoint, |poster| poster.fence(endpoint));
            let token = side.post_owned(endpoint, buffer, |poster, buffer, token| {
                poster.get_into(buffer, buffers.remote_address(block), token)
            });
            let expected = [&[1; 3], &buffers.local_data[block.local_range()], &[2; 5]].concat();
            assert_bytes(
                &side.wait_success(token).buffer.unwrap().into_vec(),
                &expected,
                "the returned buffer",
            );
        }
        buffers.verify(side);
    }
}

fn whole_regions_of_odd_size(side: &mut Side) {
    for len in [0, 1, 7, 4095, 4097] {
        for memory_kind in MEMORY_KINDS {
            for direction in [Put, Get] {
                let mut buffers = RmaBuffers::new(side, memory_kind, len);
                buffers.post_transfer(side, direction, Block { local: 0, remote: 0, len });
                buffers.post_transfer(side, direction, Block { local: len, remote: len, len: 0 });
                buffers.verify(side);
            }
        }
        let region = side.domain.allocate(len, side.memory_type, FULL_ACCESS).unwrap();
        assert_bytes(&read_region(&region), &vec![0; len], "newly allocated memory");
    }
}

fn full_queue_blocks_and_recovers(side: &mut Side) {
    let endpoint = side.endpoint;
    let (blocks, len) = scatter_blocks((0..2 * MAX_OUTSTANDING + 100).map(|n| 1 + n * 37 % 700));
    for (memory_kind, direction) in [(MemoryKind::Allocated, Put), (MemoryKind::Registered, Get)] {
        let mut buffers = RmaBuffers::new(side, memory_kind, len);
        let (first_blocks, other_blocks) = blocks.split_at(MAX_OUTSTANDING);
        side.quiescent_barrier();
        for &block in first_blocks {
            buffers.post_transfer(side, direction, block);
        }
        let over_limit =
            side.try_post(endpoint, |poster, token| poster.flush(endpoint, None, token));
        assert_eq!(over_limit, Err(OpError::WouldBlock));
        for &block in other_blocks {
            buffers.post_transfer(side, direction, block);
        }
        buffers.verify(side);
    }
}

fn source_is_reusable_after_completion(side: &mut Side) {
    let (endpoint, (seed, peer_seed)) = (side.endpoint, side.get_seeds(0));
    let (blocks, len) = scatter_blocks([1, 100, 5000, 70_000, MIB]);
    for memory_kind in MEMORY_KINDS {
        let mut buffers = RmaBuffers::new(side, memory_kind, len);
        let source = side.create_region(memory_kind, Access::LOCAL_WRITE, &vec![0; MIB]);
        for (n, &block) in (0..).zip(&blocks) {
            source.write(0, &pattern(seed + n, block.len)).unwrap();
            let token = side.post(endpoint, |poster, token| {
                poster.put_from(source.slice(..block.len), buffers.remote_address(block), token)
            });
            side.wait_success(token);
            source.write(0, &vec![0; block.len]).unwrap();
            buffers.expect_target_bytes(block.remote, &pattern(peer_seed + n, block.len));
        }
        buffers.verify(side);
    }
}

fn region_and_key_can_be_dropped_in_flight(side: &mut Side) {
    let (endpoint, (seed, peer_seed)) = (side.endpoint, side.get_seeds(0));
    let target = side.create_region(MemoryKind::Allocated, FULL_ACCESS, &vec![0; MIB]);
    let key = side.exchange_keys(&target);
    let source =
        side.create_region(MemoryKind::Allocated, Access::LOCAL_WRITE, &pattern(seed, MIB));
    side.post(endpoint, |poster, token| poster.put_from(source.slice(..), key.at(0), token));
    drop((source, key));
    let _reuse = side.create_region(MemoryKind::Allocated, Access::LOCAL_WRITE, &vec![0; MIB]);
    side.wait_all();
    side.flush(endpoint);
    side.barrier();
    assert_bytes(&read_region(&target), &pattern(peer_seed, MIB), "the target region");
}

fn native_rma_needs_no_target_progress(side: &mut Side) {
    let endpoint = side.endpoint;
    let (blocks, len) = scatter_blocks([8, 5000, 300_000, 300_000]);
    let mut buffers = RmaBuffers::new(side, MemoryKind::Allocated, len);
    assert_ne!(buffers.key.route(), Route::Emulated);
    for acting_side in [true, false] {
        side.quiescent_barrier();
        if side.is_initiator == acting_side {
            for (n, &block) in blocks.iter().enumerate() {
                buffers.post_transfer(side, [Put, Get][n % 2], block);
            }
            side.wait_all();
            // An emulated flush needs the target's progress.
            if side.has_features(Features::FLUSH) {
                side.flush(endpoint);
            }
            side.send_control(&[]);
        } else {
            side.recv_control_without_progress();
        }
    }
    buffers.verify(side);
    assert_eq!(side.poster(endpoint).emulated_bytes(endpoint), 0);
}

fn direct_pointer_maps_remote_memory(side: &mut Side) {
    let (len, (seed, peer_seed)) = (70_001, side.get_seeds(0));
    let mut buffers = RmaBuffers::new(side, MemoryKind::Allocated, len);
    let pointer =
        buffers.key.direct().expect("the key of allocated memory has a direct pointer").as_ptr();
    let (mut actual, bytes) = (vec![0; len], pattern(seed, len));
    for (to, from) in [(actual.as_mut_ptr(), pointer.cast_const()), (pointer, bytes.as_ptr())] {
        // SAFETY: `buffers.key` keeps the mapping alive, and both ranges have `len` bytes.
        unsafe {
            match side.memory_type {
                MemoryType::Host => std::ptr::copy(from, to, len),
                MemoryType::Gpu => side
                    .registry
                    .accelerator()
                    .unwrap()
                    .copy(to as usize, from as usize, len)
                    .unwrap(),
            }
        }
    }
    assert_bytes(&actual, &buffers.peer_target_data, "the memory behind the direct pointer");
    buffers.expect_target_bytes(0, &pattern(peer_seed, len));
    buffers.verify(side);
}
