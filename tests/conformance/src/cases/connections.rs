//! Tests of an interface's reported capabilities, and of connection establishment.

use uct_core::{Access, Features, OpError};
use uct_test_support::{assert_bytes, pattern, read_region};

use crate::buffers::{FULL_ACCESS, MemoryKind};
use crate::side::Side;

cases! {
    [] => [capabilities_are_consistent, endpoint_indices_are_reused],
    [Messages] => [
        endpoints_to_one_peer_are_independent,
        post_blocks_until_connected,
        messages_within_one_process,
    ],
    [Memory] => [rma_within_one_process],
}

fn capabilities_are_consistent(side: &mut Side) {
    let capabilities = side.capabilities;
    assert_eq!(
        capabilities,
        side.domain.resource().capabilities,
        "the interface and its resource differ"
    );
    assert!(if capabilities.has(Features::MESSAGES) {
        capabilities.max_message >= 512
    } else {
        capabilities.max_message == 0
    });
    assert!(
        capabilities.has(Features::MESSAGES)
            || capabilities.has(Features::TRANSFER | Features::FLUSH),
        "the transport has neither messages nor RMA"
    );
    assert!(
        capabilities.has(Features::MESSAGES)
            || !capabilities.features.intersects(Features::GATHER | Features::BULK)
    );
    assert!(!capabilities.has(Features::TRANSFER) || capabilities.max_transfer > 0);
    assert!(
        !capabilities.memory.is_empty()
            && capabilities.latency_ns > 0
            && capabilities.bytes_per_s > 0
    );
    assert_eq!(side.worker[0].address(), side.worker[0].address());
}

fn endpoint_indices_are_reused(side: &mut Side) {
    side.allow_close();
    for round in 0..side.scale_count(100) {
        let endpoint = side.add_endpoint();
        assert!(endpoint.index() < 16, "{endpoint:?} does not reuse a free index");
        side.flush(endpoint);
        side.barrier();
        if side.is_initiator == (round % 2 == 0) || !side.is_bidirectional() {
            side.poster(endpoint).abort(endpoint);
        }
        side.wait_closed(endpoint);
    }
    assert!(!side.log.is_closed(side.endpoint));
}

fn endpoints_to_one_peer_are_independent(side: &mut Side) {
    let endpoints: Vec<_> = (0..side.scale_count(140)).map(|_| side.add_endpoint()).collect();
    for round in 0..5 {
        for (index, &endpoint) in endpoints.iter().enumerate() {
            side.send(endpoint, round, &pattern(index as u64, 8 + index * 3));
        }
    }
    let mut next_ids = vec![0; endpoints.len()];
    for _ in 0..5 * endpoints.len() {
        let message = side.recv_message();
        let index = endpoints.iter().position(|endpoint| *endpoint == message.endpoint).unwrap();
        assert_eq!(message.id, next_ids[index]);
        assert_bytes(&message.bytes, &pattern(index as u64, 8 + index * 3), "a message");
        next_ids[index] += 1;
    }
}

fn post_blocks_until_connected(side: &mut Side) {
    let other = side.add_interface();
    let address = side.worker[other].address();
    let (active, offer) = side.start_connect(0, &address).unwrap();
    assert_eq!(side.poster(active).send(active, 1, b"before connect"), Err(OpError::WouldBlock));
    let passive = offer.map(|offer| {
        let (passive, answer) = side.accept_offer(other, &offer).unwrap();
        side.poster(active).finish(active, &answer).unwrap();
        passive
    });
    side.send(active, 2, b"after connect");
    let passive = passive.unwrap_or_else(|| side.wait_accepted());
    side.expect_message(passive, 2, b"after connect");
}

fn messages_within_one_process(side: &mut Side) {
    for to in [0, side.add_interface()] {
        let (active, passive) = side.connect_interfaces(0, to);
        for len in [0, 1, 100, side.capabilities.max_message] {
            for (from, to) in [(active, passive), (passive, active)] {
                side.send(from, 3, &pattern(len as u64, len));
                side.expect_message(to, 3, &pattern(len as u64, len));
            }
        }
    }
}

fn rma_within_one_process(side: &mut Side) {
    let len = 100_003;
    for from in [0, side.add_interface()] {
        let (active, _) = side.connect_interfaces(from, 0);
        for memory_kind in [MemoryKind::Allocated, MemoryKind::Registered] {
            let target = side.create_region(memory_kind, FULL_ACCESS, &pattern(1, len));
            let local = side.create_region(memory_kind, Access::LOCAL_WRITE, &pattern(2, 2 * len));
            let local = side.worker[from].domain().register_region(&local).unwrap();
            let key = side.unpack(active, &target.key());
            let token = side.post(active, |poster, token| {
                poster.get_into(local.slice(len..), key.at(0), token)
            });
            side.wait_success(token);
            assert_bytes(
                &read_region(&local)[len..],
                &pattern(1, len),
                "the destination of the get",
            );
            side.post(active, |poster, token| {
                poster.put_from(local.slice(..len), key.at(0), token)
            });
            side.flush(active);
            assert_bytes(&read_region(&target), &pattern(2, len), "the target of the put");
            side.wait_all();
        }
    }
}
