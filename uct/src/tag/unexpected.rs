//! Unexpected messages: those that have arrived, or been announced by an RTS, before a receive has matched them.
//!
//! A message is *charged* to the worker's budget from its creation until a receive takes it or it is dropped. It is in
//! its sender's unexpected queue for that time, except while it is claimed.

use std::mem;

use super::matcher::{self, Arrival};
use super::stall::{self, WildcardOrigin};
use super::{eager, receive};
use crate::engine::State;
use crate::memory::{Backing, LocalBuffer};
use crate::progress::{DeferredWork, Timer};
use crate::proto::rndv;
use crate::proto::wire::Rts;
use crate::request::{Action, Kind, PendingToken, Phase, Protocol};
use crate::{Failure, Peer};

/// The longest unexpected queue that is rematched for each message whose stall ends.
const MAX_PROMPT_REMATCH_COUNT: usize = 64;

/// The protocol state of an unexpected message.
pub struct UnexpectedMessage {
    pub payload: Payload,
    /// Whether the message has failed a receive that was too short.
    pub is_oversized: bool,
    /// Whether the message was taken back from a receive while its data was still arriving.
    pub is_stalled: bool,
    /// Whether the probe that has claimed the message asked for truncation.
    pub claim_truncates: bool,
}

/// Where the data of an unexpected message is.
pub enum Payload {
    /// In the entry's buffer. The message holds flow-control credits.
    Eager,
    /// Still at the sender.
    Rendezvous(Box<Rts>),
    /// In the entry's buffer once the entry is done, unless the entry has failed.
    Buffered,
}

impl UnexpectedMessage {
    fn new(payload: Payload, is_oversized: bool, is_stalled: bool) -> Self {
        Self { payload, is_oversized, is_stalled, claim_truncates: false }
    }
}

/// Creates and charges the entry of a message that has arrived on `connection`. The entry is in no queue yet.
#[inline(always)]
pub fn create_message(
    state: &mut State,
    connection: Peer,
    arrival: Arrival,
    payload: Payload,
    buffer: LocalBuffer<'_>,
) -> u32 {
    let (token, entry) = state.requests.acquire((Phase::Active, Kind::Message), connection, buffer);
    arrival.store_in(entry);
    state.budget.charge(entry);
    let index = token.index();
    entry.complete_single(token);
    entry.protocol =
        Protocol::Unexpected(UnexpectedMessage::new(payload, arrival.is_oversized, false));
    index
}

/// Removes a message from its sender's queue. It stays charged.
#[inline(always)]
pub fn dequeue(state: &mut State, index: u32) {
    matcher::remove_unexpected(state, index);
    let entry = &mut state.requests[index];
    let sender = entry.sender;
    if let Protocol::Unexpected(message) = &mut entry.protocol
        && mem::take(&mut message.is_stalled)
    {
        entry.action = Action::Hold;
        schedule_rematch(state, sender);
    }
    state.connections.mark_reapable(sender);
}

/// Schedules a [`rematch`], which visits every message of `peer`. While other stalled messages still preserve the order, a
/// long queue is visited only after a delay in proportion to its length.
#[cold]
fn schedule_rematch(state: &mut State, peer: Peer) {
    let queues = &mut state.connections[peer].matching;
    if queues.stalled_count == 0 || queues.unexpected_count <= MAX_PROMPT_REMATCH_COUNT {
        state.deferred_work.push_back(DeferredWork::Rematch(peer));
    } else if !mem::replace(&mut queues.has_rematch_timer, true) {
        let delay = stall::CHECK_INTERVAL_PER_RECEIVE * queues.unexpected_count as u32;
        state.timers.schedule_after(delay, Timer::Rematch(peer));
    }
}

/// Runs the rematch that [`schedule_rematch`] has delayed.
pub fn handle_rematch_timer(state: &mut State, peer: Peer) {
    if let Some(connection) = state.connections.get_mut(peer) {
        connection.matching.has_rematch_timer = false;
        rematch(state, peer);
    }
}

