//! Tests of device selection, MTU negotiation and GID selection on Soft-RoCE.

use uct_test_support::{assert_contains, assert_error};

use crate::devices::{
    DUMMY_DEVICE, RXE0, configure_dummy_device, connect_veth_devices, load_registry, run_script,
    wait_for_gid,
};
use crate::pair::{Pair, open_node};

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn devices_with_different_mtus_use_the_smaller() {
    connect_veth_devices();
    let mut pair = Pair::open_across_veth(&[]);
    assert_contains(pair.initiator.notes(), &["MTU 4096"]);
    assert_contains(pair.target.notes(), &["MTU 1024"]);
    pair.check_new_connection(50_000);
    Pair { initiator: pair.target, target: pair.initiator }.check_new_connection(50_000);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn ipv6_only_host_uses_its_routable_gid() {
    configure_dummy_device(&["2001:db8::1"]);
    let mut pair = Pair::open(DUMMY_DEVICE, &[]);
    assert_contains(pair.initiator.notes(), &["GID: 1 (2001:db8::1, RoCE v2)", "0 (fe80::"]);
    pair.check_new_connection(10_000);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn empty_gid_entries_are_skipped_and_rejected() {
    configure_dummy_device(&["203.0.113.1", "203.0.113.2", "203.0.113.3"]);
    for address in ["203.0.113.1", "203.0.113.2"] {
        run_script(&format!("busybox ip address del {address}/32 dev s0"));
        wait_for_gid(DUMMY_DEVICE, address, false);
    }
    let mut pair = Pair::open(DUMMY_DEVICE, &[]);
    assert_contains(pair.initiator.notes(), &["GID: 3 (203.0.113.3, RoCE v2)"]);
    pair.check_new_connection(10_000);
    let empty_entry = open_node(DUMMY_DEVICE, &[("ib_gid_index", "1")]);
    assert_error(empty_entry, &["index 1 is empty", "0 (fe80::", "3 (203.0.113.3"]);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn path_uses_the_address_family_of_the_peer() {
    configure_dummy_device(&["203.0.113.1", "2001:db8::1"]);
    let open_with_gid_index = |index| open_node(DUMMY_DEVICE, &[("ib_gid_index", index)]).unwrap();
    let mut pair =
        Pair { initiator: open_with_gid_index("auto"), target: open_with_gid_index("2") };
    assert_contains(pair.initiator.notes(), &["GID: 1 (203.0.113.1"]);
    pair.check_new_connection(10_000);
    assert_error(
        Pair { initiator: open_with_gid_index("1"), ..pair }.connect(),
        &["203.0.113.1", "2001:db8::1"],
    );
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn missing_device_node_is_reported() {
    configure_dummy_device(&[]);
    run_script("mv /dev/infiniband/uverbs0 /dev/absent");
    let [hidden, other] = [RXE0, DUMMY_DEVICE].map(|device| open_node(device, &[]));
    run_script("mv /dev/absent /dev/infiniband/uverbs0");
    assert_error(hidden, &["sysfs lists it", "/dev/infiniband/uverbs0", "pod"]);
    assert!(other.is_ok());
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn local_ranks_round_robin_over_equal_devices() {
    connect_veth_devices();
    let select_device = |rank| {
        let registry = load_registry(&[("local_rank", rank), ("net_devices", "rxe_a,rxe_b")]);
        let resource = registry.find("rc_verbs", None).unwrap();
        assert_contains(&resource.notes, &[&format!("choice: first for local rank {rank}")]);
        resource.name.clone()
    };
    assert_eq!(["0", "1", "2"].map(select_device), ["rxe_a:1", "rxe_b:1", "rxe_a:1"]);
}
