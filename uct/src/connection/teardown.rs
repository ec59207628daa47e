//! Ends a connection at once, with everything that depends on it.
//!
//! A connection has *ended* once it has been closed or aborted, or has failed. A worker has one *primary* connection to
//! each peer. Any further one, such as `add_peer_with` opens, is *secondary*: its messages are matched as the
//! primary's, and it ends with the primary.

use std::collections::{HashSet, VecDeque};
use std::mem::take;

use uct_core::OpError;

use super::{Connection, Ownership, Peer, Stage, close, delivery};
use crate::Failure;
use crate::deferred_free::NonBlockingScope;
use crate::engine::{Engine, State};
use crate::progress;
use crate::proto::rndv::{self, pipeline};
use crate::request::{Kind, PendingToken, Phase};
use crate::tag::{matcher, unexpected};
use crate::wireup::handshake;

/// How many ended peers are kept for [`Worker::next_ended`](crate::Worker::next_ended).
const MAX_ENDED_PEERS: usize = 4096;

/// The peers that have ended, and that the program has not collected yet.
#[derive(Default)]
pub struct EndedPeers(VecDeque<(Peer, Failure)>);

impl EndedPeers {
    pub fn push(&mut self, peer: Peer, failure: Failure) {
        if self.0.len() == MAX_ENDED_PEERS {
            self.0.pop_front();
        }
        self.0.push_back((peer, failure));
    }

    pub fn pop(&mut self) -> Option<(Peer, Failure)> {
        self.0.pop_front()
    }
}

/// Ends the connection `peer`, unless it has ended. Its operations fail with `failure`, and so do those of its
/// secondary connections. Messages that have arrived can still be received.
pub fn end_connection(engine: &mut Engine, peer: Peer, failure: Failure) {
    let Ok(&mut Connection { primary, .. }) = engine.state.connections.get_live(peer) else {
        return;
    };
    let _scope = NonBlockingScope::enter();
    rndv::get::withdraw_offers(engine, peer, &failure);
    if failure.code() == OpError::Aborted {
        delivery::send_disconnect(engine, peer);
    }
    handshake::abort_endpoints(engine, peer);
    let state = &mut engine.state;
    state.connections[peer].stage = Stage::Ended(failure.clone());
    let secondaries = take(&mut state.connections[peer].secondaries);
    if let Some(primary) = state.connections.get_mut(primary) {
        primary.secondaries.retain(|&secondary| secondary != peer);
    }
    if primary != peer || !secondaries.is_empty() {
        poll_last_messages(engine, primary);
    }
    tracing::debug!("{failure}");
    engine.state.record_change();
    for secondary in secondaries {
        end_connection(engine, secondary, failure.clone());
    }
    let state = &mut engine.state;
    let lost_send_count = fail_operations(state, peer, &failure);
    close::record_end(state, peer, lost_send_count, &failure);
    let connection = &mut state.connections[peer];
    let (ownership, held_request) = (connection.ownership, connection.wireup.held_request.take());
    let worker_id = connection.wireup.address.worker_id;
    match ownership {
        Ownership::Removed => state.connections.remove(peer),
        Ownership::Implicit if primary != peer => state.connections.remove(peer),
        _ => state.ended_peers.push(peer, failure.clone()),
    }
    state.connections.mark_reapable(peer);
    if primary == peer {
        state.connections.reap(&state.requests.entries);
        state.matcher.prune_senders(&state.connections);
    }
    // A primary connection that exists only to name a secondary one's messages ends with the last of those.
    let is_unused = |primary: &Connection| {
        primary.ownership == Ownership::Implicit
            && matches!(primary.stage, Stage::Idle)
            && primary.secondaries.is_empty()
    };
    if state.connections.get(primary).is_some_and(is_unused) {
        end_connection(engine, primary, failure);
    }
    if let Some(request) = held_request {
        engine.state.connections.unbind(request.endpoint);
        handshake::handle_connect_request(engine, request);
    }
    if ownership == Ownership::Removed && primary == peer {
        handshake::start_deferred(engine, worker_id);
    }
}

