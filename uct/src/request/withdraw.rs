//! Cancelling operations, and detaching started ones from the caller's memory.
//!
//! A receive that has matched a message cannot be cancelled, because the sender may already regard the message as
//! delivered. Withdrawing it turns its entry into an unexpected message instead: the bytes move into a buffer of the
//! library, and any that are still to come follow them there.

use std::mem;

use uct_core::OpError;

use super::{Action, Kind, Mail, PendingToken, Phase, Protocol, RequestId};
use crate::Failure;
use crate::connection::teardown;
use crate::deferred_free::NonBlockingScope;
use crate::engine::{Engine, State};
use crate::memory::{Backing, LocalBuffer};
use crate::progress::{self, CompletionToken};
use crate::proto::rndv::{cooperative, copy_engine};
use crate::tag::{matcher, unexpected};

/// Cancels an operation that has not started, or a receive that has not matched. Returns whether that succeeded.
pub fn cancel(state: &mut State, index: u32) -> bool {
    let entry = &state.requests[index];
    let token = match entry.phase {
        Phase::Posted => matcher::remove_posted(state, index),
        Phase::Queued if entry.pending_count() == 1 => {
            let peer = entry.connection;
            // An operation that waits for a child can outlive its connection.
            let queue =
                state.connections.get_mut(peer).map(|connection| &mut connection.send_queue);
            let Some(token) = queue.and_then(|queue| queue.remove(entry.sequence)) else {
                return false;
            };
            state.connections.schedule(peer);
            token
        }
        _ => return false,
    };
    state.requests.complete(token, Err(OpError::Cancelled.into()));
    true
}

/// Handles the drops and cancellations that other threads and destructors have reported.
#[inline(always)]
pub fn deliver_mail(engine: &mut Engine) {
    if engine.state.requests.notifier.mailbox.has_mail() {
        process_mail(engine);
    }
}

#[cold]
fn process_mail(engine: &mut Engine) {
    let _scope = NonBlockingScope::enter();
    let state = &mut engine.state;
    let Mail { mut dropped, cancelled } = state.requests.notifier.mailbox.take_mail();
    let activity = state.requests.notifier.mailbox.activity();
    for id in cancelled {
        state.requests.resolve_id(id).map(|index| cancel(state, index));
    }
    // Posted receives go first, so that no message returns to a dropped one. Messages return in their order.
    dropped.sort_by_key(|&(index, _)| {
        (state.requests[index].phase != Phase::Posted, state.requests[index].sequence)
    });
    for (index, snapshot) in dropped {
        let state = &mut engine.state;
        let entry = &state.requests[index];
        match (entry.kind, &entry.buffer.backing, entry.phase) {
            // The caller may have freed unowned memory as soon as the receive was done, so it counts as delivered.
            (Kind::Receive, Backing::Caller, Phase::Done) | (Kind::Send | Kind::Other, ..) => {
                state.requests.set_action(index, Action::Release);
            }
            (Kind::Receive, ..) => {
                let snapshot = snapshot.filter(|snapshot| snapshot.is_current(activity));
                withdraw_receive(engine, index, snapshot.map(|snapshot| snapshot.bytes));
            }
            (Kind::Message, ..) => unexpected::offer_message(state, index),
        }
    }
    engine.state.requests.notifier.mailbox.record_activity();
}

/// Ends the receive `index` with no effect on the message stream. `snapshot` has the contents of its target, if the
/// program may have overwritten that. A device can still write the target until [`wait_for_withdrawn_reads`] returns.
pub fn withdraw_receive(engine: &mut Engine, index: u32, snapshot: Option<Vec<u8>>) {
    let state = &mut engine.state;
    let entry = &mut state.requests[index];
    entry.action = Action::Hold;
    match (entry.phase, &entry.protocol, &entry.failure) {
        (Phase::Posted, ..) => {
            let token = matcher::remove_posted(state, index);
            free_with_token(state, token);
        }
        (_, &Protocol::Forwarded { message }, _) => {
            let token = unexpected::take_forwarded_receive(state, message);
            free_with_token(state, token);
            unexpected::put_back(state, message);
        }
        // A receive that failed before it matched, or because it was too short, holds no message.
        (Phase::Done, _, Some(failure))
            if entry.sender == Default::default() || failure.code() == OpError::TooLarge =>
        {
            state.requests.free(index);
        }
        _ => {
            if let Some(read) = detach_receive(engine, index, snapshot) {
                let State { withdrawn_reads, requests, .. } = &mut engine.state;
                if withdrawn_reads.len() == withdrawn_reads.capacity() {
                    withdrawn_reads.retain(|&id| requests.resolve_id(id).is_some());
                }
                withdrawn_reads.push(read);
            }
        }
    }
}

/// Makes progress until no device can write the target of a withdrawn receive.
pub fn wait_for_withdrawn_reads(engine: &mut Engine) {
    while let Some(read) = engine.state.withdrawn_reads.pop() {
        while engine.state.requests.resolve_id(read).is_some() {
            progress::run_progress(engine, true);
        }
    }
}

