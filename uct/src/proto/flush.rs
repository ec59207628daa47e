//! Fences and flushes.
//!
//! A transport orders and flushes only the operations of its own endpoint. Operations on other lanes, and transfers
//! through bounce buffers, are *unordered*: a fence, flush or signal waits until they have completed. A flush with
//! `covers_sends` also waits for the earlier rendezvous sends. It leaves the send queue while it waits for those, so it
//! does not block later operations.

use std::collections::{BTreeMap, VecDeque};

use uct_core::OpError;

use super::wire::Control;
use crate::connection::{Connection, MESSAGE_LANE, Operation, Stage, scheduler};
use crate::engine::{Engine, State};
use crate::memory::LocalBuffer;
use crate::progress::{self, CompletionToken, DeferredWork};
use crate::request::{Action, ChildKind, FinishedSend, Kind, PendingToken, Phase, RequestId};
use crate::{Failure, Peer, Request};

#[derive(Default)]
pub struct FlushState {
    /// The number of operations in flight that the message lane's order does not cover.
    pub unordered_count: usize,
    /// The rendezvous sends that have not completed, by sequence number.
    outstanding_sends: BTreeMap<u64, RequestId>,
    next_sequence: u64,
    /// The flushes that wait for all sends below a sequence number, oldest first.
    waiters: VecDeque<(u64, PendingToken)>,
}

impl FlushState {
    /// Records the start of a rendezvous send, and returns its sequence number.
    pub fn add_send(&mut self, send: RequestId) -> u64 {
        self.outstanding_sends.insert(self.next_sequence, send);
        self.next_sequence += 1;
        self.next_sequence - 1
    }

    pub fn has_outstanding_sends(&self) -> bool {
        !self.outstanding_sends.is_empty()
    }

    pub fn outstanding_sends(&self) -> impl Iterator<Item = RequestId> {
        self.outstanding_sends.values().copied()
    }

    pub fn into_tokens(self) -> impl Iterator<Item = PendingToken> {
        self.waiters.into_iter().map(|(_, token)| token)
    }
}

/// Posts a flush of the connection `peer`.
pub fn post_flush(engine: &mut Engine, peer: Peer, covers_sends: bool) -> Result<Request, Failure> {
    let connection = engine.state.connections.get_usable(peer)?;
    if connection.send_queue.is_idle() && !connection.is_open() {
        return Ok(Request::DONE);
    }
    let operation_count = connection.counters.operations;
    let request = scheduler::submit(
        engine,
        peer,
        (Kind::Other, 0),
        LocalBuffer::default(),
        Operation::Flush { covers_sends },
    )?;
    if let Some(connection) = engine.state.connections.get_mut(peer).filter(|_| covers_sends) {
        connection.flushed_operation_count = operation_count;
    }
    Ok(request)
}

/// Posts a flush of every connection that has been used, those of removed peers included.
pub fn post_flush_all(engine: &mut Engine) -> Request {
    let state = &mut engine.state;
    let (token, _) = state.requests.acquire(
        (Phase::Active, Kind::Other),
        Peer::default(),
        LocalBuffer::default(),
    );
    let request = state.requests.create_request(token.index(), false);
    let used = state.connections.iter().filter(|connection| {
        !connection.is_ended()
            && (connection.is_open() || !connection.send_queue.is_idle())
            && connection.counters.operations > 0
    });
    for peer in Vec::from_iter(used.map(|connection| connection.handle)) {
        let flush = state.requests.start_child(
            (token.index(), ChildKind::Plain),
            peer,
            LocalBuffer::default(),
        );
        let flush = match &mut state.connections[peer].closing {
            Some(closing) => closing.attach_flush(flush),
            None => Some(flush),
        };
        if let Some(flush) = flush {
            scheduler::enqueue_internal(
                state,
                peer,
                flush,
                Operation::Flush { covers_sends: true },
            );
        }
        let connection = &mut state.connections[peer];
        connection.flushed_operation_count = connection.counters.operations;
    }
    let result = check_ended_connections(state);
    state.requests.complete(token, result);
    scheduler::send_scheduled_from_post(engine);
    request
}

/// Fails if a connection has ended while operations that no flush has covered may not have reached its peer. Each such
/// connection is reported once.
fn check_ended_connections(state: &mut State) -> Result<(), Failure> {
    let find_loss = |connection: &Connection| match &connection.stage {
        Stage::Ended(failure)
            if connection.counters.operations > connection.flushed_operation_count =>
        {
            let is_orderly = matches!(failure.code(), OpError::PeerClosed | OpError::Aborted);
            let cause =
                state.close.get_loss_cause(connection.handle).or((!is_orderly).then_some(failure));
            cause.map(|cause| (connection.handle, cause.clone()))
        }
        _ => None,
    };
    let Some((peer, failure)) = state.connections.iter().find_map(find_loss) else { return Ok(()) };
    let connection = &mut state.connections[peer];
    connection.flushed_operation_count = connection.counters.operations;
    Err(failure)
}

