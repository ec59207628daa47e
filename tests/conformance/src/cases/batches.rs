//! Tests of batches, which post many puts or gets with one completion.

use uct_core::Direction::{Get, Put};
use uct_core::{Access, Batch, BlockTable, Direction, OpError, Strides};
use uct_test_support::{Random, assert_bytes, pattern, read_region};

use crate::buffers::{FULL_ACCESS, MEMORY_KINDS, MemoryKind, RmaBuffers};
use crate::layout::{Block, list_sizes, scatter_blocks};
use crate::side::Side;

cases! {
    [Memory] => [
        block_lists,
        contiguous_blocks,
        strided_blocks,
        block_tables_over_many_regions,
        rejected_block_leaves_batch_unchanged,
    ],
    [Memory, Messages] => [trailing_message_is_ordered_after_data],
    [Memory, Signals] => [trailing_signal_is_ordered_after_data],
}

/// Calls `body` with new buffers of `len` bytes and an empty batch for each kind of memory and direction, then verifies
/// the buffers.
fn for_each_memory_kind_and_direction(
    side: &mut Side,
    len: usize,
    mut body: impl FnMut(&mut Side, &mut RmaBuffers, &mut Batch, Direction),
) {
    let endpoint = side.endpoint;
    for memory_kind in MEMORY_KINDS {
        for direction in [Put, Get] {
            let mut buffers = RmaBuffers::new(side, memory_kind, len);
            let mut batch = side.poster(endpoint).batch(endpoint, direction);
            body(side, &mut buffers, &mut batch, direction);
            buffers.verify(side);
        }
    }
}

fn push_blocks(
    buffers: &mut RmaBuffers,
    batch: &mut Batch,
    direction: Direction,
    blocks: &[Block],
) {
    for &block in blocks {
        batch.push(buffers.local_slice(block), buffers.remote_address(block)).unwrap();
        buffers.expect_transfer(direction, block);
    }
}

fn post_batch(side: &mut Side, batch: &Batch) -> u64 {
    side.post(batch.endpoint(), |poster, token| poster.post(batch, token))
}

fn block_lists(side: &mut Side) {
    let small = (0..side.scale_count(5000)).map(|n| n * 13 % 300);
    let (blocks, len) =
        scatter_blocks(list_sizes(&side.capabilities, 140_000).into_iter().chain(small));
    for_each_memory_kind_and_direction(side, len, |side, buffers, batch, direction| {
        post_batch(side, batch);
        let (first_blocks, other_blocks) = blocks.split_at(2);
        for blocks in [first_blocks, other_blocks] {
            push_blocks(buffers, batch, direction, blocks);
            assert_eq!(batch.bytes(), blocks.iter().map(|block| block.len as u64).sum::<u64>());
            post_batch(side, batch);
            post_batch(side, batch);
            batch.clear();
        }
    });
}

fn contiguous_blocks(side: &mut Side) {
    // Most blocks are contiguous in both regions, so they can be merged. Some are contiguous in only one region.
    let block =
        |n: usize| Block { local: 3 + n * 100 + n / 50, remote: 5 + n * 100 + n / 70, len: 100 };
    let blocks: Vec<_> = (0..500).map(block).collect();
    for_each_memory_kind_and_direction(side, 51_000, |side, buffers, batch, direction| {
        push_blocks(buffers, batch, direction, &blocks);
        post_batch(side, batch);
    });
}

fn strided_blocks(side: &mut Side) {
    // Each shape is (count, block length, local stride, remote stride).
    let shapes = [
        (0, 8, 8, 8),
        (1, 9, 0, 0),
        (300, 1, 2, 3),
        (64, 16, 16, 48),
        (33, 1000, 1003, 1000),
        (3, 20_001, 20_480, 20_100),
    ];
    for_each_memory_kind_and_direction(
        side,
        shapes.len() * 70_000,
        |side, buffers, batch, direction| {
            for (n, (count, len, local, remote)) in shapes.into_iter().enumerate() {
                let block = |k: usize| Block {
                    local: n * 70_001 + k * local,
                    remote: n * 70_000 + k * remote,
                    len,
                };
                let strides =
                    Strides { count: count as u32, local: local as u64, remote: remote as u64 };
                batch
                    .push_strided(
                        buffers.local_slice(block(0)),
                        buffers.remote_address(block(0)),
                        strides,
                    )
                    .unwrap();
                (0..count).for_each(|k| buffers.expect_transfer(direction, block(k)));
            }
            post_batch(side, batch);
        },
    );
}

fn block_tables_over_many_regions(side: &mut Side) {
    // Tables whose regions all have the same route take a fast path, which posts 4,096 blocks at a time.
    let [allocated, registered] = MEMORY_KINDS;
    transfer_indexed_blocks::<64, 1001>(side, [allocated, registered], 200);
    transfer_indexed_blocks::<1100, 48>(side, [allocated; 2], 4200);
    transfer_indexed_blocks::<1100, 33>(side, [registered; 2], side.scale_count(4200));
}

