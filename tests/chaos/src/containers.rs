//! Tests transfers between two ranks in separate user, PID, IPC and mount namespaces, where cross-memory attach and
//! `/proc` cannot reach the peer.

use std::time::{Duration, Instant};

use uct_test_support::NetworkNamespace;

use crate::cluster::Cluster;
use crate::protocol::Report;

const CONTAINER_COMMAND: &str = "unshare --map-root-user --pid --ipc --mount --kill-child";

fn start_pair(hosts: [&NetworkNamespace; 2], setting: &str, may_fail: bool) -> Cluster {
    let (mut cluster, launcher) = (Cluster::new(1), format!("{CONTAINER_COMMAND} env {setting}"));
    cluster.may_disconnect = Box::new(move |_, _| may_fail);
    for (rank, host) in hosts.into_iter().enumerate() {
        host.enter();
        cluster.start_rank(rank, &launcher.split_whitespace().collect::<Vec<_>>());
    }
    cluster
}

/// Runs verified traffic between two containers, and asserts that both select `transport`.
fn assert_transport(scenario: &str, hosts: [&NetworkNamespace; 2], setting: &str, transport: &str) {
    let mut cluster = start_pair(hosts, setting, false);
    let start_time = Instant::now();
    while cluster.succeeded < 50_000 || start_time.elapsed() < Duration::from_millis(200) {
        cluster
            .check_health()
            .iter()
            .for_each(|(_, actual)| assert_eq!(actual, &[transport], "{scenario}"));
    }
    cluster.shut_down();
    println!("{scenario}: {transport}");
}

pub fn run_test() {
    let [first_host, second_host] = [(); 2].map(|()| NetworkNamespace::create());
    assert_transport("shared network namespace", [&first_host, &first_host], "", "shm");
    assert_transport(
        "shared directory only",
        [&first_host, &second_host],
        "UCT_SHM_SOCKET_DIR=/dev/shm",
        "shm",
    );
    assert_eq!(
        std::fs::read_dir("/dev/shm").unwrap().count(),
        0,
        "socket files remain in /dev/shm"
    );

    let select_reason =
        |report| if let Report::Disconnected { reason, .. } = report { Some(reason) } else { None };
    let (_, reason) = start_pair([&first_host, &second_host], "", true)
        .collect_reports("the failed connect", [1], select_reason)
        .remove(0);
    assert!(reason.contains("UCT_SHM_SOCKET_DIR") && reason.contains("tcp"), "{reason}");
    println!("nothing shared: {reason}");

    NetworkNamespace::connect_veth(
        "eth0",
        [(&first_host, &["10.0.0.1/24"]), (&second_host, &["10.0.0.2/24"])],
    );
    assert_transport("veth link only", [&first_host, &second_host], "", "tcp");
}
