//! Tests of `rc_verbs` under peer exit, link failure, packet loss, `fork` and the locked-memory limit.

use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, setrlimit};
use uct_core::{OpError, RemoteKey};
use uct_test_support::{
    ChildProcess, ClosedEndpoint, ControlChannel, Node, Overrides, assert_contains, assert_error,
    pattern, wait_until,
};

use crate::devices::{RXE0, connect_veth_devices, disconnect_veth_devices, drop_packets_during};
use crate::pair::{Pair, open_node};

const SHORT_TIMEOUT: (&str, &str) = ("ib_timeout", "50ms");
const FAST_DETECTION: Overrides<'_> = &[SHORT_TIMEOUT, ("ib_keepalive", "100ms")];
const REGION_LEN: usize = 16 << 10;

fn fork_child(body: impl FnOnce(ControlChannel)) -> ChildProcess {
    // SAFETY: the tests run one at a time, so no other thread holds a lock.
    unsafe { ChildProcess::fork(body) }
}

/// Forks a process that accepts one connection, exposes a region, and then idles until it is killed.
fn start_server() -> ChildProcess {
    fork_child(|control| {
        let mut node = open_node(RXE0, &[]).unwrap();
        let region = node.allocate(REGION_LEN).unwrap();
        control.send(&node.address());
        node.connect_peer(&control, false, &[]);
        control.send(&region.key());
        control.recv_or_eof();
    })
}

/// Connects `node` to a process from [`start_server`], and returns the key of its region.
fn connect_to_server(node: &mut Node, server: &ChildProcess) -> RemoteKey {
    let control = server.control();
    let endpoint = node.connect_peer(control, true, &control.recv());
    node.unpack(endpoint, &control.recv())
}