/// Frees a receive whose only pending token is `token`, without touching its target.
fn free_with_token(state: &mut State, token: PendingToken) {
    let index = token.index();
    state.requests.complete(token, Err(OpError::Cancelled.into()));
    state.requests.free(index);
}

/// Turns a matched receive into an unexpected message that the library owns. Returns the id of an operation that can
/// still write the target until its entry is freed, if there is one.
fn detach_receive(engine: &mut Engine, index: u32, snapshot: Option<Vec<u8>>) -> Option<RequestId> {
    let _scope = NonBlockingScope::enter();
    let requests = &mut engine.state.requests;
    requests.notifier.mailbox.clear_target(index);
    let entry = &mut requests[index];
    let (len, mut writer) = (entry.len, None);
    let detached = match (&mut entry.buffer.backing, &entry.protocol) {
        _ if entry.phase == Phase::Done && entry.failure.is_some() => {
            entry.buffer = LocalBuffer::default();
            Ok(())
        }
        (Backing::Scatter(target), _) => {
            target.detach_segments();
            Ok(())
        }
        (Backing::Vec(bytes), _) if bytes.len() == len => {
            entry.buffer = LocalBuffer::from_copy(mem::take(bytes));
            Ok(())
        }
        // A device's read cannot be stopped. It finishes into the old target, and the data is then requested again.
        (_, &Protocol::RendezvousGet { child }) => LocalBuffer::allocate(len).map(|buffer| {
            let target = mem::replace(&mut requests[index].buffer, buffer);
            if let Some(child_index) = requests.resolve_id(child) {
                requests[child_index].buffer.backing = target.backing;
                writer = Some(child);
            }
        }),
        _ => replace_with_copy(engine, index, len, snapshot),
    };
    if let Err(failure) = detached {
        abort_operation(engine, index, failure);
        engine.state.requests.set_action(index, Action::Release);
        return Some(engine.state.requests.get_id(index));
    }
    unexpected::put_back(&mut engine.state, index);
    writer
}

/// Makes a started send continue from a copy of its source, unless a peer's device may be reading that.
pub fn detach_send(engine: &mut Engine, index: u32) {
    let _scope = NonBlockingScope::enter();
    let entry = &engine.state.requests[index];
    let is_callers =
        matches!(entry.buffer.backing, Backing::Caller | Backing::Foreign(_) | Backing::Region(_));
    let is_offered = matches!(entry.protocol, Protocol::RendezvousSend { is_offered: true, .. });
    if entry.kind == Kind::Send
        && entry.phase == Phase::Active
        && is_callers
        && !is_offered
        && let Err(failure) = replace_with_copy(engine, index, entry.buffer.len, None)
    {
        abort_operation(engine, index, failure);
        while engine.state.requests[index].phase != Phase::Done {
            progress::run_progress(engine, true);
        }
    }
}

/// Ends the connection of an operation that cannot be detached, which is the only other way to stop it.
#[cold]
fn abort_operation(engine: &mut Engine, index: u32, cause: Failure) {
    let peer = engine.state.requests[index].connection;
    if let Some(connection) = engine.state.connections.get(peer) {
        let reason = format_args!("a withdrawn message could not be copied: {cause}");
        let failure = connection.create_failure(OpError::Aborted, reason);
        tracing::warn!("{failure}");
        teardown::end_connection(engine, peer, failure);
    }
}

/// Replaces the buffer of the entry `index` with a copy of its first `len` bytes, and redirects the transport.
fn replace_with_copy(
    engine: &mut Engine,
    index: u32,
    len: usize,
    snapshot: Option<Vec<u8>>,
) -> Result<(), Failure> {
    let Engine { interfaces, state } = engine;
    let had_copies = copy_engine::wait_for_request(state, index);
    let entry = &mut state.requests[index];
    let bytes = match snapshot {
        Some(bytes) if !had_copies && bytes.len() == len => bytes,
        // The memory of a quarantined operation may no longer be readable.
        _ if entry.failure.as_ref().is_some_and(Failure::is_quarantined) => return Ok(()),
        _ => entry.buffer.read_prefix(&state.context, len)?,
    };
    if entry.kind == Kind::Send {
        cooperative::sender::revoke_sources(&state.connections, entry.connection);
    }
    let old = mem::replace(&mut entry.buffer, LocalBuffer::from_copy(bytes));
    if entry.phase != Phase::Done && old.gpu().is_none() {
        // An endpoint that has been aborted no longer accesses host buffers.
        let connection = state.connections.get(entry.connection);
        if let Some(lane) =
            connection.and_then(|connection| connection.lanes.try_message_endpoint())
        {
            let (from, to) = (old.address as *const u8, entry.buffer.address as *mut u8);
            let fragments = state.fragments.find_busy(index).map(CompletionToken::Fragment);
            for token in fragments.chain([CompletionToken::Request(index)]) {
                // SAFETY: the entry keeps the copy, which has the same `len` bytes, until the operation completes.
                unsafe {
                    interfaces[lane.interface].relocate(lane.endpoint, token.into(), from, len, to)
                };
            }
        }
    }
    Ok(())
}
