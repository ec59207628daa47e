//! The interface of one device: its endpoints, and the order in which a progress call serves them.

#[cfg(test)]
mod tests;

use std::mem::{MaybeUninit, replace, take};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use slab::Slab;
use ucs::net::Acceptor;
use ucs::{Error, IntervalTimer, Poller, Reactor, Ready, Result, Secret};
use uct_core::provider::{
    ArmStatus, DrainStatus, EndpointId, Events, Interface, InterfaceOptions, Token,
};
use uct_core::{Capabilities, OpError};

use crate::address::{InterfaceAddress, NetworkStackId};
use crate::bootstrap::DescriptorBudget;
use crate::busy_poll::BusyPollState;
use crate::connection::{ConnectEvent, Connection, EndpointFailure, LingeringSockets, SharedState};
use crate::device::{NetDevice, get_local_addresses};
use crate::handshake::{ClientHandshake, ClientStatus, ServerHandshake, Tokens};
use crate::route::RouteSelector;
use crate::settings::Config;

/// While received messages are backlogged, only one progress call in this many calls `epoll_wait`.
const BACKLOG_POLL_PERIOD: u64 = 16;

#[expect(clippy::large_enum_variant, reason = "a box would add a pointer load to every post")]
enum Endpoint {
    Connecting {
        handshake: Box<ClientHandshake>,
        /// Whether neither side advertises an address, which could belong to a proxy.
        is_direct: bool,
    },
    Open(Connection),
    /// The endpoint stays in the run queue until the failure is reported.
    Failed(EndpointFailure),
}

pub struct TcpInterface {
    /// Indexed by endpoint id.
    endpoints: Slab<Endpoint>,
    shared: SharedState,
    busy_polled_endpoint: Option<EndpointId>,
    /// Whether the last progress call filled its event array.
    has_backlog: bool,
    interval_timer: IntervalTimer,
    next_liveness_check: Instant,
    ready_events: Vec<Ready>,
    acceptor: Acceptor<ServerHandshake>,
    route_selector: RouteSelector,
    address: InterfaceAddress,
    identity: u64,
    notes: String,
}

impl TcpInterface {
    pub fn open(options: &InterfaceOptions<'_>) -> Result<Self> {
        let config = Config::from_settings(options.settings)?;
        let all_devices = NetDevice::enumerate()?;
        let device = all_devices.iter().find(|device| device.name == options.device).cloned();
        let device = device.ok_or_else(|| {
            Error::unavailable(options.device, "no such network interface, or it has no IP address")
        })?;
        // Any local client reaches any loopback address, so one listener is enough.
        let max_listeners =
            if device.is_loopback() && config.bind.is_empty() { 1 } else { usize::MAX };
        let listeners = device.listen(&config, max_listeners)?;
        let bound = get_local_addresses(&listeners)?;
        let advertised = device.get_advertised_addresses(&config, bound[0].port());
        let mut notes: Vec<_> =
            bound.iter().map(|address| format!("listening: {address}")).collect();
        notes.extend(advertised.iter().map(|address| format!("advertised: {address} (as set)")));

        let (stack, tokens) = (NetworkStackId::current()?, Tokens::random());
        let sources = bound.iter().map(|address| address.ip()).collect();
        let is_advertised = !advertised.is_empty();
        let targets = if is_advertised { advertised } else { bound };
        let reactor = Reactor::new()?;
        let (secret, timeout, budget) =
            (options.secret, config.timeout, DescriptorBudget::UNLIMITED);
        let handshake = ServerHandshake { tokens, secret, timeout, budget };
        Ok(Self {
            endpoints: Slab::new(),
            acceptor: handshake.into_acceptor(listeners, &reactor)?,
            shared: SharedState::new(reactor, config.timeout),
            busy_polled_endpoint: None,
            has_backlog: false,
            interval_timer: IntervalTimer::default(),
            next_liveness_check: Instant::now(),
            ready_events: Vec::with_capacity(Poller::MAX_EVENTS),
            route_selector: RouteSelector { stack, device, sources, all_devices },
            address: InterfaceAddress { stack, tokens, targets, is_advertised },
            identity: options.identity,
            notes: notes.join("\n"),
        })
    }

