//! Messages reach the peer after a flush or a close, whatever then happens to the sender.

use std::process::Command;
use std::time::Duration;

use uct_core::{Endpoint, OpError};
use uct_test_support::{
    ChildProcess, NetworkNamespace, Node, connect_nodes, pattern, progress_until, run_isolated,
};

use crate::fixture::{
    create_host_pair, fill_socket_buffers, open_loopback, open_on_host, try_send, wait_first_close,
};

/// Together the messages fit into the receive buffer of a peer that is not reading.
const MESSAGE_COUNT: u64 = 20;
const MESSAGE_LEN: usize = 20_000;

/// Creates two hosts, and limits the bandwidth from the first to the second to `rate`.
fn create_slow_link(rate: &str) -> [NetworkNamespace; 2] {
    let hosts = create_host_pair(&["10.0.0.1/24"], &["10.0.0.2/24"]);
    hosts[0].enter();
    let arguments = format!("qdisc add dev wire root tbf rate {rate} burst 32k latency 1ms");
    assert!(Command::new("tc").args(arguments.split(' ')).status().unwrap().success());
    hosts
}

fn send_messages(node: &mut Node, endpoint: Endpoint) {
    (0..MESSAGE_COUNT).for_each(|seed| node.send(endpoint, 0, &pattern(seed, MESSAGE_LEN)));
}

fn expect_messages(node: &mut Node, endpoint: Endpoint) {
    (0..MESSAGE_COUNT)
        .for_each(|seed| node.expect_message(endpoint, 0, &pattern(seed, MESSAGE_LEN)));
}

/// Asserts that a flush of `endpoint` times out while only `node` makes progress.
#[track_caller]
fn assert_flush_times_out(node: &mut Node, endpoint: Endpoint) {
    let timeout = Some(Duration::from_millis(300));
    let token = node.post(endpoint, |poster, token| poster.flush(endpoint, timeout, token));
    node.poll_until("the flush", |node| node.log.completions.contains_key(&token));
    assert_eq!(node.wait_completion(token).result, Err(OpError::TimedOut));
}

#[test]
fn flush_needs_no_progress_from_the_receiver_and_survives_sigkill() {
    run_isolated(|| {
        let [sender_host, receiver_host] = create_slow_link("20mbit");
        let mut receiver = open_on_host(&receiver_host, "wire", &[]);
        let address = receiver.address();
        // SAFETY: the only other thread is the test harness, which is waiting for this one.
        let mut sender = unsafe {
            ChildProcess::fork(|control| {
                let mut node = open_on_host(&sender_host, "wire", &[]);
                let endpoint = node.connect(&address).unwrap();
                send_messages(&mut node, endpoint);
                node.flush(endpoint);
                control.send(b"flushed");
                control.recv();
            })
        };
        let endpoint = receiver.wait_accepted();
        sender.control().recv();
        // Unread input makes the sender's kernel reset the connection when the process dies.
        try_send(&mut receiver, b"never read").unwrap();
        sender.kill();
        sender.wait();
        try_send(&mut receiver, b"this write fails").unwrap();
        receiver.interface().uncork();
        expect_messages(&mut receiver, endpoint);
        assert_eq!(receiver.wait_closed(endpoint).error, OpError::PeerLost);
    });
}

#[test]
fn exit_without_closing_delivers_the_sent_messages() {
    run_isolated(|| {
        let [sender_host, receiver_host] = create_slow_link("5mbit");
        let mut receiver = open_on_host(&receiver_host, "wire", &[]);
        let address = receiver.address();
        // SAFETY: the only other thread is the test harness, which is waiting for this one.
        let mut sender = unsafe {
            ChildProcess::fork(|control| {
                let mut node = open_on_host(&sender_host, "wire", &[]);
                let endpoint = node.connect(&address).unwrap();
                send_messages(&mut node, endpoint);
                node.poll_until("the sends", |node| node.interface().is_sent(endpoint));
                control.send(b"exiting");
                std::process::exit(0);
            })
        };
        let endpoint = receiver.wait_accepted();
        sender.control().recv();
        // A write to a socket whose process has ended resets the connection.
        try_send(&mut receiver, b"never read").unwrap();
        receiver.interface().uncork();
        expect_messages(&mut receiver, endpoint);
        sender.wait();
    });
}

