//! Tests that drop proxies, streams and pinned memory while streams still have work.
//!
//! The *proxy* is a host thread that performs transfers on behalf of GPU streams. An *inbox* is the target of a
//! put-with-signal: a counter (the signal) and an optional region. An *outbox* is the initiator's handle to it. A
//! region's *owner* is a reference-counted object that the library holds for as long as it uses the memory. With
//! `WAIT_ON_SYNC`, the mock driver blocks wherever CUDA would synchronize the device, so an unpin at the wrong time
//! hangs the test.
//!
//! `run_ranks(n, configs, body)` runs `body` in `n` processes for each configuration: `MAPPED` is shared memory and
//! CUDA IPC, `NETWORK` maps nothing, and `HOST_*` has no GPU. `allocate(seed, len)` fills a region with
//! `pattern(seed, len)`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use uct::Access;
use uct_core::provider::{self, ResourceRequest, StreamCommand};
use uct_cuda_tests::*;
use uct_test_support::worker::{SHORT_TIMEOUT, TIMEOUT};
use uct_test_support::{MIB, assert_bytes, pattern, read_region, wait_until};

use crate::WAIT_ON_SYNC;

// `Any(settings)` runs a case on the mock driver or on a real GPU, with those environment settings.
crate::declare_cases! {
    Any(&[]) => [larger_registration_replaces_one_pending_release, dropped_stream_releases_its_regions],
    Any(&[WAIT_ON_SYNC]) => [unpin_is_deferred_while_a_stream_waits, drop_does_not_block_while_a_stream_waits],
    Any(&[("UCT_CLOSE_TIMEOUT", "50ms")]) => [
        dropping_a_proxy_unblocks_its_streams, late_signal_does_not_block_stream_after_proxy_drop,
    ],
}

/// Registers host memory. Returns the region and its owner, whose strong count falls to 1 when the region is released.
fn register_refcounted_buffer(rank: &Rank) -> (uct::Region, Arc<Vec<u8>>) {
    let bytes = Arc::new(pattern(3, MIB));
    // SAFETY: the region owns a reference to the bytes, and only reads them.
    let region = unsafe {
        rank.proxy.context().register(
            bytes.as_ptr().cast_mut(),
            MIB,
            Access::empty(),
            Some(bytes.clone()),
        )
    };
    (region.unwrap(), bytes)
}

fn dropping_a_proxy_unblocks_its_streams() {
    run_ranks(1, &[JobConfig::MAPPED], |rank| {
        cuda::select_gpu();
        let (self_peer, handle, region, start) =
            (rank.peers[0], cuda::create_stream(), rank.allocate(1, 100), Instant::now());
        let inbox = rank.proxy.inbox(self_peer, None).unwrap();
        // SAFETY: the stream is never destroyed.
        let mut stream = unsafe { rank.proxy.stream(0, handle) }.unwrap();
        stream
            .receive(self_peer, 0, region.slice(..))
            .and_then(|_| stream.wait_signal(&inbox, 1))
            .unwrap();
        drop((inbox, stream, rank));
        cuda::synchronize_stream(handle);
        assert!(Some(start.elapsed()) < TIMEOUT);
        assert_bytes(&read_region(&region), &pattern(1, 100), "the region");
    });
}

fn unpin_is_deferred_while_a_stream_waits() {
    run_ranks(1, &[JobConfig::MAPPED], |mut rank| {
        let (target, (source, bytes)) = (rank.allocate(1, MIB), register_refcounted_buffer(&rank));
        let [(inbox, outbox), (unblock_inbox, unblock_outbox)] =
            [Some(&target), None].map(|region| rank.create_loopback_mailbox(region));
        let mut host_stream = rank.proxy.host_stream().unwrap();
        rank.stream.wait_signal(&unblock_inbox, 1).unwrap();
        rank.stream.put_signal(source.slice(..), &outbox, 0).unwrap();
        drop(source);
        // The timed-out call enqueues a doorbell write between the put and the next wait.
        rank.stream.synchronize(SHORT_TIMEOUT).unwrap_err();
        rank.stream.wait_signal(&unblock_inbox, 2).unwrap();
        host_stream
            .signal(&unblock_outbox)
            .and_then(|()| host_stream.wait_signal(&inbox, 1))
            .unwrap();
        std::thread::sleep(Duration::from_millis(50));
        rank.stream.check().unwrap();
        host_stream.signal(&unblock_outbox).unwrap();
        rank.synchronize();
        assert_eq!(Arc::strong_count(&bytes), 1);
        assert_bytes(&read_region(&target), &bytes, "the target");
    });
}

