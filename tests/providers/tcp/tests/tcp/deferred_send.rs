//! The timer thread writes coalesced posts whose sender makes no further call.

use std::path::PathBuf;
use std::time::Duration;

use uct_core::OpError;
use uct_test_support::{ChildProcess, Node, pattern, run_isolated, wait_until};

use crate::fixture::{
    connect_and_check, fill_socket_buffers, open_loopback, try_send, wait_first_close,
};

fn connect_pair() -> (Node, Node) {
    let (mut sender, mut receiver) = (open_loopback(&[]), open_loopback(&[]));
    connect_and_check(&mut sender, &mut receiver);
    (sender, receiver)
}

/// Posts six messages, makes no further call on `sender`, and checks that they arrive in order.
#[track_caller]
fn check_burst(sender: &mut Node, receiver: &mut Node) {
    let messages: Vec<_> = (0..6).map(|seed| pattern(seed, 8)).collect();
    messages.iter().for_each(|message| try_send(sender, message).unwrap());
    receiver.sleep_until("six messages", |receiver| receiver.log.messages.len() >= 6);
    assert_eq!(receiver.log.take_message_bytes(), messages);
}

/// Returns the `/proc` directories of this process's timer threads.
fn list_timer_threads() -> Vec<PathBuf> {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
    let is_timer = |directory: &PathBuf| {
        std::fs::read_to_string(directory.join("comm")).is_ok_and(|name| name == "uct-tcp-timer\n")
    };
    threads.filter(is_timer).collect()
}

/// Returns the field `name` of the only timer thread's status.
fn read_timer_status(name: &str) -> String {
    let [directory] = list_timer_threads().try_into().unwrap();
    let status = std::fs::read_to_string(directory.join("status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().into()
}

fn wait_until_timer_is_idle() {
    wait_until("an interval in which the timer thread does not run", || {
        let switch_count = read_timer_status("voluntary_ctxt_switches:");
        std::thread::sleep(Duration::from_millis(200));
        read_timer_status("State:").starts_with('S')
            && read_timer_status("voluntary_ctxt_switches:") == switch_count
    });
}

#[test]
fn coalesced_posts_arrive_with_no_further_call() {
    let (mut sender, mut receiver) = connect_pair();
    // The pauses place a burst in each state of the thread: polling, making its last check, and asleep.
    for round in 0..200 {
        check_burst(&mut sender, &mut receiver);
        std::thread::sleep(Duration::from_micros(round * 10));
        if round % 7 == 0 {
            sender.progress();
        }
    }
}

#[test]
fn posts_behind_a_full_socket_arrive_with_no_further_call() {
    let (mut sender, mut receiver) = connect_pair();
    let sent_count = fill_socket_buffers(&mut sender);
    receiver.sleep_until("all messages", |receiver| receiver.log.messages.len() == sent_count);
}

#[test]
fn concurrent_writes_of_the_owner_and_the_timer_keep_the_order() {
    let (mut sender, mut receiver) = connect_pair();
    let (endpoint, message_count) = (sender.log.open[0], 20_000_u32);
    for sequence in 0..message_count {
        sender.send(endpoint, 0, &sequence.to_le_bytes());
        if sequence % 50 == 0 {
            std::thread::sleep(Duration::from_micros((sequence % 1009).into()));
        }
        if sequence % 170 == 0 {
            sender.progress();
        }
    }
    sender.flush(endpoint);
    drop(sender);
    assert_eq!(wait_first_close(&mut receiver).error, OpError::PeerClosed);
    let expected = (0..message_count).map(u32::to_le_bytes);
    assert!(receiver.log.take_message_bytes().into_iter().eq(expected));
}

#[test]
fn write_error_of_the_timer_thread_fails_the_endpoint() {
    run_isolated(|| {
        let mut sender = open_loopback(&[]);
        let address = sender.address();
        // SAFETY: the only other thread is the test harness, which is waiting for this one.
        let mut receiver = unsafe {
            ChildProcess::fork(|control| {
                let mut node = open_loopback(&[]);
                node.connect(&address).unwrap();
                control.send(b"connected");
                control.recv();
            })
        };
        sender.wait_accepted();
        receiver.control().recv();
        // Unread input makes the receiver's kernel reset the connection when the process dies.
        try_send(&mut sender, b"never read").unwrap();
        receiver.kill();
        receiver.wait();
        // The thread's write takes the socket's error, and later calls on the socket do not return it.
        try_send(&mut sender, b"coalesced").unwrap();
        wait_until("the timer thread", || !list_timer_threads().is_empty());
        wait_until_timer_is_idle();
        let closed = wait_first_close(&mut sender);
        assert_eq!(closed.error, OpError::PeerLost);
        assert!(closed.reason.contains("Connection reset"), "{}", closed.reason);
    });
}

#[test]
fn timer_thread_is_lazy_shared_idle_and_blocks_signals() {
    run_isolated(|| {
        let mut pairs = [connect_pair(), connect_pair()];
        assert_eq!(list_timer_threads().len(), 0);
        pairs.iter_mut().for_each(|(sender, receiver)| check_burst(sender, receiver));
        wait_until_timer_is_idle();
        let blocked_mask = u64::from_str_radix(&read_timer_status("SigBlk:"), 16).unwrap();
        let unblocked: Vec<_> =
            (1..=64).filter(|signal| blocked_mask >> (signal - 1) & 1 == 0).collect();
        // The kernel excludes SIGKILL and SIGSTOP, and the C library its own real-time signals.
        assert!(unblocked.iter().all(|signal| matches!(signal, 9 | 19 | 32..=34)), "{unblocked:?}");
        drop(pairs);
        wait_until("the end of the timer thread", || list_timer_threads().is_empty());
    });
}

#[test]
fn forked_child_starts_its_own_timer_thread() {
    run_isolated(|| {
        let mut inherited = Some(connect_pair());
        inherited.iter_mut().for_each(|(sender, receiver)| check_burst(sender, receiver));
        // SAFETY: the test harness is waiting for this thread, and the child takes no lock of the timer thread.
        let child = unsafe {
            ChildProcess::fork(|_| {
                drop(inherited.take());
                let (mut sender, mut receiver) = connect_pair();
                check_burst(&mut sender, &mut receiver);
            })
        };
        child.join();
        let (mut sender, mut receiver) = inherited.unwrap();
        check_burst(&mut sender, &mut receiver);
    });
}
