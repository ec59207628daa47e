//! Opens test nodes (one interface each) on the mock ConnectX HCA, and sends messages that carry
//! sequence numbers.

use std::time::Duration;

use uct_core::{Endpoint, Registry, Result, Settings};
use uct_test_support::{
    ChildProcess, ControlChannel, Message, Node, Overrides, progress_until, self_command,
};

/// The time within which the mock HCA exhausts its retries on a path that is down.
pub const RETRY_EXHAUSTION_TIME: Duration = Duration::from_millis(300);

/// Loads a registry for the mock HCA's first device, where `overrides` take precedence over the environment.
pub fn load_registry(overrides: Overrides<'_>) -> Registry {
    let mut settings = Settings::from_env().unwrap().with("net_devices", "lo,mlx5_0");
    for (name, value) in overrides {
        settings.set(name, value);
    }
    Registry::load(settings, &[]).unwrap()
}

pub fn try_open(transport: &str, overrides: Overrides<'_>) -> Result<Node> {
    Node::new(load_registry(overrides).find(transport, None)?.open()?)
}

#[track_caller]
pub fn open_node(transport: &str, overrides: Overrides<'_>) -> Node {
    try_open(transport, overrides).unwrap()
}

#[track_caller]
pub fn open_pair(transport: &str, overrides: Overrides<'_>) -> [Node; 2] {
    [open_node(transport, overrides), open_node(transport, overrides)]
}

/// Posts a message that carries `number`, without retrying. Returns whether the endpoint accepted it.
pub fn try_send(node: &mut Node, endpoint: Endpoint, number: u64) -> bool {
    node.interface().send(endpoint, 0, &number.to_le_bytes()).is_ok()
}

/// Asserts that the messages that `node` has received on `endpoint` are exactly those numbered `0..count`, in order.
#[track_caller]
pub fn assert_received(node: &Node, endpoint: Endpoint, count: u64) {
    let get_number = |message: &Message| u64::from_le_bytes(message.bytes[..].try_into().unwrap());
    let messages = node.log.messages.iter().filter(|message| message.endpoint == endpoint);
    assert!(messages.map(get_number).eq(0..count), "expected messages 0..{count} on {endpoint:?}");
}

/// Sends `count` messages on a connection, and asserts that they, and no others, arrive in order.
#[track_caller]
pub fn send_and_verify_messages(
    sender: &mut Node,
    receiver: &mut Node,
    [from, to]: [Endpoint; 2],
    count: u64,
) {
    let mut sent_count = 0;
    receiver.log.messages.clear();
    progress_until([sender, receiver], |[sender, receiver]| {
        while sent_count < count && try_send(sender, from, sent_count) {
            sent_count += 1;
        }
        receiver.log.messages.len() as u64 >= count
    });
    assert_received(receiver, to, count);
    assert_eq!(receiver.log.take_message_bytes().len() as u64, count);
}

/// A process on the same mock HCA that accepts connections and discards messages. Dropping it kills the process.
pub struct Server {
    /// Stopping the process also stops its HCA, so operations that target it stay outstanding.
    pub process: ChildProcess,
    pub address: Vec<u8>,
}

impl Server {
    pub fn start(transport: &str) -> Self {
        let process = ChildProcess::spawn(self_command(&[], &format!("server {transport}")));
        Self { address: process.control().recv(), process }
    }
}

/// The main function of a [`Server`].
pub fn run_server(transport: &str) {
    let control = ControlChannel::from_stdin();
    let mut node = open_node(transport, &[("ib_keepalive", "0")]);
    control.send(&node.address());
    loop {
        node.interface().sleep(None);
        node.interface().progress(|_, _| {});
    }
}
