//! Tests of arming an interface and sleeping on its descriptor. All other cases use blocking waits, so they also detect
//! lost wake-ups.

use std::time::{Duration, Instant};

use uct_core::Direction::Put;
use uct_test_support::Random;

use crate::buffers::{MemoryKind, RmaBuffers};
use crate::layout::Block;
use crate::side::Side;

cases! {
    [] => [waker_interrupts_sleep],
    [Messages] => [message_after_random_delay_wakes_receiver, idle_worker_sleeps_after_message],
    [Memory] => [idle_worker_sleeps_after_put],
}

fn message_after_random_delay_wakes_receiver(side: &mut Side) {
    let (endpoint, mut random) = (side.endpoint, Random(side.get_seeds(0).0));
    for round in 0..side.scale_count(1000) {
        if side.is_initiator == (round % 2 == 0) {
            let (start, delay) = (Instant::now(), Duration::from_nanos(1 << random.next_below(19)));
            while start.elapsed() < delay {}
            side.send(endpoint, 1, &round.to_ne_bytes());
        } else {
            // This sleeps on the interface. The other cases sleep on a worker.
            side.sleep_until("a message", |node| !node.log.messages.is_empty());
            side.expect_message(endpoint, 1, &round.to_ne_bytes());
        }
    }
}

/// Asserts that an idle worker stays asleep, apart from a few wake-ups for timers.
fn assert_no_busy_wakeups(side: &mut Side) {
    side.progress_for(Duration::from_millis(20));
    side.barrier();
    let (deadline, mut wakeup_count) = (Instant::now() + Duration::from_millis(150), 0);
    while let Some(remaining) = deadline.checked_duration_since(Instant::now()) {
        side.worker.sleep(Some(remaining));
        side.progress();
        wakeup_count += 1;
    }
    assert!(wakeup_count < 30, "an idle worker woke {wakeup_count} times in 150 ms");
}

fn idle_worker_sleeps_after_message(side: &mut Side) {
    let endpoint = side.endpoint;
    side.send(endpoint, 1, b"one");
    side.expect_message(endpoint, 1, b"one");
    assert_no_busy_wakeups(side);
}

fn idle_worker_sleeps_after_put(side: &mut Side) {
    let mut buffers = RmaBuffers::new(side, MemoryKind::Allocated, 1000);
    buffers.post_transfer(side, Put, Block { local: 0, remote: 0, len: 1000 });
    buffers.verify(side);
    assert_no_busy_wakeups(side);
}

fn waker_interrupts_sleep(side: &mut Side) {
    let timeout = side.timeout;
    for delay in [0, 10] {
        let (waker, start) = (side.worker.waker(), Instant::now());
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(delay));
            sender.send(()).unwrap();
            waker.wake();
        });
        while receiver.try_recv().is_err() {
            side.worker.sleep(Some(timeout));
            side.progress();
        }
        assert!(start.elapsed() < timeout, "lost wake-up: delay={delay} ms");
    }
}
