//! Posting receives and probes, and binding a receive to its message.

use uct_core::OpError;

use super::matcher::{self, Arrival};
use super::stall::WildcardOrigin;
use super::{Envelope, Filter, Tags, unexpected};
use crate::connection::scheduler;
use crate::engine::{Engine, State};
use crate::memory::{Backing, LocalBuffer, ScatterTarget};
use crate::request::{Kind, PendingToken, Phase, Protocol, withdraw};
use crate::wireup::handshake;
use crate::{Failure, Peer, Request};

/// A message that [`Worker::claim`](crate::Worker::claim) has removed from the unexpected queue. Dropping it returns
/// it to that queue.
#[derive(Debug)]
#[must_use = "only `Worker::receive_claimed` delivers the message"]
#[doc(alias = "MPI_Message", alias = "mprobe")]
pub struct Message {
    pub(crate) request: Request,
    pub(crate) envelope: Envelope,
    pub(crate) truncates: bool,
}

impl Message {
    /// Returns the sender, tag, length and immediate data of the message.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// Makes the receive of this message keep as much of it as fits, as [`Filter::truncate`] does.
    pub fn truncate(self) -> Self {
        Self { truncates: true, ..self }
    }
}

/// Posts a receive. The common case, in which no unexpected message can match, needs no search.
#[inline(always)]
pub fn post_receive(
    engine: &mut Engine,
    filter: Filter,
    target: LocalBuffer<'_>,
) -> Result<Request, Failure> {
    let (state, target) = (&mut engine.state, target.validate()?);
    state.matcher.receive_count += 1;
    let (token, receive) = state.requests.acquire(
        (Phase::Posted, Kind::Receive),
        filter.peer.unwrap_or_default(),
        target,
    );
    (receive.tags, receive.sequence) = (filter.tags, state.matcher.receive_count);
    let index = token.index();
    let queue = match filter.peer {
        // A dropped receive may be about to return its message.
        _ if state.requests.notifier.mailbox.has_mail() => None,
        Some(peer) => (state.connections.get_ready(peer))
            .filter(|(_, sender)| sender.primary == peer && sender.matching.unexpected_count == 0)
            .map(|(_, sender)| &mut sender.matching.posted),
        None => state.matcher.senders.is_empty().then_some(&mut state.matcher.wildcards),
    };
    match queue {
        Some(queue) => queue.push(&mut state.requests.entries, token.into_raw()),
        None => search_and_post(engine, filter.peer, token)?,
    }
    Ok(engine.state.requests.create_request(index, true))
}

#[inline(never)]
fn search_and_post(
    engine: &mut Engine,
    source: Option<Peer>,
    receive: PendingToken,
) -> Result<(), Failure> {
    withdraw::deliver_mail(engine);
    let state = &mut engine.state;
    let Some(receive) = match_unexpected(state, source, receive) else {
        unexpected::run_pending_rematch(state);
        scheduler::send_scheduled_from_post(engine);
        return Ok(());
    };
    let Some(peer) = source else {
        state.matcher.wildcards.push(&mut state.requests.entries, receive.into_raw());
        return Ok(());
    };
    match state.connections.get_usable(peer).map(|connection| connection.primary) {
        Ok(primary) => {
            state.connections[primary]
                .matching
                .posted
                .push(&mut state.requests.entries, receive.into_raw());
            handshake::start_connecting(engine, peer);
            Ok(())
        }
        Err(failure) => {
            let index = receive.index();
            state.requests.complete(receive, Err(failure));
            state.requests.take_result(index).map(drop)
        }
    }
}

