//! Tests of when streams release memory, that they never synchronize the GPU to do so, and of closing and aborting.
//!
//! A region's *owner* is a reference-counted object that the library holds for as long as it uses the memory. The
//! *proxy* is a host thread that performs transfers on behalf of GPU streams. An *inbox* is the target of a
//! put-with-signal: a counter (the signal) and an optional region. An *outbox* is the initiator's handle to it. An
//! *arena* is a sender's GPU buffer for messages, which its receivers map by CUDA IPC. A `BlockedStream` is a CUDA
//! stream that waits until it is dropped.
//!
//! An `Any` case runs on a GPU or else on the mock driver, with the listed environment variables. A `Mock` case always
//! runs on the mock. `run_ranks(n, configs, body)` runs `body` in `n` processes for each configuration: `MAPPED` is
//! shared memory and CUDA IPC, `NETWORK` maps nothing, and `HOST_*` has no GPU. `allocate(seed, len)` fills a region
//! with `pattern(seed, len)`.

use std::sync::Arc;

use uct::{Access, ErrorKind, Region, StreamOp};
use uct_cuda_tests::cuda::BlockedStream;
use uct_cuda_tests::*;
use uct_test_support::worker::{SHORT_TIMEOUT, TIMEOUT};
use uct_test_support::{MIB, assert_bytes, pattern, read_region, wait_until};

crate::declare_cases! {
    Any(&[]) => [
        owners_are_released_without_another_call, pageable_memory_receives_from_an_arena,
        wait_for_stream_waits_for_one_stream_only, capturing_streams_are_refused_by_name,
        close_waits_for_live_streams, local_abort_is_reported_once_with_its_reason,
        bounce_buffers_are_reused_across_lengths,
    ],
    Mock(&[crate::ABORT_ON_SYNC]) => [stream_calls_never_synchronize_the_gpu],
}

/// Registers the memory of `backing` again, with an owner whose count falls to 1 when the new region is released.
fn register_with_owner(rank: &Rank, backing: &Region) -> (Region, Arc<Region>) {
    let (context, owner) = (rank.proxy.context(), Arc::new(backing.clone()));
    // SAFETY: `owner` keeps the memory valid.
    let region = unsafe {
        context.register(backing.as_ptr(), backing.len(), Access::LOCAL_WRITE, Some(owner.clone()))
    };
    (region.unwrap(), owner)
}

fn enqueue_self_message(rank: &mut Rank, source: &Region, target: &Region) {
    let (peer, source, target) = (rank.peers[0], source.slice(..), target.slice(..));
    let receive = StreamOp::Receive { peer, tag: 0, target, receipt: None };
    rank.stream.queue(&[StreamOp::Send { peer, tag: 0, source }, receive]).unwrap();
}

fn owners_are_released_without_another_call() {
    run_ranks(1, &[JobConfig::MAPPED, JobConfig::NETWORK], |mut rank| {
        for backing in [rank.allocate(2, MIB), rank.allocate_on_host(2, MIB)] {
            let (target, (gate_inbox, gate_outbox)) =
                (rank.allocate(1, MIB), rank.create_loopback_mailbox(None));
            let (source, owner) = register_with_owner(&rank, &backing);
            let mut host_stream = rank.proxy.host_stream().unwrap();
            enqueue_self_message(&mut rank, &source, &target);
            rank.stream.wait_signal(&gate_inbox, 1).unwrap();
            enqueue_self_message(&mut rank, &source, &target);
            drop(source);
            std::thread::sleep(SHORT_TIMEOUT.unwrap());
            assert!(Arc::strong_count(&owner) > 1, "released before the stream had passed it");
            host_stream.signal(&gate_outbox).unwrap();
            wait_until("the release of the owner", || Arc::strong_count(&owner) == 1);
            assert_bytes(&read_region(&target), &pattern(2, MIB), "the target");
            rank.synchronize();
        }
    });
}

