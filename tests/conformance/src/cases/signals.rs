//! Tests of put-with-signal, which increments a remote counter after a put. When the counter reads *n*, the data of the
//! first *n* puts is visible.

use std::time::{Duration, Instant};

use uct_core::Direction::Put;
use uct_core::{Features, MAX_COPY, OpError, Region, Route};
use uct_test_support::assert_bytes;

use crate::buffers::{FULL_ACCESS, MEMORY_KINDS, MemoryKind, RmaBuffers};
use crate::layout::{Block, scatter_blocks};
use crate::side::Side;

cases! {
    [Memory, Signals] => [
        put_signal_from_orders_signal_after_data,
        signal_is_ordered_after_earlier_puts,
        many_counters_share_an_endpoint,
        invalid_counter_is_rejected,
    ],
    [Memory, Signals, LocalHost] => [put_signal_orders_signal_after_data],
    [Memory, Signals, Feature(Features::SIGNAL)] => [
        native_signal_needs_target_progress_only_if_declared,
    ],
}

/// Calls `post` for blocks of up to `max_len` bytes, and checks each of the peer's blocks as soon as its signal arrives.
fn check_signal_order(
    side: &mut Side,
    max_len: usize,
    post: impl Fn(&mut Side, &RmaBuffers, Block, uct_core::Remote<'_>),
) {
    let lens =
        (0..side.scale_count(400)).map(|n| if n % 8 == 0 { max_len - n } else { n * 131 % 3000 });
    let (blocks, len) = scatter_blocks(lens);
    // The data and the counter may use different routes.
    for (data_memory_kind, counter_memory_kind) in
        MEMORY_KINDS.into_iter().flat_map(|first| MEMORY_KINDS.map(|second| (first, second)))
    {
        let mut buffers = RmaBuffers::new(side, data_memory_kind, len);
        let counter = side.create_region(counter_memory_kind, FULL_ACCESS, &[0; 16]);
        let key = side.exchange_keys(&counter);
        let mut checked_count = 0;
        let mut check_arrived_blocks = |buffers: &RmaBuffers| {
            let count = counter.signal(8).unwrap() as usize;
            // The newest block is checked first, because it is the most likely to be incomplete.
            for block in blocks[checked_count..count].iter().rev() {
                let mut actual = vec![0; block.len];
                buffers.target.read(block.remote, &mut actual).unwrap();
                assert_bytes(
                    &actual,
                    &buffers.peer_local_data[block.local_range()],
                    "a block whose signal has arrived",
                );
            }
            checked_count = count;
            count == blocks.len()
        };
        for &block in &blocks {
            post(side, &buffers, block, key.at(8));
            buffers.expect_transfer(Put, block);
            side.progress();
            check_arrived_blocks(&buffers);
        }
        side.poll_until("the last signal", |_| check_arrived_blocks(&buffers));
        buffers.verify(side);
        assert_eq!(
            (counter.signal(0).unwrap(), counter.signal(8).unwrap()),
            (0, blocks.len() as u64)
        );
    }
}

fn put_signal_from_orders_signal_after_data(side: &mut Side) {
    check_signal_order(side, 100_000, |side, buffers, block, counter| {
        side.post(buffers.key.endpoint(), |poster, token| {
            poster.put_signal_from(
                buffers.local_slice(block),
                buffers.remote_address(block),
                counter,
                token,
            )
        });
    });
}

fn put_signal_orders_signal_after_data(side: &mut Side) {
    check_signal_order(side, MAX_COPY, |side, buffers, block, counter| {
        let bytes = &buffers.local_data[block.local_range()];
        side.post_untracked(buffers.key.endpoint(), |poster| {
            poster.put_signal(bytes, buffers.remote_address(block), counter)
        });
    });
}

fn signal_is_ordered_after_earlier_puts(side: &mut Side) {
    check_signal_order(side, 100_000, |side, buffers, block, counter| {
        let (endpoint, half) = (buffers.key.endpoint(), block.len / 2);
        let second_half =
            Block { local: block.local + half, remote: block.remote + half, len: block.len - half };
        for part in [Block { len: half, ..block }, second_half] {
            side.post(endpoint, |poster, token| {
                poster.put_from(buffers.local_slice(part), buffers.remote_address(part), token)
            });
        }
        side.post_untracked(endpoint, |poster| poster.signal(counter));
    });
}

fn read_counters(region: &Region) -> Vec<u64> {
    (0..region.len()).step_by(8).map(|offset| region.signal(offset).unwrap()).collect()
}

fn many_counters_share_an_endpoint(side: &mut Side) {
    let endpoint = side.endpoint;
    let expected: Vec<u64> = (0..side.scale_count(600) as u64).map(|n| n % 7).collect();
    for memory_kind in MEMORY_KINDS {
        let counters = side.create_region(memory_kind, FULL_ACCESS, &vec![0; 8 * expected.len()]);
        let key = side.exchange_keys(&counters);
        for round in 0..7 {
            for (n, _) in (0..).zip(&expected).filter(|(_, count)| round < **count) {
                side.post_untracked(endpoint, |poster| poster.signal(key.at(8 * n)));
            }
        }
        side.flush(endpoint);
        side.poll_until("every counter", |_| read_counters(&counters) == expected);
        side.barrier();
    }
}

fn invalid_counter_is_rejected(side: &mut Side) {
    let endpoint = side.endpoint;
    let buffers = RmaBuffers::new(side, MemoryKind::Allocated, 64);
    for (offset, error) in [(4, OpError::Misaligned), (64, OpError::OutOfBounds)] {
        let (poster, counter) = (side.poster(endpoint), buffers.key.at(offset));
        assert_eq!(poster.signal(counter), Err(error));
        assert_eq!(poster.put_signal(&[1; 8], buffers.key.at(16), counter), Err(error));
        let rejected =
            poster.put_signal_from(buffers.local.slice(..8), buffers.key.at(16), counter, 0);
        assert_eq!(rejected.unwrap_err().error, error);
    }
    let out_of_bounds =
        side.poster(endpoint).put_signal(&[1; 8], buffers.key.at(60), buffers.key.at(0));
    assert_eq!(out_of_bounds, Err(OpError::OutOfBounds));
    buffers.verify(side);
}

fn native_signal_needs_target_progress_only_if_declared(side: &mut Side) {
    let endpoint = side.endpoint;
    let counter = side.create_region(MemoryKind::Allocated, FULL_ACCESS, &[0; 8]);
    let key = side.exchange_keys(&counter);
    assert_ne!(key.route(), Route::Emulated);
    side.quiescent_barrier();
    if side.is_initiator {
        (0..3).for_each(|_| side.post_untracked(endpoint, |poster| poster.signal(key.at(0))));
    } else if side.has_features(Features::SIGNALS_NEED_PROGRESS) {
        side.poll_until("the signals", |_| read_counters(&counter) == [3]);
    } else {
        let start = Instant::now();
        while read_counters(&counter) != [3] {
            assert!(
                start.elapsed() < side.timeout,
                "the signals did not arrive without the target's progress"
            );
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    side.barrier();
}
