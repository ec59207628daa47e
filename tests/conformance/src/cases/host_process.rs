//! Tests that a transport coexists with the host program: POSIX signal handlers, file descriptors, mappings, threads
//! and `fork`.

use std::collections::BTreeSet;

use uct_core::Direction::{Get, Put};
use uct_core::{Access, Worker};
use uct_test_support::{ChildProcess, MIB, assert_bytes, pattern, read_region};

use crate::buffers::{FULL_ACCESS, MEMORY_KINDS, MemoryKind, RmaBuffers};
use crate::layout::Block;
use crate::side::{Side, create_node};

cases! {
    [Memory, Processes] => [
        process_state_is_unchanged_and_descriptors_are_cloexec,
        descriptors_and_mappings_are_released,
    ],
    [Memory] => [threads_share_a_domain],
    [Memory, HostOnly] => [remapped_memory_is_registered_again],
    [Memory, HostOnly, Processes] => [fork_during_rma_affects_neither_process],
    [Kill] => [peer_exit_is_detected_while_its_child_runs],
}

/// Returns the open file descriptors of this process.
fn list_descriptors() -> BTreeSet<i32> {
    let mut descriptors: BTreeSet<_> = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .map(|entry| entry.unwrap().file_name().to_str().unwrap().parse().unwrap())
        .collect();
    // This removes the descriptor of the directory listing, which is closed by now.
    descriptors.retain(|&fd| get_descriptor_flags(fd) >= 0);
    descriptors
}

/// Returns the flags of `fd`, or -1 if it is not open.
fn get_descriptor_flags(fd: i32) -> i32 {
    // SAFETY: `F_GETFD` accesses no memory and accepts any descriptor number.
    unsafe { libc::fcntl(fd, libc::F_GETFD) }
}

/// The process-wide state that a library could change.
pub struct ProcessState {
    handlers: Vec<usize>,
    descriptors: BTreeSet<i32>,
    limits: String,
}

impl ProcessState {
    pub fn capture() -> Self {
        // SAFETY: all zeros is a valid `sigaction`, and a null new action makes the call a query.
        let handler = |signal| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        let limits = std::fs::read_to_string("/proc/self/limits").unwrap();
        Self { handlers: (1..=64).map(handler).collect(), descriptors: list_descriptors(), limits }
    }
}

fn run_rma(side: &mut Side, memory_kind: MemoryKind) -> RmaBuffers {
    let mut buffers = RmaBuffers::new(side, memory_kind, 70_000);
    buffers.post_transfer(side, Put, Block { local: 0, remote: 0, len: 30_000 });
    buffers.post_transfer(side, Get, Block { local: 30_000, remote: 30_000, len: 30_000 });
    buffers.verify(side);
    buffers
}

fn process_state_is_unchanged_and_descriptors_are_cloexec(side: &mut Side) {
    let _in_use = MEMORY_KINDS.map(|memory_kind| run_rma(side, memory_kind));
    let (before, current) = (&side.initial_state, ProcessState::capture());
    assert_eq!((&before.handlers, &before.limits), (&current.handlers, &current.limits));
    for fd in current.descriptors.difference(&before.descriptors) {
        let path = std::fs::read_link(format!("/proc/self/fd/{fd}"));
        let flags = get_descriptor_flags(*fd);
        assert!(flags & libc::FD_CLOEXEC != 0, "descriptor {fd} ({path:?}) lacks FD_CLOEXEC");
    }
}

fn descriptors_and_mappings_are_released(side: &mut Side) {
    side.allow_close();
    let original_endpoint = side.endpoint;
    let run_cycle = |side: &mut Side| {
        let endpoint = side.add_endpoint();
        side.endpoint = endpoint;
        run_rma(side, MemoryKind::Allocated);
        side.poster(endpoint).abort(endpoint);
        side.wait_closed(endpoint);
        side.endpoint = original_endpoint;
        drop(side.domain.resource().open().unwrap());
        // Unmapping a peer's GPU memory can wait for the device, so it needs this explicit call.
        if let Some(accelerator) = side.registry.accelerator() {
            accelerator.release_idle_memory();
        }
    };
    let count_resources = || {
        (
            list_descriptors().len(),
            std::fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
        )
    };
    // The first two cycles may fill caches.
    (0..2).for_each(|_| run_cycle(side));
    let before = count_resources();
    (0..12).for_each(|_| run_cycle(side));
    side.poll_until("descriptors and mappings to be released", |_| {
        let current = count_resources();
        current.0 <= before.0 && current.1 < before.1 + 12
    });
}

