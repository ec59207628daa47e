//! The setup messages: the connect request and its acceptance, and the offers that an auxiliary transport carries.
//!
//! If both sides have sent a request, the worker with the lower id holds the other's unanswered, and the other abandons
//! its own. A request is also held while the previous connection to its sender is open.
//!
//! A *lane* is one transport endpoint of a connection, as in UCP. An *offer* and its *answer* are the endpoint
//! addresses that a transport such as RC must exchange to connect. A worker has one *primary* connection to each peer.
//! Any further one, such as `add_peer_with` opens, is *secondary*: its messages are matched as the primary's, and it
//! ends with the primary.

use std::sync::Arc;

use uct_core::{Features, Poster};

use super::attempt::{get_attempt, handle_answer};
use super::{abort_endpoint, abort_endpoints, insert_connection};
use crate::Peer;
use crate::connection::{EndpointRef, Stage, TxCredits};
use crate::engine::{Engine, State};
use crate::progress::{CompletionToken, DeferredWork};
use crate::proto::selection;
use crate::proto::wire::{AM_SETUP, Control, Setup};
use crate::wireup::address::{ADDRESS_FORMAT, WorkerAddress};

/// A peer's connect request.
pub struct ConnectRequest {
    pub endpoint: EndpointRef,
    address: Arc<WorkerAddress>,
    remote_domain: usize,
    is_secondary: bool,
    grants_credits: bool,
}

/// Asks the peer to accept `endpoint` as the message lane of the connection `peer`.
pub(super) fn send_connect_request(engine: &mut Engine, peer: Peer, endpoint: EndpointRef) {
    let state = &mut engine.state;
    let grants_credits = !state.budget.is_exhausted();
    let request = Setup::ConnectRequest {
        address: state.config.address.clone(),
        domain: state.context.domain_index(state.config.get_resource_index(endpoint.interface)),
        is_secondary: state.connections[peer].primary != peer,
        grants_credits,
    };
    if let Some(attempt) = get_attempt(state, peer) {
        attempt.request_grants_credits = Some(grants_credits);
    }
    send_setup(engine, endpoint, &request);
}

/// Sends a setup message. A failure shows as the end of the endpoint.
pub(super) fn send_setup(
    engine: &mut Engine,
    EndpointRef { interface, endpoint }: EndpointRef,
    setup: &Setup,
) {
    let (interface, bytes) = (
        &mut engine.interfaces[interface],
        postcard::to_vec(setup).expect("plain data serializes"),
    );
    // A large message is two posts, which would otherwise take two system calls, or start a coalescing timer.
    interface.cork();
    if interface
        .send_large(endpoint, AM_SETUP, &[], bytes, CompletionToken::Ignored.into())
        .is_err()
    {
        interface.abort(endpoint);
    }
    interface.uncork();
}

/// Handles a setup message that has arrived on `endpoint`.
pub fn handle_setup(engine: &mut Engine, endpoint: EndpointRef, bytes: &[u8]) {
    let error =
        match (postcard::from_bytes(bytes), engine.state.connections.get_bound_peer(endpoint)) {
            (Ok(Setup::ConnectRequest { address, domain, is_secondary, grants_credits }), None) => {
                match ADDRESS_FORMAT.decode(&address) {
                    Ok(address) => {
                        let request = ConnectRequest {
                            endpoint,
                            address: Arc::new(address),
                            remote_domain: domain,
                            is_secondary,
                            grants_credits,
                        };
                        return handle_connect_request(engine, request);
                    }
                    Err(error) => error.to_string(),
                }
            }
            (Ok(Setup::Offer { interface, offer }), None)
                if interface < engine.interfaces.len() =>
            {
                let answer = engine.interfaces[interface]
                    .accept(&offer)
                    .inspect(|_| engine.interfaces.add_endpoint(interface));
                return send_setup(
                    engine,
                    endpoint,
                    &Setup::Answer(
                        answer.map(|(_, answer)| answer).map_err(|error| error.to_string()),
                    ),
                );
            }
            (Ok(Setup::Answer(answer)), Some(peer)) => {
                return handle_answer(engine, endpoint, peer, answer);
            }
            // The answer to an attempt that has been abandoned.
            (Ok(Setup::Answer(_)), None) => return,
            _ => format!("malformed setup message: length={}", bytes.len()),
        };
    tracing::warn!(
        "{}: a connection has been rejected: {error}",
        engine.interfaces[endpoint.interface].resource()
    );
    engine.interfaces[endpoint.interface].abort(endpoint.endpoint);
}

