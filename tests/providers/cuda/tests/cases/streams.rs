//! Tests of puts, signals and tagged messages that are enqueued on CUDA streams. The *proxy* is a host thread that
//! performs transfers on behalf of GPU streams. The mock driver aborts on any call from that thread.
//!
//! An *inbox* is the target of a put-with-signal: a counter (the signal) and an optional region. An *outbox* is the
//! initiator's handle to it. An *arena* is a sender's GPU buffer for messages, which its receivers map by CUDA IPC.
//! Data is *staged* if it passes through host memory instead.
//!
//! An `Any` case runs on a GPU or else on the mock driver, with the listed environment variables. A `Mock` case always
//! runs on the mock. A `Real` case needs a GPU. `run_ranks(n, configs, body)` runs `body` in `n` processes for each
//! configuration: `MAPPED` is shared memory and CUDA IPC, `NETWORK` maps nothing, and `HOST_*` has no GPU.
//! `allocate(seed, len)` fills a region with `pattern(seed, len)`.

use std::time::Duration;

use uct::{Access, ErrorKind, MemoryType, Receipt, StreamOp, StreamOrder};
use uct_cuda_tests::*;
use uct_test_support::worker::{SHORT_TIMEOUT, TIMEOUT};
use uct_test_support::{
    MIB, assert_bytes, assert_contains, assert_error, pattern, read_region, self_command,
    wait_until,
};

crate::declare_cases! {
    Any(&[]) => [
        puts_and_signals_are_enqueued_many_rounds_ahead, inbox_in_unshareable_memory_is_staged,
        messages_between_gpus_bypass_the_host, message_longer_than_its_target_stays_queued,
        peer_death_unblocks_a_stream_without_a_signal, abort_invalidates_later_signals, host_stream_times_out,
        capturing_stream_is_rejected, group_with_an_invalid_operation_enqueues_nothing,
        outbox_serves_one_stream_at_a_time, application_pinned_memory_can_be_a_source,
        host_to_host_put_does_not_block_the_caller,
    ],
    Any(&[("UCT_STREAM_ARENA", "256k")]) => [messages_match_by_tag_between_any_memory_types],
    Any(&[crate::WAIT_ON_SYNC]) => [arena_is_mapped_while_a_stream_waits],
    Mock(&[]) => [dead_peers_arena_is_unmapped_when_it_is_removed, mock_driver_detects_a_call_from_the_proxy_thread],
    Real => [application_kernel_polls_an_inbox],
}

/// In each round, rank 0 puts a block, rank 1 puts it back, and rank 0 shifts it by one byte into the next source.
fn run_ping_pong(mut rank: Rank, region: &uct::Region) {
    const ROUND_COUNT: usize = 30;
    const BLOCK_LEN: usize = 3001;
    let (inbox, outbox) = rank.connect_mailboxes(Some(region));
    let source = rank.allocate(7, BLOCK_LEN);
    let enqueue_rounds = |rank: &mut Rank| {
        for round in 0..ROUND_COUNT {
            let (offset, count) = (round * BLOCK_LEN, round as u64 + 1);
            if rank.index == 0 {
                rank.stream.put_signal(source.slice(..), &outbox, offset as u64).unwrap();
                rank.stream.wait_signal(&inbox, count).unwrap();
                rank.enqueue_copy((&source, 0), (region, offset + 1), BLOCK_LEN - 1);
            } else {
                rank.stream.wait_signal(&inbox, count).unwrap();
                rank.stream
                    .put_signal(region.slice(offset..offset + BLOCK_LEN), &outbox, offset as u64)
                    .unwrap();
            }
        }
    };
    // On a GPU, rank 0 has enqueued all its rounds before rank 1 starts.
    let enqueues_first = rank.index == 0 && rank.config.has_gpu;
    if enqueues_first {
        enqueue_rounds(&mut rank);
        assert_eq!(rank.stream.synchronize(SHORT_TIMEOUT).unwrap_err().kind(), ErrorKind::TimedOut);
    }
    rank.barrier();
    if !enqueues_first {
        enqueue_rounds(&mut rank);
    }
    rank.synchronize();
    assert_eq!(inbox.count(), ROUND_COUNT as u64);
    let (actual, expected) = (read_region(region), pattern(7, BLOCK_LEN));
    (0..ROUND_COUNT).for_each(|round| {
        assert_bytes(
            &actual[round * BLOCK_LEN..][..BLOCK_LEN - round],
            &expected[round..],
            "the inbox region",
        )
    });
    assert_eq!(rank.stream.staged_bytes() > 0, inbox.is_staged());
    let native = rank.config.transports.contains("shm") && !inbox.is_staged();
    assert_eq!(outbox.order() == StreamOrder::Native, native);
}

