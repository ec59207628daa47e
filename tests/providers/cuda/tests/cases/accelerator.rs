//! Tests of the `Accelerator` trait, the vendor-neutral wrapper of the CUDA driver, called through the provider ABI.
//!
//! An `Any` case runs on a GPU or else on the mock driver, with the listed environment variables. A `GpuNode` is a
//! `cuda_ipc` interface, and a `PeerProcess` is another process that owns GPU memory. The helpers that create a region
//! end with `len, seed`, and fill it with `pattern(seed, len)` unless `seed` is 0.

use std::sync::atomic::{AtomicU64, Ordering};

use uct_core::MemoryType;
use uct_core::abi::Span;
use uct_core::provider::{
    CopyDescriptor, PointerAttributes, ResourceRequest, RmaDescriptor, Stream, StreamCommand,
    StreamState,
};
use uct_cuda_tests::*;
use uct_test_support::{MIB, assert_bytes, pattern, read_region, wait_until};

crate::declare_cases! {
    Any(&[]) => [
        pointer_attributes_match_the_allocator, host_registrations_are_reference_counted,
        commands_run_in_order_without_blocking_the_host, kernel_reads_its_descriptor_when_it_runs,
        streams_signal_between_processes,
    ],
}

fn pointer_attributes_match_the_allocator() {
    cuda::select_gpu();
    let accelerator = GpuNode::open(&[]).accelerator;
    for allocator in Allocator::all() {
        let shareable = Allocator::SHAREABLE.contains(&allocator);
        let memory = GpuMemory::allocate(allocator, MIB);
        assert_eq!(
            accelerator.query_pointer(memory.address + 5),
            PointerAttributes { memory: MemoryType::Gpu, device: 0, pinned: false, shareable }
        );
    }
    // SAFETY: the request refers to no existing memory.
    let pinned =
        unsafe { accelerator.create_resource(0, ResourceRequest::PinnedMemory(100)) }.unwrap();
    assert_eq!(
        accelerator.query_pointer(pinned.handle),
        PointerAttributes { pinned: true, ..PointerAttributes::default() }
    );
    for host_address in [0, &raw const pinned as usize] {
        assert_eq!(accelerator.query_pointer(host_address), PointerAttributes::default());
    }
    assert_eq!(accelerator.current_device(), Some(0));
}

fn host_registrations_are_reference_counted() {
    let (accelerator, bytes) = (GpuNode::open(&[]).accelerator, vec![0_u8; MIB]);
    let address = bytes.as_ptr() as usize;
    // SAFETY: `bytes` outlives the registrations.
    let pin_range = |offset: usize, len| unsafe {
        accelerator.create_resource(0, ResourceRequest::Pin { address: address + offset, len })
    };
    let (outer, inner) = (pin_range(0, MIB / 2).unwrap(), pin_range(100, 100).unwrap());
    assert!(pin_range(100, MIB / 2).is_err());
    drop(outer);
    assert!(accelerator.query_pointer(address + 100).pinned);
    drop(inner);
    assert!(!accelerator.query_pointer(address + 100).pinned);
}

fn commands_run_in_order_without_blocking_the_host() {
    use ResourceRequest::{CopyPlan, Event, Memory, PinnedMemory};
    let accelerator = GpuNode::open(&[]).accelerator;
    // SAFETY: all memory comes from the accelerator, and is kept until the streams are idle.
    unsafe {
        let create = |request| accelerator.create_resource(0, request).unwrap();
        let [host, flags, device] =
            [PinnedMemory(4096), PinnedMemory(16), Memory(4096)].map(create);
        let [first, second, event] =
            [ResourceRequest::Stream, ResourceRequest::Stream, Event].map(create);
        let streams = [&first, &second].map(|stream| Stream { device: 0, handle: stream.handle });
        let first_column = [RmaDescriptor {
            local: device.handle as u64,
            remote: host.handle as u64,
            len: 8,
            count: 64,
            local_stride: 64,
            remote_stride: 8,
            ..RmaDescriptor::default()
        }];
        let plan = create(CopyPlan(Span::new(&first_column)));

        let upload = [
            StreamCommand::WaitValue { address: flags.handle, value: 1 },
            StreamCommand::Copy { to: device.handle, from: host.handle, len: 4096 },
            StreamCommand::RecordEvent(event.handle),
        ];
        let download = [
            StreamCommand::WaitEvent(event.handle),
            StreamCommand::CopyPlan(plan.handle),
            StreamCommand::WriteValue { address: flags.handle + 8, value: 7 },
        ];
        accelerator.enqueue(streams[0], &upload).unwrap();
        accelerator.enqueue(streams[1], &download).unwrap();
        assert_eq!(accelerator.query_stream(streams[1]), Ok(StreamState::Busy));
        assert_eq!(accelerator.query_event(0, event.handle), Ok(false));

        let source = pattern(1, 4096);
        accelerator.copy(host.handle, source.as_ptr() as usize, 4096).unwrap();
        let [start_flag, done_flag] =
            [0, 8].map(|offset| AtomicU64::from_ptr((flags.handle + offset) as _));
        // The store pairs with the first stream's wait, and the load with the second stream's write.
        start_flag.store(1, Ordering::Release);
        wait_until("the stream's write", || done_flag.load(Ordering::Acquire) == 7);
        let expected: Vec<_> = source.chunks(64).flat_map(|row| &row[..8]).copied().collect();
        assert_bytes(
            std::slice::from_raw_parts(host.handle as _, 512),
            &expected,
            "the first column",
        );
        assert_eq!(accelerator.query_event(0, event.handle), Ok(true));
        wait_until("an idle stream", || {
            accelerator.query_stream(streams[1]) == Ok(StreamState::Idle)
        });
    }
}

