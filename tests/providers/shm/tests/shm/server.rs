//! The peer process of a case. It echoes messages, and executes commands that arrive as messages.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::process::Resource;
use uct_core::{Access, Domain, Event, MemoryType, Region};
use uct_test_support::{ChildProcess, ControlChannel, assert_bytes, static_pattern};

use crate::client::{CLIENT_ROLE, open_node};
use crate::sandbox::{Sandbox, deny_syscalls, exhaust_descriptors, set_soft_limit};

/// The role of a process that runs [`run_server`].
pub const SERVER_ROLE: &str = "server";

/// The handler id of a message that the server sends back.
pub const ECHO_ID: u8 = 0;
/// The handler id of a message that the server compares with the pattern of [`SEED`], and discards.
pub const SINK_ID: u8 = 1;
/// The handler id of a command, and of its reply.
pub const COMMAND_ID: u8 = 2;

/// The seed of every pattern that a client sends.
pub const SEED: u64 = 1;

const REGION_LEN: usize = 300_001;

/// A server process, which is killed when this is dropped.
pub struct Server {
    pub address: Vec<u8>,
    pub process: ChildProcess,
}

impl Server {
    pub fn start() -> Self {
        Self::start_in(Sandbox::Host, None)
    }

    pub fn start_in(sandbox: Sandbox, socket_dir: Option<&Path>) -> Self {
        let process = ChildProcess::spawn(sandbox.make_command(SERVER_ROLE, socket_dir));
        Self { address: process.control().recv(), process }
    }

    /// Runs a client process in `sandbox` against this server, and returns the reply of `run_client`.
    pub fn run_client_in_sandbox(&self, sandbox: Sandbox, socket_dir: Option<&Path>) -> String {
        let client = ChildProcess::spawn(sandbox.make_command(CLIENT_ROLE, socket_dir));
        client.control().send(&self.address);
        let reply = client.control().recv();
        client.join();
        String::from_utf8(reply).unwrap()
    }

    /// Returns the `/proc` path and the link target of each of the server's file descriptors.
    pub fn list_descriptors(&self) -> Vec<(PathBuf, String)> {
        let entries = std::fs::read_dir(format!("/proc/{}/fd", self.process.id())).unwrap();
        let paths = entries.flatten().map(|entry| entry.path());
        paths
            .filter_map(|path| Some((path.clone(), path.read_link().ok()?.display().to_string())))
            .collect()
    }

    /// Returns the name of the abstract Unix socket on which the server listens.
    pub fn find_socket_name(&self) -> String {
        let descriptors = self.list_descriptors();
        let sockets = std::fs::read_to_string("/proc/net/unix").unwrap();
        let name = sockets.lines().find_map(|line| {
            let [.., inode, name] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            let socket = format!("socket:[{inode}]");
            name.strip_prefix('@')
                .filter(|_| descriptors.iter().any(|(_, target)| *target == socket))
        });
        name.expect("the server listens on an abstract socket").into()
    }
}

/// The main function of a server process, which sends its address on its control channel and runs until it is killed.
pub fn run_server() {
    let control = ControlChannel::from_stdin();
    let mut node = open_node();
    control.send(&node.address());
    let interface = node.interface();
    let mut state = ServerState::default();
    loop {
        let mut commands = Vec::new();
        let work_count = interface.progress(|poster, event| match event {
            Event::Message { endpoint, id: ECHO_ID, bytes } => {
                poster.send(endpoint, ECHO_ID, bytes).unwrap()
            }
            Event::Message { id: SINK_ID, bytes, .. } => {
                assert_bytes(bytes, static_pattern(SEED, bytes.len()), "a message")
            }
            Event::Message { endpoint, bytes, .. } => commands.push((endpoint, bytes.to_vec())),
            _ => {}
        });
        for (endpoint, command) in commands {
            let reply =
                state.execute_command(interface.domain(), str::from_utf8(&command).unwrap());
            interface.send(endpoint, COMMAND_ID, &reply).unwrap();
        }
        if work_count == 0 {
            interface.sleep(None);
        }
    }
}

/// The resources that commands have made the server hold.
#[derive(Default)]
struct ServerState {
    regions: Vec<Region>,
    open_files: Vec<File>,
}

impl ServerState {
    /// Returns the reply to `command`: a packed key for `allocate` and `register`, and otherwise nothing.
    fn execute_command(&mut self, domain: &Domain, command: &str) -> Vec<u8> {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["allocate"] => {
                return self.add_region(domain.allocate(REGION_LEN, MemoryType::Host, access));
            }
            ["register"] => {
                let address = vec![0_u8; REGION_LEN].leak().as_mut_ptr();
                // SAFETY: the memory is never freed, and no reference covers it.
                return self.add_region(unsafe { domain.register(address, REGION_LEN, access) });
            }
            ["free"] => self.regions.clear(),
            ["fork"] => fork_descriptor_holder(),
            ["deny-membarrier"] => deny_syscalls(&[libc::SYS_membarrier]),
            ["exhaust-descriptors", free_count] => {
                self.open_files = exhaust_descriptors(free_count.parse().unwrap())
            }
            ["release-descriptors"] => self.open_files.clear(),
            ["limit-descriptors", limit] => set_soft_limit(Resource::Nofile, limit.parse().ok()),
            ["corrupt-rings", word] => corrupt_rings_and_exit(word.parse().unwrap()),
            _ => panic!("unknown command: {command}"),
        }
        Vec::new()
    }

    /// Keeps `region` alive, and returns its packed key.
    fn add_region(&mut self, region: ucs::Result<Region>) -> Vec<u8> {
        self.regions.push_mut(region.unwrap()).key()
    }
}

/// Forks a child that outlives the server, and keeps its descriptors open until the case drops its [`Server`].
fn fork_descriptor_holder() {
    // SAFETY: the server has one thread.
    let child = unsafe { ChildProcess::fork(|_| _ = std::io::stdin().read(&mut [0])) };
    std::mem::forget(child);
}

/// Fills every ring that this process has mapped with `word`, as a stray write would, and exits.
fn corrupt_rings_and_exit(word: u64) -> ! {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    for line in maps.lines().filter(|line| line.contains("uct-rings")) {
        let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        for address in (bounds.next().unwrap()..bounds.next().unwrap()).step_by(8) {
            // SAFETY: `address` is aligned and inside a writable mapping that contains only atomics.
            unsafe { (address as *mut u64).write_volatile(word) };
        }
    }
    std::process::exit(0)
}