/// Offers a charged message that is in no queue to the posted receives, and queues it if none takes it.
pub fn offer_message(state: &mut State, index: u32) {
    let mut arrival = Arrival::from_entry(&state.requests[index]);
    if state.connections.get(arrival.sender).is_none_or(|sender| sender.is_removed()) {
        return drop_message(state, index);
    }
    if let Some((receive, origin)) = receive::match_arrival(state, &mut arrival) {
        hand_over(state, index, receive, origin);
        // Another thread may have dropped the receive, and taken a snapshot of its target during the copy.
        return state.requests.notifier.mailbox.record_activity();
    }
    if let Protocol::Unexpected(message) = &mut state.requests[index].protocol {
        message.is_oversized = arrival.is_oversized;
    }
    matcher::insert_unexpected(state, index);
}

/// Queues a message again after it has failed a receive that was too short.
#[cold]
pub fn requeue_oversized(state: &mut State, index: u32) {
    if let Protocol::Unexpected(message) = &mut state.requests[index].protocol {
        message.is_oversized = true;
    }
    offer_message(state, index);
}

/// Makes an unexpected message of an entry that a withdrawn receive had matched, and whose buffer the library owns.
pub fn put_back(state: &mut State, index: u32) {
    let entry = &mut state.requests[index];
    let is_stalled = entry.phase != Phase::Done;
    (entry.kind, entry.action) =
        (Kind::Message, if is_stalled { Action::Unstall } else { Action::Hold });
    entry.protocol =
        Protocol::Unexpected(UnexpectedMessage::new(Payload::Buffered, false, is_stalled));
    state.budget.charge(entry);
    offer_message(state, index);
}

/// Handles the completion of a stalled message, which is in its sender's queue.
pub fn unstall(state: &mut State, index: u32) {
    dequeue(state, index);
    matcher::insert_unexpected(state, index);
}

/// Makes the stalled messages of `peer` ordinary ones, and offers its messages to the wildcard receives.
#[cold]
pub fn end_stall(state: &mut State, peer: Peer) {
    for index in state.connections[peer].matching.list_messages(&state.requests.entries) {
        if Arrival::from_entry(&state.requests[index]).is_stalled {
            unstall(state, index);
        }
    }
    rematch(state, peer);
}

/// Offers the messages of `peer` to the wildcard receives that a stalled message has kept from them.
pub fn rematch(state: &mut State, peer: Peer) {
    let Some(connection) =
        state.connections.get(peer).filter(|_| !state.matcher.wildcards.is_empty())
    else {
        return;
    };
    for index in connection.matching.list_messages(&state.requests.entries) {
        if state.matcher.wildcards.is_empty() {
            break;
        }
        matcher::remove_unexpected(state, index);
        offer_message(state, index);
    }
    state.connections.mark_reapable(peer);
}

/// Runs the [`rematch`] that a [`dequeue`] in a posting call has just deferred, so that neither the next message nor the
/// next receive can overtake those that the stalled message has kept apart.
#[inline(always)]
pub fn run_pending_rematch(state: &mut State) {
    if let Some(&DeferredWork::Rematch(peer)) = state.deferred_work.back() {
        state.deferred_work.pop_back();
        rematch(state, peer);
        state.record_change();
    }
}

/// Gives a charged message that is in no queue to the receive that is bound to it.
#[inline(always)]
pub fn hand_over(
    state: &mut State,
    index: u32,
    receive: PendingToken,
    origin: Option<WildcardOrigin>,
) {
    let entry = &mut state.requests[index];
    let (connection, len) = (entry.connection, entry.len);
    state.budget.release(entry);
    let Protocol::Unexpected(message) = mem::take(&mut entry.protocol) else {
        unreachable!("entry {index} is not an unexpected message");
    };
    match message.payload {
        Payload::Eager => {
            // SAFETY: the entry owns `len` bytes of host memory until it is freed below.
            let payload =
                unsafe { std::slice::from_raw_parts(entry.buffer.address as *const u8, len) };
            receive::deliver_bytes(state, receive, payload);
            state.requests.free(index);
            eager::release_credits(state, connection, len);
        }
        Payload::Rendezvous(rts) => {
            let sequence = entry.sequence;
            state.requests.free(index);
            rndv::forget_unexpected_rts(state, connection, sequence);
            rndv::accept_rts(state, connection, receive, *rts, origin);
        }
        Payload::Buffered => forward(state, index, receive, origin),
    }
}

