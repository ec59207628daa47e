//! Tests of `dc_mlx5`, which multiplexes many endpoints over a pool of DC initiators (DCIs).

use std::cell::Cell;
use std::rc::Rc;

use uct_core::{Endpoint, Event, OpError};
use uct_test_support::{Node, assert_error, connect_nodes, progress_for, progress_until};

use super::{Case, DC, RC};
use crate::fixture::{
    RETRY_EXHAUSTION_TIME, Server, assert_received, open_node, open_pair, send_and_verify_messages,
    try_open, try_send,
};
use crate::mock_hca::{find_records, set_link_up};

pub fn list_cases() -> Vec<Case> {
    vec![
        Case::new("dc::endpoints_share_dcis_fairly", "", endpoints_share_dcis_fairly),
        Case::new(
            "dc::unused_dci_grant_passes_to_the_next_endpoint",
            "",
            unused_dci_grant_passes_on,
        ),
        Case::new("dc::dead_peer_does_not_affect_other_endpoints", "", dead_peer_is_isolated),
        Case::new("dc::mass_abort_reaches_the_peer", "", mass_abort_reaches_the_peer),
        Case::new(
            "dc::pending_disconnects_leave_dcis_free",
            "",
            pending_disconnects_leave_dcis_free,
        ),
        Case::new(
            "dc::disconnects_wait_for_the_link",
            "cards=ib+ib",
            disconnects_wait_for_the_link,
        ),
        Case::new(
            "dc::smaller_dci_pool_works::active_side",
            "refuse=0x500@2",
            smaller_dci_pool_works,
        ),
        Case::new(
            "dc::smaller_dci_pool_works::passive_side",
            "refuse=0x504@3",
            smaller_dci_pool_works,
        ),
        Case::new("dc::open_fails_without_a_dci", "refuse=0x500", open_fails_without_a_dci),
        Case::new("dc::only_the_dct_gid_is_used", "cards=roce", only_the_dct_gid_is_used),
        Case::new("dc::endpoint_uses_at_most_256_bytes::ib", "", endpoint_uses_at_most_256_bytes),
        Case::new(
            "dc::endpoint_uses_at_most_256_bytes::roce",
            "cards=roce",
            endpoint_uses_at_most_256_bytes,
        ),
    ]
}

/// Opens a client and a server with at most `dci_count` DCIs each, and connects them `connection_count` times.
fn open_connections(connection_count: usize, dci_count: &str) -> (Node, Node, Vec<[Endpoint; 2]>) {
    let overrides = [("ib_mlx5_dc_initiators", dci_count), ("ib_keepalive", "0")];
    let [mut client, mut server] = open_pair(DC, &overrides);
    let connections =
        (0..connection_count).map(|_| connect_nodes(&mut client, &mut server).unwrap()).collect();
    (client, server, connections)
}

/// Waits until the server has all the messages that `sent_counts` gives for each connection, and checks their order.
fn check_delivery(nodes: [&mut Node; 2], connections: &[[Endpoint; 2]], sent_counts: &[u64]) {
    let [client, server] = nodes;
    let total: u64 = sent_counts.iter().sum();
    progress_until([client, server], |[_, server]| server.log.messages.len() as u64 == total);
    for (&[_, endpoint], &sent_count) in connections.iter().zip(sent_counts) {
        assert_received(server, endpoint, sent_count);
    }
}

/// Every endpoint sends until it blocks, and the endpoints always try in the same order.
fn endpoints_share_dcis_fairly() {
    let (mut client, mut server, connections) = open_connections(9, "2");
    let mut sent_counts = [0; 9];
    progress_until([&mut client, &mut server], |[client, _]| {
        for (&[endpoint, _], sent_count) in connections.iter().zip(&mut sent_counts) {
            while try_send(client, endpoint, *sent_count) {
                *sent_count += 1;
            }
        }
        sent_counts.iter().sum::<u64>() > 9000
    });
    assert!(sent_counts.iter().all(|&count| count > 700), "{sent_counts:?}");
    check_delivery([&mut client, &mut server], &connections, &sent_counts);
    assert_eq!([find_records("CREATE_QP").len(), find_records("CREATE_DCT").len()], [4, 2]);
}