/// Matches a receive against the unexpected messages. Returns the receive if none matches.
#[inline(always)]
pub fn match_unexpected(
    state: &mut State,
    source: Option<Peer>,
    receive: PendingToken,
) -> Option<PendingToken> {
    let entry = &state.requests[receive.index()];
    let (tags, capacity, sequence) = (entry.tags, matcher::get_capacity(entry), entry.sequence);
    let Some(message) = find_message(state, source, tags, capacity, sequence) else {
        return Some(receive);
    };
    unexpected::dequeue(state, message);
    match bind(state, receive, Arrival::from_entry(&state.requests[message])) {
        Some((receive, origin)) => unexpected::hand_over(state, message, receive, origin),
        None => unexpected::requeue_oversized(state, message),
    }
    None
}

/// Returns the oldest unexpected message for the receive with `sequence` that no earlier receive is waiting for.
#[inline(always)]
fn find_message(
    state: &mut State,
    source: Option<Peer>,
    tags: Tags,
    capacity: usize,
    sequence: u64,
) -> Option<u32> {
    loop {
        let message = matcher::find_unexpected(state, source, tags, capacity)?;
        if state.matcher.wildcards.is_empty() {
            return Some(message);
        }
        let arrival = Arrival::from_entry(&state.requests[message]);
        if !matcher::is_withheld(state, &arrival, sequence) {
            return Some(message);
        }
        unexpected::end_stall(state, arrival.sender);
    }
}

/// Ends the stall of a sender whose `arrival` would otherwise go to a named receive ahead of an earlier wildcard one.
#[cold]
fn keep_receive_order(state: &mut State, arrival: &mut Arrival) {
    if let Some(sequence) = matcher::find_named_sequence(state, arrival)
        && matcher::is_withheld(state, arrival, sequence)
    {
        unexpected::end_stall(state, arrival.sender);
        arrival.is_stalled = false;
    }
}

/// Takes the first posted receive that matches a message and can hold it. If the first match is too short, that
/// receive fails and the message becomes oversized.
#[inline(always)]
pub fn match_arrival(
    state: &mut State,
    arrival: &mut Arrival,
) -> Option<(PendingToken, Option<WildcardOrigin>)> {
    loop {
        if arrival.is_stalled || state.connections[arrival.sender].matching.stalled_count > 0 {
            keep_receive_order(state, arrival);
        }
        let receive = matcher::take_posted(state, arrival)?;
        match bind(state, receive, *arrival) {
            None => arrival.is_oversized = true,
            bound => return bound,
        }
    }
}

/// Records in a receive the message that it has matched. Returns `None` if the receive has failed, because its target
/// cannot hold the message. For a wildcard receive it also returns what is needed to post it again.
#[inline(always)]
fn bind(
    state: &mut State,
    receive: PendingToken,
    arrival: Arrival,
) -> Option<(PendingToken, Option<WildcardOrigin>)> {
    let index = receive.index();
    let entry = &mut state.requests.entries[index as usize];
    let (origin, truncates) = (WildcardOrigin::from_receive(entry), entry.tags.truncates);
    arrival.store_in(entry);
    entry.phase = Phase::Active;
    if arrival.len <= entry.buffer.len {
        state.requests.notifier.mailbox.record_target(index, &entry.buffer, arrival.len);
    } else if let Err(failure) = prepare_target(state, index, truncates) {
        state.requests.complete(receive, Err(failure));
        return None;
    }
    Some((receive, origin))
}

/// Provides the memory for a message that is longer than the receive's contiguous buffer, if the receive allows that.
#[inline(never)]
fn prepare_target(state: &mut State, index: u32, truncates: bool) -> Result<(), Failure> {
    let entry = &mut state.requests[index];
    let (len, capacity, tag) = (entry.len, entry.buffer.capacity(), entry.tags.tag);
    let result = match entry.buffer.backing {
        // The vector is allocated when the data is requested or delivered.
        Backing::Unsized => Ok(()),
        _ if len <= capacity || truncates => {
            ScatterTarget::install(&mut entry.buffer, &state.context, len)
        }
        _ => {
            Err(Failure::new(OpError::TooLarge, format_args!("the receive buffer has {capacity}")))
        }
    };
    result.map_err(|reason| {
        let sender = state.connections.get_name(entry.sender);
        let message =
            format_args!("the message from {sender} with tag {tag} has {len} bytes, but {reason}");
        Failure::new(OpError::TooLarge, message)
    })
}