fn kernel_reads_its_descriptor_when_it_runs() {
    cuda::select_gpu();
    let (node, stream) = (GpuNode::open(&[]), Stream { device: 0, handle: cuda::create_stream() });
    let (max_len, source) = (MIB, node.allocate_on_gpu(MIB + 16, 1));
    for (source_offset, len) in [(0, 0), (1, 1), (3, 8192), (0, 8193), (9, max_len)] {
        let (target, mut expected) = (node.allocate_on_gpu(MIB + 16, 2), pattern(2, MIB + 16));
        // SAFETY: the descriptor names ranges inside the two regions, and all memory is kept until the stream is idle.
        unsafe {
            let pinned =
                node.accelerator.create_resource(0, ResourceRequest::PinnedMemory(32)).unwrap();
            // The descriptor takes the first 24 bytes. An indirect copy reads its addresses and length from there.
            let (descriptor, start_flag) = (pinned.handle, pinned.handle + 24);
            let commands = [
                // The empty copy loads the kernels before the stream waits.
                StreamCommand::IndirectCopy { descriptor, max_len: 0 },
                StreamCommand::WaitValue { address: start_flag, value: 1 },
                StreamCommand::IndirectCopy { descriptor, max_len },
            ];
            node.accelerator.enqueue(stream, &commands).unwrap();
            let (to, from) =
                (target.as_ptr() as u64 + 5, source.as_ptr() as u64 + source_offset as u64);
            (descriptor as *mut CopyDescriptor).write(CopyDescriptor { to, from, len: len as u64 });
            // Pairs with the stream's wait.
            AtomicU64::from_ptr(start_flag as _).store(1, Ordering::Release);
            cuda::synchronize_stream(stream.handle);
        }
        expected[5..][..len].copy_from_slice(&pattern(1, source_offset + len)[source_offset..]);
        assert_bytes(&read_region(&target), &expected, format_args!("a copy of {len} bytes"));
    }
}

fn streams_signal_between_processes() {
    const ROUND_COUNT: u64 = 20;
    cuda::select_gpu();
    let (peer, mut node) = (PeerProcess::spawn(&[]), GpuNode::open(&[]));
    let key = peer.share_region(&mut node, 16, 0);
    let stream = Stream { device: 0, handle: cuda::create_stream() };
    let address = key.direct().unwrap().as_ptr() as usize;
    // SAFETY: the key covers both words, and outlives the stream's work.
    unsafe {
        for value in 1..=ROUND_COUNT {
            let commands = [
                StreamCommand::WriteValue { address, value },
                StreamCommand::WaitValue { address: address + 8, value },
            ];
            node.accelerator.enqueue(stream, &commands).unwrap();
        }
        assert_eq!(node.accelerator.query_stream(stream), Ok(StreamState::Busy));
    }
    peer.request(PeerCommand::EnqueueEcho { region_id: 0, round_count: ROUND_COUNT });
    cuda::synchronize_stream(stream.handle);
    assert_eq!(peer.read_region(0), [ROUND_COUNT; 2].map(u64::to_ne_bytes).as_flattened());
}
