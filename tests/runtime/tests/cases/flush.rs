//! Flushes: of earlier sends, of remote memory accesses alone, and of all peers.

use uct::{Access, Filter, SendOptions, Target};
use uct_test_support::{ChildProcess, ControlChannel, get_role, test_command};

use crate::fixture::*;

#[test]
fn flushed_sends_survive_the_kill_of_their_sender() {
    const LENGTHS: [usize; 5] = [8, 3 * MIB, 0, RENDEZVOUS_LEN, 30_000];
    if let Some(transport) = get_role() {
        let (control, mut worker) =
            (ControlChannel::from_stdin(), create_worker(host_settings(&transport)));
        let peer = worker.add_peer(&control.recv()).unwrap();
        for (tag, len) in (0..).zip(LENGTHS) {
            drop(worker.send(peer, tag, pattern(tag, len)).unwrap());
        }
        worker.flush(peer).and_then(|flush| worker.wait(flush)).unwrap();
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
            .unwrap();
    }
    for transport in get_transports() {
        let mut worker = create_worker(host_settings(&transport));
        let test = "flush::flushed_sends_survive_the_kill_of_their_sender";
        let mut child = ChildProcess::spawn(test_command(test, &transport));
        child.control().send(worker.address());
        progress_until(&mut [&mut worker], |_| child.try_wait().is_some());
        assert_eq!(child.wait().code(), None, "the child must have been killed");
        for (tag, len) in (0..).zip(LENGTHS) {
            let receive = worker.receive(Filter::ANY, Target::any_size()).unwrap();
            let done = wait_on_first(&mut [&mut worker], receive).unwrap();
            assert_bytes(&done.buffer, &pattern(tag, len), format_args!("{tag} on {transport}"));
        }
    }
}

#[test]
fn send_flush_receive_on_both_sides_does_not_deadlock() {
    let run_side = |side: &mut Side| {
        let sends = [1, 2].map(|tag| side.worker.send(side.peer, tag, pattern(tag, MIB)).unwrap());
        side.execute(|worker, peer| worker.flush(peer));
        assert!(sends.iter().all(|send| side.worker.is_done(send)));
        [2, 1]
            .into_iter()
            .for_each(|tag| assert_bytes(&side.receive(tag), &pattern(tag, MIB), tag));
    };
    run_pair(run_side, run_side);
}

#[test]
fn flush_past_the_unexpected_limit_waits_for_receives() {
    for transport in get_transports() {
        let mut pair = Pair::new(&host_settings(&transport).with("unexpected_limit", "2500k"));
        let sends = [0, 1, 2]
            .map(|tag| pair.sender.send(pair.to_receiver, tag, pattern(tag, MIB)).unwrap());
        let flush = pair.sender.flush(pair.to_receiver).unwrap();
        pair.progress_until(|sender, _| sender.is_done(&sends[0]) && sender.is_done(&sends[1]));
        pair.post_send(3, b"later operations pass the flush");
        pair.receive(3);
        pair.progress_briefly();
        assert!(!pair.sender.is_done(&sends[2]) && !pair.sender.is_done(&flush));
        assert_bytes(&pair.receive(0), &pattern(0, MIB), 0);
        pair.wait_sender(flush).unwrap();
        [1, 2]
            .into_iter()
            .for_each(|tag| assert_bytes(&pair.receive(tag), &pattern(tag, MIB), tag));
    }
}

#[test]
fn flush_waits_for_a_synchronous_send_and_flush_rma_does_not() {
    for mut pair in Pair::create_all() {
        let (peer, mut key) = (pair.to_receiver, None);
        let region = pair.receiver.context().share(vec![0; MIB], Access::all()).unwrap();
        pair.progress_until(|sender, _| {
            key = sender.try_unpack(peer, region.key()).unwrap();
            key.is_some()
        });
        let options = SendOptions { synchronous: true, ..SendOptions::default() };
        drop(pair.sender.send_with(peer, 1, b"synchronous", options).unwrap());
        drop(pair.sender.put(pattern(1, MIB), key.unwrap().at(0)).unwrap());
        let flush = pair.sender.flush(peer).unwrap();
        let rma_flush = pair.sender.flush_rma(peer).unwrap();
        pair.wait_sender(rma_flush).unwrap();
        assert_bytes(&read_region(&region), &pattern(1, MIB), "the put");
        pair.progress_briefly();
        assert!(!pair.sender.is_done(&flush));
        assert_eq!(pair.receive(1), b"synchronous");
        pair.wait_sender(flush).unwrap();
    }
}

