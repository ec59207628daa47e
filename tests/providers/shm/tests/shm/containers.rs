//! Peers in separate namespaces.

use std::time::Duration;

use uct_core::OpError;
use uct_test_support::assert_contains;

use crate::client::{check_messages, connect_to, open_node, run_command};
use crate::sandbox::Sandbox::{Container, Host, NetworkContainer};
use crate::server::Server;

crate::cases![
    containers_on_the_host_network_need_no_setting,
    shared_socket_dir_connects_network_namespaces,
    error_without_shared_socket_dir_names_the_setting,
    peer_exit_in_a_container_is_detected,
    connect_waits_while_too_many_descriptors_are_in_flight,
];

fn containers_on_the_host_network_need_no_setting() {
    // From inside a container, neither `/proc/PID/fd` nor cross-memory attach reaches the other process.
    for sandbox in [Host, Container] {
        assert_eq!(
            Server::start_in(sandbox, None).run_client_in_sandbox(Container, None),
            "Emulated"
        );
    }
    let route = Server::start_in(Container, None).run_client_in_sandbox(Host, None);
    assert!(route == "Native" || route == "Emulated", "{route}");
}

fn shared_socket_dir_connects_network_namespaces() {
    let directory = tempfile::tempdir().unwrap();
    let socket_dir = Some(directory.path());
    for sandbox in [Host, NetworkContainer] {
        let route = Server::start_in(sandbox, socket_dir)
            .run_client_in_sandbox(NetworkContainer, socket_dir);
        assert_eq!(route, "Emulated");
    }
    let route =
        Server::start_in(NetworkContainer, socket_dir).run_client_in_sandbox(Host, socket_dir);
    assert!(route == "Native" || route == "Emulated", "{route}");
}

fn error_without_shared_socket_dir_names_the_setting() {
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [first, second] = directories.each_ref().map(|directory| Some(directory.path()));
    for (server_dir, client_dir) in [(None, None), (first, None), (None, first), (first, second)] {
        let error =
            Server::start_in(NetworkContainer, server_dir).run_client_in_sandbox(Host, client_dir);
        assert_contains(error, &["network namespace", "UCT_SHM_SOCKET_DIR"]);
    }
}

fn peer_exit_in_a_container_is_detected() {
    let server = Server::start_in(Container, None);
    let (mut node, endpoint) = connect_to(&server);
    server.process.kill();
    assert_eq!(node.wait_closed(endpoint).error, OpError::PeerLost);
}

/// The kernel limits a user's in-flight descriptors to the sender's `RLIMIT_NOFILE`, except for the host's root.
fn connect_waits_while_too_many_descriptors_are_in_flight() {
    const ENDPOINT_COUNT: usize = 100;
    let server = Server::start_in(Container, None);
    let (mut node, endpoint) = connect_to(&server);
    run_command(&mut node, endpoint, "limit-descriptors 128");
    let mut slow_node = open_node();
    for _ in 0..ENDPOINT_COUNT {
        slow_node.start_connect(0, &server.address).unwrap();
    }
    std::thread::sleep(Duration::from_millis(200));
    check_messages(&mut node, endpoint);
    slow_node.wait_until("every connect to finish", |node| {
        node.log.connected.len() + node.log.closed.len() == ENDPOINT_COUNT
    });
    assert_eq!(slow_node.log.closed, []);
}
