//! Stalls and resource limits: no peer blocks another, and memory and descriptors are bounded.

use rustix::process::{Resource, Rlimit, setrlimit};
use std::time::Duration;

use uct::{Context, Filter, Handle, OpError, Settings, Target, Worker, block_on};
use uct_test_support::{
    ChildProcess, NO_MODULE_DIR, NetworkNamespace, get_role, run_isolated, test_command,
};

use crate::fixture::*;

#[test]
fn stopped_sender_does_not_hold_a_wildcard_receive() {
    for is_any_size in [false, true] {
        for mut pair in Pair::create_all_without_attach() {
            let settings = pair.sender.context().registry().settings().clone();
            let mut client = create_worker(settings);
            let (to_server, _) = connect(&mut client, &mut pair.receiver);
            pair.post_send(1, &pattern(1, RENDEZVOUS_LEN));
            pair.post_send(2, b"later");
            pair.wait_for_message(2);
            // From here on, `pair.sender` makes no progress.
            for tag in 10..30 {
                let target =
                    if is_any_size { Target::any_size() } else { vec![0; RENDEZVOUS_LEN].into() };
                let receive = pair.receiver.receive(Filter::ANY, target).unwrap();
                drop(client.send(to_server, tag, b"request").unwrap());
                let done = wait_on_first(&mut [&mut pair.receiver, &mut client], receive);
                assert_eq!(done.unwrap().tag, tag);
            }
            let first = pair.receive_into(Filter::ANY, Target::any_size()).unwrap();
            assert_bytes(&first.buffer, &pattern(1, RENDEZVOUS_LEN), "the stalled message");
            assert_eq!(pair.receive(2), b"later");
        }
    }
}

#[test]
fn sender_that_stops_halfway_neither_holds_nor_writes_a_wildcard_receive() {
    const LEN: usize = 24 * MIB;
    let cases = [LEN, LEN / 2]
        .into_iter()
        .flat_map(|capacity| Pair::create_all_without_attach().map(move |pair| (pair, capacity)));
    for (mut pair, capacity) in cases {
        let mut client = create_worker(pair.sender.context().registry().settings().clone());
        let (to_server, _) = connect(&mut client, &mut pair.receiver);
        pair.post_send(1, &pattern(1, LEN));
        pair.wait_for_message(1);
        let receive = pair.receiver.receive(Filter::ANY.truncate(), vec![0xca; capacity]).unwrap();
        // The sender sends as much as its transport buffers, and then makes no more progress.
        for _ in 0..2 {
            pair.receiver.wait_for(&receive, Some(Duration::from_millis(1)));
            pair.sender.progress();
        }
        drop(client.send(to_server, 2, b"request").unwrap());
        let done = wait_on_first(&mut [&mut pair.receiver, &mut client], receive).unwrap();
        assert_eq!(done.bytes(), b"request");
        assert!(done.buffer[done.len..].iter().all(|&byte| byte == 0xca));
        assert_bytes(&pair.receive(1), &pattern(1, LEN), "the stalled message");
    }
}

#[test]
fn many_stalled_messages_reach_wildcard_receives_in_order() {
    // Visiting the queue once for each message would exceed the timeout of the waits.
    const COUNT: u64 = 30_000;
    let mut pair = Pair::new(&host_settings("shm").with("shm_cma", "no"));
    let options = uct::SendOptions { synchronous: true, ..Default::default() };
    for tag in 0..COUNT {
        drop(pair.sender.send_with(pair.to_receiver, tag, b"stalled", options).unwrap());
    }
    pair.wait_for_message(COUNT - 1);
    let post_receives = |pair: &mut Pair| {
        Vec::from_iter((0..COUNT).map(|_| pair.receiver.receive(Filter::ANY, vec![0; 7]).unwrap()))
    };
    drop(post_receives(&mut pair));
    let receives = post_receives(&mut pair);
    pair.progress_until(|_, receiver| receiver.is_done(receives.last().unwrap()));
    let tags = receives.into_iter().map(|receive| pair.wait_receiver(receive).unwrap().tag);
    assert!(tags.eq(0..COUNT));
}

