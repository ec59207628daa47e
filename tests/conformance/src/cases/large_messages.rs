//! Tests of large active messages, which have a header and a payload of any length. The receiver sees the header, and
//! then provides the buffer for the payload.

use uct_core::{Access, Event, MAX_HEADER, OpError};
use uct_test_support::{MIB, assert_bytes, pattern, read_region};

use crate::buffers::MemoryKind;
use crate::side::Side;

cases! {
    [Messages] => [
        every_size_is_ordered_with_short_messages,
        send_and_receive_use_regions,
        payload_without_receive_is_discarded,
    ],
}

fn every_size_is_ordered_with_short_messages(side: &mut Side) {
    let (endpoint, sizes, (seed, peer_seed)) =
        (side.endpoint, side.list_all_sizes(), side.get_seeds(0));
    let header = |n: usize| pattern(n as u64, [0, 1, MAX_HEADER][n % 3]);
    let mut tokens = Vec::new();
    for (n, &len) in sizes.iter().enumerate() {
        let payload = pattern(seed + n as u64, len);
        tokens.push(side.post_owned(endpoint, payload, |poster, payload, token| {
            poster.send_large(endpoint, 5, &header(n), payload, token)
        }));
        if n % 2 == 0 {
            side.send(endpoint, 6, &[n as u8]);
        }
    }
    for (n, &len) in sizes.iter().enumerate() {
        let message = side.recv_message();
        assert_eq!((message.id, message.bytes), (5, header(n)));
        let payload = side.wait_success(message.payload_token.unwrap()).buffer.unwrap();
        assert_bytes(&payload, &pattern(peer_seed + n as u64, len), "a payload");
        if n % 2 == 0 {
            side.expect_message(endpoint, 6, &[n as u8]);
        }
        let source = side.wait_success(tokens[n]).buffer.unwrap();
        assert_bytes(&source, &pattern(seed + n as u64, len), "the returned send buffer");
    }
}

fn send_and_receive_use_regions(side: &mut Side) {
    let (endpoint, len, (seed, peer_seed)) = (side.endpoint, MIB + 3, side.get_seeds(0));
    let source =
        side.create_region(MemoryKind::Registered, Access::LOCAL_WRITE, &pattern(seed, len + 5));
    let target =
        side.create_region(MemoryKind::Allocated, Access::LOCAL_WRITE, &pattern(9, len + 20));
    let destination = target.clone();
    side.handler = Some(Box::new(move |poster, event, log| {
        let Event::Incoming { endpoint, .. } = *event else { return false };
        let token = log.next_token();
        let too_short = poster.receive(endpoint, destination.slice(..len - 1), token);
        assert_eq!(too_short.unwrap_err().error, OpError::TooLarge);
        poster.receive(endpoint, destination.slice(7..), token).unwrap();
        let duplicate = poster.receive(endpoint, destination.slice(..), token);
        assert_eq!(duplicate.unwrap_err().error, OpError::Invalid);
        log.pending.insert(token, endpoint);
        true
    }));
    side.barrier();
    side.post(endpoint, |poster, token| {
        poster.send_large(endpoint, 5, &[], source.slice(5..), token)
    });
    drop(source);
    side.wait_until("a send and a receive", |node| node.log.completions.len() == 2);
    side.wait_all();
    let mut expected = pattern(9, len + 20);
    expected[7..][..len].copy_from_slice(&pattern(peer_seed, len + 5)[5..]);
    assert_bytes(&read_region(&target), &expected, "the receiving region");
}

fn payload_without_receive_is_discarded(side: &mut Side) {
    let endpoint = side.endpoint;
    side.handler = Some(Box::new(|_, event, _| matches!(event, Event::Incoming { .. })));
    side.barrier();
    for len in [0, 1, 70_000, MIB] {
        side.post_owned(endpoint, vec![1; len], |poster, payload, token| {
            poster.send_large(endpoint, 5, &[], payload, token)
        });
        side.send(endpoint, 6, b"next");
        side.expect_message(endpoint, 6, b"next");
        side.quiescent_barrier();
        let late_receive = side.poster(endpoint).receive(endpoint, vec![0; len], 0);
        assert_eq!(late_receive.unwrap_err().error, OpError::Invalid);
    }
    side.wait_all();
}
