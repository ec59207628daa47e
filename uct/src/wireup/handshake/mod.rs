//! The connection handshake. The connecting side finds a route (`attempt`) and sends a connect request on it, and the
//! peer accepts that request (`setup`). Both sides then send on that one connection.
//!
//! This file decides when a connection may start, and opens and aborts its endpoints.
//!
//! A *lane* is one transport endpoint of a connection, as in UCP. An *offer* and its *answer* are the endpoint
//! addresses that a transport such as RC must exchange to connect. A worker has one *primary* connection to each peer.
//! Any further one, such as `add_peer_with` opens, is *secondary*: its messages are matched as the primary's, and it
//! ends with the primary.

mod attempt;
mod disconnects;
mod setup;

use std::sync::Arc;

use uct_core::OpError;

use self::attempt::get_attempt;
pub use self::attempt::{ConnectAttempt, advance_attempt};
pub use self::disconnects::UnconfirmedDisconnects;
pub use self::setup::{
    ConnectRequest, handle_connect_accept, handle_connect_request, handle_setup,
};
use super::address::WorkerAddress;
use super::routes::Route;
use crate::connection::{EndpointRef, MESSAGE_LANE, Stage, teardown};
use crate::engine::{Engine, State};
use crate::{Failure, Peer, progress};

/// Inserts an idle connection with the context's settings.
pub fn insert_connection(
    state: &mut State,
    address: Arc<WorkerAddress>,
    primary: Option<Peer>,
) -> Peer {
    state.connections.insert(
        address,
        primary,
        state.context.0.policy,
        state.config.candidates.clone(),
    )
}

/// Starts to connect `peer` unless that has begun, and fails if the connection is not usable.
#[inline]
pub fn connect(engine: &mut Engine, peer: Peer) -> Result<(), Failure> {
    if engine.state.connections.get_ready(peer).is_some() {
        return Ok(());
    }
    engine.state.connections.get_usable(peer)?;
    start_connecting(engine, peer);
    engine.state.connections.get_usable(peer).map(drop)
}

/// Starts to connect `peer`, if the connection is idle.
///
/// The other worker accepts one primary connection from this one at a time, so the connection first waits for the end
/// of any removed one that is still delivering its sends. A secondary connection also waits for its primary one to open
/// after an [unconfirmed disconnect](UnconfirmedDisconnects).
pub fn start_connecting(engine: &mut Engine, peer: Peer) {
    let State { connections, config, .. } = &mut engine.state;
    if !matches!(connections[peer].stage, Stage::Idle) {
        return;
    }
    let (primary, worker_id) =
        (connections[peer].primary, connections[peer].wireup.address.worker_id);
    let waits_for_draining =
        connections.find_draining(worker_id).is_some_and(|draining| draining != primary);
    let waits_for_primary = primary != peer
        && !connections[primary].is_open()
        && config.unconfirmed_disconnects.contains(worker_id);
    connections[peer].wireup.is_deferred = waits_for_draining || waits_for_primary;
    if waits_for_primary {
        start_connecting(engine, primary);
    } else if !waits_for_draining {
        attempt::start_attempt(engine, peer);
    }
}

/// Starts the connections to the worker with `worker_id` that have waited for a removed one, which has now ended.
pub fn start_deferred(engine: &mut Engine, worker_id: u64) {
    let connections = &engine.state.connections;
    let draining = connections.find_draining(worker_id).map(|peer| &connections[peer]);
    let Some(next) = draining.or_else(|| connections.find_worker(worker_id)) else { return };
    for peer in [&[next.handle][..], &next.secondaries].concat() {
        resume_connecting(engine, peer);
    }
}

/// Tries again to start the connection `peer`, if [`start_connecting`] has deferred it.
fn resume_connecting(engine: &mut Engine, peer: Peer) {
    let connection = engine.state.connections.get_mut(peer);
    if connection.is_some_and(|connection| std::mem::take(&mut connection.wireup.is_deferred)) {
        start_connecting(engine, peer);
    }
}

