//! Tests of active messages: their contents, their order, and back-pressure.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use uct_core::{Access, Event, MAX_GATHER, MAX_HANDLER_ID, MAX_HEADER, OpError, Poster};
use uct_test_support::{Random, assert_bytes, pattern};

use crate::buffers::{MEMORY_KINDS, MemoryKind};
use crate::layout::list_sizes;
use crate::side::Side;

cases! {
    [Messages] => [
        send_every_size,
        send_parts_every_size,
        send_packed_every_size,
        send_gather_every_size,
        every_handler_id,
        exceeding_a_limit_is_rejected,
        bidirectional_stream_keeps_order,
        full_queue_blocks_and_recovers,
        stalled_endpoints_do_not_block_others,
        handler_can_reply,
        uncork_sends_corked_posts,
        panic_in_pack_callback_sends_nothing,
        panic_in_handler_loses_no_other_message,
    ],
}

/// Sends a message of every size from an unaligned source, and checks the messages of the other side.
fn exchange_every_size(side: &mut Side, send: impl Fn(&mut Poster, &[u8]) -> Result<(), OpError>) {
    let (endpoint, (seed, peer_seed)) = (side.endpoint, side.get_seeds(0));
    let sizes = list_sizes(&side.capabilities, side.capabilities.max_message);
    for (n, &len) in sizes.iter().enumerate() {
        let mut bytes = pattern(seed + n as u64, len + n % 8);
        side.post_untracked(endpoint, |poster| send(poster, &bytes[n % 8..]));
        bytes.fill(0);
    }
    for (n, &len) in sizes.iter().enumerate() {
        side.expect_message(endpoint, 7, &pattern(peer_seed + n as u64, len + n % 8)[n % 8..]);
    }
}

fn send_every_size(side: &mut Side) {
    let endpoint = side.endpoint;
    exchange_every_size(side, |poster, bytes| poster.send(endpoint, 7, bytes));
}

fn send_parts_every_size(side: &mut Side) {
    let endpoint = side.endpoint;
    for header_len in [0, 1, 8, 63, usize::MAX] {
        exchange_every_size(side, |poster, bytes| {
            let (header, payload) = bytes.split_at(header_len.min(bytes.len()));
            poster.send_parts(endpoint, 7, header, payload)
        });
    }
}

fn send_packed_every_size(side: &mut Side) {
    let (endpoint, max) = (side.endpoint, side.capabilities.max_message);
    for extra_capacity in [0, 1, 100, max] {
        exchange_every_size(side, |poster, bytes| {
            let (capacity, mut call_count) = (max.min(bytes.len() + extra_capacity), 0);
            let sent = poster.send_packed(endpoint, 7, capacity, |destination| {
                assert_eq!(destination.len(), capacity);
                destination.fill(0xee);
                destination[..bytes.len()].copy_from_slice(bytes);
                call_count += 1;
                bytes.len()
            });
            assert_eq!(
                call_count,
                usize::from(sent.is_ok()),
                "the pack callback runs once, and only if the send is accepted"
            );
            sent
        });
    }
}

fn send_gather_every_size(side: &mut Side) {
    let (endpoint, max, (seed, peer_seed)) =
        (side.endpoint, side.capabilities.max_message, side.get_seeds(0));
    for memory_kind in MEMORY_KINDS {
        let region =
            side.create_region(memory_kind, Access::LOCAL_WRITE, &pattern(seed, max + 100));
        let (peer_data, mut random, mut expected) =
            (pattern(peer_seed, max + 100), Random(3), Vec::new());
        for (n, len) in list_sizes(&side.capabilities, max).into_iter().enumerate() {
            let header = pattern(n as u64, [0, 1, 8, MAX_HEADER - 1, MAX_HEADER][n % 5].min(len));
            let (mut remaining, mut ranges) = (len - header.len(), Vec::new());
            while remaining > 0 {
                let segment_len = if ranges.len() == n % MAX_GATHER {
                    remaining
                } else {
                    random.next_below(remaining + 1)
                };
                let start = random.next_below(100);
                ranges.push(start..start + segment_len);
                remaining -= segment_len;
            }
            let segments: Vec<_> = ranges.iter().map(|range| region.slice(range.clone())).collect();
            side.post(endpoint, |poster, token| {
                poster.send_gather(endpoint, 7, &header, &segments, token)
            });
            let segments = ranges.into_iter().map(|range| &peer_data[range]);
            expected.push([&header[..]].into_iter().chain(segments).collect::<Vec<_>>().concat());
        }
        side.wait_all();
        region.write(0, &vec![0; max + 100]).unwrap();
        expected.iter().for_each(|bytes| side.expect_message(endpoint, 7, bytes));
    }
}