/// Transfers `count` blocks between tables of four regions, each of which has `BLOCKS` blocks of `LEN` bytes.
fn transfer_indexed_blocks<const BLOCKS: usize, const LEN: usize>(
    side: &mut Side,
    memory_kinds: [MemoryKind; 2],
    count: usize,
) {
    const REGIONS: usize = 4;
    let (endpoint, (seed, peer_seed)) = (side.endpoint, side.get_seeds(0));
    let make_contents = |seed: u64| pattern(seed, REGIONS * BLOCKS * LEN);
    let regions = |side: &Side, access, seed| -> Vec<_> {
        let parts = make_contents(seed);
        let parts = parts.chunks(BLOCKS * LEN).enumerate();
        parts.map(|(n, bytes)| side.create_region(memory_kinds[n % 2], access, bytes)).collect()
    };
    let blocks =
        || (0..REGIONS * BLOCKS).map(|n| (n / BLOCKS, (n % BLOCKS * LEN) as u64, LEN as u64));
    for direction in [Put, Get] {
        let (local, targets) =
            (regions(side, Access::LOCAL_WRITE, seed), regions(side, FULL_ACCESS, seed + 1));
        let keys = targets.iter().map(|region| side.exchange_keys(region)).collect();
        let tables = (
            BlockTable::local(local.clone(), blocks()).unwrap(),
            BlockTable::remote(keys, blocks()).unwrap(),
        );
        // The first 40 blocks are contiguous in both tables, and cross a region boundary.
        let pick_indices = |seed| {
            let contiguous = BLOCKS as u32 - 20..BLOCKS as u32 + 20;
            let others = Random(seed).next_permutation(REGIONS * BLOCKS).into_iter();
            contiguous
                .clone()
                .chain(others.filter(|n| !contiguous.contains(n)))
                .take(count)
                .collect()
        };
        let [local_indices, remote_indices]: [Vec<_>; 2] = [5, 6].map(pick_indices);
        let mut batch = side.poster(endpoint).batch(endpoint, direction);
        batch.select(&tables.0, &local_indices, &tables.1, &remote_indices).unwrap();
        let out_of_bounds =
            batch.select(&tables.0, &[0, 1], &tables.1, &[0, (REGIONS * BLOCKS) as u32]);
        assert_eq!(out_of_bounds, Err(OpError::OutOfBounds));
        post_batch(side, &batch);
        drop((batch, tables));
        side.wait_all();
        side.flush(endpoint);
        side.barrier();
        let (written, mut expected, to, source, from) = match direction {
            Put => (
                &targets,
                make_contents(seed + 1),
                remote_indices,
                make_contents(peer_seed),
                local_indices,
            ),
            Get => (
                &local,
                make_contents(seed),
                local_indices,
                make_contents(peer_seed + 1),
                remote_indices,
            ),
        };
        for (to, from) in std::iter::zip(to, from) {
            expected[to as usize * LEN..][..LEN]
                .copy_from_slice(&source[from as usize * LEN..][..LEN]);
        }
        assert_bytes(
            &written.iter().map(read_region).collect::<Vec<_>>().concat(),
            &expected,
            "the regions",
        );
    }
}

fn rejected_block_leaves_batch_unchanged(side: &mut Side) {
    for_each_memory_kind_and_direction(side, 1000, |side, buffers, batch, direction| {
        push_blocks(buffers, batch, direction, &[Block { local: 1, remote: 2, len: 3 }]);
        let (local, key) = (&buffers.local, &buffers.key);
        let strides = |count, local, remote| Strides { count, local, remote };
        let results = [
            batch.push(local.slice(..10), key.at(991)),
            batch.push(local.slice(991..1001), key.at(0)),
            batch.push(local.slice(..10), key.at(u64::MAX - 4)),
            batch.push_strided(local.slice(..10), key.at(0), strides(11, 10, 100)),
            batch.push_strided(local.slice(..10), key.at(0), strides(11, 100, 10)),
            batch.push_strided(local.slice(..10), key.at(0), strides(3, 10, 1 << 63)),
        ];
        assert_eq!(results, [Err(OpError::OutOfBounds); 6]);
        assert_eq!(batch.bytes(), 3);
        post_batch(side, batch);
    });
}

/// Checks that a batch's trailing message or signal arrives after its puts have written and its gets have read.
///
/// `set_trailer` adds the trailer to a batch. `wait_trailer` waits for the peer's trailer with the given number.
fn check_trailer_order(
    side: &mut Side,
    set_trailer: impl Fn(&mut Batch),
    wait_trailer: impl Fn(&mut Side, u64),
) {
    let (blocks, len) = scatter_blocks((0..side.scale_count(300)).map(|n| 1 + n * 977 % 20_000));
    let mut count = 0;
    for_each_memory_kind_and_direction(side, len, |side, buffers, batch, direction| {
        push_blocks(buffers, batch, direction, &blocks);
        set_trailer(batch);
        post_batch(side, batch);
        count += 1;
        wait_trailer(side, count);
        buffers.check_target();
        buffers.target.write(0, &vec![0; len]).unwrap();
        buffers.expect_target_bytes(0, &vec![0; len]);
    });
}

fn trailing_message_is_ordered_after_data(side: &mut Side) {
    let endpoint = side.endpoint;
    check_trailer_order(
        side,
        |batch| batch.notify(4, b"done").unwrap(),
        |side, _| side.expect_message(endpoint, 4, b"done"),
    );
}

fn trailing_signal_is_ordered_after_data(side: &mut Side) {
    let counter = side.create_region(MemoryKind::Allocated, FULL_ACCESS, &[0; 8]);
    let key = side.exchange_keys(&counter);
    check_trailer_order(
        side,
        |batch| batch.signal(key.at(0)).unwrap(),
        |side, count| side.poll_until("the signal", |_| counter.signal(0).unwrap() == count),
    );
}