#[test]
fn receive_leaves_a_stopped_sender_only_if_that_reorders_no_messages() {
    for mut pair in Pair::create_all_without_attach() {
        let mut client = create_worker(pair.sender.context().registry().settings().clone());
        let (to_server, _) = connect(&mut client, &mut pair.receiver);
        pair.post_send(1, &pattern(1, RENDEZVOUS_LEN));
        pair.wait_for_message(1);
        let [first, second] =
            [(); 2].map(|()| pair.receiver.receive(Filter::ANY, Target::any_size()).unwrap());
        (10..12).for_each(|tag| drop(client.send(to_server, tag, b"request").unwrap()));
        let workers = &mut [&mut pair.receiver, &mut client];
        progress_until(workers, |workers| workers[0].probe(Filter::tag(11)).unwrap().is_some());
        assert!(!workers[0].wait_for(&first, SHORT_TIMEOUT.map(|timeout| 15 * timeout)));
        assert_eq!(wait_on_first(workers, second).unwrap().tag, 10);
        assert_eq!(wait_on_first(workers, first).unwrap().tag, 11);
    }
}

#[test]
fn documented_eager_sizes_need_no_receive() {
    for (transport, len) in [("shm", 32 << 10), ("tcp", 64 << 10)] {
        let mut pair = Pair::new(&host_settings(transport));
        for immediate in [0, 1] {
            let options = uct::SendOptions { immediate, ..Default::default() };
            let send =
                pair.sender.send_with(pair.to_receiver, 1, pattern(1, len), options).unwrap();
            pair.wait_sender(send).unwrap();
            assert_bytes(&pair.receive(1), &pattern(1, len), transport);
        }
    }
}

#[test]
fn expected_message_passes_100_000_unexpected_ones() {
    const MESSAGE_COUNT: u64 = 100_000;
    for mut pair in Pair::create_all() {
        (0..MESSAGE_COUNT).for_each(|index| pair.post_send(0, &index.to_le_bytes()));
        pair.post_send(1, b"expected");
        assert_eq!(pair.receive(1), b"expected");
        let receives: Vec<_> = (0..MESSAGE_COUNT)
            .map(|_| pair.receiver.receive(Filter::ANY, vec![0; 8]).unwrap())
            .collect();
        for (index, receive) in (0..MESSAGE_COUNT).zip(receives) {
            assert_eq!(pair.wait_receiver(receive).unwrap().buffer, index.to_le_bytes());
        }
    }
}

#[test]
fn blocking_and_async_sends_wait_for_room() {
    for transport in get_transports() {
        let mut pair = Pair::new(&host_settings(&transport).with("max_pending", 2));
        (0..2).for_each(|tag| pair.post_send(tag, &pattern(tag, RENDEZVOUS_LEN)));
        let Pair { mut sender, mut receiver, to_receiver: peer, .. } = pair;
        let failure = sender.send_and_wait(peer, 9, &[0; RENDEZVOUS_LEN], SHORT_TIMEOUT);
        let failure = failure.unwrap_err();
        assert!(failure.code() == OpError::TimedOut && !failure.is_in_progress(), "{failure}");
        let receiving = std::thread::spawn(move || {
            let mut buffer = vec![0; RENDEZVOUS_LEN];
            let tags = [(); 6].map(|()| {
                std::thread::sleep(SHORT_TIMEOUT.unwrap());
                receiver.receive_and_wait(Filter::ANY, &mut buffer, TIMEOUT).unwrap().tag
            });
            (tags, receiver)
        });
        sender.send_and_wait(peer, 2, &[0; RENDEZVOUS_LEN], TIMEOUT).unwrap();
        (3..5).for_each(|tag| drop(sender.send(peer, tag, vec![0; RENDEZVOUS_LEN]).unwrap()));
        let sender = Handle::new(sender);
        block_on(sender.send(peer, 5, vec![0; RENDEZVOUS_LEN]), TIMEOUT).unwrap().unwrap();
        sender.start_progress_thread().unwrap();
        assert_eq!(receiving.join().unwrap().0, [0, 1, 2, 3, 4, 5]);
    }
}

