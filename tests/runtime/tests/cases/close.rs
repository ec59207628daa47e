//! Removing peers and closing workers: what was sent is delivered, or its loss is reported.

use uct::{Filter, OpError, Target, Worker};
use uct_test_support::{ChildProcess, ControlChannel, get_role, test_command};

use crate::fixture::*;

#[test]
fn removed_peer_gets_earlier_sends_and_can_be_added_again() {
    const LENGTHS: [usize; 3] = [8, 3 * MIB, 30_000];
    for transport in get_transports() {
        for is_connected in [false, true] {
            let [mut a, mut b] = [(); 2].map(|()| create_worker(create_settings(&transport)));
            if is_connected {
                connect(&mut a, &mut b);
            }
            let mut peers = Vec::new();
            for tag in 0..3 {
                let peer = a.add_peer(b.address()).unwrap();
                assert!(!peers.contains(&peer));
                peers.push(peer);
                for len in LENGTHS {
                    drop(a.send(peer, tag, pattern(tag, len)).unwrap());
                }
                a.remove_peer(peer);
                assert!(a.peers().count() == 0 && a.send(peer, tag, b"refused").is_err());
            }
            for (tag, len) in (0..3).flat_map(|tag| LENGTHS.map(|len| (tag, len))) {
                let receive = b.receive(Filter::tag(tag), Target::any_size()).unwrap();
                let done = wait_on_first(&mut [&mut b, &mut a], receive).unwrap();
                assert_bytes(&done.buffer, &pattern(tag, len), tag);
            }
            let close = a.start_close(TIMEOUT.unwrap());
            wait_on_first(&mut [&mut a, &mut b], close).unwrap();
        }
    }
}

#[test]
fn removal_drains_without_a_receive_and_fails_source_specific_receives() {
    for transport in get_transports() {
        let mut pair = Pair::new(&create_settings(&transport));
        let named = pair.sender.receive((pair.to_receiver, 1), vec![0]).unwrap();
        pair.post_send(1, &pattern(1, MIB));
        pair.sender.remove_peer(pair.to_receiver);
        assert_eq!(pair.sender.wait(named).unwrap_err().code(), OpError::Aborted);
        let to_sender = pair.to_sender;
        pair.progress_until(|_, receiver| receiver.check(to_sender).is_err());
        assert_eq!(pair.receiver.check(to_sender).unwrap_err().code(), OpError::PeerClosed);
        assert_bytes(&pair.receive(1), &pattern(1, MIB), "the message");
    }
}

#[test]
fn close_names_the_peer_and_counts_the_undelivered_sends() {
    for mut pair in Pair::create_all() {
        pair.sender.name_peer(pair.to_receiver, "rank 7");
        (0..3).for_each(|tag| pair.post_send(tag, &pattern(tag, RENDEZVOUS_LEN)));
        let failure = pair.sender.close(SHORT_TIMEOUT.unwrap()).unwrap_err();
        assert_contains(failure, &["3 sends were not delivered to rank 7"]);
    }
}

#[test]
fn close_counts_the_eager_sends_that_followed_an_unpolled_disconnect() {
    for late_count in [0, 2] {
        for mut pair in Pair::create_all() {
            pair.sender.name_peer(pair.to_receiver, "rank 7");
            pair.post_send(0, b"received");
            assert_eq!(pair.receive(0), b"received");
            pair.receiver.close(TIMEOUT.unwrap()).unwrap();
            // A transport may notice the disconnect in a post, and refuse it.
            let sends = (0..late_count).map(|_| pair.sender.send(pair.to_receiver, 1, b"late"));
            match (sends.filter(Result::is_ok).count(), pair.sender.close(TIMEOUT.unwrap())) {
                (0, result) => result.unwrap(),
                (count, result) => assert_contains(
                    result.unwrap_err(),
                    &[&format!("{count} send"), "not delivered to rank 7"],
                ),
            }
        }
    }
}

#[test]
fn implicit_peer_keeps_its_disconnect_reason() {
    for transport in get_transports() {
        let [mut server, mut client] = [(); 2].map(|()| create_worker(create_settings(&transport)));
        let to_server = client.add_peer(server.address()).unwrap();
        drop(client.send(to_server, 0, b"request").unwrap());
        let receive = server.receive(Filter::ANY, Target::any_size()).unwrap();
        let to_client = wait_on_first(&mut [&mut server, &mut client], receive).unwrap().peer;
        client.close(TIMEOUT.unwrap()).unwrap();
        progress_until(&mut [&mut server], |workers| workers[0].check(to_client).is_err());
        assert_eq!(server.check(to_client).unwrap_err().code(), OpError::PeerClosed);
        assert_eq!(server.send(to_client, 0, b"reply").unwrap_err().code(), OpError::PeerClosed);
    }
}