fn every_handler_id(side: &mut Side) {
    let endpoint = side.endpoint;
    (0..=MAX_HANDLER_ID).for_each(|id| side.send(endpoint, id, &[id]));
    (0..=MAX_HANDLER_ID).for_each(|id| side.expect_message(endpoint, id, &[id]));
}

fn exceeding_a_limit_is_rejected(side: &mut Side) {
    let (endpoint, max) = (side.endpoint, side.capabilities.max_message);
    let oversized = vec![0; max + 1];
    let region = side.create_region(MemoryKind::Allocated, Access::LOCAL_WRITE, &oversized);
    let poster = side.poster(endpoint);
    assert_eq!(poster.send(endpoint, MAX_HANDLER_ID + 1, &[]), Err(OpError::Invalid));
    let too_large = [
        poster.send(endpoint, 0, &oversized),
        poster.send_parts(endpoint, 0, &[0], &oversized[1..]),
        poster.send_packed(endpoint, 0, max + 1, |_| unreachable!()),
        poster.send_packed(endpoint, 0, 8, |_| 9),
        poster.send_gather(endpoint, 0, &[], &[region.slice(..)], 0),
        poster.send_gather(endpoint, 0, &[0], &[region.slice(1..)], 0),
        poster.send_gather(endpoint, 0, &[0; MAX_HEADER + 1], &[], 0),
        poster.send_gather(endpoint, 0, &[], &[region.slice(..1); MAX_GATHER + 1], 0),
    ];
    assert_eq!(too_large, [Err(OpError::TooLarge); 8]);
    let out_of_bounds = poster.send_gather(endpoint, 0, &[], &[region.slice(max..max + 2)], 0);
    assert_eq!(out_of_bounds, Err(OpError::OutOfBounds));
    side.send(endpoint, 1, b"valid");
    side.expect_message(endpoint, 1, b"valid");
}

fn bidirectional_stream_keeps_order(side: &mut Side) {
    let (endpoint, max, (seed, peer_seed)) =
        (side.endpoint, side.capabilities.max_message, side.get_seeds(0));
    let mut random = Random(4);
    let mut len = |n| 1 + random.next_below(if n % 16 == 0 { max } else { 200 });
    let lens: Vec<_> = (0..side.scale_count(10_000)).map(&mut len).collect();
    for (n, &len) in lens.iter().enumerate() {
        side.send(endpoint, n as u8 % 200, &pattern(seed + n as u64, len));
    }
    for (n, &len) in lens.iter().enumerate() {
        side.expect_message(endpoint, n as u8 % 200, &pattern(peer_seed + n as u64, len));
    }
}

fn full_queue_blocks_and_recovers(side: &mut Side) {
    let endpoint = side.endpoint;
    for len in [200, side.capabilities.max_message] {
        side.quiescent_barrier();
        if side.is_initiator {
            let mut count = 0_u64;
            while let Ok(()) = side.poster(endpoint).send(endpoint, 1, &pattern(count, len)) {
                count += 1;
                assert!(
                    count * (len as u64) < 1 << 28,
                    "the send queue accepted 256 MiB without blocking"
                );
            }
            side.send_control(&count.to_ne_bytes());
            side.send(endpoint, 2, b"after unblocking");
            side.flush(endpoint);
        } else {
            let count =
                u64::from_ne_bytes(side.recv_control_without_progress().try_into().unwrap());
            std::thread::sleep(Duration::from_millis(20));
            (0..count).for_each(|n| side.expect_message(endpoint, 1, &pattern(n, len)));
            side.expect_message(endpoint, 2, b"after unblocking");
        }
    }
}