/// Starts to connect an endpoint on `route`, and binds it to `peer`. Returns it with its offer, if it has one.
pub(super) fn open_endpoint(
    engine: &mut Engine,
    peer: Peer,
    route: Route,
) -> ucs::Result<(EndpointRef, Option<Vec<u8>>)> {
    let address = &engine.state.connections[peer].wireup.address.interfaces[route.remote].address;
    let (endpoint, offer) = engine.interfaces[route.local].connect(address)?;
    let endpoint = EndpointRef { interface: route.local, endpoint };
    engine.interfaces.add_endpoint(route.local);
    engine.state.connections.bind(endpoint, peer);
    Ok((endpoint, offer))
}

/// Aborts an endpoint, and ignores its last events.
fn abort_endpoint(engine: &mut Engine, endpoint: EndpointRef) {
    engine.interfaces[endpoint.interface].abort(endpoint.endpoint);
    engine.state.connections.unbind(endpoint);
}

/// Aborts every endpoint that the connection `peer` has opened or accepted.
pub fn abort_endpoints(engine: &mut Engine, peer: Peer) {
    let State { connections, config, .. } = &mut engine.state;
    let (connection, worker_id) = (&connections[peer], connections[peer].wireup.address.worker_id);
    if connection.primary == peer
        && worker_id != config.worker_id
        && !matches!(connection.stage, Stage::Idle)
    {
        config.unconfirmed_disconnects.insert(worker_id);
    }
    let mut endpoints = get_attempt(&mut engine.state, peer)
        .map(ConnectAttempt::take_endpoints)
        .unwrap_or_default();
    let connection = &mut engine.state.connections[peer];
    connection.ready_lane = None;
    for lane in std::mem::take(&mut connection.lanes).iter() {
        connection.counters.emulated_bytes +=
            engine.interfaces[lane.endpoint.interface].emulated_bytes(lane.endpoint.endpoint);
        endpoints.push(lane.endpoint);
    }
    endpoints.into_iter().for_each(|endpoint| abort_endpoint(engine, endpoint));
}

/// Handles an `endpoint` that has connected, or whose connection has opened.
pub fn handle_connected(engine: &mut Engine, endpoint: EndpointRef) {
    let Some(peer) = engine.state.connections.get_bound_peer(endpoint) else { return };
    engine.state.connections.schedule(peer);
    let Some(connection) = engine.state.connections.get_open(peer) else {
        return attempt::handle_connected_endpoint(engine, endpoint, peer);
    };
    for secondary in connection.secondaries.clone() {
        resume_connecting(engine, secondary);
    }
}

/// Handles the end of an endpoint that was bound to the connection `peer`.
pub fn handle_closed(
    engine: &mut Engine,
    endpoint: EndpointRef,
    peer: Peer,
    error: OpError,
    reason: &str,
) {
    if get_attempt(&mut engine.state, peer).is_some() {
        return attempt::handle_failed_endpoint(engine, endpoint, peer, error, reason);
    }
    let Some(connection) = engine.state.connections.get_open(peer) else { return };
    match connection.lanes.iter().position(|lane| lane.endpoint == endpoint) {
        // A GPU lane that fails to connect leaves its memory to be staged.
        Some(lane) if lane != MESSAGE_LANE && !connection.lanes[lane].has_keys => {
            connection
                .wireup
                .failed_interfaces
                .push((endpoint.interface, format!("connecting failed: {reason}")));
            engine.state.connections.schedule(peer);
        }
        Some(lane) => {
            let failure = connection.create_failure(error, reason);
            let is_closed_by_peer = error == OpError::PeerClosed && connection.primary == peer;
            let worker_id = connection.wireup.address.worker_id;
            if lane != MESSAGE_LANE {
                progress::poll_until_idle(engine, None);
            }
            teardown::end_connection(engine, peer, failure);
            if is_closed_by_peer {
                engine.state.config.unconfirmed_disconnects.remove(worker_id);
            }
        }
        None => {}
    }
}