/// Accepts `request`, or holds it until the current connection to its sender has ended.
pub fn handle_connect_request(engine: &mut Engine, request: ConnectRequest) {
    let state = &mut engine.state;
    let (local_id, remote_id) = (state.config.worker_id, request.address.worker_id);
    let is_secondary = request.is_secondary || local_id == remote_id;
    // A removed connection takes the request if it is still connecting, and otherwise holds it until its own end.
    let draining = state.connections.find_draining(remote_id).filter(|_| !is_secondary);
    let newest = state.connections.find_worker(remote_id).filter(|connection| {
        !connection.is_ended()
            && (!connection.is_removed() || local_id == remote_id && !connection.is_open())
    });
    let known = draining.or(newest.map(|connection| connection.handle));
    let peer = known.unwrap_or_else(|| insert_connection(state, request.address.clone(), None));
    match &state.connections[peer].stage {
        _ if is_secondary => {
            let secondary = insert_connection(state, request.address.clone(), Some(peer));
            accept_request(engine, secondary, request);
        }
        Stage::Idle if draining.is_none() => accept_request(engine, peer, request),
        Stage::Connecting(attempt)
            if remote_id < local_id || attempt.request_grants_credits.is_none() =>
        {
            accept_request(engine, peer, request);
        }
        _ => {
            state.connections.bind(request.endpoint, peer);
            if let Some(older) = state.connections[peer].wireup.held_request.replace(request) {
                abort_endpoint(engine, older.endpoint);
            }
        }
    }
}

/// Opens the connection `peer` on the endpoint of `request`, and abandons any attempt of its own.
pub(super) fn accept_request(engine: &mut Engine, peer: Peer, request: ConnectRequest) {
    abort_endpoints(engine, peer);
    let (state, endpoint) = (&mut engine.state, request.endpoint);
    let grants_credits = !state.budget.is_exhausted();
    state.connections.bind(endpoint, peer);
    state.connections[peer].lanes.add(endpoint, request.remote_domain);
    open_connection(
        state,
        peer,
        &engine.interfaces[endpoint.interface],
        (grants_credits, request.grants_credits),
    );
    state.connections.send_reply(peer, Control::ConnectAccept { grants_credits });
}

/// Opens a connection whose request, sent on `endpoint`, the peer has accepted.
pub fn handle_connect_accept(
    state: &mut State,
    poster: &Poster,
    (peer, endpoint): (Peer, EndpointRef),
    has_credits: bool,
) {
    let requested = get_attempt(state, peer)
        .and_then(|attempt| attempt.chosen.zip(attempt.request_grants_credits));
    let Some(((route, _), grants_credits)) =
        requested.filter(|((_, chosen), _)| *chosen == endpoint)
    else {
        return state
            .report_protocol_error(peer, "it has accepted a connection that was not requested");
    };
    let connection = &mut state.connections[peer];
    connection.lanes.add(endpoint, connection.wireup.address.interfaces[route.remote].domain);
    open_connection(state, peer, poster, (grants_credits, has_credits));
    state.connections.schedule(peer);
}

/// Starts to carry data on the message lane, which belongs to `poster`.
fn open_connection(
    state: &mut State,
    peer: Peer,
    poster: &Poster,
    (grants_credits, has_credits): (bool, bool),
) {
    let connection = &mut state.connections[peer];
    if let Stage::Connecting(attempt) = std::mem::replace(&mut connection.stage, Stage::Open)
        && !attempt.fallback_reasons.is_empty()
    {
        let (name, reasons) = (&connection.name, attempt.fallback_reasons.join("; "));
        tracing::warn!(
            "{name}: connected over {}, because a preferred route failed: {reasons}",
            poster.resource()
        );
    }
    connection.eager_limit = selection::get_eager_limit(poster.capabilities());
    connection.coalesces = poster.capabilities().has(Features::COALESCES);
    connection.tx_credits = TxCredits::new(has_credits);
    if grants_credits {
        connection.rx_credits.grant_window();
    } else {
        state.budget.credit_waiters.retain(|&waiter| state.connections.get_open(waiter).is_some());
        state.budget.credit_waiters.push_back(peer);
        state.budget.should_resume = true;
    }
    let connection = &state.connections[peer];
    if connection.primary == peer {
        state.config.unconfirmed_disconnects.remove(connection.wireup.address.worker_id);
    }
    if !connection.secondaries.is_empty() {
        // Starting the deferred secondary connections needs the interfaces, which are borrowed during an event.
        state.deferred_work.push_back(DeferredWork::Connected(connection.lanes.message_endpoint()));
    }
}