fn puts_and_signals_are_enqueued_many_rounds_ahead() {
    run_ranks(2, &JobConfig::ALL, |rank| {
        let orders = [MemoryType::Host, MemoryType::Gpu]
            .map(|memory| rank.proxy.order(rank.other_peer(), memory).unwrap());
        let native = [rank.config.transports.contains("shm"), rank.config.maps_gpu_memory()];
        assert_eq!(
            orders,
            native.map(|native| if native { StreamOrder::Native } else { StreamOrder::Proxy })
        );
        let region = rank.allocate(1, MIB);
        run_ping_pong(rank, &region);
    });
}

fn inbox_in_unshareable_memory_is_staged() {
    run_ranks(2, &[JobConfig::MAPPED], |rank| {
        cuda::select_gpu();
        let memory = GpuMemory::allocate(Allocator::DefaultPool, MIB);
        // SAFETY: the region is dropped before `memory`.
        let region =
            unsafe { rank.proxy.context().register(memory.address as _, MIB, Access::all(), None) }
                .unwrap();
        let inbox = rank.proxy.inbox(rank.other_peer(), Some(&region)).unwrap();
        assert!(
            inbox.is_staged() && inbox.address(0).unwrap_err().kind() == ErrorKind::Unsupported
        );
        run_ping_pong(rank, &region);
    });
}

fn messages_match_by_tag_between_any_memory_types() {
    const LENS: [usize; 6] = [0, 1, 5000, 5000, 200_000, 300_001];
    run_ranks(2, &JobConfig::ALL, |mut rank| {
        let (peer, local_seed, remote_seed) =
            (rank.other_peer(), 10 * rank.index as u64, 10 - 10 * rank.index as u64);
        // Bit 0 of `round` puts the sources in host memory, and bit 1 the targets. The GPU-to-GPU round repeats,
        // because the arena is mapped only from the second or third round on.
        for round in [0, 0, 0, 1, 2, 3] {
            let allocate_region = |on_host: bool, seed, len| {
                if on_host { rank.allocate_on_host(seed, len) } else { rank.allocate(seed, len) }
            };
            let sources = [0, 1, 2, 3, 4, 5].map(|tag| {
                allocate_region(round & 1 != 0, local_seed + tag, LENS[tag as usize] + 1)
            });
            let targets = LENS.map(|len| allocate_region(round & 2 != 0, 99, len + 9));
            let receipts = LENS.map(|_| Receipt::default());
            let sends = (0..6).map(|tag| StreamOp::Send {
                peer,
                tag: tag as u32,
                source: sources[tag].slice(1..),
            });
            let receives = (0..6).rev().map(|tag| StreamOp::Receive {
                peer,
                tag: tag as u32,
                target: targets[tag].slice(3..),
                receipt: Some(&receipts[tag]),
            });
            rank.stream.queue(&Vec::from_iter(receives.chain(sends))).unwrap();
            rank.synchronize();
            for (tag, len) in LENS.into_iter().enumerate() {
                let mut expected = pattern(99, len + 9);
                expected[3..][..len]
                    .copy_from_slice(&pattern(remote_seed + tag as u64, len + 1)[1..]);
                assert_bytes(&read_region(&targets[tag]), &expected, "a target region");
                assert_eq!(receipts[tag].length(), Some(len));
            }
        }
    });
}

