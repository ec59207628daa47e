//! A process that uses no GPU memory does not initialize CUDA, so the children that it forks can use CUDA.
//!
//! An `Any` case runs on a GPU or else on the mock driver, with the listed environment variables. A `Mock` case always
//! runs on the mock driver, which `MOCK_CUDA` configures. A `GpuNode` is a `cuda_ipc` interface, and a `PeerProcess` is
//! another process that owns GPU memory. The helpers that create a region end with `len, seed`, and fill it with
//! `pattern(seed, len)` unless `seed` is 0.

use uct::{Access, MemoryType};
use uct_core::Registry;
use uct_cuda_tests::*;
use uct_test_support::{ChildProcess, MIB, assert_bytes, assert_error, pattern, read_region};

crate::declare_cases! {
    Any(&[]) => [
        host_only_job_leaves_cuda_usable_in_a_forked_child, child_forked_after_cuda_init_gets_an_explanation,
        gpus_are_listed_alike_before_and_after_cuda_init,
    ],
    // The list selects GPU 3 by index and GPU 1 by UUID prefix. Index 9 is invalid, so the driver ignores the rest.
    Mock(&[("MOCK_CUDA", "gpus=4"), ("CUDA_VISIBLE_DEVICES", "3,GPU-a1,9,0")]) => [visible_devices_apply_before_cuda_init],
    Mock(&[("MOCK_CUDA", "gpus=2,mixed_models=1,peer_access=0")]) => [unpredictable_device_order_does_not_hide_a_peer],
}

/// Runs `body` in a forked child, and asserts that it succeeds.
#[track_caller]
fn run_in_forked_child(body: impl FnOnce()) {
    // SAFETY: the library has started no thread, and the threads of the driver hold no lock that the child takes.
    unsafe { ChildProcess::fork(|_| body()) }.join();
}

fn use_gpu_in_new_context() {
    cuda::select_gpu();
    let region = JobConfig::MAPPED.create_context().allocate_on_gpu(0, 100, Access::all()).unwrap();
    region.write(0, &pattern(1, 100)).unwrap();
    assert_bytes(&read_region(&region), &pattern(1, 100), "the child's GPU region");
}

fn host_only_job_leaves_cuda_usable_in_a_forked_child() {
    let config = JobConfig { transports: "shm,tcp,cuda_ipc", has_gpu: true };
    let (context, directory) = (config.create_context(), tempfile::tempdir().unwrap());
    let mut worker = context.worker().unwrap();
    let bootstrap = uct::bootstrap::Bootstrap::new().rank(0, 1).file(directory.path().join("id"));
    let peer = bootstrap.join(&mut worker).unwrap().peer(0);
    assert_eq!(worker.choice(peer, MemoryType::Gpu).unwrap().chosen.unwrap().transport, "cuda_ipc");

    let [source, target] = [(); 2].map(|()| context.allocate(MIB, Access::all()).unwrap());
    let receive = worker.receive((peer, 0), target.slice(..)).unwrap();
    let send = worker.send(peer, 0, source.slice(..)).unwrap();
    worker.wait(receive).and_then(|_| worker.wait(send)).unwrap();
    context.accelerator().unwrap().release_idle_memory();
    assert!(!cuda::is_initialized());
    run_in_forked_child(use_gpu_in_new_context);

    // The worker's address predates `cuInit`, and still leads to its GPU.
    let region = context.allocate_on_gpu(0, 100, Access::all()).unwrap();
    let key = worker.unpack(peer, region.key(), uct_test_support::worker::TIMEOUT).unwrap();
    assert_eq!(key.path(), uct::Path::Native);
}

/// This also shows that the mock driver, like the real one, fails in such a child.
fn child_forked_after_cuda_init_gets_an_explanation() {
    cuda::select_gpu();
    run_in_forked_child(|| {
        // SAFETY: the flags are 0.
        assert_eq!(unsafe { cuda::try_call("cuInit", &[0]) }, cuda::NOT_INITIALIZED);
        let context = JobConfig::MAPPED.create_context();
        context.worker().unwrap();
        assert_error(context.allocate_on_gpu(0, 100, Access::all()), &["forked after"]);
    });
}

/// Returns the name and notes of each GPU. The notes contain its model, UUID and PCI address.
fn describe_gpus() -> Vec<(String, String)> {
    let registry = Registry::from_env().unwrap();
    let gpus = registry.usable().filter(|resource| resource.transport == "cuda_ipc");
    gpus.map(|gpu| (gpu.name.clone(), gpu.notes.clone())).collect()
}

fn gpus_are_listed_alike_before_and_after_cuda_init() {
    let predicted = describe_gpus();
    assert!(!predicted.is_empty() && !cuda::is_initialized());
    cuda::select_gpu();
    let actual = describe_gpus();
    assert_eq!(predicted.len(), actual.len());
    for (predicted, actual) in std::iter::zip(predicted, actual) {
        assert!(
            predicted == actual || predicted.1.contains("estimated"),
            "{predicted:?} != {actual:?}"
        );
    }
}

fn visible_devices_apply_before_cuda_init() {
    let [(_, first), (_, second)] = describe_gpus().try_into().unwrap();
    assert!(
        first.ends_with("0000:a3:00.0") && second.ends_with("0000:a1:00.0"),
        "{first}\n{second}"
    );
    gpus_are_listed_alike_before_and_after_cuda_init();
}

/// Both processes use `cuda0`. The peer knows which GPU that is, but NVML lists the other one first.
fn unpredictable_device_order_does_not_hide_a_peer() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    assert!(!cuda::is_initialized());
    let (region_len, pattern_seed) = (100, 1);
    let key = peer.share_region(&mut node, region_len, pattern_seed);
    assert_bytes(&node.read_remote(&key), &pattern(pattern_seed, region_len), "the peer's region");
}