fn stalled_endpoints_do_not_block_others(side: &mut Side) {
    let bytes = pattern(1, side.capabilities.max_message);
    let stalled: Vec<_> = (0..8).map(|_| side.add_endpoint()).collect();
    side.allow_close();
    side.quiescent_barrier();
    if side.is_initiator {
        let (active, passive) = side.connect_interfaces(0, 0);
        for &endpoint in &stalled {
            while side.poster(endpoint).send(endpoint, 1, &bytes).is_ok() {}
        }
        for _ in 0..side.scale_count(100) {
            side.send(active, 2, &bytes);
            side.expect_message(passive, 2, &bytes);
        }
        side.send_control(&[]);
    } else {
        side.recv_control_without_progress();
        side.handler = Some(Box::new(|_, event, _| matches!(event, Event::Message { id: 1, .. })));
    }
}

fn handler_can_reply(side: &mut Side) {
    let endpoint = side.endpoint;
    if !side.is_initiator {
        side.handler = Some(Box::new(|poster, event, _| {
            let Event::Message { endpoint, id, bytes } = *event else { return false };
            let before = bytes.to_vec();
            poster.send(endpoint, id + 1, bytes).unwrap();
            assert_bytes(bytes, &before, "the message after a post from its handler");
            true
        }));
    }
    side.barrier();
    if side.is_initiator {
        for len in list_sizes(&side.capabilities, side.capabilities.max_message) {
            side.send(endpoint, 1, &pattern(len as u64, len));
            side.expect_message(endpoint, 2, &pattern(len as u64, len));
        }
    }
}

fn uncork_sends_corked_posts(side: &mut Side) {
    let endpoint = side.endpoint;
    if side.is_initiator {
        side.poster(endpoint).cork();
        (0..8).for_each(|n| side.send(endpoint, n, &[n; 24]));
        side.poster(endpoint).uncork();
        side.post_untracked(endpoint, |poster| {
            poster.is_sent(endpoint).then_some(()).ok_or(OpError::WouldBlock)
        });
        side.recv_control_without_progress();
    } else {
        (0..8).for_each(|n| side.expect_message(endpoint, n, &[n; 24]));
        side.send_control(&[]);
    }
}

/// Panics without invoking the panic hook, so that nothing is printed.
fn panic_silently() -> ! {
    std::panic::resume_unwind(Box::new(()))
}

fn panic_in_pack_callback_sends_nothing(side: &mut Side) {
    let endpoint = side.endpoint;
    for capacity in [8, side.capabilities.max_message] {
        for _ in 0..side.scale_count(1000) {
            let pack = || {
                side.post_untracked(endpoint, |poster| {
                    poster.send_packed(endpoint, 1, capacity, |_| panic_silently())
                })
            };
            assert!(catch_unwind(AssertUnwindSafe(pack)).is_err());
        }
        side.send(endpoint, 2, &pattern(1, capacity));
        side.expect_message(endpoint, 2, &pattern(1, capacity));
    }
}

fn panic_in_handler_loses_no_other_message(side: &mut Side) {
    let endpoint = side.endpoint;
    side.quiescent_barrier();
    (0..6).for_each(|n| side.send(endpoint, n, &pattern(n.into(), 100)));
    side.handler = Some(Box::new(|_, event, _| match event {
        Event::Message { id: 1 | 2 | 4, .. } => panic_silently(),
        _ => false,
    }));
    let mut panic_count = 0;
    while catch_unwind(AssertUnwindSafe(|| {
        side.wait_until("three messages", |node| node.log.messages.len() == 3)
    }))
    .is_err()
    {
        panic_count += 1;
        assert!(panic_count <= 3);
    }
    [0, 3, 5].into_iter().for_each(|n| side.expect_message(endpoint, n, &pattern(n.into(), 100)));
}