/// Runs the flush `index`, which has reached the front of the send queue.
pub fn start_flush(
    engine: &mut Engine,
    peer: Peer,
    index: u32,
    covers_sends: bool,
) -> Result<(), OpError> {
    let message_count = engine.state.connections[peer].delivery.get_user_message_count();
    if covers_sends && message_count > 0 {
        let token = engine.state.requests.retain(index);
        engine.state.deferred_work.push_back(DeferredWork::ConfirmFlush {
            peer,
            token,
            message_count,
        });
    }
    if covers_sends && engine.state.connections[peer].flush.has_outstanding_sends() {
        // The peer fetches the outstanding rendezvous messages even if no receive matches them yet.
        scheduler::send_control(engine, peer, &Control::Drain)?;
        let flush = &mut engine.state.connections[peer].flush;
        flush.waiters.push_back((flush.next_sequence, engine.state.requests.retain(index)));
        return Ok(());
    }
    try_flush_unordered(engine, peer, index, Some(MESSAGE_LANE))?;
    let lane = engine.state.connections[peer].lanes.message_endpoint();
    engine.interfaces[lane.interface].flush(
        lane.endpoint,
        None,
        CompletionToken::Request(index).into(),
    )?;
    engine.state.requests.retain(index).into_raw();
    Ok(())
}

/// Fails the flush `token` if the peer has disconnected before it had `message_count` messages. A transport can accept and
/// flush messages until it has polled the disconnect.
pub fn confirm_flush(engine: &mut Engine, peer: Peer, token: PendingToken, message_count: u64) {
    if let Some(connection) = engine.state.connections.get_open(peer) {
        let interface = connection.lanes.message_endpoint().interface;
        progress::poll_until_idle(engine, Some(interface));
    }
    let failure = engine.state.connections.get(peer).and_then(|connection| {
        let lost_count = message_count.checked_sub(connection.delivery.peer_received_count?)?;
        let reason = format_args!("{lost_count} of the flushed messages were sent after that");
        (lost_count > 0).then(|| connection.create_failure(OpError::PeerClosed, reason))
    });
    engine.state.requests.complete(token, failure.map_or(Ok(()), Err));
}

/// Resumes the flushes that have waited for a rendezvous send.
pub fn handle_finished_send(
    state: &mut State,
    FinishedSend { connection: peer, sequence, failure }: FinishedSend,
) {
    let Some(connection) = state.connections.get_open(peer) else { return };
    let (flush, is_closing) = (&mut connection.flush, connection.closing.is_some());
    flush.outstanding_sends.remove(&sequence);
    if let Some(failure) = failure {
        for (_, waiter) in
            flush.waiters.iter().filter(|&&(sequence_limit, _)| sequence_limit > sequence)
        {
            state.requests[waiter.index()].fail(failure.clone());
        }
    }
    let oldest_sequence = flush.outstanding_sends.keys().next().copied().unwrap_or(u64::MAX);
    while let Some((_, waiter)) = state.connections[peer]
        .flush
        .waiters
        .pop_front_if(|(sequence_limit, _)| *sequence_limit <= oldest_sequence)
    {
        scheduler::enqueue_internal(state, peer, waiter, Operation::Flush { covers_sends: false });
    }
    if is_closing {
        state.connections.schedule(peer);
    }
}

/// Which later operations a fence orders after the earlier ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FenceScope {
    AllLanes,
    MessageLane,
}

pub fn start_fence(
    engine: &mut Engine,
    peer: Peer,
    index: u32,
    scope: FenceScope,
) -> Result<(), OpError> {
    // A transport's fence orders only its own endpoint's operations.
    let can_use_transport_fence =
        scope == FenceScope::MessageLane || engine.state.connections[peer].lanes.len() == 1;
    try_flush_unordered(engine, peer, index, can_use_transport_fence.then_some(MESSAGE_LANE))?;
    let lane = engine.state.connections[peer].lanes.message_endpoint();
    engine.interfaces[lane.interface].fence(lane.endpoint)
}

/// Flushes each lane except `ordered_lane`, as children of the request `parent_index`. Returns `WouldBlock` until all
/// unordered operations have completed.
pub fn try_flush_unordered(
    engine: &mut Engine,
    peer: Peer,
    parent_index: u32,
    ordered_lane: Option<usize>,
) -> Result<(), OpError> {
    let State { connections, requests, .. } = &mut engine.state;
    let connection = &mut connections[peer];
    for (_, lane) in connection
        .lanes
        .iter_mut()
        .enumerate()
        .filter(|(index, lane)| lane.needs_flush && Some(*index) != ordered_lane)
    {
        let flush = requests.start_internal(Action::Hold, peer, LocalBuffer::default());
        let token = CompletionToken::Request(flush.index()).into();
        let posted =
            engine.interfaces[lane.endpoint.interface].flush(lane.endpoint.endpoint, None, token);
        requests.attach_posted_child(flush, (parent_index, ChildKind::Unordered), posted)?;
        lane.needs_flush = false;
        connection.flush.unordered_count += 1;
    }
    if connection.flush.unordered_count > 0 || connection.is_failed {
        Err(OpError::WouldBlock)
    } else {
        Ok(())
    }
}

/// Handles the completion of an unordered operation.
pub fn handle_unordered_done(state: &mut State, peer: Peer, result: &Result<(), Failure>) {
    let Some(connection) = state.connections.get_open(peer) else { return };
    connection.flush.unordered_count -= 1;
    match result {
        Ok(()) => state.connections.schedule(peer),
        // The transfer is incomplete, and a later signal would indicate its delivery.
        Err(failure) => state.fail_connection(peer, failure.clone()),
    }
}