#[test]
fn flush_succeeds_if_the_peer_has_received_everything_and_closed() {
    let (mut sender, mut receiver) = (open_loopback(&[]), open_loopback(&[]));
    let [local, remote] = connect_nodes(&mut sender, &mut receiver).unwrap();
    sender.send(local, 0, b"last");
    sender.interface().uncork();
    receiver.expect_message(remote, 0, b"last");
    drop(receiver);
    sender.flush(local);
    assert_eq!(sender.wait_closed(local).error, OpError::PeerClosed);
}

#[test]
fn flush_does_not_complete_while_the_link_drops_packets() {
    run_isolated(|| {
        let [sender_host, receiver_host] = create_host_pair(&["10.0.0.1/24"], &["10.0.0.2/24"]);
        let mut sender = open_on_host(&sender_host, "wire", &[]);
        let mut receiver = open_on_host(&receiver_host, "wire", &[]);
        let [local, remote] = connect_nodes(&mut sender, &mut receiver).unwrap();
        receiver_host.run_ip("address del 10.0.0.2/24 dev wire");
        sender.send(local, 0, b"delayed");
        assert_flush_times_out(&mut sender, local);
        receiver_host.run_ip("address add 10.0.0.2/24 dev wire");
        sender.flush(local);
        drop(sender);
        receiver.expect_message(remote, 0, b"delayed");
    });
}

#[test]
fn flush_to_an_advertised_address_waits_for_the_peer_process() {
    let mut sender = open_loopback(&[]);
    let mut receiver = open_loopback(&[("tcp_advertise_address", "127.0.0.1")]);
    let [endpoint, _] = connect_nodes(&mut sender, &mut receiver).unwrap();
    sender.send(endpoint, 0, b"possibly held by a proxy");
    assert_flush_times_out(&mut sender, endpoint);
    let token = sender.post(endpoint, |poster, token| poster.flush(endpoint, None, token));
    progress_until([&mut sender, &mut receiver], |[sender, _]| sender.log.pending.is_empty());
    sender.wait_success(token);
    assert_eq!(receiver.log.messages.len(), 1);
}

#[test]
fn flushed_messages_are_delivered_before_a_dead_host_is_reported() {
    run_isolated(|| {
        let [sender_host, receiver_host] = create_host_pair(&["10.0.0.1/24"], &["10.0.0.2/24"]);
        let mut sender = open_on_host(&sender_host, "wire", &[]);
        let mut receiver = open_on_host(&receiver_host, "wire", &[("tcp_timeout", "2s")]);
        let [local, remote] = connect_nodes(&mut sender, &mut receiver).unwrap();
        send_messages(&mut sender, local);
        sender.flush(local);
        sender_host.run_ip("address del 10.0.0.1/24 dev wire");
        try_send(&mut receiver, b"never acknowledged").unwrap();
        receiver.interface().uncork();
        std::thread::sleep(Duration::from_secs(7));
        expect_messages(&mut receiver, remote);
        assert_eq!(receiver.wait_closed(remote).error, OpError::PeerLost);
    });
}

#[test]
fn closed_endpoint_delivers_every_accepted_message_while_the_peer_writes() {
    run_isolated(|| {
        let [sender_host, receiver_host] = create_slow_link("100mbit");
        let mut sender = open_on_host(&sender_host, "wire", &[]);
        let mut receiver = open_on_host(&receiver_host, "wire", &[]);
        let [endpoint, _] = connect_nodes(&mut sender, &mut receiver).unwrap();
        let sent_count = fill_socket_buffers(&mut sender);
        sender.interface().abort(endpoint);
        wait_first_close(&mut sender);
        progress_until([&mut sender, &mut receiver], |[_, receiver]| {
            receiver.log.open.is_empty() || {
                let _ = try_send(receiver, b"would reset a closed socket");
                false
            }
        });
        assert_eq!(receiver.log.messages.len(), sent_count);
        assert_eq!(receiver.log.closed[0].error, OpError::PeerClosed);
    });
}
