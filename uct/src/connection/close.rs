//! Orderly closing: of one connection when its peer is removed, and of all when the worker closes.
//!
//! A closing connection accepts no new operation, and rejects the peer's rendezvous messages that no receive has
//! matched, so two closing peers never wait for each other. It waits for its own operations, flushes its transport, and
//! then ends. Sends that could not be delivered are counted, and make the worker's close fail.
//!
//! A connection has *ended* once it has been closed or aborted, or has failed. A worker has one *primary* connection to
//! each peer. Any further one, such as `add_peer_with` opens, is *secondary*: its messages are matched as the
//! primary's, and it ends with the primary.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use uct_core::OpError;

use super::{Connection, Operation, Ownership, Peer, scheduler, teardown};
use crate::engine::{Engine, State};
use crate::memory::LocalBuffer;
use crate::progress::{self, DeferredWork, Timer};
use crate::proto::rndv::{self, copy_engine};
use crate::request::{Action, Kind, PendingToken, Phase, withdraw};
use crate::tag::{matcher, unexpected};
use crate::{Failure, Request};

/// How many peers the error of a close names. Any further losses are summed up.
const MAX_LOSS_RECORDS: usize = 64;

/// The progress of a connection's close.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CloseStep {
    /// The connection waits for its operations.
    Draining,
    /// The last transport flush is in progress.
    Flushing,
    /// The connection waits for the other connections to the same peer.
    Flushed,
}

/// The state of a closing connection.
pub struct Closing {
    step: CloseStep,
    timeout: Duration,
    /// `None` if the timeout is too long to represent.
    deadline: Option<Instant>,
    /// The flushes that were posted after the connection's last flush, and that complete when it ends.
    late_flushes: Vec<PendingToken>,
}

impl Closing {
    /// Makes `flush` complete with the connection's last flush. Returns it if that has not started.
    pub fn attach_flush(&mut self, flush: PendingToken) -> Option<PendingToken> {
        if self.step == CloseStep::Draining {
            return Some(flush);
        }
        self.late_flushes.push(flush);
        None
    }
}

/// What one peer has not received, or is not known to have received.
struct Loss {
    count: u64,
    /// Whether the operations had completed locally, and may have arrived.
    is_unconfirmed: bool,
    cause: Failure,
}

/// The worker's part of closing.
#[derive(Default)]
pub struct CloseState {
    closing_count: usize,
    /// The requests of the close calls that are in progress.
    waiters: Vec<PendingToken>,
    /// The losses that the program has not seen as the result of a request.
    losses: BTreeMap<Peer, Loss>,
    unlisted_loss_count: u64,
}

impl CloseState {
    /// Records that `count` sends to `peer` have failed with `cause`, which names the peer.
    pub fn record_lost_sends(&mut self, peer: Peer, count: u64, cause: &Failure) {
        self.record_loss(peer, Loss { count, is_unconfirmed: false, cause: cause.clone() });
    }

    /// Returns why sends to `peer` were lost, unless requests have reported all of them.
    pub fn get_loss_cause(&self, peer: Peer) -> Option<&Failure> {
        self.losses.get(&peer).map(|loss| &loss.cause)
    }

    fn record_loss(&mut self, peer: Peer, loss: Loss) {
        let has_room = self.losses.len() < MAX_LOSS_RECORDS;
        match self.losses.get_mut(&peer) {
            Some(earlier) => earlier.count += loss.count,
            None if has_room => _ = self.losses.insert(peer, loss),
            None => self.unlisted_loss_count += loss.count,
        }
    }

    /// Records that the program has seen the failure of one send to `peer`.
    pub fn acknowledge_lost_send(&mut self, peer: Peer) {
        match self.losses.get_mut(&peer) {
            Some(Loss { is_unconfirmed: true, .. }) => {}
            Some(Loss { count: count @ 2.., .. }) => *count -= 1,
            Some(_) => _ = self.losses.remove(&peer),
            None => self.unlisted_loss_count = self.unlisted_loss_count.saturating_sub(1),
        }
    }

    fn take_result(&mut self) -> Result<(), Failure> {
        let (losses, unlisted_count) =
            (std::mem::take(&mut self.losses), std::mem::take(&mut self.unlisted_loss_count));
        let mut parts: Vec<_> = losses.values().map(Loss::to_string).collect();
        if unlisted_count > 0 {
            parts.push(format!("{unlisted_count} more sends to other peers were not delivered"));
        }
        let codes = || losses.values().map(|loss| loss.cause.code());
        let code = codes()
            .find(|&code| code == OpError::TimedOut)
            .or(codes().next())
            .unwrap_or(OpError::PeerLost);
        if parts.is_empty() {
            Ok(())
        } else {
            Err(Failure::new(code, format_args!("closing: {}", parts.join("; "))))
        }
    }
}

impl std::fmt::Display for Loss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { count, cause, .. } = self;
        match (self.is_unconfirmed, count) {
            (false, 1) => write!(f, "1 send was not delivered to {cause}"),
            (false, _) => write!(f, "{count} sends were not delivered to {cause}"),
            (true, 1) => write!(f, "1 operation may not have reached {cause}"),
            (true, _) => write!(f, "up to {count} operations may not have reached {cause}"),
        }
    }
}

