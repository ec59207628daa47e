//! Tests that `UCT_IB_*` settings which are given in code take effect on the device.
//!
//! The *notes* of a resource or an interface are the human-readable parameters that it was opened with.

use rustix::net::{AddressFamily, RecvFlags, SocketType, eth, recv, socket};
use uct_core::OpError;
use uct_test_support::{assert_contains, assert_error, make_settings, wait_until};

use crate::devices::{RXE0, connect_veth_devices, load_registry};
use crate::pair::{Pair, create_node, open_node};

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn zero_in_code_overrides_the_variable() {
    let registry =
        load_registry(&[("ib_gid_index", "1"), ("ib_sl", "3"), ("ib_traffic_class", "8")]);
    let resource = registry.find("rc_verbs", Some(RXE0)).unwrap();
    assert_contains(&resource.notes, &["GID: 1 ", "service level: 3", "traffic class: 8"]);
    let domain = resource.open_domain().unwrap();
    let zeros = make_settings(&[("ib_gid_index", "0"), ("ib_sl", "0"), ("ib_traffic_class", "0")]);
    let [initiator, target] =
        [(); 2].map(|()| create_node(domain.open_interface(resource, &zeros).unwrap()));
    assert_contains(initiator.notes(), &["GID: 0 ", "service level: 0", "traffic class: 0"]);
    Pair { initiator, target }.check_new_connection(100);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn code_overrides_variables_that_reject_the_device() {
    let registry = load_registry(&[("ib_port", "2"), ("ib_gid_index", "9"), ("ib_pkey", "5")]);
    assert_error(registry.find("rc_verbs", Some(RXE0)), &["no such port"]);
    let overrides =
        make_settings(&[("ib_port", "1"), ("ib_gid_index", "1"), ("ib_pkey", "0xffff")]);
    let resource = registry.resources().iter().find(|resource| resource.domain == RXE0);
    let resource = resource.unwrap().with_overrides(&overrides).unwrap();
    assert_eq!((&*resource.name, &resource.rejected), ("rxe0:1", &None));
    let [initiator, target] = [(); 2].map(|()| create_node(resource.open().unwrap()));
    Pair { initiator, target }.check_new_connection(100);
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn invalid_value_is_rejected_with_the_valid_ones() {
    for (name, value, expected) in [
        ("ib_port", "2", "usable ports: 1"),
        ("ib_gid_index", "9", "1 (192.0.2.1, RoCE v2)"),
        ("ib_pkey", "0x8012", "0xffff"),
        ("ib_sl", "9", "0 to 7"),
        ("ib_retry_count", "8", "0 to 7"),
        ("ib_pci_relaxed_ordering", "try", "before the domain is opened"),
    ] {
        assert_error(open_node(RXE0, &[(name, value)]), &[expected]);
    }
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn traffic_class_appears_in_the_ip_header() {
    connect_veth_devices();
    let capture_socket = socket(AddressFamily::PACKET, SocketType::DGRAM, Some(eth::IP)).unwrap();
    Pair::open_across_veth(&[("ib_traffic_class", "104")]).check_new_connection(100);
    let mut ip_header = [0; 20];
    wait_until("a RoCE packet", || {
        recv(&capture_socket, &mut ip_header, RecvFlags::DONTWAIT).is_ok()
    });
    // Byte 1 is the IPv4 type of service, and bytes 12..15 are the /24 prefix of the source address.
    assert_eq!((ip_header[1], &ip_header[12..15]), (104, &[198, 51, 100][..]));
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn queue_lengths_limit_outstanding_operations() {
    let mut pair = Pair::open(RXE0, &[("ib_tx_queue_len", "32"), ("ib_rx_queue_len", "16")]);
    let [endpoint, _] = pair.connect().unwrap();
    let (_region, key) = pair.allocate_target(endpoint, 8);
    let interface = pair.initiator.interface();
    let message_count = (0..100).take_while(|_| interface.send(endpoint, 0, &[1]).is_ok()).count();
    let put_count = (0..100).take_while(|_| interface.put(&[1], key.at(0)).is_ok()).count();
    assert_eq!(interface.put(&[1], key.at(0)), Err(OpError::WouldBlock));
    // A peer gets credits for a quarter of the receive queue: 16 / 4 messages. Puts need no credits, and fill the rest
    // of the 32 entries of the send queue, less up to 8 that the transport may use or reserve itself.
    assert!(
        message_count == 4 && (24..=32).contains(&(message_count + put_count)),
        "message_count={message_count}, put_count={put_count}"
    );
}

#[test]
#[ignore = "runs in the guest of tests/suites/verbs"]
fn unsupported_feature_fails_with_yes_and_falls_back_with_try() {
    for name in ["UCT_IB_PCI_RELAXED_ORDERING", "UCT_IB_GPU_DIRECT_RDMA"] {
        let expected = [name, "software device", "try"];
        assert_error(load_registry(&[(name, "yes")]).find("rc_verbs", Some(RXE0)), &expected);
    }
    let registry =
        load_registry(&[("ib_pci_relaxed_ordering", "try"), ("ib_gpu_direct_rdma", "try")]);
    let resource = registry.find("rc_verbs", Some(RXE0)).unwrap();
    assert_contains(&resource.notes, &["relaxed ordering: yes", "GPUDirect RDMA: no"]);
    let [initiator, target] = [(); 2].map(|()| create_node(resource.open().unwrap()));
    Pair { initiator, target }.check_new_connection(10_000);
}
