//! Tests of GPU identity, peer access and IPC domains. An IPC domain is the set of GPUs that can import each other's
//! memory handles: one clique of a multi-node NVLink fabric, or else the GPUs of one host.
//!
//! Each case runs in its own process, with the listed environment variables. An `Any` case uses the real driver if
//! there is a GPU, and otherwise the mock. A `Mock` case always uses the mock driver and NVML, which `MOCK_CUDA`
//! configures.

use uct_core::provider::Fabric;
use uct_cuda_tests::*;
use uct_test_support::{Overrides, assert_bytes, assert_contains, assert_error, pattern};

const MOCK_CUDA: &str = "MOCK_CUDA";
const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

crate::declare_cases! {
    Any(&[]) => [notes_explain_the_ipc_domain],
    Mock(&[(MOCK_CUDA, "gpus=2,peer_access=0")]) => [gpus_are_identified_by_uuid],
    Mock(&[(MOCK_CUDA, "gpus=2,peer_access=0"), (VISIBLE_DEVICES, "0")]) => [nvml_reports_peer_access_to_a_hidden_gpu],
    Mock(&[(MOCK_CUDA, "gpus=2"), (VISIBLE_DEVICES, "0")]) => [hidden_gpu_with_peer_access_is_reachable],
    // `nvml_fabric=VERSION:STATE:STATUS:CLUSTER:CLIQUE` sets the result of `nvmlDeviceGetGpuFabricInfo`. VERSION is the
    // newest supported struct version, or 0 if NVML lacks the function. STATE is that of the fabric registration: 2 is
    // in progress, and 3 is completed. STATUS is its `nvmlReturn_t`: 0 is success, and 999 is an unknown error. CLUSTER
    // is the value of every byte of the cluster UUID, and CLIQUE is the clique id.
    Mock(&[(MOCK_CUDA, "nvml_fabric=2:3:0:9:4")]) => [completed_fabric_is_the_ipc_domain],
    Mock(&[(MOCK_CUDA, "nvml_fabric=1:3:0:9:4")]) => [older_nvml_reports_the_same_fabric],
    Mock(&[(MOCK_CUDA, "nvml_fabric=2:3:0:0:4")]) => [zero_cluster_uuid_means_no_fabric],
    Mock(&[(MOCK_CUDA, "nvml_fabric=2:2:0:9:4")]) => [incomplete_registration_means_no_fabric],
    Mock(&[(MOCK_CUDA, "nvml_fabric=2:3:999:9:4")]) => [failed_registration_means_no_fabric],
    Mock(&[(MOCK_CUDA, "nvml_fabric=0:3:0:9:4")]) => [nvml_without_fabric_functions_means_no_fabric],
    Mock(&[]) => [missing_nvml_means_no_fabric],
}

/// The interface's notes, which are its human-readable parameter report, name the clique or say why there is none.
fn notes_explain_the_ipc_domain() {
    let node = GpuNode::open(&[]);
    let expected = match node.accelerator.fabric(0) {
        Ok(fabric) => format!("clique {}", fabric.clique),
        Err(reason) => format!("this host ({reason})"),
    };
    assert_contains(node.notes(), &[&expected]);
}

/// Checks whether GPU 0 of this process reaches GPU 0 of a peer with these `CUDA_VISIBLE_DEVICES`.
fn check_peer_reachable(visible_devices: &str) -> uct_core::Result<()> {
    let address =
        PeerProcess::spawn(&[(VISIBLE_DEVICES, visible_devices)]).request(PeerCommand::GetAddress);
    GpuNode::open(&[]).interface().check_reachable(&address)
}

/// Runs `check` twice: before `cuInit`, when only NVML can answer, and after it.
fn check_before_and_after_init(check: impl Fn()) {
    check();
    assert!(!cuda::is_initialized());
    cuda::select_gpu();
    check();
}

fn gpus_are_identified_by_uuid() {
    check_before_and_after_init(|| {
        // Both peers call their GPU `cuda0`.
        check_peer_reachable("0,1").unwrap();
        assert_error(check_peer_reachable("1,0"), &["no peer access"]);
    });
}

fn nvml_reports_peer_access_to_a_hidden_gpu() {
    check_before_and_after_init(|| assert_error(check_peer_reachable("1"), &["no peer access"]));
}

/// The peer's GPU is hidden from this process by `CUDA_VISIBLE_DEVICES`.
fn hidden_gpu_with_peer_access_is_reachable() {
    let (peer, mut node) = (PeerProcess::spawn(&[(VISIBLE_DEVICES, "1")]), GpuNode::open(&[]));
    let (region_len, pattern_seed) = (100, 1);
    let key = peer.share_region(&mut node, region_len, pattern_seed);
    assert_bytes(&node.read_remote(&key), &pattern(pattern_seed, region_len), "the peer's region");
}

fn completed_fabric_is_the_ipc_domain() {
    assert_eq!(
        GpuNode::open(&[]).accelerator.fabric(0),
        Ok(Fabric { cluster: [9; 16], clique: 4 })
    );
}

fn older_nvml_reports_the_same_fabric() {
    completed_fabric_is_the_ipc_domain();
}

#[track_caller]
fn assert_no_fabric(overrides: Overrides<'_>, expected_reason: &str) {
    assert_error(GpuNode::open(overrides).accelerator.fabric(0), &[expected_reason]);
}

fn zero_cluster_uuid_means_no_fabric() {
    assert_no_fabric(&[], "UUID is zero");
}

fn incomplete_registration_means_no_fabric() {
    assert_no_fabric(&[], "state 2");
}

fn failed_registration_means_no_fabric() {
    assert_no_fabric(&[], "error 999");
}

fn nvml_without_fabric_functions_means_no_fabric() {
    assert_no_fabric(&[], "nvmlDeviceGetGpuFabricInfo");
}

fn missing_nvml_means_no_fabric() {
    assert_no_fabric(&[("cuda_nvml_lib", "/no/libnvidia-ml.so.1")], "no NVML");
}