/// The scratch buffer grows while earlier messages are queued, and each exchange can reuse an earlier one's slots.
fn bounce_buffers_are_reused_across_lengths() {
    run_ranks(1, &[JobConfig::NETWORK], |mut rank| {
        cuda::select_gpu();
        let (peer, lengths) = (rank.peers[0], [3000, 2500, 70_000, 40_001, MIB, 100]);
        let buffers = lengths.map(|len| (rank.allocate(len as u64, len), rank.allocate(0, len)));
        for (source, target) in &buffers {
            enqueue_self_message(&mut rank, source, target);
        }
        rank.synchronize();
        for (source, target) in &buffers {
            let expected = read_region(source);
            assert_bytes(&read_region(target), &expected, "the message's target");
            let field = rank.allocate(1, source.len());
            let mut plan = rank.proxy.exchange(0);
            plan.send(peer, 0, source.slice(..))
                .unwrap()
                .receive(peer, 0, field.slice(..))
                .unwrap();
            let mut exchange = plan.build().unwrap();
            for round in 1..=2 {
                exchange.schedule_exchange(&mut rank.stream).unwrap();
                exchange.schedule_wait(&mut rank.stream).unwrap();
                rank.synchronize();
                assert_bytes(
                    &read_region(&field),
                    &expected,
                    format!("the field in round {round}"),
                );
            }
        }
    });
}

fn pageable_memory_receives_from_an_arena() {
    run_ranks(1, &[JobConfig::MAPPED], |mut rank| {
        cuda::select_gpu();
        let (target, _owner) = register_with_owner(&rank, &rank.allocate_on_host(0, 5001));
        for seed in 1.. {
            let (source, staged_before) = (rank.allocate(seed, 5000), rank.stream.staged_bytes());
            enqueue_self_message(&mut rank, &source, &target);
            rank.synchronize();
            assert_bytes(&read_region(&target)[..5000], &pattern(seed, 5000), "the target");
            assert_eq!(read_region(&target)[5000], pattern(0, 5001)[5000]);
            if rank.stream.staged_bytes() == staged_before {
                break;
            }
        }
        let accelerator = rank.proxy.context().accelerator().unwrap();
        assert!(!accelerator.query_pointer(target.as_ptr() as usize).pinned);
    });
}

/// The mock driver aborts the process if anything is unpinned or freed while `blocked` waits.
fn stream_calls_never_synchronize_the_gpu() {
    const REGION_COUNT: usize = 300;
    run_ranks(1, &[JobConfig::MAPPED], |mut rank| {
        let target = rank.allocate(1, 64);
        let (inbox, outbox) = rank.create_loopback_mailbox(Some(&target));
        let (gate_inbox, gate_outbox) = rank.create_loopback_mailbox(None);
        let mut host_stream = rank.proxy.host_stream().unwrap();
        let mut sources = Vec::from_iter((0..REGION_COUNT).map(|_| rank.allocate_on_host(2, 64)));
        sources.push(rank.allocate(2, 64));
        sources.push(register_with_owner(&rank, &sources[0]).0);
        let put_count = sources.len() as u64;
        cuda::select_gpu();
        let blocked = BlockedStream::start();

        rank.stream.wait_signal(&gate_inbox, 1).unwrap();
        for source in sources {
            rank.stream.put_signal(source.slice(..), &outbox, 0).unwrap();
        }
        host_stream.signal(&gate_outbox).unwrap();
        rank.stream.wait_signal(&inbox, put_count).unwrap();
        rank.synchronize();
        rank.stream.signal(&outbox).unwrap();
        rank.synchronize();
        drop(blocked);
        assert_bytes(&read_region(&target), &pattern(2, 64), "the target");
    });
}

fn wait_for_stream_waits_for_one_stream_only() {
    run_ranks(1, &[JobConfig::MAPPED], |rank| {
        cuda::select_gpu();
        let (first, second) = (BlockedStream::start(), BlockedStream::start());
        let (context, handle) = (rank.proxy.context(), first.stream);
        // SAFETY: both streams are live streams of GPU 0.
        unsafe {
            let error = context.wait_for_stream(0, handle, SHORT_TIMEOUT).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            let event = context.record_stream_event(0, handle).unwrap().unwrap();
            assert!(!event.is_done().unwrap());
            drop(first);
            assert!(event.wait(TIMEOUT).unwrap());
            context.wait_for_stream(0, handle, TIMEOUT).unwrap();
        }
        drop(second);
    });
}

