//! The completion queue, waiting for any request, release, and cancellation and wake-up from other threads.

use uct::{Access, Filter, Handle, OpError, RequestId, Target, block_on};

use crate::fixture::*;

#[test]
fn completion_queue_reports_each_operation_once_with_its_user_data() {
    const LENGTHS: [usize; 4] = [0, 8, 30_000, RENDEZVOUS_LEN];
    run_pair(
        |a| {
            for (tag, len) in (0..).zip(LENGTHS) {
                let send = a.worker.send(a.peer, tag, &pattern(tag, len)[..]).unwrap();
                a.worker.track(send, u64::MAX - tag);
            }
            let mut tags = LENGTHS.map(|_| {
                let completion = a.worker.wait_completion(TIMEOUT).unwrap();
                completion.result.unwrap();
                u64::MAX - completion.user_data
            });
            tags.sort_unstable();
            assert_eq!(tags, [0, 1, 2, 3]);
            assert!(a.worker.wait_completion(SHORT_TIMEOUT).is_none());
            a.barrier();
        },
        |b| {
            for tag in (0..4).rev() {
                let receive = b.worker.receive(Filter::tag(tag), Target::any_size()).unwrap();
                b.worker.track(receive, tag);
            }
            for _ in LENGTHS {
                let completion = b.worker.wait_completion(TIMEOUT).unwrap();
                let (tag, done) = (completion.user_data, completion.result.unwrap());
                assert_eq!((done.peer, done.tag), (b.peer, tag));
                assert_bytes(&done.buffer, &pattern(tag, LENGTHS[tag as usize]), tag);
            }
            assert!(b.worker.next_completion().is_none());
            // Returning wakes the other side, which would end its wait for a completion.
            b.barrier();
        },
    );
}

#[test]
fn wait_any_returns_the_index_of_a_completed_request() {
    for mut pair in Pair::create_all() {
        let receives =
            [0, 1, 2].map(|tag| pair.receiver.receive(Filter::tag(tag), vec![0]).unwrap());
        assert_eq!(pair.receiver.wait_any(&receives, SHORT_TIMEOUT), None);
        pair.sender.send_and_wait(pair.to_receiver, 2, &[2], TIMEOUT).unwrap();
        assert_eq!(pair.receiver.wait_any(&receives, TIMEOUT), Some(2));
        assert_eq!(pair.receiver.find_done(&receives[..2]), None);
        pair.sender.send_and_wait(pair.to_receiver, 1, &[1], TIMEOUT).unwrap();
        let handle = Handle::new(pair.receiver);
        assert_eq!(block_on(handle.wait_any(&receives[..2]), TIMEOUT), Some(1));
    }
}

#[test]
fn released_receive_consumes_its_message() {
    for mut pair in Pair::create_all() {
        for len in [8, RENDEZVOUS_LEN] {
            let region = pair.receiver.context().allocate(len, Access::all()).unwrap();
            let receive = pair.receiver.receive(Filter::ANY, region.slice(..)).unwrap();
            pair.receiver.release(receive);
            pair.post_send(1, &pattern(1, len));
            pair.post_send(1, b"second");
            assert_eq!(pair.receive(1), b"second");
            pair.progress_until(|_, _| read_region(&region) == pattern(1, len));
        }
    }
}

#[test]
fn canceller_wakes_the_worker_and_ignores_stale_ids() {
    for mut pair in Pair::create_all() {
        let (worker, canceller) = (&mut pair.receiver, pair.sender.canceller());
        let receive = worker.receive(Filter::ANY, vec![0]).unwrap();
        let id = worker.track(receive, 7);
        canceller.cancel(id);
        assert!(worker.wait_completion(SHORT_TIMEOUT).is_none(), "another worker has cancelled");
        let canceller = worker.canceller();
        let completion = std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(SHORT_TIMEOUT.unwrap());
                canceller.cancel(RequestId::from_bits(id.to_bits()));
            });
            worker.wait_completion(TIMEOUT).unwrap()
        });
        assert_eq!(completion.user_data, 7);
        assert_eq!(completion.result.unwrap_err().code(), OpError::Cancelled);
        let receive = worker.receive(Filter::ANY, vec![0]).unwrap();
        [id, RequestId::from_bits(u64::MAX)].into_iter().for_each(|stale| canceller.cancel(stale));
        assert!(!worker.cancel_id(id));
        pair.post_send(1, &[9]);
        assert_eq!(pair.wait_receiver(receive).unwrap().buffer, [9]);
    }
}

#[test]
fn waker_ends_the_current_or_next_wait_for_a_completion() {
    for Pair { receiver: mut worker, sender: _sender, .. } in Pair::create_all() {
        let (waker, start) = (worker.waker(), std::time::Instant::now());
        waker.wake();
        assert!(worker.wait_completion(TIMEOUT).is_none());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(SHORT_TIMEOUT.unwrap());
                waker.wake();
            });
            assert!(worker.wait_completion(TIMEOUT).is_none());
        });
        assert!(Some(start.elapsed()) < TIMEOUT && !worker.take_wakeup());
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn task_is_woken_by_completions_cancellations_and_the_waker() {
    for Pair { mut sender, mut receiver, to_receiver, .. } in Pair::create_all() {
        let ids = [1, 2].map(|tag| {
            let receive = receiver.receive(Filter::tag(tag), vec![0]).unwrap();
            receiver.track(receive, tag)
        });
        let (canceller, waker) = (receiver.canceller(), receiver.waker());
        let handle = Handle::new(receiver);
        let other_thread = std::thread::spawn(move || {
            std::thread::sleep(SHORT_TIMEOUT.unwrap());
            sender.send_and_wait(to_receiver, 2, &[2], TIMEOUT).unwrap();
            std::thread::sleep(SHORT_TIMEOUT.unwrap());
            canceller.cancel(ids[0]);
            std::thread::sleep(SHORT_TIMEOUT.unwrap());
            waker.wake();
            sender
        });
        let wait_for_all = async {
            for _ in ids {
                let completion = handle.next_completion().await;
                assert_eq!(completion.result.is_ok(), completion.user_data == 2);
            }
            handle.wait_until(|worker| worker.take_wakeup().then_some(())).await;
        };
        tokio::time::timeout(TIMEOUT.unwrap(), wait_for_all).await.unwrap();
        other_thread.join().unwrap();
    }
}
