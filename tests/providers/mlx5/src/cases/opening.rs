//! Tests of opening the device through DEVX or direct verbs, and of the fallbacks when libmlx5 or a capability is
//! missing.

use uct_core::Settings;
use uct_test_support::{Overrides, assert_contains, assert_error, connect_nodes};

use super::{Case, DC, RC};
use crate::fixture::{load_registry, open_node, open_pair, send_and_verify_messages, try_open};
use crate::mock_hca::{find_records, get_sibling_path};

pub fn list_cases() -> Vec<Case> {
    let mut without_libmlx5 = Case::new("opening::rc_verbs_needs_no_libmlx5", "", || {
        assert_contains(get_provider_error(&[]), &["libmlx5.so.1", "ibverbs-providers"]);
        check_transport("rc_verbs", &[]);
    });
    without_libmlx5.mock_hca.without_libmlx5 = true;
    vec![
        without_libmlx5,
        Case::new("opening::rc_verbs_needs_no_mlx5_module", "", rc_verbs_needs_no_mlx5_module),
        Case::new(
            "opening::custom_library_path_has_no_fallback",
            "",
            custom_library_path_has_no_fallback,
        ),
        Case::new(
            "opening::transports_are_used_only_when_named",
            "",
            transports_are_used_only_when_named,
        ),
        Case::new("opening::devx_can_be_disabled", "", devx_can_be_disabled),
        Case::new(
            "opening::devx_creates_only_the_listed_objects",
            "",
            devx_creates_only_the_listed_objects,
        ),
        Case::new(
            "opening::direct_verbs_work_without_devx",
            "devx=no",
            direct_verbs_work_without_devx,
        ),
        Case::new("opening::rc_works_without_dc", "dc=no", rc_works_without_dc),
        Case::new("opening::rc_works_without_devx_or_dc", "devx=no,dc=no", rc_works_without_dc),
        Case::new("opening::plain_doorbell_works_without_blueflame", "blueflame=no", || {
            assert_contains(check_transport(RC, &[]), &["doorbell: plain"]);
        }),
        Case::new(
            "opening::atomic_mode_mismatch_is_rejected",
            "",
            atomic_mode_mismatch_is_rejected,
        ),
    ]
}

/// Checks that `transport` delivers messages, and returns the notes of its interface.
#[track_caller]
fn check_transport(transport: &str, overrides: Overrides<'_>) -> String {
    let [mut client, mut server] = open_pair(transport, overrides);
    let connection = connect_nodes(&mut client, &mut server).unwrap();
    send_and_verify_messages(&mut client, &mut server, connection, 10);
    client.notes().into()
}

/// Returns the reason why the mlx5 provider is unavailable.
fn get_provider_error(overrides: Overrides<'_>) -> String {
    let registry = load_registry(overrides);
    let provider = registry.providers().iter().find(|provider| provider.name == "ib_mlx5");
    provider.unwrap().unavailable.as_ref().expect("the provider should be unavailable").to_string()
}

fn rc_verbs_needs_no_mlx5_module() {
    let (module_dir, module) = (tempfile::tempdir().unwrap(), "libuctrs_ib.so");
    std::fs::copy(get_sibling_path(module), module_dir.path().join(module)).unwrap();
    let overrides = [("module_dir", module_dir.path().to_str().unwrap())];
    assert!(load_registry(&overrides).find(RC, None).is_err());
    check_transport("rc_verbs", &overrides);
    assert!(find_records("QUERY_HCA_CAP").is_empty());
}

fn custom_library_path_has_no_fallback() {
    let error = get_provider_error(&[("ib_mlx5_lib", "/nowhere/libmlx5.so")]);
    assert_contains(error, &["/nowhere/libmlx5.so", "UCT_IB_MLX5_LIB"]);
    assert_contains(get_provider_error(&[("ib_mlx5_lib", "libm.so.6")]), &["mlx5dv_is_supported"]);
}