/// Polls for the messages that have arrived on a peer's other connections. No credits are returned meanwhile, so their
/// number is bounded.
fn poll_last_messages(engine: &mut Engine, primary: Peer) {
    let mut previous_count = None;
    loop {
        progress::poll_until_idle(engine, None);
        let count = engine.state.connections[primary].counters.messages_received;
        if previous_count.replace(count) == Some(count) {
            return;
        }
    }
}

/// Fails everything that waits for an ended connection, and returns how many of the program's sends were among it.
/// What the transports hold fails when their endpoints close.
fn fail_operations(state: &mut State, peer: Peer, failure: &Failure) -> usize {
    let connection = &mut state.connections[peer];
    if failure.code() == OpError::PeerClosed {
        // The transport may have sent these, and the peer may have received them, just before it closed. Those that it
        // has not received are counted as lost below.
        connection
            .send_queue
            .buffered
            .drain(..)
            .for_each(|token| state.requests.complete(token, Ok(())));
        // The ATS of the last send can arrive together with the disconnect, before the flush behind it reaches the transport.
        if connection.delivery.are_all_confirmed(connection.counters.operations)
            && !connection.flush.has_outstanding_sends()
        {
            while let Some(flush) = connection.send_queue.pop_flush() {
                state.requests.complete(flush, Ok(()));
            }
        }
    }
    let (rendezvous, flush) = (take(&mut connection.rendezvous), take(&mut connection.flush));
    let mut sends: HashSet<_> = flush.outstanding_sends().collect();
    // An RTS that has not arrived is among the outstanding sends already.
    let lost_eager_count =
        (connection.delivery.count_undelivered() as usize).saturating_sub(sends.len());
    let mut tokens: Vec<_> = take(&mut connection.send_queue).into_tokens().collect();
    tokens.extend(rendezvous.into_tokens().chain(flush.into_tokens()));
    connection.keys = Default::default();
    sends.extend(tokens.iter().map(|token| state.requests.get_id(token.index())));
    let is_lost_send = |&index: &u32| {
        state.requests[index].kind == Kind::Send && state.requests[index].phase != Phase::Done
    };
    let lost_send_count = sends
        .into_iter()
        .filter_map(|id| state.requests.resolve_id(id))
        .filter(is_lost_send)
        .count();
    tokens.extend(take_named_receives(state, peer));
    expire_unexpected_rts(state, peer, failure);
    for token in tokens {
        state.requests.complete(token, Err(failure.clone()));
    }
    pipeline::fail_idle_fragments(state, peer, failure);
    lost_send_count + lost_eager_count
}

/// Removes the posted receives that name the connection `peer`.
pub(super) fn take_named_receives(state: &mut State, peer: Peer) -> Vec<PendingToken> {
    let (posted, entries) = (
        &state.connections[state.connections[peer].primary].matching.posted,
        &state.requests.entries,
    );
    let named: Vec<_> =
        posted.iter(entries).filter(|&index| entries[index as usize].connection == peer).collect();
    named.into_iter().map(|index| matcher::remove_posted(state, index)).collect()
}

/// Handles the unexpected messages whose data can no longer be fetched from the ended connection `peer`. Each stays
/// only if a later message has arrived whole, and then fails a receive, so that the gap is not silent.
fn expire_unexpected_rts(state: &mut State, peer: Peer, failure: &Failure) {
    let messages = state.connections[state.connections[peer].primary]
        .matching
        .list_messages(&state.requests.entries);
    let mut is_trailing = true;
    for index in messages.into_iter().rev() {
        if state.requests[index].connection == peer {
            unexpected::fail_rts(state, index, failure);
        }
        let entry = &state.requests[index];
        is_trailing &=
            entry.connection == peer && (entry.failure.is_some() || entry.phase != Phase::Done);
        if is_trailing && entry.failure.is_some() {
            unexpected::dequeue(state, index);
            unexpected::drop_message(state, index);
        }
    }
}

/// Ends the connection `peer` because the program asks for it.
pub fn abort(engine: &mut Engine, peer: Peer) {
    if let Some(connection) = engine.state.connections.get(peer) {
        let failure = connection.create_failure(OpError::Aborted, "by this side");
        end_connection(engine, peer, failure);
    }
}
