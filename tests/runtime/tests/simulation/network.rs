//! The simulated network of one thread. Its clock advances by one tick in each poll of an interface.
//!
//! A link is reliable and ordered until it ends. Each packet has a random delay, so packets on different links overtake
//! each other.

use std::cell::RefCell;
use std::collections::VecDeque;

use uct_core::OpError;
use uct_test_support::Random;

thread_local!(static NETWORK: RefCell<Network> = Network::new(0).into());

/// Calls `call` with the network of this thread.
pub fn with_network<T>(call: impl FnOnce(&mut Network) -> T) -> T {
    NETWORK.with_borrow_mut(call)
}

/// What an endpoint receives.
pub enum Packet {
    /// The first packet at the passive endpoint, with the random id of the active side's memory domain.
    Accepted(u64),
    /// The first packet at the active endpoint.
    Connected,
    /// An active message, with its handler id.
    Message(u8, Vec<u8>),
    /// The last packet of a link.
    Failed(OpError),
}

/// One end of a link. The endpoints `2 * n` and `2 * n + 1` form the link `n`.
#[derive(Default)]
struct Endpoint {
    interface: usize,
    /// The incoming packets, each with the tick at which it arrives.
    inbound: VecDeque<(u64, Packet)>,
    /// Whether the last packet has been queued, so that later ones are discarded.
    is_disconnected: bool,
    is_closed: bool,
    /// Whether a send has been refused since the last `writable` event.
    is_blocked: bool,
}

/// All links of one simulation, and the transport parameters that its seed selects.
pub struct Network {
    pub max_message: usize,
    /// Whether the transport has its own flush. Otherwise a flush is a round trip.
    pub has_native_flush: bool,
    /// How many packets an endpoint can have in flight.
    window_size: usize,
    max_delay: usize,
    random: Random,
    tick: u64,
    interface_count: usize,
    endpoints: Vec<Endpoint>,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let mut random = Random(!seed);
        Self {
            max_message: [512, 512, 4096, 65_600][random.next_below(4)],
            has_native_flush: random.next_below(2) == 0,
            window_size: [1, 2, 8, 32][random.next_below(4)],
            max_delay: [1, 4, 32][random.next_below(3)],
            random,
            tick: 0,
            interface_count: 0,
            endpoints: Vec::new(),
        }
    }

    /// Returns the index of a new interface.
    pub fn add_interface(&mut self) -> usize {
        self.interface_count += 1;
        self.interface_count - 1
    }

    /// Creates a link from the interface `local` to the interface `remote`, and returns its active endpoint.
    pub fn connect(&mut self, local: usize, remote: usize, identity: u64) -> usize {
        let active = self.endpoints.len();
        let create_endpoint = |interface| Endpoint { interface, ..Endpoint::default() };
        self.endpoints.extend([local, remote].map(create_endpoint));
        self.enqueue(active, Packet::Connected);
        self.enqueue(active ^ 1, Packet::Accepted(identity));
        active
    }

    fn enqueue(&mut self, target: usize, packet: Packet) {
        let arrival = self.tick + self.random.next_below(self.max_delay) as u64;
        let endpoint = &mut self.endpoints[target];
        if !endpoint.is_disconnected && !endpoint.is_closed {
            endpoint.is_disconnected = matches!(packet, Packet::Failed(_));
            let previous = endpoint.inbound.back().map_or(0, |(arrival, _)| *arrival);
            endpoint.inbound.push_back((arrival.max(previous), packet));
        }
    }

    fn has_capacity(&self, source: usize) -> bool {
        self.endpoints[source ^ 1].inbound.len() < self.window_size
    }

    /// Fails with `WouldBlock` if the send window of `source` is full.
    pub fn check_window(&mut self, source: usize) -> Result<(), OpError> {
        if self.has_capacity(source) {
            return Ok(());
        }
        self.endpoints[source].is_blocked = true;
        Err(OpError::WouldBlock)
    }

    pub fn send(&mut self, source: usize, id: u8, bytes: Vec<u8>) {
        self.enqueue(source ^ 1, Packet::Message(id, bytes));
    }

    /// Makes the packets that `source` has sent arrive now. Returns `false` if the link has ended.
    pub fn flush(&mut self, source: usize) -> bool {
        let target = &mut self.endpoints[source ^ 1];
        target.inbound.iter_mut().for_each(|(arrival, _)| *arrival = 0);
        !target.is_disconnected && !target.is_closed
    }

    /// Ends the packet stream to `target` with `error`. A random suffix of the messages in flight is lost.
    fn disconnect(&mut self, target: usize, error: OpError) {
        let is_in_flight = |(arrival, packet): &mut (u64, Packet)| {
            *arrival > self.tick && matches!(packet, Packet::Message(..))
        };
        let inbound = &mut self.endpoints[target].inbound;
        for _ in 0..self.random.next_below(inbound.len() + 1) {
            inbound.pop_back_if(is_in_flight);
        }
        self.enqueue(target, Packet::Failed(error));
    }

    pub fn close(&mut self, endpoint: usize) {
        self.endpoints[endpoint].is_closed = true;
        self.endpoints[endpoint].inbound.clear();
        self.disconnect(endpoint ^ 1, OpError::PeerClosed);
    }

    /// Fails a random open link between two interfaces, if there is one.
    pub fn fail_link(&mut self, first: usize, second: usize) {
        let is_candidate = |&index: &usize| {
            let (local, remote) = (&self.endpoints[index], &self.endpoints[index ^ 1]);
            (local.interface, remote.interface) == (first, second) && !local.is_closed
        };
        let candidates: Vec<_> = (0..self.endpoints.len()).filter(is_candidate).collect();
        if !candidates.is_empty() {
            let endpoint = candidates[self.random.next_below(candidates.len())];
            self.disconnect(endpoint, OpError::PeerLost);
            self.disconnect(endpoint ^ 1, OpError::PeerLost);
        }
    }

    /// Advances the clock, and removes at most `limit` of the packets that have arrived at `interface`, with their
    /// endpoints. `None` in place of a packet means that the endpoint has become writable.
    pub fn poll(&mut self, interface: usize, limit: usize) -> Vec<(usize, Option<Packet>)> {
        self.tick += 1;
        let (mut events, endpoint_count) = (Vec::new(), self.endpoints.len());
        let limit = limit.min(1 + self.random.next_below(32));
        let start = self.random.next_below(endpoint_count + 1);
        for index in (start..endpoint_count).chain(0..start) {
            let (has_capacity, endpoint) = (self.has_capacity(index), &mut self.endpoints[index]);
            if endpoint.interface != interface || endpoint.is_closed {
                continue;
            }
            if events.len() < limit && has_capacity && std::mem::take(&mut endpoint.is_blocked) {
                events.push((index, None));
            }
            while events.len() < limit
                && let Some((_, packet)) =
                    endpoint.inbound.pop_front_if(|(arrival, _)| *arrival <= self.tick)
            {
                events.push((index, Some(packet)));
            }
        }
        events
    }

    /// Returns whether no packet is in flight and no `writable` event is due.
    pub fn is_idle(&self) -> bool {
        let is_idle = |endpoint: &Endpoint| endpoint.inbound.is_empty() && !endpoint.is_blocked;
        self.endpoints.iter().all(|endpoint| endpoint.is_closed || is_idle(endpoint))
    }
}
