//! Creates and reconfigures the Soft-RoCE (rxe) devices of the QEMU guest that runs the tests. Programs start slowly in
//! the guest, so each device is created once.

use std::process::Command;
use std::sync::Once;

use ucs::settings::{Origin, Settings};
use uct_core::Registry;
use uct_test_support::{Overrides, wait_until};

/// The device that the guest starts with.
pub const RXE0: &str = "rxe0";
/// The device that [`configure_dummy_device`] creates.
pub const DUMMY_DEVICE: &str = "rxe_dummy";
/// The devices at the two ends of the veth pair that [`connect_veth_devices`] creates.
pub const VETH_DEVICES: [&str; 2] = ["rxe_a", "rxe_b"];

/// Runs a shell script that reconfigures the guest.
#[track_caller]
pub fn run_script(script: &str) {
    let is_in_guest = std::env::var_os("UCT_TEST_IN_GUEST").is_some();
    assert!(
        is_in_guest,
        "this test reconfigures the network, so it runs only under tests/with-rxe"
    );
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Loads a registry as if the process had `variables` in its environment.
pub fn load_registry(variables: Overrides<'_>) -> Registry {
    let mut settings = Settings::from_env().unwrap();
    for (name, value) in variables {
        settings.insert(name, value, Origin::Environment);
    }
    Registry::load(settings, &[]).unwrap()
}

/// Waits until the kernel has added `address` to the GID table of `device`, or removed it.
pub fn wait_for_gid(device: &str, address: &str, is_present: bool) {
    wait_for_notes(device, |notes| notes.contains(&format!("({address},")) == is_present);
}

/// Waits until `device` is usable and the notes of its resource satisfy `condition`.
fn wait_for_notes(device: &str, condition: impl Fn(&str) -> bool) {
    wait_until(&format!("the GID table of {device}"), || {
        let registry = load_registry(&[]);
        registry.find("rc_verbs", Some(device)).is_ok_and(|resource| condition(&resource.notes))
    });
}

/// Resets the addresses of [`DUMMY_DEVICE`], whose link is `s0`, to a link-local address followed by `addresses`.
pub fn configure_dummy_device(addresses: &[&str]) {
    static CREATE: Once = Once::new();
    CREATE.call_once(|| {
        run_script("busybox ip link add s0 type dummy; rdma link add rxe_dummy type rxe netdev s0")
    });
    run_script(
        "busybox ip link set s0 down; busybox ip address flush dev s0; busybox ip link set s0 up",
    );
    wait_for_notes(DUMMY_DEVICE, |notes| {
        notes.contains("GID: 0 (fe80:") && !notes.contains("other peers")
    });
    for address in addresses {
        run_script(&format!("busybox ip address add {address} dev s0"));
        wait_for_gid(DUMMY_DEVICE, address, true);
    }
}

/// Brings up the link between the [`VETH_DEVICES`]. The first has an MTU of 4200, and the second of 1500.
pub fn connect_veth_devices() {
    static CREATE: Once = Once::new();
    // Both ends are in one network namespace, so each must accept packets from a local source address.
    CREATE.call_once(|| {
        run_script(
            "echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
             ip link add a0 mtu 4200 type veth peer b0 mtu 1500
             busybox ip address add 198.51.100.1/24 dev a0
             busybox ip address add 198.51.100.2/24 dev b0
             busybox ip link set b0 up
             rdma link add rxe_a type rxe netdev a0
             rdma link add rxe_b type rxe netdev b0",
        )
    });
    run_script("busybox ip link set a0 up");
    wait_for_gid(VETH_DEVICES[0], "198.51.100.1", true);
    wait_for_gid(VETH_DEVICES[1], "198.51.100.2", true);
}

/// Takes down the link of the first of the [`VETH_DEVICES`].
pub fn disconnect_veth_devices() {
    run_script("busybox ip link set a0 down");
}

/// Drops every packet between the [`VETH_DEVICES`] while `body` runs.
pub fn drop_packets_during(body: impl FnOnce()) {
    run_script("echo 0 >/proc/sys/net/ipv4/conf/all/accept_local");
    body();
    run_script("echo 1 >/proc/sys/net/ipv4/conf/all/accept_local");
}