fn messages_between_gpus_bypass_the_host() {
    run_ranks(2, &[JobConfig::MAPPED], |mut rank| {
        let (peer, data) = (rank.other_peer(), rank.allocate(rank.index as u64, 2 * MIB));
        // The sender enqueues two separate sends, and the receiver one group in reverse order. The result is
        // whether the round was staged through the host.
        let run_round = |rank: &mut Rank| {
            let parts = [data.slice(..MIB), data.slice(MIB..)];
            let staged_before = rank.stream.staged_bytes();
            match rank.index {
                0 => [0, 1]
                    .into_iter()
                    .try_for_each(|tag| rank.stream.send(peer, tag, parts[tag as usize])),
                _ => rank.stream.queue(&[1, 0].map(|tag| StreamOp::Receive {
                    peer,
                    tag,
                    target: parts[tag as usize],
                    receipt: None,
                })),
            }
            .unwrap();
            rank.synchronize();
            let staged = rank.stream.staged_bytes() > staged_before;
            rank.exchange_bytes(&[]);
            staged
        };
        assert!(run_round(&mut rank));
        while run_round(&mut rank) {}
        data.write(0, &pattern(5 + rank.index as u64, 2 * MIB)).unwrap();
        // These rounds exceed the arena, so they pass only if its space is reused.
        (0..40).for_each(|_| assert!(!run_round(&mut rank)));
        assert_bytes(&read_region(&data), &pattern(5, 2 * MIB), "the data region");
    });
}

fn message_longer_than_its_target_stays_queued() {
    run_ranks(2, &[JobConfig::NETWORK], |mut rank| {
        let (peer, data) = (rank.other_peer(), rank.allocate(rank.index as u64, MIB));
        if rank.index == 0 {
            rank.stream.send(peer, 1, data.slice(..)).unwrap();
            return rank.synchronize();
        }
        let receipt = rank.stream.receive(peer, 1, data.slice(1..)).unwrap();
        let error = rank.stream.synchronize(TIMEOUT).unwrap_err();
        assert!(
            error.to_string().contains("1048576 bytes with tag 1") && receipt.length().is_none(),
            "{error}"
        );
        assert_bytes(&read_region(&data), &pattern(1, MIB), "the data region");
        rank.stream.receive(peer, 1, data.slice(..)).unwrap();
        rank.synchronize();
        assert_bytes(&read_region(&data), &pattern(0, MIB), "the data region");
    });
}

fn peer_death_unblocks_a_stream_without_a_signal() {
    run_ranks(2, &JobConfig::ALL, |mut rank| {
        let (peer, region) = (rank.other_peer(), rank.allocate(1, 100));
        let (inbox, outbox) = rank.connect_mailboxes(Some(&region));
        if rank.index == 1 {
            rank.stream.signal(&outbox).unwrap();
            rank.synchronize();
            rank.exchange_bytes(&[]);
            std::thread::sleep(Duration::from_millis(20));
            rank.crash();
        }
        rank.stream.wait_signal(&inbox, 1).unwrap();
        rank.synchronize();
        rank.exchange_bytes(&[]);
        for op in [
            StreamOp::WaitSignal(&inbox, 2),
            StreamOp::Receive { peer, tag: 0, target: region.slice(..), receipt: None },
        ] {
            let error = rank
                .stream
                .queue(&[op])
                .and_then(|()| rank.stream.synchronize(TIMEOUT))
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        }
        assert_eq!(inbox.count(), 1);
        assert_bytes(&read_region(&region), &pattern(1, 100), "the region");
        assert_eq!(rank.stream.signal(&outbox).unwrap_err().kind(), ErrorKind::Unavailable);

        // A signal that arrived earlier still counts, and other peers are unaffected.
        let (self_peer, copy) = (rank.peers[0], rank.allocate(2, 100));
        let receive =
            StreamOp::Receive { peer: self_peer, tag: 0, target: copy.slice(..), receipt: None };
        let send = StreamOp::Send { peer: self_peer, tag: 0, source: region.slice(..) };
        rank.stream.queue(&[StreamOp::WaitSignal(&inbox, 1), receive, send]).unwrap();
        rank.synchronize();
        assert_bytes(&read_region(&copy), &pattern(1, 100), "the copy");
    });
}

