//! [`Side`], the fixture that each of a test case's two processes receives: an interface with an endpoint to the other
//! process, and a control channel for synchronization.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use uct_core::{Endpoint, Interface, MemoryType, Region, Registry, RemoteKey};
use uct_test_support::{ControlChannel, MIB, Node, wait_until};

use crate::cases::ProcessState;
use crate::layout::list_sizes;
use crate::options::Options;

/// Wraps `interface` in a node that fails the case if an endpoint closes.
pub fn create_node(interface: Interface, timeout: Duration) -> Node {
    let mut node = Node::new(interface).unwrap();
    node.timeout = timeout;
    node.log.forbid_close = true;
    node
}

/// A [`Node`] that has an endpoint and a control channel to the other side of the case.
pub struct Side {
    node: Node,
    /// Whether this side initiates connections. In an asymmetric case it is the side that acts.
    pub is_initiator: bool,
    /// The endpoint to the other side.
    pub endpoint: Endpoint,
    /// The memory type under test.
    pub memory_type: MemoryType,
    pub registry: Registry,
    pub peer_address: Vec<u8>,
    /// The state of the process before the library was first used.
    pub initial_state: ProcessState,
    peer_pid: Pid,
    control: ControlChannel,
    is_quick: bool,
    /// Whether the peer may exit, in which case [`Self::finish`] runs no barrier.
    peer_may_exit: bool,
}

impl Side {
    /// Opens `transport`, and connects to the side at the other end of `control`.
    pub fn new(
        is_initiator: bool,
        mut control: ControlChannel,
        transport: &str,
        memory_type: MemoryType,
        options: &Options,
    ) -> Self {
        let initial_state = ProcessState::capture();
        let registry = options.load_registry().unwrap();
        let resource = options.find_resource(&registry, transport).unwrap();
        let mut node = create_node(resource.open().unwrap(), options.timeout());
        control.timeout = Some(options.timeout());
        control.send(&std::process::id().to_ne_bytes());
        control.send(&node.address());
        let peer_pid = Pid::from_raw(i32::from_ne_bytes(control.recv().try_into().unwrap()));
        let peer_address = control.recv();
        let endpoint = node.connect_peer(&control, is_initiator, &peer_address);
        let mut side = Self {
            node,
            is_initiator,
            endpoint,
            memory_type,
            registry,
            peer_address,
            initial_state,
            peer_pid: peer_pid.unwrap(),
            control,
            is_quick: options.quick,
            peer_may_exit: false,
        };
        side.barrier();
        side
    }

    /// Connects one more endpoint on each side. Both sides call this.
    pub fn add_endpoint(&mut self) -> Endpoint {
        let endpoint = self.node.connect_peer(&self.control, self.is_initiator, &self.peer_address);
        self.barrier();
        endpoint
    }

    /// Lets endpoints close without failing the case.
    pub fn allow_close(&mut self) {
        self.log.forbid_close = false;
    }

    pub fn send_control(&self, bytes: &[u8]) {
        self.control.send(bytes);
    }

    /// Progresses until a control message arrives, and returns the message.
    #[track_caller]
    pub fn recv_control(&mut self) -> Vec<u8> {
        self.node.recv_control_from(&self.control)
    }

    #[track_caller]
    pub fn recv_control_without_progress(&self) -> Vec<u8> {
        self.control.recv()
    }

    /// Sends a control message, and returns the one that the other side sends.
    #[track_caller]
    pub fn exchange_control(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.send_control(bytes);
        self.recv_control()
    }

    #[track_caller]
    pub fn barrier(&mut self) {
        assert_eq!(self.exchange_control(b"barrier"), b"barrier", "the peer is not in a barrier");
    }

    /// A barrier in which neither side progresses its interfaces once the other side has returned.
    #[track_caller]
    pub fn quiescent_barrier(&mut self) {
        self.barrier();
        self.send_control(&[]);
        self.recv_control_without_progress();
    }

    /// Sends the key of `region` to the other side, and unpacks the key that the other side sends.
    #[track_caller]
    pub fn exchange_keys(&mut self, region: &Region) -> RemoteKey {
        let packed_key = self.exchange_control(&region.key());
        let key = self.node.unpack(self.endpoint, &packed_key);
        self.barrier();
        key
    }

    /// Returns the pattern seeds of this side and of the other side.
    pub fn get_seeds(&self, base: u64) -> (u64, u64) {
        let get_seed = |is_initiator| base + if is_initiator { 0 } else { 30_011 };
        (get_seed(self.is_initiator), get_seed(!self.is_initiator))
    }

    /// Returns `count`, or a tenth of it under `--quick`.
    pub fn scale_count(&self, count: usize) -> usize {
        if self.is_quick { count.div_ceil(10) } else { count }
    }

    /// Returns the sizes to test for an operation that has no size limit.
    pub fn list_all_sizes(&self) -> Vec<usize> {
        list_sizes(&self.capabilities, if self.is_quick { MIB + 1 } else { 4 * MIB + 1 })
    }

    /// Sends a Unix signal to the other process.
    pub fn signal_peer(&self, signal: Signal) {
        kill_process(self.peer_pid, signal).unwrap();
    }

    /// Sends SIGSTOP to the other process, and waits until it has stopped.
    pub fn stop_peer(&self) {
        self.signal_peer(Signal::STOP);
        let stat_path = format!("/proc/{}/stat", self.peer_pid.as_raw_nonzero());
        wait_until("the peer to stop", || {
            std::fs::read_to_string(&stat_path).unwrap().contains(") T ")
        });
    }

    /// Runs the case's last barrier, after which either process may exit at any time. Both sides call this.
    pub fn allow_peer_exit(&mut self) {
        self.allow_close();
        self.quiescent_barrier();
        self.peer_may_exit = true;
    }

    /// Waits, without progress, until the other process has exited.
    pub fn wait_peer_exit(&self) {
        assert_eq!(
            self.control.recv_or_eof(),
            None,
            "a control message instead of the peer's exit"
        );
    }

    /// Asserts that the case left no pending operation and no unconsumed message.
    pub fn finish(mut self) {
        if !self.peer_may_exit {
            self.quiescent_barrier();
        }
        assert!(
            self.log.pending.is_empty(),
            "{} operations never completed",
            self.log.pending.len()
        );
        assert!(self.log.messages.is_empty(), "{} unexpected messages", self.log.messages.len());
    }
}

impl Deref for Side {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl DerefMut for Side {
    fn deref_mut(&mut self) -> &mut Node {
        &mut self.node
    }
}
