//! Tests of the ordering that a fence guarantees, and of the remote completion that a flush guarantees.

use std::time::Duration;

use rustix::process::Signal;
use uct_core::Direction::{Get, Put};
use uct_core::{Atomic, AtomicKind, Features, OpError, Width};
use uct_test_support::{MIB, assert_bytes, pattern, read_region};

use crate::buffers::{MEMORY_KINDS, RmaBuffers};
use crate::layout::Block;
use crate::side::Side;

cases! {
    [] => [flush_of_idle_endpoint_completes],
    [Memory] => [fence_orders_puts, fence_orders_put_after_get],
    [Memory, Messages] => [fence_orders_message_after_put],
    [Memory, Atomics] => [fence_orders_atomics_and_puts],
    [Memory, Feature(Features::ORDERED)] => [ordered_transport_orders_puts_without_fence],
    [Memory, Processes] => [flush_completes_only_after_remote_write],
    [Messages, Kill] => [flushed_messages_survive_sender_exit],
}

const LEN: usize = 300_000;

fn post_fence(side: &mut Side) {
    let endpoint = side.endpoint;
    side.post_untracked(endpoint, |poster| poster.fence(endpoint));
}

fn flush_of_idle_endpoint_completes(side: &mut Side) {
    let endpoint = side.endpoint;
    for timeout in [None, Some(side.timeout), Some(Duration::MAX)] {
        post_fence(side);
        side.post(endpoint, |poster, token| poster.flush(endpoint, timeout, token));
    }
    side.wait_all();
}

/// Posts a large put, calls `between`, and posts small puts into the same range. The small puts must be applied last.
fn check_overlapping_puts(side: &mut Side, between: fn(&mut Side)) {
    for memory_kind in MEMORY_KINDS {
        let mut buffers = RmaBuffers::new(side, memory_kind, LEN + 100);
        for round in 0..side.scale_count(20) {
            buffers.post_transfer(side, Put, Block { local: round, remote: 0, len: LEN });
            between(side);
            for remote in [LEN - 8, 0, LEN / 2] {
                buffers.post_transfer(side, Put, Block { local: 50 + round, remote, len: 8 });
            }
            buffers.verify(side);
        }
    }
}

fn fence_orders_puts(side: &mut Side) {
    check_overlapping_puts(side, post_fence);
}

fn ordered_transport_orders_puts_without_fence(side: &mut Side) {
    check_overlapping_puts(side, |_| {});
}

fn fence_orders_put_after_get(side: &mut Side) {
    for memory_kind in MEMORY_KINDS {
        let mut buffers = RmaBuffers::new(side, memory_kind, 2 * MIB + 8);
        buffers.post_transfer(side, Get, Block { local: 0, remote: 0, len: 2 * MIB });
        post_fence(side);
        buffers.post_transfer(side, Put, Block { local: 2 * MIB, remote: 2 * MIB - 8, len: 8 });
        buffers.verify(side);
    }
}

fn fence_orders_message_after_put(side: &mut Side) {
    let endpoint = side.endpoint;
    for memory_kind in MEMORY_KINDS {
        let mut buffers = RmaBuffers::new(side, memory_kind, LEN + 100);
        for round in 0..side.scale_count(20) {
            buffers.post_transfer(side, Put, Block { local: round, remote: 1, len: LEN });
            post_fence(side);
            side.send(endpoint, 1, &[]);
            side.expect_message(endpoint, 1, &[]);
            buffers.check_target();
            side.barrier();
        }
        buffers.verify(side);
    }
}

fn fence_orders_atomics_and_puts(side: &mut Side) {
    let endpoint = side.endpoint;
    for memory_kind in MEMORY_KINDS {
        let mut buffers = RmaBuffers::new(side, memory_kind, LEN + 100);
        for (round, kind) in
            [AtomicKind::Add, AtomicKind::Xor, AtomicKind::Swap].into_iter().enumerate()
        {
            buffers.post_transfer(side, Put, Block { local: round, remote: 0, len: LEN });
            post_fence(side);
            let (last_word, atomic) =
                (buffers.key.at(LEN as u64 - 8), Atomic::new(kind, Width::U64, 5));
            let token = side.post(endpoint, |poster, token| poster.fetch(last_word, atomic, token));
            post_fence(side);
            buffers.post_transfer(side, Put, Block { local: 60, remote: LEN - 8, len: 8 });
            let old = side.wait_success(token).result.unwrap();
            assert_eq!(old.to_ne_bytes(), buffers.local_data[round + LEN - 8..][..8]);
            buffers.verify(side);
        }
    }
}

/// Either the flush times out, or the data is visible before the target has made any progress.
fn flush_completes_only_after_remote_write(side: &mut Side) {
    let (endpoint, block) = (side.endpoint, Block { local: 0, remote: 0, len: 20_000 });
    for memory_kind in MEMORY_KINDS {
        let mut buffers = RmaBuffers::new(side, memory_kind, block.len);
        side.quiescent_barrier();
        if side.is_initiator {
            side.stop_peer();
            buffers.post_transfer(side, Put, block);
            let timeout = Some(Duration::from_millis(50));
            let token = side.post(endpoint, |poster, token| poster.flush(endpoint, timeout, token));
            let result = side.wait_completion(token).result;
            assert!(matches!(result, Ok(0) | Err(OpError::TimedOut)), "{result:?}");
            side.signal_peer(Signal::CONT);
            side.send_control(&[result.is_ok().into()]);
            side.flush(endpoint);
            side.wait_all();
            side.barrier();
        } else {
            if side.recv_control_without_progress() == [1] {
                assert_bytes(
                    &read_region(&buffers.target),
                    &buffers.peer_local_data,
                    "flushed data",
                );
            }
            side.barrier();
            assert_bytes(
                &read_region(&buffers.target),
                &buffers.peer_local_data,
                "data after a timeout",
            );
        }
    }
}

fn flushed_messages_survive_sender_exit(side: &mut Side) {
    let (endpoint, max) = (side.endpoint, side.capabilities.max_message);
    let lens = [0, 8, 300, max, 1, max];
    side.allow_peer_exit();
    if side.is_initiator {
        std::thread::sleep(Duration::from_millis(50));
        lens.iter().for_each(|&len| side.expect_message(endpoint, 1, &pattern(len as u64, len)));
        side.wait_closed(endpoint);
    } else {
        lens.iter().for_each(|&len| side.send(endpoint, 1, &pattern(len as u64, len)));
        side.flush(endpoint);
        super::teardown::kill_self();
    }
}