fn abort_invalidates_later_signals() {
    run_ranks(2, &[JobConfig::MAPPED], |mut rank| {
        let (inbox, outbox) = rank.connect_mailboxes(None);
        rank.barrier();
        if rank.index == 0 {
            rank.stream.wait_signal(&inbox, 1).and_then(|()| rank.stream.signal(&outbox)).unwrap();
            rank.proxy.abort(rank.other_peer());
            assert_error(rank.stream.synchronize(TIMEOUT), &["aborted"]);
            return rank.barrier();
        }
        rank.barrier();
        assert_eq!(inbox.count(), 1);
        rank.stream.wait_signal(&inbox, 1).unwrap();
        rank.stream.synchronize(TIMEOUT).unwrap_err();
    });
}

fn host_stream_times_out() {
    run_ranks(2, &[JobConfig::HOST_SHM], |mut rank| {
        let (inbox, _outbox) = rank.connect_mailboxes(None);
        rank.barrier();
        if rank.index == 0 {
            rank.stream.set_timeout(SHORT_TIMEOUT);
            assert_eq!(rank.stream.wait_signal(&inbox, 1).unwrap_err().kind(), ErrorKind::TimedOut);
        }
        rank.barrier();
    });
}

fn capturing_stream_is_rejected() {
    run_ranks(1, &[JobConfig::MAPPED], |rank| {
        cuda::select_gpu();
        let (self_peer, handle, mut graph) = (rank.peers[0], cuda::create_stream(), 0_usize);
        let inbox = rank.proxy.inbox(self_peer, None).unwrap();
        let outbox = rank.proxy.outbox(self_peer, inbox.key(), TIMEOUT).unwrap();
        // SAFETY: the stream is never destroyed. `cuStreamEndCapture` fails for an invalidated capture.
        unsafe {
            let mut stream = rank.proxy.stream(0, handle).unwrap();
            cuda::call("cuStreamBeginCapture_v2", &[handle, 0]);
            assert_eq!(stream.signal(&outbox).unwrap_err().kind(), ErrorKind::Unsupported);
            cuda::call("cuStreamEndCapture", &[handle, &raw mut graph as usize]);
            stream.signal(&outbox).and_then(|()| stream.synchronize(TIMEOUT)).unwrap();
        }
        assert_eq!(inbox.count(), 1);
    });
}

fn group_with_an_invalid_operation_enqueues_nothing() {
    run_ranks(1, &[JobConfig::MAPPED], |mut rank| {
        let (peer, region) = (rank.peers[0], rank.allocate(1, 100));
        let inbox = rank.proxy.inbox(peer, Some(&region)).unwrap();
        assert!(rank.proxy.outbox(peer, &inbox.key()[1..], TIMEOUT).is_err());
        let outbox = rank.proxy.outbox(peer, inbox.key(), TIMEOUT).unwrap();
        for (invalid_op, expected_text) in [
            (
                StreamOp::PutSignal { source: region.slice(..), outbox: &outbox, offset: 1 },
                "peer's memory: out of bounds",
            ),
            (
                StreamOp::Send { peer, tag: 0, source: region.slice(..101) },
                "local memory: out of bounds",
            ),
            (
                StreamOp::Send { peer: uct::Peer::default(), tag: 0, source: region.slice(..) },
                "belongs to another worker",
            ),
            (StreamOp::WaitSignal(&inbox, u64::MAX), "2^62"),
        ] {
            let error = rank.stream.queue(&[StreamOp::Signal(&outbox), invalid_op]).unwrap_err();
            assert_contains(error, &[expected_text]);
        }
        let other_proxy = uct::Proxy::start(rank.proxy.context().worker().unwrap()).unwrap();
        assert!(other_proxy.host_stream().unwrap().signal(&outbox).is_err());
        rank.stream.signal(&outbox).unwrap();
        rank.synchronize();
        assert_eq!(inbox.count(), 1);
    });
}