    #[inline]
    fn get_connection(
        &mut self,
        id: EndpointId,
    ) -> Result<(&mut Connection, &mut SharedState), OpError> {
        match self.endpoints.get_mut(id.0 as usize) {
            Some(Endpoint::Open(connection)) => Ok((connection, &mut self.shared)),
            // The failure event follows, and its error must be the one that ends the operations.
            Some(Endpoint::Failed(_)) => Err(OpError::WouldBlock),
            _ => Err(OpError::Disconnected),
        }
    }

    fn next_endpoint_id(&self) -> EndpointId {
        EndpointId(self.endpoints.vacant_key() as u32)
    }

    #[inline]
    fn set_busy_polled_endpoint(&mut self, endpoint: Option<EndpointId>) {
        if self.busy_polled_endpoint != endpoint {
            let previous = replace(&mut self.busy_polled_endpoint, endpoint);
            for (id, is_busy_polled) in [(previous, false), (endpoint, true)] {
                if let Some(Ok((connection, shared))) = id.map(|id| self.get_connection(id)) {
                    connection.set_busy_polled(is_busy_polled, shared);
                }
            }
        }
    }

    fn stop_busy_polling(&mut self) {
        self.shared.busy_poll = BusyPollState::default();
        self.set_busy_polled_endpoint(None);
    }

    /// Schedules a read of the busy-polled connection. Returns whether there is such a connection,
    /// and it is not in the epoll set.
    #[inline]
    fn schedule_busy_poll(&mut self) -> bool {
        let endpoint = self.shared.busy_poll.select_endpoint();
        // The core reads bulk streams, and must be told to only when epoll has reported input.
        let endpoint = endpoint.filter(|id| {
            self.get_connection(*id).is_ok_and(|(connection, _)| !connection.is_receiving_bulk())
        });
        self.set_busy_polled_endpoint(endpoint);
        let Some(Ok((connection, shared))) = endpoint.map(|id| self.get_connection(id)) else {
            return false;
        };
        connection.schedule_read(shared);
        !connection.is_registered()
    }

    /// Polls the reactor, and handles its events.
    #[inline(never)]
    fn poll_reactor(&mut self) {
        let mut ready_events = take(&mut self.ready_events);
        self.shared.reactor.poll(&mut ready_events);
        for ready in &ready_events {
            if ready.token >= LingeringSockets::FIRST_TOKEN {
                self.handle_non_endpoint_event(ready.token);
                continue;
            }
            let id = EndpointId(ready.token as u32);
            match self.get_connection(id) {
                Ok((connection, shared)) => connection.handle_ready(ready, shared),
                Err(_) => self.advance_handshake(id),
            }
        }
        self.ready_events = ready_events;
    }

    /// Handles an event of the acceptor, the timer or a lingering socket.
    #[cold]
    fn handle_non_endpoint_event(&mut self, token: u64) {
        if self.acceptor.handles_token(token) {
            self.acceptor.handle_event(token, &mut self.shared.reactor);
        } else {
            self.shared.lingering.handle_event(token, self.shared.reactor.poller());
        }
        while let Some((pending, identity)) = self.acceptor.pop_connection() {
            let (id, event) = (self.next_endpoint_id(), ConnectEvent::Accepted { identity });
            let is_direct = !self.address.is_advertised;
            let connection =
                Connection::new(id, pending.socket, event, is_direct, &mut self.shared);
            self.endpoints.insert(Endpoint::Open(connection));
        }
        if token == Reactor::TIMER_TOKEN {
            self.handle_timer();
        }
        self.close_unused_timer();
    }