#[test]
fn flush_all_covers_a_removed_peer_at_every_stage() {
    for transport in get_transports() {
        for progress_count in 0..6 {
            let mut pair = Pair::new(&create_settings(&transport));
            pair.post_send(1, &pattern(1, RENDEZVOUS_LEN));
            pair.sender.remove_peer(pair.to_receiver);
            (0..progress_count)
                .for_each(|_| _ = (pair.receiver.progress(), pair.sender.progress()));
            let flush = pair.sender.flush_all().unwrap();
            pair.wait_sender(flush).unwrap();
            assert_bytes(&pair.receive(1), &pattern(1, RENDEZVOUS_LEN), progress_count);
            let to_sender = pair.to_sender;
            pair.progress_until(|_, receiver| receiver.check(to_sender).is_err());
        }
    }
}

#[test]
fn flush_all_covers_every_peer() {
    for transport in get_transports() {
        let [mut sender, mut first, mut second, unused] =
            [(); 4].map(|()| create_worker(host_settings(&transport)));
        let idle_flush = sender.flush_all().unwrap();
        wait_on_first(&mut [&mut sender], idle_flush).unwrap();
        let peers =
            [&first, &second, &unused].map(|other| sender.add_peer(other.address()).unwrap());
        peers[..2].iter().for_each(|&peer| drop(sender.send(peer, 1, pattern(1, MIB)).unwrap()));
        let flush = sender.flush_all().unwrap();
        wait_on_first(&mut [&mut sender, &mut first, &mut second], flush).unwrap();
        peers.into_iter().for_each(|peer| sender.abort(peer));
        for mut receiver in [first, second] {
            let mut buffer = vec![0; MIB];
            receiver.receive_and_wait(Filter::ANY, &mut buffer, TIMEOUT).unwrap();
            assert_bytes(&buffer, &pattern(1, MIB), &transport);
        }
    }
}

#[test]
fn flush_fails_for_sends_that_followed_an_unpolled_disconnect() {
    for flushes_all in [false, true] {
        for mut pair in Pair::create_all() {
            pair.post_send(0, b"received");
            assert_eq!(pair.receive(0), b"received");
            pair.receiver.close(TIMEOUT.unwrap()).unwrap();
            let (sender, peer) = (&mut pair.sender, pair.to_receiver);
            // A transport may notice the disconnect in a post, and refuse it.
            let result = sender.send(peer, 1, b"late").and_then(|_| {
                let flush = if flushes_all { sender.flush_all()? } else { sender.flush(peer)? };
                sender.wait(flush)
            });
            assert_eq!(result.unwrap_err().code(), uct::OpError::PeerClosed);
        }
    }
}

#[test]
fn flush_all_fails_for_a_rendezvous_send_that_a_closing_peer_has_rejected() {
    for is_end_polled in [false, true] {
        for mut pair in Pair::create_all() {
            pair.post_send(1, &pattern(1, RENDEZVOUS_LEN));
            pair.wait_for_message(1);
            let close = pair.receiver.start_close(TIMEOUT.unwrap());
            wait_on_first(&mut [&mut pair.receiver], close).unwrap();
            let (sender, peer) = (&mut pair.sender, pair.to_receiver);
            if is_end_polled {
                sender.wait_until(TIMEOUT, |sender| sender.check(peer).err()).unwrap();
            }
            let flush = sender.flush_all().unwrap();
            assert_eq!(sender.wait(flush).unwrap_err().code(), uct::OpError::PeerClosed);
        }
    }
}

#[test]
fn flush_all_reports_an_ended_peer_once_if_it_has_missed_a_send() {
    for is_late in [false, true] {
        let mut pair = Pair::new(&host_settings("shm"));
        pair.post_send(0, b"received");
        assert_eq!(pair.receive(0), b"received");
        pair.receiver.close(TIMEOUT.unwrap()).unwrap();
        let (sender, peer) = (&mut pair.sender, pair.to_receiver);
        if is_late {
            drop(sender.send(peer, 1, b"late").unwrap());
        }
        sender.wait_until(TIMEOUT, |sender| sender.check(peer).err()).unwrap();
        let results = [(); 2].map(|()| {
            let flush = sender.flush_all().unwrap();
            sender.wait(flush).is_ok()
        });
        assert_eq!(results, [!is_late, true]);
    }
}