/// Hands the buffered message `index`, which is not charged, to `receive` as soon as its data is complete.
#[inline(never)]
pub fn forward(
    state: &mut State,
    index: u32,
    receive: PendingToken,
    origin: Option<WildcardOrigin>,
) {
    let (connection, is_done) =
        (state.requests[index].connection, state.requests[index].phase == Phase::Done);
    if !is_done {
        let entry = &mut state.requests[receive.index()];
        (entry.connection, entry.protocol) = (connection, Protocol::Forwarded { message: index });
        stall::watch_receive(state, receive.index(), origin);
        state.requests[index].action = Action::Forward(receive);
        return;
    }
    let [message, target] =
        (state.requests.entries.get_disjoint_mut([index as usize, receive.index() as usize]))
            .expect("a message and a receive are different entries");
    match (message.failure.take(), &target.buffer.backing) {
        (Some(failure), _) => state.requests.complete(receive, Err(failure)),
        // SAFETY: the message is done and has not failed, so all of it has arrived.
        (None, Backing::Unsized) if let Some(bytes) = unsafe { message.buffer.take_contents() } => {
            target.buffer = LocalBuffer::from_vec(bytes);
            state.requests.complete(receive, Ok(()));
        }
        (None, _) => {
            // SAFETY: the entry owns `len` bytes of host memory until it is freed below.
            let payload = unsafe {
                std::slice::from_raw_parts(message.buffer.address as *const u8, message.len)
            };
            receive::deliver_bytes(state, receive, payload);
        }
    }
    state.requests.free(index);
}

/// Separates the incomplete message `index` from the receive that waits for it, and returns that receive.
pub fn take_forwarded_receive(state: &mut State, index: u32) -> PendingToken {
    let Action::Forward(receive) = mem::take(&mut state.requests[index].action) else {
        unreachable!("message {index} is not forwarded to a receive");
    };
    state.requests[receive.index()].protocol = Protocol::None;
    receive
}

/// Replaces the payload of an unexpected RTS with `buffer`, and returns the RTS.
pub fn take_rts(state: &mut State, index: u32, buffer: LocalBuffer<'static>) -> Option<Box<Rts>> {
    let entry = &mut state.requests[index];
    let Protocol::Unexpected(UnexpectedMessage {
        payload: payload @ Payload::Rendezvous(_), ..
    }) = &mut entry.protocol
    else {
        return None;
    };
    let Payload::Rendezvous(rts) = mem::replace(payload, Payload::Buffered) else { return None };
    state.budget.release(entry);
    entry.buffer = buffer;
    state.budget.charge(entry);
    let (connection, sequence) = (entry.connection, entry.sequence);
    rndv::forget_unexpected_rts(state, connection, sequence);
    Some(rts)
}

/// Makes an unexpected RTS fail the receive that matches it, so that later messages leave no silent gap. Returns the
/// RTS, or `None` if the message is of another kind.
pub fn fail_rts(state: &mut State, index: u32, failure: &Failure) -> Option<Box<Rts>> {
    let rts = take_rts(state, index, LocalBuffer::default())?;
    state.requests[index].fail(failure.clone());
    Some(rts)
}

/// Drops a charged message that is in no queue. The sender of an RTS is told.
pub fn drop_message(state: &mut State, index: u32) {
    rndv::reject_unexpected(state, index);
    let entry = &mut state.requests[index];
    let (connection, len) = (entry.connection, entry.len);
    state.budget.release(entry);
    let protocol = mem::take(&mut entry.protocol);
    state.requests.set_action(index, Action::Release);
    if let Protocol::Unexpected(UnexpectedMessage { payload: Payload::Eager, .. }) = protocol {
        eager::release_credits(state, connection, len);
    }
}
