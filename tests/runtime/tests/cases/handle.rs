//! A worker that threads and async tasks share through a `Handle`.

use std::sync::Barrier;
use std::time::Duration;

use uct::{Access, Filter, Handle, Target, block_on};

use crate::fixture::*;

fn create_handles(transport: &str) -> [(Handle, uct::Peer); 2] {
    let (mut a, mut b) =
        (create_worker(host_settings(transport)), create_worker(host_settings(transport)));
    let peers = (a.add_peer(b.address()).unwrap(), b.add_peer(a.address()).unwrap());
    [(Handle::new(a), peers.0), (Handle::new(b), peers.1)]
}

#[test]
fn threads_share_a_worker() {
    for transport in get_transports() {
        let sides = create_handles(&transport);
        std::thread::scope(|scope| {
            for (tag, (local, (handle, peer))) in
                (0..4).flat_map(|tag| sides.iter().enumerate().map(move |s| (tag, s)))
            {
                scope.spawn(move || {
                    for round in 0..60 {
                        let bytes = pattern(round as u64, [5, 90_000][round % 2]);
                        if round % 3 % 2 == local {
                            block_on(handle.send(*peer, tag, &bytes), TIMEOUT).unwrap().unwrap();
                        } else {
                            let done =
                                block_on(handle.receive((*peer, tag), Target::any_size()), TIMEOUT);
                            assert!(done.unwrap().unwrap().buffer == bytes);
                        }
                    }
                });
            }
        });
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn async_receive_timeout_loses_no_message() {
    for transport in get_transports() {
        let [(a, to_b), (b, _)] = create_handles(&transport);
        let sender = tokio::spawn(async move {
            for n in 0..100u8 {
                tokio::time::sleep(Duration::from_micros(u64::from(n % 3) * 700)).await;
                a.send(to_b, 0, vec![n]).await.unwrap();
            }
            a
        });
        for n in 0..100u8 {
            let done = loop {
                let receive = b.receive(Filter::ANY, vec![0]);
                if let Ok(done) = tokio::time::timeout(Duration::from_millis(1), receive).await {
                    break done.unwrap();
                }
            };
            assert_eq!(done.buffer, [n]);
        }
        drop(sender.await.unwrap());
        let ended =
            tokio::time::timeout(TIMEOUT.unwrap(), b.wait_until(|worker| worker.next_ended()))
                .await;
        assert!(ended.is_ok());
    }
}

#[test]
fn progress_thread_serves_peers_of_a_busy_process() {
    for transport in get_transports() {
        let ([(a, to_b), (b, to_a)], barrier) = (create_handles(&transport), Barrier::new(2));
        let region = b.lock().context().share(pattern(1, 1 << 20), Access::all()).unwrap();
        let counter = b.lock().context().allocate(8, Access::all()).unwrap();
        b.start_progress_thread().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                barrier.wait();
                assert_eq!(block_on(b.wait_signal(to_a, &counter, 0, 1), TIMEOUT), Some(Ok(1)));
            });
            let fetch = async {
                let (key, counter) =
                    (a.unpack(to_b, region.key()).await?, a.unpack(to_b, counter.key()).await?);
                let get = a.lock().get(vec![0; 1 << 20], key.at(0))?;
                Ok::<_, uct::Error>((a.wait(get).await?.buffer, counter))
            };
            let fetched = block_on(fetch, TIMEOUT);
            barrier.wait();
            let (bytes, counter) = fetched.unwrap().unwrap();
            std::thread::sleep(SHORT_TIMEOUT.unwrap());
            let signal = a.lock().signal(counter.at(0)).unwrap();
            block_on(a.wait(signal), TIMEOUT).unwrap().unwrap();
            assert!(bytes == pattern(1, 1 << 20));
        });
    }
}

#[test]
fn dropped_receive_wakes_the_next_matching_receive() {
    let [(a, to_b), (b, to_a)] = create_handles(&get_transports()[0]);
    let first = b.lock().receive((to_a, 0), vec![0]).unwrap();
    b.start_progress_thread().unwrap();
    block_on(a.send(to_b, 0, &[7]), TIMEOUT).unwrap().unwrap();
    block_on(b.wait_for(&first), TIMEOUT).unwrap();
    std::thread::scope(|scope| {
        let second = scope.spawn(|| block_on(b.receive((to_a, 0), vec![0]), TIMEOUT));
        std::thread::sleep(SHORT_TIMEOUT.unwrap());
        drop(first);
        assert_eq!(second.join().unwrap().unwrap().unwrap().buffer, [7]);
    });
}

#[test]
fn wait_for_a_send_that_completed_in_its_post_ends_the_group() {
    for Pair { sender, receiver: _receiver, to_receiver, .. } in Pair::create_all() {
        let handle = Handle::new(sender);
        handle.lock().start_group();
        let [first, second] = [1, 2].map(|tag| handle.lock().send(to_receiver, tag, b"").unwrap());
        assert!(!handle.lock().is_done(&first));
        block_on(handle.wait(second), TIMEOUT).unwrap().unwrap();
        assert!(handle.lock().is_done(&first));
        handle.lock().abort(to_receiver);
    }
}
