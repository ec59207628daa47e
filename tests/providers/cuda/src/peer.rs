//! A peer process for tests, which allocates, registers and reads GPU memory on command from its control channel.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use uct_core::provider::{Stream, StreamCommand};
use uct_core::{Endpoint, Region, RemoteKey};
use uct_test_support::{
    ChildProcess, ControlChannel, Overrides, get_role, read_region, self_command,
};

use crate::{Allocator, GpuMemory, GpuNode, cuda};

const ROLE: &str = "peer";

/// A command for a peer. The test chooses the ids of regions and allocations. A `seed` of 0 writes no pattern.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum PeerCommand {
    /// Replies with the address of the peer's interface.
    GetAddress,
    /// Allocates a region through the library, and replies with its key.
    AllocateRegion { region_id: u32, len: usize, seed: u64 },
    /// Allocates memory through the driver.
    AllocateMemory { memory_id: u32, allocator: Allocator, len: usize },
    /// Calls [`GpuMemory::reallocate`].
    ReallocateMemory { memory_id: u32 },
    /// Registers a part of an allocation, and replies with the key.
    Register { region_id: u32, memory_id: u32, offset: usize, len: usize, seed: u64 },
    /// Drops a region.
    Deregister { region_id: u32 },
    /// Replies with the bytes of a region.
    ReadRegion { region_id: u32 },
    /// Unpacks a key of the interface at `address`, replies with its bytes, and overwrites them with the region's.
    Swap { region_id: u32, address: Vec<u8>, key: Vec<u8> },
    /// Launches the `relay` kernel, which waits for a region's first word, and stores the second plus 1 in the third.
    LaunchRelay { region_id: u32 },
    /// Enqueues, for each value up to `round_count`, a wait for the region's first word and a write to its second.
    EnqueueEcho { region_id: u32, round_count: u64 },
}

/// A peer process, which is killed when this handle is dropped.
pub struct PeerProcess {
    /// The process, for stopping and resuming it.
    pub process: ChildProcess,
}

impl PeerProcess {
    /// Starts this program as a peer, with additional environment `variables`.
    pub fn spawn(variables: Overrides<'_>) -> Self {
        Self::spawn_program(&std::env::current_exe().unwrap(), variables)
    }

    /// Starts a `program` that calls [`serve_if_peer`].
    pub fn spawn_program(program: &Path, variables: Overrides<'_>) -> Self {
        let mut command = std::process::Command::new(program);
        let template = self_command(&[], ROLE);
        command.envs(template.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.envs(variables.iter().copied());
        Self { process: ChildProcess::spawn(command) }
    }

    /// Has the peer execute `command`, and returns the reply.
    #[track_caller]
    pub fn request(&self, command: PeerCommand) -> Vec<u8> {
        self.process.control().send(&serde_json::to_vec(&command).unwrap());
        self.process.control().recv()
    }

    /// Connects `node` to the peer.
    pub fn connect(&self, node: &mut GpuNode) -> Endpoint {
        node.connect(&self.request(PeerCommand::GetAddress)).unwrap()
    }

    /// Has the peer allocate region 0, and unpacks its key through a new endpoint of `node`.
    pub fn share_region(&self, node: &mut GpuNode, len: usize, seed: u64) -> RemoteKey {
        let endpoint = self.connect(node);
        node.unpack(
            endpoint,
            &self.request(PeerCommand::AllocateRegion { region_id: 0, len, seed }),
        )
    }

    /// Has the peer allocate memory 0 and register all of it as region 0. Returns the packed key.
    pub fn register_new_memory(&self, allocator: Allocator, len: usize, seed: u64) -> Vec<u8> {
        self.request(PeerCommand::AllocateMemory { memory_id: 0, allocator, len });
        self.request(PeerCommand::Register { region_id: 0, memory_id: 0, offset: 0, len, seed })
    }

    /// Returns the bytes of one of the peer's regions.
    pub fn read_region(&self, region_id: u32) -> Vec<u8> {
        self.request(PeerCommand::ReadRegion { region_id })
    }

    /// Has the peer close its interface and exit, and asserts that it succeeds.
    pub fn join(self) {
        self.process.join();
    }
}

/// In a process that [`PeerProcess`] started, executes commands and exits. In any other process, returns.
pub fn serve_if_peer() {
    if get_role().as_deref() != Some(ROLE) {
        return;
    }
    cuda::select_gpu();
    let mut control = ControlChannel::from_stdin();
    control.timeout = None;
    let mut state = PeerState {
        regions: BTreeMap::new(),
        memories: BTreeMap::new(),
        node: GpuNode::open(&[]),
        stream: cuda::create_stream(),
    };
    while let Some(command) = control.recv_or_eof() {
        control.send(&state.execute(serde_json::from_slice(&command).unwrap()));
    }
    drop(state);
    std::process::exit(0);
}

/// The fields drop in this order: regions before the memory that they register.
struct PeerState {
    regions: BTreeMap<u32, Region>,
    memories: BTreeMap<u32, GpuMemory>,
    node: GpuNode,
    stream: usize,
}

impl PeerState {
    fn execute(&mut self, command: PeerCommand) -> Vec<u8> {
        let Self { regions, memories, node, stream } = self;
        match command {
            PeerCommand::GetAddress => return node.address(),
            PeerCommand::AllocateRegion { region_id, len, seed } => {
                regions.insert(region_id, node.allocate_on_gpu(len, seed));
                return regions[&region_id].key();
            }
            PeerCommand::AllocateMemory { memory_id, allocator, len } => {
                memories.insert(memory_id, GpuMemory::allocate(allocator, len));
            }
            PeerCommand::ReallocateMemory { memory_id } => {
                let memory = memories.remove(&memory_id).unwrap().reallocate();
                memories.insert(memory_id, memory);
            }
            PeerCommand::Register { region_id, memory_id, offset, len, seed } => {
                // SAFETY: the tests deregister a region before they have its memory freed.
                let region = unsafe { node.register(&memories[&memory_id], offset, len, seed) };
                regions.insert(region_id, region.unwrap());
                return regions[&region_id].key();
            }
            PeerCommand::Deregister { region_id } => drop(regions.remove(&region_id)),
            PeerCommand::ReadRegion { region_id } => return read_region(&regions[&region_id]),
            PeerCommand::Swap { region_id, address, key } => {
                let endpoint = node.connect(&address).unwrap();
                let key = node.unpack(endpoint, &key);
                let previous_bytes = node.read_remote(&key);
                node.post_put(regions[&region_id].slice(..), &key, 0);
                node.wait_all();
                return previous_bytes;
            }
            PeerCommand::LaunchRelay { region_id } => {
                let base = regions[&region_id].as_ptr() as u64;
                // SAFETY: the region has these three words, and outlives the kernel.
                unsafe {
                    cuda::launch_kernel(c"relay", (1, 1), *stream, &[base, base + 8, base + 16])
                };
            }
            PeerCommand::EnqueueEcho { region_id, round_count } => {
                let address = regions[&region_id].as_ptr() as usize;
                for value in 1..=round_count {
                    let commands = [
                        StreamCommand::WaitValue { address, value },
                        StreamCommand::WriteValue { address: address + 8, value },
                    ];
                    // SAFETY: the region has these two words, and outlives the stream's work.
                    unsafe {
                        node.accelerator.enqueue(Stream { device: 0, handle: *stream }, &commands)
                    }
                    .unwrap();
                }
            }
        }
        Vec::new()
    }
}
