//! The connecting side's search for a route.
//!
//! Transports are tried one after the other, and the routes of one transport concurrently. A worse transport is never
//! raced against a better one: a peer that is merely busy would then end up on the slow path. A transport that connects
//! by an offer and an answer has them carried by an auxiliary transport, whose routes race in the same way.
//!
//! A *route* is a pair of a local and a remote interface. An *offer* and its *answer* are the endpoint addresses that a
//! transport such as RC must exchange to connect.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use uct_core::{Features, OpError};

use super::setup::{accept_request, send_connect_request, send_setup};
use super::{abort_endpoint, open_endpoint};
use crate::Peer;
use crate::connection::{EndpointRef, Stage, teardown};
use crate::engine::{Engine, State};
use crate::progress::Timer;
use crate::proto::wire::Setup;
use crate::wireup::race::{Decision, Race, Status};
use crate::wireup::routes::{Purpose, Route, find_routes, format_rejections};

/// How long a route that has connected waits for a better one of the same transport.
const GRACE_PERIOD: Duration = Duration::from_millis(500);

/// A connection's attempt to open its message lane.
#[derive(Default)]
pub struct ConnectAttempt {
    /// The routes that are still to try, best first.
    untried: VecDeque<Route>,
    /// The race between the routes of one transport, or between those that can carry `offer`.
    race: Option<(Race<EndpointRef>, Vec<Route>)>,
    /// The route that has won its race, or that is connecting by an offer.
    pub(super) chosen: Option<(Route, EndpointRef)>,
    offer: Option<PendingOffer>,
    /// Whether the connect request has been sent, so that the peer may have accepted it, and with credits or not.
    pub(super) request_grants_credits: Option<bool>,
    /// The preferred routes that have lost, with the reasons, for the warning.
    pub(super) fallback_reasons: Vec<String>,
}

/// A connection offer that has not been answered.
struct PendingOffer {
    bytes: Vec<u8>,
    /// The auxiliary endpoint on which it has been sent.
    carrier: Option<EndpointRef>,
    /// The auxiliary routes that are still to try.
    untried: Vec<Route>,
    last_error: String,
}

/// Starts the attempt of the idle connection `peer`.
pub(super) fn start_attempt(engine: &mut Engine, peer: Peer) {
    let untried =
        find_routes(engine, &engine.state.connections[peer], Purpose::Messages).usable.into();
    engine.state.connections[peer].stage =
        Stage::Connecting(Box::new(ConnectAttempt { untried, ..Default::default() }));
    if !engine.state.connections[peer].policy.fallback {
        keep_best_transport(engine, peer);
    }
    advance_attempt(engine, peer);
}

/// Removes the untried routes of every transport but the best, as `UCT_FALLBACK=no` requires.
fn keep_best_transport(Engine { interfaces, state }: &mut Engine, peer: Peer) {
    let get_transport = |route: &Route| &interfaces[route.local].resource().transport;
    if let Some(attempt) = get_attempt(state, peer) {
        let best = attempt.untried.front().map(get_transport);
        attempt.untried.retain(|route| Some(get_transport(route)) == best);
    }
}

/// Returns the attempt of `peer`, if that connection is connecting.
pub(super) fn get_attempt(state: &mut State, peer: Peer) -> Option<&mut ConnectAttempt> {
    match &mut state.connections.get_mut(peer)?.stage {
        Stage::Connecting(attempt) => Some(attempt),
        _ => None,
    }
}

/// Takes the steps of a connection attempt that are due, until it has to wait.
pub fn advance_attempt(engine: &mut Engine, peer: Peer) {
    while let Some(attempt) = get_attempt(&mut engine.state, peer) {
        let Some((race, routes)) = &mut attempt.race else {
            match &mut attempt.offer {
                Some(PendingOffer { carrier: None, untried, .. }) => {
                    attempt.race =
                        Some((Race::new(untried.len(), Duration::ZERO), std::mem::take(untried)));
                }
                _ if attempt.chosen.is_some() => return,
                _ => start_next_transport(engine, peer),
            }
            continue;
        };
        match race.decide(Instant::now()) {
            Decision::Start(rank) => {
                let route = routes[rank];
                match open_endpoint(engine, peer, route) {
                    Ok((endpoint, _)) => {
                        set_race_status(&mut engine.state, peer, rank, Status::Pending(endpoint))
                    }
                    Err(error) => fail_candidate(engine, peer, rank, error.to_string()),
                }
            }
            Decision::Wait(deadline) => {
                deadline.inspect(|&deadline| {
                    engine.state.timers.schedule(deadline, Timer::ConnectRace(peer))
                });
                return;
            }
            Decision::Finish(rank, endpoint) => finish_race(engine, peer, rank, endpoint),
            Decision::AllFailed => {
                attempt.race = None;
                if let Some(offer) = attempt.offer.take() {
                    fail_chosen_route(
                        engine,
                        peer,
                        format!(
                            "no auxiliary transport delivered the connection offer: {}",
                            offer.last_error
                        ),
                    );
                }
            }
        }
    }
}