/// Starts to close every connection. The request completes when all have ended.
pub fn start_worker_close(engine: &mut Engine, timeout: Duration) -> Request {
    // A peer that has already ended must not count as having ended during the close.
    engine.interfaces.force_full_poll();
    progress::run_progress(engine, false);
    let state = &mut engine.state;
    let (token, _) = state.requests.acquire(
        (Phase::Active, Kind::Other),
        Peer::default(),
        LocalBuffer::default(),
    );
    let request = state.requests.create_request(token.index(), false);
    state.close.waiters.push(token);
    for peer in list_live_connections(state) {
        start_closing(state, peer, timeout);
    }
    check_worker_close(state);
    state.record_change();
    request
}

/// Makes every closing connection time out now.
pub fn expire_worker_close(state: &mut State) {
    for peer in list_live_connections(state) {
        if let Some(closing) = &mut state.connections[peer].closing {
            closing.deadline = Some(Instant::now());
        }
        check_deadline(state, peer);
    }
}

fn list_live_connections(state: &State) -> Vec<Peer> {
    state
        .connections
        .iter()
        .filter(|connection| !connection.is_ended())
        .map(|connection| connection.handle)
        .collect()
}

/// Forgets `peer`: its receives fail and its unexpected messages are dropped. Its sends continue in the background.
pub fn remove_peer(engine: &mut Engine, peer: Peer) {
    withdraw::deliver_mail(engine);
    start_removal(&mut engine.state, peer);
    if engine.state.connections.get(peer).is_some() {
        // If nothing is left to deliver, the connection ends before the call returns.
        progress::run_progress(engine, false);
        progress::run_progress(engine, false);
    }
}

/// Starts to close `peer` and its secondary connections. It makes no progress, which could free `peer` meanwhile.
fn start_removal(state: &mut State, peer: Peer) {
    let Some(connection) = state.connections.get_visible(peer) else { return };
    let failure = connection.create_failure(OpError::Aborted, "the peer has been removed");
    for secondary in connection.secondaries.clone() {
        start_removal(state, secondary);
    }
    for index in state.connections[peer].matching.list_messages(&state.requests.entries) {
        unexpected::dequeue(state, index);
        unexpected::drop_message(state, index);
    }
    let connection = &mut state.connections[peer];
    if connection.is_ended() {
        return state.connections.remove(peer);
    }
    if connection.ownership == Ownership::Added || connection.primary == peer {
        state.ended_peers.push(peer, failure.clone());
    }
    state.connections.mark_removed(peer);
    let connection = &mut state.connections[peer];
    // This keeps further messages off the fast path to wildcard receives.
    connection.matching.stalled_count += 1;
    let timeout = connection.policy.close_timeout;
    if !connection.send_queue.is_idle() || connection.flush.has_outstanding_sends() {
        // Nobody will wait for these sends, so the peer is asked to take them without a receive.
        let flush = state.requests.start_internal(Action::Release, peer, LocalBuffer::default());
        scheduler::enqueue_internal(state, peer, flush, Operation::Flush { covers_sends: true });
    }
    for receive in teardown::take_named_receives(state, peer) {
        state.requests.complete(receive, Err(failure.clone()));
    }
    start_closing(state, peer, timeout);
    state.record_change();
}

fn start_closing(state: &mut State, peer: Peer, timeout: Duration) {
    let deadline = Instant::now().checked_add(timeout);
    let connection = &mut state.connections[peer];
    connection.ready_lane = None;
    match &mut connection.closing {
        Some(closing)
            if deadline.is_none()
                || closing.deadline.is_some_and(|earlier| Some(earlier) <= deadline) =>
        {
            return;
        }
        Some(closing) => (closing.timeout, closing.deadline) = (timeout, deadline),
        None => {
            let (step, late_flushes) = (CloseStep::Draining, Vec::new());
            connection.closing = Some(Closing { step, timeout, deadline, late_flushes });
            state.close.closing_count += 1;
        }
    }
    if let Some(deadline) = deadline {
        state.timers.schedule(deadline, Timer::CloseDeadline(peer));
    }
    let primary = state.connections[peer].primary;
    for index in state.connections[primary].matching.list_messages(&state.requests.entries) {
        if state.requests[index].connection == peer {
            rndv::reject_unexpected(state, index);
        }
    }
    state.connections.schedule(peer);
}

/// Moves the connection `peer` to its next step, if it is closing and has nothing left to wait for.
#[inline]
pub fn advance_closing(state: &mut State, peer: Peer) {
    let Some(connection) = state.connections.get_mut(peer) else { return };
    if connection.closing.as_ref().is_none_or(|closing| closing.step != CloseStep::Draining)
        || !connection.send_queue.is_idle()
        || connection.flush.has_outstanding_sends()
        || connection.flush.unordered_count > 0
        || connection.rendezvous.has_expected_work(&state.requests)
    {
        return;
    }
    if connection.is_open() {
        set_step(connection, CloseStep::Flushing);
        let flush = state.requests.start_internal(Action::CloseFlush, peer, LocalBuffer::default());
        scheduler::enqueue_internal(state, peer, flush, Operation::Flush { covers_sends: false });
    } else {
        handle_flushed(state, peer);
    }
}