fn transports_are_used_only_when_named() {
    let list_transports = |overrides| {
        let registry = load_registry(overrides);
        let usable = registry.usable().filter(|resource| resource.name == "mlx5_0:1");
        usable.map(|resource| resource.transport.clone()).collect::<Vec<_>>()
    };
    assert_eq!(list_transports(&[]), ["rc_verbs"]);
    assert_eq!(list_transports(&[("tls", "^tcp")]), ["rc_verbs"]);
    assert_eq!(list_transports(&[("tls", "dc_mlx5,shm")]), [DC]);
    assert_contains(
        check_transport(RC, &[]),
        &["only on a model", "access: DEVX", "doorbell: BlueFlame"],
    );
}

fn devx_can_be_disabled() {
    for transport in [RC, DC] {
        let notes = check_transport(transport, &[("ib_mlx5_devx", "No")]);
        assert_contains(notes, &["direct verbs", "UCT_IB_MLX5_DEVX is no"]);
    }
    assert!(find_records("CREATE_QP").is_empty());
    let neither = [("ib_mlx5_devx", "no"), ("ib_mlx5_dv", "no")];
    assert_error(try_open(RC, &neither), &["left to rc_verbs"]);
    check_transport("rc_verbs", &neither);
    check_transport(RC, &[("ib_mlx5_dv", "no")]);

    let registry = load_registry(&[]);
    let resource = registry.find(RC, None).unwrap();
    let interface_settings = Settings::default().with("ib_mlx5_devx", "no");
    let error = resource
        .open_domain()
        .unwrap()
        .open_interface(resource, &interface_settings)
        .err()
        .unwrap();
    assert_contains(error, &["UCT_IB_MLX5_DEVX", "whole memory domain"]);
}

fn devx_creates_only_the_listed_objects() {
    let count_objects = || {
        ["CREATE_CQ", "CREATE_RMP", "CREATE_QP", "CREATE_DCT"].map(|name| find_records(name).len())
    };
    for (transport, objects, expected) in [
        (RC, "none", [0, 0, 0, 0]),
        (RC, "rcqp", [0, 0, 2, 0]),
        (RC, "RCQP, rcsrq", [0, 2, 2, 0]),
        (RC, "^rcsrq", [2, 0, 2, 0]),
        (DC, "dct", [0, 0, 0, 2]),
        (DC, "dci", [0, 0, 2, 0]),
        (DC, "auto", [2, 2, 2, 2]),
    ] {
        let before = count_objects();
        check_transport(transport, &[("ib_mlx5_devx_objects", objects)]);
        let after = count_objects();
        assert_eq!(std::array::from_fn(|i| after[i] - before[i]), expected, "{objects}");
    }
    assert_error(try_open(RC, &[("ib_mlx5_devx_objects", "cq")]), &["list rcqp beside cq"]);
    assert_error(try_open(RC, &[("ib_mlx5_devx_objects", "rcpq")]), &["`rcpq`", "rcqp"]);
}

fn direct_verbs_work_without_devx() {
    for transport in [RC, DC] {
        assert_contains(check_transport(transport, &[]), &["direct verbs", "no DEVX context"]);
    }
    assert_error(try_open(RC, &[("ib_mlx5_devx", "yes")]), &["UCT_IB_MLX5_DEVX=yes", "no DEVX"]);
    assert_error(try_open(RC, &[("ib_mlx5_dv", "no")]), &["left to rc_verbs", "no DEVX context"]);
}

fn rc_works_without_dc() {
    assert_error(try_open(DC, &[]), &["has no DC", "use rc_mlx5"]);
    check_transport(RC, &[]);
}

fn atomic_mode_mismatch_is_rejected() {
    for transport in [RC, DC] {
        let mut direct_verbs_node = open_node(transport, &[("ib_mlx5_devx", "no")]);
        let result = connect_nodes(&mut open_node(transport, &[]), &mut direct_verbs_node);
        assert_error(result, &["masked atomics", "only one end"]);
    }
}