fn set_race_status(state: &mut State, peer: Peer, rank: usize, status: Status<EndpointRef>) {
    if let Some((race, _)) = get_attempt(state, peer).and_then(|attempt| attempt.race.as_mut()) {
        race.set_status(rank, status);
    }
}

/// Starts on the best routes that are left. If there is none, the connection fails.
fn start_next_transport(engine: &mut Engine, peer: Peer) {
    let Engine { interfaces, state } = engine;
    if let Some(request) = state.connections[peer].wireup.held_request.take() {
        return accept_request(engine, peer, request);
    }
    let Some(attempt) = get_attempt(state, peer) else { return };
    let Some(&route) = attempt.untried.front() else {
        let connection = &engine.state.connections[peer];
        let mut reason = format_rejections(
            engine,
            connection,
            &find_routes(engine, connection, Purpose::Messages).rejected,
        );
        if !connection.policy.fallback {
            reason += "; UCT_FALLBACK=no keeps others from being tried";
        }
        let failure = connection.create_failure(OpError::Unreachable, reason);
        let (is_primary, worker_id) =
            (connection.primary == peer, connection.wireup.address.worker_id);
        teardown::end_connection(engine, peer, failure);
        if is_primary {
            // Later secondary connections must not depend on routes that do not work.
            engine.state.config.unconfirmed_disconnects.remove(worker_id);
        }
        return;
    };
    if !interfaces[route.local].capabilities().has(Features::OFFERS) {
        let transport = &interfaces[route.local].resource().transport;
        let count = attempt
            .untried
            .iter()
            .take_while(|other| interfaces[other.local].resource().transport == *transport)
            .count();
        attempt.race =
            Some((Race::new(count, GRACE_PERIOD), attempt.untried.drain(..count).collect()));
        return;
    }
    attempt.untried.pop_front();
    match open_endpoint(engine, peer, route) {
        Ok((endpoint, offer)) => {
            let untried =
                find_routes(engine, &engine.state.connections[peer], Purpose::Offers).usable;
            let last_error = "no other transport reaches the peer".into();
            if let Some(attempt) = get_attempt(&mut engine.state, peer) {
                attempt.chosen = Some((route, endpoint));
                attempt.offer =
                    offer.map(|bytes| PendingOffer { bytes, carrier: None, untried, last_error });
            }
        }
        Err(error) => record_route_failure(engine, peer, route, &error.to_string()),
    }
}

/// Sends the connect request, or the offer, on the endpoint that has won a race, and aborts the other endpoints.
fn finish_race(engine: &mut Engine, peer: Peer, winner_rank: usize, winner: EndpointRef) {
    let Some((race, routes)) =
        get_attempt(&mut engine.state, peer).and_then(|attempt| attempt.race.take())
    else {
        return;
    };
    race.endpoints()
        .filter(|&endpoint| endpoint != winner)
        .for_each(|endpoint| abort_endpoint(engine, endpoint));
    let is_left =
        |&(rank, _): &(usize, _)| rank != winner_rank && race.statuses()[rank] != Status::Failed;
    let remaining: Vec<_> = routes.iter().copied().enumerate().filter(is_left).collect();
    let timed_out = remaining.iter().filter(|(rank, _)| *rank < winner_rank);
    let timed_out: Vec<_> = timed_out.map(|&(_, route)| route).collect();
    let Some(attempt) = get_attempt(&mut engine.state, peer) else { return };
    if let (Some(offer), Some((route, _))) = (&mut attempt.offer, attempt.chosen) {
        (offer.carrier, offer.untried) =
            (Some(winner), remaining.into_iter().map(|(_, route)| route).collect());
        let setup = Setup::Offer { interface: route.remote, offer: offer.bytes.clone() };
        return send_setup(engine, winner, &setup);
    }
    attempt.chosen = Some((routes[winner_rank], winner));
    remaining.into_iter().rev().for_each(|(_, route)| attempt.untried.push_front(route));
    for route in timed_out {
        record_route_failure(
            engine,
            peer,
            route,
            &format!("not connected {GRACE_PERIOD:?} after a lower-ranked route had connected"),
        );
    }
    send_connect_request(engine, peer, winner);
}

