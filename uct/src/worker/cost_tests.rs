//! Tests that count the steps of searches and waits. The `scaling` rows of the peer benchmark time the other costs.

use std::time::Duration;

use super::tests::create_worker;
use crate::progress::PROGRESS_CALL_COUNT;
use crate::proto::wire::EagerMessage;
use crate::tag::{COMPARISON_COUNT, MessageHeader, TagContext, eager};
use crate::wireup::{ADDRESS_FORMAT, WorkerAddress};
use crate::{Driver, Filter, Handle, Peer, Target, Worker};

/// Returns a worker with `peer_count` peers that never connect.
fn create_server(peer_count: u64) -> (Worker, Vec<Peer>) {
    let mut worker = create_worker("shm", "yes");
    let add_peer = |worker_id| {
        let address = WorkerAddress { worker_id, ..WorkerAddress::default() };
        let peer = worker.add_peer(&ADDRESS_FORMAT.encode(&address)).unwrap();
        worker.engine.state.connections[peer].rx_credits.grant_window();
        peer
    };
    let peers = (0..peer_count).map(add_peer).collect();
    (worker, peers)
}

fn inject_message(worker: &mut Worker, peer: Peer, tag: u64) {
    let header = MessageHeader::new(TagContext::DEFAULT, tag);
    eager::handle_eager(&mut worker.engine.state, peer, EagerMessage { header, payload: &[] });
}

/// Receives an unexpected message, and returns its sender and tag.
fn receive_unexpected(worker: &mut Worker, filter: Filter) -> (Peer, u64) {
    let receive = worker.receive(filter, Target::any_size()).unwrap();
    assert!(worker.is_done(&receive), "no unexpected message matches {filter:?}");
    worker.wait(receive).map(|done| (done.peer, done.tag)).unwrap()
}

#[test]
fn wildcard_search_costs_the_same_with_ten_times_the_senders() {
    let [few, many] = [50, 500].map(|peer_count| {
        let (mut server, peers) = create_server(peer_count);
        peers.iter().for_each(|&peer| inject_message(&mut server, peer, 0));
        COMPARISON_COUNT.set(0);
        for round in 0..20 {
            assert_eq!(server.probe(Filter::tag(1)).unwrap(), None);
            let sender = peers[round * 7 % peers.len()];
            inject_message(&mut server, sender, 1);
            assert_eq!(receive_unexpected(&mut server, Filter::tag(1)), (sender, 1));
        }
        COMPARISON_COUNT.get()
    });
    assert_eq!(few, many);
}

#[test]
fn indexed_senders_are_served_in_turn_and_each_in_order() {
    let (mut server, peers) = create_server(40);
    // More masks than the index holds, and a second round after the index has been emptied.
    for _ in 0..2 {
        for tag in [0x10, 0x11, 0x12] {
            peers.iter().for_each(|&peer| inject_message(&mut server, peer, tag));
        }
        for shift in (0..24).map(|index| (index + 4) % 24) {
            let filter = Filter::tag(1 << 60).mask(u64::MAX << shift);
            assert_eq!(server.probe(filter).unwrap(), None);
        }
        for (tag, shift) in [(0x10, 4), (0x11, 4), (0x12, 2)] {
            let filter = Filter::tag(0x10).mask(u64::MAX << shift);
            let receive = |_| {
                let probed = server.probe(filter).unwrap().unwrap();
                assert_eq!(receive_unexpected(&mut server, filter), (probed.peer, tag));
                probed.peer
            };
            let mut senders: Vec<_> = (0..peers.len()).map(receive).collect();
            senders.sort();
            assert_eq!(senders, peers);
        }
        assert_eq!(server.probe(Filter::ANY).unwrap(), None);
    }
}

#[test]
fn masked_matching_costs_the_same_with_ten_times_the_receives() {
    let [few, many] = [100, 1_000].map(|receive_count| {
        let (mut server, peers) = create_server(1);
        let post = |index: u64| server.receive(Filter::tag(index << 8).mask(!0xff), Vec::new());
        let receives: Vec<_> = (0..receive_count).map(post).map(Result::unwrap).collect();
        COMPARISON_COUNT.set(0);
        (0..receive_count)
            .rev()
            .for_each(|index| inject_message(&mut server, peers[0], index << 8));
        assert!(receives.iter().all(|receive| server.is_done(receive)));
        COMPARISON_COUNT.get().div_ceil(receive_count as usize)
    });
    assert!(many <= few, "comparisons per message: few={few}, many={many}");
}

#[test]
fn wait_with_zero_timeout_makes_one_progress_call() {
    fn count_progress_calls(driver: &mut impl Driver) -> usize {
        let receive = driver.with(|worker| worker.receive(Filter::ANY, Vec::new())).unwrap();
        PROGRESS_CALL_COUNT.set(0);
        assert!(!driver.wait_for(&receive, Some(Duration::ZERO)));
        PROGRESS_CALL_COUNT.get()
    }
    let mut worker = create_worker("shm", "yes");
    assert_eq!(count_progress_calls(&mut worker), 1);
    assert_eq!(count_progress_calls(&mut Handle::new(worker)), 1);
}