    /// Advances the handshake of the endpoint `id`, if it is connecting.
    fn advance_handshake(&mut self, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id.0 as usize) else { return };
        let Endpoint::Connecting { handshake, is_direct } = endpoint else { return };
        let shared = &mut self.shared;
        match handshake.advance(&mut shared.reactor) {
            ClientStatus::Pending => _ = shared.timer_waiters.insert(id.0),
            ClientStatus::Connected(socket) => {
                let event = ConnectEvent::Connected;
                *endpoint = Endpoint::Open(Connection::new(id, socket, event, *is_direct, shared));
            }
            ClientStatus::Failed(reason) => {
                let reason = format!("tcp on {}: {reason}", self.route_selector.device.name);
                *endpoint =
                    Endpoint::Failed(EndpointFailure { error: OpError::Unreachable, reason });
                shared.run_queue.push_back(id);
            }
        }
    }

    /// Serves the endpoints that wait for the timer, and runs the liveness check if it is due.
    fn handle_timer(&mut self) {
        for id in take(&mut self.shared.timer_waiters).into_iter().map(EndpointId) {
            match self.get_connection(id) {
                Ok((connection, shared)) => connection.poll_flushes(shared),
                Err(_) => self.advance_handshake(id),
            }
        }
        let (now, shared) = (Instant::now(), &mut self.shared);
        if now >= self.next_liveness_check {
            self.next_liveness_check = now + shared.liveness_check_interval();
            shared.pool.trim();
            shared.lingering.close_finished(shared.reactor.poller());
            for (_, endpoint) in &mut self.endpoints {
                if let Endpoint::Open(connection) = endpoint {
                    connection.check_liveness(shared);
                }
            }
        }
        if !self.endpoints.is_empty() || !shared.lingering.is_empty() {
            shared.reactor.wake_within(self.next_liveness_check - now);
        }
    }

    /// An interface with no connections holds no timer descriptor, and causes no wake-ups.
    fn close_unused_timer(&mut self) {
        if self.endpoints.is_empty()
            && self.shared.lingering.is_empty()
            && !self.acceptor.needs_timer()
        {
            self.shared.reactor.close_timer();
            self.shared.pool.shrink();
        }
    }

    /// Serves the run queue round-robin. A connection with more to report is queued for the next call.
    #[inline]
    fn serve_run_queue(&mut self, events: &mut Events<'_>) {
        for _ in 0..self.shared.run_queue.len() {
            if events.remaining() < Connection::MIN_EVENT_CAPACITY {
                break;
            }
            let Some(id) = self.shared.run_queue.pop_front() else { break };
            let endpoint = &mut self.endpoints[id.0 as usize];
            if let Endpoint::Open(connection) = endpoint {
                let Err(failure) = connection.progress(events, &mut self.shared) else { continue };
                if let Endpoint::Open(connection) = replace(endpoint, Endpoint::Failed(failure)) {
                    connection.close(false, &mut self.shared);
                }
                // Sending a flush acknowledgement can have scheduled the connection again.
                self.shared.run_queue.retain(|other| *other != id);
            }
            if let Endpoint::Failed(EndpointFailure { error, reason }) = endpoint {
                // SAFETY: `reason` is neither changed nor freed until the endpoint is closed.
                unsafe { events.failed(id, *error, reason) };
            }
        }
        self.has_backlog = events.remaining() < Connection::MIN_EVENT_CAPACITY;
    }
}

// SAFETY: a received message stays in its connection's buffer, which is moved or reused only when
// that connection is next served or is closed. No operation keeps a pointer to the caller's memory.
unsafe impl Interface for TcpInterface {
    fn capabilities(&self) -> Capabilities {
        self.route_selector.device.capabilities()
    }

    fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    fn notes(&self) -> String {
        self.notes.clone()
    }

    fn check_reachable(&self, address: &[u8]) -> Result<()> {
        self.route_selector.find_routes(&InterfaceAddress::decode(address)?).map(drop)
    }

    fn connect(&mut self, address: &[u8], secret: Secret) -> Result<(EndpointId, Vec<u8>)> {
        let (peer, id) = (InterfaceAddress::decode(address)?, self.next_endpoint_id());
        let handshake = Box::new(ClientHandshake::new(
            id.0.into(),
            self.route_selector.find_routes(&peer)?,
            (peer.tokens, secret),
            self.identity,
            self.shared.timeout,
        ));
        let is_direct = !peer.is_advertised && !self.address.is_advertised;
        self.endpoints.insert(Endpoint::Connecting { handshake, is_direct });
        self.advance_handshake(id);
        Ok((id, Vec::new()))
    }