fn capturing_streams_are_refused_by_name() {
    run_ranks(1, &[JobConfig::MAPPED], |rank| {
        cuda::select_gpu();
        let (peer, field, handle, mut graph) =
            (rank.peers[0], rank.allocate(1, 16), cuda::create_stream(), 0_usize);
        let mut plan = rank.proxy.exchange(0);
        plan.send(peer, 0, field.slice(..8)).unwrap().receive(peer, 0, field.slice(8..)).unwrap();
        let mut exchange = plan.build().unwrap();
        // SAFETY: the stream is live. Ending the capture fails if a call has invalidated it.
        unsafe {
            let mut stream = rank.proxy.stream(0, handle).unwrap();
            cuda::call("cuStreamBeginCapture_v2", &[handle, 0]);
            for result in [
                exchange.schedule_exchange(&mut stream),
                stream.send(peer, 0, field.slice(..)),
                stream.synchronize(TIMEOUT),
                rank.proxy.stream(0, handle).map(drop),
                rank.proxy.context().wait_for_stream(0, handle, TIMEOUT),
            ] {
                let error = result.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
                assert!(error.to_string().contains("capturing a graph"), "{error}");
            }
            cuda::call("cuStreamEndCapture", &[handle, &raw mut graph as usize]);
            exchange.schedule_exchange(&mut stream).unwrap();
            exchange.schedule_wait(&mut stream).unwrap();
            stream.synchronize(TIMEOUT).unwrap();
        }
        assert_bytes(&read_region(&field)[8..], &pattern(1, 16)[..8], "the field");
    });
}

fn close_waits_for_live_streams() {
    run_ranks(2, &JobConfig::ALL, |mut rank| {
        let (peer, data) = (rank.other_peer(), rank.allocate(rank.index as u64, MIB));
        if rank.index == 0 {
            rank.stream.send(peer, 0, data.slice(..)).unwrap();
            rank.proxy.close(TIMEOUT.unwrap()).unwrap();
            return rank.stream.check().unwrap();
        }
        std::thread::sleep(SHORT_TIMEOUT.unwrap());
        rank.stream.receive(peer, 0, data.slice(..)).unwrap();
        rank.synchronize();
        assert_bytes(&read_region(&data), &pattern(0, MIB), "the data region");
    });
    run_ranks(1, &[JobConfig::MAPPED], |mut rank| {
        let (inbox, _outbox) = rank.create_loopback_mailbox(None);
        rank.stream.wait_signal(&inbox, 1).unwrap();
        assert_eq!(
            rank.proxy.close(SHORT_TIMEOUT.unwrap()).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        assert_eq!(rank.stream.synchronize(TIMEOUT).unwrap_err().kind(), ErrorKind::Unavailable);
    });
}

/// The peer reacts to the abort by invalidating its signals, which must not fail the wait that had succeeded.
fn local_abort_is_reported_once_with_its_reason() {
    run_ranks(2, &[JobConfig::MAPPED, JobConfig::HOST_SHM], |mut rank| {
        let (peer, (inbox, outbox)) = (rank.other_peer(), rank.connect_mailboxes(None));
        if rank.index == 1 {
            rank.stream.signal(&outbox).unwrap();
            let result = rank.stream.wait_signal(&inbox, 1);
            result.and_then(|()| rank.stream.synchronize(TIMEOUT)).unwrap_err();
            return drop(rank.exchange_bytes(&[]));
        }
        rank.stream.wait_signal(&inbox, 1).unwrap();
        while inbox.count() == 0 {
            std::thread::yield_now();
        }
        rank.proxy.abort(peer);
        rank.exchange_bytes(&[]);
        let result = rank.stream.wait_signal(&inbox, 2);
        let error = result.and_then(|()| rank.stream.synchronize(TIMEOUT)).unwrap_err();
        assert!(error.to_string().contains("aborted"), "{error}");
        rank.stream.check().unwrap();
    });
}