fn application_kernel_polls_an_inbox() {
    run_ranks(2, &[JobConfig::MAPPED], |mut rank| {
        cuda::select_gpu();
        let region = rank.allocate(1, 16);
        let (inbox, outbox) = rank.connect_mailboxes(Some(&region));
        // The `relay` kernel waits for the signal, and then stores `word` plus 1 in the following word.
        let (signal, word) = (inbox.address(0).unwrap() as u64, region.as_ptr() as u64);
        if rank.index == 0 {
            // SAFETY: the signal counter and the region outlive the kernel.
            unsafe {
                cuda::launch_kernel(
                    c"relay",
                    (1, 1),
                    rank.stream.handle().unwrap(),
                    &[signal, word, word + 8],
                )
            };
        } else {
            region.write(0, &41_u64.to_ne_bytes()).unwrap();
        }
        rank.barrier();
        if rank.index == 1 {
            rank.stream.put_signal(region.slice(..8), &outbox, 0).unwrap();
        }
        rank.synchronize();
        assert!(
            rank.index == 1
                || read_region(&region) == [41_u64, 42].map(u64::to_ne_bytes).as_flattened()
        );
    });
}

/// The wait on `gate_inbox` keeps the GPU stream from finishing with `outbox`.
fn outbox_serves_one_stream_at_a_time() {
    run_ranks(1, &[JobConfig::MAPPED, JobConfig::NETWORK], |mut rank| {
        let [(inbox, outbox), (gate_inbox, gate_outbox)] =
            [(); 2].map(|()| rank.create_loopback_mailbox(None));
        let mut host_stream = rank.proxy.host_stream().unwrap();
        rank.stream.wait_signal(&gate_inbox, 1).and_then(|()| rank.stream.signal(&outbox)).unwrap();
        assert_error(host_stream.signal(&outbox), &["another stream"]);
        assert_eq!(inbox.count(), 0);
        host_stream.signal(&gate_outbox).unwrap();
        rank.synchronize();
        // A rejected group does not make its stream the user of an outbox.
        rank.stream
            .queue(&[StreamOp::Signal(&outbox), StreamOp::Signal(&gate_outbox)])
            .unwrap_err();
        host_stream.signal(&outbox).and_then(|()| host_stream.wait_signal(&inbox, 2)).unwrap();
    });
}

fn host_to_host_put_does_not_block_the_caller() {
    run_ranks(1, &[JobConfig::MAPPED], |mut rank| {
        let [source, target] = [1, 2].map(|seed| rank.allocate_on_host(seed, MIB));
        let [(inbox, outbox), (gate_inbox, gate_outbox)] =
            [Some(&target), None].map(|region| rank.create_loopback_mailbox(region));
        let mut host_stream = rank.proxy.host_stream().unwrap();
        rank.stream.wait_signal(&gate_inbox, 1).unwrap();
        rank.stream.put_signal(source.slice(..), &outbox, 0).unwrap();
        source.write(0, &pattern(3, MIB)).unwrap();
        host_stream.signal(&gate_outbox).and_then(|()| host_stream.wait_signal(&inbox, 1)).unwrap();
        assert_bytes(&read_region(&target), &pattern(3, MIB), "the target");
        rank.synchronize();
    });
}