fn threads_share_a_domain(side: &mut Side) {
    let (domain, memory_type, timeout) = (&side.domain, side.memory_type, side.timeout);
    let open = || domain.open_interface(domain.resource(), &Default::default()).unwrap();
    let run_thread = |seed: u64, interface| {
        let mut node = create_node(interface, timeout);
        let (active, _) = node.connect_interfaces(0, 0);
        for round in 0..10 {
            let [source, target] =
                [(); 2].map(|()| domain.allocate(50_000, memory_type, FULL_ACCESS).unwrap());
            source.write(0, &pattern(seed + round, 50_000)).unwrap();
            let key = node.unpack(active, &target.key());
            node.post(active, |poster, token| poster.put_from(source.slice(..), key.at(0), token));
            node.flush(active);
            node.wait_all();
            assert_bytes(
                &read_region(&target),
                &pattern(seed + round, 50_000),
                "the target region",
            );
        }
    };
    std::thread::scope(|scope| {
        for seed in [10, 20, 30] {
            let interface = open();
            scope.spawn(move || run_thread(seed, interface));
        }
    });
}

fn remapped_memory_is_registered_again(side: &mut Side) {
    let (endpoint, (seed, peer_seed), len) = (side.endpoint, side.get_seeds(0), 200_000);
    let mapping = ucs::Mapping::anonymous(len).unwrap();
    let local = side.create_region(MemoryKind::Allocated, Access::LOCAL_WRITE, &vec![0; len]);
    for round in 0..4 {
        // SAFETY: `mapping` owns the range, and the previous round's region is dropped and has no pending operation.
        let region = unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
            let start = libc::mmap(
                mapping.as_ptr().cast(),
                len,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            );
            assert_eq!(start.cast(), mapping.as_ptr());
            side.domain.register(mapping.as_ptr(), len, FULL_ACCESS).unwrap()
        };
        region.write(0, &pattern(seed + round, len)).unwrap();
        let key = side.exchange_keys(&region);
        side.post(endpoint, |poster, token| poster.get_into(local.slice(..), key.at(0), token));
        side.wait_all();
        assert_bytes(&read_region(&local), &pattern(peer_seed + round, len), "the new pages");
        side.barrier();
    }
}

fn fork_during_rma_affects_neither_process(side: &mut Side) {
    for memory_kind in MEMORY_KINDS {
        let mut buffers = RmaBuffers::new(side, memory_kind, 2 * MIB);
        buffers.post_transfer(side, Put, Block { local: 0, remote: 0, len: MIB });
        buffers.post_transfer(side, Get, Block { local: MIB, remote: MIB, len: MIB / 2 });
        let mut inherited = Some(buffers);
        let use_transport = |_| {
            drop((inherited.take(), std::mem::replace(&mut side.worker, Worker::new().unwrap())));
            let mut node = create_node(side.domain.resource().open().unwrap(), side.timeout);
            let (active, _) = node.connect_interfaces(0, 0);
            node.flush(active);
        };
        // SAFETY: the case has started no thread that could hold a lock.
        let mut child = unsafe { ChildProcess::fork(use_transport) };
        let mut buffers = inherited.unwrap();
        side.poll_until("the exit of the child", |_| child.try_wait().is_some());
        child.join();
        buffers.post_transfer(
            side,
            Put,
            Block { local: 3 * MIB / 2, remote: 3 * MIB / 2, len: MIB / 2 },
        );
        buffers.verify(side);
    }
}

fn peer_exit_is_detected_while_its_child_runs(side: &mut Side) {
    side.allow_peer_exit();
    if !side.is_initiator {
        // The child keeps every inherited descriptor open until the other side has exited.
        // SAFETY: the case has started no thread that could hold a lock.
        let _child = unsafe { ChildProcess::fork(|_| side.wait_peer_exit()) };
        super::teardown::kill_self();
    }
    let endpoint = side.endpoint;
    side.wait_closed(endpoint);
}
