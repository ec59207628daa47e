//! The library leaves the program's contexts and captures unchanged, and explains a driver that it cannot use.
//!
//! An `Any` case runs on a GPU or else on the mock driver, with the listed environment variables. A `Mock` case always
//! runs on the mock driver, which `MOCK_CUDA` configures. A `Real` case needs a GPU. A `GpuNode` is a `cuda_ipc`
//! interface, and a `PeerProcess` is another process that owns GPU memory. The helpers that create a region end with
//! `len, seed`, and fill it with `pattern(seed, len)` unless `seed` is 0.

use uct_core::provider::{Stream, StreamState};
use uct_core::{Event, Registry};
use uct_cuda_tests::*;
use uct_test_support::{
    Overrides, assert_bytes, assert_contains, assert_error, make_settings, pattern, read_region,
    wait_until,
};

crate::declare_cases! {
    Any(&[]) => [
        discovery_creates_no_context, calls_preserve_the_context_of_any_thread, graph_capture_is_not_invalidated,
        missing_or_wrong_library_is_reported,
    ],
    Real => [foreign_context_stays_current],
    Mock(&[("MOCK_CUDA", "stub=1")]) => [stub_library_is_reported],
    Mock(&[("CUDA_VISIBLE_DEVICES", "")]) => [no_visible_gpu_is_reported],
}

fn discovery_creates_no_context() {
    // SAFETY: the flags are 0.
    unsafe { cuda::call("cuInit", &[0]) };
    let mut node = GpuNode::open(&[]);
    let address = node.address();
    node.interface().check_reachable(&address).unwrap();
    node.accelerator.identity(0).unwrap();
    let _ = node.accelerator.fabric(0);
    assert_eq!(node.accelerator.current_device(), None);
    assert!(!cuda::has_primary_context());
    let _region = node.allocate_on_gpu(1, 0);
    assert!(cuda::has_primary_context());
}

fn get_from_new_peer() {
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let key = peer.share_region(&mut node, 1000, 1);
    assert_bytes(&node.read_remote(&key), &pattern(1, 1000), "the peer's region");
}

fn calls_preserve_the_context_of_any_thread() {
    cuda::select_gpu();
    let (memory, context) =
        (GpuMemory::allocate(Allocator::Malloc, 1000), cuda::get_current_context());
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let key = peer.share_region(&mut node, 1000, 1);
    assert_eq!(cuda::get_current_context(), context);
    let interface = node.interface();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: the region is dropped before `memory`.
            let region = unsafe {
                interface.domain().register(memory.address as _, 1000, uct::Access::all())
            };
            let (region, mut result) = (region.unwrap(), None);
            interface.get_into(region.slice(..), key.at(0), 0).unwrap();
            wait_until("the completion", || {
                interface.progress(|_, event| {
                    if let Event::Completed(completion) = event {
                        result = Some(completion.result);
                    }
                });
                result.is_some()
            });
            assert_eq!(result, Some(Ok(0)));
            assert_bytes(&read_region(&region), &pattern(1, 1000), "the target of the get");
            assert_eq!(cuda::get_current_context(), 0);
        });
    });
}

fn foreign_context_stays_current() {
    cuda::select_gpu();
    // SAFETY: the arguments are flags and an ordinal.
    let context = unsafe { cuda::call_for_output("cuCtxCreate_v2", &[0, 0]) };
    get_from_new_peer();
    assert_eq!(cuda::get_current_context(), context);
    let memory = GpuMemory::allocate(Allocator::Malloc, 8);
    // SAFETY: any region is dropped before `memory`.
    assert_error(unsafe { GpuNode::open(&[]).register(&memory, 0, 8, 0) }, &["primary context"]);
}

fn graph_capture_is_not_invalidated() {
    cuda::select_gpu();
    let (stream, mut graph) = (Stream { device: 0, handle: cuda::create_stream() }, 0_usize);
    // SAFETY: the stream is live, and `graph` is the output. `cuStreamEndCapture` fails for an invalidated capture.
    unsafe {
        cuda::call("cuStreamBeginCapture_v2", &[stream.handle, 0]);
        get_from_new_peer();
        assert_eq!(GpuNode::open(&[]).accelerator.query_stream(stream), Ok(StreamState::Capturing));
        cuda::call("cuStreamEndCapture", &[stream.handle, &raw mut graph as usize]);
    }
}

#[track_caller]
fn assert_provider_unavailable(overrides: Overrides<'_>, expected_reason: &str) {
    let registry = Registry::load(make_settings(overrides).merge_env().unwrap(), &[]).unwrap();
    let provider =
        registry.providers().iter().find(|provider| provider.name == "cuda_ipc").unwrap();
    assert_contains(
        provider.unavailable.as_ref().expect("the provider is available"),
        &[expected_reason],
    );
}

fn missing_or_wrong_library_is_reported() {
    assert_provider_unavailable(&[("cuda_lib", "/no/libcuda.so.1")], "no CUDA driver");
    assert_provider_unavailable(&[("cuda_lib", "libm.so.6")], "libm.so.6: missing symbol cu");
}

fn stub_library_is_reported() {
    assert_provider_unavailable(&[], "stub");
}

fn no_visible_gpu_is_reported() {
    assert_provider_unavailable(&[], "CUDA_VISIBLE_DEVICES");
}