#[test]
fn close_reports_sends_that_were_lost_earlier_unless_a_request_has() {
    for (is_waited, mut pair) in [false, true]
        .into_iter()
        .flat_map(|is_waited| Pair::create_all().map(move |pair| (is_waited, pair)))
    {
        let send = pair.sender.send(pair.to_receiver, 1, pattern(1, RENDEZVOUS_LEN)).unwrap();
        pair.wait_for_message(1);
        pair.receiver.abort(pair.to_sender);
        pair.progress_until(|sender, _| sender.is_done(&send));
        if is_waited {
            pair.sender.wait(send).unwrap_err();
        }
        assert_eq!(pair.sender.close(TIMEOUT.unwrap()).is_ok(), is_waited);
    }
}

#[test]
fn two_closing_peers_do_not_wait_for_each_other() {
    for mut pair in Pair::create_all() {
        pair.post_send(1, &pattern(1, MIB));
        drop(pair.receiver.send(pair.to_sender, 1, pattern(1, MIB)).unwrap());
        let timeout = 2 * TIMEOUT.unwrap();
        let closes = (pair.sender.start_close(timeout), pair.receiver.start_close(timeout));
        for result in [pair.wait_sender(closes.0), pair.wait_receiver(closes.1)] {
            let failure = result.unwrap_err();
            assert_ne!(failure.code(), OpError::TimedOut);
            assert_contains(failure, &["1 send was not delivered"]);
        }
    }
}

#[test]
fn close_needs_no_peer_progress_once_all_sends_have_arrived() {
    for mut pair in Pair::create_all() {
        pair.post_send(1, &pattern(1, MIB));
        pair.receive(1);
        pair.post_send(2, b"eager");
        pair.sender.close(TIMEOUT.unwrap()).unwrap();
        let envelope = pair.receiver.receive_and_wait(Filter::ANY, &mut [0; 5], TIMEOUT).unwrap();
        assert_eq!(envelope.tag, 2);
    }
}

#[test]
fn worker_can_be_used_after_a_nonblocking_close() {
    for mut pair in Pair::create_all() {
        let wildcard = pair.sender.receive(Filter::ANY, vec![0]).unwrap();
        let close = pair.sender.start_close(TIMEOUT.unwrap());
        pair.wait_sender(close).unwrap();
        assert_eq!(pair.sender.wait(wildcard).unwrap_err().code(), OpError::Aborted);
        pair.to_receiver = pair.sender.add_peer(pair.receiver.address()).unwrap();
        let connect = pair.sender.start_connect(pair.to_receiver).unwrap();
        pair.wait_sender(connect).unwrap();
        assert!(pair.sender.is_connected(pair.to_receiver));
        pair.post_send(1, b"again");
        assert_eq!(pair.receive(1), b"again");
    }
}

#[test]
fn closed_peer_is_distinguished_from_a_dead_one() {
    if let Some(transport) = get_role() {
        let (control, mut worker) =
            (ControlChannel::from_stdin(), create_worker(create_settings(&transport)));
        let peer = worker.add_peer(&control.recv()).unwrap();
        worker.send_and_wait(peer, 1, b"", TIMEOUT).unwrap();
        control.recv();
        return worker.close(TIMEOUT.unwrap()).unwrap();
    }
    for transport in get_transports() {
        for expected in [OpError::PeerClosed, OpError::PeerLost] {
            let mut worker = create_worker(host_settings(&transport));
            let test = "close::closed_peer_is_distinguished_from_a_dead_one";
            let child = ChildProcess::spawn(test_command(test, &transport));
            child.control().send(worker.address());
            let peer = worker.receive_and_wait(Filter::ANY, &mut [], TIMEOUT).unwrap().peer;
            let named = worker.receive((peer, 2), vec![0]).unwrap();
            if expected == OpError::PeerLost {
                child.kill();
            } else {
                child.control().send(b"close");
            }
            let (ended, failure) = worker.wait_until(TIMEOUT, Worker::next_ended).unwrap();
            assert_eq!((ended, failure.code()), (peer, expected), "{transport}: {failure}");
            assert_eq!(worker.wait(named).unwrap_err().code(), expected);
        }
    }
}