/// The second endpoint queues for the only DCI, and then never posts again.
fn unused_dci_grant_passes_on() {
    let (mut client, mut server, connections) = open_connections(3, "1");
    progress_until([&mut client, &mut server], |[client, _]| {
        try_send(client, connections[0][0], 0)
    });
    assert!(!try_send(&mut client, connections[1][0], 0), "the only DCI should be busy");
    progress_until([&mut client, &mut server], |[_, server]| server.log.messages.len() == 1);
    send_and_verify_messages(&mut client, &mut server, connections[2], 100);
}

fn dead_peer_is_isolated() {
    let (mut client, mut server, connections) = open_connections(3, "1");
    let remote_server = Server::start(DC);
    let (failing_endpoint, _) = client.start_connect(0, &remote_server.address).unwrap();
    let mut remote_server = Some(remote_server);
    let mut sent_counts = [0; 4];
    progress_until([&mut client, &mut server], |[client, _]| {
        let endpoints = connections.iter().map(|[endpoint, _]| *endpoint).chain([failing_endpoint]);
        for (endpoint, sent_count) in endpoints.zip(&mut sent_counts) {
            *sent_count += u64::from(try_send(client, endpoint, *sent_count));
        }
        drop(remote_server.take_if(|_| sent_counts[3] > 20));
        !client.log.closed.is_empty()
    });
    check_delivery([&mut client, &mut server], &connections, &sent_counts[..3]);
    send_and_verify_messages(&mut client, &mut server, connections[0], 200);
    let [closed] = &client.log.closed[..] else { panic!("{:?}", client.log.closed) };
    assert_eq!((closed.endpoint, closed.error), (failing_endpoint, OpError::PeerLost));
    assert!(!find_records("2RST_QP").is_empty());
}

/// Most of the endpoints have no DCI for their disconnect message when they are aborted.
fn mass_abort_reaches_the_peer() {
    let (mut client, mut server, connections) = open_connections(50, "2");
    for &[endpoint, _] in &connections[1..] {
        client.interface().abort(endpoint);
    }
    progress_until([&mut client, &mut server], |[_, server]| server.log.closed.len() == 49);
    assert!(server.log.closed.iter().all(|closed| closed.error == OpError::PeerClosed));
    send_and_verify_messages(&mut client, &mut server, connections[0], 100);
}

/// Disconnect messages to a stopped peer never complete, so they must not occupy every DCI.
fn pending_disconnects_leave_dcis_free() {
    let (mut client, mut server, connections) = open_connections(6, "8");
    let mut remote_server = Server::start(DC);
    let aborted = [(); 20].map(|()| client.start_connect(0, &remote_server.address).unwrap().0);
    let endpoint_count = connections.len() + aborted.len();
    progress_until([&mut client], |[client]| client.log.connected.len() == endpoint_count);
    progress_for([&mut client, &mut server], RETRY_EXHAUSTION_TIME);
    remote_server.process.stop();
    for endpoint in aborted {
        client.interface().abort(endpoint);
    }
    progress_for([&mut client, &mut server], RETRY_EXHAUSTION_TIME);
    for &[endpoint, _] in &connections {
        assert!(try_send(&mut client, endpoint, 0), "six DCIs should be free");
    }
    check_delivery([&mut client, &mut server], &connections, &[1; 6]);
    send_and_verify_messages(&mut client, &mut server, connections[0], 200);
}

/// Only the client loses its link. The server sends nothing, so only a disconnect message can close its endpoints.
fn disconnects_wait_for_the_link() {
    let [mut client, mut server] = ["mlx5_0", "mlx5_1"]
        .map(|device| open_node(DC, &[("net_devices", device), ("ib_keepalive", "0")]));
    for _ in 0..3 {
        connect_nodes(&mut client, &mut server).unwrap();
    }
    progress_for([&mut client, &mut server], RETRY_EXHAUSTION_TIME);
    set_link_up(false);
    progress_until([&mut client, &mut server], |[client, _]| client.log.closed.len() == 3);
    progress_for([&mut client, &mut server], RETRY_EXHAUSTION_TIME);
    assert_eq!(server.log.closed, []);
    set_link_up(true);
    progress_until([&mut client, &mut server], |[_, server]| server.log.closed.len() == 3);
    assert!(server.log.closed.iter().all(|closed| closed.error == OpError::PeerClosed));
}

