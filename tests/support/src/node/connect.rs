//! Connects and closes the endpoints of a test [`Node`]. For a transport that connects endpoint to endpoint, this
//! includes the exchange of endpoint addresses: the active side's *offer*, and the passive side's *answer*.

use uct_core::{Endpoint, Error, Features, Result};

use super::{ClosedEndpoint, Node, progress_until};
use crate::ControlChannel;

impl Node {
    /// Returns whether the passive side of a connection also gets an endpoint.
    pub fn is_bidirectional(&self) -> bool {
        self.capabilities.features.intersects(Features::MESSAGES | Features::OFFERS)
    }

    /// Starts to connect the interface at `interface_index` to `address`.
    ///
    /// Returns the endpoint, and the offer for the peer if the transport connects through offers.
    pub fn start_connect(
        &mut self,
        interface_index: usize,
        address: &[u8],
    ) -> Result<(Endpoint, Option<Vec<u8>>)> {
        self.enter_namespace();
        let reachability = self.worker[interface_index].check_reachable(address);
        let (endpoint, offer) = self.worker[interface_index].connect(address)?;
        reachability.expect("`reaches` rejected an address that `connect` accepted");
        assert_eq!(offer.is_some(), self.has_features(Features::OFFERS));
        self.log.interface_indices.insert(endpoint, interface_index);
        Ok((endpoint, offer))
    }

    /// Accepts `offer` on the interface at `interface_index`, and returns the endpoint and the answer for the peer.
    pub fn accept_offer(
        &mut self,
        interface_index: usize,
        offer: &[u8],
    ) -> Result<(Endpoint, Vec<u8>)> {
        let (endpoint, answer) = self.worker[interface_index].accept(offer)?;
        self.log.interface_indices.insert(endpoint, interface_index);
        Ok((endpoint, answer))
    }

    /// Connects interface 0 to `address` on a transport without offers, and waits for the outcome.
    #[track_caller]
    pub fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let (endpoint, _) = self.start_connect(0, address)?;
        self.wait_until("`Connected` or `Closed`", |node| {
            node.log.connected.contains(&endpoint) || node.log.is_closed(endpoint)
        });
        match self.log.find_closed(endpoint) {
            Some(closed) => Err(Error::failed(closed.error, &closed.reason)),
            None => Ok(endpoint),
        }
    }

    /// Connects interface 0 to the node at the other end of `control`, which makes the same call.
    ///
    /// Exactly one of the two sides sets `is_initiator`. Offers and answers travel over `control`.
    #[track_caller]
    pub fn connect_peer(
        &mut self,
        control: &ControlChannel,
        is_initiator: bool,
        peer_address: &[u8],
    ) -> Endpoint {
        let endpoint = if is_initiator || !self.is_bidirectional() {
            let (endpoint, offer) = self.start_connect(0, peer_address).unwrap();
            if let Some(offer) = offer {
                control.send(&offer);
                let answer = self.recv_control_from(control);
                self.poster(endpoint).finish(endpoint, &answer).unwrap();
            }
            endpoint
        } else if self.has_features(Features::OFFERS) {
            let offer = self.recv_control_from(control);
            let (endpoint, answer) = self.accept_offer(0, &offer).unwrap();
            control.send(&answer);
            endpoint
        } else {
            self.wait_accepted()
        };
        self.wait_connected(endpoint)
    }

    /// Connects two of this node's interfaces, or one to itself, and returns the endpoints of `from` and `to`.
    #[track_caller]
    pub fn connect_interfaces(&mut self, from: usize, to: usize) -> (Endpoint, Endpoint) {
        let (active, offer) = self.start_connect(from, &self.worker[to].address()).unwrap();
        let passive = match offer {
            Some(offer) => {
                let (passive, answer) = self.accept_offer(to, &offer).unwrap();
                self.worker[from].finish(active, &answer).unwrap();
                passive
            }
            None if self.is_bidirectional() => self.wait_accepted(),
            None => self.start_connect(to, &self.worker[from].address()).unwrap().0,
        };
        (self.wait_connected(active), self.wait_connected(passive))
    }

    /// Waits until `endpoint` is connected, and returns it.
    #[track_caller]
    pub fn wait_connected(&mut self, endpoint: Endpoint) -> Endpoint {
        self.wait_until("`Connected`", |node| node.log.connected.contains(&endpoint));
        endpoint
    }

    /// Waits for the next accepted endpoint.
    #[track_caller]
    pub fn wait_accepted(&mut self) -> Endpoint {
        self.wait_until("`Accepted`", |node| !node.log.accepted.is_empty());
        self.log.accepted.pop_front().unwrap()
    }

    /// Waits until `endpoint` closes. From this call on, the log allows any endpoint to close.
    #[track_caller]
    pub fn wait_closed(&mut self, endpoint: Endpoint) -> ClosedEndpoint {
        self.log.forbid_close = false;
        self.wait_until("`Closed`", |node| node.log.is_closed(endpoint));
        self.log.find_closed(endpoint).unwrap().clone()
    }
}

/// Connects two nodes of this process, and returns the endpoints of `active` and `passive`.
///
/// Returns the error of a call that fails at once. Panics if an endpoint closes before both are connected.
#[track_caller]
pub fn connect_nodes(active: &mut Node, passive: &mut Node) -> Result<[Endpoint; 2]> {
    let accepted_count = passive.log.accepted.len();
    let (endpoint, offer) = active.start_connect(0, &passive.address())?;
    let mut passive_endpoint = None;
    if let Some(offer) = offer {
        let (accepted, answer) = passive.accept_offer(0, &offer)?;
        active.interface().finish(endpoint, &answer)?;
        passive_endpoint = Some(accepted);
    }
    progress_until([active, passive], |[active, passive]| {
        passive_endpoint = passive_endpoint.or_else(|| passive.log.accepted.remove(accepted_count));
        assert_eq!(active.log.find_closed(endpoint), None);
        passive_endpoint.is_some_and(|passive_endpoint| {
            assert_eq!(passive.log.find_closed(passive_endpoint), None);
            active.log.connected.contains(&endpoint)
                && passive.log.connected.contains(&passive_endpoint)
        })
    });
    Ok([endpoint, passive_endpoint.unwrap()])
}