/// Completes a bound receive with the payload of its message.
#[inline(always)]
pub fn deliver_bytes(state: &mut State, receive: PendingToken, payload: &[u8]) {
    let target = &mut state.requests[receive.index()].buffer;
    if target.gpu().is_some() {
        return deliver_to_gpu(state, receive, payload);
    } else if let Backing::Unsized = target.backing {
        *target = LocalBuffer::from_vec(payload.to_vec());
    } else {
        // SAFETY: `bind` has checked that the entry keeps `payload.len()` bytes of writable host memory valid.
        unsafe { ucs::copy(payload.as_ptr(), target.address as *mut u8, payload.len()) };
    }
    state.requests.complete(receive, Ok(()));
}

#[inline(never)]
fn deliver_to_gpu(state: &mut State, receive: PendingToken, payload: &[u8]) {
    let entry = &state.requests[receive.index()];
    if let Some(connection) = state.connections.get_mut(entry.sender) {
        connection.counters.staged_bytes += payload.len() as u64;
    }
    // SAFETY: `bind` has checked that the entry keeps `payload.len()` bytes of writable GPU memory valid.
    let result = unsafe {
        state.context.copy_gpu_memory(entry.buffer.address, payload.as_ptr() as _, payload.len())
    };
    state.requests.complete(receive, result);
}

/// Returns the unexpected message that a receive with `filter` and no length limit would take. Fails if none can
/// arrive, because the filter's peer has ended.
pub fn probe(engine: &mut Engine, filter: Filter) -> Result<Option<u32>, Failure> {
    withdraw::deliver_mail(engine);
    match (
        find_message(&mut engine.state, filter.peer, filter.tags, usize::MAX, u64::MAX),
        filter.peer,
    ) {
        (None, Some(peer)) => handshake::connect(engine, peer).map(|()| None),
        (message, _) => Ok(message),
    }
}

/// Removes the result of [`probe`] from the unexpected queue.
pub fn claim(engine: &mut Engine, filter: Filter) -> Result<Option<Message>, Failure> {
    let Some(index) = probe(engine, filter)? else { return Ok(None) };
    let state = &mut engine.state;
    unexpected::dequeue(state, index);
    unexpected::run_pending_rematch(state);
    if let Protocol::Unexpected(message) = &mut state.requests[index].protocol {
        message.claim_truncates = filter.tags.truncates;
    }
    let (request, envelope) =
        (state.requests.create_request(index, false), state.requests[index].envelope());
    Ok(Some(Message { request, envelope, truncates: false }))
}

/// Receives a claimed message. If `target` is too short, the message returns to the unexpected queue.
pub fn receive_claimed(
    engine: &mut Engine,
    message: Message,
    target: LocalBuffer<'_>,
) -> Result<Request, Failure> {
    // The message must not return to a receive that has been dropped.
    withdraw::deliver_mail(engine);
    let (state, target) = (&mut engine.state, target.validate()?);
    let Some(Protocol::Unexpected(claimed)) =
        state.requests.get(&message.request).map(|entry| &entry.protocol)
    else {
        return Err(target.into_failure(Failure::new(
            OpError::Invalid,
            "the message belongs to another worker",
        )));
    };
    let (truncates, message) =
        (claimed.claim_truncates || message.truncates, message.request.into_index());
    let arrival = Arrival::from_entry(&state.requests[message]);
    let (receive, entry) =
        state.requests.acquire((Phase::Active, Kind::Receive), arrival.sender, target);
    entry.tags.truncates = truncates;
    let request = state.requests.create_request(receive.index(), true);
    match bind(state, receive, arrival) {
        Some((receive, _)) => unexpected::hand_over(state, message, receive, None),
        None => unexpected::requeue_oversized(state, message),
    }
    scheduler::send_scheduled_from_post(engine);
    Ok(request)
}
