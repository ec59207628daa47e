//! The test fixture: opens two `rc_verbs` interfaces, connects them, and makes progress on both from one thread.

use ucs::Result;
use uct_core::{Endpoint, Event, Interface, OpError, Poster, Region, RemoteKey};
use uct_test_support::{
    Node, Overrides, assert_bytes, connect_nodes, make_settings, pattern, progress_until,
    read_region,
};

use crate::devices::{VETH_DEVICES, load_registry};

/// Opens a node on `device`, with `overrides` as the settings of its interface.
pub fn open_node(device: &str, overrides: Overrides<'_>) -> Result<Node> {
    let registry = load_registry(&[]);
    let resource = registry.find("rc_verbs", Some(device))?;
    resource.open_domain()?.open_interface(resource, &make_settings(overrides)).map(create_node)
}

/// Wraps `interface` in a node that fails the test if an operation's memory is quarantined.
pub fn create_node(interface: Interface) -> Node {
    let mut node = Node::new(interface).unwrap();
    node.handler = Some(Box::new(|_, event, _| {
        assert!(!matches!(event, Event::Completed(completion) if completion.quarantined));
        false
    }));
    node
}

/// Two nodes of this process. The initiator connects and posts operations.
pub struct Pair {
    pub initiator: Node,
    pub target: Node,
}

impl From<[Node; 2]> for Pair {
    fn from([initiator, target]: [Node; 2]) -> Self {
        Self { initiator, target }
    }
}

impl Pair {
    /// Opens both nodes on `device`.
    pub fn open(device: &str, overrides: Overrides<'_>) -> Self {
        [(); 2].map(|()| open_node(device, overrides).unwrap()).into()
    }

    /// Opens one node on each of the [`VETH_DEVICES`].
    pub fn open_across_veth(overrides: Overrides<'_>) -> Self {
        VETH_DEVICES.map(|device| open_node(device, overrides).unwrap()).into()
    }

    /// Connects the nodes, and returns the endpoints of the initiator and the target.
    #[track_caller]
    pub fn connect(&mut self) -> Result<[Endpoint; 2]> {
        connect_nodes(&mut self.initiator, &mut self.target)
    }

    /// Allocates `len` bytes on the target, and unpacks their key on the initiator's `endpoint`.
    pub fn allocate_target(&mut self, endpoint: Endpoint, len: usize) -> (Region, RemoteKey) {
        let region = self.target.allocate(len).unwrap();
        let key = self.initiator.unpack(endpoint, &region.key());
        (region, key)
    }

    /// Progresses both nodes until `condition` holds for the initiator and the target.
    #[track_caller]
    pub fn progress_until(&mut self, mut condition: impl FnMut(&mut Node, &mut Node) -> bool) {
        progress_until([&mut self.initiator, &mut self.target], |[initiator, target]| {
            condition(initiator, target)
        });
    }

    /// Posts an operation that has no completion on the initiator, and progresses both nodes while it would block.
    #[track_caller]
    pub fn post_untracked(&mut self, mut post: impl FnMut(&mut Poster) -> Result<(), OpError>) {
        self.progress_until(|initiator, _| match post(initiator.interface()) {
            Err(OpError::WouldBlock) => false,
            result => result.map(|()| true).unwrap(),
        });
    }

    /// Like [`Self::post_untracked`], for an operation on `endpoint` that takes a token. Returns the token.
    #[track_caller]
    pub fn post<E: Into<OpError>>(
        &mut self,
        endpoint: Endpoint,
        mut post: impl FnMut(&mut Poster, u64) -> Result<(), E>,
    ) -> u64 {
        let token = self.initiator.log.expect_completion(endpoint);
        self.post_untracked(|poster| post(poster, token).map_err(Into::into));
        token
    }

    /// Waits for the initiator's operation with `token`, and returns its result.
    #[track_caller]
    pub fn wait_result(&mut self, token: u64) -> Result<u64, OpError> {
        self.progress_until(|initiator, _| initiator.log.completions.contains_key(&token));
        self.initiator.wait_completion(token).result
    }

    /// Checks a put and a get of `len` bytes, and a message of at most `len` bytes, on a connection.
    pub fn check_traffic(&mut self, [endpoint, target_endpoint]: [Endpoint; 2], len: usize) {
        let bytes = pattern(1, len);
        let local = self.initiator.allocate(2 * len).unwrap();
        let (remote, key) = self.allocate_target(endpoint, len);
        local.write(0, &bytes).unwrap();
        let put = self
            .post(endpoint, |poster, token| poster.put_from(local.slice(..len), key.at(0), token));
        self.post_untracked(|poster| poster.fence(endpoint));
        let get = self
            .post(endpoint, |poster, token| poster.get_into(local.slice(len..), key.at(0), token));
        assert_eq!([self.wait_result(put), self.wait_result(get)], [Ok(0), Ok(0)]);
        assert_bytes(&read_region(&remote), &bytes, "the target of the put");
        assert_bytes(&read_region(&local)[len..], &bytes, "the destination of the get");

        let message = &bytes[..len.min(self.initiator.capabilities.max_message)];
        self.post_untracked(|poster| poster.send(endpoint, 0, message));
        self.progress_until(|_, target| !target.log.messages.is_empty());
        self.target.expect_message(target_endpoint, 0, message);
        assert!(self.target.log.messages.is_empty());
    }

    /// Calls [`Self::check_traffic`] on a new connection.
    pub fn check_new_connection(&mut self, len: usize) {
        let endpoints = self.connect().unwrap();
        self.check_traffic(endpoints, len);
    }
}