#[test]
fn unexpected_limit_counts_departed_peers_and_grants_credits_later() {
    const LEN: usize = 8000;
    for transport in get_transports() {
        let settings = host_settings(&transport).with("unexpected_limit", 10 * LEN);
        let mut early = Pair::new(&settings);
        let (server, mut departed) = (&mut early.receiver, create_worker(settings.clone()));
        let peer = departed.add_peer(server.address()).unwrap();
        (0..10).for_each(|index| drop(departed.send(peer, 1, pattern(index, LEN)).unwrap()));
        let close = departed.start_close(TIMEOUT.unwrap());
        wait_on_first(&mut [&mut departed, server], close).unwrap();
        progress_until(&mut [server], |workers| workers[0].next_ended().is_some());

        // A peer that was connected before the limit was reached keeps its credits.
        let send = early.sender.send(early.to_receiver, 2, b"reserve").unwrap();
        early.wait_sender(send).unwrap();
        let Pair { sender: _early_sender, mut receiver, .. } = early;
        let mut sender = create_worker(settings);
        let (to_receiver, to_sender) = connect(&mut sender, &mut receiver);
        let mut late = Pair { sender, receiver, to_receiver, to_sender };
        let send = late.sender.send(to_receiver, 3, b"rendezvous").unwrap();
        late.wait_for_message(3);
        late.progress_briefly();
        assert!(!late.sender.is_done(&send), "a send past the limit has been taken eagerly");
        assert_eq!(late.receive(3), b"rendezvous");

        (0..10).for_each(|index| assert_bytes(&late.receive(1), &pattern(index, LEN), index));
        // The credits precede this message on its connection.
        late.receiver.progress();
        drop(late.receiver.send(to_sender, 4, b"").unwrap());
        late.progress_until(|sender, _| sender.probe(Filter::tag(4)).unwrap().is_some());
        let send = late.sender.send(to_receiver, 5, b"eager").unwrap();
        late.wait_sender(send).unwrap();
    }
}

/// The child runs in its own network namespace, so that its devices do not depend on the host.
#[test]
fn sixty_four_workers_run_under_a_limit_of_1024_descriptors() {
    const WORKER_COUNT: usize = 64;
    run_isolated(|| {
        if get_role().is_none() {
            let [local, remote] = [(); 2].map(|()| NetworkNamespace::create());
            let addresses = ["192.0.2.1/24", "2001:db8::1/64"];
            NetworkNamespace::connect_veth("eth0", [(&local, &addresses), (&remote, &[])]);
            local.enter();
            let test = "limits::sixty_four_workers_run_under_a_limit_of_1024_descriptors";
            return ChildProcess::spawn(test_command(test, "limited")).join();
        }
        setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(1024) }).unwrap();
        let settings = Settings::default().with("module_dir", NO_MODULE_DIR).with("fallback", "no");
        let context = Context::new(settings.with("tls", "shm,tcp")).unwrap();
        let mut workers: Vec<_> = (0..WORKER_COUNT).map(|_| context.worker().unwrap()).collect();
        let receives = Vec::from_iter((0..WORKER_COUNT).map(|index| {
            let next_address = workers[(index + 1) % WORKER_COUNT].address().to_vec();
            let next = workers[index].add_peer(&next_address).unwrap();
            drop(workers[index].send(next, 1, &[index as u8]).unwrap());
            workers[index].receive(Filter::ANY, vec![0]).unwrap()
        }));
        let mut workers: Vec<&mut Worker> = workers.iter_mut().collect();
        for (index, receive) in receives.into_iter().enumerate() {
            progress_until(&mut workers, |workers| workers[index].is_done(&receive));
            let previous = (index + WORKER_COUNT - 1) % WORKER_COUNT;
            assert_eq!(workers[index].wait(receive).unwrap().buffer, [previous as u8]);
        }
    });
}