fn drop_does_not_block_while_a_stream_waits() {
    run_ranks(1, &[JobConfig::MAPPED, JobConfig::NETWORK], |mut rank| {
        let (target, (source, bytes)) = (rank.allocate(1, MIB), register_refcounted_buffer(&rank));
        let context = rank.proxy.context();
        let mut worker = context.worker().unwrap();
        let address = worker.address().to_vec();
        let self_peer = worker.add_peer(&address).unwrap();
        let key = worker.unpack(self_peer, target.key(), TIMEOUT).unwrap();
        let put = worker.put(source.slice(..), key.at(0)).unwrap();
        worker.wait(put).unwrap();
        let other_proxy = uct::Proxy::start(worker).unwrap();
        let inbox = other_proxy.inbox(self_peer, Some(&target)).unwrap();
        let outbox = other_proxy.outbox(self_peer, inbox.key(), TIMEOUT).unwrap();
        let mut stream = other_proxy.new_stream(0).unwrap();
        stream.put_signal(source.slice(..), &outbox, 0).unwrap();
        stream.wait_signal(&inbox, 1).and_then(|()| stream.synchronize(TIMEOUT)).unwrap();

        let (unblock_inbox, unblock_outbox) = rank.create_loopback_mailbox(None);
        rank.stream.wait_signal(&unblock_inbox, 1).unwrap();
        drop((key, inbox, outbox, stream, other_proxy, source, target));
        rank.proxy.host_stream().unwrap().signal(&unblock_outbox).unwrap();
        rank.synchronize();
        // The worker's put has pinned `source`. Waiting does not unpin memory; the next explicit free does.
        drop(rank.allocate(1, 1));
        assert_eq!(Arc::strong_count(&bytes), 1);
    });
}

fn larger_registration_replaces_one_pending_release() {
    run_ranks(1, &[JobConfig::MAPPED], |mut rank| {
        let (target, bytes) = (rank.allocate(1, MIB), Arc::new(pattern(3, MIB)));
        let [(inbox, outbox), (unblock_inbox, unblock_outbox)] =
            [Some(&target), None].map(|region| rank.create_loopback_mailbox(region));
        // SAFETY: each region owns a reference to the bytes, and only reads them.
        let [half, whole] = [MIB / 2, MIB].map(|len| unsafe {
            let start = bytes.as_ptr().cast_mut();
            rank.proxy.context().register(start, len, Access::empty(), Some(bytes.clone())).unwrap()
        });
        rank.stream.put_signal(half.slice(..), &outbox, 0).unwrap();
        rank.synchronize();

        let (mut waiting_stream, mut host_stream) =
            (rank.proxy.new_stream(0).unwrap(), rank.proxy.host_stream().unwrap());
        waiting_stream.wait_signal(&unblock_inbox, 1).unwrap();
        drop(half);
        host_stream.signal(&unblock_outbox).unwrap();
        rank.stream.put_signal(whole.slice(..), &outbox, 0).unwrap();
        rank.stream.wait_signal(&inbox, 2).unwrap();
        rank.synchronize();
        assert_bytes(&read_region(&target), &bytes, "the target");
    });
}

fn late_signal_does_not_block_stream_after_proxy_drop() {
    run_ranks(1, &[JobConfig::MAPPED], |rank| {
        cuda::select_gpu();
        let (handle, accelerator) =
            (cuda::create_stream(), rank.proxy.context().accelerator().unwrap().clone());
        let inbox = rank.proxy.inbox(rank.peers[0], None).unwrap();
        // SAFETY: the stream is never destroyed, `flag` outlives the stream's wait, and a proxy that is dropped
        // with pending work leaks the inbox's counters.
        unsafe {
            let flag = accelerator.create_resource(0, ResourceRequest::PinnedMemory(8)).unwrap();
            let [start_flag, wait_counter] =
                [flag.handle as *mut u64, inbox.address(0).unwrap().add(1).cast_mut()]
                    .map(|word| AtomicU64::from_ptr(word));
            let mut stream = rank.proxy.stream(0, handle).unwrap();
            let wait = [StreamCommand::WaitValue { address: flag.handle, value: 1 }];
            accelerator.enqueue(provider::Stream { device: 0, handle }, &wait).unwrap();
            stream.wait_signal(&inbox, 2).unwrap();
            // The first signal arrives after the proxy has set the counter to unblock the stream, and before the stream
            // reaches its wait.
            let late_signal = std::thread::spawn(move || {
                wait_until("the proxy to unblock the stream", || {
                    wait_counter.load(Ordering::SeqCst) != 0
                });
                std::thread::sleep(Duration::from_millis(20));
                [wait_counter, start_flag].iter().for_each(|word| word.store(1, Ordering::SeqCst));
            });
            drop((inbox, stream, rank));
            late_signal.join().unwrap();
            cuda::synchronize_stream(handle);
        }
    });
}

fn dropped_stream_releases_its_regions() {
    run_ranks(1, &[JobConfig::MAPPED], |mut rank| {
        let (target, (source, bytes)) = (rank.allocate(1, MIB), register_refcounted_buffer(&rank));
        let [(_inbox, outbox), (unblock_inbox, unblock_outbox)] =
            [Some(&target), None].map(|region| rank.create_loopback_mailbox(region));
        let (mut stream, mut host_stream) =
            (rank.proxy.new_stream(0).unwrap(), rank.proxy.host_stream().unwrap());
        stream.wait_signal(&unblock_inbox, 1).unwrap();
        stream.put_signal(source.slice(..), &outbox, 0).unwrap();
        drop((source, stream));
        host_stream.signal(&unblock_outbox).unwrap();
        while Arc::strong_count(&bytes) > 1 {
            host_stream.synchronize(TIMEOUT).unwrap();
        }
        rank.stream.signal(&outbox).unwrap();
        rank.synchronize();
    });
}