/// Keeps 16 puts outstanding, calls `inject_fault` among them, and asserts that each put completes exactly once.
fn put_until_closed(
    node: &mut Node,
    key: &RemoteKey,
    inject_fault: impl FnOnce(),
) -> ClosedEndpoint {
    const WINDOW: usize = 16;
    let (endpoint, source) = (key.endpoint(), node.allocate(REGION_LEN).unwrap());
    let mut inject_fault = Some(inject_fault);
    let mut posted_count = 0;
    node.poll_until("`Closed`", |node| {
        if let Some(inject_fault) = inject_fault.take_if(|_| posted_count > WINDOW) {
            inject_fault();
        }
        while node.log.pending.len() < WINDOW
            && node
                .try_post(endpoint, |poster, token| {
                    poster.put_from(source.slice(..), key.at(0), token)
                })
                .is_ok()
        {
            posted_count += 1;
        }
        node.log.is_closed(endpoint)
    });
    let results: Vec<_> =
        node.log.completions.drain().map(|(_, completion)| completion.result).collect();
    assert_eq!(results.len(), posted_count);
    assert!(results.iter().any(Result::is_ok) && results.iter().any(Result::is_err));
    node.wait_closed(endpoint)
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn peer_exit_under_load_fails_only_its_endpoint() {
    let server = start_server();
    let mut pair = Pair::open(RXE0, &[SHORT_TIMEOUT]);
    let key = connect_to_server(&mut pair.initiator, &server);
    let other_endpoints = pair.connect().unwrap();
    let closed = put_until_closed(&mut pair.initiator, &key, || drop(server));
    assert!([OpError::PeerLost, OpError::AccessDenied].contains(&closed.error), "{closed:?}");
    pair.check_traffic(other_endpoints, 100);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn keepalive_wakes_a_sleeping_node_after_an_idle_peer_exits() {
    let server = start_server();
    let mut node = open_node(RXE0, FAST_DETECTION).unwrap();
    let key = connect_to_server(&mut node, &server);
    drop(server);
    let mut sleep_count = 0;
    node.sleep_until("`Closed`", |node| {
        assert!(sleep_count < 20, "the node woke {sleep_count} times");
        sleep_count += 1;
        !node.log.closed.is_empty()
    });
    let closed = node.wait_closed(key.endpoint());
    assert_eq!(closed.error, OpError::PeerLost);
    assert_contains(closed.reason, &["rxe0", "does not answer"]);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn link_flap_under_load_closes_endpoints_and_allows_reconnecting() {
    connect_veth_devices();
    let mut pair = Pair::open_across_veth(FAST_DETECTION);
    let [endpoint, target_endpoint] = pair.connect().unwrap();
    let (_region, key) = pair.allocate_target(endpoint, REGION_LEN);
    let closed = put_until_closed(&mut pair.initiator, &key, disconnect_veth_devices);
    assert_eq!(closed.error, OpError::PeerLost, "{closed:?}");
    pair.progress_until(|_, target| target.log.is_closed(target_endpoint));
    assert_error(pair.connect(), &["rxe_a port 1", "the link is down"]);
    connect_veth_devices();
    pair.check_new_connection(100_000);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn fenced_request_completes_after_retransmission() {
    connect_veth_devices();
    let mut pair = Pair::open_across_veth(&[]);
    let [endpoint, _] = pair.connect().unwrap();
    let (_region, key) = pair.allocate_target(endpoint, REGION_LEN);
    let start = Instant::now();
    let mut get = 0;
    drop_packets_during(|| {
        pair.post_untracked(|poster| poster.fence(endpoint));
        get = pair.post(endpoint, |poster, token| poster.get(key.at(0), 8, token));
        std::thread::sleep(Duration::from_millis(100));
    });
    assert_eq!(pair.wait_result(get), Ok(0));
    assert!(start.elapsed() > Duration::from_millis(400), "the request was not retransmitted");
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn port_event_closes_an_idle_endpoint() {
    connect_veth_devices();
    let mut pair = Pair::open_across_veth(&[("ib_keepalive", "0")]);
    let [endpoint, _] = pair.connect().unwrap();
    disconnect_veth_devices();
    pair.progress_until(|initiator, _| initiator.log.is_closed(endpoint));
    let closed = pair.initiator.wait_closed(endpoint);
    assert_contains(closed.reason, &["rxe_a port 1", "the link went down"]);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn stale_key_closes_both_ends_of_only_its_connection() {
    let mut pair = Pair::open(RXE0, FAST_DETECTION);
    let [[endpoint, target_endpoint], other_endpoints] = [(); 2].map(|()| pair.connect().unwrap());
    let (region, key) = pair.allocate_target(endpoint, REGION_LEN);
    drop(region);
    let get = pair.post(endpoint, |poster, token| poster.get(key.at(0), 8, token));
    assert_eq!(pair.wait_result(get), Err(OpError::AccessDenied));
    pair.progress_until(|_, target| target.log.is_closed(target_endpoint));
    pair.check_traffic(other_endpoints, 100);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn fork_during_traffic_affects_neither_process() {
    let mut pair = Pair::open(RXE0, &[]);
    let [endpoint, target_endpoint] = pair.connect().unwrap();
    let (region, key) = pair.allocate_target(endpoint, REGION_LEN);
    for number in 0..20 {
        pair.post_untracked(|poster| poster.send(endpoint, 0, &[number; 200]));
    }
    let mut inherited = Some(pair);
    let child = fork_child(|_| {
        Pair::open(RXE0, &[]).check_new_connection(100);
        inherited = None;
    });
    // If the page were copy-on-write, this store would move the parent off the page that the device accesses.
    region.write(0, &[1; 8]).unwrap();
    child.join();
    let mut pair = inherited.unwrap();
    pair.post_untracked(|poster| poster.put(&pattern(1, 8), key.at(0)));
    wait_until("the put", || region.signal(0).unwrap().to_ne_bytes()[..] == pattern(1, 8));
    pair.progress_until(|_, target| target.log.messages.len() == 20);
    for number in 0..20 {
        pair.target.expect_message(target_endpoint, 0, &[number; 200]);
    }
    pair.check_traffic([endpoint, target_endpoint], 10_000);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn memlock_error_names_the_limit_the_required_size_and_the_fix() {
    const NOBODY_UID: libc::uid_t = 65534;
    fork_child(|_| {
        let limit = Some(64 << 10);
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
        // SAFETY: `setuid` accesses no memory of the caller.
        assert_eq!(unsafe { libc::setuid(NOBODY_UID) }, 0);
        let expected = ["needs 5121 KiB", "limit is 64 KiB", "ulimit -l", "UCT_IB_RX_QUEUE_LEN"];
        assert_error(open_node(RXE0, &[]), &expected);
        let mut pair = Pair::open(RXE0, &[("ib_rx_queue_len", "8"), ("ib_seg_size", "512")]);
        let expected = ["needs 1024 KiB", "limit is 64 KiB", "ulimit -l"];
        assert_error(pair.initiator.allocate(1 << 20), &expected);
        pair.check_new_connection(1000);
    })
    .join();
}