fn fail_candidate(engine: &mut Engine, peer: Peer, rank: usize, reason: String) {
    set_race_status(&mut engine.state, peer, rank, Status::Failed);
    match get_attempt(&mut engine.state, peer) {
        Some(ConnectAttempt { offer: Some(offer), .. }) => offer.last_error = reason,
        Some(ConnectAttempt { race: Some((_, routes)), .. }) => {
            let route = routes[rank];
            record_route_failure(engine, peer, route, &reason);
        }
        _ => {}
    }
}

fn fail_chosen_route(engine: &mut Engine, peer: Peer, reason: String) {
    let Some(attempt) = get_attempt(&mut engine.state, peer) else { return };
    let (route, endpoints) = (attempt.chosen.map(|(route, _)| route), attempt.take_endpoints());
    endpoints.into_iter().for_each(|endpoint| abort_endpoint(engine, endpoint));
    route.inspect(|&route| record_route_failure(engine, peer, route, &reason));
}

fn record_route_failure(
    Engine { interfaces, state }: &mut Engine,
    peer: Peer,
    route: Route,
    reason: &str,
) {
    let wireup = &mut state.connections[peer].wireup;
    let (local, remote) =
        (interfaces[route.local].resource(), &wireup.address.interfaces[route.remote].device);
    let description = format!("{local} to its {remote}: {reason}");
    wireup.failed_interfaces.push((route.local, format!("connecting failed: {reason}")));
    if let Some(attempt) = get_attempt(state, peer) {
        attempt.fallback_reasons.push(description);
    }
}

impl ConnectAttempt {
    /// Abandons the current transport, and returns the endpoints that have been opened for it.
    pub(super) fn take_endpoints(&mut self) -> Vec<EndpointRef> {
        self.request_grants_credits = None;
        let mut endpoints: Vec<_> =
            self.race.take().iter().flat_map(|(race, _)| race.endpoints()).collect();
        endpoints.extend(self.chosen.take().map(|(_, endpoint)| endpoint));
        endpoints.extend(self.offer.take().and_then(|offer| offer.carrier));
        endpoints
    }
}

/// Continues the attempt of `peer`, if any, after its `endpoint` has connected.
pub(super) fn handle_connected_endpoint(engine: &mut Engine, endpoint: EndpointRef, peer: Peer) {
    match get_attempt(&mut engine.state, peer) {
        Some(ConnectAttempt { race: Some((race, _)), .. })
            if let Some(rank) = race.find_rank(endpoint) =>
        {
            race.set_status(rank, Status::Connected(endpoint));
            advance_attempt(engine, peer);
        }
        Some(ConnectAttempt { chosen: Some((_, chosen)), .. }) if *chosen == endpoint => {
            send_connect_request(engine, peer, endpoint)
        }
        _ => {}
    }
}

/// Handles the end of an `endpoint` that the attempt of `peer` has opened.
pub(super) fn handle_failed_endpoint(
    engine: &mut Engine,
    endpoint: EndpointRef,
    peer: Peer,
    error: OpError,
    reason: &str,
) {
    let Some(attempt) = get_attempt(&mut engine.state, peer) else { return };
    match attempt {
        ConnectAttempt { race: Some((race, _)), .. }
            if let Some(rank) = race.find_rank(endpoint) =>
        {
            fail_candidate(engine, peer, rank, format!("{error}: {reason}"));
        }
        ConnectAttempt { offer: Some(offer), .. } if offer.carrier == Some(endpoint) => {
            (offer.carrier, offer.last_error) = (None, reason.into());
        }
        ConnectAttempt { chosen: Some((_, chosen)), .. } if *chosen == endpoint => {
            fail_chosen_route(engine, peer, format!("{error}: {reason}"));
        }
        _ => {}
    }
    advance_attempt(engine, peer);
}

/// Applies the peer's `answer` to the offer that was sent on `carrier`.
pub(super) fn handle_answer(
    engine: &mut Engine,
    carrier: EndpointRef,
    peer: Peer,
    answer: Result<Vec<u8>, String>,
) {
    let Some(attempt) = get_attempt(&mut engine.state, peer) else { return };
    let (Some(_), Some((_, chosen))) =
        (attempt.offer.take_if(|offer| offer.carrier == Some(carrier)), attempt.chosen)
    else {
        return;
    };
    abort_endpoint(engine, carrier);
    let finish = |answer: Vec<u8>| {
        engine.interfaces[chosen.interface]
            .finish(chosen.endpoint, &answer)
            .map_err(|error| error.to_string())
    };
    if let Err(reason) = answer.and_then(finish) {
        fail_chosen_route(engine, peer, reason);
        advance_attempt(engine, peer);
    }
}