/// The firmware rejects the second DCI of one side.
fn smaller_dci_pool_works() {
    let (mut client, mut server, connections) = open_connections(2, "8");
    for [client_endpoint, server_endpoint] in connections {
        send_and_verify_messages(&mut client, &mut server, [client_endpoint, server_endpoint], 100);
        send_and_verify_messages(&mut server, &mut client, [server_endpoint, client_endpoint], 100);
    }
}

fn open_fails_without_a_dci() {
    assert_error(try_open(DC, &[]), &["CREATE_QP"]);
}

/// RC can use any GID of its port to reach a peer, but a DC target (DCT) is bound to one.
fn only_the_dct_gid_is_used() {
    let link_local = [("ib_gid_index", "1")];
    connect_nodes(&mut open_node(RC, &link_local), &mut open_node(RC, &[])).unwrap();
    // Connecting makes the client query its GID table again.
    let (client, server, _) = open_connections(1, "2");
    for mut node in [client, server] {
        assert!(!node.notes().contains("GIDs for other peers"));
        let mut link_local_node = open_node(DC, &link_local);
        assert_error(connect_nodes(&mut link_local_node, &mut node), &["no compatible GID pair"]);
        assert_error(connect_nodes(&mut node, &mut link_local_node), &["no compatible GID pair"]);
    }
}

/// Measures the anonymous memory of the whole process, including `uct-core`'s, after each endpoint has sent a message.
fn endpoint_uses_at_most_256_bytes() {
    const ENDPOINT_COUNT: usize = 10_000;
    const GROUP_SIZE: usize = 50;
    // Every page of a short queue is soon resident, after which only endpoints add to the total.
    let overrides = [("ib_tx_queue_len", "8"), ("ib_rx_queue_len", "64"), ("ib_keepalive", "0")];
    let (server, mut node) = (Server::start(DC), open_node(DC, &overrides));
    // The event log would add its own memory for each endpoint, so a handler counts the connections instead.
    let connected_count = Rc::new(Cell::new(0));
    let counter = Rc::clone(&connected_count);
    node.handler = Some(Box::new(move |_, event, _| {
        let is_connected = matches!(event, Event::Connected(_));
        counter.update(|count| count + usize::from(is_connected));
        is_connected
    }));
    let mut add_endpoints = |count| {
        for _ in 0..count / GROUP_SIZE {
            let expected_count = connected_count.get() + GROUP_SIZE;
            let group =
                [(); GROUP_SIZE].map(|()| node.interface().connect(&server.address).unwrap().0);
            progress_until([&mut node], |_| connected_count.get() == expected_count);
            for endpoint in group {
                progress_until([&mut node], |[node]| try_send(node, endpoint, 0));
            }
        }
    };
    add_endpoints(500);
    let initial_bytes = get_anonymous_bytes();
    add_endpoints(ENDPOINT_COUNT);
    let bytes_per_endpoint = (get_anonymous_bytes() - initial_bytes) / ENDPOINT_COUNT;
    println!("{bytes_per_endpoint} bytes for each DC endpoint");
    assert!(bytes_per_endpoint <= 256, "{bytes_per_endpoint} bytes for each endpoint");
    assert_eq!(node.log.closed, []);
    assert!(find_records("CREATE_QP").len() <= 64, "each process should have at most 32 DCIs");
}

fn get_anonymous_bytes() -> usize {
    // A table that grows leaves its old block resident in the heap, although it is free.
    // SAFETY: `malloc_trim` releases only free memory.
    unsafe { libc::malloc_trim(0) };
    let totals = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = totals.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}
