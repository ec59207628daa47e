//! Tests of put-with-signal, of the shared receive queue (SRQ), and of large transfers.

use std::sync::atomic::Ordering;

use uct_test_support::assert_error;

use crate::devices::RXE0;
use crate::pair::{Pair, open_node};

fn open_with_signal_modes(initiator_mode: &str, target_mode: &str) -> Pair {
    let modes = [initiator_mode, target_mode];
    modes.map(|mode| open_node(RXE0, &[("ib_signal_mode", mode)]).unwrap()).into()
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn many_counters_share_a_qp_and_count_past_32_bits() {
    const COUNTER_COUNT: usize = 300;
    const INITIAL_VALUE: u64 = u32::MAX as u64;
    for mode in ["atomic", "immediate"] {
        let mut pair = open_with_signal_modes(mode, mode);
        let [endpoint, _] = pair.connect().unwrap();
        let (region, key) = pair.allocate_target(endpoint, 8 * COUNTER_COUNT);
        let offsets = (0..8 * COUNTER_COUNT).step_by(8);
        for offset in offsets.clone() {
            region.atomic_u64(offset).unwrap().store(INITIAL_VALUE, Ordering::Relaxed);
            for _ in 0..2 {
                pair.post_untracked(|poster| poster.signal(key.at(offset as u64)));
            }
        }
        pair.progress_until(|_, _| {
            offsets.clone().all(|offset| region.signal(offset) == Ok(INITIAL_VALUE + 2))
        });
    }
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn endpoints_negotiate_the_signal_mode() {
    for (initiator_mode, target_mode, uses_immediate) in
        [("auto", "auto", false), ("auto", "immediate", true), ("immediate", "auto", true)]
    {
        let mut pair = open_with_signal_modes(initiator_mode, target_mode);
        let [endpoint, _] = pair.connect().unwrap();
        let (region, key) = pair.allocate_target(endpoint, 8);
        pair.initiator.interface().signal(key.at(0)).unwrap();
        pair.initiator.flush(endpoint);
        // The target has made no progress, so only an atomic has incremented the counter.
        assert_eq!(region.signal(0), Ok(u64::from(!uses_immediate)));
        pair.progress_until(|_, _| region.signal(0) == Ok(1));
    }
    assert_error(open_with_signal_modes("atomic", "immediate").connect(), &["UCT_IB_SIGNAL_MODE"]);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn more_senders_than_srq_buffers_lose_no_message() {
    let mut pair = Pair::open(RXE0, &[("ib_rx_queue_len", "8")]);
    let connections: Vec<_> = (0..12).map(|_| pair.connect().unwrap()).collect();
    for round in 0..10 {
        for &[endpoint, _] in &connections {
            pair.post_untracked(|poster| poster.send(endpoint, 0, &[round]));
        }
    }
    pair.progress_until(|_, target| target.log.messages.len() == 120);
    for [_, target_endpoint] in connections {
        let messages = pair.target.log.messages.iter();
        let received = messages.filter(|message| message.endpoint == target_endpoint);
        assert!(received.map(|message| message.bytes[0]).eq(0..10));
    }
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn close_with_messages_in_flight_leaks_no_srq_buffer() {
    let mut pair = Pair::open(RXE0, &[("ib_rx_queue_len", "8"), ("ib_timeout", "20ms")]);
    for _ in 0..12 {
        let [endpoint, target_endpoint] = pair.connect().unwrap();
        pair.target.interface().abort(target_endpoint);
        pair.post_untracked(|poster| poster.send(endpoint, 0, &[0; 8192]));
        pair.progress_until(|initiator, _| initiator.log.is_closed(endpoint));
    }
    pair.target.log.messages.clear();
    pair.check_new_connection(100);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn transfer_above_max_transfer_is_fragmented() {
    let mut pair = Pair::open(RXE0, &[]);
    pair.check_new_connection(pair.initiator.capabilities.max_transfer + 4097);
}

/// An inline put would copy its source at post time, before the get has written it.
#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn small_put_after_fence_sends_the_result_of_an_earlier_get() {
    let mut pair = Pair::open(RXE0, &[]);
    let [endpoint, _] = pair.connect().unwrap();
    let local = pair.initiator.allocate(8).unwrap();
    let (remote, key) = pair.allocate_target(endpoint, 16);
    remote.write(0, &7u64.to_ne_bytes()).unwrap();
    let [get, put, flush] = [(); 3].map(|()| pair.initiator.log.expect_completion(endpoint));
    let interface = pair.initiator.interface();
    interface.cork();
    interface.get_into(local.slice(..), key.at(0), get).unwrap();
    interface.fence(endpoint).unwrap();
    interface.put_from(local.slice(..), key.at(8), put).unwrap();
    interface.flush(endpoint, None, flush).unwrap();
    assert_eq!((pair.wait_result(flush), remote.signal(8)), (Ok(0), Ok(7)));
}