fn set_step(connection: &mut Connection, step: CloseStep) {
    if let Some(closing) = &mut connection.closing {
        closing.step = step;
    }
}

/// Ends a closing connection whose last flush has succeeded. The end of a primary connection also ends its secondary
/// ones, at both peers, so it waits for those.
pub fn handle_flushed(state: &mut State, peer: Peer) {
    let Ok(connection) = state.connections.get_live(peer) else { return };
    set_step(connection, CloseStep::Flushed);
    let primary = &state.connections[state.connections[peer].primary];
    let is_flushed = |peer: Peer| {
        state.connections[peer]
            .closing
            .as_ref()
            .is_none_or(|closing| closing.step == CloseStep::Flushed)
    };
    let target = match primary.closing {
        None => peer,
        Some(_)
            if is_flushed(primary.handle)
                && primary.secondaries.iter().copied().all(is_flushed) =>
        {
            primary.handle
        }
        Some(_) => return,
    };
    let connection = &state.connections[target];
    let failure = if connection.delivery.count_undelivered() > 0 {
        connection.create_failure(OpError::PeerClosed, "the messages were sent after that")
    } else {
        connection.create_failure(OpError::Aborted, "closed by this side").with_closed_worker()
    };
    state.deferred_work.push_back(DeferredWork::EndConnection(target, failure));
}

/// Ends the connection `peer` if its close has timed out.
pub fn check_deadline(state: &mut State, peer: Peer) {
    if let Ok(connection) = state.connections.get_live(peer)
        && let Some(Closing { timeout, deadline: Some(deadline), .. }) = connection.closing
        && deadline <= Instant::now()
    {
        let failure =
            connection.create_failure(OpError::TimedOut, format_args!("timeout={timeout:?}"));
        state.deferred_work.push_back(DeferredWork::EndConnection(peer, failure));
    }
}

/// Accounts for a connection that has ended with `failure`, and with `lost_send_count` sends incomplete.
pub fn record_end(state: &mut State, peer: Peer, lost_send_count: usize, failure: &Failure) {
    let connection = &mut state.connections[peer];
    let (closing, primary) = (connection.closing.take(), connection.primary);
    let unflushed_count = connection.counters.operations - connection.flushed_operation_count;
    let is_unflushed = closing.as_ref().is_some_and(|closing| closing.step != CloseStep::Flushed);
    let loss = match failure.code() {
        // The program has given the sends up itself.
        OpError::Aborted => None,
        _ if lost_send_count > 0 => Some((lost_send_count as u64, false)),
        OpError::TimedOut if is_unflushed && connection.counters.operations > 0 => {
            Some((unflushed_count.max(1), true))
        }
        OpError::PeerLost if is_unflushed && unflushed_count > 0 => Some((unflushed_count, true)),
        _ => None,
    };
    if let Some((count, is_unconfirmed)) = loss {
        let loss = Loss { count, is_unconfirmed, cause: failure.clone() };
        if connection.is_removed() {
            tracing::warn!("after its removal: {loss}");
        }
        state.close.record_loss(peer, loss);
    }
    if let Some(closing) = closing {
        for flush in closing.late_flushes {
            state
                .requests
                .complete(flush, if is_unflushed { Err(failure.clone()) } else { Ok(()) });
        }
        state.close.closing_count -= 1;
        check_worker_close(state);
    }
    // The primary connection may have been waiting for this one.
    let is_waiting = |connection: &Connection| {
        connection.closing.as_ref().is_some_and(|c| c.step == CloseStep::Flushed)
    };
    if state.connections.get(primary).is_some_and(is_waiting) {
        handle_flushed(state, primary);
    }
}

fn check_worker_close(state: &mut State) {
    if state.close.closing_count == 0 && !state.close.waiters.is_empty() {
        state.deferred_work.push_back(DeferredWork::FinishClose);
    }
}

/// Completes the close requests, once no connection is closing any more.
pub fn finish_worker_close(engine: &mut Engine) {
    if engine.state.close.closing_count > 0 {
        return;
    }
    // These peers have connected during the close.
    for peer in list_live_connections(&engine.state) {
        teardown::abort(engine, peer);
    }
    let state = &mut engine.state;
    for index in Vec::from_iter(state.matcher.wildcards.iter(&state.requests.entries)) {
        let receive = matcher::remove_posted(state, index);
        state.requests.complete(receive, Err(Failure::from_code("closing", OpError::Aborted)));
    }
    // This brings the completions that say which memory is quarantined.
    progress::poll_until_idle(engine, None);
    let state = &mut engine.state;
    copy_engine::wait_for_all(state);
    let waiters = std::mem::take(&mut state.close.waiters);
    let result = if waiters.is_empty() { Ok(()) } else { state.close.take_result() };
    for waiter in waiters {
        state.requests.complete(waiter, result.clone());
    }
}