    fn close(&mut self, id: EndpointId) -> DrainStatus {
        match self.endpoints.try_remove(id.0 as usize) {
            Some(Endpoint::Open(connection)) => connection.close(true, &mut self.shared),
            Some(Endpoint::Connecting { mut handshake, .. }) => {
                handshake.abort(&self.shared.reactor)
            }
            _ => {}
        }
        self.shared.run_queue.retain(|other| *other != id);
        self.shared.timer_waiters.remove(&id.0);
        self.stop_busy_polling();
        self.close_unused_timer();
        DrainStatus::Drained
    }

    #[inline]
    fn progress(&mut self, events: &mut Events<'_>) {
        let is_tick = self.interval_timer.poll_tick();
        if self.endpoints.is_empty() && !is_tick && !self.acceptor.has_identified_clients() {
            return;
        }
        self.uncork();
        self.shared.progress_count += 1;
        let registered_count = self.endpoints.len() - usize::from(self.schedule_busy_poll());
        let needs_input =
            !self.has_backlog || self.shared.progress_count.is_multiple_of(BACKLOG_POLL_PERIOD);
        if is_tick
            || (needs_input && (registered_count > 0 || self.acceptor.has_identified_clients()))
        {
            self.poll_reactor();
        }
        self.serve_run_queue(events);
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.shared.reactor.as_fd()
    }

    fn arm(&mut self) -> ArmStatus {
        self.uncork();
        self.stop_busy_polling();
        self.interval_timer.force_tick();
        for _ in 0..self.shared.run_queue.len() {
            let Some(id) = self.shared.run_queue.pop_front() else { break };
            if !self
                .get_connection(id)
                .is_ok_and(|(connection, shared)| connection.try_unschedule(shared))
            {
                self.shared.run_queue.push_back(id);
            }
        }
        if self.shared.run_queue.is_empty() && self.shared.reactor.can_block() {
            ArmStatus::Armed
        } else {
            ArmStatus::Busy
        }
    }

    #[inline]
    fn send_packed(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result<(), OpError> {
        let (connection, shared) = self.get_connection(endpoint)?;
        connection.send_packed(id, capacity, pack, shared)
    }

    #[inline(always)]
    fn send(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), OpError> {
        let (connection, shared) = self.get_connection(endpoint)?;
        connection.send_parts(id, header, payload, shared)
    }

    fn begin_bulk(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        message: &[u8],
        len: u64,
    ) -> Result<(), OpError> {
        let (connection, shared) = self.get_connection(endpoint)?;
        connection.begin_bulk(id, message, len, shared)
    }

    fn write_bulk(&mut self, endpoint: EndpointId, bytes: &[u8]) -> Result<usize, OpError> {
        let (connection, shared) = self.get_connection(endpoint)?;
        connection.write_bulk(bytes, shared)
    }

    fn read_bulk(
        &mut self,
        endpoint: EndpointId,
        destination: &mut [MaybeUninit<u8>],
    ) -> Result<usize, OpError> {
        let Ok((connection, shared)) = self.get_connection(endpoint) else { return Ok(0) };
        Ok(connection.read_bulk(destination, shared))
    }

    fn flush(&mut self, endpoint: EndpointId, token: Token) -> Result<bool, OpError> {
        let (connection, shared) = self.get_connection(endpoint)?;
        connection.start_flush(token, shared)
    }

    fn cork(&mut self) {
        self.shared.is_corked = true;
    }

    #[inline]
    fn uncork(&mut self) {
        self.shared.is_corked = false;
        while let Some(id) = self.shared.coalescing.pop() {
            if let Ok((connection, shared)) = self.get_connection(id) {
                connection.uncork(shared);
            }
        }
    }

    fn is_sent(&mut self, endpoint: EndpointId) -> bool {
        self.get_connection(endpoint).is_ok_and(|(connection, _)| connection.is_sent())
    }
}