/// The receiver has no GPU memory, so only the creation of its stream has loaded the kernels.
fn arena_is_mapped_while_a_stream_waits() {
    run_ranks(2, &[JobConfig::MAPPED], |mut rank| {
        let peer = rank.other_peer();
        let data =
            if rank.index == 0 { rank.allocate_on_host(0, 100) } else { rank.allocate(1, 100) };
        for _ in 0..2 {
            if rank.index == 0 {
                rank.stream.receive(peer, 0, data.slice(..)).unwrap();
            } else {
                std::thread::sleep(Duration::from_millis(300));
                rank.stream.send(peer, 0, data.slice(..)).unwrap();
            }
        }
        // Each call maps any arena that the peer has offered.
        while rank
            .stream
            .synchronize(SHORT_TIMEOUT)
            .is_err_and(|error| error.kind() == ErrorKind::TimedOut)
        {}
        rank.synchronize();
        assert_bytes(&read_region(&data), &pattern(1, 100), "the data region");
        rank.barrier();
    });
}

fn application_pinned_memory_can_be_a_source() {
    run_ranks(1, &[JobConfig::MAPPED, JobConfig::NETWORK], |mut rank| {
        cuda::select_gpu();
        let (target, expected) = (rank.allocate(1, MIB), pattern(2, MIB));
        let (inbox, outbox) = rank.create_loopback_mailbox(Some(&target));
        // SAFETY: the region is inside the allocation, and is dropped before the allocation is freed.
        unsafe {
            let pinned = cuda::call_for_output("cuMemHostAlloc", &[2 * MIB, 0]);
            let source = rank
                .proxy
                .context()
                .register((pinned + 3) as _, MIB, Access::LOCAL_WRITE, None)
                .unwrap();
            source.write(0, &expected).unwrap();
            rank.stream.put_signal(source.slice(..), &outbox, 0).unwrap();
            rank.stream.wait_signal(&inbox, 1).unwrap();
            rank.synchronize();
            drop(source);
            assert!(rank.proxy.context().accelerator().unwrap().query_pointer(pinned + 3).pinned);
            cuda::call("cuMemFreeHost", &[pinned]);
        }
        assert_bytes(&read_region(&target), &expected, "the target");
    });
}

fn dead_peers_arena_is_unmapped_when_it_is_removed() {
    run_ranks(2, &[JobConfig::MAPPED], |mut rank| {
        let (peer, data) = (rank.other_peer(), rank.allocate(rank.index as u64, 100));
        let transfer_message = |rank: &mut Rank| {
            let staged_before = rank.stream.staged_bytes();
            match rank.index {
                0 => drop(rank.stream.receive(peer, 0, data.slice(..)).unwrap()),
                _ => rank.stream.send(peer, 0, data.slice(..)).unwrap(),
            }
            rank.synchronize();
            rank.stream.staged_bytes() > staged_before
        };
        while transfer_message(&mut rank) {
            rank.barrier();
        }
        if rank.index == 1 {
            transfer_message(&mut rank);
            return;
        }
        wait_until("the peer to exit", || {
            rank.proxy.with_worker(|worker| worker.check(peer)).is_err()
        });
        let count_mappings =
            || std::fs::read_to_string("/proc/self/maps").unwrap().matches("mock-gpu").count();
        let initial_count = count_mappings();
        assert!(!transfer_message(&mut rank));
        rank.proxy.remove_peer(peer);
        assert!(count_mappings() < initial_count);
    });
}

/// The other cases rely on this detection to show that the proxy thread never calls the driver.
fn mock_driver_detects_a_call_from_the_proxy_thread() {
    if let Some(name) = std::env::args().nth(2) {
        return std::thread::Builder::new()
            .name(name)
            .spawn(cuda::select_gpu)
            .unwrap()
            .join()
            .unwrap();
    }
    let list_thread_names = || {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap();
        Vec::from_iter(
            tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("comm")).ok()),
        )
    };
    let worker = JobConfig::HOST_SHM.create_context().worker().unwrap();
    let (initial_names, _proxy) = (list_thread_names(), uct::Proxy::start(worker).unwrap());
    let name = loop {
        if let Some(name) =
            list_thread_names().into_iter().find(|name| !initial_names.contains(name))
        {
            break name;
        }
    };
    let output =
        self_command(&[], "case").args(std::env::args().skip(1)).arg(name.trim()).output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("the proxy thread called"));
}
