//! Interleavings of withdrawal, removal and matching that have lost, reordered or corrupted messages.

use uct::{Access, Filter, Handle, Peer, Settings, Target};

use crate::fixture::*;

/// Connects a sender to a receiver that has not added it, by a secondary connection if `is_secondary`.
fn connect_implicitly(transport: &str, is_secondary: bool) -> Pair {
    // Without cross-memory attach, a long message stalls when its sender makes no progress.
    let settings = host_settings(transport).with("shm_cma", "no");
    let [mut sender, receiver] = [(); 2].map(|()| create_worker(settings.clone()));
    let to_receiver = if is_secondary {
        sender.add_peer_with(receiver.address(), &Settings::default()).unwrap()
    } else {
        sender.add_peer(receiver.address()).unwrap()
    };
    let mut pair = Pair { sender, receiver, to_receiver, to_sender: Peer::default() };
    pair.post_send(0, b"");
    pair.to_sender = pair.receive_into(Filter::ANY, Target::any_size()).unwrap().peer;
    pair
}

#[test]
fn dropped_receive_keeps_its_message_when_a_post_precedes_the_next_progress_call() {
    for transport in get_transports() {
        let mut pair = connect_implicitly(&transport, false);
        let region = pair.receiver.context().allocate(8, Access::all()).unwrap();
        let receive = pair.receiver.receive((pair.to_sender, 1), region.slice(..)).unwrap();
        pair.post_send(1, b"original");
        pair.progress_until(|_, receiver| receiver.is_done(&receive));

        drop(receive);
        region.write(0, b"modified").unwrap();
        let fence = pair.receiver.fence(pair.to_sender).unwrap();
        pair.receiver.release(fence);

        let receive = pair.receiver.receive((pair.to_sender, 1), Target::any_size()).unwrap();
        assert_eq!(pair.wait_receiver(receive).unwrap().bytes(), b"original", "{transport}");
    }
}

#[test]
fn peer_with_only_a_secondary_connection_can_be_removed() {
    for transport in get_transports() {
        let mut pair = connect_implicitly(&transport, true);
        pair.receiver.remove_peer(pair.to_sender);
        let destination = pair.to_receiver;
        pair.progress_until(|sender, _| sender.check(destination).is_err());
    }
}

#[test]
fn messages_behind_a_stalled_one_keep_their_order_when_that_is_received() {
    for transport in get_transports() {
        let mut pair = connect_implicitly(&transport, false);
        let source = pair.to_sender;
        pair.post_send(1, &pattern(1, RENDEZVOUS_LEN));
        pair.post_send(2, b"second");
        pair.post_send(3, b"third");
        pair.progress_until(|_, receiver| receiver.probe((source, 3)).unwrap().is_some());

        // The sender makes no progress, so the withdrawn message is stalled and hides the later ones.
        let receiver = &mut pair.receiver;
        let withdrawn = receiver.receive((source, 1), vec![0; RENDEZVOUS_LEN]).unwrap();
        assert!(receiver.withdraw(withdrawn).is_none());
        let earlier = receiver.receive(Filter::ANY, Target::any_size()).unwrap();
        let named = receiver.receive((source, 1), Target::any_size()).unwrap();
        let later = receiver.receive(Filter::ANY, Target::any_size()).unwrap();

        // Receives match in the order posted, so the stalled message goes to the earlier wildcard receive.
        pair.post_send(1, b"fourth");
        let tags = [earlier, later].map(|receive| pair.wait_receiver(receive).unwrap().tag);
        assert_eq!(tags, [1, 2], "{transport}");
        assert_eq!(pair.wait_receiver(named).unwrap().bytes(), b"fourth", "{transport}");
    }
}

#[test]
fn flush_all_succeeds_while_a_removed_peer_closes() {
    for transport in get_transports() {
        let mut pair = connect_implicitly(&transport, false);
        pair.post_send(1, b"last");
        pair.sender.remove_peer(pair.to_receiver);
        let flush = pair.sender.flush_all().unwrap();
        pair.progress_until(|sender, _| sender.is_done(&flush));
        pair.sender.wait(flush).unwrap();
    }
}

#[test]
fn backlog_of_secondary_connections_survives_the_end_of_the_primary_one() {
    // On verbs, a close waits for a receiver whose receive queue is full.
    for transport in ["shm", "tcp"] {
        let mut pair = connect_implicitly(transport, true);
        let address = pair.receiver.address().to_vec();
        let secondaries =
            [(); 4].map(|()| pair.sender.add_peer_with(&address, &Settings::default()).unwrap());
        let primary = pair.sender.add_peer(&address).unwrap();
        for peer in secondaries.into_iter().chain([primary]) {
            let connect = pair.sender.start_connect(peer).unwrap();
            pair.progress_until(|sender, _| sender.is_done(&connect));
        }

        // The receiver makes no progress until the sender has closed.
        let mut sent_count = 0;
        for peer in secondaries {
            for _ in 0..8000 {
                let send = pair.sender.send(peer, 1, b"").unwrap();
                if !pair.sender.wait_for(&send, SHORT_TIMEOUT) {
                    sent_count += usize::from(pair.sender.withdraw(send).is_some());
                    break;
                }
                sent_count += 1;
            }
        }
        pair.sender.close(TIMEOUT.unwrap()).unwrap();

        for index in 0..sent_count {
            let result = pair.receiver.receive_and_wait((pair.to_sender, 1), &mut [], TIMEOUT);
            assert!(
                result.is_ok(),
                "{transport}: index={index}, sent_count={sent_count}: {result:?}"
            );
        }
    }
}

#[test]
fn try_lock_succeeds_after_a_panic_under_the_lock() {
    let handle = Handle::new(create_worker(host_settings(&get_transports()[0])));
    let panic_under_lock = || {
        let _worker = handle.lock();
        panic!("the test panics while it holds the worker");
    };
    std::thread::scope(|scope| assert!(scope.spawn(panic_under_lock).join().is_err()));
    assert!(handle.try_lock().is_some());
}

#[test]
fn forked_child_drops_a_handle_that_was_locked_during_the_fork() {
    unsafe extern "C" {
        fn fork() -> i32;
        fn waitpid(pid: i32, status: *mut i32, options: i32) -> i32;
        safe fn alarm(seconds: u32) -> u32;
        safe fn _exit(status: i32) -> !;
    }
    let handle = Handle::new(create_worker(host_settings(&get_transports()[0])));
    handle.start_progress_thread().unwrap();
    let worker = handle.lock();
    // SAFETY: the child only drops the handle and exits.
    let pid = unsafe { fork() };
    if pid == 0 {
        // The lock stays held, as it would for a thread that the child has not inherited.
        std::mem::forget(worker);
        alarm(30);
        drop(handle);
        _exit(0);
    }
    drop(worker);
    assert!(pid > 0, "fork failed");
    let mut status = -1;
    // SAFETY: `status` is writable.
    assert_eq!(unsafe { waitpid(pid, &mut status, 0) }, pid);
    assert_eq!(status, 0);
}
